"""Fills the symbol table with the variables and their domains, and the names of parameters and definitions."""

from __future__ import annotations

from collections.abc import Sequence

from ddcompile.errors import ModelError
from ddcompile.language import syntax
from ddcompile.language.bins import resolve_bins
from ddcompile.language.loops import Scoped
from ddcompile.language.names import Names
from ddcompile.language.priors import declare_parameter
from ddcompile.language.resolver import Resolver
from ddcompile.language.source import STATES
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
            raise declared_twice(names, name, statement.at)
    names.pending = defined_only
    return definitions


def declared_twice(names: Names, name: str, at: int) -> ModelError:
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
