"""A Bayesian or Markov network as a member of an exponential family.

The statistics are an indicator for each entry of each conditional table and factor, in C order, and then the features.
Definitions, constraints and factors without variables make up the base measure.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ddcompile.errors import EvidenceError, ModelError, listing
from ddcompile.inference.entropy import entropy
from ddcompile.inference.parameters import prior_means
from ddcompile.information.distribution import JointDistribution
from ddcompile.information.moments import expected_statistics
from ddcompile.information.structure import ProjectionFamily
from ddcompile.model.dependences import parameters_used
from ddcompile.model.expressions import evaluate
from ddcompile.model.network import Network
from ddcompile.model.readonly import frozen
from ddcompile.model.rows import fixed_table
from ddcompile.model.statements import Definition, NoisyOr, entry_name
from ddcompile.numerics import logarithm


def is_linear(network: Network) -> bool:
    """Whether the natural parameters may take any values: no two parents of a table lack a link of their own."""
    free = [s for s in network.conditionals.values() if not isinstance(s, Definition)]
    scopes = [factor.scope for factor in network.factors]
    scopes += ((parent, s.child) for s in network.conditionals.values() for parent in s.parents)
    linked = {frozenset(pair) for scope in scopes for pair in itertools.combinations(scope, 2)}
    for statement in free:
        varying = [name for name in statement.parents if len(network.variables[name].states) != 1]
        if len(varying) > 1 and len(network.variables[statement.child].states) != 1:
            unlinked = (frozenset(pair) not in linked for pair in itertools.combinations(varying, 2))
            if isinstance(statement, NoisyOr) or any(unlinked):
                return False
    return True


def assigned(network: Network, assignment: Mapping[str, Any]) -> dict[str, Any]:
    """What the assignment gives each variable, in their declared order."""
    if not isinstance(assignment, Mapping):
        raise EvidenceError(f"an assignment maps each variable to a state, and is not {assignment!r:.80}")
    given = {network.variable(name).name: state for name, state in assignment.items()}
    if absent := [name for name in network.names if name not in given]:
        raise EvidenceError(
            f"the statistics need a state for every variable, and none is given for {listing(absent)}"
        )
    return {name: given[name] for name in network.names}


class NetworkFamily:
    """P(x) = A(x) exp(natural_parameters . statistics(x) - log_partition). A zero's natural parameter is -inf."""

    def __init__(self, distribution: JointDistribution) -> None:
        self.distribution = distribution
        self.network = distribution.network
        if not distribution.uncompiled:
            raise ModelError(
                "tied, constrained or transformed parameters couple this model's rows, so its variables' joint "
                "is no product of tables; take the family of ddc.m_project(model, onto=model) instead"
            )
        self._structure = ProjectionFamily.of(self.network, self.network)
        self.linear = is_linear(self.network)

    def __reduce__(self) -> tuple[Any, ...]:
        return NetworkFamily, (JointDistribution(self.network),)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """What each statistic is: "P(Wet=yes | Rain=no)", "factor 1: A=on, B=off" or "feature 1"."""
        network, labels = self.network, []
        conditionals = len(network.conditionals) - len(self._structure.base.conditionals)
        for number, scope in enumerate(self._structure.tables, 1 - conditionals):
            for states in itertools.product(*(network.variables[name].states for name in scope)):
                if number < 1:
                    labels.append(entry_name(scope[-1], states[-1], scope[:-1], states[:-1]))
                else:
                    labels.append(f"factor {number}: {', '.join(map('{}={}'.format, scope, states))}")
        return (*labels, *(f"feature {number + 1}" for number in range(len(network.features))))

    @cached_property
    def natural_parameters(self) -> np.ndarray:
        network, kept = self.network, self._structure.base.conditionals
        used = [
            name
            for statement in network.conditionals.values()
            for name in parameters_used(network, statement)
        ]
        means = prior_means(network, used) if used else {}
        tables = [fixed_table(network, name, means) for name in network.conditionals if name not in kept]
        tables += (factor.weights for factor in network.factors if factor.scope)
        logs = logarithm(np.concatenate([[], *tables], axis=None))
        return frozen(np.append(logs, [feature.weight for feature in network.features]))

    def statistics(self, assignment: Mapping[str, Any]) -> np.ndarray:
        """The sufficient statistics of a state for every variable."""
        variables = self.network.variables
        given = assigned(self.network, assignment)
        pieces = []
        states = {name: np.array(variables[name].index(state)) for name, state in given.items()}
        for scope in self._structure.tables:
            pieces.append(table := np.zeros([len(variables[name].states) for name in scope]))
            table[tuple(states[name] for name in scope)] = 1
        pieces += (evaluate(feature.expression, variables, states) for feature in self.network.features)
        return np.concatenate([[], *pieces], axis=None)

    @property
    def log_partition(self) -> float:
        """ln Z, which is 0 for a Bayesian network."""
        return self.distribution.log_total if self.network.undirected_scopes else 0.0

    @cached_property
    def expected_statistics(self) -> np.ndarray:
        """From one downward pass."""
        lowered, factors, _, tables = expected_statistics(self.distribution, self._structure)
        marginals = iter(tables[len(factors) :])
        features = [
            math.fsum(next(marginals).ravel() @ values for _, values in terms) for terms in lowered.summands
        ]
        return frozen(np.concatenate([[], *tables[: len(factors)], features], axis=None))

    def entropy(self) -> float:
        """In nats."""
        return entropy(self.distribution.conditioned)

    def __repr__(self) -> str:
        kind = "linear" if self.linear else "curved"
        return f"<Family of {self.network.name!r}: {kind}, {len(self.natural_parameters):,} statistics>"
