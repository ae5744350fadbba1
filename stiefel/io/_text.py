"""From bytes to lines of text."""

import codecs
import io
import re
from collections.abc import Iterator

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
