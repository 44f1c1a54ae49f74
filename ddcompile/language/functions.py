"""Calls: their arguments, the functions that give a value, and the forms that give a list of values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ddcompile.errors import listing, suggestion
from ddcompile.language import syntax
from ddcompile.language.algebra import NEUTRAL, combine, complement, softmax
from ddcompile.language.source import TERMS
from ddcompile.model.expressions import ASSOCIATIVE, Expression, Number, walk

if TYPE_CHECKING:
    from ddcompile.language.resolver import Resolver

_SELF_NAMED = ("min", "max", "abs", "exp", "log", "sqrt", "logistic", "logit", "logsumexp")
FUNCTIONS = {"sum": "+", "any": "or", "all": "and"} | {name: name for name in _SELF_NAMED}
# What Stan, BUGS, R and SciPy call the logistic function. The nearest spelling would be logit, its inverse.
_LOGISTIC_ELSEWHERE = ("inv_logit", "invlogit", "ilogit", "plogis", "expit", "sigmoid")


def resolve_call(resolver: Resolver, call: syntax.Call) -> Expression:
    source = resolver.names.source
    operator = FUNCTIONS.get(call.name)
    if call.name == "softmax":
        message = (
            "softmax gives a whole row; for one entry, write let shares = softmax(...) and then shares[1]"
        )
        raise source.error(message, call.at)
    if operator is None:
        meant = "logistic" if call.name in _LOGISTIC_ELSEWHERE else call.name
        hint = suggestion(meant, FUNCTIONS) or f"; the functions are {listing(list(FUNCTIONS), 20)}"
        raise source.error(f"unknown function {call.name!r}{hint}", call.at)
    operands = _operands(resolver, call, several=operator in ASSOCIATIVE, optional=operator in NEUTRAL)
    where = source.locate(call.at)
    if operator == "sqrt":
        return combine("^", [*operands, Number(0.5)], where)
    if operator == "logit":
        for_it, against = (
            combine("log", [side], where) for side in (*operands, complement(operands[0], where))
        )
        source.spend(TERMS, sum(1 for _ in walk(against)), call.at)
        return combine("+", [for_it, combine("neg", [against], where)], where)
    return combine(operator, operands, where)


def _operands(
    resolver: Resolver, call: syntax.Call, several: bool, optional: bool = False
) -> list[Expression]:
    source = resolver.names.source
    if call.keywords:
        raise source.error(f"{call.name} takes no named arguments", call.keywords[0].at)
    operands = resolver.expressions(call.arguments)
    if not several and len(operands) != 1:
        raise source.error(f"{call.name} takes one argument, not {len(operands)}", call.at)
    if not operands and not optional:
        raise source.error(f"{call.name} needs at least one value", call.at)
    return operands


def is_list(node: syntax.Node) -> bool:
    return isinstance(node, syntax.Numbers | syntax.Vector) or (
        isinstance(node, syntax.Call) and node.name == "softmax"
    )


def resolve_list(resolver: Resolver, node: syntax.Node) -> list[Expression]:
    if isinstance(node, syntax.Numbers):
        values = list(map(float, node.printed()))
        if not all(map(math.isfinite, values)):
            raise resolver.names.source.error("a number in this list is too large to be finite", node.at)
        return list(map(Number, values))
    if isinstance(node, syntax.Vector):
        return resolver.expressions(node.items)
    assert isinstance(node, syntax.Call)
    scores = _operands(resolver, node, several=True)
    # Every entry holds every score.
    resolver.names.source.spend(TERMS, len(scores) * sum(1 for score in scores for _ in walk(score)), node.at)
    return softmax(scores, resolver.names.source.locate(node.at))


def keywords(resolver: Resolver, call: syntax.Call, allowed: Sequence[str]) -> Mapping[str, syntax.Node]:
    """A call's named arguments."""
    found: dict[str, syntax.Node] = {}
    for keyword in call.keywords:
        if keyword.name in found:
            raise resolver.names.source.error(f"{keyword.name} is given twice", keyword.at)
        if keyword.name not in allowed:
            hint = f"; it takes {listing(allowed)}" if allowed else ""
            raise resolver.names.source.error(
                f"{call.name} has no argument {keyword.name!r}{hint}", keyword.at
            )
        found[keyword.name] = keyword.value
    return found


def listed_names(resolver: Resolver, node: syntax.Node) -> tuple[str, ...]:
    """Those of an argument such as `names=[low, high]`, or none if it is anything else."""
    items = node.items if isinstance(node, syntax.Vector) else ()
    names = tuple(resolver.key(item) for item in items if isinstance(item, syntax.Reference))
    return names if len(names) == len(items) else ()


def bind(resolver: Resolver, call: syntax.Call, arguments: Sequence[str]) -> list[syntax.Node]:
    """A call's arguments in order, whether given by position or by name."""
    named = keywords(resolver, call, arguments)
    rest = arguments[len(call.arguments) :]
    if len(call.arguments) > len(arguments) or set(named) != set(rest):
        raise resolver.names.source.error(f"expected {call.name}({', '.join(arguments)})", call.at)
    return [*call.arguments, *(named[name] for name in rest)]
