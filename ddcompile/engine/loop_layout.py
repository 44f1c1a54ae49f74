"""The arrays that `engine.loop` runs on: a slice's program, the runs of steps, and the messages at their ends.

A *run* is some neighbouring steps of one case, and takes one SIMD lane.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ddcompile.engine.jit import inlined
from ddcompile.engine.lanes import WIDTH, Number
from ddcompile.engine.program import LOGARITHMS

# Columns of `LoopProgram.leaves`. At a step, entry i of a leaf is `weights[BASE + STRIDE * index + i]`, where the
# index is in that LINE of `indices`. A leaf whose counts are wanted gathers them in the nodes from TALLY on.
# AGAIN marks those that the way back reads.
NODE, SIZE, BASE, STRIDE, LINE, TALLY, AGAIN = range(7)
CONSTANT, BY_POSITION = -1, -2  # lines for an index that is zero, or the step's own position

# Columns of `runs`: the first step's position, its row in the results, how many steps, and its place in `messages`.
START, ROW, LENGTH, SLOT = range(4)
# The second axis of `messages`: forward into the run and out of it, then backward into it and out of it.
ENTERING, LEAVING, FUTURE, PAST = range(4)

# Lines of `places`, which has a column for each lane: the present step's position, and whatever a leaf needs of it;
# and its run's START, ROW and LENGTH. An idle lane copies the first.
POSITION, FIRST, RUN = range(3)
PLACES = RUN + 3

# Nodes from `LoopProgram.scratch` on. ENTRY is the one of the message that a trace has reached. Two messages
# follow them, forward and backward, and then the sums that `reads` makes or, in a trace, each tensor's chosen node.
LENGTHS, WEIGHTS, ENTRY, HEAD = range(4)


class LoopProgram(NamedTuple):
    """`steps` has the `upward` pass, then up to `again` those of its steps that the way back reads, then the rest.

    Entry i of the outgoing message is the node `root + order[i]`. The incoming one is `inlet_size` nodes from `inlet`.
    `width` is the size of the longer. The backward message is at `future`.
    `reads` has a line (node, derivative's node, node that sums their products). The first `reported` sums are results.
    `traced` has a line (tensor, first node) for each leaf whose picks are wanted, after the one of the inlet.
    """

    steps: np.ndarray
    offsets: np.ndarray
    leaves: np.ndarray
    order: np.ndarray
    reads: np.ndarray
    traced: np.ndarray
    upward: int
    again: int
    inlet: int
    inlet_size: int
    inlet_derivative: int
    root: int
    root_derivative: int
    width: int
    scratch: int
    future: int
    sums: int
    reported: int
    nodes: int


@inlined
def lane_count(values: np.ndarray) -> int:
    return 1 if values.ndim == 1 else WIDTH


@inlined
def cell(values: np.ndarray, node: int, lane: int) -> Any:
    """Of one lane of a node, among `cells`, which are the same memory with one axis."""
    return np.uint64(node * lane_count(values) + lane)


@inlined
def times(left: Number, right: Number, task: int) -> Number:
    return left + right if task & LOGARITHMS else left * right
