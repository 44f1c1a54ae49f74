"""Steps for the parameters whose posterior given the counts is no Dirichlet: in formulas, constrained or gridded.

A move shares out anew the mass of two components of one parameter. It weighs a whole lattice of candidates at once
and takes one in proportion: griddy Gibbs (Ritter and Tanner, 1992), made exact by placing the lattice at random
through the present point. `logs` has axes (chain, component), `counts` (chain, slot), `spacings` (chain, move), and
candidates (chain, candidate).
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ddcompile.data.space import Derived, ParameterSpace, weighted_sum
from ddcompile.data.statistics import SufficientStatistics
from ddcompile.errors import ModelError
from ddcompile.learning.conjugacy import non_conjugate, used_rows
from ddcompile.learning.constraints import PENALTY, shortfall
from ddcompile.model.expressions import components_of
from ddcompile.model.priors import log_gammas
from ddcompile.model.rows import parameters_of
from ddcompile.model.statements import Constraint, Definition
from ddcompile.numerics import logarithm

CANDIDATES = 32  # on a lattice: up to here they cost less than Python's overhead
STRIDE = 5  # the usual number of lattice points that a well-tuned move covers
FIRST_SPACING = 0.25  # in log odds, at which a lattice spans the bulk of a flat prior
CLIMB = np.array([0, *(sign * step for step in range(1, 17) for sign in (1, -1))])  # a tie stays put
ZOOMS = 8.0 ** -np.arange(9)  # spacings of a climb, down to where a smooth maximum is flat to rounding
QUADRATURE = np.linspace(-35, 35, 1401)  # its shifts are 1e-9 sinh of these: 5% apart, at every scale to 1e6
AVERAGING_PASSES = 8  # the first finds the bulk, and the others let coupled parameters settle
ORDINARY = 0.1, 1e12  # pseudo-counts: a lesser makes a spike, and a greater loses the density's digits

# Work, in about nanoseconds.
MOVE_WORK = 150_000  # Python's overhead for a move, and for each of its formulas and constraints
ENTRY_WORK = 200  # for one candidate's entry of a row


class _Move(NamedTuple):
    """`positions` are those of the components that its formulas and constraints mention.

    An `extreme` prior has a spike, or is too sharp, for a lattice to cover.
    """

    pair: tuple[int, int]
    resolution: int | None
    rows: list[Derived]
    constraints: list[Constraint]
    positions: dict[str, int]
    extreme: bool


class GriddyGibbs:
    """`causes` says why each parameter needs moves, and `moved` marks their components."""

    def __init__(self, space: ParameterSpace, statistics: SufficientStatistics) -> None:
        self.space = space
        network = space.network
        self.rows = used_rows(space, statistics)
        self.causes = non_conjugate(space, statistics)
        self.moved = space.marked(self.causes)
        rows: dict[str, list[Derived]] = defaultdict(list)
        constraints: dict[str, list[Constraint]] = defaultdict(list)
        for row in self.rows:
            for name in row.parameters:
                rows[name].append(row)
        for constraint in space.constraints:
            for name in parameters_of(network, [constraint.expression]):
                constraints[name].append(constraint)

        self.moves: list[_Move] = []
        known = space.pseudo_counts + statistics.counts[: space.size]
        for name in self.causes:
            span = space.spans[name]
            mentioned = [component for row in rows[name] for component in row.components]
            mentioned += components_of(*(constraint.expression for constraint in constraints[name]))
            positions = {component: space.position(component) for component in mentioned}
            resolution = network.parameters[name].resolution
            extreme = not resolution and (known[span].clip(*ORDINARY) != known[span]).any()
            anchor = span.start + int(known[span].argmax())
            self.moves += (
                _Move((other, anchor), resolution, rows[name], constraints[name], positions, bool(extreme))
                for other in range(span.start, span.stop)
                if other != anchor
            )
        self.overhead = MOVE_WORK * sum(1 + len(move.rows) + len(move.constraints) for move in self.moves)
        widths = [row.span.stop - row.span.start for move in self.moves for row in move.rows]
        self.work = ENTRY_WORK * CANDIDATES * sum(widths)  # for each chain

    def refuse_definitions(self, method: str) -> None:
        """A filled-in case would pin the parameter to its side of the comparison for ever."""
        for row in self.rows:
            statement = self.space.declared.conditionals.get(row.child)
            if row.components and isinstance(statement, Definition):
                raise ModelError(
                    f"method={method!r} cannot learn {row.components[0]} through the definition of {row.child}; "
                    "use method='exact', or state it as a constraint",
                    statement.where,
                )

    def place(self, logs: np.ndarray) -> None:
        """Put each parameter that has a resolution on its grid."""
        for name in self.causes:
            if resolution := self.space.network.parameters[name].resolution:
                components = logs[:, self.space.spans[name]]
                spare = np.rint(np.exp(components).cumsum(axis=1) * (resolution - components.shape[1]))
                components[:] = np.log((1 + np.diff(spare, prepend=0)) / resolution)

    def spacings(self, chains: int) -> np.ndarray:
        return np.full((chains, len(self.moves)), FIRST_SPACING)

    def draw(
        self,
        logs: np.ndarray,
        counts: np.ndarray,
        spacings: np.ndarray,
        random: np.random.Generator,
        tuning: float,
    ) -> None:
        """One pass of Gibbs steps, in place. `tuning` is the rate at which the spacings adapt, and 0 to be exact."""
        chains = np.arange(len(logs))
        for move, usual in zip(self.moves, spacings.T, strict=True):
            offsets = np.arange(CANDIDATES) - random.integers(CANDIDATES, size=(len(logs), 1))
            # Now and then a far coarser or finer lattice crosses a gap or fits into a corner.
            spacing = usual[:, None] * np.exp(random.standard_t(2, (len(logs), 1)).clip(-20, 20) / 2)
            pair = _candidates(move, logs, offsets * (np.ceil(spacing) if move.resolution else spacing))
            weights = self._density(
                move, logs, pair, counts, self.space.pseudo_counts - bool(move.resolution)
            )
            chosen = _choose(move, logs, pair, weights, random)
            if tuning:
                strides = np.maximum(np.abs(offsets[chains, chosen]), 1)
                usual[:] = np.clip(
                    usual * (strides / STRIDE) ** tuning, 0.25 if move.resolution else 1e-13, 1e15
                )
            if move.extreme:
                self._resample(move, logs, counts, random)

    def _resample(
        self, move: _Move, logs: np.ndarray, counts: np.ndarray, random: np.random.Generator
    ) -> None:
        """Choose among the present pair and draws from its beta, by the formulas alone: importance resampling."""
        pseudo_counts = (self.space.pseudo_counts[list(move.pair)] + counts[:, move.pair]).T[:, :, None]
        gammas = log_gammas(np.repeat(pseudo_counts, CANDIDATES, axis=2), random)
        present = logs[:, move.pair].T
        pair = gammas - np.logaddexp(*gammas) + np.logaddexp(*present)[:, None]
        pair[:, :, 0] = present
        _choose(move, logs, pair, self._likelihoods(move, logs, pair, counts), random)

    def log_volumes(self, logs: np.ndarray, spacings: np.ndarray) -> np.ndarray:
        """Roughly how wide each chain's mode is, in log odds. Past the range of floats all is flat."""
        pairs = np.array([move.pair for move in self.moves], int).reshape(-1, 2)
        odds = np.abs(logs[:, pairs[:, 0]] - logs[:, pairs[:, 1]])
        return np.log(np.where(np.exp(-odds) > 0, spacings, odds)).sum(axis=1)

    def climb(self, logs: np.ndarray, counts: np.ndarray, pseudo_counts: np.ndarray) -> None:
        """One pass of coordinate ascent, in place, on the counts' likelihood times value ** pseudo-count."""
        for move in self.moves:
            for spacing in ZOOMS:
                pair = _candidates(move, logs, CLIMB * spacing)
                chosen = self._density(move, logs, pair, counts, pseudo_counts).argmax(axis=1)
                logs[:, move.pair] = pair[:, np.arange(len(logs)), chosen].T

    def average(self, logs: np.ndarray, counts: np.ndarray) -> None:
        """Take each pair, in place, to its mean given the counts and the other components, by quadrature."""
        for move in self.moves * AVERAGING_PASSES:
            pair = _candidates(move, logs, 1e-9 * np.sinh(QUADRATURE))
            weights = self._density(move, logs, pair, counts, self.space.pseudo_counts)
            weights += np.log(np.cosh(QUADRATURE)) - weights.max(axis=1, keepdims=True)
            means = np.logaddexp.reduce(pair + weights, axis=2) - np.logaddexp.reduce(weights, axis=1)
            logs[:, move.pair] = means.T

    def weighed(self, counts: np.ndarray) -> np.ndarray:
        """Which parameters, by component, have a formula that some of these counts fall in."""
        found = np.zeros((len(counts), self.space.size))
        for move in self.moves:
            found[:, move.pair[0]] = sum(counts[:, row.span].sum(axis=1) for row in move.rows)
        return self.space.totals(found) > 0

    def _density(
        self, move: _Move, logs: np.ndarray, pair: np.ndarray, counts: np.ndarray, pseudo_counts: np.ndarray
    ) -> np.ndarray:
        powers = (pseudo_counts[list(move.pair)] + counts[:, move.pair]).T[:, :, None]
        return np.fmax((powers * pair).sum(axis=0) + self._likelihoods(move, logs, pair, counts), -np.inf)

    def _likelihoods(self, move: _Move, logs: np.ndarray, pair: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """What the formulas and the constraints say of each candidate."""
        space = self.space
        total = 0 * pair.sum(axis=0)  # NaN off the grid
        candidates = dict(zip(move.pair, pair, strict=True))
        given = {name: np.exp(candidates.get(at, logs[:, at, None])) for name, at in move.positions.items()}
        for row in move.rows:
            entries = np.maximum(logarithm(space.row(row, given)), space.floors[row.span])
            total += weighted_sum(counts[:, None, row.span], entries)
        if move.constraints:
            faults = sum(shortfall(constraint.expression, given) for constraint in move.constraints)
            faults = np.where(np.isnan(total), np.inf, faults)
            total -= PENALTY * (faults - faults.min(axis=1, keepdims=True))
        return np.fmax(total, -np.inf)


def _choose(
    move: _Move, logs: np.ndarray, pair: np.ndarray, weights: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Take a candidate in proportion to its weight, in place, and say which. If all are impossible, stay."""
    best = weights.max(axis=1, keepdims=True)
    chosen = (weights - best + random.gumbel(size=weights.shape)).argmax(axis=1)
    logs[:, move.pair] = np.where(best > -np.inf, pair[:, np.arange(len(logs)), chosen].T, logs[:, move.pair])
    return chosen


def _candidates(move: _Move, logs: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """The pair's logarithms (the first axis) after shifts of its log odds, or of its steps. NaN is off the grid."""
    first, second = (logs[:, position, None] for position in move.pair)
    if move.resolution:
        steps = np.rint(np.exp([first, second]) * move.resolution) + np.array([shifts, -shifts])
        return np.log(np.where(steps >= 1, steps, np.nan) / move.resolution)
    odds = first - second + shifts
    return np.logaddexp(first, second) - np.logaddexp(0, np.array([-odds, odds]))
