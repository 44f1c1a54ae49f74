"""One round of refinement: passes of the circuit on the envelope, which say how wrong each cell may be.

Errors are relative. So a rare state, each term of an expectation and each heavy tail gets a pass in which it alone has
weight.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import GraphBuilder, Scope, TableFactor, union
from ddcompile.compiler.logic.choice import solver_for
from ddcompile.compiler.request import Request
from ddcompile.lowering.graph import Lowered
from ddcompile.lowering.query import Query
from ddcompile.model.evidence import Evidence
from ddcompile.parameters.budget import MULTIPLY_ADD_WORK, WorkLeft
from ddcompile.parameters.envelope import CellErrors, Envelope, cell_errors, mark_crowded, moments
from ddcompile.parameters.formulas import Enclosed, Points
from ddcompile.parameters.grids import AdaptiveGrid
from ddcompile.parameters.integrand import Integrand, Switch, Tables, merged
from ddcompile.parameters.reals import ConcaveScale
from ddcompile.parameters.strategy import Enumerated
from ddcompile.parameters.tails import ConditionalMoments, comb_errors, tail_weights

RARE = 0.2  # where a boundary is crossed, a less probable state gets a pass of its own
LEAST_PROBABILITY = 1e-305  # to which the promise of accuracy reaches
SUMMAND_CAP = 1e6  # nats; far past the floats, yet a logarithm of this size keeps ten decimals
LOG_LEAST_FLOAT = math.log(sys.float_info.min)
MOST_LOST = 2e-3  # of an expectation, at points whose probabilities underflow
LOG_WORK = 8  # how many times slower a pass is in logarithms
PASS_WORK = 25  # for each entry of the envelope and each of its grids, in each pass
ROUND_WORK = 100_000  # what Python spends on each table, in each pass


class ErrorEstimate(NamedTuple):
    """`answers` are logarithms or multiples of a standard deviation, so that their differences are relative errors."""

    errors: dict[int, CellErrors]
    answers: np.ndarray
    diverges: bool = False  # whether an end of a grid, or of its gaps, has weight
    log_plain: float = -math.inf  # ln of the weight without the envelope, roughly
    least_share: float = math.inf  # of any state that is asked about, in the scale of its pass's errors
    beyond_floats: bool = False  # whether an expectation comes from points whose probabilities underflow

    @property
    def boundary(self) -> float:
        return sum(float(errors.boundary.sum()) for errors in self.errors.values())

    @property
    def smooth(self) -> float:
        """Of the worst grid."""
        return max(float(errors.smooth.sum()) for errors in self.errors.values())

    @property
    def hidden_depth(self) -> float:
        """By how many nats a cell's share of one state may pass its `log_share`.

        While the unresolved weight could be all that a state has, the state may truly be as rare as any.
        """
        return -math.log(LEAST_PROBABILITY) if 4 * self.smooth > self.least_share else 0


class ErrorEstimator:
    """For one query, of which the posteriors of the `shown` grids are part."""

    def __init__(
        self,
        draft: Lowered,
        integrand: Integrand,
        query: Query,
        evidence: Evidence,
        order: Sequence[str],
        shown: Scope,
        tolerance: float,
        work: WorkLeft,
    ) -> None:
        self.draft = draft
        self.integrand = integrand
        self.evidence = evidence
        self.order = order
        self.tolerance = tolerance
        self.work = work
        self.shown = frozenset(shown) - integrand.symbols.reals
        self.reals = [axis for axis in shown if axis in integrand.symbols.reals]
        places = [draft.network.components[name] for name in query.components]
        self.conjugates = [(name, position) for name, position in places if name in integrand.conjugates]
        known = set(evidence.known)
        unknown = (tuple(variable for variable in scope if variable not in known) for scope in query.scopes)
        discrete = (
            strategy.components[position].scope
            for name, position in places
            if isinstance(strategy := draft.strategy.get(name), Enumerated)
        )
        self.scopes = list(dict.fromkeys(filter(None, (*unknown, *discrete))))
        self._units: dict[int, float] = {}

    def estimate(
        self, graph: GraphBuilder, points: Points, tables: Tables, adaptive: Mapping[int, AdaptiveGrid]
    ) -> ErrorEstimate | None:
        """Run the envelope. None means that even it has no weight, so the evidence is impossible."""
        envelopes = self._envelopes(points, tables, adaptive)
        tabulated = self._add_envelopes(graph, points, envelopes)
        joints = [_add_ones(graph, scope) for scope in self.scopes]
        summands = [summand for listed in self.draft.summands for summand in listed]
        terms = [_add_ones(graph, points.summand(term.formula)[1].scope) for term in self.integrand.summands]
        conditionals = self._conditional_moments(points)
        mixtures = {scope: _add_ones(graph, scope) for scope in dict(conditionals)}
        circuit = _EnvelopeCircuit(
            self,
            graph,
            dict(zip(tabulated, envelopes, strict=True)),
            terms,
            union(joints, (summand.factor for summand in summands), mixtures.values()),
        )

        log_weight, log_marginals = circuit.run()
        if log_weight == -math.inf:
            return None
        by_envelope = [log_marginals[factor] for factor in tabulated]
        errors = cell_errors(envelopes, by_envelope, adaptive, self.shown)
        answers = [np.array([log_weight])]
        # An expectation that is undefined where there is weight will be refused, so it needs no accuracy.
        for term, factor in zip(self.integrand.summands, terms, strict=True):
            undefined = np.isnan(points.summand(term.formula)[0]).ravel()
            if np.exp(log_marginals[factor][undefined]).sum() > 0.01:
                return ErrorEstimate(errors, answers[0], log_plain=log_weight)
        log_plain = log_weight - float(np.logaddexp.reduce(next(iter(errors.values())).log_share))

        def heed(run: _Pass, scale: float = 1) -> None:
            """Raise each cell's errors to those of another pass."""
            if run.log_weight > -math.inf:
                marginals = [run.log_marginals[factor] for factor in tabulated]
                for axis, found in cell_errors(envelopes, marginals, adaptive, frozenset()).items():
                    errors[axis] = errors[axis].worst(found._replace(smooth=scale * found.smooth))

        beyond_floats = False
        for term, factor in zip(self.integrand.summands, terms, strict=True):
            top = _greatest(points.summand(term.formula)[1].upper)
            log_scales = (
                {Switch.CAPPED: 0.0, Switch.SCALED: top} if top > SUMMAND_CAP else {Switch.CAPPED: 0.0}
            )
            for state, log_scale in log_scales.items():
                heed(run := circuit.run(switches={term.switch: state}))
                answers.append(np.array([run.log_weight]))
                if run.log_weight + log_scale - log_weight > math.log(LEAST_PROBABILITY):
                    lost = run.log_marginals[factor][log_marginals[factor] < LOG_LEAST_FLOAT]
                    beyond_floats |= bool(np.exp(lost).sum() > MOST_LOST)
        rare = RARE if tables.fractions else min(200 * self.tolerance * len(adaptive), RARE)
        least_share = rare if joints or summands else math.inf
        for factor in joints:
            answers.append(log_marginals[factor])
            probabilities = np.exp(log_marginals[factor])
            if (chosen := (probabilities < rare) & (probabilities > LEAST_PROBABILITY)).any():
                # The rare states share one pass, in which each has the same weight.
                weights = np.divide(1, probabilities, out=np.zeros(len(chosen)), where=chosen)
                heed(circuit.run({factor: weights}), math.sqrt(chosen.sum()))
                least_share = min(least_share, 1 / math.sqrt(chosen.sum()))
        for summand in summands:
            weights = np.nan_to_num(np.abs(summand.values), nan=0)
            mean = np.exp(log_marginals[summand.factor]) @ weights
            answers.append(np.log([max(mean, LEAST_PROBABILITY)]))
            if mean < rare * weights.max():
                heed(circuit.run({summand.factor: weights}))

        by_axis = {
            e.scope[0]: logs for e, logs in zip(envelopes, by_envelope, strict=True) if len(e.scope) == 1
        }
        diverges = self._diverges(adaptive, errors, by_axis)
        for scope, given in conditionals:
            probabilities = np.exp(log_marginals[mixtures[scope]])
            if (tails := tail_weights(probabilities, given)) is not None:
                heed(circuit.run({mixtures[scope]: tails}))
            for axis, error in comb_errors(probabilities, given, scope, graph.shape(scope), adaptive):
                errors[axis] = errors[axis]._replace(smooth=np.maximum(errors[axis].smooth, error))
        answers += (
            self._standardised(axis, adaptive, logs) for axis, logs in by_axis.items() if axis in self.shown
        )
        return ErrorEstimate(errors, np.concatenate(answers), diverges, log_plain, least_share, beyond_floats)

    def _add_envelopes(self, graph: GraphBuilder, points: Points, envelopes: Sequence[Envelope]) -> list[int]:
        """Returns their factors."""
        for axis, grid in points.grids.items():
            logs = np.log(grid.widths) if isinstance(grid, AdaptiveGrid) else grid.log_weights
            graph.add(TableFactor((axis,), logs, logarithmic=True))
        factors = [graph.add(TableFactor(e.scope, e.logs, logarithmic=True)) for e in envelopes]
        for envelope in envelopes:
            graph.reserve(envelope.scope, "a formula", 1 + len(envelope.axes))
        for scope in self.scopes:
            graph.reserve(scope, "the joint distribution")
        return factors

    def _conditional_moments(self, points: Points) -> list[tuple[Scope, ConditionalMoments]]:
        """For each wanted component that is unbounded or conjugate, its moments at each flat entry of a scope."""
        integrand = self.integrand
        found: list[tuple[Scope, ConditionalMoments]] = []
        for axis in self.reals:
            values = integrand.onto_grids.supports[integrand.priors[axis].parameter].values(
                points.logits(axis)
            )
            found.append(((axis,), (values, np.zeros(()))))
        for name, position in self.conjugates:
            conjugate = integrand.conjugates[name]
            if points.adaptive(conjugate.scope):
                found.append((conjugate.scope, conjugate.moments(conjugate.arguments(points), position)))
        return found

    def _standardised(
        self, axis: int, adaptive: Mapping[int, AdaptiveGrid], log_marginal: np.ndarray
    ) -> np.ndarray:
        """A grid's mean, in units of the standard deviation that it had in the last round."""
        _, mean, std = moments(adaptive[axis], log_marginal)
        self._units[axis] = unit = (
            self._units[axis] if 0.5 < self._units.get(axis, 0) / (std or 1) < 2 else std or 1
        )
        return np.array([mean / unit, 0.3 * math.log(std or 1)])

    def _envelopes(
        self, points: Points, tables: Tables, adaptive: Mapping[int, AdaptiveGrid]
    ) -> list[Envelope]:
        smooth = list(tables.smooth)
        for axis, grid in adaptive.items():
            prior = grid.log_density(grid.positions)
            smooth.append(Enclosed((axis,), prior, prior))
        for summand in self.integrand.summands:
            scope, logs, upper = points.summand(summand.formula)[1]
            top = _greatest(upper)
            by_switch = (
                np.stack([np.zeros(logs.shape), np.minimum(side, SUMMAND_CAP), np.minimum(side - top, 0)])
                for side in (logs, upper)
            )
            smooth.append(Enclosed((summand.switch, *scope), *by_switch))
        weights = [*((table, {}) for table in merged(smooth, points)), *tables.apart]
        sharing = Counter(axis for table, _ in weights for axis in table.scope)
        crossed = frozenset(union(*(table.scope for table in tables.fractions)))
        fractions = [Envelope(table, adaptive) for table in tables.fractions]
        mark_crowded(fractions)
        contested = {axis for _, concave in tables.apart for axis in concave}

        def envelope(table: Enclosed, concave: Mapping[int, ConcaveScale]) -> Envelope:
            scales = {axis: points.logits(axis) for axis in table.scope if axis in contested}
            scales |= {axis: scale.values(scales[axis]) for axis, scale in concave.items()}
            return Envelope(table, adaptive, sharing, crossed, self.integrand.general, scales)

        return [
            *(envelope(table, concave) for table, concave in weights),
            *(Envelope(table, {}) for table in tables.exact),
            *fractions,
        ]

    def _diverges(
        self,
        adaptive: Mapping[int, AdaptiveGrid],
        errors: Mapping[int, CellErrors],
        by_axis: Mapping[int, np.ndarray],
    ) -> bool:
        """Whether a grid has weight at its ends. `by_axis` has each one's log marginal."""
        for axis, grid in adaptive.items():
            ends = errors[axis].log_share[(grid.lows == grid.edges[0]) | (grid.highs == grid.edges[-1])]
            if self.integrand.general:
                ends = np.append(ends, by_axis[axis][grid.beside_gaps])
            if (ends > math.log(self.tolerance)).any():
                return True
        return False


def _greatest(logs: np.ndarray) -> float:
    """Of the finite ones, and at least zero."""
    return float(np.max(logs, where=np.isfinite(logs), initial=0))


def _add_ones(graph: GraphBuilder, scope: Scope) -> int:
    """A factor that changes nothing, and whose marginal is the scope's joint distribution."""
    return graph.add(TableFactor(scope, np.ones(graph.shape(scope))))


class _Pass(NamedTuple):
    log_weight: float
    log_marginals: dict[int, np.ndarray]  # flat, by factor


class _EnvelopeCircuit:
    """One round's circuit. It reports the marginals of all these factors, and a pass may weight the `inputs`."""

    def __init__(
        self,
        estimator: ErrorEstimator,
        graph: GraphBuilder,
        envelopes: Mapping[int, Envelope],
        watched: Sequence[int],
        inputs: Sequence[int],
    ) -> None:
        self._evidence = evidence = estimator.evidence
        self._work_left = estimator.work
        self._switches = [summand.switch for summand in estimator.integrand.summands]
        self._indicators = union(evidence.known, evidence.likelihoods, self._switches)
        self._watched = (*envelopes, *watched, *inputs)
        self._input_sizes = {factor: graph.entries(graph.factors[factor].scope) for factor in inputs}
        request = Request(
            self._indicators,
            frozenset((*evidence.known, *self._switches)),
            inputs=tuple(inputs),
            watched=self._watched,
            indexing="strided",
        )
        self._solver = solver_for(graph.build(), request, estimator.order, 0.3)
        self._work = LOG_WORK * MULTIPLY_ADD_WORK * self._solver.plan.work
        self._work += sum(ROUND_WORK + PASS_WORK * e.logs.size * len(e.axes) for e in envelopes.values())

    def run(
        self, weights: Mapping[int, np.ndarray] | None = None, switches: Mapping[int, Switch] | None = None
    ) -> _Pass:
        """With these weights on some inputs, or with some summands' switches on."""
        self._work_left.spend(self._work)
        states = self._evidence.of(self._indicators)
        states[len(states) - len(self._switches) :, 0] = [
            (switches or {}).get(switch, Switch.OFF) for switch in self._switches
        ]
        tables = {factor: np.ones(size) for factor, size in self._input_sizes.items()}
        tables |= {factor: values / values.max() for factor, values in (weights or {}).items()}
        inputs = np.concatenate(list(tables.values()))[:, None] if tables else None
        solver = self._solver
        log_weight, logs = solver.log_marginals(states, solver.weights(self._evidence.likelihoods, inputs))
        # Logarithms of 1e20 leave no digit of a marginal, in the first rounds.
        return _Pass(log_weight, dict(zip(self._watched, solver.split(np.minimum(logs, 0)), strict=True)))
