"""`stiefel show`: a config with every setting in it, explained in comments."""

import inspect
import re
import textwrap
from collections.abc import Mapping
from typing import Any

import tomli_w

from .. import io
from ._config import Config, plain
from ._experiment import TOP, Plan, problem_settings
from ._method import OPTIMIZERS, SOLVERS, settings_for
from ._settings import Setting, describe

_TOP_HELP = {
    "seed": "Seeds the start, and whatever else is random.",
    "device": '"auto" is CUDA if there is one. Or "cpu", "cuda:1", "mps".',
    "dtype": "The precision. A complex problem uses the complex type that matches.",
    "checkpoint_seconds": "The time between checkpoints.",
}
_METHOD_HELP = {
    "name": f"One of {', '.join([*OPTIMIZERS, *SOLVERS])}.",
    "steps": "The most steps from each start.",
    "gtol": "The gradient norm that counts as converged. The default suits the problem's scale.",
    "max_time": "The most seconds. The run can then be resumed.",
    "restarts": "How many random starts to add. The best end is kept.",
    "precondition": "Whether to use the problem's preconditioner, if it has one.",
    "lr": 'For the objective divided by its scale. "auto" also picks momentum and schedule.',
    "schedule": 'How lr falls over the steps. With a number for lr, the default is "constant".',
    "warmup": "The steps over which lr first rises from zero.",
    "momentum": 'With lr = "auto", the default suits the problem.',
    "fallback": "The solver to run instead on a problem that is badly conditioned.",
}


def explain(config: Config) -> str:
    """TOML that runs as `config` does, with the settings that it leaves out as comments."""
    plan = Plan.of(config)
    about, own_help = _parse(inspect.getdoc(plan.builder) or "")
    file_help = _parse(inspect.getdoc(io.read_table) or "")[1]
    given = {key: plan.settings[key] for key in config.table("problem") if key != "name"}
    lines = [f"# {line}".rstrip() for line in about.split("\n")]
    lines += _section(TOP, {key: v.value for key, v in config.table("").items()}, _TOP_HELP)
    lines += ["", "[problem]", _assignment("name", plan.name)]
    lines += _section(problem_settings(plan.builder), given, {**file_help, **own_help})
    lines += ["", "[optimizer]"]
    lines += _section(settings_for(plan.method.get("name")), plan.method, _METHOD_HELP)
    if config.sweep:
        lines += ["", "[sweep]"]
        lines += [_assignment(key, [g.value for g in axis]) for key, axis in config.sweep.items()]
    return "\n".join(lines)


def _section(
    settings: Mapping[str, Setting], given: Mapping[str, Any], help: Mapping[str, str]
) -> list[str]:
    lines = []
    for key, (kind, default) in settings.items():
        if key in help:
            text = help[key][0].upper() + help[key][1:]
            lines += ["", *(f"# {s}" for s in textwrap.wrap(text, 98, break_on_hyphens=False))]
        if key in given:
            lines.append(_assignment(key, given[key]))
        elif plain(default) is None:
            lines.append(f"# {key} = <{describe(kind) or 'a value'}>")
        else:
            lines.append(f"# {_assignment(key, default)}")
    return lines


def _assignment(key: str, value: Any) -> str:
    text = tomli_w.dumps({key: plain(value)}).strip()
    return re.sub(r",?\n\s*\]", "]", re.sub(r"\[\n\s*", "[", text)).replace(",\n    ", ", ")


def _parse(docstring: str) -> tuple[str, dict[str, str]]:
    """A docstring's text, and the entries of its Args section."""
    about, _, arguments = docstring.partition("\nArgs:\n")
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", arguments, re.MULTILINE)
    return about.strip(), {name: " ".join(text.split()) for name, text in entries}
