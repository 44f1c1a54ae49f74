"""Whether swapping two states of some hidden variables is a symmetry of the likelihood, and of the prior."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ddcompile.compiler.factors import TableFactor
from ddcompile.data.space import ParameterSpace
from ddcompile.data.statistics import SufficientStatistics
from ddcompile.gradients.tape import Tape, evaluate
from ddcompile.learning.constraints import shortfalls
from ddcompile.learning.coordinates import Coordinates
from ddcompile.learning.dirichlet_starts import on_edges
from ddcompile.learning.permutations import Swap
from ddcompile.learning.target import prior_tape

PROBES = 128  # values of the parameters at which a swap must leave formulas and constraints alone
FEWEST_PROBES = 4
PROBED = 2**16  # probes times slots, where the slots are those of a data set's contexts


def _general_probes(space: ParameterSpace, random: np.random.Generator) -> np.ndarray:
    """Moderate values within the priors' ranges, at which no formula saturates."""
    with np.errstate(all="ignore"):
        coordinates = Coordinates(space, (), pooling=False)
    return coordinates.values(coordinates.scattered(PROBES, 2.0, random))


class SymmetryTest:
    """Reads a permutation of the components off where the tables' entries go, and tests it at random values."""

    def __init__(self, space: ParameterSpace, statistics: SufficientStatistics) -> None:
        self.space = space
        self.statistics = statistics
        random = np.random.default_rng(0)
        if space.general:
            self.values = _general_probes(space, random)
        else:
            logs = space.dirichlet(
                np.ones((PROBES if space.derived or space.constraints else 2, space.size)), random
            )
            on_edges(space, logs[2:], random)
            self.values = np.exp(logs)
        self.slots = self._slots(self.values)
        self.rows = list(space.derived.values())
        self.firsts = np.array([row.span.start for row in self.rows], np.int64)
        self.kinds = np.where(space.simplex, space.resolutions, -1)
        self.discrete = space.marked(name for name, each in space.network.parameters.items() if each.domain)

    def _slots(self, values: np.ndarray) -> np.ndarray:
        """Densities are compared in logarithms, since most would underflow."""
        if self.space.general:
            return self.space.log_slots(values[: max(PROBED // self.space.width, FEWEST_PROBES)])
        return self.space.probabilities(values)

    @cached_property
    def _prior(self) -> Tape:
        return prior_tape(self.space)

    def log_prior(self, values: np.ndarray) -> np.ndarray:
        """The log prior without the constraints, less terms that no swap changes."""
        return evaluate(self._prior, np.where(values == 0, 1e-300, values))[0]

    def swap(self, group: tuple[int, ...], states: tuple[int, int]) -> Swap | None:
        """The swap, if it takes whole parameters to whole parameters of their kind."""
        before, after, _ = self._entries(group, states)
        origins = self._permutation(before, after)
        identity = np.arange(self.space.size)
        places = np.flatnonzero(origins != identity)
        sound = (
            len(places)
            and np.array_equal(origins[origins], identity)
            and np.array_equal(self.kinds[origins], self.kinds)
            and not self.discrete[places].any()
            and np.allclose(self.space.totals(self.values[:2, origins])[:, self.space.simplex], 1)
        )
        return Swap(group, states, places, origins[places]) if sound else None

    def keeps_likelihood(self, swap: Swap) -> bool:
        before, after, constants_agree = self._entries(swap.variables, swap.states)
        if not constants_agree or self.statistics.seen[list(swap.variables)].any():
            return False
        swapped = self._slots(swap.applied(self.values))
        return np.allclose(swapped[:, before], self.slots[:, after], rtol=1e-7, atol=1e-14)

    def keeps_prior(self, swap: Swap) -> bool:
        pseudo_counts = self.space.pseudo_counts
        if self.space.general:
            if not np.allclose(
                self.log_prior(self.values), self.log_prior(swap.applied(self.values)), 1e-12, 1e-9
            ):
                return False
        elif not np.array_equal(pseudo_counts[swap.places], pseudo_counts[swap.origins]):
            return False
        return not self.space.constraints or np.allclose(
            self._faults(self.values), self._faults(swap.applied(self.values))
        )

    def _faults(self, values: np.ndarray) -> np.ndarray:
        return np.sum(shortfalls(self.space, lambda position: values[:, position]), axis=0)

    def _entries(
        self, group: tuple[int, ...], states: tuple[int, int]
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """The tables' slots before and after the swap, and whether it leaves all else in them as it was."""
        pairs = [np.zeros((2, 0), int)]
        agree = True
        for number in np.flatnonzero(self.statistics.used).tolist():
            factor = self.space.graph.factors[number]
            sources = self.space.uncertain.get(number)
            order: np.ndarray = np.arange(0 if sources is None else len(sources))
            if axes := [axis for axis, variable in enumerate(factor.scope) if variable in group]:
                if not isinstance(factor, TableFactor):
                    agree = False
                    continue
                order = np.arange(factor.values.size).reshape(factor.values.shape)
                for axis in axes:
                    view = np.moveaxis(order, axis, 0)
                    view[list(states)] = view[list(states[::-1])]
                order = order.ravel()
                values = factor.values.ravel()
                agree = agree and np.allclose(values, values[order], rtol=1e-12, atol=0)
            if sources is not None:
                pairs.append(np.stack([sources, sources[order]]))
        slots = np.concatenate(pairs, axis=1)
        uncertain = slots >= 0
        before, after = slots[:, uncertain.all(axis=0)]
        return before, after, agree and np.array_equal(*uncertain)

    def _permutation(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """A bare component goes where its entry goes, and a formula's go where those of its new formula are."""
        space = self.space
        origins = np.arange(space.size)
        bare = np.maximum(before, after) < space.size
        rows = (self.firsts.searchsorted(slots[~bare], "right") - 1 for slots in (before, after))
        for old, new in set(zip(*map(np.ndarray.tolist, rows), strict=True)):
            if min(old, new) >= 0:
                for names in zip(self.rows[old].components, self.rows[new].components, strict=False):
                    spans = [space.spans[space.network.components[name][0]] for name in names]
                    if spans[0] != spans[1] and len(origins[spans[0]]) == len(origins[spans[1]]):
                        origins[spans[0]] = range(spans[1].start, spans[1].stop)
                    elif names[0] != names[1]:
                        origins[space.position(names[0])] = space.position(names[1])
        origins[before[bare]] = after[bare]
        return origins
