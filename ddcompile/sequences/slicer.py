"""An open loop, compiled: its slices for each pattern of evidence, and its CPTs at given values of the parameters."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.inference.compiled import lower_for_all_evidence
from ddcompile.inference.normaliser import log_partition_of
from ddcompile.lowering.draws import Draws, logs_at_draws
from ddcompile.model.edits import pruned
from ddcompile.model.loop import OUTSIDE
from ddcompile.model.network import Network
from ddcompile.numerics import logarithm
from ddcompile.sequences.slices import Pattern, Slice
from ddcompile.sequences.template import Template

Tables = Mapping[str, np.ndarray]  # by the child's name in the core
Point = Mapping[str, np.ndarray]  # each parameter's components

# ln of the least weight that plain floats are given; products of smaller ones would be slow.
LEAST_WEIGHT = -600.0
# ln of the least product that is sure to keep its digits, and its inverse to be finite.
LEAST_PRODUCT = -640.0
MARGIN = 80.0  # ln of how much smaller than any answer all that underflows must be


def draws_at(point: Point | None) -> Draws | None:
    return None if point is None else Draws.at(point)


class Slicer:
    """It plans each phase's `Slice` on demand, and is immutable but for the cache that keeps them."""

    def __init__(self, network: Network, cache: Cache) -> None:
        self.template = Template(network)
        self.cache = cache

    def slice(self, phase: int, pattern: Pattern) -> Slice:
        return self.cache.get(
            ("slice", phase, pattern),
            lambda: Slice(self.template, phase, pattern, self.cache.memory),
            Slice.held,
        )

    def slices(self, pattern: Pattern) -> list[Slice]:
        return [self.slice(phase, pattern) for phase in range(self.template.phases)]

    @cached_property
    def log_partition(self) -> float:
        """Of the factors outside the loop."""
        core = self.template.core
        if not core.undirected_scopes:
            return 0.0
        return log_partition_of(
            lower_for_all_evidence(pruned(core, core.relevant(())), None, self.cache).graph
        )

    def log_scale(self, each: Slice) -> float:
        """What each step of a slice adds to the log evidence, beside ln of its program's total."""
        return each.solver.leaves.log_scale - (0 if each.phase else self.log_partition)

    @cached_property
    def _means(self) -> Tables:
        core = self.template.core
        lowered = lower_for_all_evidence(core, None, self.cache)
        plain = (table.child for table in core.tables if not core.reads_measurements(table))
        return {name: lowered.graph.factors[lowered.tables[name]].values for name in plain}  # type: ignore[union-attr]

    def tables(self, point: Point | None) -> Tables:
        """The CPTs without measurements at these values of the parameters, or at their means if none is coupled."""
        if point is None:
            return self._means
        core = self.template.core
        one = Draws.at(point)
        plain = (table for table in core.tables if not core.reads_measurements(table))
        return {t.child: np.exp(logs_at_draws(core, t, one)[0]) if t.uncertain else t.numbers for t in plain}


def limits(
    slices: Sequence[Slice], tables: Tables, log_floors: Iterable[float]
) -> tuple[float, float] | None:
    """What `run_loop` must watch for plain floats to be sound, or None if only logarithms are.

    `log_floors` bounds each phase's non-zero weights by step. If no link between steps has a zero, no later evidence
    can favour one state over another by more than a fixed ratio. Whatever underflows is then negligible, as long as
    each step's total is not tiny too. Otherwise nothing may underflow, which holds if no entry of a message is tiny.
    """
    log_ratio = sum(_log_ratio(each, tables) for each in slices) * max(slices[0].template.reach, 1)
    if (least := LEAST_WEIGHT + MARGIN + log_ratio) < LEAST_WEIGHT / 2:
        return math.exp(least), 0.0
    floor = min(log_floor(each, tables) + by_step for each, by_step in zip(slices, log_floors, strict=True))
    return (0.0, math.exp(LEAST_PRODUCT - floor)) if floor > LEAST_WEIGHT else None


def log_floor(each: Slice, tables: Tables) -> float:
    """ln of a floor under any non-zero product of a step's fixed weights."""
    cpts = (tables[leaf.family.name] for leaf in each.leaves if leaf.kind == "cpt" and leaf.family)
    return each.log_floor + sum(math.log(cpt.min(where=cpt > 0, initial=1.0)) for cpt in cpts)


def _log_ratio(each: Slice, tables: Tables) -> float:
    """ln of the most by which one step's CPTs can tell two states of its incoming message apart."""
    if each.phase == each.template.phases - 1 and any(key.lag == OUTSIDE for key in each.incoming):
        return math.inf
    plain = {leaf.family.name for leaf in each.leaves if leaf.kind == "cpt" and leaf.family}
    linked = [family.name for family in each.families if not set(each.incoming).isdisjoint(family.parents)]
    if not plain.issuperset(linked):
        return math.inf
    return -float(logarithm(np.array([tables[name].min() for name in linked])).sum())
