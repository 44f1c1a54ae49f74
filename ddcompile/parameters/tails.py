"""The moments of an unbounded parameter, which may lie in its tails, or not exist.

A grid reaches values of 1e100. A moment that does not exist has as much of its integral beyond the square root of
that as before it, and one that does has almost none.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ddcompile.compiler.factors import Scope
from ddcompile.errors import TooLargeError
from ddcompile.parameters.budget import USE_NUTS
from ddcompile.parameters.grids import AdaptiveGrid
from ddcompile.parameters.reals import LARGEST, Support

ConditionalMoments = tuple[np.ndarray, np.ndarray]  # a parameter's mean and standard deviation at some points

BULK = 16  # typical deviations, which are about eight standard deviations of a normal
LIGHT = 1e-3  # a tail with this share of a moment needs no attention
DIVERGENT = 0.4  # and with this share beyond the square root of the reach, the moment does not exist
FINEST = 1e-30  # the least typical deviation that moves that root
ROUNDING = 1e-6  # of the power by which a tail falls
TEETH = 2.5  # standard deviations; terms of a mixture that lie further apart make its density a comb
COMB_ERROR = 4  # times the fourth power of their distance in typical deviations


def _deviations(probabilities: np.ndarray, given: ConditionalMoments) -> tuple[np.ndarray, float]:
    """Each point's distance from the bulk, smoothed there, and their geometric mean, which always exists."""
    means, stds = given
    distances = np.hypot(means - means[probabilities.argmax()], stds)
    apart = (distances > 0) & (probabilities > 0)
    typical = (
        math.exp(np.average(np.log(distances[apart]), weights=probabilities[apart])) if apart.any() else 1
    )
    typical = max(typical, 1 / LARGEST)
    return np.hypot(distances, typical), typical


def _share(probabilities: np.ndarray, terms: np.ndarray, chosen: np.ndarray) -> float:
    return float(probabilities @ (terms * chosen) / (probabilities @ terms))


def tail_weights(probabilities: np.ndarray, given: ConditionalMoments) -> np.ndarray | None:
    """What each point adds to the first two moments, relative to them. None if the tails add next to nothing."""
    deviations, typical = _deviations(probabilities, given)
    squares = deviations**2
    if _share(probabilities, squares, deviations > BULK * typical) < LIGHT:
        return None
    with np.errstate(over="ignore"):
        return np.minimum(
            deviations / (probabilities @ deviations) + squares / (probabilities @ squares), 1e300
        )


def comb_errors(
    probabilities: np.ndarray,
    given: ConditionalMoments,
    scope: Scope,
    shape: tuple[int, ...],
    grids: Mapping[int, AdaptiveGrid],
) -> Iterator[tuple[int, np.ndarray]]:
    """Each grid's error by cell in the quantiles of a mixture whose terms, one for each point, do not overlap."""
    means, stds = given
    if not stds.any():
        return
    typical = _deviations(probabilities, given)[1]
    for place, axis in enumerate(scope):
        if axis in grids:
            steps = np.abs(np.gradient(means.reshape(shape), axis=place)).ravel()
            errors = (
                probabilities
                * (steps > TEETH * stds)
                * np.minimum(COMB_ERROR * (steps / typical).clip(max=1) ** 4, 1)
            )
            along = np.moveaxis(errors.reshape(shape), place, 0).reshape(shape[place], -1).sum(axis=1)
            yield axis, grids[axis].by_cell(along)


def indices(grid: AdaptiveGrid, support: Support, log_marginal: np.ndarray) -> tuple[float, float]:
    """The order from which moments diverge in the lower and in the upper tail, by its power at the grid's end."""
    logits = grid.logits(grid.positions)
    sizes = np.abs(support.values(logits))
    densities = (
        log_marginal - np.log(grid.widths) - grid.log_stretch(grid.positions) - support.log_slopes(logits)
    )

    def index(end: int, inner: int) -> float:
        if min(sizes[end], sizes[inner]) < math.sqrt(LARGEST) or densities[end] == -math.inf:
            return math.inf
        return float((densities[inner] - densities[end]) / np.log(sizes[end] / sizes[inner])) - 1 - ROUNDING

    return index(0, 2), index(-1, -3)


def moments(
    name: str, probabilities: np.ndarray, given: ConditionalMoments, exist: bool
) -> tuple[float, float]:
    """The mean and the standard deviation, which are inf or NaN where their integrals diverge, unless they `exist`."""
    means, stds = given
    deviations, typical = _deviations(probabilities, given)
    far = deviations > math.sqrt(max(typical, FINEST) * LARGEST)
    mean = float(probabilities @ means)
    found = [mean, float(np.linalg.norm(np.sqrt(probabilities) * np.hypot(means - mean, stds)))]
    for order in (1, 2):
        if (share := _share(probabilities, deviations**order, far)) > DIVERGENT and not exist:
            found[order - 1] = math.nan if order == 1 and means[far].min() < 0 else math.inf
        elif share > LIGHT and found[0] < math.inf:
            raise TooLargeError(f"the tail of {name} is too heavy to integrate", advice=USE_NUTS)
    return found[0], found[1] if found[0] < math.inf else math.inf
