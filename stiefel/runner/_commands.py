"""The subcommands. Each takes its options by name, and may return an exit status."""

import importlib.metadata
import importlib.util
import platform
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from .. import __version__
from . import _config, _folder, _report

_NO_PLOTS = 'plots need Matplotlib: pip install "stiefel[plot]"'


def catalogue() -> None:
    """`stiefel list`. A bundled config's first line says what it does."""
    rows = [(name, text.split("\n")[0].lstrip("# ")) for name, text in _config.bundled().items()]
    print(_report.table(rows))
    print("\n`stiefel show NAME` explains one, and `stiefel run NAME` runs it.")


def show(source: str) -> None:
    config = _config.load(source)
    from ._explain import explain

    print(explain(config))


def run(
    source: str, assignments: Sequence[str], out: Path | None, resume: bool, overwrite: bool
) -> int:
    if overwrite and out is None:
        raise ValueError("--overwrite needs --out, to say which run to replace")
    config, path = _config.load(source), _config.locate(source)
    if out is not None:
        folder = out.expanduser()
    elif resume and path and path.name == "config.toml" and _folder.holds_run(path.parent):
        folder = Path(source) if Path(source).is_dir() else Path(source).parent
    else:
        folder = (_folder.latest if resume else _folder.fresh)(config.name)
    going_on = resume and _folder.holds_run(folder)
    if going_on and path is None and not assignments:  # the first run's --set needn't be repeated
        saved = _config.load(str(folder.absolute()))
        if saved.values.get("problem.name", [None])[0] == source:
            config = saved
    for assignment in assignments:
        config = config.with_assignment(assignment)
    if not going_on:
        _folder.require_free(folder, overwrite)

    from . import _experiment, _run, _sweep

    stop = _run.Stop()
    with ExitStack() as stack:
        start: Callable[[Path, _run.Stop], dict[str, Any]]
        if config.sweep:
            sweep = _sweep.Sweep(config)
            start, plans = sweep.run, sweep.plans
        else:
            plans = [_experiment.Plan.of(config)]
            experiment = stack.enter_context(plans[0].prepared(folder if going_on else None))
            start = partial(_run.run, experiment)
        if overwrite:
            _folder.require_spared(folder, [path for plan in plans for path in plan.files.values()])
        if out is None and not resume:
            folder = _folder.create(config.name)
        stack.enter_context(_folder.claimed(folder))
        if not going_on:
            _folder.require_free(folder, overwrite)  # again, now that no one else can write there
            _folder.clear(folder)
            if resume:
                _report.note(f"{folder} has nothing to resume: starting from the beginning")
        result = start(folder, stop)
        print((_report.ranking if config.sweep else _report.summary)(result, folder), flush=True)
        if not stop.number:
            _plot_if_possible(folder)
    if stop.number:
        return 128 + stop.number
    return 1 if result["status"] in ("failed", "non_finite") else 0


def plot(folders: Sequence[Path], out: Path | None) -> None:
    for folder in folders:
        if not _folder.holds_run(folder):
            raise FileNotFoundError(
                f"{folder} is not a run folder: it needs config.toml and metrics.csv"
            )
    if importlib.util.find_spec("matplotlib") is None:
        raise OSError(_NO_PLOTS)
    from . import _plots

    if len(folders) == 1 and out is None:
        written = _plots.redraw(folders[0])
    else:
        written = [_plots.convergence(folders, out or Path("comparison.png"))]
    print(_config.readable("\n".join(map(str, written))))


def info() -> None:
    import torch

    from .._kernel import library

    devices = ["cpu"]
    devices += [
        f"cuda:{k} ({torch.cuda.get_device_name(k)})" for k in range(torch.cuda.device_count())
    ]
    devices += ["mps"] * torch.backends.mps.is_available()
    rows = [
        ("stiefel", __version__),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("torch", torch.__version__),  # which, unlike its metadata, names the CUDA build
        *((package, _version(package)) for package in ("numpy", "scipy", "matplotlib")),
        ("devices", ", ".join(devices)),
        ("threads", str(torch.get_num_threads())),
        ("step path", library.describe()),
    ]
    print(_report.table(rows))


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _plot_if_possible(folder: Path) -> None:
    """Draw the plots, or say why not. The numbers are saved by now, so no error fails the run."""
    if importlib.util.find_spec("matplotlib") is None:
        _report.note(f"{_NO_PLOTS}, then `stiefel plot {_report.argument(folder)}`")
        return
    try:
        from . import _plots

        _plots.redraw(folder)
    except Exception as error:
        _report.note(f"no plots were drawn: {_report.one_line(error)}")
