"""One chain of the no-U-turn sampler (Hoffman and Gelman, 2014), in its multinomial form (Betancourt, 2017).

Momenta live where the metric makes the posterior round. A *state* is a line of the workspace: a point, its gradient,
that gradient in the round space, a momentum, the log density and the tape's `branches`. A *tree* is a line too: the
momenta at its first and last leaves, the sum of all, and the greatest of its leaves' energies, their `branches`, and
the opposites of both.

A step across a comparison, such as a constraint, may meet a cliff that no step size would resolve. That ends the
trajectory, and is no divergence. So does a descent by many small cliffs, which no gradient would turn back.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ddcompile.engine import threads
from ddcompile.engine.jit import inlined, kernel, part
from ddcompile.engine.linking import address_of, call_at, copy
from ddcompile.gradients.elementary import accumulate
from ddcompile.gradients.tape import Tape, log_density

MOST_DEPTH = 10  # doublings of a trajectory, as in Stan
DIVERGENT = 1000.0  # an error in the energy, as in Stan
DESCENT = 12.0  # the range of the energies in a tree that crosses comparisons, beyond which it gains little
FORGETTING = 0.2  # the weight of the latest draw in the variances that a searching chain scales itself by
FEW_STATES = 8  # of a discrete parameter, which are all tried at every transition
NEIGHBOURS = 3  # evenly spaced states that are tried together otherwise

DENSITY, LEAPFROGS, DIVERGED, LOG_STEP = FIGURES = range(4)  # what a transition reports after its point

_BACK, _FRONT, _CANDIDATE, _CURRENT, _WHOLE = range(5)  # the workspace's lines: four states, then the trees


class Chain(NamedTuple):
    """`step` has the log step size and how often it has been tuned. The metric's root is S (I + U' diag(stretches) U).

    S is the diagonal of `scales`, and U the orthonormal `directions`. `moments` has the running means of the point
    and the gradient, and then their variances.
    """

    point: np.ndarray
    step: np.ndarray
    scales: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray
    moments: np.ndarray


class Regime(NamedTuple):
    """The step size is tuned toward `acceptance`, unless that is zero. A `searching` chain tunes its scales too.

    Discrete parameter i has the states from `edges[i]` to `edges[i + 1]`. Each transition draws `tries` of them from a
    distribution whose `cumulative` probabilities start afresh with each parameter.
    """

    depth: int
    acceptance: float
    searching: bool
    tries: int
    edges: np.ndarray
    cumulative: np.ndarray
    kernels: tuple[int, int] = (0, 0)  # the addresses of `_leapfrog` and `_redraw`


def kernels(tape: Tape, discrete: bool) -> tuple[int, int]:
    """The `Regime.kernels`. The steps for discrete parameters are compiled only once some model has one."""
    vector = np.empty(0)
    chain = Chain(vector, vector, vector, np.empty((0, 0)), vector, np.empty((0, 0)))
    redraw = discrete and address_of(_redraw, tape, vector, 0, 0.0, vector, 0, np.random.default_rng(0))
    return address_of(_leapfrog, tape, vector, chain, vector, 0.0), int(redraw)


def workspace(dimension: int) -> np.ndarray:
    return np.empty((_WHOLE + MOST_DEPTH + 2, 4 * dimension + 4))


@part
def _stretch(chain: Chain, source: np.ndarray, target: np.ndarray) -> None:
    """Add U' diag(stretches) U times the source to the target, which may be the source."""
    for line in range(len(chain.stretches)):
        direction = chain.directions[line]
        length = 0.0
        for i in range(len(source)):
            length = accumulate(length, direction[i] * source[i])
        length *= chain.stretches[line]
        for i in range(len(source)):
            target[i] += length * direction[i]


@kernel
def _leapfrog(tape: Tape, memory: np.ndarray, chain: Chain, state: np.ndarray, step: float) -> float:
    """Move a state in place, and give its energy. A step of zero fills it in from the point in the memory."""
    d = len(chain.scales)
    kept = state[d:]
    rounded = state[2 * d : 3 * d]
    momentum = state[3 * d : 4 * d]
    if step:
        for i in range(d):
            momentum[i] += step / 2 * rounded[i]
        copy(momentum, rounded)
        _stretch(chain, momentum, rounded)
        for i in range(d):
            memory[i] = state[i] + step * chain.scales[i] * rounded[i]
    state[4 * d] = log_density(tape, memory, True)
    state[4 * d + 1] = memory[tape.branches]
    copy(memory[:d], state)
    copy(memory[tape.gradient : tape.gradient + d], kept)
    for i in range(d):
        rounded[i] = kept[i] * chain.scales[i]
    _stretch(chain, rounded, rounded)
    square = 0.0
    for i in range(d):
        momentum[i] += step / 2 * rounded[i]
        square = accumulate(square, momentum[i] * momentum[i])
    return square / 2 - state[4 * d]


@inlined
def _merge(older: np.ndarray, newer: np.ndarray, d: int) -> bool:
    """Join a tree to the one before it. Gives whether the whole turns back, or either with the other's nearest leaf."""
    last, total = older[d:], older[2 * d :]
    newer_last, newer_total = newer[d:], newer[2 * d :]
    a = b = c = e = f = g = 0.0
    for i in range(d):
        whole = total[i] + newer_total[i]
        early = total[i] + newer[i]
        late = last[i] + newer_total[i]
        a, b = accumulate(a, whole * older[i]), accumulate(b, whole * newer_last[i])
        c, e = accumulate(c, early * older[i]), accumulate(e, early * newer[i])
        f, g = accumulate(f, late * last[i]), accumulate(g, late * newer_last[i])
        last[i] = newer_last[i]
        total[i] = whole
    ends = older[3 * d :]
    for place in range(4):
        ends[place] = max(ends[place], newer[3 * d + place])
    return min(a, b, c, e, f, g) <= 0 or (ends[0] + ends[2] > DESCENT and ends[1] + ends[3] > 0)


@inlined
def _plant(tree: np.ndarray, state: np.ndarray, d: int, energy: float) -> None:
    for third in range(3):
        copy(state[3 * d : 4 * d], tree[third * d :])
    for place, extreme in enumerate((energy, state[4 * d + 1], -energy, -state[4 * d + 1])):
        tree[3 * d + place] = extreme


@inlined
def _transition(
    tape: Tape,
    memory: np.ndarray,
    chain: Chain,
    regime: Regime,
    work: np.ndarray,
    random: np.random.Generator,
) -> tuple[int, bool, float]:
    """Replace the current state. Gives the leapfrogs, whether they diverged, and their mean acceptance."""
    d = len(chain.scales)
    current = work[_CURRENT]
    initial = -current[4 * d]
    for i in range(d):
        current[3 * d + i] = random.standard_normal()
        initial += current[3 * d + i] ** 2 / 2
    branches = current[4 * d + 1]
    copy(current, work[_BACK])
    copy(current, work[_FRONT])
    _plant(work[_WHOLE], current, d, 0.0)
    weight = 1.0
    leapfrogs = 0
    judged = 0
    acceptance = 0.0
    for level in range(regime.depth):
        forward = random.random() < 0.5
        edge = work[_FRONT if forward else _BACK]
        copy(work[_BACK if forward else _FRONT, 3 * d : 4 * d], work[_WHOLE])
        copy(edge[3 * d : 4 * d], work[_WHOLE, d:])
        step = math.exp(chain.step[0]) * (1 if forward else -1)
        fresh = 0.0
        top = _WHOLE
        for leaf in range(1 << level):
            before = edge[4 * d + 1]
            error = call_at(regime.kernels[0], (tape, memory, chain, edge, step)) - initial
            leapfrogs += 1
            share = math.exp(min(-error, 700.0)) if error < DIVERGENT else 0.0
            if edge[4 * d + 1] == branches or not judged:
                judged += 1
                acceptance += min(share, 1.0)
            if not error < DIVERGENT:
                return leapfrogs, edge[4 * d + 1] == before, acceptance / judged
            fresh += share
            if not leaf or random.random() * fresh < share:
                copy(edge, work[_CANDIDATE])
            top += 1
            _plant(work[top], edge, d, error)
            # Each trailing one of the leaf's number completes a subtree, and the last leaf completes the whole.
            carries = leaf if leaf + 1 < 1 << level else 2 * leaf + 1
            while carries & 1:
                carries >>= 1
                top -= 1
                if top == _WHOLE and random.random() * weight < fresh:
                    copy(work[_CANDIDATE], current)
                if _merge(work[top], work[top + 1], d):
                    return leapfrogs, False, acceptance / judged
        weight += fresh
    return leapfrogs, False, acceptance / judged


@inlined
def _log_chance(cumulative: np.ndarray, state: int) -> float:
    return math.log(cumulative[state] - (cumulative[state - 1] if state else 0.0))


@inlined
def _drawn(cumulative: np.ndarray, uniform: float) -> int:
    low = 0
    high = len(cumulative) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if cumulative[middle] <= uniform else (low, middle)
    return low


@kernel
def _redraw(
    tape: Tape,
    memory: np.ndarray,
    at: int,
    density: float,
    cumulative: np.ndarray,
    tries: int,
    random: np.random.Generator,
) -> float:
    """Gibbs steps for the discrete parameter at this address. Gives the new log density.

    The first chooses among its neighbours, and the second among draws from a proposal, by importance resampling.
    """
    size = len(cumulative)
    for proposing in range(1 if size <= FEW_STATES else 2):
        chosen = start = int(memory[at])
        count = size if size <= FEW_STATES else tries if proposing else NEIGHBOURS
        stride = 1 if size <= FEW_STATES else max(int(size ** (2 * random.random() - 1)), 1)
        first = 0 if size <= FEW_STATES else start - stride * int(random.random() * count)
        best = density - math.log(-math.log(random.random())) - proposing * _log_chance(cumulative, start)
        kept = density
        for place in range(count):
            state = _drawn(cumulative, random.random()) if proposing else first + place * stride
            if 0 <= state < size and (proposing or state != start):
                memory[at] = state
                found = density if state == start else log_density(tape, memory, False)
                score = (
                    found - math.log(-math.log(random.random())) - proposing * _log_chance(cumulative, state)
                )
                if score > best:
                    best, chosen, kept = score, state, found
        memory[at] = chosen
        density = kept
    return density


@inlined
def _rescale(chain: Chain, state: np.ndarray) -> None:
    """Each scale becomes the root of the spread of the draws over that of their gradients (Seyboldt and others)."""
    d = len(chain.scales)
    moments = chain.moments
    for i in range(d):
        for kind in range(2):
            gap = state[kind * d + i] - moments[kind, i]
            # A gradient that was huge far out must be forgotten at once.
            moments[kind, i] += (0.5 if chain.step[1] else 1.0) * gap
            kept = min(moments[2 + kind, i], 1e4 * gap * gap) if gap else moments[2 + kind, i]
            moments[2 + kind, i] = (1 - FORGETTING) * kept + gap * gap if chain.step[1] else 0.0
        scale = math.sqrt(math.sqrt(moments[2, i] / moments[3, i]))
        if scale > 0:
            chain.scales[i] = min(max(scale, chain.scales[i] / 4), chain.scales[i] * 4)


@threads.uninterrupted
@kernel
def advance(
    tape: Tape,
    memory: np.ndarray,
    chain: Chain,
    regime: Regime,
    work: np.ndarray,
    random: np.random.Generator,
    draws: np.ndarray,
) -> None:
    """One transition for each line of `draws`, which gets the point, its gradient and then the `FIGURES`."""
    d = len(chain.scales)
    dimension = len(chain.point)
    current = work[_CURRENT]
    copy(tape.settings, memory[dimension:])
    copy(chain.point, memory)
    stale = True
    for line in range(len(draws)):
        if stale:
            call_at(regime.kernels[0], (tape, memory, chain, current, 0.0))
        leapfrogs, diverged, acceptance = _transition(tape, memory, chain, regime, work, random)
        copy(current[:d], memory)
        density = current[4 * d]
        stale = regime.searching
        for at in range(d, dimension):
            cumulative = regime.cumulative[regime.edges[at - d] : regime.edges[at - d + 1]]
            before = memory[at]
            density = call_at(
                regime.kernels[1], (tape, memory, at, density, cumulative, regime.tries, random)
            )
            stale |= memory[at] != before
        draw = draws[line]
        copy(memory[:dimension], draw)
        copy(current[d : 2 * d], draw[dimension:])
        figures = draw[dimension + d :]
        figures[DENSITY] = density
        figures[LEAPFROGS] = leapfrogs
        figures[DIVERGED] = diverged
        figures[LOG_STEP] = chain.step[0]
        if regime.searching:
            _rescale(chain, current)
        if regime.acceptance:
            # Robbins and Monro's rule, whose gain is scaled for the flatness of the acceptance near one.
            gain = (
                1.0 if regime.searching else 0.2 / (1 - regime.acceptance) / math.sqrt(1 + chain.step[1] / 2)
            )
            chain.step[0] += max(gain * (acceptance - regime.acceptance), -1.0)
            chain.step[1] += 1
    copy(memory[:dimension], chain.point)
