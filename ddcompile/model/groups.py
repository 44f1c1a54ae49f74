"""The connected components of the hidden normal variables. Each is integrated out into one factor.

That factor is over the group's discrete parents. Some cases may give a variable that others hide. It then has one more
child, its *reading*, which equals it where it is given and is noise of density one elsewhere. So one integral serves
every pattern of missing values.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddcompile.errors import TooLargeError, listing
from ddcompile.model.expressions import Value, folded_operation
from ddcompile.model.network import Network, reachable
from ddcompile.model.regressions import Integral, Tracer
from ddcompile.model.statements import Named

MOST_COMPONENTS = 2**20  # of one mixture; its quantiles then take a few seconds
SHARED_COMPONENTS = 256  # up to which cases with unlike missing values go in one group
WORKING_COPIES = 3  # of the regressions, for their operands and the covariances


class NormalGroup(NamedTuple):
    """Normal variables, parents first. Not every case gives the `hidden` ones, but some give the `read` ones.

    `nodes` has each one's number in the `integral`, whose last nodes are the `forms`: each has the variables
    of one linear combination.
    """

    members: tuple[str, ...]
    hidden: frozenset[str]
    read: frozenset[str]
    discrete: tuple[str, ...]
    forms: tuple[Sequence[str], ...]
    nodes: Mapping[str, int]
    integral: Integral

    @property
    def plain(self) -> bool:
        """Whether it is one variable with noise, whose CPT is already the factor."""
        return len(self.members) == 1 and not self.integral.exact

    def operands(
        self,
        network: Network,
        terms: Callable[[str], Sequence[Any]],
        value: Callable[[str], Any],
        given: Callable[[str], Any],
    ) -> list[Any]:
        """The integral's operands for the members and their readings, in any arithmetic.

        `terms(name)` is as in `Normal.terms`. `given(name)` is 1 or 0, and where it is 0, `value(name)` is any number.
        """
        found = []
        for name in self.members:
            intercept, std, *slopes = terms(name)
            open_slopes = []
            for parent, slope in zip(network.normals[name].linear, slopes, strict=True):
                if parent in self.hidden:
                    open_slopes.append(slope)
                else:
                    intercept = intercept + slope * value(parent)
            found += [intercept if name in self.hidden else intercept - value(name), std, *open_slopes]
            if name in self.read:
                mark = given(name)
                found += [-(mark * value(name)), (1.0 - mark) * math.tau**-0.5, mark]
        return found

    def row(self, network: Network, states: Mapping[str, Any]) -> Named:
        """The observed members' joint density, at these states of the `discrete` parents."""

        def terms(name: str) -> list[Tracer]:
            return [
                Tracer(term, folded_operation)
                for term in network.normals[name].terms[row_of(network, name, states)]
            ]

        operands = self.operands(
            network,
            terms,
            lambda n: Tracer(Value(n), folded_operation),
            lambda n: Tracer(Value(missingness_column(n)), folded_operation),
        )
        return Named(self.integral, tuple(operand.value for operand in operands))

    def afford(self, network: Network, free: Collection[str], memory: float, lines: int = 1) -> int:
        """The number of the mixture's components, one for each state of the `free` parents, if `lines` copies fit."""
        count = math.prod(network.variables[name].size for name in free)
        needed = 8.0 * WORKING_COPIES * self.integral.floats * lines * min(count, 10**300)
        if count > MOST_COMPONENTS or needed > memory:
            reals = listing([name for name in self.members if name in self.hidden], 4)
            shown = f"{count:,}" if count < 10**15 else f"10^{math.log10(count):.0f}"
            message = f"the mixture for {reals} has too many components: {shown}"
            advice = "Observe some of these discrete variables, or a real one that cuts the group."
            if count > MOST_COMPONENTS:
                raise TooLargeError(
                    f"{message}, of {MOST_COMPONENTS:,} allowed", variables=list(free), advice=advice
                )
            raise TooLargeError(message, needed, memory, list(free), advice)
        return count


def missingness_column(name: str) -> str:
    """The name of the indicator column that says which cases give a variable."""
    return f"\N{DAGGER}given {name}"


def row_of(network: Network, name: str, states: Mapping[str, Any]) -> Any:
    """The position in a normal variable's CPT, for states or arrays of them."""
    position = 0
    for parent in network.normals[name].discrete:
        position = position * network.variables[parent].size + states[parent]
    return position


class NormalGroups:
    """A network's groups, where some cases give the `seen` variables and all give the `complete` ones.

    `evidence` has a group for every normal variable that is seen.
    """

    def __init__(self, network: Network, seen: Collection[str], complete: Collection[str]) -> None:
        self.network = network
        self.seen = frozenset(name for name in seen if name in network.normals)
        self.complete = frozenset(complete)
        self._ranks = {name: rank for rank, name in enumerate(network.normals)}
        relevant = reachable(self.seen, self._hidden_parents)
        links = self._links(relevant)
        self.evidence: list[NormalGroup] = []
        self.owners: dict[str, NormalGroup] = {}
        for name in sorted(relevant, key=self._ranks.__getitem__):
            if name not in self.owners:
                self.evidence.append(group := self._group(reachable([name], links.__getitem__)))
                self.owners.update(dict.fromkeys(group.members, group))

    @property
    def joined(self) -> list[NormalGroup]:
        """The groups of the evidence that need integrating."""
        return [group for group in self.evidence if not group.plain]

    def free(self, group: NormalGroup) -> tuple[str, ...]:
        """Its discrete parents that some case leaves open."""
        return tuple(name for name in group.discrete if name not in self.complete)

    def split(self, group: NormalGroup, given: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """A mask that splits the cases in two, if their different missing values would make too large a mixture.

        It picks the cases that give the variable which is most often, but not always, given.
        """
        free = self.free(group)
        if math.prod(self.network.variables[name].size for name in free) <= SHARED_COMPONENTS:
            return None
        marks = (given[name] for name in (*group.members, *free) if name in given)
        return max(
            (each for each in marks if each.any() and not each.all()), key=np.count_nonzero, default=None
        )

    def _hidden_parents(self, name: str) -> list[str]:
        return [parent for parent in self.network.normals[name].linear if parent not in self.complete]

    def plain(self, name: str) -> bool:
        """Whether a measured variable's own CPT gives its distribution."""
        if name in self.owners:
            return self.owners[name].plain
        return name not in self.network.normals or not self._hidden_parents(name)

    def about(self, targets: Iterable[str], forms: Sequence[Sequence[str]] = ()) -> NormalGroup:
        """The group that is relevant to these hidden variables: their hidden ancestors, and the evidence on those."""
        members = reachable(targets, lambda name: () if name in self.owners else self._hidden_parents(name))
        touched = {id(self.owners[name]): self.owners[name] for name in members if name in self.owners}
        return self._group(members.union(*(group.members for group in touched.values())), forms)

    def independent(self, targets: Sequence[str]) -> list[list[str]]:
        """Hidden variables in sets that are independent of each other, given the discrete variables."""
        members = self.about(targets).members
        left = [name for name in members if name in targets]
        links = self._links(members)
        found = []
        while left:
            joined = reachable(left[:1], links.__getitem__)
            found.append([name for name in left if name in joined])
            left = [name for name in left if name not in joined]
        return found

    def _links(self, names: Iterable[str]) -> dict[str, list[str]]:
        links = defaultdict(list)
        for name in names:
            for parent in self._hidden_parents(name):
                links[name].append(parent)
                links[parent].append(name)
        return links

    def sorted_by_parents(self, targets: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
        """Hidden variables by the discrete ones that index the components of their mixtures."""
        found = defaultdict(list)
        for name in targets:
            found[self._parents[name]].append(name)
        return {tuple(sorted(scope, key=self.network.position)): names for scope, names in found.items()}

    @functools.cached_property
    def _parents(self) -> dict[str, frozenset[str]]:
        found: dict[str, frozenset[str]] = {}
        for group in self.evidence:
            found |= dict.fromkeys(group.members, frozenset(group.discrete) - self.complete)
        for name, normal in self.network.normals.items():
            if name not in found:
                inherited = map(found.__getitem__, self._hidden_parents(name))
                found[name] = (frozenset(normal.discrete) - self.complete).union(*inherited)
        return found

    def _group(self, names: Collection[str], forms: Sequence[Sequence[str]] = ()) -> NormalGroup:
        normals = self.network.normals
        members = tuple(sorted(names, key=self._ranks.__getitem__))
        hidden = frozenset(members) - self.complete
        nodes: dict[str, int] = {}
        parents: list[list[int]] = []
        observed = []
        for name in members:
            nodes[name] = len(parents)
            parents.append([nodes[parent] for parent in self._hidden_parents(name)])
            if name in self.seen:
                parents += [[nodes[name]]] * (name in hidden)
                observed.append(len(parents) - 1)
        kept = range(len(parents), len(parents) + len(forms))
        parents += ([nodes[name] for name in form] for form in forms)
        exact = bool(forms) or any(normals[name].exact for name in members)
        discrete = tuple(dict.fromkeys(parent for name in members for parent in normals[name].discrete))
        integral = _integral(tuple(map(tuple, parents)), tuple(observed), exact, kept)
        return NormalGroup(members, hidden, hidden & self.seen, discrete, tuple(forms), nodes, integral)


_integral = functools.lru_cache(256)(Integral)  # Its plan is then made once for a pattern that recurs.
