"""The four operations of a geometry that a solver needs at every iterate, on the kernel."""

from torch import Tensor

from .._kernel.bases import Bases
from .._numerics.numbers import Number, no, some, sqrt
from ..manifolds._geometry import Geometry
from ..manifolds.stiefel import StiefelGeometry


class OnKernel:
    """Has the methods of `Geometry` by the same names, and leaves what it can't do to those."""

    def __init__(self, geometry: StiefelGeometry, x: Tensor, batched: bool) -> None:
        self.geometry = geometry
        self.bases = Bases(x, geometry.canonical, geometry.of_spans, batched)

    def cotangent(self, x: Tensor, g: Tensor) -> Tensor:
        return self.bases.project(x, g)[0]

    def measure(self, x: Tensor, g: Tensor, batched: bool = False) -> tuple[Tensor, Number]:
        covector, square = self.bases.project(x, g)
        in_range = (square > 1e-28) & (square < 1e36)
        if not some(no(in_range)):
            return covector, sqrt(square)
        return self.geometry.measure(x, g, batched)

    def move(self, x: Tensor, v: Tensor, batched: bool = False) -> Tensor:
        y, too_long = self.bases.move(x, v)
        if not some(too_long):
            return y
        if not batched:
            return self.geometry.move(x, v)
        y[too_long] = self.geometry.move(x[too_long], v[too_long], batched)
        return y

    def residual(self, x: Tensor) -> Tensor:
        return (self.geometry if self.geometry.proper else self.bases).residual(x)


def quickest(geometry: Geometry, x: Tensor, batched: bool = False) -> Geometry | OnKernel:
    """The kernel's operations where they serve points like `x`, and otherwise the geometry's."""
    if isinstance(geometry, StiefelGeometry) and not geometry.overridden and Bases.takes(x):
        return OnKernel(geometry, x, batched)
    return geometry
