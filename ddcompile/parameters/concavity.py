"""Which likelihoods are log-concave along each parameter, so that their values at a grid's points bound them.

A generalised linear model is log-concave in each coefficient, and in the logarithm of its scale. A product of such
rows is so too. Any other row is bounded by interval arithmetic, one instance at a time, which costs more.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from ddcompile.model.densities import complement
from ddcompile.model.expressions import Component, Expression, Operation, components_of
from ddcompile.model.linear import degree
from ddcompile.model.regressions import Integral
from ddcompile.model.statements import FormulaRow, Named

# These are log-concave in each argument itself, or monotone as a uniform is. Most others are so only in its logarithm.
CONCAVE_IN_ARGUMENTS = ("beta", "dirichlet", "exponential", "gamma", "poisson", "uniform")


class Concavity(NamedTuple):
    """A row's continuous components, and those in whose value, logarithm or reciprocal its log density is concave."""

    components: frozenset[str]
    in_value: frozenset[str]
    in_logarithm: frozenset[str]
    in_reciprocal: frozenset[str]

    @property
    def unimodal(self) -> bool:
        """Whether any product of its instances has one mode along each component."""
        return self.components <= self.in_value | self.in_logarithm | self.in_reciprocal


def concavity(
    row: FormulaRow | Named,
    arguments: Sequence[Expression],
    continuous: Container[str],
    signed: Container[str],
) -> Concavity:
    """From the form of the arguments. The `signed` components may be negative, and so have no logarithm."""
    components = frozenset(name for name in components_of(*arguments) if name in continuous)
    positive = [name for name in components if name not in signed]
    return Concavity(
        components,
        frozenset(name for name in components if _concave_in_value(row, arguments, name)),
        frozenset(name for name in positive if _concave_in_log(row, arguments, name)),
        frozenset(name for name in positive if _concave_in_reciprocal(row, arguments, name)),
    )


def _concave_in_value(row: FormulaRow | Named, arguments: Sequence[Expression], name: str) -> bool:
    def affine(expression: Expression) -> bool:
        return degree(expression, [name]) <= 1

    def exponential(expression: Expression) -> bool:
        return _log_linear(expression, name, in_logarithm=False)

    if isinstance(row, FormulaRow):
        return all(affine(_log_odds_or_itself(entry)) for entry in arguments)
    if isinstance(row.distribution, Integral):  # It is normal in its intercepts.
        intercepts = {place - 1 for place in row.distribution.stds}
        return all(degree(each, [name]) <= (place in intercepts) for place, each in enumerate(arguments))
    match row.distribution, arguments:
        case "binomial" | "geometric", (*_, chance):
            return affine(_log_odds_or_itself(chance))
        case "normal" | "lognormal", (location, scale):
            if name in components_of(location):
                return affine(location) and name not in components_of(scale)
            return exponential(scale)
        case "student_t", _:
            return False
    may_be_affine = row.distribution in CONCAVE_IN_ARGUMENTS
    return all((may_be_affine and affine(each)) or exponential(each) for each in arguments)


def _concave_in_log(row: FormulaRow | Named, arguments: Sequence[Expression], name: str) -> bool:
    if (
        isinstance(row, FormulaRow)
        or isinstance(row.distribution, Integral)
        or row.distribution == "student_t"
    ):
        return False
    if row.distribution in ("normal", "lognormal") and name in components_of(arguments[0]):
        return False
    return all(_log_linear(each, name, in_logarithm=True) for each in arguments)


def _concave_in_reciprocal(row: FormulaRow | Named, arguments: Sequence[Expression], name: str) -> bool:
    """With a constant coefficient of variation, as in `normal(m, c * m)`, the score is affine in 1 / m."""
    if isinstance(row, FormulaRow) or row.distribution not in ("normal", "lognormal"):
        return False
    location, scale = arguments
    return degree(location, [name]) == 1 and _proportional(scale, name)


def _proportional(expression: Expression, name: str) -> bool:
    match expression:
        case Operation("*", operands):
            varying = [operand for operand in operands if name in components_of(operand)]
            return len(varying) == 1 and _proportional(varying[0], name)
        case Operation("/", (top, bottom)):
            return name not in components_of(bottom) and _proportional(top, name)
    return isinstance(expression, Component) and expression.name == name


def _log_odds_or_itself(chance: Expression) -> Expression:
    for side in (chance, complement(chance)):
        if isinstance(side, Operation) and side.operator == "logistic":
            return side.operands[0]
    return chance


def _log_linear(expression: Expression, name: str, in_logarithm: bool) -> bool:
    """Whether its logarithm is affine in a component's logarithm, or else in the component itself."""
    if name not in components_of(expression):
        return True
    match expression:
        case Component():
            return in_logarithm
        case Operation("^", (base, power)) if name not in components_of(power):
            return _log_linear(base, name, in_logarithm)
        case Operation("exp" | "^", (*base, power)):
            return not in_logarithm and name not in components_of(*base) and degree(power, [name]) <= 1
        case Operation("*" | "/" | "neg", operands):
            return all(_log_linear(operand, name, in_logarithm) for operand in operands)
        case Operation("if", (test, *branches)) if name not in components_of(test):
            return all(_log_linear(branch, name, in_logarithm) for branch in branches)
    return False
