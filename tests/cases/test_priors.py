"""Real, positive, discrete and dependent parameters, against closed forms, quadrature and published answers."""

import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import ddcompile as ddc

STUDIES = Path(__file__).parents[3] / "shared" / "files" / "studies"

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def given(text, evidence=None):
    return ddc.parse(text).compile().given(evidence)


def learnt(text, **columns):
    fit = ddc.learn(ddc.parse(text), pd.DataFrame(columns), method="exact")
    assert fit.exact
    return fit


def assert_promise(estimate, truth):
    std = truth.std()
    assert estimate.mean == pytest.approx(truth.mean(), abs=0.01 * std)
    assert estimate.std == pytest.approx(std, rel=0.01)
    assert (*estimate.interval(), estimate.median) == pytest.approx(
        truth.ppf([0.025, 0.975, 0.5]), abs=0.05 * std
    )


@pytest.mark.parametrize(
    ("prior", "truth"),
    [
        ("normal(0, 1000)", stats.norm(0, 1000)),
        ("normal(1e9, 1)", stats.norm(1e9)),
        ("half_normal(1e-9)", stats.halfnorm(scale=1e-9)),
        ("student_t(2.5, 1, 3)", stats.t(2.5, 1, 3)),
        ("lognormal(0, 2)", stats.lognorm(2)),
        ("gamma(0.001, 0.001)", stats.gamma(0.001, scale=1000)),
        ("uniform(-3, 5)", stats.uniform(-3, 8)),
        ("normal(m, 1); parameter m ~ normal(2, 1)", stats.norm(2, 2**0.5)),
        ("normal(0, 1 / sqrt(t)); parameter t ~ gamma(1.5, 1.5)", stats.t(3)),
        ("exponential(b); parameter b ~ gamma(3, 1)", stats.lomax(3)),
        ("beta(1e6 * m, 1e6 * (1 - m)); parameter m ~ beta(2, 2)", stats.beta(2, 2)),
    ],
)
def test_priors(prior, truth):
    assert_promise(given(f"parameter a ~ {prior}").marginal("a"), truth)


@pytest.mark.parametrize(
    ("prior", "truth", "mean"),
    [
        ("student_t(1, 0, 1)", stats.cauchy(), math.nan),
        ("student_t(2, 5, 1)", stats.t(2, 5), 5),
        ("exponential(b); parameter b ~ gamma(1, 1)", stats.lomax(1), math.inf),
        ("exponential(b); parameter b ~ gamma(2, 1)", stats.lomax(2), 1),
    ],
)
def test_moments_that_do_not_exist_are_not_finite(prior, truth, mean):
    estimate = given(f"parameter a ~ {prior}").marginal("a")
    assert estimate.mean == pytest.approx(mean, rel=1e-3, nan_ok=True)
    assert estimate.std == math.inf
    assert estimate.interval() == pytest.approx(truth.interval(0.95), rel=0.01)


def test_a_faint_heavy_tail_still_has_no_mean():
    text = "parameter a ~ student_t(1, 0, 1); input n in count; variable Y in count\n"
    fit = learnt(text + "Y | n ~ binomial(n, 0.1 + 0.8 * logistic(a))", n=[40], Y=[20])
    assert math.isnan(fit.parameters()["a"].mean)


@pytest.fixture(scope="module")
def prior():
    return given(
        "parameter a, b ~ normal(0, 1); parameter s ~ gamma(0.001, 0.001)\n"
        "parameter c ~ student_t(1, 0, 1); parameter u ~ uniform(-1, 3)"
    )


@pytest.mark.parametrize(
    ("event", "truth"),
    [
        ("a > 30", stats.norm.sf(30)),
        ("a > b + 3", stats.norm.sf(3 / 2**0.5)),
        ("a * a > 4", 2 * stats.norm.sf(2)),
        ("a ^ 3 < -1", stats.norm.sf(1)),
        ("abs(a) < 1e-9", 2e-9 * stats.norm.pdf(0)),
        ("exp(a) + a > 1", 0.5),
        ("1 / a > 1", stats.norm.cdf(1) - 0.5),
        ("s < 1e-100", stats.gamma.cdf(1e-103, 0.001)),
        ("c > 1e20", 1e-20 / math.pi),
        ("u * u < 0.25", 0.25),
        ("a < b and b < u and u < a", 0),
    ],
)
def test_comparisons(prior, event, truth):
    assert prior.probability(event) == pytest.approx(truth, rel=0.01, abs=0)


def test_expectations(prior):
    for formula, truth in {"exp(10 * a)": math.exp(50), "a * a + b": 1, "s": 1, "u * u": 7 / 3}.items():
        assert prior.expectation(formula) == pytest.approx(truth, rel=1e-3)
    for formula in ("c", "exp(c)"):
        with pytest.raises(ddc.TooLargeError, match="nuts"):
            prior.expectation(formula)


def test_a_constraint_between_real_parameters():
    estimate = given("parameter a, b ~ normal(0, 1); constraint a < b").marginal("b")
    assert_promise(estimate, stats.skewnorm(1))


@pytest.mark.parametrize(("spread", "centre"), [(1000, 3), (1, 1000), (0.01, -2)])
def test_normal_and_normal(spread, centre):
    y = np.random.default_rng(0).normal(centre, 0.01, 12)
    fit = learnt(f"parameter m ~ normal(0, {spread}); variable Y in real; Y ~ normal(m, 0.01)", Y=y)
    variance = 1 / (spread**-2 + len(y) * 1e4)
    posterior = stats.norm(variance * y.sum() * 1e4, variance**0.5)
    assert_promise(fit.parameters()["m"], posterior)
    at = posterior.mean()
    evidence = stats.norm.logpdf(y, at, 0.01).sum() + stats.norm.logpdf(at, 0, spread) - posterior.logpdf(at)
    assert fit.log_evidence == pytest.approx(evidence, abs=0.01)


def test_gamma_and_poisson_agree_by_conjugacy_and_on_a_grid():
    text = "parameter r ~ gamma(0.5, 2); input T in real; variable K in count; K | T ~ poisson(r * T)\n"
    t, k = np.array([1.5, 4, 0.25]), np.array([2, 9, 0])
    posterior = stats.gamma(11.5, scale=1 / 7.75)
    evidence = stats.poisson.logpmf(k, t).sum() + stats.gamma.logpdf(1, 0.5, scale=0.5) - posterior.logpdf(1)
    for more, way in (("", "GammaMixture"), ("constraint r < 1000", "Histogram")):
        fit = learnt(text + more, T=t, K=k)
        assert_promise(fit.parameters()["r"], posterior)
        assert fit.log_evidence == pytest.approx(evidence, abs=1e-3)
        assert type(fit.parameters()["r"]).__name__ == way


def test_evidence_and_data_agree():
    model = ddc.parse("parameter m ~ normal(0, 1); variable Y in real; Y ~ normal(m, 1)")
    posterior = model.compile(data=pd.DataFrame({"Y": [1.0]})).given({"Y": 2.0})
    assert_promise(posterior.marginal("m"), stats.norm(1, 3**-0.5))
    assert posterior.log_evidence == pytest.approx(stats.norm.logpdf(2, 0.5, 1.5**0.5), abs=1e-3)


def test_two_uniform_rates_against_one():
    text = "input Arm in 1..2; input N in count; variable K in count; parameter p, q ~ beta(1, 1)\n"
    data = {"Arm": [1, 2], "N": [20, 21], "K": [3, 8]}
    two = learnt(text + "K | N, Arm ~ { 1: binomial(N, p); 2: binomial(N, q) }", **data)
    one = learnt(text + "K | N ~ binomial(N, p)", **data)
    assert two.log_evidence == pytest.approx(-math.log(21 * 22), abs=1e-12)
    assert math.exp(two.log_evidence - one.log_evidence) == pytest.approx(1.24, abs=0.005)


def test_two_distant_narrow_modes():
    fit = learnt(
        "parameter a ~ student_t(1, 0, 0.01); variable Y in real; Y ~ student_t(1, a, 0.01)", Y=[1e3]
    )
    assert fit.parameters()["a"].mean == pytest.approx(500, abs=5)
    assert fit.log_evidence == pytest.approx(stats.cauchy.logpdf(1e3, 0, 0.02), abs=0.01)


@pytest.mark.parametrize(("centre", "rate"), [(5, "(m - 5) ^ 2"), (0, "m ^ 2"), (0, "(1 / m) ^ -2")])
def test_a_square_has_a_mode_at_each_root(centre, rate):
    text = f"parameter m ~ normal(50, 100); variable Y in count; Y ~ poisson({rate})"
    roots = centre + np.array([-100, 100])
    low, high = stats.norm.pdf(roots, 50, 100)
    found = given(text, {"Y": 10_000}).probability(f"m < {centre}")
    assert found == pytest.approx(low / (low + high), rel=0.01)
    mean = np.average(roots, weights=[low, high])
    assert given(text, {"Y": 10_000}).marginal("m").mean == pytest.approx(mean, abs=0.9)


def test_rows_that_disagree_about_a_spread_leave_two_modes():
    text = "parameter m ~ lognormal(0, 5); input X in real; variable Y in real; Y | X ~ normal(0, m + X)"
    fit = learnt(text, X=np.repeat([0, 1000], 100), Y=np.repeat([1, 4295.4], 100))
    logs = np.linspace(-8, 12, 20_001)
    m = np.exp(logs)
    rows = stats.norm.logpdf(1, 0, m) + stats.norm.logpdf(4295.4, 0, m + 1000)
    weights = special.softmax(100 * rows + stats.norm.logpdf(logs, 0, 5))
    assert 0.3 < weights[m < 10].sum() < 0.7
    assert fit.parameters()["m"].mean == pytest.approx(weights @ m, abs=8)


def test_a_number_of_trials_that_rounding_left_short():
    text = "parameter p ~ beta(1, 1); variable Y in {}; Y ~ binomial(0.3 / 0.1, p)"
    assert given(text.format("0..3")).marginal("Y").probabilities == pytest.approx([0.25] * 4)
    assert given(text.format("count"), {"Y": 3}).marginal("p").mean == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("prior", "row", "log_others", "count", "y", "sd"),
    [
        ("lognormal(0, 0.02)", "normal(1, 1)", stats.lognorm(0.02).logpdf, 1, 2e5, 328.913447),
        ("uniform(0, 4e5)", "normal(0, m)", lambda m: 600 * stats.norm.logpdf(1, 0, m), 600, 1e5, 21347.2563),
        (
            "uniform(0, 5000)",
            "normal(0, m)",
            lambda m: 900 * stats.norm.logpdf(1, 0, m),
            900,
            1700,
            457.622826,
        ),
    ],
)
def test_modes_that_thousands_of_nats_part(prior, row, log_others, count, y, sd):
    text = f"parameter m ~ {prior}; variable Y, Z in real; Y ~ normal(m, {sd}); Z ~ {row}"
    fit = learnt(text, Y=[y] * count, Z=[1.0] * count)
    m = np.geomspace(0.5, 2 * y, 100_000)
    weights = special.softmax(log_others(m) + count * stats.norm.logpdf(y, m, sd) + np.log(m))
    assert 0.1 < weights[m < 10].sum() < 0.9
    assert fit.parameters()["m"].mean == pytest.approx(weights @ m, rel=0.003)


def test_a_logistic_regression_under_heavy_tailed_priors():
    random = np.random.default_rng(0)
    x = random.normal(size=60)
    y = 1 * (2 * x + random.normal(size=60) > 0)
    text = "parameter a, b ~ student_t(1, 0, 2.5); input X in real; variable Y in {0, 1}"
    fit = learnt(f"{text}; Y | X ~ [1 - logistic(a + b * X), logistic(a + b * X)]", X=x, Y=y)
    a, b = np.meshgrid(np.linspace(-4, 4, 81), np.linspace(0, 30, 151))
    rows = special.log_expit((2 * y - 1) * (a[..., None] + b[..., None] * x)).sum(axis=-1)
    weights = special.softmax(rows + stats.cauchy.logpdf([a, b], 0, 2.5).sum(axis=0))
    assert fit.parameters()["b"].mean == pytest.approx((weights * b).sum(), abs=0.01)


@pytest.mark.parametrize("cases", [30, 500])
def test_a_spread_in_proportion_to_the_mean(cases):
    random = np.random.default_rng(0)
    x = random.uniform(1, 3, cases)
    y = x * random.normal(3, 0.6, cases)
    text = "parameter m ~ gamma(2, 0.5); parameter c ~ half_normal(1); input X in real; variable Y in real"
    fit = learnt(f"{text}; Y | X ~ normal(m * X, c * m * X)", X=x, Y=y)
    m, c = np.meshgrid(np.linspace(2.2, 4, 121), np.linspace(0.08, 0.5, 121))
    rows = stats.norm.logpdf(y / x, m[..., None], (c * m)[..., None]).sum(axis=-1)
    weights = special.softmax(rows + stats.gamma.logpdf(m, 2, scale=2) + stats.halfnorm.logpdf(c))
    for name, values in {"m": m, "c": c}.items():
        found = fit.parameters()[name]
        assert found.mean == pytest.approx((weights * values).sum(), abs=0.01 * found.std)


def test_a_spread_in_proportion_to_the_mean_leaves_a_mode_at_a_distant_prior():
    text = "parameter m ~ lognormal(20, 0.325); variable Y in real; Y ~ normal(m, 0.2 * m)"
    logs = np.linspace(-2, 22, 48_001)
    m = np.exp(logs)
    rows = stats.norm.logpdf(1, m, 0.2 * m)
    weights = special.softmax(65 * rows + stats.norm.logpdf(logs, 20, 0.325))
    assert 0.01 < weights[m < 10].sum() < 0.99
    assert learnt(text, Y=[1.0] * 65).parameters()["m"].mean == pytest.approx(weights @ m, rel=0.003)


def test_a_mode_so_distant_that_rounding_flattens_the_way_to_it():
    far, cases = math.exp(60), 1000
    logs = np.linspace(-2, 65, 200_001)
    m = np.exp(logs)
    rest = cases * stats.norm.logpdf(1, 0, m) + stats.norm.logpdf(logs, 0, 30)
    std = far / math.sqrt(2 * (rest.max() - rest[np.searchsorted(logs, 60)]))  # The two peaks are level.
    weights = special.softmax(rest + stats.norm.logpdf(far, m, std))
    assert 0.01 < weights[m < 10].sum() < 0.99
    text = f"parameter m ~ lognormal(0, 30); variable Y, Z in real; Y ~ normal(0, m); Z ~ normal(m, {std!r})"
    fit = learnt(text, Y=[1.0] * cases, Z=[far] + [None] * (cases - 1))
    assert fit.parameters()["m"].mean == pytest.approx(weights @ m, rel=0.01)


def test_a_rate_whose_factors_underflow_and_overflow_in_the_tails():
    random = np.random.default_rng(0)
    x = random.normal(size=5).round(1)
    y = random.poisson(np.exp(1 + 0.5 * x))
    text = "parameter a ~ lognormal(0, 2); parameter b ~ normal(0, 1); input X in real; variable Y in count"
    fit = learnt(f"{text}; Y | X ~ poisson(a * exp(b * X))", X=x, Y=y)
    log_a, b = np.meshgrid(np.linspace(-4, 4, 201), np.linspace(-5, 5, 201))
    rows = stats.poisson.logpmf(y, np.exp(log_a[..., None] + b[..., None] * x)).sum(axis=-1)
    weights = special.softmax(rows + stats.norm.logpdf(log_a, 0, 2) + stats.norm.logpdf(b))
    for name, values in {"a": np.exp(log_a), "b": b}.items():
        found = fit.parameters()[name]
        assert found.mean == pytest.approx((weights * values).sum(), abs=0.01 * found.std)


@pytest.mark.parametrize("errors", [15, 22, 36])
def test_a_far_tail_of_the_mean_needs_a_spread_that_the_posterior_all_but_rules_out(errors):
    cases = 700
    y = np.random.default_rng(0).normal(3, 2, cases)
    text = "parameter m ~ normal(0, 1000); parameter s ~ half_normal(5); variable Y in real; Y ~ normal(m, s)"
    bound = round(y.mean() - errors * 2 / math.sqrt(cases), 4)
    s = np.linspace(1, 6, 5001)
    weights = stats.halfnorm.logpdf(s, 0, 5) - (cases - 1) * np.log(s) - cases * y.var() / 2 / s**2
    tails = special.log_ndtr((bound - y.mean()) * math.sqrt(cases) / s)
    truth = math.exp(special.logsumexp(special.log_softmax(weights) + tails))
    assert learnt(text, Y=y).probability(f"m < {bound}").mean == pytest.approx(truth, rel=0.01, abs=0)


def test_a_rare_state_of_a_discrete_parameter_needs_a_spread_of_its_own():
    y = np.random.default_rng(0).normal(3, 2, 700)
    text = "parameter k in 3..6 ~ [0.25, 0.25, 0.25, 0.25]; parameter s ~ gamma(2, 1); variable Y in real\n"
    s = np.linspace(1, 6, 5001)
    squares = y.var() + (np.arange(3, 7)[:, None] - y.mean()) ** 2
    logs = stats.gamma.logpdf(s, 2) - len(y) * (np.log(s) + squares / 2 / s**2)
    found = learnt(text + "Y ~ normal(k, s)", Y=y).parameters()["k"].probabilities
    assert found == pytest.approx(special.softmax(special.logsumexp(logs, axis=1)), rel=0.01, abs=0)


def test_an_exponential_moment_keeps_its_digits_beside_the_far_ends_of_the_grid():
    prior = given("parameter m, v ~ normal(0, 1)")
    assert prior.expectation("exp(10 * m + 10 * v)") == pytest.approx(math.exp(100), rel=0.01)
    y = np.random.default_rng(0).normal(3, 1, 300)
    posterior = learnt("parameter m ~ normal(0, 10); variable Y in real; Y ~ normal(m, 1)", Y=y).given()
    for power in (1, 100):
        truth = math.exp((power * y.sum() + power**2 / 2) / 300.01)
        assert posterior.expectation(f"exp({power} * m)") == pytest.approx(truth, rel=0.01)


def test_an_expectation_whose_probabilities_underflow_is_refused():
    with pytest.raises(ddc.TooLargeError, match="less probable than floats"):
        given("parameter m ~ normal(0, 1)").expectation("exp(50 * m - 1250)")


def test_draws_stand_in_for_a_refused_probability_and_say_so():
    model = ddc.parse("parameter a, b, c, d, e, f, g, h ~ beta(2, 2)")
    event = "a + b + c + d + e + f + g + h < 4"
    found = ddc.learn(model, method="exact", seed=0).probability(event)
    assert not found.exact
    assert found.mean == pytest.approx(0.5, abs=0.02)


def test_a_support_that_ends_at_a_parameter():
    fit = learnt("parameter a ~ exponential(0.1); variable Y in real; Y ~ uniform(0, a)", Y=[1, 4, 2.5])
    total, first = (
        integrate.quad(lambda a, k=k: 0.1 * math.exp(-0.1 * a) * a**k, 4, np.inf)[0] for k in (-3, -2)
    )
    assert fit.log_evidence == pytest.approx(math.log(total), abs=1e-3)
    assert fit.parameters()["a"].mean == pytest.approx(first / total, rel=1e-3)


def test_a_spread_that_comes_from_another_parameters_tail():
    text = "parameter m ~ normal(0, 1000); parameter t ~ gamma(0.001, 0.001); variable Y in real\n"
    estimate = learnt(text + "Y ~ normal(m, 1 / sqrt(t))", Y=[1.0, 2.0]).parameters()["m"]
    m = 1.5 + np.sinh(u := np.linspace(-10, 10, 4001))
    weights = np.cosh(u) * stats.norm.pdf(m, 0, 1000) * (0.251 + (m - 1.5) ** 2) ** -1.001
    assert estimate.std == pytest.approx(np.average((m - 1.5) ** 2, weights=weights) ** 0.5, rel=0.01)


def test_a_discrete_parameter_with_names_and_a_dependent_prior():
    posterior = given(
        "parameter p ~ beta(1, 3); parameter z in {low, high} ~ [1 - p, p]\n"
        "variable X in {no, yes}; X ~ bernoulli(0.9 if z == high else 0.1)",
        {"X": "yes"},
    )
    assert posterior.marginal("z")["high"] == pytest.approx(0.75, rel=1e-4)
    assert posterior.marginal("p").mean == pytest.approx(0.75 * 0.4 + 0.25 * 0.2, rel=1e-4)
    assert posterior.map(["z"])["z"] == "high"


def test_an_unknown_number_of_trials():
    y, n = np.array([16, 18, 22, 25, 27]), np.arange(27, 301)
    fit = learnt(
        "parameter n in 1..300 ~ uniform; parameter p ~ beta(2, 2); variable Y in count; Y ~ binomial(n, p)",
        Y=y,
    )
    logs = np.log(special.comb(n[:, None], y)).sum(axis=1) + special.betaln(2 + y.sum(), 2 + 5 * n - y.sum())
    assert fit.parameters()["n"].probabilities[26:] == pytest.approx(special.softmax(logs), rel=0.01)
    assert fit.parameters()["n"][26] == 0


def test_draws_from_a_dependent_dirichlet():
    text = "parameter m ~ beta(2, 6); parameter p ~ beta(10 * m, 10 * (1 - m)); variable X, Y in {no, yes}\n"
    posterior = given(text + "X ~ bernoulli(p); Y ~ bernoulli(p)", {"X": "yes"})
    second = (100 * stats.beta.moment(2, 2, 6) + 2.5) / 110
    assert posterior.marginal("Y")["yes"] == pytest.approx(second / 0.25, rel=1e-4)
    assert posterior.marginal("p").mean == pytest.approx(second / 0.25, rel=1e-4)


def test_a_circuit_names_its_strategies():
    text = "parameter a, c ~ normal(1, 2); parameter z in 0..1 ~ uniform; parameter p ~ beta(exp(a), 1)\n"
    printed = str(
        ddc.parse(text + "variable X, Y in 0..1; X ~ bernoulli(logistic(a + z)); Y ~ bernoulli(p)").compile()
    )
    for line in ("by quadrature: a", "not needed: c", "over its states: z", "by conjugacy: p"):
        assert line in printed


def test_modes_and_tables():
    best = given("parameter a ~ normal(3, 2); parameter g ~ gamma(5, 1)").map(["a", "g"])
    assert (best["a"], best["g"]) == pytest.approx((3, 4), abs=0.2)
    model = ddc.parse("parameter a ~ normal(1, 2); variable X in {no, yes}; X ~ bernoulli(logistic(a))")
    assert model.table("X")[1] == pytest.approx(special.expit(1), rel=1e-4)


def test_projections_of_a_real_parameter(prior):
    a, families = prior.marginal("a"), ddc.families
    assert ddc.kl(a, families.Gaussian(1, 2)) == pytest.approx(math.log(2) - 0.25, abs=1e-3)
    assert ddc.kl(a, families.Gamma(1, 2)) == math.inf
    gamma = given("parameter g ~ gamma(3, 2)").marginal("g")
    assert ddc.kl(gamma, families.Gamma(3, 2)) == pytest.approx(0, abs=1e-3)
    with pytest.raises(ddc.ModelError, match="real parameter"):
        ddc.kl(a, families.Beta(1, 2))
    with pytest.raises(ddc.ModelError, match="heavy"):
        ddc.m_project(prior.marginal("c"), families.Gaussian)


def test_what_no_grid_affords_is_refused():
    x = np.random.default_rng(0).normal(size=100_000)
    text = "parameter a, b, c ~ normal(0, 5); input X in real; variable Y in 0..1\n"
    with pytest.raises(ddc.TooLargeError, match="nuts"):
        learnt(text + "Y | X ~ bernoulli(logistic(a + b * X + c * X * X))", X=x, Y=1 * (x > 0))


def test_a_pickle_keeps_the_labelling_of_a_relabelled_fit():
    text = "variable C in 1..2; variable A, B, D in 0..1; C ~ dirichlet(1)\n"
    column = [1] * 3 + [0] * 9
    fit = learnt(
        text + "A | C ~ dirichlet(1); B | C ~ dirichlet(1); D | C ~ dirichlet(1)",
        A=column,
        B=column,
        D=column,
    )
    posterior = fit.given({})
    assert abs(posterior.marginal("C")[1] - 0.5) > 0.1
    assert pickle.loads(pickle.dumps(posterior)).marginal("C")[1] == pytest.approx(posterior.marginal("C")[1])


PUBLISHED = {
    "beetles": (
        "input x in real; input n in count; variable r in count; parameter a ~ normal(0, 10)\n"
        "parameter b ~ normal(0, 100); r | n, x ~ binomial(n, logistic(a + b * (x - 1.8)))",
        {"a": 0.97704, "b": 34.583},
        -26.6484,
    ),
    "surgical": (
        "input n in count; input H in 1..12; variable r in count; parameter mu ~ beta(1, 1)\n"
        "parameter kappa ~ gamma(1, 0.01); for h in 1..12 { parameter p[h] ~ beta(mu * kappa, (1 - mu) * kappa) }\n"
        "r | n, H ~ binomial(n, p[H])",
        {"mu": 0.07832, "kappa": 107.84, "p[1]": 0.05059},
        -43.1231,
    ),
    "pumps": (
        "input t in real; input H in 1..10; variable x in count; parameter a ~ exponential(1)\n"
        "parameter b ~ gamma(0.1, 1); for h in 1..10 { parameter rate[h] ~ gamma(a, b) }\n"
        "x | t, H ~ poisson(rate[H] * t)",
        {"a": 0.69717, "b": 0.92681, "rate[1]": 0.05982},
        -36.5777,
    ),
    "coal": (
        "input year in real; variable disasters in count; parameter early, late ~ exponential(1)\n"
        "parameter change in 1851..1961 ~ uniform; disasters | year ~ poisson(early if year <= change else late)",
        {"early": 3.0642, "late": 0.9224},
        None,
    ),
}


@pytest.mark.skipif(not STUDIES.exists(), reason="the studies are not here")
@pytest.mark.parametrize("name", PUBLISHED)
def test_studies(name):
    text, means, evidence = PUBLISHED[name]
    table = pd.read_csv(STUDIES / f"{name}.csv")
    fit = ddc.learn(ddc.parse(text), table.assign(H=table.index + 1) if "H in" in text else table)
    assert fit.method == "exact"
    estimates, draws = fit.parameters(), fit.to_pandas()
    for label, mean in means.items():
        estimate = estimates[label]
        assert estimate.mean == pytest.approx(mean, rel=2e-4)
        assert draws[label].mean() == pytest.approx(mean, abs=0.08 * estimate.std)
        assert draws[label].std() == pytest.approx(estimate.std, rel=0.08)
    if evidence:
        assert fit.log_evidence == pytest.approx(evidence, abs=2e-4)
    else:
        assert estimates["change"][1891] == pytest.approx(0.245, abs=5e-4)


def random_prior(random, positive):
    s = float(f"{10 ** random.uniform(-0.5, 3):.3g}")
    choices = (
        [
            ("gamma(0.001, 0.001)", stats.gamma(0.001, scale=1000)),
            (f"half_normal({s})", stats.halfnorm(scale=s)),
            ("lognormal(0, 3)", stats.lognorm(3)),
            (f"uniform(0, {s + 50})", stats.uniform(0, s + 50)),
        ]
        if positive
        else [
            (f"normal(1, {s})", stats.norm(1, s)),
            (f"student_t(4, -2, {s})", stats.t(4, -2, s)),
            (f"uniform({-s - 20}, {s + 20})", stats.uniform(-s - 20, 2 * s + 40)),
        ]
    )
    return choices[random.integers(len(choices))]


# Each row, whether a and b are positive, its distribution in SciPy, and the values that make its data.
ROWS = [
    ("normal(a, b)", (0, 1), lambda a, b, x: stats.norm(a, b), (3, 0.5)),
    ("normal(a + b * (X + 3), 0.5)", (0, 0), lambda a, b, x: stats.norm(a + b * (x + 3), 0.5), (-2, 1)),
    ("poisson(exp(a + b * X))", (0, 0), lambda a, b, x: stats.poisson(np.exp(a + b * x)), (1, 0.4)),
    (
        "binomial(9, logistic(a + b * X))",
        (0, 0),
        lambda a, b, x: stats.binom(9, special.expit(a + b * x)),
        (0, 1),
    ),
    ("student_t(3, a, b)", (0, 1), lambda a, b, x: stats.t(3, a, b), (-4, 2)),
    ("gamma(a, b)", (1, 1), lambda a, b, x: stats.gamma(a, scale=1 / b), (3, 0.5)),
    ("lognormal(a, b)", (0, 1), lambda a, b, x: stats.lognorm(b, scale=np.exp(a)), (1, 0.5)),
    (
        "normal(a * exp(-b * X * X), 0.1)",
        (0, 1),
        lambda a, b, x: stats.norm(a * np.exp(-b * x * x), 0.1),
        (3, 1),
    ),
]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(s, marks=pytest.mark.slow) for s in range(8, 40))]
)
def test_random_models_against_dense_quadrature(seed):
    random = np.random.default_rng(seed)
    row, positive, law, truth = ROWS[seed % len(ROWS)]
    priors = [random_prior(random, each) for each in positive]
    x = random.normal(size=20).round(2)
    y = (source := law(*truth, x)).rvs(20, random_state=random)
    whole = hasattr(source, "pmf")
    text = f"parameter a ~ {priors[0][0]}; parameter b ~ {priors[1][0]}; input X in real\n"
    fit = learnt(text + f"variable Y in {'count' if whole else 'real'}; Y | X ~ {row}", X=x, Y=y)

    # The midpoint rule around the values that made the data, out to where nothing is left.
    u = np.linspace(-4, 4, 321)
    edges, values, logs = [], [], []
    for centre, is_positive, (_, prior) in zip(truth, positive, priors, strict=True):
        t = 0.3 * np.sinh(u)
        ends = centre * np.exp(t) if is_positive else centre + t
        edges.append(ends[::2])
        values.append(ends[1::2])
        logs.append(prior.logpdf(ends[1::2]) + np.log(np.gradient(ends)[1::2] * 2))
    each = law(values[0][:, None, None], values[1][:, None], x)
    joint = logs[0][:, None] + logs[1] + (each.logpmf(y) if whole else each.logpdf(y)).sum(axis=-1)
    assert fit.log_evidence == pytest.approx(special.logsumexp(joint), abs=0.01)
    for axis, estimate in enumerate(fit.parameters().values()):
        marginal = special.softmax(joint).sum(axis=1 - axis)
        mean = marginal @ values[axis]
        std = (marginal @ (values[axis] - mean) ** 2) ** 0.5
        ends = np.interp([0.025, 0.975], np.append(0, marginal.cumsum()), edges[axis])
        assert (estimate.mean, estimate.std) == pytest.approx((mean, std), abs=0.01 * std)
        assert estimate.interval() == pytest.approx(ends, abs=0.05 * std)
