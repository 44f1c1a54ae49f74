"""How to sum out the cases that have hidden values, chosen from shapes alone.

Each group of equal cases is a power of a polynomial. Groups that share parameters are either multiplied out into
counts (`expansion.py`), which is exact, or evaluated on their parameters' grids (`tabulation.py`).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import FactorGraph, GraphBuilder, Sum, TableFactor, connected, union
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import planned
from ddcompile.errors import TooLargeError
from ddcompile.parameters.budget import ENTRY_WORK, TERM_WORK, Budget, too_much_hidden
from ddcompile.parameters.expansion import HUGE, GroupProduct
from ddcompile.parameters.likelihood import Atoms, CaseGroup
from ddcompile.parameters.tabulation import Tabulation

# Costs are in entries of the tables that a way needs.
BYTES_PER_ENTRY = 64  # with the temporaries that make it
ALWAYS_EXPANDED = 1e6  # expansion is exact, so up to here it wins even over a smaller grid
USUAL_POINTS = 40  # of an adaptive grid that is fine enough
ROUNDS = 4  # refining a grid costs about this many times its last tables
GRID_ENTRY = 8  # how many entries of an expansion cost as much as one on a grid that is refined
# Counts are tabulated over what they depend on up to this many entries, and chained beyond.
SHARED_TABLE = 2**22
WHOLE_ATOMS = 64  # groups with more atoms than this are multiplied together only if they share them all


class GroupPlan(NamedTuple):
    """The products to multiply out, and the sets of groups to tabulate, each over the grids of its parameters."""

    products: list[GroupProduct]
    tables: list[Tabulation]

    def size(self) -> float:
        """In bytes, once the products are multiplied out."""
        terms = (product.size * (2 if product.dense else 1 + len(product.box)) for product in self.products)
        return 8 * sum(terms) + sum(table.coefficients.nbytes + table.powers.nbytes for table in self.tables)


def plan_groups(
    atoms: Atoms,
    groups: Iterable[CaseGroup],
    gridded: Collection[str],
    budget: Budget,
    compared: Collection[frozenset[str]] = (),
) -> GroupPlan:
    """The cheapest way for each set of groups.

    The `gridded` parameters have a grid in any case, and each set in `compared` has a table over all their grids.
    """
    alike: dict[frozenset[str], list[CaseGroup]] = defaultdict(list)
    for group in groups:
        alike[frozenset(atoms.parameters_in(group.polynomial))].append(group)
    # A lone formula needs its grids whatever is done with the rest.
    lone = (names for names, some in alike.items() if any(len(group.polynomial) == 1 for group in some))
    gridded = set(gridded).union(*lone)
    plan = GroupPlan([], [])
    most = min(budget.memory / BYTES_PER_ENTRY, budget.work / ENTRY_WORK)
    for sets in connected((names, names) for names in alike):
        joined = {names: alike[names] for names in sets}
        gridless = all(names.isdisjoint(gridded) for names in sets)
        by_expansion, products = _expansion_cost(atoms, list(joined.values()), gridded, most, budget.work)
        enough = gridless and by_expansion <= min(ALWAYS_EXPANDED, most)
        by_grids = math.inf if enough else _tabulation_cost(atoms, joined, most, budget.work)
        if min(by_expansion, by_grids) > most:
            raise too_much_hidden(max(map(sorted, sets), key=len))
        # An expansion would only multiply a table that is there already.
        shared = by_grids <= most and any(map(frozenset().union(*sets).issubset, compared))
        if not shared and by_expansion <= min(
            max(GRID_ENTRY * by_grids, ALWAYS_EXPANDED) if gridless else by_grids, most
        ):
            plan.products.extend(products)
        else:
            plan.tables.extend(Tabulation(some, budget.memory) for some in joined.values())
    return plan


class _Sketch(GraphBuilder):
    """A factor graph of shapes without numbers."""

    def table(self, scope: Sequence[int]) -> None:
        self.add(TableFactor(tuple(scope), np.ones(())))

    def cost(self, most: float) -> float:
        sizes = [self.entries(factor.scope) for factor in self.factors if isinstance(factor, TableFactor)]
        if max(sizes) > most or len(sizes) == 1:
            return float(min(max(sizes), HUGE))
        return quick_memory(self.build(), Request()) / 24


def quick_memory(graph: FactorGraph, request: Request) -> float:
    """The bytes for the best of a few plans. Given no memory to fit in, the planner does not search for long."""
    found = planned(replace(graph, memory=1e-9), request, search_effort=0)
    return (found.needed or math.inf) if isinstance(found, TooLargeError) else found.plan.memory


def _grid_variables(sketch: _Sketch, atoms: Atoms, names: Iterable[str]) -> dict[str, list[int]]:
    found = {}
    for name in names:
        parameter = atoms.network.parameters[name]
        axes = max(len(parameter.components) - 1, 1)
        points = parameter.domain.size if parameter.domain else parameter.resolution or USUAL_POINTS
        found[name] = [sketch.variable(name, points) for _ in range(axes)]
    return found


def _tabulation_cost(
    atoms: Atoms, alike: Mapping[frozenset[str], list[CaseGroup]], most: float, most_work: float
) -> float:
    sketch = _Sketch(0)
    variables, work = _grid_variables(sketch, atoms, sorted(union(*alike))), 0.0
    for names, groups in alike.items():
        sketch.table(scope := union(*(variables[name] for name in sorted(names))))
        work += min(sketch.entries(scope), HUGE) * (len(groups) + max(len(g.polynomial) for g in groups)) / 4
    return max(sketch.cost(most), _as_entries(work, most, most_work / ROUNDS))


def _as_entries(terms: float, most: float, most_work: float) -> float:
    """Terms take little memory, and count against the limit on work alone."""
    return min(terms, most) if terms * TERM_WORK <= most_work else max(terms, 2 * most)


def _expansion_cost(
    atoms: Atoms, alike: list[list[CaseGroup]], gridded: Collection[str], most: float, most_work: float
) -> tuple[float, list[GroupProduct]]:
    everything = [group for groups in alike for group in groups]
    if not all(group.whole for group in everything) or all(len(g.polynomial) == 1 for g in everything):
        return math.inf, []
    every_atom = {atom for group in everything for atom in group.polynomial.atoms}
    first = {
        source
        for source, _ in every_atom
        if not isinstance(source, str) or source in gridded or atoms.network.parameters[source].resolution
    }
    if len(every_atom) * max(sum(len(group.polynomial) for group in groups) for groups in alike) > most:
        return math.inf, []
    choices = [[GroupProduct(groups, first) for groups in alike]]
    if len(alike) > 1 and len(every_atom) <= WHOLE_ATOMS:
        choices.append([GroupProduct(everything, first)])
    costs = [_products_cost(atoms, products, first, most, most_work) for products in choices]
    return min(costs), choices[costs.index(min(costs))]


def _products_cost(
    atoms: Atoms, products: list[GroupProduct], gridded: Collection[object], most: float, most_work: float
) -> float:
    """The work of multiplying out, or the tables that then weigh each parameter by its counts."""
    expansion = max(
        _as_entries(sum(product.work for product in products), most, most_work),
        *(max(product.widest, product.size) for product in products),
    )
    if expansion > most or (len(products) == 1 and not gridded and expansion <= ALWAYS_EXPANDED):
        return expansion
    sketch, seen = _Sketch(0), defaultdict(list)
    for product in products:
        sketch.table(scope := [sketch.variable("split", size) for size in product.shape])
        for source, forms in product.forms(sketch, scope):
            used = list(union(*(slopes for _, slopes in forms.values()))) if product.dense else scope
            seen[source].append(
                (used, {position: int(product.reach[source, position]) for position in forms})
            )
    # Each atom's counts are held too, and again with their parameter.
    expansion = max(
        expansion,
        min(sum(sketch.entries(used) * len(reach) for uses in seen.values() for used, reach in uses), HUGE),
    )
    names = union(*(atoms.parameters(source) for source in seen if source in gridded))
    grids = _grid_variables(sketch, atoms, names)
    if len(grids) > 1:
        sketch.table([variables[0] for variables in grids.values()][:2])  # Most constraints join two.
    for source, uses in seen.items():
        if source in gridded:
            axes = union(
                *(grids[name][: 1 if isinstance(source, str) else None] for name in atoms.parameters(source))
            )
            for scope, _ in uses:
                sketch.table([*scope, *axes])
        elif (cost := _sketch_counts(sketch, uses)) > most:
            return cost
    return max(expansion, sketch.cost(most))


def _sketch_counts(sketch: _Sketch, uses: list[tuple[list[int], dict[int, int]]]) -> float:
    """A parameter's table over its uses or over their running counts, and its size."""
    totals: dict[int, int] = defaultdict(lambda: 1)
    for _, reach in uses:
        for position, most in reach.items():
            totals[position] += most
    scope = list(union(*(used for used, _ in uses)))
    if sketch.entries(scope) > max(math.prod(totals.values()), SHARED_TABLE):
        sums: dict[int, int] = {}
        for used, reach in uses:
            for position, most in reach.items():
                sketch.table([*used, step := sketch.variable("count", most + 1)])
                if position in sums:
                    before = sums[position], step
                    step = sketch.variable("count", sketch.sizes[sums[position]] + most)
                    sketch.add(Sum((step, *before), 0))
                sums[position] = step
        scope = list(sums.values())
    sketch.table(scope)
    return float(min(sketch.entries(scope), HUGE))
