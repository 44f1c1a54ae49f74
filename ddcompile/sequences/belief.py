"""What a filter knows after some steps."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, listing
from ddcompile.inference.averages import enough
from ddcompile.inference.results import Marginal
from ddcompile.model.binding import overflow_message
from ddcompile.model.loop import OUTSIDE
from ddcompile.model.readonly import frozen
from ddcompile.render.sheets import Section, Tabular
from ddcompile.render.style import counted
from ddcompile.sequences.filtering import Filter, LatestStep
from ddcompile.sequences.findings import Window
from ddcompile.sequences.marginals import certain
from ddcompile.sequences.stepper import Message


def first_belief(shared: Filter) -> Belief:
    """Before any step."""
    messages = [shared.first_message()] * shared.size
    return Belief(shared, 0, 0.0, messages, messages, shared.reader.empty)


class Belief(Tabular):
    """The distribution of the latest step, given the findings so far. Get one from `Circuit.filter`.

    It is immutable, and its size does not grow with its `steps`. `log_evidence` is that of all the findings.
    Before any update, its marginals are those of the first step.
    """

    __slots__ = ("_entering", "_filter", "_leaving", "_log_evidence", "_steps", "_window")

    def __init__(
        self,
        shared: Filter,
        steps: int,
        log_evidence: float,
        entering: Sequence[Message],
        leaving: Sequence[Message],
        window: Window,
    ) -> None:
        self._filter = shared
        self._steps = steps
        self._log_evidence = log_evidence
        self._entering = entering  # The latest step runs again from these, for what `leaving` leaves out.
        self._leaving = leaving
        self._window = window

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def log_evidence(self) -> float:
        return self._log_evidence

    @property
    def exact(self) -> bool:
        """False where the parameters are taken by draws, or at one point."""
        return self._filter.draws is None

    @property
    def converged(self) -> bool:
        """Whether the findings leave enough effective draws."""
        return self._filter.draws is None or bool(enough(self._filter.draws, self._weights()))

    def _weights(self) -> np.ndarray:
        weights = np.exp(np.array([message[2] for message in self._leaving]) - self._log_evidence)
        return weights / weights.sum()

    def update(self, evidence: Mapping[str, Any] | None = None) -> Belief:
        """One step later, with that step's findings under the names of their series."""
        shared, steps, entering = self._filter, self._steps, self._leaving
        if shared.shortcuts and steps >= shared.last and not entering[0][1]:
            try:
                now, step = shared.shortcuts[tuple(evidence.items())]  # type: ignore[union-attr]
            except (AttributeError, KeyError, TypeError):
                pass
            else:
                if (message := step(entering[0]))[2] > -math.inf:
                    window = (now,) + self._window[1:]  # noqa: RUF005  It is the quicker.
                    return Belief(shared, steps + 1, message[2], entering, (message,), window)
        window = shared.reader.advanced(self._window, evidence, steps)
        leaving = shared.step(entering, window, steps)
        if steps >= shared.last:
            shared.remember(evidence, window)
        log_evidence = leaving[0][2]
        if len(leaving) > 1:
            log_evidence = np.logaddexp.reduce([each[2] for each in leaving]).item() - math.log(len(leaving))
        if log_evidence == -math.inf:
            raise self._impossible({} if evidence is None else evidence, window[0].values)
        return Belief(shared, steps + 1, log_evidence, entering, leaving, window)

    def _impossible(self, evidence: Mapping[str, Any], values: Mapping[str, float]) -> EvidenceError:
        if message := overflow_message(values):
            return EvidenceError(message)
        step, draws = self._filter.columns.loop.first + self._steps, self._filter.draws
        findings = listing([f"{name}={value}" for name, value in evidence.items()])
        caveat = f" (with the parameters taken {draws})" if draws else ""
        return ImpossibleEvidenceError(
            f"step {step:,} has probability zero after the earlier ones: {findings}{caveat}"
        )

    def forecast(self, steps: int = 1) -> Belief:
        """So many steps later, at which nothing is observed."""
        if not hasattr(steps, "__index__") or operator.index(steps) < 0:
            raise EvidenceError(f"a forecast goes a whole number of steps ahead, from 0 up, not {steps!r}")
        shared, end, later = self._filter, self._steps + operator.index(steps), self
        # Once the findings have left the window, the steps are all alike.
        while later._steps < min(end, max(shared.last, self._steps) + len(self._window)):
            later = later.update()
        if later._steps < end:
            messages = shared.ahead(later._leaving, later._window, end - later._steps - 1)
            later = Belief(shared, end - 1, self._log_evidence, messages, messages, later._window).update()
        return Belief(shared, end, self._log_evidence, later._entering, later._leaving, later._window)

    def marginal(self, name: str) -> Any:
        """The distribution of a series at the latest step, or of a variable outside the loop."""
        if not self._steps:
            return self.update().marginal(name)
        reader, latest = self._filter.reader, self._steps - 1
        column, position = reader.columns.place(name)
        if position not in (None, latest):
            raise EvidenceError(
                f"a filter holds only its latest step, {reader.columns.name(column, latest)}; "
                "forecast(steps) looks ahead, and circuit.given smooths a whole series"
            )
        if reason := reader.lacks(column, self._window, latest):
            raise EvidenceError(reason)
        return self._marginals([column])[column]

    def marginals(self) -> dict[str, Any]:
        """Those of all that have one."""
        if not self._steps:
            return self.update().marginals()
        lacks, names = self._filter.reader.lacks, self._filter.variables
        return self._marginals([name for name in names if not lacks(name, self._window, self._steps - 1)])

    def _marginals(self, names: Sequence[str]) -> dict[str, Any]:
        columns, found = self._filter.columns, {}
        for name in names:
            given = self._window[0 if columns.looped(name) else OUTSIDE]
            variable = columns.flat.variables[name]
            if name in given.values:
                found[name] = certain(name, given.values[name])
            elif name in given.states:
                found[name] = Marginal(
                    variable, frozen(1.0 * (np.arange(variable.size) == given.states[name]))
                )
        if hidden := [name for name in names if name not in found]:
            latest = LatestStep(self._steps - 1, self._window, self._entering, self._leaving, self._weights())
            found |= self._filter.marginals(hidden, latest)
        return {name: found[name] for name in names}

    def _sections(self) -> list[Section]:
        from ddcompile.render.summaries import has_states
        from ddcompile.render.text import evidence_lines, first_few, marginal_sections

        known = self.marginals()
        read = {
            name: each.states[0] for name, each in known.items() if has_states(each) and len(each.states) == 1
        }
        marginals, rest = first_few({name: known[name] for name in known if name not in read}, "variable")
        heading = f"After {counted(self.steps, 'step')}, with log evidence {self.log_evidence:.6g}"
        poor = "" if self.converged else ", and did NOT converge"
        remarks = [] if self.exact else [f"These answers are approximate{poor}."]
        return [
            heading,
            *(evidence_lines(read, None) if read else ()),
            *remarks,
            *marginal_sections(marginals),
            *rest,
        ]

    def __repr__(self) -> str:
        return f"<Belief after {counted(self.steps, 'step')}: log evidence {self.log_evidence:.6g}>"
