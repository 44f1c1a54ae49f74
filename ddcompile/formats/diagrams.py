"""The decision and utility nodes of other tools' influence diagrams. A utility's table has its first parent slowest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddcompile.errors import Location, ModelError, listing
from ddcompile.formats.builder import Builder, floats
from ddcompile.formats.writing import KEEP, check_numeric
from ddcompile.model.decisions import (
    decision_order,
    policy_keys,
    requisite,
    utility_table,
    with_uniform_policies,
)
from ddcompile.model.expressions import Number, parts
from ddcompile.model.network import Network
from ddcompile.model.statements import Decision, Utility


class DiagramBuilder(Builder):
    """Until the network is checked, a decision is a root with a uniform table."""

    def __init__(self) -> None:
        super().__init__()
        self.decisions: dict[str, Decision] = {}
        self._tables: dict[str, Utility] = {}
        self._informed: set[str] = set()

    def mark_decision(self, name: str, where: Location | None) -> None:
        """For a variable that is declared."""
        family = self.family(name, (), where)
        self.add(family, np.full(family.size, 1 / family.size))
        self.decisions[name] = Decision(name, where)

    def add_known(self, name: str, known: Sequence[str], where: Location | None) -> None:
        if name in self._informed:
            raise ModelError(f"the parents of {name} are given twice", where)
        self._informed.add(name)
        self.check_scope((*known, name), where)
        self.decisions[name] = Decision(name, where, tuple(known))

    def declare_utility(self, name: str, where: Location | None) -> None:
        self.check_name(name, where)
        self.utilities[name] = where

    def add_utility(
        self, name: str, parents: Sequence[str], printed: Sequence[str] | None, where: Location | None
    ) -> None:
        """With no numbers, it is zero."""
        if name in self._tables:
            raise ModelError(f"{name} has two tables", where)
        shape, size = self.shape(parents, where, name)
        for parent in (parent for parent in parents if self.variables[parent].measured):
            raise ModelError(
                f"the utility {name} has the continuous parent {parent}; make that discrete", where
            )
        if printed is not None and len(printed) != size:
            raise ModelError(f"the table of {name} has {len(printed):,} numbers, and needs {size:,}", where)
        numbers = np.zeros(size) if printed is None else floats(printed, name, where)
        self._tables[name] = Utility(name, tuple(parents), numbers.reshape(shape), where=where)

    def diagram(self, network: Network, weights: Mapping[str, float] | None = None) -> Network:
        """The network with its decisions and utilities. A utility that is in `weights` is multiplied by its weight."""
        if not self.decisions and not self.utilities:
            return network
        utilities = []
        for name, where in self.utilities.items():
            if (utility := self._tables.get(name)) is None:
                raise ModelError(f"{name} has no table", where)
            with np.errstate(all="ignore"):
                numbers = np.asarray(utility.numbers * (weights or {}).get(name, 1.0))
            utilities.append(replace(utility, numbers=numbers))
        return with_diagram(network, self.decisions, utilities)


def with_diagram(chance: Network, decisions: Mapping[str, Decision], utilities: Sequence[Utility]) -> Network:
    """The decisions take the place of their variables' tables."""
    for utility in (utility for utility in utilities if not np.isfinite(utility.numbers).all()):
        raise ModelError(f"the table of {utility.name} holds a number that is not finite", utility.where)
    network = replace(chance, conditionals={**chance.conditionals, **decisions}, utilities=tuple(utilities))
    decision_order(network)
    return network


class WrittenDiagram(NamedTuple):
    """A network as a format holds it. In `chance`, the decisions are roots with tables that are not to be written.

    `known` has what each decision is declared to know, and what else it needs to remember. So a tool that lets
    decisions forget, as Hugin and pyAgrum do, has the same best policies. The `utilities` are named tables.
    """

    chance: Network
    known: Mapping[str, tuple[str, ...]]
    utilities: Sequence[Utility]


def as_written(network: Network, format_name: str) -> WrittenDiagram:
    if not network.decisions and not network.utilities:
        return WrittenDiagram(network, {}, ())
    chance = replace(with_uniform_policies(network), utilities=())
    if network.parameters:
        check_numeric(chance, format_name)
    tables: dict[str, Utility] = {}
    for utility in network.utilities:
        if measured := [name for name in utility.parents if network.variables[name].measured]:
            raise ModelError(
                f"{format_name} cannot hold a utility of {listing(measured)}, which is measured. {KEEP}."
            )
        terms = [] if utility.formula == Number(0.0) else parts(utility.formula, "+")
        pieces = [replace(utility, formula=Number(0.0))] * bool(utility.scope or not terms)
        pieces += (replace(utility, scope=(), numbers=np.zeros(()), formula=term) for term in terms)
        for piece in pieces:
            stem = utility.name if utility.name.isprintable() and utility.name.strip() == utility.name else ""
            name, number = stem or "Utility", len(tables)
            while name in tables or name in network.variables:
                name = f"{stem or 'Utility'}_{(number := number + 1)}"
            tables[name] = Utility(name, piece.parents, utility_table(network, piece))
    return WrittenDiagram(chance, policy_keys(network, requisite(network)), list(tables.values()))
