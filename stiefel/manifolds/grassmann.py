"""Subspaces, each held as an orthonormal basis."""

from dataclasses import dataclass, field

from torch import Tensor

from .._linalg import add_product
from .stiefel import Stiefel, _on_tall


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

    @_on_tall
    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        """V − XXᴴV."""
        return add_product(v, x, x.mH @ v, -1)

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        """G − XXᴴG."""
        return self.tangent(x, egrad)

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The projection of `v` on the horizontal space at `y`."""
        return self.tangent(y, v)

    def _options(self) -> dict[str, str | int]:
        return {"retraction": self.retraction}
