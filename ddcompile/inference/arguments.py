"""Arguments that several calls take, checked."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ddcompile.errors import Error, EvidenceError

CONTROL_GROUPS = "/sys/fs/cgroup"

Seed = int | np.random.Generator | None


def as_list(names: Any) -> list[Any]:
    """The names that a user listed, or the one that they gave."""
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def positive_count(name: str, number: object, error: type[Error] = EvidenceError) -> int:
    """The argument with this name, if it is a whole number from 1 up."""
    if not (isinstance(number, int | np.integer) and 0 < number < 2**63):
        raise error(f"{name} is a whole number from 1 up, not {number!r}")
    return int(number)


def generator(seed: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise EvidenceError(
            f"a seed is a whole number from 0 up, or a NumPy Generator, not {seed!r}"
        ) from None


def whole_count(count: int, things: str) -> int:
    """How many things were asked for. No more than `sys.maxsize` could ever be given."""
    if not hasattr(count, "__index__") or np.ndim(count) or count < 0:
        raise EvidenceError(f"the number of {things} is a whole number from 0 up, not {count!r}")
    return min(operator.index(count), sys.maxsize)


@functools.cache
def _installed_memory() -> int:
    """The machine's, or less where a control group limits this process, as in a container."""
    import psutil

    limits = [psutil.virtual_memory().total]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            root, name = (
                ("memory", "memory.limit_in_bytes") if "memory" in controllers else ("", "memory.max")
            )
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):  # No limit is written "max".
                    limits.append(int(Path(CONTROL_GROUPS, root, *folder.parts[1:], name).read_text()))
    return min(limits)


def available_memory() -> int:
    """The most that this process may take, which `ulimit` can lower at any time."""
    limits = [_installed_memory()]
    if sys.platform != "win32":
        import resource

        for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                import psutil

                limits.append(max(limit - getattr(psutil.Process().memory_info(), field, 0), 1))
    return min(limits)


def budget(memory: float | None = None) -> float:
    """By default a third of the available memory, and never so much that half as much again would not fit."""
    if memory is None:
        return float(available_memory() // 3 or 1)
    if not (isinstance(memory, int | float | np.number) and memory > 0):
        raise EvidenceError(f"memory is a positive number of bytes, such as 2**30, not {memory!r}")
    return float(min(memory, available_memory() / 1.5))
