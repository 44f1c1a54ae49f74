"""A component's continuous posterior, from the joint marginal of its sticks' grids."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ddcompile.inference.estimates import DensityRatio, Histogram, histogram_quantiles
from ddcompile.model.logarithmic import log_one_minus
from ddcompile.parameters import tails
from ddcompile.parameters.grids import AdaptiveGrid, log_beta, log_sigmoids
from ddcompile.parameters.reals import Support

BINS_PER_CELL = 16
FINE_POINTS = 2**21  # about how many a product's distribution is made from, where its grids have fewer
PRODUCT_BINS = 384
FAINT = 1e-13  # a point with less probability does not stretch a product's bins


def histogram(name: str, shares: Sequence[tuple[AdaptiveGrid, int]], log_marginal: np.ndarray) -> Histogram:
    """The posterior of a product of sticks, each a (grid, side). `log_marginal` has an axis for each."""
    marginal = np.exp(log_marginal)
    marginal /= marginal.sum()
    axes = np.ix_(*(grid.logs[side] for grid, side in shares))
    logs = sum(axes)
    moments = _moments(logs, marginal)  # type: ignore[arg-type]
    if len(shares) > 1:
        return _product(name, shares, marginal, moments)

    ((grid, side),) = shares
    sign = 1 - 2 * side
    positions, probabilities = grid.histogram(marginal, BINS_PER_CELL)
    ratio = DensityRatio(
        (grid.hits, grid.misses)[side],
        (grid.misses, grid.hits)[side],
        sign * grid.logits(grid.positions)[::sign],
        (log_marginal - grid.log_weights)[::sign],
        ~np.isnan(grid.spacings)[::sign],
    )
    return Histogram(
        name, moments, sign * grid.logits(positions)[::sign, ::sign], probabilities[::sign], ratio
    )


def real_histogram(
    name: str, grid: AdaptiveGrid, support: Support, log_marginal: np.ndarray, light: bool
) -> Histogram:
    """For a real parameter. If its prior is `light`, all its moments exist."""
    marginal = np.exp(log_marginal)
    marginal /= marginal.sum()
    values = support.values(grid.logits(grid.positions))
    mean, std = tails.moments(name, marginal, (values, np.zeros(())), light)
    # A tail may be too faint to show in the integrals, and still be too heavy for them to exist.
    if not light:
        lower, upper = tails.indices(grid, support, log_marginal)
        mean = mean if min(lower, upper) > 1 else math.inf if lower > 1 else math.nan
        std = std if min(lower, upper) > 2 else math.inf
    positions, probabilities = grid.histogram(marginal, BINS_PER_CELL)
    return Histogram(name, (mean, std), grid.logits(positions), probabilities, None, support)


def _moments(logs: np.ndarray, marginal: np.ndarray) -> tuple[float, float]:
    """The spread is taken from whichever of the value and its complement is smaller, which has more digits."""
    mean = float((np.exp(logs) * marginal).sum())
    values = np.exp(logs) if mean < 0.5 else -np.expm1(logs)
    deviations = (values - (values * marginal).sum()) * np.sqrt(marginal)
    scale = float(np.abs(deviations).max()) or 1.0
    return min(mean, 1.0), scale * float(np.linalg.norm(deviations / scale))


def _product(
    name: str, shares: Sequence[tuple[AdaptiveGrid, int]], marginal: np.ndarray, moments: tuple[float, float]
) -> Histogram:
    """Integrated exactly along the stick that moves it most, and by their grids along the others."""

    def spread(axis: int) -> float:
        grid, side = shares[axis]
        mean, std = _moments(
            grid.logs[side], np.moveaxis(marginal, axis, 0).reshape(len(grid.widths), -1).sum(axis=1)
        )
        return std / (mean or 1)

    main = max(range(len(shares)), key=spread)
    grid, side = shares[main]
    others = sum(np.ix_(*(g.logs[s] for axis, (g, s) in enumerate(shares) if axis != main)))
    bins = int(np.clip(2 * FINE_POINTS // marginal.size, 3, BINS_PER_CELL))
    positions, probabilities = grid.histogram(np.moveaxis(marginal, main, -1), bins)
    kept = probabilities > FAINT * probabilities.max()
    ends = [(others[..., None] + log_sigmoids(grid.logits(end))[side])[kept] for end in positions]  # type: ignore[index]
    starts, stops = np.sort([end - log_one_minus(np.minimum(end, -1e-300)) for end in ends], axis=0)
    probabilities = probabilities[kept]

    # The new bins are even in the inverse hyperbolic sine of the standardised logit.
    some = np.argsort(starts[:: max(len(starts) // 50_000, 1)]) * max(len(starts) // 50_000, 1)
    low, centre, high = histogram_quantiles(
        np.stack([starts[some]] * 2), probabilities[some], np.array([0.16, 0.5, 0.84])
    )
    scale = min(max(high - low, 1e-12), 2.0)
    starts, stops = (np.arcsinh((end - centre) / scale) for end in (starts, stops))
    edges = np.linspace(starts.min(), stops.max() + 1e-9, PRODUCT_BINS + 1)
    starts, stops = ((end - edges[0]) / (edges[1] - edges[0]) for end in (starts, stops))
    stops = np.maximum(stops, starts + 1e-3)
    # Each old bin adds a ramp to the cumulative distribution, and ramps add as their slopes and intercepts do.
    slopes = probabilities / (stops - starts)
    cumulative = np.zeros(PRODUCT_BINS + 1)
    for end, sign in ((starts, 1), (stops, -1)):
        passed = np.ceil(end).astype(np.intp).clip(0, PRODUCT_BINS)
        gradient, intercept = (
            np.bincount(passed, w, PRODUCT_BINS + 1).cumsum() for w in (slopes, slopes * end)
        )
        cumulative += sign * (gradient * np.arange(PRODUCT_BINS + 1) - intercept)
    found = np.diff(cumulative)
    found[found < 1e-9] = 0  # Rounding error.
    logits = centre + scale * np.sinh(edges)
    return Histogram(
        name, moments, np.stack([logits[:-1], logits[1:]]), found, _ratio(logits, found, moments)
    )


def _ratio(edges: np.ndarray, probabilities: np.ndarray, moments: tuple[float, float]) -> DensityRatio:
    """The histogram's density over that of the beta with the same moments."""
    mean, std = moments
    total = max(mean / std * (1 - mean) / std - 1, 1e-3) if std else math.inf
    hits, misses = max(mean * total, 1e-300), max((1 - mean) * total, 1e-300)
    logits = (edges[:-1] + edges[1:]) / 2
    with np.errstate(all="ignore"):
        logs = (
            np.log(probabilities / np.diff(edges))
            - [hits, misses] @ log_sigmoids(logits)
            + log_beta(hits, misses)
        )
    return DensityRatio(hits, misses, logits, logs, np.ones(len(logits) - 1, bool))
