"""The ground network of a long table: each variable and factor of the held steps, once for every step that has it.

It is never made. A ground variable is a *line* and a step of the data set, where a line is a series, or a variable
that belongs to none. One kernel finds the barren ones. Another does bucket elimination on the hidden ones, step by
step, which gives the same kind of data circuit as that of plain cases.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ddcompile.compiler.factors import NONE
from ddcompile.data.circuit import DataCircuit, afford, compacted, elimination_order
from ddcompile.data.space import ParameterSpace
from ddcompile.data.statistics import IncompleteRows
from ddcompile.data.windows import Windows
from ddcompile.engine.jit import inlined, kernel
from ddcompile.errors import DataError
from ddcompile.model.cases import Cases
from ddcompile.model.loop import HIDDEN_PARENT, OUTSIDE
from ddcompile.model.unrolling import column_of, integrable, step_of

WIDEST = 28  # hidden variables in one bucket, which then has more terms than any circuit may

_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Ground:
    """By variable of the space's graph: its `lines`, its held `steps` from 0, and whether it is `outside` the loop.

    `factor_steps` has the held step of each factor.
    """

    def __init__(self, space: ParameterSpace, cases: Cases) -> None:
        loop, graph = space.declared.loop, space.graph
        assert loop is not None and cases.steps is not None
        self.space, self.cases, self.data = space, cases, cases.steps
        self.lines = np.arange(len(graph.sizes))
        self.steps = np.zeros(len(graph.sizes), np.int64)
        self.outside = np.ones(len(graph.sizes), bool)
        for variable, name in enumerate(space.declared.names):
            self.lines[variable] = space.held_copies(variable)[0]
            self.steps[variable] = step_of(loop, name) - loop.first
            self.outside[variable] = loop.locate(name) is None
        for density, (members, _) in space.integrals.items():
            self.steps[density] = self.steps[members[-1]]
            self.outside[density] = self.outside[members[-1]]
        self.factor_steps = np.zeros(len(graph.factors), np.int64)
        for number in space.children_first:
            if (child := graph.factors[number].child) != NONE:
                # What lowering adds belongs to the variable that it leads to.
                added = [v for v in graph.factors[number].scope if v >= len(space.declared.names)]
                self.steps[added], self.outside[added] = self.steps[child], self.outside[child]
                self.factor_steps[number] = self.steps[child]

    def lag(self, factor: int, variable: int) -> int:
        return OUTSIDE if self.outside[variable] else int(self.factor_steps[factor] - self.steps[variable])

    def bearing(self, windows: Sequence[Windows]) -> list[np.ndarray]:
        """For each held step, which factors bear on its windows, with axes (factor, group). The rest are barren."""
        space, graph = self.space, self.space.graph
        needed = np.zeros((len(self.lines), len(self.data.ages)), bool)
        absorbed = np.zeros_like(needed) if space.integrals else np.broadcast_to(False, needed.shape)
        for density, (members, chosen) in space.integrals.items():
            at = windows[self.steps[density]].steps[chosen]
            needed[density, at] = absorbed[np.ix_(self.lines[list(members)], at)] = True
        links: list[tuple[int, ...]] = []
        for held, (cases, steps) in enumerate(windows):
            for name, states in zip(cases.columns, cases.evidence_states, strict=True):
                if (
                    self.steps[variable := space.lowered.numbers[name]] == held
                    and name not in space.declared.inputs
                ):
                    needed[self.lines[variable], steps] = states >= 0
            for number in (number for number in space.children_first if self.factor_steps[number] == held):
                scope, child = graph.factors[number].scope, graph.factors[number].child
                if child == NONE:
                    needed[np.ix_(self.lines[list(scope)], steps)] = True
                else:
                    parents = (v for v in (*scope, *self._parents(child)) if v != child)
                    links += ((held, self.lines[child], self.lines[v], self.lag(number, v)) for v in parents)
        table = np.array(links, np.int64).reshape(-1, 4)
        _mark_ancestors(needed, self.data.ages, table, table[:, 0].searchsorted(np.arange(len(windows) + 1)))
        found = []
        for held, window in enumerate(windows):
            self._require_inputs(held, window, needed)
            marks = np.zeros((len(graph.factors), len(window.steps)), bool)
            for number in np.flatnonzero(self.factor_steps == held).tolist():
                child = graph.factors[number].child
                line = self.lines[child]
                marks[number] = True if child == NONE else (needed[line] & ~absorbed[line]).take(window.steps)
            found.append(marks)
        return found

    def _parents(self, variable: int) -> tuple[int, ...]:
        """Its factor may have a context in place of some."""
        network, name = self.space.network, self.space.graph.names[variable]
        parents = network.parents(name) if name in network.variables else ()
        return self.space.lowered.scope(parents)

    def _require_inputs(self, held: int, window: Windows, needed: np.ndarray) -> None:
        """No input is summed out, and no measurement unless it is integrated out within its step."""
        network, cases = self.space.declared, window.cases
        local = integrable(network)
        for name in (*network.inputs, *network.measured):
            if self.steps[variable := network.position(name)] != held or column_of(network, name) in local:
                continue
            lacking = needed[self.lines[variable]].take(window.steps)
            if name in cases.columns:
                lacking &= cases.evidence_states[cases.columns.index(name)] < 0
            if not lacking.any():
                continue
            column = column_of(network, name)
            advice = "" if name in network.inputs else HIDDEN_PARENT
            if name not in cases.columns:
                raise DataError(
                    f"there is no column for {column}, which the others depend on{advice}", file=cases.file
                )
            first = np.flatnonzero(lacking)[cases.rows[lacking].argmin()]
            row = int(cases.rows[first])
            gap = self.data.places[row - 1] != window.steps[first]
            what = (
                "the steps that are skipped before this row have no value here" if gap else "this is missing"
            )
            raise DataError(
                f"{what}, and something that the case gives depends on it{advice}", row, column, cases.file
            )

    def circuit(self, incomplete: IncompleteRows) -> DataCircuit:
        """The data circuit of windows whose `groups` are steps. One too large is refused before it is made."""
        space, graph = self.space, self.space.graph
        factors = np.flatnonzero(incomplete.open.any(axis=1)).tolist()
        afford(space, min(sum(graph.entries(graph.factors[number].scope) for number in factors), 10**300), ())
        ranked = self._ranked(incomplete, factors)
        ranks = {key: rank for rank, key in enumerate(ranked)}
        ends = self.data.starts[1:][self.data.owners] - 1

        # Each use of a table is its first entry, and its hidden variables with their strides.
        uses = incomplete.open[factors].sum(axis=1)
        arity = max((len(graph.factors[number].scope) for number in factors), default=1)
        count = len(ends) * len(ranked)
        widest = min(len(ranked) * int(self.steps.max() + 1), WIDEST)
        afford(space, uses.sum() * arity / 2 + count * widest / 2, ())
        firsts = np.zeros(uses.sum() + count, np.int64)
        pool = np.empty((uses.sum() * arity + count * widest, 2), np.int64)
        members = pool[: uses.sum() * arity].reshape(-1, arity, 2)
        members[:] = -1
        homes = np.zeros(uses.sum(), np.int64)
        entries = 0
        for number, stop, used in zip(factors, uses.cumsum(), uses, strict=True):
            span, groups = slice(stop - used, stop), np.flatnonzero(incomplete.open[number])
            homes[span] = steps = incomplete.groups[groups]
            firsts[span], stride = entries, graph.entries(graph.factors[number].scope)
            entries += stride
            for axis, variable in enumerate(graph.factors[number].scope):
                states = incomplete.evidence_states[variable].take(groups)
                stride //= graph.sizes[variable]
                firsts[span] += stride * np.maximum(states, 0)
                if states.min() < 0:
                    at = ends[steps] if self.outside[variable] else steps - self.lag(number, variable)
                    members[span, axis, 0] = np.where(
                        states < 0, at * len(ranked) + ranks[self._key(variable)], -1
                    )
                    members[span, axis, 1] = stride
        # Equal buckets must list their tables in one order, whatever that of the rows.
        order = np.argsort(firsts[: len(homes)])
        sizes = np.array([size for _, size in ranked], np.int64)
        spans = np.zeros(len(firsts) + 1, np.int64)
        spans[: len(homes) + 1] = arity * np.arange(len(homes) + 1)
        totals = np.zeros(5, np.int64)
        roots = np.empty((len(firsts), 2), np.int64)
        buckets = np.empty((count, 3), np.int64)

        def eliminate(operands: np.ndarray, known: np.ndarray) -> None:
            totals[:] = 0, 0, 0, entries, -1
            lists = np.full(count, -1), np.empty(len(firsts), np.int64)
            scratch = np.zeros((4, WIDEST), np.int64)
            _eliminate(
                order, firsts, spans, pool, sizes, *lists, scratch, known, buckets, operands, roots, totals
            )

        eliminate(np.zeros(0, np.int32), np.zeros((0, 3), np.int64))
        blamed = [line for line, _ in ranked]
        afford(space, math.inf if totals[4] >= 0 else int(totals[0]) + entries, blamed)
        operands = np.empty(totals[0], np.int32)
        eliminate(operands, np.full((1 << (2 * int(totals[1])).bit_length(), 3), -1))
        nodes, sources = roots[: totals[2]].T
        # A root is a table with nothing hidden, or the bucket of a ground variable.
        steps = np.where(sources < 0, homes.take(-1 - sources, mode="clip"), sources // max(len(ranked), 1))
        return compacted(
            space,
            factors,
            buckets[: totals[1]].copy(),
            operands[: totals[0]],
            nodes,
            self.cases.counts[self.data.owners[steps]],
            self.data.rows[steps],
            self.data.owners[steps],
            np.full(len(steps), NONE),
        )

    def _key(self, variable: int) -> tuple[int, int]:
        return self.lines.item(variable), self.space.graph.sizes[variable]

    def _ranked(self, incomplete: IncompleteRows, factors: list[int]) -> list[tuple[int, int]]:
        """The hidden lines with their sizes, in the order of elimination within a step.

        Those that later steps read wait for the others, and those outside the loop for the end of their case.
        """
        graph = self.space.graph
        hidden = {
            variable
            for number in factors
            for variable in graph.factors[number].scope
            if (incomplete.open[number] & (incomplete.evidence_states[variable] < 0)).any()
        }
        read = {
            self.lines[v]
            for number in factors
            for v in graph.factors[number].scope
            if self.lag(number, v) > 0
        }
        order = elimination_order(self.space, hidden, factors)
        order.sort(key=lambda v: (self.outside[v], self.lines[v] in read, -self.steps[v]))
        return list(dict.fromkeys(map(self._key, order)))


@kernel
def _mark_ancestors(needed: np.ndarray, ages: np.ndarray, links: np.ndarray, starts: np.ndarray) -> None:
    """`needed` has axes (line, step). Each held step's `links` are (that step, child, parent, lag), children first."""
    for step in range(len(ages) - 1, -1, -1):
        held = min(ages[step], len(starts) - 2)
        for link in range(starts[held], starts[held + 1]):
            if needed[links[link, 1], step]:
                lag = links[link, 3]
                needed[links[link, 2], step - (ages[step] if lag == OUTSIDE else lag)] = True


@inlined
def _route(factor: int, spans: np.ndarray, pool: np.ndarray, heads: np.ndarray, nexts: np.ndarray) -> bool:
    """Add a factor to the bucket of its first hidden variable, if it has one."""
    first = len(heads)
    for place in range(spans[factor], spans[factor + 1]):
        if pool[place, 0] >= 0:
            first = min(first, pool[place, 0])
    if first < len(heads):
        nexts[factor] = heads[first]
        heads[first] = factor
    return first < len(heads)


@inlined
def _gather(factor: int, spans: np.ndarray, pool: np.ndarray, nexts: np.ndarray, scope: np.ndarray) -> tuple:
    """Sort the variables of a bucket's factors into `scope`. Gives their number, or -1, and the factors'."""
    length = width = 0
    while factor >= 0:
        for place in range(spans[factor], spans[factor + 1]):
            variable, at = pool[place, 0], 0
            while at < length and scope[at] < variable:
                at += 1
            if variable >= 0 and (at == length or scope[at] != variable):
                if length == len(scope):
                    return -1, 0
                for later in range(length, at, -1):
                    scope[later] = scope[later - 1]
                scope[at] = variable
                length += 1
        factor = nexts[factor]
        width += 1
    return length, width


@inlined
def _column(first: int, radices: np.ndarray, strides: np.ndarray, out: np.ndarray, width: int) -> None:
    """One factor's node in each term, at every `width` places. The first variable runs fastest."""
    out[0] = first
    filled = 1
    for axis in range(len(radices)):
        for term in range(filled, filled * radices[axis]):
            out[term * width] = out[(term - filled) * width] + strides[axis]
        filled *= radices[axis]


@inlined
def _shared(
    operands: np.ndarray, at: int, size: int, node: int, known: np.ndarray, buckets: np.ndarray, new: int
) -> int:
    """The first node of an equal bucket. `known` is a hash table of (bucket, first operand, first node)."""
    key = np.uint64(0)
    for place in range(at, at + size):
        key = (key ^ (key >> np.uint64(29)) ^ np.uint64(operands[place])) * _MIXER
    line = np.int64(key >> np.uint64(32)) & (len(known) - 1)
    while known[line, 0] >= 0:
        same = True
        for field in range(3):
            same &= buckets[known[line, 0], field] == buckets[new, field]
        place = 0
        while same and place < size:
            same = operands[known[line, 1] + place] == operands[at + place]
            place += 1
        if same:
            return known[line, 2]
        line = (line + 1) & (len(known) - 1)
    known[line, 0], known[line, 1], known[line, 2] = new, at, node
    return node


@kernel
def _eliminate(
    order: np.ndarray,
    firsts: np.ndarray,
    spans: np.ndarray,
    pool: np.ndarray,
    sizes: np.ndarray,
    heads: np.ndarray,
    nexts: np.ndarray,
    scratch: np.ndarray,
    known: np.ndarray,
    buckets: np.ndarray,
    operands: np.ndarray,
    roots: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Eliminate the ground variables in ascending order, and count (operands, buckets, roots, nodes) into `totals`.

    Factor f has the node `firsts[f]`, and the (variable, stride) lines of `pool` from `spans[f]` on. The tables come
    first, and the buckets' results are added. With no room for `operands` it only counts them, and shares no buckets.
    The last of `totals` becomes a variable whose bucket is too wide, if there is one.
    """
    scope, radices, strides = scratch[0], scratch[1], scratch[2]
    at, bucket, root, node = totals[0], totals[1], totals[2], totals[3]
    for factor in order:
        if not _route(factor, spans, pool, heads, nexts):
            roots[root, 0], roots[root, 1] = firsts[factor], -1 - factor
            root += 1
    result = len(order)
    for variable in range(len(heads)):
        if heads[variable] < 0:
            continue
        length, width = _gather(heads[variable], spans, pool, nexts, scope)
        terms = 1
        for axis in range(length):
            radices[axis] = sizes[scope[axis] % len(sizes)]
            terms = min(terms * radices[axis], 2**WIDEST)
        if length < 0 or terms == 2**WIDEST:
            totals[4] = variable
            return
        buckets[bucket, 0], buckets[bucket, 1], buckets[bucket, 2] = terms // radices[0], radices[0], width
        firsts[result] = node
        if len(operands):
            factor = heads[variable]
            for column in range(width):
                for axis in range(length):
                    strides[axis] = 0
                    for place in range(spans[factor], spans[factor + 1]):
                        strides[axis] += pool[place, 1] * (pool[place, 0] == scope[axis])
                _column(firsts[factor], radices[:length], strides, operands[at + column :], width)
                factor = nexts[factor]
            firsts[result] = _shared(operands, at, terms * width, node, known, buckets, bucket)
        if firsts[result] == node:
            at += terms * width
            node += buckets[bucket, 0]
            bucket += 1
        stride = 1
        for axis in range(1, length):
            pool[spans[result] + axis - 1, 0], pool[spans[result] + axis - 1, 1] = scope[axis], stride
            stride *= radices[axis]
        spans[result + 1] = spans[result] + length - 1
        if not _route(result, spans, pool, heads, nexts):
            roots[root, 0], roots[root, 1] = firsts[result], variable
            root += 1
        result += 1
    totals[0], totals[1], totals[2], totals[3] = at, bucket, root, node
