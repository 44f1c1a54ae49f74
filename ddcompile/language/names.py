"""The one namespace of a model's variables, parameters, components and formulas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from ddcompile.errors import ModelError, listing, suggestion
from ddcompile.language.source import Source
from ddcompile.language.syntax import Let, Node
from ddcompile.model.expressions import Expression
from ddcompile.model.loop import OpenLoop, Series
from ddcompile.model.network import Network
from ddcompile.model.parameters import ComponentIndex, Parameters
from ddcompile.model.statements import Named, Parameter
from ddcompile.model.variables import State, Variable

Scope = Mapping[str, State]
"""The value of each `let` name and loop variable that is in force. A string stands for a name."""

TRUTHS = {"False": 0.0, "True": 1.0}


class Step(int):
    """The value of an open loop's variable."""


class NeedsStates(Exception):
    """Resolving needs more about a variable: a parent's state, or the states of a later definition."""

    def __init__(self, variable: str, at: int) -> None:
        self.variable = variable
        self.at = at


class VariableIndexError(ModelError):
    """An index depends on this discrete parameter or variable. Whatever can `case_split` on it catches this."""

    domain: Variable

    @staticmethod
    def of(domain: Variable, error: ModelError) -> VariableIndexError:
        made = VariableIndexError(error.message, error.where)
        made.domain = domain
        return made


class Macro(NamedTuple):
    """A let that is no plain constant. It is resolved at each use, since parents' states may decide its indices."""

    node: Node
    scope: Scope
    at: int


@dataclass
class Names:
    """The symbol table. Where a name maps to a whole number, that is its place in the source."""

    source: Source
    network: Network | None = None  # the finished one, if a query is being read

    variables: dict[str, Variable] = field(default_factory=dict)
    parents: dict[str, tuple[str, ...]] = field(default_factory=dict)
    pending: set[str] = field(default_factory=set)  # definitions whose states are not yet inferred
    inputs: dict[str, int] = field(default_factory=dict)
    decisions: set[str] = field(default_factory=set)  # They are among the inputs.
    utilities: set[str] = field(default_factory=set)  # those that have names

    parameters: Parameters = field(default_factory=Parameters)
    unsized: set[str] = field(default_factory=set)  # each `dirichlet(a)`, until a use gives its length
    forward_references: dict[str, int] = field(default_factory=dict)  # components that are checked later

    constants: dict[str, int] = field(default_factory=dict)  # the plain lets and the loop variables
    top_level: dict[str, float] = field(default_factory=dict)  # the constants outside any loop
    macros: dict[str, Macro] = field(default_factory=dict)
    formulas: dict[str, Expression] = field(default_factory=dict)  # the macros' values outside any row
    expanding: list[str] = field(default_factory=list)  # the stack of macros that are being resolved
    labels: set[str] | None = None  # the names that loops run over, while a let is tried as a constant

    loop: OpenLoop | None = None
    open_starts: list[int] = field(default_factory=list)  # each open loop's first step
    open_at: int = 0  # the place of the first open loop
    lets: list[tuple[Let, Scope]] = field(default_factory=list)  # those inside open loops
    stepped: set[int] = field(default_factory=set)  # the places of references that have the step as an index
    repeating: set[str] = field(default_factory=set)  # the last step's variables that a loop gives a CPT

    @staticmethod
    def of(network: Network, source: Source) -> Names:
        """The names of a finished network, for a query. A query declares nothing, so nothing is copied."""
        finished: Any = network
        return Names(
            source,
            network,
            finished.variables,
            utilities=finished.utility_names,
            parameters=finished.parameters,
            formulas=finished.formulas,
        )

    @cached_property
    def components(self) -> ComponentIndex:
        return self.parameters.components

    def parents_of(self, name: str) -> tuple[str, ...]:
        return self.parents.get(name, ()) if self.network is None else self.network.parents(name)

    def __contains__(self, name: str) -> bool:
        return (
            name in self.variables or name in self.parameters or name in self.components or self.is_let(name)
        )

    @cached_property
    def measured(self) -> frozenset[str]:
        """To be asked once all are declared. A definition that waits for its states is not among them."""
        return frozenset(
            n for n, variable in self.variables.items() if variable.measured and n not in self.pending
        )

    def is_let(self, name: str) -> bool:
        return name in self.macros or name in self.formulas

    def input_kind(self, name: str) -> str:
        return "a decision" if name in self.decisions else "an input"

    def kind(self, name: str) -> str:
        return "variable" if name in self.variables else "let" if self.is_let(name) else "parameter"

    def domain(self, name: str) -> Variable | None:
        """The states of the discrete parameter with this name, if there is one."""
        return self.parameters[name].domain if name in self.parameters else None

    def claim(self, name: str, at: int) -> None:
        """Checks that a name is still free."""
        if name in self:
            raise self.source.error(f"{name} is already declared, as a {self.kind(name)}", at)
        if name in self.utilities:
            raise self.source.error(f"{name} is already declared, as a utility", at)
        if name in self.constants:
            line = self.source.locate(self.constants[name]).line
            raise self.source.error(f"{name} is also the name of a let or loop variable, on line {line}", at)

    def add_parameter(self, parameter: Parameter, at: int) -> None:
        self.claim(parameter.name, at)
        self._add_with_components(parameter, at)

    def _add_with_components(self, parameter: Parameter, at: int) -> None:
        seen: set[str] = set()
        for component in parameter.components:
            if component in seen:
                raise self.source.error(f"{component} is already declared, as a parameter", at)
            if component is not None and component != parameter.name:
                self.claim(component, at)
                seen.add(component)
        self.parameters.add(parameter)

    def fit(self, name: str, length: int, at: int) -> None:
        """Uses a parameter as a row of this length."""
        parameter = self.parameters[name]
        if name in self.unsized:
            self.unsized.remove(name)
            components = numbered_components(name, length)
            prior = parameter.prior
            parameter = replace(
                parameter,
                pseudo_counts=parameter.pseudo_counts * length,
                components=components,
                prior=Named("dirichlet", prior.arguments * length) if isinstance(prior, Named) else None,
            )
            check_resolution(parameter)
            self._add_with_components(parameter, at)
        elif len(parameter.components) != length:
            raise self.source.error(
                f"{name} has {len(parameter.components)} components, but this row needs {length}", at
            )

    def unknown(self, name: str, at: int, scope: Scope, kind: str = "name") -> ModelError:
        """The error for a name that is not declared."""
        known = [*self.variables, *self.components.some(), *self.parameters.listed, *self.formulas]
        if name.startswith("P("):
            message = f"{name} is not a parameter: only a row written as dirichlet(...) has such components"
            return self.source.error(message, at)
        if name in self.utilities:
            cause = (
                "which only solve reads; write its formula here"
                if self.network
                else "so nothing can depend on it"
            )
            return self.source.error(f"{name} is a utility, {cause}", at)
        if self.network and name in self.network.left_out:
            return self.source.error(f"this circuit leaves {name} out; add it to compile(targets=[...])", at)
        if self.loop and (found := self.loop.parse(name)):
            return self.source.error(_no_such_step(*found, at in self.stepped), at)
        if name.casefold() in ("nan", "inf", "infinity"):
            return self.source.error(f"a number must be finite, not {name}", at)
        name, known = as_written(name), list(map(as_written, known))
        stem = name[: name.rindex("[") + 1] if "[" in name else f"{name}["
        siblings = list(dict.fromkeys(other for other in known if other.startswith(stem)))
        if not siblings:
            hint = suggestion(name, [*scope, *known, *map(as_written, self.macros)])
            # Constants are worked out before anything is declared.
            if not (self.variables or self.parameters) and kind == "name":
                hint = hint or "; only numbers, let names and loop variables can be used here"
            elif kind == "variable" and not self.network:
                hint = hint or "; declare it, with 'variable' or 'parameter'"
            return self.source.error(f"unknown {kind} {name!r}{hint}", at)
        shown = listing(siblings) if len(siblings) <= 4 else f"{siblings[0]} to {siblings[-1]}"
        problem = f"the index of {name} is out of range" if "[" in name else f"{name} needs an index"
        return self.source.error(f"{problem}: the model has {shown}", at)


def _no_such_step(series: Series, step: int, in_loop: bool) -> str:
    if step < series.first:
        advice = "; write the first steps outside the loop, and start this loop later" if in_loop else ""
        return f"there is no {series.at(step)}, since {series.name} starts at step {series.first}{advice}"
    if in_loop:
        return f"this links forward in time: a step can depend on itself and on earlier ones, such as {series.back(1)}"
    return f"{series.at(step)} is a step that the open loop repeats, so no statement outside the loop can name it"


def local_alias(name: str, number: int) -> str:
    """The name under which one pass of a loop keeps its let. No text can spell it by accident."""
    return f"{name}\0{number}\0"


def as_written(name: str) -> str:
    return "".join(name.split("\0")[::2]) if name.count("\0") == 2 else name


def numbered_components(name: str, length: int) -> tuple[str, ...]:
    return tuple(f"{name}[{number}]" for number in range(1, length + 1))


def check_resolution(parameter: Parameter) -> None:
    if parameter.resolution is not None and parameter.resolution < (length := len(parameter.pseudo_counts)):
        message = (
            f"resolution={parameter.resolution} is too small: {length} components need at least {length}"
        )
        raise ModelError(message, parameter.where)


def describe(names: Sequence[str], values: Sequence[object]) -> str:
    """Settings for a message, as in "Rain=no, Sprinkler=yes"."""
    return listing([f"{name}={value}" for name, value in zip(names, values, strict=True)])
