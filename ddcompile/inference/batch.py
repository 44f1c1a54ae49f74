"""Many rows of evidence at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver, cost
from ddcompile.engine.program import DOWNWARD, MAXIMISE, TRACE
from ddcompile.engine.runner import Outcome, check_device
from ddcompile.errors import DataError, Error, EvidenceError, ImpossibleEvidenceError
from ddcompile.inference.compiled import Compiled
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.explanations import explanations
from ddcompile.inference.normaliser import log_normaliser
from ddcompile.inference.rows import Rows, Scores
from ddcompile.model.binding import needs_binding
from ddcompile.model.cases import require_inputs
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network
from ddcompile.progress import progress

if TYPE_CHECKING:
    from ddcompile.inference.averages import Programs

WORTH_PLANNING = 64  # rows that repay planning for their own columns and targets
FEW_JOINT_STATES = 256  # of the targets, up to which the best is read off their joint marginal

Findings = dict[str, Any]


def score(compiled: Compiled, rows: Rows, targets: Sequence[str], device: str = "cpu") -> Scores:
    """A network that is coupled must not need binding."""
    network = compiled.network
    given, wanted, complete = _pattern(compiled, rows, targets)
    graph = compiled.lowered.graph

    def answer(findings: Findings) -> np.ndarray:
        conditioned = Conditioned(compiled, Evidence(network, findings))
        return np.concatenate([[conditioned.log_evidence()], *conditioned.marginals_of(wanted)])

    if compiled.coupled:
        return score_each(network, rows, answer, sum(graph.shape(wanted)), device)
    if compiled.draws or needs_binding(network):
        from ddcompile.inference.averages import score_rows

        return score_rows(_programs(compiled), rows, targets, device, distinct=bool(compiled.draws))

    request = Request(tuple(sorted({*given, *wanted})), complete, marginals=wanted)
    if compiled.partial:
        request = request._replace(unobserved=frozenset(wanted).difference(given))
        if cost(compiled.plan(graph, request, 1.0)) == math.inf:  # Each row's states may still propagate.
            return score_each(network, rows, answer, sum(graph.shape(wanted)), device)
    elif rows.size < WORTH_PLANNING:
        request = compiled.request._replace(marginals=wanted)
    _, outcome = _rows(compiled, request, given, rows.states, DOWNWARD, device, "Scoring rows")
    if not compiled.normalised:
        outcome.log_weight[:] -= log_normaliser(compiled)
    return Scores(np.minimum(outcome.log_weight, 0, out=outcome.log_weight), outcome.marginals)


def explain(compiled: Compiled, rows: Rows, targets: Sequence[str], device: str = "cpu") -> np.ndarray:
    """The targets' most probable joint states, with axes (target, row), and -1 for an impossible row."""
    network = compiled.network
    given, wanted, complete = _pattern(compiled, rows, targets)
    if needs_binding(network) or (compiled.draws and few_joint_states(network, targets)):
        from ddcompile.inference.averages import explain_rows

        return explain_rows(_programs(compiled), network, rows, targets, device)
    graph = compiled.lowered.graph
    if wanted and few_joint_states(network, targets) and not compiled.resident.eliminates:
        # A diagram cannot put sums before maxima, but it has the targets' joint marginal.
        request = Request(tuple(sorted(given)), complete, scopes=(wanted,))
        if not compiled.coupled and cost(compiled.plan(graph, request, 1.0)) < np.inf:
            _, outcome = _rows(compiled, request, given, rows.states, DOWNWARD, device, "Explaining rows")
            picks = np.unravel_index(outcome.marginals.argmax(axis=0), graph.shape(wanted))
            return np.where(outcome.log_weight > -np.inf, picks, -1).astype(np.int32)
    maximised = frozenset(graph.determined_by([*wanted, *complete]))
    request, task = Request(tuple(sorted({*given, *wanted})), complete), MAXIMISE
    if len(maximised) < len(graph.sizes):
        request, task = request._replace(maximised=maximised), 0
    if not compiled.coupled and cost(compiled.plan(graph, request, _effort(compiled, request))) < np.inf:
        solver, outcome = _rows(
            compiled, request, given, rows.states, task | TRACE, device, "Explaining rows"
        )
        return outcome.picks[[solver.places[target] for target in wanted]]

    def best(findings: Findings) -> Mapping[str, Any]:
        return explanations(Conditioned(compiled, Evidence(network, findings)), 1, targets)[0]

    return explain_each(network, rows, best, targets, device)


def few_joint_states(network: Network, targets: Sequence[str]) -> bool:
    return math.prod(network.variables[name].size for name in targets) <= FEW_JOINT_STATES


def score_each(
    network: Network, rows: Rows, answer: Callable[[Findings], np.ndarray], width: int, device: str
) -> Scores:
    """`answer` gives one row's log evidence, and then so many answers."""
    results = _row_by_row(network, rows, answer, np.append(-np.inf, np.full(width, np.nan)), device)
    return Scores(results[0], results[1:])


def explain_each(
    network: Network,
    rows: Rows,
    best: Callable[[Findings], Mapping[str, Any]],
    targets: Sequence[str],
    device: str,
) -> np.ndarray:
    """`best` gives one row's explanation, which may leave targets out."""

    def answer(findings: Findings) -> np.ndarray:
        states = dict(best(findings))
        return np.array(
            [network.variables[name].index(states[name]) if name in states else -1 for name in targets]
        )

    return _row_by_row(network, rows, answer, np.full(len(targets), -1, np.int32), device)


def _programs(compiled: Compiled) -> Programs:
    from ddcompile.inference.row_program import RowProgram

    return functools.partial(
        RowProgram, compiled.core, compiled.draws, cache=compiled.cache, order=compiled.order
    )


def _pattern(
    compiled: Compiled, rows: Rows, targets: Sequence[str]
) -> tuple[tuple[int, ...], tuple[int, ...], frozenset[int]]:
    """The columns' variables, the targets', and those that every row gives."""
    network, states = compiled.network, rows.states
    given, wanted = (tuple(map(network.position, names)) for names in (rows.columns, targets))
    whole = states[:, :64].min(axis=1, initial=0) >= 0
    complete = frozenset(
        given[column] for column in np.flatnonzero(whole) if states[column].min(initial=0) >= 0
    )
    for variable in sorted(compiled.always_observed - complete):
        row = int(rows.numbered[states[given.index(variable)].argmin()]) if variable in given else None
        raise DataError(
            "this circuit was compiled with observed=[...], so it needs a state here",
            row,
            network.names[variable],
        )
    return given, wanted, complete


def _effort(compiled: Compiled, request: Request) -> float:
    """The circuit's own order serves, unless other loops are cut or some variables must go last."""
    return float(request.observed != compiled.always_observed or bool(request.maximised))


def _rows(
    compiled: Compiled,
    request: Request,
    given: tuple[int, ...],
    states: np.ndarray,
    task: int,
    device: str,
    title: str,
) -> tuple[Solver, Outcome]:
    solver = compiled.solver_for(compiled.lowered.graph, request, _effort(compiled, request))
    with progress(title, states.shape[1]) as advance:
        outcome = solver.rows(_spread(solver, given, states), task=task, advance=advance, device=device)
    compiled.cache.trim()
    return solver, outcome


def _spread(solver: Solver, given: tuple[int, ...], states: np.ndarray) -> np.ndarray:
    """A line of states per indicator."""
    if given == solver.request.indicators:
        return states
    spread = np.full((len(solver.request.indicators), states.shape[1]), -1, np.int32)
    spread[[solver.places[variable] for variable in given]] = states
    return spread


def _row_by_row(
    network: Network,
    rows: Rows,
    answer: Callable[[Findings], np.ndarray],
    impossible: np.ndarray,
    device: str,
) -> np.ndarray:
    """For questions whose circuit depends on the evidence: one posterior per distinct row."""
    check_device(device)
    if device != "cpu":
        raise Error(
            f"this question needs a circuit for each distinct row, which device={device!r} cannot run: use the CPU, "
            "or a model whose parameters are not tied, constrained or in formulas, such as fit.model"
        )
    require_inputs(network, rows.columns, rows.states, rows.numbered)
    distinct, groups = rows.distinct()
    results = np.repeat(impossible[:, None], distinct.size, axis=1)
    with progress("Solving distinct rows", distinct.size) as advance:
        for group, number in enumerate(distinct.numbered.tolist()):
            try:
                results[:, group] = answer(distinct.findings(network, group))
            except ImpossibleEvidenceError:
                pass
            except EvidenceError as error:
                raise DataError(str(error), number) from None
            advance(1)
    return results[:, groups]
