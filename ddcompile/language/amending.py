"""One more statement, read in the names of a finished network and checked as it would be in that network's file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ddcompile.errors import ModelError
from ddcompile.language import printing
from ddcompile.language.declarations import declare
from ddcompile.language.loops import Scoped, unroll
from ddcompile.language.names import Names
from ddcompile.language.parser import parse_statements
from ddcompile.language.reader import parse_network, read_statements
from ddcompile.language.source import Source
from ddcompile.language.writer import write_network
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters, Part
from ddcompile.model.statements import Parameter
from ddcompile.model.variables import Variable


def parse_domain(name: str, text: str) -> Variable:
    """The variable whose states are written as in a declaration, such as "1..6" or "real"."""
    names = Names(Source(f"variable {printing.name(name)} in {text}", "<states>"))
    declare(_one_statement(names), names)
    return names.variables[name]


def with_rows(network: Network, child: str, parents: Sequence[str], rows: str) -> Network:
    """The network in which a variable has this distribution. The parameters of its old rows are left in it."""
    given = f" | {', '.join(map(printing.name, parents))}" if parents else ""
    names = Names(Source(f"{printing.name(child)}{given} ~ {rows.strip()}", "<rows>"))
    statements = _one_statement(names)
    constants = {name: value for name, value in network.constants.items() if name not in network.variables}
    if network.gaussian or network.measured == network.names:
        others = {name: each for name, each in network.conditionals.items() if name != child}
        lets = (f"let {printing.name(name)} = {printing.number(value)}" for name, value in constants.items())
        return reread(replace(network, conditionals=others), "\n".join([names.source.text, *lets]))
    names.variables.update(network.variables)
    names.formulas.update(network.formulas)
    names.utilities.update(network.utility_names)
    names.parents.update((name, each.parents) for name, each in network.conditionals.items())
    for part in network.parameters.parts:
        if not _is_row_of(part, child):
            names.parameters.add(part)
    known = len(names.parameters.parts)
    scoped = [(statement, constants) for statement, _ in statements]
    read = read_statements(scoped, names, network.parameter_constraints)
    return replace(
        network,
        conditionals={**network.conditionals, child: read.conditionals[child]},
        parameters=Parameters([*network.parameters.parts, *read.parameters.parts[known:]]),
    )


def _is_row_of(part: Part, child: str) -> bool:
    """Whether new rows of this variable may take its names."""
    if isinstance(part, Parameter):
        return part.name == f"P({child})" or part.name.startswith(f"P({child} | ")
    return part.child.name == child


def reread(network: Network, statement: str = "") -> Network:
    """The network as its file would be read. That decides whether it is linear Gaussian."""
    read = parse_network(f"{statement}\n{write_network(network)}", "<rows>")
    return replace(read, name=network.name, constants=network.constants)


def _one_statement(names: Names) -> Sequence[Scoped]:
    statements = parse_statements(names.source)
    if len(statements) > 1:
        raise ModelError(
            "expected the end of the text, not another statement", names.source.locate(statements[1].at)
        )
    return unroll(statements, names, {})
