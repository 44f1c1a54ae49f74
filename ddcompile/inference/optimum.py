"""The most probable explanation without a compiled circuit: by max-product if that is cheap, or else by search.

Nothing predicts how long a search takes. So it gets half the time that max-product would, and then gives way to it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

import numpy as np

from ddcompile.compiler.factors import FactorGraph, Sum, TableFactor, aligned, connected, union
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import cost, planned
from ddcompile.engine.program import TRACE
from ddcompile.errors import Error, TooLargeError
from ddcompile.inference import toulbar2
from ddcompile.inference.refusals import as_declared
from ddcompile.inference.toulbar2 import Incumbent
from ddcompile.model.evidence import Evidence
from ddcompile.numerics import logarithm

RATE = 3e8  # multiply-adds a second in a large max-product pass, whose memory is fresh
WORTH_SEARCHING = 0.2  # seconds; in less than half of this, few searches get started and finished
GLANCE = 0.05  # the search effort for a first plan
# Seconds after which the planner tries again, about as many as that may take; and its search effort and patience.
REPLANNING = ((1.0, 1.0, False), (8.0, 1.0, True))
TOLERANCE = 1e-9  # relative or absolute; a log weight this near its bound is proved best


def proved(found: Incumbent) -> bool:
    return math.isclose(found.log_weight, found.log_bound, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


def optimum(graph: FactorGraph, evidence: Evidence, seconds: float) -> Incumbent:
    """The best states of the network's variables that `seconds` allow. Weights leave out the likelihoods' scale."""
    circuit, advice = _MaxProduct(graph, evidence), toulbar2.INSTALL
    if circuit.seconds > WORTH_SEARCHING and toulbar2.installed():
        try:
            if found := _searched(circuit, seconds):
                return found
        except Error as error:
            advice = f"Nor can it be searched, since {error.args[0]}."
    for due, search_effort, last_resort in REPLANNING:
        if circuit.seconds > 2 * due:
            circuit.replan(search_effort, last_resort)
    if isinstance(solver := circuit.solver, TooLargeError):
        raise as_declared(solver, evidence.network).reworded(advice=advice)
    states, weights = evidence.states, solver.weights(evidence.likelihoods)
    log_weight, _, picks = solver.runner(states).row(states, weights, TRACE)
    return Incumbent(picks[:, 0].tolist() if log_weight > -math.inf else None, log_weight, log_weight)


class _MaxProduct:
    """The best plan for max-product so far, or its refusal."""

    def __init__(self, graph: FactorGraph, evidence: Evidence) -> None:
        self.graph = graph
        self.evidence = evidence
        everything = tuple(range(len(evidence.states)))
        maximised = frozenset(graph.determined_by(everything))
        self.request = Request(everything, frozenset(evidence.known), maximised, indexing="strided")
        self.solver = planned(graph, self.request, (), GLANCE)
        self._tried: set[tuple[float, bool]] = set()

    @property
    def seconds(self) -> float:
        return cost(self.solver) / RATE

    def replan(self, search_effort: float, last_resort: bool) -> None:
        if (search_effort, last_resort) not in self._tried:
            self._tried.add((search_effort, last_resort))
            found = planned(self.graph, self.request, (), search_effort, last_resort)
            self.solver = min(found, self.solver, key=cost)


def _searched(circuit: _MaxProduct, seconds: float) -> Incumbent | None:
    """What toulbar2 finds, or None if it gives way. The planner works while it runs."""
    start = time.monotonic()
    graph = circuit.graph
    given = circuit.evidence.states[:, 0]
    tables, constant = _tables(graph, circuit.evidence, circuit.request.maximised)
    if constant == -math.inf:
        return Incumbent(None, -math.inf, -math.inf)
    with toulbar2.searching(graph.sizes, tables, seconds, graph.memory) as search:
        for due, search_effort, last_resort in REPLANNING:
            if min(circuit.seconds, seconds) > 2 * due and not search.wait(start + due):
                circuit.replan(search_effort, last_resort)
        handover = max(time.monotonic() - start, circuit.seconds / 2)
        in_time = handover + circuit.seconds < seconds
        found = search.wait(start + (handover if in_time else seconds))
        if in_time and not (found and proved(found)):
            return None
        states, log_weight, log_bound = found or search.stop()
    states = states and np.where(given < 0, states[: len(given)], given).tolist()
    return Incumbent(states, log_weight + constant, log_bound + constant)


def _tables(
    graph: FactorGraph, evidence: Evidence, maximised: frozenset[int]
) -> tuple[list[TableFactor], float]:
    """Tables of logarithms over the maximised variables that are not known, and ln of the constant factor."""
    # toulbar2 1.4 crashes on some tables with a variable of one state.
    known = {variable: 0 for variable, size in enumerate(graph.sizes) if size == 1}
    known |= evidence.known_states
    tables = [TableFactor((v,), logarithm(weights[:, 0])) for v, weights in evidence.likelihoods.items()]
    for factor in graph.factors:
        logs = factor.tabulated_logs(graph) if isinstance(factor, Sum) else factor.logs()
        if not known.keys().isdisjoint(factor.scope):
            logs = np.asarray(logs[tuple(known.get(variable, slice(None)) for variable in factor.scope)])
        tables.append(TableFactor(tuple(v for v in factor.scope if v not in known), logs))
    if len(maximised) < len(graph.sizes):
        groups = connected((table, set(table.scope) - maximised) for table in tables)
        tables = [_summed(graph, group, maximised) for group in groups]
    varying, constants = [], [graph.log_constant]
    for table in tables:
        if (top := table.values.max()) == table.values.min():
            constants.append(top)
        else:
            varying.append(table)
    return varying, math.fsum(constants)


def _summed(graph: FactorGraph, tables: Iterable[TableFactor], kept: frozenset[int]) -> TableFactor:
    """The product of tables of logarithms, without auxiliary variables such as the links of a noisy-OR."""
    waiting = list(tables)
    graph.afford([v for v in union(*(table.scope for table in waiting)) if v in kept], "a noisy-OR")
    product = waiting.pop(0)
    while waiting:
        table = waiting.pop(0)
        scope = union(product.scope, table.scope)
        graph.afford(scope, "a noisy-OR")
        logs = aligned(product.values, product.scope, scope) + aligned(table.values, table.scope, scope)
        product = TableFactor(scope, logs)
        product = _onto(product, kept.union(*(later.scope for later in waiting)))
    return _onto(product, kept)


def _onto(table: TableFactor, kept: frozenset[int]) -> TableFactor:
    axes = tuple(axis for axis, variable in enumerate(table.scope) if variable not in kept)
    logs = np.asarray(np.logaddexp.reduce(table.values, axis=axes)) if axes else table.values
    return TableFactor(tuple(variable for variable in table.scope if variable in kept), logs)
