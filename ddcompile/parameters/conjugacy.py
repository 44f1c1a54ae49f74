"""Conjugate priors whose arguments may use parameters, summed out in closed form at each point of those.

A Dirichlet that is only drawn from leaves a Dirichlet-multinomial, and a gamma that is only a Poisson process's rate
leaves a negative binomial. So a hierarchy of any number of groups has as many dimensions as it has hyperparameters.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ddcompile.compiler.factors import Scope, aligned
from ddcompile.lowering.graph import Strategy
from ddcompile.lowering.terms import Term
from ddcompile.model.expressions import ONE, Expression, evaluate
from ddcompile.model.statements import Named, Parameter
from ddcompile.numerics import TINY
from ddcompile.parameters.counts import log_rising
from ddcompile.parameters.densities import CALL_WORK, defined, floats
from ddcompile.parameters.formulas import Enclosed, Points
from ddcompile.parameters.reals import LARGEST
from ddcompile.parameters.tails import ConditionalMoments

GAMMA_WORK = 150  # for one rising factorial at one point
LEAST_LOG_COUNT = -600.0  # smaller pseudo-counts are raised together to here, where only their ratios matter


def conjugate_prior(parameter: Parameter) -> Named | None:
    """Its prior as a Dirichlet or a gamma, to whose arguments counts are added."""
    match parameter.prior:
        case Named("dirichlet" | "gamma"):
            return parameter.prior
        case Named("exponential", (rate,)):
            return Named("gamma", (ONE, rate))
    return None


@dataclass(frozen=True, eq=False)
class Conjugate(Strategy):
    """`log_prior` has ln of the prior's arguments, over logits and leaves, and `counts` what is added to each.

    Once the grids are chosen, `posterior` has the sums, with axes (argument, flat entry of the scope).
    """

    simplex: bool
    scope: Scope
    log_prior: tuple[Expression, ...]
    counts: tuple[Term, ...]
    posterior: np.ndarray | None = None

    def __str__(self) -> str:
        return "by conjugacy"

    def costs(self) -> Iterator[tuple[Scope, float]]:
        yield self.scope, GAMMA_WORK * (len(self.counts) + 1)
        yield (), 10 * CALL_WORK * len(self.counts)

    def _arrays(self, points: Points) -> tuple[list[np.ndarray], list[np.ndarray]]:
        logs = [evaluate(log, {}, floats(points, log, self.scope), finite=False) for log in self.log_prior]
        return logs, [aligned(np.asarray(count.values), count.scope, self.scope) for count in self.counts]

    def over(self, points: Points) -> Enclosed:
        """ln of the probability of the counts."""
        logs, counts = self._arrays(points)
        with np.errstate(all="ignore"):
            if self.simplex:
                total = np.logaddexp.reduce(np.broadcast_arrays(*logs))
                found = sum(map(_log_rising, logs, counts), -_log_rising(total, np.asarray(sum(counts))))
            else:
                (shape, rate), (events, time) = logs, counts
                found = _log_rising(shape, events) - np.exp(shape) * np.logaddexp(0, np.log(time) - rate)
                found = found - np.where(events > 0, events * np.logaddexp(rate, np.log(time)), 0)
        found = np.broadcast_to(defined(found), points.shape(self.scope))
        return Enclosed(self.scope, found, found)

    def arguments(self, points: Points) -> np.ndarray:
        """The `posterior`."""
        logs, counts = self._arrays(points)
        shape = points.shape(self.scope)
        prior = np.array([np.broadcast_to(log, shape).ravel() for log in logs])
        with np.errstate(all="ignore"):
            if self.simplex:
                prior -= np.minimum(prior.max(axis=0) - LEAST_LOG_COUNT, 0)
            added = np.array([np.broadcast_to(count, shape).ravel() for count in counts])
            return np.fmin(np.fmax(np.exp(prior), TINY), 1 / TINY) + added

    def moments(self, arguments: np.ndarray, position: int) -> ConditionalMoments:
        """A component's mean and standard deviation at each entry."""
        with np.errstate(all="ignore"):
            if not self.simplex:
                shape, rate = arguments
                return np.minimum(shape / rate, LARGEST), np.minimum(np.sqrt(shape) / rate, LARGEST)
            total = arguments.sum(axis=0)
            mean, rest = arguments[position] / total, np.delete(arguments, position, 0).sum(axis=0) / total
            return mean, np.sqrt(mean * rest / (total + 1))


def _log_rising(log_start: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """From ln of the start, which may itself be below any float."""
    start = np.asarray(np.maximum(np.exp(log_start), TINY))
    return log_rising(start, counts) + np.where(counts > 0, np.minimum(log_start - np.log(TINY), 0), 0)
