"""Backtracking through one step of a loop: Viterbi's best path, or a path by backward sampling."""

from __future__ import annotations

import math

import numpy as np

from ddcompile.engine.gathering import least
from ddcompile.engine.jit import inlined, part
from ddcompile.engine.lanes import Number, get, if_less, log, put
from ddcompile.engine.loop_layout import (
    ENTRY,
    LENGTH,
    LENGTHS,
    ROW,
    RUN,
    LoopProgram,
    cell,
    lane_count,
    times,
)
from ddcompile.engine.passes import follow, uniform
from ddcompile.engine.program import LOGARITHMS, ONE, RANDOM, SHIFT, ZERO
from ddcompile.engine.steps import Step, at, row_terms, tile_origin


@part
def _last_pick(loop: LoopProgram, values: np.ndarray, draw: float, task: int) -> int:
    """For one lane: the best or a random entry of the root, given the backward message. None, -1, if all are zero."""
    best, picked = -math.inf, -1
    for entry in range(len(loop.order)):
        mass = times(get(values, loop.root + loop.order[entry]), get(values, loop.future + entry), task)
        score = mass if task & LOGARITHMS else log(mass)
        if task & RANDOM:  # Gumbel's trick needs no total.
            score -= log(-log(uniform(int(draw * 2.0**53), entry)))
        if score > best:
            best, picked = score, entry
    return picked


@inlined
def _best_term(
    step: Step, offsets: np.ndarray, values: np.ndarray, entry: int
) -> tuple[Number, Number, Number]:
    """Each lane's first greatest term of an entry: the two nodes that it counts from, and its place in `offsets`."""
    rows, shifted = step.row_count, step.kind == SHIFT
    block = entry // rows if entry >= rows else 0
    high, nought = get(values, ZERO), get(values, ONE)  # as logarithms
    lefts, rights, best = nought + float(step.left), nought + float(step.right), nought - 1.0
    for chunk in range(step.chunk_count):
        origin = tile_origin(step, offsets, block, chunk)
        left, right, term, end = row_terms(step, offsets, origin, entry - block * rows, shifted)
        before, place = high, nought + float(term)
        if step.work == step["size"] and not shifted:  # A lone term's operands have not been restored.
            return nought + float(left), nought + float(right), place
        while term < end:
            weight = get(values, left + at(offsets, term)) + get(values, right + at(offsets, term + 1))
            best = if_less(high, weight, place, best)
            high = if_less(high, weight, weight, high)
            place = place + 2.0
            term += 2
        lefts, rights = if_less(before, high, float(left), lefts), if_less(before, high, float(right), rights)
    return lefts, rights, best


@inlined
def _follow_best(steps: np.ndarray, offsets: np.ndarray, values: np.ndarray, chosen: int) -> None:
    """As `follow` for maxima in logarithms, in all the lanes at once. Tensor i's choice is in the node `chosen + i`.

    It visits the entries that some lane has chosen, or all of them where that is quicker than finding those.
    """
    for number in range(len(steps) - 1, -1, -1):
        step = steps[number]
        size = step["size"]
        wanted = lefts = rights = terms = get(values, chosen + step.tensor) - float(step.out)
        every = size <= 3 * lane_count(values) // 4  # At even odds the lanes would choose most of so few.
        entry = 0 if every else int(least(wanted))
        while entry < size:
            left, right, term = _best_term(step, offsets, values, entry)
            lefts = if_less(wanted, float(entry), lefts, left)
            rights = if_less(wanted, float(entry), rights, right)
            terms = if_less(wanted, float(entry), terms, term)
            entry = entry + 1 if every else int(least(if_less(float(entry), wanted, wanted, float(size))))
        left, right = lefts, rights
        for place in range(step.terms, step.terms + 2 * step.term_count, 2):
            left = if_less(terms, float(place), left, lefts + float(at(offsets, place)))
            right = if_less(terms, float(place), right, rights + float(at(offsets, place + 1)))
        put(values, chosen + step.left_tensor, left)
        put(values, chosen + step.right_tensor, right)


@inlined
def trace_step(
    loop: LoopProgram,
    values: np.ndarray,
    cells: np.ndarray,
    chosen: np.ndarray,
    places: np.ndarray,
    runs: int,
    step: int,
    picks: np.ndarray,
    key: int,
    task: int,
) -> None:
    """Follow each run from its ENTRY of the outgoing message to one of the incoming."""
    steps, offsets, traced = loop.steps[: loop.upward], loop.offsets, loop.traced
    root = steps[loop.upward - 1].tensor
    reached = loop.scratch + ENTRY
    lengths = get(values, loop.scratch + LENGTHS)
    while step >= places[RUN + LENGTH, runs - 1]:  # The shorter runs come last.
        runs -= 1
    for lane in range(runs - 1, -1, -1):
        if step + 1 < places[RUN + LENGTH, lane]:
            break
        draw = uniform(~key, places[RUN + ROW, lane] + step)
        cells[cell(values, reached, lane)] = _last_pick(loop, cells[lane :: lane_count(values)], draw, task)
    put(values, loop.sums + root, float(loop.root))
    for lane in range(runs):
        node = loop.root + at(loop.order, max(int(cells[cell(values, reached, lane)]), 0))
        cells[cell(values, loop.sums + root, lane)] = node
        if task & RANDOM:
            chosen[lane, root] = node
            row = places[RUN + ROW, lane] + step
            follow(steps, offsets, cells[lane :: lane_count(values)], chosen[lane], key, row, task)
            for line in range(len(traced)):
                cells[cell(values, loop.sums + traced[line, 0], lane)] = chosen[lane, traced[line, 0]]
    if not task & RANDOM:
        _follow_best(steps, offsets, values, loop.sums)
    for line in range(len(picks)):
        node, first = (loop.sums + traced[line, 0], traced[line, 1]) if line else (reached, 0)
        for lane in range(runs):
            if cells[cell(values, reached, lane)] >= 0:
                place = np.uint64(places[RUN + ROW, lane] + step)
                picks[line, place] = int(cells[cell(values, node, lane)]) - first
    entry, before = get(values, reached), get(values, loop.sums + traced[0, 0]) - float(loop.inlet)
    put(values, reached, if_less(entry, 0.0, entry, if_less(float(step), lengths, before, entry)))
