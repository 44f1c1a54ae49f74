"""The back end of a fit whose model has an open loop."""

from __future__ import annotations

import contextlib
from functools import cached_property
from typing import Any

from ddcompile.backends.averaging import monte_carlo_backend, ordinary_backend
from ddcompile.backends.base import Backend
from ddcompile.backends.discrete import DiscreteBackend
from ddcompile.backends.fitted import SAVED_WITH_FIT, exact_posterior, fitted_draws
from ddcompile.backends.looped import LoopBackend
from ddcompile.backends.wrapper import Make
from ddcompile.compiler.cache import Cache
from ddcompile.errors import EvidenceError, TooLargeError
from ddcompile.formats.saved import SavedCircuit
from ddcompile.learning.result import Learnt
from ddcompile.lowering.draws import Draws
from ddcompile.sequences.averages import thinned
from ddcompile.tables.layout import keyed


class FittedLoopBackend(LoopBackend):
    """For new cases or, if they are not `reweighted`, for those that were learnt from."""

    def __init__(self, learnt: Learnt, reweighted: bool = True) -> None:
        self._learnt = learnt
        self.reweighted = reweighted
        network, memory = learnt.result.space.declared, learnt.result.space.memory
        make: Make = self._drawn
        posterior = None
        with contextlib.suppress(TooLargeError):
            posterior = exact_posterior(learnt, network) if reweighted else None
        if posterior is not None:
            network, make = posterior
        super().__init__(SavedCircuit(network, memory=memory), Cache(memory), make)
        self.summed = posterior is not None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._learnt, self.reweighted)

    @cached_property
    def draws(self) -> Draws | None:
        return fitted_draws(self._learnt) if self.network.parameters else None

    def _drawn(self, source: SavedCircuit, cache: Cache) -> Backend:
        if self.draws is None:
            return ordinary_backend(DiscreteBackend, source, cache)
        if not self.reweighted and len(self.draws) > 1:
            raise EvidenceError(
                "impute cannot answer this step by step; name other targets, or use fit.model.compile().batch(table)"
            )
        return monte_carlo_backend(source, thinned(self.draws, 1), cache)

    def keyed(self, table: Any) -> Any:
        return keyed(table, self._learnt.cases)

    def saved(self) -> SavedCircuit:
        raise EvidenceError(SAVED_WITH_FIT)
