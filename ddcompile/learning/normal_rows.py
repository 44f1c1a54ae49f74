"""The normal rows of a hidden Markov model, whose share of an M-step needs only three sums for each."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.engine.jit import kernel
from ddcompile.learning.slices import SliceFlows
from ddcompile.model.expressions import components_of, evaluate, variables_of
from ddcompile.model.network import Network
from ddcompile.model.statements import Named, Table
from ddcompile.model.unrolling import column_of
from ddcompile.sequences.weights import normal_logs


def plain_normals(network: Network) -> list[str]:
    """The variables without children whose rows are all normal, and read no measurement."""
    parents = {column_of(network, parent) for name in network.names for parent in network.parents(name)}
    return [
        table.child
        for table in network.tables
        if network.variables[table.child].measured and column_of(network, table.child) not in parents
        if not any(network.variables[parent].measured for parent in table.parents)
        if all(
            isinstance(row, Named) and row.distribution == "normal" and not variables_of(*row.arguments)
            for row in table.uncertain.values()
        )
    ]


class NormalRows:
    """The distinct `rows` of the tables that some flows skip. *Moments* have the lines weight, mean and variance."""

    def __init__(self, space: ParameterSpace, flows: SliceFlows) -> None:
        self._space = space
        numbers: dict[Named, int] = {}
        # The values, and the rows by (use, free state).
        self.uses: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        for name, held in flows.skipped.items():
            table, uses = space.network.conditionals[held], flows.chain.uses[name]
            assert isinstance(table, Table)
            rows = np.full(table.numbers.size + 1, -1, np.int32)
            for position, row in table.uncertain.items():
                assert isinstance(row, Named)
                rows[position] = numbers.setdefault(row, len(numbers))
            live = uses.configurations[:, 0] >= 0
            lines = uses.configurations[live.argmax() if len(live) else 0 :][:1]
            alike = (uses.configurations[:, 0][live] == lines[:, 0]).all()
            values = np.where(live, uses.values[name], np.nan)
            self.uses[name] = values, np.ascontiguousarray(rows[lines if alike else uses.configurations])
        self.rows = list(numbers)
        self._names = components_of(*(argument for row in self.rows for argument in row.arguments))

    def arguments(self, values: np.ndarray) -> np.ndarray:
        """The means and stds, with axes (which, point, row), for values with axes (point, component)."""
        given = {name: values[:, self._space.position(name)] for name in self._names}
        found = np.empty((2, len(values), len(self.rows)))
        for number, row in enumerate(self.rows):
            for which, argument in enumerate(row.arguments):
                found[which, :, number] = evaluate(argument, {}, given)
        return found

    def tables(self, means: np.ndarray, stds: np.ndarray) -> dict[str, np.ndarray]:
        """The log densities, with axes (use, state of the free parents, the child's one state)."""
        return {name: normal_logs(*use, means, stds).T[..., None] for name, use in self.uses.items()}

    def moments(self, counts: Mapping[str, np.ndarray], centres: np.ndarray) -> np.ndarray:
        """Sums about `centres` that are near the means keep their digits."""
        sums = np.zeros((3, len(self.rows)))
        for name, (values, rows) in self.uses.items():
            _add_moments(values, rows, centres, counts[name][:, :, 0], sums)
        shifts, squares = sums[1:] / np.maximum(sums[0], np.finfo(float).tiny)
        return np.stack([sums[0], centres + shifts, np.maximum(squares - shifts**2, 0)])


def expected_logs(moments: np.ndarray, means: np.ndarray, stds: np.ndarray) -> np.ndarray:
    """The rows' expected log likelihood at each point, less a constant."""
    weights, centres, variances = moments
    return -(weights * (np.log(stds) + (variances + (centres - means) ** 2) / (2 * stds**2))).sum(axis=-1)


@kernel
def _add_moments(
    values: np.ndarray, rows: np.ndarray, centres: np.ndarray, counts: np.ndarray, sums: np.ndarray
) -> None:
    for use in range(len(values)):
        if values[use] == values[use]:
            line = rows[min(use, len(rows) - 1)]
            for state in range(len(line)):
                row = np.uint32(line[state])
                gap, count = values[use] - centres[row], counts[use, state]
                sums[0, row] += count
                sums[1, row] += count * gap
                sums[2, row] += count * gap * gap
