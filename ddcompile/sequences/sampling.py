"""Sampling an open loop, from its prior or its posterior.

Discrete paths come from the slices, by forward filtering and backward sampling. The other columns are then drawn from
their CPTs, at all the steps at once where none of them is read by a later step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddcompile.inference.forward import Columns, draw_forward
from ddcompile.inference.rows import Rows
from ddcompile.lowering.draws import Draws, Values
from ddcompile.model.loop import OUTSIDE, Lagged
from ddcompile.model.network import reachable
from ddcompile.model.statements import Table
from ddcompile.sequences.chain import Chain
from ddcompile.sequences.slicer import Point, draws_at
from ddcompile.sequences.slices import SAMPLE
from ddcompile.sequences.template import Family, Template

MOST_ROUNDS = 256  # steps of a case that are drawn one by one, at a tenth of a millisecond each


class _Cells(NamedTuple):
    """The columns `found` so far, by position or outside the loop by case. `owners` has each position's case."""

    template: Template
    found: Columns
    owners: np.ndarray

    def lines(self, key: Lagged, positions: np.ndarray) -> np.ndarray:
        return self.owners[positions] if key.lag == OUTSIDE else positions - key.lag

    def read(self, keys: Iterable[Lagged], phase: int, positions: np.ndarray) -> Columns:
        """Under the names of the core."""
        return {self.template.name(k, phase): self.found[k.column][self.lines(k, positions)] for k in keys}

    def draw(
        self,
        families: Sequence[Family],
        phase: int,
        positions: np.ndarray,
        values: Values,
        random: np.random.Generator,
    ) -> None:
        """Fill in their children at some positions of one phase, at these values of the parameters."""
        parents = {key for family in families for key in family.parents} - {each.child for each in families}
        conditionals = {family.name: family.statement for family in families if family.statement}
        part = replace(self.template.core, conditionals=conditionals)
        drawn = draw_forward(part, self.read(parents, phase, positions), len(positions), values, random)
        for family in families:
            if family.name in drawn:
                self.found[family.child.column][self.lines(family.child, positions)] = drawn[family.name]


def draw_steps(chain: Chain, wanted: Collection[str], draw: Draws, random: np.random.Generator) -> Columns:
    """New values of these columns, by position or outside the loop by case. The cases give nothing but inputs.

    Only the columns that later steps read are drawn a step at a time, by the slice's program if the cases are long.
    """
    template, readings = chain.template, chain.readings
    relevant = template.relevant(wanted)
    found = {name: readings.values.get(name, states) for name, states in readings.states.items()}
    families = (family for family in template.every_family() if family.child.column in relevant)
    linked = template.relevant(key.column for family in families for key in family.parents if key.lag > 0)
    linked -= template.inputs
    long = readings.lengths.max(initial=0) > MOST_ROUNDS
    traced = [
        column
        for column in template.flat.names
        if column in (linked if long else template.relevant(())) - template.inputs
        if not template.relevant([column]) & (template.measured - template.inputs)
    ]
    if traced:
        tables = chain.tables(draw.point(0), traced)
        paths = chain.paths(SAMPLE, traced, tables, key=int(random.integers(2**62)))[1]
        for column, states in zip(traced, paths, strict=True):
            found[column] = np.where(readings.undefined(column), -1, states[0])
    needed = reachable(wanted, lambda column: () if column in found else template.parents[column])
    needed -= found.keys()
    for key in {family.child._replace(lag=min(family.child.lag, 0)) for family in template.every_family()}:
        if key.column in needed:
            size = len(readings.starts) if key.lag == OUTSIDE else readings.size
            found[key.column] = np.full(size, np.nan if key.column in template.measured else -1)
    cells = _Cells(template, found, readings.steps.owners)
    for columns, singly in ((needed & linked, True), (needed - linked, False)):
        for phase, positions in _rounds(chain, singly) if columns else ():
            some = [
                each for each in template.families[phase] if each.child.column in columns and each.statement
            ]
            cells.draw(some, phase, positions, draw.values, random)
    return {column: found[column] for column in wanted}


def _rounds(chain: Chain, singly: bool) -> Iterator[tuple[int, np.ndarray]]:
    """Phases, with positions that are drawn together."""
    readings, last = chain.readings, chain.template.phases - 1
    going = np.arange(len(readings.starts))
    for age in range(readings.lengths.max(initial=0) if singly else last):
        going = going[readings.lengths[going] > age]
        yield min(age, last), readings.starts[going] + age
    if not singly:
        yield last, np.flatnonzero(readings.steps.ages >= last)


def draw_posterior(chain: Chain, point: Point | None, copies: int, random: np.random.Generator) -> Columns:
    """Every column's states or values for a lone case, with axes (copy, position), and -1 or NaN for none.

    No measurement that is missing may have children, unless it is integrated out within its step.
    """
    template, readings, draws = chain.template, chain.readings, draws_at(point)
    undefined = {name: readings.undefined(name) for name in template.flat.names}
    discrete = [name for name in undefined if name not in template.measured]
    tables = chain.tables(point, discrete)
    paths = chain.paths(SAMPLE, discrete, tables, max(copies, 1), int(random.integers(2**62)))[1]
    # The copies lie end to end, as further cases would.
    found = {name: each[:copies].ravel() for name, each in zip(discrete, paths, strict=True)}
    for name, lacking in undefined.items():
        if name in template.measured:
            found[name] = np.tile(readings.values.get(name, np.full(len(lacking), np.nan)), copies)
        found[name].reshape(copies, len(lacking))[:, lacking] = np.nan if name in template.measured else -1
    for (column, _), name in template.names.items():
        if series := template.aliases.get(column):
            narrow = template.core.variables[name].matcher.exact
            states = [narrow.get(state, -1) for state in template.flat.variables[series].states]
            found[column] = np.array([*states, -1])[found[series]]
    if not template.measured <= template.inputs:
        cells = _Cells(template, found, np.arange(copies).repeat(readings.size))
        for phase, ages in _rounds(chain, singly=False):
            positions = (readings.size * np.arange(copies)[:, None] + ages).ravel()
            _draw_measured(chain, cells, phase, positions, draws, random)
    return {name: found[name].reshape(copies, len(lacking)) for name, lacking in undefined.items()}


def _draw_measured(
    chain: Chain,
    cells: _Cells,
    phase: int,
    positions: np.ndarray,
    draws: Draws | None,
    random: np.random.Generator,
) -> None:
    """Those that are missing: first each group of hidden normals from its posterior, then the rest from their CPTs."""
    template, groups = chain.template, chain.groups(phase, draws)
    for carrier, group in groups.carriers.items():
        family = groups.family(carrier)
        read = cells.read((*family.parents, family.child), phase, positions)
        states = np.array([read[name] for name in group.discrete], int)
        rows = Rows(group.discrete, states.reshape(len(group.discrete), len(positions)), read)
        for name, values in groups.drawn(group, rows, random).items():
            key = template.key(name, phase)
            lines = cells.lines(key, positions)
            lacking = chain.readings.undefined(key.column)
            cells.found[key.column][lines] = np.where(lacking[lines % len(lacking)], np.nan, values)
    for family in template.families[phase]:
        if family.child.column in template.measured and isinstance(family.statement, Table):
            missing = np.isnan(cells.found[family.child.column][cells.lines(family.child, positions)])
            cells.draw([family], phase, positions[missing], draws.values if draws else {}, random)
