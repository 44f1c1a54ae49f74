"""A table of data as cases: equal rows grouped, or a long table's rows gathered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ddcompile.errors import DataError, listing
from ddcompile.model.network import Network
from ddcompile.model.requirements import why_needed

MOST_MEMBERS = 10_000_000  # rows; at most 40 MB, so that a stream of any length is read in flat memory

_MOST_LISTED = 30  # names; about three lines of a terminal


class ColumnUsage(NamedTuple):
    """What a table and a model did not share: columns that are no evidence, and variables that have none."""

    unused: tuple[str, ...] = ()
    unobserved: tuple[str, ...] = ()

    def merged(self, other: ColumnUsage) -> ColumnUsage:
        """That of two parts of one table."""
        unobserved = set(other.unobserved)
        return ColumnUsage(self.unused, tuple(name for name in self.unobserved if name in unobserved))

    def lines(self) -> list[str]:
        unused = [name or "(no name)" for name in self.unused]
        lists = {"Columns not used": unused, "Variables never observed": list(self.unobserved)}
        return [f"{title}: {listing(names, _MOST_LISTED)}" for title, names in lists.items() if names]


@dataclass(frozen=True, eq=False)
class Keys:
    """A long table's columns `case` and `step`, if it has them, so that more rows can find their places.

    Row r is of the case `labels[cases[r]]`, at `stamps[r]`: a whole number or, if they are `dated`, microseconds.
    """

    case: str | None
    labels: np.ndarray | tuple[str, ...]
    cases: np.ndarray
    step: str | None
    stamps: np.ndarray
    dated: bool


@dataclass(frozen=True, eq=False)
class Steps:
    """What some cases give inside an open loop, with their steps end to end.

    Case c has the steps from `starts[c]` up to `starts[c + 1]`, and at least one. `evidence_states` has axes (column,
    step), and `values` is by step, as in `Cases`. `places[row]` is the step of each row of the table, or -1 if its case
    is left out. A step with no row is a gap, at which nothing is given.
    """

    columns: tuple[str, ...]
    evidence_states: np.ndarray
    values: Mapping[str, np.ndarray]
    starts: np.ndarray
    places: np.ndarray
    keys: Keys | None = None

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @cached_property
    def owners(self) -> np.ndarray:
        """Each step's case."""
        return np.repeat(np.arange(len(self.starts) - 1), self.lengths)

    @cached_property
    def rows(self) -> np.ndarray:
        """Each step's row of the table, counted from 1, for messages. A gap has that of the step after it."""
        kept = np.flatnonzero(self.places >= 0)
        rows = np.zeros(self.starts[-1], np.int64)
        rows[self.places[kept]] = kept + 1
        if len(kept) in (0, len(rows)):
            return rows
        filled = np.flatnonzero(rows)
        return np.repeat(rows[filled], np.diff(np.append(filled[:-1], len(rows) - 1), prepend=-1))

    @cached_property
    def ages(self) -> np.ndarray:
        """How many steps of its case come before each."""
        return np.arange(self.starts[-1]) - np.repeat(self.starts[:-1], self.lengths)

    def part(self, firsts: np.ndarray, lengths: np.ndarray) -> Steps:
        """Stretches of so many steps from these on, each as a case."""
        starts = np.append(0, lengths.cumsum())
        steps = np.arange(starts[-1]) + np.repeat(firsts - starts[:-1], lengths)
        places = np.full(self.starts[-1] + 1, -1)
        places[steps] = np.arange(len(steps))
        values = {name: numbers[steps] for name, numbers in self.values.items()}
        return Steps(
            self.columns, self.evidence_states[:, steps], values, starts, places[self.places], self.keys
        )

    def take(self, cases: np.ndarray) -> Steps:
        return self.part(self.starts[:-1][cases], self.lengths[cases])


@dataclass(frozen=True, eq=False)
class Cases:
    """`evidence_states` (int32; axes: column, group) holds state positions, with -1 for a missing cell.

    `counts[group]` is how many cases the group stands for, and `rows[group]` is the first row of the table
    that belongs to it, counted from 1, for messages. No count is zero. The counts are int64 if all are whole,
    and otherwise float64: weights, to which each case's likelihood is raised. A measured variable's state is 0 where
    it is given, and `values[name][group]` is its number, or NaN.

    `members[row]` is the group of each row of the table, or -1 where its count is zero, in the narrowest integers that
    will do. It is None where that is not known, as for a table of more than `MOST_MEMBERS` rows.

    The cases of a long table are not grouped. Their `columns` are those outside the loop, and `steps` has the rest.
    """

    columns: tuple[str, ...]
    evidence_states: np.ndarray
    counts: np.ndarray
    rows: np.ndarray
    file: str | None = None
    usage: ColumnUsage = field(default_factory=ColumnUsage)
    values: Mapping[str, np.ndarray] = field(default_factory=dict)
    members: np.ndarray | None = None
    steps: Steps | None = None

    @staticmethod
    def empty() -> Cases:
        return Cases((), np.zeros((0, 0), np.int32), *np.zeros((2, 0), np.int64))

    @property
    def length(self) -> int:
        """The rows of the table, or without `members` as many as `rows` reach."""
        if self.steps is not None:
            return len(self.steps.places)
        return int(self.rows.max(initial=0)) if self.members is None else len(self.members)

    def take(self, groups: np.ndarray) -> Cases:
        return replace(
            self,
            evidence_states=self.evidence_states[:, groups],
            counts=self.counts[groups],
            rows=self.rows[groups],
            values={name: numbers[groups] for name, numbers in self.values.items()},
            members=None,
            steps=self.steps and self.steps.take(groups),
        )


def require_whole(counts: np.ndarray, rows: np.ndarray, file: str | None) -> None:
    """For a method that fills the holes of each case in turn, and so cannot take half of one."""
    if counts.dtype.kind == "f" and (fractional := counts % 1 != 0).any():
        message = (
            'this row has a fractional weight and hidden values, so it cannot be sampled; use method="em"'
        )
        raise DataError(message, int(rows[fractional].min()), file=file)


def require_inputs(
    network: Network, columns: Sequence[str], states: np.ndarray, rows: np.ndarray, file: str | None = None
) -> None:
    """Refuse the first row that observes a variable and lacks an input or a measurement that this depends on."""
    given = dict(zip(columns, states >= 0, strict=True)) if network.requirements else {}
    faults = [
        (int(rows[lacking].min()), needed, name)
        for name, observed in given.items()
        for needed in network.requirements.get(name, ())
        if (lacking := observed & ~given.get(needed, np.False_)).any()
    ]
    if faults:
        row, needed, name = min(faults)
        why = why_needed(network, name, needed)
        if needed not in given:
            raise DataError(f"there is no column for {needed}, which {name} depends on{why}", file=file)
        raise DataError(
            f"this is missing, and the row gives {name}, which depends on it{why}", row, needed, file
        )


def complete_columns(cases: Cases | Steps) -> set[str]:
    """Those with no missing value."""
    pairs = zip(cases.columns, cases.evidence_states, strict=True)
    return {name for name, states in pairs if states.min(initial=0) >= 0}
