"""Evidence on an open loop as users write it: whole series, single steps, and what is outside the loop."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Set
from functools import cached_property
from typing import Any

import numpy as np

from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, TooLargeError
from ddcompile.model.cases import Cases, Steps
from ddcompile.model.evidence import Evidence
from ddcompile.model.findings import is_bound, is_test_finding, likelihood_product
from ddcompile.model.variables import Variable, is_null
from ddcompile.sequences.columns import LoopColumns, Place

MOST_AHEAD = 10**7  # steps that a name may reach past the evidence; they take about a second and a gigabyte

_INDEXED = re.compile(r"\w+(?:\[[^\[\]]*\])+")


class SeriesEvidence:
    """Each column has an entry for each of `length` steps, or one if it is outside the loop.

    `states` and `values` are as in `Cases`, and `likelihoods` has axes (entry, state). `tests` are findings such as
    "Level[2] > 3", as they were written. It is not changed once it is made.
    """

    def __init__(
        self, columns: LoopColumns, findings: Any = None, earlier: SeriesEvidence | None = None
    ) -> None:
        self.columns = columns
        self.states: dict[str, np.ndarray] = {}
        self.values: dict[str, np.ndarray] = {}
        self.likelihoods: dict[str, np.ndarray] = {}
        self.tests: dict[str, Any] = dict(earlier.tests) if earlier else {}
        findings = {findings: True} if isinstance(findings, str) else {} if findings is None else findings
        if not hasattr(findings, "items"):
            raise EvidenceError(
                f"evidence maps each series to a list, as in {{'Rain': ['yes', 'no']}}, and is not {findings!r:.80}"
            )
        series, single = self._sorted(findings)
        lengths = {column: len(cells) for column, cells in series}
        if len(set(lengths.values())) > 1:
            short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
            raise EvidenceError(
                f"the series differ in length: {long} has {lengths[long]:,} steps and {short} has "
                f"{lengths[short]:,}; write None where a step was not observed"
            )
        self.length: int = max([earlier.length if earlier else 0, *lengths.values()])
        self.length = self.reaching([place.position for place, _ in single])
        if earlier:
            self._copy(earlier)
        for column, cells in series:
            self._add_series(column, cells)
        for (column, position), value in single:
            self._add(column, position or 0, value)
        self._finish()

    def reaching(self, positions: list[int | None]) -> int:
        """The length that takes these in too."""
        length = max([self.length, *(position + 1 for position in positions if position is not None)])
        if length > self.length + MOST_AHEAD:
            raise TooLargeError(f"a step is named that is more than {MOST_AHEAD:,} past the evidence")
        return length

    def horizon(self, texts: Iterable[object]) -> int:
        """Its steps, and up to the last that these names or expressions mention."""
        columns = self.columns
        names = [name for text in texts for name in (text, *_INDEXED.findall(str(text)))]
        positions = [place.position for place in map(columns.find, names) if place]
        lets = filter(None, (columns.loop.locate(str(name).replace(" ", "")) for name in names))
        return self.reaching([*positions, *(step - columns.loop.first for _, step in lets)])

    def extended(self, length: int) -> SeriesEvidence:
        """With unobserved steps at the end, up to this length."""
        if length <= self.length:
            return self
        column = next(iter(self.columns.loop.named))
        return SeriesEvidence(self.columns, {column: np.full(length, np.nan)}, self)

    def _sorted(self, findings: Any) -> tuple[list[tuple[str, Any]], list[tuple[Place, Any]]]:
        columns, series, single = self.columns, [], []
        for name, value in findings.items():
            if is_test_finding(name, value) and not columns.find(name):
                if self.tests.setdefault(name, bool(value)) != value:
                    raise ImpossibleEvidenceError(f"the evidence already says the opposite about {name}")
                continue
            place = columns.place(name)
            if place.position is not None or not columns.looped(place.column):
                single.append((place, value))
            elif not is_null(value):
                series.append((place.column, self._cells(place.column, value)))
        return series, single

    def _cells(self, column: str, value: Any) -> Any:
        if isinstance(value, list | tuple | range):
            return value
        cells = value if isinstance(value, np.ndarray) else np.asarray(value)
        if cells.ndim == 2 and cells.shape[1] == 1:
            cells = cells[:, 0]
        if cells.ndim > 1:
            raise EvidenceError(
                f"the series {column} has the shape {cells.shape}, and needs one value for each step; "
                "for several cases, give a long table to batch"
            )
        if not cells.ndim:
            first = self.columns.name(column, self.columns.positions(column, 0).start)
            raise EvidenceError(
                f"{column} is a series: give a list with a value for each step, or name one step, as in {first}"
            )
        return cells.tolist() if np.ma.isMaskedArray(cells) or cells.dtype.kind == "O" else cells

    def _size(self, column: str) -> int:
        return max(self.length, 1) if self.columns.looped(column) else 1

    def _line(self, lines: dict[str, np.ndarray], column: str) -> np.ndarray:
        """A column of `states`, `values` or `likelihoods`, which says nothing until it is filled in."""
        if column not in lines:
            size = self._size(column)
            if lines is self.likelihoods:
                lines[column] = np.ones((size, self.columns.flat.variables[column].size))
            else:
                lines[column] = np.full(size, np.nan) if lines is self.values else np.full(size, -1, np.int32)
        return lines[column]

    def _copy(self, earlier: SeriesEvidence) -> None:
        for field in ("states", "values", "likelihoods"):
            for column, cells in getattr(earlier, field).items():
                self._line(getattr(self, field), column)[: len(cells)] = cells

    def _add_series(self, column: str, cells: Any) -> None:
        variable = self.columns.flat.variables[column]
        found = _measurements(variable, cells) if variable.measured else _positions(variable, cells)
        unusual = np.flatnonzero(np.isinf(found) if variable.measured else found == _UNUSUAL)
        found[unusual] = np.nan if variable.measured else -1
        self._put(column, 0, found)
        for position in unusual.tolist():
            cell = cells[position]
            self._add(column, position, cell.item() if isinstance(cell, np.number) else cell)

    def _add(self, column: str, position: int, value: Any) -> None:
        name, flat = self.columns.name(column, position), self.columns.flat
        variable = flat.variables[column]
        if variable.measured and is_bound(value):
            if self.tests.setdefault(name, value) != value:
                raise EvidenceError(
                    f"the evidence has two tests of {name}; join them, as in 'X > 1 and X < 2'"
                )
            return
        try:
            one = Evidence(flat, {column: value})
        except EvidenceError as error:
            raise EvidenceError(str(error).replace(column, name, 1)) from None
        self.columns.check_input(Place(column, position), one)
        place = flat.position(column)
        if one.likelihoods or one.log_scale:
            line = self._line(self.likelihoods, column)
            line[position] = likelihood_product(
                name, line[position], one.indicator(place) * math.exp(one.log_scale)
            )
        elif not one.empty:
            self._put(column, position, np.array([one.values[column]]) if one.values else one.states[place])

    def _put(self, column: str, start: int, cells: np.ndarray) -> None:
        """States or values, from this position on."""
        measured = cells.dtype.kind == "f"
        lines = self.values if measured else self.states
        if column not in lines and len(cells) == self._size(column):
            lines[column] = cells
            return
        old = self._line(lines, column)[start : start + len(cells)]
        given, known = (~np.isnan(each) if measured else each >= 0 for each in (cells, old))
        if (clash := given & known & (old != cells)).any():
            name = self.columns.name(column, start + int(clash.argmax()))
            raise ImpossibleEvidenceError(f"the evidence gives {name} two different values")
        np.copyto(old, cells, where=given)

    def _finish(self) -> None:
        for column, values in self.values.items():
            self.states[column] = -np.isnan(values).astype(np.int32)
        for column, likelihoods in self.likelihoods.items():
            states = self._line(self.states, column)
            both = np.flatnonzero((states >= 0) & (likelihoods != 1).any(axis=1))
            likelihoods[both] *= states[both, None] == np.arange(likelihoods.shape[1])
            states[both] = -1
        for column, states in self.states.items():
            early = 0 if column in self.columns.inputs else self.columns.positions(column, 0).start
            if (states[:early] >= 0).any() or (self.likelihoods.get(column, np.ones(0))[:early] != 1).any():
                first = self.columns.name(column, early)
                raise EvidenceError(
                    f"{column} starts with {first}, and a series starts at step {self.columns.loop.first}: "
                    f"put {early} None in front"
                )

    @cached_property
    def cases(self) -> Cases:
        """One case, of at least one step. Its rows are its positions."""
        size = max(self.length, 1)

        def part(looped: bool) -> tuple[tuple[str, ...], np.ndarray, dict[str, np.ndarray]]:
            names = tuple(column for column in self.states if self.columns.looped(column) == looped)
            states = np.array([self.states[name] for name in names], np.int32)
            values = {name: self.values[name] for name in names if name in self.values}
            return names, states.reshape(len(names), size if looped else 1), values

        steps = Steps(*part(True), np.array([0, size]), np.arange(size))
        names, states, values = part(False)
        return Cases(names, states, np.ones(1, np.int64), np.ones(1, np.int64), values=values, steps=steps)

    def cells(self, column: str) -> list[Any]:
        """As a user would write them."""
        variable = self.columns.flat.variables[column]
        cells = written(variable, self.states[column], self.values.get(column))
        if column in self.likelihoods:
            for position in np.flatnonzero((self.likelihoods[column] != 1).any(axis=1)).tolist():
                cells[position] = dict(zip(variable.states, self.likelihoods[column][position].tolist()))  # noqa: B905
        return cells[: self.length] if self.columns.looped(column) else cells

    def described(self) -> dict[str, Any]:
        """A list for each series, and a finding for each variable outside the loop."""
        given = (column for column in self.columns.flat.names if column in self.states)
        found = {
            name: self.cells(name) if self.columns.looped(name) else self.cells(name)[0] for name in given
        }
        return found | self.tests

    def by_step(self) -> dict[str, Any]:
        """As the unrolled network takes it, but for the `tests`."""
        return {
            self.columns.name(column, position): cell
            for column in self.states
            for position, cell in enumerate(self.cells(column))
            if cell is not None and position in self.columns.positions(column, self.length)
        }


def written(variable: Variable, states: np.ndarray, values: np.ndarray | None) -> list[Any]:
    """States or numbers, with None for a missing one."""
    if values is None:
        return np.fromiter([*variable.states, None], object).take(states).tolist()
    kind = int if variable.whole else float
    return [kind(value) if value == value else None for value in values.tolist()]


_UNUSUAL = -2  # in place of a state's position, for a cell that needs a closer look


class _Positions(dict[Any, int]):
    def __init__(self, variable: Variable) -> None:
        self.variable = variable

    def __missing__(self, cell: Any) -> int:
        if is_null(cell):
            return -1
        found = None if isinstance(cell, Mapping | Set) else self.variable.find(cell)
        self[cell] = _UNUSUAL if found is None else found
        return self[cell]

    def of_any(self, cell: Any) -> int:
        try:
            return self[cell]
        except TypeError:  # A set, a dict or a list cannot be a key, nor can what holds one.
            return _UNUSUAL


def _positions(variable: Variable, cells: Any) -> np.ndarray:
    """Each distinct cell is looked up once."""
    memory = _Positions(variable)
    if isinstance(cells, np.ndarray) and len(cells):
        if cells.dtype.kind in "iu" and int(high := cells.max()) - int(low := cells.min()) < min(
            len(cells), 127
        ):
            table = [memory[number] for number in range(int(low), int(high) + 1)]
            return np.array(table, np.int32).take(cells - low if low else cells, mode="clip")
        distinct, inverse = np.unique(cells, return_inverse=True)
        return np.array(list(map(memory.of_any, distinct)), np.int32).take(inverse)
    try:
        return np.fromiter(map(memory.__getitem__, cells), np.int32, len(cells))
    except TypeError:
        return np.array(list(map(memory.of_any, cells)), np.int32)


def _measurements(variable: Variable, cells: Any) -> np.ndarray:
    """NaN is a missing one, and infinity one that needs a closer look."""
    try:
        numeric = not isinstance(cells, np.ndarray) or cells.dtype.kind in "iufb"
        found = np.array(cells, float) if numeric else None
    except (TypeError, ValueError, OverflowError):
        found = None
    if found is None or found.ndim > 1:
        found = np.array(
            [cell if type(cell) is float else math.nan if is_null(cell) else math.inf for cell in cells]
        )
    if variable.whole:
        found[(found < 0) | (np.floor(found) < found)] = math.inf
    return found
