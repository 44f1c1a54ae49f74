"""A slice's program in a loop over the steps, with one run of steps in each lane: the forward-backward algorithm.

The program's root is a table, the message to the next step, and one of its leaves is the message from the step before.
Forward, each step is an upward pass. Backward, it is a downward pass or a trace that starts from the root's derivative,
which is the backward message. Messages are normalised at every step, so no length underflows.
`engine.loop_layout` describes the arrays.
"""

from __future__ import annotations

import numpy as np

from ddcompile.engine.gathering import gather, put_places, scatter
from ddcompile.engine.jit import inlined, kernel, part
from ddcompile.engine.lanes import WIDTH, Number, exp, get, if_less, put, smaller
from ddcompile.engine.loop_layout import (
    AGAIN,
    BASE,
    CONSTANT,
    ENTERING,
    ENTRY,
    FIRST,
    FUTURE,
    HEAD,
    LEAVING,
    LENGTH,
    LENGTHS,
    LINE,
    NODE,
    PAST,
    POSITION,
    ROW,
    RUN,
    SIZE,
    SLOT,
    START,
    STRIDE,
    TALLY,
    WEIGHTS,
    LoopProgram,
    cell,
    lane_count,
    times,
)
from ddcompile.engine.loop_trace import trace_step
from ddcompile.engine.program import DOWNWARD, LOGARITHMS, MAXIMISE, ONE, TRACE, ZERO
from ddcompile.engine.steps import accumulate, at, contract_in


@inlined
def _inverse(values: np.ndarray, total: Number, task: int) -> Number:
    """One over the total, or zero for zero."""
    zero, one = get(values, ZERO), get(values, ONE)
    return if_less(zero, total, one - total if task & LOGARITHMS else one / total, zero)


@part
def _add_logs(total: Number, term: Number, one: Number) -> Number:
    return accumulate(total, term, one, LOGARITHMS)


@inlined
def _plus(values: np.ndarray, total: Number, term: Number, task: int) -> Number:
    if not task & LOGARITHMS:
        return total + term
    return if_less(total, term, term, total) if task & MAXIMISE else _add_logs(total, term, get(values, ONE))


@part
def _run_steps(
    steps: np.ndarray, offsets: np.ndarray, values: np.ndarray, first: int, last: int, task: int
) -> None:
    for number in range(first, last):
        step = steps[number]
        if not task & LOGARITHMS:
            contract_in(step, offsets, values, 0, step.size, 0)
        elif step.maximise:
            contract_in(step, offsets, values, 0, step.size, MAXIMISE | LOGARITHMS)
        else:
            contract_in(step, offsets, values, 0, step.size, LOGARITHMS)


@inlined
def _locate(places: np.ndarray, step: int) -> None:
    """A lane whose run has ended gets its last step again."""
    age = smaller(float(step), get(places, RUN + LENGTH) - 1.0)
    put_places(places, POSITION, get(places, RUN + START) + age)


@inlined
def _find_weights(
    leaves: np.ndarray, leaf: int, values: np.ndarray, indices: np.ndarray, places: np.ndarray
) -> None:
    line, base, stride = leaves[leaf, LINE], leaves[leaf, BASE], leaves[leaf, STRIDE]
    if line < 0:
        put_places(places, FIRST, float(base) + float(stride) * get(places, POSITION))
        return
    for lane in range(lane_count(values)):
        places[FIRST, lane] = base + stride * indices[np.uint64(line), np.uint64(places[POSITION, lane])]


@inlined
def _load(
    leaves: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    indices: np.ndarray,
    places: np.ndarray,
    forward: bool,
) -> None:
    """Set the leaves that change."""
    for leaf in range(len(leaves)):
        if leaves[leaf, LINE] != CONSTANT and (forward or leaves[leaf, AGAIN]):
            _find_weights(leaves, leaf, values, indices, places)
            gather(values, leaves[leaf, NODE], leaves[leaf, SIZE], weights, places, FIRST)


@inlined
def _report(
    values: np.ndarray,
    cells: np.ndarray,
    node: int,
    size: int,
    target: np.ndarray,
    places: np.ndarray,
    step: int,
) -> None:
    """Copy neighbouring nodes to the step's row of the target, for each run that has that step."""
    last = lane_count(values) - 1
    put_places(places, FIRST, (get(places, RUN + ROW) + float(step)) * float(size))
    if step < places[RUN + LENGTH, last] and places[RUN + ROW, last] != places[RUN + ROW, 0]:
        scatter(values, node, size, target, places, FIRST)
        return
    for lane in range(lane_count(values)):
        if step < places[RUN + LENGTH, lane] and not (lane and places[FIRST, lane] == places[FIRST, 0]):
            _collect(values, cells, node, lane, target, places[FIRST, lane], size)


@inlined
def _spread(
    values: np.ndarray, cells: np.ndarray, node: int, lane: int, source: np.ndarray, first: int, size: int
) -> None:
    """Copy neighbouring numbers into one lane of neighbouring nodes."""
    for entry in range(size):
        cells[cell(values, node + entry, lane)] = source[np.uint64(first + entry)]


@inlined
def _collect(
    values: np.ndarray, cells: np.ndarray, node: int, lane: int, target: np.ndarray, first: int, size: int
) -> None:
    """The reverse of `_spread`."""
    for entry in range(size):
        target[np.uint64(first + entry)] = cells[cell(values, node + entry, lane)]


@inlined
def _forward(
    loop: LoopProgram,
    values: np.ndarray,
    cells: np.ndarray,
    store: np.ndarray,
    weights: np.ndarray,
    indices: np.ndarray,
    places: np.ndarray,
    scales: np.ndarray,
    limits: tuple[float, float],
    task: int,
) -> Number:
    """It leaves the last message at HEAD, and returns one in each lane that may have underflowed.

    For the way back, the `store` gets each step's root and its inverse total, after the message that came in.
    """
    order, size, head = loop.order, len(loop.order), loop.scratch + HEAD
    span = loop.width + 1
    lengths, one = get(values, loop.scratch + LENGTHS), get(values, ONE)
    underflowed, keep = lengths * 0.0, task & (DOWNWARD | TRACE)
    for entry in range(loop.inlet_size if keep else 0):
        put(store, entry, get(values, loop.inlet + entry))
        put(store, span - 1, one)
    for step in range(places[RUN + LENGTH, 0]):
        _locate(places, step)
        _load(loop.leaves, values, weights, indices, places, True)
        _run_steps(loop.steps, loop.offsets, values, 0, loop.upward, task)
        total = get(values, ZERO)
        for entry in range(size):
            total = _plus(values, total, get(values, loop.root + entry), task)
        inverse, low = _inverse(values, total, task), one
        for entry in range(size):
            value = get(values, loop.root + at(order, entry))
            if keep:
                put(store, (step + 1) * span + entry, value)
            value = times(value, inverse, task)
            if not task & LOGARITHMS:
                low = smaller(low, if_less(0.0, value, value, 1.0))
            value = if_less(float(step), lengths, value, get(values, head + entry))
            put(values, head + entry, value)
            if entry < loop.inlet_size:
                put(values, loop.inlet + entry, value)
        if keep:
            put(store, (step + 2) * span - 1, inverse)
        if not task & LOGARITHMS:
            risk = if_less(total, limits[0], 1.0, if_less(low, limits[1], 1.0, underflowed))
            underflowed = if_less(float(step), lengths, risk, underflowed)
        put(values, loop.root, total)
        if len(scales):
            _report(values, cells, loop.root, 1, scales, places, step)
    return underflowed


@inlined
def _restore(
    loop: LoopProgram,
    values: np.ndarray,
    store: np.ndarray,
    weights: np.ndarray,
    indices: np.ndarray,
    places: np.ndarray,
    step: int,
    task: int,
) -> None:
    """Put back as much of a step's upward pass as the way back reads."""
    order, size = loop.order, len(loop.order)
    span = loop.width + 1
    inverse = get(store, (step + 1) * span - 1)
    for entry in range(loop.inlet_size):
        put(values, loop.inlet + entry, times(get(store, step * span + entry), inverse, task))
    _locate(places, step)
    _load(loop.leaves, values, weights, indices, places, False)
    _run_steps(loop.steps, loop.offsets, values, loop.upward, loop.again, task)
    for entry in range(size):
        put(values, loop.root + at(order, entry), get(store, (step + 1) * span + entry))


@inlined
def _down(loop: LoopProgram, values: np.ndarray, step: int, task: int) -> None:
    """One downward pass, from the backward message to the one before. Posterior masses are added to the sums."""
    order, size, reads = loop.order, len(loop.order), loop.reads
    future = loop.future
    zero, lengths = get(values, ZERO), get(values, loop.scratch + LENGTHS)
    total = zero
    for entry in range(size):
        mass = times(get(values, loop.root + at(order, entry)), get(values, future + entry), task)
        total = _plus(values, total, mass, task)
    inverse = if_less(float(step), lengths, _inverse(values, total, task), zero)
    for entry in range(size):
        put(
            values,
            loop.root_derivative + at(order, entry),
            times(get(values, future + entry), inverse, task),
        )
    _run_steps(loop.steps, loop.offsets, values, loop.again, len(loop.steps), task)
    for entry in range(loop.inlet_size):
        # The derivative at a zero can grow without bound, and has no weight.
        past = if_less(
            zero, get(values, loop.inlet + entry), get(values, loop.inlet_derivative + entry), zero
        )
        put(values, future + entry, if_less(float(step), lengths, past, get(values, future + entry)))
    weight = get(values, loop.scratch + WEIGHTS)
    if task & LOGARITHMS:
        _add_masses(reads, values, weight, LOGARITHMS)
    else:
        _add_masses(reads, values, weight, 0)


@inlined
def _add_masses(reads: np.ndarray, values: np.ndarray, weight: Number, task: int) -> None:
    for line in range(np.uint64(len(reads))):
        mass = times(get(values, reads[line, 0]), get(values, reads[line, 1]), task)
        node = reads[line, 2]
        put(values, node, get(values, node) + (_exp(mass) if task & LOGARITHMS else mass) * weight)


@part
def _exp(value: Number) -> Number:
    return exp(value)


@inlined
def _tally(
    leaves: np.ndarray,
    values: np.ndarray,
    cells: np.ndarray,
    indices: np.ndarray,
    places: np.ndarray,
    counts: np.ndarray,
    constant: bool,
) -> None:
    """Move the sums of the `constant` leaves, or of the others, into the counts of the weights that they held."""
    for leaf in range(len(leaves)):
        tally, size = leaves[leaf, TALLY], leaves[leaf, SIZE]
        if tally >= 0 and (leaves[leaf, LINE] == CONSTANT) == constant:
            _find_weights(leaves, leaf, values, indices, places)
            for entry in range(size):
                for lane in range(lane_count(values) if len(counts) else 0):
                    weight = np.uint64(places[FIRST, lane] + entry)
                    counts[weight] += cells[cell(values, tally + entry, lane)]
                put(values, tally + entry, 0.0)


@kernel
def run_loop(
    loop: LoopProgram,
    values: np.ndarray,
    cells: np.ndarray,
    store: np.ndarray,
    chosen: np.ndarray,
    places: np.ndarray,
    weights: np.ndarray,
    indices: np.ndarray,
    runs: np.ndarray,
    messages: np.ndarray,
    notes: np.ndarray,
    scales: np.ndarray,
    results: np.ndarray,
    counts: np.ndarray,
    picks: np.ndarray,
    limits: tuple[float, float],
    key: int,
    task: int,
) -> None:
    """Do the runs, which come longest first, and with DOWNWARD or TRACE go back over them. Empty outputs are skipped.

    `notes[slot]` has a run's weight in the sums, and then gets whether it may have underflowed: whether some step's
    total, or some entry of its message, was below those `limits`. `scales` gets each step's total, `results` (flat;
    axes: row, entry) the reported sums, and `picks` (leaf, row) the entries traced, first of the outgoing message.
    """
    leaves, size, head = loop.leaves, len(loop.order), loop.scratch + HEAD
    future = loop.future
    zero, one = cells[cell(values, ZERO, 0)], cells[cell(values, ONE, 0)]
    for node in range(loop.scratch, loop.nodes):
        put(values, node, 0.0)
    for leaf in range(len(leaves)):
        for entry in range(leaves[leaf, SIZE]):
            constant = leaves[leaf, LINE] == CONSTANT
            put(values, leaves[leaf, NODE] + entry, weights[leaves[leaf, BASE] + entry] if constant else one)
    for first in range(0, len(runs), lane_count(values)):
        group = runs[first : first + lane_count(values)]
        put(values, loop.scratch + LENGTHS, 0.0)
        for entry in range(loop.inlet_size):
            put(values, loop.inlet + entry, one)
        for lane in range(WIDTH):
            for column in (START, ROW, LENGTH):
                places[RUN + column, lane] = group[lane if lane < len(group) else 0, column]
        for lane in range(len(group)):
            slot = group[lane, SLOT]
            cells[cell(values, loop.scratch + LENGTHS, lane)] = group[lane, LENGTH]
            cells[cell(values, loop.scratch + WEIGHTS, lane)] = notes[slot, 0]
            _spread(values, cells, loop.inlet, lane, messages[slot, ENTERING], 0, loop.inlet_size)
            _spread(values, cells, future, lane, messages[slot, FUTURE], 0, size)
        underflowed = _forward(loop, values, cells, store, weights, indices, places, scales, limits, task)
        put(values, loop.root, underflowed)
        for lane in range(len(group)):
            notes[group[lane, SLOT], 1] = cells[cell(values, loop.root, lane)]
            _collect(values, cells, head, lane, messages[group[lane, SLOT], LEAVING], 0, size)
        if not task & (DOWNWARD | TRACE):
            continue
        for step in range(group[0, LENGTH] - 1, -1, -1):
            _restore(loop, values, store, weights, indices, places, step, task)
            if task & TRACE:
                trace_step(loop, values, cells, chosen, places, len(group), step, picks, key, task)
                continue
            _down(loop, values, step, task)
            if len(results):
                _report(values, cells, loop.sums, loop.reported, results, places, step)
            for entry in range(loop.reported):
                put(values, loop.sums + entry, 0.0)
            _tally(leaves, values, cells, indices, places, counts, False)
        _tally(leaves, values, cells, indices, places, counts, True)
        for lane in range(len(group)):
            past = messages[group[lane, SLOT], PAST]
            _collect(values, cells, future, lane, past, 0, loop.inlet_size)
            for entry in range(loop.inlet_size if task & TRACE else 0):
                past[entry] = one if entry == cells[cell(values, loop.scratch + ENTRY, lane)] else zero
