"""Groups of permutations of the parameters' components, applied in place to arrays with axes (draw, component)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

MOST_ELEMENTS = 720  # in a listed group: the orders of six classes, which cost about a sweep to weigh
MOST_ENTRIES = 2**18  # elements times components in a listed group, unless it has six elements at most
SAMPLE = 128  # draws on which rival pivots are compared
PIVOTS = 4  # tried on the sample, since overlapping classes leave the alignment with local optima
MOST_ROUNDS = 20  # of aligning; separate classes need two
TOLERANCE = 1e-3  # the share of the draws that may still change in the last round
LEAST_SPREAD = 1e-4  # of a square root; it keeps the gains of vague components well above TIE
TIE = 1e-12  # a gain in a dot product of numbers up to one that is only rounding


class Swap(NamedTuple):
    """Exchanging two `states` of these `variables` gives the components at `places` the values at `origins`."""

    variables: tuple[int, ...]
    states: tuple[int, int]
    places: np.ndarray
    origins: np.ndarray

    def applied(self, values: np.ndarray) -> np.ndarray:
        swapped = values.copy()
        swapped[..., self.places] = values[..., self.origins]
        return swapped


class Subgroup:
    """Element e gives the components at `places` the values at `origins[e]`. Element 0 is the identity."""

    def __init__(self, places: np.ndarray, origins: np.ndarray) -> None:
        self.places = places
        self.origins = origins
        self.inverses = places[origins.argsort(axis=1)]

    def origins_of(self, position: int) -> np.ndarray:
        """Where each element takes this component's value from."""
        column = min(int(self.places.searchsorted(position)), len(self.places) - 1)
        return self.origins[:, column] if self.places[column] == position else np.array([position])

    def gains(self, values: np.ndarray, target: np.ndarray) -> np.ndarray:
        """How much each element adds to each draw's dot product with the target. Axes: draw, element."""
        return values.take(self.places, axis=1) @ (target[self.inverses] - target[self.places]).T

    def apply(self, elements: np.ndarray, *arrays: np.ndarray) -> None:
        """Permute each draw by its element."""
        draws = np.flatnonzero(elements)
        if len(draws):
            origins = self.origins[elements[draws]]
            for array in arrays:
                array[draws[:, None], self.places] = array[draws[:, None], origins]


class PermutationGroup:
    """The group that some swaps generate. If it is `listed`, it is its only subgroup; otherwise each swap is one."""

    def __init__(self, swaps: Sequence[Swap], size: int) -> None:
        whole = _generated(swaps, min(MOST_ELEMENTS, max(MOST_ENTRIES // size, 6))) if swaps else None
        self.listed = whole is not None
        self.subgroups = (
            [whole]
            if whole
            else [Subgroup(swap.places, np.stack([swap.places, swap.origins])) for swap in swaps]
        )

    def __bool__(self) -> bool:
        return bool(self.subgroups)

    def least(self, values: np.ndarray) -> np.ndarray:
        """For each component, the least of the values that the group can bring to it."""
        values = values.copy()
        for subgroup in self.subgroups:
            values[subgroup.places] = values[subgroup.origins].min(axis=0)
        return values

    def choose(
        self,
        log_weights: Callable[[Subgroup], np.ndarray],
        random: np.random.Generator | None,
        *arrays: np.ndarray,
    ) -> np.ndarray:
        """Permute each draw by an element of each subgroup in turn. Gives which draws changed.

        `log_weights` has axes (draw, element). The element is drawn in proportion, which is a Gibbs step, or without a
        generator is the heaviest.
        """
        changed = np.zeros(len(arrays[0]), bool)
        for subgroup in self.subgroups:
            logs = log_weights(subgroup)
            elements = (logs if random is None else logs + random.gumbel(size=logs.shape)).argmax(axis=1)
            subgroup.apply(elements, *arrays)
            changed |= elements > 0
        return changed

    def toward(self, target: np.ndarray, values: np.ndarray, *companions: np.ndarray) -> np.ndarray:
        """Permute each draw to raise its dot product with the target. Gives which draws changed."""

        def gains(subgroup: Subgroup) -> np.ndarray:
            found = subgroup.gains(values, target)
            found[:, 0] = TIE
            return found

        changed = np.zeros(len(values), bool)
        for _ in range(1 if self.listed else MOST_ROUNDS):
            changing = self.choose(gains, None, values, *companions)
            changed |= changing
            if not changing.any():
                break
        return changed

    def align(
        self, means: np.ndarray, variances: np.ndarray | None, weights: np.ndarray, *companions: np.ndarray
    ) -> np.ndarray:
        """Undo label switching: permute each draw to lie nearest a pivot, which is their mean (Stephens, 2000).

        The distance is Hellinger's, between the draws' `means`, with each component in units of its posterior spread.
        So a vague row cannot outvote a sharp one. A plain draw has no `variances` about its means. Gives the target
        that takes the square roots of other draws `toward` the pivot.
        """
        chosen = weights.cumsum().searchsorted((np.arange(SAMPLE) + 0.5) / SAMPLE)
        scales = self._scales(means[chosen], None if variances is None else variances[chosen])
        roots = scales * np.sqrt(means)
        sample = roots[chosen]
        even = np.full(SAMPLE, 1 / SAMPLE)
        starts = sample[:: -SAMPLE // PIVOTS if self.listed else -SAMPLE]
        pivots = [self._refine_pivot(start, sample.copy(), even) for start in starts]
        best = max(pivots, key=lambda pivot: pivot @ pivot)
        return scales * self._refine_pivot(best, roots, weights, *companions)

    def _scales(self, means: np.ndarray, variances: np.ndarray | None) -> np.ndarray:
        """One over the spread of each orbit's square roots, as a share of the greatest.

        Within an orbit the roots are sorted, so that label switching adds nothing to their spread.
        """
        orbits = self.least(np.arange(means.shape[1]))
        ranked = np.sort(np.sqrt(means) + 2 * orbits, axis=1)
        noise = np.bincount(np.sort(orbits), ranked.var(axis=0))
        if variances is not None:
            noise += np.bincount(orbits, (variances / (4 * means + np.finfo(float).tiny)).mean(axis=0))
        spreads = np.sqrt(noise[orbits] / np.bincount(orbits)[orbits]) + LEAST_SPREAD
        return spreads.min() / spreads

    def _refine_pivot(
        self, pivot: np.ndarray, roots: np.ndarray, weights: np.ndarray, *companions: np.ndarray
    ) -> np.ndarray:
        for turn in range(MOST_ROUNDS):
            changed = self.toward(pivot, roots, *companions)
            pivot = weights @ roots
            if turn and weights @ changed < TOLERANCE:
                break
        return pivot


def _generated(swaps: Sequence[Swap], most: int) -> Subgroup | None:
    """Every product of the swaps, unless there are more than `most`."""
    places = np.unique(np.concatenate([swap.places for swap in swaps]))
    elements = [places]
    known = {places.tobytes()}
    columns = [(places.searchsorted(swap.places), places.searchsorted(swap.origins)) for swap in swaps]
    for element in elements:
        for targets, sources in columns:
            product = element.copy()
            product[targets] = element[sources]
            if product.tobytes() not in known:
                if len(elements) == most:
                    return None
                known.add(product.tobytes())
                elements.append(product)
    return Subgroup(places, np.array(elements))
