"""One greedy elimination order, by weighted min-fill with noise.

Scores are kept up to date edge by edge, so chains and stars take near-linear time. Neighbours are linked lists
in `links` (axes: link, (neighbour, next link)), and `edges` is a hash set of the same pairs.
"""

from __future__ import annotations

import math

import numpy as np

from ddcompile.engine.jit import kernel, part

FULL = -1  # `links` has no room left
FIRST_LINK, DEGREE, PLACE = range(3)  # rows of `graph`
WEIGHT, LOG_SIZE, BIAS, FILL, AROUND, LOG_CLIQUE, KEY = range(7)  # rows of `scores`; the caller sets three


@part
def _slot(edges: np.ndarray, first: int, second: int) -> int:
    """Where this edge is in the hash set or, if that holds zero, where it belongs."""
    pair = (min(first, second) << 32) + max(first, second)
    slot = (pair * 0x1E3779B97F4A7C15 >> 32) & (len(edges) - 1)
    while edges[slot] != 0 and edges[slot] != pair:
        slot = (slot + 1) & (len(edges) - 1)
    return slot


@part
def _neighbours(graph: np.ndarray, links: np.ndarray, variable: int, found: np.ndarray) -> int:
    """List the neighbours that are still there, and unlink the others."""
    count, link, kept = 0, graph[FIRST_LINK, variable], 0
    while link:
        following = links[link, 1]
        if graph[PLACE, links[link, 0]] < 0:
            found[count] = links[link, 0]
            count += 1
            links[link, 1], kept = kept, link
        link = following
    graph[FIRST_LINK, variable] = kept
    return count


@part
def _rank(scores: np.ndarray, winners: np.ndarray, variable: int, key: float) -> None:
    """Give a variable a new key in the tournament whose root is the next to go."""
    scores[KEY, variable] = key
    node = (len(winners) // 2 + variable) // 2
    while node:
        left, right = winners[2 * node], winners[2 * node + 1]
        winner = right if scores[KEY, right] < scores[KEY, left] else left
        if winner == winners[node] and winner != variable:
            break
        winners[node] = winner
        node //= 2


@kernel
def greedy_order(
    starts: np.ndarray,
    scopes: np.ndarray,
    scores: np.ndarray,
    fill_share: float,
    bound: float,
    graph: np.ndarray,
    links: np.ndarray,
    edges: np.ndarray,
    winners: np.ndarray,
    lists: np.ndarray,
) -> tuple[float, int, int]:
    """Set each variable's PLACE, and return (entries in all cliques, the most variables in one, effort).

    Once the entries pass `bound` it stops, with that clique in `lists[0]`. The scopes are joined first, as if
    each were the clique of an eliminated variable. The last column of `scores` is a sentinel.
    """
    variables, factors = graph.shape[1], len(starts) - 1
    clique, common, stale, is_stale = lists[0], lists[1], lists[2], lists[3]
    used, width, effort, entries = 0, 0, 0, 0.0
    waiting = variables
    for variable in range(variables):
        stale[variable], is_stale[variable] = variable, 1
    for turn in range(-factors, variables):
        gone = -1
        if turn < 0:
            size = starts[turn + factors + 1] - starts[turn + factors]
            for member in range(size):
                clique[member] = scopes[starts[turn + factors] + member]
        else:
            for member in range(waiting):
                variable = stale[member]
                is_stale[variable] = 0
                if graph[PLACE, variable] < 0:
                    fill = scores[FILL, variable]
                    log_clique = scores[LOG_CLIQUE, variable] + scores[LOG_SIZE, variable]
                    key = fill_share * math.log(1 + abs(fill)) + (1 - fill_share) * log_clique
                    # A simplicial variable goes first. No key may reach the next phase's BIAS.
                    key = min(key if fill > 0.5 else 0.01 * log_clique - 20, 400.0) + scores[BIAS, variable]
                    _rank(scores, winners, variable, key)
            effort += 4 * waiting + 4
            gone, waiting = winners[1], 0
            size = _neighbours(graph, links, gone, clique)
            entries += math.exp(min(scores[LOG_CLIQUE, gone] + scores[LOG_SIZE, gone], 600.0))
            width = max(width, size + 1)
            if entries > bound:
                clique[size] = gone
                return entries, size + 1, effort
        for one in range(size if turn < 0 or scores[FILL, gone] > 0.5 else 0):
            effort += one
            for other in range(one):
                first, second = clique[one], clique[other]
                slot = _slot(edges, first, second)
                if edges[slot]:
                    continue
                if used + 2 >= len(links):
                    return entries, FULL, effort
                if graph[DEGREE, first] > graph[DEGREE, second]:
                    first, second = second, first
                shared = 0.0
                for member in range(_neighbours(graph, links, first, common)):
                    effort += 1
                    third = common[member]
                    if edges[_slot(edges, third, second)]:
                        shared += scores[WEIGHT, third]
                        scores[FILL, third] -= scores[WEIGHT, first] * scores[WEIGHT, second]
                        if not is_stale[third]:
                            stale[waiting], is_stale[third] = third, 1
                            waiting += 1
                edges[slot] = (min(first, second) << 32) + max(first, second)
                for _ in range(2):
                    scores[FILL, first] += scores[WEIGHT, second] * (scores[AROUND, first] - shared)
                    scores[AROUND, first] += scores[WEIGHT, second]
                    scores[LOG_CLIQUE, first] += scores[LOG_SIZE, second]
                    graph[DEGREE, first] += 1
                    used += 1
                    links[used, 0], links[used, 1] = second, graph[FIRST_LINK, first]
                    graph[FIRST_LINK, first] = used
                    first, second = second, first
        if turn >= 0:
            graph[PLACE, gone] = turn
            _rank(scores, winners, gone, math.inf)
            for member in range(size):
                variable = clique[member]
                scores[AROUND, variable] -= scores[WEIGHT, gone]
                outside = scores[AROUND, variable] - scores[AROUND, gone] + scores[WEIGHT, variable]
                scores[FILL, variable] -= scores[WEIGHT, gone] * outside
                scores[LOG_CLIQUE, variable] -= scores[LOG_SIZE, gone]
                graph[DEGREE, variable] -= 1
                if not is_stale[variable]:
                    stale[waiting], is_stale[variable] = variable, 1
                    waiting += 1
    return entries, width, effort
