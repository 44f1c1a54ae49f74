"""A text table's header and separator: those under which the most cells are states of their columns."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ddcompile.model.variables import Variable
from ddcompile.tables.cells import Notation, state_position
from ddcompile.tables.header import find_header
from ddcompile.tables.schema import Schema

ALIGNED = " \t"  # Any run of spaces and tabs, as one separator.

_SAMPLE = 20  # Rows below the header, and named columns, that a dialect is judged by.
# A quoted cell, where R writes \" for a quote; Netica's comment; blanks at a line's ends; blanks between cells.
_SPACING = re.compile(
    r'("(?:[^"\\]|\\.)*")|[ \t]*(?<!\S)//[^\r\n]*|(?<![^\r\n])[ \t]+|[ \t]+(?![^\r\n])|([ \t]{2,}|\t)'
)


class Dialect(NamedTuple):
    """The header takes up `lines` with any title above it. Unless one is `sure`, the highest `merit` is right."""

    separator: str
    names: list[str]
    lines: int
    merit: tuple[int, ...]
    sure: bool


def find_dialect(schema: Schema, lines: Sequence[str]) -> Dialect:
    text = "".join(lines)
    marks = sorted((mark for mark in ",;\t|" if mark in text), key=text.count, reverse=True)
    # One column has no separator, and any that is absent reads it so.
    absent = [mark for mark in ",;\t|" if mark not in text][:1]
    tried = []
    for separator in (*marks, *absent, *(" ", ALIGNED) * (" " in text or "\t" in text)):
        tried.append(_tried(schema, lines, separator))
        if tried[-1].sure:
            return tried[-1]
    return max(tried, key=lambda dialect: dialect.merit)


def squeezed(text: str) -> str:
    """Aligned text with one space between its cells."""
    return _SPACING.sub(lambda found: (found[1] or "").replace('\\"', '""') or " " * bool(found[2]), text)


def split(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator[0], skipinitialspace=separator != " ")


def _tried(schema: Schema, lines: Sequence[str], separator: str) -> Dialect:
    lines = list(map(squeezed, lines)) if separator == ALIGNED else lines
    position, named = find_header(schema, split(lines, separator))
    reader = split(lines, separator)
    names = [name.strip() for name in next(itertools.islice(reader, position, None))]
    below = reader.line_num
    rows = list(itertools.islice((cells for cells in reader if "".join(cells).strip()), _SAMPLE))
    states = _states(named, rows, len(names))
    if _has_row_names(rows, len(names), separator, "".join(lines[below : below + 1]), named):
        names, states = ["", *names], _states(named, [cells[1:] for cells in rows], len(names))
    misfits = sum(len(cells) != len(names) for cells in rows)
    spaced = separator.startswith(" ")
    if separator == " " and not all(names[1:]):  # Runs of spaces only line the columns up.
        states = -1
    # Any title has spaces in it, so a name between spaces shows little by itself.
    plausible = bool(named) and not (spaced and misfits)
    merit: tuple[int, ...]
    if schema.network.variables:
        merit = (states, plausible, not spaced, len(named), len(names) > 1, -misfits * spaced, len(names))
    else:  # With no model to know the words, the shape decides.
        regular = (
            len(names) > 1 and 2 * misfits <= len(rows) and not (spaced and (misfits or position or states))
        )
        # Ragged rows are an error to report, and no reason to read each line as one cell.
        divided = len(names) > 1 and not spaced and 2 * sum(len(cells) > 1 for cells in rows) > len(rows)
        merit = (regular, divided, not spaced, -position, -misfits, len(names))
    return Dialect(separator, names, below, merit, sure=states > 0 and len(names) > 1 and not misfits)


def _states(named: Mapping[int, Variable], rows: Sequence[Sequence[str]], width: int) -> int:
    """How many cells are states, in the rows that fit the header."""
    notation, columns = Notation(), list(itertools.islice(named.items(), _SAMPLE))
    fitting = [cells for cells in rows if len(cells) >= width and not "".join(cells[width:]).strip()]
    return sum(
        state_position(variable, cells[i], notation) >= 0 for cells in fitting for i, variable in columns
    )


def _has_row_names(
    rows: Sequence[Sequence[str]], width: int, separator: str, first_line: str, named: Mapping[int, Variable]
) -> bool:
    """R gives the column of row names no header. An extra cell may also be a stray one, or a decimal comma."""
    labels = [cells[0] for cells in rows if len(cells) == width + 1]
    if not rows or len(set(labels)) < len(rows) or not any(cells[-1].strip() for cells in rows):
        return False
    if first_line.startswith(f'"{labels[0]}"') and labels[0].isdigit():
        return True
    numbered = labels in ([str(row + first) for row in range(len(rows))] for first in (0, 1))
    shifted, unshifted = (_states(named, [cells[at : at + width] for cells in rows], width) for at in (1, 0))
    if separator == "," and labels[0].lstrip("+-").isdigit():
        return shifted > unshifted and numbered and width > 1
    return shifted > unshifted or (numbered and len(rows) > 1)
