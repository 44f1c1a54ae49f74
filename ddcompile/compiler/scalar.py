"""A program's upward pass as single sums and products: the view that pictures and exports need."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import TableFactor
from ddcompile.compiler.solver import Solver
from ddcompile.engine.jit import kernel
from ddcompile.engine.program import ONE, ZERO, Program
from ddcompile.engine.steps import at, entry_terms
from ddcompile.errors import TooLargeError
from ddcompile.numerics import logarithm

INDICATOR, PARAMETER, PRODUCT, SUM = range(4)
ZERO_NODE, ONE_NODE = range(2)  # the first two nodes, until those that nothing uses are dropped

MOST_TERMS = 60_000_000
BYTES_PER_TERM = 64


class Scalar(NamedTuple):
    """Leaves come first, each node follows its children, and the root is last. Zeros and ones are folded away.

    Node i has the children `children[starts[i]:starts[i + 1]]`; a product has two. For each leaf, `log_weights`
    has ln of its value, and `origins` its place among the program's leaves, or -1 for a constant that the view adds.
    The nodes of the program's step i end at `step_ends[i]`.
    """

    kinds: np.ndarray
    starts: np.ndarray
    children: np.ndarray
    log_weights: np.ndarray
    origins: np.ndarray
    step_ends: np.ndarray

    def operands(self) -> list[list[int]]:
        return [self.children[start:stop].tolist() for start, stop in itertools.pairwise(self.starts)]

    def upward(self, indicators: np.ndarray) -> np.ndarray:
        """ln of each node's value, given a value for every indicator of the program."""
        values = np.append(self.log_weights, np.zeros(len(self.kinds) - len(self.log_weights)))
        leaves = np.flatnonzero(self.kinds == INDICATOR)
        values[leaves] = logarithm(indicators[self.origins[leaves]])
        for node, operands in enumerate(self.operands()):
            if operands:
                values[node] = (np.add if self.kinds[node] == PRODUCT else np.logaddexp).reduce(
                    values[operands]
                )
        return values

    def downward(self, values: np.ndarray) -> np.ndarray:
        """ln of the root's derivative by each node, given what `upward` returned."""
        derivatives = np.append(np.full(len(values) - 1, -math.inf), 0)
        for node, operands in reversed(list(enumerate(self.operands()))):
            others = values[operands[::-1]] if self.kinds[node] == PRODUCT else 0
            np.logaddexp.at(derivatives, np.array(operands, int), derivatives[node] + others)
        return derivatives


@kernel
def _unfold(
    steps: np.ndarray,
    offsets: np.ndarray,
    same: np.ndarray,
    count: int,
    kinds: np.ndarray,
    starts: np.ndarray,
    children: np.ndarray,
    terms: np.ndarray,
    step_ends: np.ndarray,
) -> int:
    """Append nodes to the `count` leaves, and return their new number. `same` maps program nodes to them."""
    for number in range(len(steps)):
        step = steps[number]
        for entry in range(step.size):
            length = 0
            for chunk in range(step.chunk_count):
                left, right, first, last = entry_terms(step, offsets, entry, chunk)
                for term in range(first, last, 2):
                    x, y = at(same, left + at(offsets, term)), at(same, right + at(offsets, term + 1))
                    if min(x, y) == ZERO_NODE:
                        continue
                    terms[length] = max(x, y) if min(x, y) == ONE_NODE else count
                    length += 1
                    if min(x, y) != ONE_NODE:
                        children[starts[count]], children[starts[count] + 1] = x, y
                        kinds[count], starts[count + 1] = PRODUCT, starts[count] + 2
                        count += 1
            same[step.out + entry] = count if length > 1 else terms[0] if length else ZERO_NODE
            if length > 1:
                for term in range(length):
                    children[starts[count] + term] = terms[term]
                kinds[count], starts[count + 1] = SUM, starts[count] + length
                count += 1
        step_ends[number] = count
    return count


@kernel
def _mark_live(starts: np.ndarray, children: np.ndarray, live: np.ndarray) -> None:
    for node in range(len(live) - 1, -1, -1):
        for edge in range(starts[node], starts[node + 1] if live[node] else 0):
            live[children[edge]] = True


def _scalar(program: Program, log_leaves: np.ndarray, log_scale: float, memory: float) -> Scalar:
    """`log_leaves` covers the program's nodes up to the last leaf. The root is multiplied by exp(`log_scale`)."""
    steps, first = program.steps[: program.upward], _first_leaf(program)
    work, indicators = int(steps["work"].sum()), int(program.inputs["size"].sum())
    if work > MOST_TERMS:
        raise TooLargeError(
            f"the circuit has {work:,} multiply-adds, and at most {MOST_TERMS:,} can be listed"
        )
    if BYTES_PER_TERM * work > memory:
        raise TooLargeError("the circuit is too large to list node by node", BYTES_PER_TERM * work, memory)
    log_weights = np.concatenate(
        [[-math.inf, 0, log_scale], np.zeros(indicators), log_leaves[first + indicators :]]
    )
    origins = np.arange(-3, len(log_weights) - 3).clip(-1)
    numbers = np.where(log_weights == -math.inf, ZERO_NODE, np.arange(len(log_weights)))
    numbers[(log_weights == 0) & ((origins < 0) | (origins >= indicators))] = ONE_NODE

    same = np.zeros(program.nodes, np.int32)
    same[ONE] = ONE_NODE  # A diagram reads it.
    same[first : len(log_leaves)] = numbers[3:]
    room = len(log_weights) + work + work // 2 + 2
    kinds, starts = np.full(room, PARAMETER, np.int8), np.zeros(room + 1, np.int32)
    kinds[3 : 3 + indicators] = INDICATOR
    children, terms = np.empty(3 * work + 2, np.int32), np.empty(steps["work"].max() + 1, np.int32)
    step_ends = np.empty(len(steps), np.int64)
    count = _unfold(steps, program.offsets, same, len(log_weights), kinds, starts, children, terms, step_ends)
    root = same[steps["out"][-1]]
    if log_scale:
        children[starts[count] : starts[count] + 2] = 2, root
        kinds[count], starts[count + 1], root = PRODUCT, starts[count] + 2, count

    live = np.arange(max(root + 1, len(log_weights))) == root
    _mark_live(starts, children, live)
    lengths, leaves = np.diff(starts[: len(live) + 1]), live[: len(log_weights)]
    renumbered = live.cumsum(dtype=np.int32) - 1
    children = renumbered[children[: starts[len(live)]][live.repeat(lengths)]]
    step_ends = renumbered[step_ends.clip(max=len(live)) - 1] + 1
    starts = np.append(0, lengths[live].cumsum())
    return Scalar(kinds[: len(live)][live], starts, children, log_weights[leaves], origins[leaves], step_ends)


def _first_leaf(program: Program) -> int:
    """With no indicators the engine's own nodes may count as leaves, since no step reads them."""
    return int(program.inputs["node"][0]) if len(program.inputs) else 0


def compact(solver: Solver, log_scale: float = 0.0) -> Scalar:
    """The circuit as it runs, in which equal entries may share a node and each table has its own scale."""
    runner = solver.whole
    return _scalar(
        runner.program, runner.leaves.logarithms, runner.leaves.log_scale + log_scale, runner.memory
    )


def literal(solver: Solver, log_scale: float = 0.0) -> Scalar:
    """The circuit with a leaf for each entry of each table, holding that entry. `leaf_of` says which."""
    graph = solver.graph
    return _scalar(
        solver.strided().program, literal_leaves(solver), graph.log_constant + log_scale, graph.memory
    )


def literal_leaves(solver: Solver) -> np.ndarray:
    """ln of the nodes up to the last leaf of a strided program, with the tables unscaled and every indicator at one."""
    log_leaves = np.zeros(solver.nodes[-1])
    log_leaves[ZERO] = -math.inf
    for start, table in zip(solver.nodes[len(solver.inputs) :], solver.selection.tables, strict=False):
        log_leaves[start : start + table.values.size] = np.ravel(table.logs())
    return log_leaves


def leaf_of(solver: Solver, origin: int) -> tuple[int, int]:
    """For a leaf of `literal`: the plan's leaf that it comes from, and which entry of that it is."""
    node = origin + (solver.nodes[0] if len(solver.inputs) else 0)
    leaf = int(np.searchsorted(solver.nodes, node, "right")) - 1
    return leaf, int(node - solver.nodes[leaf])


def entry_of(solver: Solver, leaf: int, entry: int) -> tuple[TableFactor | None, dict[int, int]]:
    """A leaf's table, or None for an indicator, and the state of each of its variables at an entry."""
    if leaf < len(solver.inputs):
        return None, {solver.request.indicators[solver.selection.inputs[leaf][0]]: entry}
    table = solver.selection.tables[leaf - len(solver.inputs)]
    return table, dict(zip(table.scope, map(int, np.unravel_index(entry, table.values.shape)), strict=True))
