"""Hidden normal variables under one evidence: their factors for the discrete circuit, and their posterior mixtures."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.gaussian import expectation, mixtures
from ddcompile.gaussian.expectation import Form
from ddcompile.gaussian.mixtures import Settings
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.measured import outcomes
from ddcompile.inference.predictive import MixtureTerms, Predictive
from ddcompile.model.dependences import parameters_used
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import (
    Expression,
    Is,
    Number,
    Same,
    Value,
    components_of,
    evaluate,
    substituted,
    variables_of,
    walk,
)
from ddcompile.model.groups import NormalGroup, NormalGroups
from ddcompile.model.network import Network
from ddcompile.model.rows import row_at
from ddcompile.model.statements import Table
from ddcompile.model.variables import Variable

ROW_FLOATS = 40  # the room that one operand takes as a formula


def parameters_in(network: Network, group: NormalGroup) -> list[str]:
    used = (parameters_used(network, network.conditionals[name]) for name in group.members)
    return list(dict.fromkeys(itertools.chain.from_iterable(used)))


def known_states(evidence: Evidence, names: Iterable[str]) -> dict[str, int]:
    states = {name: evidence.states.item(evidence.network.position(name), 0) for name in names}
    return {name: state for name, state in states.items() if state >= 0}


def every_setting(
    evidence: Evidence, group: NormalGroup, memory: float, lines: int = 1
) -> tuple[tuple[str, ...], Settings]:
    """The group's discrete parents that are not given, and each joint state of them in turn."""
    network, known = evidence.network, known_states(evidence, group.discrete)
    free = tuple(name for name in group.discrete if name not in known)
    count = group.afford(network, free, memory, lines)
    states = np.unravel_index(np.arange(count), (1, *(network.variables[name].size for name in free)))
    return free, Settings(known | dict(zip(free, states[1:], strict=True)), evidence.values)


def weighing(network: Network, child: str, parents: tuple[str, ...], logs: np.ndarray) -> Table:
    """Virtual evidence: the CPT of an observed variable with one state, which gives its parents these log weights."""
    shape = (*(network.variables[name].size for name in parents), 1)
    logs = np.broadcast_to(logs, math.prod(shape)).reshape(shape)
    return Table(child, parents, np.ones(shape), log_likelihood=logs)


def integrated(groups: NormalGroups, evidence: Evidence, memory: float) -> list[Table]:
    """New CPTs for the observed members of each group. The last has the density of all, and the others have none."""
    network = groups.network
    tables: dict[str, Table] = {}
    for group in groups.joined:
        *others, last = (name for name in group.members if name not in group.hidden)
        tables |= {name: Table(name, (), np.ones(1)) for name in others}
        uncertain = bool(parameters_in(network, group))
        free, settings = every_setting(evidence, group, memory, ROW_FLOATS if uncertain else 1)
        if uncertain:
            lines = np.broadcast(0, *(settings.states[name] for name in free)).size
            columns = {name: np.broadcast_to(states, lines) for name, states in settings.states.items()}
            rows = (
                group.row(network, {name: s.item(line) for name, s in columns.items()})
                for line in range(lines)
            )
            shape = (*(network.variables[name].size for name in free), 1)
            bound = {line: row_at(row, last, evidence.values) for line, row in enumerate(rows)}
            tables[last] = Table(last, free, np.full(shape, np.nan), bound)
        else:
            tables[last] = weighing(network, last, free, mixtures.log_likelihood(network, group, settings))
    return list(tables.values())


def with_tables(network: Network, tables: Sequence[Table]) -> Network:
    """With these CPTs of measured variables, which may be new."""
    if not tables:
        return network
    return replace(
        network,
        variables={**network.variables, **{table.child: Variable(table.child, ()) for table in tables}},
        conditionals={**network.conditionals, **{table.child: table for table in tables}},
    )


class Mixtures:
    """The posterior of hidden normal variables: a Gaussian for each joint state of their discrete parents.

    `conditioned` is the discrete network that the evidence leaves, whose joint marginals weigh those components.
    """

    def __init__(self, conditioned: Conditioned, groups: NormalGroups, evidence: Evidence) -> None:
        self.conditioned = conditioned
        self.groups = groups
        self.evidence = evidence
        self.network = groups.network

    def components(
        self, group: NormalGroup, more: Iterable[str] = (), lines: int = 1
    ) -> tuple[np.ndarray, Settings]:
        """The weight and configuration of each possible component. They also tell the states of `more` apart."""
        compiled = self.conditioned.compiled
        discrete = tuple(dict.fromkeys((*group.discrete, *more)))
        used = parameters_in(self.network, group)
        lines *= len(compiled.draws) if used and compiled.draws else 1
        group.afford(self.network, set(discrete) - self.groups.complete, compiled.memory, lines)
        return outcomes(self.conditioned, discrete, used, self.evidence.values)

    def marginals(self, names: Iterable[str]) -> dict[str, Predictive]:
        found = {}
        for targets in self.groups.sorted_by_parents(names).values():
            group = self.groups.about(targets)
            weights, settings = self.components(group)
            moments = mixtures.posterior_moments(self.groups, targets, settings)
            for name, (mean, variance) in zip(targets, moments, strict=True):
                terms = MixtureTerms(
                    "normal", np.broadcast_arrays(mean, np.sqrt(variance), weights)[:2], weights
                )
                found[name] = self.mixture(name, terms, settings)
        return found

    def mixture(self, name: str, terms: MixtureTerms, settings: Settings) -> Predictive:
        drawn = self.conditioned.compiled.draws is not None or (
            bool(settings.draws) and bool(parameters_in(self.network, self.groups.about([name])))
        )
        free = {
            self.network.variables[n]: s for n, s in settings.states.items() if n not in self.groups.complete
        }
        return Predictive(self.network.variables[name], [terms._replace(states=free)], not drawn)

    def mean(self, expression: Expression) -> float:
        """Of an expression over discrete variables and hidden normal ones."""
        network = self.network
        reals = [name for name in variables_of(expression) if network.variables[name].measured]
        discrete = [name for name in variables_of(expression) if name not in reals]
        group = self.groups.about(reals)
        if components_of(expression) or (
            parameters_in(network, group) and not self.conditioned.compiled.draws
        ):
            raise EvidenceError(
                f"a question about {reals[0]} and uncertain parameters has no exact answer here: "
                "take its marginal or a sample, or fix the parameters with fit.model"
            )
        weights, settings = self.components(group, discrete)
        leaves = {
            part: np.broadcast_to(evaluate(part, network.variables, settings.states), len(weights))
            for part in walk(expression)
            if isinstance(part, Value | Is | Same) and variables_of(part)[0] in discrete
        }
        kinds, owners = np.unique([np.zeros(len(weights)), *leaves.values()], axis=1, return_inverse=True)
        total = 0.0
        for kind, numbers in enumerate(kinds[1:].T.tolist()):
            lines = np.flatnonzero(owners.ravel() == kind)
            moments = functools.partial(mixtures.joint_moments, self.groups, settings=settings.take(lines))
            fixed = substituted(expression, dict(zip(leaves, map(Number, numbers), strict=True)))
            total += float((weights[lines] * expectation.expectation(moments, fixed)).sum())
        return total

    def peaks(self, names: Sequence[str], chosen: Iterable[str]) -> list[Table]:
        """ln of the greatest joint density of some hidden variables, which the `chosen` discrete ones must decide."""
        tables = []
        for targets in self.groups.independent(names):
            forms: list[Form] = [{name: 1.0} for name in targets]
            group = mixtures.group_about(self.groups, forms)
            if parameters_in(self.network, group):
                raise EvidenceError(
                    f"{targets[0]} has uncertain parameters, so its mode has no closed form; use fit.model"
                )
            if lacking := sorted(set(group.discrete) - self.groups.complete - set(chosen)):
                raise EvidenceError(
                    f"{targets[0]} is a mixture, whose mode has no closed form; name {', '.join(lacking)} too"
                )
            free, settings = every_setting(self.evidence, group, self.conditioned.compiled.memory, len(forms))
            stds = np.diagonal(mixtures.joint_moments(self.groups, forms, settings)[1], axis1=-2, axis2=-1)
            if ((stds > 0) != (stds > 0).reshape(-1, len(forms))[0]).any():
                raise EvidenceError(
                    f"{targets[0]} has a density only in some discrete states, so it has no mode"
                )
            logs = -np.log(np.where(stds > 0, stds * math.sqrt(math.tau), 1)).sum(axis=-1)
            tables.append(
                weighing(self.network, self.network.unused_name(f"the peak of {targets[0]}"), free, logs)
            )
        return tables

    def modes(self, names: Sequence[str], states: Mapping[str, int]) -> dict[str, float]:
        known = known_states(self.evidence, self.groups.about(names).discrete)
        moments = mixtures.posterior_moments(
            self.groups, names, Settings({**known, **states}, self.evidence.values)
        )
        return {name: float(mean) for name, (mean, _) in zip(names, moments, strict=True)}
