"""The E-step case by case on the model's circuit, on any device, in memory that does not grow with the data set.

`slots` and counts have axes (chain, slot). *Entries* are those of the open, uncertain tables, end to end.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver
from ddcompile.data.space import ParameterSpace
from ddcompile.data.statistics import IncompleteRows, SufficientStatistics, sufficient_statistics
from ddcompile.engine.program import DOWNWARD, RANDOM, TRACE, UPWARD
from ddcompile.engine.runner import Outcome
from ddcompile.errors import TooLargeError
from ddcompile.model.cases import Cases

BLOCK = {"cpu": 2**20, "cuda": 2**26}  # numbers that come back from one run; a GPU needs many rows to be busy
MOST_REPEATS = 10**7
LOG_TINY = -690.0  # the engine takes plain numbers, which must not underflow to an impossible zero


class CasewisePasses:
    """`work` is about the nanoseconds that one chain's pass takes."""

    def __init__(self, space: ParameterSpace, incomplete: IncompleteRows, device: str) -> None:
        self.space, self.incomplete, self.device = space, incomplete, device
        self.tables = tuple(factor for factor in space.uncertain if incomplete.open[factor].any())
        self.given = np.flatnonzero(incomplete.evidence_states.max(axis=1, initial=-1) >= 0)
        always = frozenset(
            self.given[incomplete.evidence_states[self.given].min(axis=1, initial=0) >= 0].tolist()
        )
        inputs = tuple(space.uncertain)
        request = Request(tuple(self.given.tolist()), always, inputs=inputs, watched=self.tables)
        self.solver = Solver(space.graph, request)
        self.sources = np.concatenate(
            [np.zeros(0, int), *(space.uncertain[factor] for factor in self.tables)]
        )
        self.owners = np.repeat(np.array(self.tables, int), np.diff(self.solver.bounds))
        numbers = min(BLOCK[device], space.memory / 64)
        self.block = 16 * max(int(numbers) // (16 * (self.solver.selection.weights + 1)), 1)
        self.work = float(self.solver.plan.work + 20 * len(self.solver.plan.steps)) * float(
            incomplete.counts.sum()
        )

        # The circuit weighs a case's complete families too, and those are counted already.
        names = space.network.names
        columns = [variable for variable in self.given.tolist() if variable < len(names)]
        cases = Cases(
            tuple(names[v] for v in columns),
            incomplete.evidence_states[columns],
            incomplete.counts,
            incomplete.rows,
            incomplete.file,
        )
        self.counted: SufficientStatistics = sufficient_statistics(space, cases)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return CasewisePasses, (self.space, self.incomplete, self.device)

    def blocks(self) -> Iterator[slice]:
        return (
            slice(start, start + self.block) for start in range(0, len(self.incomplete.counts), self.block)
        )

    def run(self, groups: slice | np.ndarray, probabilities: np.ndarray, task: int, key: int = 0) -> Outcome:
        """`probabilities` has axes (group, slot), or one line for all the groups."""
        weights = self.solver.weights({}, self.space.entries(probabilities, self.solver.request.inputs))
        return self.solver.rows(
            self.incomplete.evidence_states[:, groups][self.given], weights, task, key, None, self.device
        )

    def first_impossible(self, slots: np.ndarray) -> int | None:
        for block in self.blocks():
            impossible = self.run(block, np.exp(slots), UPWARD).log_weight == -np.inf
            if len(rows := self.incomplete.rows[block][impossible]):
                return int(rows.min())
        return None

    def complete(
        self, slots: np.ndarray, random: np.random.Generator | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each chain's log likelihood, and its counts: drawn, or without a generator expected."""
        slots = np.where(slots > -np.inf, np.maximum(slots, LOG_TINY), slots)
        likelihoods = -self.counted.log_likelihood(slots)
        counts = np.zeros(slots.shape)
        for chain, probabilities in enumerate(np.exp(slots)[:, None]):
            for likelihood, entries in (
                self._expected(probabilities) if random is None else self._drawn(probabilities, random)
            ):
                likelihoods[chain] += likelihood
                counts[chain] += np.bincount(self.sources + 1, entries, slots.shape[1] + 1)[1:]
        return likelihoods, counts

    def _expected(self, probabilities: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
        for block in self.blocks():
            outcome = self.run(block, probabilities, DOWNWARD)
            counts = self.incomplete.counts[block].astype(float)
            pieces = zip(self.tables, self.solver.split(outcome.marginals), strict=True)
            entries = [
                marginals @ (counts * self.incomplete.open[factor, block]) for factor, marginals in pieces
            ]
            yield outcome.log_weight @ counts, np.concatenate([np.zeros(0), *entries])

    def _drawn(
        self, probabilities: np.ndarray, random: np.random.Generator
    ) -> Iterator[tuple[float, np.ndarray]]:
        ends, inputs = self.incomplete.counts.cumsum(), self.solver.request.inputs
        if ends[-1] > len(ends) + MOST_REPEATS:
            raise TooLargeError(
                f"the hidden parts of these cases are too large to split by counts, and {ends[-1]:,} cases are "
                "too many to draw one by one",
                advice="Raise the budget with memory=..., or use method='em' or 'bp'.",
            )
        lines = len(self.given) + np.flatnonzero(np.isin(inputs, self.tables))
        for start in range(0, int(ends[-1]), self.block):
            groups = np.searchsorted(ends, np.arange(start, min(start + self.block, ends[-1])), "right")
            outcome = self.run(groups, probabilities, TRACE | RANDOM, int(random.integers(2**62)))
            picks = outcome.picks[lines] + self.solver.bounds[:-1, None]
            drawn = picks[self.incomplete.open[np.ix_(np.array(self.tables, int), groups)]]
            yield outcome.log_weight.sum(), np.bincount(drawn, minlength=len(self.sources))
