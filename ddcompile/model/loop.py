"""The open loop of a dynamic Bayesian network: which names are steps of which series.

A network with an open loop holds its first steps, up to and including `last`. That one is the slice that repeats: each
later step is the same, with every step's number moved on. `model.unrolling` makes more of them.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

OUTSIDE = -1  # the lag of a variable outside the loop

HIDDEN_PARENT = (
    "; an open loop may hide a measured parent only if its children are normal, linear in it and in its step, "
    "or if all the variables but the inputs are normal, so observe it or put it on a grid"
)

_WHOLE = re.compile(r"(?<=[\[,])(?:0|-?[1-9][0-9]{0,17})(?=[\],])")


class Lagged(NamedTuple):
    """A variable as one step sees it: a column, so many steps back."""

    column: str
    lag: int

    def later(self) -> Lagged:
        """As the next step sees it."""
        return self if self.lag == OUTSIDE else Lagged(self.column, self.lag + 1)


@dataclass(frozen=True)
class Series:
    """A variable or a let with one instance for each step from `first` on, named `before`, the step and `after`."""

    before: str
    after: str
    first: int

    @cached_property
    def name(self) -> str:
        """Without the step: Weather for Weather[t], and Level[2] for Level[2, t]."""
        if self.before.endswith(","):
            return self.before[:-1] + self.after
        return (self.before[:-1] if self.after.startswith("]") else self.before) + self.after[1:]

    def at(self, step: int | str) -> str:
        return f"{self.before}{step}{self.after}"

    def back(self, lag: int) -> str:
        """The name in the slice, as in Weather[t-1]."""
        return self.at(f"t-{lag}" if lag else "t")


@dataclass(frozen=True)
class OpenLoop:
    """`series` are the variables, and `formulas` the lets, that every step has."""

    series: tuple[Series, ...]
    formulas: tuple[Series, ...]
    last: int

    @cached_property
    def first(self) -> int:
        """The number of the first step. Position i of an array of steps is step `first + i`."""
        return min(each.first for each in self.series)

    @cached_property
    def named(self) -> dict[str, Series]:
        return {each.name: each for each in self.series}

    @cached_property
    def _patterns(self) -> dict[tuple[str, str], Series]:
        return {(each.before, each.after): each for each in (*self.series, *self.formulas)}

    def parse(self, name: str) -> tuple[Series, int] | None:
        """The series and the step that a name spells, even if the series starts later."""
        for found in _WHOLE.finditer(name):
            if series := self._patterns.get((name[: found.start()], name[found.end() :])):
                return series, int(found[0])
        return None

    def locate(self, name: str) -> tuple[Series, int] | None:
        """The series and the step of a name, or None if it is outside the loop."""
        found = self.parse(name)
        return found if found and found[1] >= found[0].first else None
