"""The small charts inside a network's nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from ddcompile.numerics import standard_deviation
from ddcompile.render.labels import Bar, ColumnChart, Line, Text
from ddcompile.render.style import BLUE, GREY, printable
from ddcompile.render.summaries import (
    Belief,
    Estimated,
    Summary,
    has_mean,
    has_states,
    histogram,
    likeliest,
    numeric_states,
    summarise,
)

MOST_BARS = 10
MOST_COLUMNS = 20


def chart(belief: Belief, colour: str = BLUE) -> list[Line]:
    """A bar per state, a histogram of many numeric states, or a real variable's mean and interval."""
    if not has_states(belief):
        return estimates_chart({"": cast(Estimated, belief)})
    probabilities = belief.probabilities
    if len(probabilities) <= MOST_BARS or (values := numeric_states(belief)) is None:
        return [Bar(printable(state, 24), share, colour) for state, share in likeliest(belief, MOST_BARS)]
    firsts, lasts, heights = zip(*histogram(belief, values, MOST_COLUMNS), strict=True)
    mean = values @ probabilities
    return [
        ColumnChart(
            [height / max(heights) for height in heights], f"{firsts[0]:.6g}", f"{lasts[-1]:.6g}", colour
        ),
        Text(f"mean {mean:.4g}, std {standard_deviation(values, probabilities):.3g}"),
    ]


def estimates_chart(estimates: Mapping[str, Estimated]) -> list[Line]:
    """Each estimate's mean and 95% interval."""
    for estimate in estimates.values():
        if not has_mean(estimate):
            return chart(estimate)
    if len(estimates) == 1:
        return estimate_lines(summarise(*estimates.values()))
    lines: list[Line] = []
    for name in list(estimates)[:MOST_BARS]:
        summary = summarise(estimates[name])
        ends = f"  ({summary.interval_text(3)})" if summary.interval else ""
        lines.append(Text(f"{printable(name, 28)}  {summary.mean:.3f}{ends}"))
    rest = len(estimates) - MOST_BARS
    return [*lines, Text(f"and {rest:,} more", GREY)] if rest > 0 else lines


def estimate_lines(summary: Summary) -> list[Line]:
    ends = [Text(summary.interval_text(3), GREY)] if summary.interval else []
    return [Text(f"mean {summary.mean_text()}"), *ends]
