"""A model that is built afresh with fewer constraints than its state was saved with."""

import io

import pytest
import torch

import stiefel
from tests.constraints.guarded import OPTIMIZERS, network, told, train

pytestmark = pytest.mark.filterwarnings("error")


def saved():
    torch.save(stiefel.constrain(network(), "2.weight").state_dict(), file := io.BytesIO())
    assert b"stiefel." not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize(("kept", "lost"), ["02", "20"])
def test_a_constraint_that_the_new_model_lacks_is_told_of_once(make, kept, lost):
    model = stiefel.constrain(stiefel.unconstrain(network()), f"{kept}.weight")
    optimizer, state = make(model), saved()
    model.load_state_dict(state)
    with told(rf"^{lost}\.weight was constrained in the state.* stiefel.constrain"):
        train(model, optimizer, steps=1)
    train(model, optimizer, after=lambda: model.load_state_dict(state))


@pytest.mark.parametrize("then", ["constrained", "frozen", "absent"])
def test_it_is_no_fault_if_the_weight_does_not_train_free(then):
    model = network()[:2] if then == "absent" else network()
    model.load_state_dict(saved(), strict=False)
    if then == "constrained":
        stiefel.constrain(model, "2.weight")
    model[-1].requires_grad_(then != "frozen")
    train(model, stiefel.StiefelAdamW(model))
    assert max(stiefel.residuals(model).values()) < 1e-5
