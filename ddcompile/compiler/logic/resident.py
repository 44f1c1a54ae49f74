"""The solver that a circuit makes first. For a logical network it may be *partial*, with only some indicators.

An indicator on a gate makes a diagram tell that gate's states apart. With one on every gate, it could merge few nodes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ddcompile.compiler.factors import FactorGraph, TableFactor
from ddcompile.compiler.logic import choice
from ddcompile.compiler.logic.gates import inputs_first, recovered
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver, cost, planned
from ddcompile.errors import TooLargeError

WORTH_COMPLETING = 4  # how many times the cost of a partial solver one for all questions may have


def first_solver(
    graph: FactorGraph, request: Request, hint: Sequence[str], last_resort: bool
) -> Solver | TooLargeError:
    """For the `request` of all the marginals, or else for the roots, the observed variables and the top event.

    If even that is too wide, but the observed states may propagate, it has no indicators and waits for them.
    """
    search_effort = 0.0 if hint else 1.0
    if len(graph.sizes) <= choice.FEW_VARIABLES:
        found = planned(graph, request, hint, search_effort, last_resort)
    elif choice.mostly_logical(graph) and choice.estimate(graph, request) > choice.WORTH_SIMPLIFYING:
        partial = _partial(graph, request)
        found = choice.cheapest(graph, partial, hint, search_effort, last_resort)
        if partial != request and isinstance(found, Solver) and found.eliminates:
            complete = planned(graph, request, found.plan.names, 0.0)
            found = complete if cost(complete) <= WORTH_COMPLETING * cost(found) else found
    else:
        found = choice.cheapest(graph, request, hint, search_effort, last_resort)
        refused = isinstance(found, TooLargeError) and choice.logical(graph, choice.PARTLY)
        if refused and (partial := _partial(graph, request)) != request:
            found = choice.by_diagram(graph, partial, math.inf, choice.PARTLY_EFFORT) or found
        if isinstance(found, Solver) and not found.eliminates:
            choice.prefer_diagrams(graph)
    if last_resort and isinstance(found, TooLargeError) and _propagates(graph, request.observed):
        return Solver(FactorGraph(graph.memory), Request())
    return found


def roots_of(graph: FactorGraph, variables: Sequence[int]) -> tuple[int, ...]:
    """Those that have no parents. Their indicators widen nothing."""
    children = {factor.child for factor in recovered(graph).factors if len(factor.scope) > 1}
    return tuple(variable for variable in variables if variable not in children)


def _partial(graph: FactorGraph, request: Request) -> Request:
    """The top event is the variable at the end of the most paths."""
    parents = {f.child: [v for v in f.scope if v != f.child] for f in graph.factors if f.child >= 0}
    paths: dict[int, float] = {}
    for variable in inputs_first(parents, parents):
        paths[variable] = 1.0 + sum(map(paths.__getitem__, parents.get(variable, ())))
    declared = set(request.indicators)
    top = sorted((variable for variable in paths if variable in declared), key=paths.__getitem__)[-1:]
    kept = tuple(sorted({*roots_of(graph, request.indicators), *request.observed, *top}))
    return request if kept == request.indicators else request._replace(indicators=kept, marginals=kept)


def _propagates(graph: FactorGraph, observed: frozenset[int]) -> bool:
    """Whether some observed variable is in a table with zeros."""
    return any(
        isinstance(factor, TableFactor) and len(factor.scope) > 1 and factor.logs().min() == -math.inf
        for factor in graph.factors
        if not observed.isdisjoint(factor.scope)
    )
