"""The questions on many cases of an open loop: likelihoods, smoothing, Viterbi's best paths and sampled ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.engine.program import DOWNWARD, LOGARITHMS, MAXIMISE, RANDOM, TRACE, UPWARD
from ddcompile.engine.runner import NO_PICKS
from ddcompile.errors import DataError, TooLargeError
from ddcompile.inference.arguments import budget
from ddcompile.inference.predictive import mixture_moments
from ddcompile.inference.row_tables import RowTables
from ddcompile.inference.rows import Rows
from ddcompile.lowering.draws import Draws
from ddcompile.model.cases import Cases
from ddcompile.model.dependences import parameters_used
from ddcompile.model.network import Network
from ddcompile.model.statements import Table
from ddcompile.numerics import logarithm
from ddcompile.sequences.groups import StepGroups
from ddcompile.sequences.readings import NO_LIKELIHOODS, Readings
from ddcompile.sequences.slicer import Point, Slicer, Tables, draws_at, limits
from ddcompile.sequences.slices import BEST, COUNTS, MARGINALS, SAMPLE, Leaf, Pattern, Slice
from ddcompile.sequences.sweep import NO_NUMBERS, Outputs, Stage, as_runs, sweep
from ddcompile.sequences.template import Family
from ddcompile.sequences.weights import BLOCK, Entries, laid_out, log_entries, moments

TASKS = {MARGINALS: DOWNWARD, COUNTS: DOWNWARD, BEST: TRACE | MAXIMISE | LOGARITHMS, SAMPLE: TRACE | RANDOM}


class Uses(NamedTuple):
    """Of a CPT with measurements: its rows by use and state of the free parents, or -1 where one is missing."""

    configurations: np.ndarray
    values: Mapping[str, np.ndarray]


class Passes(NamedTuple):
    """`log_steps` has, by position, ln P(that step's findings | the case's earlier ones)."""

    slices: list[Slice]
    outputs: list[Outputs]
    log_steps: np.ndarray


class Chain:
    """An open loop with its cases. The *free* parents of a CPT are the discrete ones that some step leaves open.

    Questions take `tables`, by the child's name in `network`. A CPT without measurements has probabilities, with axes
    (*parents, child). One with them has logarithms, with axes (use, state of the free parents, state of the child).
    """

    def __init__(
        self,
        model: Network | Slicer,
        cases: Cases,
        memory: float | None = None,
        likelihoods: Mapping[str, np.ndarray] = NO_LIKELIHOODS,
    ) -> None:
        self.slicer = model if isinstance(model, Slicer) else Slicer(model, Cache(budget(memory)))
        self.template = self.slicer.template
        self.network = self.template.core
        self.readings = Readings(self.template, cases, likelihoods)
        self._constant: dict[str, np.ndarray] = {}  # the tables with measurements and no parameters

    def pattern(
        self, question: str = MARGINALS, targets: Sequence[str] = (), counted: bool = False
    ) -> Pattern:
        readings = self.readings
        soft = frozenset(readings.likelihoods)
        return Pattern(
            readings.observed | soft, readings.complete, question, tuple(targets), soft, counted=counted
        )

    def _measured(self, targets: Sequence[str] = ()) -> Iterator[tuple[Family, int]]:
        relevant = self.template.relevant([*self.pattern().observed, *targets])
        for phase, families in enumerate(self.template.families):
            for family in families:
                table = family.statement
                reads = isinstance(table, Table) and self.network.reads_measurements(table)
                if reads and family.child.column in relevant:
                    yield family, phase

    def _row_tables(self, family: Family, phase: int, draws: Draws | None) -> RowTables:
        known = self.readings.complete | self.template.inputs
        complete = frozenset(self.template.name(key, phase) for key in family.parents if key.column in known)
        return RowTables(self.network, draws, complete)

    def groups(self, phase: int, draws: Draws | None) -> StepGroups:
        return StepGroups(self.template, phase, self.readings.observed, self.readings.complete, draws)

    @cached_property
    def _groups(self) -> list[StepGroups]:
        """By phase, with no values of the parameters."""
        return [self.groups(phase, None) for phase in range(self.template.phases)]

    @cached_property
    def uses(self) -> dict[str, Uses]:
        found = {}
        for family, phase in self._measured():
            rows = self.readings.rows(family, phase)
            assert isinstance(family.statement, Table)
            configurations = self._row_tables(family, phase, None).configurations(family.statement, rows)
            live = np.all([rows.column(name) >= 0 for name in rows.values], axis=0)
            found[family.name] = Uses(np.where(live, configurations, -1).T, rows.values)
        return found

    def tables(self, point: Point | None = None, targets: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """At a point, or without one at the means. They serve the evidence and these targets."""
        found = dict(self.slicer.tables(point))
        for family, phase in self._measured(targets):
            assert family.statement is not None
            groups = self._groups[phase]
            group = groups.carriers.get(family.name)
            if not group and family.name in groups.absorbed:
                continue
            if (logs := self._constant.get(family.name)) is None:
                if group:
                    logs = self._integrated(family.name, phase, point, StepGroups.log_entries)
                else:
                    logs = self._tabulated(family, phase, point, log_entries)
                logs = logs.transpose(2, 0, 1)
            if not (groups.uncertain(group) if group else parameters_used(self.network, family.statement)):
                self._constant[family.name] = logs
            found[family.name] = logs
        return found

    def _tabulated(
        self, family: Family, phase: int, point: Point | None, make: Callable[[RowTables, Table], Entries]
    ) -> np.ndarray:
        """With axes (state of the free parents, entry, use)."""
        table, rows = family.statement, self.readings.rows(family, phase)
        assert isinstance(table, Table)
        tables = self._row_tables(family, phase, draws_at(point))
        return self._in_blocks(make(tables, table), rows)

    def _integrated(
        self, name: str, phase: int, point: Point | None, make: Callable[[StepGroups, str, Rows], np.ndarray]
    ) -> np.ndarray:
        """The same for a variable's group. It is zero at the uses that are skipped."""
        readings, groups = self.readings, self.groups(phase, draws_at(point))
        rows = readings.rows(groups.family(name), phase)
        live = np.delete(np.arange(rows.size), readings.skipped(phase))
        step = groups.block_rows(groups.about([name]))
        entries = self._in_blocks(partial(make, groups, name), rows.take(live), step)
        found = np.zeros((*entries.shape[:2], rows.size))
        found[..., live] = entries
        return found

    def _in_blocks(self, entries: Entries, rows: Rows, step: int = 0) -> np.ndarray:
        shape = entries(rows.take(slice(0))).shape[1:3]
        self.afford(8.0 * math.prod(shape) * rows.size)
        found = np.empty((*shape, rows.size))
        step = step or max(BLOCK // (8 * shape[1]), 1)
        try:
            for start in range(0, rows.size, step):
                span = slice(start, start + step)
                found[..., span] = entries(rows.take(span))[0]
        except DataError as error:
            self.readings.refuse(error.message, (error.row or 1) - 1)
        return found

    def row(self, column: str, position: int, draws: Draws | None) -> tuple[RowTables, Table, Rows]:
        """A measured variable's CPT at one step of the first case, and what is given of its family or group there."""
        phase = min(position, self.template.phases - 1)
        family = next(each for each in self.template.families[phase] if each.child.column == column)
        family = self._groups[phase].family(family.name)
        assert isinstance(family.statement, Table)
        row = self.readings.rows(family, phase).take(np.array([position * self.readings.repeats(phase)]))
        return self._row_tables(family, phase, draws), family.statement, row

    def afford(self, needed: float) -> None:
        if needed > (memory := self.slicer.cache.memory):
            advice = "Ask about fewer variables or cases at a time, or raise the budget with memory=..."
            raise TooLargeError(f"{self.readings.size:,} steps are too many", needed, memory, advice=advice)

    def _step_logs(self, leaf: Leaf, phase: int, tables: Tables) -> np.ndarray:
        """With axes (entry, use)."""
        if leaf.family:
            return tables[leaf.family.name].transpose(1, 2, 0).reshape(leaf.size, -1)
        (key,) = leaf.looked
        return logarithm(self.readings.at(self.readings.likelihoods[key.column], key, phase)).T

    def indices(self, each: Slice) -> np.ndarray:
        """With axes (indexed leaf, use): which part of its weights each leaf loads."""
        indices = np.empty((len(each.indexed), self.readings.uses(each.phase)), np.int32)
        for line, leaf in zip(indices, each.indexed, strict=True):
            line[:] = leaf.index([self.readings.states_at(key, each.phase) for key in leaf.looked])
        return indices

    def run(
        self, pattern: Pattern, tables: Tables, back: bool = True, copies: int = 1, key: int = 0
    ) -> Passes:
        """Forward and perhaps `back`, in plain floats and then in logarithms for the cases that need them.

        Each case is run so many times, and the rows of one copy follow those of another.
        """
        slices, readings = self.slicer.slices(pattern), self.readings
        task = TASKS[pattern.question] if back else UPWARD
        rows = [readings.uses(each.phase) * copies for each in slices]
        cases = len(readings.starts) * copies
        self.afford(sum(_bytes(each, count, cases) for each, count in zip(slices, rows, strict=True)))
        outputs = [_outputs(each, count, task) for each, count in zip(slices, rows, strict=True)]
        indices = list(map(self.indices, slices))
        stepped = [
            [self._step_logs(leaf, each.phase, tables) for leaf in each.leaves if leaf.by_step]
            for each in slices
        ]
        tops = [NO_NUMBERS] * len(slices)
        counted = pattern.question == COUNTS
        weights = readings.cases.counts * 1.0 if counted else np.ones(cases)

        def go(chosen: np.ndarray, way: int, watched: tuple[float, float]) -> np.ndarray:
            stages = []
            for each, lines, logs, out in zip(slices, indices, stepped, outputs, strict=True):
                loaded, tops[each.phase] = laid_out(
                    each, each.fixed_weights(tables), logs, bool(way & LOGARITHMS)
                )
                stages.append(Stage(each, loaded, lines, watched, way, key + 2 * each.phase, out))
            return sweep(stages, *self._runs(chosen), weights)

        underflowed = np.ones(len(weights), bool)
        floors = (sum(map(_log_floor, logs)) for logs in stepped)
        if not task & LOGARITHMS and (watched := limits(slices, tables, floors)):
            underflowed = go(underflowed, task, watched)
            if counted and back and underflowed.any():
                for out in outputs:
                    out.counts[:] = 0
                go(~underflowed, task, watched)
            for out in outputs:
                with np.errstate(all="ignore"):
                    np.log(out.scales, out=out.scales)
        if underflowed.any():
            go(underflowed, task | LOGARITHMS, (0.0, 0.0))
        parts: list[np.ndarray | None] = []
        for each, out, top in zip(slices, outputs, tops, strict=True):
            parts.append(logs := out.scales[: readings.uses(each.phase)])
            if len(top):
                logs += top
            if log_scale := self.slicer.log_scale(each):
                logs += log_scale
        return Passes(slices, outputs, readings.whole(parts, 0.0))

    def _runs(self, chosen: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each phase, the runs of the chosen copies of cases, and which those are."""
        readings, runs, members = self.readings, [], []
        numbers = np.flatnonzero(chosen)
        copies, cases = np.divmod(numbers, max(len(readings.starts), 1))
        for phase, reaching in enumerate(readings.reaching):
            going = readings.lengths[cases] > phase
            numbers, copies, cases = numbers[going], copies[going], cases[going]
            if readings.repeats(phase):
                starts, lengths = readings.starts[cases] + phase, readings.lengths[cases] - phase
            else:
                starts = cases if len(reaching) == len(readings.starts) else reaching.searchsorted(cases)
                lengths = 1
            runs.append(as_runs(starts, starts + copies * readings.uses(phase), lengths))
            members.append(numbers)
        return runs, members

    def surely_possible(self, tables: Tables) -> bool:
        """Whether no weight is zero, so that nothing needs to be run to know that the evidence is possible."""
        for each in self.slicer.slices(self.pattern()):
            if self.readings.likelihoods or len(each.solver.selection.tables) or each.defined:
                return False
            for leaf in each.leaves:
                zero = -1e300 if leaf.by_step else 0  # Logarithms below this may add up to -inf.
                if leaf.family and not tables[leaf.family.name].min(initial=1) > zero:
                    return False
        return True

    def totals(self, log_steps: np.ndarray) -> np.ndarray:
        """By case."""
        return np.add.reduceat(log_steps, self.readings.starts) if len(log_steps) else log_steps

    def log_steps(self, tables: Tables) -> np.ndarray:
        return self.run(self.pattern(), tables, back=False).log_steps

    def log_likelihood(self, tables: Tables) -> np.ndarray:
        """By case."""
        return self.totals(self.log_steps(tables))

    def smoothed(
        self, targets: Sequence[str], point: Point | None = None
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """`log_steps`, and for each target its marginal or, if it is measured, its mean and std.

        Their axes are (position, entry), or (case, entry) outside the loop. They are NaN where there is no
        distribution.
        """
        passes = self.run(self.pattern(MARGINALS, targets), self.tables(point, targets))
        impossible = self.totals(passes.log_steps) == -np.inf
        return passes.log_steps, [self._answers(passes, column, impossible, point) for column in targets]

    def _answers(
        self, passes: Passes, column: str, impossible: np.ndarray, point: Point | None
    ) -> np.ndarray:
        readings = self.readings
        size = self.template.flat.variables[column].size
        states = readings.states_of(column)
        found = None
        if column not in readings.complete | self.template.inputs:
            found = self._joined(passes, column, partial(self._reported, point), np.nan)
        given = states >= 0 if column in readings.observed else slice(0)
        if column in self.template.measured:
            found = np.full((len(states), 2), np.nan) if found is None else found
            found[given] = readings.values.get(column, states)[given, None] * [1, 0]
        else:
            found = np.full((len(states), size), np.nan) if found is None else found
            found[given] = states[given, None] == np.arange(size)
        lacking = readings.undefined(column)
        if impossible.any():
            lacking |= readings.by_cell(impossible, column)
        if lacking.any():
            found[lacking] = np.nan
        return found

    def _joined(
        self,
        passes: Passes,
        column: str,
        read: Callable[[Slice, Outputs, str], np.ndarray | None],
        missing: float,
    ) -> np.ndarray:
        """What is `read` of a column in each phase, by position. A column outside the loop is in the first alone."""
        parts = map(read, passes.slices, passes.outputs, itertools.repeat(column))
        found = self.readings.whole(list(parts), missing) if self.readings.looped(column) else next(parts)
        assert found is not None
        return found

    def _reported(self, point: Point | None, each: Slice, out: Outputs, column: str) -> np.ndarray | None:
        if column not in each.reports:
            return None
        marginals = out.results[:, each.reports[column]]
        if column not in self.template.measured:
            return marginals
        family = each.family(column)
        if each.groups.plain(family.name):
            terms = self._tabulated(family, each.phase, point, moments)
        else:
            terms = self._integrated(family.name, each.phase, point, StepGroups.moments_of)
        return mixture_moments(marginals.T, terms[:, 0], terms[:, 1]).T

    def decomposes(self, targets: Sequence[str]) -> bool:
        """Whether these columns' best path can be found a step at a time: nothing summed out links the steps.

        Nor may one of them lack a distribution somewhere, since its maximum there would weigh on the rest.
        """
        if any(self.readings.undefined(name).any() for name in targets if name not in self.template.inputs):
            return False
        template, pattern = self.template, self.pattern(BEST, targets)
        relevant = template.relevant([*pattern.observed, *targets])
        known = pattern.complete | template.inputs | template.measured
        linking = (
            template.aliases.get(key.column, key.column)
            for phase in range(template.phases)
            for key in template.interface(phase, relevant, known)
        )
        return set(linking) <= set(targets)

    def paths(
        self, question: str, targets: Sequence[str], tables: Tables, copies: int = 1, key: int = 0
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The BEST path or a SAMPLE: `log_steps`, and each discrete target's states, or -1 where it has none.

        Their axes are (copy, position), or (copy, case) outside the loop. A best path's steps add up to its log weight.
        """
        passes = self.run(self.pattern(question, targets), tables, copies=copies, key=key)
        readings, found = self.readings, []
        impossible = self.totals(passes.log_steps) == -np.inf
        for column in targets:
            if column in readings.complete | self.template.inputs:
                states = np.tile(readings.states_of(column), (copies, 1))
            else:
                states = self._joined(passes, column, partial(_states, copies), -1).T
            if impossible.any():
                states[:, readings.by_cell(impossible, column)] = -1
            found.append(states)
        return passes.log_steps, found


def _log_floor(logs: np.ndarray) -> float:
    """ln of the least non-zero weight, once each use's greatest is one."""
    return float((logs.min(axis=0, where=logs > -np.inf, initial=np.inf) - logs.max(axis=0)).min(initial=0))


def _bytes(each: Slice, rows: int, cases: int) -> float:
    per_row = 8 * (1 + each.loop.reported + each.row) + 4 * (len(each.indexed) + len(each.traced))
    return rows * per_row + 32.0 * cases * each.loop.width


def _outputs(each: Slice, rows: int, task: int) -> Outputs:
    return Outputs(
        np.ones(rows),
        np.zeros((rows, each.loop.reported)) if task & DOWNWARD else NO_NUMBERS,
        np.zeros(each.fixed if each.tallied else 0),
        np.full((1 + len(each.traced), rows), -1, np.int32) if task & TRACE else NO_PICKS,
    )


def _states(copies: int, each: Slice, out: Outputs, column: str) -> np.ndarray | None:
    """With axes (use, copy)."""
    if (scope := each.wanted.get(column)) is None:
        return None
    if scope in each.holders:
        states = out.picks[1 + list(each.holders).index(scope)]
    else:
        states = out.picks[0] if scope == each.kept else each.states_within(scope)[out.picks[0]]
    return states.reshape(copies, -1).T
