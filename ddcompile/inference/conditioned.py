"""A compiled model under evidence: the evidence's probability, and every variable's marginal."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import numpy as np

from ddcompile.engine.program import DOWNWARD, UPWARD
from ddcompile.engine.runner import NO_WEIGHTS
from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, TooLargeError, listing
from ddcompile.inference.compiled import Compiled
from ddcompile.inference.normaliser import log_normaliser
from ddcompile.inference.on_demand import marginals_on_demand
from ddcompile.inference.program import QueryProgram
from ddcompile.inference.results import Marginal, marginal_views
from ddcompile.lowering.query import Query
from ddcompile.model.evidence import Evidence
from ddcompile.model.readonly import frozen

EAGER_WORK = 5_000  # multiply-adds up to which a second call costs more than the downward pass


class Conditioned:
    """Making one runs the upward pass, so impossible evidence is refused at once.

    `log_scaled_weight` leaves out the likelihoods' scale, as every `QueryProgram` does.
    """

    __slots__ = ("_on_demand", "_results", "_runner", "_weights", "compiled", "evidence", "log_scaled_weight")

    def __init__(self, compiled: Compiled, evidence: Evidence) -> None:
        self.compiled = compiled
        self.evidence = evidence
        self._results: np.ndarray | None = None
        states = evidence.states
        if compiled.always_observed and (absent := [v for v in compiled.always_observed if states[v, 0] < 0]):
            names = listing([compiled.network.names[place] for place in sorted(absent)])
            raise EvidenceError(
                f"this circuit was compiled with observed=[...], so it needs a state for {names}"
            )
        if compiled.complete:
            # The program for all marginals is the circuit's own, so the usual question never looks in the cache.
            solver = compiled.resident
            self._runner = runner = solver.runner(states)
            self._weights = solver.weights(evidence.likelihoods) if evidence.likelihoods else NO_WEIGHTS
            task = DOWNWARD if runner.work < EAGER_WORK else UPWARD
            self.log_scaled_weight, results, _ = runner.row(states, self._weights, task, evidence)
            if task == DOWNWARD:
                self._results = results
        else:
            self._on_demand = marginals_on_demand(compiled, evidence)
            self.log_scaled_weight = self._on_demand.log_weight
        if self.log_scaled_weight == -math.inf:
            with contextlib.suppress(TooLargeError):
                log_normaliser(compiled)  # If nothing is possible, the model is at fault and this says so.
            raise ImpossibleEvidenceError(f"the evidence has probability zero: {evidence.listed()}")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.compiled, self.evidence)

    def program(self, query: Query) -> QueryProgram:
        return self.compiled.program(query, self.evidence)

    def log_weight(self) -> float:
        return self.log_scaled_weight + self.evidence.log_scale

    def log_evidence(self) -> float:
        if self.evidence.empty:
            return 0.0
        log_evidence = self.log_scaled_weight - log_normaliser(self.compiled)
        if log_evidence > 0:
            log_evidence = min(log_evidence, self.compiled.most_log_evidence)
        return log_evidence + self.evidence.log_scale

    def run(self, task: int) -> tuple[float, np.ndarray, np.ndarray]:
        """Run a complete circuit's resident program on this evidence."""
        return self._runner.row(self.evidence.states, self._weights, task, self.evidence)

    def results(self) -> np.ndarray:
        """All marginals, end to end, where `compiled.spans` says."""
        results = self._results
        if results is None:
            if self.compiled.complete:
                results = self.run(DOWNWARD)[1]
            else:
                results = np.concatenate([[0], *self._on_demand.of(self.compiled.everything)])
            self._results = results
        results = results.ravel()
        # Read-only; a keyword would double the cost.
        results.setflags(False)  # type: ignore[call-arg]
        return results

    def marginals(self) -> dict[str, Marginal]:
        return marginal_views(self.results(), self.compiled.layout)

    def variable_marginal(self, name: object) -> Marginal:
        network = self.compiled.network
        place = network.position(name)
        if self.compiled.complete:
            probabilities = self.results()[self.compiled.spans[place]]
        else:
            probabilities = frozen(self._on_demand.of((place,))[0])
        return Marginal(network.variables[network.names[place]], probabilities)

    def marginals_of(self, variables: Sequence[int]) -> list[np.ndarray]:
        """A circuit that is not complete compiles no more than these need."""
        if self.compiled.complete:
            return [self.results()[self.compiled.spans[variable]] for variable in variables]
        return self._on_demand.of(variables)
