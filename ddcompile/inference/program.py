"""The program for one query under one evidence, and the passes that run it."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.compiler.factors import FactorGraph, Scope, union
from ddcompile.compiler.request import Request
from ddcompile.compiler.slicing import SlicedRunner
from ddcompile.compiler.solver import Solver, cost
from ddcompile.engine.program import DERIVATIVES, DOWNWARD, LOG_RESULTS, MAXIMISE, TRACE, UPWARD
from ddcompile.engine.runner import Runner
from ddcompile.lowering.graph import Lowered
from ddcompile.model.evidence import Evidence

if TYPE_CHECKING:
    from ddcompile.inference.compiled import Compiled

# A plan for one pattern of evidence may be used only once, so it gets a short search and no pruning.
BRIEF_SEARCH = 0.3
BLOCK = 2**22  # marginals held at a time
LEAST_POSITIVE = 1e-300  # stands for a probability that is positive, but too small for a float


class QueryProgram:
    """A factor graph, the evidence on it, and a solver for some of its outputs.

    As `Compiled.program` gives it, its one output is the weight of the evidence, and `reporting` plans for others.
    Weights leave out the scale of the evidence's likelihoods.
    """

    __slots__ = ("_solver", "compiled", "evidence", "lowered")

    def __init__(
        self, compiled: Compiled, lowered: Lowered, evidence: Evidence, solver: Solver | None = None
    ) -> None:
        self.compiled = compiled
        self.lowered = lowered
        self.evidence = evidence
        self._solver = solver

    @property
    def plain(self) -> bool:
        """Whether its factor graph is the one that serves all evidence."""
        return self.lowered is self.compiled.lowered

    @property
    def resident(self) -> bool:
        """Whether the circuit's resident solver is for its factor graph, and has an indicator for every variable."""
        return self.compiled.complete and self.lowered is self.compiled.lowered

    @property
    def solver(self) -> Solver:
        return self._solver or self.reporting().solver

    def request(self, indicators: Iterable[int] = (), **outputs: Any) -> Request:
        """A request for these outputs that suits this evidence: observed variables cut loops, and barren ones go.

        In a partial circuit it is for these very states, which are then propagated.
        """
        evidence = self.evidence
        known = evidence.known
        everyone = {*known, *evidence.likelihoods, *indicators, *outputs.get("marginals", ())}
        if self.compiled.partial:
            outputs.setdefault("given", tuple(evidence.known_states.items()))
        return Request(tuple(sorted(everyone)), frozenset(known), **{"indexing": "strided", **outputs})

    def reporting(
        self, indicators: Iterable[int] = (), graph: FactorGraph | None = None, **outputs: Any
    ) -> QueryProgram:
        """Planned for that `request`. A `graph` is the program's own with more added."""
        request = self.request(indicators, **outputs)
        return self.by(self.compiled.solver_for(graph or self.lowered.graph, request, BRIEF_SEARCH))

    def reporting_only(self, variables: Scope) -> QueryProgram:
        """For marginals that will be read and no more: no row of it gives these variables other evidence."""
        unobserved = frozenset(variables).difference(self.evidence.known, self.evidence.likelihoods)
        return self.reporting(marginals=variables, unobserved=unobserved)

    def covering(self, *scopes: Iterable[int]) -> QueryProgram:
        """With these marginals among others: by the resident solver, if that has them and takes the evidence."""
        resident, evidence = self.compiled.resident, self.evidence
        if self.resident:
            return self.by(resident)
        variables = union(*scopes)
        needed = {*variables, *evidence.known, *evidence.likelihoods}
        if self.plain and resident.request.indicators and resident.places.keys() >= needed:
            return self.by(resident)
        return self.reporting(marginals=variables)

    def cost(self, indicators: Iterable[int] = (), graph: FactorGraph | None = None, **outputs: Any) -> float:
        """The multiply-adds of `reporting` the same, or inf if that would be refused."""
        request = self.request(indicators, **outputs)
        return cost(self.compiled.plan(graph or self.lowered.graph, request, BRIEF_SEARCH))

    def reusable(self, **outputs: Any) -> QueryProgram:
        """With an indicator for every variable, and one plan for all evidence where the factor graph allows that."""
        return self.by(self.compiled.solver_for(*self.for_reuse(**outputs)))

    def for_reuse(self, **outputs: Any) -> tuple[FactorGraph, Request, float]:
        """What `reusable` asks of `Compiled.plan`."""
        compiled = self.compiled
        if not self.plain:
            return self.lowered.graph, self.request(compiled.everything, given=(), **outputs), BRIEF_SEARCH
        return self.lowered.graph, Request(compiled.everything, compiled.always_observed, **outputs), 0.0

    def by(self, solver: Solver) -> QueryProgram:
        return QueryProgram(self.compiled, self.lowered, self.evidence, solver)

    @property
    def states(self) -> np.ndarray:
        """The evidence on each of the solver's indicators."""
        indicators = self.solver.request.indicators
        return (
            self.evidence.states if indicators is self.compiled.everything else self.evidence.of(indicators)
        )

    def weights(self, tables: np.ndarray | None = None) -> np.ndarray:
        return self.solver.weights(self.evidence.likelihoods, tables)

    def _run(self, task: int, tables: np.ndarray | None = None) -> tuple[float, np.ndarray, np.ndarray]:
        program = self if self._solver else self.reporting()
        solver, states = program.solver, program.states
        log_weight, results, picks = solver.runner(states).row(states, program.weights(tables), task)
        self.ran(solver)
        return log_weight, results[1:, 0], picks[:, 0]

    def ran(self, solver: Solver) -> None:
        """Have the cache count the workspaces that a run has left, if they are large."""
        cache = self.compiled.cache
        if solver.plan.memory > cache.capacity / 64:
            cache.trim()

    def log_weight(self) -> float:
        return self._run(UPWARD)[0]

    def flat_marginals(self, keep_support: bool = False) -> np.ndarray:
        """The posterior of each reported entry, end to end. With `keep_support`, no entry underflows to 0."""
        marginals = self._run(DOWNWARD)[1]
        if keep_support:
            states = self.states
            _restore_support(self.solver.runner(states), states, self.weights(), marginals[:, None])
        return marginals

    def marginals(self) -> list[np.ndarray]:
        """The flat posterior of each reported variable, factor and scope."""
        return self.solver.split(self.flat_marginals())

    def log_marginals(self) -> list[np.ndarray]:
        return self.solver.split(self._run(DOWNWARD | LOG_RESULTS)[1])

    def derivatives(self, tables: np.ndarray) -> tuple[float, np.ndarray]:
        """With these entries in its input tables: ln of the weight, and its derivative by each watched entry."""
        return self._run(DOWNWARD | DERIVATIVES, tables[:, None])[:2]

    def best(self, all_maximised: bool) -> tuple[float, np.ndarray]:
        """The greatest weight's logarithm, and each indicator's state there."""
        log_weight, _, picks = self._run(TRACE | MAXIMISE * all_maximised)
        return log_weight, picks

    def sample(self, count: int, key: int) -> np.ndarray:
        """Independent draws of the indicators' states, with axes (indicator, draw)."""
        states = self.states
        picks = self.solver.runner(states).sample(states, self.weights(), count, key)
        self.ran(self.solver)
        return picks


def clamped(
    solver: Solver,
    states: np.ndarray,
    weights: np.ndarray,
    scopes: Sequence[Scope],
    keep_support: bool = False,
) -> Iterator[tuple[int, slice, np.ndarray, np.ndarray]]:
    """Run a row for each joint state of each scope, in blocks that fill the lanes.

    Yields a scope's number, some of its flat joint states, their log weights, and the marginals given each of them with
    axes (reported entry, joint state). A joint state that is impossible, or that `states` contradicts, has zeros.
    """
    graph = solver.graph
    firsts = [0, *itertools.accumulate(map(graph.entries, scopes))]
    step = max(BLOCK // max(int(solver.bounds[-1]), len(states), 1), 1)
    for start in range(0, firsts[-1], step):
        stop = min(start + step, firsts[-1])
        block = states.repeat(stop - start, axis=1)
        runs, contradicted = [], []
        for number in range(bisect.bisect(firsts, start) - 1, bisect.bisect_left(firsts, stop)):
            low = max(firsts[number], start)
            high = min(firsts[number + 1], stop)
            joint = slice(low - firsts[number], high - firsts[number])
            columns = slice(low - start, high - start)
            fixed = np.unravel_index(np.arange(joint.start, joint.stop), (1, *graph.shape(scopes[number])))
            for variable, line in zip(scopes[number], fixed[1:], strict=True):
                place = solver.places[variable]
                block[place, columns] = line
                if states[place, 0] >= 0:
                    contradicted.append(columns.start + np.flatnonzero(line != states[place, 0]))
            runs.append((number, joint, columns))
        # Marginals that are read once are worth instantiating the plan for, but keeping the support runs it twice.
        runner = solver.general if keep_support or len(scopes) > 1 else solver
        log_weights, marginals, _ = runner.rows(block, weights, DOWNWARD)
        for some in contradicted:
            log_weights[some] = -math.inf
        impossible = (log_weights == -math.inf).nonzero()[0]
        if keep_support:
            marginals[:, impossible] = 0
            _restore_support(solver.general, block, weights, marginals)
        if len(impossible):
            marginals[:, impossible] = 0
        for number, joint, columns in runs:
            yield number, joint, log_weights[columns], marginals[:, columns]


def _restore_support(
    runner: Runner | SlicedRunner, states: np.ndarray, weights: np.ndarray, marginals: np.ndarray
) -> None:
    """Raise each marginal (axes: entry, row) that underflowed to LEAST_POSITIVE.

    An entry is possible if its max-marginal is, and that cannot underflow in logarithms.
    """
    written = runner.program.reads[:, 2] - 1 if isinstance(runner, Runner) else np.arange(len(marginals))
    plain = isinstance(runner, Runner) and not runner.tasks(DOWNWARD, weights)[0]
    if not plain and not marginals[written].all():
        best = runner.rows(states, weights, DOWNWARD | MAXIMISE | LOG_RESULTS).marginals[written]
        marginals[written] = np.where(best > -math.inf, np.maximum(marginals[written], LEAST_POSITIVE), 0)
