"""A row's entry as a polynomial with positive coefficients, by way of the Bernstein form.

A Dirichlet's components add to one, so `1 - p * q` can be written without a minus sign. Such an entry is a mixture of
plain draws, which collapsed counts sum exactly and without a grid.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from ddcompile.model.expressions import ONE, Component, Expression, Operation, components_of, evaluate
from ddcompile.model.linear import as_fraction, log_fraction
from ddcompile.model.network import Network
from ddcompile.model.statements import FormulaRow, Named
from ddcompile.parameters.polynomials import MOST_TERMS, Polynomial

MOST_DEGREE = 32
ROUNDING = 1e-13  # a coefficient of this share of what was added to make it is zero


def bernoulli_row(chance: Expression) -> FormulaRow:
    """One trial of a binomial: the probabilities of a failure and of a success."""
    return FormulaRow((Operation("-", (ONE, chance)), chance))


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
    coin = bernoulli_row(chance), child
    hits = int(hits)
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
