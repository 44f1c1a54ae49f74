"""Exact marginal MAP where summing before maximising is too wide: best-first search under the circuit's bounds.

Taking a maximum inside a sum can only raise the result. So a circuit in any order bounds every completion of a
partial assignment, and is exact once all the targets are set.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

import numpy as np

from ddcompile.compiler.factors import FactorGraph
from ddcompile.compiler.solver import Solver, cost, planned
from ddcompile.engine.lanes import WIDTH
from ddcompile.engine.program import UPWARD
from ddcompile.inference.program import QueryProgram

Solution = tuple[float, Sequence[int]]  # ln of the weight, and each target's state

MOST_WORK = 6e10  # multiply-adds in the whole search
MOST_WAITING = 2_000_000  # nodes in the queue, which take some hundred megabytes
NODE_WORK = 10_000  # what Python spends on a node, in multiply-adds
TIGHTENING_WORK = 200_000  # multiply-adds that a tighter bound may always cost


def branch_and_bound(
    program: QueryProgram,
    graph: FactorGraph,
    targets: tuple[int, ...],
    maximised: frozenset[int],
    count: int,
    most_work: float,
) -> list[Solution] | None:
    """The targets' best `count` possible joint states, best first, or None if they take more work to prove."""
    loose = program.reporting(targets, graph, maximised=maximised, bound=True).solver
    cache = program.compiled.cache
    tight = cache.get(
        (graph, loose.request, "tight"),
        lambda: _tightened(loose),
        lambda _: graph.reserved * (not program.plain),
    )
    program = program.by(tight or loose)
    cache.make_room(program.solver.plan.memory)
    solver, base, weights = program.solver, program.states, program.weights()
    runner = solver.general
    turns = {name: turn for turn, name in enumerate(solver.plan.names)}
    open_targets = [target for target in targets if base[solver.places[target], 0] < 0]
    open_targets.sort(key=lambda target: -turns[graph.names[target]])
    slots = [solver.places[target] for target in open_targets]

    # Among equal bounds the deepest goes first, so that ties do not widen the search.
    root = float(runner.rows(base, weights, UPWARD).log_weight[0])
    waiting: list[tuple[float, int, tuple[int, ...], float]] = [(0.0, 0, (), root)]
    work = 0.0
    found: list[Solution] = []
    while waiting and len(found) < count:
        if len(waiting[0][2]) == len(slots):
            *_, prefix, log_weight = heapq.heappop(waiting)
            states = base[:, 0].copy()
            states[slots] = prefix
            found.append((log_weight, [int(states[solver.places[target]]) for target in targets]))
            continue
        children: list[tuple[int, ...]] = []
        while waiting and len(children) < WIDTH and len(waiting[0][2]) < len(slots):
            prefix = heapq.heappop(waiting)[2]
            children += ((*prefix, state) for state in range(graph.sizes[open_targets[len(prefix)]]))
        work += len(children) * (runner.work + NODE_WORK)
        if work > min(most_work, MOST_WORK) or len(waiting) > MOST_WAITING:
            return None
        states = np.repeat(base, len(children), axis=1)
        for column, child in enumerate(children):
            states[slots[: len(child)], column] = child
        for child, bound in zip(
            children, runner.rows(states, weights, UPWARD).log_weight.tolist(), strict=True
        ):
            if bound > -math.inf:
                heapq.heappush(waiting, (round(root - bound, 10), -len(child), child, bound))
    return found


def _tightened(loose: Solver) -> Solver | None:
    """Postpone the maxima in groups, as large as is cheap: only sums after a group's maximum loosen the bound."""
    if not loose.eliminates:
        return None
    graph, best = loose.graph, None
    maximised = {graph.names[variable] for variable in loose.request.maximised - loose.request.observed}
    for group in (2, 4, 6, 8, 10, 12):
        order: list[str] = []
        held: list[str] = []
        for name in loose.plan.names:
            if name not in maximised:
                order.append(name)
                continue
            if len(held) == group:
                order, held = order + held, []
            held.append(name)
        tighter = planned(graph, loose.request, order + held, search_effort=0)
        if not isinstance(tighter, Solver) or cost(tighter) > max(8 * cost(loose), TIGHTENING_WORK):
            break
        best = tighter
    return best
