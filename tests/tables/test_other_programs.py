"""Tables as R, pandas, Weka, Netica and spreadsheets write them."""

import gzip
import io
import random
import re
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import ddcompile as ddc
from ddcompile.tables import text, workbook
from ddcompile.tables.rows import RowFilter

MODEL = ddc.parse("""
variable Soil in {clay, "fine sand"}
variable Crop in {poor, good}
Soil ~ [0.7, 0.3]
Crop | Soil ~ { clay: [0.2, 0.8]; _: [0.6, 0.4] }
""")
FIELDS = pd.DataFrame({"Soil": ["clay", None, "fine sand"], "Crop": ["good", "poor", None]})
EXPECTED = [0.56, 0.32, 0.3]
ARFF = (
    "% Fields\n@RELATION 'a farm'\n\n@attribute 'Soil' {clay, 'fine sand'} % kind\n"
    "@ATTRIBUTE Crop\t{poor,good}\n@data\n"
)
TEXTS = {
    "write.table": '"Soil" "Crop"\n"1" "clay" "good"\n"2" NA "poor"\n"3" "fine sand" NA\n',
    "write.table of a subset": '"Soil","Crop"\n"17","clay","good"\n"4",NA,"poor"\n"9","fine sand",NA\n',
    "write.table, unquoted": "Soil\tCrop\nnorth\tclay\tgood\nsouth\tNA\tpoor\neast\tfine sand\tNA\n",
    "write.table, commas": "Soil,Crop\n1,clay,good\n2,,poor\n3,fine sand,\n",
    "no row names": '"Soil" "Crop" "note"\n"clay" "good" "5\\" deep"\nNA "poor" ""\n"fine sand" NA "a b"\n',
    "write.csv": '"","Soil","Crop"\n"1","clay","good"\n"2",NA,"poor"\n"3","fine sand",NA\n',
    "pandas, spaces": FIELDS.to_csv(sep=" ", index=False),
    "pandas, spaces and index": FIELDS.to_csv(sep=" "),
    "aligned": '        Soil  Crop\n1       clay  good\n\n2       <NA>  poor \n3 "fine sand" <NA>\n',
    "Netica": '// ~->[CASE-1]->~\nIDnum\tSoil \t Crop\n1  clay\t\tgood // best\n// More\n2 * poor\n3 "fine sand" *\n',
    "Stata": "Soil,Crop\nclay,good\n.,poor\nfine sand,.\n",
    "names in a title": "Soil and Crop by field\n" + FIELDS.to_csv(),
    "ARFF": ARFF + "clay, good\n% A gap\n\n?,poor % late\r\n'fine sand'\t?",
    "sparse ARFF": ARFF + '{1 good}\n{0 ?}\n{0 "fine sand", 1 ?}\n',
}


def probabilities(table):
    return np.exp(MODEL.compile().batch(table).log_evidence).tolist()


@pytest.mark.parametrize("kind", TEXTS)
def test_text_from_other_programs(tmp_path, kind):
    (path := tmp_path / "fields").write_text(TEXTS[kind], newline="")
    assert probabilities(path) == pytest.approx(EXPECTED)


def test_row_names_of_one_column_are_no_decimal_commas(tmp_path):
    circuit, path = ddc.parse("variable X in 0..9 step 0.5; X ~ uniform").compile(), tmp_path / "x"
    for content, expected in {'"X"\n"1" 5\n"2" 5\n': [5, 5], "X\n1,5\n2,5\n": [1.5, 2.5]}.items():
        path.write_text(content)
        assert circuit.batch(path).map()["X"].tolist() == expected
    path.write_text("id,X\n1,3,5\n2,4,5\n")
    with pytest.raises(ddc.DataError, match="row 1: this row has 3 cells"):
        circuit.batch(path)


def test_weights_in_arff(tmp_path):
    (path := tmp_path / "fields.arff").write_text(ARFF + "clay,good,{2.5}\n{0 'fine sand'}, {0.5}\n{}\n")
    assert ddc.learn(MODEL.with_priors(1.0), path).model.table("Soil") == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARFF + "clay,good\nclay\n", "row 2: expected 2 values, not 1"),
        (ARFF + "'clay,good\n", "row 1: a quote opens"),
        (ARFF + "{2 clay}\n", "row 1: a sparse row"),
        (ARFF + "clay,good,{-1}\n", "row 1: a weight"),
        (ARFF + "clay,god\n", "row 1, column 'Crop'"),
        (ARFF.replace("@data", ""), "ends before @data"),
        (ARFF.replace("@data", "clay,good"), "expected @attribute"),
        ("@relation r\n@attribute bag relational\n", "column 'bag'"),
        ("Soil Crop\nclay good\nclay\n", "row 2: this row has 1 cell"),
        ("Soil Crop\nclay god\n", "row 1, column 'Crop'"),
        ("Soil survey\nid,Crp\n1,good\n", "did you mean 'Crop'"),
    ],
)
def test_faults_are_placed(tmp_path, content, message):
    (path := tmp_path / "fields").write_text(content)
    with pytest.raises(ddc.DataError, match=message):
        probabilities(path)


@pytest.mark.parametrize("kind", ["write.table", "Netica", "ARFF", "sparse ARFF"])
def test_damaged_text_ends_in_rows_or_a_data_error(tmp_path, kind):
    rng, circuit, refused = random.Random(0), MODEL.compile(), 0
    for _ in range(150):
        damaged = list(TEXTS[kind])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randrange(4)] = rng.choice("\"',; \t\n\r\0\\{}%/é1")
        (path := tmp_path / "fields").write_text("".join(damaged), "utf-8", newline="")
        try:
            circuit.batch(path).to_arrow().validate(full=True)
        except ddc.DataError:
            refused += 1
    assert 0 < refused < 150


def workbook_of(frame, **options):
    frame.to_excel(buffer := io.BytesIO(), engine="openpyxl", **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "write",
    [
        lambda f: f.to_csv().encode(),
        lambda f: gzip.compress(f.to_csv().encode()),
        workbook_of,
        pd.DataFrame.to_parquet,
    ],
)
def test_standard_input(monkeypatch, write):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(write(FIELDS))))
    assert probabilities("-") == pytest.approx(EXPECTED)
    assert not sys.stdin.closed
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(write(FIELDS.replace("poor", "bad")))))
    with pytest.raises(ddc.DataError, match="standard input, row 2"):
        probabilities("-")


@pytest.mark.parametrize("columns", [["Soil", "Crop"], ["Crop"]])
@pytest.mark.parametrize("kind", [",", "\t", " ", "xlsx"])
def test_an_empty_row_between_others_is_a_case(tmp_path, monkeypatch, spy, columns, kind):
    blocks = spy(RowFilter, "block")
    monkeypatch.setattr(text, "_CHUNK", 32)
    monkeypatch.setattr(workbook, "_CELLS", 6)
    frame = FIELDS.reindex([9, 0, 9, 1, *[9] * 40, 0, 9, 9])[columns]
    path = tmp_path / "fields"
    path.write_bytes(
        workbook_of(frame, index=False) if kind == "xlsx" else frame.to_csv(sep=kind, index=False).encode()
    )
    assert probabilities(path) == pytest.approx(probabilities(frame[1:-2]))
    assert len(blocks) > 1


def test_other_empty_rows_are_spacing(tmp_path):
    path = tmp_path / "fields.csv"
    for content in (
        "Crop\ngood\n\n  \npoor\n",
        "Soil,Crop\n,good\n\n \n,poor\n",
        "id,Crop\n1,good\n,\n2,poor\n",
    ):
        path.write_text(content)
        assert probabilities(path) == pytest.approx([0.68, 0.32])
    path.write_text("Soil,Crop\n,good\n\n,\nclay\n")
    with pytest.raises(ddc.DataError, match="row 3"):
        probabilities(path)


def book_of(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_merged_cells_fill_their_range(tmp_path):
    book = book_of(
        ["Soil"], ["Soil", "Crop", "note"], [], ["clay", "good"], [None, "poor"], ["?"], ["fine sand"]
    )
    for cells in ("A1:C1", "A2:A3", "B2:B3", "C2:C3", "A4:A5", "A6:B6"):
        book.active.merge_cells(cells)
    book.save(path := tmp_path / "fields.xlsx")
    assert probabilities(path) == pytest.approx([0.56, 0.14, 1, 0.3])
    counts = pd.DataFrame({"Soil": "clay", "Crop": ["poor", "good"], "n": [2, 6]}).set_index(["Soil", "Crop"])
    path.write_bytes(workbook_of(counts))
    assert ddc.learn(MODEL.with_priors(1.0), path, "n").model.table("Crop")[0] == pytest.approx([0.3, 0.7])


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheets_are_passed_over(tmp_path, state):
    book = book_of(["Crop"], ["good"])
    choices = book.create_sheet("Choices")
    choices.append(["Soil", "Crop"])
    choices.append(["clay", "poor"])
    choices.sheet_state = state
    book.save(path := tmp_path / "fields.xlsx")
    assert probabilities(path) == pytest.approx([0.68])


def test_a_formula_needs_its_saved_value(tmp_path):
    def with_value(kind, value):
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(edited := tmp_path / "edited.xlsx", "w") as new:
            for name in old.namelist():
                cell = f'<c r="B3" t="{kind}"><f>B2</f><v>{value}</v></c>'.encode()
                new.writestr(name, re.sub(rb'<c r="B3".*?</c>', cell, old.read(name)))
        return edited

    book_of(["Soil", "Crop", "sum"], ["clay", "good", "=1+1"], ["clay", "=B2"]).save(
        path := tmp_path / "f.xlsx"
    )
    for unsaved in (path, with_value("n", 0)):
        with pytest.raises(ddc.DataError, match="row 2, column 'Crop': this formula has no saved value"):
            probabilities(unsaved)
    assert len(MODEL.compile().batch(path, targets=["Crop"])) == 2
    assert probabilities(with_value("str", "good")) == pytest.approx([0.56, 0.56])
    assert probabilities(with_value("str", "")) == pytest.approx([0.56, 0.7])


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        ('{"7%", "100%"}', ["7%", "100%"]),
        ("{0.07, 1}", [0.07, 1]),
        ("{7, 100}", [7, 100]),
        ("0..1 step 0.01", [0.07, 1]),
        ("0..100 step 5", [5, 100]),
        ("bins(0, 50, 100, names=[low, high])", ["low", "high"]),
    ],
)
def test_percent_cells(tmp_path, domain, expected):
    book = book_of(["Share"], [0.07], [1])
    book.active["A2"].number_format, book.active["A3"].number_format = "0.0%", "0%"
    book.save(path := tmp_path / "shares.xlsx")
    circuit = ddc.parse(f"variable Share in {domain}; Share ~ uniform").compile()
    for table in (path, {"Share": ["7,0 %", "100%"]}):
        assert circuit.batch(table).map()["Share"].tolist() == expected
    with pytest.raises(ddc.DataError, match=r"may mean 0\.07 or 7"):
        ddc.parse("variable Share in 0..20 step 1; Share ~ uniform").compile().batch(path)
