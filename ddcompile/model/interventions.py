"""The do-operator (Pearl, 1995): the mutilated network, in which some variables are cut off from their parents."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.model.dependences import parameters_used
from ddcompile.model.edits import table_with, without_unused
from ddcompile.model.expressions import as_constants, variables_of
from ddcompile.model.network import Network
from ddcompile.model.priors import probe_draws
from ddcompile.model.rows import expressions_of, invalid_row_message, is_distribution
from ddcompile.model.statements import Conditional, Draw, LinearGaussian, Table
from ddcompile.model.variables import Variable

ROUNDED = 1e-6  # how far from one the probabilities of an intervention may add


def intervene(network: Network, assignments: Mapping[object, object]) -> Network:
    """The network in which each variable named loses its parents and is held at the state, or distribution, given.

    A state of None leaves its variable alone. A parameter written in a row that is replaced goes too,
    unless something else mentions it. Factors, features and constraints have no direction to cut, and stay.
    Outside a linear Gaussian network, a measured variable is left with its number as its one state.
    """
    if not isinstance(assignments, Mapping):
        raise EvidenceError(
            "an intervention is a mapping from variable to state, such as {'Sprinkler': 'yes'}"
        )
    held: dict[str, Conditional] = {}
    measurements: dict[str, float] = {}
    for name, value in assignments.items():
        variable = network.variable(name)
        if variable.name in held:
            raise EvidenceError(f"the intervention names {variable.name} twice")
        if value is not None:
            if isinstance(value, set | frozenset | list) or (
                variable.measured and isinstance(value, Mapping)
            ):
                wanted = "one number" if variable.measured else "one state, or to a dict of probabilities"
                raise EvidenceError(f"an intervention sets {variable.name} to {wanted}, not to {value!r}")
            if variable.measured and not network.gaussian:
                measurements[variable.name] = variable.measurement(value)
                held[variable.name] = Table(variable.name, (), np.ones(1))
            else:
                held[variable.name] = _held(variable, value)
    replaced = [network.conditionals[child] for child in held if child in network.conditionals]
    freed = {name for conditional in replaced for name in parameters_used(network, conditional).listed}
    edited = replace(network, conditionals={**network.conditionals, **held})
    edited = _with_measurements(edited, measurements) if measurements else edited
    return without_unused(edited, {name for name in freed if network.parameters[name].inline})


def _with_measurements(network: Network, values: Mapping[str, float]) -> Network:
    states = {
        name: Variable(name, (int(x) if x.is_integer() and abs(x) < 1e15 else x,))
        for name, x in values.items()
    }
    network = replace(network, variables={**network.variables, **states})
    constants = as_constants(values)
    given = probe_draws(network) | {name: np.asarray(value) for name, value in values.items()}
    tables = {}
    for table in network.conditionals.values():
        if isinstance(table, Table) and not values.keys().isdisjoint(table.parents):
            for row in (row for row in table.uncertain.values() if not isinstance(row, Draw)):
                read = variables_of(*expressions_of(row))
                if read and values.keys() >= set(read) and not is_distribution(row, given).all():
                    raise EvidenceError(
                        invalid_row_message(row, table.child, {name: values[name] for name in read})
                    )
            tables[table.child] = table_with(network, table, constants)
    return replace(network, conditionals={**network.conditionals, **tables})


def _held(variable: Variable, value: object) -> Conditional:
    if variable.measured:
        return LinearGaussian(variable.name, (), variable.measurement(value), (), 0.0)
    row = np.zeros(len(variable.states))
    for state, share in value.items() if isinstance(value, Mapping) else [(value, 1)]:
        if not (isinstance(share, numbers.Real) and 0 <= float(share) <= 1):
            raise EvidenceError(
                f"the intervention has {share!r} for {variable.name}={state}, which is no probability"
            )
        row[variable.index(state)] += share
    if abs(row.sum() - 1) > ROUNDED:
        raise EvidenceError(
            f"the intervention's probabilities for {variable.name} add to {row.sum():.6g}, not to 1"
        )
    return Table(variable.name, (), row / row.sum())
