"""The language's named distributions: their moments, their draws, and their discretisation onto numeric states.

Each is given by its two tails at a cut, P(X < cut) and P(X >= cut), both with full relative accuracy.
The last axis of every array runs over cuts or states; the others come from the arguments. Their densities are
expressions, in `model.densities`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # Its submodules load at their first use.

from ddcompile.numerics import TINY

# Over this many trials the rounding of 1 - p leaves 13 digits. betaincc keeps all, in nine times the time.
FEW_TRIALS = 1000

Tails = tuple[np.ndarray, np.ndarray]
Moments = tuple[np.ndarray, np.ndarray]  # the mean and the variance


def _binomial(count: np.ndarray, n: np.ndarray, p: np.ndarray) -> Tails:
    shapes = count, np.rint(n) - count + 1
    beyond = shapes[1] <= 0
    above = scipy.special.betainc(*shapes, p)
    few = np.max(n, initial=0) <= FEW_TRIALS
    below = scipy.special.betainc(*shapes[::-1], 1 - p) if few else scipy.special.betaincc(*shapes, p)
    return np.where(beyond, 1.0, below), np.where(beyond, 0.0, above)


def _poisson(count: np.ndarray, rate: np.ndarray) -> Tails:
    # Fewer than `count` events happen in unit time when the wait for that many is longer.
    return _gamma(np.ones(()), count, rate)[::-1]


def _geometric(count: np.ndarray, p: np.ndarray) -> Tails:
    return _exponential(count, -np.log1p(-p))


def _normal(cut: np.ndarray, mean: np.ndarray, sd: np.ndarray) -> Tails:
    score = np.where(cut == mean, np.where(sd == 0, -np.inf, 0.0), (cut - mean) / np.abs(sd))
    return scipy.special.ndtr(score), scipy.special.ndtr(-score)


def _exponential(cut: np.ndarray, rate: np.ndarray) -> Tails:
    return -np.expm1(-rate * cut), np.exp(-rate * cut)


def _gamma(cut: np.ndarray, shape: np.ndarray, rate: np.ndarray) -> Tails:
    return scipy.special.gammainc(shape, rate * cut), scipy.special.gammaincc(shape, rate * cut)


def _negative_binomial(count: np.ndarray, mean: np.ndarray, dispersion: np.ndarray) -> Tails:
    # The smaller of two shares that add to one has all its digits.
    small = mean < dispersion
    share = np.minimum(mean, dispersion) / (mean + dispersion)
    first, second = _beta(share, np.where(small, count, dispersion), np.where(small, dispersion, count))
    return np.where(small, second, first), np.where(small, first, second)


def _beta(cut: np.ndarray, a: np.ndarray, b: np.ndarray) -> Tails:
    cut = np.clip(cut, 0, 1)
    return scipy.special.betainc(a, b, cut), scipy.special.betaincc(a, b, cut)


def _half_normal(cut: np.ndarray, sd: np.ndarray) -> Tails:
    return scipy.special.erf(cut / sd / 2**0.5), scipy.special.erfc(cut / sd / 2**0.5)


def _student_t(cut: np.ndarray, df: np.ndarray, location: np.ndarray, scale: np.ndarray) -> Tails:
    score = (cut - location) / scale
    return scipy.special.stdtr(df, score), scipy.special.stdtr(df, -score)


def _student_t_moments(df: np.ndarray, location: np.ndarray, scale: np.ndarray) -> Moments:
    return np.where(df > 1, location, np.nan), np.where(df > 2, scale**2 * df / (df - 2), np.inf)


def _uniform(cut: np.ndarray, low: np.ndarray, high: np.ndarray) -> Tails:
    return np.clip((cut - low) / (high - low), 0, 1), np.clip((high - cut) / (high - low), 0, 1)


def _draw_poisson(random: np.random.Generator, rate: np.ndarray) -> np.ndarray:
    """Beyond NumPy's range, the spread is less than a billionth of the rate."""
    return np.where(rate > 1e18, np.rint(rate), random.poisson(np.minimum(rate, 1e18)))


def _draw_binomial(random: np.random.Generator, n: np.ndarray, p: np.ndarray) -> np.ndarray:
    """Beyond NumPy's range, the rarer outcome's count is Poisson, or has a negligible spread."""
    huge = n > 1e18
    found = random.binomial(np.where(huge, 0, np.rint(n)).astype(np.int64), p).astype(float)
    if huge.any():
        rarer = np.minimum(p, 1 - p)
        counts = _draw_poisson(random, n * rarer)
        found = np.where(huge, np.where(p == rarer, counts, n - counts), found)
    return found


def _draw_geometric(random: np.random.Generator, p: np.ndarray) -> np.ndarray:
    """NumPy's draws stop at 2^63. Below `least`, the count scales as 1 / p."""
    least = 1e-15
    with np.errstate(divide="ignore", over="ignore"):
        return np.rint(random.geometric(np.maximum(p, least)) * np.maximum(least / p, 1)) - 1


def _is_probability(p: np.ndarray) -> np.ndarray:
    return (p >= 0) & (p <= 1)


def _is_count(n: np.ndarray) -> np.ndarray:
    return np.abs(n - np.rint(n)) <= 1e-12 * n


class _Law(NamedTuple):
    """`tails` is trusted only at cuts above `least`, and is given whole cuts if the values are `whole`."""

    arguments: tuple[str, ...]
    valid: Callable[..., np.ndarray]
    tails: Callable[..., Tails]
    moments: Callable[..., Moments]
    draw: Callable[..., np.ndarray]
    whole: bool = False
    least: float = 0.0


_LAWS = {
    "binomial": _Law(
        ("n", "p"),
        lambda n, p: _is_count(n) & _is_probability(p),
        _binomial,
        lambda n, p: (n * p, n * p * (1 - p)),
        _draw_binomial,
        whole=True,
    ),
    "poisson": _Law(
        ("rate",), lambda rate: rate >= 0, _poisson, lambda rate: (rate, rate), _draw_poisson, whole=True
    ),
    "geometric": _Law(
        ("p",),
        _is_probability,
        _geometric,
        lambda p: ((1 - p) / p, (1 - p) / p**2),
        _draw_geometric,
        whole=True,
    ),
    "negative_binomial": _Law(
        ("mean", "dispersion"),
        lambda mean, dispersion: (mean >= 0) & (dispersion > 0),
        _negative_binomial,
        lambda mean, dispersion: (mean, mean + mean**2 / dispersion),
        lambda random, mean, dispersion: _draw_poisson(random, random.gamma(dispersion, mean / dispersion)),
        whole=True,
    ),
    "normal": _Law(
        ("mean", "sd"),
        lambda mean, sd: sd >= 0,
        _normal,
        lambda mean, sd: (mean, sd**2),
        lambda random, mean, sd: random.normal(mean, np.abs(sd)),  # NumPy refuses -0.
        least=-np.inf,
    ),
    "half_normal": _Law(
        ("sd",),
        lambda sd: sd > 0,
        _half_normal,
        lambda sd: (sd * (2 / np.pi) ** 0.5, sd**2 * (1 - 2 / np.pi)),
        lambda random, sd: np.abs(random.normal(0, sd)),
    ),
    "lognormal": _Law(
        ("mu", "sigma"),
        lambda mu, sigma: sigma > 0,
        lambda cut, mu, sigma: _normal(np.log(cut), mu, sigma),
        lambda mu, sigma: (np.exp(mu + sigma**2 / 2), np.expm1(sigma**2) * np.exp(2 * mu + sigma**2)),
        lambda random, mu, sigma: random.lognormal(mu, sigma),
    ),
    "student_t": _Law(
        ("df", "location", "scale"),
        lambda df, location, scale: (df > 0) & (scale > 0),
        _student_t,
        _student_t_moments,
        lambda random, df, location, scale: location + scale * random.standard_t(df),
        least=-np.inf,
    ),
    "exponential": _Law(
        ("rate",),
        lambda rate: rate > 0,
        _exponential,
        lambda rate: (1 / rate, 1 / rate**2),
        lambda random, rate: random.exponential(1 / rate),
    ),
    "gamma": _Law(
        ("shape", "rate"),
        lambda shape, rate: (shape > 0) & (rate > 0),
        _gamma,
        lambda shape, rate: (shape / rate, shape / rate**2),
        lambda random, shape, rate: np.maximum(random.gamma(shape, 1 / rate), TINY),
    ),
    "beta": _Law(
        ("a", "b"),
        lambda a, b: (a > 0) & (b > 0),
        _beta,
        lambda a, b: (a / (a + b), a * b / (a + b) ** 2 / (a + b + 1)),
        lambda random, a, b: random.beta(a, b).clip(TINY, 1 - 2**-49),
    ),
    "uniform": _Law(
        ("low", "high"),
        lambda low, high: low < high,
        _uniform,
        lambda low, high: ((low + high) / 2, (high - low) ** 2 / 12),
        lambda random, low, high: random.uniform(low, high),
        least=-np.inf,
    ),
}

ARGUMENTS: Mapping[str, tuple[str, ...]] = {name: law.arguments for name, law in _LAWS.items()}
COUNTS = frozenset(name for name, law in _LAWS.items() if law.whole)  # those over whole numbers


def valid(name: str, arguments: Sequence[np.ndarray]) -> np.ndarray:
    """Whether the distribution can take these arguments, which broadcast together."""
    with np.errstate(invalid="ignore"):
        return np.isfinite(np.broadcast_arrays(*arguments)).all(axis=0) & _LAWS[name].valid(*arguments)


def moments(name: str, arguments: Sequence[np.ndarray]) -> Moments:
    with np.errstate(all="ignore"):
        return _LAWS[name].moments(*arguments)


def draw(name: str, arguments: Sequence[np.ndarray], random: np.random.Generator) -> np.ndarray:
    """One value for each element of the arguments, which broadcast together. It is NaN where they are invalid."""
    columns = np.broadcast_arrays(*arguments)
    usable = valid(name, columns)
    found = np.full(usable.shape, np.nan)
    found[usable] = _LAWS[name].draw(random, *(column[usable] for column in columns))
    return found


def tails(name: str, arguments: Sequence[np.ndarray | float], cuts: np.ndarray | float) -> Tails:
    """P(X < cut) and P(X >= cut), for valid arguments that broadcast with the cuts."""
    law = _LAWS[name]
    # A midpoint such as (0.1 + 1.9) / 2 is a tie even if it is rounded upward.
    cuts = np.ceil(cuts - 1e-15 * np.abs(cuts)) if law.whole else np.asarray(cuts)
    with np.errstate(all="ignore"):
        below, above = law.tails(cuts, *arguments)
    return np.where(cuts > law.least, below, 0.0), np.where(cuts > law.least, above, 1.0)


def state_probabilities(name: str, arguments: Sequence[np.ndarray], values: np.ndarray) -> np.ndarray:
    """The probability of the numbers nearest to each of `values`, on a new last axis. Ties go up.

    The arguments broadcast together, and a row is NaN where they are invalid.
    """
    columns = np.broadcast_arrays(*(np.asarray(argument, dtype=float)[..., None] for argument in arguments))
    order = np.argsort(values, kind="stable")
    halves = np.asarray(values, dtype=float)[order] / 2
    below, above = tails(name, columns, halves[:-1] + halves[1:])
    below = np.concatenate([below, np.ones_like(columns[0])], axis=-1)
    above = np.concatenate([above, np.zeros_like(columns[0])], axis=-1)
    # Subtracting within the smaller tail keeps the relative accuracy of tiny probabilities.
    probabilities = np.where(below <= 0.5, np.diff(below, prepend=0.0), -np.diff(above, prepend=1.0))
    probabilities = np.where(valid(name, columns), np.maximum(probabilities, 0.0) + 0.0, np.nan)
    return probabilities[..., np.argsort(order)]
