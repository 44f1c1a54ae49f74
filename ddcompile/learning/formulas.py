"""The posterior of a formula of the parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ddcompile.errors import EvidenceError, ModelError, TooLargeError
from ddcompile.inference.arguments import generator
from ddcompile.inference.compiled import Compiled, parameters_only
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.estimates import Estimate, OnGrid, Point, Sampled
from ddcompile.inference.expectation import mean, parsed
from ddcompile.learning.em import PointEstimate
from ddcompile.learning.formula_tails import formula_orders
from ddcompile.learning.heavy_tails import infinite_moments
from ddcompile.learning.questions import for_question
from ddcompile.learning.result import Learnt, Result
from ddcompile.model import logarithmic
from ddcompile.model.binding import at_inputs
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import (
    Component,
    Expression,
    Operation,
    components_of,
    evaluate,
    minus,
    plus,
    times,
    variables_of,
)
from ddcompile.model.network import Network
from ddcompile.model.rows import parameters_of
from ddcompile.parameters.budget import WORK_BEFORE_SAMPLING

MOST_DRAWS = 200_000  # independent ones: a 95% interval's ends are then within 0.006 standard deviations
EXACT_DRAWS = 40_000  # below which those ends might miss by 0.05, and so break the accuracy promise
FEWEST_DRAWS = 4000
NUMBERS = 2**25  # in all the draws, which take a second or two
BLOCK = 2**21  # numbers drawn at a time
STANDARD_ERRORS = 6  # between the draws' mean and the circuit's, beyond which one of them lacks a tail


def formula_of(network: Network, text: str, given: Mapping[str, Any] | None) -> Expression:
    """An expression over components alone."""
    network, given = for_question(network, text, given)
    evidence = Evidence(network, given)
    if isinstance(text, str) and text not in network.formulas and (component := network.component(text)):
        return Component(component)
    expression = at_inputs(parsed(network, text), evidence, everything=True)
    for name in variables_of(expression):
        raise EvidenceError(
            f"{text!r} reads the variable {name}: give its value, as in given={{{name!r}: ...}}"
        )
    return expression


def posterior_of_formula(learnt: Learnt, name: str, expression: Expression) -> Estimate:
    """An exact fit's moments come from its circuit where that is quick. Quantiles always come from draws."""
    result = learnt.result
    space = result.space
    if not components_of(expression):
        return OnGrid(name, _at(result, expression, np.empty((1, 0))), np.ones(1))
    if isinstance(result, PointEstimate):
        return Point(name, _at(result, expression, result.mode[None]).item())
    random = generator(learnt.seed)
    count = result.stored or int(np.clip(NUMBERS // space.size, FEWEST_DRAWS, MOST_DRAWS))
    step = result.stored or max(BLOCK // space.size, 1)
    blocks = (result.draws(min(step, count - start), random) for start in range(0, count, step))
    values = np.concatenate([_at(result, expression, block) for block in blocks])

    # A moment with a draw beyond any float is beyond any float too.
    orders = np.where(
        [-math.inf in values, math.inf in values], 1, formula_orders(learnt, expression, random)
    )
    if orders.min() == 1:
        exact = result.exact
        moments = infinite_moments(orders, math.nan)
    else:
        moments = _exact_moments(result, expression, values, orders.min() > 2) if result.exact else None
        exact = moments is not None
        moments = moments or infinite_moments(orders, values.mean())
    estimate = Sampled(name, values, moments)
    estimate.exact = exact and count >= EXACT_DRAWS
    return estimate


def _at(result: Result, expression: Expression, draws: np.ndarray) -> np.ndarray:
    given = {name: draws[:, result.space.position(name)] for name in components_of(expression)}
    values = np.broadcast_to(evaluate(expression, {}, given), len(draws))
    if np.isnan(values).any():  # An overflow is undefined in floats, but not in logarithms.
        logs = logarithmic.evaluate(
            expression, {name: logarithmic.from_float(x) for name, x in given.items()}
        )
        values = np.where(np.isnan(values), logarithmic.to_float(logs), values)
    if np.isnan(values).any():
        raise ModelError(
            "this is undefined for some values of the parameters: look for a division by zero, or a logarithm or a "
            "root of a negative number",
            expression.where if isinstance(expression, Operation) else None,
        )
    return values


def _exact_moments(
    result: Result, expression: Expression, draws: np.ndarray, has_variance: bool
) -> tuple[float, float] | None:
    """The circuit's mean and standard deviation, if it can afford them and the formula's `draws` bear them out."""
    network = result.space.declared
    try:
        if not (circuit := result.circuit(parameters_only(network), parameters_of(network, [expression]))):
            return None
        quick = Compiled(circuit.network, (), circuit.memory, circuit.data, work=WORK_BEFORE_SAMPLING)
        conditioned = Conditioned(quick, Evidence(quick.network))
        centre = mean(conditioned, expression)
        deviation = plus(expression, minus(centre))
        variance = mean(conditioned, times(deviation, deviation)) if has_variance else draws.var()
    except (TooLargeError, ModelError):  # A grid may meet a pole that no draw does.
        return None
    std = math.sqrt(max(variance, 0))
    if not abs(centre - draws.mean()) <= std * (0.01 + STANDARD_ERRORS / math.sqrt(len(draws))) < math.inf:
        return None
    return centre, std if has_variance else math.inf
