"""Choosing the elimination order, and a cutset if no order fits.

The cost is exponential in the order's induced width, whose least value is the treewidth. Variables differ in their
numbers of states, so orders are compared by multiply-adds and bytes, not by width. There are three methods, and none
wins everywhere: greedy min-fill, hill climbing on the noise behind it, and annealing of the tree of steps.

Effort is counted, never timed, and all noise is seeded, so a plan is the same on every run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ddcompile.compiler import annealing, rotation, tree
from ddcompile.compiler import order as ordering
from ddcompile.compiler.plan import MOST_MULTIPLY_ADDS, MOST_TENSOR_ENTRIES, Plan, Shapes
from ddcompile.compiler.slicing import best_to_slice
from ddcompile.errors import TooLargeError

HOPELESS = 1e24  # entries in all cliques
CLASSICS = ((True, 0.9), (False, 0.95), (True, 0.0), (False, 0.5))  # whether weighted, and the share of fill

# The unit of effort is about 5 ns. A plan that fits earns a share of its multiply-adds, so that the search takes less
# time than one query. A plan that does not fit earns more the nearer it comes.
EFFORT_SHARE = 0.35  # up to the usual effort
LARGE_EFFORT_SHARE = 0.07  # past it
USUAL_EFFORT = 8e6
NEAR_MISS_EFFORT = 3e8
MOST_EFFORT = 1e9
TRY_EFFORT = 15_000  # what Python spends on each try
# What a last resort gets before it is refused: about a second, or less for a small graph.
LAST_RESORT_EFFORT = 2e8
LAST_RESORT_EFFORT_PER_AXIS = 60_000  # of each leaf
MOST_GAIN = 1e9  # times; annealing has cut the work of a pedigree's first plan by 1e6

WORTH_ANNEALING = 5e7  # multiply-adds; below this, the search is too short for it
CLIMBING_SHARE = 0.2  # of the effort, where annealing has the rest
# Annealing's first temperatures. A hot start from a new greedy order explores, and a warm one polishes the best.
HOT, WARM = 0.7, 0.25

WORTH_ROTATING = 100_000  # multiply-adds that repay a pass over the tree
MOST_ROTATION_GAIN = 1e5  # times; rotations and slices together save no plan that is further past its limits

# How far past the budget is "a little".
MOST_SLICED_EXCESS = 256  # times the budget
NEARLY = 4  # times the limit on work, which a longer search may still make up
MOST_SLICES = 4096
MOST_OVERHEAD = 32  # times the work of the whole plan

ADVICE = (
    "Promise evidence with compile(observed=[...]), ask about less with compile(targets=[...]), "
    "raise the budget with compile(memory=...), "
    "or take approximate answers from model.relax(). For the best explanation alone, use model.map()."
)

Recipe = tuple[bool, float, np.ndarray]  # a line of CLASSICS, and each variable's noise


def plan(
    shapes: Shapes,
    memory: float,
    hint: Sequence[str] = (),
    search_effort: float = 1.0,
    last_resort: bool = False,
) -> Plan:
    """The cheapest plan found that fits. The search is longer for costlier plans, and `search_effort` scales it.

    The order that `hint` names is tried too. With no `search_effort`, it is final if it fits.
    A `last_resort` is the caller's only way to an answer. It gets a longer search before a refusal, and perhaps slices.
    """
    search = _Search(shapes, memory, search_effort, last_resort)
    search.begin(hint)
    search.improve()
    if (best := search.best) is None:
        raise search.orders.refusal(memory)
    if (best := _rotated(best, memory)).excess(memory) <= 1:
        return best
    if last_resort and (sliced := _sliced((best, search.least_work or best), memory, search.search_effort)):
        return sliced
    message = "the network is too wide to compile"
    if best.memory <= memory:
        message = (
            f"the circuit passes the limit of {MOST_MULTIPLY_ADDS:.0e} multiply-adds or {MOST_TENSOR_ENTRIES:.1e} "
            f"entries in a step, with {best.work:.1e} and {best.entries.max():.1e}"
        )
    raise TooLargeError(message, best.memory, memory, best.widest, ADVICE)


def first_plan(shapes: Shapes, most_entries: float) -> Plan | None:
    """The first that `plan` tries, unless its cliques have too many entries. If it fits, so will the chosen one."""
    return _Orders(shapes).greedy(*CLASSICS[0], np.zeros(len(shapes.sizes)), most_entries)


class _Search:
    """The best plan so far, and the ways to look for a better one."""

    def __init__(self, shapes: Shapes, memory: float, search_effort: float, last_resort: bool) -> None:
        self.shapes = shapes
        self.memory = memory
        self.search_effort = search_effort
        self.last_resort = last_resort
        self.orders = _Orders(shapes)
        self.best: Plan | None = None
        self.least_work: Plan | None = None  # however much memory it takes
        # Climbing keeps its own best, since no noise leads to an annealed plan.
        self._climbed_cost = (math.inf, math.inf)
        self._recipe: Recipe = (*CLASSICS[0], np.zeros(len(shapes.sizes)))
        self._entries = HOPELESS

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def begin(self, hint: Sequence[str]) -> None:
        """The hint and the classic heuristics, for as long as they are deserved."""
        quiet = self._recipe[2]
        recipes: list[Recipe | None] = [(*classic, quiet) for classic in CLASSICS]
        if hint:
            # With no search effort it is the only try. Otherwise it suits another question, so a heuristic goes first.
            recipes.insert(int(self.search_effort > 0), None)
        for recipe in recipes:
            if self.best and self._effort_left() <= 0:
                break
            if recipe:
                self._climb_to(recipe, HOPELESS)
                continue
            ranks = dict(zip(hint, itertools.count(1)))
            found = self.orders.following(np.array([ranks.get(name, 0) for name in self.shapes.names]))
            self._offer(found, self._recipe)
            if not self.search_effort and (self.best is None or self.best.excess(self.memory) > 1):
                self.search_effort = 1.0

    def improve(self) -> None:
        """Climb and anneal by turns, until the best plan deserves no more."""
        heats = itertools.cycle((HOT, WARM, HOT))
        annealed = 0.0  # effort
        while self.best and (left := self._effort_left()) > 0:
            if annealed <= (1 - CLIMBING_SHARE) * self.orders.effort and self._worth_annealing(left):
                before = self.orders.effort
                self._anneal(next(heats), left)
                annealed += self.orders.effort - before
            else:
                self._climb_to(self._disturbed(), 1.1 * self._entries)

    def _disturbed(self) -> Recipe:
        random, count = self._random, len(self.shapes.sizes)
        shaken = random.random(count) < random.choice([0.03, 0.1, 0.3, 1.0])
        noise = np.where(shaken, random.normal(0, random.choice([0.05, 0.2, 0.5]), count), self._recipe[2])
        return *(CLASSICS[random.integers(4)] if shaken.all() else self._recipe[:2]), noise

    def _climb_to(self, recipe: Recipe, bound: float) -> None:
        self._offer(self.orders.greedy(*recipe, bound), recipe)

    def _offer(self, found: Plan | None, recipe: Recipe | None = None) -> None:
        if not found:
            return
        if self.least_work is None or found.work < self.least_work.work:
            self.least_work = found
        record = self._cost(found) <= self._climbed_cost
        if recipe and record:
            self._climbed_cost, self._recipe, self._entries = self._cost(found), recipe, self.orders.entries
        # Rotations take as long as a try, so a cheap plan gets them only once it has won.
        if (record or not recipe) and (found.work > WORTH_ANNEALING or found.excess(self.memory) > 1):
            found = _rotated(found, self.memory)
        if self.best is None or self._cost(found) <= self._cost(self.best):
            self.best = found

    def _worth_annealing(self, effort: float) -> bool:
        best = self.best
        if not best or (best.work < WORTH_ANNEALING and best.excess(self.memory) <= 1):
            return False
        return self.orders.free and effort > annealing.least_effort(best)

    def _anneal(self, heat: float, effort: float) -> None:
        start = self.orders.greedy(*self._disturbed(), HOPELESS) if heat == HOT else self.best
        if start:
            self._offer(self.orders.annealed(start.order, heat, effort, self._random))

    def _cost(self, found: Plan) -> tuple[float, float]:
        return max(found.excess(self.memory), 1.0), found.work

    def _effort_left(self) -> float:
        """What the best plan so far deserves, less what has been spent."""
        assert self.best and self.least_work
        excess, work, axes = self.best.excess(self.memory), self.best.work, len(self.shapes.scopes)
        if excess <= 1:
            effort = self.search_effort * max(
                min(EFFORT_SHARE * work, USUAL_EFFORT), LARGE_EFFORT_SHARE * work
            )
        elif excess <= 1e5:
            effort = max(self.search_effort**2 * NEAR_MISS_EFFORT / excess, USUAL_EFFORT / 4)
        else:
            effort = min(USUAL_EFFORT, 20.0 * TRY_EFFORT + 300 * axes)
        if self.last_resort and self.search_effort >= 1 and 1 < excess < MOST_GAIN:
            effort = min(LAST_RESORT_EFFORT, LAST_RESORT_EFFORT_PER_AXIS * axes)
            if excess < MOST_SLICED_EXCESS and self.least_work.work < NEARLY * MOST_MULTIPLY_ADDS:
                effort = max(effort, LARGE_EFFORT_SHARE * work)
        # Few variables have few orders.
        return min(effort, MOST_EFFORT, TRY_EFFORT * math.pow(len(self.shapes.sizes), 2)) - self.orders.effort


def _rotated(found: Plan, memory: float) -> Plan:
    """The same plan with its tree rotated, if that is worth the time and takes it no further past its limits."""
    excess = max(found.excess(memory), 1)
    if excess > MOST_ROTATION_GAIN or (found.work < WORTH_ROTATING and excess == 1):
        return found
    better = rotation.rotated(found)
    return better if better.excess(memory) <= excess else found


def _sliced(plans: Sequence[Plan], memory: float, search_effort: float) -> Plan | None:
    """Add variables to a cutset until a plan fits. After each, the tree is annealed for the axes that are left."""
    if not (plans := [each for each in plans if each.excess(memory) <= MOST_SLICED_EXCESS]):
        return None
    most_work = min(MOST_OVERHEAD * max(each.work for each in plans), MOST_MULTIPLY_ADDS)

    def cost(each: Plan) -> tuple[bool, float]:
        return each.work > most_work, each.work + rotation.ENTRY_COST * each.slices * each.entries.sum()

    found, random = min(plans, key=cost), np.random.default_rng(0)
    while found.work <= most_work and found.slices <= MOST_SLICES:
        if found.excess(memory) <= 1:
            return found
        if (variable := best_to_slice(found)) is None:
            break
        found = replace(found, cutset=(*found.cutset, variable))
        orders = _Orders(replace(found.shapes, sizes=found.extents))
        effort = search_effort**2 * min(LARGE_EFFORT_SHARE * found.work, MOST_EFFORT) / 10
        while orders.free and orders.effort < effort:
            if annealed := orders.annealed(found.order, WARM, effort, random):
                annealed = replace(annealed, shapes=found.shapes, cutset=found.cutset)
                found = min(found, annealed, _rotated(annealed, memory), key=cost)
    return None


class _Orders:
    """Elimination orders over one graph, as plans, and the effort that they have taken."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        count = len(shapes.sizes)
        self.lists = np.empty((4, count + 1), np.int64)
        self.room = 1 << (8 * len(shapes.scopes) + 64).bit_length()
        self.effort = 0.0
        # With equal keys, each node of the tournament is won by the first variable under it.
        half = 1 << count.bit_length()
        levels = [np.arange(0, half, half >> level) for level in range(half.bit_length())]
        self.winners = np.minimum(np.concatenate([[0], *levels]), count)

    @cached_property
    def free(self) -> bool:
        """Whether any order will do, once the observed variables have gone. Annealing knows of no other constraint."""
        phases = self.shapes.phases
        return not self.shapes.kept and len(np.unique(phases[phases >= 0])) == 1

    def greedy(self, weighted: bool, fill_share: float, noise: np.ndarray, bound: float) -> Plan | None:
        """Min-fill's plan, unless the `entries` in all its cliques pass `bound`."""
        shapes, count = self.shapes, len(self.shapes.sizes)
        while True:
            scores = np.zeros((7, count + 1))
            scores[ordering.WEIGHT, :count] = np.minimum(shapes.sizes, 4096) if weighted else 1
            scores[ordering.LOG_SIZE, :count] = np.log(shapes.sizes)
            scores[ordering.BIAS, :count] = 1000 * shapes.phases + noise
            scores[ordering.KEY] = np.inf
            graph = np.zeros((3, count), np.int64)
            graph[ordering.PLACE] = -1
            links, edges = np.empty((self.room, 2), np.int32), np.zeros(self.room, np.int64)
            self.entries, self.width, effort = ordering.greedy_order(
                shapes.starts,
                shapes.scopes,
                scores,
                fill_share,
                bound,
                graph,
                links,
                edges,
                self.winners.copy(),
                self.lists,
            )
            self.effort += effort + TRY_EFFORT
            if self.width != ordering.FULL:
                return None if self.entries > bound else self._tree(graph[ordering.PLACE])
            self.room *= 4

    def following(self, ranks: np.ndarray) -> Plan | None:
        """By noise so loud that the order follows the ranks within each phase. Ties are broken greedily."""
        noise = 1000.0 * (ranks + (ranks.max(initial=0) + 1) * self.shapes.phases)
        return self.greedy(*CLASSICS[0], noise, HOPELESS)

    def annealed(
        self, order: np.ndarray, heat: float, effort: float, random: np.random.Generator
    ) -> Plan | None:
        """The plan for another order, near this one if the heat is low. Annealing takes a relation for a table."""
        shapes = self.shapes
        tables = _Orders(replace(shapes, related=shapes.related[:0], relations=shapes.relations[:0]))
        start = tables.following(np.argsort(order))
        self.effort += tables.effort
        if start is None:
            return None
        order, spent = annealing.anneal(start, heat, effort, random)
        self.effort += spent
        return self.following(np.argsort(order))

    def refusal(self, memory: float) -> TooLargeError:
        """After an order that passed its bound."""
        blamed = [self.shapes.names[variable] for variable in self.lists[0, : self.width]]
        return TooLargeError("the network is too wide to compile", 8 * self.entries, memory, blamed, ADVICE)

    def _tree(self, places: np.ndarray) -> Plan:
        shapes, count, leaves = self.shapes, len(places), len(self.shapes.starts) - 1
        order = np.empty_like(places)
        order[places] = np.arange(count)
        order, kept = np.split(order, [count - shapes.kept])
        # The first variable to go is the innermost axis, but a long sum's variables are always inside the rest.
        depths = -places
        summed = shapes.relations[:, :3].ravel()
        depths[summed[shapes.sizes[summed] > 16]] += count
        variables = tree.variable_rows(shapes.scopes, shapes.maximised, depths, kept)
        variables[tree.SIZE] = shapes.sizes
        variables[tree.PLACE] = places

        tensors = np.full((shapes.most_tensors, 8), tree.NONE)
        tensors[:leaves, tree.START] = shapes.starts[:-1]
        tensors[:leaves, tree.KEPT] = tensors[:leaves, tree.LENGTH] = np.diff(shapes.starts)
        tensors[shapes.related, tree.RELATION] = np.arange(len(shapes.related))
        scopes = np.empty(len(shapes.scopes) + len(tensors) * (self.width + 1 + shapes.kept), np.int64)
        scopes[: len(shapes.scopes)] = shapes.scopes
        buckets, pool = np.full(len(order) + 1, tree.NONE), np.empty(leaves + 1, np.int64)
        made = tree.build_tree(tensors, scopes, variables, order, leaves, buckets, pool)
        self.effort += 40 * made + 2 * TRY_EFFORT
        end = tensors[made - 1, tree.START] + tensors[made - 1, tree.LENGTH]
        return Plan(shapes, order, tensors[:made], scopes[:end], depths)
