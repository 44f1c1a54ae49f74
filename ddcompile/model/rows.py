"""The numbers that rows and conditionals stand for, at given values of the parameters and measurements."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ddcompile.model.checks import check_table_size
from ddcompile.model.densities import log_entries, log_measurement
from ddcompile.model.expressions import (
    Expression,
    Operation,
    as_constants,
    components_of,
    evaluate,
    round_off,
    substituted,
    walk,
)
from ddcompile.model.intervals import Interval, global_bounds
from ddcompile.model.network import Network
from ddcompile.model.regressions import Integral
from ddcompile.model.statements import Definition, Draw, FormulaRow, Named, NoisyOr, Row, Table
from ddcompile.model.variables import Variable
from ddcompile.numerics import TINY, grouped_positions, logarithm

ROUNDING = 1e-9  # by which a formula's entries may miss a distribution


def expressions_of(row: FormulaRow | Named) -> tuple[Expression, ...]:
    return row.entries if isinstance(row, FormulaRow) else row.arguments


def mapped_row(row: FormulaRow | Named, change: Callable[[Expression], Expression]) -> FormulaRow | Named:
    expressions = tuple(map(change, expressions_of(row)))
    return (
        FormulaRow(expressions)
        if isinstance(row, FormulaRow)
        else Named(row.distribution, expressions, row.at)
    )


def substituted_row(
    row: FormulaRow | Named, constants: Mapping[Expression, Expression]
) -> FormulaRow | Named:
    return mapped_row(row, lambda expression: substituted(expression, constants))


def parameters_of(network: Network, expressions: Iterable[Expression]) -> tuple[str, ...]:
    """The parameters whose components are mentioned, each once."""
    return tuple(dict.fromkeys(network.components[name][0] for name in components_of(*expressions)))


def formula_probabilities(
    row: FormulaRow | Named, child: Variable, given: Mapping[str, np.ndarray]
) -> np.ndarray:
    """The row for arrays of component values by name, with one more last axis for the child's states.

    Where a constraint rules the values out, a formula may be no distribution; it is clipped there.
    """
    values = [evaluate(expression, {}, given) for expression in expressions_of(row)]
    if isinstance(row, FormulaRow):
        probabilities = np.stack(np.broadcast_arrays(*values), axis=-1)
    else:
        from ddcompile.families.named import state_probabilities

        assert child.numbers is not None
        probabilities = state_probabilities(row.distribution, values, child.numbers)
    return np.clip(np.nan_to_num(probabilities), 0, 1)


def log_probabilities(
    row: FormulaRow | Named, child: Variable, given: Mapping[str, np.ndarray]
) -> np.ndarray:
    """ln of `formula_probabilities`, with the digits of a far tail. For a measured child it is ln of the density."""
    density = isinstance(row, Named) and (child.measured or row.at is not None)
    if isinstance(row, Named) and not density:
        return logarithm(formula_probabilities(row, child, given))
    entries = log_entries(row) if isinstance(row, FormulaRow) else (log_measurement(row, child.name),)
    logs = np.stack(
        np.broadcast_arrays(*(evaluate(entry, {}, given, finite=False) for entry in entries)), axis=-1
    )
    return np.fmax(logs if density else np.minimum(logs, 0), -np.inf)


def is_distribution(row: FormulaRow | Named, given: Mapping[str, np.ndarray]) -> np.ndarray:
    """Whether the row is one at these values, and has a density if it is `at` a measurement.

    A parameter's value that leaves the range of floats is excused.
    """
    from ddcompile.families.named import valid

    expressions = expressions_of(row)
    values = np.array(np.broadcast_arrays(*(evaluate(e, {}, given, finite=False) for e in expressions)))
    with np.errstate(invalid="ignore"):
        if isinstance(row, FormulaRow):
            return (values.min(axis=0) > -ROUNDING) & (np.abs(values.sum(axis=0) - 1) < ROUNDING)
        if isinstance(row.distribution, Integral):
            return np.asarray((values[row.distribution.stds] >= 0).all(axis=0))
        for place, expression in enumerate(expressions):
            if components_of(expression):
                values[place] = np.where(values[place] == 0, TINY, np.minimum(values[place], 1 / TINY))
        usable = valid(row.distribution, list(values))
        return usable & (values[1] > 0) if row.distribution == "normal" and row.at is not None else usable


def invalid_row_message(row: FormulaRow | Named, child: str, values: Mapping[str, float]) -> str:
    """What to say of a row that is no distribution at these measurements of its parents."""
    settings = ", ".join(f"{name}={value:.15g}" for name, value in values.items() if name != child)
    fault = (
        "is no distribution"
        if isinstance(row, FormulaRow)
        else f"gives {row.distribution} an argument that it cannot take"
    )
    some = " for some values of the parameters" if components_of(*expressions_of(row)) else ""
    return f"{f'with {settings}, ' if settings else ''}the row of {child} {fault}{some}"


def greatest_probabilities(row: Named, numbers: np.ndarray, arguments: Sequence[Interval]) -> np.ndarray:
    """A bound on each state's probability (the last axis), for arguments that lie within these intervals.

    Each tail of a named distribution is monotone in each argument, so its extremes lie at the corners. A negative
    binomial's may turn once in its dispersion, and there the bound holds only to first order in that interval's width.
    """
    from ddcompile.families.named import state_probabilities

    order = np.argsort(numbers)
    sides = (ends[:1] if np.array_equal(*ends) else ends for ends in arguments)
    corners = np.array(
        np.broadcast_arrays(
            *(state_probabilities(row.distribution, c, numbers[order]) for c in itertools.product(*sides))
        )
    )
    greatest = np.ones(corners.shape[1:])
    for direction in (1, -1):
        tails = corners[..., ::direction].cumsum(axis=-1)
        before = np.insert(tails[..., :-1], 0, 0, axis=-1)
        greatest = np.fmin(greatest, (tails.max(axis=0) - before.min(axis=0))[..., ::direction])
    return np.fmax(greatest, corners.max(axis=0))[..., np.argsort(order)]


def possible_states(
    row: FormulaRow | Named, child: Variable, ranges: Mapping[str, tuple[float, float]]
) -> np.ndarray:
    """For each state, False if it is proved to have probability zero whatever the parameters."""
    intervals = [global_bounds(expression, ranges) for expression in expressions_of(row)]
    if isinstance(row, Named):
        assert child.numbers is not None
        return (greatest_probabilities(row, child.numbers, intervals) > 0) | bool(ranges)
    underflows = [
        any(isinstance(e, Operation) and e.operator in ("exp", "^", "logistic") for e in walk(x))
        for x in row.entries
    ]
    return ~(np.array([high for _, high in intervals]) <= 0) | underflows


def component_values(
    network: Network, expressions: Iterable[Expression], values: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The mentioned components by name, from each parameter's values (last axis: component)."""
    places = {name: network.components[name] for name in components_of(*expressions)}
    return {name: values[parameter][..., position] for name, (parameter, position) in places.items()}


def row_probabilities(network: Network, row: Row, child: str, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """The row (last axis: state) for each parameter's values (last axis: component)."""
    if isinstance(row, Draw):
        return values[row.parameter][..., list(row.order)]
    given = component_values(network, expressions_of(row), values)
    return formula_probabilities(row, network.variables[child], given)


def state_positions(variable: Variable, values: np.ndarray) -> np.ndarray:
    """Which state of a defined variable each value is, or -1 for a value that is none of them."""
    assert variable.numbers is not None
    order = np.argsort(variable.numbers)
    numbers, values = variable.numbers[order], round_off(values)
    nearest = np.searchsorted((numbers[1:] + numbers[:-1]) / 2, values)
    return np.where(np.isclose(values, numbers[nearest], rtol=1e-9, atol=1e-13), order[nearest], -1)


def fixed_table(network: Network, name: str, values: Mapping[Any, np.ndarray] | None = None) -> np.ndarray:
    """A discrete conditional as one array with axes (*parents, child), at one value of each parameter.

    The values of inline rows may be one array, under their block.
    """
    conditional, child, values = network.conditionals[name], network.variables[name], values or {}
    if isinstance(conditional, Table):
        if not conditional.uncertain:
            return conditional.numbers
        rows = conditional.numbers.reshape(-1, len(child.states))
        block, others = network.parameters.split(conditional)
        if block and block in values:
            rows = block.filled(rows, values[block])
        else:
            rows, others = rows.copy(), conditional.uncertain
        for position, row in others.items():
            rows[position] = row_probabilities(network, row, name, values)
        return rows.reshape(conditional.numbers.shape)

    shape = [len(network.variables[parent].states) for parent in conditional.parents]
    check_table_size((*conditional.parents, name), (*shape, len(child.states)), conditional.where)
    states = dict(zip(conditional.parents, np.indices(shape, sparse=True), strict=True))
    if isinstance(conditional, Definition):
        given = states | component_values(network, [conditional.expression], values)
        chosen = state_positions(child, evaluate(conditional.expression, network.variables, given))
        return (np.broadcast_to(chosen, shape)[..., None] == np.arange(len(child.states))).astype(float)

    assert isinstance(conditional, NoisyOr)
    given = component_values(network, [conditional.leak, *conditional.strengths], values)
    present = evaluate(conditional.leak, {}, given)
    absent = 1 - present
    for parent, strength, active in zip(
        conditional.parents, conditional.strengths, conditional.present[1:], strict=True
    ):
        chance = (states[parent] == active) * evaluate(strength, {}, given)
        present, absent = present + absent * chance, absent * (1 - chance)
    return np.stack([absent, present] if conditional.present[0] else [present, absent], axis=-1)


def uncertain_rows(table: Table, positions: np.ndarray) -> Iterator[tuple[Row, np.ndarray]]:
    """Each distinct row at these positions of a CPT that is not plain numbers, and where it is among them."""
    runs = defaultdict(list)
    for position, run in grouped_positions(positions):
        if row := table.uncertain.get(position):
            runs[row].append(run)
    yield from ((row, np.concatenate(found)) for row, found in runs.items())


def row_bindings(
    network: Network,
    row: FormulaRow | Named,
    parameters: Mapping[str, np.ndarray],
    values: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """All that a row's formulas read, from each parameter's values (last axis: component) and the measurements."""
    return {**component_values(network, expressions_of(row), parameters), **values}


def log_row(
    network: Network,
    row: Row,
    child: str,
    parameters: Mapping[str, np.ndarray],
    values: Mapping[str, np.ndarray],
) -> np.ndarray:
    """ln of any row's entries (the last axis), or of its density."""
    if isinstance(row, Draw):
        return logarithm(parameters[row.parameter][..., list(row.order)])
    return log_probabilities(row, network.variables[child], row_bindings(network, row, parameters, values))


def row_at(row: FormulaRow | Named, child: str, values: Mapping[str, float]) -> FormulaRow | Named:
    """The row over components alone. If its child's value is among the `values`, the row is `at` it."""
    row = substituted_row(row, as_constants(values))
    return replace(row, at=values.get(child)) if isinstance(row, Named) else row
