import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ddcompile as ddc
from ddcompile.tables import grouping, read_cases
from ddcompile.tables.encoding import encode_table
from ddcompile.tables.reading import read_blocks

NETWORK = ddc.parse(
    "input Dose in real; input Tested in count; variable Dead in {no, yes}; Dead ~ uniform"
).network


def by_row(table, name="Dose"):
    """A column's numbers, which learning and batches must read alike."""
    cases = read_cases(table, NETWORK)
    encoded = encode_table(read_blocks(table, NETWORK), NETWORK, ())
    numbers = encoded.values[name]
    np.testing.assert_array_equal(cases.values[name][cases.members], numbers)
    np.testing.assert_array_equal(cases.evidence_states[:, cases.members], encoded.evidence_states)
    np.testing.assert_array_equal(
        encoded.evidence_states[encoded.columns.index(name)], -1 * np.isnan(numbers)
    )
    return numbers


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    doses = random.normal(size=300) * 10.0 ** random.integers(-200, 200, 300)
    doses[::7] = np.nan
    return pd.DataFrame({"Dose": doses, "Tested": random.integers(10**12, size=300), "Dead": "no"})


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.astype({"Dose": "Float64", "Tested": "Int64"}),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype("category"),
        lambda frame: frame.astype(str),
        lambda frame: frame.to_dict("list"),
        pa.table,
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).cast(pl.String),
        lambda frame: pl.from_pandas(frame).cast(pl.String).cast(pl.Categorical),
    ],
)
def test_tables_in_memory_keep_every_digit(frame, convert):
    for name in ("Dose", "Tested"):
        np.testing.assert_array_equal(by_row(convert(frame), name), frame[name])


@pytest.mark.parametrize(
    "write",
    [
        pd.DataFrame.to_parquet,
        pd.DataFrame.to_csv,
        lambda frame, path: frame.to_csv(path, sep=";", decimal=",", na_rep="NA"),
        lambda frame, path: frame.to_csv(path, sep=" ", na_rep="."),
    ],
)
def test_files_keep_every_digit(frame, write, tmp_path):
    write(frame, tmp_path / "rows")
    for name in ("Dose", "Tested"):
        np.testing.assert_array_equal(by_row(tmp_path / "rows", name), frame[name])


def test_workbooks_and_arff(tmp_path):
    pd.DataFrame({"Dose": [0.1, None, -2.5e-7], "Dead": "no"}).to_excel(tmp_path / "rows.xlsx")
    (tmp_path / "rows.arff").write_text("@relation r\n@attribute Dose real\n@data\n0.1\n?\n-2.5E-7\n")
    for name in ("rows.xlsx", "rows.arff"):
        np.testing.assert_array_equal(by_row(tmp_path / name), [0.1, np.nan, -2.5e-7])


@pytest.mark.parametrize(
    ("name", "cells", "numbers"),
    [
        (
            "Dose",
            [" 1.5 ", ".5", "\u22122", "(3.5)", "12.3%", "1,200.5", "n/a"],
            [1.5, 0.5, -2, -3.5, 0.123, 1200.5, None],
        ),
        ("Dose", [*(f"{n},250" for n in range(1, 100)), "0,250"], [*np.arange(1, 100) + 0.25, 0.25]),
        ("Dose", ["1.200", "1.200,5"], [1200, 1200.5]),
        ("Dose", [True, 2, "3.5", decimal.Decimal("0.1"), None, pd.NA], [1, 2, 3.5, 0.1, None, None]),
        ("Dose", np.array([0.1, np.nan], np.float32), [0.1, None]),
        ("Dose", np.array([True, False]), [1, 0]),
        ("Tested", ["1,200", "1,000", "3.0", "1e3", ""], [1200, 1000, 3, 1000, None]),
    ],
)
def test_numbers_as_people_write_them(name, cells, numbers):
    np.testing.assert_array_equal(by_row({name: cells}, name), np.array(numbers, float))


@pytest.mark.parametrize("cells", [[-99, 2, -99.0], ["-99", "2", "-99,0"], ["refused", 2, None]])
def test_marks_for_missing_cells(cells):
    table = ddc.dataset({"Tested": cells}, missing=["-99", "refused"])
    np.testing.assert_array_equal(by_row(table, "Tested"), [np.nan, 2, np.nan])


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        *(
            ("Dose", cell, "a finite number")
            for cell in ("high", "<0.5", np.inf, "-inf", "1e999", 10**400, [1])
        ),
        *(("Tested", cell, "a whole number from 0 up") for cell in (-1, 2.5, "2,5", "100%", np.inf)),
        ("Dose", "1,200", "may mean 1.2 or 1200"),
        ("Dose", datetime.date(2020, 1, 2), "a finite number"),
    ],
)
def test_a_bad_measurement_is_placed(name, cell, message):
    with pytest.raises(ddc.DataError, match=f"row 2, column '{name}': .*{message}"):
        read_cases({name: ["1" if isinstance(cell, str) else 1, cell, cell]}, NETWORK)


def test_a_row_of_totals_is_no_case():
    table = {"Id": ["a", "b", "Total:"], "Dose": [1.5, 2, 3.5]}
    with pytest.raises(ddc.DataError, match="row 3, column 'Id': 'Total:' looks like a summary"):
        read_cases(table, NETWORK)
    assert len(by_row(ddc.dataset(table, columns={"Id": None}))) == 3
    assert len(by_row(table | {"Id": ["total", "partial", "total"]})) == 3


@pytest.mark.parametrize("label", ["average", "total", "Somme"])
def test_a_word_for_totals_needs_numbers_that_bear_it_out(label):
    table = {"Row": [1, 2, 3, 4, 5], "Year": [2020] * 5, "Note": ["good", "poor", "good", "poor", label]}
    assert len(by_row(table | {"Dose": [1.5, 2, 4, 8, 7]})) == 5
    for summary in ("15.5", "3.9", "13"):  # the sum, the rounded mean, and the sum under a filter
        with pytest.raises(ddc.DataError, match="looks like a summary"):
            read_cases(table | {"Dose": ["1.5", "2", "4", "8", summary]}, NETWORK)


def test_measurements_that_all_differ_are_no_sign_of_a_frequency_table():
    table = {"Dose": [0.5, 0.7, 1.5, 1.7], "Dead": ["no", "yes"] * 2, "weight": [61, 80, 75, 58]}
    assert read_cases(table, NETWORK).usage.unused == ("weight",)
    with pytest.raises(ddc.DataError, match="looks like the number of cases"):
        read_cases(table | {"Dose": [0.5, 0.5, 1.5, 1.5]}, NETWORK)


def test_a_duration_has_no_unit():
    with pytest.raises(ddc.DataError, match="row 1, column 'Dose'"):
        read_cases(pd.DataFrame({"Dose": pd.to_timedelta([1, 2], unit="s")}), NETWORK)


@pytest.mark.parametrize("waiting", [100, 2**26])
def test_equal_rows_are_grouped_and_each_row_knows_its_group(monkeypatch, waiting):
    monkeypatch.setattr(grouping, "_WAITING", waiting)
    monkeypatch.setattr(grouping, "_CELLS", 1)
    random = np.random.default_rng(1)
    doses = random.choice([0.0, -0.0, np.nan, -np.nan, *np.arange(1, 200) / 7], 40_000)
    counts = random.integers(3, size=40_000)
    cases = read_cases({"Dose": doses, "n": counts}, NETWORK, "n")
    assert len(cases.counts) == 201
    assert cases.members.dtype == np.int16
    np.testing.assert_array_equal(cases.members < 0, counts == 0)
    np.testing.assert_array_equal(cases.values["Dose"][cases.members[counts > 0]], doses[counts > 0])
    np.testing.assert_array_equal(np.bincount(cases.members + 1, counts)[1:], cases.counts)

    monkeypatch.setattr(grouping, "MOST_MEMBERS", 39_999)
    assert read_cases({"Dose": doses}, NETWORK).members is None


def test_a_dask_frame_is_gathered(frame):
    import dask
    import dask.dataframe as dd

    with dask.config.set(scheduler="synchronous"):
        cases = read_cases(dd.from_pandas(frame, npartitions=3), NETWORK)
    np.testing.assert_array_equal(cases.values["Dose"][cases.members], frame["Dose"])


def test_a_total_is_not_put_in_the_last_bin():
    model = ddc.parse("variable Age in bins(0, 18, inf); Age ~ dirichlet(1, 1)")
    with pytest.raises(ddc.DataError, match="row 3, column 'Id': 'Total' looks like a summary"):
        ddc.learn(model, {"Id": ["a", "b", "Total"], "Age": [10, 12, 22]})


@pytest.mark.parametrize("case", [None, "Id"])
def test_a_total_is_no_step_of_a_long_table(case):
    circuit = ddc.parse("for t in 1.. { variable X[t] in real; X[t] ~ normal(0, 1) }").compile()
    table = ddc.dataset({"Id": ["a", "a", "Total"], "X": [0.5, 1.0, 1.5]}, case=case)
    with pytest.raises(ddc.DataError, match="row 3, column 'Id': 'Total' looks like a summary"):
        circuit.batch(table)
    found = circuit.batch(ddc.dataset(table, columns={"Id": None})).log_evidence
    assert found == pytest.approx(-(np.array([0.5, 1.0, 1.5]) ** 2 + np.log(2 * np.pi)) / 2)
