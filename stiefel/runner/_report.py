"""What the command prints."""

import os
import shlex
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ._config import bundled, readable
from ._folder import RESULT_KEYS

_HEADLINES = {
    "converged": "converged",
    "finished": "took all its steps",
    "max_iter": "did NOT converge within optimizer.steps",
    "max_time": "did NOT converge within optimizer.max_time",
    "stalled": "did NOT converge: it stalled",
    "non_finite": "FAILED",
    "interrupted": "was interrupted",
}
_SHOWN = 8  # items of a list


def note(text: str) -> None:
    print(readable(text), file=sys.stderr)


def one_line(error: BaseException) -> str:
    """An error's cause, with its place if that is in a user's problem."""
    text = " ".join(str(error).split())
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    places = [
        f"{Path(frame.f_code.co_filename).name}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("stiefel_problem_")
    ]
    if places or not isinstance(error, ValueError | TypeError | OSError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return f"{places[-1]}: {text}" if places else text


def argument(folder: Path) -> str:
    """A folder as it must be typed: `pca` alone would mean the bundled experiment."""
    text = str(folder)
    if text in bundled() or text.startswith("-"):
        text = os.path.join(os.curdir, text)
    if os.name != "nt" and readable(text) != text:  # only these quotes can spell any byte
        return "$'" + readable(text.replace("\\", "\\\\").replace("'", "\\'")) + "'"
    return f'"{text}"' if os.name == "nt" else shlex.quote(text)


def resuming(folder: Path) -> str:
    return f"stiefel run {argument(folder)} --resume"


def assignments(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {_value(value)}" for key, value in point.items())


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def summary(result: Mapping[str, Any], folder: Path) -> str:
    """A few lines on a run's result."""
    status = result["status"]
    rows = [
        ("objective", _value(result["objective"], 12)),
        ("residual", _value(result["residual"], 2)),
        ("steps", f"{result['steps']:,} in {result['seconds']:.2f} s"),
    ]
    if result["optimum"] is not None:
        rows.insert(1, ("optimum", f"{result['optimum']:.12g} (gap {_value(result['gap'], 2)})"))
    rows += [(key, _value(value)) for key, value in result.items() if key not in RESULT_KEYS]
    rows.append(("saved in", readable(str(folder))))
    if status in ("interrupted", "max_time"):
        rows.append(("to go on", resuming(folder)))
    elif status == "max_iter":
        more = max(2 * result["steps"], 1000)
        rows.append(("to go on", f"{resuming(folder)} --set optimizer.steps={more}"))
    name = Path(result["problem"]).name
    headline = f"{name}: {result['optimizer']} {_HEADLINES[status]} ({result['message']})"
    return f"{headline}\n{table([('', *row) for row in rows])}"


def ranking(result: Mapping[str, Any], folder: Path) -> str:
    """A sweep's runs, best first."""
    keys = list(result["runs"][0]["settings"])
    digits = {"objective": 10, "grad_norm": 2, "steps": 9, "seconds": 3}
    rows = [["rank", "run", *keys, "status", *digits]]
    for rank, run in enumerate(result["runs"], 1):
        settings = [_value(value) for value in run["settings"].values()]
        measures = [_value(run[key], count) for key, count in digits.items()]
        rows.append([str(rank), run["run"], *settings, run["status"], *measures])
    more = f": go on with `{resuming(folder)}`" * (result["status"] == "interrupted")
    return f"{table(rows)}\nsaved in {readable(str(folder))}{more}"


def _value(value: Any, digits: int = 9) -> str:
    if isinstance(value, list):
        items = [f"[{_value(v)}]" if isinstance(v, list) else _value(v) for v in value[:_SHOWN]]
        return ", ".join(items + [f"... ({len(value)} in all)"] * (len(value) > _SHOWN))
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return "-" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
