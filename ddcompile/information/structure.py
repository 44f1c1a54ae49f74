"""The family of networks that a projection chooses from: some model's graph or features, without its numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ddcompile.compiler.factors import NONE, TableFactor
from ddcompile.errors import ModelError, TooLargeError, suggestion
from ddcompile.information.divergence import same_conditional
from ddcompile.information.matching import VariableAlignment, match
from ddcompile.lowering.graph import Lowered, lower
from ddcompile.model.checks import check_table_size, parents_first
from ddcompile.model.expressions import Number, Operation, components_of
from ddcompile.model.network import Network
from ddcompile.model.statements import Conditional, Definition, Factor, Feature, LinearGaussian, Table

if TYPE_CHECKING:
    import networkx as nx

SIDES = ("the projected model", "the structure")


class Projected(NamedTuple):
    """A projection and its KL, or why that cannot be computed."""

    network: Network
    kl: float | TooLargeError
    converged: bool


def unless_too_large(kl: Callable[[], float]) -> float | TooLargeError:
    """A projection is of use even where its KL is out of reach."""
    try:
        return kl()
    except TooLargeError as error:
        return error.with_traceback(None)


@dataclass(frozen=True)
class ProjectionFamily:
    """Free `tables` and `features` on top of `base`, which holds the variables, definitions and constraints.

    If `directed`, each table is its last variable's conditional; otherwise it is a factor. The structure is the
    guest in `alignment`, and the projected network the host.
    """

    base: Network
    tables: list[tuple[str, ...]]
    features: tuple[Feature, ...]
    directed: bool
    alignment: VariableAlignment

    @staticmethod
    def of(p: Network, onto: Network | None) -> ProjectionFamily:
        if onto is None:
            alignment = VariableAlignment(list(range(len(p.variables))), {})
            return ProjectionFamily(
                Network(p.variables, {}, name=p.name), [(n,) for n in p.names], (), True, alignment
            )
        alignment = match(p.variables.values(), onto.variables.values(), SIDES)
        directed = not onto.undirected_scopes
        # In a graph, a definition is a table like any other; but one that p has too is its own projection.
        kept = {
            name: statement
            for name, statement in onto.conditionals.items()
            if isinstance(statement, Definition)
            and (
                same_conditional(p, onto, statement) if directed else not components_of(statement.expression)
            )
        }
        tables = [(*s.parents, name) for name, s in onto.conditionals.items() if name not in kept]
        for scope in tables:
            check_table_size(scope, (len(onto.variables[name].states) for name in scope))
        tables += (factor.scope for factor in onto.factors if factor.scope)
        base = Network(onto.variables, kept, constraints=onto.variable_constraints, name=p.name)
        return ProjectionFamily(base, tables, onto.features, directed, alignment)

    @property
    def edgeless(self) -> bool:
        return self.directed and not self.base.conditionals and all(len(scope) == 1 for scope in self.tables)

    def lower(self, memory: float, whole: bool = False) -> tuple[Lowered, list[int]]:
        """The factor graph, and in it a factor of ones for each table.

        Its `summands` are the features: a factor for each term of a sum or, if `whole`, one for all of it.
        """
        expressions = [feature.expression for feature in self.features]
        if whole:
            expressions = [Operation("*", (Number(1.0), expression)) for expression in expressions]
        lowered = lower(self.base, memory, expressions)
        graph, factors = lowered.graph.builder(), []
        for scope in map(lowered.scope, self.tables):
            graph.reserve(scope, "a table of the structure")
            child = scope[-1] if self.directed else NONE
            factors.append(
                graph.add(TableFactor(scope, np.ones(graph.shape(scope)), child, source="structure"))
            )
        return replace(lowered, graph=graph.build()), factors

    def member(self, tables: Sequence[np.ndarray], weights: Sequence[float] = ()) -> Network:
        """The network with these tables and features' weights."""
        pairs = [
            (scope, np.array(table, order="C")) for scope, table in zip(self.tables, tables, strict=True)
        ]
        for _, table in pairs:
            table.flags.writeable = False
        if self.directed:
            fresh = {scope[-1]: Table(scope[-1], scope[:-1], table) for scope, table in pairs}
            conditionals = {name: fresh.get(name) or self.base.conditionals[name] for name in self.base.names}
            return replace(self.base, conditionals=conditionals)
        features = (Feature(f.expression, float(w)) for f, w in zip(self.features, weights, strict=True))
        return replace(self.base, factors=tuple(Factor(*pair) for pair in pairs), features=tuple(features))


def with_graph(p: Network, graph: nx.Graph) -> Network:
    """p's variables with a directed graph's edges as parents, or an undirected one's as factors.

    A variable that the graph leaves out has no edges. A definition stays where its parents do.
    """
    for node in graph:
        if node not in p.variables:
            raise ModelError(f"the graph's node {node!r} is no variable{suggestion(str(node), p.names)}")
        if graph.has_edge(node, node):
            raise ModelError(f"the graph has an edge from {node} to itself")

    def blank(scope: tuple[str, ...]) -> np.ndarray:
        sizes = [len(p.variables[name].states) for name in scope]
        check_table_size(scope, sizes)
        return np.broadcast_to(1 / sizes[-1], sizes)

    if not graph.is_directed():
        if p.gaussian:
            raise ModelError("a linear Gaussian network is projected onto a directed graph")
        scopes = [*graph.edges(), *((name,) for name in p.names if name not in graph or not graph[name])]
        return Network(p.variables, {}, factors=tuple(Factor(scope, blank(scope)) for scope in scopes))
    conditionals: dict[str, Conditional] = {}
    for name in p.names:
        parents = tuple(graph.pred.get(name, ()))
        statement = p.conditionals.get(name)
        if p.gaussian:
            conditionals[name] = LinearGaussian(name, parents, 0.0, (0.0,) * len(parents), 1.0)
        elif isinstance(statement, Definition) and set(statement.parents) == set(parents):
            conditionals[name] = statement
        else:
            conditionals[name] = Table(name, parents, blank((*parents, name)))
    parents_first(conditionals)
    return Network(p.variables, conditionals)


def conditional(joint: np.ndarray, given: Sequence[int] | None = None) -> np.ndarray:
    """A joint given some axes, by default all but the last. An impossible condition gets a uniform row."""
    given = range(joint.ndim - 1) if given is None else given
    axes = tuple(axis for axis in range(joint.ndim) if axis not in given)
    totals = joint.sum(axis=axes, keepdims=True)
    uniform = np.full(joint.shape, 1 / math.prod(joint.shape[axis] for axis in axes))
    return np.divide(joint, totals, out=uniform, where=totals > 0)
