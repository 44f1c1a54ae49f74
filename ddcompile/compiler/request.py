"""What a program is asked to do, and the leaves that this takes from a factor graph."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ddcompile.compiler.factors import NONE, FactorGraph, Sum, TableFactor
from ddcompile.compiler.plan import Shapes


class Request(NamedTuple):
    """Variables and factors go by their numbers in the graph.

    A row's *evidence states* give a state, or -1, for each of `indicators`. Its *weights* give a number for
    each of their states and then for each entry of `inputs`. Its *marginals* cover `marginals`, `watched` and
    `scopes`, in that order, and its *picks* cover `indicators` and `inputs`.
    """

    indicators: tuple[int, ...] = ()
    observed: frozenset[int] = frozenset()  # indicators that are always observed
    maximised: frozenset[int] = frozenset()  # every other variable is summed out first
    marginals: tuple[int, ...] = ()  # of indicators
    inputs: tuple[int, ...] = ()  # tables whose entries are given at run time
    watched: tuple[int, ...] = ()  # tables whose entries' marginals are reported
    scopes: tuple[tuple[int, ...], ...] = ()  # further joint marginals
    pooled: tuple[int, ...] = ()  # watched tables whose equal entries may report their marginals as one
    bound: bool = False  # sums and maxima go in any order, which gives an upper bound
    tolerant: bool = False  # the caller knows that whatever underflows is negligible
    indexing: Literal["best", "strided", "listed"] = "best"
    kept: tuple[int, ...] = ()  # not summed out, so that the root is a table over them: a slice's message
    given: tuple[tuple[int, int], ...] = ()  # (indicator, state) pairs that hold in every row
    unobserved: frozenset[int] = frozenset()  # `marginals` that never take evidence, and are not traced


@dataclass(frozen=True, eq=False)
class Selection:
    """A request's leaves, with the variables numbered afresh: inputs, then fixed tables, then relations.

    `inputs` has a line (place among the evidence states, first weight) per input leaf, and `tables` the factor
    behind each fixed one. `variables` gives each new number's old one.
    `factors` gives the leaf of each factor that was kept.
    """

    shapes: Shapes
    variables: np.ndarray
    inputs: list[tuple[int, int]]
    tables: list[TableFactor]
    factors: dict[int, int]
    reported: list[int]
    weights: int


def relevant_factors(graph: FactorGraph, request: Request) -> list[int]:
    """The factors without those that add to one over a variable that nothing else needs."""
    factors, needed = graph.factors, set(itertools.chain(request.indicators, request.kept, *request.scopes))
    if len(needed) == len(graph.sizes):
        return list(range(len(factors)))
    owners, unowned = graph.owners
    kept = {*request.inputs, *request.watched, *unowned}
    frontier = [*needed, *(variable for number in kept for variable in factors[number].scope)]
    while frontier:
        if (owner := owners.get(frontier.pop())) is not None and owner not in kept:
            kept.add(owner)
            frontier += factors[owner].scope
    return sorted(kept)


def select(graph: FactorGraph, request: Request) -> Selection:
    """The leaves for a request."""
    given, observed, sizes = set(request.inputs), request.observed, graph.sizes
    tables: list[int] = []
    sums: list[int] = []
    for number in relevant_factors(graph, request):
        if number not in given:
            (sums if isinstance(graph.factors[number], Sum) else tables).append(number)
    for scope in request.scopes:
        graph.afford(scope, "the joint distribution")
    extra = [TableFactor(scope, np.broadcast_to(1.0, graph.shape(scope))) for scope in request.scopes]
    factors = [graph.factors[number] for number in (*request.inputs, *tables)] + extra
    relations = [graph.factors[number] for number in sums]

    # An observed variable joins nothing: each factor after the first gets a copy, with its own indicator.
    scopes, met = [factor.scope for factor in (*factors, *relations)], Counter[int]()
    copies: list[int] = []
    for place, scope in enumerate(scopes if observed else ()):
        if not observed.isdisjoint(scope):
            copied = list(scope)
            for axis, variable in enumerate(scope):
                if variable in observed:
                    met[variable] += 1
                    if met[variable] > 1:
                        copied[axis] = len(sizes) + len(copies)
                        copies.append(variable)
            scopes[place] = tuple(copied)

    slots = dict(zip(request.indicators, itertools.count()))
    lengths = [sizes[variable] for variable in request.indicators]
    lengths += [graph.entries(graph.factors[number].scope) for number in request.inputs]
    firsts, count = [0, *itertools.accumulate(lengths)], len(request.inputs)
    inputs = list(zip([*range(len(slots)), *[NONE] * count], firsts, strict=False))
    inputs += [(slots[variable], NONE) for variable in copies]
    leaves = [(variable,) for variable in request.indicators] + scopes[:count]
    leaves += [(len(sizes) + copy,) for copy in range(len(copies))] + scopes[count:] + [()]
    places = dict(zip(request.inputs, itertools.count(len(slots))))
    places.update(zip(tables, itertools.count(len(inputs))))
    reported = [slots[variable] for variable in request.marginals]
    reported += [places[number] for number in request.watched]
    reported += range(len(inputs) + len(tables), len(inputs) + len(tables) + len(extra))

    ends = np.fromiter(itertools.accumulate(map(len, leaves), initial=0), np.int64)
    members = np.fromiter(itertools.chain.from_iterable(leaves), np.int64)
    present = np.zeros(len(sizes) + len(copies), bool)
    present[members] = True
    members = present.cumsum()[members] - 1
    originals = np.concatenate([np.arange(len(sizes)), np.array(copies, np.int64)])[present]
    kept_sizes = graph.size_array[originals]
    names = [graph.names[variable] for variable in originals.tolist()]
    related = np.arange(len(leaves) - 1 - len(relations), len(leaves) - 1)
    lines = np.zeros((len(relations), 4), np.int64)
    lines[:, :3] = members[ends[related, None] + np.arange(3)]
    lines[:, 3] = [relation.offset for relation in relations if isinstance(relation, Sum)]
    varies = kept_sizes[members] > 1

    kinds = np.zeros(len(sizes), np.int64)
    kinds[list(request.maximised)] = 1
    kinds[list(observed)] = -1
    kinds = kinds[originals]
    phases = np.minimum(kinds, 0) if request.bound else kinds
    if request.kept:
        phases = np.where(np.isin(originals, request.kept), 2, phases)
    starts = np.append(0, varies.cumsum())[ends]
    shapes = Shapes(
        names, kept_sizes, starts, members[varies], related, lines, phases, kinds > 0, len(request.kept)
    )
    fixed = [factor for factor in factors[count:] if isinstance(factor, TableFactor)]
    return Selection(shapes, originals, inputs, fixed, places, reported, firsts[-1])
