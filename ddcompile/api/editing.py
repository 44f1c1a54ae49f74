"""A network with one table or variable more or less. The code that checks a file checks each edit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ddcompile.api.cpt import CPT
from ddcompile.errors import ModelError, listing
from ddcompile.formats.arrays import declared_variable, from_tables
from ddcompile.formats.frames import as_frame, from_frame
from ddcompile.language.amending import parse_domain, reread, with_rows
from ddcompile.language.undirected import check_normaliser
from ddcompile.model.checks import check_table_size, parents_first
from ddcompile.model.decisions import decision_order, with_no_forgetting
from ddcompile.model.dependences import parameters_behind
from ddcompile.model.edits import without_unused
from ddcompile.model.expressions import variables_of
from ddcompile.model.network import Network
from ddcompile.model.statements import Conditional, LinearGaussian, Table
from ddcompile.model.variables import Variable


def with_table(network: Network, name: str, rows: Any, parents: Iterable[str] | None) -> Network:
    child = network.variable(name).name
    if parents is None:
        parents = network.predecessors(child)
    elif isinstance(parents, set | frozenset) and len(parents) > 1:
        raise ModelError(f"the parents of {child} must be a list, in the order of the axes, not a set")
    else:
        parents = [network.names[place] for place in network.positions(parents)]
    _check_acyclic(network, child, parents)
    if isinstance(rows, str):
        edited = with_rows(network, child, parents, rows)
    else:
        table = _table(network, child, parents, rows)
        edited = replace(network, conditionals={**network.conditionals, child: table})
    return _finished(edited, network, [child])


def with_variable(
    network: Network, name: str, states: Any, rows: Any, parents: Iterable[str] | None
) -> Network:
    if not (isinstance(name, str) and name):
        raise ModelError(f"a variable's name must be a string with something in it, not {name!r}")
    if network.declares(name):
        advice = "; with_table changes its distribution" * (name in network.variables)
        raise ModelError(f"{name} is already declared{advice}")
    variable = parse_domain(name, states) if isinstance(states, str) else declared_variable(name, states)
    return with_table(replace(network, variables={**network.variables, name: variable}), name, rows, parents)


def without(network: Network, names: Iterable[str]) -> Network:
    gone = {network.variable(name).name: None for name in names}
    for name in gone:
        if children := [c for c in network.variables if c not in gone and name in network.parents(c)]:
            raise ModelError(
                f"{name} is a parent of {listing(children)}; remove both, or first take the edge away "
                f"with with_table({children[0]!r}, rows, parents=[...])"
            )
        if knowing := [d for d, each in network.decisions.items() if d not in gone and name in each.known]:
            raise ModelError(
                f"{name} is known to the decision {listing(knowing)}, so the policy depends on it"
            )
        if any(name in utility.parents for utility in network.utilities):
            raise ModelError(f"a utility depends on {name}")
        if any(name in scope for scope in network.undirected_scopes):
            raise ModelError(f"{name} is in a factor, feature or constraint, so the rest depends on it")
    if gone and len(gone) == len(network.variables):
        raise ModelError("that would leave the model with no variables")
    edited = replace(
        network,
        variables={name: variable for name, variable in network.variables.items() if name not in gone},
        conditionals={
            name: statement for name, statement in network.conditionals.items() if name not in gone
        },
        formulas={n: e for n, e in network.formulas.items() if gone.keys().isdisjoint(variables_of(e))},
    )
    return _finished(edited, network, list(gone))


def _check_acyclic(network: Network, child: str, parents: Sequence[str]) -> None:
    try:
        parents_first({**network.conditionals, child: Table(child, tuple(parents), np.empty(0))})
    except ModelError as error:  # No line of the model's file is to blame.
        raise ModelError(f"with these parents of {child}, {error.message}") from None


def _table(network: Network, child: str, parents: Sequence[str], rows: Any) -> Conditional:
    """The numbers are checked in a network of this one family, in which every row can occur."""
    family = [network.variables[name] for name in (*parents, child)]
    if measured := [variable.name for variable in family if variable.measured]:
        example = "normal(0, 1)" if child in measured else f"bernoulli(logistic({measured[0]}))"
        raise ModelError(
            f"{measured[-1]} has no states, so the rows of {child} are text, such as {example!r}"
        )
    check_table_size((*parents, child), (variable.size for variable in family))
    tables = {(parent.name,): np.full(parent.size, 1 / parent.size) for parent in family[:-1]}
    if isinstance(rows, CPT) and rows.uncertain:
        raise ModelError(
            f"the numbers of this table of {rows.name} would lose its priors; write those as text, "
            "such as 'dirichlet(1, 9)', or give its to_pandas() for the means alone"
        )
    frame = as_frame(rows, child)
    numbers = _ordered(rows, family) if frame is None else from_frame(frame, family[-1], family[:-1])
    states = {variable.name: variable.states for variable in family}
    return from_tables(states, {**tables, (*parents, child): numbers}).conditionals[child]


def _ordered(rows: Any, axes: Sequence[Variable]) -> Any:
    """Nested lists, in which each level that had labels, as a dict or a series does, is in the order of its states."""
    variable, *inner = axes
    if hasattr(rows, "items"):
        found = {variable.index(state): value for state, value in rows.items()}
        if not len(found) == len(rows) == variable.size:
            whole, part = ("table", "row") if inner else ("row", "probability")
            raise ModelError(
                f"the {whole} of {axes[-1].name} needs one {part} for each of {listing(variable.states)}"
            )
        rows = [found[position] for position in range(variable.size)]
    return [_ordered(row, inner) for row in rows] if inner and isinstance(rows, list | tuple) else rows


def _finished(edited: Network, old: Network, changed: Sequence[str]) -> Network:
    """Without the parameters that only the changed variables' old conditionals used."""
    replaced = (old.conditionals[name] for name in changed if name in old.conditionals)
    edited = without_unused(edited, parameters_behind(old, replaced))
    check_normaliser(edited)
    if edited.decisions:
        edited = with_no_forgetting(edited, old)
        decision_order(edited)
    kinds = {isinstance(statement, LinearGaussian) for statement in edited.conditionals.values()}
    # Whether a model is linear Gaussian depends on all its statements.
    return (
        reread(edited) if False in kinds and (edited.gaussian or edited.measured == edited.names) else edited
    )
