import csv
import gzip
import io
import re

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stiefel.io import read_matrix, read_table, write_table

NAMES = ["größe", "mass", "count"]
VALUES = [[1234.5, -0.25, 12], [2.75, 0.5, 7], [-3.5, 1.125, 900], [0.125, 2.5, 7], [8.5, 1.5, 3]]
HEADER = "größe,mass,count\n"
BODY = "1234.5,-0.25,12\n2.75,0.5,7\n-3.5,1.125,900\n0.125,2.5,7\n8.5,1.5,3\n"
CSV = HEADER + BODY


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, **options)

    return read


def labelled(corner, labels, body=BODY):
    lines = body.splitlines(keepends=True)
    return corner + "".join(f"{label},{line}" for label, line in zip(labels, lines, strict=True))


def german(text):
    return text.replace(",", ";").replace(".", ",")


def quote_all(text, delimiter=","):
    rows = (line.split(delimiter) for line in text.splitlines())
    return "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in rows)


WITH_NAMES = {
    "plain": CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no last newline": CSV.strip(),
    "empty rows": "\n" + CSV.replace("\n", "\n\n  \n,,\n"),
    "tabs": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", "   ").replace("\n", " \n  "),
    "spaces and tabs": CSV.replace(",", " \t", 5).replace(",", " "),
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": german(CSV),
    "decimal commas and tabs": german(CSV).replace(";", "\t"),
    "decimal commas and spaces": german(CSV).replace(";", " "),
    "decimal commas in quotes": quote_all(german(CSV), ";"),
    "thousands": CSV.replace("1234.5", '"1,234.5"'),
    "german thousands": german(CSV).replace("1234", "1.234"),
    "french thousands": german(CSV).replace("1234", "1\u202f234"),
    "swiss thousands": CSV.replace("1234", "1’234"),
    "quotes": quote_all(CSV),
    "padding after quotes": quote_all(CSV).replace(",", "  ,").replace("\n", " \n"),
    "padded footnotes": CSV + ",,\nSource: a survey,,\nAll in mm,,\n",
    "padding": CSV.replace(",", " , "),
    "trailing delimiters": CSV.replace("\n", ",\n"),
    "trailing delimiters in the data": HEADER + BODY.replace("\n", ",\n"),
    "trailing delimiter in the header": HEADER.replace("\n", ",\n") + BODY,
    "minus sign": CSV.replace("-", "−"),
    "fortran": CSV.replace("1234.5", "1.2345D+03"),
    "sep line": "sep=;\n" + german(CSV),
    "title": "Survey of 2024, part 2\n\n" + CSV,
    "padded title": "Survey,,\n,,\n" + CSV,
    "details": "Exported,2024-01-15\nRows,5\n" + CSV,
    "groups": "size,size,other\n" + CSV,
    "units": HEADER + "mm,mm,-\n" + BODY,
    "savetxt": "# " + CSV.replace(",", " "),
    "comments": "# it's \"raw\n" + CSV.replace("2.75", "# 1,2,3\n2.75"),
    "footnote": CSV + "\nSource: survey of 2024\n",
    "fence": f"```csv\n{CSV}```\n",
    "markdown": "".join(
        f"| {line.replace(',', ' | ')} |\n" for line in (HEADER + "---,---,---\n" + BODY).split()
    ),
    "pandas": labelled("," + HEADER, range(5)),
    "pandas, filtered": labelled("," + HEADER, [7, 2, 40, 3, 11]),
    "pandas, saved twice": labelled(",Unnamed: 0," + HEADER, (f"{i},{i}" for i in range(5))),
    "pandas, reset": labelled("index," + HEADER, range(5)),
    "pandas, printed": labelled(HEADER, range(5)).replace(",", "  "),
    "write.csv": labelled('"",' + quote_all(HEADER), (f'"{i}"' for i in range(1, 6))),
    "write.table": labelled(quote_all(HEADER), (f'"{i}"' for i in range(1, 6))).replace(",", " "),
    "row names": labelled(HEADER, "abcde"),
    "text": labelled("name," + HEADER, ['"a, b"', '"c\nd"', "Sample 12", "7", ""]),
    "text, with tabs": labelled("name," + HEADER, ["No 1"] * 5).replace(",", "\t"),
    "dates": labelled("day," + HEADER, ["2024-01-15", "15.01.2024", "1/2/24", "2024_01", "9:30"]),
    "total": labelled("name," + HEADER, "abcde") + "Total,1242.375,5.375,929\n",
    **{e: CSV.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "gzip": gzip.compress(CSV.encode()),
}
WITHOUT_NAMES = {
    "plain": BODY,
    "bom": BODY.encode("utf-8-sig"),
    "title": "Survey\n" + BODY,
    "title of two words": "My survey\n" + BODY.replace(",", " "),
    "padded title": "Survey,,\n" + BODY,
    "decimal commas": german(BODY),
    "labels": labelled("", "abcde"),
}


@pytest.mark.parametrize("form", WITH_NAMES)
def test_every_way_to_save_a_table(read, form):
    table = read(WITH_NAMES[form])
    assert (table.values.tolist(), table.names) == (VALUES, NAMES)
    assert table.values.dtype == np.float64


@pytest.mark.parametrize("form", WITHOUT_NAMES)
def test_without_a_header(read, form):
    assert read(WITHOUT_NAMES[form]).values.tolist() == VALUES


@pytest.mark.parametrize(
    "content",
    [
        "0,1,2\n" + BODY,
        labelled(",0,1,2\n", range(5)),
        labelled("0,1,2\n", range(5)).replace(",", " "),
        labelled(",2019,2020,2021\n", "abcde"),
    ],
)
def test_numbers_as_names(read, content):
    assert read(content).values.tolist() == VALUES


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("1 2 3\n4 5 6\n", [[1, 2, 3], [4, 5, 6]]),
        ("0,1,2\n1,0,1\n2,1,0\n", [[0, 1, 2], [1, 0, 1], [2, 1, 0]]),
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("a,b\n1,05\n3,4\n", [[1, 5], [3, 4]]),
        ("body mass\n1.5\n2\n", [[1.5], [2]]),
        ("x\n1\n2,5\n3\n", [[1], [2.5], [3]]),
        ("1.5;2\n", [[1.5, 2]]),
        ("7", [[7]]),
        ("a\tb\n1.234\t2\n", [[1.234, 2]]),
        ("#1,2.5\n#2,3.5\n", [[2.5], [3.5]]),
        (",a,total\na,1,0.5\ntotal,0.5,1\n", [[1, 0.5], [0.5, 1]]),
        ("a;b\n" + "1;2\n" * 600 + "1;2,5\n", [[1, 2]] * 600 + [[1, 2.5]]),
    ],
)
def test_small_and_odd_tables(read, content, values):
    assert read(content).values.tolist() == values


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        (WITH_NAMES["text"], "left out the text columns 'name' ('a, b')"),
        (WITH_NAMES["title"], "skipped line 1 ('Survey of 2024 part 2') above the data"),
        (WITH_NAMES["total"], "skipped line 7 ('Total'), a summary row"),
        (WITH_NAMES["footnote"], "skipped line 8 ('Source: survey of 2024') below the data"),
        (WITH_NAMES["padded footnotes"], "skipped line 8 ('Source: a survey') below the data"),
        ("n,a\n# 1,1.5\nx,2.5\n# 2,3\n", "line 2 ('# 1,1.5') and 1 more as a comment"),
        (WITH_NAMES["pandas"], "index=false keeps it"),
        (labelled("", range(5)), "index=true drops it"),
        ("a,b,c\n1,,2\n3,,4\n", "left out the empty columns 'b'"),
        ("1,,2\n3,,4\n", "left out the empty columns 'column 1'"),
        ("1,2\n3,4\n", "read '1,2' as two numbers"),
        ("2019,2020,2021\n5,3,8\n", "took line 1 for data"),
    ],
)
def test_nothing_is_skipped_or_assumed_without_a_notice(read, content, notice):
    assert notice in "\n".join(read(content).notices)


def test_a_clean_table_has_no_notices(read):
    assert read(CSV).notices == read(german(BODY)).notices == []


@pytest.mark.parametrize(
    ("content", "message", "options", "first_row"),
    [
        ("a;b\n1,234;5\n", "line 2: '1,234' may be 1234 or 1.234", {"decimal": ","}, [1.234, 5]),
        ("a;b\n1.234;5\n", "'1.234' may be 1.234 or 1234", {"decimal": ","}, [1234, 5]),
        ("x\n1,5\n2,25\n", "one number or two", {"decimal": ","}, [1.5]),
        ("1,05\n2,25\n", "one number or two", {"delimiter": ","}, [1, 5]),
        ("400,410,420\n" + BODY, "names or data", {"header": True}, VALUES[0]),
        ("400,410,420\n" + BODY, "names or data", {"header": False}, [400, 410, 420]),
        (labelled("land,1990,1995,2010\n", "abcde"), "names or data", {"header": True}, VALUES[0]),
        ("2021,2020,2019\n" + BODY, "names or data", {"header": True}, VALUES[0]),
        ("4000.5,4001,4001.5\n" + BODY, "names or data", {"header": True}, VALUES[0]),
        (",5,7\n3,9,2\n8,1,5\n", "names or data", {"header": True}, [9, 2]),
        ("id,5,9\n" + BODY, "'id' among numbers", {"header": True}, VALUES[0]),
        (labelled(HEADER, [7, 2, 40, 3, 11]), "index=true", {"index": True}, VALUES[0]),
        ("x,y\n1,5,2,5\n", "2 names for rows of 4", {"header": False}, [1, 5, 2, 5]),
        ('"Big" survey\n' + CSV, "skip_rows=", {"skip_rows": 1}, VALUES[0]),
        ("1:2\n3:4\n", "set delimiter=", {"delimiter": ":"}, [1, 2]),
        ("1,5;2.5;3,5\n", "another decimal mark", {"columns": [0, 2]}, [1.5, 3.5]),
    ],
)
def test_an_ambiguous_file_names_the_setting(read, content, message, options, first_row):
    with pytest.raises(ValueError, match=message):
        read(content)
    assert read(content, **options).values[0].tolist() == first_row


@pytest.mark.parametrize("cell", ["", "NA", "NaN", "n/a", "?", "#DIV/0!", "#N/A", "null"])
@pytest.mark.parametrize(("old", "row"), [("-0.25", 1), ("1.125", 3)])
def test_a_missing_cell(read, cell, old, row):
    content = CSV.replace(old, cell)
    with pytest.raises(ValueError, match=rf"\(row {row}\), column 'mass'.*drop_missing=true"):
        read(content)
    table = read(content, drop_missing=True)
    assert table.values.tolist() == VALUES[: row - 1] + VALUES[row:]
    assert table.notices == ["dropped 1 of 5 rows for missing cells"]
    assert len(read(content, columns=[0, 2]).values) == 5


@pytest.mark.parametrize("form", ["plain", "pandas", "write.table"])
@pytest.mark.parametrize(
    ("columns", "positions"),
    [(["count", "Größe"], [2, 0]), ([1, -1], [1, 2]), ("1:", [1, 2]), ("mass", [1]), (0, [0])],
)
def test_columns(read, form, columns, positions):
    table = read(WITH_NAMES[form], columns=columns)
    assert table.names == [NAMES[j] for j in positions]
    assert table.values.tolist() == np.array(VALUES)[:, positions].tolist()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CSV.replace("2.75", "about 3"), {}, r"line 3 \(row 2\), column 'größe': 'about 3' is not"),
        (CSV.replace("2.75", "1e999"), {"drop_missing": True}, "'1e999' is not finite"),
        (CSV.replace("2.75", "2_75"), {}, "'2_75' is not a number"),
        (CSV + "1.5,2", {}, "line 7 has 2 cells where the other rows have 3"),
        ("1.5,2\n" + BODY, {}, "line 1 has 2 cells"),
        (CSV.replace(",900", ",900,4"), {}, "line 4 has 4 cells"),
        (CSV.replace("2.75", "Part two\n2.75"), {}, "line 3 has 1 cells"),
        (CSV.replace(",900", ',"900'), {}, "line 4 has an unmatched quote"),
        (",5,7\n" + BODY, {}, r"\(row 1\), column 0 .* missing"),
        (labelled("n," + HEADER, "abcde") + "f,,,\n", {}, r"\(row 6\), column 'größe'.* missing"),
        ("a,b,2019\n" + BODY, {"columns": [2019]}, "a name needs quotes"),
        (CSV + CSV, {}, "line 7 .* is not a number"),
        ("[[1. 2. 3.]\n [4. 5. 6.]]\n", {}, "printed array"),
        ("1 2 3;\n4 5 6;\n", {}, "printed array"),
        (HEADER, {}, "no rows of numbers"),
        ("1,2,3\n", {"header": True}, "no rows of data"),
        ("", {}, "is empty"),
        ("a,b\n1,\n,2\n", {"drop_missing": True}, "every row has a missing cell"),
        (CSV, {"columns": ["mas"]}, "did you mean 'mass'"),
        (CSV, {"columns": [3]}, "from 0 to 2"),
        (CSV, {"columns": []}, "picks nothing"),
        (CSV, {"columns": [1.5]}, "names and positions"),
        ("a,a\n1,2\n", {"columns": "a"}, "pick by position"),
        (WITH_NAMES["text"], {"columns": "name"}, "'a, b' is not a number"),
        (CSV, {"header": "yes"}, "true or false"),
        (CSV, {"decimal": ";"}, "decimal="),
        (CSV, {"delimiter": ";;"}, "one character"),
        (CSV, {"encoding": "klingon"}, "is unknown"),
        (CSV, {"variable": "A"}, "leave out variable="),
        (CSV.encode("utf-16")[:-1], {}, "truncated"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_tables(read, content, options, message):
    with pytest.raises(ValueError, match=rf"table\.csv: .*{message}"):
        read(content, **options)


def test_a_row_longer_than_a_csv_cell_may_be(read):
    values = np.random.default_rng(0).normal(size=(2, 8000))
    text = "\n".join(" ".join(map(str, row)) for row in values)
    assert np.array_equal(read("# a, b\n" + text).values, values)


def test_tables_from_matrix_files(tmp_path):
    values = np.array([*VALUES, [1, np.nan, 1]])
    np.save(tmp_path / "a.npy", values)
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(values))
    for path in tmp_path.iterdir():
        assert read_table(path, drop_missing=True).values.tolist() == VALUES
        with pytest.raises(ValueError, match=r"row 6, column 1 .* missing"):
            read_table(path)
        assert read_matrix(path, columns=[2]).ravel().tolist() == values[:, 2].tolist()
        with pytest.raises(ValueError, match="not a text table"):
            read_table(path, header=True)


def test_read_matrix_logs_a_tables_notices(tmp_path, caplog):
    (tmp_path / "a.csv").write_text(WITH_NAMES["text"], encoding="utf-8")
    assert read_matrix(tmp_path / "a.csv").tolist() == VALUES
    assert "left out the text columns 'name'" in caplog.text
    assert read_matrix(tmp_path / "a.csv", columns=["count"]).shape == (5, 1)


@settings(max_examples=150)
@given(
    arrays(
        float,
        st.tuples(st.integers(1, 6), st.integers(2, 5)),
        elements=st.floats(allow_nan=False, allow_infinity=False),
    ),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ","), ("\t", "."), (" ", ".")]),
    st.sampled_from(["", "header", "index"]),
    st.sampled_from(["", "A title of 2024 in six words\n\n"]),
    st.sampled_from(["utf-8", "utf-16", "utf-8-sig"]),
)
def test_every_digit_survives_any_dialect(read, values, marks, labels, title, encoding):
    rows = [[f"{x:.17e}".replace(".", marks[1]) for x in row] for row in values]
    if labels:
        rows.insert(0, [f"x{j}" for j in range(values.shape[1])])
    if labels == "index":
        rows = [['""' if i == 0 else str(i), *row] for i, row in enumerate(rows)]
    text = title + "\r\n".join(marks[0].join(row) for row in rows)
    assert np.array_equal(read(text.encode(encoding)).values, values)


# What the reader's own refusals say, unlike an error from inside Python or NumPy.
REFUSAL = r"table\.csv: .*(\w=|is empty|has no (data|column)|no rows of data|names for rows)"


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.integers(0, 14), st.sampled_from([*',;\t \n"#a', "", "NA", "\nTotal,"])),
        max_size=4,
    )
)
def test_a_damaged_table_gives_its_own_numbers_or_a_way_out(read, damage):
    """Each number is distinct, so one that is changed, moved or lost in silence shows."""
    numbers = [k + 10.25 for k in range(15)]
    cells = list(map(str, numbers))
    for place, piece in damage:
        cells[place] = piece
    text = HEADER + "".join(",".join(cells[k : k + 3]) + "\n" for k in range(0, 15, 3))
    try:
        table = read(text)
    except ValueError as error:
        assert damage and re.search(REFUSAL, str(error)) and "\n" not in str(error)
        return
    written = [number for number in numbers if str(number) in cells]
    found = table.values.ravel().tolist()
    assert found == [number for number in written if number in found]
    assert found == written or table.notices


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*'12,,;\t .\n\n\n"#a-', "0.5", "NA", "Total"]), max_size=25))
def test_any_text_gives_finite_numbers_or_a_way_out(read, pieces):
    try:
        table = read("".join(pieces))
    except ValueError as error:
        assert re.search(REFUSAL, str(error)) and "\n" not in str(error)
    else:
        assert np.isfinite(table.values).all()
        assert table.values.shape[1] == len(table.names) > 0


def test_public_tables(data):
    folder = data / "tables"
    for name, options in [
        ("wine.data", {}),
        ("pitprops.csv", {"skiprows": 1}),
        ("wdbc.data", {"usecols": [0, *range(2, 32)]}),
    ]:
        expected = np.loadtxt(folder / name, delimiter=",", **options)
        assert np.array_equal(read_table(folder / name).values, expected)
    with pytest.raises(ValueError, match=r"line 5 \(row 4\), column 'bill_length_mm'"):
        read_table(folder / "penguins.csv")
    assert read_table(folder / "penguins.csv", drop_missing=True).values.shape == (342, 5)


def test_written_text_stays_text(tmp_path):
    risky = ["=1+1", "+x", "-x", "@x", "\t=x", "007", "1-2", "1e5", "SEPT2", "TRUE", "'x"]
    plain = ["mass", "a,b", "größe", "2nd", "x=1"]
    names = risky + plain
    write_table(tmp_path / "a.csv", names, [names, [-1.5] * len(names)])
    text = (tmp_path / "a.csv").read_bytes().decode()
    assert text[0] == "\ufeff"
    header, words, numbers = csv.reader(io.StringIO(text[1:]))
    assert header == words == [f"'{name}" for name in risky] + plain
    assert numbers == ["-1.5"] * len(names)


def test_what_is_written_reads_back(tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 3))
    for rows in (values, torch.tensor(values), values.tolist()):
        write_table(tmp_path / "a.csv", ["=a", "2019", "größe"], rows)
        table = read_table(tmp_path / "a.csv")
        assert table.names == ["=a", "2019", "größe"]
        assert np.array_equal(table.values, values)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_table(tmp_path / "a.csv", ["a", "b"], [[1, None]])
    with pytest.raises(ValueError, match="row 2 has 1 cells for 2 names"):
        write_table(tmp_path / "a.csv", ["a", "b"], [[1, 2], [3]])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["a,b\n1,\n"]
