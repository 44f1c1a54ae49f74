"""A CPT's inline Dirichlet rows as one array. A row gets its name and its `Parameter` only when it is asked for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ddcompile.errors import Location, ModelError, TooLargeError
from ddcompile.model.readonly import LazyMapping, frozen
from ddcompile.model.statements import (
    MAX_NAMED_ENTRIES,
    Draw,
    FormulaRow,
    Named,
    Parameter,
    Row,
    Table,
    entry_name,
)
from ddcompile.model.variables import Variable

MOST_KEPT = 4096  # parameters of one CPT that stay once made, so that small models never make one twice
Form = Callable[[str], str]  # what is left of a name when it is compared


def row_name(child: Variable, parents: Sequence[Variable], configuration: int) -> str:
    """Of the row at this C-order position of its parents' states. A measured parent has no part in it."""
    parents = [parent for parent in parents if not parent.measured]
    given = []
    for parent in reversed(parents):
        configuration, position = divmod(configuration, len(parent.states))
        given.append(parent.states[position])
    return entry_name(child.name, None, [parent.name for parent in parents], given[::-1])


def inline_parameter(
    child: Variable,
    parents: Sequence[Variable],
    configuration: int,
    pseudo_counts: tuple[float, ...],
    resolution: int | None = None,
    where: Location | None = None,
    prior: FormulaRow | Named | None = None,
) -> Parameter:
    """The parameter that belongs to one row."""
    name = row_name(child, parents, configuration)
    # A component's name is its row's with a state put in, which saves spelling the parents out each time.
    head, tail = name[: len(child.name) + 2], name[len(child.name) + 2 :]
    components = tuple([f"{head}={state}{tail}" for state in child.states])
    return Parameter(name, pseudo_counts, components, resolution, True, where, prior)


@dataclass(frozen=True, eq=False)
class InlineRows:
    """Independent, continuous Dirichlets for the rows at these ascending `positions` of one CPT.

    `pseudo_counts` has axes (index, state), where an *index* counts these rows alone. It may be a broadcast row.
    """

    child: Variable
    parents: tuple[Variable, ...]
    positions: np.ndarray
    pseudo_counts: np.ndarray
    where: Location | None = None

    def __post_init__(self) -> None:
        frozen(self.positions)
        frozen(self.pseudo_counts)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.child, self.parents, self.positions, self.distinct, self.where)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole CPT."""
        return (*(parent.size for parent in self.parents), self.child.size)

    @property
    def whole(self) -> bool:
        """Whether the CPT has no other row."""
        return len(self) == math.prod(self.shape[:-1])

    @property
    def distinct(self) -> np.ndarray:
        """The pseudo-counts, with one line if they are a broadcast row."""
        return self.pseudo_counts if self.pseudo_counts.strides[0] else self.pseudo_counts[:1]

    def means(self) -> np.ndarray:
        means = self.distinct / self.distinct.sum(axis=1, keepdims=True)
        if not means.all():
            raise too_far_apart(self.name(int(means.min(axis=1).argmin())))
        return np.broadcast_to(means, self.pseudo_counts.shape)

    def filled(self, numbers: np.ndarray, values: np.ndarray) -> np.ndarray:
        """A CPT's numbers (axes: row, state) with these values in these rows. They are copied only if need be."""
        if self.whole:
            return values
        rows = numbers.reshape(-1, self.child.size).copy()
        rows[self.positions] = values
        return rows

    def table(self, numbers: np.ndarray, others: Mapping[int, Row], where: Location | None) -> Table:
        """The CPT with these rows, which has `others` that are uncertain too, and `numbers` in the rest."""
        numbers = (
            np.broadcast_to(np.nan, self.shape)
            if len(self) + len(others) == numbers[..., 0].size
            else numbers
        )
        parents = tuple(parent.name for parent in self.parents)
        return Table(self.child.name, parents, numbers, UncertainRows(self, others), where)

    def indices(self) -> Iterator[int]:
        """For a walk that names every row. It is refused at once if it goes on to take gigabytes."""
        if self.pseudo_counts.size <= MAX_NAMED_ENTRIES:
            yield from range(len(self))
            return
        yield from range(min(MOST_KEPT, len(self)))
        raise TooLargeError(
            f"this would name all {self.pseudo_counts.size:,} entries of the table of {self.child.name}, "
            f"and the limit is {MAX_NAMED_ENTRIES:,}",
            advice="Ask for parameters by name, or fix them at their means with ddc.learn(model, table).model.",
        )

    def index(self, position: int) -> int | None:
        """Of the CPT's row at this position, if it is one of these."""
        index = int(self.positions.searchsorted(position))
        return index if index < len(self) and self.positions.item(index) == position else None

    def name(self, index: int) -> str:
        if index in self._kept or self.pseudo_counts.size <= MOST_KEPT:
            return self.parameter(index).name
        return row_name(self.child, self.parents, self.positions.item(index))

    def parameter(self, index: int) -> Parameter:
        if (found := self._kept.get(index)) is None:
            pseudo_counts = tuple(self.pseudo_counts[index].tolist())
            position = self.positions.item(index)
            found = inline_parameter(self.child, self.parents, position, pseudo_counts, None, self.where)
            if len(self._kept) < MOST_KEPT:
                self._kept[index] = found
                self._places[found.name, False] = index, 0
                self._places.update(((name, True), (index, at)) for at, name in enumerate(found.components))
        return found

    @cached_property
    def _kept(self) -> dict[int, Parameter]:
        return {}

    @cached_property
    def _places(self) -> dict[tuple[str | None, bool], tuple[int, int]]:
        """What `find` gives for the names of those that are kept."""
        return {}

    def find(self, name: str, component: bool, form: Form = str) -> list[tuple[int, int]]:
        """The index and state of each row, or each component, whose name is this one in some form."""
        if form is str and (name, component) in self._places:
            return [self._places[name, component]]
        if (pattern := self._patterns.get((component, form))) is None:
            pattern = self._patterns[component, form] = self._pattern(component, form)
        found = []
        for entry in _readings(form(name), *pattern):
            state, position = divmod(entry, math.prod(self.shape[:-1]))
            if (index := self.index(position)) is not None:
                found.append((index, state))
        return found

    @cached_property
    def _patterns(self) -> dict[tuple[bool, Form], tuple[list[str], list[tuple[int, dict[str, list[int]]]]]]:
        return {}

    def _pattern(
        self, component: bool, form: Form
    ) -> tuple[list[str], list[tuple[int, dict[str, list[int]]]]]:
        """The fixed parts of a name, and for each gap between them the number of states and their positions."""
        parents = [parent for parent in self.parents if not parent.measured]
        parts = [f"P({self.child.name}"]
        if component:
            parts = [f"{parts[0]}=", ""]
        for number, parent in enumerate(parents):
            parts[-1] += f"{', ' if number else ' | '}{parent.name}="
            parts.append("")
        parts[-1] += ")"
        gaps = []
        for variable in (self.child, *parents) if component else parents:
            positions: dict[str, list[int]] = {}
            for position, state in enumerate(variable.states):
                positions.setdefault(form(str(state)), []).append(position)
            gaps.append((variable.size, positions))
        return list(map(form, parts)), gaps

    def check_names(self) -> None:
        """Refuses states that would give two rows or components one name. Few need more than a look."""
        marks = [f", {parent.name}=" for parent in self.parents[1:]]
        family = [set(map(str, variable.states)) for variable in (*self.parents, self.child)]
        alike = any(
            len(texts) < len(v.states) for texts, v in zip(family, (*self.parents, self.child), strict=True)
        )
        if alike or any(
            "=" in text and any(m in text for m in (*marks, " | ")) for text in set().union(*family)
        ):
            seen: set[str | None] = set()
            for each in map(self.parameter, self.indices()):
                for name in (each.name, *each.components):
                    if name in seen:
                        raise ModelError(f"two rows would both be named {name}; rename a state", self.where)
                    seen.add(name)


def _unpickled(
    child: Variable,
    parents: tuple[Variable, ...],
    positions: np.ndarray,
    distinct: np.ndarray,
    where: Location | None,
) -> InlineRows:
    return InlineRows(
        child, parents, positions, np.broadcast_to(distinct, (len(positions), child.size)), where
    )


def _readings(
    text: str,
    parts: Sequence[str],
    gaps: Sequence[tuple[int, Mapping[str, Sequence[int]]]],
    position: int = 0,
) -> Iterator[int]:
    """The C-order position of each way to fill the gaps that gives the text. A state may hold any characters."""
    if not gaps:
        yield from [position] * (text == parts[0])
    elif text.startswith(parts[0]):
        (size, positions), start = gaps[0], len(parts[0])
        end = start - 1
        while (end := text.find(parts[1], end + 1)) >= 0:
            for state in positions.get(text[start:end], ()):
                yield from _readings(text[end:], parts[1:], gaps[1:], position * size + state)


def too_far_apart(name: str) -> ModelError:
    return ModelError(f"the pseudo-counts of {name} are too far apart for a float to hold their ratio")


class UncertainRows(LazyMapping[int, Row]):
    """A CPT's uncertain rows by position: a `Draw` for each of the `inline` ones, and the `listed` others."""

    def __init__(self, inline: InlineRows, listed: Mapping[int, Row]) -> None:
        self.inline = inline
        self.listed = listed
        self._order = tuple(range(inline.child.size))

    def __getitem__(self, position: int) -> Row:
        if (index := self.inline.index(position)) is None:
            return self.listed[position]
        return Draw(self.inline.name(index), self._order)

    def __iter__(self) -> Iterator[int]:
        positions = map(self.inline.positions.item, self.inline.indices())
        return iter(sorted(itertools.chain(positions, self.listed))) if self.listed else positions

    def __len__(self) -> int:
        return len(self.inline) + len(self.listed)
