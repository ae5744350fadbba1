"""Boeing, DIMACS and SNAP files, MATLAB objects, and files that contradict their own header."""

import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from stiefel import problems
from stiefel.io import read_graph, read_matrix, read_table

CASES = Path(__file__).parent / "cases"
SPRING = (CASES / "spring3.rua").read_text()
SQUARE = (CASES / "square.col").read_text()
WITH_STRING = (CASES / "with_a_string.mat").read_bytes()


def cycle(n):
    return np.roll(np.eye(n), 1, 0) + np.roll(np.eye(n), -1, 0)


def market(kind, body):
    return f"%%MatrixMarket matrix {kind}\n{body}\n"


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        (tmp_path / "f").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "f"

    return saved


def boeing(kind, n, pointers, indices, values, form="(1P,5D16.9)", sides=False):
    blocks = [
        ["".join(part[k : k + count]) for k in range(0, len(part), count)]
        for part, count in [
            ([f"{p:2}" for p in pointers], 7),
            ([f"{i:1}" for i in indices], 9),
            (values, 5),
            (["1.0".rjust(16)] * n * sides, 5),
        ]
    ]
    counts = "".join(f"{c:14}" for c in [sum(map(len, blocks)), *map(len, blocks)])
    header = ["1, 2; 3", counts, f"{kind:14}{n:14}{n:14}{len(indices):14}{0:14}"]
    header += [f"{'(7I2)':16}{'(9I1)':16}{form:20}{form:20}", *[f"F{1:27}{0:14}"] * sides]
    return "\n".join(header + [line for block in blocks for line in block]) + "\n"


@pytest.mark.parametrize(
    ("name", "reader", "expected"),
    [
        ("ring40.rb", read_graph, cycle(40)),
        ("spring3.rua", read_matrix, 2 * np.eye(3) - np.eye(3, k=1) - np.eye(3, k=-1)),
        ("short_line.rua", read_matrix, [[4, 0], [-1, 1.5]]),
        ("skips.rsa", read_matrix, [[5, -2], [-2, 6]]),
        ("surplus.rra", read_matrix, [[1, 0], [0, 3], [2, 0]]),
        ("square.col", read_graph, cycle(4)),
        ("square.col", read_matrix, cycle(4)),
        ("square_from_zero.txt", read_graph, cycle(4)),
        ("with_a_string.mat", read_matrix, np.eye(2)),
        ("skew_with_diagonal.mtx", read_matrix, [[0, -2, -5], [2, 0, -7], [5, 7, 0]]),
    ],
)
def test_sample_files(name, reader, expected):
    assert np.array_equal(scipy.sparse.csr_array(reader(CASES / name)).toarray(), expected)


@given(st.integers(1, 30), st.integers(0, 99))
def test_what_scipy_writes_as_harwell_boeing(tmp_path, n, seed):
    a = scipy.sparse.random_array((n, n), density=0.6, format="csc", rng=seed)
    a.data -= 0.5
    scipy.io.hb_write(tmp_path / "a", a)
    assert np.array_equal(read_matrix(tmp_path / "a").toarray(), a.toarray())


@pytest.mark.parametrize("sides", [False, True])
@pytest.mark.parametrize("kind", ["RUA", "rsa", "RZA", "CUA", "CSA", "CHA", "PSA", "pua"])
def test_every_boeing_type_with_touching_fields(saved, kind, sides):
    rng = np.random.default_rng(0)
    field, symmetry, _ = kind.lower()
    a = rng.integers(-3, 4, (6, 6)) / 4 + (1j * rng.integers(-3, 4, (6, 6)) if field == "c" else 0)
    a = a + {"u": 0, "s": a.T, "z": -a.T, "h": a.conj().T}[symmetry]
    a = 1.0 * (a != 0) if field == "p" else a
    c = scipy.sparse.csc_array(a if symmetry == "u" else np.tril(a))
    values = [f"{x:16.9E}".replace("E", "D") for x in c.data.view(float) if field != "p"]
    text = boeing(kind, 6, c.indptr + 1, c.indices + 1, values, sides=sides)
    assert np.array_equal(read_matrix(saved(text)).toarray(), a)


@pytest.mark.parametrize(
    ("form", "field", "number"),
    [
        ("(5E10.3)", "-0.125-100", -0.125e-100),
        ("(5E10.3)", " 0.125E 01", 1.25),
        ("(1P5E10.3)", " 1.250E+00", 1.25),
        ("(1P,5F6.2)", " 12.50", 1.25),
        ("(5F6.2)", "   125", 1.25),
        ("(5(1X,ES9.2))", " -1.25E+00", -1.25),
        ("(5I4)", "-125", -125),
    ],
)
def test_fortran_fields(saved, form, field, number):
    text = boeing("RUA", 2, [1, 2, 3], [1, 2], [field] * 2, form)
    assert read_matrix(saved(text)).diagonal().tolist() == [number] * 2


@pytest.mark.parametrize(
    ("text", "options", "notice"),
    [
        ("1 2\n2 3\n3 4\n4 1\n", {}, "4 vertices, counted from 1"),
        ("0,1\n1,2\n2,3\n3,0\n1,0\n", {}, "merged 5 lines into 4"),
        ("0 1 1.0\n1 2 1\n2 3 1\n3 0 1\n", {}, "third column: 4 vertices, counted from 0"),
        ("10 20\n20 30\n30 9000000000\n10 9000000000\n", {}, "vertex 10 is row 0"),
        ("from;to;w\n1;2;1,0\n2;3;1\n3;4;1\n4;1;1\n", {}, "counted from 1"),
        ("A title\n0. 1.\n1. 2.\n2. 3.\n3. 0.\n", {}, "counted from 0"),
        ("4 3\n1 2\n2 3\n1 4\n", {"header": False}, "counted from 1"),
        ("4 4\n1 2\n2 3\n3 4\n4 1\n", {}, "header=false"),
        (SQUARE + "e 2 1\ne 3 2\ne 4 3\ne 4 1\n", {}, "merged 8 lines into 4"),
        (SQUARE + "d 2 L2\nv 0.5 0.25\nx MINLENGTH 1\nn 1 5\n", {}, "weights of the vertices"),
        ("p sp 4 4\na 1 2 1\na 2 3 1\na 3 4 1\na 4 1 1\n", {}, "directed arcs"),
    ],
)
def test_forms_of_a_square(saved, caplog, text, options, notice):
    assert np.array_equal(read_graph(saved(text), **options).toarray(), cycle(4))
    assert notice in caplog.text


@pytest.mark.parametrize(
    ("form", "lines", "numbers"),
    [
        ("(3F5.1)", ["  1.5       -2."], [1.5, 0, -2]),
        ("(2F5.1)", ["   15", "  2.0"], [1.5, 0, 2]),
        ("(2F5.1)", ["  1.0  2.0", "     "], [1, 2, 0]),
        ("(2X,2(F3.0,1X))", ["  100 200", "300"], [100, 200, 300]),
        ("(F3.0/T4,2(2(I2)))", ["100", "   2030"], [100, 20, 30]),
        ("(F4.1,1P,F4.1)", [" 1.0 2.0", " 3.0"], [1, 0.2, 0.3]),
        ("(2E16.8)", ["1 2", "3"], [1, 2, 3]),
        ("(3I4)", ["1000 2000 3000"], [1000, 2000, 3000]),
        ("(6I2)", [" 11011 0 0"], [1, 10, 11]),
    ],
)
def test_lines_of_fortran_fields(saved, form, lines, numbers):
    header = f"title\n{2 + len(lines)} 1 1 {len(lines)}\nRUA 3 3 3 0\n(4I2) (3I2) {form}\n"
    text = header + "\n".join([" 1 2 3 4", " 1 2 3", *lines, ""])
    assert read_matrix(saved(text)).diagonal().tolist() == numbers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("p sp 2 4\na 1 2 3\na 2 1 3\na 1 2 4\na 2 1 4\n", [[0, 7], [7, 0]]),
        ("p sp 2 4\na 1 2 3\na 1 2 4\na 2 2 0\na 2 2 0\n", [[0, 7], [7, 0]]),
        ("p sp 3 3\na 1 2 3\na 2 1 3\na 3 2 1\n", [[0, 3, 0], [3, 0, 1], [0, 1, 0]]),
        *((f"p edge 2 {m}\ne 1 2\ne 2 1\ne 2 2\ne 2 2\n", [[0, 1], [1, 1]]) for m in (2, 3, 4)),
    ],
)
def test_parallel_arcs_and_repeated_loops(saved, text, expected):
    assert read_graph(saved(text)).toarray().tolist() == expected


@pytest.mark.parametrize(
    "name", ["PAR1", "RDX2", "BZh9", "MATLAB 5.0 MAT-file", "a" * 256 + "mustard"]
)
def test_a_columns_name_is_no_signature(saved, name):
    table = read_table(saved(f"{name},b\n1,2\n3,4\n"))
    assert (table.names, table.values.tolist()) == ([name, "b"], [[1, 2], [3, 4]])


def test_a_matlab_file_may_have_any_text_in_its_header(saved):
    content = b"Written by another program".ljust(116) + WITH_STRING[116:]
    assert np.array_equal(read_matrix(saved(content)), np.eye(2))


@pytest.mark.parametrize("drop_missing", [False, True])
def test_a_missing_cell_in_every_row_names_the_columns(saved, drop_missing):
    with pytest.raises(ValueError, match=r"every row .*'c' lacks 2, 'a' lacks 1 of 3.*columns="):
        read_table(saved("a,b,c\n,1,2\n3,4,\n5,6,NA\n"), drop_missing=drop_missing)


@pytest.mark.parametrize("text", ["p edge 3 2\ne 1 2 .5\ne 3 2 -2\n", "0 1 .5\n2 1 -2\n"])
def test_weights(saved, text):
    assert read_graph(saved(text)).toarray().tolist() == [[0, 0.5, 0], [0.5, 0, -2], [0, -2, 0]]


@pytest.mark.parametrize(
    "text", ["0,1,1\n,,\n1,0,1\n,,\n1,1,0\n", "0 1 1\n1 0 1\n1 1 0\nSource: me\n"]
)
def test_a_square_table_stays_a_matrix(saved, text):
    assert np.array_equal(read_graph(saved(text)).toarray(), cycle(3))


BAD_FILES = {
    "opposite direction": "p sp 2 2\na 1 2 1\na 2 1 3\n",
    "only fields of numbers": boeing("RUA", 1, [1, 2], [1], ["1.0"], "(5A8)"),
    "and G. with skips": boeing("RUA", 1, [1, 2], [1], ["1.0"], "(999(999(9E9.1)))"),
    "line 7 .* truncated": boeing("RUA", 2, [1, 2, 3], [1, 2], [" 1.0"], "(5F4.1)").rstrip(),
    "elemental": SPRING.replace("RUA", "RSE"),
    "declares 7 values and holds 6: it is truncated": SPRING[:-25],
    "follows the end": SPRING + SPRING,
    "column pointers must rise": SPRING.replace(" 1 3 6 8", " 0 2 5 7"),
    "row index 4": SPRING.replace("3 2 3\n", "3 2 4\n"),
    "holds one triangle": SPRING.replace("RUA", "RSA"),
    "zero diagonal.* RUA": boeing("RZA", 1, [1, 2], [1], ["1.0"]),
    "line 2 .* sizes in a comment": (CASES / "sizes_in_comment.mtx").read_text(),
    "sizes in a comment": market("coordinate real general", "% 2 2 2\n1 1 1\n2 2 1"),
    "in a comment": market("array real general", "% 1 2\n1\n2"),
    "holds 3, .* zero diagonal": market("coordinate real skew-symmetric", "2 2 1\n1 1 3"),
    "holds 1, .* zero diagonal": market("array real skew-symmetric", "2 2\n0\n2\n1"),
    "real diagonal": market("coordinate complex hermitian", "2 2 1\n1 1 3 1"),
    "a real diagonal": market("array complex hermitian", "1 1\n3 1"),
    "lists all 4 entries": market("array real symmetric", "2 2\n1\n2\n2\n1"),
    "declares 4 entries and holds 3": SQUARE[:-6],
    "other than a graph": "p cnf 3 1\n1 -2 0\n",
    "should be an edge": SQUARE + "y 1 2\n",
    "truncated; or set header=false": "4 4\n1 2\n2 3\n",
    "without its banner": "3 3 3\n1 2 1\n2 3 1\n1 3 1\n",
    "may be the numbers of vertices": "My graph\n4 3\n1 2\n2 3\n3 4\n",
    "begins with two columns": "weight,from,to\n5,1,2\n6,2,3\n",
    "line 2 .*DIV": "0 1\n#DIV/0! 2\n2 3\n3 0\n",
    "listed twice": "0 1 1\n1 0 2\n",
    "set columns=": "a,b,w,year\nx,y,1,2020\ny,z,2,2021\nx,z,3,2020\n",
    "MATLAB objects": WITH_STRING[:128] + WITH_STRING[216:],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files(saved, message):
    with pytest.raises(ValueError, match=message):
        read_graph(saved(BAD_FILES[message]))


def test_rounding_on_a_hermitian_diagonal(saved):
    assert read_matrix(saved(market("array complex hermitian", "1 1\n3 1e-17"))).tolist() == [[3]]


def test_several_compressed_matlab_objects(saved):
    packed = zlib.compress(WITH_STRING[216:])
    objects = (struct.pack("<II", 15, len(packed)) + packed) * 2
    content = WITH_STRING[:128] + objects + WITH_STRING[128:]
    assert np.array_equal(read_matrix(saved(content)), np.eye(2))


@pytest.mark.parametrize(
    "text",
    [
        (CASES / "ring40.rb").read_text().replace("psa", "xyz"),
        "a,b\n1,2\n" + "3 4\n" * 2,
        "Notes; 2026; draft\n" + "some words\n" * 6,
        "x,y\n1,2\n" + "a note,\n" * 9,
    ],
)
def test_most_of_a_file_is_never_skipped(saved, text):
    with pytest.raises(ValueError, match=r"set delimiter=|is not a table"):
        read_table(saved(text))


def test_a_long_preamble_above_names_is_skipped(saved):
    text = "Instrument setting: on\n" * 20 + "a,b,c\n1.5,2,3\n"
    assert read_table(saved(text)).values.tolist() == [[1.5, 2, 3]]


@pytest.mark.parametrize(
    ("problem", "text"),
    [
        (problems.eigenspace, market("coordinate real symmetric", f"{10**8} {10**8} 1\n1 1 1")),
        (problems.maxcut, f"{10**8} 1\n1 2 1\n"),
    ],
)
def test_a_huge_empty_matrix_is_refused_at_no_cost(saved, problem, text):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="empty rows or columns"):
            problem(saved(text))
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@settings(max_examples=300)
@given(
    st.sampled_from([SPRING, SQUARE, "0 1\n1 2\n2 3\n", "0,1,2\n1,2,3\n"]),
    st.integers(0, 460),
    st.text("019 -.,e(\n%", max_size=3),
    st.booleans(),
)
def test_any_damage_gives_finite_numbers_or_a_message(saved, text, k, noise, cut):
    k %= len(text)
    path = saved(text[:k] + noise + ("" if cut else text[k + len(noise) :]))
    try:
        assert np.isfinite(read_graph(path).sum())
    except ValueError as error:
        assert len(str(error).splitlines()) == 1
