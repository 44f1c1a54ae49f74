"""One labelling out of each set of interchangeable ones: a fundamental domain of their group.

The group is taken apart into a stabiliser chain (Sims, 1970), so it is never listed. Its first level chooses which
class comes first, its second which of the others comes next, and so on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.learning.permutations import Swap

JITTER = 1e-7  # standard deviations of noise, which breaks ties at random
PROBES = 8  # draws on which every swap must lead to the same labelling


class _Level(NamedTuple):
    """Its choices, with axes (choice, component), and the components that no later level moves."""

    origins: np.ndarray
    settled: np.ndarray


class FundamentalDomain:
    """`log_order` is ln of the number of labellings. `draws` are in about one, with axes (draw, component)."""

    def __init__(self, swaps: Sequence[Swap], draws: np.ndarray, random: np.random.Generator) -> None:
        self.random = random
        self.swaps = swaps
        self.centres = draws.mean(axis=0)
        self.scales = draws.std(axis=0) + JITTER * (1 + np.abs(self.centres))
        self.levels = _stabiliser_chain(swaps, draws.shape[1])
        self.log_order = sum(math.log(len(level.origins)) for level in self.levels)

    def origins(self, draws: np.ndarray) -> np.ndarray:
        """For each draw, the permutation that takes it into the domain."""
        return self._origins(self._jittered(draws))

    def contains(self, draws: np.ndarray) -> np.ndarray:
        return (self.origins(draws) == np.arange(draws.shape[1])).all(axis=1)

    def complete(self, draws: np.ndarray) -> bool:
        """Whether the chain holds the whole group, as it does if the swaps are a strong generating set."""
        probes = self._jittered(draws[:PROBES])
        images = (probes, *(swap.applied(probes) for swap in self.swaps))
        first, *others = (np.take_along_axis(image, self._origins(image), 1) for image in images)
        return all(np.array_equal(first, other) for other in others)

    def _jittered(self, draws: np.ndarray) -> np.ndarray:
        noise = self.random.standard_normal(draws.shape)
        return draws + JITTER * self.scales.mean() * noise

    def _origins(self, draws: np.ndarray) -> np.ndarray:
        origins = np.tile(np.arange(draws.shape[1]), (len(draws), 1))
        for choices, settled in self.levels:
            images = (np.take_along_axis(draws, origins[:, choice[settled]], 1) for choice in choices)
            distances = [
                np.square((i - self.centres[settled]) / self.scales[settled]).sum(axis=1) for i in images
            ]
            origins = np.take_along_axis(origins, choices[np.argmin(distances, axis=0)], 1)
        return origins


def _stabiliser_chain(swaps: Sequence[Swap], size: int) -> list[_Level]:
    levels = []
    while swaps:
        uses = np.bincount(np.concatenate([swap.places for swap in swaps]), minlength=size)
        moved = np.flatnonzero(uses)
        base = moved[uses[moved].argmin()]
        choices = _transversal(swaps, int(base), size)
        swaps = [swap for swap in swaps if base not in swap.places]
        for swap in swaps:
            uses[swap.places] = 0
        levels.append(_Level(choices, np.flatnonzero(uses)))
    return levels


def _transversal(swaps: Sequence[Swap], base: int, size: int) -> np.ndarray:
    """For each component whose value the swaps can bring to `base`, one permutation that does so."""
    identity = np.arange(size)
    generators = [swap.applied(identity) for swap in swaps]
    elements = [identity]
    reached = {base}
    for element in elements:
        for generator in generators:
            if (origin := generator.item(element[base])) not in reached:
                reached.add(origin)
                elements.append(generator[element])
    return np.array(elements)
