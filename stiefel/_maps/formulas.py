"""Stiefel's maps as plain formulas, which autograd can follow to any order, at V = 0 too.

They are for tall matrices. Values come from quicker or stabler code, and derivatives from these.
"""

from functools import partial

import torch
from torch import Tensor

from .._numerics.linalg import defect, expm, shift_, skew, sym


def repair(x: Tensor) -> Tensor:
    """X after a Newton–Schulz step, whose derivative ignores a change normal to Stiefel."""
    e = defect(x)
    return x - x @ torch.where(e.detach().abs().amax((-2, -1), keepdim=True) < 0.1, e / 2, 0)


def geodesic(x: Tensor, v: Tensor, euclidean: bool, squarings: int = 20) -> Tensor:
    """[X, K]·exp([[A, −KᴴK], [I, 0]])·[I; 0], or with 2A and then times exp(−A) if `euclidean`."""
    b = x.mH @ v
    a, p, exp = skew(b), x.shape[-1], partial(expm, squarings=squarings)
    if x.shape[-2] == p:
        return x @ exp(a)
    k = v - x @ b
    unit = torch.linalg.matrix_norm(k.detach(), keepdim=True).clamp_min(1)  # to balance the blocks
    k, eye = k / unit, shift_(torch.zeros_like(a), 1)
    rows = [2 * a if euclidean else a, -unit * (k.mH @ k)], [unit * eye, 0 * eye]
    turn = exp(torch.cat([torch.cat(row, -1) for row in rows], -2))
    top, bottom = turn.narrow(-1, 0, p).split(p, -2)
    y = x @ top + k @ bottom
    return y @ exp(-a) if euclidean else y


def basis_gap(euclidean: bool, v: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A matrix that is zero only at V = log(X, Y): exp(X, V) − Y, plus V's normal part at Y."""
    end = geodesic(x, v, euclidean)
    return end + end @ sym(x.mH @ v) - y


def subspace_gap(v: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`basis_gap` for spans: the part of exp(X, V) outside Y's span, plus Y·XᴴV."""
    b = x.mH @ v
    end = geodesic(x, v - x @ b, euclidean=False)
    return end - y @ (y.mH @ end - b)
