"""Interval arithmetic (Moore, 1966): bounds that hold for an expression everywhere in a box of components."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.model import expressions, logarithmic
from ddcompile.model.expressions import Component, Expression, Number, Operation, Value

Interval = tuple[np.ndarray, np.ndarray]  # NaN is a side with no known bound

HUGE = 1e100  # stands for an end at infinity, and can be cubed
_RISING = frozenset({"+", "min", "max", "log", "log1p", "softplus", "logsumexp", "and", "or"})


class NumberFormat(NamedTuple):
    """A way to hold numbers in which NumPy's order is theirs."""

    apply: Callable[[str, Sequence[np.ndarray]], np.ndarray]
    from_float: Callable[[float], np.ndarray]
    to_float: Callable[[np.ndarray], np.ndarray]


FLOATS = NumberFormat(expressions.apply, np.asarray, np.asarray)
LOGARITHMS = NumberFormat(logarithmic.apply, logarithmic.from_float, logarithmic.to_float)


def truth(interval: Interval) -> Interval:
    """Whether a value is surely, and whether it is possibly, other than zero."""
    low, high = interval
    with np.errstate(invalid="ignore"):
        return 1.0 * ((low > 0) | (high < 0)), 1.0 * ((low != 0) | (high != 0))


def global_bounds(
    expression: Expression, ranges: Mapping[str, tuple[float, float]] | None = None
) -> Interval:
    """The bounds for all values of the components and measurements. One that `ranges` lacks is a probability."""
    names = (*expressions.components_of(expression), *expressions.variables_of(expression))
    ends = (np.clip((ranges or {}).get(name, (0.0, 1.0)), -HUGE, HUGE) for name in names)
    return bounds(
        expression,
        {name: (np.asarray(low), np.asarray(high)) for name, (low, high) in zip(names, ends, strict=True)},
    )


def bounds(
    expression: Expression, boxes: Mapping[str, Interval], arithmetic: NumberFormat = FLOATS
) -> Interval:
    """A least and a greatest value in each box. They are tight where no component appears twice."""
    if isinstance(expression, Number):
        value = arithmetic.from_float(expression.value)
        return value, value
    if isinstance(expression, Component):
        return boxes[expression.name]
    if isinstance(expression, Value):
        return boxes[expression.variable]
    assert isinstance(expression, Operation)
    if expression.operator == "/" and (odds := _odds(*expression.operands)):
        part, rest = (bounds(side, boxes, arithmetic) for side in odds)
        if (part[0] > 0).all() and (rest[0] >= 0).all():
            apply = arithmetic.apply
            low, high = (apply("/", [part[s], apply("+", [part[s], rest[1 - s]])]) for s in (0, 1))
            return low, high
    operands = [bounds(operand, boxes, arithmetic) for operand in expression.operands]
    with np.errstate(invalid="ignore"):
        return _operation(expression.operator, operands, arithmetic)


def _odds(numerator: Expression, denominator: Expression) -> tuple[Expression, Expression] | None:
    """The a and b of a / (a + b), as in Bayes' rule. It rises with a, which bounds on each side alone cannot tell."""
    if not (
        isinstance(denominator, Operation)
        and denominator.operator == "+"
        and numerator in denominator.operands
    ):
        return None
    rest = list(denominator.operands)
    rest.remove(numerator)
    return numerator, Operation("+", (Number(0.0), *rest))


def _operation(operator: str, operands: list[Interval], arithmetic: NumberFormat) -> Interval:
    apply = arithmetic.apply

    def corners(left: Interval, right: Interval) -> Interval:
        if operator == "*" and (left[0] >= 0).all() and (right[0] >= 0).all():
            return apply("*", [left[0], right[0]]), apply("*", [left[1], right[1]])
        values = [apply(operator, pair) for pair in itertools.product(left, right)]
        return functools.reduce(np.minimum, values), functools.reduce(np.maximum, values)

    if operator in ("and", "or", "not"):
        operands = list(map(truth, operands))
    low, high = operands[0]
    other_low, other_high = operands[-1]
    if operator in ("exp", "logistic"):  # Their values have bounds even where their arguments have none.
        least = np.where(np.isnan(low), 0.0, apply(operator, [low]))
        return least, np.where(np.isnan(high) & (operator == "logistic"), 1.0, apply(operator, [high]))
    if operator in _RISING:
        return apply(operator, [ends[0] for ends in operands]), apply(
            operator, [ends[1] for ends in operands]
        )
    match operator:
        case "neg" | "not":
            return apply(operator, [high]), apply(operator, [low])
        case "-":
            return _operation("+", [operands[0], _operation("neg", operands[1:], arithmetic)], arithmetic)
        case "abs":
            return np.maximum(0, np.maximum(low, -high)), np.maximum(-low, high)
        case "*":
            return functools.reduce(corners, operands)
        case "/":
            return _only_where((other_low > 0) | (other_high < 0), corners(*operands))
        case "^":
            least, greatest = corners(*operands)
            whole = (other_low == other_high) & (arithmetic.to_float(other_low).round(12) % 1 == 0)
            crosses = (low < 0) & (high > 0)
            known = (low >= 0) | (whole & ((other_low > 0) | ~crosses))
            return _only_where(known, (np.where(crosses, np.minimum(least, 0), least), greatest))
        case "<" | "<=":
            return _verdict(apply(operator, [high, other_low]), apply(operator, [low, other_high]))
        case ">" | ">=":
            return _verdict(apply(operator, [low, other_high]), apply(operator, [high, other_low]))
        case "==":
            surely = (low == high) & (other_low == other_high) & (low == other_low)
            return _verdict(1.0 * surely, apply("<=", [low, other_high]) * apply(">=", [high, other_low]))
        case "!=":
            surely, possibly = _operation("==", operands, arithmetic)
            return 1 - possibly, 1 - surely
        case "if":
            surely, possibly = truth(operands[0])
            then, otherwise = operands[1:]
            either = np.minimum(then[0], otherwise[0]), np.maximum(then[1], otherwise[1])
            least, greatest = (
                np.where(surely, then[side], np.where(possibly, either[side], otherwise[side]))
                for side in (0, 1)
            )
            return least, greatest
    return np.array(np.nan), np.array(np.nan)


def _only_where(known: np.ndarray, interval: Interval) -> Interval:
    return np.where(known, interval[0], np.nan), np.where(known, interval[1], np.nan)


def _verdict(surely: np.ndarray, possibly: np.ndarray) -> Interval:
    return np.nan_to_num(surely, nan=0.0), np.nan_to_num(possibly, nan=1.0)
