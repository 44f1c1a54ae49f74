"""Expressions with every name resolved: their nodes, their evaluation over arrays, and what they mention.

A test is 1 or 0. An undefined result, such as a division by zero, is NaN, which spreads through every
operator except the side of `if`, `and` or `or` that is not taken.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddcompile.errors import Location
from ddcompile.model.regressions import Integral
from ddcompile.model.variables import Variable


@dataclass(frozen=True, slots=True)
class Number:
    value: float


@dataclass(frozen=True, slots=True)
class Component:
    """The value of a parameter's component, by the name under which it is reported."""

    name: str


@dataclass(frozen=True, slots=True)
class Value:
    """The value of a measured variable, or of one whose states are numbers."""

    variable: str


@dataclass(frozen=True, slots=True)
class Is:
    """The test that a variable is in the state at this position."""

    variable: str
    state: int


@dataclass(frozen=True, slots=True)
class Same:
    """The test that two variables with named states are in states of the same name."""

    left: str
    right: str


@dataclass(frozen=True, slots=True)
class Operation:
    """An operator of `OPERATORS` applied to operands.

    Those of `ASSOCIATIVE` take any number of operands, so long sums stay flat. `if` takes (test, then, otherwise).
    `neg`, `not` and the functions take one, and the rest two. Only densities use `lgamma`, `lgamma_ratio`, `log1p`,
    `softplus`, an `Integral`, and `weigh`, which is a product in which zero times anything is zero.
    """

    operator: str
    operands: tuple[Expression, ...]
    where: Location | None = field(default=None, compare=False)


VariableLeaf = Value | Is | Same
Expression = Number | Component | VariableLeaf | Operation
Operand = Expression | float

ZERO = Number(0.0)
ONE = Number(1.0)

INEQUALITIES = frozenset({"<", "<=", ">", ">="})
COMPARISONS = INEQUALITIES | {"==", "!="}
ASSOCIATIVE = frozenset({"+", "*", "and", "or", "min", "max", "logsumexp"})
TESTS = COMPARISONS | {"and", "or", "not"}
_PARTIAL = frozenset({"/", "^", "log", "exp"})  # They are undefined for some operands.
# Here a difference of two lgammas errs by about 1e-12, and so does one term of Stirling's series.
STIRLING_FROM = 1e3


def operation(operator: str, *operands: Operand) -> Operation:
    return Operation(operator, tuple(Number(float(o)) if isinstance(o, int | float) else o for o in operands))


def plus(*operands: Operand) -> Expression:
    return operation("+", *operands)


def times(*operands: Operand) -> Expression:
    return operation("*", *operands)


def minus(operand: Operand) -> Expression:
    return operation("neg", operand)


def round_off(values: np.ndarray) -> np.ndarray:
    """Fractions rounded to 12 significant digits, so that 0.1 + 0.2 is the state 0.3."""
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.clip(11 - np.floor(np.log10(np.abs(values))), 0, 300)
        return np.where(values == np.rint(values), values, np.rint(values * scale) / scale) + 0.0


def _add(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    total = left + right
    # What is left of 0.1 + 0.2 - 0.3 is rounding error, and must compare equal to zero.
    return np.where(np.abs(total) < 1e-15 * np.abs(left), 0.0, total)


def _comparison(compare: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda left, right: np.where(
        np.isnan(left + right), np.nan, compare(round_off(left), round_off(right))
    )


def _truth(test: np.ndarray) -> np.ndarray:
    return np.abs(np.sign(test))


def _softplus(odds: np.ndarray) -> np.ndarray:
    """As logaddexp(0, odds), which NumPy does not vectorise."""
    return np.maximum(odds, 0) + np.log1p(np.exp(-np.abs(odds)))


def _log_gamma(value: np.ndarray) -> np.ndarray:
    from scipy.special import gammaln

    return gammaln(value)


def _log_gamma_ratio(x: np.ndarray, k: np.ndarray) -> np.ndarray:
    """ln of Gamma(x + k) / (Gamma(x) x^k). It tends to zero as x grows, while the two lgammas lose every digit."""
    direct = _log_gamma(x + k) - _log_gamma(x) - k * np.log(x)
    if not np.any(large := x > STIRLING_FROM):
        return direct
    share = k / x
    return np.where(large, (x + k - 0.5) * np.log1p(share) - k - share / (12 * (x + k)), direct)


OPERATORS: Mapping[str, Callable[..., np.ndarray]] = {
    "+": _add,
    "-": lambda left, right: _add(left, -right),
    "*": np.multiply,
    "/": np.divide,
    "^": lambda base, power: np.where(np.isnan(base + power), np.nan, np.power(base, power)),
    "neg": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda odds: np.exp(-_softplus(-odds)),
    "softplus": _softplus,
    "logsumexp": np.logaddexp,
    "lgamma": _log_gamma,
    "lgamma_ratio": _log_gamma_ratio,
    "weigh": lambda count, log: np.where(count == 0, 0.0, count * log),
    "min": np.minimum,
    "max": np.maximum,
    "<": _comparison(np.less),
    "<=": _comparison(np.less_equal),
    ">": _comparison(np.greater),
    ">=": _comparison(np.greater_equal),
    "==": _comparison(np.equal),
    "!=": _comparison(np.not_equal),
    "not": lambda test: 1 - _truth(test),
    "and": lambda left, right: np.where(left == 0, 0.0, _truth(left) * _truth(right)),
    "or": lambda left, right: np.where(_truth(left) == 1, 1.0, left + _truth(right)),
    "if": lambda test, then, otherwise: np.where(np.isnan(test), np.nan, np.where(test, then, otherwise)),
}


def apply(operator: str, operands: Sequence[np.ndarray], finite: bool = True) -> np.ndarray:
    """One operator on float arrays that broadcast together. An infinity is undefined unless `finite` is False."""
    if isinstance(operator, Integral):
        return np.asarray(operator.log_density(operands))
    function = OPERATORS[operator]
    with np.errstate(all="ignore"):
        result = functools.reduce(function, operands) if operator in ASSOCIATIVE else function(*operands)
    return np.where(np.isfinite(result), result, np.nan) if finite else np.asarray(result, float)


def evaluate(
    expression: Expression,
    variables: Mapping[str, Variable],
    given: Mapping[str, np.ndarray],
    finite: bool = True,
) -> np.ndarray:
    """The value for arrays by name, which broadcast together: of state positions, measurements and components."""
    match expression:
        case Number(value):
            return np.asarray(value, dtype=float)
        case Component(name):
            return np.asarray(given[name], dtype=float)
        case Value(name):
            numbers = variables[name].numbers if name in variables and variables[name].states else None
            return np.asarray(given[name] if numbers is None else numbers[given[name]], dtype=float)
        case Is(name, state):
            return np.asarray(given[name] == state, dtype=float)
        case Same(left, right):
            counterparts = np.array(
                [variables[right].matcher.exact.get(s, -1) for s in variables[left].states]
            )
            return np.asarray(counterparts[given[left]] == given[right], dtype=float)
        case Operation(operator, operands):
            return apply(
                operator, [evaluate(operand, variables, given, finite) for operand in operands], finite
            )


def map_operands(expression: Expression, change: Callable[[Expression], Expression]) -> Expression:
    """One step of a recursive rewrite: the same operation on changed operands. A leaf stays as it is."""
    if not isinstance(expression, Operation):
        return expression
    return Operation(expression.operator, tuple(map(change, expression.operands)), expression.where)


def substituted(expression: Expression, values: Mapping[Expression, Expression]) -> Expression:
    """With these in place of some components or values. Whatever becomes a finite constant is worked out."""
    if not isinstance(expression, Operation):
        return values.get(expression, expression)
    operands = tuple(substituted(operand, values) for operand in expression.operands)
    if expression.operator == "if" and isinstance(test := operands[0], Number):
        return operands[1 if test.value else 2]
    changed = Operation(expression.operator, operands, expression.where)
    if all(isinstance(operand, Number) for operand in operands) and np.isfinite(
        value := evaluate(changed, {}, {})
    ):
        return Number(float(value))
    return changed


def as_constants(values: Mapping[str, float]) -> dict[Expression, Expression]:
    """Measurements by their variables' names, as `substituted` takes them."""
    return {Value(name): Number(float(value)) for name, value in values.items()}


def folded_operation(operator: str, *operands: Operand) -> Expression:
    """An operation with constant folding. It is the arithmetic of `Tracer`s that hold expressions."""
    whole = operation(operator, *operands)
    return substituted(whole, {}) if all(isinstance(part, Number) for part in whole.operands) else whole


def at_states(
    expression: Expression, variables: Mapping[str, Variable], given: Mapping[str, Any]
) -> Expression:
    """Partial evaluation, at one state's position or one measurement for each of some variables."""
    numbers: dict[Expression, Expression] = {
        leaf: Number(float(evaluate(leaf, variables, given)))
        for leaf in walk(expression)
        if isinstance(leaf, VariableLeaf) and all(name in given for name in variables_of(leaf))
    }
    return substituted(expression, numbers) if numbers else expression


def walk(expression: Expression) -> Iterator[Expression]:
    """The expression and all its parts, left to right."""
    stack = [expression]
    while stack:
        yield (part := stack.pop())
        if isinstance(part, Operation):
            stack.extend(reversed(part.operands))


def parts(expression: Expression, operator: str) -> list[Expression]:
    """The operands of a top-level `+` or `and`, or the expression itself."""
    if isinstance(expression, Operation) and expression.operator == operator:
        return [part for operand in expression.operands for part in parts(operand, operator)]
    return [expression]


def variables_of(*expressions: Expression) -> tuple[str, ...]:
    """The variables mentioned, each once, in order of appearance."""
    names: list[str] = []
    for expression in expressions:
        for part in walk(expression):
            if isinstance(part, Value | Is):
                names.append(part.variable)
            elif isinstance(part, Same):
                names += (part.left, part.right)
    return tuple(dict.fromkeys(names))


def components_of(*expressions: Expression) -> tuple[str, ...]:
    """The parameter components mentioned, each once, in order of appearance."""
    parts = (part for expression in expressions for part in walk(expression))
    return tuple(dict.fromkeys(part.name for part in parts if isinstance(part, Component)))


def can_be_undefined(expression: Expression) -> bool:
    return any(isinstance(part, Operation) and part.operator in _PARTIAL for part in walk(expression))


def uncompared_components(expression: Expression) -> Iterator[str]:
    """The components that stand outside every comparison."""
    if isinstance(expression, Component):
        yield expression.name
    elif isinstance(expression, Operation) and expression.operator not in COMPARISONS:
        for operand in expression.operands:
            yield from uncompared_components(operand)
