"""The exact probability of each edge, when all the graphs that the constraints allow are equally likely beforehand.

Write A(j, U) for the summed weight of j's families within the set U, and Z(S) for that of all the graphs on S. Every
graph has sinks, so by inclusion and exclusion over the sets T of them (Tian and He, 2009),

    Z(S) = sum over T of (-1) ^ (|T| + 1) * Z(S - T) * product over j in T of A(j, S - T).

That takes 3^n terms. An edge's probability is a derivative of ln Z, so one pass back gives them all. A set is a bit
mask. Weights are a mantissa and a power of two, since they span thousands of nats and their sums cancel.
"""

from __future__ import annotations

import math

import numpy as np

from ddcompile.engine import threads
from ddcompile.engine.jit import kernel, part
from ddcompile.engine.records import equal_rows
from ddcompile.structure.constraints import Constraints
from ddcompile.structure.counting import MEMO, PackedData, penalty, term
from ddcompile.structure.scorer import Scorer

MOST_VARIABLES = 18  # two seconds, and each one more takes three times as long
_ROOTS = 4  # variables whose subsets are shared among threads
_NOTHING = -(2**48)  # the exponent of a weight of zero
_HALVES = np.append(0.5 ** np.arange(400), 0.0)


def distinct_rows(scorer: Scorer) -> PackedData:
    """The data with equal rows as one, and with no rounding of terms."""
    data = scorer.data
    groups, firsts = equal_rows(data.states.T)
    weights = data.unit * np.bincount(groups, data.weights if len(data.weights) else None)
    return data._replace(states=data.states.take(firsts, axis=1), weights=weights, quantum=2.0**-80)


def cost(data: PackedData, constraints: Constraints) -> float:
    """About the nanoseconds that `exact_probabilities` takes."""
    count, rows = data.states.shape
    sets = sum(math.comb(count, size) for size in range(min(constraints.max_parents + 1, count) + 1))
    return 3.0 * sets * rows + 5 * 3.0**count


def exact_probabilities(data: PackedData, constraints: Constraints) -> np.ndarray:
    """With axes (child, parent), for the data of `distinct_rows`."""
    count = len(data.states)
    logs = _family_sums(_all_sets(data, constraints.max_parents + 1), constraints)
    with np.errstate(invalid="ignore"):
        exponents = np.maximum(np.floor(logs / math.log(2)), _NOTHING)
        mantissas = np.exp(logs - exponents * math.log(2))
    shares = np.zeros(logs.shape)
    floats, whole = np.zeros((3, 2**count)), np.zeros((3, 2**count), np.int64)
    _sum_graphs(mantissas, exponents.astype(np.int64), floats, whole, shares)

    # `shares[U, j]` is the probability that j's non-descendants are U. Then i is a parent unless all lie in U - i.
    found = np.zeros((count, count))
    for parent in range(count):
        without, within = np.moveaxis(logs.reshape(-1, 2, 2**parent, count), 1, 0)
        with np.errstate(invalid="ignore"):
            holds = np.nan_to_num(-np.expm1(without - within))
        found[:, parent] = (shares.reshape(-1, 2, 2**parent, count)[:, 1] * holds).sum(axis=(0, 1))
    for child, parents in enumerate(constraints.required):
        found[child, list(parents)] = 1.0
    return found.clip(0, 1)


def _family_sums(sets: np.ndarray, constraints: Constraints) -> np.ndarray:
    """ln A, with axes (U, j), less a constant for each j."""
    count, masks = len(constraints.required), np.arange(len(sets))
    small = np.bitwise_count(masks) <= constraints.max_parents
    logs = np.full((len(sets), count), -np.inf)
    for child, parents in enumerate(constraints.required):
        least = sum(1 << parent for parent in parents)
        most = least | int((constraints.optional[child] << np.arange(count)).sum())
        allowed = masks[small & (masks & least == least) & (masks & ~most == 0)]
        scores = sets[allowed | 1 << child] - sets[allowed]
        logs[allowed, child] = scores - scores.max()
    for parent in range(count):
        halves = logs.reshape(-1, 2, 2**parent * count)
        np.logaddexp(halves[:, 0], halves[:, 1], out=halves[:, 1])
    return logs


def _all_sets(data: PackedData, largest: int) -> np.ndarray:
    """The score H of every set up to this size."""
    count, rows = data.states.shape
    sets, roots = np.zeros(2**count), min(_ROOTS, count)

    def run(root: int) -> None:
        cells, table = (
            np.zeros((count + 2, rows), np.uint32),
            np.zeros(rows * int(data.sizes.max()), np.uint32),
        )
        path = np.zeros((3, count + 2))
        _descend(
            data, root, roots, largest, cells, table, np.zeros(rows + 1), path, np.zeros((MEMO + 1, 3)), sets
        )

    threads.share(run, range(2**roots), 1 + 2**count * rows // 2**20)
    return sets


@part
def _split(
    data: PackedData,
    variable: int,
    cells: np.ndarray,
    finer: np.ndarray,
    table: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Number the cells that hold rows, once this variable splits them, and count their cases. Gives their number."""
    states, size, found = data.states[variable], np.uint64(data.sizes[variable]), np.uint32(0)
    for row in range(len(cells)):
        slot = np.uint64(cells[row]) * size + np.uint64(states[row])
        fresh = table[slot] == 0
        found = np.uint32(found + fresh)
        table[slot] = cell = np.uint32(table[slot] + found * fresh)
        finer[row] = cell - np.uint32(1)
        counts[cell] += data.weights[row]
    return np.int64(found)  # type: ignore[return-value]


@kernel
def _descend(
    data: PackedData,
    root: int,
    first: int,
    largest: int,
    cells: np.ndarray,
    table: np.ndarray,
    counts: np.ndarray,
    path: np.ndarray,
    memo: np.ndarray,
    sets: np.ndarray,
) -> None:
    """Score the root and its unions with variables from `first` on, depth first. `cells[depth]` has each row's cell.

    `path` has for each depth the variable that was added, the cells that hold rows, and all the cells.
    """
    added, held, entries = path[0], path[1], path[2]
    held[0], entries[0] = 1, 1
    if root == 0:
        sets[0] = term(data, memo, data.cases, 1.0) - penalty(data, 1.0)
    mask, depth, variable = 0, 0, 0
    while True:
        while variable < first and not root >> variable & 1:
            variable += 1
        if variable < len(data.states) and depth < largest:
            found = _split(data, variable, cells[depth], cells[depth + 1], table, counts)
            table[: int(held[depth]) * data.sizes[variable]] = 0
            mask, depth = mask | 1 << variable, depth + 1
            added[depth], held[depth], entries[depth] = (
                variable,
                found,
                entries[depth - 1] * data.sizes[variable],
            )
            score = -penalty(data, entries[depth])
            for cell in range(1, found + 1):
                score += term(data, memo, counts[cell], entries[depth])
                counts[cell] = 0.0
            if mask & root == root:
                sets[mask] = score
        elif depth and added[depth] >= first:
            variable = int(added[depth])
            mask, depth = mask ^ 1 << variable, depth - 1
        else:
            return
        variable += 1


@part
def _terms(
    mantissas: np.ndarray, exponents: np.ndarray, lower: int, floats: np.ndarray, whole: np.ndarray
) -> int:
    """For each set T outside `lower`, its union with that, and its signed product on the union's scale."""
    products, scales, unions, powers = floats[2], whole[0], whole[1], whole[2]
    products[0], unions[0], powers[0] = -1.0, lower, scales[lower]
    size = 1
    for variable in range(mantissas.shape[1]):
        if not lower >> variable & 1:
            mantissa, exponent = -mantissas[lower, variable], exponents[lower, variable]
            for half in range(np.uint64(size)):
                products[np.uint64(size) + half] = products[half] * mantissa
                powers[np.uint64(size) + half] = powers[half] + exponent
                unions[np.uint64(size) + half] = unions[half] | 1 << variable
            size *= 2
    for at in range(1, size):
        shift = np.uint64(scales[np.uint64(unions[at])] - powers[at])
        products[at] *= _HALVES[min(shift, np.uint64(len(_HALVES) - 1))]
    return size


@kernel
def _sum_graphs(
    mantissas: np.ndarray, exponents: np.ndarray, floats: np.ndarray, whole: np.ndarray, shares: np.ndarray
) -> None:
    """Z(S) is `totals[S] * 2 ** scales[S]`, with the scale of S's best order. `slopes` is d ln Z / d totals."""
    totals, slopes, products, scales, unions = floats[0], floats[1], floats[2], whole[0], whole[1]
    everything, count = len(totals) - 1, mantissas.shape[1]
    for upper in range(1, everything + 1):
        scales[upper] = 64 * _NOTHING
        for variable in range(count):
            if upper >> variable & 1:
                lower = upper ^ 1 << variable
                scales[upper] = max(scales[upper], scales[lower] + exponents[lower, variable])
    totals[0] = 1.0
    for lower in range(everything):
        for at in range(1, _terms(mantissas, exponents, lower, floats, whole) if totals[lower] else 0):
            totals[np.uint64(unions[at])] += totals[lower] * products[at]
    slopes[everything] = 1 / totals[everything]
    for lower in range(everything - 1, -1, -1):
        if not totals[lower]:
            continue
        size = _terms(mantissas, exponents, lower, floats, whole)
        products[0] = 0.0
        for at in range(1, size):
            products[at] *= slopes[np.uint64(unions[at])]
        for variable in range(count - 1, -1, -1):
            if not lower >> variable & 1:
                size //= 2
                share = 0.0
                for half in range(np.uint64(size)):
                    share += products[np.uint64(size) + half]
                    products[half] += products[np.uint64(size) + half]
                shares[lower, variable] = totals[lower] * share
        slopes[lower] = products[0]
