"""Which variable a column's name stands for."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

from ddcompile.errors import DataError, EvidenceError
from ddcompile.model.network import Network
from ddcompile.model.variables import Matcher, Variable
from ddcompile.tables.cells import unquoted
from ddcompile.tables.dataset import Options

_DECLARED, _NAMED, _RESPELT = range(3)  # A column's claim to a variable, from the strongest.
# Accents and punctuation, and the X that R puts before a name that does not begin with a letter.
_ORNAMENTS = re.compile(r"[\x00-/:-@\[-`{-¿\u0300-\u036f\u2000-\u22ff]+|^X(?=[\d._])")
_NUMBERS = re.compile(r"\d+")
_SIGNS = re.compile(r"[+<>%#'≤≥]|-(?![^\W\d])")


def letters(name: object) -> tuple[str, tuple[str, ...]]:
    """A name without its punctuation. Its numbers stay apart, since S[1,2] is not S[12]."""
    text = unicodedata.normalize("NFKD", str(name))
    return _ORNAMENTS.sub("", text).casefold(), tuple(_NUMBERS.findall(text))


class Schema:
    """A network's variables, as one data set names them. Each row of a `long` one is a step of an open loop."""

    def __init__(
        self, network: Network, options: Options, targets: Collection[str] = (), long: bool = False
    ) -> None:
        self.long = long
        self.network = network
        self.options = options
        self.targets = targets
        self.declared = Matcher(options.columns)
        self._variables = []
        for column, name in options.columns.items():
            try:
                self._variables.append(None if name is None else network.variable(name))
            except EvidenceError as error:
                raise DataError(str(error), column=str(column)) from None

    def claim(self, name: Any) -> tuple[int, Variable] | None:
        """The variable that a column of this name would stand for, after the rank of its claim."""
        network = self.network
        if self._variables and (position := self.declared.find(name)) is not None:
            variable = self._variables[position]
            return None if variable is None else (_DECLARED, variable)
        for spelt in dict.fromkeys([name, unquoted(name) if isinstance(name, str) else name]):
            if (position := network.matcher.find(spelt)) is not None:
                return _NAMED, network.variables[network.names[position]]
        if (position := network.matcher.find(name, [letters])) is None or not letters(name)[0]:
            return None
        variable = network.variables[network.names[position]]
        signs = [_SIGNS.findall(text) for text in (str(name), variable.name)]
        return None if all(signs) and signs[0] != signs[1] else (_RESPELT, variable)  # CD4+ is not CD4-.

    def assign(
        self, names: Sequence[Any], file: str | None, counts: int | None = None, levels: int = 0
    ) -> dict[str, int]:
        """Each variable's column, in the table's order. The last `levels` are an index, and yield to others."""
        claims = []
        for position, name in enumerate(names):
            if position != counts and (claim := self.claim(name)):
                claims.append(((claim[0], position >= len(names) - levels), position, claim[1].name))
        best: dict[str, tuple[object, int]] = {}
        for rank, position, variable in sorted(claims):
            first_rank, first = best.setdefault(variable, (rank, position))
            if first != position and first_rank == rank:
                message = f"the column {names[first]!r} also stands for {variable}"
                raise DataError(message, None, str(names[position]), file)
        return {variable: best[variable][1] for variable in sorted(best, key=lambda name: best[name][1])}
