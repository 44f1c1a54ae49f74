"""One column of a table that has no model yet: its different values, and the variable that they suggest."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ddcompile.errors import DataError
from ddcompile.model.bins import bin_states
from ddcompile.model.variables import State, Variable, as_state, as_typed, is_null, spelling
from ddcompile.tables import binning, cells, measurements
from ddcompile.tables.ambiguities import refuse_totals
from ddcompile.tables.blocks import Block, is_instance
from ddcompile.tables.distinct import factorize

FEW = 10  # different values that are states, whatever they look like, if they repeat
MOST_CODES = 32  # whole numbers from 0 or 1 up, with no gap, that are taken for the codes of states
MOST_STATES = 1000
_READ_TOGETHER = 64  # values, from which it is quicker to read numbers as an array
_ID = re.compile(r"(^|[\W_])(?i:id)$|^(?i:id)[\W_]|[a-z](Id|ID)$")
_UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
_NUMBERS = re.compile(r"((?<![\w.])-?\d+(?:\.\d+)?|(?<![\w.])-inf|\d+)")


class ColumnValues:
    """Row i holds `values[codes[i]]`, or is null if that is -1. A value may be listed twice, or have no `cases`.

    A value's `weights` add up its rows' counts. In its `cases` a row is at least one, so that weights which were scaled
    down do not make common values look rare.
    """

    def __init__(self, blocks: Sequence[Block], position: int, name: str, weights: np.ndarray | None) -> None:
        self.blocks = blocks
        self.position = position
        self.name = name
        self.categorical = is_instance(blocks[0].columns[position], "pandas", "Categorical")
        self.values, self.codes = factorize(block.columns[position] for block in blocks)
        slots = len(self.values) + 1  # The first is for nulls.
        self.cases = self.weights = np.bincount(self.codes + 1, weights, slots)[1:]
        if weights is not None:
            self.cases = np.bincount(self.codes + 1, np.maximum(weights, weights > 0), slots)[1:]
        self.notation = blocks[0].notation.in_column(self.values)

    def holds_its_name(self) -> bool:
        """Whether its name looks like one of its cells."""
        return isinstance(spelling(self.name), float) or (
            len(self.values) < _READ_TOGETHER and self.name in map(cells.unquoted, map(str, self.values))
        )

    def variable(
        self, chosen: Mapping[int, Any], usual: Any, insisted: bool, feature: bool
    ) -> Variable | str:
        """Its variable, or why it has none. `chosen` and `usual` are the bins of some columns and of the rest.

        An `insisted` column was named by the user, and is never taken for an ID. A `feature` is a classifier's.
        """
        if _UNNAMED.fullmatch(self.name) and not insisted:
            return "unnamed"
        wanted = chosen.get(self.position)
        codes = self.categorical or all(_is_word(value) or _is_long_code(value) for value in self.values)
        numbers = None if codes and not wanted else self._numbers()
        if numbers is not None and (words := np.isinf(numbers) & (self.cases > 0)).any():
            spelt = len(np.unique(numbers[np.isfinite(numbers)]))
            odd = len(set(map(str, self.values[words])))
            if wanted or (self.position not in chosen and spelt > FEW and odd <= max(3, spelt // 20)):
                refuse_totals(self.blocks[-1], {self.position: None})  # the likelier cause of a word
                raise self._no_number(words)
            numbers = None
        if numbers is None:
            if wanted:
                raise DataError("only numbers can be binned", None, self.name, self.blocks[0].file)
            return self._named(insisted)
        seen = np.isfinite(numbers) & (self.cases > 0)
        levels, groups = np.unique(numbers[seen], return_inverse=True)
        cases = np.bincount(groups, self.cases[seen])
        if len(levels) < 2:
            return "constant" if len(levels) else "empty"
        if not insisted and _is_id(self.name, levels, cases, feature):
            return "an ID"
        if wanted is None and (self.position in chosen or _are_states(levels, cases)):
            return self._declared([int(n) if n % 1 == 0 and abs(n) < 2**53 else n for n in levels.tolist()])
        weights = np.bincount(groups, self.weights[seen])
        wanted = wanted or usual or binning.default_bins(weights.sum())
        edges = binning.quantile_edges(levels, weights, wanted) if isinstance(wanted, int) else wanted
        return Variable(self.name, bin_states([-math.inf, *edges, math.inf]))

    def _numbers(self) -> np.ndarray | None:
        """Each value's number, NaN if it is missing, and infinity for a word. None if they are plainly names."""
        measured = Variable(self.name, ())
        if self.values.dtype.kind in "bmM" or all(map(_is_word, self.values)):
            return None
        if len(self.values) >= _READ_TOGETHER or self.values.dtype.kind in "iuf":
            return measurements.read_column(measured, self.values, self.notation)[0]
        return np.array([measurements.number_in(measured, value, self.notation) for value in self.values])

    def _named(self, insisted: bool) -> Variable | str:
        states = list(map(self._state, self.values))
        if not self.categorical and any(isinstance(state, str) for state in states):
            states = [None if state is None else str(state) for state in states]  # Or 1 and "1" would be two.
        cases: dict[State, float] = {}
        for state, count in zip(states, self.cases.tolist(), strict=True):
            if (count or self.categorical) and state is not None:
                cases[state] = cases.get(state, 0) + count
        seen, total = sum(count > 0 for count in cases.values()), sum(cases.values())
        if seen < 2:
            return "constant" if seen else "empty"
        unique = seen == total > FEW / 2 and not self.categorical
        many = seen > FEW and (2 * seen > total or seen > MOST_STATES or _named_as_id(self.name))
        if (unique or many) and not insisted:
            return "an ID or free text"
        return self._declared(list(cases) if self.categorical else sorted(cases, key=_natural))

    def _state(self, value: Any) -> State | None:
        """Among names, "none" is one more. Every other word for a missing cell is that, unless it is a category."""
        if is_null(value) or self.notation.is_missing(state := as_state(value)):
            return None
        if not isinstance(state, str):
            return state
        text = as_typed(cells.unquoted(state))
        declared = text.casefold() == "none" or (self.categorical and text.isalpha())
        return text if declared or not cells.is_missing_word(text) else None

    def _declared(self, states: Sequence[State]) -> Variable:
        if len(states) > MOST_STATES:
            message = f"its {len(states):,} different values pass the limit of {MOST_STATES:,} states"
            raise DataError(message, None, self.name, self.blocks[0].file)
        return Variable(self.name, tuple(states))

    def positions(self, variable: Variable) -> np.ndarray:
        """Each value's state, and then that of a null cell."""
        return cells.state_positions(variable, self.values, self.notation)

    def encoded(self, variable: Variable) -> np.ndarray:
        positions = self.positions(variable).astype(np.int16)
        if (unknown := (positions[:-1] == cells.UNKNOWN) & (self.cases > 0)).any():
            row, value = self._first(unknown)
            raise self._error(cells.why_no_state(variable, value, self.notation), row)
        return positions.take(self.codes)

    def _no_number(self, words: np.ndarray) -> DataError:
        row, value = self._first(words)
        return self._error(
            f"{cells.why_no_measurement(Variable(self.name, ()), value, self.notation)}. If that means "
            f"not observed, say ddc.dataset(table, missing=[{as_state(value)!r:.60}]) or --missing",
            row,
        )

    def _first(self, marked: np.ndarray) -> tuple[int, Any]:
        """The first row that holds a marked value, and that value."""
        row = int(np.append(marked, False)[self.codes].argmax())
        return row, self.values[self.codes[row]]

    def _error(self, message: str, row: int) -> DataError:
        for block in self.blocks:
            if row < len(block):
                break
            row -= len(block)
        return block.error(message, row, str(block.names[self.position]))


def _named_as_id(name: str) -> bool:
    return _ID.search(name) is not None


def _is_word(value: Any) -> bool:
    """Whether a cell is a name, a truth value or nothing."""
    if isinstance(value, str):
        return not value or value[0].isalpha()
    return isinstance(value, bool | np.bool_) or is_null(value)


def _is_long_code(value: Any) -> bool:
    """Whether it is a whole number that a float would confuse with its neighbours."""
    if isinstance(value, str):
        return value.isdecimal() and float(value) >= 2**53
    return isinstance(value, int | np.integer) and abs(int(value)) >= 2**53


def _is_id(name: str, levels: np.ndarray, cases: np.ndarray, feature: bool) -> bool:
    """Whether these are whole numbers that only tell rows or subjects apart."""
    if (levels % 1).any():
        return False
    if _named_as_id(name):
        return len(levels) > FEW or cases.max() == 1
    return not feature and cases.max() == 1 and FEW / 2 < len(levels) > (levels[-1] - levels[0]) * 0.75


def _are_states(levels: np.ndarray, cases: np.ndarray) -> bool:
    """Whether numbers are few enough to be states, or are the codes 0, 1, 2, ... of common ones."""
    codes = levels[0] in (0, 1) and (np.diff(levels) == 1).all()
    if len(levels) <= FEW:
        return len(levels) == 2 or codes or cases.sum() >= 2 * len(levels)
    return codes and len(levels) <= MOST_CODES and cases.min() >= 3


def _natural(state: State) -> list[Any]:
    """The order in which "stage 2" comes before "stage 10", and "[5, 10)" before "[10, 20)"."""
    parts = _NUMBERS.split(str(state))
    return [[float(part) if i % 2 else part.casefold() for i, part in enumerate(parts)], str(state)]
