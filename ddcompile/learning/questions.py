"""A question about a new case, read and checked: an event, its findings, and any intervention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ddcompile.errors import TooLargeError
from ddcompile.inference.expectation import Event, event_test
from ddcompile.model.binding import at_inputs
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import Expression, variables_of
from ddcompile.model.network import Network
from ddcompile.model.requirements import check_answerable, check_findings
from ddcompile.model.unrolling import unrolled

MOST_UNROLLED = 2000  # variables, each of which has a table at every draw


def for_question(network: Network, asked: Event, given: Any) -> tuple[Network, Any]:
    """An open loop is unrolled to the last step that a question mentions, and its series become single findings."""
    if (loop := network.loop) is None:
        return network, given
    from ddcompile.sequences.columns import LoopColumns
    from ddcompile.sequences.evidence import SeriesEvidence

    evidence = SeriesEvidence(LoopColumns(network), given)
    steps = evidence.horizon([*(asked if isinstance(asked, Mapping) else [asked]), *evidence.tests])
    if steps * len(loop.series) > MOST_UNROLLED:
        raise TooLargeError(
            f"this unrolls the loop, and {steps:,} steps pass the limit of {MOST_UNROLLED:,} variables",
            advice="fit.given takes a series of any length.",
        )
    return unrolled(network, max(steps, loop.last - loop.first + 1)), evidence.by_step() | evidence.tests


class Question(NamedTuple):
    """The probability of a test given some evidence, in the evidence's network."""

    name: str
    test: Expression
    evidence: Evidence
    setting: str


def question(network: Network, event: Event, given: Mapping[str, Any] | None, setting: str = "") -> Question:
    """`setting` names the intervention that made the network, if one did."""
    network, given = for_question(network, event, given)
    evidence, test = Evidence(network, given), event_test(network, event)
    check_findings(evidence)
    for variable in variables_of(test):
        check_answerable(network, variable, evidence.given)
    shown = event if isinstance(event, str) else ", ".join(f"{name}={state}" for name, state in event.items())
    findings = [setting] * bool(setting) + [f"{name}={state}" for name, state in evidence.described().items()]
    name = f"P({shown} | {', '.join(findings)})" if findings else f"P({shown})"
    return Question(name, at_inputs(test, evidence), evidence, setting)
