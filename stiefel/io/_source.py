"""From a path to the bytes of its file, unpacked."""

import bz2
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
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
# Numbers pack about five-fold. A large file that packs far better is refused while it is cheap to.
_MAX_EXPANSION = 200
_ALWAYS_UNPACKED = 256 << 20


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
        if re.match(magic, data):
            data = _unpacked(data, unpack)
            break
    if not data:
        raise ValueError("is empty")
    if data.startswith((b"ustar\0", b"ustar  \0"), 257):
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
