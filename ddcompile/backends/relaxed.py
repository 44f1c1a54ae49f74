"""A network that is too wide to compile, answered by edge deletion and compensation.

With a polytree left, that is loopy belief propagation.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ddcompile.backends.base import APPROXIMATE, Answers, Backend, Event, Findings
from ddcompile.backends.wrapper import Make
from ddcompile.compiler.cache import Cache
from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, ModelError, TooLargeError, byte_size
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference.arguments import budget
from ddcompile.inference.relax import Compensated, Relaxed
from ddcompile.inference.results import Marginal
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network
from ddcompile.model.readonly import frozen
from ddcompile.render.sheets import Section

EDGES_DELETED = "an exact circuit, and this model has edges deleted"


def exact_or_relaxed(make: Make, source: SavedCircuit, cache: Cache) -> Backend:
    """The exact back end that `make` gives, if that fits."""
    try:
        return make(source, cache)
    except TooLargeError:
        relaxed = None if source.network.gaussian else Relaxed(source.network, source.memory)
    if relaxed and relaxed.edges:
        return RelaxedBackend(relaxed)
    # A network without loops has no edge to give up, and is no larger than a few times its tables.
    return make(replace(source, memory=None, last_resort=True), Cache(budget()))


class RelaxedBackend(Backend):
    limits = f"{EDGES_DELETED}; it gives given(evidence) for one case at a time"

    def __init__(self, relaxed: Relaxed) -> None:
        self.relaxed = relaxed
        self.source = SavedCircuit(relaxed.network)

    def given(self, findings: Findings) -> RelaxedAnswers:
        return RelaxedAnswers(self, Evidence(self.network, findings))

    @cached_property
    def prior(self) -> Compensated:
        found = self.relaxed.compensate(Evidence(self.network))
        if found.log_weight == -math.inf:
            raise ModelError("the model's factors give every assignment weight zero, so Z = 0")
        return found

    def log_partition(self) -> float:
        """Bethe's estimate."""
        if not self.network.undirected_scopes:
            return 0.0
        if not self.prior.converged:
            raise NotConvergedError(
                "ln Z has no estimate, since compensation did not converge; relax with more memory"
            )
        return self.prior.log_weight

    def multiply_adds(self) -> int:
        return self.relaxed.solver.multiply_adds

    def check_batches(self) -> None:
        raise self.refusal("batch")

    def saved(self) -> SavedCircuit:
        raise self.refusal("save")

    def sections(self) -> list[Section]:
        return [
            f"Approximate circuit for {self.network.name}: {len(self.relaxed.edges):,} edges deleted",
            f"  size         {self.multiply_adds():,} multiply-adds in each round of compensation",
            f"  memory       {byte_size(self.relaxed.solver.plan.memory)}",
        ]


class NotConvergedError(EvidenceError):
    """Compensation did not settle, so an answer that needs it has no estimate."""


class RelaxedAnswers(Answers):
    exact = False
    limits = f"{EDGES_DELETED}; it gives marginals, log_evidence and the probability of some states"

    def __init__(self, backend: RelaxedBackend, evidence: Evidence) -> None:
        self._backend = backend
        self._evidence = evidence
        self._found = found = backend.relaxed.compensate(evidence)
        self.converged = found.converged
        if found.log_weight == -math.inf:
            if evidence.empty:
                backend.log_partition()  # The model is at fault, and this says so.
            raise ImpossibleEvidenceError(f"the evidence has probability zero: {evidence.listed()}")
        frozen(found.marginals)

    def __reduce__(self) -> tuple[Any, ...]:
        return RelaxedAnswers, (self._backend, self._evidence)

    @property
    def network(self) -> Network:
        return self._backend.network

    def findings(self) -> dict[str, Any]:
        return self._evidence.described()

    def log_scale(self) -> float:
        return self._evidence.log_scale

    def log_weight(self) -> float:
        return self._found.log_weight + self._evidence.log_scale

    def log_evidence(self) -> float:
        if self._evidence.empty:
            return 0.0
        return min(self._found.log_weight - self._backend.log_partition(), 0.0) + self._evidence.log_scale

    def marginals(self) -> dict[str, Marginal]:
        variables = self.network.variables
        pieces = self._backend.relaxed.solver.split(self._found.marginals)
        return dict(zip(variables, map(Marginal, variables.values(), pieces), strict=False))

    def marginal(self, name: str) -> Marginal:
        place, bounds = self.network.position(name), self._backend.relaxed.solver.bounds
        return Marginal(self.network.variable(name), self._found.marginals[bounds[place] : bounds[place + 1]])

    def distribution(self) -> Any:
        raise ModelError(f"a circuit with edges deleted {APPROXIMATE}")

    def remarks(self) -> list[str]:
        return [] if self.converged else [f"Compensation did NOT converge in {self._found.rounds:,} rounds."]

    def probability(self, event: Event) -> float:
        """The probability of some states, as a product of marginals, each given the states before it."""
        if not isinstance(event, Mapping) or any(isinstance(value, Mapping) for value in event.values()):
            raise EvidenceError(
                "probability on a relaxed model takes a state or a set of states for each variable"
            )
        wanted = Evidence(self.network, event)
        findings = self.findings()
        places = [*wanted.known, *wanted.likelihoods]
        answers, product = self, 1.0
        for place in places:
            marginal = answers.marginal(name := self.network.names[place])
            allowed = wanted.indicator(place)
            product *= float(marginal.probabilities @ allowed)
            if not product or place == places[-1]:
                break
            before = findings.get(name, dict.fromkeys(marginal.states, 1))
            if isinstance(before, dict):
                findings[name] = dict(zip(before, allowed * list(before.values()), strict=True))
            try:
                answers = self._backend.given(findings)
            except ImpossibleEvidenceError:
                return 0.0
            if self.converged and not answers.converged:
                raise NotConvergedError(f"compensation did not converge given {name}; relax with more memory")
        return min(product, 1.0)
