"""Adaptive quadrature: splitting the cells that hold the error, until all that a query reads is within tolerance.

That is a posterior mean within 0.01 standard deviations, an interval's ends within 0.05, and any probability
within 1% of itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import GraphBuilder, Scope, TableFactor, union
from ddcompile.errors import TooLargeError, listing
from ddcompile.lowering.graph import Lowered, Summand
from ddcompile.lowering.query import Query
from ddcompile.model.evidence import Evidence
from ddcompile.model.readonly import read_only
from ddcompile.parameters.budget import ENTRY_WORK, USE_NUTS, Budget, WorkLeft
from ddcompile.parameters.error_estimate import ErrorEstimate, ErrorEstimator
from ddcompile.parameters.formulas import Points
from ddcompile.parameters.grids import AdaptiveGrid, Grid
from ddcompile.parameters.integrand import Integrand, Tables
from ddcompile.parameters.recentring import posterior_bulks
from ddcompile.parameters.strategy import Quadrature

BOUNDARY_TOLERANCE = 2e-3  # on the estimate for all boundaries together, which is a few times too high
AGREEMENT = 3e-3  # on the relative error that two resolved grids' answers extrapolate to
MOST_ROUNDS = 60
MOST_CELLS = 20_000  # of one grid that has been moved to the peak
GENERAL_PARTS = 4  # of one cell in one round, where most cells lie in such a grid's tails
# What a general integrand costs, in first rounds, by how many grids one table joins.
USUAL_ROUNDS = 1, 4, 6, 60
NUMBER_WORK = 8  # for each number that goes into an entry of the data's likelihood
OPERATION_WORK = 150  # for one operation of a formula at one point, with its bounds
STATE_WORK = 300  # for one state of a named distribution at one point, with its bounds
USE_FEWER = (
    "Put fewer parameters in one formula or constraint, give them a resolution=, "
    "or sample them with ddc.learn(method='gibbs')."
)

Costs = list[tuple[Scope, float]]


class Schedule(NamedTuple):
    """Points come cheap in one dimension, so there a grid is made far better than it need be, in few rounds."""

    tolerance: float  # on each grid's smooth error, whose estimate is far too high but in a steep tail
    most_parts: int  # of one cell in one round
    depth: float  # a cell that holds less than exp(-depth) of every pass's weight is dropped
    stride: float  # by which one round aims to divide the boundaries' error


SCHEDULES = (
    Schedule(1e-5, 16, 60, 1e9),
    Schedule(2e-4, 8, 30, 100),
    Schedule(1.5e-3, 4, 16, 3),
    Schedule(3e-3, 3, 12, 2.2),
)


def integrate(
    draft: Lowered,
    integrand: Integrand,
    query: Query,
    evidence: Evidence,
    order: Sequence[str],
    budget: Budget,
) -> Lowered:
    """The draft with the integrand's tables, on grids that are fine enough for this query under this evidence."""
    places = (draft.network.components[name] for name in query.components)
    paths = [integrand.trees[name].path(position) for name, position in places if name in integrand.trees]
    shown = [tuple(axis for axis, _ in path) for path in paths]
    grids, dimension = integrand.first_grids(
        [(axis,) for axis in union(*shown)] if query.assignments else shown,
        _asked_leaves(draft, query, evidence),
    )
    refinement = _Refinement(draft, integrand, query, evidence, order, budget, union(*shown), dimension)
    try:
        return refinement.run(grids)
    except TooLargeError as error:
        if not integrand.priors:  # Every parameter has a resolution, so there was no grid to choose.
            raise
        names = listing(union(prior.parameter for prior in integrand.priors.values()))
        message = f"no affordable grid for {names} is accurate enough, since {error.message}"
        raise error.reworded(message, (), USE_NUTS if integrand.general else USE_FEWER) from None


def _asked_leaves(draft: Lowered, query: Query, evidence: Evidence) -> set[str]:
    """The variables of which only the marginal is wanted, and on which no other answer depends."""
    if query.assignments or query.expressions or any(len(scope) != 1 for scope in query.scopes):
        return set()
    network = draft.network
    asked = {network.names[variable] for (variable,) in query.scopes}
    found = (network.names[variable] for variable in (*evidence.known, *evidence.likelihoods))
    return asked - network.relevant([*found, *(parent for name in asked for parent in network.parents(name))])


class _Refinement:
    def __init__(
        self,
        draft: Lowered,
        integrand: Integrand,
        query: Query,
        evidence: Evidence,
        order: Sequence[str],
        budget: Budget,
        shown: Scope,
        dimension: int,
    ) -> None:
        self.draft = draft
        self.integrand = integrand
        self.evidence = evidence
        self.order = order
        self.dimension = dimension
        self.schedule = SCHEDULES[min(max(dimension, 1), len(SCHEDULES)) - 1]
        if integrand.general and dimension > 1:
            self.schedule = self.schedule._replace(most_parts=min(self.schedule.most_parts, GENERAL_PARTS))
        self.work = WorkLeft(budget.work)
        self.estimator = ErrorEstimator(
            draft, integrand, query, evidence, order, shown, self.schedule.tolerance, self.work
        )

    def run(self, grids: dict[int, Grid]) -> Lowered:
        coarser: ErrorEstimate | None = None
        error_before = math.inf
        heaviest = -math.inf
        costs = self._entry_costs(enclosing=True)
        if self.integrand.general:
            grids = self._recentred(grids, costs)
        for _ in range(MOST_ROUNDS):
            graph = self.integrand.sized(self.draft.graph, grids)
            self.work.spend(_work(graph, costs))
            points = Points(self.integrand.symbols, grids, graph.sizes)
            tables = self.integrand.tabulate(points)
            adaptive = {axis: grid for axis, grid in grids.items() if isinstance(grid, AdaptiveGrid)}
            estimate = (
                self.estimator.estimate(graph.build().builder(), points, tables, adaptive)
                if adaptive
                else None
            )
            if estimate is None:
                return self._finished(graph, points, tables)

            resolved = estimate.smooth <= self.schedule.tolerance
            if resolved and (estimate.boundary <= BOUNDARY_TOLERANCE or self._agree(coarser, estimate)):
                if heaviest - self.schedule.depth > estimate.log_plain + math.log(self.schedule.tolerance):
                    raise TooLargeError("a spike made cells that matter look negligible")
                if estimate.diverges:
                    raise TooLargeError(
                        "the integral does not converge toward the end of a parameter's range"
                    )
                if estimate.beyond_floats:
                    raise TooLargeError(
                        "the expectation comes from values less probable than floats can hold"
                    )
                return self._finished(graph, points, tables)
            if self.integrand.general:
                heaviest = max(heaviest, estimate.log_plain)
            nearly = estimate.smooth <= 10 * self.schedule.tolerance
            if nearly and (coarser is None or coarser.boundary > 1.6 * estimate.boundary):
                coarser = estimate
            stalled = not resolved and 0.4 * error_before < estimate.smooth < 0.3
            error_before = estimate.smooth
            grids = grids | {
                axis: self._finer(grid, estimate, axis, stalled) for axis, grid in adaptive.items()
            }
            del tables, points
        raise TooLargeError(f"the answer has not settled in {MOST_ROUNDS} rounds")

    def _recentred(self, grids: dict[int, Grid], costs: Costs) -> dict[int, Grid]:
        """The grids around the posterior. What the usual rounds would not afford is refused before any work."""
        integrand, graph = self.integrand, self.draft.graph
        rounds = USUAL_ROUNDS[min(self.dimension, len(USUAL_ROUNDS) - 1)]
        self.work.check(rounds * _work(integrand.sized(graph, grids), costs))
        plain = self._entry_costs(enclosing=False)
        bulks = posterior_bulks(
            graph, integrand, grids, self.evidence, self.order, lambda g: self.work.spend(_work(g, plain))
        )
        step = integrand.first_step(self.dimension)
        return grids | {axis: integrand.grid(axis, step, bulk) for axis, bulk in bulks.items()}

    def _entry_costs(self, enclosing: bool) -> Costs:
        """The scopes that each round tabulates over, with the work for one entry of each."""
        integrand = self.integrand
        table_work = ENTRY_WORK + NUMBER_WORK * integrand.likelihood_numbers
        return [
            *((scope, table_work) for scope in integrand.scopes()),
            *((scope, OPERATION_WORK * count) for scope, count in integrand.formulas()),
            *((scope, STATE_WORK * count) for scope, count in integrand.named_rows()),
            *integrand.density_costs(enclosing),
        ]

    def _agree(self, coarser: ErrorEstimate | None, estimate: ErrorEstimate) -> bool:
        """Richardson's estimate, for boundaries in more dimensions than their cautious estimate can be met in."""
        if self.dimension < 3 or coarser is None or coarser.answers.shape != estimate.answers.shape:
            return False
        if not 1.6 * estimate.boundary < coarser.boundary < 1:
            return False
        with np.errstate(invalid="ignore"):
            change = np.nan_to_num(np.abs(coarser.answers - estimate.answers), nan=0).max()
        return bool(change * estimate.boundary <= AGREEMENT * (coarser.boundary - estimate.boundary))

    def _finer(self, grid: AdaptiveGrid, estimate: ErrorEstimate, axis: int, stalled: bool) -> AdaptiveGrid:
        """Split so that every cell would have about the same error.

        Once the worst grid's error has `stalled`, another's wide cells may be its cause, so all shrink in proportion.
        """
        errors, schedule = estimate.errors[axis], self.schedule
        share = errors.smooth.sum() / estimate.smooth / 2 if stalled else 1
        parts = _parts(errors.smooth, 4, share * schedule.tolerance)
        if estimate.smooth < 0.3:
            allowed = max(BOUNDARY_TOLERANCE / 1.5, estimate.boundary / schedule.stride)
            allowed *= errors.boundary.sum() / (estimate.boundary or 1)
            parts = np.maximum(parts, _parts(errors.boundary, 2, allowed, 1))
        # While the envelope is far too high, any cell that it does not rule out may hold the peak.
        parts[errors.blind & (errors.log_share > 0)] = schedule.most_parts
        parts[errors.smooth > 0.2] = schedule.most_parts
        parts = parts.clip(1, schedule.most_parts) * (
            errors.log_share + estimate.hidden_depth > -schedule.depth
        )
        if (
            ((grid.highs - grid.lows) < 1e-14 * np.abs(grid.lows)) & (errors.smooth > schedule.tolerance)
        ).any():
            raise TooLargeError("a feature is narrower than floats can resolve")
        if self.integrand.general and parts.sum() > MOST_CELLS:
            raise TooLargeError("the integral does not settle, and may not exist")
        return grid.split(parts)

    def _finished(self, graph: GraphBuilder, points: Points, tables: Tables) -> Lowered:
        draft, integrand = self.draft, self.integrand
        integrand.add_weights(graph, points, tables)
        summands = list(draft.summands)
        for number, formula, _ in integrand.summands:
            values, (scope, _, _) = points.summand(formula)
            factor = graph.add(TableFactor(scope, np.ones(values.shape), source="question"))
            summands[number] += (Summand(factor, values.ravel()),)
        strategy = dict(draft.strategy)
        for name, tree in integrand.trees.items():
            grids = read_only({stick.axis: points.grids[stick.axis] for stick in tree.walk()})
            strategy[name] = Quadrature(tree, grids, integrand.onto_grids.supports.get(name))
        for name in dict(self.estimator.conjugates):
            conjugate = integrand.conjugates[name]
            strategy[name] = replace(conjugate, posterior=conjugate.arguments(points))
        return replace(draft, graph=graph.build(), summands=tuple(summands), strategy=read_only(strategy))


def _work(graph: GraphBuilder, costs: Costs) -> float:
    return sum(graph.entries(scope) * work for scope, work in costs)


def _parts(errors: np.ndarray, order: int, allowed: float, caution: float = 2) -> np.ndarray:
    """Into how many parts to cut each cell, for errors that fall as a width to this order to add to what is allowed."""
    if errors.sum() <= allowed:
        return np.ones(len(errors), np.int64)
    roots = errors ** (1 / (order + 1))
    wanted = roots * (caution * roots.sum() / allowed) ** (1 / order)
    parts = np.floor(np.minimum(wanted, 1e6) + 0.6).astype(np.int64)
    return np.maximum(parts, 1 + (errors >= 0.7 * errors.max()))
