"""Factors, features and constraints: the statements that have no direction, and so bring in a normaliser."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ddcompile.errors import ModelError
from ddcompile.language import syntax
from ddcompile.language.algebra import is_test
from ddcompile.language.definitions import refuse_measured, written_as_test
from ddcompile.language.loops import Scoped
from ddcompile.language.names import Names
from ddcompile.language.resolver import Resolver
from ddcompile.language.sharing import Sharing
from ddcompile.language.tables import factor_weights, parameter_in
from ddcompile.language.values import can_hold, check_defined
from ddcompile.model.checks import parents_first
from ddcompile.model.dependences import parameters_used
from ddcompile.model.expressions import Number, components_of, variables_of
from ddcompile.model.network import Network
from ddcompile.model.statements import Constraint, Factor, Feature
from ddcompile.model.variables import Variable


def undirected_statements(
    statements: Sequence[Scoped], names: Names
) -> tuple[tuple[Factor, ...], tuple[Feature, ...], tuple[Constraint, ...]]:
    source, sharing = names.source, Sharing(names)
    factors, features, constraints = [], [], []
    weights: dict[object, np.ndarray] = {}
    for statement, scope in statements:
        if isinstance(statement, syntax.Factor):
            resolver = Resolver(names, scope)
            members = resolver.distinct_variables(statement.scope)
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
