"""Arithmetic that several layers share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

LEAST_LOG = -700.0  # of a float with all its digits
TINY = 1e-300  # stands for a positive value that has underflowed
LOG_ROOT_TAU = math.log(math.tau) / 2
FARTHEST = 1e307  # that a search for a root goes, so that one more step cannot overflow
SECANT_STEPS = 6  # They finish most searches, and so spare the import of scipy.optimize, which takes 0.3 s.


def logarithm(values: np.ndarray) -> np.ndarray:
    """ln of weights. A zero is an ordinary weight here, so it gives -inf without a warning."""
    with np.errstate(divide="ignore"):
        return np.log(values)


def inner(left: np.ndarray, right: np.ndarray) -> float:
    # On long vectors BLAS wakes its threads, which takes longer than the sum.
    return float(left.dot(right) if len(left) < 8192 else np.einsum("i,i", left, right))


def standard_deviation(values: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The values go along the first axis of `probabilities`. Nothing is squared, so any floats will do."""
    halves = values / 2
    deviations = np.subtract.outer(halves, halves @ probabilities)
    return 2 * np.hypot.reduce(deviations * np.sqrt(probabilities), axis=0)


def quantile(
    excess: Callable[[float], float],
    start: float,
    step: float,
    whole: bool = False,
    atoms: Iterable[float] = (),
    tolerance: float = 1e-300,
) -> float:
    """The least value at which a rising function reaches zero, such as a distribution function less a probability.

    Steps from `start` double until they bracket it. Then a `whole` number is found by bisection, and any other by the
    secant method and then Brent's, to an absolute `tolerance`. The function may jump at the `atoms`.
    """
    excess = functools.cache(excess)
    if whole:
        start, step = math.floor(start), math.ceil(step)
    low = high = start
    while excess(low) >= 0:
        if low < -FARTHEST:
            return -math.inf
        low, high, step = low - step, low, 2 * step
    while excess(high) < 0:
        if high > FARTHEST:
            return math.inf
        low, high, step = high, high + step, 2 * step
    if whole:
        while high - low > max(1, low * 1e-16):
            middle = (low + high) // 2
            low, high = (low, middle) if excess(middle) >= 0 else (middle, high)
        return float(high)
    for atom in atoms:
        if low < atom < high:
            low, high = (low, atom) if excess(atom) >= 0 else (atom, high)
    before, last = low, high
    for _ in range(SECANT_STEPS):
        rise = excess(last) - excess(before)
        if not (rise and low < (guess := last - excess(last) * (last - before) / rise) < high):
            break
        if excess(guess) == 0:
            return guess
        before, last = last, guess
        low, high = (low, guess) if excess(guess) > 0 else (guess, high)
    from scipy.optimize import brentq

    return float(brentq(excess, low, high, xtol=tolerance, rtol=1e-15, maxiter=1200, disp=False))


def grouped_positions(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct whole number in ascending order, with the ascending positions at which it stands."""
    if len(keys):
        order = np.argsort(keys, kind="stable")
        for run in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield keys.item(run[0]), run
