"""Batches on a linear Gaussian network, which need no discrete circuit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ddcompile.inference.batch import score_each
from ddcompile.inference.row_groups import LINES, RowGroups
from ddcompile.inference.rows import Rows, Scores
from ddcompile.model.network import Network
from ddcompile.progress import progress

# In operations on one array, by which the costs of the two ways to answer an all-real network are compared.
ROW_WORK = 1500  # conditioning one row by sparse QR
ROW_WORK_PER_VARIABLE = 40
LINES_PER_CALL = 1000  # whose arithmetic costs as much as calling NumPy does
MOST_EDGES = 20_000  # beyond which even the plan for arc reversal is slower than that


def score_reals(
    network: Network,
    rows: Rows,
    targets: Sequence[str],
    memory: float,
    answer: Callable[[dict[str, Any]], np.ndarray],
    device: str,
) -> Scores:
    """For a linear Gaussian network. `answer` takes one row, and serves where the network is dense or the rows few."""
    if device != "cpu" or sum(len(normal.linear) for normal in network.normals.values()) > MOST_EDGES:
        return score_each(network, rows, answer, 2 * len(targets), device)
    groups = RowGroups(network, None, rows, targets, memory)
    step = groups.rows_per_block(LINES)
    calls = math.ceil(rows.size / step) + rows.size / LINES_PER_CALL
    work = sum(group.integral.work for group in groups.evidence) * (3 if targets else 1)
    if calls * work > rows.size * (ROW_WORK + ROW_WORK_PER_VARIABLE * len(network.names)):
        return score_each(network, rows, answer, 2 * len(targets), device)
    log_evidence, answers = np.zeros(rows.size), np.zeros((len(targets), 2, rows.size))
    with progress("Scoring rows", rows.size) as advance:
        for start in range(0, rows.size, step):
            block = rows.take(span := slice(start, start + step))
            for group in groups.evidence:
                log_evidence[span] += groups.log_likelihood(group, block)[0, 0]
            moments = groups.moments(block)
            for lines, name in zip(answers, targets, strict=True):
                if name in moments:
                    lines[0, span] = moments[name][0, 0, 0]
                    lines[1, span] = np.sqrt(moments[name][0, 0, 1])
                else:
                    lines[0, span] = block.values[name]
            advance(block.size)
    if (impossible := log_evidence == -np.inf).any():
        rows.take(np.flatnonzero(impossible)).check_overflow()
    answers[..., impossible] = np.nan
    return Scores(log_evidence, answers.reshape(-1, rows.size))
