"""A posterior known through draws. The draw is one more variable, and a parent of every CPT that has a parameter.

Summing it out averages over the draws, and evidence reweights them, as in importance sampling.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ddcompile.compiler.factors import TableFactor
from ddcompile.lowering.graph import Lowered, Lowering, Strategy
from ddcompile.lowering.terms import ExpressionLowering, Term
from ddcompile.model.densities import support
from ddcompile.model.expressions import TESTS, Component, Expression, Operation, components_of, parts, walk
from ddcompile.model.network import Network
from ddcompile.model.rows import expressions_of, log_row, parameters_of, uncertain_rows
from ddcompile.model.statements import Definition, Draw, Named, Table
from ddcompile.numerics import logarithm

# By parameter, with axes (draw, component). A CPT's inline rows may also be one array, under their block.
Values = Mapping[Any, np.ndarray]


@dataclass(frozen=True, eq=False)
class Draws(Strategy):
    """Equally likely joint values of all the parameters. `converged` is what their sampler said of them."""

    values: Values
    converged: bool = True

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def __getitem__(self, chosen: slice | np.ndarray) -> Draws:
        return replace(self, values=self._indexed(chosen))

    def point(self, number: int) -> Values:
        """One draw's values, with the axis of components alone."""
        return self._indexed(number)

    @staticmethod
    def at(point: Values) -> Draws:
        """One draw, from its `point`."""
        return Draws(Draws(point)._indexed(np.newaxis))

    def _indexed(self, index: slice | np.ndarray | int | None) -> Values:
        kept: Any = copy.copy(self.values)  # It may find inline rows by name, as `Parameters.views` does.
        kept.update({key: values[index] for key, values in self.values.items()})
        return kept  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return f"by {len(self):,} draws" if len(self) > 1 else "at one point"


def lower_at_draws(
    network: Network, draws: Draws, memory: float, expressions: Sequence[Expression] = ()
) -> Lowered:
    """For a network without noisy-ORs. The draws have met the constraints on parameters already."""
    lowering = Lowering(replace(network, constraints=network.variable_constraints), memory)
    graph = lowering.graph
    draw = graph.auxiliary("the draw", len(draws))
    graph.add(TableFactor((draw,), np.full(len(draws), 1 / len(draws)), draw, source="the draw"))

    def component(expression: Expression) -> Term | None:
        if not isinstance(expression, Component):
            return None
        parameter, position = network.components[expression.name]
        return Term((draw,), draws.values[parameter][:, position])

    lowering.terms = ExpressionLowering(graph, network, lowering.numbers, component)
    for name, table in network.conditionals.items():
        if isinstance(table, Table) and table.uncertain:
            scope = (draw, *lowering.scope((*table.parents, name)))
            graph.reserve(scope, f"the table of {name} at every draw")
            logs = logs_at_draws(network, table, draws)
            lowering.tables[name] = graph.add(TableFactor(scope, logs, scope[-1], True, name))
        elif isinstance(table, Table):
            lowering.add_table(table, (), None)
    lowering.add_definitions(network.variables)
    lowering.add_undirected()
    summands = [[lowering.summand(part) for part in parts(expression, "+")] for expression in expressions]
    return replace(lowering.finish(summands), draw=draw)


def logs_at_draws(network: Network, table: Table, draws: Draws) -> np.ndarray:
    """ln of a CPT, with axes (draw, *parents, child)."""
    fixed = logarithm(table.numbers) + (0 if table.log_likelihood is None else table.log_likelihood)
    logs = np.repeat(fixed.reshape(1, -1, fixed.shape[-1]), len(draws), axis=0)
    others = np.arange(logs.shape[1])
    block, listed = network.parameters.split(table)
    if block and block in draws.values:
        logs[:, block.positions] = logarithm(draws.values[block])
        others[block.positions] = -1
    if drawn := {position: row for position, row in listed.items() if isinstance(row, Draw)}:
        values = [draws.values[row.parameter] for row in drawn.values()]
        starts = np.cumsum([0, *(each.shape[1] for each in values[:-1])])
        places = starts[:, None] + np.array([row.order for row in drawn.values()])
        logs[:, list(drawn)] = logarithm(np.concatenate(values, axis=1)[:, places])
        others[list(drawn)] = -1
    for row, positions in uncertain_rows(table, others):
        logs[:, positions] = log_row(network, row, table.child, draws.values, {})[..., None, :]
    return logs.reshape(len(draws), *fixed.shape)


def support_varies(network: Network) -> bool:
    """Whether evidence might be impossible at some values of the parameters, and yet possible at others."""
    expressions = [s.expression for s in network.conditionals.values() if isinstance(s, Definition)]
    for table in network.tables:
        for row in network.parameters.split(table)[1].values():
            if isinstance(row, Named):
                # A state's share of a named distribution may underflow.
                measured = network.variables[table.child].measured
                if components_of(*(filter(None, support(row)) if measured else row.arguments)):
                    return True
            if not isinstance(row, Draw):
                expressions += expressions_of(row)
    steps = (
        part
        for expression in expressions
        for part in walk(expression)
        if isinstance(part, Operation) and part.operator in (*TESTS, "min", "max")
    )
    discrete = (network.parameters[name].domain for name in parameters_of(network, expressions))
    return any(discrete) or bool(components_of(*steps))
