"""Files to text and back: gzip, encodings and the limit on size."""

from __future__ import annotations

import gzip
import io
import os
import zlib

from ddcompile.atomic import replacing
from ddcompile.decoding import as_utf8, check_encoding
from ddcompile.errors import Error, ModelError, TooLargeError, byte_size
from ddcompile.formats.source import FileText

FilePath = str | os.PathLike[str]

SAVED_KINDS = {".ddc": "circuit", ".ddf": "fit"}  # the files that hold more than a model
MAX_TEXT_BYTES = 2**28
_FIRST_READ = 2**24
_GZIP_MAGIC = b"\x1f\x8b"


def split_name(file: FilePath) -> tuple[str, str]:
    """A file's stem and its extension in lower case, both without any .gz."""
    stem, extension = os.path.splitext(os.path.basename(file))
    if extension.lower() == ".gz":
        stem, extension = os.path.splitext(stem)
    return stem, extension.lower()


def read_bytes(file: str, limit: int) -> bytes:
    """A file's content, decompressed if it is gzipped, whatever its name says."""
    try:
        with open(file, "rb") as raw:
            packed = raw.peek(2)[:2] == _GZIP_MAGIC
            stream = gzip.GzipFile(fileobj=raw) if packed else raw
            data = stream.read(_FIRST_READ)
            if len(data) < _FIRST_READ:
                return data
            # Seeking in gzip decompresses without keeping anything, so a bomb is measured before it is held.
            stream.seek(limit)
            if stream.read(1):
                raise _too_long(file, limit)
            stream.seek(0)
            return stream.read(limit)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ModelError(f"cannot read {file}: its gzip data is damaged ({error})") from error
    except IsADirectoryError as error:
        raise Error(f"cannot read {file}: it is a folder") from error
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from error


def read_text(path: FilePath, encoding: str | None = None) -> FileText:
    """A file's text, with every line ending in a bare newline. `encoding` overrules what XML declares."""
    check_encoding(encoding)
    file = os.fspath(path)
    data = read_bytes(file, MAX_TEXT_BYTES)
    try:
        text = b"".join(as_utf8(io.BytesIO(data), len(data), encoding)).decode()
    except UnicodeError as error:
        raise ModelError(
            f"cannot read {file}: {error}, or open it with ddc.load(path, encoding=NAME)"
        ) from None
    return FileText(file, io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True))


def write_bytes(file: str, data: bytes, limit: int) -> None:
    """Write a file whole or not at all, gzipped if its name says so, and never one too long to read back."""
    if len(data) > limit:
        raise _too_long(file, limit)
    with replacing(file) as draft:
        draft.write_bytes(gzip.compress(data, 6, mtime=0) if file.lower().endswith(".gz") else data)


def write_text(file: str, text: str) -> None:
    try:
        write_bytes(file, text.encode(), MAX_TEXT_BYTES)
    except UnicodeEncodeError as error:
        raise ModelError(
            f"cannot write {file}: a name holds {text[error.start]!r}, which is not text"
        ) from None


def _too_long(file: str, limit: int) -> TooLargeError:
    return TooLargeError(f"{file} passes the limit of {byte_size(limit)} on a file's decompressed size")
