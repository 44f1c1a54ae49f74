"""The metric of Hamiltonian dynamics, from a few draws and their gradients, as nutpie estimates it.

The covariance of the draws and the inverse covariance of the gradients are both the posterior's if that is normal.
Their geometric mean is then exact for any draws that span the space, however badly they have mixed.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

MOST_DRAWS = 160  # that give directions in many dimensions, at a cost that grows with their square
MOST_DIRECTIONS = 100
ROUND = 1.3  # a direction's variance within this factor of one is left alone; twice that in many dimensions
MANY = 30  # dimensions


class Metric(NamedTuple):
    """A diagonal of `scales` with a correction of low rank: see `trajectories.Chain`."""

    scales: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray


def diagonal(scales: np.ndarray) -> Metric:
    return Metric(scales, np.zeros((0, len(scales))), np.zeros(0))


def fitted(points: np.ndarray, gradients: np.ndarray, fallback: np.ndarray) -> Metric:
    """Fit one to arrays with axes (chain, draw, coordinate). A coordinate that never moved keeps its `fallback`."""
    dimension = points.shape[2]
    both = np.stack([points, gradients])
    both = (both - both.mean(axis=2, keepdims=True)).reshape(2, points.shape[0] * points.shape[1], dimension)
    variances = np.einsum("knd,knd->kd", both, both)
    scales = (variances[0] / variances[1]) ** 0.25
    # A flat density, as between two walls, says nothing by its gradient.
    scales = np.fmin(scales, 3 * np.sqrt(variances[0] / both.shape[1]))
    known = (scales > 0) & (scales < np.inf)
    scales = np.where(known, scales, fallback)
    if dimension < 2 or not known.all():
        return diagonal(scales)

    both *= np.stack([1 / scales, scales])[:, None]
    basis = None
    if dimension > 2 * MOST_DRAWS:
        both = both[:, :: -(-both.shape[1] // MOST_DRAWS)]
        lengths, mixtures = np.linalg.eigh((stacked := both.reshape(-1, dimension)) @ stacked.T)
        kept = lengths > 1e-12 * lengths[-1]
        basis = (mixtures[:, kept] / np.sqrt(lengths[kept])).T @ stacked
        both = both @ basis.T
    covariances = both.swapaxes(1, 2) @ both / both.shape[1]
    if not np.isfinite(covariances).all():
        return diagonal(scales)
    # The ridge stands for what so few draws cannot tell.
    ratio = dimension / both.shape[1]
    covariances += min(ratio, ratio**3) * np.eye(both.shape[2])
    root, inverse_root = _powers(covariances[1], 0.5, -0.5)
    (middle,) = _powers(root @ covariances[0] @ root, 0.5)
    variances, directions = np.linalg.eigh(inverse_root @ middle @ inverse_root)
    distortions = np.abs(np.log(variances))
    chosen = np.argsort(-distortions)[
        : min(np.sum(distortions > np.log(ROUND * (1 + (dimension > MANY)))), MOST_DIRECTIONS)
    ]
    directions = directions.T[chosen] if basis is None else directions.T[chosen] @ basis
    stretches = np.sqrt(variances[chosen]) - 1
    return (
        Metric(scales, np.ascontiguousarray(directions), stretches)
        if np.isfinite(stretches).all()
        else diagonal(scales)
    )


def _powers(matrix: np.ndarray, *powers: float) -> list[np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    values = values.clip(1e-16 * values[-1])
    return [vectors * values**power @ vectors.T for power in powers]
