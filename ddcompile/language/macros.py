"""The lets that name a formula, a list or a row. They are macros: each use expands to what was written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ddcompile.errors import listing
from ddcompile.families.named import ARGUMENTS
from ddcompile.language import syntax
from ddcompile.language.functions import is_list, resolve_list
from ddcompile.language.names import Names, NeedsStates, as_written, numbered_components
from ddcompile.language.source import MAX_NESTING, TERMS
from ddcompile.model.expressions import (
    Component,
    Expression,
    Number,
    Operation,
    at_states,
    components_of,
    substituted,
    variables_of,
)

if TYPE_CHECKING:
    from ddcompile.language.resolver import Resolver


def is_row(node: syntax.Node) -> bool:
    """Whether this is written as a whole row, rather than as one value."""
    match node:
        case syntax.Apply(operator="if", operands=(_, *branches)):
            return any(is_row(branch) for branch in branches)
        case syntax.Call(name=name) if name in ARGUMENTS or name in ("bernoulli", "dirichlet"):
            return True
    return is_list(node)


@contextlib.contextmanager
def expanded(resolver: Resolver, name: str, at: int) -> Iterator[tuple[Resolver, syntax.Node]]:
    """What a let stands for, and the resolver to read it with."""
    names = resolver.names
    stack = names.expanding
    if name in stack:
        cycle = list(map(as_written, [*stack[stack.index(name) :], name]))
        raise names.source.error(f"{cycle[0]} depends on itself: {listing(cycle)}", names.macros[name].at)
    if sum(names.macros[each].node.depth + 1 for each in stack) > MAX_NESTING:
        raise names.source.too_deep(at)
    stack.append(name)
    try:
        yield replace(resolver, scope=names.macros[name].scope), names.macros[name].node
    finally:
        stack.pop()


def value(resolver: Resolver, name: str, at: int) -> Expression:
    """The value of a let, or of an entry of one that is a list."""
    names = resolver.names
    found = names.formulas.get(name)
    if found is None or resolver.picked or (resolver.parents is not None and variables_of(found)):
        if name not in names.macros:
            return entry(resolver, name, at) or _counted(
                names, _at_chosen(resolver, names.formulas[name], at), at
            )
        if is_row(names.macros[name].node):
            shown = as_written(name)
            hint = f"; one entry is written {shown}[1]" if is_list(names.macros[name].node) else ""
            raise names.source.error(f"{shown} is a whole row, and one value is needed here{hint}", at)
        with expanded(resolver, name, at) as (inner, node):
            found = inner.expression(node)
    return _counted(names, found, at)


def _at_chosen(resolver: Resolver, formula: Expression, at: int) -> Expression:
    """A finished network's formula, whose text is gone, at the states that are chosen."""
    domains = (resolver.discrete(name, at) for name in (*variables_of(formula), *components_of(formula)))
    chosen = {each.name: state for each in domains if each and (state := resolver.chosen(each)) is not None}
    parameters = resolver.names.parameters
    constants: dict[Expression, Expression] = {
        Component(name): Number(float(parameters[name].values[state]))
        for name, state in chosen.items()
        if name in parameters
    }
    return at_states(substituted(formula, constants), resolver.names.variables, chosen)


def entry(resolver: Resolver, name: str, at: int) -> Expression | None:
    """The value of `stem[k]`, if `stem` is a let that names a list."""
    stem = name.rpartition("[")[0]
    macro = resolver.names.macros.get(stem)
    if macro is None or not is_list(macro.node):
        return None
    found = _entries(resolver, stem, at).get(name)
    return found and _counted(resolver.names, found, at)


def _entries(resolver: Resolver, name: str, at: int) -> dict[str, Expression]:
    with expanded(resolver, name, at) as (inner, node):
        values = resolve_list(inner, node)
    return dict(zip(numbered_components(name, len(values)), values, strict=True))


def _counted(names: Names, expression: Expression, at: int) -> Expression:
    """Counts a use against the limits, since a few short lets can stand for a huge or a deep formula."""
    level = [expression]
    for _ in range(MAX_NESTING):
        names.source.spend(TERMS, len(level), at)
        if not (level := [o for part in level if isinstance(part, Operation) for o in part.operands]):
            return expression
    raise names.source.too_deep(at)


def resolve_all(resolver: Resolver) -> None:
    """Fills in the formulas, but for those that wait for a definition."""
    names = resolver.names
    for name, macro in names.macros.items():
        with contextlib.suppress(NeedsStates):
            if is_list(macro.node):
                if f"{name}[1]" not in names.formulas:
                    for key, found in _entries(resolver, name, macro.at).items():
                        names.claim(key, macro.at)
                        names.formulas[key] = _counted(names, found, macro.at)
            elif name not in names.formulas and not is_row(macro.node):
                names.formulas[name] = value(resolver, name, macro.at)


def public(names: Names) -> dict[str, Expression]:
    """The formulas that queries may name."""
    return {name: formula for name, formula in names.formulas.items() if as_written(name) == name}
