"""KL(p || q) between two networks: the expectation under p of the gap between their log weights."""

from __future__ import annotations

import numpy as np

from ddcompile.errors import TooLargeError
from ddcompile.inference.expected_log import ExpectedLog, TableMarginals, difference
from ddcompile.inference.refusals import as_declared
from ddcompile.information.distribution import JointDistribution, aligned_log_weight
from ddcompile.information.matching import AlignedGraph, match
from ddcompile.lowering.noisy_or import link_names
from ddcompile.lowering.terms import Term
from ddcompile.model.dependences import parameters_used
from ddcompile.model.network import Network
from ddcompile.model.statements import Conditional, NoisyOr


def same_conditional(first: Network, second: Network, statement: Conditional) -> bool:
    """Whether both networks have this very conditional, over the same states and with no parameter in it."""
    names = (*statement.parents, statement.child)
    return (
        first.conditionals.get(statement.child) == statement == second.conditionals.get(statement.child)
        and all(first.variables[name] == second.variables[name] for name in names)
        and not parameters_used(first, statement)
    )


class _Comparison:
    """All that does not depend on the findings: ln p - ln q, as tables over p's variables."""

    def __init__(self, p: JointDistribution, q: JointDistribution) -> None:
        self.alignment = match(p.network.variables.values(), q.network.variables.values())
        self.places = np.array(self.alignment.places, np.intp)
        self.alike = not self.alignment.orders and self.alignment.places == sorted(self.alignment.places)
        # A noisy-OR that both have cancels, which spares tabulating it.
        gates = [
            s
            for s in p.network.conditionals.values()
            if isinstance(s, NoisyOr) and same_conditional(p.network, q.network, s)
        ]
        ours, theirs = (
            side.log_weight(
                {side.lowered.tables[link] for gate in gates for link in link_names(side.network, gate)}
            )
            for side in (p, q)
        )
        self.for_one_evidence = ours.for_one_evidence or theirs.for_one_evidence

        graph = p.program.lowered.graph
        aligned = AlignedGraph(graph, q.lowered.graph, self.alignment)
        constant, losses = aligned_log_weight(theirs, aligned)
        gains = [Term((), np.array(ours.constant - constant)), *ours.tables(graph).values(), *ours.summed]
        wanted = [
            *(term.scope for term in gains + losses),
            *((variable,) for variable in self.alignment.places),
        ]
        self.gap = ExpectedLog(TableMarginals.of(p.program, wanted, aligned.graph), gains, losses)

    def findings_of_q(self, p: JointDistribution, q: JointDistribution) -> list[Term]:
        """q's findings over p's variables, but for the states that p observed too."""
        if q.evidence.empty:
            return []
        variables = list(q.evidence.likelihoods)
        theirs = q.evidence.states[:, 0]
        if not (self.alike and p.evidence.states.tobytes() == theirs.tobytes()):
            ours = p.evidence.states.take(self.places)
            for variable, order in self.alignment.orders.items():
                ours[variable] = order[ours[variable]] if ours[variable] >= 0 else -1
            variables += np.flatnonzero((ours != theirs) & (theirs >= 0)).tolist()
        return [
            Term((self.alignment.places[t.scope[0]],), self.alignment.to_host(*t))
            for t in q.findings(variables)
        ]


def _comparison(p: JointDistribution, q: JointDistribution) -> _Comparison:
    """Kept with p's circuit, unless it holds for one evidence only."""
    if "conditioned" not in vars(p):
        # A mismatch is reported before compiling.
        match(p.network.variables.values(), q.network.variables.values())
    cache, key = p.conditioned.compiled.cache, (p.program.lowered, q.lowered)
    made: list[_Comparison] = []

    def make() -> _Comparison | None:
        made.append(_Comparison(p, q))
        return None if made[0].for_one_evidence else made[0]

    kept = cache.get(key, make, lambda comparison: comparison.gap.size if comparison else 0)
    return kept or (made[0] if made else _Comparison(p, q))


def divergence(p: JointDistribution, q: JointDistribution) -> float:
    """In nats, over the models' variables with every parameter summed out."""
    try:
        comparison = _comparison(p, q)
        gap = comparison.gap.under(
            p.program, p.findings(p.evidence.likelihoods), comparison.findings_of_q(p, q)
        )
        return max(difference(gap + q.log_total, p.log_total), 0.0) + 0.0
    except TooLargeError as error:
        raise as_declared(error, p.network).reworded(
            f"this KL divergence is too wide to compute, since {error.message}",
            advice="Compare posteriors with more evidence or a larger compile(memory=...), or compare some marginals.",
        ) from None
