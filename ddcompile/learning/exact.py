"""The exact posterior: in closed form where no family is open, or else from the circuit of all the cases."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.data.statistics import SufficientStatistics
from ddcompile.inference.compiled import Compiled, parameters_only
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.draws import joint_draws
from ddcompile.inference.estimates import Estimate
from ddcompile.inference.normaliser import log_data_evidence
from ddcompile.inference.parameters import estimates, means_of
from ddcompile.learning.conjugacy import non_conjugate
from ddcompile.learning.factorised import FactorisedPosterior
from ddcompile.learning.result import Result
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network
from ddcompile.model.table_priors import with_parameters
from ddcompile.parameters.cases import DataLikelihood
from ddcompile.parameters.counts import log_rising


class ConjugatePosterior(FactorisedPosterior):
    method = "exact"
    exact = True

    def circuit(self, network: Network, parameters: Collection[str]) -> Compiled:
        updated = network.parameters.with_pseudo_counts(self.pseudo_counts)
        return Compiled(with_parameters(network, updated), memory=self.space.memory)


def conjugate(space: ParameterSpace, statistics: SufficientStatistics) -> Result | None:
    """The pseudo-counts plus the counts, if that is the whole posterior. It needs no circuit."""
    if (
        space.general
        or statistics.open.any()
        or space.network.undirected_scopes
        or non_conjugate(space, statistics)
    ):
        return None
    if space.selection is not None and statistics.cases:
        return None
    counts = statistics.counts[: space.size]
    result = ConjugatePosterior(space, space.pseudo_counts + counts, np.broadcast_to(0.0, space.size), {})
    totals = np.add.reduceat(space.pseudo_counts, space.starts), np.add.reduceat(counts, space.starts)
    log_moments = _log_risings(space.pseudo_counts, counts) - _log_risings(*totals)
    result.log_evidence = statistics.log_constant + min(log_moments, 0.0)
    return result


def _log_risings(starts: np.ndarray, counts: np.ndarray) -> float:
    met = np.flatnonzero(counts)
    return float(log_rising(starts[met], counts[met]).sum()) if len(met) else 0.0


class ExactPosterior(Result):
    """Making one does all the summing, so a job that passes the budget for `work` fails here."""

    method = "exact"
    exact = True

    def __init__(self, space: ParameterSpace, data: DataLikelihood, work: float) -> None:
        super().__init__(space)
        # Only what normalises each case is needed of a new one, so the network's width plays no part.
        network = space.declared if space.declared.undirected_scopes else parameters_only(space.declared)
        compiled = Compiled(network, (), space.memory, data, work=work)
        self.log_evidence = log_data_evidence(compiled)
        self._conditioned = Conditioned(compiled, Evidence(network))
        self._estimates = estimates(self._conditioned)

    def circuit(self, network: Network, parameters: Collection[str]) -> Compiled:
        return Compiled(network, (), self.space.memory, self._conditioned.compiled.data)

    def estimates(self) -> Iterator[Estimate]:
        return iter(self._estimates.values())

    def means(self) -> np.ndarray:
        return np.concatenate(
            [means_of(parameter, self._estimates) for parameter in self.space.declared.parameters.values()]
        )

    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        values, _ = joint_draws(self._conditioned, count, random)
        return np.concatenate([values[name] for name in self.space.names], axis=1)
