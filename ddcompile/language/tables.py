"""Rows with wildcards to dense tables.

A *configuration* is the C-order position of one state for each parent, or for each variable of a factor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import numpy as np

from ddcompile.errors import Location, listing
from ddcompile.families.named import ARGUMENTS, state_probabilities
from ddcompile.language import syntax
from ddcompile.language.algebra import blame
from ddcompile.language.functions import keywords
from ddcompile.language.names import NeedsStates, describe
from ddcompile.language.resolver import Resolver
from ddcompile.language.rows import UNIFORM, WrittenPrior, check_length, list_entries, resolve_row
from ddcompile.language.source import ENTRIES, UNCERTAIN_ENTRIES, LimitError
from ddcompile.language.syntax import Node
from ddcompile.model.checks import MOST_AXES, check_table_size, rescale_rows
from ddcompile.model.expressions import (
    ONE,
    ZERO,
    Expression,
    Is,
    Operation,
    components_of,
    evaluate,
    variables_of,
)
from ddcompile.model.linear import summed
from ddcompile.model.readonly import frozen
from ddcompile.model.rows import expressions_of
from ddcompile.model.statements import FormulaRow, Named, Row
from ddcompile.model.variables import Variable
from ddcompile.numerics import grouped_positions

Result = TypeVar("Result")


@dataclass(slots=True)
class TableDraft:
    """A table apart from its variables' names, so that the passes of a loop can share it.

    `numbers` has axes (*parents, child). `uncertain` holds each row that depends on parameters or measurements, with
    its place and the configurations that it covers.
    """

    numbers: np.ndarray
    uncertain: list[tuple[Row | WrittenPrior, int, np.ndarray]] = field(default_factory=list)
    # The positions and pseudo-counts of its inline rows, once they are asked for.
    dirichlets: tuple[np.ndarray, np.ndarray] | None = None


class _TableReader:
    """The configurations of some variables, and which row owns each."""

    def __init__(
        self, resolver: Resolver, axes: Sequence[Variable], child: Sequence[Variable], at: int
    ) -> None:
        self.resolver = resolver
        self.source = resolver.names.source
        self.axes = axes
        self.at = at
        self.names = [variable.name for variable in axes]
        self.shape = tuple([variable.size for variable in axes])
        self.size = math.prod(self.shape)
        scope = [*axes, *child]
        if len(scope) > MOST_AXES and any(variable.measured for variable in axes):
            raise LimitError(f"{len(axes)} parents pass the limit of {MOST_AXES - 1}", self.source.locate(at))
        entries = check_table_size([v.name for v in scope], [v.size for v in scope], self.source.locate(at))
        self.source.spend(ENTRIES, entries, at)

    def positions(self, name: str, configurations: np.ndarray) -> np.ndarray:
        axis = self.names.index(name)
        return configurations // math.prod(self.shape[axis + 1 :]) % self.shape[axis]

    def describe(self, configuration: int) -> str:
        positions = np.unravel_index(configuration, self.shape)
        states = {v.name: v.states[i] for v, i in zip(self.axes, positions, strict=True) if v.states}
        return describe(list(states), list(states.values()))

    def when(self, configuration: int) -> str:
        return f" when {shown}" if (shown := self.describe(configuration)) else ""

    def owners(self, rows: Sequence[syntax.Row]) -> np.ndarray:
        """For each configuration, the first row that matches it."""
        owners = np.full(self.shape, len(rows), dtype=np.int32)
        cells = [self._cells(row) for row in rows]
        for number in range(len(rows) - 1, -1, -1):
            owners[cells[number]] = number
        owners = owners.reshape(-1)
        *counts, missing = np.bincount(owners, minlength=len(rows) + 1).tolist()
        if 0 in counts:
            raise self.source.error(
                "this row can never match: earlier rows cover it", rows[counts.index(0)].at
            )
        if missing:
            others = f" and {missing - 1:,} more" if missing > 1 else ""
            message = f"no row covers {self.describe(int(owners.argmax()))}{others}; _ matches any state"
            raise self.source.error(message, self.at)
        return owners

    def _cells(self, row: syntax.Row) -> tuple[int | slice, ...]:
        if row.keys is None:
            return ()
        written = row.keys
        if len(written) != len(self.axes):
            keyed = [variable.name for variable in self.axes if not variable.measured]
            if len(written) == len(keyed):  # The _ of a measured parent may be left out.
                by_name = dict(zip(keyed, written, strict=True))
                return self._cells(
                    syntax.Row(row.at, [by_name.get(name) for name in self.names], row.content)
                )
            if not self.axes:
                raise self.source.error(
                    "with no parents there is one row, written with no key or braces", row.at
                )
            message = (
                f"this row has {len(row.keys)} keys, but needs one for each of {listing(keyed or self.names)}"
            )
            raise self.source.error(message, row.at)
        keys = zip(self.axes, written, strict=True)
        return tuple([slice(None) if k is None else self.resolver.state(v, k.value, k.at) for v, k in keys])

    def resolved(
        self,
        resolve: Callable[[Resolver], Result],
        configurations: np.ndarray,
        chosen: dict[str, int] | None = None,
    ) -> Iterator[tuple[Result, np.ndarray]]:
        """Resolves something for all these configurations at once, or else for each state of a parent in turn."""
        chosen = chosen or {}
        try:
            result = resolve(
                Resolver(self.resolver.names, self.resolver.scope, dict.fromkeys(self.names) | chosen)
            )
        except NeedsStates as needs:
            parent = needs.variable
        else:
            yield result, configurations
            return
        for state, part in grouped_positions(self.positions(parent, configurations)):
            yield from self.resolved(resolve, configurations[part], chosen | {parent: state})

    def is_open(self, expressions: Sequence[Expression]) -> bool:
        """Whether the parents' states leave these undecided."""
        variables = self.resolver.names.variables
        return bool(components_of(*expressions)) or any(
            variables[n].measured for n in variables_of(*expressions)
        )

    def evaluate(self, expressions: Sequence[Expression], configurations: np.ndarray) -> np.ndarray:
        """Axes: configuration (just one if the expressions are constants), expression."""
        variables = self.resolver.names.variables
        given = {name: self.positions(name, configurations) for name in variables_of(*expressions)}
        values = np.empty((len(configurations) if given else 1, len(expressions)))
        for column, expression in enumerate(expressions):
            values[:, column] = evaluate(expression, variables, given)
        for row, column in np.argwhere(np.isnan(values))[:1]:
            point = {name: positions[row] for name, positions in given.items()}
            raise blame(expressions[column], variables, point, self.when(configurations[row]))
        return values


def _whole_table(table: _TableReader, rows: Sequence[syntax.Row], width: int) -> tuple[list[str], int] | None:
    """The printed numbers of `table([...])` and their place, if that is what the body is."""
    call = rows[0].content
    if rows[0].keys is not None or not isinstance(call, syntax.Call) or call.name != "table":
        return None
    keywords(table.resolver, call, ())
    if len(call.arguments) != 1 or not isinstance(numbers := call.arguments[0], syntax.Numbers):
        raise table.source.error("table takes one list of plain numbers, with no comments in it", call.at)
    printed = numbers.printed()
    if len(printed) != table.size * width:
        raise table.source.error(
            f"this table has {len(printed):,} numbers, but needs {table.size * width:,}", numbers.at
        )
    return printed, numbers.at


def conditional_table(
    resolver: Resolver, child: Variable, parents: Sequence[Variable], rows: Sequence[syntax.Row], at: int
) -> TableDraft:
    table = _TableReader(resolver, parents, [child], at)
    source, width = table.source, child.size
    draft = TableDraft(np.empty(0))
    if not child.measured and (whole := _whole_table(table, rows, width)) is not None:
        printed, start = whole

        def whole_row(row: int) -> tuple[str, Sequence[str], Location]:
            return f"the row{table.when(row)}", printed[row * width : (row + 1) * width], source.locate(start)

        draft.numbers = rescale_rows(np.array(printed, dtype=float).reshape(-1, width), whole_row)
    else:
        owners = table.owners(rows)
        plain = {
            n: row.content.printed() for n, row in enumerate(rows) if isinstance(row.content, syntax.Numbers)
        }
        for number, printed in plain.items():
            check_length(resolver, len(printed), child, rows[number].content.at)

        def plain_row(row: int) -> tuple[str, Sequence[str], Location]:
            number = list(plain)[row]
            return "this row", plain[number], source.locate(rows[number].content.at)

        values = [list(map(float, printed)) for printed in plain.values()]
        stacked = np.array(values).reshape(-1, width)
        # Most rows add to one exactly, and on a small table NumPy takes far longer to see that.
        if not all(abs(sum(row) - 1) < 3e-16 and min(row) >= 0 for row in values):
            stacked = rescale_rows(stacked, plain_row)
        if len(plain) == len(rows):
            draft.numbers = stacked[owners]
        else:
            by_row = np.full((len(rows), width), np.nan)
            by_row[list(plain)] = stacked
            draft.numbers = by_row[owners]
            rest = np.flatnonzero(np.isnan(draft.numbers[:, 0]))
            for number, part in grouped_positions(owners[rest]):
                _fill(table, draft, child, rows[number].content, rest[part])
    draft.numbers = frozen(draft.numbers.reshape(*table.shape, width))
    return draft


def _fill(
    table: _TableReader, draft: TableDraft, child: Variable, node: Node, configurations: np.ndarray
) -> None:
    """Fills in a row that is more than a list of numbers."""

    def resolve(inside: Resolver) -> tuple[Row | WrittenPrior, bool]:
        row = resolve_row(inside, node, child)
        if not isinstance(row, FormulaRow | Named):
            return row, True
        if uncertain := child.measured or table.is_open(expressions_of(row)):
            inside.choose_parents(expressions_of(row), node.at)
        return row, uncertain

    for (row, uncertain), part in table.resolved(resolve, configurations):
        if uncertain:
            draft.uncertain.append((row, node.at, part))
        else:
            assert isinstance(row, FormulaRow | Named)
            draft.numbers[part] = _numbers(table, row, child, node.at, part)


def _numbers(
    table: _TableReader, row: FormulaRow | Named, child: Variable, at: int, configurations: np.ndarray
) -> np.ndarray:
    values = table.evaluate(expressions_of(row), configurations)
    if row is UNIFORM:
        values = np.full((1, len(child.states)), 1 / len(child.states))
    elif isinstance(row, Named):
        assert child.numbers is not None
        arguments, values = values, state_probabilities(row.distribution, list(values.T), child.numbers)
        for bad in np.flatnonzero(np.isnan(values[:, 0]))[:1]:
            shown = describe(ARGUMENTS[row.distribution], [f"{value:g}" for value in arguments[bad]])
            raise table.source.error(
                f"{row.distribution} cannot take {shown}{table.when(configurations[bad])}", at
            )

    def computed_row(row: int) -> tuple[str, Sequence[str], Location]:
        subject = f"this row,{when}," if (when := table.when(configurations[row])) else "this row"
        return subject, [f"{value:.12g}" for value in values[row]], table.source.locate(at)

    return rescale_rows(values, computed_row)


def constant_row(resolver: Resolver, row: FormulaRow | Named, child: Variable, at: int) -> np.ndarray:
    """The probabilities of a row that mentions nothing."""
    return _numbers(_TableReader(resolver, (), [child], at), row, child, at, np.zeros(1, int))[0]


def _entries(
    table: _TableReader,
    rows: Sequence[syntax.Row],
    values: Callable[[Expression, int, np.ndarray], np.ndarray],
) -> np.ndarray:
    """A number for each configuration. `values` gives those of a formula, from its place and its configurations."""
    first = rows[0].content
    if len(table.axes) == 1 and rows[0].keys is None and isinstance(first, syntax.Numbers | syntax.Vector):
        lists = table.resolved(partial(list_entries, node=first, child=table.axes[0]), np.arange(table.size))
        return np.concatenate(
            [
                values(entries[state], first.at, np.array([state]))
                for entries, states in lists
                for state in states
            ]
        )
    owners = table.owners(rows)
    plain = [row.content.value if isinstance(row.content, syntax.Literal) else np.nan for row in rows]
    numbers = np.array(plain, dtype=float)[owners]
    rest = np.flatnonzero(np.isnan(numbers))
    for number, covered in grouped_positions(owners[rest]):
        node = rows[number].content
        for expression, part in table.resolved(partial(Resolver.expression, node=node), rest[covered]):
            numbers[part] = values(expression, node.at, part)
    return numbers


def factor_weights(
    resolver: Resolver, scope: Sequence[Variable], rows: Sequence[syntax.Row], at: int
) -> np.ndarray:
    """A factor's weights, with one axis for each variable of its scope."""
    table = _TableReader(resolver, scope, [], at)

    def values(expression: Expression, at: int, configurations: np.ndarray) -> np.ndarray:
        if components := components_of(expression):
            raise table.source.error(parameter_in("factor", components[0]), at)
        weights = table.evaluate([expression], configurations)[:, 0]
        _check_weights(table, weights, at, configurations)
        return weights

    # A whole table is taken even if it is all zero, so that an imported model with Z = 0 can be written down.
    if (whole := _whole_table(table, rows, 1)) is not None:
        weights = np.array(whole[0], dtype=float)
        _check_weights(table, weights, whole[1], np.arange(table.size))
    elif not (weights := _entries(table, rows, values)).any():
        raise table.source.error("every weight of this factor is zero, so nothing is possible", at)
    return frozen(weights.reshape(table.shape))


def utility_rows(
    resolver: Resolver, scope: Sequence[Variable], rows: Sequence[syntax.Row], at: int
) -> tuple[np.ndarray, Expression]:
    """A utility's numbers, with an axis for each variable, and a formula for the rows that mention parameters."""
    table = _TableReader(resolver, scope, [], at)
    terms: list[Expression] = []

    def values(expression: Expression, at: int, configurations: np.ndarray) -> np.ndarray:
        if not components_of(expression):
            return table.evaluate([expression], configurations)[:, 0]
        table.source.spend(UNCERTAIN_ENTRIES, len(configurations), at)
        states = zip(*(table.positions(name, configurations).tolist() for name in table.names), strict=True)
        tests = (Operation("and", (ONE, *map(Is, table.names, each))) for each in states)
        terms.append(Operation("*", (Operation("or", (ZERO, *tests)), expression)))
        return np.zeros(1)

    whole = _whole_table(table, rows, 1)
    numbers = _entries(table, rows, values) if whole is None else np.array(whole[0], dtype=float)
    for bad in np.flatnonzero(~np.isfinite(numbers))[:1]:
        raise table.source.error(f"this utility is not finite{table.when(bad)}", at)
    return numbers.reshape(table.shape), summed(terms)


def _check_weights(table: _TableReader, weights: np.ndarray, at: int, configurations: np.ndarray) -> None:
    for bad in np.flatnonzero(~np.isfinite(weights) | (weights < 0))[:1]:
        message = f"this weight is negative or non-finite: {weights[bad]:g}{table.when(configurations[bad])}"
        raise table.source.error(message, at)


def parameter_in(statement: str, cause: str) -> str:
    """Why a factor, feature or constraint on variables cannot involve a parameter."""
    return (
        f"the normaliser of this {statement} would depend on {cause}; "
        "remove it, and if only cases that pass a test were recorded, give that test to learn as selected=... "
        "(--selected); to ask about one case, define a variable for the condition (Holds = ...) and observe it"
    )
