"""A plan: an elimination order and its tree of steps, whose cost is known before anything is allocated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddcompile.compiler import tree

MOST_MULTIPLY_ADDS = 3e11
MOST_TENSOR_ENTRIES = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Shapes:
    """All that the planner knows. Variables with one state are left out of the scopes.

    Leaf i has the variables `scopes[starts[i]:starts[i + 1]]`; the last leaf is the constant one.
    `relations` has a line (total, left, right, offset) for each leaf that `related` lists.
    Variables go in order of `phases`. The last `kept` of them do not go at all: they are the axes of the root.
    """

    names: Sequence[str]
    sizes: np.ndarray
    starts: np.ndarray
    scopes: np.ndarray
    related: np.ndarray
    relations: np.ndarray
    phases: np.ndarray
    maximised: np.ndarray
    kept: int = 0

    @property
    def most_tensors(self) -> int:
        """In any order: each step uses up a tensor or a variable."""
        return 2 * len(self.starts) + len(self.sizes)


@dataclass(frozen=True, eq=False)
class Plan:
    """An order and its tree of steps, as `compiler.tree` lays them out.

    With a `cutset`, the steps run once for each joint state of those variables, on tensors without their axes.
    """

    shapes: Shapes
    order: np.ndarray
    tensors: np.ndarray
    scopes: np.ndarray
    depths: np.ndarray  # of each variable; a step's result has its axes in this order
    cutset: tuple[int, ...] = ()

    @property
    def slices(self) -> int:
        return math.prod(int(self.shapes.sizes[variable]) for variable in self.cutset)

    @property
    def extents(self) -> np.ndarray:
        """Each variable's number of states within one slice."""
        if not self.cutset:
            return self.shapes.sizes
        extents = self.shapes.sizes.copy()
        extents[list(self.cutset)] = 1
        return extents

    @property
    def leaves(self) -> int:
        return len(self.shapes.starts) - 1

    @cached_property
    def steps(self) -> np.ndarray:
        """The tensors that steps compute, in order."""
        return np.flatnonzero(self.tensors[:, tree.LEFT] != tree.NONE)

    def products(self, sizes: np.ndarray, column: int) -> np.ndarray:
        """For each tensor, the joint states of its KEPT variables, or with LENGTH those of its step."""
        totals = np.zeros(len(self.scopes) + 1)
        np.cumsum(np.log(sizes).take(self.scopes), out=totals[1:])
        starts = self.tensors[:, tree.START]
        return np.exp(totals[starts + self.tensors[:, column]] - totals[starts])

    def shares(self, amounts: np.ndarray, column: int) -> np.ndarray:
        """Given an amount for each step, each variable's share: that of the steps which have it."""
        starts, changes = self.tensors[self.steps, tree.START], np.zeros(len(self.scopes) + 1, np.int64)
        # Running sums of whole numbers cancel exactly, so a variable in no step has no share.
        parts = (amounts / amounts.sum() * 2**52).astype(np.int64)
        np.add.at(changes, starts, parts)
        np.subtract.at(changes, starts + self.tensors[self.steps, column], parts)
        return np.bincount(self.scopes, changes.cumsum()[:-1], len(self.shapes.sizes)) / 2**52

    def step_work(self, sizes: np.ndarray) -> np.ndarray:
        """Each upward step's multiply-adds, if the variables had these sizes."""
        work = self.products(sizes, tree.LENGTH)[self.steps]
        if len(self.shapes.related):
            determined = np.ones(self.leaves + 1)
            determined[self.shapes.related] = sizes[self.shapes.relations[:, :3]].max(axis=1)
            work = np.maximum(
                work / determined[self.tensors[self.steps, tree.RELATION]], self.entries[self.steps]
            )
        return work

    @cached_property
    def entries(self) -> np.ndarray:
        """Each tensor's size, which is zero for a relation or a fused step."""
        entries = self.products(self.shapes.sizes, tree.KEPT).round()
        if self.cutset:  # The leaves are stored whole.
            entries[self.leaves :] = self.products(self.extents, tree.KEPT)[self.leaves :].round()
        entries[self.shapes.related] = 0
        entries[self.leaves :] *= self.tensors[self.leaves :, tree.LEFT] != tree.NONE
        return entries

    @cached_property
    def work(self) -> float:
        """Multiply-adds in the upward pass, over all the slices."""
        return self.slices * float(self.step_work(self.extents).sum())

    @cached_property
    def memory(self) -> float:
        """Bytes for every tensor, and for each step's smaller derivative: the larger takes its value's place."""
        operands = self.entries[self.tensors[self.steps, tree.LEFT : tree.RIGHT + 1]]
        return 8 * float(self.entries.sum() + self.entries[: self.leaves].sum() + operands.min(axis=1).sum())

    def variables(self, tensor: int, column: int = tree.LENGTH) -> list[int]:
        """The variables that a tensor's step runs over or, with KEPT, those of the tensor."""
        start = self.tensors[tensor, tree.START]
        return self.scopes[start : start + self.tensors[tensor, column]].tolist()

    def eliminated(self, step: int) -> list[int]:
        """The variables that a step sums out."""
        return self.variables(step)[self.tensors[step, tree.KEPT] :]

    @cached_property
    def step_numbers(self) -> dict[int, int]:
        """By its tensor, the number under which pictures show each step. They count from one."""
        return {step: number for number, step in enumerate(self.steps.tolist(), 1)}

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The elimination order. A variable with several copies goes with the last."""
        backward = dict.fromkeys(self.shapes.names[variable] for variable in self.order[::-1].tolist())
        return tuple(reversed(backward))

    @cached_property
    def widest(self) -> list[str]:
        """The variables of the most expensive step."""
        costliest = self.steps[self.step_work(self.extents).argmax()]
        return [self.shapes.names[variable] for variable in self.variables(costliest)]

    def excess(self, memory: float) -> float:
        """How many times over its limits the plan is; it fits if this is at most one."""
        return max(
            self.memory / memory, self.work / MOST_MULTIPLY_ADDS, self.entries.max() / MOST_TENSOR_ENTRIES
        )
