"""The E-step for a long table: its windows are counted as rows are, and what they leave open is one data circuit."""

from __future__ import annotations

import bisect
import functools
from dataclasses import replace

import numpy as np

from ddcompile.data.circuit import DataCircuit
from ddcompile.data.estep import EStep
from ddcompile.data.flows import CircuitFlows
from ddcompile.data.ground import Ground
from ddcompile.data.space import ParameterSpace
from ddcompile.data.statistics import IncompleteRows, SufficientStatistics, impossible, sufficient_statistics
from ddcompile.data.windows import windows_of
from ddcompile.errors import DataError
from ddcompile.model.cases import Cases
from ddcompile.model.unrolling import column_of


class LongEStep(EStep):
    """Its `incomplete` rows are windows, and their `groups` are steps of the data set."""

    def __init__(self, space: ParameterSpace, cases: Cases, device: str) -> None:
        self.cases, self.device, self.usage = cases, device, cases.usage
        self.windows = windows_of(space.declared, cases)
        try:
            self.space = self._bound(space) if space.declared.measured else space
        except DataError as error:
            column = error.column and column_of(space.declared, error.column)
            raise DataError(error.message, error.row, column, error.file) from None
        self.ground = Ground(self.space, cases)
        counted, incomplete = [], []
        for held, (window, bearing) in enumerate(
            zip(self.windows, self.ground.bearing(self.windows), strict=True)
        ):
            contexts = {
                v: states for v, states in self.space.contexts.items() if self.ground.steps[v] == held
            }
            statistics, rows = sufficient_statistics(self.space, window.cases, contexts, bearing)
            counted.append(statistics._replace(seen=statistics.seen & bool(len(window.steps))))
            incomplete.append(rows._replace(groups=window.steps[rows.groups]))
        whole = functools.reduce(SufficientStatistics.merged, counted)
        seen = np.bincount(self.ground.lines, whole.seen)[self.ground.lines] > 0
        self.statistics = whole._replace(cases=cases.counts.sum().item(), seen=seen)
        self.incomplete = IncompleteRows.joined(incomplete)

    def _bound(self, space: ParameterSpace) -> ParameterSpace:
        """The space with slots for the contexts of the measurements."""
        return ParameterSpace(space.declared, space.memory, None, [window.cases for window in self.windows])

    def occurrences(self, factor: int) -> float:
        return self.windows[self.ground.factor_steps[factor]].cases.counts.sum().item()

    @property
    def most_densities(self) -> int:
        return len(self.space.contexts) * int(self.ground.data.lengths.max(initial=0))

    def _new_circuit(self) -> DataCircuit:
        return self.ground.circuit(self.incomplete)

    def _completer(self) -> CircuitFlows:
        logs = bool(self.space.contexts or self.space.network.undirected_scopes)
        return CircuitFlows(self.required_circuit(), logs)

    def _impossible(self, row: int) -> DataError:
        """A circuit's root knows only the last row of its part. This finds the first that cannot follow the rest."""
        steps = self.ground.data
        case = self.cases.take(steps.owners[steps.places[row - 1, None]])
        assert case.steps is not None

        def fails(length: int) -> bool:
            assert case.steps is not None
            return self._impossible_alone(
                replace(case, steps=case.steps.part(np.array([0]), np.array([length])))
            )

        step = bisect.bisect_left(range(1, case.steps.starts[1]), True, key=fails)
        return self._impossible_step(int(case.steps.rows[step]))

    def _impossible_step(self, row: int) -> DataError:
        return impossible(row, self.cases.file, ", after the earlier rows of its case")

    def _impossible_alone(self, case: Cases) -> bool:
        estep = LongEStep(self.space, case, "cpu")
        return estep._first_impossible(estep._completer()) is not None
