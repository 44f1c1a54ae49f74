"""A posterior known through chains of plain draws, for parameters of any kind."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.inference.estimates import Estimate, OnStates, Sampled
from ddcompile.learning.heavy_tails import infinite_moments
from ddcompile.learning.result import Result
from ddcompile.model.statements import Parameter


class ChainDraws(Result):
    """`values` has axes (chain, draw, component), and `divergent` (chain, draw).

    `orders` has the first moment that diverges in each tail, as `heavy_tails.diverging_orders` gives it.
    """

    method = "nuts"

    def __init__(
        self,
        space: ParameterSpace,
        values: np.ndarray,
        divergent: np.ndarray | None = None,
        orders: np.ndarray | None = None,
    ) -> None:
        super().__init__(space)
        self.values = np.ascontiguousarray(values)
        self.divergent = divergent
        self.orders = np.full((2, space.size), np.inf) if orders is None else orders
        self.stored: int = values.shape[0] * values.shape[1]

    @property
    def _pooled(self) -> np.ndarray:
        return self.values.reshape(self.stored, -1)

    def _discrete(self) -> dict[int, Parameter]:
        parameters = self.space.network.parameters.values()
        return {self.space.position(each.name): each for each in parameters if each.domain is not None}

    def _shares(self, position: int, parameter: Parameter) -> np.ndarray:
        return (
            np.bincount(parameter.states_at(self._pooled[:, position]), minlength=len(parameter.values))
            / self.stored
        )

    def means(self) -> np.ndarray:
        """A discrete parameter has its most probable value, and one that has no mean its median."""
        means = self._pooled.mean(axis=0)
        meanless = self.orders.min(axis=0) == 1
        means[meanless] = np.median(self._pooled[:, meanless], axis=0)
        for position, parameter in self._discrete().items():
            means[position] = parameter.values[self._shares(position, parameter).argmax()]
        return means

    def estimates(self) -> Iterator[Estimate]:
        discrete = self._discrete()
        for position, label in self.labelled():
            if position in discrete:
                yield OnStates(discrete[position], self._shares(position, discrete[position]), exact=False)
            else:
                draws = self._pooled[:, position]
                yield Sampled(label, draws, infinite_moments(self.orders[:, position], draws.mean()))

    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        return self._pooled[np.resize(random.permutation(self.stored), count)]

    def chains(self, random: np.random.Generator) -> np.ndarray:
        return self.values

    def relabel(self, origins: np.ndarray) -> None:
        self.values = self.values.take(origins, axis=2)
        self.orders = self.orders[:, origins]
