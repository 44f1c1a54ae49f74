"""Evidence as users write it, turned into positions of states and likelihoods."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from ddcompile.errors import EvidenceError, listing
from ddcompile.model.network import Network
from ddcompile.model.readonly import ReadOnlyDict
from ddcompile.model.variables import State, Variable, is_null

NO_VALUES: Mapping[str, float] = ReadOnlyDict()


class Evidence:
    """`states` has axes (variable, 1): a state's position, or -1. A likelihood has axes (state, 1).

    Each likelihood is divided by its largest entry, and `log_scale` is what that took out. A measured
    variable that is given has state 0, and its number in `values`.
    """

    __slots__ = ("likelihoods", "log_scale", "network", "states", "values")

    def __init__(self, network: Network, findings: Mapping[Any, Any] | None = None) -> None:
        self.network = network
        self.states = known = network.unobserved.copy()
        self.likelihoods: dict[int, np.ndarray] = {}
        self.log_scale = 0.0
        self.values: Mapping[str, float] = NO_VALUES
        if findings is None:
            return
        try:
            pairs = findings.items()
        except AttributeError:
            raise EvidenceError(
                f"evidence maps variables to states, as in {{'Rain': 'yes'}}, and is not {findings!r}"
            ) from None
        lookup, unusual = network.lookup, []
        for name, value in pairs:
            try:
                place, states = lookup[name]
                known[place, 0] = states[value]
            except (KeyError, TypeError):
                unusual.append((name, value))
        for name, value in unusual:
            self._add(network.position(name), network.variable(name), value)

    def _add(self, place: int, variable: Variable, value: Any) -> None:
        if is_null(value):
            return
        if self.states[place, 0] >= 0 or place in self.likelihoods:
            raise EvidenceError(f"the evidence names {variable.name} twice")
        if variable.measured:
            if isinstance(value, Mapping | Set | list | tuple) or np.ndim(value):
                raise EvidenceError(variable.lacks(value))
            self.values = {**self.values, variable.name: variable.measurement(value)}
            self.states[place] = 0
            return
        if isinstance(value, list | np.ndarray) or (
            isinstance(value, tuple) and variable.find(value) is None
        ):
            raise EvidenceError(
                f"{value!r} for {variable.name} is ambiguous: give a set for one of several states, "
                "or a dict from state to likelihood"
            )
        if not isinstance(value, Mapping | Set):
            self.states[place] = variable.index(value)
            return
        likelihood = np.zeros((len(variable.states), 1))
        weights: dict[int, Any] = {}
        for state, weight in value.items() if isinstance(value, Mapping) else ((state, 1) for state in value):
            if not (isinstance(weight, int | float | np.number | np.bool_) and 0 <= weight < math.inf):
                raise EvidenceError(
                    f"the likelihood of {variable.name}={state} is {weight!r}, not a number from 0 up"
                )
            position = variable.index(state)
            if weights.setdefault(position, weight) != weight:
                raise EvidenceError(
                    f"the evidence has two likelihoods for {variable.name}={variable.states[position]}, "
                    f"which {state!r} also means"
                )
            likelihood[position] = weight
        top = float(likelihood.max()) or 1.0
        self.log_scale += math.log(top)
        if np.count_nonzero(likelihood) == 1:
            self.states[place] = likelihood.argmax()
        else:
            self.likelihoods[place] = likelihood / top

    @property
    def known(self) -> list[int]:
        """The variables whose state is given."""
        return np.flatnonzero(self.states >= 0).tolist()

    @property
    def known_states(self) -> dict[int, int]:
        """The position of the state of each of those."""
        known = self.known
        return dict(zip(known, self.states[known, 0].tolist(), strict=True))

    @property
    def given(self) -> set[str]:
        """Their names."""
        return {self.network.names[place] for place in self.known}

    @property
    def key(self) -> Hashable:
        """Equal for equal findings on a discrete network. It leaves the measurements out."""
        return self.states.tobytes(), tuple(
            (place, weights.tobytes()) for place, weights in self.likelihoods.items()
        )

    @property
    def empty(self) -> bool:
        return not self.likelihoods and self.states.tobytes() == self.network.unobserved.tobytes()

    def of(self, variables: Sequence[int]) -> np.ndarray:
        """The `states` of these variables, in which any past the network's are unobserved."""
        return np.append(self.states, np.int32(-1)).take(np.array(variables, np.intp), mode="clip")[:, None]

    def indicator(self, variable: int) -> np.ndarray:
        """The likelihood of each of a variable's states."""
        if variable in self.likelihoods:
            return self.likelihoods[variable][:, 0]
        state = self.states[variable, 0]
        return 1.0 * ((np.arange(len(self.network.domains[variable])) == state) | (state < 0))

    def fixing(self, variables: Sequence[int], states: Sequence[int] | np.ndarray) -> Evidence:
        """The same findings, with these variables known too."""
        fixed = Evidence(self.network)
        fixed.states[:] = self.states
        fixed.states[list(variables), 0] = states
        fixed.likelihoods, fixed.log_scale = self.likelihoods, self.log_scale
        return fixed

    def described(self) -> dict[str, State | dict[State, float]]:
        """Each finding under its declared name: a state, or each state's relative likelihood."""
        variables = list(self.network.variables.values())
        findings: dict[str, State | dict[State, float]] = {}
        for place in sorted([*self.known, *self.likelihoods]):
            name, states = variables[place].name, variables[place].states
            if place in self.likelihoods:
                findings[name] = dict(zip(states, self.likelihoods[place].ravel().tolist(), strict=True))
            elif name in self.values:
                findings[name] = int(self.values[name]) if variables[place].whole else self.values[name]
            else:
                findings[name] = states[self.states[place, 0]]
        return findings

    def listed(self) -> str:
        return listing([f"{name}={state}" for name, state in self.described().items()])
