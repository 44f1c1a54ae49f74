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
from ddcompile.render.style import counted

STARTS = 16  # where a hidden variable or a formula's edge may give several maxima
HALVING_STEPS = 20  # steps after each of which the worse half of the starts is dropped
MOST_ITERATIONS = 10_000  # steps: enough to converge where 99.9% of the information is missing
TOLERANCE = 1e-11  # a gain in the objective, as a share of it, that counts as none


class PointEstimate(Result):
    """Its estimates are the `mode`. Its means are those given the expected counts there, and have no new zeros."""

    method = "em"

    def __init__(self, space: ParameterSpace, mode: np.ndarray, means: np.ndarray) -> None:
        super().__init__(space)
        self.mode = mode
        self._means = means

    def report(self, objectives: list[float], converged: bool, objective: str = "an objective") -> None:
        """Record the verdict of the climb that found it, and the `objectives` at its start and after each step."""
        steps = len(objectives) - 1
        self.converged = converged
        self.diagnostics = {"iterations": steps, "objective": objectives[-1], "objectives": tuple(objectives)}
        self.notes.append(f"{counted(steps, 'step')} reached {objective} of {objectives[-1]:,.4f}.")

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


def ascend(
    points: np.ndarray,
    expect: Callable[[np.ndarray], tuple[np.ndarray, Any]],
    maximise: Callable[[np.ndarray, Any], np.ndarray],
    iterations: int | None,
    closed: bool = False,
) -> Ascent:
    """Alternate the two steps from some starts, with successive halving. One step solves a `closed` problem."""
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
            if step % HALVING_STEPS == HALVING_STEPS - 1:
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
    powers = space.mode_powers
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
        logs = _m_step(griddy, logs, counts)
        labels.favour(logs, powers)
        return logs

    with np.errstate(over="ignore", invalid="ignore"):
        ascent = ascend(logs, expect, maximise, iterations, not (statistics.open.any() or griddy.causes))
        space.check_explained(ascent.point, ascent.expected)
        means = _means(griddy, ascent.point[None], ascent.expected[None])
    result = PointEstimate(space, np.exp(ascent.point), means)
    result.report(ascent.objectives, ascent.converged)
    return result


def _m_step(griddy: GriddyGibbs, logs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The mode given the expected counts, or for a parameter in a formula a climb toward it."""
    space = griddy.space
    logs = np.where(griddy.weighed(counts), logs, logarithm(space.modes(counts)))
    griddy.climb(logs, counts, space.mode_powers)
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
