"""Aligning two models' variables and states, and carrying the guest model's tables over to the host's graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import NONE, FactorGraph, Sum, TableFactor
from ddcompile.errors import ModelError, listing
from ddcompile.lowering.terms import Term, define
from ddcompile.model.variables import Matcher, Variable

SIDES = ("the first model", "the second")


class VariableAlignment(NamedTuple):
    """The guest's variable v is the host's `places[v]`, whose state s is the guest's `orders[v][s]`.

    `orders` leaves out the variables whose states come in the same order.
    """

    places: list[int]
    orders: dict[int, np.ndarray]

    def inverse(self) -> VariableAlignment:
        orders = {self.places[variable]: np.argsort(order) for variable, order in self.orders.items()}
        return VariableAlignment(np.argsort(self.places).tolist(), orders)

    def to_host(self, scope: Sequence[int], values: np.ndarray) -> np.ndarray:
        """A table over the guest's variables, with its states in the host's order."""
        for axis, variable in enumerate(scope):
            if variable in self.orders:
                values = values.take(self.orders[variable], axis)
        return values

    def to_guest(self, scope: Sequence[int], values: np.ndarray) -> np.ndarray:
        for axis, variable in enumerate(scope):
            if variable in self.orders:
                values = values.take(np.argsort(self.orders[variable]), axis)
        return values


def _paired(ours: Sequence[object], theirs: Sequence[object], what: str, sides: tuple[str, str]) -> list[int]:
    """Where each of theirs is among ours. They match as evidence does: exactly, or else by spelling."""
    places = list(map(Matcher(ours).find, theirs))
    found = {place: position for position, place in enumerate(places) if place is not None}
    if len(found) == len(ours) == len(theirs):
        return list(found)
    paired = set(found.values())
    alone = (
        [item for place, item in enumerate(ours) if place not in found],
        [item for position, item in enumerate(theirs) if position not in paired],
    )
    gaps = [
        f"only {side} has {listing(unmatched)}"
        for side, unmatched in zip(sides, alone, strict=True)
        if unmatched
    ]
    raise ModelError(f"{what} differ: {', and '.join(gaps)}")


def state_order(host: Variable, guest: Variable, sides: tuple[str, str] = SIDES) -> list[int]:
    """The position in the guest of each of the host's states."""
    if host.measured != guest.measured:
        real, discrete = sides if host.measured else sides[::-1]
        raise ModelError(f"{host.name} is real in {real}, and discrete in {discrete}")
    return np.argsort(_paired(host.states, guest.states, f"the states of {host.name}", sides)).tolist()


def match(
    host: Iterable[Variable], guest: Iterable[Variable], sides: tuple[str, str] = SIDES
) -> VariableAlignment:
    """The pairing, or an error that names the difference. `sides` says what to call the two."""
    ours, theirs = list(host), list(guest)
    places = _paired([v.name for v in ours], [v.name for v in theirs], "the variables", sides)
    orders = {}
    for position, (place, variable) in enumerate(zip(places, theirs, strict=True)):
        if ours[place].states != variable.states:
            order = state_order(ours[place], variable, sides)
            if order != sorted(order):
                orders[position] = np.array(order)
    return VariableAlignment(places, orders)


class AlignedGraph:
    """The host's graph, with those of the guest's auxiliary variables that the models' variables determine.

    They weigh nothing, so the host's distribution stays as it was. One that the host defines in the same way,
    such as a partial sum of the same dice, is not added again.
    """

    def __init__(self, host: FactorGraph, guest: FactorGraph, alignment: VariableAlignment) -> None:
        self.host = host
        self.guest = guest
        self.alignment = alignment
        self.numbers = dict(enumerate(alignment.places))
        self._extended = host.builder()
        count = len(alignment.places)
        self._known: dict[object, list[int]] = defaultdict(list)
        for factor in host.factors if guest.inputs else ():
            if isinstance(factor, Sum) or (factor.child >= count and factor.child in host.inputs):
                self._known[self._key(factor)].append(factor.child)
        self._definers = {f.child: f for f in guest.factors if f.child >= count and f.child in guest.inputs}
        for variable in sorted(guest.determined_by(range(count)))[count:]:
            self._number(variable)

    @cached_property
    def graph(self) -> FactorGraph:
        """Once all the terms have been carried over."""
        return self.host if len(self._extended.factors) == len(self.host.factors) else self._extended.build()

    def _key(self, factor: TableFactor | Sum) -> object:
        """What a factor makes its child from, and how."""
        sizes = self._extended.sizes
        inputs = tuple(v if sizes[v] > 1 else NONE for v in factor.scope if v != factor.child)
        rule = factor.offset if isinstance(factor, Sum) else factor.values.tobytes()
        return inputs, sizes[factor.child], rule

    def _number(self, variable: int) -> int:
        if variable not in self.numbers:
            guest, graph = self.guest, self._extended
            self.numbers[variable] = graph.variable(guest.names[variable], guest.sizes[variable], ())
            if variable in self._definers:
                factor = self._moved(self._definers[variable])
                if same := self._known[self._key(factor)]:
                    self.numbers[variable] = same.pop(0)
                else:
                    graph.inputs[factor.child] = tuple(v for v in factor.scope if v != factor.child)
                    graph.add(factor)
        return self.numbers[variable]

    def _moved(self, factor: TableFactor | Sum) -> TableFactor | Sum:
        child = self.numbers[factor.child]
        if isinstance(factor, TableFactor):
            scope, values = self.term(Term(factor.scope, factor.values))
            return factor._replace(scope=scope, values=values, child=child)
        total, left, right = map(self._in_guest_order, factor.scope)
        return factor._replace(scope=(total, left, right), child=child)

    def _in_guest_order(self, variable: int) -> int:
        """A sum adds state positions, so it needs a variable whose states come in the guest's order."""
        if variable not in self.alignment.orders:
            return self._number(variable)
        copy = self._extended.variable(self.guest.names[variable], self.guest.sizes[variable])
        define(self._extended, copy, (self.numbers[variable],), self.alignment.orders[variable])
        return copy

    def term(self, term: Term) -> Term:
        """A table of the guest's as one of the host's."""
        return Term(tuple(map(self._number, term.scope)), self.alignment.to_host(*term))

    def demands(self, relation: Sum) -> list[Term]:
        """ln of a guest's `Sum` that defines a declared variable, as a table; or nothing if the host has it too."""
        moved = self._moved(relation) if self.alignment.orders.keys().isdisjoint(relation.scope) else None
        if moved and moved.child in self._known[self._key(moved)]:
            return []
        logs = relation.tabulated_logs(self.guest)
        if self.guest.sizes[relation.scope[2]] == 1:
            return [self.term(Term(relation.scope[:2], logs[..., 0]))]
        return [self.term(Term(relation.scope, logs))]
