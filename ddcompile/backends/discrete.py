"""The arithmetic circuit of a discrete network, which answers everything exactly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.backends.base import Answers, Backend, Event, Findings, Names
from ddcompile.compiler.cache import Cache
from ddcompile.compiler.plan import Plan
from ddcompile.errors import TooLargeError, byte_size, listing
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference import entropy, expectation, explanations, joint_marginals, sample
from ddcompile.inference.compiled import Compiled
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.normaliser import log_normaliser, log_partition
from ddcompile.information.distribution import JointDistribution
from ddcompile.lowering.draws import Draws
from ddcompile.lowering.graph import Mean
from ddcompile.lowering.query import Query
from ddcompile.model.binding import needs_binding
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import Expression
from ddcompile.model.network import Network
from ddcompile.render.sheets import Section
from ddcompile.render.style import counted

if TYPE_CHECKING:
    from ddcompile.inference.rows import Rows, Scores
    from ddcompile.parameters.cases import DataLikelihood
    from ddcompile.render.parts import Focus
    from ddcompile.render.picture import Picture

MOST_STEPS_UNASKED = 100  # a notebook shows only the size of a larger circuit


class DiscreteAnswers(Conditioned, Answers):
    """Each question is a function in `inference` or `information`."""

    __slots__ = ()

    map = explanations.explanation
    top = explanations.explanations
    probability = expectation.probability
    expectation = expectation.expectation
    sample = sample.sample

    @property
    def network(self) -> Network:
        return self.compiled.network

    def findings(self) -> dict[str, Any]:
        return self.evidence.described()

    def about(self, event: Event, call: str) -> tuple[Conditioned, Expression]:
        return self, expectation.event_test(self.compiled.network, event)

    def log_scale(self) -> float:
        return self.evidence.log_scale

    def distribution(self) -> JointDistribution:
        return JointDistribution(self)

    def marginal(self, name: str) -> Any:
        network = self.compiled.network
        if not network.parameters or network.matcher.find(name) is not None:
            return self.variable_marginal(name)
        from ddcompile.inference.parameters import marginal

        return marginal(self, name)

    def parameters(self, components: Iterable[str] | None) -> dict[str, Any]:
        if not self.compiled.network.parameters:
            return {}
        from ddcompile.inference.parameters import estimates

        return estimates(self, components)

    def joint(self, names: Names | None) -> Any:
        return joint_marginals.joint(self, self.network.names if names is None else names)

    def entropy(self, names: Names | None) -> float:
        if names is None:
            return entropy.entropy(self)
        from ddcompile.information.entropy import subset_entropy

        return subset_entropy(self, names)

    def mutual_information(self, first: Names, second: Names) -> float:
        from ddcompile.information.entropy import mutual_information

        return mutual_information(self, first, second)

    def most_informative(self, target: Names, candidates: Names | None) -> dict[str, float]:
        from ddcompile.information.entropy import most_informative

        return most_informative(self, target, candidates)


class DiscreteBackend(Backend):
    """`data` is the likelihood of the source's cases. `draws` stand for the parameters' whole posterior instead."""

    def __init__(
        self,
        source: SavedCircuit,
        cache: Cache,
        data: DataLikelihood | None = None,
        draws: Draws | None = None,
    ) -> None:
        self.source = source
        self._compiled = Compiled(
            source.network,
            source.observed,
            source.memory,
            data,
            source.order,
            cache=cache,
            draws=draws,
            last_resort=source.last_resort and not draws,
        )
        # A relaxed network is better than a later refusal.
        if self._compiled.partial and not source.last_resort:
            self._compiled.solver_for(self._compiled.lowered.graph, self._compiled.request, 1.0)
        if data:  # Data that is too large is refused here, not at the first question.
            log_normaliser(self._compiled)

    def given(self, findings: Findings) -> DiscreteAnswers:
        compiled = self._compiled
        return DiscreteAnswers(compiled, Evidence(compiled.network, findings))

    def log_partition(self) -> float:
        return log_partition(self._compiled)

    def held(self) -> float:
        compiled = self._compiled
        return compiled.resident.plan.memory + compiled.lowered.graph.reserved

    def multiply_adds(self) -> int:
        return self._compiled.resident.multiply_adds

    def compiled(self, call: str) -> Compiled:
        return self._compiled

    @property
    def coupled(self) -> bool:
        return self._compiled.coupled

    @property
    def order(self) -> tuple[str, ...]:
        return self._compiled.order

    def score(self, rows: Rows, targets: Sequence[str], device: str) -> Scores:
        from ddcompile.inference.batch import score

        return score(self._compiled, rows, targets, device)

    def map_rows(self, rows: Rows, targets: Sequence[str], device: str) -> np.ndarray:
        from ddcompile.inference.batch import explain

        return explain(self._compiled, rows, targets, device)

    def saved(self) -> SavedCircuit:
        return replace(self.source, order=self._compiled.order)

    def draw(self, answers: Answers | None, focus: Focus, caption: list[str]) -> Picture:
        from ddcompile.backends.relaxed import RelaxedAnswers
        from ddcompile.inference.unfolded import draw_circuit

        if isinstance(answers, RelaxedAnswers):  # The evidence brought in more than the targets' circuit.
            raise answers.refusal("render")
        if isinstance(answers, DiscreteAnswers):
            return draw_circuit(answers.compiled, answers, focus, caption)
        return draw_circuit(self._compiled, None, focus, caption)

    @property
    def drawn_unasked(self) -> bool:
        compiled = self._compiled
        return bool(compiled.order) and len(compiled.resident.plan.steps) <= MOST_STEPS_UNASKED

    def sections(self) -> list[Section]:
        compiled, plan = self._compiled, self._compiled.resident.plan
        if isinstance(plan, Plan):
            entries = plan.step_work(plan.extents).max()
            shape = f"  widest step  {entries:,.0f} entries, over {listing(plan.widest) or 'nothing'}"
        else:
            shape = f"  method       {plan.method}, with {counted(plan.decisions, 'decision')}"
        lines: list[Section] = [
            f"Circuit for {compiled.network.name}: {counted(len(compiled.everything), 'variable')}",
            f"  size         {counted(self.multiply_adds(), 'multiply-add')} in {counted(len(plan.steps), 'step')}",
            shape,
            f"  memory       {byte_size(plan.memory)} of {byte_size(compiled.memory)} allowed",
        ]
        if plan.cutset:
            cutset = listing([plan.shapes.names[variable] for variable in plan.cutset])
            lines.append(f"  slices       {plan.slices:,}, one at a time, for the states of {cutset}")
        if compiled.partial:
            ready = counted(len(compiled.resident.request.indicators), "variable")
            lines.append(f"  ready for    {ready}; any other is compiled when it is asked about or observed")
        if compiled.always_observed:
            lines.append(f"  observed     {listing(compiled.observed)}")
        if compiled.draws:
            lines.append(f"  parameters   taken {compiled.draws}, so the answers are approximate")
        elif compiled.network.parameters:
            summed = "for each evidence, which adds to this size" if compiled.coupled else "once"
            lines += [f"  parameters   summed out {summed}", *(f"    {line}" for line in self.strategy())]
        return lines

    def strategy(self, findings: Findings = None) -> list[str]:
        """How each parameter is summed out for all the marginals."""
        compiled = self._compiled
        parameters = compiled.network.parameters
        if not compiled.coupled:
            return [f"{Mean()}: {listing(parameters, 4)}"]
        if needs_binding(compiled.network):
            return []
        try:
            lowered = compiled.draft(
                Query(compiled.assignments.scopes), Evidence(compiled.network, findings)
            ).lowered
        except TooLargeError:
            return ["too widely tied for all the marginals at once, so each question prunes what it can"]
        names = defaultdict(list)
        for name in parameters:
            names[str(lowered.strategy.get(name, Mean()))].append(name)
        return [f"{way}: {listing(alike, 4)}" for way, alike in names.items()]
