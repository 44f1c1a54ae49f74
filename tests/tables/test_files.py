import csv
import gzip
import io
import random
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ddcompile as ddc
from ddcompile.tables import text

REAL = Path(__file__).resolve().parents[3] / "shared" / "files" / "data"
ROWS = [
    ["id", "Town", "Heat", "Hoses", "Wet", "note"],
    ["007", "Zürich", "1.5", "1", "yes", "José"],
    ["008", "Frankfurt am Main, West", "2.25", "", "no", 'two\n"lines"'],
    ["#9", "None", "", "2", "", "'tis; so"],
]
COLUMNS = {name: cells for name, *cells in zip(*ROWS, strict=True)}


def saved(rows=ROWS, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", "quoting": csv.QUOTE_MINIMAL, **dialect}).writerows(rows)
    return buffer.getvalue()


CLEAN = saved()
SPELLINGS = {
    "clean": CLEAN.encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": saved(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "Windows": saved(lineterminator="\r\n").encode("cp1252"),
    "old Mac": saved(lineterminator="\r", quoting=csv.QUOTE_ALL).encode(),
    "decimal commas": ("sep=;\n" + saved(delimiter=";").replace(".", ",")).encode(),
    "bars": saved(delimiter="|").encode(),
    "title": ("Wet\nA survey; by town; 2020\n\nSource:,garden club\n" + CLEAN).encode(),
    "padded title": saved([["Survey", *[""] * 5], [""] * 6, *ROWS]).encode(),
    "empty rows": saved([[], ROWS[0], [], ROWS[1], [""] * 6, [" "], ROWS[2], ["", ""], ROWS[3], []]).encode(),
    "no last line break": CLEAN.rstrip().encode(),
    "delimiter ends each line": saved([[*row, ""] for row in ROWS]).encode(),
    "delimiter ends each row": saved([ROWS[0], *([*row, ""] for row in ROWS[1:])]).encode(),
    "case and spaces": CLEAN.replace("Town", " TOWN")
    .replace("yes", " Yes ")
    .replace(",2,", ",2.0,")
    .encode(),
    "words for missing": CLEAN.replace(",,no", ",NA,no").replace(",,2,,", ",nan,2,?,").encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it(garden, tmp_path, spelling):
    path = tmp_path / "rows [1]*.CSV"
    path.write_bytes(SPELLINGS[spelling])
    assert garden.batch(path).to_arrow().equals(garden.batch(COLUMNS).to_arrow())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_blocks_may_end_anywhere(garden, tmp_path, monkeypatch, spy, encoding):
    monkeypatch.setattr(text, "_CHUNK", 202)
    pieces = spy(text, "_parse")
    rows = [ROWS[0], *[ROWS[2]] * 20, *ROWS[1:] * 40]
    (path := tmp_path / "rows.csv").write_bytes(saved(rows, lineterminator="\r\n").encode(encoding))
    columns = {name: cells for name, *cells in zip(*rows, strict=True)}
    assert garden.batch(path).to_arrow().equals(garden.batch(columns).to_arrow())
    assert len(pieces) > 5
    path.write_bytes(saved([*rows, [], ["1", "Bern", "", "", "", ""]]).encode(encoding))
    with pytest.raises(ddc.DataError, match=r"rows\.csv, row 141, column 'Town'"):
        garden.batch(path)


def test_a_lone_quote_inside_a_cell_is_text(garden, tmp_path, monkeypatch, spy):
    monkeypatch.setattr(text, "_CHUNK", 64)
    pieces = spy(text, "_parse")
    (path := tmp_path / "rows.csv").write_text("Wet,note\n" + ('no,5" nail\n' + "yes,x\n" * 30) * 3)
    assert garden.batch(path).to_arrow()["note"].to_pylist() == ['5" nail', *["x"] * 30] * 3
    assert len(pieces) > 5


def test_a_code_page_is_detected(tmp_path, states_read):
    (path := tmp_path / "rows.csv").write_bytes("\n".join(["Город", "Омск", "", "Тула"]).encode("cp1251"))
    circuit = ddc.parse("variable Город in {Тула, Омск}; Город ~ uniform").compile()
    assert states_read(circuit.batch(path), "Город", "TO") == ["O", "T"]


def test_states_named_like_variables_are_not_a_header(tmp_path):
    (path := tmp_path / "rows.csv").write_text("A,note\nB,A\nA,B\n")
    assert len(ddc.parse("variable A, B in {A, B}; A, B ~ uniform").compile().batch(path)) == 2


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("other", ["Mass, in kg, dry", "a; b; c", "x|y", "it's\nlong"])
def test_names_may_hold_other_delimiters(tmp_path, delimiter, other):
    circuit = ddc.parse("variable S[1, 2] in {1.5, 2}; S[1, 2] ~ [0.25, 0.75]").compile()
    rows = [["Title"], ["S[1,2]", other], ["1,5", "a;b;c;d;e"], ["2", "a,b,c,d,e"]]
    (path := tmp_path / "rows.csv").write_text(saved(rows, delimiter=delimiter), newline="")
    assert circuit.batch(path).log_evidence == pytest.approx(np.log([0.25, 0.75]))


def test_marks_in_numbers_are_never_guessed(tmp_path, states_read):
    model = ddc.parse("variable Mass in 0..4000 step 2; Mass ~ uniform")
    circuit, path = model.compile(), tmp_path / "rows.csv"
    for content in ("id,Mass\n1,3.750\n", "id;Mass\n1;3,75\n", "Mass\n3,75\n"):
        path.write_text(content)
        assert states_read(circuit.batch(path), "Mass", model.variables["Mass"]) == [4]
    path.write_text("id;Mass\n" + "".join(f"1;{mass}\n" for mass in range(100)) + "1;3.750\n")
    with pytest.raises(ddc.DataError, match=r"row 101.*may mean 3\.75 or 3750"):
        circuit.batch(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"yes,1\nno,2\n", "needs a header row"),
        (b"Title\nid,Rian\n1,no\n", "did you mean 'Rain'"),
        (b"Wet,Rain\nno,no\n\nyes\n", "row 2: this row has 1 cell and the header has 2"),
        (b"Wet,Rain\nno,no\nno,no,no\n", "row 2: this row has 3 cells"),
        (b'Wet,note\nno,a\nno,"b\nyes,c\n', "row 2: a quote opens"),
        (b'note,Wet\n"b,no\nc,yes\n', "row 1: a quote opens"),
        (b"Wet,id\nno,1\nWet,id\nno,2\n", "row 2, column 'Wet'"),
        (gzip.compress(CLEAN.encode())[:-9], "cannot read"),
        (CLEAN.encode("utf-16")[:-1], "UTF-8"),
        (b"PAR1\x15 and no more", "Parquet"),
        (b"PK\x03\x04 and no more", "xlsx"),
        (b"\xd0\xcf\x11\xe0", "old or encrypted"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(garden, tmp_path, content, message):
    (path := tmp_path / "rows.csv").write_bytes(content)
    with pytest.raises(ddc.DataError, match=message) as caught:
        garden.batch(path)
    assert caught.value.file == str(path)


def test_absent_files_and_endless_rows_are_refused(garden, tmp_path):
    with pytest.raises(ddc.DataError, match="No such file"):
        garden.batch(tmp_path / "absent.csv")
    with pytest.raises(ddc.DataError, match="no Parquet files"):
        garden.batch(tmp_path)
    (path := tmp_path / "rows.csv.gz").write_bytes(gzip.compress(b"a" * (2 * text.LONGEST_ROW), 1))
    with pytest.raises(ddc.DataError, match="longer than the limit"):
        garden.batch(path)


def parquet_bytes():
    pq.write_table(pa.table(COLUMNS), buffer := io.BytesIO())
    return buffer.getvalue()


def workbook_bytes(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("content", [CLEAN.encode, parquet_bytes, lambda: workbook_bytes(data=ROWS)])
def test_damaged_files_end_in_rows_or_a_data_error(garden, tmp_path, content):
    rng, whole, refused = random.Random(0), content(), 0
    for _ in range(40):
        damaged = bytearray(whole)
        for _ in range(3):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randrange(1, 3)] = bytes([rng.choice(b'",;\n\r\0\xff\x81a1')])
        (path := tmp_path / "rows").write_bytes(damaged)
        try:
            garden.batch(path).to_arrow().validate(full=True)
        except ddc.DataError:
            refused += 1
    assert refused


def test_a_workbook(garden, tmp_path, monkeypatch):
    rows = [["Survey"], [], *ROWS[:2], [], [*ROWS[2][:2], 2.25, None, *ROWS[2][4:]], ROWS[3]]
    path = tmp_path / "rows.xlsx"
    path.write_bytes(workbook_bytes(legend=[["Wet", "whether the lawn is wet"]], data=rows))
    assert garden.batch(path).to_arrow().equals(garden.batch(COLUMNS).to_arrow())
    path.write_bytes(workbook_bytes(train=ROWS, test=ROWS))
    with pytest.raises(ddc.DataError, match="'train', 'test'"):
        garden.batch(path)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ddc.Error, match=r"ddcompile\[xlsx\]"):
        garden.batch(path)


def test_parquet_files_and_folders(garden, random_columns, tmp_path):
    table = pa.table({"id": range(240), **random_columns(240)})
    expected = garden.batch(table, targets=["Rain"]).to_pandas()
    pq.write_table(table, tmp_path / "one.parquet", row_group_size=50)
    assert garden.batch(tmp_path / "one.parquet", targets=["Rain"]).to_pandas().equals(expected)

    (folder := tmp_path / "parts").mkdir()
    (folder / "_SUCCESS").touch()
    for part in range(12):
        columns = table.column_names[:: -1 if part % 2 else 1]
        pq.write_table(table[20 * part : 20 * part + 20].select(columns), folder / f"part.{part}.parquet")
    assert garden.batch(folder, targets=["Rain"]).to_pandas().equals(expected)
    pq.write_table(table.drop_columns("Wet"), folder / "part.12.parquet")
    with pytest.raises(ddc.DataError, match=r"part\.12\.parquet, column 'Wet'"):
        garden.batch(folder)

    pq.write_to_dataset(table, tmp_path / "keyed", partition_cols=["Town"])
    keyed = (
        garden.batch(tmp_path / "keyed", targets=["Rain"]).to_pandas().sort_values("id", ignore_index=True)
    )
    pd.testing.assert_frame_equal(keyed, expected)

    pq.write_table(table[:0], tmp_path / "empty.parquet")
    assert garden.batch(tmp_path / "empty.parquet", targets=["Rain"]).to_arrow().shape == (0, 5)


def test_a_broken_promise_names_its_file_and_row(garden_file, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for name, cells in {"a": ["no", "no"], "b": ["yes", "no", None]}.items():
        pq.write_table(pa.table({"Wet": cells}), folder / f"{name}.parquet")
    with pytest.raises(ddc.DataError, match=r"b\.parquet, row 3, column 'Wet'"):
        ddc.load(garden_file).compile(observed=["Wet"]).batch(folder)


@pytest.mark.skipif(not REAL.is_dir(), reason="the folder of real tables is absent")
@pytest.mark.parametrize("name", ["house-votes-84", "penguins", "steak-risk-survey", "breast-cancer"])
def test_real_tables_are_read_as_pandas_reads_them(tmp_path, name):
    path = REAL / f"{name}.csv"
    if name == "breast-cancer":  # It has no header.
        (path := tmp_path / path.name).write_bytes(b"a,b,c,d,e,f,g,h,i,j\n" + (REAL / path.name).read_bytes())
    frame = pd.read_csv(path, dtype=str, na_values="?", quotechar="'" if name == "breast-cancer" else '"')
    shares = {c: frame[c].value_counts(normalize=True) for c in frame if frame[c].nunique() < 20}
    states = {column.strip(): list(share.index) for column, share in shares.items()}
    tables = {(column.strip(),): share.to_numpy() for column, share in shares.items()}
    batch = ddc.Model.from_tables(states, tables).compile().batch(path)
    expected = sum(np.log(frame[column].map(share).fillna(1)) for column, share in shares.items())
    np.testing.assert_allclose(batch.log_evidence, expected, atol=1e-12)


def test_a_table_may_begin_in_a_later_column(garden, tmp_path, monkeypatch):
    rows = [["Rain", "Wet"], ["no", "yes"], ["", ""], *[["yes", "no"]] * 20]
    (clean := tmp_path / "clean.csv").write_text(saved(rows))
    (path := tmp_path / "rows.csv").write_text(saved([["", "", *row] for row in rows]))
    (book := tmp_path / "rows.xlsx").write_bytes(workbook_bytes(Data=[[None, *row] for row in rows]))
    expected = garden.batch(clean).to_arrow()
    assert len(expected) == 22
    assert garden.batch(path).to_arrow().equals(expected)
    assert garden.batch(book).to_arrow().equals(expected)
    monkeypatch.setattr(text, "_CHUNK", 64)
    path.write_text(path.read_text() + "late,,no,no\n")
    with pytest.raises(ddc.DataError, match="'late' is in a column with no header"):
        garden.batch(path)
