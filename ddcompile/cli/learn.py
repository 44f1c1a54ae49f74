"""`ddcompile learn`: the posterior of a model's parameters, from a table with holes."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddcompile.cli.options import (
    TABLE_HELP,
    AsJson,
    Case,
    Columns,
    Counts,
    Device,
    Encoding,
    Let,
    Memory,
    Missing,
    Scheduler,
    Step,
    check_output,
    constants,
    table_of,
)
from ddcompile.cli.results import estimate_json, json_text
from ddcompile.errors import Error

if TYPE_CHECKING:
    from ddcompile import Fit
    from ddcompile.model.network import Network


def learn(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model with priors.")],
    table: Annotated[
        Path | None, typer.Argument(metavar="[TABLE]", help=f"{TABLE_HELP} Without one, the prior.")
    ] = None,
    counts: Counts = None,
    method: Annotated[str, typer.Option(metavar="NAME", help="auto, exact, gibbs, nuts, bp or em.")] = "auto",
    as_json: AsJson = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FIT",
            help="Save the fit as a .ddf file, which query, batch and render take. "
            "A model's ending, such as .ddm, gets only the network of posterior means.",
        ),
    ] = None,
    priors: Annotated[
        float | None,
        typer.Option(metavar="COUNT", help="First give every state of every row this pseudo-count."),
    ] = None,
    strength: Annotated[
        float | None,
        typer.Option(
            metavar="CASES", help="First centre a prior on each row's numbers, worth so many cases."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Makes a random method repeatable.")
    ] = None,
    iterations: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The most steps of gibbs, nuts, bp or em.")
    ] = None,
    draws: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Sample until there are so many effective draws.")
    ] = None,
    chains: Annotated[int | None, typer.Option(min=1, metavar="N", help="The chains of the sampler.")] = None,
    order_by: Annotated[
        str | None,
        typer.Option(
            metavar="PROBABILITY", help="Hidden classes ascend in this, such as 'P(Y=yes | Class)'."
        ),
    ] = None,
    selected: Annotated[
        str | None, typer.Option(metavar="TEST", help="Only cases that pass this test could be recorded.")
    ] = None,
    case: Case = None,
    step: Step = None,
    columns: Columns = None,
    missing: Missing = None,
    encoding: Encoding = None,
    let: Let = None,
    memory: Memory = None,
    device: Device = "cpu",
    scheduler: Scheduler = None,
) -> None:
    """Learn the posterior of the parameters from a table.

    The table may have missing cells, which are taken to be missing at random, and may lack the columns of hidden
    variables.

    Examples:
      ddcompile learn models/linkage.ddm models/linkage.csv --counts n -o fit.ddf
      ddcompile query fit.ddf -t Kind
    """
    import ddcompile as ddc

    if output is not None:
        check_output(output, model, table)
    prior = ddc.load(model, let=constants(let))
    if output is not None:
        _check_format(output, prior.network)
    if priors is not None and strength is not None:
        raise Error("--priors forgets the rows' numbers and --strength starts from them, so give only one")
    if priors is not None or strength is not None:
        prior = prior.with_priors(priors, strength=strength)
    elif not (prior.parameters or prior.network.gaussian):
        raise ddc.ModelError(
            f"{model} has nothing to learn, since all its probabilities are fixed; "
            "add --priors 1 to forget them or --strength 20 to start from them (with_priors in Python), "
            "or write dirichlet(...) in its rows"
        )
    fit = ddc.learn(
        prior,
        None if table is None else table_of(table, columns, missing, encoding, case, step),
        counts=counts,
        method=method,
        seed=seed,
        device=device,
        memory=memory,
        iterations=iterations,
        draws=draws,
        chains=chains,
        selected=selected,
        order_by=order_by,
        scheduler=scheduler,
    )
    print(_json(fit) if as_json else _text(fit))
    if not (fit.converged or sys.stdout.isatty()):
        typer.echo(f"The {fit.method} fit did not converge.", err=True)
    if output is not None:
        _save(fit, output)


def _check_format(output: Path, network: "Network") -> None:
    """Refuse a format that cannot hold the result."""
    from ddcompile.formats import check_writable
    from ddcompile.formats.files import split_name

    if split_name(output)[1] != ".ddf":
        try:
            check_writable(output)
        except Error as error:
            raise Error(f"{error}. A whole fit's name ends in .ddf") from None
        if (network.inputs or network.measured) and split_name(output)[1] != ".ddm":
            raise Error(f"cannot write {output}: only .ddf and .ddm files hold inputs and measured variables")


def _save(fit: "Fit", output: Path) -> None:
    from ddcompile.formats.files import split_name

    stem, extension = split_name(output)
    if extension == ".ddf":
        return fit.save(output)
    fit.model.save(output)
    loss = "has only the posterior means, so its predictions ignore their uncertainty"
    typer.echo(f"{output} {loss}. -o {stem}.ddf keeps the whole fit.", err=True)


def _json(fit: "Fit") -> str:
    result = {
        name: getattr(fit, name)
        for name in ("method", "exact", "converged", "cases", "log_evidence", "notes")
    }
    result.update(unused_columns=fit.usage.unused, never_observed=fit.usage.unobserved)
    result["parameters"] = {name: estimate_json(estimate) for name, estimate in fit.parameters().items()}
    return json_text(result)


def _text(fit: "Fit") -> str:
    from ddcompile.render.sheets import as_text
    from ddcompile.render.text import estimate_sections

    return as_text([*fit.summary, *estimate_sections(fit.parameters())], bars=sys.stdout.isatty())
