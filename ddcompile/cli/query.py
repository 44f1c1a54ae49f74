"""`ddcompile query`: marginals, parameters, the best explanation and entropy, as tables or JSON."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from ddcompile.cli.evidence import read_evidence
from ddcompile.cli.options import AsJson, Findings, Let, Memory, ModelFile, Seconds
from ddcompile.cli.results import estimate_json, finite, json_text, marginal_json
from ddcompile.cli.sources import Source, compile_source, posterior_of, read_source
from ddcompile.errors import Error, TooLargeError

if TYPE_CHECKING:
    from ddcompile import Explanation, Posterior
    from ddcompile.cli.reasons import Reasons


class _Answers(NamedTuple):
    log_evidence: float | None
    marginals: dict[str, Any]
    parameters: dict[str, Any]
    best: "Explanation | None"
    entropy: float | None
    exact: bool
    converged: bool
    remarks: list[str]
    reasons: "tuple[Reasons, ...]" = ()


def query(
    model: ModelFile,
    findings: Findings = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            "--target", "-t", metavar="NAME", help="A variable, parameter or component. The default is all."
        ),
    ] = None,
    best: Annotated[
        bool, typer.Option("--map", help="Add the jointly most probable states of the targets.")
    ] = False,
    entropy: Annotated[
        bool, typer.Option("--entropy", help="Add the targets' joint entropy, in nats.")
    ] = False,
    do: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=STATE", help="Intervene: set a state, or a distribution as in no:0.5,yes:0.5."
        ),
    ] = None,
    explain: Annotated[
        str | None,
        typer.Option(metavar="EVENT", help="Add each finding's weight for NAME=STATE, or for a test."),
    ] = None,
    next_test: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Add what each unobserved variable would tell about this one."),
    ] = None,
    cost: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A candidate for --next-test, and its cost."),
    ] = None,
    interval: Annotated[
        str | None,
        typer.Option(metavar="EVENT", help="Add a fit's 95% interval for the probability of this event."),
    ] = None,
    as_json: AsJson = False,
    let: Let = None,
    memory: Memory = None,
    seconds: Seconds = 60,
) -> None:
    """Give the posterior of the variables and parameters.

    A fit's answers average over its posterior. A series of an open loop has a value for each step, as in
    Rain=yes,no,,yes with the third missing.

    Examples:
      ddcompile query models/sprinkler.ddm Wet=yes
      ddcompile query models/diagnosis.ddm Fever=yes -t Flu -t Cold --map
      ddcompile query models/diagnosis.ddm Fever=yes --explain Flu=yes
    """
    if cost and next_test is None:
        raise Error("--cost is for the candidates of --next-test, which was not given")
    source = read_source(model, memory, let)
    if interval is not None and source.fit is None:
        raise Error(f"--interval needs a fit, saved as .ddf; ddcompile learn makes one from {model}")
    reasoned = explain is not None or next_test is not None
    if do:
        from ddcompile.cli.reasons import intervened

        network = source.network.closed("--do")
        given = read_evidence(network, findings)
        known = target and not reasoned and given.keys() <= network.variables.keys()
        source = intervened(source, do, [*network.resolve(target or [])[0], *given] if known else None)
    evidence = read_evidence(source.network, findings)
    looped = source.network.loop is not None
    variables, components = ([], []) if looped else source.network.resolve(target or [])
    searchable = best and not (looped or reasoned or target or entropy or source.fit or source.saved.cases)
    if searchable:  # The explanation does not wait for marginals in slices.
        source = Source(replace(source.saved, last_resort=False))
    try:
        if reasoned:  # These withdraw findings, and read variables that are no targets.
            posterior = compile_source(source).given(evidence)
        else:
            posterior = posterior_of(source, evidence, target or None)
    except TooLargeError:
        if not searchable:
            raise
        print(_explanation_alone(source, evidence, seconds, as_json))
        return
    if looped:
        from ddcompile.cli.series import by_step

        evidence, variables, components = by_step(posterior, target or [])
    variables = list(dict.fromkeys(variables))
    asked = (target if looped else [*variables, *components]) if target else None
    answers = _Answers(
        _log_evidence(posterior),
        {name: posterior.marginal(name) for name in variables} if target else posterior.marginals(),
        posterior.parameters(components if target else None),
        posterior.map(asked) if best else None,
        posterior.entropy(asked) if entropy else None,
        posterior.exact,
        posterior.converged,
        posterior.answers.remarks(),
    )
    if reasoned:
        from ddcompile.cli.reasons import reasons

        answers = answers._replace(reasons=(reasons(posterior, explain, next_test, cost),))
    if interval is not None and source.fit is not None:
        from ddcompile.cli.reasons import error_bar

        answers = answers._replace(reasons=(*answers.reasons, error_bar(source.fit, interval, evidence, do)))
    if answers.log_evidence is None:
        typer.echo("P(evidence) is left out: it needs ln Z, which is too wide to compute.", err=True)
    print(_json(answers, posterior, source) if as_json else _text(answers, posterior, evidence, bool(target)))


def _explanation_alone(source: Source, evidence: dict[str, object], seconds: float, as_json: bool) -> str:
    from ddcompile import Model

    best = Model(source.network).map(evidence, seconds=seconds, memory=source.memory)
    typer.echo("The marginals are left out: the network is too wide for one circuit.", err=True)
    if not as_json:
        return str(best)
    weights = {"map_log_weight": finite(best.log_weight), "map_log_bound": finite(best.log_bound)}
    return json_text({"map": dict(best), **weights, "exact": best.exact})


def _log_evidence(posterior: "Posterior") -> float | None:
    try:
        return posterior.log_evidence
    except TooLargeError:
        return None


def _json(answers: _Answers, posterior: "Posterior", source: Source) -> str:
    result: dict[str, Any] = {
        "log_evidence": finite(answers.log_evidence),
        "marginals": {
            name: marginal_json(marginal, posterior.answers.variable(name).measured)
            for name, marginal in answers.marginals.items()
        },
        "parameters": {name: estimate_json(estimate) for name, estimate in answers.parameters.items()},
    }
    if answers.best is not None:
        result |= {"map": dict(answers.best), "map_log_probability": finite(answers.best.log_probability)}
    if answers.entropy is not None:
        result["entropy"] = finite(answers.entropy)
    for reasons in answers.reasons:
        result |= reasons.fields
    # A measured variable may come from draws of the parameters, where all else is exact.
    exact = answers.exact and all(getattr(marginal, "exact", True) for marginal in answers.marginals.values())
    if source.fit is not None or not exact:
        result |= {"exact": exact, "converged": answers.converged, "notes": answers.remarks}
    return json_text(result)


def _text(answers: _Answers, posterior: "Posterior", evidence: dict[str, object], targeted: bool) -> str:
    """A terminal gets bars, and long domains abridged. A pipe gets every state, each on a whole line."""
    from ddcompile.render import text
    from ddcompile.render.sheets import as_text

    terminal = sys.stdout.isatty()
    marginals = {
        name: marginal
        for name, marginal in answers.marginals.items()
        if targeted or name not in evidence or isinstance(evidence[name], dict | set)
    }
    sections = [
        *posterior.summary,
        *([] if answers.entropy is None else [f"Entropy = {answers.entropy:.6g} nats"]),
        *text.marginal_sections(marginals, text.MOST_STATES if terminal else None),
        *text.estimate_sections(answers.parameters),
    ]
    if answers.best is not None:
        sections += text.explanation_sections(answers.best, answers.best.log_probability)
    for reasons in answers.reasons:
        sections += reasons.sections
    return as_text(sections, bars=terminal)
