"""Exact, independent samples: one upward pass, and then a random trace for each."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ddcompile.compiler.factors import Scope
from ddcompile.errors import TooLargeError
from ddcompile.inference.arguments import Seed, generator, whole_count
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.gates import Gates
from ddcompile.lowering.draws import Values
from ddcompile.lowering.query import Query
from ddcompile.model.network import Network
from ddcompile.model.variables import Variable

BYTES_PER_DRAW = 12.0  # of one variable: its position, and then its state


def state_array(variable: Variable) -> np.ndarray:
    """The states as numbers if they all are, or else as objects."""
    named = any(isinstance(state, str) for state in variable.states)
    return np.array(variable.states, dtype=object if named else None)


def named_columns(network: Network, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The network's variables among these, with states in place of their positions. Counts are whole numbers."""
    found = {}
    for name, variable in network.variables.items():
        if name in columns and variable.measured:
            whole = variable.whole and columns[name].max(initial=0) < 2**62
            found[name] = columns[name].astype(np.int64) if whole else columns[name]
        elif name in columns:
            found[name] = state_array(variable).take(columns[name])
    return found


def checked_count(count: int, columns: int, memory: float) -> int:
    count = whole_count(count, "samples")
    if (needed := BYTES_PER_DRAW * count * columns) > memory:
        raise TooLargeError(f"{count:,} samples are too many", needed, memory, advice="Draw them in parts.")
    return count


def sample_states(conditioned: Conditioned, count: int, random: np.random.Generator) -> np.ndarray:
    """Positions, with axes (variable, draw)."""
    compiled = conditioned.compiled
    program = conditioned.program(compiled.assignments._replace(assignments=False))
    key = int(random.integers(2**62))
    if compiled.partial:
        gates = Gates(program)
        program = program.covering(gates.free)
        places = [program.solver.places[variable] for variable in gates.free]
        return gates.completed(program.sample(count, key)[places])
    return program.reusable(marginals=compiled.everything).sample(count, key)


def sample(conditioned: Conditioned, count: int, seed: Seed) -> dict[str, np.ndarray]:
    compiled = conditioned.compiled
    count = checked_count(count, len(compiled.everything), compiled.memory)
    states = sample_states(conditioned, count, generator(seed))
    return named_columns(compiled.network, dict(zip(compiled.network.names, states, strict=True)))


def sample_jointly(
    conditioned: Conditioned, count: int, random: np.random.Generator, variables: Scope
) -> tuple[Values, np.ndarray]:
    """Independent draws of all the parameters, and with them the states of these variables (axes: variable, draw)."""
    draws = conditioned.compiled.draws
    if draws is None:
        from ddcompile.inference.draws import joint_draws

        return joint_draws(conditioned, count, random, variables)
    wanted = (conditioned.compiled.lowered.draw, *variables)
    program = conditioned.program(Query()).reporting(marginals=wanted)
    picks = program.sample(count, int(random.integers(2**62)))[[program.solver.places[v] for v in wanted]]
    return draws[picks[0]].values, picks[1:]
