"""Parameters that carry one of geoopt's manifolds, with stand-ins for its classes."""

import pytest
import torch

import stiefel

pytestmark = pytest.mark.filterwarnings("error")


def geoopts(name, *bases):
    return type(name, bases, {"__module__": "geoopt.stand_ins"})


def model_on(manifold):
    model = stiefel.nn.OrthogonalLinear(3, 3)
    model.frame = torch.nn.Parameter(torch.eye(3))
    model.frame.manifold = geoopts(manifold)()
    return model


def test_our_optimizers_warn_of_one_that_would_train_free():
    with pytest.warns(UserWarning, match="frame is on geoopt's CanonicalStiefel"):
        stiefel.StiefelAdam(model_on("CanonicalStiefel"))
    stiefel.StiefelAdam(model_on("Euclidean"))
    stiefel.StiefelAdam(stiefel.constrain(model_on("CanonicalStiefel"), "frame"))


def test_enforce_warns_unless_the_optimizer_is_geoopts():
    model = model_on("Sphere")
    with pytest.warns(UserWarning, match="frame is on geoopt's Sphere"):
        stiefel.enforce(torch.optim.SGD(model.parameters()), model)
    stiefel.enforce(geoopts("RiemannianSGD", torch.optim.SGD)(model.parameters()), model)
