"""The weights that differ at every step: CPTs with measurements, and likelihoods."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ddcompile.engine import threads
from ddcompile.engine.jit import kernel
from ddcompile.inference.predictive import row_arguments, row_moments
from ddcompile.inference.row_tables import RowTables
from ddcompile.inference.rows import Rows
from ddcompile.lowering.draws import Values
from ddcompile.model.expressions import variables_of
from ddcompile.model.rows import log_row
from ddcompile.model.statements import Named, Row, Table
from ddcompile.numerics import LOG_ROOT_TAU, logarithm
from ddcompile.sequences.slicer import LEAST_WEIGHT
from ddcompile.sequences.slices import Slice

BLOCK = 2**17  # numbers that are worked on together, and then stay in the processor's cache
STRIP = 256  # uses that are transposed together, within the nearest cache

Entries = Callable[[Rows], np.ndarray]


def log_entries(tables: RowTables, table: Table) -> Entries:
    """With axes (draw, state of the free parents, state of the child, row). They are even where a value is missing."""

    def logs(row: Row, draws: Values, values: Mapping[str, np.ndarray]) -> np.ndarray:
        return log_row(tables.network, row, table.child, draws, values)

    size = table.numbers.shape[-1]
    family, even = (*table.parents, table.child), np.full(size, -math.log(size))
    return _normal_entries(tables, table) or (lambda rows: tables.tabulated(table, rows, family, logs, even))


def _normal_entries(tables: RowTables, table: Table) -> Entries | None:
    """The usual reading has the same normals at every step, so their formulas are worked out only once."""
    network, draws = tables.network, tables.draws
    if not network.variables[table.child].measured or tables.free(table) != table.parents:
        return None
    arguments = np.empty((2, len(draws) if draws else 1, table.numbers.size))
    for position in range(table.numbers.size):
        row = table.uncertain.get(position)
        if not isinstance(row, Named) or row.distribution != "normal" or variables_of(*row.arguments):
            return None
        arguments[0, :, position], arguments[1, :, position] = row_arguments(
            network, row, draws.values if draws else {}, {}
        )
    if not (np.isfinite(arguments).all() and arguments[1].min() > 1e-300):
        return None
    means, stds = arguments.reshape(2, -1)
    alike = np.arange(len(means), dtype=np.int32)[None]

    def entries(rows: Rows) -> np.ndarray:
        values = np.where(rows.column(table.child) < 0, np.nan, rows.values[table.child])
        return normal_logs(values, alike, means, stds).reshape(*arguments.shape[1:], 1, rows.size)

    return entries


def normal_logs(values: np.ndarray, rows: np.ndarray, means: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """Log densities with axes (state, use), which are 0 where a value is NaN.

    `rows` says which of the normals each state has: in a line for each use, or in one for all.
    """
    logs = np.empty((rows.shape[1], len(values)))
    _normal_logs(values, rows, means, 1 / stds, -np.log(stds) - LOG_ROOT_TAU, logs)
    return logs


@kernel
def _normal_logs(
    values: np.ndarray,
    rows: np.ndarray,
    means: np.ndarray,
    inverses: np.ndarray,
    heights: np.ndarray,
    logs: np.ndarray,
) -> None:
    for state in range(rows.shape[1]):
        line = logs[state]
        if len(rows) == 1:  # This loop can run in SIMD lanes.
            row = rows[0, state]
            mean, inverse, height = means[row], inverses[row], heights[row]
            for use in range(len(values)):
                score = (values[use] - mean) * inverse
                line[use] = height - 0.5 * score * score if values[use] == values[use] else 0.0
        else:
            for use in range(len(values)):
                row = rows[use, state]
                score = (values[use] - means[row]) * inverses[row]
                line[use] = heights[row] - 0.5 * score * score if values[use] == values[use] else 0.0


def moments(tables: RowTables, table: Table) -> Entries:
    """As `log_entries`, with a measured child's mean and variance in place of its states."""

    def both(row: Row, draws: Values, values: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.stack(np.broadcast_arrays(*row_moments(tables.network, row, draws, values)), axis=-1)

    return lambda rows: tables.tabulated(table, rows, table.parents, both, np.zeros(2))


def laid_out(
    each: Slice, fixed: np.ndarray, logs: Sequence[np.ndarray], logarithms: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A slice's weights: the fixed ones, and then each use's row of the `logs` (entry, use), less their greatest.

    With them comes what was taken off at each use, which is empty if there are no `logs`.
    """
    uses = logs[0].shape[1] if logs else 0
    weights, tops = np.empty(each.fixed + each.row * uses), np.zeros(uses)
    weights[: each.fixed] = logarithm(fixed) if logarithms else fixed
    rows = weights[each.fixed :].reshape(uses, each.row)

    def fill(span: slice) -> None:
        block, top, first = rows[span], np.empty(STRIP), 0
        for table in logs:
            _level(
                table, span.start, block, first, -math.inf if logarithms else LEAST_WEIGHT, top, tops[span]
            )
            first += len(table)
        if not logarithms:
            np.exp(block, out=block)

    step = max(BLOCK // max(each.row, 1), 1)
    threads.share(fill, [slice(start, start + step) for start in range(0, uses, step)], threads.available())
    return weights, tops


@kernel
def _level(
    logs: np.ndarray,
    start: int,
    block: np.ndarray,
    first: int,
    least: float,
    top: np.ndarray,
    tops: np.ndarray,
) -> None:
    """From the use `start` on, into the block's columns from `first` on. What is not above the `least` is impossible.

    Each use's greatest, or zero if all are impossible, is taken off and added to `tops`. `top` is for scratch.
    """
    for begin in range(0, len(block), len(top)):
        strip, sums = block[begin : begin + len(top)], tops[begin : begin + len(top)]
        top[:] = -math.inf
        for entry in range(len(logs)):
            line = logs[entry, start + begin :]
            for use in range(len(strip)):
                top[use] = line[use] if line[use] > top[use] else top[use]
        for use in range(len(strip)):
            top[use] = top[use] if top[use] > -math.inf else 0.0
            sums[use] += top[use]
        for entry in range(len(logs)):
            line, column = logs[entry, start + begin :], np.uint64(first + entry)
            for use in range(len(strip)):
                value = line[use] - top[use]
                strip[use, column] = value if value > least else -math.inf
