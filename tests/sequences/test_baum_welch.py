"""Long hidden chains, which the slice's program completes, against hmmlearn and the data circuit."""

import numpy as np
import pytest
from scipy import stats

import ddcompile as ddc
import ddcompile.learning.methods
from ddcompile.sequences import counts as chain_counts

hmm = pytest.importorskip("hmmlearn.hmm")

STATES, SYMBOLS = 4, 6
CHAIN = f"""
parameter first ~ dirichlet({", ".join("1" * STATES)})
for k in 1..{STATES} {{ parameter move[k] ~ dirichlet({", ".join("1" * STATES)}) }}
for t in 1.. {{ variable X[t] in 1..{STATES} }}
X[1] ~ first
for t in 2.. {{ X[t] | X[t - 1] ~ move[X[t - 1]] }}
"""
CATEGORICAL = f"""{CHAIN}
for k in 1..{STATES} {{ parameter emit[k] ~ dirichlet({", ".join("1" * SYMBOLS)}) }}
for t in 1.. {{ variable Y[t] in 0..{SYMBOLS - 1}; Y[t] | X[t] ~ emit[X[t]] }}
"""
GAUSSIAN = f"""{CHAIN}
for k in 1..{STATES} {{ parameter mean[k] ~ uniform(-100, 100); parameter std[k] ~ uniform(0, 100) }}
for t in 1.. {{ variable Y[t] in real; Y[t] | X[t] ~ normal(mean[X[t]], std[X[t]]) }}
"""


def simulated(gaussian, lengths, separation=1.5):
    random, total = np.random.default_rng(0), sum(lengths)
    path = (random.integers(1, STATES, size=total) * (random.random(total) < 0.15)).cumsum() % STATES
    if gaussian:
        readings = random.normal(separation * path, 0.7 + 0.1 * path)
    else:
        readings = np.where(random.random(total) < 0.5, path, random.integers(SYMBOLS, size=total))
    table = {"id": np.arange(len(lengths)).repeat(lengths), "Y": readings}
    return ddc.dataset(table, case="id"), readings[:, None]


def arrays(fit):
    found = {}
    for name, estimate in fit.parameters().items():
        found.setdefault(name.partition("[")[0], []).append(estimate.mean)
    return {
        name: np.reshape(values, (STATES, -1) if name != "first" else -1) for name, values in found.items()
    }


def peer(at):
    settings = {"n_iter": 1, "init_params": "", "implementation": "scaling"}
    if "emit" in at:
        model = hmm.CategoricalHMM(STATES, n_features=SYMBOLS, **settings)
        model.emissionprob_ = at["emit"]
    else:
        model = hmm.GaussianHMM(STATES, covars_prior=0, covars_weight=0, **settings)
        model.means_, model.covars_ = at["mean"], at["std"] ** 2
    model.startprob_, model.transmat_ = at["first"], at["move"]
    return model


def counted(monkeypatch, name):
    """The calls of one way to count a slice's entries."""
    calls, method = [], getattr(chain_counts, name)
    monkeypatch.setattr(chain_counts, name, lambda *given: calls.append(1) or method(*given))
    return calls


@pytest.mark.parametrize("lengths", [[5000], [1, 2, 37, 60] * 50], ids=["one case", "many"])
@pytest.mark.parametrize("text", [CATEGORICAL, GAUSSIAN], ids=["categorical", "gaussian"])
def test_a_step_of_em_is_hmmlearns(text, lengths, monkeypatch):
    table, readings = simulated(text == GAUSSIAN, lengths)
    calls = counted(monkeypatch, "_expected")
    for module in ("em", "baum_welch"):  # Rivals would overtake each other between the two fits.
        monkeypatch.setattr(f"ddcompile.learning.{module}.STARTS", 1)
    order = "mean[X]" if text == GAUSSIAN else "P(Y=0 | X)"
    before, after = (
        ddc.learn(ddc.parse(text), table, method="em", iterations=steps, seed=0, order_by=order)
        for steps in (12, 13)
    )
    assert calls and not after.converged
    theirs, ours = peer(arrays(before)), arrays(after)
    gain = -theirs.score(readings, lengths)
    gain += theirs.fit(readings, lengths).score(readings, lengths)
    assert after.diagnostics["objective"] - before.diagnostics["objective"] == pytest.approx(gain, abs=1e-7)
    assert ours["first"] == pytest.approx(theirs.startprob_, abs=1e-9)
    assert ours["move"] == pytest.approx(theirs.transmat_, abs=1e-9)
    if text == GAUSSIAN:
        assert ours["mean"] == pytest.approx(theirs.means_, abs=1e-9)
        assert ours["std"].ravel() == pytest.approx(np.sqrt(theirs.covars_).ravel(), abs=1e-9)
    else:
        assert ours["emit"] == pytest.approx(theirs.emissionprob_, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("text", [CATEGORICAL, GAUSSIAN], ids=["categorical", "gaussian"])
def test_a_million_steps_give_back_what_made_them(text):
    table, _ = simulated(text == GAUSSIAN, [1_000_000], 2.0)
    fit = ddc.learn(ddc.parse(text), table, method="em", seed=0)
    found = arrays(fit)
    assert fit.converged
    assert found["move"] == pytest.approx(0.05 + 0.8 * np.eye(STATES), abs=0.005)
    if text == GAUSSIAN:
        assert np.sort(found["mean"].ravel()) == pytest.approx([0, 2, 4, 6], abs=0.01)


@pytest.mark.slow
def test_gibbs_on_the_slice_agrees_with_nuts_on_the_circuit(monkeypatch):
    rows = "; ".join(f"{k + 1}: normal({2 * k}, {0.7 + 0.1 * k})" for k in range(STATES))
    model = ddc.parse(f"{CHAIN}for t in 1.. {{ variable Y[t] in real; Y[t] | X[t] ~ {{ {rows} }} }}")
    table, _ = simulated(True, [1000, 1500, 500], 2.0)
    calls = counted(monkeypatch, "_sampled")
    ours, theirs = (ddc.learn(model, table, method=method, seed=0) for method in ("gibbs", "nuts"))
    assert calls and ours.converged and theirs.converged
    for name, estimate in theirs.parameters().items():
        assert ours.parameters()[name].mean == pytest.approx(estimate.mean, abs=0.25 * estimate.std)
        assert ours.parameters()[name].std == pytest.approx(estimate.std, rel=0.2)


@pytest.mark.parametrize(
    "prior, reading",
    [
        ("normal(2, 3)", "real; Y[t] | X[t] ~ normal(m[X[t]], s)"),
        pytest.param("gamma(2, 0.3)", "count; Y[t] | X[t] ~ poisson(m[X[t]])", marks=pytest.mark.slow),
    ],
    ids=["normal", "counts"],
)
def test_gibbs_on_readings_of_any_kind_agrees_with_nuts(prior, reading, tmp_path):
    model = ddc.parse(f"""
        parameter m[0], m[1] ~ {prior}; parameter s ~ gamma(3, 2)
        for t in 1.. {{ variable X[t] in 0..1; variable Y[t] in {reading} }}
        X[1] ~ uniform
        for t in 2.. {{ X[t] | X[t - 1] ~ dirichlet(1) }}""")
    random = np.random.default_rng(0)
    readings = random.poisson(1 + 12 * (np.arange(40) // 8 % 2)) * np.where(
        random.random(40) < 0.1, np.nan, 1
    )
    table = ddc.dataset({"id": np.arange(40) // 15, "Y": readings}, case="id")
    ours, theirs = (ddc.learn(model, table, method=m, seed=0, order_by="m[X]") for m in ("gibbs", "nuts"))
    assert ours.method == "gibbs" and ours.converged and not ours.exact
    for name, estimate in theirs.parameters().items():
        assert ours.parameters()[name].mean == pytest.approx(estimate.mean, abs=0.2 * estimate.std)
        assert ours.parameters()[name].std == pytest.approx(estimate.std, rel=0.2)
    ours.save(tmp_path / "fit.ddf")
    again = ddc.load_fit(tmp_path / "fit.ddf")
    assert str(again) == str(ours)
    assert again.marginal_likelihood().log == pytest.approx(theirs.marginal_likelihood().log, abs=0.15)


def two_levels(priors):
    model = ddc.parse(f"""
        {priors}
        for t in 1.. {{ variable X[t] in 0..1; variable Y[t] in real; Y[t] | X[t] ~ normal(m + 3 * X[t], 1) }}
        X[1] ~ uniform
        for t in 2.. {{ X[t] | X[t - 1] ~ uniform }}""")
    readings = np.random.default_rng(0).normal(3 * (np.arange(30) % 2))
    return model, readings, ddc.dataset({"id": np.zeros(30, int), "Y": readings}, case="id")


def test_the_marginal_likelihood_of_a_chain_that_is_long_enough_for_gibbs(monkeypatch):
    monkeypatch.setattr("ddcompile.learning.path_gibbs.FEWEST_STEPS", 1)
    model, readings, table = two_levels("parameter m ~ normal(0, 1)")
    fit = ddc.learn(model, table, seed=0)
    m, step = np.linspace(-4, 4, 801, retstep=True)
    mixture = (stats.norm.pdf(readings[:, None], m) + stats.norm.pdf(readings[:, None], m + 3)) / 2
    assert fit.method == "gibbs"
    expected = np.log(mixture.prod(axis=0) @ stats.norm.pdf(m) * step)
    assert fit.marginal_likelihood().log == pytest.approx(expected, abs=0.05)


def test_gibbs_on_a_chain_finds_the_moments_that_do_not_exist():
    model, _, table = two_levels("parameter m, unread ~ student_t(2, 0, 1)")
    found = ddc.learn(model, table, method="gibbs", iterations=300, seed=0).parameters()
    assert found["m"].std < 1 and found["unread"].std == np.inf


@pytest.mark.slow
def test_a_long_chain_of_normal_readings_is_sampled_by_gibbs():
    fit = ddc.learn(ddc.parse(GAUSSIAN), simulated(True, [100_000], 3.0)[0], seed=0, order_by="mean[X]")
    assert fit.method == "gibbs" and fit.converged
    for state in range(STATES):
        low, high = fit.parameters()[f"mean[{state + 1}]"].interval(0.999)
        assert low < 3 * state < high < low + 0.06


@pytest.mark.parametrize("gaussian", [False, True], ids=["categorical", "gaussian"])
def test_a_vague_first_step_does_not_decide_the_labels(gaussian):
    """The classes are close and sharply known. One case says little about `first`, whose draws vary far more."""
    readings = ("parameter m[k] ~ normal(0, 10)", "real; Y[t] | X[t] ~ normal(m[X[t]], 0.1)")
    if not gaussian:
        readings = ("parameter m[k] ~ dirichlet(1, 1)", "0..1; Y[t] | X[t] ~ m[X[t]]")
    model = ddc.parse(f"""
        parameter first ~ dirichlet(1, 1)
        for k in 1..2 {{ {readings[0]} }}
        for t in 1.. {{ variable X[t] in 1..2; variable Y[t] in {readings[1]} }}
        X[1] ~ first
        for t in 2.. {{ X[t] | X[t - 1] ~ {{ 1: [0.99, 0.01]; 2: [0.01, 0.99] }} }}
    """)
    random = np.random.default_rng(0)
    truth = np.array([0.4, 0.6])[(random.random(6000) < 0.01).cumsum() % 2]
    values = random.normal(truth, 0.1) if gaussian else (random.random(6000) < truth).astype(int)
    table = ddc.dataset({"id": np.zeros(6000, int), "Y": values}, case="id")
    fit = ddc.learn(model, table, method="gibbs", seed=0)
    estimates = [estimate for name, estimate in fit.parameters().items() if name.startswith("m")]
    assert sorted(estimate.mean for estimate in estimates)[:: len(estimates) - 1] == pytest.approx(
        [0.4, 0.6], abs=0.03
    )
    assert max(estimate.std for estimate in estimates) < (0.003 if gaussian else 0.02)
