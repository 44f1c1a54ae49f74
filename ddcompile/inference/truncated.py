"""A normal variable, given that another lies in an interval: an extended skew normal (Arnold and Beaver, 2000).

It is `mean + slope * Z + noise * E`, where E is standard normal and Z is so too, but cut to (`low`, `high`).
"""

from __future__ import annotations

import numpy as np
from scipy import special

from ddcompile.families.named import Moments
from ddcompile.inference.predictive import MixtureTerms
from ddcompile.numerics import LOG_ROOT_TAU

# The double exponential rule on (0, 1), which keeps about ten digits despite a tail or a step at either end.
_TIMES = np.linspace(-3, 3, 73)
NODES = special.expit(np.pi * np.sinh(_TIMES))
_WEIGHTS = np.cosh(_TIMES) / np.cosh(np.pi / 2 * np.sinh(_TIMES)) ** 2
_WEIGHTS /= _WEIGHTS.sum()


def _leftward(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The interval, or its mirror image if that is further left, where tails keep their digits; and which it is."""
    mirrored = low > -high
    return np.where(mirrored, -high, low), np.where(mirrored, -low, high), mirrored


def log_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """ln P(low < Z < high) for a standard normal Z."""
    below, through = map(special.log_ndtr, _leftward(low, high)[:2])
    with np.errstate(all="ignore"):
        return np.fmax(through + np.log(-np.expm1(below - through)), -np.inf)


def quantiles(low: np.ndarray, high: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Values that leave these shares of the cut normal on one side: the same side for each interval."""
    least, most, mirrored = _leftward(low, high)
    with np.errstate(all="ignore"):
        logs = np.logaddexp(special.log_ndtr(least), np.log(shares) + log_between(low, high))
    values = special.ndtri_exp(np.minimum(logs, -1e-17)).clip(least, most)
    return np.where(mirrored, -values, values)


class CutTerms(MixtureTerms):
    """The arguments are `mean`, `slope`, `noise`, `low` and `high`."""

    def moments(self) -> Moments:
        mean, slope, noise, low, high = self.arguments
        points = quantiles(low[:, None], high[:, None], NODES)
        centre = points @ _WEIGHTS
        return mean + slope * centre, noise**2 + slope**2 * ((points - centre[:, None]) ** 2 @ _WEIGHTS)

    def tails(self, cuts: np.ndarray) -> np.ndarray:
        """Each side of the Z at which the variable's mean is the cut is integrated by itself."""
        mean, slope, noise, low, high = (each[:, None] for each in self.arguments)
        found = np.zeros((2, len(mean), len(cuts)))
        for place, cut in enumerate(cuts):
            with np.errstate(all="ignore"):
                middle = np.nan_to_num((cut - mean) / slope).clip(low, high)
                for ends in (low, middle), (middle, high):
                    share = np.exp(log_between(*ends) - log_between(low, high))
                    scores = np.nan_to_num((cut - mean - slope * quantiles(ends[0], ends[1], NODES)) / noise)
                    found[..., place] += share[:, 0] * (special.ndtr([scores, -scores]) @ _WEIGHTS)
        return found

    def log_densities(self, points: np.ndarray) -> np.ndarray:
        mean, slope, noise, low, high = (each[:, None] for each in self.arguments)
        with np.errstate(all="ignore"):
            std = np.hypot(slope, noise)
            score = (points - mean) / std
            inside = log_between(*((end * std - slope * score) / noise for end in (low, high)))
            return inside - log_between(low, high) - score**2 / 2 - np.log(std) - LOG_ROOT_TAU
