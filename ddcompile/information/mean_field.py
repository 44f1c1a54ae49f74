"""Naive mean field, by coordinate ascent. It reads p's tables alone, so p's treewidth does not matter.

Beliefs have axes (start, state), with every variable's states end to end. Variables that share no table are
updated together, and so are tables of one shape. A score's last axis holds the expected finite log weight, and then
the expected number of zeros met. An update keeps to the states that meet the fewest zeros, so from a start within
p's support it stays there.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from ddcompile.lowering.terms import Term

TOLERANCE = 1e-10  # on the change in any probability over a sweep
TRIAL_SWEEPS = 30  # after which only the best start goes on
MOST_SWEEPS = 3_000
NEGLIGIBLE = 1e-30  # a smaller belief is dropped, so that its product with others cannot underflow


def softmax_within_support(scores: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """For scores with axes (..., state, 2), a distribution over each run of states that begins at one of `starts`."""
    lengths = np.diff(starts, append=scores.shape[-2])

    def spread(reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
        return np.repeat(reduce.reduceat(values, starts, axis=-1), lengths, axis=-1)

    zeros = scores[..., 1]
    logs = np.where(zeros <= spread(np.minimum, zeros) * (1 + 1e-9), scores[..., 0], -np.inf)
    weights = np.exp(logs - spread(np.maximum, logs))
    weights[weights < NEGLIGIBLE] = 0
    return weights / spread(np.add, weights)


def with_zeros(logs: np.ndarray) -> np.ndarray:
    """Logarithms as scores."""
    return np.stack([np.where(logs > -np.inf, logs, 0), logs == -np.inf], axis=-1)


class _Batch(NamedTuple):
    """`scores` has axes (table, *others, updated, 2).

    `others` and `updated` give each axis's (table, state) in the beliefs.
    """

    scores: np.ndarray
    others: list[np.ndarray]
    updated: np.ndarray

    def expected(self, beliefs: np.ndarray) -> np.ndarray:
        """Axes: start, table, updated state, 2."""
        scores = self.scores[None]
        for states in self.others:
            scores = beliefs[:, states][:, :, None] @ scores.reshape(len(scores), *states.shape, -1)
        return scores.reshape(len(scores), *self.updated.shape, 2)


class _Colour(NamedTuple):
    """Variables that share no table: their states, where each one's begin among those, and their tables."""

    states: np.ndarray
    starts: np.ndarray
    batches: list[_Batch]
    places: np.ndarray  # among `states`, of each updated state of each batch


class MeanField:
    def __init__(self, sizes: Sequence[int], terms: Sequence[Term]) -> None:
        self.bounds = np.append(0, np.cumsum(sizes)).astype(np.intp)
        colours = _colouring(len(sizes), terms)
        kinds: dict[tuple[object, ...], list[Term]] = defaultdict(list)
        for scope, logs in terms:
            for variable in scope:
                axes = sorted(range(len(scope)), key=lambda axis: (scope[axis] == variable, logs.shape[axis]))
                moved = Term(tuple(scope[axis] for axis in axes), logs.transpose(axes))
                kinds[colours[variable], moved.values.shape].append(moved)
        batches = defaultdict(list)
        for (colour, _), alike in kinds.items():
            scopes = np.array([t.scope for t in alike])
            logs = np.stack([t.values for t in alike])
            states = [
                self.bounds[variables, None] + np.arange(n)
                for variables, n in zip(scopes.T, logs.shape[1:], strict=True)
            ]
            batches[colour].append(_Batch(np.ascontiguousarray(with_zeros(logs)), states[:-1], states[-1]))
        self.colours = []
        for colour in sorted(set(colours)):
            members = np.equal(colours, colour)
            coloured = np.flatnonzero(np.repeat(members, sizes))
            targets = np.concatenate([coloured[:0], *(batch.updated for batch in batches[colour])], axis=None)
            starts = np.searchsorted(coloured, self.bounds[:-1][members])
            self.colours.append(
                _Colour(coloured, starts, batches[colour], np.searchsorted(coloured, targets))
            )

    def _sweep(self, beliefs: np.ndarray) -> float:
        """Update every variable once, and return the largest change."""
        count, before = len(beliefs), beliefs.copy()
        for states, starts, batches, places in self.colours:
            pieces = np.empty((count, len(places), 2))
            ends = itertools.accumulate(batch.updated.size for batch in batches)
            for batch, end in zip(batches, ends, strict=True):
                pieces[:, end - batch.updated.size : end] = batch.expected(beliefs).reshape(
                    -1, batch.updated.size, 2
                )
            scores = np.zeros((count, len(states), 2))
            np.add.at(scores.swapaxes(0, 1), places, pieces.swapaxes(0, 1))
            beliefs[:, states] = softmax_within_support(scores, starts)
        return float(np.abs(beliefs - before).max(initial=0))

    def _losses(self, beliefs: np.ndarray) -> np.ndarray:
        """For each start, KL less ln of p's total weight, and the expected number of zeros met."""
        losses = np.zeros((len(beliefs), 2))
        for colour in self.colours:
            for batch in colour.batches:
                met = beliefs[:, batch.updated, None] * batch.expected(beliefs)
                losses += met.sum(axis=(1, 2)) * [-1, 1] / (1 + len(batch.others))
        losses[:, 0] -= entr(beliefs).sum(axis=1)
        return losses

    def ascend(self, beliefs: np.ndarray) -> tuple[list[np.ndarray], bool]:
        """The marginals that the best of these starts leads to, and whether they converged within p's support."""
        beliefs, change = beliefs.copy(), np.inf
        for sweeps in (TRIAL_SWEEPS, MOST_SWEEPS):
            for _ in range(sweeps):
                if (change := self._sweep(beliefs)) <= TOLERANCE:
                    break
            losses = self._losses(beliefs)
            best = np.lexsort(np.round(losses.T, 12) + [[0], [1]] * (losses.T[1] > 0))[0]
            beliefs, inside = beliefs[best : best + 1], losses[best, 1] == 0
        marginals = [beliefs[0, start:stop] for start, stop in itertools.pairwise(self.bounds.tolist())]
        return marginals, bool(inside and change <= TOLERANCE)


def _colouring(count: int, terms: Sequence[Term]) -> list[int]:
    """For each variable, the least colour that no earlier neighbour has."""
    neighbours: list[set[int]] = [set() for _ in range(count)]
    for scope, _ in terms:
        for variable in scope:
            neighbours[variable].update(scope)
    colours: list[int] = []
    for variable, around in enumerate(neighbours):
        taken = {colours[other] for other in around if other < variable}
        colours.append(next(colour for colour in itertools.count() if colour not in taken))
    return colours
