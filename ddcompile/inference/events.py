"""The passes under an event and under its complement, from which explanations and sensitivities are read."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.factors import Scope
from ddcompile.engine.lanes import WIDTH
from ddcompile.engine.program import DERIVATIVES, DOWNWARD, UPWARD
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.program import BRIEF_SEARCH, QueryProgram
from ddcompile.lowering.query import Query
from ddcompile.model.expressions import Expression, components_of, evaluate, variables_of


class EventPass(NamedTuple):
    """ln of the evidence's weight where an event holds, or where it fails, and a number for each reported state.

    The numbers are zero if the weight is.
    """

    log_weight: float
    numbers: np.ndarray


def event_probabilities(holds: float, fails: float) -> tuple[float, float]:
    """The probabilities of an event and its complement, each with all its digits, from their log weights."""
    total = np.logaddexp(holds, fails)
    return math.exp(holds - total), math.exp(fails - total)


class EventPasses:
    """Two downward passes of one program, where a test holds and where it fails, which report these variables.

    They give marginals, or else the `derivatives` by the variables' indicators, if the circuit is not coupled.
    """

    def __init__(
        self, conditioned: Conditioned, test: Expression, variables: Scope, derivatives: bool = False
    ) -> None:
        self.derivatives = derivatives
        plain = not (derivatives and conditioned.compiled.always_observed)
        found = _as_finding(conditioned, test, variables) if plain else None
        program, self.weights = found or _as_factor(conditioned, test, variables, derivatives)
        self.solver = solver = program.solver
        self.states = program.states
        if (reported := solver.request.marginals) is not conditioned.compiled.everything:
            variables = tuple(map(dict(zip(reported, itertools.count())).__getitem__, variables))
        places = np.array(variables, np.intp)
        firsts = solver.bounds[places]
        sizes = solver.bounds[places + 1] - firsts
        self.starts = sizes.cumsum() - sizes
        self._chosen = (firsts + 1 - self.starts).repeat(sizes)
        self._chosen += np.arange(len(self._chosen))

    def run(self) -> list[EventPass]:
        """The variables' marginals or derivatives, end to end, on each side."""
        # A program that is instantiated on the evidence has lost the other states.
        runner = self.solver.whole if self.derivatives else self.solver.runner(self.states)
        sides = []
        for weights in self.weights:
            log_weight, results, _ = runner.row(
                self.states, weights, DOWNWARD | DERIVATIVES * self.derivatives
            )
            numbers = results.take(self._chosen) if log_weight > -math.inf else np.zeros(len(self._chosen))
            sides.append(EventPass(log_weight, numbers))
        return sides

    def withdrawn(self, side: int, variables: Scope) -> np.ndarray:
        """ln of a side's weight without each of these findings, from a row for each."""
        solver, count = self.solver, len(variables)
        rows = count + -count % WIDTH  # Spare lanes repeat the evidence.
        states = self.states.repeat(rows, axis=1)
        weights = self.weights[side].repeat(rows, axis=1)
        for row, variable in enumerate(variables):
            place = solver.places[variable]
            first = solver.selection.inputs[place][1]
            states[place, row] = -1
            weights[first : first + solver.graph.sizes[variable], row] = 1
        return solver.whole.rows(states, weights, UPWARD).log_weight[:count]


def _as_finding(
    conditioned: Conditioned, test: Expression, variables: Scope
) -> tuple[QueryProgram, list[np.ndarray]] | None:
    """A test of one variable is one more finding, usually for the circuit's own program."""
    compiled, evidence = conditioned.compiled, conditioned.evidence
    network, names = compiled.network, variables_of(test)
    if compiled.coupled or len(names) != 1 or components_of(test):
        return None
    place, variable = network.position(names[0]), network.variables[names[0]]
    if evidence.states[place, 0] >= 0 or place in evidence.likelihoods:
        return None
    program = conditioned.program(Query()).covering(variables, [place])
    solver = program.solver

    def weights() -> list[np.ndarray]:
        holds = evaluate(test, network.variables, {variable.name: np.arange(variable.size)})[:, None] > 0
        return [solver.weights({**evidence.likelihoods, place: 1.0 * each}) for each in (holds, ~holds)]

    if evidence.likelihoods or solver is not compiled.resident:
        return program, weights()
    return program, compiled.cache.get(("sides", test), weights, lambda made: 2 * made[0].nbytes)


def _as_factor(
    conditioned: Conditioned, test: Expression, variables: Scope, derivatives: bool
) -> tuple[QueryProgram, list[np.ndarray]]:
    """Any test is a factor whose entries are given at run time."""
    program = conditioned.program(Query(tuple((variable,) for variable in variables), (test,)))
    ((question, holds),) = program.lowered.summands[0]
    request = program.request(marginals=variables, inputs=(question,))
    if derivatives:  # A finding that may be withdrawn cuts no loop.
        request = request._replace(observed=frozenset(), given=())
    program = program.by(conditioned.compiled.solver_for(program.lowered.graph, request, BRIEF_SEARCH))
    holds = np.nan_to_num(holds)[:, None]
    return program, [program.weights(each) for each in (holds, 1 - holds)]


def weights_of_evidence(conditioned: Conditioned, test: Expression) -> dict[str, float] | None:
    """What each finding adds to the test's log odds, by fast retraction (Darwiche, 2003).

    The weight without a finding is the sum of the derivatives by its indicators. None if the circuit has no one
    program that takes any evidence.
    """
    compiled, evidence = conditioned.compiled, conditioned.evidence
    if compiled.coupled or compiled.resident.plan.cutset or components_of(test):
        return None
    if not (found := tuple(sorted([*evidence.known, *evidence.likelihoods]))):
        return {}
    if compiled.partial:  # Its diagram must have the event as one more finding.
        asked = compiled.network.positions(variables_of(test))
        held = set(compiled.resident.request.marginals)
        if len(asked) != 1 or asked[0] in found or compiled.always_observed or not held >= {*found, *asked}:
            return None
    sides = EventPasses(conditioned, test, found, derivatives=True)
    logs, less = [], []
    with np.errstate(all="ignore"):
        for side, (log_weight, derivatives) in enumerate(sides.run()):
            without = np.log(np.add.reduceat(derivatives, sides.starts)) + log_weight
            logs.append(log_weight)
            # A weight of zero has no derivative of its logarithm.
            less.append(without if math.isfinite(without.sum()) else sides.withdrawn(side, found))
        whole, odds = logs[0] - logs[1], less[0] - less[1]
        weights = np.where(odds == whole, 0, whole - odds)
    return dict(zip(map(compiled.network.names.__getitem__, found), weights.tolist(), strict=True))
