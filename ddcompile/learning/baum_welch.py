"""EM on a hidden chain whose parameters are of any kind (Baum and others, 1970).

The E-step is the slice's program. In the M-step, a Dirichlet that is only drawn from has a closed form. The other
parameters climb the expected log density by Newton's method, which never reads the steps again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ddcompile.data.circuit import DataCircuit
from ddcompile.data.estep import EStep
from ddcompile.data.integrals import integrates_steps
from ddcompile.data.space import ParameterSpace
from ddcompile.gradients import tape
from ddcompile.learning.conjugacy import conjugate_components
from ddcompile.learning.em import STARTS, PointEstimate, ascend, refuse_constraints
from ddcompile.learning.initial_points import initial_points
from ddcompile.learning.labels import Labels
from ddcompile.learning.mode_jumping import ModeJumping
from ddcompile.learning.normal_rows import NormalRows, expected_logs
from ddcompile.learning.slices import SliceEStep, SliceFlows
from ddcompile.learning.target import Target
from ddcompile.model.cases import Cases, complete_columns
from ddcompile.model.statements import Table
from ddcompile.model.unrolling import column_of
from ddcompile.sequences.counts import entry_counts

MOST_COORDINATES = 200  # of Newton's method, whose step then takes some milliseconds
NEWTON_STEPS = 200
LONGEST_STEP = 2.0  # in the logarithm of a std
NUDGE = 1e-5  # of a coordinate, relative to its size, at which slopes are measured
GAIN = 1e-12  # nats for each step of the data that a Newton step may promise and be the last
FLAT = 1e-3  # nats that a step may promise where rounding hides its gain
COLLAPSED = 1e-9  # the share of its variable's spread below which a row's std has shrunk onto one value
NARROWEST_BAND, WIDEST_BAND = 0.03, 0.5  # of the ranks of the measurements that a row starts from


def suits_baum_welch(space: ParameterSpace, cases: Cases) -> bool:
    """Whether steps are linked by a hidden variable, and the parameters are too general for plain EM yet all real."""
    network, loop, steps = space.declared, space.declared.loop, cases.steps
    assert loop is not None and steps is not None
    if integrates_steps(network, cases):
        return False
    complete = complete_columns(steps)
    parents = (
        loop.locate(parent) for series in loop.series for parent in network.parents(series.at(loop.last))
    )
    linked = any(
        step < loop.last and series.name not in complete and network.variables[series.at(step)].states
        for series, step in filter(None, parents)
    )
    others = [each for each in network.parameters.listed.values() if each.prior is not None]
    real = all(each.domain is None for each in others)
    return linked and real and 0 < sum(len(each.components) for each in others) <= MOST_COORDINATES


class Expectations(NamedTuple):
    """An E-step's `counts` by slot, and the `moments` of the normal rows."""

    counts: np.ndarray
    moments: np.ndarray


class Quadratic(NamedTuple):
    """Newton's `step` in the free coordinates, and twice its gain. `factor @ factor.T` is the curvature's inverse."""

    step: np.ndarray
    promise: float
    factor: np.ndarray


class _Completed(EStep):
    """Complete data whose counts may change: each of some slots is a root of its circuit."""

    def __init__(self, estep: EStep, slots: np.ndarray) -> None:
        vars(self).update(vars(estep))
        self.statistics = estep.statistics._replace(counts=np.zeros(estep.space.width), log_constant=0.0)
        self.incomplete = estep.incomplete._replace(counts=np.ones(min(len(slots), 1)))
        roots, none = np.arange(len(slots)), np.zeros(0, np.int64)
        self.circuit = DataCircuit(
            slots,
            none * 1.0,
            none.reshape(0, 3),
            none,
            roots,
            np.zeros(len(slots)),
            roots,
            roots,
            roots,
            len(slots),
        )

    @property
    def most_densities(self) -> int:
        return 2**62


class BaumWelch:
    """The two steps, for `values` with axes (start, component). Points are in the coordinates of the `target`.

    Unless it is for a `mode`, its density is that of those coordinates.
    """

    def __init__(
        self, estep: SliceEStep, labels: Labels, random: np.random.Generator, mode: bool = True
    ) -> None:
        self.space = space = estep.space
        self.estep, self.random = estep, random
        self.dropped = False
        estep.refuse_impossible()
        self.flows = estep.hidden if isinstance(estep.hidden, SliceFlows) else SliceFlows(estep)
        self.normals = NormalRows(space, self.flows)
        self.closed = conjugate_components(estep)
        counted = np.append(space.simplex & ~self.closed, space.floors[space.size :] > -np.inf)
        for row in space.derived.values():
            counted[row.span] &= row.child not in estep.sketched
        self.slots = np.flatnonzero(counted)
        self.target = Target(_Completed(estep, self.slots), mode=mode)
        self.jumping = ModeJumping(self.target, labels, random)
        self.free = np.flatnonzero(~self.closed[self.target.coordinates.owners])
        self.spreads = np.zeros(len(self.normals.rows))
        for values, rows in self.normals.uses.values():
            if not np.isnan(values).all():
                self.spreads[rows[rows >= 0]] = np.nanstd(values) or 1.0

    def _density(
        self, points: np.ndarray, counts: np.ndarray, derivatives: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log prior, and the counted slots' share of the expected log likelihood."""
        return tape.evaluate(self.target.tape._replace(counts=counts[self.slots]), points, derivatives)[:2]

    def counts(self, values: np.ndarray, drawn: bool = False) -> tuple[float, Expectations]:
        """The log likelihood at one line of values, and the counts that are expected or `drawn` there."""
        means, stds = self.normals.arguments(values[None])[:, 0]
        slots = self.space.log_slots(values[None], self.estep.sketched)[0]
        tables = self.flows.tables(slots) | self.normals.tables(means, stds)
        logs, counts = entry_counts(self.flows.chain, tables, self.random if drawn else None)
        found = Expectations(self.flows.slot_counts(counts), self.normals.moments(counts, means))
        return logs @ self.estep.cases.counts, found

    def expect(self, values: np.ndarray) -> tuple[np.ndarray, list[Expectations]]:
        """The E-step. A start that has left the parameters' range, or whose std collapses, has an objective of -inf."""
        space, found = self.space, []
        objectives = self._density(self.target.unconstrained(values), np.zeros(space.width))[0]
        for start, stds in enumerate(self.normals.arguments(values)[1]):
            if objectives[start] > -np.inf and (stds > COLLAPSED * self.spreads).all():
                likelihood, expected = self.counts(values[start])
                objectives[start] += likelihood
                found.append(expected)
            else:
                self.dropped = True
                objectives[start] = -np.inf
                found.append(Expectations(np.full(space.width, np.nan), np.zeros((3, len(stds)))))
        return np.where(np.isfinite(objectives), objectives, -np.inf), found

    def maximise(self, values: np.ndarray, expected: list[Expectations]) -> np.ndarray:
        """The M-step, after which each start takes its most probable labelling."""
        counts = np.array([each.counts[: self.space.size] for each in expected])
        values = np.where(self.closed, self.space.modes(counts), values)
        return self.relabelled(self._climbed(values, expected), self.jumping.favoured)

    def relabelled(self, values: np.ndarray, move: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The values after a `move` among their mirrors. The lines that stay keep every digit."""
        points = self.target.unconstrained(values)
        moved = move(points.copy())
        same = np.isclose(moved, points, 0, 0, equal_nan=True).all(axis=1)
        return np.where(same[:, None], values, self.target.values(moved))

    def _climbed(self, values: np.ndarray, expected: list[Expectations]) -> np.ndarray:
        """The values after Newton's method. A start that is stuck on a slope becomes NaN, and so is dropped."""
        points = self.target.unconstrained(values)
        sound = np.array([self._newton(*pair) for pair in zip(points, expected, strict=True)])
        return np.where(sound[:, None], np.where(self.closed, values, self.target.values(points)), np.nan)

    def heights(self, points: np.ndarray, expected: Expectations) -> np.ndarray:
        """The log density given these counts, less a constant."""
        normals = expected_logs(expected.moments, *self.normals.arguments(self.target.values(points)))
        return np.nan_to_num(self._density(points, expected.counts)[0] + normals, nan=-np.inf, neginf=-np.inf)

    def quadratic(self, point: np.ndarray, expected: Expectations) -> Quadratic | None:
        """The local quadratic, or None where it is not finite. The normal rows add their Fisher information."""
        free = self.free
        weights, centres, variances = expected.moments
        nudges = NUDGE * np.maximum(np.abs(point[free]), 1)
        around = np.tile(point, (1 + 2 * len(free), 1))
        around[1:, free] += np.vstack([np.diag(nudges), -np.diag(nudges)])

        def slopes(found: np.ndarray) -> np.ndarray:
            return (found[1 : 1 + len(free)] - found[1 + len(free) :]) / (2 * nudges[:, None])

        gradients = self._density(around, expected.counts, len(point))[1][:, free]
        means, stds = self.normals.arguments(self.target.values(around))
        by_mean, by_std = slopes(means) / stds[0], slopes(np.log(stds))
        scores = (centres - means[0]) / stds[0]
        squares = variances / stds[0] ** 2 + scores**2
        gradient = gradients[0] + by_mean @ (weights * scores) + by_std @ (weights * (squares - 1))
        curvature = (by_mean * weights) @ by_mean.T - slopes(gradients)
        curvature += (by_std * 2 * weights * np.maximum(squares, 1)) @ by_std.T
        if not np.isfinite(curvature.sum() + gradient.sum()):
            return None
        scales = 1 / np.sqrt(np.abs(np.diag(curvature)) + 1e-300)
        roots, axes = np.linalg.eigh((curvature + curvature.T) / 2 * np.outer(scales, scales))
        factor = scales[:, None] * axes / np.sqrt(np.maximum(np.abs(roots), 1e-10))
        step = factor @ (factor.T @ gradient)
        step /= max(np.abs(step @ by_std).max(initial=0) / LONGEST_STEP, 1)
        return Quadratic(step, step @ gradient, factor)

    def _newton(self, point: np.ndarray, expected: Expectations) -> bool:
        """Climb in place by Newton's method, with a line search. Gives False if it is stuck."""
        shares = np.append(0, 0.25 ** np.arange(12))[:, None]
        negligible = GAIN * (1 + expected.moments[0].sum() + expected.counts.sum())
        for _ in range(NEWTON_STEPS if len(self.free) else 0):
            if (found := self.quadratic(point, expected)) is None:
                return False
            if found.promise < negligible:
                point[self.free] += found.step if found.promise < FLAT and np.abs(found.step).max() < 1 else 0
                return True
            tried = np.tile(point, (len(shares), 1))
            tried[:, self.free] += shares * found.step
            if not (best := self.heights(tried, expected).argmax()):
                return bool(found.promise < FLAT)
            point[:] = tried[best]
        return True

    def starts(self) -> np.ndarray:
        """Each row that reads a measured child is fitted to a band of its values, and the Dirichlets are random."""
        space, chain, random = self.space, self.flows.chain, self.random
        values = self.target.values(initial_points(self.target, STARTS, random, False))
        drawn = np.exp(space.dirichlet(np.tile(2 + space.mode_powers, (len(values), 1)), random))
        values = np.where(self.closed, drawn, values)
        bands = []
        for name, uses in chain.uses.items():
            table = chain.network.conditionals[name]
            if name in uses.values and isinstance(table, Table):
                known = np.sort(chain.readings.values.get(column_of(space.declared, name), np.zeros(0)))
                known = known[~np.isnan(known)]
                ranks = known.searchsorted(uses.values[name]) + known.searchsorted(uses.values[name], "right")
                bands.append((name, table, uses.configurations, ranks[:, None] / max(2 * len(known), 1)))
        rows = list(dict.fromkeys(row for _, table, _, _ in bands for row in table.uncertain.values()))
        expected = []
        for start, means in enumerate(self.normals.arguments(values)[0]):
            evenly = (random.permutation(len(rows)) + 0.5) / max(len(rows), 1)
            places = dict(zip(rows, random.random(len(rows)) if start % 2 else evenly, strict=True))
            width = NARROWEST_BAND * (WIDEST_BAND / NARROWEST_BAND) ** random.random()
            counts = {}
            for name, table, configurations, ranks in bands:
                centres = np.zeros(table.numbers.size + 1)
                centres[list(table.uncertain)] = [places[row] for row in table.uncertain.values()]
                weights = 1e-4 + np.exp(-(((ranks - centres[configurations]) / width) ** 2))
                counts[name] = (weights * (configurations >= 0))[..., None]
            centres = self.normals.moments(counts, means)[1]
            expected.append(
                Expectations(self.flows.slot_counts(counts), self.normals.moments(counts, centres))
            )
        informed = any(each.counts.any() or each.moments.any() for each in expected)
        return self._climbed(values, expected) if informed else values


def baum_welch(
    estep: SliceEStep,
    labels: Labels,
    random: np.random.Generator,
    iterations: int | None,
    start: np.ndarray | None = None,
) -> PointEstimate | None:
    """Find the mode. Gives None if no start leads to a finite density."""
    space = estep.space
    refuse_constraints(space)
    with np.errstate(all="ignore"):
        steps = BaumWelch(estep, labels, random)
        starts = steps.starts() if start is None else start[None]
        ascent = ascend(starts, steps.expect, steps.maximise, iterations)
        if ascent.objectives[-1] == -np.inf:
            return None
        conjugate = np.exp(space.log_means(ascent.expected.counts[None]))[0]
    result = PointEstimate(space, ascent.point, np.where(steps.closed, conjugate, ascent.point))
    result.report(ascent.objectives, ascent.converged)
    if steps.dropped:
        result.notes.append(
            "Some starts found no maximum, as when a std shrinks onto one value, and were dropped."
        )
    return result
