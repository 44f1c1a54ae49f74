"""Metropolis-Hastings proposals for all the parameters at once, to be judged with the hidden values summed out.

Gibbs steps are short where most of the information is missing, and never cross between distant modes. These
proposals come from a mixture of Student distributions, fitted by EM to the draws so far and to all that the search
found. Its coordinates are the log ratios of each parameter's components to its last.

A *run* is consecutive draws of one chain, with axes (draw, component).
"""

from __future__ import annotations

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.learning.permutations import PermutationGroup
from ddcompile.learning.student_mixture import StudentMixture


def log_ratio_pairs(space: ParameterSpace, varying: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numerators and denominators of the log ratios: continuous components that vary, and their last ones."""
    lasts = space.lasts[space.owners]
    free = np.flatnonzero(varying & (space.resolutions == 0) & (lasts != np.arange(space.size)))
    return free, lasts[free]


class MetropolisProposal:
    """The mixture describes draws that are folded toward a pivot, and so serves all their mirrors at once."""

    def __init__(
        self,
        space: ParameterSpace,
        varying: np.ndarray,
        runs: list[np.ndarray],
        folds: PermutationGroup,
        pivot: np.ndarray,
    ) -> None:
        self.space = space
        self.folds = folds
        self.pivot = pivot
        self.free, self.lasts = log_ratio_pairs(space, varying)
        folded = [np.take_along_axis(run, self._folding(run), 1) for run in runs]
        self.mixture = StudentMixture([run[:, self.free] - run[:, self.lasts] for run in folded])

    def _folding(self, logs: np.ndarray) -> np.ndarray:
        """For each draw, the permutation that takes it nearest the pivot."""
        origins = np.tile(np.arange(self.space.size), (len(logs), 1))
        if self.folds:
            self.folds.toward(self.pivot, np.exp(logs / 2), origins)
        return origins

    def _at(self, points: np.ndarray, logs: np.ndarray) -> np.ndarray:
        logs[:, self.free] = logs[:, self.lasts] + points
        return self.space.normalised(logs)

    def sample(
        self, base: np.ndarray, count: int, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Folded draws, whose fixed components are those of `base`, and ln of one over their densities."""
        points, densities = self.mixture.sample(count, random)
        logs = self._at(points, np.tile(base, (count, 1)))
        return logs, np.where((self._folding(logs) == np.arange(len(base))).all(axis=1), -densities, -np.inf)

    def propose(self, logs: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """New logarithms, and the logarithms of their Hastings ratios."""
        chains = np.arange(len(logs))[:, None]
        origins = self._folding(logs)
        folded = logs[chains, origins]
        points, ratios = self.mixture.propose(folded[:, self.free] - folded[:, self.lasts], random)
        proposed = np.empty_like(logs)
        proposed[chains, origins] = self._at(points, folded)
        # A point that folds in another way could not propose the way back.
        return proposed, np.where((self._folding(proposed) == origins).all(axis=1), ratios, -np.inf)
