"""A graph laid out as a tape: addresses for its nodes, and instructions for the forward and the reverse pass.

Long vectors that lead only to the sum are never stored. They run block by block, each block forward and at once in
reverse, while it is in the cache.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.engine.linking import address_of
from ddcompile.engine.recurrence import Place, Recurrence, scan
from ddcompile.errors import TooLargeError
from ddcompile.gradients import tape
from ddcompile.gradients.graph import INPUT, LINEAR, VIEW, Column, Graph, Node, Places
from ddcompile.gradients.tape import BLOCK, Tape

# Work, in about nanoseconds.
INSTRUCTION_WORK = 6
ENTRY_WORK = {
    tape.EXP: 1,
    tape.EXP_REMAINDER: 2,
    tape.LOG: 1.5,
    tape.LOG1P: 2,
    tape.SOFTPLUS: 3,
    tape.LOG_GAMMA: 5,
    tape.POWER: 25,
    tape.CALL: 150,
}
PLAIN_ENTRY_WORK = 0.3
OPERAND_WORK = 3  # in the data circuit, up and down

_SLOPED = {
    tape.EXP_REMAINDER: 1,
    tape.LOG: 1,
    tape.LOG1P: 1,
    tape.SOFTPLUS: 1,
    tape.LOG_GAMMA: 1,
    tape.RATIO_BEYOND: 1,
    tape.RECIPROCAL: 1,
    tape.POWER: 2,
    tape.MAXIMUM: 2,
}

Address = tuple[int, bool]  # and whether it advances with the block
_NOWHERE: Address = 0, False


class TapeCircuit(NamedTuple):
    """A data circuit whose leaves' logarithms are the node `leaves`. See `DataCircuit` and `Tape` for the rest."""

    leaves: int
    buckets: np.ndarray
    operands: np.ndarray
    roots: np.ndarray
    counts: np.ndarray
    nodes: int
    depth: float


_NO_CIRCUIT = TapeCircuit(-1, np.zeros((0, 3), np.int64), *np.zeros((2, 0), np.uint32), np.zeros(0), 0, 0.0)  # type: ignore[call-arg]


def summing_tape(graph: Graph, settings: np.ndarray, hidden: TapeCircuit | None, memory: float) -> Tape:
    """A tape for the graph's sum, and its gradient by the first input."""
    graph.settle()
    return _Assembler(graph, graph.weights, hidden or _NO_CIRCUIT, None).tape(settings, memory)


def reading_tape(graph: Graph, settings: np.ndarray, outputs: Places, memory: float) -> Tape:
    """A tape for the values at some places, and nothing else."""
    return _Assembler(graph, {}, _NO_CIRCUIT, outputs).tape(settings, memory)


class _Assembler:
    """A node's adjoint lies `shift` beyond its value. `loops` has the nodes that run in blocks, by their length."""

    def __init__(
        self, graph: Graph, weights: dict[int, Column], hidden: TapeCircuit, outputs: Places | None
    ) -> None:
        self.graph = graph
        self.weights = weights
        self.hidden = hidden
        self.outputs = outputs or (np.zeros(0, int), np.zeros(0, int))
        stored = {*self.outputs[0].tolist(), *[hidden.leaves] * (hidden.nodes > 0)}
        inputs = [number for number, node in enumerate(graph.nodes) if node.operation == INPUT]
        needed = graph.needed([*inputs, *stored, *weights])
        for number in reversed(needed):
            node = graph.nodes[number]
            if node.length <= BLOCK or node.operation in (INPUT, VIEW, tape.RUNNING, tape.SCAN):
                stored.add(number)
            if number in stored or node.operation == tape.GATHER:
                stored.update(node.operands)
        self.whole = [number for number in needed if number in stored]
        self.loops: dict[int, list[int]] = defaultdict(list)
        for number in needed:
            if number not in stored:
                self.loops[graph.nodes[number].length].append(number)
        self.stored = stored

        self.addresses = np.zeros(len(graph.nodes), np.int64)
        self.room = 0
        for number in self.whole:
            node = graph.nodes[number]
            if node.operation == VIEW:
                self.addresses[number] = self.addresses[node.operands[0]] + node.columns[1][0]
            else:
                self.addresses[number] = self._reserve(
                    hidden.nodes if number == hidden.leaves else node.length
                )
        self.registers = self.room
        for numbers in self.loops.values():
            self.addresses[numbers] = self.registers + BLOCK * np.arange(len(numbers))
        self.shift = self.registers + BLOCK * max(map(len, self.loops.values()), default=0)
        self.room = 2 * self.shift
        self.total = self._reserve(2)
        self.lines: list[tuple[int, ...]] = []
        self.pools: dict[type, list[np.ndarray]] = {float: [np.zeros(0)], int: [np.zeros(0, int)]}
        self.pooled = {float: 0, int: 0}
        self.columns: dict[object, Address] = {}
        self.slopes: dict[int, int] = {}
        self.instances = 0  # of the loop that is being written
        self.work = 10.0 * INSTRUCTION_WORK + OPERAND_WORK * (len(hidden.operands) + hidden.nodes)

    def _reserve(self, length: int) -> int:
        self.room += length
        return self.room - length

    def tape(self, settings: np.ndarray, memory: float) -> Tape:
        hidden = self.hidden
        self._seed(self.whole, 0, self.registers)
        seeded = len(self.lines)
        self._forward(self.whole)
        sections = [(0, 0, seeded, -1), (seeded, len(self.lines), len(self.lines), -1)]
        sections += [(0, 0, 0, 0)] * (hidden.nodes > 0)
        for self.instances, numbers in self.loops.items():  # noqa: B020
            first = len(self.lines)
            self._forward(numbers)
            middle = len(self.lines)
            self._seed(numbers, self.registers, BLOCK * len(numbers))
            self._reverse(numbers)
            sections.append((first, middle, len(self.lines), self.instances))
        self.instances = 0
        first = len(self.lines)
        self._reverse(self.whole if self.weights or hidden.nodes else [])
        sections.append((first, first, len(self.lines), -1))

        scratch = self._reserve(hidden.nodes + len(hidden.roots) + int(hidden.buckets[:, 1].max(initial=0)))
        if (needed := 8.0 * (self.room + sum(self.pooled.values()))) > memory:
            raise TooLargeError("the gradient of this data set is too large", needed, memory)
        logs = int(self.addresses[hidden.leaves])
        laid_out = Tape(
            np.array(self.lines, np.uint64).reshape(-1, tape.FIELDS),
            np.array(sections, np.int64),
            np.concatenate(self.pools[float]),
            np.concatenate(self.pools[int]).astype(np.uint64),
            settings,
            (self.addresses[self.outputs[0]] + self.outputs[1]).astype(np.uint64),
            hidden.buckets,
            hidden.operands,
            hidden.roots,
            hidden.counts,
            self.graph.nodes[hidden.leaves].length,
            hidden.nodes,
            logs,
            logs + self.shift,
            scratch,
            hidden.depth,
            self.total,
            self.total + 1,
            self.shift,
            self.room,
            float(self.graph.constant),
            float(self.work),
        )
        return tape.linked(laid_out)

    def _width(self, node: Node) -> int:
        return BLOCK if self.instances else node.length

    def _value(self, number: int) -> Address:
        return self.addresses.item(number), number in self.stored and self.graph.nodes[number].length > 1

    def _adjoint(self, number: int) -> Address:
        address, moves = self._value(number)
        return address + self.shift, moves

    def _pool(self, kind: type, array: np.ndarray) -> int:
        self.pools[kind].append(array)
        self.pooled[kind] += len(array)
        return self.pooled[kind] - len(array)

    def _column(self, column: Column, width: int) -> Address:
        uniform = isinstance(column, float)
        key = (column, width) if uniform else id(column)
        if key not in self.columns:
            self.columns[key] = self._pool(float, np.full(width, column) if uniform else column), not uniform
        return self.columns[key]

    def _indices(self, node: Node, shift: int) -> Address:
        return self._pool(int, self.addresses[node.columns[0]] + node.columns[1] + shift), True

    def _emit(
        self, operation: int, width: int, *addresses: Address, slopes: int = 0, function: int = 0
    ) -> None:
        out, a, b, c = (*addresses, _NOWHERE, _NOWHERE, _NOWHERE)[:4]
        moves = out[1] + 2 * a[1] + 4 * b[1] + 8 * c[1]
        self.lines.append((operation, width, out[0], a[0], b[0], c[0], slopes, moves, function))
        blocks = math.ceil(self.instances / BLOCK) or 1
        self.work += blocks * (INSTRUCTION_WORK + width * ENTRY_WORK.get(operation, PLAIN_ENTRY_WORK))

    def _forward(self, numbers: list[int]) -> None:
        for number in numbers:
            operation, length, operands, columns, _ = node = self.graph.nodes[number]
            out = self._value(number)
            width = self._width(node)
            if operation == LINEAR:
                self._emit(tape.LOAD, width, out, self._column(columns[0], width))
                for operand, column in zip(operands, columns[1:], strict=True):
                    kind = tape.ADD if self.graph.nodes[operand].length == length else tape.SPREAD
                    self._emit(kind, width, out, self._column(column, width), self._value(operand))
            elif operation == tape.GATHER:
                self._emit(operation, width, out, self._indices(node, 0))
            elif operation in (tape.LOOKUP, tape.RUNNING):
                self._emit(
                    operation, width, out, (self._column(columns[0], 0)[0], False), self._value(operands[0])
                )
            elif operation == tape.SCAN:
                self._scan(columns[0], columns[1], list(map(self._value, operands)), self._outputs(node, out))
            elif operation not in (INPUT, VIEW):
                slopes = self.slopes[number] = self._reserve(width * _SLOPED.get(operation, 0))
                addresses = map(self._value, operands[:3])
                self._emit(operation, width, out, *addresses, slopes=slopes, function=sum(columns))
            if number in self.weights:
                self._emit(
                    tape.DOT, width, (self.total, False), self._column(self.weights[number], width), out
                )

    @staticmethod
    def _outputs(node: Node, first: Address) -> list[Place]:
        return [(first[0] + start, 1) for start in range(0, node.length, node.columns[1])]

    def _scan(
        self,
        recurrence: Recurrence,
        steps: int,
        inputs: Sequence[Place],
        outputs: Sequence[Place],
        back: bool = False,
    ) -> None:
        registers, constants = self._reserve(recurrence.size), self._pool(float, recurrence.numbers)
        code = recurrence.laid_out(steps, registers, constants, inputs, outputs, backward=back, adding=back)
        function = address_of(scan, code, np.uint64(0), np.empty(0), np.empty(0))
        self._emit(tape.SCAN, 1, _NOWHERE, (self._pool(int, code.astype(int)), False), function=function)
        self.work += steps * recurrence.work

    def _seed(self, numbers: list[int], first: int, length: int) -> None:
        """Each adjoint starts from its node's weight in the sum."""
        self._emit(tape.CLEAR, length, (first + self.shift, False))
        for number in numbers:
            if number in self.weights and (node := self.graph.nodes[number]).active:
                width = self._width(node)
                self._emit(tape.LOAD, width, self._adjoint(number), self._column(self.weights[number], width))

    def _reverse(self, numbers: list[int]) -> None:
        nodes = self.graph.nodes
        for number in reversed(numbers):
            operation, length, operands, columns, active = node = nodes[number]
            if not active or operation == VIEW:
                continue
            adjoint = self._adjoint(number)
            width = self._width(node)
            if operation == tape.GATHER:
                self._emit(tape.SCATTER, width, _NOWHERE, self._indices(node, self.shift), adjoint)
                continue
            if operation == tape.SCAN:
                recurrence, steps = columns
                handed = self._outputs(node, self._value(number))[
                    len(recurrence.outputs) - recurrence.carried :
                ]
                inputs = [*handed, *map(self._value, operands), *self._outputs(node, adjoint)]
                self._scan(recurrence.adjoint, steps, inputs, list(map(self._adjoint, operands)), back=True)
                continue
            for place, operand in enumerate(operands[:3] if operation == tape.CALL else operands):
                if not nodes[operand].active:
                    continue
                target = self._adjoint(operand)
                if operation == LINEAR:
                    kind = tape.ADD if nodes[operand].length == length else tape.DOT
                    self._emit(kind, width, target, self._column(columns[1 + place], width), adjoint)
                elif operation == tape.RUNNING:
                    self._emit(tape.RUNNING_BACK, width, target, self._column(columns[0], 0), adjoint)
                else:
                    self._emit(tape.CHAIN, width, target, adjoint, self._slope(number, place))

    def _slope(self, number: int, place: int) -> Address:
        """Where a node's derivative by one of its operands lies."""
        node = self.graph.nodes[number]
        if node.operation in (tape.PRODUCT, tape.WEIGH):
            return self._value(node.operands[1 - place])
        if node.operation == tape.CALL:
            return self._value(node.operands[3 + place])
        if node.operation == tape.EXP:
            return self._value(number)
        return self.slopes[number] + place * self._width(node), False
