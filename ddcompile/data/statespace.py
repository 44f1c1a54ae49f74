"""An open loop of normal variables as a state space model: Kalman filtering by weighted Gram-Schmidt (Thornton, 1976).

One step serves for all. A parent that some step lacks has slope zero there, so a first step forgets what came before,
and many cases are one long sequence. A variable outside the loop is copied from step to step. The *state* is what later
steps read. Each of its numbers is a mean plus multiples of independent *residuals*: the UD form of its covariance.

Smoothing hands back the moments of those residuals, and not of the state. It then never undoes the dynamics, which
would magnify rounding wherever a variable has no noise.
"""

from __future__ import annotations

import graphlib
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ddcompile.engine.recurrence import Recurrence
from ddcompile.errors import TooLargeError
from ddcompile.gaussian.mixtures import Settings, terms_at
from ddcompile.model.cases import Cases
from ddcompile.model.loop import Lagged
from ddcompile.model.network import Network
from ddcompile.model.regressions import cancelling, vanishes
from ddcompile.model.unrolling import column_of, step_of, with_last_step

LEAST_VARIANCE = 1e-240  # A variance far below this is zero, since its reciprocal would soon overflow.
MOST_WORK = 1_000_000  # multiply-adds in one step, which take some seconds to trace
BYTES_PER_WORK = 1000.0  # that the traced recurrences hold for each of them


class NormalColumn(NamedTuple):
    """A series, or a variable outside the loop. `held` is its variable at each held step, if it has one there."""

    name: str
    outside: bool
    held: list[str | None]
    parents: list[Lagged]


def columns_of(network: Network) -> list[NormalColumn] | None:
    """Parents first. None unless all but the inputs are normal, and all steps agree on an order."""
    loop = network.loop
    assert loop is not None
    if network.undirected_scopes or len(network.normals) + len(network.inputs) < len(network.variables):
        return None
    columns: dict[str, NormalColumn] = {}
    for name in network.normals:
        stem = column_of(network, name)
        column = NormalColumn(stem, stem not in loop.named, [None] * (loop.last - loop.first + 1), [])
        column = columns.setdefault(stem, column)
        column.held[step_of(loop, name) - loop.first] = name
        links = [Lagged(stem, 1)] * column.outside + [
            lagged(network, p, name) for p in network.normals[name].linear
        ]
        column.parents.extend(link for link in links if link not in column.parents)
    within = {stem: [parent for parent, lag in column.parents if not lag] for stem, column in columns.items()}
    try:
        return [columns[stem] for stem in graphlib.TopologicalSorter(within).static_order()]
    except graphlib.CycleError:
        return None


def lagged(network: Network, name: str, child: str) -> Lagged:
    """A variable as its child sees it. One outside the loop is read from its copy at the step before."""
    loop = network.loop
    assert loop is not None
    step = step_of(loop, child)
    place = loop.locate(name)
    return Lagged(place[0].name, step - place[1]) if place else Lagged(name, int(step > loop.first))


class _Quantity:
    """A `mean`, plus `loads` times a step's independent noises, plus `shares` of the next state's residuals."""

    def __init__(self, mean: Any, loads: dict[int, Any]) -> None:
        self.mean, self.loads = mean, loads
        self.shares: list[Any] = []

    def add(self, slope: Any, loads: dict[int, Any]) -> None:
        for noise, load in loads.items():
            term = slope * load
            self.loads[noise] = cancelling(self.loads[noise], term) if noise in self.loads else term

    def weighted(self, variances: Sequence[Any]) -> dict[int, Any]:
        return {noise: load * variances[noise] for noise, load in self.loads.items()}

    def dot(self, weights: dict[int, Any]) -> Any:
        return sum((load * weights[noise] for noise, load in self.loads.items() if noise in weights), 0.0)

    def take_from(self, others: Sequence[_Quantity], variances: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Leave the others independent of this one. Gives its variance, and their slopes on it."""
        weights = self.weighted(variances)
        variance = self.dot(weights)
        constant = vanishes(cancelling(variance + LEAST_VARIANCE, -LEAST_VARIANCE))
        variance *= 1.0 - constant
        slopes = [other.dot(weights) * (1.0 - constant) / (variance + constant) for other in others]
        for other, slope in zip(others, slopes, strict=True):
            other.add(-slope, self.loads)
        return variance, slopes


def _dot(left: Iterable[Any], right: Iterable[Any]) -> Any:
    return sum((x * y for x, y in zip(left, right, strict=True)), 0.0)


class _Step(NamedTuple):
    """`errors` has each reading's and its variance. The `residuals` are those of the state that was handed."""

    errors: list[Any]
    state: list[Any]
    variances: list[Any]
    residuals: list[_Quantity]
    present: list[_Quantity]


class StateSpace:
    """The `read` columns may be observed.

    A step's `inputs` are each column's intercept, standard deviation and slopes, and then each read one's value and
    whether that is given. The `filter` gives each reading's error and variance, and then the state that it was handed.
    """

    def __init__(self, network: Network, read: Collection[str]) -> None:
        loop = network.loop
        assert loop is not None
        self.network = network = with_last_step(network, max(loop.last, loop.first + 1))
        self.columns = columns = columns_of(network) or []
        self.places = {column.name: place for place, column in enumerate(columns)}
        self.read = [column.name for column in columns if column.name in read]
        lags = dict.fromkeys((column.name for column in columns), 0)
        for parent, lag in itertools.chain.from_iterable(column.parents for column in columns):
            lags[parent] = max(lags[parent], lag)
        longest = max(lags.values())
        self.state = [(name, lag) for lag in range(longest, 0, -1) for name in lags if lags[name] >= lag]
        self.carried = len(self.state) * (len(self.state) + 3) // 2
        self._terms = sum(2 + len(column.parents) for column in columns)
        self.inputs = self._terms + 2 * len(self.read)
        self.noises = len(self.state) + len(columns)
        self.work = (len(self.state) + len(self.read) + 1) ** 2 * self.noises
        if self.work > MOST_WORK:
            message = (
                f"the state of this loop has {len(self.state):,} numbers, which is too many for its filter"
            )
            raise TooLargeError(message, advice="Unroll it with model.unroll(steps).")

    def held(self) -> float:
        return BYTES_PER_WORK * (self.work + self.carried + self.inputs)

    def _step(self, inputs: Sequence[Any], posterior: bool) -> _Step:
        """One step of the filter. `inputs` has the state that it is handed, and then the step's own."""
        stream = iter(inputs)
        quantities, variances = {}, []
        for place, key in enumerate(self.state):
            quantities[key] = _Quantity(
                next(stream), {noise: next(stream) for noise in range(place)} | {place: 1.0}
            )
            variances.append(next(stream))
        for column in self.columns:
            intercept, std, *slopes = itertools.islice(stream, 2 + len(column.parents))
            quantities[column.name, 0] = made = _Quantity(intercept, {len(variances): 1.0})
            variances.append(std * std)
            for parent, slope in zip(column.parents, slopes, strict=True):
                made.mean += slope * quantities[parent].mean
                made.add(slope, quantities[parent].loads)

        def copies(keys: Iterable[tuple[str, int]]) -> list[_Quantity]:
            return [_Quantity(quantities[key].mean, dict(quantities[key].loads)) for key in keys]

        readings = copies((name, 0) for name in self.read)
        later = copies((name, lag - 1) for name, lag in self.state)
        residuals = [_Quantity(0.0, {place: 1.0}) for place in range(len(self.state)) if posterior]
        present = copies((column.name, 0) for column in self.columns if posterior)
        errors: list[Any] = []
        for place, reading in enumerate(readings):
            value, given = next(stream), next(stream)
            error = given * (value - reading.mean)
            reading.loads = {noise: given * load for noise, load in reading.loads.items()}
            others = [*readings[place + 1 :], *later, *residuals, *present]
            variance, slopes = reading.take_from(others, variances)
            for other, slope in zip(others, slopes, strict=True):
                other.mean += slope * error
            errors += error, variance + (1.0 - given) * (1 / math.tau)  # A missing one has density one.
        state: list[Any] = []
        for place, number in enumerate(later):
            others = [*later[place + 1 :], *residuals, *present]
            variance, slopes = number.take_from(others, variances)
            for other, slope in zip(others, slopes, strict=True):
                other.shares.append(slope)
            state += number.mean, *number.shares, variance
        return _Step(errors, state, variances, residuals, present)

    @cached_property
    def filter(self) -> Recurrence:
        def step(carried: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            found = self._step([*carried, *inputs], posterior=False)
            return found.state, [*found.errors, *carried]

        return Recurrence(step, self.carried, self.inputs)

    def _variances(self, carried: Any) -> list[Any]:
        return [carried[size * (size + 3) // 2 - 1] for size in range(1, len(self.state) + 1)]

    def state_moments(self, carried: Any) -> list[Any]:
        """A state's residuals' means, and then their covariances row by row up to the diagonal."""
        rows = ([0.0] * place + [variance] for place, variance in enumerate(self._variances(carried)))
        return [0.0] * len(self.state) + list(itertools.chain.from_iterable(rows))

    @cached_property
    def smoother(self) -> Recurrence:
        """The smoother, which runs backward from the last `state_moments`.

        A step reads what the filter was handed and its inputs, and gives each column's mean and variance.
        """
        return Recurrence(self._smoothed, self.carried, self.carried + self.inputs)

    def _smoothed(self, later: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        found, size = self._step(inputs, posterior=True), len(self.state)
        lower = [later[size + row * (row + 1) // 2 :] for row in range(size)]
        rows = [[lower[max(i, j)][min(i, j)] for j in range(size)] for i in range(size)]

        def mean(quantity: _Quantity) -> Any:
            return quantity.mean + _dot(quantity.shares, later[:size])

        def covariances(quantity: _Quantity, others: Sequence[_Quantity]) -> list[Any]:
            weights = quantity.weighted(found.variances)
            through = [_dot(row, quantity.shares) for row in rows]
            return [other.dot(weights) + _dot(other.shares, through) for other in others]

        moments = list(map(mean, found.residuals))
        for place, residual in enumerate(found.residuals):
            moments += covariances(residual, found.residuals[: place + 1])
        return moments, [
            number for each in found.present for number in (mean(each), *covariances(each, [each]))
        ]

    @cached_property
    def update(self) -> Recurrence:
        """One step of many filters, whose states are inputs. It gives the errors and variances, and the new states."""

        def step(_: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            state, outputs = self.filter.step(inputs[: self.carried], inputs[self.carried :])
            return [], [*outputs[: 2 * len(self.read)], *state]

        return Recurrence(step, 0, self.carried + self.inputs)

    @cached_property
    def latest(self) -> Recurrence:
        """From what `update` reads, each column's mean and variance at that step."""

        def step(_: list[Any], inputs: list[Any]) -> tuple[list[Any], Sequence[Any]]:
            state = self.filter.step(inputs[: self.carried], inputs[self.carried :])[0]
            return [], self._smoothed(self.state_moments(state), inputs)[1]

        return Recurrence(step, 0, self.carried + self.inputs)

    def state_draw(self, carried: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """One draw of a state's residuals."""
        return np.sqrt(self._variances(carried)) * random.standard_normal(len(self.state))

    @cached_property
    def sampler(self) -> Recurrence:
        """Backward sampling (Carter and Kohn, 1994), from a `state_draw`.

        A step reads what the smoother does and then standard normal `noises`, and gives each column's value.
        """

        def step(later: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            found = self._step(inputs, posterior=True)
            pairs = zip(inputs[-self.noises :], found.variances, strict=True)
            noises = dict(enumerate(noise * noise.of("sqrt", variance) for noise, variance in pairs))

            def drawn(quantity: _Quantity) -> Any:
                return quantity.mean + quantity.dot(noises) + _dot(quantity.shares, later)

            return list(map(drawn, found.residuals)), list(map(drawn, found.present))

        return Recurrence(step, len(self.state), self.carried + self.inputs + self.noises)

    def terms(self, column: NormalColumn) -> Iterator[tuple[str | None, list[int | float]]]:
        """For each held step: its variable, and for each input a place among that one's terms, or a float."""
        for name in column.held:
            if name is None:
                copies = (float(column.outside and parent == (column.name, 1)) for parent in column.parents)
                yield None, [0.0, float(not column.outside), *copies]
            else:
                linear = enumerate(self.network.normals[name].linear, 2)
                places = {lagged(self.network, parent, name): place for place, parent in linear}
                yield name, [0, 1, *(places.get(parent, 0.0) for parent in column.parents)]

    @cached_property
    def _held_terms(self) -> list[tuple[tuple[str | None, list[int | float]], ...]]:
        return list(zip(*map(self.terms, self.columns), strict=True))

    def terms_at(self, held: int, settings: Settings) -> list[Any]:
        """The first inputs, for steps that this held one stands for."""
        found = []
        for name, places in self._held_terms[held]:
            terms = terms_at(self.network, name, settings) if name else []
            found += [place if isinstance(place, float) else terms[place] for place in places]
        return found

    @staticmethod
    def readings(values: Iterable[np.ndarray]) -> list[np.ndarray]:
        """The other inputs, from the values of the `read` columns, with NaN for none."""
        found: list[np.ndarray] = []
        for each in values:
            given = ~np.isnan(each)
            found += np.where(given, each, 0.0), 1.0 * given
        return found

    def values(self, column: NormalColumn, cases: Cases) -> np.ndarray:
        """A column's value at each step, or NaN. One outside the loop is read at its case's first."""
        steps = cases.steps
        assert steps is not None
        if not column.outside and column.name in steps.values:
            return steps.values[column.name]
        values = np.full(steps.starts[-1], np.nan)
        values[steps.starts[:-1]] = cases.values.get(column.name, np.nan)
        return values
