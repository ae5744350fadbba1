"""The promise, on every route: a constrained weight trains on its manifold, or the user is told.

A route is a layer, an optimizer, a wrapper of the model, a trainer, a precision and a way to
resume.
"""

import copy
import io
import re
import warnings
from contextlib import contextmanager
from itertools import product

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.nn.utils import parametrizations

import stiefel
from tests.helpers import orthogonality_error

LR, STEPS = 0.05, 2
# Each makes an optimizer for a model, and says whether that keeps the constraint by itself.
OPTIMIZERS = {
    "AdamW": (lambda m: torch.optim.AdamW(m.parameters(), LR), False),
    "enforced": (lambda m: stiefel.enforce(torch.optim.AdamW(m.parameters(), LR), m), True),
    "StiefelAdamW": (lambda m: stiefel.StiefelAdamW(m, LR, scale="entry"), True),
    "groups": (lambda m: stiefel.StiefelMuon([{"params": [*m.parameters()]}], LR, module=m), True),
    "as Euclidean": (
        lambda m: stiefel.RiemannianAdam(m.parameters(), LR, manifold=stiefel.Euclidean()),
        False,
    ),
}


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def checkpointed(model):
    apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, nn.Linear))
    return model


WRAPPERS = {
    "plain": lambda model: model,
    "copied": copy.deepcopy,
    "pickled": reloaded,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "checkpointed": checkpointed,
    "DataParallel": nn.DataParallel,
}
PRECISIONS = ["float32", "bfloat16", "autocast", "scaled"]


def as_image(layer):
    return nn.Sequential(nn.Unflatten(1, (4, 1, 1)), layer, nn.Flatten())


# Each takes 4 features to 6, and has one constrained parameter of the name.
LAYERS = {
    "orthogonal": (lambda: stiefel.nn.OrthogonalLinear(4, 6), "weight"),
    "gain": (lambda: stiefel.constrain(nn.Linear(4, 6), gain=2), "weight"),
    "adopted": (lambda: stiefel.adopt(parametrizations.orthogonal(nn.Linear(4, 6))), "weight"),
    "factored": (lambda: stiefel.nn.Factored(nn.Linear(4, 6)), "u"),
    "isometric": (lambda: as_image(stiefel.nn.IsometricConv2d(4, 6, (2, 1))), "1.mixing"),
    "rotated": (
        lambda: as_image(stiefel.nn.Rotated(nn.Conv2d(4, 6, 1))),
        "1.input_rotation.blocks",
    ),
}


class Net(nn.Module):
    def __init__(self, layer="orthogonal"):
        super().__init__()
        self.hidden, self.out = LAYERS[layer][0](), nn.Linear(6, 1)

    def forward(self, x):
        return {
            "loss": (self.out(self.hidden(x.to(self.out.bias.dtype)).tanh()) - 1).square().mean()
        }


def build(wrapper="plain", precision="float32", layer="orthogonal"):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    return WRAPPERS[wrapper](Net(layer).to(dtype))


def weight_of(model, layer):
    named = (
        (name.replace("._checkpoint_wrapped_module", ""), p) for name, p in model.named_parameters()
    )
    (weight,) = (p for name, p in named if name.endswith(f"hidden.{LAYERS[layer][1]}"))
    return weight.detach() / (2 if layer == "gain" else 1)


@contextmanager
def promise(model, kept, layer="orthogonal"):
    """Training in this context keeps the weight and says nothing, or else says it once."""
    start = weight_of(model, layer).float()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(w.message) for w in caught if "Stiefel" in str(w.message)]
    weight = weight_of(model, layer)
    assert (weight.float() - start).abs().max() > LR / 10
    if kept:
        assert messages == []
        assert orthogonality_error(weight) <= max(1e-5, 2 * torch.finfo(weight.dtype).eps)
    else:
        (message,) = (text for text in messages if "without its constraint" in text)
        assert re.match(r"hidden\.\S+( \(like .*\))? is (not on|leaving) Stiefel", message)
        assert layer != "orthogonal" or message.startswith("hidden.weight is ")
        assert "stiefel.enforce(optimizer, model)" in message or "module=model" in message


def loop(model, optimizer, precision, steps=STEPS, after=lambda: None):
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0, enabled=precision == "scaled")
    half = {"autocast": torch.bfloat16, "scaled": torch.float16}.get(precision)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", half, enabled=half is not None):
            loss = model(torch.randn(8, 4))["loss"]
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        after()


@pytest.mark.parametrize(("name", "wrapper"), product(OPTIMIZERS, WRAPPERS))
def test_in_a_loop(name, wrapper):
    make, kept = OPTIMIZERS[name]
    rows = [*product(["orthogonal"], PRECISIONS, [False, True])]
    turn = [*OPTIMIZERS].index(name) + [*WRAPPERS].index(wrapper)
    for i, layer in enumerate([*LAYERS][1:], turn):  # these take turns at the other choices
        rows.append((layer, PRECISIONS[i % 4], i % 3 == 0))
    for layer, precision, resume in rows:
        model = build(wrapper, precision, layer)
        optimizer = make(model)
        if resume:
            earlier = build(wrapper, precision, layer)
            other = make(earlier)
            loop(earlier, other, precision, 1, lambda m=earlier: stiefel.project_(m))
            model.load_state_dict(reloaded(earlier.state_dict()))
            optimizer.load_state_dict(reloaded(other.state_dict()))
        with promise(model, kept, layer):
            loop(model, optimizer, precision)


@pytest.mark.parametrize(("name", "precision"), product(OPTIMIZERS, PRECISIONS))
def test_in_a_loop_that_projects(name, precision):
    model = build(precision=precision)
    with promise(model, kept=True):
        loop(model, OPTIMIZERS[name][0](model), precision, 9, lambda: stiefel.project_(model))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_after_pickling_the_model_with_its_optimizer(name):
    model = build()
    model, optimizer = reloaded((model, OPTIMIZERS[name][0](model)))
    with promise(model, kept=OPTIMIZERS[name][1] and name != "enforced"):
        loop(model, optimizer, "float32")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_a_compiled_step(name):
    (make, kept), model = OPTIMIZERS[name], build()
    step = torch.compile(make(model).step, backend="eager")
    with promise(model, kept):
        for _ in range(STEPS):
            model(torch.randn(8, 4))["loss"].backward()
            step()


@pytest.mark.parametrize(("name", "precision"), product(OPTIMIZERS, ["no", "bf16"]))
def test_under_accelerate(name, precision):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    (make, kept), model = OPTIMIZERS[name], build()
    AcceleratorState._reset_state(True)
    accelerator = Accelerator(cpu=True, mixed_precision=precision)
    prepared, optimizer = accelerator.prepare(model, make(model))
    with promise(model, kept):
        loop(prepared, optimizer, "float32")
    AcceleratorState._reset_state(True)


# With a callback, or without one. Each trainer is cheap to run but not free, so the other choices
# take turns where the loop has all their combinations.
def turns(*choices):
    rows = [*product(["orthogonal"], OPTIMIZERS, [True, False])]
    rows += product([*LAYERS][1:], ["AdamW"], [True])
    return [(*row, *(c[i % len(c)] for c in choices)) for i, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("layer", "name", "callback", "wrapper", "precision", "resume"),
    turns(["plain", "checkpointed", "copied"], ["32", "32", "bf16-mixed", "bf16-true"], [0, 0, 1]),
)
def test_under_lightning(tmp_path, layer, name, callback, wrapper, precision, resume):
    import lightning

    from stiefel.integrations.lightning import StiefelCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            net = build(wrapper, "bfloat16" if precision == "bf16-true" else "float32", layer)
            self.hidden, self.out = net.hidden, net.out

        def training_step(self, x):
            return Net.forward(self, x)["loss"]

        def configure_optimizers(self):
            return make(self)

    def fit(model, steps, **options):
        trainer = lightning.Trainer(
            max_steps=steps,
            callbacks=[StiefelCallback()] * callback,
            accelerator="cpu",
            precision=precision,
            barebones=True,
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(32, 4), 8), **options)
        return trainer

    (make, kept), model, options = OPTIMIZERS[name], Module(), {}
    if callback and name == "as Euclidean":
        with pytest.raises(ValueError, match=r"without the constraint of hidden\.weight"):
            fit(model, STEPS)
        return
    if resume:
        fit(Module(), 1).save_checkpoint(tmp_path / "one.ckpt")
        options = {"ckpt_path": tmp_path / "one.ckpt"}
    with promise(model, kept or callback, layer):
        fit(model, resume + STEPS, **options)


@pytest.mark.parametrize(
    ("layer", "name", "callback", "wrapper", "bf16", "resume"),
    turns(["plain", "pickled", "checkpointed"], [False, False, True, True], [0, 0, 1]),
)
def test_under_transformers(tmp_path, layer, name, callback, wrapper, bf16, resume):
    import transformers
    from accelerate.state import AcceleratorState

    from stiefel.integrations.transformers import StiefelCallback

    def train(model, steps, **options):
        AcceleratorState._reset_state(True)
        settings = {"max_steps": steps, "save_steps": 1, "bf16": bf16, "disable_tqdm": True}
        transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, use_cpu=True, **settings),
            train_dataset=[{"x": x} for x in torch.randn(32, 4)],
            callbacks=[StiefelCallback()] * callback,
            optimizers=(make(model), None),
        ).train(**options)

    (make, kept), model = OPTIMIZERS[name], build(wrapper, layer=layer)
    if callback and name == "as Euclidean":
        with pytest.raises(ValueError, match=r"without the constraint of hidden\.weight"):
            train(model, STEPS)
        return
    if resume:
        train(build(wrapper, layer=layer), 1)
    with promise(model, kept or callback, layer):
        train(model, resume + STEPS + 1, resume_from_checkpoint=bool(resume))
    AcceleratorState._reset_state(True)
