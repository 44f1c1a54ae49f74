"""Weighted model counting: the formula that a diagram is made from, and the arithmetic circuit that it is made into."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import Scope
from ddcompile.compiler.logic.gates import Gate
from ddcompile.engine.program import ONE, ZERO


class NodeTable(NamedTuple):
    """A table that holds the engine's leaf node for each entry: ZERO, ONE, or a number that only the engine knows."""

    scope: Scope
    nodes: np.ndarray


class WeightedFormula(NamedTuple):
    """The sum of the product of the `weights`, over the `free` variables, which determine the `gates`.

    Its leaves are the nodes before `first`. In place of a sum, each of `maximised` has a maximum. `asked` are more
    weights, the indicators of gates that never take evidence. Each of those need only meet the rest on its own.
    """

    sizes: Sequence[int]
    free: list[int]
    gates: dict[int, Gate]
    weights: list[NodeTable]
    asked: list[NodeTable]
    maximised: frozenset[int]
    first: int

    def on_a_level(self, weights: NodeTable) -> bool:
        """Whether these only weigh the states of one free variable."""
        return len(weights.scope) == 1 and weights.scope[0] not in self.gates and weights.nodes.min() != ZERO


class CircuitBuilder:
    """An arithmetic circuit in the making, as triples (node, left, right): each node is the sum of its products.

    A node comes after its operands. Those in `maxima` take the greatest product instead.
    """

    def __init__(self, first: int) -> None:
        self.first = self.count = first
        self.triples = array("i")
        self.maxima = array("i")

    def __len__(self) -> int:
        return len(self.triples) // 3

    def node(self, products: Iterable[tuple[int, int]], maximise: bool = False) -> int:
        for left, right in products:
            self.triples.extend((self.count, left, right))
        if maximise:
            self.maxima.append(self.count)
        self.count += 1
        return self.count - 1

    def times(self, left: int, right: int) -> int:
        if left == ZERO or right == ONE:
            return left
        if right == ZERO or left == ONE:
            return right
        self.triples.extend((self.count, left, right))
        self.count += 1
        return self.count - 1

    def product(self, nodes: Iterable[int]) -> int:
        """As a balanced tree, which takes the engine few steps."""
        level = list(nodes) or [ONE]
        while len(level) > 1:
            level = [*map(self.times, level[::2], level[1::2]), *level[len(level) // 2 * 2 :]]
        return level[0]

    def decisions(self, products: np.ndarray, maximise: np.ndarray) -> None:
        """Add nodes in bulk, given their operands with axes (node, product, side)."""
        nodes = np.arange(self.count, self.count + len(products), dtype=np.int32)
        triples = np.empty((*products.shape[:2], 3), np.int32)
        triples[..., 0] = nodes[:, None]
        triples[..., 1:] = products
        self.triples.frombytes(triples.tobytes())
        self.maxima.frombytes(nodes[maximise].tobytes())
        self.count += len(products)


class Diagram(NamedTuple):
    """A smooth circuit whose root is its last node. `order` has the variables, those decided last first.

    The root is the sum of so many `copies` of the formula, each with one of its `asked`.
    """

    method: str
    terms: CircuitBuilder
    order: list[int]
    decisions: int
    copies: int = 1
