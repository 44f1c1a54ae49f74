"""Posteriors in which the parameters are independent of each other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.inference.estimates import Estimate, OnGrid, dirichlet_marginal
from ddcompile.learning.result import Result
from ddcompile.model.readonly import computed_mapping


class GridBelief(NamedTuple):
    """A parameter on the paper's grid: `steps` has axes (point, component)."""

    steps: np.ndarray
    weights: np.ndarray


class FactorisedPosterior(Result):
    """Each parameter is a Dirichlet with these `pseudo_counts`, unless `grids` has it.

    With probability `extras[component]`, one more case drew that component.
    """

    def __init__(
        self,
        space: ParameterSpace,
        pseudo_counts: np.ndarray,
        extras: np.ndarray,
        grids: dict[str, GridBelief],
    ) -> None:
        super().__init__(space)
        self.pseudo_counts = pseudo_counts
        self.extras = extras
        self.grids = grids

    def relabel(self, origins: np.ndarray) -> None:
        self.pseudo_counts = self.pseudo_counts[origins]
        self.extras = self.extras[origins]
        before = dict(self.grids)
        for name in before:
            sources = origins[self.space.spans[name]]
            steps, weights = before[self.space.names[self.space.owners[sources[0]]]]
            self.grids[name] = GridBelief(steps[:, sources - sources.min()], weights)

    def means(self) -> np.ndarray:
        space = self.space
        means = space.totals(self.pseudo_counts)
        np.divide(self.pseudo_counts, means, out=means)
        if self.extras.any():
            means += (self.extras - space.totals(self.extras) * means) / (
                space.totals(self.pseudo_counts) + 1
            )
        for name, (steps, weights) in self.grids.items():
            means[space.spans[name]] = weights @ steps / steps[0].sum()
        return means

    def estimates(self) -> Iterator[Estimate]:
        return iter(self.by_name().values())

    def by_name(self) -> Mapping[str, Estimate]:
        return computed_mapping(self.space.network.components, self._estimate)

    def _estimate(self, label: str) -> Estimate:
        name, position = self.space.network.components[label]
        estimate: Estimate
        if name in self.grids:
            steps, chances = self.grids[name]
            total = steps[0].sum()
            estimate = OnGrid(
                label, np.arange(1, total + 1) / total, np.bincount(steps[:, position] - 1, chances, total)
            )
        else:
            span = self.space.network.parameters.span(name)
            pseudo_counts, extras = self.pseudo_counts[span], self.extras[span]
            drawn = extras.sum()
            weights = np.array([1 - drawn, extras[position], drawn - extras[position]])
            hits = pseudo_counts[position] + np.array([0, 1, 0])
            misses = (
                pseudo_counts[:position].sum() + pseudo_counts[position + 1 :].sum() + np.array([0, 0, 1])
            )
            kept = weights > 1e-15
            estimate = dirichlet_marginal(label, weights[kept], hits[kept], misses[kept])
        estimate.exact = self.exact
        return estimate

    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        space = self.space
        ends = self.extras.cumsum()
        ends -= (ends - self.extras)[space.starts][space.owners]
        chances = random.random((count, len(space.starts))).take(space.owners, axis=1)
        values = np.exp(
            space.dirichlet(self.pseudo_counts + ((ends - self.extras <= chances) & (chances < ends)), random)
        )
        for name, (steps, weights) in self.grids.items():
            values[:, space.spans[name]] = random.choice(steps, count, p=weights) / steps[0].sum()
        return values
