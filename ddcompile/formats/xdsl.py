"""GeNIe's XDSL. A table has the first parent slowest and the child fastest."""

from __future__ import annotations

import graphlib
import itertools
import re
from dataclasses import replace
from xml.etree.ElementTree import Element

import numpy as np

from ddcompile.errors import Location, ModelError
from ddcompile.formats.builder import Builder, NodeFamily, as_printed, floats, unsupported
from ddcompile.formats.diagrams import DiagramBuilder, as_written
from ddcompile.formats.equations import Equations, Linear
from ddcompile.formats.markup import HEADING, UNSPELLABLE, Document, escaped
from ddcompile.formats.names import default_state_names, from_identifier, identifier
from ddcompile.formats.plate import Plate, PlateVariable
from ddcompile.formats.source import FileText
from ddcompile.formats.writing import mixed_tables_of, printed_edges, printed_rows, states_of
from ddcompile.model.checks import rescale_rows
from ddcompile.model.network import Network
from ddcompile.model.variables import Variable

# XDSL lists parents before children. This property remembers any other declared order.
_ORDER = "declared_order"
# aGrUM puts the first parent fastest, against the format. This is the last release known to do so.
_LAST_REVERSED_AGRUM = (3, 3, 1)
_AGRUM = re.compile(r"aGrUM ([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})")


def parse(source: FileText) -> Network:
    document = Document(source, "smile")
    nodes = {
        node: from_identifier(node.get("id", ""))
        for group in document.root.findall("nodes")
        for node in group
    }
    plate = Plate(document, nodes)
    instances = list(plate.instances())
    remembered = document.root.findtext(f"properties/property[@id='{_ORDER}']", "").split()
    ranks = {from_identifier(text): rank for rank, text in enumerate(remembered)}
    builder = DiagramBuilder()
    places = {node: document.at(node) for node in (*nodes, *(each.definition for each in instances))}
    for name, node, definition, _ in sorted(instances, key=lambda each: ranks.get(each.name, len(ranks))):
        _check_kind(definition, name, places[definition])
        if plate.loop and node.tag in ("decision", "utility", "mau"):
            raise unsupported(name, "a decision or utility in a network with time slices", places[node])
        if node.tag == "utility":
            builder.declare_utility(name, places[node])
        elif node.tag != "mau":
            _declare(builder, name, document, node, places[node])
        if node.tag == "decision":
            builder.mark_decision(name, places[node])
    weights = _weights(document, [each for each in instances if each.node.tag == "mau"], builder)
    points = {name: document.content(node, "pointvalues").split() for name, node, _, _ in instances}
    genie = document.root.find("extensions/genie")
    agrum = None if genie is None else _AGRUM.match(genie.get("app", ""))
    for name, _, node, parents in instances:
        if agrum and len(parents) > 1:
            if tuple(map(int, agrum.groups())) > _LAST_REVERSED_AGRUM:
                raise ModelError(
                    f"the order of the table of {name} is in doubt: earlier releases than {agrum[0]} "
                    "write XDSL with the parents reversed; save the network as BIF instead",
                    places[node],
                )
            parents.reverse()
        if node.tag in ("decision", "utility", "mau"):
            if node.tag == "decision":
                builder.add_known(name, parents, places[node])
            elif node.tag == "utility":
                builder.add_utility(name, parents, document.content(node, "utilities").split(), places[node])
            continue
        family = builder.family(name, parents, places[node])
        if node.tag == "cpt":
            text = document.content(node, "probabilities")
            builder.add_printed(family, text.split(), text=text)
        elif node.tag == "equation":
            equations = Equations(name, document.content(node, "definition"), places[node])
            values = {
                each: floats(points[each], each, places[node], "point values").tolist() for each in parents
            }
            builder.add_normals(family, equations, [equations.assigned()], values)
        elif node.tag == "deterministic":
            results = document.content(node, "resultingstates").split()
            builder.add(family, _deterministic(family, builder.variables[name], results))
        else:
            strengths, parameters = (
                document.content(node, tag).split() for tag in ("strengths", "parameters")
            )
            builder.add(family, _noisy_max(family, strengths, parameters))
    return builder.diagram(replace(builder.network(document.at(document.root)), loop=plate.loop), weights)


def _weights(document: Document, sums: list[PlateVariable], builder: Builder) -> dict[str, float]:
    """Each utility's weight in the total. A <mau> is a weighted sum of others, and the childless ones add."""
    weights: dict[str, float] = {}
    earlier = set(builder.utilities)
    for name, node, _, parents in sums:
        builder.check_name(name, document.at(node))
        if node.find("weights") is None or not earlier.issuperset(parents):
            raise unsupported(
                name, "a multi-attribute utility that is no weighted sum of utilities", document.at(node)
            )
        earlier.add(name)
    for name, node, _, parents in reversed(sums):
        where = document.at(node)
        shares = floats(document.content(node, "weights").split(), name, where, "weights").tolist()
        if len(shares) != len(parents):
            raise ModelError(f"{name} has {len(shares)} weights, and needs {len(parents)}", where)
        for parent, share in zip(parents, shares, strict=True):
            weights[parent] = weights.get(parent, 0.0) + share * weights.get(name, 1.0)
    return weights


def _check_kind(node: Element, name: str, where: Location) -> None:
    if node.tag in ("noisyadder", "demorgan"):
        raise ModelError(f"{name} is a {node.tag} node; change its type to a general chance node", where)
    if node.tag not in ("cpt", "deterministic", "noisymax", "equation", "decision", "utility", "mau"):
        raise unsupported(name, f"a {node.tag} node", where)


def _declare(builder: Builder, name: str, document: Document, node: Element, where: Location) -> None:
    if node.tag == "equation":
        return builder.declare(name, None, where)
    states = [from_identifier(state.get("id", "")) for state in node.findall("state")]
    edges = document.content(node, "intervals").split()
    if not all(states):
        stand_ins = default_state_names(len(states), edges or document.content(node, "pointvalues").split())
        states = [state or stand_in for state, stand_in in zip(states, stand_ins, strict=True)]
    builder.declare(name, states, where, floats(edges, name, where, "intervals").tolist() if edges else None)


def _deterministic(family: NodeFamily, child: Variable, results: list[str]) -> np.ndarray:
    height = family.size // family.shape[-1]
    if len(results) != height:
        raise ModelError(
            f"{child.name} has {len(results)} resulting states, and needs {height}", family.where
        )
    try:
        chosen = [child.matcher.exact[from_identifier(result)] for result in results]
    except KeyError as error:
        raise ModelError(child.lacks(error.args[0]), family.where) from None
    return np.equal.outer(chosen, np.arange(family.shape[-1])).astype(float)


def _noisy_max(family: NodeFamily, strengths: list[str], parameters: list[str]) -> np.ndarray:
    """Each parent and the leak draw a state of the child, which takes the earliest of them.

    `parameters` has a row for each state of each parent, in the order of `strengths`, and then the leak's.
    """
    child, parents, (*sizes, width), _, where = family
    needed = (sum(sizes) + 1) * width
    if len(parameters) != needed:
        raise ModelError(f"{child} has {len(parameters)} noisy-MAX parameters, and needs {needed}", where)
    given = floats(parameters, child, where).reshape(-1, width)
    rows = rescale_rows(
        given,
        lambda row: (
            f"row {row + 1} of the noisy-MAX parameters of {child}",
            as_printed(parameters[row * width : (row + 1) * width], given[row]),
            where,
        ),
    )
    strengths = strengths or [str(state) for size in sizes for state in range(size)]
    table = rows[-1]
    for parent, size, end in zip(parents, sizes, itertools.accumulate(sizes), strict=True):
        order = strengths[end - size : end]
        if len(strengths) != sum(sizes) or set(order) != set(map(str, range(size))):
            raise ModelError(f"the strengths of {child} must list each state of {parent} once", where)
        draws = rows[end - size : end][np.argsort(list(map(int, order)))]
        table = table[..., None, :]
        # Sums of products, with no subtraction, keep the digits of a tiny leak.
        table = table * (draws + _later(draws)) + draws * _later(table)
    return table


def _later(rows: np.ndarray) -> np.ndarray:
    """For each state, the total probability of the states after it."""
    later = np.zeros_like(rows)
    later[..., :-1] = np.cumsum(rows[..., :0:-1], axis=-1)[..., ::-1]
    return later


def render(network: Network) -> str:
    network, known, utilities = as_written(network, "XDSL")
    parents_of = {name: network.parents(name) for name in network.names} | dict(known)
    tables, normals = mixed_tables_of(network, "XDSL")
    states = states_of(network, "XDSL", UNSPELLABLE)
    ids = {name: identifier(name) for name in network.names}
    lines = [HEADING, f'<smile version="1.0" id="{identifier(network.name)}">']
    order = list(network.names)
    ranks = {name: rank for rank, name in enumerate(order)}
    if any(ranks[parent] > ranks[name] for name in order for parent in parents_of[name]):
        order = list(graphlib.TopologicalSorter(parents_of).static_order())
        lines.append(
            f'  <properties><property id="{_ORDER}">{" ".join(ids.values())}</property></properties>'
        )
    lines.append("  <nodes>")
    for name in order:
        if name in normals:
            lines += _equation(network, name, normals[name])
            continue
        tag = "decision" if name in known else "cpt"
        lines.append(f'    <{tag} id="{ids[name]}">')
        lines += (f'      <state id="{identifier(state)}" />' for state in states[name])
        if edges := printed_edges(network.variables[name], "inf"):
            lines.append(f"      <intervals>{edges}</intervals>")
        if parents := parents_of[name]:
            lines.append(f"      <parents>{' '.join(map(ids.__getitem__, parents))}</parents>")
        if name not in known:
            lines.append(f"      <probabilities>{' '.join(printed_rows(tables[name]))}</probabilities>")
        lines.append(f"    </{tag}>")
    for utility in utilities:
        order.append(utility.name)
        parents_of[utility.name] = utility.scope
        lines.append(f'    <utility id="{identifier(utility.name)}">')
        if utility.scope:
            lines.append(f"      <parents>{' '.join(map(identifier, utility.scope))}</parents>")
        lines += (f"      <utilities>{' '.join(printed_rows(utility.numbers))}</utilities>", "    </utility>")
    title = identifier(network.name)
    lines += ("  </nodes>", "  <extensions>", f'    <genie version="1.0" app="ddcompile" name="{title}">')
    lines += _drawing(order, parents_of)
    return "\n".join([*lines, "    </genie>", "  </extensions>", "</smile>", ""])


def _equation(network: Network, name: str, rows: list[Linear]) -> list[str]:
    texts = [f"Normal({row.mean_text()}, {row.std!r})" if row.std else row.mean_text() for row in rows]
    for parent in reversed(network.normals[name].discrete):
        size = network.variables[parent].size
        texts = [
            f"Choose({identifier(parent)}, {', '.join(texts[i : i + size])})"
            for i in range(0, len(texts), size)
        ]
    parents = " ".join(map(identifier, network.parents(name)))
    return [
        f'    <equation id="{identifier(name)}">',
        *[f"      <parents>{parents}</parents>"] * bool(parents),
        f"      <definition>{identifier(name)}={texts[0]}</definition>",
        "    </equation>",
    ]


def _drawing(order: list[str], parents: dict[str, tuple[str, ...]]) -> list[str]:
    """GeNIe draws a node only where it is told to: put each one a level below its lowest parent."""
    levels: dict[str, int] = {}
    filled: dict[int, int] = {}
    lines = []
    for name in order:
        level = levels[name] = 1 + max(map(levels.__getitem__, parents[name]), default=-1)
        column = filled[level] = filled.get(level, -1) + 1
        left, top = 20 + 130 * column, 20 + 90 * level
        lines.append(
            f'      <node id="{identifier(name)}"><name>{escaped(name)}</name><interior color="e5f6f7" />'
            '<outline color="000080" /><font color="000000" name="Arial" size="8" />'
            f"<position>{left} {top} {left + 100} {top + 40}</position></node>"
        )
    return lines
