"""A graph as a network, and its score."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import gammaln, xlogy

from ddcompile.model.network import Network
from ddcompile.model.statements import Table
from ddcompile.model.table_priors import with_priors
from ddcompile.structure import Graph
from ddcompile.structure.constraints import graph_of, listed_edges
from ddcompile.structure.scorer import Criterion, Scorer
from ddcompile.tables.survey import Survey, survey

Shape = tuple[int, ...]


def network_of(survey: Survey, graph: Graph, numbers: Callable[[int, Shape], np.ndarray | float]) -> Network:
    """`numbers(child, shape)` fills a table with axes (*parents, child)."""
    names, sizes, tables = survey.names, survey.sizes.tolist(), {}
    for child, parents in enumerate(graph):
        shape = tuple(sizes[member] for member in (*parents, child))
        table = np.broadcast_to(numbers(child, shape), shape)
        tables[names[child]] = Table(names[child], tuple(names[parent] for parent in parents), table)
    return Network(dict(zip(names, survey.variables, strict=True)), tables)


def uniform_network(survey: Survey, graph: Graph) -> Network:
    return network_of(survey, graph, lambda _, shape: 1 / shape[-1])


def from_data(table: Any, edges: Any, bins: Any, counts: str | None) -> Network:
    """The network of `Model.from_data`, which warns its caller of the columns that are left out."""
    pairs = listed_edges(edges, "edges")
    surveyed = survey(table, counts, bins, itertools.chain(*pairs))
    network = uniform_network(surveyed, graph_of(surveyed, pairs))
    for note in surveyed.notes:
        warnings.warn(note, stacklevel=3)
    return with_priors(network, 1.0)


def bdeu_network(survey: Survey, graph: Graph, strength: float) -> Network:
    """Each table's entries share the pseudo-count `strength` equally."""
    return with_priors(network_of(survey, graph, lambda _, shape: 1 / math.prod(shape)), strength=strength)


def family_counts(scorer: Scorer, child: int, parents: Sequence[int]) -> np.ndarray:
    """With axes (row of the child's table, state)."""
    data, shape = scorer.data, scorer.data.sizes[[*parents, child]]
    entries = np.ravel_multi_index([data.states[member] for member in (*parents, child)], shape)
    counts = np.bincount(entries, data.weights if len(data.weights) else None, shape.prod())
    return data.unit * counts.reshape(-1, shape[-1])


def family_score(scorer: Scorer, child: int, parents: Sequence[int]) -> float:
    """Unrounded, and for a table of any size."""
    return score_of([family_counts(scorer, child, parents)], scorer.criterion, scorer.data.cases)


def score_of(tables: list[np.ndarray], criterion: Criterion, cases: float) -> float:
    """In nats, from each family's counts."""
    total = 0.0
    for counts in tables:
        rows = counts.sum(axis=1)
        if criterion.kind == "bic":
            total += xlogy(counts, counts).sum() - xlogy(rows, rows).sum()
            total -= (counts.size - rows.size) * max(math.log(cases), 0) / 2
        else:
            for cells, sign in ((counts, 1), (rows, -1)):
                prior = criterion.strength / cells.size
                total += sign * (gammaln(prior + cells) - gammaln(prior)).sum()
    return float(total)
