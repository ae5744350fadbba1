"""Limited-memory BFGS."""

import torch
from torch import Tensor

from ._line_search import search
from ._problem import Iterates, Point, Problem
from ._result import Status
from ._space import dot

_PAIRS = 10


class _Memory:
    """The last steps S and gradient changes Y, as rows in a ring.

    With R the triangle of sᵢ·yⱼ in which pair i is no newer than pair j, and D its diagonal, the
    two loops of L-BFGS are six matrix-vector products (Byrd, Nocedal and Schnabel, 1994):

        α = R⁻¹Sg,    r = H₀(g − Yᵀα),    Hg = r + SᵀR⁻ᵀ(Dα − Yr).
    """

    def __init__(self, like: Tensor) -> None:
        self.s, self.y = like.new_zeros(2, _PAIRS, len(like))
        self.r_inverse = like.new_zeros(_PAIRS, _PAIRS)
        self.d = like.new_zeros(_PAIRS)
        self.count = 0
        self.gamma = 1.0

    def add(self, s: Tensor, y: Tensor, sy: float) -> None:
        i = self.count % _PAIRS
        self.count += 1
        self.s[i], self.y[i], self.d[i] = s, y, sy
        # Dropping the oldest pair drops its row and column from R⁻¹ as it does from R.
        self.r_inverse[i] = 0
        self.r_inverse[:, i] = 0
        self.r_inverse[:, i] = self.r_inverse.mv(self.s.mv(y)) / -sy
        self.r_inverse[i, i] = 1 / sy

    def direction(self, problem: Problem, point: Point) -> Tensor:
        g = point.covector
        alpha = self.r_inverse.mv(self.s.mv(g))
        q = problem.space.cotangent(point.x, torch.addmv(g, self.y.T, alpha, alpha=-1))
        r = problem.precondition(point, q) * self.gamma
        beta = self.r_inverse.T.mv(torch.addmv(self.d * alpha, self.y, r, alpha=-1))
        return problem.space.tangent(point.x, torch.addmv(r, self.s.T, beta, beta=-1, alpha=-1))


def lbfgs(problem: Problem) -> Iterates:
    """L-BFGS in the ambient space, with the direction projected on the tangent space."""
    point = problem.evaluate(problem.x0)
    yield point
    memory = _Memory(point.covector)
    while True:
        if memory.count:
            direction = memory.direction(problem, point)
        else:
            direction = -problem.precondition(point, point.covector)
        step = search(problem, point, direction, 1.0 if memory.count else None, flatness=0.9)
        if isinstance(step, Status):
            if not memory.count:
                return step
            memory = _Memory(point.covector)
            continue
        old, point = point, step.point
        yield point
        s, y = direction * step.t, point.covector - old.covector
        sy = dot(s, y)
        if sy > 0:
            memory.add(s, y, sy)
            memory.gamma = sy / dot(
                y, problem.precondition(point, problem.space.cotangent(point.x, y))
            )
