"""What a problem is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..manifolds import Manifold, Stiefel
from ..penalties import Term, _Norm, _Sum
from ..solvers import Result, Status, minimize
from ..solvers._driver import UNPRECONDITIONED


@dataclass(frozen=True, eq=False)
class Answer:
    """What a point means to the person who posed the problem.

    Args:
        solution: the tensor to save, or tensors by name.
        values: numbers, text and lists of them, for result.json and the summary.
        tables: (column names, rows) by name. Each is saved as NAME.csv.
        picture: how to draw the solution: "matrix", "modes", "density", "sphere", "cosines", or,
            from the table of that name, "loadings", "sources", "distances" or "errors".
    """

    solution: Tensor | Mapping[str, Tensor]
    values: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, tuple[Sequence[str], Any]] = field(default_factory=dict)
    picture: str | None = None


@dataclass(frozen=True, eq=False)
class Problem:
    """An objective on a manifold, and a point to start from.

    Each function takes one argument for each tensor of `x0`.

    Args:
        objective: gives a real scalar tensor, without the penalty. It may be None beside one.
        x0: a tensor or a tuple of them.
        manifold: one manifold for all tensors, or a tuple that matches `x0`.
        maximize: whether larger values are better.
        penalty: a term or a sum of them, as for `minimize`. It adds to an objective to minimize.
        precondition: as for `minimize`.
        smooth: false if the objective has kinks or draws random batches. Its gradient then never
            vanishes, so an optimizer lowers its learning rate and takes all its steps.
        scale: optimizers step on objective/scale, so that a learning rate suits data in any units.
        lr_shares: each tensor's learning rate as a multiple of the optimizer's.
        gtol: the gradient norm that counts as converged.
        curvature: a bound on the Hessian's norm, for lr = "auto". The default is an estimate.
        condition: the Hessian's condition number at the solution, for the choice of momentum.
        optimum: the best possible value, if it is known.
        check: says why a point is not the solution, or gives None if it is. It decides whether a
            run that came to rest has converged or stalled. The default compares with `optimum`.
        answer: gives the `Answer` for a point. The default saves the point itself.
        notices: lines to show before the run.
    """

    objective: Callable[..., Tensor] | None
    x0: Tensor | tuple[Tensor, ...]
    manifold: Manifold | tuple[Manifold, ...] = field(default_factory=Stiefel)
    _: KW_ONLY
    maximize: bool = False
    penalty: Term | _Sum | None = None
    precondition: Any = None
    smooth: bool = True
    scale: float = 1.0
    lr_shares: Sequence[float] | None = None
    gtol: float | None = None
    curvature: float | None = None
    condition: float | None = None
    optimum: float | None = None
    check: Callable[..., str | None] | None = None
    answer: Callable[..., Answer] | None = None
    notices: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("x0", "manifold"):
            if isinstance(getattr(self, name), list):
                object.__setattr__(self, name, tuple(getattr(self, name)))
        if not (callable(self.objective) or (self.objective is None and self.penalty is not None)):
            raise TypeError("Problem's first argument is the objective: a function of the point")
        if not self._start or not all(isinstance(x, Tensor) for x in self._start):
            raise TypeError("x0 must be a tensor or a tuple of tensors, such as Stiefel().random()")
        if not all(isinstance(manifold, Manifold) for manifold in self._manifolds):
            raise TypeError("manifold must be a manifold, such as Stiefel(), or a tuple of them")
        if len(self._manifolds) != len(self._start):
            raise ValueError(
                f"x0 has {len(self._start)} tensors for {len(self._manifolds)} manifolds: "
                "give one manifold a tensor"
            )
        if self.lr_shares is not None and len(self.lr_shares) != len(self._start):
            raise ValueError(f"lr_shares needs one number for each of {len(self._start)} tensors")
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale must be positive and finite, not {self.scale}")
        if self.maximize and self.penalty is not None:
            raise ValueError("a penalty adds to an objective to minimize: negate the objective")

    def solve(self, **options: Any) -> Result:
        """Run `minimize` with these keyword `options`. Values have the problem's own sign."""
        if not self.smooth:
            raise ValueError("this objective has kinks or noise: use an optimizer, not a solver")
        result = self._minimize(self._start, **options)
        status, message = result.status, result.message
        if options.get("gtol") is None:
            status, message = self._review(as_tuple(result.x), result.fun, status, message)
        history = {**result.history, "fun": [cost * self._sign for cost in result.history["fun"]]}
        fun = result.fun * self._sign
        return replace(result, fun=fun, history=history, status=status, message=message)

    @property
    def _start(self) -> tuple[Tensor, ...]:
        return as_tuple(self.x0)

    @property
    def _manifolds(self) -> tuple[Manifold, ...]:
        several = isinstance(self.manifold, tuple)
        return as_tuple(self.manifold) * (1 if several else len(self._start))

    @property
    def _sign(self) -> int:
        return -1 if self.maximize else 1

    def _cost(self, *x: Tensor) -> Tensor:
        """The smooth part of what is minimized."""
        assert self.objective is not None
        return -self.objective(*x) if self.maximize else self.objective(*x)

    def _total(self, *x: Tensor) -> Tensor:
        """All that is minimized."""
        if self.penalty is None:
            return self._cost(*x)
        return self.penalty(*x) if self.objective is None else self._cost(*x) + self.penalty(*x)

    @property
    def _has_kinks(self) -> bool:
        """Whether it has a penalty, other than one of weight zero."""
        is_zero = isinstance(self.penalty, _Norm) and not self.penalty._typical
        return self.penalty is not None and not (is_zero and self.objective is not None)

    def _minimize(self, x: tuple[Tensor, ...], **options: Any) -> Result:
        own: dict[str, Any] = {"penalty": self.penalty, "gtol": self.gtol}
        method = options.get("method")
        if method not in (None, "proximal") and not self._has_kinks:
            own["penalty"] = None
        if method not in UNPRECONDITIONED and own["penalty"] is None:
            own["precondition"] = self.precondition
        cost = None if self.objective is None else self._cost
        if method == "subgradient":
            cost, own["penalty"] = self._total, None
        if isinstance(self.x0, tuple):
            return minimize(cost, x, self._manifolds, **{**own, **options})
        return minimize(cost, x[0], self._manifolds[0], **{**own, **options})

    def _review(
        self, x: tuple[Tensor, ...], cost: float, status: Any, message: str
    ) -> tuple[Any, str]:
        """The status and message of a run that ended at `x`, corrected by `check` or `optimum`."""
        if status not in (Status.CONVERGED, Status.STALLED):
            return status, message
        if self.check is not None:
            objection = self.check(*x)
        elif self.optimum is not None:
            gap = cost - self.optimum * self._sign
            close = gap <= 10 * precision(x[0].dtype) * max(abs(self.optimum), 1e-3 * self.scale)
            objection = None if close else f"the objective rests {gap:.1e} from its known optimum"
        else:
            return status, message
        if objection:
            return Status.STALLED, objection
        if status == Status.STALLED:
            message = "rounding ended the search, at the known solution"
        return Status.CONVERGED, message


def precision(dtype: torch.dtype) -> float:
    """The relative tolerance on the gradient's norm in this dtype."""
    return 1e-8 if torch.finfo(dtype).eps < 1e-10 else 1e-5


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)
