"""The distribution of a measured variable at one step."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ddcompile.inference.predictive import MixtureTerms, Predictive, mixture_terms
from ddcompile.inference.results import Marginal
from ddcompile.inference.row_tables import RowTables
from ddcompile.inference.rows import Rows
from ddcompile.model.dependences import parameters_used
from ddcompile.model.statements import Table
from ddcompile.model.unrolling import shift
from ddcompile.model.variables import Variable
from ddcompile.sequences.groups import StepGroups


def certain(name: str, value: float) -> Marginal:
    """Of a measurement that is given."""
    return Marginal(Variable(name, (value,)), np.ones(1))


def gaussians(name: str, means: np.ndarray, stds: np.ndarray, weights: np.ndarray, exact: bool) -> Predictive:
    """A mixture with a component for each draw."""
    kept = weights > 0
    return Predictive(
        Variable(name, ()), [MixtureTerms("normal", (means[kept], stds[kept]), weights[kept])], exact
    )


def predictive(
    groups: StepGroups, tables: RowTables, table: Table, row: Rows, weights: np.ndarray, name: str, later: int
) -> Predictive:
    """A mixture of a CPT's rows or of its group's posteriors. `weights` has axes (draw, state of the free parents).

    The step is so much `later` than the CPT's own, and the components name their parents accordingly.
    """
    if not groups.plain(table.child):
        return groups.predictive(table.child, row, weights, name, later)
    core, draws, rename = tables.network, tables.draws, shift(groups.template.loop, later)
    positions = tables.configurations(table, row)[:, 0]
    used = parameters_used(core, table) if draws else ()
    drawn = {each: draws.values[each].repeat(len(positions), axis=0) for each in used}  # type: ignore[union-attr]
    values = {each: numbers.item() for each, numbers in row.values.items() if each != table.child}
    terms = mixture_terms(core, table, np.tile(positions, len(weights)), weights.ravel(), drawn, values)
    named = [
        each._replace(states={replace(v, name=rename(v.name)): at for v, at in each.states.items()})
        for each in terms
    ]
    return Predictive(replace(core.variables[table.child], name=name), named, draws is None)
