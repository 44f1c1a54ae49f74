"""Initial points for NUTS and L-BFGS, in the target's unconstrained coordinates."""

from __future__ import annotations

import numpy as np

from ddcompile.errors import DataError
from ddcompile.learning.constraints import satisfied, unsatisfied
from ddcompile.learning.target import Target
from ddcompile.model.expressions import Component, components_of, parts
from ddcompile.model.priors import prior_arguments, prior_draws
from ddcompile.model.statements import FormulaRow, Named

REACH = 2.0  # of a start in each coordinate, as in Stan
WIDENINGS = 1, 1, 3, 0.3, 10, 0.03, 30, 1, 3, 100  # of that reach, in turn while starts are impossible
FEWEST_PROBES = 32  # draws that show where a prior lies
RETRY_WORK = 3e7  # nanoseconds for each batch of further tries
MOST_RETRIES = 4096  # points in such a batch


def initial_points(target: Target, count: int, random: np.random.Generator, wild: bool) -> np.ndarray:
    """Possible points near zero, or near the prior if that lies elsewhere. A `wild` quarter is drawn from the prior.

    There may be fewer than `count`.
    """
    found = np.zeros((0, target.dimension))
    for turn, widening in enumerate(WIDENINGS):
        tries = max(int(min(RETRY_WORK / target.tape.work, MOST_RETRIES)), count) if turn else count
        points = _scattered(target, tries, REACH * widening, random, wild or turn > 0)
        densities, gradients = target.gradient(points)
        found = np.concatenate([found, points[np.isfinite(densities + gradients.sum(axis=1))]])
        if len(found) >= count:
            break
    if len(found):
        return found[:count]
    holds = satisfied(target.space, target.values(points))
    if holds.all(axis=0).any():
        raise DataError("no values of the parameters were found that allow all the data together")
    raise unsatisfied(target.space, holds)


def _scattered(
    target: Target, count: int, reach: float, random: np.random.Generator, wild: bool
) -> np.ndarray:
    space = target.space
    coordinates = target.coordinates
    points = coordinates.scattered(max(count, FEWEST_PROBES), reach, random)
    reals = {
        name: parameter
        for name, parameter in space.network.parameters.items()
        if not (parameter.simplex or parameter.domain or name in target.collapsed)
        and not components_of(*prior_arguments(parameter))
    }
    if reals:
        values = target.values(points)
        for name, column in prior_draws(reals, len(points), random).items():
            values[:, space.position(name)] = column
        at = np.flatnonzero(space.marked(reals)[coordinates.owners])
        drawn = target.unconstrained(values)[:, at]
        drawn = np.where(np.isfinite(drawn), drawn, points[:, at])
        low, high = np.sort(drawn, axis=0)[[len(drawn) // 10, -1 - len(drawn) // 10]]
        width = high - low
        centres = np.where((2 * low - high > 0) | (2 * high - low < 0), (low + high) / 2, 0)
        points[:, at] = centres + points[:, at] * np.minimum(width / REACH, 1)
        if wild:
            points[3::4, at] = drawn[3::4]
            _at_measurements(target, points[:count:2], random)
    return points[:count]


def _at_measurements(target: Target, points: np.ndarray, random: np.random.Generator) -> None:
    """Move intercepts to measurements, in place: with a heavy-tailed row or prior, a mode may lie at any of them."""
    space = target.space
    values = target.values(points)
    for row in space.derived.values():
        if isinstance(row.rule, Named) and row.child in row.values:
            location = row.rule.arguments[1 if _heavy_tailed(row.rule) else 0]
            names = [term.name for term in parts(location, "+") if isinstance(term, Component)]
            priors = (space.network.parameters[space.network.components[name][0]].prior for name in names)
            heavy = [name for name, prior in zip(names, priors, strict=True) if _heavy_tailed(prior)]
            if names := heavy or (names if _heavy_tailed(row.rule) else []):
                shares = (np.arange(len(points)) + random.random()) / len(points)
                measurements = np.quantile(row.values[row.child], shares, method="inverted_cdf")
                positions = random.choice(list(map(space.position, names)), len(points))
                values[np.arange(len(points)), positions] = measurements
    moved = target.unconstrained(values)
    points[:] = np.where(np.isfinite(moved), moved, points)


def _heavy_tailed(law: FormulaRow | Named | None) -> bool:
    return isinstance(law, Named) and law.distribution == "student_t"
