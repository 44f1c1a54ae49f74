"""A CPT with measurements in its family, as the cases of one data set see it.

A *context* is a distinct combination of the family's measurements and of the parents that every case gives. The CPT
becomes a table over the contexts, the other parents and the child, and each case observes its context. So a formula is
evaluated on the data's distinct rows, and never on a grid of inputs.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from ddcompile.compiler.factors import FactorGraph
from ddcompile.engine.records import equal_rows
from ddcompile.errors import DataError
from ddcompile.model.cases import Cases
from ddcompile.model.densities import within_support
from ddcompile.model.expressions import Number, Value, components_of, evaluate, variables_of
from ddcompile.model.network import Network
from ddcompile.model.priors import allowed_draws
from ddcompile.model.rows import expressions_of, invalid_row_message, is_distribution, uncertain_rows
from ddcompile.model.statements import Draw, FormulaRow, Named, Row, Table
from ddcompile.model.templates import Templates

MOST_PROBES = 256  # draws from the prior at which a row must be a distribution in every context
FEWEST_PROBES = 4
PROBED = 2**19  # contexts times draws, which take a few hundredths of a second


@dataclass(frozen=True)
class Contexts:
    """`states` has each group's context, and `rows` each context's first row of the data set.

    A *line* is one context with one state of each `free` parent. `configurations` has each line's row of the CPT, with
    axes (context, *free), and `values` has each measurement by context.
    """

    table: Table
    states: np.ndarray
    rows: np.ndarray
    free: tuple[str, ...]
    configurations: np.ndarray
    values: Mapping[str, np.ndarray]

    @cached_property
    def uncertain(self) -> list[tuple[Row, np.ndarray, dict[str, np.ndarray]]]:
        """Each row that is not plain numbers, its lines, and the measurements that it reads at them."""
        rows = []
        for row, lines in uncertain_rows(self.table, self.configurations.ravel()):
            read = () if isinstance(row, Draw) else (*variables_of(*expressions_of(row)), self.table.child)
            contexts = self.context_of(lines)
            rows.append(
                (row, lines, {name: self.values[name][contexts] for name in read if name in self.values})
            )
        return rows

    def context_of(self, lines: np.ndarray) -> np.ndarray:
        return lines // math.prod(self.configurations.shape[1:])


def distinct_contexts(
    columns: Sequence[np.ndarray], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's context, a group of each context, and the first of each context's `rows` in the data set."""
    records = np.column_stack(columns) + 0.0  # which has no negative zero
    kinds, examples = equal_rows(records)
    first_rows = np.full(len(examples), np.iinfo(np.int64).max)
    np.minimum.at(first_rows, kinds, rows)
    return kinds, examples, first_rows


def contexts_of(network: Network, table: Table, cases: Cases, memory: float) -> Contexts | None:
    """None if no case gives all the family's measurements, for then the CPT bears on none."""
    measured = [name for name in (*table.parents, table.child) if network.variables[name].measured]
    if not cases.values.keys() >= set(measured):
        return None
    numbers = np.array([cases.values[name] for name in measured])
    if not len(live := np.flatnonzero(~np.isnan(numbers).any(axis=0))):
        return None
    columns = dict(zip(cases.columns, cases.evidence_states, strict=True))
    given = {name: columns[name][live] for name in table.parents if name in columns and name not in measured}
    given = {name: states for name, states in given.items() if states.min() >= 0}
    kinds, examples, rows = distinct_contexts([*numbers[:, live], *given.values()], cases.rows[live])
    states = np.zeros(len(cases.counts), np.int32)
    states[live] = kinds

    free = tuple(name for name in table.parents if name not in given and name not in measured)
    shape = len(examples), *(network.variables[name].size for name in free)
    FactorGraph(memory).afford(
        (), f"the table of {table.child} for these cases", math.prod(shape) * table.numbers.shape[-1]
    )
    context, *others = np.indices(shape, sparse=True)
    positions = dict(zip(free, others, strict=True)) | {
        name: s[examples][context] for name, s in given.items()
    }
    configurations = np.zeros(shape, np.int64)
    for name in table.parents:
        configurations = configurations * network.variables[name].size + positions.get(name, 0)
    values = dict(zip(measured, numbers[:, live[examples]], strict=True))
    return Contexts(table, states, rows, free, configurations, values)


def check_contexts(network: Network, contexts: Contexts, file: str | None) -> None:
    """Refuse a row of the data set at which a formula is no distribution, or whose measurement cannot occur."""
    child = network.variables[contexts.table.child]
    count = int(np.clip(PROBED // contexts.configurations.size, FEWEST_PROBES, MOST_PROBES))
    names = {name: place for place, name in enumerate(network.components)}
    shapes: Templates[tuple[FormulaRow | Named, np.ndarray]] = Templates(names.__getitem__)
    for row, lines, values in contexts.uncertain:
        if values:
            assert isinstance(row, FormulaRow | Named)
            shapes.add((getattr(row, "distribution", None), *values), expressions_of(row), (row, lines))
    drawn = cache(partial(_probes, network))
    possible = np.ones(contexts.configurations.size, bool)
    for (distribution, *read), templates, members, instances in shapes:
        owners = np.repeat(np.arange(len(members)), [len(lines) for _, lines in members])
        lines = np.concatenate([lines for _, lines in members])
        values = {name: contexts.values[name][contexts.context_of(lines)] for name in read}
        positions, given = instances.take(owners).having(values)
        template = FormulaRow(templates) if distribution is None else Named(distribution, templates)
        probed = _worth_probing(template, read)
        if components := components_of(*expressions_of(probed)):
            probes = drawn(FEWEST_PROBES if _safe(probed) else count)
            given = {
                **given,
                **{
                    name: probes[:, positions[name][: 1 if len(members) == 1 else None]]
                    for name in components
                },
            }
        valid = np.atleast_2d(is_distribution(probed, given)).all(axis=0)
        if len(bad := np.flatnonzero(~np.broadcast_to(valid, len(lines)))):
            first = bad[contexts.rows[contexts.context_of(lines[bad])].argmin()]
            numbers = {name: column.item(first) for name, column in values.items()}
            number = int(contexts.rows[contexts.context_of(lines[first])])
            raise DataError(
                invalid_row_message(members[owners[first]][0], child.name, numbers), number, file=file
            )
        for test in (
            within_support(template, Value(child.name))
            if isinstance(template, Named) and child.measured
            else ()
        ):
            if not components_of(test):
                possible[lines] &= evaluate(test, {}, given) > 0
    if len(outside := np.flatnonzero(~possible.reshape(len(contexts.rows), -1).any(axis=1))):
        context = outside[contexts.rows[outside].argmin()]
        row = contexts.table.uncertain[contexts.configurations[context].item(0)]
        assert isinstance(row, Named)
        message = (
            f"{contexts.values[child.name][context]:.15g} is outside the support of its {row.distribution}"
        )
        raise DataError(f"{message} distribution", int(contexts.rows[context]), child.name, file)


def _worth_probing(row: FormulaRow | Named, measured: Sequence[str]) -> FormulaRow | Named:
    """The row with a one for each argument that reads no measurement, since the model's own checks have passed that."""
    if isinstance(row, FormulaRow) or row.distribution == "uniform":
        return row
    arguments = (each if set(variables_of(each)) & set(measured) else Number(1.0) for each in row.arguments)
    return Named(row.distribution, tuple(arguments))


def _safe(row: FormulaRow | Named) -> bool:
    """Whether links keep it a distribution wherever it is defined at all."""
    location = isinstance(row, Named) and row.distribution in ("normal", "lognormal")
    return all(
        not components_of(each) or getattr(each, "operator", "") in ("exp", "logistic")
        for each in expressions_of(row)[location:]
    ) and (isinstance(row, FormulaRow) or row.distribution != "uniform")


def _probes(network: Network, count: int) -> np.ndarray:
    """Values that the priors and the constraints allow, with axes (draw, named component)."""
    drawn = allowed_draws(network, count)
    return np.column_stack([drawn[name] for name in network.components])
