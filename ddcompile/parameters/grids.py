"""Quadrature rules for one beta variable v.

A `Grid` has `logs`, with axes (side, point), which holds ln v and ln(1 - v), and `log_weights`, whose exponentials add
to about one. A polynomial gets Gauss-Jacobi points, which are exact. Anything else gets an `AdaptiveGrid`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ddcompile.errors import TooLargeError

REACH = 800.0  # nats of the prior, and logits beyond any threshold, that a grid covers: more than floats do
SAME_ROOT = 8e-15  # logits that differ by this share of their size differ only by rounding
LEAST_PSEUDO_COUNT = 1e-250  # below this, the prior reaches logits that are not floats
MOST_PSEUDO_COUNT = 1e11  # if both are above this, rounding spoils the log density
BULK = 2.4  # the first cells are even up to this position, which is about eight standard deviations
PRIOR_EDGES = np.arange(-4, 5) * 1.5
TAIL_GROWTH = 1.7  # and beyond it each edge lies this many times further out


def log_sigmoids(logits: np.ndarray) -> np.ndarray:
    """ln v and ln(1 - v), on a new first axis."""
    return -np.logaddexp(0, np.stack([-logits, logits]))


def log_beta(hits: float, misses: float) -> float:
    small, large = sorted((hits, misses))
    if large < 1e6:
        return math.lgamma(small) + math.lgamma(large) - math.lgamma(small + large)
    # Stirling's series for the two large terms, whose difference would otherwise lose its digits.
    rising = (large - 0.5) * math.log1p(small / large) + small * (math.log(large + small) - 1)
    return math.lgamma(small) - rising


class Bulk(NamedTuple):
    """Where a grid's cells are densest, in logits."""

    centre: float
    scale: float


class GaussGrid(NamedTuple):
    logs: np.ndarray
    log_weights: np.ndarray

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """Each point stands for itself alone."""
        return self.logs, self.logs


def gauss_grid(hits: float, misses: float, points: int) -> GaussGrid:
    """The Gauss-Jacobi rule, exact up to the degree 2 * points - 1 (Golub and Welsch, 1969).

    The nodes are singular values of the Jacobi matrix's bidiagonal root, so even the tiniest keeps all its digits.
    """
    if hits > misses:
        logs, log_weights = gauss_grid(misses, hits, points)
        return GaussGrid(logs[::-1], log_weights)
    roots = [_jacobi_root(hits, misses, points), _jacobi_root(misses, hits, points)]
    nodes, complements = (np.linalg.svd(root, compute_uv=False) ** 2 for root in roots)
    values = np.stack([nodes, complements[::-1]])
    logs = np.where(values < 0.5, np.log(values), np.log1p(-np.minimum(values[::-1], 0.5)))

    # Each weight is one over the sum of the squared orthonormal polynomials at its node.
    jacobi = roots[0].T @ roots[0]
    before, now, squares = np.zeros(points), np.ones(points), np.ones(points)
    for k in range(points - 1):
        before, now = now, ((nodes - jacobi[k, k]) * now - jacobi[k, k - 1] * before) / jacobi[k, k + 1]
        squares += now**2
    return GaussGrid(logs, -np.log(squares) - math.log((1 / squares).sum()))


def _jacobi_root(hits: float, misses: float, points: int) -> np.ndarray:
    """From the beta's canonical moments (Dette and Studden, 1997)."""
    k = np.arange(points)
    total = hits + misses + 2 * k
    diagonal = (hits + k) / total
    diagonal[1:] *= (total[:-1] - k[:-1]) / (total[:-1] + 1)
    above = ((misses + k) / total * (k + 1) / (total + 1))[:-1]
    return np.diag(np.sqrt(diagonal)) + np.diag(np.sqrt(above), 1)


@dataclass(frozen=True, eq=False)
class AdaptiveGrid:
    """Simpson's rule on cells of the position u, where logit(v) = centre + scale * sinh(u).

    That resolves a rate of one in a million as well as one near a half. Cell i runs from `lows[i]` to `highs[i]`
    within `pieces[i]`. Pieces meet at the roots of comparisons, and each has a point of its own there. The rule is
    closed, so it overstates a steep tail and cannot step over it. Cells that hold nothing are dropped, and leave gaps.
    """

    hits: float
    misses: float
    centre: float
    scale: float
    edges: np.ndarray  # of the pieces
    lows: np.ndarray
    highs: np.ndarray
    pieces: np.ndarray

    @staticmethod
    def first(
        name: str,
        hits: float,
        misses: float,
        roots: Sequence[float],
        marks: Sequence[float],
        step: float,
        bulk: Bulk | None = None,
    ) -> AdaptiveGrid:
        """Cells `step` wide around the prior, cut at the logits in `roots` and with an edge at each of `marks`."""
        if not LEAST_PSEUDO_COUNT <= min(hits, misses) <= MOST_PSEUDO_COUNT:
            raise TooLargeError(
                f"the pseudo-counts of {name} are too extreme for a grid",
                advice=f"Keep the smaller one between {LEAST_PSEUDO_COUNT:g} and {MOST_PSEUDO_COUNT:g}.",
            )
        centre = math.log(hits + 1) - math.log(misses + 1)
        scale = 1.5 * math.sqrt(1 / (hits + 1) + 1 / (misses + 1))
        low = min([centre, *roots]) - REACH * (1 + 1 / hits)
        high = max([centre, *roots]) + REACH * (1 + 1 / misses)
        return AdaptiveGrid.between(hits, misses, Bulk(centre, scale), bulk, (low, high), roots, marks, step)

    @classmethod
    def between(
        cls,
        hits: float,
        misses: float,
        prior: Bulk,
        bulk: Bulk | None,
        reach: tuple[float, float],
        roots: Sequence[float],
        marks: Sequence[float],
        step: float,
    ) -> Self:
        """Around the `bulk`, if one is known. A prior that is far from it keeps some cells of its own."""
        centre, scale = bulk or prior
        if (distance := abs(centre - prior.centre)) > max(scale, prior.scale):
            offsets = prior.scale * np.sinh(PRIOR_EDGES)
            marks = [*marks, *(prior.centre + offsets[np.abs(offsets) < distance / 2])]
        cuts = np.sort(roots)
        cuts = cuts[np.diff(cuts, prepend=-np.inf) > SAME_ROOT * (1 + np.abs(cuts))]
        edges = np.unique(np.arcsinh((np.array([*reach, *cuts]) - centre) / scale))

        outward = np.concatenate(
            [np.arange(0, BULK + step / 2, step), BULK * TAIL_GROWTH ** np.arange(1, 12)]
        )
        usual = np.concatenate([outward, -outward, np.arcsinh((np.array(marks) - centre) / scale)])
        usual = usual[(edges[0] < usual) & (usual < edges[-1])]
        apart = np.abs(usual[:, None] - edges).min(axis=1) > 1e-3 * step
        ends = np.unique(np.concatenate([edges, usual[apart].round(6)]))
        pieces = edges.searchsorted(ends[:-1], "right") - 1
        return cls(hits, misses, centre, scale, edges, ends[:-1], ends[1:], pieces)

    def split(self, parts: np.ndarray) -> AdaptiveGrid:
        """With each cell cut into so many equal parts. Zero parts drop it."""
        cells = np.repeat(np.arange(len(parts)), parts)
        places = np.arange(len(cells)) - (parts.cumsum() - parts)[cells]
        width = (self.highs - self.lows)[cells] / parts[cells]
        lows = self.lows[cells] + places * width
        highs = np.where(places + 1 == parts[cells], self.highs[cells], np.roll(lows, -1))
        return replace(self, lows=lows, highs=highs, pieces=self.pieces[cells])

    def logits(self, positions: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * np.sinh(positions)

    @staticmethod
    def sides(logits: np.ndarray) -> np.ndarray:
        """ln of its proportions, on a new first axis."""
        return log_sigmoids(logits)

    @cached_property
    def cells(self) -> np.ndarray:
        """Each cell's three points, with axes (low, middle or high; cell). Neighbours share one."""
        fresh = np.append(True, (self.lows[1:] != self.highs[:-1]) | (np.diff(self.pieces) != 0))
        return (2 + fresh).cumsum() - np.array([[3], [2], [1]])

    @cached_property
    def positions(self) -> np.ndarray:
        positions = np.empty(self.cells[2, -1] + 1)
        positions[self.cells] = self.lows, (self.lows + self.highs) / 2, self.highs
        return positions

    @cached_property
    def simpson_weights(self) -> np.ndarray:
        """What each cell gives to the widths of its three points."""
        return np.array([[1], [4], [1]]) / 6 * (self.highs - self.lows)

    @cached_property
    def widths(self) -> np.ndarray:
        return np.bincount(self.cells.ravel(), self.simpson_weights.ravel())

    @cached_property
    def spacings(self) -> np.ndarray:
        """From each point to the next, or NaN where a root or a gap parts them."""
        spacings = np.full(len(self.positions) - 1, np.nan)
        spacings[self.cells[:2]] = (self.highs - self.lows) / 2
        return spacings

    def spacings_of(self, values: np.ndarray) -> np.ndarray:
        """The same on another scale, which has these values at the points."""
        return np.where(np.isnan(self.spacings), np.nan, np.diff(values))

    @property
    def beside_gaps(self) -> np.ndarray:
        """Which points are next to a dropped cell of their own piece."""
        parted = np.isnan(self.spacings)
        return (np.append(True, parted) | np.append(parted, True)) & ~np.isin(self.positions, self.edges)

    @cached_property
    def intervals(self) -> np.ndarray:
        """The positions at both ends of what each point stands for, which is as wide as its weight says."""
        starts = self.positions.copy()
        starts[self.cells[1:]] = self.lows + self.simpson_weights[0], self.highs - self.simpson_weights[2]
        return np.stack([starts, starts + self.widths])

    @cached_property
    def logs(self) -> np.ndarray:
        return self.sides(self.logits(self.positions))

    @cached_property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        """`logs` at both ends of the intervals."""
        return self.sides(self.logits(self.intervals[0])), self.sides(self.logits(self.intervals[1]))

    def log_stretch(self, positions: np.ndarray) -> np.ndarray:
        """ln of the logit's derivative by u."""
        return math.log(self.scale / 2) + np.logaddexp(positions, -positions)

    def log_density(self, positions: np.ndarray) -> np.ndarray:
        """Of the prior, along u."""
        logs = log_sigmoids(self.logits(positions))
        stretch = self.log_stretch(positions)
        with np.errstate(over="ignore"):
            return self.hits * logs[0] + self.misses * logs[1] - log_beta(self.hits, self.misses) + stretch

    @cached_property
    def log_weights(self) -> np.ndarray:
        return self.log_density(self.positions) + np.log(self.widths)

    def by_cell(self, amounts: np.ndarray) -> np.ndarray:
        """Amounts at the points, shared out among the cells."""
        return ((amounts / self.widths)[self.cells] * self.simpson_weights).sum(axis=0)

    def histogram(self, marginal: np.ndarray, bins: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions at both ends of `bins` bins in each cell, and their probabilities.

        The points are the last axis of `marginal`. Each cell keeps its probability, and shares it out by the parabola
        through its log density, or through the density itself where that falls too steeply for one.
        """
        density = (marginal / self.widths)[..., self.cells.T]
        places = (np.arange(bins) + 0.5) / bins
        lagrange = np.stack(
            [(2 * places - 1) * (places - 1), 4 * places * (1 - places), places * (2 * places - 1)]
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log(density)
            gentle = (np.abs(logs @ [1, -2, 1]) < 4)[..., None]
            shape = np.where(gentle, np.exp((logs - logs[..., 1:2]) @ lagrange), (density @ lagrange).clip(0))
            shape = np.nan_to_num(shape / shape.sum(axis=-1, keepdims=True), nan=1 / bins)
        probabilities = shape * (density * self.simpson_weights.T).sum(axis=-1, keepdims=True)
        edges = np.linspace(self.lows, self.highs, bins + 1, axis=1)
        return np.stack([edges[:, :-1].ravel(), edges[:, 1:].ravel()]), probabilities.reshape(
            *marginal.shape[:-1], -1
        )


Grid = GaussGrid | AdaptiveGrid
