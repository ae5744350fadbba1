"""Plots, drawn from the files of run folders alone."""

import csv
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from . import _config, _folder, _report

_MOST_POINTS = 4000  # of one curve
_MOST_LABELS = 20
_MOST_PANELS = 8


class _Curve(NamedTuple):
    label: str
    metrics: dict[str, np.ndarray]
    result: dict[str, Any]


def redraw(folder: Path) -> list[Path]:
    """Write a run's or a sweep's plots, and return their files."""
    written = [convergence([folder], folder / "convergence.png")]
    picture = _folder.read_result(folder).get("picture")
    if picture is not None:
        if picture not in _PICTURES:
            raise ValueError(f"unknown picture {picture!r}: choose from {', '.join(_PICTURES)}")
        figure = Figure(figsize=(8, 6), layout="constrained")
        _PICTURES[picture](figure, folder)
        written.append(_save(figure, folder / "solution.png"))
    return written


def convergence(folders: Sequence[Path], path: Path) -> Path:
    """The objective, gradient norm and residual of each run, against steps and time."""
    curves = [curve for folder in folders for curve in _curves(folder, len(folders) > 1)]
    if not curves:
        raise ValueError(f"{folders[0]} has no steps to plot")
    names = {
        "objective": _subtract_limits(curves),
        "grad_norm": "gradient norm",
        "residual": "residual, or rounding if larger",
    }
    figure = Figure(figsize=(10, 8), layout="constrained")
    grid = figure.subplots(3, 2, sharex="col", sharey="row")
    colors = colormaps["tab10"](np.arange(10))
    for row, (key, name) in zip(grid, names.items(), strict=True):
        for axes, across in zip(row, ("step", "seconds"), strict=True):
            styles = itertools.cycle(itertools.product(("-", "--", ":"), colors))
            for (label, metrics, _), (dashes, color) in zip(curves, styles, strict=False):
                marker = "o" if len(metrics[key]) < 3 else ""
                axes.plot(
                    metrics[across], metrics[key], dashes + marker, c=color, lw=1.2, label=label
                )
            axes.grid(alpha=0.3)
        values = np.concatenate([curve.metrics[key] for curve in curves])
        values = values[np.isfinite(values)]
        if (values > 0).any() and (key != "objective" or 0 <= 30 * values.min() < values.max()):
            row[0].set_yscale("log", nonpositive="mask")
            if key == "residual":  # on a scale where rounding noise looks as small as it is
                row[0].set_ylim(min(values.max() / 1e4, values.min() / 10), values.max() * 100)
        row[0].set_ylabel(name)
    grid[-1, 0].set_xlabel("steps")
    grid[-1, 1].set_xlabel("seconds")
    if len(curves) == 1:
        figure.suptitle(_drawable(_title(curves[0])))
    else:
        lines = grid[0, 0].lines[:_MOST_LABELS]
        more = f"the first {len(lines)} of {len(curves)} runs" if len(curves) > len(lines) else None
        labels = [_drawable(curve.label) for curve in curves[:_MOST_LABELS]]
        columns = max(1, 110 // (8 + max(map(len, labels))))
        figure.legend(
            lines, labels, loc="outside lower center", ncols=columns, title=more, fontsize=9
        )
    return _save(figure, path)


def _subtract_limits(curves: Sequence[_Curve]) -> str:
    """Replace each objective by its distance from a known limit, and return the axis label.

    Near the limit, the objective itself is a flat line.
    """
    first = curves[0].result
    if all(curve.result.get("optimum") is not None for curve in curves):
        key, label = "optimum", "|objective − optimum|"
    elif len(curves) == 1 and first.get("status") == "converged":
        key, label = "objective", f"|objective − {first['objective']:.7g}|".replace("− -", "+ ")
    else:
        return "objective"
    for curve in curves:
        curve.metrics["objective"] = abs(curve.metrics["objective"] - curve.result[key])
    return label


def _curves(folder: Path, named: bool) -> Iterator[_Curve]:
    """The folder's run, or its sweep's runs in the order of their ranks."""
    result = _folder.read_result(folder)
    runs = {folder: f"{folder} ({result.get('optimizer', 'unfinished')})"}
    if (folder / "sweep.csv").exists():
        prefix = f"{folder}: " if named else ""
        runs = {member: prefix + member.name for member in _folder.members(folder)}
        if "runs" in result:
            ranked = ((folder / Path(run["run"]).name, run["settings"]) for run in result["runs"])
            runs = {m: prefix + _report.assignments(point) for m, point in ranked if m in runs}
    for run, label in runs.items():
        columns = _folder.read_metrics(run)
        if count := len(columns["step"]):
            kept = np.unique(np.linspace(0, count - 1, _MOST_POINTS).round().astype(int))
            metrics = {key: np.array(column)[kept] for key, column in columns.items()}
            # A residual below rounding is luck, and on a log scale it would be a spike or a gap.
            metrics["residual"] = np.maximum(metrics["residual"], _rounding(run))
            # A gap in each curve where a restart begins.
            breaks = np.flatnonzero(np.diff(metrics["start"])) + 1
            metrics = {key: np.insert(column, breaks, np.nan) for key, column in metrics.items()}
            yield _Curve(label, metrics, _folder.read_result(run))


def _rounding(run: Path) -> float:
    """The unit roundoff of a run's dtype."""
    return float(np.finfo(_config.saved(run).get("dtype", "float64")).eps) / 2


def _title(curve: _Curve) -> str:
    if "problem" not in curve.result:
        return curve.label
    result = curve.result
    return f"{Path(result['problem']).name} by {result['optimizer']}: {result['status']}"


def _drawable(text: str) -> str:
    """Text that Matplotlib can draw, and won't take for mathematics."""
    return _config.readable(text).replace("$", r"\$")


def _save(figure: Figure, path: Path) -> Path:
    with _folder.replacing(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a column's name, in any script
        figure.savefig(partial, format=path.suffix[1:] or "png", dpi=110)
    return path


def _solution(folder: Path) -> np.ndarray:
    x = np.load(folder / "solution.npy", mmap_mode="r", allow_pickle=False)
    return x.reshape(-1, x.shape[-1]) if x.ndim > 1 else x[:, None]


def _table(path: Path, most: int) -> list[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(itertools.islice(csv.reader(file), most + 1))


def _panels(figure: Figure, columns: np.ndarray, noun: str, across: str) -> None:
    count = min(columns.shape[1], _MOST_PANELS)
    grid = figure.subplots(count, 1, sharex=True, squeeze=False)[:, 0]
    for k, axes in enumerate(grid):
        column = columns[:, k]
        axes.plot(abs(column) if np.iscomplexobj(column) else column, color=f"C{k}", linewidth=1)
        axes.set_ylabel(f"|{noun} {k + 1}|" if np.iscomplexobj(column) else f"{noun} {k + 1}")
        axes.grid(alpha=0.3)
    grid[-1].set_xlabel(across)
    figure.align_ylabels()
    if count < columns.shape[1]:
        figure.suptitle(f"the first {count} of {columns.shape[1]}")


def _heat(figure: Figure, x: np.ndarray, name: str) -> Any:
    axes = figure.subplots()
    if np.iscomplexobj(x):
        x, name = x.real, f"real part of the {name}"
    limit = abs(x).max() or 1
    image = axes.imshow(x, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    figure.colorbar(image, label=name)
    return axes


def _matrix(figure: Figure, folder: Path) -> None:
    _heat(figure, _solution(folder)[:1000, :1000], "entry").set(xlabel="column", ylabel="row")


def _modes(figure: Figure, folder: Path) -> None:
    _panels(figure, _solution(folder), "mode", "row")


def _density(figure: Figure, folder: Path) -> None:
    axes = figure.subplots()
    axes.plot((abs(_solution(folder)) ** 2).sum(1))
    axes.set(xlabel="grid point", ylabel="density, diag(XXᵀ)", ylim=(0, None))
    axes.grid(alpha=0.3)


def _sources(figure: Figure, folder: Path) -> None:
    _panels(figure, np.array(_table(folder / "sources.csv", 500)[1:], float), "source", "sample")


def _loadings(figure: Figure, folder: Path) -> None:
    rows = _table(folder / "loadings.csv", 5000)[1:]
    x = np.array([row[1:] for row in rows], float)
    axes = _heat(figure, x, "loading")
    axes.set_xlabel("component")
    step = x.shape[1] // 20 + 1
    axes.set_xticks(range(0, x.shape[1], step), map(str, range(1, x.shape[1] + 1, step)))
    if len(x) <= 40:
        axes.set_yticks(range(len(x)), [_drawable(row[0].removeprefix("'")[:30]) for row in rows])
    if len(x) <= 30 and x.shape[1] <= 10:
        for i, j in zip(*x.nonzero(), strict=True):  # exact zeros stay blank
            color = "white" if abs(x[i, j]) > 0.6 * abs(x).max() else "black"
            axes.text(j, i, f"{x[i, j]:.2f}", ha="center", va="center", color=color, fontsize=9)


def _distances(figure: Figure, folder: Path) -> None:
    rows = np.array(_table(folder / "distances.csv", 100_000)[1:], float)
    axes = figure.subplots()
    floor = rows[:, 1].max() * 1e-12 or 1  # a sample in the subspace is there only to rounding
    axes.semilogy(rows[:, 0], np.maximum(rows[:, 1], floor), ".", markersize=4)
    axes.set(xlabel="sample", ylabel="distance from the subspace")
    axes.grid(alpha=0.3)


def _errors(figure: Figure, folder: Path) -> None:
    degrees = np.array([row[-1] for row in _table(folder / "errors.csv", 10**6)[1:]], float)
    floor = degrees.max() * 1e-6 or 1e-12  # a bridge's error is only rounding
    degrees = np.maximum(degrees, floor)
    each, counts = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    each.semilogy(np.arange(1, len(degrees) + 1), degrees, ".", markersize=3)
    each.set(xlabel="row of errors.csv", ylabel=f"error in degrees, or {floor:.0e} if larger")
    figure.suptitle("How far each measurement is from the answer")
    each.grid(alpha=0.3)
    bins = np.geomspace(degrees.min() / 1.1, degrees.max() * 1.1, 60)
    counts.hist(degrees, bins, orientation="horizontal", log=True)
    counts.set_xlabel("edges")


def _cosines(figure: Figure, folder: Path) -> None:
    x = np.array(_solution(folder))
    axes = figure.subplots()
    axes.hist((x @ x.T)[np.triu_indices(len(x), 1)], bins=100, range=(-1.01, 1))
    axes.set(xlabel="cosine of the angle between two points", ylabel="pairs")


def _sphere(figure: Figure, folder: Path) -> None:
    """Draw the near half of the points' convex hull, whose edges join neighbours."""
    from scipy.spatial import ConvexHull, QhullError

    x = np.array(_solution(folder)[:, :3])
    axes = figure.subplots()
    axes.set(aspect="equal", xlim=(-1.1, 1.1), ylim=(-1.1, 1.1))
    axes.set_axis_off()
    angles = np.linspace(0, 2 * np.pi, 200)
    axes.fill(np.cos(angles), np.sin(angles), color="0.94")
    try:
        hull = ConvexHull(x)
    except QhullError:  # the points lie in a plane
        axes.scatter(x[:, 0], x[:, 1])
        return
    near = hull.simplices[hull.equations[:, 2] > 0]
    axes.triplot(x[:, 0], x[:, 1], near, color="0.55", linewidth=0.8)
    neighbours, shown = np.bincount(hull.simplices.ravel(), minlength=len(x)), np.unique(near)
    for count in np.unique(neighbours[shown]):
        points = x[shown[neighbours[shown] == count]]
        size = min(70, 12_000 / len(x))
        axes.scatter(points[:, 0], points[:, 1], size, zorder=3, label=f"{count} neighbours")
    axes.set_title(f"{len(x)} points: the near side")
    figure.legend(loc="outside right center")


_PICTURES: dict[str, Callable[[Figure, Path], None]] = {
    "matrix": _matrix,
    "modes": _modes,
    "density": _density,
    "sphere": _sphere,
    "loadings": _loadings,
    "sources": _sources,
    "distances": _distances,
    "errors": _errors,
    "cosines": _cosines,
}
