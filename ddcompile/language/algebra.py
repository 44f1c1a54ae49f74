"""Builds resolved expressions in one canonical form, and reads simple facts off them.

In that form constants are folded, associative operators are flat, and `a - b` is `a + neg(b)`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ddcompile.errors import Location, ModelError
from ddcompile.language.source import LimitError
from ddcompile.model import densities
from ddcompile.model.expressions import (
    ASSOCIATIVE,
    TESTS,
    Expression,
    Is,
    Number,
    Operation,
    Same,
    Value,
    apply,
    evaluate,
    variables_of,
)
from ddcompile.model.variables import Variable

NEUTRAL = {"+": 0.0, "*": 1.0, "and": 1.0, "or": 0.0}


def undefined(operator: str, operands: Sequence[float], where: Location | None, when: str = "") -> ModelError:
    """The error for an operator that has no finite result on these operands."""
    if (operator == "/" and operands[1] == 0) or (operator == "^" and operands[0] == 0):
        return ModelError(f"division by zero{when}", where)
    if operator == "log":
        return ModelError(f"the logarithm of {operands[0]:g} is undefined{when}", where)
    if operator == "^" and operands[0] < 0 and operands[1] % 1:
        return ModelError(f"a negative number has no fractional power{when}", where)
    what = "power" if operator in ("^", "exp") else "value"
    return LimitError(f"this {what} passes the limit of 1.8e308{when}", where)


def blame(
    expression: Expression, variables: Mapping[str, Variable], given: Mapping[str, np.ndarray], when: str
) -> ModelError:
    """The error for an expression that is undefined at one point, at the operator that makes it so."""
    assert isinstance(expression, Operation)
    values = [float(evaluate(operand, variables, given)) for operand in expression.operands]
    for position, value in enumerate(values):
        untaken = expression.operator == "if" and position == 1 and values[0] == 0
        if math.isnan(value) and not untaken:
            return blame(expression.operands[position], variables, given, when)
    return undefined(expression.operator, values, expression.where, when)


@functools.lru_cache(maxsize=4096)
def _computed(operator: str, values: tuple[float, ...]) -> float:
    return float(apply(operator, [np.asarray(value) for value in values]))


def _constant(operator: str, values: tuple[float, ...], where: Location | None) -> float:
    # Index arithmetic runs once per pass of a loop, and on whole numbers needs none of NumPy's care.
    if operator in ("+", "*", "neg") and all(map(float.is_integer, values)):
        result = sum(values) if operator == "+" else math.prod(values) if operator == "*" else -values[0]
    else:
        result = _computed(operator, values)
    if not math.isfinite(result):
        raise undefined(operator, values, where)
    return result + 0.0


def combine(operator: str, operands: Sequence[Expression], where: Location | None) -> Expression:
    """The operator applied to operands that are in canonical form."""
    if operator in ASSOCIATIVE:
        nested = (
            o.operands if isinstance(o, Operation) and o.operator == operator else (o,) for o in operands
        )
        operands = [part for parts in nested for part in parts]
    values = tuple([operand.value for operand in operands if isinstance(operand, Number)])
    if operator in ("and", "or"):
        values = tuple(float(value != 0) for value in values)
    if len(values) == len(operands):
        return Number(_constant(operator, values, where) if values else NEUTRAL[operator])
    if operator == "/" and operands[1] == Number(0.0):
        raise undefined(operator, (1.0, 0.0), where)
    if operator in ASSOCIATIVE:
        rest: list[Expression] = [operand for operand in operands if not isinstance(operand, Number)]
        if values and (merged := _constant(operator, values, where)) != NEUTRAL.get(operator):
            # A variable times zero stays, since it still has its place in a feature or definition.
            if operator in ("and", "or") or (operator == "*" and merged == 0 and not variables_of(*rest)):
                return Number(merged)
            rest.insert(next(i for i, o in enumerate(operands) if isinstance(o, Number)), Number(merged))
        if len(rest) == 1:
            plain = operator not in ("and", "or") or is_test(rest[0], {})
            return rest[0] if plain else Operation("not", (Operation("not", (rest[0],), where),), where)
        operands = rest
    return Operation(operator, tuple(operands), where)


def complement(probability: Expression, where: Location | None) -> Expression:
    if isinstance(probability, Number):
        return combine("+", [Number(1.0), Number(-probability.value)], where)
    return densities.complement(probability)


def choose(test: Expression, then: Expression, otherwise: Expression, where: Location | None) -> Expression:
    return then if then == otherwise else Operation("if", (test, then, otherwise), where)


def softmax(scores: Sequence[Expression], where: Location | None) -> list[Expression]:
    minus_total = combine("neg", [combine("logsumexp", scores, where)], where)
    return [combine("exp", [combine("+", [score, minus_total], where)], where) for score in scores]


def is_boolean(variable: Variable) -> bool:
    return not variable.measured and all(isinstance(state, bool) for state in variable.states[:3])


def is_test(expression: Expression, variables: Mapping[str, Variable]) -> bool:
    """Whether the expression's values are False and True, rather than numbers."""
    match expression:
        case Is() | Same():
            return True
        case Value(name):
            return name in variables and is_boolean(variables[name])
        case Operation("if", (_, then, otherwise)):
            return is_test(then, variables) and is_test(otherwise, variables)
        case Operation(operator):
            return operator in TESTS
    return False
