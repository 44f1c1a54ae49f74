"""The marginal likelihood of a fit: the probability of its data, with the parameters summed out under their prior."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import EvidenceError
from ddcompile.inference.compiled import Compiled, parameters_only
from ddcompile.inference.normaliser import log_partition
from ddcompile.learning import methods
from ddcompile.learning.bridge import FEWEST_DRAWS, MarginalLikelihood, log_mass
from ddcompile.learning.esteps import estep_of_cases
from ddcompile.learning.fundamental_domain import FundamentalDomain
from ddcompile.learning.labels import Labels
from ddcompile.learning.posterior_density import density_of
from ddcompile.learning.result import Effort, Learnt, Result
from ddcompile.model.cases import Cases
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters
from ddcompile.model.priors import allowed_draws, hyperparameters_first, prior_arguments
from ddcompile.model.rows import parameters_of

PRIOR_NUMBERS = 2**21  # in the prior's draws that weigh its constraints: a tenth of a second
FEWEST_HITS = 2500  # of those that satisfy them: an error of 0.02 nats, which a bridge would not better


def marginal_likelihood(learnt: Learnt) -> MarginalLikelihood:
    result = learnt.result
    if result.method in ("em", "bp"):
        raise EvidenceError(
            f"method={result.method!r} gives no marginal likelihood; learn with method='auto'"
        )
    if result.log_evidence is not None:
        return MarginalLikelihood(result.log_evidence)
    space = result.space
    cases = learnt.kept_cases("a marginal likelihood")
    if not len(cases.counts):
        return MarginalLikelihood(0.0)
    estep = estep_of_cases(space, cases, learnt.device)
    random = np.random.default_rng([learnt.seed, 2])
    # Whatever is not a number at an absurd point counts as a density of zero.
    with np.errstate(all="ignore"):
        found = _log_mass(result, estep, random).over(_log_prior_mass(space, random))
    if space.declared.undirected_scopes:
        normalised = sum(times * rows.statistics.cases for rows, times in estep.factors())
        log_total = log_partition(Compiled(space.declared, memory=space.memory))
        found = found.over(MarginalLikelihood(normalised * log_total))
    return found


def _log_mass(result: Result, estep: EStep, random: np.random.Generator) -> MarginalLikelihood:
    """The mass of one labelling, times the number of labellings."""
    density = density_of(estep, result, random)
    chains = density.chains
    if not (first := density.points(chains[0, :1])).size:  # Every parameter has been summed out.
        return MarginalLikelihood(density.log_density(first).item())
    if chains.shape[1] < FEWEST_DRAWS:
        return MarginalLikelihood(math.nan).doubted("the chains are too short; allow more iterations=")
    draws = chains.reshape(-1, chains.shape[2])
    values = density.values(density.points(draws))
    domain = FundamentalDomain(Labels(estep.space, estep.statistics).swaps, values, random)
    points = density.points(np.take_along_axis(draws, domain.origins(values), 1))
    found = log_mass(density, points.reshape(*chains.shape[:2], -1), domain, random)
    found = found._replace(log=found.log + domain.log_order)
    if not result.converged:
        return found.doubted("the chains did not converge")
    if not domain.complete(values):
        return found.doubted("the labellings of the hidden variables could not be counted")
    return found


def _log_prior_mass(space: ParameterSpace, random: np.random.Generator) -> MarginalLikelihood:
    """What the constraints leave of the prior, times the sum of its weights on any grids."""
    network = _cut_priors(space)
    if not network.parameters:
        return MarginalLikelihood(0.0)
    prior = ParameterSpace(network, space.memory)
    if not prior.resolutions.any():
        count = PRIOR_NUMBERS // prior.size + 1
        drawn = next(iter(allowed_draws(network, count).values()))
        if (hits := len(drawn)) >= FEWEST_HITS:
            return MarginalLikelihood(math.log(hits / count), math.sqrt(1 / hits - 1 / (count + 1)))
    estep = estep_of_cases(prior, Cases.empty())
    sampled = methods.solve(estep, "nuts" if prior.general else "gibbs", random, Effort(), None)
    found = _log_mass(sampled, estep, random)
    return found._replace(
        doubt=found.doubt and f"in weighing the prior's constraints and grids, {found.doubt}"
    )


def _cut_priors(space: ParameterSpace) -> Network:
    """The parameters that have a constraint or a grid, and those that their priors use."""
    network = space.declared
    kept = set(space.constrained)
    for parameter in reversed(hyperparameters_first(network.parameters)):
        if parameter.resolution or parameter.name in kept:
            kept.update([parameter.name, *parameters_of(network, prior_arguments(parameter))])
    parameters = {name: parameter for name, parameter in network.parameters.items() if name in kept}
    return replace(parameters_only(network), parameters=Parameters.of(parameters), formulas={})
