"""New networks from old ones: pruned, with one more test, with constants put in, or without unused parameters."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ddcompile.model.dependences import parameters_used, with_hyperparameters
from ddcompile.model.expressions import Expression, components_of, variables_of
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters, Part
from ddcompile.model.rows import (
    expressions_of,
    parameters_of,
    row_probabilities,
    substituted_row,
)
from ddcompile.model.statements import (
    Definition,
    Draw,
    Parameter,
    Row,
    Table,
)
from ddcompile.model.variables import Variable


def pruned(network: Network, relevant: Collection[str]) -> Network:
    """The network with only these variables, which are all that some question depends on."""
    return replace(
        network,
        variables={name: variable for name, variable in network.variables.items() if name in relevant},
        conditionals={
            name: statement for name, statement in network.conditionals.items() if name in relevant
        },
        left_out=frozenset(network.variables.keys() - relevant),
        utilities=tuple(u for u in network.utilities if all(name in relevant for name in u.parents)),
        formulas={
            name: formula
            for name, formula in network.formulas.items()
            if all(each in relevant for each in variables_of(formula))
        },
    )


def with_test(network: Network, test: Expression, stem: str) -> tuple[Network, str]:
    """The network with one more variable, which says whether the test holds, and the name that it was given."""
    name = network.unused_name(stem)
    variables = {**network.variables, name: Variable(name, (False, True))}
    conditionals = {**network.conditionals, name: Definition(name, test)}
    return replace(network, variables=variables, conditionals=conditionals), name


def table_with(
    network: Network,
    table: Table,
    constants: Mapping[Expression, Expression],
    values: Mapping[str, np.ndarray] | None = None,
) -> Table:
    """The table with constants in place of some components or measurements, and any parameters' `values` in its draws.

    A discrete child's row that then mentions nothing becomes plain numbers.
    """
    child = network.variables[table.child]
    rows = table.numbers.reshape(-1, child.size).copy()
    uncertain: dict[int, Row] = {}
    for position, row in table.uncertain.items():
        if isinstance(row, Draw):
            stays = values is None
        else:
            row = substituted_row(row, constants)
            expressions = expressions_of(row)
            stays = child.measured or bool(components_of(*expressions) or variables_of(*expressions))
        if stays:
            uncertain[position] = row
        else:
            probabilities = row_probabilities(network, row, child.name, values or {})
            rows[position] = probabilities / probabilities.sum()
    return replace(table, numbers=rows.reshape(table.numbers.shape), uncertain=uncertain)


def without_unused(network: Network, candidates: set[str]) -> Network:
    """Without the candidates that nothing else depends on, and the formulas over them.

    The inline rows that a table no longer has are candidates too.
    """
    parameters = network.parameters
    uses = [parameters_used(network, each) for each in network.conditionals.values()]
    current = Parameters(block for each in uses for block in each.blocks)
    used = {name for each in uses for name in each.listed}
    used.update(parameters_of(network, (constraint.expression for constraint in network.constraints)))
    used.update(parameters_of(network, (utility.formula for utility in network.utilities)))
    used = with_hyperparameters(network, used | (parameters.listed.keys() - candidates))
    # A new row takes the place of an old one with its name.
    kept: list[Part] = [
        part
        for part in parameters.parts
        if (
            part.name in used and part.name not in current
            if isinstance(part, Parameter)
            else current.holds(part)
        )
    ]
    kept += (parameters[name] for name in sorted(used - parameters.listed.keys()) if name not in current)
    left = Parameters(kept)
    formulas = {
        n: f for n, f in network.formulas.items() if all(c in left.components for c in components_of(f))
    }
    return replace(network, parameters=left, formulas=formulas)
