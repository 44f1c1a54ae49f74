"""Clauses as the trace of an exhaustive search, which is a decision-DNNF (Huang and Darwiche, 2007).

Each decision is followed by unit propagation and by probing for failed literals. What is left falls into components,
and each is compiled once. The next bit is one that is in many clauses, and late in an elimination order. A SAT
solver cuts off the branches that have no solution, as in D4 (Lagniez and Marquis, 2017).

Everything is a clause over bits, with a weight that applies where the clause fails: ZERO for a hard one. Literal
2b says that bit b is false, and 2b + 1 that it is true. The kernel's state is `truth`: 1, -1 or 0 for each literal.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
from pysat.solvers import Minisat22

from ddcompile.compiler.logic.formula import CircuitBuilder, Diagram, NodeTable, WeightedFormula
from ddcompile.engine.jit import kernel, part
from ddcompile.engine.program import ONE, ZERO

# In literals visited.
BRANCH_EFFORT = 3_000  # what Python spends on a branch
TERM_EFFORT = 150
PROPAGATION_EFFORT = 15  # the SAT solver's
MOST_PROPAGATIONS = 2_000_000  # in one call of it, during which Ctrl-C waits
MOST_PROBING = 5_000_000  # after one decision

ORDER_WEIGHT = 30  # clauses that a bit must be in to make up for being first in the order, not last
FEW_BITS = 30  # a component this small is searched sooner than the SAT solver is asked
BYTES_PER_TERM = 120
BYTES_PER_COMPONENT = 150  # beside its key
CONFLICT = -1

Cube = tuple[tuple[int, int], ...]  # (axis, state) pairs


@part
def _propagate(
    clauses: Any, truth: np.ndarray, trail: np.ndarray, count: int, stamps: np.ndarray, out: np.ndarray
) -> tuple[int, int, int]:
    """Make the trail's literals true, and all that follow.

    Returns (the weights put in `out` or CONFLICT, the trail's new length, effort).
    """
    starts, literals, weights, firsts, uses = clauses
    for place in range(count):
        if truth[trail[place]] < 0:
            return CONFLICT, place, place
        truth[trail[place]], truth[trail[place] ^ 1] = 1, -1
    stamps[-1] += 1
    head = found = effort = 0
    while head < count:
        false = trail[head] ^ 1
        head += 1
        for clause in uses[firsts[false] : firsts[false + 1]]:
            unset = last = 0
            for literal in literals[starts[clause] : starts[clause + 1]]:
                effort += 1
                if truth[literal] >= 0:
                    unset, last = unset + 1 + truth[literal], literal
                    if unset > 1:
                        break
            if weights[clause] != ZERO:
                if unset == 0 and stamps[clause] != stamps[-1]:
                    stamps[clause], out[found] = stamps[-1], weights[clause]
                    found += 1
            elif unset == 0:
                return CONFLICT, count, effort
            elif unset == 1:
                truth[last], truth[last ^ 1], trail[count] = 1, -1, last
                count += 1
    return found, count, effort


@part
def _probe(
    clauses: Any,
    truth: np.ndarray,
    bits: np.ndarray,
    trail: np.ndarray,
    implied: np.ndarray,
    stamps: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int]:
    """Make false each literal whose propagation fails. Returns (the weights put in `out` or CONFLICT, effort).

    A literal that another implies without failing cannot fail.
    """
    found = effort = 0
    for bit in bits:
        implied[2 * bit] = implied[2 * bit + 1] = 0
    for bit in bits:
        for literal in range(2 * bit, 2 * bit + 2):
            if truth[literal] or implied[literal] or effort > MOST_PROBING:
                continue
            trail[0] = literal
            weights, count, spent = _propagate(clauses, truth, trail, 1, stamps, out[found:])
            effort += spent
            for each in trail[:count]:
                truth[each] = truth[each ^ 1] = 0
                implied[each] |= weights != CONFLICT
            if weights == CONFLICT:
                trail[0] = literal ^ 1
                weights, _, spent = _propagate(clauses, truth, trail, 1, stamps, out[found:])
                effort += spent
                if weights == CONFLICT:
                    return CONFLICT, effort
                found += weights
    return found, effort


@kernel
def _branch(
    clauses: Any,
    truth: np.ndarray,
    bits: np.ndarray,
    trail: np.ndarray,
    count: int,
    priorities: np.ndarray,
    scratch: np.ndarray,
    stamps: np.ndarray,
    parts: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int, int]:
    """Propagate, and split what is left of a component's `bits`. Returns (weights or CONFLICT, components, effort).

    `out` gets the weights, and then each component's key: its bits, and ~clause for each that has lost a literal.
    A line of `parts` has where they start, where the bits end, where the key ends, and the bit to decide next.
    """
    starts, literals, _, firsts, uses = clauses
    found, _, effort = _propagate(clauses, truth, trail, count, stamps, out)
    if found == CONFLICT:
        return CONFLICT, 0, effort
    more, spent = _probe(clauses, truth, bits, trail, scratch[3], stamps, out[found:])
    found, effort = found + more, effort + spent
    if more == CONFLICT:
        return CONFLICT, 0, effort
    owners, scores, shortened = scratch[0], scratch[1], scratch[2]
    for bit in bits:
        owners[bit], scores[bit] = -1, 0
    stamps[-1] += 1
    made, end = 0, found
    for seed in bits:
        if truth[2 * seed] or owners[seed] >= 0:
            continue
        owners[seed], trail[0] = made, seed
        head, size, short = 0, 1, 0
        while head < size:
            bit = trail[head]
            head += 1
            for clause in uses[firsts[2 * bit] : firsts[2 * bit + 2]]:
                if stamps[clause] == stamps[-1]:
                    continue
                stamps[clause] = stamps[-1]
                members, high, low = literals[starts[clause] : starts[clause + 1]], 0, 0
                effort += len(members)
                for literal in members:
                    high, low = max(high, truth[literal]), min(low, truth[literal])
                if high:
                    continue
                if low:
                    shortened[short] = clause
                    short += 1
                for literal in members:
                    if not truth[literal]:
                        scores[literal >> 1] += 1
                        if owners[literal >> 1] < 0:
                            owners[literal >> 1], trail[size] = made, literal >> 1
                            size += 1
        # The search starts from the least bit and follows the clauses in order, so equal components get equal keys.
        best = seed
        for place in range(size):
            out[end + place] = bit = trail[place]
            if scores[bit] + priorities[bit] > scores[best] + priorities[best]:
                best = bit
        for place in range(short):
            out[end + size + place] = ~shortened[place]
        parts[made, 0], parts[made, 1], parts[made, 2] = end, end + size, end + size + short
        parts[made, 3] = best
        made, end = made + 1, end + size + short
    return found, made, effort


@functools.lru_cache(1024)
def _cubes(shape: tuple[int, ...], entries: bytes) -> list[tuple[Cube, int]]:
    """For a table of small labels, of which 0 is ZERO and 1 is ONE: cubes that cover the others, with their labels.

    The cubes of zeros are as wide as they can be, and no other two overlap.
    """
    table = np.frombuffer(entries, np.int32).reshape(shape)

    def split(cube: Cube, rest: np.ndarray, axis: int) -> Iterator[tuple[Cube, int]]:
        if (label := rest.item(0)) == rest.min() == rest.max():
            if label != ONE:
                yield widened(cube) if label == ZERO else cube, label
        elif (rest == rest[0]).all():
            yield from split(cube, rest[0], axis + 1)
        else:
            for state, row in enumerate(rest):
                yield from split((*cube, (axis, state)), row, axis + 1)

    def widened(cube: Cube) -> Cube:
        kept = dict(cube)
        for axis, state in cube:
            del kept[axis]
            if table[tuple(kept.get(each, slice(None)) for each in range(len(shape)))].any():
                kept[axis] = state
        return tuple(sorted(kept.items()))

    return list(dict.fromkeys(split((), table, 0)))


def build(formula: WeightedFormula, order: Sequence[int], effort: float, memory: float) -> Diagram | None:
    """The trace, or None once it has taken this effort or memory. Variables late in `order` are decided early."""
    entries = sum(weights.nodes.size for weights in (*formula.weights, *formula.asked))
    entries += sum(gate.positions.size * formula.sizes[child] for child, gate in formula.gates.items())
    entries += sum(formula.sizes[variable] ** 2 for variable in order)
    if TERM_EFFORT * entries > effort or BYTES_PER_TERM * entries > memory:
        return None
    search = _Dpll(formula, order)
    with Minisat22(bootstrap_with=search.hard_clauses()) as search.oracle:
        stack, node = [search.root()], None
        while stack:
            if search.effort + TERM_EFFORT * len(search.terms) > effort or search.held() > memory:
                return None
            try:
                stack.append(stack[-1].send(node))  # type: ignore[arg-type]
                node = None
            except StopIteration as finished:
                stack.pop()
                node = finished.value
    return Diagram("the trace of a search", search.terms, list(order), len(search.known))


# It yields each task that it waits for, is sent that one's node, and returns its own.
Task = Generator[Any, int, int]


class _Dpll:
    """Exhaustive DPLL with component caching: `known` has the node of each component, by its key."""

    oracle: Minisat22

    def __init__(self, formula: WeightedFormula, order: Sequence[int]) -> None:
        self.terms = CircuitBuilder(formula.first)
        self.effort = 0
        self.known: dict[bytes, int] = {}
        self.key_bytes = 0
        self.decided: list[int] = []  # as the SAT solver writes literals
        self.listed: list[tuple[list[int], int]] = []
        self.maximised: list[bool] = []
        self.literals: dict[int, Sequence[int]] = {}
        for variable in order:
            self._add_variable(formula.sizes[variable], variable, variable in formula.maximised)
        for child, gate in formula.gates.items():
            if child in self.literals:
                holds = gate.positions[..., None] == np.arange(formula.sizes[child])
                self._add_weights(NodeTable((*gate.parents, child), np.where(holds, ONE, ZERO)))
        for weights in (*formula.weights, *formula.asked):
            self._add_weights(weights)

        count, lengths = len(self.maximised), [len(clause) for clause, _ in self.listed]
        literals = np.array([literal for clause, _ in self.listed for literal in clause], np.int32)
        self.clauses = (
            np.cumsum([0, *lengths]).astype(np.uint32),
            literals,
            np.array([weight for _, weight in self.listed], np.int32),
            np.append(0, np.bincount(literals, minlength=2 * count).cumsum()).astype(np.uint32),
            np.arange(len(lengths), dtype=np.uint32).repeat(lengths)[literals.argsort(kind="stable")],
        )
        self.truth = np.zeros(2 * count, np.int8)
        self.trail = np.empty(count + len(lengths) + 1, np.int32)
        self.parts = np.empty((count, 4), np.int64)
        self.out = np.empty(count + 2 * len(lengths), np.int32)
        priorities = np.linspace(0, ORDER_WEIGHT, count)
        scratch = np.empty((4, max(2 * count, len(lengths))), np.int32)
        self.room = priorities, scratch, np.zeros(len(lengths) + 1, np.int64), self.parts, self.out

    def _add_variable(self, size: int, variable: int, maximised: bool) -> None:
        first = 2 * len(self.maximised)
        self.maximised += [maximised] * (1 if size == 2 else size)
        states = (first, first + 1) if size == 2 else range(first + 1, first + 2 * size, 2)
        self.literals[variable] = states
        if size != 2:
            self.listed.append((list(states), ZERO))
            self.listed += (([one ^ 1, other ^ 1], ZERO) for one, other in itertools.combinations(states, 2))

    def _add_weights(self, weights: NodeTable) -> None:
        nodes = np.union1d(weights.nodes, (ZERO, ONE))
        labels = nodes.searchsorted(weights.nodes).astype(np.int32)
        states = [self.literals[variable] for variable in weights.scope]
        for cube, label in _cubes(labels.shape, labels.tobytes()):
            self.listed.append(([states[axis][state] ^ 1 for axis, state in cube], nodes.item(label)))

    def hard_clauses(self) -> Iterator[list[int]]:
        return (list(map(_signed, clause)) for clause, weight in self.listed if weight == ZERO)

    def held(self) -> float:
        return BYTES_PER_TERM * len(self.terms) + BYTES_PER_COMPONENT * len(self.known) + self.key_bytes

    def root(self) -> Task:
        constant = self.terms.product(weight for clause, weight in self.listed if not clause)
        units = sorted({clause[0] for clause, weight in self.listed if len(clause) == 1 and weight == ZERO})
        bits = np.arange(len(self.maximised), dtype=np.int32)
        left, right = ZERO, ZERO
        if witness := (yield from self._solution()):
            left, right = yield from self._after(units, bits, witness)
        return self.terms.node([(self.terms.times(constant, left), right)])

    def _solution(self) -> Generator[Any, int, list[int] | None]:
        """One that agrees with the decisions, as a signed literal for each bit."""
        while True:
            before = self.oracle.accum_stats()["propagations"]
            self.oracle.prop_budget(MOST_PROPAGATIONS)
            # This flag keeps the solver from taking over the handler of Ctrl-C.
            found = self.oracle.solve_limited(self.decided, expect_interrupt=True)
            spent = self.oracle.accum_stats()["propagations"] - before
            self.effort += BRANCH_EFFORT + PROPAGATION_EFFORT * spent
            if found is not None:
                break
            yield _pause()
        if not found:
            return None
        model = self.oracle.get_model() or []  # It lacks the bits that are in no hard clause.
        return [*model, *range(len(model) + 1, len(self.maximised) + 2)]

    def _after(
        self, literals: list[int], bits: np.ndarray, witness: list[int] | None
    ) -> Generator[Any, int, tuple[int, int]]:
        """Two nodes whose product is what is left of a component once these literals are true.

        All components together have a solution: the `witness`, unless that is None and the component is small.
        """
        self.trail[: len(literals)] = literals
        found, count, effort = _branch(self.clauses, self.truth, bits, self.trail, len(literals), *self.room)
        self.effort += BRANCH_EFFORT + effort
        factors = self.out[:found].tolist() if found != CONFLICT else [ZERO]
        parts = [
            (self.out[start:end].tobytes(), middle - start, bit)
            for start, middle, end, bit in self.parts[:count].tolist()
        ]
        for key, size, bit in parts:
            if (node := self.known.get(key)) is None:
                node = self.known[key] = yield self._decide(np.frombuffer(key, np.int32, size), bit, witness)
                self.key_bytes += len(key)
            factors.append(node)
            if node == ZERO:
                break
        self.truth.view(np.int16)[bits] = 0
        return self.terms.product(factors[:-1]), factors[-1] if factors else ONE

    def _decide(self, bits: np.ndarray, bit: int, witness: list[int] | None) -> Task:
        bits, products = np.sort(bits), []
        for literal in (2 * bit, 2 * bit + 1):
            self.decided.append(signed := _signed(literal))
            small = witness is None or len(bits) <= FEW_BITS
            solution = None if small else witness if witness[bit] == signed else (yield from self._solution())  # type: ignore[index]
            if small or solution:
                products.append((yield from self._after([literal], bits, solution)))
            self.decided.pop()
        products = [pair for pair in products if ZERO not in pair]
        return self.terms.node(products, self.maximised[bit]) if products else ZERO


def _signed(literal: int) -> int:
    return literal // 2 + 1 if literal % 2 else -(literal // 2 + 1)


def _pause() -> Task:
    """A task with nothing to do, which lets the effort be checked."""
    yield from ()
    return ONE
