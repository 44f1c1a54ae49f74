"""Which variables have a distribution once some inputs and measurements are given, and the refusals for the rest."""

from __future__ import annotations

from collections.abc import Collection

from ddcompile.errors import EvidenceError, listing
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network


def answerable(network: Network, given: Collection[str]) -> set[str]:
    """The variables that have a distribution, or a value, once these are given."""
    requirements = network.requirements
    return {
        name for name in network.variables if all(needed in given for needed in requirements.get(name, ()))
    }


def discrete_given(network: Network, given: Collection[str]) -> frozenset[str]:
    """Those of the answerable variables that are discrete or given, which are what binding keeps."""
    return frozenset(n for n in answerable(network, given) if n in given or network.variables[n].states)


def unmet(network: Network, name: str, given: Collection[str]) -> list[str]:
    """What a variable still waits for."""
    return [needed for needed in network.requirements.get(name, ()) if needed not in given]


def input_message(name: str, where: str = "the evidence") -> str:
    """What to say to a question about an input that has no value."""
    return f"{name} is an input, so it has no distribution: give it one value in {where}"


def check_answerable(network: Network, name: str, given: Collection[str]) -> None:
    if lacking := unmet(network, name, given):
        if undecided := [needed for needed in lacking if needed in network.decisions]:
            subject = f"{name} is a decision" if lacking == [name] else f"{name} depends on what is decided"
            raise EvidenceError(f"{subject}: set {listing(undecided)} in the evidence, or let solve choose")
        if lacking == [name]:
            raise EvidenceError(input_message(name))
        raise EvidenceError(
            f"{name} depends on {listing(lacking)}: give {'them' if lacking[1:] else 'that'} in the evidence"
            + why_needed(network, name, lacking[0])
        )


def check_decided(network: Network, given: Collection[str]) -> None:
    """Refuse a question about all the variables, if some chance variables wait for a decision."""
    undecided = [name for name in network.decisions if name not in given]
    waiting = {
        name: needed
        for name, needed in (network.requirements.items() if undecided else ())
        if name not in network.decisions and not set(needed).isdisjoint(undecided)
    }
    if waiting:
        wanted = [name for name in undecided if any(name in needed for needed in waiting.values())]
        others = [name for name in undecided if name not in wanted]
        raise EvidenceError(
            f"{listing(waiting, 4)} depend{'s' * (len(waiting) == 1)} on what is decided: "
            f"set {listing(wanted)} in the evidence{f' ({listing(others)} may stay open)' * bool(others)}, "
            "or let solve choose"
        )


def why_needed(network: Network, name: str, needed: str) -> str:
    """A further sentence on why a real variable cannot be hidden above another, unless it is an input."""
    if needed in network.inputs or network.variables[needed].whole:
        return ""
    above = network.ancestors([name])
    child = next(
        statement
        for each, statement in network.conditionals.items()
        if each in above
        and needed in statement.parents
        and needed not in getattr(network.normals.get(each), "linear", ())
    )
    place = f" ({child.where})" if child.where else ""
    if network.variables[child.child].states:
        cause = f"it has the discrete child {child.child}{place}"
    else:
        cause = f"{child.child}{place} and it are not both normal with a linear link"
    advice = "to leave it hidden, put it on a grid: 'in -5..5 step 0.1'"
    return f". {needed} cannot be integrated out, since {cause}; {advice}"


def check_findings(evidence: Evidence) -> None:
    """Refuse a finding that depends on an input or a measurement that is missing."""
    network, given = evidence.network, evidence.given
    for place in (*evidence.likelihoods, *evidence.known):
        check_answerable(network, network.names[place], given)
