"""Ruling out the joint states of comparisons that no values of the parameters give.

A box's fractions are found for each level set apart, so `a < b`, `b < c` and `c < a` could otherwise all hold in it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ddcompile.compiler.factors import TableFactor, connected, union
from ddcompile.language.refuting import refuted
from ddcompile.model.expressions import Expression, Number, Operation, components_of, evaluate, map_operands
from ddcompile.model.statements import Parameter
from ddcompile.parameters.grid_lowering import GridLowering
from ddcompile.parameters.level_sets import Level

MOST_JOINT_STATES = 128  # that are checked; each may take a linear program
WITNESSES = 2048  # random values of the parameters, which show most joint states to be possible without one


def rule_out_contradictions(onto_grids: GridLowering) -> None:
    """Where level sets form a cycle through their sticks, add a factor that is zero for what cannot occur."""
    level_sets, network, graph = onto_grids.level_sets, onto_grids.network, onto_grids.graph
    axes = {
        function: onto_grids.symbols.axes(level_set.function)
        for function, level_set in level_sets.items()
        if not (level_set.partial or onto_grids.normal.can_tie(function))
    }
    for group in connected(axes.items()):
        # A function of one stick ties it to the constants, which count as one more node.
        links = [axes[function] + (-1,) * (len(axes[function]) == 1) for function in group]
        cyclic = sum(map(len, links)) >= len(links) + len(union(*links))
        with_fractions = sum(len(axes[function]) > 1 for function in group)
        scope = tuple(level_sets[function].variable for function in group)
        if cyclic and with_fractions > 1 and graph.entries(scope) <= MOST_JOINT_STATES:
            owners = union(network.components[name][0] for name in components_of(*group))
            possible = _possible_together(
                [(function, level_sets[function].levels) for function in group],
                [network.parameters[name] for name in owners],
            )
            if not possible.all():
                graph.add(TableFactor(scope, possible, source="comparisons"))


def _possible_together(
    level_sets: Sequence[tuple[Expression, Sequence[Level]]], parameters: Sequence[Parameter]
) -> np.ndarray:
    """For functions of components alone, 0 for each joint state that is proved impossible, and otherwise 1."""
    level_sets = [(_in_floats(expression), levels) for expression, levels in level_sets]
    random = np.random.default_rng(0)
    given: dict = {}
    for parameter in parameters:
        if not parameter.simplex:  # Values that its prior does not allow only prove less.
            given[parameter.name] = random.standard_cauchy(WITNESSES)
            continue
        draws = random.dirichlet(np.full(len(parameter.components), 0.5), WITNESSES)
        given |= dict(zip(parameter.components, draws.T, strict=True))
    possible = np.zeros([len(levels) + 1 for _, levels in level_sets])
    witnessed = [
        np.searchsorted([float(level.threshold) for level in levels], evaluate(function, {}, given))
        for function, levels in level_sets
    ]
    possible[tuple(witnessed)] = 1

    def tests(joint: Sequence[int]) -> Iterator[Expression]:
        for (expression, levels), state in zip(level_sets, joint, strict=True):
            if state > 0:
                yield Operation(">", (expression, Number(float(levels[state - 1].threshold))))
            if state < len(levels):
                yield Operation("<", (expression, Number(float(levels[state].threshold))))

    for joint in np.argwhere(possible == 0).tolist():
        possible[tuple(joint)] = not refuted(list(tests(joint)), parameters)
    return possible


def _in_floats(expression: Expression) -> Expression:
    if isinstance(expression, Number):
        return Number(float(expression.value))
    return map_operands(expression, _in_floats)
