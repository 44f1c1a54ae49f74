"""The circuit itself, for a picture or for another tool."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

import numpy as np

from ddcompile.compiler import ace, scalar
from ddcompile.compiler.excerpt import Excerpt, StepValues, excerpt
from ddcompile.compiler.plan import Plan
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver
from ddcompile.errors import EvidenceError, TooLargeError, listing
from ddcompile.inference.compiled import Compiled
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.explanations import explanations
from ddcompile.inference.normaliser import log_normaliser, log_partition
from ddcompile.lowering.graph import Lowered
from ddcompile.model.evidence import Evidence

if TYPE_CHECKING:
    from ddcompile.render.parts import Focus
    from ddcompile.render.picture import Picture

MOST_NODES = 200  # past this, a picture has one box per step
MOST_UNFOLDED = 2000  # multiply-adds of a plan that might have so few, once its zeros are gone


def _general(compiled: Compiled) -> tuple[Lowered, list[str]]:
    """The factor graph that serves all evidence, unless there are parameters whose grids each evidence refines."""
    if not compiled.coupled:
        return compiled.lowered, []
    evidence = Evidence(compiled.network)
    lowered, integrand = compiled.draft(compiled.assignments, evidence)
    if integrand and (refined := integrand.refined()):
        return lowered, refined
    return compiled.program(compiled.assignments, evidence).lowered, []


def _linear(compiled: Compiled, lowered: Lowered) -> Solver:
    """A solver with one indicator for each state, in which its root is linear."""
    if lowered is compiled.lowered and not compiled.always_observed:
        return compiled.solver
    return compiled.solver_for(lowered.graph, Request(compiled.everything), 0.0)


def _log_scale(compiled: Compiled) -> float:
    """What takes the probability of the data, and of the constraints on parameters, out of the root."""
    return log_partition(compiled) - log_normaliser(compiled) if compiled.coupled else 0.0


def export_ace(compiled: Compiled, path: str | os.PathLike[str]) -> None:
    """With each indicator at its likelihood, the root is the evidence's probability times Z."""
    lowered, refined = _general(compiled)
    if refined:
        cause = (
            f"the grid of {listing(refined)} is chosen anew for each evidence, unless a resolution= fixes it"
        )
        raise ace.refusal(path, cause)
    circuit = scalar.compact(_linear(compiled, lowered), _log_scale(compiled))
    ace.write_ace(circuit, list(compiled.network.variables.values()), log_partition(compiled), path)


def draw_circuit(
    compiled: Compiled, conditioned: Conditioned | None, focus: Focus, caption: list[str]
) -> Picture:
    """Node by node if they are few enough to read or one step is asked for, or else with a box for each step."""
    from ddcompile.render.nodes import draw_nodes
    from ddcompile.render.steps import draw_steps
    from ddcompile.render.terms import draw_terms

    around = set(map(compiled.network.position, focus.names))
    evidence = conditioned.evidence if conditioned else Evidence(compiled.network)
    if focus.step is None and (small := _small(compiled)):
        explanation = _explanation(conditioned) if conditioned else None
        return draw_nodes(*small, around, focus.depth, evidence, explanation, caption)
    solver = compiled.resident if compiled.coupled else _with_indicators(compiled, evidence)
    try:
        if compiled.coupled:
            solver = compiled.program(compiled.assignments, evidence).reusable().solver
    except TooLargeError:
        if focus.step is not None:
            raise
        caption = [
            *caption,
            "Only the variables' steps are shown: each question adds its own for the parameters.",
        ]
    if not isinstance(solver.plan, Plan):
        raise TooLargeError(
            f"this circuit is {solver.plan.method}, which has no steps of elimination to draw",
            advice="Draw the model, or compile a part of it with compile(targets=[...]).",
        )
    if compiled.partial and len(solver.places) < len(compiled.everything):
        caption = [
            *caption,
            "A variable with no indicator here is compiled when it is asked about or observed.",
        ]
    if focus.step is None:
        return draw_steps(solver, around, focus.depth, {*evidence.known, *compiled.always_observed}, caption)
    part = step_excerpt(solver, focus.step, conditioned)
    if conditioned and not part.explanation:
        caption = [*caption, "The MAP sub-circuit is not marked, since it is too expensive to find."]
    return draw_terms(solver, part, evidence, caption)


def _with_indicators(compiled: Compiled, evidence: Evidence) -> Solver:
    """The resident solver, or if it is partial and the evidence is on other gates, one that has those too."""
    resident = compiled.resident
    indicators = {*resident.request.indicators, *evidence.known, *evidence.likelihoods}
    if indicators <= resident.places.keys() or not isinstance(resident.plan, Plan):
        return resident
    request = Request(tuple(sorted(indicators)), compiled.always_observed & indicators)
    try:
        return compiled.solver_for(compiled.lowered.graph, request, 0.0)
    except TooLargeError as error:
        raise error.reworded(
            "a circuit with an indicator for each of these findings is too wide to draw",
            advice="Draw it with fewer findings, or draw the posterior.",
        ) from None


def step_excerpt(solver: Solver, number: int, conditioned: Conditioned | None) -> Excerpt:
    """The step with this number, counting from one. Of a plan in slices, it is in the slice of the MAP assignment."""
    plan = solver.plan
    if not 1 <= number <= len(plan.steps):
        raise EvidenceError(f"this circuit has no step {number}: its steps are 1 to {len(plan.steps)}")
    step, cutset = int(plan.steps[number - 1]), list(plan.cutset)
    in_slice = np.full(len(plan.shapes.sizes), -1)
    in_slice[cutset] = 0
    if conditioned is None:
        return excerpt(plan, step, in_slice, None, None)

    compiled, evidence = conditioned.compiled, conditioned.evidence
    explanation = None
    with contextlib.suppress(TooLargeError):
        explanation = _explanation(conditioned)
    indicators = solver.request.indicators
    in_slice[cutset] = solver.states((explanation or evidence).of(indicators))[cutset].clip(0)
    log_scale = _log_scale(compiled)
    compiled.cache.make_room(plan.memory)

    def values(findings: Evidence, open_variables: list[int]) -> StepValues:
        states = findings.of(indicators)
        pinned = solver.states(states)
        pinned[open_variables] = -1
        pinned[cutset] = in_slice[cutset]
        return StepValues(solver, step, states, solver.weights(findings.likelihoods), pinned, log_scale)

    # An entry that the evidence rules out still has a derivative, so the step's own variables stay open.
    under_evidence = values(evidence, plan.variables(step))
    return excerpt(plan, step, in_slice, under_evidence, values(explanation, []) if explanation else None)


def _explanation(conditioned: Conditioned) -> Evidence:
    """The MAP assignment, as evidence on every variable."""
    return Evidence(conditioned.compiled.network, explanations(conditioned, 1, None)[0])


def _small(compiled: Compiled) -> tuple[Solver, scalar.Scalar] | None:
    with contextlib.suppress(TooLargeError):
        if not compiled.partial and _unfoldable(compiled.resident):
            lowered, refined = _general(compiled)
            if not refined and _unfoldable(solver := _linear(compiled, lowered)):
                circuit = scalar.literal(solver, _log_scale(compiled))
                return (solver, circuit) if len(circuit.kinds) <= MOST_NODES else None
    return None


def _unfoldable(solver: Solver) -> bool:
    plan = solver.plan
    return isinstance(plan, Plan) and plan.work <= MOST_UNFOLDED and not plan.cutset
