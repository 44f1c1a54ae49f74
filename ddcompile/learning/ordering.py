"""Which of the interchangeable labellings a fit reports. The rule sees only the means, so every method shares it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.families.named import moments
from ddcompile.learning.labels import Labels
from ddcompile.learning.result import Result
from ddcompile.model.expressions import evaluate
from ddcompile.model.presence import present_state
from ddcompile.model.regressions import Integral
from ddcompile.model.statements import Named
from ddcompile.model.variables import Variable

LAST_SAY = 0.8  # of the last table against the first's 1, which decides between classes that are opposites
HIDDEN_SAY = 1e-2  # of a hidden child, whose labels may themselves be in question
SIZE_SAY = 1e-4  # of the classes' sizes, which decide when nothing else does
TIE = 1e-12  # a gain in agreement that is only rounding


class Order(NamedTuple):
    """The user's order: the states of `variable` ascend in `keys`, which are a function of the means."""

    text: str
    variable: str
    keys: Callable[[np.ndarray], np.ndarray]


def put_in_order(result: Result, labels: Labels, order: Order | None) -> None:
    """Relabel a fit that has one arbitrary labelling, and say so in its notes."""
    space = result.space
    target = space.lowered.numbers[order.variable] if order else None
    sorting = [swap for swap in labels.swaps if target in swap.variables]
    if order and not sorting:
        result.notes.append(
            f"The labels of {order.variable} are not interchangeable, so order_by changes nothing."
        )
    if not labels.swaps:
        return
    means = result.means()
    origins = _most_agreeing(labels, means)
    rule = "the states suggest; order_by= (--order-by) chooses another"
    if order and sorting:
        rule = f"{order.text} gives"
        keys = order.keys(means[origins])
        # The swaps are in the order of their states, and so this is a selection sort.
        for swap in sorted(sorting, key=lambda swap: swap.states):
            first, second = swap.states
            if keys[first] > keys[second]:
                keys[[first, second]] = keys[[second, first]]
                origins = swap.applied(origins)
    result.relabel(origins)
    result.notes.append(f"{labels.subject}, so they were relabelled to the one order that {rule}.")


def _most_agreeing(labels: Labels, means: np.ndarray) -> np.ndarray:
    """The permutation, found by swaps, under which hidden variables agree best with their children."""
    space = labels.space
    worths = _worths(labels)

    def agreement(origins: np.ndarray) -> float:
        return float(_heights(space, means[origins]) @ worths)

    origins = np.arange(space.size)
    best = agreement(origins)
    improved = True
    while improved:
        improved = False
        for swap in labels.swaps:
            if (found := agreement(swap.applied(origins))) > best + TIE:
                origins = swap.applied(origins)
                best = found
                improved = True
    return origins


def _heights(space: ParameterSpace, means: np.ndarray) -> np.ndarray:
    """Each slot's probability, or for a measured child its row's mean, in that child's standard deviations."""
    if not space.general:
        return space.probabilities(means[None])[0]
    heights = np.exp(space.log_slots(means[None])[0].clip(None, 0))
    for row in space.derived.values():
        if isinstance(row.rule, Named) and row.child in row.values:
            given = {name: means[space.position(name)] for name in row.components} | dict(row.values)
            arguments = [evaluate(argument, {}, given) for argument in row.rule.arguments]
            if row.rule.distribution == "student_t":  # It may have no mean.
                centres = arguments[1]
            elif isinstance(row.rule.distribution, Integral):
                centres = arguments[0]
            else:
                centres = moments(row.rule.distribution, arguments)[0]
            heights[row.span] = np.nan_to_num(centres) / (row.values[row.child].std() or 1)
    return heights


def _worths(labels: Labels) -> np.ndarray:
    """What each slot's probability adds to the agreement."""
    space = labels.space
    hidden = {variable for swap in labels.swaps for variable in swap.variables}
    worths = np.zeros(space.width)
    says = np.linspace(1, LAST_SAY, len(space.uncertain))
    for say, (number, sources) in zip(says, space.uncertain.items(), strict=True):
        factor = space.graph.factors[number]
        if not (labels.statistics.used[number] and hidden.intersection(factor.scope)):
            continue
        shape = space.graph.shape(factor.scope)
        states = dict(zip(factor.scope, np.indices(shape).reshape(len(shape), -1), strict=True))
        entries = -SIZE_SAY * states[factor.child] / len(sources) * (factor.child in hidden)
        for parent in hidden.intersection(factor.scope) - {factor.child}:
            matches = _matches(_variable(space, parent), _variable(space, factor.child))
            weight = say * matches.size / len(sources) * (HIDDEN_SAY if factor.child in hidden else 1)
            entries += weight * matches[states[parent], states[factor.child]]
        np.add.at(worths, sources[sources >= 0], entries[sources >= 0])
    return worths


def _variable(space: ParameterSpace, number: int) -> Variable:
    """A group's density counts as its last member."""
    if number in space.integrals:
        members, _ = space.integrals[number]
        number = members[-1]
    return space.network.variables[space.graph.names[number]]


def _matches(parent: Variable, child: Variable) -> np.ndarray:
    """How well each pair of states goes together: by name if the child has the parent's, and otherwise by rank."""
    if child.measured:
        return _ranks(parent)[:, None]
    namesakes = [child.matcher.find(state) for state in parent.states]
    if None in namesakes or (child.numbers is not None and len(child.states) > len(parent.states)):
        return np.outer(_ranks(parent), _ranks(child))
    return 2.0 * np.equal.outer(np.array(namesakes), np.arange(len(child.states)))


def _ranks(variable: Variable) -> np.ndarray:
    """The states' ranks from -1 to 1: by value for numbers, with presence above absence, and otherwise as declared."""
    ranks = np.linspace(-1, 1, len(variable.states))
    if variable.numbers is not None:
        return ranks[variable.numbers.argsort().argsort()]
    return ranks[::-1] if len(ranks) == 2 and present_state(variable) == 0 else ranks
