"""Orders for the levels of a binary decision diagram, which decide its size. Each is a depth-first search of the gates.

No one heuristic suits every fault tree, and the worst may take a hundred times the nodes of the best.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ddcompile.compiler.logic.formula import WeightedFormula
from ddcompile.compiler.logic.gates import Gate, inputs_first

MOST_RANKINGS = 32  # times that a wide gate's inputs are ranked, about


class Orders:
    """An order has the free variables, and then the gates and the joint weights, in which ~i stands for weights i."""

    def __init__(self, formula: WeightedFormula) -> None:
        self._free = formula.free
        parents: dict[int, Sequence[int]] = {child: gate.parents for child, gate in formula.gates.items()}
        joint = {~i: each.scope for i, each in enumerate(formula.weights) if not formula.on_a_level(each)}
        self._parents = parents = parents | joint
        self._outputs = [*joint, *(weights.scope[0] for weights in formula.asked)]
        items = inputs_first(parents, self._outputs)
        self._uses = Counter(parent for item in items for parent in parents.get(item, ()))

        # A chain of ANDs, or of ORs, counts as one wide gate.
        kinds = {child: _kind(gate) for child, gate in formula.gates.items()}
        self._inputs: dict[int, list[int]] = {}
        self._supports = {variable: 1 << place for place, variable in enumerate(formula.free)}
        self._paths = dict.fromkeys(formula.free, 1.0)
        for item in filter(parents.__contains__, items):
            inputs: list[int] = []
            for parent in parents[item]:
                if self._uses[parent] == 1 and kinds.get(item) and kinds.get(parent) == kinds[item]:
                    inputs += self._inputs[parent]
                    if parent not in self._outputs:
                        del self._inputs[parent]
                else:
                    inputs.append(parent)
            self._inputs[item] = inputs
            self._supports[item] = functools.reduce(
                int.__or__, map(self._supports.__getitem__, parents[item]), 0
            )
            self._paths[item] = sum(map(self._paths.__getitem__, parents[item]))

    def largest_first(self) -> list[int]:
        """The input that depends on the most variables goes first."""
        return self._search(lambda item, _: -self._supports[item].bit_count())

    def nearest_first(self) -> list[int]:
        """The input that needs the fewest new levels goes first, so that what is begun is soon finished."""
        return self._search(lambda item, new: (new.bit_count(), -self._uses[item]))

    def gates_first(self) -> list[int]:
        """Gates go before variables, and the shortest formula first."""
        return self._search(lambda item, _: (item not in self._inputs, self._paths[item], -self._uses[item]))

    def _search(self, key: Callable[[int, int], Any]) -> list[int]:
        """`key` ranks an input, given the set of its variables that have no level yet."""
        supports, unplaced = self._supports, (1 << len(self._free)) - 1

        def ranked(items: list[int]) -> Iterator[int]:
            batch = math.ceil(len(items) / MOST_RANKINGS)
            while items := [item for item in items if supports[item] & unplaced]:
                items.sort(key=lambda item: key(item, supports[item] & unplaced))
                yield from (item for item in items[:batch] if supports[item] & unplaced)

        order, stack = [], [ranked(self._outputs)]
        while stack:
            if (item := next(stack[-1], None)) is None:
                stack.pop()
            elif item in self._parents:
                stack.append(ranked(self._inputs[item]))
            else:
                order.append(item)
                unplaced ^= supports[item]
        return self._completed(order)

    def _completed(self, variables: list[int]) -> list[int]:
        """Each gate and table comes as soon as its variables have, since a table may need levels near theirs."""
        turns = {variable: turn for turn, variable in enumerate(dict.fromkeys([*variables, *self._free]))}
        for item in inputs_first(self._parents, self._outputs):
            if item in self._parents:
                turns[item] = max(map(turns.__getitem__, self._parents[item]), default=0)
        return sorted(turns, key=turns.__getitem__)


def _kind(gate: Gate) -> str:
    """Whether it is an AND or an OR, of inputs that may be negated."""
    if gate.positions.max() != 1:
        return ""
    ones = gate.positions.sum()
    return "and" if ones == 1 else "or" if ones == gate.positions.size - 1 else ""
