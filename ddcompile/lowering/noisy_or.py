"""A noisy-OR as a chain of small CPTs (Heckerman and Breese, 1996), so that it costs in proportion to its parents."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ddcompile.model.expressions import Component, Expression, Number, Operation, components_of, evaluate
from ddcompile.model.network import Network
from ddcompile.model.statements import Draw, FormulaRow, NoisyOr, Row, Table
from ddcompile.model.variables import Variable


def link_names(network: Network, gate: NoisyOr) -> list[str]:
    """Whether the effect is present after the leak, and then after each cause. The last is the child itself.

    Every link has the child's states.
    """
    hidden = (network.unused_name(f"{gate.child}\N{DAGGER}{link}") for link in range(len(gate.parents)))
    return [*hidden, gate.child]


def triggered(gate: NoisyOr, link: int) -> tuple[int, ...]:
    """The entry of a link's CPT that holds its leak or strength."""
    present = gate.present[0]
    return (1 - present, gate.present[link], present) if link else (present,)


def chain_noisy_ors(network: Network) -> Network:
    """The same distribution without `NoisyOr`s. The hidden links follow the network's variables."""
    gates = [statement for statement in network.conditionals.values() if isinstance(statement, NoisyOr)]
    if not gates:
        return network
    variables = dict(network.variables)
    conditionals = dict(network.conditionals)
    for gate in gates:
        names = link_names(network, gate)
        variables.update((name, Variable(name, variables[gate.child].states)) for name in names[:-1])
        for link, chance in enumerate((gate.leak, *gate.strengths)):
            *given, present = triggered(gate, link)
            row, uncertain = _row(network, chance, present)
            # Every other row passes on the state of the link before.
            numbers = np.repeat(np.eye(2)[:, None], 2, axis=1) if link else np.empty(2)
            numbers[tuple(given)] = row
            rows = {2 * given[0] + given[1] if link else 0: uncertain} if uncertain else {}
            parents = (names[link - 1], gate.parents[link - 1]) if link else ()
            conditionals[names[link]] = Table(names[link], parents, numbers, rows, gate.where)
    return replace(network, variables=variables, conditionals=conditionals)


def _row(network: Network, chance: Expression, present: int) -> tuple[list[float], Row | None]:
    order = 1 if present else -1
    if not components_of(chance):
        value = float(evaluate(chance, {}, {}))
        return [1 - value, value][::order], None
    if isinstance(chance, Component):
        parameter, position = network.components[chance.name]
        if len(network.parameters[parameter].components) == 2:
            return [np.nan] * 2, Draw(parameter, (1 - position, position)[::order])
    return [np.nan] * 2, FormulaRow((Operation("-", (Number(1.0), chance)), chance)[::order])
