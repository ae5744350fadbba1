"""Picking parameters and layers by name, with or without the parts that wrappers add to it."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import nn

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel


def matching(
    patterns: str | Sequence[str], names: Collection[str], lack: str, root: nn.Module | None = None
) -> list[str]:
    """The names that equal or match a pattern, as they are or as their `plain_name` in `root`.

    In a pattern, * stands for any text, dots included.
    """
    forms = {name: (name, plain_name(name, root)) for name in names}
    found: dict[str, None] = {}
    listed = patterns if isinstance(patterns, list | tuple) and patterns else [patterns]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"expected a name, a pattern or a list of them, not {pattern!r:.60}")
        matches = [n for n in names if pattern in forms[n]]
        if not matches:
            matches = [n for n in names if any(fnmatchcase(form, pattern) for form in forms[n])]
        if not matches:
            near = [n for n in names if pattern.strip("*") in n] or list(names)
            raise ValueError(
                f"{lack} {pattern!r}: choose from "
                f"{', '.join(near[:12]) or 'none'}{', ...' * (len(near) > 12)}"
            )
        found.update(dict.fromkeys(matches))
    return list(found)


def plain_name(name: str, root: nn.Module | None = None) -> str:
    """A dotted name without the parts that `torch.compile`, checkpointing and FSDP1 add.

    DDP's part is "module", as any layer may be called, so it goes only if the `root` is given.
    """
    parts = []
    for part in name.split("."):
        if not _is_wrapping(root, part):
            parts.append(part)
        root = getattr(root, part, None)
    return ".".join(parts)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers that `plain_name` leaves out."""
    for part, child in module.named_children():
        if _is_wrapping(module, part):
            return unwrapped(child)
    return module


def _is_wrapping(parent: nn.Module | None, part: str) -> bool:
    return part in _WRAPPERS or (part == "module" and isinstance(parent, _PARALLEL))
