"""Running a program from Python: workspaces, threads, and a second try in logarithms for rows that need it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ddcompile.engine import threads
from ddcompile.engine.cpu import run
from ddcompile.engine.jit import specialised
from ddcompile.engine.lanes import WIDTH
from ddcompile.engine.linking import address_of
from ddcompile.engine.program import (
    DOWNWARD,
    INPUT,
    LISTED,
    LOG_RESULTS,
    LOGARITHMS,
    RANDOM,
    SCALED,
    STEP,
    TRACE,
    UPWARD,
    Program,
)
from ddcompile.engine.workspaces import MOST_IDLE_NODES, Leaves
from ddcompile.errors import Error
from ddcompile.numerics import logarithm
from ddcompile.progress import Advance

NO_WEIGHTS = np.zeros((0, 1))
NO_PICKS = np.zeros((0, 1), np.int32)

INT32, FLOAT64 = np.dtype(np.int32), np.dtype(float)

WORTH_LOADING = 500_000  # multiply-adds in one row that repay loading the kernel for matrix products
TEAM_WORK = 15_000_000  # multiply-adds in one row that are worth several threads
LEAST_JOB_WORK = 500_000  # multiply-adds that repay waking a thread
JOB_WORK = 4_000_000  # multiply-adds between looks at Ctrl-C and the progress bar
MOST_LANE_BYTES = 2**28  # past this, lanes wait on memory for longer than they save


class Outcome(NamedTuple):
    """ln(root) per row, -inf where it is zero; then axes (reported entry, row) and (input, row)."""

    log_weight: np.ndarray
    marginals: np.ndarray
    picks: np.ndarray


@dataclass(frozen=True, eq=False)
class Runner:
    """A program with its leaves. It reports `outputs` entries, and a trace reports its first `traced` inputs.

    `evidence_states` (int32) and `weights` (at most one) are C-contiguous with axes (item, row). Weights with
    one column serve every row.
    """

    program: Program
    leaves: Leaves
    outputs: int
    traced: int
    memory: float

    @cached_property
    def work(self) -> int:
        """Multiply-adds in both passes."""
        return int(self.program.steps["work"].sum())

    @cached_property
    def products(self) -> int:
        """The address of the kernel for matrix products, or zero if they would save too little to wait for it."""
        steps = self.program.steps
        if self.work < WORTH_LOADING or steps["kind"][0] == LISTED:
            return 0
        from ddcompile.engine.products import multiply

        return address_of(multiply, steps[0], self.program.offsets, np.zeros(0), 0, 1, 0)

    @cached_property
    def _for_one_row(self) -> tuple[Callable[..., None], int, int]:
        """The kernel, `products` and the number of nodes, in one look-up, which shows in a small circuit's time."""
        if self.work > TEAM_WORK:
            from ddcompile.engine import team

            return team.run, self.products, self.program.nodes
        return _row_kernel(), self.products, self.program.nodes

    def tasks(self, task: int, weights: np.ndarray) -> tuple[int, ...]:
        if task & LOG_RESULTS:
            return (LOGARITHMS,)
        if len(weights) and self.leaves.tasks[0] == 0:
            return SCALED, LOGARITHMS
        return self.leaves.tasks

    def row(
        self, evidence_states: np.ndarray, weights: np.ndarray, task: int, owner: object = None
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """One row's ln(root), results (whose first is not an entry) and picks.

        An `owner` always passes the same row, so its downward pass can start from its upward one.
        """
        program, leaves = self.program, self.leaves
        evidence_states, ways = np.ascontiguousarray(evidence_states, INT32), leaves.tasks
        if weights is not NO_WEIGHTS or task & LOG_RESULTS:
            weights, ways = np.ascontiguousarray(weights, FLOAT64), self.tasks(task, weights)
        results = np.zeros((self.outputs + 1 if task & DOWNWARD else 1, 1))
        picks = np.empty((self.traced, 1), INT32) if task & TRACE else NO_PICKS
        run_row, products, nodes = self._for_one_row
        for way in ways:
            logarithms = way & LOGARITHMS
            space = leaves.take(nodes, 1, logarithms)
            resumed = space.holds is owner and owner is not None and task == DOWNWARD
            todo = task | way if resumed else task | way | UPWARD
            inputs = logarithm(weights) if logarithms else weights
            run_row(
                program,
                space.values,
                space.chosen,
                evidence_states,
                inputs,
                results,
                picks,
                0,
                1,
                0,
                products,
                todo,
            )
            space.holds = owner if task == UPWARD else None
            if nodes < MOST_IDLE_NODES:
                leaves.idle[1 + logarithms].append(space)
            log_weight = results.item(0)
            if log_weight == log_weight:
                break
        return log_weight + leaves.log_scale, results, picks

    def sample(self, evidence_states: np.ndarray, weights: np.ndarray, count: int, key: int) -> np.ndarray:
        """Independent picks, with axes (input, draw), from one upward pass over one possible row."""
        program, results = self.program, np.zeros((1, 1))
        picks = np.empty((self.traced, count), np.int32)
        for way in self.tasks(UPWARD, weights):
            inputs = logarithm(weights) if way & LOGARITHMS else weights
            with self.leaves.borrow(program.nodes, 1, way & LOGARITHMS) as space:

                def go(span: range, task: int = TRACE | RANDOM | way, inputs: np.ndarray = inputs) -> None:
                    chosen = np.empty_like(space.chosen)
                    run(
                        program,
                        space.values,
                        chosen,
                        evidence_states,
                        inputs,
                        results,
                        picks,
                        span.start,
                        span.stop,
                        key,
                        self.products,
                        task,
                    )

                go(range(1), UPWARD | way)
                if not np.isnan(results[0, 0]):
                    threads.share(go, _spans(0, count, 1, 20 * program.upward), threads.available())
                    break
        return picks

    def rows(
        self,
        evidence_states: np.ndarray,
        weights: np.ndarray,
        task: int,
        key: int = 0,
        advance: Advance | None = None,
        device: str = "cpu",
    ) -> Outcome:
        """Many rows. `advance` is told how many have just been done. An impossible row's picks are -1."""
        check_device(device)
        first, *others = self.tasks(task, weights)
        inputs = logarithm(weights) if first & LOGARITHMS else weights
        results, picks = self._sweep(evidence_states, inputs, task | first | UPWARD, key, advance, device)
        if others and len(underflowed := np.isnan(results[0]).nonzero()[0]):
            retried = weights.take(underflowed, axis=1) if weights.shape[1] > 1 else weights
            again = self._sweep(
                evidence_states.take(underflowed, axis=1),
                logarithm(retried),
                task | LOGARITHMS | UPWARD,
                key + 1,
                None,
                device,
            )
            results[:, underflowed], picks[:, underflowed] = again
        if self.leaves.log_scale:
            results[0] += self.leaves.log_scale
        return Outcome(results[0], results[1:], picks)

    def log_rows(
        self, evidence_states: np.ndarray, log_weights: np.ndarray, task: int, device: str
    ) -> Outcome:
        """The same, for weights that only their logarithms can hold."""
        results, picks = self._sweep(
            evidence_states, log_weights, task | LOGARITHMS | UPWARD, 0, None, device
        )
        return Outcome(results[0] + self.leaves.log_scale, results[1:], picks)

    def lanes(self, rows: int) -> int:
        """How many rows go through the circuit together."""
        fits = self.program.nodes * WIDTH * 8 <= min(MOST_LANE_BYTES, self.memory)
        return WIDTH if rows >= WIDTH and fits else 1

    def _sweep(
        self,
        evidence_states: np.ndarray,
        weights: np.ndarray,
        task: int,
        key: int,
        advance: Advance | None,
        device: str,
    ) -> tuple[np.ndarray, np.ndarray]:
        program, count, logarithms = self.program, evidence_states.shape[1], task & LOGARITHMS
        results = np.zeros((self.outputs + 1 if task & DOWNWARD else 1, count))
        picks = np.full((self.traced if task & TRACE else 0, count), -1, np.int32)
        if device == "cuda":
            from ddcompile.engine import gpu

            gpu.sweep(program, self.leaves, (evidence_states, weights, results, picks), key, task, advance)
            return results, picks
        width = self.lanes(count)
        spread = weights.repeat(width, axis=1) if weights.shape[1] == 1 and width > 1 else weights

        def go(span: range) -> None:
            lane_weights = spread if span.step > 1 else weights
            with self.leaves.borrow(program.nodes, span.step, logarithms) as space:
                run(
                    program,
                    space.values,
                    space.chosen,
                    evidence_states,
                    lane_weights,
                    results,
                    picks,
                    span.start,
                    span.stop,
                    key,
                    self.products if span.step == 1 else 0,
                    task,
                )
            if advance:
                advance(span.stop - span.start)

        whole, work = count - count % width, self.work + 10 * len(program.steps)
        if count * work > 2 * LEAST_JOB_WORK:
            jobs = _spans(0, whole, width, work) + _spans(whole, count, 1, work)
            threads.share(go, jobs, int(self.memory // (program.nodes * width * 8)))
        else:
            for span in filter(None, (range(0, whole, width), range(whole, count))):
                go(span)
        return results, picks


def check_device(device: str) -> None:
    if device not in ("cpu", "cuda"):
        raise Error(f'device is "cpu" or "cuda", not {device!r}')


@functools.cache
def _row_kernel() -> Callable[..., None]:
    """The kernel for one row."""
    wholes, reads = np.zeros(0, np.int64), np.zeros((0, 3), np.int64)
    program = Program(np.zeros(0, STEP), np.zeros(0, INT32), np.zeros(0, INPUT), reads, wholes, 0, 0)
    arguments = program, np.zeros(0), wholes, NO_PICKS, NO_WEIGHTS, NO_WEIGHTS, NO_PICKS, 0, 0, 0, 0, 0
    return specialised(run, arguments)


def _spans(start: int, stop: int, width: int, work: int) -> list[range]:
    fair = max((stop - start) // (2 * threads.available()), LEAST_JOB_WORK // work)
    length = width * max(1, min(JOB_WORK // work, fair) // width)
    return [range(row, min(row + length, stop), width) for row in range(start, stop, length)]
