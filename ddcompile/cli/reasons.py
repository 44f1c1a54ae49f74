"""The options of `query` that intervene, explain and choose the next test."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ddcompile.cli.evidence import read_evidence
from ddcompile.cli.options import named_numbers
from ddcompile.cli.sources import Source
from ddcompile.errors import Error, EvidenceError
from ddcompile.model.interventions import intervene

if TYPE_CHECKING:
    from ddcompile import Posterior
    from ddcompile.render.sheets import Section


class Reasons(NamedTuple):
    """What --explain and --next-test add to the JSON, and to the text."""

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
        asked = _event(posterior, event)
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


def _event(posterior: "Posterior", word: str) -> Any:
    """NAME=STATE as evidence is written, or else a test in the language."""
    network = posterior.answers.network
    try:
        found = read_evidence(network.closed("--explain"), [word])
    except EvidenceError:
        if "=" in word.replace("==", "").replace("!=", ""):
            raise
        return word
    return found if found.keys() <= network.variables.keys() else word
