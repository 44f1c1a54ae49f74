"""Syntax to expressions: looks names up, runs generators and folds constants."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import NoReturn, TypeVar

import numpy as np

from ddcompile.errors import ModelError, listing
from ddcompile.language import functions, macros, syntax
from ddcompile.language.algebra import choose, combine
from ddcompile.language.equality import among, resolve_equality
from ddcompile.language.names import TRUTHS, Names, NeedsStates, Scope, VariableIndexError, as_written
from ddcompile.language.source import ITERATIONS, Limit, LimitError
from ddcompile.language.syntax import Apply, Literal, Node, Reference
from ddcompile.model.expressions import (
    Component,
    Expression,
    Number,
    Value,
    components_of,
    round_off,
    variables_of,
)
from ddcompile.model.statements import entry_name
from ddcompile.model.variables import MAX_STATES, State, Variable

Result = TypeVar("Result")

_ROUNDING = Fraction(1, 10**9)  # of a step, by which a computed end such as 1.2 - 1.1 may fall short


@dataclass(slots=True)
class Resolver:
    """A partial evaluator: whatever the constants and the chosen states decide is worked out.

    Within a row, `parents` holds the only variables allowed, each with its state's position if that is chosen.
    `picked` has the states in this branch of a `case_split`, of discrete parameters or, outside a row, variables.
    """

    names: Names
    scope: Scope = field(default_factory=dict)
    parents: Mapping[str, int | None] | None = None
    picked: Mapping[str, int] | None = None

    def expression(self, node: Node) -> Expression:
        if isinstance(node, Literal):
            return Number(float(node.value))
        if isinstance(node, Reference | Apply):
            try:
                return self._reference(node) if isinstance(node, Reference) else self._operation(node)
            except VariableIndexError as error:
                domain = error.domain
                if isinstance(node, Apply) and not self._guards(node, domain):
                    raise
            merge = partial(choose, where=self.names.source.locate(node.at))
            return self.case_split(domain, lambda inner: inner.expression(node), merge, node.at)
        if isinstance(node, syntax.Call):
            return functions.resolve_call(self, node)
        if isinstance(node, syntax.Entry):
            return self._entry(node)
        raise self.names.source.error("expected a single value here, not a list", node.at)

    def constant(self, node: Node, what: str) -> float:
        """A value that may depend on nothing but constants and, within a row, the states of parents."""
        value = self.expression(node)
        if isinstance(value, Number):
            return value.value
        self.choose_parents([value], node.at)
        culprit = (*variables_of(value), *components_of(value))[0]
        raise self.names.source.error(f"{what} must be a constant, but it depends on {culprit}", node.at)

    def choose_parents(self, values: Sequence[Expression], at: int) -> None:
        """Within a row, asks for the state of each discrete parent that these still mention."""
        for name in variables_of(*values) if self.parents else ():
            if not (variable := self.names.variables[name]).measured and self.chosen(variable) is None:
                raise NeedsStates(name, at)

    def case_split(
        self,
        domain: Variable,
        resolve: Callable[[Resolver], Result],
        merge: Callable[[Expression, Result, Result], Result],
        at: int,
    ) -> Result:
        """Shannon expansion: resolves something for each state, and merges the results in a balanced tree of tests."""
        self.names.source.spend(ITERATIONS, domain.size, at)

        def tree(positions: range) -> Result:
            if len(positions) == 1:
                return resolve(replace(self, picked={**(self.picked or {}), domain.name: positions[0]}))
            half = len(positions) // 2
            test = among(self, domain, positions[:half], self.names.source.locate(at))
            return merge(test, tree(positions[:half]), tree(positions[half:]))

        try:
            return tree(range(domain.size))
        except (LimitError, VariableIndexError):
            raise
        except ModelError as error:  # A test further out may rule that state out.
            raise VariableIndexError.of(domain, error) from None

    def _guards(self, node: Apply, domain: Variable) -> bool:
        """Whether this is an `if` whose test reads the domain, as in `p[k - 1] if k > 1 else 0`."""
        if node.operator != "if":
            return False
        test = self.expression(node.operands[0])
        return domain.name in (*variables_of(test), *components_of(test))

    def items(self, nodes: Sequence[Node]) -> Iterator[tuple[Resolver, Node]]:
        """Arguments or list items with their generators run, each with the resolver that it needs."""
        for node in nodes:
            if not isinstance(node, syntax.Generator):
                yield self, node
                continue
            if node.name in self.scope or node.name in self.names:
                raise self.names.source.error(f"the name {node.name} is already in use", node.at)
            for value in self.passes(node.domain):
                inner = Resolver(self.names, {**self.scope, node.name: value}, self.parents, self.picked)
                if node.test is None or inner.constant(node.test, "a filter"):
                    yield from inner.items([node.item])

    def expressions(self, nodes: Sequence[Node]) -> list[Expression]:
        return [resolver.expression(node) for resolver, node in self.items(nodes)]

    def passes(self, domain: Node) -> Sequence[State]:
        """The values that a loop variable takes."""
        if isinstance(domain, syntax.Range):
            return self.range(domain, ITERATIONS)[0]
        if not isinstance(domain, syntax.States):
            raise self.names.source.error("a loop runs over a range, 1..n, or a set, {a, b}", domain.at)
        self.names.source.spend(ITERATIONS, len(domain.items), domain.at)
        values = (item.value for item in domain.items)
        return [self.scope.get(value, value) if isinstance(value, str) else value for value in values]

    def range(self, node: syntax.Range, limit: Limit) -> tuple[Sequence[State], float | None]:
        """A range's numbers, and its step if it states one."""
        source = self.names.source
        first, last = (_exact(self.constant(end, "the end of a range")) for end in (node.first, node.last))
        step = 1 if node.step is None else _exact(self.constant(node.step, "a step"))
        if node.step is not None and step <= 0:
            raise source.error("a step must be positive", node.step.at)
        if node.step is None and (first.denominator > 1 or last.denominator > 1):
            raise source.error("a range needs whole numbers at its ends, or a step", node.at)
        slack = 0 if node.step is None else step * _ROUNDING
        count = max((last - first + slack) // step + 1, 0)
        if limit is not ITERATIONS and count > MAX_STATES:
            raise LimitError(f"this range passes the limit of {MAX_STATES:,} states", source.locate(node.at))
        source.spend(limit, count, node.at)
        scale = first.denominator * step.denominator
        wholes = range(int(first * scale), int((first + count * step) * scale), int(step * scale))
        values = wholes if scale == 1 else [whole / scale for whole in wholes]
        return values, None if node.step is None else float(step)

    def key(self, node: Reference) -> str:
        """The full name that a reference spells, such as "S[1,2]"."""
        name = node.name
        if isinstance(alias := self.scope.get(name), str):
            name = alias
        for group in node.indices:
            name = f"{name}[{','.join([self._index(index) for index in group])}]"
        return name

    def variable(self, node: Reference) -> Variable:
        name = self.key(node)
        variable = self.usable(name, node.at)
        if variable is not None:
            return variable
        if name in self.names or name in self.scope:
            kind = "constant" if name in self.scope else self.names.kind(name)
            raise self.names.source.error(
                f"{as_written(name)} is a {kind}, and a variable is needed here", node.at
            )
        raise self.names.unknown(name, node.at, {}, "variable")

    def distinct_variables(self, references: Sequence[Reference]) -> tuple[str, ...]:
        """The names in a list of children, parents or a factor's scope."""
        found: dict[str, None] = {}
        for reference in references:
            name = self.key(reference)
            if name not in self.names.variables:
                self.variable(reference)  # It says what the name is instead.
            if name in found:
                raise self.names.source.error(f"{name} is listed twice", reference.at)
            found[name] = None
        return tuple(found)

    def state(self, variable: Variable, value: State, at: int) -> int:
        """A state's position. Unlike a measurement, a number in a model is never rounded to a state."""
        position = variable.matcher.find(value)
        if position is None and isinstance(value, float):
            position = variable.matcher.find(float(round_off(np.asarray(value))))
        if position is not None:
            return position
        if variable.measured:
            raise self.names.source.error(f"{variable.name} is measured, so it has no states to name", at)
        if variable.step is None:
            raise self.names.source.error(variable.lacks(_plain(value)), at)
        message = (
            f"{variable.name} has no state {_plain(value)!r} (its states are {listing(variable.states)})"
        )
        raise self.names.source.error(message, at)

    def _index(self, node: Node) -> str:
        if isinstance(node, Reference):
            name = self.key(node)
            if name in self.scope:
                return str(_plain(self.scope[name]))
            if self.picked and name in self.picked:
                domain = self.names.domain(name) or self.names.variables[name]
                return str(_plain(domain.states[self.picked[name]]))
            if self.parents is not None and name in self.parents:
                if (position := self.parents[name]) is not None:
                    return str(_plain(self.names.variables[name].states[position]))
                if not self.names.variables[name].measured:
                    raise NeedsStates(name, node.at)
            elif not node.indices and not self.names.is_let(name):
                return name
        index = self.expression(node)
        if not isinstance(index, Number):
            self.choose_parents([index], node.at)
            self._pick((*variables_of(index), *components_of(index))[0], node.at)
        value = index.value
        return str(_plain(value if value.is_integer() else float(round_off(np.asarray(value)))))

    def _pick(self, name: str, at: int) -> NoReturn:
        """Asks for each state in turn of what an index depends on."""
        domain = self.discrete(name, at)
        if domain is None or domain.measured:
            message = f"an index cannot depend on {name}, which has no finite set of states, such as 1..12"
            raise self.names.source.error(message, at)
        message = f"an index must be a constant, but it depends on {name}"
        raise VariableIndexError.of(domain, self.names.source.error(message, at))

    def pick_indices(self, node: Reference) -> None:
        """For a reference that spells no declared name: its bare indices may be declared names themselves."""
        for index in (index for group in node.indices for index in group if isinstance(index, Reference)):
            name = self.key(index)
            declared = name in self.names.variables or name in self.names.components
            if declared and name not in (self.picked or ()) and name not in (self.parents or ()):
                self._pick(name, index.at)

    def discrete(self, name: str, at: int) -> Variable | None:
        """The variable with this name, or the states of such a parameter."""
        return self.usable(name, at) or self.names.domain(name)

    def usable(self, name: str, at: int) -> Variable | None:
        """The variable with this name, if there is one. It is an error if it may not be used here."""
        variable = self.names.variables.get(name)
        if variable is not None:
            if name in self.names.pending:
                raise NeedsStates(name, at)
            if self.parents is not None and name not in self.parents:
                raise self.names.source.error(
                    f"{name} is used in this row, so it must be listed before the ~ as a parent", at
                )
        return variable

    def chosen(self, variable: Variable) -> int | None:
        if self.picked and variable.name in self.picked:
            return self.picked[variable.name]
        return None if self.parents is None else self.parents.get(variable.name)

    def _reference(self, node: Reference) -> Expression:
        names = self.names
        name = self.key(node)
        if not isinstance(value := self.scope.get(name, ""), str):
            return Number(float(value))
        if (variable := self.discrete(name, node.at)) is not None:
            if variable.numbers is None:
                message = (
                    f"{name} has named states, not numbers; write a test: {name} == {variable.states[-1]}"
                )
                raise names.source.error(message, node.at)
            if (position := self.chosen(variable)) is not None:
                return Number(float(variable.numbers[position]))
            return Value(name) if name in names.variables else Component(name)
        if name in names.components:
            return Component(name)
        if name in names.parameters:
            message = f"{name} is a whole row of probabilities; one of them is written {name}[1]"
            raise names.source.error(message, node.at)
        if names.is_let(name):
            return macros.value(self, name, node.at)
        self.pick_indices(node)
        if (entry := macros.entry(self, name, node.at)) is not None:
            return entry
        if name.startswith("P(") or name.rpartition("[")[0] in names.unsized:
            names.forward_references.setdefault(name, node.at)
            return Component(name)
        if name in TRUTHS:
            return Number(TRUTHS[name])
        raise names.unknown(name, node.at, self.scope)

    def _entry(self, node: syntax.Entry) -> Expression:
        outside = Resolver(self.names, self.scope)
        settings: dict[str, State] = {}
        for reference, literal in node.settings:
            variable, value = outside.variable(reference), literal.value
            if variable.name in settings:
                raise self.names.source.error(f"{variable.name} is listed twice", reference.at)
            if isinstance(value, str) and value not in variable.matcher.exact:
                value = self.scope.get(value, value)
            settings[variable.name] = variable.states[self.state(variable, value, literal.at)]
        child, *given = settings
        parents = [name for name in self.names.parents_of(child) if not self.names.variables[name].measured]
        # Components outlive their table's parents after an intervention.
        name = entry_name(child, settings[child], given, [settings[parent] for parent in given])
        if name not in self.names.components:
            if sorted(given) != sorted(parents):
                needs = f"each of its parents once: {listing(parents)}" if parents else "no parents"
                raise self.names.source.error(f"an entry in the table of {child} names {needs}", node.at)
            name = entry_name(child, settings[child], parents, [settings[parent] for parent in parents])
            self.names.forward_references.setdefault(name, node.at)
        return Component(name)

    def _operation(self, node: Apply) -> Expression:
        operator = node.operator
        if operator in ("==", "!="):
            return resolve_equality(self, node)
        operands = []
        for part in node.operands:
            operands.append(operand := self.expression(part))
            # What is not taken is not resolved, so a test can guard an index or a division.
            if isinstance(operand, Number):
                if operator == "if" and len(operands) == 1:
                    return self.expression(node.operands[1 if operand.value else 2])
                if operator == ("or" if operand.value else "and"):
                    break
        return combine(operator, operands, self.names.source.locate(node.sign))


def _plain(value: State) -> State:
    """A whole float as an int, which is how it appears in a name."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e16 else value


def _exact(value: float) -> Fraction | int:
    """The fraction that a float was meant to be: 1/10 for 0.1, and 1/3 for 1 / 3."""
    if value.is_integer() and abs(value) < 1e16:
        return int(value)
    simple = Fraction(value).limit_denominator(10_000)
    return simple if abs(simple - value) <= 4e-16 * abs(value) else Fraction(repr(value))
