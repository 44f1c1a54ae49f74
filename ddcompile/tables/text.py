"""Reading text tables as people really save them. Every cell stays text."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.csv

from ddcompile.decoding import as_utf8
from ddcompile.errors import DataError
from ddcompile.tables import arff
from ddcompile.tables.blocks import Block
from ddcompile.tables.dialect import ALIGNED, Dialect, find_dialect, split, squeezed
from ddcompile.tables.header import HEADER_ROWS
from ddcompile.tables.layout import match_columns
from ddcompile.tables.rows import RowFilter, blank, from_lists
from ddcompile.tables.schema import Schema

LONGEST_ROW = 2**25  # bytes

_CHUNK = 2**22
_LINE = re.compile(rb"[^\r\n]*(?:\r?\r\n|\r|\n)")


def read(stream: io.BufferedIOBase, path: str, schema: Schema, done: Callable[[], float]) -> Iterator[Block]:
    """The rows below the header. `done` tells how much of the file has been read, from 0 to 1."""
    pieces = _whole_rows(_utf8(stream, path, schema.options.encoding), path)
    if arff.BEGINNING.match(first := next(pieces)):
        yield from arff.read(itertools.chain([first], pieces), path, schema.options, done)
        return
    (separator, names, *_), rest = _header(first, path, schema)
    width = len(names)
    continental = separator == ";" and width > 1
    if width == 1:
        separator = ";"  # One column has no separator, so its commas are decimal commas.
    rows, before = None, 0.0
    for piece in itertools.chain([rest], pieces):
        text = squeezed(piece.decode()).encode() if separator == ALIGNED else piece
        table, fault = _parse(text, width, separator[0], schema.long and width == 1), None
        if table is None or not all(blank(column).all() for column in table.columns[len(names) :]):
            table, fault = _parse_ragged(text, names, separator)
        if rows is None:
            # A separator at the end of each line makes a column with no name and no cells.
            while not names[-1] and blank(table.column(len(names) - 1)).all():
                names.pop()
            rows = RowFilter(schema, names, path, continental)
        table = table.select(range(len(names)))
        if fault:
            raise DataError(fault, rows.number_after(table), file=path)
        yield rows.block(table, done() - before)
        before = done()


def _utf8(stream: io.BufferedIOBase, path: str, encoding: str | None) -> Iterator[bytes]:
    try:
        yield from as_utf8(stream, _CHUNK, encoding)
    except UnicodeError as error:
        raise DataError(f"{error}, or name its encoding with encoding=", file=path) from None


def _whole_rows(chunks: Iterator[bytes], path: str) -> Iterator[bytes]:
    """The same text, in at least one piece, each ending with a row's line break."""
    text = next(chunks, b"")
    for chunk in chunks:
        end = last = _line_start(text, len(text.rstrip(b"\r")))  # Its "\n" may be yet to come.
        # A line break after an odd number of quotes is inside a cell.
        quotes = text.count(b'"', 0, end) if b'"' in text else 0
        while quotes % 2:
            earlier = _line_start(text, text.rfind(b'"', 0, end))
            quotes, end = quotes - text.count(b'"', earlier, end), earlier
        end = end or last  # Unless the quote stands alone, as in 5" nail.
        if end:
            yield text[:end]
        elif len(text) > LONGEST_ROW:
            raise DataError(f"a row is longer than the limit of {LONGEST_ROW:,} bytes", file=path)
        text = text[end:] + chunk
    yield text + b"\n"


def _line_start(text: bytes, position: int) -> int:
    newline = text.rfind(b"\n", 0, position)
    return max(newline, text.rfind(b"\r", newline + 1, position)) + 1


def _header(text: bytes, path: str, schema: Schema) -> tuple[Dialect, bytes]:
    """The dialect, and the text below the header."""
    lines = [match.group().decode() for match in itertools.islice(_LINE.finditer(text), HEADER_ROWS)]
    if not any(line.strip() for line in lines):
        raise DataError("the file is empty", file=path)
    try:
        dialect = find_dialect(schema, lines)
    except csv.Error as error:
        raise DataError(f"the header cannot be read: {error}", file=path) from error
    if not any(dialect.names) and not schema.network.variables:
        raise DataError("the file has separators, and no names between them", file=path)
    # Refuse with the likeliest cause, ahead of any ragged row.
    if schema.network.variables and not any(map(schema.claim, dialect.names)):
        match_columns(
            schema.network, Block(dialect.names, (), path, options=schema.options), schema.targets, long=True
        )
    return dialect, text[len("".join(lines[: dialect.lines]).encode()) :]


def _parse(text: bytes, width: int, delimiter: str, blank_lines: bool) -> pa.Table | None:
    """The rows, among which `blank_lines` may count, or None unless each has `width` cells."""
    if blank_lines:  # Python's csv module ends a line so on Windows.
        text = text.replace(b"\r\r\n", b"\n")
    names = [str(position) for position in range(width)]
    # Arrow lets an open quote swallow all later rows. It would swallow this last one too.
    text += delimiter.encode() * (width - 1) + b"\0\n"
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(text) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=not blank_lines
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return table[:-1] if table.columns[-1][-1].as_py() == "\0" else None


def _parse_ragged(text: bytes, names: list[str], separator: str) -> tuple[pa.Table, str | None]:
    """The rows, if only blank ones are short and only empty cells stick out; or those up to a fault, and it."""
    rows: list[list[str]] = []
    width = len(names)
    needed = max(position for position, name in enumerate(names, 1) if name)
    fault = "a quote opens in this row and never closes"
    try:
        for cells in split(io.StringIO(text.decode() + "\0", newline=""), separator):
            if cells == ["\0"]:
                return from_lists(rows, width), None
            if len(cells) < max(needed, 2) and not "".join(cells).strip():
                continue
            if cells[-1].endswith("\0"):
                break
            if len(cells) < needed or "".join(cells[width:]).strip():
                found = f"{len(cells):,} cell" + "s" * (len(cells) > 1)
                fault = (
                    f"this row has {found} and the header has {width:,}: {separator[0].join(cells)!r:.100}"
                )
                break
            rows.append(cells + [""] * (width - len(cells)))
    except csv.Error:
        fault += f", or a cell is longer than {csv.field_size_limit():,} characters"
    return from_lists(rows, width), fault
