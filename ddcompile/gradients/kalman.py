"""The log likelihood of a state space model in a graph. The filter is one node, whose outputs are its errors."""

from __future__ import annotations

import numpy as np

from ddcompile.data.filtered import StateSpaceEStep
from ddcompile.data.statespace import NormalColumn
from ddcompile.gradients.components import Components
from ddcompile.gradients.graph import Form, constant
from ddcompile.model.expressions import Number, variables_of
from ddcompile.model.groups import row_of
from ddcompile.model.regressions import Regression, Tracer
from ddcompile.model.templates import Templates
from ddcompile.numerics import grouped_positions


def add_filtered(components: Components, estep: StateSpaceEStep) -> None:
    graph, model, cases = components.graph, estep.model, estep.cases
    assert cases.steps is not None
    length = int(cases.steps.starts[-1])
    inputs = []
    for column in model.columns:
        terms = _terms(components, estep, column, length)
        inputs += terms
        rows = (row for name in column.held if name for row in model.network.normals[name].terms)
        if any(variables_of(row[1]) for row in rows):  # Other standard deviations were checked on loading.
            graph.add(graph.apply("log", graph.apply_to_any(">=", terms[1], 0.0)), np.ones(length))
    values = [model.values(column, cases) for column in model.columns if column.name in model.read]
    given = [np.flatnonzero(~np.isnan(each)) for each in values]
    inputs += map(constant, model.readings(values))
    node = graph.scan(model.filter, inputs, length)
    for place, steps in enumerate(given):
        if len(steps):
            outputs = (
                graph.take(np.full(len(steps), node), (2 * place + k) * length + steps) for k in (0, 1)
            )
            error, variance = (Tracer(output, graph.apply_to_any) for output in outputs)
            weights = cases.counts[cases.steps.owners[steps]].astype(float)
            graph.add(Regression(error, {}, variance).log_density().value, weights)


def _terms(components: Components, estep: StateSpaceEStep, column: NormalColumn, length: int) -> list[Form]:
    """A column's intercept, standard deviation and slopes at each step. Where it lacks an input, any value serves."""
    graph, network = components.graph, estep.model.network
    nodes, offsets = np.zeros((2, 2 + len(column.parents), length), np.int64)
    for (name, places), (window, steps) in zip(estep.model.terms(column), estep.windows, strict=True):
        states = dict.fromkeys(network.inputs, 0) | dict(
            zip(window.columns, window.evidence_states.clip(0), strict=True)
        )
        rows = np.broadcast_to(row_of(network, name, states) if name else 0, len(steps))
        for row, lines in grouped_positions(rows):
            terms = network.normals[name].terms[row] if name else ()
            for term, place in enumerate(places):
                expression = Number(place) if isinstance(place, float) else terms[place]
                templates: Templates[None] = Templates(estep.space.position)
                templates.add(None, [expression], None)
                ((_, shapes, _, instances),) = templates
                read = {
                    each: np.nan_to_num(window.values[each][lines], nan=1.0)
                    if each in window.values
                    else np.ones(1)
                    for each in variables_of(expression)
                }
                (form,) = components.forms(shapes, instances.having(read))
                nodes[term, steps[lines]], offsets[term, steps[lines]] = graph.places(form, len(lines))
    return list(map(graph.take, nodes, offsets))
