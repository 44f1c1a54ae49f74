"""A complete table laid out for counting, with the cache of its scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddcompile.engine import threads
from ddcompile.engine.jit import kernel
from ddcompile.structure.counting import (
    BATCH,
    BREAK_EVEN,
    MEMO,
    MOST_ENTRIES,
    MOST_MEMBERS,
    VECTOR,
    WORDS,
    PackedData,
    Scratch,
    popcount,
)

# In rows times sets, of which about five billion are counted in a second.
WORTH_A_THREAD = 2**22
LONGEST_JOB = 2**31  # so that Ctrl-C is heard


class Criterion(NamedTuple):
    """BDeu with an equivalent sample size of `strength`, or BIC."""

    kind: str
    strength: float


class Scorer:
    """What scores families: the data packed for counting, and scratch for each thread that counts it."""

    def __init__(
        self,
        states: np.ndarray,
        sizes: np.ndarray,
        weights: np.ndarray | None,
        criterion: Criterion,
        unit: float = 1.0,
    ) -> None:
        self.criterion = criterion
        strength = float(criterion.strength)
        count, rows = states.shape
        cases = unit * (rows if weights is None else float(weights.sum()))
        starts = np.append(0, sizes.cumsum())
        bits = _vectors(starts[-1], -(-rows // 64) if weights is None else 0, 0)
        totals = np.zeros(starts[-1])
        if weights is None:
            _pack(states, starts, bits, totals)
        # No sum of terms over a whole graph passes this.
        largest = 2 * count * (cases + strength + MOST_ENTRIES) * (abs(math.log(cases / strength)) + 40)
        self.data = PackedData(
            states,
            sizes,
            np.empty(0) if weights is None else weights,
            unit,
            cases,
            bits,
            starts,
            totals,
            np.random.default_rng(0).integers(2**64, size=(count,), dtype=np.uint64),
            np.zeros((1 << min((count * (1024 + 4 * count)).bit_length(), 23), 2), np.uint64),
            strength if criterion.kind == "bdeu" else 0.0,
            2.0 ** (math.ceil(math.log2(largest)) - 53),
        )
        self._idle: list[Scratch] = []

    def share(
        self, work: Callable[[Scratch, Any], object], items: Sequence[int] | np.ndarray, sets: float
    ) -> None:
        """Call `work` on parts of the items, which each take about so many sets, on the threads that this repays."""
        cells = len(items) * sets * (self.data.states.shape[1] + 1000)
        parts = int(
            min(len(items), 1 + cells // WORTH_A_THREAD, 8 * threads.available() + cells // LONGEST_JOB)
        )

        def run(first: int) -> None:
            try:
                workspace = self._idle.pop()
            except IndexError:
                workspace = self._workspace()
            work(workspace, np.array(items[first::parts], np.int64))
            self._idle.append(workspace)

        threads.share(run, range(parts), parts)

    def _workspace(self) -> Scratch:
        return Scratch(
            np.zeros(MOST_ENTRIES + 1),
            np.empty(64 * WORDS, np.uint32),
            np.empty((BREAK_EVEN * BATCH + 3, 3), np.int64),
            _vectors(MOST_MEMBERS, min(WORDS, self.data.bits.shape[1]), 2**64 - 1),
            np.empty((2, MOST_MEMBERS), np.int64),
            np.empty((3, BATCH), np.int64),
            np.zeros((MEMO + 1, 3)),
            np.empty(MOST_MEMBERS, np.int64),
            np.empty(len(self.data.sizes)),
        )


def _vectors(lines: int, words: int, fill: int) -> np.ndarray:
    """Lines of at least so many words, in whole vectors that are aligned."""
    words += -words % VECTOR
    spacious = np.full(lines * words + VECTOR, fill, np.uint64)
    return spacious[-spacious.ctypes.data // 8 % VECTOR :][: lines * words].reshape(lines, words)


@kernel
def _pack(states: np.ndarray, starts: np.ndarray, bits: np.ndarray, totals: np.ndarray) -> None:
    for variable in range(len(states)):
        first, last = starts[variable], starts[variable + 1] - 1
        for word in range(bits.shape[1]):
            rows = states[variable, 64 * word : 64 * word + 64]
            for line in range(first, last + 1):
                packed = np.uint64(0)
                for row in range(len(rows)):
                    packed |= np.uint64(rows[row] == line - first) << np.uint64(row)
                bits[line, word] = packed
                totals[line] += popcount(packed)
        for line in range(first, last):
            if totals[line] > totals[last]:
                totals[line], totals[last] = totals[last], totals[line]
                for word in range(bits.shape[1]):
                    bits[line, word], bits[last, word] = bits[last, word], bits[line, word]
