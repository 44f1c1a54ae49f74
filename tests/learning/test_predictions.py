"""What follows a fit, against closed forms and against `compile(data=...)`."""

import functools
import itertools
import math
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import ddcompile as ddc
from ddcompile.learning.likelihoods import log_likelihoods

TREE = ddc.parse("""
parameter p ~ beta(1, 1)
variable A, B, C in {0, 1}
A ~ bernoulli(p)
B ~ bernoulli(p)
C ~ bernoulli(p)
Top = A and B and C
""")
FAILURES = {"A": [1] + [0] * 18}  # p ~ beta(2, 19)

TESTS = ddc.parse("""
parameter share ~ beta(2, 2)
parameter hit ~ beta(8, 2)
parameter alarm ~ beta(2, 8)
variable Ill, First, Second in {no, yes}
Ill ~ bernoulli(share)
First | Ill ~ { no: bernoulli(alarm); yes: bernoulli(hit) }
Second | Ill ~ { no: [0.9, 0.1]; yes: [0.3, 0.7] }
""")
RESULTS = {
    "First": ["yes", "no", "yes", None, "no", "yes"],
    "Second": ["yes", "no", "no", "yes", "no", "yes"],
    "Ill": [None, None, None, None, "no", None],
}

LINE = ddc.parse("""
input X in real
parameter a, b ~ normal(0, 3)
let level = a + b * X
variable Y in real
Y | X ~ normal(level, 0.5)
""")
POINTS = {"X": np.linspace(-1, 2, 12), "Y": np.linspace(0, 4, 12) + 0.4 * np.sin(np.arange(12.0))}
DESIGN = np.column_stack([np.ones(12), POINTS["X"]])
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN / 0.25 + np.eye(2) / 9)
MEAN = COVARIANCE @ DESIGN.T @ POINTS["Y"] / 0.25


@functools.cache
def fit_of(name, method):
    model, table = {"tree": (TREE, FAILURES), "tests": (TESTS, RESULTS), "line": (LINE, POINTS)}[name]
    return ddc.learn(model, table, method=method, seed=0)


def along(*direction, noise=0.0):
    """The regression's posterior of a linear formula."""
    return stats.norm(MEAN @ direction, math.sqrt(direction @ COVARIANCE @ direction + noise**2))


@pytest.mark.parametrize(("method", "slack"), [("exact", 1e-9), ("gibbs", 0.12)])
def test_the_top_event_is_not_that_of_the_means(method, slack):
    fit, expected = fit_of("tree", method), stats.beta(2, 19).moment(3)
    assert expected > 2.5 * fit.model.compile().given().probability({"Top": True})
    assert fit.given().probability({"Top": True}) == pytest.approx(expected, rel=slack)
    batch = fit.batch({"A": [None, 1, 0]}, ["Top"])
    assert batch.exact == fit.given().exact == (method == "exact")
    assert batch.marginal("Top")[:, 1] == pytest.approx([expected, stats.beta(3, 19).moment(2), 0], rel=slack)


@pytest.mark.parametrize(("method", "slack"), [("exact", 1e-6), ("gibbs", 0.02)])
def test_new_cases_agree_with_the_circuit_of_the_data(method, slack):
    fit, circuit = fit_of("tests", method), TESTS.compile(data=RESULTS)
    rows = [
        dict(zip(("First", "Second"), row, strict=True))
        for row in itertools.product(["no", "yes", None], repeat=2)
    ]
    batch = fit.batch(pd.DataFrame(rows), ["Ill"])
    for number, row in enumerate(rows):
        found, expected = fit.given(row), circuit.given(row)
        assert found.converged and found.exact == batch.exact == (method == "exact")
        assert found.log_evidence == pytest.approx(expected.log_evidence, abs=2 * slack)
        assert found.marginal("Ill")["yes"] == pytest.approx(expected.marginal("Ill")["yes"], abs=slack)
        assert batch.marginal("Ill")[number, 1] == pytest.approx(found.marginal("Ill")["yes"])
        assert batch.log_evidence[number] == pytest.approx(found.log_evidence, abs=1e-9)
        assert batch.map()["Ill"][number] == found.map(["Ill"])["Ill"]


def test_a_posterior_from_draws_answers_every_question():
    found, expected = (
        fit_of("tests", "gibbs").given({"First": "yes"}),
        TESTS.compile(data=RESULTS).given({"First": "yes"}),
    )
    for ask in (
        lambda p: p.marginal("share").mean,
        lambda p: p.parameters()["hit"].std,
        lambda p: p.expectation("share * hit"),
        lambda p: p.probability("share > 0.5 and Ill == yes"),
        lambda p: p.joint(["Ill", "Second"])["yes", "no"],
        lambda p: p.map().probability,
        lambda p: p.top(2)[1].probability,
        lambda p: p.entropy(),
        lambda p: p.mutual_information("Ill", "Second"),
        lambda p: p.sensitivity({"Second": "yes"})["P(Second=yes | Ill=yes)"],
        lambda p: np.mean(p.sample(20_000, seed=0)["Ill"] == "yes"),
        lambda p: pickle.loads(pickle.dumps(p)).given({"Second": "no"}).marginal("Ill")["yes"],
    ):
        assert ask(found) == pytest.approx(ask(expected), abs=0.025)
    assert "approximate" in str(found) and not found.marginal("share").exact
    for refused in (lambda: ddc.kl(found, expected), lambda: found.map(["share"])):
        with pytest.raises(ddc.Error, match=r"approximate|no mode"):
            refused()


def test_em_answers_at_its_point():
    fit = fit_of("tests", "em")
    found, expected = fit.given({"First": "yes"}), fit.model.compile().given({"First": "yes"})
    assert not found.exact and found.converged and not fit.batch(RESULTS).exact
    assert found.marginal("Ill")["yes"] == pytest.approx(expected.marginal("Ill")["yes"])
    np.testing.assert_allclose(
        fit.impute().marginal("Ill"), fit.model.compile().batch(RESULTS).marginal("Ill")
    )
    hit, alarm = (fit.parameters()[name].mean for name in ("hit", "alarm"))
    assert fit.posterior("hit - alarm").mean == pytest.approx(hit - alarm)


def test_evidence_that_leaves_few_draws_has_not_converged():
    model = ddc.parse(
        "parameter p ~ beta(1, 1)\nvariable A in {0, 1}\nA ~ bernoulli(p)\nvariable K in count\nK ~ binomial(200, p)"
    )
    fit = ddc.learn(model, {"A": [1] * 20 + [0] * 180}, method="gibbs", seed=0)
    assert fit.given({"K": 22}).converged and not fit.given({"K": 120}).converged
    assert "NOT converge" in str(fit.given({"K": 120}))
    assert fit.batch({"K": [22, 120]}).unconverged.tolist() == [False, True]


@pytest.mark.parametrize("method", ["exact", "gibbs"])
def test_imputing_counts_each_row_once(method):
    imputed = fit_of("tests", method).impute(["Ill", "First"])
    assert len(imputed) == 6 and not imputed.exact
    for number, row in enumerate(pd.DataFrame(RESULTS).to_dict("records")):
        others = pd.DataFrame(RESULTS).drop(number)
        expected = TESTS.compile(data=others).given(row)
        for name in imputed.targets:
            assert imputed.marginal(name)[number] == pytest.approx(
                expected.marginal(name).probabilities, abs=0.015
            )


def test_imputing_keeps_the_place_of_a_row_that_counts_for_nothing():
    imputed = ddc.learn(TESTS, RESULTS | {"n": [1, 0, 3, 1, 1, 1]}, counts="n", seed=0).impute(["Ill"])
    assert np.isnan(imputed.marginal("Ill")[:, 1]).tolist() == [False, True, False, False, False, False]
    assert imputed.map()["Ill"][[0, 1, 4]].tolist() == ["yes", None, "no"]


@pytest.mark.parametrize("method", ["exact", "nuts"])
def test_a_regression(method):
    fit = fit_of("line", method)
    slack = 0.02 if method == "exact" else 0.12
    for estimate, expected in [
        (fit.posterior("b - a"), along(-1, 1)),
        (fit.posterior("level", given={"X": 3}), along(1, 3)),
        (fit.posterior("b"), along(0, 1)),
        (fit.given({"X": 3}).marginal("Y"), along(1, 3, noise=0.5)),
    ]:
        found = estimate.mean, estimate.std, estimate.median, *estimate.interval()
        wanted = expected.mean(), expected.std(), expected.median(), *expected.interval(0.95)
        assert found == pytest.approx(wanted, abs=slack * expected.std() * 1.5)
    assert fit.posterior("b - a").exact == fit.given({"X": 3}).exact == (method == "exact")
    predictive = along(1, 3, noise=0.5)
    assert fit.given({"X": 3, "Y": 5}).log_evidence == pytest.approx(predictive.logpdf(5), abs=slack)
    assert fit.probability("Y > 5", given={"X": 3}).mean == pytest.approx(predictive.sf(5), abs=0.015)
    assert fit.probability("level > 5", given={"X": 3}).mean == pytest.approx(along(1, 3).sf(5), abs=0.03)
    batch = fit.batch({"X": [3, 3, None], "Y": [None, 5, None]})
    assert (batch.mean("Y")[0], batch.std("Y")[0]) == pytest.approx(
        (predictive.mean(), predictive.std()), abs=0.025
    )
    assert batch.log_evidence == pytest.approx([0, predictive.logpdf(5), 0], abs=0.04)
    assert not batch.exact and np.isnan(batch.mean("Y")[2])


def test_events_about_a_count_that_was_learnt_from():
    model = ddc.parse("parameter rate ~ gamma(2, 1)\nvariable K in count\nK ~ poisson(rate)")
    fit, expected = ddc.learn(model, {"K": [3, 5, 0]}, method="exact", seed=0), stats.nbinom(10, 0.8)
    assert fit.given().probability("K > 4") == pytest.approx(expected.sf(4), rel=0.01)
    assert fit.given().marginal("K")[2] == pytest.approx(expected.pmf(2), rel=0.01)
    assert fit.given().marginal("K").interval() == expected.interval(0.95)


def test_imputing_a_measurement():
    table = {"X": [*POINTS["X"], 3], "Y": [*POINTS["Y"], None]}
    imputed, expected = ddc.learn(LINE, table, method="exact", seed=0).impute(), along(1, 3, noise=0.5)
    assert imputed.mean("Y") == pytest.approx([*POINTS["Y"], expected.mean()], abs=0.02)
    assert imputed.std("Y") == pytest.approx([0] * 12 + [expected.std()], abs=0.02)


def test_rows_with_nothing_to_impute_take_fewer_draws(monkeypatch):
    table = {"X": [3, *POINTS["X"], 3], "Y": [None, *POINTS["Y"], None]}
    fit = ddc.learn(LINE, table, method="exact", seed=0)
    full = fit.impute()
    monkeypatch.setattr("ddcompile.backends.fitted.ROW_DRAWS", 1)
    fewer = fit.impute()
    np.testing.assert_allclose(fewer.mean("Y"), full.mean("Y"), rtol=1e-12)
    assert fewer.converged and (fewer.log_evidence != full.log_evidence)[1:-1].all()
    laws = [along(1, x, noise=0.5) for x in POINTS["X"]]
    expected = [law.logpdf(y) for law, y in zip(laws, POINTS["Y"], strict=True)]
    assert fewer.log_evidence[1:-1] == pytest.approx(expected, abs=0.15)


def test_a_formula_of_betas_has_exact_moments():
    estimate, exact = fit_of("tree", "exact").posterior("p / (1 - p)"), stats.betaprime(2, 19)
    assert estimate.exact
    assert (estimate.mean, estimate.std) == pytest.approx((exact.mean(), exact.std()), rel=0.005)
    assert estimate.interval() == pytest.approx(exact.interval(0.95), abs=0.05 * exact.std())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.posterior("level"), "reads the variable X"),
        (lambda fit: fit.posterior("c - a"), "c"),
        (lambda fit: fit.posterior("log(a - b)"), "undefined"),
        (lambda fit: fit.probability("Y > 1"), "Y depends on X"),
        (lambda fit: fit.given({"Y": 1}), "Y depends on X"),
        (lambda fit: fit.simulate({"Y": [1]}), "no column for X"),
        (lambda fit: fit.circuit.save("never.ddc"), "fit.save"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ddc.Error, match=message):
        call(fit_of("line", "exact"))


def test_log_likelihoods_at_draws():
    learnt = fit_of("line", "exact")._learnt
    draws, values = np.array([[1.0, 1.0], [300.0, -2.0], [0.5, 1.5]]), learnt.cases.values
    expected = stats.norm.logpdf(values["Y"], draws[:, :1] + draws[:, 1:] * values["X"], 0.5)
    np.testing.assert_allclose(log_likelihoods(learnt.result.space, learnt.cases, draws), expected)


def test_a_replicate_has_the_inputs_and_the_holes():
    fit = fit_of("line", "exact")
    replicate = fit.simulate(seed=0)
    assert replicate.equals(fit.simulate(seed=0)) and not replicate.equals(fit.simulate(seed=1))
    np.testing.assert_array_equal(replicate["X"], POINTS["X"])
    assert np.isnan(fit.simulate({"X": [1, 2, None], "Y": [None, 0, None]})["Y"]).tolist() == [
        True,
        False,
        True,
    ]
    # One draw of the parameters serves all the rows.
    many = [fit.simulate({"X": np.full(400, 3.0)}, seed=seed)["Y"] for seed in range(60)]
    assert np.std(many, axis=1).mean() == pytest.approx(0.5, abs=0.01)
    level = along(1, 3)
    assert stats.kstest(np.mean(many, axis=1), "norm", (level.mean(), level.std())).pvalue > 1e-3
    replicate = fit_of("tests", "gibbs").simulate(seed=0)
    assert replicate.isna().equals(pd.DataFrame(RESULTS)[replicate.columns].isna())
    assert ddc.learn(TESTS, replicate).cases == 6


def test_a_selected_sample_with_counts():
    model = ddc.parse("parameter p ~ beta(1, 1)\nvariable K in 0..3\nK ~ binomial(3, p)")
    fit = ddc.learn(
        model, {"K": [1, 2, 3], "n": [37_000, 38_000, 12_000]}, counts="n", selected="K > 0", seed=0
    )
    replicate = fit.simulate(seed=0).sort_values("K")
    chances = stats.binom.pmf([1, 2, 3], 3, fit.parameters()["p"].mean)
    assert replicate["K"].tolist() == [1, 2, 3] and replicate["n"].sum() == 87_000
    assert replicate["n"].to_numpy() / 87_000 == pytest.approx(chances / chances.sum(), abs=0.01)
    learnt = fit._learnt
    logs = log_likelihoods(learnt.result.space, learnt.cases, np.array([[0.2, 0.8]]))
    assert logs[0] == pytest.approx(special.log_softmax(stats.binom.logpmf([1, 2, 3], 3, 0.2)))


def test_a_constant_serves_in_a_formula(tmp_path):
    text = "let n = 5; let yes = 3; parameter p ~ beta(1, 1); variable A in {no, yes}; A ~ bernoulli(p)"
    fit = ddc.learn(ddc.parse(text), {"A": ["yes"]})
    fit.save(tmp_path / "fit.ddf")
    for each in (fit, ddc.load_fit(tmp_path / "fit.ddf")):
        assert each.posterior("n * p").mean == pytest.approx(10 / 3, rel=1e-3)
        assert each.posterior("n").mean == 5
        assert each.given().expectation("sum(n * (A == yes) for n in 1..2)") == pytest.approx(2)


def test_a_fit_of_a_large_table_simulates_and_imputes():
    model = ddc.parse(
        "variable A, B, C in 1..20; variable Y in 0..1; A, B, C ~ uniform; Y | A, B, C ~ dirichlet(0.01)"
    )
    a, b, c = np.indices((20, 20, 20)).reshape(3, -1) + 1
    table = {"A": a, "B": b, "C": c, "Y": (a + 2 * b + c // 3) % 2}
    fit = ddc.learn(model, table, seed=0, memory=2e7)
    replicate = fit.simulate()
    agrees = replicate["Y"] == (replicate["A"] + 2 * replicate["B"] + replicate["C"] // 3) % 2
    assert agrees.mean() == pytest.approx(1.01 / 1.02, abs=0.01)
    imputed = fit.impute(["Y"])
    assert imputed.marginal("Y")[:, 1] == pytest.approx(table["Y"])
    assert not imputed.converged  # The budget holds only 26 draws.
