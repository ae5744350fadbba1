"""From bytes to lines of text."""

import io
import re
from collections.abc import Iterator

import chardet

# A few names among digits can't tell the code pages apart: offered cp1251 and Shift-JIS too,
# chardet takes half of all short Western tables for one of them. So those need encoding=.
_UNICODE = (
    "utf-8",
    "utf-8-sig",
    *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be")),
)
_WESTERN = ("cp1252", "iso8859-1")  # the second takes any byte, and keeps the digits right
# chardet takes these for signs of a binary file, but they are delimiters and DOS's end of file.
_SEPARATORS_TO_TABS = bytes.maketrans(b"\x01\x1a\x1b\x1c\x1d\x1e\x1f", b"\t" * 7)
_NOT_TEXT = "is neither text nor a .npy, .npz or MATLAB file: save it in one of these formats"
# Each pattern has a byte that no text begins with, since a column may be called PAR1 or RDX2.
_FOREIGN = {
    rb"\xd0\xcf\x11\xe0": "is an Excel workbook: save the sheet as CSV",
    rb"\x89HDF": "is an HDF5 file: save the array with numpy.save",
    rb"PAR1\x15": "is a Parquet file: save the table as CSV",
    rb"RD[XB][23]\n[XB]\n[\0\2\3]": "is an R data file: save the table with write.csv",
    rb"\x80[\2-\5]": "is a pickle, which can run code: save the array with numpy.save",
}


def find_encoding(data: bytes) -> str | None:
    """The Unicode or Western codec that fits all of `data`, or None if it is not text."""
    return chardet.detect(
        data.translate(_SEPARATORS_TO_TABS),
        max_bytes=len(data) or 1,
        include_encodings=("ascii", *_UNICODE, *_WESTERN),
        no_match_encoding="iso8859-1",
        prefer_superset=True,
        compat_names=False,
    )["encoding"]


def guess_notice(text: str, found: str) -> str | None:
    """A sentence with the first word that depends on the encoding `found`, if that is a guess."""
    if found in _UNICODE or text.isascii():
        return None
    start = next(re.finditer(r"[^\0-\x7f]", text)).start()
    words = re.split(r'[ \t\r\n,;"]', text[max(start - 20, 0) : start + 40])
    word = next(word for word in words if not word.isascii())
    return f"guessed the encoding {found}, which gives {quoted(word)}"


class Text:
    """A text file that can be walked many times without holding all its lines.

    Its `notices` tell the user if the encoding is a guess.
    """

    def __init__(self, data: bytes, encoding: str | None = None) -> None:
        for magic, advice in _FOREIGN.items():
            if re.match(magic, data):
                raise ValueError(advice)
        self._data = data
        self._encoding = encoding or find_encoding(data)
        if self._encoding is None:
            raise ValueError(f"{_NOT_TEXT}, or set encoding= if it is text")
        try:
            text = data.decode(self._encoding)
        except LookupError:
            raise ValueError(f"encoding={encoding!r} is unknown: try 'utf-8' or 'cp1252'") from None
        except UnicodeError:
            raise ValueError(
                f"is not valid {self._encoding} text: it is truncated, or needs another encoding="
            ) from None
        start = text[:4096]
        if len(re.findall(r"[\x00-\x08\x0e-\x19]", start)) > len(start) / 20:
            raise ValueError(_NOT_TEXT)
        self.notices: list[str] = []
        if not encoding and (guess := guess_notice(text, self._encoding)):
            self.notices.append(
                f'{guess}: if that is wrong, set encoding=, such as "cp1251" or "shift_jis"'
            )

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines, blank where a code fence or a DOS end-of-file mark stood."""
        stream = io.TextIOWrapper(io.BytesIO(self._data), self._encoding)
        for number, line in enumerate(stream, 1):
            yield number, "\n" if line.startswith(("```", "\x1a")) else line.lstrip("\ufeff")


def quoted(text: str) -> str:
    """A piece of a file as a message shows it: short, and with control characters escaped."""
    text = text.strip()
    return repr(text if len(text) <= 40 else text[:37] + "...")
