"""A Gaussian as equations, x = intercepts + weights x + stds * (standard normal noise).

Priors and posteriors both take this form. `weights` has axes (child, parent), and every vector has one entry
per variable. A variable with std 0 is exact: a definition or, if it has no parents, a constant.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from ddcompile.errors import TooLargeError
from ddcompile.model.checks import parents_first
from ddcompile.model.network import Network
from ddcompile.model.statements import LinearGaussian
from ddcompile.model.variables import Variable

Sparse = Any  # A scipy.sparse.csr_array.
Indices = Sequence[int] | np.ndarray

# A sum that is this much smaller than its terms is zero but for rounding.
ROUNDING = 1e-13
AGREEMENT = 1e-9  # how closely, relative to its terms, evidence must satisfy an exact equation


@dataclass(frozen=True, eq=False)
class System:
    """`order` lists parents before children, and `memory` is the budget in bytes for any work on it."""

    names: tuple[str, ...]
    weights: Sparse
    intercepts: np.ndarray
    stds: np.ndarray
    order: np.ndarray
    memory: float

    @classmethod
    def of(cls, network: Network, memory: float) -> System:
        rows: list[Any] = [network.conditionals[name] for name in network.names]
        position = network.matcher.exact
        parents = [[position[parent] for parent in row.parents] for row in rows]
        weights = sparse_rows(parents, [row.coefficients for row in rows], len(rows))
        weights.eliminate_zeros()
        order = np.array([position[name] for name in parents_first(network.conditionals)], int)
        intercepts, stds = np.array([(row.intercept, row.std) for row in rows], dtype=float).reshape(-1, 2).T
        return cls(network.names, weights, intercepts, stds, order, memory)

    def network(self) -> Network:
        conditionals = {}
        for i, child in enumerate(self.names):
            parents, weights = row_entries(self.weights, i)
            conditionals[child] = LinearGaussian(
                child,
                tuple(self.names[parent] for parent in parents),
                self.intercepts.item(i),
                tuple(weights.tolist()),
                self.stds.item(i),
            )
        return Network({child: Variable(child, ()) for child in self.names}, conditionals)

    def __len__(self) -> int:
        return len(self.stds)

    @cached_property
    def mean(self) -> np.ndarray:
        return finite(self.propagate(self.intercepts))

    @cached_property
    def equations(self) -> Sparse:
        """The identity less the weights."""
        return scipy.sparse.eye_array(len(self), format="csr") - self.weights

    @cached_property
    def _lower(self) -> Sparse:
        return self.equations[self.order][:, self.order]

    def propagate(self, inputs: np.ndarray, backward: bool = False) -> np.ndarray:
        """The x with x = inputs + weights x, or with the weights transposed. Axis 0 is the variable."""
        from scipy.sparse.linalg import spsolve_triangular

        matrix = self._lower.T if backward else self._lower
        result = np.empty(inputs.shape)
        result[self.order] = spsolve_triangular(matrix, inputs[self.order], not backward, unit_diagonal=True)
        return result

    def sample(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Independent draws, with axes (variable, draw)."""
        self.afford(2 * count * len(self), f"a sample of {count:,} is too large")
        draws = generator.standard_normal((len(self), count))
        for i in self.order.tolist():
            parents, weights = row_entries(self.weights, i)
            draws[i] = self.intercepts[i] + weights @ draws[parents] + self.stds[i] * draws[i]
        return finite(draws)

    def heights(self, targets: Indices) -> np.ndarray:
        """Each variable's longest path to a target, or -1 if it is no target's ancestor."""
        heights = np.full(len(self), -1)
        heights[np.asarray(targets, dtype=int)] = 0
        for i in self.order[::-1].tolist():
            if heights[i] >= 0:
                parents = row_entries(self.weights, i)[0]
                heights[parents] = np.maximum(heights[parents], heights[i] + 1)
        return heights

    def extended(self, forms: Sparse) -> System:
        """This system, followed by one unnamed exact variable for each row of weights."""
        size, zeros = len(self) + forms.shape[0], np.zeros(forms.shape[0])
        weights = scipy.sparse.vstack([self.weights, forms], format="csr")
        weights.resize((size, size))
        intercepts, stds = np.append(self.intercepts, zeros), np.append(self.stds, zeros)
        order = np.append(self.order, np.arange(len(self), size))
        return System(self.names, weights, intercepts, stds, order, self.memory)

    def afford(self, floats: float, message: str, blamed: Indices = ()) -> None:
        if 8.0 * floats > self.memory:
            names = [self.names[i] for i in blamed if i < len(self.names)]
            raise TooLargeError(message, 8.0 * floats, self.memory, names, "Ask for less, or raise memory=.")


def row_entries(matrix: Sparse, row: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns and values of a row's entries."""
    start, stop = matrix.indptr[row], matrix.indptr[row + 1]
    return matrix.indices[start:stop], matrix.data[start:stop]


def sparse_rows(columns: Sequence[Any], values: Sequence[Any], width: int) -> Sparse:
    starts = np.cumsum([0, *map(len, columns)], dtype=np.int32)
    entries = np.concatenate([(), *values]), np.concatenate([(), *columns]).astype(np.int32), starts
    return scipy.sparse.csr_array(entries, shape=(len(columns), width))


def dense_rows(matrix: Sparse, rows: np.ndarray, slots: np.ndarray, width: int) -> np.ndarray:
    """Some rows as a dense array, in which the matrix's column j is column `slots[j]`."""
    starts = matrix.indptr[rows]
    counts = matrix.indptr[rows + 1] - starts
    entries = np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
    dense = np.zeros((len(rows), width))
    dense[np.repeat(np.arange(len(rows)), counts), slots[matrix.indices[entries]]] = matrix.data[entries]
    return dense


def finite(numbers: np.ndarray) -> np.ndarray:
    if not np.isfinite(numbers).all():
        raise TooLargeError("a mean or standard deviation in this network passes the range of floats, 1e308")
    return numbers
