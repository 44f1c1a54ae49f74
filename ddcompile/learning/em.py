"""Expectation-maximisation of the likelihood times the product of value ** max(pseudo-count - 1, 0).

`logs` has axes (start, component).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ddcompile.data.cluster import DaskEStep
from ddcompile.data.estep import EStep
from ddcompile.data.space import ParameterSpace, weighted_sum
from ddcompile.errors import ModelError
from ddcompile.inference.estimates import Estimate, OnStates, Point, no_spread
from ddcompile.learning.dirichlet_starts import edges, scattered
from ddcompile.learning.griddy_gibbs import GriddyGibbs
from ddcompile.learning.labels import Labels
from ddcompile.learning.result import Result
from ddcompile.numerics import logarithm
from ddcompile.progress import progress

STARTS = 16  # where a hidden variable or a formula's edge may give several maxima
HEATS = 20  # steps after each of which the worse half of the starts is dropped
MOST_ITERATIONS = 10_000  # steps: enough to converge where 99.9% of the information is missing
TOLERANCE = 1e-11  # a gain in the objective, as a share of it, that counts as none


class PointEstimate(Result):
    """Its estimates are the `mode`. Its means are those given the expected counts there, and have no new zeros."""

    method = "em"

    def __init__(self, space: ParameterSpace, mode: np.ndarray, means: np.ndarray) -> None:
        super().__init__(space)
        self.mode = mode
        self._means = means

    def relabel(self, origins: np.ndarray) -> None:
        self.mode = self.mode[origins]
        self._means = self._means[origins]

    def means(self) -> np.ndarray:
        return self._means

    def estimates(self) -> Iterator[Estimate]:
        """A parameter with named states has no number to give, so all its probability is in the best state."""
        network = self.space.network
        for position, label in self.labelled():
            parameter = network.parameters.listed.get(label)
            if parameter and parameter.domain and parameter.domain.numbers is None:
                yield OnStates(parameter, 1.0 * (parameter.values == self.mode[position]), exact=False)
            else:
                yield Point(label, self.mode[position])

    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        no_spread("draws")


class Ascent(NamedTuple):
    """The best start's last point, what the E-step `expected` there, and the best objective after each step."""

    point: np.ndarray
    expected: Any
    objectives: list[float]
    converged: bool

    def described(self, result: PointEstimate) -> PointEstimate:
        steps, last = len(self.objectives) - 1, self.objectives[-1]
        result.converged = self.converged
        result.diagnostics = {"iterations": steps, "objective": last, "objectives": tuple(self.objectives)}
        result.notes.append(f"{steps:,} step{'s' * (steps != 1)} reached an objective of {last:,.4f}.")
        return result


def ascend(
    points: np.ndarray,
    expect: Callable[[np.ndarray], tuple[np.ndarray, Any]],
    maximise: Callable[[np.ndarray, Any], np.ndarray],
    iterations: int | None,
    closed: bool = False,
) -> Ascent:
    """Alternate the two steps from some starts, and drop the worse as it goes. One step solves a `closed` problem."""
    history: list[float] = []
    before = np.full(len(points), -np.inf)
    with progress("Fitting by EM", iterations) as advance:
        for step in range((limit := iterations or MOST_ITERATIONS) + 1):
            objectives, expected = expect(points)
            best = int(objectives.argmax())
            history.append(float(objectives[best]))
            converged = (objectives - before <= TOLERANCE * np.abs(objectives)) | (closed and step > 0)
            hopeless = (np.maximum(objectives, before) == -np.inf) & (step > 0)
            if (converged | hopeless).all() or step == limit:
                break
            before = objectives
            points = maximise(points, expected)
            if step % HEATS == HEATS - 1:
                kept = np.argsort(-objectives, kind="stable")[: (len(points) + 1) // 2]
                points = points[kept]
                before = before[kept]
            advance(1)
    return Ascent(points[best], expected[best], history, bool(converged[best]))


def em(
    data: EStep | DaskEStep,
    labels: Labels,
    random: np.random.Generator,
    iterations: int | None,
    start: np.ndarray | None = None,
) -> PointEstimate:
    space = data.space
    statistics = data.statistics
    griddy = GriddyGibbs(space, statistics)
    griddy.refuse_definitions("em")
    refuse_constraints(space)
    powers = np.maximum(space.pseudo_counts - 1, 0)
    logs = space.log_means(statistics.counts[None])
    if start is not None:
        logs = logarithm(start[None])
    # From the prior's means a symmetric hidden variable would never leave its uniform rows.
    elif statistics.latent(space) or edges(space):
        logs = scattered(space, statistics.counts, STARTS, random)

    def expect(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        likelihoods, counts = data.counts(logs)
        return likelihoods + weighted_sum(powers, logs), counts

    def maximise(logs: np.ndarray, counts: np.ndarray) -> np.ndarray:
        logs = _m_step(griddy, logs, counts, powers)
        labels.favour(logs, powers)
        return logs

    with np.errstate(over="ignore", invalid="ignore"):
        ascent = ascend(logs, expect, maximise, iterations, not (statistics.open.any() or griddy.causes))
        space.check_explained(ascent.point, ascent.expected)
        means = _means(griddy, ascent.point[None], ascent.expected[None])
    return ascent.described(PointEstimate(space, np.exp(ascent.point), means))


def _m_step(griddy: GriddyGibbs, logs: np.ndarray, counts: np.ndarray, powers: np.ndarray) -> np.ndarray:
    """The mode given the expected counts, or a climb toward it. A row with no weight has its prior mean."""
    space = griddy.space
    weights = counts[:, : space.size] + powers
    weights = np.where(space.totals(weights) > 0, weights, space.pseudo_counts)
    logs = np.where(griddy.weighed(counts), logs, logarithm(weights / space.totals(weights)))
    griddy.climb(logs, counts, powers)
    return logs


def _means(griddy: GriddyGibbs, mode: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The means given the expected counts. Those in formulas are found from the mode."""
    weighed = griddy.weighed(counts)
    conjugate = griddy.space.log_means(counts)
    logs = np.where(weighed, np.maximum(mode, np.log(np.finfo(float).tiny)), conjugate)
    griddy.average(logs, counts)
    return np.exp(np.where(weighed, logs, conjugate))[0]


def refuse_constraints(space: ParameterSpace) -> None:
    """Steps along one coordinate at a time stall at a constraint's edge or a grid's point, short of the maximum."""
    advice = f"use method='auto', 'exact' or {'nuts' if space.general else 'gibbs'!r}"
    for constraint in space.constraints:
        raise ModelError(f"method='em' cannot honour a constraint on parameters; {advice}", constraint.where)
    for name, parameter in space.network.parameters.items():
        if parameter.resolution:
            raise ModelError(f"method='em' cannot honour the resolution of {name}; {advice}", parameter.where)
