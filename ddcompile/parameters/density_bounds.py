"""Log densities as expressions over logits, leaves and measurements, and how high each can be within a box.

Plain interval arithmetic is loose where an argument appears twice, as a binomial's chance does. But a density is
highest where its arguments are nearest to those that fit the measurement best, so its bound is taken there.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.errors import TooLargeError
from ddcompile.model.densities import NEVER, log_density, log_of
from ddcompile.model.expressions import (
    ONE,
    Component,
    Expression,
    Operation,
    apply,
    components_of,
    evaluate,
    folded_operation,
    minus,
    operation,
    plus,
    substituted,
    walk,
)
from ddcompile.model.intervals import FLOATS, Interval, bounds
from ddcompile.model.regressions import Integral
from ddcompile.model.statements import Named
from ddcompile.numerics import TINY
from ddcompile.parameters.budget import USE_NUTS

LEAST_GAMMA = 1.4616321449683623  # where the Gamma function has its minimum
# From here a dispersion or a number of degrees of freedom is as good as infinite, which keeps the bounds tight.
LIMIT = 1e10
LIMITED = {"negative_binomial": 1, "student_t": 0}  # that argument's position
MOST_PARTS = 2000  # of an integral's formula, which then takes about 0.1 s to bound on a small grid

_EXTENDED = FLOATS._replace(apply=functools.partial(apply, finite=False))


class LogDensity(NamedTuple):
    """`highest` is for `upper_bound` alone. It may hold the operator `nearest`, of an argument and its best value."""

    log: Expression
    highest: Expression

    @staticmethod
    def plain(log: Expression) -> LogDensity:
        return LogDensity(log, log)

    @staticmethod
    def named(
        distribution: str, arguments: Sequence[Expression], x: Expression, inside: Sequence[Expression]
    ) -> LogDensity:
        """It is zero unless the tests `inside` hold."""
        if isinstance(distribution, Integral):
            return LogDensity.plain(_written_out(distribution, arguments))
        arguments = list(arguments)
        if (place := LIMITED.get(distribution)) is not None and components_of(arguments[place]):
            arguments[place] = operation("max", operation("min", arguments[place], LIMIT), TINY)
        best = arguments if components_of(x) else _nearest_to_best(distribution, arguments, x)

        def log(given: Sequence[Expression]) -> Expression:
            density = log_density(Named(distribution, tuple(given)), x)
            return substituted(
                operation("if", operation("and", *inside, 1), density, NEVER) if inside else density, {}
            )

        return LogDensity(log(arguments), log(best))

    def under(self, operator: str, operand: Expression) -> LogDensity:
        return LogDensity(*(operation(operator, operand, side) for side in self))


def _written_out(integral: Integral, arguments: Sequence[Expression]) -> Expression:
    """As plain arithmetic, in which whatever is used twice stands twice."""
    if integral.work < MOST_PARTS:
        log = integral.in_terms(arguments, folded_operation)
        if not list(itertools.islice(walk(log), MOST_PARTS, MOST_PARTS + 1)):
            return log
    raise TooLargeError("too many real variables are hidden together for a grid", advice=USE_NUTS)


def _nearest_to_best(distribution: str, arguments: Sequence[Expression], x: Expression) -> list[Expression]:
    """A shape has no best value in closed form, and stays as it is."""
    found = list(arguments)

    def fit(place: int, best: Expression) -> Expression:
        if components_of(found[place]):
            found[place] = operation("nearest", found[place], best)
        return found[place]

    match distribution:
        case "normal" | "student_t" | "lognormal":
            centre = log_of(x) if distribution == "lognormal" else x
            fit(-1, operation("abs", plus(centre, minus(fit(-2, centre)))))
        case "poisson" | "half_normal" | "negative_binomial":
            fit(0, x)
        case "exponential":
            fit(0, operation("/", 1, x))
        case "geometric":
            fit(0, operation("/", 1, plus(x, ONE)))
        case "binomial":
            fit(1, operation("/", x, operation("max", arguments[0], 1)))
        case "gamma" if not components_of(arguments[0]):
            fit(1, operation("/", arguments[0], x))
    return found


def upper_bound(
    highest: Expression, starts: Mapping[str, np.ndarray], ends: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Between these values of each name, which are the same array for one that is known. NaN means no bound."""

    @functools.cache
    def within(expression: Expression) -> Interval:
        if isinstance(expression, Component):
            return starts[expression.name], ends[expression.name]
        if not isinstance(expression, Operation):
            value = evaluate(expression, {}, starts)
            return value, value
        return _operation(expression, list(map(within, expression.operands)))

    found = within(highest)[1]
    within.cache_clear()
    return found


def _operation(expression: Operation, operands: list[Interval]) -> Interval:
    """Interval arithmetic with infinities, squares and the operators that only densities have."""
    operator = expression.operator
    low, high = operands[0]

    def at(*values: np.ndarray) -> np.ndarray:
        return apply(operator, values, finite=False)

    if operator == "nearest":
        value = np.fmin(np.fmax(operands[1][0], low), high)
        return value, value
    if all(least is greatest for least, greatest in operands):
        value = at(*(least for least, _ in operands))
        return value, value
    match operator:
        case "softplus" | "log1p":
            return at(low), at(high)
        case "exp":
            return np.fmax(at(low), TINY), np.maximum(at(high), TINY)
        case "lgamma":
            return at(np.clip(LEAST_GAMMA, low, high)), np.maximum(at(low), at(high))
        case "weigh" | "lgamma_ratio":  # The ratio is monotone in x, and its k is known.
            corners = list(itertools.starmap(at, itertools.product(*operands)))
            return functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)
        case "*" if len(operands) > 1 and expression.operands[-1] == expression.operands[-2]:
            low, high = operands.pop()
            operands[-1] = np.clip(0, low, high) ** 2, np.maximum(low**2, high**2)
    names = list(map(str, range(len(operands))))
    return bounds(
        Operation(operator, tuple(map(Component, names))), dict(zip(names, operands, strict=True)), _EXTENDED
    )
