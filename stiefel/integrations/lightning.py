"""Constraints under the `Trainer` of `lightning.pytorch` or `pytorch_lightning`."""

from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from .._base.names import plain_name
from ..constraints import _marks, residuals
from ..constraints._clipping import keep_tangent_grads_
from ..constraints._constrain import PROJECTED, impose, located
from ..constraints._json import entries_of, get_constraints, set_constraints, warn_of_dropped
from ..constraints._record import constrained
from ..optim import enforce
from ..optim._groups import params_of
from ..optim._handover import resume_fitted
from ._folders import warn_of_unrestored

# The two packages are copies of each other, and each knows only its own class as a callback.
_CALLBACKS = []
for _package in ("lightning.pytorch", "pytorch_lightning"):
    with suppress(ImportError):
        _CALLBACKS.append(import_module(_package).Callback)
if not _CALLBACKS:
    raise ImportError("this needs Lightning: pip install 'stiefel[lightning]'")

__all__ = ["StiefelCallback"]

_KEY = "stiefel_constraints"  # in a checkpoint
_AVERAGED = (
    "the average of {name} has left {manifold} (residual {residual:.1e}), as averages do: it is "
    "projected whenever it is validated, saved or copied to the module"
)


class StiefelCallback(*_CALLBACKS):  # type: ignore[misc]
    """Makes the module's own optimizers keep its constraints, also those that come later.

    It also saves the constraints in checkpoints and restores them, clips by the tangent part of a
    constrained gradient, and logs the largest residual as "stiefel/residual". The average of SWA
    or EMA is put on the manifold whenever it is validated, saved or copied to the module.
    """

    _trainer: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._trainer = trainer
        self._enforced: WeakSet[Optimizer] = WeakSet()
        self._without: WeakKeyDictionary[Optimizer, list[int]] = WeakKeyDictionary()
        self._notice: str | None = _AVERAGED  # until it has been given
        # An average must be projected before its own callback uses it.
        self._trainer.callbacks.sort(key=lambda callback: callback is not self)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        warn_of_unrestored(pl_module)
        if not constrained(pl_module):
            raise ValueError(
                "StiefelCallback found no constrained parameter: call stiefel.constrain before "
                "fit, or in setup or configure_model. After load_from_checkpoint, call "
                "stiefel.set_constraints(module, checkpoint['stiefel_constraints'])"
            )
        impose(pl_module, constrained(pl_module), PROJECTED)
        self._enforce(trainer.optimizers)
        # An optimizer may be built after the last hook that comes before its step.
        trainer.strategy.optimizer_step = partial(self._step, trainer.strategy)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._enforce(trainer.optimizers)  # a module may step them itself, without the strategy

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if trainer.gradient_clip_val:  # which Lightning applies next
            keep_tangent_grads_(pl_module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        every = self._trainer.log_every_n_steps
        if every and trainer.global_step % every == 0:
            self._log(pl_module, "stiefel/residual")

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # SWA's extra epoch, for the statistics of batch normalization, runs on the average.
        ends = (c.swa_end for c in self._trainer.callbacks if hasattr(c, "swa_end"))
        if any(trainer.current_epoch == end + 1 for end in ends):
            self._project_averages()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(pl_module, "stiefel/residual_epoch")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._project_averages()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._project_averages()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        impose(pl_module, constrained(pl_module), PROJECTED)  # another callback may have averaged

    def state_dict(self) -> dict[str, Any]:
        """Save nothing, but project the averages: no hook comes earlier in a checkpoint."""
        self._project_averages()
        return {}

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = get_constraints(pl_module)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if _KEY not in checkpoint:
            return
        if not constrained(pl_module):
            set_constraints(pl_module, checkpoint[_KEY])
        else:
            resume_fitted(pl_module, checkpoint[_KEY])
        if trainer.state.fn == "fit":
            remedy = f"stiefel.set_constraints(module, checkpoint[{_KEY!r}])"
            warn_of_dropped(pl_module, entries_of(checkpoint[_KEY]), remedy)

    def _step(self, strategy: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """The strategy's `optimizer_step`, for an optimizer that keeps the constraints."""
        self._enforce([optimizer])
        return type(strategy).optimizer_step(strategy, optimizer, *args, **kwargs)

    def _enforce(self, optimizers: list[Optimizer]) -> None:
        """Enforce each optimizer once, as soon as it has a constrained weight."""
        module = self._trainer.lightning_module
        for optimizer in optimizers:
            if optimizer in self._enforced:
                continue
            params = params_of(optimizer.param_groups)
            now = [_marks.changes(), *map(id, params)]
            if self._without.get(optimizer) == now:  # it had none, and nothing has changed
                continue
            self._without[optimizer] = now
            if not {param for _, param, _ in constrained(module)}.isdisjoint(params):
                self._enforced.add(enforce(optimizer, module))

    def _log(self, pl_module: Any, name: str) -> None:
        largest = max(residuals(pl_module).values(), default=0.0)
        pl_module.log(name, largest, reduce_fx="max", sync_dist=True)

    def _project_averages(self) -> None:
        for callback in self._trainer.callbacks if self._trainer else ():
            average = getattr(callback, "_average_model", None)
            average = average.module if isinstance(average, AveragedModel) else average
            if isinstance(average, nn.Module):
                module = self._trainer.lightning_module
                wanted = {plain_name(name, module): c for name, _, c in constrained(module)}
                if impose(average, located(average, wanted), self._notice, strict=True):
                    self._notice = None
