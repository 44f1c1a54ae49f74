"""Back ends that stand in front of others, each for the part of the network that some evidence needs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ddcompile.backends.base import Answers, Backend, Findings
from ddcompile.compiler.cache import Cache
from ddcompile.errors import listing
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference.arguments import budget
from ddcompile.model.edits import pruned
from ddcompile.model.network import Network
from ddcompile.model.variables import is_null
from ddcompile.render.sheets import Section

if TYPE_CHECKING:
    from ddcompile.inference.compiled import Compiled
    from ddcompile.inference.rows import Rows, Scores
    from ddcompile.render.parts import Focus
    from ddcompile.render.picture import Picture

Make = Callable[[SavedCircuit, Cache], Backend]


class Delegating(Backend):
    """It leaves to its `usual` back end whatever does not depend on evidence."""

    usual: Backend

    def log_partition(self) -> float:
        return self.usual.log_partition()

    def held(self) -> float:
        return self.usual.held()

    def multiply_adds(self) -> int:
        return self.usual.multiply_adds()

    def compiled(self, call: str) -> Compiled:
        return self.usual.compiled(call)

    def saved(self) -> SavedCircuit:
        usual = self.usual.saved()
        return replace(self.source, order=usual.order, memory=usual.memory)

    def draw(self, answers: Answers | None, focus: Focus, caption: list[str]) -> Picture | None:
        return self.usual.draw(answers, focus, caption)

    @property
    def drawn_unasked(self) -> bool:
        return self.usual.drawn_unasked

    def sections(self) -> list[Section]:
        return self.usual.sections()


class Wrapper(Delegating):
    """It has `make` build a back end for each network that it derives from its own, and keeps them in the one cache."""

    def __init__(self, source: SavedCircuit, cache: Cache, make: Make, usual: Network) -> None:
        self.source = source
        self._cache = cache
        self._make = make
        self.usual = make(replace(source, network=usual, targets=None), cache.part())
        weakref.finalize(self, cache.clear)  # The other back ends refer to the cache that holds them.

    def __reduce__(self) -> tuple[object, ...]:
        # A relaxed network cannot be saved.
        source = self.saved() if self.source.last_resort else self.source
        return unpickled, (type(self), source, self._make)

    def _derived(self, key: Hashable, source: Callable[[], SavedCircuit]) -> Backend:
        # However large it is, it leaves room for what it will keep there itself.
        return self._cache.get(
            key,
            lambda: self._make(source(), self._cache.part()),
            lambda made: min(made.held(), self._cache.capacity / 2),
        )


def unpickled(kind: Callable[..., Backend], source: SavedCircuit, make: Make, *more: object) -> Backend:
    """A back end that has `make` build others, with an empty cache."""
    return kind(source, Cache(budget(source.memory)), make, *more)


class TargetedBackend(Wrapper):
    """Another back end, for only what the targets and the always observed variables depend on.

    Evidence on anything else brings that in too, so no finding is ever ignored.
    """

    def __init__(self, source: SavedCircuit, cache: Cache, make: Make) -> None:
        assert source.targets is not None
        network = source.network
        self._named = (*source.targets, *source.observed)
        # A linear system cannot be empty.
        least = self._named or (network.names[:1] if network.gaussian else ())
        super().__init__(source, cache, make, pruned(network, network.relevant(least)))

    def _covering(self, names: Iterable[object]) -> Backend:
        network, least = self.network, self.usual.network.variables
        if not (others := [name for name in names if name not in least]):
            return self.usual
        relevant = network.relevant([*self._named, *(network.variable(name).name for name in others)])
        if relevant == least.keys():
            return self.usual
        return self._derived(
            frozenset(relevant), lambda: replace(self.source, network=pruned(network, relevant), targets=None)
        )

    @property
    def variables(self) -> tuple[str, ...]:
        return self.source.targets or ()

    def given(self, findings: Findings) -> Answers:
        return self.given_keeping(findings, ())

    def given_keeping(self, findings: Findings, names: Iterable[str]) -> Answers:
        pairs = list(findings.items()) if findings is not None and hasattr(findings, "items") else []
        backend = self._covering([*names, *(name for name, value in pairs if not is_null(value))])
        if any(is_null(value) for _, value in pairs):
            kept = backend.network.variables
            findings = {n: v for n, v in pairs if not is_null(v) or self.network.variable(n).name in kept}
        return backend.given(findings)

    def score(self, rows: Rows, targets: Sequence[str], device: str) -> Scores:
        return self._covering([*rows.columns, *targets]).score(rows, targets, device)

    def map_rows(self, rows: Rows, targets: Sequence[str], device: str) -> np.ndarray:
        return self._covering([*rows.columns, *targets]).map_rows(rows, targets, device)

    def sections(self) -> list[Section]:
        heading, *lines = self.usual.sections()
        return [heading, f"  targets      {listing(self.variables) or 'none'}", *lines]
