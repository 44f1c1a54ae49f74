"""What pictures, plots and tables need to know of a result, whatever its type."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np

from ddcompile.errors import Error, listing
from ddcompile.model.findings import is_test_finding
from ddcompile.render.style import digits_apart

SLIGHT = 1e-5  # the probability in a tail that a histogram leaves out
ROUNDING = (
    1e-13  # as a share of an interval that holds zero; a smaller mean is what cancellation left of zero
)
MOST_DIGITS = 10  # of a mean or an interval's end, which a node has room for


class Estimated(Protocol):
    """A number's posterior. A point estimate raises an `Error` when asked for its spread."""

    @property
    def mean(self) -> float: ...

    @property
    def std(self) -> float: ...

    def interval(self, level: float = 0.95) -> tuple[float, float]: ...


class Summary(NamedTuple):
    """A mean, and unless it is a point estimate, its standard deviation and 95% interval."""

    mean: float
    std: float | None = None
    interval: tuple[float, float] | None = None

    def digits(self, least: int) -> int:
        """The significant digits, from `least` up, that reach the first digit of the interval's width."""
        low, high = self.interval or (self.mean, self.mean)
        if 0 < high - low < math.inf:
            size, width = (math.floor(math.log10(each)) for each in (max(-low, high), high - low))
            least = max(least, min(size - width + 1, MOST_DIGITS))
        return min(digits_apart((low, high), least), MOST_DIGITS)

    def mean_text(self) -> str:
        return f"{self.mean:.{self.digits(4)}g}"

    def interval_text(self, least_digits: int) -> str:
        """As in "95%: 0.12 to 0.34", or nothing for a point estimate."""
        if self.interval is None:
            return ""
        low, high = (f"{end:.{self.digits(least_digits)}g}" for end in self.interval)
        return f"95%: {low} to {high}"


def summarise(estimate: Estimated) -> Summary:
    try:
        std, (low, high) = estimate.std, estimate.interval()
    except Error:
        return Summary(estimate.mean)
    cancelled = abs(estimate.mean) < ROUNDING * min(-low, high) < math.inf
    return Summary(0.0 if cancelled else estimate.mean, std, (low, high))


class DiscreteBelief(Protocol):
    """A discrete variable's distribution."""

    @property
    def states(self) -> tuple[Any, ...]: ...

    @property
    def probabilities(self) -> np.ndarray: ...


Belief = DiscreteBelief | Estimated  # a real variable has no states


def is_discrete(belief: Belief) -> TypeGuard[DiscreteBelief]:
    return hasattr(belief, "probabilities")


def has_states(belief: Belief) -> TypeGuard[DiscreteBelief]:
    """A measured variable's belief may have a table of bins too, but that is only for plots."""
    return is_discrete(belief) and not getattr(belief, "measured", False)


def has_mean(estimate: Estimated) -> bool:
    """False for a discrete parameter whose states are names."""
    return hasattr(estimate, "mean")


def numeric_states(distribution: DiscreteBelief) -> np.ndarray | None:
    """The states, if they are numbers."""
    states = distribution.states
    plain = all(isinstance(state, int | float) and not isinstance(state, bool) for state in states)
    return np.array(states, float) if plain else None


def likeliest_positions(probabilities: np.ndarray, count: int) -> np.ndarray:
    """Those of the `count` likeliest states, in ascending order. Of equals, the first are taken."""
    return np.sort(np.argsort(-probabilities, kind="stable")[:count])


def likeliest(distribution: DiscreteBelief, most: int | None) -> list[tuple[str, float]]:
    """Each state's name and probability, in order. Past `most` lines, the least likely states share the last."""
    states, probabilities = distribution.states, distribution.probabilities
    if most is None or len(states) <= most:
        return list(zip(map(state_name, states), probabilities.tolist(), strict=True))
    shown = likeliest_positions(probabilities, most - 1)
    lines = [(state_name(states[place]), probabilities.item(place)) for place in shown]
    return [*lines, (f"({len(states) - most + 1:,} others)", float(np.delete(probabilities, shown).sum()))]


def binned(values: np.ndarray, probabilities: np.ndarray, most: int) -> list[tuple[float, float, float]]:
    """Runs of equally many numeric states as (first, last, probability), without the farthest tails."""
    order = np.argsort(values)
    first, last = np.searchsorted(probabilities[order].cumsum(), [SLIGHT, 1 - SLIGHT])
    shown = order[max(first - 2, 0) : last + 3]
    length = -(-len(shown) // most)
    runs = (shown[start : start + length] for start in range(0, len(shown), length))
    return [(values.item(run[0]), values.item(run[-1]), float(probabilities[run].sum())) for run in runs]


def evenly_binned(
    ends: np.ndarray, probabilities: np.ndarray, count: int
) -> list[tuple[float, float, float]]:
    """Bins of one width, from rising cells of any widths. `ends` has the values at both ends of each cell."""
    values, totals = ends.T.ravel(), probabilities.cumsum()
    below = np.stack([totals - probabilities, totals], axis=1).ravel()
    least, low, high, most = np.interp([SLIGHT, 0.025, 0.975, 1 - SLIGHT], below, values)
    # A heavy tail would squeeze all the rest into one bin.
    edges = np.linspace(max(least, 2 * low - high), min(most, 2 * high - low), count + 1)
    shares = np.diff(np.interp(edges, values, below))
    return list(zip(edges[:-1].tolist(), edges[1:].tolist(), shares.tolist(), strict=True))


def histogram(belief: DiscreteBelief, values: np.ndarray, most: int) -> list[tuple[float, float, float]]:
    """Up to `most` bars as (low, high, probability), for a belief whose states are these numbers."""
    if hasattr(belief, "cells"):
        with np.errstate(all="ignore"):
            ends, probabilities = belief.cells
            bars = evenly_binned(ends, probabilities, most)
        if all(low < high for low, high, _ in bars):
            return bars
    return binned(values, belief.probabilities, most)


def state_name(state: object) -> str:
    if isinstance(state, tuple):
        return ", ".join(map(state_name, state))
    return f"{state:.12g}" if isinstance(state, float) else str(state)


def finding_name(name: str, finding: object) -> str:
    """A finding is a state, or each state's likelihood, or whether a test holds."""
    if is_test_finding(name, finding):
        return name if finding else f"not ({name})"
    if not isinstance(finding, Mapping):
        return f"{name}={state_name(finding)}"
    if set(finding.values()) == {0, 1}:
        return f"{name} in {{{listing([state_name(state) for state, kept in finding.items() if kept], 4)}}}"
    return f"{name}=(likelihoods)"
