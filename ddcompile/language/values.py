"""The values that an expression over variables can take, by abstract interpretation over finite sets.

A set of values is an ascending array. It may hold values that cannot occur, but never misses one that can. A part with
few joint states is enumerated, and any other combines its operands' sets as if they were independent.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from ddcompile.language.algebra import blame, undefined
from ddcompile.language.names import describe
from ddcompile.language.source import LimitError
from ddcompile.model.expressions import (
    ASSOCIATIVE,
    COMPARISONS,
    TESTS,
    Component,
    Expression,
    Is,
    Number,
    Operation,
    Same,
    Value,
    apply,
    can_be_undefined,
    components_of,
    evaluate,
    round_off,
    variables_of,
    walk,
)
from ddcompile.model.variables import MAX_STATES, State, Variable

MOST_ENUMERATED = 2**16  # joint states, which NumPy evaluates in about a millisecond
MOST_PAIRS = 30_000_000  # of values that one expression may combine; as floats they take 240 MB
_SAMPLES = 256  # joint states at which an expression that is too large to enumerate is tried
_BOTH = np.array([0.0, 1.0])


def states_of(expression: Expression, variables: Mapping[str, Variable]) -> tuple[State, ...]:
    """A numeric definition's states, ascending, with whole numbers as ints."""
    values = np.unique(round_off(possible_values(expression, variables)))
    return tuple([int(value) if value.is_integer() else value for value in values.tolist()])


def check_defined(expression: Expression, variables: Mapping[str, Variable]) -> None:
    """Raises for a division by zero, or the like, that some states of the variables lead to."""
    if can_be_undefined(expression) and not components_of(expression):
        if any(variables[name].measured for name in variables_of(expression)):
            return
        try:
            possible_values(expression, variables)
        except _TooMany:
            _ValueSearch(expression, variables).sample()


def can_hold(test: Expression, variables: Mapping[str, Variable]) -> bool:
    """False only if no states of the variables satisfy the test."""
    try:
        return bool(possible_values(test, variables).any())
    except _TooMany:
        return True


def possible_values(expression: Expression, variables: Mapping[str, Variable]) -> np.ndarray:
    search = _ValueSearch(expression, variables)
    values = search.values(expression, guarded=False)
    if search.maybe_undefined:
        search.sample()
    return values


class _TooMany(LimitError):
    """The values are too many to list, which matters only where they are to be states."""


class _ValueSearch:
    """`maybe_undefined` records that some part has no value, though perhaps only where it is not reached."""

    def __init__(self, whole: Expression, variables: Mapping[str, Variable]) -> None:
        self.whole = whole
        self.variables = variables
        self.maybe_undefined = False
        self.pairs = 0

    def values(self, expression: Expression, guarded: bool) -> np.ndarray:
        match expression:
            case Number(value):
                return np.array([value])
            case Value(name):
                return np.unique(self.variables[name].numbers)  # type: ignore[arg-type]
            case Is() | Same() | Component():
                return _BOTH
        operator, operands = expression.operator, expression.operands
        scope = variables_of(expression)
        sizes = [len(self.variables[name].states) for name in scope]
        uncertain = components_of(expression)
        if not uncertain and len(scope) <= 30 and math.prod(sizes) <= MOST_ENUMERATED:
            given = dict(zip(scope, np.indices(sizes, sparse=True), strict=True))
            return self._distinct(self._evaluated(expression, given, guarded), expression)
        if uncertain and operator in COMPARISONS:
            return _BOTH
        lazy = operator in ("if", "and", "or")
        sets = [self.values(part, guarded or (lazy and i > 0)) for i, part in enumerate(operands)]
        if operator == "if":
            taken = [sets[1]] * bool(sets[0].any()) + [sets[2]] * (not sets[0].all())
            return self._distinct(np.concatenate([np.empty(0), *taken]), expression)
        if operator in ("and", "or"):
            sets = [np.unique(values != 0).astype(float) if len(values) else _BOTH for values in sets]
        if operator == "+" and (sums := _whole_sums(sets)) is not None:
            return self._distinct(sums, expression)
        if operator not in ASSOCIATIVE:
            return self._applied(expression, sets, guarded)
        values = sets[0]
        for other in sets[1:]:
            values = self._applied(expression, [values, other], guarded)
        return values

    def sample(self) -> None:
        """Looks for an undefined value among the extreme states and a fixed choice of the others."""
        if not components_of(self.whole):
            random = np.random.default_rng(0)
            sizes = {name: len(self.variables[name].states) for name in variables_of(self.whole)}
            given = {
                name: np.append([0, size - 1], random.integers(size, size=_SAMPLES))
                for name, size in sizes.items()
            }
            self._evaluated(self.whole, given, guarded=False)

    def _evaluated(
        self, expression: Expression, given: Mapping[str, np.ndarray], guarded: bool
    ) -> np.ndarray:
        values = evaluate(expression, self.variables, given)
        if not guarded and np.isnan(values).any():
            first = np.isnan(values).argmax()
            point = {
                name: np.broadcast_to(states, values.shape).flat[first] for name, states in given.items()
            }
            states = [self.variables[name].states[position] for name, position in point.items()]
            raise blame(expression, self.variables, point, f" when {describe(list(point), states)}")
        return values

    def _applied(self, operation: Operation, sets: list[np.ndarray], guarded: bool) -> np.ndarray:
        pairs = math.prod(map(len, sets))
        if self.pairs + pairs > MOST_PAIRS:
            if operation.operator in TESTS:
                return _BOTH
            if operation.operator in ("min", "max"):
                return self._distinct(np.concatenate(sets), operation)
            raise _TooMany(
                f"this passes the limit of {MOST_PAIRS:,} pairs of values to combine", operation.where
            )
        self.pairs += pairs
        values = apply(operation.operator, np.ix_(*sets))
        if not guarded and np.isnan(values).any() and _independent(operation):
            first = np.argwhere(np.isnan(values))[0]
            raise undefined(
                operation.operator, [s[i] for s, i in zip(sets, first, strict=True)], operation.where
            )
        return self._distinct(values, operation)

    def _distinct(self, values: np.ndarray, operation: Operation) -> np.ndarray:
        values = np.unique(values)
        if len(values) and np.isnan(values[-1]):
            self.maybe_undefined, values = True, values[:-1]
        # Each value keeps all its digits: rounding part-way would make 1/3 + 1/3 differ from 2/3.
        values = values[np.unique(round_off(values), return_index=True)[1]]
        if len(values) > MAX_STATES:
            raise _TooMany(f"this passes the limit of {MAX_STATES:,} different values", operation.where)
        return values


def _independent(expression: Expression) -> bool:
    """Whether no variable appears twice, so that every combination of the parts' values occurs."""
    leaves = [part for part in walk(expression) if not isinstance(part, Operation | Number)]
    return all(isinstance(leaf, Value | Is) for leaf in leaves) and len(leaves) == len(
        variables_of(expression)
    )


def _whole_sums(sets: list[np.ndarray]) -> np.ndarray | None:
    """The sums of one member of each set, as the bits of one integer, if all are small whole numbers."""
    members = np.concatenate(sets)
    if not all(map(len, sets)) or (members % 1).any() or np.abs(members).max() > 2**31:
        return None
    span = int(sum(values[-1] - values[0] for values in sets))
    if span > 8 * MAX_STATES or span * len(members) > 2**35:
        return None
    bits = 1
    for values in sets:
        before, bits = bits, 0
        for shift in (values - values[0]).astype(int).tolist():
            bits |= before << shift
    flags = np.unpackbits(np.frombuffer(bits.to_bytes(span // 8 + 1, "little"), np.uint8), bitorder="little")
    return np.flatnonzero(flags) + float(sum(values[0] for values in sets))
