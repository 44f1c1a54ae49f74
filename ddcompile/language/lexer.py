"""Text to tokens. The patterns are the grammar's; what depends on the tokens before is decided here."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ddcompile.grammar.names import RESERVED
from ddcompile.language.source import MAX_NESTING, Source

_TRIED_IN_ORDER = (
    "ENTRY",
    "PLAIN_DIRICHLET",
    "NAME",
    "NUMBERS",
    "NUMBER",
    "STRING",
    "COMPARE",
    "SIGN",
    "TIMES",
)
_ENDS_A_VALUE = frozenset({"NAME", "STRING", "NUMBER", "NUMBERS", "PLAIN_DIRICHLET", "RPAR", "RSQB"})
_AFTER_A_VALUE = {"weight": "_WEIGHT", "step": "_STEP"}
_STARTS_A_STATEMENT = {"input": "_INPUT", "decision": "_DECISION", "utility": "UTILITY"}
_ADVICE = {
    ".": "; a decimal point needs a digit after it",
    '"': "; the quotation is not closed on this line",
    **dict.fromkeys(
        "'\u2018\u2019\u201c\u201d", '; names are quoted with straight double quotes, "like this"'
    ),
    **dict.fromkeys("\u2212\u2013", "; write a minus sign as -"),
    "%": "; write a probability as a number between 0 and 1",
    "&": "; write 'and'",
    "!": "; write 'not'",
}


@dataclass(slots=True)
class Token:
    """`type` is the grammar's name for the token, and `text` is normalised and unquoted."""

    type: str
    text: str
    at: int


class Lexer:
    def __init__(self, terminals: Iterable[Any]) -> None:
        patterns = {terminal.name: terminal.pattern for terminal in terminals}
        self.literals = {pattern.value: name for name, pattern in patterns.items() if pattern.type == "str"}
        groups = "|".join(f"(?P<{name}>{patterns[name].to_regexp()})" for name in _TRIED_IN_ORDER)
        self.pattern = re.compile(rf"[^\S\n]*+(?:#.*)?+(?:(?P<_END>[\n;]|\Z)|{groups}|(?P<mark>\.\.|.))")

    def tokens(
        self, source: Source, brackets: list[tuple[Token, bool]], query: bool = False
    ) -> Iterator[Token]:
        """The tokens. `brackets` is kept up to date with those open, and whether each one joins lines."""
        literals = self.literals
        previous = "LBRACE"
        end: Token | None = None
        for found in self.pattern.finditer(source.text):
            kind: str = found.lastgroup  # type: ignore[assignment]
            text, at = found[kind], found.start(kind)
            if kind == "_END":
                joined = text != ";" and (previous == "COMMA" or (brackets and brackets[-1][1]))
                if end is None and not joined and previous != "LBRACE":
                    end = Token(kind, text, at)
                continue
            if end is not None:
                if text != "}":
                    yield end
                    previous = "_END"
                end = None
            if kind == "NAME":
                if text in RESERVED:
                    kind = literals[text]
                elif text in _AFTER_A_VALUE and previous in _ENDS_A_VALUE:
                    kind = _AFTER_A_VALUE[text]
                elif text in _STARTS_A_STATEMENT and previous in ("_END", "LBRACE") and not query:
                    kind = _STARTS_A_STATEMENT[text] if self._is_keyword(found) else kind
                elif not (text.isascii() and text.isidentifier()):
                    text = _identifier(source, text, at)
            elif kind == "mark":
                if text not in literals:
                    raise source.error(_stray(text), at)
                kind = "OPEN" if text == "[" and previous not in _ENDS_A_VALUE else literals[text]
            elif kind == "STRING":
                text = _unquoted(source, text, at)
            yield (token := Token(kind, text, at))
            if kind in {"LPAR", "ENTRY", "OPEN", "LSQB", "LBRACE"}:
                brackets.append((token, kind != "LBRACE" or previous == "IN"))
                if len(brackets) > MAX_NESTING:
                    raise source.too_deep(at)
            elif kind in {"RPAR", "RSQB", "RBRACE"}:
                brackets.pop()
            previous = kind
        yield Token("$END", "", len(source.text.rstrip()))

    def _is_keyword(self, found: re.Match[str]) -> bool:
        """Whether what comes next could not follow a name at the start of a statement."""
        after = self.pattern.match(found.string, found.end())
        assert after is not None
        if after["STRING"] or (after["NAME"] and after["NAME"] not in RESERVED):
            return True
        value = (
            after.lastgroup in ("NUMBER", "SIGN", "ENTRY") or after["mark"] == "(" or after["NAME"] == "not"
        )
        return value and found["NAME"] == "utility"


def _stray(character: str) -> str:
    return f"unexpected character {character!r}{_ADVICE.get(character, '')}"


def _identifier(source: Source, text: str, at: int) -> str:
    name = unicodedata.normalize("NFC", text)
    if not name.isidentifier():
        offset = next((i for i, character in enumerate(text) if not f"_{character}".isidentifier()), 0)
        raise source.error(_stray(text[offset]), at + offset)
    return name


def _unquoted(source: Source, text: str, at: int) -> str:
    # Normalising first leaves escapes as a way to write any string exactly.
    try:
        return json.loads(unicodedata.normalize("NFC", text), strict=False)
    except json.JSONDecodeError as error:
        raise source.error(
            "a quoted name takes JSON's escapes, such as \\\\ and \\\"", at + error.pos
        ) from None
