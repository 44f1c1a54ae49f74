"""A network at known inputs and measurements, which is a discrete network again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ddcompile.errors import EvidenceError, ModelError, listing
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import (
    Expression,
    at_states,
    components_of,
    variables_of,
)
from ddcompile.model.network import Network
from ddcompile.model.priors import probe_draws
from ddcompile.model.rows import (
    expressions_of,
    invalid_row_message,
    is_distribution,
    log_probabilities,
    row_at,
)
from ddcompile.model.statements import Draw, Input, Named, Row, Table
from ddcompile.model.variables import Variable
from ddcompile.numerics import LEAST_LOG

LARGEST_SQUARED = 1e150  # Beyond this, a density may overflow as it squares a measurement.


def needs_binding(network: Network) -> bool:
    """Whether it has inputs or measured variables, and is no linear Gaussian network."""
    return bool(network.measured or network.inputs) and not network.gaussian


def not_discrete_error(network: Network, call: str) -> ModelError:
    """The refusal of a call that needs one discrete joint distribution."""
    if network.decisions:
        return ModelError(
            f"{call} needs one joint distribution, and this model has decisions: "
            f"set {listing(network.decisions)} with model.do"
        )
    names = listing(list(dict.fromkeys((*network.inputs, *network.measured))), 4)
    return ModelError(
        f"{call} needs a discrete network, and this one has inputs or measured variables: {names}"
    )


def check_bindable(network: Network) -> None:
    for name in sorted(network.relevant(()) & {*network.requirements, *network.measured}):
        raise ModelError(
            f"a factor, feature or constraint depends on {name}, and cannot depend on an input or a measurement"
        )


def overflow_message(values: Mapping[str, float]) -> str | None:
    """What to say of measurements that were given no weight, if floats may be to blame and not the model."""
    huge = [f"{name}={value:.15g}" for name, value in values.items() if abs(value) > LARGEST_SQUARED]
    return f"{huge[0]} cannot be weighed, since its square is past the range of floats" if huge else None


def at_inputs(expression: Expression, evidence: Evidence, everything: bool = False) -> Expression:
    """The expression at the evidence on the inputs, or on `everything` that is given."""
    network, known = evidence.network, evidence.given
    states = {
        name: evidence.values.get(name, evidence.states[network.position(name), 0])
        for name in (known if everything else known.intersection(network.inputs))
    }
    return at_states(expression, network.variables, states)


def at_measurements(network: Network, values: Mapping[str, float]) -> Network:
    """Each measured variable, which must be among the `values`, gets that value as its one state.

    Its CPT then holds densities. They weigh the parents only where it is observed, since it is barren elsewhere.
    """
    variables = {**network.variables, **{name: Variable(name, (values[name],)) for name in network.measured}}
    conditionals = dict(network.conditionals)
    probes = functools.cache(lambda: probe_draws(network))
    for name, statement in network.conditionals.items():
        if isinstance(statement, Table) and (
            network.reads_measurements(statement)
            or any(isinstance(r, Named) for r in network.parameters.split(statement)[1].values())
        ):
            family = {each: values[each] for each in (*statement.parents, name) if each in values}
            conditionals[name] = _table_at(statement, variables[name], family, probes)
        elif isinstance(statement, Input) and name in values:
            conditionals[name] = Table(name, (), np.ones(1), {}, statement.where, np.zeros(1))
    return replace(network, variables=variables, conditionals=conditionals)


def rescaled(evidence: Evidence) -> tuple[Network, float]:
    """The network with each CPT's densities divided by the largest that the evidence allows, and ln of the divisors."""
    network = evidence.network
    conditionals, log_scale = dict(network.conditionals), 0.0
    for name, table in network.conditionals.items():
        if isinstance(table, Table) and table.log_likelihood is not None and not table.uncertain:
            states = (evidence.states[network.position(each), 0] for each in (*table.parents, name))
            allowed = tuple(slice(None) if state < 0 else state for state in states)
            peak = float(table.log_likelihood[allowed].max())
            conditionals[name] = replace(table, log_likelihood=np.minimum(table.log_likelihood - peak, 0))
            log_scale += peak
    return replace(network, conditionals=conditionals), log_scale


def _table_at(
    table: Table, child: Variable, values: Mapping[str, float], probes: Callable[[], Mapping[str, np.ndarray]]
) -> Table:
    measured = child.name in values
    numbers = table.numbers.reshape(-1, child.size).copy()
    logs = np.zeros(numbers.shape)
    if table.log_likelihood is not None:
        logs += table.log_likelihood.reshape(logs.shape)
    uncertain: dict[int, Row] = {}
    for position, row in table.uncertain.items():
        if isinstance(row, Draw):
            uncertain[position] = row
        elif components_of(*expressions_of(bound := row_at(row, child.name, values))):
            if variables_of(*expressions_of(row)) and not is_distribution(bound, probes()).all():
                raise EvidenceError(invalid_row_message(bound, child.name, values))
            uncertain[position] = bound
        elif not is_distribution(bound, {}):
            raise EvidenceError(invalid_row_message(bound, child.name, values))
        else:
            # The bound row has its constants worked out, and those may have underflowed.
            written = replace(row, at=values[child.name]) if isinstance(row, Named) and measured else row
            found = log_probabilities(written, child, {name: np.array(x) for name, x in values.items()})
            apart = measured | ((found < LEAST_LOG) & (found > -np.inf))
            # A density, or what a float cannot hold of a probability, is kept apart as a logarithm.
            held = np.where(apart, 0 if measured else LEAST_LOG, found)
            numbers[position] = np.exp(held)
            logs[position, apart] = found[apart] - held[apart]
    shape = table.numbers.shape
    return Table(
        child.name,
        table.parents,
        numbers.reshape(shape),
        uncertain,
        table.where,
        logs.reshape(shape) if measured or logs.any() else None,
    )
