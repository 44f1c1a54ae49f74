"""Unconstrained coordinates for the parameters, as operations in a graph.

A *free* value is a parameter itself, or the logarithm or logit of its place between its bounds. A simplex has the
logit of each stick that is broken off it. A constraint that bounds a parameter by earlier ones narrows that parameter's
range, so no point breaks it.

Where a prior depends on other parameters, the free value may be *pooled*. The prior is then roughly a normal with some
centre m and precision t, the data are roughly exp(h u - s u^2 / 2), and the coordinate is the free value u standardised
by their product: u = (t m + h) / (t + s) + z / sqrt(t + s). Without data that is the non-centred form, and with much
of it the centred one (Papaspiliopoulos, Roberts and Skold, 2003). Any s and h give the same posterior.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.gradients.assembly import reading_tape
from ddcompile.gradients.components import Components
from ddcompile.gradients.graph import ONE, ZERO, Form, Graph, scaled, total
from ddcompile.gradients.tape import Tape, evaluate
from ddcompile.model.densities import complement, log_of, support
from ddcompile.model.expressions import (
    INEQUALITIES,
    Component,
    Expression,
    Number,
    Operation,
    Value,
    components_of,
    minus,
    operation,
    parts,
    plus,
    times,
)
from ddcompile.model.priors import hyperparameters_first, prior_arguments
from ddcompile.model.rows import parameters_of
from ddcompile.model.statements import Named, Parameter
from ddcompile.model.templates import TemplateGroup, Templates

MOST_POOLED = 32  # components of a simplex, whose sticks' expressions grow with their square

_FREE = "#free"


class _Level(NamedTuple):
    """Parameters that depend only on those of earlier levels. The members of the groups are coordinates."""

    discrete: list[Parameter]
    simplexes: list[Parameter]
    pooled: Templates[int]
    scalars: Templates[int]


class Coordinates:
    """The first `continuous` of the `dimension` are real, and the rest are the states' positions for `discrete`.

    `owners` has each coordinate's component. `walls` are the tests that bounds do not ensure. `pooled` has the pooled
    coordinates of each level, and `settings` their s and then their h. `collapsed` parameters get no coordinates,
    and all their components are one.
    """

    def __init__(self, space: ParameterSpace, collapsed: Collection[str], pooling: bool) -> None:
        self.space = space
        ordered = [p for p in hyperparameters_first(space.network.parameters) if p.name not in collapsed]
        bounds, self.walls = _bounds(space, ordered)
        self.discrete = [parameter for parameter in ordered if parameter.domain is not None]
        self._levels: dict[int, _Level] = defaultdict(
            lambda: _Level([], [], Templates(space.position), Templates(space.position))
        )
        self._firsts: dict[str, int] = {}
        depths: dict[str, int] = {}
        owners: list[int] = []
        for parameter in ordered:
            lows, highs = bounds.get(parameter.name, ([], []))
            uses = parameters_of(space.network, (*prior_arguments(parameter), *lows, *highs))
            depths[parameter.name] = max((depths[name] + 1 for name in uses), default=0)
            level = self._levels[depths[parameter.name]]
            if parameter.domain is not None:
                level.discrete.append(parameter)
                continue
            first = self._firsts[parameter.name] = len(owners)
            span = space.spans[parameter.name]
            owners += range(span.start, span.stop - parameter.simplex)
            if pooling and uses and not (lows or highs):
                for stick, pair in enumerate(_roughly_normal(parameter)):
                    level.pooled.add(None, pair, first + stick)
            if parameter.simplex and len(parameter.components) != 2:
                level.simplexes.append(parameter)
            else:
                low, high = _range(parameter, lows, highs)
                kind = low is not None, high is not None, parameter.simplex, bool(lows or highs)
                level.scalars.add(kind, [end for end in (low, high) if end is not None], first)
        self.continuous = len(owners)
        self.owners = np.array(
            owners + [space.position(parameter.name) for parameter in self.discrete], np.int64
        )
        self.dimension = len(self.owners)
        self._groups = [
            (level, list(level.pooled), list(level.scalars)) for _, level in sorted(self._levels.items())
        ]
        members = ([at for group in pooled for at in group.members] for _, pooled, _ in self._groups)
        self.pooled = [np.array(level) for level in members if level]
        self.settings = np.zeros(2 * self.continuous if self.pooled else 0)

        self.graph = graph = Graph()
        self._inputs = (
            graph.input(self.continuous, True),
            graph.input(len(self.discrete), False),
            graph.input(len(self.settings), False),
        )
        self._free = np.full(self.continuous, self._inputs[0]), np.arange(self.continuous)
        self.components = Components(graph, space)
        self.jacobians: list[tuple[Form, int]] = []  # logarithms, each with its number of instances
        if collapsed:
            self.components.put(np.flatnonzero(space.marked(collapsed)), graph.exponential(ZERO))
        for level, pooled, scalars in self._groups:
            for parameter in level.discrete:
                value = graph.lookup(parameter.values, self.state(parameter))
                self.components.put(np.array([space.position(parameter.name)]), value)
            for group in pooled:
                self._pool(group)
            for group in scalars:
                self._bound(group)
            self._break_sticks(level.simplexes)

    def state(self, parameter: Parameter) -> Form:
        """The position of a discrete parameter's state."""
        return self._input(1, np.array([self.discrete.index(parameter)]))

    def _input(self, which: int, offsets: np.ndarray) -> Form:
        return self.graph.take(np.full(len(offsets), self._inputs[which]), offsets)

    def _free_at(self, coordinates: np.ndarray) -> Form:
        return self.graph.take(self._free[0][coordinates], self._free[1][coordinates])

    def _pool(self, group: TemplateGroup[int]) -> None:
        apply = self.graph.apply
        at = np.array(group.members)
        centre, precision = self.components.forms(group.templates, group.instances)
        log_scale = scaled(apply("log", total(precision, self._input(2, at))), -0.5)
        scale = apply("exp", log_scale)
        pull = total(apply("*", precision, centre), self._input(2, at + self.continuous))
        free = apply("*", scale, total(apply("*", scale, pull), self._input(0, at)))
        self._free[0][at], self._free[1][at] = self.graph.places(free, len(at))
        self.jacobians.append((log_scale, len(at)))

    def _bound(self, group: TemplateGroup[int]) -> None:
        has_low, has_high, simplex, _ = group.kind
        at = np.array(group.members)
        free = Value(_FREE)
        templates: list[Expression] = [Number(0.0), free]
        if has_low and has_high:
            low, high = group.templates
            width = plus(high, minus(low))
            share = operation("logistic", free)
            templates = [
                plus(*map(log_of, (width, share, complement(share)))),
                plus(low, times(width, share)),
            ]
            templates += [plus(1, minus(high), times(width, complement(share)))] * simplex
        elif has_low or has_high:
            templates = [free, plus(group.templates[0], times(1 if has_low else -1, operation("exp", free)))]
        jacobian, *values = self.components.forms(templates, group.instances, {_FREE: self._free_at(at)})
        self.jacobians.append((jacobian, len(at)))
        for place, value in enumerate(values):
            self.components.put(self.owners[at] + place, value)

    def _break_sticks(self, parameters: list[Parameter]) -> None:
        graph = self.graph
        for parameter in parameters:
            if len(parameter.components) == 1:
                self.components.put(np.array([self.space.spans[parameter.name].start]), ONE)
        if not (parameters := [parameter for parameter in parameters if len(parameter.components) > 1]):
            return
        sizes = np.array([len(parameter.components) for parameter in parameters])
        places = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        inner = places < np.repeat(sizes, sizes) - 1
        # The last component has no stick of its own. It reads its neighbour's, with a weight of zero.
        at = np.repeat([self._firsts[parameter.name] for parameter in parameters], sizes) + places - ~inner
        free = scaled(self._free_at(at), inner * 1.0)
        lost = scaled(graph.apply("softplus", self._free_at(at)), inner * -1.0)
        logs = total(graph.running(lost, (places > 0) * 1.0), free)
        self.components.put(self.owners[at] + ~inner, graph.exponential(logs))
        self.jacobians.append((logs, len(at)))

    def scattered(self, count: int, reach: float, random: np.random.Generator) -> np.ndarray:
        """Points that are uniform within this reach of zero, and over the discrete parameters' states."""
        points = random.uniform(-reach, reach, (count, self.dimension))
        for at, parameter in enumerate(self.discrete, self.continuous):
            points[:, at] = random.integers(len(parameter.values), size=count)
        return points

    @cached_property
    def _reader(self) -> Tape:
        places = self.components.nodes, self.components.offsets
        return reading_tape(self.graph, self.settings, places, self.space.memory)

    def values(self, points: np.ndarray) -> np.ndarray:
        return evaluate(self._reader, points)[2]

    def free(self, values: np.ndarray) -> np.ndarray:
        """The free values and the states' positions, with axes (draw, coordinate)."""
        free = values[:, self.owners]
        for level, _, scalars in self._groups:
            for parameter in level.simplexes:
                sticks = values[:, self.space.spans[parameter.name]].clip(_TINY)
                rest = sticks[:, :0:-1].cumsum(axis=1)[:, ::-1]
                first = self._firsts[parameter.name]
                free[:, first : first + rest.shape[1]] = np.log(sticks[:, :-1]) - np.log(rest)
            for (has_low, has_high, simplex, narrowed), ends, at, instances in scalars:
                if has_low or has_high:
                    x = values[:, self.owners[at]]
                    gaps = [x - instances.evaluate(ends[0], values)] * has_low
                    gaps += [instances.evaluate(ends[-1], values) - x] * has_high
                    if simplex and not narrowed:
                        gaps[1] = values[:, self.owners[at] + 1]
                    logs = [np.log(np.where(gap == 0, _TINY, gap)) for gap in gaps]
                    free[:, at] = logs[0] - sum(logs[1:])
        for place, parameter in enumerate(self.discrete, self.continuous):
            free[:, place] = parameter.states_at(free[:, place])
        return free

    def priors(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Pooled coordinates, with their priors' centres and precisions. Axes: draw, coordinate."""
        for _, pooled, _ in self._groups:
            for _, (centre, precision), at, instances in pooled:
                yield np.array(at), instances.evaluate(centre, values), instances.evaluate(precision, values)

    def unconstrained(self, values: np.ndarray) -> np.ndarray:
        points = self.free(values)
        for at, centres, precisions in self.priors(values):
            joint = precisions + self.settings[at]
            pull = precisions * centres + self.settings[at + self.continuous]
            points[:, at] = (points[:, at] - pull / joint) * np.sqrt(joint)
        return points


_TINY = 1e-307  # stands for a distance from a bound that has underflowed


def _roughly_normal(parameter: Parameter) -> list[tuple[Expression, Expression]]:
    """The centre and the precision of each free value under the prior, if it has any that depend on parameters."""
    assert isinstance(parameter.prior, Named)
    arguments = parameter.prior.arguments
    one = Number(1.0)

    def log_ratio(a: Expression, b: Expression) -> Expression:
        return plus(log_of(a), minus(log_of(b)))

    def variance(shape: Expression) -> Expression:
        """The variance of ln of a gamma variable, to within a fifth of the trigamma function."""
        return operation("/", plus(shape, 0.5), times(shape, shape))

    match parameter.prior.distribution:
        case "normal" | "lognormal" | "student_t":
            return [(arguments[-2], operation("/", 1, times(arguments[-1], arguments[-1])))]
        case "half_normal":
            return [(log_of(arguments[0]), one)]
        case "exponential":
            return [(minus(log_of(arguments[0])), one)]
        case "gamma":
            return [(log_ratio(*arguments), operation("/", 1, variance(arguments[0])))]
        case "dirichlet" if len(arguments) <= MOST_POOLED:
            pairs = ((count, plus(0, *arguments[place:])) for place, count in enumerate(arguments[:-1], 1))
            return [(log_ratio(a, b), operation("/", 1, plus(variance(a), variance(b)))) for a, b in pairs]
    return []


def _range(
    parameter: Parameter, lows: list[Expression], highs: list[Expression]
) -> tuple[Expression | None, Expression | None]:
    prior = parameter.prior if isinstance(parameter.prior, Named) else Named("dirichlet", ())

    def tightest(operator: str, end: Expression | None, others: list[Expression]) -> Expression | None:
        ends = [*others, *[end] * (end is not None)]
        return operation(operator, *ends) if len(ends) > 1 else ends[0] if ends else None  # type: ignore[arg-type]

    low, high = support(prior)
    return tightest("max", low, lows), tightest("min", high, highs)


def _bounds(
    space: ParameterSpace, ordered: list[Parameter]
) -> tuple[dict[str, tuple[list[Expression], list[Expression]]], list[Expression]]:
    """The lower and upper bounds that constraints put on their last parameters, and the tests that are no bounds."""
    ranks = {parameter.name: rank for rank, parameter in enumerate(ordered)}
    bounds: dict[str, tuple[list[Expression], list[Expression]]] = defaultdict(lambda: ([], []))
    walls = []
    for test in (part for constraint in space.constraints for part in parts(constraint.expression, "and")):
        names = parameters_of(space.network, [test])
        last = ordered[max(map(ranks.__getitem__, names))] if names else None
        if (
            last
            and last.domain is None
            and last.components[1:] in ((), (None,))
            and (bound := _solved(test, last.name))
        ):
            bounds[last.name][bound[0]].append(bound[1])
        else:
            walls.append(test)
    return bounds, walls


def _solved(test: Expression, name: str) -> tuple[bool, Expression] | None:
    """Whether an inequality bounds this component from above, and by what, if that is one of its terms and no more."""
    if not (isinstance(test, Operation) and test.operator in INEQUALITIES):
        return None

    def terms(expression: Expression, sign: float) -> Iterator[tuple[float, Expression]]:
        match expression:
            case Operation("+", operands):
                for operand in operands:
                    yield from terms(operand, sign)
            case Operation("-", (left, right)):
                yield from (*terms(left, sign), *terms(right, -sign))
            case Operation("neg", (operand,)):
                yield from terms(operand, -sign)
            case Operation("*", (Number(factor), operand)) if factor:
                yield from terms(operand, sign * factor)
            case _:
                yield sign, expression

    positive = list(terms(Operation("-", test.operands), 1.0 if ">" in test.operator else -1.0))
    slope = sum(sign for sign, term in positive if term == Component(name))
    rest = [times(-sign / slope, term) for sign, term in positive if slope and term != Component(name)]
    return (slope < 0, plus(0, *rest)) if slope and name not in components_of(*rest) else None
