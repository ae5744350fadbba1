"""The command line. Commands import torch only when they need it, so `--help` is quick."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .. import __version__
from . import _commands, _report

_EXAMPLES = """examples:
  stiefel run procrustes
  stiefel run eigenspace --set problem.matrix=A.mtx --set problem.rank=8
  stiefel run pca --set problem.data=table.csv --set sweep.problem.rank=1,2,3
  stiefel run runs/pca --resume"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"stiefel: error: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `stiefel` command, and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the terminal may lack the letters of formulas
            stream.reconfigure(errors="backslashreplace")
    parser = _parser()
    try:
        options = vars(parser.parse_args(argv))
    except SystemExit as end:
        return int(end.code or 0)
    command, debugging = options.pop("command"), options.pop("traceback", False)
    if command is None:
        parser.print_help()
        return 0
    try:
        status = getattr(_commands, command)(**options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _report.note("stiefel: interrupted")
        return 130
    except BrokenPipeError:  # as from `stiefel list | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if debugging:
            raise
        _report.note(f"stiefel: error: {_report.one_line(error)}")
        return 1
    return status or 0


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="stiefel",
        description="Run experiments in optimization under orthogonality constraints.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"stiefel {__version__}")
    parser.set_defaults(command=None)
    commands = parser.add_subparsers(metavar="COMMAND")

    def add(name: str, command: str, about: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(command=command)
        return sub

    add("list", "catalogue", "list the bundled experiments")
    show = add("show", "show", "explain an experiment and its settings, as a config to edit")
    show.add_argument("source", metavar="NAME", help="a bundled experiment, or a config file")

    run = add("run", "run", "run an experiment")
    run.add_argument(
        "source", metavar="NAME_OR_FILE", help="a bundled experiment, a config or a run folder"
    )
    run.add_argument(
        "--set",
        dest="assignments",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a setting, such as problem.rank=4; may be repeated",
    )
    run.add_argument("--out", type=Path, metavar="DIR", help="the run folder (a new one in runs/)")
    existing = run.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    run.add_argument("--traceback", action="store_true", help="show errors in full")

    plot = add("plot", "plot", "draw a run's plots again, or compare several runs in one")
    plot.add_argument("folders", type=Path, nargs="+", metavar="DIR", help="a run or a sweep")
    plot.add_argument("--out", type=Path, metavar="FILE", help="the image to write")

    add("info", "info", "show the versions, devices and step path in use")
    return parser
