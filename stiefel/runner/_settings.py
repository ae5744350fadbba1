"""Checks a table of a config against the signature of the function that will receive it."""

import difflib
import inspect
import math
import os
import tomllib
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a file name",
    dict: "a table",
}
_LISTS = (list, tuple, Sequence)
_MISFIT = object()


class Given(NamedTuple):
    """A value as the user gave it."""

    value: Any
    folder: Path  # what a path in it is relative to
    text: str | None = None  # as typed, if it came from the command line

    @classmethod
    def typed(cls, text: str) -> "Given":
        """A value from the command line: TOML, but quotes around text are optional."""
        return cls(_parse(text), Path.cwd(), text)


class Setting(NamedTuple):
    """A parameter that a config can set. Its default is `inspect.Parameter.empty` if required."""

    kind: Any
    default: Any


def settings_of(function: Callable[..., Any], skip: Collection[str] = ()) -> dict[str, Setting]:
    """The named parameters of a function or class. One with no annotation follows its default."""
    hints = {}
    with suppress(NameError, TypeError):  # a user's annotations need not resolve
        hints = get_type_hints(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in skip or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        default = parameter.default
        usual = {bool: bool, int: int | float, float: float, str: str}.get(type(default), Any)
        found[name] = Setting(
            hints.get(name, Path if isinstance(default, Path) else usual), default
        )
    return found


def bind(
    settings: Mapping[str, Setting], given: Mapping[str, Given], prefix: str
) -> dict[str, Any]:
    """Every setting's value, in its own type. Errors call a key `prefix` + key."""
    for key in given:
        if key not in settings:
            raise unknown("key", key, settings, prefix)
    values = {}
    for key, (kind, default) in settings.items():
        if key in given:
            values[key] = convert(given[key], kind, prefix + key)
        elif default is inspect.Parameter.empty:
            raise ValueError(f"{prefix}{key} is missing: give it in the config or with --set")
        else:
            values[key] = default
    return values


def convert(given: Given, kind: Any, key: str) -> Any:
    """`given` as a value of the type `kind`, with paths made absolute."""
    readings = [given.value]
    if given.text is not None:  # a file may be called 2024, and a list needs no brackets
        readings += [given.text, _parse(f"[{given.text}]")]
        if given.value == given.text and "," in given.text and describe(kind):
            readings.reverse()
    for reading in readings:
        value = _fit(reading, kind, given.folder)
        if value is not _MISFIT:
            return value
    raise ValueError(f"{key} must be {describe(kind)}, not {brief(given.value)}")


def unknown(what: str, name: str, known: Collection[str], prefix: str = "") -> ValueError:
    """The error for a name that isn't among `known`, with the near one if there is one."""
    spelled = {k.lower(): k for k in known}
    near = difflib.get_close_matches(name.lower()[:100], spelled, n=1)
    if near:
        advice = f"did you mean {prefix}{spelled[near[0]]}?"
    else:
        advice = f"choose from {', '.join(known)}" if known else "there are none to set"
    return ValueError(f"unknown {what} {brief(prefix + name)}: {advice}")


def describe(kind: Any) -> str:
    """The values of a type that TOML can spell, in words."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return " or ".join(f'"{choice}"' for choice in parts)
    if origin in (Union, types.UnionType):
        parts = tuple(part for part in parts if part is not str or Path not in parts)
        return " or ".join(filter(None, map(describe, parts)))
    if origin is tuple and parts and ... not in parts:
        return f"a list of {len(parts)} values"
    if (origin or kind) in _LISTS:
        return "a list"
    return _WORDS.get(origin or kind, "")


def brief(value: Any) -> str:
    """A value for an error message, cut to fit in a line."""
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def absolute(name: str, folder: Path) -> Path:
    """The file that `name` means when it is written in `folder`."""
    return (folder / os.path.expanduser(name)).resolve()


def _parse(text: str) -> Any:
    text = text.strip()
    with suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {text}")["value"]
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text[:1] == "[" and text[-1:] == "]" and "[" not in text[1:]:  # the shell took the quotes
        return [_parse(item) for item in text[1:-1].split(",")]
    with suppress(ValueError):
        return float(text)  # TOML has no .5
    return text


def _fit(value: Any, kind: Any, folder: Path) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if not describe(kind):  # a type that says nothing about TOML values
        return value
    if origin in (Union, types.UnionType):
        options = sorted(filter(describe, parts), key=lambda part: part is not Path)
        fits = (_fit(value, option, folder) for option in options)
        return next((fit for fit in fits if fit is not _MISFIT), _MISFIT)
    if origin is Literal:
        return value if value in parts else _MISFIT
    if (origin or kind) in _LISTS:
        if not isinstance(value, list):
            return _MISFIT
        if origin is not tuple or ... in parts:
            parts = (parts[0] if parts else Any,) * len(value)
        items = [_fit(item, part, folder) for item, part in zip(value, parts, strict=False)]
        if len(parts) != len(value) or any(item is _MISFIT for item in items):
            return _MISFIT
        return tuple(items) if tuple in (origin, kind) else items
    if kind is Path:
        return absolute(value, folder) if isinstance(value, str) and value else _MISFIT
    if kind in (int, float):
        if type(value) not in (int, float) or abs(value) > 1e308 or math.isnan(value):
            return _MISFIT
        return kind(value) if kind is float or value == int(value) else _MISFIT
    return value if type(value) is (origin or kind) else _MISFIT
