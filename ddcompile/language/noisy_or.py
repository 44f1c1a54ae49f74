"""The call `noisy_or(...)`: its strengths, its leak, and which state of each variable counts as present."""

from __future__ import annotations

from collections.abc import Sequence

from ddcompile.errors import listing
from ddcompile.language import syntax
from ddcompile.language.functions import keywords
from ddcompile.language.resolver import Resolver
from ddcompile.model.expressions import Expression, Number, variables_of
from ddcompile.model.presence import present_state
from ddcompile.model.statements import NoisyOr
from ddcompile.model.variables import State, Variable


def resolve_noisy_or(
    resolver: Resolver, call: syntax.Call, child: Variable, parents: Sequence[Variable], at: int
) -> NoisyOr:
    source = resolver.names.source
    for variable in (child, *parents):
        if len(variable.states) != 2:
            message = (
                f"noisy_or needs two states, and {variable.name} has {listing(variable.states) or 'none'}"
            )
            raise source.error(message, call.at)

    def probability(inner: Resolver, node: syntax.Node) -> Expression:
        value = inner.expression(node)
        if mentioned := variables_of(value):
            raise source.error(
                f"a probability of noisy_or cannot depend on the variable {mentioned[0]}", node.at
            )
        if isinstance(value, Number) and not 0 <= value.value <= 1:
            raise source.error(f"a probability must be in [0, 1], not {value.value:g}", node.at)
        return value

    strengths = tuple(probability(inner, node) for inner, node in resolver.items(call.arguments))
    if len(strengths) != len(parents):
        message = f"noisy_or needs one strength for each parent: {len(parents)}, not {len(strengths)}"
        raise source.error(message, call.at)
    given = keywords(resolver, call, ("leak", "present"))
    leak = probability(resolver, given["leak"]) if "leak" in given else Number(0.0)
    present = _present_states(resolver, given.get("present"), [child, *parents])
    names = tuple(parent.name for parent in parents)
    return NoisyOr(child.name, names, strengths, leak, present, source.locate(at))


def _present_states(
    resolver: Resolver, node: syntax.Node | None, family: Sequence[Variable]
) -> tuple[int, ...]:
    """`node` is one state, for every variable that has it, or a list of one for the child and each parent."""
    if node is None:
        return tuple(map(present_state, family))

    def state(item: syntax.Node) -> State:
        if isinstance(item, syntax.Reference) and not item.indices:
            return resolver.scope.get(item.name, item.name) if not item.quoted else item.name
        return resolver.constant(item, "a state")

    source = resolver.names.source
    if not isinstance(node, syntax.Vector | syntax.Numbers):
        found = [variable.matcher.find(state(node)) for variable in family]
        if found.count(None) == len(found):
            raise source.error(f"no variable of this noisy_or has the state {state(node)!r}", node.at)
        return tuple(present_state(v) if at is None else at for v, at in zip(family, found, strict=True))
    listed = list(map(state, node.items) if isinstance(node, syntax.Vector) else map(float, node.printed()))
    if len(listed) != len(family):
        message = (
            f"present= lists a state for the child and for each parent: {len(family)}, not {len(listed)}"
        )
        raise source.error(message, node.at)
    return tuple(
        resolver.state(variable, item, node.at) for variable, item in zip(family, listed, strict=True)
    )
