"""MATLAB files up to version 7.

SciPy's reader crashes the interpreter on some damaged files, so a child process runs it and
answers with a .npz file.
"""

import io
import json
import os
import struct
import subprocess
import sys
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse

from ._limits import Stored, as_matrix, check_size
from ._numpy import checked, choose, is_matrix, read_npz, reporting_damage

_REFUSED = 3  # the child's exit status when it answers with a message
_CHILD = f"from {__name__} import _serve; _serve()"
_HEADER = 128
_SIGNATURE = slice(124, _HEADER)  # the version and the byte order. The text before is free.
_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
_VERSION_7_3 = b"\0\2IM", b"\2\0MI"
_COMPRESSED = 15  # an element's type
_OPAQUE = 17  # an array's class


def is_matlab(data: bytes, suffix: str) -> bool:
    # Version 4 has no signature, but begins with a small integer. Octave saves text as .mat.
    signed = data[_SIGNATURE] in (*_ORDERS, *_VERSION_7_3)
    return signed or (suffix == ".mat" and b"\0\0" in data[:4])


def read(data: bytes, variable: str | None) -> Stored:
    if data[_SIGNATURE] in _VERSION_7_3:
        raise ValueError("is a MATLAB 7.3 (HDF5) file: save it again with save(..., '-v7')")
    child = subprocess.run(
        [sys.executable, "-P", "-c", _CHILD, json.dumps(variable)],
        input=data,
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        check=False,
    )
    if child.returncode == _REFUSED:
        raise ValueError(child.stdout.decode())
    if child.returncode != 0:
        raise ValueError("is a MATLAB file that is damaged, or too large for this machine's memory")
    return read_npz(child.stdout, None)


def _serve() -> None:
    """The child process: reads a MATLAB file from stdin, and writes a .npz file or a message."""
    try:
        matrix = _load(sys.stdin.buffer.read(), json.loads(sys.argv[1]))
    except ValueError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace"))
        sys.exit(_REFUSED)
    answer = io.BytesIO()
    if isinstance(matrix, np.ndarray):
        np.savez(answer, matrix)
    else:
        scipy.sparse.save_npz(answer, matrix, compressed=False)
    sys.stdout.buffer.write(answer.getbuffer())


def _load(data: bytes, variable: str | None) -> Stored:
    data, had_objects = _without_objects(data)
    for _, shape, kind in _call("whosmat", data):
        check_size(shape, 0 if kind in ("sparse", "logical") else None)
    variables = {
        path: array
        for name, value in _call("loadmat", data).items()
        if not name.startswith("__")
        for path, array in _arrays(name, value)
    }
    if "Problem.A" in variables and variable in (None, "Problem"):  # the SuiteSparse collection
        variable = "Problem.A"
    elif variable not in variables and f"Problem.{variable}" in variables:
        variable = f"Problem.{variable}"
    # What the user wants may be the table that can't be read, rather than a count beside it.
    if had_objects and variable not in variables:
        scalars = all(array.shape == (1, 1) for array in variables.values())
        if scalars or variable is not None:
            wanted = "matrix" if variable is None else f"array of numbers {variable!r}"
            raise ValueError(
                f"has no {wanted}, and its MATLAB objects (strings, tables, datetimes) can't be "
                "read: save the numbers as a plain matrix, as table2array makes"
            )
    array = variables[choose({name: is_matrix(a) for name, a in variables.items()}, variable)]
    return as_matrix(checked(array) if getattr(array, "format", "") == "csc" else array)


def _call(reader: str, data: bytes) -> Any:
    import scipy.io

    with warnings.catch_warnings(), reporting_damage("a MATLAB file"):
        warnings.simplefilter("error", UserWarning)  # SciPy only warns of unreadable variables
        return getattr(scipy.io, reader)(io.BytesIO(data))


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The numeric arrays in a variable, with those in a struct under dotted names."""
    from scipy.io.matlab import MatlabFunction, MatlabOpaque

    # The numbers inside an object are MATLAB's references to it, not data.
    if not hasattr(value, "dtype") or isinstance(value, MatlabFunction | MatlabOpaque):
        return
    if value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _arrays(f"{name}.{field}", value[field].item())
    elif value.dtype.kind in "biufc":
        yield name, value


def _without_objects(data: bytes) -> tuple[bytes, bool]:
    """The file without the variables that are objects, and whether it had any.

    SciPy can't list strings, tables, datetimes and other objects. After its header, a version 5
    file has one element a variable: a type, a length, and that many bytes, perhaps compressed.
    """
    order = _ORDERS.get(data[_SIGNATURE])
    if order is None:
        return data, False
    view, start = memoryview(data), _HEADER
    kept, found = [view[:start]], False
    while start + 8 <= len(data):
        kind, length = struct.unpack_from(f"{order}II", data, start)
        element = view[start : start + 8 + length]
        if len(element) < 8 + length or not length:  # damage is for SciPy to report
            break
        if _is_object(element, kind, order):
            found = True
        else:
            kept.append(element)
        start += len(element)
    return (b"".join([*kept, view[start:]]) if found else data), found


def _is_object(element: memoryview, kind: int, order: str) -> bool:
    """Whether a variable is an object. Its class is the low byte of the flags after two tags."""
    try:
        head = zlib.decompressobj().decompress(element[8:], 20) if kind == _COMPRESSED else element
        return bool(struct.unpack_from(f"{order}I", head, 16)[0] & 0xFF == _OPAQUE)
    except (zlib.error, struct.error):
        return False
