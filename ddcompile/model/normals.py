"""The real variables that may be hidden: those that are normal, and linear in one another, given all else.

They make a conditional linear Gaussian network (Lauritzen and Wermuth, 1989).
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from ddcompile.model.checks import check_table_size
from ddcompile.model.expressions import (
    ONE,
    ZERO,
    Expression,
    Number,
    Operation,
    Value,
    minus,
    operation,
    plus,
    substituted,
    times,
    variables_of,
)
from ddcompile.model.statements import Conditional, LinearGaussian, Named, Table
from ddcompile.model.variables import Variable

Slopes = dict[str | None, Expression]  # by variable, with the intercept under None


def slopes_of(expression: Expression, names: Collection[str]) -> Slopes | None:
    """None unless it is linear in these variables together."""
    if not any(name in names for name in variables_of(expression)):
        return {None: expression}
    if isinstance(expression, Value):
        return {expression.variable: ONE}
    if not isinstance(expression, Operation):
        return None
    operands = expression.operands
    forms = [form for operand in operands if (form := slopes_of(operand, names)) is not None]
    if len(forms) < len(operands):
        return None
    keys = dict.fromkeys(key for form in forms for key in form)
    varying = [place for place, form in enumerate(forms) if form.keys() != {None}]
    match expression.operator, varying:
        case "+", _:
            terms = {key: [form[key] for form in forms if key in form] for key in keys}
            return {key: plus(*each) if each[1:] else each[0] for key, each in terms.items()}
        case "-", _:
            return slopes_of(plus(operands[0], minus(operands[1])), names)
        case "neg", _:
            return {key: minus(slope) for key, slope in forms[0].items()}
        case "*", [place]:
            rest = operands[:place] + operands[place + 1 :]
            return {
                key: rest[0] if slope == ONE and not rest[1:] else times(slope, *rest)
                for key, slope in forms[place].items()
            }
        case "/", [0]:
            return {key: operation("/", slope, operands[1]) for key, slope in forms[0].items()}
        case "if", _ if 0 not in varying:
            return {
                key: operation("if", operands[0], *(form.get(key, ZERO) for form in forms[1:]))
                for key in keys
            }
    return None


def normal_row(intercept: float, slopes: Mapping[str, float], std: float) -> Named:
    terms = [times(slope, Value(name)) for name, slope in slopes.items() if slope]
    return Named("normal", (plus(intercept, *terms) if terms else Number(intercept), Number(std)))


class Normal:
    """Its mean is linear in the `linear` parents, which are normal too. The `discrete` ones choose its row."""

    def __init__(
        self, statement: Table | LinearGaussian, variables: Mapping[str, Variable], normal: Collection[str]
    ) -> None:
        self.statement = statement
        self.discrete = tuple(name for name in statement.parents if variables[name].states)
        self.linear = tuple(name for name in statement.parents if name in normal)
        if isinstance(statement, LinearGaussian):
            self.exact = not statement.std
            return
        rows = [row.arguments for row in set(statement.uncertain.values()) if isinstance(row, Named)]
        self.exact = any(std == ZERO for _, std in rows)  # whether some row has no noise
        if not self.linear:
            return
        linear = set(self.linear) - set(variables_of(*(std for _, std in rows)))
        if any(slopes_of(mean, linear) is None for mean, _ in rows):
            alone = {name: [slopes_of(mean, [name]) for mean, _ in rows] for name in linear}
            linear = {name for name in linear if None not in alone[name]}
            slopes = {name: [(form or {}).get(name, ZERO) for form in alone[name]] for name in linear}
            linear = {name for name in linear if linear.isdisjoint(variables_of(*slopes[name]))}
        self.linear = tuple(name for name in self.linear if name in linear)

    def table(self) -> Table:
        statement = self.statement
        if isinstance(statement, Table):
            return statement
        child, parents = statement.child, statement.parents
        shape = [1] * (len(parents) + 1)
        check_table_size((*parents, child), shape, statement.where)
        row = normal_row(
            statement.intercept, dict(zip(parents, statement.coefficients, strict=True)), statement.std
        )
        return Table(child, parents, np.full(shape, np.nan), {0: row}, statement.where)

    @cached_property
    def terms(self) -> list[tuple[Expression, ...]]:
        """For each row of its CPT: the intercept, the standard deviation, and a slope for each `linear` parent."""
        statement = self.statement
        if isinstance(statement, LinearGaussian):
            return [tuple(map(Number, (statement.intercept, statement.std, *statement.coefficients)))]
        found = {}
        for row in set(statement.uncertain.values()):
            assert isinstance(row, Named)
            form = slopes_of(row.arguments[0], self.linear)
            assert form is not None
            terms = form.get(None, ZERO), row.arguments[1], *(form.get(name, ZERO) for name in self.linear)
            found[row] = tuple(substituted(term, {}) for term in terms)
        return [found[statement.uncertain[position]] for position in range(statement.numbers.size)]  # type: ignore[index]

    @cached_property
    def numbers(self) -> list[np.ndarray | None]:
        """Each of those terms by row, or once if all rows agree; None where it is a formula."""
        columns = (
            column[:1] if len(set(column)) == 1 else column for column in zip(*self.terms, strict=True)
        )
        return [
            np.array([term.value for term in column], float)
            if all(isinstance(term, Number) for term in column)
            else None
            for column in columns
        ]


def normals_of(
    variables: Mapping[str, Variable], conditionals: Mapping[str, Conditional]
) -> dict[str, Normal]:
    statements = {
        name: statement
        for name, statement in conditionals.items()
        if isinstance(statement, LinearGaussian)
        or (
            isinstance(statement, Table)
            and variables[name].measured
            and not variables[name].whole
            and len(statement.uncertain) == statement.numbers.size
            and all(getattr(row, "distribution", None) == "normal" for row in statement.uncertain.values())
        )
    }
    return {name: Normal(statement, variables, statements) for name, statement in statements.items()}
