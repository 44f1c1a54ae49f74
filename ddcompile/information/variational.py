"""The I-projection onto a structure: a local minimum of KL(q || p), the best that several starts lead to.

One start is the M-projection, so the result is never worse. Others are single assignments that p allows, because
where p has zeros a start outside its support has infinite KL.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ddcompile.errors import ModelError, TooLargeError
from ddcompile.inference.flat_tables import FlatTables
from ddcompile.inference.refusals import blaming_declared
from ddcompile.information.distribution import JointDistribution, aligned_log_weight
from ddcompile.information.divergence import divergence
from ddcompile.information.matching import AlignedGraph
from ddcompile.information.mean_field import MeanField
from ddcompile.information.moments import match_moments
from ddcompile.information.structure import Projected, ProjectionFamily, unless_too_large
from ddcompile.information.structured_mean_field import StructuredMeanField
from ddcompile.lowering.terms import Term
from ddcompile.model.checks import parents_first
from ddcompile.model.network import Network
from ddcompile.model.statements import Table

SAMPLED_STARTS = 6
EXACT = 1e-12  # a KL this small cannot be bettered

Start = tuple[Sequence[np.ndarray], Sequence[float]]


def i_projection(p: JointDistribution, onto: Network | None) -> Projected:
    with blaming_declared(p.network):
        return _best_end(p, ProjectionFamily.of(p.network, onto))


def _best_end(p: JointDistribution, structure: ProjectionFamily) -> Projected:
    try:
        compiled = p.program is not None
    except TooLargeError:
        compiled = False
    starts: list[Start] = []
    if compiled:
        with contextlib.suppress(TooLargeError, ModelError):
            starts.append(match_moments(p, structure)[:2])
    if starts and not structure.edgeless:
        first = _judged(p, structure.member(*starts[0]), True)
        if isinstance(first.kl, float) and first.kl <= EXACT:
            return first

    lowered, factors = structure.lower(p.lowered.graph.memory, whole=True)
    aligned = AlignedGraph(lowered.graph, p.lowered.graph, structure.alignment.inverse())
    observed = [*p.evidence.known, *p.evidence.likelihoods]
    terms = [*aligned_log_weight(p.log_weight(), aligned)[1], *map(aligned.term, p.findings(observed))]
    scopes = [lowered.graph.factors[number].scope for number in factors]
    beliefs = [_to_guest(structure, belief) for belief in _beliefs(p, compiled)]

    count, converged = len(structure.base.variables), False
    if plain := all(variable < count for term in terms for variable in term.scope):
        layout = FlatTables(aligned.graph, [], (term.scope for term in terms))
        flat = layout.fold(terms)
        merged = [Term(scope, layout.table(flat, slot)) for slot, scope in enumerate(layout.scopes)]
        rows = np.array([np.concatenate([[], *belief]) for belief in beliefs])
        marginals, converged = MeanField(aligned.graph.sizes[:count], merged).ascend(rows)
    else:
        marginals = beliefs[compiled]
    starts.append((_product(structure, scopes, marginals, starts), [0.0] * len(structure.features)))
    ends = [(*starts[-1], converged)]
    if not (plain and structure.edgeless):
        features = [summands[0] for summands in lowered.summands]
        ascent = StructuredMeanField(aligned.graph, factors, features, terms, structure.directed)
        ends = [ascent.ascend(*start) for start in starts]
    found = [_judged(p, structure.member(tables, weights), converged) for tables, weights, converged in ends]
    return min(
        found, key=lambda end: (round(end.kl, 12) if isinstance(end.kl, float) else 1e308, not end.converged)
    )


def _judged(p: JointDistribution, network: Network, converged: bool) -> Projected:
    kl = unless_too_large(lambda: divergence(JointDistribution(network), p))
    return Projected(network, kl, converged and kl != math.inf)


def _to_guest(structure: ProjectionFamily, marginals: list[np.ndarray]) -> list[np.ndarray]:
    alignment = structure.alignment
    return [
        alignment.to_guest((variable,), marginals[place]) for variable, place in enumerate(alignment.places)
    ]


def _beliefs(p: JointDistribution, compiled: bool) -> Iterator[list[np.ndarray]]:
    """Marginals to start from. With a circuit: p's marginals, its best assignment, and draws from it."""
    sizes = p.lowered.graph.sizes[: len(p.network.variables)]
    if compiled:
        program = p.program.reusable(marginals=p.program.compiled.everything)
        yield [p.conditioned.results()[span] for span in program.compiled.spans]
        points = [program.best(True)[1].tolist(), *program.sample(SAMPLED_STARTS, 0).T.tolist()]
    else:
        random = np.random.default_rng(0)
        points = [_forward(p, random) for _ in range(SAMPLED_STARTS)]
    for point in points:
        yield [(np.arange(size) == state).astype(float) for size, state in zip(sizes, point, strict=False)]
    if not compiled:
        yield [np.full(size, 1 / size) for size in sizes]


def _forward(p: JointDistribution, random: np.random.Generator) -> list[int]:
    """A forward sample of the CPTs. Any other variable takes a state at random, which the updates then mend."""
    lowered = p.lowered
    graph, core = lowered.graph, lowered.network
    states = random.integers(graph.sizes)
    for name in parents_first(core.conditionals):
        if isinstance(core.conditionals.get(name), Table):
            scope, table = graph.factors[lowered.tables[name]][:2]
            row = np.asarray(table)[tuple(states[list(scope[:-1])])]
            states[scope[-1]] = random.choice(len(row), p=row / row.sum())
    return states.tolist()


def _product(
    structure: ProjectionFamily,
    scopes: Sequence[tuple[int, ...]],
    marginals: list[np.ndarray],
    others: list[Start],
) -> list[np.ndarray]:
    """The structure's tables for a product of marginals. A row that this never reaches is the M-projection's."""
    tables = []
    unused = dict(enumerate(marginals))
    for slot, scope in enumerate(scopes):
        table, reached = np.ones(()), np.ones((), bool)
        for axis, variable in enumerate(scope):
            marginal, last = marginals[variable], axis == len(scope) - 1
            takes = last if structure.directed else unused.pop(variable, None) is not None
            table = np.multiply.outer(table, marginal if takes else np.ones(len(marginal)))
            reached = np.logical_and.outer(reached, (marginal > 0) | last)
        tables.append(
            np.where(reached, table, others[0][0][slot]) if others and structure.directed else table
        )
    return tables
