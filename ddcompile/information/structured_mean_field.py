"""Structured mean field (Saul and Jordan, 1996): each of q's tables in turn becomes the best one given the others.

A circuit holds q's tables as inputs, and reports q's marginals over them and over p's tables. With one table left out,
a row for each of its entries gives the expected gap ln p - ln q given that entry, which is all its update needs.
In a Bayesian network only the gaps at a table's descendants count, so each table gets a small circuit of its own.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import FactorGraph, union
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver
from ddcompile.inference.flat_tables import FlatTables
from ddcompile.inference.program import LEAST_POSITIVE, clamped
from ddcompile.information.mean_field import softmax_within_support, with_zeros
from ddcompile.lowering.terms import Term
from ddcompile.model.network import reachable
from ddcompile.numerics import logarithm
from ddcompile.progress import progress

TOLERANCE = 1e-7  # on the change that an update makes to any of q's marginals
MOST_SWEEPS = 500
MOST_WORK = 1e10  # multiply-adds for one start; it then stops, unconverged
CALL_WORK = 100_000  # what Python spends on an update
MOST_LOCAL_TABLES = 200_000  # in all the small circuits together


class _LocalCircuit(NamedTuple):
    """`inputs` and `reported` are the places in the layout of the solver's input entries and of its marginals."""

    solver: Solver
    inputs: np.ndarray
    reported: np.ndarray


class StructuredMeanField:
    """`tables` and then `features` are factors of the graph, and `terms` are p's log weight over its variables."""

    def __init__(
        self,
        graph: FactorGraph,
        tables: Sequence[int],
        features: Sequence[tuple[int, np.ndarray]],
        terms: Sequence[Term],
        directed: bool,
    ) -> None:
        self.graph = graph
        self.directed = directed
        self.count = len(tables)
        self.factors = (*tables, *(number for number, _ in features))
        self.values = [values for _, values in features]
        scopes = [graph.factors[number].scope for number in self.factors]
        self.layout = FlatTables(graph, scopes, (term.scope for term in terms))
        self.scores = with_zeros(self.layout.fold(terms))
        self.circuits = self._local_circuits() if directed else [self._whole] * len(scopes)

    def _circuit(
        self, indicators: tuple[int, ...], inputs: Sequence[int], reported: Sequence[int]
    ) -> _LocalCircuit:
        """For some slots of the layout, in ascending order."""
        layout, factors = self.layout, self.factors
        request = Request(
            indicators,
            inputs=tuple(factors[slot] for slot in inputs),
            watched=tuple(factors[slot] for slot in reported if slot < len(factors)),
            scopes=tuple(layout.scopes[slot] for slot in reported if slot >= len(factors)),
        )
        places = (
            [np.arange(*layout.bounds[slot : slot + 2]) for slot in slots] for slots in (inputs, reported)
        )
        return _LocalCircuit(Solver(self.graph, request), *map(np.concatenate, places))

    @cached_property
    def _whole(self) -> _LocalCircuit:
        scopes, count = self.layout.scopes, len(self.factors)
        return self._circuit(union(*scopes[:count]), range(count), range(len(scopes)))

    def _local_circuits(self) -> list[_LocalCircuit]:
        scopes, room, circuits = self.layout.scopes, MOST_LOCAL_TABLES, []
        parents = {factor.child: factor.scope for factor in self.graph.factors}
        owners = {scope[-1]: slot for slot, scope in enumerate(scopes[: self.count])}
        children, touching = defaultdict(list), defaultdict(list)
        for child, scope in parents.items():
            for variable in scope:
                children[variable].append(child)
        for slot, scope in enumerate(scopes):
            for variable in scope:
                touching[variable].append(slot)
        for scope in scopes[: self.count]:
            if room > 0:
                descendants = reachable(scope[-1:], children.__getitem__)
                reported = sorted({slot for v in descendants for slot in touching[v]})
                needed = reachable(union(*(scopes[slot] for slot in reported)), lambda v: parents.get(v, ()))
                inputs = sorted(owners[variable] for variable in needed if variable in owners)
                room -= len(inputs) + len(reported)
            circuits.append(self._circuit(scope, inputs, reported) if room > 0 else self._whole)
        return circuits

    def _given_entries(self, flat: np.ndarray, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Without one table: ln of each of its entries' weight, and the expected scores given that entry."""
        (solver, inputs, reported), table = self.circuits[slot], self.layout.table(flat, slot)
        kept, table[...] = table.copy(), 1
        weights = solver.weights({}, flat[inputs, None])
        scores = self.scores[reported]
        q_entries = flat[reported]
        table[...] = kept
        scores[:, 0] -= np.log(np.where(q_entries > 0, q_entries, 1))
        log_weights, expected = np.empty(table.size), np.empty((table.size, 2))
        unobserved = np.full((len(solver.places), 1), -1, np.int32)
        for _, rows, logs, given in clamped(solver, unobserved, weights, [self.layout.scopes[slot]]):
            log_weights[rows] = logs
            expected[rows] = given.T @ scores
        expected[log_weights == -np.inf] = 0, np.inf
        return log_weights, expected

    def _update(self, flat: np.ndarray, weights: list[float], slot: int) -> float:
        """Make one table or feature the best given the others, and return the largest change in its marginal."""
        log_weights, expected = self._given_entries(flat, slot)
        table = self.layout.table(flat, slot).reshape(-1)
        alive = log_weights > -np.inf
        before = _marginal(log_weights, table)
        if slot < self.count:
            width = self.graph.sizes[self.layout.scopes[slot][-1]] if self.directed else len(table)
            # An entry that the other tables rule out has no say in q, and keeps its number.
            np.copyto(table, softmax_within_support(expected, np.arange(0, len(table), width)), where=alive)
        else:
            values = self.values[feature := slot - self.count]
            weights[feature] = _best_weight(
                weights[feature], values[alive], log_weights[alive], expected[alive, 0]
            )
            table[:] = _exponentials(weights[feature] * values)
        return float(np.abs(_marginal(log_weights, table) - before).max())

    def ascend(
        self, tables: Sequence[np.ndarray], weights: Sequence[float]
    ) -> tuple[list[np.ndarray], list[float], bool]:
        """The tables and weights that a start leads to, and whether they converged."""
        layout, slots = self.layout, range(len(self.factors))
        flat, weights = np.ones(layout.bounds[-1]), list(weights)
        features = (
            _exponentials(weight * values) for weight, values in zip(weights, self.values, strict=True)
        )
        flat[: layout.bounds[len(slots)]] = np.concatenate([[], *tables, *features], axis=None)
        rows = np.diff(layout.bounds)[: len(slots)]
        work = rows @ [circuit.solver.whole.work + len(circuit.reported) for circuit in self.circuits]
        sweeps = min(MOST_SWEEPS, math.ceil(MOST_WORK / (work + CALL_WORK * len(slots) + 1)))
        change = math.inf
        with progress("Projecting", sweeps) as advance:
            for _ in range(sweeps):
                change = max((self._update(flat, weights, slot) for slot in slots), default=0)
                if change <= TOLERANCE:
                    break
                advance(1)
        return [layout.table(flat, slot) for slot in range(self.count)], weights, change <= TOLERANCE


def _exponentials(logs: np.ndarray) -> np.ndarray:
    return np.maximum(np.exp(logs - logs.max()), LEAST_POSITIVE)


def _marginal(log_weights: np.ndarray, table: np.ndarray) -> np.ndarray:
    marginal = _exponentials(log_weights + logarithm(table))
    return marginal / marginal.sum()


def _best_weight(weight: float, values: np.ndarray, log_weights: np.ndarray, gaps: np.ndarray) -> float:
    """A feature's best weight nearby. No finite weight changes q's support, so p's zeros have no say."""
    from scipy.optimize import minimize_scalar

    def loss(weight: float) -> float:
        logs = weight * values - np.logaddexp.reduce(log_weights + weight * values)
        return float(np.exp(log_weights + logs) @ (logs - gaps))

    if not (reach := float(np.ptp(values))):
        return weight
    bounds = weight - 4 / reach, weight + 4 / reach
    return min(
        weight, float(minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-10 / reach}).x), key=loss
    )
