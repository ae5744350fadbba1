"""Constraints under Hugging Face's `Trainer`, and in the folders that models are saved to."""

import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ..constraints import residuals
from ..constraints._clipping import clip_grad_norm_
from ..constraints._constrain import impose
from ..constraints._json import FORMAT, entries_of, get_constraints, set_constraints
from ..constraints._record import constrained, recorded, require_module
from ..optim import enforce

try:
    import transformers
    from transformers.trainer_callback import CallbackHandler
except ImportError as error:
    raise ImportError("this needs Transformers: pip install 'stiefel[transformers]'") from error

__all__ = ["StiefelCallback", "keep_constraints"]

_Module = TypeVar("_Module", bound=nn.Module)
_Source = str | os.PathLike[str] | None

_KEY = "stiefel_constraints"  # in a model's config.json
_FILE = "stiefel_constraints.json"  # beside an adapter, whose config has no room for it


def keep_constraints(model: _Module, folder: _Source = None) -> _Module:
    """Restore the constraints that `model` was saved with, and have `save_pretrained` save them.

    Args:
        model: a Transformers or PEFT model.
        folder: where an adapter was loaded from. A whole model has its constraints in its config.

    Returns:
        `model` itself.
    """
    require_module(model, "integrations.transformers.keep_constraints")
    # Once the model is in our care, its own record is newer than its config.
    kept = getattr(vars(model).get("save_pretrained"), "func", None) is _save
    if folder is not None:
        _restore(model, _read(Path(folder)))
    elif not kept and _is_whole(model) and (spec := getattr(model.config, _KEY, None)):
        _restore(model, spec)
    if hasattr(type(model), "save_pretrained"):
        vars(model)["save_pretrained"] = partial(_save, model)
    return model


class StiefelCallback(transformers.TrainerCallback):
    """Makes the trainer's own optimizer keep the model's constraints.

    It also does `keep_constraints`, clips by the tangent part of a constrained gradient, and logs
    the largest residual as "stiefel/residual".

    Args:
        folder: as for `keep_constraints`, if the model is an adapter that was loaded from one.
    """

    def __init__(self, folder: _Source = None) -> None:
        self._folder = folder
        self._max_norm = 0.0  # the trainer's own, while its clipping is switched off

    def on_init_end(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        keep_constraints(found["model"], self._folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        self._give_back_clipping(args)  # after a step that raised
        model = found["model"]
        has_any = bool(constrained(model))
        keep_constraints(model, None if has_any else self._folder or _checkpoint(args, state))
        if not constrained(model):
            raise ValueError(
                "StiefelCallback found no constrained parameter: call stiefel.constrain first, "
                "or for an adapter that was saved with constraints, StiefelCallback(folder)"
            )
        impose(model, recorded(model), expected_on=True)
        enforce(found["optimizer"], model)
        # Loggers see only what earlier callbacks have added, and the trainer puts its own first.
        # A callback is given neither the trainer nor its list, so only the caller's frame has it.
        handler = sys._getframe(1).f_locals.get("self")
        if isinstance(handler, CallbackHandler):
            handler.callbacks.sort(key=lambda callback: callback is not self)

    def on_step_begin(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        if args.max_grad_norm:  # the trainer would clip before it calls any callback
            self._max_norm, args.max_grad_norm = args.max_grad_norm, 0.0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        if self._max_norm > 0:
            clip_grad_norm_(found["model"], self._max_norm)
        self._give_back_clipping(args)

    def on_train_end(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        self._give_back_clipping(args)

    def on_log(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        logs = found["logs"]
        if "loss" in logs or "train_loss" in logs:
            largest = max(residuals(found["model"]).values(), default=0.0)
            logs["stiefel/residual"] = state.log_history[-1]["stiefel/residual"] = largest

    def _give_back_clipping(self, args: Any) -> None:
        if self._max_norm:
            args.max_grad_norm, self._max_norm = self._max_norm, 0.0


def _is_whole(model: nn.Module) -> bool:
    """Whether saving writes the model and its config, and not an adapter."""
    is_model = isinstance(model, transformers.PreTrainedModel)
    return is_model and not getattr(model, "_hf_peft_config_loaded", False)


def _save(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """`save_pretrained`, which saves the constraints too. Pickled models name this function."""
    spec, whole = get_constraints(model), _is_whole(model)
    if whole:
        setattr(model.config, _KEY, spec)
    result = type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if not whole and kwargs.get("is_main_process", True):
        Path(save_directory, _FILE).write_text(json.dumps(spec, indent=1) + "\n", encoding="utf-8")
    return result


def _checkpoint(args: Any, state: Any) -> Path | None:
    """The adapter's folder that the trainer has resumed from, if it is in the usual place."""
    folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
    return folder if state.global_step and (folder / _FILE).is_file() else None


def _read(folder: Path) -> Any:
    path = folder / _FILE if (folder / _FILE).is_file() else folder / "config.json"
    try:
        data = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}): save the model again") from None
    if path.name == _FILE:
        return data
    if not isinstance(data, dict) or _KEY not in data:
        raise FileNotFoundError(
            f"{folder} has neither {_FILE} nor a config.json with constraints: give a local folder "
            "that was saved after keep_constraints, or with StiefelCallback"
        )
    return data[_KEY]


def _restore(model: nn.Module, spec: Any) -> None:
    """Set the saved constraints, on a model that may have been loaded with another head or none."""
    params = dict(model.named_parameters(remove_duplicate=False))
    own = {param for _, param, _ in constrained(model)}
    prefix, found, missing = f"{getattr(model, 'base_model_prefix', '')}.", {}, []
    for name, entry in entries_of(spec).items():
        known = [n for n in (name, prefix + name, name.removeprefix(prefix)) if n in params]
        if not known:
            missing.append(name)
        elif params[known[0]] not in own:  # what the script has asked for comes first
            found[known[0]] = entry
    if missing and len(missing) == len(spec["constraints"]):
        raise ValueError(
            f"the model has none of the parameters that were constrained, such as {missing[0]}: "
            "build it as it was, with the same adapter name, and merge rotations before saving"
        )
    if missing:
        warnings.warn(f"the model lacks the constrained {', '.join(missing[:3])}", stacklevel=3)
    set_constraints(model, {"format": FORMAT, "constraints": found})
