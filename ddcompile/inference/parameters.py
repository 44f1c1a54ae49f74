"""The posteriors of parameters, read off the downward pass."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.compiler.factors import Scope, union
from ddcompile.errors import EvidenceError, TooLargeError, listing
from ddcompile.inference.compiled import FEW_COMPONENTS, Compiled, parameters_only
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.estimates import BetaMixture, Estimate, OnGrid, OnStates, dirichlet_marginal
from ddcompile.inference.histograms import histogram, real_histogram
from ddcompile.inference.program import QueryProgram
from ddcompile.inference.results import Marginal
from ddcompile.lowering.graph import Mean
from ddcompile.lowering.query import Query
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import components_of
from ddcompile.model.network import Network
from ddcompile.model.statements import Named, Parameter
from ddcompile.parameters import tails
from ddcompile.parameters.chain import sweep
from ddcompile.parameters.conjugacy import Conjugate
from ddcompile.parameters.grids import AdaptiveGrid
from ddcompile.parameters.strategy import CollapsedCounts, Quadrature, SumChain

# A mixture leaves out the terms that add less than this share to its weight and to every mean.
NEGLIGIBLE = 1e-17


class DirichletMixture(NamedTuple):
    """With probability `weights[i]`, the Dirichlet with `pseudo_counts + counts[i]`."""

    pseudo_counts: np.ndarray
    weights: np.ndarray
    counts: np.ndarray

    def component(self, label: str, position: int) -> Estimate:
        """One component's marginal, in which all the others count as one."""
        pseudo_counts, weights, counts = self
        hits = counts[:, position]
        misses = counts.sum(axis=1) - hits
        others = pseudo_counts[:position].sum() + pseudo_counts[position + 1 :].sum()
        return dirichlet_marginal(label, weights, pseudo_counts[position] + hits, others + misses)


def marginal(conditioned: Conditioned, name: object) -> Marginal:
    """The marginal of the variable or component that a user named."""
    network = conditioned.compiled.network
    if network.parameters and network.matcher.find(name) is None:
        if (component := network.component(name)) is not None:
            return estimates(conditioned, [component])[component]
        if isinstance(name, str) and name in network.parameters:
            raise EvidenceError(
                f"{name} has several components; ask for one of {listing(network.resolve(name)[1])}"
            )
    return conditioned.variable_marginal(name)


def estimates(conditioned: Conditioned, components: Iterable[str] | None = None) -> dict[str, Estimate]:
    """The posterior of these components, or of all."""
    network = conditioned.compiled.network
    components = list(network.components if components is None else components)
    if not components:
        return {}
    owners = {label: network.components[label][0] for label in components}
    general = tuple(label for label, name in owners.items() if network.parameters[name].prior is not None)
    strategy = _strategy(conditioned, general)
    integrated = dict.fromkeys(
        label
        for label, name in owners.items()
        if isinstance(strategy.get(name), Quadrature) or label in general
    )
    # Each component of a long parameter is a short product of sticks only if they are chosen for it.
    alone = [
        label
        for label in integrated
        if len(network.parameters[owners[label]].components) > FEW_COMPONENTS
        and isinstance(strategy[owners[label]], Quadrature)
    ]
    together = [label for label in components if label not in alone]
    found = {
        label: estimate for single in alone for label, estimate in _read(conditioned, [single], [single])
    }
    try:
        found.update(_read(conditioned, together, [label for label in together if label in integrated]))
    except TooLargeError:
        if len({owners[label] for label in integrated}) < 2 or general:
            raise
        # A polynomial needs few points in every parameter but the one whose posterior is wanted.
        found.update(_read(conditioned, [label for label in together if label not in integrated], []))
        found.update(pair for c in together if c in integrated for pair in _read(conditioned, [c], [c]))
    return {label: found[label] for label in components}


def _strategy(conditioned: Conditioned, components: tuple[str, ...]) -> dict:
    compiled = conditioned.compiled
    if not compiled.coupled:
        return {}
    return dict(compiled.draft(Query(components=components), conditioned.evidence).lowered.strategy)


def _read(
    conditioned: Conditioned, labels: Sequence[str], integrated: Sequence[str]
) -> Iterator[tuple[str, Estimate]]:
    if not labels:
        return
    program = conditioned.program(Query(components=tuple(integrated)))
    lowered = program.lowered
    places = {label: lowered.network.components[label] for label in labels}
    scopes = {}
    for label, (name, position) in places.items():
        match lowered.strategy.get(name):
            case Quadrature(tree):
                scopes[label] = tuple(axis for axis, _ in tree.path(position))
            case SumChain(terms):
                scopes[label] = terms[position].scope
            case Conjugate(scope=scope):
                scopes[label] = scope
    logs: dict[Scope, np.ndarray] = {(): np.zeros(1)}
    if distinct := union(filter(None, scopes.values())):
        logs.update(zip(distinct, program.reporting(scopes=distinct).log_marginals(), strict=True))
    mixed = mixtures(program, union(name for label, (name, _) in places.items() if label not in scopes))

    for label, (name, position) in places.items():
        parameter = lowered.network.parameters[name]
        match lowered.strategy.get(name):
            case _ if parameter.domain is not None:
                yield label, OnStates(parameter, np.exp(logs[scopes[label]]))
            case Conjugate() as conjugate:
                yield label, _conjugate(label, conjugate, position, np.exp(logs[scopes[label]]))
            case Quadrature(tree, grids, support) if support:
                grid = cast("AdaptiveGrid", grids[tree.axis])
                yield (
                    label,
                    real_histogram(label, grid, support, logs[scopes[label]], _light(parameter)),
                )
            case _ if len(parameter.components) == 1:
                yield label, OnGrid(label, np.ones(1), np.ones(1))
            case Quadrature(tree, grids):
                shares = [(cast("AdaptiveGrid", grids[axis]), side) for axis, side in tree.path(position)]
                log_marginal = logs[scopes[label]].reshape(lowered.graph.shape(scopes[label]))
                yield label, histogram(label, shares, log_marginal)
            case SumChain(terms):
                yield (
                    label,
                    _on_lattice(
                        label, parameter.resolution, terms[position].values, np.exp(logs[scopes[label]])
                    ),
                )
            case _ if parameter.resolution:
                values, probabilities = _swept(parameter, mixed[name], conditioned.compiled.cache)
                yield label, _on_lattice(label, parameter.resolution, values, probabilities[position])
            case _:
                yield label, mixed[name].component(label, position)


def _light(parameter: Parameter) -> bool:
    """Whether a real parameter's prior surely has all its moments."""
    prior = parameter.prior
    return (
        isinstance(prior, Named) and prior.distribution != "student_t" and not components_of(*prior.arguments)
    )


def _conjugate(label: str, conjugate: Conjugate, position: int, weights: np.ndarray) -> Estimate:
    """A mixture with a term for each point of the hyperparameters' grids."""
    assert conjugate.posterior is not None
    weights = weights / weights.sum()
    if conjugate.simplex:
        kept = weights > NEGLIGIBLE * weights.max()
        arguments = conjugate.posterior[:, kept]
        return BetaMixture(
            label, weights[kept], arguments[position], np.delete(arguments, position, 0).sum(axis=0)
        )
    from ddcompile.inference.gammas import GammaMixture

    moments = tails.moments(label, weights, conjugate.moments(conjugate.posterior, position), False)
    shapes, rates = conjugate.posterior
    return GammaMixture(label, weights, shapes, rates, moments)


def mixtures(program: QueryProgram, names: Sequence[str]) -> dict[str, DirichletMixture]:
    """The posteriors of parameters that go by their means or by collapsed counts."""
    lowered = program.lowered
    if not names:
        return {}
    watched = union(s.factor for s in lowered.strategy.values() if isinstance(s, Mean | CollapsedCounts))
    watching = program.reusable(watched=watched) if program.resident else program.reporting(watched=watched)
    tables = dict(zip(watched, watching.marginals(), strict=True))
    found = {}
    for name in names:
        pseudo_counts = lowered.pseudo_counts(name)
        size = len(pseudo_counts)
        strategy = lowered.strategy.get(name, Mean())
        if isinstance(strategy, CollapsedCounts):
            weights, counts = tables[strategy.factor], strategy.counts
        else:
            # One case draws one component, or none: weights[0] is for none.
            assert isinstance(strategy, Mean)
            weights, counts = np.zeros(size + 1), np.eye(size + 1, size, -1)
            for position, order in strategy.rows:
                weights[1:][list(order)] += tables[strategy.factor][position * size : (position + 1) * size]
            weights[0] = rest if (rest := 1 - weights.sum()) > 1e-15 else 0
        kept = weights > NEGLIGIBLE * weights.max() * min(pseudo_counts.min(), 1)
        found[name] = DirichletMixture(pseudo_counts, weights[kept] / weights[kept].sum(), counts[kept])
    return found


def _swept(parameter: Parameter, mixture: DirichletMixture, cache: Cache) -> tuple[np.ndarray, np.ndarray]:
    """The lattice's values, and each component's marginal on it, for a discrete Dirichlet that went by its mean.

    The circuit's derivatives by that mean are the likelihood of one draw, which weighs one sweep of its chain.
    """
    pseudo_counts = tuple(mixture.pseudo_counts.tolist())
    found = sweep(parameter, pseudo_counts, cache)
    drawn = mixture.weights @ mixture.counts
    row = np.append(mixture.weights @ ~mixture.counts.any(axis=1), drawn / found.means)
    if np.ptp(row[1:]) > 1e-14 * row.max():
        if len(mixture.weights) == 1:
            found = sweep(parameter, tuple((mixture.pseudo_counts + drawn).tolist()), cache)
        else:
            found = sweep(parameter, pseudo_counts, cache, tuple(row.tolist()))
    return found.values, found.probabilities


def _on_lattice(label: str, resolution: int | None, values: np.ndarray, probabilities: np.ndarray) -> OnGrid:
    """The lattice of a `resolution` runs up to 1, although the other components rule out its last steps."""
    assert resolution is not None
    steps = np.rint(values * resolution).astype(np.intp) - 1
    return OnGrid(
        label, np.arange(1, resolution + 1) / resolution, np.bincount(steps, probabilities, resolution)
    )


def means_of(parameter: Parameter, found: Mapping[str, Estimate]) -> np.ndarray:
    """Of all a parameter's components, the unnamed one of a beta included.

    A discrete parameter gets its most probable value, and one that has no mean its median.
    """
    if not parameter.simplex:
        estimate = found[parameter.name]
        if parameter.domain is not None:
            return parameter.values[[estimate.probabilities.argmax()]]
        return np.array([estimate.mean if math.isfinite(estimate.mean) else estimate.median])
    means = np.array(
        [found[label].mean if label else found[parameter.name].complement for label in parameter.components]
    )
    return means / means.sum()


def prior_means(network: Network, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The named parameters' means, under their grids and constraints but without any variable."""
    compiled = Compiled(parameters_only(network))
    found = estimates(Conditioned(compiled, Evidence(compiled.network)), network.resolve(names)[1])
    return {name: means_of(network.parameters[name], found) for name in names}
