"""Picking parameters and layers by name."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def matching(patterns: str | Sequence[str], names: Collection[str], lack: str) -> list[str]:
    """The names that equal or match a pattern, in which * stands for any text, dots included."""
    found: dict[str, None] = {}
    listed = patterns if isinstance(patterns, list | tuple) and patterns else [patterns]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"expected a name, a pattern or a list of them, not {pattern!r:.60}")
        matches = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not matches:
            near = [n for n in names if pattern.strip("*") in n] or list(names)
            raise ValueError(
                f"{lack} {pattern!r}: choose from "
                f"{', '.join(near[:12]) or 'none'}{', ...' * (len(near) > 12)}"
            )
        found.update(dict.fromkeys(matches))
    return list(found)


def plain_name(name: str) -> str:
    """A dotted name without the parts that `torch.compile`, checkpointing and FSDP1 add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
