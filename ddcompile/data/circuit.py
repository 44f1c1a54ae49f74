"""The data circuit: bucket elimination of the hidden variables of all cases, with equal parts computed once.

Variables are eliminated from every case together. A case's observed values cut it into small independent parts,
and cases that agree around a variable share that variable's *bucket*. A bucket has a node for each state of its
other hidden variables: the sum, over its own variable, of a product of earlier nodes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import NONE, union
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver, planned
from ddcompile.data.space import ParameterSpace
from ddcompile.data.statistics import IncompleteRows
from ddcompile.engine.records import equal_rows
from ddcompile.errors import TooLargeError

BYTES_PER_OPERAND = 48  # while it is being built
MOST_OPERANDS = 2**27


class DataCircuit(NamedTuple):
    """The first nodes are the `slots` that are used, and then come `constants`, as logarithms.

    `buckets` has a line (nodes, terms per node, operands per term) for each bucket, whose nodes and `operands`
    follow the last bucket's. `roots[i]` is the whole weight of a part that occurs `counts[i]` times,
    first in the table's row `rows[i]`. It is a part of the incomplete group `groups[i]`, and has `variables[i]` hidden.
    """

    slots: np.ndarray
    constants: np.ndarray
    buckets: np.ndarray
    operands: np.ndarray
    roots: np.ndarray
    counts: np.ndarray
    rows: np.ndarray
    groups: np.ndarray
    variables: np.ndarray
    nodes: int


class _Factor(NamedTuple):
    """A table or a bucket's result, in some `groups` of cases, each of which sees one of a few `kinds` of it.

    A kind's entry is the node `firsts[kind] + strides[:, kind] @ states of the scope`. Where a variable is not
    hidden its stride is zero.
    """

    scope: tuple[int, ...]
    groups: np.ndarray
    kinds: np.ndarray
    firsts: np.ndarray
    strides: np.ndarray


def build_circuit(space: ParameterSpace, incomplete: IncompleteRows) -> DataCircuit:
    """Raises TooLargeError, before taking the memory, if the cases have too little in common."""
    return _CircuitBuilder(space, incomplete).build()


def elimination_order(space: ParameterSpace, hidden: set[int], factors: list[int]) -> list[int]:
    graph = space.graph
    degrees = Counter(variable for factor in factors for variable in graph.factors[factor].scope)
    hidden = hidden.intersection(degrees)
    if len(hidden) > 2:
        request = Request(tuple(sorted(degrees)), frozenset(degrees.keys() - hidden))
        if isinstance(solver := planned(graph, request, search_effort=0.3), Solver):
            return [v for v in solver.selection.variables[solver.plan.order].tolist() if v in hidden]
    # Each case's own hidden parts may be small however wide the network is.
    return sorted(hidden, key=degrees.__getitem__)


def afford(space: ParameterSpace, operands: float, blamed: Iterable[int]) -> None:
    needed = float(operands) * BYTES_PER_OPERAND
    if needed > (allowed := min(space.memory, MOST_OPERANDS * BYTES_PER_OPERAND)):
        names = [space.graph.names[variable] for variable in blamed]
        raise TooLargeError("the cases' hidden parts are too large", needed, allowed, names)


def compacted(
    space: ParameterSpace,
    factors: list[int],
    buckets: np.ndarray,
    operands: np.ndarray,
    roots: np.ndarray,
    counts: np.ndarray,
    rows: np.ndarray,
    groups: np.ndarray,
    variables: np.ndarray,
) -> DataCircuit:
    """Finish a circuit whose leaves are all the entries of these factors, and which has a root for each occurrence.

    Entries give way to their slots, and the leaves that nothing reads are left out.
    """
    constants = np.concatenate([np.zeros(0), *map(space.constants, factors)])
    sources, leaves = [], space.width
    for factor in factors:
        entries = np.arange(leaves, leaves := leaves + space.graph.entries(space.graph.factors[factor].scope))
        slots = space.uncertain.get(factor, np.array(-1))
        sources.append(np.where(slots < 0, entries, slots))
    end = leaves + int(buckets[:, 0].sum())
    nodes = np.concatenate([*sources, np.arange(leaves, end)])
    operands = nodes.take(operands)
    used = np.arange(end) >= leaves
    used[operands] = used[nodes[roots]] = True
    numbers = (used.cumsum() - 1).astype(np.uint32)
    roots, total = numbers[nodes[roots]], int(used.sum())
    counts = np.bincount(roots, counts, total)
    first_rows = np.full(total, np.iinfo(np.int64).max)
    np.minimum.at(first_rows, roots, rows)
    examples = np.zeros(total, np.intp)
    examples[roots] = np.arange(len(roots))
    roots = np.flatnonzero(counts)
    return DataCircuit(
        np.flatnonzero(used[: space.width]),
        constants[used[space.width : leaves]],
        buckets,
        numbers.take(operands),
        roots,
        counts[roots].astype(float),
        first_rows[roots],
        groups[examples[roots]],
        variables[examples[roots]],
        total,
    )


class _CircuitBuilder:
    def __init__(self, space: ParameterSpace, incomplete: IncompleteRows) -> None:
        self.space, self.incomplete, self.sizes = space, incomplete, space.graph.sizes
        self.factors = np.flatnonzero(incomplete.open.any(axis=1)).tolist()
        hidden = np.flatnonzero(incomplete.evidence_states.min(axis=1, initial=0) < 0)
        self.order = elimination_order(space, set(hidden.tolist()), self.factors)
        self.places = {variable: place for place, variable in enumerate(self.order)}
        self.waiting: dict[int, list[_Factor]] = defaultdict(list)
        self.roots = [(np.zeros(0, np.int64),) * 3]
        self.buckets, self.operands = [np.zeros((0, 3), np.int64)], [np.zeros(0, np.int32)]
        self.nodes, self.spent = 0, 0.0

    def build(self) -> DataCircuit:
        space, incomplete = self.space, self.incomplete
        entries = sum(space.graph.entries(space.graph.factors[factor].scope) for factor in self.factors)
        self._charge(min(entries, 10**300), ())
        for factor in self.factors:
            self._route(self._sliced(factor))
        for variable in self.order:
            if variable in self.waiting:
                self._route(self._eliminate(variable, self.waiting.pop(variable)), variable)
        roots, groups, variables = map(np.concatenate, zip(*self.roots, strict=True))
        buckets, operands = np.concatenate(self.buckets), np.concatenate(self.operands)
        counts, rows = incomplete.counts[groups], incomplete.rows[groups]
        return compacted(space, self.factors, buckets, operands, roots, counts, rows, groups, variables)

    def _sliced(self, factor: int) -> _Factor:
        """A table as the cases that leave it open see it."""
        scope, groups = self.space.graph.factors[factor].scope, np.flatnonzero(self.incomplete.open[factor])
        evidence_states = np.array(
            [self.incomplete.evidence_states[variable].take(groups) for variable in scope]
        )
        kinds, examples = equal_rows(evidence_states.T)
        evidence_states, shape = evidence_states[:, examples], np.array(self.space.graph.shape(scope))
        strides = shape.prod() // shape.cumprod()
        firsts = self.nodes + strides @ np.maximum(evidence_states, 0)
        self.nodes += int(shape.prod())
        return _Factor(scope, groups, kinds, firsts, strides[:, None] * (evidence_states < 0))

    def _route(self, factor: _Factor, eliminated: int = NONE) -> None:
        """Send each kind to the bucket of its first hidden variable. One with none is a part's whole weight."""
        last = len(self.order)
        places = np.array([self.places.get(variable, last) for variable in factor.scope], np.int64)
        targets = np.where(factor.strides > 0, places[:, None], last).min(axis=0, initial=last)
        group_targets = targets.take(factor.kinds)
        for place in set(targets.tolist()):
            chosen = np.flatnonzero(group_targets == place)
            groups, kinds = factor.groups[chosen], factor.kinds[chosen]
            if place == last:
                self.roots.append((factor.firsts[kinds], groups, np.full(len(groups), eliminated)))
            else:
                self.waiting[self.order[place]].append(factor._replace(groups=groups, kinds=kinds))

    def _eliminate(self, variable: int, factors: list[_Factor]) -> _Factor:
        present = np.zeros(len(self.incomplete.counts), bool)
        for factor in factors:
            present[factor.groups] = True
        groups, places = np.flatnonzero(present), present.cumsum() - 1
        members = np.full((len(groups), len(factors)), -1, np.int32)
        for column, factor in enumerate(factors):
            members[places[factor.groups], column] = factor.kinds
        kinds, examples = equal_rows(members)
        members = members[examples].T  # Axes: factor, bucket.

        scope = union([variable], *(factor.scope for factor in factors))
        axes = {other: axis for axis, other in enumerate(scope)}
        hidden, steps = np.zeros((len(scope), len(examples)), bool), []
        for factor, member_kinds in zip(factors, members, strict=True):
            steps.append((factor.strides.take(member_kinds, axis=1) * (member_kinds >= 0)).astype(np.int32))
            hidden[[axes[other] for other in factor.scope]] |= steps[-1] > 0
        kept = np.asarray(hidden.any(axis=1))
        scope, hidden = tuple(other for other in scope if kept[axes[other]]), hidden[kept]
        radices = np.where(hidden, np.array(self.space.graph.shape(scope))[:, None], 1)
        self._charge(radices.prod(axis=0, dtype=float).sum() * (len(factors) + len(scope) / 4), scope)

        # The bucket's own variable runs fastest through its terms.
        terms = radices.prod(axis=0)
        starts, states = (terms.cumsum() - terms).astype(np.int32), {}
        rest = np.arange(terms.sum(), dtype=np.int32) - np.repeat(starts, terms)
        for other, radix in zip(scope, radices.astype(np.int32), strict=True):
            rest, states[other] = np.divmod(rest, np.repeat(radix, terms))
        operands = np.empty((len(rest), len(factors)), np.int32)
        for column, (factor, member_kinds, step) in enumerate(zip(factors, members, steps, strict=True)):
            nodes = np.repeat(
                np.where(member_kinds < 0, -1, factor.firsts[member_kinds]).astype(np.int32), terms
            )
            for axis in np.flatnonzero(step.any(axis=1)).tolist():
                nodes += states[factor.scope[axis]] * np.repeat(step[axis], terms)
            operands[:, column] = nodes
        self.operands.append(operands[operands >= 0])
        entries = terms // radices[0]
        self.buckets.append(np.stack([entries, radices[0], (members >= 0).sum(axis=0)], axis=1))
        firsts = self.nodes + entries.cumsum() - entries
        self.nodes += int(entries.sum())
        return _Factor(
            scope[1:], groups, kinds, firsts, radices[1:].cumprod(axis=0) // radices[1:] * hidden[1:]
        )

    def _charge(self, operands: float, scope: tuple[int, ...]) -> None:
        self.spent += operands
        afford(self.space, self.spent, scope)
