"""`ddcompile batch`: every row of a table scored, streaming from file to file."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from ddcompile.cli.options import (
    Case,
    Columns,
    Device,
    Encoding,
    Memory,
    Missing,
    ModelFile,
    Scheduler,
    Step,
    TableFile,
    TableOutput,
    table_of,
)
from ddcompile.cli.sources import open_circuit
from ddcompile.errors import Error

if TYPE_CHECKING:
    from ddcompile.model.cases import ColumnUsage


class _Remarks(NamedTuple):
    """What a reader of the scores must know. `unconverged` counts rows."""

    usage: "ColumnUsage"
    exact: bool
    unconverged: int
    about_cases: list[str]

    def merged(self, other: "_Remarks") -> "_Remarks":
        usage = self.usage.merged(other.usage)
        return _Remarks(
            usage, self.exact and other.exact, self.unconverged + other.unconverged, self.about_cases
        )

    def lines(self) -> list[str]:
        from ddcompile.api.batch import accuracy_remarks

        return [*accuracy_remarks(self.exact, self.unconverged), *self.about_cases, *self.usage.lines()]


def batch(
    model: ModelFile,
    table: TableFile,
    target: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            "-t",
            metavar="NAME",
            help="A variable to report; its own column is never evidence. The default is every variable.",
        ),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--map", help="Add the targets' jointly most probable states.")
    ] = False,
    output: TableOutput = None,
    case: Case = None,
    step: Step = None,
    columns: Columns = None,
    missing: Missing = None,
    encoding: Encoding = None,
    memory: Memory = None,
    device: Device = "cpu",
    scheduler: Scheduler = None,
) -> None:
    """Give the log evidence and marginals for each row of a table.

    They go to standard output as CSV, or to a file. A fit's answers average over its posterior.

    Examples:
      ddcompile sample models/diagnosis.ddm -n 100 -o cases.csv
      ddcompile batch models/diagnosis.ddm cases.csv -t Flu -o scores.csv
    """
    from ddcompile.api.batch import named_targets, stream
    from ddcompile.render.style import printable
    from ddcompile.tables import partitions, reading, writing

    if output is not None and output.resolve().is_relative_to(table.resolve()):
        raise Error(f"writing {output} would change the table {table}; name a file outside it")
    finish = functools.partial(_render, explain=explain, delimiter=writing.delimiter_of(output))
    backend = open_circuit(model, memory).backend
    targets = named_targets(backend, target or None)
    data = table_of(table, columns, missing, encoding, case, step)
    if scheduler is not None and backend.network.loop is not None:
        raise Error(
            "a long table is scored here, since a case's rows may be anywhere in it; leave out --scheduler"
        )
    remarks: list[_Remarks] = []
    with contextlib.ExitStack() as stack:
        if scheduler is None:
            blocks = reading.read_blocks(
                backend.keyed(data), backend.flat, targets or (), bool(backend.network.loop)
            )
            parts: Iterator[Any] = (
                (finish(b), share) for b, share in stream(backend, blocks, targets, device)
            )
        else:
            from ddcompile.api.cluster import score_parquet

            client = stack.enter_context(partitions.connect(scheduler))
            parts = score_parquet(client, backend, data, targets, device, finish)
        # A bar would be drawn among the rows that scroll by on the same terminal.
        shown = output is not None or not sys.stdout.isatty()
        writing.write(stack.enter_context(contextlib.closing(_with_progress(parts, shown, remarks))), output)
    for line in remarks[0].lines():
        typer.echo(printable(line), err=True)


def _render(scored: Any, explain: bool, delimiter: str | None) -> Any:
    from ddcompile.tables import writing

    remarks = _Remarks(scored.usage, scored.exact, int(scored.unconverged.sum()), scored.case_remarks())
    return writing.render(scored.to_arrow(map=explain), delimiter), remarks


def _with_progress(parts: Iterable[tuple[Any, float]], shown: bool, remarks: list[_Remarks]) -> Any:
    """The rendered parts. `remarks` is left holding those of the whole table."""
    from ddcompile.progress import progress

    with progress("Scoring rows", 1) as advance:
        for (part, more), share in parts:
            remarks[:] = [remarks[0].merged(more) if remarks else more]
            yield part
            if shown:
                advance(share)
