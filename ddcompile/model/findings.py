"""Findings as users write them: their tests told apart from the rest, and two sets of them as one."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from ddcompile.errors import EvidenceError, ImpossibleEvidenceError
from ddcompile.grammar.names import COMPARISON, reference
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network
from ddcompile.model.variables import Variable, is_null


def is_test_finding(name: object, value: object) -> bool:
    """Whether a finding has the form {"X > 1": True}."""
    return isinstance(value, bool | np.bool_) and bool(COMPARISON.search(str(name)))


def is_bound(value: object) -> bool:
    """Whether a finding's value has the form "> 1"."""
    return isinstance(value, str) and value.lstrip().startswith(("<", ">"))


def split_tests(network: Network, findings: Any) -> tuple[Any, dict[str, bool]]:
    """The other findings, and whether each test holds. One is written "X > 1", {"X": "> 1"} or {"X > 1": True}."""
    if isinstance(findings, str):
        return {}, {findings: True}
    if not hasattr(findings, "items"):
        return findings, {}
    others, tests = {}, {}
    for name, value in findings.items():
        place = network.matcher.find(name)
        if place is None and is_test_finding(name, value):
            tests[name] = bool(value)
        elif is_bound(value) and place is not None and network.variable(name).measured:
            tests[f"{reference(network.names[place])} {value.strip()}"] = True
        else:
            others[name] = value
    return (others if tests else findings), tests


def combined(network: Network, known: Mapping[str, Any], log_scale: float, more: Any) -> Any:
    """Both parts at once. The `known` ones have declared names, and were divided by exp(`log_scale`)."""
    if more is None:
        more = {}
    if not hasattr(more, "items"):
        return more  # Whoever takes evidence refuses it.
    findings = dict(known)
    if log_scale:  # An even share of the scale is a float, since each finding's own was.
        discrete = [name for name in known if not network.variables[name].measured]
        share = math.exp(log_scale / len(discrete))
        for name in discrete:
            weights = known[name] if isinstance(known[name], Mapping) else {known[name]: 1.0}
            findings[name] = {state: share * weight for state, weight in weights.items()}
    for name, value in more.items():
        variable = network.variable(name)
        if is_null(value):
            continue
        if variable.name in findings:
            value = _both(network, variable, findings[variable.name], value)
        findings[variable.name] = value
    return findings


def likelihood_product(name: str, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of two findings on one variable. It is refused if floats cannot hold its greatest entry."""
    with np.errstate(over="ignore"):
        product = first * second
    top = product.max()
    if top == math.inf or (top < sys.float_info.min and np.minimum(first, second).max() > top):
        raise EvidenceError(
            f"the product of the likelihoods of {name} is past the range of floats; scale each to be near one"
        )
    return product


def _both(network: Network, variable: Variable, first: Any, second: Any) -> Any:
    if variable.measured:
        both: Any = first
        possible = variable.measurement(second) == first
    else:
        place = network.position(variable.name)
        left, right = (Evidence(network, {variable.name: finding}) for finding in (first, second))
        likelihoods = (each.indicator(place) * math.exp(each.log_scale) for each in (left, right))
        weights = likelihood_product(variable.name, *likelihoods)
        both = dict(zip(variable.states, weights.tolist(), strict=True))
        possible = weights.any()
    if not possible:
        shown = [
            f"{variable.name}{' in ' if isinstance(each, Set) else '='}{each}" for each in (first, second)
        ]
        raise ImpossibleEvidenceError(
            f"the evidence already has {shown[0]}, which rules out {shown[1]}; to change a finding, ask the circuit"
        )
    return both
