"""Everything that is integrated over continuous parameters' grids, before the grids are chosen.

`Integrand.tabulate` gives the tables for one choice of grids, so refining them never lowers the network again.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import (
    FactorGraph,
    GraphBuilder,
    Scope,
    TableFactor,
    aligned,
    union,
)
from ddcompile.errors import TooLargeError
from ddcompile.lowering.terms import Term
from ddcompile.model.expressions import (
    ONE,
    Expression,
    Operation,
    operation,
    walk,
)
from ddcompile.parameters import densities, level_sets
from ddcompile.parameters.budget import USE_NUTS
from ddcompile.parameters.conjugacy import Conjugate
from ddcompile.parameters.densities import DensityFactor, Product
from ddcompile.parameters.density_bounds import LogDensity
from ddcompile.parameters.formulas import GENTLE_DEGREE, Enclosed, GridEntry, Points
from ddcompile.parameters.grid_lowering import GridLowering
from ddcompile.parameters.grids import AdaptiveGrid, Bulk, Grid, gauss_grid
from ddcompile.parameters.measured import MeasuredRows
from ddcompile.parameters.polynomials import Atom
from ddcompile.parameters.reals import ConcaveScale, RealAxis
from ddcompile.parameters.sticks import proportion
from ddcompile.parameters.tabulation import Tabulation

MOST_GAUSS_POINTS = 48  # past this many, an adaptive grid is smaller
GAUSS_RANGE = 1e-30, 1e30  # of the pseudo-counts for which Gauss-Jacobi points keep their digits
FIRST_STEPS = 0.15, 0.15, 0.3, 0.6, 1.2  # the first cells' width, by how many adaptive grids one table joins


class Switch(IntEnum):
    """How a summand weighs the envelope.

    A table is scaled by its greatest entry, and a logarithm of 1e100 would leave the others no digit. So one pass caps
    the summand, and another scales it down to see what lies above the cap.
    """

    OFF = 0
    CAPPED = 1
    SCALED = 2


class GridSummand(NamedTuple):
    """A term of the query's expression with this `number`. It weighs the graph unless its `switch` is `OFF`."""

    number: int
    formula: Expression
    switch: int


class Tables(NamedTuple):
    """`smooth` weights, one for each scope, and then the CPTs of the level sets of one stick and of several.

    The weights that are kept `apart` come with the scales on which they are log-concave (see `DensityFactor`).
    """

    smooth: list[Enclosed]
    apart: list[tuple[Enclosed, dict[int, ConcaveScale]]]
    exact: list[Enclosed]
    fractions: list[Enclosed]


class Integrand:
    """It is filled in while a network is lowered onto `onto_grids`, and only read after that."""

    def __init__(self, onto_grids: GridLowering, work: float) -> None:
        self._work_left = work  # for the sums over rows that need no grid
        self.onto_grids = onto_grids
        self.symbols = onto_grids.symbols
        self.priors = onto_grids.priors
        self.trees = onto_grids.trees
        self.summands: list[GridSummand] = []
        self.conjugates: dict[str, Conjugate] = {}
        self._densities: list[DensityFactor] = []
        self._powers: list[tuple[GridEntry, Term]] = []
        self._tabulations: list[tuple[Tabulation, list[GridEntry]]] = []
        # By CPT, whose entries exclude each other.
        self._degrees: dict[Hashable, dict[int, float]] = defaultdict(dict)

    @property
    def general(self) -> bool:
        """Whether it has more than Dirichlets and probabilities."""
        return bool(
            self._densities or self.conjugates or self.onto_grids.supports or self.onto_grids.measured
        )

    def _entry_degrees(self, entry: GridEntry) -> dict[int, float]:
        axes = self.symbols.axes(*entry.expressions)
        return {
            axis: math.inf if entry.row or entry.density else self.symbols.degree(entry.expressions[0], axis)
            for axis in axes
        }

    def _raise_degrees(self, table: Hashable, degrees: Mapping[int, float]) -> None:
        known = self._degrees[table]
        known |= {axis: max(degree, known.get(axis, 0)) for axis, degree in degrees.items()}

    # What is integrated

    def add_powers(self, table: Hashable, counts: Mapping[Atom, Term]) -> None:
        """Multiply by some atoms of one source, each raised to its count. The counts share one scope."""
        (source, _), (scope, _) = next(iter(counts.items()))
        powers: dict[GridEntry, np.ndarray] = {}
        for atom, count in counts.items():
            if isinstance(source, str) and source in self.trees:
                entries = [GridEntry((proportion(*step),)) for step in self.trees[source].path(atom[1])]
            else:
                entries = [self.onto_grids.entry(atom)]
            for entry in entries:
                powers[entry] = powers.get(entry, 0) + count.values
        degrees: dict[int, np.ndarray] = {}
        for entry, times in powers.items():
            self._powers.append((entry, Term(scope, np.asarray(times))))
            for axis, degree in self._entry_degrees(entry).items():
                degrees[axis] = degrees.get(axis, 0) + np.where(times > 0, degree, 0) * times
        self._raise_degrees(table, {axis: float(np.max(degree)) for axis, degree in degrees.items()})

    def add_tabulation(self, tabulation: Tabulation) -> None:
        entries = dict(zip(tabulation.atoms, map(self.onto_grids.entry, tabulation.atoms), strict=True))
        for name, components in self.onto_grids.chains.items():
            # Where all of a chain's components appear, the others determine the last, which saves an axis.
            if len(components) > 2 and all(
                (name, position) in entries for position in range(len(components))
            ):
                *others, (_, values) = components
                scope = union(*(term.scope for term in others))
                rest = 1 - sum(aligned(term.values, term.scope, scope) for term in others)
                last = values[np.searchsorted((values[1:] + values[:-1]) / 2, rest)]
                entries[name, len(others)] = self.onto_grids.leaf(name, Term(scope, last))
        self._tabulations.append((tabulation, list(entries.values())))
        degrees = list(map(self._entry_degrees, entries.values()))
        for axis in union(*degrees):
            by_group = tabulation.degrees(np.array([each.get(axis, 0) for each in degrees]))
            total = by_group @ tabulation.cases if tabulation.whole_cases else math.inf
            self._raise_degrees(tabulation, {axis: float(total)})

    def add_density(
        self,
        density: LogDensity,
        unimodal: bool,
        rows: MeasuredRows | None,
        apart: Mapping[int, ConcaveScale],
    ) -> None:
        """Multiply by a density, or by its product over some rows. `apart` is as in a `DensityFactor`."""
        values, counts = (rows.values, rows.counts) if rows else ({}, np.ones(1))
        unimodal = unimodal or not self.symbols.axes(density.log)
        highest = None if unimodal else self._conditional(rows, density.highest)
        products = []
        for outer, inner, _ in densities.separated(density.log) if unimodal else [Product(ONE, density.log)]:
            plain = unimodal and rows is not None and rows.condition == ONE
            if plain and (squares := densities.sum_of_squares(inner, values, counts)):
                products.append(Product(outer, squares, summed=True))
            elif self.symbols.axes(inner):
                products.append(Product(outer, self._conditional(rows, inner)))
            else:  # A sufficient statistic, which is the same on every grid.
                leaf = self.onto_grids.leaf(len(self.symbols.leaves), self.counted(rows, inner))
                products.append(Product(outer, leaf.expressions[0], summed=True))
        for scope, alike in densities.by_scope(self.symbols, products).items():
            self._densities.append(DensityFactor(scope, tuple(alike), values, counts, highest, apart))
            self.make_adaptive(scope)

    def _conditional(self, rows: MeasuredRows | None, inner: Expression) -> Expression:
        if rows is None or rows.condition == ONE:
            return inner
        return operation("weigh", self.onto_grids.in_logits(rows.condition), inner)

    def counted(self, rows: MeasuredRows | None, expression: Expression) -> Term:
        """The sum of an expression of leaves and measurements over the rows whose condition holds."""
        values, counts = (rows.values, rows.counts) if rows else ({}, np.ones(1))
        expression, graph = self._conditional(rows, expression), self.onto_grids.graph
        graph.reserve(scope := self.symbols.scope(expression), "the counts of the data")
        costs = densities.costs(self.symbols, expression, len(counts), False)
        self._work_left -= sum(graph.entries(part) * work for part, work in costs)
        if self._work_left < 0:
            raise TooLargeError("the data have too many distinct rows to sum exactly", advice=USE_NUTS)
        total = densities.row_sum(Points(self.symbols, {}, graph.sizes), expression, scope, values, counts)
        return Term(scope, np.broadcast_to(total, graph.shape(scope)))

    def make_adaptive(self, scope: Scope) -> None:
        self._raise_degrees("densities", {axis: math.inf for axis in scope if axis in self.priors})

    def add_summand(self, number: int, expression: Expression) -> None:
        formula = self.onto_grids.formula(expression)
        switch = self.onto_grids.graph.auxiliary("the question", len(Switch))
        self.summands.append(GridSummand(number, formula, switch))
        self._raise_degrees("the question", self._entry_degrees(GridEntry((formula,))))

    # One choice of grids

    def scopes(self) -> list[Scope]:
        """Of the tables that are made for each choice."""
        symbols = self.symbols
        found = [union(count.scope, symbols.scope(*entry.expressions)) for entry, count in self._powers]
        for _, entries in self._tabulations:
            found.append(union(*(symbols.scope(*entry.expressions) for entry in entries)))
        found += (each.scope for each in (*self._densities, *self.conjugates.values()))  # type: ignore[attr-defined]
        found += (
            (*symbols.scope(level_set.function), level_set.variable)
            for level_set in self.onto_grids.level_sets.values()
        )
        found += ((*symbols.scope(summand.formula), summand.switch) for summand in self.summands)
        return list(dict.fromkeys(tuple(sorted(scope)) for scope in found))

    def _entries(self) -> list[GridEntry]:
        entries = [entry for entry, _ in self._powers]
        entries += (entry for _, listed in self._tabulations for entry in listed)
        return list(dict.fromkeys(entries))

    def density_costs(self, enclosing: bool) -> Iterator[tuple[Scope, float]]:
        """Scopes, with the work for each of their entries."""
        for density in self._densities:
            yield from density.costs(self.symbols, enclosing)
        for conjugate in self.conjugates.values():
            yield from conjugate.costs()
        for entry in self._entries():
            if entry.density:
                yield from densities.costs(self.symbols, entry.expressions[0], 1, enclosing)

    def formulas(self) -> list[tuple[Scope, int]]:
        """Each formula's scope, and how many operations it has."""
        entries = (entry for entry in self._entries() if not entry.density)
        expressions = dict.fromkeys(expression for entry in entries for expression in entry.expressions)
        return [
            (self.symbols.scope(e), sum(isinstance(part, Operation) for part in walk(e))) for e in expressions
        ]

    def named_rows(self) -> list[tuple[Scope, int]]:
        """For each named distribution, its arguments' scope and how many states are worked out at each point."""
        symbols = self.symbols
        return [(symbols.scope(*row.expressions), len(symbols.numbers(row))) for row in symbols.states]

    @property
    def likelihood_numbers(self) -> int:
        """How many numbers are worked out for each entry of the most expensive table."""
        return max((tabulation.numbers_per_entry for tabulation, _ in self._tabulations), default=0)

    def first_grids(
        self, shown: Iterable[Scope], apart: Container[Hashable] = ()
    ) -> tuple[dict[int, Grid], int]:
        """A grid for each stick, and how many adaptive ones one table joins. Those of `shown` joints are adaptive.

        Of the CPTs in `apart`, each answer involves one at most, and the others sum to one.
        """
        shown = list(shown)
        compared = self.symbols.axes(
            *(level_set.function for level_set in self.onto_grids.level_sets.values())
        )
        degrees = dict.fromkeys(self.priors, 0.0) | dict.fromkeys(union(compared, *shown), math.inf)
        highest = dict.fromkeys(self.priors, 0.0)
        for key, table in self._degrees.items():
            for axis, degree in table.items():
                if key in apart:
                    highest[axis] = max(highest[axis], degree)
                else:
                    degrees[axis] += degree
        degrees = {axis: degree + highest[axis] for axis, degree in degrees.items()}
        grids: dict[int, Grid] = {}
        for axis, prior in self.priors.items():
            if isinstance(prior, RealAxis):
                continue
            _, hits, misses = prior
            moderate = GAUSS_RANGE[0] < min(hits, misses) and max(hits, misses) < GAUSS_RANGE[1]
            if degrees[axis] < 2 * MOST_GAUSS_POINTS and moderate:
                grids[axis] = gauss_grid(hits, misses, int(degrees[axis]) // 2 + 1)
        adaptive = self.priors.keys() - grids.keys()
        dimension = max((len(adaptive.intersection(scope)) for scope in (*self.scopes(), *shown)), default=0)
        return grids | {
            axis: self.grid(axis, self.first_step(dimension)) for axis in sorted(adaptive)
        }, dimension

    def first_step(self, dimension: int) -> float:
        return FIRST_STEPS[min(dimension, len(FIRST_STEPS) - 1)]

    def grid(self, axis: int, step: float, bulk: Bulk | None = None) -> AdaptiveGrid:
        """With cells so wide around this bulk, or around the prior's."""
        roots = self.onto_grids.roots.get(axis, [])
        if isinstance(prior := self.priors[axis], RealAxis):
            return prior.first_grid(roots, step, bulk)
        return AdaptiveGrid.first(*prior, roots, self._marks(axis), step, bulk)

    def refined(self) -> list[str]:
        """The parameters that have an adaptive grid whatever is asked."""
        grids = self.first_grids([])[0]
        return list(
            union(self.priors[axis].parameter for axis in grids if isinstance(grids[axis], AdaptiveGrid))
        )

    def _marks(self, axis: int) -> list[float]:
        """Logits close enough to see any one term of a hidden case's likelihood, which the others might mask."""
        degree = 0.0
        for tabulation, entries in self._tabulations:
            degrees = np.array([self._entry_degrees(entry).get(axis, 0) for entry in entries])
            degree = max(degree, tabulation.degrees(np.nan_to_num(degrees, posinf=1)).max())
        cells = math.ceil(math.sqrt(degree)) if degree > GENTLE_DEGREE else 0
        return [2 * math.log(math.tan(math.pi / 2 * edge / cells)) for edge in range(1, cells)]

    def sized(self, graph: FactorGraph, grids: Mapping[int, Grid]) -> GraphBuilder:
        """The graph with a state for each point, and with room reserved for the tables."""
        builder = graph.builder()
        for axis, grid in grids.items():
            builder.sizes[axis] = len(grid.log_weights)
        for scope in self.scopes():
            builder.reserve(scope, "a formula", 2)
        for scope, states in self.named_rows():
            builder.afford(scope, "a named distribution", 4 * states)
        return builder

    def tabulate(self, points: Points) -> Tables:
        weights = [_raised(points, entry, count) for entry, count in self._powers]
        for tabulation, entries in self._tabulations:
            cases = float(np.abs(tabulation.cases).sum())
            weights.append(tabulation.over([_entry(points, entry, cases) for entry in entries], points.sizes))
        concave: dict[frozenset[tuple[int, ConcaveScale]], list[Enclosed]] = defaultdict(list)
        for density in self._densities:
            apart = frozenset(pair for pair in density.apart.items() if pair[0] in density.scope)
            (concave[apart] if apart and density.highest is None else weights).append(density.over(points))
        weights += (conjugate.over(points) for conjugate in self.conjugates.values())
        tables = Tables(list(merged(weights, points)), [], [], [])
        for apart, alike in concave.items():
            tables.apart.extend((table, dict(apart)) for table in merged(alike, points))
        for level_set in self.onto_grids.level_sets.values():
            if len(self.symbols.axes(level_set.function)) == 1:
                tables.exact.append(level_sets.exact_table(level_set, points))
            else:
                tables.fractions.append(level_sets.fraction_table(level_set, points))
        return tables

    def add_weights(self, graph: GraphBuilder, points: Points, tables: Tables) -> dict[int, int]:
        """Add the tables themselves, and not their envelopes. Returns the factor of each grid's own weights."""
        weights = {
            axis: graph.add(
                TableFactor((axis,), grid.log_weights, logarithmic=True, source=self.priors[axis].parameter)
            )
            for axis, grid in points.grids.items()
        }
        for scope, logs, _ in (*tables.smooth, *(table for table, _ in tables.apart)):
            graph.add(TableFactor(scope, logs, logarithmic=True, source="parameters"))
        for scope, logs, _ in (*tables.exact, *tables.fractions):
            graph.add(TableFactor(scope, np.exp(logs), source="comparisons"))
        return weights


def _entry(points: Points, entry: GridEntry, cases: float) -> Enclosed:
    if not entry.density:
        return points.entry(entry, cases)
    scope = points.symbols.scope(*entry.expressions)
    logs, upper = densities.enclosure(points, LogDensity(*entry.expressions), scope, cases, {})
    return Enclosed(scope, logs[0], upper[0])


def _raised(points: Points, entry: GridEntry, count: Term) -> Enclosed:
    value = _entry(points, entry, float(count.values.max()))
    scope = union(count.scope, value.scope)
    times = aligned(count.values, count.scope, scope)

    def power(logs: np.ndarray) -> np.ndarray:
        logs = aligned(np.asarray(logs), value.scope, scope)
        return times * (logs if np.isfinite(logs).all() else np.where(times > 0, logs, 0))

    logs = power(value.logs)
    return Enclosed(scope, logs, logs if value.upper is value.logs else power(value.upper))


def merged(weights: Iterable[Enclosed], points: Points) -> Iterator[Enclosed]:
    """One product for each scope."""
    by_scope = defaultdict(list)
    for weight in weights:
        by_scope[tuple(sorted(weight.scope))].append(weight)
    for scope, alike in by_scope.items():
        start = np.zeros(points.shape(scope))
        logs = sum((aligned(weight.logs, weight.scope, scope) for weight in alike), start)
        if all(weight.upper is weight.logs for weight in alike):
            yield Enclosed(scope, logs, logs)
        else:
            yield Enclosed(scope, logs, sum((aligned(w.upper, w.scope, scope) for w in alike), start))
