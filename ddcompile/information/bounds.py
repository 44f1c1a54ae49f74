"""Bounds on the joint entropy that need no inference."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import entr

from ddcompile.compiler.factors import TableFactor
from ddcompile.information.distribution import JointDistribution
from ddcompile.lowering.graph import Lowered
from ddcompile.lowering.noisy_or import chain_noisy_ors, link_names, triggered
from ddcompile.model.expressions import components_of
from ddcompile.model.network import Network
from ddcompile.model.statements import Conditional, Definition, NoisyOr, Table

MOST_ROWS = 2**16  # distinct rows of a noisy-OR that are listed


def entropy_bounds(p: JointDistribution) -> tuple[float, float]:
    """For a Bayesian network, the sums of each CPT's least and greatest row entropy."""
    # Coupled parameters make a row depend on the other variables, so then its mean says nothing.
    network, lowered = p.network, p.uncompiled
    if network.undirected_scopes:
        defined = {
            n
            for n, s in network.conditionals.items()
            if isinstance(s, Definition) and not components_of(s.expression)
        }
        high = sum(math.log(len(v.states)) for name, v in network.variables.items() if name not in defined)
        return min(_least_given_others(lowered, len(network.variables)), high) if lowered else 0.0, high
    ranges = [_row_entropies(network, statement, lowered) for statement in network.conditionals.values()]
    low = math.fsum(entropies.min() for entropies in ranges)
    high = math.fsum(entropies.max() for entropies in ranges)
    return low + 0.0, high + 0.0


def _row_entropies(network: Network, statement: Conditional, lowered: Lowered | None) -> np.ndarray:
    """Numbers whose range covers the entropy of every row."""
    anything = np.array([0, math.log(len(network.variables[statement.child].states))])

    def numbers(declared: Network, name: str) -> np.ndarray:
        """A CPT at its parameters' means, or else with NaN in its uncertain rows."""
        if lowered is None:
            table = declared.conditionals[name]
            assert isinstance(table, Table)
            return table.numbers
        return np.asarray(lowered.graph.factors[lowered.tables[name]][1])

    if isinstance(statement, Definition):
        return anything if components_of(statement.expression) else np.zeros(1)
    if isinstance(statement, NoisyOr):
        chain = chain_noisy_ors(Network(network.variables, {statement.child: statement}, network.parameters))
        # The chance that the leak fails, and then that each cause does.
        leak, *failures = (
            numbers(chain, name)[triggered(statement, link)[:-1]][1 - statement.present[0]]
            for link, name in enumerate(link_names(network, statement))
        )
        absent = np.array([leak])
        for failure in failures:
            absent = np.unique(np.append(absent, absent * failure))
            if len(absent) > MOST_ROWS:
                # Entropy is concave, so the extreme rows hold the least, and none passes the value nearest a half.
                ends = leak * math.prod(failures), leak
                absent = np.array([*ends, np.clip(0.5, *ends)])
                break
        rows = np.stack([absent, 1 - absent], axis=-1)
    else:
        rows = numbers(network, statement.child)
    entropies = entr(rows).sum(axis=-1).ravel()
    unknown = np.isnan(entropies)
    return np.append(entropies[~unknown], anything if unknown.any() else [])


def _least_given_others(lowered: Lowered, count: int) -> float:
    """A floor under the sum of each variable's entropy given all others, which is at most the joint entropy.

    The factors can favour one state over another by no more than the sum of their ranges along that variable.
    """
    graph = lowered.graph
    spreads = np.zeros(len(graph.sizes))
    for factor in graph.factors:
        if (
            not isinstance(factor, TableFactor)
            or max(factor.scope, default=0) >= count
            or np.isinf(logs := factor.logs()).any()
        ):
            spreads[list(factor.scope)] = np.inf
        else:
            for axis, variable in enumerate(factor.scope):
                spreads[variable] += np.ptp(logs, axis=axis).max()
    return float(np.log1p((np.array(graph.sizes[:count]) - 1) * np.exp(-spreads[:count])).sum())
