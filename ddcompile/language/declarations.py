"""Fills the namespace: variables, named parameters, and definitions with the states that they can take."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ddcompile.errors import ModelError
from ddcompile.language import syntax
from ddcompile.language.algebra import is_test
from ddcompile.language.bins import resolve_bins
from ddcompile.language.loops import Scoped
from ddcompile.language.names import TRUTHS, Names, Undecided
from ddcompile.language.priors import declare_parameter
from ddcompile.language.resolver import Resolver
from ddcompile.language.source import STATES, UNCERTAIN_ENTRIES
from ddcompile.language.values import check_defined, states_of
from ddcompile.model.checks import check_table_size, parents_first
from ddcompile.model.expressions import (
    TESTS,
    ZERO,
    Expression,
    Value,
    uncompared_components,
    variables_of,
)
from ddcompile.model.normals import slopes_of
from ddcompile.model.statements import Definition, Named, Table
from ddcompile.model.variables import State, Variable

# A variable's fields after its name.
Domain = tuple[tuple[State, ...], float | None, tuple[float, ...] | None, bool]
Defined = dict[str, tuple[syntax.Definition, Resolver]]


def declare(statements: Sequence[Scoped], names: Names) -> Defined:
    """Declares every name, and returns the definitions, whose states are still pending."""
    domains: dict[object, Domain] = {}
    definitions: Defined = {}
    defined_only: set[str] = set()
    for statement, scope in statements:
        resolver = Resolver(names, scope)
        if isinstance(statement, syntax.Declaration):
            domain = _domain(resolver, statement.domain, domains)
            for reference in statement.names:
                name = resolver.key(reference)
                if name in defined_only:
                    defined_only.remove(name)
                else:
                    names.claim(name, reference.at)
                names.variables[name] = Variable(name, *domain)
                if statement.input:
                    names.inputs[name] = reference.at
                if statement.known is not None:
                    names.decisions.add(name)
        elif isinstance(statement, syntax.Utility) and statement.name:
            names.claim(name := resolver.key(statement.name), statement.name.at)
            names.utilities.add(name)
        elif isinstance(statement, syntax.Definition):
            name = resolver.key(statement.name)
            if name in definitions or name not in names.variables:
                names.claim(name, statement.at)
                names.variables[name] = Variable(name, ())
                defined_only.add(name)
            definitions[name] = (statement, resolver)
        elif isinstance(statement, syntax.Prior):
            stated = _domain(resolver, statement.domain, domains) if statement.domain else None
            for reference in statement.names:
                name = resolver.key(reference)
                declare_parameter(resolver, name, stated and Variable(name, *stated), statement, reference.at)
    for name, (statement, _) in definitions.items():
        if name in names.inputs:
            raise names.source.error(
                f"{name} is {names.input_kind(name)}, so it has no definition", statement.at
            )
        if names.variables[name].states:
            raise _declared_twice(names, name, statement.at)
    names.pending = defined_only
    return definitions


def _declared_twice(names: Names, name: str, at: int) -> ModelError:
    message = f"a definition declares its variable and infers the states: remove 'variable {name} in ...'"
    return names.source.error(message, at)


def _domain(resolver: Resolver, node: syntax.Node, known: dict[object, Domain]) -> Domain:
    """A domain's states, step and edges. `known` lets the passes of a loop share one tuple of states."""
    source = resolver.names.source
    if isinstance(node, syntax.Range):
        key: object = (id(node), *map(resolver.scope.get, syntax.names_in(node)))
        if key not in known:
            values, step = resolver.range(node, STATES)
            if not values:
                raise source.error("this range is empty: it must run upward", node.at)
            if len(set(map(float, values))) < len(values):
                raise source.error("the numbers of this range are too close to tell apart", node.at)
            known[key] = (tuple(values), step, None, False)
    elif isinstance(node, syntax.States):
        key = id(node)
        if key not in known:
            seen: dict[State, syntax.Literal] = {}
            for item in node.items:
                if seen.setdefault(item.value, item) is not item:
                    raise source.error(f"the state {item.value!r} is listed twice", item.at)
            known[key] = (tuple(seen), None, None, False)
    elif isinstance(node, syntax.Call) and node.name == "bins":
        states, edges = resolve_bins(resolver, node)
        return states, None, edges, False
    elif node in (syntax.Reference(0, 0, "real"), syntax.Reference(0, 0, "count")):
        return (), None, None, node.name == "count"  # type: ignore[attr-defined]
    else:
        raise source.error(
            "expected a domain: {no, yes}, 1..6, 0..1 step 0.1, bins(0, 18, inf), real or count", node.at
        )
    return known[key]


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
        except Undecided as undecided:
            waiting.setdefault(undecided.variable, []).append((failures + 1, order, name))
            continue
        real = _real_definition(resolver, name, statement, expression)
        if real is None:
            refuse_measured(names, variables_of(expression), "definition", statement.expression.at)
        if real is None and name not in names.pending:
            raise _declared_twice(names, name, statement.at)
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
