"""Dirichlet priors on the rows of a network's CPTs: put there, or given other pseudo-counts."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from ddcompile.errors import ModelError
from ddcompile.model.dependences import parameters_behind
from ddcompile.model.edits import without_unused
from ddcompile.model.inline import InlineRows
from ddcompile.model.network import Network
from ddcompile.model.parameters import Parameters
from ddcompile.model.statements import Row, Table

# A pseudo-count must be positive. This share leaves the row's mean as it was, yet data can overrule it.
NEARLY_ZERO = 1e-12


def with_priors(
    network: Network,
    pseudo_count: float | None = None,
    strength: float | None = None,
    only: Iterable[str] | None = None,
) -> Network:
    """The network with an independent Dirichlet in place of each row of its tables, or of `only` these.

    With `pseudo_count` (1 if neither is given), every row gets that for each state, whatever it held.
    With `strength`, a row of numbers gets `strength` times those numbers, a zero counting as `NEARLY_ZERO`;
    a row that depends on parameters has a prior already, and keeps it. Definitions, noisy-ORs, inputs,
    one-state variables and families with a measured variable stay as they are.
    Parameters that fall out of use are dropped.
    """
    if pseudo_count is not None and strength is not None:
        raise ModelError("with_priors takes a pseudo-count or a strength, not both")
    amount = next(value for value in (strength, pseudo_count, 1.0) if value is not None)
    if not isinstance(amount, numbers.Real) or not 1e-200 <= float(amount) <= 1e200:
        raise ModelError(f"a pseudo-count or strength must be a positive, finite number, not {amount!r}")
    tables = [c for c in network.conditionals.values() if isinstance(c, Table) and c.numbers.shape[-1] > 1]
    tables = [table for table in tables if not network.reads_measurements(table)]
    if network.gaussian or (network.undirected_scopes and not tables):
        raise ModelError("priors go on the rows of conditional tables, and this model has none")
    if only is not None:
        chosen = {network.names[place] for place in network.positions(only)}
        tables = [table for table in tables if table.child in chosen]
        if lacking := sorted(chosen.difference(table.child for table in tables)):
            raise ModelError(
                f"{lacking[0]} has no table of probabilities to put priors on; with_table gives it one"
            )
        if strength is not None and tables and all(_has_priors(network, table) for table in tables):
            raise ModelError(
                f"every row of {tables[0].child} has a prior already, which strength= keeps; "
                "give the exceptions their strength first, and then the rest"
            )
    weighed = network.relevant(())
    conditionals, parts = dict(network.conditionals), list(network.parameters.parts)
    for table in tables:
        if table.child in weighed:
            raise ModelError(
                f"{table.child} cannot have a prior: the normaliser of a factor, feature or constraint "
                "would depend on it; remove that statement, and if only cases that pass a test were recorded, "
                "give that test to learn as selected=... (--selected)",
                table.where,
            )
        block, others = _dirichlet_rows(network, table, float(amount), centred=strength is not None)
        if block:
            conditionals[table.child] = block.table(table.numbers, others, table.where)
            parts.append(block)
    edited = replace(network, conditionals=conditionals, parameters=Parameters(parts))
    return without_unused(edited, parameters_behind(network, tables))


def _has_priors(network: Network, table: Table) -> bool:
    """Whether no row of a table is plain numbers."""
    block, others = network.parameters.split(table)
    return len(others) + (len(block.pseudo_counts) if block else 0) == table.numbers[..., 0].size


def _dirichlet_rows(
    network: Network, table: Table, amount: float, centred: bool
) -> tuple[InlineRows, Mapping[int, Row]]:
    """A table's priors, and the uncertain rows that stay as they are."""
    child, parents = network.variables[table.child], tuple(network.variables[name] for name in table.parents)
    rows = table.numbers.reshape(-1, child.size)
    old, others = network.parameters.split(table) if centred else (None, {})
    positions = np.delete(np.arange(len(rows)), list(others))
    pseudo_counts = np.broadcast_to(amount, rows.shape)
    if centred:
        pseudo_counts = np.maximum(np.where(rows == 0, NEARLY_ZERO, rows) * amount, 1e-300)
        pseudo_counts = old.filled(pseudo_counts, old.pseudo_counts) if old else pseudo_counts
    block = InlineRows(
        child, parents, positions, pseudo_counts[positions] if others else pseudo_counts, table.where
    )
    block.check_names()
    return block, others


def with_parameters(network: Network, parameters: Parameters) -> Network:
    """The network with its own parameters under other pseudo-counts, as `Parameters.with_pseudo_counts` gives them."""
    blocks = dict(zip(network.parameters.blocks, parameters.blocks, strict=True))
    conditionals = dict(network.conditionals)
    for table in network.tables:
        block, others = network.parameters.split(table)
        if block:
            conditionals[table.child] = blocks[block].table(table.numbers, others, table.where)
    return replace(network, conditionals=conditionals, parameters=parameters)
