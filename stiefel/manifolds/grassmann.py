"""Subspaces, each held as an orthonormal basis."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from .._numerics.linalg import add_mix, mix, overlap
from .._numerics.vectors import Linear
from ._geodesics import SubspaceGeodesics
from ._geometry import unless_overridden
from .stiefel import Stiefel, StiefelGeometry


class GrassmannGeometry(StiefelGeometry):
    """Stiefel's points and retractions, with only the horizontal vectors: XᴴV = 0."""

    of_spans, move_projects = True, False
    geodesics = SubspaceGeodesics(euclidean=True)

    def _tangent(self, x: Tensor, v: Tensor) -> Tensor:
        """V − XXᴴV."""
        return add_mix(v, x, overlap(x, v), -1)

    def cotangent(self, x: Tensor, g: Tensor) -> Tensor:
        return self.tangent(x, g)

    def _gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return self.tangent(x, egrad)

    def _transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.tangent(y, v)

    @unless_overridden("tangent")
    def bending(self, x: Tensor, g: Tensor, batched: bool = False) -> Linear:
        """−VXᴴG."""
        return partial(mix, small=-overlap(x, g))


@dataclass(frozen=True, repr=False)
class Grassmann(Stiefel):
    """The span of a matrix with XᴴX = I, for objectives with f(XQ) = f(X) for every unitary Q.

    Steps are horizontal, XᴴV = 0: they move the span and never turn the basis within it
    (Edelman, Arias and Smith, 1998, section 2.5). A wide matrix stands for the span of its rows.

    Args:
        retraction: "cayley", "qr", "polar" or "exp" (the geodesic).
    """

    # Stiefel's two metrics agree on horizontal vectors.
    metric: str = field(default="euclidean", init=False)

    _geometry_class = GrassmannGeometry

    def saved_options(self) -> dict[str, Any]:
        return {"retraction": self.retraction}
