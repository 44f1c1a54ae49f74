"""The total mass of a density, from its draws and those of a proposal: bridge sampling (Meng and Wong, 1996).

Unlike importance sampling it has a finite variance whatever the proposal's tails, and needs only that the two samples
overlap. The proposal is fitted to the start of the chains, and the rest of them is weighed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ddcompile.learning.diagnostics import BATCHES, diagnose
from ddcompile.learning.fundamental_domain import FundamentalDomain
from ddcompile.learning.posterior_density import PosteriorDensity
from ddcompile.learning.proposals import NormalScores, elliptical
from ddcompile.progress import progress

FITTING, CHOOSING = 0.35, 0.1  # shares of each chain: for the proposals, and for picking the best of them
FEWEST_DRAWS = 20  # in a chain, which leaves two for the least of those shares
ROUND = 4096  # proposals
MOST_ROUNDS = 8
PRECISE = 0.01  # nats of error from the proposals, below which more of them change no decision
AFFORDABLE = 5e9  # nanoseconds of work, after which no more rounds begin
FEWEST_SHARED = 10  # effective draws in the overlap, with fewer of which the error is itself a guess
ROUNDING = 1e-9  # nats of error that are left where a proposal is the posterior itself
DIGITS = 1e-13  # and the relative error of a log density
BLOCK = 2**21  # numbers in the temporaries of one block of points


class MarginalLikelihood(NamedTuple):
    """`log` is ln P(data), and `error` its standard error in nats.

    That is 0 if it is exact. It is infinite if the estimate cannot be trusted, and then `doubt` says why.
    """

    log: float
    error: float = 0.0
    doubt: str = ""

    @property
    def exact(self) -> bool:
        return self.error == 0

    def doubted(self, reason: str) -> MarginalLikelihood:
        return MarginalLikelihood(self.log, math.inf, reason)

    def over(self, other: MarginalLikelihood) -> MarginalLikelihood:
        error = math.hypot(self.error, other.error)
        return MarginalLikelihood(self.log - other.log, error, self.doubt or other.doubt)

    def __repr__(self) -> str:
        if self.doubt:
            return f"ln P(data) may be near {self.log:.1f}, but that is NOT to be trusted: {self.doubt}"
        if self.exact:
            return f"ln P(data) = {self.log:.8g} (exact)"
        return f"ln P(data) = {self.log:.3f} (standard error {self.error:.2g})"


def log_mass(
    density: PosteriorDensity, chains: np.ndarray, domain: FundamentalDomain, random: np.random.Generator
) -> MarginalLikelihood:
    """ln of the density's mass within the domain. `chains` are points there, with axes (chain, draw, coordinate)."""
    count, length, dimension = chains.shape
    draws = chains.swapaxes(0, 1).reshape(-1, dimension)
    cuts = [count * int(length * share) for share in (FITTING, FITTING + CHOOSING)]
    scores = NormalScores(draws[: cuts[0]], density.sizes)
    fitting, choosing, weighed = np.split(scores.spread(draws, random), cuts)
    block = max(int(BLOCK // (density.numbers + len(fitting))), 1)

    def blockwise(function: Callable[[np.ndarray], np.ndarray], points: np.ndarray) -> np.ndarray:
        logs = np.concatenate([function(points[at : at + block]) for at in range(0, len(points), block)])
        return np.where(logs < np.inf, logs, -np.inf)

    proposals = [*elliptical(fitting, random), *density.proposals(fitting, random)]
    proposal = max(proposals, key=lambda each: blockwise(each.log_density, choosing).mean())

    def log_ratios(points: np.ndarray) -> np.ndarray:
        advance(len(points))
        rounded, logs = scores.rounded(points)
        return logs + density.log_density(rounded) - proposal.log_density(points)

    def log_ratios_within(points: np.ndarray) -> np.ndarray:
        inside = domain.contains(density.values(scores.rounded(points)[0])) if domain.levels else True
        return np.where(inside, log_ratios(points), -np.inf)

    with progress("Weighing", None) as advance:
        posterior = blockwise(log_ratios, weighed).reshape(-1, count)
        proposed = np.zeros(0)
        for _ in range(int(np.clip(AFFORDABLE / (ROUND * density.work), 1, MOST_ROUNDS))):
            sizes = np.diff([*range(0, ROUND, block), ROUND])
            drawn = (blockwise(log_ratios_within, proposal.sample(size, random)) for size in sizes)
            proposed = np.concatenate([proposed, *drawn])
            found, improvable = _solve(posterior, proposed)
            if not improvable:
                break
    return found


def _solve(posterior: np.ndarray, proposed: np.ndarray) -> tuple[MarginalLikelihood, bool]:
    """The estimate, from ln of the density over the proposal at each sample. `posterior` has axes (draw, chain).

    It is the root of Bennett's equation, and its error that of Frühwirth-Schnatter (2004). Also says whether
    more proposals would help.
    """
    from scipy.optimize import brentq
    from scipy.special import expit

    finite = np.concatenate([logs[np.isfinite(logs)] for logs in (posterior, proposed)])
    if not (np.isfinite(posterior).all() and np.isfinite(proposed).any()):
        guess = float(np.median(finite)) if len(finite) else math.nan
        return MarginalLikelihood(guess).doubted("no proposal could be fitted to the draws"), True
    effective = _effective(posterior)
    shift = math.log(effective / len(proposed))

    def crossings(log: float) -> tuple[np.ndarray, np.ndarray]:
        """The chance of each point that it came from the other sample."""
        return expit(log - posterior - shift), expit(proposed + shift - log)

    def excess(log: float) -> float:
        ours, theirs = crossings(log)
        return effective * ours.mean() - theirs.sum()

    log = float(brentq(excess, finite.min() - 50, finite.max() + 50, maxiter=2000))
    ours, theirs = crossings(log)
    if theirs.sum() < FEWEST_SHARED:
        reason = "no proposal comes near enough to the posterior; learn with more draws="
        return MarginalLikelihood(log).doubted(reason), True
    ours /= ours.mean()
    # Autocorrelations miss a slow drift, which batch means show.
    batches = np.concatenate(
        [part.mean(axis=0) for part in np.array_split(ours, -(-BATCHES // ours.shape[1]))]
    )
    from_draws = max(ours.var() / _effective(ours), batches.var(ddof=1) / len(batches))
    from_proposals = (theirs / theirs.mean()).var() / len(theirs)
    error = max(math.sqrt(from_draws + from_proposals), ROUNDING + DIGITS * abs(log))
    return MarginalLikelihood(log, error), from_proposals > max(PRECISE**2, from_draws / 2)


def _effective(draws: np.ndarray) -> float:
    return float(diagnose(draws[:, :, None], np.zeros(1, int))[1][0])
