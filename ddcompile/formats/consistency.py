"""Whether a decoded model fits together, so that no file can make the engine index outside an array.

A failure is a ValueError, or whatever looking up a missing name or field raises.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ddcompile.model.cases import Cases, Steps
from ddcompile.model.checks import parents_first
from ddcompile.model.decisions import decision_order
from ddcompile.model.expressions import (
    OPERATORS,
    Expression,
    Is,
    Operation,
    components_of,
    variables_of,
    walk,
)
from ddcompile.model.inline import InlineRows
from ddcompile.model.loop import OpenLoop
from ddcompile.model.network import Network
from ddcompile.model.priors import general_priors, prior_arguments
from ddcompile.model.rows import expressions_of
from ddcompile.model.statements import (
    MAX_TABLE_ENTRIES,
    Definition,
    Draw,
    FormulaRow,
    Input,
    LinearGaussian,
    Named,
    NoisyOr,
    Parameter,
    Table,
)
from ddcompile.model.unrolling import flattened, markov_order, step_of, unrolled


def check_network(network: Network) -> None:
    require(all(name == v.name for name, v in network.variables.items()))
    require(all(v.edges is None or len(v.edges) == len(v.states) + 1 for v in network.variables.values()))
    for name, parameter in network.parameters.listed.items():
        require(name == parameter.name)
        _check_parameter(network, parameter)
    for block in network.parameters.blocks:
        _check_block(block)
    general_priors(network.parameters)  # It refuses a cycle.
    for name, conditional in network.conditionals.items():
        shape = _shape(network, (*conditional.parents, name))
        require(name == conditional.child)
        match conditional:
            case Table():
                _check_table(network, conditional, shape)
            case NoisyOr(_, parents, strengths, leak, present):
                require(len(present) == len(shape) and set(present) <= {0, 1})
                require(set(shape) == {2} and len(strengths) == len(parents))
                check_expressions(network, (*strengths, leak))
            case Definition(_, expression):
                check_expressions(network, [expression])
            case LinearGaussian(_, parents, _, coefficients, std):
                require(len(coefficients) == len(parents) and std >= 0)
            case _:
                require(isinstance(conditional, Input))
        require(isinstance(conditional, LinearGaussian) == network.gaussian)
    require(not network.gaussian or network.measured == network.names)
    parents_first(network.conditionals)
    for factor in network.factors:
        require(factor.weights.shape == _shape(network, factor.scope) and factor.weights.dtype == float)
        require(0 <= factor.weights.min() <= factor.weights.max() < np.inf)
    check_expressions(network, [s.expression for s in (*network.features, *network.constraints)])  # type: ignore[attr-defined]
    check_expressions(network, list(network.formulas.values()))
    require(all(type(value) is float and np.isfinite(value) for value in network.constants.values()))
    for utility in network.utilities:
        require(utility.numbers.shape == _shape(network, utility.scope) and utility.numbers.dtype == float)
        require(isinstance(utility.name, str) and np.isfinite(utility.numbers).all())
        check_expressions(network, [utility.formula])
    for name, decision in network.decisions.items():
        require(bool(_shape(network, (*decision.known, name)) and network.variables[name].states))
    if network.decisions:
        decision_order(network)
    if network.loop is not None:
        _check_loop(network, network.loop)


def _check_loop(network: Network, loop: OpenLoop) -> None:
    require(
        all(type(each.first) is int and each.first <= loop.last for each in (*loop.series, *loop.formulas))
    )
    require(type(loop.last) is int and loop.last - loop.first < len(network.variables))
    for name, conditional in network.conditionals.items():
        require(
            all(step_of(loop, parent) <= step_of(loop, name) <= loop.last for parent in conditional.parents)
        )
    check_network(unrolled(network, loop.last - loop.first + 1 + markov_order(network)))


def _check_cells(given: Cases | Steps, count: int, network: Network) -> None:
    sizes = np.array(_shape(network, given.columns), dtype=int)
    require(given.evidence_states.dtype == np.int32 and given.evidence_states.shape == (len(sizes), count))
    require(((given.evidence_states >= -1) & (given.evidence_states < sizes[:, None])).all())
    require(given.values.keys() == set(given.columns).intersection(network.measured))
    for name, numbers in given.values.items():
        present = given.evidence_states[given.columns.index(name)] >= 0
        require(numbers.dtype == float and np.array_equal(np.isnan(numbers), ~present))
        known = numbers[present]
        require(np.isfinite(known).all())
        require(not network.variables[name].whole or ((known >= 0) & (known % 1 == 0)).all())


def _check_steps(cases: Cases, network: Network) -> None:
    steps, loop = cases.steps, network.loop
    require(steps is not None and loop is not None and steps.keys is not None)
    assert steps is not None and loop is not None and steps.keys is not None
    starts, places, keys = steps.starts, steps.places, steps.keys
    require(
        all(
            array.dtype == np.int64 and array.ndim == 1 for array in (starts, places, keys.cases, keys.stamps)
        )
    )
    require(len(starts) == len(cases.counts) + 1 and starts[0] == 0 and (steps.lengths > 0).all())
    require(loop.named.keys() >= set(steps.columns) and not any(map(loop.locate, cases.columns)))
    _check_cells(steps, int(starts[-1]), flattened(network))
    require(((places >= -1) & (places < starts[-1])).all())
    require(len(keys.cases) == len(places) and ((keys.cases >= 0) & (keys.cases < len(keys.labels))).all())
    require(keys.step is None or len(keys.stamps) == len(places))


def check_cases(cases: Cases, network: Network) -> None:
    _check_cells(cases, len(cases.counts), network)
    require(cases.counts.shape == cases.rows.shape == (len(cases.counts),) and (cases.counts > 0).all())
    if cases.steps is not None or (network.loop is not None and len(cases.counts)):
        _check_steps(cases, network)
    if (members := cases.members) is not None:
        require(members.dtype.kind == "i" and members.ndim == 1)
        require(members.min(initial=-1) == -1 and members.max(initial=-1) < len(cases.counts))


def _check_parameter(network: Network, parameter: Parameter) -> None:
    prior, size = parameter.prior, len(parameter.components)
    if prior is None:
        require(len(parameter.pseudo_counts) == size and min(parameter.pseudo_counts) > 0)
        require(parameter.domain is None)
        return
    require(not parameter.pseudo_counts and isinstance(prior, FormulaRow) == (parameter.domain is not None))
    require(len(prior_arguments(parameter)) == size if parameter.simplex else size == 1)
    if not parameter.simplex:
        _check_row(network, prior, parameter.domain.size if parameter.domain else 1)
    check_expressions(network, prior_arguments(parameter))
    require(not variables_of(*prior_arguments(parameter)))


def _check_block(block: InlineRows) -> None:
    positions, rows = block.positions, math.prod(block.shape[:-1])
    require(positions.dtype == np.int64 and positions.ndim == 1 and bool((np.diff(positions) > 0).all()))
    require(0 <= positions[0] <= positions[-1] < rows <= MAX_TABLE_ENTRIES)
    require(
        block.pseudo_counts.shape == (len(block), len(block.child.states)) and block.distinct.dtype == float
    )
    require(0 < block.distinct.min() <= block.distinct.max() < np.inf)
    block.check_names()


def _check_row(network: Network, row: FormulaRow | Named, states: int) -> None:
    if isinstance(row, FormulaRow):
        require(len(row.entries) == states)
    else:
        from ddcompile.families.named import ARGUMENTS

        require(len(row.arguments) == len(ARGUMENTS[row.distribution]))
    check_expressions(network, expressions_of(row))


def _check_table(network: Network, table: Table, shape: tuple[int, ...]) -> None:
    require(table.numbers.shape == shape and table.numbers.dtype == float)
    rows = table.numbers.reshape(-1, shape[-1])
    block, others = network.parameters.split(table)
    if block:
        require(block.shape == shape and block.child.name == table.child)
        require(all(block.index(position) is None for position in others))
    for position, row in others.items():
        require(isinstance(position, int) and 0 <= position < len(rows))
        if isinstance(row, Draw):
            parameter = network.parameters[row.parameter]
            size = len(parameter.components)
            require(parameter.simplex and size == shape[-1] and sorted(row.order) == list(range(size)))
        else:
            _check_row(network, row, shape[-1])
    if network.variables[table.child].measured:
        require(sum(isinstance(row, Named) for row in table.uncertain.values()) == len(rows))
    uncertain = np.append(block.positions if block else [], list(others)).astype(np.intp)
    fixed = np.delete(rows, uncertain, axis=0) if table.uncertain else rows
    require(not fixed.size or 0 <= fixed.min() <= fixed.max() <= 1 + 1e-9)


def check_expressions(network: Network, expressions: Sequence[Expression]) -> None:
    require(all(name in network.variables for name in variables_of(*expressions)))
    require(all(name in network.components for name in components_of(*expressions)))
    for part in (part for expression in expressions for part in walk(expression)):
        require(isinstance(part, Expression))
        if isinstance(part, Is):
            require(0 <= part.state < len(network.variables[part.variable].states))
        elif isinstance(part, Operation):
            require(part.operator in OPERATORS and bool(part.operands))


def _shape(network: Network, scope: Sequence[str]) -> tuple[int, ...]:
    require(len(set(scope)) == len(scope))
    return tuple([network.variables[name].size for name in scope])


def require(holds: bool | np.bool_) -> None:
    if not holds:
        raise ValueError("the parts of the model do not fit together")
