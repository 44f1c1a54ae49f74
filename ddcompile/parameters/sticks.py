"""A Dirichlet as independent betas (Connor and Mosimann, 1969).

This is stick-breaking along a binary tree. Each *stick* splits a set of components in two, and its value v is the first
part's proportion of the set. A component is the product of the proportions on its path. The tree is chosen so that
the sums which formulas mention are its nodes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from ddcompile.lowering.query import Query
from ddcompile.model.expressions import Component, Expression, Number, Operation
from ddcompile.model.linear import linear, product, summed
from ddcompile.model.network import Network


class Stick(NamedTuple):
    """`axis` is the graph's variable for its grid. A branch of one component is None."""

    axis: int
    members: tuple[tuple[int, ...], tuple[int, ...]]
    branches: tuple[Stick | None, Stick | None]

    def walk(self) -> Iterator[Stick]:
        yield self
        for branch in filter(None, self.branches):
            yield from branch.walk()

    def path(self, position: int) -> list[tuple[int, int]]:
        """The (axis, side) of each proportion in a component. Side 0 is v, and side 1 is 1 - v."""
        side = int(position not in self.members[0])
        branch = self.branches[side]
        return [(self.axis, side), *(branch.path(position) if branch else ())]

    def enclosing(self, positions: set[int]) -> Stick:
        """The lowest stick that has all of two or more components."""
        for members, branch in zip(self.members, self.branches, strict=True):
            if branch and positions.issubset(members):
                return branch.enclosing(positions)
        return self

    def weighted_sum(self, weights: Mapping[int, Fraction]) -> Expression:
        """The sum of components times non-negative weights, with no subtraction and as few sticks as it needs."""
        members = (*self.members[0], *self.members[1])
        least = min(weights.get(position, Fraction(0)) for position in members)
        summands: list[Expression] = [Number(float(least))] if least else []
        for side, branch in enumerate(self.branches):
            rest = {p: weights[p] - least for p in self.members[side] if weights.get(p, 0) > least}
            if rest:
                inner = branch.weighted_sum(rest) if branch else Number(float(*rest.values()))
                summands.append(product([inner, proportion(self.axis, side)]))
        return summed(summands)


def proportion(axis: int, side: int) -> Component:
    """How a formula names v or 1 - v."""
    return Component(f"{axis}:{side}")


def logit(axis: int) -> Component:
    """How a density names ln(v / (1 - v)), or a real parameter's coordinate."""
    return Component(f"{axis}:logit")


def break_up(
    members: tuple[int, ...], sets: Sequence[frozenset[int]], new_axis: Callable[[], int]
) -> Stick | None:
    """The sticks of these components. The earliest of `sets` that splits them does so, or else they are halved."""
    if len(members) == 1:
        return None
    sets = [chosen for chosen in sets if 0 < len(chosen.intersection(members)) < len(members)]
    chosen = sets[0] if sets else frozenset(members[: len(members) // 2])
    first = tuple(position for position in members if position in chosen)
    second = tuple(position for position in members if position not in chosen)
    return Stick(
        new_axis(), (first, second), (break_up(first, sets, new_axis), break_up(second, sets, new_axis))
    )


def wanted_sets(
    network: Network, expressions: Iterable[Expression], query: Query
) -> dict[str, list[frozenset[int]]]:
    """Each parameter's sets of components that should be one stick's part, the most wanted first."""

    def mentions(expression: Expression) -> Iterator[list[str]]:
        alike = defaultdict(list)
        for term, coefficient in linear(expression).items():
            if isinstance(term, Component):
                alike[network.components[term.name][0], coefficient].append(term.name)
            elif isinstance(term, Operation):
                yield from (names for operand in term.operands for names in mentions(operand))
        yield from alike.values()

    mentioned = sorted((names for e in expressions for names in mentions(e)), key=len, reverse=True)
    asked = [[name] for name in query.components]
    sets = defaultdict(list)
    for names in asked + mentioned if query.modes else mentioned + asked:
        sets[network.components[names[0]][0]].append(frozenset(network.components[name][1] for name in names))
    return {name: list(dict.fromkeys(found)) for name, found in sets.items()}
