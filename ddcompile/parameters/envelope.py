"""How wrong a grid may be, cell by cell.

Two grids that both miss a region agree, so agreement proves nothing. Here the circuit is run on an *envelope* instead:
each table is raised wherever it may be higher between the points than at them. Interval bounds find what a formula
hides, and the bend of a log table bounds its peaks. The downward pass then says how much weight each unresolved entry
has. Once that is slight, the envelope is the integrand, and what is left is the error of Simpson's rule.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import Scope, aligned
from ddcompile.parameters.formulas import Enclosed, neighbourhood
from ddcompile.parameters.grids import AdaptiveGrid

MOST_LIFT = 4.0  # nats; an entry that is lifted by this much counts as wholly unknown
ROUNDING_ROOM = 1.001  # on the envelope's inflation, whose last digit may outweigh a cell's share
HIGHEST_LIFT = 1e4  # nats above the best point of a density, which outweighs any heavy-tailed prior
SHORT_OF_ROUNDING = 1 - 1e-12  # on a lift, whose last digit may else raise a far tail above the peak
CROWDED_ERROR = 0.05  # of a crowded box's weight; it is counted for each of two grids and two boundaries


class Envelope:
    """One table of the envelope. `sharing` says how many smooth tables each grid is in, and `crossed` has the grids
    that a boundary crosses. A `general` integrand has densities, and grids that reach values of any size.

    Tables that are log-concave on different scales may multiply to several modes. Along such grids, `scales` has the
    points' values on the scale of this one.
    """

    def __init__(
        self,
        table: Enclosed,
        grids: Mapping[int, AdaptiveGrid],
        sharing: Mapping[int, int] | None = None,
        crossed: frozenset[int] = frozenset(),
        general: bool = False,
        scales: Mapping[int, np.ndarray] | None = None,
    ) -> None:
        self.scope: Scope = table.scope
        self.logs = table.upper
        self.general = general
        self.axes = {axis: place for place, axis in enumerate(table.scope) if axis in grids}
        self.lifts: dict[int, np.ndarray] = {}
        self.slopes: dict[int, np.ndarray] = {}
        self.outside = None if sharing else -np.expm1(table.logs)  # how much of a box is in other states
        self.crowded: np.ndarray | None = None  # see `mark_crowded`
        with np.errstate(invalid="ignore"):
            self.hidden = None if table.upper is table.logs else np.fmax(table.upper - table.logs, 0)
        self.raised = self.hidden
        excesses = {}
        for axis, place in self.axes.items() if sharing else ():
            logs, grid = np.moveaxis(table.logs, place, -1), grids[axis]
            lift, spike, slope = _concave_lifts(logs, grid.spacings, grid.widths if axis in crossed else None)
            if general:
                # A peak far from the grid's centre is concave in the logit, but not in the position.
                spacings = grid.spacings_of(np.sinh(grid.positions)) * grid.scale
                lift = np.maximum(lift, _concave_lifts(logs, spacings)[0])
            self.lifts[axis] = np.moveaxis(np.minimum(np.maximum(lift, spike), MOST_LIFT), -1, place)
            if slope is not None:
                self.slopes[axis] = np.moveaxis(slope, -1, place)
            # Lifts that add up to one nat are left out, so that a resolved integrand is its own envelope.
            excesses[place] = np.moveaxis((lift - 1 / sharing[axis]).clip(0, 1e100), -1, place)  # type: ignore[index]
        if excesses:
            excess = _together(table, excesses, general)
            self.logs = self.logs + excess
            self.raised = excess if self.raised is None else self.raised + excess
        if scales:
            self._raise_peak(table.logs, {self.axes[a]: grids[a].spacings_of(scales[a]) for a in scales})

    def _raise_peak(self, logs: np.ndarray, spacings: Mapping[int, np.ndarray]) -> None:
        """Raise the table around its best point, to the bound that a concave function has along these places.

        The other tables may favour its peak by any number of nats, so unlike a lift this has no limit.
        """
        heights = logs
        for place, apart in spacings.items():
            chords = _extended_chords(np.moveaxis(logs, place, -1), np.where(apart > 0, apart, np.nan))
            # As with the lifts, less than a nat is left to the rule's own error.
            heights = np.fmax(heights, np.moveaxis(chords - 1, -1, place))
        heights = np.where(_around_best(logs, tuple(self.axes.values())), heights, logs)
        with np.errstate(invalid="ignore"):
            added = np.fmax(heights - self.logs, 0)
        self.logs = np.maximum(self.logs, heights)
        self.hidden = added if self.hidden is None else self.hidden + added
        self.raised = added if self.raised is None else self.raised + added

    def crossed(self, plane: Scope) -> np.ndarray:
        """Of a level set's CPT: whether each box of the plane has more than one state."""
        assert self.outside is not None
        partial = np.moveaxis((self.outside > 0) & (self.outside < 1), [self.axes[a] for a in plane], [0, 1])
        return partial.any(axis=tuple(range(2, partial.ndim)))


def _together(table: Enclosed, excesses: Mapping[int, np.ndarray], general: bool) -> np.ndarray:
    """The sum of the lifts along some places of a table's scope, but for what is surely too much."""
    logs, total = table.upper, functools.reduce(np.add, excesses.values())
    if len(excesses) > 1 and total.max() > 1:
        # Beside a zero, each axis alone lifts a point back to its neighbours. That much is needed only once.
        ceiling = neighbourhood(np.maximum, logs, excesses)
        with np.errstate(invalid="ignore"):
            for place, excess in excesses.items():
                ceiling = ceiling + np.fmax(logs + excess - neighbourhood(np.maximum, logs, [place]), 0)
            total = np.fmin(total, ceiling - logs)
    if general:
        # Far out, chords extend to any height. To be refined, a place need only be as high as the best one may be.
        places = tuple(excesses)
        total = total * SHORT_OF_ROUNDING
        # The limit is the whole table's, since one state's grid may have missed its peak by any number of nats.
        heights = np.minimum(logs + total, logs.max() + HIGHEST_LIFT)
        ceiling = np.where(_around_best(logs, places), heights, -np.inf).max(axis=places, keepdims=True)
        with np.errstate(invalid="ignore"):
            return np.fmin(total, (ceiling - logs) * SHORT_OF_ROUNDING)
    if len(table.scope) > 1 and table.logs.max() < 1e-9:  # These are probabilities, so none passes one.
        total = np.minimum(total, np.maximum(-logs, 0))
    return total


def _around_best(logs: np.ndarray, places: tuple[int, ...]) -> np.ndarray:
    """Whether each entry is the highest along these places, or next to it."""
    return neighbourhood(np.logical_or, logs == logs.max(axis=places, keepdims=True), places)


def _extended_chords(logs: np.ndarray, spacings: np.ndarray) -> np.ndarray:
    """Along the last axis, one end of each interval raised to the line through the two points beyond its other end.

    These are heights and not lifts, since a lift in a far tail would cancel every digit of the logarithm.
    """
    edge = np.full((*logs.shape[:-1], 1), np.nan)
    with np.errstate(all="ignore"):
        slopes = np.diff(logs) / spacings
        # Many orders of magnitude from a peak, rounding flattens the slope that leads to it.
        rounding = 4 * np.spacing(np.maximum(np.abs(logs[..., 1:]), np.abs(logs[..., :-1]))) / spacings
        forward = logs[..., :-1] + np.concatenate([edge, (slopes + rounding)[..., :-1]], axis=-1) * spacings
        backward = logs[..., 1:] - np.concatenate([(slopes - rounding)[..., 1:], edge], axis=-1) * spacings
        forward, backward = (np.where(np.isfinite(side), side, np.inf) for side in (forward, backward))
        ahead = forward - logs[..., 1:] <= backward - logs[..., :-1]
    ends = np.concatenate([edge, np.where(ahead & (forward < np.inf), forward, np.nan)], axis=-1)
    starts = np.concatenate([np.where(~ahead & (backward < np.inf), backward, np.nan), edge], axis=-1)
    return np.fmax(ends, starts)


def mark_crowded(fractions: Sequence[Envelope]) -> None:
    """Find the boxes of a plane that two boundaries cross.

    Their fractions are multiplied as if the boundaries were unrelated, which is far off where they run side by side.
    """
    planes = defaultdict(list)
    for envelope in fractions:
        if len(envelope.axes) == 2:
            planes[tuple(sorted(envelope.axes))].append(envelope)
    for plane, envelopes in planes.items():
        if len(envelopes) > 1:
            crossings = sum(1 * envelope.crossed(plane) for envelope in envelopes)
            for envelope in envelopes:
                envelope.crowded = aligned(np.asarray(crossings > 1), plane, envelope.scope)


def _concave_lifts(
    logs: np.ndarray, spacings: np.ndarray, widths: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The lift, the spike and the slope of each point (the last axis).

    The lift is how far to raise the points for straight lines between them to lie above a concave function. Such a
    function lies below the extension of the chord before, and of the chord after. So between two points it is enough
    to raise one of them to such an extension. The spike is how far a point stands above its neighbours, as one does
    that fell on a narrow peak. The slope is the change across the `widths` that the points stand for.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        chords = np.full((*logs.shape[:-1], logs.shape[-1] + 1), np.nan)
        np.divide(np.diff(logs), spacings, out=chords[..., 1:-1])
        bends = chords[..., :-1] - chords[..., 1:]
        spikes = np.zeros(logs.shape)
        spikes[..., 1:-1] = np.fmax(bends[..., 1:-1] * np.minimum(spacings[1:], spacings[:-1]) / 2, 0)
        bends[np.isnan(bends)] = np.inf
        rise = np.minimum(bends[..., :-1], bends[..., 1:]) * spacings
        rise[~((rise > 0) & (rise < np.inf))] = 0
        forward = rise * (bends[..., :-1] <= bends[..., 1:])
        lifts = np.zeros(logs.shape)
        lifts[..., 1:] = forward
        np.maximum(lifts[..., :-1], rise - forward, out=lifts[..., :-1])
        if widths is None:
            return lifts, spikes, None
        before, after = chords[..., :-1], chords[..., 1:]
        slopes = np.where(np.isnan(before), after, np.where(np.isnan(after), before, (before + after) / 2))
        return lifts, spikes, np.nan_to_num(slopes * widths).clip(-1e3, 1e3)


class CellErrors(NamedTuple):
    """For each cell of a grid, as shares of the total weight.

    `smooth` falls as the fourth power of a cell's width, and `boundary`, from the boxes that a boundary crosses, as its
    square. `log_share` is the most that the cell may hold. A `blind` cell's envelope says little about its weight.
    """

    smooth: np.ndarray
    boundary: np.ndarray
    log_share: np.ndarray
    blind: np.ndarray

    def worst(self, other: CellErrors) -> CellErrors:
        return CellErrors(*map(np.maximum, self, other))


def cell_errors(
    envelopes: Sequence[Envelope],
    log_marginals: Sequence[np.ndarray],
    grids: Mapping[int, AdaptiveGrid],
    shown: frozenset[int],
) -> dict[int, CellErrors]:
    """From one downward pass. Each grid has an envelope of its own. The moments of those `shown` matter too."""
    sums = {axis: np.zeros((6, len(grid.widths))) for axis, grid in grids.items()}
    marginals: dict[int, np.ndarray] = {}
    table_weights = [
        np.exp(logs).reshape(e.logs.shape) for e, logs in zip(envelopes, log_marginals, strict=True)
    ]
    for envelope, logs, weights in zip(envelopes, log_marginals, table_weights, strict=True):
        if len(envelope.scope) == 1 and envelope.lifts:
            marginals[envelope.scope[0]] = logs
        hidden = None if envelope.hidden is None else weights * -np.expm1(-envelope.hidden)
        for axis, place in envelope.axes.items():
            along = functools.partial(np.sum, axis=tuple(p for p in range(weights.ndim) if p != place))
            unresolved, mean_lift, mean_slope, straddling, unknown, crowded = sums[axis]
            if hidden is not None:
                unknown += along(hidden)
            if axis in envelope.lifts:
                lifted = weights * envelope.lifts[axis]
                mean_lift += along(lifted)
                unresolved += along(lifted * envelope.lifts[axis]) / MOST_LIFT**2
            if axis in envelope.slopes:
                mean_slope += along(weights * envelope.slopes[axis])
            if envelope.outside is not None:
                straddling += along(weights * envelope.outside)
                if envelope.crowded is not None:
                    crowded += along(weights * envelope.outside * envelope.crowded)
    inflation = _inflation(envelopes, log_marginals, table_weights)
    return {
        axis: _by_cell(grid, marginals[axis], sums[axis], inflation, axis in shown)
        for axis, grid in grids.items()
    }


def _inflation(
    envelopes: Sequence[Envelope], log_marginals: Sequence[np.ndarray], table_weights: Sequence[np.ndarray]
) -> float:
    """By how many nats the envelope's total may be too high."""
    inflation = 0.0  # by Jensen's inequality
    added = 0.0  # by the union bound, at most this share of the total is not the integrand's
    for number, raised in _nested_lifts(envelopes).items():
        weights, unbounded = table_weights[number], raised == np.inf
        mean = float((weights * np.where(unbounded, 0, raised)).sum())
        mean += np.inf if weights[unbounded].sum() > 0.5 else 0
        if envelopes[number].general and mean > 1:
            inflation += _table_inflation(log_marginals[number], raised) / SHORT_OF_ROUNDING
        else:
            inflation += mean * ROUNDING_ROOM
        added -= float((weights * np.expm1(-raised)).sum())
    return min(inflation, -math.log1p(-added)) if added < 0.9 else inflation


def _nested_lifts(envelopes: Sequence[Envelope]) -> dict[int, np.ndarray]:
    """How far the tables are raised, by their numbers. A general one's lift goes to the widest that holds its scope.

    Two tables may each be left as they are just where the other is raised, so they inflate more together than apart.
    """
    found: dict[int, np.ndarray] = {}
    holders: dict[int, list[int]] = defaultdict(list)  # by a variable of their scopes
    for number, envelope in sorted(enumerate(envelopes), key=lambda pair: -len(pair[1].scope)):
        if envelope.raised is None:
            continue
        scope = envelope.scope if envelope.general else ()
        candidates = holders[scope[0]] if scope else ()
        wider = next((n for n in candidates if set(scope) <= set(envelopes[n].scope)), None)
        if wider is None:
            found[number] = envelope.raised
            for variable in scope:
                holders[variable].append(number)
        else:
            found[wider] = found[wider] + aligned(envelope.raised, scope, envelopes[wider].scope)
    return found


def _table_inflation(log_marginal: np.ndarray, raised: np.ndarray) -> float:
    """By how many nats one table's envelope raises the total. Jensen's bound is useless for a lift of 1e20."""
    with np.errstate(over="ignore"):
        plain = log_marginal - raised.ravel()
    peak = plain.max()
    return -float(peak + np.log(np.exp(plain - peak).sum())) if peak > -np.inf else np.inf


def _by_cell(
    grid: AdaptiveGrid, log_marginal: np.ndarray, sums: np.ndarray, inflation: float, shown: bool
) -> CellErrors:
    marginal = np.exp(log_marginal)
    # Two tables' marginals of one point differ by rounding, which is anything in a tail of 1e20 nats.
    least = np.maximum(1e-100 * np.abs(sums), 1e-300)
    unresolved, lift, slope, _, unknown, crowded = sums / np.maximum(marginal, least)
    # Where a point's weight has underflowed, nothing is known of its lifts.
    blind = (lift > MOST_LIFT / 2) | (unknown > 0.5) | (log_marginal < -690)
    smooth_share = np.minimum(np.maximum(unresolved, (lift / MOST_LIFT) ** 2) + unknown, 1)
    boundary_share = np.minimum((slope**2 + lift) / 12, 1)
    if (crude := marginal @ boundary_share) > (straddling := sums[3].sum()):
        boundary_share *= straddling / crude
    boundary_share += CROWDED_ERROR * crowded

    found = []
    for logs in [log_marginal, *([_with_moments(grid, log_marginal)] if shown else [])]:
        weights = np.exp(logs)
        low, middle, high = densities = (logs - np.log(grid.widths))[grid.cells]
        with np.errstate(invalid="ignore", over="ignore"):
            # The fourth derivative of exp(f), from the slope and the bend of f.
            simpson = np.fmin((((high - low) / 2) ** 2 + 3 * np.abs(low + high - 2 * middle)) ** 2 / 180, 1)
        log_share = np.logaddexp.reduce(densities + np.log(grid.simpson_weights))
        found.append(
            CellErrors(
                np.maximum(np.exp(log_share) * simpson, grid.by_cell(weights * smooth_share)),
                grid.by_cell(weights * boundary_share),
                np.where(log_share > -np.inf, log_share + min(inflation, 1e300), -np.inf),
                blind[grid.cells].any(axis=0),
            )
        )
    return functools.reduce(CellErrors.worst, found)


def moments(grid: AdaptiveGrid, log_marginal: np.ndarray) -> tuple[np.ndarray, float, float]:
    """The values of whichever of v and 1 - v is smaller, with their mean and standard deviation."""
    marginal = np.exp(log_marginal)
    sides = np.exp(grid.logs)
    values = sides[(sides @ marginal).argmin()]
    mean = float(marginal @ values) or 1e-300
    return (
        values,
        mean,
        mean * float(np.linalg.norm(np.exp(log_marginal / 2) * (values / mean - 1).clip(max=1e150))),
    )


def _with_moments(grid: AdaptiveGrid, log_marginal: np.ndarray) -> np.ndarray:
    """The marginal, weighted by what each point adds to the variance."""
    values, mean, std = moments(grid, log_marginal)
    return log_marginal + 2 * np.log(np.hypot(1, (values - mean) / max(std, 1e-300))) - np.log(2)
