"""The statements of a linear Gaussian network."""

from __future__ import annotations

from collections.abc import Sequence

from ddcompile.errors import listing
from ddcompile.language import syntax
from ddcompile.language.functions import bind
from ddcompile.language.loops import Scoped
from ddcompile.language.names import Names
from ddcompile.language.resolver import Resolver
from ddcompile.model.expressions import variables_of
from ddcompile.model.linear import linear_form
from ddcompile.model.statements import LinearGaussian


def is_gaussian(statements: Sequence[Scoped], names: Names) -> bool:
    """Whether the model has only real variables, each with one normal row or a definition, and nothing to learn."""
    declared = [variable for name, variable in names.variables.items() if name not in names.pending]
    if (
        not declared
        or names.parameters
        or names.inputs
        or any(each.states or each.whole for each in declared)
    ):
        return False
    return all(
        _is_normal(statement.rows[0])
        if isinstance(statement, syntax.Distribution)
        else isinstance(statement, syntax.Declaration | syntax.Definition)
        for statement, _ in statements
    )


def _is_normal(row: syntax.Row) -> bool:
    return row.keys is None and isinstance(row.content, syntax.Call) and row.content.name == "normal"


def normal(
    resolver: Resolver, child: str, parents: tuple[str, ...], rows: Sequence[syntax.Row], at: int
) -> LinearGaussian:
    source, call = resolver.names.source, rows[0].content
    assert isinstance(call, syntax.Call)
    mean, sd = bind(resolver, call, ("mean", "sd"))
    inside = Resolver(resolver.names, resolver.scope, dict.fromkeys(parents))
    std = resolver.constant(sd, "the standard deviation of a real variable")
    if std <= 0:
        raise source.error(f"a standard deviation must be positive, not {std:g}", sd.at)
    return _linear(inside, child, parents, mean, std, at)


def exact(resolver: Resolver, child: str, statement: syntax.Definition) -> LinearGaussian:
    """A definition, which is a normal distribution with no noise."""
    parents = variables_of(resolver.expression(statement.expression))
    return _linear(resolver, child, parents, statement.expression, 0.0, statement.at)


def _linear(
    resolver: Resolver, child: str, parents: tuple[str, ...], node: syntax.Node, std: float, at: int
) -> LinearGaussian:
    source = resolver.names.source
    mean = resolver.expression(node)
    if (form := linear_form(mean)) is None:
        subject = "the mean of a real variable" if std else "a definition"
        named = "" if std else "name the formula with let, or "
        message = (
            f"{subject} must be linear in its real parents; otherwise {named}"
            f"put {listing(variables_of(mean))} on a grid, as in -5..5 step 0.1"
        )
        raise source.error(message, node.at)
    coefficients = tuple(form.get(parent, 0.0) for parent in parents)
    return LinearGaussian(child, parents, form.get(None, 0.0), coefficients, std, source.locate(at))
