"""The domain `bins(0, 18, 65, inf)`, whose states are the intervals between those edges."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ddcompile.language import syntax
from ddcompile.language.functions import keywords, listed_names
from ddcompile.language.resolver import Resolver
from ddcompile.language.source import STATES, LimitError
from ddcompile.model.bins import bin_states, edge_text
from ddcompile.model.expressions import round_off
from ddcompile.model.variables import MAX_STATES


def resolve_bins(resolver: Resolver, call: syntax.Call) -> tuple[tuple[str, ...], tuple[float, ...] | None]:
    """The states, and the edges too if the states have `names` that do not spell them."""
    source = resolver.names.source
    listed = keywords(resolver, call, ("names",)).get("names")
    items = list(itertools.islice(resolver.items(call.arguments), MAX_STATES + 2))
    if len(items) > MAX_STATES + 1:
        raise LimitError(f"these bins pass the limit of {MAX_STATES:,} states", source.locate(call.at))
    if len(items) < 2:
        raise source.error("bins takes two edges or more, as in bins(0, 18, inf)", call.at)
    source.spend(STATES, len(items), call.at)
    edges = tuple(itertools.starmap(_edge, items))
    # Other programs' named bins may run downward, or be a single point.
    named = listed is not None and list(edges) in (sorted(edges), sorted(edges, reverse=True))
    for (low, high), (_, node) in zip(itertools.pairwise(edges), items[1:], strict=True):
        if low >= high and not named:
            raise source.error(f"edges must rise, and {edge_text(high)} follows {edge_text(low)}", node.at)
    if listed is None:
        return bin_states(edges), None
    states = listed_names(resolver, listed)
    if not len(states) == len(set(states)) == len(edges) - 1:
        raise source.error(
            f"names takes a list of {len(edges) - 1} different names, one for each bin", listed.at
        )
    return states, edges


def _edge(resolver: Resolver, node: syntax.Node) -> float:
    """A constant, or `inf` with any sign. Nowhere else does the language know that word."""
    match node:
        case syntax.Reference(name="inf", indices=()) if "inf" not in resolver.scope:
            return math.inf
        case syntax.Apply(operator="neg", operands=[operand]):
            return -_edge(resolver, operand)
        case syntax.Literal():
            return resolver.constant(node, "an edge")
    return float(round_off(np.asarray(resolver.constant(node, "an edge"))))  # 3 * 0.1 is the edge 0.3.
