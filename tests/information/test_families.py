"""KL and projections for marginals, parameters and linear Gaussian networks, against SciPy's integrals."""

import itertools
import math

import numpy as np
import pytest
from scipy import integrate, special, stats

import ddcompile as ddc
from ddcompile import families

SENSOR = "variable Z in {a, b}; Z | X ~ { a: [0.9, 0.1]; b: [0.2, 0.8] }"


def coin(prior, row="[t, 1 - t]", extra=""):
    return ddc.parse(f"parameter t ~ {prior}; variable X in {{a, b}}; X ~ {row}; {SENSOR}\n{extra}").compile()


def integral(function, low=0, high=1):
    return integrate.quad(function, low, high, epsabs=1e-12, limit=500)[0]


def test_between_marginals_and_members():
    p = ddc.parse("variable N in 0..3; N ~ [0.4, 0.3, 0.2, 0.1]").compile().given().marginal("N")
    q = ddc.parse("variable M in {3, 2, 1, 0}; M ~ [0.5, 0.25, 0.25, 0]").compile().given().marginal("M")
    assert ddc.kl(q, p) == pytest.approx(stats.entropy([0, 1, 1, 2], p.probabilities))
    assert ddc.kl(p, q) == math.inf
    poisson = special.rel_entr(p.probabilities, stats.poisson(1.5).pmf(range(4))).sum()
    assert ddc.kl(p, families.Poisson(1.5)) == pytest.approx(poisson)
    assert ddc.kl(families.Poisson(1.5), p) == ddc.kl(p, families.Bernoulli(0.5)) == math.inf
    assert ddc.kl(q, families.Categorical([0, 0.25, 0.25, 0.5])) == 0
    assert ddc.kl(families.Bernoulli(0.5), p) == pytest.approx(math.log(0.5 / math.sqrt(0.12)))
    assert ddc.kl(families.Gaussian(0, 1), families.Gaussian(1, 2)) == pytest.approx(math.log(2) - 0.25)
    assert ddc.m_project(p, onto=families.Poisson).rate == pytest.approx(1)
    gaussian = ddc.m_project(p, onto=families.Gaussian)
    assert (gaussian.mean, gaussian.std) == pytest.approx((1, 1))
    with pytest.raises(ddc.ModelError, match="discrete and a Gaussian is continuous"):
        ddc.kl(p, gaussian)


def test_named_states_count_from_zero():
    circuit = coin("beta(3, 1)")
    marginal = circuit.given().marginal("X")
    assert ddc.kl(marginal, families.Bernoulli(0.25)) == pytest.approx(0, abs=1e-15)
    assert ddc.m_project(marginal, onto=families.Categorical).probabilities == pytest.approx([0.75, 0.25])
    with pytest.raises(ddc.ModelError, match="states of X are a, b"):
        ddc.kl(marginal, families.Poisson(1))
    posterior = circuit.given({"Z": "a"})
    assert ddc.kl(posterior.joint(["X", "Z"]), circuit.given().joint(["Z", "X"])) == pytest.approx(
        -posterior.log_evidence
    )


@pytest.mark.parametrize(("a", "b"), [(2, 3), (0.3, 0.5), (300, 700), (1, 1)])
@pytest.mark.parametrize(
    ("row", "chance", "tolerance"), [("[t, 1 - t]", lambda t: t, 1e-6), ("[t^0.5, 1 - t^0.5]", np.sqrt, 0.01)]
)
def test_a_posterior_from_its_prior(a, b, row, chance, tolerance):
    circuit, prior = coin(f"beta({a}, {b})", row), stats.beta(a, b)

    def mean(function):
        return integral(lambda share: function(prior.ppf(share)))

    total = mean(lambda t: 0.2 + 0.7 * chance(t))

    def ratio(t):
        return (0.2 + 0.7 * chance(t)) / total

    after, before = circuit.given({"Z": "a"}), circuit.given()
    forward = pytest.approx(mean(lambda t: ratio(t) * np.log(ratio(t))), rel=tolerance)
    assert ddc.kl(after.marginal("t"), before.marginal("t")) == forward
    assert ddc.kl(after, circuit, of="t") == forward
    assert ddc.kl(after, families.Beta(a, b)) == forward
    assert ddc.kl(before, after, of="t") == pytest.approx(-mean(lambda t: np.log(ratio(t))), rel=tolerance)
    logs = [mean(lambda t: ratio(t) * np.log(t)), mean(lambda t: ratio(t) * np.log1p(-t))]
    assert ddc.m_project(after, onto=families.Beta).expected_statistics == pytest.approx(logs, rel=tolerance)


def test_a_truncated_prior():
    circuit = coin("beta(1, 1)", extra="constraint t > 0.37")
    after, before = circuit.given({"X": "a"}).marginal("t"), circuit.given().marginal("t")
    expected = integral(lambda t: t / 0.685 / 0.63 * math.log(t / 0.685), 0.37)
    assert ddc.kl(after, before) == pytest.approx(expected, rel=0.01)
    assert ddc.kl(before, families.Beta(1, 1)) == pytest.approx(-math.log(0.63), rel=0.001)
    assert ddc.kl(families.Beta(1, 1), before) == math.inf


@pytest.mark.parametrize(("others", "bound", "hits"), [("s", "s", 3), ("r, s", "max(r, s)", 4)])
def test_parameters_that_a_constraint_joins(others, bound, hits):
    circuit = coin("beta(2, 2)", extra=f"parameter {others} ~ beta(1, 1); constraint t > {bound}")
    after, expected = circuit.given({"X": "a"}), families.Beta(hits + 1, 2)
    assert ddc.kl(after, circuit, of="t") == pytest.approx(expected.kl(families.Beta(hits, 2)), abs=0.002)
    assert ddc.m_project(after, onto=families.Beta, of="t").exponents == pytest.approx(
        [hits + 1, 2], rel=0.02
    )


def test_a_tail_that_was_not_kept_is_refused():
    circuit = coin(
        "beta(1, 1)",
        extra="for i in 1..100 { variable Y[i] in {a, b}; Y[i] ~ [0.9 * t + 0.05, 0.95 - 0.9 * t] }",
    )
    after = circuit.given({f"Y[{i}]": "ab"[i % 2] for i in range(1, 101)})
    expected = stats.beta(51, 51, -0.05 / 0.9, 1 / 0.9)
    assert ddc.kl(after, circuit, of="t") == pytest.approx(-expected.entropy(), rel=1e-3)
    try:
        found = ddc.kl(circuit, after, of="t")
    except ddc.TooLargeError as error:
        assert "far tail" in str(error)
    else:
        assert found == pytest.approx(-integral(expected.logpdf), rel=0.01)


def test_the_papers_grid_is_discrete():
    circuit = coin("dirichlet(1, 1, resolution=10)", "t")
    after, before = circuit.given({"X": "a"}).marginal("t[1]"), circuit.given().marginal("t[1]")
    assert ddc.kl(after, before) == pytest.approx(stats.entropy(np.arange(1, 10), np.ones(9)))
    with pytest.raises(ddc.ModelError, match="discrete"):
        ddc.kl(after, families.Beta(1, 1))
    circuit = ddc.parse("parameter t ~ dirichlet(1, 2, 1, resolution=6); variable X in 1..3; X ~ t").compile()
    a, b = np.array([(a, b) for a in range(1, 5) for b in range(1, 6 - a)]).T
    assert ddc.kl(circuit.given({"X": {1, 2}}), circuit, of="t") == pytest.approx(
        stats.entropy(b * (a + b), b)
    )


def test_extreme_exponents():
    for a, b in [(1e-9, 1), (1, 1e6), (3e5, 7e5)]:
        circuit = coin(f"beta({a}, {b})")
        variance, total = stats.beta(a, b).var(), 0.2 + 0.7 * a / (a + b)
        found = ddc.kl(circuit.given({"Z": "a"}), circuit, of="t")
        assert 0 <= found <= 0.49 * variance / total**2 + 1e-9  # The chi-squared divergence bounds it.
        drawn = families.Beta(a + 1, b).kl(families.Beta(a, b))
        assert ddc.kl(circuit.given({"X": "a"}), circuit, of="t") == pytest.approx(drawn)


def test_a_component_against_a_gaussian():
    p = coin("beta(20, 30)").given({"X": "a"}).marginal("t")
    expected = integral(lambda t: special.rel_entr(stats.beta(21, 30).pdf(t), stats.norm(0.5, 0.1).pdf(t)))
    assert ddc.kl(p, families.Gaussian(0.5, 0.1)) == pytest.approx(expected)
    assert ddc.m_project(p, onto=families.Beta) == families.Beta(21, 30)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_whole_parameter(copies):
    exponents, chances = np.array([1.5, 2, 3]), np.array([0.9, 0.3, 0.05])
    rows = "; ".join(f"{state}: [{chance}, {1 - chance}]" for state, chance in enumerate(chances))
    circuit = ddc.parse(
        f"parameter theta ~ dirichlet(1.5, 2, 3)\nfor i in 1..{copies} {{\n"
        f"variable X[i] in 0..2; variable Z[i] in {{a, b}}; X[i] ~ theta; Z[i] | X[i] ~ {{ {rows} }} }}"
    ).compile()
    posterior = circuit.given({f"Z[{i + 1}]": "a" for i in range(copies)})
    (u, first), (v, second) = (special.roots_sh_jacobi(200, *shape) for shape in ((5.5, 1.5), (4, 2)))
    theta = np.stack(np.broadcast_arrays(u[:, None], np.outer(1 - u, v), np.outer(1 - u, 1 - v)), axis=-1)
    prior = np.outer(first, second) / first.sum() / second.sum()
    after = prior * (theta @ chances) ** copies
    after /= after.sum()
    assert ddc.kl(posterior, circuit, of="theta") == pytest.approx(
        special.rel_entr(after, prior).sum(), abs=1e-6
    )
    assert ddc.kl(families.Dirichlet(exponents), posterior) == pytest.approx(
        special.rel_entr(prior, after).sum(), abs=1e-6
    )
    fitted = ddc.m_project(posterior, onto=families.Dirichlet)
    assert fitted.expected_statistics == pytest.approx(np.tensordot(after, np.log(theta)), abs=1e-5)
    assert ddc.kl(posterior, fitted) < ddc.kl(posterior, families.Dirichlet(1.01 * fitted.exponents))
    assert ddc.kl(ddc.i_project(posterior, onto=families.Dirichlet), posterior) < ddc.kl(fitted, posterior)


def test_a_family_needs_one_part_to_describe():
    model = ddc.parse("variable A, B in {a, b, c}; A ~ dirichlet(1, 2, 3); B ~ dirichlet(4)")
    with pytest.raises(ddc.EvidenceError, match=r"has 2: P\(A\), P\(B\); name what is meant with of="):
        ddc.m_project(model, onto=families.Dirichlet)
    posterior = model.compile().given({"A": "a"})
    assert ddc.m_project(posterior, onto=families.Dirichlet, of="P(A)") == families.Dirichlet([2, 2, 3])
    assert ddc.m_project(posterior, onto=families.Beta, of="P(A=b)") == families.Beta(2, 5)


def test_gaussians_for_two_peaks():
    p = ddc.parse(
        "variable S in {-1, 1}; S ~ [0.4, 0.6]; variable X in -8..8 step 0.1; X | S ~ normal(3 * S, 0.7)"
    ).compile()
    wide, narrow = (project(p, onto=families.Gaussian, of="X") for project in (ddc.m_project, ddc.i_project))
    assert (wide.mean, wide.std**2) == pytest.approx((0.6, 9.49 - 0.36), abs=0.01)
    assert (narrow.mean, narrow.std) == pytest.approx((3, 0.7), abs=0.01)
    both = ddc.m_project(p, onto=families.MultivariateGaussian)
    assert both.covariance == pytest.approx(np.array([[0.96, 2.88], [2.88, wide.std**2]]), abs=1e-6)


def test_linear_gaussian_networks():
    declared = "variable X, Y, Z in real; X ~ normal(1, 1)\n"
    p = ddc.parse(declared + "Y | X ~ normal(2 * X, 0.5); Z | X, Y ~ normal(Y - X, 2)")
    chain = ddc.parse(declared + "Y | X ~ normal(X, 1); Z | Y ~ normal(Y, 1)")
    root = np.array([[1, 0, 0], [2, 0.5, 0], [1, 0.5, 2]])
    member = families.MultivariateGaussian([1, 2, 1], root @ root.T)
    other = families.MultivariateGaussian([1, 1, 1], [[1, 1, 1], [1, 2, 2], [1, 2, 3]])
    assert ddc.kl(p, chain.compile()) == pytest.approx(member.kl(other))
    assert ddc.kl(p, other) == pytest.approx(member.kl(other))
    assert ddc.kl(p, chain, of="Y") == pytest.approx(
        families.Gaussian(2, 4.25**0.5).kl(families.Gaussian(1, 2**0.5))
    )
    variances = {ddc.m_project: member.covariance.diagonal(), ddc.i_project: 1 / member.precision.diagonal()}
    for project, expected in variances.items():
        assert project(p).compile().given().joint().covariance == pytest.approx(np.diag(expected))
        assert project(member).covariance == pytest.approx(np.diag(expected))
        assert project(member, onto=chain).kl == pytest.approx(project(p, onto=chain).kl)
    assert ddc.m_project(p, onto=families.MultivariateGaussian).covariance == pytest.approx(member.covariance)
    assert p.entropy_bounds() == pytest.approx((member.entropy(),) * 2)
    family, point = p.family(), {"Z": 0.3, "X": -1, "Y": 2}
    assert family.linear
    assert family.natural_parameters @ family.statistics(point) - family.log_partition == pytest.approx(
        stats.multivariate_normal(member.mean, member.covariance).logpdf([-1, 2, 0.3])
    )


def test_between_members_of_different_families():
    continuous = [
        (families.Beta(2, 3), stats.beta(2, 3)),
        (families.Exponential(2), stats.expon(scale=1 / 2)),
        (families.Gamma(3, 4), stats.gamma(3, scale=1 / 4)),
        (families.Gaussian(1, 2), stats.norm(1, 2)),
    ]
    for (p, ours), (q, theirs) in itertools.permutations(continuous, 2):
        (low, high), (least, most) = ours.support(), theirs.support()
        expected = -ours.entropy() - ours.expect(theirs.logpdf) if least <= low and high <= most else math.inf
        assert ddc.kl(p, q) == pytest.approx(expected, rel=1e-6)
    counts = np.arange(100)
    discrete = [
        (families.Bernoulli(0.3), stats.bernoulli(0.3)),
        (families.Categorical([0.25, 0.5, 0.25]), stats.binom(2, 0.5)),
        (families.Poisson(2), stats.poisson(2)),
        (families.Poisson(0), stats.bernoulli(0)),
        (families.Geometric(0.4), stats.nbinom(1, 0.4)),
    ]
    for (p, ours), (q, theirs) in itertools.permutations(discrete, 2):
        assert ddc.kl(p, q) == pytest.approx(special.rel_entr(ours.pmf(counts), theirs.pmf(counts)).sum())
    with pytest.raises(ddc.ModelError, match="discrete"):
        ddc.kl(families.Poisson(2), families.Gaussian(0, 1))


@pytest.mark.parametrize("method", ["gibbs", "bp", "em"])
def test_the_parameters_of_an_approximate_fit_are_marked_and_refused(method):
    model = ddc.parse(f"variable X in {{a, b}}; X ~ dirichlet(1, 1); {SENSOR}")
    exact, rough = (
        ddc.learn(model, {"Z": list("aab")}, method=own, seed=0).parameters()["P(X=a)"]
        for own in ("exact", method)
    )
    assert exact.exact and not rough.exact
    with pytest.raises(ddc.ModelError, match="approximate"):
        ddc.kl(rough, exact)


def test_a_member_of_two_families_serves_as_either():
    pair, beta = families.Dirichlet([2, 3]), stats.beta(2, 3)
    expected = -beta.entropy() - beta.expect(stats.norm.logpdf)
    assert ddc.kl(pair, families.Gaussian(0, 1)) == pytest.approx(expected)
    assert ddc.kl(families.Gamma(2, 3), pair) == math.inf
    assert ddc.m_project(pair, families.Gaussian).std == pytest.approx(beta.std())
    for project in (ddc.m_project, ddc.i_project):
        assert project(families.Categorical([0.2, 0.8]), families.Bernoulli).p == pytest.approx(0.8)
        gamma = project(families.Exponential(3), families.Gamma)
        assert (gamma.shape, gamma.rate) == pytest.approx((1, 3))
