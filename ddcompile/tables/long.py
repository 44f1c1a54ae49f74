"""A long table, in which each row is one pass of an open loop, as cases with their steps end to end."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import NoReturn

import numpy as np

from ddcompile.errors import DataError
from ddcompile.model.cases import Cases, Keys, Steps
from ddcompile.model.network import Network
from ddcompile.model.unrolling import flattened, variable_of_column
from ddcompile.tables import keys
from ddcompile.tables.blocks import Block
from ddcompile.tables.encoding import Encoded, Key, encode_table
from ddcompile.tables.layout import Counts, usage

GAP_CELLS = 2**24  # cells of unobserved steps that any table may have; about 200 MB
GAPS_PER_ROW = 30  # more that each row earns, as monthly visits numbered by the day need


def read_long(
    blocks: Iterator[Block], network: Network, targets: Collection[str] = (), counts: Counts = None
) -> tuple[Encoded, Cases]:
    """The table in its own order, and its cases. The `targets` are columns, which have no index of the step."""
    table = encode_table(blocks, flattened(network), targets, counts, long=True)
    try:
        return table, _arranged(table, network)
    except DataError as error:
        raise table.placed(error) from None


def rows_of(cases: Cases) -> Encoded:
    """The table that these cases were read from. It carries its keys, and a row that was left out gives nothing."""
    steps = cases.steps
    assert steps is not None and steps.keys is not None
    kept = steps.places >= 0

    def by_row(cells: np.ndarray, inside: bool, hole: float) -> np.ndarray:
        found = np.full((*cells.shape[:-1], len(kept)), hole, cells.dtype)
        found[..., kept] = cells[..., steps.places[kept] if inside else steps.owners[steps.places[kept]]]
        return found

    known = steps.keys
    labels = np.array(known.labels, object) if isinstance(known.labels, tuple) else known.labels
    case = None if known.case is None else Key(known.case, labels[known.cases])
    step = (
        None
        if known.step is None
        else Key(known.step, known.stamps.view("M8[us]" if known.dated else np.int64))
    )
    names = (*cases.columns, *steps.columns)
    carried = [key for key in (case, step) if key is not None]
    return Encoded(
        names,
        np.vstack([by_row(cases.evidence_states, False, -1), by_row(steps.evidence_states, True, -1)]),
        {
            name: by_row(cells, given is steps, np.nan)
            for given in (cases, steps)
            for name, cells in given.values.items()
        },
        [key.name for key in carried],
        [key.cells for key in carried],
        None,
        [(cases.file, 0, len(kept))],
        names,
        case=case,
        step=step,
        counts=Key(None, by_row(cases.counts.astype(float), False, 0)),
    )


def continued(earlier: Cases, later: Cases, network: Network) -> Cases:
    """The cases of one long table below another, whose other columns may differ. Rows of one case come together."""
    tables = rows_of(earlier), rows_of(later)
    names = tuple(dict.fromkeys(name for table in tables for name in table.columns))
    lengths = [table.evidence_states.shape[1] for table in tables]
    states = np.full((len(names), sum(lengths)), -1, np.int32)
    values = {name: np.full(sum(lengths), np.nan) for table in tables for name in table.values}
    for table, span in zip(tables, (slice(lengths[0]), slice(lengths[0], None)), strict=True):
        states[[names.index(name) for name in table.columns], span] = table.evidence_states
        for name, cells in table.values.items():
            values[name][span] = cells

    def joined(field: str) -> Key | None:
        above, below = (getattr(table, field) for table in tables)
        if above is None and below is None:
            return None
        if above is None or below is None:
            having = "the earlier rows have" if below is None else "only these rows have"
            raise DataError(
                f"{having} a {field} column; name one in both with ddc.dataset({field}=), or in neither"
            )
        if above.cells.dtype == below.cells.dtype:
            return Key(below.name, np.concatenate([above.cells, below.cells]))
        if field == "step":
            raise DataError("the steps are dates in one table, and numbers in the other", column=below.name)
        return Key(below.name, np.concatenate([key.cells.astype(str) for key in (above, below)]))

    case, step, counts = map(joined, ("case", "step", "counts"))
    unused = list(dict.fromkeys((*earlier.usage.unused, *later.usage.unused)))
    whole = Encoded(names, states, values, unused, [], None, [], names, case=case, step=step, counts=counts)
    try:
        return _arranged(whole, network)
    except DataError as error:  # Each table was sound alone, so a clash is with an earlier row.
        message = error.message.replace(" of the same case", " of the earlier rows, in the same case")
        raise DataError(message, error.row, error.column) from None


def _refuse(column: str | None, row: int, message: str) -> NoReturn:
    raise DataError(message, int(row) + 1, column)


def _arranged(table: Encoded, network: Network) -> Cases:
    assert network.loop is not None
    looped = network.loop.named
    length = table.evidence_states.shape[1]
    cases = np.zeros(length, np.int64)
    labels = np.zeros(min(length, 1), np.int64)
    if table.case is not None:
        cases, labels = keys.case_numbers(
            table.case.cells, table.notation, functools.partial(_refuse, table.case.name)
        )
    # Cases are numbered as they appear, so each one's first row sets a new record.
    together = bool((cases[1:] >= cases[:-1]).all())
    firsts = (cases if together else np.maximum.accumulate(cases)).searchsorted(np.arange(len(labels)))
    numbers = dates = None
    if table.step is not None and length:
        refuse = functools.partial(_refuse, table.step.name)
        numbers, dates = keys.step_numbers(table.step.cells, cases, table.notation, refuse)
    in_place = together and numbers is None
    places, starts = (
        (np.arange(length), np.append(firsts, length))
        if in_place
        else _places(table, cases, len(firsts), numbers)
    )
    stamps = next(each for each in (dates, numbers, np.zeros(0, np.int64)) if each is not None)

    inside = [column for column, name in enumerate(table.columns) if name in looped]
    outside = [column for column, name in enumerate(table.columns) if name not in looped]
    in_place = in_place or (starts[-1] == length and (np.diff(places) == 1).all())

    def by_step(cells: np.ndarray, hole: float) -> np.ndarray:
        if in_place:
            return cells
        spread = np.full((*cells.shape[:-1], starts[-1]), hole, cells.dtype)
        spread[..., places] = cells
        return spread

    steps = Steps(
        tuple(table.columns[column] for column in inside),
        by_step(table.evidence_states[inside] if outside else table.evidence_states, -1),
        {name: by_step(numbers, np.nan) for name, numbers in table.values.items() if name in looped},
        starts,
        places,
        Keys(
            table.case and table.case.name,
            labels,
            cases,
            table.step and table.step.name,
            stamps,
            dates is not None,
        ),
    )
    _check_first_steps(steps, network)
    states = np.full((len(outside), len(firsts)), -1, np.int32)
    values = {}
    for line, column in enumerate(outside):
        name, given = table.columns[column], table.evidence_states[column]
        why = f"{name} is outside the loop, so a case has one value of it"
        cells = table.values.get(name, given)
        sources = _constant(cells, given >= 0, cases, firsts, table.headings[column], why)
        states[line] = given[sources]
        if name in table.values:
            values[name] = cells[sources]
    weights = np.ones(len(firsts), np.int64)
    if table.counts is not None:
        why = "a count says how many cases there are like this one, so its rows all have the same"
        found = table.counts.cells
        weights = found[_constant(found, found >= 0, cases, firsts, table.counts.name, why)]
        weights = weights if (weights % 1).any() else weights.astype(np.int64)
    files = {file for file, _, _ in table.origins}
    whole = Cases(
        tuple(table.columns[column] for column in outside),
        states,
        weights,
        firsts + 1,
        files.pop() if len(files) == 1 else None,
        usage(flattened(network), table.unused, table.columns, table.evidence_states),
        values,
        steps=steps,
    )
    return whole if weights.all() else whole.take(weights > 0)


def _check_first_steps(steps: Steps, network: Network) -> None:
    """A series may begin after the loop does. Until then an input is not read, and anything else must be missing."""
    loop = network.loop
    assert loop is not None
    for column, states in zip(steps.columns, steps.evidence_states, strict=True):
        first = loop.named[column].first
        if first == loop.first or variable_of_column(network, column) in network.inputs:
            continue
        if len(early := np.flatnonzero((steps.ages < first - loop.first) & (states >= 0))):
            at = early[steps.rows[early].argmin()]
            step = loop.first + steps.ages[at]
            message = f"{column} begins at step {first}, and this row is step {step}; leave the cell empty"
            _refuse(column, steps.rows[at] - 1, message)


def _places(
    table: Encoded, cases: np.ndarray, count: int, steps: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's position among all the steps, and where each case starts. A case begins with its earliest row."""
    length = len(cases)
    order = None if (np.diff(cases) >= 0).all() else np.argsort(cases, kind="stable")
    heads = np.append(0, np.bincount(cases, minlength=count).cumsum())
    ranks = np.arange(length)
    if table.step is not None and steps is not None:
        refuse = functools.partial(_refuse, table.step.name)

        def strides_in(order: np.ndarray | None) -> np.ndarray:
            strides = np.diff(steps if order is None else steps[order], prepend=0)
            strides[heads[:-1]] = 1
            return strides

        if (strides := strides_in(order)).min() < 1:
            strides = strides_in(order := np.lexsort((steps, cases)))
        _check_strides(table, strides, ranks if order is None else order, refuse)
        ranks = strides.cumsum() - 1
    starts = np.append(ranks[heads[:-1]], ranks[-1] + 1 if length else 0)
    if order is None:
        return ranks, starts
    places = np.empty(length, np.int64)
    places[order] = ranks
    return places, starts


def _check_strides(table: Encoded, strides: np.ndarray, rows: np.ndarray, refuse: keys.Refuse) -> None:
    """`strides` has how far each of these `rows` is past the one before."""
    if len(repeats := np.flatnonzero(strides == 0)):
        at = repeats[rows[repeats].argmin()]
        advice = (
            "keep one of them"
            if table.case
            else "if they are of different cases, name that column with case="
        )
        refuse(
            rows[at],
            f"this step is repeated from row {table.row_in_file(rows[at - 1])} of the same case; {advice}",
        )
    allowed = GAP_CELLS // (len(table.columns) + 1) + GAPS_PER_ROW * len(rows)
    if (gaps := strides.sum(dtype=float) - len(rows)) > allowed:
        at = int(strides.argmax())
        refuse(
            rows[at],
            f"this is {strides[at]:,} steps after row {table.row_in_file(rows[at - 1])}, and the gaps come to "
            f"{gaps:,.0f} unobserved steps, past the limit of {allowed:,}; correct the cell, or renumber the steps",
        )


def _constant(
    cells: np.ndarray, given: np.ndarray, cases: np.ndarray, firsts: np.ndarray, column: str | None, why: str
) -> np.ndarray:
    """For each case, its first row that gives the cell, or else its first. The others that give it must agree."""
    rows = np.flatnonzero(given)
    sources = np.full(len(firsts), len(cases))
    np.minimum.at(sources, cases[rows], rows)
    if len(odd := rows[cells[rows] != cells[sources[cases[rows]]]]):
        _refuse(column, odd[0], f"this differs from row {sources[cases[odd[0]]] + 1} of the same case; {why}")
    return np.where(sources < len(cases), sources, firsts)
