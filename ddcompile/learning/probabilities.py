"""The posterior of a conditional probability, by its value at each of many draws of the parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ddcompile.errors import DataError, EvidenceError, ImpossibleEvidenceError, TooLargeError
from ddcompile.inference.arguments import generator
from ddcompile.inference.compiled import core_of
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.conflicts import blame
from ddcompile.inference.estimates import Estimate, OnGrid, Point, Sampled
from ddcompile.inference.expectation import event_test, mean
from ddcompile.inference.rows import Rows
from ddcompile.learning.at_draws import at_each_draw, posterior_draws
from ddcompile.learning.questions import Question, question
from ddcompile.learning.result import Result
from ddcompile.model.binding import needs_binding
from ddcompile.model.cuts import discretised
from ddcompile.model.dependences import parameters_used
from ddcompile.model.edits import pruned, with_test
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import Expression, components_of, variables_of
from ddcompile.model.network import Network
from ddcompile.model.rows import parameters_of
from ddcompile.model.statements import Definition
from ddcompile.progress import progress

FEWEST, MOST = 4000, 40_000  # draws
NUMBERS = 2**22  # in all the draws, unless that leaves fewer than FEWEST


def posterior_of_probability(
    result: Result, asked: Question, random: np.random.Generator, device: str
) -> Estimate:
    """The posterior of P(event | given, parameters) for a new case, whose findings teach the parameters nothing.

    An event that compares parameters is true or false once they are fixed, so its probability is one number instead.
    """
    name, test, evidence, _ = asked
    network = evidence.network
    ancestors = network.ancestors(variables_of(test))
    about_parameters = bool(components_of(test)) or _compares_parameters(network, variables_of(test))
    defined = all(isinstance(network.conditionals.get(variable), Definition) for variable in ancestors)
    if about_parameters and result.exact and (evidence.empty or defined):
        if not evidence.empty:  # Impossible findings are refused.
            probability_at_draws(result, asked._replace(test=event_test(network, {})), random, device)
        if (exact := _from_circuit(result, network, test)) is not None:
            return OnGrid(name, np.array([min(exact, 1)]), np.ones(1))

    answers = probability_at_draws(result, asked, random, device)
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
    """The test's exact probability, or None where the fit has no circuit that it can afford."""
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


def probability_at_draws(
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
            probability_at_draws(
                result, question(evidence.network, {}, findings), generator(0), device, once=True
            )

        if not some:
            blame(impossible, evidence.network, ask, evidence.described())
        raise impossible
    return np.minimum(answers, 1)
