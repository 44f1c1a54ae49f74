"""Batches on networks with measurements or draws: a `RowProgram`'s posteriors, averaged over the draws."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ddcompile.inference.predictive import mixture_moments, row_moments
from ddcompile.inference.row_groups import UnlikeRows
from ddcompile.inference.row_program import BlockPosterior, RowProgram
from ddcompile.inference.rows import Rows, Scores, answer_count
from ddcompile.lowering.draws import Draws, Values, support_varies
from ddcompile.model.network import Network
from ddcompile.model.statements import Row, Table
from ddcompile.progress import progress

ENOUGH_DRAWS = 100  # effective ones, with which a mean is good to a tenth of a standard deviation

Programs = Callable[[Rows, Sequence[tuple[str, ...]]], RowProgram]


def enough(draws: Draws, posterior: np.ndarray) -> np.ndarray:
    """Whether Kish's effective sample size is enough, given the draws' importance weights on the first axis."""
    effective = 1 / np.einsum("i...,i...->...", posterior, posterior)
    return ((effective >= ENOUGH_DRAWS) | (len(draws) == 1)) & draws.converged


def score_rows(programs: Programs, rows: Rows, targets: Sequence[str], device: str, distinct: bool) -> Scores:
    """`distinct` says that a row costs enough for equal ones to be worth finding."""
    if distinct:
        examples, groups = rows.distinct()
        log_evidence, answers, exact, converged = score_rows(programs, examples, targets, device, False)
        return Scores(
            log_evidence[groups], answers[:, groups], exact, None if converged is None else converged[groups]
        )
    try:
        program = programs(rows, [(name,) for name in targets])
    except UnlikeRows as unlike:
        return Scores.joined(
            [
                (lines, score_rows(programs, rows.take(lines), targets, device, False))
                for lines in unlike.halves
            ]
        )
    draws, network = program.draws, program.network
    log_evidence = np.empty(rows.size)
    answers = np.empty((sum(answer_count(network, name) for name in targets), rows.size))
    converged = np.full(rows.size, not draws or draws.converged)
    with progress("Scoring rows", rows.size) as advance:
        for block in program.blocks(device):
            log_evidence[block.span] = block.log_evidence
            if targets:
                pairs = zip(targets, block.joints, strict=True)
                mixed = program.groups.moments(block.rows)
                answers[:, block.span] = np.concatenate(
                    [_answers(program, block, *pair, mixed) for pair in pairs]
                )
            if draws and not program.apart:
                converged[block.span] = enough(draws, block.draws)
            advance(block.rows.size)
    impossible = log_evidence == -np.inf
    answers[:, impossible] = np.nan
    if impossible.any():
        rows.take(np.flatnonzero(impossible)).check_overflow()
        converged[impossible] = not (draws and len(draws) > 1 and support_varies(network))
    if not network.measured:
        np.minimum(log_evidence, 0, out=log_evidence)
    return Scores(log_evidence, answers, not draws, converged if draws else None)


def _answers(
    program: RowProgram, block: BlockPosterior, name: str, joint: np.ndarray, mixed: Mapping[str, np.ndarray]
) -> np.ndarray:
    """One target's lines of `Scores.answers`. `mixed` has the components of those in groups."""
    network, rows = program.network, block.rows
    share = 1 / len(joint) if program.apart else 1
    table = network.conditionals.get(name)
    if not network.variables[name].measured:
        found = joint.sum(axis=0) * share
    else:
        observed = rows.values.get(name, np.full(rows.size, np.nan))
        found = np.stack([observed, 0 * np.abs(observed)])
        if isinstance(table, Table) and (unknown := np.isnan(observed)).any():

            def moments(row: Row, draws: Values, values: Mapping[str, np.ndarray]) -> np.ndarray:
                return np.stack(np.broadcast_arrays(*row_moments(network, row, draws, values)), axis=-1)

            terms = (
                mixed[name]
                if name in mixed
                else program.tables.tabulated(table, rows, table.parents, moments, np.zeros(2))
            )
            weights = joint.reshape(len(joint), -1, rows.size) * share
            means, variances = np.broadcast_arrays(terms[:, :, 0], terms[:, :, 1], weights)[:2]
            flat = (array.reshape(-1, rows.size) for array in (weights, means, variances))
            found = np.where(unknown, mixture_moments(*flat), found)
    return np.where(rows.answerable(network, name), found, np.nan)


def explain_rows(
    programs: Programs, network: Network, rows: Rows, targets: Sequence[str], device: str
) -> np.ndarray:
    """The discrete targets' most probable joint states, with axes (target, row), and -1 where there is none."""
    rows, kinds = rows.distinct()
    picks = np.full((len(targets), rows.size), -1, np.int32)
    answerable = np.array([rows.answerable(network, name) for name in targets])
    patterns, groups = np.unique(answerable, axis=1, return_inverse=True)
    for group, pattern in enumerate(patterns.T):
        lines, places = np.flatnonzero(groups.ravel() == group), np.flatnonzero(pattern)
        if not len(places):
            continue
        names = tuple(targets[place] for place in places.tolist())
        try:
            program = programs(rows.take(lines), [names])
        except UnlikeRows as unlike:
            for half in map(lines.take, unlike.halves):
                picks[places[:, None], half] = explain_rows(programs, network, rows.take(half), names, device)
            continue
        for block in program.blocks(device):
            joint = block.joints[0].sum(axis=0)
            best = np.unravel_index(joint.reshape(-1, block.rows.size).argmax(axis=0), joint.shape[:-1])
            picks[places[:, None], lines[block.span]] = np.where(block.log_evidence > -np.inf, best, -1)
    return picks[:, kinds]
