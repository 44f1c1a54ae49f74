"""Slicing, or cutset conditioning: a plan past the budget runs once for each joint state of a few variables.

A slice is the same plan instantiated on one such state, so the tensors lose those axes. The steps that never had them
are repeated in every slice, which trades time for memory. Weights add up over the slices, and marginals are averaged
by those weights. For a maximum, the heaviest slice stands for all.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ddcompile.compiler.plan import Plan
from ddcompile.compiler.tree import KEPT, LENGTH
from ddcompile.engine.program import DERIVATIVES, DOWNWARD, LOG_RESULTS, MAXIMISE, RANDOM, TRACE, UPWARD
from ddcompile.engine.runner import TEAM_WORK, Outcome, Runner
from ddcompile.errors import TooLargeError
from ddcompile.progress import Advance, progress

LEAST_GROWTH = 0.01  # in ln of the work, so that the saving decides among variables that cost nothing


def best_to_slice(plan: Plan) -> int | None:
    """The variable that adds least to ln of the work for what it takes off ln of the memory.

    A sum cannot be taken outside a maximum, and a relation cannot lose an axis.
    """
    shapes, extents = plan.shapes, plan.extents
    allowed = (extents > 1) & (shapes.maximised | ~shapes.maximised.any())
    allowed[shapes.relations[:, :3]] = False
    memory_shares = plan.shares(plan.entries[plan.steps], KEPT)
    if not (allowed := allowed & (memory_shares > 0)).any():
        return None
    spared = 1 - 1 / extents[allowed]
    growth = np.log(extents[allowed]) + np.log1p(
        -spared * plan.shares(plan.step_work(extents), LENGTH)[allowed]
    )
    saving = -np.log1p(-spared * memory_shares[allowed])
    return int(np.flatnonzero(allowed)[np.argmin((growth + LEAST_GROWTH) / saving)])


def refusal(plan: Plan, memory: float) -> TooLargeError:
    message = "this needs the whole circuit at once, which only fits in slices"
    advice = "Raise the budget with compile(memory=...)."
    return TooLargeError(message, replace(plan, cutset=()).memory, memory, plan.widest, advice)


@dataclass(frozen=True, eq=False)
class SlicedRunner:
    """As a `Runner`. One slice runs at a time, with the whole budget and on every core.

    `instantiate` gives the runner for a state, or -1, of each variable. `slots` has each variable's place among the
    evidence states, or -1. Slices that the evidence contradicts are skipped.
    """

    plan: Plan
    slots: np.ndarray
    instantiate: Callable[[np.ndarray], Runner]
    outputs: int
    traced: int
    memory: float

    @property
    def work(self) -> int:
        """Multiply-adds in both passes, roughly."""
        return int(3 * self.plan.work)

    def row(
        self, evidence_states: np.ndarray, weights: np.ndarray, task: int, owner: object = None
    ) -> tuple[float, np.ndarray, np.ndarray]:
        log_weight, marginals, picks = self.rows(evidence_states, weights, task)
        return float(log_weight[0]), np.vstack([log_weight, marginals]), picks

    def rows(
        self,
        evidence_states: np.ndarray,
        weights: np.ndarray,
        task: int,
        key: int = 0,
        advance: Advance | None = None,
        device: str = "cpu",
    ) -> Outcome:
        count, random = evidence_states.shape[1], np.random.default_rng(key)
        maximum = bool(task & MAXIMISE or self.plan.shapes.maximised.any())
        total = _SliceTotals(count, self.outputs if task & DOWNWARD else 0, maximum, bool(task & LOG_RESULTS))
        picks = np.full((self.traced if task & TRACE else 0, count), -1, np.int32)
        best = np.full(count, -math.inf)
        for states, rows in _shown(self._slices(evidence_states), count, advance):
            runner = self.instantiate(states)
            row_weights = weights.take(rows, axis=1) if weights.shape[1] > 1 else weights
            found = _run(runner, evidence_states.take(rows, axis=1), row_weights, task, random, device)
            # A slice of weight zero has derivatives, which its passes do not give.
            if task & DERIVATIVES and (found.log_weight == -math.inf).any():
                raise refusal(self.plan, self.memory)
            total.add(rows, found, runner.program.reads[:, 2] - 1)
            # With Gumbel noise, the greatest is a draw in proportion to the weights.
            scores = found.log_weight + (random.gumbel(size=len(rows)) if task & RANDOM else 0)
            better = scores > best[rows]
            best[rows[better]], picks[:, rows[better]] = scores[better], found.picks[:, better]
        return Outcome(*total.result(), picks)

    def sample(self, evidence_states: np.ndarray, weights: np.ndarray, count: int, key: int) -> np.ndarray:
        """Each draw first picks its slice, by weight."""
        random, slices = np.random.default_rng(key), self._slices(evidence_states)
        logs = [self.instantiate(s).row(evidence_states, weights, UPWARD)[0] for s, _ in _shown(slices, 1)]
        shares = np.exp(np.array(logs) - max(logs))
        homes = random.choice(len(slices), count, p=shares / shares.sum())
        picks = np.empty((self.traced, count), np.int32)
        drawn = [(slices[home][0], np.flatnonzero(homes == home)) for home in np.unique(homes)]
        for states, draws in _shown(drawn, count):
            seed = int(random.integers(2**62))
            picks[:, draws] = self.instantiate(states).sample(evidence_states, weights, len(draws), seed)
        return picks

    def _slices(self, evidence_states: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each slice's states and the rows that allow it. What all rows observe is instantiated too."""
        cutset, slots = list(self.plan.cutset), self.slots
        padded = np.vstack([evidence_states, np.full((1, evidence_states.shape[1]), -1)])
        common = np.where((padded == padded[:, :1]).all(axis=1), padded.max(axis=1, initial=-1), -1)[slots]
        given, found = padded[slots[cutset]].T, []
        for joint in itertools.product(*map(range, self.plan.shapes.sizes[cutset])):
            if len(rows := np.flatnonzero(((given < 0) | (given == joint)).all(axis=1))):
                states = common.copy()
                states[cutset] = joint
                found.append((states, rows))
        return found


class _SliceTotals:
    """The slices so far, for each row. Its sums are relative to the heaviest, so that none overflows."""

    def __init__(self, count: int, outputs: int, maximum: bool, logarithms: bool) -> None:
        self.maximum = maximum
        self.logarithms = logarithms
        self.heaviest = np.full(count, -math.inf)
        self.weight = np.zeros(count)
        self.marginals = np.full((outputs, count), -math.inf if logarithms else 0.0)

    def add(self, rows: np.ndarray, found: Outcome, written: np.ndarray) -> None:
        possible = found.log_weight > -math.inf
        rows, log_weight = rows[possible], found.log_weight[possible]
        heaviest = np.maximum(self.heaviest[rows], log_weight)
        old, new = self.heaviest[rows] - heaviest, log_weight - heaviest
        combine: np.ufunc = np.maximum if self.maximum else np.add
        self.heaviest[rows] = heaviest
        self.weight[rows] = combine(self.weight[rows] * np.exp(old), np.exp(new))
        if not len(self.marginals):
            return
        cells, marginals = np.ix_(written, rows), found.marginals[np.ix_(written, possible)]
        if self.logarithms:
            self.marginals[:, rows] += old
            combine = np.maximum if self.maximum else np.logaddexp
            self.marginals[cells] = combine(self.marginals[cells], marginals + new)
        else:
            self.marginals[:, rows] *= np.exp(old)
            self.marginals[cells] = combine(self.marginals[cells], marginals * np.exp(new))

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        weight = np.maximum(self.weight, 1)  # It is less only where nothing is possible.
        marginals = self.marginals - np.log(weight) if self.logarithms else self.marginals / weight
        return self.heaviest + np.log(weight), marginals


def _run(
    runner: Runner,
    states: np.ndarray,
    weights: np.ndarray,
    task: int,
    random: np.random.Generator,
    device: str,
) -> Outcome:
    """The budget holds one large slice, so its rows take turns and share each step among the cores."""
    if runner.work <= TEAM_WORK or device != "cpu" or task & RANDOM:
        return runner.rows(states, weights, task, int(random.integers(2**62)), None, device)
    columns = (
        runner.row(states[:, [row]], weights[:, [row]] if weights.shape[1] > 1 else weights, task)
        for row in range(states.shape[1])
    )
    log_weights, results, picks = zip(*columns, strict=True)
    return Outcome(np.array(log_weights), np.hstack(results)[1:], np.hstack(picks))


def _shown(
    slices: list[tuple[np.ndarray, np.ndarray]], total: int, advance: Advance | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The slices in turn, while a bar moves by `total` in all: the caller's, or else one of their own."""
    runs = sum(len(rows) for _, rows in slices)
    with contextlib.nullcontext(advance) if advance else progress("Running slices", total) as move:
        for states, rows in slices:
            yield states, rows
            move(total * len(rows) / runs)
