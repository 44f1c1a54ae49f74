"""Variances and covariances, from one sweep down the network that holds only what is still needed.

A root has axes (variable, noise), and its product with its own transpose is the variables' covariance.
Working with roots keeps the variance of a small difference between two widely spread variables.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import scipy

from ddcompile.gaussian.system import ROUNDING, Indices, System, dense_rows, finite, row_entries, sparse_rows

CHUNK = 64  # variables per dense step


def marginal_stds(system: System, targets: Indices) -> np.ndarray:
    stds = np.zeros(len(system))
    for chunk, root, slots in _sweep(system, targets):
        stds[chunk] = lengths(root[slots[chunk]])
    return finite(stds[targets])


def covariance_roots(system: System, groups: Sequence[Indices]) -> Iterator[tuple[int, np.ndarray]]:
    """Each group's number and its root, in no particular order."""
    # A child of the whole group keeps its members together until the sweep reaches it.
    watched = system.extended(sparse_rows(groups, [np.zeros(len(group)) for group in groups], len(system)))
    for chunk, root, slots in _sweep(watched, np.arange(len(system), len(watched))):
        for number in (chunk[chunk >= len(system)] - len(system)).tolist():
            yield number, finite(root[slots[groups[number]]])


def lengths(root: np.ndarray) -> np.ndarray:
    """The length of each row, without squares that could overflow."""
    scale = np.abs(root).max(axis=-1, initial=1e-300)
    with np.errstate(all="ignore"):
        return scale * np.linalg.norm(root / scale[..., None], axis=-1)


def _schedule(system: System, targets: Indices) -> np.ndarray:
    """The targets and their ancestors, parents first, with short branches finished before long ones."""
    heights = system.heights(targets)
    counts = np.diff(system.weights.indptr)
    children = system.weights.T.tocsr()
    sources = counts == 0
    owners = np.repeat(np.arange(len(system)), counts)
    waiting = np.bincount(owners[~sources[system.weights.indices]], minlength=len(system))
    waiting[heights < 0] = -1
    ready = np.flatnonzero((waiting == 0) & ~sources)
    stack = ready[np.argsort(heights[ready], kind="stable")].tolist()
    order: list[int] = []
    while stack:
        parents = row_entries(system.weights, i := stack.pop())[0]
        order += (*parents[sources[parents]].tolist(), i)  # A source waits for its first child.
        sources[parents] = False
        below = row_entries(children, i)[0]
        waiting[below] -= 1
        stack += sorted(below[waiting[below] == 0].tolist(), key=heights.item, reverse=True)
    return np.append(np.array(order, dtype=int), np.flatnonzero(sources & (heights >= 0)))


def _sweep(system: System, targets: Indices) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Chunks of variables, each with a root that covers it and its parents, and their rows in that root."""
    order = _schedule(system, targets)
    steps = np.full(len(system), -1)
    steps[order] = np.arange(len(order)) // CHUNK
    last = steps.copy()
    np.maximum.at(last, system.weights.indices, np.repeat(steps, np.diff(system.weights.indptr)))
    ends = np.bincount(last[order], minlength=1)
    widths = np.cumsum(np.bincount(steps[order], minlength=1)) - ends.cumsum() + ends
    width, widest = int(widths.max()), widths.argmax()
    blamed = np.flatnonzero((steps >= 0) & (steps <= widest) & (last >= widest))
    system.afford(4 * width * min(2 * width, len(order)), "too many variables are correlated at once", blamed)

    live = order[:0]
    root = np.zeros((0, 0))
    slots = np.zeros(len(system), dtype=int)
    for step, start in enumerate(range(0, len(order), CHUNK)):
        chunk = order[start : start + CHUNK]
        known, live = len(live), np.append(live, chunk)
        slots[live] = np.arange(len(live))
        weights = dense_rows(system.weights, chunk, slots, len(live))
        stds = system.stds[chunk]
        used = np.flatnonzero(weights[:, :known].any(axis=0))
        with np.errstate(all="ignore"):
            inputs = np.hstack([weights[:, used] @ root[used], np.diag(stds)[:, stds > 0]])
            rows = scipy.linalg.solve_triangular(
                -weights[:, known:], inputs, lower=True, unit_diagonal=True, check_finite=False
            )
            if not stds.all():  # An exact variable whose terms cancel is a constant.
                sizes = lengths(rows)
                terms = np.abs(weights[:, used]) @ lengths(root[used]) + np.abs(weights[:, known:]) @ sizes
                rows[(stds == 0) & (sizes < ROUNDING * terms)] = 0
        grown = np.zeros((len(live), rows.shape[1]))
        grown[:known, : root.shape[1]], grown[known:] = root, rows
        yield chunk, grown, slots
        kept = last[live] > step
        live, root = live[kept], grown[kept]
        if root.shape[1] > 2 * len(live):
            root = np.transpose(np.linalg.qr(root.T, mode="r"))
