"""Backward induction by single policy updating (Lauritzen and Nilsson, 2001), on the circuit's derivatives.

Each policy is an input table, and the derivative by an entry weighs that option in that situation. The engine's weights
cannot be negative, so a variable picks the *part* that is weighed: the gains or the losses. A chain of flags through
the utility's terms uses exactly one term at a time, so their sum needs no table over all their variables. If the first
flag is lowered it uses none, and weighs the probability alone.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import FactorGraph, GraphBuilder, Scope, TableFactor
from ddcompile.errors import ModelError
from ddcompile.inference.program import QueryProgram
from ddcompile.lowering.terms import Term

TIE = 1e-13  # options that differ by this share of the gains and losses differ only by rounding
PROBABILITY_WEIGHT = 2.0**-100  # as a share of the least utility, so that it sways no choice
# Times the least utility. A term that large is left out for the decisions that cannot affect it.
PENALTY = 1e4
MAX_UTILITY = 1e150  # beside more, ordinary ones would come near MIN_UTILITY
# The least that counts, as a share of the greatest, so that the probability cannot underflow.
MIN_UTILITY = 1e-230


class ActionValues(NamedTuple):
    """Each situation's probability, and on one more axis each option's expected utility: NaN if it cannot arise."""

    chances: np.ndarray
    values: np.ndarray


class Induction:
    """`situations` gives each open decision, first to last, and the variables that its policy reads.

    `causes` gives the variables that affect the term with some number. A penalty that a random earlier decision runs
    into would drown a later one's options in rounding, so it has a *gate*: one more input, which leaves it out.
    """

    def __init__(
        self,
        graph: FactorGraph,
        terms: Sequence[Term],
        situations: Mapping[int, Scope],
        causes: Callable[[int], Collection[int]],
    ) -> None:
        builder = graph.builder()
        self.start = builder.auxiliary("a utility's flag", 2)
        self.part = builder.auxiliary("the utility's part", 2)
        self.families = [(*scope, decision) for decision, scope in situations.items()]
        for family in self.families:
            builder.reserve(family, f"the policy for {graph.names[family[-1]]}", 12)
        scopes = [(*family, self.part) for family in self.families]
        self.inputs = self.policies = tuple(
            builder.add(
                TableFactor(scope, np.broadcast_to(1.0, (*graph.shape(scope[:-1]), 2)), source="policy")
            )
            for scope in scopes
        )
        terms = terms or [Term((), np.zeros(()))]
        sizes = np.abs(np.concatenate([term.values.ravel() for term in terms]))
        if sizes.max() > MAX_UTILITY:
            raise ModelError(
                f"a utility of size {sizes.max():g} passes the limit of {MAX_UTILITY:g}; use a smaller number"
            )
        self.unit = _power_of_two(sizes.max())
        least = sizes.min(where=sizes > 0, initial=self.unit)
        self.probability_weight = PROBABILITY_WEIGHT * _power_of_two(max(least / self.unit, MIN_UTILITY))
        builder.add(TableFactor((self.start,), np.array([self.probability_weight, 1.0]), source="utility"))
        flags = _add_chain(builder, self.start, self.part, terms, _depth_first(graph, terms), self.unit)
        penalties = [at for at, term in enumerate(terms) if np.abs(term.values).max() > PENALTY * least]
        if len(situations) < 2:
            penalties.clear()
        self.inputs += tuple(
            builder.add(TableFactor(flags[at], np.ones((2, 2)), source="gate")) for at in penalties
        )
        self.gates = np.ones((len(situations), len(penalties)), bool)  # All are open for the first decision.
        for gate, affecting in enumerate(map(causes, penalties)):
            self.gates[1:, gate] = [decision in affecting for decision in situations][1:]
        self.graph = builder.build()

        # The policies' entries go end to end. A row has one situation's options.
        entries = list(map(graph.entries, self.families))
        options = np.array([graph.sizes[decision] for decision in situations], np.intp)
        self.bounds = [0, *itertools.accumulate(entries)]
        self.row_sizes = options.repeat(np.array(entries, np.intp) // options)
        self.row_starts = self.row_sizes.cumsum() - self.row_sizes

    def solve(self, program: QueryProgram) -> tuple[float, np.ndarray]:
        """The greatest expected utility, and the policies as tables of ones and zeros, end to end.

        A pass gives a decision's best policy if the later ones are the best, and the earlier ones reach each situation
        that can arise. So all the policies are improved at once (policy iteration) for as long as that holds, and a few
        passes serve any horizon. Failing that, a pass solves one decision, and the earlier ones take every option.
        """
        totals = ((self.start, self.part),)
        program = program.reporting(
            graph=self.graph, inputs=self.inputs, watched=self.policies, scopes=totals
        )
        tables = np.ones(self.bounds[-1])
        unsolved, possible = len(self.families), None
        together = unsolved > 2 and bool(self.gates.all())
        while unsolved > 1:
            start, stop = self.bounds[unsolved - 1 : unsolved + 1]
            masses = program.derivatives(self._inputs(tables, unsolved - 1))[1]
            gains, losses = masses[0 : 2 * stop : 2], masses[1 : 2 * stop : 2]
            possible = gains > 0 if possible is None else possible
            if not together:
                tables[start:stop] = self._greedy(gains[start:], losses[start:], start)
                unsolved -= 1
            elif (possible[:stop] & (gains == 0)).any():
                together = False
                tables[:stop] = 1
            else:
                best = self._greedy(gains, losses, 0)
                changed = np.flatnonzero(best != tables[:stop]).max(initial=0)
                tables[:stop] = best
                unsolved = max(bisect.bisect(self.bounds, changed) - 1, 1)
        stop = self.bounds[unsolved]
        tables[:stop] = 1
        masses = program.derivatives(self._inputs(tables, 0))[1] if unsolved else program.flat_marginals()
        chance, _, gain, loss = masses[-4:]
        if unsolved:
            gains, losses = masses[0 : 2 * stop : 2], masses[1 : 2 * stop : 2]
            tables[:stop] = best = self._greedy(gains, losses, 0)
            chance, gain, loss = chance / self.row_sizes[0], gains @ best, losses @ best
        return float(self._mean(gain, loss, chance)), tables

    def _inputs(self, tables: np.ndarray, number: int) -> np.ndarray:
        """These policies for both parts, and the gates as they are for one decision."""
        if not self.gates.size:
            return tables.repeat(2)
        gates = np.ones((self.gates.shape[1], 2, 2))  # axes: penalty, flag before, flag after
        gates[:, 1, 0] = self.gates[number]
        return np.append(tables.repeat(2), gates)

    def _greedy(self, gains: np.ndarray, losses: np.ndarray, start: int) -> np.ndarray:
        """For the entries from `start` on: one at the first of each row's best options, and zero elsewhere."""
        rows = slice(*self.row_starts.searchsorted((start, start + len(gains))))
        starts = self.row_starts[rows] - start
        net, rounding = gains - losses, TIE * (gains + losses)
        highest = np.maximum.reduceat(net - rounding, starts).repeat(self.row_sizes[rows])
        (candidates,) = (net + rounding >= highest).nonzero()
        best = np.zeros(len(gains))
        best[candidates[candidates.searchsorted(starts)]] = 1
        return best

    def _mean(self, gains: np.ndarray, losses: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """The expected utility. What is only the rounding of gains against losses is zero."""
        net = gains - losses
        return (
            net * (abs(net) > TIE * (gains + losses)) / (chances / self.probability_weight) * self.unit + 0.0
        )

    def policy(self, tables: np.ndarray, number: int) -> np.ndarray:
        """The position of the option that one decision takes, with an axis for each variable that it reads."""
        table = tables[self.bounds[number] : self.bounds[number + 1]]
        return table.reshape(self.graph.shape(self.families[number])).argmax(axis=-1)

    def action_values(
        self, program: QueryProgram, tables: np.ndarray, scopes: Sequence[Scope]
    ) -> Callable[[int], ActionValues]:
        """Gives a decision's action values over its scope, under these policies. One plan serves all, if it fits.

        A state that the earlier policies never lead to is valued as if those decisions had been taken at random.
        """
        reported = tuple(
            (self.start, self.part, *scope, family[-1])
            for scope, family in zip(scopes, self.families, strict=True)
        )

        @functools.cache
        def fits() -> bool:
            return program.cost(graph=self.graph, inputs=self.inputs, scopes=reported) < math.inf

        def values_of(number: int) -> ActionValues:
            wanted = reported if (shared := fits()) else reported[number : number + 1]
            passes = program.reporting(graph=self.graph, inputs=self.inputs, scopes=wanted)
            place = slice(*passes.solver.bounds[number * shared :][:2])

            def weighed(first_free: int) -> tuple[np.ndarray, np.ndarray]:
                free = tables.copy()
                free[self.bounds[first_free] : self.bounds[number + 1]] = 1
                (weights, _), (gains, losses) = passes.derivatives(self._inputs(free, 0))[1][place].reshape(
                    self.graph.shape(reported[number])
                )
                with np.errstate(all="ignore"):
                    return weights, np.where(weights > 0, self._mean(gains, losses, weights), np.nan)

            weights, values = weighed(number)
            if number and not weights.all():
                values = np.where(weights > 0, values, weighed(0)[1])
            return ActionValues(weights.sum(axis=-1) / weights.sum(), values)

        return values_of


def _power_of_two(value: float) -> float:
    """The next below. Dividing by it rounds nothing."""
    return math.ldexp(0.5, math.frexp(value)[1])


def _add_chain(
    graph: GraphBuilder, start: int, part: int, terms: Sequence[Term], order: Iterable[int], unit: float
) -> dict[int, Scope]:
    """Gives each term's flags, before and after. A raised one says that a term has yet to be used."""
    flags: dict[int, Scope] = {}
    before = start
    for number in order:
        scope, values = terms[number]
        graph.reserve(scope, "a utility", 8)
        table = np.zeros((2, 2, 2, *values.shape))  # axes: part, flag before, flag after, *scope
        table[:, 0, 0] = 1
        table[:, 1, 1] = len(flags) + 1 < len(terms)
        table[:, 1, 0] = np.maximum([values / unit, -values / unit], 0)
        after = graph.auxiliary("a utility's flag", 2)
        graph.add(TableFactor((part, before, after, *scope), table, source="utility"))
        flags[number] = before, after
        before = after
    return flags


def _depth_first(graph: FactorGraph, terms: Sequence[Term]) -> Sequence[int]:
    """Their numbers in the order of a walk through the graph, so that the chain crosses each part of it only twice."""
    if len(terms) < 3:
        return range(len(terms))
    scopes = defaultdict(list)
    for scope in (*(factor.scope for factor in graph.factors), *(term.scope for term in terms)):
        for variable in scope:
            scopes[variable].append(scope)
    ranks: dict[int, int] = {}
    stack = list(reversed(range(len(graph.sizes))))
    while stack:
        if (variable := stack.pop()) not in ranks:
            ranks[variable] = len(ranks)
            stack += (other for scope in reversed(scopes[variable]) for other in scope if other not in ranks)
    return sorted(range(len(terms)), key=lambda at: min(map(ranks.__getitem__, terms[at].scope), default=0))
