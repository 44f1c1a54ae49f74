"""One step of the forward algorithm, on a slice's program.

A filter cannot go back, so nothing may underflow: a step runs in plain floats only if that is sure beforehand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ddcompile.engine.jit import specialised
from ddcompile.engine.lanes import WIDTH
from ddcompile.engine.loop import run_loop
from ddcompile.engine.loop_layout import ENTERING, LEAVING, PLACES
from ddcompile.engine.program import DOWNWARD, LOGARITHMS
from ddcompile.engine.runner import NO_PICKS
from ddcompile.errors import DataError, EvidenceError
from ddcompile.inference.row_tables import RowTables
from ddcompile.inference.rows import Rows
from ddcompile.lowering.draws import Draws
from ddcompile.model.statements import Table
from ddcompile.numerics import logarithm
from ddcompile.sequences.findings import Window
from ddcompile.sequences.groups import StepGroups
from ddcompile.sequences.slicer import LEAST_PRODUCT, Tables, log_floor
from ddcompile.sequences.slices import Slice
from ddcompile.sequences.sweep import NO_NUMBERS, as_runs
from ddcompile.sequences.template import Family
from ddcompile.sequences.weights import Entries, log_entries

LEAST_ENTRY = LEAST_PRODUCT / 2  # ln of the least non-zero entry of a message that is held in plain floats
_LIMITS = 0.0, math.exp(LEAST_ENTRY)
_ONE_STEP = as_runs(np.zeros(1), np.zeros(1), 1)

# Its entries, whether those are logarithms, and ln of the evidence so far.
Message = tuple[np.ndarray, bool, float]


class Stepper:
    """One slice with the CPTs of each draw, and the arrays that a step works in. `log_scale` is in every step."""

    def __init__(self, each: Slice, tables: Sequence[Tables], draws: Draws | None, log_scale: float) -> None:
        self.slice = each
        self.loop = each.loop
        self.draws = draws
        self.log_scale = log_scale
        self.fixed = list(map(each.fixed_weights, tables))
        self.floors = [log_floor(each, at_draw) for at_draw in tables]
        self.stepped = [leaf for leaf in each.leaves if leaf.by_step]
        # A missing input may have any state, since nothing observed depends on it.
        self.lookups = [
            (
                leaf.index,
                [(lag, name, 0) if name in each.known else (0, name, -1) for name, lag in leaf.looked],
            )
            for leaf in each.indexed
        ]
        self.groups = StepGroups(each.template, each.phase, each.pattern.observed, frozenset(), draws)
        self._entries: dict[str, Entries] = {
            name: partial(self.groups.log_entries, name) for name in self.groups.carriers
        }
        self._kernel: Any = None
        self._idle: tuple[list[Any], list[Any]] = [], []  # arrays for plain floats, and for logarithms

    def held(self) -> float:
        return 8.0 * (len(self.fixed) * self.slice.fixed + 2 * self.loop.nodes)

    def _arrays(self, logarithms: bool) -> tuple[Any, ...]:
        loop, leaves = self.loop, self.slice.solver.leaves
        values = leaves.take(loop.nodes, 1, LOGARITHMS * logarithms).values
        messages = np.full((1, 4, loop.width), 0.0 if logarithms else 1.0)
        return (
            values,
            np.empty(2 * loop.width + 2),
            np.empty((1, leaves.tensors), np.int64),
            np.empty((PLACES, WIDTH), np.int64),
            messages,
            messages[0, ENTERING, : loop.inlet_size],
            messages[0, LEAVING, : len(loop.order)],
            np.ones((1, 2)),
            np.empty(1),
        )

    def row(self, family: Family, window: Window) -> tuple[RowTables, Table, Rows]:
        """A CPT with measurements, and what the window gives of its family."""
        assert isinstance(family.statement, Table)
        each, measured = self.slice, self.slice.template.measured
        known = (key for key in (*family.parents, family.child) if key.column in each.known)
        keys = {each.template.name(key, each.phase): key for key in known}
        states = [[window[lag].states.get(column, -(column in measured))] for column, lag in keys.values()]
        values = {
            name: np.array([window[lag].values.get(column, math.nan)])
            for name, (column, lag) in keys.items()
            if column in measured
        }
        row = Rows(tuple(keys), np.array(states, np.int32), values)
        return RowTables(each.template.core, self.draws, frozenset(keys)), family.statement, row

    def _step_logs(self, window: Window) -> list[np.ndarray]:
        """Of each leaf that is by step, with axes (draw, entry)."""
        found = []
        for leaf in self.stepped:
            if leaf.family:
                tables, table, row = self.row(leaf.family, window)
                if table.child not in self._entries:
                    self._entries[table.child] = log_entries(tables, table)
                try:
                    logs = self._entries[table.child](row)
                except DataError as error:
                    raise EvidenceError(error.message) from None
            else:
                logs = logarithm(window[0].likelihoods[leaf.looked[0].column])
            found.append(np.broadcast_to(logs.reshape(-1, leaf.size), (len(self.fixed), leaf.size)))
        return found

    def indices(self, window: Window) -> np.ndarray:
        """With axes (line, one step)."""
        found = [
            index([window[lag].states.get(column, missing) for lag, column, missing in keys])
            for index, keys in self.lookups
        ]
        return np.array(found, np.int32).reshape(-1, 1)

    def run(
        self, messages: Sequence[Message], window: Window, results: np.ndarray | None = None
    ) -> list[Message]:
        """The messages out of the step. `results`, with axes (draw, entry), get its reports."""
        indices, floors = self.indices(window), np.array(self.floors)
        rows, scales = np.zeros((len(messages), 0)), np.full(len(messages), window[0].log_scale)
        for logs in self._step_logs(window):
            top = logs.max(axis=1, keepdims=True, initial=-1e308)
            floors += (logs - top).min(axis=1, where=logs > -np.inf, initial=0)
            rows = np.hstack([rows, logs - top])
            scales += top[:, 0]
        found = []
        for draw, (entries, logarithms, log_evidence) in enumerate(messages):
            if not logarithms and floors[draw] < LEAST_ENTRY:
                entries, logarithms = logarithm(entries), True
            parts = (
                (logarithm(self.fixed[draw]), rows[draw])
                if logarithms
                else (self.fixed[draw], np.exp(rows[draw]))
            )
            message = entries, logarithms, log_evidence + scales.item(draw)
            reports = NO_NUMBERS if results is None else results[draw]
            found.append(self.step(np.concatenate(parts), indices, message, reports))
        return found

    def step(
        self, weights: np.ndarray, indices: np.ndarray, message: Message, reports: np.ndarray = NO_NUMBERS
    ) -> Message:
        """The weights are logarithms if the message's entries are."""
        entries, logarithms, log_evidence = message
        idle = self._idle[logarithms]
        try:
            arrays = idle.pop()
        except IndexError:
            arrays = self._arrays(logarithms)
        values, store, chosen, places, ends, entering, leaving, notes, total = arrays
        entering[...] = entries
        task = LOGARITHMS * logarithms + (0 if reports is NO_NUMBERS else DOWNWARD)
        arguments = (
            self.loop, values, values, store, chosen, places, weights, indices, _ONE_STEP, ends, notes, total, reports,
            NO_NUMBERS, NO_PICKS, _LIMITS, 0, task,
        )  # fmt: skip
        if self._kernel is None:
            self._kernel = specialised(run_loop, arguments)
        self._kernel(*arguments)
        entries, step, tiny = leaving.copy(), total.item(), notes.item(1)
        idle.append(arrays)
        if not logarithms:
            step = math.log(step) if step else -math.inf
            if tiny:
                entries, logarithms = logarithm(entries), True
        elif entries.min(where=entries > -np.inf, initial=0) > LEAST_ENTRY:
            entries, logarithms = np.exp(entries), False
        return entries, logarithms, log_evidence + step + self.log_scale
