"""A network with an open loop, as an ordinary network of any number of steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ddcompile.errors import ModelError
from ddcompile.model.expressions import Expression, Is, Same, Value, map_operands, variables_of
from ddcompile.model.loop import OpenLoop
from ddcompile.model.network import Network
from ddcompile.model.rows import mapped_row
from ddcompile.model.statements import Conditional, Decision, Definition, Draw, Input, Table

MOST_UNROLLED = 2_000_000  # variables; each takes about a kilobyte

Rename = Callable[[str], str]


def renamed_expression(expression: Expression, rename: Rename) -> Expression:
    match expression:
        case Value(name):
            return Value(rename(name))
        case Is(name, state):
            return Is(rename(name), state)
        case Same(left, right):
            return Same(rename(left), rename(right))
    return map_operands(expression, lambda operand: renamed_expression(operand, rename))


def renamed(network: Network, conditional: Conditional, rename: Rename) -> Conditional:
    """One of the network's conditionals over other variables. Its arrays and parameters are shared."""
    child = rename(conditional.child)
    if isinstance(conditional, Decision):
        return replace(conditional, child=child, known=tuple(map(rename, conditional.known)))
    if isinstance(conditional, Input):
        return replace(conditional, child=child)
    if isinstance(conditional, Definition):
        return Definition(child, renamed_expression(conditional.expression, rename), conditional.where)
    parents = tuple(map(rename, conditional.parents))
    if isinstance(conditional, Table) and any(
        network.variables[name].measured for name in conditional.parents
    ):
        rows = {
            position: row
            if isinstance(row, Draw)
            else mapped_row(row, lambda each: renamed_expression(each, rename))
            for position, row in conditional.uncertain.items()
        }
        return replace(conditional, child=child, parents=parents, uncertain=rows)
    return replace(conditional, child=child, parents=parents)


def shift(loop: OpenLoop, steps: int) -> Rename:
    """What each name of the repeating slice is called so many steps later."""

    def rename(name: str) -> str:
        found = loop.locate(name)
        return found[0].at(found[1] + steps) if found else name

    return rename


def step_of(loop: OpenLoop, name: str) -> int:
    """What is outside the loop counts as part of the first step."""
    found = loop.locate(name)
    return found[1] if found else loop.first


def markov_order(network: Network) -> int:
    """The greatest lag: how many steps back the arcs into the repeating slice reach."""
    loop = network.loop
    assert loop is not None
    parents = (parent for each in loop.series for parent in network.parents(each.at(loop.last)))
    return max((loop.last - found[1] for found in map(loop.locate, parents) if found), default=0)


def flattened(network: Network) -> Network:
    """What evidence and tables name: each variable outside the loop, and each series without its step."""
    loop = network.loop
    assert loop is not None
    outside = {name: variable for name, variable in network.variables.items() if not loop.locate(name)}
    series = {}
    for name, each in loop.named.items():
        series[name] = last = replace(network.variables[each.at(loop.last)], name=name)
        # A definition's first steps may have states that the later ones lack.
        early = (network.variables[each.at(step)].states for step in range(each.first, loop.last))
        if more := {state for states in early if states != last.states for state in states}.difference(
            last.states
        ):
            series[name] = replace(last, states=tuple(sorted({*last.states, *more})))
    return Network(outside | series, {}, name=network.name)


def column_of(network: Network, name: str) -> str:
    """What a table calls a variable."""
    place = network.loop and network.loop.locate(name)
    return place[0].name if place else name


def variable_of_column(network: Network, column: str) -> str:
    """The variable that a table's column stands for. For a series, that is its repeating step."""
    loop = network.loop
    return loop.named[column].at(loop.last) if loop and column in loop.named else column


def unrolled(network: Network, steps: int) -> Network:
    """The first `steps` steps and all that is outside the loop. Variables come outside first, then step by step."""
    loop = network.loop
    assert loop is not None
    if steps * len(loop.series) > MOST_UNROLLED:
        raise ModelError(f"{steps:,} steps unroll to more than the limit of {MOST_UNROLLED:,} variables")
    variables = {name: variable for name, variable in network.variables.items() if not loop.locate(name)}
    conditionals = {name: each for name, each in network.conditionals.items() if name in variables}
    formulas = {name: each for name, each in network.formulas.items() if not loop.locate(name)}
    for step in range(loop.first, loop.first + steps):
        held = min(step, loop.last)
        rename = shift(loop, step - held)
        for series in (each for each in loop.series if step >= each.first):
            name, source = series.at(step), series.at(held)
            variable, conditional = network.variables[source], network.conditionals[source]
            variables[name] = replace(variable, name=name) if step > held else variable
            conditionals[name] = renamed(network, conditional, rename) if step > held else conditional
        for series in (each for each in loop.formulas if step >= each.first):
            formulas[series.at(step)] = renamed_expression(network.formulas[series.at(held)], rename)
    formulas = {
        n: each for n, each in formulas.items() if all(map(variables.__contains__, variables_of(each)))
    }
    return replace(network, variables=variables, conditionals=conditionals, formulas=formulas, loop=None)


def with_last_step(network: Network, last: int) -> Network:
    """The same model, whose repeating slice is this step."""
    loop = network.loop
    assert loop is not None
    return replace(unrolled(network, last - loop.first + 1), loop=replace(loop, last=last))


def integrable(network: Network) -> frozenset[str]:
    """The columns of real parents that a slice may hide: their children are normal, linear and in their step."""
    loop = network.loop
    assert loop is not None

    def step(name: str) -> int | None:
        return place[1] if (place := loop.locate(name)) else None

    within: set[str] = set()
    others: set[str] = set()
    for child in network.conditionals if network.linked else ():
        linear = network.normals[child].linear if child in network.normals else ()
        for parent in network.parents(child):
            local = parent in linear and step(parent) == step(child)
            (within if local else others).add(column_of(network, parent))
    return frozenset(within - others)
