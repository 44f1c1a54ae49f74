"""The equations of GeNIe and Hugin that are linear in real parents and normal noise, once the discrete ones are set."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ddcompile.errors import Location, ModelError
from ddcompile.formats.names import from_identifier, identifier

_TOKEN = re.compile(r'\s*+((?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?\d++)?|\w++|"[^"]*+"|<=|>=|<>|&&|\|\||\S)')
_TESTS: Mapping[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "<>": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "&&": lambda left, right: bool(left and right),
    "||": lambda left, right: bool(left or right),
}
_PRECEDENCE = {"?": 1, "||": 2, "&&": 3, "+": 5, "-": 5, "*": 6, "/": 6, "^": 8}
_PRECEDENCE |= dict.fromkeys(("=", "<>", "<", "<=", ">", ">="), 4)
_SIGN = 7  # how tightly a leading minus binds
_FUNCTIONS: Mapping[str, Callable[..., float]] = {
    "sqrt": math.sqrt,
    "exp": math.exp,
    "abs": abs,
    "^": math.pow,
}

Tree = tuple[Any, ...]  # an operator or a function and then its operands, or one token


class Linear(NamedTuple):
    """A constant, plus some real parents times their slopes, plus normal noise of this `std`."""

    intercept: float
    slopes: Mapping[str, float] = {}
    std: float = 0.0

    def times(self, factor: float) -> Linear:
        slopes = {name: slope * factor for name, slope in self.slopes.items()}
        return Linear(self.intercept * factor, slopes, self.std * abs(factor))

    def plus(self, other: Linear) -> Linear:
        slopes = {**self.slopes, **{n: s + self.slopes.get(n, 0.0) for n, s in other.slopes.items()}}
        return Linear(self.intercept + other.intercept, slopes, math.hypot(self.std, other.std))

    def mean_text(self) -> str:
        """As both formats write it."""
        terms = (f" {'-+'[s >= 0]} {abs(s)!r} * {identifier(name)}" for name, s in self.slopes.items())
        return repr(self.intercept) + "".join(terms)


class ParentState(NamedTuple):
    """A discrete parent's state."""

    variable: str
    states: Sequence[Any]
    position: int
    value: float | None


def _shown(token: str) -> str:
    return repr(token[:40]) if token else "its end"


class Equations:
    """The expressions of one node. `variances` says that a normal's second argument is one, as in Hugin."""

    def __init__(self, child: str, text: str, where: Location | None, variances: bool = False) -> None:
        self.child = child
        self.where = where
        self.variances = variances
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text.strip()))]

    def error(self, problem: str) -> ModelError:
        return ModelError(f"the equation of {self.child} {problem}", self.where)

    def _expect(self, token: str) -> None:
        if (found := self._tokens.pop()) != token:
            raise self.error(f"needs {_shown(token)} in place of {_shown(found)}")

    def assigned(self) -> Tree:
        """The right side of `child = ...`."""
        if from_identifier(self._tokens.pop()) != self.child:
            raise self.error(f"must begin with '{self.child}='")
        self._expect("=")
        tree = self._whole()
        self._expect("")
        return tree

    def listed(self) -> list[Tree]:
        """The normals in nested parentheses."""
        found = []
        while token := self._tokens[-1]:
            if token in "()":
                self._tokens.pop()
            elif token.lower() == "normal":
                found.append(self._whole(_PRECEDENCE["^"]))
            else:
                raise self.error(f"needs normal(mean, variance) in place of {token[:40]!r}")
        return found

    def _whole(self, precedence: int = 0) -> Tree:
        try:
            return self._parsed(precedence)
        except RecursionError:
            raise self.error("is nested too deeply") from None

    def _parsed(self, precedence: int) -> Tree:
        """Precedence climbing: an expression whose operators bind more tightly than this."""
        tokens = self._tokens
        token = tokens.pop()
        tree: Tree = (token,)
        if token == "(":
            tree = self._parsed(0)
            self._expect(")")
        elif token in ("-", "+"):
            tree = ("*", ("1" if token == "+" else "-1",), self._parsed(_SIGN))
        elif not re.match(r'\w|\.\d|".*"', token, re.S):
            raise self.error(f"needs a number or a name in place of {_shown(token)}")
        elif tokens[-1] == "(":
            tree = (token.lower(),)
            while len(tree) == 1 or tokens[-1] == ",":
                tokens.pop()
                tree += (self._parsed(0),)
            self._expect(")")
        while _PRECEDENCE.get(sign := tokens[-1], 0) > precedence:
            tokens.pop()
            right = self._parsed(_PRECEDENCE[sign] - (sign in "?^"))
            if sign == "?":
                self._expect(":")
                tree = ("if", tree, right, self._parsed(0))
            elif sign in "+-":  # A long sum stays flat.
                right = right if sign == "+" else ("*", ("-1",), right)
                tree = (*tree, right) if tree[0] == "+" else ("+", tree, right)
            else:
                tree = (sign, tree, right)
        return tree

    def row(self, tree: Tree, parents: Mapping[str, ParentState | Linear]) -> Linear:
        try:
            found = self._linear(self._value(tree, parents))
        except (ArithmeticError, ValueError, RecursionError) as error:
            raise error if isinstance(error, ModelError) else self.error("is undefined") from None
        if not all(map(math.isfinite, (found.intercept, found.std, *found.slopes.values()))):
            raise self.error("passes the range of floats")
        return found

    def _value(self, tree: Tree, parents: Mapping[str, ParentState | Linear]) -> ParentState | Linear | str:
        head, *rest = tree
        if not rest:
            if head[0] == '"':
                return from_identifier(head[1:-1])
            if head[0] in "-.0123456789":
                return Linear(float(head))
            if (name := from_identifier(head)) not in parents:
                raise self.error(f"reads {name[:40]}, which is not one of its parents")
            return parents[name]
        first = self._value(rest[0], parents)
        if head == "if" and len(rest) == 3:
            return self._value(rest[1 if self._number(first) else 2], parents)
        if head == "choose":
            index = (
                first.position
                if isinstance(first, ParentState) and first.value is None
                else self._number(first)
            )
            if index not in range(len(rest) - 1):
                raise self.error(f"has no choice for the index {index:g}")
            return self._value(rest[1 + int(index)], parents)
        if head == "switch":
            pairs = zip(rest[1::2], rest[2::2], strict=False)
            chosen = (then for case, then in pairs if self._equal(first, self._value(case, parents)))
            if (then := next(chosen, None if len(rest) % 2 else rest[-1])) is None:
                raise self.error("has a Switch that leaves a case out")
            return self._value(then, parents)
        return self._applied(head, [first, *(self._value(each, parents) for each in rest[1:])])

    def _applied(self, head: str, values: list[ParentState | Linear | str]) -> Linear:
        match head, values:
            case "+", _:
                total = Linear(0.0)
                for value in values:
                    total = total.plus(self._linear(value))
                return total
            case "*", (left, right):
                left, right = sorted(
                    map(self._linear, values), key=lambda each: bool(each.slopes or each.std)
                )
                return right.times(self._number(left))
            case "/", (left, right):
                return self._linear(left).times(1 / self._number(right))
            case "normal", (mean, spread):
                if (size := self._number(spread)) < 0:
                    raise self.error(f"has the negative {'variance' if self.variances else 'sigma'} {size:g}")
                return self._linear(mean).plus(Linear(0.0, {}, math.sqrt(size) if self.variances else size))
            case "=" | "<>", (left, right):
                return Linear(float(self._equal(left, right) == (head == "=")))
            case _, (left, right) if head in _TESTS:
                return Linear(float(_TESTS[head](self._number(left), self._number(right))))
            case _ if head in _FUNCTIONS and len(values) == 1 + (head == "^"):
                return Linear(_FUNCTIONS[head](*map(self._number, values)))
        raise self._not_linear(f"calls {head[:40]} with {len(values)} argument{'s' * (len(values) > 1)}")

    def _equal(self, left: ParentState | Linear | str, right: ParentState | Linear | str) -> bool:
        for state, text in (left, right), (right, left):
            if isinstance(state, ParentState) and isinstance(text, str):
                if text not in state.states:
                    raise self.error(f"names the state {text[:40]!r}, which {state.variable} lacks")
                return bool(state.states[state.position] == text)
        return self._number(left) == self._number(right)

    def _linear(self, value: ParentState | Linear | str) -> Linear:
        if isinstance(value, str):
            raise self.error(f"uses the text {value[:40]!r} as a number")
        if not isinstance(value, ParentState):
            return value
        if value.value is None:
            raise self.error(
                f"uses {value.variable} as a number; give its states point values, or use Choose"
            )
        return Linear(value.value)

    def _number(self, value: ParentState | Linear | str) -> float:
        found = self._linear(value)
        if found.slopes or found.std:
            raise self._not_linear(f"is not linear in {next(iter(found.slopes), 'its noise')}")
        return found.intercept

    def _not_linear(self, problem: str) -> ModelError:
        return self.error(
            f"{problem}, and only sums of real parents and Normal noise can be read; "
            "discretise it in the tool that wrote the file, or write the model as .ddm"
        )
