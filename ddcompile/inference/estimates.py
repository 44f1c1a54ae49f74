"""The posterior of one component of a parameter: a mixture, a grid, a histogram, states, draws or a point."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.inference.results import Marginal, tails
from ddcompile.lowering.draws import Values
from ddcompile.model.network import Network
from ddcompile.model.readonly import frozen
from ddcompile.model.statements import Parameter
from ddcompile.model.variables import Variable
from ddcompile.parameters.grids import log_sigmoids
from ddcompile.parameters.reals import Support
from ddcompile.render.sheets import Section

CELLS = 512  # in the table of a mixture of betas
REACH = 10  # standard deviations each side of the mean that those cells cover
FEW_TERMS = 8  # of a mixture: up to here, finding the equal ones costs more than keeping them
SHARP = 1e14  # where both pseudo-counts pass this, a beta is normal to the last digit that matters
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
        return self._quantiles([0.5])[0]

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The values that leave (1 - level) / 2 in each tail."""
        low, high = self._quantiles(tails(level))
        return low, high

    def _quantiles(self, shares: Sequence[float]) -> list[float]:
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
    """Probabilities at ascending points, such as the paper's grid, between which quantiles are interpolated."""

    def __init__(self, name: str, points: np.ndarray, probabilities: np.ndarray) -> None:
        self._name = name
        self._given = points, probabilities

    @property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        return self._given

    def _quantiles(self, shares: Sequence[float]) -> list[float]:
        points, probabilities = (array[self.probabilities > 0] for array in self._given)
        return np.interp(shares, probabilities.cumsum() - probabilities / 2, points).tolist()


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

    def _quantiles(self, shares: Sequence[float]) -> list[float]:
        return self._support.values(quantiles(self._bins, self._probabilities, np.array(shares))).tolist()


def quantiles(bins: np.ndarray, probabilities: np.ndarray, shares: np.ndarray) -> np.ndarray:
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

    def _cumulative(self, value: float, more_hits: int = 0) -> np.ndarray:
        """Of each term."""
        from scipy.special import betainc, ndtr

        if min(self.hits.min(), self.misses.min()) > SHARP:
            totals = self.hits + self.misses
            spreads = np.sqrt(self.hits / totals * (self.misses / totals)) / np.sqrt(totals)
            return ndtr((value - self.hits / totals) / spreads)
        return np.nan_to_num(
            betainc(np.maximum(self.hits + more_hits, 1e-300), np.maximum(self.misses, 1e-300), value),
            nan=1.0 * (value >= self.mean),
        )

    def _quantiles(self, shares: Sequence[float]) -> list[float]:
        return list(map(self._quantile, shares))

    def _quantile(self, share: float) -> float:
        """Newton's method on the value's logit, from the beta with the same moments, and bisection where that fails."""
        from scipy.special import betaincinv, betaln, expit, ndtri

        mean, std = self.mean, self.std
        if min(self.hits.min(), self.misses.min()) > SHARP:
            return float(mean + ndtri(share) * std)
        with np.errstate(all="ignore"):
            total = (
                (self.hits + self.misses)[0]
                if len(self.weights) == 1
                else np.float64(mean) / std * (1 - mean) / std - 1
            )
            value = float(betaincinv(mean * total, (1 - mean) * total, share))
            scales = np.log(self.weights) - betaln(self.hits, self.misses)
            low, high = -746.0, 38.0
            logit = math.log(value / (1 - value)) if 0 < value < 1 else 0.0
            for _ in range(200):
                miss = float(self.weights @ self._cumulative(expit(logit))) - share
                if abs(miss) < 1e-12 * min(share, 1 - share):
                    break
                low, high = (low, logit) if miss > 0 else (logit, high)
                logs = log_sigmoids(np.array(logit))
                density = float(np.exp(scales + self.hits * logs[0] + self.misses * logs[1]).sum())
                inside = 0 < density < math.inf and low < (newton := logit - miss / density) < high
                logit = newton if inside else (low + high) / 2
                # What Newton's last step leaves is about the square of this share.
                if (inside and abs(miss) < 1e-4 * min(share, 1 - share)) or high - low < 1e-12:
                    break
        return float(expit(logit))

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

    def _quantiles(self, shares: Sequence[float]) -> list[float]:
        """A value that was drawn many times holds all the quantiles within its share."""
        points, probabilities = self._given
        ends, half = probabilities.cumsum(), np.minimum(probabilities, 1 / self.sample_size) / 2
        knots = np.stack([ends - probabilities + half, ends - half], axis=1).ravel()
        return np.interp(shares, np.maximum.accumulate(knots), points.repeat(2)).tolist()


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
