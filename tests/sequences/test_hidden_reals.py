"""Real variables that are hidden within their step, against the unrolled model and one collapsed by hand."""

import numpy as np
import pytest
from scipy import optimize, stats

import ddcompile as ddc

CHAIN = """
    for t in 1.. { variable S[t] in {lo, hi} }
    S[1] ~ [0.6, 0.4]
    for t in 2.. { S[t] | S[t - 1] ~ { lo: [0.9, 0.1]; hi: [0.2, 0.8] } }
"""
SENSORS = (
    CHAIN
    + """for t in 1.. {
        variable Level[t], A[t], B[t] in real
        Level[t] | S[t] ~ { lo: normal(0, 1); hi: normal(3, 2) }
        A[t] | Level[t] ~ normal(Level[t], 0.5)
        B[t] | Level[t] ~ normal(2 * Level[t] + 1, 1)
    }"""
)
# Level given A has the variance 1/5 or 4/17, and the gain 4/5 or 16/17.
COLLAPSED = (
    CHAIN
    + """for t in 1.. {
        variable A[t], B[t] in real
        A[t] | S[t] ~ { lo: normal(0, sqrt(1.25)); hi: normal(3, sqrt(4.25)) }
        B[t] | S[t], A[t] ~ {
            lo: normal(1 + 1.6 * A[t], sqrt(1.8))
            hi: normal(7 + 32 / 17 * (A[t] - 3), sqrt(33 / 17))
        }
    }"""
)
# Two hidden layers, a sensor that fails, an input, an equation, and links to the step before and outside the loop.
TANGLED = (
    CHAIN
    + """variable Kind in {p, q}; Kind ~ [0.3, 0.7]
    for t in 1.. {
        input U[t] in real
        variable Bad[t] in {no, yes}; Bad[t] ~ [0.8, 0.2]
        variable Level[t], Mid[t], A[t], B[t], Gap[t] in real
        Mid[t] | Level[t], Kind ~ { p: normal(Level[t], 1); q: normal(-Level[t], 0.5) }
        A[t] | Level[t], U[t] ~ normal(Level[t] + U[t], 0.5)
        B[t] | Mid[t], Bad[t] ~ { no: normal(Mid[t], 0.3); yes: normal(0, 4) }
        Gap[t] = Mid[t] - Level[t]
    }
    Level[1] ~ normal(1, 2)
    for t in 2.. { Level[t] | S[t - 1], A[t - 1] ~ { lo: normal(0.5 * A[t - 1], 1); hi: normal(3, 2) } }"""
)
HOLES = {"A": [0.3, None, 2.5, None, 4.0], "B": [1.0, 6.5, None, None, 8.0]}
CASES = [
    (SENSORS, HOLES),
    (SENSORS, HOLES | {"Level": [None, 2.0, None, 1.0, None]}),
    (SENSORS, HOLES | {"S": ["lo", "hi", "hi", "lo", "hi"]}),
    (SENSORS, {"A": HOLES["A"]}),
    (TANGLED, {"A": [0.3, 1.0, 2.5, -1.0, None], "B": HOLES["B"], "U": [0, 1, 0.5, 0, 2]}),
]


def by_step(evidence, steps=5):
    cells = ((f"{name}[{t + 1}]", line[t]) for name, line in evidence.items() for t in range(steps))
    return {name: cell for name, cell in cells if cell is not None}


def summary(marginal):
    return [marginal.mean, marginal.std] if hasattr(marginal, "components") else marginal.probabilities


def hidden(evidence, step):
    return [name for name in ("S", "Level", "A", "B") if evidence.get(name, [None] * 5)[step] is None]


@pytest.mark.parametrize(("text", "evidence"), CASES)
def test_smoothing_paths_and_samples_are_those_of_the_unrolled_model(text, evidence):
    model = ddc.parse(text)
    posterior = model.compile().given(evidence)
    expected = model.unroll(5).compile().given(by_step(evidence))
    assert type(posterior.answers).__name__ == "LoopAnswers"
    assert posterior.log_evidence == pytest.approx(expected.log_evidence)
    samples = posterior.sample(20_000, seed=0)
    for step in range(5):
        for name in hidden(evidence, step) + ["Gap"] * (text == TANGLED):
            ours, theirs = (each.marginal(f"{name}[{step + 1}]") for each in (posterior, expected))
            np.testing.assert_allclose(summary(ours), summary(theirs))
            np.testing.assert_allclose(posterior.series(name)[step], summary(theirs))
            if name != "S":
                assert ours.density(1.0) == pytest.approx(theirs.density(1.0))
                drawn = samples[name][:, step]
                np.testing.assert_allclose(
                    [drawn.mean(), drawn.std()], summary(theirs), atol=0.04 * theirs.std
                )
    product = samples["Level"][:, 3] * samples["B"][:, 3]
    assert product.mean() == pytest.approx(expected.expectation("Level[4] * B[4]"), abs=0.04 * product.std())
    best, path = expected.map(), posterior.map()
    assert list(path.series("S")) == evidence.get("S", [best.get(f"S[{t}]") for t in range(1, 6)])
    assert path.log_probability == pytest.approx(best.log_probability)


@pytest.mark.parametrize(("text", "evidence"), CASES)
def test_the_filter_is_the_unrolled_model_so_far(text, evidence):
    model = ddc.parse(text)
    belief = model.compile().filter()
    for step in range(5):
        belief = belief.update({name: line[step] for name, line in evidence.items()})
        expected = model.unroll(step + 1).compile().given(by_step(evidence, step + 1))
        assert belief.log_evidence == pytest.approx(expected.log_evidence)
        for name in hidden(evidence, step):
            theirs = expected.marginal(f"{name}[{step + 1}]")
            np.testing.assert_allclose(summary(belief.marginal(name)), summary(theirs))
    if text == SENSORS:
        expected = model.unroll(8).compile().given(by_step(evidence)).marginal("B[8]")
        for ours in (belief.forecast(3).marginal("B"), model.compile().given(evidence).marginal("B[8]")):
            np.testing.assert_allclose(summary(ours), summary(expected))


def simulated(steps):
    drawn = ddc.parse(SENSORS).compile().given({"A": np.full(steps, np.nan)}).sample(1, seed=1)
    holes = np.random.default_rng(0).random(steps) < 0.2
    return {"A": drawn["A"][0], "B": np.where(holes, np.nan, drawn["B"][0])}


def test_a_long_series_is_that_of_the_collapsed_model():
    table = simulated(100_000)
    circuit = ddc.parse(SENSORS).compile()
    posterior, expected = circuit.given(table), ddc.parse(COLLAPSED).compile().given(table)
    assert posterior.log_evidence == pytest.approx(expected.log_evidence, rel=1e-12)
    np.testing.assert_allclose(posterior.series("S"), expected.series("S"), atol=1e-10)
    assert (posterior.map().series("S") == expected.map().series("S")).all()
    read = ~np.isnan(table["B"])
    precisions = np.array([1, 0.25]) + (4 + 4 * read)[:, None]
    sums = np.array([0, 0.75]) + (4 * table["A"] + np.where(read, 2 * (table["B"] - 1), 0))[:, None]
    means = (expected.series("S") * sums / precisions).sum(axis=1)
    np.testing.assert_allclose(posterior.series("Level")[:, 0], means, atol=1e-9)
    batch = circuit.batch(table, ["S", "Level"])
    assert batch.log_evidence.sum() == pytest.approx(expected.log_evidence, rel=1e-12)
    np.testing.assert_allclose(batch.to_pandas()["mean(Level)"], means, atol=1e-9)


def with_parameters(text):
    text = text.replace("lo: [0.9, 0.1]", "lo: [stay, 1 - stay]").replace("normal(3,", "normal(high,")
    text = text.replace("7 + 32 / 17 * (A[t] - 3)", "1 + 2 * high + 32 / 17 * (A[t] - high)")
    return ddc.parse("parameter stay ~ beta(2, 2); parameter high ~ normal(2, 3)\n" + text)


@pytest.mark.parametrize(("method", "steps", "tolerance"), [("em", 3000, 1e-3), ("nuts", 200, 0.03)])
def test_learning_is_that_of_the_collapsed_model(method, steps, tolerance):
    table = simulated(steps)
    fits = [ddc.learn(with_parameters(text), table, method=method, seed=0) for text in (SENSORS, COLLAPSED)]
    for name in ("stay", "high"):
        assert fits[0].parameters()[name].mean == pytest.approx(
            fits[1].parameters()[name].mean, abs=tolerance
        )
    ours, theirs = (fit.given(simulated(150)) for fit in fits)
    np.testing.assert_allclose(ours.series("S"), theirs.series("S"), atol=0.03)
    assert ours.marginal("Level[7]").mean == pytest.approx(ours.series("Level")[6, 0])


@pytest.mark.parametrize(("text", "evidence"), [CASES[1], CASES[4]])
def test_learning_from_several_cases_is_that_of_the_unrolled_model(text, evidence):
    model = with_parameters(text)
    other = evidence | {"B": [None, 2.0, 3.0, 7.0, None]}
    table = {name: evidence[name] + other[name] for name in evidence} | {"case": [1] * 5 + [2] * 5}
    fit = ddc.learn(model, ddc.dataset(table, case="case"), method="em", seed=0)
    rows = by_step(evidence), by_step(other)
    wide = {name: [row.get(name) for row in rows] for name in rows[0] | rows[1]}
    expected = ddc.learn(model.unroll(5), wide, method="em", seed=0)
    for name in ("stay", "high"):
        assert fit.parameters()[name].mean == pytest.approx(expected.parameters()[name].mean, abs=1e-4)


def test_em_predicts_with_the_mode_of_a_beta_in_a_kalman_filter():
    model = ddc.parse("""
        parameter slope ~ beta(2, 2)
        for t in 1.. { variable X[t], Y[t] in real; Y[t] | X[t] ~ normal(X[t], 0.5) }
        X[1] ~ normal(0, 1)
        for t in 2.. { X[t] | X[t - 1] ~ normal(slope * X[t - 1], 1) }
    """)
    readings = 3 * np.sin(np.arange(60) / 4)

    def loss(slope):
        loads = np.linalg.inv(np.eye(60) - slope * np.eye(60, k=-1))
        law = stats.multivariate_normal(cov=loads @ loads.T + 0.25 * np.eye(60))
        return -law.logpdf(readings) - stats.beta(2, 2).logpdf(slope)

    mode = optimize.minimize_scalar(loss, bounds=(0, 1), options={"xatol": 1e-9}).x
    fit = ddc.learn(model, {"Y": readings}, method="em")
    assert fit.parameters()["slope"].mean == pytest.approx(mode, abs=1e-5)
    for circuit in fit.circuit, fit.model.compile():
        assert circuit.given({"X": [1.0]}).marginal("X[2]").mean == pytest.approx(mode, abs=1e-5)


@pytest.mark.parametrize(("name", "message"), [("A", "put it on a grid"), ("U", "this is missing")])
def test_what_a_later_step_or_a_formula_reads_is_still_needed(name, message):
    model = with_parameters(TANGLED)
    table = {"A": np.ones(300), "B": np.ones(300), "U": np.ones(300)}
    table[name][7] = np.nan
    for call in (
        lambda: ddc.learn(model, table, method="em"),
        lambda: ddc.parse(TANGLED).compile().batch(table),
    ):
        with pytest.raises(ddc.DataError, match=f"row 8, column '{name}'.*{message}"):
            call()


def test_a_group_may_begin_late_or_lie_outside_the_loop():
    model = ddc.parse(
        CHAIN
        + """variable Site, Survey in real; Site ~ normal(0, 1); Survey | Site ~ normal(Site, 1)
        for t in 1.. { input D[t] in {u, v} }
        for t in 3.. {
            variable Level[t], A[t] in real
            Level[t] | S[t - 2] ~ { lo: normal(0, 1); hi: normal(3, 2) }
            A[t] | Level[t], D[t] ~ { u: normal(Level[t], 0.5); v: normal(-Level[t], 1) }
        }"""
    )
    evidence = {"A": [None, None, 1.0, -2.0, None], "D": ["u", "v", "u", "v", None]}
    posterior = model.compile().given(evidence | {"Survey": 1.5})
    expected = model.unroll(5).compile().given(by_step(evidence) | {"Survey": 1.5})
    assert posterior.log_evidence == pytest.approx(expected.log_evidence)
    for name in ("Site", "Level[3]", "Level[4]", "Level[5]", "S[2]"):
        np.testing.assert_allclose(summary(posterior.marginal(name)), summary(expected.marginal(name)))
    assert np.isnan(posterior.series("A")[[0, 1, 4]]).all()


@pytest.mark.parametrize("looped", [True, False])
@pytest.mark.parametrize("method", ["em", "nuts"])
def test_interchangeable_labels_above_a_hidden_real_are_put_in_order(looped, method):
    def means(body):
        text = "parameter a ~ normal(1, 3); parameter b ~ normal(1, 3)\n"
        body = "variable S[t] in {lo, hi}; variable A[t] in real\n" + body
        if looped:
            text += f"for t in 1.. {{ {body} }}\nS[1] ~ [0.5, 0.5]\n"
            text += "for t in 2.. { S[t] | S[t - 1] ~ { lo: [0.9, 0.1]; hi: [0.1, 0.9] } }"
        else:
            text += body.replace("[t]", "") + "\nS ~ [0.5, 0.5]"
        fit = ddc.learn(ddc.parse(text), {"A": simulated(100)["A"]}, method=method, seed=0)
        return [fit.parameters()[name].mean for name in "ab"]

    ours = means("""variable Level[t] in real; Level[t] | S[t] ~ { lo: normal(a, 0.8); hi: normal(b, 0.8) }
        A[t] | Level[t] ~ normal(Level[t], 0.6)""")
    assert ours[0] < ours[1]
    np.testing.assert_allclose(ours, means("A[t] | S[t] ~ { lo: normal(a, 1); hi: normal(b, 1) }"), atol=0.03)
