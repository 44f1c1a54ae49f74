"""The variable that says between which thresholds a function of parameters lies, and its CPT over the grids.

A function of one stick has roots, where its grid is cut, so its CPT is exact. With more sticks, a level set crosses
the boxes that the points stand for. As in a cut-cell method, each state then gets its fraction of the box's volume.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import Scope, aligned
from ddcompile.errors import TooLargeError
from ddcompile.model import logarithmic
from ddcompile.model.expressions import (
    Component,
    Expression,
    Number,
    Operation,
    components_of,
)
from ddcompile.model.intervals import LOGARITHMS, Interval, bounds
from ddcompile.model.linear import log_fraction
from ddcompile.numerics import logarithm
from ddcompile.parameters.formulas import Enclosed, Points, Symbols, hull
from ddcompile.parameters.grids import AdaptiveGrid, log_sigmoids
from ddcompile.parameters.reals import LARGEST, RealGrid

FAR = 30.0  # roots are sought up to the logit sinh(FAR)
SECTIONS = 16  # into which each round of that search cuts an interval
ROUNDS = 14  # which leaves an interval as narrow as rounding does
MOST_INTERVALS = 512  # past this many, only those in which the state is seen to change are searched further
MOST_ROOTS = 4096
NEAR_CENTRE = 0.0123  # a position; a function may be singular at the centre itself, as 1 / (p - 0.5) is
TOUCHING = 1e-14  # bounds that overlap by this share of their logarithms only touch
TOO_CURVED = 0.5  # a function that bends by this share of its change across a box gives unresolved fractions


class Level(NamedTuple):
    """The test `function < threshold`, or if `closed`, `function <= threshold`."""

    threshold: Fraction
    closed: bool


class LevelSet(NamedTuple):
    """The state of `variable` is how many of the ascending `levels` the function `positive - negative` fails.

    Where it is `partial`, one more state means that it is undefined.
    """

    variable: int
    positive: Expression
    negative: Expression
    levels: tuple[Level, ...]
    partial: bool

    @property
    def function(self) -> Expression:
        return Operation("-", (self.positive, self.negative))

    def state(self, positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
        failed = sum(
            1 - logarithmic.apply("<=" if level.closed else "<", _sides(positive, negative, level))
            for level in self.levels
        )
        return np.nan_to_num(failed, nan=len(self.levels) + 1).astype(np.intp)

    def state_range(
        self, positive: Interval, negative: Interval, touching: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest state in each box. With `touching`, an overlap within rounding is none."""
        least, greatest = np.zeros((), np.int16), np.zeros((), np.int16)
        with np.errstate(invalid="ignore"):
            for level in self.levels:
                left_low, right_low = _sides(positive[0], negative[0], level)
                left_high, right_high = _sides(positive[1], negative[1], level)
                if touching:
                    left_low, left_high = _narrowed(left_low, left_high)
                    right_low, right_high = _narrowed(right_low, right_high)
                least = least + (left_low > right_high if level.closed else left_low >= right_high)
                greatest = greatest + ~(left_high <= right_low if level.closed else left_high < right_low)
        return least, greatest


def _narrowed(low: np.ndarray, high: np.ndarray) -> Interval:
    rounding = np.minimum(TOUCHING * (1 + np.abs(high.imag)), 1e-6 * np.abs(high.imag - low.imag))
    shift = 1j * np.where(low.real * high.real > 0, rounding, 0)
    return low + shift, high - shift


def _sides(positive: np.ndarray, negative: np.ndarray, level: Level) -> tuple[np.ndarray, np.ndarray]:
    """The two sides of a level's test, with the threshold wherever it is positive."""
    if not level.threshold:
        return positive, negative
    threshold = logarithmic.signed(1.0, np.array(log_fraction(abs(level.threshold))))
    if level.threshold > 0:
        return positive, logarithmic.apply("+", [negative, threshold])
    return logarithmic.apply("+", [positive, threshold]), negative


def roots(level_set: LevelSet, symbols: Symbols, sizes: Sequence[int], name: str) -> list[float]:
    """The logits at which a function of one stick changes state, for any state of its leaves.

    Interval bisection: an interval is given up only once its bounds show that the state cannot change in it.
    """
    real = not symbols.reals.isdisjoint(symbols.axes(level_set.function))
    match level_set.positive, level_set.negative:
        case Operation("log", (Component(),)), Number(0.0) if real:
            return [float(t) for t, _ in level_set.levels]
        case Component(), Number(0.0) if real:
            return [log_fraction(t) for t, _ in level_set.levels if t > 0]
        case Component(part), Number(0.0):
            sign = 1 - 2 * symbols.proportions[part][1]
            return [sign * (log_fraction(t) - log_fraction(1 - t)) for t, _ in level_set.levels if 0 < t < 1]
    far, sides = (math.asinh(LARGEST), RealGrid.sides) if real else (FAR, log_sigmoids)

    scope = symbols.discrete(level_set.function)
    shape = [sizes[variable] for variable in scope]
    leaves = {
        leaf: logarithmic.from_float(
            np.broadcast_to(aligned(np.asarray(term.values), term.scope, scope), shape).ravel()
        )
        for leaf in components_of(level_set.function)
        if (term := symbols.leaves.get(leaf))
    }
    cases = np.arange(math.prod(shape))
    lows, highs = np.full(len(cases), -far), np.full(len(cases), far)
    most = MOST_INTERVALS + len(cases) * len(level_set.levels)
    for turn in range(ROUNDS):
        edges = np.linspace(lows, highs, SECTIONS + 1, axis=1)
        logs = logarithmic.signed(1.0, sides(np.sinh(edges)))
        given = {leaf: values[cases, None].repeat(SECTIONS + 1, axis=1) for leaf, values in leaves.items()}
        given |= {
            key: logs[symbols.proportions[key][1]]
            for key in components_of(level_set.function)
            if key not in leaves
        }
        boxes = {
            key: hull(given[key][:, :-1], given[key][:, 1:]) for key in components_of(level_set.function)
        }
        states = level_set.state(
            *(logarithmic.evaluate(side, given) for side in (level_set.positive, level_set.negative))
        )
        changes = np.diff(states, axis=1) != 0
        least, greatest = level_set.state_range(
            bounds(level_set.positive, boxes, LOGARITHMS), bounds(level_set.negative, boxes, LOGARITHMS)
        )
        undecided = changes | (least < greatest)
        if undecided.sum() > most or turn == ROUNDS - 1:
            undecided = changes
        if undecided.sum() > MOST_ROOTS:
            raise TooLargeError(f"a comparison of {name} changes its value more than {MOST_ROOTS:,} times")
        lines, places = np.nonzero(undecided)
        cases, lows, highs = cases[lines], edges[lines, places], edges[lines, places + 1]
        if not len(cases):
            break
    return np.sinh((lows + highs) / 2).tolist()


def exact_table(level_set: LevelSet, points: Points) -> Enclosed:
    """For a function of one stick. Each point has the state of the middle of its piece."""
    scope = points.symbols.scope(level_set.function)
    grid = points.adaptive_grid(scope[-1])
    # A piece may be very long, and a place near the prior's centre is the one that floats hold best.
    lows, highs = grid.edges[:-1], grid.edges[1:]
    inset = np.minimum((highs - lows) / 2, 0.1)
    middles = np.empty(len(grid.positions))
    middles[grid.cells] = np.clip(NEAR_CENTRE, lows + inset, highs - inset)[grid.pieces]
    given = points.given(level_set.function, scope, lambda _: grid.sides(grid.logits(middles)))
    states = level_set.state(
        logarithmic.evaluate(level_set.positive, given), logarithmic.evaluate(level_set.negative, given)
    )
    logs = np.where(states[..., None] == np.arange(points.sizes[level_set.variable]), 0.0, -np.inf)
    return Enclosed((*scope, level_set.variable), logs, logs)


def fraction_table(level_set: LevelSet, points: Points) -> Enclosed:
    """For a function of several sticks."""
    scope = points.symbols.scope(level_set.function)
    shape = points.shape(scope)
    states = np.arange(points.sizes[level_set.variable])
    positive, negative = points.bounds(level_set.positive, scope), points.bounds(level_set.negative, scope)
    least, greatest = (np.broadcast_to(end, shape) for end in level_set.state_range(positive, negative, True))
    table = 1.0 * (least[..., None] == states)
    upper = table.copy()

    crossed = np.nonzero(least < greatest)
    if len(crossed[0]):
        below, bend, central = _fractions_below(level_set, points, scope, crossed, (*positive, *negative))
        fractions = np.zeros((len(central), len(states)))
        fractions[:, : len(level_set.levels) + 1] = np.diff(
            np.maximum.accumulate(below), axis=0, prepend=0, append=1
        ).T
        fractions = np.where(np.isnan(bend)[:, None], central[:, None] == states, fractions)
        table[crossed] = fractions
        possible = (least[crossed][:, None] <= states) & (states <= greatest[crossed][:, None])
        possible &= central[:, None] <= len(level_set.levels)
        unseen = ~points.nearby(np.logical_or, table > 0, scope)[crossed]
        bend = np.nan_to_num(bend)[:, None]
        unresolved = possible & (unseen | (bend > TOO_CURVED))
        upper[crossed] = np.where(
            unresolved, 1.0, fractions * (1 + np.minimum(bend, 1) ** 2 * (1 - fractions))
        )
    return Enclosed((*scope, level_set.variable), logarithm(table), logarithm(upper))


def _fractions_below(
    level_set: LevelSet,
    points: Points,
    scope: Scope,
    crossed: tuple[np.ndarray, ...],
    ranges: Sequence[np.ndarray],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each level and crossed box, the fraction that passes the level. Then each box's bend, and its centre's state.

    The function is taken as linear across a box. Its sides are compared as logits or logarithms where they can be,
    since those are nearly linear in a grid's tails.
    """
    shape = points.shape(scope)
    axes = points.symbols.axes(level_set.function)
    centres = {
        axis: grid.sides(grid.logits(grid.intervals.mean(axis=0)))
        for axis in axes
        if isinstance(grid := points.grids[axis], AdaptiveGrid)
    }

    def sides(moved: dict[int, np.ndarray]) -> list[np.ndarray]:
        logs = (centres | moved).__getitem__
        return [
            logarithmic.evaluate(side, points.given(side, scope, logs))
            for side in (level_set.positive, level_set.negative)
        ]

    def picked(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, shape)[crossed]

    lows = [side for level in level_set.levels for side in _sides(ranges[0], ranges[2], level)]
    highs = [side for level in level_set.levels for side in _sides(ranges[1], ranges[3], level)]
    with np.errstate(all="ignore"):
        scale = logarithmic.to_float
        if all((low > 0).all() for low in lows):
            scale = _logit if all((high < 1).all() for high in highs) else logarithmic.log_abs

        def gaps(values: list[np.ndarray]) -> np.ndarray:
            pairs = (_sides(values[0], values[1], level) for level in level_set.levels)
            return np.array([picked(scale(left)) - picked(scale(right)) for left, right in pairs])

        centre = sides({})
        middle = gaps(centre)
        mean, bend = middle.copy(), np.zeros(middle.shape)
        widest, squares = np.zeros(middle.shape), np.zeros(middle.shape)
        for axis in axes:
            start, end = (gaps(sides({axis: logs})) for logs in points.grids[axis].box)
            mean += (start + end - 2 * middle) / 6
            bend += np.abs(start + end - 2 * middle)
            widest = np.maximum(widest, np.abs(end - start))
            squares += (end - start) ** 2
        beyond = _trapezoid_tail(np.abs(mean), widest, np.sqrt((squares - widest**2).clip(0)))
        # A bend says nothing about a level that lies far from the box.
        bend = np.where(np.abs(middle) > 2 * (np.sqrt(squares) + bend), 0, bend / widest).max(axis=0)
    bend[np.isnan(beyond).any(axis=0)] = np.nan
    return np.where(mean < 0, 1 - beyond, beyond), bend, level_set.state(*map(picked, centre))


def _logit(number: np.ndarray) -> np.ndarray:
    return number.imag - logarithmic.log_one_minus(number.imag)


def _trapezoid_tail(distance: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """P(X + Y > distance), for centred uniforms of these widths."""
    wide, narrow = np.maximum(first, second), np.minimum(first, second)
    corner = (wide + narrow) / 2 - distance
    tail = np.where(corner < narrow, corner**2 / (2 * wide * narrow), 0.5 - distance / wide)
    return np.where(corner <= 0, 0.0, tail)
