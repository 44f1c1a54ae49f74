"""Every error that the package raises. Each carries its place and cause as data, and is formatted here."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

_EXCERPT = 100


class Location(NamedTuple):
    """A place in a file. Lines and columns count from 1, and `text` is the whole line."""

    file: str
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Error(Exception):
    """The base of every error that bad input can cause."""


class ModelError(Error):
    """A model, or an expression in a query, is malformed."""

    def __init__(self, message: str, where: Location | None = None) -> None:
        super().__init__(message, where)
        self.message = message
        self.where = where
        place: tuple[Any, ...] = where or (None, None, None, None)
        self.file, self.line, self.column, self.text = place

    def __str__(self) -> str:
        if self.where is None:
            return self.message
        _, _, column, text = self.where
        start = max(0, column - 1 - _EXCERPT // 2) if len(text) > _EXCERPT else 0
        excerpt = "".join(c if c.isprintable() else " " for c in text[start : start + _EXCERPT]).rstrip()
        heading = f"{self.where}: {self.message}"
        return f"{heading}\n{excerpt}\n{' ' * (column - 1 - start)}^" if excerpt else heading


class EvidenceError(Error):
    """A question names a variable or state that the model lacks, or cannot be answered as put."""


class ImpossibleEvidenceError(EvidenceError):
    """The evidence has probability exactly zero.

    The search for the findings to blame takes many queries, so it waits until the message or `findings` is read.
    """

    search: Callable[[], tuple[dict[Any, Any], str]] | None = None

    @cached_property
    def _conflict(self) -> tuple[dict[Any, Any], str]:
        search, self.search = self.search, None
        return search() if search else ({}, "")

    @property
    def findings(self) -> dict[Any, Any]:
        """A smallest set of findings that conflict, if the error is about one case."""
        return self._conflict[0]

    def __str__(self) -> str:
        return "\n".join(filter(None, [super().__str__(), self._conflict[1]]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {"_conflict": self._conflict}


class DataError(Error):
    """A table cannot be used. `row` counts data rows from 1."""

    def __init__(
        self, message: str, row: int | None = None, column: str | None = None, file: str | None = None
    ) -> None:
        super().__init__(message, row, column, file)
        self.message = message
        self.row = row
        self.column = column
        self.file = file

    def __str__(self) -> str:
        row = None if self.row is None else f"row {self.row}"
        column = None if self.column is None else f"column {self.column!r}"
        place = ", ".join(part for part in (self.file, row, column) if part)
        return f"{place}: {self.message}" if place else self.message


class TooLargeError(Error):
    """The job passes the memory budget or a stated limit. `needed` and `allowed` are in bytes."""

    def __init__(
        self,
        message: str,
        needed: float | None = None,
        allowed: float | None = None,
        variables: Sequence[str] = (),
        advice: str = "",
    ) -> None:
        super().__init__(message, needed, allowed, tuple(variables), advice)
        self.message = message
        self.needed = needed
        self.allowed = allowed
        self.variables = tuple(variables)
        self.advice = advice

    def reworded(
        self, message: str | None = None, variables: Sequence[str] | None = None, advice: str | None = None
    ) -> TooLargeError:
        """The same refusal, in the terms of the call that the user made."""
        variables = self.variables if variables is None else variables
        return TooLargeError(
            message or self.message, self.needed, self.allowed, variables, advice or self.advice
        )

    def __str__(self) -> str:
        text = self.message
        if self.needed is not None and self.allowed is not None:
            text += f": it needs {byte_size(self.needed)} of memory and {byte_size(self.allowed)} is allowed"
        if self.variables:
            text += f"\nVariables to blame: {listing(self.variables)}"
        return f"{text}\n{self.advice}" if self.advice else text


def byte_size(count: float) -> str:
    """A number of bytes, for people."""
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} PiB"


def listing(items: Collection[object], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(map(str, itertools.islice(items, most)))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def suggestion(wrong: object, valid: Iterable[object]) -> str:
    """ "; did you mean ...?" with the valid name nearest to `wrong`, or nothing if none is near."""
    import difflib

    spellings = {str(name).casefold(): name for name in valid}
    nearest = difflib.get_close_matches(str(wrong)[:200].casefold(), spellings, n=1, cutoff=0.55)
    return f"; did you mean {spellings[nearest[0]]!r}?" if nearest else ""
