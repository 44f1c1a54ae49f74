"""A learnt graph, with the probability of each edge as the weight of its line."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ddcompile.render.labels import Text, tooltip
from ddcompile.render.parts import Focus, nearby, partial_caption
from ddcompile.render.picture import Picture, blank, node_keys
from ddcompile.render.style import BLUE, GREY, INK, PALE_BLUE, probability

LEAST_DRAWN = 0.2  # the probability from which an edge is drawn, even if the graph lacks it
MOST_NODES = 300

Edge = tuple[str, str]


def draw_edges(
    names: Sequence[str],
    edges: Collection[Edge],
    probabilities: Mapping[Edge, float],
    exact: bool,
    focus: Focus,
) -> Picture:
    drawn = [*edges, *(edge for edge, p in probabilities.items() if p >= LEAST_DRAWN and edge not in edges)]
    shown = nearby(drawn, focus.names, focus.depth, MOST_NODES) if focus.names else names[:MOST_NODES]
    keys = node_keys(shown)
    cut = {end for edge in drawn for end in edge if not all(other in keys for other in edge)}
    picture = blank(ranksep="0.45")
    for name, key in keys.items():
        picture.card(
            key,
            [Text(name, bold=True, size=13.5)],
            shape="box",
            style="rounded,filled" + ",dashed" * (name in cut),
            color=BLUE,
            fillcolor=PALE_BLUE,
            tooltip=tooltip(name),
        )
    for parent, child in (edge for edge in drawn if edge[0] in keys and edge[1] in keys):
        chance = probabilities[parent, child]
        style = (
            {"color": INK}
            if (parent, child) in edges
            else {"color": GREY, "style": "dashed", "constraint": "false"}
        )
        tip = tooltip(f"{parent} -> {child}: {probability(chance, 3)}")
        picture.edge(keys[parent], keys[child], penwidth=f"{0.3 + 3.2 * chance:.2f}", tooltip=tip, **style)
    legend = (
        f"A line's weight is the {'exact' if exact else 'approximate'} probability of that edge. "
        "Dashed edges are not in the graph that was found."
    )
    return picture.captioned(legend, *partial_caption(len(shown), len(names)))
