"""What every manifold offers to users, and the way from a manifold to its geometry."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._numerics.vectors import Seed
from ._arrays import takes_arrays
from ._checks import at_point, between, over_points
from ._geometry import Geometry, ambient_inner


class Manifold(ABC):
    """A constraint set: a small immutable value, with no shape, dtype or device of its own.

    The last two dimensions of a tensor are the matrix, and leading ones are a batch.

    A subclass implements `project`, `residual`, `tangent` and `retract`, and then works with every
    optimizer and solver. The other methods assume the metric of the ambient space: for another
    one, override `inner` and `gradient` together. `stiefel.testing.check_manifold` tests all this.
    `supports_batches`, `saved_options`, `weingarten` and `equations` are optional. So are `exp` and
    `log`, from which `dist`, `geodesic` and `mean` follow.
    """

    _geometry_class: ClassVar[type[Geometry]] = Geometry
    # Whether the methods take batches, so that parameters of one shape can step together.
    supports_batches = False

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """The point of the manifold nearest to `x`."""

    @abstractmethod
    def residual(self, x: Tensor) -> Tensor:
        """How far `x` is off the manifold: one non-negative value a matrix."""

    @abstractmethod
    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        """The projection of `v` on the tangent space at `x`."""

    @abstractmethod
    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        """The point reached from `x` along the tangent vector `v`."""

    def random(
        self,
        *shape: int | Sequence[int],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        generator: Seed = None,
    ) -> Tensor:
        """A random point, uniform where the manifold has a uniform distribution.

        `generator` may be a seed, or torch's or NumPy's generator.
        """
        geometry = geometry_of(self)
        return at_point(geometry, "from_noise", geometry.noise(shape, dtype, device, generator))

    @takes_arrays
    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        """The Riemannian gradient at `x` of a function whose Euclidean gradient is `egrad`."""
        return self.tangent(x, egrad)

    @takes_arrays
    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The inner product of two tangent vectors at `x`: one real value a matrix."""
        return ambient_inner(u, v)

    @takes_arrays
    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """`v`, a tangent vector at `x`, carried to the tangent space at `y`."""
        return self.tangent(y, v)

    @takes_arrays
    def weingarten(self, x: Tensor, v: Tensor, normal: Tensor) -> Tensor:
        """The derivative of `tangent(x, normal)` as `x` moves along `v`, for a fixed normal vector.

        It is the Hessian's term from the manifold's curvature, and by default a finite difference.
        Where `tangent` is oblique, its adjoint takes its place.
        """
        return at_point(geometry_of(self, inherited="weingarten"), "weingarten", x, v, normal)

    def equations(self, x: Tensor) -> Tensor:
        """A smooth function that is zero exactly on the manifold. Penalties need it."""
        raise NotImplementedError(f"{self!r} does not state its equations")

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        """The end of the geodesic that leaves `x` with velocity `v`, after a unit of time."""
        raise NotImplementedError(f"{self!r} has no exp: define it, or use retract")

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The tangent vector at `x` whose `exp` is `y`."""
        raise NotImplementedError(f"{self!r} has no log: define it, and exp")

    @takes_arrays
    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        """The length of `log(x, y)` in the manifold's metric: one value a matrix."""
        return between(geometry_of(self), "dist", x, y)

    @takes_arrays
    def geodesic(self, x: Tensor, y: Tensor, t: float | Tensor) -> Tensor:
        """The point a share `t` of the way from `x` to `y`. `t` broadcasts against the batch."""
        return between(geometry_of(self), "geodesic", x, y, t)

    @takes_arrays
    def mean(self, points: Tensor, weights: Tensor | Sequence[float] | None = None) -> Tensor:
        """The point with the least weighted sum of squared distances, over the first dimension."""
        return over_points(geometry_of(self), points, weights)

    def saved_options(self) -> dict[str, Any]:
        """The constructor's arguments as JSON data, which an optimizer's state records."""
        return {}

    def __repr__(self) -> str:
        options = ", ".join(f"{key}={value!r}" for key, value in self.saved_options().items())
        return f"{type(self).__name__}({options})"


class BuiltIn(Manifold):
    """A manifold of this library, whose methods check their input and call its geometry."""

    supports_batches = True

    @takes_arrays
    def project(self, x: Tensor) -> Tensor:
        return at_point(geometry_of(self, inherited="project"), "project", x)

    @takes_arrays
    def residual(self, x: Tensor) -> Tensor:
        return at_point(geometry_of(self, inherited="residual"), "residual", x)

    @takes_arrays
    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return at_point(geometry_of(self, inherited="tangent"), "tangent", x, v)

    @takes_arrays
    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return at_point(geometry_of(self, inherited="retract"), "retract", x, v)

    @takes_arrays
    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        geometry = geometry_of(self)
        # A subclass's own `gradient` that calls this one gets the parent's formula as it stands.
        name = "_gradient" if "gradient" in geometry.overridden else "gradient"
        return at_point(geometry, name, x, egrad)

    @takes_arrays
    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return at_point(geometry_of(self, inherited="inner"), "inner", x, u, v)

    @takes_arrays
    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return at_point(geometry_of(self, inherited="transport"), "transport", x, y, v)

    @takes_arrays
    def equations(self, x: Tensor) -> Tensor:
        return at_point(geometry_of(self, inherited="equations"), "equations", x)

    @takes_arrays
    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return between(geometry_of(self, inherited="exp"), "exp", x, v)

    @takes_arrays
    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return between(geometry_of(self, inherited="log"), "log", x, y)


_METHODS = (
    *("project", "residual", "tangent", "retract", "gradient", "inner", "transport"),
    *("weingarten", "equations", "exp", "log"),
)


def geometry_of(manifold: Manifold, inherited: str | None = None) -> Geometry:
    """The manifold's mathematics, with whatever its class or the instance has overridden.

    Args:
        inherited: a method to take from the library even so, as `super()` asks for.
    """
    cls, own = type(manifold), vars(manifold)
    library = BuiltIn if manifold._geometry_class is not Geometry else Manifold
    overridden = [
        name
        for name in _METHODS
        if name != inherited and (name in own or getattr(cls, name) is not getattr(library, name))
    ]
    return manifold._geometry_class(manifold, frozenset(overridden))
