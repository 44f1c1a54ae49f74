"""Gates as an ordered binary decision diagram (Bryant, 1986), which OxiDD builds.

Its levels are bits: one for a free variable with two states, and one for each state of any other. A gate has no level,
since it is a function of those. Weights on anything but one free variable get a bit for each of their values, which the
diagram makes true where that value applies. So only bits have weights, and each node of the diagram is a sum of two
products. The order of the levels decides the size, so several orders race.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import mmap
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, wait

import numpy as np
import pyarrow
import pyarrow.csv
from oxidd.bdd import BDDFunction, BDDManager
from oxidd.util import DDMemoryError

from ddcompile.compiler.factors import Scope
from ddcompile.compiler.logic.formula import CircuitBuilder, Diagram, NodeTable, WeightedFormula
from ddcompile.compiler.logic.gates import Gate
from ddcompile.compiler.logic.levels import Orders
from ddcompile.engine.program import ONE, ZERO
from ddcompile.engine.records import equal_rows

Roots = list[tuple[int, BDDFunction]]  # each with its weight

# In nodes made, whether or not the finished diagram has them.
# An operation stops only at its manager's limit, so the race is run again under wider and wider ones.
LIMITS = (2**18, 2**21, 2**23)
HEAD_START = 50_000  # of each order on the next, so that a small diagram needs only one
HANDICAPS = (1, 1, 3)  # how many times each order's nodes count in the race; the last seldom wins
CALL_NODES = 5  # what Python spends on calling an operation
# With a smaller cache of operations they repeat their work, and a larger one takes long to clear.
NODES_PER_CACHED = 3

BYTES_PER_NODE = 40
BYTES_PER_KEPT_NODE = 250  # at the peak of listing it
MOST_LEVELS = 30_000  # the orders take a bit for each level and gate
STACK_BYTES = 2**26  # operations recurse through all the levels, with a few hundred bytes each
SPARE_BYTES = 2**28  # of address space, for the heaps of a manager's threads

_STARTING = threading.Lock()


def build(formula: WeightedFormula, effort: float, memory: float) -> Diagram | None:
    """The diagram of the first order to finish, or None after `effort` nodes in all or at the end of the memory."""
    joint = (
        weights.nodes.size
        for weights in formula.weights
        if weights.nodes.max() > ONE and not formula.on_a_level(weights)
    )
    if sum(formula.sizes[variable] - 1 for variable in formula.free) + sum(joint) > MOST_LEVELS:
        return None
    return _aside(_search(formula, effort, memory))


def _aside(steps: Generator[None, None, Diagram | None]) -> Diagram | None:
    """Run them on a thread with a deep stack. Ctrl-C does not wait for it to end its operation.

    Python's exit does, since it would crash if OxiDD were still at work.
    """
    stop = threading.Event()
    future: Future[Diagram | None] = Future()

    def finish() -> None:
        try:
            while not stop.is_set():
                next(steps)
            steps.close()
        except StopIteration as finished:
            future.set_result(finished.value)
        except BaseException as error:
            future.set_exception(error)

    try:
        with _STARTING:
            usual = threading.stack_size(STACK_BYTES)
            try:
                threading.Thread(target=finish, name="ddcompile", daemon=False).start()
            finally:
                threading.stack_size(usual)
        while not wait([future], 0.1).done:  # On Windows, Ctrl-C does not end a wait.
            pass
    finally:
        stop.set()
    return future.result()


def _search(formula: WeightedFormula, effort: float, memory: float) -> Generator[None, None, Diagram | None]:
    orders = Orders(formula)
    ways = [*map(functools.cache, (orders.largest_first, orders.nearest_first, orders.gates_first))]
    for limit in LIMITS:
        most = int(min(limit, effort, memory / BYTES_PER_NODE / len(ways)))
        builders = [_BddBuilder(formula, way, most) for way in ways]
        if finished := (yield from _race(builders, effort)):
            return finished[0].diagram(finished[1], memory)
        effort -= sum(builder.effort for builder in builders)
        if most < limit or effort < limit:
            break
    return None


def _race(
    builders: list[_BddBuilder], effort: float
) -> Generator[None, None, tuple[_BddBuilder, Roots] | None]:
    """Whichever has made the fewest nodes does its next gate."""
    race = [(HEAD_START * rank, rank, builder.run()) for rank, builder in enumerate(builders)]
    while race and sum(builder.effort for builder in builders) < effort:
        _, rank, running = heapq.heappop(race)
        builder = builders[rank]
        try:
            heapq.heappush(race, (HEAD_START * rank + HANDICAPS[rank] * next(running), rank, running))
            yield
        except DDMemoryError:
            builder.effort = builder.most
        except StopIteration as finished:
            return builder, finished.value
    return None


def _manager(most: int) -> BDDManager:
    """For so many nodes. OxiDD aborts the process if `ulimit` denies it address space, so that is tried first."""
    os.environ.setdefault("OXIDD_STACK_SIZE", str(STACK_BYTES))  # Its own default is a gigabyte.
    try:
        mmap.mmap(-1, SPARE_BYTES + STACK_BYTES + BYTES_PER_NODE * most, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise DDMemoryError from None
    # With this much room, no collection of garbage starts in the background before the limit is seen.
    return BDDManager(most + most // 8 + 1024, most // NODES_PER_CACHED + 1, 1)


class _BddBuilder:
    """One order's diagram. A variable's `tests` say that it is in each state but the first."""

    def __init__(self, formula: WeightedFormula, order: Callable[[], list[int]], most: int) -> None:
        self.formula = formula
        self.order = order
        self.most = most
        self.effort = 0
        self.calls = 0
        self.tests: dict[int, list[BDDFunction]] = {}
        # Each level's weights if false and if true, and whether it is maximised.
        self.levels: list[tuple[list[int], list[int], bool]] = []

    def run(self) -> Generator[int, None, Roots]:
        """Yields the effort after each gate, and raises DDMemoryError past the `most` nodes."""
        formula = self.formula
        self.manager = _manager(self.most)
        self.false, self.true = self.manager.false(), self.manager.true()
        unary = defaultdict(list)
        for weights in formula.weights:
            if formula.on_a_level(weights):
                unary[weights.scope[0]].append(weights.nodes.tolist())
        conditions = [self.true]
        for item in self.order():
            if item < 0:
                conditions.append(self._selection(formula.weights[~item]))
            elif item in formula.gates:
                self.tests[item] = self._gate(formula.gates[item], formula.sizes[item])
            else:
                states = [[nodes[state] for nodes in unary[item]] for state in range(formula.sizes[item])]
                choices, valid = self._choice(states, item in formula.maximised)
                self.tests[item] = choices[1:]
                conditions += [] if valid.valid() else [valid]
                continue
            yield self._count()
        while len(conditions) > 1:
            paired = conditions[: len(conditions) % 2]
            for left, right in zip(
                conditions[len(paired) :: 2], conditions[len(paired) + 1 :: 2], strict=True
            ):
                paired.append(left & right)
                yield self._count()
            conditions = paired
        roots = []
        for (variable,), nodes in formula.asked:
            for node, test in zip(nodes.tolist(), self._states(variable), strict=True):
                roots.append((node, conditions[0] & test))
                yield self._count()
        return roots or [(ONE, conditions[0])]

    def _states(self, variable: int) -> list[BDDFunction]:
        tests = self.tests[variable]
        return [~functools.reduce(BDDFunction.__or__, tests, self.false), *tests]

    def _count(self) -> int:
        self.effort = self.manager.num_inner_nodes() + CALL_NODES * self.calls
        if self.effort > self.most or self.manager.gc_count():
            raise DDMemoryError
        return self.effort

    def _choice(self, states: list[list[int]], maximised: bool) -> tuple[list[BDDFunction], BDDFunction]:
        """New levels for states with these weights: the test for each state, and that exactly one passes."""
        manager = self.manager
        if len(states) == 2:
            self.levels.append((states[0], states[1], maximised))
            bit = manager.add_vars(1)[0]
            return [manager.not_var(bit), manager.var(bit)], self.true
        self.levels += [([], weights, maximised) for weights in states]
        bits = [manager.var(bit) for bit in manager.add_vars(len(states))]
        none, one = self.true, self.false
        for test in reversed(bits):
            none, one = test.ite(self.false, none), test.ite(none, one)
        return bits, one

    def _selection(self, weights: NodeTable) -> BDDFunction:
        """That the bit of the value which applies is true, and that the value is not ZERO."""
        values = [node for node in np.unique(weights.nodes).tolist() if node != ZERO]
        outcomes = {ZERO: self.false, ONE: self.true}
        if values and values != [ONE]:
            choices, valid = self._choice([[node] for node in values], False)
            for node, test in zip(values, choices, strict=True):
                outcomes[node] = test & valid
        return self._expansion(weights.scope, weights.nodes, outcomes)

    def _gate(self, gate: Gate, size: int) -> list[BDDFunction]:
        if size == 2:
            return [self._expansion(gate.parents, gate.positions, {0: self.false, 1: self.true})]
        # A sum has many states, and each has few ways to come about.
        # Its operations walk their operands and make few nodes, so they are charged for beforehand.
        middles = (tests[len(tests) // 2] for parent in gate.parents if (tests := self.tests[parent]))
        self.calls += gate.positions.size * (2 + sum(test.node_count() for test in middles) // CALL_NODES)
        self._count()
        cases = [self.true]
        for parent in gate.parents:
            cases = [case & test for case, test in itertools.product(cases, self._states(parent))]
        tests = [self.false] * size
        for case, state in zip(cases, gate.positions.ravel().tolist(), strict=True):
            tests[state] |= case
        return tests[1:]

    def _expansion(self, scope: Scope, table: np.ndarray, outcomes: Mapping[int, BDDFunction]) -> BDDFunction:
        """Shannon's expansion of a table of outcomes. The lowest tests are combined first, which copies least."""
        tests = [self.tests[variable] for variable in scope]
        tops = [(each[0].node_level() or 0) if each else 0 for each in tests]
        axes = sorted(range(len(scope)), key=tops.__getitem__)
        functions = [outcomes[entry] for entry in table.transpose(axes).ravel().tolist()]
        for axis in reversed(axes):
            size, made = len(tests[axis]) + 1, dict[tuple[BDDFunction, ...], BDDFunction]()
            rows = list(zip(*(functions[state::size] for state in range(size)), strict=True))
            for row in dict.fromkeys(rows):
                function = row[0]
                for test, branch in zip(tests[axis], row[1:], strict=True):
                    if branch != row[0]:
                        function = test.ite(branch, function)
                made[row] = function
            functions = [made[row] for row in rows]
        self.calls += table.size
        return functions[0]

    def diagram(self, roots: Roots, memory: float) -> Diagram | None:
        """An edge's weight is that of its bit, times the total weights of the levels that it skips."""
        levels, children, tops = _exported(self.manager, [root for _, root in roots])
        if BYTES_PER_KEPT_NODE * len(levels) > memory:
            return None
        terms = CircuitBuilder(self.formula.first)
        weights = [(terms.product(low), terms.product(high)) for low, high, _ in self.levels]
        maximised = np.array([level[2] for level in self.levels], bool)
        totals = [
            terms.node([(low, ONE), (high, ONE)], maximised[i]) for i, (low, high) in enumerate(weights)
        ]
        skipped = _range_products(terms, totals)
        depths = np.append([-1, len(self.levels)], levels)
        if len(levels):
            edges = np.empty((len(levels), 2, 2), np.int32)
            edges[..., 0] = 2 * levels[:, None] + np.arange(2, dtype=np.int32)
            edges[..., 1] = depths[children]
            kinds, firsts = equal_rows(edges.reshape(-1, 2))
            nodes = [
                ZERO if end < 0 else terms.times(weights[bit // 2][bit % 2], skipped(bit // 2 + 1, end))
                for bit, end in edges.reshape(-1, 2)[firsts].tolist()
            ]
            edges[..., 0] = np.array(nodes, np.int32)[kinds].reshape(-1, 2)
            edges[..., 1] = np.where(children < 2, children, children + (terms.count - 2))
            terms.decisions(edges, maximised[levels])
        shift = terms.count - len(depths)
        products = [
            (terms.times(weight, skipped(0, depths.item(top))), top + shift if top > ONE else top)
            for (weight, _), top in zip(roots, tops, strict=True)
        ]
        terms.node(products)
        order = [item for item in reversed(self.order()) if item >= 0]
        return Diagram("a binary decision diagram", terms, order, len(levels), len(self.formula.asked) or 1)


def _range_products(terms: CircuitBuilder, factors: list[int]) -> Callable[[int, int], int]:
    """The product of `factors[start:stop]`. Ranges split at the roundest number, so they share their halves."""

    @functools.cache
    def product(start: int, stop: int) -> int:
        if stop - start < 2:
            return factors[start] if start < stop else ONE
        shift = (start ^ (stop - 1)).bit_length() - 1
        middle = (stop - 1) >> shift << shift
        return terms.times(product(start, middle), product(middle, stop))

    return product


def _exported(manager: BDDManager, roots: list[BDDFunction]) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """From the bottom up, each node's level and its children if false and if true; and then the roots.

    False and true have the first two numbers. A file is the only way in which OxiDD gives all the nodes at once.
    """
    if all(root.node_level() is None for root in roots):
        return np.zeros(0, np.int32), np.zeros((0, 2), np.int32), [int(root.valid()) for root in roots]
    with tempfile.TemporaryDirectory() as folder:
        manager.export_dddmp(path := os.path.join(folder, "diagram"), roots, ascii=True)
        with open(path, "rb") as file:
            head, _, body = file.read().partition(b"\n.nodes\n")
    fields = {key: values for key, *values in map(bytes.split, head.splitlines())}
    tops = np.array(fields[b".rootids"], np.int32) - 1
    first, _, inner = body.split(b"\n", 2)
    columns = ("node", "level", "high", "low")
    table = pyarrow.csv.read_csv(
        pyarrow.BufferReader(memoryview(inner)[: inner.rindex(b".end")]),
        pyarrow.csv.ReadOptions(column_names=columns, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=" "),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pyarrow.int32())),
    )
    levels, high, low = (
        np.concatenate([np.from_dlpack(c) for c in table[name].chunks]) for name in columns[1:]
    )
    children = np.stack([low, high], axis=1) - 1
    if first.split()[1] == b"T":
        children[children < 2] ^= 1
        tops[tops < 2] ^= 1
    return np.array(fields[b".ids"], np.int32).take(levels.astype(int)), children, tops.tolist()
