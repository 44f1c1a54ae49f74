"""Rows with wildcards to dense tables.

A *configuration* is the C-order position of one state for each parent, or for each variable of a factor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ddcompile.errors import Location, listing
from ddcompile.families.named import ARGUMENTS, state_probabilities
from ddcompile.language import syntax
from ddcompile.language.algebra import blame
from ddcompile.language.names import Undecided, describe
from ddcompile.language.resolver import Resolver
from ddcompile.language.rows import UNIFORM, WrittenPrior, check_length, keywords, list_entries, resolve_row
from ddcompile.language.source import ENTRIES, UNCERTAIN_ENTRIES, LimitError
from ddcompile.language.syntax import Node
from ddcompile.model.checks import MOST_AXES, check_table_size, rescale_rows
from ddcompile.model.expressions import (
    Expression,
    Is,
    Number,
    Operation,
    components_of,
    evaluate,
    variables_of,
)
from ddcompile.model.rows import expressions_of
from ddcompile.model.statements import FormulaRow, Named, Row
from ddcompile.model.variables import Variable


@dataclass(slots=True)
class TableDraft:
    """A table apart from its variables' names, so that the passes of a loop can share it.

    `numbers` has axes (*parents, child). `uncertain` holds each row that depends on parameters or measurements, with
    its place and the configurations that it covers.
    """

    numbers: np.ndarray
    uncertain: list[tuple[Row | WrittenPrior, int, np.ndarray]] = field(default_factory=list)
    dirichlets: tuple[np.ndarray, np.ndarray] | None = (
        None  # the positions and pseudo-counts of its inline rows
    )


class _Grid:
    """The configurations of some variables, and which row owns each."""

    def __init__(
        self, resolver: Resolver, axes: Sequence[Variable], child: Sequence[Variable], at: int
    ) -> None:
        self.resolver, self.source, self.axes, self.at = resolver, resolver.names.source, axes, at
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

    def inside(self, chosen: dict[str, int]) -> Resolver:
        return Resolver(self.resolver.names, self.resolver.scope, dict.fromkeys(self.names) | chosen)

    def is_open(self, expressions: Sequence[Expression]) -> bool:
        """Whether the parents' states leave these undecided."""
        variables = self.resolver.names.variables
        return bool(components_of(*expressions)) or any(
            variables[n].measured for n in variables_of(*expressions)
        )

    def split(self, name: str, configurations: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        return _groups(self.positions(name, configurations), configurations)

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


def _groups(keys: np.ndarray, members: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key in ascending order, with its members."""
    if len(keys):
        order = np.argsort(keys, kind="stable")
        for run in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield int(keys[run[0]]), members[run]


def _whole_table(grid: _Grid, rows: Sequence[syntax.Row], width: int) -> tuple[list[str], int] | None:
    """The printed numbers of `table([...])` and their place, if that is what the body is."""
    call = rows[0].content
    if rows[0].keys is not None or not isinstance(call, syntax.Call) or call.name != "table":
        return None
    keywords(grid.resolver, call, ())
    if len(call.arguments) != 1 or not isinstance(numbers := call.arguments[0], syntax.Numbers):
        raise grid.source.error("table takes one list of plain numbers, with no comments in it", call.at)
    printed = numbers.printed()
    if len(printed) != grid.size * width:
        raise grid.source.error(
            f"this table has {len(printed):,} numbers, but needs {grid.size * width:,}", numbers.at
        )
    return printed, numbers.at


def conditional_table(
    resolver: Resolver, child: Variable, parents: Sequence[Variable], rows: Sequence[syntax.Row], at: int
) -> TableDraft:
    grid = _Grid(resolver, parents, [child], at)
    source, width = grid.source, child.size
    draft = TableDraft(np.empty(0))
    if not child.measured and (whole := _whole_table(grid, rows, width)) is not None:
        printed, start = whole

        def whole_row(row: int) -> tuple[str, Sequence[str], Location]:
            return f"the row{grid.when(row)}", printed[row * width : (row + 1) * width], source.locate(start)

        draft.numbers = rescale_rows(np.array(printed, dtype=float).reshape(-1, width), whole_row)
    else:
        owners = grid.owners(rows)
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
            for number, configurations in _groups(owners[rest], rest):
                _fill(grid, draft, child, rows[number].content, configurations, {})
    draft.numbers = draft.numbers.reshape(*grid.shape, width)
    draft.numbers.flags.writeable = False
    return draft


def _fill(
    grid: _Grid,
    draft: TableDraft,
    child: Variable,
    node: Node,
    configurations: np.ndarray,
    chosen: dict[str, int],
) -> None:
    """Fills in a row for all its configurations at once, or else for each state of a parent in turn."""
    try:
        inside = grid.inside(chosen)
        row = resolve_row(inside, node, child)
        expressions = expressions_of(row) if isinstance(row, FormulaRow | Named) else ()
        uncertain = not isinstance(row, FormulaRow | Named) or child.measured or grid.is_open(expressions)
        if uncertain:
            inside.choose_parents(expressions, node.at)
    except Undecided as undecided:
        parent = undecided.variable
    else:
        if uncertain:
            draft.uncertain.append((row, node.at, configurations))
        else:
            assert isinstance(row, FormulaRow | Named)
            draft.numbers[configurations] = _numbers(grid, row, child, node.at, configurations)
        return
    for position, part in grid.split(parent, configurations):
        _fill(grid, draft, child, node, part, chosen | {parent: position})


def _numbers(
    grid: _Grid, row: FormulaRow | Named, child: Variable, at: int, configurations: np.ndarray
) -> np.ndarray:
    values = grid.evaluate(expressions_of(row), configurations)
    if row is UNIFORM:
        values = np.full((1, len(child.states)), 1 / len(child.states))
    elif isinstance(row, Named):
        assert child.numbers is not None
        arguments, values = values, state_probabilities(row.distribution, list(values.T), child.numbers)
        for bad in np.flatnonzero(np.isnan(values[:, 0]))[:1]:
            shown = describe(ARGUMENTS[row.distribution], [f"{value:g}" for value in arguments[bad]])
            raise grid.source.error(
                f"{row.distribution} cannot take {shown}{grid.when(configurations[bad])}", at
            )

    def computed_row(row: int) -> tuple[str, Sequence[str], Location]:
        subject = f"this row,{when}," if (when := grid.when(configurations[row])) else "this row"
        return subject, [f"{value:.12g}" for value in values[row]], grid.source.locate(at)

    return rescale_rows(values, computed_row)


def constant_row(resolver: Resolver, row: FormulaRow | Named, child: Variable, at: int) -> np.ndarray:
    """The probabilities of a row that mentions nothing."""
    return _numbers(_Grid(resolver, (), [child], at), row, child, at, np.zeros(1, int))[0]


def factor_weights(
    resolver: Resolver, scope: Sequence[Variable], rows: Sequence[syntax.Row], at: int
) -> np.ndarray:
    """A factor's weights, with one axis for each variable of its scope."""
    grid = _Grid(resolver, scope, [], at)
    inside, first = grid.inside({}), rows[0].content
    if (whole := _whole_table(grid, rows, 1)) is not None:
        weights = np.array(whole[0], dtype=float)
        _check_weights(grid, weights, whole[1], np.arange(grid.size))
    elif len(scope) == 1 and rows[0].keys is None and isinstance(first, syntax.Numbers | syntax.Vector):
        entries = list_entries(inside, first, scope[0])
        weights = np.concatenate([_weight(grid, e, first.at, np.array([i])) for i, e in enumerate(entries)])
    else:
        owners = grid.owners(rows)
        plain = [row.content.value if isinstance(row.content, syntax.Literal) else np.nan for row in rows]
        weights = np.array(plain, dtype=float)[owners]
        rest = np.flatnonzero(np.isnan(weights))
        for number, configurations in _groups(owners[rest], rest):
            node = rows[number].content
            weights[configurations] = _weight(grid, inside.expression(node), node.at, configurations)
    weights = weights.reshape(grid.shape)
    # A whole table is taken as it is, so that an imported model with Z = 0 can be written down.
    if whole is None and not weights.any():
        raise grid.source.error("every weight of this factor is zero, so nothing is possible", at)
    weights.flags.writeable = False
    return weights


def utility_rows(
    resolver: Resolver, scope: Sequence[Variable], rows: Sequence[syntax.Row], at: int
) -> tuple[np.ndarray, Expression]:
    """A utility's numbers, with an axis for each variable, and a formula for the rows that mention parameters."""
    grid = _Grid(resolver, scope, [], at)
    inside, first = grid.inside({}), rows[0].content
    numbers = np.zeros(grid.size)
    terms: list[Expression] = []

    def fill(expression: Expression, configurations: np.ndarray) -> None:
        if not components_of(expression):
            numbers[configurations] = grid.evaluate([expression], configurations)[:, 0]
            return
        grid.source.spend(UNCERTAIN_ENTRIES, len(configurations), at)
        states = zip(*(grid.positions(name, configurations).tolist() for name in grid.names), strict=True)
        tests = (Operation("and", (Number(1.0), *map(Is, grid.names, each))) for each in states)
        terms.append(Operation("*", (Operation("or", (Number(0.0), *tests)), expression)))

    def fill_row(node: Node, configurations: np.ndarray, chosen: dict[str, int]) -> None:
        try:
            fill(grid.inside(chosen).expression(node), configurations)
        except Undecided as undecided:
            for position, part in grid.split(undecided.variable, configurations):
                fill_row(node, part, chosen | {undecided.variable: position})

    if (whole := _whole_table(grid, rows, 1)) is not None:
        numbers = np.array(whole[0], dtype=float)
    elif len(scope) == 1 and rows[0].keys is None and isinstance(first, syntax.Numbers | syntax.Vector):
        for position, entry in enumerate(list_entries(inside, first, scope[0])):
            fill(entry, np.array([position]))
    else:
        for number, configurations in _groups(grid.owners(rows), np.arange(grid.size)):
            fill_row(rows[number].content, configurations, {})
    for bad in np.flatnonzero(~np.isfinite(numbers))[:1]:
        raise grid.source.error(f"this utility is not finite{grid.when(bad)}", at)
    if len(terms) > 1:
        return numbers.reshape(grid.shape), Operation("+", tuple(terms))
    return numbers.reshape(grid.shape), terms[0] if terms else Number(0.0)


def _weight(grid: _Grid, expression: Expression, at: int, configurations: np.ndarray) -> np.ndarray:
    if components := components_of(expression):
        raise grid.source.error(parameter_in("factor", components[0]), at)
    weights = grid.evaluate([expression], configurations)[:, 0]
    _check_weights(grid, weights, at, configurations)
    return weights


def _check_weights(grid: _Grid, weights: np.ndarray, at: int, configurations: np.ndarray) -> None:
    for bad in np.flatnonzero(~np.isfinite(weights) | (weights < 0))[:1]:
        message = f"this weight is negative or non-finite: {weights[bad]:g}{grid.when(configurations[bad])}"
        raise grid.source.error(message, at)


def parameter_in(statement: str, cause: str) -> str:
    """Why a factor, feature or constraint on variables cannot involve a parameter."""
    return (
        f"the normaliser of this {statement} would depend on {cause}; "
        "remove it, and if only cases that pass a test were recorded, give that test to learn as selected=... "
        "(--selected); to ask about one case, define a variable for the condition (Holds = ...) and observe it"
    )
