"""Label switching: the states of hidden variables that the likelihood cannot tell apart.

Swapping two such states permutes the parameters' components, and so gives every mode a *mirror*. Where the priors
and constraints cannot tell them apart either, the labels are *interchangeable*, and one labelling is reported.
Otherwise the mirrors are different answers, each with its own weight.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import connected, union
from ddcompile.data.space import ParameterSpace
from ddcompile.data.statistics import SufficientStatistics
from ddcompile.errors import listing
from ddcompile.learning.constraints import PENALTY, satisfied, shortfalls
from ddcompile.learning.permutations import PermutationGroup, Subgroup, Swap
from ddcompile.learning.symmetry import SymmetryTest
from ddcompile.model.unrolling import column_of

MOST_CLASSES = 8  # of unlike states, against which each further state is tried
MOST_ALONE = 4  # variables of a tied group that are also tried one by one
MOST_CANDIDATES = 66  # swaps that need not be symmetries: the pairs of twelve states


class Pivot(NamedTuple):
    """One labelling of plain values: the one whose `roots` lie nearest these."""

    centres: np.ndarray
    spreads: np.ndarray
    target: np.ndarray

    def roots(self, space: ParameterSpace, values: np.ndarray) -> np.ndarray:
        """Square roots of probabilities, and other numbers squashed into the same range."""
        return np.where(
            space.simplex, np.sqrt(np.abs(values)), np.tanh((values - self.centres) / self.spreads) / 2 + 0.5
        )


class Labels:
    """`mirrors` is the group that keeps the likelihood, and `interchanges` the one that keeps the posterior too.

    `swaps` generate the latter.
    """

    def __init__(self, space: ParameterSpace, statistics: SufficientStatistics) -> None:
        self.space = space
        self.statistics = statistics
        groups = self._groups(statistics.latent(space))
        mirroring = [swap for group in groups for swap in self._mirroring(group)]
        self.swaps = [swap for swap in mirroring if self._symmetry.keeps_prior(swap)]
        self.interchanges = PermutationGroup(self.swaps, space.size)
        self.uneven = len(self.swaps) < len(mirroring)  # whether some mirrors differ in weight
        self.mirrors = PermutationGroup(mirroring, space.size) if self.uneven else self.interchanges

    @cached_property
    def _symmetry(self) -> SymmetryTest:
        return SymmetryTest(self.space, self.statistics)

    @property
    def subject(self) -> str:
        names = (self.space.graph.names[variable] for swap in self.swaps for variable in swap.variables)
        columns = dict.fromkeys(column_of(self.space.declared, name) for name in names)
        return f"Nothing tells the labels of {listing(list(columns), 3)} apart"

    def log_odds(self, subgroup: Subgroup, values: np.ndarray) -> np.ndarray:
        """The log prior of each draw's mirrors, less that of the draw, for priors of any kind. Axes: draw, element."""
        mirrors = np.repeat(values[:, None], len(subgroup.origins), axis=1)
        mirrors[:, :, subgroup.places] = values[:, subgroup.origins]
        mirrors = mirrors.reshape(-1, values.shape[1])
        allowed = satisfied(self.space, mirrors).all(axis=0)
        logs = np.where(allowed, self._symmetry.log_prior(mirrors), -np.inf).reshape(len(values), -1)
        odds = np.nan_to_num(logs - logs[:, :1], nan=-np.inf, posinf=-np.inf)
        odds[:, 0] = 0
        return odds

    def dirichlet_log_odds(self, subgroup: Subgroup, logs: np.ndarray) -> np.ndarray:
        """`log_odds` under Dirichlet priors, for draws as logarithms, which may lie below any float."""
        gains = subgroup.gains(logs, self.space.pseudo_counts)
        if self.space.constraints:
            faults = sum(shortfalls(self.space, lambda at: np.exp(logs[:, subgroup.origins_of(at)])))
            gains -= PENALTY * (faults - np.min(faults, axis=1, keepdims=True))
        return np.nan_to_num(gains, nan=-np.inf)

    def switch(self, logs: np.ndarray, counts: np.ndarray, random: np.random.Generator) -> None:
        """An exact Gibbs step among each draw's mirrors, in place. It needs only the priors."""
        if self.uneven:
            self.mirrors.choose(
                lambda subgroup: self.dirichlet_log_odds(subgroup, logs), random, logs, counts
            )

    def favour(self, logs: np.ndarray, pseudo_counts: np.ndarray) -> None:
        """Take each point, in place, to the mirror at which value ** pseudo-count is greatest."""
        if self.uneven:
            self.mirrors.toward(pseudo_counts, np.maximum(logs, np.log(np.finfo(float).tiny)), logs)

    def align(self, values: np.ndarray) -> Pivot:
        """Give plain draws of any kind one labelling, in place. Components that may change places share a scale."""
        orbits = self.interchanges.least(np.arange(self.space.size))
        sizes = np.bincount(orbits)[orbits]
        centres = np.bincount(orbits, values.mean(axis=0))[orbits] / sizes
        variances = np.bincount(orbits, ((values - centres) ** 2).mean(axis=0))[orbits] / sizes
        pivot = Pivot(centres, 2 * np.sqrt(variances) + np.finfo(float).tiny, centres)
        weights = np.full(len(values), 1 / len(values))
        return pivot._replace(
            target=self.interchanges.align(pivot.roots(self.space, values) ** 2, None, weights, values)
        )

    def fold(self, values: np.ndarray, pivot: Pivot) -> np.ndarray:
        """Give plain draws the pivot's labelling, in place. Gives which had another."""
        return self.interchanges.toward(pivot.target, pivot.roots(self.space, values), values)

    def keeps_likelihood(self, swap: Swap) -> bool:
        return self._symmetry.keeps_likelihood(swap)

    def candidates(self, hidden: Iterable[int]) -> list[Swap]:
        """Swaps of these variables' states that permute the parameters, whatever they do to the likelihood."""
        pairs = (
            (group, states)
            for group in self._groups(hidden)
            for states in itertools.combinations(range(self.space.graph.sizes[group[0]]), 2)
        )
        swaps = (self._symmetry.swap(*pair) for pair in itertools.islice(pairs, MOST_CANDIDATES))
        return [swap for swap in swaps if swap]

    def _mirroring(self, group: tuple[int, ...]) -> Iterator[Swap]:
        """Every swap of two states of the group that keeps the likelihood."""
        classes: dict[int, list[Swap]] = {}
        for state in range(self.space.graph.sizes[group[0]]):
            for first in itertools.islice(classes, MOST_CLASSES):
                swap = self._symmetry.swap(group, (first, state))
                if swap and self._symmetry.keeps_likelihood(swap):
                    classes[first].append(swap)
                    break
            else:
                classes[state] = []
        identity = np.arange(self.space.size)
        for swaps in classes.values():
            yield from swaps
            for one, other in itertools.combinations(swaps, 2):
                conjugate = one.applied(other.applied(one.applied(identity)))
                places = np.flatnonzero(conjugate != identity)
                yield Swap(group, (one.states[1], other.states[1]), places, conjugate[places])

    def _groups(self, hidden: Iterable[int]) -> list[tuple[int, ...]]:
        """Sets of variables with as many states that may have to swap their labels together.

        Those whose tables share a parameter must. Neighbours may, where a prior says that they tend to agree.
        """
        space = self.space
        candidates = {variable for variable in hidden if variable < len(space.declared.variables)}
        sharing: dict[object, set[int]] = defaultdict(set)
        adjacent: dict[object, set[int]] = defaultdict(set)
        for factor in np.flatnonzero(self.statistics.used).tolist() if candidates else ():
            for variable in candidates.intersection(space.graph.factors[factor].scope):
                adjacent[factor, space.graph.sizes[variable]].add(variable)
                for slot in np.unique(space.uncertain.get(factor, -1)).tolist():
                    if slot >= 0:
                        sharing[slot, space.graph.sizes[variable]].add(variable)
        tied = _merged(sharing.values())
        alone = [(variable,) for group in tied if len(group) <= MOST_ALONE for variable in group]
        # The steps of a series have one labelling. Swapping the last alone would say nothing of those after it.
        groups = [*tied, *_merged([*tied, *adjacent.values()]), *alone]
        whole = (tuple(sorted(union(*map(space.held_copies, group)))) for group in groups)
        return [group for group in dict.fromkeys(whole) if len(set(space.graph.shape(group))) == 1]


def _merged(sets: Iterable[Collection[int]]) -> list[tuple[int, ...]]:
    """The unions of the sets that overlap."""
    groups = connected((members, members) for members in sets)
    return sorted(tuple(sorted(union(*group))) for group in groups)
