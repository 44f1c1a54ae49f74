"""The continuous posterior of one component of a parameter, and integrals over it.

Everything is measured along t = logit(x), where no density has a pole and no small x underflows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from ddcompile.errors import TooLargeError
from ddcompile.families import Beta
from ddcompile.inference.estimates import BetaMixture, DensityRatio, Histogram
from ddcompile.parameters.grids import log_sigmoids

MOST_NODES = 2**20
BLOCK = 2**20  # terms of a mixture times nodes, held at a time
FAINT = 1e-13  # a mixture may have left out the terms that come after those this far below its largest
STRAY = 12.0  # a KL is refused where the first density is within exp(-STRAY) of its peak and the second is unknown
TAIL = 60.0  # what lies below exp(-TAIL) of the peak does not count
NEGLIGIBLE = 14.0  # a density that ends this many nats below its peak was cut short, and reached no edge


class InterpolatedRatio:
    """A density over that of a beta, interpolated between the points of its grid."""

    def __init__(self, sampled: DensityRatio) -> None:
        hits, misses, logits, logs, joined = sampled
        alive = logs > -np.inf
        self._knots = logits[alive]
        self._logs = logs[alive]
        densities = self._logs + [hits, misses] @ log_sigmoids(self._knots)
        self._faint = densities < densities.max() - NEGLIGIBLE
        self._inside = np.pad(joined[np.flatnonzero(alive)[:-1]] & (np.diff(np.flatnonzero(alive)) == 1), 1)
        self._inside[1:-1] |= np.diff(self._knots) == 0

    def log(self, t: np.ndarray) -> np.ndarray:
        knots, logs = self._knots, self._logs
        below = (logs[1] - logs[0]) / (knots[1] - knots[0]) * np.minimum(t - knots[0], 0)
        above = (logs[-1] - logs[-2]) / (knots[-1] - knots[-2]) * np.maximum(t - knots[-1], 0)
        return np.interp(t, knots, logs) + below + above

    def supports(self, t: np.ndarray) -> np.ndarray:
        return self._inside[self._knots.searchsorted(t)]

    def beyond(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each point lies past an edge of the support, and whether past where the grid was cut short."""
        after = self._knots.searchsorted(t).clip(1, len(self._knots) - 1)
        nearest = after - (t - self._knots[after - 1] < self._knots[after] - t)
        spacing = np.abs(np.gradient(self._knots))
        outside = ~self.supports(t) & (
            np.abs(t - self._knots[nearest]) > np.minimum(spacing[nearest], 0.1) * 1e-6
        )
        return outside & ~self._faint[nearest], outside & self._faint[nearest]


@dataclass(frozen=True)
class LogitDensity:
    """With probability `weights[i]` a beta(`hits[i]`, `misses[i]`), all times `ratio`. `centre` is near its mass."""

    weights: np.ndarray
    hits: np.ndarray
    misses: np.ndarray
    centre: float
    width: float
    ratio: InterpolatedRatio | None = None

    @staticmethod
    def of(source: BetaMixture | Histogram | Beta) -> LogitDensity:
        if isinstance(source, Histogram):
            assert source.ratio is not None
            weights, hits, misses = np.array([[1.0], [source.ratio.hits], [source.ratio.misses]])
            width = min(max(source.std / (source.mean * source.complement), 1e-12), 1.0)
            centre = math.log(source.mean / source.complement)
            return LogitDensity(weights, hits, misses, centre, width, InterpolatedRatio(source.ratio))
        if isinstance(source, Beta):
            return LogitDensity.mixture(*np.array([[1.0], [source.a], [source.b]]))
        return LogitDensity.mixture(source.weights, source.hits, source.misses)

    @staticmethod
    def mixture(weights: np.ndarray, hits: np.ndarray, misses: np.ndarray) -> LogitDensity:
        centre = weights @ (np.log(hits + 1) - np.log(misses + 1))
        return LogitDensity(
            weights, hits, misses, centre, math.sqrt((1 / (hits + 1) + 1 / (misses + 1)).min())
        )

    @property
    def beta(self) -> Beta | None:
        """This as a family member, if it is one."""
        return Beta(self.hits[0], self.misses[0]) if len(self.weights) == 1 and not self.ratio else None

    def _log(self, t: np.ndarray) -> np.ndarray:
        """ln of the density along t, but for the ratio's normaliser and support."""
        scales = np.log(self.weights) - special.betaln(self.hits, self.misses)
        pseudo_counts, logs = np.array([self.hits, self.misses]), log_sigmoids(t).T
        pieces = np.array_split(logs, 1 + len(t) * len(scales) // BLOCK)
        total = np.concatenate(
            [special.logsumexp(piece @ pseudo_counts + scales, axis=1) for piece in pieces]
        )
        return total + self.ratio.log(t) if self.ratio else total

    def nodes(self, cells: int, tail: float) -> tuple[np.ndarray, np.ndarray]:
        """The points along t and their widths, out to where the density has fallen by `tail` nats.

        The trapezoid rule along t = centre + width * sinh(u) converges exponentially, however heavy the tails.
        """
        least = min(self.hits.min(), self.misses.min(), 1) / (100 if self.ratio else 1)
        reach = math.asinh((tail / least + abs(self.centre)) / self.width)
        u = np.linspace(-reach, reach, cells + 1)
        return self.centre + self.width * np.sinh(u), self.width * np.cosh(u) * 2 * reach / cells

    def _integrate(
        self, function: Callable[[np.ndarray, np.ndarray], np.ndarray], rough: bool = False
    ) -> tuple[float, np.ndarray]:
        """ln of the total mass, and the mean of `function(t, _log(t))`, whose last axis runs along t."""
        rough |= self.ratio is not None
        tolerance = 1e-4 if rough else 1e-10 + 1e-14 * float((self.hits + self.misses).max())
        count, before = 2**15 if rough else 2**8, np.nan
        while count <= MOST_NODES:
            t, widths = self.nodes(count, TAIL)
            inside = self.ratio.supports(t) if self.ratio else slice(None)
            logs = self._log(t := t[inside])
            log_mass = float(special.logsumexp(logs, b=widths[inside]))
            values = function(t, logs)
            if np.isinf(values).any():
                return log_mass, np.full(values.shape[:-1], np.inf)
            mean = values @ (np.exp(logs - log_mass) * widths[inside])
            if np.allclose(mean, before, tolerance, tolerance) and (
                self.ratio or abs(log_mass) < 10 * tolerance
            ):
                return log_mass, mean
            count, before = 2 * count, mean
        raise TooLargeError(f"an integral over this posterior does not converge on {MOST_NODES:,} points")

    @cached_property
    def _log_mass(self) -> float:
        """Even for a plain mixture, since with large pseudo-counts ln of a Beta function is short of digits."""
        return self._integrate(lambda t, logs: logs)[0]

    def expected_logs(self) -> np.ndarray:
        """E[ln x] and E[ln(1 - x)]."""
        if self.ratio:
            return self._integrate(lambda t, logs: log_sigmoids(t))[1]
        return (
            special.digamma([self.hits, self.misses]) - special.digamma(self.hits + self.misses)
        ) @ self.weights

    def mean(self) -> float:
        if self.ratio:
            return float(self._integrate(lambda t, logs: special.expit(t))[1])
        return float(self.weights @ (self.hits / (self.hits + self.misses)))

    def entropy(self) -> float:
        log_mass, mean = self._integrate(lambda t, logs: logs - log_sigmoids(t).sum(axis=0))
        return log_mass - float(mean)

    def kl(self, other: LogitDensity) -> float:
        if self.beta and other.beta:
            return self.beta.kl(other.beta)
        unknown = TooLargeError(
            "this KL divergence depends on the far tail of the second posterior, which is not kept",
            advice="Compare a posterior with its prior in that order, or with its M-projection onto families.Beta.",
        )

        def gap(t: np.ndarray, logs: np.ndarray) -> np.ndarray:
            gaps = logs - other._log(t)
            if other.ratio:
                impossible, uncertain = other.ratio.beyond(t)
                noticed = logs > logs.max() - STRAY
                if (uncertain & noticed).any():
                    raise unknown
                gaps[impossible & noticed] = np.inf
            return gaps

        log_mass, mean = self._integrate(gap, rough=other.ratio is not None)
        found = max(float(mean) - log_mass + other._log_mass, 0.0)
        if not (kept := other.weights > FAINT * other.weights.max()).all():
            fewer = replace(
                other, weights=other.weights[kept], hits=other.hits[kept], misses=other.misses[kept]
            )
            if not math.isclose(self.kl(fewer), found, rel_tol=1e-4, abs_tol=1e-9):
                raise unknown
        return found
