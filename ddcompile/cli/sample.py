"""`ddcompile sample`: draws of every variable, streaming to a file."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ddcompile.cli.evidence import read_evidence
from ddcompile.cli.options import Findings, Let, Memory, ModelFile, TableOutput
from ddcompile.cli.sources import posterior_of, read_source

if TYPE_CHECKING:
    from ddcompile.model.variables import Variable

CELLS = 2**19  # drawn and written at a time, which takes some tens of megabytes


def sample(
    model: ModelFile,
    count: Annotated[
        int, typer.Option("--count", "-n", min=0, metavar="COUNT", help="How many cases to draw.")
    ],
    findings: Findings = None,
    output: TableOutput = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Makes the draws repeat.")] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="For an open loop, the least steps in each case.")
    ] = None,
    let: Let = None,
    memory: Memory = None,
) -> None:
    """Draw independent cases, given the evidence.

    They go to standard output as CSV, or to a file. Those of an open loop make a long table, with the columns
    case and step.

    Examples:
      ddcompile sample models/sprinkler.ddm Wet=yes -n 5 --seed 0
      ddcompile sample models/diagnosis.ddm -n 1000 -o cases.parquet
    """
    import pyarrow as pa

    from ddcompile.errors import EvidenceError, ModelError, listing
    from ddcompile.inference.arguments import budget, generator
    from ddcompile.inference.sample import BYTES_PER_DRAW
    from ddcompile.progress import progress
    from ddcompile.render.style import printable
    from ddcompile.tables import writing

    delimiter = writing.delimiter_of(output)
    source = read_source(model, memory, let)
    if not source.network.variables:
        raise ModelError("this model has no variables to draw")
    loop = source.network.loop
    if steps and not loop:
        raise EvidenceError("--steps is for a model with an open loop")
    posterior: Any = posterior_of(source, read_evidence(source.network, findings))
    if loop:
        from ddcompile.cli.series import long_rows

        if steps:
            last = max(loop.first + steps - 1, loop.series[0].first)
            posterior = posterior.given({loop.series[0].at(last): None})
        if not posterior.steps:
            raise EvidenceError("this model has an open loop, so say how many steps to draw, with --steps N")
    if not posterior.sample(0):
        raise EvidenceError(f"nothing can be drawn without evidence on {listing(source.network.inputs)}")
    for line in [*["These draws are approximate."] * (not posterior.exact), *posterior.answers.remarks()]:
        typer.echo(printable(line), err=True)
    variables = posterior.answers.columns.flat.variables if loop else source.network.variables
    cells = len(variables) * (posterior.steps if loop else 1)
    random = generator(seed)
    step = max(int(min(CELLS, budget(source.memory) / BYTES_PER_DRAW)) // cells, 1)

    def parts() -> Iterator[Any]:
        with progress("Drawing cases", count) as advance:
            for start in range(0, max(count, 1), step):
                drawn = posterior.sample(size := min(step, count - start), random)
                drawn = long_rows(posterior, drawn, start + 1) if loop else drawn
                table = pa.table({name: _column(variables.get(name), each) for name, each in drawn.items()})
                yield writing.render(table, delimiter)
                # A bar would be drawn among the rows that scroll by on the same terminal.
                if output is not None or not sys.stdout.isatty():
                    advance(size)

    with contextlib.closing(parts()) as rendered:  # type: ignore[type-var]
        writing.write(rendered, output)


def _column(variable: "Variable | None", cells: Any) -> Any:
    """Of one type in every part: text, unless all the states are numbers that Arrow holds."""
    import pyarrow as pa

    if variable is None or cells.dtype != object:
        return pa.array(cells, from_pandas=True)
    named = all(isinstance(state, str) for state in variable.states)
    return pa.array(cells if named else [None if cell is None else str(cell) for cell in cells], pa.string())
