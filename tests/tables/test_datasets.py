"""No column goes unused unnoticed, and `ddc.dataset` settles every doubt."""

import io
import json
import pickle
import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest

import ddcompile as ddc

TAP = """
variable Valve, Drip in {shut, open}
Valve ~ [0.7, 0.3]
Drip | Valve ~ { shut: [0.9, 0.1]; open: [0.4, 0.6] }
"""
RAW = {"state of valve": ["open", "-99", "shut"], "Drip": ["open", "shut", "-99"], "Valv": ["x", "y", "z"]}
SETTLED = {"columns": {"state of valve": "valve", "Valv": None}, "missing": [-99]}
EXPECTED = np.log([0.18, 0.75, 0.7])


@pytest.fixture(scope="module")
def tap():
    return ddc.parse(TAP)


def coins(*names):
    return ddc.Model.from_tables(dict.fromkeys(names, ("a", "b")), dict.fromkeys(names, (0.25, 0.75)))


def saved(path, write):
    write(pd.DataFrame(RAW), path)
    return path


SOURCES = {
    "dict": lambda folder: RAW,
    "pandas": lambda folder: pd.DataFrame(RAW),
    "polars": lambda folder: pl.DataFrame(RAW),
    "dask": lambda folder: dd.from_pandas(pd.DataFrame(RAW), npartitions=2),
    "csv": lambda folder: saved(folder / "rows.csv", pd.DataFrame.to_csv),
    "parquet": lambda folder: saved(folder / "rows.parquet", pd.DataFrame.to_parquet),
    "xlsx": lambda folder: saved(folder / "rows.xlsx", pd.DataFrame.to_excel),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_call_takes_a_data_set(tap, tmp_path, kind):
    data = ddc.dataset(SOURCES[kind](tmp_path), **SETTLED)
    scored = tap.compile().batch(data)
    frame = scored.compute() if kind == "dask" else scored.to_pandas()
    assert frame["log_evidence"].tolist() == pytest.approx(EXPECTED)
    assert frame["Valv"].tolist() == RAW["Valv"]
    prior, clean = tap.with_priors(1.0), {"Valve": ["open", None, "shut"], "Drip": ["open", "shut", None]}
    fit = ddc.learn(prior, data)
    assert fit.log_evidence == pytest.approx(ddc.learn(prior, clean).log_evidence)
    assert (fit.usage.unused[-1], fit.usage.unobserved) == ("Valv", ())
    updated = prior.compile(data=data).given().marginal("Valve")
    assert updated.probabilities == pytest.approx(fit.model.table("Valve"))


def test_a_declared_column_wins(tap):
    table = {"Valve": ["shut"], "corrected": ["open"], "Drip": ["open"]}
    data = ddc.dataset(ddc.dataset(table, columns={"corrected": "Valve"}), columns={"Drip": None})
    batch = tap.compile().batch(pickle.loads(pickle.dumps(data)))
    assert batch.log_evidence == pytest.approx(np.log([0.3]))
    assert batch.usage == (("Valve", "Drip"), ("Drip",))


@pytest.mark.parametrize("spell", [int, float, "{:.1f}".format, lambda number: f"{number},0"])
@pytest.mark.parametrize("count", [3, 100])
def test_a_mark_for_missing_beats_a_state(spell, count):
    circuit = ddc.parse("variable Age in 0..120 step 1; Age ~ uniform").compile()
    cells = [spell(age) for age in range(100 - count, 100)]
    observed = circuit.batch(ddc.dataset({"Age": cells}, missing="99")).log_evidence < -1
    assert observed.tolist() == [True] * (count - 1) + [False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"Drp": "Drip"}}, "no column 'Drp'; did you mean 'Drip'"),
        ({"columns": {"Drip": "Drop"}}, "column 'Drip': the model has no variable 'Drop'"),
        ({"columns": {"Drip": "Valve", "id": "Valve"}}, "also stands for Valve"),
        ({"columns": ["Drip"]}, "columns maps"),
        ({"missing": {"Drip": "-"}}, "one list"),
        ({"encoding": "klingon"}, "not 'klingon'"),
    ],
)
def test_bad_options_are_refused(tap, options, message):
    with pytest.raises(ddc.Error, match=message):
        tap.compile().batch(ddc.dataset({"id": [1], "Drip": ["open"]}, **options))


def test_a_named_encoding(tap, tmp_path):
    (path := tmp_path / "rows.csv").write_text("Drip,who\nopen,Søren\n", "cp850")
    assert tap.compile().batch(ddc.dataset(path, encoding="cp850")).to_pandas()["who"][0] == "Søren"
    with pytest.raises(ddc.DataError, match=r"rows\.csv: byte 16 is not utf-8"):
        tap.compile().batch(ddc.dataset(path, encoding="utf-8"))


@pytest.mark.parametrize(
    ("variable", "column"),
    [
        ("days_off_work", "days-off-work"),
        ("DaysOffWork", "Days off work?"),
        ("Height (cm)", "Height..cm."),
        ("2nd dose", "X2nd.dose"),
        ("% fat", "X..fat"),
        ("S[1,2]", "S.1.2."),
        ("Âge", "age"),
    ],
)
def test_punctuation_may_differ(tmp_path, variable, column):
    pd.DataFrame({"id": [1], column: ["a"]}).to_csv(path := tmp_path / "rows.csv", index=False)
    assert coins(variable).compile().batch(path).log_evidence == pytest.approx(np.log([0.25]))


def test_punctuation_that_matters_is_kept():
    circuit = coins("Known", "CD4+", "S[12]", "a_b", "a-b").compile()
    assert circuit.batch({"Known": ["a"], "Known?": ["z"], "S.1.2.": ["z"]}).usage.unused == (
        "Known?",
        "S.1.2.",
    )
    for column in ("CD4-", "a.b"):
        with pytest.raises(ddc.DataError, match="did you mean"):
            circuit.batch({"Known": ["a"], column: ["a"]})


def test_the_guard_spares_targets_digits_and_declared_columns():
    circuit = coins("Known", "Score", "Visit1").compile()
    table = {"Known": ["a"], "Scorer": ["Kim"], "Visit2": ["z"], "Score2": ["z"]}
    with pytest.raises(ddc.DataError, match=r"did you mean 'Score'.*ddc\.dataset"):
        circuit.batch(table)
    for batch in (
        circuit.batch(table, ["Score"]),
        circuit.batch(ddc.dataset(table, columns={"Scorer": None})),
    ):
        assert batch.usage.unused == ("Scorer", "Visit2", "Score2")


@pytest.mark.parametrize("index", [["Valve"], ["id", "Valve"], ["Drip", "Valve"]])
def test_variables_in_an_index_are_evidence(tap, index):
    frame = pd.DataFrame({"id": [7, 8], "Valve": ["open", None], "Drip": ["open", "shut"]})
    for table in (frame.set_index(index), frame.set_index(index, drop=False)):
        scored = tap.compile().batch(table).to_pandas()
        assert scored["log_evidence"].tolist() == pytest.approx(EXPECTED[:2])
        assert scored.index.equals(table.index) and "Valve" not in scored
    assert tap.compile().batch(frame.set_index(index), ["Valve"]).log_evidence[0] == pytest.approx(
        np.log(0.25)
    )


def test_counts_from_pandas(tap):
    counts = pd.DataFrame({"Valve": ["open"] * 7 + ["shut"]}).value_counts()
    assert ddc.learn(tap.with_priors(1.0), counts, "count").model.table("Valve") == pytest.approx([0.2, 0.8])
    with pytest.raises(ddc.DataError, match="counts='count'"):
        ddc.learn(tap.with_priors(1.0), counts)


@pytest.mark.parametrize("name", ["n", "Freq", "NumCases", "weight", "Number of taps", "len", "#", 0])
def test_forgotten_counts_are_named(tap, name):
    prior, table = tap.with_priors(1.0), {"Valve": ["open", "shut"], name: ["30", "4"]}
    for attempt in (lambda: ddc.learn(prior, table), lambda: prior.compile(data=table)):
        with pytest.raises(ddc.DataError, match="counts="):
            attempt()
    assert ddc.learn(prior, ddc.dataset(table, columns={name: None})).cases == 2
    assert len(tap.compile().batch(table)) == 2


@pytest.mark.parametrize(
    "column", [{"weight": [70, 85, 61]}, {"n": [1, 2, 3]}, {"n": [1] * 3}, {"count": list("abc")}]
)
def test_other_numbers_are_not_taken_for_counts(tap, column):
    assert ddc.learn(tap.with_priors(1.0), {"Valve": ["open", "shut", "open"], **column}).cases == 3


@pytest.mark.parametrize("state", ["None", "NA"])
@pytest.mark.parametrize("dtype", [None, object, "category", "string"])
def test_a_state_that_pandas_ate_is_named(state, dtype):
    model = ddc.parse(f"variable Pain in {{{state}, Mild}}; Pain ~ dirichlet(1)")
    text = f"id,Pain\n1,Mild\n2,{state}\n3,\n"
    frame = pd.read_csv(io.StringIO(text), dtype=dtype)
    for attempt in (lambda: ddc.learn(model, frame), lambda: model.compile().batch(frame)):
        with pytest.raises(ddc.DataError, match=f"row 2, column 'Pain'.*'{state}'.*keep_default_na"):
            attempt()
    assert ddc.learn(model, ddc.dataset(frame, missing=[None])).model.table("Pain") == pytest.approx(
        [1 / 3, 2 / 3]
    )
    whole = pd.read_csv(io.StringIO(text), dtype=dtype, keep_default_na=False, na_values=[""])
    assert ddc.learn(model, whole).model.table("Pain") == pytest.approx([0.5, 0.5])


def test_what_went_unused_is_printed(tap):
    table = {"site": ["A", "B"], "Valve": [None, None], "Drip": ["open", "shut"]}
    fit = ddc.learn(tap.with_priors(1.0), table)
    for printed in (str(fit), fit._repr_html_(), str(tap.compile().batch(table))):
        assert "Columns not used: site" in printed and "Variables never observed: Valve" in printed


def test_the_commands(tap, tmp_path):
    def run(command, *more):
        options = [
            "--column",
            "state of valve=Valve",
            "--column",
            "Valv=",
            "--missing",
            "-99",
            "--encoding",
            "cp500",
        ]
        words = [sys.executable, "-m", "ddcompile", command, tmp_path / "tap.ddm", "-", *options, *more]
        rows = pd.DataFrame(RAW).to_csv(index=False).encode("cp500")
        return subprocess.run(words, input=rows, capture_output=True, check=True)

    tap.save(tmp_path / "tap.ddm")
    scored = run("batch")
    assert pd.read_csv(io.BytesIO(scored.stdout))["log_evidence"].tolist() == pytest.approx(EXPECTED)
    assert scored.stderr.splitlines() == [b"Columns not used: Valv"]
    fit = json.loads(run("learn", "--priors", "1", "--json").stdout)
    assert (fit["cases"], fit["unused_columns"], fit["never_observed"]) == (3, ["Valv"], [])


def test_a_named_range_index_in_a_parquet_file_is_a_column(tmp_path):
    frame = pd.DataFrame({"A": ["yes", "no", "no"]}, index=pd.RangeIndex(1, 7, 2, name="K"))
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=2)
    model = ddc.parse("variable A in {no, yes}; variable K in 0..5; A ~ [0.3, 0.7]; K ~ binomial(5, 0.5)")
    found = np.exp(model.compile().batch(tmp_path / "t.parquet").log_evidence)
    assert found == pytest.approx([0.7 * 5 / 32, 0.3 * 10 / 32, 0.3 / 32])


def test_a_rare_encoding_is_asked_for(tmp_path):
    (path := tmp_path / "t.csv").write_bytes("id,Q\n1,žluť\n2,červená\n".encode("cp852"))
    circuit = ddc.parse("variable Q in {žluť, červená}; Q ~ [0.2, 0.8]").compile()
    with pytest.raises(ddc.DataError, match="encoding="):
        circuit.batch(path)
    found = circuit.batch(ddc.dataset(path, encoding="cp852")).log_evidence
    assert np.exp(found) == pytest.approx([0.2, 0.8])


def test_a_garbled_name_is_not_carried_in_silence(tmp_path):
    (path := tmp_path / "t.csv").write_bytes("Wet,£\nno,high\n".encode("cp1252"))
    circuit = ddc.parse(
        'variable Wet in {no, yes}; variable "£" in {low, high}; Wet, "£" ~ uniform'
    ).compile()
    with pytest.raises(ddc.DataError, match=r"column 'Ł'.*looks like '£'.*encoding="):
        circuit.batch(ddc.dataset(path, encoding="cp1250"))
    assert np.exp(circuit.batch(ddc.dataset(path, encoding="cp1252")).log_evidence) == pytest.approx([0.25])
