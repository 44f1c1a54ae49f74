"""An open loop as a dynamic Bayesian network: its first time slices, of which the last repeats, as in a 2-TBN.

A *column* is a series, or a variable outside the loop. The *interface* after a step is what later steps depend on. It
separates the past from the future, so the forward algorithm's message is a distribution over it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ddcompile.data.statespace import columns_of
from ddcompile.lowering.noisy_or import chain_noisy_ors, link_names
from ddcompile.lowering.structure import definitions_as_tables
from ddcompile.model.checks import parents_first
from ddcompile.model.expressions import Value
from ddcompile.model.loop import OUTSIDE, Lagged
from ddcompile.model.network import Network, reachable
from ddcompile.model.statements import Conditional, Definition, NoisyOr
from ddcompile.model.unrolling import flattened, integrable, unrolled


class Family(NamedTuple):
    """`name` is the child's in `Template.core`. A variable that is only in factors has no `statement`."""

    name: str
    statement: Conditional | None
    child: Lagged
    parents: tuple[Lagged, ...]


class Template:
    """A *phase* is one of the first steps, counted from zero. The last phase stands for every later step too.

    `core` is the ordinary network of those steps, without noisy-ORs. The variables outside the loop belong to the
    first. `flat` has a variable for each column. The links of a noisy-OR are columns too, but not of `flat`.
    """

    def __init__(self, network: Network) -> None:
        loop = network.loop
        assert loop is not None
        self.network = network
        self.loop = loop
        self.flat = flattened(network)
        self.phases = max(loop.last - loop.first + 1, 2)
        steps = unrolled(network, self.phases)
        self.core = definitions_as_tables(chain_noisy_ors(steps))
        self._spots: dict[str, tuple[str, int | None]] = {}
        for name in steps.variables:
            found = loop.locate(name)
            column, phase = self._spots[name] = (
                (found[0].name, found[1] - loop.first) if found else (name, None)
            )
            if isinstance(gate := steps.conditionals.get(name), NoisyOr):
                for link in link_names(steps, gate)[:-1]:
                    self._spots[link] = column + link.removeprefix(name), phase
        self.aliases: dict[str, str] = {}
        self._widen()
        self.families: list[list[Family]] = [[] for _ in range(self.phases)]
        for name in dict.fromkeys([*parents_first(self.core.conditionals), *self.core.variables]):
            phase = self._spots[name][1] or 0
            parents = tuple(self.key(parent, phase) for parent in self.core.parents(name))
            self.families[phase].append(
                Family(name, self.core.conditionals.get(name), self.key(name, phase), parents)
            )

    def _widen(self) -> None:
        """A definition may have only some of its series' states at a step. It is then in a column of its own, one of
        the `aliases` of that series, and a copy with all the states takes its place."""
        variables, conditionals = dict(self.core.variables), dict(self.core.conditionals)
        for name, (column, phase) in list(self._spots.items()):
            whole, states = self.flat.variables.get(column), variables[name].states
            if whole and whole.states != states:
                copy, alias = self.core.unused_name(name), f"{column} in {states}"
                variables[copy] = replace(whole, name=copy)
                conditionals[copy] = Definition(copy, Value(name))
                self._spots |= {name: (alias, phase), copy: (column, phase)}
                self.aliases[alias] = column
        if self.aliases:
            self.core = replace(self.core, variables=variables, conditionals=conditionals)

    def key(self, name: str, phase: int) -> Lagged:
        column, held = self._spots[name]
        return Lagged(column, OUTSIDE if held is None else phase - held)

    @cached_property
    def names(self) -> dict[tuple[str, int | None], str]:
        """Each variable of the core, by its column and phase."""
        return {spot: name for name, spot in self._spots.items()}

    def name(self, key: Lagged, phase: int) -> str:
        return self.names[key.column, None if key.lag == OUTSIDE else phase - key.lag]

    @cached_property
    def parents(self) -> dict[str, set[str]]:
        """The columns that each column has as parents, at any step."""
        found: dict[str, set[str]] = {column: set() for column, _ in self._spots.values()}
        for family in self.every_family():
            found[family.child.column].update(parent.column for parent in family.parents)
        return found

    def every_family(self) -> Iterable[Family]:
        return (family for families in self.families for family in families)

    @cached_property
    def inputs(self) -> frozenset[str]:
        return frozenset(self._spots[name][0] for name in self.core.inputs)

    @cached_property
    def measured(self) -> frozenset[str]:
        return frozenset(self._spots[name][0] for name in self.core.measured)

    @cached_property
    def state_space(self) -> bool:
        """Whether a Kalman filter answers for it."""
        network = self.network
        return bool((network.gaussian or network.linked) and columns_of(network))

    @cached_property
    def integrable(self) -> frozenset[str]:
        """The real parents that are integrated out within their step, where they are hidden."""
        return frozenset() if self.state_space else integrable(self.network)

    @cached_property
    def needed(self) -> frozenset[str]:
        """The columns that must be given before their children have a distribution."""
        parents = set().union(*self.parents.values())
        if self.state_space:
            core = self.core
            read = (set(core.parents(name)) - set(each.linear) for name, each in core.normals.items())
            parents = {self._spots[name][0] for names in read for name in names}
        return self.inputs | (self.measured & parents) - self.integrable

    @cached_property
    def reach(self) -> int:
        """The longest lag."""
        return max([0, *(parent.lag for family in self.every_family() for parent in family.parents)])

    def relevant(self, named: Iterable[str]) -> frozenset[str]:
        """The columns that a question about these depends on."""
        weighed = (name for scope in self.core.undirected_scopes for name in scope)
        return frozenset(reachable([*named, *weighed], self.parents.__getitem__))

    def interface(self, phase: int, relevant: Collection[str], known: Collection[str]) -> tuple[Lagged, ...]:
        """What later steps depend on, of this one and those before, but for the columns whose values are `known`."""
        found = set()
        for ahead in range(1, self.phases + self.reach):
            for family in self.families[min(phase + ahead, self.phases - 1)]:
                for column, lag in family.parents if family.child.column in relevant else ():
                    if column not in known and (lag == OUTSIDE or lag >= ahead):
                        found.add(Lagged(column, lag if lag == OUTSIDE else lag - ahead))
        return tuple(sorted(found))
