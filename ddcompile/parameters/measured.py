"""Complete rows of data whose probability or density is a formula of measurements and parameters."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddcompile.errors import TooLargeError
from ddcompile.model import densities
from ddcompile.model.expressions import (
    COMPARISONS,
    ONE,
    Component,
    Expression,
    Number,
    Operation,
    Value,
    components_of,
    evaluate,
    map_operands,
    minus,
    parts,
    plus,
    substituted,
    variables_of,
    walk,
)
from ddcompile.model.linear import product
from ddcompile.model.rows import expressions_of, row_at
from ddcompile.model.statements import FormulaRow, Named
from ddcompile.parameters.bernstein import bernoulli_row
from ddcompile.parameters.budget import USE_NUTS

MOST_BOUNDARIES = 256  # rows that each compare a measurement with a continuous parameter
MOST_CHOICES = 4  # nested `if`s that are taken out of a row


class MeasuredRows(NamedTuple):
    """Each instance's entry for `state` is raised to its count, wherever the `condition` holds.

    `values` has the measurements by instance. A `Named` row is `at` a number, or at its child's measurement.
    """

    row: FormulaRow | Named
    child: str
    state: int
    values: Mapping[str, np.ndarray]
    counts: np.ndarray
    condition: Expression = ONE

    @property
    def measurement(self) -> Expression:
        assert isinstance(self.row, Named)
        return Value(self.child) if self.row.at is None else Number(self.row.at)

    @property
    def arguments(self) -> tuple[Expression, ...]:
        return (self.row.entries[self.state],) if isinstance(self.row, FormulaRow) else self.row.arguments

    @property
    def expressions(self) -> tuple[Expression, ...]:
        """All that will be evaluated."""
        tests = densities.within_support(self.row, self.measurement) if isinstance(self.row, Named) else ()
        return *self.arguments, *tests, self.condition

    def total(self, expression: Expression) -> float:
        """Of an expression of measurements alone."""
        return float((self.counts * evaluate(expression, {}, self.values, finite=False)).sum())

    def branches(self, continuous: Container[str]) -> Iterator[MeasuredRows]:
        """The same factor as rows without an `if`, in which no measurement is compared with these components."""
        tests = comparisons(self.expressions, continuous)
        if not variables_of(*tests):
            yield from self._unchosen(MOST_CHOICES)
            return
        if len(self.counts) > MOST_BOUNDARIES:
            message = f"more than {MOST_BOUNDARIES} rows of {self.child} each cut a parameter's range"
            raise TooLargeError(message, advice=USE_NUTS)
        for instance, count in enumerate(self.counts[:, None]):
            row = row_at(self.row, self.child, {name: v.item(instance) for name, v in self.values.items()})
            yield from MeasuredRows(row, self.child, self.state, {}, count)._unchosen(MOST_CHOICES)

    def _unchosen(self, depth: int) -> Iterator[MeasuredRows]:
        choices = (
            p for e in self.arguments for p in walk(e) if isinstance(p, Operation) and p.operator == "if"
        )
        if not depth or (choice := next(choices, None)) is None:
            yield self
            return
        test = choice.operands[0]
        fails = Operation("not", (test,))
        for side, holds in enumerate((Operation("not", (fails,)), fails), 1):
            chosen = tuple(_chosen(expression, test, side) for expression in expressions_of(self.row))
            row = (
                FormulaRow(chosen)
                if isinstance(self.row, FormulaRow)
                else replace(self.row, arguments=chosen)
            )
            condition = Operation("and", (self.condition, holds))
            yield from self._replace(row=row, condition=condition)._unchosen(depth - 1)

    def trials(self) -> Trials | None:
        """If the rows are binomials that all have one chance."""
        match self.row:
            case Named("binomial", (trials, chance)) if not (components_of(trials) or variables_of(chance)):
                hits = self.measurement
                misses = plus(trials, minus(hits))
                ways = densities.log_density(Named("binomial", (trials, Number(0.5))), hits)
                log_ways = self.total(ways) + np.log(2) * self.total(trials)
                if not comparisons([chance], components_of(chance)):
                    counts = self.total(misses), self.total(hits)
                    return Trials(bernoulli_row(chance), counts, float(log_ways))
        return None

    def exposure(self) -> Exposure | None:
        """If the rows are a Poisson process whose rate is one component times measurements."""
        match self.row:
            case Named("poisson" | "exponential" as distribution, (rate,)) if self.counts.min() >= 0:
                factors = parts(rate, "*")
                unknown = [factor for factor in factors if components_of(factor)]
                if len(unknown) == 1 and isinstance(component := unknown[0], Component):
                    time = product([factor for factor in factors if factor != component])
                    x = self.measurement
                    events, time = (x, time) if distribution == "poisson" else (ONE, product([x, time]))
                    unit = replace(self.row, arguments=(substituted(rate, {component: ONE}),))
                    at_one = densities.log_measurement(unit, self.child)
                    return Exposure(component.name, events, time, plus(at_one, time))
        return None


class Trials(NamedTuple):
    """Bernoulli trials: the `counts` of failures and of successes, and ln of the rows' binomial coefficients."""

    row: FormulaRow
    counts: tuple[float, float]
    log_ways: float


class Exposure(NamedTuple):
    """A row's log density is `events * ln(rate) - time * rate + log_constant`."""

    rate: str
    events: Expression
    time: Expression
    log_constant: Expression


def comparisons(expressions: Iterable[Expression], continuous: Container[str]) -> list[Expression]:
    """Those that mention one of these components."""
    return [
        part
        for expression in expressions
        for part in walk(expression)
        if isinstance(part, Operation)
        and part.operator in COMPARISONS
        and any(name in continuous for name in components_of(part))
    ]


def _chosen(expression: Expression, test: Expression, side: int) -> Expression:
    """With each `if` on this test replaced by one of its operands."""
    if isinstance(expression, Operation) and expression.operator == "if" and expression.operands[0] == test:
        return _chosen(expression.operands[side], test, side)
    return map_operands(expression, lambda part: _chosen(part, test, side))
