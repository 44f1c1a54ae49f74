"""One labelling of an exact posterior whose labels are interchangeable.

The likelihood is a polynomial in the components, so the posterior is a mixture of products of Dirichlets with a
*term* for each vector of hidden counts. Relabelling the terms gives a posterior whose average over the orders is
exactly the whole one. Where the terms are too many, independent exact draws are relabelled instead.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.space import ParameterSpace
from ddcompile.inference.compiled import Compiled
from ddcompile.inference.estimates import Estimate, OnStates, dirichlet_marginal
from ddcompile.inference.normaliser import log_partition
from ddcompile.learning.conjugacy import non_conjugate
from ddcompile.learning.draws import ChainDraws
from ddcompile.learning.labels import Labels
from ddcompile.learning.rao_blackwell import RaoBlackwellised
from ddcompile.learning.result import CHAINS, Result
from ddcompile.model.network import Network
from ddcompile.parameters.cases import DataLikelihood
from ddcompile.parameters.counts import log_moment
from ddcompile.parameters.expansion import GroupProduct
from ddcompile.parameters.likelihood import Likelihood
from ddcompile.parameters.polynomials import Polynomial

MOST_ENTRIES = 2**23  # terms times components, which take about a second to weigh and align
MOST_PRODUCTS = 3e7  # of terms, in multiplying the likelihood out; about a second too
BYTES_PER_ENTRY = 48  # with the temporaries
NEGLIGIBLE = 1e-20  # the share of the heaviest term below which a million of them change no digit
BLOCK = 256  # draws whose counts are drawn together, each with its copy of the circuit's nodes
DRAWS = 20_000  # that are relabelled instead: a mean is then good to 0.007 standard deviations


def relabelled_terms(estep: EStep, data: DataLikelihood, labels: Labels) -> Result | None:
    """The exact posterior in one labelling, if its terms can be listed. It needs no circuit."""
    space, likelihood = estep.space, data.likelihood
    groups = list(likelihood.groups.values())
    if (
        space.general
        or space.selection is not None
        or likelihood.copies
        or non_conjugate(space, estep.statistics)
    ):
        return None
    most = min(MOST_ENTRIES, space.memory / BYTES_PER_ENTRY)
    if (
        not groups
        or not all(group.whole for group in groups)
        or sum(len(g.polynomial) for g in groups) * space.size > most
    ):
        return None
    product = GroupProduct(groups)
    if product.size * space.size > most or product.work > MOST_PRODUCTS or product.widest > most:
        return None

    drawn, logs = product.terms()
    counts = np.zeros((len(logs), space.size))
    counts[:, [space.spans[name].start + position for name, position in product.reach]] = drawn  # type: ignore[index]
    for name, known in likelihood.counts.items():
        counts[:, space.spans[name]] += known
    logs = logs + sum(log_moment(space.pseudo_counts[s].tolist(), counts[:, s]) for s in space.spans.values())
    kept = logs > logs.max() + np.log(NEGLIGIBLE)
    weights = np.exp(logs[kept] - logs.max())
    result = RelabelledMixture(space, data, weights / weights.sum(), counts[kept])
    means = result.conditional_means()
    variances = means * (1 - means) / (space.totals(space.pseudo_counts + result.counts) + 1)
    labels.interchanges.align(means, variances, result.weights, result.counts)
    log_total = float(np.logaddexp.reduce(logs)) + likelihood.log_constant
    if space.network.undirected_scopes:
        log_total -= data.normalised_cases * log_partition(Compiled(space.declared, memory=space.memory))
    result.log_evidence = log_total if space.declared.measured else min(log_total, 0.0)
    return result


def relabelled_draws(
    whole: Result, estep: EStep, labels: Labels, fewest: int, random: np.random.Generator
) -> Result:
    """Draws from `whole`, which is the exact posterior over all the orders, in one labelling."""
    space = estep.space
    count = max(fewest, min(DRAWS, MOST_ENTRIES // space.size))
    result: Result
    if space.general:
        values = whole.draws(-(-count // CHAINS) * CHAINS, random)
        labels.align(values)
        count = len(values)
        result = ChainDraws(space, values.reshape(CHAINS, -1, space.size), orders=_diverging_orders(whole))
    else:
        result = _aligned_sampling(whole, estep, labels, count, random)
    result.method = whole.method
    result.log_evidence = whole.log_evidence
    result.diagnostics = {"stored_draws": count, "effective_draws": count}
    result.notes.append(f"ln P(data) is exact. The rest comes from {count:,} independent draws.")
    return result


def _diverging_orders(whole: Result) -> np.ndarray:
    """The `ChainDraws.orders`, from the moments that an exact posterior lacks."""
    orders = np.full((2, whole.space.size), np.inf)
    for (position, _), estimate in zip(whole.labelled(), whole.estimates(), strict=True):
        if whole.space.simplex[position] or isinstance(estimate, OnStates):
            continue
        if estimate.std == np.inf:
            orders[:, position] = 1 if np.isnan(estimate.mean) else 2, 2 if np.isfinite(estimate.mean) else 1
    return orders


def _aligned_sampling(
    whole: Result, estep: EStep, labels: Labels, count: int, random: np.random.Generator
) -> RaoBlackwellised:
    space = estep.space
    logs = np.log(whole.draws(count, random).clip(np.finfo(float).tiny))
    blocks = np.array_split(logs, count // BLOCK + 1)
    counts = np.concatenate([estep.counts(block, random)[1][:, : space.size] for block in blocks])
    result = RaoBlackwellised(space, logs, counts, space.marked(non_conjugate(space, estep.statistics)))
    result.align(labels.interchanges)
    return result


class _Relabelled(DataLikelihood):
    """Its likelihood is not what its cases would give, so a pickle keeps it."""

    def __reduce__(self) -> tuple[object, ...]:
        return _Relabelled, tuple(vars(self).values())


class RelabelledMixture(Result):
    """With probability `weights[i]`, independent Dirichlets whose pseudo-counts are the prior's plus `counts[i]`."""

    method = "exact"
    exact = True

    def __init__(
        self, space: ParameterSpace, data: DataLikelihood, weights: np.ndarray, counts: np.ndarray
    ) -> None:
        super().__init__(space)
        self.data = data
        self.weights = weights
        self.counts = counts

    def relabel(self, origins: np.ndarray) -> None:
        self.counts = self.counts[:, origins]

    def circuit(self, network: Network, parameters: Collection[str]) -> Compiled:
        """These parameters' posterior is their prior times a polynomial, with a term for each of their counts."""
        space, likelihood = self.space, Likelihood(self.data.likelihood.atoms)
        spans = [space.spans[name] for name in parameters]
        atoms = tuple(
            (name, j) for name in parameters for j in range(len(network.parameters[name].components))
        )
        counts, groups = np.unique(
            np.hstack([self.counts[:, span] for span in spans]), axis=0, return_inverse=True
        )
        logs = np.log(np.bincount(groups.ravel(), self.weights))
        columns = np.split(counts, np.cumsum([span.stop - span.start for span in spans])[:-1], axis=1)
        for span, drawn in zip(spans, columns, strict=True):
            logs -= log_moment(space.pseudo_counts[span].tolist(), drawn)
        common = counts.min(axis=0)
        for atom, count in zip(atoms, common.tolist(), strict=True):
            likelihood.observe(atom, count)
        if len(counts) > 1:
            likelihood.multiply(
                Polynomial(atoms, np.rint(counts - common).astype(np.int64), logs - logs.max()), 1
            )
        return Compiled(
            network, (), space.memory, replace(_Relabelled(**vars(self.data)), likelihood=likelihood)
        )

    def conditional_means(self) -> np.ndarray:
        pseudo_counts = self.space.pseudo_counts + self.counts
        return pseudo_counts / self.space.totals(pseudo_counts)

    def means(self) -> np.ndarray:
        return self.weights @ self.conditional_means()

    def estimates(self) -> Iterator[Estimate]:
        prior = self.space.pseudo_counts
        others = self.space.others(prior)
        misses = self.space.totals(self.counts) - self.counts
        for at, label in self.labelled():
            hits = prior[at] + self.counts[:, at]
            yield dirichlet_marginal(label, self.weights, hits, others[at] + misses[:, at])

    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        terms = random.choice(len(self.weights), count, p=self.weights)
        return np.exp(self.space.dirichlet(self.space.pseudo_counts + self.counts[terms], random))
