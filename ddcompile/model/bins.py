"""States that are intervals. A state's own text carries its edges, so they survive every file format."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_EDGE = r"\s*([+-]?(?:(?:\d+(?:\.\d+)?|\.\d+)(?:e[+-]?\d+)?|inf(?:inity)?))\s*"
_BRACKETED = re.compile(rf"([\[\](]){_EDGE}[,;]{_EDGE}([\[\])])", re.IGNORECASE)
_DOTTED = re.compile(rf"{_EDGE}\.\.{_EDGE}", re.IGNORECASE)


class Bin(NamedTuple):
    """The least and the greatest float inside, so that an open end needs no flag."""

    least: float
    greatest: float


def interval(text: str) -> Bin | None:
    """The interval that text such as `[0, 18)`, `(0,18]` or pyAgrum's `[0;18[` spells, if any."""
    if not (parts := _BRACKETED.fullmatch(text)):
        return None
    return _between(float(parts[2]), float(parts[3]), parts[1] != "[", parts[4] != "]")


def _between(low: float, high: float, open_below: bool, open_above: bool) -> Bin:
    return Bin(
        math.nextafter(low, math.inf) if open_below and math.isfinite(low) else low,
        math.nextafter(high, -math.inf) if open_above and math.isfinite(high) else high,
    )


def edge_text(edge: float) -> str:
    return repr(float(edge) + 0.0).removesuffix(".0")


def bin_states(edges: Sequence[float]) -> tuple[str, ...]:
    """The states between ascending edges: `[0, 18)`, `[18, inf)`."""
    return tuple(f"[{low}, {high})" for low, high in itertools.pairwise(map(edge_text, edges)))


class Bins:
    """Disjoint intervals in ascending order, and the position of each one's state."""

    def __init__(self, intervals: Sequence[Bin]) -> None:
        ends = np.array(intervals)
        self.positions = np.argsort(ends[:, 0]).astype(np.int32)
        self.least, self.greatest = ends[self.positions].T

    def locate(self, numbers: np.ndarray) -> np.ndarray:
        """Each number's state, or -1 where no bin holds it."""
        below = np.searchsorted(self.least, numbers, side="right") - 1
        inside = (below >= 0) & (numbers <= self.greatest[below]) & np.isfinite(numbers)
        return np.where(inside, self.positions[below], -1)


def bins_of(states: Sequence[object], edges: Sequence[float] | None) -> Bins | None:
    """The bins between `edges`, or else those that the states spell. None unless they are disjoint."""
    intervals = _spelt(states) if edges is None else _touching(list(itertools.pairwise(edges)))
    if not intervals:
        return None
    bins = Bins(intervals)
    sound = (bins.least <= bins.greatest).all() and (bins.greatest[:-1] < bins.least[1:]).all()
    return bins if sound else None


def _spelt(states: Sequence[object]) -> list[Bin]:
    if not (states and all(isinstance(state, str) for state in states)):
        return []
    texts = [str(state).strip() for state in states]
    if all(dotted := list(map(_DOTTED.fullmatch, texts))):
        return _touching([(float(parts[1]), float(parts[2])) for parts in dotted if parts])
    intervals = list(filter(None, map(interval, texts)))
    if len(intervals) < len(texts):
        return []
    if texts[0].startswith("(") and texts[0].endswith("["):  # pyAgrum's mark for end bins with no limit.
        intervals[0] = intervals[0]._replace(least=-math.inf)
        intervals[-1] = intervals[-1]._replace(greatest=math.inf)
    return intervals


def _touching(pairs: Sequence[tuple[float, float]]) -> list[Bin]:
    """Bins given by their edges alone. A shared edge belongs to the bin above, or to one that is just that point."""
    pairs = [(min(pair), max(pair)) for pair in pairs]
    lows = {low for low, _ in pairs}
    points = {low for low, high in pairs if low == high}
    return [
        _between(low, high, low < high and low in points, low < high and high in lows) for low, high in pairs
    ]
