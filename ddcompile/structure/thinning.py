"""Dropping a graph's weak edges until it compiles within a memory budget."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ddcompile.compiler.plan import Shapes
from ddcompile.compiler.planner import first_plan
from ddcompile.errors import TooLargeError
from ddcompile.inference.compiled import Compiled
from ddcompile.structure import Graph
from ddcompile.structure.networks import family_score, uniform_network
from ddcompile.structure.scorer import Scorer
from ddcompile.tables.survey import Survey

MOST_TRIES = 300  # elimination orders; after them, the edges that are still untried are lost
BYTES_PER_ENTRY = 64  # of a table, with the temporaries that lowering allows for


def thinned(survey: Survey, graph: Graph, required: Graph, scorer: Scorer, memory: float) -> Graph:
    """The graph, or as much of it as compiles.

    Edges are admitted from the strongest, in runs. A run that does not fit is tried again in halves.
    """
    if _surely_compiles(survey, graph, memory):
        return graph
    require_compiles(survey, required, memory)
    losses = {}
    for child, parents in enumerate(graph):
        whole = family_score(scorer, child, parents)
        for parent in sorted(set(parents) - set(required[child])):
            losses[child, parent] = whole - family_score(scorer, child, [p for p in parents if p != parent])
    runs, kept = [sorted(losses, key=losses.__getitem__, reverse=True)], required
    for _ in range(MOST_TRIES):
        if not runs:
            break
        run, trial = runs.pop(0), list(kept)
        for child, parent in run:
            trial[child] = tuple(sorted((*trial[child], parent)))
        if _surely_compiles(survey, trial, memory):
            kept = trial
        elif len(run) > 1:
            runs[:0] = run[: len(run) // 2], run[len(run) // 2 :]
    return kept


def require_compiles(survey: Survey, required: Graph, memory: float) -> None:
    try:
        if not _surely_compiles(survey, required, memory):
            Compiled(uniform_network(survey, required), memory=memory)
    except TooLargeError as error:
        raise error.reworded(
            "even the graph of the required edges alone does not compile",
            advice="Require fewer edges, or raise the budget with memory=...",
        ) from None


def _surely_compiles(survey: Survey, graph: Graph, memory: float) -> bool:
    """By the planner's first try, on the leaves that `compile` gives it: indicators, tables and the constant one."""
    count, sizes = len(graph), survey.sizes.tolist()
    families = [(*parents, child) for child, parents in enumerate(graph)]
    if BYTES_PER_ENTRY * sum(math.prod(map(sizes.__getitem__, family)) for family in families) > memory:
        return False
    starts = np.cumsum([0, *[1] * count, *map(len, families), 0])
    scopes = np.fromiter(itertools.chain(range(count), *families), np.int64)
    no_sums, no_phases = np.zeros((0, 4), np.int64), np.zeros(count, np.int64)
    shapes = Shapes(
        survey.names, survey.sizes, starts, scopes, no_sums[:, 0], no_sums, no_phases, no_phases > 0
    )
    found = first_plan(shapes, memory)
    return found is not None and found.excess(memory) <= 1
