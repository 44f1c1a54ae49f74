"""The joint entropy of some variables X, as H = ln Z - E[ln w(X)], where w is their unnormalised marginal.

ln w is a sum of tables, so its expectation needs only their marginals, from one downward pass. Where other variables
are summed out, each connected group of them first leaves one table over its neighbours.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import NONE, FactorGraph, GraphBuilder, Scope, TableFactor, connected, union
from ddcompile.compiler.logic.gates import is_logical
from ddcompile.compiler.request import Request, relevant_factors
from ddcompile.compiler.solver import Solver, cost
from ddcompile.errors import TooLargeError
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.expected_log import ExpectedLog, TableMarginals, difference
from ddcompile.inference.program import BRIEF_SEARCH, QueryProgram
from ddcompile.inference.refusals import as_declared
from ddcompile.lowering.noisy_or import link_names
from ddcompile.lowering.query import Query
from ddcompile.lowering.terms import Term
from ddcompile.model.statements import NoisyOr

# Entries. Up to here a summed table covers the known variables too, and so serves any evidence.
SMALL_TABLE = 2**12
REUSE_FACTOR = 4  # a plan for all evidence may cost this many of the circuit's own passes
REUSE_WORK = 1e6  # and this many multiply-adds more


class LogWeight(NamedTuple):
    """ln of an assignment's weight: a constant, plus the logarithms of the `intact` factors, plus the `summed` tables.

    The assignment determines the variables in `determined`, and an intact factor has no others. Each summed table is
    the log marginal of a group of the remaining factors. If `for_one_evidence`, the known states went into those.
    """

    constant: float
    intact: tuple[int, ...]
    summed: list[Term]
    for_one_evidence: bool
    determined: set[int]

    def tables(self, graph: FactorGraph) -> dict[int, Term]:
        """The logarithms of the intact factors that are tables. The others are sums, whose logarithm is zero."""
        factors = {number: graph.factors[number] for number in self.intact}
        return {n: Term(f.scope, f.logs()) for n, f in factors.items() if isinstance(f, TableFactor)}


def log_weight_of(
    graph: FactorGraph,
    variables: Iterable[int],
    known: Mapping[int, int],
    likelihoods: Mapping[int, np.ndarray],
    factors: Iterable[int],
) -> LogWeight:
    """Sum out of these factors all that the variables and the known states do not determine.

    That leaves tables over neighbours. Only the likelihoods of what is summed out are included.
    """
    determined = graph.determined_by([*variables, *known])
    hidden = {number: set(graph.factors[number].scope) - determined for number in factors}
    intact = tuple(number for number, scope in hidden.items() if not scope)
    groups = connected((number, scope) for number, scope in hidden.items() if scope)
    if not groups:
        return LogWeight(graph.log_constant, intact, [], False, determined)

    # Each group gets its own copies of its neighbours, so that one run serves all groups.
    apart = GraphBuilder(graph.memory, list(graph.names), list(graph.sizes))
    scopes, copied, given = [], [], dict[int, int]()
    for members in groups:
        border = [v for v in union(*(graph.factors[number].scope for number in members)) if v in determined]
        copies = {v: apart.variable(graph.names[v], graph.sizes[v]) for v in border}
        for factor in map(graph.factors.__getitem__, members):
            scope = tuple(copies.get(variable, variable) for variable in factor.scope)
            child = NONE if factor.child in determined else factor.child
            apart.add(factor._replace(scope=scope, child=child))  # type: ignore[arg-type]
        if graph.entries(border) > SMALL_TABLE:
            given.update((copies[variable], known[variable]) for variable in border if variable in known)
        scopes.append(tuple(variable for variable in border if copies[variable] not in given))
        copied.append(tuple(map(copies.__getitem__, scopes[-1])))
    soft = {
        variable: likelihood for variable, likelihood in likelihoods.items() if variable not in determined
    }
    request = Request((*given, *soft), frozenset(given), scopes=tuple(copied), indexing="strided")
    solver = Solver(apart.build(), request, search_effort=BRIEF_SEARCH)
    states = np.array([*given.values(), *[NONE] * len(soft)], np.int32).reshape(-1, 1)
    log_weight, logs = solver.log_marginals(states, solver.weights(soft))
    summed = [
        Term(s, table.reshape(graph.shape(s))) for s, table in zip(scopes, solver.split(logs), strict=True)
    ]
    return LogWeight(graph.log_constant + log_weight, intact, summed, bool(given or soft), determined)


def entropy(conditioned: Conditioned, variables: Scope | None = None) -> float:
    """In nats, of these variables or of all."""
    compiled, evidence = conditioned.compiled, conditioned.evidence
    query = (
        compiled.assignments if variables is None else Query(tuple((v,) for v in variables), assignments=True)
    )
    program = conditioned.program(query)
    try:
        shared = (
            variables is None
            and program.resident
            and compiled.cache.get("entropy", lambda: _for_all_evidence(program), _size)
        )
        expected, determined = shared or _expected_log_weight(
            program, compiled.everything if variables is None else variables
        )
        total = conditioned.log_scaled_weight if program.plain else program.log_weight()
        total = difference(total, expected.under(program))
    except TooLargeError as error:
        raise as_declared(error, compiled.network).reworded(
            "this entropy is too wide to compute, since what is summed out joins too many of the variables",
            advice="Ask about fewer variables, observe some, or raise the budget with compile(memory=...).",
        ) from None
    for variable, likelihood in evidence.likelihoods.items():
        if variable in determined:
            marginal = conditioned.variable_marginal(compiled.network.names[variable]).probabilities
            total -= marginal[marginal > 0] @ np.log(likelihood[marginal > 0, 0])
    return max(float(total), 0.0)


def _size(found: tuple[ExpectedLog, set[int]] | None) -> float:
    return found[0].size if found else 0


def _for_all_evidence(program: QueryProgram) -> tuple[ExpectedLog, set[int]] | None:
    """E[ln w] of all the variables by one plan, or None if a plan for each evidence would be far quicker."""
    compiled, graph = program.compiled, program.lowered.graph
    gates = (s for s in compiled.network.conditionals.values() if isinstance(s, NoisyOr))
    if any(2 ** (len(gate.parents) + 1) > SMALL_TABLE for gate in gates):
        return None
    weight = log_weight_of(graph, compiled.everything, {}, {}, range(len(graph.factors)))
    watched = tuple(weight.tables(graph))
    asked = program.for_reuse(watched=watched, pooled=() if weight.summed else watched)
    if cost(compiled.plan(*asked)) > REUSE_FACTOR * cost(compiled.resident) + REUSE_WORK:
        return None
    return _expectation_of(program.by(compiled.solver_for(*asked)), weight)


def _expected_log_weight(program: QueryProgram, variables: Scope) -> tuple[ExpectedLog, set[int]]:
    graph, likelihoods = program.lowered.graph, program.evidence.likelihoods
    known = program.evidence.known_states
    factors = relevant_factors(graph, Request((*{*variables, *known, *likelihoods},)))
    weight = log_weight_of(graph, [*variables, *_absent_links(program, known)], known, likelihoods, factors)
    # A logical table's logarithm is zero wherever it has weight, and watching it would widen a diagram.
    weight = weight._replace(intact=tuple(n for n in weight.intact if not is_logical(graph.factors[n])))
    return _expectation_of(program.reporting(watched=tuple(weight.tables(graph))), weight)


def _expectation_of(watching: QueryProgram, weight: LogWeight) -> tuple[ExpectedLog, set[int]]:
    """E[ln w], which leaves out the soft evidence on the determined variables; and which those are."""
    tables = list(weight.tables(watching.lowered.graph).values())
    marginals = TableMarginals(watching, (term.scope for term in weight.summed))
    constant = Term((), np.array(weight.constant))
    return ExpectedLog(marginals, [constant, *weight.summed], hosted=tables), weight.determined


def _absent_links(program: QueryProgram, known: Mapping[int, int]) -> Iterator[int]:
    """The hidden links of noisy-ORs whose effect is known to be absent, and so was absent all along the chain."""
    network, lowered = program.compiled.network, program.lowered
    for name, gate in network.conditionals.items():
        if isinstance(gate, NoisyOr) and known.get(lowered.numbers[name]) == 1 - gate.present[0]:
            links = lowered.scope(link_names(network, gate))
            if lowered.graph.entries(links) > SMALL_TABLE:
                yield from links
