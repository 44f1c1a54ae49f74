"""Reads a whole model or a query: the order of the stages, and the checks that span statements."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ddcompile.errors import ModelError
from ddcompile.language import gaussians, macros, steps, syntax
from ddcompile.language.conditionals import ConditionalBuilder
from ddcompile.language.decisions import with_decisions
from ddcompile.language.declarations import Defined, declare
from ddcompile.language.definitions import define
from ddcompile.language.formula_checks import FormulaChecker
from ddcompile.language.loops import Scoped, unroll
from ddcompile.language.names import Names, NeedsStates
from ddcompile.language.parser import parse_query, parse_statements
from ddcompile.language.priors import resolve_priors
from ddcompile.language.resolver import Resolver
from ddcompile.language.source import Source
from ddcompile.language.undirected import check_normaliser, undirected_statements
from ddcompile.language.values import check_defined
from ddcompile.model.checks import parents_first
from ddcompile.model.expressions import Expression, components_of, variables_of
from ddcompile.model.network import Network
from ddcompile.model.statements import Conditional, Constraint, Definition, Input

Headers = dict[str, tuple[syntax.Distribution, Resolver, int]]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A long model makes millions of objects and no garbage; looking for some takes a third of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collector_paused()
def parse_network(text: str, file: str = "<text>", let: Mapping[str, float] | None = None) -> Network:
    """The model that a text describes. `file` names it in errors, and `let` overrides its constants."""
    names = Names(Source(text, file))
    written = parse_statements(names.source)
    statements = unroll(written, names, let or {})
    if not names.open_starts:
        return _whole_model(statements, names)
    start, first = steps.latest_start(statements, names), min(names.open_starts)
    last = start + 1
    while last - first <= steps.MOST_STEPS_READ:
        names = Names(Source(text, file))
        statements = steps.up_to(last, unroll(written, names, let or {}, last), names)
        if network := steps.with_loop(_whole_model(statements, names), names, start):
            return network
        last += last - first
    message = (
        f"the steps must all be alike within the limit of {steps.MOST_STEPS_READ:,} steps from the first"
    )
    raise names.source.error(message, names.open_at)


def _whole_model(statements: Sequence[Scoped], names: Names) -> Network:
    definitions = declare(statements, names)
    if names.loop:
        steps.extend_back(names)
    if (
        not names.variables
        and not names.parameters
        and not any(isinstance(s, syntax.Factor) for s, _ in statements)
    ):
        macros.resolve_all(Resolver(names))
        raise names.source.error(
            "the model is empty: expected a statement such as 'variable Rain in {no, yes}'", 0
        )
    network = read_statements(statements, names, definitions=definitions)
    parents_first(network.conditionals)
    network = with_decisions(replace(network, constants=names.top_level), statements, names)
    _check_forward_references(names)
    _check_structure(network, statements, names)
    return network


def read_statements(
    statements: Sequence[Scoped],
    names: Names,
    known: Sequence[Constraint] = (),
    definitions: Defined | None = None,
) -> Network:
    """The statements about names that are declared. `known` constraints on the parameters hold too."""
    definitions = definitions or {}
    real = gaussians.is_gaussian(statements, names)
    try:
        headers = _headers(statements, definitions, names)
        if not real:
            return _general_network(statements, headers, definitions, names, known)
        conditionals = _gaussians(headers, definitions, names)
        return Network(names.variables, conditionals, formulas=macros.public(names))
    except NeedsStates as needs:
        message = f"this must be a constant, but it depends on {needs.variable}"
        raise names.source.error(message, needs.at) from None


def parse_expression(text: str, network: Network) -> Expression:
    """An expression over a network's variables, parameters and lets."""
    names = Names.of(network, Source(text, "<query>"))
    node = parse_query(names.source)
    try:
        expression = Resolver(names).expression(node)
    except ModelError:  # Any other meaning of a name comes before a constant's.
        if not (constants := {name: x for name, x in network.constants.items() if name not in names}):
            raise
        expression = Resolver(names, constants).expression(node)
    _check_forward_references(names)
    FormulaChecker(names, ()).check_comparisons(expression)
    if not network.gaussian:
        check_defined(expression, network.variables)
    return expression


def _headers(statements: Sequence[Scoped], definitions: Defined, names: Names) -> Headers:
    """Each variable's distribution statement. Its parents go into the namespace, for `P(...)`."""
    headers: Headers = {}
    for statement, scope in statements:
        if isinstance(statement, syntax.Distribution):
            resolver = Resolver(names, scope)
            children = resolver.distinct_variables(statement.children)
            parents = resolver.distinct_variables(statement.parents)
            for child, reference in zip(children, statement.children, strict=True):
                if child in names.inputs:
                    message = f"{child} is {names.input_kind(child)}, so it has no distribution; only a variable has"
                    raise names.source.error(message, reference.at)
                if child in headers or child in definitions:
                    kind, earlier = (
                        ("distribution", headers) if child in headers else ("definition", definitions)
                    )
                    line = names.source.locate(earlier[child][0].at).line
                    raise names.source.error(f"{child} already has a {kind}, on line {line}", reference.at)
                headers[child] = (statement, resolver, reference.at)
                names.parents[child] = parents
    return headers


def _gaussians(headers: Headers, definitions: Defined, names: Names) -> dict[str, Conditional]:
    names.pending.clear()
    macros.resolve_all(Resolver(names))
    found = {
        c: gaussians.normal(resolver, c, names.parents[c], s.rows, at)
        for c, (s, resolver, at) in headers.items()
    }
    found |= {c: gaussians.exact(resolver, c, statement) for c, (statement, resolver) in definitions.items()}
    return {name: found[name] for name in names.variables if name in found}


def _general_network(
    statements: Sequence[Scoped],
    headers: Headers,
    definitions: Defined,
    names: Names,
    known: Sequence[Constraint],
) -> Network:
    """Any network that is not linear Gaussian. Lets and definitions may use each other, so lets get two passes."""
    macros.resolve_all(Resolver(names))
    defined = define(definitions, names)
    macros.resolve_all(Resolver(names))
    resolve_priors(statements, names)
    builder = ConditionalBuilder(names)
    conditionals: dict[str, Conditional] = {}
    for child in names.variables:
        if child in headers:
            statement, resolver, at = headers[child]
            conditionals[child] = builder.build(resolver, statement, child, at)
        elif child in defined:
            conditionals[child] = defined[child]
        elif child in names.inputs:
            conditionals[child] = Input(child, names.source.locate(names.inputs[child]))
    factors, features, constraints = undirected_statements(statements, names)
    builder.size_parameters()
    builder.check_names()
    _check_forward_references(names)
    known = [
        each for each in known if all(map(names.components.__contains__, components_of(each.expression)))
    ]
    checker = FormulaChecker(
        names, [constraint for constraint in (*known, *constraints) if components_of(constraint.expression)]
    )
    checker.check_priors()
    checker.check_constraints()
    checker.check_comparisons(*names.formulas.values())
    for definition in defined.values() if names.parameters else ():
        if isinstance(definition, Definition):
            checker.check_definition(definition.expression)
    conditionals |= {table.child: table for table in builder.finish(checker)}
    return Network(
        names.variables,
        conditionals,
        names.parameters,
        factors,
        features,
        constraints,
        formulas=macros.public(names),
    )


def _check_forward_references(names: Names) -> None:
    for name, at in names.forward_references.items():
        if name not in names.components:
            raise names.unknown(name, at, {})


def _check_structure(network: Network, statements: Sequence[Scoped], names: Names) -> None:
    """No variable without a source of weight, and no normaliser that depends on a parameter or a case."""
    placed = {name for factor in network.factors for name in factor.scope}
    placed.update(network.conditionals, variables_of(*(feature.expression for feature in network.features)))
    later_first = statements[::-1] if names.loop else statements
    for statement, scope in later_first if len(placed) < len(network.variables) else ():
        for reference in statement.names if isinstance(statement, syntax.Declaration) else ():
            if (name := Resolver(names, scope).key(reference)) not in placed:
                message = f"{name} has no distribution: it needs one, or a place in a factor or feature"
                raise names.source.error(steps.no_distribution(name, names) or message, reference.at)
    check_normaliser(network)
