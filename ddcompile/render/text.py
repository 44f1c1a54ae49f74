"""Results as tables, for a terminal or a notebook."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sized
from typing import Any, TypeVar, cast

from ddcompile.errors import listing
from ddcompile.model.network import Network
from ddcompile.render.sheets import BAR_WIDTH, Cell, Section, ShareBar, Sheet, Span
from ddcompile.render.statements import Wording, domain
from ddcompile.render.style import counted, digits_apart, exponential, printable, probability
from ddcompile.render.summaries import (
    Belief,
    DiscreteBelief,
    Estimated,
    finding_name,
    has_mean,
    has_states,
    histogram,
    likeliest,
    numeric_states,
    state_name,
    summarise,
)

Item = TypeVar("Item")

MOST_ITEMS = 60  # variables or parameters that `print` shows
MOST_STATES = 24
LONGEST_CELL = 60


def estimate_sections(estimates: Mapping[str, Estimated], heading: str = "parameter") -> list[Section]:
    """A line per estimate, and below them a line per state of the parameters whose states are names."""
    named = {name: cast(DiscreteBelief, each) for name, each in estimates.items() if not has_mean(each)}
    numeric = {name: each for name, each in estimates.items() if name not in named}
    return [*_numeric_sections(numeric, heading), *_state_sections(named, heading, MOST_STATES)]


def _numeric_sections(estimates: Mapping[str, Estimated], heading: str) -> list[Section]:
    """Intervals are drawn from 0 to 1, or over their common range if they leave that.

    Where that would shrink the probabilities to dots, only they are drawn.
    """
    summaries = {name: summarise(estimate) for name, estimate in estimates.items()}
    ends = [end for summary in summaries.values() for end in summary.interval or ()]
    if not ends:
        means = [(name, f"{summary.mean:.4g}") for name, summary in summaries.items()]
        return [Sheet((heading, "estimate"), means, (1,))] if means else []
    least, most = min(ends), max(ends)
    within = [0 <= low <= high <= 1 for low, high in zip(ends[::2], ends[1::2], strict=True)]
    if all(within) or (2 * sum(within) >= len(within) and most - least > BAR_WIDTH):
        least, most = 0, 1
    rows: list[tuple[Cell, ...]] = []
    for name, summary in summaries.items():
        mean, std, interval = summary
        if interval is None:
            rows.append((name, f"{mean:#.4g}", "", "", "", ""))
        else:
            low, high = interval
            places = [(value - least) / (most - least or 1) for value in (low, mean, high)]
            span = Span(*places) if least <= low <= high <= most and all(map(math.isfinite, places)) else ""
            centre, *bounds = (f"{value:#.{summary.digits(4)}g}" for value in (mean, low, high))
            rows.append((name, centre, f"{std:#.4g}", *bounds, span))
    return [Sheet((heading, "mean", "std", "2.5%", "97.5%", ""), rows, (1, 2, 3, 4))]


def first_few(
    items: Mapping[str, Item], noun: str, most: int = MOST_ITEMS
) -> tuple[dict[str, Item], list[Section]]:
    """As many items as `print` shows, and a line about the rest."""
    rest = len(items) - most
    return dict(itertools.islice(items.items(), most)), [f"and {counted(rest, f'more {noun}')}"] * (rest > 0)


def marginal_sections(marginals: Mapping[str, Belief], most: int | None = MOST_STATES) -> list[Section]:
    """A line per state, `most` at most for each variable, and below them a line per measured variable."""
    discrete = {name: each for name, each in marginals.items() if has_states(each)}
    measured = {name: cast(Estimated, each) for name, each in marginals.items() if name not in discrete}
    return [*_state_sections(discrete, "variable", most), *_numeric_sections(measured, "variable")]


def _state_sections(marginals: Mapping[str, DiscreteBelief], heading: str, most: int | None) -> list[Section]:
    rows = [
        ("" if line and most else name, state, probability(share), ShareBar(share))
        for name, marginal in marginals.items()
        for line, (state, share) in enumerate(_state_lines(marginal, most))
    ]
    return [Sheet((heading, "state", "probability", ""), rows, (2,))] if rows else []


def _state_lines(marginal: DiscreteBelief, most: int | None) -> list[tuple[str, float]]:
    if most is None or len(marginal.probabilities) <= most or (values := numeric_states(marginal)) is None:
        return likeliest(marginal, most)
    runs = histogram(marginal, values, most)
    digits = digits_apart((end for run in runs for end in run[:2]), 3)
    return [
        (f"{low:.{digits}g}" if low == high else f"{low:.{digits}g} to {high:.{digits}g}", share)
        for low, high, share in runs
    ]


def distribution_sections(name: str, marginal: DiscreteBelief) -> list[Section]:
    """One variable or component: a line per state, and the mean and interval of numeric states."""
    lines = _state_lines(marginal, MOST_STATES)
    numeric = numeric_states(marginal) is not None
    scale = max(share for _, share in lines) if numeric else 1
    rows = [(state, probability(share), ShareBar(share / scale)) for state, share in lines]
    sections: list[Section] = [Sheet((name, "probability", ""), rows, (1,))]
    mean, std, interval = summarise(cast(Estimated, marginal)) if numeric else (0, 0, None)
    if interval:
        sections.append(
            f"mean {mean:.6g}, std {std:.6g}, 95% interval {interval[0]:.6g} to {interval[1]:.6g}"
        )
    return sections


def explanation_sections(states: Mapping[str, Any], log_probability: float) -> list[Section]:
    return [
        f"Explanation, with log probability {log_probability:.6g} given the evidence",
        states_sheet(states),
    ]


def states_sheet(states: Mapping[str, Any]) -> Sheet:
    return Sheet(("variable", "state"), [(name, state_name(state)) for name, state in states.items()])


def evidence_lines(
    evidence: Mapping[str, Any], log_evidence: float | None, exact: bool = True, real: bool = False
) -> list[str]:
    """`log_evidence` is None where ln Z is too wide to compute."""
    findings = listing([printable(finding_name(*finding), 40) for finding in evidence.items()], 4)
    lines = [f"Given {findings}" if evidence else "No evidence"]
    if evidence and log_evidence is not None:
        name = "Density of the evidence" if real else "P(evidence)"
        lines.append(f"{name} = {exponential(log_evidence)} (ln {log_evidence:.6g})")
    return lines if exact else [*lines, "These answers are approximate."]


def model_sections(network: Network, most_variables: int = MOST_ITEMS) -> list[Section]:
    counts: dict[str, Sized] = {
        "variable": network.variables.keys() - network.inputs,
        "decision": network.decisions,
        "input": network.inputs - network.decisions.keys(),
        "parameter": network.parameters,
        "factor": network.factors,
        "feature": network.features,
        "constraint": network.constraints,
    }
    sizes = ", ".join(counted(len(items), noun) for noun, items in counts.items() if items)
    wording, (variables, rest) = Wording(network), first_few(network.variables, "variable", most_variables)
    rows = [
        (name, domain(variable), listing(network.predecessors(name), 4), wording.conditional(name))
        for name, variable in variables.items()
    ]
    sections: list[Section] = [f"Model {network.name}: {sizes or 'empty'}"]
    if network.loop:
        sections.append(f"Its loop is open: every later step is like step {network.loop.last}.")
    sections += (Sheet(("variable", "states", "parents", ""), _shortened(rows)), *rest) if rows else ()
    utilities, rest = first_few({str(at): each for at, each in enumerate(network.utilities)}, "term")
    terms = [(each.name, listing(each.parents, 4), wording.utility(each)) for each in utilities.values()]
    sections += (Sheet(("utility", "parents", "value"), _shortened(terms)), *rest) if terms else ()
    parameters, rest = first_few(network.parameters, "parameter")
    priors = [(name, wording.prior(parameter)) for name, parameter in parameters.items()]
    sections += (Sheet(("parameter", "prior"), _shortened(priors)), *rest) if priors else ()
    formulas, rest = first_few(network.formulas, "let")
    lets = [(name, wording.expression(formula)) for name, formula in formulas.items()]
    return [*sections, Sheet(("let", "formula"), _shortened(lets)), *rest] if lets else sections


def _shortened(rows: list[Any]) -> list[tuple[Cell, ...]]:
    return [tuple(printable(cell, LONGEST_CELL) for cell in row) for row in rows]
