"""Why a posterior is what it is, and what would change it. `Posterior` documents the calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ddcompile.api.rankings import Ranking, Sensitivities
from ddcompile.backends.base import Answers, Event, Names
from ddcompile.backends.discrete import DiscreteAnswers
from ddcompile.backends.relaxed import RelaxedAnswers
from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, TooLargeError, listing
from ddcompile.inference import events
from ddcompile.inference import importance as measures
from ddcompile.inference.expectation import event_test
from ddcompile.inference.sensitivity import at_means, curves
from ddcompile.model.expressions import components_of
from ddcompile.model.statements import Definition
from ddcompile.numerics import logarithm

Given = Callable[[Any], Answers]  # the same circuit under other findings


def _notes(answers: Answers) -> list[str]:
    return [] if answers.exact else ["These are approximate.", *answers.remarks()]


def _inputs_and_findings(answers: Answers, call: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs, which have no probability and always stay, and the other findings."""
    answers.network.closed(call)
    if isinstance(answers, RelaxedAnswers):  # Each query would have an error of its own.
        raise answers.refusal(call)
    findings = answers.findings()
    inputs = {name: findings.pop(name) for name in answers.network.inputs if name in findings}
    return inputs, findings


def _log_odds(answers: Answers, event: Event) -> float:
    try:
        about = answers.about(event, "explain")
    except EvidenceError:  # It reads real variables, or is malformed and is refused below.
        if not isinstance(event, str):
            event_test(answers.network, event)  # A real variable's value has a density, and no odds.
        holds = answers.probability(event)
        fails = answers.probability(f"not ({event})") if holds > 0.5 and isinstance(event, str) else 1 - holds
        return float(logarithm(np.array(holds)) - logarithm(np.array(fails)))
    within, outside = events.EventPasses(*about, ()).run()
    return within.log_weight - outside.log_weight


def explain(answers: Answers, given: Given, event: Event) -> Ranking:
    weights = None
    if isinstance(answers, DiscreteAnswers):
        weights = events.weights_of_evidence(*answers.about(event, "explain"))
    if weights is None:  # A query for each finding, then.
        inputs, findings = _inputs_and_findings(answers, "explain")
        whole, weights = _log_odds(answers, event), {}
        for name in findings:
            others = {other: value for other, value in findings.items() if other != name}
            try:
                less = _log_odds(given(inputs | others), event)
            except EvidenceError as error:
                raise EvidenceError(f"explain withdraws each finding, and without {name}: {error}") from None
            weights[name] = 0.0 if less == whole else whole - less
    ranked = sorted(weights.items(), key=lambda pair: -abs(pair[1]))
    notes = [] if ranked else ["There are no findings to weigh."]
    return Ranking(ranked, ("finding", "adds to the log odds"), [*notes, *_notes(answers)])


def conflict(answers: Answers, given: Given) -> float:
    inputs, findings = _inputs_and_findings(answers, "conflict")
    if len(findings) < 2:
        return 0.0
    alone = 0.0
    for name, value in findings.items():
        try:
            alone += given(inputs | {name: value}).log_evidence()
        except EvidenceError as error:
            raise EvidenceError(f"conflict takes each finding alone, and with only {name}: {error}") from None
    return alone - (answers.log_evidence() - answers.log_scale())


def sensitivity(answers: Answers, event: Event) -> Sensitivities:
    conditioned, test = answers.about(event, "sensitivity")
    found, notes = [curves(conditioned, test)], _notes(answers)
    network = conditioned.compiled.network
    if network.parameters:
        from ddcompile.inference.tied import parameter_curves

        definitions = (s.expression for s in network.conditionals.values() if isinstance(s, Definition))
        cause = "a test of them has no derivative at their means" * bool(components_of(test, *definitions))
        try:
            found += () if cause else list(parameter_curves(conditioned, test))
        except (TooLargeError, ImpossibleEvidenceError):
            cause = "the circuit at their means cannot be had for this evidence"
        if cause:
            notes.append(f"Parameters are left out, since {cause}.")
        elif not at_means(conditioned, test):
            notes.append("A parameter's derivative is taken with all the parameters at their means.")
    return Sensitivities(found, notes)


def tune(answers: Answers, event: Event, to: float) -> Ranking:
    if not (isinstance(to, int | float | np.number) and 0 <= to <= 1):
        raise EvidenceError(f"tune aims at a probability, from 0 to 1, not at {to!r}")
    conditioned, test = answers.about(event, "tune")
    moved, notes = curves(conditioned, test), _notes(answers)
    if conditioned.compiled.network.parameters and not at_means(conditioned, test):
        advice = "ddc.learn(model).model or fit.model fixes them at their means"
        if not moved.names:
            raise EvidenceError(f"tune moves fixed rows, and these are all tied or uncertain; {advice}")
        notes.append(f"Rows with parameters are left out; {advice}.")
    values = moved.reaching(float(to))
    order = np.argsort(np.abs(values - moved.values), kind="stable")[: np.isfinite(values).sum()]
    if not len(order):
        ends = np.concatenate([moved.at(0.0), moved.at(1.0), [moved.holds]])
        notes.insert(
            0,
            f"No entry alone gets there: the probability is {moved.holds:.6g}, "
            f"and stays between {np.nanmin(ends):.6g} and {np.nanmax(ends):.6g}.",
        )
    return Ranking(((moved.names[line], values.item(line)) for line in order), ("entry", "new value"), notes)


def importance(answers: Answers, event: Event) -> Ranking:
    chance, found = measures.importance(*answers.about(event, "importance"))
    if not chance:
        raise EvidenceError("importance divides by the event's probability, which is zero")
    notes = [] if found else ["No unobserved variable has a distribution and no parents."]
    return Ranking(found, ("root", *measures.Importance._fields), [*notes, *_notes(answers)])


def by_cost(
    answers: Answers, target: Names, candidates: Names | None, costs: Mapping[str, float]
) -> dict[str, float]:
    if not isinstance(costs, Mapping):
        raise EvidenceError(
            f"costs maps each candidate to a number, as in {{'Scan': 300}}, and is not {costs!r}"
        )
    for name, cost in costs.items():
        if not (isinstance(cost, int | float | np.number) and 0 < cost < math.inf):
            raise EvidenceError(f"the cost of {name} is {cost!r}, not a positive number")
    scores = answers.most_informative(target, list(costs) if candidates is None else candidates)
    by_name = {declared: cost for name, cost in costs.items() for declared in answers.named([name])}
    if lacking := [name for name in scores if name not in by_name]:
        raise EvidenceError(f"costs has no cost for {listing(lacking)}")
    return dict(sorted(((n, score / by_name[n]) for n, score in scores.items()), key=lambda pair: -pair[1]))
