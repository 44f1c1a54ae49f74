"""`ddcompile kl`: the KL divergence between two models."""

from pathlib import Path
from typing import Annotated

import typer

from ddcompile.cli.options import Memory
from ddcompile.cli.sources import open_circuit


def kl(
    first: Annotated[Path, typer.Argument(metavar="A", help="A model, or a saved circuit or exact fit.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another, over the same variables and states.")],
    memory: Memory = None,
) -> None:
    """Give the KL divergence between two models.

    It prints KL(A || B) in nats, or inf if B rules out something that A allows.

    Examples:
      ddcompile learn models/linkage.ddm models/linkage.csv --counts n -o fit.ddm
      ddcompile kl fit.ddm models/linkage.ddm
    """
    import ddcompile as ddc
    from ddcompile.formats.files import SAVED_KINDS, split_name

    # The second may be too wide to compile, since a Bayesian network's tables are all that is read of it.
    other = open_circuit(second, memory) if split_name(second)[1] in SAVED_KINDS else ddc.load(second)
    typer.echo(f"{ddc.kl(open_circuit(first, memory), other):.12g}")
