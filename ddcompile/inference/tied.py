"""How an event's probability moves with parameters that are tied or in formulas, each held at its mean."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ddcompile.engine.program import DOWNWARD
from ddcompile.inference.compiled import Compiled, parameters_only
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.parameters import estimates, means_of
from ddcompile.inference.sensitivity import SensitivityFunctions, at_means, curves
from ddcompile.lowering.draws import Draws
from ddcompile.lowering.query import Query
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import Expression
from ddcompile.model.statements import Parameter

STEP = 1e-5  # of a central difference, relative to the value: it balances truncation and rounding near 1e-10
AT_ONCE = 16  # components whose two neighbouring points share one circuit


def _means(compiled: Compiled) -> Draws:
    """One point, from before the evidence. A discrete parameter is in its likeliest state."""
    parameters = compiled.network.parameters
    if compiled.draws:
        point = compiled.draws[np.zeros(1, np.intp)]
        for key, drawn in compiled.draws.values.items():
            if key in parameters.listed and parameters[key].domain:
                states, counts = np.unique(drawn, return_counts=True)
                point.values[key][:] = states[counts.argmax()]
            else:
                point.values[key][:] = drawn.mean(axis=0)
        return point
    alone = Compiled(parameters_only(compiled.network), (), compiled.memory, compiled.data)
    found, values = estimates(Conditioned(alone, Evidence(alone.network))), []
    for parameter in parameters.values():
        values.append(means := means_of(parameter, found))
        if not (parameter.simplex or parameter.domain):
            # A mean of zero comes out as noise, which is no scale for a step.
            estimate = found[parameter.name]
            if abs(means[0]) < STEP * estimate.std < np.inf and estimate.points[0] < 0:
                means[0] = 0
    return Draws(parameters.views(np.concatenate([[], *values])[None]))


def parameter_curves(conditioned: Conditioned, test: Expression) -> Iterator[SensitivityFunctions]:
    """Central differences, for the components that have no sensitivity function. A named one gets its tangent."""
    compiled, evidence = conditioned.compiled, conditioned.evidence
    parameters, covered = compiled.network.parameters, at_means(conditioned, test)
    named = [
        (parameter, position)
        for parameter in parameters.listed.values()
        for position, label in enumerate(parameter.components)
        if label and not parameter.domain and not (parameter.inline and covered)
    ]
    if covered and not named:
        return
    point = _means(compiled)

    def at(draws: Draws) -> Compiled:
        return Compiled(
            compiled.network, compiled.observed, compiled.memory, None, compiled.order, draws=draws
        )

    if parameters.blocks and not covered:
        yield curves(Conditioned(at(point), evidence), test, uncertain=True)
    for start in range(0, len(named), AT_ONCE):
        some = named[start : start + AT_ONCE]
        draws = point[np.zeros(2 * len(some) + 1, np.intp)]
        steps = np.array([_nudged(draws, 2 * line, *component) for line, component in enumerate(some)])
        chances = _at_each(at(draws), evidence, test)
        rare = int(chances[:, -1].argmin())  # The smaller side keeps its digits.
        slopes = (1 - 2 * rare) * (chances[rare, :-1:2] - chances[rare, 1::2]) / (2 * steps)
        labels = [str(parameter.components[position]) for parameter, position in some]
        values = np.array([point.values[parameter.name][0, position] for parameter, position in some])
        holds, fails = chances[:, -1].tolist()
        rises = np.stack([slopes, -slopes])
        intercepts = chances[:, -1:] - rises * values
        yield SensitivityFunctions(holds, fails, labels, values, rises, intercepts, np.zeros(len(some), bool))


def _nudged(draws: Draws, first: int, parameter: Parameter, position: int) -> float:
    """Move a component up in one draw and down in the next, and give the step."""
    pair = draws.values[parameter.name][first : first + 2]
    value, direction = pair[0, position], np.ones(1)
    step = STEP * (abs(value) or 1)
    if parameter.simplex:
        direction = pair[0].copy()
        direction[position] = 0
        step = STEP * min(value, direction.sum())
        direction /= -direction.sum()
        direction[position] = 1
    pair += np.outer([step, -step], direction)
    return float(step)


def _at_each(compiled: Compiled, evidence: Evidence, test: Expression) -> np.ndarray:
    """The event's probability and its complement's, with axes (side, draw)."""
    program = compiled.program(Query(expressions=(test,)), evidence)
    ((question, holds),) = program.lowered.summands[0]
    program = program.reporting(scopes=((program.lowered.draw,),), inputs=(question,))
    holds = np.nan_to_num(holds)
    weights = program.weights(np.stack([holds, 1 - holds], axis=1))
    logs, marginals, _ = program.solver.rows(program.states.repeat(2, axis=1), weights, DOWNWARD)
    with np.errstate(all="ignore"):
        joint = np.where(logs > -np.inf, marginals * np.exp(logs - logs.max()), 0).T
        return joint / joint.sum(axis=0)
