"""The .ddc file: a model, the arguments that it was compiled with, and an elimination order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ddcompile.formats.consistency import check_cases, check_network
from ddcompile.formats.container import Container, Record
from ddcompile.formats.files import FilePath
from ddcompile.model import expressions, statements
from ddcompile.model.cases import Cases, Keys, Steps
from ddcompile.model.inline import InlineRows, UncertainRows
from ddcompile.model.loop import OpenLoop, Series
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters
from ddcompile.model.unrolling import flattened
from ddcompile.model.variables import Variable


@dataclass(frozen=True, eq=False)
class SavedCircuit:
    """`order` is only a hint, by name, for whoever plans the circuit again.

    It is no `last_resort`, which no file records, where a refusal only leads to a relaxed network.
    """

    network: Network
    observed: tuple[str, ...] = ()
    memory: float | None = None
    cases: Cases | None = None
    order: tuple[str, ...] = ()
    targets: tuple[str, ...] | None = None
    last_resort: bool = True

    def specialised(self, observed: Iterable[str], targets: Iterable[str] | None) -> SavedCircuit:
        """With these variables always observed too, and for these targets if there are any, as a user named them."""
        network = self.network
        if loop := network.loop:  # A target stands for its whole series.
            network = replace(flattened(network), parameters=network.parameters)
            listed = [targets] if isinstance(targets, str) else targets
            targets = listed and [(found[0].name if (found := loop.locate(str(n))) else n) for n in listed]
        named = (*self.observed, *([observed] if isinstance(observed, str) else observed))
        given = tuple(dict.fromkeys(network.variable(name).name for name in named))
        wanted = self.targets if targets is None else tuple(dict.fromkeys(network.resolve(targets)[0]))
        return replace(self, observed=given, targets=wanted)


# These tags and field lists are the format, of .ddf files too: a new field needs a new version of both, and goes at
# the end with a default. Places in the source are left out.
MODEL_RECORDS = {
    "network": Record(
        Network,
        "variables conditionals parameters factors features constraints name formulas constants loop utilities",
        mappings="variables conditionals parameters formulas constants",
    ),
    "loop": Record(OpenLoop, "series formulas last"),
    "series": Record(Series, "before after first"),
    "cases": Record(
        Cases, "columns evidence_states counts rows file values members steps", mappings="values"
    ),
    "steps": Record(Steps, "columns evidence_states values starts places keys", mappings="values"),
    "keys": Record(Keys, "case labels cases step stamps dated"),
    "binned": Record(Variable, "name states step edges"),  # This one is only read.
    "variable": Record(Variable, "name states step edges whole"),
    "parameter": Record(statements.Parameter, "name pseudo_counts components resolution inline prior domain"),
    "parameters": Record(Parameters, "parts"),
    "inline": Record(InlineRows, "child parents positions pseudo_counts", shared=True),
    "uncertain": Record(UncertainRows, "inline listed", mappings="listed"),
    "draw": Record(statements.Draw, "parameter order"),
    "formula": Record(statements.FormulaRow, "entries"),
    "named": Record(statements.Named, "distribution arguments"),
    "table": Record(statements.Table, "child parents numbers uncertain", mappings="uncertain"),
    "noisy_or": Record(statements.NoisyOr, "child parents strengths leak present"),
    "definition": Record(statements.Definition, "child expression"),
    "gaussian": Record(statements.LinearGaussian, "child parents intercept coefficients std"),
    "input": Record(statements.Input, "child"),
    "decision": Record(statements.Decision, "child known"),
    "utility": Record(statements.Utility, "name scope numbers formula"),
    "factor": Record(statements.Factor, "scope weights"),
    "feature": Record(statements.Feature, "expression weight"),
    "constraint": Record(statements.Constraint, "expression"),
    "number": Record(expressions.Number, "value"),
    "component": Record(expressions.Component, "name"),
    "value": Record(expressions.Value, "variable"),
    "is": Record(expressions.Is, "variable state"),
    "same": Record(expressions.Same, "left right"),
    "operation": Record(expressions.Operation, "operator operands"),
}


def _migrated(tag: str, values: list[Any], version: int) -> list[Any]:
    """A record's fields as the present version has them."""
    if version == 1 and tag == "noisy_or":  # The second state always meant "present".
        return [*values, [1] * (len(values[1]) + 1)]
    return values


_FILE = Container(
    ".ddc",
    version=3,
    records={**MODEL_RECORDS, "circuit": Record(SavedCircuit, "network observed memory cases order targets")},
    remedy="Compile the model again",
    migrated=_migrated,
)


def write_circuit(saved: SavedCircuit, path: FilePath) -> None:
    # A circuit has no use for the table's own order of rows.
    _FILE.write(replace(saved, cases=saved.cases and replace(saved.cases, members=None)), path)


def read_circuit(path: FilePath) -> SavedCircuit:
    return _FILE.read(path, _checked)


def _checked(saved: SavedCircuit) -> SavedCircuit:
    check_network(saved.network)
    if saved.cases is not None:
        check_cases(saved.cases, saved.network)
    "".join((*saved.observed, *saved.order, *(saved.targets or ())))  # Fails unless all are names.
    if not (saved.memory is None or saved.memory > 0):
        raise ValueError("the memory budget is not a size")
    return saved
