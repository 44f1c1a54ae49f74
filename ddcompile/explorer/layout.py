"""The network's nodes and edges, which Graphviz places once. Each card has a fixed size, so evidence moves nothing."""

from __future__ import annotations

import json
import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ddcompile.explorer import rows
from ddcompile.model.network import Network
from ddcompile.model.statements import Parameter
from ddcompile.render.outline import Outline, utility_nodes
from ddcompile.render.picture import Picture, blank
from ddcompile.render.statements import Wording, domain
from ddcompile.render.style import printable
from ddcompile.render.summaries import state_name

# In CSS pixels, as explorer.css draws a card. Graphviz takes them for points.
TITLE_HEIGHT = 30
ROW_HEIGHT = 20
FIELD_HEIGHT = 28
BARS_WIDTH = 184  # all of a row but its label
LABEL_FONT = 12
TITLE_FONT = 15  # It has 13, but is bold.
FACTOR_SIZE = 14
ARROW_WIDTH = 0.4  # to each side, as a share of the head's length

LONGEST_LABEL = 18  # characters that a card makes room for
LONGEST_TITLE = 36
MOST_REARRANGED = 150  # nodes, up to which several layouts together take well under a second
MOST_STAGGERED = 4  # layers over which the leaves of a crowded one may be spread
MOST_COMPONENTS = 4  # on a parameter's card
SCREEN_SHAPE = 1.4  # width over height


@dataclass(frozen=True)
class Node:
    """`kind` is variable, input, decision, parameter, utility or factor. A `note` stands where there are no rows."""

    name: str
    kind: str
    title: str
    width: int
    height: int
    note: str = ""
    field: str = ""  # what may be typed into it, if anything


def card_components(parameter: Parameter) -> list[str]:
    return list(parameter.named_components[:MOST_COMPONENTS])


def nodes_of(network: Network, outline: Outline) -> list[Node]:
    """The outline's named nodes, and then its factors."""
    wording = Wording(network)
    utilities = utility_nodes(network)
    nodes = []
    for name in outline.names:
        if name in network.variables:
            nodes.append(_variable_node(network, name))
        elif name in utilities:
            note = wording.utility(utilities[name])
            nodes.append(_card(name, "utility", utilities[name].name or "utility", [], 2, note))
        else:
            nodes.append(_parameter_node(network.parameters[name], wording))
    for factor in outline.factors:
        words = "" if factor.kind == "factor" else f" {wording.expression(factor.statement.expression)}"
        nodes.append(Node("", "factor", printable(factor.kind + words), FACTOR_SIZE, FACTOR_SIZE))
    return nodes


def _variable_node(network: Network, name: str) -> Node:
    variable = network.variables[name]
    kind = "decision" if name in network.decisions else "input" if name in network.inputs else "variable"
    labels = list(map(state_name, variable.states[: 4 * rows.MOST_ROWS]))
    field = ""
    if variable.measured:
        field = "a count" if variable.whole else "a number"
    elif rows.is_typed(variable):
        field = domain(variable)
        last = state_name(variable.states[-1])
        labels.append(f"{len(variable.states):,} others" if variable.numbers is None else f"{last} to {last}")
    count = 0 if variable.measured and kind != "variable" else rows.row_count(variable)
    return _card(name, kind, name, labels, count, field=field)


def _parameter_node(parameter: Parameter, wording: Wording) -> Node:
    components = card_components(parameter)
    count = 2 * len(components)
    labels = components if len(components) > 1 else []
    if parameter.domain and parameter.domain.numbers is None:
        labels = list(map(state_name, parameter.domain.states))
        count = min(len(labels), rows.ABRIDGED_ROWS)
    return _card(parameter.name, "parameter", parameter.name, labels, count, wording.prior(parameter))


def _card(
    name: str, kind: str, title: str, labels: Sequence[str], count: int, note: str = "", field: str = ""
) -> Node:
    title = printable(title, 200)
    label = max(_ems(label[:LONGEST_LABEL]) for label in ["mean", *labels])
    heading = _ems(title[:LONGEST_TITLE] + ("" if kind == "variable" else f" {kind}")) + 1.5
    width = math.ceil(max(BARS_WIDTH + LABEL_FONT * label, TITLE_FONT * heading))
    height = TITLE_HEIGHT + ROW_HEIGHT * count + FIELD_HEIGHT * bool(field) + 6
    return Node(name, kind, title, width, height, printable(note), printable(field))


def _ems(text: str) -> float:
    """A text's width, generously, since the font is the browser's choice."""
    return sum(
        1.0 if c in "mwMW%@" or unicodedata.east_asian_width(c) in "WF" else 0.74 if c.isupper() else 0.62
        for c in text
    )


def laid_out(nodes: Sequence[Node], outline: Outline) -> dict[str, Any]:
    """The nodes with their top left corners, and the edges as SVG paths.

    A small network is arranged in several ways, and gets the one in which a screen shows its cards largest.
    """
    if outline.engine != "dot":
        return _placed(blank("neato", overlap="scalexy", sep="+12"), nodes, outline, {})
    small = len(nodes) <= MOST_REARRANGED
    layouts = (
        _placed(blank(rankdir=direction, nodesep="0.2", ranksep="0.65"), nodes, outline, delays)
        for delays in (_staggerings(outline) if small else [{}])
        for direction in (("TB", "LR") if small else ("LR",))  # Cards are wider than they are tall.
    )
    return min(layouts, key=lambda layout: max(layout["width"] / SCREEN_SHAPE, layout["height"]))


def _staggerings(outline: Outline) -> Iterator[dict[int, int]]:
    """By how many layers to hold nodes back: a crowded layer's leaves go to the next few, as unflatten does."""
    parents = {parent for parent, _ in outline.arrows}
    leaves = defaultdict(list)
    for number, name in enumerate(outline.names):
        if outline.layers[name] and name not in parents:
            leaves[outline.layers[name]].append(number)
    crowded = [group for group in leaves.values() if len(group) > 2 * MOST_STAGGERED]
    for spread in range(1, MOST_STAGGERED + 1 if crowded else 2):
        yield {leaf: place % spread for group in crowded for place, leaf in enumerate(group)}


def _placed(
    picture: Picture, nodes: Sequence[Node], outline: Outline, delays: dict[int, int]
) -> dict[str, Any]:
    """Names never reach Graphviz."""
    for number, node in enumerate(nodes):
        inches = {"width": f"{node.width / 72:.4f}", "height": f"{node.height / 72:.4f}"}
        picture.node(str(number), "", shape="box", fixedsize="true", **inches)
    for tail, head, directed in _links(outline):
        kind = "forward" if directed else "none"
        picture.edge(str(tail), str(head), dir=kind, arrowsize="1", minlen=str(1 + delays.get(head, 0)))
    graph = json.loads(picture.pipe("json0"))
    left, bottom, right, top = map(float, graph["bb"].split(","))

    def point(text: str) -> complex:
        x, y = map(float, text.split(",")[-2:])
        return complex(x - left, top - y)

    placed = []
    for node, found in zip(nodes, graph.get("objects", ()), strict=True):
        corner = point(found["pos"]) - complex(node.width, node.height) / 2
        placed.append(vars(node) | {"x": round(corner.real), "y": round(corner.imag)})
    edges = []
    for edge in graph.get("edges", ()):
        words = edge.get("pos", "").split()
        spline = [point(word) for word in words if not word.startswith("e")]
        if not spline:
            continue
        line = f"M{_coordinates(spline[:1])}C{_coordinates(spline[1:])}"
        arrow = _arrowhead(spline[-1], point(words[0])) if words[0].startswith("e") else ""
        edges.append({"tail": edge["tail"], "head": edge["head"], "line": line, "arrow": arrow})
    return {"width": right - left, "height": top - bottom, "nodes": placed, "edges": edges}


def _links(outline: Outline) -> Iterator[tuple[int, int, bool]]:
    numbers = {name: number for number, name in enumerate(outline.names)}
    for parent, child in outline.arrows:
        yield numbers[parent], numbers[child], True
    for number, factor in enumerate(outline.factors, len(numbers)):
        for member in factor.members:
            yield numbers[member], number, False


def _arrowhead(base: complex, tip: complex) -> str:
    side = (tip - base) * 1j * ARROW_WIDTH
    return f"M{_coordinates([tip, base + side, base - side])}Z"


def _coordinates(points: Sequence[complex]) -> str:
    return " ".join(f"{point.real:.1f},{point.imag:.1f}" for point in points)
