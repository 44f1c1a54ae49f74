"""The interpreter of tapes: vector instructions on one array of floats, with the data circuit in their midst.

The reverse pass is more instructions on the same array. An instruction is a line of (operation, length, out, a, b, c,
slopes, moves, function). `out` to `slopes` are addresses, and bit i of `moves` says that the i-th of them advances
with the block of instances. Where the table says `numbers` or `indices`, `a` points there.

| operation | for each i below the length |
|---|---|
| LOAD | out[i] = numbers[i] |
| ADD, SPREAD, DOT | out[i] += numbers[i] b[i]; the same with b[0]; the same with out[0] |
| CHAIN | out[i] += a[i] b[i], which is the chain rule |
| GATHER, SCATTER | out[i] = memory[indices[i]]; memory[indices[i]] += b[i] |
| RUNNING, RUNNING_BACK | out[i] = b[i] + numbers[i] out[i - 1]; its transpose |
| LOOKUP | out[i] = numbers[b[i]] |
| RATIO_BEYOND | out[i] = how far `lgamma_ratio`(a[i], b[i]) has moved since a[i] passed `STIRLING_FROM`, or 0 |
| SCAN | the recurrence that is laid out at indices[a], by the kernel at `function` |
| the rest | out[i] = f(a[i], b[i], c[i]), and its derivatives go to `slopes`, one operand after another |

Zero times anything is zero in the sums, so a branch that is not taken may be undefined.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ddcompile.data.flows import SAFE, downward, upward
from ddcompile.engine import threads
from ddcompile.engine.jit import inlined, kernel
from ddcompile.engine.linking import address_of, call_at, copy
from ddcompile.gradients import elementary
from ddcompile.model.expressions import STIRLING_FROM

(CLEAR, LOAD, ADD, SPREAD, DOT, CHAIN, GATHER, SCATTER, RUNNING, RUNNING_BACK, LOOKUP) = range(11)
(PRODUCT, WEIGH, EXP, LOG, LOG1P, SOFTPLUS, LOG_GAMMA, RECIPROCAL, POWER, MAXIMUM, LESS, CALL) = range(11, 23)
SCAN = 23
RATIO_BEYOND = 24
EXP_REMAINDER = 25
FIELDS = 9

BLOCK = 512  # instances, of which a dozen vectors fit the nearest cache
TIE = 5e-13  # the relative gap below which numbers compare equal, as in `expressions.round_off`
WORTH_A_THREAD = 300_000  # nanoseconds


class Tape(NamedTuple):
    """The memory begins with a point and the `settings`, and has the sum at `total` and the gradient at `gradient`.

    At `branches` is a checksum of the comparisons that hold.

    `sections` has lines (first instruction, end for the value, end for the gradient, instances). One with -1 instances
    runs whole, and one with none is the data circuit. That reads `leaves` logarithms at `logs`, puts their flows at
    `flows`, and works at `scratch`. A product in it has at most `depth` factors above one.
    """

    instructions: np.ndarray
    sections: np.ndarray
    numbers: np.ndarray
    indices: np.ndarray
    settings: np.ndarray
    outputs: np.ndarray
    buckets: np.ndarray
    operands: np.ndarray
    roots: np.ndarray
    counts: np.ndarray
    leaves: int
    nodes: int
    logs: int
    flows: int
    scratch: int
    depth: float
    total: int
    branches: int
    gradient: int
    room: int
    constant: float
    work: float  # about the nanoseconds that a gradient takes
    kernels: tuple[int, int, int] = (0, 0, 0)  # the addresses of `_sum`, `_run` and `_circuit`


@inlined
def _weigh(weight: float, value: float) -> float:
    return 0.0 if weight == 0 else weight * value


@kernel
def _run(tape: Tape, memory: np.ndarray, first: int, end: int, start: np.uint64, rest: np.uint64) -> float:
    """Some instructions, on the block of instances from `start`, of which `rest` are left."""
    code = tape.instructions
    numbers = tape.numbers
    indices = tape.indices
    one = np.uint64(1)
    for line in range(np.uint64(first), np.uint64(end)):
        operation = np.int64(code[line, 0])
        length = code[line, 1]
        n = min(length, rest)
        moves = code[line, 7]
        out = code[line, 2] + start * (moves & one)
        a = code[line, 3] + start * (moves >> one & one)
        b = code[line, 4] + start * (moves >> np.uint64(2) & one)
        slopes = code[line, 6]
        if operation == CLEAR:
            for i in range(length):
                memory[out + i] = 0.0
        elif operation == LOAD:
            for i in range(n):
                memory[out + i] = numbers[a + i]
        elif operation == ADD:
            for i in range(n):
                memory[out + i] += _weigh(numbers[a + i], memory[b + i])
        elif operation == SPREAD:
            x = memory[b]
            for i in range(n):
                memory[out + i] += _weigh(numbers[a + i], x)
        elif operation == DOT:
            total = 0.0
            for i in range(n):
                total = elementary.accumulate(total, _weigh(numbers[a + i], memory[b + i]))
            memory[out] += total
        elif operation == CHAIN:
            for i in range(n):
                memory[out + i] += _weigh(memory[a + i], memory[b + i])
        elif operation == GATHER:
            for i in range(n):
                memory[out + i] = memory[indices[a + i]]
        elif operation == SCATTER:
            # A run of one index is summed first, or each addition would wait for the last to be stored.
            total = 0.0
            for i in range(n):
                total += memory[b + i]
                if i + one == n or indices[a + i + one] != indices[a + i]:
                    memory[indices[a + i]] += total
                    total = 0.0
        elif operation == RUNNING:
            total = 0.0
            for i in range(n):
                total = memory[b + i] + _weigh(numbers[a + i], total)
                memory[out + i] = total
        elif operation == RUNNING_BACK:
            total = 0.0
            for i in range(n):
                place = n - one - i
                total += memory[b + place]
                memory[out + place] += total
                total = _weigh(numbers[a + place], total)
        elif operation == LOOKUP:
            for i in range(n):
                memory[out + i] = numbers[a + np.uint64(memory[b + i])]
        elif operation == PRODUCT:
            for i in range(n):
                memory[out + i] = memory[a + i] * memory[b + i]
        elif operation == WEIGH:
            for i in range(n):
                memory[out + i] = _weigh(memory[a + i], memory[b + i])
        elif operation == EXP:
            for i in range(n):
                memory[out + i] = elementary.exp(memory[a + i])
        elif operation == LOG:
            for i in range(n):
                x = memory[a + i]
                memory[out + i] = elementary.log(x)
                memory[slopes + i] = 1 / x
        elif operation == LOG1P:
            for i in range(n):
                memory[out + i], memory[slopes + i] = elementary.log1p(memory[a + i])
        elif operation == SOFTPLUS:
            for i in range(n):
                memory[out + i], memory[slopes + i] = elementary.softplus(memory[a + i])
        elif operation == EXP_REMAINDER:
            for i in range(n):
                memory[out + i], memory[slopes + i] = elementary.exp_remainder(memory[a + i])
        elif operation == LOG_GAMMA:
            for i in range(n):
                memory[out + i], memory[slopes + i] = elementary.log_gamma(memory[a + i])
        elif operation == RATIO_BEYOND:
            beyond = False
            for i in range(n):
                beyond |= memory[a + i] > STIRLING_FROM
                memory[out + i] = memory[slopes + i] = 0.0
            for i in range(n if beyond else np.uint64(0)):
                if memory[a + i] > STIRLING_FROM:
                    value, memory[slopes + i] = elementary.log_gamma_ratio(memory[a + i], memory[b + i])
                    memory[out + i] = value - elementary.log_gamma_ratio(STIRLING_FROM, memory[b + i])[0]
        elif operation == RECIPROCAL:
            for i in range(n):
                x = 1 / memory[a + i]
                memory[out + i] = x
                memory[slopes + i] = -x * x
        elif operation == POWER:
            for i in range(n):
                x = memory[a + i]
                y = memory[b + i]
                value = x**y
                memory[out + i] = value
                # A base that is exactly zero stays so nearby, as in max(x, 0) ^ 0.5, so no slope there is infinite.
                memory[slopes + i] = y * value / x if x else 1.0 if y == 1 else 0.0
                memory[slopes + length + i] = _weigh(value, math.log(x)) if x else 0.0
        elif operation == MAXIMUM:
            for i in range(n):
                x = memory[a + i]
                y = memory[b + i]
                chosen = (x > y) | (x != x)
                memory[out + i] = x if chosen else y
                memory[slopes + i] = 1.0 if chosen else 0.0
                memory[slopes + length + i] = 0.0 if chosen else 1.0
        elif operation == SCAN:
            call_at(np.int64(code[line, 8]), (indices, a, numbers, memory))
        elif operation == LESS:
            total = 0.0
            for i in range(n):
                x = memory[a + i]
                y = memory[b + i]
                value = 1.0 if y - x > TIE * min(abs(x), abs(y)) else 0.0
                memory[out + i] = math.nan if (x != x) | (y != y) else value
                total = elementary.accumulate(total, value)
            memory[tape.branches] += total * line * line
        else:
            c = code[line, 5] + start * (moves >> np.uint64(3) & one)
            for i in range(n):
                memory[out + i] = elementary.call(code[line, 8], memory[a + i], memory[b + i], memory[c + i])
    return 0.0


@kernel
def _circuit(tape: Tape, memory: np.ndarray, differentiate: bool) -> float:
    """The log likelihood of the hidden parts: in plain numbers if that is sound, and otherwise in logarithms."""
    leaves = memory[tape.logs : tape.logs + tape.leaves]
    values = memory[tape.scratch : tape.scratch + tape.nodes]
    terms = memory[tape.scratch + tape.nodes :]
    top = 0.0
    for leaf in range(len(leaves)):
        leaves[leaf] = leaves[leaf] if leaves[leaf] > -math.inf else -math.inf
        values[leaf] = elementary.exp(leaves[leaf])
    for leaf in range(len(leaves) if tape.depth else 0):
        top = max(top, leaves[leaf])
    logs = not top * tape.depth < -math.log(SAFE)
    floor = SAFE * math.exp(top * tape.depth)
    # Each pass is written out for either arithmetic, so that its loops do not test which.
    if not logs:
        upward(tape.buckets, tape.operands, tape.leaves, values, terms, False)
        for root in range(len(tape.roots)):
            terms[root] = values[tape.roots[root]]
            logs |= not terms[root] > floor
    if logs:
        copy(leaves, values)
        upward(tape.buckets, tape.operands, tape.leaves, values, terms, True)
        for root in range(len(tape.roots)):
            terms[root] = values[tape.roots[root]]
    total = 0.0
    for root in range(len(tape.roots)):
        weight = terms[root] if logs else elementary.log(terms[root])
        total = elementary.accumulate(total, tape.counts[root] * weight)
    if differentiate and total > -math.inf:
        flows = memory[tape.flows : tape.flows + tape.nodes]
        for root in range(len(tape.roots)):
            flows[tape.roots[root]] += tape.counts[root]
        if logs:
            downward(tape.buckets, tape.operands, values, flows, terms, True, None)
        else:
            downward(tape.buckets, tape.operands, values, flows, terms, False, None)
    return total


@kernel
def _sum(tape: Tape, memory: np.ndarray, differentiate: bool) -> float:
    memory[tape.total] = tape.constant
    memory[tape.branches] = 0
    sections = tape.sections
    for section in range(len(sections)):
        instances = sections[section, 3]
        if not instances:
            memory[tape.total] += call_at(tape.kernels[2], (tape, memory, differentiate))
        end = sections[section, 2 if differentiate else 1]
        for start in range(0, abs(instances), BLOCK):
            rest = np.uint64(instances - start if instances > 0 else 2**62)
            call_at(tape.kernels[1], (tape, memory, sections[section, 0], end, np.uint64(start), rest))
    total = memory[tape.total]
    return total if abs(total) < math.inf else -math.inf


@inlined
def log_density(tape: Tape, memory: np.ndarray, differentiate: bool) -> float:
    """The sum at the point with which the memory begins. Whatever is not a finite number counts as impossible."""
    return call_at(tape.kernels[0], (tape, memory, bool(differentiate)))


def linked(tape: Tape) -> Tape:
    """Ready to run. The circuit's kernel is compiled only once some tape has one."""
    zero = np.uint64(0)
    memory = np.empty(0)
    circuit = tape.nodes and address_of(_circuit, tape, memory, True)
    run = address_of(_run, tape, memory, 0, 0, zero, zero)
    return tape._replace(kernels=(address_of(_sum, tape, memory, True), run, circuit))


@kernel
def _evaluate(
    tape: Tape,
    memory: np.ndarray,
    points: np.ndarray,
    totals: np.ndarray,
    gradients: np.ndarray,
    outputs: np.ndarray,
) -> None:
    copy(tape.settings, memory[points.shape[1] :])
    for point in range(len(points)):
        copy(points[point], memory)
        totals[point] = log_density(tape, memory, gradients.shape[1] > 0)
        copy(memory[tape.gradient : tape.gradient + gradients.shape[1]], gradients[point])
        for output in range(outputs.shape[1]):
            outputs[point, output] = memory[tape.outputs[output]]


def evaluate(
    tape: Tape, points: np.ndarray, derivatives: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each point: the sum, its derivatives by the first so many coordinates, and the outputs."""
    points = np.require(points, float, ["C", "W"])
    found = (
        np.empty(len(points)),
        np.empty((len(points), derivatives)),
        np.empty((len(points), len(tape.outputs))),
    )

    def run(some: slice) -> None:
        _evaluate(tape, np.empty(tape.room), points[some], *(array[some] for array in found))

    step = math.ceil(30 * WORTH_A_THREAD / tape.work)
    threads.share(run, [slice(start, start + step) for start in range(0, len(points), step)], len(points))
    return found
