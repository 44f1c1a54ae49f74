"""The log density against SciPy's, and its gradient against finite differences."""

import numpy as np
import pytest
from scipy import special, stats

import ddcompile as ddc
from ddcompile.data.space import ParameterSpace
from ddcompile.inference.expectation import event_test
from ddcompile.learning.esteps import estep_of_table
from ddcompile.learning.target import Target


def estep_of(text, table=None, counts=None, selected=None):
    network = ddc.parse(text).network
    space = ParameterSpace(network, 2**30, selected and event_test(network, selected))
    return estep_of_table(space, table, counts, False, "cpu")


def checked(estep, **options):
    """The target and some points, at which its gradient and its coordinates are right."""
    target = Target(estep, **options)
    random = np.random.default_rng(0)
    real = target.dimension - target.discrete
    target.coordinates.settings[:] = random.random(len(target.coordinates.settings))
    points = np.hstack([random.normal(0, 0.6, (12, real)), random.integers(2, size=(12, target.discrete))])
    densities, gradients = target.gradient(points)
    points, gradients = points[densities > -np.inf], gradients[densities > -np.inf]
    assert len(points) >= 3
    for step, slopes in zip(1e-6 * np.eye(target.dimension), gradients.T, strict=False):
        differences = (target.log_density(points + step) - target.log_density(points - step)) / 2e-6
        assert slopes == pytest.approx(differences, rel=1e-5, abs=1e-5 + 1e-9 * abs(densities[0]))
    assert target.unconstrained(target.values(points)) == pytest.approx(points, abs=1e-7)
    return target, points


def likelihoods(estep):
    """At some values, which come with them by name."""
    target, points = checked(estep)
    values = target.values(points)
    named = {name: values[:, estep.space.position(name), None] for name in estep.space.network.components}
    prior = Target(estep_of_table(estep.space, None, None, False, "cpu"))
    return target.log_density(points) - prior.log_density(points), named


FUNCTIONS = {
    "a + b * X - a / b": lambda a, b, x: a + b * x - a / b,
    "exp(a * X) + log(b) + sqrt(b)": lambda a, b, x: np.exp(a * x) + np.log(b) + b**0.5,
    "b ^ a + a ^ 2 + a ^ 3 + 2 ^ a": lambda a, b, x: b**a + a**2 + a**3 + 2**a,
    "logistic(a * X) + logit(b / (1 + b))": lambda a, b, x: special.expit(a * x) + np.log(b),
    "logsumexp(a, b, X)": lambda a, b, x: np.logaddexp(np.logaddexp(a, b), x),
    "abs(a - X) + min(a, X) * max(b, X, 0.3)": lambda a, b, x: (
        abs(a - x) + np.minimum(a, x) * np.maximum(b, x).clip(0.3)
    ),
    "log(a - X) if a > X else b": lambda a, b, x: np.where(a > x, np.log(abs(a - x)), b),
    "a * log(X) if X > 0 else b": lambda a, b, x: np.where(x > 0, a * np.log(abs(x)), b),
    "a * (a <= X and not b >= 1 or X == 9) + (X != 9)": lambda a, b, x: a * ((a <= x) & (b < 1)) + 1,
}


@pytest.mark.parametrize("formula", FUNCTIONS)
@pytest.mark.parametrize("rows", [1, 1300])
def test_every_function(formula, rows):
    x, y = np.random.default_rng(1).normal(size=(2, rows))
    text = f"""parameter a ~ normal(0, 1); parameter b ~ gamma(2, 1)
        input X in real; variable Y in real; Y | X ~ normal({formula}, 2)"""
    found, at = likelihoods(estep_of(text, {"X": x, "Y": y}))
    assert found == pytest.approx(
        stats.norm.logpdf(y, FUNCTIONS[formula](at["a"], at["b"], x), 2).sum(axis=1)
    )


LAWS = {
    "normal(a, b)": lambda a, b, p: stats.norm(a, b),
    "half_normal(a)": lambda a, b, p: stats.halfnorm(0, a),
    "student_t(a, p, b)": lambda a, b, p: stats.t(a, p, b),
    "lognormal(a, b)": lambda a, b, p: stats.lognorm(b, 0, np.exp(a)),
    "gamma(a, b)": lambda a, b, p: stats.gamma(a, 0, 1 / b),
    "exponential(a)": lambda a, b, p: stats.expon(0, 1 / a),
    "uniform(-a, 5 + b)": lambda a, b, p: stats.uniform(-a, 5 + a + b),
    "beta(a, b)": lambda a, b, p: stats.beta(a, b),
    "binomial(6, p)": lambda a, b, p: stats.binom(6, p),
    "poisson(a)": lambda a, b, p: stats.poisson(a),
    "geometric(p)": lambda a, b, p: stats.geom(p, -1),
    "negative_binomial(a, b)": lambda a, b, p: stats.nbinom(b, b / (a + b)),
}
CONTINUOUS = list(LAWS)[:8]
HYPERPARAMETERS = "parameter a, b ~ gamma(3, 1); parameter p ~ beta(2, 3)\n"


@pytest.mark.parametrize("law", LAWS)
def test_every_measurement(law):
    y = [0.1, 0.5, 0.8] if law in CONTINUOUS else [0, 1, 4, 6]
    kind = "real" if law in CONTINUOUS else "count"
    found, at = likelihoods(estep_of(f"{HYPERPARAMETERS}variable Y in {kind}; Y ~ {law}", {"Y": y}))
    peer = LAWS[law](**at)
    assert found == pytest.approx((peer.logpdf if law in CONTINUOUS else peer.logpmf)(y).sum(axis=1))


@pytest.mark.parametrize("size", [500, 1e6, 1e12, 1e40])
def test_a_huge_dispersion_keeps_its_digits(size):
    y = [0, 2, 7, 900]
    text = f"{HYPERPARAMETERS}variable Y in count; Y ~ negative_binomial(a, b * {size})"
    found, at = likelihoods(estep_of(text, {"Y": y}))
    mean, dispersion = at["a"], at["b"] * size
    rising = sum(np.log1p(np.arange(count) / dispersion).sum(axis=1) for count in y)
    rest = y * np.log(mean) - special.gammaln(np.add(y, 1)) - (y + dispersion) * np.log1p(mean / dispersion)
    assert found == pytest.approx(rising + rest.sum(axis=1), rel=0, abs=1e-8)


def test_a_student_t_with_huge_degrees_of_freedom_is_normal():
    y = [-1.5, 0.2, 3]
    found, at = likelihoods(
        estep_of(f"{HYPERPARAMETERS}variable Y in real; Y ~ student_t(a * 1e17, p, b)", {"Y": y})
    )
    assert found == pytest.approx(stats.norm(at["p"], at["b"]).logpdf(y).sum(axis=1), rel=1e-10)


@pytest.mark.parametrize("law", LAWS)
def test_every_distribution_on_states(law):
    states = np.array([0, 0.25, 0.5, 1] if law in CONTINUOUS else [0, 1, 2, 5])
    text = f"{HYPERPARAMETERS}variable Y in {{{', '.join(f'{state:g}' for state in states)}}}; Y ~ {law}"
    found, at = likelihoods(estep_of(text, {"Y": states.tolist(), "n": [1, 2, 3, 4]}, "n"))
    below = LAWS[law](**at).cdf((states[1:] + states[:-1]) / 2)
    assert found == pytest.approx(np.log(np.diff(below, prepend=0, append=1)) @ [1, 2, 3, 4])


@pytest.mark.parametrize("law", CONTINUOUS)
@pytest.mark.parametrize("reduced", [False, True])
def test_every_prior(law, reduced):
    text = f"{HYPERPARAMETERS}parameter x ~ {law}; variable Y in real; Y ~ normal(x + a + b + p, 1)"
    estep = estep_of(text, {"Y": [0.3]})
    target, points = checked(estep, reduced=reduced)
    a, b, p, x = (target.values(points)[:, estep.space.position(name)] for name in "abpx")
    expected = stats.gamma.logpdf([a, b], 3).sum(axis=0) + stats.beta.logpdf(p, 2, 3)
    expected += LAWS[law](a, b, p).logpdf(x) + stats.norm.logpdf(0.3, x + a + b + p)
    assert target.log_density(points) == pytest.approx(expected + log_jacobians(target, points))


@pytest.mark.parametrize("size", [0.05, 300, 1500])
def test_priors_on_both_sides_of_stirlings_series(size):
    text = f"""{HYPERPARAMETERS}parameter x ~ gamma(a * {size}, b * {size})
        parameter q ~ beta(a * {size}, b * {size}); variable Y in real; Y ~ normal(x + q + p, 1)"""
    estep = estep_of(text, {"Y": [0.3]})
    target, points = checked(estep, mode=True)
    a, b, p, x, q = (target.values(points)[:, estep.space.position(name)] for name in "abpxq")
    expected = stats.gamma.logpdf([a, b], 3).sum(axis=0) + stats.beta.logpdf(p, 2, 3)
    expected += stats.gamma.logpdf(x, a * size, scale=1 / b / size) + stats.beta.logpdf(q, a * size, b * size)
    expected += stats.norm.logpdf(0.3, x + q + p)
    assert target.log_density(points) == pytest.approx(expected, rel=1e-11)


def log_jacobians(target, points):
    steps = 1e-6 * np.eye(target.dimension)
    slopes = [(target.values(point + steps) - target.values(point - steps)) / 2e-6 for point in points]
    return np.linalg.slogdet(np.array(slopes)[:, :, target.coordinates.owners])[1]


@pytest.mark.parametrize("reduced", [False, True])
def test_dependent_dirichlets_with_a_hidden_variable(reduced):
    text = """parameter k ~ gamma(4, 1); parameter m ~ dirichlet(1, 2, 3)
        parameter w ~ dirichlet(k * m[1], k * m[2], k * m[3]); variable C in 1..3; C ~ w
        variable Y in real; Y | C ~ normal(C * k, 1)"""
    y = np.array([0.5, 2.0, 90.0])
    estep = estep_of(text, {"Y": y})
    target, points = checked(estep, reduced=reduced)
    expected = []
    for k, m, w in (np.split(values, [1, 4]) for values in target.values(points)):
        prior = (
            stats.gamma.logpdf(k[0], 4)
            + stats.dirichlet.logpdf(m, [1, 2, 3])
            + stats.dirichlet.logpdf(w, k * m)
        )
        terms = np.log(w) + stats.norm.logpdf(y[:, None], k * [1, 2, 3])
        expected.append(prior + special.logsumexp(terms, axis=1).sum())
    assert target.log_density(points) == pytest.approx(expected + log_jacobians(target, points))


def test_softmax_and_a_discrete_parameter():
    text = """parameter a, b ~ normal(0, 1); parameter d in 1..3 ~ [0.2, 0.3, 0.5]
        input X in real; variable Y in 1..3; Y | X ~ softmax(0, a * X, b * d)"""
    random = np.random.default_rng(2)
    x = random.normal(size=2000).round(3)
    y = random.integers(3, size=2000)
    found, at = likelihoods(estep_of(text, {"X": x, "Y": y + 1}))
    scores = np.broadcast_arrays(0, at["a"] * x, at["b"] * at["d"])
    assert found == pytest.approx(np.choose(y, special.log_softmax(scores, axis=0)).sum(axis=1))


def test_noisy_or_with_holes_weights_and_a_selection():
    text = """parameter p, q, r ~ beta(2, 2); variable A, B, E in {no, yes}
        A ~ bernoulli(p); B ~ bernoulli(p * q); E | A, B ~ noisy_or(q, r, leak=0.1)"""
    table = {"A": ["yes", None], "E": ["yes", "yes"], "n": [2.5, 1.25]}
    found, at = likelihoods(estep_of(text, table, "n", "E == yes"))
    p, q, r = (at[name][:, 0] for name in "pqr")
    spared = 0.9 * (1 - p * q * r)
    assert found == pytest.approx(2.5 * np.log(p * (1 - spared * (1 - q)) / (1 - spared * (1 - p * q))))


def test_constraints_narrow_ranges_or_are_walls():
    text = """parameter a, b ~ normal(0, 1); parameter p, q ~ beta(2, 3); variable Y in real
        constraint 2 * a > b; constraint p + q > 1; constraint a * a < 0.5; Y ~ normal(a + b + p + q, 1)"""
    estep = estep_of(text)
    target, points = checked(estep)
    a, b, p, q = (target.values(points)[:, estep.space.position(name)] for name in "abpq")
    assert ((2 * a > b) & (p + q > 1) & (a * a < 0.5)).all()
    expected = stats.norm.logpdf([a, b]).sum(axis=0) + stats.beta.logpdf([p, q], 2, 3).sum(axis=0)
    assert target.log_density(points) == pytest.approx(expected + log_jacobians(target, points))
    assert target.log_density(np.full((1, 4), 2.0)) == -np.inf


def test_conjugate_parameters_are_summed_out():
    text = """parameter a, b ~ gamma(3, 1); input G in 1..3; input N in count; variable K, X in count
        for g in 1..3 { parameter p[g] ~ beta(a, b); parameter rate[g] ~ gamma(a, b) }
        K | G, N ~ binomial(N, p[G]); X | G, N ~ poisson(rate[G] * N)"""
    n, k, x = np.array([[5, 9], [0, 4], [7, 0]])
    target, points = checked(estep_of(text, {"G": [1, 2], "N": n, "K": k, "X": x}), reduced=True)
    assert target.dimension == 2
    a, b = target.values(points).T[:2, :, None]
    expected = (stats.betabinom.logpmf(k, n, a, b) + stats.nbinom.logpmf(x, a, b / (b + n))).sum(axis=1)
    expected += (stats.gamma.logpdf([a, b], 3) + np.log([a, b])).sum(axis=0)[:, 0]
    assert target.log_density(points) == pytest.approx(expected)
