"""`ddcompile compile`: a circuit's size, and the circuit as a file."""

from pathlib import Path
from typing import Annotated

import typer

from ddcompile.cli.options import Let, Memory, ModelFile
from ddcompile.cli.sources import compile_source, read_source
from ddcompile.errors import Error


def compile(
    model: ModelFile,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A .ddc file, or Ace's .ac with its .lmap."),
    ] = None,
    observed: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A variable that all evidence will give.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", metavar="NAME", help="Compile only what these variables depend on."),
    ] = None,
    let: Let = None,
    memory: Memory = None,
) -> None:
    """Compile a model to an arithmetic circuit, and print its size.

    The other commands compile for themselves. A saved circuit spares them the search for an elimination order.

    Examples:
      ddcompile compile models/diagnosis.ddm --observed Fever -o diagnosis.ddc
      ddcompile query diagnosis.ddc Fever=yes -t Flu
    """
    source = read_source(model, memory, let)
    if source.fit is not None and (output or observed or target):
        raise Error(
            f"{model} is a fit, which has one circuit for all questions; "
            "give it to query or batch as it is, or leave out -o, --observed and --target to see its size"
        )
    circuit = compile_source(source, observed or (), target or None)
    if output is not None:
        circuit.save(output)
    print(circuit)
