"""The text being read: places in it, errors that point at them, and the limits on what it may ask for."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ddcompile.decoding import LineIndex
from ddcompile.errors import Location, ModelError, TooLargeError
from ddcompile.model.statements import MAX_NAMED_ENTRIES

MAX_NESTING = 100


class Limit(NamedTuple):
    """How much of something one model may use in all."""

    what: str
    most: int


ITERATIONS = Limit("loop iterations", 2_000_000)
STATEMENTS = Limit("statements made by loops", 5_000_000)
STATES = Limit("states in ranges and definitions", 50_000_000)
ENTRIES = Limit("table entries", 2**28)
TERMS = Limit("terms that lets, logit and softmax stand for", 5_000_000)
UNCERTAIN_ENTRIES = Limit("table entries that depend on parameters", MAX_NAMED_ENTRIES)


class LimitError(ModelError, TooLargeError):
    """A model passes a stated limit at a known place."""

    def __init__(self, message: str, where: Location | None = None) -> None:
        super().__init__(message, where)
        # The two bases take different arguments, and pickle replays these.
        self.args = (message, where)
        self.needed = None


class Source(LineIndex):
    """A model's text. A place is an offset into `text`, and is called `at` throughout this package."""

    def __init__(self, text: str, file: str) -> None:
        super().__init__(file, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
        self._spent: Counter[Limit] = Counter()

    def error(self, message: str, at: int) -> ModelError:
        return ModelError(message, self.locate(at))

    def too_deep(self, at: int) -> LimitError:
        return LimitError(f"nesting passes the limit of {MAX_NESTING} levels", self.locate(at))

    def spend(self, limit: Limit, amount: int, at: int) -> None:
        """Counts work before it is done, and refuses it past the limit."""
        self._spent[limit] += amount
        if self._spent[limit] > limit.most:
            message = f"the model passes the limit of {limit.most:,} {limit.what}"
            raise LimitError(message, self.locate(at))
