"""The no-U-turn sampler on the data circuit's gradient, for parameters of any kind."""

from __future__ import annotations

import math

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.learning.convergence import (
    DISAGREEING,
    GROWTH,
    Diagnostics,
    Precision,
    Sampler,
    least_variances,
    plain_diagnostics,
)
from ddcompile.learning.draws import ChainDraws
from ddcompile.learning.hamiltonian import Hamiltonian
from ddcompile.learning.heavy_tails import diverging_orders
from ddcompile.learning.labels import Labels
from ddcompile.learning.mode_jumping import JUMPING_WORK, ModeJumping
from ddcompile.learning.multistart import FEWEST_CHAINS, RIVALS, multimodal
from ddcompile.learning.result import Effort
from ddcompile.learning.target import Target
from ddcompile.learning.trajectories import DIVERGED
from ddcompile.model.priors import prior_draws
from ddcompile.progress import Advance, progress

MARGIN = 1.15  # by which the next look overshoots the draws that seem to be needed
MOST_GROWTH = 4  # in transitions from look to look
NUMBERS = 2**20  # in the draws of one segment
RECENT = 200  # draws of each chain that are kept as points, to fit jumps to
RIDGE = 1000  # a parameter's spread over its spread given the rest, from which it may be unidentified
UNTAUGHT = 0.3  # its spread as a share of its prior's, from which it then is
COMPONENT_WORK = 200  # about the nanoseconds to draw, keep and diagnose one


class _Nuts(Sampler):
    """It records each chain's values, and after them whether the transition diverged."""

    def __init__(self, estep: EStep, labels: Labels, random: np.random.Generator, effort: Effort) -> None:
        super().__init__(estep.space, effort, (estep.space.size + 1,))
        self.plenty = self.required if effort.draws else self.plenty
        self.labels = labels
        self.random = random
        self.target = Target(estep, reduced=True)
        self.jumping = ModeJumping(self.target, labels, random)
        self.chains = Hamiltonian(self.target, self.jumping, random)
        self.sweeps = 0
        self.divergences = 0
        self.orders: np.ndarray | None = None
        self.floors = least_variances(estep)

    @property
    def extent(self) -> tuple[int, int, float]:
        count = len(self.chains.walkers)
        work = (
            count * (self.chains.work + COMPONENT_WORK * self.space.size) + JUMPING_WORK * self.jumping.active
        )
        return count, self.sweeps, work

    @property
    def values(self) -> np.ndarray:
        """The recorded draws, with axes (draw, chain, component)."""
        return self.record.draws[: self.record.length, :, :-1]

    def restart(self) -> None:
        self.record.restart(len(self.chains.walkers))
        self.divergences = 0
        self.orders = None

    def ahead(self, look: Diagnostics | None, sought: Precision) -> int:
        recorded = self.record.sweeps
        if look is None or not recorded:
            return math.ceil(MARGIN * sought.draws / len(self.chains.walkers))
        growth = min(MARGIN * sought.draws / look.size, MOST_GROWTH) if look.size < sought.draws else GROWTH
        return math.ceil(recorded * (growth - 1))

    def run(self, sweeps: int, advance: Advance) -> np.ndarray:
        """After a divergence, or once a mirror shows weight, it warms up anew and starts again."""
        count = len(self.chains.walkers)
        end = self.sweeps + sweeps
        while self.sweeps < end:
            length = min(end - self.sweeps, NUMBERS // (count * self.space.size) + 1)
            points, self.gradients, figures = self.chains.sample(length, advance)
            self.recent = points[:, -RECENT:]
            points = points.swapaxes(0, 1).reshape(length * count, self.target.dimension)
            diverged = figures[:, :, DIVERGED].T
            if (diverged.any() and self.chains.more_cautious()) or self.jumping.watch(points):
                self.chains.warm_up(advance)
                end = min(self.sweeps + sweeps + self.record.sweeps, self.effort.iterations or 2**63)
                self.restart()
                continue
            values = self.target.values(points, self.random).reshape(length, count, -1)
            self.record.extend(np.concatenate([values, diverged[:, :, None]], axis=2))
            self.divergences += int(diverged.sum())
            self.sweeps += length
        if self.labels.swaps:
            self.labels.align(self.values.reshape(-1, self.space.size))
        if self.orders is None:
            self.orders = diverging_orders(self.target, np.concatenate(self.recent), self.labels.interchanges)
        return np.arange(self.space.size)

    def look(self, components: np.ndarray) -> Diagnostics:
        assert self.orders is not None
        return plain_diagnostics(self.values, components, self.orders, self.floors)

    def adapt(self, look: Diagnostics, limit: int, advance: Advance) -> None:
        if (
            look.r_hat > DISAGREEING
            and not self.jumping.linked
            and 2 * self.sweeps <= limit
            and self.target.dimension
        ):
            self.chains.link(self.recent, advance)
            self.restart()

    def faults(self) -> tuple[str, ...]:
        found = []
        coordinates = self.target.coordinates
        for jumps in self.jumping.reversible_jumps:
            parameter = coordinates.discrete[jumps.at - coordinates.continuous]
            if jumps.missed(parameter.states_at(self.values[:, :, coordinates.owners[jumps.at]].ravel())):
                found.append(
                    f"The chains do not reach some probable states of {parameter.name}, since other parameters must "
                    "move with it. Use method='exact', or write the model so that they need not."
                )
        if self.divergences:
            found.append(
                f"{self.divergences:,} transitions diverged even with the smallest steps, so part of the posterior may "
                f"be missing, or it may be improper. They lie at extreme values of {self._diverging()}; "
                "give it a prior that keeps it from there."
            )
        if (position := self.jumping.understated(self.values.reshape(-1, self.space.size))) is not None:
            found.append(
                f"A distant mode that the chains seldom visit holds much of the spread of "
                f"{self.space.names[self.space.owners[position]]}. Rule it out with priors or a constraint."
            )
        if name := self._unidentified():
            found.append(
                f"{name} is not identified: the data fix only a combination of it with other parameters, and its "
                "spread is that of the priors. Leave one of them out, or give it an informative prior."
            )
        return tuple(found)

    def _diverging(self) -> str:
        """The parameter whose draws at divergences lie most to one side, or failing that the farthest out."""
        coordinates = self.target.coordinates
        values = self.values[:, :, coordinates.owners]
        marks = self.record.draws[: self.record.length, :, -1] > 0
        sides = np.abs(
            (values[marks] < np.median(values, axis=(0, 1))).sum(axis=0) / max(marks.sum(), 1) - 0.5
        )
        extents = np.abs(np.log(np.abs(values).clip(1e-300, 1e300))).mean(axis=(0, 1))
        return self.space.names[self.space.owners[coordinates.owners[(sides + extents / 10).argmax()]]]

    def _unidentified(self) -> str | None:
        """A parameter on a ridge that is very narrow, and along which the data have taught next to nothing."""
        coordinates = self.target.coordinates
        # A ridge that runs across a discrete parameter's states is the jumps' to cover.
        jumped = self.recent[:, :, [jumps.at for jumps in self.jumping.reversible_jumps]]
        alike = (jumped == jumped[:, -1:]).all(axis=2, keepdims=True)
        spreads = self.recent[:, :, : coordinates.continuous].std(axis=1, where=alike)
        ridges = spreads * self.gradients.std(axis=1)
        if not len(suspects := coordinates.owners[: coordinates.continuous][ridges.min(axis=0) > RIDGE]):
            return None
        priors = prior_draws(self.space.network.parameters, RECENT, self.random)
        for name, prior in priors.items():
            if (position := self.space.position(name)) in suspects:
                ranges = (
                    np.ptp(np.quantile(draws, [0.25, 0.75])) for draws in (self.values[:, :, position], prior)
                )
                if next(ranges) > UNTAUGHT * next(ranges):
                    return name
        return None


def nuts(estep: EStep, labels: Labels, random: np.random.Generator, effort: Effort) -> ChainDraws:
    estep.refuse_impossible()
    sampler = _Nuts(estep, labels, random, effort)
    count = effort.chains or FEWEST_CHAINS
    with progress("Sampling", None) as advance, np.errstate(all="ignore"):
        sampler.chains.search(
            count, max(count, FEWEST_CHAINS) * (RIVALS if multimodal(estep) else 1), advance
        )
        sampler.restart()
        look = sampler.until_enough(advance)
        faults = sampler.faults()
    kept = sampler.record.draws[: sampler.record.length].swapaxes(0, 1)
    result = ChainDraws(estep.space, kept[:, :, :-1], kept[:, :, -1] > 0, sampler.orders)
    sampler.report(result, look, "transitions", faults)
    result.diagnostics |= {"divergences": sampler.divergences, "leapfrogs": sampler.chains.leapfrogs}
    return result
