"""The CPU's kernel: the passes over a range of rows, one at a time or WIDTH at a time.

`evidence_states`, `weights`, `results` and `picks` have axes (item, row). Weights that all rows share have one
column per lane. `products` is the address of `engine.products.multiply`, or zero for a program with no large step,
which so never waits for that to compile.
"""

from __future__ import annotations

import numpy as np

from ddcompile.engine.jit import inlined, kernel, part
from ddcompile.engine.lanes import WIDTH, get, get_window, put, put_window
from ddcompile.engine.linking import call_at
from ddcompile.engine.passes import load, read, seed, trace
from ddcompile.engine.program import (
    DOWNWARD,
    LOGARITHMS,
    MAXIMISE,
    PRODUCT_WORK,
    SCALED,
    STRIDED,
    TRACE,
    UPWARD,
    WITHOUT_STEPS,
    Program,
)
from ddcompile.engine.steps import Step, add_terms, at, contract, rescale, row_terms, share_of, tile_origin


@part
def _slide(step: Step, offsets: np.ndarray, values: np.ndarray, share: int, shares: int) -> None:
    """A convolution for one row, with the lanes running along it: 2 * WIDTH neighbouring entries at a time.

    Their common terms are summed in registers, and each entry's few other terms one by one.
    """
    rows, moving = step.row_count, 0 if step.left_shift else 1
    for tile in range(step.size // rows * step.chunk_count):
        block, chunk = divmod(tile, step.chunk_count)
        origin, out = tile_origin(step, offsets, block, chunk), step.out + block * rows
        for row in range(2 * WIDTH * share, rows, 2 * WIDTH * shares):
            end = min(row + 2 * WIDTH, rows)
            for entry in range(row, row if chunk else end):
                put(values, out + entry, 0.0)
            head = row_terms(step, offsets, origin, row, True)
            tail = row_terms(step, offsets, origin, end - 1, True)
            first, last = max(head[2], tail[2]), min(head[3], tail[3])
            if first < last and end - row == 2 * WIDTH:
                near, far = get_window(values, out + row), get_window(values, out + row + WIDTH)
                taps, windows = head[1 - moving], head[moving]
                for term in range(first, last, 2):
                    tap = get(values, taps + at(offsets, term + 1 - moving))
                    window = windows + at(offsets, term + moving)
                    near = near + get_window(values, window) * tap
                    far = far + get_window(values, window + WIDTH) * tap
                put_window(values, out + row, near)
                put_window(values, out + row + WIDTH, far)
            else:
                first = last = step.terms
            for entry in range(row, end):
                left, right, start, stop = row_terms(step, offsets, origin, entry, True)
                total = get(values, out + entry)
                total = add_terms(total, values, offsets, (left, right, start, min(first, stop)), 0)
                total = add_terms(total, values, offsets, (left, right, max(last, start), stop), 0)
                put(values, out + entry, total)


@inlined
def _multiplied(
    step: Step, offsets: np.ndarray, values: np.ndarray, share: int, shares: int, products: int, task: int
) -> bool:
    """Do a share of a step as matrix products, if that is the quicker way."""
    if (
        values.ndim == 2
        or not products
        or step.work < PRODUCT_WORK
        or step.kind != STRIDED
        or task & LOGARITHMS
    ):
        return False
    return call_at(products, (step, offsets, values, share, shares, task & MAXIMISE | step.maximise)) > 0


@part
def run_steps(
    steps: np.ndarray,
    offsets: np.ndarray,
    values: np.ndarray,
    share: int,
    shares: int,
    upward: bool,
    products: int,
    task: int,
) -> None:
    """Do one share of each step. Of several shares, a last and empty one rescales the result."""
    for number in range(len(steps)):
        step = steps[number]
        if share < shares:
            if values.ndim == 1 and step.sliding and not (task & (MAXIMISE | LOGARITHMS) or step.maximise):
                _slide(step, offsets, values, share, shares)
            elif not _multiplied(step, offsets, values, share, shares, products, task):
                start, stop = (0, step.size) if shares == 1 else share_of(step, share, shares)
                contract(step, offsets, values, start, stop, task)
        if task & SCALED and (shares == 1 or share == shares):
            rescale(step, values, upward)


@kernel
def run(
    program: Program,
    values: np.ndarray,
    chosen: np.ndarray,
    evidence_states: np.ndarray,
    weights: np.ndarray,
    results: np.ndarray,
    picks: np.ndarray,
    start: int,
    stop: int,
    key: int,
    products: int,
    task: int,
) -> None:
    """Do `task` for rows `start..stop`. Without UPWARD, the workspace must hold an upward pass."""
    steps, offsets, inputs, reads, groups, upward, nodes = program
    width, count = 1 if values.ndim == 1 else WIDTH, 0 if task & WITHOUT_STEPS else len(steps)
    for row in range(start, stop, width):
        # Numba knows `ndim` when it compiles, and keeps one side of each test on it.
        column = row if weights.shape[1] > width else 0
        here = row if values.ndim == 1 else slice(row, row + WIDTH)
        weight_columns = column if values.ndim == 1 else slice(column, column + WIDTH)
        if task & (UPWARD | DOWNWARD | WITHOUT_STEPS):
            out = results[:, here]
            if task & UPWARD:
                load(inputs, values, evidence_states[:, here], weights[:, weight_columns], 0, 1, task)
                run_steps(steps[:upward][:count], offsets, values, 0, 1, True, products, task)
            seed(steps[upward - 1], nodes - 1, values, out, task)
            if task & DOWNWARD:
                run_steps(steps[upward:][:count], offsets, values, 0, 1, False, products, task)
                for group in range(len(groups) - 1):
                    read(reads, groups[group], groups[group + 1], values, out, task)
        if task & TRACE:
            for lane in range(width):
                if results[0, row + lane if results.shape[1] > 1 else 0] > -np.inf:
                    one = values if values.ndim == 1 else values[:, lane]
                    case = row + lane
                    trace(steps[:upward], offsets, inputs, one, chosen, picks[:, case], key, case, task)
