"""The posterior of one component of a parameter: a mixture, a grid, a histogram, states, draws or a point."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np
import scipy

from ddcompile.errors import EvidenceError
from ddcompile.inference.results import Marginal, interval_shares
from ddcompile.lowering.draws import Values
from ddcompile.model.network import Network
from ddcompile.model.readonly import frozen
from ddcompile.model.statements import Parameter
from ddcompile.model.variables import Variable
from ddcompile.numerics import quantile
from ddcompile.parameters.grids import log_sigmoids
from ddcompile.parameters.reals import Support
from ddcompile.render.sheets import Section

CELLS = 512  # in the table of a mixture of betas
REACH = 10  # standard deviations each side of the mean that those cells cover
FEW_TERMS = 8  # of a mixture: up to here, finding the equal ones costs more than keeping them
SHARP = 1e14  # where both pseudo-counts pass this, a beta is normal to the last digit that matters
PROBIT_TOLERANCE = 1e-8  # standard deviations by which a mixture's quantile may be off
UNIT = Support(0.0, 1.0)


class Estimate(Marginal):
    """A component's posterior. Its states are the ascending `points`, which are listed only when asked for."""

    _name: str
    _moments: tuple[float, float] | None = None  # a mean and std that are better than the table's
    exact = True  # An approximate fit clears this.

    @property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """The points and their probabilities."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return self._name

    @property
    def points(self) -> np.ndarray:
        return frozen(self._table[0])

    @property
    def probabilities(self) -> np.ndarray:  # type: ignore[override]
        return frozen(self._table[1])

    @property
    def mean(self) -> float:
        return self._moments[0] if self._moments else super().mean

    @property
    def std(self) -> float:
        return self._moments[1] if self._moments else super().std

    @property
    def median(self) -> float:
        return self._quantile(0.5)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The values that leave (1 - level) / 2 in each tail."""
        low, high = map(self._quantile, interval_shares(level))
        return low, high

    def _quantile(self, share: float) -> float:
        raise NotImplementedError

    @property
    def complement(self) -> float:
        """One less the mean, with all its digits."""
        return float((1 - self.points) @ self.probabilities)

    @cached_property
    def variable(self) -> Variable:  # type: ignore[override]
        return Variable(self._name, tuple(self.points.tolist()))

    @property
    def _numbers(self) -> np.ndarray:
        return self.points

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__

    def __repr__(self) -> str:
        low, high = self.interval()
        return f"Estimate({self._name!r}, mean={self.mean:.6g}, std={self.std:.6g}, interval=({low:.6g}, {high:.6g}))"


class OnGrid(Estimate):
    """Probabilities at ascending points, such as a resolution's lattice, between which quantiles are interpolated."""

    def __init__(self, name: str, points: np.ndarray, probabilities: np.ndarray) -> None:
        self._name = name
        self._given = points, probabilities

    @property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        return self._given

    def _quantile(self, share: float) -> float:
        points, probabilities = (array[self.probabilities > 0] for array in self._given)
        return float(np.interp(share, probabilities.cumsum() - probabilities / 2, points))


class OnStates(Estimate):
    """A discrete parameter's posterior, keyed by its own states. If they are names, it has no mean or interval."""

    def __init__(self, parameter: Parameter, probabilities: np.ndarray, exact: bool = True) -> None:
        assert parameter.domain is not None
        self._name = parameter.name
        self._given = parameter.values, probabilities
        self.variable = replace(parameter.domain, name=parameter.name)
        self.exact = exact

    @property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        return self._given

    @property
    def _numbers(self) -> np.ndarray:
        return super(Estimate, self)._numbers

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        return Marginal.interval(self, level)

    @property
    def median(self) -> float:
        return self.interval(1e-15)[0]

    def __repr__(self) -> str:
        return Marginal.__repr__(self) if self.variable.numbers is None else super().__repr__()


class DensityRatio(NamedTuple):
    """ln of a density over that of beta(`hits`, `misses`), at ascending logits.

    It is smooth between two logits that are `joined`, and elsewhere zero or negligible.
    """

    hits: float
    misses: float
    logits: np.ndarray
    logs: np.ndarray
    joined: np.ndarray


class Histogram(Estimate):
    """A continuous posterior from quadrature. `bins` has the logits at both ends of each, in ascending order.

    A real parameter has a `support`, which gives the value at a logit, and no `ratio`.
    """

    def __init__(
        self,
        name: str,
        moments: tuple[float, float],
        bins: np.ndarray,
        probabilities: np.ndarray,
        ratio: DensityRatio | None,
        support: Support = UNIT,
    ) -> None:
        self._name = name
        self._moments = moments
        self._bins = bins
        self._probabilities = probabilities / probabilities.sum()
        self._support = support
        self.ratio = ratio and ratio._replace(
            logits=frozen(ratio.logits), logs=frozen(ratio.logs), joined=frozen(ratio.joined)
        )

    @property
    def complement(self) -> float:
        near_one = float(np.exp(log_sigmoids(self._bins.mean(axis=0))[1]) @ self._probabilities)
        return 1 - self.mean if near_one > 1e-10 else near_one

    @property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The values at both ends of each bin, and its probability."""
        return self._support.values(self._bins), self._probabilities

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        points, cells = np.unique(self._support.values(self._bins.mean(axis=0)), return_inverse=True)
        return points, np.bincount(cells, self._probabilities)

    def _quantile(self, share: float) -> float:
        return self._support.values(
            histogram_quantiles(self._bins, self._probabilities, np.array([share]))
        ).item()


def histogram_quantiles(bins: np.ndarray, probabilities: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Of a distribution that is even within each bin."""
    bins, probabilities = bins[:, probabilities > 0], probabilities[probabilities > 0]
    cumulative = probabilities.cumsum()
    chosen = cumulative.searchsorted(shares * cumulative[-1]).clip(max=len(cumulative) - 1)
    above = ((cumulative[chosen] - shares * cumulative[-1]) / probabilities[chosen]).clip(0, 1)
    return bins[1, chosen] - above * (bins[1, chosen] - bins[0, chosen])


class BetaMixture(Estimate):
    """With probability `weights[i]`, a beta(`hits[i]`, `misses[i]`). Its mean, std and interval are exact."""

    def __init__(self, name: str, weights: np.ndarray, hits: np.ndarray, misses: np.ndarray) -> None:
        self._name = name
        self.weights, self.hits, self.misses = map(frozen, (weights, hits, misses))

    @property
    def mean(self) -> float:
        return min(float(self.weights @ (self.hits / (self.hits + self.misses))), 1.0)

    @property
    def complement(self) -> float:
        return float(self.weights @ (self.misses / (self.hits + self.misses)))

    @property
    def std(self) -> float:
        totals = self.hits + self.misses
        means, complements = self.hits / totals, self.misses / totals
        within = np.sqrt(means * complements) / np.sqrt(totals + 1)
        smaller = means if self.mean < 0.5 else complements
        spreads = np.hypot(within, smaller - self.weights @ smaller) * np.sqrt(self.weights)
        return float(np.hypot.reduce(spreads))

    @cached_property
    def _sharp(self) -> bool:
        return bool(min(self.hits.min(), self.misses.min()) > SHARP)

    def _cumulative(self, value: float, more_hits: int = 0) -> np.ndarray:
        """Of each term."""
        if self._sharp:
            totals = self.hits + self.misses
            spreads = np.sqrt(self.hits / totals * (self.misses / totals)) / np.sqrt(totals)
            return scipy.special.ndtr((value - self.hits / totals) / spreads)
        hits, misses = np.maximum(self.hits + more_hits, 1e-300), np.maximum(self.misses, 1e-300)
        found = scipy.special.betainc(hits, misses, value)
        return np.nan_to_num(found, nan=1.0 * (value >= self.mean)) if math.isnan(found.sum()) else found

    @cached_property
    def _nearest(self) -> tuple[float, float, float]:
        """The hits and misses of the beta with the same moments, and about the standard deviation of its logit."""
        mean, std = np.float64(self.mean), self.std
        with np.errstate(all="ignore"):
            total = mean / std * (1 - mean) / std - 1
            hits, misses = mean * total, (1 - mean) * total
            spread = float(np.sqrt(1 / hits + 1 / misses))
        return hits, misses, min(spread, 10) if spread > 0 else 1

    def _quantile(self, share: float) -> float:
        """Sought along the value's logit, in which the probit of the probability below is nearly linear."""
        special = scipy.special
        probit = float(special.ndtri(share))
        if self._sharp:
            return self.mean + probit * self.std

        @functools.cache
        def excess(logit: float) -> float:
            below = float(self.weights @ self._cumulative(special.expit(logit)))
            miss = min(max(float(special.ndtri(min(below, 1))), -40), 40) - probit
            return miss if abs(miss) > PROBIT_TOLERANCE else 0.0

        hits, misses, spread = self._nearest
        start = float(special.logit(special.betaincinv(hits, misses, share)))
        start = start if math.isfinite(start) else 0.0
        if miss := excess(start):
            start = quantile(excess, start, 1.5 * abs(miss) * spread, tolerance=1e-13)
        return float(special.expit(start))

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's own mean and probability, so that the table's mean is exact. The end cells take the tails."""
        edges = np.linspace(
            max(self.mean - REACH * self.std, 0), min(self.mean + REACH * self.std, 1), CELLS + 1
        )
        edges[[0, -1]] = 0, 1
        shares = self.weights * self.hits / (self.hits + self.misses)
        inner = edges[1:-1].tolist()
        probabilities = np.diff([0, *(self.weights @ self._cumulative(edge) for edge in inner), 1]).clip(0)
        moments = np.diff([0, *(shares @ self._cumulative(edge, 1) for edge in inner), shares.sum()])
        centres = np.divide(
            moments, probabilities, out=(edges[:-1] + edges[1:]) / 2, where=probabilities > 1e-10
        )
        points, cells = np.unique(centres.clip(edges[:-1], edges[1:]), return_inverse=True)
        return points, np.bincount(cells, probabilities)


def dirichlet_marginal(name: str, weights: np.ndarray, hits: np.ndarray, misses: np.ndarray) -> Estimate:
    """One component of a mixture of Dirichlets, in whose terms it has `hits` and all the others together `misses`.

    The terms differ by whole counts, and those that agree on this component become one.
    """
    if not misses[0]:  # It is its parameter's only component.
        return OnGrid(name, np.ones(1), np.ones(1))
    if len(weights) > FEW_TERMS:
        keys = (hits - hits.min()) * (np.ptp(misses) + 1) + (misses - misses.min())
        distinct, groups = np.unique(keys, return_inverse=True)
        examples = np.empty(len(distinct), np.intp)
        examples[groups] = np.arange(len(groups))
        return BetaMixture(name, np.bincount(groups, weights), hits[examples], misses[examples])
    return BetaMixture(name, weights, hits, misses)


class _Approximate(OnGrid):
    exact = False

    def _sections(self) -> list[Section]:
        from ddcompile.render.text import estimate_sections

        return estimate_sections({self.name: self}, "")


class Sampled(_Approximate):
    """A posterior known through draws, which may have `weights`.

    `moments` are a mean and std that are better than the draws' own."""

    def __init__(
        self,
        name: str,
        draws: np.ndarray,
        moments: tuple[float, float] | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        if weights is None:
            values, totals = np.unique(draws, return_counts=True)
        else:
            values, groups = np.unique(draws, return_inverse=True)
            totals = np.bincount(groups, weights)
        super().__init__(name, values, totals / totals.sum())
        self.sample_size = len(draws)
        self._moments = moments

    def _quantile(self, share: float) -> float:
        """A value that was drawn many times holds all the quantiles within its share."""
        points, probabilities = self._given
        ends = probabilities.cumsum()
        half = np.minimum(probabilities, 1 / self.sample_size) / 2
        knots = np.stack([ends - probabilities + half, ends - half], axis=1).ravel()
        return float(np.interp(share, np.maximum.accumulate(knots), points.repeat(2)))


class Point(_Approximate):
    """A point estimate, which is its `mean`."""

    def __init__(self, name: str, value: float) -> None:
        super().__init__(name, np.array([value]), np.ones(1))

    @property
    def std(self) -> float:
        no_spread("std")

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        no_spread("interval")

    def __repr__(self) -> str:
        return f"Estimate({self.name!r}, mean={self.mean:.6g})"


def no_spread(wanted: str) -> NoReturn:
    raise EvidenceError(
        f"EM gives a point estimate, which has no {wanted}; learn with method='auto' for error bars"
    )


def weighted_estimate(network: Network, label: str, draws: Values, weights: np.ndarray) -> Estimate:
    """A component's posterior, from draws of the parameters and the weight of each."""
    name, position = network.components[label]
    parameter, values = network.parameters[name], draws[name][:, position]
    if parameter.domain is not None:
        return OnStates(parameter, (parameter.values[:, None] == values) @ weights, exact=False)
    if len(values) == 1:
        return Point(label, values.item())
    return Sampled(label, values, weights=weights)
