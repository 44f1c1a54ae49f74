"""What a name stands for, where a user may name more than one variable or parameter with it."""

from __future__ import annotations

import re

from ddcompile.errors import EvidenceError
from ddcompile.model.dependences import parameters_used
from ddcompile.model.network import Network
from ddcompile.model.variables import Matcher


def variables_named(network: Network, name: str, wanted: str = "variable") -> list[str]:
    """The one variable or, for a series such as Weather or Weather[t], its first steps, of which the last repeats."""
    if (loop := network.loop) and network.matcher.find(name) is None:
        stem = re.sub(r"\[[^\W\d]\w*\]$", "", str(name))
        if (position := Matcher(loop.named).find(stem)) is not None:
            series = loop.series[position]
            return [series.at(step) for step in range(series.first, loop.last + 1)]
    return [network.names[network.position(name, wanted)]]


def parameters_named(network: Network, name: str) -> list[str]:
    """The one parameter or component, or the parameters of a CPT, which is named as Wet or as P(Wet | Rain)."""
    if network.names_parameter(name):
        return [name]
    children = variables_named(network, _child_of_heading(network, name) or name, "parameter or variable")
    conditionals = (network.conditionals[child] for child in children if child in network.conditionals)
    if not (used := [parameter for each in conditionals for parameter in parameters_used(network, each)]):
        raise EvidenceError(f"the distribution of {children[-1]} has no parameters")
    return used


def _child_of_heading(network: Network, name: str) -> str | None:
    """Wet for P(Wet | Rain, Sprinkler), if those are its parents in any order."""
    heading = re.fullmatch(r"P\((.+?)(?:\|(.+))?\)", str(name).strip())
    if not heading or (child := network.matcher.find(heading[1])) is None:
        return None
    given = re.split(r",(?![^\[]*\])", heading[2]) if heading[2] else []  # An index may have a comma.
    parents = network.positions(network.parents(network.names[child]))
    return network.names[child] if set(map(network.matcher.find, given)) == set(parents) else None
