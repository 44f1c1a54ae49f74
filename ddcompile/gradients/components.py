"""The parameters' components in a graph, and templates of expressions over them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.gradients.cells import SPECIAL, special
from ddcompile.gradients.graph import Form, Graph, constant
from ddcompile.model.expressions import Component, Expression, Number, Operation, Value
from ddcompile.model.templates import Instances, Templates


class Components:
    """The places in a graph of the components' values. `partners` has the other component of a beta, or -1."""

    def __init__(self, graph: Graph, space: ParameterSpace) -> None:
        self.graph = graph
        self.nodes = np.zeros(space.size, np.int64)
        self.offsets = np.zeros(space.size, np.int64)
        pairs = space.starts[space.sizes == 2]
        self.partners = np.full(space.size, -1)
        self.partners[pairs] = pairs + 1
        self.partners[pairs + 1] = pairs

    def put(self, positions: np.ndarray, form: Form) -> None:
        self.nodes[positions], self.offsets[positions] = self.graph.places(form, len(positions))

    def at(self, positions: np.ndarray) -> Form:
        return self.graph.take(self.nodes[positions], self.offsets[positions])

    def add(self, terms: Templates[None]) -> None:
        """Add single expressions to the graph's sum."""
        for _, templates, members, instances in terms:
            self.graph.add(self.forms(templates, instances)[0], np.ones(len(members)))

    def forms(
        self, templates: Sequence[Expression], instances: Instances, given: Mapping[str, Form] | None = None
    ) -> list[Form]:
        """Each template's value over the instances. `given` has any values that are not among their columns."""
        graph = self.graph
        known: dict[object, Form] = {Value(name): form for name, form in (given or {}).items()}

        def form(part: Expression) -> Form:
            key = id(part) if isinstance(part, Operation) else part
            if key not in known:
                known[key] = fresh(part)
            return known[key]

        def complement(name: str) -> Form | None:
            partners = self.partners[instances.positions[name]]
            return self.at(partners) if partners.min() >= 0 else None

        def fresh(part: Expression) -> Form:
            match part:
                case Number(value):
                    return constant(value)
                case Component(name):
                    return self.at(instances.positions[name])
                case Value(name):
                    return constant(instances.columns[name])
                case Operation("log1p", (Operation("neg", (Component(name),)),)) if other := complement(name):
                    return graph.apply("log", other)
                case Operation("-", (Number(1.0), Component(name))) | Operation(
                    "+", (Number(1.0), Operation("neg", (Component(name),)))
                ) if other := complement(name):
                    return other
            assert isinstance(part, Operation)
            operands = list(map(form, part.operands))
            if part.operator in SPECIAL:
                return special(graph, part.operator, operands)
            return graph.apply(part.operator, *operands)

        return list(map(form, templates))
