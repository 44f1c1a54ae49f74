"""The graph that a model's picture shows: which nodes and links, and a layout that can place them in time."""

from __future__ import annotations

import graphlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ddcompile.model.dependences import parameters_used
from ddcompile.model.expressions import variables_of
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters
from ddcompile.model.priors import prior_arguments
from ddcompile.model.rows import parameters_of
from ddcompile.model.statements import Utility
from ddcompile.render.parts import GLIMPSE, Focus, nearby

MOST_NODES = 1500
MOST_LINKS = 4000
MOST_SPAN = 10_000  # layers crossed by all links together
MOST_FORCE_DIRECTED = 500  # nodes, with the factors among them, that springs can place


class FactorNode(NamedTuple):
    """A factor, feature or constraint, and the variables or parameters that it joins."""

    kind: str
    members: tuple[str, ...]
    statement: Any


@dataclass(frozen=True)
class Outline:
    """Variables and parameters go by their names, which never clash. `cut` ones have links that are left out."""

    names: list[str]
    arrows: list[tuple[str, str]]
    factors: list[FactorNode]
    cut: frozenset[str] = frozenset()

    @cached_property
    def groups(self) -> list[tuple[str, ...]]:
        return [*self.arrows, *(factor.members for factor in self.factors)]

    @cached_property
    def layers(self) -> dict[str, int]:
        """The length of the longest path to each node."""
        sources = defaultdict(list)
        for source, child in self.arrows:
            sources[child].append(source)
        layers = dict.fromkeys(self.names, 0)
        for name in graphlib.TopologicalSorter(sources).static_order():
            layers[name] = max((layers[source] + 1 for source in sources.get(name, ())), default=0)
        return layers

    @cached_property
    def engine(self) -> str | None:
        """Layers for a directed model and springs for the others, or None if neither would finish in seconds."""
        links = sum(len(factor.members) for factor in self.factors)
        if len(self.names) > MOST_NODES or len(self.arrows) + links > MOST_LINKS:
            return None
        span = links + sum(self.layers[child] - self.layers[source] for source, child in self.arrows)
        undirected = sum(factor.kind != "constraint" for factor in self.factors)
        if span <= MOST_SPAN and undirected <= len(self.arrows):
            return "dot"
        return "neato" if len(self.names) + len(self.factors) <= MOST_FORCE_DIRECTED else None

    def among(self, shown: set[str]) -> Outline:
        return Outline(
            [name for name in self.names if name in shown],
            list(filter(shown.issuperset, self.arrows)),
            [factor for factor in self.factors if shown.issuperset(factor.members)],
            frozenset(name for group in self.groups if not shown.issuperset(group) for name in group),
        )

    def part(self, focus: Focus, evidence: Iterable[str]) -> Outline:
        """All that the focus asks for if it can be drawn, or else a glimpse from it, the evidence or the first node."""
        part = (
            self.among({*nearby(self.groups, focus.names, focus.depth, MOST_NODES + 1)})
            if focus.names
            else self
        )
        if part.engine:
            return part
        start = focus.names or [*evidence, *self.names][:1]
        nearest = nearby(part.groups, start, math.inf, GLIMPSE)
        nearest = list(dict.fromkeys([*nearest, *part.names[:GLIMPSE]]))[:GLIMPSE]
        while not (part := self.among(set(nearest))).engine and len(nearest) > 1:
            nearest = nearest[: len(nearest) * 2 // 3]
        return part if part.engine else Outline(nearest, [], [], frozenset(nearest))


def outline_of(network: Network, asked: Iterable[str], expanded: bool) -> Outline:
    """A row's inline parameter stays inside its variable's node, unless it is opened, asked for or linked to more."""
    factors = list(_factor_nodes(network))
    uses = [
        (parameter, child)
        for child, statement in (network.conditionals.items() if network.parameters else ())
        for parameter in parameters_used(network, statement).listed
    ]
    utilities = utility_nodes(network)
    uses += ((p, name) for name, each in utilities.items() for p in parameters_of(network, [each.formula]))
    links = [
        (hyperparameter, name)
        for name, parameter in network.parameters.listed.items()
        for hyperparameter in parameters_of(network, prior_arguments(parameter))
    ]
    mentions = Counter(
        itertools.chain(asked, (use[0] for use in uses), *links, *(factor.members for factor in factors))
    )
    inline = Parameters(network.parameters.blocks)
    opened = [name for name in (inline if expanded else mentions) if name in inline]
    uses += (
        (name, place[0].child.name)
        for name in opened
        if (place := inline.locate(name)) and place[0].child.name in network.variables
    )
    listed = network.parameters.listed.items()
    shown = [name for name, parameter in listed if expanded or not parameter.inline or mentions[name] != 1]
    parameters = dict.fromkeys(
        sorted([*shown, *opened], key=lambda name: network.parameters.span(name).start)
    )
    arrows = [
        (parent, child)
        for child in network.variables
        for parent in network.predecessors(child)
        if parent in network.variables  # A posterior may lack what a decision knows.
    ]
    arrows += ((parent, name) for name, utility in utilities.items() for parent in utility.parents)
    return Outline(
        [*network.variables, *parameters, *utilities],
        arrows + [use for use in (*uses, *links) if use[0] in parameters],
        factors,
    )


def utility_nodes(network: Network) -> dict[str, Utility]:
    """One that has no name gets a key that no text can spell."""
    return {utility.name or f"\0{number}": utility for number, utility in enumerate(network.utilities)}


def _factor_nodes(network: Network) -> Iterator[FactorNode]:
    for factor in network.factors:
        yield FactorNode("factor", factor.scope, factor)
    for feature in network.features:
        yield FactorNode("feature", variables_of(feature.expression), feature)
    for constraint in network.constraints:
        members = (*variables_of(constraint.expression), *parameters_of(network, [constraint.expression]))
        yield FactorNode("constraint", members, constraint)


def declared_focus(network: Network, focus: Focus) -> Focus:
    """The same focus, on the nodes that its names stand for."""
    return focus._replace(names=tuple(_declared(network, name) for name in focus.names))


def _declared(network: Network, name: str) -> str:
    """The variable or parameter that a user named. A component stands for its parameter."""
    if name in utility_nodes(network):
        return name
    variables, components = network.resolve([name])
    return variables[0] if variables else network.components[components[0]][0]
