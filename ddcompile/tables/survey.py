"""The variables of a table that has no model yet: which columns they are, and their states or bins."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ddcompile.engine.records import equal_rows
from ddcompile.errors import DataError, listing, suggestion
from ddcompile.model.cases import Cases
from ddcompile.model.network import Network
from ddcompile.model.variables import Matcher, Variable
from ddcompile.tables import binning, cells, partitions
from ddcompile.tables.ambiguities import refuse_stray_rows, refuse_totals, refuse_unused_counts
from ddcompile.tables.blocks import Block
from ddcompile.tables.columns import ColumnValues
from ddcompile.tables.dataset import Dataset, refuse_long, unpack
from ddcompile.tables.encoding import encode_counts
from ddcompile.tables.grouping import merge
from ddcompile.tables.layout import ColumnRoles, column_position
from ddcompile.tables.reading import read_blocks


@dataclass(frozen=True, eq=False)
class Survey:
    """`states` (int16; axes: variable, row) has -1 for a missing cell. Without `weights`, each row is one case.

    `left_out` says of each other column why it is no variable.
    """

    variables: tuple[Variable, ...]
    states: np.ndarray
    weights: np.ndarray | None
    left_out: Mapping[str, str]
    file: str | None

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(variable.name for variable in self.variables)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array([variable.size for variable in self.variables], np.int64)

    @property
    def cases(self) -> float:
        return self.states.shape[1] if self.weights is None else float(self.weights.sum())

    def with_first(self, variable: Variable, states: np.ndarray) -> Survey:
        """With one more variable, before the others."""
        both = np.vstack([states, self.states], dtype=np.int16)
        return replace(self, variables=(variable, *self.variables), states=both)

    def grouped(self) -> Cases:
        """With equal rows counted together."""
        weights = np.ones(self.states.shape[1]) if self.weights is None else self.weights
        return merge([Cases(self.names, self.states, weights, np.arange(len(weights)) + 1, self.file)])

    @property
    def notes(self) -> list[str]:
        reasons: dict[str, list[str]] = {}
        for name, reason in self.left_out.items():
            reasons.setdefault(reason, []).append(repr(name))
        notes = [f"Left out as {reason}: {listing(names, 30)}" for reason, names in reasons.items()]
        # Aa and AA are two genotypes, and Yes and YES are a slip. Only the user can tell.
        alike = [repr(v.name) for v in self.variables if len({str(s).casefold() for s in v.states}) < v.size]
        return notes + [
            f"States that differ only in letter case were kept apart: {listing(alike, 30)}"
        ] * bool(alike)

    @cached_property
    def _matcher(self) -> Matcher[str]:
        return Matcher([*self.names, *self.left_out])

    def is_left_out(self, name: object) -> bool:
        return (self._matcher.find(name) or 0) >= len(self.names)

    def position(self, name: object) -> int:
        """That of the variable that a user named."""
        known = [*self.names, *self.left_out]
        if (position := self._matcher.find(name)) is None:
            raise DataError(f"there is no column {name!r}{suggestion(name, known)}", file=self.file)
        if position >= len(self.names):
            reason = self.left_out[known[position]]
            raise DataError(f"this cannot be a variable: it is {reason}", None, known[position], self.file)
        return position


def survey(
    table: Any,
    counts: str | None = None,
    bins: Any = None,
    needed: Iterable[object] = (),
    features: bool = False,
) -> Survey:
    """`bins` is for all numeric columns, or maps some to their own. The `needed` never count as IDs or free text.

    Whoever chose a classifier's `features` meant them, so only a name marks their numbers as an ID. None need be left.
    """
    source, options = unpack(table)
    refuse_long(options)
    source = source.compute() if partitions.is_frame(table) else source
    blocks = list(read_blocks(Dataset(source, replace(options, columns={})), Network({}, {})))
    first = blocks[0]
    counted = None if counts is None else column_position(first.names, counts, first.file, " of counts")
    renamed = {column_position(first.names, old, first.file): new for old, new in options.columns.items()}
    names = {
        position: str(name).strip() if position in renamed else cells.unquoted(str(name))
        for position, name in (dict(enumerate(first.names)) | renamed).items()
        if name is not None and position != counted
    }
    weights = None
    if counted is not None or first.weights is not None:
        weights = np.concatenate(
            [encode_counts(block, ColumnRoles((), (), (), counted, ())) for block in blocks]
        )
    if not (sum(map(len, blocks)) if weights is None else weights.sum()):
        raise DataError("the table has no cases", file=first.file)

    positions, labels = list(names), list(names.values())
    chosen = {
        positions[column_position(labels, name, first.file, " to bin")]: binning.checked_bins(each, str(name))
        for name, each in (bins.items() if isinstance(bins, Mapping) else ())
    }
    usual = None if isinstance(bins, Mapping) else binning.checked_bins(bins, None)
    matcher = Matcher(labels)
    insisted = {*renamed, *chosen, *(p for name in needed if (p := _find(matcher, names, name)) is not None)}
    found: dict[int, Variable] = {}
    left_out, lines, headless = {}, [], 0
    for position, name in names.items():
        column = ColumnValues(blocks, position, name, weights)
        headless += column.holds_its_name()
        variable = column.variable(chosen, usual, position in insisted, features)
        if isinstance(variable, str):
            left_out[name] = variable
        else:
            found[position] = variable
            lines.append(column.encoded(variable))
    if first.file and 2 * headless > len(names):
        raise DataError(
            "the first row looks like a case, or recurs below; the file needs one header row of names",
            file=first.file,
        )
    variables = tuple(found.values())
    states = np.array(lines, np.int16).reshape(len(lines), sum(map(len, blocks)))
    result = Survey(variables, states, weights, left_out, first.file)
    if len(set(result.names)) < len(variables):
        twice = max(result.names, key=result.names.count)
        raise DataError("two columns have this name", column=twice, file=first.file)
    if not (variables or features):
        raise DataError(". ".join(["no column can be a variable", *result.notes]), file=first.file)
    if not features:  # A classifier's rows each have a class, so none is a total.
        refuse_totals(
            blocks[-1], {at: names[at] if at in found else None for at in names if at not in renamed}
        )
    if first.file and renamed.keys().isdisjoint(found):
        refuse_stray_rows(blocks, found, states)
    if weights is None:
        _refuse_frequencies(first, dict(zip(found, lines, strict=True)), insisted)
        return result
    states, weights = result.states[:, weights > 0], weights[weights > 0]
    return replace(
        result, states=np.ascontiguousarray(states), weights=weights if (weights != 1).any() else None
    )


def _find(matcher: Matcher[str], names: Mapping[int, str], name: object) -> int | None:
    found = matcher.find(name)
    return None if found is None else list(names)[found]


def _refuse_frequencies(block: Block, lines: Mapping[int, np.ndarray], insisted: Collection[int]) -> None:
    """In a frequency table, the other columns run through many of their combinations, each once."""
    for position in {0, len(block.names) - block.levels - 1}.difference(insisted):
        others = [line for other, line in lines.items() if other != position]
        if 0 < len(others) < 20 and math.prod(int(line.max()) + 1 for line in others) <= 4 * len(others[0]):
            groups = len(equal_rows(np.stack(others, axis=1))[1])
            if groups == len(others[0]):
                refuse_unused_counts(block, [position], repeats=False)
