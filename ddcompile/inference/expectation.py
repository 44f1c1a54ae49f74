"""The expectation of an expression, and the probability of an event."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.joint_marginals import few_states, joint_table
from ddcompile.lowering.graph import undefined_error
from ddcompile.lowering.query import Query
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import (
    TESTS,
    Component,
    Expression,
    Is,
    Number,
    Operation,
    Value,
    components_of,
    evaluate,
    variables_of,
)
from ddcompile.model.network import Network
from ddcompile.model.statements import Parameter

Event = Mapping[Any, Any] | str


def parsed(network: Network, text: str) -> Expression:
    from ddcompile.language import parse_expression

    if not isinstance(text, str):
        raise EvidenceError(f"an expression is text, such as 'A * B', and not {text!r}")
    return parse_expression(text, network)


def event_test(network: Network, event: Event) -> Expression:
    """An expression that is one where the event holds and zero elsewhere."""
    if isinstance(event, str):
        test = parsed(network, event)
        if not _is_test(network, test):
            raise EvidenceError(
                f"{event!r} is a number, not a test: compare it with something, or ask for its expectation"
            )
        return Operation("!=", (test, Number(0.0)), test.where if isinstance(test, Operation) else None)
    if isinstance(event, Mapping) and (shared := [name for name in event if _is_discrete(network, name)]):
        others = event_test(network, {name: state for name, state in event.items() if name not in shared})
        return Operation("and", (others, *(_has_state(network.parameters[n], event[n]) for n in shared)))
    findings, names = Evidence(network, event), network.names
    for name in findings.values:
        if not network.variables[name].whole:
            raise EvidenceError(
                f"{name} is real, so no one value has a probability; write a test, such as '{name} > 2'"
            )
    if any(isinstance(value, Mapping) for value in event.values()):
        raise EvidenceError("an event gives each variable a state or a set of states, not likelihoods")
    discrete = (place for place in findings.known if names[place] not in findings.values)
    tests: list[Expression] = [Is(names[place], int(findings.states[place, 0])) for place in discrete]
    tests += (Operation("==", (Value(name), Number(value))) for name, value in findings.values.items())
    for place, allowed in findings.likelihoods.items():
        tests.append(
            Operation("or", (Number(0.0), *(Is(names[place], s) for s in np.flatnonzero(allowed).tolist())))
        )
    return Operation("and", (Number(1.0), *tests))


def _is_discrete(network: Network, name: object) -> bool:
    """Whether it names a discrete parameter."""
    return name in network.parameters.listed and network.parameters[str(name)].domain is not None


def _has_state(parameter: Parameter, states: object) -> Expression:
    assert parameter.domain is not None
    places = map(parameter.domain.index, states if isinstance(states, Set) else [states])
    tests = (Operation("==", (Component(parameter.name), Number(parameter.values.item(p)))) for p in places)
    return Operation("or", (Number(0.0), *tests))


def _is_test(network: Network, expression: Expression) -> bool:
    match expression:
        case Operation("if", (_, *branches)):
            return all(_is_test(network, branch) for branch in branches)
        case Operation(operator):
            return operator in TESTS
        case Value(name):
            variable = network.variables[name]
            return not variable.measured and bool(np.isin(np.asarray(variable.numbers), (0, 1)).all())
        case Number(value):
            return value in (0, 1)
    return not isinstance(expression, Component)


def expectation(conditioned: Conditioned, text: str) -> float:
    return mean(conditioned, parsed(conditioned.compiled.network, text))


def probability(conditioned: Conditioned, event: Event) -> float:
    return min(mean(conditioned, event_test(conditioned.compiled.network, event)), 1.0)


def mean(conditioned: Conditioned, expression: Expression) -> float:
    """Each summand gets a factor of ones, whose marginal is the joint distribution of what it depends on."""
    network, names = conditioned.compiled.network, variables_of(expression)
    if not components_of(expression) and few_states(conditioned.compiled, scope := network.positions(names)):
        table = joint_table(conditioned, scope)
        states: dict[str, np.ndarray] = dict(zip(names, np.indices(table.shape, sparse=True), strict=True))
        if np.isfinite(found := (table * evaluate(expression, network.variables, states)).sum()):
            return float(found)
    program = conditioned.program(Query(expressions=(expression,)))
    factors, pieces = zip(*program.lowered.summands[0], strict=True)
    marginals = program.reporting(watched=factors).flat_marginals()
    values = np.concatenate(pieces)
    values = np.where(marginals > 0, values, 0)
    if not np.isfinite(values).all():
        raise undefined_error(expression.where if isinstance(expression, Operation) else None)
    return _sum_of_means(marginals, values, np.array([len(piece) for piece in pieces]))


def _sum_of_means(marginals: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> float:
    """For tables of these sizes, end to end, by the corrected two-pass algorithm.

    A marginal adds to one only up to rounding. So each mean is corrected by the mean of the deviations from it, and
    large values that cancel leave an error in proportion to their spread, and not to their size.
    """
    means = np.add.reduceat(marginals * values, sizes.cumsum() - sizes)
    with np.errstate(all="ignore"):
        correction, total = float(marginals @ (values - means.repeat(sizes))), float(means.sum())
    return math.fsum([*means.tolist(), correction]) if math.isfinite(total + correction) else total
