"""The Kalman filter one step at a time. A message is the state after its latest step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ddcompile.engine.recurrence import Recurrence
from ddcompile.errors import EvidenceError, TooLargeError
from ddcompile.gaussian.mixtures import Settings
from ddcompile.lowering.draws import Draws
from ddcompile.sequences.columns import LoopColumns
from ddcompile.sequences.evidence import MOST_AHEAD
from ddcompile.sequences.filtering import Filter, LatestStep
from ddcompile.sequences.findings import Window
from ddcompile.sequences.kalman import EXPLODED, STRETCH, log_densities, overflown, state_space
from ddcompile.sequences.marginals import gaussians
from ddcompile.sequences.slicer import Slicer
from ddcompile.sequences.stepper import Message


class KalmanFilter(Filter):
    """A step runs for all the draws together."""

    def __init__(
        self, slicer: Slicer, columns: LoopColumns, variables: Sequence[str], draws: Draws | None
    ) -> None:
        super().__init__(slicer, columns, variables, draws)
        self._model = state_space(slicer, frozenset(columns.flat.names))
        template, core = slicer.template, slicer.template.core
        # By phase, the parents on which the coefficients depend. With none, they are worked out once.
        self._parents = [
            {
                parent: template.key(parent, phase)
                for family in families
                if (normal := core.normals.get(family.name))
                for parent in core.parents(family.name)
                if parent not in normal.linear
            }
            for phase, families in enumerate(template.families)
        ]
        self._fixed = [None if keys else self._terms(phase, ()) for phase, keys in enumerate(self._parents)]

    def _terms(self, phase: int, window: Window) -> list[Any]:
        keys = self._parents[phase].items()
        states = {name: window[lag].states.get(column, 0) for name, (column, lag) in keys}
        values = {name: window[lag].values.get(column, math.nan) for name, (column, lag) in keys}
        settings = Settings(states, values, self.draws.values if self.draws else {}, np.arange(self.size))
        return self._model.terms_at(phase, settings)

    def _inputs(self, window: Window, position: int) -> list[Any]:
        phase, values = min(position, self.last), window[0].values
        inputs = list(self._fixed[phase] or self._terms(phase, window))
        for name in self._model.read:
            inputs += (values[name], 1.0) if name in values else (0.0, 0.0)
        return inputs

    def _outputs(
        self, recurrence: Recurrence, messages: Sequence[Message], window: Window, position: int
    ) -> np.ndarray:
        """With axes (output, draw)."""
        states = np.array([message[0] for message in messages]).T
        return recurrence.run(np.zeros(0), [*states, *self._inputs(window, position)], len(messages))[1]

    def first_message(self) -> Message:
        return np.zeros(self._model.carried), False, 0.0

    def step(self, messages: Sequence[Message], window: Window, position: int) -> Sequence[Message]:
        model, values = self._model, window[0].values
        outputs = self._outputs(model.update, messages, window, position)
        totals = np.array([message[2] for message in messages])
        scale = max((abs(value) for each in window for value in each.values.values()), default=0.0)
        for place, name in enumerate(model.read):
            if name in values:
                totals += log_densities(outputs[2 * place], outputs[2 * place + 1], scale)
                if math.isnan(totals.sum()):
                    raise EvidenceError(overflown(name, values[name]))
        if not np.isfinite(outputs).all():
            raise EvidenceError(EXPLODED)
        states = outputs[2 * len(model.read) :].T.copy()
        return [(state, False, total) for state, total in zip(states, totals.tolist(), strict=True)]

    def ahead(self, messages: Sequence[Message], window: Window, steps: int) -> Sequence[Message]:
        if steps > MOST_AHEAD:
            raise TooLargeError(f"a forecast of real variables goes at most {MOST_AHEAD:,} steps ahead")
        model, inputs, found = self._model, self._inputs(window, self.last), []
        size = max(STRETCH // (model.inputs + model.carried), 16)
        for draw, (state, _, total) in enumerate(messages):
            numbers = [np.take(each, draw, mode="clip") for each in inputs]
            for done in range(0, steps, size):
                state = model.filter.run(state, numbers, min(size, steps - done))[0]
            found.append((state, False, total))
        return found

    def marginals(self, names: Sequence[str], latest: LatestStep) -> dict[str, Any]:
        moments = self._outputs(self._model.latest, latest.entering, latest.window, latest.position)
        found = {}
        for name in names:
            means, variances = moments[2 * self._model.places[name] :][:2]
            found[name] = gaussians(
                name, means, np.sqrt(variances.clip(0)), latest.weights, self.draws is None
            )
        return found
