"""Proves that constraints on parameters are infeasible. A failure to prove it says nothing.

Linear inequalities are refuted by Farkas' lemma: a weighted sum of them that is never positive. Other tests are refuted
by interval branch and prune, in which boxes are halved until each one fails.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from ddcompile.model.expressions import Expression, Operation, components_of, parts
from ddcompile.model.intervals import HUGE, bounds, truth
from ddcompile.model.linear import as_fraction, linear_form
from ddcompile.model.statements import Parameter

Ranges = Mapping[str, tuple[float, float]]  # of the components that are not probabilities

_MOST_BOXES = 4096
_MOST_HALVINGS = 40


def refuted(
    tests: Sequence[Expression], parameters: Sequence[Parameter], ranges: Ranges | None = None
) -> bool:
    """Whether it is certain that the prior gives the tests, taken together, no probability."""
    ranges = (
        {each.name: (-math.inf, math.inf) for each in parameters if not each.simplex}
        if ranges is None
        else ranges
    )
    return _by_intervals(tests, parameters, ranges) or _by_weighted_sum(tests, parameters, ranges)


def _by_intervals(tests: Sequence[Expression], parameters: Sequence[Parameter], ranges: Ranges) -> bool:
    names = components_of(*tests)
    axes = {name: axis for axis, name in enumerate(names)}
    # Axes: component, box.
    low, high = np.clip([ranges.get(name, (0.0, 1.0)) for name in names], -HUGE, HUGE).T[..., None]
    discrete = {
        axes[each.name]: np.sort(each.values) for each in parameters if each.domain and each.name in axes
    }
    simplexes = []
    for parameter in (each for each in parameters if each.simplex):
        members = [axes[name] for name in parameter.components if name in axes]
        simplexes.append((members, len(members) == len(parameter.components)))
        if parameter.resolution is not None:
            low[members] = 1 / parameter.resolution
            high[members] = 1 - (len(parameter.pseudo_counts) - 1) / parameter.resolution
    for halving in range(_MOST_HALVINGS if len(names) <= _MOST_HALVINGS else 1):
        boxes = {name: (low[axis], high[axis]) for name, axis in axes.items()}
        alive = np.ones(low.shape[1], dtype=bool)
        for members, whole in simplexes:
            alive &= low[members].sum(axis=0) <= 1 + 1e-9
            alive &= (high[members].sum(axis=0) >= 1 - 1e-9) | (not whole)
        for test in tests:
            alive &= truth(bounds(test, boxes))[1] > 0
        if not 0 < alive.sum() <= _MOST_BOXES:
            return not alive.any()
        low, high = np.tile(low[:, alive], 2), np.tile(high[:, alive], 2)
        axis, half = halving % len(names), low.shape[1] // 2
        least, greatest = low[axis, :half], high[axis, :half]
        middle = (least + greatest) / 2
        if names[axis] in ranges:  # An open range is halved by its orders of magnitude.
            middle = np.clip(np.sinh((np.arcsinh(least) + np.arcsinh(greatest)) / 2), least, greatest)
        high[axis, :half] = low[axis, half:] = middle
        if (values := discrete.get(axis)) is not None:
            below = np.searchsorted(values, middle, "right") - 1
            high[axis, :half] = values[below]
            low[axis, half:] = np.minimum(values[np.minimum(below + 1, len(values) - 1)], high[axis, half:])
    return False


def _inequalities(test: Expression, continuous: bool) -> Iterator[dict[str | None, float]]:
    """Linear forms that the test requires to be positive. On a continuous prior, >= is as strict as >."""
    for part in parts(test, "and"):
        match part:
            case Operation("<" | ">" | "<=" | ">=" as sign, sides) if continuous or "=" not in sign:
                larger, smaller = sides if ">" in sign else sides[::-1]
                form = linear_form(Operation("+", (larger, Operation("neg", (smaller,)))))
                if form is not None and all(abs(coefficient) < 1e12 for coefficient in form.values()):
                    yield form


def _by_weighted_sum(tests: Sequence[Expression], parameters: Sequence[Parameter], ranges: Ranges) -> bool:
    continuous = all(parameter.continuous for parameter in parameters)
    columns = [name or "" for parameter in parameters for name in parameter.components]
    owners = np.repeat(np.arange(len(parameters)), [len(parameter.components) for parameter in parameters])
    forms = [form for test in tests for form in _inequalities(test, continuous)]
    if not forms or len(forms) * len(columns) > 10**5:
        return False
    # Axes: inequality, component.
    slopes = np.array([[form.get(name, 0.0) for name in columns] for form in forms])
    offsets = np.array([form.get(None, 0.0) for form in forms])
    # One that is the same everywhere, such as t[1] + t[2] <= 1, may hold with equality.
    simplexes = np.flatnonzero([parameter.simplex for parameter in parameters])
    varying = (slopes != slopes[:, np.searchsorted(owners, owners)] * np.isin(owners, simplexes)).any(axis=1)
    slopes, offsets = slopes[varying], offsets[varying]
    if not len(offsets):
        return False

    from scipy.optimize import linprog

    # The last unknown is the smallest of the forms, which is made as large as it can be.
    best = linprog(
        [0] * len(columns) + [-1],
        A_ub=np.c_[-slopes, np.ones(len(offsets))],
        b_ub=offsets,
        A_eq=np.c_[owners == simplexes[:, None], np.zeros(len(simplexes))],
        b_eq=np.ones(len(simplexes)),
        bounds=[ranges.get(name, (0, 1)) for name in columns] + [(None, 1)],
    )
    if not best.success:
        return False
    # The solver only suggests the weights. Exact arithmetic checks them, so its tolerance cannot mislead.
    weights = np.array([Fraction(abs(weight)).limit_denominator(10**6) for weight in best.ineqlin.marginals])
    exact = np.vectorize(as_fraction, otypes=[object])
    combined = weights @ exact(slopes)
    greatest = weights @ exact(offsets) + sum(max(combined[owners == owner]) for owner in simplexes)
    for name, slope in zip(columns, combined, strict=True):
        if name in ranges and slope:
            if math.isinf(end := ranges[name][bool(slope > 0)]):
                return False
            greatest += slope * as_fraction(end)
    return bool(weights.any() and greatest <= 0)
