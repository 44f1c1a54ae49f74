"""A network's circuit, evaluated at each of many posterior draws of its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.data.space import ParameterSpace
from ddcompile.inference.averages import ENOUGH_DRAWS
from ddcompile.inference.row_program import BlockPosterior, RowProgram, affordable_draws
from ddcompile.inference.rows import Rows
from ddcompile.learning.result import BYTES_PER_DRAWN, Result
from ddcompile.lowering.draws import Draws
from ddcompile.model.network import Network
from ddcompile.numerics import TINY


def as_draws(space: ParameterSpace, values: np.ndarray, converged: bool = True) -> Draws:
    """Values with axes (draw, component), by parameter. A probability that has underflowed stays positive."""
    positive = values.clip(np.where(space.simplex, TINY, -np.inf))
    return Draws(space.network.parameters.views(positive), converged)


def posterior_draws(result: Result, count: int, random: np.random.Generator) -> Draws:
    """So many, or as many as the budget holds. EM has only its point, which is that of `fit.model`."""
    space = result.space
    if result.method == "em":
        return as_draws(space, result.means()[None], result.converged)
    held = min(count, max(int(space.memory / BYTES_PER_DRAWN / space.size), 1))
    return as_draws(space, result.draws(held, random), result.converged and held >= min(count, ENOUGH_DRAWS))


def at_each_draw(
    network: Network,
    draws: Draws,
    rows: Rows,
    scopes: Sequence[tuple[str, ...]],
    memory: float,
    device: str = "cpu",
) -> Iterator[tuple[slice, BlockPosterior]]:
    """Blocks of draws, each with the answers for a block of rows at each of them."""
    step, order = affordable_draws(network, draws, rows, scopes, memory), tuple[str, ...]()
    for start in range(0, len(draws), step):
        span = slice(start, start + step)
        program = RowProgram(network, draws[span], rows, scopes, Cache(memory), order, apart=True)
        order = program.solver.plan.names
        yield from ((span, block) for block in program.blocks(device))
