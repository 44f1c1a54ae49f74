"""Values that cannot be changed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, ItemsView, Iterator, Mapping, ValuesView
from typing import Any, NoReturn, TypeVar

import numpy as np

MOST_EAGER = 4096  # values that are worth making before anyone asks: a few hundredths of a second

Key = TypeVar("Key")
Item = TypeVar("Item")


class ReadOnlyDict(dict[Key, Item]):
    """Unlike a mapping proxy it prints, pickles and goes into JSON as a dict does."""

    __slots__ = ()

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("this is read-only; copy it with dict(...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class LazyMapping(Mapping[Key, Item]):
    """A read-only mapping that may be too long to write out, so its keys and values are made when they are read."""

    def _pairs(self) -> Iterator[tuple[Key, Item]]:
        return ((key, self[key]) for key in self)

    def items(self) -> ItemsView[Key, Item]:
        return _Items(self)

    def values(self) -> ValuesView[Item]:
        return _Values(self)

    def __repr__(self) -> str:
        first = dict(itertools.islice(self.items(), 8))
        return repr(first) if len(first) == len(self) else f"{repr(first)[:-1]}, and {len(self) - 8:,} more}}"


class _Items(ItemsView[Key, Item]):
    _mapping: LazyMapping[Key, Item]

    def __iter__(self) -> Iterator[tuple[Key, Item]]:
        return self._mapping._pairs()


class _Values(ValuesView[Item]):
    _mapping: LazyMapping[Any, Item]

    def __iter__(self) -> Iterator[Item]:
        return (value for _, value in self._mapping._pairs())


class _Computed(LazyMapping[Key, Item]):
    def __init__(self, keys: Collection[Key], make: Callable[[Key], Item]) -> None:
        self._keys = keys
        self._make = make

    def __getitem__(self, key: Key) -> Item:
        if key not in self._keys:
            raise KeyError(key)
        return self._make(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def computed_mapping(keys: Collection[Key], make: Callable[[Key], Item]) -> Mapping[Key, Item]:
    """Each key's value: in a dict if they are few, or else made each time that it is read."""
    return (
        ReadOnlyDict((key, make(key)) for key in keys) if len(keys) <= MOST_EAGER else _Computed(keys, make)
    )


def read_only(mapping: Mapping[Key, Item]) -> Mapping[Key, Item]:
    return mapping if isinstance(mapping, ReadOnlyDict | LazyMapping) else ReadOnlyDict(mapping)


def frozen(array: np.ndarray) -> np.ndarray:
    """The same array, which now refuses to be written to."""
    array.setflags(write=False)
    return array
