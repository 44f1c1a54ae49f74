"""Variables from a table alone, and the command."""

import json
from pathlib import Path

import networkx as nx
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from typer.testing import CliRunner

import ddcompile as ddc
from ddcompile.cli import app

DATA = Path(__file__).parents[3] / "shared" / "files" / "data"


@pytest.fixture(scope="module")
def people():
    random = np.random.default_rng(0)
    age = random.integers(1, 90, 300)
    return pd.DataFrame(
        {
            "Age": age,
            "Fare": np.where(random.random(300) < 0.1, np.nan, random.exponential(30, 300).round(2)),
            "Class": random.integers(1, 4, 300),
            "Pain": random.choice(["none", "stage 2", "stage 10", None], 300),
            "Retired": np.where(age > 64, "yes", "no"),
        }
    )


def states(cells, **options):
    return ddc.Model.from_data({"x": cells}, **options).variables["x"]


def test_states_edges_and_priors(people):
    model = ddc.Model.from_data(
        people, edges=[("Class", "Retired"), ("Age", "Retired")], bins={"Age": [18, 65]}
    )
    assert model.variables["Age"] == ("[-inf, 18)", "[18, 65)", "[65, inf)")
    assert model.variables["Class"] == (1, 2, 3)
    assert model.variables["Pain"] == ("none", "stage 2", "stage 10")
    assert model.parents("Retired") == ("Class", "Age")
    old = ((people.Age > 64) & (people.Class == 2)).sum()
    circuit = ddc.learn(model, people).model.compile()
    assert circuit.given({"Age": 1e6, "Class": 2}).marginal("Retired")["yes"] == pytest.approx(
        (old + 1) / (old + 2)
    )


@pytest.mark.parametrize("kind", ["csv", "semicolons", "title", "tsv", "parquet", "xlsx", "polars", "dask"])
def test_every_kind_of_table_gives_the_same(people, kind, tmp_path):
    table = path = tmp_path / f"people.{kind}"
    if kind in ("csv", "semicolons", "tsv"):
        marks = {"semicolons": {"sep": ";", "decimal": ","}, "tsv": {"sep": "\t"}}
        people.to_csv(path, index=False, **marks.get(kind, {}))
    elif kind == "title":
        path.write_text("A survey, by us\n\n" + people.to_csv(index=False))
    elif kind in ("parquet", "xlsx"):
        (people.to_parquet if kind == "parquet" else people.to_excel)(path, index=False)
    else:
        table = (
            pl.from_pandas(people)
            if kind == "polars"
            else pytest.importorskip("dask.dataframe").from_pandas(people, 3)
        )
    assert dict(ddc.Model.from_data(table).variables) == dict(ddc.Model.from_data(people).variables)


def test_bins():
    assert states(np.arange(1000) / 10) == ("[-inf, 20)", "[20, 40)", "[40, 60)", "[60, 80)", "[80, inf)")
    assert states(np.arange(100) / 10, bins=2) == ("[-inf, 5)", "[5, inf)")
    assert states([1, 2, 3, 1, 2, 3], bins={"x": 9}) == ("[-inf, 2)", "[2, 3)", "[3, inf)")
    assert states([0.5, 1.25, 7.0], bins={"x": None}) == (0.5, 1.25, 7)
    assert states([0.5, 1.25, 7.0], bins={"x": [0, 1, np.inf]}) == ("[-inf, 0)", "[0, 1)", "[1, inf)")
    mostly_zero = np.append(np.zeros(900), np.arange(1, 101) + 0.5)
    assert states(mostly_zero) == ("[-inf, 0.8)", "[0.8, 26)", "[26, 51)", "[51, 76)", "[76, inf)")


def test_what_stays_as_states():
    assert states(np.arange(200) % 20) == tuple(range(20))
    assert states([True, False, None]) == (False, True)
    assert states(["1", "NA", "2.0", "2", "?"]) == (1, 2)
    assert states(["caf\u00e9", "cafe\u0301", "tea"]) == ("caf\u00e9", "tea")
    with pytest.warns(UserWarning, match="letter case were kept apart: 'x'"):
        assert states(["AA", " Aa", "'aa'", "AA"]) == ("AA", "Aa", "aa")
    assert states(pd.Categorical(["low", "high"], ["low", "medium", "high"])) == ("low", "medium", "high")
    assert len(states(pd.cut(np.arange(30), 3))) == 3


def test_columns_that_are_left_out(people):
    more = {
        "PassengerId": np.arange(300) * 7,
        "Row": np.arange(300)[::-1],
        "Remark": [f"said {i // 2 * 2 if i < 9 else i}" for i in range(300)],
        "Ship": "Titanic",
        "Cabin": None,
    }
    table = people.assign(**more)
    with pytest.warns(UserWarning, match="Left out") as caught:
        assert list(ddc.Model.from_data(table).variables) == list(people)
    notes = [str(warning.message) for warning in caught]
    assert notes == [
        "Left out as an ID: 'PassengerId', 'Row'",
        "Left out as an ID or free text: 'Remark'",
        "Left out as constant: 'Ship'",
        "Left out as empty: 'Cabin'",
    ]
    found = ddc.learn_structure(table, tiers=[["Ship", "Age"], ["Row"]], bins={"Row": 2})
    assert "Row" in found.graph
    assert set(notes[1:]) <= set(found.notes)
    assert ddc.learn(found.model, table, method="em").cases == 300


def test_a_data_set_renames_and_marks(people):
    table = ddc.dataset(
        people[["Class", "Pain", "Age"]], columns={"Class": "Deck", "Age": None}, missing=[3, "none"]
    )
    assert dict(ddc.Model.from_data(table).variables) == {"Deck": (1, 2), "Pain": ("stage 2", "stage 10")}


@pytest.mark.parametrize(
    "table, options, message",
    [
        ({"a": [1, 1], "b": [1, 2]}, {"edges": [("a", "b")]}, "column 'a': .* it is constant"),
        ({"a": [None, ""], "b": [1, 2]}, {"edges": [("b", "a")]}, "column 'a': .* it is empty"),
        ({"a": [1, 1]}, {}, "no column can be a variable. Left out as constant: 'a'"),
        ({"a": []}, {}, "no cases"),
        ({}, {}, "no cases"),
        ({"a": [1, 2], "b": [1, 2]}, {"edges": [("a", "b"), ("b", "a")]}, "cycle"),
        ({"age": [1, 2]}, {"bins": {"agee": 3}}, "no column 'agee' to bin; did you mean 'age'"),
        ({"a": [1, 2]}, {"bins": {"a": 1}}, "column 'a': bins takes"),
        ({"a": [1, 2]}, {"bins": {"a": [3, 2]}}, "rising edges"),
        ({"a": [1, 2]}, {"bins": "many"}, "bins takes"),
        ({"a": ["x", "y"]}, {"bins": {"a": 2}}, "only numbers"),
        ({"a": [*map(str, range(0, 90, 3)), "unknown"]}, {}, r"row 31, column 'a': .*missing=\['unknown'\]"),
        ({"a": [*np.arange(30) / 7, np.inf]}, {}, "row 31, column 'a': a takes a finite number"),
        ({"a": list("xxyy"), "b": list("uvuv"), "n": [5, 9, 2, 4]}, {}, "counts='n'"),
        (pd.DataFrame([[1, 2], [2, 1]], columns=["a", "a"]), {}, "two columns"),
        ([1, 2], {}, "a table is"),
    ],
)
def test_bad_tables(table, options, message):
    with pytest.raises(ddc.Error, match=message):
        ddc.Model.from_data(table, **options)


@pytest.mark.parametrize(
    "text, message",
    [
        ("x,u\nx,v\ny,u\n", "header row"),
        ("a,b\nx,u\ny,v,w\nx,v\n", "row 2: this row has 3 cells"),
        ("a,b\n", "no cases"),
    ],
)
def test_bad_files(text, message, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(ddc.DataError, match=message):
        ddc.learn_structure(tmp_path / "table.csv")


def test_a_real_table():
    if not DATA.exists():
        pytest.skip("the shared tables are absent")
    found = ddc.learn_structure(DATA / "penguins.csv")
    circuit = ddc.learn(found.model, DATA / "penguins.csv", method="em").model.compile()
    assert (
        circuit.given({"flipper_length_mm": 225, "bill_depth_mm": 14.2}).marginal("species")["Gentoo"] > 0.95
    )


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def test_the_command(people, tmp_path):
    table, model = tmp_path / "people.csv", tmp_path / "people.ddm"
    people.to_csv(table)
    options = ["--bins", "Age=18,65", "--tier", "Age,Class", "--tier", "Retired", "--require", "Class->Fare"]
    printed = run(
        "structure", table, "-o", model, "--picture", tmp_path / "graph.dot", "--probabilities", *options
    )
    assert "Left out as unnamed" in printed
    assert "Edge probabilities (approximate" in printed
    assert "variable Age in bins(-inf, 18, 65, inf)" in model.read_text()
    assert set(ddc.load(model).graph.edges) == {("Class", "Fare"), ("Age", "Retired")}
    assert "P(Retired=yes | Age=[65, inf))" in run("learn", model, table)
    assert json.loads(run("structure", table, "--json", *options))["edges"] == [
        ["Class", "Fare"],
        ["Age", "Retired"],
    ]


@pytest.mark.parametrize(
    "words, message",
    [
        (["-o", "m.bif"], "only .ddm"),
        (["-o", "nowhere/m.ddm"], "there is no folder nowhere"),
        (["--picture", "nowhere/m.dot"], "there is no folder nowhere"),
        (["--require", "a"], "takes an edge"),
        (["--bins", "a=x"], "--bins takes"),
    ],
)
def test_bad_options(words, message):
    with pytest.raises(ddc.Error, match=message):
        run("structure", "absent.csv", *words)


@pytest.mark.parametrize(
    ("cells", "states"),
    [
        ([True, False, None, True], (False, True)),
        ([1, "1", "a", True], ("1", "a", "True")),
        ([2**62, 2**62 + 1, 2**62 + 2, 2**62], (2**62, 2**62 + 1, 2**62 + 2)),
        (pd.Categorical(["NA", "EU", "EU", "NA"]), ("EU", "NA")),
    ],
)
def test_different_cells_stay_different_states(cells, states):
    frame = pd.concat([pd.DataFrame({"X": cells})] * 20)
    model = ddc.Model.from_data(frame)
    assert repr(model.variables["X"]) == repr(states)
    counts = frame["X"].dropna().map(str).value_counts()[list(map(str, states))].to_numpy() + 1
    assert ddc.learn(model, frame).model.table("X") == pytest.approx(counts / counts.sum())


@pytest.mark.parametrize("common", [0.0, 1.0])
def test_a_common_value_at_either_end_costs_one_bin(common):
    table = {"X": np.append(np.linspace(0.1, 0.9, 16), np.full(184, common))}
    shares = ddc.learn(ddc.Model.from_data(table, bins=3), table).model.table("X")
    assert sorted(shares * 203 - 1) == pytest.approx([8, 8, 184])


@pytest.mark.parametrize("kind", [nx.Graph, nx.MultiGraph, lambda edges: nx.Graph(edges).edges])
def test_an_undirected_graph_forbids_both_directions(kind):
    table = {"A": ["x", "y"] * 20, "B": ["x", "y"] * 20}
    found = ddc.learn_structure(table, forbidden=kind([("B", "A")]))
    assert not found.edges and found.edge_probabilities()["a", "b"] == 0
    with pytest.raises(ddc.ModelError, match="directed"):
        ddc.learn_structure(table, required=kind([("B", "A")]))


def test_totals_and_counts_too_large_to_score_are_refused():
    with pytest.raises(ddc.DataError, match="summary of the rows above"):
        ddc.Model.from_data({"Name": [*"abcdefghijkl", "Total"], "Cost": [*np.arange(12) + 0.5, 72]})
    with pytest.raises(ddc.TooLargeError, match="cases"):
        ddc.learn_structure({"A": ["x", "y"], "B": ["x", "y"], "n": [1e14, 1e14]}, counts="n")


GARDEN = "Rain,Wet,Sky\n" + "no,yes,grey\nyes,no,blue\nno,no,grey\n" * 4
GARDEN_STATES = {"Rain": ("no", "yes"), "Wet": ("no", "yes"), "Sky": ("blue", "grey")}


@pytest.mark.parametrize(
    "title",
    ["Garden survey, spring\n\n", "Exported,2020-01-01\n", "Survey,,\nSource,club,\nYear,2020,\n,,\n"],
)
def test_a_title_of_nearly_the_full_width(tmp_path, title):
    (path := tmp_path / "t.csv").write_text(title + GARDEN)
    assert ddc.Model.from_data(path).variables == GARDEN_STATES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Survey,spring,club\n" + GARDEN, "row 1, column 'Survey': 'Rain' .* looks like a header"),
        (GARDEN + ",,\nSource: club,,\n", "row 13, column 'Rain': 'Source: club' .* a note"),
        (GARDEN + GARDEN, "recurs below"),
        ("A,B,C\n" + "x,y,z,u\ny,x,u,z\n" * 3, "row 1: this row has 4 cells"),
        (",,\n,,\n", "no names"),
    ],
)
def test_rows_that_are_no_cases_do_not_become_states(tmp_path, text, message):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(ddc.DataError, match=message):
        ddc.Model.from_data(path)


def test_the_total_of_a_frequency_table(tmp_path):
    (path := tmp_path / "t.csv").write_text("Loss,n\nslight,3\npartial,4\ntotal,7\n")
    with pytest.raises(ddc.DataError, match=r"row 3.*a summary"):
        ddc.Model.from_data(path, counts="n")
    meant = ddc.dataset(path, columns={"Loss": "Loss"})
    assert ddc.Model.from_data(meant, counts="n").variables["Loss"] == ("partial", "slight", "total")
    path.write_text("Loss,n\nslight,3\npartial,4\ntotal,2\n")
    assert len(ddc.Model.from_data(path, counts="n").variables["Loss"]) == 3


def test_the_sheet_that_holds_the_table(tmp_path):
    book = openpyxl.Workbook()
    book.create_sheet("Notes")["A1"] = "Collected in spring"
    for line in GARDEN.split():
        (book["Data"] if "Data" in book else book.create_sheet("Data")).append(line.split(","))
    book.create_sheet("Codes").append(["grey", "overcast"])
    book.save(path := tmp_path / "t.xlsx")
    assert ddc.Model.from_data(path).variables == GARDEN_STATES
    book.move_sheet("Codes", -1)
    book.save(path)
    with pytest.raises(ddc.DataError, match="'Codes', 'Data' all hold"):
        ddc.Model.from_data(path)


def test_a_total_below_numbered_rows():
    with pytest.raises(ddc.DataError, match="row 13, column 'id': 'Total' looks like a summary"):
        ddc.Model.from_data({"id": [*range(12), "Total"], "Cost": [*np.arange(12) + 0.5, 72]})


def test_a_total_does_not_become_a_state():
    table = {"Region": ["north", "south"] * 6 + ["Total"], "Cost": [*np.arange(12) + 0.5, 72]}
    with pytest.raises(ddc.DataError, match="row 13, column 'Region': 'Total' looks like a summary"):
        ddc.Model.from_data(table)
    table["Cost"][-1] = 9.25
    assert ddc.Model.from_data(table).variables["Region"] == ("north", "south", "Total")


def test_a_row_of_rare_words_is_not_taken_for_the_header(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        ",Colour,Size\nann,,big\nbob,red,\ncy,pink,tiny\ndi,red,big\ned,red,big\n"
    )
    with pytest.warns(UserWarning, match="unnamed"):
        assert ddc.Model.from_data(path).variables == {"Colour": ("pink", "red"), "Size": ("big", "tiny")}


def test_a_no_break_space_is_a_space():
    table = {"City": ["New York", "New\xa0York", "Rome"]}
    model = ddc.Model.from_data(table)
    assert model.variables["City"] == ("New York", "Rome")
    assert ddc.learn(model, table).log_evidence == pytest.approx(np.log(1 / 2 * 2 / 3 * 1 / 4))


def test_one_name_beside_row_names(tmp_path):
    pd.Series(["no", "yes"] * 6, name="Rain").to_csv(path := tmp_path / "t.csv")
    with pytest.warns(UserWarning, match="unnamed"):
        assert ddc.Model.from_data(path).variables == {"Rain": ("no", "yes")}


def test_a_case_with_a_remark_is_not_taken_for_the_header(tmp_path):
    (path := tmp_path / "t.csv").write_text("Rain,Wet,\nhail,soaked,check\n" + "no,no,\nyes,yes,\n" * 3)
    with pytest.warns(UserWarning, match="unnamed"):
        assert ddc.Model.from_data(path).variables["Rain"] == ("hail", "no", "yes")


def test_a_title_above_a_table_with_an_empty_column(tmp_path):
    (path := tmp_path / "t.csv").write_text("Garden, spring\nRain,Wet,Remarks\n" + "no,no,\nyes,yes,\n" * 3)
    with pytest.warns(UserWarning, match="empty"):
        assert list(ddc.Model.from_data(path).variables) == ["Rain", "Wet"]
