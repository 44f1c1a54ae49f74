"""Equal-frequency bins for a column of numbers, with edges that are short to write."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from ddcompile.errors import DataError

MOST_BINS = 1000
MOST_DEFAULT_BINS = 8  # with more, few families of two parents would repay their parameters


def default_bins(cases: float) -> int:
    """Half the cube root, so that a table over three binned variables has about eight cases in each cell."""
    return min(max(round(cases ** (1 / 3) / 2), 2), MOST_DEFAULT_BINS)


def quantile_edges(numbers: np.ndarray, cases: np.ndarray, bins: int) -> list[float]:
    """The inner edges, for distinct ascending `numbers` and the cases of each.

    A very common value costs one bin and no more. Each other bin takes its share of the other cases that are left.
    """
    below = np.append(0, cases.cumsum())
    edges: list[float] = []
    common = np.flatnonzero(cases > below[-1] / bins)
    start = 0
    for left in range(min(bins, len(numbers)), 1, -1):
        ahead = cases[common[common >= start]][: left - 1]
        wanted = below[start] + (below[-1] - below[start] - ahead.sum()) / (left - len(ahead))
        cut = int(np.searchsorted(below, wanted))
        cut -= bool(wanted - below[cut - 1] < below[cut] - wanted)
        start = min(max(cut, start + 1), len(numbers) - left + 1)
        edges.append(_shortest(float(numbers[start - 1]), float(numbers[start])))
    return edges


def _shortest(low: float, high: float) -> float:
    """The number with the fewest digits that is above `low` and not above `high`."""
    if low < 0 <= high:
        return 0.0
    for digits, near in itertools.product(range(1, 17), (low / 2 + high / 2, high)):
        if low < (edge := float(f"{near:.{digits}g}")) <= high:
            return edge
    return high


def checked_bins(wanted: Any, column: str | None) -> int | list[float] | None:
    """One value of `bins=`: a number of bins, their inner edges, or None for no bins."""
    if wanted is None:
        return None
    if isinstance(wanted, int | np.integer) and 2 <= wanted <= MOST_BINS:
        return int(wanted)
    listed = list(itertools.islice(wanted, MOST_BINS + 2)) if np.iterable(wanted) else []
    if all(isinstance(edge, int | float | np.integer | np.floating) for edge in listed):
        edges = [float(edge) for edge in listed if abs(edge) != math.inf]
        if 0 < len(edges) < MOST_BINS and np.isfinite(edges).all() and (np.diff(listed) > 0).all():
            return edges
    raise DataError(
        f"bins takes a number of bins from 2 to {MOST_BINS:,}, a list of rising edges, or None to keep the "
        f"values as states, not {wanted!r:.60}",
        column=column,
    )
