"""`ddcompile convert`: a model from one file format to another."""

from pathlib import Path
from typing import Annotated

import typer


def convert(
    source: Annotated[Path, typer.Argument(metavar="FROM", help="The model to read.")],
    target: Annotated[
        Path,
        typer.Argument(metavar="TO", help="A .ddm, .bif, .net, .xdsl, .xmlbif or .uai file; .gz packs it."),
    ],
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The encoding of FROM, such as cp1250.")
    ] = None,
) -> None:
    """Write a model in another file format.

    The new file's extension names the format.

    Examples:
      ddcompile convert models/ising.ddm ising.uai
    """
    from ddcompile import formats

    formats.write(formats.read(source, encoding=encoding), target)
