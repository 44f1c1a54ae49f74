"""Reads a whole model or a query: the order of the stages, and the checks that span statements."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ddcompile.errors import ModelError
from ddcompile.language import gaussians, macros, steps, syntax
from ddcompile.language.algebra import is_test
from ddcompile.language.conditionals import Conditionals
from ddcompile.language.decisions import with_decisions
from ddcompile.language.declarations import Defined, declare, define, refuse_measured, written_as_test
from ddcompile.language.loops import Scoped, unroll
from ddcompile.language.names import Names, Undecided
from ddcompile.language.parser import parse_query, parse_statements
from ddcompile.language.priors import resolve_priors
from ddcompile.language.probing import Prober
from ddcompile.language.resolver import Resolver
from ddcompile.language.sharing import Sharing
from ddcompile.language.source import Source
from ddcompile.language.tables import factor_weights, parameter_in
from ddcompile.language.values import can_hold, check_defined
from ddcompile.model.checks import parents_first
from ddcompile.model.dependences import parameters_used
from ddcompile.model.expressions import Expression, Number, components_of, variables_of
from ddcompile.model.network import Network
from ddcompile.model.statements import Conditional, Constraint, Definition, Factor, Feature, Input
from ddcompile.model.variables import Variable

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
    network = with_decisions(
        replace(network, constants=names.top_level), statements, names, _distinct_variables
    )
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
    except Undecided as undecided:
        message = f"this must be a constant, but it depends on {undecided.variable}"
        raise names.source.error(message, undecided.at) from None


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
    Prober(names, ()).check_comparisons(expression)
    if not network.gaussian:
        check_defined(expression, network.variables)
    return expression


def _distinct_variables(resolver: Resolver, references: Sequence[syntax.Reference]) -> tuple[str, ...]:
    found: dict[str, None] = {}
    for reference in references:
        name = resolver.key(reference)
        if name not in resolver.names.variables:
            resolver.variable(reference)
        if name in found:
            raise resolver.names.source.error(f"{name} is listed twice", reference.at)
        found[name] = None
    return tuple(found)


def _headers(statements: Sequence[Scoped], definitions: Defined, names: Names) -> Headers:
    """Each variable's distribution statement. Its parents go into the namespace, for `P(...)`."""
    headers: Headers = {}
    for statement, scope in statements:
        if isinstance(statement, syntax.Distribution):
            resolver = Resolver(names, scope)
            children = _distinct_variables(resolver, statement.children)
            parents = _distinct_variables(resolver, statement.parents)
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
    _check_forward_references(names)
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
    builder = Conditionals(names)
    conditionals: dict[str, Conditional] = {}
    for child in names.variables:
        if child in headers:
            statement, resolver, at = headers[child]
            conditionals[child] = builder.build(resolver, statement, child, at)
        elif child in defined:
            conditionals[child] = defined[child]
        elif child in names.inputs:
            conditionals[child] = Input(child, names.source.locate(names.inputs[child]))
    factors, features, constraints = _undirected(statements, names)
    builder.size_parameters()
    builder.check_names()
    _check_forward_references(names)
    known = [
        each for each in known if all(map(names.components.__contains__, components_of(each.expression)))
    ]
    prober = Prober(
        names, [constraint for constraint in (*known, *constraints) if components_of(constraint.expression)]
    )
    prober.check_priors()
    prober.check_constraints()
    prober.check_comparisons(*names.formulas.values())
    for definition in defined.values() if names.parameters else ():
        if isinstance(definition, Definition):
            prober.check_definition(definition.expression)
    conditionals |= {table.child: table for table in builder.finish(prober)}
    return Network(
        names.variables,
        conditionals,
        names.parameters,
        factors,
        features,
        constraints,
        formulas=macros.public(names),
    )


def _undirected(
    statements: Sequence[Scoped], names: Names
) -> tuple[tuple[Factor, ...], tuple[Feature, ...], tuple[Constraint, ...]]:
    source, sharing = names.source, Sharing(names)
    factors, features, constraints = [], [], []
    weights: dict[object, np.ndarray] = {}
    for statement, scope in statements:
        if isinstance(statement, syntax.Factor):
            resolver = Resolver(names, scope)
            members = _distinct_variables(resolver, statement.scope)
            refuse_measured(names, members, "factor", statement.at)
            variables: list[Variable] = [names.variables[member] for member in members]
            key = sharing.key(statement, scope, variables)
            if key not in weights:
                weights[key] = factor_weights(resolver, variables, statement.rows, statement.at)
            factors.append(Factor(members, weights[key], source.locate(statement.at)))
        elif isinstance(statement, syntax.Feature):
            features.append(_feature(Resolver(names, scope), statement))
        elif isinstance(statement, syntax.Constraint):
            constraint = _constraint(Resolver(names, scope), statement)
            if not isinstance(constraint.expression, Number):
                constraints.append(constraint)
    return tuple(factors), tuple(features), tuple(constraints)


def _feature(resolver: Resolver, statement: syntax.Feature) -> Feature:
    source = resolver.names.source
    expression = resolver.expression(statement.expression)
    for node, value in (
        (statement.expression, expression),
        (statement.weight, resolver.expression(statement.weight)),
    ):
        if components := components_of(value):
            raise source.error(parameter_in("feature", f"the parameter {components[0]}"), node.at)
    if resolver.names.measured:
        refuse_measured(resolver.names, variables_of(expression), "feature", statement.at)
    check_defined(expression, resolver.names.variables)
    return Feature(expression, resolver.constant(statement.weight, "a weight"), source.locate(statement.at))


def _constraint(resolver: Resolver, statement: syntax.Constraint) -> Constraint:
    names, at = resolver.names, statement.at
    expression = resolver.expression(statement.expression)
    if not written_as_test(resolver, statement.expression) and not is_test(expression, names.variables):
        raise names.source.error("a constraint must be a test, such as a < b or Rain == yes", at)
    refuse_measured(names, variables_of(expression), "constraint", at)
    components = components_of(expression)
    if components and variables_of(expression):
        raise names.source.error(parameter_in("constraint", f"the parameter {components[0]}"), at)
    if not components and not can_hold(expression, names.variables):
        raise names.source.error("nothing satisfies this constraint", at)
    return Constraint(expression, names.source.locate(at))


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


def check_normaliser(network: Network) -> None:
    """Refuses a factor, feature or constraint on variables whose distributions depend on a parameter."""
    if not (network.parameters or network.requirements) or not network.undirected_scopes:
        return
    causes: dict[str, str] = {}
    for name in parents_first(network.conditionals):
        direct = parameters_used(network, network.conditionals[name]) if name in network.conditionals else ()
        inherited = (causes[parent] for parent in network.parents(name) if parent in causes)
        for cause in itertools.islice(itertools.chain(direct, inherited), 1):
            causes[name] = cause
    undirected: list[Factor | Feature | Constraint] = [
        *network.factors,
        *network.features,
        *network.constraints,
    ]
    for item in undirected:
        for name in item.scope if isinstance(item, Factor) else variables_of(item.expression):
            kind = type(item).__name__.lower()
            for given in network.requirements.get(name, ()):
                what = "input" if given in network.inputs else "measured variable"
                what = "decision" if given in network.decisions else what
                through = "" if given == name else f", through {name}"
                message = (
                    f"the normaliser of this {kind} would depend on the {what} {given}{through}; "
                    "write a conditional table instead"
                )
                raise ModelError(message, item.where)
            if name in causes:
                raise ModelError(
                    parameter_in(kind, f"the parameter {causes[name]}, through {name}"), item.where
                )
