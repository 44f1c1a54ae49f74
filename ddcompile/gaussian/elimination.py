"""Sparse least squares by multifrontal Householder QR, a dense block of columns at a time.

The matrix has axes (equation, unknown), and full column rank. Its normal equations are never formed, and rows
are sorted and columns pivoted, so that equations of very different precision can stand side by side.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from ddcompile.gaussian.system import Indices, Sparse, dense_rows, row_entries, sparse_rows

BLOCK = 48  # Up to this many columns, one dense step costs less than several sparse ones.

Afford = Callable[[float, Indices], None]


class _Householder:
    """The factors of matrix[rows][:, columns] = Q R."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.rows = np.argsort(-np.abs(matrix).max(axis=1), kind="stable")
        (self.packed, self.scales), self.upper, self.columns = scipy.linalg.qr(
            matrix[self.rows], mode="raw", pivoting=True, check_finite=False
        )

    def apply(self, other: np.ndarray) -> np.ndarray:
        """Q' other[rows]"""
        if not other.size:
            return other
        packed = self.packed[:, : len(self.scales)]
        work = 64 * other.shape[1] + 4160
        return scipy.linalg.lapack.dormqr("L", "T", packed, self.scales, other[self.rows], work)[0]


class _Front(NamedTuple):
    """Rows of the matrix and what earlier steps left are solved for `frontal`; `rest` shortens what is left."""

    rows: np.ndarray
    earlier: list[int]
    frontal: np.ndarray
    first: _Householder
    rest: _Householder | None
    kept: int


class Elimination:
    """R as equations, x = weights x + scales * (Q' b), in which `order` lists parents before children."""

    def __init__(self, matrix: Sparse, unknowns: np.ndarray, afford: Afford) -> None:
        self.size = size = matrix.shape[1]
        blocks = _blocks(matrix, unknowns, afford)
        block_of, slots = np.full(size, len(blocks)), np.zeros(size, dtype=int)
        for number, (frontal, _) in enumerate(blocks):
            block_of[frontal] = number
        homes = np.full(matrix.shape[0], len(blocks))
        np.minimum.at(
            homes, np.repeat(np.arange(len(homes)), np.diff(matrix.indptr)), block_of[matrix.indices]
        )
        *members, self.idle = np.split(
            np.argsort(homes, kind="stable"),
            np.bincount(homes, minlength=len(blocks))[: len(blocks)].cumsum(),
        )
        floats = 0
        for (frontal, shared), rows in zip(blocks, members, strict=True):
            width = len(frontal) + len(shared)
            afford(floats := floats + 3 * width * (width + len(rows)), frontal)

        self.steps: list[_Front] = []
        self.scales = np.zeros(size)
        parents, weights = [np.zeros(0)] * size, [np.zeros(0)] * size
        passed: dict[int, list[tuple[int, np.ndarray, np.ndarray]]] = {}
        for number, ((frontal, shared), rows) in enumerate(zip(blocks, members, strict=True)):
            count, width = len(frontal), len(frontal) + len(shared)
            slots[frontal], slots[shared] = np.arange(count), np.arange(count, width)
            arrivals = passed.pop(number, [])
            afford(floats + 3 * width * sum(len(left) for _, _, left in arrivals), frontal)
            parts = [dense_rows(matrix, rows, slots, width)]
            for _, columns, left in arrivals:
                parts.append(np.zeros((len(left), width)))
                parts[-1][:, slots[columns]] = left
            front = np.vstack(parts)
            first = _Householder(front[:, :count])
            upper, left = np.split(first.apply(front[:, count:]), [count])
            frontal, rest = frontal[first.columns], None
            if len(left) > len(shared) > 0:
                rest = _Householder(left)
                left = rest.upper[:, np.argsort(rest.columns)]
            if len(shared):
                passed.setdefault(int(block_of[shared].min()), []).append((number, shared, left))
            kept = len(left) if len(shared) else 0
            self.steps.append(_Front(rows, [source for source, _, _ in arrivals], frontal, first, rest, kept))
            self.scales[frontal] = 1 / first.upper.diagonal()
            solved = np.hstack([first.upper, upper]) * -self.scales[frontal, None]
            columns = np.append(frontal, shared)
            for k, i in enumerate(frontal.tolist()):
                parents[i], weights[i] = columns[k + 1 :], solved[k, k + 1 :]
        self.weights = sparse_rows(parents, weights, size)
        self.weights.eliminate_zeros()
        self.order = np.concatenate([unknowns[:0], *(step.frontal for step in self.steps)])[::-1]

    def solve(self, targets: np.ndarray) -> tuple[np.ndarray, float]:
        """The intercepts of the equations, and the least sum of squares."""
        intercepts, passed = np.zeros(self.size), list[np.ndarray]()
        squares = float((targets[self.idle] ** 2).sum())
        for rows, earlier, frontal, first, rest, kept in self.steps:
            vector = first.apply(np.concatenate([targets[rows], *(passed[i] for i in earlier)])[:, None])
            intercepts[frontal] = vector[: len(frontal), 0]
            left = (rest.apply(vector[len(frontal) :]) if rest else vector[len(frontal) :])[:, 0]
            passed.append(left[:kept])
            squares += float(left[kept:] @ left[kept:])
        return intercepts * self.scales, squares


def _blocks(matrix: Sparse, unknowns: np.ndarray, afford: Afford) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each block's frontal columns and the later ones that it touches, by least degree until all is dense."""
    counts = np.diff(matrix.indptr).astype(float)
    if len(unknowns) <= max(BLOCK, 4 * counts.max(initial=0)):
        return [(unknowns, unknowns[:0])] if len(unknowns) else []
    edges = min(counts @ counts, len(unknowns) ** 2)
    afford(8 * edges, row_entries(matrix, int(counts.argmax()))[0])
    links = (matrix.T.astype(bool) @ matrix.astype(bool)).tocsr()
    near = {i: set(row_entries(links, i)[0].tolist()) - {i} for i in unknowns.tolist()}
    heap = sorted((len(others), i) for i, others in near.items())
    later: dict[int, set[int]] = {}
    while len(near) > BLOCK:
        degree, i = heapq.heappop(heap)
        if i not in near or degree != len(near[i]):
            continue
        if 4 * degree >= len(near):
            break
        later[i] = others = near.pop(i)
        for j in others:
            edges -= len(near[j])
            near[j] |= others
            near[j] -= {i, j}
            edges += len(near[j])
            heapq.heappush(heap, (len(near[j]), j))
        afford(8 * edges, [i])

    rank = {i: position for position, i in enumerate(later)}
    owned = {i: [i] for i in later}
    blocks = []
    for i, others in later.items():
        frontal = owned.pop(i)
        parent = min(others & rank.keys(), key=rank.__getitem__, default=None)
        if parent is not None and (
            len(frontal) + len(owned[parent]) <= BLOCK
            or len(others) >= 0.8 * (len(owned[parent]) + len(later[parent]))
        ):
            owned[parent] += frontal
        else:
            blocks.append((np.array(frontal), np.array(sorted(others), dtype=int)))
    return [*blocks, (np.array(list(near)), unknowns[:0])]
