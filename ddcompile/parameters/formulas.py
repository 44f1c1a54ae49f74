"""Formulas over the grids of their parameters: their values, and bounds on what may hide between the points.

Here a formula is an expression over *proportions*, which are a stick's v and 1 - v, and *leaves*, which are its
largest parts with no continuous parameter outside a comparison. A leaf is a term over discrete variables.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import Scope, aligned, union
from ddcompile.lowering.terms import Term
from ddcompile.model import logarithmic
from ddcompile.model.expressions import Expression, components_of
from ddcompile.model.intervals import LOGARITHMS, Interval, bounds
from ddcompile.model.linear import degree
from ddcompile.model.rows import greatest_probabilities
from ddcompile.model.statements import Named
from ddcompile.model.variables import Variable
from ddcompile.numerics import logarithm
from ddcompile.parameters.grids import AdaptiveGrid, Grid

GENTLE_DEGREE = 8  # up to this degree in each stick, a polynomial has no narrow feature
# A feature that hides between two points holds a few percent of the mass at most. So it matters only if it changes
# the formula by this share, or by a smaller one where many cases multiply it.
NOTICEABLE = 0.25
LEAST_NOTICEABLE = 0.02
EDGE_ERROR = 0.1  # of a value that is taken from its neighbours, as a share of how much they differ
LOOSE_BOUND = 20.0  # how many times too high the bound on a named distribution's state may well be


class GridEntry(NamedTuple):
    """One entry of a CPT: a formula or, with a `row`, one state of that named distribution with these arguments.

    A `density` has the expressions of a `LogDensity` instead.
    """

    expressions: tuple[Expression, ...]
    row: Named | None = None
    child: Variable | None = None
    state: int = 0
    density: bool = False


class Enclosed(NamedTuple):
    """Logarithms over a scope. `upper` is larger where something may hide between the points, and else the same."""

    scope: Scope
    logs: np.ndarray
    upper: np.ndarray


class Symbols(NamedTuple):
    """What the names in formulas stand for. A proportion is an (axis, side).

    `states` has those that are used of each named distribution, under its entry for state 0. The axes in `reals` have
    a `RealGrid`.
    """

    proportions: dict[str, tuple[int, int]]
    leaves: dict[str, Term]
    states: dict[GridEntry, set[int]]
    reals: set[int]

    def numbers(self, row: GridEntry) -> np.ndarray:
        """The values of a named distribution's used states, ascending, and their neighbours, which set their edges."""
        assert row.child is not None and row.child.numbers is not None
        ascending = np.sort(row.child.numbers)
        places = ascending.searchsorted(row.child.numbers[list(self.states[row])])
        return ascending[np.unique((places + np.array([[-1], [0], [1]])).clip(0, len(ascending) - 1))]

    def axes(self, *expressions: Expression) -> Scope:
        return union(
            self.proportions[name][0] for name in components_of(*expressions) if name in self.proportions
        )

    def discrete(self, *expressions: Expression) -> Scope:
        return union(
            *(self.leaves[name].scope for name in components_of(*expressions) if name in self.leaves)
        )

    def scope(self, *expressions: Expression) -> Scope:
        return self.discrete(*expressions) + self.axes(*expressions)

    def degree(self, expression: Expression, axis: int) -> float:
        if axis in self.reals:
            return math.inf if axis in self.axes(expression) else 0
        return degree(
            expression,
            [name for name in components_of(expression) if self.proportions.get(name, (-1,))[0] == axis],
        )


class Points:
    """Evaluates formulas on one choice of grids, in signed logarithms. Only if `enclosing` does it bound them."""

    def __init__(
        self, symbols: Symbols, grids: Mapping[int, Grid], sizes: Sequence[int], enclosing: bool = True
    ) -> None:
        self.enclosing = enclosing
        self.symbols = symbols
        self.grids = grids
        self.sizes = sizes
        self.entry = functools.cache(self._entry)
        self.summand = functools.cache(self._summand)
        self._named = functools.cache(self._named_row)
        self._numbers = functools.cache(symbols.numbers)

    def shape(self, scope: Scope) -> tuple[int, ...]:
        return tuple(self.sizes[variable] for variable in scope)

    def adaptive(self, scope: Scope) -> list[int]:
        """The places in a scope of its adaptive grids."""
        return [place for place, axis in enumerate(scope) if isinstance(self.grids.get(axis), AdaptiveGrid)]

    def adaptive_grid(self, axis: int) -> AdaptiveGrid:
        grid = self.grids[axis]
        assert isinstance(grid, AdaptiveGrid)
        return grid

    def logits(self, axis: int, end: int | None = None) -> np.ndarray:
        """Of an adaptive grid's points, or of one end of their intervals."""
        grid = self.adaptive_grid(axis)
        return grid.logits(grid.positions if end is None else grid.intervals[end])

    def stepped(self, logs: np.ndarray, scope: Scope, cases: float) -> np.ndarray:
        """Where a logarithm is noticeably convex. Steps in opposite directions multiply to a peak that neither has."""
        found = np.zeros(logs.shape, bool)
        for place in self.adaptive(scope):
            spacings = self.adaptive_grid(scope[place]).spacings
            with np.errstate(all="ignore"):
                slopes = np.diff(np.moveaxis(logs, place, -1)) / spacings
                sag = np.diff(slopes) / (1 / spacings[1:] + 1 / spacings[:-1])
            np.moveaxis(found, place, -1)[..., 1:-1] |= (
                sag > max(NOTICEABLE / max(cases, 1), LEAST_NOTICEABLE)
            ) & (sag < np.inf)
        return self.nearby(np.logical_or, found, scope)

    def given(
        self, expression: Expression, scope: Scope, logs: Callable[[int], np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Each name's values, which broadcast over the scope. `logs` gives an axis's ln v and ln(1 - v)."""
        found = {}
        for name in components_of(expression):
            if name in self.symbols.leaves:
                leaf = self.symbols.leaves[name]
                found[name] = logarithmic.from_float(aligned(np.asarray(leaf.values), leaf.scope, scope))
            else:
                axis, side = self.symbols.proportions[name]
                found[name] = logarithmic.signed(1.0, aligned(logs(axis)[side], (axis,), scope))
        return found

    def value(self, expression: Expression, scope: Scope) -> np.ndarray:
        return logarithmic.evaluate(
            expression, self.given(expression, scope, lambda axis: self.grids[axis].logs)
        )

    def bounds(self, expression: Expression, scope: Scope) -> Interval:
        """Over the interval that each point stands for."""
        starts = self.given(expression, scope, lambda axis: self.grids[axis].box[0])
        ends = self.given(expression, scope, lambda axis: self.grids[axis].box[1])
        return bounds(expression, {name: hull(starts[name], ends[name]) for name in starts}, LOGARITHMS)

    def nearby(self, reduce: np.ufunc, values: np.ndarray, scope: Scope) -> np.ndarray:
        """The largest or the smallest of each entry and its neighbours on the adaptive grids."""
        return neighbourhood(reduce, values, self.adaptive(scope))

    def magnitude(self, expression: Expression, cases: float = 1, probability: bool = False) -> Enclosed:
        """ln of a formula's absolute value, or NaN where it is undefined. A `probability` is clipped instead."""
        scope = self.symbols.scope(expression)
        clip = _log_probability if probability else logarithmic.log_abs
        logs = np.broadcast_to(clip(self.value(expression, scope)), self.shape(scope))
        if not self.enclosing or all(
            self.symbols.degree(expression, scope[place]) <= GENTLE_DEGREE for place in self.adaptive(scope)
        ):
            return Enclosed(scope, logs, logs)

        low, high = self.bounds(expression, scope)
        with np.errstate(all="ignore"):
            if probability:
                least, greatest = clip(low), np.where(np.isnan(high), 0.0, clip(high))
            else:
                least = np.where(low.real * high.real > 0, np.minimum(clip(low), clip(high)), -np.inf)
                greatest = np.maximum(clip(low), clip(high))
            most_seen = self.nearby(np.fmax, logs, scope)
            seen_ratio = np.nan_to_num(np.exp(self.nearby(np.fmin, logs, scope) - most_seen))
            # Bounds are loose by about as much as the formula is seen to vary.
            slack = max(NOTICEABLE / max(cases, 1), LEAST_NOTICEABLE) + (1 - seen_ratio)
            peak = greatest > most_seen + np.log1p(slack)
            dip = np.exp(least - most_seen) < seen_ratio - slack
        if probability and not self.symbols.reals.isdisjoint(scope):
            peak |= self.stepped(logs, scope, cases) & (greatest > logs)
        return Enclosed(scope, logs, np.where(peak, greatest, logs + dip))

    def _summand(self, expression: Expression) -> tuple[np.ndarray, Enclosed]:
        """The values of a term of an expectation, and ln of their size.

        A point whose box a constraint partly allows may lie where the term is undefined. It takes its neighbours'
        value, with an error bound from how much they differ.
        """
        scope, logs, upper = self.magnitude(expression)
        values = np.broadcast_to(logarithmic.to_float(self.value(expression, scope)), logs.shape)
        if (undefined := np.isnan(logs)).any():
            for _ in range(2):
                values = np.where(
                    np.isnan(values),
                    self.nearby(np.fmin, values, scope) / 2 + self.nearby(np.fmax, values, scope) / 2,
                    values,
                )
            logs = np.fmax(np.where(undefined, logarithm(np.abs(values)), logs), -np.inf)
            with np.errstate(invalid="ignore"):
                spread = np.fmin(
                    self.nearby(np.maximum, logs, scope) - self.nearby(np.minimum, logs, scope), 1
                )
            edge = self.nearby(np.logical_or, undefined, scope)
            upper = np.where(edge, logs + EDGE_ERROR * spread * undefined, upper)
        return values, Enclosed(scope, logs, upper)

    def _entry(self, entry: GridEntry, cases: float) -> Enclosed:
        if entry.row is None:
            return self.magnitude(entry.expressions[0], cases, probability=True)
        assert entry.child is not None and entry.child.numbers is not None
        scope, logs, upper = self._named(row := entry._replace(state=0), cases > 1)
        place = self._numbers(row).searchsorted(entry.child.numbers[entry.state])
        return Enclosed(scope, logs[..., place], upper[..., place])

    def _named_row(self, entry: GridEntry, repeated: bool) -> Enclosed:
        """With `Symbols.numbers` on a last axis."""
        from ddcompile.families.named import state_probabilities

        arguments, row, numbers = entry.expressions, entry.row, self._numbers(entry)
        assert row is not None
        scope = self.symbols.scope(*arguments)
        values = [logarithmic.to_float(self.value(argument, scope)) for argument in arguments]
        # An argument that has underflowed is still positive.
        values = [
            np.where(v == 0, self.value(a, scope).real * 1e-320, v)
            for v, a in zip(values, arguments, strict=True)
        ]
        logs = logarithm(np.nan_to_num(state_probabilities(row.distribution, values, numbers)))
        logs = np.broadcast_to(logs, (*self.shape(scope), len(numbers)))
        if not (self.enclosing and self.adaptive(scope)):
            return Enclosed(scope, logs, logs)

        ranges = [tuple(map(logarithmic.to_float, self.bounds(argument, scope))) for argument in arguments]
        greatest = logarithm(greatest_probabilities(row, numbers, ranges))  # type: ignore[arg-type]
        hidden = greatest > self.nearby(np.maximum, logs, scope) + np.log(LOOSE_BOUND)
        if not self.symbols.reals.isdisjoint(scope):
            hidden |= self.stepped(logs, scope, np.inf if repeated else 1)
        for argument in arguments:
            inner = self.magnitude(argument, np.inf if repeated else 1)
            hidden |= aligned(np.asarray(inner.upper > inner.logs), inner.scope, scope)[..., None]
        return Enclosed(scope, logs, np.where(hidden, np.maximum(greatest, logs), logs))


def hull(first: np.ndarray, second: np.ndarray) -> Interval:
    """The interval between two ends, whichever is lower."""
    return np.minimum(first, second), np.maximum(first, second)


def neighbourhood(reduce: np.ufunc, values: np.ndarray, places: Iterable[int]) -> np.ndarray:
    """Each entry reduced with its neighbours along these axes, the diagonal ones too."""
    for place in places:
        line = np.moveaxis(values, place, 0)
        reduced = line.copy()
        reduce(reduced[1:], line[:-1], out=reduced[1:])
        reduce(reduced[:-1], line[1:], out=reduced[:-1])
        values = np.moveaxis(reduced, 0, place)
    return values


def _log_probability(number: np.ndarray) -> np.ndarray:
    """Where a constraint rules the values out, a formula may be no probability."""
    return np.where(number.real > 0, np.minimum(number.imag, 0), -np.inf)
