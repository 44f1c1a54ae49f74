"""Distant modes that hold too little of the posterior for the chains to measure, weighed by importance sampling.

One part in a million, far enough away, can be most of a variance. The chains then answer only for the rest.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ddcompile.learning.constraints import satisfied
from ddcompile.learning.dirichlet_starts import edges
from ddcompile.learning.gibbs_chains import GibbsChains
from ddcompile.learning.metropolis import log_ratio_pairs
from ddcompile.learning.multistart import APART
from ddcompile.learning.rao_blackwell import NEGLIGIBLE, RaoBlackwellised
from ddcompile.learning.student_mixture import MOST_CORRELATED, PROPOSALS

MINOR = 0.02  # the share of the chains' draws below which a mode is minor: less than an interval's tail
SAMPLE = 1000  # draws that mark out the bulk: twenty beyond each end
ROUNDS = 2  # the first finds a minor mode's shape, and the second its weight
BLOCK = 256  # proposals in one E-step, each with its copy of the circuit's nodes
FEWEST_EFFECTIVE = 50  # proposals in the heavy modes, without which there is nothing to weigh against
IMAGES = 512  # draws that show the mixture where the minor modes are, enough for sixty dimensions


class MinorModes(NamedTuple):
    """Weighted draws from them, with axes (draw, component). `rest` is the chains' draws elsewhere."""

    weights: np.ndarray
    logs: np.ndarray
    counts: np.ndarray
    rest: RaoBlackwellised


def minor_modes(chains: GibbsChains, drawn: RaoBlackwellised, pivot: np.ndarray) -> MinorModes | None:
    """The modes that the search found far from the bulk of these draws, if the chains seldom go there."""
    space = chains.space
    if space.resolutions.any() or not 0 < len(log_ratio_pairs(space, drawn.varying)[0]) <= MOST_CORRELATED:
        return None
    low, high = np.quantile(drawn.logs[:: drawn.stored // SAMPLE + 1], [MINOR, 1 - MINOR], axis=0)

    def distant(logs: np.ndarray) -> np.ndarray:
        # The range is about four standard deviations wide.
        return (np.maximum(low - logs, logs - high) > (high - low) * (APART - 2) / 4)[:, drawn.varying].any(
            axis=1
        )

    # Every start may have left the prior's bulk for a narrow feature, so that is looked at too.
    scouted = [space.start(chains.estep.statistics.counts, IMAGES, chains.random)] if edges(space) else []
    if not (scouted or any(distant(run).all() for run in chains.found_toward(pivot))):
        return None
    if (visits := distant(drawn.logs)).mean() > MINOR:
        return None

    for _ in range(ROUNDS):
        if not (proposal := chains.proposal(drawn, pivot, scouted)):
            return None
        folded, ratios = proposal.sample(drawn.logs[-1], PROPOSALS, chains.random)
        logs, counts, weights = _weighed(chains, folded, ratios)
        inside = distant(folded)
        if not (mass := float(weights @ inside)) > NEGLIGIBLE:
            return None
        images = chains.random.choice(PROPOSALS, IMAGES, p=weights * inside / mass)
        scouted.append(folded[images])
    if not (1 - mass) ** 2 > FEWEST_EFFECTIVE * weights**2 @ ~inside:
        return None

    # A visit gives way to the draw before it in its chain, or failing that to the first that is no visit.
    places = np.where(visits, visits.argmin(), np.arange(drawn.stored))
    places = np.maximum.accumulate(places.reshape(-1, chains.count)).ravel()
    rest = RaoBlackwellised(space, drawn.logs[places], drawn.counts[places], drawn.moved)
    return MinorModes(weights[inside], logs[inside], counts[inside, : space.size], rest)


def _weighed(
    chains: GibbsChains, folded: np.ndarray, ratios: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each proposal in one of its mirrors, its counts, and the importance weight of all its mirrors together."""
    from scipy.special import logsumexp, softmax

    space = chains.space
    labels = chains.labels
    logs = folded.copy()
    if labels.uneven and labels.mirrors.listed:
        labels.switch(logs, logs.copy(), chains.random)
        ratios = ratios + logsumexp(labels.dirichlet_log_odds(labels.mirrors.subgroups[0], logs), axis=1)
    blocks = [chains.estep.counts(block, chains.random) for block in np.split(logs, PROPOSALS // BLOCK)]
    likelihoods, counts = map(np.concatenate, zip(*blocks, strict=True))
    allowed = satisfied(space, np.exp(logs)).all(axis=0)
    return (
        logs,
        counts,
        softmax(np.where(allowed, ratios + likelihoods + logs @ space.pseudo_counts, -np.inf)),
    )
