"""A long table as rows of the network that holds an open loop's first steps.

Each step of each case is one *window*: a row that gives the families of that step, with their parents at earlier ones.
A step that the network holds stands for itself, and its last stands for all later ones. What is outside the loop counts
as part of the first step.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ddcompile.errors import DataError
from ddcompile.model.cases import Cases
from ddcompile.model.network import Network
from ddcompile.model.unrolling import flattened, step_of


class Windows(NamedTuple):
    """Those for one held step. `cases` has a group for each, and `steps` says which step of the data set that is."""

    cases: Cases
    steps: np.ndarray


def windows_of(network: Network, cases: Cases) -> list[Windows]:
    """The windows of each step that the network holds."""
    loop, steps = network.loop, cases.steps
    assert loop is not None and steps is not None
    declared = flattened(network).variables
    found = []
    for step in range(loop.first, loop.last + 1):
        age = step - loop.first
        at = np.flatnonzero(steps.ages >= age if step == loop.last else steps.ages == age)
        owners = steps.owners[at]
        children = [name for name in network.names if step_of(loop, name) == step]
        states, values = {}, {}
        for name in dict.fromkeys(each for child in children for each in (child, *network.parents(child))):
            place = loop.locate(name)
            column, given = (place[0].name, steps) if place else (name, cases)
            if column not in given.columns:
                continue
            lines = at - (step - place[1]) if place else owners
            states[name] = given.evidence_states[given.columns.index(column)].take(lines)
            if column in given.values:
                values[name] = given.values[column].take(lines)
            elif (variable := network.variables[name]).states != declared[column].states:
                # A definition may have fewer states at its first steps.
                known = [variable.matcher.exact.get(state, -2) for state in declared[column].states]
                states[name] = np.array([*known, -1], np.int32)[states[name]]
                if len(wrong := lines[states[name] == -2]):
                    message = f"{name} cannot have this state"
                    raise DataError(message, int(steps.rows[wrong].min()), column, cases.file)
        table = np.array(list(states.values()), np.int32).reshape(len(states), len(at))
        found.append(
            Windows(
                Cases(tuple(states), table, cases.counts[owners], steps.rows[at], cases.file, values=values),
                at,
            )
        )
    return found
