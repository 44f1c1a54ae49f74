"""A network as .ddm text that reads back to the same network."""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ddcompile.language.algebra import is_boolean, is_test
from ddcompile.language.names import numbered_components
from ddcompile.language.printing import Printer, name, number, state, step_name
from ddcompile.model.bins import bin_states
from ddcompile.model.expressions import Expression, Number, Operation, Value
from ddcompile.model.inline import inline_parameter
from ddcompile.model.linear import linear_form
from ddcompile.model.loop import OpenLoop
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters
from ddcompile.model.presence import present_state
from ddcompile.model.statements import (
    Conditional,
    Decision,
    Definition,
    Draw,
    Factor,
    Input,
    LinearGaussian,
    Named,
    NoisyOr,
    Parameter,
    Row,
    Table,
    Utility,
)
from ddcompile.model.unrolling import renamed, renamed_expression
from ddcompile.model.variables import Variable

# Longer tables of plain numbers are written without keys, which reads back many times faster.
MOST_KEYED_ROWS = 32


def write_network(network: Network) -> str:
    return _Writer(network).text() if network.loop is None else _with_open_loop(network, network.loop)


def _with_open_loop(network: Network, loop: OpenLoop) -> str:
    """What is outside the loop, and then a loop from each step at which some statement starts to repeat."""
    taken = {str(state) for variable in network.variables.values() for state in variable.states}
    taken.update(part for each in loop.series for part in re.split(r"[][,]", each.at("")))
    letters = ("t" * count for count in itertools.count(1))
    counter = next(each for each in letters if each not in taken and not network.declares(each))
    slices = {step: _slice(network, loop, step, counter) for step in range(loop.first, loop.last + 1)}
    whole, final = _Writer(network), slices[loop.last]
    blocks: dict[int, list[str]] = {}
    for write, written, chosen in (
        (_Writer.declaration, whole.undeclared, loop.series),
        (_Writer.statement, whole.unstated, (*loop.formulas, *loop.series)),
    ):
        for series in chosen:
            if text := write(final, series.back(0)):
                first = loop.last
                while first > series.first and write(slices[first - 1], series.back(0)) == text:
                    first -= 1
                blocks.setdefault(first, []).append(textwrap.indent(text, "    "))
                written.update(map(series.at, range(first, loop.last + 1)))
    whole.in_rows |= final.in_rows
    loops = (
        f"for {counter} in {first}.. {{\n{chr(10).join(blocks[first])}\n}}\n" for first in sorted(blocks)
    )
    return "\n".join([whole.text(), *loops]).lstrip()


def _slice(network: Network, loop: OpenLoop, step: int, counter: str) -> _Writer:
    """A writer for one step, in which the variables have the names that they have inside the loop."""

    def rename(full: str) -> str:
        found = loop.locate(full)
        return step_name(found[0], counter, step - found[1]) if found else full

    variables = {rename(n): replace(each, name=rename(n)) for n, each in network.variables.items()}
    children = (each.at(step) for each in loop.series if each.first <= step)
    # Inline rows that belong to this step alone are written outside the loop.
    conditionals = {
        rename(child): renamed(network, network.conditionals[child], rename)
        for child in children
        if not any(block.child.name == child for block in network.parameters.blocks)
    }
    lets = (each.at(step) for each in loop.formulas if each.first <= step)
    formulas = {rename(let): renamed_expression(network.formulas[let], rename) for let in lets}
    return _Writer(Network(variables, conditionals, network.parameters, formulas=formulas))


def distribution_text(network: Network, conditional: Conditional) -> str:
    return _Writer(network).conditional(conditional)


def row_texts(network: Network, table: Table, count: int) -> list[str]:
    """The first rows of a table."""
    return _Writer(network).rows(table, count)


def _domain(variable: Variable) -> str:
    states = variable.states
    if variable.measured:
        return "count" if variable.whole else "real"
    if variable.step is not None:
        return f"{state(states[0])}..{state(states[-1])} step {number(variable.step)}"
    if variable.edges is not None:
        names = ", ".join(name(str(each)) for each in states)
        return f"bins({', '.join(map(number, variable.edges))}, names=[{names}])"
    if variable.bins is not None:
        edges = [*variable.bins.least, np.nextafter(variable.bins.greatest[-1], np.inf)]
        if states == bin_states(edges):
            return f"bins({', '.join(map(number, edges))})"
    whole = len(states) > 2 and all(type(value) is int and abs(value) < 10**15 for value in states)
    if whole and states == tuple(range(int(states[0]), int(states[0]) + len(states))):
        return f"{states[0]}..{states[-1]}"
    return f"{{{', '.join(map(state, states))}}}"


def _declaration(parameter: Parameter, printer: Printer) -> str:
    domain = f" in {_domain(parameter.domain)}" if parameter.domain else ""
    head, components = f"parameter {name(parameter.name)}{domain} ~ ", parameter.components
    if components == (parameter.name, None):
        return head + printer.prior(parameter, "beta")
    numbered = len(components) > 1 and components == numbered_components(parameter.name, len(components))
    if numbered or not parameter.simplex:
        return head + printer.prior(parameter)
    return head + printer.prior(
        parameter, extra=[f"names=[{', '.join(name(str(each)) for each in components)}]"]
    )


class _Writer:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.printer = Printer(network)
        self.undeclared: set[str] = set()  # These two are what an open loop will write.
        self.unstated: set[str] = set()
        split = {table: network.parameters.split(table) for table in network.tables}
        self.blocks = {block for block, _ in split.values()}
        self.in_rows = {
            row.parameter: (table.child, position)
            for table, (_, others) in split.items()
            for position, row in others.items()
            if isinstance(row, Draw) and self._owns(table, position, row)
        }

    def text(self) -> str:
        network, text = self.network, self.printer.text
        conditionals = (
            network.conditionals.get(child) for child in network.variables if child not in self.unstated
        )
        sections = [
            list(self._declarations(v for v in network.variables.values() if v.name not in self.undeclared)),
            [
                _declaration(each, self.printer)
                for each in Parameters(
                    p for p in network.parameters.parts if isinstance(p, Parameter) or p not in self.blocks
                ).values()
                if each.name not in self.in_rows
            ],
            [
                f"let {name(key)} = {text(each)}"
                for key, each in network.formulas.items()
                if key not in self.unstated
            ],
            [
                self.conditional(c)
                for c in conditionals
                if c is not None and not isinstance(c, Definition | Input)
            ],
            [self._factor(factor) for factor in network.factors],
            [f"feature {text(each.expression)} weight {number(each.weight)}" for each in network.features],
            [f"constraint {self.printer.test(constraint.expression)}" for constraint in network.constraints],
            list(map(self._utility, network.utilities)),
        ]
        return "\n\n".join("\n".join(section) for section in sections if section) + "\n"

    def declaration(self, key: str) -> str | None:
        """The statement that declares one variable."""
        return next(self._declarations([self.network.variables[key]]))

    def statement(self, key: str) -> str | None:
        """One variable's distribution, or one let."""
        for let, formula in self.network.formulas.items():
            if let == key:
                return f"let {name(let)} = {self.printer.text(formula)}"
        conditional = self.network.conditionals.get(key)
        return (
            None
            if conditional is None or isinstance(conditional, Definition | Input)
            else self.conditional(conditional)
        )

    def _owns(self, table: Table, position: int, row: Draw) -> bool:
        """Whether writing `dirichlet(...)` in this row declares the parameter that it draws on."""
        parameter, variables = self.network.parameters[row.parameter], self.network.variables
        parents = [variables[parent] for parent in table.parents]
        declared = inline_parameter(
            variables[table.child],
            parents,
            position,
            parameter.pseudo_counts,
            parameter.resolution,
            prior=parameter.prior,
        )
        return declared == parameter and row.order == tuple(range(len(row.order)))

    def _declarations(self, variables: Iterable[Variable]) -> Iterator[str]:
        """Declarations and definitions together, since their order is the order of the variables."""
        conditionals = self.network.conditionals

        def domain(variable: Variable) -> tuple[str, str] | None:
            conditional = conditionals.get(variable.name)
            keyword = "input" if isinstance(conditional, Input) else "variable"
            return None if isinstance(conditional, Definition | Decision) else (keyword, _domain(variable))

        for shared, run in itertools.groupby(variables, domain):
            while few := list(itertools.islice(run, 6)):
                if shared is None:
                    yield from (self.conditional(conditionals[variable.name]) for variable in few)
                else:
                    yield f"{shared[0]} {', '.join(name(variable.name) for variable in few)} in {shared[1]}"

    def conditional(self, conditional: Conditional) -> str:
        printer, child = self.printer, name(conditional.child)
        if isinstance(conditional, Definition):
            expression = conditional.expression
            if is_boolean(self.network.variables[conditional.child]):
                return f"{child} = {printer.test(expression)}"
            counted = is_test(expression, self.network.variables)
            return f"{child} = {printer.text(Operation('sum', (expression,)) if counted else expression)}"
        sources = conditional.known if isinstance(conditional, Decision) else conditional.parents
        head = f"{child} | {', '.join(map(name, sources))}" if sources else child
        if isinstance(conditional, Decision):
            return f"decision {head} in {_domain(self.network.variables[conditional.child])}"
        if isinstance(conditional, LinearGaussian):
            mean = printer.text(_mean(conditional))
            return (
                f"{head} ~ normal({mean}, {number(conditional.std)})"
                if conditional.std
                else f"{child} = {mean}"
            )
        if isinstance(conditional, NoisyOr):
            arguments = [*map(printer.text, conditional.strengths), f"leak={printer.text(conditional.leak)}"]
            family = [self.network.variables[member] for member in (conditional.child, *conditional.parents)]
            if conditional.present != tuple(map(present_state, family)):
                states = (
                    variable.states[at] for variable, at in zip(family, conditional.present, strict=True)
                )
                words = (str(present) if isinstance(present, bool) else state(present) for present in states)
                arguments.append(f"present=[{', '.join(words)}]")
            return f"{head} ~ noisy_or({', '.join(arguments)})"
        assert isinstance(conditional, Table)
        return f"{head} ~ {self._table(conditional)}"

    def _table(self, table: Table) -> str:
        rows = table.numbers.reshape(-1, table.numbers.shape[-1])
        if len(rows) > MOST_KEYED_ROWS and not table.uncertain:
            return _unkeyed(rows)
        block, _ = self.network.parameters.split(table)
        alike = block and block.whole and len(block.distinct) == 1
        texts = self.rows(table, 1 if alike else len(rows))
        if self._keeps_general(table):
            return f"{{ {', '.join('_' * len(table.parents))}: {texts[0]} }}"
        return self._keyed([p for p in table.parents if not self.network.variables[p].measured], texts)

    def rows(self, table: Table, count: int) -> list[str]:
        texts = list(map(repr, table.numbers.reshape(-1, table.numbers.shape[-1])[:count].tolist()))
        block, others = self.network.parameters.split(table)
        if block:
            for index, position in enumerate(block.positions[block.positions < count].tolist()):
                texts[position] = f"dirichlet({', '.join(map(number, block.pseudo_counts[index].tolist()))})"
        for position, row in others.items():
            if position < count:
                texts[position] = self._row(row, table.child, position)
        return texts

    def _keeps_general(self, table: Table) -> bool:
        """Whether a normal row needs keys, without which it would be read, and refused, as linear Gaussian."""
        network, row = self.network, table.uncertain.get(0)
        if network.parameters or network.inputs or len(network.measured) < len(network.variables):
            return False
        if not isinstance(row, Named) or row.distribution != "normal" or not table.parents:
            return False
        return linear_form(row.arguments[0]) is None or not isinstance(row.arguments[1], Number)

    def _row(self, row: Row, child: str, position: int) -> str:
        if isinstance(row, Draw):
            parameter = self.network.parameters[row.parameter]
            if self.in_rows.get(row.parameter) == (child, position):
                return self.printer.prior(parameter)
            components = parameter.components
            if not parameter.inline and None not in components and row.order == tuple(range(len(components))):
                return name(parameter.name)
            entries = [f"1 - {name(parameter.name)}" if each is None else name(each) for each in components]
            return f"[{', '.join(entries[component] for component in row.order)}]"
        return self.printer.row(row, self.network.variables[child])

    def _factor(self, factor: Factor) -> str:
        head, weights = f"factor {', '.join(map(name, factor.scope))}".rstrip(), factor.weights
        if weights.size > MOST_KEYED_ROWS or not weights.any():
            return f"{head} ~ {_unkeyed(weights.reshape(-1, weights.shape[-1] if factor.scope else 1))}"
        return f"{head} ~ {self._keyed(factor.scope, list(map(number, weights.ravel().tolist())))}"

    def _utility(self, utility: Utility) -> str:
        formula, numbers = self.printer.text(utility.formula), utility.numbers
        plain = utility.formula == Number(0.0)
        if not utility.scope:
            head = f"{name(utility.name)} = " if utility.name else ""
            return f"utility {head}{number(numbers.item()) if plain else formula}"
        head = f"{name(utility.name)} | " * bool(utility.name) + ", ".join(map(name, utility.scope))
        if numbers.size > MOST_KEYED_ROWS:
            table = _unkeyed(numbers.reshape(-1, numbers.shape[-1]))
        else:
            table = self._keyed(utility.scope, list(map(number, numbers.ravel().tolist())))
        return f"utility {head} ~ {table}" + f"\nutility {formula}" * (not plain)

    def _keyed(self, scope: Sequence[str], rows: list[str]) -> str:
        if len(set(rows)) == 1:
            return rows[0]
        variables = (self.network.variables[member] for member in scope)
        keys = itertools.product(
            *(map(str if is_boolean(each) else state, each.states) for each in variables)
        )
        lines = [f"    {', '.join(key)}: {row}\n" for key, row in zip(keys, rows, strict=True)]
        return f"{{\n{''.join(lines)}}}"


def _unkeyed(rows: np.ndarray) -> str:
    lines = repr(rows.tolist())[2:-2].replace("], [", ",\n    ")
    return f"table([\n    {lines}\n])"


def _mean(gaussian: LinearGaussian) -> Expression:
    pairs = zip(gaussian.coefficients, gaussian.parents, strict=True)
    terms: list[Expression] = [Operation("*", (Number(scale), Value(parent))) for scale, parent in pairs]
    return Operation("+", (*terms, Number(gaussian.intercept)))
