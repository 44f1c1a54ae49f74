"""Many tables in one flat array, so that a sum over all of them is one inner product."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ddcompile.compiler.factors import FactorGraph, Scope, aligned
from ddcompile.lowering.terms import Term


class FlatTables:
    """Tables end to end in one flat array: `hosts`, and then `extras`, so that each wanted scope lies within one."""

    def __init__(self, graph: FactorGraph, hosts: Sequence[Scope], wanted: Iterable[Scope]) -> None:
        self.graph = graph
        self.scopes = list(hosts)
        self.slots = {scope: slot for slot, scope in enumerate(hosts)}
        holding: dict[int, list[int]] = defaultdict(list)
        for slot, scope in enumerate(hosts):
            for variable in scope:
                holding[variable].append(slot)
        for scope in sorted(filter(None, wanted), key=len, reverse=True):
            if scope not in self.slots:
                members = set(scope)
                nearby = min(map(holding.__getitem__, scope), key=len)
                slot = next((s for s in nearby if members.issubset(self.scopes[s])), len(self.scopes))
                self.slots[scope] = slot
                if slot == len(self.scopes):
                    graph.afford(scope, "a table of one model over the other's variables")
                    self.scopes.append(scope)
                    for variable in scope:
                        holding[variable].append(slot)
        self.extras = tuple(self.scopes[len(hosts) :])
        self.bounds = list(itertools.accumulate(map(graph.entries, self.scopes), initial=0))

    def table(self, flat: np.ndarray, slot: int) -> np.ndarray:
        return flat[self.bounds[slot] : self.bounds[slot + 1]].reshape(self.graph.shape(self.scopes[slot]))

    def fold(self, terms: Iterable[Term]) -> np.ndarray:
        """The sum of the terms, each spread over its table. Those with no variables are left out."""
        flat = np.zeros(self.bounds[-1])
        for scope, values in terms:
            if scope:
                table = self.table(flat, self.slots[scope])
                host = self.scopes[self.slots[scope]]
                table += values if scope == host else aligned(values, scope, host)
        return flat

    def marginal(self, flat: np.ndarray, scope: Scope) -> np.ndarray:
        """Flat marginals summed down to a wanted scope."""
        if not scope:
            return np.ones(())
        table = self.table(flat, self.slots[scope])
        host = self.scopes[self.slots[scope]]
        table = table.sum(axis=tuple(axis for axis, variable in enumerate(host) if variable not in scope))
        return aligned(table, [variable for variable in host if variable in scope], scope)
