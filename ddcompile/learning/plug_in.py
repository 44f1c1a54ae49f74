"""The plug-in network: the model with a point estimate in place of its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.model.dependences import parameters_used
from ddcompile.model.edits import table_with
from ddcompile.model.expressions import Component, Expression, Number, evaluate, substituted
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters
from ddcompile.model.rows import component_values, expressions_of, fixed_table
from ddcompile.model.statements import Draw, NoisyOr, Table


def network_at(space: ParameterSpace, point: np.ndarray) -> Network:
    """The declared network at one point of its parameter space."""
    return plugged_in(space.declared, space.network.parameters.views(point))


def plugged_in(network: Network, values: Mapping[str, np.ndarray]) -> Network:
    """Formulas are evaluated at these values of each parameter, and constraints on parameters go."""
    conditionals = dict(network.conditionals)
    rows = (row for table in network.tables for row in network.parameters.split(table)[1].values())
    expressions = [part for row in rows if not isinstance(row, Draw) for part in expressions_of(row)]
    expressions += (utility.formula for utility in network.utilities)
    mentioned = component_values(network, [*expressions, *network.formulas.values()], values)
    constants: dict[Expression, Expression] = {
        Component(name): Number(float(value)) for name, value in mentioned.items()
    }
    for name, statement in network.conditionals.items():
        if isinstance(statement, NoisyOr):
            chances = (statement.leak, *statement.strengths)
            given = component_values(network, chances, values)
            leak, *strengths = (Number(float(evaluate(chance, {}, given))) for chance in chances)
            conditionals[name] = replace(statement, leak=leak, strengths=tuple(strengths))
        elif isinstance(statement, Table) and network.reads_measurements(statement):
            conditionals[name] = table_with(network, statement, constants, values)
        elif parameters_used(network, statement):
            numbers = fixed_table(network, name, values)
            sums = np.einsum("...i->...", numbers)[..., None]
            numbers = numbers / sums if np.abs(sums - 1).max() > 1e-15 else numbers
            conditionals[name] = Table(name, statement.parents, numbers, where=statement.where)
    formulas = {name: substituted(formula, constants) for name, formula in network.formulas.items()}
    return replace(
        network,
        conditionals=conditionals,
        parameters=Parameters(),
        constraints=network.variable_constraints,
        formulas=formulas,
        utilities=tuple(replace(u, formula=substituted(u.formula, constants)) for u in network.utilities),
    )
