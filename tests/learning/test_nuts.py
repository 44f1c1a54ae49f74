"""NUTS against published answers, closed forms and quadrature, and what it says when it cannot be trusted."""

import ctypes
import re
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import ddcompile as ddc
from ddcompile.engine import threads

STUDIES = Path(__file__).parents[3] / "shared" / "files" / "studies"
SCHOOLS = {"J": range(1, 9), "Y": [28, 8, -3, 7, -1, 1, 18, 12], "S": [15, 10, 16, 11, 9, 11, 10, 18]}
POOLED = """parameter mu ~ normal(0, 5); parameter tau ~ half_normal(5)
    for j in 1..8 { parameter effect[j] ~ normal(mu, tau) }
    input J in 1..8; input S in real; variable Y in real; Y | J, S ~ normal(effect[J], S)"""
MIXTURE = """for k in 1..2 { parameter mean[k] ~ normal(0, 10) }
    variable Class in 1..2; variable Y in real; Class ~ dirichlet(1); Y | Class ~ normal(mean[Class], 1)\n"""


def sampled(text, table=None, **options):
    return ddc.learn(ddc.parse(text), table, **{"method": "nuts", "seed": 0, **options})


def assert_right(fit, answers):
    """Each answer is a mean and a standard deviation."""
    assert fit.method == "nuts" and fit.converged and not fit.exact, fit.notes
    assert fit.diagnostics["divergences"] == 0
    for name, (mean, std) in answers.items():
        estimate = fit.parameters()[name]
        assert estimate.mean == pytest.approx(mean, abs=4 * std / fit.diagnostics["effective_draws"] ** 0.5)
        assert estimate.std == pytest.approx(std, rel=0.1)


def on_grid(logs, **values):
    weights = special.softmax(logs)
    means = {name: (weights * value).sum() for name, value in values.items()}
    return {name: (mean, (weights * (values[name] - mean) ** 2).sum() ** 0.5) for name, mean in means.items()}


def study(name):
    if not STUDIES.exists():
        pytest.skip("the studies are not beside the checkout")
    table = pd.read_csv(STUDIES / f"{name}.csv")
    return table.assign(Unit=table.index + 1)


def test_surgical():
    text = """parameter mu ~ beta(1, 1); parameter kappa ~ gamma(1, 0.01)
        for h in 1..12 { parameter p[h] ~ beta(mu * kappa, (1 - mu) * kappa) }
        input Unit in 1..12; input n in count; variable r in count; r | n, Unit ~ binomial(n, p[Unit])"""
    fit = sampled(text, study("surgical"))
    assert_right(fit, {"mu": (0.07832, 0.01062), "kappa": (107.84, 65.90)})
    assert fit.parameters()["p[1]"].mean == pytest.approx(0.05059, abs=0.0015)


def test_pumps():
    text = """parameter a ~ exponential(1); parameter b ~ gamma(0.1, 1)
        for i in 1..10 { parameter rate[i] ~ gamma(a, b) }
        input Unit in 1..10; input t in real; variable x in count; x | t, Unit ~ poisson(rate[Unit] * t)"""
    fit = sampled(text, study("pumps"))
    assert_right(fit, {"a": (0.69717, 0.27078), "b": (0.92681, 0.54282)})
    assert fit.parameters()["rate[1]"].mean == pytest.approx(0.05982, abs=0.0015)


def test_beetles():
    text = """parameter a ~ normal(0, 10); parameter b ~ normal(0, 100); input x in real; input n in count
        variable r in count; r | n, x ~ binomial(n, logistic(a + b * (x - 1.8)))"""
    assert_right(sampled(text, study("beetles")), {"a": (0.97704, 0.14585), "b": (34.583, 2.934)})


def test_coal():
    text = """parameter early, late ~ exponential(1); parameter change in 1851..1961 ~ uniform; input year in real
        variable disasters in count; disasters | year ~ poisson(early if year <= change else late)"""
    fit = sampled(text, study("coal"))
    found = fit.parameters()
    assert fit.converged
    assert [found["early"].mean, found["late"].mean] == pytest.approx([3.0642, 0.9224], rel=0.01)
    assert found["change"][1891] == pytest.approx(0.245, abs=0.025)


def test_a_truncated_sample():
    text = "parameter p ~ beta(1, 1); variable K in 0..3; K ~ binomial(3, p)"
    fit = sampled(text, {"K": [1, 2, 3], "n": [37, 38, 12]}, counts="n", selected="K > 0")
    assert_right(fit, {"p": (0.498, 0.038)})


def test_two_tests_with_no_gold_standard():
    models = Path(__file__).parents[2] / "models"
    fit = sampled((models / "strongyloides.ddm").read_text(), models / "strongyloides.csv", counts="n")
    assert_right(fit, {"prevalence": (0.758993, 0.10131)})


@pytest.mark.parametrize("shrink", [1, 30])
def test_eight_schools_with_weak_data_and_with_strong(shrink):
    y, s = np.array(SCHOOLS["Y"]), np.array(SCHOOLS["S"]) / shrink
    mu, tau = np.meshgrid(np.linspace(-20, 25, 200), np.arange(0.05, 30, 0.1))
    logs = stats.norm.logpdf(y, mu[..., None], np.hypot(tau[..., None], s)).sum(axis=-1)
    fit = sampled(POOLED, {**SCHOOLS, "S": s})
    assert_right(fit, on_grid(logs - (mu**2 + tau**2) / 50, mu=mu, tau=tau))


def test_a_regression_on_uncentred_years_has_its_closed_form():
    x = np.arange(1990.0, 2020)
    y = 0.5 * x + np.random.default_rng(0).normal(size=30)
    text = (
        "parameter a, b ~ normal(0, 1000); input X in real; variable Y in real; Y | X ~ normal(a + b * X, 1)"
    )
    design = np.column_stack([np.ones(30), x])
    covariance = np.linalg.inv(design.T @ design + 1e-6 * np.eye(2))
    means = covariance @ design.T @ y
    answers = dict(zip("ab", zip(means, np.diag(covariance) ** 0.5, strict=True), strict=True))
    assert_right(sampled(text, {"X": x, "Y": y}), answers)
    mode = sampled(text, {"X": x, "Y": y}, method="em")
    assert mode.converged and [each.mean for each in mode.parameters().values()] == pytest.approx(
        means, rel=1e-3
    )


@pytest.mark.parametrize("constraint", ["a < b", "a * a + b * b < 1 or a > 2"])
def test_constraints_that_the_data_press_against_are_no_divergences(constraint):
    text = f"parameter a, b ~ normal(0, 2); constraint {constraint}; variable Y in real; Y ~ normal(a - b, 1)"
    a, b = np.meshgrid(*[np.linspace(-8, 8, 801)] * 2)
    b = b + 0.01
    allowed = a < b if constraint == "a < b" else (a * a + b * b < 1) | (a > 2)
    logs = np.where(allowed, -(a * a + b * b) / 8 - (1 - a + b) ** 2 / 2, -np.inf)
    assert_right(sampled(text, {"Y": [1.0]}, draws=1000), on_grid(logs, a=a, b=b))


def test_a_support_that_depends_on_a_parameter():
    text = "parameter top ~ uniform(0, 100); variable Y in real; Y ~ uniform(0, top)"
    top = np.arange(50.005, 100, 0.01)
    assert_right(sampled(text, {"Y": [50, 20, 31, 44, 7]}), on_grid(-5 * np.log(top), top=top))


def test_a_threshold_with_no_gradient():
    text = """parameter cut ~ uniform(0, 8); input X in real; variable Y in real
        Y | X ~ normal(1 * (X > cut), 1)"""
    x, y = np.arange(1.0, 8), np.array([0.1, -1, 0.8, 0.2, 1.5, 0.7, 2])
    cut = np.arange(0.005, 8, 0.01)
    logs = stats.norm.logpdf(y, x > cut[:, None]).sum(axis=1)
    assert_right(sampled(text, {"X": x, "Y": y}, draws=1000), on_grid(logs, cut=cut))


def test_separate_modes_get_their_weights():
    text = "parameter a ~ normal(0.2, 1); variable Y in real; Y ~ normal(a * a, 0.1)"
    a = np.linspace(-3, 3, 6001)
    fit = sampled(text, {"Y": [4.0]}, draws=1000)
    assert_right(fit, on_grid(-((a - 0.2) ** 2) / 2 - 50 * (a * a - 4) ** 2, a=a))


def test_a_light_distant_mode_is_not_passed_over():
    text = "parameter a ~ normal(2.5, 1); variable Y in real; Y ~ normal(a * a, 0.01)"
    fit = sampled(text, {"Y": [4.0]}, draws=400, iterations=500)
    assert not fit.converged and "distant mode" in " ".join(fit.notes)


def test_a_selection_beside_fixed_measurements_suits_every_method():
    text = """parameter p ~ beta(1, 1); variable Y in real; variable K in 0..3
        Y | K ~ normal(K, 1); K ~ binomial(3, p)"""
    table = {"K": [1, 2, 3], "Y": [0.5, 2.5, 3.0], "n": [37, 38, 12]}
    with pytest.raises(ddc.ModelError, match="cannot learn from measurements"):
        sampled(text, table, counts="n", method="bp")
    for method in "gibbs", "nuts", "em":
        fit = sampled(text, table, counts="n", selected="K > 0", method=method, draws=1000)
        assert fit.parameters()["p"].mean == pytest.approx(0.498, abs=0.006)


def two_clusters():
    return {"Y": np.random.default_rng(0).normal(size=60) + np.repeat([5.0, -5.0], [20, 40])}


def test_a_mixture_has_one_labelling():
    y = two_clusters()["Y"]
    low, high = (y[20:].mean(), 40**-0.5), (y[:20].mean(), 20**-0.5)
    fit = sampled(MIXTURE, {"Y": y}, draws=500)
    assert_right(fit, {"mean[1]": low, "mean[2]": high})
    assert "relabelled" in " ".join(fit.notes)
    assert_right(sampled(MIXTURE, {"Y": y}, draws=500, order_by="-mean[Class]"), {"mean[1]": high})
    assert_right(sampled(MIXTURE, {"Y": y}, draws=500, order_by="P(Class)"), {"mean[1]": high})
    assert_right(sampled(MIXTURE + "constraint mean[1] > mean[2]", {"Y": y}, draws=500), {"mean[1]": high})
    mode = sampled(MIXTURE, {"Y": y}, method="em")
    assert mode.converged and mode.parameters()["mean[1]"].mean == pytest.approx(low[0], abs=0.01)


def test_mirrors_that_differ_in_weight_are_blended():
    y = two_clusters()["Y"]
    fit = sampled(MIXTURE.replace("normal(0, 10)", "normal(10 * k - 15, 10)"), {"Y": y}, draws=1000)
    odds = np.exp((y[:20].mean() - y[20:].mean()) / 10)
    assert fit.converged
    assert (fit.draws(1000)["mean[2]"] > 0).mean() == pytest.approx(odds / (1 + odds), abs=0.05)


def test_latent_classes_with_regressions():
    random = np.random.default_rng(0)
    x = random.normal(size=200)
    y = np.where(random.random(200) < 0.4, 2 * x + 1, -x) + random.normal(0, 0.3, 200)
    text = """for k in 1..2 { parameter a[k], b[k] ~ normal(0, 5) }; parameter sd ~ half_normal(2); input X in real
        variable Class in 1..2; variable Y in real; Class ~ dirichlet(1)
        Y | Class, X ~ normal(a[Class] + b[Class] * X, sd)"""
    fit = sampled(text, {"X": x, "Y": y}, draws=500, order_by="b[Class]")
    assert fit.converged
    assert [fit.parameters()[name].mean for name in ("b[1]", "b[2]")] == pytest.approx([-1, 2], abs=0.15)


def test_fractional_weights_on_hidden_values():
    text = """parameter p ~ beta(1, 1); variable A, B in {no, yes}
        A ~ bernoulli(p); B | A ~ { no: [0.9, 0.1]; yes: [0.2, 0.8] }"""
    p = np.arange(0.0005, 1, 0.001)
    fit = sampled(text, {"B": ["yes", "no"], "w": [7.5, 4.25]}, counts="w")
    assert_right(fit, on_grid(7.5 * np.log(0.1 + 0.7 * p) + 4.25 * np.log(0.9 - 0.7 * p), p=p))


def test_priors_alone_and_nothing_left_to_sample():
    assert_right(
        sampled("parameter a ~ normal(170, 0.01); variable Y in count; Y ~ poisson(1)"), {"a": (170, 0.01)}
    )
    fit = sampled("parameter rate ~ gamma(2, 1); variable K in count; K ~ poisson(rate)", {"K": [3, 4]})
    assert_right(fit, {"rate": (3, 1)})
    fit = sampled("parameter n in {2, 5} ~ uniform; variable K in count; K ~ binomial(n, 0.5)", {"K": [2]})
    assert fit.converged and fit.parameters()["n"][2] == pytest.approx(8 / 18, abs=0.03)


def test_an_improper_posterior_does_not_converge():
    text = (
        "parameter mu ~ normal(0, 1); parameter sd ~ half_normal(1); variable Y in real; Y ~ normal(mu, sd)"
    )
    fit = sampled(text, {"Y": [0.5] * 5}, iterations=100, chains=2)
    assert not fit.converged and re.search(r"\bsd\b", " ".join(fit.notes))
    mode = sampled(text, {"Y": [0.5] * 5}, method="em")
    assert not mode.converged


def test_an_unidentified_parameter_is_named():
    text = "parameter a, b ~ normal(0, 10000); variable Y in real; Y ~ normal(a + b, 1)"
    fit = sampled(text, {"Y": [0.5, 1.5, 2]}, draws=400)
    assert not fit.converged and "a is not identified" in " ".join(fit.notes)


def test_a_fitted_network_at_the_mode_has_no_new_zero_and_keeps_its_hyperparameters():
    text = """parameter mu ~ beta(2, 2); parameter p ~ beta(20 * mu, 20 * (1 - mu)); variable A, B, C in {no, yes}
        A ~ bernoulli(p); B ~ dirichlet(1); C ~ [mu, 1 - mu]"""
    fit = sampled(text, {"A": ["yes", "no"], "B": ["no"] * 2, "n": [80, 20]}, counts="n", method="em")
    assert fit.converged and fit.model.table("B")[1] == pytest.approx(1 / 102)
    assert (
        fit.model.table("C")[0] == pytest.approx(fit.parameters()["mu"].mean) == pytest.approx(0.78, abs=0.03)
    )


def test_too_few_transitions_do_not_converge():
    fit = sampled(POOLED, SCHOOLS, iterations=20)
    assert not fit.converged and fit.diagnostics["iterations"] == 20 and "is the worst" in fit.notes[-1]


def test_a_seed_gives_the_same_fit_on_any_number_of_cores(tmp_path):
    fit = sampled(POOLED, SCHOOLS, draws=6000, chains=3)
    with threads.limit(1):
        alone = sampled(POOLED, SCHOOLS, draws=6000, chains=3)
    fit.save(tmp_path / "schools.ddf")
    assert fit.diagnostics["chains"] == 3 and fit.diagnostics["effective_draws"] >= 6000
    for other in alone, ddc.load_fit(tmp_path / "schools.ddf"):
        assert np.array_equal(fit.draws(100, 0)["tau"], other.draws(100, 0)["tau"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gibbs"}, "mu has another; use method='auto' or 'nuts'"),
        ({"method": "bp"}, "mu has another"),
        ({"selected": "Y * Y > 1"}, "only compare it with numbers"),
        ({"order_by": "slope[J]"}, r"slope\[1\]"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ddc.Error, match=message):
        sampled(POOLED, SCHOOLS, **options)


def test_auto_samples_what_is_too_large_for_a_grid():
    assert sampled(POOLED, SCHOOLS, method="auto", draws=400).method == "nuts"


def test_a_selection_that_depends_on_another_measurement_is_refused():
    text = """parameter b ~ normal(0, 1); variable X in real; X ~ normal(0, 1)
    variable Y in 0..1; Y | X ~ bernoulli(logistic(b * X))"""
    with pytest.raises(ddc.EvidenceError, match="differs with X"):
        sampled(text, {"X": [1.0], "Y": [1]}, selected="Y == 1")


def test_data_that_no_values_allow():
    with pytest.raises(ddc.DataError):
        sampled("parameter top ~ uniform(0, 1); variable Y in real; Y ~ uniform(0, top)", {"Y": [2.0]})


def hierarchy(random):
    truth = {"mu": random.normal(), "tau": abs(random.normal())}
    effects = random.normal(truth["mu"], truth["tau"], 6)
    n = np.array([2, 5, 10, 20, 50, 200])
    text = """parameter mu ~ normal(0, 1); parameter tau ~ half_normal(1)
        for g in 1..6 { parameter u[g] ~ normal(mu, tau) }
        input G in 1..6; input N in count; variable K in count; K | G, N ~ binomial(N, logistic(u[G]))"""
    table = {"G": range(1, 7), "N": n, "K": random.binomial(n, special.expit(effects))}
    return text, table, {**truth, "u[1]": effects[0], "u[6]": effects[5]}


def hidden_outcome(random):
    truth = {"a": random.normal(), "b": random.normal(), "detected": random.beta(8, 2)}
    x = random.normal(size=40)
    present = random.random(40) < special.expit(truth["a"] + truth["b"] * x)
    seen = random.random((2, 40)) < present * truth["detected"]
    text = """parameter a, b ~ normal(0, 1); parameter detected ~ beta(8, 2); input X in real
        variable Present, First, Second in 0..1; Present | X ~ bernoulli(logistic(a + b * X))
        First, Second | Present ~ bernoulli(detected * Present)"""
    return text, {"X": x, "First": seen[0] * 1, "Second": seen[1] * 1}, truth


@pytest.mark.slow
@pytest.mark.parametrize("simulate", [hierarchy, hidden_outcome])
def test_simulation_based_calibration(simulate):
    """The truth's rank among the posterior's draws is uniform (Talts and others, 2018)."""
    random = np.random.default_rng(0)
    ranks = []
    converged = []
    for seed in range(200):
        text, table, truth = simulate(random)
        fit = sampled(text, table, seed=seed, draws=400)
        draws = fit.draws(400)
        ranks.append([(draws[name] < value).mean() for name, value in truth.items()])
        converged.append(fit.converged)
    assert np.mean(converged) > 0.98
    assert min(stats.kstest(column, "uniform").pvalue for column in np.transpose(ranks)) > 0.002


@pytest.mark.parametrize(
    ("method", "operator", "states", "prior", "y"),
    [
        ("exact", "+", 12, 3, 2.0),
        ("exact", "*", 3, 1, 2.00294),
        ("exact", "*", 3, 3, 25.0),
        ("nuts", "+", 40, 3, 2.0),
        ("nuts", "*", 12, 1, 2.0),
    ],
)
def test_a_discrete_parameter_that_a_real_one_must_follow(method, operator, states, prior, y):
    text = f"""parameter k in 1..{states} ~ uniform; parameter a ~ normal(0, {prior})
        variable Y in real; Y ~ normal(k {operator} a, 0.002)"""
    fit = sampled(text, {"Y": [y] * 4}, method=method, draws=1000)
    k = np.arange(1, states + 1)
    a, slope = (y - k, 1) if operator == "+" else (y / k, k)
    for name, (mean, std) in on_grid(-((a / prior) ** 2) / 2 - np.log(slope), a=a, k=k).items():
        estimate = fit.parameters()[name]
        assert (estimate.mean, estimate.std) == pytest.approx(
            (mean, std), abs=std * (0.01 if fit.exact else 0.12)
        )
    assert fit.converged


def test_a_heavy_tailed_prior_that_conflicts_with_a_measurement():
    text = "parameter a ~ student_t(3, 0, 0.1); variable Y in real; Y ~ student_t(3, a, 0.2)"
    a = sampled(text, {"Y": [30]}).parameters()["a"]
    assert (a.mean, a.std) == pytest.approx((3.34, 9.43), abs=1)


@pytest.mark.parametrize(
    ("priors", "odds", "inputs", "finite"),
    [
        ("parameter b ~ student_t(4, 0, 2.5)", "b * X", [-2, -1, 1, 2], (True, True)),
        ("parameter b ~ student_t(2, 0, 2.5)", "b * X", [-2, -1, 1, 2], (True, False)),
        ("parameter b ~ student_t(1, 0, 2.5)", "b * X", [-2, -1, 1, 2], (False, False)),
        ("parameter b ~ student_t(1, 0, 2.5)", "b * X", [-2, 1, -1, 2], (True, True)),
        ("parameter p ~ gamma(1, 1); parameter b ~ normal(0, 1 / sqrt(p))", "b * X", [-2, -1, 1, 2], (True, False)),
        ("parameter a ~ student_t(1, 0, 9); parameter b ~ student_t(1, 0, 2)", "a + b*X", [1, 2, 4, 5], (True, False)),
    ],
)  # fmt: skip
def test_separated_data_leave_a_heavy_tail_as_it_is(priors, odds, inputs, finite, tmp_path):
    text = f"{priors}; input X in real; variable Y in 0..1; Y | X ~ bernoulli(logistic({odds}))"
    sampled(text, {"X": inputs, "Y": [0, 0, 1, 1]}).save(tmp_path / "fit.ddf")
    fit = ddc.load_fit(tmp_path / "fit.ddf")
    b = fit.parameters()["b"]
    assert fit.converged and tuple(np.isfinite([b.mean, b.std])) == finite
    assert 0.5 < fit.model.compile().given({"X": inputs[-1]}).marginal("Y")[1] <= 1


def test_ctrl_c_while_numba_unpacks_a_generator(monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    sampled(POOLED, SCHOOLS, iterations=10)
    cast = ctypes.cast
    monkeypatch.setattr(ctypes, "cast", lambda *given: signal.raise_signal(signal.SIGINT) or cast(*given))
    with threads.limit(1), pytest.raises(KeyboardInterrupt):
        sampled(POOLED, SCHOOLS)


@pytest.mark.parametrize("seed", range(4))
def test_the_mode_lies_along_a_ridge_of_a_discrete_parameter(seed):
    model = ddc.parse("""
        parameter n in 1..200 ~ uniform; parameter p ~ beta(1, 1)
        variable K in 0..200; K ~ binomial(n, p)
    """)
    counts = np.random.default_rng(0).binomial(30, 0.6, 2000)
    sizes = np.arange(counts.max(), 201)
    best = sizes[stats.binom.logpmf(counts[:, None], sizes, counts.mean() / sizes).sum(axis=0).argmax()]
    fit = ddc.learn(model, {"K": counts}, method="em", seed=seed)
    assert fit.converged
    assert fit.parameters()["n"].mean == best
    assert fit.parameters()["p"].mean == pytest.approx(counts.mean() / best, abs=1e-6)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_mode_lies_along_a_ridge_of_two_discrete_parameters(seed, order):
    model = ddc.parse(f"""
        parameter {order[0]} in 1..300 ~ uniform; parameter {order[1]} in 1..300 ~ uniform
        input X in real; variable Y in real; Y | X ~ normal(a + b * X, 1)
    """)
    random = np.random.default_rng(0)
    x = random.uniform(9, 11, 200)
    y = random.normal(150 + 12 * x)
    a, b = np.mgrid[1:301, 1:301].reshape(2, -1)
    best = np.square(y - a[:, None] - b[:, None] * x).sum(axis=1).argmin()
    fit = ddc.learn(model, {"X": x, "Y": y}, method="em", seed=seed)
    assert [fit.parameters()[name].mean for name in "ab"] == [a[best], b[best]]
    assert fit.converged


@pytest.mark.parametrize("excess", ["max(X - a, 0)", "(X - a if X > a else 0)", "(X - min(X, a))"])
def test_a_root_above_a_threshold(excess):
    model = ddc.parse(f"""
        parameter a ~ normal(3, 3); input X in real; variable Y in real
        Y | X ~ normal(2 * {excess} ^ 0.5, 0.5)
    """)
    x = np.repeat([0.0, 2, 6, 8, 10], 12)
    y = np.random.default_rng(0).normal(2 * np.sqrt((x - 4).clip(0)), 0.5)
    grid = np.linspace(2, 6, 4001)
    means = 2 * np.sqrt((x - grid[:, None]).clip(0))
    weights = special.softmax(stats.norm.logpdf(y, means, 0.5).sum(axis=1) + stats.norm.logpdf(grid, 3, 3))
    for method, expected, slack in ("em", grid[weights.argmax()], 1e-3), ("nuts", weights @ grid, 0.03):
        fit = ddc.learn(model, {"X": x, "Y": y}, method=method, seed=0)
        assert fit.converged
        assert fit.parameters()["a"].mean == pytest.approx(expected, abs=slack)


@pytest.mark.parametrize(
    ("prior", "row", "pooled"),
    [
        ("beta(mu * exp(l), (1 - mu) * exp(l))", "binomial(40, rate[J])", stats.beta(61, 181)),
        ("gamma(exp(l), exp(l) / (40 * mu))", "poisson(rate[J])", stats.gamma(61, scale=1 / 240)),
    ],
)
@pytest.mark.parametrize(
    ("rate", "level"), [("rate[J]", 45), ("abs(rate[J])", 30)], ids=["summed", "sampled"]
)
def test_a_huge_concentration_pools_the_groups_completely(prior, row, pooled, rate, level):
    text = f"""parameter l ~ normal({level}, 5); parameter mu ~ beta(1, 1)
        for j in 1..6 {{ parameter rate[j] ~ {prior} }}
        input J in 1..6; variable K in 0..100; K | J ~ {row.replace("rate[J]", rate)}"""
    fit = sampled(text, {"J": range(1, 7), "K": [9, 11, 10, 12, 8, 10]})
    assert_right(fit, {"l": (level, 5), "mu": (pooled.mean(), pooled.std())})
