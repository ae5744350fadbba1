"""`torch.optim` optimizers that keep parameters on their manifolds."""

from .adam import RiemannianAdam, StiefelAdam
from .muon import StiefelMuon
from .sgd import RiemannianSGD, StiefelSGD

__all__ = ["RiemannianAdam", "RiemannianSGD", "StiefelAdam", "StiefelMuon", "StiefelSGD"]
