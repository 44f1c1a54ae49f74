"""Interval arithmetic must enclose every value, whatever the operator."""

import numpy as np
import pytest

from ddcompile.model.expressions import OPERATORS, Component, Operation, evaluate
from ddcompile.model.intervals import bounds

UNARY = {"neg", "abs", "exp", "log", "log1p", "logistic", "softplus", "lgamma", "not"}


@pytest.mark.parametrize("operator", OPERATORS)
def test_bounds_enclose_the_values_in_a_box(operator):
    random = np.random.default_rng(0)
    names = "abc"[: 1 if operator in UNARY else 3 if operator == "if" else 2]
    expression = Operation(operator, tuple(map(Component, names)))
    # Axes: name, point, box. The points are the ends of a box, whole numbers, and others.
    low, high = np.sort(random.integers(-3, 4, (2, len(names), 1, 500)), axis=0).astype(float)
    shares = random.choice([0, 1, 0.5, 0.25, 0.3, 0.9], (len(names), 40, 500))
    values = evaluate(expression, {}, dict(zip(names, low + shares * (high - low), strict=True)))
    least, greatest = bounds(expression, {name: (low[i], high[i]) for i, name in enumerate(names)})
    assert not ((values < least - 1e-12) | (values > greatest + 1e-12)).any()
    assert operator in ("lgamma", "lgamma_ratio", "weigh") or np.isfinite(least + greatest).any()
