"""Solves an influence diagram on the back end of its network, in which the decisions are taken at random."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ddcompile.backends.base import Answers, Backend, Findings
from ddcompile.backends.choice import backend_for
from ddcompile.backends.discrete import DiscreteAnswers
from ddcompile.backends.hybrid import HybridAnswers
from ddcompile.compiler.cache import Cache
from ddcompile.errors import ModelError
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference.arguments import budget
from ddcompile.inference.diagram import InfluenceDiagram
from ddcompile.inference.program import QueryProgram
from ddcompile.model.decisions import with_uniform_policies
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network


class Posed(NamedTuple):
    """A diagram under one evidence."""

    diagram: InfluenceDiagram
    answers: Answers
    program: QueryProgram


class Decider:
    """It keeps the circuits for each pattern of evidence. `fitted` gives a fit's back end for an edited network."""

    def __init__(self, source: SavedCircuit, fitted: Callable[[Network], Backend] | None = None) -> None:
        self._arguments = source, fitted
        self.network = network = source.network.closed("solve")
        if not network.utilities:
            raise ModelError("solve needs a utility to maximise, such as 'utility -10 * (Test == yes)'")
        self._source = replace(source, network=with_uniform_policies(network), observed=(), order=())
        self._fitted = fitted and fitted(self._source.network)
        self._dependent = bool(fitted or source.cases)
        self._cache = Cache(budget(source.memory))

    def __reduce__(self) -> tuple[object, ...]:
        return Decider, self._arguments

    def pose(self, findings: Findings, told: Sequence[str] = ()) -> Posed:
        """The diagram under this evidence. `told` names what every decision knows, for its value of information."""
        evidence = Evidence(self.network, findings)

        def make() -> tuple[InfluenceDiagram, Backend]:
            diagram = InfluenceDiagram(evidence, told, self._dependent)
            weighed = (self.network.names[place] for place in evidence.likelihoods)
            relevant = self._source.network.relevant((*diagram.targets, *diagram.given, *weighed))
            targets = tuple(sorted(relevant)) if len(relevant) < len(self.network.variables) else None
            return diagram, self._fitted or backend_for(replace(self._source, targets=targets))

        pattern = (evidence.states < 0).tobytes(), *evidence.likelihoods, *evidence.values.items(), *told
        diagram, backend = self._cache.get(pattern, make, self._held)
        answers = backend.given(findings)
        discrete = answers.discrete if isinstance(answers, HybridAnswers) else answers
        assert isinstance(discrete, DiscreteAnswers)
        return Posed(diagram, answers, diagram.program(discrete))

    def _held(self, made: tuple[InfluenceDiagram, Backend]) -> float:
        return 0 if self._fitted else min(made[1].held(), self._cache.capacity / 2)
