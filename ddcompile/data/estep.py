"""The E-step: a data set's log likelihood, and its expected or sampled counts, for any values of the parameters."""

from __future__ import annotations

import contextlib
from functools import cached_property

import numpy as np

from ddcompile.data.casewise import CasewisePasses
from ddcompile.data.circuit import DataCircuit, build_circuit
from ddcompile.data.flows import CircuitFlows
from ddcompile.data.space import ParameterSpace
from ddcompile.data.statistics import impossible, sufficient_statistics
from ddcompile.errors import DataError, TooLargeError
from ddcompile.model.cases import Cases, require_inputs

REPEATS = 64  # cases per group beyond which splitting counts beats any device that draws case by case


class EStep:
    """`logs` has axes (chain, component), and counts have axes (chain, slot). Its `space` has the cases' slots too."""

    def __init__(self, space: ParameterSpace, cases: Cases, device: str) -> None:
        require_inputs(space.declared, cases.columns, cases.evidence_states, cases.rows, cases.file)
        if space.declared.measured:
            loop = space.declared.loop  # It comes here only with no table, and each held step has no cases.
            sets = [cases] * (loop.last - loop.first + 1 if loop else 1)
            space = ParameterSpace(space.declared, space.memory, space.selection, sets)
        self.space, self.cases, self.device = space, cases, device
        self.usage = cases.usage
        self.statistics, self.incomplete = sufficient_statistics(space, cases)

    @cached_property
    def circuit(self) -> DataCircuit | None:
        """The data circuit, unless the cases have too little in common for it to fit."""
        with contextlib.suppress(TooLargeError):
            return self._new_circuit()
        return None

    def _new_circuit(self) -> DataCircuit:
        return build_circuit(self.space, self.incomplete)

    def required_circuit(self) -> DataCircuit:
        """The data circuit, or else the error that says what is too large for one."""
        return self.circuit or self._new_circuit()

    def occurrences(self, factor: int) -> float:
        """How often the cases have a factor, whether or not it bears on them."""
        return self.statistics.cases

    @property
    def most_densities(self) -> int:
        """The most densities that one case multiplies together, each of which may exceed one."""
        return len(self.space.contexts)

    def factors(self) -> list[tuple[EStep, float]]:
        """Sets of rows, and the power to which each one's likelihood is raised in that of the sample."""
        return [(self, 1)]

    @cached_property
    def hidden(self) -> CircuitFlows | CasewisePasses:
        """The evaluator that sums out or draws the missing values. Making it refuses any row that is impossible."""
        found = self._completer()
        if (row := self._first_impossible(found)) is not None:
            raise self._impossible(row)
        return found

    def _completer(self) -> CircuitFlows | CasewisePasses:
        space, incomplete = self.space, self.incomplete
        repeated = incomplete.counts.sum() >= REPEATS * len(incomplete.counts)
        if space.contexts:  # Whole cases know none.
            return CircuitFlows(self.required_circuit(), True)
        if (self.device == "cpu" or repeated) and self.circuit:
            return CircuitFlows(self.circuit, bool(space.network.undirected_scopes))
        return CasewisePasses(space, incomplete, self.device)

    def _first_impossible(self, completer: CircuitFlows | CasewisePasses) -> int | None:
        return completer.first_impossible(np.where(self.space.floors > -np.inf, -1.0, -np.inf)[None])

    def _impossible(self, row: int) -> DataError:
        return impossible(row, self.incomplete.file)

    def refuse_impossible(self) -> None:
        """The first row that is so whatever the parameters. The complete ones were checked as they were counted."""
        if len(self.incomplete.counts):
            _ = self.hidden

    @property
    def work(self) -> float:
        """About the nanoseconds that one chain's pass takes."""
        return self.hidden.work

    def counts(
        self, logs: np.ndarray, random: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each chain's log likelihood, and its counts: drawn, or without a generator expected."""
        slots, known = self.space.slots(logs), self.statistics
        likelihoods, counts = self.hidden.complete(slots, random)
        return likelihoods + known.log_likelihood(slots), counts + known.counts
