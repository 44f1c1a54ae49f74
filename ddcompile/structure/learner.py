"""From a surveyed table and constraints to a graph that compiles, and the probabilities of its edges."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from ddcompile.structure import Graph, networks, thinning
from ddcompile.structure.constraints import Constraints
from ddcompile.structure.scorer import Criterion, Scorer
from ddcompile.structure.search import search
from ddcompile.tables.survey import Survey

COMPLETIONS = 16  # of a table with missing cells, over which edge probabilities are averaged
MOST_EXACT_COST = 6e10  # nanoseconds


class Learner:
    """Making one runs the search. `dropped` counts the edges that the `graph` lost in order to compile."""

    def __init__(
        self,
        survey: Survey,
        constraints: Constraints,
        criterion: Criterion,
        memory: float,
        random: np.random.Generator,
    ) -> None:
        self.survey = survey
        self.constraints = constraints
        self.criterion = criterion
        self.memory = memory
        self.missing_cells = int(np.count_nonzero(survey.states < 0))
        self._random = random
        self._dropped: dict[tuple[tuple[int, ...], ...], int] = {}
        if self.missing_cells:
            from ddcompile.structure.structural_em import structural_em

            thinning.require_compiles(survey, constraints.required, memory)
            self._fitted = structural_em(
                survey, constraints.required, self._search, criterion, memory, random
            )
            self.graph = self._fitted.graph
        else:
            self.graph = self._search(self._scorer(), constraints.required)
        self.dropped = self._dropped.get(tuple(self.graph), 0)
        self._seed = int(random.integers(2**62))

    def _scorer(self) -> Scorer:
        return Scorer(self.survey.states, self.survey.sizes, self.survey.weights, self.criterion)

    def _search(self, scorer: Scorer, start: Graph) -> Graph:
        best = search(scorer, self.constraints, start, self._random)
        graph = thinning.thinned(self.survey, best, self.constraints.required, scorer, self.memory)
        self._dropped[tuple(graph)] = sum(map(len, best)) - sum(map(len, graph))
        return graph

    @cached_property
    def score(self) -> float:
        if self.missing_cells:
            return self._fitted.score
        scorer = self._scorer()
        return sum(networks.family_score(scorer, child, parents) for child, parents in enumerate(self.graph))

    def edge_probabilities(self, sample: bool) -> tuple[np.ndarray, bool]:
        """With axes (child, parent), and whether they are exact. With `sample` they never are."""
        random = np.random.default_rng(self._seed)
        if not self.missing_cells:
            return self._probabilities(self._scorer(), 1, sample, random)
        from ddcompile.structure.structural_em import completed

        total = np.zeros(self.constraints.optional.shape)
        for _ in range(COMPLETIONS):
            scorer = completed(self.survey, self._fitted.network, 1, self.criterion, self.memory, random)
            total += self._probabilities(scorer, COMPLETIONS, sample, random)[0]
        return total / COMPLETIONS, False

    def _probabilities(
        self, scorer: Scorer, repeats: int, sample: bool, random: np.random.Generator
    ) -> tuple[np.ndarray, bool]:
        """For one of so many complete tables, which share the effort."""
        from ddcompile.structure import mcmc, posterior

        if not sample and len(self.graph) <= posterior.MOST_VARIABLES:
            data = posterior.distinct_rows(scorer)
            if posterior.cost(data, self.constraints) * repeats**2 <= MOST_EXACT_COST:
                return posterior.exact_probabilities(data, self.constraints), True
        chains = math.ceil(mcmc.CHAINS / repeats)
        return mcmc.sampled_probabilities(scorer, self.constraints, self.graph, chains, random), False
