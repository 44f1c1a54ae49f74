"""Expressions as weighted sums with exact coefficients, and their degrees as polynomials."""

from __future__ import annotations

import math
import sys
from collections.abc import Container, Sequence
from dataclasses import replace
from fractions import Fraction

from ddcompile.model.expressions import (
    ONE,
    Component,
    Expression,
    Number,
    Operation,
    Value,
    components_of,
    evaluate,
    map_operands,
    walk,
)

Linear = dict[Expression, Fraction]  # each term's coefficient, with the constant under ONE


def as_fraction(value: float) -> Fraction:
    """The decimal that was written, so that 0.1 + 0.2 is 0.3."""
    return value if isinstance(value, Fraction) else Fraction(repr(float(value)))


def log_fraction(value: Fraction) -> float:
    """Its logarithm, to full precision near one and beyond the range of floats."""
    if abs(value - 1) < 0.5:
        return math.log1p(value - 1)
    return (
        math.log(value) if 1e-300 < value < 1e300 else math.log(value.numerator) - math.log(value.denominator)
    )


def linear(expression: Expression) -> Linear:
    """Sums and constant multiples are multiplied out, and nothing else is."""
    match expression:
        case Operation("+" | "-" | "neg" as operator, operands):
            form: Linear = {}
            for position, operand in enumerate(operands, 1):
                sign = -1 if operator != "+" and position == len(operands) else 1
                for term, coefficient in linear(operand).items():
                    form[term] = form.get(term, Fraction(0)) + sign * coefficient
            return {term: coefficient for term, coefficient in form.items() if coefficient}
        case Operation("*", operands) if any(isinstance(operand, Number) for operand in operands):
            scale = math.prod(
                as_fraction(operand.value) for operand in operands if isinstance(operand, Number)
            )
            rest = product([operand for operand in operands if not isinstance(operand, Number)])
            return {term: scale * coefficient for term, coefficient in linear(rest).items() if scale}
        case Operation("*", operands):
            return {replace(expression, operands=tuple(sorted(operands, key=sort_key))): Fraction(1)}
        case Operation("/", (top, Number(divisor))) if divisor:
            return {term: coefficient / as_fraction(divisor) for term, coefficient in linear(top).items()}
    if all(isinstance(part, Operation | Number) for part in walk(expression)):
        value = float(evaluate(expression, {}, {}))
        if math.isfinite(value):
            return {ONE: as_fraction(value)} if value else {}
    return {expression: Fraction(1)}


def linear_form(expression: Expression) -> dict[str | None, float] | None:
    """The coefficient of each variable or component, with the constant under None; or None if not linear in floats."""
    form: dict[str | None, float] = {}
    for term, coefficient in linear(expression).items():
        if not isinstance(term, Value | Component | Number) or abs(coefficient) > sys.float_info.max:
            return None
        name = (
            term.variable if isinstance(term, Value) else term.name if isinstance(term, Component) else None
        )
        form[name] = float(coefficient)
    return form


def sort_key(expression: Expression) -> str:
    """Text by which to sort expressions, whatever their places in a file."""
    if isinstance(expression, Operation):
        return f"{expression.operator}({', '.join(map(sort_key, expression.operands))})"
    return repr(expression)


def product(factors: Sequence[Expression]) -> Expression:
    kept = tuple(factor for factor in factors if factor != ONE)
    return Operation("*", kept) if len(kept) > 1 else kept[0] if kept else ONE


def summed(summands: Sequence[Expression]) -> Expression:
    return Operation("+", tuple(summands)) if len(summands) > 1 else summands[0] if summands else Number(0.0)


def as_expression(form: Linear) -> Expression:
    """The coefficients stay exact."""
    return summed([product([Number(coefficient), term]) for term, coefficient in form.items()])  # type: ignore[arg-type]


def degree(expression: Expression, names: Container[str]) -> float:
    """As a polynomial in these components, or inf if it is none."""
    if not isinstance(expression, Operation):
        return float(isinstance(expression, Component) and expression.name in names)
    degrees = [degree(operand, names) for operand in expression.operands]
    match expression.operator, expression.operands[-1]:
        case "+" | "-" | "neg", _:
            return max(degrees)
        case "*", _:
            return sum(degrees)
        case "/", _ if not degrees[1]:
            return degrees[0]
        case "^", Number(power) if power >= 1 and power % 1 == 0:
            return degrees[0] * power
        case "if", _ if not degrees[0]:
            return max(degrees)
    return math.inf if any(degrees) else 0.0


def as_products(expression: Expression) -> Expression:
    """A polynomial with its powers of components written as products."""
    match expression:
        case Operation("^", (base, Number(power)), where) if components_of(base):
            return Operation("*", (as_products(base),) * int(power), where)
    return map_operands(expression, as_products)
