"""Comparisons of continuous parameters in one normal form, so that those on one boundary can never disagree.

The form is `function < threshold` or `function <= threshold`, perhaps under a `not`. So `a < b`, `b > a`, `a / b >= 1`
and `abs(a - b) < 0.001` all test a - b. The kinks of `abs`, `min` and `max` become comparisons too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction

from ddcompile.model.expressions import (
    COMPARISONS,
    ONE,
    ZERO,
    Component,
    Expression,
    Number,
    Operation,
    components_of,
    map_operands,
    uncompared_components,
    variables_of,
    walk,
)
from ddcompile.model.intervals import global_bounds
from ddcompile.model.linear import Linear, as_expression, as_fraction, linear, log_fraction, product, sort_key
from ddcompile.model.statements import Parameter

KINKS = ("abs", "min", "max")
MOST_CASES = 5  # kinks and `if`s in one comparison, each of which doubles it

Ranges = Mapping[str, tuple[float, float]]  # of the components that are no probabilities


class NormalForm:
    """For expressions in which these parameters are continuous."""

    def __init__(self, parameters: Iterable[Parameter], ranges: Ranges) -> None:
        # For each component, all those of its Dirichlet, which add to one.
        self.continuous = {
            name: each.components if each.simplex else ()
            for each in parameters
            for name in each.components
            if name
        }
        self.ranges = ranges
        self._known: dict[Expression, Expression] = {}

    def varies(self, expression: Expression) -> bool:
        """Whether a continuous component stands outside every comparison."""
        return any(name in self.continuous for name in uncompared_components(expression))

    def is_comparison(self, expression: Expression) -> bool:
        """Whether a part of a normal form compares a function of continuous components."""
        return (
            isinstance(expression, Operation)
            and expression.operator in COMPARISONS
            and self.varies(expression.operands[0])
        )

    def can_tie(self, function: Expression) -> bool:
        """Whether it may equal a threshold with positive probability, through a discrete part or a flat piece."""
        return any(
            _may_be_flat(part) if self.varies(part) else components_of(part) or variables_of(part)
            for part in walk(function)
        )

    def of(self, expression: Expression) -> Expression:
        if expression not in self._known:
            self._known[expression] = self._normal(expression, False)
        return self._known[expression]

    def _normal(self, expression: Expression, compared: bool) -> Expression:
        if not isinstance(expression, Operation):
            return expression
        operator = expression.operator
        operands = [self._normal(part, compared or operator in COMPARISONS) for part in expression.operands]
        for position in range(len(operands) if operator in ("and", "or", "not") else operator == "if"):
            if self.varies(operands[position]):
                operands[position] = self._compare("!=", operands[position], ZERO)
        if operator in COMPARISONS:
            return self._compare(operator, *operands)
        expression = replace(expression, operands=tuple(operands))
        if (
            operator in ("+", "-")
            and self.varies(expression)
            and not any(map(self.varies, form := linear(expression)))
        ):
            return as_expression({term: float(weight) for term, weight in form.items()})  # type: ignore[misc]
        if operator in KINKS and not compared and len(operands) <= MOST_CASES and self.varies(expression):
            return self._as_choice(expression)
        return expression

    def _as_choice(self, kink: Operation) -> Operation:
        """The same value as an `if`."""
        first, *others = _candidates(kink)
        rest = Operation(kink.operator, tuple(others)) if len(others) > 1 else others[0]
        wins = self._compare("<" if kink.operator == "min" else ">", first, rest)
        return Operation("if", (wins, first, self._as_choice(rest) if len(others) > 1 else rest), kink.where)  # type: ignore[arg-type]

    def _compare(self, operator: str, left: Expression, right: Expression) -> Expression:
        if not (self.varies(left) or self.varies(right)):
            return Operation(operator, (left, right))
        if operator in ("==", "!="):
            differs = Operation("or", (self._compare("<", left, right), self._compare(">", left, right)))
            return differs if operator == "!=" else Operation("not", (differs,))
        if ">" in operator:
            return self._compare(operator.replace(">", "<"), right, left)
        if isinstance(left, Operation) and left.operator in KINKS:
            tests = tuple(self._compare(operator, part, right) for part in _candidates(left))
            return Operation("or" if left.operator == "min" else "and", tests)
        if isinstance(right, Operation) and right.operator in KINKS:
            tests = tuple(self._compare(operator, left, part) for part in _candidates(right))
            return Operation("and" if right.operator == "min" else "or", tests)

        gap = Operation("-", (left, right))
        if 0 < len(choices := list(dict.fromkeys(self._choices(gap)))) <= MOST_CASES:
            choice = choices[0]
            test, *branches = (choice if choice.operator == "if" else self._as_choice(choice)).operands
            cases = (self._compare(operator, _replaced(gap, choice, branch), ZERO) for branch in branches)
            return Operation("if", (test, *cases))
        return self._below_zero(operator, linear(gap))

    def _choices(self, expression: Expression) -> Iterator[Operation]:
        """The kinks and `if`s outside every inner comparison, the outermost first."""
        if isinstance(expression, Operation) and self.varies(expression):
            if expression.operator in (*KINKS, "if"):
                yield expression
            for operand in expression.operands:
                yield from self._choices(operand)

    def _below_zero(self, operator: str, form: Linear) -> Expression:
        """The test that `form` is below zero."""
        threshold = -form.pop(ONE, Fraction(0))
        for term in list(form):
            whole = self.continuous.get(term.name, ()) if isinstance(term, Component) and term in form else ()
            if whole and all(name and form.get(Component(name)) == form[term] for name in whole):
                threshold -= form[term]  # A parameter's components add to one.
                for name in filter(None, whole):
                    del form[Component(name)]
        terms = sorted(form, key=lambda term: (not self.varies(term), sort_key(term)))
        if not (terms and self.varies(terms[0])):
            return Operation(operator, (as_expression(form), Number(float(threshold))))
        scale = form[terms[0]]
        scaled = {term: form[term] / scale for term in terms}
        threshold /= scale
        if scale < 0:
            operator = "<=" if operator == "<" else "<"
        if sides := _inverted(scaled, threshold, self.ranges):
            test = self._compare(operator, *sides)
        else:
            test = Operation(operator, (as_expression(scaled), Number(threshold)))  # type: ignore[arg-type]
        return Operation("not", (test,)) if scale < 0 else test


def _may_be_flat(expression: Expression) -> bool:
    """Whether its outermost operator may be constant over a range of its operands."""
    match expression:
        case Operation("^", (base, power)):
            return not linear(power) or linear(base) in ({}, {ONE: 1})
    return isinstance(expression, Operation) and expression.operator in KINKS


def _candidates(kink: Operation) -> tuple[Expression, ...]:
    return (*kink.operands, Operation("neg", kink.operands)) if kink.operator == "abs" else kink.operands


def _replaced(expression: Expression, old: Expression, new: Expression) -> Expression:
    if expression == old:
        return new
    if isinstance(expression, Operation) and expression.operator in COMPARISONS:
        return expression
    return map_operands(expression, lambda operand: _replaced(operand, old, new))


def _never_negative(expression: Expression, ranges: Ranges) -> bool:
    return not variables_of(expression) and bool(global_bounds(expression, ranges)[0] >= 0)


def _rising(term: Expression, ranges: Ranges) -> tuple[object, Expression] | None:
    """Which increasing function the term is, and of what."""
    match term:
        case Operation("exp", (inner,)):
            return "exp", inner
        case Operation("log", (inner,)) if _never_negative(inner, ranges):
            return "log", inner
        case Operation("*", (inner, other)) if inner == other:
            return _rising(Operation("^", (inner, Number(2.0))), ranges)
        case Operation("^", (inner, Number(power))) if power > 0 and _never_negative(inner, ranges):
            return power, inner
        case Operation("^", (inner, Number(power))) if power > 0 and power % 2 == 0:
            return power, Operation("abs", (inner,))
    return None


def _inverted(form: Linear, threshold: Fraction, ranges: Ranges) -> tuple[Expression, Expression] | None:
    """The same two sides without a ratio or an increasing function around them, if there is one."""
    first, *others = form
    rising = _rising(first, ranges)
    if others:
        other = _rising(others[0], ranges) if not threshold and list(form.values()) == [1, -1] else None
        return (rising[1], other[1]) if rising and other and rising[0] == other[0] else None
    if isinstance(first, Operation) and first.operator == "/" and _never_negative(first.operands[1], ranges):
        return first.operands[0], product([Number(threshold), first.operands[1]])  # type: ignore[arg-type]
    if not rising or (threshold <= 0 and rising[0] != "log"):
        return None
    function, inner = rising
    if function == "exp":
        return inner, Number(log_fraction(threshold))
    log = float(threshold) if function == "log" else log_fraction(threshold) / function  # type: ignore[operator]
    if abs(log) > 700:
        return None
    # Fourteen digits make the root of 0.09 the same threshold as 0.3.
    if abs(log) < 0.1:
        return inner, Number(1 + as_fraction(float(f"{math.expm1(log):.13e}")))  # type: ignore[arg-type]
    return inner, Number(float(f"{math.exp(log):.13e}"))
