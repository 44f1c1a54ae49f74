"""Exact answers where they can be afforded, and averages over draws of the parameters elsewhere."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ddcompile.backends.base import Answers, Backend, Findings
from ddcompile.backends.discrete import DiscreteBackend
from ddcompile.backends.hybrid import HybridBackend
from ddcompile.backends.monte_carlo import MonteCarloBackend
from ddcompile.backends.wrapper import Delegating, Make
from ddcompile.compiler.cache import Cache
from ddcompile.errors import TooLargeError
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference.compiled import Compiled, core_of, parameters_only
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.row_program import affordable_draws
from ddcompile.inference.rows import Rows, Scores
from ddcompile.inference.sample import sample_jointly
from ddcompile.lowering.draws import Draws
from ddcompile.model.binding import needs_binding
from ddcompile.model.dependences import parameters_used
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network

if TYPE_CHECKING:
    from ddcompile.parameters.cases import DataLikelihood

Answer = TypeVar("Answer")
Ordinary = DiscreteBackend | HybridBackend

DRAWS = 4000  # with which a mean is good to 0.016 standard deviations
# Distinct rows that are answered exactly, one by one, in a second or two: for a posterior in closed form, for one that
# takes the data's counts or grids, and for one that each row's measurements put on grids of their own.
FEW_CONJUGATE_ROWS = 512
FEW_ROWS = 32
FEW_MEASURED_ROWS = 12
ROWS_PER_EXACT_ROW = 1000  # that cost as much by draws, so a long table affords more


def with_measurements(make: Make, source: SavedCircuit, cache: Cache) -> Backend:
    """As `ordinary_backend`, but a long table goes by draws where each of its rows would need a circuit."""
    backend = ordinary_backend(make, source, cache)
    return (
        AveragingBackend(backend) if isinstance(backend, HybridBackend) and backend.usual.coupled else backend
    )


def ordinary_backend(make: Make, source: SavedCircuit, cache: Cache) -> Ordinary:
    """What `make` gives, behind a hybrid back end if the network has inputs or measured variables."""
    backend = HybridBackend(source, cache, make) if needs_binding(source.network) else make(source, cache)
    assert isinstance(backend, Ordinary)
    return backend


def discrete_part(backend: Ordinary) -> DiscreteBackend:
    return backend.usual if isinstance(backend, HybridBackend) else backend


def monte_carlo_backend(source: SavedCircuit, draws: Draws, cache: Cache) -> Ordinary:
    """At as many of the draws as the budget has room for."""
    network = source.network
    nothing = Rows((), np.zeros((0, 1), np.int32))
    scopes = [(name,) for name in network.names]
    most = affordable_draws(core_of(network), draws, nothing, scopes, cache.memory, fewest=True)
    return ordinary_backend(functools.partial(MonteCarloBackend, draws=draws[:most]), source, cache)


def parameter_draws(network: Network, memory: float, data: DataLikelihood | None) -> Draws:
    """From the prior, or from the posterior given the data. They are the same on every run."""
    alone = Compiled(parameters_only(network), (), memory, data)
    prior = Conditioned(alone, Evidence(alone.network))
    return Draws(sample_jointly(prior, DRAWS, np.random.default_rng(0), ())[0])


class AveragingBackend(Delegating):
    """An `exact` back end that needs a circuit for each evidence. It answers a table of many distinct rows by draws."""

    def __init__(self, exact: Ordinary) -> None:
        self.source = exact.source
        self.usual = exact
        self.exact: Ordinary | None = exact

    def __reduce__(self) -> tuple[object, ...]:
        return AveragingBackend, (self.exact,)

    @property
    def variables(self) -> tuple[str, ...]:
        return self.usual.variables

    def draws(self) -> Draws:
        """Of the parameters' posterior."""
        assert self.exact is not None
        whole = discrete_part(self.exact).compiled("batch")
        return parameter_draws(self.network, whole.memory, whole.data)

    @cached_property
    def monte_carlo(self) -> Backend:
        source = replace(self.source, cases=None, order=())
        return monte_carlo_backend(source, self.draws(), Cache(self.memory))

    def given(self, findings: Findings) -> Answers:
        return self.usual.given(findings)

    def score(self, rows: Rows, targets: Sequence[str], device: str) -> Scores:
        return self._either(rows, targets, device, lambda backend: backend.score(rows, targets, device))

    def map_rows(self, rows: Rows, targets: Sequence[str], device: str) -> np.ndarray:
        return self._either(rows, targets, device, lambda backend: backend.map_rows(rows, targets, device))

    def _either(
        self, rows: Rows, targets: Sequence[str], device: str, ask: Callable[[Backend], Answer]
    ) -> Answer:
        most = self._most_exact_rows(rows, targets, device)
        if self.exact and most and (rows.size <= most or rows.distinct()[0].size <= most):
            with contextlib.suppress(TooLargeError):
                return ask(self.exact)
        return ask(self.monte_carlo)

    def _most_exact_rows(self, rows: Rows, targets: Sequence[str], device: str) -> float:
        """How many distinct rows of this table are worth a circuit each."""
        if self.exact is None:
            return 0
        network, whole = self.network, discrete_part(self.exact)
        if not whole.coupled:
            return math.inf
        predicted = (name for name in targets if name in network.measured and rows.column(name).min() < 0)
        if device != "cpu" or any(parameters_used(network, network.conditionals[name]) for name in predicted):
            return 0
        few = FEW_ROWS if whole.compiled("batch").data else FEW_CONJUGATE_ROWS
        return max(FEW_MEASURED_ROWS if rows.values else few, rows.size // ROWS_PER_EXACT_ROW)
