"""One round of refinement: passes of the circuit on the envelope, which say how wrong each cell may be.

Errors are relative. So a rare state, each term of an expectation and each heavy tail gets a pass in which it alone has
weight.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from ddcompile.parameters.integrand import Integrand, Tables, merged
from ddcompile.parameters.tails import Conditional, comb_errors, tail_weights

RARE = 0.2  # where a boundary is crossed, a less probable state gets a pass of its own
LOG_WORK = 8  # how many times slower a pass is in logarithms
PASS_WORK = 25  # for each entry of the envelope and each of its grids, in each pass
ROUND_WORK = 100_000  # what Python spends on each table, in each pass


class ErrorEstimate(NamedTuple):
    """`answers` are logarithms or multiples of a standard deviation, so that their differences are relative errors."""

    errors: dict[int, CellErrors]
    answers: np.ndarray
    diverges: bool = False  # whether an end of a grid, or of its gaps, has weight
    log_plain: float = -math.inf  # ln of the weight without the envelope, roughly

    @property
    def boundary(self) -> float:
        return sum(float(errors.boundary.sum()) for errors in self.errors.values())

    @property
    def smooth(self) -> float:
        """Of the worst grid."""
        return max(float(errors.smooth.sum()) for errors in self.errors.values())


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
        self.draft, self.integrand, self.evidence = draft, integrand, evidence
        self.order, self.tolerance, self.work = order, tolerance, work
        self.shown = frozenset(shown) - integrand.symbols.reals
        self.reals = [axis for axis in shown if axis in integrand.symbols.reals]
        places = (draft.network.components[name] for name in query.components)
        self.conjugates = [(name, position) for name, position in places if name in integrand.conjugates]
        known = set(evidence.known)
        unknown = (tuple(variable for variable in scope if variable not in known) for scope in query.scopes)
        self.scopes = list(dict.fromkeys(filter(None, unknown)))
        self._units: dict[int, float] = {}

    def estimate(
        self, graph: GraphBuilder, points: Points, tables: Tables, adaptive: Mapping[int, AdaptiveGrid]
    ) -> ErrorEstimate | None:
        """Run the envelope. None means that even it has no weight, so the evidence is impossible."""
        envelopes = self._envelopes(points, tables, adaptive)
        for axis, grid in points.grids.items():
            logs = np.log(grid.widths) if isinstance(grid, AdaptiveGrid) else grid.log_weights
            graph.add(TableFactor((axis,), logs, logarithmic=True))
        watched = [graph.add(TableFactor(e.scope, e.logs, logarithmic=True)) for e in envelopes]
        undefined = []
        for summand in self.integrand.summands:
            values, (scope, _, _) = points.summand(summand.formula)
            if np.isnan(values).any():
                watched.append(graph.add(TableFactor(scope, np.ones(values.shape))))
                undefined.append(np.isnan(values).ravel())
        for envelope in envelopes:
            graph.reserve(envelope.scope, "a formula", 1 + len(envelope.axes))
        for scope in self.scopes:
            graph.reserve(scope, "the joint distribution")
        summands = [summand for terms in self.draft.summands for summand in terms]
        targets = [graph.add(TableFactor(scope, np.ones(graph.shape(scope)))) for scope in self.scopes]
        targets += (summand.factor for summand in summands)
        asked = len(targets)
        spreads = self._spreads(points)
        spread_scopes = list(dict.fromkeys(scope for scope, _ in spreads))
        targets += (graph.add(TableFactor(scope, np.ones(graph.shape(scope)))) for scope in spread_scopes)

        evidence, switches = self.evidence, [summand.switch for summand in self.integrand.summands]
        indicators = union(evidence.known, evidence.likelihoods, switches)
        request = Request(
            indicators,
            frozenset((*evidence.known, *switches)),
            inputs=tuple(targets),
            watched=(*watched, *targets),
            indexing="strided",
        )
        solver = solver_for(graph.build(), request, self.order, 0.3)
        work = LOG_WORK * MULTIPLY_ADD_WORK * solver.plan.work
        work += sum(ROUND_WORK + PASS_WORK * e.logs.size * len(e.axes) for e in envelopes)
        bounds = (solver.bounds[len(watched) :] - solver.bounds[len(watched)]).tolist()

        def run(
            target: int = 0, weights: np.ndarray | None = None, switch: int | None = None
        ) -> tuple[float, list]:
            self.work.spend(work)
            states = evidence.of(indicators)
            states[len(states) - len(switches) :, 0] = np.arange(len(switches)) == switch
            inputs = np.ones((bounds[-1], 1))
            if weights is not None:
                inputs[bounds[target] : bounds[target + 1], 0] = weights / weights.max()
            weighted = solver.weights(evidence.likelihoods, inputs if targets else None)
            log_weight, logs = solver.log_marginals(states, weighted)
            # Logarithms of 1e20 leave no digit of a marginal, in the first rounds.
            return log_weight, solver.split(np.minimum(logs, 0))

        log_weight, logs = run()
        if log_weight == -math.inf:
            return None
        errors = cell_errors(envelopes, logs[: len(envelopes)], adaptive, self.shown)
        # An expectation that is undefined where there is weight will be refused, so it needs no accuracy.
        if any(
            np.exp(marginal[where]).sum() > 0.01
            for where, marginal in zip(undefined, logs[len(envelopes) :], strict=False)
        ):
            return ErrorEstimate(errors, np.array([log_weight]), log_plain=log_weight)
        log_plain = log_weight - float(np.logaddexp.reduce(next(iter(errors.values())).log_share))
        answers = [np.array([log_weight])]
        passes = [(switch, run(switch=switch), 1.0) for switch in range(len(switches))]
        answers += (np.array([found[0]]) for _, found, _ in passes)
        rare = RARE if tables.fractions else min(200 * self.tolerance * len(adaptive), RARE)

        def rare_passes() -> Iterator[tuple[tuple[float, list], float]]:
            yield from ((found, scale) for _, found, scale in passes)
            for target, marginal in enumerate(logs[len(watched) :][:asked]):
                probabilities = np.exp(marginal)
                if target < len(self.scopes):
                    answers.append(marginal)
                    chosen = (probabilities < rare) & (probabilities > 1e-305)
                    weights = np.divide(1, probabilities, out=np.zeros(len(marginal)), where=chosen)
                    scale = math.sqrt(chosen.sum())
                else:
                    weights = np.nan_to_num(np.abs(summands[target - len(self.scopes)].values), nan=0)
                    answers.append(np.log([max(probabilities @ weights, 1e-305)]))
                    scale = float(probabilities @ weights < rare * weights.max())
                if scale:
                    yield run(target, weights), scale

        def heed(log_weight: float, marginals: list, scale: float = 1) -> None:
            if log_weight > -math.inf:
                for axis, found in cell_errors(
                    envelopes, marginals[: len(envelopes)], adaptive, frozenset()
                ).items():
                    errors[axis] = errors[axis].worst(found._replace(smooth=scale * found.smooth))

        for found, scale in rare_passes():
            heed(*found, scale)
        diverges = self._diverges(adaptive, errors, zip(envelopes, logs, strict=False))
        for scope, given in spreads:
            target = asked + spread_scopes.index(scope)
            probabilities = np.exp(logs[len(watched) + target])
            if (weights := tail_weights(probabilities, given)) is not None:
                heed(*run(target, weights))
            for axis, error in comb_errors(probabilities, given, scope, graph.shape(scope), adaptive):
                errors[axis] = errors[axis]._replace(smooth=np.maximum(errors[axis].smooth, error))
        for envelope, marginal in zip(envelopes, logs, strict=False):
            if len(envelope.scope) == 1 and envelope.scope[0] in self.shown:
                answers.append(self._standardised(envelope.scope[0], adaptive, marginal))
        return ErrorEstimate(errors, np.concatenate(answers), diverges, log_plain)

    def _spreads(self, points: Points) -> list[tuple[Scope, Conditional]]:
        """For each wanted component that is unbounded or conjugate, its moments at each flat entry of a scope."""
        integrand = self.integrand
        found: list[tuple[Scope, Conditional]] = []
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
            off_and_on = (np.stack([np.zeros(logs.shape), side]) for side in (logs, upper))
            smooth.append(Enclosed((summand.switch, *scope), *off_and_on))
        smooth = list(merged(smooth, points))
        sharing = Counter(axis for table in smooth for axis in table.scope)
        crossed = frozenset(union(*(table.scope for table in tables.fractions)))
        fractions = [Envelope(table, adaptive) for table in tables.fractions]
        mark_crowded(fractions)
        return [
            *(Envelope(table, adaptive, sharing, crossed, self.integrand.general) for table in smooth),
            *(Envelope(table, {}) for table in tables.exact),
            *fractions,
        ]

    def _diverges(
        self,
        adaptive: Mapping[int, AdaptiveGrid],
        errors: Mapping[int, CellErrors],
        marginals: Iterable[tuple[Envelope, np.ndarray]],
    ) -> bool:
        by_axis = {envelope.scope[0]: logs for envelope, logs in marginals if len(envelope.scope) == 1}
        for axis, grid in adaptive.items():
            ends = errors[axis].log_share[(grid.lows == grid.edges[0]) | (grid.highs == grid.edges[-1])]
            if self.integrand.general:
                ends = np.append(ends, by_axis[axis][grid.beside_gaps])
            if (ends > math.log(self.tolerance)).any():
                return True
        return False
