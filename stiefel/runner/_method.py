"""The [optimizer] table: which method runs, and with what settings."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .. import optim
from ..manifolds import Manifold
from ..manifolds.base import geometry_of
from ..optim._groups import ADDED
from ..penalties import Box
from ..problems import Problem
from ._config import Config
from ._seeds import reseed
from ._settings import Setting, bind, convert, settings_of, unknown

Solver = Literal["bb", "cg", "lbfgs", "trust-region", "proximal", "subgradient"]
SOLVERS: tuple[str, ...] = get_args(Solver)
OPTIMIZERS: dict[str, Any] = {name: getattr(optim, name) for name in optim.__all__}

# The share of lr that is left at the fraction t of the steps.
_SCHEDULES = {
    "constant": lambda t: 1.0,
    "cosine": lambda t: (1 + math.cos(math.pi * t)) / 2,
    "linear": lambda t: 1 - t,
    "exponential": lambda t: 1e-6**t,
}
_HARD = 1e4  # the condition number past which momentum needs over about 4,000 steps

_COMMON = {
    "name": Setting(str, None),
    "steps": Setting(int, 10_000),
    "gtol": Setting(float, None),
    "max_time": Setting(float, None),
    "restarts": Setting(int, 0),
}
_OF_SOLVERS = {"precondition": Setting(bool, True)}
_OF_OPTIMIZERS = {
    "lr": Setting(float | Literal["auto"], "auto"),
    "schedule": Setting(Literal["constant", "cosine", "linear", "exponential"], None),
    "warmup": Setting(int, 0),
    "fallback": Setting(Solver, None),
}


@dataclass(frozen=True)
class Method:
    """An optimizer or solver, its limits, and its own `options`."""

    name: str
    steps: int
    gtol: float | None
    max_time: float | None
    restarts: int
    options: Mapping[str, Any]

    def table(self) -> dict[str, Any]:
        """The table to save. It omits new settings at their defaults, so old runs resume."""
        options = dict(self.options)
        if self.name in OPTIMIZERS:
            defaults = settings_for(self.name)
            for key in ADDED.keys() & options.keys():
                if options[key] == ADDED[key] == defaults[key].default:
                    del options[key]
        return {**{key: getattr(self, key) for key in _COMMON}, **options}

    def optimizer(
        self, x: Iterable[Tensor], manifolds: Iterable[Manifold]
    ) -> torch.optim.Optimizer:
        groups = [{"params": [part], "manifold": m} for part, m in zip(x, manifolds, strict=True)]
        own = {key: value for key, value in self.options.items() if key not in _OF_OPTIMIZERS}
        return OPTIMIZERS[self.name](groups, lr=self.options["lr"], **own)

    def lr(self, step: int) -> float:
        """The learning rate after `step` steps. It keeps no state, so a resumed run needs none."""
        lr, warmup = self.options["lr"], self.options["warmup"]
        if step < warmup:
            return lr * (step + 1) / warmup
        progress = min((step - warmup) / max(self.steps - warmup, 1), 1.0)
        return lr * _SCHEDULES[self.options["schedule"]](progress)


@cache
def settings_for(name: str | None) -> dict[str, Setting]:
    """The keys that [optimizer] takes for this method, or for the default solver."""
    if name is None or name in SOLVERS:
        return {**_COMMON, **_OF_SOLVERS}
    if name not in OPTIMIZERS:
        raise unknown("optimizer", name, [*OPTIMIZERS, *SOLVERS])
    skip = ("params", "lr", "manifold", "maximize", "capturable")
    return {**_COMMON, **_OF_OPTIMIZERS, **settings_of(OPTIMIZERS[name], skip)}


@cache
def all_keys() -> frozenset[str]:
    """The keys that some method takes."""
    return frozenset(key for name in (*OPTIMIZERS, None) for key in settings_for(name))


def requested(config: Config) -> dict[str, Any]:
    """The checked values that the config gives in [optimizer].

    When --set or a sweep names the method, the file's settings hold as far as that method takes
    them, and no fallback stands in for it. A solver tolerates an `lr` beside its name, so that
    the name is all that a config has to change.
    """
    given = config.table("optimizer")
    name = convert(given["name"], str, "optimizer.name") if "name" in given else None
    settings = settings_for(name)
    switched = name is not None and "optimizer.name" not in config.inherited
    for key in list(given):
        inherited = f"optimizer.{key}" in config.inherited
        foreign = key in all_keys() and key not in settings
        if switched and inherited and (foreign or key == "fallback"):
            del given[key]
        elif foreign and name and key in ("lr", "fallback") and (inherited or switched):
            settings = {**settings, key: _OF_OPTIMIZERS[key]}
        elif foreign:
            takers = [other for other in (*OPTIMIZERS, *SOLVERS) if key in settings_for(other)]
            raise ValueError(
                f"optimizer.{key} is not a setting of {name or 'the default solver'}: leave it "
                f"out, or set optimizer.name to one of {', '.join(takers)}"
            )
    values = bind(settings, given, "optimizer.")
    for key in given:
        if type(values[key]) in (int, float) and not 0 <= values[key] < math.inf:
            raise ValueError(f"optimizer.{key} must be finite and at least 0, not {values[key]}")
    return {key: values[key] for key in given}


def resolve(
    given: dict[str, Any], problem: Problem, earlier: Mapping[str, Any]
) -> tuple[Method, list[str]]:
    """The method with every choice made for `problem`, and notices of what was chosen.

    A deadline decides how well a set-up knows the curvature and the condition number, so a resumed
    run takes the choices that rest on them from its `earlier` table.
    """
    notices = []
    name = given.get("name") or _default(problem)
    hard = (problem.condition or 0) > _HARD
    if earlier:
        hard = earlier.get("name") == given.get("fallback")
    if name in SOLVERS:
        if given.get("lr", "auto") != "auto":
            notices.append(f"optimizer.lr is not used: {name} picks its own step sizes")
    elif given.get("fallback") and hard:
        known = _HARD < (problem.condition or 0) < math.inf
        notices.append(
            f"this problem {'is' if known else 'may be'} too badly conditioned for {name}, so "
            f"{given['fallback']} runs instead (--set optimizer.name={name} insists)"
        )
        name = given["fallback"]
    if name in SOLVERS:
        _require_solvable(name, problem)
    elif any(
        isinstance(term, Box) for term in getattr(problem.penalty, "terms", [problem.penalty])
    ):
        raise ValueError(f"{name} can't keep to a Box: set optimizer.name to lbfgs")
    values = {key: given.get(key, default) for key, (_, default) in settings_for(name).items()}
    values["name"] = name
    values.pop("fallback", None)
    if name in OPTIMIZERS:
        chosen = (
            _tuned(name, problem, values) if values["lr"] == "auto" else {"schedule": "constant"}
        )
        if "momentum" in chosen:
            chosen |= {key: earlier[key] for key in ("lr", "momentum") if key in earlier}
        if "momentum" in given or "dampening" in given:
            chosen.pop("nesterov", None)
        values |= {key: value for key, value in chosen.items() if key == "lr" or key not in given}
    common = {key: values.pop(key) for key in _COMMON}
    return Method(**common, options=values), notices


def _default(problem: Problem) -> str:
    if not problem.smooth:
        return "StiefelAdam"
    if problem.penalty is None:
        return "lbfgs"
    return problem._minimize(problem._start, max_iter=0, escape_saddles=False).method


def _require_solvable(name: str, problem: Problem) -> None:
    if not problem.smooth:
        raise ValueError(
            f"{name} needs a smooth objective, and this one has kinks or noise: set "
            "optimizer.name to an optimizer, such as StiefelAdam"
        )
    if problem.penalty is not None:  # which raises if the method can't take these terms
        problem._minimize(problem._start, method=name, max_iter=0, escape_saddles=False)


def _tuned(name: str, problem: Problem, values: dict[str, Any]) -> dict[str, Any]:
    """The lr, schedule and perhaps momentum that lr = "auto" chooses for this optimizer."""
    if any(x.layout != torch.strided for x in problem._start):
        raise ValueError('lr = "auto" is for dense tensors, and x0 is sparse: give optimizer.lr')
    if issubclass(OPTIMIZERS[name], optim.RiemannianSGD):
        smooth = problem.smooth and not problem._has_kinks
        # Nesterov's constants, with half the step because the canonical metric doubles rotations.
        lr = problem.scale / (2 * (problem.curvature or _curvature(problem)))
        root = math.sqrt(2 * (problem.condition or 200))
        momentum = min(max(1 - 2 / (root + 1), 0.5), 0.995)
        schedule = "constant" if smooth else "cosine"
        return {
            "lr": _round(lr),
            "momentum": round(momentum, 4),
            "nesterov": True,
            "schedule": schedule,
        }
    # Adam moves each entry, column or matrix by about lr, and Muon turns a matrix by lr radians.
    sizes = []
    for x, geometry in zip(problem._start, map(geometry_of, problem._manifolds), strict=True):
        by_entry = geometry.linear or values.get("scale", "entry") == "entry"
        count = 1 if by_entry else geometry.entries(x, values["scale"])
        sizes.append(float(x.abs().square().mean().sqrt()) * count**0.5 or 1.0)
    lr = 0.1 * (1 if issubclass(OPTIMIZERS[name], optim.StiefelMuon) else min(sizes))
    return {"lr": _round(lr), "schedule": "cosine"}


def _curvature(problem: Problem) -> float:
    """A bound on the Riemannian Hessian at the start: the Euclidean one's norm plus the gradient's.

    The first comes from power iteration on differences of gradients, which every objective has.
    """

    def gradient(x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        parts = zip(x.split([p.numel() for p in start]), start, strict=True)
        point = [(v if p.is_complex() else v.real).view(p.shape).to(p.dtype) for v, p in parts]
        reseed(0)  # the same batch each time
        return torch.autograd.grad(cost(*point), x)[0]

    start, cost = problem._start, problem._total if problem.objective is None else problem._cost
    x = torch.cat([p.detach().flatten() for p in start])
    reach = math.sqrt(torch.finfo(x.dtype).eps) * (float(x.norm()) or 1.0)
    g = gradient(x)
    v = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(0)).to(x)
    for _ in range(20):
        v = gradient(x + v * (reach / (float(v.norm()) or 1.0))) - g
    return float(v.norm()) / reach + float(g.norm()) / (float(x.norm()) or math.inf) or 1.0


def _round(lr: float) -> float:
    """`lr` to two digits, so that a measurement's last bits don't change the resolved config."""
    return float(f"{lr:.1e}")
