"""The moments that a sampled posterior lacks. Draws cannot show that, but its density far beyond them does.

Rays lead outward from the most extreme draws. Where the mass per unit of ln |x| falls as a power of some component x,
that power is the order from which its moments diverge. `parameters/tails.py` decides the same on a grid.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.learning.permutations import PermutationGroup
from ddcompile.learning.target import Target
from ddcompile.model import logarithmic
from ddcompile.model.statements import Named
from ddcompile.parameters.reals import LARGEST

# ln of a ray's stretches. The first is its draw, and the rest lie past any bulk, but short of where Gammas cancel.
RAY_STEPS = np.log([1, 1e4, 1e6, 1e8])
STRAIGHT = 0.01  # nats by which a power law may bend between the last three
FAINT = -12.0  # ln of a tail's share of a moment, below which it does not show before `LARGEST`
MOST_COORDINATES = 64  # that are tried, which cost less than ten transitions each


def diverging_orders(target: Target, points: np.ndarray, interchanges: PermutationGroup) -> np.ndarray:
    """The first moment that diverges: 1, 2 or inf, with axes (lower or upper tail, component).

    `points` are draws from the posterior, with axes (draw, coordinate). Interchangeable components share their orders.
    """
    orders = np.full((2, target.space.size), np.inf)
    owners = target.coordinates.owners[: target.coordinates.continuous]
    if not len(suspects := np.flatnonzero(heavy_priors(target.space)[owners])):
        return orders
    spreads = np.ptp(target.values(points), axis=0)
    for _ in each_pooling(target):
        for rays, log_volumes in outward_rays(points, suspects):
            log_masses = target.log_density(rays.reshape(-1, target.dimension)).reshape(len(rays), -1)
            for ray, logs in zip(rays, log_masses + log_volumes, strict=True):
                if abs(np.diff(logs[1:], 2).item()) < STRAIGHT:
                    values = logarithmic.from_float(target.values(ray[1:]))
                    orders = np.minimum(orders, orders_along(values, logs[1:] - logs[0], spreads))
    return np.array([interchanges.least(tail) for tail in orders])


def each_pooling(target: Target) -> Iterator[None]:
    """Pause with the target's coordinates as they are tuned, and again with them non-centred.

    A hyperparameter's tail may show with its children held still, or only as they follow it.
    """
    settings = target.coordinates.settings
    tuned = settings.copy()
    yield
    if tuned.any():
        settings[:] = 0
        yield
        settings[:] = tuned


def infinite_moments(orders: np.ndarray, mean: float) -> tuple[float, float] | None:
    """The mean and the standard deviation of one quantity, if the `orders` of its two tails make either diverge."""
    lower, upper = orders
    if min(lower, upper) > 2:
        return None
    return math.nan if lower == 1 else math.inf if upper == 1 else float(mean), math.inf


def heavy_priors(space: ParameterSpace) -> np.ndarray:
    """Which components have a Student's t prior, or are in another's prior. Without any, all moments exist."""
    parameters = space.network.parameters.listed.values()
    students = [
        p.name for p in parameters if isinstance(p.prior, Named) and p.prior.distribution == "student_t"
    ]
    return space.marked([*students, *space.hyperparameters])


def outward_rays(points: np.ndarray, suspects: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each suspect, points with axes (ray, step, coordinate), and ln of the volume that each stands for.

    The first step is a draw. A real coordinate is stretched, alone or with the next most extreme, as separated data
    allow of two coefficients. One that is a logarithm is shifted.
    """
    steps = RAY_STEPS
    deviations = points[:, suspects] - np.median(points[:, suspects], axis=0)
    scores = np.nan_to_num(np.abs(deviations) / np.median(np.abs(deviations), axis=0))
    for place in np.argsort(-scores.max(axis=0))[:MOST_COORDINATES]:
        rays = []
        log_volumes = []
        for draw in deviations[:, place].argmin(), deviations[:, place].argmax():
            others = (other for other in np.argsort(-scores[draw]) if other != place)
            for stretched in dict.fromkeys([(place,), tuple({place, next(others, place)})]):
                rays.append(np.tile(points[draw], (len(steps), 1)))
                rays[-1][:, suspects[[*stretched]]] += np.outer(np.expm1(steps), deviations[draw, stretched])
                log_volumes.append(len(stretched) * steps)
            rays.append(np.tile(points[draw], (len(steps), 1)))
            rays[-1][:, suspects[place]] += np.sign(deviations[draw, place]) * steps
            log_volumes.append(0 * steps)
        yield np.array(rays), np.array(log_volumes)


def keeps_growing(sizes: np.ndarray) -> np.ndarray:
    """Whether logarithms, with a first axis for the stretches, are those of a power of the stretch or of more."""
    return (sizes[2] - sizes[1] > 1) & (np.diff(sizes, 2, axis=0)[0] > -STRAIGHT)


def orders_along(values: np.ndarray, log_masses: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """The first moment that diverges along one ray, with axes (lower or upper tail, quantity).

    `values` are signed logarithms, with axes (stretch, quantity). The masses are relative to that of the ray's draw.
    """
    sizes = logarithmic.log_abs(values)
    growth = sizes[2] - sizes[1]
    orders = np.full(values.shape[1], np.inf)
    for order in 2, 1:
        before, rise = np.diff(order * sizes + log_masses[:, None], axis=0)
        lasting = keeps_growing(sizes) & (rise > np.maximum(before, 0) - STRAIGHT)
        height = log_masses[2] + order * (sizes[2] - np.log(spreads))
        height += rise.clip(0) * (math.log(LARGEST) - sizes[2]).clip(0) / growth
        orders[lasting & (height > FAINT)] = order
    return np.where([values[2].real < 0, values[2].real > 0], orders, np.inf)
