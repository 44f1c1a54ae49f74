"""One request's plan and programs, and the choice among them for given evidence."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ddcompile.compiler import instantiation
from ddcompile.compiler.emit import emit
from ddcompile.compiler.factors import FactorGraph
from ddcompile.compiler.leaves import lay_out
from ddcompile.compiler.planner import plan
from ddcompile.compiler.request import Request, select
from ddcompile.compiler.slicing import SlicedRunner, refusal
from ddcompile.engine import threads
from ddcompile.engine.lanes import WIDTH
from ddcompile.engine.program import DOWNWARD, INPUT, LOG_RESULTS, LOGARITHMS, NOTES, TRACE, UPWARD
from ddcompile.engine.runner import NO_WEIGHTS, Outcome, Runner
from ddcompile.engine.workspaces import Leaves
from ddcompile.errors import TooLargeError
from ddcompile.progress import Advance

# Rough costs, in upward multiply-adds of a single row.
STEP_COST = 8  # of running a step at all
LANE_GAIN = 4  # how many times cheaper a row is in the lanes
WORTH_PRUNING = 4_000
BIG = 5_000_000  # a plan that takes long to prune, and whose lanes leave the cache
LIKELY_PRUNING_GAIN = 12
MOST_TERMS = 50_000_000
BYTES_PER_TERM = 64


class Solver:
    """Made from shapes alone, so a TooLargeError comes before any allocation. Programs are emitted on first use.

    `bounds` splits a row's marginals among the reported leaves. As a `last_resort`, it would rather search long, and
    run in slices, than be refused.
    """

    eliminates = True  # whether it follows an elimination order, and so can take its sums before its maxima

    def __init__(
        self,
        graph: FactorGraph,
        request: Request,
        hint: Sequence[str] = (),
        search_effort: float = 1.0,
        last_resort: bool = False,
    ) -> None:
        self.graph, self.request = graph, request
        self.selection = selection = select(graph, request)
        self.plan = found = plan(selection.shapes, graph.memory, hint, search_effort, last_resort)
        self._place_leaves(found.entries[: found.leaves].astype(np.int64))

    def _place_leaves(self, entries: np.ndarray) -> None:
        selection = self.selection
        self.nodes = NOTES + 2 * selection.shapes.most_tensors + np.append(0, entries.cumsum())
        self.bounds = np.append(0, entries[selection.reported].cumsum())
        self.reported = np.stack([np.array(selection.reported, np.int64), 1 + self.bounds[:-1]], axis=1)
        count = len(selection.inputs)
        self.inputs = np.zeros(count, INPUT)
        self.inputs["tensor"] = range(count)
        self.inputs["node"] = self.nodes[:count]
        self.inputs["size"] = entries[:count]
        sources = np.array(selection.inputs, np.int64).reshape(count, 2)
        self.inputs["evidence"], self.inputs["weight"] = sources.T

    @cached_property
    def leaves(self) -> Leaves:
        log_states = float(np.log(self.plan.shapes.sizes).sum())
        tables, tensors = self.selection.tables, self.plan.shapes.most_tensors
        leaves = lay_out(tables, len(self.inputs), self.nodes, tensors, log_states, self.graph.log_constant)
        if self.request.tolerant:
            leaves.tasks = (0, LOGARITHMS)
        return leaves

    def strided(self, instance: instantiation.Instantiation | None = None) -> Runner:
        tree, states, _ = instance or (self.plan, None, 0)
        program = emit(tree, self.nodes, self.inputs, self.reported, states)
        return Runner(program, self.leaves, int(self.bounds[-1]), self._traced, self.graph.memory)

    @property
    def _traced(self) -> int:
        return len(self.request.indicators) + len(self.request.inputs)

    @property
    def general(self) -> Runner | SlicedRunner:
        """What serves any evidence: the `whole` program, or else the plan's slices."""
        if not self.plan.cutset:
            return self.whole

        def instantiate(states: np.ndarray) -> Runner:
            return self.strided(instantiation.Instantiation(self.plan, states, 0))

        return SlicedRunner(
            self.plan, self._slots, instantiate, int(self.bounds[-1]), self._traced, self.graph.memory
        )

    @cached_property
    def whole(self) -> Runner:
        """One program for any evidence: listed if that leaves few enough terms, or else strided."""
        if self.plan.cutset:
            raise refusal(self.plan, self.graph.memory)
        dense, request, work = self.strided(), self.request, self.plan.work
        most = min(MOST_TERMS, (self.graph.memory - self.plan.memory) / BYTES_PER_TERM)
        if request.indexing == "listed":
            most = 2 * work + 64
        elif (
            request.indexing == "strided"
            or len(self.plan.shapes.related)
            or dense.program.nodes >= 2**31
            or work < WORTH_PRUNING + STEP_COST * len(self.plan.steps)
        ):
            return dense
        else:
            most = min(most, 0.8 * work)

        from ddcompile.compiler.prune import prune

        leaves, first = self.leaves, len(self.inputs)
        shares = np.ones(self.plan.leaves, np.int64)
        shares[self.reported[:, 0]] = False
        shares[[self.selection.factors[number] for number in request.pooled]] = True
        fixed = np.stack([self.nodes[:-1], self.nodes[1:], shares], axis=1)[first:]
        constants = leaves.linear if leaves.exact is None else leaves.exact
        if not (pruned := prune(dense.program, constants, self.nodes, fixed, max(int(most), 1))):
            return dense
        program, kept = pruned
        exact = None if leaves.exact is None else constants[kept]
        leaves = Leaves(leaves.linear[kept], exact, leaves.log_scale, leaves.tensors, leaves.tasks)
        return Runner(program, leaves, dense.outputs, dense.traced, dense.memory)

    @cached_property
    def multiply_adds(self) -> int:
        """In the upward pass of the whole program, or of all the slices."""
        if self.plan.cutset:
            return round(self.plan.work)
        return int(self.whole.program.steps["work"][: self.whole.program.upward].sum())

    @cached_property
    def places(self) -> dict[int, int]:
        """Each indicator's place among the evidence states and the picks."""
        return dict(zip(self.request.indicators, itertools.count()))

    @cached_property
    def _slots(self) -> np.ndarray:
        """Each variable's place among the evidence states, or -1 if it cannot be instantiated."""
        slots = np.full(len(self.graph.sizes), -1)
        slots[list(self.request.indicators)] = range(len(self.request.indicators))
        slots = slots[self.selection.variables]
        slots[self.plan.shapes.relations[:, :3]] = -1
        return slots

    def states(self, evidence_states: np.ndarray) -> np.ndarray:
        """The state on which one row's evidence instantiates each variable, or -1."""
        return np.append(evidence_states, -1)[self._slots]

    @cached_property
    def instantiable(self) -> bool:
        """Whether any evidence could make up for emitting a program of its own."""
        least = 2 * instantiation.overhead(self.plan)
        fixed = self.request.indexing == "listed" or self.plan.cutset
        return not fixed and (self.plan.work > BIG or (self.plan.work > least and self.multiply_adds > least))

    def _instance(self, evidence_states: np.ndarray, gain: float) -> instantiation.Instantiation | None:
        """The instance for one row's evidence, if it beats a whole program that runs `gain` times faster."""
        work, planning = self.plan.work, instantiation.overhead(self.plan, instantiation.PLANNING)
        instance = instantiation.in_same_order(self.plan, self.states(evidence_states))
        expensive = instance.cost > 2 * planning and (work > BIG or self.multiply_adds > 2 * planning * gain)
        if expensive and instantiation.cuts_loops(instance):
            instance = instantiation.in_new_order(instance, self.graph.memory)
        # A big program is not pruned just to learn that it loses.
        surely = work > BIG and gain * instance.cost * LIKELY_PRUNING_GAIN < work
        return instance if surely or gain * instance.cost < self.multiply_adds else None

    def runner(self, evidence_states: np.ndarray) -> Runner | SlicedRunner:
        """The quickest way to run one row. It depends on nothing but the row, so answers repeat exactly."""
        if self.instantiable and (instance := self._instance(evidence_states, 1)):
            return self.strided(instance)
        return self.general if self.plan.cutset else self.whole

    def weights(self, likelihoods: dict[int, np.ndarray], tables: np.ndarray | None = None) -> np.ndarray:
        """Weights from some indicators' likelihoods and the input tables' entries, with axes (entry, row)."""
        if not likelihoods and tables is None:
            return NO_WEIGHTS
        given = [*likelihoods.values(), *([] if tables is None else [tables])]
        weights = np.ones((self.selection.weights, max(array.shape[1] for array in given)))
        for variable, likelihood in likelihoods.items():
            first = self.selection.inputs[self.places[variable]][1]
            weights[first : first + len(likelihood)] = likelihood
        if tables is not None:
            weights[len(weights) - len(tables) :] = tables
        return weights

    def log_marginals(self, evidence_states: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """ln of one row's weight and of its flat marginals, none of which can underflow."""
        log_weight, results, _ = self.general.row(evidence_states, weights, DOWNWARD | LOG_RESULTS)
        return log_weight, results[1:, 0]

    @property
    def order(self) -> tuple[str, ...]:
        """The elimination order, if it has one."""
        return self.plan.names if self.eliminates else ()

    @property
    def pinned(self) -> float:
        """The bytes that `release` cannot give back: a diagram's program is its plan too."""
        return 0 if self.eliminates else self.plan.memory

    def held(self) -> float:
        """The bytes that it keeps between runs."""
        made = vars(self).copy()  # Another thread may release it meanwhile.
        leaves = {made["leaves"]} if "leaves" in made else set()
        leaves |= {made["whole"].leaves} if "whole" in made else set()
        program = made["whole"].program[:5] if "whole" in made else ()
        arrays = (*program, self.plan.tensors, self.plan.scopes)
        return sum(each.held() for each in leaves) + sum(array.nbytes for array in arrays)

    def release(self) -> None:
        """Give back all that can be made again."""
        for name in ("leaves", "whole"):
            vars(self).pop(name, None)

    def split(self, marginals: np.ndarray) -> list[np.ndarray]:
        """The flat marginals of each reported leaf."""
        return [marginals[start:stop] for start, stop in itertools.pairwise(self.bounds.tolist())]

    def rows(
        self,
        evidence_states: np.ndarray,
        weights: np.ndarray = NO_WEIGHTS,
        task: int = UPWARD,
        key: int = 0,
        advance: Advance | None = None,
        device: str = "cpu",
    ) -> Outcome:
        """Many rows: in the lanes of the whole program, or one instantiated row per thread, whichever is cheaper."""
        evidence_states, count = np.ascontiguousarray(evidence_states, np.int32), evidence_states.shape[1]
        probes = range(0, count, count // 3 + 1) if self.instantiable and device == "cpu" else ()
        gain = LANE_GAIN if count >= WIDTH and self.plan.work < BIG else 1
        # Without lanes to lose, each row may as well choose for itself.
        if not probes or not (all if gain > 1 else any)(
            self._instance(evidence_states[:, row], gain) for row in probes
        ):
            return self.general.rows(evidence_states, weights, task, key, advance, device)

        marginals = np.empty((self.bounds[-1] if task & DOWNWARD else 0, count))
        picks = np.empty((self._traced if task & TRACE else 0, count), np.int32)
        outcome = Outcome(np.empty(count), marginals, picks)

        def solve(row: int) -> None:
            one = evidence_states[:, row : row + 1].copy()
            row_weights = weights[:, row : row + 1].copy() if weights.shape[1] > 1 else weights
            for whole, piece in zip(
                outcome, self.runner(one).rows(one, row_weights, task, key + 2 * row, advance), strict=True
            ):
                whole[..., row : row + 1] = piece

        threads.share(solve, range(count), int(self.graph.memory // self.plan.memory))
        return outcome


def planned(
    graph: FactorGraph,
    request: Request,
    hint: Sequence[str] = (),
    search_effort: float = 1.0,
    last_resort: bool = False,
) -> Solver | TooLargeError:
    """A solver or its refusal, for whoever compares the `cost` of several."""
    try:
        return Solver(graph, request, hint, search_effort, last_resort)
    except TooLargeError as error:
        return error.with_traceback(None)


def cost(found: Solver | TooLargeError) -> float:
    """The multiply-adds of an upward pass, or inf if no plan fits."""
    return found.plan.work if isinstance(found, Solver) else math.inf
