"""The importance measures of reliability engineering, for all the roots at once."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ddcompile.errors import TooLargeError
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.events import EventPasses, event_probabilities
from ddcompile.inference.sensitivity import curves
from ddcompile.model.expressions import Expression
from ddcompile.model.network import Network
from ddcompile.model.presence import present_state
from ddcompile.model.statements import Table, entry_name

MOST_STATES = 2000  # of a root, since each is set against a sum of all the others


class Importance(NamedTuple):
    """With P the event's probability, P1 that given the root's failure, and P0 that given no such failure."""

    birnbaum: float  # P1 - P0
    fussell_vesely: float  # (P - P0) / P
    achievement_worth: float  # P1 / P
    reduction_worth: float  # P / P0


class Roots(NamedTuple):
    """The basic events: variables with a CPT and no parents. A failure is one state of one of them, its owner.

    For each failure, `states` has its position among all the roots' states, and then those of its owner's other
    states. `starts` says where each of these two runs begins.
    """

    variables: tuple[int, ...]
    labels: list[str]
    entries: list[str]
    owners: np.ndarray
    states: np.ndarray
    starts: np.ndarray


def _roots(network: Network) -> Roots:
    variables, labels, entries, owners = [], [], [], []
    states: list[int] = []
    starts: list[int] = []
    first = 0
    for place, (name, variable) in enumerate(network.variables.items()):
        table, size = network.conditionals.get(name), variable.size
        if isinstance(table, Table) and not table.parents and size > 1:
            if size > MOST_STATES:
                raise TooLargeError(
                    f"importance takes roots of at most {MOST_STATES:,} states, and {name} has {size:,}"
                )
            for state in [present_state(variable)] if size == 2 else range(size):
                labels.append(name if size == 2 else f"{name}={variable.states[state]}")
                entries.append(entry_name(name, variable.states[state], (), ()))
                owners.append(place)
                starts += len(states), len(states) + 1
                states += (first + (state + step) % size for step in range(size))
            variables.append(place)
            first += size
    return Roots(tuple(variables), labels, entries, *(np.array(a, np.intp) for a in (owners, states, starts)))


def importance(conditioned: Conditioned, test: Expression) -> tuple[float, dict[str, Importance]]:
    """The event's probability, and the measures of each unobserved root, greatest in Birnbaum's first.

    Bayes' rule turns a root's marginals under the event and its complement into the event's probability given the root.
    """
    compiled = conditioned.compiled
    roots = compiled.cache.get(Roots, lambda: _roots(compiled.network), lambda _: 0)
    sides = EventPasses(conditioned, test, roots.variables).run()
    chances = event_probabilities(*(side.log_weight for side in sides))
    if not roots.variables:
        return chances[0], {}
    joint = np.array([chance * side.numbers for chance, side in zip(chances, sides, strict=True)])
    sums = np.add.reduceat(joint.take(roots.states, axis=1), roots.starts, axis=1)
    unobserved = conditioned.evidence.states.take(roots.owners) < 0
    with np.errstate(all="ignore"):
        with_it, without_it = (sums[0] / (sums[0] + sums[1])).reshape(-1, 2).T
        if len(certain := (np.isnan(with_it + without_it) & unobserved).nonzero()[0]):
            # Nothing can be conditioned on a state of probability zero, but its entry can be moved.
            moved = curves(conditioned, test)
            ends = dict(zip(moved.names, zip(moved.at(1.0), moved.at(0.0), strict=True), strict=True))
            for line in certain:
                with_it[line], without_it[line] = ends.get(roots.entries[line], (np.nan, np.nan))
        chance = chances[0]
        birnbaum = with_it - without_it
        measures = np.array([birnbaum, 1 - without_it / chance, with_it / chance, chance / without_it])
    order = (-abs(birnbaum)).argsort(kind="stable")
    order = order[unobserved[order]]
    labels = map(roots.labels.__getitem__, order.tolist())
    return chance, dict(zip(labels, map(Importance._make, measures.T[order].tolist()), strict=True))
