"""Reversible jumps between a discrete parameter's states, where the continuous ones must move with it (Green, 2003).

Draws from one state are put in another, and shifted and scaled as one to where their weight is greatest. That weight is
a variational bound on the state's probability, and the same map carries a chain there.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ddcompile.learning.target import Target

PROBES = 32  # draws that are mapped
STEPS = 50  # of the climb to the best map
FEW_STATES = 12  # which are all tried; of more, only the neighbours of the probable ones
FEWEST_TRIED = 48  # states of one parameter, whatever they cost
VISIBLE = 1e-3  # a state's probability that may show in a mean
FAINT = 1e-6  # and one below which it does not show in a standard deviation either
DUE = 50  # draws that a state must be owed before their absence says anything
SHORTFALL = 10  # how many times too seldom a state that is missed has been drawn
MOBILE = 0.01  # the chance of a step to a neighbouring state at which the chains explore by themselves

# Work, in about nanoseconds.
STEP_WORK = 200_000  # Python's overhead for a step of the climb
MAPS_WORK = 3e9  # for all the states of one parameter


class ReversibleJump(NamedTuple):
    """Jumps of the discrete coordinate `at`. Arrays have a first axis for its states, with NaN for those not tried.

    `shares` are the states' rough probabilities. One that was too much work to try has its neighbour's.
    """

    at: int
    centres: np.ndarray
    log_scales: np.ndarray
    shares: np.ndarray

    def propose(self, points: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """New points, and the logarithms of their Hastings ratios."""
        real = self.centres.shape[1]
        # Roots favour the rare states, whose shares are the least sure.
        chances = np.sqrt(self.shares) * ~np.isnan(self.centres[:, 0])
        old = points[:, self.at].astype(int)
        new = np.where(
            chances[old] > 0, random.choice(len(chances), len(old), p=chances / chances.sum()), old
        )
        stretches = self.log_scales[new] - self.log_scales[old]
        proposed = _in_state(points, self.at, new[:, None])
        proposed[:, :real] = self.centres[new] + np.exp(stretches) * (points[:, :real] - self.centres[old])
        return proposed, stretches.sum(axis=1) + np.log(chances[old] / chances[new])

    def missed(self, states: np.ndarray) -> bool:
        """Whether some probable state is far too seldom among these draws."""
        visits = np.bincount(states, minlength=len(self.shares))
        # Any number of states may lie beyond one that was not tried.
        due = np.where(np.isnan(self.centres[:, 0]), FAINT * len(states), DUE)
        return bool((len(states) * self.shares > np.maximum(due, SHORTFALL * visits)).any())


def reversible_jumps(target: Target, points: np.ndarray) -> Iterator[ReversibleJump]:
    """Jumps for each discrete parameter that has a probable state to which no Gibbs step takes these draws."""
    coordinates = target.coordinates
    for at, parameter in enumerate(coordinates.discrete, coordinates.continuous):
        size = len(parameter.values)
        visits = np.bincount(points[:, at].astype(int))
        home = int(visits.argmax())
        probes = points[points[:, at] == home][np.linspace(0, visits[home] - 1, PROBES).astype(int)]
        if all(_acceptance(target, probes, at, s) > MOBILE for s in (home - 1, home + 1) if 0 <= s < size):
            continue
        others = range(size) if size <= FEW_STATES else np.flatnonzero(visits).tolist()
        jumps = _mapped(target, probes, at, size, [home, *others])
        probable = np.flatnonzero(jumps.shares > VISIBLE).tolist()
        if any(SHORTFALL * _acceptance(target, probes, at, s) < jumps.shares[s] for s in probable):
            yield jumps


def _in_state(points: np.ndarray, at: int, state: int | np.ndarray) -> np.ndarray:
    return np.where(np.arange(points.shape[1]) == at, state, points)


def _acceptance(target: Target, points: np.ndarray, at: int, state: int) -> float:
    """The mean acceptance of a step to this state that moves nothing else."""
    gains = target.log_density(_in_state(points, at, state)) - target.log_density(points)
    return float(np.exp(gains.clip(max=0)).mean())


def _mapped(target: Target, probes: np.ndarray, at: int, size: int, waiting: list[int]) -> ReversibleJump:
    """Try these states, and then the neighbours of any that has weight."""
    centres, log_scales = np.full((2, size, target.coordinates.continuous), np.nan)
    logs = np.full(size, -np.inf)
    tried: set[int] = set()
    most = max(MAPS_WORK / (STEPS * (STEP_WORK + PROBES * target.tape.work)), FEWEST_TRIED)
    for state in waiting:
        if state in tried or not 0 <= state < size:
            continue
        if len(tried) >= most:
            logs[state] = max(
                logs[beside] if beside in tried else -np.inf for beside in (state - 1, state + 1)
            )
            continue
        tried.add(state)
        centres[state], log_scales[state], logs[state] = _best_map(target, _in_state(probes, at, state))
        if logs[state] > logs.max() + np.log(FAINT):
            waiting += state - 1, state + 1
    return ReversibleJump(at, centres, log_scales, np.exp(logs - np.logaddexp.reduce(logs)))


def _best_map(target: Target, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The centre and log scales at which the points' mean log density plus log volume is greatest, and that sum."""
    from scipy.optimize import minimize

    real = target.coordinates.continuous
    centre = points[:, :real].mean(axis=0)
    deviations = points[:, :real] - centre
    spreads = deviations.std(axis=0)

    def loss(settings: np.ndarray) -> tuple[float, np.ndarray]:
        shifts, log_scales = settings.reshape(2, real)
        stretched = np.exp(log_scales) * deviations
        densities, gradients = target.gradient(
            np.hstack([centre + spreads * shifts + stretched, points[:, real:]])
        )
        if not np.isfinite(densities.sum() + gradients.sum()):
            return np.inf, np.zeros(2 * real)
        slopes = np.append(
            gradients.mean(axis=0) * spreads, (gradients * stretched).mean(axis=0) + (spreads > 0)
        )
        return -densities.mean() - log_scales.sum(), -slopes

    found = minimize(loss, np.zeros(2 * real), jac=True, method="L-BFGS-B", options={"maxiter": STEPS})
    shifts, log_scales = found.x.reshape(2, real)
    return centre + spreads * shifts, log_scales, -loss(found.x)[0]
