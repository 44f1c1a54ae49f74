"""A data set's log likelihood in a graph. Only the slots that the data use are computed.

A complete family adds its count times its slot's logarithm. The rest is the data circuit, whose flows are the
derivatives by those logarithms.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ddcompile.data.circuit import DataCircuit
from ddcompile.data.estep import EStep
from ddcompile.data.filtered import StateSpaceEStep
from ddcompile.data.space import Derived, ParameterSpace
from ddcompile.gradients.assembly import TapeCircuit
from ddcompile.gradients.cells import cell_edges, log_shares
from ddcompile.gradients.components import Components
from ddcompile.gradients.graph import Form, Graph, Places, constant
from ddcompile.gradients.kalman import add_filtered
from ddcompile.model.densities import log_entries, log_measurement
from ddcompile.model.expressions import components_of
from ddcompile.model.rows import expressions_of
from ddcompile.model.statements import FormulaRow, Named
from ddcompile.model.templates import Instances, Templates
from ddcompile.model.variables import Variable

FEWEST_APART = 64  # instances of one row or one state, from which they repay instructions of their own


def add_likelihood(components: Components, estep: EStep) -> TapeCircuit | None:
    """Add the complete families to the graph's sum, and give the circuit for the rest."""
    graph = components.graph
    if isinstance(estep, StateSpaceEStep):
        add_filtered(components, estep)
    circuits: list[tuple[DataCircuit, float, Places]] = []
    for rows, power in estep.factors():
        space = rows.space
        counts = power * rows.statistics.counts
        graph.constant += power * rows.statistics.log_constant
        circuit = rows.required_circuit() if len(rows.incomplete.counts) else None
        leaves = np.zeros(space.width, bool)
        leaves[circuit.slots if circuit else []] = True
        nodes, offsets = np.zeros((2, space.width), np.int64)
        for slots, form in _log_slots(components, space, counts != 0, leaves):
            graph.add(form, counts[slots])
            counts[slots] = 0
            if leaves[slots].any():
                nodes[slots], offsets[slots] = graph.places(form, len(slots))
        if circuit:
            circuits.append((circuit, power, (nodes[circuit.slots], offsets[circuit.slots])))
    # Only densities exceed one, unless the network has undirected factors.
    depth = math.inf if estep.space.network.undirected_scopes else estep.most_densities
    return _joined(graph, circuits, float(depth)) if circuits else None


def _joined(graph: Graph, circuits: list[tuple[DataCircuit, float, Places]], depth: float) -> TapeCircuit:
    """One circuit, with the leaves of all first, whose roots count by their powers."""
    places = []
    operands = []
    roots = []
    leaf = 0
    node = sum(len(circuit.slots) + len(circuit.constants) for circuit, _, _ in circuits)
    for circuit, _, slots in circuits:
        places.append(slots)
        if len(circuit.constants):
            places.append(graph.places(constant(circuit.constants), len(circuit.constants)))
        leaves = len(circuit.slots) + len(circuit.constants)
        numbers = np.append(leaf + np.arange(leaves), node + np.arange(circuit.nodes - leaves)).astype(
            np.uint32
        )
        operands.append(numbers[circuit.operands])
        roots.append(numbers[circuit.roots])
        leaf += leaves
        node += circuit.nodes - leaves
    return TapeCircuit(
        graph.gathered(*map(np.concatenate, zip(*places, strict=True))),
        _merged(np.concatenate([circuit.buckets for circuit, _, _ in circuits])),
        np.concatenate(operands),
        np.concatenate(roots),
        np.concatenate([power * circuit.counts for circuit, power, _ in circuits]),
        node,
        depth,
    )


def _merged(buckets: np.ndarray) -> np.ndarray:
    """Join each run of buckets of one shape into a single bucket."""
    if not len(buckets):
        return buckets
    firsts = np.flatnonzero(np.diff(buckets[:, 1:], axis=0, prepend=-1).any(axis=1))
    return np.column_stack([np.add.reduceat(buckets[:, 0], firsts), buckets[firsts, 1:]])


def _log_slots(
    components: Components, space: ParameterSpace, counted: np.ndarray, leaves: np.ndarray
) -> Iterator[tuple[np.ndarray, Form]]:
    """Sets of slots that include all the marked ones, each with their logarithms."""
    for marks in counted, leaves:
        if len(bare := np.flatnonzero(marks[: space.size])):
            yield bare, components.graph.apply("log", components.at(bare))
    used = counted | leaves
    shapes: Templates[Derived] = Templates(space.position)
    for row in space.derived.values():
        if used[row.span].any():
            child = space.network.variables[row.child]
            named = (row.rule.distribution, child.states) if isinstance(row.rule, Named) else None
            alone = row.span.stop - row.span.start >= FEWEST_APART * child.size and row.span.start
            shapes.add((named, child.measured and child.name, alone), expressions_of(row.rule), row)
    for _, templates, rows, instances in shapes:
        child = space.network.variables[rows[0].child]
        slots = np.concatenate([np.arange(row.span.start, row.span.stop) for row in rows]).reshape(
            -1, child.size
        )
        repeats = [(row.span.stop - row.span.start) // child.size for row in rows]
        measured = {name: np.concatenate([row.values[name] for row in rows]) for name in rows[0].values}
        instances = instances.take(np.repeat(np.arange(len(rows)), repeats)).having(measured)
        if isinstance(rule := rows[0].rule, FormulaRow):
            yield from _formulas(components, FormulaRow(templates), instances, slots, used[slots])
        else:
            yield from _named(
                components, Named(rule.distribution, templates), child, instances, slots, used[slots]
            )


def _formulas(
    components: Components, row: FormulaRow, instances: Instances, slots: np.ndarray, used: np.ndarray
) -> Iterator[tuple[np.ndarray, Form]]:
    """`slots` and `used` have axes (instance, state). Where a context saw one state only, it needs that one alone."""
    entries = log_entries(row)
    needs = used.sum(axis=1)
    alone = (needs == 1) & (len(used) >= FEWEST_APART * len(entries))
    for marks in (needs > alone), *(alone & column for column in used.T if alone.any()):
        if len(chosen := np.flatnonzero(marks)):
            states = np.flatnonzero(used[chosen].any(axis=0))
            forms = components.forms([entries[state] for state in states], instances.take(chosen))
            yield from zip(slots[chosen].T[states], forms, strict=True)


def _named(
    components: Components,
    row: Named,
    child: Variable,
    instances: Instances,
    slots: np.ndarray,
    used: np.ndarray,
) -> Iterator[tuple[np.ndarray, Form]]:
    lines, states = np.nonzero(used)
    instances = instances.take(lines)
    if child.measured:
        yield slots[used], components.forms([log_measurement(row, child.name)], instances)[0]
        return
    assert child.numbers is not None
    low, high = (edges[states] for edges in cell_edges(row, child.numbers))
    if row.distribution == "binomial" and not components_of(row.arguments[0]):
        high = np.minimum(high, np.rint(instances.evaluate(row.arguments[0], np.zeros((0, 0)))) + 1)
    for chosen, template, columns in log_shares(row, low, high):
        yield slots[used][chosen], components.forms([template], instances.take(chosen).having(columns))[0]
