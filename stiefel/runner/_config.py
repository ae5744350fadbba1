"""Reads configs and applies `--set`. Nothing here imports torch."""

import itertools
import logging
import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from ._settings import Given, brief, unknown

FORMAT = 1
MAX_BYTES = 2**20
MAX_RUNS = 10_000
TABLES = ("problem", "optimizer")
_DATA = ": data goes in a setting, as in `stiefel run pca --set problem.data=FILE`"


@dataclass(frozen=True)
class Config:
    """A config as written, by dotted key. Its values are checked when it is resolved."""

    name: str
    values: Mapping[str, Given]
    sweep: Mapping[str, list[Given]] = field(default_factory=dict)
    # The keys that the file itself set and nothing has overridden since.
    inherited: frozenset[str] = frozenset()

    def table(self, name: str) -> dict[str, Given]:
        """The entries of one table, or the top-level ones for ""."""
        entries = ((*key.rpartition(".")[::2], given) for key, given in self.values.items())
        return {key: given for table, key, given in entries if table == name}

    def with_value(self, key: str, given: Given) -> "Config":
        """This config with one key set. A key that is set is no longer swept."""
        if key.startswith("sweep."):
            key = _checked(key.removeprefix("sweep."))
            if given.text is not None and not isinstance(given.value, list):
                given = Given.typed(f"[{given.text}]")
            return replace(self, sweep={**self.sweep, key: _axis(key, given)})
        return replace(
            self,
            values={**self.values, _checked(key): given},
            sweep={k: axis for k, axis in self.sweep.items() if k != key},
            inherited=self.inherited - {key},
        )

    def with_assignment(self, assignment: str) -> "Config":
        """This config after `--set assignment`."""
        key, _, text = assignment.partition("=")
        if not key.strip() or not text.strip():
            raise ValueError(
                f"--set takes KEY=VALUE, as in problem.rank=4, not {brief(assignment)}"
            )
        return self.with_value(key.strip().replace('"', ""), Given.typed(text.strip()))

    def grid(self) -> Iterator[tuple[dict[str, Any], "Config"]]:
        """Each point of the sweep, and the config of its run."""
        size = math.prod(map(len, self.sweep.values()))
        if size > MAX_RUNS:
            raise ValueError(f"the sweep has {size:,} runs and the limit is {MAX_RUNS:,}: split it")
        for point in itertools.product(*self.sweep.values()):
            config = self
            for key, given in zip(self.sweep, point, strict=True):
                config = config.with_value(key, given)
            yield {key: config.values[key].value for key in self.sweep}, config


def bundled() -> dict[str, str]:
    """The text of each bundled config, by name."""
    files = sorted(resources.files("stiefel.configs").iterdir(), key=lambda file: file.name)
    return {f.name[:-5]: f.read_text("utf-8") for f in files if f.name.endswith(".toml")}


def locate(source: str) -> Path | None:
    """The file that a config's name, file or run folder stands for: None if it is bundled."""
    if source in bundled():
        return None
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "config.toml"
    if path.exists():
        return path.absolute()
    if re.fullmatch(r"[\w-]+", source):
        raise unknown("experiment", source, bundled())
    raise FileNotFoundError(f"there is no config {path}: `stiefel list` shows the bundled ones")


def load(source: str) -> Config:
    """The bundled config, config file or run folder that `source` names."""
    path = locate(source)
    if path is None:
        return _parse(bundled()[source], source, Path.cwd(), source)
    name = path.parent.name if path.name == "config.toml" else path.stem
    return _parse(read_text(path), name, path.parent, str(path))


def read_text(path: Path) -> str:
    """A config's text, as any editor may have saved it. A guess at its encoding is logged."""
    from ..io._text import find_encoding, guess_notice  # which loads SciPy

    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes: is it a config?")
    if (encoding := find_encoding(data)) is None:
        raise ValueError(f"{path} is not valid TOML, nor any text{_DATA}")
    text = data.decode(encoding, errors="replace")
    if guess := guess_notice(text, encoding):
        logging.getLogger(__package__).warning(
            "%s: %s: if that is wrong, save it as UTF-8", path, guess
        )
    return re.sub(r"\r+\n?", "\n", text)


def saved(folder: Path) -> dict[str, Any]:
    """The tables of a run folder's config."""
    return tomllib.loads(read_text(folder / "config.toml"))


def require_storable(tables: Mapping[str, Any]) -> None:
    """Raise for a name that isn't UTF-8. TOML has no way to write one."""
    for key, value in flatten(plain(tables)).items():
        if odd := [text for text in _texts(value) if readable(text) != text]:
            raise ValueError(
                f"{key} holds {readable(odd[0])}, which is not UTF-8 and so can't be saved in "
                "config.toml: rename the file or folder, or retype the text, in UTF-8"
            )


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def readable(text: str) -> str:
    """`text` with the bytes that weren't UTF-8, as in a Latin-1 file name, written as \\xf6."""
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) - 0xDC00:x}", text)


def dumps(tables: Mapping[str, Any]) -> str:
    """TOML for resolved settings. What TOML can't spell is a default, and is left out."""
    return tomli_w.dumps({"format": FORMAT, **plain(tables)})


def plain(value: Any) -> Any:
    """`value` in the types of TOML, or None if it has no such form."""
    if isinstance(value, Mapping):
        return {key: item for key, v in value.items() if (item := plain(v)) is not None}
    if isinstance(value, list | tuple):
        items = [plain(item) for item in value]
        return None if None in items else items
    if isinstance(value, Path):
        return str(value)
    return value if isinstance(value, bool | int | float | str) else None


def flatten(tables: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables by dotted key. A table that is a setting's value stays whole."""
    flat = {}
    for key, value in tables.items():
        if isinstance(value, dict) and prefix.removeprefix("sweep.") == "":
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def _parse(text: str, name: str, folder: Path, where: str) -> Config:
    try:
        tables = tomllib.loads(text)
    except RecursionError:
        raise ValueError(f"{where} is not a config: its values nest too deeply") from None
    except ValueError as error:
        advice = _advice(text, error) if "[problem]" in text or where.endswith(".toml") else _DATA
        raise ValueError(f"{where} is not valid TOML: {error}{advice}") from None
    version = tables.pop("format", FORMAT)
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise ValueError(
            f"{where} has format {brief(version)}, and this release reads format {FORMAT}: "
            "upgrade stiefel"
        )
    config = Config(name, {})
    flat = flatten(tables)
    for key in sorted(flat, key=lambda key: key.startswith("sweep.")):
        config = config.with_value(key, Given(flat[key], folder))
    return replace(config, inherited=frozenset(config.values))


def _advice(text: str, error: ValueError) -> str:
    """Advice on the line that TOML refused, or "" if it has none of the usual slips."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    slips = {
        "[“”‘’]": "use straight quotes",
        "\N{NO-BREAK SPACE}": "retype the spaces in that line, since one is a no-break space",
        r"\\": "write a Windows path in 'single quotes'",
        r"=\s*-?\d+,\d": "write decimals with a point",
        r"=\s*(True|False)": "write true and false in lower case",
        r"=\s*[^\s\d\"'[{+-]": "put text in quotes, and a digit before a decimal point",
    }
    return next((f": {fix}" for slip, fix in slips.items() if re.search(slip, line)), "")


def _checked(key: str) -> str:
    table, dot, rest = key.partition(".")
    if dot and table not in TABLES:
        raise unknown("table", table, (*TABLES, "sweep"))
    if not dot and key in (*TABLES, "sweep"):
        raise ValueError(f"{key} is a table: write [{key}] with its keys below, or {key}.KEY")
    if "." in rest:
        raise ValueError(f"unknown key {brief(key)}: a key is NAME or TABLE.NAME")
    return key


def _axis(key: str, given: Given) -> list[Given]:
    if not isinstance(given.value, list) or not given.value:
        raise ValueError(f"sweep.{key} must be a list of values to try, not {brief(given.value)}")
    return [Given(value, given.folder) for value in given.value]
