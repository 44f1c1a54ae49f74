"""Queries and batches on networks with inputs and measured variables, against sums written out with SciPy."""

import itertools
import math
import pickle

import numpy as np
import pytest
from scipy import special, stats

import ddcompile as ddc

MODEL = ddc.parse("""
input Dose in real
input Site in {a, b}
variable C in {x, y}
variable D in {no, yes}
variable Y, Z in real
variable K in count
C | Site ~ { a: [0.3, 0.7]; b: [0.6, 0.4] }
D | Dose, C ~ { x: bernoulli(logistic(Dose)); y: bernoulli(logistic(2 * Dose - 1)) }
Y | C ~ { x: normal(0, 0.1); y: normal(3, 2) }
K | D ~ { no: poisson(2); yes: poisson(9) }
Z | Y, C ~ { x: normal(Y, 1); y: normal(-Y, 0.5) }
""")
CIRCUIT = MODEL.compile()
Y = stats.norm([0, 3], [0.1, 2])
K = stats.poisson([2, 9])


def log_joint(row):
    """Of the row with C and D, on those axes. A row without a dose has D uniform."""
    logs = np.log([[0.3], [0.7]] if row["Site"] == "a" else [[0.6], [0.4]]) + np.zeros(2)
    odds = np.array([row["Dose"], 2 * row["Dose"] - 1]) if "Dose" in row else np.zeros(2)
    logs += special.log_expit(odds[:, None] * [-1, 1])
    if "Y" in row:
        logs += Y.logpdf(row["Y"])[:, None]
    if "Z" in row:
        logs += stats.norm.logpdf(row["Z"], [row["Y"], -row["Y"]], [1, 0.5])[:, None]
    if "K" in row:
        logs += K.logpmf(row["K"])
    if "C" in row:
        logs[int(row["C"] == "x")] = -np.inf
    return logs


def mixture(weights, members):
    mean = weights @ members.mean()
    return mean, math.sqrt(weights @ (members.var() + (members.mean() - mean) ** 2))


ROWS = [
    {"Site": site} | dose | measured | count
    for site in "ab"
    for dose, count in [
        ({}, {}),
        ({"Dose": 0.5}, {}),
        ({"Dose": -2.0}, {"K": 4}),
        ({"Dose": 900.0}, {"K": 0}),
    ]
    for measured in [{}, {"Y": 0.02}, {"Y": 1.0, "Z": -0.5}, {"Y": 1e4}, {"Y": 50.0, "C": "x"}]
]


def table_of(rows):
    return {name: [row.get(name) for row in rows] for name in MODEL.variables}


def test_queries_and_batches_agree_with_the_sum():
    batch = CIRCUIT.batch(table_of(ROWS))
    assert batch.exact and batch.converged and batch.targets == ("C", "D", "Y", "Z", "K")
    for number, row in enumerate(ROWS):
        logs = log_joint(row)
        total, joint = special.logsumexp(logs), special.softmax(logs)
        posterior = CIRCUIT.given(row)
        assert posterior.exact and posterior.evidence == row
        assert [posterior.log_evidence, batch.log_evidence[number]] == pytest.approx(
            [total] * 2, abs=1e-9, rel=1e-12
        )
        for found in posterior.marginal("C").probabilities, batch.marginal("C")[number]:
            np.testing.assert_allclose(found, joint.sum(axis=1), rtol=1e-6)
        expected = {"Y": (row["Y"], 0) if "Y" in row else mixture(joint.sum(axis=1), Y)}
        if "Dose" in row:
            expected["K"] = (row["K"], 0) if "K" in row else mixture(joint.sum(axis=0), K)
            np.testing.assert_allclose(batch.marginal("D")[number], joint.sum(axis=0), rtol=1e-6)
        else:
            assert np.isnan([*batch.marginal("D")[number], batch.mean("K")[number]]).all()
            assert not {"D", "K", "Dose"} & posterior.marginals().keys()
        for name, moments in expected.items():
            assert (batch.mean(name)[number], batch.std(name)[number]) == pytest.approx(moments)
            assert (posterior.marginal(name).mean, posterior.marginal(name).std) == pytest.approx(moments)
        assert batch.map()["C"][number] == posterior.map()["C"]


def test_an_input_adds_nothing_and_a_density_may_pass_one():
    assert CIRCUIT.given({"Site": "a", "Dose": 3}).log_evidence == 0
    assert CIRCUIT.given({"Site": "b", "Y": 0}).log_evidence == pytest.approx(math.log(Y.pdf(0) @ [0.6, 0.4]))
    assert CIRCUIT.given({"Site": "b", "Y": 0}).log_evidence > 0
    assert CIRCUIT.batch({"Site": ["a", None]}).log_evidence == pytest.approx([0, 0])


def test_likelihoods_keep_their_scale():
    posterior = CIRCUIT.given({"Site": "a", "C": {"x": 4, "y": 2}, "Y": 0.2})
    assert posterior.log_evidence == pytest.approx(math.log(Y.pdf(0.2) @ [1.2, 1.4]))


def test_predictive_distributions():
    posterior = CIRCUIT.given({"Site": "a", "Dose": 0.5})
    joint = np.exp(log_joint(posterior.evidence))
    real, count = posterior.marginal("Y"), posterior.marginal("K")
    assert real.exact and count.exact
    assert [Y.cdf(end) @ [0.3, 0.7] for end in (*real.interval(0.9), real.median)] == pytest.approx(
        [0.05, 0.95, 0.5]
    )
    masses = K.pmf(np.arange(80)[:, None]) @ joint.sum(axis=0)
    assert [count[k] for k in range(80)] == pytest.approx(masses, rel=1e-9, abs=0)
    assert (*count.interval(), count.median) == tuple(masses.cumsum().searchsorted([0.025, 0.975, 0.5]))
    assert sum(count.values()) == pytest.approx(1)
    assert 2.5 not in count and "K" in str(posterior) and "mean 2.1" in str(real)
    assert posterior.expectation("Y") == pytest.approx(2.1)
    assert "Y" in posterior.render().source
    assert "MAP sub-circuit" in CIRCUIT.render(evidence={"Site": "a", "Y": 0}).source


def test_events_about_measurements():
    posterior = CIRCUIT.given({"Site": "a", "Dose": 0.5})
    joint = np.exp(log_joint(posterior.evidence))
    assert posterior.probability("K > 2 and Y < 1") == pytest.approx(Y.cdf(1) @ joint @ K.sf(2))
    assert posterior.probability("K <= 2.5 or K == 7") == pytest.approx(joint.sum(0) @ (K.cdf(2) + K.pmf(7)))
    assert posterior.probability("Y > 0 and Y < Dose") == pytest.approx((Y.cdf(0.5) - Y.cdf(0)) @ [0.3, 0.7])
    assert posterior.probability("Y > 40") == pytest.approx(0.7 * Y.sf(40)[1], rel=1e-9, abs=0)
    assert posterior.probability({"K": 0, "C": "x"}) == pytest.approx(joint[0] @ K.pmf(0))


def test_samples_reach_the_children_of_measurements():
    drawn = CIRCUIT.given({"Site": "a", "Dose": 0.5, "K": 4}).sample(20_000, seed=0)
    joint = special.softmax(log_joint({"Site": "a", "Dose": 0.5, "K": 4}))
    second = drawn["C"] == "y"
    assert second.mean() == pytest.approx(joint[1].sum(), abs=0.012)
    assert stats.kstest(drawn["Y"][second], "norm", (3, 2)).pvalue > 1e-3
    assert stats.kstest((drawn["Z"] + drawn["Y"])[second], "norm", (0, 0.5)).pvalue > 1e-3
    assert drawn["K"].dtype.kind == "i" and set(drawn["K"]) == {4}
    assert list(CIRCUIT.given({"Site": "a"}).sample(0)) == ["Site", "C", "Y", "Z"]


def test_targets_pickles_and_frames():
    row = {"Site": "a", "Y": 0.1, "Z": 0.0}
    expected = special.softmax(log_joint(row)).sum(axis=1)
    for circuit in MODEL.compile(targets=["C"]), MODEL.compile(observed=["Site", "Y"]), CIRCUIT:
        circuit = pickle.loads(pickle.dumps(circuit))
        posterior = pickle.loads(pickle.dumps(circuit.given(row)))
        np.testing.assert_allclose(posterior.marginal("C").probabilities, expected)
        np.testing.assert_allclose(circuit.batch(table_of([row]), ["C"]).marginal("C")[0], expected)
    table = CIRCUIT.batch({"Site": ["a"]}, ["Y", "C"]).to_arrow(map=True)
    assert table.column_names == ["log_evidence", "mean(Y)", "std(Y)", "C=x", "C=y", "map(C)"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CIRCUIT.given({"Site": "a", "K": 1}), "K depends on Dose"),
        (lambda: CIRCUIT.given({"Site": "a"}).marginal("D"), "D depends on Dose"),
        (lambda: CIRCUIT.given().marginal("Dose"), "Dose is an input"),
        (lambda: CIRCUIT.given({"Site": {"a", "b"}}), "Site is an input"),
        (lambda: CIRCUIT.given({"Dose": "much"}), "finite number"),
        (lambda: CIRCUIT.given({"Dose": {1: 2}}), "finite number"),
        (lambda: CIRCUIT.given({"Site": "a"}).joint(["C", "Y"]), "Y is measured"),
        (lambda: CIRCUIT.given({"Site": "a"}).probability("Y * Y > 1"), "compare one linear combination"),
        (lambda: CIRCUIT.given({"Site": "a"}).probability({"Y": 1}), "no one value"),
        (lambda: CIRCUIT.batch({"Site": ["a", None], "Y": [1, 2]}), "row 2, column 'Site'"),
        (lambda: CIRCUIT.batch({"Site": ["a"]}).marginal("Y"), "mean and std"),
        (lambda: ddc.kl(MODEL, MODEL), "needs a discrete network"),
        (lambda: ddc.kl(*[CIRCUIT.given({"Site": "a"})] * 2), "needs a discrete network"),
        (lambda: ddc.kl(*[CIRCUIT.given({"Site": "a"}).marginal("Y")] * 2), "no KL"),
        (lambda: CIRCUIT.save("never.ac"), "needs a discrete network"),
        (lambda: MODEL.relax(100).compile(), "needs a discrete network"),
        (MODEL.family, "needs a discrete network"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ddc.Error, match=message):
        call()


def test_a_measurement_outside_its_support_is_impossible():
    circuit = ddc.parse("input N in count\nvariable K in count\nK | N ~ binomial(N, 0.5)").compile()
    with pytest.raises(ddc.ImpossibleEvidenceError, match="K=4"):
        circuit.given({"N": 3, "K": 4})
    assert circuit.batch({"N": [3, 3], "K": [4, 3]}).log_evidence == pytest.approx([-np.inf, math.log(1 / 8)])


def test_an_input_at_which_a_row_is_no_distribution_is_located():
    circuit = ddc.parse("input T in real\nvariable K in count\nK | T ~ poisson(T)").compile()
    with pytest.raises(ddc.EvidenceError, match="with T=-1"):
        circuit.given({"T": -1}).marginal("K")
    with pytest.raises(ddc.DataError, match="row 3: with T=-1"):
        circuit.batch({"T": [1, 1, -1], "K": [0, 1, 2]})


def test_factors_beside_measurements_are_normalised():
    circuit = ddc.parse("""
        variable A, B in {0, 1}
        variable Y in real
        factor A, B ~ { 0, 0: 1; 0, 1: 2; 1, 0: 3; 1, 1: 4 }
        Y | B ~ normal(B, 1)
    """).compile()
    expected = math.log(stats.norm.pdf(0.3, [0, 1]) @ [0.4, 0.6])
    assert circuit.given({"Y": 0.3}).log_evidence == pytest.approx(expected)
    assert circuit.batch({"Y": [0.3]}).log_evidence == pytest.approx([expected])


BETA_BINOMIAL = ddc.parse("""
input N in count
parameter p ~ beta(2, 5)
variable K, L in count
K | N ~ binomial(N, p)
L | N ~ binomial(N, p)
""")


def test_a_beta_binomial():
    posterior = BETA_BINOMIAL.compile().given({"N": 10, "K": 7})
    assert posterior.exact
    assert posterior.log_evidence == pytest.approx(stats.betabinom.logpmf(7, 10, 2, 5), abs=1e-3)
    expected, predictive = stats.betabinom(10, 9, 8), posterior.marginal("L")
    assert not predictive.exact and "approximate" in str(posterior)
    assert (predictive.mean, predictive.std) == pytest.approx((expected.mean(), expected.std()), abs=0.02)
    assert [predictive[0], predictive[11]] == pytest.approx([expected.pmf(0), 0], rel=0.01)
    assert posterior.probability("L >= 9") == pytest.approx(expected.sf(8), rel=0.01)
    drawn = posterior.sample(20_000, seed=1)["L"]
    assert (drawn.mean(), drawn.std()) == pytest.approx((expected.mean(), expected.std()), abs=0.05)


def test_a_batch_with_parameters_is_exact_for_few_rows_and_marked_for_many():
    circuit = BETA_BINOMIAL.compile()
    for sizes, exact in ([4], True), (range(1, 36), False):
        n, k = np.array([(n, k) for n, k in itertools.product(sizes, range(36)) if k <= n]).T
        batch = circuit.batch({"N": n, "K": k}, [])
        assert batch.exact == exact
        trusted = ~batch.unconverged
        assert trusted.mean() > 0.8
        expected = stats.betabinom.logpmf(k, n, 2, 5)
        assert batch.log_evidence[trusted] == pytest.approx(expected[trusted], abs=0.01 if exact else 0.3)


@pytest.mark.parametrize("other", ["[0.5, 0.5]", "dirichlet(1, 1)", "bernoulli(p * p)"])
def test_a_probability_below_any_float_is_still_possible(other):
    circuit = ddc.parse(f"""
        input X in real; parameter p ~ beta(1, 1)
        variable C in 1..3; variable D in {{no, yes}}
        C ~ uniform
        D | X, C ~ {{ 1: bernoulli(logistic(X)); 2: bernoulli(logistic(X + 1)); 3: {other} }}
    """).compile()
    posterior = circuit.given({"X": 800, "D": "no", "C": {1, 2}})
    assert posterior.marginal("C")[1] == pytest.approx(special.expit(1))
    assert posterior.log_evidence == pytest.approx(np.logaddexp(-800, -801) - math.log(3))
    share = 2 / 3 if "p" in other else 1 / 2
    assert circuit.given({"X": 800, "D": "no"}).log_evidence == pytest.approx(math.log(share / 3), abs=1e-3)


def test_a_measurement_that_overflows_is_not_called_impossible():
    with pytest.raises(ddc.EvidenceError, match=r"Y=1e\+200 .* past the range of floats"):
        CIRCUIT.given({"Site": "a", "Y": 1e200})
    with pytest.raises(ddc.DataError, match=r"row 2.*past the range of floats"):
        CIRCUIT.batch({"Site": ["a", "a"], "Y": [1, -1e300]})


@pytest.mark.parametrize(
    ("domain", "row", "mean"),
    [
        ("real", "lognormal(m, 1)", math.exp(5)),
        ("count", "poisson(exp(m))", math.exp(4.5)),
        ("real", "normal(m + X, 1)", 2),
        ("real", "student_t(3, m + X, 1)", 2),
        ("real", "uniform(-1, 3 * p)", 0.4),
        ("real", "beta(p, 1 - p)", 0.6),
        ("real", "gamma(X, p)", 4),
        ("real", "exponential(p)", 2),
        ("real", "half_normal(p)", 0.6 * math.sqrt(2 / math.pi)),
        ("count", "geometric(p)", 1),
        ("count", "binomial(5, p)", 3),
        ("count", "negative_binomial(p, 2)", 0.6),
    ],
)
def test_an_exact_posterior_has_exact_expectations(domain, row, mean):
    other = "normal(7, 1)" if domain == "real" else "poisson(7)"
    circuit = ddc.parse(f"""
        input X in real; parameter m ~ normal(0, 3); parameter p ~ beta(3, 2)
        variable C in 1..2; variable Y in {domain}
        C ~ [0.75, 0.25]
        Y | X, C ~ {{ 1: {row}; 2: {other} }}
    """).compile()
    assert circuit.given({"X": 2, "C": 1}).expectation("Y") == pytest.approx(mean, rel=2e-3)
    assert circuit.given({"X": 2}).expectation("Y") == pytest.approx(0.75 * mean + 1.75, rel=2e-3)


def test_a_row_that_only_the_draws_rule_out_has_not_converged():
    values = np.append(np.linspace(0.1, 0.5, 40), [1e6, -1])
    bounded = ddc.parse("parameter t ~ lognormal(0, 1); variable Y in real; Y ~ uniform(0, t)")
    batch = bounded.compile().batch({"Y": values})
    assert batch.impossible[40]
    assert np.flatnonzero(batch.unconverged).tolist() == [40, 41]
    positive = ddc.parse("parameter t ~ normal(0, 1); variable Y in real; Y ~ lognormal(t, 5)")
    batch = positive.compile().batch({"Y": values})
    assert batch.impossible[41]
    assert batch.converged


def test_a_circuit_names_its_strategies():
    circuit = ddc.parse("""
        input X in real; parameter rate ~ gamma(2, 1); parameter slope ~ normal(0, 1)
        variable K in count; variable Y in real
        K ~ poisson(rate); Y | X ~ normal(slope * X, 1)
    """).compile()
    assert "by quadrature: slope" in str(circuit)
    assert "by conjugacy: rate" in str(circuit)


def test_the_entropy_is_that_of_the_discrete_variables():
    assert CIRCUIT.given({"Site": "a"}).entropy() == pytest.approx(stats.entropy([0.3, 0.7]))


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("count; Y ~ negative_binomial(3, 1e15)", stats.poisson.logpmf(2, 3)),
        ("count; Y ~ negative_binomial(3, 2e4)", stats.nbinom.logpmf(2, 2e4, 2e4 / (3 + 2e4))),
        ("real; Y ~ student_t(1e15, 0, 1)", stats.norm.logpdf(2)),
        ("real; Y ~ student_t(3e4, 0, 1)", stats.t.logpdf(2, 3e4)),
    ],
)
def test_a_density_near_its_limit_keeps_its_digits(declared, expected):
    circuit = ddc.parse(f"variable Y in {declared}").compile()
    assert circuit.given({"Y": 2}).log_evidence == pytest.approx(expected, abs=1e-9)


def test_an_equation_with_known_parents_lists_its_values():
    model = ddc.parse("variable X in real; X ~ normal(0, 1); variable A in 0..1; A ~ [0.3, 0.7]; Y = X + A")
    marginal = model.compile().given({"X": 1}).marginal("Y")
    assert marginal.points.tolist() == [1, 2]
    assert marginal.probabilities == pytest.approx([0.3, 0.7])


def test_a_count_past_any_integer_has_quantiles():
    model = ddc.parse("input X in real; variable C in count; C | X ~ negative_binomial(exp(X), 3)")
    marginal = model.compile().given({"X": 75}).marginal("C")
    assert marginal.median == pytest.approx(stats.gamma.median(3) / 3 * math.exp(75), rel=1e-6)
    assert str(marginal)


def test_a_printed_density_has_bins_of_one_width():
    model = ddc.parse("parameter r ~ gamma(3, 2); variable K in count; K ~ poisson(r)")
    lines = [line.split() for line in str(model.compile().given().marginal("r")).splitlines()[1:25]]
    lows, highs, shares = (np.array([float(line[place]) for line in lines]) for place in (0, 2, 3))
    assert np.ptp(highs - lows) < 0.02
    assert shares == pytest.approx(np.diff(stats.gamma.cdf([lows, highs], 3, scale=0.5), axis=0)[0], abs=5e-3)


@pytest.mark.parametrize(
    ("row", "ends"),
    [
        ("normal(1e9, 1e-3)", stats.norm(1e9, 1e-3).interval(0.95)),
        ("beta(0.01, 0.01)", (0, 1)),
        ("gamma(0.001, 1)", (0, 0)),
    ],
)
def test_quantiles_keep_their_digits_and_their_support(row, ends):
    circuit = ddc.parse(f"input G in 1..2; variable Y in real; Y ~ {row}").compile()
    low, high = circuit.given().marginal("Y").interval()
    assert (low, high) == pytest.approx(ends, abs=2e-6, rel=0)
    assert low >= 0
    assert high <= 1 or row.startswith("normal")


def test_an_event_may_give_a_discrete_parameter_a_state():
    posterior = (
        ddc.parse("""
        parameter t in {lo, mid, hi} ~ [0.2, 0.3, 0.5]; variable A in 0..1
        A ~ bernoulli(0.9 if t == hi else 0.1)
    """)
        .compile()
        .given()
    )
    assert posterior.probability({"t": "hi", "A": 1}) == pytest.approx(0.45)
    assert posterior.probability({"t": {"lo", "hi"}}) == pytest.approx(0.7)


def test_an_event_between_two_close_numbers():
    posterior = ddc.parse("input G in 1..2; variable Y in real; Y ~ normal(1e9, 1e-3)").compile().given()
    assert posterior.probability("1e9 - 0.001 < Y <= 1e9 + 0.001") == pytest.approx(0.6827, abs=2e-4)
    assert posterior.probability("Y > 1e9 + 0.001 or Y == 1e9") == pytest.approx(0.1587, abs=2e-4)


def test_a_share_may_be_very_near_one():
    model = ddc.parse("parameter b ~ gamma(2, 20); variable Y in real; Y ~ beta(1, b)")
    share = 1 - 2**-45
    assert ddc.learn(model, {"Y": [share]}).parameters()["b"].mean == pytest.approx(
        3 / (20 + 45 * math.log(2)), rel=0.02
    )


def test_a_measurement_without_spread_is_refused():
    circuit = ddc.parse("input X in real; variable Y in real; Y | X ~ normal(1, X)").compile()
    with pytest.raises(ddc.EvidenceError, match="with X=0, the row of Y gives normal an argument"):
        circuit.given({"X": 0, "Y": 1})
    with pytest.raises(ddc.DataError, match="row 2: with X=0"):
        circuit.batch({"X": [1, 0], "Y": [1, 1]})
