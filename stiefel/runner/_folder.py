"""The run folder: where it is, who may write to it, and writes that never leave half a file."""

import csv
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

FORMAT = 1
COLUMNS = ("step", "seconds", "objective", "grad_norm", "residual", "lr", "start")
# What every run's result.json has. Any other key is a value of the problem's answer.
RESULT_KEYS = {
    *("format", "status", "message", "problem", "optimizer", "maximize", "objective", "optimum"),
    *("gap", "grad_norm", "residual", "steps", "seconds", "notices", "tables", "picture"),
    *("versions", "threads"),
}
_ROOT = Path("runs")
_MARKS = ("metrics.csv", "sweep.csv", "checkpoint.pt")
_FILES = (
    "checkpoint.pt",
    "result.json",
    "metrics.csv",
    "solution.npy",
    "solution.npz",
    "convergence.png",
    "solution.png",
    "sweep.csv",
    "config.toml",
)


def fresh(name: str) -> Path:
    """The first of runs/NAME, runs/NAME-2, ... that doesn't exist."""
    numbered = (_ROOT / f"{name}-{k}" for k in itertools.count(_last_number(name) + 1))
    return next(p for p in itertools.chain([_ROOT / name], numbered) if not os.path.lexists(p))


def create(name: str) -> Path:
    """Make a `fresh` folder, which no run that starts at the same moment can get too."""
    _ROOT.mkdir(exist_ok=True)
    while True:
        with suppress(FileExistsError):
            (folder := fresh(name)).mkdir()
            return folder


def latest(name: str) -> Path:
    """The folder runs/NAME-N with the highest number, or runs/NAME if there is none."""
    number = _last_number(name)
    return _ROOT / (name if number == 1 else f"{name}-{number}")


def _last_number(name: str) -> int:
    names = os.listdir(_ROOT) if _ROOT.is_dir() else []
    matches = (re.fullmatch(re.escape(name) + r"-(\d+)", other) for other in names)
    return max((int(match[1]) for match in matches if match), default=1)


def holds_run(folder: Path) -> bool:
    """Whether the runner has written here. A config.toml alone may be the user's own."""
    config = folder / "config.toml"
    marked = any((folder / name).exists() for name in _MARKS)
    return marked and config.is_file() and b"format = " in config.read_bytes()


def require_free(folder: Path, overwrite: bool) -> None:
    """Raise unless a new run may write to `folder`."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file: give --out a folder")
    if holds_run(folder):
        if not overwrite:
            raise FileExistsError(
                f"{folder} already holds a run: pass --resume to go on with it, --overwrite to "
                "replace it, or another --out"
            )
    elif folder.exists() and not all(map(_is_leftover, folder.iterdir())):
        raise FileExistsError(f"{folder} is not empty and holds no run: choose another --out")


def _is_leftover(path: Path) -> bool:
    """Whether a run that died in `begin` left this file."""
    return path.name == "config.toml.partial" or (path.name in _MARKS and not path.stat().st_size)


def begin(folder: Path, config: str, mark: str) -> None:
    """Delete any old result, and write the config and the file `mark`, which will hold the rows."""
    (folder / "result.json").unlink(missing_ok=True)
    (folder / mark).touch()
    write_text(folder / "config.toml", config)


def clear(folder: Path) -> None:
    """Delete what a run or sweep wrote to `folder`, and nothing else."""
    for member in members(folder):
        clear(member)
        with suppress(OSError):
            member.rmdir()
    for path in _own_files(folder):
        path.unlink(missing_ok=True)


def require_spared(folder: Path, inputs: Sequence[Path]) -> None:
    """Raise if `clear` would delete one of a new run's `inputs`."""
    doomed = {path for run in (folder, *members(folder)) for path in _own_files(run.resolve())}
    for path in doomed.intersection(inputs):
        raise FileExistsError(f"--overwrite would delete the input {path}: choose another --out")


def _own_files(folder: Path) -> list[Path]:
    listed = read_result(folder).get("tables", [])
    return [folder / name for name in (*(Path(table).name for table in listed), *_FILES)]


def members(folder: Path) -> list[Path]:
    """The runs of a sweep, and none for any other folder."""
    inside = folder.iterdir() if (folder / "sweep.csv").exists() else ()
    return sorted(p for p in inside if p.name.isdigit() and holds_run(p))


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make `folder` and keep other runs out of it. The lock dies with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another run is writing to {folder}: wait, or change --out") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` once it is whole and on the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")


def write_result(folder: Path, result: dict[str, Any]) -> None:
    text = json.dumps(_finite({"format": FORMAT, **result}), indent=2, default=_listed)
    write_text(folder / "result.json", text + "\n")


def read_result(folder: Path) -> dict[str, Any]:
    """The folder's result.json, or {} if it has none that can be read."""
    try:
        result = json.loads((folder / "result.json").read_bytes())
    except (OSError, ValueError):
        return {}
    if not isinstance(result, dict):
        return {}
    require_format(result, folder / "result.json")
    return result


def require_format(record: dict[str, Any], path: Path) -> None:
    if record.get("format") != FORMAT:
        raise ValueError(
            f"{path} has format {record.get('format')}, and this release reads format {FORMAT}: "
            "upgrade stiefel"
        )


def read_metrics(folder: Path) -> dict[str, list[float]]:
    """The columns of metrics.csv, without a last line that a crash cut short."""
    path = folder / "metrics.csv"
    lines = path.read_text("utf-8-sig", errors="replace").split("\n")[:-1]
    try:
        rows = list(csv.DictReader(lines))
        return {key: [float(row[key] or "nan") for row in rows] for key in COLUMNS}
    except (KeyError, ValueError, csv.Error):
        raise ValueError(f"{path} is not as the run wrote it: restore it, or run again") from None


class Metrics:
    """Appends to metrics.csv, from the `length` in bytes that it had at the last checkpoint."""

    def __init__(self, folder: Path, length: int) -> None:
        self._path = folder / "metrics.csv"
        self._length = min(length, self._path.stat().st_size)
        self._lines = [] if self._length else [",".join(COLUMNS)]
        os.truncate(self._path, self._length)

    def append(self, row: Sequence[float | None]) -> None:
        self._lines.append(",".join("" if cell is None else repr(cell) for cell in row))

    def save(self) -> int:
        """Put all rows on the disk, and return the file's length."""
        try:
            with self._path.open("ab") as file:
                self._length += file.write("".join(f"{line}\n" for line in self._lines).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error
        self._lines.clear()
        return self._length


def _finite(value: Any) -> Any:
    """`value` with None for each NaN or infinity, which JSON can't hold."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _listed(value: Any) -> Any:
    return _finite(value.tolist()) if hasattr(value, "tolist") else str(value)
