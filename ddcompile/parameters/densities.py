"""Log densities over grids, in plain floats: of a prior, or of many measured rows at once.

Here an expression is over the grids' logits, over leaves, and over measurements, which have one more axis for the
rows. A sum over rows is split into products whose factors depend on the rows or on the grids, as far as it can be. So
rows of an exponential family cost no more than their sufficient statistics.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import Scope, aligned, union
from ddcompile.model.densities import NEVER
from ddcompile.model.expressions import (
    ONE,
    ZERO,
    Expression,
    Number,
    Operation,
    components_of,
    evaluate,
    operation,
    variables_of,
    walk,
)
from ddcompile.model.linear import product, summed
from ddcompile.parameters.density_bounds import LogDensity, upper_bound
from ddcompile.parameters.formulas import LEAST_NOTICEABLE, Enclosed, Points, Symbols
from ddcompile.parameters.reals import ConcaveScale

SLAB = 2**15  # numbers that are worked on at a time, which stay in the processor's cache
ROWS = -1  # their axis in a scope
FLOAT_WORK = 2  # for one operation at one point and row
OPERATOR_WORK = {
    "+": 5,
    "^": 25,
    "exp": 6,
    "log": 6,
    "log1p": 10,
    "lgamma": 30,
    "lgamma_ratio": 40,
    "softplus": 25,
    "logistic": 30,
}
BOUNDS_WORK = 3  # how many times more that costs with bounds
SEARCH_WORK = 80  # for comparing one point of one row with its neighbours
CALL_WORK = 10_000  # what Python spends on one operation
HIGHEST = 35.0  # nats; no density is taken to hide higher than this above both one and its neighbours


class Product(NamedTuple):
    """`outer` times the sum of `inner` over the rows, unless that is `summed` already. Zero times anything is zero."""

    outer: Expression
    inner: Expression
    summed: bool = False


class DensityFactor(NamedTuple):
    """The sum of some products over rows with these measurements and counts.

    Unless it has one peak along each axis, it is one product with a `highest` (see `LogDensity`), and each row is
    searched for what may hide between the points. Along the axes in `apart` it is concave on the scale given there,
    though its product with the other factors is not. So it stays a table of its own, with its own envelope.
    """

    scope: Scope
    products: tuple[Product, ...]
    values: Mapping[str, np.ndarray]
    counts: np.ndarray
    highest: Expression | None
    apart: Mapping[int, ConcaveScale]

    def costs(self, symbols: Symbols, enclosing: bool) -> Iterator[tuple[Scope, float]]:
        for outer, inner, _ in self.products:
            yield from costs(symbols, outer, 1, False)
            yield from costs(symbols, inner, len(self.counts), enclosing and self.highest is not None)
            yield self.scope, 4 * FLOAT_WORK

    def over(self, points: Points) -> Enclosed:
        logs = np.zeros(points.shape(self.scope))
        upper = None
        with np.errstate(all="ignore"):
            for outer, inner, is_summed in self.products:
                factor = evaluate(outer, {}, floats(points, outer, self.scope), finite=False)
                if is_summed:
                    total = evaluate(inner, {}, floats(points, inner, self.scope), finite=False)
                elif self.highest is None or not points.enclosing:
                    total = row_sum(points, inner, self.scope, self.values, self.counts)
                else:
                    total, upper = _enclosed_sum(
                        points, LogDensity(inner, self.highest), self.scope, self.values, self.counts
                    )
                # A factor that has underflowed does not cancel a total that has overflowed.
                logs += np.where((total == 0) | ((factor == 0) & (total < np.inf)), 0, total * factor)
        logs = defined(logs)
        return Enclosed(self.scope, logs, logs if upper is None else np.maximum(defined(upper), logs))


def costs(symbols: Symbols, log: Expression, rows: int, enclosing: bool) -> Iterator[tuple[Scope, float]]:
    """Scopes, with the work for each of their entries, in one expression's sum over so many rows."""
    times = BOUNDS_WORK if enclosing else 1
    for part in walk(log):
        if isinstance(part, Operation):
            work = times * OPERATOR_WORK.get(part.operator, FLOAT_WORK) * max(len(part.operands) - 1, 1)
            yield symbols.scope(part), work * (rows if variables_of(part) else 1)
            yield (), CALL_WORK * times**2
    yield symbols.scope(log), (SEARCH_WORK if enclosing else FLOAT_WORK) * (rows if variables_of(log) else 1)


def defined(logs: np.ndarray) -> np.ndarray:
    """A density whose arguments are invalid, or have left the range of floats, is zero."""
    return np.where(logs < np.inf, logs, -np.inf)


def floats(
    points: Points, expression: Expression, scope: Scope, end: int | None = None
) -> dict[str, np.ndarray]:
    """Each name's values, which broadcast over the scope: at the points, or at one end of what they stand for."""
    found = {}
    for name in components_of(expression):
        if leaf := points.symbols.leaves.get(name):
            found[name] = aligned(np.asarray(leaf.values), leaf.scope, scope)
        else:
            axis, _ = points.symbols.proportions[name]
            found[name] = aligned(points.logits(axis, end), (axis,), scope)
    return found


def _slabs(
    values: Mapping[str, np.ndarray], counts: np.ndarray, scope: Scope, entries: int
) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
    """Some rows' measurements, on an axis before the scope's, and their counts."""
    step = max(SLAB // entries, 1)
    for start in range(0, len(counts), step):
        rows = slice(start, start + step)
        yield {name: v[rows].reshape(-1, *[1] * len(scope)) for name, v in values.items()}, counts[rows]


def row_sum(
    points: Points, expression: Expression, scope: Scope, values: Mapping[str, np.ndarray], counts: np.ndarray
) -> np.ndarray:
    """It broadcasts over the scope."""
    given = floats(points, expression, scope)
    if not variables_of(expression):
        return counts.sum() * evaluate(expression, {}, given, finite=False)
    total = np.zeros(())
    entries = math.prod(points.shape(points.symbols.scope(expression)))
    with np.errstate(all="ignore"):
        for measurements, weights in _slabs(values, counts, scope, entries):
            logs = evaluate(expression, {}, given | measurements, finite=False)
            total = total + np.einsum("r,r...", weights, logs)
    return total


def _enclosed_sum(
    points: Points, density: LogDensity, scope: Scope, values: Mapping[str, np.ndarray], counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sum over rows, and its upper bound. A negative count takes no part in the bound."""
    total = upper = np.zeros(())
    cases = float(np.abs(counts).sum())
    for measurements, weights in _slabs(values, counts, scope, math.prod(points.shape(scope))):
        logs, greatest = enclosure(points, density, scope, cases, measurements)
        logs, greatest = (np.broadcast_to(side, (len(weights), *side.shape[1:])) for side in (logs, greatest))
        greatest = np.where(aligned(weights, (ROWS,), (ROWS, *scope)) > 0, greatest, logs)
        total = total + np.einsum("r,r...", weights, logs)
        upper = upper + np.einsum("r,r...", weights, greatest)
    return total, upper


def enclosure(
    points: Points, density: LogDensity, scope: Scope, cases: float, measurements: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log density, and the same raised where a peak or a step may hide; axes (row, *scope)."""
    log, highest = density
    wide = (ROWS, *scope)
    logs = defined(evaluate(log, {}, floats(points, log, wide) | dict(measurements), finite=False))
    logs = np.broadcast_to(logs, np.broadcast_shapes(logs.shape, (1, *points.shape(scope))))
    if not points.enclosing:
        return logs, logs
    starts = floats(points, log, wide, 0) | dict(measurements)
    ends = starts | {
        name: v for name, v in floats(points, log, wide, 1).items() if name in points.symbols.proportions
    }
    with np.errstate(all="ignore"):
        most_seen = points.nearby(np.maximum, logs, wide)
        greatest = upper_bound(highest, starts, ends)
        greatest = np.fmin(greatest, np.maximum(most_seen, 0) + HIGHEST)
        # Bounds are loose by about as much as the density is seen to vary, and a posterior narrows as 1 / sqrt(cases).
        varies = np.fmin(most_seen - points.nearby(np.minimum, logs, wide), 1)
        peak = greatest > most_seen + varies + max(max(cases, 1) ** -0.5, 2 * LEAST_NOTICEABLE)
    return logs, np.where(peak | points.stepped(logs, wide, cases), np.maximum(greatest, logs), logs)


def separated(log: Expression) -> Iterator[Product]:
    """Products that add to the expression."""
    match log:
        case _ if not variables_of(log):
            yield Product(log, ONE)
        case Operation("+", summands):
            for summand in summands:
                yield from separated(summand)
        case Operation("if", (supported, density, outside)) if outside == NEVER:
            yield Product(ONE, operation("if", supported, ZERO, NEVER))
            yield from separated(density)
        case Operation("weigh", (count, Operation("+", summands))):
            for summand in summands:
                yield from separated(operation("weigh", count, summand))
        case Operation("weigh", sides) if all(map(variables_of, sides)):
            yield Product(ONE, log)
        case _:
            factors = list(_factors(log))
            inner = [factor for factor in factors if variables_of(factor)]
            yield Product(product([factor for factor in factors if factor not in inner]), product(inner))


def _factors(expression: Expression) -> Iterator[Expression]:
    match expression:
        case Operation("*" | "weigh", operands) if variables_of(expression):
            yield from (factor for operand in operands for factor in _factors(operand))
        case Operation("neg", (operand,)):
            yield Number(-1.0)
            yield from _factors(operand)
        case Operation("/", (top, bottom)) if variables_of(top) and not variables_of(bottom):
            yield from _factors(top)
            yield operation("/", 1, bottom)
        case _:
            yield expression


def sum_of_squares(
    inner: Expression, values: Mapping[str, np.ndarray], counts: np.ndarray
) -> Expression | None:
    """The sum over rows of a linear model's squared residual, without the rows: |R g|^2, for a design matrix Q R."""
    match inner:
        case Operation("*", (residual, same)) if residual == same and counts.min() >= 0:
            terms = list(separated(residual))
            if len(counts) > len(terms) and not components_of(*(term.inner for term in terms)):
                design = np.array([np.sqrt(counts) * evaluate(term.inner, {}, values) for term in terms]).T
                if np.isfinite(design).all():
                    lines = (
                        summed(
                            [
                                product([Number(r), term.outer])
                                for r, term in zip(line, terms, strict=True)
                                if r
                            ]
                        )
                        for line in np.asarray(np.linalg.qr(design, "r")).tolist()
                    )
                    return summed([product([line, line]) for line in lines])
    return None


def by_scope(symbols: Symbols, products: Sequence[Product]) -> dict[Scope, list[Product]]:
    """Each product in the widest scope that holds it, where its slopes cancel those of the others."""
    scopes = [union(symbols.scope(outer), symbols.scope(inner)) for outer, inner, _ in products]
    found: dict[Scope, list[Product]] = {}
    for scope, each in sorted(zip(scopes, products, strict=True), key=lambda pair: -len(pair[0])):
        found.setdefault(next((wider for wider in found if set(scope) <= set(wider)), scope), []).append(each)
    return found
