"""What the user knows about the graph, checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from ddcompile.errors import ModelError, TooLargeError
from ddcompile.inference.arguments import as_list
from ddcompile.model.checks import check_table_size, parents_first
from ddcompile.model.statements import Table
from ddcompile.structure import Graph
from ddcompile.tables.survey import Survey

MOST_VARIABLES = 5000  # the search keeps about 30 bytes for each pair of them
MOST_CASES = 1e11  # beyond which a float cannot hold a score to a thousandth of a nat
# What `edges` and `edges()` give for networkx's undirected graphs. They list each edge one way round.
_UNDIRECTED_VIEWS = ("EdgeView", "EdgeDataView", "MultiEdgeDataView")

Edges = Sequence[tuple[Any, Any]]


class Constraints(NamedTuple):
    """`optional[child, parent]` marks the edges that are neither required nor ruled out."""

    required: Graph
    optional: np.ndarray
    max_parents: int


def listed_edges(edges: Any, argument: str, either_way: bool = False) -> Edges:
    """The (parent, child) pairs of a list or of a networkx graph. With `either_way`, that may be undirected."""
    edges = edges.edges() if hasattr(edges, "is_directed") else edges
    pairs = _listed(edges, f"{argument} is a list of (parent, child) pairs")
    for pair in pairs:
        if isinstance(pair, str | bytes | Set | Mapping) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise ModelError(f"{argument} is a list of (parent, child) pairs, and holds {pair!r:.60}")
    pairs = [tuple(pair) for pair in pairs]
    if type(edges).__name__ not in _UNDIRECTED_VIEWS:
        return pairs
    if not either_way:
        raise ModelError(f"{argument} needs a directed graph, which says which end is the parent")
    return pairs + [pair[::-1] for pair in pairs]


def listed_tiers(tiers: Any) -> list[list[Any]]:
    listed = _listed(tiers, "tiers is a list of lists of columns, from the earliest")
    return list(map(as_list, listed))


def _listed(items: Any, expected: str) -> list[Any]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable | None):
        raise ModelError(f"{expected}, not {items!r:.60}")
    if isinstance(items, dict):
        raise ModelError(f"{expected}, not a dict")
    return [] if items is None else list(items)


def graph_of(survey: Survey, edges: Edges) -> Graph:
    """The graph of these edges, if it is acyclic and its tables are within the limit. Parents keep their order."""
    graph: Graph = [() for _ in survey.names]
    for parent, child in ((survey.position(parent), survey.position(child)) for parent, child in edges):
        graph[child] = tuple(dict.fromkeys((*graph[child], parent)))
    names = survey.names
    tables = {}
    for child, parents in enumerate(graph):
        if parents:
            family = [*parents, child]
            check_table_size([names[member] for member in family], survey.sizes[family].tolist())
            tables[names[child]] = Table(
                names[child], tuple(names[parent] for parent in parents), np.empty(0)
            )
    parents_first(tables)
    return graph


def constraints_of(
    survey: Survey, required: Edges, forbidden: Edges, tiers: Sequence[Sequence[Any]], max_parents: Any
) -> Constraints:
    """No edge goes from a later tier to an earlier one. A variable in no tier is free."""
    names, count = survey.names, len(survey.names)
    if count > MOST_VARIABLES:
        raise TooLargeError(
            f"the search takes up to {MOST_VARIABLES:,} variables, and the table has {count:,}"
        )
    if survey.cases > MOST_CASES:
        raise TooLargeError(
            f"the search takes up to {MOST_CASES:.0e} cases, and the counts add to {survey.cases:.3g}"
        )
    if max_parents is not None and not (isinstance(max_parents, int | np.integer) and max_parents >= 0):
        raise ModelError(f"max_parents is a whole number from 0 up, or None, not {max_parents!r:.60}")
    most = count if max_parents is None else int(min(max_parents, count))
    ranks = np.full(count, np.nan)
    for rank, tier in enumerate(tiers):
        for member in map(survey.position, (name for name in tier if not survey.is_left_out(name))):
            if ranks[member] < rank:
                raise ModelError(f"{names[member]} is in two tiers")
            ranks[member] = rank
    optional = ~((ranks[:, None] < ranks) | np.eye(count, dtype=bool))
    for parent, child in forbidden:
        if not (survey.is_left_out(parent) or survey.is_left_out(child)):
            optional[survey.position(child), survey.position(parent)] = False
    try:
        graph = graph_of(survey, required)
    except ModelError as error:
        raise ModelError(error.message.replace("the network has", "the required edges make")) from None
    for child, parents in enumerate(graph):
        if len(parents) > most:
            raise ModelError(f"{names[child]} has {len(parents)} required parents, and max_parents is {most}")
        for parent in parents:
            if not optional[child, parent]:
                why = (
                    "goes from a later tier to an earlier one"
                    if ranks[child] < ranks[parent]
                    else "is forbidden too"
                )
                raise ModelError(f"the required edge {names[parent]} -> {names[child]} {why}")
            optional[child, parent] = optional[parent, child] = False
    return Constraints(graph, optional, most)
