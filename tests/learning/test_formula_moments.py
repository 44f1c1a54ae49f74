"""Formulas whose posteriors lack a mean or a variance, against the closed forms that say when."""

import functools
import math

import numpy as np
import pytest
from scipy import stats

import ddcompile as ddc

COINS = "parameter p, q ~ beta(1, 1); variable A, B in 0..1; A ~ bernoulli(p); B ~ bernoulli(q)"
DIE = "parameter d ~ dirichlet(1, 1, 1, names=[x, y, z]); variable D in 1..3; D ~ d"
LOGIT = "input X in real; variable Y in 0..1; Y | X ~ bernoulli(logistic(b * X))"
SEPARATED = {"X": [-2, -1, 1, 2], "Y": [0, 0, 1, 1]}
MEASURED = "parameter a, b ~ normal(0, 10); variable U, V in real; U ~ normal(a, 1); V ~ normal(b, 1)"
CASES = {
    # p is beta(1, 11), and q is beta(2, 10).
    "coins": (COINS, {"A": [0] * 10, "B": [1] + [0] * 9}),
    "sure": (COINS, {"A": [1] * 10, "B": [0, 0] + [1] * 8}),
    "holes": (
        COINS + "; variable C in 0..1; C | A ~ {0: [0.9, 0.1]; 1: [0.2, 0.8]}",
        {"C": [0, 0, 1], "B": [1, 1, 0]},
    ),
    "ordered": (COINS + "; constraint p < q", {"A": [1, 1, 0], "B": [1, 1, 0]}),
    "die": (DIE, {"D": [2, 2]}),
    "near": (MEASURED, {"U": [5.0], "V": [1.0]}),
    "far": (MEASURED, {"U": [5.0], "V": [50.0]}),
    "student": (f"parameter b ~ student_t(3, 0, 2.5); {LOGIT}", SEPARATED),
    "cauchy": (f"parameter b ~ student_t(1, 0, 2.5); {LOGIT}", SEPARATED),
    # The rate is gamma(2, 1.5).
    "rate": ("parameter r ~ gamma(1, 0.5); variable K in count; K ~ poisson(r)", {"K": [1]}),
    # s is a Student's t with two degrees of freedom.
    "hierarchy": (
        f"parameter t ~ gamma(1, 1); parameter s ~ normal(0, 1 / sqrt(t)); {MEASURED}",
        {"U": [0.0]},
    ),
}
BOTH, MEAN, NEITHER = (True, True), (True, False), (False, False)


@functools.cache
def fit_of(case, method):
    text, table = CASES[case]
    return ddc.learn(ddc.parse(text), table, method=method, seed=0)


@pytest.mark.parametrize(
    ("case", "methods", "expected"),
    [
        (
            "coins",
            "exact gibbs nuts bp",
            {"q / p": NEITHER, "p / q": MEAN, "p / (1 - p)": BOTH, "log(p / q)": BOTH, "p ^ -0.5": MEAN}
            | {"1 / (p + q)": BOTH, "(p + q) ^ -2": MEAN, "1 / (p - q)": NEITHER, "p / (q + 2 * p)": BOTH},
        ),
        ("sure", "exact gibbs", {"p / (1 - p)": NEITHER, "q / (1 - q)": BOTH, "logit(p)": BOTH}),
        ("holes", "exact gibbs", {"1 / p": NEITHER, "1 / q": BOTH, "1 / (1 - q)": MEAN}),
        ("ordered", "exact gibbs", {"1 / (q - p)": NEITHER, "q / p": BOTH, "1 / (1 - q)": MEAN}),
        ("die", "exact", {"1 / x": NEITHER, "1 / z": NEITHER, "1 / y": BOTH, "1 / (1 - y)": MEAN}),
        ("near", "exact nuts", {"a / b": NEITHER, "1 / b ^ 2": NEITHER, "exp(b)": BOTH, "a * b": BOTH}),
        ("far", "nuts", {"a / b": BOTH, "log(b)": BOTH}),
        ("student", "exact nuts", {"2 * b": BOTH, "b ^ 2": MEAN, "exp(b)": NEITHER, "logistic(b)": BOTH}),
        ("cauchy", "nuts", {"2 * b": NEITHER, "exp(b)": NEITHER, "log(1 + b ^ 2)": BOTH}),
        ("rate", "exact nuts", {"1 / r": MEAN, "exp(r)": MEAN, "exp(2 * r)": NEITHER, "exp(-r)": BOTH}),
        ("hierarchy", "nuts", {"s + a": MEAN, "s ^ 2": NEITHER, "1 / t": NEITHER, "a - b": BOTH}),
    ],
)
def test_a_moment_is_finite_where_its_integral_converges(case, methods, expected):
    for method in methods.split():
        estimates = {formula: fit_of(case, method).posterior(formula) for formula in expected}
        found = {formula: (math.isfinite(e.mean), math.isfinite(e.std)) for formula, e in estimates.items()}
        assert found == expected, method
        assert all(math.isfinite(estimate.median) for estimate in estimates.values())


def test_odds_without_a_variance_keep_their_mean_and_their_interval():
    odds, known = fit_of("coins", "exact").posterior("(1 - q) / q"), stats.betaprime(10, 2)
    assert (odds.mean, odds.std) == pytest.approx((known.mean(), math.inf), rel=1e-3)
    assert odds.interval() == pytest.approx(known.interval(0.95), rel=0.03)


def test_a_mean_is_undefined_if_it_diverges_below():
    fit = fit_of("coins", "exact")
    assert fit.posterior("1 / p").mean == math.inf
    assert np.isnan(fit.posterior("1 / (p - q)").mean)


def test_one_labelling_of_an_exact_posterior_lacks_the_moments_that_the_whole_lacks():
    text = """
        variable Class in 1..2; Class ~ [0.5, 0.5]; variable Y in real
        for k in 1..2 { parameter m[k] ~ student_t(2, 0, 1) }
        Y | Class ~ normal(m[Class], 1)
    """
    fit = ddc.learn(ddc.parse(text), {"Y": [0.5]}, method="exact", seed=0)
    assert "independent draws" in " ".join(fit.notes)
    assert [(math.isfinite(m.mean), m.std) for m in fit.parameters().values()] == [(True, math.inf)] * 2
