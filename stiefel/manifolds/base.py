"""What every manifold offers, and the optimizer step composed from it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from .._linalg import matrix_sign


class _Momentum(NamedTuple):
    """m ← keep·m + add·r for the gradient r.

    The step follows m, or r + keep·m for Nesterov, or that vector's `Manifold._spectral` direction.
    """

    keep: float
    add: float | Tensor
    nesterov: bool = False
    spectral: bool = False


class _Proposal(NamedTuple):
    """A step that has been computed and not yet applied."""

    point: Tensor
    momentum: Tensor | None
    # A scalar for `Manifold._accept`. It is large or NaN whenever the start was off the manifold
    # or the gradient wasn't finite, so that one number clears an ordinary step.
    doubt: Tensor | None = None
    defect: Tensor | None = None


class Manifold(ABC):
    """A constraint set: a small immutable value, with no shape, dtype or device of its own.

    The last two dimensions of a tensor are the matrix, and leading ones are a batch.

    A subclass implements `project`, `residual`, `tangent` and `retract`, and then works with every
    optimizer and solver. The other methods assume the metric of the ambient space: for another
    one, override `inner` and `gradient` together. `stiefel.testing.check_manifold` tests all this.
    """

    # Whether parameters of one shape may be stacked. A user's methods need not handle batches.
    _stacks: ClassVar[bool] = False
    # Whether all points have one norm, so that weight decay has nothing to act on.
    _fixed_norm: ClassVar[bool] = False
    # Whether every entry is free, so that there is nothing to check and a shard can step alone.
    _free: ClassVar[bool] = False
    # Whether this is a linear space, whose `_coordinates` step as in torch.optim.
    _flat: ClassVar[bool] = False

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
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """A random point, uniform where the manifold has a uniform distribution."""
        return self.project(self._gaussian(shape, dtype, device, generator))

    def gradient(self, x: Tensor, egrad: Tensor) -> Tensor:
        """The Riemannian gradient at `x` of a function whose Euclidean gradient is `egrad`."""
        return self.tangent(x, egrad)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The inner product of two tangent vectors at `x`: one real value a matrix."""
        return (u.conj() * v).real.sum(_matrix_dims(u))

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """`v`, a tangent vector at `x`, carried to the tangent space at `y`."""
        return self.tangent(y, v)

    def __repr__(self) -> str:
        options = ", ".join(f"{key}={value!r}" for key, value in self._options().items())
        return f"{type(self).__name__}({options})"

    def _gaussian(
        self,
        shape: tuple[int | Sequence[int], ...],
        dtype: torch.dtype | None,
        device: torch.device | str | None,
        generator: torch.Generator | None,
    ) -> Tensor:
        """Normal numbers for `random`. A generator on the CPU serves any device."""
        sizes = [k for part in shape for k in (part if isinstance(part, Sequence) else [part])]
        self._check(torch.empty(sizes, dtype=dtype, device="meta"), "a random point")
        source = device if generator is None else generator.device
        return torch.randn(sizes, dtype=dtype, device=source, generator=generator).to(device)

    def _options(self) -> dict[str, str | int]:
        """The plain constructor arguments, which an optimizer's state records."""
        return {}

    def _with_options(self, options: dict[str, str | int]) -> Self:
        """This manifold with the recorded `options`."""
        return self if options == self._options() else type(self)(**options)

    def _check(self, x: Tensor, name: str) -> None:
        """Raise unless the shape, layout and dtype of `x` suit this manifold. Reads no values."""
        if not (x.is_floating_point() or x.is_complex()):
            raise TypeError(f"{name} has dtype {x.dtype}: convert it with .float() or .double()")
        if x.layout != torch.strided:
            raise ValueError(
                f"{name} is a sparse tensor, and {type(self).__name__} holds dense ones: use "
                "manifold=stiefel.SparseSupport() to train its stored entries, or .to_dense()"
            )

    def _tolerance(self, dtype: torch.dtype) -> float:
        """The largest residual that counts as rounding, also in a weight saved with few digits."""
        return max(1e-3, 2 * torch.finfo(dtype).eps)

    def _off_message(self, name: str, residual: float, remedy: str) -> str:
        return f"{name} is not on {type(self).__name__} (residual {residual:.1e}): {remedy}"

    def _coordinates(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """On a flat manifold, a writable view of the free numbers of `x`, and their gradient."""
        return x, grad

    def _confine_(self, coordinates: Tensor) -> None:  # noqa: B027
        """Undo what a rule has done to the `_coordinates` that aren't free."""

    def _mean_square(self, x: Tensor, g: Tensor) -> Tensor:
        """Adam's second moment: the mean square of the gradient's entries, one value a matrix."""
        return self.gradient(x, g).abs().square().mean(_matrix_dims(x), keepdim=True)

    def _step(
        self,
        x: Tensor,
        g: Tensor,
        m: Tensor | None,
        rule: _Momentum,
        size: float | Tensor,
        careful: bool,
    ) -> _Proposal:
        """One step of length `size` against the Euclidean gradient `g`, with momentum `m`.

        It changes no argument and reads nothing from the device. A `careful` step needs no
        `_accept`, and copes with any finite gradient and with a start within `_tolerance`.
        """
        if careful:
            x = self._polish(x)
        direction = self.gradient(x, g)
        if m is not None:
            m = rule.keep * m + rule.add * direction
            direction = direction + rule.keep * m if rule.nesterov else m
        if rule.spectral:
            direction = self._spectral(x, direction)
        y = self.retract(x, direction * -size)
        if m is not None:
            m = self.transport(x, y, m)
        if careful:
            return _Proposal(y, m)
        return _Proposal(y, m, self.residual(x).max() + (0 * g).sum().abs() + (0 * y).sum().abs())

    def _spectral(self, x: Tensor, v: Tensor) -> Tensor:
        """Muon's direction for the gradient `v`: the tangent part of its matrix sign."""
        return self.tangent(x, matrix_sign(torch.atleast_2d(v)).reshape(v.shape))

    def _polish(self, x: Tensor) -> Tensor:
        """`project` for a point that is off only by rounding."""
        return self.project(x)

    def _accept(self, proposal: _Proposal, doubt: float) -> Tensor | None:
        """The proposal's final point, or None if the step must be taken again with care."""
        return proposal.point if doubt <= 64 * torch.finfo(proposal.point.dtype).eps else None

    def _cayley_spin(self) -> float | None:
        """The `spin` of `_linalg.cayley`, if that is all `_step` does: a kernel may then do it."""
        return None


def _matrix_dims(x: Tensor) -> tuple[int, ...]:
    return (-2, -1) if x.ndim >= 2 else tuple(range(x.ndim))
