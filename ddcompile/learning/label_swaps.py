"""Label-swapping moves: Metropolis proposals that change the likelihood a little, and so lead to other modes.

A few labelled cases or fixed rows spoil a symmetry without removing the mirror mode. And where blocks of cases have
parameters of their own, as when each rater sees a few items, every block can have its labels the wrong way round.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.flows import CircuitFlows
from ddcompile.learning.labels import Labels
from ddcompile.learning.permutations import Swap

FEWEST_PARAMETERS = 4  # in a block: two rows each of two tables, which then bear each other out
LEAST_SHARE = 0.3  # of the parameters in a block's cases that must be the block's, or the rest overrule it
MOST_OPERANDS = 2**24  # in a circuit that is searched for blocks, which takes about a second


def label_swaps(estep: EStep, labels: Labels, hidden: list[int]) -> Iterator[Swap]:
    """The whole swaps of these variables that are no symmetries, and then every swap within each block."""
    swaps = labels.candidates(hidden)
    yield from (swap for swap in swaps if not labels.keeps_likelihood(swap))
    for block in _blocks(estep) if swaps else ():
        inside = np.isin(estep.space.owners, block)
        for swap in swaps:
            kept = inside[swap.places] & inside[swap.origins]
            if kept.any() and not kept.all():
                yield swap._replace(places=swap.places[kept], origins=swap.origins[kept])


def _blocks(estep: EStep) -> list[tuple[int, ...]]:
    """For each parameter, those that occur mostly in the same buckets of the data circuit. The largest come first."""
    from scipy import sparse

    space = estep.space
    if not isinstance(estep.hidden, CircuitFlows) or len(estep.hidden.circuit.operands) > MOST_OPERANDS:
        return []
    circuit = estep.hidden.circuit
    owners = space.owners[circuit.slots[circuit.slots < space.size]]
    leaves = circuit.operands < len(owners)
    buckets = np.repeat(np.arange(len(circuit.buckets)), circuit.buckets.prod(axis=1))[leaves]
    shape = len(circuit.buckets), len(space.starts)
    uses = sparse.csr_array(
        (np.ones(len(buckets)), (buckets, owners[circuit.operands[leaves]])), shape
    ).sign()
    together = (uses.T @ uses).tocsr()
    occurrences = together.diagonal()
    blocks = set()
    for start, stop in zip(together.indptr[:-1], together.indptr[1:], strict=True):
        others = together.indices[start:stop]
        shared = together.data[start:stop]
        members = 2 * shared > occurrences[others]
        if members.sum() >= FEWEST_PARAMETERS and shared[members].sum() >= LEAST_SHARE * shared.sum():
            blocks.add(tuple(sorted(others[members].tolist())))
    return sorted(
        (block for block in blocks if len(block) < np.count_nonzero(occurrences)), key=len, reverse=True
    )
