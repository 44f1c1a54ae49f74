"""Numbering equal records of bytes, with an open-addressing hash table. Tables and polynomials both group by it."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from ddcompile.engine.jit import kernel

_FEW = 1000  # Groups whose hash table stays in the processor's nearest cache.
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_MASKS = np.array([divmod((1 << 8 * size) - 1, 2**64)[::-1] for size in range(17)], np.uint64).T.copy()


def number_records(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For bytes with axes (record, byte): each record's group, and each group's first record."""
    count, width = records.shape
    offsets = np.arange(0, (count + 1) * width, width) if width else np.zeros(count + 1, np.int64)
    return number_spans(records.reshape(-1), offsets)


def equal_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for the rows of any matrix of numbers, which are compared bit by bit."""
    return number_records(np.ascontiguousarray(matrix).view(np.uint8))


def number_spans(data: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for records of any length: record i is `data[offsets[i] : offsets[i + 1]]`."""
    count = len(offsets) - 1
    data.flags.writeable = offsets.flags.writeable = False  # One signature, so one compilation.
    indices = np.empty(count, np.int64)
    for room in (_FEW, count):
        slots = np.zeros(1 << (2 * room).bit_length(), np.uint32)
        known = np.empty((room, 4), np.uint64)
        if (groups := _number_keys(data, offsets.view(np.uint64), slots, known, indices)) >= 0:
            break
    return indices, known[:groups, 3].astype(np.int64)


@intrinsic
def _load(typing_context: Any, data: Any, position: Any) -> Any:
    """Eight bytes from any position, aligned or not."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        word = context.get_value_type(numba.uint64)
        return builder.load(
            builder.bitcast(builder.gep(array.data, [arguments[1]]), word.as_pointer()), align=1
        )

    return numba.uint64(data, position), emit


@kernel
def _number_keys(
    data: np.ndarray, offsets: np.ndarray, slots: np.ndarray, known: np.ndarray, indices: np.ndarray
) -> int:
    """Number the keys `data[offsets[i] : offsets[i + 1]]` as they appear, or give -1 once `known` is full.

    `slots` is a hash table of group + 1. `known` has for each group its key's first two words, its size
    and its first row. Keys of up to 16 bytes take no branch on their size, which would be mispredicted.
    """
    u = np.uint64

    def word(start: Any, size: Any, half: int) -> Any:
        """The first (half 0) or second (half 1) eight bytes of a key, padded with zeros."""
        if start + u(16) <= u(len(data)):
            value: Any = _load(data, start + u(8 * half))  # type: ignore[call-arg]
        else:
            value = u(0)
            at = u(len(data))
            while at > start + u(8 * half):
                at -= u(1)
                value = value << u(8) | u(data[at])
        return value & _MASKS[half, size if size < u(16) else u(16)]

    wrap = u(len(slots) - 1)
    groups = u(0)
    for row in range(u(len(indices))):
        start = offsets[row]
        size = offsets[row + u(1)] - start
        head, neck = word(start, size, 0), word(start, size, 1)
        mixed = head * _MIXER + neck
        at = u(16)
        while at < size:
            mixed = (mixed ^ mixed >> u(29)) * _MIXER + word(start + at, size - at, 0)
            at += u(8)
        slot = (mixed ^ mixed >> u(29)) * _MIXER >> u(32) & wrap
        while slots[slot]:
            group = slots[slot] - u(1)
            differs = known[group, 0] ^ head | known[group, 1] ^ neck | known[group, 2] ^ size
            at = u(16)
            while at < size and not differs:
                differs = word(offsets[known[group, 3]] + at, size - at, 0) ^ word(start + at, size - at, 0)
                at += u(8)
            if not differs:
                break
            slot = slot + u(1) & wrap
        else:
            if groups == u(len(known)):
                return -1
            group = groups
            known[group, 0], known[group, 1], known[group, 2], known[group, 3] = head, neck, size, row
            groups += u(1)
            slots[slot] = groups
        indices[row] = group
    return np.int64(groups)  # type: ignore[return-value]
