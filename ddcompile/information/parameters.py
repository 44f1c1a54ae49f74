"""A whole parameter's posterior against Dirichlet distributions."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from ddcompile import families
from ddcompile.errors import ModelError, TooLargeError
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.estimates import Estimate
from ddcompile.inference.joint_marginals import joint_marginals
from ddcompile.inference.parameters import DirichletMixture, estimates, mixtures
from ddcompile.information import marginals
from ddcompile.information.densities import LogitDensity
from ddcompile.lowering.query import Query
from ddcompile.parameters.counts import log_moment
from ddcompile.parameters.strategy import Quadrature, SumChain

MOST_TERMS = 2**25  # quadrature points times terms of a mixture
TOLERANCE = 1e-6
TAIL = 30.0  # nats by which each stick's density falls before its points end


class WholeParameter(NamedTuple):
    """A parameter of three or more components, under evidence."""

    conditioned: Conditioned
    name: str

    def mixture(self) -> DirichletMixture | None:
        program = self.conditioned.program(Query())
        if self.conditioned.compiled.network.parameters[self.name].prior is not None:
            raise ModelError(
                f"the prior of {self.name} uses parameters, so it is compared with a Dirichlet only by components"
            )
        if self.resolution or isinstance(program.lowered.strategy.get(self.name), Quadrature):
            return None
        belief = mixtures(program, [self.name])[self.name]
        common = belief.counts.min(axis=0)
        counts, kinds = np.unique(belief.counts - common, axis=0, return_inverse=True)
        return DirichletMixture(
            belief.pseudo_counts + common, np.bincount(kinds.ravel(), belief.weights), counts
        )

    @property
    def resolution(self) -> int | None:
        return self.conditioned.compiled.network.parameters[self.name].resolution

    def on_grid(self) -> np.ndarray:
        """The joint of all components but the last, on a resolution's lattice."""
        program = self.conditioned.program(Query(components=self._labels, modes=True))
        chain = program.lowered.strategy[self.name]
        assert isinstance(chain, SumChain)
        return joint_marginals(program, [tuple(term.scope[0] for term in chain.components[:-1])])[0]

    def components(self) -> list[Estimate]:
        return list(estimates(self.conditioned, self._labels).values())

    @property
    def _labels(self) -> tuple[str, ...]:
        return tuple(self.conditioned.compiled.network.resolve(self.name)[1])


def _expected_logs(mixture: DirichletMixture) -> np.ndarray:
    pseudo_counts = mixture.pseudo_counts + mixture.counts
    return mixture.weights @ (
        special.digamma(pseudo_counts) - special.digamma(pseudo_counts.sum(axis=1, keepdims=True))
    )


def m_projection(p: WholeParameter) -> families.Dirichlet:
    """The Dirichlet with the same expected logarithms."""
    if mixture := p.mixture():
        if len(mixture.weights) == 1:
            return families.Dirichlet(mixture.pseudo_counts)
        return families.Dirichlet.from_moments(_expected_logs(mixture))
    logs = []
    for component in p.components():
        if density := marginals.density(component):
            # The fit hangs on how far the geometric means fall short of one, and the grid's means add to one exactly.
            logs.append(density.expected_logs()[0] + math.log(component.mean / density.mean()))
        else:
            logs.append(component.probabilities @ np.log(component.points))
    return families.Dirichlet.from_moments(logs)


def i_projection(p: WholeParameter) -> families.Dirichlet:
    """The Dirichlet q with the least KL(q || p), searched for from the M-projection."""
    start, mixture = m_projection(p), _as_mixture(p)
    if len(mixture.weights) == 1:
        return start
    from scipy.optimize import minimize

    def loss(logs: np.ndarray) -> float:
        return _divergence(_as_mixture(families.Dirichlet(np.exp(logs))), mixture)

    logs = np.log(start.exponents)
    found = minimize(loss, logs, jac="3-point", bounds=np.stack([logs - 10, logs + 10], axis=1), tol=1e-12)
    return families.Dirichlet(np.exp(found.x))


def divergence(p: WholeParameter | families.Dirichlet, q: WholeParameter | families.Dirichlet) -> float:
    resolutions = [side.resolution if isinstance(side, WholeParameter) else None for side in (p, q)]
    if not any(resolutions):
        return _divergence(_as_mixture(p), _as_mixture(q))
    if isinstance(p, WholeParameter) and isinstance(q, WholeParameter) and p.resolution == q.resolution:
        ours, theirs = p.on_grid(), q.on_grid()
        if ours.shape == theirs.shape:
            return marginals.relative_entropy(ours, theirs)
    raise ModelError("a parameter with resolution= is discrete, and is compared with one on the same grid")


def _divergence(ours: DirichletMixture, theirs: DirichletMixture) -> float:
    """KL between mixtures of Dirichlets, each of which is one Dirichlet times a polynomial."""
    if len(ours.pseudo_counts) != len(theirs.pseudo_counts):
        raise ModelError(
            f"KL needs parameters of one size, not of {ours.counts.shape[1]} and {theirs.counts.shape[1]} components"
        )
    base, other = families.Dirichlet(ours.pseudo_counts), families.Dirichlet(theirs.pseudo_counts)
    shift = (ours.pseudo_counts - theirs.pseudo_counts) @ (_expected_logs(ours) - base.expected_statistics)
    return max(base.kl(other) + float(shift) + _expected_log(ours, ours) - _expected_log(ours, theirs), 0.0)


def _as_mixture(side: WholeParameter | families.Dirichlet) -> DirichletMixture:
    if isinstance(side, families.Dirichlet):
        return DirichletMixture(side.exponents, np.ones(1), np.zeros((1, len(side.exponents))))
    if mixture := side.mixture():
        return mixture
    raise TooLargeError(
        f"the KL of all of {side.name} needs the joint of its components' grids, which is never stored",
        advice="Ask for the KL of each component.",
    )


def _expected_log(under: DirichletMixture, of: DirichletMixture) -> float:
    """The mean, under one mixture, of ln of another's polynomial: its density over that of its base Dirichlet."""
    if len(of.weights) == 1:
        return 0.0
    if of.counts.sum(axis=1).max() > 1:
        return _by_quadrature(under, of)
    # One draw makes it linear, sum(c * theta). With theta as gamma variables over their sum, Frullani's integral
    # for the logarithm leaves one dimension, here along u = ln s.
    slopes = of.weights @ np.where(
        of.counts.any(axis=1, keepdims=True), of.counts * of.pseudo_counts.sum() / of.pseudo_counts, 1
    )
    pseudo_counts = under.pseudo_counts + under.counts
    totals, live = pseudo_counts.sum(axis=1), slopes > 0
    tail = 45 / min(pseudo_counts[:, live].sum(axis=1).min(), 1)
    reach = math.asinh(tail + np.abs(np.log(slopes[live])).max() + abs(math.log(totals.max())))
    v = np.linspace(-reach, reach, 2**14)
    u = np.sinh(v) - math.log(totals.max())
    plain = np.exp(-np.outer(totals, np.logaddexp(0, u)))
    tilted = np.exp(-pseudo_counts[:, live] @ np.logaddexp(0, np.log(slopes[live])[:, None] + u))
    return float(under.weights @ (plain - tilted) @ np.cosh(v) * (v[1] - v[0]))


def _by_quadrature(under: DirichletMixture, of: DirichletMixture) -> float:
    """By the double exponential rule along each break of the stick, with more points until the mean converges."""
    size, before = len(of.pseudo_counts), math.nan
    pseudo_counts = under.pseudo_counts + under.counts
    rests = pseudo_counts[:, ::-1].cumsum(axis=1)[:, ::-1]
    scales = np.log(under.weights) - special.betaln(pseudo_counts[:, :-1], rests[:, 1:]).sum(axis=1)
    coefficients = np.log(of.weights) - log_moment(of.pseudo_counts.tolist(), of.counts)
    for count in (round(24 * 1.5**level) for level in itertools.count()):
        if count ** (size - 1) * max(len(under.weights), len(of.weights), size) > MOST_TERMS:
            break
        logs, left, widths = list[np.ndarray](), np.zeros(()), np.zeros(())
        for hits, misses in zip(pseudo_counts.T, rests.T[1:], strict=False):
            t, steps = LogitDensity.mixture(under.weights, hits, misses).nodes(count - 1, TAIL)
            logs = [*(earlier[..., None] for earlier in logs), left[..., None] + special.log_expit(t)]
            left = left[..., None] + special.log_expit(-t)
            widths = widths[..., None] + np.log(steps)
        points = np.stack(np.broadcast_arrays(*logs, left), axis=-1).reshape(-1, size)
        node_weights = np.exp(special.logsumexp(points @ pseudo_counts.T + scales, axis=1) + widths.ravel())
        mean = float(node_weights @ special.logsumexp(points @ of.counts.T + coefficients, axis=1))
        if max(abs(mean - before), abs(node_weights.sum() - 1)) <= TOLERANCE:
            return mean
        before = mean
    raise TooLargeError(
        f"the KL of a whole parameter of {size} components, after several uncertain draws, is too wide to integrate",
        advice="Ask for the KL of each component.",
    )
