"""A data set's sufficient statistics: the counts of its complete families, and the rows that leave a family open.

A *family* is a CPT's child with its parents. It is *open* in a case that misses one of their values.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddcompile.compiler.factors import NONE, Sum
from ddcompile.data.space import ParameterSpace, weighted_sum
from ddcompile.errors import DataError
from ddcompile.model.cases import Cases


class SufficientStatistics(NamedTuple):
    """`counts` is by slot, and `log_constant` is the weight of the complete families without one.

    `used` marks the factors that bear on some case, and `open` those that miss a value there. `seen` marks the
    variables that some case gives.
    """

    cases: float
    counts: np.ndarray
    log_constant: float
    used: np.ndarray
    open: np.ndarray
    seen: np.ndarray

    def merged(self, other: SufficientStatistics) -> SufficientStatistics:
        return SufficientStatistics(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))  # type: ignore[operator]

    def log_likelihood(self, slots: np.ndarray) -> np.ndarray:
        """That of the complete families, for logarithms with axes (chain, slot)."""
        return weighted_sum(self.counts, slots) + self.log_constant

    def latent(self, space: ParameterSpace) -> list[int]:
        """The variables that matter to the data and are never seen."""
        scopes = (space.graph.factors[factor].scope for factor in np.flatnonzero(self.open))
        return sorted({variable for scope in scopes for variable in scope if not self.seen[variable]})


class IncompleteRows(NamedTuple):
    """The groups of cases with an open family.

    `evidence_states` has axes (variable, group), and `open` (factor, group). `groups` are their numbers among all.
    """

    evidence_states: np.ndarray
    open: np.ndarray
    counts: np.ndarray
    rows: np.ndarray
    file: str | None
    groups: np.ndarray

    @staticmethod
    def joined(parts: Sequence[IncompleteRows]) -> IncompleteRows:
        def whole(field: str) -> Any:
            return np.concatenate([getattr(part, field) for part in parts], axis=-1)

        fields = ("evidence_states", "open", "counts", "rows", "groups")
        return parts[0]._replace(**{field: whole(field) for field in fields})


def impossible(row: int, file: str | None, detail: str = "") -> DataError:
    return DataError(
        f"the model gives this row probability zero, whatever its parameters{detail}", row, None, file
    )


def _bearing(space: ParameterSpace, needed: np.ndarray) -> np.ndarray:
    """Which factors are not barren, with axes (factor, group). `needed` marks the observed, and gains ancestors."""
    bearing = np.ones((len(space.graph.factors), needed.shape[1]), bool)
    absorbed = np.zeros_like(needed)
    for variable, (members, groups) in space.integrals.items():
        needed[variable, groups] = absorbed[np.array(members)[:, None], groups] = True
    for number in space.children_first:
        factor = space.graph.factors[number]
        if factor.child != NONE:
            bearing[number] = needed[factor.child] & ~absorbed[factor.child]
        for variable in factor.scope:
            needed[variable] |= bearing[number]
    return bearing


def sufficient_statistics(
    space: ParameterSpace,
    cases: Cases,
    contexts: Mapping[int, np.ndarray] | None = None,
    bearing: np.ndarray | None = None,
) -> tuple[SufficientStatistics, IncompleteRows]:
    """An unobserved variable with no observed descendant is dropped from its case, with its table.

    For a long table's windows, the caller says which `contexts` are theirs, and which factors are `bearing` on each.
    """
    graph, groups = space.graph, len(cases.counts)
    evidence_states = [np.broadcast_to(np.int32(-(size > 1)), groups) for size in graph.sizes]
    needed = np.zeros((len(evidence_states), groups), bool)
    for column, states in zip(cases.columns, cases.evidence_states, strict=True):
        variable = space.lowered.numbers[column]
        needed[variable] = states >= 0
        evidence_states[variable] = states if graph.sizes[variable] > 1 else evidence_states[variable]
    for variable, states in (space.contexts if contexts is None else contexts).items():
        evidence_states[variable] = states
    known = np.array([states >= 0 for states in evidence_states]).reshape(needed.shape)

    bearing = _bearing(space, needed) if bearing is None else bearing
    is_open = np.empty_like(bearing)
    for number, factor in enumerate(graph.factors):
        complete = known[list(factor.scope)].all(axis=0) & (not isinstance(factor, Sum))
        is_open[number] = bearing[number] & ~complete

    counts, log_constant, weights = np.zeros(space.width), 0.0, cases.counts.astype(float)
    faults = []
    for number, factor in enumerate(graph.factors):
        if not (counted := bearing[number] & ~is_open[number]).any():
            continue
        entries = np.zeros(groups, np.intp)
        for variable in factor.scope:
            entries *= graph.sizes[variable]
            entries += evidence_states[variable]
        size = graph.entries(factor.scope)
        entries = entries if counted.all() else np.where(counted, entries, size)
        found = np.bincount(entries, weights, size + 1)[:size]
        met = np.flatnonzero(found)  # A large table has many more entries than the data has rows.
        found = found[met]
        assert not isinstance(factor, Sum)
        logs = factor._replace(values=factor.values.flat[met]).logs()
        if number in space.uncertain:
            sources = space.uncertain[number][met]
            np.add.at(counts, sources[sources >= 0], found[sources >= 0])
            logs = np.where(sources < 0, logs, np.where(space.floors[sources] > -np.inf, 0, -np.inf))
        log_constant += (log_weight := float(weighted_sum(found, logs)))
        if log_weight == -math.inf:
            faults.append((int(cases.rows[np.isin(entries, met[logs == -np.inf])].min()), factor.source))
    if faults:
        row, source = min(faults)
        raise impossible(row, cases.file, f" (see {source})" if source in space.declared.variables else "")

    kept = np.flatnonzero(is_open.any(axis=0))
    open_states = np.array([states[kept] for states in evidence_states], np.int32).reshape(
        len(evidence_states), len(kept)
    )
    open_counts = cases.counts[kept]
    # If only complete rows have fractional weights, the incomplete ones can still be split.
    if not (open_counts % 1).any():
        open_counts = open_counts.astype(np.int64)
    incomplete = IncompleteRows(
        open_states, is_open.take(kept, axis=1), open_counts, cases.rows[kept], cases.file, kept
    )
    marks = (np.asarray(flags.any(axis=1)) for flags in (bearing, incomplete.open, known))
    return SufficientStatistics(cases.counts.sum().item(), counts, log_constant, *marks), incomplete
