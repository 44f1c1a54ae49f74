"""A whole model as one frozen value. Whoever builds one has checked it: see `model.checks`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ddcompile.errors import EvidenceError, ModelError, suggestion
from ddcompile.model.checks import parents_first
from ddcompile.model.expressions import Expression, components_of, variables_of
from ddcompile.model.loop import OpenLoop
from ddcompile.model.normals import Normal, normals_of
from ddcompile.model.parameters import ComponentIndex, Parameters
from ddcompile.model.readonly import ReadOnlyDict, frozen, read_only
from ddcompile.model.statements import (
    Conditional,
    Constraint,
    Decision,
    Factor,
    Feature,
    Input,
    LinearGaussian,
    Table,
    Utility,
)
from ddcompile.model.variables import Matcher, State, Variable

Node = TypeVar("Node")


def reachable(start: Iterable[Node], links: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """These nodes of a directed graph, and all that their links lead to."""
    found = set(start)
    frontier = list(found)
    while frontier:
        fresh = set(links(frontier.pop())) - found
        found |= fresh
        frontier += fresh
    return found


@dataclass(frozen=True, eq=False)
class Network:
    """Variables in declared order, each one's conditional if it has one, and the rest of the model."""

    variables: Mapping[str, Variable]
    conditionals: Mapping[str, Conditional]
    parameters: Parameters = field(default_factory=Parameters)
    factors: tuple[Factor, ...] = ()
    features: tuple[Feature, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    name: str = "model"
    left_out: frozenset[str] = frozenset()  # the variables that pruning took away
    formulas: Mapping[str, Expression] = field(default_factory=dict)  # those that a let names
    constants: Mapping[str, float] = field(default_factory=dict)  # the top-level lets, for queries
    loop: OpenLoop | None = None  # If there is one, the variables are only the first steps.
    utilities: tuple[Utility, ...] = ()

    def __post_init__(self) -> None:
        for mapping in ("variables", "conditionals", "formulas", "constants"):
            object.__setattr__(self, mapping, read_only(getattr(self, mapping)))
        object.__setattr__(self, "parameters", Parameters.of(self.parameters))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.variables)

    @cached_property
    def domains(self) -> tuple[tuple[State, ...], ...]:
        return tuple(variable.states for variable in self.variables.values())

    @cached_property
    def matcher(self) -> Matcher[str]:
        return Matcher(self.variables)

    @cached_property
    def lookup(self) -> dict[Any, tuple[int, dict[Any, int]]]:
        """Each variable's position, and its states' positions."""
        return {name: (place, v.matcher.exact) for place, (name, v) in enumerate(self.variables.items())}

    @cached_property
    def unobserved(self) -> np.ndarray:
        """Evidence of nothing."""
        return frozen(np.full((len(self.variables), 1), -1, np.int32))

    @cached_property
    def components(self) -> ComponentIndex:
        return self.parameters.components

    @cached_property
    def tables(self) -> tuple[Table, ...]:
        return tuple(statement for statement in self.conditionals.values() if isinstance(statement, Table))

    @cached_property
    def gaussian(self) -> bool:
        """Whether this is a linear Gaussian network, which has no other kind of conditional."""
        return any(isinstance(statement, LinearGaussian) for statement in self.conditionals.values())

    @cached_property
    def measured(self) -> tuple[str, ...]:
        return tuple(name for name, variable in self.variables.items() if variable.measured)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name, statement in self.conditionals.items() if isinstance(statement, Input))

    @cached_property
    def decisions(self) -> Mapping[str, Decision]:
        """They are among the `inputs`."""
        return ReadOnlyDict((n, each) for n, each in self.conditionals.items() if isinstance(each, Decision))

    @cached_property
    def utility_names(self) -> frozenset[str]:
        return frozenset(utility.name for utility in self.utilities if utility.name)

    @cached_property
    def dirichlet_only(self) -> bool:
        """Whether every parameter is a Dirichlet with fixed pseudo-counts."""
        return all(parameter.prior is None for parameter in self.parameters.listed.values())

    @cached_property
    def normals(self) -> Mapping[str, Normal]:
        """The real variables that can be integrated out, parents first."""
        order = parents_first(self.conditionals) if self.measured else ()
        return ReadOnlyDict(
            normals_of(self.variables, {n: self.conditionals[n] for n in order if n in self.conditionals})
        )

    @cached_property
    def linked(self) -> frozenset[str]:
        """Those of them that are linear in another, that another is linear in, or that may have no noise."""
        return frozenset(
            name for child, n in self.normals.items() if n.linear or n.exact for name in (child, *n.linear)
        )

    @cached_property
    def requirements(self) -> Mapping[str, tuple[str, ...]]:
        """The inputs and measured ancestors that must be given before each variable has a distribution, if any."""
        found: dict[str, tuple[str, ...]] = {name: (name,) for name in self.inputs}
        for name in (
            parents_first(self.conditionals) if (found or self.measured) and not self.gaussian else ()
        ):
            parents = self.parents(name)
            linear = self.normals[name].linear if name in self.normals else ()
            measured = (p for p in parents if self.variables[p].measured and p not in linear)
            inherited = (each for parent in parents for each in found.get(parent, ()))
            if needed := tuple(dict.fromkeys((*measured, *inherited))):
                found[name] = needed
        return ReadOnlyDict(found)

    @cached_property
    def parameter_constraints(self) -> tuple[Constraint, ...]:
        """The constraints that truncate the prior."""
        return tuple(c for c in self.constraints if components_of(c.expression))

    @cached_property
    def variable_constraints(self) -> tuple[Constraint, ...]:
        """The constraints that mention no parameter."""
        return tuple(c for c in self.constraints if not components_of(c.expression))

    @cached_property
    def undirected_scopes(self) -> tuple[tuple[str, ...], ...]:
        """The variables of each factor, feature and constraint on variables. A Bayesian network has none."""
        constrained = (variables_of(constraint.expression) for constraint in self.constraints)
        return (
            *(factor.scope for factor in self.factors),
            *(variables_of(feature.expression) for feature in self.features),
            *(scope for scope in constrained if scope),
        )

    def closed(self, call: str) -> Network:
        """Itself, for a call that needs a fixed number of variables."""
        if self.loop is not None:
            raise ModelError(
                f"{call} needs a fixed number of steps, and this model has an open loop; "
                "model.unroll(steps) gives such a model"
            )
        return self

    def reads_measurements(self, table: Table) -> bool:
        """Whether a CPT's child or one of its parents is measured."""
        return bool(self.measured) and any(
            self.variables[name].measured for name in (*table.parents, table.child)
        )

    def parents(self, name: str) -> tuple[str, ...]:
        conditional = self.conditionals.get(name)
        return () if conditional is None else conditional.parents

    def predecessors(self, name: str) -> tuple[str, ...]:
        """Where the arrows into a variable come from: its parents, or what a decision is declared to know."""
        return self.decisions[name].known if name in self.decisions else self.parents(name)

    def ancestors(self, names: Iterable[str]) -> set[str]:
        """These variables and all their ancestors."""
        return reachable(names, self.parents)

    def relevant(self, names: Iterable[str]) -> set[str]:
        """What a question about these variables depends on. The rest are barren: they sum to one."""
        return self.ancestors(itertools.chain(names, *self.undirected_scopes))

    def declares(self, name: str) -> bool:
        """Whether a variable, a parameter, a component, a let or a utility has this name."""
        kinds = self.variables, self.parameters, self.components, self.formulas, self.utility_names
        return any(name in names for names in kinds)

    def unused_name(self, stem: str) -> str:
        """A name for an auxiliary variable, which differs from all that the user declared."""
        return self.unused_name(f"{stem}'") if self.declares(stem) else stem

    def position(self, name: object, wanted: str = "variable") -> int:
        """The position of the variable that a user named."""
        position = self.matcher.find(name)
        if position is None:
            if str(name) in self.components or str(name) in self.parameters:
                raise EvidenceError(f"{name} is a parameter, and a variable is needed here")
            if str(name) in self.utility_names:
                raise EvidenceError(f"{name} is a utility, and a variable is needed here")
            if str(name) in self.left_out:
                raise EvidenceError(f"this circuit leaves {name} out; add it to compile(targets=[...])")
            if self.loop and (str(name) in self.loop.named or self.loop.locate(str(name))):
                raise EvidenceError(
                    f"the model holds its open loop's steps only up to {self.loop.last}, which the later ones repeat, "
                    f"and {name} is not one of those; model.unroll(steps) has them all"
                )
            hint = suggestion(name, [*self.variables, *self.components.some()])
            raise EvidenceError(f"the model has no {wanted} {name!r}{hint}")
        return position

    def component(self, name: object) -> str | None:
        """The declared name of the component that a user named, if any. Spaces and letter case may differ."""
        if isinstance(name, str) and name in self.components:
            return name
        matches = self.components.like(str(name))
        return matches[0] if len(matches) == 1 else None

    def component_unless_variable(self, name: object) -> str | None:
        """As `component`, where a variable may be named too, and wins if both would match."""
        return self.component(name) if self.matcher.find(name) is None else None

    def names_parameter(self, name: object) -> bool:
        """Whether `resolve` takes this for a parameter or a component."""
        return str(name) in self.parameters or self.component_unless_variable(name) is not None

    def positions(self, names: Iterable[object] | str) -> tuple[int, ...]:
        """The positions of the variables that a user listed, or of the one that they named."""
        found = tuple(
            map(self.position, names if np.iterable(names) and not isinstance(names, str) else [names])
        )
        if len(set(found)) < len(found):
            raise EvidenceError(f"{self.names[max(found, key=found.count)]} is listed twice")
        return found

    def resolve(self, names: Iterable[object] | str, wanted: str = "variable") -> tuple[list[str], list[str]]:
        """The declared variables and components that a user named. A parameter stands for all its components."""
        variables: list[str] = []
        components: list[str] = []
        for name in [names] if isinstance(names, str) else names:
            if isinstance(name, str) and name in self.parameters:
                components += self.parameters[name].named_components
            elif component := self.component_unless_variable(name):
                components.append(component)
            else:
                variables.append(self.names[self.position(name, wanted)])
        return variables, list(dict.fromkeys(components))

    def variable(self, name: object) -> Variable:
        """The variable that a user named."""
        return self.variables[self.names[self.position(name)]]
