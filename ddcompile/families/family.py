"""What all exponential families share, written once in terms of what each one states.

A member's density is A(x) exp(t . tau(x)) / Z, with base measure A, natural parameters t and statistics tau.
Statistics lie along the last axis. A point of a multivariate family does too; earlier axes list points.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from ddcompile.errors import ModelError
from ddcompile.families.arithmetic import FLOATS, Arithmetic, Real, carefully, dot
from ddcompile.families.member import Member, numbers, shown


class Family(Member, abc.ABC):
    """A distribution. Its class is its family, and its fields are its usual parameters."""

    discrete: ClassVar[bool] = False
    _point_axes: ClassVar[int] = 0
    _dimension: ClassVar[int | None] = None  # The number of statistics, if all members have the same.
    _natural_space: ClassVar[str]

    # What each family states. `m` supplies the numbers and functions to compute with.

    @classmethod
    @abc.abstractmethod
    def _supports(cls, x: np.ndarray) -> np.ndarray: ...

    @classmethod
    def _statistics(cls, m: Arithmetic, x: Real) -> Real:
        return x[..., None]

    def _log_base(self, m: Arithmetic, x: Real) -> Real:
        return 0.0

    def _expected_log_base(self, m: Arithmetic) -> Real:
        return 0.0

    @abc.abstractmethod
    def _natural(self, m: Arithmetic) -> Real: ...

    @abc.abstractmethod
    def _log_partition(self, m: Arithmetic) -> Real: ...

    @abc.abstractmethod
    def _moments(self, m: Arithmetic) -> Real: ...

    @classmethod
    @abc.abstractmethod
    def _from_natural(cls, natural: np.ndarray) -> Self: ...

    @classmethod
    @abc.abstractmethod
    def _from_moments(cls, moments: np.ndarray) -> Self: ...

    # What a family may state besides, to keep the shared formulas accurate and small.

    def _magnitude(self) -> float:
        """Roughly how large the terms are that cancel in the entropy."""
        return 1.0

    def _origin(self) -> Real:
        """The point to measure from, in a family that is closed under shifts."""
        return 0.0

    def _restated(self, origin: Real) -> Family:
        """The same distribution, measured from `origin`, in the form that is best to compute with."""
        return self

    def _score(self, m: Arithmetic, x: np.ndarray) -> Real:
        """t . tau(x)"""
        return dot(np.asarray(self._natural(m)), self._statistics(m, m.number(x)))

    @classmethod
    def _matching(cls, points: np.ndarray, weights: np.ndarray) -> Self:
        return cls.from_moments(weights @ cls._statistics(FLOATS, points))

    def _point_shape(self) -> tuple[int, ...]:
        return ()

    def _singular(self) -> bool:
        """Whether this is a limit of members that has no density."""
        return False

    # What follows for all of them.

    @property
    def natural_parameters(self) -> np.ndarray:
        self._need_density()
        return carefully(self._natural, 1.0)

    @property
    def log_partition(self) -> float:
        """ln Z."""
        self._need_density()
        return float(carefully(self._log_partition, self._magnitude()))

    @property
    def expected_statistics(self) -> np.ndarray:
        return carefully(self._moments, self._magnitude(), floor=0.0)

    @property
    def expected_log_base_measure(self) -> float:
        return float(carefully(self._expected_log_base, 1.0))

    def statistics(self, x: ArrayLike) -> np.ndarray:
        """The sufficient statistics of a point, or of each of many."""
        with np.errstate(divide="ignore"):
            return self._statistics(FLOATS, self._supported(self._points(x)))

    def log_base_measure(self, x: ArrayLike) -> Any:
        """ln A of a point, or of each of many."""
        return self._on_support(x, lambda points: self._log_base(FLOATS, points))

    def log_density(self, x: ArrayLike) -> Any:
        """The log density or log probability of a point, or of each of many; -inf outside the support."""
        self._need_density()
        origin = self._origin()
        p = self._restated(origin)

        def at(points: np.ndarray) -> np.ndarray:
            return carefully(
                lambda m: (
                    p._score(m, points - origin) + p._log_base(m, m.number(points)) - p._log_partition(m)
                ),
                p._magnitude() / 100,  # Points come in their thousands, so speed is worth two digits.
            )

        return self._on_support(x, at)

    def entropy(self) -> float:
        """The entropy in nats, which is differential for a continuous family."""
        if self._singular():
            return -math.inf
        p = self._restated(self._origin())

        def formula(m: Arithmetic) -> Real:
            score = dot(np.asarray(p._natural(m)), np.asarray(p._moments(m)))
            return p._log_partition(m) - score - p._expected_log_base(m)

        return float(carefully(formula, p._magnitude())) + 0.0

    def kl(self, other: Family) -> float:
        """KL(self || other) in nats, for a member of the same family; inf if it misses this one's support."""
        if not (isinstance(other, Family) and self._family() is other._family()):
            raise ModelError(f"KL needs one family, not a {type(self).__name__} and a {type(other).__name__}")
        if (size := np.size(self._values()[0])) != (other_size := np.size(other._values()[0])):
            raise ModelError(f"KL needs two members of one size, not {size} and {other_size}")
        if self == other:
            return 0.0
        if self._singular() or other._singular():
            if self._singular() and other._singular() and self._point_axes:
                self._need_density()
            return math.inf
        p, q = self._restated(self._origin()), other._restated(self._origin())

        def formula(m: Arithmetic) -> Real:
            score = dot(np.subtract(p._natural(m), q._natural(m)), np.asarray(p._moments(m)))
            return score + (q._log_partition(m) - p._log_partition(m))

        return max(float(carefully(formula, max(p._magnitude(), q._magnitude()), floor=0.0)), 0.0)

    def kl_from(self, values: ArrayLike, probabilities: ArrayLike) -> float:
        """KL to this discrete member from the distribution that gives distinct values these probabilities."""
        if not self.discrete:
            raise ModelError(f"KL from a discrete distribution needs a discrete family, not {self!r}")
        points, weights = self._weighted(values, probabilities)
        return max(float(weights @ (np.log(weights) - self.log_density(points))), 0.0)

    @classmethod
    def from_natural(cls, natural_parameters: ArrayLike) -> Self:
        """The member with these natural parameters."""
        fault = f"lie outside the natural space, where {cls._natural_space}"
        return cls._solved(cls._from_natural, natural_parameters, "natural parameters", fault)

    @classmethod
    def from_moments(cls, expected_statistics: ArrayLike) -> Self:
        """The member with these expected statistics."""
        return cls._solved(cls._from_moments, expected_statistics, "expected statistics", "fit no member")

    @classmethod
    def fit(cls, points: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """The M-projection of weighted points: the member whose expected statistics are their average."""
        points, weights = cls._weighted(points, weights)
        with np.errstate(divide="ignore"):
            return cls._matching(cls._supported(points), weights)

    @classmethod
    def _solved(cls, solve: Callable[[np.ndarray], Self], given: ArrayLike, what: str, fault: str) -> Self:
        vector = np.atleast_1d(numbers(given, f"the {what} of a {cls.__name__}"))
        subject = f"the {cls.__name__} {what} {shown(vector)}"
        if vector.ndim != 1 or cls._dimension not in (None, len(vector)):
            raise ModelError(f"{subject} must be a flat list of length {cls._dimension or 'one or more'}")
        try:
            with np.errstate(all="ignore"):
                return solve(vector)
        except ModelError as error:
            raise ModelError(f"{subject} {fault}") from error

    @classmethod
    def _weighted(cls, points: ArrayLike, weights: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
        """The points that have weight, and their weights scaled to add to one."""
        points = numbers(points, f"the points of a {cls.__name__}")
        if points.ndim != cls._point_axes + 1:
            each = "lists of numbers" if cls._point_axes else "numbers"
            raise ModelError(f"the points of a {cls.__name__} must be a list of {each}")
        weights = np.ones(len(points)) if weights is None else numbers(weights, "weights")
        if weights.shape != (len(points),) or (weights < 0).any() or not 0 < weights.sum() < np.inf:
            raise ModelError(
                "each point needs one finite weight that is not negative, and some must be positive"
            )
        return points[weights > 0], weights[weights > 0] / weights.sum()

    @classmethod
    def _inside(cls, points: np.ndarray) -> np.ndarray:
        finite = np.isfinite(points).all(axis=-1) if cls._point_axes else np.isfinite(points)
        with np.errstate(invalid="ignore"):
            return np.asarray(finite & cls._supports(points))

    @classmethod
    def _supported(cls, points: np.ndarray) -> np.ndarray:
        if not (inside := cls._inside(points)).all():
            raise ModelError(f"{shown(points[~inside][0])} is outside the support of a {cls.__name__}")
        return points

    @classmethod
    def _family(cls) -> type:
        """The class that states this family's formulas, which a degenerate member inherits."""
        return next(base for base in cls.__mro__ if "_natural_space" in vars(base))

    def _points(self, x: ArrayLike) -> np.ndarray:
        points = numbers(x, f"a point of a {type(self).__name__}")
        if points.shape[points.ndim - self._point_axes :] != self._point_shape():
            raise ModelError(f"a point of {self!r} has {self._point_shape()[0]} numbers, not {shown(points)}")
        return points

    def _on_support(self, x: ArrayLike, function: Callable[[np.ndarray], Real]) -> Any:
        points = self._points(x)
        inside = self._inside(points)
        result = np.full(inside.shape, -np.inf)
        result[inside] = function(points[inside])
        return result if result.ndim else float(result)

    def _need_density(self) -> None:
        if self._singular():
            raise ModelError(f"{self!r} has no density, because it does not vary in every direction")
