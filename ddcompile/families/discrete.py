"""The families over whole numbers from 0: Bernoulli, Categorical, Poisson and Geometric."""

from __future__ import annotations

import abc
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
from numpy.typing import ArrayLike

from ddcompile.errors import ModelError, TooLargeError
from ddcompile.families.arithmetic import Arithmetic, Real
from ddcompile.families.family import Family
from ddcompile.families.member import tail_probability
from ddcompile.families.named import tails
from ddcompile.numerics import quantile, standard_deviation

MAX_FITTED_STATES = 10_000_000

# A Poisson's entropy is ln(2 pi e rate) / 2 less this polynomial in 1 / rate, to 1e-13 from a rate of 100.
_POISSON_SERIES = (0, 1 / 12, 1 / 24, 19 / 360, 9 / 80, 863 / 2520, 1375 / 1008)


class _Discrete(Family):
    discrete = True

    @classmethod
    def _supports(cls, x: np.ndarray) -> np.ndarray:
        return (x >= 0) & (x == np.rint(x))

    @abc.abstractmethod
    def _tails(self, count: int) -> tuple[Real, Real]:
        """P(X <= count) and P(X > count)."""

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The equal-tailed interval, whose ends are values and which holds at least this probability."""
        tail = tail_probability(level)
        return self._quantile(0, tail), self._quantile(1, tail)

    def _quantile(self, side: int, tail: float) -> float:
        """The least count that reaches the lower tail (side 0) or leaves no more than the upper (side 1)."""

        def excess(count: float) -> float:
            if count < 0:
                return -1.0
            mass = float(self._tails(int(count))[side])
            return tail - mass if side else mass - tail

        return quantile(excess, 0, 1, whole=True)


@dataclass(frozen=True, eq=False, repr=False)
class Categorical(_Discrete):
    """The values 0 to k - 1. The statistics are the indicators of all values but the first."""

    probabilities: np.ndarray
    _natural_space = "each is finite or -inf"

    def __post_init__(self) -> None:
        rule = "a list of numbers that are not negative and add to 1"
        self._set("probabilities", rule, lambda p: (p >= 0) & (abs(p.sum() - 1) <= 1e-6), axes=1)
        if abs((total := self.probabilities.sum()) - 1) > 1e-14:
            object.__setattr__(self, "probabilities", self.probabilities / total)
            self.__post_init__()

    @property
    def mean(self) -> float:
        return float(self.probabilities @ np.arange(len(self.probabilities)))

    @property
    def std(self) -> float:
        return float(standard_deviation(np.arange(len(self.probabilities)), self.probabilities))

    def statistics(self, x: ArrayLike) -> np.ndarray:
        values = super().statistics(x)
        if (values >= (size := len(self.probabilities))).any():
            raise ModelError(f"{values.max():g} is outside the support of {self!r}, which is 0 to {size - 1}")
        return (values == np.arange(1, size)).astype(float)

    def _natural(self, m: Arithmetic) -> Real:
        others = self.probabilities[1:]
        return np.where(others > 0, np.log(others) + self._log_partition(m), -np.inf)

    def _log_partition(self, m: Arithmetic) -> Real:
        return -np.log(self.probabilities[0])

    def _moments(self, m: Arithmetic) -> Real:
        return self.probabilities[1:].copy()

    @classmethod
    def _from_natural(cls, natural: np.ndarray) -> Self:
        return cls(scipy.special.softmax(np.append(0.0, natural)))

    @classmethod
    def _from_moments(cls, moments: np.ndarray) -> Self:
        first = 1 - moments.sum()
        return cls(np.append(0.0 if -1e-12 < first < 0 else first, moments))

    @classmethod
    def _matching(cls, points: np.ndarray, weights: np.ndarray) -> Self:
        if points.max() >= MAX_FITTED_STATES:
            raise TooLargeError(f"a fitted Categorical has at most {MAX_FITTED_STATES:,} values, from 0")
        return cls(np.bincount(points.astype(int), weights))

    def _restated(self, origin: Real) -> Family:
        return _AllIndicators(self.probabilities)

    def _tails(self, count: int) -> tuple[Real, Real]:
        return self.probabilities[: count + 1].sum(), self.probabilities[count + 1 :].sum()


class _AllIndicators(Categorical):
    """A categorical with an indicator for every value, so that Z stays 1 even if the first is impossible."""

    def _natural(self, m: Arithmetic) -> Real:
        logs = np.log(self.probabilities)
        if self.probabilities[top := logs.argmax()] > 0.5:  # Near 1, its digits are in the others.
            logs[top] = np.log1p(-np.delete(self.probabilities, top).sum())
        return logs

    def _log_partition(self, m: Arithmetic) -> Real:
        return 0.0

    def _moments(self, m: Arithmetic) -> Real:
        return self.probabilities

    def _score(self, m: Arithmetic, x: np.ndarray) -> Real:
        return np.append(self._natural(m), -np.inf)[np.minimum(x, len(self.probabilities)).astype(int)]


@dataclass(frozen=True, eq=False, repr=False)
class Bernoulli(_Discrete):
    """1 with probability `p`, and otherwise 0. The statistic is x, and the natural parameter the log odds."""

    p: float
    _dimension = 1
    _natural_space = "it is any number"

    def __post_init__(self) -> None:
        self._set("p", "a number from 0 to 1", lambda p: 0 <= p <= 1)

    @property
    def mean(self) -> float:
        return self.p

    @property
    def std(self) -> float:
        return math.sqrt(self.p * (1 - self.p))

    @classmethod
    def _supports(cls, x: np.ndarray) -> np.ndarray:
        return (x == 0) | (x == 1)

    def _natural(self, m: Arithmetic) -> Real:
        return [m.log(self.p) + self._log_partition(m)]

    def _log_partition(self, m: Arithmetic) -> Real:
        return -m.log1p(-self.p)

    def _moments(self, m: Arithmetic) -> Real:
        return [self.p]

    @classmethod
    def _from_natural(cls, natural: np.ndarray) -> Self:
        return cls(scipy.special.expit(natural[0]))

    @classmethod
    def _from_moments(cls, moments: np.ndarray) -> Self:
        return cls(1.0 if 1 < moments[0] < 1 + 1e-12 else moments[0])

    def _restated(self, origin: Real) -> Family:
        return _AllIndicators(np.array([1 - self.p, self.p]))

    def _tails(self, count: int) -> tuple[Real, Real]:
        return (1.0, 0.0) if count else (1 - self.p, self.p)


@dataclass(frozen=True, eq=False, repr=False)
class Poisson(_Discrete):
    """A count of events. The statistic is x, and the base measure 1 / x!."""

    rate: float
    _dimension = 1
    _natural_space = "its exponential, the rate, is finite"

    def __post_init__(self) -> None:
        self._set("rate", "a finite number that is not negative", lambda rate: rate >= 0)

    @property
    def mean(self) -> float:
        return self.rate

    @property
    def std(self) -> float:
        return math.sqrt(self.rate)

    def _log_base(self, m: Arithmetic, x: Real) -> Real:
        return -m.loggamma(x + 1)

    def _expected_log_base(self, m: Arithmetic) -> Real:
        if self.rate < 100:
            counts = np.arange(250.0)
            with np.errstate(under="ignore"):
                probabilities = np.exp(self.log_density(counts))
                return float(probabilities @ self.log_base_measure(counts) / probabilities.sum())
        rate = m.number(self.rate)
        series = sum(term / rate**power for power, term in enumerate(_POISSON_SERIES))
        return rate * (1 - m.log(rate)) - m.log(2 * math.pi * math.e * rate) / 2 + series

    def _natural(self, m: Arithmetic) -> Real:
        return [m.log(self.rate)]

    def _log_partition(self, m: Arithmetic) -> Real:
        return m.number(self.rate)

    def _moments(self, m: Arithmetic) -> Real:
        return [m.number(self.rate)]

    @classmethod
    def _from_natural(cls, natural: np.ndarray) -> Self:
        return cls(np.exp(natural[0]))

    @classmethod
    def _from_moments(cls, moments: np.ndarray) -> Self:
        return cls(moments[0])

    def _magnitude(self) -> float:
        return 1 + self.rate

    def _tails(self, count: int) -> tuple[Real, Real]:
        return tails("poisson", [self.rate], count + 1.0)


@dataclass(frozen=True, eq=False, repr=False)
class Geometric(_Discrete):
    """The number of failures before the first success, which has probability `p`. The statistic is x."""

    p: float
    _dimension = 1
    _natural_space = "it is negative"

    def __post_init__(self) -> None:
        self._set("p", "a number above 0 and at most 1", lambda p: 0 < p <= 1)

    @property
    def mean(self) -> float:
        return (1 - self.p) / self.p

    @property
    def std(self) -> float:
        return math.sqrt(1 - self.p) / self.p

    def _natural(self, m: Arithmetic) -> Real:
        return [m.log1p(-self.p)]

    def _log_partition(self, m: Arithmetic) -> Real:
        return -m.log(self.p)

    def _moments(self, m: Arithmetic) -> Real:
        return [(1 - m.number(self.p)) / self.p]

    @classmethod
    def _from_natural(cls, natural: np.ndarray) -> Self:
        return cls(-np.expm1(natural[0]))

    @classmethod
    def _from_moments(cls, moments: np.ndarray) -> Self:
        return cls(1 / (1 + moments[0]))

    def _tails(self, count: int) -> tuple[Real, Real]:
        return tails("geometric", [self.p], count + 1.0)
