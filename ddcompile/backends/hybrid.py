"""A hybrid network: one with inputs, or with real or count variables.

Each evidence binds it. The measurements become likelihoods on their discrete parents, and hidden normal
variables are integrated out, as in a conditional linear Gaussian (CLG) network. That leaves an ordinary
discrete network.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.backends.base import Answers, Event, Findings, Names
from ddcompile.backends.discrete import DiscreteAnswers, DiscreteBackend
from ddcompile.backends.wrapper import Make, Wrapper
from ddcompile.compiler.cache import Cache
from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, TooLargeError, listing
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference import batch, expectation, normals
from ddcompile.inference.arguments import Seed, as_list
from ddcompile.inference.measured import conditional_mean, predictive, sample_forward
from ddcompile.inference.results import Explanation
from ddcompile.inference.rows import Rows, Scores, answer_count
from ddcompile.model.binding import (
    at_measurements,
    check_bindable,
    not_discrete_error,
    overflow_message,
    rescaled,
)
from ddcompile.model.cuts import discretised, only_compared
from ddcompile.model.edits import pruned
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import (
    Expression,
    Value,
    as_constants,
    parts,
    substituted,
    variables_of,
)
from ddcompile.model.groups import NormalGroups
from ddcompile.model.network import Network
from ddcompile.model.requirements import (
    answerable,
    check_answerable,
    check_decided,
    check_findings,
    discrete_given,
)
from ddcompile.model.statements import Table
from ddcompile.render.sheets import Section

if TYPE_CHECKING:
    from ddcompile.inference.compiled import Compiled
    from ddcompile.render.parts import Focus
    from ddcompile.render.picture import Picture

FAR = -1e6  # ln weight below which a ratio of two weights would keep fewer than ten digits


class HybridBackend(Wrapper):
    """Its `usual` back end has the whole network, unbound. That gives the order, the size, and batches in the lanes."""

    usual: DiscreteBackend

    def __init__(self, source: SavedCircuit, cache: Cache, make: Make) -> None:
        network = source.network
        check_bindable(network)
        super().__init__(source, cache, make, network)

    def given(self, findings: Findings) -> HybridAnswers:
        return HybridAnswers(self, Evidence(self.network, findings))

    def bind(
        self, evidence: Evidence, network: Network, key: object = None, weights: Sequence[Table] = ()
    ) -> DiscreteAnswers:
        """For the part of a network, named by `key` unless it is its own, that these findings leave discrete.

        `weights` are further CPTs, of variables with one state that are observed too. The key must name them.
        """
        given = evidence.given
        if absent := [name for name in self.source.observed if name not in given]:
            raise EvidenceError(
                f"this circuit was compiled with observed=[...], so it needs {listing(absent)}"
            )
        check_findings(evidence)
        kept = discrete_given(network, given)

        values = {**evidence.values, **{table.child: 0.0 for table in weights}}
        groups = NormalGroups(self.network, given, given) if self.network.linked else None
        joined = groups.joined if groups else []
        states = normals.known_states(evidence, (name for group in joined for name in group.discrete))

        def source() -> SavedCircuit:
            part = pruned(network, kept)
            if groups:
                part = normals.with_tables(part, normals.integrated(groups, evidence, self.memory))
            part = at_measurements(normals.with_tables(part, weights), values)
            # A group's factor ties its parents together, which the usual order knows nothing of.
            return replace(self.source, network=part, order=() if joined or weights else self.usual.order)

        backend = self._derived((key, kept, tuple(sorted(values.items())), *states.items()), source)
        try:
            answers = backend.given(evidence.described() | values)
        except ImpossibleEvidenceError:
            if message := overflow_message(evidence.values):
                raise EvidenceError(message) from None
            raise
        assert isinstance(answers, DiscreteAnswers)
        if answers.log_weight() < FAR:
            near, log_scale = rescaled(answers.evidence)
            backend = self._make(replace(backend.source, network=near), self._cache.part())
            answers = backend.given(evidence.described() | values)
            assert isinstance(answers, DiscreteAnswers)
            answers.evidence.log_scale += log_scale
        return answers

    def score(self, rows: Rows, targets: Sequence[str], device: str) -> Scores:
        if not self.usual.coupled:
            return self.usual.score(rows, targets, device)
        width = sum(answer_count(self.network, name) for name in targets)
        return batch.score_each(
            self.network, rows, lambda row: self.given(row).scores(targets), width, device
        )

    def map_rows(self, rows: Rows, targets: Sequence[str], device: str) -> np.ndarray:
        if not self.usual.coupled and batch.few_joint_states(self.network, targets):
            return self.usual.map_rows(rows, targets, device)

        def best(findings: dict[str, Any]) -> Explanation:
            answers = self.given(findings)
            return answers.map([name for name in targets if name in answers.network.variables])

        return batch.explain_each(self.network, rows, best, targets, device)

    def compiled(self, call: str) -> Compiled:
        raise not_discrete_error(self.network, call)

    def draw(self, answers: Answers | None, focus: Focus, caption: list[str]) -> Picture | None:
        """Only evidence gives it sums and products."""
        return (
            self.usual.draw(answers.discrete, focus, caption) if isinstance(answers, HybridAnswers) else None
        )

    def sections(self) -> list[Section]:
        heading, *lines = self.usual.sections()
        network = self.network
        kinds = {
            "decisions": list(network.decisions),
            "inputs": [name for name in network.inputs if name not in network.decisions],
            "measured": [n for n in network.measured if n not in network.inputs],
        }
        listed = (f"  {kind:13}{listing(names)}" for kind, names in kinds.items() if names)
        return [heading, *listed, *lines, *self._strategy()]

    def _strategy(self) -> list[str]:
        """It depends on the evidence, so this shows it for one case, if that is possible."""
        network = self.network
        if not self.usual.coupled:
            return []
        values = dict.fromkeys(network.measured, 1.0)
        findings = {name: (network.variables[name].states or (1.0,))[0] for name in network.inputs} | values
        try:
            source = replace(self.source, network=at_measurements(network, values), order=self.usual.order)
            backend = self._derived("strategy", lambda: source)
        except (EvidenceError, TooLargeError):
            return []
        assert isinstance(backend, DiscreteBackend)
        heading = "    in a case that gives every input and measurement:"
        return [heading, *(f"    {line}" for line in backend.strategy(findings))]


class HybridAnswers(Answers):
    """Its `network` is the part that the evidence can answer. `discrete` has all of it but the `predicted`."""

    def __init__(self, backend: HybridBackend, evidence: Evidence) -> None:
        self.backend = backend
        self.evidence = evidence
        self.discrete = backend.bind(evidence, backend.network)
        self.exact = self.discrete.exact
        self._predictives: dict[str, Any] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return HybridAnswers, (self.backend, self.evidence)

    @cached_property
    def network(self) -> Network:  # type: ignore[override]
        whole = self.backend.network
        return pruned(whole, answerable(whole, self.evidence.given))

    @cached_property
    def predicted(self) -> tuple[str, ...]:
        """The measured variables that have a distribution and no value."""
        return tuple(name for name in self.network.measured if name not in self.evidence.values)

    @property
    def converged(self) -> bool:  # type: ignore[override]
        return self.discrete.converged

    def remarks(self) -> list[str]:
        whole, given = self.backend.network, self.evidence.given
        left_out = [name for name in whole.names if name not in self.network.variables]
        lacking = dict.fromkeys(n for name in left_out for n in whole.requirements[name] if n not in given)
        unanswered = [name for name in left_out if name not in whole.inputs]
        notes = [f"Left out, for want of {listing(list(lacking))}: {listing(unanswered)}."] * bool(unanswered)
        if (
            self.exact
            and self.predicted
            and whole.parameters
            and (
                drawn := [name for name, each in self.marginals().items() if not getattr(each, "exact", True)]
            )
        ):
            notes.append(f"From draws of the parameters, and so approximate: {listing(drawn)}.")
        return [*self.discrete.remarks(), *notes]

    def findings(self) -> dict[str, Any]:
        return self.evidence.described()

    def log_scale(self) -> float:
        return self.evidence.log_scale

    def log_weight(self) -> float:
        return self.discrete.log_weight() + self.evidence.log_scale

    def log_evidence(self) -> float:
        if not self.evidence.likelihoods and self.evidence.given <= set(self.network.inputs):
            return self.evidence.log_scale
        return self.discrete.log_evidence() + self.evidence.log_scale

    def distribution(self) -> Any:
        raise not_discrete_error(self.backend.network, "KL or a projection")

    def marginals(self) -> dict[str, Any]:
        self._check_decided()
        found = self.discrete.marginals()
        self._predict(self.predicted)
        return {name: found[name] if name in found else self.marginal(name) for name in self.network.names}

    def marginal(self, name: str) -> Any:
        (declared,) = self._declared([name], None)
        if declared not in self.predicted:
            return self.discrete.marginal(name)
        if declared not in self._predictives:
            # One sweep serves a whole group, and a second question about it is seldom the last.
            members = group.members if (group := self.mixtures.groups.owners.get(declared)) else ()
            self._predict([declared] if self._predictives.keys().isdisjoint(members) else members)
        return self._predictives[declared]

    @cached_property
    def mixtures(self) -> normals.Mixtures:
        given = self.evidence.given
        return normals.Mixtures(
            self.discrete, NormalGroups(self.backend.network, given, given), self.evidence
        )

    def _predict(self, names: Iterable[str]) -> None:
        """Each is worked out once, when it is first asked for."""
        names = [name for name in names if name in self.predicted and name not in self._predictives]
        linked = [name for name in names if not self.mixtures.groups.plain(name)]
        self._predictives.update(self.mixtures.marginals(linked))
        for name in names:
            if name not in self._predictives:
                mass = functools.partial(self._mass, name)
                self._predictives[name] = predictive(
                    self.discrete, self.network, name, self.evidence.values, mass
                )

    def _mass(self, name: str, count: float) -> float | None:
        """The probability of a count is the factor by which it would change that of the evidence."""
        try:
            more = self.backend.given({**self.findings(), name: count})
            return float(np.exp(more.log_evidence() - self.discrete.log_evidence()))
        except ImpossibleEvidenceError:
            return 0.0
        except TooLargeError:
            return None

    def scores(self, targets: Sequence[str]) -> np.ndarray:
        """One row's log evidence and answers, as a batch has them."""
        network, discrete = self.backend.network, self.discrete
        names = [
            name for name in targets if name in self.network.variables and network.variables[name].states
        ]
        found: dict[str, Any] = dict(
            zip(names, discrete.marginals_of(discrete.network.positions(names)), strict=True)
        )
        self._predict(targets)
        for name in self.network.measured:
            if name in targets:
                found[name] = self.marginal(name).mean, self.marginal(name).std
        answers = (found.get(name, [np.nan] * answer_count(network, name)) for name in targets)
        return np.concatenate([[self.log_evidence()], *answers])

    def parameters(self, components: Iterable[str] | None) -> dict[str, Any]:
        return self.discrete.parameters(components)

    def _declared(self, names: Names, call: str | None) -> list[Any]:
        """The same names, once each variable among them is known to be answerable, and for a `call` to be discrete."""
        whole, declared = self.backend.network, []
        for name in as_list(names):
            place = whole.matcher.find(name)
            declared.append(name if place is None else whole.names[place])
            if place is not None:
                check_answerable(whole, declared[-1], self.evidence.given)
            if call and declared[-1] in self.predicted:
                raise EvidenceError(
                    f"{call} covers discrete variables, and {declared[-1]} is measured: take its marginal or a sample"
                )
        return declared

    def _check_decided(self) -> None:
        """A question about all the variables has no answer while some of them wait for a decision."""
        check_decided(self.backend.network, self.evidence.given)

    def _chosen(self, names: Names | None, call: str | None) -> list[str] | None:
        """The variables of a question as `discrete` takes them, where None means all."""
        if names is None:
            self._check_decided()
            return None
        return self._declared(names, call)

    def joint(self, names: Names | None) -> Any:
        return self.discrete.joint(self._chosen(names, "joint"))

    def map(self, names: Names | None) -> Explanation:
        chosen = self._chosen(names, None)
        if set(self.predicted).isdisjoint(chosen or ()):
            return self.discrete.map(chosen)
        return self.top(1, chosen)[0]

    def top(self, count: int, names: Names | None) -> list[Explanation]:
        if names is None:
            return self.discrete.top(count, self._chosen(None, "map"))
        declared, whole = self._declared(names, None), self.backend.network
        reals = [name for name in declared if name in self.predicted and name in whole.normals]
        others = self._declared([name for name in declared if name not in reals], "map")
        if not reals:
            return self.discrete.top(count, others)
        peaked = self._weighed(self.mixtures.peaks(reals, others), ("peaks", *reals))
        scale = peaked.log_weight() - self.discrete.log_weight()
        discrete = [name for name in others if name in whole.variables and whole.variables[name].states]
        found = []
        for best in peaked.top(count, others) if others else [Explanation({}, 0.0)]:
            states = {n: whole.variables[n].index(best[n]) for n in discrete}
            both = {**best, **self.mixtures.modes(reals, states)}
            found.append(
                Explanation(
                    {**{n: both[n] for n in declared if n in both}, **best}, best.log_probability + scale
                )
            )
        return found

    def _weighed(self, weights: Sequence[Table], key: tuple[object, ...]) -> DiscreteAnswers:
        return self.backend.bind(self.evidence, self.backend.network, (key, self.evidence.key), weights)

    def _at_measurements(self, expression: Expression) -> Expression:
        return substituted(expression, as_constants(self.evidence.values))

    def _mean(self, expression: Expression) -> float:
        """An expectation. The discrete circuit takes comparisons of single variables with numbers, and closed forms
        take the rest.
        """
        self._declared(variables_of(expression), None)
        expression = self._at_measurements(expression)
        hidden = [name for name in variables_of(expression) if name in self.predicted]
        linked = [name for name in hidden if not self.mixtures.groups.plain(name)]
        normal = set(hidden) <= self.backend.network.normals.keys()
        if linked or (normal and not only_compared(expression, hidden)):
            if len(summands := parts(expression, "+")) > 1:
                return sum(map(self._mean, summands))
            if not normal:
                raise EvidenceError(
                    f"this question has no closed form; ask about {linked[0]} alone, or take a sample"
                )
            return self.mixtures.mean(expression)
        return expectation.mean(*self._about(expression))

    def _about(self, expression: Expression) -> tuple[DiscreteAnswers, Expression]:
        """Discrete answers that cover an expression, and the expression as they take it."""
        whole = self.backend.network
        network, expression = discretised(whole, expression, self.evidence.values)
        if twins := tuple(
            variable for name, variable in network.variables.items() if name not in whole.variables
        ):
            return self.backend.bind(self.evidence, network, twins), expression
        return self.discrete, expression

    def probability(self, event: Event) -> float:
        return min(self._mean(expectation.event_test(self.backend.network, event)), 1.0)

    def expectation(self, text: str) -> float:
        expression = expectation.parsed(self.backend.network, text)
        if isinstance(expression, Value) and expression.variable in self.predicted:
            if not self.exact or self.marginal(expression.variable).exact:
                return float(self.marginal(expression.variable).mean)
            if self.mixtures.groups.plain(expression.variable):
                expression = conditional_mean(self.evidence, expression.variable)
        return self._mean(expression)

    def about(self, event: Event, call: str) -> tuple[DiscreteAnswers, Expression]:
        test = expectation.event_test(self.backend.network, event)
        self._declared(variables_of(test), call)
        return self.discrete, self._at_measurements(test)

    def sample(self, count: int, seed: Seed) -> dict[str, np.ndarray]:
        self._check_decided()
        return sample_forward(self.discrete, self.mixtures.groups, self.evidence.values, count, seed)

    def entropy(self, names: Names | None) -> float:
        return self.discrete.entropy(self._chosen(names, "entropy"))

    def mutual_information(self, first: Names, second: Names) -> float:
        return self.discrete.mutual_information(
            *(self._declared(n, "mutual_information") for n in (first, second))
        )

    def most_informative(self, target: Names, candidates: Names | None) -> dict[str, float]:
        declared = None if candidates is None else self._declared(candidates, "most_informative")
        return self.discrete.most_informative(self._declared(target, "most_informative"), declared)
