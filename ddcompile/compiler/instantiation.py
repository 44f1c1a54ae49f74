"""Instantiating a plan on one row's evidence: in the same order or, where that leaves much, in a new one."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.plan import Plan
from ddcompile.compiler.planner import plan
from ddcompile.compiler.tree import KEPT, LENGTH, START

# What emitting and planning cost, in upward multiply-adds: for each call, and for each step.
EMITTING = 40_000, 150
PLANNING = 100_000, 500
SEARCH_EFFORT = 0.15


class Instantiation(NamedTuple):
    """`states` has each variable's state, or -1. `cost` includes emitting the program."""

    plan: Plan
    states: np.ndarray
    cost: float


def overhead(whole: Plan, rates: tuple[int, int] = EMITTING) -> int:
    return rates[0] + rates[1] * len(whole.steps)


def in_same_order(whole: Plan, states: np.ndarray) -> Instantiation:
    work = whole.step_work(np.where(states < 0, whole.shapes.sizes, 1)).sum()
    return Instantiation(whole, states, overhead(whole) + float(work))


def cuts_loops(instance: Instantiation) -> bool:
    """Whether some observed variable is in more than its indicator and one table, so that another order may win."""
    shapes = instance.plan.shapes
    return bool(np.any(np.bincount(shapes.scopes, minlength=len(shapes.sizes))[instance.states >= 0] > 2))


def in_new_order(instance: Instantiation, memory: float) -> Instantiation:
    """The better of this instance and a plan in which the observed variables join nothing."""
    whole, states, shapes = instance.plan, instance.states, instance.plan.shapes
    unknown = states[shapes.scopes] < 0
    starts = np.append(0, unknown.cumsum())[shapes.starts]
    sizes = np.where(states < 0, shapes.sizes, 1)
    found = plan(
        replace(shapes, sizes=sizes, starts=starts, scopes=shapes.scopes[unknown]), np.inf, (), SEARCH_EFFORT
    )
    if found.memory > memory or overhead(whole) + found.work >= instance.cost:
        return instance
    # The leaves are stored whole, so they get their observed axes back.
    tensors = found.tensors.copy()
    tensors[: whole.leaves, START] = len(found.scopes) + shapes.starts[:-1]
    tensors[: whole.leaves, KEPT] = tensors[: whole.leaves, LENGTH] = np.diff(shapes.starts)
    fresh = replace(found, shapes=shapes, tensors=tensors, scopes=np.append(found.scopes, shapes.scopes))
    return Instantiation(fresh, states, overhead(whole) + found.work)
