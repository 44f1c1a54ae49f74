"""Structural EM (Friedman, 1998), for a table with missing cells.

Each round fits the present graph by EM, completes the rows by exact draws from that fit, and searches on the completed
rows. Graphs are compared by a score of the cells that were observed: BIC, or for BDeu the lower bound of Cheeseman and
Stutz.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.request import Request
from ddcompile.data.estep import EStep
from ddcompile.data.space import ParameterSpace, weighted_sum
from ddcompile.engine.program import RANDOM, TRACE
from ddcompile.inference.compiled import Compiled
from ddcompile.model.cases import Cases
from ddcompile.model.network import Network
from ddcompile.numerics import logarithm
from ddcompile.structure import Graph, networks
from ddcompile.structure.scorer import Criterion, Scorer
from ddcompile.tables.survey import Survey

MOST_ROUNDS = 20
MOST_BOOST = 4.0  # times its weight that a case may get; more would add mostly noise
MOST_IDLE_ROUNDS = 3  # in a row, that find no better graph
MOST_STEPS = 50  # of EM for one graph, which starts from counts that are nearly right
TOLERANCE = 0.02  # nats that a step of EM must gain
ROWS = 30_000  # completed rows that a search gets, if that takes no more than MOST_COPIES of the table
MOST_COPIES = 32
MOST_CELLS = 2**24  # that are drawn at a time, or for rows that stand for many cases, as if 32 wide at least


class FittedGraph(NamedTuple):
    """A graph, its score on the observed cells, and its network at the posterior means."""

    graph: Graph
    score: float
    network: Network


def structural_em(
    survey: Survey,
    start: Graph,
    search: Callable[[Scorer, Graph], Graph],
    criterion: Criterion,
    memory: float,
    random: np.random.Generator,
) -> FittedGraph:
    cases = survey.grouped()
    copies = int(min(max(ROWS / max(survey.cases, survey.states.shape[1]), 1), MOST_COPIES))
    best = present = _fit(survey, cases, start, None, criterion, memory)
    # Drawn cells agree with the present graph, and so dilute the evidence for an edge that it lacks. Once the rounds
    # stall, one makes up for that in a family of three, by weighing the cases more.
    boost = min(float((survey.states >= 0).mean()) ** -3, MOST_BOOST)
    idle = 0
    for _ in range(MOST_ROUNDS):
        scorer = completed(
            survey, present.network, copies, criterion, memory, random, boost if idle == 1 else 1.0
        )
        graph = search(scorer, present.graph)
        if graph != present.graph:
            present = _fit(survey, cases, graph, scorer, criterion, memory)
        idle = 0 if present.score > best.score + 1 else idle + 1
        best = max(best, present, key=lambda fitted: fitted.score)
        if idle == MOST_IDLE_ROUNDS:
            break
    return best


def _fit(
    survey: Survey, cases: Cases, graph: Graph, start: Scorer | None, criterion: Criterion, memory: float
) -> FittedGraph:
    space = ParameterSpace(networks.bdeu_network(survey, graph, criterion.strength), memory)
    estep = EStep(space, cases, "cpu")
    slots = [
        space.uncertain[space.lowered.tables[variable.name]].reshape(-1, variable.size)
        for variable in survey.variables
    ]
    counts = np.zeros((1, space.width))
    if start is not None:
        for child, parents in enumerate(graph):
            counts[0, slots[child]] = networks.family_counts(start, child, parents)
    before = -np.inf
    for _ in range(MOST_STEPS):
        # With a little more than the prior, a count that the completions lacked can still grow.
        logs = space.log_means(counts + (0.1 if before == -np.inf else 0))
        (likelihood,), counts = estep.counts(logs)
        if likelihood - before < TOLERANCE:
            break
        before = likelihood
    means = np.exp(space.log_means(counts)[0])
    tables = [counts[0, places] for places in slots]
    if criterion.kind == "bic":  # That is at the maximum, which no prior may pull at.
        logs = logarithm((counts + 1e-100) / space.totals(counts + 1e-100))
        (likelihood,), _ = estep.counts(logs)
    hidden = likelihood - weighted_sum(counts, logs)[0]  # the entropy of the missing cells
    total = networks.score_of(tables, criterion, survey.cases) + float(hidden)
    return FittedGraph(
        graph, total, networks.network_of(survey, graph, lambda v, shape: means[slots[v]].reshape(shape))
    )


def completed(
    survey: Survey,
    network: Network,
    copies: int,
    criterion: Criterion,
    memory: float,
    random: np.random.Generator,
    weight: float = 1.0,
) -> Scorer:
    """The cases, each drawn so many times from the network, given its cells. A case's copies share this `weight`."""
    incomplete = survey.states.min(axis=0) < 0
    weights = None
    repeats = np.full(len(incomplete), copies)
    if survey.weights is not None:
        wanted = np.where(incomplete, survey.weights * copies, 0)
        share = min(1.0, MOST_CELLS / max(len(survey.names), 32) / wanted.sum())
        repeats = np.maximum(np.ceil(wanted * share), 1).astype(np.int64)
        weights = np.repeat(survey.weights / repeats, repeats)
    states = np.repeat(survey.states, repeats, axis=1)
    compiled = Compiled(network, memory=memory)
    whole = frozenset(np.flatnonzero(survey.states.min(axis=1) >= 0).tolist())
    solver = compiled.solver_for(compiled.lowered.graph, Request(compiled.everything, whole), 1.0)
    rows, block = np.flatnonzero(np.repeat(incomplete, repeats)), MOST_CELLS // len(states) + 1
    for some in np.split(rows, range(block, len(rows), block)):
        states[:, some] = solver.rows(
            states[:, some], task=TRACE | RANDOM, key=int(random.integers(2**62))
        ).picks
    return Scorer(states, survey.sizes, weights, criterion, weight / copies if weights is None else weight)
