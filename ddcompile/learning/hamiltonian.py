"""Chains of the no-U-turn sampler that run together: their search from many starts, and their warm-up.

Each chain has its own random stream, and they exchange what they have learnt only between segments. So a seed gives the
same draws on any number of cores. Arrays of draws have axes (chain, draw, coordinate).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ddcompile.engine import threads
from ddcompile.gradients.tape import WORTH_A_THREAD
from ddcompile.learning import metric, trajectories
from ddcompile.learning.initial_points import initial_points
from ddcompile.learning.mode_jumping import ModeJumping
from ddcompile.learning.multistart import APART, MOST_CHAINS, SEARCH_WORK, farthest_first, heaviest_starts
from ddcompile.learning.noncentring import tune_noncentring
from ddcompile.learning.reversible_jump import PROBES, reversible_jumps
from ddcompile.learning.target import Target
from ddcompile.learning.trajectories import DENSITY, DIVERGED, FEW_STATES, LEAPFROGS, LOG_STEP, Chain, Regime
from ddcompile.progress import Advance

ACCEPTANCES = 0.8, 0.9, 0.96, 0.99, 0.997  # to tune the step size to: the next after a divergence
CLIMB = 20  # transitions in a round of the search
CLIMB_DEPTHS = 3, 4, 5, 6, 6, 7, 7, 8, 8, 8  # of trajectories, in as many rounds as a start needs
WINDOWS = (16, 24, 36, 54, 80, 120, 180, 270)  # transitions, after each of which the metric is fitted anew
FEWEST_WINDOWS = 3
SETTLING = 24  # transitions that tune only the step size
BRISK = 8  # leapfrogs in a transition, at which a better metric could gain little
PROGRESS = 0.8  # the most leapfrogs, as a share of the window's before, that show the metric to be improving
TRIES = 3  # states of a discrete parameter that are proposed at each transition, and four times as many in the search
SURVEYED = 8  # draws at which every state of a discrete parameter is weighed, to propose from

# Work, in about nanoseconds.
SEGMENT_WORK = 2e8  # of a chain between checks for Ctrl-C
SURVEY_WORK = 1e9
LEAPFROG_WORK = 100  # beside the gradient
COORDINATE_WORK = 3  # for each coordinate in a leapfrog, and a sixth of that for each direction of the metric


class Segment(NamedTuple):
    points: np.ndarray
    gradients: np.ndarray
    figures: np.ndarray


class _SeededChain(NamedTuple):
    chain: Chain
    random: np.random.Generator


class _Start(NamedTuple):
    """A start that has stopped climbing: a rough log weight of its mode, and its last draws."""

    weight: float
    run: np.ndarray
    walker: _SeededChain


class Hamiltonian:
    """`leapfrogs` is their number in a recent transition, and `caution` a position in `ACCEPTANCES`."""

    def __init__(self, target: Target, jumping: ModeJumping, random: np.random.Generator) -> None:
        self.target = target
        self.jumping = jumping
        self.random = random
        self.continuous = target.coordinates.continuous
        self.walkers: list[_SeededChain] = []
        self.leapfrogs = float(BRISK)
        # In few dimensions the steps are long, and would diverge in what is left of a funnel.
        self.caution = int(bool(target.coordinates.pooled) and self.continuous <= metric.MANY)
        self.metric = metric.diagonal(np.ones(self.continuous))
        self._sizes = [len(parameter.values) for parameter in target.coordinates.discrete]
        self._kernels = trajectories.kernels(target.tape, bool(target.discrete))
        self._edges = np.cumsum([0, *self._sizes])
        self._cumulative = np.concatenate(
            [np.zeros(0), *(np.arange(1, size + 1) / size for size in self._sizes)]
        )

    @property
    def work(self) -> float:
        """About the nanoseconds that one chain's transition takes."""
        states = sum(size - 1 if size <= FEW_STATES else 2 * TRIES for size in self._sizes)
        moving = LEAPFROG_WORK + COORDINATE_WORK * self.continuous * (1 + len(self.metric.stretches) / 6)
        return self.leapfrogs * (self.target.tape.work + moving) + states * self.target.tape.work / 2

    def _regime(
        self, acceptance: float, depth: int = trajectories.MOST_DEPTH, searching: bool = False
    ) -> Regime:
        return Regime(
            depth,
            acceptance,
            searching,
            TRIES * (4 if searching else 1),
            self._edges,
            self._cumulative,
            self._kernels,
        )

    def _run(self, walkers: list[_SeededChain], regime: Regime, length: int, advance: Advance) -> Segment:
        tape = self.target.tape
        dimension = self.target.dimension
        draws = np.empty((len(walkers), length, dimension + self.continuous + len(trajectories.FIGURES)))
        points, gradients, figures = np.split(draws, [dimension, dimension + self.continuous], axis=2)
        jumping = self.jumping.active and not regime.searching

        def run(job: tuple[_SeededChain, np.ndarray]) -> None:
            (chain, random), lines = job
            work = trajectories.workspace(self.continuous)
            trajectories.advance(tape, np.empty(tape.room), chain, regime, work, random, lines)

        done = 0
        while done < length:
            count = 1 if jumping else min(math.ceil(SEGMENT_WORK / self.work), length - done)
            jobs = list(zip(walkers, draws[:, done : done + count], strict=True))
            threads.share(run, jobs, len(jobs) if count * self.work * len(jobs) > WORTH_A_THREAD else 1)
            if jumping:
                self._place(self.jumping.jump(points[:, done]))
            done += count
            self.leapfrogs = float(figures[:, :done, LEAPFROGS].mean())
            advance(count)
        return Segment(points, gradients, figures)

    def sample(self, length: int, advance: Advance) -> Segment:
        return self._run(self.walkers, self._regime(0.0), length, advance)

    def _place(self, points: np.ndarray) -> None:
        for walker, point in zip(self.walkers, points, strict=True):
            walker.chain.point[:] = point

    def _climb(self, count: int, wild: bool, advance: Advance) -> list[_Start]:
        """Run from so many scattered points, each until its density has stopped rising."""
        points = initial_points(self.target, count, self.random, wild)
        scales = np.maximum(np.abs(self.target.gradient(points)[1]), 1) ** -0.5
        walkers = [
            _SeededChain(
                Chain(point, np.array([-1.0, 0]), *metric.diagonal(scale), np.zeros((4, self.continuous))),
                random,
            )
            for point, scale, random in zip(points, scales, self.random.spawn(len(points)), strict=True)
        ]
        starts = []
        for turn, depth in enumerate(CLIMB_DEPTHS, 1):
            runs, _, figures = self._run(walkers, self._regime(0.7, depth, True), CLIMB, advance)
            early, late = figures[:, CLIMB // 2 :, DENSITY].reshape(len(walkers), 2, -1).mean(axis=2).T
            stuck = figures[:, CLIMB // 2 :, LOG_STEP].mean(axis=1) < -2 - math.log1p(self.continuous) / 4
            settled = ~((late - early > 1 + math.sqrt(self.continuous)) | stuck) | (turn == len(CLIMB_DEPTHS))
            for at in np.flatnonzero(settled):
                weight = late[at] + np.log(walkers[at].chain.scales).sum()
                starts.append(_Start(weight, runs[at, CLIMB // 2 :], walkers[at]))
            if not (walkers := [walkers[at] for at in np.flatnonzero(~settled)]):
                break
        return starts

    def search(self, count: int, rivals: int, advance: Advance) -> None:
        """Warm up so many chains, chosen from more `rivals`. Jumps link any modes that they find."""
        rounds = SEARCH_WORK / (3 * CLIMB * rivals * self.work) if rivals > count else 1
        starts = heaviest_starts(
            lambda: self._climb(rivals, rivals > count, advance), rounds, self.target.dimension, rivals, count
        )
        runs = self.jumping.aligned(np.array([start.run for start in starts]))
        order, distance = farthest_first(list(runs), MOST_CHAINS if len(starts) > count else count)
        order += [at for at in range(len(starts)) if at not in order]
        chosen = order[: max(count, MOST_CHAINS if distance > APART else 0)]
        self.walkers = [starts[at].walker for at in chosen]
        self._place(runs[chosen, -1])
        self.metric = metric.diagonal(starts[0].walker.chain.scales)
        # Short runs may lie apart merely because they are slow, so they are compared again with a good metric.
        runs = self._fit_metric(runs[chosen], advance)
        if distance > APART:
            order, distance = farthest_first(list(runs), max(count, 2))
            order = order[: max(count, 1 + (distance > APART))]
            self.walkers = [self.walkers[at] for at in order]
        if distance > APART:
            self.link(runs, advance)
        else:
            self._settle(runs[order] if len(runs) > len(self.walkers) else runs, advance)
        if self.target.discrete and self.continuous:
            points = np.concatenate(self.sample(PROBES, advance).points)
            self.jumping.reversible_jumps = list(reversible_jumps(self.target, points))
            if self.jumping.reversible_jumps:
                self.warm_up(advance)

    def link(self, runs: np.ndarray, advance: Advance) -> None:
        """Jump between the modes of these runs from now on, and warm up again."""
        self.jumping.link(runs)
        self.warm_up(advance)

    def warm_up(self, advance: Advance) -> None:
        self._settle(self._fit_metric(self._tune(SETTLING, advance).points, advance), advance)

    def _tune(self, length: int, advance: Advance) -> Segment:
        self.walkers = [
            _SeededChain(
                Chain(chain.point, np.array([chain.step[0], 0]), *self.metric, chain.moments), random
            )
            for chain, random in self.walkers
        ]
        return self._run(self.walkers, self._regime(ACCEPTANCES[self.caution]), length, advance)

    def _fit_metric(self, runs: np.ndarray, advance: Advance) -> np.ndarray:
        """Go through windows, starting from these draws, while the metric improves. Gives the last draws."""
        gradients = None
        before = math.inf
        for number, length in enumerate(WINDOWS, 1):
            self._refit(runs, gradients)
            runs, gradients, _ = self._tune(length, advance)
            if (
                number >= FEWEST_WINDOWS + self.caution // 2 * 2
                and not BRISK < self.leapfrogs < PROGRESS * before
            ):
                break
            before = self.leapfrogs if self.leapfrogs < 2 ** (trajectories.MOST_DEPTH - 2) else math.inf
        return runs

    def _settle(self, runs: np.ndarray, advance: Advance) -> None:
        """Fit the metric for the last time, and then the step size."""
        self._refit(runs, None, survey=True)
        while True:
            figures = self._tune(SETTLING * (1 + self.caution), advance).figures[:, SETTLING // 3 :]
            if figures[:, :, DIVERGED].sum() < 2 or not self.more_cautious():
                break
        steps = figures[:, :, LOG_STEP].mean(axis=1)
        for walker in self.walkers:
            walker.chain.step[0] = steps.min() if self.jumping.active else steps.mean()

    def more_cautious(self) -> bool:
        """Aim at smaller steps, unless they are the smallest."""
        possible = self.caution + 1 < len(ACCEPTANCES)
        self.caution += possible
        return possible

    def _refit(self, runs: np.ndarray, gradients: np.ndarray | None, survey: bool = False) -> None:
        target = self.target
        points = runs.reshape(runs.shape[0] * runs.shape[1], target.dimension)
        self.jumping.watch(points)
        if target.coordinates.pooled and not (self.jumping.linked or self.jumping.reversible_jumps):
            points = self._repool(points)
            gradients = None
        if gradients is None:
            gradients = target.gradient(points)[1]
        if survey:
            self._survey(points)
        shape = *runs.shape[:2], self.continuous
        self.metric = metric.fitted(
            points[:, : self.continuous].reshape(shape), gradients.reshape(shape), self.metric.scales
        )

    def _repool(self, points: np.ndarray) -> np.ndarray:
        """Pool anew, and give these points in the new coordinates."""
        target = self.target
        coordinates = target.coordinates
        settings = coordinates.settings
        kept = settings.copy()
        before = np.concatenate([points, [walker.chain.point for walker in self.walkers]])
        values = target.values(before)
        tune_noncentring(target, values, self.random)
        moved = target.unconstrained(values)
        moved = np.where(
            np.isin(np.arange(target.dimension), np.concatenate(coordinates.pooled)), moved, before
        )
        current = moved[len(points) :]
        if not np.isfinite(target.log_density(current)).all():
            settings[:] = kept
            return points
        self._place(current)
        return moved[: len(points)]

    def _survey(self, points: np.ndarray) -> None:
        """Propose each discrete parameter's states about as often as they are probable."""
        points = points[:: -(-len(points) // SURVEYED)]
        for at, (first, size) in enumerate(
            zip(self._edges.tolist(), self._sizes, strict=False), self.continuous
        ):
            cost = (
                len(points) * size * (self.target.tape.work + 50 * self.target.dimension) * len(self._sizes)
            )
            if size > FEW_STATES and cost < SURVEY_WORK:
                logs = np.array([self.target.by_state(point, at) for point in points])
                chances = np.exp(logs - np.logaddexp.reduce(logs, axis=1, keepdims=True)).mean(axis=0)
                if np.isfinite(chances).all():
                    self._cumulative[first : first + size] = (0.9 * chances + 0.1 / size).cumsum()
