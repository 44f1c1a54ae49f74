"""Results about every step of a long series. Each holds an array for a series, and names a step only when asked."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ddcompile.errors import EvidenceError, listing
from ddcompile.inference.results import UnknownKeyError
from ddcompile.model.readonly import frozen
from ddcompile.render.sheets import Section, Tabular
from ddcompile.sequences.columns import LoopColumns


class ByStep(Mapping[str, Any]):
    """An entry for each variable outside the loop, and then step by step. `present` marks them, by column."""

    def __init__(
        self, columns: LoopColumns, present: Mapping[str, np.ndarray], entry: Callable[[str, int], Any]
    ) -> None:
        self._columns = columns
        self._present = present
        self._entry = entry

    def __getitem__(self, name: str) -> Any:
        column, position = self._columns.find(name) or ("", None)
        single = position is not None or not self._columns.looped(column)
        if single and column in self._present and self._present[column][position or 0 :][:1].any():
            return self._entry(column, position or 0)
        hint = f"; for the whole series, call series({column!r})" * (
            column in self._present and position is None
        )
        raise UnknownKeyError(f"this result covers {listing(self, 4)}, not {name!r}{hint}")

    def __iter__(self) -> Iterator[str]:
        columns, present = self._columns, self._present
        series = [column for column in present if columns.looped(column)]
        yield from (column for column in present if column not in series and present[column][0])
        for position in range(len(present[series[0]]) if series else 0):
            yield from (columns.name(column, position) for column in series if present[column][position])

    def __len__(self) -> int:
        return sum(int(marks.sum()) for marks in self._present.values())

    def __repr__(self) -> str:
        return f"<{listing(self, 6)}>"


class Path(Tabular, ByStep):
    """An `Explanation` of an open loop. `cells` has each column's states or values, with None where it has none."""

    def __init__(
        self, columns: LoopColumns, cells: Mapping[str, np.ndarray], log_probability: Callable[[], float]
    ) -> None:
        self._columns = columns
        self._cells = cells
        self._weigh = log_probability

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (self._columns, self._cells, functools.partial(float, self.log_probability))

    @functools.cached_property
    def _present(self) -> Mapping[str, np.ndarray]:  # type: ignore[override]
        return {column: np.not_equal(line, np.array(None)) for column, line in self._cells.items()}

    @functools.cached_property
    def log_probability(self) -> float:
        """Given the evidence, which may take one more run along the series."""
        return self._weigh()

    def _entry(self, column: str, position: int) -> Any:  # type: ignore[override]
        return self._cells[column].item(position)

    @property
    def probability(self) -> float:
        return math.exp(self.log_probability)

    def series(self, name: str) -> np.ndarray:
        """The state at each step."""
        if (column := self._columns.series(name)) not in self._cells:
            raise EvidenceError(f"this explanation covers {listing(self._cells)}, not {column}")
        return frozen(self._cells[column])

    def __repr__(self) -> str:
        shown = {name: self[name] for name in itertools.islice(self, 6)}
        return f"Path({repr(shown)[:-1]}{', ...' * (len(self) > 6)}}}, log_probability={self.log_probability:.6g})"

    def _sections(self) -> list[Section]:
        from ddcompile.render.text import explanation_sections, first_few

        shown, rest = first_few(self, "variable")
        return [*explanation_sections(shown, self.log_probability), *rest]


class Samples(dict[str, np.ndarray]):
    """A series has axes (draw, step). One step of it can be asked for by name too."""

    def __init__(self, columns: LoopColumns, drawn: Mapping[str, np.ndarray]) -> None:
        super().__init__(drawn)
        self._columns = columns

    def __missing__(self, name: str) -> np.ndarray:
        column, position = self._columns.find(name) or ("", None)
        if column not in self or (position is not None and position >= self[column].shape[1]):
            raise UnknownKeyError(
                f"these draws cover {listing(self)} at the steps of the evidence, not {name!r}"
            )
        return self[column] if position is None else self[column][:, position]
