"""`ddcompile structure`: a network's graph, from a table alone."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ddcompile.cli.options import (
    AsJson,
    Columns,
    Counts,
    Encoding,
    Memory,
    Missing,
    TableFile,
    check_output,
    table_of,
)
from ddcompile.cli.results import json_text
from ddcompile.errors import Error

if TYPE_CHECKING:
    from ddcompile import Structure


def structure(
    table: TableFile,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="MODEL", help="Write the model with its priors, as .ddm, for `learn`."
        ),
    ] = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="PARENT->CHILD", help="An edge to keep.")
    ] = None,
    forbid: Annotated[
        list[str] | None, typer.Option(metavar="PARENT->CHILD", help="An edge to rule out.")
    ] = None,
    tier: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,NAME", help="One more tier of columns, from the earliest. No edge goes back."
        ),
    ] = None,
    max_parents: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The most parents of a variable.")
    ] = None,
    score: Annotated[str, typer.Option(metavar="NAME", help="bdeu or bic.")] = "bdeu",
    strength: Annotated[float, typer.Option(metavar="CASES", help="BDeu's equivalent sample size.")] = 1.0,
    bins: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=BINS", help="A column's bins: a number as in Age=5, edges as in Age=18,65, or none."
        ),
    ] = None,
    counts: Counts = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="The search's seed.")] = 0,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Give each edge's probability too.")
    ] = False,
    picture: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the graph, with the probabilities as line weights."),
    ] = None,
    as_json: AsJson = False,
    columns: Columns = None,
    missing: Missing = None,
    encoding: Encoding = None,
    memory: Memory = None,
) -> None:
    """Learn a Bayesian network's structure from a table.

    The variables and their states come from the columns, and the graph is the best that the search finds.

    Examples:
      ddcompile structure models/latent_classes.csv --counts n -o found.ddm
    """
    import ddcompile as ddc
    from ddcompile.formats.files import split_name

    if output is not None and split_name(output)[1] != ".ddm":
        raise Error(
            f"cannot write {output}: only .ddm holds priors; `ddcompile learn -o` then gives any format"
        )
    if split_name(table)[1] == ".ddm":
        raise Error(f"{table} is a model, and this takes a table; `ddcompile show` lists a model's parents")
    if picture is not None:
        from ddcompile.render.picture import format_of

        format_of(picture)
    for path in filter(None, (output, picture)):
        check_output(path, table)
    found = ddc.learn_structure(
        table_of(table, columns, missing, encoding),
        [_edge(word, "--require") for word in require or ()],
        [_edge(word, "--forbid") for word in forbid or ()],
        [[name.strip() for name in word.split(",")] for word in tier or ()],
        max_parents,
        score,
        seed,
        bins=dict(map(_bins, bins or ())),
        counts=counts,
        strength=strength,
        memory=memory,
    )
    if output is not None:
        found.model.save(output)
    if picture is not None:
        found.render(picture)
    if as_json:
        print(_json(found, probabilities))
        return
    print(found)
    if probabilities:
        print(f"\n{found.edge_probabilities().to_string(bars=sys.stdout.isatty())}")


def _edge(word: str, flag: str) -> tuple[str, str]:
    parent, arrow, child = word.partition("->")
    if not (parent.strip() and arrow and child.strip()):
        raise Error(f"{flag} takes an edge, in quotes as in 'Rain->Wet', not {word!r}")
    return parent.strip(), child.strip()


def _bins(word: str) -> tuple[str, Any]:
    name, _, text = word.rpartition("=")
    try:
        if name and text.strip().lower() == "none":
            return name, None
        if name and "," in text:
            return name, [float(edge) for edge in text.split(",") if edge.strip()]
        if name:
            return name, int(text)
    except ValueError:
        pass
    raise Error(
        f"--bins takes Age=5 for five bins, Age=18,65 or Age=18, for edges, or Age=none, not {word!r}"
    )


def _json(found: "Structure", probabilities: bool) -> str:
    result = {name: getattr(found, name) for name in ("score", "score_name", "cases", "notes", "edges")}
    result["variables"] = dict(found.model.variables)
    if probabilities:
        edges = found.edge_probabilities()
        result["edge_probabilities"] = {
            "exact": edges.exact,
            "edges": [(*edge, p) for edge, p in edges.items()],
        }
    return json_text(result)
