"""Evidence as a command line writes it: a word for each finding."""

import re
from typing import TYPE_CHECKING, Any

from ddcompile.cli.options import finite_number
from ddcompile.errors import EvidenceError
from ddcompile.grammar.names import COMPARISON

if TYPE_CHECKING:
    from ddcompile.model.network import Network
    from ddcompile.model.variables import Variable

MISSING = ("", "?")  # in a series, unless it is a state

_COMMA = re.compile(r",(?![^\[(]*[\])])")  # between items; a bin has a comma of its own


def read_evidence(network: "Network", findings: list[str] | None) -> dict[str, object]:
    """Each NAME=STATE under its declared name, or for an open loop as `Circuit.given` takes its series."""
    if network.loop:
        return _series_evidence(network, findings)
    evidence: dict[str, object] = {}
    for word in findings or ():
        name, state = _finding(network, word)
        if evidence.setdefault(name, state) != state:
            raise EvidenceError(f"the evidence gives {name} two states: {evidence[name]} and {state}")
    return evidence


def _finding(network: "Network", word: str) -> tuple[str, object]:
    """Names and states may hold = themselves, so the word is split where both sides make sense."""
    splits = [(word[: sign.start()], word[sign.end() :]) for sign in re.finditer("=", word)]
    if not splits and not COMPARISON.search(word):
        raise EvidenceError(
            f"evidence is written NAME=STATE, not {word!r}; to ask about it, put --target first"
        )
    named = [
        (network.variable(name), text) for name, text in splits if network.matcher.find(name) is not None
    ]
    if COMPARISON.search(word) and all(_ends_equality(variable, text) for variable, text in named):
        return word, True  # a test
    valid = [
        (variable, text) for variable, text in named if variable.measured or variable.find(text) is not None
    ]
    if len(valid) > 1:
        raise EvidenceError(f"{word!r} could be evidence on {valid[0][0].name!r} or on {valid[1][0].name!r}")
    variable, text = (valid or named or [(network.variable(splits[-1 if "P(" in word else 0][0]), "")])[0]
    if not variable.measured:
        return variable.name, _several(variable, text) or variable.states[variable.index(text)]
    if (number := finite_number(text)) is None:
        raise EvidenceError(f"{variable.name} takes a number, not {text!r}")
    return variable.name, number


def _ends_equality(variable: "Variable", text: str) -> bool:
    """Whether what follows NAME= is the rest of the test NAME==STATE, and not a state that begins with =."""
    return text.startswith("=") and variable.find(text) is None


def _several(variable: "Variable", text: str) -> object:
    """A set of states, written A,B, or their likelihoods, written A:0.2,B:0.9. None if the text is just a state."""
    if variable.find(text) is not None or not re.search("[,:]", text):
        return None
    items = _COMMA.split(text)
    if all(":" not in item or variable.find(item) is not None for item in items):
        return {variable.states[variable.index(item)] for item in items}
    weights = {}
    for item in items:
        label, _, number = item.rpartition(":")
        if not label or (weight := finite_number(number)) is None:
            raise EvidenceError(
                f"each state of {variable.name} needs a number, as in STATE:0.5, not {item!r}"
            )
        if (state := variable.states[variable.index(label)]) in weights:
            raise EvidenceError(f"{variable.name}={state} has two numbers")
        weights[state] = weight
    return weights


def _series_evidence(network: "Network", words: list[str] | None) -> dict[str, Any]:
    """A word is SERIES=A,B,C with nothing or ? for a missing step, or NAME=STATE, or a test."""
    from ddcompile.sequences.columns import LoopColumns

    columns = LoopColumns(network)
    variables = columns.flat.variables
    evidence: dict[str, Any] = {}
    for word in words or ():
        name, sign, text = word.partition("=")
        value: Any = text
        found = columns.find(name)
        if COMPARISON.search(word) and (not found or _ends_equality(variables[found.column], text)):
            name, value = word, True
        elif not sign:
            raise EvidenceError(
                f"evidence is written SERIES=A,B,C or NAME=STATE, not {word!r}; to ask about it, put --target first"
            )
        else:
            column, position = columns.place(name)
            if position is None and columns.looped(column):
                value = _cells(variables[column], text)
            elif variables[column].states:
                value = _several(variables[column], text) or text
        if evidence.setdefault(name, value) != value:
            raise EvidenceError(f"the evidence gives {name} twice")
    return evidence


def _cells(variable: "Variable", text: str) -> list[str | None]:
    cells = (cell.strip() for cell in _COMMA.split(text))
    return [None if cell in MISSING and variable.find(cell) is None else cell for cell in cells]
