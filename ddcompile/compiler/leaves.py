"""Laying a request's fixed tables out as nodes, and deciding whether their products need scaling or logarithms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ddcompile.compiler.factors import TableFactor
from ddcompile.engine.program import FLOOR, LOGARITHMS, NOTES, SCALED, TINIEST, ZERO
from ddcompile.engine.workspaces import Leaves


def lay_out(
    tables: Sequence[TableFactor],
    first: int,
    nodes: np.ndarray,
    tensors: int,
    log_states: float,
    log_scale: float,
) -> Leaves:
    """`tables` are the leaves from number `first` on, and leaf i starts at `nodes[i]`.

    `log_states` is ln of the number of joint states, which bounds how far sums can grow.
    """
    linear, exact, log_floors = np.ones(nodes[-1]), None, np.zeros(0)
    linear[ZERO] = 0.0
    if tables:
        bounds = nodes[first : first + len(tables) + 1]
        body, starts, sizes = linear[bounds[0] : bounds[-1]], bounds[:-1] - bounds[0], np.diff(bounds)
        np.concatenate([table.values for table in tables], axis=None, out=body)
        highs = np.maximum.reduceat(body, starts)
        logarithmic = np.array([table.logarithmic for table in tables])
        scaled = logarithmic | (highs > 1) | ((highs > 0) & (highs < FLOOR))
        if scaled.any():
            plain = np.repeat(~logarithmic, sizes)
            exact = np.zeros(len(linear))
            exact[ZERO], logs = -math.inf, exact[bounds[0] : bounds[-1]]
            np.copyto(logs, body)
            with np.errstate(divide="ignore"):
                np.log(body, out=logs, where=plain)
            tops = np.maximum.reduceat(logs, starts)
            tops[~scaled | (tops == -math.inf)] = 0
            logs -= np.repeat(tops, sizes)
            log_scale += math.fsum(tops.tolist())
            np.divide(body, np.repeat(np.where(scaled, highs, 1), sizes), out=body, where=plain)
            np.exp(logs, out=body, where=~plain)
        lows = np.minimum.reduceat(np.where(body > 0, body, 1.0), starts)
        linear[NOTES + 2 * first : NOTES + 2 * (first + len(tables)) : 2] = lows
        log_floors = (
            np.log(lows)
            if exact is None
            else np.minimum.reduceat(np.where(logs > -math.inf, logs, 0), starts)
        )

    tasks: tuple[int, ...] = (SCALED, LOGARITHMS)
    if log_floors.min(initial=0) < math.log(TINIEST):
        tasks = (LOGARITHMS,)
    elif log_floors.sum() - log_states > math.log(TINIEST):
        tasks = (0, LOGARITHMS)  # No product of entries can leave the range of floats.
    return Leaves(linear, exact, log_scale, tensors, tasks)
