"""The Gaussian families, and their limits that have no density."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy

from ddcompile.errors import ModelError
from ddcompile.families.arithmetic import Arithmetic, Real
from ddcompile.families.family import Family
from ddcompile.families.member import tail_probability
from ddcompile.numerics import LOG_ROOT_TAU


class _GaussianFamily(Family):
    mean: Any
    std: Any

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The two ends of the equal-tailed interval, as arrays if there are several coordinates."""
        reach = -float(scipy.special.ndtri(tail_probability(level))) * self.std
        return self.mean - reach, self.mean + reach

    @classmethod
    def _supports(cls, x: np.ndarray) -> np.ndarray:
        return np.array(True)

    def _origin(self) -> Real:
        return self.mean

    def _restated(self, origin: Real) -> Family:
        return replace(self, mean=self.mean - origin)  # type: ignore[call-arg]

    @classmethod
    def _matching(cls, points: np.ndarray, weights: np.ndarray) -> Self:
        # Moments about the mean, because E[x^2] - E[x]^2 cancels.
        origin = points[0] + weights @ (points - points[0])
        centred = points - origin
        moments = np.append(weights @ centred, (centred.T * weights) @ centred)
        return cls.from_moments(moments)._restated(-origin)  # type: ignore[return-value]


@dataclass(frozen=True, eq=False, repr=False)
class Gaussian(_GaussianFamily):
    """The statistics are (x, x^2), and the natural parameters (mean / std^2, -1 / (2 std^2))."""

    mean: float
    std: float
    _dimension = 2
    _natural_space = "both are finite and the second is negative"

    def __post_init__(self) -> None:
        self._set("mean", "a finite number", np.isfinite)
        self._set("std", "a finite positive number", lambda std: std > 0 or self._singular())

    @classmethod
    def _statistics(cls, m: Arithmetic, x: Real) -> Real:
        return np.stack([x, x * x], axis=-1)

    def _natural(self, m: Arithmetic) -> Real:
        variance = m.number(self.std) ** 2
        return [self.mean / variance, -0.5 / variance]

    def _log_partition(self, m: Arithmetic) -> Real:
        return (m.number(self.mean) / self.std) ** 2 / 2 + m.log(self.std) + LOG_ROOT_TAU

    def _moments(self, m: Arithmetic) -> Real:
        return [self.mean, m.number(self.mean) ** 2 + m.number(self.std) ** 2]

    @classmethod
    def _from_natural(cls, natural: np.ndarray) -> Self:
        variance = -0.5 / natural[1]
        return cls(natural[0] * variance, np.sqrt(variance))

    @classmethod
    def _from_moments(cls, moments: np.ndarray) -> Self:
        return cls(moments[0], np.sqrt(moments[1] - moments[0] ** 2))


@dataclass(frozen=True, eq=False, repr=False)
class Point(Gaussian):
    """A Gaussian with `std` 0, such as the marginal of an observed variable."""

    std: float = field(default=0.0, init=False)

    def _singular(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, repr=False)
class MultivariateGaussian(_GaussianFamily):
    """The statistics are x, and then the matrix x x' row by row. `std` has an entry for each coordinate."""

    mean: np.ndarray
    covariance: np.ndarray
    _point_axes = 1
    _natural_space = "d finite numbers are followed by the d * d of a negative definite matrix"

    def __post_init__(self) -> None:
        self._set("mean", "a list of finite numbers", np.isfinite, axes=1)
        size = len(self.mean)
        rule = f"a symmetric, positive definite {size} by {size} matrix"
        self._set("covariance", rule, self._is_covariance, axes=2)
        object.__setattr__(self, "std", np.sqrt(self.covariance.diagonal()))
        self.std.flags.writeable = False

    def _is_covariance(self, matrix: np.ndarray) -> bool:
        if matrix.shape != self.mean.shape * 2 or (matrix.diagonal() < 0).any():
            return False
        scale = np.sqrt(matrix.diagonal())
        if (np.abs(matrix - matrix.T) > 1e-8 * np.outer(scale, scale)).any():
            return False
        return self._singular() or self._cholesky is not None

    @cached_property
    def _cholesky(self) -> Any:
        lower, failed = scipy.linalg.lapack.dpotrf(self.covariance, lower=True)
        return None if failed else lower

    @cached_property
    def precision(self) -> np.ndarray:
        """The inverse of the covariance."""
        self._need_density()
        inverse = _inverse(self._cholesky)
        inverse.flags.writeable = False
        return inverse

    @classmethod
    def _statistics(cls, m: Arithmetic, x: Real) -> Real:
        products = (x[..., :, None] * x[..., None, :]).reshape(*x.shape[:-1], x.shape[-1] ** 2)
        return np.concatenate([x, products], axis=-1)

    def _natural(self, m: Arithmetic) -> Real:
        return np.append(self.precision @ self.mean, -self.precision / 2)

    def _log_partition(self, m: Arithmetic) -> Real:
        log_volume = np.log(self._cholesky.diagonal()).sum() + len(self.mean) * LOG_ROOT_TAU
        return self._squared_length(self.mean) / 2 + log_volume

    def _moments(self, m: Arithmetic) -> Real:
        return np.append(self.mean, self.covariance + np.outer(self.mean, self.mean))

    @classmethod
    def _from_natural(cls, natural: np.ndarray) -> Self:
        linear, quadratic = _split(natural)
        # The precision has to pass the same checks as a covariance.
        covariance = cls(linear, -(quadratic + quadratic.T)).precision
        return cls(covariance @ linear, covariance)

    @classmethod
    def _from_moments(cls, moments: np.ndarray) -> Self:
        mean, products = _split(moments)
        return cls(mean, products - np.outer(mean, mean))

    def _score(self, m: Arithmetic, x: np.ndarray) -> Real:
        return (self._squared_length(self.mean) - self._squared_length(x - self.mean)) / 2

    def _squared_length(self, x: np.ndarray) -> Real:
        return (scipy.linalg.solve_triangular(self._cholesky, x.T, lower=True) ** 2).sum(axis=0)

    def _point_shape(self) -> tuple[int, ...]:
        return self.mean.shape


class SingularGaussian(MultivariateGaussian):
    """A multivariate Gaussian that is flat in some direction, such as a joint with an observed variable."""

    def _singular(self) -> bool:
        return True


def _inverse(cholesky: np.ndarray) -> np.ndarray:
    lower = np.tril(scipy.linalg.lapack.dpotri(cholesky, lower=True)[0])
    return lower + np.tril(lower, -1).T


def _split(vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = math.isqrt(len(vector))
    if size + size * size != len(vector):
        raise ModelError(f"{len(vector)} numbers do not make a vector and a square matrix")
    return vector[:size], vector[size:].reshape(size, size)
