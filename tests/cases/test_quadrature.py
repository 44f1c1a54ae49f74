"""The accuracy promise on seeded random problems, against SciPy's distributions and quadrature.

Pseudo-counts run from 0.1 to 1e6, and probabilities down to 1e-12. The slow tests take many more seeds.
"""

import itertools
import math

import numpy as np
import pytest
from scipy import integrate, special, stats

import ddcompile as ddc

COIN = "variable X in {no, yes}; "
seeds = pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]
)


def within_promise(expected):
    return pytest.approx(expected, rel=0.01, abs=0)


def random_beta(random, least=0.1, most=1e6):
    return stats.beta(*(float(f"{count:.3g}") for count in np.exp(random.uniform(*np.log([least, most]), 2))))


def declared(**priors):
    return "".join(f"parameter {name} ~ beta{prior.args}; " for name, prior in priors.items())


def prior_of(text):
    return ddc.parse(f"{text}; variable Z in 0..1; Z ~ uniform").compile().given()


def threshold(prior, mass, lower):
    """Near the one that leaves this mass in a tail, with few enough digits to be typed."""
    edge = float(f"{prior.ppf(mass) if lower else prior.isf(mass):.12g}")
    return min(max(edge, 1e-290), 1 - 1e-9)


def over_prior(prior, function):
    """E[function(p)], by the trapezoid rule along the logit of the prior's quantile."""
    logits = np.linspace(-45, 45, 9001)
    shares = special.expit(-np.abs(logits))
    points = np.where(logits < 0, prior.ppf(shares), prior.isf(shares))
    return integrate.trapezoid(function(points) * shares * (1 - shares), logits)


@seeds
def test_tails(seed):
    random = np.random.default_rng(seed)
    prior = random_beta(random)
    posterior = prior_of(declared(p=prior))
    for mass in 10 ** -random.uniform(0.3, 12, 3):
        low, high = threshold(prior, mass, True), threshold(prior, mass, False)
        assert posterior.probability(f"p < {low}") == within_promise(prior.cdf(low))
        assert posterior.probability(f"p >= {high}") == within_promise(prior.sf(high))


@seeds
def test_evidence_that_points_at_a_tail(seed):
    random = np.random.default_rng(seed)
    prior = random_beta(random)
    (a, b), edge = prior.args, threshold(prior, 10 ** -random.uniform(2, 12), True)
    false_alarm = float(f"{prior.cdf(edge) * random.uniform(0.2, 5):.3g}")
    rows = f"False: [1 - {false_alarm}, {false_alarm}]; True: [0, 1]"
    posterior = ddc.parse(f"{declared(p=prior)} Rare = p < {edge}; {COIN} X | Rare ~ {{ {rows} }}").compile()
    posterior = posterior.given({"X": "yes"})

    def moment(power):
        tilted = stats.beta(a + power, b)
        return prior.moment(power) * (tilted.cdf(edge) + false_alarm * tilted.sf(edge))

    mean = moment(1) / moment(0)
    assert posterior.marginal("Rare")[True] == within_promise(prior.cdf(edge) / moment(0))
    assert posterior.log_evidence == pytest.approx(math.log(moment(0)), abs=0.01)
    assert posterior.marginal("p").mean == pytest.approx(
        mean, abs=0.01 * math.sqrt(moment(2) / moment(0) - mean**2)
    )


@seeds
def test_a_truncated_prior(seed):
    random = np.random.default_rng(seed)
    prior = random_beta(random)
    (a, b), edge = prior.args, threshold(prior, 10 ** -random.uniform(0.05, 12), False)
    found = prior_of(f"{declared(p=prior)} constraint p > {edge}").marginal("p")
    ends = prior.isf(prior.sf(edge) * np.array([0.975, 0.025]))
    points = prior.isf(prior.sf(edge) * (np.arange(200_000) + 0.5) / 200_000)
    mean = prior.mean() * stats.beta.sf(edge, a + 1, b) / prior.sf(edge)
    assert found.mean == pytest.approx(mean, abs=0.01 * points.std())
    assert found.interval() == pytest.approx(ends, abs=0.05 * points.std())


@seeds
def test_narrow_bands(seed):
    random = np.random.default_rng(seed)
    prior = random_beta(random, 0.5)
    centre = float(f"{prior.ppf(random.uniform(0.01, 0.99)):.9g}")
    half = float(f"{min(prior.std(), centre, 1 - centre) * 10 ** -random.uniform(2, 6):.3g}")
    posterior = prior_of(declared(p=prior))
    for band in (f"abs(p - {centre}) < {half}", f"(p - {centre}) * (p - {centre}) < {half} ^ 2"):
        assert posterior.probability(band) == within_promise(2 * half * prior.pdf(centre))


@seeds
def test_narrow_peaks(seed):
    random = np.random.default_rng(seed)
    prior = random_beta(random, 0.5, 1e4)
    centre = float(f"{prior.ppf(random.uniform(0.05, 0.95)):.9g}")
    width = float(f"{min(prior.std(), centre, 1 - centre) * 10 ** -random.uniform(2, 5):.3g}")
    shape, area = [
        ("exp(-{}^2)", math.sqrt(math.pi)),
        ("max(0, 1 - abs({}))", 1),
        ("1 / (1 + {}^4)", math.pi / 2**0.5),
    ][seed % 3]
    peak = 0.9 * area * width * prior.pdf(centre)
    floor = float(f"{peak * random.uniform(0.1, 2):.3g}")
    rate = f"({floor} + 0.9 * {shape.format(f'((p - {centre}) / {width})')})"
    circuit = ddc.parse(f"{declared(p=prior)} {COIN} X ~ [1 - {rate}, {rate}]").compile()
    assert circuit.given().marginal("X")["yes"] == within_promise(floor + peak)
    found = circuit.given({"X": "yes"}).marginal("p")
    assert found.mean == pytest.approx(
        (floor * prior.mean() + peak * centre) / (floor + peak), abs=0.01 * found.std
    )


@seeds
def test_one_parameter_above_another(seed):
    random = np.random.default_rng(seed)
    first = random_beta(random, 0.1, 1e6) if seed % 2 else random_beta(random, 0.1, 30)
    # The second lies anywhere from on top of the first to far in its tail.
    total = float(np.exp(random.uniform(0, 12)))
    mean = float(np.clip(first.isf(10 ** -random.uniform(0.2, 10)), 1e-5, 0.99))
    second = stats.beta(float(f"{max(mean * total, 0.1):.4g}"), float(f"{max((1 - mean) * total, 1):.4g}"))
    narrow, other = (first, second.cdf) if first.std() < second.std() else (second, first.sf)
    posterior = prior_of(declared(a=first, b=second))
    assert posterior.probability("a > b") == within_promise(over_prior(narrow, other))


@seeds
def test_a_narrow_band_between_two_parameters(seed):
    random = np.random.default_rng(seed)
    first = random_beta(random, 2, 1e5)
    second = stats.beta(*(float(f"{count * random.uniform(0.95, 1.05):.4g}") for count in first.args))
    if (gap := abs(first.mean() - second.mean()) / first.std()) > 7:
        second = first
    half = float(f"{first.std() * 10 ** -random.uniform(3, 8):.3g}")
    expected = 2 * half * over_prior(first, second.pdf)
    assert prior_of(declared(a=first, b=second)).probability(f"abs(a - b) < {half}") == within_promise(
        expected
    ), gap


@seeds
def test_tails_of_sums_and_products(seed):
    random = np.random.default_rng(seed)
    first, second = random_beta(random, 0.3, 100), random_beta(random, 0.3, 100)
    low, high = (threshold(prior, 10 ** -random.uniform(0.5, 5), True) for prior in (first, second))
    posterior = prior_of(declared(a=first, b=second))
    for text, edge, other in (("a * b", low * high, np.divide), ("a + b", low + high, np.subtract)):
        edge = float(f"{edge:.4g}")
        expected = over_prior(first, lambda a, edge=edge, other=other: second.cdf(other(edge, a + 1e-300)))
        assert posterior.probability(f"{text} < {edge}") == within_promise(expected)


@pytest.mark.parametrize("radius", [0.1, 1e-3, 1e-6])
def test_a_small_disc_and_a_peak_in_two_parameters(radius):
    square = "((a - 0.3137)^2 + (b - 0.62)^2)"
    posterior = prior_of("parameter a, b ~ beta(1, 1)")
    assert posterior.probability(f"{square} < {radius}^2") == within_promise(math.pi * radius**2)
    assert posterior.expectation(f"exp(-{square} / {radius}^2)") == within_promise(math.pi * radius**2)


@pytest.mark.parametrize(
    "event",
    [
        "a < 0.3 and a >= 0.3",
        "a * a < 0.09 and 10 * a > 3",
        "exp(a) + a < exp(0.3) + 0.3 and a > 0.3",
        "a < b and b <= a",
        "a < b and a / b > 1",
        "log(a) < log(b) and 2 * a - 2 * b > 0",
        "a < b and a > 2 * b",
        "a > 0.5 and b < 0.5 and a < b",
        "a < b and b < c and c < a",
        "a < b and b < c and a > 0.4 and c < 0.4",
        "abs(a - b) < 0.01 and a > b + 0.01",
        "max(a, b) < 0.2 and a + b > 0.4",
        "a * b > 1",
        "1 / (1 - log(a)) < a",
        "exp(a - a) + exp(2 * (b - b)) > 2",
        "a * a < b * b and b < a",
        "a > 0.5 and b > 0.5 and a + b < 1",
    ],
)
@pytest.mark.parametrize("prior", ["1, 1", "0.2, 7"])
def test_what_is_impossible_has_probability_zero(event, prior):
    assert prior_of(f"parameter a, b, c ~ beta({prior})").probability(event) == 0


@pytest.mark.parametrize("kinks", [2, 6])
def test_a_sum_of_hinges_is_zero_with_positive_probability(kinks):
    prior = prior_of("parameter p, q ~ beta(1, 1)")
    hinges = " + ".join(f"max(p - {0.4 + 0.1 * i:.1f}, 0)" for i in range(kinks))
    assert prior.probability(f"{hinges} <= 0") == within_promise(0.4)
    assert prior.probability(f"{hinges} > 0") == within_promise(0.6)
    assert prior.probability(f"{hinges} < 0") == 0
    assert prior.probability(f"{hinges} + max(q - 0.5, 0) <= 0") == within_promise(0.2)


@pytest.mark.parametrize(("power", "value"), [("p ^ 0", 1), ("1 ^ p", 1), ("0 ^ p", 0), ("(p * q) ^ 0", 1)])
def test_a_constant_power_ties_with_its_value(power, value):
    prior = prior_of("parameter p, q ~ beta(1, 1)")
    assert prior.probability(f"{power} <= {value}") == within_promise(1)
    assert prior.probability(f"{power} > {value}") < 1e-300


def test_components_add_to_one():
    posterior = prior_of("parameter t ~ dirichlet(1, 1, 1); parameter p ~ beta(1, 1)")
    assert posterior.probability("t[1] + t[2] + t[3] > 1") == 0
    assert posterior.probability("t[1] + t[2] >= 1 - t[3]") == pytest.approx(1)
    assert posterior.probability("t[1] + t[2] + t[3] > 4 * p") == within_promise(0.25)


@pytest.mark.parametrize("power", [1.5, 1.9])
def test_a_sliver_between_two_curves(power):
    found = prior_of("parameter a, b ~ beta(1, 1)").probability(f"a * a < b and b < a^{power}")
    assert found == within_promise(1 / (1 + power) - 1 / 3)


def test_states_on_one_boundary_never_disagree():
    posterior = prior_of(
        "parameter p, q ~ beta(1, 1); Low = p < 0.3; High = p >= 0.3; Less = p < q; More = q <= p"
    )
    names = ["Low", "High", "Less", "More"]
    table = posterior.joint(names).table
    possible = {(1, 0, 1, 0): 0.255, (1, 0, 0, 1): 0.045, (0, 1, 1, 0): 0.245, (0, 1, 0, 1): 0.455}
    for states in itertools.product(range(2), repeat=4):
        assert table[states] == within_promise(possible.get(states, 0))
    assert len(posterior.top(16, names)) == 4
    draws = posterior.sample(50_000, seed=1)
    assert (draws["Low"] != draws["High"]).all() and (draws["Less"] != draws["More"]).all()
    with pytest.raises(ddc.ImpossibleEvidenceError):
        ddc.parse("parameter a, b ~ beta(1, 1); constraint a < b; More = a > b").compile().given(
            {"More": True}
        )


def test_every_state_of_a_variable_has_its_own_accuracy():
    model = ddc.parse("parameter p ~ beta(2, 2); variable K in 0..60; K ~ poisson(exp(6 * p - 3))")
    expected = [
        over_prior(stats.beta(2, 2), lambda p, k=k: stats.poisson.pmf(k, np.exp(6 * p - 3)))
        for k in range(60)
    ]
    assert model.compile().given().marginal("K").probabilities[:60] == within_promise(expected)


def test_a_power_and_its_complement_keep_their_digits():
    power = ddc.parse(f"parameter p ~ beta(2, 2); {COIN} X ~ [(1 - p)^5000, 1 - (1 - p)^5000]").compile()
    assert power.given().marginal("X")["no"] == within_promise(6 / 5002 / 5003)
    sharp = ddc.parse(f"parameter p ~ beta(1e6, 1e6); {COIN} X ~ [(1 - p)^5000, 1 - (1 - p)^5000]").compile()
    expected = special.betaln(1e6, 1e6 + 5000) - special.betaln(1e6, 1e6)
    assert sharp.given({"X": "no"}).log_evidence == pytest.approx(expected, abs=0.01)
    model = ddc.parse(f"parameter p ~ beta(200, 800); {COIN} X ~ [1 - (1 - (1 - p)^1000), 1 - (1 - p)^1000]")
    fit = ddc.learn(model, {"X": ["no", "yes"], "n": [4, 1]}, counts="n", method="exact")
    assert fit.parameters()["p"].mean == pytest.approx(0.04, abs=0.01 * stats.beta.std(200, 4800))


def test_a_peak_that_a_hidden_cause_masks():
    rows = "0: [1 - 1e-4, 1e-4]; 1: [1 - f, f]".replace("f", "(p / 0.3)^3000 * ((1 - p) / 0.7)^7000")
    rows = rows.replace("(p / 0.3)^3000 * ((1 - p) / 0.7)^7000", "((p / 0.3)^3 * ((1 - p) / 0.7)^7)^1000")
    model = ddc.parse(
        f"parameter p ~ beta(1, 1); variable H in 0..1; H ~ uniform; {COIN} X | H ~ {{ {rows} }}"
    )
    peak = math.exp(special.betaln(3001, 7001) - 3000 * math.log(0.3) - 7000 * math.log(0.7))
    assert model.compile().given({"X": "yes"}).log_evidence == pytest.approx(
        math.log((1e-4 + peak) / 2), abs=0.01
    )
    fit = ddc.learn(model, {"X": ["yes"]}, method="exact")
    assert fit.log_evidence == pytest.approx(math.log((1e-4 + peak) / 2), abs=0.01)


def test_an_expectation_need_be_defined_only_where_the_constraints_allow():
    ordered = prior_of("parameter a, b ~ beta(1, 1); constraint a < b")
    assert ordered.expectation("(b - a)^0.5") == within_promise(8 / 15)
    assert ordered.expectation("log(b - a)") == within_promise(-1.5)
    assert prior_of("parameter a ~ beta(1, 1); constraint a > 0.5").expectation(
        "log(a - 0.5)"
    ) == within_promise(math.log(0.5) - 1)
    with pytest.raises(ddc.ModelError, match="undefined"):
        prior_of("parameter a, b ~ beta(1, 1)").expectation("log(b - a)")
    with pytest.raises(ddc.TooLargeError, match="converge"):
        prior_of("parameter a ~ beta(1, 1)").expectation("1 / a")


def test_components_of_a_longer_dirichlet():
    counts = [2, 3, 0.5, 40, 5, 1]
    posterior = prior_of(f"parameter t ~ dirichlet{tuple(counts)}")
    assert posterior.probability("t[1] < 1e-6") == within_promise(stats.beta.cdf(1e-6, 2, 49.5))
    assert posterior.probability("t[2] + t[5] > 0.7") == within_promise(stats.beta.sf(0.7, 8, 43.5))
    assert posterior.probability("t[3] > t[4]") == within_promise(stats.beta.sf(0.5, 0.5, 40))

    found = prior_of(f"parameter t ~ dirichlet{tuple(counts)}; constraint t[4] < 0.5").parameters()
    random = np.random.default_rng(0)
    first = stats.beta.ppf(random.random(2_000_000) * stats.beta.cdf(0.5, 40, 11.5), 40, 11.5)
    for position in (0, 2, 4):
        draws = (1 - first) * random.beta(counts[position], 11.5 - counts[position], len(first))
        estimate = found[f"t[{position + 1}]"]
        assert estimate.mean == pytest.approx(draws.mean(), abs=0.01 * draws.std())
        assert estimate.interval() == pytest.approx(
            np.quantile(draws, [0.025, 0.975]), abs=0.05 * draws.std()
        )


def test_ordered_components():
    model = ddc.parse(
        "parameter t ~ dirichlet(1, 1, 1, 1, 1); constraint t[1] < t[2] < t[3] < t[4] < t[5]; variable X in 1..5; X ~ t"
    )
    # The spacings of a uniform sample, in order (Renyi).
    assert model.compile().given().marginal("X").probabilities == within_promise(
        np.cumsum(1 / np.arange(5, 0, -1)) / 5
    )


def test_a_long_tied_chain():
    days, random = 60, np.random.default_rng(0)
    seen = (random.random(days) < 0.4).astype(int)
    model = ddc.load(__file__.rpartition("tests")[0] + "models/hmm.ddm", let={"days": days})
    posterior = model.compile().given(
        {f"Umbrella[{t}]": ["no", "yes"][state] for t, state in enumerate(seen, 1)}
    )
    nodes, weights = special.roots_sh_legendre(60)
    stay, leave = np.meshgrid(nodes, nodes, indexing="ij")
    emission = np.array([[0.8, 0.2], [0.1, 0.9]])
    dry, wet = 0.7 * emission[0, seen[0]], 0.3 * emission[1, seen[0]]
    for state in seen[1:]:
        dry, wet = dry * stay + wet * leave, dry * (1 - stay) + wet * (1 - leave)
        dry, wet = dry * emission[0, state], wet * emission[1, state]
    prior = np.outer(weights * stats.beta.pdf(nodes, 8, 2), weights * stats.beta.pdf(nodes, 4, 6))
    total = (prior * (dry + wet)).sum()
    assert posterior.log_evidence == pytest.approx(math.log(total), abs=1e-9)
    assert posterior.marginals()[f"Weather[{days}]"]["dry"] == pytest.approx((prior * dry).sum() / total)
    found = posterior.marginal("move[dry][1]")
    assert found.mean == pytest.approx((prior * (dry + wet) * stay).sum() / total, abs=0.01 * found.std)


@pytest.mark.parametrize(
    ("row", "likelihood"),
    [
        ("[1 - exp(-m / s), exp(-m / s), 0]", lambda m, s: np.exp(-m / s)),
        ("[1 - m^(1 / s), m^(1 / s), 0]", lambda m, s: m ** (1 / s)),
        ("normal(2 * m, s)", lambda m, s: stats.norm.cdf(1.5, 2 * m, s) - stats.norm.cdf(0.5, 2 * m, s)),
        (
            "[1 - (1 - min(1, m / s))^7, (1 - min(1, m / s))^7, 0]",
            lambda m, s: (1 - np.minimum(1, m / s)) ** 7,
        ),
        ("poisson(m / s)", lambda m, s: stats.poisson.pmf(1, m / s)),
        ("binomial(2, m^2 / (m^2 + s))", lambda m, s: stats.binom.pmf(1, 2, m**2 / (m**2 + s))),
    ],
    ids=["ratio", "root", "normal", "kink", "poisson", "odds"],
)
def test_a_denominator_that_reaches_zero(row, likelihood):
    model = ddc.parse(f"parameter m, s ~ beta(1, 1); variable A in 0..2; A ~ {row}")
    posterior = model.compile().given({"A": 1})
    nodes, weights = special.roots_sh_legendre(300)
    table = likelihood(nodes[:, None], nodes) * np.outer(weights, weights)
    assert posterior.log_evidence == pytest.approx(math.log(table.sum()), abs=0.01)
    for found, marginal in zip(posterior.parameters().values(), (table.sum(1), table.sum(0)), strict=True):
        assert found.mean == pytest.approx(marginal @ nodes / table.sum(), abs=0.01 * found.std)


def test_a_binomial_of_three_parameters_that_a_constraint_joins():
    model = ddc.parse("""
        parameter a, b, c ~ beta(2, 2); constraint a * b < c; constraint c < a
        variable A in 0..50; A ~ binomial(50, a * b + (1 - a) * c)
    """)
    a, b, c = np.random.default_rng(0).beta(2, 2, (3, 2_000_000))
    weights = (a * b < c) * (c < a) * stats.binom.pmf(10, 50, a * b + (1 - a) * c)
    found = model.compile().given({"A": 10}).parameters()
    for estimate, draws in zip(found.values(), (a, b, c), strict=True):
        assert estimate.mean == pytest.approx(np.average(draws, weights=weights), abs=0.02 * estimate.std)
