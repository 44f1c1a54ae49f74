"""Counting a table's equal rows, in memory that grows only with the distinct ones."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ddcompile.engine.records import number_records
from ddcompile.errors import DataError
from ddcompile.model.cases import MOST_MEMBERS, Cases, ColumnUsage
from ddcompile.model.network import Network
from ddcompile.progress import progress
from ddcompile.tables.ambiguities import refuse_totals, refuse_unused_counts
from ddcompile.tables.blocks import Block
from ddcompile.tables.cells import MISSING, MOST_CASES
from ddcompile.tables.encoding import encode, encode_counts
from ddcompile.tables.layout import Counts, match_columns, usage

_CELLS = 2**22  # Encoded at a time.
_SAMPLED = 10_000  # Groups that show whether measurements recur.
_WAITING = 2**26  # Bytes of rows that may wait to be grouped.


def group(
    blocks: Iterator[Block], network: Network, counts: Counts, most_members: int = MOST_MEMBERS
) -> tuple[Cases, int]:
    """The cases in at least one block, and the number of rows that they came from."""
    first = next(blocks)
    roles = match_columns(network, first, counts=counts)
    narrow = np.min_scalar_type(-max(variable.size for variable in roles.variables))
    total = 0
    last = first

    def ungrouped(block: Block) -> Cases:
        states, values = encode(block, roles)
        weights = encode_counts(block, roles)
        rows = np.arange(total + 1, total + 1 + len(block))
        cases = Cases(roles.columns, states.astype(narrow), weights, rows, first.file, values=values)
        members = np.arange(len(block), dtype=np.int32)
        if not weights.all():
            cases = cases.take(kept := weights > 0)
            members = np.where(kept, np.cumsum(kept, dtype=np.int32) - 1, -1)
        return replace(cases, members=members if total + len(block) <= most_members else None)

    def parts() -> Iterator[Cases]:
        nonlocal total, last
        with progress("Reading the table", 1) as advance:
            for whole in itertools.chain([first], blocks):
                last = whole if len(whole) else last
                for block in whole.split(max(_CELLS // len(roles.evidence), 2**14)):
                    yield ungrouped(block)
                    total += len(block)
                    advance(block.share)

    cases = merge(parts())
    refuse_totals(last, dict.fromkeys(roles.unexplained))
    if roles.counts is None:
        refuse_unused_counts(
            first, roles.unexplained, repeats=len(cases.counts) < total or not _measurements_recur(cases)
        )
    unused = [first.names[position] for position in roles.carried]
    return replace(cases, usage=usage(network, unused, cases.columns, cases.evidence_states)), total


def merge(parts: Iterable[Cases]) -> Cases:
    """The cases of consecutive parts of one table. A part may repeat a row, and have a narrower integer type."""
    waiting: list[Cases] = []
    size, limit = 0, _WAITING
    for part in parts:
        waiting.append(part)
        size += _size(part)
        if size > limit:
            waiting = [_regroup(waiting)]
            size = _size(waiting[0])
            limit = max(_WAITING, 2 * size)  # Doubling keeps the work linear when every row differs.
    whole = _regroup(waiting)
    counts = whole.counts.astype(np.int64)
    counts = counts if (counts == whole.counts).all() else whole.counts
    return replace(whole, evidence_states=whole.evidence_states.astype(np.int32, "C"), counts=counts)


def _measurements_recur(cases: Cases) -> bool:
    """Whether the measurements recur, as in a frequency table. Otherwise it is no sign of one that no rows agree."""
    sample = slice(_SAMPLED)
    return all(
        2 * len(np.unique(numbers[sample])) <= len(numbers[sample]) for numbers in cases.values.values()
    )


def appended(earlier: Cases, later: Cases, network: Network) -> Cases:
    """The cases of one table below another, whose columns may differ. Their `rows` count through both."""
    if earlier.steps is not None:
        from ddcompile.tables.long import continued

        return continued(earlier, later, network)
    if not earlier.columns:
        return later
    columns = tuple(dict.fromkeys((*earlier.columns, *later.columns)))
    measured = tuple({**earlier.values, **later.values})

    def widened(cases: Cases) -> Cases:
        states = np.full((len(columns), len(cases.counts)), MISSING, np.int32)
        states[[columns.index(name) for name in cases.columns]] = cases.evidence_states
        values = {name: cases.values.get(name, np.full(len(cases.counts), np.nan)) for name in measured}
        return replace(cases, columns=columns, evidence_states=states, values=values, file=None)

    whole = merge([widened(earlier), replace(widened(later), rows=later.rows + earlier.length)])
    unused = list(dict.fromkeys((*earlier.usage.unused, *later.usage.unused)))
    return replace(whole, usage=usage(network, unused, columns, whole.evidence_states))


def _size(part: Cases) -> int:
    return sum(
        array.nbytes for array in (part.evidence_states, part.counts, part.rows, *part.values.values())
    )


def _regroup(parts: Sequence[Cases]) -> Cases:
    first = parts[0]
    weights = np.concatenate([part.counts for part in parts])
    if weights.sum(dtype=float) > MOST_CASES:
        raise DataError(f"the counts add to more than {MOST_CASES:.0e}", file=first.file)
    states = np.empty((len(weights), len(first.columns)), first.evidence_states.dtype)
    np.concatenate([part.evidence_states.T for part in parts], out=states)
    values = {name: np.concatenate([part.values[name] for part in parts]) for name in first.values}
    records = states.view(np.uint8)
    if values:
        records = np.hstack([np.column_stack(list(values.values())).view(np.uint8), records])
    groups, firsts = number_records(records)
    return Cases(
        first.columns,
        states.take(firsts, axis=0).T,
        np.bincount(groups, weights, len(firsts)),
        np.concatenate([part.rows for part in parts])[firsts],
        first.file,
        functools.reduce(ColumnUsage.merged, (part.usage for part in parts)),
        {name: numbers[firsts] for name, numbers in values.items()},
        _members(parts, groups, len(firsts)),
    )


def _members(parts: Sequence[Cases], groups: np.ndarray, count: int) -> np.ndarray | None:
    """Each row's group among `count`, where `groups` has the new number of each group of each part in turn."""
    known = [part.members for part in parts if part.members is not None]
    if len(known) < len(parts) or sum(map(len, known)) > MOST_MEMBERS:
        return None
    groups = groups.astype(np.min_scalar_type(-count - 1))
    renumberings = np.split(groups, np.cumsum([len(part.counts) for part in parts[:-1]], dtype=int))
    uncounted = np.array([-1], groups.dtype)
    # Groups are numbered as they appear, so a part with as many rows as groups has one row in each, in order.
    pairs = zip(renumberings, known, strict=True)
    return np.concatenate(
        [new if len(new) == len(old) else np.append(new, uncounted)[old] for new, old in pairs]
    )
