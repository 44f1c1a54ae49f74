"""The choice, by cost, between a plan for a graph as it is, a plan after propagation, and a decision diagram.

A diagram cannot be priced before it is built. So it may take a share of what the plan would cost, in counted effort,
and is kept if it comes out cheaper. Costs are in a plan's multiply-adds.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence

from ddcompile.compiler.factors import FactorGraph, Sum, TableFactor
from ddcompile.compiler.logic.gates import is_logical, recovered
from ddcompile.compiler.logic.propagation import propagated
from ddcompile.compiler.planner import HOPELESS, first_plan
from ddcompile.compiler.request import Request, select
from ddcompile.compiler.solver import Solver, cost, planned
from ddcompile.errors import TooLargeError

FEW_VARIABLES = 24  # with no more, there is no width to lose
WORTH_SIMPLIFYING = 2e6  # a cheaper plan has run before a diagram's libraries have been called
FACTOR_WORK = 100_000  # what Python spends on each factor, in compiling a question
FEW_GATES = 64  # with indicators on more, a diagram is seldom small, so the planner goes first
MOST_STATES = 16  # a diagram takes a bit for each
MOST_COUNTED = 64  # a count multiplies a diagram's width by its states
# Shares of the tables over several variables that are logical.
MOSTLY = 0.9  # from here, a diagram is tried before any search for an elimination order
PARTLY = 0.5  # and from here, after it
PARTLY_EFFORT = 0.1  # as a share of the effort that it would get otherwise
WORTH_TRYING = 2e9  # and only against a plan that costs this much
REPAID = 5  # how many of its passes a plan takes to be searched for, pruned and run once each way
MOST_EFFORT = 6e9  # some seconds

# What `mostly_logical` has said of each graph, since one may be planned for thousands of questions.
_DIAGRAM_FIRST = weakref.WeakKeyDictionary[FactorGraph, bool]()


def cheapest(
    graph: FactorGraph,
    request: Request,
    hint: Sequence[str] = (),
    search_effort: float = 1.0,
    last_resort: bool = False,
) -> Solver | TooLargeError:
    """As `planned`, whose arguments these are. An ordinary network costs only a glance at its tables more."""
    by_plan = functools.partial(
        planned, request=request, hint=hint, search_effort=search_effort, last_resort=last_resort
    )
    if len(graph.sizes) <= FEW_VARIABLES:
        return by_plan(graph)
    mostly = mostly_logical(graph)
    if mostly or request.given:
        found = None
        if (work := estimate(graph, request)) > WORTH_SIMPLIFYING:
            simple = simplified(graph, request)
            if simple is not graph and (less := estimate(simple, request)) <= work:
                graph, work = simple, less
            if mostly and work < math.inf and _gates_asked(graph, request) > FEW_GATES:
                work = cost(found := by_plan(graph))
            if mostly and work > WORTH_SIMPLIFYING and (diagram := by_diagram(simple, request, work)):
                return diagram
        found = found or by_plan(graph)
    elif cost(found := by_plan(graph)) > FACTOR_WORK * len(graph.factors):
        simple = simplified(graph, request)
        if simple is not graph and estimate(simple, request) < cost(found):
            graph, found = simple, min(found, by_plan(simple), key=cost)
    if not mostly and cost(found) > WORTH_TRYING and logical(graph, PARTLY):
        return by_diagram(graph, request, cost(found), PARTLY_EFFORT) or found
    return found


def solver_for(graph: FactorGraph, request: Request, hint: Sequence[str], search_effort: float) -> Solver:
    """The `cheapest`, for a caller with no other way."""
    if isinstance(found := cheapest(graph, request, hint, search_effort), TooLargeError):
        raise found
    return found


def simplified(graph: FactorGraph, request: Request) -> FactorGraph:
    return propagated(recovered(graph, {*request.inputs, *request.watched}), request)


def mostly_logical(graph: FactorGraph) -> bool:
    """Whether to try a diagram before any search for an order: by its tables, or after `prefer_diagrams`."""
    if (mostly := _DIAGRAM_FIRST.get(graph)) is None:
        mostly = _DIAGRAM_FIRST[graph] = logical(graph, MOSTLY)
    return mostly


def prefer_diagrams(graph: FactorGraph) -> None:
    """Where the circuit itself is a diagram, its other questions need not search for an order first."""
    _DIAGRAM_FIRST[graph] = True


def logical(graph: FactorGraph, share: float) -> bool:
    """Whether this share of the factors over several variables suit a diagram."""
    joint = [factor for factor in graph.factors if len(factor.scope) > 1]
    spare = (1 - share) * len(joint)
    for factor in joint:
        if (spare := spare - (not _suits_a_diagram(graph, factor))) < 0:
            return False
    return bool(joint)


def _suits_a_diagram(graph: FactorGraph, factor: TableFactor | Sum) -> bool:
    """A logical table over few states, or a short count. Arithmetic is far quicker by elimination."""
    if isinstance(factor, Sum):
        shape = graph.shape(factor.scope)
        return min(shape) <= 2 and max(shape) <= MOST_COUNTED
    constant = factor.child == factor.scope[-1] and graph.sizes[factor.child] == 1
    shape = factor.values.shape
    counting = factor.child == factor.scope[-1] and all(size == 2 for size in shape[1:-1]) and len(shape) > 2
    return (constant or is_logical(factor)) and max(shape) <= (MOST_COUNTED if counting else MOST_STATES)


def _gates_asked(graph: FactorGraph, request: Request) -> int:
    children = {factor.child for factor in graph.factors if len(factor.scope) > 1}
    return len(children.intersection(request.indicators).difference(dict(request.given)))


def estimate(graph: FactorGraph, request: Request) -> float:
    """The cost of the first plan that a search would try, or inf if that does not fit."""
    found = first_plan(select(graph, request).shapes, HOPELESS)
    return found.work if found and found.excess(graph.memory) <= 1 else math.inf


def by_diagram(graph: FactorGraph, request: Request, work: float, share: float = 1.0) -> Solver | None:
    """A diagram that costs less than `work`, if one is found with this share of the effort that it would repay."""
    from ddcompile.compiler.logic.solver import DiagramSolver

    solver = DiagramSolver(graph, request)
    return solver if solver.compile(share * min(REPAID * work, MOST_EFFORT)) and cost(solver) < work else None
