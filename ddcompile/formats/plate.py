"""GeNIe's temporal plate as an open loop, whose steps count from 0 as GeNIe's slices do.

A plate node's own definition serves slice 0. Each element of `<dynamic>` adds the parents that lie `order` slices back,
and has the definition from that slice on. Its table is over the ordinary parents, and then the temporal ones by order.
An anchor is a parent in slice 0 alone. A terminal node hangs from the last slice, and here from each in turn.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ddcompile.errors import ModelError
from ddcompile.formats.builder import unsupported
from ddcompile.formats.markup import Document
from ddcompile.formats.names import from_identifier
from ddcompile.model.loop import OpenLoop, Series

MOST_ORDER = 100  # slices back; each is held as variables of its own
_KINDS = (None, "anchor", "plate", "terminal")


class PlateVariable(NamedTuple):
    """One variable: the `node` that has its states, and the element that has its `definition`."""

    name: str
    node: Element
    definition: Element
    parents: list[str]


class Plate:
    """For the file's nodes, each with its name. Without a plate, each is one variable and there is no `loop`."""

    def __init__(self, document: Document, nodes: Mapping[Element, str]) -> None:
        self._document, self._nodes = document, nodes
        self._kinds = {name: node.get("dynamic") for node, name in nodes.items()}
        self._series = {}
        for node, name in nodes.items():
            if node.get("dynamic") not in _KINDS:
                message = (
                    f"{name} is dynamic={node.get('dynamic')!r:.40}, which is not anchor, plate or terminal"
                )
                raise ModelError(message, document.at(node))
            if node.get("dynamic") in ("plate", "terminal"):
                if node.tag == "equation":
                    raise unsupported(name, "an equation node in time slices", document.at(node))
                self._series[name] = Series(f"{name}[", "]", 0)
        self._temporal: dict[str, dict[int, Element]] = defaultdict(dict)
        for element in (element for group in document.root.findall("dynamic") for element in group):
            name = from_identifier(element.get("id", ""))
            order = element.get("order", "")
            where = document.at(element)
            if self._kinds.get(name) != "plate":
                raise ModelError(f"{name} has a temporal definition, and is no node of the plate", where)
            if not (order.isdecimal() and len(order) < 9 and 1 <= int(order) <= MOST_ORDER):
                raise ModelError(f"the order of {name} is from 1 to {MOST_ORDER}, not {order!r:.40}", where)
            if self._temporal[name].setdefault(int(order), element) is not element:
                raise ModelError(f"{name} has two definitions of order {order}", where)
        last = max((order for orders in self._temporal.values() for order in orders), default=0)
        anchored = any(self._anchors(node) for node in nodes)
        self.loop = (
            OpenLoop(tuple(self._series.values()), (), max(last, anchored * 1)) if self._series else None
        )

    def _parents(self, element: Element) -> list[str]:
        return list(map(from_identifier, self._document.content(element, "parents").split()))

    def _anchors(self, node: Element) -> list[str]:
        """The parents that it has in slice 0 alone."""
        if node.get("dynamic") != "plate":
            return []
        return [parent for parent in self._parents(node) if self._kinds.get(parent) == "anchor"]

    def instances(self) -> Iterator[PlateVariable]:
        """Those outside the loop, and then those of each step."""
        for node, name in self._nodes.items():
            if name not in self._series:
                parents = self._parents(node)
                for parent in filter(self._series.__contains__, parents):
                    message = (
                        f"{name} is outside the plate, so it must be a terminal node to depend on {parent}"
                    )
                    raise ModelError(message, self._document.at(node))
                yield PlateVariable(name, node, node, parents)
        for step in range(self.loop.last + 1) if self.loop else ():
            yield from (
                self._at(node, name, step) for node, name in self._nodes.items() if name in self._series
            )

    def _at(self, node: Element, name: str, step: int) -> PlateVariable:
        dropped = self._anchors(node) if step else []
        kept = (parent for parent in self._parents(node) if parent not in dropped)
        parents = [self._series[parent].at(step) if parent in self._series else parent for parent in kept]
        definition = node
        for order in sorted(order for order in self._temporal[name] if order <= step):
            definition = self._temporal[name][order]
            for parent in self._parents(definition):
                if self._kinds.get(parent) != "plate":
                    message = f"{parent} is a temporal parent of {name}, and is no node of the plate"
                    raise ModelError(message, self._document.at(definition))
                parents.append(self._series[parent].at(step - order))
        if dropped and definition is node:
            message = (
                f"{name} has no definition for the slices after the first, which lack the anchor {dropped[0]}"
            )
            raise ModelError(message, self._document.at(node))
        return PlateVariable(self._series[name].at(step), node, definition, parents)
