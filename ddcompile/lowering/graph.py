"""A network's CPTs, definitions, factors, features and constraints as one factor graph."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ddcompile.compiler.factors import NONE, FactorGraph, GraphBuilder, Scope, TableFactor
from ddcompile.errors import Location, ModelError
from ddcompile.lowering.terms import ExpressionLowering, Term, define
from ddcompile.model.expressions import Expression, Number, Operation, components_of, parts
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters
from ddcompile.model.readonly import ReadOnlyDict, read_only
from ddcompile.model.rows import state_positions
from ddcompile.model.statements import Definition, Draw, Input, Table
from ddcompile.numerics import logarithm

Means = Callable[[str], Sequence[float]]  # of a parameter's components


class Strategy:
    """How one parameter is summed out. It prints as a phrase."""


@dataclass(frozen=True)
class Mean(Strategy):
    """One CPT alone draws from the parameter, so the network sees only its means.

    They fill these `rows`, each a (position, order of components), of that CPT's `factor`.
    """

    factor: int = NONE
    rows: tuple[tuple[int, tuple[int, ...]], ...] = ()

    def __str__(self) -> str:
        return "by its mean"


class _Strategies(ReadOnlyDict[Any, Strategy]):
    """By parameter. Inline rows that go by their means have one entry for their block, yet each can be looked up."""

    def __init__(self, strategies: Mapping[Any, Strategy], parameters: Parameters) -> None:
        super().__init__(strategies)
        self._parameters = parameters

    def get(self, name: Any, default: Any = None) -> Any:
        found = super().get(name)
        if (place := self._parameters.locate(name)) and isinstance(whole := super().get(place[0]), Mean):
            block, index, _ = place
            inline = block.positions.item(index), tuple(range(block.child.size))
            return Mean(whole.factor, (inline, *(found.rows if isinstance(found, Mean) else ())))
        return default if found is None else found

    def __getitem__(self, name: Any) -> Strategy:
        return self.get(name) or super().__getitem__(name)


class Summand(NamedTuple):
    """One term of an expression: a factor of ones, and the term's value at each of its flat entries."""

    factor: int
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Lowered:
    """`numbers` gives each variable's number, and `tables` the factor of each that has a CPT.

    `summands` has the terms of each of the query's expressions. `counts` are those that the evidence gave in full.
    Where the parameters are known through draws, `draw` is the variable that says which.
    """

    network: Network
    graph: FactorGraph
    numbers: Mapping[str, int]
    tables: Mapping[str, int]
    summands: tuple[tuple[Summand, ...], ...]
    strategy: Mapping[str, Strategy]
    counts: Mapping[str, np.ndarray] = field(default_factory=ReadOnlyDict)
    draw: int = NONE

    def scope(self, names: Iterable[str]) -> Scope:
        return tuple(map(self.numbers.__getitem__, names))

    def pseudo_counts(self, parameter: str) -> np.ndarray:
        return np.add(self.network.parameters[parameter].pseudo_counts, self.counts.get(parameter, 0.0))


def lower(
    network: Network, memory: float, expressions: Sequence[Expression] = (), means: Means | None = None
) -> Lowered:
    """For a network without noisy-ORs, whose parameters can all be replaced by their `means`."""
    lowering = Lowering(network, memory)
    for statement in network.conditionals.values():
        if isinstance(statement, Table):
            lowering.add_table(statement, statement.uncertain, means)
    lowering.add_definitions(network.variables)
    lowering.add_undirected()
    summands = [[lowering.summand(part) for part in parts(expression, "+")] for expression in expressions]
    return lowering.finish(summands)


def undefined_error(where: Location | None) -> ModelError:
    return ModelError(
        "this is undefined for some states: look for a division by zero, a log of zero or a value past 1.8e308",
        where,
    )


class Lowering:
    """A `Lowered` in the making. Whoever sums parameters out on grids replaces `terms` by one that knows them."""

    def __init__(self, network: Network, memory: float) -> None:
        self.network = network
        sizes = [variable.size for variable in network.variables.values()]
        self.graph = GraphBuilder(memory, list(network.variables), sizes)
        self.numbers = ReadOnlyDict(zip(network.variables, itertools.count()))
        self.terms = ExpressionLowering(self.graph, network, self.numbers)
        self.tables: dict[str, int] = {}
        self.strategy: dict[Any, Strategy] = {}

    def scope(self, names: Iterable[str]) -> Scope:
        return tuple(map(self.numbers.__getitem__, names))

    def add_table(self, table: Table, averaged: Collection[int], means: Means | None) -> None:
        """The `averaged` rows hold their parameters' means. Any other uncertain row holds ones."""
        scope = self.scope((*table.parents, table.child))
        numbers = table.numbers
        self.tables[table.child] = factor = len(self.graph.factors)
        if table.uncertain:
            named: Collection[int]
            block, others = self.network.parameters.split(table)
            if block and averaged is table.uncertain:
                rows, named = block.filled(numbers, block.means()), others
                self.strategy[block] = Mean(factor)
            else:
                rows, named = np.nan_to_num(numbers, nan=1.0).reshape(-1, numbers.shape[-1]), averaged
            filled = defaultdict(list)
            for position in named:
                draw = table.uncertain[position]
                assert isinstance(draw, Draw) and means is not None
                mean = means(draw.parameter)
                rows[position] = [mean[component] for component in draw.order]
                filled[draw.parameter].append((position, draw.order))
            self.strategy.update((name, Mean(factor, tuple(places))) for name, places in filled.items())
            numbers = rows.reshape(numbers.shape)
        child = scope[-1] if len(averaged) == len(table.uncertain) else NONE
        if table.log_likelihood is None:
            self.graph.add(TableFactor(scope, numbers, child, source=table.child))
        else:
            logs = logarithm(numbers) + table.log_likelihood
            self.graph.add(TableFactor(scope, logs, child, True, table.child))

    def add_definitions(self, kept: Collection[str]) -> None:
        """And the inputs, which weigh nothing and are dropped wherever nothing needs them."""
        for name, statement in self.network.conditionals.items():
            if isinstance(statement, Input):
                scope = self.scope([name])
                ones = np.ones(self.graph.shape(scope))
                self.tables[name] = self.graph.add(TableFactor(scope, ones, scope[0], source=name))
            elif isinstance(statement, Definition) and name in kept:
                scope, values = self._term(statement.expression, name, statement.where)
                define(
                    self.graph,
                    self.numbers[name],
                    scope,
                    state_positions(self.network.variables[name], values),
                )

    def add_undirected(self) -> None:
        graph = self.graph
        for factor in self.network.factors:
            graph.add(TableFactor(self.scope(factor.scope), factor.weights, source="factor"))
        for feature in self.network.features:
            for part in parts(feature.expression, "+"):
                scope, values = self._term(part, "a feature", feature.where)
                graph.add(TableFactor(scope, feature.weight * values, logarithmic=True, source="feature"))
        for constraint in self.network.constraints:
            for part in parts(constraint.expression, "and"):
                scope, values = self._term(
                    Operation("and", (part, Number(1.0))), "a constraint", constraint.where
                )
                graph.add(TableFactor(scope, 1.0 * (np.abs(values) > 0), source="constraint"))

    def summand(self, part: Expression, terms: ExpressionLowering | None = None) -> Summand:
        where = part.where if isinstance(part, Operation) else None
        scope, values = self._term(part, "the question", where, terms)
        return Summand(
            self.graph.add(TableFactor(scope, np.ones(values.shape), source="question")), values.ravel()
        )

    def finish(self, summands: Iterable[Iterable[Summand]]) -> Lowered:
        return Lowered(
            self.network,
            self.graph.build(),
            self.numbers,
            read_only(self.tables),
            tuple(map(tuple, summands)),
            _Strategies(self.strategy, self.network.parameters),
        )

    def _term(
        self,
        expression: Expression,
        purpose: str,
        where: Location | None,
        terms: ExpressionLowering | None = None,
    ) -> Term:
        """An expression over parameters may be undefined where the constraints rule them out."""
        term = (terms or self.terms).of(expression, purpose)
        if np.isnan(term.values).any() and not components_of(expression):
            raise undefined_error(where)
        return term
