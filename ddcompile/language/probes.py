"""A fixed spread of values over the parameters' ranges, with their corners and edges.

A *probe* maps each component's name to an array of values, with one axis: point.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ddcompile.model.densities import support
from ddcompile.model.expressions import Expression, Number, Operation, evaluate, walk
from ddcompile.model.statements import FormulaRow, Named, Parameter
from ddcompile.model.variables import Variable

Probe = Mapping[str, np.ndarray]

POINTS = 2048  # in one probe; a formula takes little longer on so many than on one
_MOST_NUMBERS = 2**20  # floats in one probe, which is 8 MiB
# A continuous parameter is never exactly 0 or 1, so a formula such as a / (a + b) is sound.
_INSET = 1e-6
_ROUNDING = 1e-14  # the share of a number within which another counts as equal
_LARGEST_LOG_ODDS = 15  # Beyond it, 1 - logistic(x) has too few digits left to judge a formula by.
_LARGEST_LOG_POWER = 100  # A few such powers can be multiplied within the range of floats.
_SETTINGS = 64  # of several measurements, tried at random


@functools.lru_cache(maxsize=4)
def _simplex_points(lengths: tuple[int, ...]) -> list[np.ndarray]:
    """For each simplex an array (axes: component, point): the corners, then edges and the inside."""
    random = np.random.default_rng(0)
    count = max(16, min(POINTS, _MOST_NUMBERS // sum(lengths)))
    if math.prod(lengths) <= count // 2:
        corners = np.array(list(itertools.product(*map(range, lengths)))).T
    else:
        corners = random.integers(np.array(lengths)[:, None], size=(len(lengths), count // 4))
        corners[:, :2] = [[0, length - 1] for length in lengths]
    simplexes = []
    for length, corner in zip(lengths, corners, strict=True):
        weights = random.exponential(size=(length, count))
        ends = random.integers(length, size=(2, count))
        on_edge = (np.arange(length)[:, None, None] == ends).any(axis=1)
        weights *= on_edge | (random.random(count) < 0.6)
        weights[:, : len(corner)] = np.arange(length)[:, None] == corner
        simplexes.append(weights / weights.sum(axis=0))
    if set(lengths) == {2}:
        # Random points seldom satisfy a long chain such as a < b < c, in either direction.
        ordered = np.sort([simplex[0, -count // 4 :] for simplex in simplexes], axis=0)
        ordered[:, ::2] = ordered[::-1, ::2].copy()
        for simplex, values in zip(simplexes, ordered, strict=True):
            simplex[:, -len(values) :] = values, 1 - values
    return simplexes


def spread(parameters: Sequence[Parameter]) -> dict[str, np.ndarray]:
    """A probe, for parameters that each come after those that their ranges depend on."""
    simplexes = _simplex_points(tuple(len(each.components) if each.simplex else 2 for each in parameters))
    probe: dict[str, np.ndarray] = {}
    for place, (parameter, points) in enumerate(zip(parameters, simplexes, strict=True)):
        if parameter.simplex:
            named = zip(parameter.components, _on_simplex(points, parameter), strict=True)
            probe.update((name, values) for name, values in named if name is not None)
        elif isinstance(parameter.prior, FormulaRow):
            values = np.sort(parameter.values[[entry != Number(0.0) for entry in parameter.prior.entries]])
            probe[parameter.name] = values[np.minimum(points[0] * len(values), len(values) - 1).astype(int)]
        else:
            # Each has an inset of its own, since two real numbers are never equal either.
            inset = _INSET * (1 + place / len(parameters))
            probe[parameter.name] = _within(range_of(parameter), (points[0] + inset) / (1 + 2 * inset), probe)
    return probe


def range_of(parameter: Parameter) -> tuple[Expression | None, Expression | None]:
    """The ends of a real parameter's range, where it has them."""
    return support(parameter.prior) if isinstance(parameter.prior, Named) else (None, None)


def _on_simplex(points: np.ndarray, parameter: Parameter) -> np.ndarray:
    """Points of the closed simplex, moved to values that the parameter can take."""
    length = len(points)
    if parameter.resolution is None:
        return (points + _INSET) / (1 + length * _INSET)
    totals = np.rint(np.cumsum(points, axis=0) * (parameter.resolution - length))
    return (np.diff(totals, axis=0, prepend=0) + 1) / parameter.resolution


def _within(ends: Sequence[Expression | None], shares: np.ndarray, probe: Probe) -> np.ndarray:
    """A rising map from (0, 1) to a range, with heavy tails on its open sides."""
    low, high = (None if end is None else evaluate(end, {}, probe) for end in ends)
    if low is None:
        return (shares - 0.5) / (shares * (1 - shares))
    if high is None:
        return low + shares / (1 - shares)
    with np.errstate(all="ignore"):
        margin = np.fmin(0.5, _ROUNDING * (np.abs(low) + np.abs(high)) / np.abs(high - low))
    return low + np.clip(shares, margin, 1 - margin) * (high - low)


def moderate(
    expressions: Sequence[Expression], variables: Mapping[str, Variable], probe: Probe
) -> np.ndarray:
    """The points at which no exponential is so far out that floats would stand in for its limit."""
    kept = np.ones(1, bool)
    for part in dict.fromkeys(itertools.chain.from_iterable(map(walk, expressions))):
        if isinstance(part, Operation) and part.operator in ("exp", "logistic", "logsumexp", "^"):
            operands = [
                np.abs(evaluate(operand, variables, probe, finite=False)) for operand in part.operands
            ]
            with np.errstate(all="ignore"):
                if part.operator == "^":
                    far = (np.abs(np.log(operands[0])) * operands[1] > _LARGEST_LOG_POWER) & (operands[0] > 0)
                else:
                    far = functools.reduce(np.maximum, operands) > _LARGEST_LOG_ODDS
            kept = kept & ~far
    return kept


def settings(
    measured: Sequence[Variable], expressions: Sequence[Expression]
) -> Iterator[dict[str, np.ndarray]]:
    """Measurements that data might hold, some of them beside the formulas' constants. None is zero."""
    constants = {abs(part.value) for each in expressions for part in walk(each) if isinstance(part, Number)}
    sizes = [
        1.0,
        0.5,
        2.0,
        1e-3,
        1e3,
        *(size * nudge for size in sorted(constants - {0})[:8] for nudge in (0.9999, 1.0001)),
    ]
    values = np.array([*sizes, *(-size for size in sizes)])
    random = np.random.default_rng(0)
    mixed = random.choice(values, (_SETTINGS if len(measured) > 1 else 0, len(measured)))
    for line in (*np.repeat(values[:, None], len(measured), axis=1), *mixed):
        yield {
            v.name: np.ceil(abs(value)) if v.whole else value for v, value in zip(measured, line, strict=True)
        }
