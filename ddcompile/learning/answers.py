"""Questions that are asked at each of many draws of the parameters, and teach those nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import DataError, EvidenceError, ImpossibleEvidenceError, TooLargeError
from ddcompile.families.named import TINY
from ddcompile.inference.arguments import generator
from ddcompile.inference.averages import ENOUGH_DRAWS
from ddcompile.inference.compiled import core_of
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.conflicts import blame
from ddcompile.inference.estimates import Estimate, OnGrid, Point, Sampled
from ddcompile.inference.expectation import Event, event_test, mean
from ddcompile.inference.row_program import Answered, RowProgram, affordable_draws
from ddcompile.inference.rows import Rows
from ddcompile.learning.result import BYTES_PER_DRAWN, Result
from ddcompile.lowering.draws import Draws
from ddcompile.model.binding import at_inputs, needs_binding
from ddcompile.model.cases import Cases
from ddcompile.model.cuts import discretised
from ddcompile.model.dependences import parameters_used
from ddcompile.model.edits import pruned, with_test
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import Expression, components_of, variables_of
from ddcompile.model.network import Network
from ddcompile.model.requirements import check_answerable, check_findings
from ddcompile.model.rows import parameters_of
from ddcompile.model.statements import Definition
from ddcompile.model.unrolling import unrolled
from ddcompile.progress import progress

FEWEST, MOST = 4000, 40_000  # draws
NUMBERS = 2**22  # in all the draws, unless that leaves fewer than FEWEST
MOST_UNROLLED = 2000  # variables, each of which has a table at every draw


def as_draws(space: ParameterSpace, values: np.ndarray, converged: bool = True) -> Draws:
    """From values with axes (draw, component)."""
    positive = values.clip(np.where(space.simplex, TINY, -np.inf))
    return Draws(space.network.parameters.views(positive), converged)


def posterior_draws(result: Result, count: int, random: np.random.Generator) -> Draws:
    """So many, or as many as the budget holds. EM has only its point, which is that of `fit.model`."""
    space = result.space
    if result.method == "em":
        return as_draws(space, result.means()[None], result.converged)
    held = min(count, max(int(space.memory / BYTES_PER_DRAWN / space.size), 1))
    return as_draws(space, result.draws(held, random), result.converged and held >= min(count, ENOUGH_DRAWS))


def at_each_draw(
    network: Network,
    draws: Draws,
    rows: Rows,
    scopes: Sequence[tuple[str, ...]],
    memory: float,
    device: str = "cpu",
) -> Iterator[tuple[slice, Answered]]:
    """Blocks of draws, each with the answers for a block of rows at each of them."""
    step, order = affordable_draws(network, draws, rows, scopes, memory), tuple[str, ...]()
    for start in range(0, len(draws), step):
        span = slice(start, start + step)
        program = RowProgram(network, draws[span], rows, scopes, Cache(memory), order, apart=True)
        order = program.solver.plan.names
        yield from ((span, block) for block in program.blocks(device))


def as_recorded(space: ParameterSpace, rows: Rows) -> tuple[Network, Rows]:
    """The core of the network, and the rows with all that is known of them: that they passed any test for selection."""
    if space.selection is None:
        return core_of(space.declared), rows
    return _passing(space.declared, space.selection, rows)


def _passing(network: Network, test: Expression, rows: Rows) -> tuple[Network, Rows]:
    network, name = with_test(network, test, "the test for selection")
    states = np.vstack([rows.states, np.ones(rows.size, np.int32)])
    return core_of(network), rows._replace(columns=(*rows.columns, name), states=states)


def log_likelihoods(space: ParameterSpace, cases: Cases, draws: np.ndarray) -> np.ndarray:
    """ln P(one case | draw), with axes (draw, group), for `draws` with axes (draw, component).

    Hidden values are summed out. It is given the case's inputs, and that it passed any test for selection.
    """
    if not (len(draws) and len(cases.counts)):
        return np.zeros((len(draws), len(cases.counts)))
    rows, drawn = Rows(cases.columns, cases.evidence_states, cases.values, cases.rows), as_draws(space, draws)
    if cases.steps is not None:
        from ddcompile.sequences.averages import points_of
        from ddcompile.sequences.kalman import chain_for
        from ddcompile.sequences.slicer import Slicer

        chain = chain_for(Slicer(space.declared, Cache(space.memory)), cases)
        return np.array([chain.log_likelihood(chain.tables(point)) for point in points_of(drawn)])

    def of(network: Network, rows: Rows) -> np.ndarray:
        found = np.empty((len(drawn), rows.size))
        for span, block in at_each_draw(network, drawn, rows, (), space.memory):
            found[span, block.span] = block.draws
        return found

    logs = of(*as_recorded(space, rows))
    if space.selection is not None:
        network, test = discretised(space.declared, space.selection, {})
        inputs, groups = rows.only(set(network.inputs)).distinct()
        logs -= of(*_passing(network, test, inputs))[:, groups]
    return logs


def for_question(network: Network, asked: Event, given: Any) -> tuple[Network, Any]:
    """An open loop is unrolled to the last step that a question mentions, and its series become single findings."""
    if (loop := network.loop) is None:
        return network, given
    from ddcompile.sequences.evidence import LoopColumns, SeriesEvidence

    evidence = SeriesEvidence(LoopColumns(network), given)
    steps = evidence.horizon([*(asked if isinstance(asked, Mapping) else [asked]), *evidence.tests])
    if steps * len(loop.series) > MOST_UNROLLED:
        raise TooLargeError(
            f"this unrolls the loop, and {steps:,} steps pass the limit of {MOST_UNROLLED:,} variables",
            advice="fit.given takes a series of any length.",
        )
    return unrolled(network, max(steps, loop.last - loop.first + 1)), evidence.by_step() | evidence.tests


class Question(NamedTuple):
    """The probability of a test given some evidence, in the evidence's network."""

    name: str
    test: Expression
    evidence: Evidence
    setting: str


def question(network: Network, event: Event, given: Mapping[str, Any] | None, setting: str = "") -> Question:
    """`setting` names the intervention that made the network, if one did."""
    network, given = for_question(network, event, given)
    evidence, test = Evidence(network, given), event_test(network, event)
    check_findings(evidence)
    for variable in variables_of(test):
        check_answerable(network, variable, evidence.given)
    shown = event if isinstance(event, str) else ", ".join(f"{name}={state}" for name, state in event.items())
    findings = [setting] * bool(setting) + [f"{name}={state}" for name, state in evidence.described().items()]
    name = f"P({shown} | {', '.join(findings)})" if findings else f"P({shown})"
    return Question(name, at_inputs(test, evidence), evidence, setting)


def posterior_of_probability(
    result: Result, asked: Question, random: np.random.Generator, device: str
) -> Estimate:
    """Of P(event | given, parameters) for a new case, whose findings teach the parameters nothing.

    An event that compares parameters is true or false once they are fixed, so its probability is one number instead.
    """
    name, test, evidence, _ = asked
    network = evidence.network
    ancestors = network.ancestors(variables_of(test))
    about_parameters = bool(components_of(test)) or _compares_parameters(network, variables_of(test))
    defined = all(isinstance(network.conditionals.get(variable), Definition) for variable in ancestors)
    if about_parameters and result.exact and (evidence.empty or defined):
        if not evidence.empty:  # Impossible findings are refused.
            at_draws(result, asked._replace(test=event_test(network, {})), random, device)
        if (exact := _from_circuit(result, network, test)) is not None:
            return OnGrid(name, np.array([min(exact, 1)]), np.ones(1))

    answers = at_draws(result, asked, random, device)
    if result.method == "em":
        return Point(name, answers[0])
    if about_parameters:
        # Its spread is the sampling error of that number, which is one draw's share even if all the draws agree.
        effective = float(result.diagnostics.get("effective_draws", len(answers)))  # type: ignore[arg-type]
        error = max(answers.std() / np.sqrt(effective), 1 / effective)
        return Sampled(
            name,
            (answers.mean() + error * random.standard_normal(FEWEST)).clip(0, 1),
            (float(answers.mean()), float(error)),
        )
    return Sampled(name, answers)


def _refuse_linked_reals(tested: Collection[str], evidence: Evidence) -> None:
    """A test of a hidden measurement becomes a discrete twin of it, which has known parents and no children."""
    network = evidence.network
    hidden = set(network.measured).difference(evidence.values)
    above = network.ancestors([each for name in (*tested, *evidence.given) for each in network.parents(name)])
    for name in (name for name in tested if name in hidden):
        if name in above or hidden.intersection(network.parents(name)):
            raise EvidenceError(
                f"{name} is hidden and linked to other real variables, so this probability has no interval; "
                "fit.given(evidence).probability(event) gives its value"
            )


def _compares_parameters(network: Network, names: Iterable[str]) -> bool:
    """Whether these variables or their ancestors have a definition that does."""
    statements = map(network.conditionals.get, network.ancestors(list(names)))
    return bool(components_of(*(s.expression for s in statements if isinstance(s, Definition))))


def _from_circuit(result: Result, network: Network, test: Expression) -> float | None:
    """None where the fit has no circuit, or no affordable one. Draws then answer, and say that they are approximate."""
    relevant = pruned(network, network.relevant(variables_of(test)))
    used = (
        name for statement in relevant.conditionals.values() for name in parameters_used(network, statement)
    )
    parameters = tuple(dict.fromkeys((*parameters_of(network, [test]), *used)))
    try:
        circuit = None if needs_binding(relevant) else result.circuit(relevant, parameters)
        return mean(Conditioned(circuit, Evidence(relevant)), test) if circuit else None
    except TooLargeError:
        return None


def at_draws(
    result: Result, asked: Question, random: np.random.Generator, device: str, once: bool = False
) -> np.ndarray:
    """The probability at each of many draws, or `once`, as at EM's one estimate."""
    _, test, evidence, setting = asked
    _refuse_linked_reals(variables_of(test), evidence)
    space, rows = result.space, Rows.of(evidence)
    found = [*rows.columns, *rows.likelihoods]
    # As a defined variable, an event of any shape is one marginal.
    network, name = with_test(*discretised(evidence.network, test, evidence.values), "the event")
    core = core_of(pruned(network, network.relevant([name, *found])))
    count = 1 if once or result.method == "em" else int(np.clip(NUMBERS // space.width, FEWEST, MOST))
    answers: list[float] = []
    with progress("Drawing", count) as advance:
        while len(answers) < count:
            draws = posterior_draws(result, count - len(answers), random)
            try:
                for _, block in at_each_draw(core, draws, rows, [(name,)], space.memory, device):
                    answers += np.where(block.draws > -np.inf, block.joints[0][:, 1], np.nan).ravel().tolist()
            except DataError as error:
                raise EvidenceError(error.message) from None
            advance(len(draws))
    if np.isnan(answers).any():
        if _compares_parameters(network, found):
            raise EvidenceError(
                f"the findings ({evidence.listed()}) rule out some values of the parameters, and given= teaches those "
                "nothing; state the condition as a constraint and learn again, or use fit.given or "
                "model.compile(data=table)"
            )
        some = "" if np.isnan(answers).all() else " for some values of the parameters"
        under = setting and f" under {setting}"
        impossible = ImpossibleEvidenceError(
            f"the evidence has probability zero{some}{under}: {evidence.listed()}"
        )

        def ask(findings: Mapping[str, Any]) -> None:
            at_draws(result, question(evidence.network, {}, findings), generator(0), device, once=True)

        if not some:
            blame(impossible, evidence.network, ask, evidence.described())
        raise impossible
    return np.minimum(answers, 1)
