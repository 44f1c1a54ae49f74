"""Crossover: the better parts of one graph, taken into another.

A *choice* gives each variable's family, by its place in the list.
"""

from __future__ import annotations

import numpy as np

from ddcompile.engine.jit import kernel, part
from ddcompile.structure.families import Families

MOST_SEEDS = 10  # of one part


def crossed_into(best: np.ndarray, others: np.ndarray, families: Families) -> float:
    """Take into `best` each part of some other choices that is better, and give the gain.

    So a chain's success in one corner of a large network is kept, whatever it lost elsewhere. A part grows from a
    *seed*: a family that is better there. It takes in the other's families along each cycle that it would make, and
    then further seeds that border on it, which may repay their cost.
    """
    return _cross_all(families, best, others, np.empty((5, len(best) + 1), np.int64))


@kernel
def _cross_all(families: Families, best: np.ndarray, others: np.ndarray, scratch: np.ndarray) -> float:
    total = 0.0
    for one in range(len(others)):
        total += _cross(families, best, others[one], scratch)
    return total


@part
def _cross(families: Families, best: np.ndarray, other: np.ndarray, scratch: np.ndarray) -> float:
    taken, trial, seeds = scratch[0], scratch[1], scratch[2]
    scratch[4] = -1
    count, total = 0, 0.0
    for variable in range(len(best)):
        trial[variable], seeds[count] = best[variable], variable
        count += families.scores[variable, other[variable]] > families.scores[variable, best[variable]]
    for seed in seeds[:count]:
        size, kept, gain, top = 0, 0, 0.0, 0.0
        for _ in range(MOST_SEEDS if trial[seed] != other[seed] else 0):
            first, size = size, _take(families, other, seed, size, scratch)
            for member in taken[first:size]:
                gain += families.scores[member, trial[member]] - families.scores[member, best[member]]
            if gain > top:
                kept, top = size, gain
            seed = _bordering(families, best, other, trial, seeds[:count])
            if seed < 0:
                break
        for place in range(size):
            member = taken[place]
            best[member] = trial[member] = other[member] if place < kept else best[member]
        total += top
    return total


@part
def _take(families: Families, other: np.ndarray, seed: int, size: int, scratch: np.ndarray) -> int:
    """Add a seed to the part, and whatever keeps the trial acyclic. Gives the part's new size."""
    taken, trial, queue, came_from = scratch[0], scratch[1], scratch[3], scratch[4]
    taken[size], trial[seed] = seed, other[seed]
    checked, size = size, size + 1
    while checked < size:
        start = taken[checked]
        member = _cycle(families, trial, start, queue, came_from)
        checked += member < 0
        while member >= 0 and member != start:
            if trial[member] != other[member]:
                taken[size], trial[member] = member, other[member]
                size += 1
            member = came_from[member]
        for place in range(queue[-1]):
            came_from[queue[place]] = -1
    return size


@part
def _bordering(
    families: Families, best: np.ndarray, other: np.ndarray, trial: np.ndarray, seeds: np.ndarray
) -> int:
    """A seed outside the part that would have a parent in it, or -1."""
    for seed in seeds:
        mask, bit = families.masks[seed, other[seed]] if trial[seed] != other[seed] else 0, 0
        while mask >> bit:
            parent = families.pools[seed, bit]
            if mask >> bit & 1 and trial[parent] != best[parent]:
                return seed
            bit += 1
    return -1


@part
def _cycle(
    families: Families, choice: np.ndarray, start: int, queue: np.ndarray, came_from: np.ndarray
) -> int:
    """The last variable of a shortest cycle up from `start`, or -1. The last of `queue` counts those reached."""
    queue[0], came_from[start] = start, start
    done, size, found = 0, 1, -1
    while done < size and found < 0:
        child = queue[done]
        mask, bit = families.masks[child, choice[child]], 0
        while mask >> bit:
            parent = families.pools[child, bit]
            if mask >> bit & 1 and parent == start:
                found = child
            elif mask >> bit & 1 and came_from[parent] < 0:
                queue[size], came_from[parent] = parent, child
                size += 1
            bit += 1
        done += 1
    queue[-1] = size
    return found
