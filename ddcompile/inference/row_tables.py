"""A CPT with measurements in its family, evaluated for each of many rows of data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddcompile.errors import DataError
from ddcompile.inference.rows import Rows
from ddcompile.lowering.draws import Draws, Values
from ddcompile.model.dependences import parameters_used
from ddcompile.model.network import Network
from ddcompile.model.rows import invalid_row_message, is_distribution, row_bindings, uncertain_rows
from ddcompile.model.statements import Draw, Named, Row, Table
from ddcompile.numerics import logarithm

CHECKED_DRAWS = 16  # at which each row's formulas must be distributions

Formulas = Callable[[Row, Values, Mapping[str, np.ndarray]], np.ndarray]


class RowTables(NamedTuple):
    """Every row gives the `complete` variables, so those are looked up, and are no axes of a table."""

    network: Network
    draws: Draws | None
    complete: frozenset[str]

    def free(self, table: Table) -> tuple[str, ...]:
        """The discrete parents that some row leaves open."""
        variables = self.network.variables
        return tuple(name for name in table.parents if name not in self.complete and variables[name].states)

    def tabulated(
        self, table: Table, rows: Rows, needed: Sequence[str], formulas: Formulas, otherwise: np.ndarray
    ) -> np.ndarray:
        """What `formulas` makes of each row of a CPT, with axes (draw, state of the free parents, its last, row).

        A row of the data that lacks one of the `needed` measurements has `otherwise`.
        """
        variables = self.network.variables
        measured = [name for name in needed if variables[name].measured]
        live = np.all([rows.column(name) >= 0 for name in measured] or [np.ones(rows.size, bool)], axis=0)
        configurations = np.where(live, self.configurations(table, rows), -1)
        used = parameters_used(self.network, table)
        by_draw = {name: self.draws.values[name][:, None] for name in used} if self.draws else {}
        count = len(self.draws) if self.draws and used else 1
        found = np.empty((count, len(configurations), len(otherwise), rows.size))
        found[..., ~live] = otherwise[:, None]
        fixed = table.numbers.reshape(-1, table.numbers.shape[-1])
        for place, positions in enumerate(configurations):
            if len(table.uncertain) < len(fixed):
                found[:, place][..., live] = logarithm(fixed[positions[live]].T)
            for row, lines in uncertain_rows(table, positions):
                chosen = slice(None) if len(lines) == rows.size else lines
                values = {name: rows.values[name][chosen] for name in measured}
                self._check(row, table.child, by_draw, values, rows.numbered[chosen])
                made = formulas(row, by_draw, values)
                found[:, place][..., chosen] = made.reshape(-1, *(1, 1, *made.shape)[-2:]).swapaxes(1, 2)
        return found

    def configurations(self, table: Table, rows: Rows) -> np.ndarray:
        """Positions among the rows of a CPT, with axes (state of the free parents, row)."""
        free = self.free(table)
        shape = [self.network.variables[name].size for name in free]
        states = dict(zip(free, np.indices(shape).reshape(len(free), math.prod(shape), 1), strict=True))
        positions = np.zeros((math.prod(shape), rows.size), np.intp)
        for name, size in zip(table.parents, table.numbers.shape, strict=False):
            if size > 1:
                positions = positions * size + (states[name] if name in states else rows.column(name))
        return positions

    def _check(
        self, row: Row, child: str, draws: Values, values: Mapping[str, np.ndarray], numbers: np.ndarray
    ) -> None:
        if isinstance(row, Draw):
            return
        if isinstance(row, Named) and child in values:
            row = replace(row, at=0.0)  # It needs a density, at whatever value.
        first = {name: drawn[:CHECKED_DRAWS] for name, drawn in draws.items()}
        valid = np.atleast_2d(is_distribution(row, row_bindings(self.network, row, first, values))).all(
            axis=0
        )
        if not valid.all():
            at = int(valid.argmin())
            raise DataError(
                invalid_row_message(row, child, {n: v.item(at) for n, v in values.items()}), int(numbers[at])
            )
