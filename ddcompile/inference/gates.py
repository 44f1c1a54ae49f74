"""A logical network's gates as functions, so that a partial circuit need trace only the other variables."""

from __future__ import annotations

import numpy as np

from ddcompile.compiler.logic.gates import gates_of, inputs_first, recovered
from ddcompile.inference.program import QueryProgram


class Gates:
    """The network's variables as functions of the `free` ones, which are no gates."""

    def __init__(self, program: QueryProgram) -> None:
        graph = program.lowered.graph
        self._variables = program.compiled.everything
        self._gates = gates_of(recovered(graph))
        self._order = inputs_first(
            {child: gate.parents for child, gate in self._gates.items()}, self._variables
        )
        self.free = tuple(sorted(variable for variable in self._order if variable not in self._gates))

    def completed(self, free_states: np.ndarray) -> np.ndarray:
        """The states of all the variables from those of the free ones. Both have axes (variable, row)."""
        states = dict(zip(self.free, free_states, strict=True))
        for variable in self._order:
            if gate := self._gates.get(variable):
                found = gate.positions[tuple(states[parent] for parent in gate.parents)]
                states[variable] = found.astype(np.min_scalar_type(-1 - gate.positions.max()))
        return np.array([states[variable] for variable in self._variables], np.int32)
