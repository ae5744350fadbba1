"""Constraints in the folders that Transformers and PEFT save.

A whole model has them in its config. An adapter has what `get_constraints` gives, less other
adapters, with its name as "adapter". That is in a file beside its config, and since PEFT doesn't
remember the folder, also in `auto_mapping`, the one dict of the config that PEFT loads as it is.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import permutations, product
from pathlib import Path
from typing import Any, cast

from torch import nn

from .._base.names import plain_name
from .._base.warn import warn_the_user
from ..constraints._heirs import mark_free
from ..constraints._json import build, entries_of, get_constraints, set_constraints, spec_of
from ..constraints._layout import stored, stored_parameters
from ..constraints._marks import Mark, mark_of
from ..constraints._record import constrained
from ..constraints._residuals import residual_of, warn_if_saved_off

KEY = "stiefel_constraints"
FILE = "stiefel_constraints.json"
_PEFT_PREFIX = "base_model.model."  # which `PeftModel` adds to names, and `add_adapter` doesn't
_NEVER_RESTORED = (
    "its config says that it is constrained, so keep_constraints will project it once it is "
    "loaded. To leave it free, call stiefel.unconstrain on it before saving"
)


def write_adapter(model: nn.Module, adapter: str | None, folder: Path, in_config: bool) -> None:
    """Save the constraints of one adapter, and those of the weights that belong to none.

    Args:
        in_config: whether they are to be restored with no word from the user.
    """
    entries = entries_of(get_constraints(model))
    own = {name: e for name, e in entries.items() if _renamed(model, name, adapter, adapter)}
    spec = {"adapter": adapter, **spec_of(own)}
    _write(folder / FILE, spec)
    if in_config:
        with suppress(ValueError):  # another rank is writing it, and will then do this itself
            config = _read(path := folder / "adapter_config.json")
            mapping = {**(config.get("auto_mapping") or {}), KEY: spec}
            _write(path, {**config, "auto_mapping": mapping})


def restore_adapters(model: nn.Module) -> None:
    """Set the constraints in the loaded configs of adapters, each of which gives them up."""
    for part in (m for m in model.modules() if hasattr(type(m), "save_pretrained")):
        for adapter, config in getattr(part, "peft_config", {}).items():
            mapping = dict(config.auto_mapping or {})  # which a copied config may share
            if spec := mapping.pop(KEY, None):
                config.auto_mapping = mapping or None
                try:
                    restore(part, [spec], adapter)
                except ValueError as error:  # the config may have been reused for another model
                    warn_the_user(f"the adapter {adapter!r} has not been constrained: {error}")


def saved_in(folder: Path, model: nn.Module, adapter_name: str | None = None) -> list[Any]:
    """The constraints in `folder`, and with no `adapter_name`, in the subfolders of adapters."""
    subfolders = [] if adapter_name else [folder / name for name in _adapters(model)]
    files = [place / FILE for place in subfolders if (place / FILE).is_file()]
    # If each adapter has a subfolder's file, the folder's own belongs to one that wasn't loaded.
    if not 0 < len(files) == len(subfolders) and (folder / FILE).is_file():
        files.insert(0, folder / FILE)
    if files:
        return list(map(_read, files))
    config = _read(folder / "config.json") if (folder / "config.json").is_file() else {}
    return [config[KEY]] if isinstance(config, dict) and KEY in config else []


def restore(model: nn.Module, specs: list[Any], adapter_name: str | None = None) -> None:
    """Set saved constraints, on a model that may have other wrappers, heads and adapters' names."""
    params = {plain_name(n, model): p for n, p in stored_parameters(model).items()}
    own = {param for _, param, _ in constrained(model)}
    found, missing = {}, []
    each = [entries_of(spec) for spec in specs]
    saved_names = [spec.get("adapter") for spec in specs]
    for entries, saved in zip(each, saved_names, strict=True):
        loaded = saved and _loaded_as(model, saved, saved_names, adapter_name)
        as_saved = {_renamed(model, name, loaded, saved): name for name in params}
        live = {old.removeprefix(_PEFT_PREFIX): name for old, name in as_saved.items() if old}
        for name, entry in entries.items():
            bare = plain_name(name).removeprefix(_PEFT_PREFIX)
            known = [live[n] for n in _under_any_head(model, bare) if n in live]
            if not known:
                missing.append(name)
            elif params[known[0]] not in own:  # what the script has asked for comes first
                found[known[0]] = entry
    if missing and len(missing) == sum(map(len, each)):
        raise ValueError(
            f"the model has none of the parameters that were constrained, such as {missing[0]}: "
            "build it as it was, with the same adapter name, and call nn.merge before saving"
        )
    if missing:
        warn_the_user(f"the model lacks the constrained {', '.join(missing[:3])}")
    set_constraints(model, spec_of(found))


def is_kept(model: nn.Module) -> bool:
    """Whether `keep_constraints` has had it, so that its own record is newer than its config."""
    saver = getattr(vars(model).get("save_pretrained"), "func", None)
    return getattr(saver, "__name__", None) == "_save"


def watch_unrestored(model: nn.Module) -> list[tuple[str, nn.Module, nn.Parameter]]:
    """Have the guard watch each free weight that a loaded model's config says is constrained.

    Returns:
        Each with its name in that config, and the loaded model, which may be a part of `model`.
    """
    kept, configs, found = {param for _, param, _ in constrained(model)}, set(), []
    names = {param: name for name, param in stored_parameters(model).items()}
    for part in model.modules():
        config = vars(part).get("config")
        if not hasattr(type(part), "save_pretrained") or config is None or id(config) in configs:
            continue
        configs.add(id(config))  # which its own parts share
        for name, entry, weight in _in_config(part):
            if weight in kept or weight not in names:
                continue
            if "save_pretrained" not in vars(part) and not mark_of(weight):  # it is new to us
                with suppress(ValueError):  # a manifold's class may not be defined
                    mark_free(model, names[weight], build(name, entry), "unrestored")
            if _unrestored(weight) or not is_kept(part):
                found.append((name, part, weight))
    return found


def warn_of_unrestored(model: nn.Module) -> None:
    """Warn if a loaded model within `model` would train a weight that was saved constrained."""
    found = [row for row in watch_unrestored(model) if row[2].requires_grad]
    for mark in filter(None, (mark_of(weight) for _, _, weight in found)):
        mark.told.add("unrestored")
    if found:
        name, part, _ = found[0]
        warn_the_user(
            f"{name} of the {type(part).__name__} was saved constrained, and will "
            "train free: call keep_constraints on that model before wrapping it"
        )


def whole_spec(model: nn.Module) -> dict[str, Any]:
    """What a whole model's config should save: its constraints, and those never restored."""
    waiting = {}
    for name, entry, weight in _in_config(model):
        if mark := _unrestored(weight):
            waiting[name] = entry
            warn_if_saved_off({name: weight}, {name: mark.constraint}, "", _NEVER_RESTORED)
    return spec_of(waiting | entries_of(get_constraints(model)))


def _unrestored(weight: nn.Parameter) -> Mark | None:
    mark = mark_of(weight)
    return mark if mark and mark.orphaned == "unrestored" else None


def _in_config(model: nn.Module) -> Iterator[tuple[str, Any, nn.Parameter]]:
    """The names and entries in a model's config, each with its weight, if the model has that."""
    spec = getattr(model.config, KEY, None)
    for name, entry in entries_of(spec).items() if spec else ():
        weights = (_attribute(model, form) for form in _under_any_head(model, name))
        if found := [weight for weight in weights if isinstance(weight, nn.Parameter)]:
            yield name, entry, stored(found[0])


def _under_any_head(model: nn.Module, name: str) -> tuple[str, str, str]:
    """A saved name as it is, and as it would be if the model has gained or lost a head since."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    return name, prefix + name, name.removeprefix(prefix)


def _attribute(module: nn.Module, name: str) -> Any:
    """By a dotted name, which also finds the weight of a layer that PEFT has wrapped. Or None."""
    return reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), cast(Any, module)
    )


def watch_free_adapters(model: nn.Module) -> None:
    """Have the guard watch each free weight that meets the constraint of its twin in an adapter.

    An older adapter's config has no constraints, so only its values show that it had some.
    """
    params, own = stored_parameters(model), {p: (n, c) for n, p, c in constrained(model)}
    for (name, constraint), (old, new) in product(own.values(), permutations(_adapters(model), 2)):
        twin_name = _renamed(model, name, old, new) or name
        twin = params.get(twin_name)
        if twin is None or twin in own:
            continue
        with suppress(ValueError):  # its shape doesn't suit the constraint
            if residual_of(twin, constraint) <= constraint.geometry.tolerance(twin.dtype):
                mark_free(model, twin_name, constraint, "unrestored")


def _loaded_as(model: nn.Module, saved: str, all_saved: list[str], given: str | None) -> str:
    """The name in `model` of the adapter that was called `saved`. PEFT keeps no record of it."""
    adapters = _adapters(model)
    if given in adapters:
        return given
    if not given and len(adapters) < 2:
        return adapters[0] if adapters else saved
    remedy = f"pass keep_constraints the adapter_name that it was loaded under, one of {adapters}"
    if given or saved not in adapters:
        raise ValueError(f"the model has no adapter {given or saved!r}: {remedy}")
    if saved == "default" and not set(adapters) <= set(all_saved):  # most are saved by that name
        warn_the_user(f"the saved adapter is taken to be 'default': if not, {remedy}")
    return saved


def _renamed(model: nn.Module, name: str, old: str | None, new: str | None) -> str | None:
    """A parameter's name with its adapter `old` called `new`, or None if it is another's."""
    parts, adapters = name.split("."), _adapters(model) if old else []
    for i, part in enumerate(parts):
        if part not in adapters:
            continue
        # An adapter may be called like a layer, but it is always a key of one of these.
        if isinstance(model.get_submodule(".".join(parts[:i])), nn.ModuleDict | nn.ParameterDict):
            return ".".join([*parts[:i], str(new), *parts[i + 1 :]]) if part == old else None
    return name


def _adapters(model: nn.Module) -> list[str]:
    return list(getattr(model, "peft_config", ()))


def _write(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}): save the model again") from None
