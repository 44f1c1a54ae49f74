"""Simulated annealing over orders of the variables.

An order gives each variable its best family among the earlier ones, and so a graph (Teyssier and Koller, 2005). A move
takes one variable out and weighs every place for it, as BOSS does (Andrews and others, 2023). An order is a number in
(0, 1) for each variable, its *key*. Only a variable's neighbours in the pools can change what it is worth, so a move
costs no more in a large network.

A set of one variable's families has a bit for each, so the best that is open is found 64 at a time.
"""

from __future__ import annotations

import math

import numpy as np

from ddcompile.engine import threads
from ddcompile.engine.jit import inlined, kernel
from ddcompile.structure.families import Families, lowest
from ddcompile.structure.links import MY_BIT, OTHER, THEIR_BIT, links_of

WORTH_A_THREAD = 2000  # moves, which take about 0.2 ms
_PLANES = 4  # bits of the count of a family's parents that come too late
_ONE = np.uint64(1)  # An unsigned index needs no test for a negative one.


def annealed(
    families: Families, orders: np.ndarray, temperatures: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Each variable's family, by its place in the list, with axes (chain, variable).

    The chains start from the `orders` in turn, and make a sweep at each of their `temperatures`, in nats.
    """
    count, chains = orders.shape[1], len(temperatures)
    starts, lines, holders = links_of(families)
    keys = (orders.argsort()[np.arange(chains) % len(orders)] + 0.5) / count
    chances = random.random((*temperatures.shape, count))
    choices = np.empty((chains, count), np.int64)
    parts = min(1 + chances.size // WORTH_A_THREAD, threads.available(), chains)

    def run(part: int) -> None:
        some = slice(part * chains // parts, (part + 1) * chains // parts)
        late, scratch = np.empty((count, holders.shape[2], _PLANES), np.int64), np.empty((3, count + 2))
        arrays = keys[some], temperatures[some], chances[some], choices[some]
        _anneal(
            families.scores, starts, lines.copy(), holders, families.counts // 64 + 1, *arrays, late, scratch
        )

    threads.share(run, range(parts), parts)
    return choices


@inlined
def _count(late: np.ndarray, holders: np.ndarray, words: int, fewer: bool) -> None:
    """Give these families one more parent that comes too late, or one fewer. The counters are bit-sliced."""
    for word in range(words):
        carry = holders[word]
        for plane in range(_PLANES):
            before = late[word, plane]
            late[word, plane] = before ^ carry
            carry &= ~before if fewer else before


@inlined
def _best(late: np.ndarray, holders: np.ndarray, counted: bool) -> tuple[int, int]:
    """The best open family with one parent in time, and with it too late. `late` may have `counted` that parent."""
    within, without, word = 0, 0, 0
    while without == 64 * word:
        digits, holding = late[np.uint64(word)], holders[np.uint64(word)]
        closed = digits[1] | digits[2] | digits[3] | digits[0] & ~(holding * counted)
        within += lowest(~closed) * (within == without)
        without += lowest(~(closed | holding))
        word += 1
    return within, without


@inlined
def _weight(exponent: float) -> float:
    """About e to this power, to 6%, by writing the float's bits (Schraudolph, 1999)."""
    return np.int64(max(exponent / math.log(2) + 1023, 0.0) * 2.0**52).view(np.float64)


@inlined
def _sort(lines: np.ndarray, keys: np.ndarray) -> None:
    """By insertion, since the lines are mostly as they were last time."""
    for place in range(1, len(lines)):
        other, theirs, mine = lines[place, OTHER], lines[place, THEIR_BIT], lines[place, MY_BIT]
        key, at = keys[np.uint64(other)], np.uint64(place)
        while at and keys[np.uint64(lines[at - _ONE, OTHER])] > key:
            for column in (OTHER, THEIR_BIT, MY_BIT):
                lines[at, column] = lines[at - _ONE, column]
            at -= _ONE
        lines[at, OTHER], lines[at, THEIR_BIT], lines[at, MY_BIT] = other, theirs, mine


@inlined
def _move(
    scores: np.ndarray,
    variable: int,
    lines: np.ndarray,
    holders: np.ndarray,
    words: np.ndarray,
    keys: np.ndarray,
    coldness: float,
    chance: float,
    late: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Draw a new key. Gap g lies before the neighbour `lines[g]`, and the last is after them all."""
    worth, edges, last = scratch[0], scratch[1], len(lines)
    firsts = scratch[2].view(np.int64)  # this variable's best family in each gap
    _sort(lines, keys)
    worth[0], edges[0], edges[last + 1] = 0.0, 0.0, 1.0
    present, lost = 0, 0.0
    for place in range(last):
        other, bit = np.uint64(lines[place, OTHER]), np.uint64(lines[place, MY_BIT])
        earlier = keys[other] < keys[variable]
        present += earlier
        within, without = _best(late[other], holders[other, bit], earlier)
        lost += scores[other, np.uint64(within)] - scores[other, np.uint64(without)]
        worth[place + 1], edges[place + 1] = -lost, keys[other]
    for word in range(words[variable] - 1, -1, -1):
        closed = 0
        for back in range(last):
            at = np.uint64(last - 1 - back)
            closed |= holders[variable, np.uint64(lines[at, THEIR_BIT]), np.uint64(word)]
            firsts[at] = 64 * word + lowest(~closed) if ~closed else firsts[at]
    firsts[last], top = 0, -math.inf
    for gap in range(last + 1):
        worth[gap] += scores[variable, np.uint64(firsts[gap])]
        top = max(top, worth[gap])
    total = 0.0
    for gap in range(last + 1):
        total += (edges[gap + 1] - edges[gap]) * _weight((worth[gap] - top) * coldness)
        worth[gap] = total
    draw, gap = chance * total, 0
    for place in range(last):
        gap += worth[place] <= draw
    below = worth[gap - 1] if gap else 0.0
    key = edges[gap] + (draw - below) / (worth[gap] - below) * (edges[gap + 1] - edges[gap])
    if not edges[gap] < key < edges[gap + 1]:  # Floats have no room there.
        return
    keys[variable] = key
    for place in range(min(gap, present), max(gap, present)):
        other = lines[place, OTHER]
        _count(late[variable], holders[variable, lines[place, THEIR_BIT]], words[variable], gap > present)
        _count(late[other], holders[other, lines[place, MY_BIT]], words[other], gap < present)


@kernel
def _anneal(
    scores: np.ndarray,
    starts: np.ndarray,
    lines: np.ndarray,
    holders: np.ndarray,
    words: np.ndarray,
    keys: np.ndarray,
    temperatures: np.ndarray,
    chances: np.ndarray,
    choices: np.ndarray,
    late: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """`late` has axes (variable, word, binary digit), and counts each family's parents that come after the variable."""
    for chain in range(len(keys)):
        late[:] = 0
        for variable in range(len(late)):
            for line in range(starts[variable], starts[variable + 1]):
                if keys[chain, lines[line, OTHER]] > keys[chain, variable]:
                    _count(late[variable], holders[variable, lines[line, THEIR_BIT]], words[variable], False)
        for sweep in range(temperatures.shape[1]):
            coldness = 1 / temperatures[chain, sweep]
            for variable in range(len(late)):
                near, chance = lines[starts[variable] : starts[variable + 1]], chances[chain, sweep, variable]
                _move(scores, variable, near, holders, words, keys[chain], coldness, chance, late, scratch)
        for variable in range(len(late)):
            choices[chain, variable] = _best(late[variable], holders[variable, -1], False)[0]
