"""A checked Bayesian network from the variables and tables that a reader finds.

Tables with the same number of child states have their rows checked in one array (axes: row, state), which
is what keeps a network of many small tables quick to load.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import fastnumbers
import numpy as np

from ddcompile.errors import Location, ModelError, TooLargeError, suggestion
from ddcompile.formats.equations import Equations, Linear, ParentState, Tree
from ddcompile.formats.reachability import reachable_rows
from ddcompile.formats.source import unmask
from ddcompile.model.bins import bins_of
from ddcompile.model.checks import check_table_size, parents_first, rescale_rows
from ddcompile.model.network import Network
from ddcompile.model.normals import normal_row
from ddcompile.model.statements import MAX_NAMED_ENTRIES, Factor, LinearGaussian, Table, entry_name
from ddcompile.model.variables import MAX_STATES, State, Variable

MAX_TOTAL_ENTRIES = 2**27
MOST_NORMAL_TERMS = 2**18  # in the rows of one real variable, which take a few seconds to read
# A tool that fills in a row's last entry as 1 minus the rest, in float32, misses zero by a few times 1.2e-7.
FLOAT32_NOISE = 1e-6
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]{1,4})?")

Locate = Callable[[int], Location | None]


class NodeFamily(NamedTuple):
    """A child and its parents. `shape` has axes (*parents, child), and `size` entries."""

    child: str
    parents: tuple[str, ...]
    shape: tuple[int, ...]
    size: int
    where: Location | None


class _Draft(NamedTuple):
    family: NodeFamily
    numbers: np.ndarray
    printed: str
    locate: Locate | None


def repeated(items: Sequence[State]) -> State | None:
    """The first item that stands twice, if any."""
    if len(set(items)) == len(items):
        return None
    return next(item for item, count in collections.Counter(items).items() if count > 1)


def unsupported(node: str, kind: str, where: Location | None) -> ModelError:
    return ModelError(
        f"{node} is {kind}, which cannot be read; leaving it out would give another "
        "network, so remove or convert it in the tool that wrote the file",
        where,
    )


def floats(printed: Sequence[str], subject: str, where: Location | None, part: str = "table") -> np.ndarray:
    try:
        return fastnumbers.try_array(printed)
    except ValueError:
        word = next(w for w in printed if fastnumbers.try_float(w, on_fail=None) is None)
        hint = "; a decimal mark must be a point" if "," in word else ""
        raise ModelError(
            f"expected a number in the {part} of {subject}, not {unmask(word)[:40]!r}{hint}", where
        ) from None


def as_printed(words: Sequence[str], row: np.ndarray) -> list[str]:
    """A row for `rescale_rows` to judge by its decimal places: the file's words, where they are plain."""
    plain = len(words) == len(row) and all(map(_PLAIN_NUMBER.fullmatch, words))
    return list(words if plain else map(repr, row.tolist()))


class Builder:
    """Declare every variable, then give each its `family` and that family's numbers."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.utilities: dict[str, Location | None] = {}  # where each is declared
        self._declared_at: dict[str, Location | None] = {}
        self._drafts: dict[str, _Draft] = {}
        self._normals: dict[str, tuple[NodeFamily, list[Linear]]] = {}
        self._entries = 0

    def declare(
        self,
        name: str,
        states: Sequence[State] | None,
        where: Location | None = None,
        edges: Sequence[float] | None = None,
    ) -> None:
        """`edges` makes bins of the states, if there is one more of them. A real variable has None."""
        self.check_name(name, where)
        self._declared_at[name] = where
        if states is None:
            self.variables[name] = Variable(name, ())
            return
        if len(states) > MAX_STATES:
            raise TooLargeError(f"{name} passes the limit of {MAX_STATES:,} states")
        if not states:
            raise ModelError(f"{name} has no states", where)
        if (twice := repeated(states)) is not None:
            raise ModelError(f"{name} has the state {twice!r} twice", where)
        self.variables[name] = Variable(
            name, tuple(states), edges=_bin_edges(edges, states) if edges else None
        )

    def check_name(self, name: str, where: Location | None) -> None:
        if not name:
            raise ModelError("a variable has no name", where)
        if name in self.variables or name in self.utilities:
            raise ModelError(f"{name} is declared twice", where)

    def check_scope(self, scope: Sequence[str], where: Location | None, owner: str = "") -> tuple[int, ...]:
        """The shape of a table over distinct variables. It is that of the last of them, or of the `owner`."""
        try:
            shape = tuple([len(self.variables[name].states) or 1 for name in scope])
        except KeyError as error:
            name, owner = error.args[0], owner or scope[-1]
            if name in self.utilities:
                raise ModelError(f"{name} is a utility, so it cannot be a parent of {owner}", where) from None
            user = "a table" if name == owner else f"the table of {owner}"
            raise ModelError(
                f"{user} names {name!r}, which is not declared{suggestion(name, self.variables)}", where
            ) from None
        if (twice := repeated(scope)) is not None:
            raise ModelError(f"the table of {owner or scope[-1]} names {twice} twice", where)
        return shape

    def shape(
        self, scope: Sequence[str], where: Location | None = None, owner: str = ""
    ) -> tuple[tuple[int, ...], int]:
        """The shape and size of one more table, once its variables and the limits are checked."""
        shape = self.check_scope(scope, where, owner)
        size = check_table_size(scope, shape, where)
        self._entries += size
        if self._entries > MAX_TOTAL_ENTRIES:
            raise TooLargeError(
                f"the tables together pass the limit of {MAX_TOTAL_ENTRIES:,} entries",
                8.0 * self._entries,
                8.0 * MAX_TOTAL_ENTRIES,
                scope,
            )
        return shape, size

    def family(self, child: str, parents: Sequence[str], where: Location | None = None) -> NodeFamily:
        if child in self._drafts or child in self._normals:
            raise ModelError(f"{child} has two tables", where)
        family = NodeFamily(child, tuple(parents), *self.shape((*parents, child), where), where)
        if 1 in family.shape and self.variables[child].states:
            for parent in (name for name in parents if self.variables[name].measured):
                raise ModelError(
                    f"{child} is discrete and has the continuous parent {parent}, so its table is over intervals "
                    f"of {parent}; make {parent} a discrete node in the tool that wrote the file",
                    where,
                )
        return family

    def add_normals(
        self,
        family: NodeFamily,
        equations: Equations,
        trees: Sequence[Tree],
        values: Mapping[str, Sequence[float]],
    ) -> None:
        """One tree for all states of the discrete parents, or one for each. Some of those have point `values`."""
        if (work := family.size * (1 + len(family.parents))) > MOST_NORMAL_TERMS:
            raise TooLargeError(
                f"{family.child} has {work:,} terms in its rows, past the limit of {MOST_NORMAL_TERMS:,}"
            )
        self._entries += work * MAX_TOTAL_ENTRIES // MAX_NAMED_ENTRIES
        choices: list[list[ParentState | Linear]] = []
        for name in family.parents:
            states = self.variables[name].states
            points = values[name] if len(values.get(name, ())) == len(states) > 0 else [None] * len(states)
            outcomes: list[ParentState | Linear] = [
                ParentState(name, states, *pair) for pair in enumerate(points)
            ]
            choices.append(outcomes or [Linear(0.0, {name: 1.0})])
        settings = (dict(zip(family.parents, each, strict=True)) for each in itertools.product(*choices))
        self._normals[family.child] = family, list(map(equations.row, itertools.cycle(trees), settings))

    def _real(self, name: str) -> Table | LinearGaussian:
        (_, parents, shape, _, where), rows = self._normals[name]
        if not self._drafts:
            intercept, slopes, std = rows[0]
            return LinearGaussian(
                name, parents, intercept, tuple(slopes.get(p, 0.0) for p in parents), std, where
            )
        return Table(
            name,
            parents,
            np.full(shape, np.nan),
            dict(enumerate(map(normal_row, *zip(*rows, strict=True)))),
            where,
        )

    def add_printed(
        self, family: NodeFamily, printed: Sequence[str], locate: Locate | None = None, text: str = ""
    ) -> None:
        """Numbers as the file prints them, the child fastest. `locate(row)` is the place of a bad row.

        They are kept for messages as one string, which is `text` if that is what they were split from.
        """
        self._check_count(family, len(printed))
        numbers = floats(printed, family.child, family.where)
        self._drafts[family.child] = _Draft(family, numbers, text or " ".join(printed), locate)

    def add_child_slowest(self, family: NodeFamily, printed: Sequence[str]) -> None:
        self._check_count(family, len(printed))
        height = family.size // family.shape[-1]
        columns = [printed[first : first + height] for first in range(0, family.size, height)]
        self.add_printed(family, list(itertools.chain.from_iterable(zip(*columns, strict=True))))

    def add(self, family: NodeFamily, numbers: np.ndarray) -> None:
        self._check_count(family, numbers.size)
        self._drafts[family.child] = _Draft(family, numbers.ravel(), "", None)

    @staticmethod
    def _check_count(family: NodeFamily, count: int) -> None:
        if count != family.size:
            sizes = f" ({' x '.join(map(str, family.shape))})" if family.parents else ""
            raise ModelError(
                f"the table of {family.child} has {count:,} numbers, and needs {family.size:,}{sizes}",
                family.where,
            )

    def row_name(self, family: NodeFamily, row: int) -> str:
        positions = np.unravel_index(row, family.shape[:-1])
        given = [self.variables[name].states[i] for name, i in zip(family.parents, positions, strict=True)]
        return entry_name(family.child, None, family.parents, given)

    def flat_factors(self, scopes: Iterable[Sequence[str]]) -> list[Factor]:
        """Ones for each variable in none of the scopes, which multiplies Z by its number of states."""
        used = set(itertools.chain.from_iterable(scopes))
        return [
            Factor((name,), np.ones(self.shape([name])[0])) for name in self.variables if name not in used
        ]

    def network(self, start: Location | None = None, weights: bool = False) -> Network:
        """`start` is blamed if there is nothing. With `weights`, a row need not add to one."""
        if not self.variables:
            raise ModelError("the model declares no variables", start)
        by_width = collections.defaultdict(list)
        for name in self.variables:
            if name in self._normals:
                continue
            if name not in self._drafts:
                raise ModelError(f"{name} has no table", self._declared_at[name])
            draft = self._drafts[name]
            by_width[draft.family.shape[-1]].append(draft)
        tables: dict[str, Table] = {}
        empty_rows = {}
        for width, drafts in by_width.items():
            starts = [0, *itertools.accumulate(draft.family.size for draft in drafts)]
            rows = np.concatenate([draft.numbers for draft in drafts]).reshape(-1, width)
            empty = _repair_rows(rows)
            numbers = self._rescaled(_normalised(rows) if weights else rows, drafts, starts).ravel()
            numbers.flags.writeable = False
            for draft, first in zip(drafts, starts, strict=False):
                child, parents, shape, size, where = draft.family
                tables[child] = Table(child, parents, numbers[first : first + size].reshape(shape), {}, where)
                if empty is not None:
                    empty_rows[child] = empty[first // width : (first + size) // width]
        conditionals = {name: tables.get(name) or self._real(name) for name in self.variables}
        for child in parents_first(conditionals):
            if child in empty_rows and empty_rows[child].any():
                for row in np.flatnonzero(empty_rows[child] & reachable_rows(tables, child).ravel()).tolist():
                    raise self._bad_row(
                        self._drafts[child], row, " sums to 0 or holds no numbers, and can occur"
                    )
        return Network(self.variables, conditionals)

    def _bad_row(self, draft: _Draft, row: int, problem: str) -> ModelError:
        where = draft.locate(row) if draft.locate else draft.family.where
        return ModelError(f"the row {self.row_name(draft.family, row)}{problem}", where)

    def _rescaled(self, rows: np.ndarray, drafts: Sequence[_Draft], starts: Sequence[int]) -> np.ndarray:
        """Every row of a rounded table may be in doubt, so only one that fails is named and placed."""
        width = rows.shape[1]
        words: list[str] = []
        table = first = -1

        def describe(row: int) -> tuple[str, Sequence[str], None]:
            nonlocal words, table, first
            if row * width >= starts[table + 1]:
                table = bisect.bisect(starts, row * width) - 1
                words = drafts[table].printed.split()
            first = row * width - starts[table]
            return "", as_printed(words[first : first + width], rows[row]), None

        try:
            return rescale_rows(rows, describe)
        except ModelError as error:
            raise self._bad_row(drafts[table], first // width, error.message) from None


def _bin_edges(edges: Sequence[float], states: Sequence[State]) -> tuple[float, ...] | None:
    """The edges, if they make one bin of each state and say more than the states spell."""
    if len(edges) != len(states) + 1 or list(edges) not in (sorted(edges), sorted(edges, reverse=True)):
        return None
    given, spelt = bins_of(states, edges), bins_of(states, None)
    return None if given is None or (spelt and np.array_equal(spelt.least, given.least)) else tuple(edges)


def _repair_rows(rows: np.ndarray) -> np.ndarray | None:
    """Clear noise below zero, and make each empty row (all 0 or all NaN) uniform. Gives those rows, if any."""
    with np.errstate(all="ignore"):
        sums = np.einsum("ij->i", rows)[:, None]  # several times quicker than `sum` along short rows
        if rows.min() >= 0 and sums.all():
            return None
        rows[(rows < 0) & (rows >= -FLOAT32_NOISE * sums)] = 0
    empty = ~rows.any(axis=1) | np.isnan(rows).all(axis=1)
    rows[empty] = 1 / rows.shape[1]
    return empty


def _normalised(weights: np.ndarray) -> np.ndarray:
    """Rows divided by their sums. Those that cannot be, or need not be, are left for `rescale_rows`."""
    with np.errstate(all="ignore"):
        sums = weights.sum(axis=1, keepdims=True)
        return weights / np.where((sums > 0) & (np.abs(sums - 1) > 1e-9), sums, 1.0)
