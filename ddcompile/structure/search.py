"""The search for the best graph.

A *climb* goes in rounds: it lists the good families around its graph, anneals orders over them in several chains, and
takes over what each chain did better. Some traps are laid in a climb's first rounds, so several climbs are crossed too,
until one ties with the best. The effort never depends on the clock or the cores.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ddcompile.progress import progress
from ddcompile.structure import Graph, orders
from ddcompile.structure.constraints import Constraints
from ddcompile.structure.crossover import crossed_into
from ddcompile.structure.families import (
    MOST_POOLED,
    Breadth,
    Candidates,
    Families,
    choice_of,
    chosen_graph,
    matrix_of,
)
from ddcompile.structure.scorer import Scorer

# The opening is around the empty graph, which shows little of what will matter.
OPENING = Breadth(pool=8, beam=1, margin=0.0)
BREADTH = Breadth(pool=10, beam=2, margin=0.0)
KEPT = 255  # families of a variable
CHAINS = 8  # in a round; the opening has half
SWEEPS = 10  # in which a chain cools to a third
HOTTEST = 0.05  # nats for each case: a tenth of what a strong edge gains
COOLEST = 4.0  # nats: about what a weak edge does
NEGLIGIBLE = 0.5  # nats that do not earn another round
TIE = 0.01  # nats within which two climbs have reached one summit
MOST_ROUNDS = 30
VARIABLES_PER_CLIMB = 15
MOST_CLIMBS = 5
MOST_CLIMBED = 5000  # variables, in all the climbs together

_COOLING = np.append(3.0 ** -np.linspace(0, 1, SWEEPS), 4.0 ** -np.arange(2, 6))


class ScoredGraph(NamedTuple):
    """A graph with axes (child, parent), and the score of each of its families."""

    graph: np.ndarray
    scores: np.ndarray

    @property
    def total(self) -> float:
        return float(self.scores.sum())


def search(scorer: Scorer, constraints: Constraints, start: Graph, random: np.random.Generator) -> Graph:
    """A graph that scores at least as well as `start`."""
    candidates, climbs = Candidates(scorer, constraints, KEPT), _climbs(len(start))
    with progress("Searching for a graph", climbs) as advance:
        best = _climb(candidates, matrix_of(start), random)
        mixed = False  # Whether `best` is a cross, around which no climb has looked yet.
        for _ in range(climbs - 1):
            advance(1)
            rival = _climb(candidates, candidates.required, random)
            if abs(rival.total - best.total) < TIE:
                break
            cross = _crossed(best, rival)
            mixed = cross.total > max(best.total, rival.total) or (mixed and cross.total == best.total)
            best = cross
        best = _climb(candidates, best.graph, random) if mixed else best
    return [tuple(np.flatnonzero(parents).tolist()) for parents in best.graph]


def _climbs(variables: int) -> int:
    """More variables have more traps. With very many, climbs are long."""
    return max(min(1 + variables // VARIABLES_PER_CLIMB, MOST_CLIMBS, MOST_CLIMBED // variables), 1)


def _climb(candidates: Candidates, graph: np.ndarray, random: np.random.Generator) -> ScoredGraph:
    for turn in range(MOST_ROUNDS):
        opening = not turn and np.array_equal(graph, candidates.required)
        families = candidates.around(graph, OPENING if opening else BREADTH)
        best = choice_of(families, graph)
        temperatures = _temperatures(CHAINS // 2 if opening else CHAINS, candidates.scorer.data.cases, random)
        starts = np.array([candidates.order, _reversed(candidates.order, candidates.constraints.required)])
        gain = crossed_into(best, orders.annealed(families, starts, temperatures, random), families)
        graph = chosen_graph(families, best)
        if gain < NEGLIGIBLE and not opening:
            break
    return ScoredGraph(graph, families.scores[np.arange(len(graph)), best])


def _reversed(order: np.ndarray, required: Graph) -> np.ndarray:
    """As far as the required edges allow. Single moves rarely turn round a region that all points the wrong way."""
    ranks = -order.argsort().astype(float)
    for child in order.tolist():
        for parent in required[child]:
            ranks[child] = max(ranks[child], ranks[parent] + 1 / len(order))
    return ranks.argsort(kind="stable")


def _temperatures(chains: int, cases: float, random: np.random.Generator) -> np.ndarray:
    """With axes (chain, sweep). The chains' first ones are spread evenly in logarithms."""
    hottest = max(HOTTEST * cases, 2 * COOLEST)
    firsts = hottest * (COOLEST / hottest) ** ((np.arange(chains) + random.random()) / chains)
    return firsts[:, None] * _COOLING


def _crossed(first: ScoredGraph, second: ScoredGraph) -> ScoredGraph:
    """The better graph, with each part of the other that improves it."""
    both = sorted((first, second), key=lambda scored: -scored.total)
    count = len(first.graph)
    children, parents = np.nonzero(first.graph | second.graph)
    bits = np.arange(len(children)) - np.searchsorted(children, children)
    pools, masks = np.full((count, MOST_POOLED + 1), -1), np.zeros((count, 2), np.int64)
    pools[children, bits] = parents
    for which, scored in enumerate(both):
        np.add.at(masks[:, which], children, scored.graph[children, parents] << bits)
    two = Families(pools, masks, np.stack([scored.scores for scored in both], axis=1), np.full(count, 2))
    best = np.zeros(count, np.int64)
    crossed_into(best, (masks[:, 0] != masks[:, 1]).astype(np.int64)[None], two)
    return ScoredGraph(chosen_graph(two, best), two.scores[np.arange(count), best])
