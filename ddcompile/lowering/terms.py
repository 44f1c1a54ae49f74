"""Expressions as factors. A long one becomes a chain of auxiliary variables, and a long sum a chain of `Sum`s."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import GraphBuilder, Sum, TableFactor, aligned, union
from ddcompile.model import expressions as tree
from ddcompile.model.expressions import Expression, apply, round_off
from ddcompile.model.network import Network

SMALL = 64  # a table of this many entries is not worth an auxiliary variable
COUNTER_STATES = 16  # a count that saturates has no more, so a decision diagram takes it
COUNTER_COST = 8  # how many times the entries of a convolution its table may have
DECIMALS = 1e6  # a sum's terms share a lattice if they are whole multiples of 1 / DECIMALS


class Term(NamedTuple):
    """A number for each state of the scope."""

    scope: tuple[int, ...]
    values: np.ndarray


def together(
    graph: GraphBuilder, terms: Sequence[Term], purpose: str
) -> tuple[tuple[int, ...], list[np.ndarray]]:
    """The terms' joint scope, and their values as arrays that broadcast over it."""
    scope = union(*(term.scope for term in terms))
    graph.reserve(scope, purpose)
    return scope, [aligned(term.values, term.scope, scope) for term in terms]


def define(graph: GraphBuilder, child: int, scope: tuple[int, ...], positions: np.ndarray) -> None:
    """Make `child` take the given state position for each state of the scope; -1 is for impossible ones."""
    name, size = graph.names[child], graph.sizes[child]
    graph.inputs[child] = scope
    if len(scope) == 1 and len(positions) * size > SMALL**2:
        states = np.flatnonzero(positions >= 0)
        offset = int(positions[states[0]] - states[0])
        shifted = np.arange(len(positions)) + offset
        if np.array_equal(positions, np.where((shifted >= 0) & (shifted < size), shifted, -1)):
            graph.add(Sum((child, scope[0], graph.variable(f"{name} + 0", 1, ())), offset, child, name))
            return
    graph.reserve((*scope, child), f"the definition of {name}")
    graph.add(
        TableFactor(
            (*scope, child), (positions[..., None] == np.arange(size)).astype(float), child, source=name
        )
    )


def condense(graph: GraphBuilder, term: Term, name: str) -> Term:
    """The same term over one new variable with a state per value, where that is smaller."""
    distinct, positions = np.unique(round_off(term.values), return_inverse=True)
    if 2 * len(distinct) > term.values.size:
        return term
    variable = graph.auxiliary(name, len(distinct))
    define(graph, variable, term.scope, positions.reshape(term.values.shape))
    return Term((variable,), distinct)


def total(graph: GraphBuilder, terms: Sequence[Term], name: str) -> Term:
    """The sum of the terms. On a common lattice each addition is one convolution, where that is cheaper."""
    spacing = _spacing(terms)
    result = terms[0]
    for term in terms[1:]:
        pair = (result, term)
        if spacing and not _cheap(graph, pair):
            reach = [np.ptp(one.values) / spacing + 1 for one in pair]
            kinds = [min(one.values.size, most) for one, most in zip(pair, reach, strict=True)]
            if reach[0] * reach[1] <= kinds[0] * kinds[1] * min(kinds[0] * kinds[1], sum(reach)):
                left, right = (_on_lattice(graph, one, spacing, name) for one in pair)
                size = graph.sizes[left] + graph.sizes[right] - 1
                variable = graph.auxiliary(name, size, (left, right))
                graph.reserve((variable,), f"the sum in {name}")
                graph.add(Sum((variable, left, right), 0, variable, name))
                result = Term(
                    (variable,), result.values.min() + term.values.min() + spacing * np.arange(size)
                )
                continue
        result = combine(graph, "+", pair, name)
    return result


def saturated(graph: GraphBuilder, terms: Sequence[Term], threshold: float, name: str) -> Term | None:
    """A long sum of whole numbers that is only compared with `threshold`, if that is near one end of its range.

    It counts from that end and stops just past the threshold, so "3 of 100" has five states in place of 101.
    """
    if threshold % 1 or not all(np.all(np.abs(t.values) < 2**31) and not np.any(t.values % 1) for t in terms):
        return None
    low, high = (sum(float(end(term.values)) for term in terms) for end in (np.min, np.max))
    start, sign = (low, 1) if threshold - low <= high - threshold else (high, -1)
    most = sign * (threshold - start) + 1
    if not 0 < most < COUNTER_STATES <= high - low or most**2 > COUNTER_COST * (high - low):
        return None
    count = Term((), np.zeros(()))
    for scope, values in terms:
        steps = Term(scope, sign * values - (sign * values).min())
        count = combine(graph, "+", (count, steps), name)
        count = Term(count.scope, np.minimum(count.values, most))
    return Term(count.scope, start + sign * count.values)


def combine(graph: GraphBuilder, operator: str, terms: Sequence[Term], name: str) -> Term:
    """One operator on terms, which are first condensed if their joint table would be large."""
    if not _cheap(graph, terms):
        terms = [condense(graph, term, name) for term in terms]
    scope, values = together(graph, terms, f"the expression in {name}")
    return Term(scope, apply(operator, values))


def _cheap(graph: GraphBuilder, terms: Sequence[Term]) -> bool:
    entries = graph.entries(union(*(term.scope for term in terms)))
    return entries <= max(SMALL, *(term.values.size for term in terms))


def _spacing(terms: Sequence[Term]) -> float:
    """The widest lattice that holds every term's differences, or zero."""
    steps = np.concatenate([(term.values - term.values.min()).ravel() for term in terms]) * DECIMALS
    if not (np.all(np.abs(steps - np.rint(steps)) <= 1e-13 * steps) and steps.max() < 2**53):
        return 0.0
    return float(np.gcd.reduce(np.rint(steps).astype(np.int64))) / DECIMALS


def _on_lattice(graph: GraphBuilder, term: Term, spacing: float, name: str) -> int:
    """A variable whose state position counts the term's steps above its least value."""
    positions = np.rint((term.values - term.values.min()) / spacing).astype(np.int64)
    if len(term.scope) == 1 and np.array_equal(positions, np.arange(len(positions))):
        return term.scope[0]
    variable = graph.auxiliary(name, int(positions.max()) + 1)
    define(graph, variable, term.scope, positions)
    return variable


class ExpressionLowering:
    """Turns a network's expressions into terms.

    `special` gives the term of any part that involves a parameter, and `prepare` rewrites each whole expression first.
    """

    def __init__(
        self,
        graph: GraphBuilder,
        network: Network,
        numbers: Mapping[str, int],
        special: Callable[[Expression], Term | None] = lambda _: None,
        prepare: Callable[[Expression], Expression] = lambda expression: expression,
    ) -> None:
        self.graph = graph
        self.network = network
        self.numbers = numbers
        self.special = special
        self.prepare = prepare

    def of(self, expression: Expression, name: str) -> Term:
        return self.lowered(self.prepare(expression), name)

    def lowered(self, expression: Expression, name: str, threshold: float | None = None) -> Term:
        """For an expression that is prepared already. With a `threshold`, only how it compares with that matters."""
        graph = self.graph
        if term := self.special(expression):
            return term
        if not isinstance(expression, tree.Operation):
            names = tree.variables_of(expression)
            scope = tuple(self.numbers[variable] for variable in names)
            graph.reserve(scope, f"the expression in {name}")
            states = dict(zip(names, np.indices(graph.shape(scope), sparse=True), strict=True))
            return Term(scope, tree.evaluate(expression, self.network.variables, states))

        operator = expression.operator
        numbers = [operand.value for operand in expression.operands if isinstance(operand, tree.Number)]
        compared = numbers[0] if numbers and operator in tree.COMPARISONS else None
        terms = [self.lowered(operand, name, compared) for operand in expression.operands]
        if operator == "-":
            operator, terms = "+", [terms[0], Term(terms[1].scope, -terms[1].values)]
        if operator == "+":
            count = None if threshold is None else saturated(graph, terms, threshold, name)
            return count or total(graph, terms, name)
        if operator not in tree.ASSOCIATIVE:
            return combine(graph, operator, terms, name)
        result = terms[0]
        for term in terms[1:]:
            result = combine(graph, operator, (result, term), name)
        return result
