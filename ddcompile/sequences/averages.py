"""A chain's answers at the parameters' means, or averaged over draws of them as in importance sampling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from ddcompile.engine.jit import kernel
from ddcompile.inference.averages import ENOUGH_DRAWS
from ddcompile.lowering.draws import Draws
from ddcompile.sequences.chain import Chain
from ddcompile.sequences.slicer import Point, Tables
from ddcompile.sequences.slices import BEST

# Each draw is a pass over all the steps, so a long table gets fewer: about as many as take a few seconds.
MOST_DRAWS = 1000
FEWEST_DRAWS = 2 * ENOUGH_DRAWS
DRAWN_STEPS = 2**25


def thinned(draws: Draws, steps: int) -> Draws:
    count = min(len(draws), MOST_DRAWS, max(DRAWN_STEPS // max(steps, 1), FEWEST_DRAWS))
    return draws[np.arange(count) * len(draws) // count]


def points_of(draws: Draws | None) -> Iterator[Point | None]:
    return iter([None]) if draws is None else map(draws.point, range(len(draws)))


class Averaged:
    """Each case's evidence weighs the draws, unless they have counted it already and are not to be `reweighted`."""

    def __init__(self, chain: Chain, draws: Draws | None = None, reweighted: bool = True) -> None:
        self.chain = chain
        self.draws = draws and thinned(draws, chain.readings.size)
        self.several = self.draws is not None and len(self.draws) > 1
        self.reweighted = reweighted
        self._log_steps: np.ndarray | None = None  # `log_steps`, if smoothing has found them

    @cached_property
    def point(self) -> Point | None:
        """The only one, unless there are `several`."""
        return next(points_of(self.draws))

    @property
    def surely_possible(self) -> bool:
        plain = not (self.several or self.chain.template.state_space)
        return plain and self.chain.surely_possible(self.chain.tables(self.point))

    @cached_property
    def _forward(self) -> tuple[np.ndarray, np.ndarray]:
        """`log_steps`, and each case's log likelihood with axes (draw, case)."""
        chain, starts = self.chain, self.chain.readings.starts
        if not self.several:
            log_steps = (
                chain.log_steps(chain.tables(self.point)) if self._log_steps is None else self._log_steps
            )
            return log_steps, chain.totals(log_steps)[None]
        chain.afford(8.0 * len(self.draws or ()) * len(starts))
        size, totals = chain.readings.size, []
        peaks, weights, joints = np.full(size, -np.inf), np.zeros(size), np.full(size, -np.inf)
        for point in points_of(self.draws):
            log_steps = chain.log_steps(chain.tables(point))
            totals.append(chain.totals(log_steps))
            _add_draw(log_steps, np.append(starts, size), peaks, weights, joints)
        return joints - np.log(np.maximum(weights, 1)), np.array(totals)

    @property
    def log_steps(self) -> np.ndarray:
        return self._forward[0]

    @cached_property
    def weights(self) -> np.ndarray:
        """With axes (draw, case). They are zero for a case that no draw allows."""
        totals = self._forward[1]
        weights = (
            np.exp(totals - totals.max(axis=0, initial=-1e308))
            if self.reweighted
            else 1.0 * (totals > -np.inf)
        )
        return weights / np.maximum(weights.sum(axis=0), 1)

    def smoothed(self, targets: Sequence[str]) -> tuple[np.ndarray, list[np.ndarray]]:
        """As `Chain.smoothed`."""
        chain = self.chain
        if not self.several:
            self._log_steps, found = chain.smoothed(targets, self.point)
            return self._log_steps, found
        mixtures = [_Mixture(column in chain.template.measured) for column in targets]
        for point, weights in zip(points_of(self.draws), self.weights, strict=True):
            by_step = weights.repeat(chain.readings.lengths)
            for column, mixture, answers in zip(
                targets, mixtures, chain.smoothed(targets, point)[1], strict=True
            ):
                mixture.add(answers, by_step if chain.readings.looped(column) else weights)
        return self.log_steps, [mixture.answers() for mixture in mixtures]

    def parent_marginals(self, column: str) -> list[np.ndarray]:
        """Of a measured variable's free parents in a lone case: by phase, with axes (draw, use, joint state)."""
        chain, found = self.chain, []
        pattern = chain.pattern(targets=[column])
        reported = sum(each.loop.reported for each in chain.slicer.slices(pattern))
        chain.afford(8.0 * len(self.weights) * chain.readings.size * reported)
        for point, weight in zip(points_of(self.draws), self.weights[:, 0], strict=True):
            found.append(
                [weight * out.results for out in chain.run(pattern, chain.tables(point, [column])).outputs]
            )
        return [np.array(each) for each in zip(*found, strict=True)]

    def _mean_tables(self, targets: Sequence[str]) -> Tables:
        """The CPTs' posterior means, from a lone case's weights."""
        shares = self.weights[:, 0] if self.weights.shape[1] == 1 else np.ones(len(self.weights))
        core = self.chain.network
        found: dict[str, np.ndarray] = {}
        for point, share in zip(points_of(self.draws), shares / (shares.sum() or 1), strict=True):
            for name, table in self.chain.tables(point, targets).items() if share or not found else ():
                if core.reads_measurements(core.conditionals[name]):  # type: ignore[arg-type]
                    found[name] = np.logaddexp(found.get(name, -np.inf), table + np.log(share or 1e-308))
                else:
                    found[name] = found.get(name, 0) + share * table
        return found

    def best(self, targets: Sequence[str]) -> tuple[np.ndarray, list[np.ndarray]]:
        """As `Chain.paths`. Several draws tie the steps together, so the path is then that of the mean CPTs."""
        tables = self._mean_tables(targets) if self.several else self.chain.tables(self.point, targets)
        return self.chain.paths(BEST, targets, tables)


@kernel
def _add_draw(
    log_steps: np.ndarray, bounds: np.ndarray, peaks: np.ndarray, weights: np.ndarray, joints: np.ndarray
) -> None:
    """At each step, sum the draws' likelihoods of the case so far: `weights` without the step, and `joints` with it.

    Both are relative to the best draw's, `peaks`, so an outlier takes no digits from later steps. `joints` are logs.
    """
    for case in range(len(bounds) - 1):
        before = 0.0
        for step in range(bounds[case], bounds[case + 1]):
            if before == -np.inf:
                break
            if before > peaks[step]:
                weights[step] *= np.exp(peaks[step] - before)
                joints[step] += peaks[step] - before
                peaks[step] = before
            weights[step] += np.exp(before - peaks[step])
            joints[step] = np.logaddexp(joints[step], before - peaks[step] + log_steps[step])
            before += log_steps[step]


class _Mixture:
    """A running weighted mean of marginals, or of means and stds by West's update (1979)."""

    def __init__(self, measured: bool) -> None:
        self.measured = measured
        self.weight: np.ndarray | float = 0.0
        self.mean: np.ndarray | float = 0.0
        self.squares: np.ndarray | float = 0.0

    def add(self, answers: np.ndarray, weights: np.ndarray) -> None:
        weights = weights[:, None]
        answers = np.where(weights > 0, answers, 0)
        self.weight = self.weight + weights
        gap = (answers[:, :1] if self.measured else answers) - self.mean
        share = weights / np.where(self.weight > 0, self.weight, 1)
        self.mean = self.mean + share * gap
        if self.measured:
            self.squares = self.squares + weights * (answers[:, 1:] ** 2 + (1 - share) * gap**2)

    def answers(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            found = (
                np.hstack([self.mean, np.sqrt(self.squares / self.weight)]) if self.measured else self.mean
            )
        return np.where(np.greater(self.weight, 0), found, np.nan)
