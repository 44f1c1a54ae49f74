"""What every picture, plot and table shares: colours, numbers and harmless names."""

from __future__ import annotations

import math
from collections.abc import Iterable

# Okabe and Ito's palette, which colour-blind readers can tell apart, and a pale tint of each for fills.
BLUE, PALE_BLUE = "#0072B2", "#DCECF6"
ORANGE, PALE_ORANGE = "#E69F00", "#FCEFD2"
GREEN, PALE_GREEN = "#009E73", "#D9F1E9"
PURPLE, PALE_PURPLE = "#CC79A7", "#F7EBF2"
VERMILION = "#D55E00"
INK, GREY, PALE_GREY = "#222222", "#5A5A5A", "#EEEEEE"
SERIES_COLOURS = BLUE, ORANGE, GREEN, VERMILION, "#56B4E9", PURPLE, "#F0E442", "#999999"

MOST_WHOLE_DIGITS = 9  # A longer number is easier to read with an exponent.


def printable(name: object, most: int | None = None) -> str:
    """A user's name with its control characters spelled out, and its middle dropped if it is longer than `most`."""
    text = str(name)
    if not text.isprintable():
        text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    if most is not None and len(text) > most:
        return f"{text[: most // 2 - 1]}...{text[2 - most // 2 :]}"
    return text


def probability(value: float, places: int = 4) -> str:
    """Fixed decimals, except that only an exact 0 or 1 is printed as one."""
    text = f"{value:.{places}f}"
    if 0 < value < 10.0**-places:
        return f"{value:.1e}"
    return f">0.{'9' * places}" if float(text) == 1 and value < 1 - 1e-12 else text


def exponential(logarithm: float, digits: int = 4) -> str:
    """exp(logarithm), even where that is beyond the range of floats."""
    if abs(logarithm) < 700 or not math.isfinite(logarithm):
        return f"{math.exp(logarithm):.{digits}g}"
    if abs(logarithm) > 1e11:  # No digit before the exponent would be right.
        return f"10^({logarithm / math.log(10):.{digits}g})"
    power, fraction = divmod(logarithm / math.log(10), 1)
    mantissa, carry = f"{10**fraction:.{digits - 1}e}".split("e")
    return f"{float(mantissa):.{digits}g}e{power + int(carry):+.0f}"


def digits_apart(values: Iterable[float], least: int) -> int:
    """The significant digits, from `least` up, that tell these numbers apart and show their whole parts in full."""
    finite = set(filter(math.isfinite, values))
    digits = next(n for n in range(least, 18) if len({f"{value:.{n}g}" for value in finite}) == len(finite))
    whole = len(f"{max(map(abs, finite), default=0):.0f}")
    return max(digits, whole) if whole <= MOST_WHOLE_DIGITS else digits


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
