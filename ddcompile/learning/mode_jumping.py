"""Mode jumping: moves between modes, which no trajectory crosses, for chains on a target's gradient.

Among mirrors that differ in weight, it is an exact Gibbs step that needs only the priors. Between other modes, it is a
Metropolis-Hastings jump from a mixture that is fitted to their draws. `points` have axes (point, coordinate).
"""

from __future__ import annotations

import numpy as np

from ddcompile.learning.labels import Labels, Pivot
from ddcompile.learning.reversible_jump import ReversibleJump
from ddcompile.learning.student_mixture import PROPOSALS, StudentMixture
from ddcompile.learning.target import Target

REMOTE = -30.0  # the log odds of a mirror that would show in no answer
WATCHED = 64  # draws at which the mirrors are weighed
UNDERSTATED = 1.6  # the true variance over the draws' own, at which a standard deviation is off by a quarter
FEWEST_EFFECTIVE = 30  # proposals that bear on such a variance
JUMPING_WORK = 400_000  # about the nanoseconds of Python's overhead


class ModeJumping:
    """The chains are `switching` once some other mirror has shown weight."""

    def __init__(self, target: Target, labels: Labels, random: np.random.Generator) -> None:
        self.target = target
        self.labels = labels
        self.random = random
        self.switching = False
        self._mixture: StudentMixture | None = None
        self._pivot: Pivot | None = None
        self.reversible_jumps: list[ReversibleJump] = []

    @property
    def linked(self) -> bool:
        return self._mixture is not None

    @property
    def active(self) -> bool:
        return self.switching or self.linked or bool(self.reversible_jumps)

    def watch(self, points: np.ndarray) -> bool:
        """Begin to switch if another mirror of these draws has any weight. Gives whether that is new."""
        if self.switching or not self.labels.uneven:
            return False
        values = self.target.values(points[:: -(-len(points) // WATCHED)], self.random)
        gains = [self.labels.log_odds(subgroup, values)[:, 1:] for subgroup in self.labels.mirrors.subgroups]
        # An interchange gains nothing.
        self.switching = any(((each > REMOTE) & (np.abs(each) > 1e-9)).any() for each in gains)
        return self.switching

    def _moved(self, points: np.ndarray, values: np.ndarray, changed: np.ndarray) -> np.ndarray:
        """The points, with the changed ones at these values unless floats cannot hold that."""
        if changed.any():
            moved = self.target.unconstrained(values[changed])
            sound = self.target.log_density(moved) > -np.inf
            points = points.copy()
            points[np.flatnonzero(changed)[sound]] = moved[sound]
        return points

    def _switched(self, points: np.ndarray, random: np.random.Generator | None) -> np.ndarray:
        """Each point at one of its mirrors: drawn by their priors, or without a generator the heaviest."""
        labels = self.labels
        values = self.target.values(points, self.random)
        changed = labels.mirrors.choose(lambda subgroup: labels.log_odds(subgroup, values), random, values)
        return self._moved(points, values, changed)

    def favoured(self, points: np.ndarray) -> np.ndarray:
        """Each point at its heaviest mirror."""
        return self._switched(points, None) if self.labels.uneven else points

    def aligned(self, runs: np.ndarray) -> np.ndarray:
        """Runs with axes (chain, draw, coordinate), all under one labelling of whatever is interchangeable."""
        if not self.labels.swaps:
            return runs
        points = runs.reshape(-1, self.target.dimension)
        values = self.target.values(points)
        before = values.copy()
        self._pivot = self.labels.align(values)
        return self._moved(points, values, (values != before).any(axis=1)).reshape(runs.shape)

    def link(self, runs: np.ndarray) -> None:
        runs = self._dequantised(self.aligned(runs))
        if np.isfinite(np.square(runs).sum()):
            self._mixture = StudentMixture(list(runs))

    def _dequantised(self, points: np.ndarray) -> np.ndarray:
        """Dequantise: spread each discrete coordinate evenly over the numbers that round to it."""
        spread = points.copy()
        states = spread[..., self.target.coordinates.continuous :]
        states += self.random.uniform(-0.5, 0.5, states.shape)
        return spread

    def _folding(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values in the labelling that the mixture describes, and for which points that is another."""
        values = self.target.values(points)
        if self._pivot is None:
            return values, np.zeros(len(points), bool)
        return values, self.labels.fold(values, self._pivot)

    def _admit(self, proposed: np.ndarray) -> np.ndarray:
        """Round discrete coordinates in place. Gives which points are states, and have the mixture's labelling.

        A point that folds in another way could not propose the way back.
        """
        coordinates = self.target.coordinates
        admitted = np.ones(len(proposed), bool)
        for at, parameter in enumerate(coordinates.discrete, coordinates.continuous):
            states = np.rint(proposed[:, at])
            admitted &= (states >= 0) & (states < len(parameter.values))
            proposed[:, at] = np.where(admitted, states, 0)
        return admitted & ~self._folding(proposed)[1]

    def understated(self, draws: np.ndarray) -> int | None:
        """A component whose spread in these draws misses much, in a mode that is too light for the chains to visit.

        The mixture knows of that mode, so importance sampling from it shows the spread.
        """
        if self._mixture is None:
            return None
        points, densities = self._mixture.sample(PROPOSALS, self.random)
        admitted = self._admit(points)
        logs = np.where(admitted, self.target.log_density(points) - densities, -np.inf)
        weights = np.exp(logs - np.logaddexp.reduce(logs))
        draws = draws.copy()
        if self._pivot is not None:
            self.labels.fold(draws, self._pivot)
        kept = weights > 0
        shares = weights[kept, None] * (self.target.values(points[kept]) - draws.mean(axis=0)) ** 2
        variances = shares.sum(axis=0)
        credible = variances**2 > FEWEST_EFFECTIVE * (shares**2).sum(axis=0)
        missed = np.flatnonzero(credible & (variances > UNDERSTATED * draws.var(axis=0)))
        return int(missed[0]) if len(missed) else None

    def jump(self, points: np.ndarray) -> np.ndarray:
        if self.switching:
            points = self._switched(points, self.random)
        for jumps in self.reversible_jumps:
            points = self._judged(points, *jumps.propose(points, self.random))
        if self._mixture is None:
            return points
        points = self._moved(points, *self._folding(points))
        proposed, ratios = self._mixture.propose(self._dequantised(points), self.random)
        ratios[~self._admit(proposed)] = -np.inf
        return self._judged(points, proposed, ratios)

    def _judged(self, points: np.ndarray, proposed: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        before, after = self.target.log_density(np.concatenate([points, proposed])).reshape(2, -1)
        accepted = ratios + after - before > -self.random.standard_exponential(len(points))
        return np.where(accepted[:, None], proposed, points)
