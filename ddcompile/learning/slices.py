"""The E-step on long hidden chains, which runs the slice's program over the steps in place of a data circuit.

A circuit has a node for every state of every step, and logarithms once a case is long. The program has neither, but
costs more to call and shares nothing among cases. `slots` and counts have axes (chain, slot), as in `data.flows`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ddcompile.data.flows import CircuitFlows
from ddcompile.data.integrals import integrates_steps
from ddcompile.data.long import LongEStep
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import DataError
from ddcompile.model.cases import Cases
from ddcompile.model.statements import Table
from ddcompile.numerics import TINY
from ddcompile.sequences.chain import Chain
from ddcompile.sequences.counts import entry_counts

# Work, in about nanoseconds.
CALL_WORK = 500_000  # Python's, for one pass of the program
STEP_WORK = 20
TERM_WORK = 0.6  # an entry of a CPT at one step, in the program
CIRCUIT_TERM_WORK = 15  # and in a circuit

FEWEST_SAMPLED = 2**14  # steps on which starts are compared: about fifty for each entry of ten states' rows
SAMPLED_SHARE = 1 / 64  # of the steps, so that sixteen starts cost a quarter of one pass over all
STRETCH = 512  # steps that are sampled together from a longer case


class _Lookup(NamedTuple):
    """A CPT's flat entries are these `sources` or, where those are -1, `constants`.

    With measurements, `entries` says which each step reads, with axes (state of the free parents, state, use).
    """

    sources: np.ndarray
    constants: np.ndarray
    shape: tuple[int, ...]
    entries: np.ndarray | None = None


class SliceFlows:
    """It stands in for `CircuitFlows`. The caller brings the tables of the `skipped` variables of the space."""

    def __init__(self, estep: SliceEStep, skipped: Collection[str] = ()) -> None:
        self.estep, space = estep, estep.space
        self.chain = chain = Chain(space.declared, estep.cases, space.memory)
        self.work = estep.slice_work
        self._lookups: dict[str, _Lookup] = {}
        self.skipped: dict[str, str] = {}  # each one's name in the chain, and in the space
        for phase, families in enumerate(chain.template.families):
            for family in families:
                table = family.statement
                name = chain.template.name(family.child, min(phase, len(estep.windows) - 1))
                if not isinstance(table, Table):
                    continue
                factor = space.lowered.tables[name]
                if not chain.network.reads_measurements(table):
                    self._lookups[family.name] = _Lookup(*self._entries(factor), table.numbers.shape)
                elif family.name in chain.uses and name in skipped:
                    self.skipped[family.name] = name
                elif family.name in chain.uses:
                    self._lookups[family.name] = self._by_context(factor, name, family.name, phase)

    def _entries(self, factor: int) -> tuple[np.ndarray, np.ndarray]:
        constants = self.estep.space.constants(factor)
        return self.estep.space.uncertain.get(factor, np.full(len(constants), -1)), constants

    def _by_context(self, factor: int, name: str, used: str, phase: int) -> _Lookup:
        """One more entry, which is uniform, serves the steps that lack a measurement."""
        estep, readings = self.estep, self.chain.readings
        space, table = estep.space, estep.space.network.conditionals[name]
        assert isinstance(table, Table)
        scope, size = space.graph.factors[factor].scope, table.numbers.shape[-1]
        rows = self.chain.uses[used].configurations.T
        sources, constants = self._entries(factor)
        entries = np.full((len(rows), size, rows.shape[1]), len(sources))
        if scope[0] in space.contexts:
            contexts = np.zeros(readings.size, np.intp)
            contexts[estep.windows[estep.ground.factor_steps[factor]].steps] = space.contexts[scope[0]]
            lines = contexts if readings.repeats(phase) else contexts[readings.positions(phase)]
            for variable in scope[1:-1]:
                axis = table.parents.index(space.graph.names[variable])
                stride = math.prod(table.numbers.shape[axis + 1 : -1])
                lines = lines * space.graph.sizes[variable] + rows // stride % space.graph.sizes[variable]
            lines = np.broadcast_to(lines, rows.shape)[:, None] * size + np.arange(size)[:, None]
            entries = np.where(rows[:, None] < 0, entries, lines)
        return _Lookup(np.append(sources, -1), np.append(constants, -math.log(size)), entries.shape, entries)

    def tables(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        """The chain's CPTs, at one line of slots."""
        found = {}
        for name, (sources, constants, shape, entries) in self._lookups.items():
            logs = np.where(sources < 0, constants, slots[sources])
            if entries is None:
                found[name] = np.maximum(np.exp(logs), TINY * (logs > -np.inf)).reshape(shape)
            else:
                found[name] = logs.take(entries).transpose(2, 0, 1)
        return found

    def slot_counts(self, counts: Mapping[str, np.ndarray]) -> np.ndarray:
        """The counts of some CPTs' entries, added up by slot."""
        width = self.estep.space.width
        found = np.zeros(width + 1)
        for name in self._lookups.keys() & counts.keys():
            sources, _, _, entries = self._lookups[name]
            flat = counts[name].ravel() if entries is None else counts[name].transpose(1, 2, 0).ravel()
            if entries is not None:
                flat = np.bincount(entries.ravel(), flat, len(sources))
            found += np.bincount(sources + 1, flat, width + 1)
        return found[1:]

    def first_impossible(self, slots: np.ndarray) -> int | None:
        flat = {name: np.zeros((*self.chain.uses[name].configurations.shape, 1)) for name in self.skipped}
        failed = self.chain.log_steps(self.tables(slots[0]) | flat) == -np.inf
        return int(self.estep.ground.data.rows[failed.argmax()]) if failed.any() else None

    def complete(
        self, slots: np.ndarray, random: np.random.Generator | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each chain's log likelihood and counts. As in the circuit, they are those of the open families alone."""
        estep = self.estep
        if random is not None and (estep.cases.counts != 1).any():  # The program draws one path for a case.
            return self._flows.complete(slots, random)
        likelihoods, counts = np.empty(len(slots)), np.empty(slots.shape)
        for line, values in enumerate(slots):
            logs, found = entry_counts(self.chain, self.tables(values), random)
            likelihoods[line], counts[line] = logs @ estep.cases.counts, self.slot_counts(found)
        known = estep.statistics
        complete = known.log_likelihood(slots)
        return likelihoods - np.where(complete > -np.inf, complete, 0), np.maximum(counts - known.counts, 0)

    @cached_property
    def _flows(self) -> CircuitFlows:
        return LongEStep._completer(self.estep)


class SliceEStep(LongEStep):
    """It takes the cheaper of the circuit and the program.

    The variables that are `sketched` have three values in place of their own, and so few slots. Only the labels'
    symmetries can be read from those, and whoever asks for this brings their densities.
    """

    def __init__(
        self, space: ParameterSpace, cases: Cases, device: str, sketched: Collection[str] = ()
    ) -> None:
        self.sketched = sketched
        super().__init__(space, cases, device)

    def whole(self) -> SliceEStep:
        """The same E-step with no variable sketched."""
        return SliceEStep(self.space, self.cases, self.device) if self.sketched else self

    def _bound(self, space: ParameterSpace) -> ParameterSpace:
        def sketch(values: np.ndarray) -> np.ndarray:
            if not len(known := values[~np.isnan(values)]):
                return values
            return 0 * values + np.resize(known.mean() + known.std() * np.arange(-1, 2), len(values))

        sets = [
            replace(
                cases, values={n: sketch(v) if n in self.sketched else v for n, v in cases.values.items()}
            )
            for cases, _ in self.windows
        ]
        return ParameterSpace(space.declared, space.memory, None, sets)

    @cached_property
    def _terms(self) -> tuple[float, float]:
        """The entries that the open families leave to be summed: at the steps where they are open, and at all."""
        graph, incomplete = self.space.graph, self.incomplete
        some = every = 0.0
        for factor in np.flatnonzero(self.statistics.open).tolist():
            marks = incomplete.open[factor]
            scope = graph.factors[factor].scope
            entries = min(
                graph.entries(v for v in scope if (incomplete.evidence_states[v] < 0)[marks].any()), 1e100
            )
            some += entries * np.count_nonzero(marks)
            every += entries * len(self.windows[self.ground.factor_steps[factor]].steps)
        return some, every

    @property
    def slice_work(self) -> float:
        return CALL_WORK + STEP_WORK * len(self.ground.data.ages) + TERM_WORK * self._terms[1]

    def _completer(self) -> CircuitFlows | SliceFlows:  # type: ignore[override]
        # Only the circuit has slots for the densities of hidden groups.
        if integrates_steps(self.space.declared, self.cases):
            return super()._completer()
        graph = self.space.graph
        linked = any(
            self.ground.lag(factor, variable) > 0
            for factor in np.flatnonzero(self.statistics.open).tolist()
            for variable in graph.factors[factor].scope
        )
        if (
            self.sketched
            or (linked and self.slice_work < CIRCUIT_TERM_WORK * self._terms[0])
            or not self.circuit
        ):
            return SliceFlows(self, self.sketched)
        return super()._completer()

    def _impossible(self, row: int) -> DataError:
        if self.sketched or "circuit" not in vars(self) or not self.circuit:  # The program found it.
            return self._impossible_step(row)
        return super()._impossible(row)

    def sample(self, random: np.random.Generator) -> SliceEStep | None:
        """A small part of a large table, on which to compare rival starts. Stretches of a long case count as cases."""
        steps = self.ground.data
        total = len(steps.ages)
        if 4 * (wanted := max(FEWEST_SAMPLED, SAMPLED_SHARE * total)) > total:
            return None
        firsts = np.flatnonzero(steps.ages % STRETCH == 0)
        count = math.ceil(len(firsts) * wanted / total)
        firsts = firsts[((np.arange(count) + random.random(count)) * len(firsts) / count).astype(np.intp)]
        firsts = np.unique(firsts)
        owners = steps.owners[firsts]
        part = steps.part(firsts, np.minimum(steps.starts[owners + 1] - firsts, STRETCH))
        cases = replace(replace(self.cases, steps=None).take(owners), steps=part)
        try:
            sample = SliceEStep(self.space, cases, self.device, self.sketched)
            sample.refuse_impossible()
        except DataError:  # A case cannot begin as that stretch does.
            return None
        return sample
