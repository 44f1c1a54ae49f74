"""Names, states, numbers, expressions and rows as text that reads back to exactly the same thing."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence

import numpy as np

from ddcompile.grammar.names import INDEXED, reference, word
from ddcompile.language.algebra import complement, is_boolean, softmax
from ddcompile.model.expressions import (
    COMPARISONS,
    Component,
    Expression,
    Is,
    Number,
    Operation,
    Same,
    Value,
    components_of,
    variables_of,
    walk,
)
from ddcompile.model.loop import Series
from ddcompile.model.network import Network
from ddcompile.model.presence import present_state
from ddcompile.model.statements import FormulaRow, Named, Parameter
from ddcompile.model.variables import State, Variable

_IF, _OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(10)
_INFIX = {"or": _OR, "and": _AND, "*": _PRODUCT, "/": _PRODUCT, "-": _SUM}


class _StepName(str):
    """A name that is written in a way of its own, as the steps of an open loop are."""

    spelling: str


def step_name(series: Series, counter: str, lag: int) -> _StepName:
    """The name of a series `lag` steps before the loop variable `counter`."""

    def index(text: str) -> str:
        return text if INDEXED.fullmatch(f"x[{text}]") else word(text)

    stem, _, left = series.before.rpartition("[")
    right, _, rest = series.after.partition("]")
    step = f"{counter} - {lag}" if lag else counter
    groups = [[*map(index, left.split(",")[:-1]), step, *map(index, right.split(",")[1:])]]
    groups += (list(map(index, group.split(","))) for group in rest[1:-1].split("][") if rest)
    spelt = _StepName(series.back(lag))
    spelt.spelling = name(stem) + "".join(f"[{', '.join(group)}]" for group in groups)
    return spelt


def name(text: str) -> str:
    return text.spelling if isinstance(text, _StepName) else reference(text)


def number(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def state(value: State) -> str:
    if isinstance(value, str):
        return word(str(value))
    if isinstance(value, bool | np.bool_):
        return f"bool({value})"
    return str(value) if isinstance(value, numbers.Integral) else repr(float(value))


class Printer:
    """Writes expressions. Which words need quotes depends on the names that the network declares."""

    def __init__(self, network: Network, number: Callable[[float], str] = number) -> None:
        self.network = network
        self.number = number

    def row(self, row: FormulaRow | Named, child: Variable) -> str:
        if isinstance(row, Named):
            return self._call(row.distribution, row.arguments)
        entries = row.entries
        if len(entries) == 2:
            chance, other = entries[::-1] if present_state(child) else entries
            if (
                not isinstance(chance, Number)
                and other == complement(chance, None)
                and other not in walk(chance)
            ):
                return self._call("bernoulli", [chance])
        for part in walk(entries[0]):
            if isinstance(part, Operation) and part.operator == "logsumexp":
                if list(entries) == softmax(part.operands, None):
                    return self._call("softmax", part.operands)
                break
        return f"[{', '.join(map(self.text, entries))}]"

    def prior(self, parameter: Parameter, function: str = "dirichlet", extra: Sequence[str] = ()) -> str:
        """`function` and the `extra` arguments are for a Dirichlet."""
        prior = parameter.prior
        if isinstance(prior, FormulaRow):
            assert parameter.domain is not None
            even = isinstance(prior.entries[0], Number) and len(set(prior.entries)) == 1
            return (
                "uniform"
                if even and not self.network.declares("uniform")
                else self.row(prior, parameter.domain)
            )
        if prior is not None and not parameter.simplex:
            return self._call(prior.distribution, prior.arguments)
        counts = map(self.text, prior.arguments) if prior else map(self.number, parameter.pseudo_counts)
        resolution = [] if parameter.resolution is None else [f"resolution={parameter.resolution}"]
        return f"{function}({', '.join([*counts, *resolution, *extra])})"

    def _call(self, function: str, arguments: Sequence[Expression]) -> str:
        return f"{function}({', '.join(map(self.text, arguments))})"

    def text(self, expression: Expression, level: int = _IF) -> str:
        """The expression, in brackets if it binds more loosely than `level`."""
        text, binding = self._bare(expression)
        return text if binding >= level else f"({text})"

    def test(self, expression: Expression) -> str:
        """An expression whose values are 0 and 1, written so that it reads back as a test."""
        match expression:
            case Number(value):
                return f"{int(value)} > 0" if self.network.declares(str(bool(value))) else str(bool(value))
            case Operation("if", (test, then, otherwise)):
                return f"({self.test(then)}) if {self.text(test, _OR)} else {self.test(otherwise)}"
        return self.text(expression)

    def _bare(self, expression: Expression) -> tuple[str, int]:
        match self._about_parameter(expression):
            case Number(value):
                return self.number(value), _SIGN if value < 0 else _ATOM
            case Component(text) | Value(text):
                return name(text), _ATOM
            case Is() | Same() as test:
                return self._state_test(test, "=="), _COMPARISON
            case Operation("not", (Is() | Same() as test,)):
                return self._state_test(test, "!="), _COMPARISON
            case Operation("not", (operand,)):
                return f"not {self.text(operand, _NOT)}", _NOT
            case Operation("neg", (operand,)):
                return f"-{self.text(operand, _SIGN)}", _SIGN
            case Operation("^", (base, power)):
                return f"{self.text(base, _ATOM)} ^ {self.text(power, _SIGN)}", _POWER
            case Operation("if", (test, then, otherwise)):
                return f"{self.text(then, _OR)} if {self.text(test, _OR)} else {self.text(otherwise)}", _IF
            case Operation("+", (first, *rest)):
                return " ".join([self.text(first, _SUM), *map(self._term, rest)]), _SUM
            case Operation(operator, (left, right)) if operator in COMPARISONS:
                sides = self._side(left, operator, right), self._side(right, operator, left)
                return f" {operator} ".join(sides), _COMPARISON
            case Operation(operator, (first, *rest)) if operator in _INFIX:
                level = _INFIX[operator]
                return f" {operator} ".join(
                    [self.text(first, level), *(self.text(r, level + 1) for r in rest)]
                ), level
        assert isinstance(expression, Operation)
        return self._call(expression.operator, expression.operands), _ATOM

    def _about_parameter(self, expression: Expression) -> Expression:
        """A test for a discrete parameter's state, as it would be for a variable's."""
        match expression:
            case Operation("==", (Component(text), Number(value))) if self._domain(text):
                for position in np.flatnonzero(self.network.parameters[text].values == value).tolist():
                    return Is(text, position)
            case Operation("not", (Operation("==") as test,)):
                return Operation("not", (self._about_parameter(test),))
        return expression

    def _domain(self, text: str) -> Variable | None:
        """The states of a variable or of a discrete parameter."""
        parameters = self.network.parameters
        return self.network.variables.get(text) or (parameters[text].domain if text in parameters else None)

    def _side(self, side: Expression, operator: str, other: Expression) -> str:
        """One side of a comparison of numbers. A sign keeps it from reading as a test for a state."""
        text = self.text(side, _SUM)
        if isinstance(side, Value | Component) and operator in ("==", "!="):
            domain = self._domain(side.variable if isinstance(side, Value) else side.name)
            states = domain.matcher.exact if domain else {}
            if states and (
                isinstance(other, Number)
                or any(n in states for n in (*variables_of(other), *components_of(other)))
            ):
                return f"+{text}"
        return text

    def _term(self, term: Expression) -> str:
        match term:
            case Operation("neg", (operand,)):
                return f"- {self.text(operand, _PRODUCT)}"
            case Number(value) if value < 0:
                return f"- {self.number(-value)}"
        return f"+ {self.text(term, _PRODUCT)}"

    def _state_test(self, test: Is | Same, sign: str) -> str:
        if isinstance(test, Same):
            left, right = (
                f"({name(one)})" if one in self.network.variables[other].matcher.exact else name(one)
                for one, other in ((test.left, test.right), (test.right, test.left))
            )
            return f"{left} {sign} {right}"
        variable = self._domain(test.variable)
        assert variable is not None
        value = variable.states[test.state]
        if isinstance(value, bool):
            text = str(
                value if is_boolean(variable) and not self.network.declares(str(value)) else int(value)
            )
        else:
            text = state(value)
            text = (
                f'"{text}"'
                if isinstance(value, str) and value == text and self.network.declares(value)
                else text
            )
        return f"{name(test.variable)} {sign} {text}"
