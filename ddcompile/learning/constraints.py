"""Constraints on the parameters: where they hold, and an exact penalty that leads a search to where they do."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.errors import ModelError
from ddcompile.model.expressions import INEQUALITIES, Expression, Operation, components_of, evaluate

PENALTY = 1e18  # nats per constraint broken, and per unit by which it is broken: more than any data can weigh


def satisfied(space: ParameterSpace, values: np.ndarray) -> np.ndarray:
    """Which constraints hold, with axes (constraint, draw), for values with axes (draw, component)."""
    faults = np.array(shortfalls(space, lambda position: values[:, position]))
    return faults.reshape(len(faults), len(values)) == 0


def unsatisfied(space: ParameterSpace, holds: np.ndarray) -> ModelError:
    """The error for a search in which no point `satisfied` all the constraints. It blames the one met least often."""
    return ModelError(
        "the sampler found no values that satisfy this constraint together with the others",
        space.constraints[int(holds.sum(axis=1).argmin())].where,
    )


def shortfalls(space: ParameterSpace, values: Callable[[int], np.ndarray]) -> list[np.ndarray]:
    """How far each constraint is from holding, given the values of the component at each position."""
    tests = [constraint.expression for constraint in space.constraints]
    given = {name: values(space.position(name)) for name in components_of(*tests)}
    return [shortfall(test, given) for test in tests]


def shortfall(test: Expression, given: Mapping[str, np.ndarray]) -> np.ndarray:
    """Zero where the test holds. Elsewhere it is above one, and shrinks toward the region in which it holds."""
    if isinstance(test, Operation) and test.operator in ("and", "or"):
        parts = np.array(np.broadcast_arrays(*(shortfall(operand, given) for operand in test.operands)))
        return parts.sum(axis=0) if test.operator == "and" else parts.min(axis=0)
    holds = np.abs(evaluate(test, {}, given)) > 0
    if holds.all() or not (isinstance(test, Operation) and test.operator in INEQUALITIES):
        return 1.0 - holds
    left, right = (evaluate(operand, {}, given) for operand in test.operands)
    return np.where(holds, 0, 1 + np.fmin(np.abs(left - right), 1e6))
