"""What a network's parameters do to its structure, and that structure without them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from ddcompile.model.checks import check_table_size
from ddcompile.model.dependences import parameters_used
from ddcompile.model.expressions import (
    Expression,
    Number,
    Operation,
    components_of,
    evaluate,
    map_operands,
    variables_of,
)
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters
from ddcompile.model.statements import Conditional, Definition, Draw, FormulaRow, Row, Table

FORMULA_SIZE = 256  # how many numbers' room one entry's formula takes


def tied(tables: Iterable[Iterable[Row]]) -> set[str]:
    """The parameters that more than one CPT draws from, given each CPT's uncertain rows."""
    users = Counter(
        name for rows in tables for name in {row.parameter for row in rows if isinstance(row, Draw)}
    )
    return {name for name, count in users.items() if count > 1}


def coupled(network: Network) -> bool:
    """Whether the variables' joint differs from the product of the CPTs of means."""
    if not network.parameters:
        return False
    if not network.dirichlet_only:
        return True
    if network.measured:
        if any(parameters_used(network, table) for table in reading_measurements(network)):
            return True
        network = without_measurements(network)
    statements = network.conditionals.values()
    split = [network.parameters.split(table) for table in network.tables]
    tables = [others.values() for _, others in split]
    tests = [s.expression for s in (*statements, *network.constraints) if hasattr(s, "expression")]
    formulas = (not isinstance(row, Draw) for rows in tables for row in rows)
    blocks = {block for block, _ in split}
    for block, others in split:
        places = (
            network.parameters.locate(row.parameter) for row in others.values() if isinstance(row, Draw)
        )
        if any(place and place[0] is not block and place[0] in blocks for place in places):
            return True  # It draws from an inline row of another CPT.
    return bool(any(formulas) or components_of(*tests) or tied(tables))


def reading_measurements(network: Network) -> list[Table]:
    return list(filter(network.reads_measurements, network.tables)) if network.measured else []


def without_measurements(network: Network) -> Network:
    """The same graph, in which each CPT with measurements in its family is uniform."""
    uniform = {
        table.child: Table(
            table.child, table.parents, np.full(table.numbers.shape, 1 / table.numbers.shape[-1])
        )
        for table in reading_measurements(network)
    }
    return replace(network, conditionals={**network.conditionals, **uniform}) if uniform else network


def without_parameters(network: Network) -> Network:
    """The same graph, in which whatever depends on a parameter is uniform."""
    conditionals: dict[str, Conditional] = dict(network.conditionals)
    for name, statement in network.conditionals.items():
        size = network.variables[name].size
        if isinstance(statement, Table) and statement.uncertain:
            numbers = np.broadcast_to(1 / size, statement.numbers.shape)
            if len(statement.uncertain) * size < numbers.size:
                numbers = np.nan_to_num(statement.numbers, nan=1 / size)
            conditionals[name] = Table(name, statement.parents, numbers)
        elif isinstance(statement, Definition) and components_of(statement.expression):
            conditionals[name] = Table(name, (), np.full(size, 1 / size))
    return replace(
        network, conditionals=conditionals, parameters=Parameters(), constraints=network.variable_constraints
    )


def definitions_as_tables(network: Network) -> Network:
    """The same model, with each definition that compares parameters or measurements as a CPT of 0s and 1s."""
    conditionals = dict(network.conditionals)
    for name, statement in network.conditionals.items():
        if isinstance(statement, Definition) and _open(network, statement.expression):
            scope = (*statement.parents, name)
            shape = [network.variables[variable].size for variable in scope]
            check_table_size(scope, [*shape, FORMULA_SIZE], statement.where)
            values = network.variables[name].numbers
            assert values is not None
            rows: dict[int, Row] = {}
            for position, states in enumerate(itertools.product(*map(range, shape[:-1]))):
                given = dict(zip(statement.parents, map(np.array, states), strict=True))
                value = _given(network, statement.expression, given)
                rows[position] = FormulaRow(
                    tuple(Operation("==", (value, Number(v))) for v in values.tolist())
                )
            conditionals[name] = Table(name, statement.parents, np.full(shape, np.nan), rows, statement.where)
    return replace(network, conditionals=conditionals)


def _open(network: Network, expression: Expression) -> bool:
    """Whether the discrete variables' states leave its value open."""
    return bool(components_of(expression)) or any(
        network.variables[v].measured for v in variables_of(expression)
    )


def _given(network: Network, expression: Expression, states: Mapping[str, np.ndarray]) -> Expression:
    if not _open(network, expression):
        return Number(float(evaluate(expression, network.variables, states)))
    if not variables_of(expression):
        return expression
    return map_operands(expression, lambda part: _given(network, part, states))
