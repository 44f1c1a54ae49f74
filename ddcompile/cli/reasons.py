"""The options of `query` that intervene, explain, choose the next test and put an error bar on an answer."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ddcompile.cli.evidence import read_evidence
from ddcompile.cli.options import named_numbers
from ddcompile.cli.sources import Source
from ddcompile.errors import Error, EvidenceError
from ddcompile.model.interventions import intervene

if TYPE_CHECKING:
    from ddcompile import Fit, Posterior
    from ddcompile.model.network import Network
    from ddcompile.render.sheets import Section


class Reasons(NamedTuple):
    """What an option adds to the JSON, and to the text."""

    fields: dict[str, Any]
    sections: list["Section"]


def intervened(source: Source, words: list[str], asked: list[str] | None) -> Source:
    """The source under --do, for questions about the `asked` variables, or about all."""
    network = source.network.closed("--do")
    do: dict[Any, object] = read_evidence(network, words)
    if source.saved.cases is not None:
        raise Error("--do would change how this circuit's data set arose; intervene on a fit, saved as .ddf")
    if source.fit is None:
        return Source(replace(source.saved, network=intervene(network, do), order=()))
    from ddcompile.learning import effects

    edited = effects.intervened(source.fit._learnt, do, network.names if asked is None else asked)
    return Source(replace(source.saved, network=edited), source.fit)


def reasons(
    posterior: "Posterior", event: str | None, next_test: str | None, costs: list[str] | None
) -> Reasons:
    from ddcompile.api.rankings import Ranking
    from ddcompile.cli.results import finite

    found: dict[str, Any] = {}
    sections: list[Section] = []
    if event is not None:
        asked = _event(posterior.answers.network, event, "--explain")
        weights: Ranking = posterior.explain(asked)
        chance = posterior.probability(asked)
        found |= {"event_probability": chance, "explain": {name: finite(w) for name, w in weights.items()}}
        sections += [f"P({event} | evidence) = {chance:.6g}", *weights.sheet()]
    if next_test is not None:
        gains = posterior.most_informative(next_test, costs=named_numbers(costs, "--cost", "Scan=300"))
        found["next_test"] = {name: finite(gain) for name, gain in gains.items()}
        sections += Ranking(
            gains, ("next test", f"nats about {next_test}{' per cost' * bool(costs)}")
        ).sheet()
    return Reasons(found, sections)


def error_bar(fit: "Fit", event: str, evidence: dict[str, object], do: list[str] | None) -> Reasons:
    """The posterior of the event's probability, over the fit's parameters."""
    from ddcompile.cli.results import estimate_json
    from ddcompile.render.text import estimate_sections

    network = fit.prior.network
    asked = _event(network, event, "--interval")
    estimate = fit.probability(asked, given=evidence, do=read_evidence(network, do) or None)
    sections = estimate_sections({f"P({event} | evidence)": estimate}, "over the parameters")
    return Reasons({"interval": estimate_json(estimate)}, sections)


def _event(network: "Network", word: str, option: str) -> Any:
    """NAME=STATE as evidence is written, or else a test in the language."""
    try:
        found = read_evidence(network.closed(option), [word])
    except EvidenceError:
        if "=" in word.replace("==", "").replace("!=", ""):
            raise
        return word
    return found if found.keys() <= network.variables.keys() else word
