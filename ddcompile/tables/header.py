"""Which row of a file holds the names, below any title and notes."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

from ddcompile.model.variables import Variable, spelling
from ddcompile.tables.cells import UNKNOWN, Notation, state_position
from ddcompile.tables.schema import Schema

HEADER_ROWS = 200  # How far down a file its header may be.


def find_header(schema: Schema, rows: Iterable[Sequence[str]]) -> tuple[int, dict[int, Variable]]:
    """The position of the row of names, and the variable that each cell there names.

    That is the row that names the most, before any row that reads as data under it. Where none names any
    it is the widest, so that the error speaks of the right row.
    """
    if not schema.network.variables:
        return _by_shape([[cell.strip() for cell in cells] for cells in rows]), {}
    header, widest = 0, 0
    named: dict[int, Variable] = {}
    notation = Notation(schema.options.missing)
    for position, cells in enumerate(rows):
        width = filled(cells)
        if not width:
            continue
        positions = [
            state_position(variable, cells[i], notation) for i, variable in named.items() if i < len(cells)
        ]
        if any(position >= 0 for position in positions):
            break
        found = {i: claim[1] for i, cell in enumerate(cells) if (claim := schema.claim(cell))}
        if found and positions and UNKNOWN not in positions:
            break
        if len(found) >= len(named) if found else not named and width > widest:
            header, widest, named = position, width, found
    return header, named


def filled(cells: Sequence[str]) -> int:
    """How many cells are not blank."""
    return sum(1 for cell in cells if cell.strip())


def _by_shape(rows: Sequence[Sequence[str]]) -> int:
    """With no variables to look for, it is the first row that is about as full as most.

    It may lack its first cell, over a column of row names. A row that lacks another may be a title, which shows by the
    fuller row of names below it.
    """
    widths = list(map(filled, rows))
    usual = statistics.median_high(list(filter(None, widths)) or [0])
    header = next((i for i, width in enumerate(widths) if width >= max(usual - 1, min(usual, 2))), 0)
    if (
        header
        and _heads(rows[header - 1], rows[header])
        and not _names_columns(rows[header], rows[header + 1 :])
    ):
        return header - 1  # One name beside the row names, as pandas writes a series.
    widest = max(widths[: header + 1], default=0)
    for position in range(header + 1, len(rows)):
        cells, below = rows[position], rows[position + 1 :]
        if (
            widths[position] > widest
            and not _heads(rows[header], cells)
            # Else it is a case with a remark, in a column that has no name.
            and (len(cells) > len(rows[header]) or any(filled(row) > widest for row in below))
            and _names_columns(cells, below)
        ):
            header = position
        widest = max(widest, widths[position])
    return header


def _heads(names: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether there is a name over each filled cell after the first, which may be the row's own name."""
    others = [position for position, cell in enumerate(cells) if cell][1:]
    return bool(others) and all(position < len(names) and names[position] for position in others)


def _names_columns(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether these are words that never recur below, where some column holds numbers or values that do."""
    stands_out = False
    for position, cell in enumerate(cells):
        column = [row[position] for row in below if position < len(row) and row[position]]
        if cell and (cell in column or _is_number(cell)):
            return False
        stands_out |= bool(cell) and (len(set(column)) < len(column) or any(map(_is_number, column)))
    return stands_out


def _is_number(cell: str) -> bool:
    return not isinstance(spelling(cell.replace(",", ".")), str)
