"""Lines and tables with small bars, laid out as text or as HTML. Every string in them is taken as plain text."""

from __future__ import annotations

import html
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ddcompile.render.style import BLUE, PALE_GREY, printable

BAR_WIDTH = 20  # characters
_EIGHTHS = " ▏▎▍▌▋▊▉█"
_LINE, _DOT = "─", "●"


class ShareBar(NamedTuple):
    """A bar from 0 to `share`, on a scale that ends at 1."""

    share: float


class Span(NamedTuple):
    """An interval and a point within it, on a scale from 0 to 1."""

    low: float
    point: float
    high: float


Cell = str | ShareBar | Span


class Sheet(NamedTuple):
    """A table. `numeric` lists the columns that are aligned right."""

    header: tuple[str, ...]
    rows: Sequence[tuple[Cell, ...]]
    numeric: tuple[int, ...] = ()


Section = str | Sheet


class Tabular:
    """A result that prints as tables, and shows them in a notebook."""

    __slots__ = ()

    def _sections(self) -> list[Section]:
        raise NotImplementedError

    def __str__(self) -> str:
        return as_text(self._sections())

    def _repr_html_(self) -> str:
        return as_html(self._sections())


def sections_of(result: Tabular) -> list[Section]:
    """What it prints, for whoever lays that out another way. The method is kept out of a user's sight."""
    return result._sections()


def as_text(sections: Iterable[Section], bars: bool = True) -> str:
    """Text that standard output can encode, with a blank line around each table."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    blocks = _EIGHTHS.encode(encoding, "replace").decode(encoding) == _EIGHTHS

    def written(cell: Cell) -> str:
        if isinstance(cell, str):
            return printable(cell).encode(encoding, "backslashreplace").decode(encoding)
        return _drawn(cell, blocks) if bars else ""

    text = "\n".join(
        written(section) if isinstance(section, str) else f"\n{_aligned(section, written)}\n"
        for section in sections
    )
    return text.replace("\n\n\n", "\n\n").strip("\n")


def _aligned(sheet: Sheet, written: Callable[[Cell], str]) -> str:
    columns = []
    for number, column in enumerate(zip(sheet.header, *sheet.rows, strict=True)):
        cells = list(map(written, column))
        widths = list(map(_width, cells))
        if most := max(widths):
            pad = str.rjust if number in sheet.numeric else str.ljust
            columns.append(
                [pad(cell, len(cell) + most - width) for cell, width in zip(cells, widths, strict=True)]
            )
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _drawn(cell: ShareBar | Span, blocks: bool) -> str:
    if isinstance(cell, ShareBar):
        if not blocks:
            return "#" * round(cell.share * BAR_WIDTH)
        whole, eighths = divmod(round(cell.share * BAR_WIDTH * 8), 8)
        return (_EIGHTHS[-1] * whole + _EIGHTHS[eighths]).rstrip()
    low, point, high = (min(max(int(share * BAR_WIDTH), 0), BAR_WIDTH - 1) for share in cell)
    line, dot = (_LINE, _DOT) if blocks else "-o"
    marks = (dot if place == point else line if low <= place <= high else " " for place in range(BAR_WIDTH))
    return f"|{''.join(marks)}|"


def as_html(sections: Iterable[Section]) -> str:
    """A fragment for a notebook."""
    parts = (
        f'<pre style="margin:0">{_marked(section)}</pre>' if isinstance(section, str) else _table(section)
        for section in sections
    )
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(sheet: Sheet) -> str:
    def line(tag: str, row: tuple[Cell, ...]) -> str:
        cells = (
            f'<{tag} style="text-align:{"right" if number in sheet.numeric else "left"}">{_marked(cell)}</{tag}>'
            for number, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in sheet.rows)
    return f"<table><thead>{line('th', sheet.header)}</thead><tbody>{body}</tbody></table>"


def _marked(cell: Cell) -> str:
    if isinstance(cell, str):
        return html.escape(printable(cell))
    if isinstance(cell, ShareBar):
        marks = _block(0, cell.share, 0)
    else:
        marks = _block(cell.low, cell.high, 4) + _block(cell.point - 0.01, cell.point + 0.01, 0)
    return f'<div style="position:relative;width:120px;height:11px;background:{PALE_GREY}">{marks}</div>'


def _block(start: float, stop: float, inset: int) -> str:
    place = f"left:{start:.1%};width:{stop - start:.1%};top:{inset}px;bottom:{inset}px"
    return f'<div style="position:absolute;{place};background:{BLUE}"></div>'
