"""The entropy of chosen variables, and their mutual information. All in nats."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable

import numpy as np
from scipy.special import entr

from ddcompile.compiler.plan import MOST_MULTIPLY_ADDS
from ddcompile.errors import TooLargeError
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.entropy import entropy
from ddcompile.inference.joint_marginals import joint_table
from ddcompile.inference.program import clamped
from ddcompile.lowering.query import Query

Names = Iterable[object] | str

SMALL_JOINT = 2**14  # up to here, listing the joint states is cheaper than finding their structure


def _unknown(conditioned: Conditioned, names: Names) -> tuple[int, ...]:
    states = conditioned.evidence.states
    return tuple(
        variable for variable in conditioned.compiled.network.positions(names) if states[variable, 0] < 0
    )


def _small_joint(conditioned: Conditioned, variables: tuple[int, ...]) -> np.ndarray | None:
    if conditioned.compiled.lowered.graph.entries(variables) <= SMALL_JOINT:
        with contextlib.suppress(TooLargeError):
            return joint_table(conditioned, variables) if variables else np.ones(())
    return None


def _entropy(conditioned: Conditioned, variables: tuple[int, ...]) -> float:
    if (table := _small_joint(conditioned, variables)) is not None:
        return max(float(entr(table).sum()), 0.0) + 0.0
    whole = len(variables) + len(conditioned.evidence.known) == len(conditioned.compiled.everything)
    return entropy(conditioned, None if whole else variables)


def subset_entropy(conditioned: Conditioned, names: Names) -> float:
    return _entropy(conditioned, _unknown(conditioned, names))


def mutual_information(conditioned: Conditioned, first: Names, second: Names) -> float:
    return _shared(conditioned, _unknown(conditioned, first), _unknown(conditioned, second))


def _shared(conditioned: Conditioned, first: tuple[int, ...], second: tuple[int, ...]) -> float:
    both = tuple(dict.fromkeys(first + second))
    if not (first and second):
        return 0.0
    if (table := _small_joint(conditioned, both)) is None:
        shared = _entropy(conditioned, first) + _entropy(conditioned, second) - _entropy(conditioned, both)
    else:
        others = [
            tuple(axis for axis, v in enumerate(both) if v not in side) for side in (first, second, both)
        ]
        left, right, joint = (float(entr(table.sum(axis=axes)).sum()) for axes in others)
        shared = left + right - joint
    return max(shared, 0.0) + 0.0


def most_informative(conditioned: Conditioned, target: Names, candidates: Names | None) -> dict[str, float]:
    """Each candidate's mutual information with the target, best first."""
    compiled, targets = conditioned.compiled, conditioned.compiled.network.positions(target)
    names = compiled.network.names
    if candidates is None:
        excluded = {*targets, *conditioned.evidence.known}
        asked = tuple(itertools.filterfalse(excluded.__contains__, compiled.everything))
    else:
        asked = conditioned.compiled.network.positions(candidates)
    states = conditioned.evidence.states
    targets = tuple(variable for variable in targets if states[variable, 0] < 0)
    scores = _by_rows(conditioned, targets, asked) if targets and asked else [0.0] * len(asked)
    if scores is None:
        scores = [_shared(conditioned, targets, _unknown(conditioned, [names[other]])) for other in asked]
    order = sorted(range(len(asked)), key=scores.__getitem__, reverse=True)
    return {names[asked[place]]: scores[place] for place in order}


def _by_rows(
    conditioned: Conditioned, targets: tuple[int, ...], asked: tuple[int, ...]
) -> list[float] | None:
    """H(X) - H(X | target) for every X at once: a row for each state of the target gives all their marginals.

    None if no one circuit has them all, or if the target has too many states.
    """
    compiled = conditioned.compiled
    try:
        program = conditioned.program(Query((targets, *zip(asked))))
        whole = program.resident
        program = program.by(compiled.resident) if whole else program.reporting(targets, marginals=asked)
    except TooLargeError:
        return None
    solver = program.solver
    shape = solver.graph.shape(targets)
    outputs = int(solver.bounds[-1])
    if math.prod(shape) > min(MOST_MULTIPLY_ADDS / (solver.plan.work + outputs), SMALL_JOINT * shape[0]):
        return None
    total, marginals, remaining = 0.0, np.zeros(outputs), np.zeros(outputs)
    for _, _, log_weights, given in clamped(solver, program.states, program.weights(), [targets]):
        shares = np.exp(log_weights - conditioned.log_scaled_weight)
        total += shares.sum()
        marginals += given @ shares
        remaining += entr(given) @ shares
    scores = np.add.reduceat(entr(marginals / total) - remaining / total, solver.bounds[:-1])
    return (np.maximum(scores.take(asked) if whole else scores, 0) + 0.0).tolist()
