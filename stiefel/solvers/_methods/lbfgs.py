"""Limited-memory BFGS."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._kernel.pairs import Pairs
from ..._numerics.vectors import dot
from .._goal import Goal, Iterate, Iterates
from .._model import Model, Point
from .._result import Status
from .line_search import search

_PAIRS = 7  # more save few iterations, and push the objective's data out of the cache


def lbfgs(model: Model, goal: Goal) -> Iterates:
    """L-BFGS on pairs that stay in the ambient space.

    Transporting every pair would cost more than all the rest, and saves no iterations.
    """
    point = model.evaluate(model.x0)
    yield Iterate(point)
    space = model.space
    x, memory = space.flatten(point.x), model.memory or _empty_memory(model, point)
    model.memory = memory
    while True:
        if not memory.count:
            direction, t = -model.precondition(point, point.covector), None
        else:
            direction, t = memory.descent(point, point.covector), 1.0
            if not space.move_projects:
                direction = space.tangent(point.x, direction)
        step = search(model, point, direction, t, flatness=0.9)
        if isinstance(step, Status):
            if not memory.count:
                yield Iterate(point, moved=False, stuck=True, failure=step)
                return
            memory = model.memory = _empty_memory(model, point)
            continue
        old, point = (x, point.covector), step.point
        yield Iterate(point)
        x = space.flatten(point.x)
        memory.add(point, old, (x, point.covector))


def _empty_memory(model: Model, point: Point) -> "_Memory | Pairs":
    like = point.covector
    if model.objective.precondition is not None or not model.space.isotropic:
        return _Memory(like, _Scaled(model))
    return Pairs(like, _PAIRS) if Pairs.takes(like) else _Memory(like, _Diagonal(like))


class _Diagonal:
    """H₀ = diag(b)⁻¹, where b follows the diagonal of the BFGS update of diag(b).

    This learns what Jacobi's preconditioner knows (Gilbert and Lemaréchal, 1989).
    """

    def __init__(self, like: Tensor) -> None:
        self.b = torch.ones_like(like)

    def update(self, point: Point, s: Tensor, y: Tensor) -> None:
        b = self.b.mul_(dot(y, y / self.b))
        bs = b * s
        # With all of the last term, rounding could take an entry to zero or below.
        b.addcmul_(y, y).addcmul_(bs, bs, value=-0.999 / (dot(s, bs) or 1.0))

    def __call__(self, point: Point, q: Tensor) -> Tensor:
        return q / self.b


class _Scaled:
    """H₀ = γP for the preconditioner or metric P, with the γ that makes y·H₀y = s·y."""

    def __init__(self, model: Model) -> None:
        self.model, self.gamma = model, 1.0

    def update(self, point: Point, s: Tensor, y: Tensor) -> None:
        self.gamma /= dot(y, self(point, y)) or 1.0

    def __call__(self, point: Point, q: Tensor) -> Tensor:
        model = self.model
        return model.precondition(point, model.space.cotangent(point.x, q)) * self.gamma


class _Memory:
    """The last steps S and gradient changes Y, as the rows of two rings, scaled to sᵢ·yᵢ = 1.

    With R the triangle of the sᵢ·yⱼ in which pair i is no newer than pair j, the two loops of
    L-BFGS are six matrix-vector products (Byrd, Nocedal and Schnabel, 1994):

        α = R⁻¹Sg,    r = H₀(g − Yᵀα),    Hg = r + SᵀR⁻ᵀ(α − Yr).
    """

    def __init__(self, like: Tensor, initial: _Diagonal | _Scaled) -> None:
        self.s, self.y = like.new_zeros(2, _PAIRS, len(like))
        self.pairs = list(zip(self.s, self.y, strict=True))
        self.r_inverse = like.new_zeros(_PAIRS, _PAIRS)
        self.eye = torch.eye(_PAIRS, dtype=like.dtype, device=like.device).unbind()
        # Views cost as much as these small products, so each is made once.
        self.rows, self.columns = self.r_inverse.unbind(0), self.r_inverse.unbind(1)
        self.transposes = self.s.T, self.y.T, self.r_inverse.T
        self.initial = initial
        self.count = 0

    def add(self, point: Point, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        """The change from one flat point and gradient to that of `point`, if it curves upwards."""
        s, y = new[0] - old[0], new[1] - old[1]
        if not (curvature := dot(s, y)) > 0:
            return
        i = self.count % _PAIRS
        self.count += 1
        s = torch.mul(s, curvature**-0.5, out=self.pairs[i][0])
        y = torch.mul(y, curvature**-0.5, out=self.pairs[i][1])
        # Dropping the oldest pair drops its row from R⁻¹, and its column is zero already.
        self.rows[i].zero_()
        self.columns[i].copy_(self.eye[i].addmv(self.r_inverse, self.s.mv(y), alpha=-1))
        self.initial.update(point, s, y)

    def descent(self, point: Point, g: Tensor) -> Tensor:
        """−Hg."""
        s_t, y_t, r_inverse_t = self.transposes
        alpha = self.r_inverse.mv(self.s.mv(g))
        r = self.initial(point, g.addmv(y_t, alpha, alpha=-1))
        beta = r_inverse_t.mv(alpha.addmv_(self.y, r, alpha=-1))
        return r.addmv_(s_t, beta, beta=-1, alpha=-1)
