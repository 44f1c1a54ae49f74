"""A model's total weight, the probability of its data, and whom to blame when either is zero."""

from __future__ import annotations

import bisect
import math
from dataclasses import replace

import numpy as np

from ddcompile.compiler.factors import FactorGraph
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver
from ddcompile.errors import DataError, ModelError
from ddcompile.inference.compiled import Compiled
from ddcompile.lowering.query import Query
from ddcompile.model.evidence import Evidence


def _log_total(compiled: Compiled) -> float:
    if compiled.data and compiled.data.likelihood.log_constant == -math.inf:
        return -math.inf
    if compiled.normalised:
        return 0.0
    return compiled.cache.get(
        "total", lambda: compiled.program(Query(), Evidence(compiled.network)).log_weight()
    )


def log_normaliser(compiled: Compiled) -> float:
    """ln of the total weight: of factors, constraints and hidden data. It may be too wide where evidence is not."""
    if (total := _log_total(compiled)) == -math.inf:
        prior = _prior(compiled)
        raise _unsatisfiable(prior) if _log_total(prior) == -math.inf else _impossible_row(compiled)
    return total


def log_partition(compiled: Compiled) -> float:
    """ln Z of the factors, features and constraints on variables, which never depends on a parameter."""
    network = compiled.network
    if not network.undirected_scopes:
        return 0.0
    if not compiled.coupled:
        return log_normaliser(compiled)
    constraints = network.variable_constraints
    return compiled.cache.get("partition", lambda: log_normaliser(_prior(compiled, constraints=constraints)))


def log_data_evidence(compiled: Compiled) -> float:
    """ln P(the rows of the data, in their order), under the truncated prior and with each case normalised."""
    from ddcompile.parameters.summing import log_moments

    network, data = compiled.network, compiled.data
    if data is None or not len(data.cases.counts):
        return 0.0
    weight = log_normaliser(compiled) + data.likelihood.log_constant
    weight += log_moments(network, data.likelihood.counts, compiled.cache)
    if network.constraints or network.undirected_scopes:
        prior = _prior(compiled)
        weight -= log_normaliser(prior) + data.normalised_cases * log_partition(prior)
    return float(weight) if data.space.declared.measured else min(float(weight), 0.0)


def _prior(compiled: Compiled, **changes: object) -> Compiled:
    if not (compiled.data or changes):
        return compiled
    network = replace(compiled.network, **changes)  # type: ignore[arg-type]
    return Compiled(network, compiled.observed, compiled.memory, None, compiled.order)


def _unsatisfiable(prior: Compiled) -> ModelError:
    """Blame the first constraint that leaves nothing, if one does."""
    network = prior.network

    def leaves_nothing(count: int) -> bool:
        return _log_total(_prior(prior, constraints=network.constraints[:count])) == -math.inf

    if count := bisect.bisect_left(range(len(network.constraints)), True, key=leaves_nothing):
        others = " together with those before it" if count > 1 else ""
        message = f"nothing that the model allows satisfies this constraint{others}"
        return ModelError(message, network.constraints[count - 1].where)
    where = network.factors[-1].where if network.factors else None
    return ModelError("the model's factors give every assignment weight zero, so Z = 0", where)


def _impossible_row(compiled: Compiled) -> DataError:
    """Blame the first row that no allowed value of the parameters explains, together with the rows before it."""
    data = compiled.data
    assert data is not None

    def impossible_through(row: int) -> bool:
        first = Compiled(
            compiled.network, compiled.observed, compiled.memory, data.through(row), compiled.order
        )
        return _log_total(first) == -math.inf

    rows = np.sort(data.cases.rows).tolist()
    row = rows[bisect.bisect_left(rows[:-1], True, key=impossible_through)]
    return DataError("the model gives this row probability zero", row, file=data.cases.file)


def log_partition_of(graph: FactorGraph) -> float:
    """ln Z of a factor graph that no circuit holds."""
    solver = Solver(graph, Request(indexing="strided"))
    return solver.rows(np.zeros((0, 1), np.int32)).log_weight.item()
