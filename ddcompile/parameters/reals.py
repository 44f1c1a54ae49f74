"""A real parameter as a rising function of one unbounded coordinate t, and the grid for that coordinate."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.errors import TooLargeError
from ddcompile.model.densities import log_of
from ddcompile.model.expressions import Component, Expression, Number, evaluate, minus, operation, plus
from ddcompile.model.linear import product
from ddcompile.model.priors import hyperparameters_first, prior_arguments
from ddcompile.model.statements import Named, Parameter
from ddcompile.parameters.budget import USE_NUTS
from ddcompile.parameters.grids import AdaptiveGrid, Bulk, log_sigmoids

LARGEST = 1e100  # value that a grid reaches; its square is still a float
UNBOUNDED = 1e50  # a range that ends beyond this has no end
LOWEST = -1e12  # logarithm that a positive value's grid reaches, which is enough for a gamma's shape of 1e-10
WIDTH = 1.5  # a grid's scale in the prior's standard deviations, as for a beta


class Support(NamedTuple):
    """Between two ends t is a logit, above one end it is a logarithm, and with neither it is the value itself."""

    low: float = 0.0
    high: float = 1.0

    @staticmethod
    def within(low: float, high: float) -> Support:
        if low < -UNBOUNDED:
            return Support(-math.inf, math.inf)
        return Support(low, high if high < UNBOUNDED else math.inf)

    @property
    def bounded(self) -> bool:
        return self.high < math.inf

    def values(self, t: np.ndarray) -> np.ndarray:
        if self.bounded:
            return self.low + (self.high - self.low) * np.exp(log_sigmoids(t)[0])
        return t if self.low == -math.inf else self.low + np.exp(t)

    def formula(self, t: Expression, proportion: Expression) -> Expression:
        """The value, where `proportion` is logistic(t) if there are two ends, and otherwise exp(t)."""
        if self.low == -math.inf:
            return t
        above = product([Number(self.high - self.low), proportion]) if self.bounded else proportion
        return plus(self.low, above) if self.low else above

    def of_logit(self, t: Expression) -> Expression:
        return self.formula(t, operation("logistic" if self.bounded else "exp", t))

    def log_jacobian(self, t: Expression) -> Expression:
        """ln of the value's derivative by t."""
        if self.bounded:
            sides = (log_of(operation("logistic", side)) for side in (t, minus(t)))
            return plus(math.log(self.high - self.low), *sides)
        return Number(0.0) if self.low == -math.inf else t

    def log_slopes(self, t: np.ndarray) -> np.ndarray:
        return evaluate(self.log_jacobian(Component("t")), {}, {"t": t})


class ConcaveScale(NamedTuple):
    """A rising function of t in which a log density is concave: the value, or minus its `reciprocal`."""

    support: Support
    reciprocal: bool

    def values(self, t: np.ndarray) -> np.ndarray:
        values = self.support.values(t)
        return -1 / np.maximum(values, 1 / LARGEST) if self.reciprocal else values


class RealGrid(AdaptiveGrid):
    """For a coordinate t with the flat measure, so that its prior is one more table. Its one proportion is exp(t)."""

    @staticmethod
    def sides(logits: np.ndarray) -> np.ndarray:
        return logits[None]

    def log_density(self, positions: np.ndarray) -> np.ndarray:
        return self.log_stretch(positions)


class RealAxis(NamedTuple):
    """Where a parameter's prior has most of its mass, along t."""

    parameter: str
    support: Support
    centre: float
    scale: float

    def first_grid(self, roots: Sequence[float], step: float, bulk: Bulk | None) -> RealGrid:
        """It reaches as far as floats allow, since the data may lie anywhere in the prior's tails."""
        low, high = (-LARGEST, LARGEST) if self.support.low == -math.inf else (LOWEST, math.log(LARGEST))
        if not (abs(self.centre) < 0.4 * high and abs(self.centre) < UNBOUNDED > self.scale > 1 / UNBOUNDED):
            raise TooLargeError(f"the prior of {self.parameter} is too extreme for a grid", advice=USE_NUTS)
        cuts = [root for root in roots if low < root < high]
        return RealGrid.between(0, 0, Bulk(self.centre, self.scale), bulk, (low, high), cuts, (), step)


def real_axes(parameters: Mapping[str, Parameter], supports: Mapping[str, Support]) -> dict[str, RealAxis]:
    """For the parameters that have `supports`. A prior's hyperparameters are taken at their own centres."""
    typical: dict[str, np.ndarray] = {}
    found = {}
    for parameter in hyperparameters_first(parameters):
        name, prior = parameter.name, parameter.prior
        if name in supports:
            assert isinstance(prior, Named)
            arguments = [evaluate(argument, {}, typical) for argument in prior_arguments(parameter)]
            centre, spread = _bulk(prior.distribution, arguments)
            if supports[name].bounded or not (math.isfinite(centre) and 0 < spread < math.inf):
                centre, spread = 0.0, 1.0
            found[name] = RealAxis(name, supports[name], centre, WIDTH * spread)
            with np.errstate(over="ignore"):
                typical[name] = supports[name].values(np.array(centre))
        elif parameter.domain is not None:
            typical[name] = np.median(parameter.values)
        else:
            typical |= dict.fromkeys(parameter.named_components, np.array(1 / len(parameter.components)))
    return found


def _bulk(distribution: str, arguments: Sequence[np.ndarray]) -> tuple[float, float]:
    """A centre and a spread along t."""
    last = arguments[-1]
    with np.errstate(all="ignore"):
        match distribution:
            case "normal" | "lognormal" | "student_t":
                return float(arguments[-2]), float(last)
            case "gamma":
                shape = np.maximum(arguments[0], 1)
                return float(np.log(shape / last)), float(shape**-0.5)
            case "exponential":
                return float(-np.log(last)), 1.0
            case "half_normal":
                return float(np.log(last)), 1.0
    return 0.0, 1.0
