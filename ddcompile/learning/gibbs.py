"""Blocked Gibbs sampling: every case's hidden values given the parameters, and the parameters given the counts."""

from __future__ import annotations

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.learning.convergence import Diagnostics, Sampler
from ddcompile.learning.gibbs_chains import GibbsChains
from ddcompile.learning.griddy_gibbs import GriddyGibbs
from ddcompile.learning.labels import Labels
from ddcompile.learning.minor_modes import MINOR, minor_modes
from ddcompile.learning.rao_blackwell import RaoBlackwellised
from ddcompile.learning.result import Effort
from ddcompile.progress import Advance, progress

BURN_IN = 0.1  # the share of the recorded sweeps that is dropped


class _Gibbs(Sampler):
    """It records each chain's logarithms and counts. `drawn` has those after the burn-in, less any in `minor` modes."""

    def __init__(self, chains: GibbsChains, effort: Effort) -> None:
        super().__init__(chains.space, effort, (2, chains.space.size))
        self.chains = chains

    @property
    def extent(self) -> tuple[int, int, float]:
        return self.chains.count, self.chains.sweeps, self.chains.work

    def run(self, sweeps: int, advance: Advance) -> np.ndarray:
        chains = self.chains
        size = self.space.size
        for _ in range(sweeps):
            chains.sweep()
            self.record.extend(np.stack([chains.logs, chains.counts[:, :size]], axis=1)[None])
            advance(1)
        kept = self.record.draws[int(BURN_IN * self.record.length) : self.record.length].reshape(-1, 2, size)
        drawn = RaoBlackwellised(self.space, kept[:, 0], kept[:, 1], chains.griddy.moved)
        self.pivot = drawn.align(chains.folds) if chains.folds else np.zeros(0)
        self.minor = minor_modes(chains, drawn, self.pivot)
        self.drawn = self.minor.rest if self.minor else drawn
        return np.flatnonzero(self.drawn.varying)

    def look(self, components: np.ndarray) -> Diagnostics:
        drawn = self.drawn
        shape = drawn.stored // self.chains.count, self.chains.count
        prior = self.chains.folds.least(self.space.pseudo_counts)
        means, variances = drawn.conditional_moments(prior, components)
        # Less than one case's worth of spread is immaterial, and under a sparse prior cannot be measured.
        variances += (~drawn.moved * self.space.totals(prior + drawn.counts[-1] + 1) ** -2.0)[components]
        return Diagnostics(
            drawn.logs.reshape(*shape, -1),
            components,
            means.reshape(*shape, len(components)),
            variances.reshape(*shape, len(components)),
            missed=self.minor is not None and self.minor.weights.sum() > 2 * MINOR,
        )

    def adapt(self, look: Diagnostics, limit: int, advance: Advance) -> None:
        chains = self.chains
        jumping = chains.jumps is not None
        chains.adapt(self.drawn, self.pivot, self.record.sweeps * chains.count / look.size, look.r_hat)
        # The first jumps take chains out of minor modes, and what they drew there is stale.
        if chains.jumps and not jumping and 2 * chains.sweeps <= limit:
            self.record.restart(chains.count)


def gibbs(estep: EStep, labels: Labels, random: np.random.Generator, effort: Effort) -> RaoBlackwellised:
    griddy = GriddyGibbs(estep.space, estep.statistics)
    griddy.refuse_definitions("gibbs")
    chains = GibbsChains(estep, griddy, labels, effort.chains, random)
    sampler = _Gibbs(chains, effort)
    # Absurd pseudo-counts overflow, and whatever is then not a number is rejected.
    with progress("Sampling", None) as advance, np.errstate(all="ignore"):
        chains.search(advance)
        sampler.record.restart(chains.count)
        look = sampler.until_enough(advance)
        result = sampler.drawn
        if labels.uneven and labels.mirrors.listed:
            result.unfold(labels, random)
        if minor := sampler.minor:
            result.add_images(minor.weights, minor.logs, minor.counts, random)
        if labels.swaps and (minor or labels.uneven):
            result.align(labels.interchanges)
    result.chain_count = chains.count
    sampler.report(result, look, "sweeps")
    return result
