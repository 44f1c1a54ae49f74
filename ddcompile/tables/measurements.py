"""A measured variable's column as floats. Its cells may all differ, so the plain numbers are read together."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ddcompile.model.variables import Variable, as_state, is_null
from ddcompile.tables import cells
from ddcompile.tables.blocks import Column, to_arrow
from ddcompile.tables.cells import Notation
from ddcompile.tables.distinct import factorize

# Numbers that show what a mark is for: one with two marks, and a comma or a point that cannot mark thousands.
_TELLING = (
    r"\d[.,]\d\d\d[.,]\d",
    *(rf"{mark}(\d\d?|\d{{4,}})\s*$|(^\W*0?|\d{{4}}){mark}\d" for mark in (",", r"\.")),
)


def read_column(
    variable: Variable, column: Column, notation: Notation
) -> tuple[np.ndarray, tuple[int, str] | None]:
    """The numbers, with NaN for a missing cell; and the first cell that is neither, with what is wrong with it."""
    if not isinstance(column, np.ndarray):
        column = to_arrow(column)
        column = column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column
    numbers = _bare_numbers(column, notation)
    if numbers is None:
        notation = notation.in_column(_telling(column))
        numbers = cells.plain_numbers(column, notation)
    # Equal numbers are grouped by their bytes, so -0.0 must become 0.0.
    numbers = cells.without_marks(numbers, notation) + 0.0
    if len(unread := np.flatnonzero(np.isnan(numbers))):
        values, codes = factorize([column.take(unread)])
        meanings = np.array([*(number_in(variable, value, notation) for value in values), math.nan]) + 0.0
        numbers[unread] = meanings[codes]
    wrong = np.isinf(numbers)
    if variable.whole:
        wrong |= (numbers < 0) | (np.floor(numbers) < numbers)
    if not wrong.any():
        return numbers, None
    row = int(wrong.argmax())
    value = column[row] if isinstance(column, np.ndarray) else column[row].as_py()
    return numbers, (row, cells.why_no_measurement(variable, value, notation))


def _bare_numbers(column: Column, notation: Notation) -> np.ndarray | None:
    """The usual column, whose cells are all numbers as a program writes them, or blank. Otherwise None."""
    if isinstance(column, np.ndarray):
        return None
    import pyarrow.compute as pc

    if _is_text(column) and not notation.continental:
        with contextlib.suppress(pa.ArrowInvalid):
            blank = pc.is_in(column, pa.array(["", "NA", "?"], column.type))
            return pc.if_else(blank, None, column).cast(pa.float64()).to_numpy()
    return None


def _telling(column: Column) -> Sequence[Any]:
    """A cell of each kind that shows a decimal mark or one for thousands, however far down it is."""
    if isinstance(column, np.ndarray) and column.dtype.kind not in "OU":
        return ()
    import pyarrow.compute as pc

    texts = to_arrow(column)
    if pa.types.is_dictionary(texts.type):
        return [value for chunk in texts.chunks[:1] for value in _telling(to_arrow(chunk.dictionary))]
    if not _is_text(texts):
        return ()
    texts = texts.cast(pa.large_string())
    firsts = (pc.index(pc.match_substring_regex(texts, pattern), True).as_py() for pattern in _TELLING)
    return [texts[row].as_py() for row in firsts if row >= 0]


def _is_text(column: pa.ChunkedArray) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def number_in(variable: Variable, value: Any, notation: Notation) -> float:
    """What one cell measures: NaN if it is missing, and infinity if it is no measurement."""
    if is_null(value) or notation.is_missing(value := as_state(value)) or cells.is_missing_word(value):
        return math.nan
    numbers = cells.measured_numbers(variable, value, notation)
    return numbers[0] if len(numbers) == 1 else math.inf
