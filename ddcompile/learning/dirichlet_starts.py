"""Where chains and climbs begin. `logs` has axes (start, component).

Random starts never fall in a narrow band, a thin tail or a sharp peak. The model's own formulas say where those
are: at the roots of the differences that they compare or magnify, which are called *edges* here.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.model.expressions import (
    COMPARISONS,
    Component,
    Expression,
    Number,
    Operation,
    components_of,
    evaluate,
)
from ddcompile.model.rows import expressions_of

GENTLE = ("+", "-", "*", "neg")  # operators that make no narrow feature out of a difference
ODDS = np.sinh(np.linspace(-7, 7, 281))  # log odds that are scanned for roots: 5% apart, and down to 1e-238
ZOOMS = 14  # each narrows a root's bracket eightfold, which ends below the offset
OFFSET = 1e-10  # a start's relative distance from its edge: comparisons keep 12 digits
EDGES_PER_START = 3  # on average, so that a corner where several meet is found too


def scattered(
    space: ParameterSpace, counts: np.ndarray, starts: int, random: np.random.Generator
) -> np.ndarray:
    """Draws given the complete families' counts. A quarter ignore the prior, and half then move to any edges."""
    logs = space.start(counts, starts, random)
    logs[3::4] = space.dirichlet(np.broadcast_to(1 + counts[: space.size], logs[3::4].shape), random)
    on_edges(space, logs[starts // 2 :], random)
    return logs


def edges(space: ParameterSpace) -> list[Expression]:
    """Expressions at whose roots a formula or a constraint may change abruptly."""
    expressions = [entry for row in space.derived.values() for entry in expressions_of(row.rule)]
    expressions += (constraint.expression for constraint in space.constraints)
    found = dict.fromkeys(edge for expression in expressions for edge in _edges(expression, False))
    return [edge for edge in found if components_of(edge)]


def _edges(expression: Expression, magnified: bool) -> Iterator[Expression]:
    match expression:
        case Operation("-", (Number(1.0), Component())):
            return
        case Operation(operator, operands):
            if operator in (*COMPARISONS, "min", "max"):
                yield from (Operation("-", pair) for pair in itertools.combinations(operands, 2))
            elif magnified and operator in ("+", "-"):
                yield expression
            for operand in operands:
                yield from _edges(operand, magnified or operator not in GENTLE)


def on_edges(space: ParameterSpace, logs: np.ndarray, random: np.random.Generator) -> None:
    """Move each start, in place, to just beside a few of the edges, on either side."""
    if not (len(logs) and (found := edges(space))):
        return
    for turn in range(2 * EDGES_PER_START - 1 if len(found) > 1 else 1):
        # Every edge has its share of the first turn, which all starts take.
        choices = np.resize(random.permutation(len(found)), len(logs))
        starts = random.permutation(len(logs))[: len(logs) // 2 if turn else None]
        for choice in np.unique(choices[: len(starts)]).tolist():
            chosen = starts[choices[: len(starts)] == choice]
            logs[chosen] = _at_root(space, found[choice], logs[chosen], random)


def _at_root(
    space: ParameterSpace, edge: Expression, logs: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Change the odds of one of the edge's components until the edge is as near zero as it gets locally."""
    positions = {name: space.position(name) for name in components_of(edge)}
    moving = int(random.choice(list(positions.values())))
    rest = np.flatnonzero((space.owners == space.owners[moving]) & (np.arange(space.size) != moving))
    if not len(rest):
        return logs
    shares = logs - np.logaddexp.reduce(logs[:, rest], axis=1, keepdims=True)

    def placed(position: int, odds: np.ndarray) -> np.ndarray:
        if position == moving:
            return -np.logaddexp(0, -odds)
        return (
            shares[:, position, None] - np.logaddexp(0, odds) if position in rest else logs[:, position, None]
        )

    def distances(odds: np.ndarray) -> np.ndarray:
        given = {name: np.exp(placed(position, odds)) for name, position in positions.items()}
        return np.nan_to_num(np.abs(evaluate(edge, {}, given)), nan=np.inf)

    scan = distances(np.tile(ODDS, (len(logs), 1)))
    dips = (scan[:, 1:-1] < scan[:, :-2]) & (scan[:, 1:-1] < scan[:, 2:])
    chosen = 1 + (dips * random.random(dips.shape)).argmax(axis=1)
    odds = ODDS[chosen, None]
    reach = np.gradient(ODDS)[chosen, None]
    for zoom in range(ZOOMS):
        lattice = odds + reach / 8**zoom * np.linspace(-1, 1, 17)
        odds = np.take_along_axis(lattice, distances(lattice).argmin(axis=1, keepdims=True), 1)
    odds += random.choice([-1, 1], odds.shape) * np.minimum(OFFSET * (1 + np.exp(odds)), 0.5)
    moved = logs.copy()
    for position in (moving, *rest.tolist()):
        moved[:, position, None] = placed(position, odds)
    return np.where(dips.any(axis=1, keepdims=True), moved, logs)
