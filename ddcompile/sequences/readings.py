"""What some cases give, as each phase of the loop reads it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from ddcompile.engine.jit import kernel
from ddcompile.errors import DataError
from ddcompile.inference.rows import Rows
from ddcompile.model.cases import Cases
from ddcompile.model.loop import HIDDEN_PARENT, OUTSIDE, Lagged
from ddcompile.render.style import counted
from ddcompile.sequences.template import Family, Template

NO_LIKELIHOODS: Mapping[str, np.ndarray] = {}


class MissingParentError(DataError):
    """An observed variable depends on an input or a measurement that is missing."""


class Readings:
    """A *position* counts the steps of all the cases, end to end. Each phase has its *uses*.

    Those of an early phase are the cases that reach it. Those of the last phase are all the positions, of which it
    skips the early ones. `likelihoods` has the soft findings of some columns, with axes (position or case, state).
    """

    def __init__(
        self, template: Template, cases: Cases, likelihoods: Mapping[str, np.ndarray] = NO_LIKELIHOODS
    ) -> None:
        steps = cases.steps
        assert steps is not None
        self.template = template
        self.cases = cases
        self.steps = steps
        self.likelihoods = likelihoods
        self.starts, self.lengths = steps.starts[:-1], steps.lengths
        self.size = int(steps.starts[-1])
        self.states = dict(zip(cases.columns, cases.evidence_states, strict=True))
        self.states.update(zip(steps.columns, steps.evidence_states, strict=True))
        self.values = {**cases.values, **steps.values}
        self.observed = frozenset(name for name, states in self.states.items() if states.max(initial=-1) >= 0)
        self.complete = frozenset(name for name in self.observed if self.states[name].min() >= 0)
        self.reaching = [np.flatnonzero(self.lengths > phase) for phase in range(template.phases)]
        self._check()

    def repeats(self, phase: int) -> bool:
        return phase == self.template.phases - 1

    def positions(self, phase: int) -> np.ndarray:
        """Of an early phase's uses."""
        return self.starts[self.reaching[phase]] + phase

    def uses(self, phase: int) -> int:
        return self.size if self.repeats(phase) else len(self.reaching[phase])

    @cached_property
    def _early(self) -> np.ndarray:
        return np.concatenate([self.positions(phase) for phase in range(self.template.phases - 1)])

    def skipped(self, phase: int) -> np.ndarray:
        """Those of a phase's uses that belong to another phase."""
        return self._early if self.repeats(phase) else np.zeros(0, np.intp)

    def looped(self, column: str) -> bool:
        return column in self.template.loop.named

    def cell_count(self, column: str) -> int:
        """A series has a cell for each position, and a column outside the loop one for each case."""
        return self.size if self.looped(column) else len(self.starts)

    def states_of(self, column: str) -> np.ndarray:
        """For each of its cells, with -1 for a missing one. It is not to be written to."""
        states = self.states.get(column)
        return np.broadcast_to(-1, self.cell_count(column)) if states is None else states

    def by_cell(self, by_case: np.ndarray, column: str) -> np.ndarray:
        """Something of each case, for each of a column's cells."""
        return by_case.repeat(self.lengths) if self.looped(column) else by_case

    def by_use(self, by_case: np.ndarray, phase: int) -> np.ndarray:
        """Something of each case, for each of a phase's uses."""
        return by_case.repeat(self.lengths, axis=0) if self.repeats(phase) else by_case[self.reaching[phase]]

    def at(self, cells: np.ndarray, key: Lagged, phase: int) -> np.ndarray:
        """A column's cells for each use."""
        if key.lag == OUTSIDE:
            return self.by_use(cells, phase)
        if self.repeats(phase):
            return np.roll(cells, key.lag, axis=0) if key.lag else cells
        return cells[self.positions(phase) - key.lag]

    def states_at(self, key: Lagged, phase: int) -> np.ndarray:
        """Nothing observed depends on a missing input, so any state will do for one."""
        discrete_input = key.column in self.template.inputs - self.template.measured
        if key.column not in self.states:
            return np.full(self.uses(phase), 0 if discrete_input else -1, np.int32)
        states = self.at(self.states[key.column], key, phase)
        return np.maximum(states, 0) if discrete_input and key.column not in self.complete else states

    def rows(self, family: Family, phase: int) -> Rows:
        """What each use gives of a family, under the names of the core. Skipped uses give no measurement."""
        template = self.template
        known = self.complete | template.inputs | template.measured
        keys = [key for key in (*family.parents, family.child) if key.column in known]
        states = np.array([self.states_at(key, phase) for key in keys], np.int32).reshape(len(keys), -1)
        values = {}
        for line, key in zip(states, keys, strict=True):
            if key.column in template.measured:
                numbers = self.values.get(key.column)
                values[template.name(key, phase)] = (
                    line * np.nan if numbers is None else self.at(numbers, key, phase)
                )
                line[self.skipped(phase)] = -1
        numbered = None if self.repeats(phase) else self.positions(phase) + 1
        return Rows(tuple(template.name(key, phase) for key in keys), states, values, numbered)

    def whole(self, parts: list[np.ndarray | None], missing: float) -> np.ndarray:
        """By position, from each phase's array by use, or None where a series has not begun. It takes over the last."""
        found = parts[-1]
        assert found is not None
        for phase, part in enumerate(parts[:-1]):
            found[self.positions(phase)] = missing if part is None else part
        return found

    def refuse(
        self, message: str, position: int, column: str | None = None, kind: type = DataError
    ) -> NoReturn:
        raise kind(message, int(self.steps.rows[position]), column, self.cases.file) from None

    def _check(self) -> None:
        if (gaps := self._gaps) is None:
            return
        for column in sorted(self.observed.union(self.likelihoods) - self.template.inputs):
            if (faults := self.undefined(column) & self._given(column)).any():
                position = int(faults.argmax() if self.looped(column) else self.starts[faults.argmax()])
                cause, place = gaps.cause(column, position)
                when = f" {counted(position - place, 'step')} later" * (position > place)
                message = f"this is missing, and {column} is given{when}, which depends on it"
                advice = "" if cause in self.template.inputs else HIDDEN_PARENT
                self.refuse(message + advice, place, cause, MissingParentError)

    def _given(self, column: str) -> np.ndarray:
        given = self.states[column] >= 0
        return given | (self.likelihoods[column] != 1).any(axis=1) if column in self.likelihoods else given

    @cached_property
    def _gaps(self) -> _Gaps | None:
        needed = self.template.needed
        return _Gaps.of(self, needed - self.complete) if needed - self.complete else None

    def cause(self, column: str, position: int) -> tuple[str, int]:
        """The missing value that leaves this one undefined."""
        assert self._gaps is not None
        return self._gaps.cause(column, position)

    def hides_parent(self, columns: Iterable[str]) -> bool:
        """Whether some step of these may depend on a hidden real variable, which only the unrolled network follows."""
        hidden = self.template.needed - self.template.inputs - self.complete
        return bool(hidden) and any(self.undefined(column).any() for column in columns)

    def undefined(self, column: str) -> np.ndarray:
        """Where a column has no distribution, for want of an input or a measurement: by position, or by case."""
        if self._gaps is None:
            return np.zeros(self.cell_count(column), bool)
        bits = UNDEFINED | MISSING * (column in self.template.inputs)
        flags = self._gaps.flags[self._gaps.lines[column]] & bits
        return (flags if self.looped(column) else flags[self.starts]) > 0


MISSING, UNDEFINED = 1, 2  # bits: a value that children need is not given; some parent has either bit


class _Gaps(NamedTuple):
    """`flags` has axes (column, position). A variable outside the loop is at its case's first position."""

    readings: Readings
    lines: dict[str, int]
    flags: np.ndarray

    @staticmethod
    def of(readings: Readings, lacking: frozenset[str]) -> _Gaps:
        template = readings.template
        lines = {column: line for line, column in enumerate(template.parents)}
        flags = np.zeros((len(lines), readings.size), np.uint8)
        for column in lacking:
            places = slice(None) if readings.looped(column) else readings.starts
            flags[lines[column], places] = (
                readings.states[column] < 0 if column in readings.states else MISSING
            )
        links = [
            [
                (lines[each.child.column], lines[column], lag)
                for each in families
                for column, lag in each.parents
            ]
            for families in template.families
        ]
        bounds = np.cumsum([0, *map(len, links)])
        flat = np.array([link for some in links for link in some], np.int64).reshape(-1, 3)
        _pass_on(flags, flat, bounds, np.array(readings.steps.starts, np.int64))
        return _Gaps(readings, lines, flags)

    def cause(self, column: str, position: int) -> tuple[str, int]:
        """A missing value that leaves this one undefined."""
        starts, template = self.readings.starts, self.readings.template
        start = int(starts[starts.searchsorted(position, "right") - 1])
        while self.flags[self.lines[column], position] & UNDEFINED:
            families = template.families[min(position - start, template.phases - 1)]
            parents = next(each.parents for each in families if each.child.column == column)
            places = ((name, start if lag == OUTSIDE else position - lag) for name, lag in parents)
            column, position = next((name, at) for name, at in places if self.flags[self.lines[name], at])
        return column, position


@kernel
def _pass_on(flags: np.ndarray, links: np.ndarray, bounds: np.ndarray, starts: np.ndarray) -> None:
    """Phase p has the `links` (child, parent, lag) from `bounds[p]` on, parents first."""
    for case in range(len(starts) - 1):
        for position in range(starts[case], starts[case + 1]):
            phase = min(position - starts[case], len(bounds) - 2)
            for link in range(bounds[phase], bounds[phase + 1]):
                lag = links[link, 2]
                if flags[links[link, 1], starts[case] if lag == OUTSIDE else position - lag]:
                    flags[links[link, 0], position] |= UNDEFINED
