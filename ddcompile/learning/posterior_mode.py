"""The posterior's mode for parameters of any kind, by L-BFGS on the data circuit's gradient."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.learning.conjugacy import conjugate_components
from ddcompile.learning.em import MOST_ITERATIONS, STARTS, PointEstimate, refuse_constraints
from ddcompile.learning.initial_points import initial_points
from ddcompile.learning.labels import Labels
from ddcompile.learning.mode_jumping import ModeJumping
from ddcompile.learning.multistart import multimodal
from ddcompile.learning.target import BLOCK, Target
from ddcompile.progress import progress

MOST_ROUNDS = 8  # of climbing, each with new scales and the best states of the discrete parameters
BETTER = 1e-4  # nats by which another state must win, which is more than two climbs to one maximum differ by
GAIN = 1e-7  # nats that a Newton step along any one coordinate may still promise
NUDGE = 1e-5  # of a coordinate, relative to its scale, at which its curvature is measured


class _Climb(NamedTuple):
    """`gains` is what each coordinate still promises."""

    point: np.ndarray
    objectives: list[float]
    gains: np.ndarray

    @property
    def converged(self) -> bool:
        return bool((self.gains < GAIN).all())


def posterior_mode(
    estep: EStep, labels: Labels, random: np.random.Generator, iterations: int | None
) -> PointEstimate:
    """A true maximum is preferred to a point where the density grows without bound."""
    space = estep.space
    refuse_constraints(space)
    estep.refuse_impossible()
    target = Target(estep, mode=True)
    jumping = ModeJumping(target, labels, random)
    limit = iterations or MOST_ITERATIONS
    climbs = []
    with np.errstate(all="ignore"):
        starts = initial_points(target, STARTS if multimodal(estep) else 1, random, True)
        with progress("Finding the mode", len(starts)) as advance:
            for start in starts:
                climbs.append(_climb(target, jumping, start, limit))
                advance(1)
        best = max(climbs, key=lambda climb: (climb.converged, climb.objectives[-1]))
        best = _profiled(target, jumping, best, limit)
    values = target.values(best.point[None])

    result = PointEstimate(space, values[0], _means(estep, values))
    result.report(best.objectives, best.converged, "a log density")
    if not best.converged:
        name = space.names[space.owners[target.coordinates.owners[best.gains.argmax()]]]
        result.notes.append(
            f"The density still rises with {name}, and may have no maximum. Learn with method='auto' instead."
        )
    return result


def _means(estep: EStep, values: np.ndarray) -> np.ndarray:
    """A Dirichlet that is only drawn from has its mean given the expected counts, as in EM. Others keep the mode."""
    space = estep.space
    if space.selection is not None:  # The recorded cases' counts are not all.
        return values[0]
    counts = estep.statistics.counts + estep.hidden.complete(space.log_slots(values), None)[1]
    return np.where(conjugate_components(estep), np.exp(space.log_means(counts)), values)[0]


def _climb(
    target: Target, jumping: ModeJumping, point: np.ndarray, limit: int, held: int | None = None
) -> _Climb:
    from scipy.optimize import minimize

    real = target.coordinates.continuous
    objectives = [float(target.log_density(point[None])[0])]
    scales = np.ones(real)
    gains = np.zeros(real)

    def placed(shifts: np.ndarray) -> np.ndarray:
        return np.append(point[:real] + scales * shifts, point[real:])

    def loss(shifts: np.ndarray) -> tuple[float, np.ndarray]:
        (density,), (gradient,) = target.gradient(placed(shifts)[None])
        if np.isfinite(density + gradient.sum()):
            return -density, -gradient * scales
        return 1 + abs(objectives[-1]) - objectives[-1], np.zeros(real)  # The line search needs a number.

    for _ in range(MOST_ROUNDS):
        if real:
            found = minimize(
                loss,
                np.zeros(real),
                jac=True,
                method="L-BFGS-B",
                callback=lambda intermediate_result: objectives.append(-float(intermediate_result.fun)),
                options={"maxiter": limit + 1 - len(objectives), "ftol": 1e-15, "gtol": 1e-9},
            )
            point = placed(found.x)
        moved = _best_states(target, jumping.favoured(point[None])[0], held)
        settled = np.array_equal(moved, point)
        if not settled:
            objectives.append(float(target.log_density(moved[None])[0]))
        point = moved
        gradient = target.gradient(point[None])[1][0]
        curvatures = _curvatures(target, point, gradient, scales)
        gains = np.nan_to_num(gradient**2 / np.maximum(2 * curvatures, np.abs(gradient) + GAIN), nan=np.inf)
        if (settled and (gains < GAIN).all()) or len(objectives) > limit:
            break
        scales = np.where(curvatures > 1e-8, curvatures**-0.5, scales)
    return _Climb(point, objectives, gains)


def _profiled(target: Target, jumping: ModeJumping, best: _Climb, limit: int) -> _Climb:
    """Pattern search on the profile density of each discrete parameter: it is held, and the others climb anew.

    Along a ridge, such as that of a binomial's n and p, no parameter can move alone.
    """
    coordinates = target.coordinates
    improved = best.converged
    while improved:
        improved = False
        for at, parameter in enumerate(coordinates.discrete, coordinates.continuous):
            strides = [-1, 1]
            while strides:
                point = best.point.copy()
                point[at] += (stride := strides.pop())
                if (
                    not 0 <= point[at] < len(parameter.values)
                    or target.log_density(point[None])[0] == -np.inf
                ):
                    continue
                trial = _climb(target, jumping, point, limit, held=at)
                if trial.converged and trial.objectives[-1] > best.objectives[-1] + BETTER:
                    if len(best.objectives) > limit:
                        return best._replace(gains=1.0 * (np.arange(target.dimension) == at))
                    best = trial._replace(objectives=[*best.objectives, trial.objectives[-1]])
                    strides = [2 * stride]
                    improved = True
    return best


def _curvatures(target: Target, point: np.ndarray, gradient: np.ndarray, scales: np.ndarray) -> np.ndarray:
    curvatures = np.empty(len(scales))
    for first in range(0, len(scales), BLOCK):
        at = np.arange(first, min(first + BLOCK, len(scales)))
        points = np.tile(point, (len(at), 1))
        points[at - first, at] += NUDGE * scales[at]
        curvatures[at] = (gradient[at] - target.gradient(points)[1][at - first, at]) / (NUDGE * scales[at])
    return curvatures


def _best_states(target: Target, point: np.ndarray, held: int | None) -> np.ndarray:
    """Put each discrete coordinate but the `held` one in its best state, given all else: iterated conditional modes."""
    point = point.copy()
    for at in range(target.coordinates.continuous, target.dimension):
        if at != held:
            point[at] = target.by_state(point, at).argmax()
    return point
