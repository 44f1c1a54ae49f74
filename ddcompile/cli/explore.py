"""`ddcompile explore`: the explorer in a browser, from a server that only this machine can reach."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from ddcompile.cli.evidence import read_evidence
from ddcompile.cli.options import Around, Depth, Findings, Let, Memory, ModelFile
from ddcompile.cli.sources import Source, compile_source, read_source
from ddcompile.render.parts import DEPTH, focus_on

if TYPE_CHECKING:
    from ddcompile.explorer.details import Subject


def explore(
    model: ModelFile,
    findings: Findings = None,
    port: Annotated[
        int,
        typer.Option(min=0, max=65535, metavar="N", show_default=False, help="The default is any free port."),
    ] = 0,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    around: Around = None,
    depth: Depth = DEPTH,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many steps of an open loop to show.")
    ] = None,
    let: Let = None,
    memory: Memory = None,
) -> None:
    """Click states in a browser and watch the beliefs move.

    It prints the address of a server on this machine, and runs until Ctrl-C.

    Examples:
      ddcompile explore models/diagnosis.ddm Fever=yes
      ddcompile explore models/weather.ddm --steps 7 --port 8000 --no-browser
    """
    from ddcompile.explorer import require

    require("starlette", "uvicorn")
    import threading
    import webbrowser

    from ddcompile.api.exploring import session_for
    from ddcompile.explorer.server import Server

    with Server(port) as server:
        source = read_source(model, memory, let)
        evidence = read_evidence(source.network, findings)
        session = session_for(_subject(source), evidence, focus_on(around, depth), steps)
        print(server.address, flush=True)
        typer.echo("The explorer is at that address. Ctrl-C stops it.", err=True)
        if not no_browser:
            # A browser in the terminal does not return until it is closed.
            threading.Thread(target=webbrowser.open, args=(server.address,), daemon=True).start()
        server.run(session)


def _subject(source: Source) -> "Subject":
    from ddcompile.api.exploring import fit_subject
    from ddcompile.api.model import Model
    from ddcompile.api.solution import Solution
    from ddcompile.backends.deciding import Decider
    from ddcompile.explorer.details import Subject

    if source.fit:
        return fit_subject(source.fit)
    saved = source.saved
    if saved.observed:  # Any finding may be cleared, so none can be promised.
        saved = replace(saved, observed=(), order=())
    return Subject(
        lambda: compile_source(Source(saved)),
        lambda: Model(saved.network),
        lambda evidence: Solution(Decider(saved), evidence),
        learnt=saved.cases is not None,
        memory=saved.memory,
    )
