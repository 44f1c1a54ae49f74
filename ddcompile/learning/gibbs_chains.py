"""Gibbs chains that sweep together, by data augmentation (Tanner and Wong, 1987), and the search that begins them.

`logs` has axes (chain, component), and `counts` (chain, slot).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.space import weighted_sum
from ddcompile.learning.constraints import satisfied, unsatisfied
from ddcompile.learning.convergence import DISAGREEING
from ddcompile.learning.dirichlet_starts import scattered
from ddcompile.learning.griddy_gibbs import GriddyGibbs
from ddcompile.learning.label_swaps import label_swaps
from ddcompile.learning.labels import Labels
from ddcompile.learning.metropolis import MetropolisProposal, log_ratio_pairs
from ddcompile.learning.multistart import (
    APART,
    FEWEST_CHAINS,
    MOST_CHAINS,
    RIVALS,
    SEARCH_WORK,
    farthest_first,
    heaviest_starts,
    mostly_hidden,
)
from ddcompile.learning.permutations import Swap
from ddcompile.learning.rao_blackwell import RaoBlackwellised
from ddcompile.learning.student_mixture import MOST_CORRELATED
from ddcompile.parameters.counts import log_rising
from ddcompile.progress import Advance

WARM_UP = 100  # sweeps from each start
WATCHED = 30  # the last sweeps of the warm-up, by which a start is weighed and placed
SWAP_ROUNDS = (30, 45, 60)  # sweeps of the warm-up before which every label swap is tried
FEWEST_SWAPS = 10  # label swaps that are tried whatever they cost: the pairs of five classes

SLOW = 10  # sweeps per effective draw, and one more per dimension, beyond which jumps repay their cost
MOST_DIMENSIONS = 2000  # beyond which even a jump between modes is never accepted
SELDOM = 8  # sweeps per proposal, for those that serve only to change modes
FITTED_DRAWS = 3000  # to which jumps are fitted, at most: fifty for each dimension
FITTED_NUMBERS = 2**20  # in those draws, at most, which take half a second to fit

# Work, in about nanoseconds.
SWEEP_WORK = 150_000  # Python's overhead
SWITCH_WORK = 100_000  # that of a step among the mirrors
JUMP_WORK = 600_000  # that of a jump
COMPONENT_WORK = 100  # to draw one


class _Start(NamedTuple):
    """A warmed-up start: a rough log weight of its mode, its last draws, and its tuned lattices."""

    weight: float
    run: np.ndarray
    spacings: np.ndarray


class GibbsChains:
    """`work` is that of a sweep of all `count` chains. `folds` is the group modulo which they are compared."""

    def __init__(
        self,
        estep: EStep,
        griddy: GriddyGibbs,
        labels: Labels,
        count: int | None,
        random: np.random.Generator,
    ) -> None:
        self.estep = estep
        self.space = estep.space
        self.griddy = griddy
        self.labels = labels
        self.random = random
        self.folds = labels.mirrors if labels.mirrors.listed else labels.interchanges
        self.jumps: MetropolisProposal | None = None
        self.found: list[np.ndarray] = []
        self.sweeps = 0
        self._fitted_at = 0

        self._overhead = (
            SWEEP_WORK + griddy.overhead + SWITCH_WORK * labels.uneven * len(labels.mirrors.subgroups)
        )
        self._chain_work = estep.work + griddy.work + COMPONENT_WORK * self.space.size
        # Where a sweep is mostly Python's overhead, more chains come almost free.
        self.count = count or int(np.clip(self._overhead // self._chain_work, FEWEST_CHAINS, MOST_CHAINS))
        self._fewest = count or FEWEST_CHAINS
        hidden = mostly_hidden(estep)
        multimodal = hidden or griddy.causes or self._chain_work * self.count < self._overhead
        self._rivals = max(self.count, FEWEST_CHAINS) * (RIVALS if multimodal else 1)
        affordable = SEARCH_WORK / (len(SWAP_ROUNDS) * (self._overhead + 2 * self._rivals * self._chain_work))
        self.label_swaps = list(
            itertools.islice(label_swaps(estep, labels, hidden), max(int(affordable), FEWEST_SWAPS))
        )
        self.logs = np.empty((0, self.space.size))
        self.counts = np.empty((0, self.space.width))
        self.spacings = griddy.spacings(0)

    @property
    def work(self) -> float:
        work = self._overhead + self.count * self._chain_work
        if self.jumps and self.jumps.mixture.correlated:
            work += JUMP_WORK + self.count * self.estep.work
        return work

    def sweep(self) -> None:
        self.sweeps += 1
        if self.label_swaps and self.sweeps % SELDOM == 0:
            self._swap(self.label_swaps[self.random.integers(len(self.label_swaps))])
        elif self.jumps and (self.jumps.mixture.correlated or self.sweeps % SELDOM == 1):
            self._judge(*self.jumps.propose(self.logs, self.random))
        else:
            self._impute()
        # Any chain may have come to the mode that any lattice was tuned in.
        spacings = self.random.permutation(self.spacings) if self.griddy.causes else self.spacings
        self._update(self.space.pseudo_counts, spacings, 0)

    def _impute(self) -> np.ndarray:
        """Draw the hidden counts given the parameters. Gives the log likelihoods."""
        likelihoods, self.counts = self.estep.counts(self.logs, self.random)
        return likelihoods

    def _update(self, pseudo_counts: np.ndarray, spacings: np.ndarray, tuning: float) -> None:
        """Draw the parameters given the counts, and then the labels."""
        fresh = self.space.dirichlet(pseudo_counts + self.counts[:, : self.space.size], self.random)
        self.logs = np.where(self.griddy.moved, self.logs, fresh) if self.griddy.causes else fresh
        self.griddy.draw(self.logs, self.counts, spacings, self.random, tuning)
        self.labels.switch(self.logs, self.counts, self.random)

    def _swap(self, swap: Swap) -> None:
        self._judge(swap.applied(self.logs), np.zeros(len(self.logs)))

    def _judge(self, proposed: np.ndarray, ratios: np.ndarray) -> None:
        """A Metropolis-Hastings step with the hidden values summed out, which draws the counts as well."""
        count = len(proposed)
        allowed = np.isfinite(ratios + proposed.sum(axis=1))
        if self.space.constraints:
            allowed &= satisfied(self.space, np.exp(proposed)).all(axis=0)
        both = np.concatenate([self.logs, np.where(allowed[:, None], proposed, self.logs)])
        likelihoods, counts = self.estep.counts(both, self.random)
        gains = likelihoods[count:] - likelihoods[:count] + (proposed - self.logs) @ self.space.pseudo_counts
        accepted = allowed & (ratios + gains > -self.random.standard_exponential(count))
        kept = np.arange(count) + count * accepted
        self.logs = both[kept]
        self.counts = counts[kept]

    def adapt(self, drawn: RaoBlackwellised, pivot: np.ndarray, slowness: float, r_hat: float) -> None:
        """Fit jumps to these draws, if the chains disagree or take so many sweeps per effective draw."""
        dimensions = len(log_ratio_pairs(self.space, drawn.varying)[0])
        wanted = r_hat > DISAGREEING or (dimensions <= MOST_CORRELATED and slowness > SLOW + dimensions)
        if not (wanted and 0 < dimensions <= MOST_DIMENSIONS and self.sweeps >= 2 * self._fitted_at):
            return
        self._fitted_at = self.sweeps
        self.jumps = self.proposal(drawn, pivot)

    def proposal(
        self, drawn: RaoBlackwellised, pivot: np.ndarray, others: Sequence[np.ndarray] = ()
    ) -> MetropolisProposal | None:
        """A mixture that is fitted to these draws, to those of the search, and to any `others`."""
        draws = drawn.logs.reshape(-1, self.count, self.space.size)
        most = min(FITTED_DRAWS, FITTED_NUMBERS // self.space.size + 1)
        runs = [*draws[:: math.ceil(drawn.stored / most)].swapaxes(0, 1), *self.found, *others]
        # Absurd pseudo-counts give logarithms whose squares are no floats.
        if not all(np.isfinite(np.square(run).sum()) for run in runs):
            return None
        return MetropolisProposal(self.space, drawn.varying, runs, self.folds, pivot)

    def found_toward(self, pivot: np.ndarray) -> list[np.ndarray]:
        """The runs that the search found, folded toward the pivot."""
        for run in self.found if self.folds else ():
            self.folds.toward(pivot, np.exp(run / 2), run)
        return self.found

    def search(self, advance: Advance) -> None:
        """Warm up many starts, drop those in modes of negligible weight, and go on with the most unlike.

        No start serves two chains, so chains that agree have come to agree. Every other mode of some weight has a
        chain in it or is known to the jumps, which either give it its weight or leave the chains in disagreement.
        """
        steps = WARM_UP + 2 * len(SWAP_ROUNDS) * len(self.label_swaps)
        rounds = SEARCH_WORK / (steps * (self._overhead + self._rivals * self._chain_work))
        starts = heaviest_starts(
            lambda: self._warm_up(self._rivals, advance), rounds, self.space.size, self._rivals, self._fewest
        )
        if not starts:
            self._explain_failure()
        folded = np.concatenate([start.run for start in starts])
        if self.folds:
            self.folds.align(np.exp(folded), None, np.full(len(folded), 1 / len(folded)), folded)
        runs = np.split(folded, len(starts))
        order, distance = farthest_first(runs, max(self.count, MOST_CHAINS))
        self.found = [runs[start] for start in order]
        chosen = [starts[start] for start in order[: max(self.count, 1 + (distance > APART))]]
        self.count = len(chosen)
        self.logs = np.array([start.run[-1] for start in chosen])
        self.spacings = np.array([start.spacings for start in chosen])

    def _warm_up(self, count: int, advance: Advance) -> list[_Start]:
        """Sweep from so many scattered points. Gives those that end at possible values."""
        space = self.space
        self.logs = scattered(space, self.estep.statistics.counts, count, self.random)
        self.griddy.place(self.logs)
        spacings = self.griddy.spacings(count)
        # A sparse prior would freeze the first arbitrary completions, so it takes hold gradually.
        loose = np.maximum(np.minimum(100 * space.pseudo_counts, 1), space.pseudo_counts)
        weights = np.zeros(count)
        draws = []
        for sweep, share in enumerate(np.linspace(-1, 2, WARM_UP).clip(0, 1)):
            for swap in self.label_swaps if sweep in SWAP_ROUNDS else ():
                self._swap(swap)
            likelihoods = self._impute()
            watched = sweep >= WARM_UP - WATCHED
            if watched:
                weights += self._log_weights(likelihoods, spacings) / WATCHED
            # Only jumps need whole runs.
            if watched and (space.size <= 2 * MOST_DIMENSIONS or sweep >= WARM_UP - 2):
                draws.append(self.logs.copy())
            self._update(
                loose ** (1 - share) * space.pseudo_counts**share, spacings, 0.15 if watched else 0.5
            )
            advance(1)
        self.logs = draws[-1]
        self._impute()
        possible = satisfied(space, np.exp(self.logs)).all(axis=0) & space.explains(self.logs, self.counts)
        weights = np.nan_to_num(weights, nan=-np.inf)
        runs = np.stack(draws, axis=1)
        return [_Start(weights[start], runs[start], spacings[start]) for start in np.flatnonzero(possible)]

    def _log_weights(self, likelihoods: np.ndarray, spacings: np.ndarray) -> np.ndarray:
        """Roughly, the mass of each chain's mode: the joint density over that given the counts (Chib, 1995).

        A parameter that has no Dirichlet given the counts is taken to be as wide as its lattices.
        """
        space = self.space
        moved = self.griddy.moved
        counts = self.counts[:, : space.size] * ~moved
        totals = (np.add.reduceat(values, space.starts, axis=-1) for values in (space.pseudo_counts, counts))
        collapsed = log_rising(space.pseudo_counts, counts).sum(axis=1) - log_rising(*totals).sum(axis=1)
        volumes = self.logs[:, moved] @ space.pseudo_counts[moved] + self.griddy.log_volumes(
            self.logs, spacings
        )
        return likelihoods - weighted_sum(counts, self.logs) + collapsed + volumes

    def _explain_failure(self) -> None:
        holds = satisfied(self.space, np.exp(self.logs))
        if (allowed := holds.all(axis=0)).any():
            self.space.check_explained(self.logs[allowed][0], self.counts[allowed][0])
        raise unsatisfied(self.space, holds)
