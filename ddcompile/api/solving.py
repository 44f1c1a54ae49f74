"""From a network, a table and the settings to a posterior. Learning, updating and loading all come here."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from typing import Any

import numpy as np

from ddcompile.api.model import Model
from ddcompile.api.names import variables_named
from ddcompile.compiler import planner
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import EvidenceError, TooLargeError
from ddcompile.inference.arguments import budget
from ddcompile.learning import methods
from ddcompile.learning.ordering import Order
from ddcompile.learning.plug_in import plugged_in
from ddcompile.learning.result import Learnt, Settings
from ddcompile.model.network import Network
from ddcompile.model.variables import Variable
from ddcompile.tables import partitions


def learnt_from(
    network: Network,
    table: Any,
    settings: Settings,
    random: np.random.Generator,
    device: str = "cpu",
    scheduler: str | None = None,
) -> Learnt:
    """The table may also be None, or `Cases` that were read before."""
    try:
        space = ParameterSpace(network, budget(settings.memory), settings.selection)
        order = None if settings.order_by is None else _order(space, settings.order_by)
        with partitions.connect(scheduler) if scheduler else contextlib.nullcontext():
            spread = bool(scheduler) or partitions.is_frame(table)
            data = methods.gather(space, table, settings.counts, spread, device, settings.method)
            result = methods.solve(data, settings.method, random, settings.effort, order)
            cases = data.cases
    except TooLargeError as error:
        if error.advice != planner.ADVICE:  # That names arguments of `compile`.
            raise
        method = "em" if network.loop else "bp"
        raise error.reworded(advice=f"Raise the budget with memory=..., or use method={method!r}.") from None
    return Learnt(
        result, cases, int(random.integers(2**62)), device, settings, data.statistics.cases, data.usage
    )


def model_at(space: ParameterSpace, values: np.ndarray) -> Model:
    return Model(plugged_in(space.declared, space.network.parameters.views(values)))


def _variable(network: Network, name: str) -> Variable:
    """A series stands for its repeating step, and may be written with the loop's index, as in Weather[t]."""
    return network.variables[variables_named(network, name)[-1]]


def _order(space: ParameterSpace, text: str) -> Order:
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
        held = replace(model_at(space, means).network, loop=None)
        circuit = Model(held).compile(targets=[hidden.name, *event], memory=space.memory)
        if event:
            chances = [circuit.given({hidden.name: label}).probability(event) for label in hidden.states]
        else:
            chances = list(circuit.given().marginal(hidden.name).probabilities)
        return np.array(chances) * (-1 if minus else 1)

    return Order(text.strip(), hidden.name, keys)


def _order_by_parameter(space: ParameterSpace, text: str, minus: str, stem: str, name: str) -> Order:
    hidden = _variable(space.declared, name.strip(' "'))
    positions = []
    for state in hidden.states or (hidden.name,):
        if (component := space.declared.component(f"{stem}[{state}]")) is None:
            raise EvidenceError(f"order_by needs the parameter {stem}[{state}], which the model lacks")
        positions.append(space.position(component))
    return Order(text, hidden.name, lambda means: means[positions] * (-1 if minus else 1))
