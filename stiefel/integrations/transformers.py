"""Constraints under Hugging Face's `Trainer`, and in the folders that models are saved to."""

import inspect
import json
import math
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from .._base.names import unwrapped
from .._base.warn import warn_the_user
from ..constraints import residuals
from ..constraints._clipping import clip_grad_norm_
from ..constraints._constrain import PROJECTED, impose
from ..constraints._json import entries_of, get_constraints, spec_of, warn_of_dropped
from ..constraints._record import constrained, require_module
from ..optim import enforce
from ..optim._handover import resume_fitted
from ._folders import (
    FILE,
    KEY,
    is_kept,
    restore,
    restore_adapters,
    saved_in,
    warn_of_unrestored,
    watch_free_adapters,
    watch_unrestored,
    whole_spec,
    write_adapter,
)

try:
    import transformers
    from transformers.trainer_callback import CallbackHandler
except ImportError as error:
    raise ImportError("this needs Transformers: pip install 'stiefel[transformers]'") from error

__all__ = ["StiefelCallback", "keep_constraints"]

_Module = TypeVar("_Module", bound=nn.Module)
_FITTED = "stiefel_fitted"  # in a trainer's state: the masks and gains that no script can repeat
_Source = str | os.PathLike[str] | None


def keep_constraints(
    model: _Module, folder: _Source = None, adapter_name: str | None = None
) -> _Module:
    """Restore the constraints that `model` was saved with, and have `save_pretrained` save them.

    From then on, `load_adapter` restores those of further adapters too.

    Args:
        model: a Transformers or PEFT model, perhaps compiled.
        folder: where an adapter was loaded from, if its config has no constraints, as in 0.2.
        adapter_name: the name that it was loaded under, if the model has several adapters.

    Returns:
        `model` itself.
    """
    require_module(model, "integrations.transformers.keep_constraints")
    _keep(model, folder, adapter_name)
    if not constrained(model):
        warn_the_user(
            "keep_constraints found no constraint, so this model would train free. For an older "
            "adapter, pass its folder. If the model was saved without keep_constraints, or is new, "
            "call stiefel.constrain first"
        )
    return model


def _keep(model: nn.Module, folder: _Source, adapter_name: str | None = None) -> None:
    inner: Any = unwrapped(model)  # which is what the trainer saves
    if folder is not None:
        specs = saved_in(Path(folder), inner, adapter_name)
        if not specs:
            raise FileNotFoundError(
                f"{folder} has neither {FILE} nor a config.json with constraints: give the local "
                "folder that was loaded, and saved after keep_constraints or with StiefelCallback"
            )
        restore(inner, specs, adapter_name)
    elif not is_kept(inner) and _is_whole(inner) and (spec := getattr(inner.config, KEY, None)):
        restore(inner, [spec])
    restore_adapters(inner)
    watch_free_adapters(inner)
    watch_unrestored(inner)
    if hasattr(type(inner), "save_pretrained"):
        vars(inner)["save_pretrained"] = partial(_save, inner)
    for part in inner.modules():  # a backbone, or what merge_and_unload gives, may be saved alone
        is_model = isinstance(part, transformers.PreTrainedModel)
        if is_model and "save_pretrained" not in vars(part) and constrained(part):
            vars(part)["save_pretrained"] = partial(_save_part, part)
    if hasattr(type(inner), "load_adapter"):
        vars(inner)["load_adapter"] = partial(_load_adapter, inner)


class StiefelCallback(transformers.TrainerCallback):
    """Makes the trainer's own optimizer keep the model's constraints.

    It also does `keep_constraints`, clips by the tangent part of a constrained gradient, and logs
    the largest residual as "stiefel/residual".

    Args:
        folder: as for `keep_constraints`, for an older adapter that was loaded from one.
    """

    def __init__(self, folder: _Source = None) -> None:
        self._folder = folder
        self._max_norm = 0.0  # the trainer's own, while its clipping is switched off

    def on_init_end(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        _keep(found["model"], self._folder)

    def on_train_begin(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        self._give_back_clipping(args)  # after a step that raised
        model = found["model"]
        folder = None if constrained(model) else self._folder or _checkpoint(args, state, model)
        _keep(model, folder)
        warn_of_unrestored(model)
        if not constrained(model):
            raise ValueError(
                "StiefelCallback found no constrained parameter: call stiefel.constrain first, "
                "or to restore those of a checkpoint or an older adapter, StiefelCallback(folder)"
            )
        # The trainer saves this dict in each checkpoint, and loads it wherever it resumes from.
        saved = state.stateful_callbacks.get(KEY, ())
        warn_of_dropped(model, saved, "keep_constraints(model, checkpoint_folder)")
        if fitted := state.stateful_callbacks.pop(_FITTED, None):
            resume_fitted(model, json.loads(fitted))
        state.stateful_callbacks[KEY] = list(entries_of(get_constraints(model)))
        impose(model, constrained(model), PROJECTED)
        enforce(found["optimizer"], model)
        # Loggers see only what earlier callbacks have added, and the trainer puts its own first.
        # A callback is given neither the trainer nor its list, so only the caller's frame has it.
        handler = sys._getframe(1).f_locals.get("self")
        if isinstance(handler, CallbackHandler):
            handler.callbacks.sort(key=lambda callback: callback is not self)

    def on_step_begin(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        # The trainer would clip before it calls any callback. A limit of 0 would stop that too,
        # but Transformers 5.0 to 5.2 would then not undo float16's scaling of the gradients.
        if 0 < (args.max_grad_norm or 0) < math.inf:
            self._max_norm, args.max_grad_norm = args.max_grad_norm, math.inf

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        if self._max_norm > 0:
            clip_grad_norm_(found["model"], self._max_norm)
        self._give_back_clipping(args)

    def on_save(self, args: Any, state: Any, control: Any, **found: Any) -> None:
        # No hook comes just before a checkpoint, and another callback may have changed a mask.
        path = Path(args.output_dir, f"checkpoint-{state.global_step}", "trainer_state.json")
        if not (args.should_save and path.is_file()):
            return
        entries = entries_of(get_constraints(found["model"]))
        if fitted := {name: entry for name, entry in entries.items() if "fitted" in entry}:
            state.stateful_callbacks[_FITTED] = json.dumps(spec_of(fitted))
            state.save_to_json(path)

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
    save = type(model).save_pretrained
    if _is_whole(model):
        setattr(model.config, KEY, whole_spec(model))
        return save(model, save_directory, *args, **kwargs)
    result = save(model, save_directory, *args, **kwargs)
    options = inspect.signature(save).bind(model, save_directory, *args, **kwargs).arguments
    if not options.get("is_main_process", True):
        return result
    if isinstance(model, transformers.PreTrainedModel):  # saves only its active adapter
        write_adapter(model, model.active_adapters()[0], Path(save_directory), in_config=True)
    elif hasattr(model, "peft_config"):
        # A converted PiSSA or OLoRA adapter has other factors than the ones that were constrained.
        is_as_trained = not options.get("path_initial_model_for_weight_conversion")
        for adapter in options.get("selected_adapters") or model.peft_config:
            subfolder = "" if adapter == "default" else adapter
            write_adapter(model, adapter, Path(save_directory, subfolder), is_as_trained)
    else:
        write_adapter(model, None, Path(save_directory), in_config=False)
    return result


def _save_part(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`_save`, for a model that `keep_constraints` has not restored. Pickled models name this."""
    return _save(model, *args, **kwargs)


def _load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`load_adapter`, which restores the constraints too. Pickled models name this function."""
    load = type(model).load_adapter
    result = load(model, *args, **kwargs)
    options = inspect.signature(load).bind(model, *args, **kwargs).arguments
    source = options.get("model_id") or options.get("peft_model_id") or ""
    folder = Path(source, kwargs.get("subfolder") or "")
    if source and (folder / FILE).is_file():
        name = options.get("adapter_name") or "default"
        restore(model, saved_in(folder, model, name), name)
    restore_adapters(model)
    watch_free_adapters(model)
    return result


def _checkpoint(args: Any, state: Any, model: nn.Module) -> Path | None:
    """The folder that the trainer has resumed from, if it is in the usual place and has any."""
    folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
    return folder if state.global_step and saved_in(folder, model) else None
