"""From a config to a problem and a method: everything that can be checked before any work."""

import hashlib
import importlib.util
import inspect
import math
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from .. import problems
from .._base.devices import require_dtype
from ..manifolds.base import geometry_of
from ..problems import Problem
from ..problems._setup import Deadline, SetUp
from . import _folder
from ._config import Config, bundled, plain, require_storable, saved
from ._method import OPTIMIZERS, Method, all_keys, requested, resolve
from ._progress import setting_up
from ._seeds import reseed
from ._settings import Given, Setting, absolute, bind, brief, convert, settings_of, unknown

TOP = {
    "seed": Setting(int, 0),
    "device": Setting(str, "auto"),
    "dtype": Setting(Literal["float64", "float32"], "float64"),
    "checkpoint_seconds": Setting(float, 2.0),
}
_SUPPLIED = ("dtype", "device")  # to a builder that takes them


@dataclass(frozen=True)
class Plan:
    """A config's values, with their keys and types checked and their files found."""

    top: dict[str, Any]
    name: str
    builder: Callable[..., Problem]
    settings: dict[str, Any]
    method: dict[str, Any]

    @classmethod
    def of(cls, config: Config) -> "Plan":
        given = config.table("problem")
        if "name" not in given:
            raise ValueError(
                "problem.name is missing: give one from `stiefel list`, or FILE.py:build"
            )
        name, builder = find_builder(given.pop("name"))
        settings = problem_settings(builder)
        if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(builder).parameters.values()):
            settings = {key: Setting(Any, None) for key in given} | settings
        _require_placed(config, {"": TOP, "problem.": settings, "optimizer.": all_keys()})
        top = bind(TOP, config.table(""), "")
        if not 0 <= top["seed"] < 2**63:
            raise ValueError(f"seed must be from 0 to 2^63 − 1, not {brief(top['seed'])}")
        top["device"] = _device(top["device"])
        values = bind(settings, given, "problem.")
        for key in given:
            if isinstance(values[key], Path) and not values[key].exists():
                raise FileNotFoundError(f"problem.{key}: there is no file {values[key]}")
        plan = cls(top, name, builder, values, requested(config))
        require_storable(plan.tables())
        return plan

    @property
    def files(self) -> dict[str, Path]:
        """The data files, by setting."""
        return {k: v for k, v in self.settings.items() if isinstance(v, Path) and v.is_file()}

    def tables(self) -> dict[str, Any]:
        return {
            **self.top,
            "problem": {"name": self.name, **self.settings},
            "optimizer": self.method,
        }

    @contextmanager
    def prepared(self, folder: Path | None = None, trial: bool = False) -> Iterator["Experiment"]:
        """The experiment, with the random generators seeded and torch's default dtype set.

        `folder` holds the run that it goes on with, if any. A `trial` only shows that it can
        start, and so spends no time on reference values.
        """
        began = time.perf_counter()
        limit = 0.0 if trial else self.method.get("max_time")
        earlier = saved(folder).get("optimizer", {}) if folder and _folder.holds_run(folder) else {}
        deadline = Deadline(math.inf if limit is None else began + limit)
        dtype, device = getattr(torch, self.top["dtype"]), torch.device(self.top["device"])
        require_dtype(dtype, device)
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            reseed(self.top["seed"])
            with setting_up() as announce:
                with (SetUp(deadline) if trial else SetUp(deadline, announce)).in_force():
                    problem = self._build(dtype, device)
                _try_out(problem)
                method, notices = resolve(self.method, problem, earlier)
            if method.name in OPTIMIZERS:  # its constructor checks its settings
                method.optimizer(
                    [x.detach().requires_grad_() for x in problem._start], problem._manifolds
                )
            tables = plain({**self.tables(), "optimizer": method.table()})
            notices = [*problem.notices, *notices]
            yield Experiment(problem, method, tables, self._digests(), notices, began)
        except SystemExit as end:
            raise _exited(end) from None
        finally:
            torch.set_default_dtype(before)

    def _build(self, dtype: torch.dtype, device: torch.device) -> Problem:
        takes = settings_of(self.builder)
        supplied = {k: v for k, v in zip(_SUPPLIED, (dtype, device), strict=True) if k in takes}
        with nullcontext() if "device" in takes or device.type == "cpu" else device:
            problem = self.builder(**self.settings, **supplied)
        if not isinstance(problem, Problem):
            raise TypeError(
                f"{self.name} returned {type(problem).__name__}: it must return "
                "stiefel.problems.Problem(objective, x0, manifold)"
            )
        return problem

    def _digests(self) -> dict[str, str]:
        """A fingerprint of each data file, so that a run never resumes on other data."""
        digests = {}
        for key, path in self.files.items():
            with path.open("rb") as file:
                digests[key] = hashlib.file_digest(file, "sha256").hexdigest()
        return digests


@dataclass(frozen=True)
class Experiment:
    """A problem and a method, with the resolved config that gives them again."""

    problem: Problem
    method: Method
    config: dict[str, Any]
    digests: dict[str, str]
    notices: list[str]
    began: float  # when its set-up did, by `perf_counter`


def problem_settings(builder: Callable[..., Problem]) -> dict[str, Setting]:
    return settings_of(builder, _SUPPLIED)


def find_builder(given: Given) -> tuple[str, Callable[..., Problem]]:
    """A name that finds the problem from any folder, and its function. This runs a user's file."""
    name = convert(given, str, "problem.name")
    if name in bundled():
        return name, getattr(problems, name)
    file, _, function = (f"{name}:build" if name.endswith(".py") else name).rpartition(":")
    if not file.endswith(".py"):
        raise unknown("problem", name, [*bundled(), "FILE.py:build"])
    path = absolute(file, given.folder)
    if not path.is_file():
        raise FileNotFoundError(f"problem.name: there is no file {path}")
    module_name = f"stiefel_problem_{path.stem}"
    spec = importlib.util.spec_from_loader(module_name, None, origin=str(path))
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:  # for the files beside it, as if it were a script
        sys.path.append(str(path.parent))
    try:  # from the source itself: cached bytecode misses an edit made within a second of the last
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except SystemExit as end:
        raise _exited(end) from None
    if not callable(getattr(module, function, None)):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == module_name]
        raise unknown(f"function in {path.name}", function, own)
    return f"{path}:{function}", getattr(module, function)


def _exited(end: SystemExit) -> BaseException:
    """A user's `sys.exit` as an error, so that it neither ends a sweep nor passes for success."""
    error = RuntimeError(f"the problem called sys.exit({brief(end.code)})")
    return error.with_traceback(end.__traceback__)


def _require_placed(config: Config, tables: Mapping[str, Collection[str]]) -> None:
    """Raise for a key that belongs in another table."""
    for key in sorted(config.values.keys() - {"problem.name"}):
        name = key.rpartition(".")[2]
        homes = [prefix + name for prefix, keys in tables.items() if name in keys]
        if homes and key not in homes:
            where = "" if "." in homes[0] else " It goes above the first table"
            raise ValueError(f"unknown key {key!r}: did you mean {homes[0]}?{where}")


def _device(name: str) -> str:
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise unknown("device", name, ["auto", "cpu", "cuda", "cuda:0", "mps"]) from None
    if device.type == "cpu":
        return "cpu"
    found = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if found and found.type == device.type else 0
    if (device.index or 0) >= count:
        raise ValueError(
            f"device {name} is not available: torch {torch.__version__} finds {count or 'no'} "
            f'{device.type.upper()} devices here. Set device to "cpu" or "auto"'
        )
    return name


def _try_out(problem: Problem) -> None:
    """Raise unless the start is on its manifold and the objective has a gradient there."""
    for x, manifold in zip(problem._start, problem._manifolds, strict=True):
        geometry = geometry_of(manifold)
        geometry.check(x, "x0")
        if not geometry.holds(x.detach(), x.dtype).all():
            residual = float(manifold.residual(x.detach()).max())
            raise ValueError(geometry.off_message("x0", residual, "use manifold.project(x0)"))
    if problem.objective is None:  # `minimize` checks the terms
        problem._minimize(problem._start, max_iter=0, escape_saddles=False)
        return
    value = problem.objective(*(x.detach().requires_grad_() for x in problem._start))
    if not isinstance(value, torch.Tensor) or value.numel() != 1 or not value.is_floating_point():
        found = type(value).__name__
        if isinstance(value, torch.Tensor):
            found = f"a {value.dtype} tensor of shape {tuple(value.shape)}"
        raise TypeError(f"the objective must return a real scalar tensor, not {found}")
    if not value.requires_grad:
        raise ValueError("the objective has no gradient: compute it from its argument, in torch")
    if not value.isfinite():
        raise ValueError(f"the objective is {value.item()} at the start: check the data and x0")
