"""Consecutive rows of a table as raw columns, and the tables in memory that are one such block."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ddcompile.errors import DataError
from ddcompile.model.variables import is_null
from ddcompile.tables.cells import Notation
from ddcompile.tables.dataset import Options

Column = Any  # A NumPy array with one axis, an Arrow chunked array or a pandas extension array.


@dataclass(frozen=True, eq=False)
class Block:
    """`start` rows of `file` come before this block, which is a `share` of the whole table's work."""

    names: Sequence[Any]
    columns: Sequence[Column]
    file: str | None = None
    start: int = 0
    share: float = 1.0
    index: Any = None  # The row labels of a pandas frame.
    levels: int = 0  # How many of the last columns are named levels of that index.
    continental: bool = False  # Whether a point in a number may mark thousands.
    weights: np.ndarray | None = None  # What the file itself says that each row weighs.
    options: Options = field(default_factory=Options)

    @property
    def notation(self) -> Notation:
        return Notation(self.options.missing, self.continental)

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def split(self, rows: int) -> Iterator[Block]:
        """The same rows, without their labels, in at least one block of at most `rows`."""
        for start in range(0, len(self) or 1, rows):
            columns = [column[start : start + rows] for column in self.columns]
            share = self.share * len(columns[0]) / len(self) if len(self) else self.share
            weights = None if self.weights is None else self.weights[start : start + rows]
            yield replace(
                self, columns=columns, start=self.start + start, share=share, index=None, weights=weights
            )

    def error(self, message: str, row: int, column: str | None) -> DataError:
        """An error in the row at this position of the block."""
        return DataError(message, self.start + row + 1, column, self.file)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: a library that is not loaded has made no objects."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def from_memory(table: Any, options: Options) -> Block:
    """A pandas, Polars or Arrow table or a dict of columns, not copied."""
    if is_instance(table, "pandas", "Series") and any(table.index.names):  # As value_counts gives.
        table = table.to_frame()
    if is_instance(table, "pandas", "DataFrame"):
        index = table.index
        levels = [name for name in dict.fromkeys(index.names) if isinstance(name, str) and name not in table]
        cells = [
            *table.items(),
            *((name, index.get_level_values(index.names.index(name))) for name in levels),
        ]
        columns = [_column(*item) for item in cells]
        return Block([*table.columns, *levels], columns, index=index, levels=len(levels), options=options)
    if isinstance(table, Mapping):
        block = Block(list(table), [_column(*item) for item in table.items()], options=options)
        for name, column in zip(block.names, block.columns, strict=True):
            if len(column) != len(block):
                first = f"{block.names[0]!r} has {len(block):,}"
                raise DataError(f"it has {len(column):,} cells, but {first}", column=str(name))
        return block
    if is_instance(table, "polars", "LazyFrame"):
        table = table.collect()
    if is_instance(table, "polars", "DataFrame") and not all(map(_fits_arrow, table.dtypes)):
        return from_memory(table.to_dict(), options)
    if hasattr(table, "__arrow_c_stream__") and not hasattr(table, "dtype") and not _is_arrow(table):
        table = table if isinstance(table, pa.Table) else pa.table(table)
        return Block(table.column_names, table.columns, options=options)
    raise DataError(
        "a table is a pandas, Polars, Arrow or Dask table, a dict of columns, or the path of a CSV, "
        f"Parquet, ARFF or xlsx file, not {type(table).__name__}"
    )


def _is_arrow(cells: object) -> bool:
    return isinstance(cells, pa.Array | pa.ChunkedArray)


def _fits_arrow(dtype: object) -> bool:
    """Whether Arrow can hold this Polars type."""
    return str(dtype) not in ("Object", "Int128", "UInt128")


def _column(name: object, cells: Any) -> Column:
    if is_instance(cells, "pandas", "Series") or is_instance(cells, "pandas", "Index"):
        cells = cells.values if isinstance(cells.dtype, np.dtype) else cells.array
    if is_instance(cells, "polars", "Series") and _fits_arrow(cells.dtype):
        return pa.chunked_array(cells)
    if _is_arrow(cells):
        return pa.chunked_array([cells]) if isinstance(cells, pa.Array) else cells
    if isinstance(cells, np.ndarray):
        if cells.ndim != 1:
            raise DataError(f"a column has one axis, not the shape {cells.shape}", column=str(name))
        if not isinstance(cells, np.ma.MaskedArray) and cells.dtype.kind != "T":
            return cells
        cells = cells.tolist()
    if is_instance(cells, "pandas.api.extensions", "ExtensionArray"):
        return cells
    if isinstance(cells, str | bytes | Mapping | Set) or not isinstance(cells, Iterable):
        raise DataError(f"a column is a list or an array of cells, not {cells!r:.60}", column=str(name))
    return np.fromiter(cells, object, len(cells) if isinstance(cells, Sequence) else -1)


def copied(column: Column) -> Column:
    """A column that later changes to the user's table cannot reach."""
    if not isinstance(column, pa.ChunkedArray):
        return column.copy()
    # Arrow's own memory never changes, but it borrows that of NumPy's numbers.
    borrowed = column.num_chunks and pa.types.is_primitive(column.type)
    return pa.chunked_array([pa.concat_arrays(column.chunks)]) if borrowed else column


def joined(parts: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)


def to_arrow(column: Column) -> pa.ChunkedArray:
    """A column in Arrow's form. One of mixed types becomes text."""
    if not isinstance(column, pa.ChunkedArray):
        try:
            column = pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            column = pa.array([None if is_null(cell) else str(cell) for cell in column], pa.string())
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
