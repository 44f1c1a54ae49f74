import math
import pickle

import numpy as np
import pytest
from scipy import stats

import ddcompile as ddc
from ddcompile.gaussian.information import kl
from ddcompile.gaussian.projection import i_project, m_project

PAIR = "variable X, Y in real; X ~ normal(0, 1); Y | X ~ normal(2 * X + 1, 0.5)"
TOTAL = "variable X, Y in real; X ~ normal(1, 3); Y ~ normal(2, 4); T = 2 * (X + Y); U = X + Y + 1"


def random_model(seed, size, reach=6, defined=0.0):
    """A model declared in a shuffled order, and the dense mean and covariance of X0, X1, ..."""
    rng = np.random.default_rng(seed)
    weights, intercepts, stds = np.zeros((size, size)), rng.normal(size=size), rng.uniform(0.3, 2, size)
    lines = []
    for i in range(size):
        parents = sorted(set(rng.integers(max(0, i - reach), i, 2).tolist())) if i else []
        weights[i, parents] = rng.uniform(-0.9, 0.9, len(parents))
        mean = " + ".join([f"{intercepts[i]}", *(f"({weights[i, j]}) * X{j}" for j in parents)])
        if parents and rng.random() < defined:
            stds[i] = 0
            lines.append(f"X{i} = {mean}")
        else:
            given = " | " + ", ".join(f"X{j}" for j in parents) if parents else ""
            lines.append(f"variable X{i} in real; X{i}{given} ~ normal({mean}, {stds[i]})")
    effects = np.linalg.inv(np.eye(size) - weights)
    return ddc.parse("\n".join(rng.permutation(lines))), effects @ intercepts, effects * stds**2 @ effects.T


def named(indices):
    return [f"X{i}" for i in indices]


def half_log_det(covariance, indices):
    return np.linalg.slogdet(covariance[np.ix_(indices, indices)])[1] / 2


def dense_kl(mean, covariance, other_mean, other):
    ratio, shift = np.linalg.solve(other, covariance), mean - other_mean
    return (
        ratio.trace() - len(mean) - np.linalg.slogdet(ratio)[1] + shift @ np.linalg.solve(other, shift)
    ) / 2


@pytest.mark.parametrize("defined", [0, 0.15])
@pytest.mark.parametrize(("size", "reach"), [(8, 6), (40, 6), (300, 4), (400, 400)])
def test_posteriors_agree_with_dense_formulas(size, reach, defined):
    model, mean, covariance = random_model(size, size, reach, defined)
    rng = np.random.default_rng(1)
    seen, hidden = np.split(rng.permutation(size), [size // 5 + 1])
    values = mean[seen] + covariance[seen] @ rng.normal(size=size) / 3
    posterior = model.compile().given(dict(zip(named(seen), values, strict=True)))
    block = covariance[np.ix_(seen, seen)]
    if np.linalg.matrix_rank(block) == len(seen):
        assert posterior.log_evidence == pytest.approx(
            stats.multivariate_normal(mean[seen], block).logpdf(values)
        )
    gain = covariance[:, seen] @ np.linalg.pinv(block, rcond=1e-13)
    mean, covariance = mean + gain @ (values - mean[seen]), covariance - gain @ covariance[seen]
    found = np.array([(m.mean, m.std**2) for m in map(posterior.marginals().get, named(range(size)))])
    np.testing.assert_allclose(found.T, [mean, covariance.diagonal()], atol=1e-8)
    np.testing.assert_allclose(posterior.joint(named(range(size))).covariance, covariance, atol=1e-8)
    if defined:
        return
    constant = math.log(math.tau * math.e) / 2
    assert posterior.entropy() == pytest.approx(half_log_det(covariance, hidden) + len(hidden) * constant)
    few = hidden[:4]
    assert posterior.entropy(named([*few, seen[0]])) == pytest.approx(
        half_log_det(covariance, few) + 4 * constant
    )
    peak = stats.multivariate_normal(mean[few], covariance[np.ix_(few, few)]).logpdf(mean[few])
    assert posterior.map(named(few)).log_probability == pytest.approx(peak)
    ranking = posterior.most_informative(f"X{few[0]}")
    assert list(ranking.values()) == sorted(ranking.values(), reverse=True)
    for name in list(ranking)[:3]:
        i, j = few[0], int(name[1:])
        expected = -math.log1p(-(covariance[i, j] ** 2) / covariance[i, i] / covariance[j, j]) / 2
        assert (ranking[name], posterior.mutual_information(f"X{i}", name)) == pytest.approx([expected] * 2)


@pytest.mark.parametrize("size", [6, 150])
def test_kl_and_projections(size):
    (first, mean, covariance), (second, *other) = random_model(1, size), random_model(2, size)
    p, q = first.compile().given(), second.compile().given()
    assert kl(p.answers.system, q.answers.system) == pytest.approx(dense_kl(mean, covariance, *other))
    assert kl(p.answers.system, p.answers.system) == 0

    def moments(projection):
        joint = ddc.Model(projection.network).compile().given().joint(named(range(size)))
        return joint.mean, joint.covariance

    np.testing.assert_allclose(moments(m_project(p.answers.system))[1], np.diag(covariance.diagonal()))
    precision = np.linalg.inv(covariance)
    np.testing.assert_allclose(moments(i_project(p.answers.system))[1], np.diag(1 / precision.diagonal()))
    assert i_project(p.answers.system, p.answers.network).kl == pytest.approx(0, abs=1e-12)
    outer, inner = (
        m_project(p.answers.system, q.answers.network),
        i_project(p.answers.system, q.answers.network),
    )
    assert outer.kl == pytest.approx(dense_kl(mean, covariance, *moments(outer)))
    assert inner.kl == pytest.approx(dense_kl(*moments(inner), mean, covariance))
    assert inner.converged
    assert inner.kl < min(dense_kl(*moments(outer), mean, covariance), i_project(p.answers.system).kl)
    parents = [int(name[1:]) for name in q.answers.network.parents("X5")]
    regression = np.linalg.solve(covariance[np.ix_(parents, parents)], covariance[parents, 5])
    np.testing.assert_allclose(outer.network.conditionals["X5"].coefficients, regression, atol=1e-12)


def test_kl_with_evidence():
    circuit, other = ddc.parse(PAIR).compile(), ddc.parse(PAIR.replace("0.5", "3")).compile()
    p, q = circuit.given({"Y": 2}), other.given({"Y": 2})
    assert kl(p.answers.system, q.answers.system) == pytest.approx(p.marginal("X").kl(q.marginal("X")))
    assert (
        kl(p.answers.system, circuit.backend.system)
        == kl(p.answers.system, circuit.given({"Y": 3}).answers.system)
        == math.inf
    )
    assert m_project(p.answers.system).kl == i_project(p.answers.system).kl == pytest.approx(0, abs=1e-12)
    with pytest.raises(ddc.ModelError, match="only the second has T, U"):
        kl(p.answers.system, ddc.parse(TOTAL).compile().backend.system)


def test_definitions_and_interventions():
    circuit = ddc.parse(TOTAL).compile()
    posterior = circuit.given({"T": 16})
    assert posterior.log_evidence == pytest.approx(stats.norm(6, 10).logpdf(16))
    assert (posterior.marginal("X").mean, posterior.marginal("X").std) == pytest.approx((2.8, 2.4))
    assert posterior.marginal("U").interval() == pytest.approx((9, 9), abs=1e-12)
    assert posterior.mutual_information("X", "Y") == -posterior.entropy() == math.inf
    assert kl(posterior.answers.system, circuit.given({"U": 9}).answers.system) == pytest.approx(0, abs=1e-12)
    with pytest.raises(ddc.ImpossibleEvidenceError):
        circuit.given({"T": 16, "U": 10})
    held = ddc.parse(PAIR).do({"X": 2}).compile()
    assert held.given({"X": 2, "Y": 5.5}).log_evidence == pytest.approx(stats.norm(5, 0.5).logpdf(5.5))
    assert held.given().entropy() == pytest.approx(stats.norm(5, 0.5).entropy())
    with pytest.raises(ddc.ImpossibleEvidenceError, match="X is exactly 2, not 3"):
        held.given({"X": 3})


def test_widely_different_scales():
    text = "variable X, Y, Z in real; X ~ normal(0, 1e8); Y | X ~ normal(X, 1e-4); Z | Y ~ normal(Y, 1e8)"
    posterior = ddc.parse(text).compile().given({"Z": 2e8})
    assert (posterior.marginal("X").mean, posterior.marginal("X").std) == pytest.approx((1e8, 1e8 / 2**0.5))
    assert posterior.log_evidence == pytest.approx(stats.norm(0, 2**0.5 * 1e8).logpdf(2e8), rel=1e-12)
    assert posterior.expectation("(Y - X) ^ 2") == pytest.approx(1e-8, rel=1e-3)


def test_a_long_chain_needs_no_dense_matrix():
    text = """for t in 0..5000 { variable X[t] in real }
        X[0] ~ normal(0, 1); for t in 1..5000 { X[t] | X[t - 1] ~ normal(X[t - 1], 1) }"""
    bridge = ddc.parse(text).compile(memory=2**25).given({"X[0]": 0, "X[5000]": 50})
    assert (bridge.marginal("X[1000]").mean, bridge.marginal("X[1000]").std) == pytest.approx((10, 800**0.5))
    with pytest.raises(ddc.TooLargeError):
        bridge.joint()


def test_expressions_samples_and_pickles():
    posterior = pickle.loads(pickle.dumps(ddc.parse(PAIR).compile())).given()
    difference = stats.norm(1, 1.25**0.5)
    assert posterior.probability("0 < Y - X < 2") == pytest.approx(difference.cdf(2) - difference.cdf(0))
    assert posterior.probability("X > 20 or X < -21") == pytest.approx(
        stats.norm.sf([20, 21]).sum(), abs=0, rel=1e-9
    )
    assert posterior.expectation("3 * X * Y + Y ^ 2 - 1") == pytest.approx(6 + 5.25 - 1)
    draws = posterior.sample(50_000, seed=0)
    np.testing.assert_allclose(np.cov(draws["X"], draws["Y"]), [[1, 2], [2, 4.25]], rtol=0.03)
    assert draws["Y"].mean() == pytest.approx(1, abs=0.04)
    assert (draws["Y"] == posterior.sample(50_000, seed=0)["Y"]).all()
    assert ["Y", "1.000"] in [line.split()[:2] for line in str(posterior).splitlines()]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.given({"X": "high"}), "finite number"),
        (lambda c: c.given({"X": math.inf}), "finite number"),
        (lambda c: c.given({"Z": 1}), "no variable"),
        (lambda c: c.given().top(3), "needs discrete variables"),
        (lambda c: c.given().probability("X > 0 and Y > 0"), "one linear combination"),
        (lambda c: c.given().expectation("exp(X)"), "linear or quadratic"),
        (lambda c: ddc.parse(PAIR).compile(observed=["Y"]).given(), "evidence on Y"),
    ],
)
def test_bad_questions_are_named(call, message):
    with pytest.raises(ddc.EvidenceError, match=message):
        call(ddc.parse(PAIR).compile())


def test_the_family_view_and_entropy_bounds():
    model = ddc.parse(PAIR)
    np.testing.assert_allclose(model.family().joint.precision, [[17, -8], [-8, 4]])
    entropy = stats.multivariate_normal([0, 1], [[1, 2], [2, 4.25]]).entropy()
    assert (*model.entropy_bounds(), model.family().entropy()) == pytest.approx([entropy] * 3)


@pytest.mark.parametrize("seed", range(5))
def test_a_network_with_definitions_is_its_own_projection(seed):
    circuit = random_model(seed, 30, defined=0.3)[0].compile()
    for project in m_project, i_project:
        assert project(circuit.backend.system, circuit.backend.network).kl == pytest.approx(0, abs=1e-10)
    assert m_project(circuit.backend.system).kl == math.inf


@pytest.mark.parametrize("name", ["X", "Y"])
def test_a_pickled_marginal_keeps_its_name(name):
    marginal = ddc.parse(PAIR).compile().given({"Y": 1}).marginal(name)
    copy = pickle.loads(pickle.dumps(marginal))
    assert copy == marginal and copy.name == name
