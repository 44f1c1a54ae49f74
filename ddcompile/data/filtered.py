"""A long table whose likelihood comes from a Kalman filter, since it hides real variables of a state space model."""

from __future__ import annotations

import copy

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.space import ParameterSpace
from ddcompile.data.statespace import StateSpace, columns_of
from ddcompile.data.statistics import sufficient_statistics
from ddcompile.data.windows import windows_of
from ddcompile.model.cases import Cases
from ddcompile.model.network import Network
from ddcompile.model.unrolling import column_of


class StateSpaceEStep(EStep):
    """It counts nothing and has no slots. `gradients/kalman.py` differentiates the filter of its `model`."""

    def __init__(self, space: ParameterSpace, cases: Cases, device: str) -> None:
        assert cases.steps is not None
        self.space = copy.copy(space)
        self.space.general = True
        self.cases, self.device, self.usage = cases, device, cases.usage
        statistics, self.incomplete = sufficient_statistics(space, Cases.empty())
        self.statistics = statistics._replace(cases=cases.counts.sum().item())
        self.model = StateSpace(space.declared, {*cases.values, *cases.steps.values})
        self.windows = windows_of(self.model.network, cases)


def hides_state(network: Network, cases: Cases) -> bool:
    """Whether a long table's likelihood needs a Kalman filter, and can have one."""
    if not (cases.steps and network.linked and columns_of(network)):
        return False
    values = {**cases.values, **cases.steps.values}
    parents = (column_of(network, parent) for each in network.normals.values() for parent in each.linear)
    exact = any(normal.exact for normal in network.normals.values())
    return exact or any(np.isnan(values.get(name, np.nan)).any() for name in set(parents))
