"""Approximate edge probabilities, by Gibbs sampling over graphs with the uniform prior.

A step draws the families of two variables together, given all the others (Goudie and Mukherjee, 2016), so it can turn
an edge round. Only the families of a wide `Candidates` around the starting graph take part.
"""

from __future__ import annotations

import math

import numpy as np

from ddcompile.engine import threads
from ddcompile.engine.jit import kernel, part
from ddcompile.structure import Graph
from ddcompile.structure.constraints import Constraints
from ddcompile.structure.families import Breadth, Candidates, Families, choice_of, matrix_of
from ddcompile.structure.links import MY_BIT, OTHER, links_of
from ddcompile.structure.scorer import Scorer

BREADTH = Breadth(pool=18, beam=24, margin=9.0)
KEPT = 1024  # families of a variable
CHAINS = 8
STEPS = 100_000  # of a chain, within the limits on its sweeps
FEWEST_SWEEPS, MOST_SWEEPS = 200, 4000
NEGLIGIBLE = 12.0  # nats below the best family that is open


def sampled_probabilities(
    scorer: Scorer, constraints: Constraints, graph: Graph, chains: int, random: np.random.Generator
) -> np.ndarray:
    """With axes (child, parent). Each chain starts from the graph."""
    count, matrix = len(graph), matrix_of(graph)
    families = Candidates(scorer, constraints, KEPT).around(matrix, BREADTH)
    starts, lines, _ = links_of(families)
    owners = np.repeat(np.arange(count), np.diff(starts))
    # Half of a variable's steps are with one of its neighbours in the graph, whose edges may turn.
    near = (matrix | matrix.T)[owners, lines[:, OTHER]]
    chances = 1 / np.diff(starts)[owners] + near / np.maximum(np.bincount(owners, near, count), 1)[owners]
    sums = np.append(0, chances.cumsum())
    sweeps = min(max(STEPS // count, FEWEST_SWEEPS), MOST_SWEEPS)
    seen = np.zeros((chains, *families.pools.shape))
    start, randoms = families.masks[np.arange(count), choice_of(families, matrix)], random.spawn(chains)

    def run(chain: int) -> None:
        scratch = np.zeros((2, count), np.int64)
        _sample(families, starts, lines, sums, start.copy(), sweeps, scratch, seen[chain], randoms[chain])

    threads.share(run, range(chains), chains)
    found = np.zeros((count, count + 1))  # The -1 that ends a pool finds the last column.
    np.put_along_axis(found, families.pools, seen.mean(axis=0) / sweeps, axis=1)
    return found[:, :-1]


@part
def _descendants(
    starts: np.ndarray, lines: np.ndarray, masks: np.ndarray, top: int, mark: int, scratch: np.ndarray
) -> None:
    """Add a mark to a variable and all its descendants."""
    marks, queue = scratch[0], scratch[1]
    queue[0] = top
    marks[top] |= mark
    done, size = 0, 1
    while done < size:
        for line in range(starts[queue[done]], starts[queue[done] + 1]):
            other = lines[line, OTHER]
            if masks[other] >> lines[line, MY_BIT] & 1 and not marks[other] & mark:
                marks[other] |= mark
                queue[size] = other
                size += 1
        done += 1


@part
def _marked(pool: np.ndarray, marks: np.ndarray, mark: int) -> int:
    mask, bit = 0, 0
    while pool[bit] >= 0:
        mask |= (marks[pool[bit]] & mark != 0) << bit
        bit += 1
    return mask


@part
def _draw(families: Families, child: int, banned: int, needed: int, random: np.random.Generator) -> tuple:
    """ln of the weight of the families with no `banned` parent and some `needed` one, and a draw. -1 needs none."""
    masks, scores = families.masks[child], families.scores[child]
    top, total, drawn, chance = -math.inf, 0.0, 0, random.random()
    for family in range(families.counts[child] if needed else 0):
        if scores[family] < top - NEGLIGIBLE:
            break
        if masks[family] & banned == 0 and (needed < 0 or masks[family] & needed):
            top = max(top, scores[family])
            weight = math.exp(scores[family] - top)
            total += weight
            # What is left of one uniform number after each choice is uniform again.
            if chance * total < weight:
                drawn, chance = masks[family], chance * total / weight
            else:
                chance = (chance * total - weight) / (total - weight)
    return top + math.log(total) if total else -math.inf, drawn


@threads.uninterrupted
@kernel
def _sample(
    families: Families,
    starts: np.ndarray,
    lines: np.ndarray,
    sums: np.ndarray,
    masks: np.ndarray,
    sweeps: int,
    scratch: np.ndarray,
    seen: np.ndarray,
    random: np.random.Generator,
) -> None:
    """Count in `seen` how often each bit of each pool is a parent. A tenth as many sweeps come first, uncounted.

    With its parents gone, each of the two may take any that do not descend from it, except that they cannot both take
    one that descends from the other.
    """
    marks = scratch[0]
    for sweep in range(-(sweeps // 10), sweeps):
        for one in range(len(masks)):
            line, last = starts[one], starts[one + 1] - 1
            if last < line:
                continue
            chance = sums[line] + random.random() * (sums[last + 1] - sums[line])
            while line < last and sums[line + 1] < chance:
                line += 1
            two = lines[line, OTHER]
            masks[one], masks[two] = 0, 0
            marks[:] = 0
            _descendants(starts, lines, masks, one, 1, scratch)
            _descendants(starts, lines, masks, two, 2, scratch)
            below, across = _marked(families.pools[one], marks, 1), _marked(families.pools[one], marks, 2)
            first, first_mask = _draw(families, one, below | across, -1, random)
            under_two, under_two_mask = _draw(families, one, below, across, random)
            below, across = _marked(families.pools[two], marks, 2), _marked(families.pools[two], marks, 1)
            second, second_mask = _draw(families, two, below | across, -1, random)
            under_one, under_one_mask = _draw(families, two, below, across, random)
            top = max(first + second, under_two + second, first + under_one)
            apart, upward = math.exp(first + second - top), math.exp(under_two + second - top)
            chance = random.random() * (apart + upward + math.exp(first + under_one - top))
            masks[one] = under_two_mask if apart <= chance < apart + upward else first_mask
            masks[two] = under_one_mask if chance >= apart + upward else second_mask
        for child in range(len(masks) if sweep >= 0 else 0):
            bit = 0
            while masks[child] >> bit:
                seen[child, bit] += masks[child] >> bit & 1
                bit += 1
