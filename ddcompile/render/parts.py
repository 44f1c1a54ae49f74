"""Choosing the part of a big graph that a picture shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

from ddcompile.errors import EvidenceError

Node = TypeVar("Node", bound=Hashable)

MOST_DRAWN_UNASKED = 80  # variables; a notebook shows a larger model as a table
DEPTH = 2
GLIMPSE = 120  # nodes shown of what is too big to draw whole


class Focus(NamedTuple):
    """What lies within `depth` links of some names. With no names, everything, or else one `step` of a circuit."""

    names: tuple[str, ...] = ()
    depth: int = DEPTH
    step: int | None = None


def focus_on(around: Iterable[str] | str | None, depth: int, step: int | None = None) -> Focus:
    if not hasattr(depth, "__index__") or depth < 0:
        raise EvidenceError(f"depth is a whole number of links from 0 up, not {depth!r}")
    if step is not None and (isinstance(step, bool) or not hasattr(step, "__index__")):
        raise EvidenceError(f"step is the number of a box in the circuit's picture, not {step!r}")
    if step is not None and around is not None:
        raise EvidenceError("step and around each choose a part of the circuit, so give only one of them")
    several = isinstance(around, Iterable) and not isinstance(around, str)
    return Focus(() if around is None else tuple(around) if several else (around,), depth, step)  # type: ignore[arg-type]


def partial_caption(shown: int, total: int, noun: str = "nodes") -> list[str]:
    """What a picture says if it leaves some out."""
    lines = [
        f"{shown:,} of {total:,} {noun}. Dashed ones have more links.",
        "The options around and depth choose the part.",
    ]
    return lines if shown < total else []


def nearby(groups: Iterable[tuple[Node, ...]], seeds: Iterable[Node], depth: float, most: int) -> list[Node]:
    """Up to `most` nodes within `depth` links of a seed, nearest first. A group links all its members."""
    memberships = defaultdict(list)
    for group in groups:
        waiting = list(group)
        for node in group:
            memberships[node].append(waiting)
    distances = dict.fromkeys(seeds, 0)
    queue = list(distances)
    for node in queue:
        if distances[node] >= depth or len(queue) >= most:
            break
        for waiting in memberships[node]:
            fresh = [other for other in waiting if other not in distances]
            distances.update(dict.fromkeys(fresh, distances[node] + 1))
            queue += fresh
            waiting.clear()
    return queue[:most]
