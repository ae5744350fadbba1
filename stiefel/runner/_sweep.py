"""A grid of runs, each in a numbered folder, and their ranking."""

import json
import math
from pathlib import Path
from typing import Any

from .. import io
from . import _config, _folder, _report, _run
from ._config import Config
from ._experiment import Plan

_MEASURES = ("status", "objective", "grad_norm", "residual", "steps", "seconds")


class Sweep:
    """The runs of a config's [sweep]. Raises at once if none of them could start."""

    def __init__(self, config: Config) -> None:
        self.keys = list(config.sweep)
        self.runs: list[tuple[dict[str, Any], Plan | Exception]] = []
        for point, member in config.grid():
            try:
                self.runs.append((point, Plan.of(member)))
            except Exception as error:
                self.runs.append((point, error))
        self.plans = [plan for _, plan in self.runs if isinstance(plan, Plan)]
        self._require_one()
        self.config = self._resolved(config)
        _config.require_storable(self.config)
        self.digests: dict[Path, str] = {}  # of the data files, as the last run read them

    def _require_one(self) -> None:
        """Raise the first run's error unless some run's problem can be built from its data."""
        first: Exception | None = None
        for _, plan in self.runs:
            try:
                if isinstance(plan, Exception):
                    raise plan
                with plan.prepared(trial=True):
                    return
            except Exception as error:
                first = first or error
        assert first is not None
        raise first

    def run(self, folder: Path, stop: _run.Stop) -> dict[str, Any]:
        """Run in a claimed folder, going on with whatever it holds. Returns the result."""
        if _folder.holds_run(folder):
            _run.changes(folder, self.config)
            self._require_resumable(folder)
        _folder.begin(folder, _config.dumps(self.config), "sweep.csv")
        rows = []
        for number, (point, plan) in enumerate(self.runs, 1):
            member = self._member(folder, number)
            _report.note(f"run {number} of {len(self.runs)}: {_report.assignments(point)}")
            result = self._attempt(plan, member, stop)
            measures = {key: result.get(key) for key in (*_MEASURES, "maximize", "message")}
            rows.append({"run": member.name, "settings": point, **measures})
            if stop.number:
                break
        rows = self._rank(folder, rows)
        best = {key: rows[0][key] for key in _MEASURES}
        if stop.number:
            best["status"] = "interrupted"
        _folder.write_result(folder, {**best, "best": rows[0]["run"], "runs": rows})
        return _folder.read_result(folder)

    def _member(self, folder: Path, number: int) -> Path:
        return folder / f"{number:0{max(3, len(str(len(self.runs))))}}"

    def _require_resumable(self, folder: Path) -> None:
        """Raise unless every saved run can go on, before a refusal is ranked as a failed run."""
        for number, (_, plan) in enumerate(self.runs, 1):
            member = self._member(folder, number)
            if not _folder.holds_run(member):
                continue
            try:
                if isinstance(plan, Exception):
                    raise plan
                with plan.prepared(member, trial=True) as experiment:
                    _run.recall(experiment, member)
            except Exception as error:
                raise ValueError(
                    f"run {number} can't resume, so {folder} stays as it is: "
                    f"{_report.one_line(error)}"
                ) from error

    def _attempt(self, plan: Plan | Exception, folder: Path, stop: _run.Stop) -> dict[str, Any]:
        """Run one plan, and return its result or its failure. Only a disk's error is raised."""
        began = False
        try:
            if isinstance(plan, Exception):
                raise plan
            with plan.prepared(folder) as experiment, _folder.claimed(folder):
                began = True
                self._note_changes(plan.files, experiment.digests)
                return _run.run(experiment, folder, stop)
        except Exception as error:
            if began and isinstance(error, OSError) and error.errno:
                raise
            _report.note(f"run {int(folder.name)} failed: {_report.one_line(error)}")
            return _run.failure(error)

    def _note_changes(self, files: dict[str, Path], digests: dict[str, str]) -> None:
        """Print which data files have changed. It is no error: a problem may write to its file."""
        for key, path in files.items():
            if self.digests.get(path, digests[key]) != digests[key]:
                _report.note(f"{path} has changed during the sweep: earlier runs had other data")
            self.digests[path] = digests[key]

    def _rank(self, folder: Path, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        rows = sorted(rows, key=_standing)
        header = ["rank", "run", *self.keys, *_MEASURES, "message"]
        cells = (
            [rank, int(row["run"]), *map(_cell, row["settings"].values())]
            + [row[key] for key in (*_MEASURES, "message")]
            for rank, row in enumerate(rows, 1)
        )
        io.write_table(folder / "sweep.csv", header, cells)
        return rows

    def _resolved(self, config: Config) -> dict[str, Any]:
        """The sweep's config with absolute paths, so that it runs again from anywhere."""
        fixed: dict[str, Any] = {}
        axes = {key: [given.value for given in axis] for key, axis in config.sweep.items()}
        for point, plan in self.runs:
            if isinstance(plan, Plan):
                for key, value in _config.flatten(_config.plain(plan.tables())).items():
                    if key in axes:
                        axes[key] = [value if v is point[key] else v for v in axes[key]]
                    elif key in config.values or "." not in key:
                        fixed.setdefault(key, value)
        tables: dict[str, Any] = {}
        for key, value in fixed.items():
            table, _, name = key.rpartition(".")
            (tables.setdefault(table, {}) if table else tables)[name] = value
        return {**tables, "sweep": axes}


def _standing(row: dict[str, Any]) -> tuple[float, bool, int]:
    """A key to rank by: the objective to 9 digits, then convergence, then the fewest steps."""
    if row["objective"] is None or row["status"] == "non_finite":
        return math.inf, row["status"] == "failed", 0
    cost = -row["objective"] if row["maximize"] else row["objective"]
    return float(f"{cost:.8e}"), row["status"] != "converged", row["steps"]


def _cell(value: Any) -> Any:
    return json.dumps(value, default=str) if isinstance(value, bool | list | dict) else value
