"""The kernel's part in a solve, against dense formulas in double precision."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stiefel import Grassmann, SpecialOrthogonal, Stiefel, minimize
from stiefel._kernel import library
from stiefel._kernel.pairs import Pairs
from stiefel.manifolds.base import geometry_of
from stiefel.solvers._quick import OnKernel, quickest

pytestmark = pytest.mark.skipif(library.module is None, reason="the kernel is not built")
dtypes = st.sampled_from([torch.float32, torch.float64])


@pytest.fixture(params=range(library.level + 1))
def level(request, monkeypatch):
    monkeypatch.setattr(library, "level", request.param)


def close(found, wanted, roundings):
    tolerance = roundings * torch.finfo(found.dtype).eps * wanted.abs().max().item()
    torch.testing.assert_close(found.double(), wanted, rtol=0, atol=tolerance)


@given(
    manifold=st.sampled_from([Stiefel(), Stiefel(metric="euclidean"), Grassmann()]),
    batch=st.sampled_from([(), (1,), (3, 13)]),
    p=st.integers(1, 40),
    extra=st.sampled_from([1, 7, 70, 300]),
    dtype=dtypes,
    length=st.sampled_from([0, 1e-6, 0.05, 0.4]),
)
def test_the_geometry(level, manifold, batch, p, extra, dtype, length):
    x = manifold.random(*batch, p + extra, p, dtype=dtype)
    g = torch.randn(*batch, p, p + extra, dtype=dtype).mT  # which the kernel must not read as it is
    geometry, wide, a = quickest(geometry_of(manifold), x), x.double(), x.double().mT @ g.double()
    assert isinstance(geometry, OnKernel)
    wanted = g - wide @ (a if isinstance(manifold, Grassmann) else (a + a.mT) / 2)
    covector, size = geometry.measure(x, g)
    close(covector, wanted, 100)
    square = (wanted * manifold.gradient(wide, g.double())).sum()
    assert size == pytest.approx(square.sqrt().item(), rel=1e-4)

    v = (wanted * length / wanted.norm()).to(dtype)
    u, _, vh = torch.linalg.svd(wide + v, full_matrices=False)
    close(geometry.move(x, v), u @ vh, 200)
    off = x * 1.01
    defect = off.double().mT @ off.double() - torch.eye(p)
    close(geometry.residual(off) + 1, defect.abs().amax((-2, -1)) + 1, 10)


def test_what_the_kernel_declines_is_left_to_torch(level):
    x = Stiefel().random(9, 3)
    geometry, v = quickest(geometry_of(Stiefel()), x), Stiefel().tangent(x, torch.randn(9, 3))
    assert torch.equal(geometry.move(x, 5 * v), geometry_of(Stiefel()).move(x, 5 * v))
    for scale in (1e-30, 1e30):
        assert geometry.measure(x, v * scale)[1] / scale == pytest.approx(
            geometry.measure(x, v)[1], rel=1e-5
        )
    assert geometry.residual(x.index_fill(0, torch.tensor(4), torch.nan)).isnan()
    with pytest.raises(RuntimeError, match="size"):
        geometry.cotangent(x, v[:5])
    mirror = torch.diag(torch.tensor([1.0, -1.0]))
    assert quickest(geometry_of(SpecialOrthogonal()), mirror).residual(mirror) == 2
    assert not isinstance(quickest(geometry_of(Stiefel()), x.T), OnKernel)


@given(size=st.integers(1, 70), count=st.integers(1, 9), dtype=dtypes)
def test_the_pairs_give_the_direction_of_dense_bfgs(level, size, count, dtype):
    zero, eye = torch.zeros(size, dtype=dtype), torch.eye(size).double()
    curvatures, b, pairs = torch.rand(size, dtype=dtype) + 1, eye.diag(), []
    memory = Pairs(zero, 4)
    for s in torch.randn(count, size, dtype=dtype):
        memory.add(None, (zero, zero), (s, -s))  # a negative curvature, which is dropped
        memory.add(None, (zero, zero), (s, s * curvatures))
        s, y = s.double(), (s * curvatures).double()
        b = b * (y @ (y / b)) / (s @ y)
        b = b + y * y / (s @ y) - 0.999 * (b * s) ** 2 / (s @ (b * s))
        pairs.append((s, y))
    inverse = (1 / b).diag()
    for s, y in pairs[-4:]:
        projector = eye - y.outer(s) / (s @ y)
        inverse = projector.T @ inverse @ projector + s.outer(s) / (s @ y)
    g = torch.randn(size, dtype=dtype)
    assert memory.count == count
    close(memory.descent(None, g), -inverse @ g.double(), 100)


def test_a_solve_is_the_same_without_the_kernel(monkeypatch):
    z, x0 = torch.randn(40, 40).double(), Stiefel().random(40, 4, dtype=torch.float64)

    def solve():
        return minimize(lambda x: (x * ((z + z.T) @ x)).sum(), x0)

    compiled = solve()
    monkeypatch.setattr(library, "module", None)
    plain = solve()
    assert compiled.history["fun"][:20] == pytest.approx(plain.history["fun"][:20], rel=1e-9)
    assert compiled.fun == pytest.approx(torch.linalg.eigvalsh(z + z.T)[:4].sum().item(), rel=1e-12)
