"""An open loop, which is a dynamic Bayesian network. Its slice is compiled once, and run along any number of steps."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ddcompile.backends.averaging import parameter_draws
from ddcompile.backends.loop_answers import FEW_STEPS, KalmanAnswers, LoopAnswers
from ddcompile.backends.unrolled import UnrolledAnswers, UnrolledBackend
from ddcompile.backends.wrapper import Make
from ddcompile.compiler.cache import Cache
from ddcompile.data.statespace import StateSpace
from ddcompile.errors import (
    DataError,
    EvidenceError,
    TooLargeError,
    byte_size,
    listing,
)
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference.averages import enough
from ddcompile.inference.rows import Scores
from ddcompile.lowering.draws import Draws
from ddcompile.lowering.noisy_or import chain_noisy_ors
from ddcompile.lowering.structure import coupled
from ddcompile.model.binding import check_bindable
from ddcompile.model.cases import Cases
from ddcompile.model.unrolling import unrolled
from ddcompile.render.sheets import Section
from ddcompile.render.style import counted
from ddcompile.sequences.averages import Averaged, thinned
from ddcompile.sequences.belief import Belief, first_belief
from ddcompile.sequences.evidence import SeriesEvidence
from ddcompile.sequences.filtering import Filter, SliceFilter
from ddcompile.sequences.kalman import chain_for, state_space
from ddcompile.sequences.kalman_filter import KalmanFilter
from ddcompile.sequences.readings import MissingParentError
from ddcompile.sequences.slicer import Slicer
from ddcompile.sequences.slices import Pattern

if TYPE_CHECKING:
    from ddcompile.parameters.cases import DataLikelihood

# Parameters that the steps share are summed out exactly, on the unrolled network, up to so many hidden variables of
# one evidence, and so many rows of a table. Either takes a few seconds.
FEW_HIDDEN = 100
FEW_ROWS = 32


class LoopBackend(UnrolledBackend):
    """The unrolled network answers what a slice cannot. `data` is the likelihood of the source's cases.

    Parameters that the steps share are `summed` out exactly where there are few steps, and elsewhere taken by `draws`.
    Each case's evidence weighs those, unless they have counted it already and are not to be `reweighted`.
    """

    reweighted = True
    state_space: StateSpace | None = None  # in place of the `usual` slices, if all its variables are normal

    def __init__(
        self, source: SavedCircuit, cache: Cache, make: Make, data: DataLikelihood | None = None
    ) -> None:
        super().__init__(source, cache, make)
        self.slicer = Slicer(source.network, cache)
        self._data = data
        network, template = source.network, self.slicer.template
        check_bindable(network)
        # One step more than is held shows what the repeating steps share.
        self.summed = bool(network.parameters) and (
            data is not None or coupled(chain_noisy_ors(unrolled(network, template.phases + 1)))
        )
        if template.state_space:
            self.state_space = state_space(self.slicer, frozenset(self.flat.names))
            return
        complete = frozenset(source.observed)
        named = complete.union(self.variables)
        self.usual = self.slicer.slices(Pattern(named, complete, targets=self.variables))

    def __reduce__(self) -> tuple[object, ...]:
        make, arguments = super().__reduce__()
        return make, (*arguments, self._data)  # type: ignore[misc]

    @cached_property
    def draws(self) -> Draws | None:
        """None if the means are exact."""
        return parameter_draws(self.network, self.memory, self._data) if self.summed else None

    def averaged(self, cases: Cases, likelihoods: Mapping[str, np.ndarray]) -> Averaged:
        return Averaged(chain_for(self.slicer, cases, likelihoods), self.draws, self.reweighted)

    def integrable(self, error: DataError) -> bool:
        """Whether the fault is a hidden real parent, which the unrolled network may integrate out."""
        return isinstance(error, MissingParentError) and error.column not in self.columns.inputs

    def conditioned(self, evidence: SeriesEvidence) -> UnrolledAnswers:
        if evidence.tests:
            return super().conditioned(evidence)
        if self.summed and self._hidden(evidence) <= FEW_HIDDEN:
            with contextlib.suppress(TooLargeError):
                return super().conditioned(evidence)
        try:
            return (KalmanAnswers if self.state_space else LoopAnswers)(self, evidence)
        except DataError as error:
            if self.integrable(error) and (self.network.linked or evidence.length <= FEW_STEPS):
                return super().conditioned(evidence)
            position = (error.row or 1) - 1
            place = self.columns.name(error.column, position) if error.column else None
            raise EvidenceError(
                f"{place or f'step {self.columns.loop.first + position}'}: {error.message}"
            ) from None

    def _hidden(self, evidence: SeriesEvidence) -> int:
        """How many discrete variables it leaves open. In a state space model, all count."""
        if self.state_space:
            return evidence.length * len(self.flat.names)
        states, columns = evidence.states, self.columns
        return sum(
            int((states[name] < 0).sum()) if name in states else len(columns.positions(name, evidence.length))
            for name, variable in self.flat.variables.items()
            if variable.states and name not in columns.inputs
        )

    def filter(self) -> Belief:
        return first_belief(self._filter)

    @cached_property
    def _filter(self) -> Filter:
        kind = KalmanFilter if self.state_space else SliceFilter
        return kind(self.slicer, self.columns, self.variables, self.draws and thinned(self.draws, 1))

    def log_partition(self) -> float:
        if self.state_space:
            return 0.0
        return super().log_partition() if self.summed else self.slicer.log_partition

    def multiply_adds(self) -> int:
        return self.state_space.work if self.state_space else self.usual[-1].solver.multiply_adds

    def sections(self) -> list[Section]:
        lines: list[Section] = [
            f"Circuit for {self.network.name}: an open loop of {len(self.columns.loop.series):,} series",
            f"  size         {counted(self.multiply_adds(), 'multiply-add')} for each step",
            *self._interface(),
        ]
        named = {"observed": self.source.observed, "targets": self.source.targets}
        lines += (f"  {kind:13}{listing(names)}" for kind, names in named.items() if names)
        if self.summed:
            lines.append("  parameters   summed out for a short series, and taken by draws for a long one")
        elif self.draws:
            lines.append(f"  parameters   taken {thinned(self.draws, 1)}, so the answers are approximate")
        return lines

    def _interface(self) -> list[str]:
        named, space = self.columns.loop.named, self.state_space
        keys = [(name, lag - 1) for name, lag in space.state] if space else self.usual[-1].outgoing
        linking = (
            listing([named[name].back(lag) if name in named else name for name, lag in keys]) or "nothing"
        )
        if space:
            return [f"  interface    a Kalman filter over {linking}"]
        each = self.usual[-1]
        return [
            f"  interface    {math.prod(each.shape(each.outgoing)):,} entries, over {linking}",
            f"  memory       {byte_size(each.solver.plan.memory)} of {byte_size(self.memory)} allowed, and the results",
        ]

    def _batched(self, cases: Cases, targets: Sequence[str], device: str) -> Averaged | None:
        """None if only the unrolled network can answer."""
        assert cases.steps is not None
        if device != "cpu":
            raise EvidenceError(f"an open loop runs on the CPU, so leave out device={device!r}")
        try:
            averaged = self.averaged(cases, {})
        except DataError as error:
            if self.integrable(error) and self.network.linked and cases.steps.lengths.max() <= FEW_STEPS:
                return None
            raise
        if absent := [name for name in self.source.observed if name not in averaged.chain.readings.complete]:
            raise DataError(
                "this circuit was compiled with observed=[...], so it needs every step", column=absent[0]
            )
        integrated = self.network.linked and averaged.chain.readings.hides_parent(targets)
        return None if integrated and cases.steps.lengths.max() <= FEW_STEPS else averaged

    def scores_can_wait(self, cases: Cases, targets: Sequence[str], device: str) -> bool:
        template = self.slicer.template
        # A formula of measurements or of drawn parameters may fail at any row.
        formulas = (
            template.needed & template.measured or template.integrable or (self.draws and template.measured)
        )
        return not (self.summed or self.state_space or formulas) and bool(
            self._batched(cases, targets, device)
        )

    def score_steps(self, cases: Cases, targets: Sequence[str], device: str) -> Scores:
        averaged = self._batched(cases, targets, device)
        if averaged is None:
            return super().score_steps(cases, targets, device)
        readings = averaged.chain.readings
        if self.summed and readings.size <= FEW_ROWS:
            with contextlib.suppress(TooLargeError):
                return super().score_steps(cases, targets, device)
        log_steps, answers = averaged.smoothed(targets)
        parts = [
            each if self.columns.looped(name) else each.repeat(readings.lengths, axis=0)
            for name, each in zip(targets, answers, strict=True)
        ]
        found = parts[0] if len(parts) == 1 else np.hstack([np.empty((readings.size, 0)), *parts])
        if averaged.draws is None:
            return Scores(log_steps, found.T)
        with np.errstate(divide="ignore"):
            converged = enough(averaged.draws, averaged.weights)
        return Scores(log_steps, found.T, False, converged.repeat(readings.lengths))

    def map_steps(self, cases: Cases, targets: Sequence[str], device: str) -> np.ndarray:
        averaged = self._batched(cases, targets, device)
        if averaged is None or self.state_space or not averaged.chain.decomposes(targets):
            return super().map_steps(cases, targets, device)
        readings = averaged.chain.readings
        if self.summed and readings.size <= FEW_ROWS:
            with contextlib.suppress(TooLargeError):
                return super().map_steps(cases, targets, device)
        pairs = zip(targets, averaged.best(targets)[1], strict=True)
        return np.array(
            [s[0] if self.columns.looped(name) else s[0].repeat(readings.lengths) for name, s in pairs]
        )
