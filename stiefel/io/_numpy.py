"""NumPy's .npy and .npz files, and SciPy's sparse .npz."""

import io
import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import scipy.sparse
from numpy.lib import format as npy

from ._limits import Stored, as_matrix, check_bytes, check_size
from ._text import quoted

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"


def read_npy(data: bytes) -> np.ndarray:
    stream = io.BytesIO(data)
    with reporting_damage("a .npy file"):
        old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError(
            "holds pickled Python objects, which can run code: save a plain array of numbers, "
            "or a sparse matrix with scipy.sparse.save_npz"
        )
    if len(shape) > 1 or min(shape, default=0) < 0:  # a vector may be a sparse matrix's values
        check_size(shape)
    count, present = math.prod(shape), len(data) - stream.tell()
    if count * dtype.itemsize > present:
        raise ValueError(f"is truncated: the shape {shape} needs more than its {present:,} bytes")
    values = np.frombuffer(data, dtype, count, stream.tell())
    return values.reshape(shape, order="F" if fortran else "C")


def read_npz(data: bytes, variable: str | None) -> Stored:
    with reporting_damage("a .npz file"):
        archive = zipfile.ZipFile(io.BytesIO(data))
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    if not members:
        raise ValueError(_other_archive(archive.namelist()))

    def load(name: str) -> np.ndarray:
        check_bytes(members[name].file_size)
        with reporting_damage("a .npz file"):
            content = archive.read(members[name])
        return read_npy(content)

    sparse = {"format", "shape", "data"} <= members.keys()
    if sparse and variable is not None:
        raise ValueError("holds one sparse matrix: leave out variable=")
    if variable is not None or len(members) == 1:
        return as_matrix(load(choose(dict.fromkeys(members, True), variable)))
    check_bytes(sum(member.file_size for member in members.values()))
    parts = {name: load(name) for name in members}
    if not sparse:
        return as_matrix(parts[choose({k: is_matrix(a) for k, a in parts.items()}, None)])
    with reporting_damage("a sparse .npz file"):
        shape = tuple(int(size) for size in parts["shape"])
    check_size(shape, parts["data"].size)
    with reporting_damage("a sparse .npz file"):
        matrix = _sparse(parts, shape)
    return as_matrix(matrix)


def is_matrix(array: Any) -> bool:
    """Whether a variable could be the matrix of a file, rather than a label, vector or setting."""
    return array.dtype.kind in "biufc" and array.ndim == 2 and min(array.shape) > 1


def choose(variables: Mapping[str, bool], wanted: str | None) -> str:
    """The name to read: `wanted`, or the only likely one. `variables` says which are matrices."""
    if wanted in variables:
        return str(wanted)
    if not variables:
        raise ValueError("holds no array of numbers")
    likely = [name for name, matrix in variables.items() if matrix] or list(variables)
    if wanted is None and len(likely) == 1:
        return likely[0]
    names = ", ".join(map(quoted, list(variables)[:20]))
    if wanted is None:
        raise ValueError(f"holds several arrays: set variable= to one of {names}")
    raise ValueError(f"has no variable {wanted!r}: it holds {names}")


def _sparse(parts: dict[str, np.ndarray], shape: tuple[int, ...]) -> Any:
    """The matrix that `save_npz` saved. SciPy's loader doesn't check indices, and can crash."""
    layout, data = parts["format"].astype(str).item(), parts["data"]
    if layout == "coo":
        indices = parts["coords"] if "coords" in parts else (parts["row"], parts["col"])
        return scipy.sparse.coo_array((data, tuple(indices)), shape=shape)
    if layout == "dia":
        return scipy.sparse.dia_array((data, parts["offsets"]), shape=shape)
    if layout not in ("csr", "csc", "bsr"):
        raise ValueError(f"unknown format {quoted(layout)}")
    build = getattr(scipy.sparse, f"{layout}_array")
    return checked(build((data, parts["indices"], parts["indptr"]), shape=shape))


def checked(matrix: Any) -> Any:
    """`matrix`, in CSR, CSC or BSR. Raises if its indices are out of order or range."""
    if (np.diff(matrix.indptr.astype(np.float64)) < 0).any():
        raise ValueError("its index pointers decrease")
    matrix.check_format(full_check=True)
    return matrix


def _other_archive(names: list[str]) -> str:
    if any(name.startswith("xl/") or name == "content.xml" for name in names):
        return "is a spreadsheet workbook: save the sheet as CSV"
    if any(name.endswith(".pkl") for name in names):
        return "is a torch.save file: save the tensor with numpy.save or scipy.sparse.save_npz"
    return "is a zip archive without NumPy arrays: extract it and name the file inside"


@contextmanager
def reporting_damage(kind: str) -> Iterator[None]:
    """Turn any error inside into one that calls the file, of this `kind`, damaged."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # a damaged file makes these libraries raise nearly anything
        raise ValueError(f"is {kind} that is truncated or damaged ({str(error)[:100]})") from None
