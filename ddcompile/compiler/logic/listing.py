"""From a diagram's terms to a program of listed steps, one for the nodes of each height.

Unlike a plan's steps these form no tree, and a node may be an operand at any greater height. So offsets count from the
start of the workspace, every step has the tensor number 0, and no step can be rescaled: the program runs in logarithms.
"""

from __future__ import annotations

import numpy as np

from ddcompile.compiler.logic.formula import CircuitBuilder
from ddcompile.engine.jit import kernel
from ddcompile.engine.program import LISTED, STEP, ZERO, Program


@kernel
def _survey(triples: np.ndarray, heights: np.ndarray, wanted: np.ndarray, counts: np.ndarray) -> None:
    """Find each node's height, and whether it leads to a wanted leaf. Count its terms upward and downward.

    A node that the root does not depend on has no terms.
    """
    for term in range(len(triples)):
        node, left, right = triples[term, 0], triples[term, 1], triples[term, 2]
        heights[node] = max(heights[node], heights[left] + 1, heights[right] + 1)
        wanted[node] |= wanted[left] | wanted[right]
    live = counts[2]
    live[-1] = 1
    for term in range(len(triples) - 1, -1, -1):
        node, left, right = triples[term, 0], triples[term, 1], triples[term, 2]
        if live[node] and left != ZERO and right != ZERO:
            live[left] = live[right] = 1
            counts[0, node] += 1
            counts[1, left] += wanted[left]
            counts[1, right] += wanted[right]


@kernel
def _write(
    triples: np.ndarray,
    live: np.ndarray,
    wanted: np.ndarray,
    rank: np.ndarray,
    cursors: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """`cursors` has axes (pass, new number). A node's derivative lies as many nodes after it as there are."""
    count = cursors.shape[1]
    for term in range(len(triples)):
        node, left, right = triples[term, 0], triples[term, 1], triples[term, 2]
        if live[node] and left != ZERO and right != ZERO:
            at = cursors[0, rank[node]]
            offsets[at], offsets[at + 1] = rank[left], rank[right]
            cursors[0, rank[node]] += 2
            for _ in range(2):
                if wanted[left]:
                    at = cursors[1, rank[left]]
                    offsets[at], offsets[at + 1] = count + rank[node], rank[right]
                    cursors[1, rank[left]] += 2
                left, right = right, left


def listed(terms: CircuitBuilder, inputs: np.ndarray, reported: np.ndarray, groups: np.ndarray) -> Program:
    """`reported` has the node of each entry that the program reports, and `groups` bounds each leaf's entries."""
    triples, first = np.frombuffer(terms.triples, np.int32).reshape(-1, 3), terms.first
    heights, wanted = np.zeros(terms.count, np.int32), np.zeros(terms.count, bool)
    wanted[reported] = True
    counts = np.zeros((3, terms.count), np.int32)
    _survey(triples, heights, wanted, counts)
    live = counts[2]
    live[:first] = 1

    # A layer is the sums or the maxima of one height. The leaves are the first layer, and keep their numbers.
    layers = 2 * heights
    layers[np.frombuffer(terms.maxima, np.int32)] += 1
    order = np.flatnonzero(live)
    order = order[layers[order].astype(np.min_scalar_type(layers.max())).argsort(kind="stable")]
    layers, count = layers[order], len(order)
    rank = np.zeros(terms.count, np.int32)
    rank[order] = numbers = np.arange(count, dtype=np.int32)
    starts = np.append(0, np.flatnonzero(np.diff(layers)) + 1)
    sizes = np.diff(starts, append=count)

    # The offsets hold the numbers in order, the rows of both passes, and then their terms.
    lengths = 2 * counts[:2, order]
    rows, body = count + 1, 5 * count + 1
    ends = body + lengths.cumsum(dtype=np.int32).reshape(2, count)
    offsets = np.empty(ends[-1, -1], np.int32)
    offsets[:count] = numbers
    offsets[count] = body
    table = offsets[rows:body].reshape(2, count, 2)
    table[..., 0] = numbers - starts.repeat(sizes)
    table[..., 1] = ends
    _write(triples, live, wanted, rank, np.ascontiguousarray(ends - lengths), offsets)

    steps = np.zeros((2, len(starts)), STEP)
    steps["kind"] = LISTED
    steps["chunk_count"] = 1
    steps["size"] = sizes
    steps["maximise"][0] = layers[starts] % 2
    steps["work"] = np.add.reduceat(lengths, starts, axis=1) // 2
    steps["out"] = starts, count + starts
    steps["rows"] = rows + 2 * steps["out"]
    downward = steps[1, -2::-1] if len(reported) else steps[1, :0]
    reads = np.stack([reported, count + reported, 1 + np.arange(len(reported))], axis=1)
    both = np.concatenate([steps[0, 1:], downward])
    return Program(both, offsets, inputs, reads, groups, len(starts) - 1, 2 * count)
