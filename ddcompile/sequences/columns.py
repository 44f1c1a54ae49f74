"""From the names that users write, such as "Rain" or "Rain[3]", to an open loop's columns and positions, and back."""

from __future__ import annotations

import re
from typing import NamedTuple

from ddcompile.errors import EvidenceError
from ddcompile.model.evidence import Evidence
from ddcompile.model.loop import Series
from ddcompile.model.network import Network
from ddcompile.model.requirements import input_message
from ddcompile.model.unrolling import flattened

_STEP = re.compile(r"(?<=[\[,])\s*(-?\d{1,18})\s*(?=[\],])")


class Place(NamedTuple):
    """`position` counts from the loop's first step. It is None for a whole series, and outside the loop."""

    column: str
    position: int | None


class LoopColumns:
    """The names of a network with an open loop. `flat` has a variable for each series, and those outside the loop."""

    def __init__(self, network: Network) -> None:
        assert network.loop is not None
        self.network = network
        self.loop = network.loop
        self.flat = flattened(network)
        self.inputs = frozenset(self.place(name).column for name in network.inputs)

    def find(self, name: object) -> Place | None:
        if (found := self.flat.matcher.find(name)) is not None:
            return Place(self.flat.names[found], None)
        text = str(name).strip()
        for match in _STEP.finditer(text):
            spelt = Series(text[: match.start()], text[match.end() :], 0).name
            found = self.flat.matcher.find(re.sub(r",\s+", ",", spelt))
            series = None if found is None else self.loop.named.get(self.flat.names[found])
            if series and int(match[1]) >= series.first:
                return Place(series.name, int(match[1]) - self.loop.first)
        return None

    def place(self, name: object) -> Place:
        if found := self.find(name):
            return found
        if found_step := self.loop.parse(str(name)):
            raise EvidenceError(f"there is no {name}: the first is {found_step[0].at(found_step[0].first)}")
        unknown = _STEP.sub("", str(name)).replace("[]", "")
        return Place(self.flat.variable(name if self.network.component(name) else unknown).name, None)

    def looped(self, column: str) -> bool:
        return column in self.loop.named

    def series(self, name: object) -> str:
        """The column of a whole series that a user named."""
        column, position = self.place(name)
        if position is not None or not self.looped(column):
            what = f"one step of the series {column}" if self.looped(column) else "outside the loop"
            raise EvidenceError(f"{name} is {what}, and a series is needed here")
        return column

    def name(self, column: str, position: int | None) -> str:
        series = self.loop.named.get(column)
        return column if series is None or position is None else series.at(self.loop.first + position)

    def positions(self, column: str, length: int) -> range:
        """Those at which a series has a variable. One outside the loop is at the first."""
        series = self.loop.named.get(column)
        return range(series.first - self.loop.first, length) if series else range(1)

    def check_input(self, place: Place, finding: Evidence) -> None:
        """Refuse a lone finding that gives an input a likelihood."""
        if place.column in self.inputs and (finding.likelihoods or finding.log_scale):
            raise EvidenceError(input_message(self.name(*place)))
