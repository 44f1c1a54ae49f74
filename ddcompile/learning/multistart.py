"""The multistart search that begins every sampler: which starts lie in modes of some weight, and which are unlike.

A *run* is consecutive draws of one chain, with axes (draw, component).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ddcompile.compiler.factors import NONE
from ddcompile.data.estep import EStep
from ddcompile.data.filtered import StateSpaceEStep
from ddcompile.model.expressions import Expression, Operation, components_of
from ddcompile.model.regressions import Integral
from ddcompile.model.rows import expressions_of

LEAST_VARIANCE = 1e-26  # of a coordinate: about its rounding error

FEWEST_CHAINS, MOST_CHAINS = 4, 16  # by default: enough to compare, and each must still run long
RIVALS = 4  # starts per chain, where the posterior may have several modes
MOST_ROUNDS = 4  # of starts, while too few have reached the best modes
MARGIN = 20  # nats, and three per root of a component, by which a start's rough weight may fall short
NOISE = 0.2  # the share of that margin by which the weights of starts in one mode differ
REPEATS = 4  # starts that should reach the best mode
APART = 6  # standard deviations between two starts that a single chain cannot be trusted to cover
SEARCH_WORK = 1e10  # nanoseconds, after which no more rounds of starts begin
Start = TypeVar("Start", bound=tuple[Any, ...])

_LINKS = ("+", "-", "neg", "exp", "logistic", "logsumexp")


def farthest_first(runs: Sequence[np.ndarray], count: int) -> tuple[list[int], float]:
    """The first run, and then each time the one least like those before it (Gonzalez, 1985).

    Also gives the most standard deviations by which any run's mean of a component differs from the first's.
    """
    means = np.array([run.mean(axis=0) for run in runs])
    variances = np.array([run.var(axis=0) for run in runs]) + LEAST_VARIANCE

    def squares(run: int) -> np.ndarray:
        return np.nan_to_num((means - means[run]) ** 2 / (variances + variances[run]))

    chosen = [0]
    nearest = np.full(len(runs), np.inf)
    while len(chosen) < min(count, len(runs)):
        nearest = np.minimum(nearest, squares(chosen[-1]).sum(axis=1))
        nearest[chosen] = -1
        chosen.append(int(nearest.argmax()))
    return chosen, float(np.sqrt(squares(0).max(initial=0)))


def heaviest_starts(
    warm_up: Callable[[], list[Start]], rounds: float, size: int, rivals: int, fewest: int
) -> list[Start]:
    """From some rounds of `rivals`, the starts whose modes have any weight, and at least the `fewest`.

    Each begins with a rough log weight of its mode, in a space of this size. The heaviest come first.
    """
    margin = MARGIN + 3 * math.sqrt(size)
    starts: list[Start] = []
    for _ in range(int(np.clip(rounds, 1, MOST_ROUNDS))):
        starts = sorted([*starts, *warm_up()], key=lambda start: -start[0])
        gaps = np.array([starts[0][0] - start[0] for start in starts])
        # A best mode that few starts reach suggests a better one that none has.
        repeated = np.sum(gaps <= NOISE * margin) >= min(REPEATS, rivals // 2)
        if repeated and np.sum(gaps <= margin) >= fewest:
            break
    return starts[: max(int(np.sum(gaps <= margin)), fewest)]


def mostly_hidden(estep: EStep) -> list[int]:
    """The variables that are never seen, or that matter and are missing in most cases."""
    incomplete = estep.incomplete
    missing = {
        number: incomplete.counts @ (incomplete.open[number] & (incomplete.evidence_states[factor.child] < 0))
        for number, factor in enumerate(estep.space.graph.factors)
        if factor.child != NONE
    }
    factors = estep.space.graph.factors
    mostly = (
        factors[number].child for number, cases in missing.items() if 2 * cases > estep.occurrences(number)
    )
    return sorted({*estep.statistics.latent(estep.space), *mostly})


def multimodal(estep: EStep) -> bool:
    """Whether several modes are to be expected. They are not in a generalised linear model of complete data."""
    parameters = estep.space.network.parameters.values()
    rules = [row.rule for row in estep.space.derived.values()]
    laws = (*rules, *(parameter.prior for parameter in parameters))
    return bool(
        estep.space.constraints
        or any(parameter.domain is not None for parameter in parameters)
        or any(getattr(law, "distribution", "") in ("student_t", "uniform") for law in laws)
        or any(isinstance(getattr(rule, "distribution", ""), Integral) for rule in rules)
        or isinstance(estep, StateSpaceEStep)
        or mostly_hidden(estep)
        or not all(_linked(expression) for rule in rules for expression in expressions_of(rule))
    )


def _linked(expression: Expression) -> bool:
    """Whether it is linear in the parameters, but for links."""
    if not isinstance(expression, Operation):
        return True
    varying = [operand for operand in expression.operands if components_of(operand)]
    linear = expression.operator in _LINKS or (expression.operator == "*" and len(varying) == 1)
    return not varying or (linear and all(map(_linked, varying)))
