"""The answers to one evidence on an open loop: by the forward-backward algorithm, Viterbi's, or Kalman smoothing."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.backends.averaging import ordinary_backend
from ddcompile.backends.base import Answers, Event, Names
from ddcompile.backends.discrete import DiscreteBackend
from ddcompile.backends.monte_carlo import convergence_remarks, no_distribution, weighted_estimates
from ddcompile.backends.unrolled import UnrolledAnswers
from ddcompile.compiler.cache import Cache
from ddcompile.errors import (
    DataError,
    EvidenceError,
    ImpossibleEvidenceError,
    ModelError,
    listing,
)
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference.arguments import Seed, as_list, generator
from ddcompile.inference.averages import enough
from ddcompile.inference.predictive import Predictive
from ddcompile.inference.results import Joint, Marginal
from ddcompile.inference.sample import checked_count, state_array
from ddcompile.model.binding import overflow_message
from ddcompile.model.network import Network
from ddcompile.model.readonly import frozen
from ddcompile.model.requirements import input_message
from ddcompile.model.statements import Table
from ddcompile.sequences.averages import points_of
from ddcompile.sequences.evidence import SeriesEvidence, written
from ddcompile.sequences.kalman import KalmanChain
from ddcompile.sequences.marginals import certain, gaussians, predictive
from ddcompile.sequences.results import ByStep, Path, Samples
from ddcompile.sequences.sampling import draw_posterior
from ddcompile.sequences.slicer import Point

if TYPE_CHECKING:
    from ddcompile.backends.looped import LoopBackend

FEW_STEPS = 200  # up to which a joint or an event is quicker on the unrolled network than by clamping
MOST_CLAMPED = 4096  # joint states, each of which is a pass along the series

_NAME = re.compile(r"[^\W\d]\w*(?:\[[^\[\]]*\])*")

FARTHEST = -1e9  # ln density of a step, below which a ratio of two passes keeps fewer than seven digits


class LoopAnswers(UnrolledAnswers):
    """Impossible evidence is refused at once, by a run along the series unless no weight is zero."""

    backend: LoopBackend

    def __init__(self, backend: LoopBackend, evidence: SeriesEvidence) -> None:
        super().__init__(backend, evidence)
        self.averaged = backend.averaged(evidence.cases, evidence.likelihoods)
        self.chain = self.averaged.chain
        self.draws = self.averaged.draws
        self.exact = self.draws is None
        self._smoothed: dict[str, np.ndarray] = {}
        self._mixtures: dict[str, list[np.ndarray]] = {}
        self._longer: LoopAnswers | None = None  # with unobserved steps at the end
        if not self.averaged.surely_possible and self.averaged.log_steps.min() == -math.inf:
            raise self._impossible(int((self.averaged.log_steps == -np.inf).argmax()))

    def _impossible(self, position: int) -> EvidenceError:
        evidence, columns, found = self.evidence, self.columns, {}
        for column, states in evidence.states.items():
            if columns.looped(column) or not position:
                values = evidence.values[column][[position]] if column in evidence.values else None
                (found[columns.name(column, position)],) = written(
                    columns.flat.variables[column], states[[position]], values
                )
        if message := overflow_message(
            {name: value for name, value in found.items() if isinstance(value, float)}
        ):
            return EvidenceError(message)
        findings = listing([f"{name}={value}" for name, value in found.items() if value is not None])
        source = f" (with the parameters taken {self.draws})" * bool(self.draws)
        return ImpossibleEvidenceError(
            f"the evidence has probability zero from step {columns.loop.first + position:,} on: "
            f"{findings or 'its likelihoods'}{source}"
        )

    @property
    def converged(self) -> bool:  # type: ignore[override]
        return self.draws is None or bool(enough(self.draws, self.averaged.weights[:, 0]))

    def remarks(self) -> list[str]:
        advice = " Learn from the series with ddc.learn(model, table), and use the fit's impute()."
        return [] if self.draws is None else convergence_remarks(self.draws, self.converged, advice)

    def log_evidence(self) -> float:
        given = self.chain.readings.observed - self.columns.inputs
        return float(self.averaged.log_steps.sum()) if given or self.evidence.likelihoods else 0.0

    def log_weight(self) -> float:
        return self.log_evidence() + self.backend.log_partition()

    def distribution(self) -> Any:
        if self.draws:
            raise no_distribution()
        return super().distribution()

    def parameters(self, components: Iterable[str] | None) -> dict[str, Any]:
        if self.draws is None:
            return super().parameters(components)
        return weighted_estimates(self.network, components, self.draws, self.averaged.weights[:, 0])

    def _smooth(self, columns: Sequence[str]) -> None:
        if new := [column for column in columns if column not in self._smoothed]:
            self._smoothed.update(zip(new, map(frozen, self.averaged.smoothed(new)[1]), strict=True))

    def answers(self, column: str) -> np.ndarray:
        if self.network.linked and self.chain.readings.hides_parent([column]):
            return super().answers(column)
        self._smooth([column])
        return self._smoothed[column][: self.evidence.length if self.columns.looped(column) else 1]

    def marginals(self) -> Any:
        names = self.backend.variables
        self._smooth(names)
        present = {column: ~np.isnan(self.answers(column)[:, -1]) for column in names}
        return ByStep(self.columns, present, self._marginal)

    def marginal(self, name: str) -> Any:
        (spelt,) = self.named([name], "marginal")
        if not (place := self.columns.find(spelt)):
            component = self.network.component(spelt)
            return self.parameters([component])[component] if component else super().marginal(name)
        if (place.position or 0) < max(self.evidence.length, 1):
            return self._marginal(place.column, place.position or 0)
        if (longer := self._longer or self).evidence.length <= (place.position or 0):
            evidence = self.evidence.extended(self.evidence.reaching([place.position]))
            self._longer = longer = type(self)(self.backend, evidence)
        return longer._marginal(place.column, place.position or 0)

    def _marginal(self, column: str, position: int) -> Any:
        name, chain = self.columns.name(column, position), self.chain
        variable = self.columns.flat.variables[column]
        if column in self.evidence.values and not math.isnan(
            value := self.evidence.values[column].item(position)
        ):
            return certain(name, value)
        if chain.readings.undefined(column)[position]:
            if self.network.linked and self.chain.readings.hides_parent([column]):
                return super().marginal(name)
            cause, place = chain.readings.cause(column, position)
            if (cause, place) == (column, position):
                raise EvidenceError(input_message(name))
            raise EvidenceError(
                f"{name} depends on {self.columns.name(cause, place)}: give that in the evidence"
            )
        if not variable.measured:
            self._smooth([column])
            return Marginal(replace(variable, name=name), self._smoothed[column][position])
        return self._measured(column, position)

    def _measured(self, column: str, position: int) -> Predictive:
        """Of a step that is hidden, and has a distribution."""
        name, chain = self.columns.name(column, position), self.chain
        phase = min(position, chain.template.phases - 1)
        if column not in self._mixtures:
            self._mixtures[column] = self.averaged.parent_marginals(column)
        weights = self._mixtures[column][phase][:, position if chain.readings.repeats(phase) else 0]
        groups = chain.groups(phase, self.draws)
        return predictive(groups, *chain.row(column, position, self.draws), weights, name, position - phase)

    def _log_probability(self, findings: Any) -> float:
        """Of further findings. Subtracting step by step keeps digits that a long series' totals would lose."""
        try:
            more = type(self)(self.backend, SeriesEvidence(self.columns, findings, self.evidence))
        except ImpossibleEvidenceError:
            return -math.inf
        except DataError as error:
            raise EvidenceError(
                f"{self.columns.name(error.column or '', (error.row or 1) - 1)}: {error.message}"
            ) from None
        steps = more.averaged.log_steps.copy()
        steps[: self.chain.readings.size] -= self.averaged.log_steps
        return min(float(steps.sum()), 0.0)

    def _clamps(self, names: Iterable[Any]) -> bool:
        """Whether these are discrete variables, and the evidence is better clamped than unrolled."""
        places = [self.columns.find(name) for name in names]
        discrete = all(
            place
            and self.columns.flat.variables[place.column].states
            and place.column not in self.columns.inputs
            for place in places
        )
        long = self.evidence.reaching([place.position for place in places if place]) > FEW_STEPS
        if self.draws is not None:
            return discrete
        # The unrolled network takes an outlier's density out before it divides.
        return discrete and long and self.averaged.log_steps.min() > FARTHEST

    def probability(self, event: Event) -> float:
        if isinstance(event, Mapping) and self._clamps(event):
            cells = (cell for each in event.values() for cell in (each if isinstance(each, list) else [each]))
            if not any(isinstance(cell, Mapping) for cell in cells):
                return math.exp(self._log_probability(event))
        if alone := self._alone(event):
            with contextlib.suppress(ModelError):  # It may use a let.
                return alone.probability(event)
        return super().probability(event)

    def expectation(self, text: str) -> float:
        if alone := self._alone(text):
            with contextlib.suppress(ModelError):
                return alone.expectation(text)
        return super().expectation(text)

    def _alone(self, text: object) -> Answers | None:
        """If an expression reads one variable, the answers of a network that has just its marginal."""
        words = _NAME.findall(text) if isinstance(text, str) else []
        places = set(filter(None, map(self.columns.find, words)))
        if len(places) != 1 or any(word in self.network.parameters for word in words):
            return None
        column, position = places.pop()
        if position is None and self.columns.looped(column):
            return None
        name = self.columns.name(column, position)
        if isinstance(marginal := self.marginal(name), Predictive):
            network = marginal.network()
        else:
            network = Network({name: marginal.variable}, {name: Table(name, (), marginal.probabilities)})
        source = SavedCircuit(replace(network, constants=self.network.constants))
        return ordinary_backend(DiscreteBackend, source, Cache(self.backend.memory)).given(None)

    def joint(self, names: Names | None) -> Any:
        spelt = None if names is None else self.named(names)
        if spelt is None or not self._clamps(spelt):
            return super().joint(spelt)
        if len(set(spelt)) < len(spelt):
            raise EvidenceError(f"{max(spelt, key=spelt.count)} is listed twice")
        variables = [replace(self.variable(name), name=name) for name in spelt]
        if math.prod(variable.size for variable in variables) > MOST_CLAMPED:
            return super().joint(spelt)
        states = itertools.product(*(variable.states for variable in variables))
        shares = np.exp([self._log_probability(dict(zip(spelt, each, strict=True))) for each in states])
        return Joint(variables, frozen(shares / shares.sum()))

    def map(self, names: Names | None) -> Any:
        if names is None:
            covered = {*self.backend.variables, *self.evidence.states}
            wanted = [name for name in self.columns.flat.names if name in covered]
        else:
            names = as_list(names)
            wanted = [
                place.column for place in map(self.columns.find, names) if place and place.position is None
            ]
        whole = self.evidence.length and (names is None or len(wanted) == len(names))
        best = self._best(wanted, named=names is not None) if whole else None
        return super().map(names) if best is None else best

    def _best(self, wanted: Sequence[str], named: bool) -> Path | None:
        """Of whole columns, unless only the unrolled network has it. Measured ones count only if they are `named`."""
        flat, columns = self.columns.flat, self.columns
        targets = [name for name in wanted if flat.variables[name].states]
        if (named and len(targets) < len(wanted)) or not self.chain.decomposes(targets):
            return None
        log_steps, states = self.averaged.best(targets)
        cells = {
            name: _named_states(flat.variables[name], line[0])
            for name, line in zip(targets, states, strict=True)
        }

        def log_probability() -> float:
            if self.averaged.several:
                lines = ((name, cells[name]) for name in targets)
                return self._log_probability(
                    {n: c.tolist() if columns.looped(n) else c.item() for n, c in lines}
                )
            return min(float((log_steps - self.averaged.log_steps).sum()), 0.0)

        for name in (name for name in wanted if name in self.evidence.values):
            cells[name] = _with_none(self.evidence.values[name])
        return Path(columns, {name: cells[name] for name in wanted if name in cells}, log_probability)

    def top(self, count: int, names: Names | None) -> list[Any]:
        if self.backend.state_space:
            raise EvidenceError(
                "top needs discrete variables, and this model's are real; map() has their mode"
            )
        return super().top(count, names)

    def sample(self, count: int, seed: Seed) -> dict[str, np.ndarray]:
        flat, columns, length = self.columns.flat, self.columns, self.evidence.length
        if self.chain.readings.hides_parent(flat.names):
            return super().sample(count, seed)
        count = checked_count(count, len(flat.names) * max(length, 1), self.backend.memory)
        random, weights = generator(seed), self.averaged.weights[:, 0]
        counts = random.multinomial(count, weights)
        parts = [
            self._sampled(point, copies, random)
            for point, copies in zip(points_of(self.draws), counts.tolist(), strict=True)
            if copies
        ] or [self._sampled(self.averaged.point, 0, random)]
        order = random.permutation(count) if len(parts) > 1 else slice(None)
        found = {}
        for name, variable in flat.variables.items():
            if not self.chain.readings.undefined(name).all():
                cells = np.concatenate([part[name] for part in parts])[order]
                cells = cells[:, :length] if columns.looped(name) else cells[:, 0]
                if variable.states:
                    cells = _named_states(variable, cells)
                elif variable.whole and np.all(cells < 2**62):
                    cells = cells.astype(np.int64)
                found[name] = cells
        return Samples(columns, found)

    def _sampled(
        self, point: Point | None, copies: int, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        return draw_posterior(self.chain, point, copies, random)


class KalmanAnswers(LoopAnswers):
    """Of a state space model, in which every marginal is a Gaussian for each draw."""

    chain: KalmanChain

    def _sampled(
        self, point: Point | None, copies: int, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        return self.chain.sampled(point, copies, random)

    def _measured(self, column: str, position: int) -> Predictive:
        means, stds = self._components(column)[:, position].T
        return gaussians(
            self.columns.name(column, position), means, stds, self.averaged.weights[:, 0], self.exact
        )

    def _components(self, column: str) -> np.ndarray:
        """With axes (draw, position, mean or std)."""
        if not self.averaged.several:
            self._smooth([column])
            return self._smoothed[column][None]
        if column not in self._mixtures:
            self.chain.afford(32.0 * len(self.averaged.weights) * self.chain.readings.size)
            found = [self.chain.smoothed([column], point)[1][0] for point in points_of(self.draws)]
            self._mixtures[column] = [np.array(found)]
        return self._mixtures[column][0]

    def _best(self, wanted: Sequence[str], named: bool) -> Path:
        """A Gaussian peaks at its mean."""
        if self.averaged.several:
            raise EvidenceError(
                "a mixture over draws has no mode in closed form; take the means from series(name), "
                "or fix the parameters with fit.model"
            )
        means = {name: self.answers(name)[:, 0] for name in wanted if name not in self.columns.inputs}
        findings = {name: line if self.columns.looped(name) else line.item() for name, line in means.items()}
        both = SeriesEvidence(self.columns, findings, self.evidence)
        logs = self.backend.averaged(both.cases, {}).log_steps - self.averaged.log_steps
        cells = {name: _with_none(line) for name, line in means.items()}
        return Path(self.columns, cells, lambda: float(logs.sum()))


def _with_none(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), None, values) if np.isnan(values).any() else values  # type: ignore[call-overload]


def _named_states(variable: Any, positions: np.ndarray) -> np.ndarray:
    """None stands for -1."""
    lacking = positions.min(initial=0) < 0
    return (np.fromiter([*variable.states, None], object) if lacking else state_array(variable)).take(
        positions
    )
