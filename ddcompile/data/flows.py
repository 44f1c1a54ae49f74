"""The E-step on the data circuit, by circuit flows: counts are split in expectation, or at random.

A node passes its count to its terms in proportion to their weights, so a part that occurs a million times costs
one multinomial draw per node. `slots` and counts have axes (chain, slot).
"""

from __future__ import annotations

import math

import numpy as np

from ddcompile.data.circuit import DataCircuit
from ddcompile.engine import threads
from ddcompile.engine.jit import inlined, kernel

# In a Bayesian network no node counts for more than its own value at the root, so a root above this has lost
# nothing that matters to underflow.
SAFE = 1e-250
FEW = 12  # cases that are quicker to draw one by one than by binomials
WORTH_A_THREAD = 100_000


@inlined
def _term(operands: np.ndarray, first: int, width: int, values: np.ndarray, logs: bool) -> float:
    """Most terms have two operands, which are quicker without a loop."""
    weight = values[operands[np.uint64(first)]]
    if width > 1:
        value = values[operands[np.uint64(first + 1)]]
        weight = weight + value if logs else weight * value
        for place in range(first + 2, first + width):
            value = values[operands[np.uint64(place)]]
            weight = weight + value if logs else weight * value
    return weight


@inlined
def _weigh(
    operands: np.ndarray, at: int, width: int, values: np.ndarray, terms: np.ndarray, logs: bool
) -> tuple:
    """Fill in one node's terms, up to a common factor. Gives their total, and the factor's logarithm."""
    total, top = 0.0, -math.inf
    for term in range(len(terms)):
        terms[term] = weight = _term(operands, at + term * width, width, values, logs)
        total += weight
    if logs:
        total = 0.0
        for term in range(len(terms)):
            top = max(top, terms[term])
        for term in range(len(terms)):
            terms[term] = math.exp(terms[term] - top) if top > -math.inf else 0.0
            total += terms[term]
    return total, top


@inlined
def upward(
    buckets: np.ndarray,
    operands: np.ndarray,
    leaves: int,
    values: np.ndarray,
    scratch: np.ndarray,
    logs: bool,
) -> None:
    """Every node's value, from those of the leaves."""
    node, at = leaves, 0
    for bucket in range(len(buckets)):
        size, width = buckets[bucket, 1], buckets[bucket, 2]
        for _ in range(buckets[bucket, 0]):
            total, top = _weigh(operands, at, width, values, scratch[:size], logs)
            values[node] = top + math.log(total) if logs else total
            node, at = node + 1, at + size * width


@kernel
def _upward(
    buckets: np.ndarray,
    operands: np.ndarray,
    leaves: int,
    chains: np.ndarray,
    scratch: np.ndarray,
    logs: bool,
) -> None:
    for chain in range(len(chains)):
        upward(buckets, operands, leaves, chains[chain], scratch, logs)


@inlined
def _binomial(count: float, chance: float, random: np.random.Generator) -> float:
    """How many of `count` uniform draws fall below `chance`. Drawing one of them by its rank settles one side.

    That leaves Numba only small means: for larger ones, its sampler in version 0.61 can loop for ever.
    """
    below = 0.0
    while count * min(chance, 1 - chance) > 16:
        rank = float(math.floor(count * chance))
        value = random.beta(rank, count + 1 - rank)
        if value < chance:
            below, count, chance = below + rank, count - rank, (chance - value) / (1 - value)
        else:
            count, chance = rank - 1, chance / value
    return below + random.binomial(int(count), chance)


@inlined
def _pass_on(operands: np.ndarray, first: int, width: int, flows: np.ndarray, share: float) -> None:
    """Add a term's share of its node's count to each of its operands."""
    flows[operands[np.uint64(first)]] += share
    if width > 1:
        flows[operands[np.uint64(first + 1)]] += share
        for place in range(first + 2, first + width):
            flows[operands[np.uint64(place)]] += share


@inlined
def _split(
    count: float,
    terms: np.ndarray,
    operands: np.ndarray,
    at: int,
    width: int,
    flows: np.ndarray,
    random: np.random.Generator,
) -> None:
    """Pass a count on by a multinomial draw.

    `terms` becomes its sums from each term on, which no rounding takes below a zero term.
    """
    for term in range(len(terms) - 2, -1, -1):
        terms[term] += terms[term + 1]
    if count <= FEW:
        for _ in range(int(count)):
            draw, chosen = random.random() * terms[0], 0
            for term in range(1, len(terms)):
                chosen += draw < terms[term]
            _pass_on(operands, at + chosen * width, width, flows, 1.0)
        return
    for term in range(len(terms)):
        rest = terms[term + 1] if term + 1 < len(terms) else 0.0
        passed = _binomial(count, rest / terms[term], random) if count > 0 and rest > 0 else 0.0
        _pass_on(operands, at + term * width, width, flows, count - passed)
        count = passed


@inlined
def downward(
    buckets: np.ndarray,
    operands: np.ndarray,
    values: np.ndarray,
    flows: np.ndarray,
    scratch: np.ndarray,
    logs: bool,
    random: np.random.Generator | None,
) -> None:
    """Every node's count, from those of the roots: drawn, or without a generator expected."""
    node, at = len(values), len(operands)
    for bucket in range(len(buckets) - 1, -1, -1):
        size, width = buckets[bucket, 1], buckets[bucket, 2]
        terms = scratch[:size]
        for _ in range(buckets[bucket, 0]):
            node, at = node - 1, at - size * width
            count = flows[node]
            if count == 0:
                continue
            total = _weigh(operands, at, width, values, terms, logs)[0]
            if random is not None:
                _split(count, terms, operands, at, width, flows, random)
                continue
            for term in range(size):
                share = count * (terms[term] / total)
                if abs(share) > 0:
                    _pass_on(operands, at + term * width, width, flows, share)


@threads.uninterrupted
@kernel
def _downward(
    buckets: np.ndarray,
    operands: np.ndarray,
    chains: np.ndarray,
    counts: np.ndarray,
    scratch: np.ndarray,
    logs: bool,
    random: np.random.Generator | None,
) -> None:
    for chain in range(len(chains)):
        downward(buckets, operands, chains[chain], counts[chain], scratch, logs, random)


class CircuitFlows:
    """`work` is about the nanoseconds that one chain's pass takes."""

    def __init__(self, circuit: DataCircuit, logs: bool) -> None:
        self.circuit, self.logs = circuit, logs
        self.work = 2.0 * len(circuit.operands) + 60 * len(circuit.buckets)
        self.room = int(circuit.buckets[:, 1].max(initial=0))

    def first_impossible(self, slots: np.ndarray) -> int | None:
        rows = self.circuit.rows[self._weights(slots)[1][0] == -np.inf]
        return int(rows.min()) if len(rows) else None

    def log_likelihoods(self, slots: np.ndarray) -> np.ndarray:
        return self._weights(slots)[1] @ self.circuit.counts

    def node_values(self, slots: np.ndarray) -> np.ndarray:
        """The upward pass, with axes (chain, node)."""
        return self._weights(slots)[0]

    def _weights(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
        """Every node, the roots' logarithms, and whether the nodes are logarithms too."""
        circuit, logs = self.circuit, self.logs
        values, leaves = np.empty((len(slots), circuit.nodes)), len(circuit.slots) + len(circuit.constants)
        while True:
            values[:, : len(circuit.slots)] = slots.take(circuit.slots, axis=1)
            values[:, len(circuit.slots) : leaves] = circuit.constants
            if not logs:
                np.exp(values[:, :leaves], out=values[:, :leaves])
            _upward(circuit.buckets, circuit.operands, leaves, values, np.empty(self.room), logs)
            roots = values.take(circuit.roots, axis=1)
            if logs or roots.min(initial=1) > SAFE:
                return values, roots if logs else np.log(roots), logs
            logs = True

    def complete(
        self, slots: np.ndarray, random: np.random.Generator | None, copies: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each chain's log likelihood, and its counts: drawn, or without a generator expected.

        With `copies`, each chain's counts are those of so many copies of the cases.
        """
        circuit, likelihoods, counts = self.circuit, np.empty(len(slots)), np.zeros(slots.shape)

        def run(job: tuple[slice, np.random.Generator | None]) -> None:
            chains, generator = job
            values, roots, logs = self._weights(slots[chains])
            flows, scratch = np.zeros(values.shape), np.empty(self.room)
            flows[:, circuit.roots] = (
                circuit.counts if copies is None else copies[chains, None] * circuit.counts
            )
            _downward(circuit.buckets, circuit.operands, values, flows, scratch, logs, generator)
            likelihoods[chains] = np.einsum("cr,r->c", roots, circuit.counts)
            counts[chains, circuit.slots] = flows[:, : len(circuit.slots)]

        if self.work < WORTH_A_THREAD or len(slots) == 1:
            run((slice(None), random))
        else:
            randoms = [None] * len(slots) if random is None else random.spawn(len(slots))
            threads.share(
                run, [(slice(c, c + 1), generator) for c, generator in enumerate(randoms)], len(slots)
            )
        return likelihoods, counts
