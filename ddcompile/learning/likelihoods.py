"""The pointwise log likelihood: that of each case at each draw of the parameters, as LOO and WAIC need it."""

from __future__ import annotations

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.data.space import ParameterSpace
from ddcompile.inference.compiled import core_of
from ddcompile.inference.rows import Rows
from ddcompile.learning.at_draws import as_draws, at_each_draw
from ddcompile.model.cases import Cases
from ddcompile.model.cuts import discretised
from ddcompile.model.edits import with_test
from ddcompile.model.expressions import Expression
from ddcompile.model.network import Network


def as_recorded(space: ParameterSpace, rows: Rows) -> tuple[Network, Rows]:
    """The core of the network, and the rows with all that is known of them: that they passed any test for selection."""
    if space.selection is None:
        return core_of(space.declared), rows
    return _passing(space.declared, space.selection, rows)


def _passing(network: Network, test: Expression, rows: Rows) -> tuple[Network, Rows]:
    network, name = with_test(network, test, "the test for selection")
    states = np.vstack([rows.states, np.ones(rows.size, np.int32)])
    return core_of(network), rows._replace(columns=(*rows.columns, name), states=states)


def log_likelihoods(space: ParameterSpace, cases: Cases, draws: np.ndarray) -> np.ndarray:
    """ln P(one case | draw), with axes (draw, group), for `draws` with axes (draw, component).

    Hidden values are summed out. It is given the case's inputs, and that it passed any test for selection.
    """
    if not (len(draws) and len(cases.counts)):
        return np.zeros((len(draws), len(cases.counts)))
    rows, drawn = Rows(cases.columns, cases.evidence_states, cases.values, cases.rows), as_draws(space, draws)
    if cases.steps is not None:
        from ddcompile.sequences.averages import points_of
        from ddcompile.sequences.kalman import chain_for
        from ddcompile.sequences.slicer import Slicer

        chain = chain_for(Slicer(space.declared, Cache(space.memory)), cases)
        return np.array([chain.log_likelihood(chain.tables(point)) for point in points_of(drawn)])

    def of(network: Network, rows: Rows) -> np.ndarray:
        found = np.empty((len(drawn), rows.size))
        for span, block in at_each_draw(network, drawn, rows, (), space.memory):
            found[span, block.span] = block.draws
        return found

    logs = of(*as_recorded(space, rows))
    if space.selection is not None:
        network, test = discretised(space.declared, space.selection, {})
        inputs, groups = rows.only(set(network.inputs)).distinct()
        logs -= of(*_passing(network, test, inputs))[:, groups]
    return logs
