"""Problems whose minimum has a closed form."""

from typing import Any, NamedTuple

import pytest
import torch

from stiefel import Euclidean, GeneralizedStiefel, Grassmann, SpecialOrthogonal, Sphere, Stiefel

SMOOTH = ["bb", "cg", "lbfgs", "trust-region"]
smooth = pytest.mark.parametrize("method", SMOOTH)


class Case(NamedTuple):
    fun: Any
    x0: Any
    manifold: Any
    minimum: Any


def hermitian(n, **like):
    a = torch.randn(n, n, **like)
    return (a + a.mH) / 2


def definite(n, **like):
    a = torch.randn(n, 2 * n, **like)
    return a @ a.mH / n


def pairing(a, b):
    return (a.conj() * b).real.sum()


def brockett(**like):
    a = hermitian(8, **like)
    weights = torch.arange(3, 0, -1, device=a.device)
    minimum = (torch.linalg.eigvalsh(a)[:3] * weights).sum()
    return Case(
        lambda x: pairing(x, a @ x * weights), Stiefel().random(8, 3, **like), Stiefel(), minimum
    )


def wide_procrustes(**like):
    t, m = torch.randn(2, 3, 7, **like), Stiefel("qr", "euclidean")
    return Case(
        lambda x: -pairing(x, t), m.random(2, 3, 7, **like), m, -torch.linalg.svdvals(t).sum()
    )


def eigenspace(**like):
    a, m = hermitian(9, **like), Grassmann()
    return Case(
        lambda x: pairing(x, a @ x), m.random(9, 3, **like), m, torch.linalg.eigvalsh(a)[:3].sum()
    )


def wahba(**like):
    like["dtype"] = like["dtype"].to_real()
    t, m = torch.randn(4, 4, **like), SpecialOrthogonal()
    t[0] *= -t.det().sign()  # so that the best orthogonal matrix is no rotation
    s = torch.linalg.svdvals(t)
    return Case(lambda x: -pairing(x, t), m.random(4, 4, **like), m, s[-1] - s[:-1].sum())


def pencil(form=lambda b: b, **like):
    a, b = hermitian(8, **like), definite(8, **like)
    m, root = GeneralizedStiefel(form(b)), torch.linalg.cholesky(b).inverse()
    minimum = torch.linalg.eigvalsh(root @ a @ root.mH)[:2].sum()
    return Case(lambda x: pairing(x, a @ x), m.random(8, 2, **like), m, minimum)


def sparse_pencil(**like):
    return pencil(torch.Tensor.to_sparse, **like)


def rayleigh(**like):
    a = hermitian(7, **like)
    return Case(
        lambda x: pairing(x, a @ x),
        Sphere().random(7, **like),
        Sphere(),
        torch.linalg.eigvalsh(a)[0],
    )


def oblique(**like):
    t = torch.randn(6, 3, **like)
    return Case(
        lambda x: pairing(x, t), Sphere().random(6, 3, **like), Sphere(), -t.norm(dim=1).sum()
    )


def least_squares(**like):
    a, b = torch.randn(12, 5, **like), torch.randn(12, **like)
    gap = a @ (a.pinverse() @ b) - b
    return Case(
        lambda x: pairing(a @ x - b, a @ x - b),
        torch.zeros(5, **like),
        Euclidean(),
        pairing(gap, gap),
    )


def svd(**like):
    a, m = torch.randn(7, 5, **like), Stiefel()
    x0 = m.random(7, 2, **like), m.random(5, 2, **like)
    return Case(lambda u, v: -pairing(u, a @ v), x0, (m, m), -torch.linalg.svdvals(a)[:2].sum())


def cca(**like):
    c = definite(9, **like)
    blocks = c[:5, :5], c[5:, 5:]
    left, right = (torch.linalg.cholesky(b).inverse() for b in blocks)
    manifolds = tuple(map(GeneralizedStiefel, blocks))
    x0 = tuple(m.random(len(m.B), 2, **like) for m in manifolds)
    minimum = -torch.linalg.svdvals(left @ c[:5, 5:] @ right.mH)[:2].sum()
    return Case(lambda uv: -pairing(uv[0], c[:5, 5:] @ uv[1]), x0, manifolds, minimum)


def rank_one(**like):
    """A real scale of odd length before a part that may be complex."""
    a = definite(5, **like)
    x0 = torch.ones((), dtype=a.dtype.to_real(), device=a.device), Sphere().random(5, **like)

    def fun(scale, v):
        gap = a - scale * v.outer(v.conj())
        return pairing(gap, gap)

    return Case(fun, x0, (Euclidean(), Sphere()), torch.linalg.eigvalsh(a)[:-1].square().sum())


CASES = [
    brockett,
    wide_procrustes,
    eigenspace,
    wahba,
    pencil,
    sparse_pencil,
    rayleigh,
    oblique,
    least_squares,
    svd,
    cca,
    rank_one,
]
