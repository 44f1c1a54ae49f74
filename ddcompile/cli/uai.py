"""`ddcompile uai`: the tasks of the UAI inference competitions, in their result formats."""

import enum
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddcompile.cli.options import Memory, Seconds
from ddcompile.errors import Error, ImpossibleEvidenceError, ModelError

if TYPE_CHECKING:
    from ddcompile import Explanation, Model, Posterior


class Task(enum.StrEnum):
    PR = "PR"
    MAR = "MAR"
    MPE = "MPE"
    MMAP = "MMAP"


def uai(
    task: Annotated[Task, typer.Argument(case_sensitive=False, help="The question to answer.")],
    model: Annotated[Path, typer.Argument(help="A model; its variables and states are numbered from 0.")],
    evidence: Annotated[Path | None, typer.Argument(help="An evidence file.")] = None,
    query: Annotated[Path | None, typer.Argument(help="For MMAP, the file of query variables.")] = None,
    memory: Memory = None,
    seconds: Seconds = 60,
) -> None:
    """Solve a task of the UAI inference competitions.

    PR gives log10 of the partition function Z, MAR the marginals, MPE the most probable explanation and MMAP the
    marginal MAP, each in the competition's format.

    Examples:
      ddcompile uai MAR models/ising.ddm
    """
    import ddcompile as ddc
    from ddcompile.formats.competition import read_evidence, read_instance, read_query

    loaded = ddc.Model(read_instance(model).closed("uai"))
    if not all(loaded.variables.values()):
        raise Error(f"{model} has real variables, and the competition's tasks are for discrete ones")
    asked = list(loaded.variables)
    if task is Task.MMAP:
        if query is None:
            raise Error(
                "MMAP needs an evidence file and a query file; for no evidence, give a file holding 0"
            )
        asked = read_query(query, asked)
    given = read_evidence(evidence, loaded.variables) if evidence else {}
    try:
        if task is Task.MPE:
            best = loaded.map(given, seconds=seconds, memory=memory)
            if not best.exact:
                weight, bound = best.log_weight / math.log(10), best.log_bound / math.log(10)
                typer.echo(
                    f"Not proved best: its log10 weight is {weight:.9g}, and the bound {bound:.9g}.", err=True
                )
            solution = _assignment(task, loaded, best, asked)
        else:
            posterior = loaded.compile(observed=list(given), memory=memory).given(given)
            solution = _solution(task, loaded, posterior, asked)
    except (ImpossibleEvidenceError, ModelError) as error:
        # Any other fault in a model, such as an undefined feature, is no answer to PR.
        if isinstance(error, ModelError) and "Z = 0" not in error.message:
            raise
        if task is not Task.PR:
            raise Error(f"Z = 0, so {task} has no answer: {error}") from error
        solution = ["-inf"]
    typer.echo(f"{task}\n{' '.join(solution)}")


def _solution(task: Task, model: "Model", posterior: "Posterior", asked: list[str]) -> list[str]:
    if task is Task.PR:
        return [f"{posterior.log_weight / math.log(10):.12g}"]
    if task is Task.MMAP:
        return _assignment(task, model, posterior.map(list(dict.fromkeys(asked))), asked)
    words, marginals = [str(len(asked))], posterior.marginals()
    for name in asked:
        probabilities = marginals[name].probabilities
        words += (str(len(probabilities)), *(f"{p:.12g}" for p in probabilities))
    return words


def _assignment(task: Task, model: "Model", best: "Explanation", asked: list[str]) -> list[str]:
    words, states = [str(len(asked))], model.variables
    positions = {name: position for position, name in enumerate(states)}
    for name in asked:
        if task is Task.MMAP:
            words.append(str(positions[name]))
        words.append(str(states[name].index(best[name])))
    return words
