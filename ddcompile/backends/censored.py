"""Censored observations: evidence that a test holds, such as "Temperature > 65".

The test's probability weighs the discrete variables, and the real ones that it bounds get truncated normals.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ddcompile.backends.base import Answers, Backend, Names
from ddcompile.backends.gaussian import GaussianAnswers
from ddcompile.backends.hybrid import HybridAnswers
from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, ModelError, listing
from ddcompile.gaussian import mixtures
from ddcompile.gaussian.expectation import Form
from ddcompile.gaussian.mixtures import Settings
from ddcompile.inference import expectation, normals, truncated
from ddcompile.inference.arguments import Seed
from ddcompile.inference.measured import sample_forward
from ddcompile.inference.results import Explanation
from ddcompile.model.binding import at_inputs
from ddcompile.model.cuts import discretised, only_compared
from ddcompile.model.edits import with_test
from ddcompile.model.expressions import (
    TESTS,
    Expression,
    Operation,
    apply,
    components_of,
    evaluate,
    minus,
    operation,
    parts,
    plus,
    variables_of,
)
from ddcompile.model.findings import combined
from ddcompile.model.linear import linear_form

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}
LEAST_DIVISOR = 1e-280  # a probability that still leaves a ratio its digits


def given_tests(backend: Backend, findings: Mapping[str, Any], tests: Mapping[str, bool]) -> Answers:
    """A test of one discrete variable is a set of its states."""
    network, measured = backend.network, []
    for text, holds in tests.items():
        try:
            test = expectation.event_test(network, text)
        except ModelError as error:
            raise EvidenceError(
                f"evidence maps variables to states, as in {{'Rain': 'yes'}}, or is a test; in {error}"
            ) from None
        assert isinstance(test, Operation)
        for part in parts(test.operands[0], "and") if holds else [_negated(test.operands[0])]:
            names = variables_of(part)
            if components_of(part):
                raise EvidenceError(f"{text!r} tests a parameter; write that in the model, as a constraint")
            if len(names) == 1 and (variable := network.variables[names[0]]).states:
                marks = evaluate(part, network.variables, {variable.name: np.arange(variable.size)}) > 0
                states = {state for state, mark in zip(variable.states, marks, strict=True) if mark}
                findings = combined(network, {variable.name: states}, 0.0, findings)
            else:
                measured.append(part)
    answers = backend.given_keeping(findings, variables_of(*measured))
    if not measured:
        return answers
    if isinstance(answers, GaussianAnswers):
        answers = answers.as_mixture()
    if not isinstance(answers, HybridAnswers):
        raise EvidenceError(
            f"{listing(list(tests))} cannot be evidence here; define a variable as that test, and observe it"
        )
    return CensoredAnswers(answers, tests, measured)


def _negated(test: Expression) -> Expression:
    if isinstance(test, Operation) and test.operator in _OPPOSITE:
        return Operation(_OPPOSITE[test.operator], test.operands)
    return Operation("not", (test,))


class Truncation(NamedTuple):
    """A linear combination of normal variables, and how it compares with some numbers."""

    form: Form
    bounds: list[tuple[str, float]]

    def standardised(self, mean: np.ndarray, std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its interval, in standard deviations from the mean. That of a constant is everything or nothing."""
        low = max((bound for sign, bound in self.bounds if ">" in sign), default=-math.inf)
        high = min((bound for sign, bound in self.bounds if "<" in sign), default=math.inf)
        holds = np.all([apply(sign, [mean, np.array(bound)]) for sign, bound in self.bounds], axis=0)
        with np.errstate(all="ignore"):
            ends = (low - mean) / std, (max(low, high) - mean) / std
        return np.where(std > 0, ends[0], np.where(holds, -np.inf, np.inf)), np.where(
            std > 0, ends[1], np.inf
        )


class CensoredAnswers(HybridAnswers):
    """An interval of normal variables is a `Truncation`. Any other test reads discretised twins of its variables.

    A hidden variable that depends on two truncations, or on a twin's original, has no closed form and is left
    out.
    """

    def __init__(self, base: HybridAnswers, texts: Mapping[str, bool], tests: Sequence[Expression]) -> None:
        self.base, self.texts, self.tests = base, texts, tests
        self.backend = base.backend
        self.evidence = evidence = base.evidence
        self.exact = base.exact
        self._predictives = {}
        network, groups = base.backend.network, base.mixtures.groups
        base._declared(variables_of(*tests), None)
        cuts: dict[object, Truncation] = {}
        others = [test for test in (at_inputs(t, evidence, True) for t in tests) if not self._cut(test, cuts)]
        self.cuts = list(cuts.values())
        self.twinned = {name for name in variables_of(*others) if name in base.predicted}
        self._members = [groups.about(filter(None, cut.form)).hidden for cut in self.cuts]
        tied = [name for members in (*self._members, self.twinned) for name in members]
        tied += (name for name in self.twinned if not groups.plain(name))
        if len(set(tied)) < len(tied) or not all(only_compared(test, self.twinned) for test in others):
            raise EvidenceError(
                f"{listing(list(texts))} has no exact answer. A test may compare a measured variable with numbers, "
                "or bound one linear combination in each group of linked normal variables that has no uncertain "
                "parameters; for anything else, put the variable on a grid or filter a sample"
            )
        weights = []
        if others:
            network, name = with_test(*discretised(network, operation("and", 1, *others), {}), "the test")
            weights.append(normals.weighing(network, f"{name} holds", (name,), np.array([-np.inf, 0.0])))
        for number, cut in enumerate(self.cuts):
            free, settings = normals.every_setting(
                evidence, mixtures.group_about(groups, [cut.form]), self.backend.memory
            )
            means, root = mixtures.joint_moments(groups, [cut.form], settings)
            logs = truncated.log_between(*cut.standardised(means[..., 0], root[..., 0, 0]))
            weights.append(normals.weighing(network, network.unused_name(f"the cut {number}"), free, logs))
        try:
            self.discrete = self.backend.bind(evidence, network, (*tests, evidence.key), weights)
        except ImpossibleEvidenceError:
            shown = [f"{name}={value}" for name, value in self.findings().items()]
            raise ImpossibleEvidenceError(f"the evidence has probability zero: {listing(shown)}") from None

    def _cut(self, test: Expression, cuts: dict[object, Truncation]) -> bool:
        """Add the test to the truncations if it bounds a linear combination of normal variables, and say whether it
        does.
        """
        network = self.backend.network
        names = variables_of(test)
        if not (isinstance(test, Operation) and names and network.normals.keys() >= set(names)):
            return False
        if test.operator == "==":
            raise EvidenceError(
                f"{names[0]} is real, so give its value as {{{names[0]!r}: ...}} and not by a test"
            )
        if test.operator not in _MIRRORED or normals.parameters_in(
            network, self.base.mixtures.groups.about(names)
        ):
            return False
        form = linear_form(plus(test.operands[0], minus(test.operands[1]))) or {}
        if not (read := sorted(filter(None, form))):
            return False
        scale = form[read[0]]
        unit: dict[str | None, float] = {name: form[name] / scale for name in read}
        bound = test.operator if scale > 0 else _MIRRORED[test.operator], -form.get(None, 0.0) / scale
        cuts.setdefault(tuple(unit.items()), Truncation(unit, [])).bounds.append(bound)
        return True

    def __reduce__(self) -> tuple[object, ...]:
        return CensoredAnswers, (self.base, self.texts, self.tests)

    def findings(self) -> dict[str, Any]:
        return {**super().findings(), **self.texts}

    def log_evidence(self) -> float:
        return self.discrete.log_evidence() + self.evidence.log_scale

    @cached_property
    def _cuts_on(self) -> dict[str, list[Truncation] | None]:
        """Those that each hidden variable depends on, or None if it is left out."""
        found: dict[str, list[Truncation] | None] = {}
        for name in self.predicted:
            members = self.mixtures.groups.about([name]).hidden if name in self.network.normals else {name}
            cuts = [cut for cut, others in zip(self.cuts, self._members, strict=True) if others & members]
            found[name] = None if cuts[1:] or self.twinned & members else cuts
        return found

    def remarks(self) -> list[str]:
        lost = [name for name, cuts in self._cuts_on.items() if cuts is None]
        notes = [f"Left out, for want of a closed form under these tests: {listing(lost)}."] * bool(lost)
        return [*super().remarks(), *notes]

    def marginals(self) -> dict[str, Any]:
        self._check_decided()
        names = [name for name in self.network.names if self._cuts_on.get(name, ()) is not None]
        self._predict(names)
        return {name: self.marginal(name) for name in names}

    def _predict(self, names: Iterable[str]) -> None:
        names = [name for name in names if name in self.predicted and name not in self._predictives]
        super()._predict(name for name in names if self._cuts_on[name] == [])
        groups = self.mixtures.groups
        for name in (name for name in names if name not in self._predictives):
            if not (cuts := self._cuts_on[name]):
                raise self._no_closed_form(f"the marginal of {name}")
            forms: list[Form] = [cuts[0].form, {name: 1.0}]
            weights, settings = self.mixtures.components(
                mixtures.group_about(groups, forms), lines=len(truncated.NODES)
            )
            means, root = mixtures.joint_moments(groups, forms, settings)
            ends = cuts[0].standardised(means[..., 0], root[..., 0, 0])
            arguments = np.broadcast_arrays(means[..., 1], root[..., 1, 0], root[..., 1, 1], *ends, weights)
            self._predictives[name] = self.mixtures.mixture(
                name, truncated.CutTerms("normal", arguments[:-1], weights), settings
            )

    def _no_closed_form(self, what: str) -> EvidenceError:
        return EvidenceError(f"{what} has no closed form given {listing(list(self.texts))}")

    def _mass(self, name: str, count: float) -> float | None:
        return None

    def _mean(self, expression: Expression) -> float:
        self._declared(variables_of(expression), None)
        expression = at_inputs(expression, self.evidence, True)
        if set(self.predicted).isdisjoint(variables_of(expression)):
            return expectation.mean(self.discrete, expression)
        if self._marginals_exact(form := linear_form(expression)):
            return sum(
                weight * (self.marginal(name).mean if name else 1) for name, weight in (form or {}).items()
            )
        share = math.exp(self.log_weight() - self.base.log_weight())
        if isinstance(expression, Operation) and expression.operator in TESTS and share > LEAST_DIVISOR:
            return self.base._mean(operation("and", expression, *self.tests)) / share
        raise self._no_closed_form("this question")

    def _marginals_exact(self, form: Form | None) -> bool:
        return form is not None and all(
            getattr(self.marginal(name), "exact", True) for name in filter(None, form)
        )

    def _chosen(self, names: Names | None, call: str | None) -> list[str] | None:
        """All the variables are listed, to leave out those that `discrete` has only for the tests."""
        chosen = super()._chosen(names, call)
        return (
            [name for name in self.network.names if name not in self.predicted] if chosen is None else chosen
        )

    def top(self, count: int, names: Names | None) -> list[Explanation]:
        return self.discrete.top(count, self._chosen(names, "map"))

    def most_informative(self, target: Names, candidates: Names | None) -> dict[str, float]:
        target = self._declared(target, "most_informative")
        if candidates is None:
            skipped = {*target, *self.evidence.given, *self.predicted}
            candidates = [name for name in self.network.names if name not in skipped]
        return super().most_informative(target, candidates)

    def sample(self, count: int, seed: Seed) -> dict[str, np.ndarray]:
        self._check_decided()
        if self.twinned:
            raise self._no_closed_form("a sample")
        groups = self.mixtures.groups

        def cut_groups(settings: Settings, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
            drawn: dict[str, np.ndarray] = {}
            for cut in self.cuts:
                shares = 1 - random.random(count)

                def score(
                    mean: np.ndarray, std: np.ndarray, cut: Truncation = cut, shares: Any = shares
                ) -> np.ndarray:
                    return truncated.quantiles(*cut.standardised(mean, std), shares)

                group = mixtures.group_about(groups, [cut.form])
                group.afford(groups.network, (), self.backend.memory, count)
                drawn |= mixtures.draw(groups.network, group, settings, count, random, [cut.form], score)
            return drawn

        return sample_forward(self.discrete, groups, self.evidence.values, count, seed, cut_groups)
