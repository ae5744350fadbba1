import bz2
import gzip
import io
import lzma
import pickle
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from stiefel.io import _limits, _source, read_graph, read_matrix, read_table
from stiefel.io._read import is_text_table

A = np.array([[0, 2.5, 0, -1], [0, 0, 0, 0], [3, 0, 0, 4]])
SPARSE = scipy.sparse.csr_array(A)
BANNER = "%%MatrixMarket matrix coordinate real general\n"
MARKET = BANNER + "% a comment\n3 4 4\n1 2 2.5\n1 4 -1\n3 1 3\n3 4 4\n"


@pytest.fixture
def file(tmp_path):
    def file(content, name="matrix"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return file


def saved(save, *args, **kwargs):
    stream = io.BytesIO()
    save(stream, *args, **kwargs)
    return stream.getvalue()


def zipped(name):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(name, "x")
    return stream.getvalue()


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


def raw_csr(**changes):
    parts = {"indices": SPARSE.indices, "indptr": SPARSE.indptr, "shape": A.shape, **changes}
    return saved(np.savez, format="csr", data=SPARSE.data, **parts)


def npy_header(shape):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


SPARSE_FILES = {
    "market": MARKET,
    "gzip": gzip.compress(MARKET.encode()),
    "bzip2": bz2.compress(MARKET.encode()),
    "xz": lzma.compress(MARKET.encode()),
    "windows": MARKET.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": MARKET.encode("utf-16"),
    "free format": "\n" + MARKET.upper().replace(" ", " \t ").replace("\n", " \n\n% x\n") + " ",
    "fortran": MARKET.replace("2.5", "+0.25D+01"),
    "duplicates": MARKET.replace("3 4 4\n1 2 2.5", "3 4 5\n1 2 2\n1 2 .5"),
    **{
        kind: saved(scipy.sparse.save_npz, SPARSE.asformat(kind))
        for kind in ("csr", "csc", "coo", "bsr", "dia")
    },
    "mat": saved(scipy.io.savemat, {"W": SPARSE, "n": 3, "title": "text"}, do_compression=True),
    "suitesparse": saved(scipy.io.savemat, {"Problem": {"name": "x", "A": SPARSE, "Zeros": A}}),
}
DENSE_FILES = {
    "market": saved(scipy.io.mmwrite, A),
    "npy": saved(np.save, A),
    "npy, by columns": saved(np.save, np.asfortranarray(A, ">f4")),
    "npz": saved(np.savez_compressed, A, labels=["a", "b", "c"], seed=0),
    "savetxt": saved(np.savetxt, A, header="four columns"),
    "mat, version 4": saved(scipy.io.savemat, {"A": A}, format="4"),
}


@pytest.mark.parametrize("form", SPARSE_FILES)
def test_sparse_files(file, form):
    matrix = read_matrix(file(SPARSE_FILES[form]))
    assert type(matrix) is scipy.sparse.csr_array
    assert matrix.has_canonical_format
    assert matrix.dtype == np.float64
    assert np.array_equal(matrix.toarray(), A)


@pytest.mark.parametrize("form", DENSE_FILES)
def test_dense_files(file, form):
    matrix = read_matrix(file(DENSE_FILES[form], "a.MAT" if "mat" in form else "a"))
    assert (matrix.dtype, matrix.flags.writeable) == (np.float64, True)
    assert np.array_equal(matrix, A)


@given(
    st.integers(1, 6),
    st.sampled_from(["general", "symmetric", "skew-symmetric", "hermitian"]),
    st.booleans(),
    st.booleans(),
)
def test_matrix_market_round_trip(file, n, symmetry, sparse, is_complex):
    rng = np.random.default_rng(n)
    a = rng.normal(size=(n, n)) * (rng.random((n, n)) < 0.6)
    a = a + 1j * a.T**2 if is_complex or symmetry == "hermitian" else a
    a = a + {"general": 0, "symmetric": a.T, "skew-symmetric": -a.T}.get(symmetry, a.conj().T)
    content = saved(scipy.io.mmwrite, scipy.sparse.coo_array(a) if sparse else a, symmetry=symmetry)
    assert np.array_equal(dense(read_matrix(file(content))), a)


def test_a_stored_zero_stays_in_the_support(file):
    assert read_matrix(file(MARKET.replace("2.5", "0"))).nnz == 4


def test_small_integers_do_not_overflow(file):
    twice = scipy.sparse.coo_array((np.int8([100, 100]), ([0, 0], [0, 0])))
    assert read_matrix(file(saved(scipy.sparse.save_npz, twice)))[0, 0] == 200


def test_a_vector_is_a_column(file):
    assert read_matrix(file(saved(np.save, [1, 2]))).tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (saved(np.savez, K=A, M=2j * A), "M"),
        (saved(scipy.io.savemat, {"K": A, "model": {"M": 2j * A}}), "model.M"),
    ],
    ids=["npz", "mat"],
)
def test_choosing_a_variable(file, content, name):
    with pytest.raises(ValueError, match=f"set variable= to one of 'K', '{name}'"):
        read_matrix(file(content))
    assert np.array_equal(read_matrix(file(content), variable=name), 2j * A)


BAD_FILES = {
    "is empty": b"",
    "declares 4 entries and holds 3: it is truncated": MARKET[:-6],
    "line 7 .* should be numbers: row, column, value: is the file truncated": MARKET[:-1] + "e",
    "ends before its size line": BANNER,
    "holds 5: correct its size line": MARKET + "2 2 1\n",
    r"line 6 \('4 1 3'\): index out of range": MARKET.replace("3 1 3", "4 1 3"),
    "line 6 .* from 1 up to 3 and 4": MARKET.replace("3 1 3", "0 1 3"),
    "line 6 .* whole numbers": MARKET.replace("3 1 3", "1.5 1 3"),
    "line 4 .* decimal point": MARKET.replace("2.5", "2,5"),
    "line 4 .* should be numbers": MARKET.replace("2.5", "2.5 1"),
    "line 4 .* must be finite": MARKET.replace("2.5", "nan"),
    "line 2 .* should be sizes": BANNER + "3 4\n",
    "'tensor' in the place of matrix": MARKET.replace("matrix", "tensor"),
    "not square": MARKET.replace("general", "symmetric"),
    "holds one triangle": BANNER.replace("general", "symmetric") + "2 2 2\n1 2 1\n2 1 1\n",
    "limit is 100,000,000 rows": BANNER + f"{10**15} 3 1\n1 1 1\n",
    "limit is 1,000,000,000": BANNER + f"3 3 {10**15}\n1 1 1\n",
    "declares 900,000,000 entries": BANNER.replace("coordinate", "array") + "30000 30000\n1\n",
    "can't be unpacked": SPARSE_FILES["gzip"][:-9],
    r"is truncated: the shape \(3, 4\)": DENSE_FILES["npy"][:-1],
    r"is truncated: the shape \(30000, 30000\)": npy_header((30000, 30000)),
    "declares the shape 1000000000000 x 2": npy_header((10**12, 2)),
    r"entry \[1, 0\] .* is inf": saved(np.save, [[1], [np.inf]]),
    r"entry \[0, 1\] .* is nan": saved(scipy.sparse.save_npz, SPARSE * np.nan),
    "not a matrix": saved(np.save, np.ones((2, 2, 2))),
    "plain array of numbers": saved(np.save, ["a"]),
    "truncated or damaged": SPARSE_FILES["csr"][:-30],
    "indices must be < 4": raw_csr(indices=[1, 3, 0, 10**9]),
    "index pointers decrease": raw_csr(indptr=[0, 10**9, 0, 0]),
    "declares the shape 3 x 1000000000000": raw_csr(shape=(3, 10**12)),
    "MATLAB file that is truncated": SPARSE_FILES["suitesparse"][:-40],
    "'-v7'": (b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM").ljust(512),
    "save the sheet as CSV": zipped("xl/workbook.xml"),
    "is a torch.save file": zipped("archive/data.pkl"),
    "neither text nor": bytes(range(256)),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files(file, message):
    with pytest.raises(ValueError, match=f"matrix: .*{message}"):
        read_matrix(file(BAD_FILES[message]))


def test_a_list_of_entries_without_its_banner_is_not_a_table(file):
    with pytest.raises(ValueError, match="%%MatrixMarket"):
        read_matrix(file(MARKET.removeprefix(BANNER), "a.mtx"))


def test_a_matlab_file_that_crashes_scipy(file):
    content = bytearray(saved(scipy.io.savemat, {"A": A}))
    content[176:178] = b"\xff\x7f"  # the type code of A's data, which SciPy uses as an index
    with pytest.raises(ValueError, match="damaged"):
        read_matrix(file(bytes(content)))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


def test_nothing_is_unpickled(file):
    objects = np.array([Trap()])
    for content in (pickle.dumps(Trap()), saved(np.save, objects), saved(np.savez, objects)):
        with pytest.raises(ValueError, match="can run code"):
            read_matrix(file(content))


@pytest.mark.parametrize("reader", [read_matrix, read_graph, read_table])
def test_missing_files_and_folders(reader, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.mtx: no such file"):
        reader(tmp_path / "absent.mtx")
    with pytest.raises(ValueError, match="is a folder"):
        reader(tmp_path)


def test_limits_on_bytes(file, monkeypatch):
    monkeypatch.setattr(_source, "_ALWAYS_UNPACKED", 1000)
    with pytest.raises(ValueError, match="over 200 times its size"):
        read_matrix(file(gzip.compress(b"0\n" * 10**5)))
    monkeypatch.setattr(_limits, "MAX_BYTES", 1000)
    for content in (b"0\n" * 1000, gzip.compress(b"0\n" * 1000)):
        with pytest.raises(ValueError, match="GiB, and the limit is"):
            read_matrix(file(content))
    with pytest.raises(ValueError, match="GiB, and the limit is"):
        read_matrix(file(saved(np.savez_compressed, np.zeros(1000))))


@settings(max_examples=300)
@given(
    st.sampled_from([MARKET.encode(), DENSE_FILES["npy"], SPARSE_FILES["csc"], raw_csr()]),
    st.floats(0, 1),
    st.binary(max_size=3),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore")
def test_any_damage_gives_finite_numbers_or_one_line(file, content, where, noise, cut):
    k = int(where * len(content))
    try:
        matrix = read_matrix(
            file(content[:k] + noise + (b"" if cut else content[k + len(noise) :]))
        )
    except ValueError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert np.isfinite(matrix.sum())


def test_public_matrices_read_as_scipy_reads_them(data):
    paths = sorted(data.glob("*/*.mtx*"))
    assert len(paths) >= 30
    for path in paths:
        if path.name.endswith(("coordinate_complex_hermitian.mtx", "real_skew-symmetric.mtx")):
            a = scipy.io.mmread(path).toarray()  # which accepts an impossible diagonal
            assert not np.array_equal(a, a.conj().T if "hermitian" in path.name else -a.T)
            with pytest.raises(ValueError, match=r"has a (real|zero) diagonal"):
                read_matrix(path)
            continue
        found, expected = read_matrix(path), scipy.io.mmread(path)
        assert scipy.sparse.issparse(found) == scipy.sparse.issparse(expected), path
        assert np.array_equal(dense(found), dense(expected)), path


def test_a_compressed_file_of_matlab_4_is_no_text_table(tmp_path):
    (path := tmp_path / "b.MAT.gz").write_bytes(gzip.compress(DENSE_FILES["mat, version 4"]))
    assert not is_text_table(path)
