"""Bad input, real tables, the command, and tables on a cluster."""

import cProfile
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
from typer.testing import CliRunner

import ddcompile as ddc
from ddcompile.cli.learn import learn
from ddcompile.data.circuit import build_circuit
from ddcompile.data.statistics import sufficient_statistics
from ddcompile.tables import read_cases

ROOT = Path(__file__).parents[2]
DATA = ROOT.parent / "shared/files/data"
METHODS = ["auto", "exact", "gibbs", "bp", "em"]
MODEL = ddc.parse("""
variable A, B, C in {no, yes}
A ~ dirichlet(1); B | A ~ { no: [1, 0]; yes: dirichlet(1) }; C | B ~ { no: [1, 0]; yes: dirichlet(1) }""")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("no", "yes", "no", 1), "probability zero"),
        (("no", None, "yes", 1), "probability zero"),
        (("no", "maybe", "no", 1), "maybe"),
        (("no", "no", "no", -1), "count"),
        (("no", "no", "no", -0.5), "count"),
    ],
)
def test_a_bad_row_is_named(method, row, message):
    table = pd.DataFrame([("yes", None, "no", 1), ("yes", None, "no", 2), row], columns=[*"ABCn"])
    with pytest.raises(ddc.DataError, match=message) as raised:
        ddc.learn(MODEL, table, counts="n", method=method)
    assert raised.value.row == 3


@pytest.mark.parametrize("method", ["auto", "gibbs", "em"])
def test_a_state_that_a_formula_rules_out(method):
    model = ddc.parse("parameter p ~ beta(1, 1); variable X in 0..3; X ~ binomial(2, p)")
    with pytest.raises(ddc.DataError, match="row 2"):
        ddc.learn(model, {"X": [1, 3]}, method=method)


@pytest.mark.parametrize("method", ["gibbs", "em"])
def test_one_row_outweighs_any_number_where_a_formula_is_zero(method):
    model = ddc.parse("""
        parameter p ~ beta(1, 1); variable X, Y in 0..1; X ~ [1 - p, p]
        Y | X ~ { 0: [1 - max(0, p - 0.6), max(0, p - 0.6)]; 1: [1 - max(0, 0.4 - p), max(0, 0.4 - p)] }""")
    table = {"X": [0, 0, 1], "Y": [None, 1, 1], "n": [10**4, 1, 0]}
    fit = ddc.learn(model, table, counts="n", method=method, seed=0, iterations=50)
    assert 0.6 < fit.parameters()["p"].mean < 0.601
    with pytest.raises(ddc.DataError, match="all the data on Y"):
        ddc.learn(model, table | {"n": [1, 1, 1]}, counts="n", method=method, seed=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("table", [None, {"A": [None, None]}])
def test_no_information_gives_the_prior(method, table):
    fit = ddc.learn(MODEL, table, method=method, seed=0)
    assert fit.converged and fit.model.table("A") == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gibs"}, "did you mean 'gibbs'"),
        ({"iterations": 0}, "iterations"),
        ({"draws": 2.5}, "draws"),
        ({"chains": 0}, "chains"),
        ({"chains": 10**12, "method": "gibbs"}, "too many to keep"),
        ({"order_by": "A"}, "order_by"),
        ({"order_by": "P(B=maybe | A)"}, "no state 'maybe'"),
        ({"memory": -1}, "memory"),
        ({"seed": "x"}, "seed"),
        ({"device": "tpu"}, "device"),
        ({"counts": "n"}, "counts"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ddc.Error, match=message):
        ddc.learn(MODEL, **options)


def test_bad_questions():
    fit = ddc.learn(MODEL)
    with pytest.raises(ddc.ModelError, match="with_priors"):
        ddc.learn(fit.model, {"A": ["no"]})
    with pytest.raises(ddc.ImpossibleEvidenceError, match="A=no, C=yes"):
        fit.probability({"B": "no"}, given={"A": "no", "C": "yes"})
    with pytest.raises(ddc.EvidenceError, match="no variable"):
        fit.probability({"D": "no"})
    with pytest.raises(ddc.TooLargeError):
        fit.draws(10**13)
    with pytest.raises(ddc.EvidenceError, match="no parameter"):
        fit.plot("theta")


def test_a_plot_takes_parameters_and_components():
    pytest.importorskip("matplotlib").use("agg")
    labels = ddc.learn(MODEL).plot(["P(A)", "P(B=yes | A=yes)"]).get_yticklabels()
    assert [label.get_text() for label in labels] == ["P(A=yes)", "P(B=yes | A=yes)"]


@pytest.mark.parametrize(
    ("method", "text", "message"),
    [
        ("em", "constraint p > 0.2; A ~ [1 - p, p]; B ~ uniform", "constraint"),
        ("bp", "constraint p > 0.2; A ~ [1 - p, p]; B ~ uniform", "p, which is in a constraint"),
        ("bp", "A ~ [1 - p / 2, p / 2]; B | A ~ uniform", "p, which is in a formula"),
        ("bp", "A ~ [1 - p, p]; B | A ~ [1 - p, p]", "p, which is tied"),
        ("em", "A ~ dirichlet(1, resolution=9); B ~ uniform", r"resolution of P\(A\)"),
        (
            "gibbs",
            "High = p > 0.5; A ~ uniform; B | High ~ dirichlet(1, 2)",
            "p through the definition of High",
        ),
    ],
)
def test_a_method_refuses_by_name(method, text, message):
    model = ddc.parse(f"parameter p ~ beta(1, 1); variable A, B in {{no, yes}}; {text}")
    with pytest.raises(ddc.ModelError, match=f"'{method}'.*{message}"):
        ddc.learn(model, {"B": ["yes"]}, method=method)


@pytest.mark.skipif(not DATA.exists(), reason="the real tables are not here")
@pytest.mark.parametrize("name", ["house-votes-84", "penguins"])
def test_a_real_table_gives_a_classifier(name, tmp_path):
    header, *lines = (DATA / f"{name}.csv").read_text().splitlines()
    label, *columns = (column.strip() for column in header.split(","))
    domains = dict.fromkeys(columns, "{n, y}") | {label: "{democrat, republican}"}
    if name == "penguins":
        domains = {
            label: "{Adelie, Chinstrap, Gentoo}",
            "island": "{Biscoe, Dream, Torgersen}",
            "bill_length_mm": "30..60 step 2",
            "bill_depth_mm": "13..22 step 1",
            "flipper_length_mm": "170..235 step 5",
            "sex": "{female, male}",
        }
    text = "".join(f'variable "{column}" in {domain}\n' for column, domain in domains.items())
    text += "".join(f'"{c}" {"" if c == label else f"| {label}"} ~ dirichlet(1)\n' for c in domains)
    train, test = tmp_path / "train.csv", tmp_path / "test.csv"
    train.write_text("\n".join([header, *lines[::3], *lines[1::3]]))
    test.write_text("\n".join([header, *lines[2::3]]))
    fit = ddc.learn(ddc.parse(text), train)
    guesses = fit.model.compile().batch(test, targets=[label]).map()[label]
    assert fit.exact and np.mean(guesses == pd.read_csv(test)[label]) > 0.86


def run(*arguments):
    app = typer.Typer()
    app.command()(learn)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_command(tmp_path):
    inputs = ROOT / "models/linkage.ddm", ROOT / "models/linkage.csv", "--counts", "n"
    answer = json.loads(run(*inputs, "--json", "-o", tmp_path / "fitted.bif").stdout)
    assert (answer["method"], answer["exact"]) == ("exact", True)
    assert answer["parameters"]["t"]["interval"] == pytest.approx([0.5195, 0.7187], abs=1e-3)
    assert ddc.load(tmp_path / "fitted.bif").table("Kind")[3] == pytest.approx(0.622806 / 4, abs=1e-4)
    point = json.loads(run(*inputs, "--json", "--method", "em").stdout)["parameters"]["t"]
    assert point == {"mean": pytest.approx(0.6268215), "std": None, "interval": None}
    assert "did not converge" in run(*inputs, "--method", "gibbs", "--iterations", 8).stderr
    sampled = run(*inputs, "--method", "gibbs", "--chains", 5, "--draws", 500, "--order-by", "P(Kind)").stdout
    assert "5 chains" in sampled and "not interchangeable" in sampled
    with pytest.raises(ddc.DataError, match="fails the test"):
        run(*inputs, "--selected", "1 > 2")
    with pytest.raises(ddc.Error, match="--priors"):
        run(tmp_path / "fitted.bif", *inputs[1:])
    assert "0.6269" in run(tmp_path / "fitted.bif", *inputs[1:], "--priors", 1).stdout
    with pytest.raises(ddc.Error, match="replace an input"):
        run(tmp_path / "fitted.bif", "-o", tmp_path / "fitted.bif")


def frames(missing):
    fixed = ddc.learn(MODEL).model
    table = pd.DataFrame(fixed.compile().given().sample(600, seed=0))
    table = table.mask(np.random.default_rng(0).random(table.shape) < missing)
    return table, pytest.importorskip("dask.dataframe").from_pandas(table, npartitions=3)


def means(fit):
    return [estimate.mean for estimate in fit.parameters().values()]


@pytest.mark.parametrize(("method", "missing"), [("auto", 0), ("em", 0.3), ("bp", 0.3)])
def test_a_dask_frame_gives_the_same_fit(method, missing):
    local, spread = (
        ddc.learn(MODEL, table, method=method, seed=0, iterations=5) for table in frames(missing)
    )
    assert means(spread) == pytest.approx(means(local), rel=1e-9)
    assert (spread.cases, spread.log_evidence) == (600, pytest.approx(local.log_evidence))


@pytest.mark.slow
def test_workers_of_a_scheduler_read_the_table(tmp_path):
    distributed = pytest.importorskip("distributed")
    table, frame = frames(0.3)
    frame.to_parquet(tmp_path / "good", write_index=False)
    table.loc[4, ["A", "B", "C"]] = "no", None, "yes"
    table.to_parquet(tmp_path / "bad.parquet", index=False)
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        common = {"method": "em", "iterations": 5, "scheduler": cluster.scheduler_address}
        spread = ddc.learn(MODEL, tmp_path / "good", **common)
        with pytest.raises(ddc.DataError, match=r"bad\.parquet, row 5"):
            ddc.learn(MODEL, tmp_path / "bad.parquet", **common)
    assert means(spread) == pytest.approx(
        means(ddc.learn(MODEL, tmp_path / "good", method="em", iterations=5))
    )


@pytest.mark.parametrize("method", ["auto", "exact", "em", pytest.param("gibbs", marks=pytest.mark.slow)])
@pytest.mark.parametrize("centre", [0.137, 0.5, 0.862])
def test_a_row_that_only_a_sliver_of_the_prior_allows_is_possible(method, centre):
    tent = f"max(0, 1 - abs(p - {centre}) / 0.0005)"
    model = ddc.parse(f"parameter p ~ beta(1, 1); variable X in 0..1; X ~ [1 - {tent}, {tent}]")
    fit = ddc.learn(model, {"X": [1]}, method=method, seed=0)
    assert fit.converged and fit.parameters()["p"].mean == pytest.approx(centre, abs=2e-5)
    if method in ("auto", "exact"):
        assert fit.log_evidence == pytest.approx(np.log(0.0005), abs=0.01)
        assert fit.parameters()["p"].std == pytest.approx(0.0005 / 6**0.5, rel=0.02)


@pytest.mark.parametrize(
    ("options", "ran"),
    [({"method": method}, method) for method in ("exact", "gibbs", "bp", "em")]
    + [({}, "exact"), ({"memory": 2**21}, "gibbs")],
    ids=str,
)
def test_the_table_is_read_and_reduced_once(options, ran):
    models = Path(__file__).parents[2] / "models"
    model = ddc.load(models / "strongyloides.ddm")
    if ran == "bp":
        model = ddc.learn(model, method="gibbs", iterations=20, seed=0).model.with_priors(strength=5)
    with cProfile.Profile() as profile:
        fit = ddc.learn(model, models / "strongyloides.csv", "n", seed=0, iterations=20, **options)
        assert fit.parameters() and fit.model.variables
    calls = {entry.code: entry.callcount for entry in profile.getstats()}
    assert fit.method == ran
    assert calls[read_cases.__code__] == 1
    # Whole cases weigh their complete families too, so belief propagation counts those to take them off.
    assert calls[sufficient_statistics.__code__] == 1 + (ran == "bp")
    assert calls.get(build_circuit.__code__, 0) <= 1
