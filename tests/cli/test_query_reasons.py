"""`query` with interventions, soft and set evidence, explanations and the next test."""

import json
import math

import pytest
from scipy import stats
from typer.testing import CliRunner

import ddcompile as ddc
from ddcompile.cli import app

CLINIC = """
variable Age in bins(0, 18, 65, inf); Age ~ [0.2, 0.5, 0.3]
variable Ill, Scan, Blood in {no, yes}
Ill | Age ~ table([1, 0, 0.8, 0.2, 0.5, 0.5])
Scan | Ill ~ { no: [0.9, 0.1]; yes: [0.1, 0.9] }
Blood | Ill ~ { no: [0.6, 0.4]; yes: [0.2, 0.8] }
"""


@pytest.fixture
def clinic(tmp_path):
    (tmp_path / "clinic.ddm").write_text(CLINIC)
    return tmp_path / "clinic.ddm"


def run(*words):
    return CliRunner().invoke(app, ["query", *map(str, words)], catch_exceptions=False).stdout


def ask(*words):
    return json.loads(run(*words, "--json"))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["Ill=no:1,yes:3"], 0.5),
        (["Age=[0, 18),[18, 65)"], 0.1 / 0.7),
        (["Age=30,70", "--target", "Ill"], 0.25 / 0.8),
        (["--do", "Scan=yes"], 0.25),
        (["--do", "Age=10:0.5,70:0.5"], 0.25),
        (["--do", "Age=70", "Scan=yes", "-t", "Ill"], 0.9),
    ],
)
def test_evidence_and_interventions(clinic, words, expected):
    assert ask(clinic, *words)["marginals"]["Ill"]["yes"] == pytest.approx(expected)


@pytest.mark.parametrize("event", ["Ill=yes", "Ill == yes", "Ill != no"])
def test_explain(clinic, event):
    words = clinic, "Blood=yes", "Scan=no", "--explain", event, "-t", "Age"
    assert ask(*words)["explain"] == pytest.approx({"Scan": math.log(1 / 9), "Blood": math.log(2)})
    assert run(*words).split()[-4:] == ["Scan", "-2.19722", "Blood", "0.693147"]


def test_next_test(clinic):
    plain = ask(clinic, "--next-test", "Ill")["next_test"]
    assert plain == ddc.load(clinic).compile().given().most_informative("Ill")
    priced = ask(clinic, "--next-test", "Ill", "--cost", "Scan=300", "--cost", "Blood=20")["next_test"]
    assert list(priced.items()) == [("Blood", plain["Blood"] / 20), ("Scan", plain["Scan"] / 300)]


@pytest.mark.parametrize("method", ["exact", "gibbs", "em"])
def test_an_intervention_on_a_fit(tmp_path, method):
    model = ddc.parse(
        "variable A, B, C in 0..1; A ~ dirichlet(1); B | A ~ dirichlet(1); C | A, B ~ dirichlet(1)"
    )
    rows = {"A": [0, 0, 1, 1, 1], "B": [0, 1, 1, 1, 0], "C": [0, 1, 1, 0, 1]}
    ddc.learn(model, rows, method=method, seed=0).save(path := tmp_path / "fit.ddf")
    assert ask(path, "--do", "B=1")["marginals"]["C"]["1"] == pytest.approx(
        3 / 7 * 2 / 3 + 4 / 7 / 2, abs=0.01
    )
    ddc.learn(model, rows | {"A": [None] * 5}, method="em").save(path)
    with pytest.raises(ddc.EvidenceError, match="hidden confounder, A"):
        ask(path, "--do", "B=1")
    model.compile(data=rows).save(path := tmp_path / "circuit.ddc")
    with pytest.raises(ddc.Error, match="intervene on a fit"):
        ask(path, "--do", "B=1")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["Scan=no", "Age=10", "Blood=no", "Ill=yes"], r"conflict: Age=\[0, 18\), Ill=yes$"),
        (["Ill=no:1,yes"], "needs a number"),
        (["Ill=no:1,no:2"], "two numbers"),
        (["Ill=no:-1,yes:1"], "from 0 up"),
        (["Ill=no,maybe"], "no state 'maybe'"),
        (["--do", "Ill=no,yes"], "one state"),
        (["--do", "Ill=no:0.5"], "add to 0.5"),
        (["--explain", "Ill=maybe"], "no state 'maybe'"),
        (["--cost", "Scan=3"], "--next-test"),
        (["--interval", "Ill=yes"], "needs a fit"),
        (["--next-test", "Ill", "--cost", "Scan"], "a name and a number"),
    ],
)
def test_bad_input(clinic, words, cause):
    with pytest.raises(ddc.Error, match=cause):
        run(clinic, *words)


def test_an_error_bar_on_an_expert_s_answer_is_that_of_the_beta(clinic, tmp_path):
    fit = tmp_path / "clinic.ddf"
    learn = ["learn", str(clinic), "--strength", "20", "--seed", "0", "-o", str(fit)]
    CliRunner().invoke(app, learn, catch_exceptions=False)
    for words, right in (
        (["Ill=yes", "--interval", "Blood=yes"], stats.beta(16, 4)),
        (["--do", "Ill=no", "--interval", "Blood == yes", "-t", "Scan"], stats.beta(8, 12)),
    ):
        found = ask(fit, *words)["interval"]
        assert [found["mean"], found["std"]] == pytest.approx([right.mean(), right.std()], abs=0.01)
        assert found["interval"] == pytest.approx(right.interval(0.95), abs=0.02)
    assert "P(Blood=yes | evidence)" in run(fit, "Ill=yes", "--interval", "Blood=yes")
    with pytest.raises(ddc.Error, match="only one"):
        CliRunner().invoke(app, [*learn, "--priors", "1"], catch_exceptions=False)
