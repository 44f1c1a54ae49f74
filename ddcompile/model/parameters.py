"""All of a model's parameters and components by name, of which a CPT's inline rows are one array."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ddcompile.model.inline import MOST_KEPT, InlineRows, UncertainRows
from ddcompile.model.readonly import LazyMapping, frozen
from ddcompile.model.statements import Parameter, Row, Table

Part = Parameter | InlineRows
_AFTER_CHILD = re.compile(r" \| |=|\)$")


def loosely(name: str) -> str:
    """What is left of a component's name without its spaces and letter case."""
    return "".join(name.casefold().split())


class Parameters(LazyMapping[str, Parameter]):
    """The `listed` parameters, and those in `blocks`, in the order of the `parts` that they were given as.

    Whatever may meet a large table walks `listed`, and treats each block as an array. No row in a block has a
    resolution, or a prior that uses other parameters. Only the reader of a model may `add` to this.
    """

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self._parts: dict[str | InlineRows, Part] = {}
        self._by_child: dict[str, list[InlineRows]] = {}
        self._listed_components: dict[str, tuple[str, int]] = {}
        self._found: dict[tuple[str, bool], tuple[InlineRows, int, int]] = {}
        self._count = 0
        self.listed: dict[str, Parameter] = {}
        self.blocks: list[InlineRows] = []
        for part in parts:
            self.add(part)

    @staticmethod
    def of(parameters: Mapping[str, Parameter]) -> Parameters:
        return parameters if isinstance(parameters, Parameters) else Parameters(parameters.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameters, (self.parts,)

    def add(self, part: Part) -> None:
        """One more part, or a listed parameter in place of the one with its name."""
        if isinstance(part, Parameter):
            self._count += part.name not in self.listed
            self._parts[part.name] = self.listed[part.name] = part
            places = ((name, (part.name, at)) for at, name in enumerate(part.components) if name is not None)
            self._listed_components.update(places)
        elif not self.holds(part):
            self._count += len(part)
            self._parts[part] = part
            self.blocks.append(part)
            self._by_child.setdefault(part.child.name, []).insert(0, part)

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(self._parts.values())

    @property
    def components(self) -> ComponentIndex:
        return ComponentIndex(self)

    def holds(self, block: InlineRows) -> bool:
        return block in self._parts

    def split(self, table: Table) -> tuple[InlineRows | None, Mapping[int, Row]]:
        """A CPT's block, if that is still what its parameters are, and the rest of its uncertain rows."""
        rows = table.uncertain
        if isinstance(rows, UncertainRows) and self.holds(rows.inline):
            return rows.inline, rows.listed
        return None, rows

    def locate(self, name: object, component: bool = False) -> tuple[InlineRows, int, int] | None:
        """The block, index and state of the inline row, or component, with this name. The latest block comes first."""
        if not (self.blocks and isinstance(name, str) and name.startswith("P(")):
            return None
        if (found := self._found.get((name, component))) is not None:
            return found
        for end in _AFTER_CHILD.finditer(name):
            for block in self._by_child.get(name[2 : end.start()], ()):
                for index, state in block.find(name, component):
                    if len(self._found) < 16 * MOST_KEPT:
                        self._found[name, component] = block, index, state
                    return block, index, state
        return None

    def __getitem__(self, name: str) -> Parameter:
        if name in self.listed or (found := self.locate(name)) is None:
            return self.listed[name]
        return found[0].parameter(found[1])

    def __contains__(self, name: object) -> bool:
        return name in self.listed or self.locate(name) is not None

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        for part in self.parts:
            yield from [part.name] if isinstance(part, Parameter) else map(part.name, part.indices())

    def _pairs(self) -> Iterator[tuple[str, Parameter]]:
        for part in self.parts:
            made = [part] if isinstance(part, Parameter) else map(part.parameter, part.indices())
            yield from ((each.name, each) for each in made)

    @cached_property
    def sizes(self) -> np.ndarray:
        """Each parameter's number of components, named or not."""
        widths = [len(p.components) if isinstance(p, Parameter) else p.child.size for p in self.parts]
        heights = [1 if isinstance(part, Parameter) else len(part) for part in self.parts]
        return frozen(np.repeat(np.array(widths, np.int64), heights))

    @cached_property
    def _spans(self) -> dict[str | InlineRows, slice]:
        lengths = (
            len(p.components) if isinstance(p, Parameter) else p.pseudo_counts.size for p in self.parts
        )
        ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return dict(zip(self._parts, itertools.starmap(slice, ends), strict=True))

    def span(self, key: str | InlineRows) -> slice:
        """Where the components of a parameter or a block are, when all are laid end to end."""
        if key in self._spans or (found := self.locate(key)) is None:
            return self._spans[key]
        block, index, _ = found
        start = self._spans[block].start + index * block.child.size
        return slice(start, start + block.child.size)

    @cached_property
    def _starts(self) -> list[tuple[int, Part]]:
        return [(span.start, part) for span, part in zip(self._spans.values(), self.parts, strict=True)]

    def owner(self, place: int) -> tuple[str, int]:
        """The parameter that has the component at this place, and its position there."""
        start, part = self._starts[bisect.bisect(self._starts, place, key=lambda pair: pair[0]) - 1]
        if isinstance(part, Parameter):
            return part.name, place - start
        index, position = divmod(place - start, part.child.size)
        return part.name(index), position

    def pseudo_counts(self) -> np.ndarray:
        """All of them end to end, with NaN for a prior that has no fixed ones."""
        vector = np.empty(self.sizes.sum())
        for part, span in zip(self.parts, self._spans.values(), strict=True):
            if isinstance(part, Parameter):
                vector[span] = part.pseudo_counts or np.nan
            else:
                vector[span].reshape(len(part), -1)[:] = part.pseudo_counts
        return vector

    def views(self, values: np.ndarray) -> dict[Any, np.ndarray]:
        """Values for every component (the last axis), under each parameter's name and each block."""
        return _Views(self, values)

    def with_pseudo_counts(self, vector: np.ndarray) -> Parameters:
        """The same Dirichlets with other pseudo-counts, given end to end."""
        return Parameters(
            replace(part, pseudo_counts=() if part.prior else tuple(vector[span].tolist()))
            if isinstance(part, Parameter)
            else replace(part, pseudo_counts=vector[span].reshape(len(part), -1))
            for part, span in zip(self.parts, self._spans.values(), strict=True)
        )


class _Views(dict[Any, np.ndarray]):
    """An inline row is found in its block when it is asked for by name."""

    def __init__(self, parameters: Parameters, values: np.ndarray) -> None:
        self._parameters = parameters
        for name in parameters.listed:
            self[name] = values[..., parameters.span(name)]
        for block in parameters.blocks:
            self[block] = values[..., parameters.span(block)].reshape(
                *values.shape[:-1], *block.pseudo_counts.shape
            )

    def __missing__(self, name: str) -> np.ndarray:
        if (found := self._parameters.locate(name)) is None:
            raise KeyError(name)
        return self[found[0]][..., found[1], :]


class ComponentIndex(LazyMapping[str, tuple[str, int]]):
    """Each named component's parameter, and its position there."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self.listed = parameters._listed_components

    def __getitem__(self, name: str) -> tuple[str, int]:
        if name in self.listed or (found := self._parameters.locate(name, True)) is None:
            return self.listed[name]
        return found[0].name(found[1]), found[2]

    def __contains__(self, name: object) -> bool:
        return name in self.listed or self._parameters.locate(name, True) is not None

    def __len__(self) -> int:
        return len(self.listed) + sum(block.pseudo_counts.size for block in self._parameters.blocks)

    def __iter__(self) -> Iterator[str]:
        return (name for each in self._parameters.values() for name in each.components if name is not None)

    def like(self, name: str) -> list[str]:
        """The components whose names differ from this one only in spaces and letter case."""
        plain = loosely(name)
        found = [known for known in self.listed if loosely(known) == plain]
        for block in self._parameters.blocks if plain.startswith("p(") else ():
            places = block.find(name, True, loosely)
            found += (str(block.parameter(index).components[state]) for index, state in places)
        return found

    def some(self) -> list[str]:
        """Enough component names to suggest one for a misspelling."""
        firsts = (
            block.parameter(index)
            for block in self._parameters.blocks
            for index in range(min(len(block), 64))
        )
        return [*self.listed, *(str(name) for each in firsts for name in each.components)]
