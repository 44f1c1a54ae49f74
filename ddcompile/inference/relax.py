"""Relax and compensate (Choi and Darwiche's ED-BP): delete edges by giving some factors a clone of a variable.

Each clone has two one-variable tables that are set for each evidence: a prior on the clone, and soft evidence on
its original. At the fixed point each is the circuit's derivative by the other. With every loop cut, that is loopy
belief propagation, and the evidence's weight is Bethe's estimate. The edges to delete are those that a mini-bucket
elimination within the memory budget would split.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ddcompile.compiler.factors import NONE, FactorGraph, TableFactor
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver, cost, planned
from ddcompile.engine.program import DERIVATIVES, DOWNWARD
from ddcompile.errors import ModelError, TooLargeError
from ddcompile.inference.arguments import budget
from ddcompile.inference.compiled import lower_uncoupled
from ddcompile.inference.refusals import as_declared
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network
from ddcompile.progress import progress

MOST_WORK = 5e7  # multiply-adds in one upward pass, of which compensating takes dozens
TOLERANCE = 1e-9  # on the change in any message, whose largest entry is one
MOST_ROUNDS = 1000
AFFORDABLE = 2e10  # multiply-adds after which no more rounds start, once there have been FEWEST_ROUNDS
FEWEST_ROUNDS = 100
TINY = 1e-200  # a message that is not zero never underflows to it

Deletion = tuple[int, list[int]]  # a variable, and the factors that get one clone of it


class Compensated(NamedTuple):
    """`marginals` holds those of the model's variables end to end. `change` is the messages' last move."""

    log_weight: float
    marginals: np.ndarray
    rounds: int
    change: float

    @property
    def converged(self) -> bool:
        return self.change <= TOLERANCE


def deletions(graph: FactorGraph, most: float) -> list[Deletion]:
    """Eliminate variables, the cheapest first, and split any bucket of over `most` entries into ones that fit."""
    logs, limit = np.log(graph.sizes).tolist(), math.log(most) + 1e-9
    # A cluster is what is left of some factors after eliminations: its scope, and the factors in it.
    clusters = {n: (frozenset(v for v in f.scope if logs[v]), [n]) for n, f in enumerate(graph.factors)}
    homes: list[set[int]] = [set() for _ in logs]
    for number, (scope, _) in clusters.items():
        for variable in scope:
            homes[variable].add(number)

    def weight(scope: frozenset[int]) -> float:
        return sum(logs[variable] for variable in scope)

    def growth(variable: int) -> float:
        """How far the bucket would outgrow its widest member."""
        scopes = [clusters[number][0] for number in homes[variable]]
        whole = weight(frozenset().union(*scopes))
        return round(whole - 0.75 * max(map(weight, scopes), default=0), 6)

    costs = {variable: growth(variable) for variable in range(len(logs))}
    heap = [(queued, v) for v, queued in costs.items()]
    numbers = itertools.count(len(clusters))
    found = []
    heapq.heapify(heap)
    while heap:
        queued, variable = heapq.heappop(heap)
        if costs.get(variable) != queued:
            continue
        del costs[variable]
        buckets: list[tuple[frozenset[int], list[int]]] = []
        for number in sorted(homes[variable], key=lambda number: (-weight(clusters[number][0]), number)):
            scope, factors = clusters.pop(number)
            for other in scope:
                homes[other].discard(number)
            fits = (p for p, (had, _) in enumerate(buckets) if scope <= had or weight(had | scope) <= limit)
            if (place := next(fits, None)) is None:
                buckets.append((scope, factors))
            else:
                buckets[place] = buckets[place][0] | scope, buckets[place][1] + factors
        found += [
            (variable, [f for f in bucket if variable in graph.factors[f].scope]) for _, bucket in buckets[1:]
        ]
        for scope, factors in buckets:
            clusters[number := next(numbers)] = scope - {variable}, factors
            for other in scope - {variable}:
                homes[other].add(number)
        for other in frozenset().union(*(scope for scope, _ in buckets)) - {variable}:
            if len(homes[other]) < 200 or len(costs) < 200:  # A hub goes late whatever its cost.
                costs[other] = growth(other)
                heapq.heappush(heap, (costs[other], other))
    return found


class Relaxed:
    """A network with the widest buckets whose circuit fits in `memory`. If none does, it has the narrowest.

    *Messages* are every soft evidence end to end, and then every clone's prior.
    """

    def __init__(self, network: Network, memory: float | None) -> None:
        self.network = network
        self.memory = memory
        # The model's own tables are in memory already, whatever the budget.
        lowered = lower_uncoupled(network, max(budget(memory), budget()))
        if lowered is None:
            raise ModelError(
                "relax cannot delete edges where tied parameters, formulas or constraints join the tables; "
                "relax ddc.learn(model).model, which has their means"
            )
        graph = lowered.graph
        allowed = budget(memory)
        most = min(allowed / 16, MOST_WORK / 4)
        while most >= 2 and cost(found := self._cut(graph, deletions(graph, most), allowed)) > MOST_WORK:
            most /= 2
        if most < 2:
            found = self._cut(graph, deletions(graph, 1), graph.memory)
        if isinstance(found, TooLargeError):
            raise as_declared(found, network)
        self.solver = found

    def __reduce__(self) -> tuple[Any, ...]:
        return Relaxed, (self.network, self.memory)

    def _cut(self, whole: FactorGraph, deleted: list[Deletion], memory: float) -> Solver | TooLargeError:
        count = len(self.network.variables)
        factors = [factor._replace(child=NONE) for factor in whole.factors]
        graph = replace(whole.builder(), memory=memory, factors=factors, inputs={})
        originals = [variable for variable, _ in deleted]
        clones = []
        copies = Counter[int]()
        for variable, members in deleted:
            copies[variable] += 1
            clones.append(
                graph.variable(f"{graph.names[variable]}'{copies[variable]}", graph.sizes[variable])
            )
            for member in members:
                scope = tuple(clones[-1] if other == variable else other for other in factors[member].scope)
                factors[member] = factors[member]._replace(scope=scope)  # type: ignore[arg-type]
        self.edges = [
            (graph.names[v], factors[member].source) for v, members in deleted for member in members
        ]
        tables = tuple(graph.add(TableFactor((v,), np.ones(graph.sizes[v]))) for v in (*originals, *clones))
        # A clone takes its original's findings too, which cuts the work and starts it where it will end.
        self.sources = [*range(count), *(variable for variable in originals if variable < count)]
        indicators = (*range(count), *(c for c, v in zip(clones, originals, strict=True) if v < count))
        request = Request(indicators, marginals=indicators[:count], inputs=tables, watched=tables)
        sizes = np.array(graph.shape(originals) * 2, int)
        self.starts = sizes.cumsum() - sizes
        self.owners = np.repeat(np.arange(len(sizes)), sizes)
        return planned(graph.build(), request, search_effort=0.3)

    def _scaled(self, messages: np.ndarray) -> np.ndarray:
        scaled = messages / np.maximum.reduceat(messages, self.starts)[self.owners]
        return np.where(messages > 0, np.maximum(scaled, TINY), 0)

    def compensate(self, evidence: Evidence) -> Compensated:
        """A weight of zero is certain: no message ever rules out a state that the evidence allows."""
        solver, half = self.solver, len(self.owners) // 2
        states, likelihoods = evidence.states[self.sources], evidence.likelihoods
        first = int(solver.bounds[len(self.network.variables)])
        runner, messages = solver.runner(states), np.ones(2 * half)
        step, swing = 1.0, np.zeros(2 * half)
        with progress("Compensating", None) as advance:
            for rounds in range(1, int(np.clip(AFFORDABLE / runner.work, FEWEST_ROUNDS, MOST_ROUNDS)) + 1):
                weights = solver.weights(likelihoods, messages[:, None])
                log_weight, results, _ = runner.row(states, weights, DOWNWARD | DERIVATIVES)
                if log_weight == -math.inf:
                    return Compensated(log_weight, np.zeros(0), rounds, 0.0)
                wanted = self._scaled(np.roll(np.minimum(results[1 + first :, 0], 1e300), half))
                moved = wanted - messages
                if (change := float(np.abs(moved).max(initial=0))) <= TOLERANCE:
                    break
                # Messages that swing back and forth are damped.
                step = max(step * 0.7, 0.1) if moved @ swing < 0 else min(step * 1.05, 1.0)
                messages, swing = self._scaled(np.where(wanted > 0, messages + step * moved, 0)), moved
                advance(1)
        log_weight, results, _ = runner.row(states, solver.weights(likelihoods, messages[:, None]), DOWNWARD)
        overlaps = np.bincount(self.owners[:half], messages[:half] * messages[half:])
        if log_weight > -math.inf:
            log_weight = log_weight - float(np.log(overlaps).sum()) if overlaps.all() else -math.inf
        return Compensated(log_weight, results[1 : 1 + first, 0].copy(), rounds, change)
