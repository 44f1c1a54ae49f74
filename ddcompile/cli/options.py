"""The arguments and options that several commands share."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddcompile.errors import Error

if TYPE_CHECKING:
    from ddcompile import Dataset

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?) *([kmgt]?)(i?b?)", re.IGNORECASE)


def _bytes(text: str) -> int:
    if text.strip().lower() == "inf":
        return 2**62
    if size := _SIZE.fullmatch(text.strip()):
        base = 1000 if size[3].lower() == "b" else 1024
        if 1 <= (count := float(size[1]) * base ** "_kmgt".index(size[2].lower() or "_")) < 2**63:
            return int(count)
    raise typer.BadParameter(f"{text!r} is not a size such as 2GiB, 500MB or 1000000")


ModelFile = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A model, a fit saved as .ddf, or a circuit saved as .ddc.")
]
TABLE_HELP = "A CSV, ARFF, xlsx or Parquet file, a folder of Parquet files, or - for standard input."
TableFile = Annotated[Path, typer.Argument(metavar="TABLE", help=TABLE_HELP)]
TableOutput = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="A .csv, .tsv, .csv.gz or .parquet file to write."),
]
Around = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Draw only the part near this name.")]
Depth = Annotated[int, typer.Option(min=0, metavar="LINKS", help="How far --around reaches.")]
Counts = Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of row counts.")]
Findings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="NAME=STATE",
        help="The evidence, such as Wet=yes, Dose=1.8, Size=small,medium or Rain=no:0.2,yes:0.9.",
    ),
]
Memory = Annotated[
    int | None, typer.Option(parser=_bytes, metavar="SIZE", help="The memory budget, such as 2GiB.")
]
Seconds = Annotated[
    float, typer.Option(metavar="N", help="How long to search for the best explanation, if no circuit fits.")
]
Device = Annotated[str, typer.Option(metavar="NAME", help="cpu or cuda.")]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="A Dask scheduler whose workers can read the Parquet table."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with every digit.")]
Let = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="Override a constant of a .ddm file.")
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="NAME=VARIABLE", help="The variable that a column stands for; NAME= means none."
    ),
]
Missing = Annotated[
    list[str] | None, typer.Option(metavar="VALUE", help="One more value that means not observed.")
]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="The table's encoding, such as cp1250.")]
Case = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="In a long table, rows that agree here are one case.")
]
Step = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="In a long table, the whole numbers or dates of the steps."),
]


def table_of(
    path: Path,
    columns: list[str] | None,
    missing: list[str] | None,
    encoding: str | None,
    case: str | None = None,
    step: str | None = None,
) -> "Dataset":
    from ddcompile.tables.dataset import dataset

    variables: dict[str, str | None] = {}
    for word in columns or ():
        name, sign, variable = word.rpartition("=")
        if not sign:
            raise Error(f"--column takes NAME=VARIABLE, or NAME= for no variable, not {word!r}")
        variables[name] = variable or None
    return dataset(path, columns=variables, missing=missing or None, encoding=encoding, case=case, step=step)


def check_output(output: Path, *inputs: Path | None) -> None:
    """Refuse a place that cannot be written, before long work whose result would then be lost."""
    if output.resolve() in (path.resolve() for path in inputs if path):
        raise Error(f"writing {output} would replace an input; name another file")
    if output.is_dir() or not output.parent.is_dir():
        cause = "it is a folder" if output.is_dir() else f"there is no folder {output.parent}"
        raise Error(f"cannot write {output}: {cause}")


def constants(let: list[str] | None) -> dict[str, float] | None:
    return named_numbers(let, "--let", "days=10")


def named_numbers(words: list[str] | None, option: str, example: str) -> dict[str, float] | None:
    values = {}
    for word in words or ():
        name, _, text = word.rpartition("=")
        if not name or (value := finite_number(text)) is None:
            raise Error(f"{option} takes a name and a number, as in {option} {example}, not {word!r}")
        values[name.strip()] = value
    return values or None


def finite_number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None
