"""The program for rows that bring tables of their own, or that are each answered at many draws.

A CPT with measurements in its family differs from row to row, so it is an input table of the program. Its formulas are
evaluated for a block of rows, and each row's table is divided by its largest entry. A row with an entry that would
still underflow runs in logarithms. A group of hidden normal variables is one more such table.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.compiler.factors import FactorGraph, Scope, TableFactor
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver
from ddcompile.engine.lanes import WIDTH
from ddcompile.engine.program import DOWNWARD, LOG_RESULTS
from ddcompile.inference.compiled import lower_for_all_evidence
from ddcompile.inference.normaliser import log_partition_of
from ddcompile.inference.refusals import blaming_declared
from ddcompile.inference.row_groups import RowGroups
from ddcompile.inference.row_tables import RowTables
from ddcompile.inference.rows import Rows
from ddcompile.lowering.draws import Draws
from ddcompile.lowering.graph import Lowered
from ddcompile.lowering.structure import reading_measurements
from ddcompile.model.cases import require_inputs
from ddcompile.model.dependences import parameters_used
from ddcompile.model.edits import pruned
from ddcompile.model.network import Network
from ddcompile.model.rows import log_row
from ddcompile.model.statements import Table
from ddcompile.numerics import LEAST_LOG, logarithm

BLOCK = 2**18  # numbers for a block of rows, which then stay in the processor's cache
BYTES_PER_ENTRY = 48  # of a plan at one draw, with the tables' temporaries and the downward pass
MOST_BYTES = 2**29  # for all the draws, however large the budget
MOST_WORK = 1e9  # multiply-adds for one case at all the draws, which take about a second
FEWEST_DRAWS = 200  # that an average is taken over, however large the network


class BlockPosterior(NamedTuple):
    """For a block of `rows`: each scope's posterior, with axes (draw, *scope, row).

    That first axis has length one where the draws are summed out. `draws` has axes (draw, row). It holds their
    posterior or, if they are kept apart, ln P(row | draw); each scope's posterior is then given the draw too.
    """

    span: slice
    rows: Rows
    log_evidence: np.ndarray
    draws: np.ndarray
    joints: list[np.ndarray]


class RowProgram:
    """For a network without noisy-ORs whose definitions read no measurements. Only `draws` may couple its CPTs.

    Each of `scopes` is reported. A measured variable stands for its own CPT's free parents, and for the draw if that
    CPT has parameters. With `apart`, a row does not reweight the draws, and is answered at each one.
    """

    def __init__(
        self,
        network: Network,
        draws: Draws | None,
        rows: Rows,
        scopes: Sequence[tuple[str, ...]],
        cache: Cache,
        order: tuple[str, ...] = (),
        apart: bool = False,
    ) -> None:
        if network.requirements:
            require_inputs(network, rows.columns, rows.states, rows.numbered)
        observed = [name for name, states in zip(rows.columns, rows.states, strict=True) if states.max() >= 0]
        self.rows = rows = rows.only(set(observed))
        self.draws = draws
        self.apart = apart
        self.complete = frozenset(
            name for name, states in zip(observed, rows.states, strict=True) if states.min() >= 0
        )
        relevant = network.relevant([*observed, *rows.likelihoods, *(name for s in scopes for name in s)])
        self.network = network = pruned(network, relevant)
        self.tables = RowTables(network, draws, self.complete)
        self.groups = groups = RowGroups(network, draws, rows, [names[0] for names in scopes], cache.memory)
        key = "rows", frozenset(relevant), self.complete, groups.seen if groups.joined else None
        with blaming_declared(network):
            self.lowered, graph = cache.get(key, lambda: self._lowered(cache), lambda made: made[1].reserved)
        self.inputs = [
            table
            for table in reading_measurements(network)
            if (table.child in rows.values or not network.variables[table.child].measured)
            and (table.child in groups.carriers or table.child not in groups.absorbed)
        ]
        self.discrete = [place for place, name in enumerate(rows.columns) if name not in rows.values]
        numbers = self.lowered.numbers
        request = Request(
            self.lowered.scope([*(rows.columns[place] for place in self.discrete), *rows.likelihoods]),
            frozenset(self.lowered.scope(self.complete - rows.values.keys())),
            inputs=tuple(self.lowered.tables[table.child] for table in self.inputs),
            scopes=(*[(self.lowered.draw,)] * bool(draws), *map(self._reported, scopes)),
            indexing="strided" if draws else "best",
        )
        self.likelihoods = {numbers[name]: likelihood for name, likelihood in rows.likelihoods.items()}
        with blaming_declared(network):
            self.solver = cache.get(
                (graph, request), lambda: Solver(graph, request, order, last_resort=not draws)
            )
        self.log_partition = (
            cache.get("ln Z", lambda: log_partition_of(graph)) if network.undirected_scopes else 0.0
        )

    def _scope(self, lowered: Lowered, table: Table, reported: bool = False) -> Scope:
        groups, child = self.groups, table.child
        if group := (groups.asked if reported else groups.carriers).get(child):
            uncertain, free = groups.uncertain(group), groups.free(group)
        elif child in groups.absorbed:
            uncertain, free = False, ()
        else:
            uncertain = bool(parameters_used(self.network, table))
            free = self.tables.free(table)
        return (*[lowered.draw] * uncertain, *lowered.scope((*free, child)))

    def _lowered(self, cache: Cache) -> tuple[Lowered, FactorGraph]:
        """An input is uniform, so that it adds nothing to a row that lacks it."""
        lowered = lower_for_all_evidence(self.network, self.draws, cache)
        graph = lowered.graph.builder()
        scopes = {table.child: self._scope(lowered, table) for table in reading_measurements(self.network)}
        scopes |= {name: lowered.scope([name]) for name in self.network.inputs}
        for name, scope in scopes.items():
            graph.reserve(scope, f"the table of {name}")
            uniform = np.full(graph.shape(scope), 1 / graph.sizes[scope[-1]])
            graph.factors[lowered.tables[name]] = TableFactor(scope, uniform, scope[-1], source=name)
        return lowered, graph.build()

    def _reported(self, names: tuple[str, ...]) -> Scope:
        scope = self.lowered.scope(names)
        table = self.network.conditionals.get(names[0])
        if isinstance(table, Table) and self.network.variables[table.child].measured:
            scope = self._scope(self.lowered, table, reported=True)
        return (self.lowered.draw, *scope) if self.apart and self.lowered.draw not in scope else scope

    def blocks(self, device: str = "cpu") -> Iterator[BlockPosterior]:
        solver = self.solver
        width = solver.selection.weights * bool(self.inputs or self.likelihoods) + int(solver.bounds[-1]) + 1
        step = WIDTH * max(BLOCK * (1 if device == "cpu" else 32) // width // WIDTH, 1)
        step = self.groups.rows_per_block(step)
        for start in range(0, self.rows.size, step):
            rows = self.rows.take(span := slice(start, start + step))
            log_evidence, results = self._run(rows, device)
            joints = [
                joint.reshape(*[1] * (self.lowered.draw not in scope), *solver.graph.shape(scope), rows.size)
                for scope, joint in zip(solver.request.scopes, solver.split(results), strict=True)
            ]
            draws = joints.pop(0) if self.draws else np.ones((1, rows.size))
            yield BlockPosterior(span, rows, log_evidence, draws, joints)

    def _run(self, rows: Rows, device: str) -> tuple[np.ndarray, np.ndarray]:
        solver = self.solver
        states = np.full((len(solver.request.indicators), rows.size), -1, np.int32)
        states[: len(self.discrete)] = rows.states[self.discrete]
        logs, log_scale = self._log_tables(rows)
        weights = solver.weights(self.likelihoods, np.exp(logs) if len(logs) else None)
        # Instantiating a plan for one row lays out an index for every draw, which costs more than the lanes do.
        runner = solver.whole if self.draws and solver.whole.lanes(rows.size) > 1 else solver
        log_weight, results, _ = runner.rows(states, weights, DOWNWARD, device=device)
        underflowed = np.zeros(rows.size, bool)
        if logs.min(initial=0) < LEAST_LOG:
            underflowed |= ((logs < LEAST_LOG) & (logs > -np.inf)).any(axis=0)
        if self.draws and self.apart:
            underflowed |= results[: len(self.draws)].min(axis=0) < math.exp(LEAST_LOG / 2)
            self._take_apart(log_weight + log_scale, results, False)
        if underflowed.any():
            log_weights = logarithm(weights.compress(underflowed, axis=1) if len(logs) else weights)
            log_weights[len(weights) - len(logs) :] = logs[:, underflowed] if len(logs) else 0
            task = DOWNWARD | LOG_RESULTS * self.apart
            log_weight[underflowed], again, _ = solver.whole.log_rows(
                states.compress(underflowed, 1), log_weights, task, device
            )
            if self.apart:
                self._take_apart((log_weight + log_scale)[underflowed], again, True)
            results[:, underflowed] = again
        return log_weight + log_scale, results

    def _take_apart(self, log_evidence: np.ndarray, results: np.ndarray, logarithms: bool) -> None:
        """Turn posteriors that include the draw, or their logarithms, into answers given the draw."""
        draws, *joints = self.solver.split(results)
        with np.errstate(all="ignore"):
            for joint in joints:
                joint = joint.reshape(len(draws), -1, len(log_evidence))
                joint[:] = np.exp(joint - draws[:, None]) if logarithms else joint / draws[:, None]
            logs = (draws if logarithms else np.log(draws)) + (log_evidence + math.log(len(draws)))
        np.fmax(logs, -np.inf, out=draws)

    def _log_tables(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The input tables end to end, with axes (entry, row), and ln of all that each row's weight then lacks."""
        network = self.network
        log_scale = np.full(rows.size, -self.log_partition)
        for name in network.inputs:
            log_scale += math.log(network.variables[name].size) * (rows.column(name) >= 0)
        tables = []
        for table in self.inputs:
            logs = (
                self.groups.log_table(table.child, rows)
                if table.child in self.groups.carriers
                else self.tables.tabulated(
                    table,
                    rows,
                    (*table.parents, table.child),
                    lambda row, draws, values, child=table.child: log_row(network, row, child, draws, values),  # type: ignore[misc]
                    np.full(table.numbers.shape[-1], -math.log(table.numbers.shape[-1])),
                ).reshape(-1, rows.size)
            )
            top = np.nan_to_num(logs.max(axis=0), neginf=0.0)
            logs -= top
            tables.append(logs)
            log_scale += top
        return (
            tables[0] if len(tables) == 1 else np.concatenate([np.empty((0, rows.size)), *tables])
        ), log_scale


def affordable_draws(
    network: Network,
    draws: Draws,
    rows: Rows,
    scopes: Sequence[tuple[str, ...]],
    memory: float,
    fewest: bool = False,
) -> int:
    """How many draws fit the budget at once, judged by the plan for these questions at one of them.

    With `fewest`, it is at least enough for an average, and those are refused later if they do not fit.
    """
    plan = RowProgram(network, draws[:1], rows, scopes, Cache(memory)).solver.plan
    by_memory = min(memory / 2, MOST_BYTES) / (BYTES_PER_ENTRY * plan.entries.sum())
    return max(int(min(by_memory, MOST_WORK / max(plan.work, 1))), FEWEST_DRAWS if fewest else 1)
