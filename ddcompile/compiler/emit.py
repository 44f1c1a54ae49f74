"""From a plan to a program whose steps use strides and shifts.

Given a state for some variables, the same plan is emitted *instantiated*: they become offsets into the leaves,
and vanish from every other tensor. `strides` has a row each for the left operand, the right one and the shift.
"""

from __future__ import annotations

import numpy as np

from ddcompile.compiler.plan import Plan
from ddcompile.compiler.tree import KEPT, LEFT, LENGTH, MAXIMISE, NONE, RELATION, RIGHT, START
from ddcompile.engine.jit import kernel, part
from ddcompile.engine.program import SHIFT, STEP, STRIDED, Program

NODE, DERIVATIVE, ENTRIES, WANTED = range(4)  # columns of `homes`, a line per tensor
SIZE, STATE, EXTENT, MARK, AXES = range(5)  # rows of `variables`, whose last column is a dummy of size one

# A tile of about this many rows and terms stays in the cache, and keeps the tables of offsets small.
TILE_ROWS = 128
TILE_TERMS = 32


@part
def _table(
    offsets: np.ndarray,
    at: int,
    columns: int,
    variables: np.ndarray,
    first: int,
    last: int,
    strides: np.ndarray,
) -> int:
    """Write the offsets of every state of AXES `first..last`, the last fastest, and return where they end."""
    count = columns
    for axis in range(first, last):
        count *= variables[EXTENT, variables[AXES, axis]]
    if at + count <= len(offsets):
        for column in range(columns):
            offsets[at + column] = 0
        span = columns
        for axis in range(last - 1, first - 1, -1):
            variable = variables[AXES, axis]
            for column in range(columns):
                stride = strides[column, variable]
                for place in range(at + span + column, at + span * variables[EXTENT, variable], columns):
                    offsets[place] = offsets[place - span] + stride
            span *= variables[EXTENT, variable]
    return at + count


@part
def _lay(
    line: np.ndarray, scopes: np.ndarray, variables: np.ndarray, strides: np.ndarray, whole: bool
) -> int:
    """Set a tensor's strides and return its slice's offset. Only the values of a leaf are stored `whole`."""
    stride, offset = 1, 0
    for place in range(line[START] + line[KEPT] - 1, line[START] - 1, -1):
        variable = scopes[place]
        strides[variable] = stride
        offset += stride * max(variables[STATE, variable], 0) if whole else 0
        stride *= variables[SIZE if whole else EXTENT, variable]
    return offset


@part
def _add_axes(
    scopes: np.ndarray, start: int, length: int, variables: np.ndarray, count: int, mark: int
) -> int:
    """Append to AXES the variables that vary and are not yet marked, and return the new count."""
    for place in range(start, start + length):
        variable = scopes[place]
        if variables[MARK, variable] != mark and variables[EXTENT, variable] > 1:
            variables[AXES, count] = variable
            count += 1
        variables[MARK, variable] = mark
    return count


@part
def _inner(variables: np.ndarray, first: int, last: int, tile: int) -> int:
    """Where the innermost axes that fill a tile begin."""
    size = 1
    while last > first and size < tile:
        size *= variables[EXTENT, variables[AXES, last - 1]]
        if size > 8 * tile and size > 4 * variables[EXTENT, variables[AXES, last - 1]]:
            break
        last -= 1
    return last


@kernel
def _schedule(
    tensors: np.ndarray,
    scopes: np.ndarray,
    variables: np.ndarray,
    homes: np.ndarray,
    steps: np.ndarray,
    leaves: int,
    nodes: int,
) -> tuple[int, int]:
    """Give each tensor and wanted derivative its nodes and its step. Returns (steps, nodes)."""
    count = 0
    for tensor in range(len(tensors)):
        line, size = tensors[tensor], 1
        for place in range(line[START], line[START] + line[KEPT]):
            size *= variables[EXTENT, scopes[place]]
        homes[tensor, ENTRIES] = size
        if line[LEFT] != NONE:
            homes[tensor, NODE] = nodes
            homes[tensor, WANTED] = homes[line[LEFT], WANTED] | homes[line[RIGHT], WANTED]
            step = steps[count]
            step.tensor, step.left_tensor, step.right_tensor = tensor, line[LEFT], line[RIGHT]
            nodes += size
            count += 1
    for number in range(count - 1, -1, -1):
        tensor, operand, other = steps[number].tensor, steps[number].left_tensor, steps[number].right_tensor
        if other < leaves or (operand >= leaves and homes[operand, ENTRIES] > homes[other, ENTRIES]):
            operand, other = other, operand
        for turn in range(2):
            if homes[operand, WANTED]:
                # Once its sibling has its derivative, a step's result is needed no more.
                if operand >= leaves and (turn == 1 or not homes[other, WANTED]):
                    homes[operand, DERIVATIVE] = homes[operand, NODE]
                else:
                    homes[operand, DERIVATIVE] = nodes
                    nodes += homes[operand, ENTRIES]
                step = steps[count]
                step.tensor, step.left_tensor, step.right_tensor = operand, tensor, other
                count += 1
            operand, other = other, operand
    homes[len(tensors) - 1, DERIVATIVE] = nodes
    return count, nodes + homes[len(tensors) - 1, ENTRIES]


@kernel
def _index(
    tensors: np.ndarray,
    scopes: np.ndarray,
    relations: np.ndarray,
    variables: np.ndarray,
    homes: np.ndarray,
    steps: np.ndarray,
    upward: int,
    strides: np.ndarray,
    offsets: np.ndarray,
) -> int:
    """Fill in each step's tables. Returns the room that they need, which `offsets` may have lacked."""
    dummy, at = variables.shape[1] - 1, 0
    for number in range(len(steps)):
        step, down = steps[number], number >= upward
        target, left, right = tensors[step.tensor], tensors[step.left_tensor], tensors[step.right_tensor]
        source = left if down else target
        for place in range(source[START], source[START] + source[LENGTH]):
            for column in range(3):
                strides[column, scopes[place]] = 0
        step.out, step.size = homes[step.tensor, DERIVATIVE if down else NODE], homes[step.tensor, ENTRIES]
        step.left = homes[step.left_tensor, DERIVATIVE if down else NODE]
        step.left += _lay(left, scopes, variables, strides[0], left[LEFT] == NONE)
        step.right = homes[step.right_tensor, NODE]
        step.right += _lay(right, scopes, variables, strides[1], right[LEFT] == NONE)
        step.maximise, step.kind = source[MAXIMISE], STRIDED if source[RELATION] == NONE else SHIFT
        kept = _add_axes(scopes, target[START], target[KEPT], variables, 0, number)

        # Of the relation's variables that the target lacks, one is solved for and one runs along the terms.
        solved, running, shift = dummy, dummy, 0
        if step.kind == SHIFT:
            relation = relations[tensors[source[RELATION], RELATION]]
            for role in range(3):
                variable = relation[role]
                if variables[EXTENT, variable] > 1 and variables[MARK, variable] != number:
                    if solved != relation[0] and variables[EXTENT, variable] > variables[EXTENT, solved]:
                        solved, variable = variable, solved
                    if variables[EXTENT, variable] > variables[EXTENT, running]:
                        running = variable
            sign = 1 if solved == relation[0] else -1
            strides[2, relation[0]], strides[2, relation[1]], strides[2, relation[2]] = -sign, sign, sign
            variables[MARK, solved] = variables[MARK, running] = number
            shift, step.direction = sign * relation[3], strides[2, running]
            step.extent = variables[EXTENT, solved]
            step.left_shift, step.right_shift = strides[0, solved], strides[1, solved]
            for column in range(2):
                strides[column, running] += step.direction * strides[column, solved]
        count = _add_axes(scopes, source[START], source[LENGTH], variables, kept, number)
        rows, terms = _inner(variables, 0, kept, TILE_ROWS), count
        if step.kind == SHIFT:
            variables[AXES, count] = running
            count += 1
            along = variables[AXES, rows]
            still = rows == kept - 1 and strides[0, along] == 0 and strides[1, along] == 0
            step.sliding = still and strides[2, along] == 1 and step.left_shift + step.right_shift == 1
        else:
            terms = _inner(variables, kept, count, TILE_TERMS)

        step.blocks = at
        step.chunks = _table(offsets, step.blocks, 3, variables, 0, rows, strides)
        step.rows = _table(offsets, step.chunks, 3, variables, kept, terms, strides)
        step.terms = _table(offsets, step.rows, 3, variables, rows, kept, strides)
        at = _table(offsets, step.terms, 2, variables, terms, count, strides)
        for place in range(step.chunks + 2, min(step.rows, len(offsets)) if shift else 0, 3):
            offsets[place] += shift
        step.chunk_count, step.row_count = (step.rows - step.chunks) // 3, (step.terms - step.rows) // 3
        step.term_count = (at - step.terms) // 2
        reach = min(step.term_count, step.extent) if step.kind == SHIFT else step.term_count
        step.work = step.size * step.chunk_count * reach
    return at


@kernel
def _list_reads(
    tensors: np.ndarray,
    scopes: np.ndarray,
    variables: np.ndarray,
    homes: np.ndarray,
    reported: np.ndarray,
    strides: np.ndarray,
    reads: np.ndarray,
) -> None:
    """For each (leaf, place in the results), write a line of three per entry in the slice."""
    at = 0
    for number in range(len(reported)):
        leaf, line = reported[number, 0], tensors[reported[number, 0]]
        offset = _lay(line, scopes, variables, strides[0], True)
        count = _add_axes(scopes, line[START], line[KEPT], variables, 0, -2 - number)
        end = _table(reads, at, 3, variables, 0, count, strides)
        for entry in range((end - at) // 3):
            place = at + 3 * entry
            reads[place + 2] = reported[number, 1] + offset + reads[place]
            reads[place + 1] = homes[leaf, DERIVATIVE] + entry
            reads[place] += homes[leaf, NODE] + offset
        at = end


def emit(
    plan: Plan, nodes: np.ndarray, inputs: np.ndarray, reported: np.ndarray, states: np.ndarray | None
) -> Program:
    """The program for leaves that start at `nodes` (whose last is their end), instantiated on `states` but for -1."""
    sizes, upward = plan.shapes.sizes, len(plan.steps)
    variables = np.full((5, len(sizes) + 1), -1)
    variables[SIZE, :-1], variables[SIZE, -1] = sizes, 1
    if states is not None:
        variables[STATE, :-1] = states
    variables[EXTENT] = np.where(variables[STATE] < 0, variables[SIZE], 1)
    homes = np.zeros((len(plan.tensors), 4), np.int64)
    homes[: plan.leaves, NODE] = nodes[:-1]
    homes[reported[:, 0], WANTED] = 1

    tensors, scopes = plan.tensors, plan.scopes
    steps = np.zeros(3 * upward, STEP)
    count, total = _schedule(tensors, scopes, variables, homes, steps, plan.leaves, nodes[-1])
    steps = steps[:count]
    strides = np.zeros((3, len(sizes) + 1), np.int64)
    room = 512 * count  # a guess; `_index` says if it needs more
    while True:
        offsets = np.empty(room, np.int32)
        variables[MARK] = -1
        room = _index(
            tensors, scopes, plan.shapes.relations, variables, homes, steps, upward, strides, offsets
        )
        if room <= len(offsets):
            break
    groups = np.concatenate([[0], homes[reported[:, 0], ENTRIES].cumsum()])
    reads = np.empty(3 * groups[-1], np.int64)
    _list_reads(tensors, scopes, variables, homes, reported, strides, reads)
    return Program(steps, offsets[:room], inputs, reads.reshape(-1, 3), groups, upward, total)
