"""A posterior known through joint draws of the parameters and the hidden counts, with Rao-Blackwellised moments.

Arrays have axes (draw, component).
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.inference.estimates import Estimate, Sampled, dirichlet_marginal
from ddcompile.learning.labels import Labels
from ddcompile.learning.permutations import PermutationGroup
from ddcompile.learning.result import CHAINS, Result

BLOCK = 2**17  # counts that are worked on at a time, so that no temporary is as large as the draws
FEWEST_IMAGES = 32  # draws that stand for a mirror mode, however minor
NEGLIGIBLE = 1e-16  # a mode's weight that shows in no standard deviation
BLENDED = 0.01  # the weight of the lesser mirrors from which the fit says that it blends them


class RaoBlackwellised(Result):
    """Given its counts, a parameter that is not `moved` is a Dirichlet.

    The first `stored` draws are a plain sample, in which `chain_count` chains take turns. Any others are images in
    minor modes, and serve the moments alone, in which every draw has its weight.
    """

    method = "gibbs"
    chain_count = CHAINS

    def __init__(
        self, space: ParameterSpace, logs: np.ndarray, counts: np.ndarray, moved: np.ndarray
    ) -> None:
        super().__init__(space)
        self.logs = logs
        self.counts = counts
        self.moved = moved
        self.stored: int = len(logs)
        self.weights = np.full(len(logs), 1 / len(logs))

    @property
    def varying(self) -> np.ndarray:
        """The components whose draws are not simply independent ones from one Dirichlet."""
        return self.moved | (self.space.totals(np.ptp(self.counts, axis=0)) > 0)

    def conditional_moments(
        self, prior: np.ndarray, components: np.ndarray | slice
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each draw's means and variances given its counts, whose averages are steadier (Rao-Blackwell)."""
        space = self.space
        places = np.arange(space.size)[components]
        moved = self.moved[places]
        means, variances = (np.empty((len(self.counts), len(places))) for _ in range(2))
        for start in range(0, len(means), step := BLOCK // space.size + 1):
            rows = slice(start, start + step)
            counts = prior + self.counts[rows]
            totals = np.add.reduceat(counts, space.starts, axis=1).take(space.owners[places], axis=1)
            means[rows] = shares = counts[:, places] / totals
            variances[rows] = shares * (1 - shares).clip(0) / (totals + 1)
        means[:, moved] = np.exp(self.logs[:, places[moved]])
        variances[:, moved] = 0
        return means, variances

    def align(self, group: PermutationGroup) -> np.ndarray:
        """Undo label switching in place, and give the target that takes other draws to the same labelling."""
        moments = self.conditional_moments(group.least(self.space.pseudo_counts), slice(None))
        return group.align(*moments, self.weights, self.logs, self.counts)

    def unfold(self, labels: Labels, random: np.random.Generator) -> None:
        """Deal aligned draws out among their mirrors, and give each mirror its exact weight given the draws.

        A mirror that holds one part in 100,000 may be in no sample, and yet double a standard deviation.
        """
        from scipy.special import softmax

        (mirrors,) = labels.mirrors.subgroups
        chances = softmax(labels.dirichlet_log_odds(mirrors, self.logs), axis=1)
        probabilities = chances.mean(axis=0)
        elements = (chances.cumsum(axis=1)[:, :-1] < random.random((self.stored, 1))).sum(axis=1)
        draws = np.arange(self.stored)
        visits = np.bincount(elements, minlength=len(probabilities))
        rare = (visits < FEWEST_IMAGES) & (probabilities > NEGLIGIBLE)
        for element in np.flatnonzero(rare).tolist():
            shares = chances[:, element] / chances[:, element].sum()
            draws = np.append(draws, random.choice(self.stored, FEWEST_IMAGES, p=shares))
            elements = np.append(elements, [element] * FEWEST_IMAGES)
        self.logs = self.logs[draws]
        self.counts = self.counts[draws]
        mirrors.apply(elements, self.logs, self.counts)
        self.weights = probabilities[elements] / np.bincount(elements)[elements]
        self.weights /= self.weights.sum()
        # Interchanges make mirrors of equal weight, which are reported as one.
        copies = len(labels.interchanges.subgroups[0].origins) if labels.swaps else 1
        if (lesser := 1 - copies * probabilities.max()) > BLENDED:
            self.notes.append(
                f"The priors name the hidden classes only weakly: other orders hold {lesser:.0%} of the posterior, "
                "and the answers blend them. A constraint that orders the classes would keep them apart."
            )

    def add_images(
        self, weights: np.ndarray, logs: np.ndarray, counts: np.ndarray, random: np.random.Generator
    ) -> None:
        """Add draws from modes that the sample leaves out, each with its share of the whole posterior."""
        mass = weights.sum()
        order = np.arange(len(self.logs) + len(logs))
        # Some take their places in the plain sample, as copies without weight. What they replace goes to the end.
        replaced = random.permutation(self.stored)[: random.binomial(self.stored, min(mass, 1))]
        order[replaced] = len(self.logs) + random.choice(len(logs), len(replaced), p=weights / mass)
        order = np.append(order, replaced)
        self.logs = np.concatenate([self.logs, logs])[order]
        self.counts = np.concatenate([self.counts, counts])[order]
        self.weights = np.append(self.weights * (1 - mass), weights)[order]
        self.weights[replaced] = 0

    def relabel(self, origins: np.ndarray) -> None:
        self.logs = self.logs[:, origins]
        self.counts = self.counts[:, origins]
        self.__dict__.pop("_moments", None)

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        means, variances = self.conditional_moments(self.space.pseudo_counts, slice(None))
        overall = self.weights @ means
        return overall.clip(0, 1), np.sqrt(self.weights @ (variances + (means - overall) ** 2))

    def means(self) -> np.ndarray:
        return self._moments[0]

    def estimates(self) -> Iterator[Estimate]:
        means, stds = self._moments
        varying = self.varying
        hits = self.space.pseudo_counts + self.counts[0]
        misses = self.space.others(hits)
        for at, label in self.labelled():
            if varying[at]:
                yield Sampled(
                    label, np.exp(self.logs[: self.stored, at]), (float(means[at]), float(stds[at]))
                )
            else:
                yield dirichlet_marginal(label, np.ones(1), hits[at, None], misses[at, None])

    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        chosen = np.resize(random.permutation(self.stored), count)
        fresh = self.space.dirichlet(self.space.pseudo_counts + self.counts[chosen], random)
        return np.exp(np.where(self.moved, self.logs[chosen], fresh))

    def chains(self, random: np.random.Generator) -> np.ndarray:
        return np.exp(self.log_chains(random))

    def log_chains(self, random: np.random.Generator) -> np.ndarray:
        kept = self.logs[: self.stored - self.stored % self.chain_count]
        return kept.reshape(-1, self.chain_count, self.space.size).swapaxes(0, 1)
