"""What Stiefel's manifold and its generalization have in common."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._numerics import linalg
from .._numerics.linalg import INVERSE_ROOT, add_mix, add_product, is_wide, mix, overlap, sym
from .._numerics.numbers import no, some
from .._numerics.vectors import Linear, norm
from ._geometry import Geometry, Linearization, ambient_inner, unless_overridden

_SHORT = 0.25  # the largest ‖E‖ for which `move` sums a series


class OrthonormalGeometry(Geometry):
    """What follows from XᴴBX = I in any metric. B = I unless `times` says otherwise."""

    fixed_norm = True
    proper = False  # whether a point has determinant 1
    lower: Callable[..., Tensor]
    _from_noise: Callable[..., Tensor]

    def times(self, v: Tensor) -> Tensor:
        """BV."""
        return v

    def image(self, x: Tensor) -> Tensor:
        """BX for a point, which several methods may need in turn."""
        return x

    def from_noise(self, z: Tensor) -> Tensor:
        x = self._from_noise(z)  # a factorization, which is quicker than the nearest point
        return self.project(x) if "project" in self.overridden else x

    def defect(self, x: Tensor) -> Tensor:
        """XᴴBX − I."""
        return linalg.defect(x.mH if is_wide(x) else x)

    def _equations(self, x: Tensor) -> Tensor:
        """(XᴴBX − I)/2."""
        return sym(self.defect(x)) / 2

    def _residual(self, x: Tensor) -> Tensor:
        """max|XᴴBX − I|."""
        return torch.linalg.vector_norm(self.defect(x), math.inf, (-2, -1))

    def _tangent(self, x: Tensor, v: Tensor) -> Tensor:
        """V − X·sym(XᴴBV)."""
        a = overlap(self.image(x), v)
        return add_mix(v, x, a + a.mH, -0.5)

    def _inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return ambient_inner(u, self.lower(x, v))

    @unless_overridden("tangent")
    def cotangent(self, x: Tensor, g: Tensor) -> Tensor:
        """G − BX·sym(XᴴG)."""
        a = overlap(x, g)
        return add_mix(g, self.image(x), a + a.mH, -0.5)

    @unless_overridden("tangent", "retract")
    def move(self, x: Tensor, v: Tensor, batched: bool = False) -> Tensor:
        """`retract`, or for a short step Z(ZᴴBZ)^(−1/2) at Z = X + V as a series.

        That takes two long products, and corrects the drift of X too.
        """
        z = x + v
        e = self.defect(z)
        size = norm(e, batched)
        short = size <= _SHORT
        if not some(short):
            return self.retract(x, self.tangent(x, v)).contiguous()
        y = self._sum_series(z, e, size[short].max() if batched else size)
        if some(long := no(short)):
            y[long] = self.retract(x[long], self.tangent(x[long], v[long]))
        return y

    def _sum_series(self, z: Tensor, e: Tensor, size: float) -> Tensor:
        """Z(I + E)^(−1/2), to rounding where ‖E‖ is at most `size`."""
        eps = torch.finfo(z.dtype).eps
        order = int(math.log(eps) / math.log(max(size, eps**0.75)))
        f, factor = e, INVERSE_ROOT[order]
        for k in range(order - 1, 0, -1):
            f, factor = add_product(e, e, f, factor / INVERSE_ROOT[k]), INVERSE_ROOT[k]
        return add_mix(z, z, f, factor)

    @unless_overridden("tangent")
    def bending(self, x: Tensor, g: Tensor, batched: bool = False) -> Linear:
        """−BV·sym(XᴴG)."""
        multiplier = -sym(overlap(x, g))
        return lambda v: mix(self.times(v), multiplier)

    @unless_overridden("tangent", "equations")
    def linearize(self, x: Tensor) -> Linearization:
        u = self.image(x)
        squares = u.abs().square()
        return Linearization(
            apply=lambda v: sym(overlap(u, v)),
            normal=partial(mix, u),
            squared=lambda w: sym(overlap(squares, w)),
            gain=1.0 if u is x else float(squares.mean()) * max(x.shape[-2:]),
        )

    def degeneracy(self, x: Tensor) -> str | None:
        values = torch.linalg.svdvals(x.to("cpu", torch.promote_types(x.dtype, torch.float64)))
        noise = max(2 * torch.finfo(x.dtype).eps, 1e-13) * values[..., :1]
        rank, full = int((values > noise).sum(-1).min()), values.shape[-1]
        return f"rank {rank} of {full}" if rank < full else None

    def two_sided(self, x: Tensor) -> bool:
        return not (self.proper or self.of_spans or x.is_complex()) and x.shape[-2] == x.shape[-1]
