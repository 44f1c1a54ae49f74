"""`ddcompile render`: a picture of a network, a posterior or a circuit."""

from pathlib import Path
from typing import Annotated

import typer

from ddcompile.cli.evidence import read_evidence
from ddcompile.cli.options import Around, Depth, Findings, Let, Memory, ModelFile
from ddcompile.cli.sources import compile_for, posterior_of, read_source
from ddcompile.errors import Error
from ddcompile.render.parts import DEPTH


def render(
    model: ModelFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A .svg, .png, .pdf or .dot file to write.")
    ],
    findings: Findings = None,
    circuit: Annotated[bool, typer.Option("--circuit", help="Draw the arithmetic circuit.")] = False,
    step: Annotated[
        int | None, typer.Option(metavar="NUMBER", help="Draw this step of the circuit, node by node.")
    ] = None,
    expanded: Annotated[bool, typer.Option("--expanded", help="Open each Dirichlet into its chain.")] = False,
    marginals: Annotated[
        bool, typer.Option("--marginals", help="Draw bar charts even with no evidence.")
    ] = False,
    around: Around = None,
    depth: Depth = DEPTH,
    let: Let = None,
    memory: Memory = None,
) -> None:
    """Draw the network, its posterior, or its circuit.

    Examples:
      ddcompile render models/sprinkler.ddm Wet=yes -o posterior.svg
      ddcompile render models/sprinkler.ddm --circuit -o circuit.svg
      ddcompile render models/sprinkler.ddm Wet=yes --step 2 -o step.svg
    """
    from ddcompile.api.model import Model
    from ddcompile.render.picture import format_of

    circuit = circuit or step is not None
    if expanded and circuit:
        raise Error("--expanded opens the network's Dirichlets, so it takes no --circuit or --step")
    format_of(output)  # A wrong name is refused before any work.
    source = read_source(model, memory, let)
    evidence = read_evidence(source.network, findings)
    if circuit:
        given = evidence if evidence or marginals else None
        compile_for(source, evidence).render(output, given, around, depth, step)
    elif evidence or marginals:
        posterior_of(source, evidence).render(output, around, depth, expanded)
    else:
        Model(source.network).render(output, expanded, around, depth)
