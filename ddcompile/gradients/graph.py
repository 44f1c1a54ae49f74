"""A sum of logarithms as a graph of vector operations, simplified while it is built.

Equal operations are one node, and constants fold. Whatever is linear stays a `Form` until a function needs its value.
A vector has one entry for each instance, or a single one if all the instances agree, and is then computed once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddcompile.engine.recurrence import Recurrence
from ddcompile.gradients import tape
from ddcompile.model.expressions import STIRLING_FROM, apply
from ddcompile.model.regressions import Integral

INPUT, LINEAR, VIEW = -1, -2, -3  # nodes that are no single instruction
STEP = 1e-6  # relative, of a central difference: it balances rounding against curvature

Column = Any  # a float, or an array with one for each instance
Places = tuple[np.ndarray, np.ndarray]  # for each instance, a node and a position in it

_FUNCTIONS = {
    "exp": tape.EXP,
    "exp_remainder": tape.EXP_REMAINDER,
    "log1p": tape.LOG1P,
    "lgamma": tape.LOG_GAMMA,
}


class Form(NamedTuple):
    """An affine form: a constant, plus the sum of some nodes times their coefficients."""

    constant: Column
    terms: Mapping[int, Column]


class Node(NamedTuple):
    """An `active` node has a derivative by the point.

    `columns` are a LINEAR node's constant and coefficients, the places that a GATHER or a VIEW reads, or the numbers
    of a LOOKUP or of RUNNING. A CALL has its function there, and after its three arguments the nodes of their slopes.
    A SCAN has its recurrence and its number of steps.
    """

    operation: int
    length: int
    operands: tuple[int, ...]
    columns: tuple[Column, ...]
    active: bool


def constant(column: Column) -> Form:
    if isinstance(column, np.ndarray) and column.ndim and (column != column[0]).any():
        return Form(column.astype(float, copy=False), {})
    return Form(column.item(0) * 1.0 if isinstance(column, np.ndarray) else float(column), {})


def weigh(weight: Column, value: Column) -> Column:
    """A product in which zero times anything is zero."""
    if isinstance(weight, float):
        return weight * value if weight else 0.0
    if isinstance(value, float) and math.isfinite(value):
        return weight * value if value else 0.0
    return np.where(weight == 0, 0.0, weight * value)


def scaled(form: Form, factor: Column) -> Form:
    if isinstance(factor, float) and factor in (0, 1):
        return form if factor else ZERO
    return Form(
        weigh(factor, form.constant), {node: weigh(factor, each) for node, each in form.terms.items()}
    )


def total(*forms: Form) -> Form:
    terms: dict[int, Column] = {}
    for form in forms:
        for node, coefficient in form.terms.items():
            terms[node] = terms[node] + coefficient if node in terms else coefficient
    return Form(sum(form.constant for form in forms), terms)


def _of(node: int) -> Form:
    return Form(0.0, {node: 1.0})


def _not(test: Form) -> Form:
    return total(ONE, scaled(test, -1.0))


def _is(column: Column, number: float) -> bool:
    return isinstance(column, float) and column == number


def _key(column: Column) -> Hashable:
    return column.tobytes() if isinstance(column, np.ndarray) else column


ZERO = Form(0.0, {})
ONE = Form(1.0, {})


class Graph:
    """The sum is `constant`, plus each node's entries times their `weights`. Use it with NumPy's warnings off."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[int, Column] = {}
        self.constant = 0.0
        self._known: dict[Hashable, int] = {}

    def input(self, length: int, active: bool) -> int:
        """The next so many numbers at the start of the memory."""
        self.nodes.append(Node(INPUT, length, (), (), active))
        return len(self.nodes) - 1

    def _node(self, operation: int, length: int, operands: Sequence[int], *columns: Column) -> int:
        key = operation, length, *operands, *map(_key, columns)
        if key not in self._known:
            smooth = operation not in (tape.LESS, tape.LOOKUP) and (
                operation != tape.CALL or len(operands) > 3
            )
            active = smooth and any(self.nodes[operand].active for operand in operands)
            self._known[key] = len(self.nodes)
            self.nodes.append(Node(operation, length, tuple(operands), columns, active))
        return self._known[key]

    def _length(self, *forms: Form) -> int:
        length = 1
        for form in forms:
            for column in (form.constant, *form.terms.values()):
                if not isinstance(column, float):
                    return len(column)
            for node in form.terms:
                length = max(length, self.nodes[node].length)
        return length

    def _held(self, form: Form, length: int) -> int:
        """The node that holds the form's value."""
        if len(form.terms) == 1 and _is(form.constant, 0):
            ((node, coefficient),) = form.terms.items()
            if _is(coefficient, 1) and self.nodes[node].length == length:
                return node
        nodes = sorted(form.terms)
        return self._node(LINEAR, length, nodes, form.constant, *(form.terms[node] for node in nodes))

    def _function(self, operation: int, *forms: Form) -> Form:
        length = self._length(*forms)
        return _of(self._node(operation, length, [self._held(form, length) for form in forms]))

    def places(self, form: Form, count: int) -> Places:
        """Where each of so many instances has its value."""
        length = self._length(form)
        return np.full(count, self._held(form, length)), np.arange(count) % length

    def take(self, nodes: np.ndarray, offsets: np.ndarray) -> Form:
        """The vector of the entries at these places."""
        first = nodes.item(0)
        if len(nodes) > 1 and (nodes != first).any():
            return _of(self.gathered(nodes, offsets))
        steps = offsets[1:] - offsets[:-1]
        if not steps.any():
            nodes, offsets = nodes[:1], offsets[:1]
        elif (steps != 1).any():
            return _of(self.gathered(nodes, offsets))
        if len(nodes) == self.nodes[first].length:
            return _of(first)
        return _of(self._node(VIEW, len(nodes), [first], nodes, offsets))

    def gathered(self, nodes: np.ndarray, offsets: np.ndarray) -> int:
        """A node with its own copy of the entries at these places."""
        return self._node(
            tape.GATHER, len(nodes), np.flatnonzero(np.bincount(nodes)).tolist(), nodes, offsets
        )

    def read(self, number: int, source: int) -> np.ndarray | slice:
        """The entries of another node that this one reads."""
        node = self.nodes[number]
        if node.operation in (VIEW, tape.GATHER):
            return node.columns[1][node.columns[0] == source]
        return slice(None if source in node.operands else 0)

    def exponential(self, form: Form) -> Form:
        """A node even for a constant, from which a logarithm takes the exponent back."""
        return self._function(tape.EXP, form)

    def lookup(self, numbers: np.ndarray, position: Form) -> Form:
        length = self._length(position)
        return _of(self._node(tape.LOOKUP, length, [self._held(position, length)], numbers))

    def running(self, form: Form, continues: np.ndarray) -> Form:
        """Cumulative sums, which start afresh wherever `continues` is zero."""
        return _of(self._node(tape.RUNNING, len(continues), [self._held(form, len(continues))], continues))

    def scan(self, recurrence: Recurrence, inputs: Sequence[Form], steps: int) -> int:
        """The node of its outputs, one after another. The last of them must be the numbers that it was handed."""
        operands = [self._held(form, self._length(form)) for form in inputs]
        return self._node(tape.SCAN, len(recurrence.outputs) * steps, operands, recurrence, steps)

    def add(self, form: Form, weights: np.ndarray) -> None:
        """Add each instance's value to the sum, times its weight."""
        self._add(form, constant(weights).constant, len(weights))

    def _add(self, form: Form, weights: Column, count: int) -> None:
        def summed(column: Column) -> float:
            return column * count if isinstance(column, float) else float(column.sum())

        self.constant += summed(weigh(weights, form.constant))
        for node, coefficient in form.terms.items():
            weight = weigh(weights, coefficient)
            weight = weight if self.nodes[node].length == count > 1 else summed(weight)
            self.weights[node] = self.weights[node] + weight if node in self.weights else weight

    def settle(self) -> None:
        """Pass the weights down through all that is linear. What they gather into are sufficient statistics."""
        for number in range(len(self.nodes) - 1, -1, -1):
            operation, length, operands, columns, _ = self.nodes[number]
            if number not in self.weights:
                continue
            if operation == LINEAR:
                form = Form(columns[0], dict(zip(operands, columns[1:], strict=True)))
                self._add(form, self.weights.pop(number), length)
            elif operation in (VIEW, tape.GATHER):
                weights = self.weights.pop(number) + np.zeros(length)
                for source in operands:
                    chosen = columns[0] == source
                    self.add(
                        _of(source),
                        np.bincount(columns[1][chosen], weights[chosen], self.nodes[source].length),
                    )
            elif _is(self.weights[number], 0):
                del self.weights[number]

    def needed(self, wanted: Iterable[int]) -> list[int]:
        """These nodes and all that they are computed from, in order."""
        found = set(wanted)
        for number in range(len(self.nodes) - 1, -1, -1):
            if number in found:
                found.update(self.nodes[number].operands)
        return sorted(found)

    def apply(self, operator: str, *forms: Form) -> Form:
        """An operator of `expressions.OPERATORS`, or `exp_remainder` of what is not constant."""
        if operator == "+":
            return total(*forms)
        if operator == "neg":
            return scaled(forms[0], -1.0)
        if not any(form.terms for form in forms):
            return constant(apply(operator, [np.asarray(form.constant) for form in forms], finite=False))
        if isinstance(operator, Integral):
            return operator.in_terms(forms, self.apply_to_any)
        x, y = forms[0], forms[-1]
        match operator:
            case "-":
                return total(x, scaled(y, -1.0))
            case "*":
                return functools.reduce(functools.partial(self._product, tape.PRODUCT), forms)
            case "weigh":
                return self._product(tape.WEIGH, x, y)
            case "/":
                inverse = self._function(tape.RECIPROCAL, y) if y.terms else self.apply("/", ONE, y)
                return self._product(tape.PRODUCT, x, inverse)
            case "^" if not y.terms and _is(y.constant, 2):
                return self._product(tape.PRODUCT, x, x)
            case "^":
                return self._function(tape.POWER, x, y)
            case "log":
                return self._log(x)
            case "softplus":
                return self._softplus(x)
            case "lgamma_ratio":
                return self._log_gamma_ratio(x, y)
            case "logistic":
                return self.apply("exp", scaled(self._softplus(scaled(x, -1.0)), -1.0))
            case "logsumexp":
                top = _of(self._held(top := self.apply("max", *forms), self._length(top)))
                shares = (self.apply("exp", self.apply("-", form, top)) for form in forms)
                return total(top, self._function(tape.LOG, total(*shares)))
            case "max":
                return functools.reduce(functools.partial(self._function, tape.MAXIMUM), forms)
            case "min":
                return scaled(self.apply("max", *(scaled(form, -1.0) for form in forms)), -1.0)
            case "abs":
                return self.apply("max", x, scaled(x, -1.0))
            case "<" | ">":
                return self._function(tape.LESS, *((x, y) if operator == "<" else (y, x)))
            case "<=" | ">=" | "==":
                return _not(self.apply({"<=": ">", ">=": "<", "==": "!="}[operator], x, y))
            case "!=":
                return total(self.apply("<", x, y), self.apply(">", x, y))
            case "not":
                return _not(self._truth(x))
            case "and":
                return functools.reduce(functools.partial(self._product, tape.WEIGH), map(self._truth, forms))
            case "or":
                return _not(self.apply("and", *(self.apply("not", form) for form in forms)))
            case "if":
                test = self._truth(x)
                return total(
                    self._product(tape.WEIGH, test, forms[1]), self._product(tape.WEIGH, _not(test), y)
                )
        return self._function(_FUNCTIONS[operator], x)

    def apply_to_any(self, operator: str, *operands: Form | float) -> Form:
        return self.apply(
            operator, *(each if isinstance(each, Form) else constant(each) for each in operands)
        )

    def _truth(self, form: Form) -> Form:
        if len(form.terms) == 1 and self.nodes[node := next(iter(form.terms))].operation == tape.LESS:
            ends = form.constant, form.constant + form.terms[node]
            if all(_is(end, 0) or _is(end, 1) for end in ends):
                return form
        return self.apply("!=", form, ZERO)

    def _product(self, operation: int, left: Form, right: Form) -> Form:
        if not left.terms:
            return scaled(right, left.constant)
        if not right.terms and np.isfinite(right.constant).all():
            return scaled(left, right.constant)
        factor: Column = 1.0
        sides = []
        for side in left, right:
            if len(side.terms) == 1 and _is(side.constant, 0):
                ((node, coefficient),) = side.terms.items()
                factor = factor * coefficient
                side = _of(node)
            sides.append(side)
        return scaled(self._function(operation, *sides), factor)

    def _log(self, form: Form) -> Form:
        """An exponential is undone, so a value that has underflowed keeps its logarithm."""
        if len(form.terms) == 1 and _is(form.constant, 0):
            ((node, coefficient),) = form.terms.items()
            if np.all(coefficient >= 0) and self._exponential(node):
                return total(constant(np.log(coefficient)), _of(self._exponent(node)))
        return self._function(tape.LOG, form)

    def _exponential(self, number: int) -> bool:
        node = self.nodes[number]
        if node.operation in (VIEW, tape.GATHER):
            return any(map(self._exponential, node.operands))
        return node.operation == tape.EXP

    def _exponent(self, number: int) -> int:
        operation, length, operands, columns, _ = self.nodes[number]
        if operation == tape.EXP:
            return operands[0]
        if operation not in (VIEW, tape.GATHER):
            return self._node(tape.LOG, length, [number])
        exponents = np.array([self._exponent(source) for source in operands])
        return self._held(self.take(exponents[np.searchsorted(operands, columns[0])], columns[1]), length)

    def _softplus(self, form: Form) -> Form:
        """The opposite's node is reused if there is one, as softplus(x) = softplus(-x) + x."""
        length = self._length(form)
        opposite = self._known.get((tape.SOFTPLUS, length, self._held(scaled(form, -1.0), length)))
        return self._function(tape.SOFTPLUS, form) if opposite is None else total(_of(opposite), form)

    def _log_gamma_ratio(self, x: Form, k: Form) -> Form:
        """In parts, so that what needs only x is computed once for all the instances. `k` has no derivative."""
        assert not any(self.nodes[node].active for node in k.terms)
        near = self.apply("min", x, constant(STIRLING_FROM))
        divisor = total(self.apply("lgamma", near), self.apply("*", k, self.apply("log", near)))
        beyond = self._function(tape.RATIO_BEYOND, x, k)
        return total(self.apply("lgamma", total(near, k)), scaled(divisor, -1.0), beyond)

    def call(self, function: int, forms: Sequence[Form], scales: Sequence[Form]) -> Form:
        """The compiled function at this address, differentiated by central differences on each argument's scale.

        Hamiltonian dynamics sample the exact density with any such gradient.
        """
        length = self._length(*forms)
        arguments = [self._held(form, length) for form in (*forms, forms[0], forms[0])[:3]]

        def at(place: int, shift: Form) -> Form:
            shifted = self._held(total(_of(arguments[place]), shift), length)
            operands = [*arguments[:place], shifted, *arguments[place + 1 :]]
            return _of(self._node(tape.CALL, length, operands, function))

        slopes = [self._held(ZERO, length)] * 3
        for place, scale in enumerate(scales):
            if self.nodes[arguments[place]].active:
                rise = self.apply("-", at(place, scaled(scale, STEP)), at(place, scaled(scale, -STEP)))
                slope = self.apply("weigh", rise, self.apply("/", constant(0.5 / STEP), scale))
                slopes[place] = self._held(slope, length)
        return _of(self._node(tape.CALL, length, [*arguments, *slopes], function))
