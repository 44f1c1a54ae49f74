"""Marginals over many scopes, and from them the expected logarithm of a product of tables: entropy and KL."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ddcompile.compiler.factors import FactorGraph, Scope, TableFactor
from ddcompile.compiler.solver import Solver
from ddcompile.engine.program import DOWNWARD
from ddcompile.engine.runner import Runner
from ddcompile.errors import ModelError
from ddcompile.inference.flat_tables import FlatTables
from ddcompile.inference.joint_marginals import joint_marginals
from ddcompile.inference.program import QueryProgram
from ddcompile.lowering.terms import Term
from ddcompile.numerics import inner

SMALL_PLAN = 2**16  # bytes; up to here, making a runner shows in the time, and keeping one is free
WORTH_POOLING = 100_000  # multiply-adds that repay another plan
ROUNDING = 1e-14  # of a logarithm near one
LARGEST_LOG = 1e11  # nats; two logarithms of this size have a difference that is good to about 1e-5


def difference(first: float, second: float) -> float:
    """The difference of two log weights, which is refused if only rounding would be left of it."""
    if abs(first) > LARGEST_LOG * max(abs(first - second), 1):
        raise ModelError(
            f"log weights of {first:.3g} leave no digits for an entropy or a KL; use smaller weights"
        )
    return first - second


def _follows(values: np.ndarray, logs: np.ndarray) -> bool:
    """Whether entries with equal logarithms, or that scaling might make equal, have equal values."""
    possible = logs > -np.inf
    order = logs[possible].argsort()
    logs, values = logs[possible][order], values[possible][order]
    tied = np.diff(logs) <= ROUNDING * (1 + np.abs(logs).max(initial=0))
    return bool(np.all(np.abs(np.diff(values))[tied] <= ROUNDING))


class TableMarginals:
    """A posterior over many scopes, under any evidence that its solver serves.

    A scope within one of the factors that `watching` watches is read off that factor in one downward pass. The others
    go to `joint_marginals`. A `graph` is the program's own with more variables added.
    """

    def __init__(
        self, watching: QueryProgram, wanted: Iterable[Scope], graph: FactorGraph | None = None
    ) -> None:
        self.solver = watching.solver
        self.graph = graph or watching.lowered.graph
        hosts = [self.graph.factors[number].scope for number in self.solver.request.watched]
        self.layout = FlatTables(self.graph, hosts, wanted)

    @staticmethod
    def of(
        program: QueryProgram, wanted: Iterable[Scope], graph: FactorGraph | None = None
    ) -> TableMarginals:
        """Watching every factor that the model's variables determine."""
        factors = program.lowered.graph.factors
        determined = program.lowered.graph.determined_by(program.compiled.everything)
        hosts = (
            n for n, f in enumerate(factors) if isinstance(f, TableFactor) and determined.issuperset(f.scope)
        )
        return TableMarginals(program.reusable(watched=tuple(hosts)), wanted, graph)

    def read(self, program: QueryProgram, keep_support: bool = False) -> np.ndarray:
        """The marginals in the `layout`, not to be written to. With `keep_support`, no entry underflows to 0."""
        watching = program.by(self.solver)
        if program.evidence.empty:  # A prior is compared again and again.
            key = self.solver.graph, self.solver.request, keep_support
            hosted = program.compiled.cache.get(
                key, lambda: watching.flat_marginals(keep_support), lambda made: made.nbytes
            )
        else:
            hosted = watching.flat_marginals(keep_support)
        if not self.layout.extras:
            return hosted
        return np.concatenate(
            [hosted, *joint_marginals(program, self.layout.extras, self.graph, keep_support)], axis=None
        )


class ExpectedLog:
    """E[sum of `gains` - sum of `losses`], where each is a table of logarithms. For KL(p || q) they are p's and q's.

    An entry whose gain is -inf has probability zero, and 0 ln 0 is 0. A loss of -inf anywhere else makes it infinite.
    `hosted` are more gains, one over the scope of each watched factor, in order.
    """

    def __init__(
        self,
        marginals: TableMarginals,
        gains: Sequence[Term],
        losses: Sequence[Term] = (),
        hosted: Sequence[Term] = (),
    ) -> None:
        self.marginals = marginals
        self.constant = math.fsum(float(gain.values) for gain in gains if not gain.scope)
        plus, minus = marginals.layout.fold(gains), marginals.layout.fold(losses)
        plus[: marginals.layout.bounds[len(hosted)]] += np.concatenate(
            [[], *(gain.values for gain in hosted)], axis=None
        )
        self.forbidden = np.flatnonzero((minus == -np.inf) & (plus > -np.inf))
        self.values = np.subtract(plus, minus, out=np.zeros_like(plus), where=np.isfinite(plus + minus))
        self._solver: Solver | None = None
        self._packed: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        self._reader: tuple[Runner | None, Runner | None] = None, None

    @property
    def size(self) -> float:
        """In bytes, with the reads that it packs."""
        return 5.0 * self.values.nbytes

    def under(self, program: QueryProgram, gains: Sequence[Term] = (), losses: Sequence[Term] = ()) -> float:
        """Its value under a program's evidence, with some more terms whose scopes were wanted."""
        layout = self.marginals.layout
        if not (gains or losses or len(self.forbidden) or layout.extras or program.evidence.empty):
            return self.constant + self._in_one_pass(program.by(self._solver or self._pooling(program)))
        keep_support = len(self.forbidden) > 0 or any(loss.values.min() == -np.inf for loss in losses)
        flat = self.marginals.read(program, keep_support)
        if keep_support and flat[self.forbidden].any():
            return math.inf
        total = self.constant + inner(flat, self.values)
        for sign, terms in ((1, gains), (-1, losses)):
            for scope, logs in terms:
                marginal = layout.marginal(flat, scope)
                total += sign * float(marginal[marginal > 0] @ logs[marginal > 0])
        return total

    def _pooling(self, program: QueryProgram) -> Solver:
        """The solver in which a table's equal entries share a node, wherever they have equal values here too."""
        solver, layout = self.marginals.solver, self.marginals.layout
        graph, request = program.lowered.graph, solver.request
        if (
            program.plain
            and not request.pooled
            and request.indexing == "best"
            and solver.plan.work > WORTH_POOLING
        ):
            factors = ((slot, number, graph.factors[number]) for slot, number in enumerate(request.watched))
            pooled = tuple(
                number
                for slot, number, factor in factors
                if isinstance(factor, TableFactor)
                and _follows(layout.table(self.values, slot), factor.logs())
            )
            solver = program.compiled.solver_for(graph, request._replace(pooled=pooled), 0.0)
        self._solver = solver
        return solver

    def _in_one_pass(self, watching: QueryProgram) -> float:
        """The entries that are read are packed together, so nothing is spent on those pruned or ruled out."""
        states = watching.states
        runner = watching.solver.runner(states)
        if not isinstance(runner, Runner):
            return inner(watching.flat_marginals(), self.values)
        packed = self._packed
        if packed is None or packed[0] is not runner.program.reads:
            reads = runner.program.reads.copy()
            values = np.append(0, self.values.take(reads[:, 2] - 1))
            reads[:, 2] = np.arange(1, len(values))
            self._packed = packed = runner.program.reads, reads, values
        source, reader = self._reader
        if source is not runner or reader is None:
            reader = replace(runner, program=runner.program._replace(reads=packed[1]), outputs=len(packed[1]))
            if watching.solver.plan.memory <= SMALL_PLAN:
                self._reader = runner, reader
        results = reader.row(states, watching.weights(), DOWNWARD)[1]
        watching.ran(watching.solver)
        return inner(results.ravel(), packed[2])
