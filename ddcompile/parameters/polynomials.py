"""Likelihoods as polynomials with positive coefficients, whose unknowns are *atoms*.

An atom is a component of a parameter, or one entry of a row that is computed from parameters.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddcompile.engine.records import equal_rows
from ddcompile.model.statements import FormulaRow, Named

Source = str | tuple[FormulaRow | Named, str]  # a parameter, or a row and a variable that has it
Atom = tuple[Source, int]  # with a component's position, or a state's

MOST_TERMS = 1024  # of a polynomial that stands for one entry of a row


@dataclass(frozen=True, eq=False)
class Polynomial:
    """The sum over terms of `exp(logs[term]) * product of atom ** powers[term, atom]`."""

    atoms: tuple[Atom, ...]
    powers: np.ndarray
    logs: np.ndarray

    @staticmethod
    def of(terms: Iterable[tuple[Iterable[tuple[Atom, int]], float]]) -> Polynomial:
        """From each term's atoms with their powers, and its log coefficient."""
        listed = [(list(monomial), log) for monomial, log in terms]
        columns = dict(
            zip(dict.fromkeys(a for monomial, _ in listed for a, _ in monomial), itertools.count())
        )
        powers = np.zeros((len(listed), len(columns)), np.int64)
        for term, (monomial, _) in enumerate(listed):
            for atom, power in monomial:
                powers[term, columns[atom]] += power
        return Polynomial(tuple(columns), powers, np.array([log for _, log in listed], float))

    def __len__(self) -> int:
        return len(self.logs)

    def terms(self) -> list[tuple[list[tuple[Atom, int]], float]]:
        return [
            ([(atom, power) for atom, power in zip(self.atoms, powers, strict=True) if power], log)
            for powers, log in zip(self.powers.tolist(), self.logs.tolist(), strict=True)
        ]

    @cached_property
    def key(self) -> Hashable:
        """The same for polynomials that differ only in their order, or by rounding."""
        columns = sorted(range(len(self.atoms)), key=lambda column: hash(self.atoms[column]))
        powers = self.powers[:, columns]
        order = np.lexsort(powers.T)
        atoms = tuple(self.atoms[column] for column in columns)
        return atoms, powers[order].tobytes(), self.logs[order].round(13).tobytes()

    def over(self, columns: Mapping[Atom, int]) -> np.ndarray:
        """The powers, with each atom in the given column."""
        powers = np.zeros((len(self), len(columns)), np.int64)
        powers[:, [columns[atom] for atom in self.atoms]] = self.powers
        return powers


def independent(steps: np.ndarray) -> list[int]:
    """The columns of a whole-number matrix that those before them do not determine."""
    rest, found = steps.astype(float), []
    while len(live := np.flatnonzero(np.abs(rest).max(axis=0, initial=0) > 1e-7)):
        found.append(int(live[0]))
        unit = rest[:, live[0]] / np.linalg.norm(rest[:, live[0]])
        rest -= np.outer(unit, unit @ rest)
    return found


def log_sums(groups: np.ndarray, logs: np.ndarray, count: int) -> np.ndarray:
    """ln of the sum of exp(logs) in each group; -inf for an empty one."""
    peaks = np.full(count, -np.inf)
    np.maximum.at(peaks, groups, logs)
    with np.errstate(divide="ignore"):
        return peaks + np.log(np.bincount(groups, np.exp(logs - peaks[groups]), count))


def collected(powers: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The powers and log coefficients with like terms added together."""
    groups, firsts = equal_rows(powers)
    return powers[firsts], log_sums(groups, logs, len(firsts))


def substituted(polynomial: Polynomial, values: Mapping[Atom, Polynomial]) -> Polynomial | None:
    """With these atoms replaced, unless that takes too many terms."""
    lengths = np.array([len(values[atom]) if atom in values else 1 for atom in polynomial.atoms])
    spread = np.exp(np.minimum(polynomial.powers @ np.log(np.maximum(lengths, 1)), 50)).sum()
    if spread > 8 * max(MOST_TERMS, len(polynomial)):
        return None
    terms = []
    for monomial, log in polynomial.terms():
        choices = [[([(atom, power)], 0.0)] for atom, power in monomial if atom not in values]
        for atom, power in monomial:
            if atom in values and len(expansion := values[atom].terms()) == 1:
                choices.append([([(a, p * power) for a, p in expansion[0][0]], expansion[0][1] * power)])
            elif atom in values:
                choices += [expansion] * power
        for chosen in itertools.product(*choices):
            terms.append(([pair for pairs, _ in chosen for pair in pairs], log + sum(c for _, c in chosen)))
    whole = Polynomial.of(terms)
    return Polynomial(whole.atoms, *collected(whole.powers, whole.logs))
