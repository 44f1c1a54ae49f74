"""Kalman filtering, smoothing and sampling of an open loop of normal variables, a stretch of steps at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddcompile.data.statespace import StateSpace
from ddcompile.data.windows import windows_of
from ddcompile.gaussian.mixtures import InvalidConfiguration, Settings
from ddcompile.gaussian.system import AGREEMENT
from ddcompile.lowering.draws import Draws
from ddcompile.model.binding import overflow_message
from ddcompile.model.cases import Cases
from ddcompile.model.regressions import Regression
from ddcompile.sequences.chain import Chain
from ddcompile.sequences.readings import NO_LIKELIHOODS
from ddcompile.sequences.slicer import Point, Slicer

STRETCH = 2**19  # numbers for the steps that run at once, so that only the answers take memory by the step
EXPLODED = "the hidden variables have grown past the range of floats by this step"


def log_densities(errors: np.ndarray, variances: np.ndarray, scale: Any) -> np.ndarray:
    """Of readings. One that the earlier ones determine adds nothing, if it agrees. NaN means an overflow."""
    with np.errstate(all="ignore"):
        logs = Regression(errors, {}, variances).log_density()
    if np.isfinite(logs).all():
        return logs
    determined = np.where(np.abs(errors) <= AGREEMENT * scale, 0, -np.inf)
    return np.where(variances == 0, determined, np.where(np.isfinite(logs), logs, np.nan))


def overflown(name: str, value: float) -> str:
    return overflow_message({name: value}) or EXPLODED


class _Forward(NamedTuple):
    """`states` has the one that is handed to each stretch, and then the last."""

    point: Point | None
    log_steps: np.ndarray
    states: list[np.ndarray]


def state_space(slicer: Slicer, read: frozenset[str]) -> StateSpace:
    network = slicer.template.network
    return slicer.cache.get(("state space", read), lambda: StateSpace(network, read), StateSpace.held)


class KalmanChain(Chain):
    """It runs a state space model in place of slices, so its `tables` are just the point that they are for."""

    def __init__(self, slicer: Slicer, cases: Cases) -> None:
        super().__init__(slicer, cases)
        readings = self.readings
        self.model = model = state_space(slicer, readings.observed - self.template.inputs)
        self._windows = windows_of(model.network, cases)
        self._values = {c.name: model.values(c, cases) for c in model.columns if c.name in model.read}
        size = max(STRETCH // (model.inputs + 2 * model.carried), 16)
        self._stretches = [slice(at, min(at + size, readings.size)) for at in range(0, readings.size, size)]
        self._latest: _Forward | None = None

    def tables(self, point: Point | None = None, targets: Sequence[str] = ()) -> Any:
        return point

    def log_steps(self, tables: Any) -> np.ndarray:
        return self._forward(tables).log_steps

    def _forward(self, point: Point | None) -> _Forward:
        if (latest := self._latest) and latest.point is point:
            return latest
        model, readings = self.model, self.readings
        log_steps, states = np.zeros(readings.size), [np.zeros(model.carried)]
        scales = np.zeros(len(readings.starts))
        for values in self._values.values():
            np.fmax(scales, np.fmax.reduceat(np.abs(values), readings.starts), out=scales)
        for stretch in self._stretches:
            steps = stretch.stop - stretch.start
            state, outputs = model.filter.run(states[-1], self._inputs(stretch, point), steps)
            states.append(state)
            for place, name in enumerate(model.read):
                values = self._values[name][stretch]
                errors, variances = outputs[2 * place : 2 * place + 2]
                logs = log_densities(errors, variances, scales[readings.steps.owners[stretch]])
                logs[np.isnan(values)] = 0
                for step in np.flatnonzero(np.isnan(logs))[:1].tolist():
                    readings.refuse(overflown(name, values.item(step)), stretch.start + step, name)
                log_steps[stretch] += logs
            if not np.isfinite(state).all():
                finite = np.isfinite(outputs[2 * len(model.read) :]).all(axis=0)
                readings.refuse(EXPLODED, stretch.start + int(finite.sum()) - 1)
        if (lost := log_steps == -np.inf).any():
            latest_lost = np.maximum.accumulate(np.where(lost, np.arange(readings.size), -1))
            log_steps[latest_lost >= readings.starts.repeat(readings.lengths)] = -np.inf
        self._latest = found = _Forward(point, log_steps, states)
        return found

    def _inputs(self, stretch: slice, point: Point | None) -> list[Any]:
        parts = []
        for held, lines, settings in self._parts(stretch, point):
            try:
                parts.append((lines, self.model.terms_at(held, settings)))
            except InvalidConfiguration as misfit:
                step = lines[np.broadcast_to(misfit.marked, len(lines))][0]
                self.readings.refuse(str(misfit), stretch.start + step)
        terms = []
        for numbers in zip(*(each for _, each in parts), strict=True):
            if len(parts) == 1 or (not any(map(np.ndim, numbers)) and len(set(map(float, numbers))) == 1):
                terms.append(numbers[0])
                continue
            terms.append(np.empty(stretch.stop - stretch.start))
            for (lines, _), number in zip(parts, numbers, strict=True):
                terms[-1][lines] = number
        return terms + self.model.readings(values[stretch] for values in self._values.values())

    def _parts(self, stretch: slice, point: Point | None) -> Iterator[tuple[int, np.ndarray, Settings]]:
        """Each held step that stands for some of these: which they are, and what they give."""
        draws = Draws.at(point or {}).values
        for held, (window, steps) in enumerate(self._windows):
            some = slice(*steps.searchsorted([stretch.start, stretch.stop]))
            if some.stop > some.start:
                states = dict(zip(window.columns, window.evidence_states[:, some].clip(0), strict=True))
                states = dict.fromkeys(self.model.network.inputs, 0) | states
                values = {name: numbers[some] for name, numbers in window.values.items()}
                yield held, steps[some] - stretch.start, Settings(states, values, draws)

    def _backward(self, forward: _Forward) -> Iterator[tuple[slice, list[Any]]]:
        """Each stretch from the last, with the state that its steps were handed and their inputs."""
        for stretch, handed in zip(self._stretches[::-1], forward.states[-2::-1], strict=True):
            inputs = self._inputs(stretch, forward.point)
            outputs = self.model.filter.run(handed, inputs, stretch.stop - stretch.start)[1]
            yield stretch, [*outputs[2 * len(self.model.read) :], *inputs]

    def smoothed(
        self, targets: Sequence[str], point: Point | None = None
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        model, readings = self.model, self.readings
        self.afford(16.0 * len(targets) * readings.size)
        forward = self._forward(point)
        found = {name: np.empty((readings.size, 2)) for name in targets if name in model.places}
        later = np.array(model.state_moments(forward.states[-1]))
        for stretch, inputs in self._backward(forward) if found else ():
            later, outputs = model.smoother.run(later, inputs, stretch.stop - stretch.start, backward=True)
            for name, moments in found.items():
                mean, variance = outputs[2 * model.places[name] :][:2]
                moments[stretch, 0] = mean
                moments[stretch, 1] = np.sqrt(variance.clip(0))
        impossible = self.totals(forward.log_steps) == -np.inf
        answers = []
        for name in targets:
            if name in found:
                moments = self._completed(name, found[name], lambda values: values[:, None] * [1, 0])
            elif name in self.template.measured:
                moments = self._input(name)[:, None] * [1, 0]
            else:
                states = self._input(name)[:, None]
                moments = np.where(
                    states < 0, np.nan, states == range(self.template.flat.variables[name].size)
                )
            if impossible.any():
                moments[readings.by_cell(impossible, name)] = np.nan
            answers.append(moments)
        return forward.log_steps, answers

    def _input(self, column: str) -> np.ndarray:
        """Its values or states, with NaN or -1 where it is missing."""
        readings = self.readings
        if column not in self.template.measured:
            return readings.states_of(column)
        values = readings.values.get(column)
        return np.full(readings.cell_count(column), np.nan) if values is None else values

    def _completed(self, column: str, found: np.ndarray, given: Callable[[np.ndarray], Any]) -> np.ndarray:
        """By position, or by case outside the loop, with what is `given` exactly, and NaN where there is nothing."""
        readings, loop = self.readings, self.template.loop
        if readings.looped(column):
            for phase in range(loop.named[column].first - loop.first):
                found[readings.positions(phase)] = np.nan
        else:
            found = found[readings.starts]
        if column in self._values:
            known = ~np.isnan(values := readings.values[column])
            found[known] = given(values[known])
        found[readings.undefined(column)] = np.nan
        return found

    def sampled(self, point: Point | None, copies: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Of a lone case, with axes (copy, position). The copies run end to end, as further cases would."""
        model, readings = self.model, self.readings
        names = self.template.flat.names
        found = {name: np.empty((copies, readings.cell_count(name))) for name in model.places}
        together = max(STRETCH // readings.size, 1)
        for first in range(0, copies, together):
            count = min(together, copies - first)
            chain = KalmanChain(self.slicer, readings.cases.take(np.zeros(count, int)))
            for name, values in chain._drawn(point, random).items():
                found[name][first : first + count] = values.reshape(count, -1)
        for name in self.template.inputs:
            found[name] = np.tile(self._input(name), (copies, 1))
        return {name: found[name] for name in names}

    def _drawn(self, point: Point | None, random: np.random.Generator) -> dict[str, np.ndarray]:
        model, forward = self.model, self._forward(point)
        found = np.empty((len(model.columns), self.readings.size))
        later = model.state_draw(forward.states[-1], random)
        for stretch, inputs in self._backward(forward):
            steps = stretch.stop - stretch.start
            noises = random.standard_normal((model.noises, steps))
            later, found[:, stretch] = model.sampler.run(later, [*inputs, *noises], steps, backward=True)
        return {name: self._completed(name, found[place], np.asarray) for name, place in model.places.items()}


def chain_for(slicer: Slicer, cases: Cases, likelihoods: Mapping[str, np.ndarray] = NO_LIKELIHOODS) -> Chain:
    if slicer.template.state_space:
        return KalmanChain(slicer, cases)
    return Chain(slicer, cases, likelihoods=likelihoods)
