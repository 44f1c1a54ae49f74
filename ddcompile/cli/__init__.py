"""The command line: one file per command. Nothing heavy is imported until a command runs.

A command's docstring is its help: a summary on one line, any details, and then "Examples:" with a command on each line.
"""

import gc
import inspect
import os
import sys
from typing import Annotated

import typer

from ddcompile.cli.advice import with_flags
from ddcompile.cli.batch import batch
from ddcompile.cli.compile import compile
from ddcompile.cli.convert import convert
from ddcompile.cli.explore import explore
from ddcompile.cli.kl import kl
from ddcompile.cli.learn import learn
from ddcompile.cli.query import query
from ddcompile.cli.render import render
from ddcompile.cli.sample import sample
from ddcompile.cli.show import show
from ddcompile.cli.solve import solve
from ddcompile.cli.structure import structure
from ddcompile.cli.uai import uai
from ddcompile.errors import Error
from ddcompile.render.style import printable

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    query,
    solve,
    show,
    sample,
    render,
    explore,
    compile,
    batch,
    learn,
    structure,
    kl,
    convert,
    uai,
):
    description, heading, examples = (inspect.getdoc(command) or "").partition("Examples:")
    app.command(
        help=description,
        short_help=description.partition("\n")[0],  # Click would cut it off to fit.
        epilog=f"\b\n{heading}{examples}",  # \b keeps the lines as they are.
    )(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"ddcompile {version('ddcompile')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Exact Bayesian inference by compilation.

    `ddcompile COMMAND --help` has a command's options, and examples that run in a checkout of the source.
    """


def main() -> None:
    """Run a command. Whatever the user can cause ends in one message, or in none for a closed pipe or Ctrl-C."""
    if sys.stdout is None:
        sys.exit("standard output is closed")
    # Imports make a great many objects and no garbage. Looking through them, now or at exit, only costs time.
    gc.set_threshold(200_000)
    try:
        try:
            app(prog_name="ddcompile")
        finally:
            gc.freeze()
            sys.stdout.flush()
    except Error as error:
        sys.exit("\n".join(map(printable, with_flags(str(error)).split("\n"))))
    except MemoryError:
        sys.exit("the machine ran out of memory; set a lower budget with --memory")
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        # Python would flush what is left once more on its way out, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1 if isinstance(error, BrokenPipeError) else str(error))
