"""Text in every encoding: read rightly, or with a notice that says how to."""

import numpy as np
import pytest

from stiefel import problems
from stiefel.io import read_graph, read_matrix, read_table

WESTERN = ["Größe", "Öl", "âge", "température", "año", "T(°C)", "µm", "m²", "€", "cœur", "l’eau"]
FOREIGN = [("масса", "cp1251"), ("質量", "shift_jis"), ("データ", "shift_jis")]
UNICODE = ["utf-8", "utf-8-sig", *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "-le", "-be"))]
BODY = "1.5,2\n3,4.5\n"
VALUES = [[1.5, 2], [3, 4.5]]


@pytest.fixture
def saved(tmp_path):
    def saved(text, encoding, name="a.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return saved


@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_needs_no_setting_and_no_notice(saved, encoding):
    for name in ["x", "Größe", "масса", "質量", "𝜎"]:
        table = read_table(saved(f"{name},y\n{BODY}", encoding))
        assert (table.names, table.values.tolist(), table.notices) == ([name, "y"], VALUES, [])


@pytest.mark.parametrize("name", WESTERN)
def test_western_names_are_right_and_called_a_guess(saved, name):
    path = saved(f"{name},y\n{BODY}", "cp1252")
    table = read_table(path)
    assert (table.names, table.values.tolist()) == ([name, "y"], VALUES)
    (notice,) = table.notices
    assert f"guessed the encoding cp1252, which gives {name!r}" in notice
    assert read_table(path, encoding="cp1252").notices == []


@pytest.mark.parametrize(("name", "encoding"), FOREIGN)
def test_other_scripts_are_never_garbled_in_silence(saved, name, encoding):
    path = saved(f"{name},y\n{BODY}", encoding)
    table = read_table(path)
    assert table.values.tolist() == VALUES
    assert "set encoding=" in table.notices[0]
    with pytest.raises(ValueError, match=r"has no column .* set encoding="):
        read_table(path, columns=name)
    table = read_table(path, encoding=encoding)
    assert (table.names, table.notices) == ([name, "y"], [])


@pytest.mark.parametrize(
    ("word", "encoding"), [("é", "utf-8"), ("€", "cp1252"), ("\x81", "iso8859-1")]
)
def test_the_only_accent_comes_after_a_megabyte(saved, word, encoding):
    rows = 500
    text = f"1.{'0' * 2000},2.5\n" * rows + f"Source {word}\n"
    table = read_table(saved(text, encoding))
    assert table.values.tolist() == [[1, 2.5]] * rows
    assert repr(f"Source {word}") in table.notices[-1]
    assert (f"guessed the encoding {encoding}" in table.notices[0]) == (encoding != "utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-be"])
def test_control_characters_in_a_short_file(saved, encoding):
    for name in ("x", "€"):
        table = read_table(saved(f"{name},y\n{BODY}\x1a", encoding))
        assert (table.names, table.values.tolist()) == ([name, "y"], VALUES)
        path = saved(f"{name},y\n{BODY}".replace(",", "\x1f"), encoding)
        assert read_table(path, delimiter="\x1f").values.tolist() == VALUES


@pytest.mark.parametrize("read", [read_matrix, read_graph])
@pytest.mark.parametrize(
    "text",
    [
        "масса,y\n0,2\n2,0\n",
        "%%MatrixMarket matrix coordinate real symmetric\n% масса\n2 2 1\n2 1 2\n",
        "c масса\np edge 2 1\ne 1 2 2\n",
    ],
)
def test_matrices_and_graphs_log_a_guess(saved, caplog, read, text):
    path = saved(text, "cp1251")
    assert (read(path, encoding="cp1251") @ np.eye(2)).tolist() == [[0, 2], [2, 0]]
    assert caplog.text == ""
    assert (read(path) @ np.eye(2)).tolist() == [[0, 2], [2, 0]]
    assert "guessed the encoding cp1252" in caplog.text


def test_problems_take_an_encoding(saved, caplog):
    path = saved(f"масса,y\n{BODY}", "cp1251")
    assert "set encoding=" in problems.pca(path).notices[0]
    problem = problems.pca(path, encoding="cp1251")
    assert problem.answer(problem.x0).tables["loadings"][1][0][0] == "масса"
    problems.sparse_regression(path, path, path, encoding="cp1251", support_encoding="cp1251")
    assert caplog.text == ""
