"""The posterior of a gamma parameter that was summed out by conjugacy."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy import special

from ddcompile.inference.estimates import CELLS, Estimate
from ddcompile.numerics import quantile

LOGS = -740.0, 700.0  # of the least and greatest values in the table
FAINT = 1e-9  # terms with less weight move no quantile
TABLE_TAIL = 1e-7  # the probability at each end that the table's outermost cell takes


class GammaMixture(Estimate):
    """With probability `weights[i]`, a gamma with `shapes[i]` and `rates[i]`."""

    def __init__(
        self,
        name: str,
        weights: np.ndarray,
        shapes: np.ndarray,
        rates: np.ndarray,
        moments: tuple[float, float],
    ) -> None:
        self._name = name
        self._moments = moments
        kept = weights > FAINT * weights.max()
        self._terms = weights[kept] / weights[kept].sum(), shapes[kept], rates[kept]

    def _cumulative(self, log_value: float) -> float:
        weights, shapes, rates = self._terms
        with np.errstate(over="ignore"):
            return float(weights @ special.gammainc(shapes, rates * np.exp(log_value)))

    def _quantile(self, share: float) -> float:
        """Sought along the value's logarithm."""
        if self._cumulative(LOGS[0]) >= share:
            return 0.0
        weights, shapes, rates = self._terms
        start = float(np.clip(weights @ (np.log(shapes) - np.log(rates)), *LOGS))
        step = float(np.clip(weights @ shapes, 1e-4, 1e30)) ** -0.5  # about the logarithm's std
        return float(
            np.exp(quantile(lambda log: self._cumulative(log) - share, start, step, tolerance=1e-12))
        )

    @cached_property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The values at both ends of each, and its probability. They are even in the value's logarithm."""
        ends = np.clip([self._quantile(TABLE_TAIL), self._quantile(1 - TABLE_TAIL)], *np.exp(LOGS))
        edges = np.linspace(np.log(ends[0]), np.log(ends[1]), CELLS + 1)
        probabilities = np.diff([0, *map(self._cumulative, edges[1:-1]), 1]).clip(0)
        return np.exp([edges[:-1], edges[1:]]), probabilities

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        ends, probabilities = self.cells
        points, cells = np.unique(ends.mean(axis=0), return_inverse=True)
        return points, np.bincount(cells, probabilities)
