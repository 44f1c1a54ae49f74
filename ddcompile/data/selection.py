"""A truncated sample: only the cases that pass a test were recorded.

N recorded cases have their usual likelihood divided by P(test) ** N. That factor is a sum over how many cases went
unrecorded, which makes those missing data with a negative binomial count (Dempster, Laird and Rubin, 1977). Where
P(test) differs with the inputs, each case is divided by its own, and only `factors` serves.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.flows import CircuitFlows
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import DataError
from ddcompile.model.cases import Cases

MOST_UNRECORDED = 1e18  # cases: a count must fit in 63 bits to be drawn and split


class SelectedEStep(EStep):
    """Each of its cases observes that the test holds, and its counts include those of the unrecorded cases."""

    def __init__(self, space: ParameterSpace, cases: Cases, device: str) -> None:
        _require_tested(space, cases)
        passed = np.vstack([cases.evidence_states, np.ones(len(cases.counts), np.int32)])
        try:
            super().__init__(
                space,
                replace(cases, columns=(*cases.columns, space.selected), evidence_states=passed),
                device,
            )
            self.cases = cases
            _ = self.hidden
        except DataError as error:
            _ = EStep(space, cases, device).hidden  # A row that is impossible anyway keeps its usual message.
            message = "this row fails the test for selection, so it could not have been recorded"
            raise DataError(message, error.row, None, error.file) from None
        self.failing: _Outcome | None = None
        if space.selection_inputs:
            self._divisor = EStep(space, _selectable(space, cases), "cpu"), -1.0
            unrecorded = self._divisor[0].statistics
        else:
            self.passing = _Outcome(space, True)
            self._divisor = self.passing.case, -self.statistics.cases
            try:
                self.failing = _Outcome(space, False)
            except DataError:  # No case can fail, so none went unrecorded.
                return
            unrecorded = self.failing.statistics
        self.statistics = self.statistics._replace(
            used=self.statistics.used | unrecorded.used, open=self.statistics.open | unrecorded.open
        )

    def factors(self) -> list[tuple[EStep, float]]:
        return [(self, 1), self._divisor]

    @property
    def work(self) -> float:
        return (
            self.hidden.work + self.passing.flows.work + (2 * self.failing.flows.work if self.failing else 0)
        )

    def counts(
        self, logs: np.ndarray, random: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        likelihoods, counts = super().counts(logs, random)
        if self.failing is None:
            return likelihoods, counts
        slots = self.failing.case.space.slots(logs)
        recorded = self.statistics.cases
        log_passing = self.passing.log_weight(slots)
        log_odds = np.minimum(self.failing.log_weight(slots) - log_passing, np.log(MOST_UNRECORDED))
        size = recorded if random is None else random.standard_gamma(recorded, len(logs))
        unrecorded = np.minimum(size * np.exp(log_odds), MOST_UNRECORDED)
        if random is not None:
            unrecorded = random.poisson(unrecorded).astype(float)
        counts[:, : slots.shape[1]] += self.failing.counts(slots, unrecorded, random)
        return likelihoods - recorded * log_passing, counts


def _require_tested(space: ParameterSpace, cases: Cases) -> None:
    """Refuse the first row that lacks a measurement or an input that the test depends on."""
    given = dict(zip(cases.columns, cases.evidence_states >= 0, strict=True))
    for name in space.network.requirements.get(space.selected, ()):
        if name not in given:
            raise DataError(f"there is no column for {name}, which selected depends on", file=cases.file)
        if not given[name].all():
            row = int(cases.rows[~given[name]].min())
            raise DataError("this is missing, and selected depends on it", row, name, cases.file)


def _selectable(space: ParameterSpace, cases: Cases) -> Cases:
    """The same cases, of which nothing is known but their inputs, and that they passed the test."""
    names = space.selection_inputs
    states = [cases.evidence_states[cases.columns.index(name)] for name in names]
    return replace(
        cases,
        columns=(*names, space.selectable),
        evidence_states=np.vstack([*states, np.ones(len(cases.counts), np.int32)]),
        values={name: cases.values[name] for name in names if name in cases.values},
    )


class _Outcome:
    """A case of which nothing is known but whether it passed the test."""

    def __init__(self, space: ParameterSpace, passed: bool) -> None:
        one = np.ones(1, np.int64)
        self.case = EStep(
            space, Cases((space.selectable,), np.full((1, 1), passed, np.int32), one, one), "cpu"
        )
        self.statistics = self.case.statistics
        self.flows = CircuitFlows(self.case.required_circuit(), bool(space.network.undirected_scopes))

    def log_weight(self, slots: np.ndarray) -> np.ndarray:
        return self.flows.log_likelihoods(slots) + self.statistics.log_likelihood(slots)

    def counts(self, slots: np.ndarray, cases: np.ndarray, random: np.random.Generator | None) -> np.ndarray:
        """The counts of so many such `cases` in each chain."""
        return self.flows.complete(slots, random, cases)[1] + cases[:, None] * self.statistics.counts
