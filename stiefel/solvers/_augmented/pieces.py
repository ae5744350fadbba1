"""The user's `penalty` and `constraints`, all read as terms h(c(x))."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._numerics.vectors import dot, gaussian
from ...penalties import L21, Box, Term, _Norm, _Sum
from .._space import Parts, Space
from .._unknowns import Function, Unknowns
from .pull_backs import Differences, PullBack, by_jacobian, by_vjp


@dataclass
class Piece:
    """One term h(c(x)), with its state in the method.

    Attributes:
        part: the part of x that c is, if it is no function.
        function: c, of x in the form of x0.
        pull_back: gives the gradient of Re⟨w, c(x)⟩, if autograd doesn't.
        sign: of the multipliers that the user sees. A constraint's are minus a subgradient.
        is_set: whether h only confines c, so that ρ must follow the objective.
        spread: about how much the values change over the size of x, which is their unit.
        rho, spread: have a number for each of the term's `_units`.
        growth: the factor by which ρ has been raised.
    """

    name: str
    term: Term
    part: int | None = None
    function: Any = None
    pull_back: PullBack | None = None
    sign: int = 1
    is_set: bool = False
    multiplier: Any = None
    rho: Any = None
    spread: Any = None
    growth: float = 1.0

    def stiffen(self, factor: float) -> None:
        self.rho, self.growth = self.rho * factor, self.growth * factor

    def values(self, unknowns: Unknowns, x: Parts, given: Any = None) -> Tensor:
        """c(x). Autograd follows it if `given` is `x` in the form of x0, with leaves for parts."""
        if self.part is not None:
            return unknowns.times_units(x)[self.part]
        if given is None or self.pull_back is not None:
            return _as_values(self.function(unknowns.export(x)), x[0], self.name).detach()
        values = _as_values(self.function(given), x[0], self.name)
        if not values.requires_grad:
            raise ValueError(
                f"the value of {self.name} is detached from x: use only torch operations"
            )
        return values

    def random_slope(self, unknowns: Unknowns, x: Parts, seed: int) -> Parts:
        """The gradient of a random combination of the values."""
        with torch.enable_grad():
            leaves = x if unknowns.numpy else [a.detach().requires_grad_() for a in x]
            given = None if unknowns.numpy else unknowns.pack(unknowns.tensors(leaves))
            c = self.values(unknowns, leaves, given)
        weights = gaussian(c, torch.Generator().manual_seed(seed))
        if self.pull_back is not None:
            return self.pull_back(x, weights)
        return torch.autograd.grad(c, leaves, weights, True, materialize_grads=True)

    def respond(self, c: Tensor) -> tuple[Tensor, float]:
        """The next multiplier, which is the gradient in c of the smoothed term, and its value."""
        estimate, tangent = self.term._respond(c, self.multiplier, self.rho)
        change = estimate.detach() - self.multiplier
        return estimate, tangent.item() - dot(change, change / self.rho) / 2


def pieces_of(unknowns: Unknowns, space: Space, penalty: Any, constraints: Any) -> list[Piece]:
    """The constraints and then the terms. Raises unless each suits what it is applied to."""
    is_one = isinstance(constraints, Mapping) or not isinstance(constraints, Iterable)
    listed = [constraints] if constraints and is_one else constraints or ()
    pieces = [_constraint(unknowns, c, f"constraints[{i}]") for i, c in enumerate(listed)]
    per_part = isinstance(penalty, tuple | list)
    for i, given in enumerate(unknowns.matching(penalty, "penalty")):
        for term in _terms(given):
            if term.of is None:
                pieces.append(Piece(unknowns.names[i], term, part=i))
            elif per_part or i == 0:
                pieces.append(_composed(unknowns, term))
    for piece in pieces:
        if piece.part is not None:
            _require_suitable(unknowns, space, piece, piece.part)
    return pieces


def plain_penalties(pieces: list[Piece], parts: int) -> list[_Norm | None] | None:
    """Each part's own L1 or L21, if there is nothing else, so that the proximal method applies."""
    found: list[_Norm | None] = [None] * parts
    for piece in pieces:
        if piece.part is None or not isinstance(piece.term, _Norm) or found[piece.part]:
            return None
        found[piece.part] = piece.term
    return found


def _terms(given: Any) -> tuple[Term, ...]:
    if given is None or isinstance(given, _Sum):
        return () if given is None else given.terms
    if not isinstance(given, Term):
        raise TypeError(
            f"penalty must be stiefel.L1, L21, Max, Box, another Term or a sum of them, not "
            f"{given!r:.80}"
        )
    if given.of is None and given.vjp is not None:
        raise ValueError("vjp is the derivative of of=, and this term has none: leave it out")
    return (given,)


def _composed(unknowns: Unknowns, term: Term) -> Piece:
    name = f"{type(term).__name__}'s of(x)"
    piece = Piece(name, term, function=unknowns.adapt(term.of, "of", 1))
    if term.vjp is not None:
        piece.pull_back = by_vjp(unknowns, term.vjp)
    elif unknowns.numpy:
        piece.pull_back = Differences(unknowns, partial(piece.values, unknowns), "vjp")
    return piece


def _constraint(unknowns: Unknowns, given: Any, name: str) -> Piece:
    """One of SciPy's dicts or objects, which are known by their attributes."""
    if isinstance(given, Mapping):
        if given.get("type") not in ("eq", "ineq") or given.keys() - {"type", "fun", "jac", "args"}:
            raise _unknown(given, name)
        box, extra = Box(0, 0 if given["type"] == "eq" else None), tuple(given.get("args", ()))
        fun = _with_arguments(unknowns, given.get("fun"), f'{name}["fun"]', extra)
        return _bounded(unknowns, name, box, fun, given.get("jac"), extra)
    if not (hasattr(given, "lb") and hasattr(given, "ub")):
        raise _unknown(given, name)
    if np.any(given.keep_feasible):
        raise ValueError(
            f"{name} has keep_feasible, and the iterates meet a constraint only in the end: "
            "leave that out, and let fun return inf where it is not defined"
        )
    lower, upper = (np.squeeze(b) if np.size(b) == 1 else np.array(b) for b in (given.lb, given.ub))
    if hasattr(given, "fun"):
        fun = unknowns.adapt(given.fun, f"{name}.fun", 1)
        return _bounded(unknowns, name, Box(lower, upper), fun, given.jac)
    if unknowns.several:
        raise ValueError(
            f"{name} can't tell which part of x0 it is for: use penalty=stiefel.Box(..., of=...)"
        )
    x = unknowns.start[0]
    if hasattr(given, "A"):
        return _linear(unknowns, name, Box(lower, upper), given.A)
    lower, upper = (b.reshape(x.shape) if b.shape == (x.numel(),) else b for b in (lower, upper))
    return Piece(name, Box(lower, upper), part=0, sign=-1)


def _bounded(
    unknowns: Unknowns, name: str, box: Box, fun: Function, jac: Any, extra: tuple[Any, ...] = ()
) -> Piece:
    piece = Piece(name, box, function=fun, sign=-1)
    if unknowns.numpy and (jac is None or isinstance(jac, str)):
        piece.pull_back = Differences(unknowns, partial(piece.values, unknowns), "jac")
    elif unknowns.numpy:
        jacobian = _with_arguments(unknowns, jac, f"{name}'s jac", extra)
        piece.pull_back = by_jacobian(unknowns, jacobian, name)
    return piece


def _with_arguments(unknowns: Unknowns, given: Any, name: str, extra: tuple[Any, ...]) -> Function:
    function = unknowns.adapt(given, name, 1, len(extra))
    return lambda x: function(x, *extra)


def _linear(unknowns: Unknowns, name: str, box: Box, matrix: Any) -> Piece:
    """Bounds on A times the entries of x, row by row."""
    x = unknowns.start[0]
    if matrix.shape[1] != x.numel():
        raise ValueError(
            f"the matrix of {name} has {matrix.shape[1]} columns: it needs one for each of the "
            f"{x.numel()} entries of x0"
        )
    if unknowns.numpy:
        return _bounded(unknowns, name, box, lambda v: matrix @ v.ravel(), lambda _: matrix)
    if hasattr(matrix, "tocoo"):
        entries = matrix.tocoo()
        rows, columns = (torch.tensor(k, device=x.device).long() for k in entries.coords)
        values, zeros = torch.tensor(entries.data).to(x), x.new_zeros(matrix.shape[0])

        def apply(v: Tensor) -> Tensor:
            return zeros.index_add(0, rows, values * v.reshape(-1)[columns])

        return _bounded(unknowns, name, box, apply, None)
    dense = torch.tensor(np.asarray(matrix)).to(x)
    return _bounded(unknowns, name, box, lambda v: dense @ v.reshape(-1), None)


def _unknown(given: Any, name: str) -> ValueError:
    return ValueError(
        f'{name} must be a dict as in SciPy, with "type" ("eq" or "ineq"), "fun", and perhaps '
        f'"jac" and "args", or a NonlinearConstraint, LinearConstraint or Bounds, not {given!r:.80}'
        + ": pass a term as penalty="
        * isinstance(given, Term | _Sum)
    )


def _as_values(values: Any, like: Tensor, name: str) -> Tensor:
    """What c returned, as a tensor in the precision of x."""
    if isinstance(values, list | tuple) and any(isinstance(v, Tensor) for v in values):
        values = torch.cat([torch.as_tensor(v, device=like.device).ravel() for v in values])
    values = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if not values.numel():
        raise ValueError(f"{name} gives no values: leave it out")
    if values.dtype == torch.bool:
        raise TypeError(f"{name} must give real numbers: c(x) for c(x) = 0 or c(x) ≥ 0")
    real = like.dtype.to_real()
    return values.to(like.device, real.to_complex() if values.is_complex() else real).resolve_conj()


def _require_suitable(unknowns: Unknowns, space: Space, piece: Piece, i: int) -> None:
    """Raise unless a term on part `i` itself has a value there, and can be met exactly."""
    h, factor, x, name = piece.term, space.factors[i], unknowns.start[i], unknowns.names[i]
    entrywise = factor.linear and "tangent" not in factor.overridden
    if not entrywise and factor.linearize(x) is None:
        raise ValueError(
            f"a penalty needs the equations of the manifold, and {factor.manifold!r} gives "
            "none: write its method equations(x), or pass of=lambda x: x, whose zeros are inexact"
        )
    numbers = vars(h).values() if isinstance(h, _Norm | Box) else ()
    if unknowns.patterns[i] is not None and (
        isinstance(h, L21) or any(map(torch.is_tensor, numbers))
    ):
        raise ValueError(
            f"the penalty {h!r:.60} needs dense rows, and {name} is sparse: use .to_dense() "
            "with manifold=stiefel.SparseSupport(mask)"
        )
    h._require_fit(x, name)
    if factor.of_spans and isinstance(h, _Norm | Box):
        mixed = x.ndim - (2 if x.shape[-2] < x.shape[-1] else 1)
        if not isinstance(h, L21) or h.dim % x.ndim != mixed:
            raise ValueError(
                f"the penalty {h!r:.60} changes with the basis of a subspace, so it has no value "
                "on Grassmann: use manifold=stiefel.Stiefel()"
            )
