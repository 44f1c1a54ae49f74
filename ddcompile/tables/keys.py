"""The two columns that place a long table's rows: which case each belongs to, and at which step."""

from __future__ import annotations

import contextlib
import datetime
import re
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from ddcompile.engine.records import number_records
from ddcompile.model.variables import as_state, as_typed, is_null, spelling
from ddcompile.tables import cells
from ddcompile.tables.blocks import Column, to_arrow
from ddcompile.tables.cells import Notation
from ddcompile.tables.distinct import factorize

Refuse = Callable[[int, str], NoReturn]  # Takes a row's position, and what is wrong with its cell.

_DAY = 86_400_000_000  # microseconds
_LARGEST_STEP = 2**62  # so that the difference of two is an int64
_DATES = ("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d-%b-%Y")
_MONTHS = ("%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%Y")
_TIMES = ("", " %H:%M", " %H:%M:%S")
_QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])")
_MONTH = re.compile(r"\d{4}-\d\d")


def case_numbers(column: Column, notation: Notation, refuse: Refuse) -> tuple[np.ndarray, Any]:
    """Each row's case, numbered as they first appear, and each case's label: an array of numbers, or else texts."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu" and notation.missing is None:
        cases, firsts = _numbered(column)
        small = column.max(initial=0) < 2**63
        return cases, column[firsts].astype(np.int64) if small else tuple(map(str, column[firsts]))
    values, codes = factorize([column])
    names = [None if is_null(v) else cells.unquoted(v) if isinstance(v, str) else as_state(v) for v in values]
    names = [as_typed(name) if isinstance(name, str) else name for name in names]
    words = {name for name in names if isinstance(name, str) and not name.isdecimal()}
    # Among names NA is a country, and among numbers it is a missing cell.
    missing = {None, "", *(words if all(map(cells.is_missing_word, words)) else ())}
    numbers: dict[Any, int] = {}
    found = [
        -1 if n in missing or notation.is_missing(n) else numbers.setdefault(n, len(numbers)) for n in names
    ]
    cases = np.array([*found, -1])[codes]
    if cases.min(initial=0) < 0:
        refuse(int(cases.argmin()), "this row belongs to no case, since the cell is missing")
    renumbered, firsts = _numbered(cases)
    labels = [int(name) if isinstance(name, float) and name % 1 == 0 else name for name in numbers]
    if all(type(label) is int and abs(label) < 2**63 for label in labels):
        return renumbered, np.array(labels, np.int64)[cases[firsts]]
    return renumbered, tuple(str(labels[case]) for case in cases[firsts].tolist())


def _numbered(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A case's rows mostly come together, so only the first of each streak is looked up."""
    heads = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))
    numbers, firsts = number_records(keys[heads].view(np.uint8).reshape(len(heads), keys.itemsize))
    return numbers.repeat(np.diff(heads, append=len(keys))), heads[firsts]


def step_numbers(
    column: Column, cases: np.ndarray, notation: Notation, refuse: Refuse
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's step, of which only the differences within a case mean anything. For dates, also the moments."""
    if str(getattr(column, "dtype", "")).startswith("period") and not column.isna().any():
        return np.asarray(column.asi8) // column.freq.n, None
    read = _read_together(column, notation)
    steps = _read_singly(column, notation, refuse) if read is None else read
    if steps.ndim == 1 and (dates := _compact_dates(steps)) is not None:
        steps = np.stack([dates, dates])
    return (steps, None) if steps.ndim == 1 else _in_calendar_units(steps[0], steps[1], cases, refuse)


def _read_together(column: Column, notation: Notation) -> np.ndarray | None:
    """The usual column, as `_read_singly` would give it. None if any cell needs a closer look."""
    if notation.missing is not None or notation.continental:
        return None
    import pyarrow.compute as pc

    found = to_arrow(column)
    kind = found.type
    if found.null_count:
        return None
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind in (pa.string(), pa.large_string()):
        with contextlib.suppress(pa.ArrowException):
            steps = found.cast(pa.int64()).to_numpy()
            return steps if ((steps < _LARGEST_STEP) & (steps > -_LARGEST_STEP)).all() else None
    if not (
        pa.types.is_timestamp(kind) or pa.types.is_date(kind) or kind in (pa.string(), pa.large_string())
    ):
        return None
    with contextlib.suppress(pa.ArrowException):
        zone = getattr(kind, "tz", None)
        moments = found.cast(pa.timestamp("us", zone))
        clocks = pc.local_timestamp(moments) if zone else moments
        return np.stack([each.cast(pa.int64()).to_numpy() for each in (moments, clocks)])
    return None


def _read_singly(column: Column, notation: Notation, refuse: Refuse) -> np.ndarray:
    """Whole numbers, or else two lines of microseconds: the moments, and what the local clock showed."""
    values, codes = factorize([column])
    meanings = [*(_step(value, notation) for value in _in_iso_form(list(values), codes, refuse)), ()]
    widths = np.array(list(map(len, meanings)))[codes]
    if len(wrong := np.flatnonzero((widths == 0) | (widths != widths[:1]))):
        row = int(wrong[0])
        value = None if codes[row] < 0 else values[codes[row]]
        if is_null(value) or notation.is_missing(as_state(value)) or cells.is_missing_word(value):
            refuse(row, "this row has no step, since the cell is missing")
        wanted = (
            "a whole number or a date such as 2024-01-31",
            "a whole number, as above",
            "a date, as above",
        )
        refuse(row, f"a step is {wanted[widths[0] if row else 0]}, not {as_state(value)!r:.60}")
    width = int(widths.max(initial=1))
    steps = np.array([each if len(each) == width else (0,) * width for each in meanings], np.int64)[codes]
    return steps[:, 0] if width == 1 else steps.T


def _in_iso_form(values: list[Any], codes: np.ndarray, refuse: Refuse) -> list[Any]:
    """Dates as spreadsheets write them, in the one form that fits the most cells. Other values stay as they are."""

    def respelt(value: Any, form: str) -> str | None:
        with contextlib.suppress(ValueError):
            return datetime.datetime.strptime(cells.unquoted(str(value)), form).isoformat()
        return None

    if not len(codes) or codes[0] < 0:
        return values
    forms = (*(day + time for day in _DATES for time in _TIMES), *_MONTHS)
    readings = [[respelt(v, form) for v in values] for form in forms if respelt(values[codes[0]], form)]
    if not readings:
        return values
    best, *others = sorted(readings, key=lambda reading: reading.count(None))
    if any(other != best and other.count(None) == best.count(None) for other in others):
        refuse(0, "these dates may have the day or the month first; write them as in 2024-01-31")
    return [date or value for date, value in zip(best, values, strict=True)]


def _step(value: Any, notation: Notation) -> tuple[int, ...]:
    """A whole number, a moment and its local time, or nothing."""
    if is_null(value) or notation.is_missing(value := as_state(value)):
        return ()
    text = cells.unquoted(str(value))
    if not isinstance(number := spelling(text), str):
        grouped = notation.continental and re.fullmatch(r"\d{1,3}\.\d{3}", text)
        number = int(text.replace(".", "")) if grouped else number
        return (int(number),) if number % 1 == 0 and abs(number) < _LARGEST_STEP else ()
    if quarter := _QUARTER.fullmatch(text):
        text = f"{quarter[1]}-{3 * int(quarter[2]):02}"
    try:
        moment = datetime.datetime.fromisoformat(f"{text}-01" if _MONTH.fullmatch(text) else text)
    except ValueError:
        return ()
    tick = datetime.timedelta(microseconds=1)
    clock = (moment.replace(tzinfo=None) - datetime.datetime(1970, 1, 1)) // tick
    return clock - (moment.utcoffset() or 0 * tick) // tick, clock


def _compact_dates(steps: np.ndarray) -> np.ndarray | None:
    """Numbers that all spell dates, as 20240131 and 202401 do, in microseconds. As numbers they would have gaps."""
    if len(steps) and steps.min() >= 1800_01 and steps.max() <= 2200_01:
        steps = steps * 100 + 1
    if not len(steps) or steps.min() < 1800_01_01 or steps.max() > 2200_01_01:
        return None
    years, months, days = steps // 10_000, steps // 100 % 100, steps % 100
    firsts = ((years - 1970) * 12 + months - 1).astype("datetime64[M]")
    dates = firsts.astype("datetime64[D]") + (days - 1)
    valid = (months >= 1) & (months <= 12) & (dates.astype("datetime64[M]") == firsts)
    return dates.astype(np.int64) * _DAY if valid.all() else None


def _in_calendar_units(
    moments: np.ndarray, clocks: np.ndarray, cases: np.ndarray, refuse: Refuse
) -> tuple[np.ndarray, np.ndarray]:
    """A step is the longest of a year, a quarter, a month, a week and a day that every case's dates keep to.

    Where the time of day varies, it is the shortest interval between two rows of a case.
    """
    order = np.lexsort((moments, cases))
    within = np.diff(cases[order]) == 0

    def intervals(numbers: np.ndarray) -> np.ndarray:
        return np.diff(numbers[order])[within]

    if not intervals(clocks % _DAY).any():
        days = clocks // _DAY
        dates = days.astype("datetime64[D]")
        months = dates.astype("datetime64[M]")
        same_day = not intervals((dates - months).astype(np.int64)).any()
        if same_day or ((dates + 1).astype("datetime64[M]") != months).all():
            numbers, units = months.astype(np.int64), [12, 3, 1]
        else:
            numbers, units = days, [7, 1]
        return numbers // next(unit for unit in units if not (intervals(numbers) % unit).any()), clocks
    lengths = intervals(moments)
    unit = int(lengths[lengths > 0].min()) if lengths.any() else 1
    if (uneven := lengths % unit != 0).any():
        shortest, odd = (datetime.timedelta(microseconds=int(n)) for n in (unit, lengths[uneven.argmax()]))
        refuse(
            int(order[1:][within][uneven.argmax()]),
            f"this is {odd} after its case's previous row, which is no whole number of steps of {shortest}; "
            "round the times, or number the steps",
        )
    return moments // unit, moments
