"""A posterior as a density over unconstrained coordinates, with every constant but the normalisers of its prior's
constraints and grids, and of its factors. `points` have axes (point, coordinate).
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Protocol

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.learning.conjugacy import non_conjugate
from ddcompile.learning.constraints import satisfied
from ddcompile.learning.metropolis import log_ratio_pairs
from ddcompile.learning.noncentring import tune_noncentring
from ddcompile.learning.proposals import Proposal
from ddcompile.learning.result import Result
from ddcompile.learning.target import Target

MOST_TERMS = 1000  # in a mixture of Dirichlets; each costs an exponential per point
NEWTON_STEPS = 5  # that invert the digamma function to rounding
SLOT_WORK = 100  # nanoseconds for one slot at one point


class PosteriorDensity(Protocol):
    """Its real coordinates have the components `owners`. The rest are positions among so many states as `sizes` has.

    `chains` are the draws as `points` takes them, with axes (chain, draw, component). One point costs about `work`
    nanoseconds, and holds so many `numbers` meanwhile.
    """

    chains: np.ndarray
    owners: np.ndarray
    sizes: list[int]
    work: float
    numbers: float

    def points(self, draws: np.ndarray) -> np.ndarray: ...

    def values(self, points: np.ndarray) -> np.ndarray: ...

    def log_density(self, points: np.ndarray) -> np.ndarray: ...

    def proposals(self, points: np.ndarray, random: np.random.Generator) -> Iterator[Proposal]: ...


def density_of(
    estep: EStep, result: Result, random: np.random.Generator, kept: Collection[str] = ()
) -> PosteriorDensity:
    """The `kept` parameters have coordinates even if they could be summed out."""
    if estep.space.general:
        return TapeDensity(estep, result.chains(random), random, kept)
    return LogRatioDensity(estep, result.log_chains(random))


class TapeDensity:
    """For any priors: the coordinates that NUTS moves in, with the conjugate parameters summed out."""

    def __init__(
        self, estep: EStep, chains: np.ndarray, random: np.random.Generator, kept: Collection[str]
    ) -> None:
        self.chains = chains
        self.target = target = Target(estep, reduced=True, kept=kept)
        self.owners = target.coordinates.owners[: target.coordinates.continuous]
        self.sizes = [len(parameter.values) for parameter in target.coordinates.discrete]
        self.work = target.tape.work
        self.numbers: float = estep.space.size
        # Draws that are weighed later must not shape the coordinates, or the estimate is biased.
        if target.coordinates.pooled:
            tune_noncentring(
                target, chains[:, : chains.shape[1] // 3 + 1].reshape(-1, estep.space.size), random
            )

    def points(self, draws: np.ndarray) -> np.ndarray:
        return self.target.unconstrained(draws)

    def values(self, points: np.ndarray) -> np.ndarray:
        return self.target.values(points)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return self.target.log_density(points)

    def proposals(self, points: np.ndarray, random: np.random.Generator) -> Iterator[Proposal]:
        return iter(())


class LogRatioDensity:
    """For Dirichlet priors: the log ratios of each parameter's components to its last, and then the steps on grids.

    Its `draws` are logarithms, since a sparse prior draws values below any float.
    """

    def __init__(self, estep: EStep, chains: np.ndarray) -> None:
        self.chains = chains
        self.estep = estep
        self.space = space = estep.space
        self.smooth = space.resolutions == 0
        self.owners, self.lasts = log_ratio_pairs(space, self.smooth)
        self.stepped = np.setdiff1d(np.flatnonzero(~self.smooth), space.lasts)
        self.sizes = space.resolutions[self.stepped].tolist()
        self.numbers = space.width + estep.work
        self.work = SLOT_WORK * space.width + estep.work

    def points(self, draws: np.ndarray) -> np.ndarray:
        steps = np.rint(np.exp(draws[:, self.stepped]) * self.sizes)
        return np.hstack([draws[:, self.owners] - draws[:, self.lasts], steps - 1])

    def logs(self, points: np.ndarray) -> np.ndarray:
        """NaN where the steps on a grid leave none for the last component."""
        space = self.space
        logs, steps = np.zeros((2, len(points), space.size))
        logs[:, self.owners] = points[:, : len(self.owners)]
        if self.sizes:
            steps[:, self.stepped] = points[:, len(self.owners) :] + 1
            steps[:, space.lasts] = (space.resolutions - space.totals(steps))[:, space.lasts]
            logs = np.where(self.smooth, logs, np.log(np.where(steps >= 1, steps, np.nan)))
        return space.normalised(logs)

    def values(self, points: np.ndarray) -> np.ndarray:
        return np.exp(self.logs(points))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        space = self.space
        logs = self.logs(points)
        allowed = np.isfinite(logs).all(axis=1) & satisfied(space, np.exp(logs)).all(axis=0)
        densities = np.full(len(points), -np.inf)
        if allowed.any():
            logs = logs[allowed]
            priors = logs @ (space.pseudo_counts - ~self.smooth) - self.log_beta(space.pseudo_counts)
            densities[allowed] = priors + self.estep.counts(logs)[0]
        return densities

    def log_beta(self, pseudo_counts: np.ndarray) -> np.ndarray:
        """The normaliser of the Dirichlets that have no grid."""
        from scipy.special import gammaln

        totals = np.add.reduceat(pseudo_counts, self.space.starts, axis=-1)
        return gammaln(pseudo_counts) @ self.smooth - gammaln(totals) @ self.smooth[self.space.starts]

    def proposals(self, points: np.ndarray, random: np.random.Generator) -> Iterator[Proposal]:
        """The likeliest Dirichlets, and the mixture of those given hidden counts (Frühwirth-Schnatter, 2004).

        The mixture follows any shape, such as that of a class too many. The first serves in many dimensions.
        """
        if self.sizes:
            return
        space = self.space
        logs = self.logs(points)
        likeliest = self._likeliest(logs)
        yield _Dirichlets(self, likeliest[None])
        anchors = logs[:: -(-len(logs) // MOST_TERMS)]
        blocks = np.array_split(anchors, min(len(anchors), int(len(anchors) * self.numbers // 2**21) + 1))
        counts = np.concatenate([self.estep.counts(block, random)[1][:, : space.size] for block in blocks])
        moved = space.marked(non_conjugate(space, self.estep.statistics))
        yield _Dirichlets(self, np.where(moved, likeliest, space.pseudo_counts + counts))

    def _likeliest(self, logs: np.ndarray) -> np.ndarray:
        """Pseudo-counts whose totals match the variances, and which then match the mean logarithms (Minka, 2000)."""
        from scipy.special import digamma, polygamma

        values = np.exp(logs)
        spreads = self.space.totals(values.var(axis=0))
        totals = self.space.totals((values * (1 - values)).mean(axis=0)) / spreads
        goals = digamma(np.where(spreads > 0, totals, 1)) + logs.mean(axis=0)
        found = np.where(goals > -2.22, np.exp(goals) + 0.5, -1 / (goals + np.euler_gamma))
        for _ in range(NEWTON_STEPS):
            found -= (digamma(found) - goals) / polygamma(1, found)
        return found


class _Dirichlets:
    """An even mixture of products of Dirichlets. `pseudo_counts` has axes (term, component)."""

    def __init__(self, density: LogRatioDensity, pseudo_counts: np.ndarray) -> None:
        self.density = density
        self.pseudo_counts = pseudo_counts
        self.log_normalisers = density.log_beta(pseudo_counts) + np.log(len(pseudo_counts))

    def sample(self, count: int, random: np.random.Generator) -> np.ndarray:
        return self.density.points(
            self.density.space.dirichlet(random.choice(self.pseudo_counts, count), random)
        )

    def log_density(self, points: np.ndarray) -> np.ndarray:
        terms = self.density.logs(points) @ self.pseudo_counts.T - self.log_normalisers
        top = terms.max(axis=1)
        return top + np.log(np.exp(terms - top[:, None]).sum(axis=1))
