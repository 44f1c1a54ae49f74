"""A family member as a value: its parameters checked, frozen, compared, pickled and shown."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ddcompile.errors import ModelError, listing


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Member:
    """The base of a frozen dataclass whose fields are floats or arrays of them."""

    def _set(self, field: str, rule: str, holds: Callable[[Any], Any], axes: int = 0) -> None:
        """Check a parameter, and keep it as a float or as a read-only copy."""
        subject = f"the {field} of a {type(self).__name__}"
        value = numbers(getattr(self, field), subject)
        if not (value.ndim == axes and value.size and np.isfinite(value).all() and np.all(holds(value))):
            raise ModelError(f"{subject} must be {rule}, not {shown(value)}")
        value.flags.writeable = False
        object.__setattr__(self, field, value if axes else float(value) + 0.0)

    def _values(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self) if field.init)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self._values()

    def __eq__(self, other: Any) -> bool:
        return type(self) is type(other) and all(map(np.array_equal, self._values(), other._values()))

    def __hash__(self) -> int:
        return hash((type(self), *(np.add(value, 0.0).tobytes() for value in self._values())))

    def __repr__(self) -> str:
        names = (field.name for field in dataclasses.fields(self) if field.init)
        return f"{type(self).__name__}({', '.join(f'{name}={shown(getattr(self, name))}' for name in names)})"


def numbers(given: Any, subject: str) -> np.ndarray:
    """A new array of floats, none of them NaN."""
    try:
        array = np.array(given, dtype=float)
        if not np.isnan(array).any():
            return array
    except (TypeError, ValueError, OverflowError):
        pass
    raise ModelError(f"{subject} must be numeric, not {given!r:.80}")


def shown(value: Any) -> str:
    """A number or the start of an array, for people."""
    if np.ndim(value) == 0:
        return f"{value:.12g}"
    return f"[{listing([shown(item) for item in value[:8]] + [''] * (len(value) - 8))}]"


def tail_probability(level: float) -> float:
    """What an equal-tailed interval leaves out on each side."""
    value = numbers(level, "the level of an interval")
    if value.ndim or not 0 < value < 1:
        raise ModelError(f"the level of an interval lies between 0 and 1, such as 0.95, not {level!r}")
    return (1 - float(value)) / 2
