"""The findings of one step as a filter reads them, and the window of past steps that it keeps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.model.evidence import Evidence
from ddcompile.model.loop import HIDDEN_PARENT, OUTSIDE
from ddcompile.model.network import reachable
from ddcompile.model.requirements import input_message
from ddcompile.sequences.columns import LoopColumns
from ddcompile.sequences.template import Template

MOST_CARRIED = 4096  # joint states outside the loop that every message holds, by which an update costs more

_NOTHING: Mapping[str, Any] = {}


class StepFindings(NamedTuple):
    """By column, as in `Evidence`. `wanting` has, for a column with no distribution or no value, what is missing."""

    states: Mapping[str, int] = _NOTHING
    values: Mapping[str, float] = _NOTHING
    likelihoods: Mapping[str, np.ndarray] = _NOTHING
    log_scale: float = 0.0
    wanting: Mapping[str, str] = _NOTHING


# The latest step and those before it, by lag. Its last, at OUTSIDE, is the first step, with what is outside the loop.
Window = tuple[StepFindings, ...]


class StepReader:
    """For a filter that answers about some variables. It takes findings on the `covered` columns.

    The `carried` variables are outside the loop, and in every message. `last` is the phase that repeats.
    """

    def __init__(self, template: Template, columns: LoopColumns, variables: Sequence[str]) -> None:
        self.template = template
        self.columns = columns
        self.last = template.phases - 1
        self.empty: Window = (StepFindings(),) * (template.reach + 2)
        flat, parents = columns.flat, template.parents
        connected = reachable(
            template.relevant(variables), lambda c: parents[c].union(n for n in parents if c in parents[n])
        )
        self.covered = template.relevant(connected)
        known = template.inputs | template.measured
        outside = [name for name in variables if not columns.looped(name) and name not in known]
        few = math.prod(flat.variables[name].size for name in outside) <= MOST_CARRIED
        linking = template.interface(0, self.covered, known)
        self.carried = frozenset([*outside * few, *(key.column for key in linking if key.lag == OUTSIDE)])
        # Findings that need no closer look: states of the series that have begun by the last phase.
        self.usual = {
            name: flat.variables[name].matcher.exact for name in self.covered & columns.loop.named.keys()
        }

    def advanced(self, window: Window, evidence: Any, steps: int) -> Window:
        """The window after so many steps, moved on by one with this evidence."""
        now = self._findings(evidence, steps, window[OUTSIDE])
        window = (now, *window[:-2], window[OUTSIDE] if steps else now)
        if not self.template.needed:
            return window
        now = now._replace(wanting=self._wanting(window, steps))
        return (now, *window[1:-1], window[OUTSIDE] if steps else now)

    def _findings(self, evidence: Any, steps: int, outside: StepFindings) -> StepFindings:
        if evidence is None:
            return StepFindings()
        if steps >= self.last:
            try:
                usual = self.usual
                return StepFindings({name: usual[name][state] for name, state in evidence.items()})
            except (AttributeError, KeyError, TypeError):
                pass
        flat = self.columns.flat
        for name, value in evidence.items() if isinstance(evidence, Mapping) else ():
            if (place := self.columns.find(name)) and place.position is not None:
                raise EvidenceError(f"an update is about the next step, so name the series: {place.column}")
            if place and isinstance(value, Mapping | Set):
                self.columns.check_input(place, Evidence(flat, {name: value}))
        read = Evidence(flat, evidence)
        states = {flat.names[place]: int(read.states[place, 0]) for place in read.known}
        soft = {flat.names[place]: likelihood[:, 0] for place, likelihood in read.likelihoods.items()}
        found = StepFindings(states, read.values, soft, read.log_scale)
        for name in [*states, *soft]:
            self._check(name, found, steps, outside)
        return found

    def _check(self, name: str, found: StepFindings, steps: int, outside: StepFindings) -> None:
        columns = self.columns
        if name not in self.covered and name not in columns.inputs:
            raise EvidenceError(f"this filter leaves {name} out; add it to compile(targets=[...])")
        if columns.looped(name):
            if steps < (first := columns.positions(name, 0).start) and name not in columns.inputs:
                raise EvidenceError(
                    f"{name} starts with {columns.name(name, first)}, so leave it out until then"
                )
        elif steps and name not in self.carried:
            before, now = ((each.states.get(name), each.values.get(name)) for each in (outside, found))
            if name in found.likelihoods or now != before:
                raise EvidenceError(
                    f"{name} is outside the loop: give it with the first update, and keep it the same"
                )

    def _wanting(self, window: Window, steps: int) -> dict[str, str]:
        """What the latest step lacks. A finding that depends on it is refused."""
        now, phase = window[0], min(steps, self.last)
        found: dict[str, str] = {}
        for family in self.template.families[phase]:
            column = family.child.column
            causes = (
                (found if lag == 0 or not phase else window[lag].wanting).get(parent)
                for parent, lag in family.parents
            )
            if cause := next(filter(None, causes), None):
                if column in now.states or column in now.likelihoods:
                    raise EvidenceError(
                        f"{self.columns.name(column, steps)} depends on {cause}, which was not given"
                        + ("" if self.columns.place(cause).column in self.columns.inputs else HIDDEN_PARENT)
                    )
                found[column] = cause
            elif column in self.template.needed and column not in now.states:
                found[column] = self.columns.name(column, steps)
        return found

    def lacks(self, column: str, window: Window, position: int) -> str | None:
        """Why a column has no marginal, if the window's latest step is at this position."""
        columns, looped = self.columns, self.columns.looped(column)
        findings = window[0 if looped else OUTSIDE]
        if column in findings.states:
            return None
        if column in columns.inputs:
            return input_message(column, "an update")
        cause = findings.wanting.get(column)
        if cause and columns.place(cause) != (column, position if looped else None):
            return f"{column} depends on {cause}, which was not given; step ahead with update({{...}}) to give it"
        if column not in self.covered:
            return f"this filter leaves {column} out; add it to compile(targets=[...])"
        if position < (first := columns.positions(column, 0).start):
            return f"{column} starts with {columns.name(column, first)}"
        if position and not (looped or column in self.carried or self.template.state_space):
            return f"the filter does not carry {column}; name a few discrete ones in compile(targets=[...])"
        return None
