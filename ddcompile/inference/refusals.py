"""A refusal blames only what the user declared."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from ddcompile.errors import TooLargeError
from ddcompile.model.network import Network

# What follows a declared name in that of an auxiliary variable, a noisy-OR's link, a clone or a chain's running sum.
_SUFFIX = re.compile(r"(#\d+|\N{DAGGER}\d+'*|'\d+|: [^:]*| \+ 0)$")


def as_declared(error: TooLargeError, *networks: Network) -> TooLargeError:
    """The same refusal, with each inner variable replaced by the one that it was made for, or else left out."""

    def declared(name: str) -> str | None:
        while not any(name in n.variables or name in n.parameters or name in n.components for n in networks):
            name, stripped = _SUFFIX.subn("", name)
            if not stripped:
                return None
        return name

    return error.reworded(variables=list(dict.fromkeys(filter(None, map(declared, error.variables)))))


@contextlib.contextmanager
def blaming_declared(*networks: Network) -> Iterator[None]:
    try:
        yield
    except TooLargeError as error:
        raise as_declared(error, *networks) from None
