"""Non-smooth terms h(of(x)), for `minimize(..., penalty=...)`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["L1", "L21", "Box", "Max", "Term"]

_Function = Callable[..., Any]
_Linear = Callable[[Tensor], Tensor]


class Term(ABC):
    """h(of(x)), for a convex h and a smooth `of`. A subclass writes `value` and `prox` of h.

    Terms add up with `+`. `value` and `prox` get tensors, also when x0 is a NumPy array.

    Args:
        of: a smooth function that takes the unknowns as `fun` does. The default is x itself.
        vjp: vjp(x, w) is the gradient of Re⟨w, of(x)⟩, in place of autograd's.
    """

    of: _Function | None = None
    vjp: _Function | None = None

    def __init__(self, *, of: _Function | None = None, vjp: _Function | None = None) -> None:
        self.of, self.vjp = of, vjp

    @abstractmethod
    def value(self, x: Tensor) -> Tensor:
        """h(x). It is infinite outside a set that x must lie in."""

    @abstractmethod
    def prox(self, x: Tensor, step: float = 1.0) -> Tensor:
        """The Y that minimises step·h(Y) + ‖Y − X‖²/2. For a set, that is the projection."""

    def __call__(self, x: Any, *others: Any) -> Tensor:
        """The term's value at the unknowns. With no `of`, it is the sum over their parts."""
        values = (x, *others) if self.of is None else (self.of(x, *others),)
        return torch.stack([self.value(torch.as_tensor(v)) for v in values]).sum()

    def __add__(self, other: "Term | _Sum") -> "_Sum":
        return _Sum((self,)).__add__(other)

    def __radd__(self, other: int) -> "_Sum":
        return _Sum((self,)).__radd__(other)

    def _respond(self, c: Tensor, multiplier: Tensor, rho: Any) -> tuple[Tensor, Tensor]:
        """The next multiplier μ = ρ(u − z), for z = prox(u) and u = c + λ/ρ, and h(z) + ⟨μ, c − z⟩.

        The second is the tangent to h at z, and so a lower bound on h(c).
        """
        u = c + multiplier / rho
        z = self.prox(u, 1 / float(rho))
        estimate = (u - z) * rho
        return estimate, self.value(z).nan_to_num(0.0, 0.0) + _pairing(estimate, c - z)

    def _units(self, spread: Tensor) -> Tensor:
        """From a size for each value, one for each group of them that may have its own ρ."""
        return spread.square().mean().sqrt()

    def _require_fit(self, x: Tensor, name: str) -> None:  # noqa: B027
        """Raise unless h can take `x`."""


@dataclass(frozen=True)
class _Sum:
    """What `+` makes of terms."""

    terms: tuple[Term, ...]

    def __call__(self, *x: Any) -> Tensor:
        return torch.stack([term(*x) for term in self.terms]).sum()

    def __add__(self, other: "Term | _Sum") -> "_Sum":
        if not isinstance(other, Term | _Sum):
            raise TypeError(f"a term adds only to another, not to {other!r}: put the rest in fun")
        return _Sum(self.terms + (other.terms if isinstance(other, _Sum) else (other,)))

    def __radd__(self, other: int) -> "_Sum":
        return self if other == 0 else self + other  # type: ignore[operator]  # `sum` starts at 0


@dataclass(frozen=True)
class _Norm(Term):
    """weight·Σ‖group‖ over some groups of entries."""

    weight: Any
    of: _Function | None = field(default=None, kw_only=True, repr=False)
    vjp: _Function | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", _number(self.weight))

    def value(self, x: Tensor) -> Tensor:
        return (self._weight(x) * self._lengths(x)).sum()

    def prox(self, x: Tensor, step: float = 1.0) -> Tensor:
        """The Y that minimises step·penalty(Y) + ‖Y − X‖²/2: each group shrinks towards zero."""
        _require_step(step)
        lengths, threshold = self._lengths(x), step * self._weight(x)
        return torch.where(lengths <= threshold, 0, x - threshold * (x / lengths))

    def _respond(self, c: Tensor, multiplier: Tensor, rho: Any) -> tuple[Tensor, Tensor]:
        estimate = self._clip(torch.addcmul(multiplier, c, rho))
        return estimate, _pairing(estimate, c)

    def _clip(self, x: Tensor) -> Tensor:
        """The nearest subgradient at zero: each group is cut to the length of its weight."""
        # A root would have no derivative where a group is zero.
        squares, weight = self._sum((x.conj() * x).real), self._weight(x)
        within = squares <= weight * weight
        return x * torch.where(within, 1, weight * torch.where(within, 1, squares).rsqrt())

    def _units(self, spread: Tensor) -> Tensor:
        """Groups of about the usual size share it, since a measured size is rough."""
        lengths = self._lengths(spread)
        usual = lengths.median()
        return torch.where(lengths > 0, usual.clamp(lengths / 4, lengths * 4), usual)

    def _subgradient(self, x: Tensor, step: float) -> Tensor:
        """(X − prox(X))/step, without the cancellation: a subgradient at prox(X)."""
        lengths, weight = self._lengths(x), self._weight(x)
        return torch.where(lengths > step * weight, x / lengths * weight, x / step)

    def _prox_derivative(self, x: Tensor, step: float) -> tuple[_Linear, Tensor]:
        """A generalized Jacobian of `prox` at `x`, and roughly its diagonal."""
        lengths, threshold = self._lengths(x), step * self._weight(x)
        kept = lengths > threshold
        unit = torch.where(kept, x / lengths, 0)
        across = torch.where(kept, 1 - threshold / lengths, 0)
        along = unit * (1 - across)
        diagonal = across + (along * unit.conj()).real
        return lambda v: across * v + along * self._sum((unit.conj() * v).real), diagonal

    def _weight(self, x: Tensor) -> Any:
        return _beside(self.weight, x)

    @property
    def _typical(self) -> float:
        """The median of the weights above zero. A huge one only holds its entry at zero."""
        weight = self.weight
        if not isinstance(weight, Tensor):
            return weight
        return weight[weight > 0].median().item() if weight.any() else 0.0

    def _pull(self, x: Tensor) -> float:
        """About the norm of a subgradient."""
        return self._typical * self._lengths(x).numel() ** 0.5

    def _require_fit(self, x: Tensor, name: str) -> None:
        _require_broadcast(self.weight, "the penalty's weights", x, name)

    @abstractmethod
    def _lengths(self, x: Tensor) -> Tensor:
        """Each group's Euclidean length, in a shape that broadcasts to that of `x`."""

    @abstractmethod
    def _sum(self, x: Tensor) -> Tensor:
        """Each group's sum, in the shape of `_lengths`."""


@dataclass(frozen=True)
class L1(_Norm):
    """Σ weightᵢⱼ·|Xᵢⱼ|, which makes single entries zero.

    Args:
        weight: a number, or a tensor or array that broadcasts to X. A zero leaves its entry free.
        of, vjp: X is of(x), and by default x itself. See `Term`.
    """

    def __post_init__(self) -> None:
        if not isinstance(self.weight, Tensor | np.ndarray) or math.prod(self.weight.shape) == 1:
            return super().__post_init__()
        weight = torch.as_tensor(self.weight).detach()
        if weight.is_complex() or not ((weight >= 0) & (weight < math.inf)).all():
            raise ValueError("a penalty's weights must be real, finite and at least 0")
        return object.__setattr__(self, "weight", weight.to("cpu", torch.float64, copy=True))

    def prox(self, x: Tensor, step: float = 1.0) -> Tensor:
        if x.is_complex():
            return super().prox(x, step)
        _require_step(step)
        threshold = step * self._weight(x)
        return x - x.clamp(-threshold, threshold)

    def _clip(self, x: Tensor) -> Tensor:
        weight = self._weight(x)
        return super()._clip(x) if x.is_complex() else x.clamp(-weight, weight)

    def _prox_derivative(self, x: Tensor, step: float) -> tuple[_Linear, Tensor]:
        if x.is_complex():
            return super()._prox_derivative(x, step)
        kept = (x.abs() > step * self._weight(x)).to(x.dtype)
        return kept.mul, kept

    def _lengths(self, x: Tensor) -> Tensor:
        return x.abs()

    def _sum(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class L21(_Norm):
    """weight·Σᵢ‖row i of X‖₂, which makes whole rows zero.

    Args:
        weight: the factor μ.
        dim: the axis that a group lies along: -2 makes whole columns zero.
        of, vjp: X is of(x), and by default x itself. See `Term`.
    """

    dim: int = -1

    def _require_fit(self, x: Tensor, name: str) -> None:
        if not -x.ndim <= self.dim < x.ndim:
            raise ValueError(f"{name} is {x.ndim}-D, and the penalty {self!r} has no such axis")

    def _lengths(self, x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, dim=self.dim, keepdim=True)

    def _sum(self, x: Tensor) -> Tensor:
        return x.sum(self.dim, keepdim=True)


@dataclass(frozen=True)
class Max(Term):
    """weight·max of(x), the largest of several smooth values.

    Args:
        of: gives real values of any shape, and takes the unknowns as `fun` does.
        weight: a number of at least 0.
        vjp: see `Term`.
    """

    of: _Function | None = field(repr=False)
    weight: float = 1.0
    vjp: _Function | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight", _number(self.weight))

    @property
    def _typical(self) -> float:
        return self.weight

    def value(self, x: Tensor) -> Tensor:
        return self.weight * x.max()

    def prox(self, x: Tensor, step: float = 1.0) -> Tensor:
        """`x` with its largest values cut to one level, by step·weight in all."""
        _require_step(step)
        top = x.max()
        return x.minimum(top + _level(x - top, step * self.weight))

    def _respond(self, c: Tensor, multiplier: Tensor, rho: Any) -> tuple[Tensor, Tensor]:
        top = c.detach().max()  # which would cancel in the level, and leave its rounding
        shifted = torch.addcmul(multiplier, c - top, rho)
        estimate = (shifted - _level(shifted, self.weight)).relu()
        return estimate, _pairing(estimate, c - top) + self.weight * top

    def _require_fit(self, x: Tensor, name: str) -> None:
        if x.is_complex():
            raise TypeError(f"{name} is complex, so it has no maximum: take its .real or .abs()")


@dataclass(frozen=True, eq=False)
class Box(Term):
    """The constraint lower ≤ of(x) ≤ upper, entry by entry. `Box(0)` is non-negativity.

    Args:
        lower, upper: None, a number, or a tensor or array that broadcasts to the values. Equal
            bounds make an equation, which may be complex.
        of, vjp: the values are of(x), and by default x itself. See `Term`.
    """

    lower: Any = None
    upper: Any = None
    of: _Function | None = field(default=None, repr=False)
    vjp: _Function | None = field(default=None, kw_only=True, repr=False)
    _equation: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if self.lower is None and self.upper is None:
            raise ValueError("a Box needs a lower or an upper bound, as in Box(0)")
        lower, upper = _bound(self.lower, -math.inf), _bound(self.upper, math.inf)
        equation = bool((lower == upper).all())
        if lower.is_complex() or upper.is_complex():
            if not equation:
                raise ValueError("complex numbers have no order: a Box's must be equal")
        elif not ((lower <= upper) & (lower < math.inf) & (upper > -math.inf)).all():
            raise ValueError(
                "no number lies in this Box: each lower bound must be at most its upper"
            )
        for name, bound in (("lower", lower), ("upper", upper)):
            object.__setattr__(self, name, bound if bound.ndim else bound.item())
        object.__setattr__(self, "_equation", equation)

    def value(self, x: Tensor) -> Tensor:
        """Zero if `x` is within the bounds, and otherwise infinity."""
        return torch.where((self.prox(x) == x).all(), 0, math.inf).to(x.dtype.to_real())

    def prox(self, x: Tensor, step: float = 1.0) -> Tensor:
        lower, upper = _beside(self.lower, x), _beside(self.upper, x)
        return (
            torch.zeros_like(x) + lower if self._equation else x.clamp(min=lower).clamp(max=upper)
        )

    def _respond(self, c: Tensor, multiplier: Tensor, rho: Any) -> tuple[Tensor, Tensor]:
        u = torch.addcdiv(c, multiplier, rho)
        z = self.prox(u)
        # A far bound would round λ/ρ away in u − z.
        estimate = torch.addcmul(multiplier, c - z, rho)
        estimate = estimate if self._equation else torch.where(u == z, 0, estimate)
        return estimate, _pairing(estimate, c - z)

    def _units(self, spread: Tensor) -> Tensor:
        return spread

    def _require_fit(self, x: Tensor, name: str) -> None:
        for bound in (self.lower, self.upper):
            _require_broadcast(bound, "the bounds", x, name)
        if x.is_complex() and not self._equation:
            raise TypeError(
                f"{name} is complex, and only an equation may be: bound its .real, its .imag or "
                "its squared modulus"
            )
        if not x.is_complex() and torch.as_tensor(self.lower).is_complex():
            raise TypeError(f"{name} is real and its bounds are complex: take their .real")


def _level(x: Tensor, total: float) -> Tensor:
    """The t with Σ max(x − t, 0) = total. It is the largest mean of any top k, less total/k."""
    sums = x.flatten().sort(descending=True).values.cumsum(0) - total
    means = sums / torch.arange(1, len(sums) + 1, device=x.device)
    return means.max(0).values  # whose derivative follows one k, also in a tie


def _pairing(a: Tensor, b: Tensor) -> Tensor:
    return torch.vdot(a.detach().reshape(-1), b.detach().reshape(-1)).real


def _beside(value: Any, x: Tensor) -> Any:
    """A number as it is, or a tensor on the device and in the precision of `x`."""
    if not isinstance(value, Tensor):
        return value
    return value.to(x.device, x.dtype if value.is_complex() else x.dtype.to_real())


def _number(weight: Any) -> float:
    try:
        number = float(weight)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"a penalty's weight is one number, not {weight!r}") from None
    if not 0 <= number < math.inf:
        raise ValueError(f"a penalty's weight must be finite and at least 0, not {number}")
    return number


def _bound(value: Any, default: float) -> Tensor:
    """A copy in double precision, on the CPU."""
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    array = np.asarray(default if value is None else value)
    if array.dtype.kind not in "iufc":
        raise TypeError(f"a Box's bound is a number, a tensor or an array, not {value!r:.60}")
    return torch.from_numpy(array.astype(np.result_type(array, np.float64)))


def _require_step(step: float | Tensor) -> None:
    if not (isinstance(step, Tensor) or step >= 0):
        raise ValueError(f"step must be at least 0, not {step}")


def _require_broadcast(numbers: Any, what: str, x: Tensor, name: str) -> None:
    shape = tuple(getattr(numbers, "shape", ()))
    pairs = zip(reversed(shape), reversed(x.shape), strict=False)
    if len(shape) > x.ndim or any(k not in (1, n) for k, n in pairs):
        raise ValueError(
            f"{what} have shape {shape} and {name} has shape {tuple(x.shape)}: they must "
            "broadcast to it"
        )
