"""A program's constants, and the workspaces that are kept ready with them."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ddcompile.numerics import logarithm

MOST_IDLE_NODES = 2**26  # a larger workspace is given back after each use


def empty_nodes(nodes: int, width: int) -> np.ndarray:
    """Aligned to a cache line, with axes (node, lane), or just the first if there is one lane."""
    memory = np.empty(nodes * width + 8)
    start = -memory.ctypes.data % 64 // 8
    values = memory[start : start + nodes * width]
    return values.reshape(nodes, width) if width > 1 else values


class Workspace:
    __slots__ = ("chosen", "holds", "values")

    def __init__(self, values: np.ndarray, tensors: int) -> None:
        self.values = values
        self.chosen = np.empty(tensors, np.int64)
        self.holds: object = None  # whose upward pass is still here


class Leaves:
    """The nodes that come before any step's, and the idle workspaces that already hold them.

    `linear` is scaled so that no table passes one, and `log_scale` is what that took out of the root.
    `exact` holds the logarithms, where `linear` may have rounded some entries to zero.
    `tasks` has the ways to run that are sound for these numbers, quickest first.
    """

    def __init__(
        self,
        linear: np.ndarray,
        exact: np.ndarray | None,
        log_scale: float,
        tensors: int,
        tasks: tuple[int, ...],
    ) -> None:
        self.linear = linear
        self.exact = exact
        self.log_scale = log_scale
        self.tensors = tensors
        self.tasks = tasks
        self.idle: dict[int, list[Workspace]] = defaultdict(list)  # by width + LOGARITHMS
        self.resident: dict[int, Any] = {}  # copies on a GPU, by LOGARITHMS

    @cached_property
    def logarithms(self) -> np.ndarray:
        return logarithm(self.linear) if self.exact is None else self.exact

    def held(self) -> int:
        """Bytes, the idle workspaces' included."""
        idle = (workspace.values.nbytes for ready in list(self.idle.values()) for workspace in list(ready))
        logarithms = self.exact is not None or "logarithms" in vars(self)
        return self.linear.nbytes * (1 + logarithms) + sum(idle)

    def take(self, nodes: int, width: int, logarithms: int) -> Workspace:
        try:
            workspace = self.idle[width + logarithms].pop()
            if len(workspace.values) >= nodes:
                return workspace
        except IndexError:
            pass
        values, constants = empty_nodes(nodes, width), self.logarithms if logarithms else self.linear
        values[: len(constants)] = constants[:, None] if width > 1 else constants
        return Workspace(values, self.tensors)

    @contextlib.contextmanager
    def borrow(self, nodes: int, width: int, logarithms: int) -> Iterator[Workspace]:
        workspace = self.take(nodes, width, logarithms)
        workspace.holds = None
        yield workspace
        if nodes < MOST_IDLE_NODES:
            self.idle[width + logarithms].append(workspace)
