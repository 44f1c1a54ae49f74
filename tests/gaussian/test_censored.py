"""Evidence that a test holds, against closed forms and quadrature."""

import math
import pickle

import numpy as np
import pytest
from scipy import integrate, special, stats

import ddcompile as ddc

CIRCUIT = ddc.parse("""
    variable Fault in {no, yes}
    variable Temperature, Reading, Spare in real
    variable Alarms in count
    Fault ~ [0.9, 0.1]
    Temperature | Fault ~ { no: normal(60, 3); yes: normal(70, 5) }
    Reading | Temperature ~ normal(Temperature + 1, 2)
    Spare | Fault ~ { no: normal(0, 1); yes: normal(1, 1) }
    Alarms | Fault ~ { no: poisson(1); yes: poisson(6) }
""").compile()
PRIOR, TEMPERATURE = np.array([0.9, 0.1]), stats.norm([60, 70], [3, 5])


def integral(function, low, high):
    return integrate.quad(lambda t: PRIOR @ TEMPERATURE.pdf(t) * function(t), low, high, epsabs=0)[0]


@pytest.mark.parametrize(
    ("evidence", "low", "high"),
    [
        ("Temperature > 65", 65, 150),
        ({"Temperature": "<= 58"}, 0, 58),
        ({"Temperature > 58": False}, 0, 58),
        ("118 < 2 * Temperature < 133", 59, 66.5),
    ],
)
def test_an_interval_truncates_the_variable_and_skews_its_child(evidence, low, high):
    posterior = pickle.loads(pickle.dumps(CIRCUIT.given(evidence)))
    weights = PRIOR * (TEMPERATURE.cdf(high) - TEMPERATURE.cdf(low))
    total = weights.sum()
    assert posterior.log_evidence == pytest.approx(math.log(total))
    assert posterior.marginal("Fault")["yes"] == pytest.approx(weights[1] / total)
    assert posterior.marginal("Alarms").mean == pytest.approx(weights @ [1, 6] / total)
    mean = integral(lambda t: t, low, high) / total
    variance = integral(lambda t: (t - mean) ** 2, low, high) / total
    temperature, reading = posterior.marginal("Temperature"), posterior.marginal("Reading")
    assert (temperature.mean, temperature.std**2) == pytest.approx((mean, variance), rel=1e-8)
    assert (reading.mean, reading.std**2) == pytest.approx((mean + 1, variance + 4), rel=1e-8)
    assert integral(np.ones_like, low, temperature.median) == pytest.approx(total / 2, rel=1e-8)
    end = reading.interval(0.9)[1]
    assert integral(stats.norm(end - 1, 2).cdf, low, high) == pytest.approx(0.05 * total, rel=1e-7)
    assert reading.density(63) == pytest.approx(integral(stats.norm(62, 2).pdf, low, high) / total)
    assert temperature.density([low - 1, mean]) == pytest.approx([0, PRIOR @ TEMPERATURE.pdf(mean) / total])
    assert posterior.probability(f"Temperature < {temperature.median!r}") == pytest.approx(0.5)
    sample = posterior.sample(20_000, seed=0)
    assert low < sample["Temperature"].min() and sample["Temperature"].max() < high
    assert sample["Reading"].mean() == pytest.approx(reading.mean, abs=4 * reading.std / 141)


def test_tests_combine_with_each_other_and_with_values():
    posterior = CIRCUIT.given({"Alarms": "> 2", "Reading": 66}).given("Temperature > 65 and Spare < 0")
    variance = np.array([9, 25])
    given = stats.norm([60, 70] + variance / (variance + 4) * [5, -5], np.sqrt(4 * variance / (variance + 4)))
    weights = PRIOR * stats.norm.pdf(65, [60, 70], np.sqrt(variance + 4)) * given.sf(65)
    weights *= stats.poisson.sf(2, [1, 6]) * stats.norm.cdf(0, [0, 1])
    assert posterior.log_evidence == pytest.approx(math.log(weights.sum()))
    assert posterior.map(["Fault"]).probability == pytest.approx(weights.max() / weights.sum())
    assert "Left out, for want of a closed form under these tests: Alarms" in str(posterior)
    assert "Temperature" in posterior.render().source


def test_a_far_tail_keeps_its_digits():
    posterior = CIRCUIT.given("Temperature > 1000")
    assert posterior.log_evidence == pytest.approx(special.logsumexp(np.log(PRIOR) + TEMPERATURE.logsf(1000)))
    assert posterior.marginal("Temperature").mean - 1000 == pytest.approx(25 / 930, rel=1e-4)


def test_linear_gaussian_and_discrete_networks_take_tests():
    real = ddc.parse("variable A, B in real; A ~ normal(0, 1); B ~ normal(0, 1)").compile().given("A > B")
    assert (real.log_evidence, real.marginal("A").mean) == pytest.approx((math.log(0.5), math.pi**-0.5))
    die = ddc.parse("variable Die in 1..6; Die ~ uniform").compile()
    assert die.given("Die > 4").marginal("Die").mean == pytest.approx(5.5)


@pytest.mark.parametrize(
    ("evidence", "error", "message"),
    [
        ("Temperature > 65 and Reading < 60", ddc.EvidenceError, "no exact answer"),
        ("Temperature * Reading > 65", ddc.EvidenceError, "no exact answer"),
        ("Temperature == 65", ddc.EvidenceError, "give its value"),
        ("Temperature > 65 and Temperature < 60", ddc.ImpossibleEvidenceError, "probability zero"),
        ({"Reading": 3, "Reading > 5": True}, ddc.ImpossibleEvidenceError, "probability zero"),
        ("Alarms < 0", ddc.ImpossibleEvidenceError, "probability zero"),
    ],
)
def test_refusals(evidence, error, message):
    with pytest.raises(error, match=message):
        CIRCUIT.given(evidence)


def test_a_test_leaves_a_variable_with_soft_evidence_open():
    posterior = CIRCUIT.given({"Fault": {"no": 0.2, "yes": 0.9}, "Temperature": "> 65"})
    weights = PRIOR * [0.2, 0.9] * TEMPERATURE.sf(65)
    assert posterior.entropy() == pytest.approx(stats.entropy(weights))
    assert posterior.joint().table == pytest.approx(weights / weights.sum())


def test_a_test_that_always_holds_changes_no_question_about_all_the_variables():
    circuit = ddc.parse("""
        variable Rain, Wet, Mud in {no, yes}
        variable Depth in real
        Rain ~ [0.6, 0.4]
        Wet | Rain ~ { no: [0.9, 0.1]; yes: [0.3, 0.7] }
        Mud | Wet ~ { no: [0.8, 0.2]; yes: [0.4, 0.6] }
        Depth | Wet ~ { no: normal(0, 1); yes: normal(1, 1) }
    """).compile()
    findings = {"Rain": {"no": 0.2, "yes": 0.9}, "Mud": "yes"}
    plain, tested = circuit.given(findings), circuit.given({**findings, "Depth": "> -100"})
    assert tested.joint().table == pytest.approx(plain.joint().table)
    assert tested.entropy() == pytest.approx(plain.entropy())
    assert tested.most_informative("Wet") == pytest.approx(plain.most_informative("Wet"))
    assert list(tested.most_informative("Wet")) == ["Rain"]


@pytest.mark.parametrize(
    ("call", "arguments"),
    [("marginals", ()), ("joint", ()), ("map", ()), ("top", (2,)), ("entropy", ()), ("sample", (1,))],
)
def test_a_test_does_not_hide_an_open_decision(call, arguments):
    model = ddc.parse("""
        variable Noise in real
        Noise ~ normal(0, 1)
        decision Act in {no, yes}
        variable Won in {no, yes}
        Won | Act ~ { no: [0.9, 0.1]; yes: [0.3, 0.7] }
        utility (Won == yes)
    """)
    with pytest.raises(ddc.EvidenceError, match="Won depends on what is decided"):
        getattr(model.compile().given("Noise > 0"), call)(*arguments)


def test_a_test_brings_in_a_variable_that_the_targets_leave_out():
    circuit = ddc.Model(CIRCUIT.backend.network).compile(targets=["Fault"])
    weights = PRIOR * TEMPERATURE.sf(65)
    for evidence in ("Temperature > 65", {"Temperature": "> 65", "Spare": None}):
        assert circuit.given(evidence).marginal("Fault")["yes"] == pytest.approx(weights[1] / weights.sum())


@pytest.mark.parametrize("name", ["factor", "Y[a, b]", "Y[01]", "a b"])
def test_a_bound_on_a_name_that_needs_quotes(name):
    circuit = ddc.parse(
        f'variable A in 0..1; variable "{name}" in real; A ~ uniform; "{name}" | A ~ normal(A, 1)'
    ).compile()
    assert circuit.given({name: "> 1"}).log_evidence == pytest.approx(math.log(stats.norm.sf([1, 0]).mean()))
