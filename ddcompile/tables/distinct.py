"""Dictionary encoding: the few distinct values among many cells, so that Python looks at each only once."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ddcompile.engine.records import number_records, number_spans
from ddcompile.tables.blocks import Column, is_instance, to_arrow


class Distinct(NamedTuple):
    """Row i holds `values[indices[i]]`, unless that index is -1 or `valid[i]` is 0: then it is null."""

    values: Any  # A list or an array.
    indices: np.ndarray
    valid: np.ndarray | None = None

    def codes(self, offset: int = 0) -> np.ndarray:
        """The indices plus `offset`, with -1 for every null."""
        if self.valid is not None:
            return (self.indices + np.intp(offset + 1)) * self.valid - 1
        return np.where(self.indices >= 0, self.indices + np.intp(offset), -1) if offset else self.indices


def factorize(columns: Iterable[Column]) -> tuple[Any, np.ndarray]:
    """The values and codes of these columns, end to end. Row i holds `values[codes[i]]`, or is null if that is -1."""
    parts = [part for column in columns for part in distinct(column) if len(part.indices)]
    *offsets, total = itertools.accumulate((len(part.values) for part in parts), initial=0)
    codes = np.concatenate([np.zeros(0, np.intp), *map(Distinct.codes, parts, offsets)], dtype=np.intp)
    if len(parts) == 1 and isinstance(parts[0].values, np.ndarray):
        return parts[0].values, codes
    return np.fromiter((value for part in parts for value in part.values), object, total), codes


def distinct(column: Column) -> Iterator[Distinct]:
    """The column's cells, one stretch after another. A value may be listed twice, or be in no row."""
    if is_instance(column, "pandas", "Categorical"):
        yield Distinct(np.asarray(column.categories.array), column.codes)
    elif isinstance(column, np.ndarray):
        yield from _of_array(column)
    elif type(column).__name__ in ("IntervalArray", "PeriodArray"):  # Arrow would show only their insides.
        indices, values = column.factorize()
        yield Distinct(list(values), indices)
    elif getattr(getattr(column, "dtype", None), "storage", None) == "python":
        yield from _of_array(np.asarray(column))
    else:
        yield from (_of_arrow(chunk) for chunk in to_arrow(column).chunks if len(chunk))


def _of_array(cells: np.ndarray) -> Iterator[Distinct]:
    # Objects are told apart by their addresses. Where each cell is an object of its own that gains
    # nothing, and Arrow reads their contents, unless their types are mixed.
    if cells.dtype == object and len(set(map(id, cells[:256]))) > 128:
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            contents = pa.array(cells, from_pandas=True)
            if not pa.types.is_nested(contents.type):
                yield from distinct(contents)
                return
    data = cells.tobytes() if cells.dtype == object else np.ascontiguousarray(cells).view(np.uint8)
    indices, firsts = number_records(np.frombuffer(data, np.uint8).reshape(len(cells), cells.itemsize))
    yield Distinct(cells[firsts], indices)


def _of_arrow(cells: pa.Array) -> Distinct:
    kind, start, stop = cells.type, cells.offset, cells.offset + len(cells)
    if pa.types.is_dictionary(kind):
        indices = cells.indices.cast(pa.int64()).fill_null(-1) if cells.null_count else cells.indices
        return Distinct(cells.dictionary.to_pylist(), indices.to_numpy())
    if getattr(kind, "extension_name", None) in ("pandas.interval", "pandas.period"):
        return next(distinct(cells.to_pandas().array))
    validity, *buffers = cells.buffers()
    valid = None
    if validity is not None and cells.null_count:
        bits = np.unpackbits(np.frombuffer(validity, np.uint8)[start // 8 : stop // 8 + 1], bitorder="little")
        valid = bits[start % 8 : start % 8 + len(cells)]
    if pa.types.is_string_view(kind):
        # A view is 16 bytes: a length, and then the text itself if that fits.
        views = np.frombuffer(buffers[0], np.uint8, 16 * stop).reshape(stop, 16)[start:]
        if len(buffers) > 1 and views.view(np.uint32)[:, 0].max() > 12:
            return _of_arrow(cells.cast(pa.large_string()))
        indices, firsts = number_records(views)
        return Distinct([_text(view[4 : 4 + view[0]]) for view in map(bytes, views[firsts])], indices, valid)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        width = np.int32 if pa.types.is_string(kind) else np.int64
        offsets = np.frombuffer(buffers[0], width, stop + 1)[start:].astype(np.int64, copy=False)
        data = memoryview(buffers[1] or b"")
        indices, firsts = number_spans(np.frombuffer(data, np.uint8), offsets)
        spans = zip(offsets[firsts].tolist(), offsets[1:][firsts].tolist(), strict=True)
        return Distinct([_text(data[begin:end]) for begin, end in spans], indices, valid)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        numbers = np.frombuffer(buffers[0], kind.to_pandas_dtype(), stop)[start:]
        return next(_of_array(numbers))._replace(valid=valid)
    if pa.types.is_boolean(kind):
        return Distinct([False, True], cells.fill_null(False).to_numpy(False).view(np.uint8), valid)
    try:
        return _of_arrow(cells.dictionary_encode())
    except pa.ArrowNotImplementedError:
        return Distinct(cells.to_pylist(), np.arange(len(cells)))


def _text(data: bytes | memoryview) -> str:
    # The bytes under a null cell may be anything.
    return str(data, "utf-8", "replace")
