"""Filtering: the forward algorithm, one step at a time.

With draws of the parameters there is a message for each, and the evidence weighs them.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.errors import TooLargeError
from ddcompile.inference.results import Marginal
from ddcompile.lowering.draws import Draws
from ddcompile.model.loop import OUTSIDE, Lagged
from ddcompile.model.readonly import frozen
from ddcompile.sequences.averages import points_of
from ddcompile.sequences.columns import LoopColumns
from ddcompile.sequences.findings import StepFindings, StepReader, Window
from ddcompile.sequences.marginals import predictive
from ddcompile.sequences.slicer import Slicer, Tables
from ddcompile.sequences.slices import Pattern
from ddcompile.sequences.stepper import LEAST_ENTRY, Message, Stepper

MOST_FORECAST = 10**6  # steps, times draws, that a forecast takes one by one, in some ten seconds
MOST_SHORTCUTS = 4096  # they take about three megabytes

# Some evidence as it was read, and the step that it makes of a lone message in plain floats.
Shortcut = tuple[StepFindings, Callable[[Message], Message]]


class LatestStep(NamedTuple):
    """Its messages in and out, and their `weights`, are by draw."""

    position: int
    window: Window
    entering: Sequence[Message]
    leaving: Sequence[Message]
    weights: np.ndarray


class Filter(abc.ABC):
    """What all the beliefs of a circuit share. `shortcuts` go by the items of evidence that may come again."""

    def __init__(
        self, slicer: Slicer, columns: LoopColumns, variables: Sequence[str], draws: Draws | None
    ) -> None:
        self.slicer = slicer
        self.columns = columns
        self.variables = variables
        self.draws = draws
        self.size = len(draws) if draws else 1
        self.reader = StepReader(slicer.template, columns, variables)
        self.last = self.reader.last
        self.shortcuts: dict[tuple[Any, ...], Shortcut] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), self.columns, self.slicer.cache.memory, self.variables, self.draws)

    @abc.abstractmethod
    def first_message(self) -> Message:
        """The one into the first step."""

    @abc.abstractmethod
    def step(self, messages: Sequence[Message], window: Window, position: int) -> Sequence[Message]:
        """The messages out of the window's latest step."""

    @abc.abstractmethod
    def ahead(self, messages: Sequence[Message], window: Window, steps: int) -> Sequence[Message]:
        """The messages after so many steps of the last phase, which all have this window and no findings."""

    @abc.abstractmethod
    def marginals(self, names: Sequence[str], latest: LatestStep) -> dict[str, Any]:
        """Of columns that are hidden at that step."""

    def remember(self, evidence: Any, window: Window) -> None:  # noqa: B027
        """Make a shortcut for the evidence of a step of the last phase, if there can be one."""


def _unpickled(
    kind: type[Filter], columns: LoopColumns, memory: float, variables: Sequence[str], draws: Draws | None
) -> Filter:
    return kind(Slicer(columns.network, Cache(memory)), columns, variables, draws)


class SliceFilter(Filter):
    """A message is the joint distribution of the interface."""

    def __init__(
        self, slicer: Slicer, columns: LoopColumns, variables: Sequence[str], draws: Draws | None
    ) -> None:
        super().__init__(slicer, columns, variables, draws)
        template = slicer.template
        self._steppers = [self._stepper(phase) for phase in range(template.phases)]
        # A shortcut needs a step that depends on its findings alone, and is safe in plain floats.
        alone = not (template.inputs or template.measured or draws)
        self._repeatable = alone and self._steppers[-1].floors[0] >= LEAST_ENTRY

    @cached_property
    def _tables(self) -> list[Tables]:
        return list(map(self.slicer.tables, points_of(self.draws)))

    def _stepper(
        self, phase: int, soft: frozenset[str] = frozenset(), targets: tuple[str, ...] = ()
    ) -> Stepper:
        slicer, carried = self.slicer, self.reader.carried
        names = self.reader.covered.intersection(self.columns.flat.names)
        pattern = Pattern(names, frozenset(), targets=targets, soft=soft, carried=carried, covered=names)

        def make() -> Stepper:
            each = slicer.slice(phase, pattern)
            return Stepper(each, self._tables, self.draws, slicer.log_scale(each))

        return slicer.cache.get((self, phase, pattern), make, Stepper.held)

    def first_message(self) -> Message:
        return np.ones(1), False, 0.0

    def step(self, messages: Sequence[Message], window: Window, position: int) -> Sequence[Message]:
        phase, soft = min(position, self.last), window[0].likelihoods
        stepper = self._stepper(phase, frozenset(soft)) if soft else self._steppers[phase]
        return stepper.run(messages, window)

    def remember(self, evidence: Any, window: Window) -> None:
        now, stepper = window[0], self._steppers[-1]
        if not self._repeatable or now.likelihoods or now.log_scale or len(self.shortcuts) >= MOST_SHORTCUTS:
            return
        if isinstance(evidence, Mapping) and evidence.keys() <= self.reader.usual.keys():
            step = partial(stepper.step, stepper.fixed[0], stepper.indices(window))
            with contextlib.suppress(TypeError):  # A set or a dict cannot be in a key.
                self.shortcuts[tuple(evidence.items())] = now, step

    def ahead(self, messages: Sequence[Message], window: Window, steps: int) -> Sequence[Message]:
        """Once the messages repeat, whole cycles of them are skipped (Brent's method)."""
        mark, marked, left = messages, 0, steps
        for done in range(1, MOST_FORECAST // len(messages)):
            if not left:
                break
            messages = self._steppers[-1].run(messages, window)
            left -= 1
            if all(np.array_equal(old[0], new[0]) for old, new in zip(mark, messages, strict=True)):
                left %= done - marked
            if done >= 2 * marked:
                mark, marked = messages, done
        if left:
            raise TooLargeError(
                f"this chain has not settled after {steps - left:,} steps, so forecast fewer at a time"
            )
        return messages

    def marginals(self, names: Sequence[str], latest: LatestStep) -> dict[str, Any]:
        """Those in the interface are read off the messages. For the others the step runs again, in both directions."""
        position, window, entering, leaving, weights = latest
        phase, variables = min(position, self.last), self.columns.flat.variables
        each = self._steppers[phase].slice
        found: dict[str, Any] = {}
        for name in names:
            if (key := Lagged(name, 0 if self.columns.looped(name) else OUTSIDE)) in each.outgoing:
                joint = weights @ np.array([np.exp(m) if logs else m for m, logs, _ in leaving])
                others = tuple(axis for axis, other in enumerate(each.outgoing) if other != key)
                shares = joint.reshape(each.shape(each.outgoing)).sum(axis=others)
                found[name] = Marginal(variables[name], frozen(shares / shares.sum()))
        if rest := tuple(name for name in names if name not in found):
            stepper = self._stepper(phase, frozenset(window[0].likelihoods), rest)
            results = np.zeros((len(weights), stepper.loop.reported))
            stepper.run(entering, window, results)
            for name in rest:
                shares = weights[:, None] * results[:, stepper.slice.reports[name]]
                if variables[name].measured:
                    row = stepper.row(each.family(name), window)
                    found[name] = predictive(stepper.groups, *row, shares, name, position - phase)
                else:
                    found[name] = Marginal(variables[name], frozen(shares.sum(axis=0)))
        return found
