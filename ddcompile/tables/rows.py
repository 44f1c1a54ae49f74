"""Which rows of a text file or workbook are cases, and their numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ddcompile.errors import DataError
from ddcompile.tables.blocks import Block
from ddcompile.tables.schema import Schema


def headerless_message(cell: str) -> str:
    return f"the cell {cell!r:.60} is in a column with no header"


class RowFilter:
    """Makes blocks of a file's consecutive rows of text. `count` have been handed out.

    An empty row is a case with no findings if it lies between others and every column is a variable, since
    nothing else would then show that later results had shifted. Other empty rows are spacing. In a series, one at
    the top is a step too, and so is a blank line, which is how a spreadsheet saves an empty cell of a lone column.
    """

    def __init__(self, schema: Schema, names: Sequence[str], file: str, continental: bool = False) -> None:
        self._template = Block(names, (), file, options=schema.options, continental=continental)
        self._schema = schema
        self._margin: int | None = None  # Empty columns to the left of the table, as its first rows show.
        self._keeps_empty = self._series = False
        self._waiting = 0  # Empty rows that are cases if any filled row follows.
        self.count = 0

    def _without_margin(self, table: pa.Table) -> pa.Table:
        if self._margin is None:
            names = self._template.names
            used = (at for at, name in enumerate(names) if name or not blank(table[at]).all())
            self._margin = next(used, 0)
            self._template = replace(self._template, names=names[self._margin :])
            self._keeps_empty = all(map(self._schema.claim, self._template.names))
            self._series = self._schema.long and self._keeps_empty
        for column in table.columns[: self._margin]:
            if len(stray := column.filter(~blank(column))):
                raise DataError(headerless_message(stray[0].as_py()), file=self._template.file)
        return table.select(range(self._margin, table.num_columns)) if self._margin else table

    def block(self, table: pa.Table, share: float = 0) -> Block:
        table = self._without_margin(table)
        if (
            table.num_columns == 1
            and not self._series
            and pc.any(spaces := pc.utf8_is_space(table[0])).as_py()
        ):
            table = table.filter(pc.invert(spaces))  # A blank line, where pandas would write "".
        empty = _empty_rows(table)
        if len(empty) or self._waiting:
            filled = np.delete(np.arange(len(table)), empty)
            table = self._between(table, filled) if self._keeps_empty else table.take(filled)
        start, self.count = self.count, self.count + len(table)
        return replace(self._template, columns=table.columns, start=start, share=share)

    def number_after(self, table: pa.Table) -> int:
        """The number of the filled row that follows these, for an error."""
        self.block(table)
        return self.count + self._waiting + 1

    def _between(self, table: pa.Table, filled: np.ndarray) -> pa.Table:
        begun = self.count or self._series
        if not len(filled):
            self._waiting += len(table) if begun else 0
            return table[:0]
        earlier = pa.table([pa.repeat("", self._waiting)] * table.num_columns, table.column_names)
        self._waiting = len(table) - filled[-1] - 1
        return pa.concat_tables([earlier, table[0 if begun else filled[0] : filled[-1] + 1]])


def from_lists(rows: Sequence[Sequence[str | None]], width: int) -> pa.Table:
    """Rows of at least `width` cells as that many columns."""
    columns = [pa.array([row[position] for row in rows], pa.string()) for position in range(width)]
    return pa.table(columns, [str(position) for position in range(width)])


def blank(cells: pa.ChunkedArray) -> np.ndarray:
    return pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells)).to_numpy()


def _empty_rows(table: pa.Table) -> np.ndarray:
    empty: Any = np.flatnonzero(blank(table[0]))
    for column in table.columns[1:]:
        if not len(empty):
            break
        empty = empty[blank(column.take(empty))]
    return empty
