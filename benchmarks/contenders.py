"""The contenders of training.py.

Each maps (matrices, free parameters, the matrices' rate, the free ones' rate, momentum) to its
optimizers and a function that gives the matrices. The peers' free parameters get torch's fused
optimizers. The peers' Adams move a whole matrix by their rate, so they get it by column, as ours.
"""

import geoopt
import pogo
import pogo.base
import torch
from torch import nn

import stiefel


def ours(make):
    def build(matrices, free, lr, free_lr, momentum):
        xs = [nn.Parameter(x) for x in matrices]
        groups = [{"params": xs}, {"params": free, "manifold": stiefel.Euclidean(), "lr": free_lr}]
        return [make(groups, lr, momentum)], lambda: xs

    return build


def fused(free, lr, momentum, adam):
    if not free:
        return []
    if adam:
        return [torch.optim.Adam(free, lr, (momentum, 0.999), fused=True)]
    return [torch.optim.SGD(free, lr, momentum, fused=True)]


def with_geoopt(adam):
    def build(matrices, free, lr, free_lr, momentum):
        # Its QR class is the faster one at these shapes.
        xs = [geoopt.ManifoldParameter(x, geoopt.EuclideanStiefel()) for x in matrices]
        if adam:
            groups = [{"params": [x], "lr": lr * x.shape[1] ** 0.5} for x in xs]
            own = geoopt.optim.RiemannianAdam(groups, lr, (momentum, 0.999))
        else:
            own = geoopt.optim.RiemannianSGD(xs, lr, momentum=momentum)
        return [own, *fused(free, free_lr, momentum, adam)], lambda: xs

    return build


def with_pogo(adam):
    def build(matrices, free, lr, free_lr, momentum):
        # Its fastest layout: one stack of wide matrices for each shape.
        places = {}
        for i, x in enumerate(matrices):
            places.setdefault(x.shape, []).append(i)
        stacks = [
            nn.Parameter(torch.stack([matrices[i].T for i in each])) for each in places.values()
        ]
        order = [i for each in places.values() for i in each]

        def unstacked():
            parts = dict(
                zip(order, (x for stack in stacks for x in stack.mT.unbind()), strict=True)
            )
            return [parts[i] for i in range(len(order))]

        groups = [{"params": [s], "lr": lr * (s.shape[1] ** 0.5 if adam else 1)} for s in stacks]
        base = pogo.base.VectorAdam((momentum, 0.999)) if adam else pogo.base.SGD(momentum=momentum)
        return [pogo.POGO(groups, base, lr), *fused(free, free_lr, momentum, adam)], unstacked

    return build


def parametrized(matrices, free, lr, free_lr, momentum):
    layers = nn.ModuleList(nn.Module() for _ in matrices)
    for layer, x in zip(layers, matrices, strict=True):
        layer.weight = nn.Parameter(x)
        nn.utils.parametrizations.orthogonal(layer)
    groups = [{"params": list(layers.parameters())}, {"params": free, "lr": free_lr}]
    return fused(groups, lr, momentum, True), lambda: [layer.weight for layer in layers]


def unconstrained(matrices, free, lr, free_lr, momentum):
    xs = [nn.Parameter(x) for x in matrices]
    groups = [{"params": [x], "lr": lr / x.shape[0] ** 0.5} for x in xs]
    return fused([*groups, {"params": free, "lr": free_lr}], lr, momentum, True), lambda: xs


def adamw(groups, lr, momentum):
    return stiefel.StiefelAdamW(groups, lr, (momentum, 0.999))


def muon(groups, lr, momentum):
    return stiefel.StiefelMuon(groups, lr, momentum, adam_lr_scale=1, direction="gram")


RECIPE, FREE = "the recipe", "free Adam"
OURS = {"StiefelAdamW": ours(adamw), "StiefelMuon": ours(muon), RECIPE: ours(muon)}
PEERS = {
    "POGO Adam": with_pogo(adam=True),
    "POGO SGD": with_pogo(adam=False),
    "geoopt Adam": with_geoopt(adam=True),
    "geoopt SGD": with_geoopt(adam=False),
    "torch orthogonal, Adam": parametrized,
}
CONTENDERS = {**PEERS, FREE: unconstrained, **OURS}
