"""`ddcompile solve`: the best policies of a model with decisions."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ddcompile.cli.evidence import read_evidence
from ddcompile.cli.options import AsJson, Findings, Let, Memory, ModelFile
from ddcompile.cli.results import finite, json_text
from ddcompile.cli.sources import read_source

if TYPE_CHECKING:
    from ddcompile import Policy


def solve(
    model: ModelFile,
    findings: Findings = None,
    value_of: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Add the value of knowing this variable or parameter beforehand."),
    ] = None,
    as_json: AsJson = False,
    let: Let = None,
    memory: Memory = None,
) -> None:
    """Find the best policy for each decision of an influence diagram.

    It prints the maximum expected utility, and the value of each option in each situation.

    Examples:
      ddcompile solve models/oil_wildcatter.ddm --value-of Oil
    """
    from ddcompile.api.solution import MOST_ROWS, Solution, amount
    from ddcompile.backends.deciding import Decider
    from ddcompile.render.sheets import Sheet, as_text

    source = read_source(model, memory, let)
    evidence = read_evidence(source.network.closed("solve"), findings)
    solution = source.fit.solve(evidence) if source.fit else Solution(Decider(source.saved), evidence)
    values = {name: solution.value_of_information(name) for name in value_of or ()}
    if as_json:
        result: dict[str, object] = {
            "expected_utility": finite(solution.expected_utility),
            "policy": {name: _rows(policy) for name, policy in solution.policy.items()},
            "value_of_information": values,
            "exact": solution.exact,
            "converged": solution.converged,
        }
        print(json_text(result))
        return
    print(solution.to_string(MOST_ROWS if sys.stdout.isatty() else None))
    if values:
        rows = [(name, amount(values[name])) for name in sorted(values, key=values.__getitem__, reverse=True)]
        print()
        print(as_text([Sheet(("knowing", "is worth"), rows, (1,))]))


def _rows(policy: "Policy") -> list[dict[str, Any]]:
    return [
        {
            "known": dict(zip(policy.known, situation, strict=True)),
            "best": best,
            "probability": policy.probability(situation),
            "options": {str(option): finite(value) for option, value in policy.options(situation).items()},
        }
        for situation, best in policy.items()
    ]
