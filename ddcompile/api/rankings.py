"""Results that are plain dicts, strongest first, and that print as tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.inference.arguments import positive_count
from ddcompile.render.sheets import Section, Sheet, Tabular

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ddcompile.inference.sensitivity import SensitivityFunctions


class Ranking(Tabular, dict[str, Any]):
    """`header` names the keys and then each number of a value. `notes` are printed below."""

    def __init__(
        self,
        items: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        header: tuple[str, ...] = ("", ""),
        notes: Sequence[str] = (),
    ) -> None:
        super().__init__(items)
        self.header = header
        self.notes = tuple(notes)

    def sheet(self, names: Iterable[str] | None = None) -> list[Section]:
        """A table of these lines or of all, unless there are none."""
        shown = self if names is None else names
        rows = [(name, *(f"{number:.6g}" for number in np.ravel(self[name]))) for name in shown]
        return [Sheet(self.header, rows, tuple(range(1, len(self.header))))] if rows else []

    def _sections(self) -> list[Section]:
        from ddcompile.render.text import first_few

        shown, rest = first_few(self, "line")
        return [*self.sheet(shown), *rest, *self.notes]

    def __repr__(self) -> str:
        return super().__repr__() if self or not self.notes else f"{{}}  # {' '.join(self.notes)}"


class Sensitivities(Ranking):
    """Derivatives by falling size."""

    def __init__(self, curves: Sequence[SensitivityFunctions] = (), notes: Sequence[str] = ()) -> None:
        slopes = {n: s for each in curves for n, s in zip(each.names, each.slopes.tolist(), strict=True)}
        super().__init__(
            sorted(slopes.items(), key=lambda pair: -abs(pair[1])), ("entry", "derivative"), notes
        )
        self._curves = curves

    def plot(self, count: int = 15, spread: float = 0.1, axes: Axes | None = None) -> Axes:
        """A tornado plot of the `count` widest swings of the event's probability, with Matplotlib.

        Each entry moves up and down by `spread` times its value, but never past 1.
        """
        from ddcompile.render.plots import plot_tornado

        count = positive_count("count", count)
        if not (isinstance(spread, int | float | np.number) and 0 < spread <= 1):
            raise EvidenceError(f"spread is a share of each value, above 0 and at most 1, not {spread!r}")
        base, swings = self._curves[0].holds, {}
        for each in self._curves:
            step = spread * np.abs(each.values)
            raised = np.where(each.values <= 1, np.minimum(each.values + step, 1), each.values + step)
            low, high = (
                (each.at(values) - each.holds + base).clip(0, 1) for values in (each.values - step, raised)
            )
            for line in np.flatnonzero(~each.mirrored & (np.abs(high - low) > 0)):
                swings[each.names[line]] = low[line], high[line]
        widest = sorted(swings.items(), key=lambda pair: -np.ptp(pair[1]))[:count]
        return plot_tornado(dict(widest), base, spread, axes)
