import numpy as np
import pytest
from scipy import stats

from ddcompile.families.named import ARGUMENTS, draw, state_probabilities

COUNTS = [
    ("binomial", (12, 0.3), stats.binom(12, 0.3)),
    ("poisson", (4.5,), stats.poisson(4.5)),
    ("geometric", (0.2,), stats.geom(0.2, loc=-1)),
]
MEASUREMENTS = [
    ("normal", (1, 2), stats.norm(1, 2)),
    ("exponential", (0.5,), stats.expon(scale=2)),
    ("gamma", (2.5, 4), stats.gamma(2.5, scale=0.25)),
]


@pytest.mark.parametrize(("name", "arguments", "reference"), COUNTS)
@pytest.mark.parametrize("values", [range(15), [6, -2, 0, 2, 30], [0.1, 1.9, 2.5], [3]])
def test_each_count_goes_to_its_nearest_state(name, arguments, reference, values):
    expected = dict.fromkeys(values, 0.0)
    for count, mass in enumerate(reference.pmf(range(500))):
        expected[min(values, key=lambda value: (round(abs(value - count), 9), -value))] += mass
    found = state_probabilities(name, arguments, np.array(values))
    np.testing.assert_allclose(found, list(expected.values()), rtol=1e-11)


@pytest.mark.parametrize(("name", "arguments", "reference"), MEASUREMENTS)
def test_the_end_states_take_the_tails(name, arguments, reference):
    expected = np.diff(reference.cdf([-np.inf, -0.5, 0.5, 2, np.inf]))
    found = state_probabilities(name, arguments, np.array([3, 1, 0, -1]))
    np.testing.assert_allclose(found, expected[::-1], rtol=1e-11)
    assert len(ARGUMENTS[name]) == len(arguments)


def test_both_tails_keep_their_relative_accuracy():
    counts = np.arange(401)
    found = state_probabilities("binomial", (400, 0.5), counts)
    np.testing.assert_allclose(found, stats.binom.pmf(counts, 400, 0.5), rtol=1e-10)
    found = state_probabilities("poisson", (100,), counts)
    np.testing.assert_allclose(found[:-1], stats.poisson.pmf(counts[:-1], 100), rtol=1e-10)
    found = state_probabilities("normal", (0, 1), np.arange(-30, 31))
    np.testing.assert_allclose(found[[0, -1]], stats.norm.sf(29.5), rtol=1e-10)


@pytest.mark.parametrize(
    ("name", "arguments", "state"),
    [
        ("binomial", (2, 0), 0),
        ("binomial", (2, 1), 2),
        ("binomial", (0, 0.5), 0),
        ("poisson", (0,), 0),
        ("geometric", (1,), 0),
        ("geometric", (0,), 3),
        ("normal", (1.5, 0), 2),
    ],
)
def test_degenerate_arguments_give_one_state(name, arguments, state):
    assert state_probabilities(name, arguments, np.arange(4)).tolist() == np.eye(4)[state].tolist()


def test_arguments_broadcast_and_invalid_rows_are_nan():
    n, p = np.array([[3], [2.5], [-1], [np.inf]]), np.array([0.5, 1.5, np.nan])
    found = state_probabilities("binomial", (n, p), np.arange(4))
    assert found.shape == (4, 3, 4)
    np.testing.assert_allclose(found[0, 0], [1 / 8, 3 / 8, 3 / 8, 1 / 8])
    assert np.isnan(found.reshape(12, 4)[1:]).all()


@pytest.mark.parametrize("p", [0.2, 1e-30])
def test_geometric_draws_have_their_mean(p):
    draws = draw("geometric", [np.full(20_000, p)], np.random.default_rng(0))
    assert draws.mean() == pytest.approx((1 - p) / p, rel=0.03)


def test_draws_at_the_ends_of_the_arguments():
    random = np.random.default_rng(0)
    assert draw("geometric", [np.array([0.0, 1.0])], random).tolist() == [np.inf, 0]
    assert draw("normal", [np.array([3.0]), np.array([-0.0])], random).tolist() == [3]


@pytest.mark.parametrize("p", [1e-19, 0.3, 0.9])
def test_binomial_draws_of_more_trials_than_an_integer_holds(p):
    draws = draw("binomial", [np.array([[1e20], [10]]), np.full(20_000, p)], np.random.default_rng(0))
    assert draws.mean(axis=1) == pytest.approx([1e20 * p, 10 * p], rel=0.02)
