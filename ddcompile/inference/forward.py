"""Forward sampling: each variable from its CPT, once its parents are drawn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.families import named
from ddcompile.inference.predictive import row_arguments
from ddcompile.lowering.draws import Values
from ddcompile.model.checks import parents_first
from ddcompile.model.expressions import evaluate
from ddcompile.model.network import Network
from ddcompile.model.priors import categorical
from ddcompile.model.rows import (
    component_values,
    expressions_of,
    invalid_row_message,
    is_distribution,
    log_row,
    parameters_of,
    row_bindings,
    state_positions,
    uncertain_rows,
)
from ddcompile.model.statements import Definition, Draw, Named, Table

Columns = dict[str, np.ndarray]  # positions of states with -1 for none, or measurements with NaN for none

BLOCK = 2**20  # probabilities held at a time


def present(column: np.ndarray) -> np.ndarray:
    return ~np.isnan(column) if column.dtype.kind == "f" else column >= 0


def draw_forward(
    network: Network, known: Mapping[str, np.ndarray], count: int, draws: Values, random: np.random.Generator
) -> Columns:
    """The `known` columns, and one for each other variable that they lead to. The network has no noisy-ORs.

    `draws` has one value of each parameter for all the cases, or one for each. A missing parent leaves its child
    missing.
    """
    found = dict(known)
    for name in parents_first(network.conditionals):
        statement = network.conditionals.get(name)
        if name in found or not isinstance(statement, Table | Definition):
            continue
        if not all(parent in found for parent in statement.parents):
            continue
        variable = network.variables[name]
        found[name] = np.full(count, np.nan) if variable.measured else np.full(count, -1, np.int32)
        live = np.flatnonzero(
            np.all([np.ones(count, bool), *(present(found[p]) for p in statement.parents)], axis=0)
        )
        for lines in np.array_split(live, len(live) * variable.size // BLOCK + 1):
            parents = {parent: found[parent][lines] for parent in statement.parents}
            if isinstance(statement, Table):
                found[name][lines] = _from_table(network, statement, parents, lines, draws, random)
            else:
                drawn = _at(draws, parameters_of(network, [statement.expression]), lines)
                given = parents | component_values(network, [statement.expression], drawn)
                values = evaluate(statement.expression, network.variables, given)
                found[name][lines] = state_positions(variable, values)
    return found


def _at(draws: Values, names: Iterable[str], cases: np.ndarray) -> Values:
    return {name: draws[name] if len(draws[name]) == 1 else draws[name][cases] for name in names}


def _from_table(
    network: Network,
    table: Table,
    parents: Columns,
    cases: np.ndarray,
    draws: Values,
    random: np.random.Generator,
) -> np.ndarray:
    measured = network.variables[table.child].measured
    positions = np.zeros(len(cases), np.intp)
    for name, size in zip(table.parents, table.numbers.shape, strict=False):
        if size > 1:
            positions = positions * size + parents[name]
    found = table.numbers.reshape(-1, table.numbers.shape[-1])[positions]
    if (block := network.parameters.split(table)[0]) and block in draws:
        inline = np.isin(positions, block.positions)
        chosen = 0 if len(draws[block]) == 1 else cases[inline]
        found[inline] = draws[block][chosen, block.positions.searchsorted(positions[inline])]
        positions[inline] = -1
    for row, lines in uncertain_rows(table, positions):
        values = {name: column[lines] for name, column in parents.items() if network.variables[name].measured}
        used = [row.parameter] if isinstance(row, Draw) else parameters_of(network, expressions_of(row))
        drawn = _at(draws, used, cases[lines])
        if (
            not isinstance(row, Draw)
            and not (valid := is_distribution(row, row_bindings(network, row, drawn, values))).all()
        ):
            first = {name: column.item(int(valid.argmin())) for name, column in values.items()}
            raise EvidenceError(invalid_row_message(row, table.child, first))
        if measured:
            assert isinstance(row, Named)
            arguments = [
                np.broadcast_to(each, len(lines)) for each in row_arguments(network, row, drawn, values)
            ]
            found[lines, 0] = named.draw(row.distribution, arguments, random)
        else:
            found[lines] = np.exp(log_row(network, row, table.child, drawn, values))
    return found[:, 0] if measured else categorical(found, random)
