"""Constraints under Lightning's `Trainer`."""

from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from ..constraints import project_, residuals
from ..constraints._clipping import keep_tangent_grads_
from ..constraints._constrain import impose
from ..constraints._json import get_constraints, set_constraints
from ..constraints._record import constrained, recorded
from ..optim import enforce

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError as error:
    raise ImportError("this needs Lightning: pip install 'stiefel[lightning]'") from error

__all__ = ["StiefelCallback"]

_KEY = "stiefel_constraints"  # in a checkpoint


class StiefelCallback(Callback):
    """Makes the module's own optimizers keep its constraints.

    It also saves the constraints in checkpoints and restores them, clips by the tangent part of a
    constrained gradient, and logs the largest residual as "stiefel/residual". The average of SWA
    or EMA is put on the manifold whenever it is validated, saved or copied to the module.
    """

    _trainer: Any = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        # An average must be projected before its own callback uses it.
        self._trainer.callbacks.sort(key=lambda callback: callback is not self)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        params = {param for _, param, _ in constrained(pl_module)}
        if not params:
            raise ValueError(
                "StiefelCallback found no constrained parameter: call stiefel.constrain first, "
                "or stiefel.set_constraints(module, checkpoint['stiefel_constraints'])"
            )
        impose(pl_module, recorded(pl_module), expected_on=True)
        for optimizer in trainer.optimizers:
            if any(p in params for group in optimizer.param_groups for p in group["params"]):
                enforce(optimizer, pl_module)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        if trainer.gradient_clip_val:  # which Lightning applies next
            keep_tangent_grads_(pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:  # type: ignore[override]
        every = self._trainer.log_every_n_steps
        if every and trainer.global_step % every == 0:
            self._log(pl_module, "stiefel/residual")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # SWA's extra epoch, for the statistics of batch normalization, runs on the average.
        ends = (c.swa_end for c in self._trainer.callbacks if hasattr(c, "swa_end"))
        if any(trainer.current_epoch == end + 1 for end in ends):
            self._project_averages()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(pl_module, "stiefel/residual_epoch")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._project_averages()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._project_averages()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        project_(pl_module)  # for any other callback that has averaged

    def state_dict(self) -> dict[str, Any]:
        """Save nothing, but project the averages: no hook comes earlier in a checkpoint."""
        self._project_averages()
        return {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_KEY] = get_constraints(pl_module)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if _KEY in checkpoint and not constrained(pl_module):
            set_constraints(pl_module, checkpoint[_KEY])

    def _log(self, pl_module: LightningModule, name: str) -> None:
        pl_module.log(name, max(residuals(pl_module).values()), reduce_fx="max")

    def _project_averages(self) -> None:
        for callback in self._trainer.callbacks if self._trainer else ():
            average = getattr(callback, "_average_model", None)
            average = average.module if isinstance(average, AveragedModel) else average
            if isinstance(average, nn.Module):
                impose(average, recorded(self._trainer.lightning_module))
