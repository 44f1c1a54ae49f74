"""Each variable's *pool* of candidate parents, and its good families among them.

The pool follows the graph that is best so far, as in the sparse candidate algorithm (Friedman, Nachman and Pe'er,
1999). A family is a bit mask over its child's pool. One that scores below a subset of its own is the best under no
order, and is dropped.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ddcompile.engine.jit import inlined, kernel, part
from ddcompile.structure import Graph
from ddcompile.structure.constraints import Constraints
from ddcompile.structure.counting import MOST_ENTRIES, PackedData, Scratch, extensions, family_score, popcount
from ddcompile.structure.scorer import Scorer

MOST_POOLED = 62  # bits of a mask
MOST_NEAR = 10  # parents and children of a variable, among which every three are tried as its parents
_KINDS = 4  # of candidate
_BITS = 1 << np.arange(MOST_POOLED + 1)


class Breadth(NamedTuple):
    """How widely families are sought."""

    pool: int  # children at most, and as many other candidates beside the present parents
    beam: int  # families of each size that are extended
    margin: float  # nats by which a family may fall below a subset


class Families(NamedTuple):
    """`pools` has axes (child, bit) and ends with -1. `masks` and `scores` have axes (child, family), from the best.

    Each line has `counts[child]` families, and then an empty mask with the score -inf.
    """

    pools: np.ndarray
    masks: np.ndarray
    scores: np.ndarray
    counts: np.ndarray


class Candidates:
    """The `families` around a graph, up to `kept` for each variable. Only what a new graph changes is counted again.

    Graphs are matrices here, with axes (child, parent). `gains[child, other]` is what one more parent would add.
    `alone` is the same with only the required parents. `order` has the last graph's parents before their children.
    """

    def __init__(self, scorer: Scorer, constraints: Constraints, kept: int) -> None:
        self.scorer = scorer
        self._breadth: Breadth | None = None
        self.constraints = constraints
        self.required = matrix_of(constraints.required)
        count, sizes = len(self.required), scorer.data.sizes
        # A family that is already too large to count stays as it is, and its score as 0.
        self.fixed = (self.required @ np.log(sizes) + np.log(sizes)) > math.log(MOST_ENTRIES + 0.5)
        self.optional = constraints.optional & ~self.fixed[:, None]
        self.gains = np.empty((count, count), np.float32)
        self._scan(self.required, np.arange(count))
        self.alone = self.gains.copy()
        self._scanned = self.required
        self._listed = self.required
        self.order = np.empty(count, np.int64)
        self.families = Families(
            np.full((count, MOST_POOLED + 1), -1),
            np.zeros((count, kept + 1), np.int64),
            np.zeros((count, kept + 1)),
            np.zeros(count, np.int64),
        )

    def _scan(self, graph: np.ndarray, children: np.ndarray) -> None:
        data = self.scorer.data
        self.scorer.share(
            lambda work, some: _scan(
                data, work, some, graph, self.optional, self.gains, np.empty((2, len(graph)))
            ),
            children,
            len(graph),
        )

    def around(self, graph: np.ndarray, breadth: Breadth) -> Families:
        """Families that include the graph's own."""
        self._scan(graph, np.flatnonzero((graph != self._scanned).any(axis=1)))
        self._scanned = graph
        pools = np.full(self.families.pools.shape, -1)
        below = np.zeros(graph.shape, bool)
        best = np.empty((_KINDS, breadth.pool + 1), np.int64)
        kinds = np.empty(len(graph), np.int64)
        _pool(graph, self.optional, self.alone, self.gains, self.order, below, best, kinds, pools)
        changed = (graph != self._listed).any(axis=1)
        stale = (pools != self.families.pools).any(axis=1) | changed | graph[changed].any(axis=0)
        stale |= breadth != self._breadth
        self._listed, self._breadth = graph, breadth
        self.families.pools[:] = pools

        def walk(work: Scratch, some: np.ndarray) -> None:
            frontier = np.empty((breadth.beam + MOST_POOLED + MOST_NEAR**2, 2), np.int64)
            limits = breadth.beam, breadth.margin, self.constraints.max_parents
            arrays = some, graph, self.required, self.families
            _walk(self.scorer.data, work, *arrays, *limits, frontier, np.empty((2, MOST_POOLED), np.int64))

        self.scorer.share(walk, np.flatnonzero(stale), 100)
        return self.families


def matrix_of(graph: Graph) -> np.ndarray:
    matrix = np.zeros((len(graph), len(graph)), bool)
    for child, parents in enumerate(graph):
        for parent in parents:
            matrix[child, parent] = True
    return matrix


def choice_of(families: Families, graph: np.ndarray) -> np.ndarray:
    """Each variable's best family among its parents in the graph, by its place in the list."""
    inside = graph[np.arange(len(graph))[:, None], families.pools] & (families.pools >= 0)
    return (families.masks & ~(inside @ _BITS)[:, None] == 0).argmax(axis=1)


def chosen_graph(families: Families, choice: np.ndarray) -> np.ndarray:
    count = len(choice)
    children, bits = np.nonzero(families.masks[np.arange(count), choice, None] & _BITS)
    graph = np.zeros((count, count), bool)
    graph[children, families.pools[children, bits]] = True
    return graph


@kernel
def _scan(
    data: PackedData,
    work: Scratch,
    children: np.ndarray,
    graph: np.ndarray,
    optional: np.ndarray,
    gains: np.ndarray,
    scratch: np.ndarray,
) -> None:
    others, scores = scratch[0].view(np.int64), scratch[1]
    for child in children:
        gains[child] = -math.inf
        count, listed = 0, 0
        for other in range(len(graph)):
            if optional[child, other] and not graph[child, other]:
                others[listed] = other
                listed += 1
        for other in range(len(graph) if listed else 0):
            if graph[child, other]:
                work.members[count] = other
                count += 1
        if listed:
            present = family_score(data, work, child, count)
            extensions(data, work, child, count, others[:listed], scores)
            for place in range(listed):
                gains[child, others[place]] = scores[place] - present


@part
def _descend(graph: np.ndarray, order: np.ndarray, below: np.ndarray, waiting: np.ndarray) -> None:
    """Put parents before children in `order`, and mark each variable's descendants in `below`."""
    count = len(graph)
    waiting[:] = 0
    for child in range(count):
        for parent in range(count):
            waiting[parent] += graph[child, parent]
    placed = count
    for variable in range(count):
        if not waiting[variable]:
            placed -= 1
            order[placed] = variable
    for place in range(count - 1, -1, -1):
        child = order[place]
        for parent in range(count):
            if graph[child, parent]:
                below[parent, child] = True
                for other in range(count):
                    below[parent, other] |= below[child, other]
                waiting[parent] -= 1
                if not waiting[parent]:
                    placed -= 1
                    order[placed] = parent


@inlined
def _rank(best: np.ndarray, merits: np.ndarray, kinds: np.ndarray, kind: int) -> None:
    """List the best variables of a kind, and then -1."""
    size, room, least = 0, len(best) - 1, -math.inf
    for other in range(len(kinds)):
        if (merits[other] > least) & (kinds[other] >> kind):
            place = size
            while place and merits[best[place - 1]] < merits[other]:
                best[place] = best[place - 1]
                place -= 1
            best[place], size = other, min(size + 1, room)
            least = merits[best[room - 1]] if size == room else least
    best[size] = -1


@kernel
def _pool(
    graph: np.ndarray,
    optional: np.ndarray,
    alone: np.ndarray,
    gains: np.ndarray,
    order: np.ndarray,
    below: np.ndarray,
    best: np.ndarray,
    kinds: np.ndarray,
    pools: np.ndarray,
) -> None:
    """A pool has the parents and the children, whose edges may turn. Then three kinds of candidate take turns.

    They are the best additions that make no cycle; the children's other parents; and whatever says most about the
    variable by itself. `kinds` has a bit for the children and for each of these, and is -1 for one that is taken.
    """
    count, room = len(graph), best.shape[1] - 1
    _descend(graph, order, below, kinds)
    for child in range(count):
        for other in range(count):
            kinds[other] = 8 + (0 if below[child, other] else 2)
        for other in range(count):
            if graph[other, child]:
                kinds[other] |= 1
                for spouse in range(count):
                    kinds[spouse] |= 4 * graph[other, spouse]
        size = 0
        for other in range(count):
            size += graph[child, other]
            kinds[other] *= optional[child, other] & ~graph[child, other]
        for kind in range(_KINDS):
            _rank(best[kind], gains[child] if kind < 3 else alone[child], kinds, kind)
        for other in best[0]:
            if other < 0:
                break
            kinds[other] = -1
            size += 1
        left = min(room, MOST_POOLED - size)
        for turn in range((_KINDS - 1) * left):
            for other in best[1 + turn % (_KINDS - 1)]:
                if other < 0 or not left:
                    break
                if kinds[other] > 0:
                    kinds[other] = -1
                    left -= 1
                    break
        size = 0
        for other in range(count):
            if kinds[other] < 0 or graph[child, other]:
                pools[child, size] = other
                size += 1


@inlined
def lowest(mask: int) -> int:
    """The place of the lowest bit that is set."""
    return popcount(~mask & mask - 1)


@part
def _keep(families: Families, child: int, mask: int, score: float, margin: float, present: int) -> None:
    """Put a family in its place in the list, unless it is there or a subset beats it.

    A full list loses its worst that is no part of the `present` family.
    """
    masks, scores, count = families.masks[child], families.scores[child], families.counts[child]
    place = 0
    while place < count and scores[place] >= score:
        if masks[place] & ~mask == 0 and (masks[place] == mask or scores[place] >= score + margin):
            return
        place += 1
    if count == len(masks) - 1:
        count -= 1
        while count >= place and masks[count] & ~present == 0:
            count -= 1
        if count < place:
            return
    else:
        families.counts[child] += 1
    for later in range(count, place, -1):
        masks[later], scores[later] = masks[later - 1], scores[later - 1]
    masks[place], scores[place] = mask, score


@part
def _score(data: PackedData, work: Scratch, child: int, pool: np.ndarray, mask: int) -> float:
    """A family's score, or -inf if it is too large to count. Its parents are left in `work.members`."""
    count, entries = 0, data.sizes[child]
    while mask:
        work.members[count] = parent = pool[lowest(mask)]
        entries *= data.sizes[parent]
        if entries > MOST_ENTRIES:
            return -math.inf
        count += 1
        mask &= mask - 1
    return family_score(data, work, child, count)


@inlined
def _parents(graph: np.ndarray, child: int, pool: np.ndarray) -> int:
    mask = 0
    for bit in range(len(pool)):
        mask |= graph[child, pool[bit]] << bit
    return mask


@inlined
def _extend(
    data: PackedData,
    work: Scratch,
    families: Families,
    child: int,
    mask: int,
    more: int,
    margin: float,
    present: int,
    scratch: np.ndarray,
) -> None:
    """Try a family, and with it each of `more` parents in turn."""
    pool, others, scores = families.pools[child], scratch[0], scratch[1].view(np.float64)
    base, listed, left = _score(data, work, child, pool, mask), 0, more
    if base == -math.inf:
        return
    _keep(families, child, mask, base, margin, present)
    while left:
        others[listed] = pool[lowest(left)]
        listed += 1
        left &= left - 1
    extensions(data, work, child, popcount(mask), others[:listed], scores)
    for score in scores[:listed]:
        if score > base - margin:
            _keep(families, child, mask | more & -more, score, margin, present)
        more &= more - 1


@part
def _frontier(
    families: Families,
    child: int,
    level: int,
    beam: int,
    least: int,
    present: int,
    near: int,
    found: np.ndarray,
) -> int:
    """List families of one size, each with the parents to try adding, and give their number.

    They are the best few; the present family and those with one parent fewer; every single parent, since two may
    matter only together; and every pair of those `near` in the graph, whose edges may all point the wrong way.
    """
    wide, free = 0, 0
    while families.pools[child, free] >= 0:
        free += 1
    free, added = (1 << free) - 1 & ~least, level - popcount(least)
    for mask in families.masks[child, : families.counts[child] if added != 1 else 0]:
        if wide < beam and popcount(mask) == level and mask != present:
            found[wide, 0], found[wide, 1] = mask, free & ~mask
            wide += 1
    if level == popcount(present) and added != 1:
        found[wide, 0], found[wide, 1] = present, free & ~present
        wide += 1
    left = free
    while left:
        one = left & -left
        left ^= one
        if added == 1:
            found[wide, 0], found[wide, 1] = least | one, left
            wide += 1
        elif level == popcount(present) - 1 and present & one:
            found[wide, 0], found[wide, 1] = present ^ one, free & ~present
            wide += 1
        others = left & near if added == 2 and near & one else 0
        while others & others - 1:
            found[wide, 0], found[wide, 1] = least | one | others & -others, others & others - 1
            wide += 1
            others &= others - 1
    return wide


@kernel
def _walk(
    data: PackedData,
    work: Scratch,
    children: np.ndarray,
    graph: np.ndarray,
    required: np.ndarray,
    families: Families,
    beam: int,
    margin: float,
    max_parents: int,
    frontier: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Up the lattice of the pool's subsets, size by size.

    Last come the families that turning an edge would give: a child and its other parents, with or without the present
    ones (Shachter, 1986).
    """
    for child in children:
        pool, size, below = families.pools[child], 0, 0
        while pool[size] >= 0:
            below |= graph[pool[size], child] << size
            size += 1
        least, present = _parents(required, child, pool[:size]), _parents(graph, child, pool[:size])
        near = present | below if popcount(present | below) <= MOST_NEAR else 0
        families.counts[child] = 0
        for mask in (least, present):
            score = _score(data, work, child, pool, mask)
            _keep(families, child, mask, score if score > -math.inf else 0.0, margin, present)
        for level in range(popcount(least), max_parents):
            wide = _frontier(families, child, level, beam, least, present, near, frontier)
            if not wide and level > popcount(present):
                break
            for at in range(wide):
                _extend(
                    data, work, families, child, frontier[at, 0], frontier[at, 1], margin, present, scratch
                )
        for bit in range(size):
            turned = 1 << bit | _parents(graph, pool[bit], pool[:size]) if below >> bit & 1 else 0
            for mask in (turned | least, turned | present):
                if turned and popcount(mask) <= max_parents:
                    score = _score(data, work, child, pool, mask)
                    if score > -math.inf:
                        _keep(families, child, mask, score, margin, present)
        families.masks[child, families.counts[child]] = 0
        families.scores[child, families.counts[child]] = -math.inf
