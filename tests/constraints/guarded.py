"""A small model and its loop, for the tests of the guard."""

import pytest
import torch
from torch import nn

import stiefel

OPTIMIZERS = [stiefel.StiefelAdamW, lambda m: stiefel.enforce(torch.optim.Adam(m.parameters()), m)]


def network(dtype=torch.float32):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    return stiefel.constrain(model.to(dtype), "0.weight")


def loss_of(model):
    x = torch.randn(8, 4).to(next(model.parameters()).dtype)
    return (model(x) - 1).square().mean()


def train(model, *optimizers, steps=2, after=lambda: None):
    for _ in range(steps):
        model.zero_grad()
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()
        after()


def told(match):
    return pytest.warns(UserWarning, match=match)
