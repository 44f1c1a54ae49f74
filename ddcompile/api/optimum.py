"""`Model.map`: the best explanation, which needs no circuit."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ddcompile.api.circuit import Circuit
from ddcompile.api.posterior import Evidence as Findings
from ddcompile.api.posterior import Posterior
from ddcompile.backends.choice import backend_for
from ddcompile.compiler.logic.choice import mostly_logical
from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, ModelError, TooLargeError
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference import optimum, toulbar2
from ddcompile.inference.arguments import budget
from ddcompile.inference.compiled import lower_uncoupled
from ddcompile.inference.results import Explanation
from ddcompile.model import binding
from ddcompile.model.edits import pruned
from ddcompile.model.evidence import Evidence
from ddcompile.model.findings import split_tests
from ddcompile.model.network import Network
from ddcompile.model.requirements import check_decided, check_findings, discrete_given
from ddcompile.model.variables import State
from ddcompile.render.sheets import Section


class Optimum(Explanation):
    """An explanation with ln of its weight: in a Bayesian network, of its joint probability with the evidence.

    No explanation weighs more than `log_bound`. If it is `exact`, the two are equal.
    """

    def __init__(
        self,
        states: Mapping[str, State],
        log_weight: float,
        log_bound: float,
        source: SavedCircuit,
        findings: Findings,
    ) -> None:
        dict.update(self, states)
        self.log_weight = log_weight
        self.log_bound = log_bound
        self.exact = log_weight == log_bound
        self._question = source, findings

    @cached_property
    def log_probability(self) -> float:  # type: ignore[override]
        """ln of its probability given the evidence. This does need a circuit, so it may raise `TooLargeError`."""
        return min(self.log_weight - _posterior(*self._question).log_weight, 0.0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Optimum, (dict(self), self.log_weight, self.log_bound, *self._question), vars(self)

    def __repr__(self) -> str:
        bound = "" if self.exact else f", log_bound={self.log_bound:.6g}"
        return f"Optimum({dict(self)!r}, log_weight={self.log_weight:.6g}, exact={self.exact}{bound})"

    @property
    def verdict(self) -> str:
        """A sentence that says whether it is proved best."""
        if self.exact:
            return "It is proved best."
        return f"It is not proved best: another may have a log weight up to {self.log_bound:.9g}."

    def _sections(self) -> list[Section]:
        from ddcompile.render.text import states_sheet

        return [f"Explanation, with log weight {self.log_weight:.9g}", self.verdict, states_sheet(self)]


def best_explanation(network: Network, findings: Findings, seconds: float, memory: float | None) -> Optimum:
    if not isinstance(seconds, numbers.Real) or not seconds > 0:
        raise EvidenceError(f"seconds is a positive number, not {seconds!r}")
    findings = dict(findings) if isinstance(findings, Mapping) else findings
    source = SavedCircuit(network, memory=memory)
    evidence = _discrete(network, findings)
    if evidence is None or not (lowered := lower_uncoupled(evidence.network, budget(memory))):
        return _by_circuit(source, findings)
    source = source.specialised(evidence.given, None)
    # With no search to be had, a decision diagram may serve where max-product is too wide.
    if not toulbar2.installed() and mostly_logical(lowered.graph):
        try:
            return _by_circuit(source, findings)
        except TooLargeError as error:
            raise error.reworded(advice=toulbar2.INSTALL) from None

    found, part = optimum.optimum(lowered.graph, evidence, float(seconds)), evidence.network
    if found.log_bound == -math.inf and evidence.empty:
        raise ModelError("the model gives every assignment weight zero, so Z = 0")
    if found.log_bound == -math.inf:
        raise ImpossibleEvidenceError(f"the evidence has probability zero: {evidence.listed()}")
    if found.states is None:
        raise TooLargeError(
            "the search met no possible explanation within its limits", advice="Allow more seconds or memory."
        )
    states = {n: domain[s] for n, domain, s in zip(part.names, part.domains, found.states, strict=True)}
    log_bound = found.log_weight if optimum.proved(found) else found.log_bound
    return Optimum(
        states, found.log_weight + evidence.log_scale, log_bound + evidence.log_scale, source, findings
    )


def _by_circuit(source: SavedCircuit, findings: Findings) -> Optimum:
    posterior = _posterior(source, findings)
    best = posterior.map()
    log_weight = posterior.log_weight + best.log_probability
    result = Optimum(best, log_weight, log_weight if posterior.exact else math.inf, source, findings)
    result.log_probability = best.log_probability
    return result


def _posterior(source: SavedCircuit, findings: Findings) -> Posterior:
    return Circuit(backend_for(source)).given(findings)


def _discrete(network: Network, findings: Findings) -> Evidence | None:
    """The evidence on the discrete network that its measurements leave, unless only a back end can make that."""
    if network.gaussian or network.loop or network.linked:
        return None
    if split_tests(network, findings)[1]:
        return None
    evidence = Evidence(network, findings)  # type: ignore[arg-type]
    if not binding.needs_binding(network):
        return evidence
    binding.check_bindable(network)
    check_findings(evidence)
    check_decided(network, evidence.given)
    part = pruned(network, discrete_given(network, evidence.given))
    bound = Evidence(binding.at_measurements(part, evidence.values), evidence.described())
    bound.log_scale = evidence.log_scale
    return bound
