"""Definitions, such as `Total = A + B`: deterministic variables, whose states are inferred from their expressions."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ddcompile.language import syntax
from ddcompile.language.algebra import is_test
from ddcompile.language.declarations import Defined, declared_twice
from ddcompile.language.names import TRUTHS, Names, NeedsStates
from ddcompile.language.resolver import Resolver
from ddcompile.language.source import STATES, UNCERTAIN_ENTRIES
from ddcompile.language.values import check_defined, states_of
from ddcompile.model.checks import check_table_size, parents_first
from ddcompile.model.expressions import TESTS, ZERO, Expression, Value, uncompared_components, variables_of
from ddcompile.model.normals import slopes_of
from ddcompile.model.statements import Definition, Named, Table
from ddcompile.model.variables import State, Variable


def define(definitions: Defined, names: Names) -> dict[str, Definition | Table]:
    """Resolves each definition once those that it mentions have their states."""
    done: dict[str, Definition | Table] = {}
    waiting: dict[str, list[tuple[int, int, str]]] = {}
    # Those that failed least go first, so a sum of many later definitions is not retried for each of them.
    ready = [(0, order, name) for order, name in enumerate(definitions)]
    while ready:
        failures, order, name = heapq.heappop(ready)
        statement, resolver = definitions[name]
        try:
            _refuse_named_states(resolver, statement.expression)
            expression = resolver.expression(statement.expression)
        except NeedsStates as needs:
            waiting.setdefault(needs.variable, []).append((failures + 1, order, name))
            continue
        real = _real_definition(resolver, name, statement, expression)
        if real is None:
            refuse_measured(names, variables_of(expression), "definition", statement.expression.at)
        if real is None and name not in names.pending:
            raise declared_twice(names, name, statement.at)
        states = () if real else _states(resolver, statement.expression, expression)
        names.variables[name] = Variable(name, states)
        names.pending.discard(name)
        done[name] = real or Definition(name, expression, names.source.locate(statement.at))
        for entry in waiting.pop(name, ()):
            heapq.heappush(ready, entry)
    # Whatever still waits is in or behind a cycle, which this reports.
    stuck = ((name, needed) for needed, entries in waiting.items() for _, _, name in entries)
    parents_first(
        {n: Definition(n, Value(needed), names.source.locate(definitions[n][0].at)) for n, needed in stuck}
    )
    return done


def _real_definition(
    resolver: Resolver, name: str, statement: syntax.Definition, expression: Expression
) -> Table | None:
    """One that is linear in real variables is a normal variable with no noise, and a row for each discrete case."""
    names, at = resolver.names, statement.at
    parents = variables_of(expression)
    reals = [p for p in parents if names.variables[p].measured and not names.variables[p].whole]
    if set(reals) <= names.inputs.keys() or names.variables[name].whole:
        return None
    if slopes_of(expression, set(reals) - names.inputs.keys()) is None:
        return None
    where, shape = names.source.locate(at), [names.variables[parent].size for parent in parents]
    names.source.spend(UNCERTAIN_ENTRIES, check_table_size((*parents, name), shape, where), at)
    rows = {}
    for position, states in enumerate(np.ndindex(*shape)):
        given = {p: state for p, state in zip(parents, states, strict=True) if names.variables[p].states}
        mean = replace(resolver, picked=given).expression(statement.expression) if given else expression
        rows[position] = Named("normal", (mean, ZERO))
    names.measured |= {name}
    return Table(name, parents, np.full((*shape, 1), np.nan), rows, where)


def refuse_measured(names: Names, read: Sequence[str], statement: str, at: int) -> None:
    for name in read:
        if name in names.measured:
            advice = "name the formula with let" if statement == "definition" else "put it in a row"
            message = (
                f"a {statement} cannot read the measured variable {name}; {advice}, "
                f"or put {name} on a grid, as in: variable {name} in -5..5 step 0.1"
            )
            raise names.source.error(message, at)


def _refuse_named_states(resolver: Resolver, node: syntax.Node) -> None:
    """Explains `Level = low if ... else high`, which would otherwise be just an unknown name."""
    if isinstance(node, syntax.Apply) and node.operator == "if":
        branches = [
            part for part in node.operands[1:] if isinstance(part, syntax.Reference) and not part.indices
        ]
        keys = [resolver.key(branch) for branch in branches]
        if len(keys) == 2 and not any(
            key in resolver.names or key in resolver.scope or key in TRUTHS for key in keys
        ):
            message = (
                f"unknown name {keys[0]!r}; a definition gives a number or a test, so for named states "
                "declare the variable and give it a table of ones and zeros"
            )
            raise resolver.names.source.error(message, branches[0].at)


def written_as_test(resolver: Resolver, node: syntax.Node) -> bool:
    """Whether this is a test, which folding may since have turned into a plain 0 or 1."""
    match node:
        case syntax.Apply(operator="if", operands=(_, *branches)):
            return all(written_as_test(resolver, branch) for branch in branches)
        case syntax.Apply():
            return node.operator in TESTS
        case syntax.Call():
            return node.name in ("any", "all")
        case syntax.Reference(name=name, indices=()):
            if (macro := resolver.names.macros.get(resolver.key(node))) is not None:
                return written_as_test(Resolver(resolver.names, macro.scope), macro.node)
            return name in TRUTHS and name not in resolver.names and name not in resolver.scope
    return False


def _states(resolver: Resolver, node: syntax.Node, expression: Expression) -> tuple[State, ...]:
    names = resolver.names
    for component in uncompared_components(expression):
        message = f"a definition may use {component} only inside a comparison, such as {component} > 0.5"
        raise names.source.error(message, node.at)
    # A sum of just one test is still a count.
    picks = isinstance(node, syntax.Reference) or (isinstance(node, syntax.Apply) and node.operator == "if")
    if written_as_test(resolver, node) or (picks and is_test(expression, names.variables)):
        check_defined(expression, names.variables)
        return (False, True)
    states = states_of(expression, names.variables)
    if not states:
        raise names.source.error("this is undefined for every state of its variables", node.at)
    names.source.spend(STATES, len(states), node.at)
    return states
