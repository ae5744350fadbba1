"""A manifold's mathematics as the optimizers and solvers call it: with no checks."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.func import vjp

from .._base.devices import require_dtype
from .._base.internals import has_values, is_transformed
from .._maps.spectral import matrix_sign
from .._numerics.angles import length
from .._numerics.derivatives import is_tracked, require
from .._numerics.numbers import Flags, Number, finite, nonzero, over, some, sqrt, times, where
from .._numerics.roots import root
from .._numerics.vectors import Linear, Seed, as_generator, dot, gaussian, norm
from ._mean import karcher, nudge

_Method = TypeVar("_Method", bound=Callable[..., Any])
# The manifold whose `gradient` is calling a user's `tangent`, which may itself call `gradient`.
_IN_GRADIENT: ContextVar[object] = ContextVar("in gradient", default=None)


def unless_overridden(*names: str) -> Callable[[_Method], _Method]:
    """Marks a built-in manifold's shortcut, which is right only with its own methods `names`.

    If a user has overridden one of them, `Geometry`'s general form of the method runs instead.
    """

    def decorate(shortcut: _Method) -> _Method:
        general = getattr(Geometry, shortcut.__name__)

        @wraps(shortcut)
        def method(self: Geometry, *args: Any) -> Any:
            return (shortcut if self.overridden.isdisjoint(names) else general)(self, *args)

        return cast(_Method, method)

    return decorate


class Linearization(NamedTuple):
    """The derivative A of a manifold's equations at a point."""

    apply: Linear  # A
    normal: Linear  # A*
    squared: Linear  # roughly the diagonal of A·diag(w)·A*, for weights w
    gain: float = 1.0  # the mean eigenvalue of AA*


class Geometry:
    """What follows from a manifold's methods. A built-in manifold subclasses it in its own file.

    For each public method of a manifold, such as `tangent`, the method of that name here calls the
    user's if there is one, and otherwise `_tangent`, which is what a subclass writes.

    A geometry lasts for one call, step or solve, so it may remember things about a point. Where a
    method takes `batched`, that says that the first axis counts independent problems.

    Attributes:
        overridden: the public methods that a user has written.
        fixed_norm: whether all points have one norm, so that weight decay has nothing to act on.
        linear: whether this is a vector space, whose `coordinates` step as in torch.optim.
        unconstrained: whether every tensor is a point, so that a shard can step alone.
        ambient: whether the metric is that of the surrounding space.
        isotropic: whether it is at least close to that, so that a solver may learn its own.
        move_projects: whether `move` ignores a vector's normal part.
        of_spans: whether a point stands for its span, whatever the basis.
        multiplies: whether there are matrix products, which autocast or TF32 would round.
        restored_options: the `saved_options` that follow a loaded state. Others must match it.
    """

    fixed_norm = linear = unconstrained = move_projects = of_spans = False
    ambient = isotropic = multiplies = True
    restored_options: tuple[str, ...] = ()

    _project: Callable[..., Tensor]
    _residual: Callable[..., Tensor]
    _tangent: Callable[..., Tensor]
    _retract: Callable[..., Tensor]
    _equations: Callable[..., Tensor]

    def __init__(self, manifold: Any, overridden: frozenset[str] = frozenset()) -> None:
        self.manifold, self.name, self.overridden = manifold, type(manifold).__name__, overridden
        if "tangent" in overridden or "retract" in overridden:
            self.move_projects = False
        if "inner" in overridden:
            self.ambient = self.isotropic = False

    def project(self, x: Tensor) -> Tensor:
        return (self.manifold.project if "project" in self.overridden else self._project)(x)

    def residual(self, x: Tensor) -> Tensor:
        return (self.manifold.residual if "residual" in self.overridden else self._residual)(x)

    def equations(self, x: Tensor) -> Tensor:
        return (self.manifold.equations if "equations" in self.overridden else self._equations)(x)

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return (self.manifold.tangent if "tangent" in self.overridden else self._tangent)(x, v)

    def retract(self, x: Tensor, v: Tensor) -> Tensor:
        return (self.manifold.retract if "retract" in self.overridden else self._retract)(x, v)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return (self.manifold.inner if "inner" in self.overridden else self._inner)(x, u, v)

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return (self.manifold.transport if "transport" in self.overridden else self._transport)(
            x, y, v
        )

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return (self.manifold.exp if "exp" in self.overridden else self._exp)(x, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.manifold.log if "log" in self.overridden else self._log)(x, y)

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        if "gradient" in self.overridden:
            return self.manifold.gradient(x, egrad)
        if type(self)._gradient is Geometry._gradient:  # which is the tangent part
            return self.tangent(x, egrad)
        if "tangent" not in self.overridden or _IN_GRADIENT.get() is self.manifold:
            return self._gradient(x, egrad)
        token = _IN_GRADIENT.set(self.manifold)
        try:
            # A user's tangent space may be smaller than the one that `_gradient` knows. Projecting
            # before and after gives a descent direction in it, zero at its critical points.
            v = egrad if self.ambient else self._gradient(x, self.cotangent(x, egrad))
            return self.tangent(x, v)
        finally:
            _IN_GRADIENT.reset(token)

    def weingarten(self, x: Tensor, v: Tensor, normal: Tensor) -> Tensor:
        if "weingarten" in self.overridden:
            return self.manifold.weingarten(x, v, normal)
        return self.cotangent(x, self.bending(x, normal)(v))

    def spectral(self, x: Tensor, v: Tensor) -> Tensor:
        """Muon's direction for the gradient `v`: the tangent part of its matrix sign."""
        direction = self._spectral(x, v)
        return self.tangent(x, direction) if "tangent" in self.overridden else direction

    def _gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        return self.tangent(x, egrad)

    def _inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return ambient_inner(u, v)

    def _transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.tangent(y, v)

    def _exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self.manifold.exp(x, v)  # which says that there is none

    def _log(self, x: Tensor, y: Tensor) -> Tensor:
        return self.manifold.log(x, y)

    def _spectral(self, x: Tensor, v: Tensor) -> Tensor:
        sign = matrix_sign(torch.atleast_2d(v)).reshape(v.shape)
        return sign if "tangent" in self.overridden else self._tangent(x, sign)

    def check(self, x: Tensor, name: str) -> None:
        """Raise unless the shape, layout and dtype of `x` suit the manifold. Reads no values."""
        if not (x.is_floating_point() or x.is_complex()):
            raise TypeError(f"{name} has dtype {x.dtype}: convert it with .float() or .double()")
        if x.layout != torch.strided:
            raise ValueError(
                f"{name} is a sparse tensor, and {self.name} holds dense ones: use "
                "manifold=stiefel.SparseSupport() to train its stored entries, or .to_dense()"
            )

    def tolerance(self, dtype: torch.dtype) -> float:
        """The largest residual that counts as rounding, also in a weight saved with few digits."""
        return max(1e-3, 2 * torch.finfo(dtype).eps)

    def holds(self, x: Tensor, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
        """Whether each matrix of a weight stored in `dtype` is a point, to rounding.

        One whose entries are all half-precision numbers has been stored in that, at some time.
        """
        residual = self.residual(x) if residual is None else residual
        found = residual <= self.tolerance(dtype)
        for half in () if self.linear else (torch.float16, torch.bfloat16):
            rounded = residual <= self.tolerance(half)
            for part in (x.real, x.imag) if x.is_complex() else (x,):
                fits = (part.to(half) == part).all(matrix_dims(x))
                rounded = rounded & (fits if fits.shape == residual.shape else fits.all())
            found = found | rounded
        return found

    def degeneracy(self, x: Tensor) -> str | None:
        """Words for why `x` has no single nearest point, such as its low rank, or else None."""
        return None

    def off_message(self, name: str, residual: float, remedy: str) -> str:
        return f"{name} is not on {self.name} (residual {residual:.1e}): {remedy}"

    def noise(
        self,
        shape: tuple[int | Sequence[int], ...],
        dtype: torch.dtype | None,
        device: torch.device | str | None,
        generator: Seed,
    ) -> Tensor:
        """Normal numbers for `random`. A generator on the CPU serves any device."""
        sizes = [k for part in shape for k in (part if isinstance(part, Sequence) else [part])]
        self.check(torch.empty(sizes, dtype=dtype, device="meta"), "a random point")
        require_dtype(dtype, device)
        generator = as_generator(generator)
        source = device if generator is None else generator.device
        return torch.randn(sizes, dtype=dtype, device=source, generator=generator).to(device)

    def from_noise(self, z: Tensor) -> Tensor:
        """The random point for the normal numbers `z`."""
        return self.project(z)

    def admit(self, x: Tensor, name: str, dtype: torch.dtype) -> Tensor:
        """`x` with its rounding repaired. Raises unless it is a point, as stored in `dtype`."""
        self.require_near(x, self.residual(x.detach()), name, dtype)
        return x

    def admit_all(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        """`admit` for a stack of points."""
        if self.manifold.supports_batches and points.ndim > 2:
            return self.admit(points, "points", dtype)
        residuals = torch.stack(list(map(self.residual, points.detach())))
        self.require_near(points, residuals, "points", dtype)
        return points

    def require_near(self, x: Tensor, residual: Tensor, name: str, dtype: torch.dtype) -> None:
        """Raise unless `holds`, whose passes over `x` a small residual spares."""
        near = residual <= self.tolerance(dtype)
        if not is_transformed() and (not has_values(near) or near.all()):
            return
        require(
            self.holds(x.detach(), dtype, residual),
            lambda item: f"{name}{item} is not on {self.name}: pass manifold.project({name})",
        )

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        v = self.log(*torch.broadcast_tensors(x, y))
        return self.inner(x.expand_as(v), v, v)

    def dist(self, x: Tensor, y: Tensor) -> Tensor:
        return length(self.squared_distance(x, y))

    def geodesic(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        v = self.log(*torch.broadcast_tensors(x, y)) * t
        return self.exp(x.expand_as(v), v)

    def mean(self, points: Tensor, weights: Tensor) -> Tensor:
        """The Karcher mean, for weights that sum to one. It takes one logarithm at a time."""

        def descent(m: Tensor, points: Tensor, weights: Tensor) -> Tensor:
            return (torch.stack([self.log(m, x) for x in points]) * weights).sum(0)

        def step(m: Tensor, v: Tensor) -> Tensor:
            return self.project(self.exp(m, self.tangent(m, v)))

        def solve(stack: Tensor, weights: Tensor) -> Tensor:
            if stack.ndim > points.ndim:  # under `torch.vmap`
                return torch.stack(list(map(solve, stack, weights)))
            start = stack[weights.flatten(1).sum(1).argmax()]
            spread = torch.stack([self.log(start, x) for x in stack]).abs().amax(0).mean()
            start = step(start, nudge(start) * spread)
            return karcher(lambda m: descent(m, stack, weights), step, start)

        def equation(m: Tensor, stack: Tensor, weights: Tensor) -> Tensor:
            if stack.ndim > points.ndim:
                return torch.stack(list(map(equation, m, stack, weights)))
            point = self.project(m)
            return descent(point, stack, weights) + point - m

        return root(solve, equation, points, weights, batched=False)

    def polish(self, x: Tensor) -> Tensor:
        """`project` for a point that is off only by rounding."""
        return self.project(x)

    def move(self, x: Tensor, v: Tensor, batched: bool = False) -> Tensor:
        """The quickest retraction, for solvers, whose answer doesn't depend on the path."""
        return self.retract(x, v)

    def ignores_basis(self, x: Tensor, g: Tensor, batched: bool = False) -> Flags:
        """Whether the gradient `g` is, to rounding, that of a function of the span of `x`."""
        return False

    def two_sided(self, x: Tensor) -> bool:
        """Whether the manifold has a component for each sign of det X."""
        return False

    def mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        """Adam's second moment: the mean square of the gradient's entries, one value a matrix."""
        return self.gradient(x, g).abs().square().mean(matrix_dims(x), keepdim=True)

    def moment_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of `mean_square` for a point of this shape."""
        return (*shape[:-2], *[1] * min(len(shape), 2))

    def entries(self, x: Tensor, part: str) -> int:
        """How many entries a "column" of `x` has, or a "matrix". A wide one's rows are columns."""
        return max(x.shape[-2:], default=1) if part == "column" else math.prod(x.shape[-2:])

    def coordinates(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """In a linear space, a writable view of the free numbers of `x`, and their gradient."""
        return x, grad

    def confine_(self, coordinates: Tensor) -> None:
        """Undo what a step has done to the `coordinates` that aren't free."""

    def cotangent(self, x: Tensor, g: Tensor) -> Tensor:
        """The covector of the Euclidean gradient `g`: the adjoint of `tangent`, applied to it.

        By the plain dot product it acts on tangent vectors as `g` does, and it vanishes at a
        critical point. `gradient` turns it into a vector, as a preconditioner would.
        """
        if self.ambient:
            return self.tangent(x, g)
        if is_tracked(x, g):
            return vjp(partial(self.tangent, x), torch.zeros_like(g))[1](g)[0]
        with torch.enable_grad():  # quicker, and it asks less of a user's `tangent`
            v = torch.zeros_like(g, requires_grad=True)
            return torch.autograd.grad(self.tangent(x, v), v, g)[0]

    def measure(self, x: Tensor, g: Tensor, batched: bool = False) -> tuple[Tensor, Number]:
        """The covector of `g`, and its norm in the metric."""
        covector = self.cotangent(x, g)
        size = norm(covector, batched)
        usable = (size > 0) & finite(size)
        if self.ambient or not some(usable):
            return covector, size
        unit = over(covector, where(usable, size, 1.0))
        stretch = sqrt(abs(dot(unit, self.gradient(x, unit), batched)))
        return covector, where(usable, size * stretch, size)

    def bending(self, x: Tensor, g: Tensor, batched: bool = False) -> Linear:
        """The Hessian's term from the manifold's curvature, up to a normal part.

        That is the derivative of `cotangent` along a vector, with the Euclidean gradient held
        at `g` (Absil, Mahony and Trumpf, 2013). Here it is a central difference.
        """
        reach = torch.finfo(x.dtype).eps ** (1 / 3) * nonzero(norm(x, batched))

        def difference(v: Tensor) -> Tensor:
            h = reach / nonzero(norm(v, batched))
            ahead, behind = (self.cotangent(self.retract(x, times(v, t)), g) for t in (h, -h))
            return over(ahead - behind, 2 * h)

        return difference

    def curvature(self, x: Tensor, g: Tensor, batched: bool = False) -> Linear:
        """`bending`, or in its place a user's `weingarten`."""
        if "weingarten" not in self.overridden:
            return self.bending(x, g, batched)
        normal = g - self.cotangent(x, g)
        return lambda v: self.weingarten(x, v, normal)

    def linearize(self, x: Tensor) -> Linearization | None:
        """The derivative of a user's `equations` by autograd, or None if there are none."""
        if "equations" not in self.overridden:
            return None
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            value = self.equations(x)
            multiplier = torch.zeros_like(value, requires_grad=True)
            (pulled,) = torch.autograd.grad(value, x, multiplier, create_graph=True)

        def apply(v: Tensor) -> Tensor:
            return torch.autograd.grad(pulled, multiplier, v, retain_graph=True)[0]

        def normal(y: Tensor) -> Tensor:
            return torch.autograd.grad(value, x, y, retain_graph=True)[0]

        sample = apply(gaussian(x, torch.Generator().manual_seed(0)))
        gain, ones = norm(sample) ** 2 / sample.numel() or 1.0, torch.ones_like(sample.real)
        return Linearization(apply, normal, lambda w: ones * (gain * w.mean()), gain)


def ambient_inner(u: Tensor, v: Tensor) -> Tensor:
    """Re tr(UᴴV), one value a matrix."""
    return (u.conj() * v).real.sum(matrix_dims(u))


def matrix_dims(x: Tensor) -> tuple[int, ...]:
    return (-2, -1) if x.ndim >= 2 else tuple(range(x.ndim))
