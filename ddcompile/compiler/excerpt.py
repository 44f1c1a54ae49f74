"""One step of a plan as single sums and products, with their values and derivatives, without unfolding the rest.

A step's operands and the derivative of its result are the three jointree messages into its cluster. The engine
computes them in logarithms, by an upward pass and the part of the downward pass that leads to the step.

Variables and tensors go by their numbers in the plan.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddcompile.compiler.emit import emit
from ddcompile.compiler.plan import Plan
from ddcompile.compiler.scalar import literal_leaves
from ddcompile.compiler.solver import Solver
from ddcompile.compiler.tree import KEPT, LEFT, NONE, RELATION, RIGHT
from ddcompile.engine.cpu import run
from ddcompile.engine.program import DOWNWARD, LOGARITHMS, UPWARD
from ddcompile.engine.runner import NO_PICKS
from ddcompile.numerics import logarithm

MOST_TERMS = 48  # of a step that is listed whole
EXCERPT_TERMS = 24  # listed of a larger one, which makes a picture a few screens tall
TERMS_PER_SUM = 6  # of those, unless the step has too few sums to use them up

States = Mapping[int, Any]  # for each variable a state, or an array of them; the arrays broadcast together


class StepValues:
    """ln of the values of a step's result and operands under some evidence, and of the root's derivatives by them.

    The circuit is instantiated on the `pinned` states, with -1 for none, and entries that contradict them count as
    zero. The root is multiplied by exp(`log_scale`).
    """

    def __init__(
        self,
        solver: Solver,
        step: int,
        evidence_states: np.ndarray,
        weights: np.ndarray,
        pinned: np.ndarray,
        log_scale: float = 0.0,
    ) -> None:
        self._plan = plan = solver.plan
        self._step = step
        self._pinned = pinned
        self._operands = operands = plan.tensors[step, [LEFT, RIGHT]].tolist()
        # The downward pass has steps only on the way to the leaves that are reported.
        reported = np.array([(_leaf_under(plan, operand), 0) for operand in operands])
        program = emit(plan, solver.nodes, solver.inputs, reported, pinned)
        upward, downward = np.split(program.steps, [program.upward])
        downward = downward[downward["left_tensor"] >= step]
        program = program._replace(steps=np.concatenate([upward, downward]), groups=program.groups[:1])
        nodes = np.empty(program.nodes)
        nodes[: solver.nodes[-1]] = literal_leaves(solver)
        row = np.ascontiguousarray(evidence_states, np.int32), logarithm(weights)
        extents = np.where(pinned < 0, plan.shapes.sizes, 1)

        def go(task: int) -> None:
            unused = np.zeros(0, np.int64)
            run(program, nodes, unused, *row, np.zeros((1, 1)), NO_PICKS, 0, 1, 0, 0, task | LOGARITHMS)

        def copied(tensor: int, start: int, sizes: np.ndarray) -> np.ndarray:
            shape = sizes[plan.variables(tensor, KEPT)]
            return nodes[start : start + shape.prod()].reshape(shape).copy()

        go(UPWARD)
        starts = dict(zip(upward["tensor"].tolist(), upward["out"].tolist(), strict=True))
        self._values = {
            tensor: copied(tensor, starts[tensor], extents)
            if tensor in starts
            else copied(tensor, solver.nodes[tensor], plan.shapes.sizes)
            for tensor in (step, *operands)
        }
        # The downward pass starts from the root's reciprocal.
        nodes[upward["out"][-1]] = -log_scale - solver.graph.log_constant
        go(DOWNWARD)
        starts = dict(zip(downward["tensor"].tolist(), downward["out"].tolist(), strict=True))
        self._derivatives = {
            tensor: copied(tensor, starts.get(tensor, len(nodes) - 1), extents) for tensor in self._values
        }

    def entry(self, tensor: int, states: States) -> tuple[np.ndarray, np.ndarray]:
        """The value and the derivative of an entry of the result or of an operand."""
        return self._read(self._values, tensor, states), self._read(self._derivatives, tensor, states)

    def term(self, states: States) -> tuple[np.ndarray, np.ndarray]:
        """The value and the derivative of a product."""
        left, right = (self._read(self._values, operand, states) for operand in self._operands)
        return left + right, self._read(self._derivatives, self._step, states)

    def _read(self, arrays: Mapping[int, np.ndarray], tensor: int, states: States) -> np.ndarray:
        variables, array = self._plan.variables(tensor, KEPT), arrays[tensor]
        found = array[tuple(states[v] if n > 1 else 0 for v, n in zip(variables, array.shape, strict=True))]
        for variable in variables:
            if self._pinned[variable] >= 0:
                found = np.where(states[variable] == self._pinned[variable], found, -math.inf)
        return found


def _leaf_under(plan: Plan, tensor: int) -> int:
    while tensor >= plan.leaves:
        tensor = int(plan.tensors[tensor, LEFT])
    return tensor


class Entry(NamedTuple):
    """An entry of a step's result. It is a sum of `term_count` products, of which `terms` lists some."""

    states: States
    terms: list[States]
    term_count: int


class Excerpt(NamedTuple):
    """Some of a step's `entry_count` entries, in order. `pinned` has the states of the cutset's variables, or -1.

    With evidence, `values` are those under it, and `explanation` those under the MAP assignment, if that is known.
    """

    step: int
    entries: list[Entry]
    entry_count: int
    pinned: np.ndarray
    values: StepValues | None
    explanation: StepValues | None


def excerpt(
    plan: Plan, step: int, pinned: np.ndarray, values: StepValues | None, explanation: StepValues | None
) -> Excerpt:
    """All of a small step. Of a larger one, the MAP's nodes and then the likeliest, or with no values the first."""
    kept = plan.variables(step, KEPT)
    eliminated = plan.eliminated(step)
    relation = _relation(plan, step)
    # The relation gives one of its variables from the other two, so that one's states need not be tried.
    solved = next((variable for variable in relation[:3] if variable in eliminated), None)
    free = [variable for variable in eliminated if variable != solved]
    results, summands = _grid(plan, kept, pinned), _grid(plan, free, pinned)
    entry_count, term_count = math.prod(_shape(results)), math.prod(_shape(summands))
    most_entries, most_terms = entry_count, term_count
    if entry_count * term_count > MOST_TERMS:
        most_terms = min(term_count, max(TERMS_PER_SUM, EXCERPT_TERMS // entry_count))
        most_entries = EXCERPT_TERMS // most_terms

    def priority(read: Callable[[StepValues], tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        found = np.add(*read(values)) if values else np.zeros(())
        return np.where(np.add(*read(explanation)) > -math.inf, math.inf, found) if explanation else found

    def entry(states: States) -> Entry:
        terms, holds = _solved({**states, **summands}, relation, solved, plan.shapes.sizes)
        listed = _best(terms, priority(lambda each: each.term(terms)), holds, most_terms)
        return Entry(states, listed, int(np.broadcast_to(holds, _shape(terms)).sum()))

    chosen = _best(results, priority(lambda each: each.entry(step, results)), True, most_entries)
    return Excerpt(step, list(map(entry, chosen)), entry_count, pinned, values, explanation)


def _relation(plan: Plan, step: int) -> list[int]:
    """The (total, left, right, offset) under which a step runs, if there is one."""
    leaf = plan.tensors[step, RELATION]
    return [] if leaf == NONE else plan.shapes.relations[plan.tensors[leaf, RELATION]].tolist()


def _grid(plan: Plan, variables: Sequence[int], pinned: np.ndarray) -> States:
    """Every joint state, as an open mesh."""
    ranges = (np.arange(plan.shapes.sizes[v]) if pinned[v] < 0 else pinned[v : v + 1] for v in variables)
    return dict(zip(variables, np.ix_(*ranges), strict=True))


def _shape(states: States) -> tuple[int, ...]:
    return tuple(map(max, zip(*(each.shape for each in states.values() if np.ndim(each)), strict=True)))


def _solved(
    states: dict[int, Any], relation: list[int], unknown: int | None, sizes: np.ndarray
) -> tuple[States, Any]:
    """The states with those that a relation gives its `unknown` variable, and where the relation holds."""
    if not relation:
        return states, True
    total, left, right, offset = relation
    gap = states.get(left, 0) + states.get(right, 0) + offset - states.get(total, 0)
    if unknown is None:
        return states, gap == 0
    found = gap if unknown == total else -gap
    clipped = np.clip(found, 0, sizes[unknown] - 1)
    return states | {unknown: clipped}, clipped == found


def _best(states: States, priorities: np.ndarray, allowed: Any, most: int) -> list[States]:
    """Up to `most` of the allowed joint states, in order: those of the highest priority, and of equals the first."""
    shape = _shape(states)
    places = np.flatnonzero(np.broadcast_to(allowed, shape))
    if len(places) > most:
        flat = np.broadcast_to(priorities, shape).ravel()[places]
        least = np.partition(flat, -most)[-most]
        places = np.sort(np.append(places[flat > least], places[flat == least][:most])[:most])
    return [
        {variable: int(np.broadcast_to(each, shape).flat[place]) for variable, each in states.items()}
        for place in places
    ]
