"""Questions about measured variables that are not observed. `conditioned` covers the rest of the network, bound."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ddcompile.gaussian import mixtures
from ddcompile.gaussian.mixtures import Settings
from ddcompile.inference.arguments import Seed, generator
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.forward import draw_forward
from ddcompile.inference.joint_marginals import joint_table
from ddcompile.inference.predictive import Predictive, mixture_terms
from ddcompile.inference.sample import checked_count, named_columns, sample_jointly, sample_states
from ddcompile.lowering.draws import Values
from ddcompile.lowering.noisy_or import chain_noisy_ors
from ddcompile.lowering.query import Query
from ddcompile.model.densities import mean_of
from ddcompile.model.dependences import parameters_used
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import Expression, Is, operation, plus
from ddcompile.model.groups import NormalGroups
from ddcompile.model.network import Network
from ddcompile.model.statements import Named, Table

MOST_DRAWS = 2**16  # from an exact posterior: a predictive mean is then good to 0.004 standard deviations
FEWEST_DRAWS = 4000
NUMBERS = 2**23  # in all the draws, unless that leaves fewer than FEWEST_DRAWS


def predictive(
    conditioned: Conditioned,
    network: Network,
    name: str,
    values: Mapping[str, float],
    mass: Callable[[float], float | None],
) -> Predictive:
    """Its terms are the parents' joint states, and for a CPT with parameters, their draws."""
    compiled, table = conditioned.compiled, network.conditionals[name]
    assert isinstance(table, Table)
    discrete = [parent for parent in table.parents if network.variables[parent].states]
    used = parameters_used(network, table)
    weights, settings = outcomes(conditioned, discrete, used, values)
    shape = 1, *(network.variables[parent].size for parent in discrete)
    positions = np.ravel_multi_index((np.zeros(len(weights), int), *settings.states.values()), shape)
    draws = {parameter: each[settings.chosen] for parameter, each in settings.draws.items()}
    terms = mixture_terms(network, table, positions, weights, draws, values)
    traced = bool(used) and not compiled.draws
    return Predictive(network.variables[name], terms, not (used or compiled.draws), mass if traced else None)


def outcomes(
    conditioned: Conditioned, discrete: Sequence[str], used: Collection[str], values: Mapping[str, float]
) -> tuple[np.ndarray, Settings]:
    """The possible joint states of some variables, each with a draw of any `used` parameters, and their weights."""
    compiled, known = conditioned.compiled, conditioned.evidence.states[:, 0]
    variables = compiled.network.positions(discrete)
    scope = tuple(variable for variable in variables if known[variable] < 0)
    draws: Values = {}
    chosen: Any = 0
    if used and not compiled.draws:
        count = int(np.clip(NUMBERS // len(compiled.network.components), FEWEST_DRAWS, MOST_DRAWS))
        draws, drawn = sample_jointly(conditioned, count, np.random.default_rng(0), scope)
        weights = np.full(count, 1 / count)
        chosen = np.arange(count)
        states = list(drawn)
    elif used and compiled.draws:
        program = conditioned.program(Query())
        wider = program.lowered.draw, *scope
        weights = program.reporting(scopes=(wider,)).flat_marginals()
        chosen, *states = np.unravel_index(np.flatnonzero(weights), program.lowered.graph.shape(wider))
        draws = compiled.draws.values
    else:
        weights = joint_table(conditioned, scope) if scope else np.ones(1)
        states = list(np.nonzero(weights))
    free = dict(zip(scope, states, strict=False))
    found = {name: free.get(place, known[place]) for name, place in zip(discrete, variables, strict=True)}
    return weights[weights > 0], Settings(found, values, {name: draws[name] for name in used}, chosen)


def conditional_mean(evidence: Evidence, name: str) -> Expression:
    """E[a measured variable | its parents, the parameters], for the rows of its CPT that the evidence allows."""
    network, table = evidence.network, evidence.network.conditionals[name]
    assert isinstance(table, Table)
    known = evidence.states[list(network.positions(table.parents)), 0].tolist()
    terms = []
    for position, row in table.uncertain.items():
        assert isinstance(row, Named)
        family = list(
            zip(table.parents, known, np.unravel_index(position, table.numbers.shape), strict=False)
        )
        if all(given in (-1, state) for _, given, state in family):
            tests = (Is(parent, int(state)) for parent, given, state in family if given < 0)
            terms.append(operation("if", operation("and", 1, *tests), mean_of(row), 0))
    return plus(*terms)


def sample_forward(
    conditioned: Conditioned,
    groups: NormalGroups,
    values: Mapping[str, float],
    count: int,
    seed: Seed,
    first: Callable[[Settings, int, np.random.Generator], dict[str, np.ndarray]] | None = None,
) -> dict[str, np.ndarray]:
    """Every variable whose inputs are given. Those outside the circuit and the groups have nothing observed below.

    `first` draws some of the groups in its own way.
    """
    compiled, network, random = conditioned.compiled, groups.network, generator(seed)
    core, covered = chain_noisy_ors(network), compiled.network.names
    rest = (s for name, s in network.conditionals.items() if name not in compiled.network.variables)
    joined = (network.conditionals[name] for group in groups.joined for name in group.members)
    uncertain = any(parameters_used(network, statement) for statement in (*rest, *joined))
    count = checked_count(count, len(core.variables) + 4 * uncertain * len(core.components), compiled.memory)
    draws: Values = {}
    if uncertain and count:
        draws, states = sample_jointly(conditioned, count, random, compiled.everything)
    elif uncertain:
        draws = {name: np.empty((0, len(p.components))) for name, p in network.parameters.items()}
        states = np.empty((len(covered), 0), np.int32)
    else:
        states = sample_states(conditioned, count, random)
    known = dict(zip(covered, states, strict=True)) | {n: np.full(count, v) for n, v in values.items()}
    known |= first(Settings(known, values), count, random) if first else {}
    for group in (group for group in groups.joined if not group.hidden <= known.keys()):
        group.afford(network, (), compiled.memory, count)
        known |= mixtures.draw(
            network, group, Settings(known, values, draws, np.arange(count)), count, random
        )
    return named_columns(network, draw_forward(core, known, count, draws, random))
