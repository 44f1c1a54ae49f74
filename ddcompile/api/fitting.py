"""From a network, a table and the settings to a posterior. Learning, updating and loading all come here."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ddcompile.api.order_by import parse_order
from ddcompile.compiler import planner
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import TooLargeError
from ddcompile.inference.arguments import budget
from ddcompile.learning import methods
from ddcompile.learning.esteps import estep_of_table
from ddcompile.learning.result import Learnt, Settings
from ddcompile.model.network import Network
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
        order = None if settings.order_by is None else parse_order(space, settings.order_by)
        with partitions.connect(scheduler) if scheduler else contextlib.nullcontext():
            distributed = bool(scheduler) or partitions.is_frame(table)
            data = estep_of_table(space, table, settings.counts, distributed, device, settings.method)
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
