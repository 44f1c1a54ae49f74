"""A mixture of multivariate Student's t distributions, fitted to draws by EM: the proposal for jumps between modes.

A *run* is consecutive draws of one chain, with axes (draw, coordinate).
"""

from __future__ import annotations

import numpy as np

from ddcompile.learning.multistart import LEAST_VARIANCE, farthest_first

MOST_CORRELATED = 60  # dimensions in which covariances can be estimated and a fresh draw is ever accepted
FREEDOM = 8  # the Student's degrees of freedom, which keep its tails above a log ratio's
PROPOSALS = 4096  # in importance sampling, which weigh a mode to a few per cent in a few dimensions
MOST_CLUSTERS = 8  # in the mixture; each costs a matrix product per proposal
FEWEST_DRAWS = 8  # that a cluster must account for
FITTING_STEPS = 6  # of EM; a rough fit serves, since every proposal is judged exactly
WALKING, CARRYING = 0.25, 0.15  # shares of the proposals. The rest are fresh draws, which go farthest.
ALIKE = 1.0  # standard deviations between two clusters' centres that a short run's noise can explain


class StudentMixture:
    """Arrays have a first axis for the clusters. In many dimensions `roots` holds only the diagonals."""

    def __init__(self, runs: list[np.ndarray]) -> None:
        points = np.concatenate(runs)
        self.correlated = points.shape[1] <= MOST_CORRELATED
        sources = np.repeat(np.arange(len(runs)), [len(run) for run in runs])
        self._fit(points, np.equal.outer(farthest_first(runs, MOST_CLUSTERS)[0], sources).astype(float))
        for _ in range(FITTING_STEPS):
            logs = self.weighed(points)[1]
            self._fit(points, np.exp(logs - np.logaddexp.reduce(logs)))

    def _fit(self, points: np.ndarray, memberships: np.ndarray) -> None:
        sizes = memberships.sum(axis=1)
        kept = sizes >= min(FEWEST_DRAWS, sizes.max())
        sizes = sizes[kept]
        shares = memberships[kept] / sizes[:, None]
        # A mode that the chains have not reached must be proposed all the same.
        weights = sizes / sizes.sum() + 0.25 / len(sizes)
        self.weights = weights / weights.sum()
        self.centres = shares @ points
        deviations = (points - self.centres[:, None]) * np.sqrt(shares)[:, :, None]
        scales = np.sqrt(np.einsum("knd,knd->kd", deviations, deviations) + LEAST_VARIANCE)
        if self.correlated:
            deviations /= scales[:, None]
            dimensions = points.shape[1]
            shrinkage = np.clip((dimensions / sizes) ** 2, 1e-12, 1)[:, None, None]
            correlations = (1 - shrinkage) * (deviations.swapaxes(1, 2) @ deviations)
            factors = np.linalg.cholesky(correlations + shrinkage * np.eye(dimensions)).swapaxes(1, 2)
            self.roots = factors * scales[:, None]
            self.inverses = np.linalg.inv(factors) / scales[:, :, None]
            scales = np.diagonal(self.roots, axis1=1, axis2=2)
        else:
            # Modes mostly differ in a few coordinates. A jump that carried the errors of all would be refused.
            heaviest = sizes.argmax()
            alike = np.abs(self.centres - self.centres[heaviest]) < ALIKE * np.minimum(
                scales, scales[heaviest]
            )
            self.centres = np.where(alike, self.centres[heaviest], self.centres)
            scales = np.where(alike, scales[heaviest], scales)
            self.roots = scales[:, None]
            self.inverses = 1 / self.roots
        self.log_heights = np.log(self.weights) - np.log(scales).sum(axis=1)

    def _times(self, points: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        return points @ matrices if self.correlated else points * matrices

    def weighed(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points as each cluster standardises them, and their log joint densities (cluster, point)."""
        standard = self._times(points - self.centres[:, None], self.inverses)
        squares = np.einsum("knd,knd->kn", standard, standard)
        falls = np.log1p(squares / FREEDOM) * (FREEDOM + points.shape[1]) / 2
        return standard, self.log_heights[:, None] - falls

    def _standard_draws(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        clusters = self.weights.cumsum()[:-1].searchsorted(random.random(count))
        noise = random.standard_normal((count, self.centres.shape[1]))
        return clusters, noise / np.sqrt(random.chisquare(FREEDOM, (count, 1)) / FREEDOM)

    def _placed(self, clusters: np.ndarray, standard: np.ndarray) -> np.ndarray:
        return self.centres[clusters] + self._times(standard[:, None], self.roots[clusters])[:, 0]

    def sample(self, count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Points, and their log densities."""
        points = self._placed(*self._standard_draws(count, random))
        return points, np.logaddexp.reduce(self.weighed(points)[1])

    def propose(self, points: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """New points, and the logarithms of their Hastings ratios.

        A point is assigned to a cluster. It then takes a step of a random walk with that cluster's shape, or is
        carried to the same place in a random cluster, or gives way to a fresh draw from the mixture.
        """
        count, dimensions = points.shape
        chains = np.arange(count)
        standard, before = self.weighed(points)
        sources = (before + random.gumbel(size=before.shape)).argmax(axis=0)
        targets, fresh = self._standard_draws(count, random)
        standard = standard[sources, chains]
        walking = np.zeros(count, bool)
        if self.correlated:
            kinds = np.asarray(random.random(count))
            walking = kinds < WALKING
            noise = random.standard_normal(points.shape)
            # The best length for a normal (Roberts, Gelman and Gilks, 1997), and often less.
            lengths = 2.4 / np.sqrt(dimensions) * 10.0 ** -random.exponential(0.4, count)
            standard += noise * (lengths * walking)[:, None]
            standard = np.where(kinds[:, None] < WALKING + CARRYING, standard, fresh)
            targets = np.where(walking, sources, targets)
        proposed = self._placed(targets, standard)
        after = self.weighed(proposed)[1]
        ratios = np.logaddexp.reduce(before) - np.logaddexp.reduce(after)
        return proposed, ratios + np.where(walking, after[sources, chains] - before[sources, chains], 0)
