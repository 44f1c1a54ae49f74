"""The nearest linear Gaussian network with a given graph, in either direction of KL."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from ddcompile.errors import ModelError, listing
from ddcompile.gaussian.covariance import covariance_roots, lengths, marginal_stds
from ddcompile.gaussian.information import kl, positions
from ddcompile.gaussian.system import ROUNDING, Sparse, System, sparse_rows
from ddcompile.model.checks import parents_first
from ddcompile.model.network import Network

MAX_ITERATIONS = 1000
TOLERANCE = 1e-6  # nats per standard deviation of any weight
COLUMNS = 128  # noise terms followed through the network at once


class GaussianProjected(NamedTuple):
    network: Network
    kl: float
    converged: bool


def m_project(p: System, onto: Network | None = None) -> GaussianProjected:
    """The q that minimises KL(p || q): each variable's regression on its parents."""
    q, _ = _regressions(p, onto)
    return GaussianProjected(q.network(), kl(p, q), True)


def i_project(p: System, onto: Network | None = None) -> GaussianProjected:
    """A q that minimises KL(q || p): exactly if it has no edges, and otherwise locally, by L-BFGS."""
    q, whitening = _regressions(p, onto)
    if (divergence := kl(q, p)) < 1e-12:
        return GaussianProjected(q.network(), divergence, True)
    exact = np.flatnonzero(p.stds == 0)
    if tied := [p.names[i] for i in exact[marginal_stds(p, exact) > 0]]:
        raise ModelError(
            f"no I-projection is found, because other variables determine {listing(tied)} exactly; "
            "give each definition some noise, or keep its parents in the graph"
        )
    noisy = p.stds > 0
    precisions = np.divide(1, p.stds, out=np.zeros(len(p)), where=noisy)
    errors = scipy.sparse.diags_array(precisions) @ p.equations
    children, parents = np.repeat(np.arange(len(p)), np.diff(q.weights.indptr)), q.weights.indices

    def weighted(weights: np.ndarray) -> System:
        matrix = scipy.sparse.csr_array((weights, parents, q.weights.indptr), shape=q.weights.shape)
        return replace(q, weights=matrix)

    def best_stds(weights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """KL under the stds that are best for these weights, its gradient, and those stds."""
        system = weighted(weights)
        stds = np.zeros(len(p))
        gradient = np.zeros(len(weights))
        for block in np.array_split(np.flatnonzero(noisy), 1 + noisy.sum() // COLUMNS):
            effects = np.zeros((len(p), len(block)))
            effects[block, np.arange(len(block))] = 1
            effects = system.propagate(effects)
            scores = errors @ effects
            stds[block] = 1 / lengths(scores.T)
            pulls = system.propagate(errors.T @ (scores * stds[block] ** 2), backward=True)
            gradient += np.einsum("ij,ij->i", pulls[children], effects[parents])
        return float(np.log(p.stds[noisy] / stds[noisy]).sum()), gradient, stds

    def objective(step: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient, _ = best_stds(start + whitening @ step)
        return value, whitening.T @ gradient

    weights, converged = q.weights.data, True
    if len(weights):
        p.afford(COLUMNS * (6 * len(p) + 2 * len(weights)), "this I-projection is too large")
        start = min(weights, 0 * weights, key=lambda weights: best_stds(weights)[0])
        options = {"maxiter": MAX_ITERATIONS, "ftol": 0, "gtol": TOLERANCE / 100}
        with np.errstate(all="ignore"):
            found = scipy.optimize.minimize(
                objective, 0 * start, method="L-BFGS-B", jac=True, options=options
            )
        weights = start + whitening @ found.x
        converged = bool(np.abs(found.jac).max() < TOLERANCE)
        stds = best_stds(weights)[2]
    else:  # Each variance is the reciprocal of the precision's diagonal.
        stds = np.divide(1, np.sqrt(errors.power(2).sum(axis=0)), out=np.zeros(len(p)), where=noisy)
    q = weighted(weights)
    q = replace(q, stds=stds, intercepts=p.mean - q.weights @ p.mean)
    return GaussianProjected(q.network(), kl(q, p), converged)


def _regressions(p: System, onto: Network | None) -> tuple[System, Sparse]:
    """The M-projection, and a matrix that turns a unit step into a change of its weights by one std."""
    parents: list[list[int]] = [[] for _ in p.names]
    order = np.arange(len(p))
    if onto is not None:
        position = dict(zip(onto.names, np.argsort(positions(p.names, onto.names)).tolist(), strict=True))
        if not onto.gaussian:
            raise ModelError("a linear Gaussian network is projected onto a model with real variables")
        parents = [[position[parent] for parent in onto.parents(name)] for name in p.names]
        order = np.array([position[name] for name in parents_first(onto.conditionals)])
    p.afford(4 * sum(len(group) ** 2 for group in parents), "this graph has too many parents")
    stds = np.zeros(len(p))
    weights = [np.zeros(0)] * len(p)
    steps = [np.zeros((0, 0))] * len(p)
    for i, root in covariance_roots(p, [[*group, i] for i, group in enumerate(parents)]):
        sizes = lengths(root)
        stds[i] = sizes[-1]
        if parents[i]:
            scales = np.where(sizes[:-1] > 0, sizes[:-1], np.inf)[:, None]
            left, singular, right = np.linalg.svd(root[:-1] / scales, full_matrices=False)
            kept = singular > ROUNDING
            inverse = left[:, kept] / singular[kept] / scales
            explained = right[kept] @ root[-1]
            residual = lengths(root[-1:] - explained @ right[kept])[0]
            stds[i] = residual if residual > ROUNDING * sizes[-1] else 0.0
            weights[i], steps[i] = inverse @ explained, np.zeros((len(scales),) * 2)
            steps[i][:, : kept.sum()] = inverse * stds[i]
    matrix = sparse_rows(parents, weights, len(p))
    q = replace(p, weights=matrix, intercepts=p.mean - matrix @ p.mean, stds=stds, order=order)
    return q, scipy.sparse.block_diag(
        [step for step in steps if step.size] or [np.ones((1, 1))], format="csr"
    )
