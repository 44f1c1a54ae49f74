"""A real parameter's exact posterior against the families of one real number."""

from __future__ import annotations

import math
from typing import TypeGuard

import numpy as np
from scipy import special

from ddcompile import families
from ddcompile.errors import ModelError, TooLargeError
from ddcompile.families import Family
from ddcompile.inference.estimates import Histogram
from ddcompile.inference.gammas import GammaMixture

Real = Histogram | GammaMixture

FAINT = 1e-9  # the probability of cells that floats do not resolve, which is left out


def is_real(p: object) -> TypeGuard[Real]:
    return isinstance(p, GammaMixture) or (isinstance(p, Histogram) and p.ratio is None)


def _cells(p: Real) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each one's centre, width and probability."""
    (lows, highs), probabilities = p.cells
    kept = (highs - lows > 1e-300) & (probabilities > 0)
    if probabilities[~kept].sum() > FAINT:
        raise TooLargeError(f"the posterior of {p.name} has mass on values that floats do not tell apart")
    return (lows + highs)[kept] / 2, (highs - lows)[kept], probabilities[kept]


def entropy(p: Real) -> float:
    _, widths, probabilities = _cells(p)
    return float(special.entr(probabilities).sum() + probabilities @ np.log(widths))


def positive(p: Real) -> bool:
    return bool(_cells(p)[0].min() > 0)


def m_projection(p: Real, family: type[Family]) -> Family:
    """The M-projection."""
    if not math.isfinite(p.std if family is families.Gaussian else p.mean):
        raise ModelError(f"the tails of {p.name} are too heavy for it to have a nearest {family.__name__}")
    if family is families.Gaussian:
        return families.Gaussian(p.mean, p.std)
    if family is families.Exponential and positive(p):
        return family.from_moments([p.mean])
    if family is families.Gamma and positive(p):
        centres, _, probabilities = _cells(p)
        shortfall = probabilities @ np.log(centres / (probabilities @ centres))
        return family.from_moments([math.log(p.mean) + shortfall, p.mean])
    raise ModelError(f"{p.name} cannot be projected onto the {family.__name__} family, whose values differ")
