"""The real Lightning trainer, on a tiny model."""

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn

import stiefel
from stiefel.integrations.lightning import StiefelCallback
from tests.helpers import orthogonality_error

pytestmark = pytest.mark.filterwarnings("error:.*is not on Stiefel")
INPUTS = torch.randn(32, 6, generator=torch.Generator().manual_seed(0))


class Model(lightning.LightningModule):
    def __init__(self, make=lambda m: torch.optim.AdamW(m.parameters(), 0.1), norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.make = nn.Sequential(nn.Linear(6, 8), norm(8), nn.Linear(8, 6)), make
        self.errors = []

    def training_step(self, x):
        self.errors.append(orthogonality_error(self.net[0].weight))
        return (self.net(x).sin() - x.flip(1)).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return self.make(self)


def constrained(**options):
    return stiefel.constrain(Model(**options), "net.0.weight")


def fit(model, folder, *others, checkpoint=None, **options):
    saver = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[*others, saver, StiefelCallback()],
        **{"max_epochs": 4, "log_every_n_steps": 2, **quiet, **options},
    )
    batches = torch.utils.data.DataLoader(INPUTS, 8)
    trainer.fit(model, batches, batches, ckpt_path=checkpoint)
    return trainer


AVERAGES = {
    "none": list,
    "ema": lambda: [callbacks.EMAWeightAveraging(decay=0.8)],
    "swa": lambda: [
        callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2, annealing_epochs=1)
    ],
}


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_every_weight_that_is_used_or_saved_is_on_the_manifold(tmp_path, average, norm):
    model = constrained(norm=norm)
    trainer = fit(model, tmp_path, *AVERAGES[average](), gradient_clip_val=0.5)
    assert max([*model.errors, orthogonality_error(model.net[0].weight)]) <= 1e-5
    assert (model.net[0].weight - constrained().net[0].weight).norm() > 0.5
    # The state of torch 2.9's own scheduler for SWA holds a method.
    plain = average != "swa" or torch.__version__ >= "2.13"
    saved = torch.load(tmp_path / "epoch=3.ckpt", weights_only=plain)
    assert orthogonality_error(saved["state_dict"]["net.0.weight"]) <= 1e-5
    assert saved["stiefel_constraints"] == stiefel.get_constraints(model)
    assert 0 < trainer.callback_metrics["stiefel/residual"] <= 1e-5


@pytest.mark.parametrize("average", ["none", "ema"])
@pytest.mark.parametrize("options", [{}, {"make": lambda m: stiefel.StiefelAdamW(m, 0.1)}])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_checkpoint_restores_the_constraints_and_resumes_exactly(
    tmp_path, average, options, precision
):
    model, other = constrained(**options), Model(**options)
    fit(model, tmp_path / "first", *AVERAGES[average](), precision=precision)
    checkpoint = tmp_path / "first" / "epoch=1.ckpt"
    fit(
        other, tmp_path / "second", *AVERAGES[average](), checkpoint=checkpoint, precision=precision
    )
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_clipping_counts_the_tangent_part(tmp_path):
    model = Model(make=lambda m: torch.optim.SGD([m.net[0].weight], 0.5))
    weight = stiefel.constrain(model.net[0], manifold=stiefel.Stiefel(metric="euclidean")).weight
    weight.register_hook(lambda g: g + 100 * weight.detach())  # a large normal part
    start = weight.detach().clone()
    fit(model, tmp_path, max_steps=1, gradient_clip_val=1e-2)
    assert (weight - start).norm().item() == pytest.approx(0.5 * 1e-2, rel=1e-2)


def test_a_module_with_no_constraint_is_refused(tmp_path):
    with pytest.raises(ValueError, match="found no constrained parameter"):
        fit(Model(), tmp_path)
