"""Joint draws from an exact posterior: grid points, states and hidden counts, and then the conjugate parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from ddcompile.compiler.factors import Scope, union
from ddcompile.errors import TooLargeError
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.estimates import histogram_quantiles
from ddcompile.inference.histograms import BINS_PER_CELL
from ddcompile.inference.program import QueryProgram
from ddcompile.lowering.graph import Lowered, Mean, Strategy
from ddcompile.lowering.query import Query
from ddcompile.model.expressions import Component, plus
from ddcompile.model.priors import dirichlet_draws, draw_given, hyperparameters_first, meet_constraints
from ddcompile.model.statements import Parameter
from ddcompile.parameters.budget import USE_NUTS
from ddcompile.parameters.conjugacy import Conjugate, conjugate_prior
from ddcompile.parameters.grids import AdaptiveGrid, log_sigmoids
from ddcompile.parameters.strategy import Barren, CollapsedCounts, Enumerated, Quadrature, SumChain

MOST_REDRAWS = 200


def joint_draws(
    conditioned: Conditioned, count: int, random: np.random.Generator, variables: Scope = ()
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each parameter's values with axes (draw, component), and the variables' states with axes (variable, draw).

    A draw that lies just beyond a constraint's boundary is made again.
    """
    network = conditioned.compiled.network
    program = _program(conditioned, variables)
    marginals = dict(zip(program.solver.request.marginals, program.marginals(), strict=True))
    ordered = hyperparameters_first(network.parameters)
    values = {name: np.empty((count, len(each.components))) for name, each in network.parameters.items()}
    states = np.empty((len(variables), count), np.int32)
    wanted = np.arange(count)
    for _ in range(MOST_REDRAWS):
        if not len(wanted):
            return values, states
        picks = program.sample(len(wanted), int(random.integers(2**62)))
        traced = dict(zip(program.solver.request.indicators, picks, strict=True))
        draws = _ParameterSampler(program.lowered, traced, marginals, len(wanted), random)
        for parameter in ordered:
            values[parameter.name][wanted] = draws.of(parameter)
        for place, variable in enumerate(variables):
            states[place, wanted] = traced[variable]
        wanted = wanted[~meet_constraints(network, draws.given, len(wanted))]
    advice = "Use method='gibbs'." if network.dirichlet_only else USE_NUTS
    raise TooLargeError("the constraints leave too narrow a region to draw in", advice=advice)


def _program(conditioned: Conditioned, variables: Scope) -> QueryProgram:
    """A program that samples these variables, and every variable that a parameter's conditional depends on."""
    compiled, network = conditioned.compiled, conditioned.compiled.network
    query = Query(tuple((variable,) for variable in variables))
    strategy = compiled.draft(query, conditioned.evidence).lowered.strategy
    gridded = [
        name
        for name, parameter in network.parameters.items()
        if parameter.resolution or isinstance(strategy.get(name), Quadrature | Enumerated)
    ]
    components = tuple(network.resolve(gridded)[1])
    query = query._replace(components=components, assignments=True, modes=bool(components))
    # Putting those with a resolution on their chains may make grids the better choice for others.
    strategy = compiled.draft(query, conditioned.evidence).lowered.strategy
    gridded += (name for name, way in strategy.items() if isinstance(way, Quadrature))
    program = conditioned.program(query._replace(components=tuple(network.resolve(gridded)[1])))
    lowered = program.lowered
    return program.reporting(
        marginals=union(variables, *(_scope(lowered, s) for s in lowered.strategy.values()))
    )


def _scope(lowered: Lowered, strategy: Strategy) -> Scope:
    match strategy:
        case CollapsedCounts(factor) | Mean(factor):
            return lowered.graph.factors[factor].scope
        case SumChain(terms) | Conjugate(counts=terms):
            return union(*(term.scope for term in terms))
        case Quadrature(_, grids):
            return tuple(grids)
    return ()


class _ParameterSampler:
    """From the traced `states` of a graph's variables. `given` has the components that are drawn so far."""

    def __init__(
        self,
        lowered: Lowered,
        states: Mapping[int, np.ndarray],
        marginals: Mapping[int, np.ndarray],
        count: int,
        random: np.random.Generator,
    ) -> None:
        self.lowered = lowered
        self.states = states
        self.marginals = marginals
        self.count = count
        self.random = random
        self.given: dict[str, np.ndarray] = {}

    def of(self, parameter: Parameter) -> np.ndarray:
        values = self._values(parameter)
        self.given.update((name, values[:, j]) for j, name in enumerate(parameter.components) if name)
        return values

    def _values(self, parameter: Parameter) -> np.ndarray:
        lowered, size = self.lowered, len(parameter.components)
        match strategy := lowered.strategy.get(parameter.name):
            case SumChain(terms):
                return np.stack([values[self._at(scope)] for scope, values in terms], axis=1)
            case Quadrature(tree, grids, support):
                logits = {
                    axis: self._within(cast("AdaptiveGrid", grid), axis) for axis, grid in grids.items()
                }
                if support:
                    return support.values(logits[tree.axis])[:, None]
                logs = {axis: log_sigmoids(each) for axis, each in logits.items()}
                return np.exp([sum(logs[axis][side] for axis, side in tree.path(j)) for j in range(size)]).T
            case Conjugate(counts=terms) if prior := conjugate_prior(parameter):
                added = {f"count {j}": values[self._at(scope)] for j, (scope, values) in enumerate(terms)}
                sums = tuple(map(plus, prior.arguments, map(Component, added)))
                posterior = replace(parameter, prior=replace(prior, arguments=sums))
                return draw_given(posterior, self.given | added, self.count, self.random)
            case Barren():
                return draw_given(parameter, self.given, self.count, self.random)

        pseudo_counts = np.tile(lowered.pseudo_counts(parameter.name), (self.count, 1))
        if isinstance(strategy, CollapsedCounts):
            pseudo_counts += strategy.counts[self._entries(_scope(lowered, strategy))]
        elif isinstance(strategy, Mean):
            rows, states = np.divmod(self._entries(_scope(lowered, strategy)), size)
            for position, order in strategy.rows:
                drawn = np.flatnonzero(rows == position)
                pseudo_counts[drawn, np.take(order, states[drawn])] += 1
        return dirichlet_draws(pseudo_counts, self.random)

    def _at(self, scope: Scope) -> tuple[np.ndarray, ...]:
        return tuple(self.states[variable] for variable in scope)

    def _entries(self, scope: Scope) -> np.ndarray:
        """Flat ones, of a table over the scope."""
        return np.ravel_multi_index((0, *self._at(scope)), (1, *self.lowered.graph.shape(scope)))

    def _within(self, grid: AdaptiveGrid, axis: int) -> np.ndarray:
        """Logits for the drawn grid points, each spread over its share of the posterior by inverse transform."""
        marginal, points = self.marginals[axis], self.states[axis]
        shares = marginal.cumsum()[points] - self.random.random(len(points)) * marginal[points]
        return grid.logits(
            histogram_quantiles(*grid.histogram(marginal, BINS_PER_CELL), shares / marginal.sum())
        )
