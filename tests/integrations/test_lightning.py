"""The real Lightning trainer, on a tiny model."""

import copy
import runpy
import sys
import warnings

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stiefel
from stiefel.integrations.lightning import StiefelCallback
from tests.helpers import orthogonality_error

pytestmark = pytest.mark.filterwarnings("error:.*is not on Stiefel", "ignore:the average of")
INPUTS = torch.randn(32, 6, generator=torch.Generator().manual_seed(0))


class Steps:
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


class Model(Steps, lightning.LightningModule):
    pass


def constrained(**options):
    return stiefel.constrain(Model(**options), "net.0.weight")


def fit(model, folder, *others, checkpoint=None, package=lightning.pytorch, **options):
    saver = package.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = package.Trainer(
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
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "the average of")
        trainer = fit(model, tmp_path, *AVERAGES[average](), gradient_clip_val=0.5)
    said = [w for w in caught if "average of net.0.weight has left Stiefel" in str(w.message)]
    assert len(said) == (average != "none")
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


def test_small_projections_of_an_average_are_told_of(tmp_path):
    model = constrained(make=lambda m: torch.optim.AdamW(m.parameters(), 2e-3))
    with pytest.warns(UserWarning, match="average of net.0.weight has left Stiefel"):
        fit(model, tmp_path, callbacks.WeightAveraging(), limit_val_batches=0)


def test_clipping_counts_the_tangent_part(tmp_path):
    model = Model(make=lambda m: torch.optim.SGD([m.net[0].weight], 0.5))
    weight = stiefel.constrain(model.net[0], manifold=stiefel.Stiefel(metric="euclidean")).weight
    weight.register_hook(lambda g: g + 100 * weight.detach())  # a large normal part
    start = weight.detach().clone()
    fit(model, tmp_path, max_steps=1, gradient_clip_val=1e-2)
    assert (weight - start).norm().item() == pytest.approx(0.5 * 1e-2, rel=1e-2)


class Unfreeze(callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.net[0])

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.net[0], optimizer, lr=0.1)
        model.net[0].requires_grad_(epoch >= 1)  # resuming freezes it again


def assert_trained_on_the_manifold(model):
    assert max([*model.errors, orthogonality_error(model.net[0].weight)]) <= 1e-5
    assert (model.net[0].weight - constrained().net[0].weight).norm() > 0.3


@pytest.mark.parametrize(
    "make",
    [
        lambda m: torch.optim.AdamW(m.net[2].parameters(), 0.1),
        lambda m: stiefel.StiefelAdamW(m.net[2].parameters(), 0.1, module=m),
    ],
)
def test_a_layer_that_is_unfrozen_later_is_kept_and_resumes(tmp_path, make):
    model, other = constrained(make=make), Model(make=make)
    fit(model, tmp_path, Unfreeze(), max_epochs=3)
    assert_trained_on_the_manifold(model)
    checkpoint = tmp_path / "epoch=1.ckpt"
    torch.load(checkpoint, weights_only=True)
    fit(other, tmp_path / "second", Unfreeze(), checkpoint=checkpoint, max_epochs=3)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("manifold", [stiefel.Sphere(), stiefel.GeneralizedStiefel(torch.eye(3))])
def test_a_group_that_is_saved_as_finetuning_does_keeps_its_constraints(tmp_path, manifold):
    layer = stiefel.constrain(nn.Linear(2, 3), manifold=manifold)
    optimizer = stiefel.StiefelAdamW(layer, 0.1)
    state, (group,) = optimizer.state_dict(), optimizer.param_groups
    assert isinstance(copy.deepcopy(optimizer).param_groups[0]["constraints"], list)
    torch.save(dict(group.items()), tmp_path / "group.pt")
    # One with a tensor of its own is no plain data.
    saved = torch.load(tmp_path / "group.pt", weights_only=manifold == stiefel.Sphere())
    optimizer.param_groups = [saved | {"params": group["params"]}]
    optimizer.load_state_dict(state)
    assert optimizer.state_dict() == state


class Rebuilding(Model):
    def on_train_batch_start(self, *_):  # which comes after every callback's
        self.trainer.strategy.setup_optimizers(self.trainer)


class SteppingItself(Model):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)

    def training_step(self, x):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.manual_backward(super().training_step(x))
        optimizer.step()


@pytest.mark.parametrize("cls", [Rebuilding, SteppingItself])
def test_rebuilt_optimizers_keep_the_constraints(tmp_path, cls):
    model = stiefel.constrain(cls(), "net.0.weight")
    model.automatic_optimization = cls is Rebuilding
    fit(model, tmp_path, max_epochs=2)
    assert_trained_on_the_manifold(model)


def test_fabric_is_enforced_after_its_setup():
    layer = stiefel.nn.OrthogonalLinear(4, 4)
    start, fabric = layer.weight.detach().clone(), lightning.Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(layer, torch.optim.AdamW(layer.parameters(), 0.1))
    assert stiefel.enforce(optimizer, model) is optimizer
    fabric.backward(model(torch.randn(8, 4)).sin().sum())
    optimizer.step()
    assert orthogonality_error(layer.weight) <= 1e-5 < (layer.weight - start).norm()


def test_what_is_projected_or_left_free_is_said(tmp_path):
    model = stiefel.constrain(Model(), "net.*.weight")
    spoil = callbacks.LambdaCallback(on_train_end=lambda _, m: m.net[0].weight.data.mul_(2))
    with pytest.warns(UserWarning, match=r"net\.0\.weight is not on .* has been projected"):
        fit(model, tmp_path, spoil, max_epochs=1)
    assert orthogonality_error(model.net[0].weight) <= 1e-5
    with pytest.warns(UserWarning, match=r"constrains net\.2\.weight, which this model leaves"):
        fit(constrained(), tmp_path, checkpoint=tmp_path / "epoch=0.ckpt", max_epochs=1)


def test_pytorch_lightning_is_served_also_with_a_layer_wrapped_late(tmp_path):
    class Other(Steps, pytorch_lightning.LightningModule):
        def on_fit_start(self):  # the average has been copied by now
            self.net = checkpoint_wrapper(self.net)

    model = stiefel.constrain(Other(), "net.0.weight")
    average = pytorch_lightning.callbacks.EMAWeightAveraging(decay=0.5)
    fit(model, tmp_path, average, package=pytorch_lightning, max_epochs=2)
    assert_trained_on_the_manifold(model)
    assert isinstance(StiefelCallback(), pytorch_lightning.Callback)
    saved = torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)
    assert saved["stiefel_constraints"] == stiefel.get_constraints(constrained())


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("absent", "present"),
    [("lightning.pytorch", pytorch_lightning), ("pytorch_lightning", lightning.pytorch)],
)
def test_either_package_is_enough(monkeypatch, absent, present):
    monkeypatch.setitem(sys.modules, absent, None)
    callback = runpy.run_module(StiefelCallback.__module__)["StiefelCallback"]
    assert callback.__bases__ == (present.Callback,)
    monkeypatch.setitem(sys.modules, present.__name__, None)
    with pytest.raises(ImportError, match="needs Lightning"):
        runpy.run_module(StiefelCallback.__module__)


def test_a_module_with_no_constraint_is_refused(tmp_path):
    with pytest.raises(ValueError, match="found no constrained parameter"):
        fit(Model(), tmp_path)
