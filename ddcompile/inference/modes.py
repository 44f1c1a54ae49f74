"""Maximising over parameters. A grid's point weighs its density times its volume, so the volume is divided out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from ddcompile.compiler.factors import TableFactor, union
from ddcompile.errors import EvidenceError
from ddcompile.lowering.graph import Lowered


def on_grids(lowered: Lowered) -> bool:
    from ddcompile.parameters.strategy import Quadrature

    return any(isinstance(strategy, Quadrature) for strategy in lowered.strategy.values())


class ParameterModes:
    """`graph` weighs these components by their joint density, and its `axes` determine them."""

    def __init__(self, lowered: Lowered, components: Sequence[str]) -> None:
        self.graph = lowered.graph
        self._logs: dict[str, list[tuple[int, np.ndarray]]] = {}  # of each component's sticks
        self._steps: dict[str, tuple[int, np.ndarray]] = {}  # the values of each that has one variable
        self._log_volumes: dict[int, np.ndarray] = {}
        for label in components:
            self._add(lowered, label, components)
        self.axes = union((axis for axis, _ in self._steps.values()), self._log_volumes)
        if self._log_volumes:
            builder = lowered.graph.builder()
            builder.factors += (
                TableFactor((a,), -logs, logarithmic=True) for a, logs in self._log_volumes.items()
            )
            self.graph = builder.build()

    def _add(self, lowered: Lowered, label: str, components: Sequence[str]) -> None:
        from ddcompile.parameters.grids import AdaptiveGrid
        from ddcompile.parameters.strategy import Quadrature, SumChain

        name, position = lowered.network.components[label]
        strategy = lowered.strategy[name]
        if isinstance(strategy, SumChain):
            (axis,), values = strategy.components[position]
            if domain := lowered.network.parameters[name].domain:
                values = np.array(domain.states, object)
            self._steps[label] = axis, values
            return
        assert isinstance(strategy, Quadrature)
        if strategy.support:
            grid = cast("AdaptiveGrid", strategy.grids[axis := strategy.tree.axis])
            logits = grid.logits(grid.positions)
            self._steps[label] = axis, strategy.support.values(logits)
            slopes = grid.log_stretch(grid.positions) + strategy.support.log_slopes(logits)
            self._log_volumes[axis] = np.log(grid.widths) + slopes
            return
        if lowered.network.parameters[name].prior is None and lowered.pseudo_counts(name).min() < 1:
            raise EvidenceError(
                f"{name} has a pseudo-count below 1, so its density has no maximum; ask for its mean"
            )
        asked = {at for owner, at in map(lowered.network.components.__getitem__, components) if owner == name}
        path = dict(strategy.tree.path(position))
        self._logs[label] = [(axis, strategy.grids[axis].logs[side]) for axis, side in path.items()]
        for axis, members, _ in strategy.tree.walk():
            if axis in path and isinstance(stick := strategy.grids[axis], AdaptiveGrid):
                # The Jacobian has a share once for each dimension under it, where all that is not asked is one.
                dimensions = [
                    len(asked.intersection(side)) + (not asked.issuperset(side)) for side in members
                ]
                stretch = stick.log_stretch(stick.positions)
                self._log_volumes[axis] = np.log(stick.widths) + stretch + dimensions @ stick.logs

    def at(self, states: Mapping[int, int]) -> tuple[dict[str, Any], float]:
        """The components' values at a point, and ln of its volume."""
        values = {label: values.item(states[axis]) for label, (axis, values) in self._steps.items()}
        for label, factors in self._logs.items():
            values[label] = math.exp(sum(logs[states[axis]] for axis, logs in factors))
        return values, float(sum(logs[states[axis]] for axis, logs in self._log_volumes.items()))
