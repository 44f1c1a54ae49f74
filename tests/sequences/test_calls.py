"""Open loops with parameters, the other calls and commands on them, and bad input."""

import io
import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import ddcompile as ddc
from ddcompile.cli import app

WEATHER = """
for t in 1.. {
    variable Weather[t] in {dry, wet}
    variable Temperature[t] in real
    Temperature[t] | Weather[t] ~ { dry: normal(24, 3); wet: normal(17, 2) }
}
Weather[1] ~ [0.7, 0.3]
for t in 2.. { Weather[t] | Weather[t - 1] ~ { dry: [0.8, 0.2]; wet: [0.4, 0.6] } }
"""
UNCERTAIN = WEATHER.replace("[0.8, 0.2]", "dirichlet(8, 2)").replace("[0.4, 0.6]", "dirichlet(4, 6)")
RATERS = """
variable Truth in 1..2; Truth ~ [0.4, 0.6]
for r in 1.. {
    input Worker[r] in 1..2; variable Label[r] in 1..2
    Label[r] | Truth, Worker[r] ~ { 1, 1: [1, 0]; 2, 1: [0, 1]; 1, 2: [0.7, 0.3]; 2, 2: [0.4, 0.6] }
}"""
SEEN = [21.5, None, 16.0]
STEPS = {"Temperature[1]": 21.5, "Temperature[3]": 16.0}


def wet(posterior, steps=3):
    return [posterior.marginal(f"Weather[{t + 1}]")["wet"] for t in range(steps)]


@pytest.fixture(scope="module")
def circuit():
    return ddc.parse(WEATHER).compile()


@pytest.fixture(scope="module")
def truth():
    return ddc.parse(WEATHER).unroll(3).compile().given(STEPS)


@pytest.mark.parametrize(
    "evidence",
    [
        {"temperature": tuple(SEEN)},
        {"Temperature": np.array(SEEN, float), "Weather": None},
        {"Temperature": pd.Series(SEEN, [7, 8, 9], "Float64")},
        {"Temperature": np.ma.masked_equal([21.5, -99, 16], -99)},
        {"Temperature": ["21.5", None, "16"], "Weather": [None, {"dry", "wet"}, np.nan]},
        {"Temperature": [21.5], "temperature[ 3 ]": 16},
        STEPS,
    ],
)
def test_ways_to_write_a_series(circuit, truth, evidence):
    posterior = circuit.given(evidence)
    np.testing.assert_allclose(posterior.series("Weather")[:, 1], wet(truth))
    assert posterior.evidence["Temperature"] == SEEN
    assert posterior.log_evidence == pytest.approx(truth.log_evidence)


def test_results_print_pickle_and_draw(circuit, truth, tmp_path):
    posterior = circuit.given({"Temperature": SEEN})
    pd.testing.assert_frame_equal(posterior.to_pandas(), truth.to_pandas())
    assert "Weather[3]" in str(posterior) and "Temperature[1]" not in str(posterior)
    assert "Weather[2]" in posterior.render().source and "Weather[3]" in str(posterior.map())
    assert "2 entries, over Weather[t]" in str(circuit) and "<table" in posterior._repr_html_()
    assert posterior.plot("Weather").get_title() == "Weather" and circuit.render().source
    assert [each.states for each in posterior.marginal("Temperature[9]").components] == [
        {"Weather[9]": state} for state in ("dry", "wet")
    ]
    circuit.save(tmp_path / "weather.ddc")
    for copy in (ddc.load_circuit(tmp_path / "weather.ddc"), pickle.loads(pickle.dumps(circuit))):
        np.testing.assert_allclose(wet(copy.given({"Temperature": SEEN})), wet(truth))
    assert (
        pickle.loads(pickle.dumps(posterior)).map()
        == pickle.loads(pickle.dumps(posterior.map()))
        == truth.map()
    )
    copy = pickle.loads(pickle.dumps(posterior))
    assert copy.steps == len(SEEN) and str(copy) == str(posterior)
    assert copy.given({"Weather[9]": "wet"}).steps == 9
    nothing = circuit.given()
    assert (nothing.series("Weather").shape, nothing.log_evidence) == ((0, 2), 0)
    assert nothing.sample(2)["Weather"].shape == (2, 0) and "No evidence" in str(nothing)
    assert circuit.filter().forecast(10**9).marginal("Weather")["wet"] == pytest.approx(1 / 3)
    assert "dry" in str(circuit.filter()) and len(circuit.batch({"Temperature": []}).map()["Weather"]) == 0


def test_tests_and_hidden_real_parents_are_answered_unrolled(circuit):
    expected = ddc.parse(WEATHER).unroll(3).compile().given(STEPS | {"Temperature[2]": "> 22"})
    for posterior in (
        circuit.given({"Temperature": [21.5, "> 22", 16]}),
        circuit.given("Temperature[2] > 22").given({"Temperature": SEEN}),
    ):
        np.testing.assert_allclose(posterior.series("Weather")[:, 1], wet(expected))
    model = ddc.parse("""for t in 1.. { variable S[t] in 0..1; S[t] ~ [0.3, 0.7]; variable Y[t] in real }
        Y[1] ~ normal(0, 1); for t in 2.. { Y[t] | Y[t - 1], S[t] ~ normal(0.5 * Y[t - 1] + S[t], 1) }""")
    for seen in ([1, 2, 0.5], [1, None, 0.5], [1, None, None]):
        expected = model.unroll(3).compile().given({f"Y[{t + 1}]": y for t, y in enumerate(seen)})
        posterior, batch = model.compile().given({"Y": seen}), model.compile().batch({"Y": seen})
        means = [expected.marginal(f"Y[{t}]").mean for t in (1, 2, 3)]
        np.testing.assert_allclose([posterior.series("Y")[:, 0], batch.mean("Y")], [means, means])
        np.testing.assert_allclose([posterior.log_evidence, batch.log_evidence.sum()], expected.log_evidence)
        np.testing.assert_allclose(posterior.sample(4000, 0)["Y"].mean(axis=0), means, atol=0.1)
    belief = model.compile().filter().update({"Y": 1}).update({"Y": 2})
    assert belief.forecast(1).marginal("Y").mean == pytest.approx(1.7)
    with pytest.raises(ddc.EvidenceError, match=re.escape("Y[4] depends on Y[3]")):
        belief.update().update({"Y": 0})


def test_shared_parameters_are_summed_out_for_a_short_series():
    model = ddc.parse(UNCERTAIN)
    circuit, truth = model.compile(), model.unroll(3).compile().given(STEPS)
    posterior, batch = circuit.given({"Temperature": SEEN}), circuit.batch({"Temperature": SEEN})
    assert posterior.exact and batch.exact and posterior.map() == truth.map()
    np.testing.assert_allclose(
        [posterior.series("Weather")[:, 1], batch.marginal("Weather")[:, 1]], [wet(truth)] * 2
    )
    assert str(posterior.parameters()) == str(truth.parameters())


def test_shared_parameters_are_drawn_for_a_long_series_and_a_filter():
    """The reference is the forward algorithm on a grid of the two parameters."""
    seen = np.random.default_rng(0).normal(np.tile([24, 24, 24, 17, 17], 24), 3)
    leave, stay = np.meshgrid(*[(np.arange(100) + 0.5) / 100] * 2)
    prior = stats.beta(2, 8).pdf(leave) * stats.beta(6, 4).pdf(stay) / 100**2
    dry, rainy = 0.7 * prior, 0.3 * prior
    for step, value in enumerate(seen):
        if step:
            dry, rainy = dry * (1 - leave) + rainy * (1 - stay), dry * leave + rainy * stay
        dry, rainy = dry * stats.norm(24, 3).pdf(value), rainy * stats.norm(17, 2).pdf(value)
    total = (dry + rainy).sum()
    circuit = ddc.parse(UNCERTAIN).compile()
    posterior, batch, belief = (
        circuit.given({"Temperature": seen}),
        circuit.batch({"Temperature": seen}),
        circuit.filter(),
    )
    for value in seen:
        belief = belief.update({"Temperature": value})
    assert not (posterior.exact or batch.exact or belief.exact) and "approximate" in str(belief)
    assert posterior.converged and batch.converged and belief.converged
    found = posterior.log_evidence, batch.log_evidence.sum(), belief.log_evidence
    np.testing.assert_allclose(found, np.log(total), atol=0.15)
    found = (
        posterior.series("Weather")[-1, 1],
        batch.marginal("Weather")[-1, 1],
        belief.marginal("Weather")["wet"],
    )
    np.testing.assert_allclose(found, rainy.sum() / total, atol=0.01)
    estimate = posterior.marginal("P(Weather[t]=wet | Weather[t-1]=wet)")
    assert estimate.mean == pytest.approx(((dry + rainy) * stay).sum() / total, abs=0.02)
    ahead = 24 - 7 * (dry * leave + rainy * stay).sum() / total
    found = posterior.marginal("Temperature[121]").mean, belief.forecast(1).marginal("Temperature").mean
    np.testing.assert_allclose(found, ahead, atol=0.15)
    assert not circuit.given({"Weather": ["dry", "wet"] * 200 + [None] * 101}).converged


@pytest.mark.parametrize("method", ["exact", "em", "gibbs"])
def test_a_fit_answers_about_series(method):
    model = ddc.parse(UNCERTAIN)
    frame = pd.DataFrame({"site": [*"aaabbb"], "Temperature": [25, 18, 16, 23, None, 22]})
    table = ddc.dataset(frame, case="site")
    fit = ddc.learn(model, table, method=method, seed=0)
    reference = fit.model.compile() if method == "em" else model.compile(data=table)
    tolerance = 0.02 if method == "gibbs" else 1e-9
    posterior, expected = (each.given({"Temperature": SEEN}) for each in (fit, reference))
    assert posterior.exact == (method == "exact") and posterior.map() == expected.map()
    np.testing.assert_allclose(posterior.series("Weather"), expected.series("Weather"), atol=tolerance)
    assert posterior.entropy("Weather") == pytest.approx(expected.entropy("Weather"), abs=2 * tolerance)
    np.testing.assert_allclose(
        fit.batch(frame).marginal("Weather"), reference.batch(table).marginal("Weather"), atol=tolerance
    )
    imputed = fit.impute(["Weather"])
    other = fit.model.compile() if method == "em" else model.compile(data=frame[:3][["Temperature"]])
    expected = other.given({"Temperature": [23, None, 22]}).series("Weather")
    np.testing.assert_allclose(
        imputed.marginal("Weather")[3:], expected, atol=1e-9 if method == "em" else 0.02
    )
    assert list(imputed.to_pandas(map=True)["map(Weather)"]) == ["dry", "wet", "wet", "dry", "dry", "dry"]
    assert fit.circuit.filter().update({"Temperature": 16}).forecast(1).marginal("Weather")["wet"] > 0.5


@pytest.mark.parametrize(
    ("text", "evidence", "message"),
    [
        (
            WEATHER,
            {"Temperature": SEEN, "Weather": ["dry"]},
            "Temperature has 3 steps and Weather has 1; write None",
        ),
        (WEATHER, {"Temperature": 21.5}, "give a list with a value for each step, or name one step"),
        (WEATHER, {"Temperature": np.zeros((4, 2))}, "shape (4, 2)"),
        (WEATHER, {"Temperature": [1, "warm"]}, "Temperature[2] takes a finite number"),
        (WEATHER, {"Temperature": np.array([1, np.inf])}, "Temperature[2] takes a finite number"),
        (WEATHER, {"Temperature": [1, 1e200]}, "Temperature[2]=1e+200 cannot be weighed"),
        (WEATHER, {"Weather": ["dry", "damp"]}, "Weather[2] has no state 'damp'"),
        (WEATHER, {"Weather": [["dry"], ["wet"]]}, "for Weather[1] is ambiguous"),
        (WEATHER, {"Weather": ["dry", ("dry", ["wet"])]}, "for Weather[2] is ambiguous"),
        (WEATHER, {"Weather": np.zeros(2, "i4, i4")}, "Weather[1] has no state"),
        (WEATHER, {"Wether[2]": "dry"}, "did you mean 'Weather'"),
        (WEATHER, {"Weather[0]": "dry"}, "the first is Weather[1]"),
        (WEATHER, ["dry"], "maps each series to a list"),
        (RATERS, {"Label": [1, 2], "Worker": [1, None]}, "Worker[2]: this is missing, and Label is given"),
        (RATERS, {"Worker": [{1, 2}]}, "Worker[1] is an input"),
        (RATERS, {"Label": [1, 2, 2], "Worker": [1, 2, 1]}, "zero from step 3 on: Label[3]=2, Worker[3]=1"),
        (
            """for t in 1.. { variable X[t] in real; X[t] ~ normal(0, 1)
            variable D[t] in 0..1; D[t] | X[t] ~ bernoulli(logistic(X[t])) }""",
            {"X": [0.5, None], "D": [0, 1]},
            "X[2] cannot be integrated out, since it has the discrete child D[2]",
        ),
        (
            "for t in 1.. { variable X[t] in real; X[t] ~ uniform(0, 1) }",
            {"X": [0.5, 2]},
            "zero from step 2 on",
        ),
    ],
)
def test_bad_evidence_names_its_place(text, evidence, message):
    kind = ddc.ImpossibleEvidenceError if "zero from" in message else ddc.EvidenceError
    with pytest.raises(kind, match=re.escape(message)):
        ddc.parse(text).compile().given(evidence)


def test_calls_that_cannot_answer_say_why(circuit, tmp_path):
    long, raters = circuit.given({"Temperature": np.full(10**5, 20)}), ddc.parse(RATERS).compile()
    closed = ddc.parse(WEATHER).unroll(2).compile()
    repeated = ddc.dataset({"day": [1, 2, 2], "Temperature": SEEN}, step="day")
    calls = {
        "needs the loop unrolled": long.entropy,
        "ask for series('Weather')": lambda: long.marginal("Weather"),
        "past the evidence": lambda: long.marginal("Weather[99999999999]"),
        "samples are too many": lambda: long.sample(10**7),
        "two different values": lambda: long.given({"Temperature[5]": 3}),
        "outside the loop": lambda: raters.given().series("Truth"),
        "Label[2] depends on Worker[2]": lambda: raters.given({"Worker": [1]}).marginal("Label[2]"),
        "Label[1] depends on Worker[1]": lambda: raters.filter().update({"Label": 1}),
        "step 2 has probability zero": lambda: (
            raters.filter().update({"Truth": 1}).update({"Worker": 1, "Label": 2})
        ),
        "name the series": lambda: circuit.filter().update({"Weather[1]": "dry"}),
        "only its latest step": lambda: circuit.filter().forecast(3).marginal("Weather[1]"),
        "whole number of steps": lambda: circuit.filter().forecast(-1),
        "row 3, column 'day': this step is repeated": lambda: circuit.batch(repeated),
        "row 2, column 'Worker'": lambda: raters.batch({"Worker": [1, None], "Label": [1, 1]}),
        "at every step": lambda: (
            ddc.parse(WEATHER).compile(observed="Temperature").given({"Temperature": SEEN})
        ),
        "runs on the CPU": lambda: circuit.batch({"Temperature": SEEN}, device="cuda"),
        "model.unroll(steps)": lambda: circuit.save(tmp_path / "weather.ac"),
        "needs a fixed number of steps": lambda: ddc.kl(raters, raters),
        "filter needs a model with an open loop": closed.filter,
        "series needs a model with an open loop": lambda: closed.given().series("Weather"),
    }
    for message, call in calls.items():
        with pytest.raises(ddc.Error, match=re.escape(message)):
            call()


def test_an_impossible_case_spoils_no_other():
    table = {"item": [1, 1, 2, 1], "Worker": [1, 1, 2, 2], "Label": [1, 2, 2, 1]}
    batch = ddc.parse(RATERS).compile().batch(ddc.dataset(table, case="item"), ["Truth"])
    np.testing.assert_allclose(np.exp(batch.log_evidence), [0.4, 0, 0.48, 0])
    np.testing.assert_allclose(batch.marginal("Truth")[:, 0], [np.nan, np.nan, 0.25, np.nan])
    assert list(batch.map()["Truth"]) == [None, None, 2, None]


def test_the_commands(tmp_path, monkeypatch, truth):
    def run(*words):
        return CliRunner().invoke(app, list(words), catch_exceptions=False).stdout

    monkeypatch.chdir(tmp_path)
    (tmp_path / "weather.ddm").write_text(WEATHER)
    (tmp_path / "days.csv").write_text("site,day,Temperature\na,3,16\nb,1,20\na,1,21.5\n")
    run("compile", "weather.ddm", "-o", "weather.ddc", "-t", "Weather")
    found = json.loads(
        run("query", "weather.ddc", "Temperature=21.5,,16", "-t", "Weather", "--map", "--json")
    )
    np.testing.assert_allclose([marginal["wet"] for marginal in found["marginals"].values()], wet(truth))
    assert found["map"] == truth.map(list(found["map"]))
    scores = pd.read_csv(
        io.StringIO(run("batch", "weather.ddc", "days.csv", "--case", "site", "--step", "day"))
    )
    np.testing.assert_allclose(scores["Weather=wet"][[2, 0]], wet(truth)[::2])
    drawn = pd.read_csv(
        io.StringIO(run("sample", "weather.ddm", "Weather[2]=wet", "-n", "2", "--steps", "3"))
    )
    assert list(drawn["step"]) == [1, 2, 3] * 2 and list(drawn["Weather"][1::3]) == ["wet"] * 2


def test_a_filter_skips_cycles_and_leaves_out_what_its_targets_do_not_touch():
    model = ddc.parse("""for i in 1..40 {
        for t in 1.. { variable X[i, t] in 0..2 }; X[i, 1] ~ [1, 0, 0]
        for t in 2.. { X[i, t] | X[i, t - 1] ~ { 0: [0, 1, 0]; 1: [0, 0, 1]; 2: [1, 0, 0] } }
    }""")
    with pytest.raises(ddc.TooLargeError, match="too wide"):
        model.compile()
    belief = model.compile(targets=["X[3]"]).filter().update({"X[3]": 0})
    for ahead in (0, 1, 7, 30, 10**12, 10**12 + 1):
        assert belief.forecast(ahead).marginal("X[3]")[ahead % 3] == 1
    with pytest.raises(ddc.EvidenceError, match=re.escape("leaves X[4] out")):
        belief.update({"X[4]": 1})


def test_a_far_forecast_knows_which_step_it_is_at():
    alarm = """for t in 1.. {
        variable Alarm[t] in 0..1; Alarm[t] | Temperature[t] ~ bernoulli(logistic(Temperature[t]))
    }"""
    belief = ddc.parse(WEATHER + alarm).compile().filter().forecast(1000)
    assert belief.marginal("Temperature").mean == pytest.approx(2 / 3 * 24 + 1 / 3 * 17)
    with pytest.raises(ddc.EvidenceError, match=re.escape("depends on Temperature[1000]")):
        belief.marginal("Alarm")


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_a_filter_takes_likelihoods_of_any_scale(scale):
    model = ddc.parse("""for t in 1.. {
        input Day[t] in 0..1; variable A[t], B[t] in 0..1
        A[t] ~ [0.3, 0.7]; B[t] | A[t], Day[t] ~ bernoulli(0.2 + 0.4 * A[t] + 0.1 * Day[t])
    }""")
    belief, likelihood = model.compile().filter(), {0: scale, 1: 2 * scale}
    for steps in (1, 2, 3):
        belief = belief.update({"Day": 0, "A": likelihood, "B": likelihood})
        assert belief.log_evidence == pytest.approx(steps * (np.log(0.36 + 2.24) + 2 * np.log(scale)))
        assert belief.marginal("A")[1] == pytest.approx(2.24 / (0.36 + 2.24))
    with pytest.raises(ddc.EvidenceError, match="Day is an input"):
        belief.update({"Day": {0: scale / 2}})


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("loop", ["for t in 1..", "for t in 1..2"])
def test_two_likelihoods_of_one_variable_multiply_within_the_range_of_floats(loop, scale):
    circuit = ddc.parse(f"{loop} {{ variable A[t] in 0..1; A[t] ~ [0.3, 0.7] }}").compile()
    posterior = circuit.given({"A[2]": {0: scale, 1: 2 * scale}})
    both = posterior.given({"A[2]": {0: 1 / scale, 1: 3 / scale}})
    assert both.log_evidence == pytest.approx(np.log(0.3 + 0.7 * 6))
    with pytest.raises(ddc.EvidenceError, match="past the range of floats"):
        posterior.given({"A[2]": {0: scale, 1: scale}})


def test_a_question_about_one_step_needs_no_unrolling():
    model = ddc.parse("let hot = 25\n" + WEATHER)
    posterior = model.compile().given({"Temperature": [20.0] * 60_000})
    dry, wet = posterior.marginal("Weather[60001]").probabilities
    above = dry * stats.norm(24, 3).sf(25) + wet * stats.norm(17, 2).sf(25)
    assert posterior.probability("Temperature[60001] > hot") == pytest.approx(above)
    assert posterior.probability("2 * Temperature[60001] <= 50") == pytest.approx(1 - above)
    assert posterior.expectation("Temperature[60001] ^ 2") == pytest.approx(dry * 585 + wet * 293)
    assert posterior.probability("Weather[60001] != dry") == pytest.approx(wet)
    assert posterior.probability("Temperature[7] >= 20") == 1
    with pytest.raises(ddc.TooLargeError):
        posterior.probability("Weather[1] == Weather[2]")


@pytest.mark.parametrize(
    "test",
    ["N[3] >= 2", "N[3] == 0 or N[3] > 4", "N[1] > 2", "Kind == b", "N[3] > 1 and Kind == a", "big[3]"],
)
def test_a_question_about_a_count_is_that_of_the_unrolled_model(test):
    model = ddc.parse("""
        variable Kind in {a, b}; Kind ~ [0.3, 0.7]
        for t in 1.. {
            variable N[t] in count; N[t] | Kind ~ { a: poisson(1); b: negative_binomial(3, 0.5) }
            let big[t] = N[t] > 3
        }""")
    expected = model.unroll(3).compile().given({"N[1]": 3, "N[2]": 0}).probability(test)
    assert model.compile().given({"N": [3, 0]}).probability(test) == pytest.approx(expected)


def test_a_filter_says_why_it_cannot_hide_a_real_parent():
    sensed = (
        "for t in 1.. { variable Read[t] in real; Read[t] | Temperature[t] ~ normal(exp(Temperature[t]), 1) }"
    )
    with pytest.raises(ddc.EvidenceError, match="observe it or put it on a grid"):
        ddc.parse(WEATHER + sensed).compile().filter().update({"Read": 20})


def test_a_long_series_names_the_measurement_that_a_discrete_child_lacks():
    model = ddc.parse("""for t in 1.. {
        variable X[t] in real; X[t] ~ normal(0, 1)
        variable A[t] in {no, yes}; A[t] | X[t] ~ bernoulli(logistic(X[t]))
    }""")
    with pytest.raises(ddc.EvidenceError, match=r"X\[2\]: this is missing.*put it on a grid"):
        model.compile().given({"A": ["yes", "no"] * 20_000, "X": [1, None] * 20_000})


def test_costs_name_any_step_or_a_whole_series():
    model = ddc.parse("""
        for t in 1.. { variable Rain[t] in {no, yes} }
        Rain[1] ~ [0.5, 0.5]
        for t in 2.. { Rain[t] | Rain[t - 1] ~ { no: [0.9, 0.1]; yes: [0.1, 0.9] } }
    """)
    posterior = model.compile().given({"Rain": [None] * 4})

    def information(lag):  # of a binary symmetric channel
        flipped = (1 - 0.8**lag) / 2
        return np.log(2) - stats.entropy([flipped, 1 - flipped])

    found = posterior.most_informative("Rain[1]", costs={"rain[7]": 4})
    assert found == pytest.approx({"Rain[7]": information(6) / 4})
    found = posterior.most_informative("Rain[5]", costs={"Rain": 2})
    assert found == pytest.approx({f"Rain[{t}]": information(5 - t) / 2 for t in range(1, 5)})
