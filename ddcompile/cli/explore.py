"""`ddcompile explore`: the explorer in a browser, from a server that only this machine can reach."""

from typing import Annotated

import typer

from ddcompile.cli.evidence import read_evidence
from ddcompile.cli.options import Findings, Let, Memory, ModelFile
from ddcompile.cli.sources import compile_source, read_source
from ddcompile.render.parts import DEPTH, focus_on


def explore(
    model: ModelFile,
    findings: Findings = None,
    port: Annotated[
        int,
        typer.Option(min=0, max=65535, metavar="N", show_default=False, help="The default is any free port."),
    ] = 0,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    around: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Draw only the part near this name.")
    ] = None,
    depth: Annotated[int, typer.Option(min=0, metavar="LINKS", help="How far --around reaches.")] = DEPTH,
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
    from dataclasses import replace

    from ddcompile.api.exploring import session_for
    from ddcompile.api.model import Model
    from ddcompile.explorer.server import Server

    with Server(port) as server:
        source = read_source(model, memory, let)
        network, fit = source.network, source.fit
        evidence = read_evidence(network, findings)
        if source.saved.observed:  # Any finding may be cleared, so none can be promised.
            source = source._replace(saved=replace(source.saved, observed=(), order=()))
        session = session_for(
            compile_source(source),
            evidence,
            focus_on(around, depth),
            steps,
            lambda: fit.model if fit else Model(network),
            "posterior" if fit else "prior",
        )
        print(server.address, flush=True)
        typer.echo("The explorer is at that address. Ctrl-C stops it.", err=True)
        if not no_browser:
            # A browser in the terminal does not return until it is closed.
            threading.Thread(target=webbrowser.open, args=(server.address,), daemon=True).start()
        server.run(session)
