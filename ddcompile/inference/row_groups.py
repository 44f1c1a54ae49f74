"""Groups of hidden normal variables, for many rows at once. Arrays have axes (draw, state of the free parents, row)."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ddcompile.engine.lanes import WIDTH
from ddcompile.errors import DataError
from ddcompile.gaussian import mixtures
from ddcompile.inference.normals import parameters_in
from ddcompile.inference.rows import Rows
from ddcompile.lowering.draws import Draws
from ddcompile.model.groups import NormalGroup, NormalGroups
from ddcompile.model.network import Network

LINES = 2**13  # in each array: enough to repay a call of NumPy, and few enough to stay in the cache
BLOCK_FLOATS = 2**23  # in all of a group's arrays


class UnlikeRows(Exception):
    """The `halves` of the rows miss different cells, and together would tie too many discrete variables."""

    def __init__(self, given: np.ndarray) -> None:
        self.halves = np.flatnonzero(given), np.flatnonzero(~given)


class RowMixtures(NormalGroups):
    """The Gaussian components of each group, for every draw, state of the free parents and row.

    A joined group becomes one factor, in place of the CPT of its last member, the *carrier*. That stands for the CPTs
    of all the members, which are `absorbed`.
    """

    def __init__(
        self, network: Network, draws: Draws | None, seen: Collection[str], complete: Collection[str]
    ) -> None:
        super().__init__(network, seen, complete)
        self.draws = draws
        self.carriers = {group.members[-1]: group for group in self.joined}
        self.absorbed = {name for group in self.joined for name in group.members}

    def uncertain(self, group: NormalGroup) -> bool:
        return bool(parameters_in(self.network, group))

    def _draws(self, group: NormalGroup) -> int:
        return len(self.draws) if self.draws and self.uncertain(group) else 1

    def _shape(self, group: NormalGroup) -> tuple[int, int]:
        return self._draws(group), math.prod(self.network.variables[name].size for name in self.free(group))

    def block_rows(self, group: NormalGroup) -> int:
        """How many rows are worked on together."""
        lines = min(LINES, BLOCK_FLOATS // group.integral.floats) // math.prod(self._shape(group))
        return max(lines // WIDTH, 1) * WIDTH

    @contextlib.contextmanager
    def _settings(self, group: NormalGroup, rows: Rows) -> Iterator[mixtures.Settings]:
        """The configurations of a group. An invalid one becomes a DataError about its first row."""
        free, (draws, count) = self.free(group), self._shape(group)
        states = {name: rows.column(name) for name in group.discrete}
        shape = 1, *(self.network.variables[name].size for name in free)
        states |= zip(free, np.unravel_index(np.arange(count)[:, None], shape)[1:], strict=True)
        drawn = self.draws.values if self.draws else {}
        try:
            yield mixtures.Settings(states, rows.values, drawn, np.arange(draws)[:, None, None])
        except mixtures.InvalidConfiguration as misfit:
            marked = np.broadcast_to(misfit.marked, (draws, count, rows.size)).any(axis=(0, 1))
            raise DataError(str(misfit), int(rows.numbered[marked].min())) from None

    def log_likelihood(self, group: NormalGroup, rows: Rows) -> np.ndarray:
        with self._settings(group, rows) as settings:
            logs = mixtures.log_likelihood(self.network, group, settings, axis=-2)
        return np.broadcast_to(logs, (*self._shape(group), rows.size))

    def log_table(self, carrier: str, rows: Rows) -> np.ndarray:
        return self.log_likelihood(self.carriers[carrier], rows).reshape(-1, rows.size).copy()

    def posterior_moments(
        self, group: NormalGroup, names: Sequence[str], rows: Rows
    ) -> dict[str, np.ndarray]:
        """Of the components of some hidden members, with axes (draw, state, mean or variance, row)."""
        with self._settings(group, rows) as settings:
            moments = mixtures.posterior_moments(self, names, settings)
        found = {}
        for name, (mean, variance) in zip(names, moments, strict=True):
            found[name] = both = np.empty((*self._shape(group), 2, rows.size))
            both[:, :, 0] = mean
            both[:, :, 1] = variance
        return found


class RowGroups(RowMixtures):
    """The groups that a data set's missing cells leave. `asked` has the group of each target that is a mixture."""

    def __init__(
        self, network: Network, draws: Draws | None, rows: Rows, targets: Sequence[str], memory: float
    ) -> None:
        given = dict(zip(rows.columns, rows.states >= 0, strict=True)) if network.normals else {}
        seen = [name for name, marks in given.items() if marks.any()]
        super().__init__(network, draws, seen, [name for name in seen if given[name].all()])
        hidden = [name for name in targets if name in network.normals and name not in self.complete]
        mixed = hidden if network.gaussian else [name for name in hidden if not self.plain(name)]
        self._targets = [(self.about(names), names) for names in self.sorted_by_parents(mixed).values()]
        self.asked = {name: group for group, names in self._targets for name in names}
        self._all = [*self.carriers.values(), *(group for group, _ in self._targets)]
        for group in self._all:
            if (marks := self.split(group, given)) is not None:
                raise UnlikeRows(marks)
            group.afford(network, self.free(group), memory, min(rows.size, WIDTH) * self._draws(group))

    def rows_per_block(self, otherwise: int) -> int:
        return min(map(self.block_rows, self._all), default=otherwise)

    def moments(self, rows: Rows) -> dict[str, np.ndarray]:
        """The `posterior_moments` of each target that is `asked`."""
        found: dict[str, np.ndarray] = {}
        for group, names in self._targets:
            found |= self.posterior_moments(group, names, rows)
        return found
