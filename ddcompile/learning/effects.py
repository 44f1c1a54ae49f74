"""Interventions on a fit: the posterior of a causal effect, and what a point estimate cannot say about one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ddcompile.errors import EvidenceError, listing
from ddcompile.inference.arguments import generator
from ddcompile.inference.estimates import Estimate, Point, Sampled
from ddcompile.inference.expectation import Event, event_test
from ddcompile.learning.probabilities import posterior_of_probability, probability_at_draws
from ddcompile.learning.questions import Question, question
from ddcompile.learning.result import Learnt
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import variables_of
from ddcompile.model.independence import hidden_confounders
from ddcompile.model.interventions import intervene
from ddcompile.model.network import Network

Intervention = Mapping[Any, Any]

# These stay at one place on a ridge of the likelihood, so they cannot show that an effect is unidentified.
ONE_MODE = {"em": "An EM fit has no interval", "bp": "Belief propagation's interval is too narrow"}


def intervened(learnt: Learnt, do: Intervention, asked: Iterable[str]) -> Network:
    """The learnt network under an intervention, with all its parameters, for questions about these variables."""
    declared = learnt.result.space.declared.closed("an intervention")
    network = replace(intervene(declared, do), parameters=declared.parameters)
    if learnt.result.method in ONE_MODE:
        treated = [declared.variable(name).name for name, value in do.items() if value is not None]
        if hidden := hidden_confounders(declared, treated, network.ancestors(asked), _hidden(learnt)):
            raise EvidenceError(
                f"the effect of {listing(treated)} has a hidden confounder, {listing(hidden)}, so the data may not "
                f"identify it. {ONE_MODE[learnt.result.method]} to show that; learn with method='auto'"
            )
    return network


def _hidden(learnt: Learnt) -> set[str]:
    """The variables that no row gives, and the parents in each family whose columns no row gives together."""
    network, cases = learnt.result.space.declared, learnt.cases
    hidden = set(learnt.usage.unobserved)
    if cases is None:
        return hidden
    seen = {
        n: line >= 0 for n, line in zip(cases.columns, cases.evidence_states, strict=True) if n not in hidden
    }
    for child, rows in seen.items():
        parents = seen.keys() & network.parents(child)
        if not np.logical_and.reduce([rows, *map(seen.__getitem__, parents)]).any():
            hidden |= parents
    return hidden


def _question(
    learnt: Learnt, event: Event, given: Mapping[str, Any] | None, do: Intervention | None
) -> Question:
    declared = learnt.result.space.declared
    if do is None:
        return question(declared, event, given)
    declared.closed("an intervention")
    network = intervened(
        learnt, do, [*variables_of(event_test(declared, event)), *Evidence(declared, given).described()]
    )
    setting = ", ".join(f"{name}={value}" for name, value in do.items())
    return question(network, event, given, setting and f"do({setting})")


def probability(
    learnt: Learnt, event: Event, given: Mapping[str, Any] | None, do: Intervention | None
) -> Estimate:
    asked = _question(learnt, event, given, do)
    return posterior_of_probability(learnt.result, asked, generator(learnt.seed), learnt.device)


def effect(
    learnt: Learnt,
    event: Event,
    do: Intervention,
    versus: Intervention | None,
    given: Mapping[str, Any] | None,
) -> Estimate:
    """The two probabilities are taken at the same draws, so what they share cancels."""
    if do is None:
        raise EvidenceError("an effect needs an intervention, as in do={'Drug': 'yes'}")
    questions = [_question(learnt, event, given, each) for each in (do, versus)]
    first, second = (
        probability_at_draws(learnt.result, q, generator(learnt.seed), learnt.device) for q in questions
    )
    name = " - ".join(asked.name for asked in questions)
    return (
        Point(name, first[0] - second[0]) if learnt.result.method == "em" else Sampled(name, first - second)
    )
