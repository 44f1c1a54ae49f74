"""Normalised densities that are fitted to a posterior's draws. `points` have axes (point, coordinate)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ddcompile.learning.multistart import LEAST_VARIANCE
from ddcompile.learning.student_mixture import FREEDOM, MOST_CORRELATED, StudentMixture
from ddcompile.numerics import LOG_ROOT_TAU

CLUSTERS = (1, 3, 8)  # in the mixtures that are tried
FITTED = 2 / 3  # the share of the points that give a normal its axes; the rest give its variances


class Proposal(Protocol):
    def sample(self, count: int, random: np.random.Generator) -> np.ndarray: ...

    def log_density(self, points: np.ndarray) -> np.ndarray: ...


def log_normal(scores: np.ndarray) -> np.ndarray:
    """The log density of independent standard normals along the last axis."""
    return -(np.square(scores) / 2 + LOG_ROOT_TAU).sum(axis=-1)


def elliptical(points: np.ndarray, random: np.random.Generator) -> Iterator[Proposal]:
    """The proposals that suit any coordinates."""
    normal = _Normal(points)
    yield normal
    if points.shape[1] <= MOST_CORRELATED:
        standard = (points - normal.centre) / normal.scales
        for count in CLUSTERS:
            seeds = standard[random.choice(len(points), count)]
            cells = (standard @ seeds.T - np.square(seeds).sum(axis=1) / 2).argmax(axis=1)
            yield _Students([points[cells == cell] for cell in np.unique(cells)])


class _Normal:
    """Its principal axes come from some points and its variances from others, which shrinks the noise out of both.

    That holds in any number of dimensions (Lam, 2016). What lies off those axes has one variance, `rest` squared.
    """

    def __init__(self, points: np.ndarray) -> None:
        self.centre = points.mean(axis=0)
        self.scales = np.sqrt(points.var(axis=0) + LEAST_VARIANCE)
        fitted, others = np.split((points - self.centre) / self.scales, [int(FITTED * len(points))])
        self.axes = np.linalg.svd(fitted, full_matrices=False)[2]
        along = others @ self.axes.T
        self.lengths = np.sqrt(np.square(along).mean(axis=0) + LEAST_VARIANCE)
        self.spare = points.shape[1] - len(self.axes)
        off = np.square(others - along @ self.axes).sum(axis=1).mean()
        self.rest = math.sqrt(off / self.spare + LEAST_VARIANCE) if self.spare else 1.0

    def _stretched(self, points: np.ndarray, power: int) -> np.ndarray:
        rest = self.rest**power
        return rest * points + (points @ self.axes.T * (self.lengths**power - rest)) @ self.axes

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        return self.centre + self.scales * self._stretched(
            random.standard_normal((count, len(self.centre))), 1
        )

    def log_density(self, points: np.ndarray) -> np.ndarray:
        log_volume = np.log(self.scales).sum() + np.log(self.lengths).sum() + self.spare * math.log(self.rest)
        return log_normal(self._stretched((points - self.centre) / self.scales, -1)) - log_volume


class _Students:
    """The mixture that Gibbs sampling jumps by, with its constant."""

    def __init__(self, cells: list[np.ndarray]) -> None:
        self.mixture = StudentMixture(cells)
        half = cells[0].shape[1] / 2
        self.log_constant = (
            math.lgamma(FREEDOM / 2 + half) - math.lgamma(FREEDOM / 2) - half * math.log(FREEDOM * math.pi)
        )

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        return self.mixture.sample(count, random)[0]

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(self.mixture.weighed(points)[1]) + self.log_constant


class NormalScores:
    """The last coordinates, which are positions among so many states, as real numbers that are about normal.

    Each state gets the interval of a standard normal that has its frequency, and a point is drawn anywhere in it. So a
    density over the scores has the mass of the one over the states, and a normal proposal is a Gaussian copula.
    """

    def __init__(self, points: np.ndarray, sizes: list[int]) -> None:
        self.first = points.shape[1] - len(sizes)
        columns = points[:, self.first :].T.astype(int)
        self.chances = [_frequencies(column, size) for column, size in zip(columns, sizes, strict=True)]

    def spread(self, points: np.ndarray, random: np.random.Generator) -> np.ndarray:
        from scipy.special import ndtri

        points = points.copy()
        for column, chances in zip(points.T[self.first :], self.chances, strict=True):
            states = column.astype(int)
            shares = chances.cumsum()[states] - chances[states] * random.random(len(states))
            column[:] = ndtri(shares.clip(1e-16, 1 - 1e-16))
        return points

    def rounded(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points with states for their scores, and the log density of the scores given those states."""
        from scipy.special import ndtr

        logs = log_normal(points[:, self.first :])
        points = points.copy()
        for column, chances in zip(points.T[self.first :], self.chances, strict=True):
            column[:] = states = chances.cumsum()[:-1].searchsorted(ndtr(column))
            logs -= np.log(chances[states])
        return points, logs


def _frequencies(states: np.ndarray, size: int) -> np.ndarray:
    """The share of the states that were seen just once goes to a smooth curve over them all (Good, 1953)."""
    counts = np.bincount(states, minlength=size)
    curve = (1 + np.square(np.arange(size) - states.mean()) / (3 * states.var() + 1)) ** -2
    unseen = (np.sum(counts == 1) + 1) / (len(states) + 1)
    return (1 - unseen) * counts / len(states) + unseen * curve / curve.sum()
