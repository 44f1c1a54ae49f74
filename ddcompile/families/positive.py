"""The families over positive numbers and over probabilities: Exponential, Gamma, Beta and Dirichlet."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from ddcompile.families.arithmetic import Arithmetic, Real, increasing_root
from ddcompile.families.family import Family
from ddcompile.families.member import tail_probability

_POSITIVE = "a finite positive number"


@dataclass(frozen=True, eq=False, repr=False)
class Exponential(Family):
    """A waiting time. The statistic is x."""

    rate: float
    _dimension = 1
    _natural_space = "it is negative"

    def __post_init__(self) -> None:
        self._set("rate", _POSITIVE, lambda rate: rate > 0)

    @property
    def mean(self) -> float:
        return 1 / self.rate

    @property
    def std(self) -> float:
        return 1 / self.rate

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The equal-tailed interval."""
        return Gamma(1, self.rate).interval(level)

    @classmethod
    def _supports(cls, x: np.ndarray) -> np.ndarray:
        return x >= 0

    def _natural(self, m: Arithmetic) -> Real:
        return [-m.number(self.rate)]

    def _log_partition(self, m: Arithmetic) -> Real:
        return -m.log(self.rate)

    def _moments(self, m: Arithmetic) -> Real:
        return [1 / m.number(self.rate)]

    @classmethod
    def _from_natural(cls, natural: np.ndarray) -> Self:
        return cls(-natural[0])

    @classmethod
    def _from_moments(cls, moments: np.ndarray) -> Self:
        return cls(1 / moments[0])


@dataclass(frozen=True, eq=False, repr=False)
class Gamma(Family):
    """The statistics are (ln x, x), and the natural parameters (shape - 1, -rate)."""

    shape: float
    rate: float
    _dimension = 2
    _natural_space = "the first is above -1 and the second is negative"

    def __post_init__(self) -> None:
        self._set("shape", _POSITIVE, lambda shape: shape > 0)
        self._set("rate", _POSITIVE, lambda rate: rate > 0)

    @property
    def mean(self) -> float:
        return self.shape / self.rate

    @property
    def std(self) -> float:
        return math.sqrt(self.shape) / self.rate

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The equal-tailed interval."""
        tail = tail_probability(level)
        low, high = scipy.special.gammaincinv(self.shape, tail), scipy.special.gammainccinv(self.shape, tail)
        return float(low) / self.rate, float(high) / self.rate

    @classmethod
    def _supports(cls, x: np.ndarray) -> np.ndarray:
        return x >= 0

    @classmethod
    def _statistics(cls, m: Arithmetic, x: Real) -> Real:
        return np.stack([m.log(x), x], axis=-1)

    def _natural(self, m: Arithmetic) -> Real:
        return [m.number(self.shape) - 1, -m.number(self.rate)]

    def _log_partition(self, m: Arithmetic) -> Real:
        return m.loggamma(self.shape) - self.shape * m.log(self.rate)

    def _moments(self, m: Arithmetic) -> Real:
        return [m.digamma(self.shape) - m.log(self.rate), m.number(self.shape) / self.rate]

    @classmethod
    def _from_natural(cls, natural: np.ndarray) -> Self:
        return cls(natural[0] + 1, -natural[1])

    @classmethod
    def _from_moments(cls, moments: np.ndarray) -> Self:
        gap = np.log(moments[1]) - moments[0]
        shape = increasing_root(lambda a: gap - _log_less_digamma(a))
        return cls(shape, shape / moments[1])

    def _magnitude(self) -> float:
        return max(self.shape, 1 / self.shape)


class _Proportions(Family):
    """What Beta and Dirichlet share. The statistics are the logarithms of proportions that add to one."""

    exponents: np.ndarray

    def _natural(self, m: Arithmetic) -> Real:
        return m.number(self.exponents) - 1

    def _log_partition(self, m: Arithmetic) -> Real:
        return m.loggamma(self.exponents).sum() - m.loggamma(m.number(self.exponents).sum())

    def _moments(self, m: Arithmetic) -> Real:
        return m.digamma(self.exponents) - m.digamma(m.number(self.exponents).sum())

    def _magnitude(self) -> float:
        return max(float(self.exponents.sum()) / len(self.exponents), 1 / float(self.exponents.min()))


@dataclass(frozen=True, eq=False, repr=False)
class Dirichlet(_Proportions):
    """Probabilities that add to one. `mean`, `std` and `interval` give an array, with one entry for each."""

    exponents: np.ndarray
    _point_axes = 1
    _natural_space = "there are two or more, each above -1"

    def __post_init__(self) -> None:
        rule = "a list of two or more finite positive numbers"
        self._set("exponents", rule, lambda exponents: (exponents > 0) & (len(exponents) > 1), axes=1)

    @property
    def mean(self) -> np.ndarray:
        return self.exponents / self.exponents.sum()

    @property
    def std(self) -> np.ndarray:
        total = self.exponents.sum()
        return np.sqrt(self.mean) * np.sqrt(self._others() / total) / np.sqrt(total + 1)

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper ends of the equal-tailed intervals."""
        arguments = self.exponents, self._others(), tail_probability(level)
        return scipy.special.betaincinv(*arguments), scipy.special.betainccinv(*arguments)

    def _others(self) -> np.ndarray:
        """The sum of all exponents but each one, without a subtraction that would lose the small ones."""
        padded = np.pad(self.exponents, 1)
        return padded.cumsum()[:-2] + padded[::-1].cumsum()[::-1][2:]

    @classmethod
    def _supports(cls, x: np.ndarray) -> np.ndarray:
        return (x >= 0).all(axis=-1) & (np.abs(x.sum(axis=-1) - 1) <= 1e-6)

    @classmethod
    def _statistics(cls, m: Arithmetic, x: Real) -> Real:
        return m.log(x / x.sum(axis=-1, keepdims=True))

    @classmethod
    def _from_natural(cls, natural: np.ndarray) -> Self:
        return cls(natural + 1)

    @classmethod
    def _from_moments(cls, moments: np.ndarray) -> Self:
        def exponents(total: float) -> np.ndarray:
            return _inverse_digamma(moments + scipy.special.digamma(total))

        # The geometric means add to less than one, and only rounding is left of the gap near a point mass.
        spread = np.exp(moments).sum() < 1 - 1e-14
        total = increasing_root(lambda total: 1 - exponents(total).sum() / total) if spread else math.nan
        return cls(exponents(total))

    def _point_shape(self) -> tuple[int, ...]:
        return self.exponents.shape


@dataclass(frozen=True, eq=False, repr=False)
class Beta(_Proportions):
    """A probability. The statistics are (ln x, ln(1 - x)), and the natural parameters (a - 1, b - 1)."""

    a: float
    b: float
    _dimension = 2
    _natural_space = "both are above -1"

    def __post_init__(self) -> None:
        self._set("a", _POSITIVE, lambda a: a > 0)
        self._set("b", _POSITIVE, lambda b: b > 0)
        object.__setattr__(self, "exponents", Dirichlet(np.array([self.a, self.b])).exponents)

    @property
    def mean(self) -> float:
        return self.a / (self.a + self.b)

    @property
    def std(self) -> float:
        return float(Dirichlet(self.exponents).std[0])

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The equal-tailed interval."""
        low, high = Dirichlet(self.exponents).interval(level)
        return float(low[0]), float(high[0])

    @classmethod
    def _supports(cls, x: np.ndarray) -> np.ndarray:
        return (x >= 0) & (x <= 1)

    @classmethod
    def _statistics(cls, m: Arithmetic, x: Real) -> Real:
        return np.stack([m.log(x), m.log1p(-x)], axis=-1)

    @classmethod
    def _from_natural(cls, natural: np.ndarray) -> Self:
        return cls(*natural + 1)

    @classmethod
    def _from_moments(cls, moments: np.ndarray) -> Self:
        return cls(*Dirichlet._from_moments(moments).exponents)


def _log_less_digamma(a: float) -> float:
    if a < 1e3:
        return math.log(a) - scipy.special.digamma(a)
    return 1 / (2 * a) + 1 / (12 * a**2) - 1 / (120 * a**4)


def _inverse_digamma(y: np.ndarray) -> np.ndarray:
    """Newton's method from Minka's starting point, which five steps take to full accuracy."""
    x = np.where(y >= -2.22, np.exp(y) + 0.5, -1 / (y + np.euler_gamma))
    for _ in range(6):
        x -= (scipy.special.digamma(x) - y) / scipy.special.zeta(2, x)
    return x
