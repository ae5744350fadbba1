"""One run: its starts, its records, and what it leaves in its folder."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from .. import __version__, io
from ..problems import Answer
from ..solvers import Status
from ..solvers._starts import improves, restart
from . import _config, _folder, _report
from ._checkpoint import Checkpoint
from ._descent import End, Iterate, Origin, descend, mean_cost
from ._experiment import Experiment
from ._seeds import derived, reseed
from ._settings import brief

# What may differ when a run resumes.
_ADJUSTABLE = {
    "checkpoint_seconds",
    "device",
    *(f"optimizer.{key}" for key in ("steps", "gtol", "max_time", "restarts")),
}
_UNFINISHED = (None, "interrupted", "failed", Status.MAX_TIME)


class Stop:
    """Records SIGINT or SIGTERM, which ask the run to save and stop. `number` is 0 until then."""

    number = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            if self.number and number == signal.SIGINT:  # a second Ctrl-C doesn't wait
                raise KeyboardInterrupt
            self.number = number

        main = threading.current_thread() is threading.main_thread()
        before = {s: signal.signal(s, note) for s in (signal.SIGINT, signal.SIGTERM) if main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def run(experiment: Experiment, folder: Path, stop: Stop) -> dict[str, Any]:
    """Run in a claimed folder, from its checkpoint if it has one. Returns the result."""
    place = Checkpoint(experiment.problem._start, experiment.digests)
    if _folder.holds_run(folder):
        place, result, changed = recall(experiment, folder)
        if result.get("status") not in _UNFINISHED and not changed:
            _report.note(f"{folder} has finished already")
            return result
        _report.note(f"resuming {folder} from step {place.earlier_steps + place.step:,}")
    for notice in experiment.notices:
        _report.note(notice)
    _folder.begin(folder, _config.dumps(experiment.config), "metrics.csv")
    recorder = _Recorder(experiment, folder, place, stop)
    first = place.start, place.step
    try:
        with recorder.bar, stop.listening():
            end = recorder.all_starts()
        if end.status == Status.MAX_TIME and (place.start, place.step) == first:
            _report.note("the set-up left no time for a step: raise optimizer.max_time")
        return _save(experiment, folder, end, place)
    except Exception as error:
        with suppress(OSError):
            _folder.write_result(folder, failure(error))
        raise


def recall(experiment: Experiment, folder: Path) -> tuple[Checkpoint, dict[str, Any], bool]:
    """A saved run's checkpoint and result, and whether its config has changed.

    Raises if `experiment` can't go on with it, and writes nothing.
    """
    changed = changes(folder, experiment.config)
    result = _folder.read_result(folder)
    place = Checkpoint(experiment.problem._start, experiment.digests)
    if (folder / "checkpoint.pt").exists():
        place = Checkpoint.load(folder, experiment.problem._start, experiment.digests)
    return place, result, changed


def changes(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether `config` differs from the folder's. Raises if it does in a key that may not."""
    old = _config.flatten(_config.saved(folder))
    new = _config.flatten({"format": _config.FORMAT, **config})
    differing = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    for key in differing:
        if key not in _ADJUSTABLE:
            was, now = (brief(side[key]) if key in side else "unset" for side in (old, new))
            raise ValueError(
                f"{key} is {was} in {folder} and {now} now: go on with "
                f"`{_report.resuming(folder)}`, or start a new run"
            )
    return bool(differing)


def failure(error: Exception) -> dict[str, Any]:
    """The result of a run that raised."""
    unknown = dict.fromkeys(("objective", "residual", "steps", "seconds"))
    return {"status": "failed", "message": _report.one_line(error), **unknown}


class _Recorder:
    """Watches the iterates: metrics, the progress bar, checkpoints, and reasons to stop."""

    def __init__(self, experiment: Experiment, folder: Path, place: Checkpoint, stop: Stop) -> None:
        self.experiment, self.folder, self.place, self.stop = experiment, folder, place, stop
        self.metrics = _folder.Metrics(folder, place.metrics_bytes)
        self.recorded = bool(place.metrics_bytes)  # whether the next iterate has its row already
        self.began = experiment.began
        self.earlier_seconds = place.seconds
        self.due = self.began
        self.state: Callable[[], dict[str, Any]] = dict
        self.bar = tqdm(
            desc=experiment.method.name,
            total=experiment.method.steps,
            initial=place.step,
            unit="step",
            leave=False,
            disable=None,
        )

    def all_starts(self) -> End:
        """Descend from each start, and return the best end, with the status of any early stop."""
        problem, method, place = self.experiment.problem, self.experiment.method, self.place
        while True:
            seed = derived(self.experiment.config["seed"], place.start)
            origin = Origin(place.x, place.step, place.state)
            last = descend(problem, method, origin, seed, self._watch)
            best = last
            if last.status != Status.NON_FINITE:
                place.x = last.iterate.x  # a solver that is cut short may go back to a lower point
            if place.best is not None:
                earlier = End(Iterate(**place.best["iterate"]), *place.best["outcome"])
                noise = torch.finfo(place.x[0].dtype).eps * abs(last.iterate.cost)
                new, old = self._standing(last), self._standing(earlier)
                best = last if improves(new, old, noise) else earlier
            if last.status in _UNFINISHED or place.start >= method.restarts:
                self._checkpoint()
                return best._replace(status=last.status) if last.status in _UNFINISHED else best
            place.best = {
                "iterate": vars(best.iterate),
                "outcome": (str(best.status), best.message),
            }
            place.start += 1
            place.earlier_steps += place.step
            generator = torch.Generator().manual_seed(seed)
            place.x = tuple(restart(problem._manifolds, problem._start, place.start, generator))
            place.step, place.state = 0, {}
            self.bar.set_description_str(f"{method.name}, restart {place.start}", refresh=False)
            self.bar.reset()

    def _standing(self, end: End) -> tuple[float, str]:
        """What ranks a start's end. One batch of a noisy objective would rank it by luck."""
        problem, seed = self.experiment.problem, self.experiment.config["seed"]
        if end.status == Status.NON_FINITE:
            return math.nan, end.status
        cost = end.iterate.cost if problem.smooth else mean_cost(problem, end.iterate.x, seed)
        return cost, end.status

    def _watch(self, now: Iterate, state: Callable[[], dict[str, Any]]) -> str | None:
        place, clock = self.place, time.perf_counter()
        place.x, place.step, self.state = now.x, now.step, state
        place.seconds = self.earlier_seconds + clock - self.began
        objective = now.cost * self.experiment.problem._sign
        if not self.recorded:
            step, seconds = place.earlier_steps + now.step, round(place.seconds, 6)
            row = step, seconds, objective, now.grad_norm, now.residual, now.lr, place.start
            self.metrics.append(row)
        self.recorded = False
        if not self.bar.disable:
            self.bar.set_postfix_str(f"{objective:.10g}, gradient {now.grad_norm:.1e}", False)
            self.bar.update(now.step - self.bar.n)
        if clock >= self.due:
            self._checkpoint()
        if self.stop.number:
            return "interrupted"
        limit = self.experiment.method.max_time
        return Status.MAX_TIME if limit is not None and clock - self.began >= limit else None

    def _checkpoint(self) -> None:
        place = self.place
        place.metrics_bytes = self.metrics.save()
        replace(place, x=tuple(x.detach() for x in place.x), state=self.state()).save(self.folder)
        self.due = time.perf_counter() + self.experiment.config["checkpoint_seconds"]


def _save(experiment: Experiment, folder: Path, end: End, place: Checkpoint) -> dict[str, Any]:
    problem, now = experiment.problem, end.iterate
    x = tuple(part.detach() for part in now.x)
    answer = Answer(x[0] if len(x) == 1 else {f"x{k}": part for k, part in enumerate(x)})
    if problem.answer is not None and end.status != Status.NON_FINITE:
        reseed(experiment.config["seed"])
        answer = problem.answer(*x)
    _save_solution(answer.solution, folder)
    for name, (header, rows) in answer.tables.items():
        if name in ("metrics", "sweep") or Path(name).name != name:
            raise ValueError(f"an answer's table can't be called {name!r}: choose a plain new name")
        io.write_table(folder / f"{name}.csv", header, rows)

    objective = now.cost * problem._sign
    result = {
        "status": str(end.status),
        "message": end.message,
        "problem": experiment.config["problem"]["name"],
        "optimizer": experiment.method.name,
        "maximize": problem.maximize,
        "objective": objective,
        "optimum": problem.optimum,
        "gap": None if problem.optimum is None else abs(objective - problem.optimum),
        "grad_norm": now.grad_norm,
        "residual": now.residual,
        "steps": place.earlier_steps + place.step,
        "seconds": place.seconds,
        "notices": experiment.notices,
        "tables": [f"{name}.csv" for name in answer.tables],
        "picture": answer.picture,
        "versions": {"stiefel": __version__, "torch": str(torch.__version__)},
        "threads": torch.get_num_threads(),
    }
    for key in answer.values.keys() & _folder.RESULT_KEYS:
        raise ValueError(f"an answer's value can't be called {key!r}: result.json has its own")
    _folder.write_result(folder, {**result, **answer.values})
    return _folder.read_result(folder)


def _save_solution(solution: Tensor | Mapping[str, Tensor], folder: Path) -> None:
    """Save one dense tensor as .npy, and all else as .npz, a sparse tensor as three arrays."""
    arrays: dict[str, Any] = {}
    for name, x in ({"x0": solution} if isinstance(solution, Tensor) else solution).items():
        if x.layout == torch.strided:
            arrays[name] = x.numpy(force=True)
        else:
            x = x.to_sparse_coo().coalesce()
            parts = {"indices": x.indices(), "values": x.values(), "shape": torch.tensor(x.shape)}
            arrays |= {f"{name}.{key}": part.numpy(force=True) for key, part in parts.items()}
    single = isinstance(solution, Tensor) and len(arrays) == 1
    path = folder / ("solution.npy" if single else "solution.npz")
    with _folder.replacing(path) as partial, partial.open("wb") as file:
        if single:
            np.save(file, arrays["x0"])
        else:
            np.savez(file, **arrays)
