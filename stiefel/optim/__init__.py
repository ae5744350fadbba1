"""`torch.optim` optimizers that keep parameters on their manifolds."""

from ._enforce.enforcer import enforce as enforce
from .adam import RiemannianAdam, StiefelAdam, StiefelAdamW
from .muon import StiefelMuon
from .sgd import RiemannianSGD, StiefelSGD

__all__ = [
    "RiemannianAdam",
    "RiemannianSGD",
    "StiefelAdam",
    "StiefelAdamW",
    "StiefelMuon",
    "StiefelSGD",
]
