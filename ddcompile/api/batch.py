"""Asking one question of every row of a table."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.backends.base import Backend
from ddcompile.errors import DataError, EvidenceError, TooLargeError, listing
from ddcompile.inference.arguments import as_list, available_memory
from ddcompile.inference.rows import Rows, Scores, answer_count
from ddcompile.model.cases import Cases, ColumnUsage
from ddcompile.model.readonly import frozen
from ddcompile.model.variables import Variable
from ddcompile.numerics import standard_deviation
from ddcompile.render.style import counted

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    from ddcompile.tables.blocks import Block, Column
    from ddcompile.tables.encoding import Encoded

Targets = str | Iterable[str] | None

_SURELY_FITS = 2**28  # bytes
_STREAMED = 2**22  # Numbers in each batch of a stream.


def named_targets(backend: Backend, targets: Targets) -> tuple[str, ...] | None:
    """The declared names of the targets that a user named, each once."""
    backend.check_batches()
    if targets is None:
        return None
    return tuple(dict.fromkeys(backend.flat.variable(name).name for name in as_list(targets)))


def row_width(backend: Backend, targets: tuple[str, ...] | None) -> int:
    """How many numbers a row's result holds."""
    return 1 + sum(
        answer_count(backend.flat, name) for name in (backend.variables if targets is None else targets)
    )


def accuracy_remarks(exact: bool, unconverged: int) -> list[str]:
    poor = f", and did NOT converge in {unconverged:,} rows" if unconverged else ""
    return [] if exact else [f"These answers are approximate{poor}."]


def stream(
    backend: Backend, blocks: Iterator[Block], targets: tuple[str, ...] | None, device: str
) -> Iterator[tuple[Batch, float]]:
    """Batches of bounded size for consecutive rows, each with its share of the whole table."""
    if backend.network.loop is not None:  # A case's rows may be anywhere in the table.
        yield Batch(backend, blocks, targets, device), 1.0
        return
    rows = max(_STREAMED // row_width(backend, targets), 16)
    for whole in blocks:
        for block in whole.split(rows):
            yield Batch(backend, iter([block]), targets, device), block.share


class Batch:
    """The answers for each row of a table, as read-only arrays whose first axis is the row. See `Circuit.batch`.

    A row's answers are NaN where its evidence is impossible, and for a target that depends on an input that the
    row lacks.
    """

    def __init__(
        self,
        backend: Backend,
        table: Iterator[Block] | Encoded | Cases,
        targets: tuple[str, ...] | None,
        device: str,
    ) -> None:
        from ddcompile.tables import long
        from ddcompile.tables.encoding import Encoded, encode_table

        self.targets: tuple[str, ...] = backend.variables if targets is None else targets
        self._backend = backend
        self._device = device
        self._cases = None
        if isinstance(table, Cases):
            self._cases, table = table, long.rows_of(table)
        elif not isinstance(table, Encoded) and backend.network.loop:
            table, self._cases = long.read_long(table, backend.network, targets or ())
        elif not isinstance(table, Encoded):
            table = encode_table(table, backend.flat, targets or ())
        self._table = table
        self._rows = rows = Rows(table.columns, table.evidence_states, table.values)
        self._width = row_width(backend, targets)
        _check_room(rows.size, self._width)
        try:  # The best paths of a long table need no marginals.
            if not (rows.size and self._cases and backend.scores_can_wait(self._cases, self.targets, device)):
                self._scores  # noqa: B018
        except DataError as error:
            raise table.placed(error) from None

    @functools.cached_property
    def _scores(self) -> Scores:
        if not self._rows.size:  # Nothing is compiled for no rows, which is how Dask learns the columns.
            return Scores(np.empty(0), np.empty((self._width - 1, 0)))
        if self._cases is not None:
            return self._steps(self._cases, self._width)
        return self._backend.score(self._rows, self.targets, self._device)

    @property
    def log_evidence(self) -> np.ndarray:
        """ln P(the row's evidence), or ln of its density. It is -inf where that evidence is impossible."""
        return frozen(self._scores.log_evidence)

    @property
    def exact(self) -> bool:
        """False if the answers come from draws of the parameters."""
        return self._scores.exact

    @property
    def _marginals(self) -> np.ndarray:
        """Axes: the answers of all targets in order, row."""
        return frozen(self._scores.answers)

    def _steps(self, cases: Cases, width: int) -> Scores:
        found = Scores(np.empty(0), np.empty((width - 1, 0)))
        if len(cases.counts):
            found = self._backend.score_steps(cases, self.targets, self._device)
        return Scores(
            self._by_row(found.log_evidence, np.nan),
            self._by_row(found.answers, np.nan),
            found.exact,
            None if found.converged is None else self._by_row(found.converged, True),
        )

    def _by_row(self, by_step: np.ndarray, blank: float) -> np.ndarray:
        """In the order of a long table's rows. Those of a case whose count is zero are `blank`."""
        assert self._cases is not None and self._cases.steps is not None
        places = self._cases.steps.places
        if len(places) == by_step.shape[-1] and (places[1:] > places[:-1]).all() and places[0] == 0:
            return by_step
        if places.min() < 0:
            by_step = np.concatenate(
                [by_step, np.full((*by_step.shape[:-1], 1), blank, by_step.dtype)], axis=-1
            )
        return by_step.T.take(places, axis=0).T

    @property
    def unconverged(self) -> np.ndarray:
        """Whether each row's evidence leaves too few effective draws. All do if the fit did not converge."""
        return np.zeros(len(self), bool) if self._scores.converged is None else ~self._scores.converged

    @property
    def converged(self) -> bool:
        """Whether no row is `unconverged`."""
        return not self.unconverged.any()

    def __len__(self) -> int:
        return self._rows.size

    def __repr__(self) -> str:
        impossible = f", {count:,} impossible" if (count := int(self.impossible.sum())) else ""
        heading = (
            f"<Batch of {counted(len(self), 'row')}{impossible}; "
            f"evidence: {listing(self._table.columns) or 'none'}; targets: {listing(self.targets) or 'none'}>"
        )
        remarks = accuracy_remarks(self.exact, int(self.unconverged.sum()))
        return "\n".join([heading, *remarks, *self.case_remarks(), *self.usage.lines()])

    def case_remarks(self) -> list[str]:
        """A line if a long table was read as one case, though an unused column might have told several apart."""
        if self._backend.network.loop is None or self._table.case or not self._table.unused:
            return []
        return ["All rows are one sequence. If a column tells several apart: ddc.dataset(case=) or --case"]

    @property
    def usage(self) -> ColumnUsage:
        """`unused`: the columns that were not evidence. `unobserved`: the variables that no row gives."""
        from ddcompile.tables.layout import usage

        table = self._table
        return usage(self._backend.flat, table.unused, table.columns, table.evidence_states)

    @property
    def impossible(self) -> np.ndarray:
        """Whether each row's evidence has probability exactly zero."""
        return self.log_evidence == -np.inf

    def marginal(self, name: str) -> np.ndarray:
        """A target's posterior in each row, with axes (row, state)."""
        variable, answers = self._answers(name)
        if variable.measured:
            raise EvidenceError(f"{variable.name} is measured, so ask for its mean and std")
        return answers.T

    def mean(self, name: str) -> np.ndarray:
        """The posterior mean of a target that is measured, or whose states are numbers."""
        variable, answers = self._answers(name)
        return answers[0] if variable.measured else _numbers(variable) @ answers

    def std(self, name: str) -> np.ndarray:
        """The posterior standard deviation of such a target, which is zero in a row that gives it."""
        variable, answers = self._answers(name)
        if variable.measured:
            return answers[1]
        return standard_deviation(_numbers(variable), answers)

    def _answers(self, name: str) -> tuple[Variable, np.ndarray]:
        variable = self._backend.flat.variable(name)
        if (start := self._starts.get(variable.name)) is None:
            raise EvidenceError(f"{variable.name} is not among the targets ({listing(self.targets)})")
        return variable, self._marginals[start : start + answer_count(self._backend.flat, variable.name)]

    def map(self) -> dict[str, np.ndarray]:
        """The marginal MAP of the discrete targets in each row, with all else summed out. It is None if the row is
        impossible.
        """
        return {
            variable.name: np.array([*variable.states, None], object)[positions]
            for variable, positions in zip(self._discrete, self._explanation, strict=True)
        }

    def to_arrow(self, map: bool = False) -> pa.Table:
        """The carried columns, `log_evidence`, a column like `Rain=yes` for each state of each target, or
        `mean(Y)` and `std(Y)` if it is measured, and with `map=True` one like `map(Rain)` for each discrete target."""
        import pyarrow as pa

        from ddcompile.tables.blocks import to_arrow

        numbers = [pa.array(row) for row in (self.log_evidence, *self._marginals)]
        columns = [*(to_arrow(column) for column in self._table.carried), *numbers, *self._explained(map)]
        return pa.table(columns, self._names([str(name) for name in self._table.names], map))

    def to_polars(self, map: bool = False) -> pl.DataFrame:
        """The columns of `to_arrow`, as a Polars frame."""
        import polars as pl

        return pl.DataFrame(self.to_arrow(map))

    def to_pandas(self, map: bool = False) -> pd.DataFrame:
        """The columns of `to_arrow`, as a pandas frame, with the index of the table if it had one."""
        import pandas as pd
        import pyarrow as pa

        def series(column: Column) -> pd.Series:
            if isinstance(column, pa.ChunkedArray):
                # Whole numbers with gaps would otherwise become floats, and a long ID lose its last digits.
                gapped = column.null_count and pa.types.is_integer(column.type)
                return column.to_pandas(types_mapper=pd.ArrowDtype if gapped else None).copy()
            cells = pd.Series(column, copy=True)
            return cells.infer_objects() if self._table.index is None else cells  # A list has no type yet.

        numbers = pd.DataFrame(np.vstack([self.log_evidence, self._marginals]).T, copy=False)
        parts = [
            *(series(c) for c in self._table.carried),
            numbers,
            *(series(c) for c in self._explained(map)),
        ]
        frame = pd.concat(parts, axis=1, ignore_index=True) if len(parts) > 1 else numbers
        frame.columns = pd.Index(self._names(self._table.names, map), tupleize_cols=False)
        if self._table.index is not None:
            frame.index = self._table.index.copy()
        return frame

    @functools.cached_property
    def _variables(self) -> list[Variable]:
        return [self._backend.flat.variables[name] for name in self.targets]

    @functools.cached_property
    def _discrete(self) -> list[Variable]:
        return [variable for variable in self._variables if not variable.measured]

    @functools.cached_property
    def _starts(self) -> dict[str, int]:
        starts = itertools.accumulate(
            (answer_count(self._backend.flat, name) for name in self.targets), initial=0
        )
        return dict(zip(self.targets, starts, strict=False))

    @functools.cached_property
    def _explanation(self) -> np.ndarray:
        names = [variable.name for variable in self._discrete]
        if not (len(self) and names):
            return np.empty((len(names), len(self)), np.int32)
        if self._cases is not None:
            return self._by_row(self._backend.map_steps(self._cases, names, self._device), -1)
        return self._backend.map_rows(self._rows, names, self._device)

    def _explained(self, wanted: bool) -> list[pa.ChunkedArray]:
        from ddcompile.tables.blocks import to_arrow

        pairs = zip(self._discrete, self._explanation, strict=True) if wanted else ()
        return [to_arrow(v.states).take(np.ma.masked_less(positions, 0)) for v, positions in pairs]

    def _names(self, carried: Sequence[Any], explained: bool) -> list[Any]:
        """Every column's name. A carried one that is taken, as in a table scored before, gains a number."""
        results = ["log_evidence"]
        for variable in self._variables:
            name = variable.name
            results += [f"{name}={state}" for state in variable.states] or [f"mean({name})", f"std({name})"]
        results += [f"map({variable.name})" for variable in self._discrete if explained]
        taken, copies, names = set(results), dict.fromkeys(carried, 0), []
        for original in carried:
            name = original
            while name in taken:
                copies[original] += 1
                name = f"{original}.{copies[original]}"
            taken.add(name)
            names.append(name)
        return [*names, *results]


def _numbers(variable: Variable) -> np.ndarray:
    if variable.numbers is None:
        raise EvidenceError(f"the states of {variable.name} are not numbers, so it has no mean or std")
    return variable.numbers


def _check_room(rows: int, width: int) -> None:
    needed = 8 * rows * width
    if needed > _SURELY_FITS and needed > (free := available_memory() / 1.5):
        advice = "Name fewer targets, or stream the table with `ddcompile batch` or as a Dask frame."
        raise TooLargeError(f"the result for {rows:,} rows is too large", needed, free, advice=advice)
