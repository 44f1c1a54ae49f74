"""Reading an xlsx workbook: the visible sheet whose header names the most variables, with every cell as text."""

from __future__ import annotations

import datetime
import itertools
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

from ddcompile.errors import DataError, Error, byte_size, listing
from ddcompile.tables.blocks import Block
from ddcompile.tables.header import HEADER_ROWS, filled, find_header
from ddcompile.tables.rows import RowFilter, from_lists, headerless_message
from ddcompile.tables.schema import Schema

LARGEST_UNPACKED = 2**31  # bytes

_CELLS = 2**18
_LAST_ROW = 2**20  # The format's own limit.
_UNSAVED = "\0"  # Stands for a formula with no saved value. XML cannot hold this character.
_PERCENT = re.compile(r'(?:[^"\\%]|"[^"]*"|\\.)*%')
# openpyxl shows neither of these while it streams values. The second is a formula whose value is absent or 0.
_MERGED = re.compile(rb'mergeCell\s[^>]*?ref="([A-Z]+\d+:[A-Z]+\d+)"')
_FORMULA = re.compile(
    rb'r="([A-Z]+\d+)"([^>]*+)>\s*+<(?:\w+:)?f\b[^>]*+>(?:[^<]*+</(?:\w+:)?f>)?+'
    rb"\s*+(?:<[\w:]*v\s*/>|<[\w:]*v>(0?)</[\w:]+>)?\s*+</"
)


def read(file: BinaryIO, path: str, schema: Schema) -> Iterator[Block]:
    try:
        import openpyxl
    except ImportError as error:
        raise Error(f"reading {path} needs openpyxl: pip install 'ddcompile[xlsx]'") from error
    try:
        archive = zipfile.ZipFile(file)
        if sum(part.file_size for part in archive.infolist()) > LARGEST_UNPACKED:
            raise DataError(f"it unpacks to more than the limit of {byte_size(LARGEST_UNPACKED)}", file=path)
        with warnings.catch_warnings(action="ignore"):  # They concern styles, which are not kept.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        parts = (archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml"))
        stale = any(b'fullCalcOnLoad="1"' in part for part in parts)
        sheets = [_Sheet(sheet, stale) for sheet in book.worksheets if sheet.sheet_state == "visible"]
        yield from _blocks(_table_sheet(sheets, path, schema), path, schema)
    except (Error, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever damaged XML makes its parsers raise.
        raise DataError(f"cannot read it as an xlsx workbook: {error}", file=path) from error


def _table_sheet(sheets: list[_Sheet], path: str, schema: Schema) -> _Sheet:
    """The sheet that names the most variables. With no model it is the first table, if that is the widest."""
    if schema.network.variables:
        merits = [len(find_header(schema, sheet.top())[1]) for sheet in sheets]
        tables = [sheet for sheet, merit in zip(sheets, merits, strict=True) if merit == max(merits) > 0]
    else:
        merits = [max(map(filled, sheet.top()), default=0) for sheet in sheets]
        least = next((width for width in merits if width > 1), 1)  # A sheet of notes has one column.
        tables = [sheet for sheet, merit in zip(sheets, merits, strict=True) if merit >= least]
    if len(tables) > 1:
        titles = listing([repr(sheet.title) for sheet in tables])
        raise DataError(f"the sheets {titles} all hold such a table; hide all but one of them", file=path)
    return (tables or sheets)[0]


def _blocks(sheet: _Sheet, path: str, schema: Schema) -> Iterator[Block]:
    header, named = find_header(schema, sheet.top())
    lines = itertools.islice(sheet.rows(header), header, None)
    names = [name.strip().replace(_UNSAVED, "") for name in next(lines, [])]
    if not names:
        raise DataError("the workbook is empty", file=path)
    evidence = {position for position, variable in named.items() if variable.name not in schema.targets}
    size = max(_CELLS // len(names), 1)
    chunk = list(itertools.islice(lines, size))
    names += [""] * (max(map(len, chunk), default=0) - len(names))
    rows = RowFilter(schema, names, path)
    while True:
        for at, cells in enumerate(chunk):
            unsaved = (
                [i for i, c in enumerate(cells) if c == _UNSAVED and i in evidence] if sheet.unsaved else []
            )
            if unsaved or len(cells) > len(names):
                row = rows.number_after(from_lists(chunk[:at], len(names)))
                if unsaved:
                    message = (
                        "this formula has no saved value; open the workbook in a spreadsheet and save it"
                    )
                    raise DataError(message, row, names[unsaved[0]], path)
                raise DataError(headerless_message(cells[-1]), row, file=path)
            if sheet.unsaved:
                cells[:] = [cell.replace(_UNSAVED, "") for cell in cells]
            cells += [""] * (len(names) - len(cells))
        yield rows.block(from_lists(chunk, len(names)), len(chunk) / _LAST_ROW)
        if not (chunk := list(itertools.islice(lines, size))):
            return


class _Sheet:
    """In a `stale` workbook, which asks to be recalculated, a formula's 0 is only XlsxWriter's placeholder."""

    def __init__(self, sheet: Any, stale: bool) -> None:
        from openpyxl.utils import coordinate_to_tuple, range_boundaries

        sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
        self._sheet = sheet
        self.title = sheet.title
        # By row, from 0: the columns of formulas with no value; the columns and last row of each merge.
        self.unsaved: dict[int, list[int]] = defaultdict(list)
        self._merged: dict[int, list[tuple[range, int]]] = defaultdict(list)
        for xml in _stretches(sheet):
            for cell, attributes, zero in _FORMULA.findall(xml) if b"f>" in xml else ():
                if stale if zero else b't="str"' not in attributes:
                    row, column = coordinate_to_tuple(cell.decode())
                    self.unsaved[row - 1].append(column - 1)
            for left, top, right, bottom in map(range_boundaries, map(bytes.decode, _MERGED.findall(xml))):
                self._merged[top - 1].append((range(left - 1, right), bottom - 1))

    def top(self) -> Iterator[list[str]]:
        """The rows that may be the header."""
        filled = 0
        for cells in self.rows(_LAST_ROW):
            if (filled := filled + bool(cells)) > HEADER_ROWS:
                return
            yield cells

    def rows(self, header: int) -> Iterator[list[str]]:
        """Each row up to its last filled cell. A merged cell fills its rows and, below `header`, its columns."""
        spans: list[tuple[range, int, str]] = []
        for number, row in enumerate(self._sheet.iter_rows()):
            if number >= _LAST_ROW:
                raise ValueError(f"a sheet has at most {_LAST_ROW:,} rows")
            cells = [_text(cell) for cell in row]
            for column in self.unsaved.get(number, ()):
                cells[column] = _UNSAVED
            spans = [span for span in spans if span[1] >= number]
            for columns, last in self._merged.get(number, ()):
                if columns.start < len(cells) and cells[columns.start]:
                    spans.append((columns if number > header else columns[:1], last, cells[columns.start]))
            for columns, _, text in spans:
                cells += [""] * (columns.stop - len(cells))
                cells[columns.start : columns.stop] = [text] * len(columns)
            while cells and not cells[-1].strip():
                cells.pop()
            yield cells


def _stretches(sheet: Any) -> Iterator[bytes]:
    """A sheet's XML, cut between rows."""
    rest = b""
    with sheet._get_source() as source:
        while chunk := source.read(2**22):
            whole, _, rest = (rest + chunk).rpartition(b"row>")
            yield whole
    yield rest


def _text(cell: Any) -> str:
    value = cell.value
    if type(value) in (int, float) and (shown := cell.number_format) != "General":
        if _PERCENT.match(shown):
            return f"{value * 100:.15g}%"
        if type(value) is int and re.fullmatch("0+", shown):
            return str(value).zfill(len(shown))  # An ID that the sheet shows as 007.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value)
