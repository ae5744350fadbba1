"""From a path to bytes, and from bytes to lines of text."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ._limits import check_bytes

_PACKERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# Numbers pack about five-fold. A large file that packs far better is refused while it is cheap to.
_MAX_EXPANSION = 200
_ALWAYS_UNPACKED = 256 << 20

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "is an Excel workbook: save the sheet as CSV",
    b"\x89HDF": "is an HDF5 file: save the array with numpy.save",
    b"PAR1": "is a Parquet file: save the table as CSV",
    b"RDX": "is an R data file: save the table with write.csv",
    **{
        bytes([0x80, protocol]): "is a pickle, which can run code: save the array with numpy.save"
        for protocol in range(2, 6)
    },
}


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """The unpacked content of a file. Errors raised inside get its name in front."""
    file = Path(path).expanduser()
    if not file.exists():
        raise FileNotFoundError(f"{path}: no such file")
    try:
        yield _content(file)
    except MemoryError:
        raise ValueError(f"{path}: does not fit in this machine's memory") from None
    except ValueError as error:
        raise ValueError(f"{path}: {' '.join(str(error).splitlines())}") from None


def _content(file: Path) -> bytes:
    if not file.is_file():
        raise ValueError("is a folder: name a file in it" if file.is_dir() else "is not a file")
    check_bytes(file.stat().st_size)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ValueError(f"can't be read: {error.strerror}") from None
    for magic, unpack in _PACKERS.items():
        if data.startswith(magic):
            data = _unpacked(data, unpack)
            break
    if not data:
        raise ValueError("is empty")
    if data[257:262] == b"ustar":
        raise ValueError("is a tar archive: extract it and name the file inside")
    return data


def _unpacked(data: bytes, unpack: Callable[..., Any]) -> bytes:
    result = io.BytesIO()
    try:
        with unpack(io.BytesIO(data)) as stream:
            while result.write(stream.read(1 << 24)):
                check_bytes(result.tell())
                if result.tell() > max(_ALWAYS_UNPACKED, _MAX_EXPANSION * len(data)):
                    raise ValueError(
                        f"unpacks to over {_MAX_EXPANSION} times its size, which is the limit: "
                        "unpack it first if you trust it"
                    )
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"is truncated or damaged, and can't be unpacked ({error})") from None
    return result.getvalue()


class Text:
    """A text file that can be walked many times without holding all its lines."""

    def __init__(self, data: bytes, encoding: str | None = None) -> None:
        for magic, advice in _FOREIGN.items():
            if data.startswith(magic):
                raise ValueError(advice)
        self._data = data
        self._encoding = encoding or _encoding(data)
        try:
            start = data.decode(self._encoding)[:4096]
        except LookupError:
            raise ValueError(f"encoding={encoding!r} is unknown: try 'utf-8' or 'cp1252'") from None
        except UnicodeError:
            raise ValueError(
                f"is not valid {self._encoding} text: it is truncated, or needs another encoding="
            ) from None
        if len(re.findall(r"[\x00-\x08\x0e-\x19]", start)) > len(start) / 20:
            raise ValueError(
                "is neither text nor a .npy, .npz or MATLAB file: save it in one of these formats"
            )

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines, blank where a code fence or a DOS end-of-file mark stood."""
        stream = io.TextIOWrapper(io.BytesIO(self._data), self._encoding)
        for number, line in enumerate(stream, 1):
            yield number, "\n" if line.startswith(("```", "\x1a")) else line.lstrip("\ufeff")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    start = data[:4096]
    for offset, encoding in enumerate(("utf-16-be", "utf-16-le")):
        if start[offset::2].count(0) > len(start) / 4 > start[1 - offset :: 2].count(0):
            return encoding
    for encoding in ("utf-8", "cp1252"):
        try:
            data.decode(encoding)
        except UnicodeError:
            continue
        return encoding
    return "latin-1"  # every byte is valid, and the digits are right in any 8-bit encoding


def quoted(text: str) -> str:
    """A piece of a file as a message shows it: short, and with control characters escaped."""
    text = text.strip()
    return repr(text if len(text) <= 40 else text[:37] + "...")
