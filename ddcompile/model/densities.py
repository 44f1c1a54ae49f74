"""The logarithm of a row's entry, or of a prior's density, as an expression. Constants are included.

Each density is written once, here. Floats evaluate it, grids tabulate it, and the sampler differentiates it.
These expressions may be -inf, so they are evaluated with `finite=False`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from ddcompile.model.expressions import (
    ONE,
    ZERO,
    Expression,
    Number,
    Operand,
    Operation,
    Value,
    minus,
    operation,
    plus,
    times,
)
from ddcompile.model.regressions import Integral
from ddcompile.model.statements import FormulaRow, Named
from ddcompile.numerics import LOG_ROOT_TAU

NEVER = Number(-math.inf)

Support = tuple[Expression | None, Expression | None]  # the least and the greatest value, if there is one


def log_gamma(operand: Operand) -> Expression:
    return operation("lgamma", operand)


def log_power(base: Expression, power: Operand) -> Expression:
    """ln of base ^ power, in which 0 ^ 0 is 1."""
    return operation("weigh", power, log_of(base))


def complement(probability: Expression) -> Expression:
    match probability:
        case Operation("logistic", (odds,)):
            return operation("logistic", minus(odds))
        case Operation("+", (Number(1.0), Operation("neg", (other,)))):
            return other
    return plus(1, minus(probability))


def log_of(expression: Expression) -> Expression:
    """With exponentials and logistics undone, so that a far tail keeps its digits."""
    match expression:
        case Number(value) if value >= 0:
            return Number(math.log(value)) if value else NEVER
        case Operation("exp", (power,)):
            return power
        case Operation("logistic", (odds,)):
            return minus(operation("softplus", minus(odds)))
        case Operation("+", (Number(1.0), Operation("neg", (other,)))) | Operation("-", (Number(1.0), other)):
            if isinstance(other, Operation) and other.operator == "logistic":
                return log_of(complement(other))
            return operation("log1p", minus(other))
        case Operation("*", factors) if any(map(_positive, factors)):
            rest = [factor for factor in factors if not _positive(factor)]
            others = [times(*rest)] if len(rest) > 1 else rest
            return plus(*map(log_of, [*filter(_positive, factors), *others]))
        case Operation("if", (test, then, otherwise)):
            return operation("if", test, log_of(then), log_of(otherwise))
    return operation("log", expression)


def _positive(expression: Expression) -> bool:
    return isinstance(expression, Operation) and expression.operator in ("exp", "logistic")


def _score(x: Expression, centre: Expression, scale: Expression) -> Expression:
    return operation("/", plus(x, minus(centre)), scale)


def _normal(x: Expression, mean: Expression, sd: Expression) -> Expression:
    score = _score(x, mean, sd)
    return plus(times(-0.5, score, score), minus(log_of(sd)), -LOG_ROOT_TAU)


def _half_normal(x: Expression, sd: Expression) -> Expression:
    return plus(_normal(x, ZERO, sd), math.log(2))


def _lognormal(x: Expression, mu: Expression, sigma: Expression) -> Expression:
    return plus(_normal(log_of(x), mu, sigma), minus(log_of(x)))


def _student_t(x: Expression, df: Expression, location: Expression, scale: Expression) -> Expression:
    score = _score(x, location, scale)
    power = times(0.5, plus(df, 1))
    normaliser = plus(operation("lgamma_ratio", times(0.5, df), 0.5), -LOG_ROOT_TAU)
    tail = operation("log1p", operation("/", times(score, score), df))
    return plus(normaliser, minus(log_of(scale)), minus(times(power, tail)))


def _exponential(x: Expression, rate: Expression) -> Expression:
    return plus(log_of(rate), minus(times(rate, x)))


def _gamma(x: Expression, shape: Expression, rate: Expression) -> Expression:
    return plus(
        log_power(rate, shape), minus(log_gamma(shape)), log_power(x, plus(shape, -1)), minus(times(rate, x))
    )


def _uniform(x: Expression, low: Expression, high: Expression) -> Expression:
    return minus(log_of(plus(high, minus(low))))


def _beta(x: Expression, a: Expression, b: Expression) -> Expression:
    return log_dirichlet((x, complement(x)), (a, b))


def _binomial(k: Expression, n: Expression, p: Expression) -> Expression:
    misses = plus(n, minus(k))
    ways = plus(log_gamma(plus(n, 1)), minus(log_gamma(plus(k, 1))), minus(log_gamma(plus(misses, 1))))
    return plus(ways, log_power(p, k), log_power(complement(p), misses))


def _poisson(k: Expression, rate: Expression) -> Expression:
    return plus(minus(log_gamma(plus(k, 1))), log_power(rate, k), minus(rate))


def _geometric(k: Expression, p: Expression) -> Expression:
    return plus(log_of(p), log_power(complement(p), k))


def _negative_binomial(k: Expression, mean: Expression, dispersion: Expression) -> Expression:
    ways = plus(operation("lgamma_ratio", dispersion, k), minus(log_gamma(plus(k, 1))))
    spread = operation("log1p", operation("/", mean, dispersion))
    return plus(ways, log_power(mean, k), minus(times(plus(k, dispersion), spread)))


_DENSITIES: Mapping[str, Callable[..., Expression]] = {
    "beta": _beta,
    "binomial": _binomial,
    "exponential": _exponential,
    "gamma": _gamma,
    "geometric": _geometric,
    "half_normal": _half_normal,
    "lognormal": _lognormal,
    "negative_binomial": _negative_binomial,
    "normal": _normal,
    "poisson": _poisson,
    "student_t": _student_t,
    "uniform": _uniform,
}
OPEN_AT_THE_ENDS = frozenset({"beta", "gamma", "lognormal"})  # Their densities may be infinite there.


def log_dirichlet(values: Sequence[Expression], pseudo_counts: Sequence[Expression]) -> Expression:
    terms = (
        plus(log_power(value, plus(count, -1)), minus(log_gamma(count)))
        for value, count in zip(values, pseudo_counts, strict=True)
    )
    return plus(log_gamma(plus(*pseudo_counts)), *terms)


def log_density(row: Named, x: Expression) -> Expression:
    """ln of the density or mass at a value within the `support`."""
    if isinstance(row.distribution, Integral):
        return Operation(row.distribution, row.arguments)
    return _DENSITIES[row.distribution](x, *row.arguments)


def mean_of(row: Named) -> Expression:
    """It is undefined where the distribution has no mean."""
    match row.distribution, row.arguments:
        case "beta", (a, b):
            return operation("/", a, plus(a, b))
        case "binomial", (n, p):
            return times(n, p)
        case "exponential", (rate,):
            return operation("/", 1, rate)
        case "gamma", (shape, rate):
            return operation("/", shape, rate)
        case "geometric", (p,):
            return operation("/", complement(p), p)
        case "half_normal", (sd,):
            return times(math.sqrt(2 / math.pi), sd)
        case "lognormal", (mu, sigma):
            return operation("exp", plus(mu, times(0.5, sigma, sigma)))
        case "student_t", (df, location, _):
            return operation("/", location, operation(">", df, 1))
        case "uniform", (low, high):
            return times(0.5, plus(low, high))
    return row.arguments[0]


def support(row: Named) -> Support:
    match row.distribution:
        case "normal" | "student_t" | Integral():
            return None, None
        case "uniform":
            return row.arguments[0], row.arguments[1]
        case "binomial":
            return ZERO, row.arguments[0]
        case "beta" | "dirichlet":
            return ZERO, ONE
    return ZERO, None


def within_support(row: Named, x: Expression) -> list[Expression]:
    """A test for each end of the support."""
    low, high = support(row)
    if row.distribution == "beta":  # `<` compares 12 digits, and a value may be nearer to one than that.
        return [operation("<", 0, x), operation("<", 0, plus(1, minus(x)))]
    sign = "<" if row.distribution in OPEN_AT_THE_ENDS else "<="
    return [operation(sign, *pair) for pair in ((low, x), (x, high)) if None not in pair]  # type: ignore[arg-type]


def log_measurement(row: Named, child: str) -> Expression:
    """ln of the weight that a measured child's value gives its parents, which is -inf outside the support."""
    x = Value(child) if row.at is None else Number(row.at)
    inside = within_support(row, x)
    return (
        operation("if", operation("and", *inside, 1), log_density(row, x), NEVER)
        if inside
        else log_density(row, x)
    )


def log_entries(row: FormulaRow) -> tuple[Expression, ...]:
    return tuple(map(log_of, row.entries))
