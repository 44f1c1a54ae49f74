"""Which names the language reads as they stand, and quotes for the rest."""

from __future__ import annotations

import json
import re
import unicodedata

RESERVED = frozenset(
    {"variable", "parameter", "constraint", "let", "for", "in", "factor", "feature"}
    | {"if", "else", "and", "or", "not", "_"}
)
COMPARISON = re.compile("[<>]|[=!]=")  # A finding that holds one is a test, unless it is a declared name.
INDEXED = re.compile(r"(\w+)(?:\[(?:0|-?[1-9][0-9]{0,14})(?:,(?:0|-?[1-9][0-9]{0,14}))*\])+")


def word(text: str) -> str:
    """A string, in quotes unless it is a plain name."""
    normal = unicodedata.is_normalized("NFC", text)
    if normal and text.isidentifier() and text not in RESERVED:
        return text
    return json.dumps(text, ensure_ascii=not (normal and text.isprintable()))


def reference(name: str) -> str:
    """The text that refers to a declared name. Whole-number indices need no quotes."""
    indexed = INDEXED.fullmatch(name)
    return name if indexed and word(indexed[1]) == indexed[1] else word(name)
