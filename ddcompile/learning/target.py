"""The posterior's log density in unconstrained coordinates, with its gradient.

`points` have axes (point, coordinate), and `values` (point, component) in the order of the parameter space.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import ModelError
from ddcompile.gradients import tape
from ddcompile.gradients.assembly import summing_tape
from ddcompile.gradients.components import Components
from ddcompile.gradients.graph import Graph
from ddcompile.gradients.likelihood import add_likelihood
from ddcompile.gradients.priors import log_conjugate_integral, log_prior
from ddcompile.learning.coordinates import Coordinates
from ddcompile.model.densities import log_of, within_support
from ddcompile.model.expressions import (
    Component,
    Expression,
    Number,
    Value,
    components_of,
    evaluate,
    operation,
    plus,
)
from ddcompile.model.priors import log_gammas, prior_arguments
from ddcompile.model.statements import Named, Parameter
from ddcompile.model.templates import TemplateGroup, Templates
from ddcompile.parameters.conjugacy import conjugate_prior

SPARSE = 0.1  # a pseudo-count below which all of a Dirichlet's gamma draws might underflow
BLOCK = 256  # variants of one point that are held at once, so that memory is linear in the dimension


class Target:
    """Every constant is included, so the density's integral is the evidence. Constraints cut the prior off unscaled.

    The last `discrete` of the `dimension` coordinates are the positions of discrete parameters' states.

    A `reduced` target is easier to sample. Parameters that are conjugate given the rest are `collapsed`: summed out,
    and drawn afresh by `values`, unless they are `kept`. Those with hyperparameters are pooled: see `Coordinates`.

    For a `mode`, the density is that of the parameters themselves, and a fixed pseudo-count below one counts as one.
    """

    def __init__(
        self, estep: EStep, *, reduced: bool = False, mode: bool = False, kept: Collection[str] = ()
    ) -> None:
        self.space = space = estep.space
        for name, parameter in space.network.parameters.items():
            if parameter.resolution:
                raise ModelError(
                    f"a gradient cannot honour the resolution of {name}; leave it out, or use method='exact'",
                    parameter.where,
                )
        with np.errstate(all="ignore"):
            self.collapsed, self._statistics = _conjugate(estep, _candidates(space, kept) if reduced else {})

            self.coordinates = coordinates = Coordinates(space, self.collapsed, reduced)
            self.dimension = coordinates.dimension
            self.discrete = len(coordinates.discrete)
            self._posteriors: list[tuple[TemplateGroup[int], Sequence[Expression]]] = []
            for form, count in () if mode else coordinates.jacobians:
                coordinates.graph.add(form, np.ones(count))
            self._add_priors(mode)
            hidden = add_likelihood(coordinates.components, estep)
            self.tape = summing_tape(coordinates.graph, coordinates.settings, hidden, space.memory)

    def _add_priors(self, mode: bool) -> None:
        coordinates = self.coordinates
        graph = coordinates.graph
        priors: Templates[int] = Templates(self.space.position)
        terms: Templates[None] = Templates(self.space.position)
        for name, parameter in self.space.network.parameters.items():
            counts = (Number(max(count, 1.0 * mode)) for count in parameter.pseudo_counts)
            arguments = prior_arguments(parameter) or tuple(counts)
            if parameter.domain is None:
                distribution = (
                    parameter.prior.distribution if isinstance(parameter.prior, Named) else "dirichlet"
                )
                named = tuple(map(bool, parameter.components))
                selves = [Component(component) for component in parameter.components if component]
                priors.add(
                    (distribution, named, name in self.collapsed),
                    [*selves, *arguments],
                    self.space.spans[name].start,
                )
            elif components_of(*arguments):
                for term in _state_terms(parameter):
                    terms.add(None, [term], None)
            else:
                known = {entry: float(evaluate(entry, {}, {})) for entry in set(arguments)}
                logs = np.log([known[entry] for entry in arguments])
                graph.add(graph.lookup(logs, coordinates.state(parameter)), np.ones(1))
        for test in coordinates.walls:
            terms.add(None, [log_of(operation("and", test, 1))], None)
        coordinates.components.add(terms)
        for group in priors:
            self._add_prior(group)

    def _add_prior(self, group: TemplateGroup[int]) -> None:
        """A collapsed parameter is held at one. Its term turns the likelihood there into the integral."""
        (distribution, named, collapsed), templates, starts, instances = group
        names = tuple(str(place) if has_name else None for place, has_name in enumerate(named))
        prior = Named(distribution, templates[sum(named) :])
        template = Parameter("0", (), names, prior=prior)
        if collapsed:
            conjugate = conjugate_prior(template)
            assert conjugate is not None
            powers, slopes = self._statistics
            gains = [powers[np.add(starts, place)] for place in range(len(named))]
            gains += [] if template.simplex else [-slopes[starts]]
            columns = {f"#gain{place}": gain for place, gain in enumerate(gains)}
            instances = instances.having(columns)
            added = tuple(map(Value, columns))
            density = log_conjugate_integral(conjugate, added)
            if not template.simplex:  # At one, the likelihood is exp(-time).
                density = plus(density, added[-1])
            updated = tuple(map(plus, conjugate.arguments, added))
            self._posteriors.append((group._replace(instances=instances), updated))
        else:
            density = log_prior(template)
        (form,) = self.coordinates.components.forms([density], instances)
        self.coordinates.graph.add(form, np.ones(len(starts)))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """It is -inf outside the constraints."""
        return tape.evaluate(self.tape, points)[0]

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log densities, and their derivatives by the continuous coordinates."""
        return tape.evaluate(self.tape, points, self.coordinates.continuous)[:2]

    def by_state(self, point: np.ndarray, at: int) -> np.ndarray:
        """The log density with this discrete coordinate in each of its states."""
        size = len(self.coordinates.discrete[at - self.coordinates.continuous].values)
        densities = []
        for states in np.split(np.arange(size), range(BLOCK, size, BLOCK)):
            points = np.tile(point, (len(states), 1))
            points[:, at] = states
            densities.append(self.log_density(points))
        return np.concatenate(densities)

    def unconstrained(self, values: np.ndarray) -> np.ndarray:
        """Values beyond their bounds give NaN."""
        with np.errstate(all="ignore"):
            return self.coordinates.unconstrained(np.asarray(values, float))

    def values(self, points: np.ndarray, random: np.random.Generator | None = None) -> np.ndarray:
        """Collapsed parameters are drawn given the rest, or without a generator are at their means given the rest."""
        values = self.coordinates.values(points)
        for ((distribution, named, _), _, starts, instances), arguments in self._posteriors:
            shape = len(values), len(starts)
            with np.errstate(all="ignore"):
                given = np.stack(
                    [np.broadcast_to(instances.evaluate(each, values), shape) for each in arguments]
                )
                shapes = np.fmax(given[: len(named)], 1e-300)
                drawn = shapes
                if random is not None and distribution == "dirichlet" and shapes.min() < SPARSE:
                    drawn = np.exp((logs := log_gammas(shapes, random)) - logs.max(axis=0))
                elif random is not None:
                    drawn = random.standard_gamma(shapes)
                drawn /= drawn.sum(axis=0) if distribution == "dirichlet" else given[1]
            for place, column in enumerate(drawn):
                values[:, np.add(starts, place)] = column
        return values


def _state_terms(parameter: Parameter) -> list[Expression]:
    """A term for each state of a discrete parameter, whose sum is ln of its prior."""
    pairs = zip(parameter.values.tolist(), prior_arguments(parameter), strict=True)
    return [
        operation("weigh", operation("==", Component(parameter.name), value), log_of(entry))
        for value, entry in pairs
    ]


def prior_tape(space: ParameterSpace) -> tape.Tape:
    """A tape for the priors' log density at plain values, without the constraints or any fixed discrete prior."""
    terms: Templates[None] = Templates(space.position)
    for name, parameter in space.network.parameters.items():
        if parameter.domain is None:
            terms.add(None, [log_prior(parameter)], None)
        elif components_of(*prior_arguments(parameter)):
            for term in _state_terms(parameter):
                terms.add(None, [term], None)
        if isinstance(parameter.prior, Named) and not parameter.simplex:
            terms.add(
                None,
                [log_of(operation("and", *within_support(parameter.prior, Component(name)), 1, 1))],
                None,
            )
    components = Components(graph := Graph(), space)
    components.nodes[:] = graph.input(space.size, False)
    components.offsets[:] = range(space.size)
    with np.errstate(all="ignore"):
        components.add(terms)
        return summing_tape(graph, np.zeros(0), None, space.memory)


def _conjugate(estep: EStep, candidates: dict[str, Parameter]) -> tuple[dict[str, Parameter], np.ndarray]:
    """The candidates that are conjugate given the rest, and each component's power and slope in the likelihood.

    A trial graph shows in which components the log likelihood is just a power times ln x plus a slope times x.
    """
    space = estep.space
    statistics = np.zeros((2, space.size))
    if not candidates:
        return {}, statistics
    graph = Graph()
    positions = np.arange(space.size)
    logs = graph.input(space.size, True)
    components = Components(graph, space)
    components.put(positions, graph.exponential(graph.take(np.full(space.size, logs), positions)))
    values = components.nodes.item(0)
    hidden = add_likelihood(components, estep)
    graph.settle()
    statistics[0] = graph.weights.pop(logs, 0.0)
    statistics[1] = graph.weights.pop(values, 0.0)
    fitting = (statistics[0] >= 0) & (statistics[1] <= 0)
    for number in graph.needed([*graph.weights, *([hidden.leaves] if hidden else [])]):
        if number != values:
            fitting[graph.read(number, logs)] = fitting[graph.read(number, values)] = False
    plain = np.logical_and.reduceat(fitting, space.starts).tolist()
    sloped = np.logical_or.reduceat(statistics[1] != 0, space.starts).tolist()
    return {
        name: candidates[name]
        for name, fits, slopes in zip(space.names, plain, sloped, strict=True)
        if fits and name in candidates and not (slopes and candidates[name].simplex)
    }, statistics


def _candidates(space: ParameterSpace, kept: Collection[str]) -> dict[str, Parameter]:
    """The Dirichlets and gammas that no prior and no constraint mentions."""
    taken = {*space.hyperparameters, *space.constrained, *kept}
    return {
        name: parameter
        for name, parameter in space.network.parameters.items()
        if name not in taken and (parameter.simplex or conjugate_prior(parameter))
    }
