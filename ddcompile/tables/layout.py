"""A table's columns, sorted by their use."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddcompile.errors import DataError, listing, suggestion
from ddcompile.model.cases import Cases, ColumnUsage
from ddcompile.model.network import Network
from ddcompile.model.variables import Matcher, Variable
from ddcompile.tables import ambiguities
from ddcompile.tables.blocks import Block
from ddcompile.tables.dataset import dataset, refuse_long, unpack
from ddcompile.tables.schema import Schema


@dataclass(frozen=True)
class IfPresent:
    """The name of a column of counts, cases or steps that a table may also lack."""

    name: str


Counts = str | IfPresent | None


def keyed(table: Any, earlier: Cases | None) -> Any:
    """A table with the columns of cases and steps that an earlier one had, where it has them and names no others."""
    keys = earlier and earlier.steps and earlier.steps.keys
    if not keys or isinstance(table, Cases):
        return table
    options = unpack(table)[1]
    names = {"case": keys.case, "step": keys.step}
    taken = {str(name) for name in (options.case, options.step) if name is not None}
    lacking = (role for role in names if getattr(options, role) is None and names[role] not in taken)
    return dataset(table, **{role: IfPresent(name) for role in lacking if (name := names[role])})  # type: ignore[arg-type]


@dataclass(frozen=True)
class ColumnRoles:
    """Positions of a table's columns: the evidence on `variables`, those carried along, the counts, case and step.

    `unexplained` are the carried ones that the data set does not mention.
    """

    variables: tuple[Variable, ...]
    evidence: tuple[int, ...]
    carried: tuple[int, ...]
    counts: int | None
    unexplained: tuple[int, ...]
    case: int | None = None
    step: int | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(variable.name for variable in self.variables)


def match_columns(
    network: Network, block: Block, targets: Collection[str] = (), counts: Counts = None, long: bool = False
) -> ColumnRoles:
    """A column of one of the `targets` is carried, never evidence. A level of an index is not carried."""
    schema, names, file = Schema(network, block.options, targets), block.names, block.file
    if not long:
        refuse_long(block.options, file)

    def place(name: Any, purpose: str) -> int | None:
        if isinstance(name, IfPresent):
            name = None if Matcher(names).find(name.name) is None else name.name
        return None if name is None else column_position(names, name, file, purpose)

    case = place(block.options.case, " of cases")
    step = place(block.options.step, " of steps")
    counted = place(counts, " of counts")
    declared = {column_position(names, column, file) for column in block.options.columns}
    matched = schema.assign(names, file, counted, block.levels)
    others = set(range(len(names))) - {counted, *matched.values()}
    unexplained = tuple(sorted(others - declared - {case, step}))
    strange = [str(names[position]) for position in unexplained]
    if long:
        ambiguities.refuse_wide(schema, strange, file)
    ambiguities.refuse_garbled(schema, strange, matched, file)
    ambiguities.refuse_near_misses(schema, strange, matched, file)
    if not matched:
        shown = listing([f"{name!r:.40}" for name in names]) or "none"
        raise DataError(
            f"no column is named after a variable: the columns are {shown}, and the variables are "
            f"{listing(network.names)}; {'the file needs a header row of names, or ' if file else ''}"
            "say which is which with ddc.dataset(columns=) or --column",
            file=file,
        )
    others.update(matched.pop(name) for name in targets if name in matched)
    for name, position in matched.items():
        if position not in declared:
            ambiguities.refuse_lost_state(network.variables[name], block, position)
    variables = tuple(network.variables[name] for name in matched)
    carried = tuple(position for position in sorted(others) if position < len(names) - block.levels)
    return ColumnRoles(variables, tuple(matched.values()), carried, counted, unexplained, case, step)


def column_position(names: Sequence[Any], wanted: Any, file: str | None, purpose: str = "") -> int:
    position = Matcher(names).find(wanted)
    if position is None:
        raise DataError(f"there is no column {wanted!r}{purpose}{suggestion(wanted, names)}", file=file)
    if list(names).count(names[position]) > 1:
        raise DataError(f"two columns{purpose} have this name", column=str(wanted), file=file)
    return position


def usage(
    network: Network, unused: Sequence[Any], columns: Sequence[str], evidence_states: np.ndarray
) -> ColumnUsage:
    """For evidence on `columns`, whose `evidence_states` have axes (column, row)."""
    observed = {
        name for name, top in zip(columns, evidence_states.max(axis=1, initial=-1), strict=True) if top >= 0
    }
    return ColumnUsage(tuple(map(str, unused)), tuple(name for name in network.names if name not in observed))
