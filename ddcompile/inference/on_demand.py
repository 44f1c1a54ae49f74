"""Marginals that the resident solver cannot give, in a coupled or a partial circuit, from programs for one evidence."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ddcompile.compiler.factors import Scope
from ddcompile.compiler.logic.choice import FACTOR_WORK, FEW_VARIABLES, estimate, mostly_logical, simplified
from ddcompile.compiler.logic.resident import roots_of
from ddcompile.compiler.solver import cost
from ddcompile.errors import TooLargeError
from ddcompile.inference.compiled import Compiled
from ddcompile.inference.program import QueryProgram
from ddcompile.lowering.query import Query
from ddcompile.model.evidence import Evidence
from ddcompile.progress import progress

# In a plan's multiply-adds.
BUILDING = 20  # how many of its own passes it takes to build a diagram
GROUP_WORK = 5e7  # the passes of one program for several gates, which then takes some hundred megabytes
PARTS = 8  # into which a group that is too wide is split; more find a hopeless variable sooner


def marginals_on_demand(compiled: Compiled, evidence: Evidence) -> CoupledMarginals | PartialMarginals:
    """It has the evidence's `log_weight`, and gives the marginals `of` any variables."""
    return (CoupledMarginals if compiled.coupled else PartialMarginals)(compiled.program(Query(), evidence))


class CoupledMarginals:
    """The parameters are summed out afresh for each set of variables, since that decides what is pruned."""

    def __init__(self, program: QueryProgram) -> None:
        self._compiled = program.compiled
        self._evidence = program.evidence
        self.log_weight = program.log_weight()

    def of(self, variables: Sequence[int]) -> list[np.ndarray]:
        """Together if that fits, or else in groups."""
        evidence = self._evidence
        unknown = tuple(variable for variable in variables if evidence.states[variable, 0] < 0)
        try:
            found = dict(zip(unknown, self._reporting(unknown).marginals(), strict=True))
        except TooLargeError:
            if len(unknown) < 2:
                raise
            groups = _coupled_groups(self._compiled.program(Query(), evidence), unknown)
            found = _in_groups(self._reporting, groups)
        return [found[v] if v in found else evidence.indicator(v) for v in variables]

    def _reporting(self, variables: Scope) -> QueryProgram:
        query = Query(tuple((variable,) for variable in variables))
        return self._compiled.program(query, self._evidence).reporting_only(variables)


class PartialMarginals:
    """The resident solver serves where it can, and other gates are compiled with the evidence propagated."""

    def __init__(self, program: QueryProgram) -> None:
        compiled, evidence = program.compiled, program.evidence
        self._program = program
        self._found = {variable: evidence.indicator(variable) for variable in evidence.known}
        roots = _roots(compiled)
        ready = compiled.resident.places.keys() >= {*roots, *evidence.known, *evidence.likelihoods}
        self._first = (
            program.covering(roots)
            if ready or not self._complete_is_cheaper(1)
            else program.by(compiled.solver)
        )
        self.log_weight = self._first.log_weight()

    def of(self, variables: Sequence[int]) -> list[np.ndarray]:
        program, found = self._program, self._found
        if (set(variables) - found.keys()).intersection(self._first.solver.request.marginals):
            self._read(self._first)
        missing = tuple(variable for variable in variables if variable not in found)
        if missing and self._complete_is_cheaper(1 if program.evidence.empty else len(missing)):
            self._read(program.by(program.compiled.solver))
        elif missing:
            groups = _cut(missing, self._group_size(missing))
            found.update(_in_groups(program.reporting_only, groups))
        return [found[variable] for variable in variables]

    def _complete_is_cheaper(self, questions: int) -> bool:
        """Whether the solver for all evidence costs less than compiling programs for this many gates."""
        compiled = self._program.compiled
        graph = compiled.lowered.graph
        work = compiled.cache.get("complete", lambda: estimate(graph, compiled.request))
        return work <= FACTOR_WORK * len(graph.factors) + BUILDING * questions * cost(compiled.resident)

    def _group_size(self, variables: Scope) -> int:
        """Each gate adds about a diagram of the evidence to a program, unless a plan serves for what that leaves."""
        program = self._program
        size = _gates_at_once(self._first)
        if program.evidence.empty or size >= len(variables):
            return len(variables)
        graph, request = program.lowered.graph, program.request(marginals=variables)
        work = estimate(simplified(graph, request), request)
        return len(variables) if work <= BUILDING * len(variables) * cost(self._first.solver) else size

    def _read(self, program: QueryProgram) -> None:
        for variable, marginal in zip(program.solver.request.marginals, program.marginals(), strict=True):
            self._found.setdefault(variable, marginal)


def _coupled_groups(program: QueryProgram, variables: Scope) -> list[Scope]:
    """Variables whose marginals do not fit in one program, in groups that may. `program` is for the evidence alone.

    A variable that nobody asks about costs the ties nothing. But one diagram serves all the roots, or several gates.
    The last declared tend to have the most ancestors, so they go first, and a hopeless job fails early.
    """
    if len(variables) <= FEW_VARIABLES or not mostly_logical(program.compiled.lowered.graph):
        return _cut(variables[::-1], 1)
    roots = set(_roots(program.compiled)).intersection(variables)
    gates = tuple(variable for variable in reversed(variables) if variable not in roots)
    size = min(_gates_at_once(program), 2 * PARTS)  # Without evidence, the program's cost says nothing.
    return [group for group in (*_cut(gates, size), tuple(sorted(roots))) if group]


def _in_groups(reporting: Callable[[Scope], QueryProgram], groups: Sequence[Scope]) -> dict[int, np.ndarray]:
    """A program for each group if that fits, or else for its parts. A variable that is too wide alone ends the job."""
    found: dict[int, np.ndarray] = {}
    waiting = list(reversed(groups))
    with progress("Compiling for each variable", sum(map(len, groups))) as advance:
        while waiting:
            group = waiting.pop()
            try:
                found.update(zip(group, reporting(group).marginals(), strict=True))
                advance(len(group))
            except TooLargeError:
                if len(group) == 1:
                    raise
                waiting += reversed(_cut(group, math.ceil(len(group) / PARTS)))
    return found


def _roots(compiled: Compiled) -> Scope:
    return compiled.cache.get("roots", lambda: roots_of(compiled.lowered.graph, compiled.everything))


def _gates_at_once(program: QueryProgram) -> int:
    return max(int(GROUP_WORK // cost(program.solver)), 1)


def _cut(variables: Scope, size: int) -> list[Scope]:
    return [variables[first : first + size] for first in range(0, len(variables), size)]
