"""Multiplying out powers of polynomials by the multinomial theorem.

A *split* says how many of a group's equal cases take each term of its polynomial. Parameters see only how often each
atom was drawn, and a few of those counts determine the rest. These few are the *coordinates*, so splits that agree on
them merge.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cached_property

import numpy as np

from ddcompile.compiler.factors import GraphBuilder, Sum, TableFactor, union
from ddcompile.lowering.terms import Term
from ddcompile.parameters.likelihood import CaseGroup
from ddcompile.parameters.polynomials import Atom, Source, collected, independent, log_sums

HUGE = 1e30  # sizes are floats, and stop growing here
STEP_WORK = 2_000  # what Python spends on a multiplication, in terms
SPARSE = 4  # coordinates become variables unless their box is this many times the number of splits
WORTH_SUMS = 2**14  # entries in a table of counts

AffineForm = tuple[float, dict[int, float]]  # an offset, and the slope by each variable or coordinate


def compositions(group: CaseGroup) -> float:
    """In how many ways the cases split among the terms."""
    cases, terms = group.cases, len(group.polynomial)
    return round(math.exp(min(math.lgamma(cases + terms) - math.lgamma(cases + 1) - math.lgamma(terms), 70)))


class GroupProduct:
    """The product of some groups, not multiplied out until it is read. Atoms in `first` are preferred as coordinates.

    It has at most `size` terms, takes `work` to multiply out, and has `widest` terms in its largest step.
    """

    def __init__(self, groups: Sequence[CaseGroup], first: Container[Source] = ()) -> None:
        self.groups = sorted(
            (CaseGroup(p, int(cases)) for p, cases in groups), key=compositions, reverse=True
        )
        reach: dict[Atom, float] = defaultdict(float)
        for polynomial, cases in groups:
            for atom, most in zip(polynomial.atoms, polynomial.powers.max(axis=0).tolist(), strict=True):
                reach[atom] += cases * most
        self.reach = {
            atom: reach[atom] for atom in sorted(reach, key=lambda a: (a[0] not in first, reach[a]))
        }
        columns = {atom: column for column, atom in enumerate(self.reach)}
        self.powers = [group.polynomial.over(columns) for group in self.groups]
        self.steps = np.concatenate([powers[1:] - powers[0] for powers in self.powers])
        self.coordinates = independent(self.steps)
        self.box = tuple(int(most) + 1 for most in np.array(list(self.reach.values()))[self.coordinates])

        self.size = 1.0
        self.work = self.widest = 0.0
        self.repeated: list[bool] = []  # for each group, whether to multiply by one case at a time
        reached = np.ones(len(self.box))
        for powers, group in zip(self.powers, self.groups, strict=True):
            reached += group.cases * powers[:, self.coordinates].max(axis=0).astype(float)
            splits = compositions(group)
            after = min(self.size * splits, round(math.exp(min(np.log(reached).sum(), 70))), HUGE)
            at_once = (self.size + len(powers)) * splits
            one_by_one = group.cases * (after * len(powers) + STEP_WORK)
            self.repeated.append(one_by_one < at_once)
            self.widest = max(self.widest, after * len(powers) if self.repeated[-1] else at_once)
            self.size = after
            self.work += min(at_once + STEP_WORK, one_by_one)
        self.dense = math.prod(self.box) <= SPARSE * self.size
        self.shape = self.box if self.dense else (int(self.size),)

    @cached_property
    def slopes(self) -> np.ndarray:
        """How each atom's count moves with each coordinate; axes (coordinate, atom)."""
        return np.linalg.lstsq(self.steps[:, self.coordinates], self.steps, rcond=None)[0].round(12)

    @cached_property
    def sources(self) -> dict[Source, list[tuple[int, int]]]:
        """Each source's atoms, as (position, column)."""
        found = defaultdict(list)
        for column, (source, position) in enumerate(self.reach):
            found[source].append((position, column))
        return found

    @cached_property
    def offsets(self) -> np.ndarray:
        """Each atom's count where every coordinate is zero."""
        start = np.sum(
            [group.cases * powers[0] for group, powers in zip(self.groups, self.powers, strict=True)], axis=0
        )
        return start - start[self.coordinates] @ self.slopes

    def terms(self) -> tuple[np.ndarray, np.ndarray]:
        """Each term's count of each atom in `reach`, and its log coefficient."""
        points, logs = self.product
        if self.dense:
            points = np.transpose(np.unravel_index(points[:, 0], self.box))
        return np.rint(self.offsets + points @ self.slopes), logs

    def forms(
        self, graph: GraphBuilder, scope: Sequence[int]
    ) -> Iterator[tuple[Source, dict[int, AffineForm]]]:
        """How each source's counts, by position, follow from the variables in `scope`, which have `shape`.

        A count that adds or subtracts many coordinates gets a variable of its own, where that makes its table small.
        """
        offsets = self.offsets
        sums: dict[tuple[int, int, bool], int] = {}
        for source, atoms in self.sources.items():
            slopes = self.slopes[:, [column for _, column in atoms]].T
            lines = [{axis: s for axis, s in enumerate(line) if s} for line in slopes.tolist()]
            forms = [(float(offsets[column]), line) for (_, column), line in zip(atoms, lines, strict=True)]
            if self.dense:
                forms = [(offset, {scope[axis]: s for axis, s in line.items()}) for offset, line in forms]
                summed = math.prod(1 + np.abs(line) @ self.box for line in np.unique(np.abs(slopes), axis=0))
                if np.isin(slopes, (-1, 0, 1)).all() and graph.entries(union(*(f for _, f in forms))) > max(
                    WORTH_SUMS, SPARSE * summed
                ):
                    forms = [_summed(graph, form, sums) for form in forms]
            yield source, {position: form for (position, _), form in zip(atoms, forms, strict=True)}

    @cached_property
    def product(self) -> tuple[np.ndarray, np.ndarray]:
        """Each term's coordinates, and its log coefficient."""
        # Coordinates in a box add like their flat positions, which are quicker to merge.
        strides = (
            np.cumprod((1, *self.box[:0:-1]))[::-1, None] if self.dense else np.eye(len(self.box), dtype=int)
        )
        points, logs = np.zeros((1, strides.shape[1]), np.int64), np.zeros(1)
        for powers, (polynomial, cases), repeated in zip(
            self.powers, self.groups, self.repeated, strict=True
        ):
            moves, weights = _raised(
                powers[:, self.coordinates] @ strides, polynomial.logs, 1 if repeated else int(cases)
            )
            for _ in range(int(cases) if repeated else 1):
                points = (moves[:, None] + points).reshape(-1, points.shape[1])
                logs = (weights[:, None] + logs).ravel()
                if self.dense and SPARSE * len(logs) > (count := math.prod(self.box)):
                    logs = log_sums(points[:, 0], logs, count)
                    points, logs = np.flatnonzero(logs > -np.inf)[:, None], logs[logs > -np.inf]
                else:
                    points, logs = collected(points, logs)
        return points, logs

    def add_to(self, graph: GraphBuilder) -> Iterator[tuple[Source, dict[int, Term]]]:
        """Add the variables and their weights. Yields each source's counts by position, over one scope."""
        points, logs = self.product
        shape = self.box if self.dense else (len(logs),)
        scope = tuple(graph.auxiliary("hidden counts", size) for size in shape)
        graph.reserve(scope, "what is hidden in the data")
        table = logs
        if self.dense:
            table = np.full(shape, -np.inf)
            table.reshape(-1)[points[:, 0]] = logs
        graph.add(TableFactor(scope, table, logarithmic=True, source="data"))
        for source, forms in self.forms(graph, scope):
            count_scope = union(*(slopes for _, slopes in forms.values())) if self.dense else scope
            graph.reserve(count_scope, "what is hidden in the data", len(forms))
            axes = (
                dict(zip(count_scope, np.indices(graph.shape(count_scope), sparse=True), strict=True))
                if self.dense
                else points.T
            )
            counts = {}
            for position, (offset, slopes) in forms.items():
                count = sum(
                    (slope * axes[key] for key, slope in slopes.items()),
                    np.full(graph.shape(count_scope), offset),
                )
                # A point of the box that no split reaches has weight zero, whatever its counts.
                counts[position] = Term(count_scope, np.maximum(np.rint(count), 0))
            yield source, counts


def _summed(graph: GraphBuilder, form: AffineForm, sums: dict[tuple[int, int, bool], int]) -> AffineForm:
    """The same count over one variable. `sums` has those made so far, by (left, right, whether they add)."""
    offset, slopes = form
    if not slopes:
        return form
    (left, sign), *others = reversed(slopes.items())
    for right, other in others:
        adds, most = other == sign, graph.sizes[right] - 1
        if (left, right, adds) not in sums:
            new = sums[left, right, adds] = graph.auxiliary("a count", graph.sizes[left] + most)
            graph.add(Sum((new, left, right), 0) if adds else Sum((left, new, right), -most))
        left, offset = sums[left, right, adds], offset if adds else offset - sign * most
    return offset, {left: sign}


def _raised(points: np.ndarray, logs: np.ndarray, cases: int) -> tuple[np.ndarray, np.ndarray]:
    """The multinomial theorem, for terms with these coordinates."""
    if cases == 1:
        return points, logs
    factorials = np.append(0, np.log(np.arange(1, cases + 1)).cumsum())
    left, moves, weights = np.array([cases]), np.zeros_like(points[:1]), factorials[-1:]
    for term, (point, log) in enumerate(zip(points, logs, strict=True), 1):
        old, taken = np.arange(len(left)), left
        if term < len(logs):
            old = np.repeat(old, left + 1)
            taken = np.arange(len(old)) - ((left + 1).cumsum() - left - 1)[old]
        left, moves = left[old] - taken, moves[old] + taken[:, None] * point
        weights = weights[old] + taken * log - factorials[taken]
    return moves, weights
