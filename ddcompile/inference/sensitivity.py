"""How an event's posterior probability moves with each CPT entry, from two downward passes.

A weight is linear in an entry whose row gives way in proportion, so the probability is a ratio of two lines in it: its
*sensitivity function* (Chan and Darwiche, "When Do Numbers Really Matter?").
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import TableFactor
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.events import event_probabilities
from ddcompile.lowering.noisy_or import link_names, triggered
from ddcompile.lowering.query import Query
from ddcompile.model.expressions import Expression, components_of, variables_of
from ddcompile.model.statements import NoisyOr, Table, entry_name

ROUNDING = 1e-12  # the relative size below which a difference of two of the passes' numbers is noise


class SensitivityFunctions(NamedTuple):
    """The event's probability `holds`, and its complement's `fails`, as each of the named entries leaves its value.

    `rises` has axes (event or complement, entry): the derivative of its weight, over the weight of the evidence.
    `intercepts` has those weights with the entry at zero, which subtracting a rise would lose to rounding.
    `mirrored` marks the greater entry of a row of two, which tells nothing that the other does not.
    """

    holds: float
    fails: float
    names: list[str]
    values: np.ndarray
    rises: np.ndarray
    intercepts: np.ndarray
    mirrored: np.ndarray

    @property
    def slopes(self) -> np.ndarray:
        return self.rises[0] * self.fails - self.rises[1] * self.holds + 0.0

    def at(self, values: np.ndarray | float) -> np.ndarray:
        """The probability with each entry alone at this value, or NaN where that makes the evidence impossible."""
        weights = self.intercepts + self.rises * values
        weights[weights < ROUNDING * abs(self.intercepts)] = 0
        total = weights.sum(axis=0)
        return weights[0] / np.where(total > 0, total, np.nan)

    def reaching(self, target: float) -> np.ndarray:
        """The value at which each entry alone gives this probability, or NaN if it has none."""
        gap = target * self.fails - (1 - target) * self.holds
        if abs(gap) <= ROUNDING * min(self.holds, self.fails):
            return self.values
        with np.errstate(all="ignore"):
            odds = np.array([1 - target, -target])
            values = -(odds @ self.intercepts) / (odds @ self.rises) + 0.0
            inside = values.clip(0, 1)
            # An entry that only scales the evidence seems to reach anything, where it makes that impossible.
            reached = (abs(values - inside) <= ROUNDING) & np.isclose(self.at(inside), target, 1e-6, 0)
        return np.where(reached, inside, np.nan)


def at_means(conditioned: Conditioned, test: Expression) -> bool:
    """Whether the answer depends on the uncertain rows only through their means."""
    compiled = conditioned.compiled
    return not (compiled.coupled or compiled.draws or components_of(test))


def curves(conditioned: Conditioned, test: Expression, uncertain: bool = False) -> SensitivityFunctions:
    """The sensitivity function of each fixed CPT entry, each mean of a free row, and a noisy-OR's fixed numbers.

    With `uncertain`, the circuit is at one point, and they are just for the rows that have a Dirichlet of their own.
    """
    compiled, evidence = conditioned.compiled, conditioned.evidence
    core = compiled.core
    program = conditioned.program(Query(expressions=(test,)))
    lowered = program.lowered
    ((question, holds),) = lowered.summands[0]
    holds = np.nan_to_num(holds)
    relevant = core.relevant(
        [*(core.names[v] for v in (*evidence.known, *evidence.likelihoods)), *variables_of(test)]
    )
    # A measurement's table holds densities, which are no row of probabilities.
    rows_of = {n for n, s in core.conditionals.items() if isinstance(s, Table) and s.log_likelihood is None}
    tables = {
        name: np.exp(leaf.values) if leaf.logarithmic else leaf.values
        for name, factor in lowered.tables.items()
        if name in rows_of and isinstance(leaf := lowered.graph.factors[factor], TableFactor)
    }
    factors = {name: lowered.tables[name] for name in tables if name in relevant}
    program = program.reporting(inputs=(*factors.values(), question), watched=tuple(factors.values()))

    def derivatives(allowed: np.ndarray) -> tuple[float, np.ndarray]:
        return program.derivatives(np.concatenate([*map(tables.__getitem__, factors), allowed], axis=None))

    passes = derivatives(holds), derivatives(1 - holds)
    logs, gradients = [log for log, _ in passes], [gradient for _, gradient in passes]
    chances = event_probabilities(*logs)
    if min(logs) > -math.inf:
        rises = [chance * gradient for chance, gradient in zip(chances, gradients, strict=True)]
    else:  # An impossible side has no derivative of its logarithm, but it has what the other lacks of the whole.
        sure = gradients[logs.index(max(logs))]
        lacking = derivatives(np.ones_like(holds))[1] - sure
        rises = [sure if log > -math.inf else lacking for log in logs]

    lines = {}  # by CPT, with axes (value, each side's rise or each side's intercept, *parents, child)
    pieces = dict(zip(factors, zip(*map(program.solver.split, rises), strict=True), strict=True))
    for name, table in tables.items():
        by_draw = lowered.draw in lowered.graph.factors[lowered.tables[name]].scope
        lines[name] = _unmoved(table[0] if by_draw else table, chances)
        for side, gradient in enumerate(pieces.get(name, ()) if table.shape[-1] > 1 else ()):
            shape = len(table) if by_draw else 1, -1, table.shape[-1]
            moves = _in_proportion(table.reshape(shape), gradient.reshape(shape))
            lines[name][1 + side :: 2] = moves.reshape(2, *lines[name].shape[1:])

    names: list[str] = []
    columns, mirrored = [np.empty((5, 0))], [np.empty(0, bool)]
    every = at_means(conditioned, test)
    for some, numbers in _entries(conditioned, rows_of, lines, chances, uncertain, every):
        names += some
        columns.append(numbers.reshape(5, -1))
        greater = numbers[0].argmax(axis=-1)[:, None] == np.arange(numbers.shape[-1])
        mirrored.append(greater.ravel() & (numbers.shape[-1] == 2))
    found = np.concatenate(columns, axis=1)
    return SensitivityFunctions(*chances, names, found[0], found[1:3], found[3:], np.concatenate(mirrored))


def _entries(
    conditioned: Conditioned,
    rows_of: set[str],
    lines: dict[str, np.ndarray],
    chances: Sequence[float],
    uncertain: bool,
    every: bool,
) -> Iterator[tuple[list[str], np.ndarray]]:
    """The declared entries' names, and their `lines` with axes (line, row, state)."""
    network, core = conditioned.compiled.network, conditioned.compiled.core
    for child, statement in network.conditionals.items():
        states = core.variables[child].states
        if isinstance(statement, Table) and child in rows_of:
            # A coupled circuit has no table for a barren variable.
            barren = _unmoved(statement.numbers, chances)
            rows = lines.get(child, barren).reshape(5, -1, len(states))
            given = list(itertools.product(*(core.variables[parent].states for parent in statement.parents)))
            if uncertain:
                block = network.parameters.split(statement)[0]
                kept = block.positions.tolist() if block else []
            else:
                kept = [row for row in range(len(given)) if every or row not in statement.uncertain]
            names = [entry_name(child, s, statement.parents, given[row]) for row in kept for s in states]
            yield names, rows[:, kept]
        elif isinstance(statement, NoisyOr) and not uncertain:
            causes = ("no cause", *(f"{parent} alone" for parent in statement.parents))
            for link, name in enumerate(link_names(network, statement)):
                if isinstance(step := core.conditionals[name], Table) and not step.uncertain:
                    entry = triggered(statement, link)
                    line = [each[entry] for each in lines.get(name, _unmoved(step.numbers, chances))]
                    label = f"P({child}={states[statement.present[0]]} | {causes[link]})"
                    yield [label], np.reshape(line, (5, 1, 1))


def _unmoved(table: np.ndarray, chances: Sequence[float]) -> np.ndarray:
    """The lines of a CPT that the answer does not depend on."""
    return np.stack(np.broadcast_arrays(table, 0.0, 0.0, *chances))


def _in_proportion(table: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Each entry's rise and intercept when the rest of its row gives way in proportion, or evenly if it is all zero.

    The arguments have axes (draw, row, state), and a row moves at every draw at once.
    """
    masses, rest = table * gradient, _others(table)
    evenly = _others(gradient) / (table.shape[-1] - 1)
    neighbours = np.divide(_others(masses), rest, out=evenly, where=rest > 0)
    other_rows = _others(masses.sum(axis=-1))[..., None]
    return np.stack([gradient - neighbours, other_rows + neighbours]).sum(axis=1)


def _others(rows: np.ndarray) -> np.ndarray:
    """The sum of each entry's neighbours in its row, without the cancellation of subtracting it from the total."""
    sums = np.zeros(rows.shape)
    sums[..., 1:] = rows[..., :-1].cumsum(axis=-1)
    sums[..., :-1] += rows[..., :0:-1].cumsum(axis=-1)[..., ::-1]
    return sums
