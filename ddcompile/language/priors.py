"""Named parameters. Their names are declared first, so that a prior may use any other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ddcompile.errors import listing, suggestion
from ddcompile.families.named import ARGUMENTS, COUNTS
from ddcompile.language import syntax
from ddcompile.language.functions import keywords, listed_names
from ddcompile.language.loops import Scoped
from ddcompile.language.names import Names, check_resolution, numbered_components
from ddcompile.language.resolver import Resolver
from ddcompile.language.rows import (
    WrittenPrior,
    check_prior_argument,
    entries_of,
    resolve_named,
    resolve_prior,
    resolve_row,
)
from ddcompile.language.tables import constant_row
from ddcompile.model.expressions import Number, components_of
from ddcompile.model.rows import expressions_of
from ddcompile.model.statements import Draw, FormulaRow, Parameter
from ddcompile.model.variables import Variable

_PRIORS = ("dirichlet", *sorted(ARGUMENTS.keys() - COUNTS))


def declare_parameter(
    resolver: Resolver, name: str, domain: Variable | None, statement: syntax.Prior, at: int
) -> None:
    """Declares a parameter and its components, without its prior."""
    names, call = resolver.names, statement.content
    components: tuple[str | None, ...] = (name,)
    if domain is None or domain.measured:
        if not isinstance(call, syntax.Call) or call.name not in _PRIORS or (domain and domain.whole):
            raise names.source.error(_not_a_prior(name, call, domain), call.at)
        domain = None
        if call.name == "beta":
            components = (name, None)
        elif call.name == "dirichlet":
            components = _components(resolver, name, call)
    # The writer declares a row's parameter this way when an intervention has taken its row away.
    inline = name.startswith("P(")
    where = names.source.locate(call.at)
    names.add_parameter(Parameter(name, (), components, None, inline, where, domain=domain), at)


def _not_a_prior(name: str, node: syntax.Node, domain: Variable | None) -> str:
    written = node.name if isinstance(node, syntax.Call | syntax.Reference) else ""
    if written in COUNTS or written in ("uniform", "bernoulli", "softmax") or (domain and domain.whole):
        continuous = ", and a continuous one is written uniform(low, high)" * (written == "uniform")
        return f"a discrete parameter needs finitely many states, as in: parameter {name} in 0..20 ~ ...{continuous}"
    hint = suggestion(written, _PRIORS) if written not in ("", *_PRIORS) else ""
    others = listing([prior for prior in _PRIORS if prior not in ("dirichlet", "beta")])
    return f"a parameter's prior is dirichlet(...) or beta(a, b), or else one of {others}{hint}"


def _components(resolver: Resolver, name: str, call: syntax.Call) -> tuple[str, ...]:
    """Of a Dirichlet. There are none yet if its uses are to say how many."""
    length = sum(1 for _ in resolver.items(call.arguments))
    listed = keywords(resolver, call, ("resolution", "names")).get("names")
    if listed is None:
        if length == 1:
            resolver.names.unsized.add(name)
        return numbered_components(name, length) if length > 1 else ()
    components = listed_names(resolver, listed)
    if not components or length not in (1, len(components)) or name in components:
        raise resolver.names.source.error(
            "names takes a list with one new name for each pseudo-count", listed.at
        )
    return components


def resolve_priors(statements: Sequence[Scoped], names: Names) -> None:
    """Gives each declared parameter its prior. A discrete one's may size a Dirichlet, so those come last."""
    written = [(s, Resolver(names, scope)) for s, scope in statements if isinstance(s, syntax.Prior)]
    declared = [(resolver, s.content, resolver.key(name)) for s, resolver in written for name in s.names]
    for resolver, node, name in sorted(declared, key=lambda entry: names.domain(entry[2]) is not None):
        names.parameters.add(_with_prior(resolver, names.parameters[name], node))


def _with_prior(resolver: Resolver, parameter: Parameter, node: syntax.Node) -> Parameter:
    if parameter.domain is not None:
        return replace(parameter, prior=_discrete_prior(resolver, node, parameter.domain))
    assert isinstance(node, syntax.Call)
    if node.name not in ("dirichlet", "beta"):
        named = resolve_named(resolver, node)
        for argument in named.arguments:
            check_prior_argument(resolver, argument, node.at)
        return replace(parameter, prior=named)
    written = resolve_prior(resolver, node, ("names",) * (node.name == "dirichlet"))
    pseudo_counts, prior = written.sized(len(parameter.components) or 1)
    parameter = replace(parameter, pseudo_counts=pseudo_counts, prior=prior, resolution=written.resolution)
    check_resolution(parameter)
    return parameter


def _discrete_prior(resolver: Resolver, node: syntax.Node, domain: Variable) -> FormulaRow:
    source = resolver.names.source
    row = resolve_row(resolver, node, domain)
    if isinstance(row, WrittenPrior):
        message = f"name it first: parameter shares ~ dirichlet(1); parameter {domain.name} in ... ~ shares"
        raise source.error(message, node.at)
    if not isinstance(row, Draw):
        for expression in expressions_of(row):
            check_prior_argument(resolver, expression, node.at)
        if not components_of(*expressions_of(row)):
            return FormulaRow(tuple(map(Number, constant_row(resolver, row, domain, node.at).tolist())))
    if (entries := entries_of(resolver, row, domain)) is None:
        message = (
            "a named distribution on a discrete parameter takes constants; "
            "for a prior that uses parameters, write a list, bernoulli(...) or softmax(...), as in this "
            "truncated Poisson: softmax(k * log(rate) - sum(log(j) for j in 1..k) for k in 0..99)"
        )
        raise source.error(message, node.at)
    return FormulaRow(entries)
