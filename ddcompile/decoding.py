"""Bytes to text, for tables and model files alike, and places in that text."""

from __future__ import annotations

import bisect
import codecs
import io
import itertools
import operator
from collections.abc import Iterator
from functools import cached_property

from ddcompile.errors import Error, Location

# What Windows saves around the world, and what XML files declare. Rarer ones would win on a few accents.
CODE_PAGES = (
    *(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949, 950)),
    *(f"iso8859-{part}" for part in (1, 2, 5, 7, 9, 15)),
    *("gbk", "shift_jis_2004", "euc_jp", "koi8-r"),
)
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


class LineIndex:
    """A file's text, in which an offset has a line and a column. The lines are found on first use."""

    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self.text = text

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _starts(self) -> list[int]:
        letters = itertools.accumulate(map(len, self.lines), initial=0)
        return list(map(operator.add, letters, itertools.count()))  # And a newline for each earlier line.

    def locate(self, offset: int) -> Location:
        line = bisect.bisect_right(self._starts, offset)
        return Location(self.file, line, offset - self._starts[line - 1] + 1, self.lines[line - 1])


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode("ascii" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        raise Error(f"encoding is a name such as 'utf-8' or 'cp1250', not {encoding!r}") from None


def as_utf8(stream: io.BufferedIOBase, size: int, encoding: str | None = None) -> Iterator[bytes]:
    """The text in UTF-8, from about `size` bytes at a time, or a `UnicodeError` that is worded for users.

    Without an `encoding`, chardet names it. Plain ASCII is UTF-8 already, so chardet sees the first chunk that is not.
    """
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    done = 0
    try:
        while chunk := stream.read(size):
            if decoder is None and (b"\0" in chunk or not chunk.isascii()):
                chunk += b"" if b"\0" in chunk else stream.readline(size)  # Never half a character.
                encoding = _encoding_of(chunk)
                decoder = codecs.getincrementaldecoder(encoding)()
            text = chunk if decoder is None else decoder.decode(chunk).encode()
            yield text if done else text.removeprefix(codecs.BOM_UTF8)
            done += len(chunk)
        if decoder is not None:
            decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        at = done + len(chunk) - len(error.object) + error.start + 1
        near = error.object[max(error.start - 20, 0) : error.end + 20].decode(str(encoding), "replace")
        raise UnicodeError(f"byte {at:,} is not {encoding}, in {near!r}; save the file as UTF-8") from None


def _encoding_of(data: bytes) -> str:
    """Where chardet knows none, decoding as UTF-8 says which byte is at fault."""
    import chardet

    found = chardet.detect(
        data,
        max_bytes=len(data),
        include_encodings=[*_UNICODE, *CODE_PAGES],
        prefer_superset=True,
        compat_names=False,
    )
    return found["encoding"] or "utf-8"
