"""The back ends of a fit: for new cases, and for the cases that it was learnt from."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ddcompile.backends.averaging import DRAWS, AveragingBackend, Ordinary, ordinary_backend
from ddcompile.backends.base import Answers, Backend, Findings
from ddcompile.backends.discrete import DiscreteBackend
from ddcompile.compiler.cache import Cache
from ddcompile.errors import EvidenceError, TooLargeError
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference.averages import Programs, explain_rows, score_rows
from ddcompile.inference.compiled import Compiled, parameters_only
from ddcompile.inference.row_program import RowProgram, affordable_draws
from ddcompile.inference.rows import Rows, Scores
from ddcompile.learning.at_draws import posterior_draws
from ddcompile.learning.likelihoods import as_recorded
from ddcompile.learning.result import Learnt
from ddcompile.lowering.draws import Draws
from ddcompile.model.network import Network
from ddcompile.model.table_priors import with_parameters

SAVED_WITH_FIT = "a fit's circuit is saved with the fit: use fit.save('name.ddf')"
ROW_DRAWS = 2**26  # rows with nothing to impute times their draws, which take about two seconds
FEWEST_DRAWS = 400  # for such a row, which are the effective draws that a converged sampler has


def _source(learnt: Learnt) -> SavedCircuit:
    space = learnt.result.space
    return SavedCircuit(space.declared, memory=space.memory)


def fitted_draws(learnt: Learnt) -> Draws:
    """The same at every call. A user who asked the sampler for more gets more."""
    wanted = max(DRAWS, learnt.settings.effort.draws or 0)
    count = min(wanted, learnt.result.stored or wanted)
    return posterior_draws(learnt.result, count, np.random.default_rng([learnt.seed, 2]))


def exact_posterior(learnt: Learnt, network: Network) -> tuple[Network, Callable[..., Ordinary]] | None:
    """If the fit is exact, the network with the posterior's parameters and what makes its back end."""
    posterior = learnt.result.circuit(parameters_only(network), network.parameters)
    if posterior is None:
        return None
    make = functools.partial(ordinary_backend, functools.partial(DiscreteBackend, data=posterior.data))
    return with_parameters(network, posterior.network.parameters), make


class FittedBackend(AveragingBackend):
    """Exact if the fit is, wherever that can be afforded, and otherwise by draws.

    `network` is an edit of the one that was learnt, with the same variables and parameters.
    """

    def __init__(self, learnt: Learnt, network: Network | None = None) -> None:
        self._learnt = learnt
        self.source = replace(_source(learnt), network=network or learnt.result.space.declared)
        self.exact = None
        with contextlib.suppress(TooLargeError):
            if posterior := exact_posterior(learnt, self.network):
                updated, make = posterior
                self.exact = make(replace(self.source, network=updated), Cache(self.memory))
        self.usual = self.exact or self.monte_carlo

    def __reduce__(self) -> tuple[object, ...]:
        return FittedBackend, (self._learnt, self.network)

    def draws(self) -> Draws:
        return fitted_draws(self._learnt)

    def given(self, findings: Findings) -> Answers:
        if self.exact:
            with contextlib.suppress(TooLargeError):
                return self.exact.given(findings)
        return self.monte_carlo.given(findings)

    def compiled(self, call: str) -> Compiled:
        if self.exact is None:
            raise EvidenceError(f"{call} needs an exact circuit, and this one is approximate")
        return self.exact.compiled(call)

    def saved(self) -> SavedCircuit:
        raise EvidenceError(SAVED_WITH_FIT)


def _draws_by_row(rows: Rows, targets: Sequence[str], draws: Draws) -> list[tuple[np.ndarray, Draws]]:
    """Sets of rows with their draws. Those that give every target need only a likelihood, so many of them get fewer."""
    complete = np.ones(rows.size, bool)
    for name in targets:
        complete &= rows.column(name) >= 0
    count = max(ROW_DRAWS // max(int(complete.sum()), 1), FEWEST_DRAWS)
    if count >= len(draws):
        return [(np.arange(rows.size), draws)]
    parts = (np.flatnonzero(complete), draws[:count]), (np.flatnonzero(~complete), draws)
    return [part for part in parts if len(part[0])]


class ImputingBackend(Backend):
    """Batches for the rows that were learnt from. The posterior has counted them already, so they reweight nothing.

    Rows that are not `counted` were skipped in learning, and have no answers.
    """

    def __init__(self, learnt: Learnt, counted: np.ndarray) -> None:
        self.source = _source(learnt)
        self._learnt = learnt
        self._counted = counted

    def _recorded(self, rows: Rows) -> tuple[Network, Rows]:
        return as_recorded(self._learnt.result.space, rows.take(np.flatnonzero(self._counted)))

    def _programs(self, network: Network, draws: Draws) -> Programs:
        def program(rows: Rows, scopes: Sequence[tuple[str, ...]]) -> RowProgram:
            most = affordable_draws(network, draws, rows, scopes, self.memory, fewest=True)
            return RowProgram(network, draws[:most], rows, scopes, Cache(self.memory), apart=True)

        return program

    def _with_skipped(self, found: np.ndarray, blank: float) -> np.ndarray:
        """The counted rows' answers, with `blank` for the others."""
        every = np.full((*found.shape[:-1], len(self._counted)), blank, found.dtype)
        every[..., self._counted] = found
        return every

    def score(self, rows: Rows, targets: Sequence[str], device: str) -> Scores:
        network, recorded = self._recorded(rows)
        examples, groups = recorded.distinct()
        parts = [
            (lines, score_rows(self._programs(network, draws), examples.take(lines), targets, device, False))
            for lines, draws in _draws_by_row(examples, targets, fitted_draws(self._learnt))
        ]
        log_evidence, answers, _, converged = Scores.joined(parts)
        assert converged is not None
        return Scores(
            self._with_skipped(log_evidence[groups], np.nan),
            self._with_skipped(answers[:, groups], np.nan),
            False,
            self._with_skipped(converged[groups], True),
        )

    def map_rows(self, rows: Rows, targets: Sequence[str], device: str) -> np.ndarray:
        network, recorded = self._recorded(rows)
        programs = self._programs(network, fitted_draws(self._learnt))
        return self._with_skipped(explain_rows(programs, self.network, recorded, targets, device), -1)
