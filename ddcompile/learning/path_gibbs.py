"""Gibbs sampling on a hidden chain whose parameters are of any kind (Chib, 1996).

A sweep draws the hidden paths by forward filtering and backward sampling, and then each conjugate Dirichlet. The other
parameters take a Metropolis-Hastings step whose proposal is a noisy Newton step (Gamerman, 1997). With many steps
their conditional is nearly normal, and so the proposal is nearly a draw from it.
"""

from __future__ import annotations

import contextlib
import math
from functools import cached_property

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.errors import TooLargeError
from ddcompile.learning.baum_welch import BaumWelch, Expectations, suits_baum_welch
from ddcompile.learning.convergence import Diagnostics, Sampler, least_variances, plain_diagnostics
from ddcompile.learning.draws import ChainDraws
from ddcompile.learning.em import HALVING_STEPS, STARTS
from ddcompile.learning.heavy_tails import diverging_orders, heavy_priors
from ddcompile.learning.labels import Labels
from ddcompile.learning.multistart import FEWEST_CHAINS, MOST_ROUNDS, heaviest_starts
from ddcompile.learning.result import Effort
from ddcompile.learning.slices import SliceEStep
from ddcompile.learning.target import Target
from ddcompile.model.cases import Cases
from ddcompile.progress import Advance, progress

FEWEST_STEPS = 20_000  # from which it is quicker than NUTS, which reads every step some ten times for a draw
WARM_UP = 20  # sweeps from a start that EM has brought near a mode
SHARES = (1.0, 1.0, 0.2)  # of Newton's step that are proposed; the short one leaves a tail that is not normal
NEGLIGIBLE = 7  # nats below the best mode, past which another holds under a thousandth
FLOOR = -1e300  # the weight of a start that found no mode
MOVE_WORK = 2_000_000  # about the nanoseconds of one chain's Metropolis step


def samples_paths(space: ParameterSpace, cases: Cases, method: str) -> bool:
    """Whether this sampler is what the method means here. The program draws one path for a case, whatever its count."""
    if cases.steps is None or space.constraints or space.resolutions.any() or (cases.counts != 1).any():
        return False
    # NUTS crosses a hierarchy's funnel, which this might never do.
    wanted = method == "gibbs" or (
        method == "auto" and cases.steps.starts[-1] >= FEWEST_STEPS and not space.hyperparameters
    )
    return bool(wanted and suits_baum_welch(space, cases))


class _PathGibbs(Sampler):
    """It records each chain's values."""

    def __init__(
        self, estep: SliceEStep, labels: Labels, random: np.random.Generator, effort: Effort
    ) -> None:
        super().__init__(estep.space, effort, (estep.space.size,))
        self.estep = estep
        self.labels = labels
        self.random = random
        self.steps = BaumWelch(estep, labels, random, mode=False)
        self.steps.jumping.switching = bool(labels.uneven)
        self.state = np.empty((0, self.space.size))
        self.sweeps = 0

    @cached_property
    def orders(self) -> np.ndarray:
        """The `diverging_orders`, from the draws so far. Finding any takes the data circuit, which must then fit."""
        with contextlib.suppress(TooLargeError):
            if heavy_priors(self.space).any():
                target = Target(self.estep.whole(), reduced=True)
                draws = self.values.reshape(-1, self.space.size)
                return diverging_orders(target, target.unconstrained(draws), self.labels.interchanges)
        return np.full((2, self.space.size), np.inf)

    @property
    def extent(self) -> tuple[int, int, float]:
        return len(self.state), self.sweeps, len(self.state) * (self.estep.slice_work + MOVE_WORK)

    @property
    def values(self) -> np.ndarray:
        """The recorded draws, with axes (draw, chain, component)."""
        return self.record.draws[: self.record.length]

    def search(self, count: int, advance: Advance) -> bool:
        """Rival starts climb by EM, on a sample of a large table. The chains cover the modes that have weight.

        Gives False if no start finds one.
        """
        sample = self.estep.sample(self.random)
        climber = BaumWelch(sample or self.estep, self.labels, self.random)
        scale = len(self.estep.ground.data.ages) / len(climber.estep.ground.data.ages)

        def climbed() -> list[tuple[float, np.ndarray]]:
            values = climber.starts()
            for _ in range(2 * HALVING_STEPS):
                values = climber.maximise(values, climber.expect(values)[1])
                advance(1)
            return list(zip(np.maximum(climber.expect(values)[0], FLOOR), values, strict=True))

        starts = heaviest_starts(climbed, MOST_ROUNDS, self.space.size, STARTS, count)
        if not (starts := [start for start in starts if start[0] > FLOOR]):
            return False
        rivals = sum(scale * (starts[0][0] - weight) <= NEGLIGIBLE for weight, _ in starts)
        chosen = np.linspace(0, min(max(rivals, count), len(starts)) - 1, count)
        self.state = np.array([starts[round(at)][1] for at in chosen])
        # From the sample's mode to the whole table's, which noisy steps might not reach.
        for _ in range(WARM_UP // 4 if sample else 0):
            moved = self.steps.maximise(self.state, [self.steps.counts(line)[1] for line in self.state])
            self.state = np.where(np.isnan(moved), self.state, moved)
        for _ in range(WARM_UP):
            self._sweep()
            advance(1)
        self.record.restart(count)
        return True

    def _sweep(self) -> None:
        steps, space = self.steps, self.space
        drawn = [steps.counts(line, drawn=True)[1] for line in self.state]
        counts = np.array([each.counts[: space.size] for each in drawn])
        fresh = np.exp(space.dirichlet(np.where(steps.closed, space.pseudo_counts + counts, 1), self.random))
        points = np.zeros((len(drawn), steps.target.dimension))
        points[:, steps.free] = steps.target.unconstrained(self.state)[:, steps.free]
        points = np.array([self._moved(*pair) for pair in zip(points, drawn, strict=True)])
        self.state = np.where(steps.closed, fresh, steps.target.values(points))
        if steps.jumping.active:
            self.state = steps.relabelled(self.state, steps.jumping.jump)

    def _moved(self, point: np.ndarray, drawn: Expectations) -> np.ndarray:
        """A share of Newton's step, with the noise that would leave a normal conditional as it is."""
        steps, free = self.steps, self.steps.free
        share = SHARES[self.random.integers(len(SHARES))]
        spread = math.sqrt(1 - (1 - share) ** 2)
        if (here := steps.quadratic(point, drawn)) is None:
            return point
        noise = self.random.standard_normal(len(free))
        proposed = point.copy()
        proposed[free] += share * here.step + spread * here.factor @ noise
        if (there := steps.quadratic(proposed, drawn)) is None:
            return point
        back = np.linalg.solve(spread * there.factor, (point - proposed)[free] - share * there.step)
        volumes = np.linalg.slogdet(here.factor)[1] - np.linalg.slogdet(there.factor)[1]
        before, after = steps.heights(np.stack([point, proposed]), drawn)
        gain = after - before + volumes + (noise @ noise - back @ back) / 2
        return proposed if gain > -self.random.standard_exponential() else point

    def run(self, sweeps: int, advance: Advance) -> np.ndarray:
        for _ in range(sweeps):
            self._sweep()
            self.record.extend(self.state[None])
            advance(1)
        self.sweeps += sweeps
        if self.labels.swaps:
            self.labels.align(self.values.reshape(-1, self.space.size))
        return np.arange(self.space.size)

    def look(self, components: np.ndarray) -> Diagnostics:
        return plain_diagnostics(self.values, components, self.orders, least_variances(self.estep))

    def adapt(self, look: Diagnostics, limit: int, advance: Advance) -> None:
        """Each proposal is shaped by its own counts, so there is nothing to tune."""


def path_gibbs(
    estep: SliceEStep, labels: Labels, random: np.random.Generator, effort: Effort
) -> ChainDraws | None:
    """Sample the posterior. Gives None if EM finds no mode to start from."""
    with progress("Sampling", None) as advance, np.errstate(all="ignore"):
        sampler = _PathGibbs(estep, labels, random, effort)
        if not sampler.search(effort.chains or FEWEST_CHAINS, advance):
            return None
        look = sampler.until_enough(advance)
    result = ChainDraws(estep.space, sampler.values.swapaxes(0, 1), orders=sampler.orders)
    result.method = "gibbs"
    sampler.report(result, look, "sweeps")
    return result
