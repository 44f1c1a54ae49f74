"""Tabulating groups of equal cases: one case's likelihood over its parameters' grids, raised to their number."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ddcompile.compiler.factors import FactorGraph, Scope, aligned, union
from ddcompile.engine.records import equal_rows
from ddcompile.parameters.formulas import Enclosed
from ddcompile.parameters.likelihood import CaseGroup

SLAB = 2**17  # numbers that are worked on at a time
LOG_ZERO = -1e200  # stands for -inf, which a power of zero would turn into NaN
LOG_NEGLIGIBLE = -600.0  # a monomial this far below the largest is dropped, for subnormal numbers are slow


class Tabulation:
    """Groups on the same parameters. `powers` has axes (monomial, atom), and `coefficients` (group, monomial)."""

    def __init__(self, groups: Sequence[CaseGroup], memory: float) -> None:
        polynomials = [group.polynomial for group in groups]
        self.atoms = union(*(polynomial.atoms for polynomial in polynomials))
        columns = dict(zip(self.atoms, itertools.count()))
        limit = FactorGraph(memory)
        limit.afford((), "the likelihood of the data", sum(map(len, polynomials)) * len(columns))
        powers = np.concatenate([polynomial.over(columns) for polynomial in polynomials])
        monomials, firsts = equal_rows(powers)
        limit.afford((), "the likelihood of the data", len(groups) * len(firsts))
        self.powers = powers[firsts].astype(float)
        self.cases = np.array([group.cases for group in groups], float)
        self.whole_cases = all(group.whole for group in groups)
        self.coefficients = np.zeros((len(groups), len(firsts)))
        owners = np.repeat(range(len(groups)), list(map(len, polynomials)))
        self.coefficients[owners, monomials] = np.exp(np.concatenate([p.logs for p in polynomials]))
        self.numbers_per_entry = sum(self.coefficients.shape) + len(self.atoms)

    def degrees(self, of_atoms: np.ndarray) -> np.ndarray:
        """Each group's degree for one case, in something of which the atoms have these degrees."""
        of_monomials = (self.powers * np.where(self.powers > 0, of_atoms, 0)).sum(axis=1)
        return np.where(self.coefficients > 0, of_monomials, 0).max(axis=1)

    def over(self, atoms: Sequence[Enclosed], sizes: Sequence[int]) -> Enclosed:
        """The likelihood, from the atoms' values. A negative number of cases takes no part in its upper bound."""
        scope = union(*(atom.scope for atom in atoms))
        values = [(atom.scope, atom.logs) for atom in atoms]
        logs = self._table(values, scope, sizes, self.cases)
        if all(atom.upper is atom.logs or np.array_equal(atom.upper, atom.logs) for atom in atoms):
            return Enclosed(scope, logs, logs)
        upper = self._table([(atom.scope, atom.upper) for atom in atoms], scope, sizes, self.cases.clip(0))
        if self.cases.min() < 0:
            divisor = self._table(values, scope, sizes, self.cases.clip(max=0))
            upper += np.where(divisor > -np.inf, divisor, 0)
        return Enclosed(scope, logs, np.maximum(upper, logs))

    def _table(
        self, atoms: Sequence[tuple[Scope, np.ndarray]], scope: Scope, sizes: Sequence[int], cases: np.ndarray
    ) -> np.ndarray:
        shape = tuple(sizes[variable] for variable in scope)
        logs = [
            np.broadcast_to(np.maximum(aligned(np.asarray(a), s, scope), LOG_ZERO), shape) for s, a in atoms
        ]
        table = np.empty(math.prod(shape))
        step = max(SLAB // self.numbers_per_entry, 64)
        for start in range(0, len(table), step):
            points = np.unravel_index(np.arange(start, min(start + step, len(table))), (1, *shape))
            table[start : start + step] = self._logs(np.array([atom[None][points] for atom in logs]), cases)
        return table.reshape(shape)

    def _logs(self, atoms: np.ndarray, cases: np.ndarray) -> np.ndarray:
        """ln of the likelihood at some points, from ln of the atoms there; axes (atom, point)."""
        monomials = self.powers @ atoms
        peaks = monomials.max(axis=0)
        scaled = monomials - peaks
        likelihoods = self.coefficients @ np.exp(
            scaled, out=np.zeros_like(scaled), where=scaled > LOG_NEGLIGIBLE
        )
        with np.errstate(divide="ignore"):
            logs = np.log(likelihoods) + peaks
            for group in np.flatnonzero((likelihoods == 0).any(axis=1)).tolist():  # Far below another group.
                terms = np.flatnonzero(self.coefficients[group])
                faint = np.flatnonzero(likelihoods[group] == 0)
                weights = np.log(self.coefficients[group, terms, None])
                logs[group, faint] = np.logaddexp.reduce(monomials[np.ix_(terms, faint)] + weights)
        return np.where((logs[cases != 0] > LOG_ZERO / 2).all(axis=0), cases @ logs, -np.inf)
