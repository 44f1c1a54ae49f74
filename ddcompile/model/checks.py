"""The checks that every source of models shares: table sizes, row sums and cycles."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal

import numpy as np

from ddcompile.errors import Location, ModelError, TooLargeError, listing
from ddcompile.model.statements import MAX_TABLE_ENTRIES, Conditional

ALWAYS_TOLERATED = 0.001  # by which a row may miss a sum of one, however many digits it has
MOST_TOLERATED = 0.02  # and by which it may, if rounding to its few digits explains that
MOST_AXES = 60  # NumPy allows 64


def check_table_size(
    scope: Sequence[str],
    sizes: Iterable[int],
    where: Location | None = None,
    subject: str = "",
    advice: str = "Use fewer parents or states, or a definition or noisy_or, which need no table.",
) -> int:
    """The number of entries in a table over this scope, if it is within the limit."""
    entries = math.prod(sizes)
    if entries > MAX_TABLE_ENTRIES or len(scope) > MOST_AXES:
        place = f"{where}: " if where else ""
        subject = subject or f"the table of {scope[-1]}"
        raise TooLargeError(
            f"{place}{subject} passes the limit of {MAX_TABLE_ENTRIES:,} entries or {MOST_AXES} axes",
            8.0 * min(entries, 10**300),
            8.0 * MAX_TABLE_ENTRIES,
            scope,
            advice,
        )
    return entries


def rescale_rows(
    rows: np.ndarray, describe: Callable[[int], tuple[str, Sequence[str], Location | None]]
) -> np.ndarray:
    """Rows (axes: row, state) divided by their sums, where those miss 1 by no more than rounding explains.

    `describe(row)` gives what to call a row, its numbers as they were printed, and its place. It is asked
    only about doubtful rows.
    """
    with np.errstate(all="ignore"):
        sums = rows.sum(axis=1)
        sound = (np.abs(sums - 1) <= ALWAYS_TOLERATED + 1e-12) & (rows.min(axis=1) >= 0)
    for row in np.flatnonzero(~sound).tolist():
        subject, printed, where = describe(row)
        shown = f"[{listing(printed)}]"
        if not (np.isfinite(rows[row]).all() and rows[row].min() >= 0):
            raise ModelError(f"{subject} holds a negative or non-finite number: {shown}", where)
        places = max(-int(Decimal(number).as_tuple().exponent) for number in printed)
        miss = round(abs(float(sums[row]) - 1), 12)
        if miss > MOST_TOLERATED or miss >= round(len(printed) * 0.5 * 10.0 ** -max(places, 0), 12):
            raise ModelError(f"{subject} sums to {sums[row]:.10g}, not 1: {shown}", where)
    # A row that adds to one but for float rounding keeps its digits, so files survive a round trip.
    return rows / np.where(np.abs(sums - 1) < 1e-15, 1.0, sums)[:, None]


def parents_first(conditionals: Mapping[str, Conditional]) -> list[str]:
    """The children and their parents in a topological order; a cycle is an error."""
    try:
        return list(
            graphlib.TopologicalSorter({c: s.parents for c, s in conditionals.items()}).static_order()
        )
    except graphlib.CycleError as error:
        cycle = error.args[1]
        raise ModelError(
            f"the network has a cycle: {path_text(cycle)}", conditionals[cycle[0]].where
        ) from None


def path_text(path: Sequence[str]) -> str:
    """As in "A -> B -> A", without the middle of a long one."""
    return " -> ".join(path if len(path) <= 13 else [*path[:10], "...", *path[-2:]])
