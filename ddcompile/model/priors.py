"""The parameters' priors: their order, their ranges, their densities, and draws from them."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ddcompile.errors import ModelError
from ddcompile.model import densities
from ddcompile.model.checks import path_text
from ddcompile.model.expressions import Expression, components_of, evaluate
from ddcompile.model.intervals import global_bounds
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters
from ddcompile.model.rows import expressions_of, parameters_of
from ddcompile.model.statements import Draw, Named, Parameter

PROBES = 256  # draws from the prior at which a row must be a distribution, once its measurements are known


def prior_arguments(parameter: Parameter) -> tuple[Expression, ...]:
    """The expressions in its prior. Fixed pseudo-counts are none."""
    return () if parameter.prior is None else expressions_of(parameter.prior)


def hyperparameters_first(parameters: Mapping[str, Parameter]) -> list[Parameter]:
    """Each after those among them that its prior uses. A cycle is an error."""
    owners = {component: name for name, each in parameters.items() for component in each.components}
    uses = {
        name: [owners[used] for used in components_of(*prior_arguments(each)) if used in owners]
        for name, each in parameters.items()
    }
    try:
        return [parameters[name] for name in graphlib.TopologicalSorter(uses).static_order()]
    except graphlib.CycleError as error:
        cycle = error.args[1]
        message = f"the priors depend on each other in a cycle: {path_text(cycle)}"
        raise ModelError(message, parameters[cycle[0]].where) from None


def general_priors(parameters: Mapping[str, Parameter]) -> list[Parameter]:
    """Those that are no fixed Dirichlets, with their hyperparameters first. No inline row is named on the way."""
    listed = Parameters.of(parameters).listed
    return hyperparameters_first({name: each for name, each in listed.items() if each.prior is not None})


def ranges(parameters: Mapping[str, Parameter]) -> dict[str, tuple[float, float]]:
    """The least and the greatest value of each component that is not a probability, for `global_bounds`."""
    found: dict[str, tuple[float, float]] = {}
    for parameter in general_priors(parameters):
        if parameter.domain is not None:
            found[parameter.name] = float(parameter.values.min()), float(parameter.values.max())
        elif isinstance(parameter.prior, Named) and not parameter.simplex:
            low, high = densities.support(parameter.prior)
            least = math.nan if low is None else global_bounds(low, found)[0]
            greatest = math.nan if high is None else global_bounds(high, found)[1]
            found[parameter.name] = float(np.fmax(least, -math.inf)), float(np.fmin(greatest, math.inf))
    return found


def draw_given(
    parameter: Parameter, given: Mapping[str, np.ndarray], count: int, random: np.random.Generator
) -> np.ndarray:
    """Draws from one prior with axes (draw, component), given as many of the components that it uses."""
    from ddcompile.families.named import draw

    columns = [evaluate(e, {}, given) for e in prior_arguments(parameter)] or parameter.pseudo_counts
    arguments = np.stack([np.broadcast_to(column, count) for column in columns], axis=1)
    if parameter.domain is not None:
        return parameter.values[categorical(arguments, random), None]
    if isinstance(parameter.prior, Named) and not parameter.simplex:
        return draw(parameter.prior.distribution, list(arguments.T), random)[:, None]
    return dirichlet_draws(np.fmax(arguments, 1e-300), random)


def prior_draws(
    parameters: Mapping[str, Parameter], count: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """Joint draws of each named component, which heed neither constraints nor resolutions."""
    found: dict[str, np.ndarray] = {}
    for parameter in hyperparameters_first(parameters):
        drawn = draw_given(parameter, found, count, random)
        found.update(
            (name, column) for name, column in zip(parameter.components, drawn.T, strict=True) if name
        )
    return found


def allowed_draws(network: Network, count: int) -> dict[str, np.ndarray]:
    """Up to `count` values that the priors and the constraints allow. They are the same on every run."""
    with np.errstate(all="ignore"):
        drawn = prior_draws(network.parameters, count, np.random.default_rng(0))
    allowed = meet_constraints(network, drawn, count)
    return {name: values[allowed] for name, values in drawn.items()}


def probe_draws(network: Network) -> dict[str, np.ndarray]:
    """Allowed draws for checking formulas. They leave out the inline rows that no expression mentions."""
    parameters = network.parameters
    rows = (row for table in network.tables for row in parameters.split(table)[1].values())
    expressions = [
        *(part for row in rows if not isinstance(row, Draw) for part in expressions_of(row)),
        *(argument for each in parameters.listed.values() for argument in prior_arguments(each)),
        *(constraint.expression for constraint in network.parameter_constraints),
    ]
    names = dict.fromkeys([*parameters.listed, *parameters_of(network, expressions)])
    return allowed_draws(replace(network, parameters=Parameters(map(parameters.__getitem__, names))), PROBES)


def meet_constraints(network: Network, drawn: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """Which of so many draws of the components satisfy every constraint on the parameters."""
    allowed = np.ones(count, bool)
    for constraint in network.parameter_constraints:
        allowed &= np.abs(evaluate(constraint.expression, {}, drawn)) > 0
    return allowed


def categorical(weights: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A position on the last axis, drawn in proportion to the weights, for each line of them."""
    ends = weights.cumsum(axis=-1)
    return (ends[..., :-1] <= random.random((*ends.shape[:-1], 1)) * ends[..., -1:]).sum(axis=-1)


def dirichlet_draws(pseudo_counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One for each line of pseudo-counts, with axes (draw, component)."""
    logs = log_gammas(pseudo_counts, random)
    gammas = np.exp(logs - logs.max(axis=1, keepdims=True))
    return gammas / gammas.sum(axis=1, keepdims=True)


def log_gammas(shapes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The logarithms of gamma draws, which may themselves be below any float."""
    small = shapes < 1
    logs = np.log(random.standard_gamma(shapes + small))
    if small.any():  # A gamma(a) is a gamma(a + 1) times U^(1 / a).
        logs -= small * random.standard_exponential(logs.shape) / np.maximum(shapes, 1e-300)
    return logs
