"""A named distribution's share of each numeric state, as expressions that a tape can differentiate.

They are the tails of `families.named`, and call the same functions of SciPy's. A state's *cell* has the numbers that
are nearest to it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numba.extending import get_cython_function_address

from ddcompile.families.named import COUNTS
from ddcompile.gradients.graph import ONE, Form, Graph, total
from ddcompile.model.densities import complement, log_measurement, log_of, support
from ddcompile.model.expressions import Expression, Number, Value, minus, operation, plus, times
from ddcompile.model.statements import Named

# The range of each argument.
SPECIAL = {
    "ndtr": ("real",),
    "stdtr": ("positive", "real"),
    "gammainc": ("positive", "positive"),
    "gammaincc": ("positive", "positive"),
    "betainc": ("positive", "positive", "probability"),
}

Tails = tuple[Expression, Expression]  # P(X < cut) and P(X >= cut)


@functools.cache
def _address(name: str) -> int:
    """The address of SciPy's function, in its version for doubles."""
    from scipy.special import cython_special

    wanted = f'"double ({"double, " * len(SPECIAL[name])}int '
    exported = cython_special.__pyx_capi__.items()  # type: ignore[attr-defined]
    versions = (key for key, capsule in exported if wanted in repr(capsule))
    found = next(key for key in versions if key.removeprefix("__pyx_fuse_").lstrip("0123456789_") == name)
    return get_cython_function_address(cython_special.__name__, found)


def special(graph: Graph, name: str, arguments: Sequence[Form]) -> Form:
    """One of the `SPECIAL` functions. Its finite differences are scaled to stay within each argument's range."""

    def scale(argument: Form, kind: str) -> Form:
        if kind == "real":
            return total(ONE, graph.apply("abs", argument))
        return (
            argument if kind == "positive" else graph.apply("min", argument, graph.apply("-", ONE, argument))
        )

    return graph.call(_address(name), arguments, list(map(scale, arguments, SPECIAL[name])))


def _over(numerator: Expression, denominator: Expression) -> Expression:
    return operation("/", numerator, denominator)


def _clipped(x: Expression) -> Expression:
    return operation("min", operation("max", x, 0), 1)


def _beta(cut: Expression, a: Expression, b: Expression) -> Tails:
    return operation("betainc", a, b, _clipped(cut)), operation("betainc", b, a, _clipped(complement(cut)))


def _gamma(cut: Expression, shape: Expression, rate: Expression) -> Tails:
    return operation("gammainc", shape, times(rate, cut)), operation("gammaincc", shape, times(rate, cut))


def _symmetric(name: str, cut: Expression, *arguments: Expression) -> Tails:
    *shape, centre, scale = arguments
    score = _over(plus(cut, minus(centre)), scale)
    return operation(name, *shape, score), operation(name, *shape, minus(score))


def _binomial(count: Expression, n: Expression, p: Expression) -> Tails:
    above, below = _beta(p, count, plus(n, minus(count), 1))
    possible = operation("<=", count, n)
    return operation("if", possible, below, 1), operation("if", possible, above, 0)


def _uniform(cut: Expression, low: Expression, high: Expression) -> Tails:
    share = _clipped(_over(plus(cut, minus(low)), plus(high, minus(low))))
    return share, complement(share)


_TAILS: Mapping[str, Callable[..., Tails]] = {
    "beta": _beta,
    "binomial": _binomial,
    "exponential": lambda cut, rate: _gamma(cut, Number(1.0), rate),
    "gamma": _gamma,
    "geometric": lambda count, p: _beta(p, Number(1.0), count),
    "half_normal": lambda cut, sd: _gamma(times(cut, cut), Number(0.5), _over(Number(0.5), times(sd, sd))),
    "lognormal": lambda cut, mu, sigma: _symmetric("ndtr", log_of(cut), mu, sigma),
    "negative_binomial": lambda count, mean, size: _beta(_over(size, plus(mean, size)), size, count),
    "normal": functools.partial(_symmetric, "ndtr"),
    "poisson": lambda count, rate: _gamma(Number(1.0), count, rate)[::-1],
    "student_t": functools.partial(_symmetric, "stdtr"),
    "uniform": _uniform,
}

_LOW, _HIGH = "#low", "#high"


def cell_edges(row: Named, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each state's cell, which includes its lower edge. Ties go up."""
    order = np.argsort(numbers, kind="stable")
    cuts = numbers[order][:-1] / 2 + numbers[order][1:] / 2
    cuts = np.ceil(cuts - 1e-15 * np.abs(cuts)) if row.distribution in COUNTS else cuts
    edges = np.concatenate([[-math.inf], cuts, [math.inf]])
    ranks = order.argsort()
    return edges[ranks], edges[ranks + 1]


def log_shares(
    row: Named, low: np.ndarray, high: np.ndarray
) -> Iterator[tuple[np.ndarray, Expression, dict[str, np.ndarray]]]:
    """For each kind of cell: which of these are of it, ln of their probability, and the columns that this reads."""
    least = 0.0 if support(row)[0] == Number(0.0) and row.distribution != "uniform" else -math.inf
    low = np.maximum(low, least)
    empty = high <= low
    single = (high - low == 1) & (row.distribution in COUNTS)
    first = ~(empty | single) & (low == least)
    last = ~(empty | single) & (high == math.inf)
    under_low, over_low = _TAILS[row.distribution](Value(_LOW), *row.arguments)
    under_high, over_high = _TAILS[row.distribution](Value(_HIGH), *row.arguments)
    # Subtracting within the smaller tail keeps the relative accuracy of tiny probabilities.
    between = operation(
        "if",
        operation("<=", under_high, 0.5),
        plus(under_high, minus(under_low)),
        plus(over_low, minus(over_high)),
    )
    for marks, template in (
        (empty, Number(-math.inf)),
        (single, log_measurement(row, _LOW)),
        (first & last, Number(0.0)),
        (first & ~last, log_of(under_high)),
        (last & ~first, log_of(over_low)),
        (~(empty | single | first | last), log_of(between)),
    ):
        if len(chosen := np.flatnonzero(marks)):
            yield chosen, template, {_LOW: low[chosen], _HIGH: high[chosen]}
