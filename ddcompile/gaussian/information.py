"""Entropy, mutual information and KL divergence, in nats, and the joint as a family member."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

import numpy as np
import scipy

from ddcompile.errors import ModelError, listing
from ddcompile.families import MultivariateGaussian, SingularGaussian
from ddcompile.gaussian.conditioning import Conditioning
from ddcompile.gaussian.covariance import covariance_roots, marginal_stds
from ddcompile.gaussian.system import AGREEMENT, ROUNDING, Indices, System, finite


def log_peak(system: System, variables: Indices) -> float:
    """The joint log density of distinct variables at their mean; inf if some of them determine another."""
    given = Conditioning(system, variables)
    return given.log_peak if len(given.independent) == len(variables) else math.inf


def entropy(system: System, variables: Indices) -> float:
    return len(variables) / 2 - log_peak(system, variables)


def mutual_information(system: System, first: Indices, second: Indices) -> float:
    left, right = Conditioning(system, first), Conditioning(system, second)
    if set(left.independent) & set(right.independent):
        return math.inf
    return max(log_peak(system, left.independent + right.independent) - left.log_peak - right.log_peak, 0.0)


def information_about(system: System, stds: np.ndarray, targets: Indices) -> np.ndarray:
    """Each variable's mutual information with the targets: how far knowing them shrinks its marginal std."""
    with np.errstate(all="ignore"):
        gains = np.log(stds / Conditioning(system, targets).stds)
    return np.where(gains > 1e-14, gains, 0.0)


def joint(system: System, variables: Indices) -> MultivariateGaussian:
    system.afford(5 * len(variables) ** 2, f"a covariance of {len(variables):,} variables is too large")
    ((_, root),) = covariance_roots(system, [variables])
    with np.errstate(over="ignore"):
        mean, covariance = system.mean[variables], finite(root @ root.T)
    if system.stds.all() or log_peak(system, variables) < math.inf:
        with contextlib.suppress(ModelError):  # It may still be singular to the precision of floats.
            return MultivariateGaussian(mean, covariance)
    return SingularGaussian(mean, covariance)


def positions(names: tuple[str, ...], others: tuple[str, ...]) -> np.ndarray:
    """Where each name stands among the others, which must be the same names."""
    position = {name: i for i, name in enumerate(others)}
    sides = {"first": sorted(set(names) - set(others)), "second": sorted(set(others) - set(names))}
    if differences := [f"only the {side} has {listing(only)}" for side, only in sides.items() if only]:
        raise ModelError(f"the two models must have the same variables, but {', and '.join(differences)}")
    return np.array([position[name] for name in names])


def kl(p: System, q: System) -> float:
    """KL(p || q). It is inf unless both vary in the same directions, so also for different evidence."""
    at, size = positions(p.names, q.names), len(p)
    stds = q.stds[at]
    noisy = np.flatnonzero(stds)
    if len(noisy) != np.count_nonzero(p.stds):
        return math.inf
    # The error of each of q's equations is p's own noise plus what the two equations differ by. Taking that
    # difference first lets whatever they share cancel exactly.
    weights = q.weights[at][:, at]
    difference = p.weights - weights
    bias = p.intercepts - q.intercepts[at] + difference @ p.mean
    identity = scipy.sparse.eye_array(size)
    zeros = scipy.sparse.csr_array((size, size))
    with_noise = replace(
        p,
        weights=scipy.sparse.block_array([[p.weights, identity], [zeros, zeros]], format="csr"),
        intercepts=np.zeros(2 * size),
        stds=np.append(np.zeros(size), p.stds),
        order=np.append(np.arange(size, 2 * size), p.order),
    )
    errors = with_noise.extended(scipy.sparse.hstack([difference, identity], format="csr"))
    marginal, _, spread = np.split(marginal_stds(errors, np.arange(3 * size)), 3)
    # q's exact equations have to hold under p, but for the rounding of their terms.
    sizes = abs(weights) + abs(p.weights)
    wavers = spread > ROUNDING * (sizes @ marginal)
    misses = np.abs(bias) > AGREEMENT * np.abs(p.mean) + ROUNDING * (sizes @ (np.abs(p.mean) + marginal))
    if ((stds == 0) & (wavers | misses)).any():
        return math.inf
    if p.stds[noisy].all():
        log_ratio = (np.log(stds[noisy]) - np.log(p.stds[noisy])).sum()
    else:
        log_ratio = log_peak(p, noisy) - log_peak(q, at[noisy])
    with np.errstate(over="ignore"):
        squares = (np.hypot(spread, bias)[noisy] / stds[noisy]) ** 2
    return max(float(log_ratio + (squares - 1).sum() / 2), 0.0)
