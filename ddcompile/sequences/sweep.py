"""The slices' programs over many cases: first steps, the repeating ones in lanes and threads, and back again.

A long case is cut into runs, so that it fills the lanes too. Most chains forget where they began, so the messages at
the cuts are guessed from a short stretch beside them (Maleki, Musuvathi and Mytkowicz, 2014). Every guess is then
checked against what the neighbouring run produced, and a run whose guess differs by more than rounding is done again.
A chain that never forgets is run in order, and the cuts are then checkpoints that bound its memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.engine import threads
from ddcompile.engine.lanes import WIDTH
from ddcompile.engine.loop import run_loop
from ddcompile.engine.loop_layout import ENTERING, FUTURE, LEAVING, LENGTH, PAST, PLACES, ROW, SLOT, START
from ddcompile.engine.program import DOWNWARD, LOGARITHMS, TRACE
from ddcompile.engine.runner import JOB_WORK, MOST_LANE_BYTES, NO_PICKS
from ddcompile.engine.workspaces import empty_nodes
from ddcompile.sequences.slices import Slice

TOLERANCE = 1e-13  # relative, in each entry of a guessed message; rounding alone leaves a hundredth of that
LONGEST_UNCUT = 512  # steps; a shorter case does not repay looking for a stretch that forgets
STRETCHES = (16, 64, 256, 1024)  # the steps that are tried as that stretch
RUN_PER_STRETCH = 32  # so that guessing adds about a tenth to the work
CHECKPOINT = 2048  # steps between cuts where nothing is guessed, which makes Python's share a few percent
STORE_BYTES = 2**25  # for the messages of one thread's runs, unless even the shortest runs need more
FEWEST_LANES = 3  # runs that are quicker together than one by one
EAGER_ROUNDS = 4  # in which all the wrong guesses are put right at once, and not one after the other

NO_NUMBERS = np.zeros(0)


class Outputs(NamedTuple):
    """Of one phase, by row. `results` has axes (row, entry), and `picks` (leaf, row). `counts` are by fixed weight."""

    scales: np.ndarray
    results: np.ndarray
    counts: np.ndarray
    picks: np.ndarray


NOTHING = Outputs(NO_NUMBERS, NO_NUMBERS, NO_NUMBERS, NO_PICKS)


class Stage(NamedTuple):
    """A slice with its weights and indices, and what it is to do. `limits` are as `run_loop` takes them."""

    slice: Slice
    weights: np.ndarray
    indices: np.ndarray
    limits: tuple[float, float]
    task: int
    key: int
    outputs: Outputs

    @property
    def back(self) -> int:
        return self.task & (DOWNWARD | TRACE)

    @property
    def width(self) -> int:
        """Of a message."""
        return self.slice.loop.width

    def blank(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Messages of ones for so many runs, and their notes: a weight of one, and that nothing has underflowed."""
        notes = np.zeros((count, 2))
        notes[:, 0] = 1
        return np.full((count, 4, self.width), 0.0 if self.task & LOGARITHMS else 1.0), notes

    def run(
        self, runs: np.ndarray, messages: np.ndarray, notes: np.ndarray, back: bool, outputs: Outputs
    ) -> None:
        """Forward, and perhaps `back`. The jobs do not depend on the threads, so sums repeat to the last bit."""
        if not len(runs):
            return
        loop, leaves, memory = self.slice.loop, self.slice.solver.leaves, self.slice.solver.graph.memory
        task = self.task if back else self.task & ~(DOWNWARD | TRACE)
        if (np.diff(runs[:, LENGTH]) > 0).any():
            runs = runs[np.argsort(-runs[:, LENGTH], kind="stable")]
        room = loop.nodes + (runs[0, LENGTH] + 1) * (self.width + 1) * back
        lanes = WIDTH if len(runs) >= FEWEST_LANES and 8 * WIDTH * room <= min(MOST_LANE_BYTES, memory) else 1
        work = (runs[::lanes, LENGTH] * lanes * (self.slice.solver.plan.work + 50)).cumsum()
        share = max(4 * JOB_WORK, 100 * len(outputs.counts))
        cuts = lanes * np.unique(work.searchsorted(np.arange(0, work[-1], share), "right"))
        jobs = list(enumerate(np.split(runs, cuts[1:])))
        counts = np.zeros((len(jobs), len(outputs.counts)))

        def go(job: tuple[int, np.ndarray]) -> None:
            number, some = job
            with leaves.borrow(loop.nodes, lanes, task & LOGARITHMS) as space:
                run_loop(
                    loop,
                    space.values,
                    space.values.reshape(-1),
                    empty_nodes((some[0, LENGTH] + 1) * (self.width + 1) * back, lanes),
                    np.empty((lanes, leaves.tensors), np.int64),
                    np.empty((PLACES, WIDTH), np.int64),
                    self.weights,
                    self.indices,
                    some,
                    messages,
                    notes,
                    outputs.scales,
                    outputs.results.reshape(-1),
                    counts[number],
                    outputs.picks,
                    self.limits,
                    self.key,
                    task,
                )

        threads.share(go, jobs, max(int(memory // (8 * lanes * room)), 1))
        outputs.counts[:] += counts.sum(axis=0)

    def agree(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Whether pairs of messages are the same but for scale and rounding. One that is NaN is not known."""
        with np.errstate(invalid="ignore"):
            if self.task & LOGARITHMS:
                first, second = (
                    each - each.max(axis=1, keepdims=True, initial=-1e308) for each in (first, second)
                )
                close = np.abs(first - second) <= TOLERANCE * np.maximum(1, -np.maximum(first, second))
            else:
                first, second = (
                    each / each.max(axis=1, keepdims=True, initial=1e-308) for each in (first, second)
                )
                close = np.abs(first - second) <= TOLERANCE * first
        return (close | (first == second)).all(axis=1)


def as_runs(starts: np.ndarray, rows: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
    runs = np.empty((len(starts), 4), np.int64)
    runs[:, START] = starts
    runs[:, ROW] = rows
    runs[:, LENGTH] = lengths
    runs[:, SLOT] = np.arange(len(starts))
    return runs


def sweep(
    stages: Sequence[Stage], runs: Sequence[np.ndarray], cases: Sequence[np.ndarray], weights: np.ndarray
) -> np.ndarray:
    """Fill in the outputs, and say which cases may have underflowed. Those leave nonsense, in the counts too.

    Phase p has one of `runs[p]` for each of `cases[p]`, which are ascending, and all in the phase before as well.
    """
    underflowed = np.zeros(len(weights), bool)
    passed: list[tuple[np.ndarray, np.ndarray]] = []
    onward = [before.searchsorted(after) for before, after in itertools.pairwise(cases)]
    for phase, stage in enumerate(stages):
        messages, notes = stage.blank(len(cases[phase]))
        notes[:, 0] = weights[cases[phase]]
        if phase:
            size = stage.slice.loop.inlet_size
            messages[:, ENTERING, :size] = passed[-1][0][onward[phase - 1], LEAVING, :size]
        if stage is stages[-1]:
            _repeat(stage, runs[phase], messages, notes)
        else:
            stage.run(runs[phase], messages, notes, False, stage.outputs._replace(counts=NO_NUMBERS))
        underflowed[cases[phase][notes[:, 1] > 0]] = True
        passed.append((messages, notes))
    for phase in range(len(stages) - 2, -1, -1) if stages[0].back else ():
        stage, (messages, notes) = stages[phase], passed[phase]
        size = len(stage.slice.loop.order)
        messages[onward[phase], FUTURE, :size] = passed[phase + 1][0][:, PAST, :size]
        stage.run(runs[phase], messages, notes, True, stage.outputs)
    return underflowed


def _repeat(stage: Stage, whole: np.ndarray, ends: np.ndarray, case_notes: np.ndarray) -> None:
    """The repeating slice over `whole` cases, as `Stage.run` would do it, but with the long ones cut.

    `ends` and `case_notes` are the messages and notes of the whole cases.
    """
    longest = int(whole[:, LENGTH].max(initial=0))
    most = max(STORE_BYTES // (8 * WIDTH * (stage.width + 1)), math.isqrt(longest))
    if longest <= min(LONGEST_UNCUT, most) or (
        not stage.back and whole[:, LENGTH].sum() > 2 * WIDTH * longest
    ):
        return stage.run(whole, ends, case_notes, bool(stage.back), stage.outputs)
    stretch = _stretch(stage, whole, most // 4)
    length = min(CHECKPOINT, most)
    if stretch:
        length = min(max(whole[:, LENGTH].sum() // (2 * WIDTH), 4 * stretch), RUN_PER_STRETCH * stretch, most)
    length |= 1  # Lanes a power of two apart would fight over the same lines of the cache.
    pieces = -(-whole[:, LENGTH] // length)
    owners, heads = np.repeat(np.arange(len(whole)), pieces), pieces.cumsum() - pieces
    offsets = (np.arange(len(owners)) - heads[owners]) * length
    lengths = np.minimum(whole[owners, LENGTH] - offsets, length)
    runs = as_runs(whole[owners, START] + offsets, whole[owners, ROW] + offsets, lengths)
    messages, notes = stage.blank(len(runs))
    messages[heads], notes[:, 0] = ends, case_notes[owners, 0]
    cuts = np.flatnonzero(offsets)  # the runs that follow another
    if stretch:
        messages[cuts, ENTERING] = _guess_forward(stage, runs[cuts], stretch)
        if stage.back:
            messages[cuts - 1, FUTURE] = _guess_back(stage, runs[cuts], messages[cuts, ENTERING], stretch)
        stage.run(runs, messages, notes, bool(stage.back), stage.outputs)
    else:
        messages[cuts, ENTERING] = np.nan
        stage.run(runs[heads], messages, notes, False, stage.outputs._replace(counts=NO_NUMBERS))
    repair = _Repair(stage, runs, owners, messages, notes)
    stale = repair.forward(cuts) | (not stretch)
    redone = stage.back and repair.backward(cuts, stale, EAGER_ROUNDS if stretch else 0)
    if redone and stretch and stage.slice.tallied:  # The counts came from wrong guesses.
        stage.outputs.counts[:] = 0
        stage.run(runs, messages, notes, True, stage.outputs)
    ends[:, PAST] = messages[heads, PAST]
    case_notes[:, 1] = np.maximum.reduceat(notes[:, 1], heads)


def _guess_forward(stage: Stage, runs: np.ndarray, stretch: int) -> np.ndarray:
    """The message into each run, from the steps just before it."""
    messages, notes = stage.blank(len(runs))
    stage.run(
        as_runs(runs[:, START] - stretch, runs[:, ROW] - stretch, stretch), messages, notes, False, NOTHING
    )
    return messages[:, LEAVING]


def _guess_back(stage: Stage, runs: np.ndarray, entering: np.ndarray, stretch: int) -> np.ndarray:
    """The message back out of each run, from its first steps."""
    messages, notes = stage.blank(len(runs))
    messages[:, ENTERING] = entering
    short = as_runs(runs[:, START], runs[:, ROW], np.minimum(runs[:, LENGTH], stretch))
    stage.run(short, messages, notes, True, NOTHING)
    return messages[:, PAST]


def _stretch(stage: Stage, whole: np.ndarray, most: int) -> int:
    """Twice as many steps as make the chain forget at some places along the longest case, or zero if none do."""
    start, row, length, _ = whole[whole[:, LENGTH].argmax()]
    for stretch in STRETCHES:
        if 2 * stretch > min(most, length // 8):
            break
        offsets = np.linspace(2 * stretch, length - 1, WIDTH).astype(np.int64)
        places = as_runs(start + offsets, row + offsets, 1)
        # From even odds, what never changes would look forgotten wherever the evidence says nothing of it.
        tilt = np.linspace(0, -1, stage.width)
        messages, notes = stage.blank(WIDTH)
        messages[:, ENTERING] = tilt if stage.task & LOGARITHMS else np.exp(tilt)
        stage.run(
            as_runs(places[:, START] - stretch, places[:, ROW], stretch), messages, notes, False, NOTHING
        )
        if stage.agree(messages[:, LEAVING], _guess_forward(stage, places, stretch)).all():
            return 2 * stretch
    return 0


class _Repair(NamedTuple):
    """Runs each run again whose message is not what its neighbour produced, until none is left."""

    stage: Stage
    runs: np.ndarray
    owners: np.ndarray
    messages: np.ndarray
    notes: np.ndarray

    def _due(self, wrong: np.ndarray, direction: int, eager: bool) -> np.ndarray:
        """Of these runs, the first in each streak or, to be sure of progress, in each case."""
        wrong = wrong[::direction]
        first = np.diff(self.owners[wrong], prepend=-1) != 0
        return wrong[first | (eager & (np.diff(wrong, prepend=-2) != direction))]

    def _rerun(
        self, wrong: np.ndarray, linked: np.ndarray, direction: int, rounds: int, outputs: Outputs
    ) -> np.ndarray:
        """Returns which runs were done again. The `linked` ones take a message from their neighbour."""
        stage, messages = self.stage, self.messages
        taken, made = (ENTERING, LEAVING) if direction > 0 else (FUTURE, PAST)
        done = np.zeros(len(wrong), bool)
        underflowed = np.zeros(self.owners[-1] + 1, bool)
        underflowed[self.owners[self.notes[:, 1] > 0]] = True
        check = np.flatnonzero(linked & ~wrong)
        for number in itertools.count():
            wrong[check] |= ~stage.agree(messages[check, taken], messages[check - direction, made])
            waiting = np.flatnonzero(wrong)
            due = self._due(waiting[~underflowed[self.owners[waiting]]], direction, number < rounds)
            if not len(due):
                break
            fed = due[linked[due]]
            messages[fed, taken] = messages[fed - direction, made]
            stage.run(self.runs[due], messages, self.notes, direction < 0, outputs)
            wrong[due], done[due] = False, True
            underflowed[self.owners[due[self.notes[due, 1] > 0]]] = True
            check = (due + direction) % len(wrong)
            check = check[linked[check]]
        return done

    def forward(self, cuts: np.ndarray) -> np.ndarray:
        linked = np.zeros(len(self.runs), bool)
        linked[cuts] = True
        outputs = self.stage.outputs._replace(counts=NO_NUMBERS)
        return self._rerun(np.zeros_like(linked), linked, 1, EAGER_ROUNDS, outputs)

    def backward(self, cuts: np.ndarray, stale: np.ndarray, rounds: int) -> bool:
        """With no eager `rounds` each run is done once, so its counts can be taken."""
        linked = np.zeros(len(self.runs), bool)
        linked[cuts - 1] = True
        outputs = self.stage.outputs._replace(counts=NO_NUMBERS) if rounds else self.stage.outputs
        return bool(self._rerun(stale, linked, -1, rounds, outputs).any())
