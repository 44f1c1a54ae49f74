"""Absurd pseudo-counts and weights get the right answer or one of the package's errors, and never a NaN."""

import math
from fractions import Fraction

import pytest
from scipy import special

import ddcompile as ddc

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ORDINARY = [("1e-6", "1"), ("3", "1e7")]
ABSURD = [
    ("40", "1e-320"),
    ("5e-324", "5e-324"),
    ("1e-300", "2"),
    ("1e-30", "1e-30"),
    ("1e18", "3e18"),
    ("1e300", "1"),
    ("1e-300", "1e300"),
    ("1.5e308", "1.5e308"),
]
# How X and Y use p, and the power of p that is the chance of each being 1.
USES = {
    "mean": ("X ~ [1 - p, p]; Y ~ [0, 1]", 1, 0),
    "tied": ("X, Y ~ [1 - p, p]", 1, 1),
    "polynomial": ("X ~ [1 - p * p, p * p]; Y ~ [1 - p, p]", 2, 1),
    "quadrature": ("X, Y ~ [1 - min(p, 1), min(p, 1)]", 1, 1),
    "constrained": ("X, Y ~ [1 - p, p]; parameter q ~ beta(1, 1); constraint p < q + 1", 1, 1),
}


def moment(prior, power):
    """E[p^power], in exact fractions."""
    a, b = (Fraction(float(count)) for count in prior)
    return math.prod((a + k) / (a + b + k) for k in range(power))


def model_of(prior, use):
    return ddc.parse(f"parameter p ~ beta({', '.join(prior)}); variable X, Y in 0..1; {USES[use][0]}")


def assert_estimate(found, prior, power):
    """Against the prior times p^power."""
    mean, square = (moment(prior, power + k) / moment(prior, power) for k in (1, 2))
    std = math.sqrt(square - mean**2)
    assert found.mean == pytest.approx(float(mean), rel=1e-9, abs=0.01 * std + 1e-300)
    assert found.std == pytest.approx(std, rel=0.02, abs=1e-12)
    low, high = found.interval()
    assert 0 <= low <= high <= 1
    assert found.probabilities.sum() == pytest.approx(1)


def assert_refusal(error, prior):
    """Only the absurd may be refused, and then not as if the evidence were at fault."""
    assert prior in ABSURD, error
    assert not isinstance(error, ddc.ImpossibleEvidenceError | ddc.DataError), error


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("prior", ORDINARY + ABSURD, ids=",".join)
def test_pseudo_counts_in_a_circuit(prior, use):
    _, first, second = USES[use]
    try:
        circuit = model_of(prior, use).compile(memory=2e8)
        chance = circuit.given().marginal("X")[1]
        posterior = circuit.given({"X": 1})
        estimate, other = posterior.marginal("p"), posterior.marginal("Y")[1]
    except ddc.Error as error:
        return assert_refusal(error, prior)
    assert chance == pytest.approx(float(moment(prior, first)), rel=0.01, abs=1e-300)
    assert other == pytest.approx(
        float(moment(prior, first + second) / moment(prior, first)), rel=0.01, abs=1e-300
    )
    assert_estimate(estimate, prior, first)


@pytest.mark.parametrize("use", ["tied", "polynomial", "quadrature"])
@pytest.mark.parametrize("prior", ORDINARY + ABSURD, ids=",".join)
def test_pseudo_counts_in_an_exact_fit(prior, use):
    _, first, second = USES[use]
    try:
        fit = ddc.learn(model_of(prior, use), {"X": [1, None], "Y": [1, 1]}, method="exact", memory=2e8)
        estimate = fit.parameters()["p"]
    except ddc.Error as error:
        return assert_refusal(error, prior)
    evidence = moment(prior, first + 2 * second)
    assert fit.log_evidence == pytest.approx(
        math.log(evidence.numerator) - math.log(evidence.denominator), abs=0.01
    )
    assert_estimate(estimate, prior, first + 2 * second)


@pytest.mark.parametrize("prior", ORDINARY + ABSURD, ids=",".join)
def test_pseudo_counts_in_a_row_between_other_uncertain_rows(prior):
    text = f"""
        variable A, B, C in 0..1; A ~ [0.25, 0.75]
        B | A ~ {{ 0: dirichlet(2, 2); 1: dirichlet({prior[1]}, {prior[0]}) }}; C | B ~ dirichlet(3, 1)"""
    try:
        found = ddc.parse(text).compile().given().parameters()
    except ddc.Error as error:
        return assert_refusal(error, prior)
    assert_estimate(found["P(B=1 | A=1)"], prior, 0)
    assert_estimate(found["P(B=0 | A=1)"], prior[::-1], 0)
    for state in (0, 1):
        assert_estimate(found[f"P(C=0 | B={state})"], ("3", "1"), 0)


@pytest.mark.parametrize("weight", [700, -750, 1e5, -1e15, 1e300, -1.7e308])
def test_weights_of_features(weight):
    text = f"""
        variable A, B, C in 0..1; factor C ~ [1, 3]
        feature A == 1 weight {weight}; feature B == 1 weight {weight}; feature A == C weight 1"""
    try:
        circuit = ddc.parse(text).compile()
        posterior = circuit.given()
        marginals, entropy, log_partition = posterior.marginals(), posterior.entropy(), circuit.log_partition
    except ddc.Error:
        assert abs(weight) > 1e5
        return
    chance = 3 * math.e / (1 + 3 * math.e) if weight > 0 else 3 / (3 + math.e)
    assert marginals["A"][1] == marginals["B"][1] == pytest.approx(float(weight > 0))
    assert marginals["C"][1] == pytest.approx(chance)
    assert entropy == pytest.approx(special.entr([chance, 1 - chance]).sum())
    assert log_partition == pytest.approx(
        2 * weight + math.log(1 + 3 * math.e) if weight > 0 else math.log(3 + math.e)
    )


@pytest.mark.parametrize("unit", [5e-324, 1e-310, 1e-200, 1e200, 5e307])
def test_weights_of_factors_and_likelihoods(unit):
    text = f"variable A in 0..1; factor A ~ [{unit}, {3 * unit}]; factor A ~ [{2 * unit}, {unit}]"
    circuit = ddc.parse(text).compile()
    assert circuit.log_partition == pytest.approx(math.log(5) + 2 * math.log(unit))
    assert circuit.given().marginal("A")[1] == pytest.approx(3 / 5)
    posterior = circuit.given({"A": {0: unit, 1: 2 * unit}})
    assert posterior.marginal("A")[1] == pytest.approx(3 / 4)
    assert posterior.log_evidence == pytest.approx(math.log(8 / 5) + math.log(unit))


def test_the_interval_of_a_narrow_mixture_of_betas():
    text = """parameter p ~ beta(1e13, 1e15); variable X, Y in 0..1
        X ~ [1 - p, p]; Y | X ~ { 0: [0.7, 0.3]; 1: [0.2, 0.8] }"""
    estimate = ddc.parse(text).compile().given({"Y": 1}).marginal("p")
    mean = 1 / 101
    std = math.sqrt(mean * (1 - mean) / 1.01e15)
    scores = [(value - mean) / std for value in (*estimate.interval(), estimate.median)]
    assert scores == pytest.approx(special.ndtri([0.025, 0.975, 0.5]), abs=1e-3)


def test_large_terms_that_cancel_leave_an_expectation_its_digits():
    text = "for i in 1..30 { variable V[i] in 1000000000000..1000000000002; V[i] ~ [0.1, 0.2, 0.7] }"
    posterior = ddc.parse(text).compile().given()
    differences = " + ".join(f"V[{i}] - V[{i + 1}]" for i in range(1, 30, 2))
    assert posterior.expectation(f"{differences} + 0.001") == pytest.approx(0.001, rel=1e-9)
    total = " + ".join(f"V[{i}]" for i in range(1, 31))
    assert posterior.expectation(f"{total} - 3e13") == pytest.approx(48, rel=1e-12)


@pytest.mark.parametrize("size", [1e-300, 1e300, 1.5e308])
def test_the_spread_of_states_whose_squares_are_no_floats(size):
    circuit = ddc.parse(f"variable X in {{{-size}, {size}}}; X ~ [0.1, 0.9]").compile()
    assert circuit.given().marginal("X").std / size == pytest.approx(0.6)
