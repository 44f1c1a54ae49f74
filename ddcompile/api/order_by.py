"""The text of `order_by=`, which says which of a hidden variable's interchangeable states comes first."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from ddcompile.api.model import Model
from ddcompile.api.names import variables_named
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import EvidenceError
from ddcompile.learning.ordering import Order
from ddcompile.learning.plug_in import network_at
from ddcompile.model.network import Network
from ddcompile.model.variables import Variable


def parse_order(space: ParameterSpace, text: str) -> Order:
    """The order that "P(Class)", "P(Y=yes | Class)" or "mean[Class]" names, or with a minus sign the reverse."""
    if indexed := re.fullmatch(r"\s*(-?)\s*(\w+)\[([^\]]+)\]\s*", str(text)):
        return _order_by_parameter(space, text.strip(), *indexed.groups())
    found = re.fullmatch(r"\s*(-?)\s*P\((?:([^=]+)=(.+)\|)?([^|=]+)\)\s*", str(text))
    if not found:
        raise EvidenceError(
            f"order_by is a probability such as 'P(Y=yes | Class)' or '-P(Class)', "
            f"or a parameter such as 'mean[Class]', not {text!r}"
        )
    minus, child, state, name = (part and part.strip(' "') for part in found.groups())
    hidden = _variable(space.declared, name)
    event = {}
    if child:
        (shown := _variable(space.declared, child)).index(state)  # A misspelling is refused before the fit.
        event = {shown.name: state}

    for variable in (hidden.name, *event):
        if needed := space.declared.requirements.get(variable):
            raise EvidenceError(
                f"{text.strip()} depends on {needed[0]}; order by a parameter instead, as in 'a[{hidden.name}]'"
            )

    def keys(means: np.ndarray) -> np.ndarray:
        held = replace(network_at(space, means), loop=None)
        circuit = Model(held).compile(targets=[hidden.name, *event], memory=space.memory)
        if event:
            chances = [circuit.given({hidden.name: label}).probability(event) for label in hidden.states]
        else:
            chances = list(circuit.given().marginal(hidden.name).probabilities)
        return np.array(chances) * (-1 if minus else 1)

    return Order(text.strip(), hidden.name, keys)


def _variable(network: Network, name: str) -> Variable:
    """A series stands for its repeating step, and may be written with the loop's index, as in Weather[t]."""
    return network.variables[variables_named(network, name)[-1]]


def _order_by_parameter(space: ParameterSpace, text: str, minus: str, stem: str, name: str) -> Order:
    hidden = _variable(space.declared, name.strip(' "'))
    positions = []
    for state in hidden.states or (hidden.name,):
        if (component := space.declared.component(f"{stem}[{state}]")) is None:
            raise EvidenceError(f"order_by needs the parameter {stem}[{state}], which the model lacks")
        positions.append(space.position(component))
    return Order(text, hidden.name, lambda means: means[positions] * (-1 if minus else 1))
