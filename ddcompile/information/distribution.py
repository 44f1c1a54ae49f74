"""The joint distribution of a model's discrete variables, whether a model, a circuit or a posterior gave it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cached_property

from ddcompile.compiler.factors import Sum
from ddcompile.inference.arguments import budget
from ddcompile.inference.compiled import Compiled, lower_uncoupled
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.entropy import LogWeight, log_weight_of
from ddcompile.inference.program import QueryProgram
from ddcompile.information.matching import AlignedGraph
from ddcompile.lowering.graph import Lowered
from ddcompile.lowering.terms import Term
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network
from ddcompile.numerics import logarithm


class JointDistribution:
    """A bare network is compiled only for what needs inference, so it may be too wide and still be of use."""

    def __init__(self, source: Network | Conditioned) -> None:
        if isinstance(source, Network):
            self.network = source
            self.evidence = Evidence(source)
            return
        self.network = source.compiled.network
        self.evidence = source.evidence
        self.conditioned = source
        self.uncompiled = None
        if not source.compiled.coupled:
            self.program = source.program(source.compiled.assignments)
            self.log_total = source.log_scaled_weight

    @cached_property
    def conditioned(self) -> Conditioned:
        return Conditioned(Compiled(self.network), self.evidence)

    @cached_property
    def program(self) -> QueryProgram:
        return self.conditioned.program(self.conditioned.compiled.assignments)

    @cached_property
    def uncompiled(self) -> Lowered | None:
        """A bare network's tables, unless its parameters are coupled and so need inference."""
        return lower_uncoupled(self.network, budget())

    @property
    def lowered(self) -> Lowered:
        return self.uncompiled or self.program.lowered

    @cached_property
    def log_total(self) -> float:
        """ln of the total weight of `log_weight` and `findings`."""
        if self.uncompiled and not self.network.undirected_scopes:
            return 0.0
        return self.program.log_weight()

    def log_weight(self, without: Collection[int] = ()) -> LogWeight:
        """ln of an assignment's weight, but for the findings and these factors."""
        graph = self.lowered.graph
        factors = (number for number in range(len(graph.factors)) if number not in without)
        return log_weight_of(
            graph, range(len(self.network.variables)), self.evidence.known_states, {}, factors
        )

    def findings(self, variables: Iterable[int]) -> list[Term]:
        """ln of the likelihood that the evidence gives each of these variables."""
        return [Term((variable,), logarithm(self.evidence.indicator(variable))) for variable in variables]


def aligned_log_weight(weight: LogWeight, aligned: AlignedGraph) -> tuple[float, list[Term]]:
    """The guest's log weight as a constant and tables over the host's variables."""
    count = len(aligned.alignment.places)
    terms = list(map(aligned.term, weight.summed))
    for factor in map(aligned.guest.factors.__getitem__, weight.intact):
        if factor.child >= count and factor.child in aligned.guest.inputs:
            continue  # It defines an auxiliary variable, which the aligned graph does too.
        if isinstance(factor, Sum):
            terms += aligned.demands(factor)
        else:
            terms.append(aligned.term(Term(factor.scope, factor.logs())))
    constant = weight.constant + sum(float(term.values) for term in terms if not term.scope)
    return constant, [term for term in terms if term.scope]
