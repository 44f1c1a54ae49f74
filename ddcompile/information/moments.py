"""The M-projection onto a structure, by moment matching: p's expected statistics minimise KL(p || q)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver
from ddcompile.engine.program import DOWNWARD, UPWARD
from ddcompile.engine.runner import NO_WEIGHTS
from ddcompile.errors import ModelError
from ddcompile.inference.entropy import entropy
from ddcompile.inference.expected_log import TableMarginals
from ddcompile.inference.program import LEAST_POSITIVE
from ddcompile.inference.refusals import blaming_declared
from ddcompile.information.distribution import JointDistribution
from ddcompile.information.divergence import divergence
from ddcompile.information.matching import AlignedGraph
from ddcompile.information.structure import Projected, ProjectionFamily, conditional, unless_too_large
from ddcompile.lowering.graph import Lowered
from ddcompile.lowering.terms import Term
from ddcompile.model.network import Network
from ddcompile.numerics import inner

NO_STATES = np.zeros((0, 1), np.int32)

TOLERANCE = 1e-6  # on each expected statistic, in units of its range
MOST_ITERATIONS = 5_000
MOST_STRETCH = 100  # a rare statistic's weight is rescaled by no more than this


class ExpectedStatistics(NamedTuple):
    """p's probabilities over some factors of a lowered structure: its tables, and then the terms of its features.

    Only an impossible entry is zero.
    """

    lowered: Lowered
    factors: list[int]
    summands: list[int]
    marginals: list[np.ndarray]


def expected_statistics(p: JointDistribution, structure: ProjectionFamily) -> ExpectedStatistics:
    lowered, factors = structure.lower(p.program.lowered.graph.memory)
    summands = [number for terms in lowered.summands for number, _ in terms]
    aligned = AlignedGraph(p.program.lowered.graph, lowered.graph, structure.alignment)
    scopes = [lowered.graph.factors[number].scope for number in factors + summands]
    moved = [tuple(aligned.numbers[variable] for variable in scope) for scope in scopes]
    joints = TableMarginals.of(p.program, moved, aligned.graph)
    flat = joints.read(p.program, keep_support=True)
    marginals = [
        structure.alignment.to_guest(scope, joints.layout.marginal(flat, there))
        for scope, there in zip(scopes, moved, strict=True)
    ]
    return ExpectedStatistics(lowered, factors, summands, marginals)


class MomentMatch(NamedTuple):
    """The projection's tables and features' weights, its cross entropy from p, and whether the statistics match."""

    tables: list[np.ndarray]
    weights: list[float]
    cross_entropy: float
    converged: bool


def match_moments(p: JointDistribution, structure: ProjectionFamily) -> MomentMatch:
    expected = expected_statistics(p, structure)
    targets = expected.marginals
    if structure.directed:
        cross = math.fsum(entr(joint).sum() - entr(joint.sum(axis=-1)).sum() for joint in targets)
        return MomentMatch(list(map(conditional, targets)), [], cross, True)
    if structure.base.conditionals or structure.base.constraints:
        ones = [np.ones(target.shape) for target in targets[: len(expected.factors)]]
        uniform = JointDistribution(structure.member(ones, [0.0] * len(structure.features)))
        if divergence(p, uniform) == math.inf:
            raise ModelError(
                "the projected model allows what a definition or constraint of the structure rules out, "
                "so its KL to every member is infinite"
            )
    return _LogLinear(expected).fit()


def m_projection(p: JointDistribution, onto: Network | None) -> Projected:
    structure = ProjectionFamily.of(p.network, onto)
    with blaming_declared(p.network):
        tables, weights, cross_entropy, converged = match_moments(p, structure)
    kl = unless_too_large(lambda: max(cross_entropy - entropy(p.conditioned), 0.0))
    return Projected(structure.member(tables, weights), kl, converged)


def mean_and_covariance(
    p: JointDistribution, variables: Sequence[int], values: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Of some variables whose states have these values. Only the joint of each pair is needed."""
    pairs = list(itertools.combinations(range(len(variables)), 2))
    scopes = [(variables[first], variables[second]) for first, second in pairs]
    joints = TableMarginals.of(p.program, [*scopes, *((variable,) for variable in variables)])
    flat = joints.read(p.program)
    marginals = [joints.layout.marginal(flat, (variable,)) for variable in variables]
    mean = np.array([marginal @ numbers for marginal, numbers in zip(marginals, values, strict=True)])
    centred = [numbers - centre for numbers, centre in zip(values, mean, strict=True)]
    covariance = np.diag(
        [marginal @ numbers**2 for marginal, numbers in zip(marginals, centred, strict=True)]
    )
    for (first, second), scope in zip(pairs, scopes, strict=True):
        product = centred[first] @ joints.layout.marginal(flat, scope) @ centred[second]
        covariance[first, second] = covariance[second, first] = product
    return mean, covariance


class _LogLinear:
    """The convex fit of a Markov network. Its parameters are the factors' log entries, and then the features' weights.

    Entry i of the circuit's input tables has the logarithm `slopes[i] * parameters[owners[i]]`. An entry of a factor
    that p rules out stays at zero.
    """

    def __init__(self, expected: ExpectedStatistics) -> None:
        lowered, factors, summands, targets = expected
        graph, inputs = lowered.graph, (*factors, *summands)
        self.solver = Solver(graph, Request(inputs=inputs, watched=inputs))
        self.tables = [Term(graph.factors[n].scope, t) for n, t in zip(factors, targets, strict=False)]
        self.targets = np.concatenate([[], *targets], axis=None)
        self.entries = entries = sum(table.values.size for table in self.tables)
        terms = [(entries + n, values) for n, feature in enumerate(lowered.summands) for _, values in feature]
        self.owners = np.concatenate([np.arange(entries), *(np.full(len(v), n) for n, v in terms)])
        self.slopes = np.concatenate([np.ones(entries), *(values for _, values in terms)])
        self.dead = np.flatnonzero(self.targets[:entries] == 0)
        self.count = entries + len(lowered.summands)

    def _by_parameter(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.owners, values, self.count)

    def _spread(self, reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Each table's reduction, repeated for its entries."""
        bounds = self.solver.bounds
        return np.repeat(reduce.reduceat(values, bounds[:-1]), np.diff(bounds))

    def _weights(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The input tables, each scaled to a largest entry of one, and their logarithms where they are alive."""
        logs = self.slopes * parameters[self.owners]
        logs[self.dead] = -np.inf
        logs = np.maximum(logs - self._spread(np.maximum, logs), math.log(LEAST_POSITIVE))
        weights = np.exp(logs)
        weights[self.dead] = 0
        return weights, logs

    def _loss(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """The cross entropy from p, and its gradient: the gaps in the expected statistics."""
        weights, logs = self._weights(parameters)
        log_partition, results, _ = self.solver.whole.row(NO_STATES, weights[:, None], DOWNWARD)
        gaps = self._by_parameter(self.slopes * (results[1:, 0] - self.targets))
        return log_partition - inner(self.targets, logs), gaps

    def _start(self) -> np.ndarray:
        """Each factor as p's conditional given the variables met before it, which is the answer on a tree."""
        met: set[int] = set()
        rows = []
        for scope, joint in self.tables:
            rows.append(conditional(joint, [axis for axis, variable in enumerate(scope) if variable in met]))
            met.update(scope)
        entries = np.concatenate([*rows, np.ones(self.count - self.entries)], axis=None)
        return np.log(np.maximum(entries, LEAST_POSITIVE))

    def fit(self) -> MomentMatch:
        if not self.count:
            return MomentMatch([], [], self.solver.whole.row(NO_STATES, NO_WEIGHTS, UPWARD)[0], True)
        from scipy.optimize import minimize

        # Measuring each parameter in its statistic's standard deviations makes the Hessian's diagonal one.
        ranges = np.zeros(self.count)
        np.maximum.at(
            ranges, self.owners, self._spread(np.maximum, self.slopes) - self._spread(np.minimum, self.slopes)
        )
        ranges[: self.entries] = 1
        centred = self.slopes - self._spread(np.add, self.slopes * self.targets)
        variances = self._by_parameter(self.targets * centred**2)
        variances[: self.entries] = self.targets[: self.entries]
        ranges[ranges == 0] = 1
        units = 1 / np.maximum(np.sqrt(variances), ranges / MOST_STRETCH)
        start = self._start()

        def loss(steps: np.ndarray) -> tuple[float, np.ndarray]:
            value, gaps = self._loss(start + units * steps)
            return value, units * gaps

        options = {"maxiter": MOST_ITERATIONS, "maxcor": 30, "ftol": 0, "gtol": 1e-11}
        best = (
            start
            + units * minimize(loss, np.zeros(self.count), jac=True, method="L-BFGS-B", options=options).x
        )
        cross_entropy, gaps = self._loss(best)
        converged = bool(np.all(np.abs(gaps) <= TOLERANCE * ranges))
        tables = self.solver.split(self._weights(best)[0])
        shaped = [
            table.reshape(target.values.shape) for table, target in zip(tables, self.tables, strict=False)
        ]
        return MomentMatch(shaped, best[self.entries :].tolist(), cross_entropy, converged)
