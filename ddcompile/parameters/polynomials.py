"""Likelihoods as polynomials with positive coefficients, whose unknowns are *atoms*.

An atom is a component of a parameter, or one entry of a row that is computed from parameters. Many such entries
are themselves polynomials in components, which makes them mixtures of plain draws that need no grid.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np

from ddcompile.engine.records import number_records
from ddcompile.model.expressions import Component, Expression, Number, Operation, components_of, evaluate
from ddcompile.model.linear import as_fraction, log_fraction
from ddcompile.model.network import Network
from ddcompile.model.statements import FormulaRow, Named

Source = str | tuple[FormulaRow | Named, str]  # a parameter, or a row and a variable that has it
Atom = tuple[Source, int]  # with a component's position, or a state's

MOST_TERMS = 1024  # of a polynomial that stands for one entry of a row
MOST_DEGREE = 32
ROUNDING = 1e-13  # a coefficient of this share of what was added to make it is zero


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
        lines = np.lexsort(powers.T)
        atoms = tuple(self.atoms[column] for column in columns)
        return atoms, powers[lines].tobytes(), self.logs[lines].round(13).tobytes()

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


def number_lines(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each line's group of equal lines, and each group's first line."""
    return number_records(np.array(lines, order="C").view(np.uint8))


def log_sums(groups: np.ndarray, logs: np.ndarray, count: int) -> np.ndarray:
    """ln of the sum of exp(logs) in each group; -inf for an empty one."""
    peaks = np.full(count, -np.inf)
    np.maximum.at(peaks, groups, logs)
    with np.errstate(divide="ignore"):
        return peaks + np.log(np.bincount(groups, np.exp(logs - peaks[groups]), count))


def collected(powers: np.ndarray, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The powers and log coefficients with like terms added together."""
    groups, firsts = number_lines(powers)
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


def entry_polynomial(network: Network, row: FormulaRow | Named, child: str, state: int) -> Polynomial | None:
    """A row's entry in terms of simpler atoms, if it is a short polynomial with positive coefficients."""
    if isinstance(row, FormulaRow):
        return _positive(network, row.entries[state])
    numbers = network.variables[child].numbers if row.at is None else np.array([row.at])
    if row.distribution != "binomial" or components_of(row.arguments[0]) or numbers is None:
        return None
    trials = round(float(evaluate(row.arguments[0], {}, {})))  # 0.3 / 0.1 is just below 3.
    chance, hits = row.arguments[1], numbers[state]
    if row.at is None and (trials >= len(numbers) or not np.isin(np.arange(trials + 1), numbers).all()):
        return None
    if not (hits.is_integer() and 0 <= hits <= trials):
        return Polynomial.of([])
    coin, hits = (FormulaRow((Operation("-", (Number(1.0), chance)), chance)), child), int(hits)
    ways = math.lgamma(trials + 1) - math.lgamma(hits + 1) - math.lgamma(trials - hits + 1)
    return Polynomial.of([([((coin, 0), trials - hits), ((coin, 1), hits)], ways)])


# Exact signed polynomials. A monomial is a sorted tuple of components, each repeated as often as its power.
_Signed = dict[tuple[tuple[str, int], ...], Fraction]


class _NotPolynomialError(Exception):
    """Or too long a one."""


def _positive(network: Network, expression: Expression) -> Polynomial | None:
    try:
        signed = _signed(network, expression)
        sizes = {
            name: len(network.parameters[name].components) for monomial in signed for name, _ in monomial
        }
        if min(signed.values(), default=0) < 0:
            signed = _homogeneous(signed, sizes)
    except _NotPolynomialError:
        return None
    if min(signed.values(), default=0) < 0:
        return None
    # Which parameter's terms merge first matters, so each takes a turn at that.
    names = list(sizes)
    turns = ({name: sizes[name] for name in names[i:] + names[:i]} for i in range(len(names) or 1))
    shortest = min((_shortened(signed, turn) for turn in turns), key=len)
    return Polynomial.of((Counter(monomial).items(), log_fraction(c)) for monomial, c in shortest.items())


def _signed(network: Network, expression: Expression) -> _Signed:
    if not components_of(expression):
        if not math.isfinite(value := float(evaluate(expression, {}, {}))):
            raise _NotPolynomialError
        return _added([{(): as_fraction(value)}])
    if isinstance(expression, Component):
        if not network.parameters[network.components[expression.name][0]].simplex:
            raise _NotPolynomialError
        return {(network.components[expression.name],): Fraction(1)}
    assert isinstance(expression, Operation)
    operator, operands = expression.operator, [_signed(network, operand) for operand in expression.operands]
    constant = operands[-1].get(()) if len(operands[-1]) == 1 else None
    if operator == "+":
        return _added(operands)
    if operator in ("-", "neg"):
        return _added([*operands[:-1], _times(operands[-1], {(): Fraction(-1)})])
    if operator == "*":
        return functools.reduce(_times, operands)
    if operator == "/" and constant:
        return _times(operands[0], {(): 1 / constant})
    if operator == "^" and constant and constant.denominator == 1 and 0 < constant <= MOST_DEGREE:
        return functools.reduce(_times, [operands[0]] * int(constant))
    raise _NotPolynomialError


def _added(summands: Sequence[_Signed]) -> _Signed:
    parts = defaultdict(list)
    for summand in summands:
        for monomial, coefficient in summand.items():
            parts[monomial].append(coefficient)
    if len(parts) > MOST_TERMS or max(map(len, parts), default=0) > MOST_DEGREE:
        raise _NotPolynomialError
    totals = {monomial: sum(coefficients, Fraction(0)) for monomial, coefficients in parts.items()}
    return {m: total for m, total in totals.items() if abs(total) > ROUNDING * max(map(abs, parts[m]))}


def _times(left: _Signed, right: _Signed) -> _Signed:
    if len(left) * len(right) > 4 * MOST_TERMS:
        raise _NotPolynomialError
    return _added([{tuple(sorted(a + b)): c * d for b, d in right.items()} for a, c in left.items()])


def _homogeneous(signed: _Signed, sizes: Mapping[str, int]) -> _Signed:
    """Every term raised to one degree in each parameter, by factors that add to one: the Bernstein form."""
    for name, size in sizes.items():
        one: _Signed = {((name, position),): Fraction(1) for position in range(size)}
        by_degree: dict[int, _Signed] = defaultdict(dict)
        for monomial, coefficient in signed.items():
            by_degree[sum(parameter == name for parameter, _ in monomial)][monomial] = coefficient
        degrees, signed = range(max(by_degree, default=0) + 1), {}
        for degree in degrees:
            signed = _added([_times(signed, one), by_degree[degree]])
    return signed


def _shortened(signed: _Signed, sizes: Mapping[str, int]) -> _Signed:
    """Terms that differ only in which component of a parameter they hold become one without it."""
    signed, length = dict(signed), 0
    while length != len(signed):
        length = len(signed)
        for name, size in sizes.items():
            for monomial in [term for term in signed if (name, 0) in term]:
                place = monomial.index((name, 0))
                rest = monomial[:place] + monomial[place + 1 :]
                family = [tuple(sorted((*rest, (name, position)))) for position in range(size)]
                if monomial in signed and all(signed.get(sibling) == signed[monomial] for sibling in family):
                    signed[rest] = signed.get(rest, 0) + max(signed.pop(sibling) for sibling in family)
    return signed
