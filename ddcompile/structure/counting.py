"""Scores of sets of variables, from complete data.

BDeu and BIC both give a family the score H(child and parents) - H(parents), where H sums one term over the cells of a
set's contingency table. So sets are counted and cached, and the families of equivalent graphs share them.

Each term is rounded to a `quantum` so coarse that all sums of terms are exact. A score then does not depend on the
order of its variables or on which thread counted it, and equivalent graphs tie to the last bit.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic

from ddcompile.engine.jit import inlined, part

MOST_ENTRIES = 2**16  # of a table that is counted; it stays in the processor's second cache
MOST_MEMBERS = 17  # variables of two states or more in such a table, and one to spare
BATCH = 64  # sets counted together, whose last variables' bits stay in that cache too
WORDS = 512  # of 64 rows each, counted at a time; their count fits in 16 bits
VECTOR = 8  # words in the widest vector register
BREAK_EVEN = 1000  # words of bits that take as long to count as 64 rows in a histogram
MEMO = 2**14  # terms that a thread remembers


class PackedData(NamedTuple):
    """`states` has axes (variable, row). A row stands for `unit` cases, times its weight if there are `weights`.

    Without weights, `bits` has a line for each state of each variable from `starts[variable]` on, with the commonest
    last, and `totals` counts its rows. `cache` is a hash table of (key ^ value, value), where a set's key is the XOR of
    its members' `keys`. Threads share it without locks: a torn entry fails the check (Hyatt and Mann, 2002).
    """

    states: np.ndarray
    sizes: np.ndarray
    weights: np.ndarray
    unit: float
    cases: float
    bits: np.ndarray
    starts: np.ndarray
    totals: np.ndarray
    keys: np.ndarray
    cache: np.ndarray
    strength: float  # 0 for BIC
    quantum: float


class Scratch(NamedTuple):
    """One thread's scratch.

    `words` has axes (depth, word): the rows that agree with a cell in so many of its members. `path` has for each depth
    the number of those rows, and the next member's state. `lines` lists lines of bits, each with the place and the
    stride of its counts.
    """

    counts: np.ndarray
    cells: np.ndarray
    lines: np.ndarray
    words: np.ndarray
    path: np.ndarray
    pending: np.ndarray
    memo: np.ndarray
    members: np.ndarray
    below: np.ndarray


@intrinsic
def _popcount(typing_context: Any, word: Any) -> Any:
    """The number of bits that are set."""
    return numba.int64(numba.uint64), lambda context, builder, signature, arguments: builder.ctpop(
        arguments[0]
    )


popcount: Any = _popcount


@inlined
def term(data: PackedData, memo: np.ndarray, count: float, cells: float) -> float:
    """What a cell adds to the score of a set with so many cells."""
    slot = np.uint64(int(count) + 0x9E5 * int(min(cells, 1e12))) & np.uint64(MEMO - 1)
    if memo[slot, 0] != count or memo[slot, 1] != cells:
        prior = data.strength / cells
        if prior and memo[MEMO, 1] != cells:  # The line after the slots holds this for a whole table.
            memo[MEMO, 1], memo[MEMO, 2] = cells, math.lgamma(prior)
        value = math.lgamma(prior + count) - memo[MEMO, 2] if prior else count * math.log(count or 1)
        memo[slot, 0], memo[slot, 1] = count, cells
        memo[slot, 2] = np.rint(value / data.quantum) * data.quantum
    return memo[slot, 2]


@inlined
def penalty(data: PackedData, cells: float) -> float:
    """BIC charges for every cell. With fewer cases than one, it must not pay for them."""
    price = 0.0 if data.strength else max(math.log(data.cases), 0.0) / 2
    return cells * np.rint(price / data.quantum) * data.quantum


@part
def _by_histogram(data: PackedData, work: Scratch, members: np.ndarray, batch: int) -> None:
    rows = data.states.shape[1]
    for start in range(0, rows, 64 * WORDS):
        cells = work.cells[: min(64 * WORDS, rows - start)]
        cells[:] = 0
        for member in members:
            states, size = data.states[member, start:], np.uint32(data.sizes[member])
            for row in range(len(cells)):
                cells[row] = cells[row] * size + np.uint32(states[row])
        weights = data.weights[start:]
        for one in range(batch):
            other = work.pending[0, one]
            states, size = data.states[other, start:], np.uint32(data.sizes[other])
            counts = work.counts[work.pending[1, one] :]
            for row in range(len(cells)):
                counts[np.uint32(cells[row] * size + states[row])] += weights[row] if len(weights) else 1.0


@inlined
def _narrow(wider: np.ndarray, line: np.ndarray, words: np.ndarray) -> int:
    """Keep the rows that have one more state, and give their number."""
    total = 0
    for at in range(len(line)):
        words[at] = word = wider[at] & line[at]
        total += popcount(word)
    return total


@inlined
def _intersect(bits: np.ndarray, words: np.ndarray, lines: np.ndarray, start: int) -> int:
    """How many of these rows are in each of four lines of bits, in 16 bits each. The loop is vectorised."""
    first, second = bits[lines[0, 0], start:], bits[lines[1, 0], start:]
    third, fourth = bits[lines[2, 0], start:], bits[lines[3, 0], start:]
    found = 0
    for at in range(len(words)):
        word = words[at]
        found += popcount(word & first[at]) + (popcount(word & second[at]) << 16)
        found += (popcount(word & third[at]) << 32) + (popcount(word & fourth[at]) << 48)
    return found


@inlined
def _by_bits(data: PackedData, work: Scratch, members: np.ndarray, cells: int, batch: int) -> None:
    """The last cell of the members, and the last state of each other variable, are found by subtraction."""
    counts, lines, words, last = work.counts, work.lines, work.words, len(members) - 1
    held, digits = work.path[0], work.path[1]
    used = 0
    for one in range(batch):
        other = work.pending[0, one]
        for state in range(data.sizes[other] - 1):
            lines[used, 0] = data.starts[other] + state
            lines[used, 1] = work.pending[1, one] + state
            lines[used, 2] = data.sizes[other]
            used += 1
    for spare in range(used, used + 3):
        lines[spare, 0], lines[spare, 1], lines[spare, 2] = lines[0, 0], MOST_ENTRIES, 0
    totals = work.cells[:cells]
    totals[:] = 0
    for start in range(0, data.bits.shape[1], WORDS):
        length = min(WORDS, data.bits.shape[1] - start)
        digits[: last + 1] = 0
        held[0], changed = 1, 0
        for cell in range(cells - 1):
            for depth in range(changed, last + 1):
                line = data.bits[data.starts[members[depth]] + digits[depth], start : start + length]
                held[depth + 1] = _narrow(words[depth], line, words[depth + 1]) if held[depth] else 0
            totals[cell] += held[last + 1]
            for four in range(0, used if held[last + 1] else 0, 4):
                found = _intersect(data.bits, words[last + 1, :length], lines[four:], start)
                for one in range(4):
                    counts[lines[four + one, 1] + cell * lines[four + one, 2]] += found >> 16 * one & 0xFFFF
            changed = last
            while digits[changed] == data.sizes[members[changed]] - 1:
                digits[changed] = 0
                changed -= 1
            digits[changed] += 1
    for one in range(batch):
        other = work.pending[0, one]
        size, table = data.sizes[other], counts[work.pending[1, one] :]
        end = (cells - 1) * size
        for state in range(size):
            table[end + state] = data.totals[data.starts[other] + state]
        for cell in range(cells - 1):
            rest = float(totals[cell])
            for state in range(size - 1):
                rest -= table[cell * size + state]
                table[end + state] -= table[cell * size + state]
            table[cell * size + size - 1] = rest
            table[end + size - 1] -= rest


@part
def _score_pending(
    data: PackedData, work: Scratch, members: np.ndarray, cells: int, key: Any, batch: int, out: np.ndarray
) -> None:
    """`pending` has a column for each set: its last variable, its place in `counts`, and its place in `out`."""
    states = 0
    for one in range(batch):
        states += data.sizes[work.pending[0, one]]
    work.counts[: cells * states] = 0.0
    # Making a cell's words costs as much as counting two lines.
    if data.bits.shape[1] and cells * (states - batch + 2) < BREAK_EVEN * batch:
        _by_bits(data, work, members, cells, batch)
    else:
        _by_histogram(data, work, members, batch)
    for one in range(batch):
        other, first = work.pending[0, one], work.pending[1, one]
        entries = cells * data.sizes[other]
        score = -penalty(data, entries)
        for count in work.counts[first : first + entries]:
            score += term(data, work.memo, count * data.unit, float(entries))
        out[work.pending[2, one]] = score
        whole, value = key ^ data.keys[other], np.float64(score).view(np.uint64)
        slot = whole & np.uint64(len(data.cache) - 1)
        data.cache[slot, 0], data.cache[slot, 1] = whole ^ value, value


@part
def _set_scores(
    data: PackedData, work: Scratch, members: np.ndarray, others: np.ndarray, most: int, out: np.ndarray
) -> None:
    """H of the members with each of the others in turn, or -inf for one that has over `most` states."""
    key, cells = np.uint64(0), 1
    for member in members:
        key ^= data.keys[member]
        cells *= data.sizes[member]
    batch, used = 0, 0
    for place in range(len(others)):
        other = others[place]
        whole = key ^ data.keys[other]
        slot = whole & np.uint64(len(data.cache) - 1)
        value = data.cache[slot, 1]
        if data.sizes[other] > most:
            out[place] = -math.inf
        elif data.cache[slot, 0] ^ value == whole:
            out[place] = np.uint64(value).view(np.float64)
        else:
            if batch == BATCH or used + cells * data.sizes[other] > MOST_ENTRIES:
                _score_pending(data, work, members, cells, key, batch, out)
                batch, used = 0, 0
            work.pending[0, batch], work.pending[1, batch], work.pending[2, batch] = other, used, place
            batch, used = batch + 1, used + cells * data.sizes[other]
    if batch:
        _score_pending(data, work, members, cells, key, batch, out)


@part
def extensions(
    data: PackedData, work: Scratch, child: int, count: int, others: np.ndarray, out: np.ndarray
) -> None:
    """The child's score with the parents `work.members[:count]` and each of the others, or -inf if too large."""
    work.members[count] = child
    most = MOST_ENTRIES
    for member in work.members[: count + 1]:
        most //= data.sizes[member]
    _set_scores(data, work, work.members[: count + 1], others, most, out)
    _set_scores(data, work, work.members[:count], others, most, work.below)
    for place in range(len(others)):
        if out[place] > -math.inf:
            out[place] -= work.below[place]


@part
def family_score(data: PackedData, work: Scratch, child: int, count: int) -> float:
    """The child's score with the parents `work.members[:count]`, whose table is small enough to count."""
    members, score = work.members, 0.0
    members[count] = child
    for size in (count + 1, count):
        if size:
            _set_scores(data, work, members[: size - 1], members[size - 1 : size], MOST_ENTRIES, work.below)
        else:
            work.below[0] = term(data, work.memo, data.cases, 1.0) - penalty(data, 1.0)
        score = work.below[0] if size > count else score - work.below[0]
    return score
