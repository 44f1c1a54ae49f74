"""What the value in a cell means: a state, a measurement, a missing observation, or a count.

"1,500" is 1.5 to some people and 1500 to others, and so is "1.500" in a `continental` column: one with decimal
commas, or in a file separated by semicolons. Such a number is read only where the rest of its column shows which
is meant, or where just one of its meanings makes sense.
"""

from __future__ import annotations

import functools
import math
import re
import unicodedata
from collections.abc import Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from ddcompile.model.variables import Variable, as_state, is_null, spelling

MISSING = -1
UNKNOWN = -2
MOST_CASES = 2**53

_MISSING_WORDS = frozenset({"", "?", "*", ".", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})
_DECIMAL_COMMA = re.compile(r"[+-]?(\d*|[1-9]\d{0,2}([. ]\d{3})+),\d+([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([, ]\d{3})+(\.\d+)?")
_THOUSANDS_POINTS = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+")
# Negative numbers as accountants write them. Not 65-, which may be a range, nor a pair (1,5).
_ACCOUNTING = re.compile(r"\((\d+\.\d+|\d+)\)|(\d+[.,]\d+)-")
_PLAIN_NUMBER = r"^[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?$"
# A number that shows what a mark is for: it has both marks, one twice, or one that cannot mark thousands.
_TELLING = re.compile(
    r"[+-]?(?:\d{1,3}(?:(?P<grouping>[.,])\d{3})+(?!(?P=grouping))(?P<after>[.,])\d+"
    r"|\d{1,3}(?P<repeated>[.,])\d{3}(?:(?P=repeated)\d{3})+|(?![1-9]\d?\d?[.,]\d{3}$)\d*(?P<alone>[.,])\d+)"
)
_MANY = 64  # Values, from which it is quicker to read them together.


@dataclass(frozen=True)
class Notation:
    """How cells are written. A value in `missing` is not observed, even where it is a state.

    `decimal` and `thousands` hold the marks that a column has plainly used in that way.
    """

    missing: Sequence[Any] | None = None
    continental: bool = False
    decimal: Set[str] = frozenset()
    thousands: Set[str] = frozenset()

    def in_column(self, values: Sequence[Any]) -> Notation:
        """With what these values show: 0,5 has a decimal comma, and 1.200,5 also a point for thousands."""
        decimal: set[str] = set()
        thousands: set[str] = set()
        numeric = isinstance(values, np.ndarray) and values.dtype.kind not in "OU"
        for value in () if numeric else values[:_MANY]:
            if isinstance(value, str) and (found := _TELLING.fullmatch(value.strip())):
                thousands.update(found["grouping"] or found["repeated"] or "")
                decimal.update(found["after"] or found["alone"] or "")
        continental = self.continental or "," in decimal or "." in thousands
        return Notation(self.missing, continental, decimal - thousands, thousands - decimal)

    @functools.cached_property
    def missing_spellings(self) -> set[Any]:
        return {spelling(mark) for mark in self.missing or () if not is_null(mark)}

    def is_missing(self, value: Any) -> bool:
        marks = self.missing_spellings
        return bool(marks) and not marks.isdisjoint(map(spelling, (value, *_readings(value, self))))


def unquoted(text: str) -> str:
    """Text without its surrounding spaces, or the quotes that a CSV reader leaves on `'a', "b"`."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _readings(value: Any, notation: Notation) -> list[Any]:
    """What a value may stand for. Of two numbers, the later is the one with a mark for thousands."""
    text = unquoted(str(value))
    original = text
    if not text.isascii():  # A typeset minus, full-width digits, a narrow space.
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if negative := _ACCOUNTING.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    numbers = [] if isinstance(plain := spelling(text), str) else [plain]
    if _DECIMAL_COMMA.fullmatch(text):
        numbers.append(float(re.sub(r"[.\s]", "", text).replace(",", ".")))
    if _THOUSANDS.fullmatch(text):
        numbers.append(float(re.sub(r"[,\s]", "", text)))
    if notation.continental and _THOUSANDS_POINTS.fullmatch(text):
        numbers.append(float(text.replace(".", "")))
    if len(numbers) > 1 and (mark := "," if "," in text else ".") in {*notation.decimal, *notation.thousands}:
        del numbers[mark in notation.decimal]
    return [number for number in numbers if abs(number) < 1e308] if numbers else [original]


def _meanings(variable: Variable, value: Any, notation: Notation) -> list[Any]:
    """The `_readings` of a cell. 25% is 0.25 on a scale that ends by 1, 25 on one that ends at 100, or else either."""
    text = unquoted(str(value))
    if not text.endswith("%"):
        return _readings(value, notation)
    if not (points := [n for n in _readings(text[:-1], notation)[:1] if not isinstance(n, str)]):
        return [text]
    if variable.measured:
        return [float(Decimal(str(points[0])) / 100)]
    top = variable.largest or 0
    if math.isclose(top, 100):
        return points
    return [round(points[0] / 100, 15), *(points if top > 1 else ())]


def _candidates(variable: Variable, value: Any, notation: Notation) -> set[int]:
    states = (variable.find(meaning) for meaning in _meanings(variable, value, notation))
    return {state for state in states if state is not None}


def state_position(variable: Variable, value: Any, notation: Notation) -> int:
    """The position of the state that a cell names, or MISSING, or UNKNOWN."""
    if type(value) is not str:
        if is_null(value):
            return MISSING
        value = as_state(value)
    if notation.is_missing(value):
        return MISSING
    if variable.measured and measured_numbers(variable, value, notation):
        return 0
    if value in variable.matcher.exact:
        return variable.matcher.exact[value]
    if states := _candidates(variable, value, notation):
        return states.pop() if len(states) == 1 else UNKNOWN
    return MISSING if is_missing_word(value) else UNKNOWN


def is_missing_word(value: Any) -> bool:
    return unquoted(str(value)).casefold() in _MISSING_WORDS


def measured_numbers(variable: Variable, value: Any, notation: Notation) -> list[float]:
    """The numbers that a measured variable's cell may stand for."""
    if not isinstance(value, str):
        return [float(value)] if abs(value) < 1e308 else []
    if variable.whole and (count := _count(value, notation)) % 1 == 0 and "%" not in value:
        return [count]
    numbers = [float(n) for n in _meanings(variable, value, notation) if not isinstance(n, str)]
    return [n for n in numbers if n % 1 == 0 and "%" not in value] if variable.whole else numbers


def state_positions(variable: Variable, values: Sequence[Any], notation: Notation) -> np.ndarray:
    """The state position of each value, and then MISSING, which the index -1 of a null cell finds."""
    if len(values) < _MANY:
        return np.array([*(state_position(variable, value, notation) for value in values), MISSING], np.int32)
    # Measurements may all differ, so they are read together. What is left mostly repeats.
    positions = np.full(len(values) + 1, MISSING, np.int32)
    if variable.takes_measurements:
        positions[:-1] = variable.locate(_measurements(values, notation))
    position_of = functools.lru_cache(typed=True)(
        functools.partial(state_position, variable, notation=notation)
    )
    left = np.flatnonzero(positions[:-1] < 0).tolist()
    try:
        positions[left] = list(map(position_of, map(values.__getitem__, left)))
    except TypeError:  # A cell that cannot be hashed, such as a list.
        positions[left] = [state_position(variable, values[position], notation) for position in left]
    return positions


def _measurements(values: Sequence[Any], notation: Notation) -> np.ndarray:
    """The values that are plainly numbers, with NaN for the others and for those that mean missing."""
    return without_marks(plain_numbers(values, notation), notation)


def without_marks(numbers: np.ndarray, notation: Notation) -> np.ndarray:
    """With NaN for the numbers that mean missing."""
    marks = [mark for mark in notation.missing_spellings if not isinstance(mark, str)]
    return np.where(np.isin(numbers, marks), np.nan, numbers)


def plain_numbers(values: Sequence[Any], notation: Notation) -> np.ndarray:
    """The values that are plainly numbers, with NaN for the others. A float32 is the decimal that it prints as."""
    if (
        isinstance(values, np.ndarray)
        and values.dtype.kind in "iuf"
        and values.dtype not in (np.float16, np.float32)
    ):
        return values.astype(float)
    import pyarrow.compute as pc

    try:
        cells = values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
        if pa.types.is_integer(cells.type) or pa.types.is_float64(cells.type):
            return cells.cast(pa.float64(), safe=False).to_numpy(False)
        if pa.types.is_temporal(cells.type):
            return np.full(len(values), np.nan)
        texts = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
    except (pa.ArrowException, OverflowError):
        return np.full(len(values), np.nan)
    plain = pc.match_substring_regex(texts, _PLAIN_NUMBER)
    if doubtful := "".join({",", *"." * notation.continental} - notation.decimal):
        plain = pc.and_not(plain, pc.match_substring_regex(texts, rf"^[+-]?[1-9]\d?\d?[{doubtful}]\d\d\d$"))
    numbers = pc.if_else(plain, texts, None)
    return pc.replace_substring(numbers, ",", ".").cast(pa.float64()).to_numpy(False)


def why_no_state(variable: Variable, value: Any, notation: Notation) -> str:
    """Why a value is UNKNOWN."""
    value = as_state(value)
    if isinstance(value, str) and len(value) > 100:
        value = value[:100] + "..."
    if len(_candidates(variable, value, notation)) > 1:
        return _ambiguous(value, *_meanings(variable, value, notation))
    accented = (
        isinstance(value, str) and not value.isascii() and not "".join(map(str, variable.states)).isascii()
    )
    return (
        variable.lacks(value)
        + accented * "; if a file's letters look garbled, name its encoding with encoding="
    )


def why_no_measurement(variable: Variable, value: Any, notation: Notation) -> str:
    numbers = measured_numbers(variable, value := as_state(value), notation)
    return _ambiguous(value, *numbers) if len(numbers) > 1 else variable.lacks(value)


def _ambiguous(text: Any, small: float, large: float) -> str:
    advice = "as a plain number" if "%" in str(text) else "with no mark for thousands, or a fourth decimal"
    return f"{text!r} may mean {small:g} or {large:g}; save it {advice}"


def case_counts(values: Sequence[Any], notation: Notation) -> np.ndarray:
    """Each value as a number of cases, perhaps fractional, and then UNKNOWN, which a null cell's index -1 finds."""
    numbers = _measurements(values, notation)
    others = np.flatnonzero(np.isnan(numbers)).tolist()
    numbers[others] = [_count(values[position], notation) for position in others]
    return np.append(np.where((numbers >= 0) & (numbers < MOST_CASES), numbers, UNKNOWN), UNKNOWN)


def _count(value: Any, notation: Notation) -> float:
    """Counts are mostly whole, so 1,200 is 1200 unless the column or the file suggests otherwise."""
    text = unquoted(str(as_state(value)))
    numbers = [n for n in _readings(text.removesuffix("%"), notation) if not isinstance(n, str)]
    ambiguous = len(numbers) > 1 and notation.continental and ("," in text or numbers[0] % 1 == 0)
    if ambiguous or not numbers or notation.is_missing(value):
        return math.nan
    return numbers[-1] / (100 if text.endswith("%") else 1)


def why_no_count(value: Any, notation: Notation) -> str:
    """Why a value is not a number of cases."""
    if is_null(value) or notation.is_missing(value) or is_missing_word(value):
        return "the count is missing"
    if len(numbers := _readings(value, notation)) > 1 and numbers[0] >= 0:
        return _ambiguous(value, *numbers)
    return f"a count is a number from 0 to {MOST_CASES:.0e}, not {as_state(value)!r:.100}"
