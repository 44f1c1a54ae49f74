"""A block's cells as `evidence_states`: int32 state positions with axes (column, row), and -1 for a missing cell.

A measured variable's state is 0 where it is given, and its numbers are in `values`, with NaN for a missing cell.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ddcompile.engine import threads
from ddcompile.errors import DataError
from ddcompile.model.network import Network
from ddcompile.progress import progress
from ddcompile.tables import cells, measurements
from ddcompile.tables.ambiguities import refuse_totals
from ddcompile.tables.blocks import Block, Column, copied, joined
from ddcompile.tables.distinct import distinct
from ddcompile.tables.layout import ColumnRoles, Counts, match_columns

_STRETCH = 2**17  # Rows whose working arrays stay in the processor's cache.
_ROWS_PER_THREAD = 2**14  # With fewer rows, threads would mostly wait for Python's lock.


class Key(NamedTuple):
    """A column that says which case a row belongs to, at which step, or how often that case occurs."""

    name: str | None
    cells: Column


@dataclass(frozen=True, eq=False)
class Encoded:
    """A whole table, sharing no memory with the user's: its evidence, and the columns `names` to carry."""

    columns: tuple[str, ...]
    evidence_states: np.ndarray
    values: Mapping[str, np.ndarray]
    names: list[Any]
    carried: list[Column]
    index: Any
    origins: list[tuple[str | None, int, int]]  # Each block's file, start and length.
    headings: tuple[str, ...] = ()  # What the table calls each of the `columns`.
    notation: cells.Notation = cells.Notation()  # noqa: RUF009  It is immutable.
    case: Key | None = None
    step: Key | None = None
    counts: Key | None = None

    @property
    def unused(self) -> list[Any]:
        """The carried columns, but for those of the cases and steps."""
        placing = {key.name for key in (self.case, self.step) if key is not None}
        return [name for name in self.names if str(name) not in placing]

    def row_in_file(self, position: int) -> int | None:
        return self.placed(DataError("", int(position) + 1)).row

    def placed(self, error: DataError) -> DataError:
        """An error about a row of `evidence_states`, told of the file and row that it came from."""
        row = error.row
        for file, start, length in self.origins:
            if row is None or row <= length:
                return DataError(error.message, row and start + row, error.column, file)
            row -= length
        return error


def encode_table(
    blocks: Iterator[Block],
    network: Network,
    targets: Collection[str],
    counts: Counts = None,
    long: bool = False,
) -> Encoded:
    """At least one block as one table. Of a file's text, only the carried columns and the keys are held."""
    first = next(blocks)
    roles = match_columns(network, first, targets, counts, long)
    kept = [p for p in dict.fromkeys((*roles.carried, roles.case, roles.step)) if p is not None]
    weighed = roles.counts is not None or (long and first.weights is not None)
    evidence_states, measured, carried, origins, weights = [], [], [], [], []
    last = first
    with progress("Reading the table", 1) as advance:
        for block in itertools.chain([first], blocks):
            last = block if len(block) else last
            states, values = encode(block, roles)
            evidence_states.append(states)
            measured.append(values)
            carried.append([copied(block.columns[position]) for position in kept])
            origins.append((block.file, block.start, len(block)))
            if weighed:
                weights.append(encode_counts(block, roles))
            if block.share < 1:
                advance(block.share)
    if long:  # A row of totals would be a step, or a case.
        cases = [at for at in [roles.case] if at is not None and first.names[at] not in first.options.columns]
        refuse_totals(last, dict.fromkeys([*roles.unexplained, *cases]))
    if len(evidence_states) > 1:  # Only a file comes in several blocks, and its columns are Arrow's.
        evidence_states = [np.concatenate(evidence_states, axis=1)]
        values = {name: np.concatenate([part[name] for part in measured]) for name in values}
        carried = [[joined(parts) for parts in zip(*carried, strict=True)]]
    headings = list(map(str, first.names))
    case, step = (
        None if position is None else Key(headings[position], carried[0][kept.index(position)])
        for position in (roles.case, roles.step)
    )
    return Encoded(
        roles.columns,
        evidence_states[0],
        values,
        [first.names[position] for position in roles.carried],
        carried[0][: len(roles.carried)],
        first.index,
        origins,
        tuple(headings[position] for position in roles.evidence),
        first.notation,
        case,
        step,
        Key(None if roles.counts is None else headings[roles.counts], np.concatenate(weights))
        if weighed
        else None,
    )


def encode(block: Block, roles: ColumnRoles) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The states and the values in the evidence columns. Of several faulty cells, the error names the topmost."""
    evidence_states = np.empty((len(roles.evidence), len(block)), np.int32)
    values = {variable.name: np.empty(0) for variable in roles.variables if variable.measured}
    errors = []

    def measure(column: int) -> None:
        variable, position = roles.variables[column], roles.evidence[column]
        values[variable.name], fault = measurements.read_column(
            variable, block.columns[position], block.notation
        )
        evidence_states[column] = np.where(np.isnan(values[variable.name]), cells.MISSING, 0)
        if fault:
            row, message = fault
            error = block.error(message, row, str(block.names[position]))
            errors.append((error.row, column, error))

    def fill(job: tuple[int, int]) -> None:
        start, column = job
        variable = roles.variables[column]
        if variable.measured:  # Whole, since any of its cells may show how the others are written.
            return None if start else measure(column)
        out = evidence_states[column, start : start + _STRETCH]
        meanings = functools.partial(cells.state_positions, variable)
        complaint = functools.partial(cells.why_no_state, variable)
        if error := _translate(block, roles.evidence[column], start, out, meanings, complaint):
            errors.append((error.row, column, error))

    jobs = [
        (start, column) for start in range(0, len(block), _STRETCH) for column in range(len(evidence_states))
    ]
    threads.share(fill, jobs, min(len(block) // _ROWS_PER_THREAD + 1, 8))
    if errors:
        raise min(errors)[-1]
    return evidence_states, values


def encode_counts(block: Block, roles: ColumnRoles) -> np.ndarray:
    """How many cases each row stands for."""
    counts = np.ones(len(block))
    if roles.counts is not None and len(block):
        error = _translate(block, roles.counts, 0, counts, cells.case_counts, cells.why_no_count)
        if error:
            raise error
    return counts if block.weights is None else counts * block.weights


def _translate(
    block: Block,
    position: int,
    start: int,
    out: np.ndarray,
    meanings: Callable[[Sequence[Any], cells.Notation], np.ndarray],
    complaint: Callable[[Any, cells.Notation], str],
) -> DataError | None:
    """Fill `out` with the meanings of a column's cells from `start` on, up to the first that has none."""
    column = block.columns[position]
    for part in distinct(column if len(out) == len(column) else column[start : start + len(out)]):
        values, indices = part.values, part.codes()
        notation = block.notation.in_column(values)
        table = meanings(values, notation)
        stretch, out = out[: len(indices)], out[len(indices) :]
        table.take(indices, out=stretch, mode="wrap")
        if table.min() == cells.UNKNOWN and stretch[row := int(stretch.argmin())] == cells.UNKNOWN:
            value = None if indices[row] < 0 else values[indices[row]]
            return block.error(complaint(value, notation), start + row, str(block.names[position]))
        start += len(indices)
    return None
