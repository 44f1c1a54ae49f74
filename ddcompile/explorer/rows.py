"""A belief beside its prior, as the rows that the front end draws.

A row has a `label`, and the two beliefs in words as `text` and `priorText`. A state's row adds both probabilities as
`share` and `priorShare`, and its position as `state` if a click may observe it. A number's row adds `span` and
`priorSpan`: the mean between the ends of the 95% interval, on a scale from 0 to 1 that holds both.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ddcompile.model.variables import Variable
from ddcompile.render.style import printable, probability
from ddcompile.render.summaries import Summary, has_mean, likeliest_positions, state_name, summarise

Row = dict[str, Any]

MOST_ROWS = 12  # states that a card lists in full
ABRIDGED_ROWS = 8  # for a variable with more


def is_typed(variable: Variable) -> bool:
    """Whether its card has a field for a value, since it cannot list them all."""
    return variable.measured or len(variable.states) > MOST_ROWS


def row_count(variable: Variable) -> int:
    """The rows that its card needs room for, whatever the evidence."""
    if variable.measured:
        return 2
    return ABRIDGED_ROWS if is_typed(variable) else len(variable.states)


def card_rows(variable: Variable, belief: Any, prior: Any) -> list[Row]:
    """Either belief may be None, where the variable has no distribution."""
    if variable.measured:
        return [] if belief is None else [number_row("mean", belief, prior)]
    if not is_typed(variable):
        return state_rows(variable, belief, prior, MOST_ROWS)
    if belief is None:
        return state_rows(variable, None, None, ABRIDGED_ROWS)
    if variable.numbers is None:
        return state_rows(variable, belief, prior, ABRIDGED_ROWS)
    return _histogram_rows(variable, belief, prior)


def state_rows(variable: Variable, belief: Any, prior: Any, most: int) -> list[Row]:
    """A row for each state, in order. Past `most` rows, the least likely states share the last."""
    count = len(variable.states)
    shown = np.arange(count)
    if count > most:
        shown = shown[: most - 1] if belief is None else likeliest_positions(belief.probabilities, most - 1)
    rows = [
        _share_row(state_name(variable.states[state]), belief, prior, state) | {"state": state}
        for state in shown.tolist()
    ]
    if count > most:
        others = np.delete(np.arange(count), shown)
        rows.append(_share_row(f"{len(others):,} others", belief, prior, others))
    return rows


def _histogram_rows(variable: Variable, belief: Any, prior: Any) -> list[Row]:
    """Runs of neighbouring numbers. They are the same under any evidence, so the bars move and the labels stay."""
    assert variable.numbers is not None
    rows = []
    for run in np.array_split(np.argsort(variable.numbers), ABRIDGED_ROWS - 2):
        first, last = (state_name(variable.states[end]) for end in run[[0, -1]])
        rows.append(_share_row(f"{first} to {last}", belief, prior, run))
    return [*rows, number_row("mean", belief, prior)]


def _share_row(label: str, belief: Any, prior: Any, states: int | np.ndarray) -> Row:
    row: Row = {"label": printable(label, 200)}
    for each, share_key, text_key in ((belief, "share", "text"), (prior, "priorShare", "priorText")):
        if each is not None:
            shares = each.probabilities[states]
            share = float(shares if isinstance(states, int) else shares.sum())
            row[share_key] = round(share, 4)
            row[text_key] = probability(share, 3)
    return row


def component_rows(name: str, belief: Any, prior: Any, most: int) -> list[Row]:
    """A parameter's component: its interval, or if its states are names, up to `most` rows of them."""
    if has_mean(belief):
        return [number_row(name, belief, prior)]
    return [row | {"state": None} for row in state_rows(belief.variable, belief, prior, most)]


def number_row(label: str, belief: Any, prior: Any) -> Row:
    """It takes the room of two rows, with the `interval` in words on the second."""
    now = summarise(belief)
    words = now.interval_text(4) or "a point estimate"
    sign = "" if getattr(belief, "exact", True) or not now.interval else "≈ "
    return _span_row(label, now, prior) | {"interval": sign + words}


def observed_row(value: float, prior: Any) -> Row:
    """A measurement, against what was expected of it."""
    return _span_row("value", Summary(value), prior) | {"text": state_name(value), "interval": "observed"}


def _span_row(label: str, now: Summary, prior: Any) -> Row:
    before = None if prior is None else summarise(prior)
    ends = [end for each in (now, before) if each for end in _ends(each) if math.isfinite(end)]
    least = min(ends, default=0.0)
    most = max(ends, default=1.0)
    # Probabilities share one scale, unless they would vanish on it.
    if least >= 0 and 0.05 < most <= 1:
        least, most = 0.0, 1.0

    def span(summary: Summary) -> list[float] | None:
        places = [(end - least) / (most - least) if most > least else 0.5 for end in _ends(summary)]
        return places if all(map(math.isfinite, places)) else None

    row: Row = {
        "label": printable(label, 200),
        "text": now.mean_text(),
        "span": span(now),
    }
    if before:
        row |= {"priorText": before.mean_text(), "priorSpan": span(before)}
    return row


def _ends(summary: Summary) -> tuple[float, float, float]:
    low, high = summary.interval or (summary.mean, summary.mean)
    return float(low), float(summary.mean), float(high)
