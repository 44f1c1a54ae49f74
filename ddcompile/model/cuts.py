"""An event about a measured variable that is not observed, such as `Y > 3`, as an event about a discrete one.

A named distribution gives each state of a discrete child the probability of the numbers nearest to it. So a state on
either side of each number that the variable is compared with leaves the event's probability exactly as it was.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.model.expressions import (
    COMPARISONS,
    Expression,
    Is,
    Number,
    Operation,
    Value,
    apply,
    as_constants,
    map_operands,
    substituted,
    variables_of,
)
from ddcompile.model.network import Network
from ddcompile.model.statements import Table
from ddcompile.model.variables import Variable

GAP = 1e-6  # from a real cut to the states beside it, as a share of the way to the next cut or to zero


def discretised(network: Network, test: Expression, known: Mapping[str, float]) -> tuple[Network, Expression]:
    """The test at the `known` measurements, and the network with a discrete twin of each other one that it reads.

    Inputs are left as they are.
    """
    test = substituted(test, as_constants(known))
    comparisons: dict[str, dict[Operation, float]] = defaultdict(dict)
    _collect(network, test, comparisons)
    variables, conditionals = dict(network.variables), dict(network.conditionals)
    for name, cuts in comparisons.items():
        table, twin = conditionals[name], network.unused_name(f"the range of {name}")
        assert isinstance(table, Table)
        atoms = name in network.normals and network.normals[name].exact
        variables[twin] = Variable(
            twin, _beside(np.unique(list(cuts.values())), variables[name].whole, atoms)
        )
        shape = (*table.numbers.shape[:-1], variables[twin].size)
        conditionals[twin] = replace(table, child=twin, numbers=np.full(shape, np.nan))
        if variables[name].whole:
            test = substituted(test, {Value(name): Value(twin)})
        else:
            test = _by_sides(test, cuts, variables[twin])
    return replace(network, variables=variables, conditionals=conditionals), test


def only_compared(expression: Expression, names: Collection[str]) -> bool:
    """Whether these variables appear only in comparisons with numbers."""
    match expression:
        case Operation(sign, (Value(), Number()) | (Number(), Value())) if sign in COMPARISONS:
            return True
        case Operation(_, operands):
            return all(only_compared(operand, names) for operand in operands)
    return not (isinstance(expression, Value) and expression.variable in names)


def _by_sides(test: Expression, cuts: Mapping[Operation, float], twin: Variable) -> Expression:
    """With each comparison as a set of the twin's states, which may be too close for `<` to tell apart."""
    if not (isinstance(test, Operation) and test in cuts):
        return map_operands(test, lambda operand: _by_sides(operand, cuts, twin))
    sides = np.sign(np.array(twin.states) - cuts[test])
    holds = apply(test.operator, [sides * isinstance(operand, Value) for operand in test.operands])
    return Operation("or", (Number(0.0), *(Is(twin.name, state) for state in np.flatnonzero(holds).tolist())))


def _open(network: Network, name: str) -> bool:
    return network.variables[name].measured and name not in network.inputs


def _collect(network: Network, test: Expression, cuts: dict[str, dict[Operation, float]]) -> None:
    match test:
        case Operation(sign, (Value(name), Number(cut)) | (Number(cut), Value(name))) if (
            sign in COMPARISONS and _open(network, name)
        ):
            cuts[name][test] = cut
        case Operation(_, operands):
            for operand in operands:
                _collect(network, operand, cuts)
        case _:
            for name in variables_of(test):
                if _open(network, name):
                    raise EvidenceError(
                        f"{name} is measured and not observed, so a question may only compare it with numbers, "
                        f"as in '{name} > 2'; for anything else, take its marginal or a sample"
                    )


def _beside(cuts: np.ndarray, whole: bool, atoms: bool) -> tuple[float, ...]:
    """With `atoms`, a real value may have a probability of its own, and so each cut is a state too."""
    if whole:
        states = np.floor(cuts)[:, None] + [-1, 0, 1]
    elif atoms:
        states = cuts[:, None] + 2 * np.spacing(np.abs(cuts)).clip(1e-300)[:, None] * [-1, 0, 1]
    else:
        gaps = np.diff(cuts, prepend=-np.inf, append=np.inf)
        room = np.minimum(np.minimum(gaps[:-1], gaps[1:]), np.where(cuts == 0, 1, np.abs(cuts)))
        states = cuts[:, None] + np.maximum(GAP * room, 2 * np.spacing(np.abs(cuts)))[:, None] * [-1, 1]
    return tuple(np.unique(states).tolist())
