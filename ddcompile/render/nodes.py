"""Sums, products and leaves as nodes, and the picture of a whole circuit that has few of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import TableFactor
from ddcompile.compiler.scalar import INDICATOR, PARAMETER, PRODUCT, SUM, Scalar, entry_of, leaf_of
from ddcompile.compiler.solver import Solver
from ddcompile.model.evidence import Evidence
from ddcompile.render import style
from ddcompile.render.labels import Text, wrapped
from ddcompile.render.parts import nearby
from ddcompile.render.picture import Picture, blank
from ddcompile.render.style import GREY, INK, VERMILION, exponential
from ddcompile.render.summaries import state_name

TIMES = "\N{MULTIPLICATION SIGN}"
LAMBDA = "\N{GREEK SMALL LETTER LAMDA}"
MESSAGE = -1  # the kind of an entry of an earlier step's result
MOST_UPRIGHT = 30  # nodes; a larger circuit is drawn on its side

# The kinds differ in shape and symbol as well as in colour.
LOOKS = {
    SUM: {"shape": "ellipse", "style": "filled", "color": style.BLUE, "fillcolor": style.PALE_BLUE},
    PRODUCT: {"shape": "box", "style": "filled", "color": GREY, "fillcolor": style.PALE_GREY},
    INDICATOR: {"shape": "note", "style": "filled", "color": style.GREEN, "fillcolor": style.PALE_GREEN},
    PARAMETER: {
        "shape": "box",
        "style": "filled,rounded",
        "color": style.ORANGE,
        "fillcolor": style.PALE_ORANGE,
    },
    MESSAGE: {"shape": "box", "style": "filled", "color": style.BLUE, "fillcolor": "white"},
}
SYMBOLS = {SUM: "+", PRODUCT: TIMES}


class Node(NamedTuple):
    """`logs` has ln of its value, if that is known, and then of its derivative. An indicator may have a `finding`."""

    kind: int
    lines: Sequence[Text] = ()
    logs: Sequence[float] = ()
    in_map: bool = False
    finding: str = ""

    def valued(self, logs: Sequence[float], map_logs: Sequence[float]) -> Node:
        """With its value and derivative under the evidence, and under the MAP assignment if that is known.

        The MAP sub-circuit is what still carries weight when the whole assignment is evidence.
        """
        return self._replace(logs=logs, in_map=len(map_logs) > 0 and sum(map_logs) > -math.inf)


def draw_nodes(
    solver: Solver,
    circuit: Scalar,
    around: set[int],
    depth: int,
    evidence: Evidence,
    explanation: Evidence | None,
    caption: Sequence[str],
) -> Picture:
    """With variables in `around`, only the nodes within `depth` edges of their indicators and tables are drawn.

    Values are shown if there is an `explanation`, the MAP assignment.
    """
    seeds, nodes = [], []
    for number, origin in enumerate(circuit.origins.tolist()):
        if origin < 0:
            nodes.append(Node(PARAMETER, [Text("constant", bold=True)], [circuit.log_weights[number]]))
            continue
        leaf = leaf_of(solver, origin)
        nodes.append(leaf_node(solver, *leaf, evidence))
        seeds += [number] if around.intersection(entry_of(solver, *leaf)[1]) else []
    for number, kind in enumerate(circuit.kinds[len(nodes) :], len(nodes)):
        step = circuit.step_ends.searchsorted(number, "right")
        nodes.append(sum_node(solver, solver.plan.steps[step]) if kind == SUM else Node(PRODUCT))
    if explanation is not None:
        logs = (_passes(solver, circuit, each) for each in (evidence, explanation))
        nodes = list(map(Node.valued, nodes, *logs))

    edges = [(child, node) for node, children in enumerate(circuit.operands()) for child in children]
    shown = set(nearby(edges, seeds, depth, len(nodes)) if around else range(len(nodes)))
    if len(shown) < len(nodes):
        caption = [*caption, f"{len(shown):,} of {len(nodes):,} nodes."]
    return draw_graph(
        {f"node{number}": nodes[number] for number in sorted(shown)},
        [(f"node{child}", f"node{node}") for child, node in filter(shown.issuperset, edges)],
        "BT" if len(nodes) <= MOST_UPRIGHT else "LR",
        caption,
    )


def _passes(solver: Solver, circuit: Scalar, evidence: Evidence) -> list[list[float]]:
    values = circuit.upward(np.concatenate([[], *map(evidence.indicator, solver.request.indicators)]))
    return np.column_stack([values, circuit.downward(values)]).tolist()


def draw_graph(
    nodes: Mapping[str, Node], edges: Iterable[tuple[str, str]], direction: str, caption: Sequence[str]
) -> Picture:
    """Nodes by their ids, edges from operands to their results, and a legend of the marks that are used."""
    picture = blank(rankdir=direction, nodesep="0.15", ranksep="0.4")
    for key, node in nodes.items():
        looks = LOOKS[node.kind] | {"margin": "0" if node.kind == SUM else "0.1,0.03"}
        if node.finding:
            looks |= {"color": VERMILION, "peripheries": "2"}
        if node.in_map:
            looks |= {"color": VERMILION if node.finding else INK, "penwidth": "2.5"}
        picture.card(key, _lines(node), id=key, tooltip=" ", **looks)
    for operand, result in edges:
        thick = nodes[operand].in_map and nodes[result].in_map
        picture.edge(operand, result, **({"color": INK, "penwidth": "3"} if thick else {}))

    legend = [f"+ sum, {TIMES} product, {LAMBDA} indicator; rounded boxes are parameters."]
    if any(len(node.logs) == 2 for node in nodes.values()):
        legend.append("v is a node's value, and d the root's derivative by it.")
    if any(node.in_map for node in nodes.values()):
        legend.append("Thick lines are the MAP sub-circuit.")
    if any(node.finding for node in nodes.values()):
        legend.append("Double outlines are the indicators that the evidence sets.")
    return picture.captioned(*caption, *legend, above=direction == "LR")  # Such a picture is tall.


def _lines(node: Node) -> list[Text]:
    lines = [Text(SYMBOLS[node.kind], bold=True, size=19)] if node.kind in SYMBOLS else []
    lines += node.lines
    if node.finding:
        lines.append(Text(node.finding, VERMILION, bold=True))
    if len(node.logs) < 2:
        return [*lines, *(Text(exponential(value)) for value in node.logs)]
    value, derivative = (exponential(each, 3) for each in node.logs)
    return [*lines, Text(f"v {value}   d {derivative}")]


def sum_node(solver: Solver, step: int) -> Node:
    return Node(SUM, [Text(line, bold=True) for line in wrapped("over ", eliminated_names(solver, step))])


def eliminated_names(solver: Solver, step: int) -> list[str]:
    plan = solver.plan
    return [plan.shapes.names[variable] for variable in plan.eliminated(step)]


def leaf_node(solver: Solver, leaf: int, entry: int, evidence: Evidence) -> Node:
    """An indicator, or an entry of a table."""
    table, states = entry_of(solver, leaf, entry)
    settings = [setting(solver, evidence, *each) for each in states.items()]
    if table is not None:
        lines = [Text(line, bold=True) for line in wrapped(*table_name(table, settings))]
        place = tuple(states.values())
        return Node(PARAMETER, lines, [table._replace(values=table.values[place]).logs().item()])
    (variable,) = states
    finding = "soft evidence" if variable in evidence.likelihoods else ""
    if (observed := evidence.states[variable, 0]) >= 0:
        finding = "observed" if observed == entry else "ruled out"
    return Node(INDICATOR, [Text(f"{LAMBDA} {settings[0]}", bold=True)], finding=finding)


def setting(solver: Solver, evidence: Evidence, variable: int, state: int) -> str:
    """Such as Rain=yes. A variable that lowering added, such as a grid, has only positions, which are no values."""
    domains = evidence.network.domains
    name = state_name(domains[variable][state]) if variable < len(domains) else f"(state {state})"
    return f"{solver.graph.names[variable]}={name}"


def table_name(table: TableFactor, members: list[str]) -> tuple[str, list[str], str]:
    """A table's name as an opening, a list and an ending, given words for each variable of its scope."""
    if table.child not in table.scope:
        return f"{table.source or 'table'}(", members, ")"
    place = table.scope.index(table.child)
    parents = members[:place] + members[place + 1 :]
    return f"P({members[place]}{' | ' * bool(parents)}", parents, ")"
