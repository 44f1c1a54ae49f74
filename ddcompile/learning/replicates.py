"""A replicate data set: new cases from one draw of the parameters, with the inputs and the holes of some old ones."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.errors import DataError, TooLargeError
from ddcompile.inference.compiled import Compiled
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.forward import Columns, draw_forward, present
from ddcompile.inference.rows import Rows
from ddcompile.inference.sample import sample_states
from ddcompile.lowering.draws import Draws
from ddcompile.lowering.noisy_or import chain_noisy_ors
from ddcompile.model.cases import Cases, require_inputs
from ddcompile.model.edits import pruned, with_test
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters

BYTES_PER_CELL = 32  # with the temporaries
ROUND = 2**14  # cases tried at least in each round of rejection
MOST_TRIES = 2**25  # beyond a hundred for each case: a few seconds' work


def _check_size(cases: Cases, lengths: np.ndarray | int, width: int, memory: float) -> None:
    if (fractional := cases.counts % 1 != 0).any():
        message = "this row has a fractional weight, and a replicate has whole cases"
        raise DataError(message, int(cases.rows[fractional].min()), file=cases.file)
    total = float(cases.counts.sum(dtype=float))
    if (needed := BYTES_PER_CELL * float((1.0 * cases.counts * lengths).sum()) * width) > memory:
        raise TooLargeError(
            f"{total:,.0f} cases are too many to simulate", needed, memory, advice="Simulate in parts."
        )


def one_by_one(cases: Cases, width: int, memory: float) -> Rows:
    """A row for each case, in the table's order if each of its rows was one case."""
    _check_size(cases, 1, width, memory)
    groups = np.repeat(np.arange(len(cases.counts)), cases.counts.astype(np.int64))
    if cases.members is not None and np.array_equal(np.sort(cases.members), groups):
        groups = cases.members.astype(np.intp)
    return Rows(cases.columns, cases.evidence_states, cases.values, cases.rows).take(groups)


def replicate(space: ParameterSpace, draw: Draws, like: Rows, random: np.random.Generator) -> Rows:
    """Cases that fail the test for selection are drawn again."""
    network, test = space.declared, None
    require_inputs(network, like.columns, like.states, like.numbered)
    if space.selection is not None:
        network, test = with_test(network, space.selection, "the test for selection")
    network = chain_noisy_ors(pruned(network, network.relevant([*like.columns, *filter(None, [test])])))
    joined = _joined(network, space.memory)
    inputs = {
        name: like.values.get(name, like.column(name)) for name in like.columns if name in network.inputs
    }
    found: Columns = {name: like.values.get(name, like.column(name)).copy() for name in like.columns}
    wanted, tried = np.arange(like.size), 0
    while len(wanted):
        if tried > MOST_TRIES + 100 * like.size:
            raise TooLargeError("too few cases pass the test for selection to simulate them")
        lines = np.repeat(wanted, max(ROUND // len(wanted), 1) if tried else 1)
        known = {name: column[lines] for name, column in inputs.items()}
        if joined:
            known |= zip(
                joined.compiled.network.names, sample_states(joined, len(lines), random), strict=True
            )
        drawn = draw_forward(network, known, len(lines), draw.values, random)
        passed = np.ones(len(lines), bool)
        if test:
            outcomes = drawn.get(test, np.full(len(lines), -1))
            if (outcomes < 0).any():
                message = "this row lacks an input that the test for selection depends on"
                raise DataError(message, int(like.numbered[lines[outcomes < 0]].min()))
            passed = outcomes == 1
        for name, column in found.items():
            chosen = passed & present(column[lines])
            if chosen.any():
                column[lines[chosen]] = drawn[name][chosen]
        wanted = np.setdiff1d(wanted, lines[passed])
        tried += len(lines)
    states = [like.column(name) if name in like.values else found[name] for name in like.columns]
    values = {name: found[name] for name in like.values}
    return Rows(like.columns, np.array(states, np.int32).reshape(like.states.shape), values)


def replicate_steps(
    space: ParameterSpace, draw: Draws, like: Cases, outcomes: Collection[str], random: np.random.Generator
) -> tuple[Rows, dict[str, Any]]:
    """The rows of a long table, and its columns of cases and steps. Inputs alone gain the `outcomes`, or all variables.

    A case that counts several times becomes so many, and the cases are then numbered afresh.
    """
    from ddcompile.sequences.chain import Chain
    from ddcompile.sequences.sampling import draw_steps
    from ddcompile.tables.long import rows_of

    network, steps, table = space.declared, like.steps, rows_of(like)
    assert steps is not None
    lines = np.flatnonzero(steps.places >= 0)
    owners = steps.owners[steps.places[lines]]
    _check_size(like, steps.lengths, len(network.variables), space.memory)
    counts = like.counts.astype(np.int64)
    repeats = counts[owners]
    lines = lines.repeat(repeats)
    copies = np.arange(len(lines)) - (repeats.cumsum() - repeats).repeat(repeats)
    numbers = (counts.cumsum() - counts)[owners].repeat(repeats) + copies
    keys = {key.name: key.cells[lines] for key in (table.case, table.step) if key}
    if (counts > 1).any():
        keys[table.case.name if table.case else "case"] = numbers + 1

    template = Chain(network, like, space.memory).template  # It refuses a row that lacks an input.
    inputs = [name for name in table.columns if name in template.inputs]
    shown = [name for name in table.columns if name not in inputs]
    wanted = shown or [name for name in outcomes or template.flat.names if name not in template.inputs]
    cases = like.take(np.arange(len(counts)).repeat(counts))
    assert cases.steps is not None
    chain = Chain(network, replace(_only(cases, inputs), steps=_only(cases.steps, inputs)), space.memory)
    positions = cases.steps.starts[numbers] + steps.ages[steps.places[lines]]
    old = Rows(table.columns, table.evidence_states, table.values).take(lines)
    found = {name: old.values.get(name, old.column(name)) for name in old.columns}
    for name, column in draw_steps(chain, wanted, draw, random).items():
        column = column[positions if name in template.loop.named else numbers]
        hole = np.nan if name in template.measured else -1
        found[name] = np.where(old.column(name) >= 0, column, hole) if shown else column
    values = {name: column for name, column in found.items() if name in template.measured}
    states = [present(column) - 1 if name in values else column for name, column in found.items()]
    return Rows(tuple(found), np.array(states, np.int32), values), keys  # type: ignore[return-value]


def _only(given: Any, names: Collection[str]) -> Any:
    """Cases or steps without their other columns."""
    rows = Rows(given.columns, given.evidence_states, given.values).only(set(names))
    return replace(given, columns=rows.columns, evidence_states=rows.states, values=rows.values)


def _joined(network: Network, memory: float) -> Conditioned | None:
    """The variables that factors, features and constraints weigh. They need a circuit, and have no parameters."""
    if not (names := network.relevant(())):
        return None
    part = replace(pruned(network, names), parameters=Parameters(), constraints=network.variable_constraints)
    return Conditioned(Compiled(part, memory=memory), Evidence(part))
