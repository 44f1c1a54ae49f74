"""The lines of a node's label.

Graphviz as WebAssembly has no HTML labels. So each line is plain text in DOT, with bars made of block characters,
which any Graphviz can draw; and once the SVG is laid out, each line draws itself properly in the place of that text.
"""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import graphviz

from ddcompile.render.style import GREY, INK, PALE_GREY, printable, probability

FONT = "Helvetica"  # the layout knows its widths
FAMILY = "Helvetica, Arial, Liberation Sans, sans-serif"  # and these have the same
LONGEST_LINE = 64  # characters, past which the middle is dropped
WRAPPED_LINE = 40  # characters, past which a list goes on in the next line

# In points. The layout allows 11 for each block character, and 17 for each row.
BAR_BLOCKS, BAR_LENGTH, NUMBER_WIDTH = 7, 72, 46
COLUMN_WIDTH, COLUMN_HEIGHT = 10, 42
_RISING = "▁▂▃▄▅▆▇█"

_CARD = re.compile(r'<g id="(\w+)" class="node".*?</g>', re.DOTALL)
_ROW = re.compile(r'<text [^>]*? x="([^"]+)" y="([^"]+)"[^>]*>[^<]*</text>')


class Text(NamedTuple):
    words: str
    colour: str = INK
    bold: bool = False
    size: float = 13

    def rows(self) -> list[str]:
        return [row(self.words)]

    def draw(self, x: float, y: float) -> str:
        return _text(x, y, self, "middle")


class Bar(NamedTuple):
    """A state's name, bar and probability, aligned right."""

    state: str
    share: float
    colour: str

    def rows(self) -> list[str]:
        blocks = ("█" * round(self.share * BAR_BLOCKS)).ljust(BAR_BLOCKS, "░")
        return [row(f"{self.state}  {blocks}  {probability(self.share, 3)}", r"\r")]

    def draw(self, x: float, y: float) -> str:
        left = x - NUMBER_WIDTH - BAR_LENGTH
        return (
            _text(left - 6, y, Text(self.state), "end")
            + _box(left, y - 10.5, BAR_LENGTH, 12, PALE_GREY)
            + _box(left, y - 10.5, self.share * BAR_LENGTH, 12, self.colour)
            + _text(x, y, Text(probability(self.share, 3), size=12), "end")
        )


class ColumnChart(NamedTuple):
    """Columns with heights from 0 to 1, over an axis from `low` to `high`."""

    heights: list[float]
    low: str
    high: str
    colour: str

    def rows(self) -> list[str]:
        columns = "".join(_RISING[round(height * (len(_RISING) - 1))] for height in self.heights)
        return list(map(row, ["", "", columns, f"{self.low} to {self.high}"]))

    def draw(self, x: float, y: float) -> str:
        reach, base = COLUMN_WIDTH * len(self.heights) / 2, y - 15
        columns = (
            _box(x - reach + COLUMN_WIDTH * place, base - rise, COLUMN_WIDTH - 1, rise, self.colour)
            for place, rise in enumerate(height * COLUMN_HEIGHT for height in self.heights)
        )
        return (
            "".join(columns)
            + _box(x - reach, base, 2 * reach - 1, 0.8, GREY)
            + _text(x - reach, y, Text(self.low, GREY, size=12), "start")
            + _text(x + reach, y, Text(self.high, GREY, size=12), "end")
        )


Line = Text | Bar | ColumnChart


def wrapped(opening: str, items: Sequence[str], ending: str = "") -> list[str]:
    """A list with commas, broken into lines between its items."""
    lines = [opening]
    for item in [*(f"{item}, " for item in items[:-1]), *items[-1:]]:
        if lines[-1] and len(lines[-1]) + len(item) > WRAPPED_LINE:
            lines.append("")
        lines[-1] += item
    lines[-1] += ending
    return [line.rstrip() for line in lines]


def escaped(words: str, most: int = LONGEST_LINE) -> str:
    """Text for DOT, where both backslashes and entities have a meaning."""
    return graphviz.escape(printable(words, most).replace("&", "&amp;"))


def row(words: str, ending: str = r"\n") -> str:
    # The layout underrates the width of East Asian characters by about a space each.
    wide = (
        0 if words.isascii() else sum(unicodedata.east_asian_width(c) in "WF" for c in words[:LONGEST_LINE])
    )
    return f"{escaped(words) or ' '}{' ' * wide}{ending}"


def label(rows: Iterable[str]) -> str:
    return graphviz.nohtml("".join(rows).removesuffix(r"\n"))


def tooltip(words: str) -> str:
    # Graphviz reads the backslashes of a tooltip twice over.
    return graphviz.escape(escaped(words, 400))


def redrawn(drawing: str, cards: Mapping[str, Sequence[Line]]) -> str:
    """The SVG with the rows of each node that `cards` names replaced. A line is placed by its last row."""

    def card(found: re.Match[str]) -> str:
        if found[1] not in cards:
            return found[0]
        lines = iter([last for line in cards[found[1]] for last in (*[None] * (len(line.rows()) - 1), line)])
        return _ROW.sub(
            lambda at: "" if (line := next(lines)) is None else line.draw(float(at[1]), float(at[2])),
            found[0],
        )

    drawing = re.sub(r'font-family="[^"]*"', f'font-family="{FAMILY}"', drawing)
    return _CARD.sub(card, drawing) if cards else drawing


def _text(x: float, y: float, text: Text, anchor: str) -> str:
    weight = ' font-weight="bold"' * text.bold
    looks = f'font-family="{FAMILY}" font-size="{text.size}"{weight} fill="{text.colour}"'
    words = html.escape(printable(text.words, LONGEST_LINE))
    return f'<text xml:space="preserve" text-anchor="{anchor}" x="{x:.1f}" y="{y:.1f}" {looks}>{words}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'
