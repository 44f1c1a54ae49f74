"""The most probable explanations: of all variables, or of some with the rest summed out."""

from __future__ import annotations

import heapq
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ddcompile.compiler.factors import FactorGraph, Scope, union
from ddcompile.engine.program import DOWNWARD, LOG_RESULTS, MAXIMISE, TRACE
from ddcompile.errors import TooLargeError
from ddcompile.inference.arguments import whole_count
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.gates import Gates
from ddcompile.inference.joint_marginals import few_states, joint_table
from ddcompile.inference.modes import ParameterModes, on_grids
from ddcompile.inference.program import QueryProgram
from ddcompile.inference.results import Explanation
from ddcompile.inference.search import Solution, branch_and_bound
from ddcompile.lowering.query import Query

WORTH_SEARCHING = 3e7  # multiply-adds in the exact circuit, past which a search for as long is tried first
SMALL_JOINT = 256  # joint states, up to which grids are refined for each of them at once


def explanation(conditioned: Conditioned, names: Iterable[object] | str | None) -> Explanation:
    """The best one. For all the variables, that is just the circuit's own program with maxima for its sums."""
    compiled = conditioned.compiled
    if names is not None or not (compiled.complete and compiled.determined):
        return explanations(conditioned, 1, names)[0]
    log_weight, _, picks = conditioned.run(MAXIMISE | TRACE)
    network = compiled.network
    # Checking the lengths, or calling `min`, would show in a small circuit's time.
    states: Any = zip(network.names, map(operator.getitem, network.domains, picks.ravel().tolist()))  # noqa: B905
    log_probability = log_weight - conditioned.log_scaled_weight
    return Explanation(states, log_probability if log_probability < 0 else 0.0)


def explanations(
    conditioned: Conditioned, count: int, names: Iterable[object] | str | None
) -> list[Explanation]:
    """The best `count`, or all the possible ones if there are fewer."""
    count = whole_count(count, "explanations")
    compiled, network = conditioned.compiled, conditioned.compiled.network
    variables = compiled.everything
    components: list[str] = []
    if names is not None:
        names, components = network.resolve(names) if network.parameters else (names, [])
        variables = network.positions(names)
    labels = [network.names[variable] for variable in variables]
    domains = [network.domains[variable] for variable in variables]

    small = compiled.lowered.graph.entries(variables) <= SMALL_JOINT
    listed = small if compiled.coupled or compiled.resident.plan.cutset else few_states(compiled, variables)
    if listed and not components and 0 < len(variables) < len(network.names):
        ranked = itertools.islice(_ranked(joint_table(conditioned, variables)), count)
        return [
            Explanation(zip(labels, map(operator.getitem, domains, s), strict=True), min(log, 0.0))
            for log, s in ranked
        ]

    scopes = (variables,) if small else tuple((variable,) for variable in variables)
    program = conditioned.program(
        Query(scopes, components=tuple(components), assignments=True, modes=bool(components))
    )
    total = conditioned.log_scaled_weight if program.plain else program.log_weight()
    modes = ParameterModes(program.lowered, components)
    targets = union(variables, modes.axes) if components else variables
    refined = not (small or components) and not program.plain and on_grids(program.lowered)

    found = []
    for log_weight, states in itertools.islice(_solutions(program, modes.graph, targets, count), count):
        chosen = dict(zip(labels, map(operator.getitem, domains, states)))  # noqa: B905
        if components:
            values, log_volume = modes.at(dict(zip(targets, states, strict=True)))
            chosen, log_weight = chosen | values, log_weight + log_volume
        if refined:  # The grids serve each variable's states, and this joint state may be far rarer.
            log_weight = compiled.program(
                Query(), conditioned.evidence.fixing(variables, states)
            ).log_weight()
        found.append(Explanation(chosen, min(log_weight - total, 0.0)))
    return sorted(found, key=lambda each: -each.log_probability) if refined else found


def _solutions(program: QueryProgram, graph: FactorGraph, targets: Scope, count: int) -> Iterator[Solution]:
    """The targets' possible joint states, best first."""
    compiled = program.compiled
    if program.plain and len(targets) == len(compiled.everything) and compiled.determined:
        if program.resident:
            return _lawler(program.by(compiled.resident), targets, count, all_maximised=True)
        return _through_gates(program, targets, count)
    maximised = frozenset(graph.determined_by([*targets, *program.evidence.known]))
    work = program.cost(targets, graph, maximised=maximised)
    if work > WORTH_SEARCHING:
        found = branch_and_bound(program, graph, targets, maximised, count, work)
        if found is not None:
            return iter(found)
    if work == math.inf:
        raise TooLargeError(
            "the search for the best explanation passed its limit without proving one best",
            variables=[graph.names[v] for v in targets if v not in program.evidence.known],
            advice="Ask about fewer variables, or raise the budget with compile(memory=...).",
        )
    return _lawler(
        program.reporting(targets, graph, maximised=maximised), targets, count, all_maximised=False
    )


def _through_gates(program: QueryProgram, targets: Scope, count: int) -> Iterator[Solution]:
    """Whole assignments, as the best states of the variables that are no gates."""
    gates = Gates(program)
    for log_weight, states in _lawler(program.covering(gates.free), gates.free, count, all_maximised=True):
        yield log_weight, gates.completed(np.array(states, np.int32)[:, None])[targets, 0].tolist()


def _ranked(joint: np.ndarray) -> Iterator[Solution]:
    """The largest entries in turn, each struck out once it is given."""
    while (probability := joint.item(best := joint.argmax())) > 0:
        yield math.log(probability), np.unravel_index(best, joint.shape)  # type: ignore[misc]
        joint.flat[best] = 0


def _lawler(program: QueryProgram, targets: Scope, count: int, all_maximised: bool) -> Iterator[Solution]:
    """Lawler's method: after each solution, what is left splits by the first target that differs from it.

    A part is (the states of the first few targets, the states that the next may not take). It waits under a bound
    and is solved only when that reaches the top. A pure maximum's downward pass gives every part a tight bound.
    """
    solver, base, likelihoods = program.solver, program.states, program.evidence.likelihoods
    everything = targets is solver.request.indicators
    places = slice(None) if everything else [solver.places[target] for target in targets]
    log_weight, picks = program.best(all_maximised)
    solution: Solution = log_weight, picks[places].tolist()
    if count <= 1:
        yield solution
        return

    sizes = solver.graph.sizes
    slots = np.arange(len(base))[places]
    ticket = itertools.count()
    reported = dict(zip(solver.request.marginals, itertools.count()))

    def solve(
        prefix: Iterable[int], banned: tuple[int, ...], task: int
    ) -> tuple[float, np.ndarray, np.ndarray]:
        row, fixed, weights = base.copy(), list(prefix), dict(likelihoods)
        row[slots[: len(fixed)], 0] = fixed
        if banned:
            target = targets[len(fixed)]
            weights[target] = weights.get(target, np.ones((sizes[target], 1))).copy()
            weights[target][list(banned)] = 0
        return solver.runner(row).row(row, solver.weights(weights), task | MAXIMISE * all_maximised)

    waiting: list[tuple[float, bool, int, list[int], int, tuple[int, ...]]] = [
        (-solution[0], False, -1, list(solution[1]), 0, ())
    ]
    while waiting:
        loss, unsolved, _, states, depth, banned = heapq.heappop(waiting)
        if unsolved:
            log_weight, _, picks = solve(states[:depth], banned, TRACE)
            if log_weight > -math.inf:
                heapq.heappush(
                    waiting, (-log_weight, False, next(ticket), picks[places, 0].tolist(), depth, banned)
                )
            continue
        yield -loss, states
        gaps = None
        if all_maximised:
            gaps = solver.split(solve(states[:depth], banned, DOWNWARD | LOG_RESULTS)[1][1:, 0])
        for position in range(depth, len(targets)):
            others = (*banned, states[position]) if position == depth else (states[position],)
            if base[slots[position], 0] < 0 and len(others) < sizes[targets[position]]:
                gap = 0.0
                if gaps is not None:
                    max_marginal = gaps[reported[targets[position]]].tolist()
                    gap = max(log for state, log in enumerate(max_marginal) if state not in others)
                if gap > -math.inf:
                    heapq.heappush(waiting, (loss - gap, True, next(ticket), states, position, others))
