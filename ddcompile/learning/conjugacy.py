"""Which parameters are Dirichlets given the complete-data counts, and so have closed-form updates."""

from __future__ import annotations

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.filtered import StateSpaceEStep
from ddcompile.data.space import Derived, ParameterSpace
from ddcompile.data.statistics import SufficientStatistics

DAGGER = "\N{DAGGER}"  # marks the hidden links of a noisy-OR
GRIDDED = "has a resolution"


def non_conjugate(space: ParameterSpace, statistics: SufficientStatistics) -> dict[str, str]:
    """The parameters whose posterior given the counts is no Dirichlet, each with the cause."""
    network = space.network
    causes = {name: GRIDDED for name, parameter in network.parameters.listed.items() if parameter.resolution}
    for row in used_rows(space, statistics):
        for name in row.parameters:
            causes[name] = f"is in a formula for {row.child.partition(DAGGER)[0]}"
    for name in space.constrained:
        causes[name] = "is in a constraint"
    return causes


def used_rows(space: ParameterSpace, statistics: SufficientStatistics) -> list[Derived]:
    """The derived rows that the data bear on."""
    if not space.derived:
        return []
    used = np.zeros(space.width + 1, bool)
    for factor, sources in space.uncertain.items():
        used[sources] |= statistics.used[factor]
    return [derived for derived in space.derived.values() if used[derived.span].any()]


def conjugate_components(estep: EStep) -> np.ndarray:
    """The components of the fixed Dirichlets that no formula and no other prior reads."""
    space = estep.space
    if isinstance(estep, StateSpaceEStep):  # Its formulas have no slots, and it counts nothing.
        return np.zeros(space.size, bool)
    others = space.marked([*non_conjugate(space, estep.statistics), *space.hyperparameters])
    return ~(others | np.isnan(space.pseudo_counts))
