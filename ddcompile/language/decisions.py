"""Reads what each decision knows, and the utilities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ddcompile.errors import ModelError
from ddcompile.language import syntax
from ddcompile.language.loops import Scoped
from ddcompile.language.names import Names
from ddcompile.language.resolver import Resolver
from ddcompile.language.tables import utility_rows
from ddcompile.language.values import check_defined
from ddcompile.model.decisions import decision_order
from ddcompile.model.expressions import Number, variables_of
from ddcompile.model.loop import OpenLoop
from ddcompile.model.network import Network
from ddcompile.model.statements import Decision, Utility


def with_decisions(network: Network, statements: Sequence[Scoped], names: Names) -> Network:
    """So far the decisions are plain inputs."""
    decisions, utilities = {}, []
    for statement, scope in statements:
        if isinstance(statement, syntax.Declaration) and statement.known is not None:
            resolver = Resolver(names, scope)
            known = resolver.distinct_variables(statement.known)
            for reference in statement.names:
                name = resolver.key(reference)
                if network.variables[name].measured:
                    message = "a decision needs a finite set of options, such as {no, yes} or 0..10 step 0.5"
                    raise names.source.error(message, statement.domain.at)
                decisions[name] = Decision(name, names.source.locate(reference.at), known)
        elif isinstance(statement, syntax.Utility):
            resolver = Resolver(names, scope)
            utilities.append(_utility(resolver, statement, resolver.distinct_variables(statement.scope)))
    if not decisions and not utilities:
        return network
    if names.loop:
        _check_first_step(names.loop, [*decisions.values(), *utilities])
    network = replace(network, conditionals={**network.conditionals, **decisions}, utilities=tuple(utilities))
    decision_order(network)
    return network


def _check_first_step(loop: OpenLoop, readers: Sequence[Decision | Utility]) -> None:
    """However few steps are unrolled, what these read must be there."""
    for reader in readers:
        for name in reader.known if isinstance(reader, Decision) else reader.parents:
            if (found := loop.locate(name)) and found[1] > loop.first:
                raise ModelError(
                    f"decisions and utilities need a fixed horizon to read {name}: give its loop an end, as in 1..10",
                    reader.where,
                )


def _utility(resolver: Resolver, statement: syntax.Utility, scope: tuple[str, ...]) -> Utility:
    names, at = resolver.names, statement.at
    name = resolver.key(statement.name) if statement.name else ""
    for measured in filter(names.measured.__contains__, scope):
        message = (
            f"{measured} is measured, so a table has no rows for it; write a formula: utility 2 * {measured}"
        )
        raise names.source.error(message, at)
    if scope:
        numbers, formula = utility_rows(
            resolver, [names.variables[each] for each in scope], statement.rows, at
        )
    else:
        numbers, formula = np.zeros(()), resolver.expression(statement.rows[0].content)
    if names.measured.isdisjoint(variables_of(formula)):
        check_defined(formula, names.variables)
    if isinstance(formula, Number):
        numbers, formula = np.asarray(numbers + formula.value), Number(0.0)
    return Utility(name, scope, numbers, formula, names.source.locate(at))
