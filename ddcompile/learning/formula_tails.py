"""The moments that the posterior of a formula lacks, such as those of a ratio whose denominator may be zero.

As in `heavy_tails`, the posterior's density is followed along rays. They lead into the parameters' tails, toward the
ends of their ranges, and toward the zeros of the formula's denominators. Rays have axes (ray, step, coordinate), and
come with ln of the volume that each step stands for. The first step is a draw.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import TooLargeError
from ddcompile.inference.compiled import parameters_only
from ddcompile.learning.esteps import estep_of_cases
from ddcompile.learning.exact import ConjugatePosterior, conjugate
from ddcompile.learning.heavy_tails import (
    RAY_STEPS,
    each_pooling,
    heavy_priors,
    keeps_growing,
    orders_along,
    outward_rays,
)
from ddcompile.learning.posterior_density import PosteriorDensity, TapeDensity, density_of
from ddcompile.learning.result import Learnt, Result
from ddcompile.model import logarithmic
from ddcompile.model.cases import Cases
from ddcompile.model.expressions import Expression, Number, Operation, components_of, walk
from ddcompile.model.intervals import global_bounds
from ddcompile.model.parameters import Parameters
from ddcompile.model.priors import ranges
from ddcompile.model.rows import parameters_of

MOST_SHIFTS = 256  # directions from each draw: every choice of signs for five coordinates
MOST_DIVISORS = 32  # whose zeros are sought, at some milliseconds each
NUMBERS = 2**22  # in the draws or the rays that are held at once
# Distances at which a zero is bracketed, in about standard deviations.
SCAN = np.append(0, 2.0 ** np.arange(-10, 20))
AFFORDABLE = 2e9  # nanoseconds of work on the density, after which no more rays are followed

Rays = tuple[np.ndarray, np.ndarray]


def formula_orders(learnt: Learnt, formula: Expression, random: np.random.Generator) -> np.ndarray:
    """The first moment that diverges in the lower and in the upper tail: 1, 2 or inf.

    None is found where the density is out of reach: if the rows stayed on a cluster, or it does not fit in memory.
    """
    orders = np.full(2, np.inf)
    space = learnt.result.space
    if _has_all_moments(space, formula):
        return orders
    names = parameters_of(space.network, [formula])
    with contextlib.suppress(TooLargeError), np.errstate(all="ignore"):
        if found := _posterior(learnt, names):
            estep, result = found
            density = density_of(estep, result, random, kept=names)
            for _ in each_pooling(density.target) if isinstance(density, TapeDensity) else [None]:
                orders = np.minimum(orders, _Tails(density, estep.space, formula).orders())
    return orders


def _has_all_moments(space: ParameterSpace, formula: Expression) -> bool:
    """Whether it is bounded, or grows like a polynomial under priors that have all their moments."""
    ends = ranges(space.network.parameters)
    if (
        np.abs(global_bounds(formula, ends)).max() < np.inf
        and np.isfinite([ends.get(name, (0, 1)) for name in components_of(formula)]).all()
    ):
        return True
    steep = any(
        part.operator in ("exp", "/", "^") and components_of(*part.operands[part.operator == "/" :])
        for part in walk(formula)
        if isinstance(part, Operation)
    )
    return not (steep or heavy_priors(space).any())


def _posterior(learnt: Learnt, names: tuple[str, ...]) -> tuple[EStep, Result] | None:
    """The data and the result. For a conjugate fit, these parameters alone, with their posterior as their prior."""
    result = learnt.result
    space = result.space
    if isinstance(result, ConjugatePosterior):
        updated = space.network.parameters.with_pseudo_counts(result.pseudo_counts)
        parameters = Parameters.of({name: updated[name] for name in names})
        network = replace(parameters_only(space.declared), parameters=parameters, formulas={}, utilities=())
        alone = EStep(ParameterSpace(network, space.memory), Cases.empty(), "cpu")
        prior = conjugate(alone.space, alone.statistics)
        assert prior is not None
        return alone, prior
    if learnt.cases is None:
        return None
    return estep_of_cases(space, learnt.cases if len(learnt.cases.counts) else Cases.empty()), result


def _divisors(formula: Expression) -> list[Expression]:
    """The parts of its denominators, and of the bases of its powers, that may pass through zero."""
    found = []
    for part in walk(formula):
        match part:
            case Operation("^", (_, Number(power))) if power >= 0:
                continue
            case Operation("/", (_, divisor)) | Operation("^", (divisor, _)):
                found += [each for each in walk(divisor) if components_of(each)]
    return list(dict.fromkeys(found))[:MOST_DIVISORS]


class _Tails:
    """`points` are posterior draws in the density's coordinates."""

    def __init__(self, density: PosteriorDensity, space: ParameterSpace, formula: Expression) -> None:
        self.density = density
        self.space = space
        self.formula = formula
        draws = density.chains.reshape(-1, space.size)
        points = density.points(draws[:: draws.size // NUMBERS + 1])
        self.points = points[np.isfinite(points).all(axis=1) & ~np.isnan(self._at(formula, points))]

    def _at(self, expression: Expression, points: np.ndarray) -> np.ndarray:
        """An expression's values as signed logarithms, which keep huge values and the complements of tiny ones."""
        space = self.space
        values = self.density.values(points.reshape(-1, points.shape[-1]))
        logs = np.where(
            space.simplex & (values > 0.5), np.log1p(-space.others(values)), np.log(np.abs(values))
        )
        positions = {name: space.position(name) for name in components_of(expression)}
        given = {
            name: logarithmic.signed(np.sign(values[:, at]), logs[:, at]) for name, at in positions.items()
        }
        return logarithmic.evaluate(expression, given).reshape(points.shape[:-1])

    def orders(self) -> np.ndarray:
        orders = np.full(2, np.inf)
        if not (self.points.size and len(self.density.owners)):
            return orders
        drawn = self._at(self.formula, self.points)
        spread = np.ptp(np.quantile(logarithmic.to_float(drawn), [0.05, 0.95], method="nearest"))
        largest = logarithmic.log_abs(drawn).max()
        work = 0.0
        for rays, log_volumes in self._rays(self.points[[drawn.argmax(), drawn.argmin()]]):
            values = self._at(self.formula, rays[:, 1:])
            sizes = logarithmic.log_abs(values).T
            # A formula that has not passed its draws may be on its way to a plateau.
            for ray in np.flatnonzero(keeps_growing(sizes) & (sizes[2] > largest)):
                logs = self.density.log_density(rays[ray]) + log_volumes[ray]
                found = orders_along(values[ray, :, None], logs[1:] - logs[0], spread)
                orders = np.minimum(orders, found[:, 0])
                if (work := work + len(RAY_STEPS) * self.density.work) > AFFORDABLE:
                    return orders
        return orders

    def _rays(self, extremes: np.ndarray) -> Iterator[Rays]:
        """`extremes` are the draws at which the formula is greatest and least."""
        space, owners = self.space, self.density.owners
        for divisor in _divisors(self.formula):
            yield from self._toward_zero(divisor)
        names = parameters_of(space.network, [self.formula])
        read = np.flatnonzero(space.marked(names)[owners])
        if len(read):
            shifts = self._shifts(read)
            for draw in extremes:
                yield draw + RAY_STEPS[:, None] * shifts[:, None], np.zeros((len(shifts), len(RAY_STEPS)))
            yield from outward_rays(self.points, read)
        if len(heavy := np.flatnonzero(heavy_priors(space)[owners])):
            yield from outward_rays(self.points, np.union1d(heavy, read))

    def _shifts(self, read: np.ndarray) -> np.ndarray:
        """Directions in which a few of these coordinates, taken as logarithms, rise or fall together."""
        space, owners = self.space, self.density.owners
        mentioned = np.isin(owners[read], list(map(space.position, components_of(self.formula))))
        # A Dirichlet's last component has no coordinate, and vanishes as all the others rise.
        parameters = space.owners[owners[read]]
        wholes = [read[parameters == each] for each in np.flatnonzero(np.bincount(parameters) > 1)]
        axes = [*read[mentioned], *wholes, *read[~mentioned][::-1]]
        choices = (
            zip(chosen, signs, strict=True)
            for count in range(1, len(axes) + 1)
            for chosen in itertools.combinations(axes, count)
            for signs in itertools.product((1, -1), repeat=count)
        )
        most = min(MOST_SHIFTS, NUMBERS // space.size + 1)
        shifts = np.zeros((most, self.points.shape[1]))
        for shift, choice in zip(shifts, choices, strict=False):
            for axis, sign in choice:
                shift[axis] += sign
        return shifts[shifts.any(axis=1)]

    def _toward_zero(self, divisor: Expression) -> Iterator[Rays]:
        """Rays that close in on a zero from either side, along the line on which the draws go with the divisor."""
        from scipy.optimize import brentq

        drawn = self._at(divisor, self.points)
        start = self.points[logarithmic.log_abs(drawn).argmin()]
        lower, upper = np.array_split(self.points[drawn.argsort()], 2)
        direction = np.median(upper, axis=0) - np.median(lower, axis=0)
        direction[len(self.density.owners) :] = 0

        def along(distances: np.ndarray | float) -> np.ndarray:
            return logarithmic.to_float(self._at(divisor, start + np.multiply.outer(distances, direction)))

        scan = -np.sign(along(0.0)) * SCAN
        signs = np.sign(along(scan))
        if not len(crossings := np.flatnonzero(signs[:-1] * signs[1:] < 0)):
            return
        with contextlib.suppress(ValueError):  # The divisor is undefined somewhere between.
            root = brentq(along, *scan[crossings[0] :][:2], xtol=1e-15, disp=False)
            distances = root + np.outer([1, -1], np.exp(-RAY_STEPS))
            distances[:, 0] = 0
            yield start + distances[:, :, None] * direction, np.tile(-RAY_STEPS, (2, 1))
