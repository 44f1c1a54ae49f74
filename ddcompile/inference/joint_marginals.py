"""The joint marginals of scopes that need not lie within one factor, by the cheapest of three ways.

One plan may have all the scopes as extra leaves, or each may have its own plan. Or else each joint state is entered
as evidence, in a row of a batch.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ddcompile.compiler.factors import FactorGraph, Scope, union
from ddcompile.compiler.plan import MOST_MULTIPLY_ADDS
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import LANE_GAIN, cost
from ddcompile.engine.lanes import WIDTH
from ddcompile.engine.program import UPWARD
from ddcompile.inference.compiled import Compiled
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.program import BRIEF_SEARCH, LEAST_POSITIVE, QueryProgram, clamped
from ddcompile.inference.results import Joint
from ddcompile.lowering.query import Query
from ddcompile.model.readonly import frozen

# All in multiply-adds.
PLANNING_WORK = 600_000  # planning a program for one question
PLANNING_WORK_PER_VARIABLE = 4_000
ROW_WORK = 500  # loading a row
CALL_WORK = 3_000  # what Python spends on running one row
BATCH_WORK = 50_000  # and on running a batch
SEARCH_WORK = 1e10  # as long as a search for a plan can take before it fails


def joint(conditioned: Conditioned, names: Iterable[object] | str) -> Joint:
    network = conditioned.compiled.network
    variables = network.positions(names)
    probabilities = frozen(joint_table(conditioned, variables).reshape(-1))
    return Joint([network.variables[network.names[variable]] for variable in variables], probabilities)


def joint_table(conditioned: Conditioned, scope: Scope) -> np.ndarray:
    """One scope's posterior, with an axis for each variable."""
    compiled, states = conditioned.compiled, conditioned.evidence.states[:, 0].tolist()
    unknown = tuple([variable for variable in scope if states[variable] < 0])
    if few_states(compiled, unknown):
        shape = compiled.lowered.graph.shape(unknown)
        table = np.exp(_log_weights(conditioned, unknown, shape) - conditioned.log_scaled_weight).reshape(
            shape
        )
        return (
            table if len(unknown) == len(scope) else _with_known(compiled.lowered.graph, table, scope, states)
        )
    return joint_marginals(conditioned.program(Query((unknown,))), [scope])[0]


def few_states(compiled: Compiled, scope: Scope) -> bool:
    """Whether an upward pass of the circuit's own program for each joint state costs less than planning another."""
    # A plan for one question covers only its ancestors, so its cost levels off.
    planning = PLANNING_WORK + PLANNING_WORK_PER_VARIABLE * min(len(compiled.everything), 200)
    rows = compiled.lowered.graph.entries(scope)
    if not (compiled.complete and scope) or rows > 100 * planning / compiled.resident.plan.work:
        return False
    return max(rows, WIDTH) * (compiled.resident.multiply_adds + ROW_WORK) < LANE_GAIN * planning


def _log_weights(conditioned: Conditioned, scope: Scope, shape: tuple[int, ...]) -> np.ndarray:
    """ln of the weight of the evidence with each joint state in turn.

    This is `clamped` without its bookkeeping, which takes four to seven times as long on a network as small as Alarm.
    """
    solver, evidence, count = conditioned.compiled.resident, conditioned.evidence, math.prod(shape)
    runner, weights = solver.general, solver.weights(evidence.likelihoods)
    if count * (solver.multiply_adds + CALL_WORK) < BATCH_WORK:
        row, found = evidence.states.copy(), []
        for states in itertools.product(*map(range, shape)):
            for place, variable in enumerate(scope):
                row[variable, 0] = states[place]
            found.append(runner.row(row, weights, UPWARD)[0])
        return np.array(found)
    rows = evidence.states.repeat(count + -count % WIDTH, axis=1)  # Spare lanes repeat the evidence.
    rows[scope, :count] = np.unravel_index(np.arange(count), shape)
    return runner.rows(rows, weights, UPWARD).log_weight[:count]


def joint_marginals(
    program: QueryProgram,
    scopes: Sequence[Scope],
    graph: FactorGraph | None = None,
    keep_support: bool = False,
) -> list[np.ndarray]:
    """Each scope's posterior, with an axis for each variable. With `keep_support`, no entry underflows to 0.

    A `graph` is the program's own with variables added that its variables determine.
    """
    graph = graph or program.lowered.graph
    evidence = program.evidence
    states = evidence.states.ravel().tolist() + [-1] * (len(graph.sizes) - len(evidence.states))
    unknown = tuple(tuple(variable for variable in scope if states[variable] < 0) for scope in scopes)
    way = "one plan"
    if len(scopes) > 1:
        key = graph, unknown, tuple(evidence.known), tuple(evidence.likelihoods)
        way = program.compiled.cache.get(
            key, lambda: _cheapest_way(program, graph, unknown), lambda _: graph.reserved
        )
    if way == "by rows":
        solver = program.compiled.solver_for(*_every_marginal(program, graph, unknown))
        tables = _by_rows(program.by(solver), unknown, keep_support)
    else:
        plans = [unknown] if way == "one plan" else [(scope,) for scope in unknown]
        programs = (program.reporting(graph=graph, scopes=some) for some in plans if some)
        tables = [
            table for each in programs for table in each.solver.split(each.flat_marginals(keep_support))
        ]
    return [_with_known(graph, table, scope, states) for table, scope in zip(tables, scopes, strict=True)]


def _with_known(graph: FactorGraph, table: np.ndarray, scope: Scope, states: Sequence[int]) -> np.ndarray:
    """A table over a scope's unobserved variables, as one over all of them."""
    if all(states[variable] < 0 for variable in scope):
        return table.reshape(graph.shape(scope))
    graph.afford(scope, "the joint distribution")
    whole = np.zeros(graph.shape(scope))
    where = tuple(slice(None) if states[variable] < 0 else states[variable] for variable in scope)
    whole[where] = table.reshape(np.shape(whole[where]))
    return whole


def _every_marginal(
    program: QueryProgram, graph: FactorGraph, scopes: Sequence[Scope]
) -> tuple[FactorGraph, Request, float]:
    """What to ask of `Compiled.plan` for the marginal of each variable, those of the scopes included."""
    everything = program.compiled.everything
    variables = tuple(sorted(union(everything, *scopes)))
    if graph is program.lowered.graph and len(variables) == len(everything):
        return program.for_reuse(marginals=everything)
    return graph, program.request(marginals=variables, indexing="best"), BRIEF_SEARCH


def _cheapest_way(program: QueryProgram, graph: FactorGraph, scopes: tuple[Scope, ...]) -> str:
    planning = PLANNING_WORK + PLANNING_WORK_PER_VARIABLE * len(graph.sizes)
    costs = {"a plan each": len(scopes) * (planning + program.compiled.resident.plan.work / 4)}
    _, request, _ = asked = _every_marginal(program, graph, scopes)
    row_work = cost(program.compiled.plan(*asked)) + sum(graph.shape(request.marginals))
    rows = sum(map(graph.entries, {scope[:-1] for scope in scopes}))
    if (work := min(rows, 10**200) * row_work) < MOST_MULTIPLY_ADDS:
        costs["by rows"] = work
    least = min(costs.values())
    if least > SEARCH_WORK or (least > planning and _fits(graph, program.compiled.order, scopes, least)):
        costs["one plan"] = program.cost(graph=graph, scopes=scopes)
    return min(costs, key=costs.__getitem__)


def _fits(graph: FactorGraph, order: Sequence[str], scopes: Iterable[Scope], work: float) -> bool:
    """Whether the circuit's own elimination order, with these scopes added, stays within this work."""
    ranks = {name: rank for rank, name in enumerate(order)}
    keys = [(ranks.get(name, -1), variable) for variable, name in enumerate(graph.names)]
    buckets: dict[int, set[int]] = defaultdict(set)
    for scope in filter(None, [*(factor.scope for factor in graph.factors), *scopes]):
        buckets[min(scope, key=keys.__getitem__)].update(scope)
    for _, variable in sorted(keys):
        bucket = buckets.pop(variable, set())
        if (work := work - min(graph.entries(bucket), 10**300)) < 0:
            return False
        if rest := bucket - {variable}:
            buckets[min(rest, key=keys.__getitem__)] |= rest
    return True


def _by_rows(program: QueryProgram, scopes: Sequence[Scope], keep_support: bool) -> list[np.ndarray]:
    """A row fixes all of a scope's variables but the last, whose marginal it gives."""
    solver, graph = program.solver, program.solver.graph
    askers = defaultdict(list)
    for number, scope in enumerate(scopes):
        if scope:
            askers[scope[:-1]].append(number)
    starts = dict(zip(solver.request.marginals, solver.bounds.tolist(), strict=False))
    tables = [np.ones((graph.entries(scope[:-1]), graph.entries(scope[-1:]))) for scope in scopes]
    total, numbers = program.log_weight(), list(askers.values())
    for asker, rows, log_weights, marginals in clamped(
        solver, program.states, program.weights(), list(askers), keep_support
    ):
        shares = np.exp(np.minimum(log_weights - total, 0))
        for number in numbers[asker]:
            last = scopes[number][-1]
            given = marginals[starts[last] : starts[last] + graph.sizes[last]]
            tables[number][rows] = np.where(given > 0, np.maximum(given * shares, LEAST_POSITIVE), 0).T
    return tables
