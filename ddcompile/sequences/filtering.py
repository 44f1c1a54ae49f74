"""The forward algorithm, one step at a time. A belief is the message out of its latest step.

A filter cannot go back, so nothing may underflow: a step runs in plain floats only if that is sure beforehand.
With draws of the parameters there is a message for each, and the evidence weighs them.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numba
import numpy as np

from ddcompile.engine.lanes import WIDTH
from ddcompile.engine.loop import run_loop
from ddcompile.engine.loop_layout import ENTERING, LEAVING, PLACES
from ddcompile.engine.program import DOWNWARD, LOGARITHMS
from ddcompile.errors import DataError, EvidenceError, ImpossibleEvidenceError, TooLargeError, listing
from ddcompile.inference.averages import enough
from ddcompile.inference.results import Marginal
from ddcompile.inference.row_tables import RowTables
from ddcompile.inference.rows import Rows
from ddcompile.lowering.draws import Draws
from ddcompile.model.binding import overflow_message
from ddcompile.model.evidence import Evidence
from ddcompile.model.loop import HIDDEN_PARENT, OUTSIDE, Lagged
from ddcompile.model.network import reachable
from ddcompile.model.readonly import frozen
from ddcompile.model.statements import Table
from ddcompile.numerics import logarithm
from ddcompile.sequences.averages import points_of
from ddcompile.sequences.belief import Belief
from ddcompile.sequences.evidence import LoopColumns
from ddcompile.sequences.groups import StepGroups
from ddcompile.sequences.marginals import certain, predictive
from ddcompile.sequences.slicer import LEAST_PRODUCT, Slicer, Tables, log_floor
from ddcompile.sequences.slices import Pattern, Slice
from ddcompile.sequences.sweep import NO_NUMBERS, NO_PICKS, as_runs
from ddcompile.sequences.template import Family
from ddcompile.sequences.weights import Entries, log_entries

MOST_CARRIED = 4096  # joint states outside the loop that every message holds, by which an update costs more
MOST_FORECAST = 10**6  # steps, times draws, that a forecast takes one by one, in some ten seconds
MOST_SEEN = 4096  # distinct findings whose indices are kept, in about two megabytes
LEAST_ENTRY = LEAST_PRODUCT / 2  # ln of the least non-zero entry of a message that is held in plain floats
_LIMITS = 0.0, math.exp(LEAST_ENTRY)
_ONE_STEP = as_runs(np.zeros(1), np.zeros(1), 1)
_NOTHING: Mapping[str, Any] = {}

# Its entries, whether those are logarithms, and ln of the evidence so far.
Message = tuple[np.ndarray, bool, float]


class StepFindings(NamedTuple):
    """Of one step, by column. `wanting` has, for a column with no distribution or no value, what is missing."""

    states: Mapping[str, int] = _NOTHING
    values: Mapping[str, float] = _NOTHING
    likelihoods: Mapping[str, np.ndarray] = _NOTHING
    wanting: Mapping[str, str] = _NOTHING


# The latest step and those before it, by lag. Its last, at OUTSIDE, is the first step, with what is outside the loop.
Window = tuple[StepFindings, ...]


class Filter:
    """What all the beliefs of a circuit share. `carried` variables outside the loop are in every message."""

    def __init__(
        self, slicer: Slicer, columns: LoopColumns, variables: Sequence[str], draws: Draws | None
    ) -> None:
        self.slicer, self.columns, self.variables, self.draws = slicer, columns, variables, draws
        self.template = template = slicer.template
        self.known = template.inputs | template.measured
        flat = columns.flat
        outside = [name for name in variables if not columns.looped(name) and name not in self.known]
        few = math.prod(flat.variables[name].size for name in outside) <= MOST_CARRIED
        # Evidence may come on whatever is connected to its variables.
        parents = template.parents
        self.covered = template.relevant(
            reachable(
                template.relevant(variables),
                lambda c: parents[c].union(n for n in parents if c in parents[n]),
            )
        )
        linking = template.interface(0, self.covered, self.known)
        self.carried = frozenset([*outside * few, *(key.column for key in linking if key.lag == OUTSIDE)])
        self.needed = template.needed
        # Findings that need no closer look: states of the series that have begun by the last phase.
        self.usual = {
            name: flat.variables[name].matcher.exact for name in self.covered & columns.loop.named.keys()
        }
        self.last = template.phases - 1
        self.steppers = [self.stepper(phase) for phase in range(template.phases)]
        # Where a step depends on its own states alone and is safe in plain floats, their indices are looked up once.
        plain = not (self.known or draws) and self.steppers[-1].floors[0] >= LEAST_ENTRY
        self.seen: dict[Any, tuple[StepFindings, np.ndarray]] | None = {} if plain else None

    @cached_property
    def tables(self) -> list[Tables]:
        slicer = self.slicer
        return [slicer.means if point is None else slicer.tables_at(point) for point in points_of(self.draws)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), self.columns, self.slicer.cache.memory, self.variables, self.draws)

    def stepper(
        self, phase: int, soft: frozenset[str] = frozenset(), targets: tuple[str, ...] = ()
    ) -> _Stepper:
        names = self.covered.intersection(self.columns.flat.names)
        pattern = Pattern(names, frozenset(), targets=targets, soft=soft, carried=self.carried, covered=names)
        return self.slicer.cache.get(
            (self, phase, pattern), lambda: _Stepper(self, self.slicer.slice(phase, pattern)), _Stepper.held
        )

    def start(self) -> Filtered:
        messages = [(np.ones(1), False, 0.0)] * len(self.tables)
        return Filtered(self, 0, 0.0, messages, messages, (StepFindings(),) * (self.template.reach + 2))

    def findings(self, evidence: Any, steps: int, outside: StepFindings) -> StepFindings:
        """Those of the step after so many."""
        if evidence is None:
            return StepFindings()
        if steps >= self.last:
            try:
                usual = self.usual
                return StepFindings({name: usual[name][state] for name, state in evidence.items()})
            except (AttributeError, KeyError, TypeError):
                pass
        flat = self.columns.flat
        for name in evidence if isinstance(evidence, Mapping) else ():
            if (place := self.columns.find(name)) and place.position is not None:
                raise EvidenceError(f"an update is about the next step, so name the series: {place.column}")
        read = Evidence(flat, evidence)
        states = {flat.names[place]: int(read.states[place, 0]) for place in read.known}
        soft = {flat.names[place]: likelihood[:, 0] for place, likelihood in read.likelihoods.items()}
        if read.log_scale:  # Any of the discrete findings can bear it.
            name = next(iter(soft or (name for name in states if name not in self.known)), None)
            if name is not None:
                soft[name] = read.indicator(flat.position(name)) * math.exp(read.log_scale)
                states.pop(name, None)
        found = StepFindings(states, read.values, soft)
        for name in [*states, *soft]:
            self._check(name, found, steps, outside)
        return found

    def _check(self, name: str, found: StepFindings, steps: int, outside: StepFindings) -> None:
        columns = self.columns
        if name not in self.covered and name not in columns.inputs:
            raise EvidenceError(f"this filter leaves {name} out; add it to compile(targets=[...])")
        if name in found.likelihoods and name in columns.inputs:
            raise EvidenceError(f"{name} is an input, so it has no distribution: give it one value")
        if columns.looped(name):
            if steps < (first := columns.positions(name, 0).start) and name not in columns.inputs:
                raise EvidenceError(
                    f"{name} starts with {columns.name(name, first)}, so leave it out until then"
                )
        elif steps and name not in self.carried:
            same = (outside.states.get(name), outside.values.get(name)) == (
                found.states.get(name),
                found.values.get(name),
            )
            if name in found.likelihoods or not same:
                raise EvidenceError(
                    f"{name} is outside the loop: give it with the first update, and keep it the same"
                )

    def wanting(self, window: Window, phase: int, steps: int) -> dict[str, str]:
        """What the latest step lacks. A finding that depends on it is refused."""
        now, found = window[0], {}  # type: ignore[var-annotated]
        for family in self.template.families[phase]:
            column = family.child.column
            causes = (
                (found if lag == 0 or not phase else window[lag].wanting).get(parent)
                for parent, lag in family.parents
            )
            if cause := next(filter(None, causes), None):
                if column in now.states or column in now.likelihoods:
                    raise EvidenceError(
                        f"{self.columns.name(column, steps)} depends on {cause}, which was not given"
                        + ("" if self.columns.place(cause).column in self.columns.inputs else HIDDEN_PARENT)
                    )
                found[column] = cause
            elif column in self.needed and column not in now.states:
                found[column] = self.columns.name(column, steps)
        return found

    def row(self, family: Family, phase: int, window: Window) -> tuple[RowTables, Table, Rows]:
        """A CPT with measurements, and what the window gives of its family."""
        assert isinstance(family.statement, Table)
        keys = {
            self.template.name(k, phase): k for k in (*family.parents, family.child) if k.column in self.known
        }
        measured = self.template.measured
        states = [[window[lag].states.get(column, -(column in measured))] for column, lag in keys.values()]
        values = {
            name: np.array([window[lag].values.get(column, math.nan)])
            for name, (column, lag) in keys.items()
            if column in measured
        }
        row = Rows(tuple(keys), np.array(states, np.int32), values)
        return RowTables(self.template.core, self.draws, frozenset(keys)), family.statement, row


def _unpickled(
    kind: type[Filter], columns: LoopColumns, memory: float, variables: Sequence[str], draws: Draws | None
) -> Filter:
    from ddcompile.compiler.cache import Cache

    return kind(Slicer(columns.network, Cache(memory)), columns, variables, draws)


class _Stepper:
    """One slice with its fixed weights at each draw, and the arrays that a step works in."""

    def __init__(self, owner: Filter, each: Slice) -> None:
        self.owner, self.slice, self.loop = owner, each, each.loop
        self.fixed = [each.fixed_weights(tables) for tables in owner.tables]
        self.floors = [log_floor(each, tables) for tables in owner.tables]
        self.stepped = [leaf for leaf in each.leaves if leaf.by_step]
        self.log_scale = each.solver.leaves.log_scale - (0 if each.phase else owner.slicer.log_partition)
        # A missing input may have any state, since nothing observed depends on it.
        self.lookups = [
            (
                leaf.index,
                [
                    (lag if column in owner.known else 0, column, -(column not in owner.known))
                    for column, lag in leaf.looked
                ],
            )
            for leaf in each.indexed
        ]
        self._kernel: Any = None
        self.groups = StepGroups(each.template, each.phase, each.pattern.observed, frozenset(), owner.draws)
        self._entries: dict[str, Entries] = {
            name: partial(self.groups.log_entries, name) for name in self.groups.carriers
        }
        self.idle: tuple[list[Any], list[Any]] = [], []

    def held(self) -> float:
        return 8.0 * (len(self.fixed) * self.slice.fixed + 2 * self.loop.nodes)

    def _arrays(self, logarithms: bool) -> tuple[Any, ...]:
        loop, leaves = self.loop, self.slice.solver.leaves
        width = max(len(loop.order), loop.inlet_size)
        values = leaves.take(loop.nodes, 1, LOGARITHMS * logarithms).values
        messages = np.full((1, 4, width), 0.0 if logarithms else 1.0)
        return (
            values,
            np.empty(2 * width + 2),
            np.empty((1, leaves.tensors), np.int64),
            np.empty((PLACES, WIDTH), np.int64),
            messages,
            messages[0, ENTERING, : loop.inlet_size],
            messages[0, LEAVING, : len(loop.order)],
            np.ones((1, 2)),
            np.empty(1),
        )

    def step_logs(self, window: Window) -> list[np.ndarray]:
        """Of each leaf that is by step, with axes (draw, entry)."""
        found = []
        for leaf in self.stepped:
            if leaf.family:
                tables, table, row = self.owner.row(leaf.family, self.slice.phase, window)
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
        rows, scales = np.zeros((len(messages), 0)), np.zeros(len(messages))
        for logs in self.step_logs(window):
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
            found.append(self.step(message, np.concatenate(parts), indices, reports))
        return found

    def step(
        self, message: Message, weights: np.ndarray, indices: np.ndarray, reports: np.ndarray = NO_NUMBERS
    ) -> Message:
        """The weights are logarithms if the message's entries are."""
        entries, logarithms, log_evidence = message
        idle = self.idle[logarithms]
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
        if self._kernel is None:  # Numba would take longer to find the arguments' types than to do the step.
            self._kernel = run_loop.compile(tuple(map(numba.typeof, arguments)))  # type: ignore[attr-defined]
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


class Filtered(Belief):
    """It keeps the messages `before` its latest step too, which answer about what the later ones leave out."""

    __slots__ = ("_before", "_filter", "_log_evidence", "_messages", "_steps", "_window")

    def __init__(
        self,
        owner: Filter,
        steps: int,
        log_evidence: float,
        messages: Sequence[Message],
        before: Sequence[Message],
        window: Window,
    ) -> None:
        self._filter = owner
        self._steps = steps
        self._log_evidence = log_evidence
        self._messages = messages
        self._before = before
        self._window = window

    @property
    def steps(self) -> int:  # type: ignore[override]
        return self._steps

    @property
    def log_evidence(self) -> float:  # type: ignore[override]
        return self._log_evidence

    @property
    def exact(self) -> bool:
        return self._filter.draws is None

    @property
    def converged(self) -> bool:
        return self._filter.draws is None or bool(enough(self._filter.draws, self._weights()))

    def _weights(self) -> np.ndarray:
        weights = np.exp(np.array([message[2] for message in self._messages]) - self._log_evidence)
        return weights / weights.sum()

    def update(self, evidence: Mapping[str, Any] | None = None) -> Filtered:
        owner, steps, window = self._filter, self._steps, self._window
        if owner.seen and steps >= owner.last and not (message := self._messages[0])[1]:
            try:
                now, indices = owner.seen[tuple(evidence.items())]  # type: ignore[union-attr]
            except (AttributeError, KeyError, TypeError):
                pass
            else:
                message = owner.steppers[-1].step(message, owner.steppers[-1].fixed[0], indices)
                if message[2] > -math.inf:
                    window = (now,) + window[1:]  # noqa: RUF005  It is the quicker.
                    return Filtered(owner, steps + 1, message[2], (message,), self._messages, window)
        phase = min(steps, owner.last)
        now = owner.findings(evidence, steps, window[OUTSIDE])
        window = (now, *window[:-2], window[OUTSIDE] if steps else now)
        if owner.needed:
            now = now._replace(wanting=owner.wanting(window, phase, steps))
            window = (now, *window[1:-1], window[OUTSIDE] if steps else now)
        stepper = (
            owner.stepper(phase, frozenset(now.likelihoods)) if now.likelihoods else owner.steppers[phase]
        )
        messages = stepper.run(self._messages, window)
        if (
            owner.seen is not None
            and phase == owner.last
            and not now.likelihoods
            and len(owner.seen) < MOST_SEEN
        ):
            with contextlib.suppress(AttributeError, TypeError):
                if evidence.keys() <= owner.usual.keys():  # type: ignore[union-attr]
                    owner.seen[tuple(evidence.items())] = now, stepper.indices(window)  # type: ignore[union-attr]
        log_evidence = messages[0][2]
        if len(messages) > 1:
            log_evidence = np.logaddexp.reduce([each[2] for each in messages]).item() - math.log(
                len(messages)
            )
        if log_evidence == -math.inf:
            if overflown := overflow_message(now.values):
                raise EvidenceError(overflown)
            findings = listing([f"{name}={value}" for name, value in (evidence or {}).items()])
            doubt = f" (with the parameters taken {owner.draws})" * bool(owner.draws)
            raise ImpossibleEvidenceError(
                f"step {owner.columns.loop.first + steps:,} has probability zero after the earlier ones: "
                f"{findings}{doubt}"
            )
        return type(self)(owner, steps + 1, log_evidence, messages, self._messages, window)

    def _later(self, steps: int) -> Belief:
        """Once the messages repeat, whole cycles of them are skipped (Brent's method)."""
        owner, settled = self._filter, self._filter.last + len(self._window)
        belief, mark, marked, left = self, self, 0, steps
        for done in range(1, MOST_FORECAST // len(self._messages)):
            if not left:
                break
            belief, left = belief.update(), left - 1
            pairs = zip(mark._messages, belief._messages, strict=True)
            if marked > settled and all(np.array_equal(a[0], b[0]) for a, b in pairs):
                left %= done - marked
            if done >= 2 * marked:
                mark, marked = belief, done
        if left:
            raise TooLargeError(
                f"this chain has not settled after {steps - left:,} steps, so forecast fewer at a time"
            )
        return Filtered(
            owner, self._steps + steps, self._log_evidence, belief._messages, belief._before, belief._window
        )

    def marginals(self) -> dict[str, Any]:
        belief = self if self._steps else self.update()
        return belief._marginals([name for name in self._filter.variables if not belief._lacks(name)])

    def marginal(self, name: str) -> Any:
        belief, columns = self if self._steps else self.update(), self._filter.columns
        column, position = columns.place(name)
        if position not in (None, belief._steps - 1):
            raise EvidenceError(
                f"a filter holds only its latest step, {columns.name(column, belief._steps - 1)}; "
                "forecast(steps) looks ahead, and circuit.given smooths a whole series"
            )
        if reason := belief._lacks(column):
            raise EvidenceError(reason)
        return belief._marginals([column])[column]

    def _lacks(self, column: str) -> str | None:
        """Why it has no marginal."""
        owner, columns, position = self._filter, self._filter.columns, self._steps - 1
        findings = self._window[0 if columns.looped(column) else OUTSIDE]
        if column in findings.states:
            return None
        if column in columns.inputs:
            return f"{column} is an input, so it has no distribution: give it one value in an update"
        if (cause := findings.wanting.get(column)) and columns.place(cause) != (
            column,
            position if columns.looped(column) else None,
        ):
            return f"{column} depends on {cause}, which was not given; step ahead with update({{...}}) to give it"
        if column not in owner.covered:
            return f"this filter leaves {column} out; add it to compile(targets=[...])"
        if position < (first := columns.positions(column, 0).start):
            return f"{column} starts with {columns.name(column, first)}"
        carried = column in owner.carried or owner.template.state_space
        if position and not columns.looped(column) and not carried:
            return f"the filter does not carry {column}; name a few discrete ones in compile(targets=[...])"
        return None

    def _marginals(self, names: Sequence[str]) -> dict[str, Any]:
        owner, window = self._filter, self._window
        phase, weights, flat = min(self._steps - 1, owner.last), self._weights(), owner.columns.flat
        each, found = owner.steppers[phase].slice, {}
        for name in names:
            key = Lagged(name, 0 if owner.columns.looped(name) else OUTSIDE)
            if name in window[key.lag].values:
                found[name] = certain(name, window[key.lag].values[name])
            elif name in window[key.lag].states:
                shares = 1.0 * (np.arange(flat.variables[name].size) == window[key.lag].states[name])
                found[name] = Marginal(flat.variables[name], frozen(shares))
            elif key in each.outgoing:
                joint = weights @ np.array([np.exp(m) if logs else m for m, logs, _ in self._messages])
                others = tuple(axis for axis, other in enumerate(each.outgoing) if other != key)
                shares = joint.reshape(each.shape(each.outgoing)).sum(axis=others)
                found[name] = Marginal(flat.variables[name], frozen(shares / shares.sum()))
        if rest := tuple(itertools.filterfalse(found.__contains__, names)):
            stepper = owner.stepper(phase, frozenset(window[0].likelihoods), rest)
            results = np.zeros((len(weights), stepper.loop.reported))
            stepper.run(self._before, window, results)
            for name in rest:
                shares = weights[:, None] * results[:, stepper.slice.reports[name]]
                if flat.variables[name].measured:
                    row = owner.row(each.family(name), phase, window)
                    found[name] = predictive(stepper.groups, *row, shares, name, self._steps - 1 - phase)
                else:
                    found[name] = Marginal(flat.variables[name], frozen(shares.sum(axis=0)))
        return {name: found[name] for name in names}
