"""The E-step on a data set that stays on Dask's workers. Parameters go out, and only counts come back."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.space import ParameterSpace
from ddcompile.data.statistics import SufficientStatistics
from ddcompile.engine import threads
from ddcompile.model.cases import Cases, ColumnUsage
from ddcompile.tables import partitions

MOST_FETCHED = 2**22  # cells of distinct rows, which are 16 MB and travel in a moment


class DaskEStep:
    """What an `EStep` offers to EM, for a Dask frame or a Parquet path. Each partition is read once."""

    def __init__(self, space: ParameterSpace, table: Any, counts: str | None, device: str) -> None:
        import dask

        self.space, self.device, shared = space, device, partitions.shared(space)
        self.partitions = dask.persist(*partitions.partition_cases(table, space.declared, counts))
        self.pieces = dask.persist(
            *(dask.delayed(_prepare)(partition, shared, device) for partition in self.partitions)
        )
        summaries = dask.compute(*(piece.statistics for piece in self.pieces))
        self.statistics: SufficientStatistics = functools.reduce(SufficientStatistics.merged, summaries)
        self.usage = functools.reduce(
            ColumnUsage.merged, dask.compute(*(piece.usage for piece in self.pieces))
        )

    def counts(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        import dask

        shared = partitions.shared(logs)
        likelihoods, counts = zip(
            *dask.compute(*(dask.delayed(_counts)(p, shared) for p in self.pieces)), strict=True
        )
        return np.sum(likelihoods, axis=0), np.sum(counts, axis=0)

    @functools.cached_property
    def _gathered(self) -> Cases:
        return partitions.gather_cases(self.partitions)

    @property
    def cases(self) -> Cases | None:
        """The distinct rows for a fit to keep, if they are here already or are few."""
        import dask

        if "_gathered" not in vars(self):
            sizes = dask.compute(*(dask.delayed(_cells)(partition) for partition in self.partitions))
            if sum(sizes) > MOST_FETCHED:
                return None
        return self._gathered

    def gathered(self) -> EStep:
        """The distinct rows, for the methods that need them all in one place."""
        return EStep(self.space, self._gathered, self.device)


def _cells(counted: tuple[Cases, int]) -> int:
    return counted[0].evidence_states.size


def _prepare(counted: tuple[Cases, int], space: ParameterSpace, device: str) -> EStep:
    return EStep(space, counted[0], device)


def _counts(piece: EStep, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with threads.limit(1):  # Dask already runs a task on each of its threads.
        return piece.counts(logs)
