"""The choice of how each parameter is summed out. It is made from shapes alone, before any table is filled in.

- `Mean`: one CPT alone draws from it, so the network sees only its means.
- `CollapsedCounts`: it is only ever drawn from, so it sees nothing but how often each component was drawn.
- `Quadrature`: it is in a formula or a comparison, or its counts would be too many, so it is integrated on grids.
- `SumChain`: it has a `resolution`, so it is the discrete Dirichlet of Choi and Darwiche.
- `Enumerated`: it is discrete, so it is one more variable.
- `conjugacy.Conjugate`: it is a Dirichlet or a gamma that sees only counts, and its prior may use parameters.
- `Barren`: its prior is no fixed Dirichlet, and nothing that is asked or given depends on it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.compiler.factors import Variables, connected, union
from ddcompile.lowering.graph import Strategy
from ddcompile.lowering.terms import Term
from ddcompile.parameters.budget import Budget
from ddcompile.parameters.costs import USUAL_POINTS, GroupPlan, plan_groups
from ddcompile.parameters.grids import Grid
from ddcompile.parameters.likelihood import Atoms, CaseGroup, Use
from ddcompile.parameters.polynomials import Atom
from ddcompile.parameters.reals import Support
from ddcompile.parameters.sticks import Stick

# Entries in the widest table of counts. Counts give exact posteriors, so up to here they win over any grid.
ALWAYS_COUNTED = 2**16
# Counts are functions of the variables and a grid's points are not, so only counts keep MAP and entropy narrow.
COUNTED_FOR_ASSIGNMENTS = 2**24
GRID_HANDICAP = 8  # how many times smaller a grid must be to win
MOST_LOG_POINTS = 16  # ln of the joint points, about nine million, of grids that replace counts


@dataclass(frozen=True, eq=False)
class CollapsedCounts(Strategy):
    """At each flat entry of this factor, the components were drawn `counts[entry]` times."""

    factor: int
    counts: np.ndarray

    def __str__(self) -> str:
        return "by collapsed counts"


@dataclass(frozen=True, eq=False)
class Quadrature(Strategy):
    """`grids` has each stick's, once they are chosen. A real parameter has a `support`, and one stick."""

    tree: Stick
    grids: Mapping[int, Grid] = field(default_factory=dict)
    support: Support | None = None

    def __str__(self) -> str:
        return "by quadrature"


@dataclass(frozen=True, eq=False)
class SumChain(Strategy):
    """Each component's value over its variable."""

    components: tuple[Term, ...]

    def __str__(self) -> str:
        return "on its chain"


class Enumerated(SumChain):
    def __str__(self) -> str:
        return "over its states"


class Barren(Strategy):
    def __str__(self) -> str:
        return "not needed"


class Choice(NamedTuple):
    """The parameters that get a grid or a chain, and how the hidden data's groups are summed."""

    gridded: frozenset[str]
    plan: GroupPlan


def choose(
    atoms: Atoms,
    uses: Sequence[Use],
    groups: Sequence[CaseGroup],
    required: Collection[str],
    compared: frozenset[frozenset[str]],
    variables: Variables,
    assignments: bool,
    budget: Budget,
    cache: Cache,
) -> Choice:
    """Every parameter of `uses` and `groups` that is not `gridded` goes by collapsed counts."""
    parameters = atoms.network.parameters
    gridded = set(required)
    for use in uses:
        names = atoms.parameters(use.source)
        if atoms.mixtures(use) is None or any(parameters[name].resolution for name in names):
            gridded.update(names)

    # Evidence seldom changes the choice, and its products keep what they have multiplied out.
    key = frozenset(gridded), compared, tuple((group.polynomial.key, group.cases) for group in groups)
    plan = (
        cache.get(key, lambda: plan_groups(atoms, groups, gridded, budget, compared), GroupPlan.size)
        if groups
        else GroupPlan([], [])
    )
    for table in plan.tables:
        gridded.update(*(atoms.parameters(source) for source, _ in table.atoms))
    for source in (source for product in plan.products for source in product.sources):
        if not isinstance(source, str) or parameters[source].resolution:
            gridded.update(atoms.parameters(source))

    expanded = {source for product in plan.products for source in product.sources}
    undecided = [use for use in uses if not gridded.issuperset(atoms.parameters(use.source))]
    for tied in connected((use, (use.table, *atoms.parameters(use.source))) for use in undecided):
        names = union(*(atoms.parameters(use.source) for use in tied))
        by_counts, by_grids = _log_sizes(atoms, tied, variables)
        least = math.log(COUNTED_FOR_ASSIGNMENTS if assignments else ALWAYS_COUNTED)
        if (
            expanded.isdisjoint(names)
            and by_counts > least
            and by_grids < min(by_counts - math.log(GRID_HANDICAP), MOST_LOG_POINTS)
        ):
            gridded.update(names)
    return Choice(frozenset(gridded), plan)


def _log_sizes(atoms: Atoms, uses: Sequence[Use], variables: Variables) -> tuple[float, float]:
    """ln of the joint states that some uses add to the circuit's width, by collapsed counts and by quadrature."""
    most: dict[Atom, dict[object, int]] = defaultdict(dict)  # draws of a component, by CPT
    choices: dict[object, int] = defaultdict(int)
    for use in uses:
        if isinstance(use.source, str):
            reach: dict[Atom, int] = {
                (use.source, position): int(count.values.max()) for position, count in use.counts.items()
            }
        else:
            reach = defaultdict(int)
            for polynomial in atoms.mixtures(use) or ():
                choices[use.table] += len(polynomial)
                for atom, power in zip(
                    polynomial.atoms, polynomial.powers.max(axis=0, initial=0), strict=True
                ):
                    reach[atom] = max(reach[atom], int(power))
        for atom, power in reach.items():
            most[atom][use.table] = max(most[atom].get(use.table, 0), power)

    scope = union(*(count.scope for use in uses for count in use.counts.values()))
    tabulated = math.log(variables.entries(scope)) + sum(map(math.log, filter(None, choices.values())))
    chained = sum(math.log1p(sum(draws.values())) for draws in most.values())
    degrees: dict[str, int] = defaultdict(int)
    for (name, _), draws in most.items():
        assert isinstance(name, str)
        degrees[name] = max(degrees[name], sum(draws.values()))
    by_grids = sum(
        (len(atoms.network.parameters[name].components) - 1) * math.log(min(degree // 2 + 1, USUAL_POINTS))
        for name, degree in degrees.items()
    )
    return min(tabulated, chained), by_grids
