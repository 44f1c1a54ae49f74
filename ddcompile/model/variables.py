"""Variables, and the one rule that says whether a value is a state, for evidence, cells and declarations."""

from __future__ import annotations

import datetime
import decimal
import math
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from ddcompile.errors import EvidenceError, listing, suggestion
from ddcompile.model.bins import Bins, bins_of, edge_text, interval
from ddcompile.model.readonly import frozen

State = str | int | float | bool
Key = TypeVar("Key", bound=Hashable)

MAX_STATES = 1_000_000

_TRUTHS = {"false": 0, "true": 1}
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d[t ]\d\d:\d\d.*")
_LARGEST_FRACTION = 2**23  # From here up, every float32 is a whole number.


def is_null(value: Any) -> bool:
    """Whether a value stands for no observation: None, NaN, NaT, pandas' NA or a masked entry."""
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    if isinstance(value, decimal.Decimal):
        return value.is_nan()
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


def as_state(value: Any) -> State:
    """The state that any value stands for. What is not a number or a truth value becomes text."""
    if type(value) in (str, int, float, bool):
        return value
    if isinstance(value, np.floating):
        return float(str(value))  # The 0.1 that a float32 means, rather than 0.10000000149.
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.char}8[us]")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, tuple | list):
        return str(tuple(part if part is None or type(part) is tuple else as_state(part) for part in value))
    if isinstance(value, datetime.timedelta):
        return str(datetime.timedelta(value.days, value.seconds, value.microseconds))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)


def as_typed(text: str) -> str:
    """Without what no reader can see: its accents are composed, and its no-break spaces are plain ones."""
    return (
        text
        if text.isascii()
        else unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\u202f", " ")
    )


def spelling(value: object) -> str | int | float:
    """What is left of a name or state without its case, its surrounding spaces and its type."""
    text = as_typed(str(as_state(value))).strip().casefold()
    if text[:1].isalpha() or "_" in text:  # Python reads 1_000 as a number; people do not.
        return text
    for parse in (int, float):
        try:
            number = parse(text)
            return number if math.isfinite(number) else text
        except (ValueError, OverflowError):
            continue
    return text


def _meaning(value: object) -> Hashable:
    """What is left after a trip through a file or another library, each of which has its own notation."""
    plain = spelling(value)
    if isinstance(plain, float) and abs(plain) < _LARGEST_FRACTION and float(np.float32(plain)) == plain:
        return as_state(np.float32(plain))
    if not isinstance(plain, str):
        return plain
    if plain.startswith(("(", "[", "]")):
        return interval(plain) or plain.replace(", ", ",")
    if plain.endswith("%") and not isinstance(number := spelling(plain.rstrip("%")), str):
        return round(number / 100, 15) if abs(number) < 1e308 else plain
    if _MOMENT.fullmatch(plain):
        try:
            return as_state(datetime.datetime.fromisoformat(plain.upper()))
        except ValueError:
            return plain
    return _TRUTHS.get(plain, plain)


class Matcher(Generic[Key]):
    """Finds a key's position. An exact match wins; otherwise the only key that agrees in some looser form."""

    def __init__(self, keys: Iterable[Key]) -> None:
        self.exact = {key: position for position, key in enumerate(keys)}
        self._loose: dict[object, dict[Hashable, int | None]] = {}

    def find(
        self, value: Any, forms: Iterable[Callable[[Any], Hashable]] = (spelling, _meaning)
    ) -> int | None:
        try:
            return self.exact[value]
        except (KeyError, TypeError, ValueError):
            pass
        for form in forms:
            positions = self._positions(form)
            if (plain := form(value)) in positions:
                return positions[plain]
        return None

    def _positions(self, form: Callable[[Any], Hashable]) -> dict[Hashable, int | None]:
        """Each key's position by its form, with None where two keys share one."""
        if form not in self._loose:
            positions: dict[Hashable, int | None] = {}
            for key, position in self.exact.items():
                plain = form(key)
                positions[plain] = None if plain in positions else position
            self._loose[form] = positions
        return self._loose[form]


@dataclass(frozen=True)
class Variable:
    """A variable and its states. A `measured` variable has none: it takes any number, or if `whole` a count.

    A domain declared with `step` is for measurements: its states are evenly spaced and ascending,
    and any number stands for the nearest of them. Where the states spell intervals, a number stands for
    its bin. `edges` makes bins of states that have other names, and has one number more than there are states.
    """

    name: str
    states: tuple[State, ...]
    step: float | None = None
    edges: tuple[float, ...] | None = None
    whole: bool = False

    @property
    def measured(self) -> bool:
        return not self.states

    @property
    def size(self) -> int:
        """The length of its axis in a table. A measured variable's one position stands for its value."""
        return len(self.states) or 1

    def measurement(self, value: object) -> float:
        """The number that a measured variable was given."""
        number = spelling(int(value) if isinstance(value, bool | np.bool_) else value)
        if isinstance(number, str) or abs(number) > 1e308 or (self.whole and (number < 0 or number % 1)):
            raise EvidenceError(self.lacks(value))
        return float(number)

    @cached_property
    def matcher(self) -> Matcher[State]:
        return Matcher(self.states)

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """Each state's numeric value, or None unless all have one. True is 1, and so is "1"."""
        values = [spelling(state) if isinstance(state, str) else state for state in self.states]
        return None if any(isinstance(value, str) for value in values) else frozen(np.array(values, float))

    @cached_property
    def bins(self) -> Bins | None:
        if self.edges is not None and not all(isinstance(spelling(state), str) for state in self.states):
            return None  # A number would be both a name and a measurement.
        return bins_of(self.states, self.edges)

    @property
    def takes_measurements(self) -> bool:
        return self.step is not None or self.bins is not None

    @cached_property
    def largest(self) -> float | None:
        """The largest number that is a state, or a finite edge of a bin."""
        numbers = self.numbers if self.bins is None else np.append(self.bins.least, self.bins.greatest)
        return None if numbers is None else float(numbers[np.isfinite(numbers)].max(initial=-math.inf))

    def locate(self, measurements: np.ndarray) -> np.ndarray:
        """Each number's bin or nearest state, where ties go up. -1 means out of range."""
        if self.step is None:
            assert self.bins is not None
            return self.bins.locate(measurements)
        last = len(self.states) - 1
        # Rounding makes 0.15 a tie between 0.1 and 0.2, as it is in decimals.
        with np.errstate(all="ignore"):
            steps = np.round((measurements - float(self.states[0])) / self.step, 9)
        inside = (steps >= -0.5) & (steps <= last + 0.5)
        return np.where(inside, np.minimum(np.floor(steps + 0.5), last), -1).astype(np.int32)

    def find(self, value: object) -> int | None:
        """The position of the state that `value` names, if any."""
        position = self.matcher.find(value)
        if position is not None or not self.takes_measurements:
            return position
        if isinstance(number := spelling(value), str) or abs(number) > 1e308:
            return None
        position = int(self.locate(np.array(float(number))))
        return None if position < 0 else position

    def index(self, value: object) -> int:
        """The position of the state that `value` names."""
        position = self.find(value)
        if position is None:
            raise EvidenceError(self.lacks(value))
        return position

    def lacks(self, value: object) -> str:
        """Why `value` is not a state."""
        if self.measured:
            kind = "a whole number from 0 up" if self.whole else "a finite number"
            return f"{self.name} takes {kind}, not {value!r:.80}"
        if self.step is not None:
            return f"{self.name} takes a number from {self.states[0]} to {self.states[-1]}, not {value!r}"
        hint = suggestion(value, self.states) if self.bins is None or isinstance(spelling(value), str) else ""
        edges = f", with the edges {listing(list(map(edge_text, self.edges)))}" if self.edges else ""
        return f"{self.name} has no state {value!r} (its states are {listing(self.states)}{edges}){hint}"
