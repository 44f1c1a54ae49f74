"""The predictive distribution of a measured variable: a mixture of its CPT's rows over its parents and parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.families import named
from ddcompile.inference.estimates import Estimate
from ddcompile.inference.results import UnknownKeyError
from ddcompile.lowering.draws import Values
from ddcompile.model.densities import log_measurement
from ddcompile.model.expressions import Number, Value, evaluate
from ddcompile.model.network import Network
from ddcompile.model.readonly import ReadOnlyDict
from ddcompile.model.rows import invalid_row_message, is_distribution, row_bindings, uncertain_rows
from ddcompile.model.statements import Named, Row, Table
from ddcompile.model.variables import State, Variable
from ddcompile.numerics import quantile
from ddcompile.render.sheets import Section

CELLS = 192  # in the table that is printed and plotted; a count with fewer likely values lists each
LEFT_OUT = {False: 1e-3, True: 1e-9}  # of each tail, from the table of a real variable and of a count
BLOCK = 2**20  # densities held at a time
TABLE_TERMS = 1024  # of one row, that are enough to draw the shape of a mixture of draws


class MixtureTerms(NamedTuple):
    """Members of one named distribution, each with its share of the whole mixture.

    `states` has the positions of those that tell them apart.
    """

    distribution: str
    arguments: Sequence[np.ndarray]
    weights: np.ndarray
    states: Mapping[Variable, np.ndarray] = ReadOnlyDict()

    def thinned(self) -> MixtureTerms:
        """By systematic resampling."""
        if len(self.weights) <= TABLE_TERMS:
            return self
        ends = self.weights.cumsum()
        chosen = ends.searchsorted((np.arange(TABLE_TERMS) + 0.5) * ends[-1] / TABLE_TERMS)
        weights = np.full(TABLE_TERMS, ends[-1] / TABLE_TERMS)
        return type(self)(self.distribution, [argument[chosen] for argument in self.arguments], weights)

    def moments(self) -> named.Moments:
        return named.moments(self.distribution, self.arguments)

    def tails(self, cuts: np.ndarray) -> np.ndarray:
        """P(X < cut) and P(X >= cut), with axes (side, member, cut)."""
        return np.array(named.tails(self.distribution, [each[:, None] for each in self.arguments], cuts))

    def log_densities(self, points: np.ndarray) -> np.ndarray:
        """With axes (member, point)."""
        given = {f"#{place}": each[:, None] for place, each in enumerate(self.arguments)}
        log = log_measurement(Named(self.distribution, tuple(map(Value, given))), "x")
        return evaluate(log, {}, {**given, "x": points}, finite=False)


class MixtureComponent(NamedTuple):
    """One member of a mixture, and the `states` of the discrete variables that lead to it."""

    weight: float
    mean: float
    std: float
    states: Mapping[str, State]


def row_arguments(
    network: Network, row: Row, draws: Values, values: Mapping[str, np.ndarray]
) -> list[np.ndarray]:
    assert isinstance(row, Named)
    given = row_bindings(network, row, draws, values)
    return [evaluate(argument, {}, given, finite=False) for argument in row.arguments]


def row_moments(network: Network, row: Row, draws: Values, values: Mapping[str, np.ndarray]) -> named.Moments:
    assert isinstance(row, Named)
    return named.moments(row.distribution, row_arguments(network, row, draws, values))


def mixture_moments(weights: np.ndarray, means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The mean and std of mixtures over the first axis, by the law of total variance."""
    with np.errstate(all="ignore"):
        if not (np.isfinite(means).all() and np.isfinite(variances).all()):
            means, variances = (np.where(weights > 0, array, 0) for array in (means, variances))
        mean = np.einsum("i...,i...->...", weights, means)
        variance = np.einsum("i...,i...->...", weights, variances + (means - mean) ** 2)
        return np.stack([mean, np.where(np.isinf(variances).any(axis=0), np.inf, np.sqrt(variance))])


def mixture_terms(
    network: Network,
    table: Table,
    positions: np.ndarray,
    weights: np.ndarray,
    draws: Values,
    values: Mapping[str, float],
) -> list[MixtureTerms]:
    """For outcomes that each have a row of the CPT, a weight, and a draw of any parameters that the row uses."""
    terms = []
    read = {name: values[name] for name in table.parents if name in values}
    measurements = {name: np.array(value) for name, value in read.items()}
    for row, lines in uncertain_rows(table, np.where(weights > 0, positions, -1)):
        assert isinstance(row, Named)
        drawn = {name: each[lines] for name, each in draws.items()}
        if not is_distribution(row, row_bindings(network, row, drawn, measurements)).all():
            raise EvidenceError(invalid_row_message(row, table.child, read))
        arguments = np.broadcast_arrays(*map(np.atleast_1d, row_arguments(network, row, drawn, measurements)))
        parents = [network.variables[name] for name in table.parents]
        states = zip(parents, np.unravel_index(positions[lines], table.numbers.shape), strict=False)
        discrete = {parent: each for parent, each in states if parent.states}
        arguments = np.broadcast_arrays(*arguments, lines)[:-1]
        terms.append(MixtureTerms(row.distribution, arguments, weights[lines], discrete))
    return terms


def _members(terms: Sequence[MixtureTerms]) -> np.ndarray:
    """The weights, the means and the variances, each with an entry for every member."""
    return np.hstack([np.array(np.broadcast_arrays(each.weights, *each.moments())) for each in terms])


def _tails(terms: Sequence[MixtureTerms], cuts: np.ndarray) -> np.ndarray:
    """P(X < cut) and P(X >= cut), with axes (side, cut)."""
    return sum((each.weights @ each.tails(cuts) for each in terms), np.zeros((2, len(cuts))))


def _between(terms: Sequence[MixtureTerms], edges: np.ndarray) -> np.ndarray:
    """The probability from each edge up to the next. Subtracting within the smaller tail keeps its digits."""
    below, above = _tails(terms, edges)
    return np.where(below[1:] <= 0.5, np.diff(below), -np.diff(above)).clip(0)


class Predictive(Estimate):
    """A measured variable's distribution. For a count, `marginal[k]` is the probability of that value.

    It is not `exact` if its parameters were drawn. `mass` then gives a count's probability exactly, where that can be
    afforded. Its `points` and `probabilities` are a table for display, which leaves out the far tails.
    """

    measured = True

    def __init__(
        self,
        measured: Variable,
        terms: list[MixtureTerms],
        exact: bool,
        mass: Callable[[float], float | None] | None = None,
    ) -> None:
        self._name = measured.name
        self._measured = measured
        self._terms = terms
        self._mass = mass
        self.exact = exact
        mean, std = mixture_moments(*_members(terms)).tolist()
        self._moments = mean, std

    def __getitem__(self, value: object) -> float:
        if not self._measured.whole:
            if self.variable.find(value) is None:
                advice = f"ask for an interval, or for probability('{self.name} > ...')"
                raise UnknownKeyError(f"{self.name} is real, so no one value has a probability: {advice}")
            return super().__getitem__(value)
        try:
            count = self._measured.measurement(value)
        except EvidenceError as error:
            raise UnknownKeyError(str(error)) from None
        exact = self._mass(count) if self._mass else None
        return _between(self._terms, np.array([count, count + 1])).item() if exact is None else exact

    @property
    def components(self) -> list[MixtureComponent]:
        """The members of the mixture. Where parameters are drawn, there is one for each draw too."""
        found = []
        for terms in self._terms:
            weights, states = terms.weights, terms.states
            means, variances, _ = np.broadcast_arrays(*terms.moments(), weights)
            for line, numbers in enumerate(
                zip(weights.tolist(), means.tolist(), (variances**0.5).tolist(), strict=True)
            ):
                found.append(
                    MixtureComponent(*numbers, {v.name: v.states[each[line]] for v, each in states.items()})
                )
        return found

    def network(self) -> Network:
        """Its variable, below one that chooses the member of the mixture."""
        rows = [
            Named(terms.distribution, tuple(map(Number, arguments)))
            for terms in self._terms
            for _, *arguments in np.column_stack(
                np.broadcast_arrays(terms.weights, *terms.arguments)
            ).tolist()
        ]
        weights = np.concatenate([terms.weights for terms in self._terms])
        member = Variable(f"the member of {self.name}", tuple(range(len(rows))))
        tables = (
            Table(member.name, (), weights / weights.sum()),
            Table(self.name, (member.name,), np.full((len(rows), 1), np.nan), dict(enumerate(rows))),
        )
        return Network(
            {member.name: member, self.name: self._measured}, {each.child: each for each in tables}
        )

    def density(self, value: Any) -> Any:
        """At a number or an array of them. That of a count is its probability."""
        try:
            points = np.asarray(value, float)
        except (TypeError, ValueError):
            raise EvidenceError(f"a density is taken at numbers, and not at {value!r:.80}") from None
        if self._measured.whole:
            return np.vectorize(self.__getitem__, otypes=[float])(points)[()]
        total = np.zeros(points.size)
        for terms in self._terms:
            for some in np.array_split(np.arange(points.size), points.size * len(terms.weights) // BLOCK + 1):
                total[some] += terms.weights @ np.exp(
                    np.fmax(terms.log_densities(points.flat[some]), -np.inf)
                )
        return total.reshape(points.shape)[()]

    def __len__(self) -> int:
        return len(self.points)

    def _quantile(self, share: float, terms: Sequence[MixtureTerms] = ()) -> float:
        """The least value that has this share at or below it, in the whole mixture or in some `terms`."""
        whole, terms = self._measured.whole, terms or self._terms

        def excess(value: float) -> float:
            below, above = _tails(terms, np.array([value + whole], float))[:, 0]
            return float(below - share if share <= 0.5 else (1 - share) - above) + 1e-13 * whole * share

        start = self.mean if math.isfinite(self.mean) else 0.0
        step = self.std if 0 < self.std < math.inf else 1.0
        if any(len(each.weights) > TABLE_TERMS for each in terms):  # A few of the terms give a close start.
            start = min(max(self._quantile(share, [each.thinned() for each in terms]), -1e300), 1e300)
            step /= 16
        # The probability may pile up at the ends of a support.
        return quantile(excess, start, step, whole, atoms=(0.0, 1.0))

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        whole = self._measured.whole
        terms = [each.thinned() for each in self._terms]
        weights, means, variances = _members(terms)
        if not whole and not variances.any():  # An equation with known parents has only a few values.
            points, members = np.unique(means, return_inverse=True)
            if len(points) <= CELLS:
                return points, np.bincount(members, weights) / weights.sum()
        low, high = (self._quantile(share, terms) for share in (LEFT_OUT[whole], 1 - LEFT_OUT[whole]))
        if whole and high - low >= CELLS:
            low, high = (self._quantile(share, terms) for share in (LEFT_OUT[False], 1 - LEFT_OUT[False]))
        low, high = max(low, -1e300), min(high, 1e300)
        if whole:
            width = math.ceil((high - low + 1) / CELLS)
            edges = low + float(width) * np.arange(math.ceil((high - low + 1) / width) + 1)
            points = edges[:-1] + float(width // 2)
        elif high > low:
            edges = np.linspace(low, high, CELLS + 1)
            points = (edges[:-1] + edges[1:]) / 2
        else:
            return np.array([low]), np.ones(1)
        probabilities = _between(terms, edges)
        return points, probabilities / probabilities.sum()

    @cached_property
    def variable(self) -> Variable:  # type: ignore[override]
        points = self.points.tolist()
        return Variable(self._name, tuple(map(int, points) if self._measured.whole else points))

    def _sections(self) -> list[Section]:
        return [*super()._sections(), *["This is approximate: it comes from draws."] * (not self.exact)]

    def __repr__(self) -> str:
        return super().__repr__().replace("Estimate", "Predictive", 1)
