"""Collapsed counts: a Dirichlet that is only drawn from weighs its counts by a ratio of Beta functions, exactly."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ddcompile.compiler.factors import GraphBuilder, Scope, TableFactor, aligned, union
from ddcompile.compiler.request import Request
from ddcompile.engine.records import equal_rows
from ddcompile.errors import TooLargeError
from ddcompile.lowering.terms import Term, total
from ddcompile.parameters.budget import USE_GIBBS
from ddcompile.parameters.costs import SHARED_TABLE, quick_memory
from ddcompile.parameters.likelihood import Atoms, Use
from ddcompile.parameters.polynomials import Polynomial, Source
from ddcompile.parameters.strategy import CollapsedCounts

# Counts are tabulated over the variables that they depend on, up to this many entries, and chained beyond. Chains
# of several parameters over the same variables are far wider than one alone.
LONE_TABLE = 2**10
HUGE_PSEUDO_COUNT = 1e6  # from here two logarithms of Gamma cancel, and SciPy has a series for ln Beta
WORTH_PLANNING = 2**23  # entries in the tables of counts, which are not filled in unless a plan fits

CountTerms = list[list[Term]]  # for each component, the terms that add to its count


def as_draws(graph: GraphBuilder, atoms: Atoms, uses: Sequence[Use]) -> Iterator[Use]:
    """One CPT's polynomial rows as a hidden choice of one of their terms, each of which is a product of draws."""
    mixtures = [polynomial for use in uses for polynomial in atoms.mixtures(use) or ()]
    counts = [count for use in uses for count in use.counts.values()]
    terms = Polynomial.of([([], 0.0), *(term for polynomial in mixtures for term in polynomial.terms())])
    monomials, firsts = equal_rows(terms.powers)
    child, scope = uses[0].source[1], counts[0].scope
    choice = graph.auxiliary(f"a term of {child}", len(firsts))
    graph.reserve((*scope, choice), f"a row of {child}")

    # Line 0 is for the entries that are in none of these rows.
    logs = np.full((len(mixtures) + 1, len(firsts)), -np.inf)
    logs[np.repeat(range(len(logs)), [1, *map(len, mixtures)]), monomials] = terms.logs
    lines = sum(line * count.values.astype(int) for line, count in enumerate(counts, 1))
    graph.add(TableFactor((*scope, choice), logs[lines], logarithmic=True, source=child))
    drawn: dict[Source, dict[int, Term]] = defaultdict(dict)
    for (name, position), powers in zip(terms.atoms, terms.powers[firsts].T, strict=True):
        drawn[name][position] = Term((choice,), powers.astype(float))
    return (Use(name, components, choice) for name, components in drawn.items())


def collapse(
    graph: GraphBuilder,
    draws: Mapping[str, Sequence[Use]],
    pseudo_counts: Mapping[str, Sequence[float]],
    known: Scope,
) -> dict[str, CollapsedCounts]:
    """Add a factor for each parameter, over all that its counts depend on."""
    most = SHARED_TABLE if len(draws) > 1 else LONE_TABLE
    summands = {
        name: _count_terms(graph, name, len(pseudo_counts[name]), uses, most) for name, uses in draws.items()
    }
    scopes = {name: _scope(terms) for name, (terms, _) in summands.items()}
    for name, scope in scopes.items():
        graph.reserve(scope, f"the tie on {name}", len(summands[name][0]) + 2)
    if sum(map(graph.entries, scopes.values())) > WORTH_PLANNING:
        blanks = (TableFactor(scope, np.ones(())) for scope in scopes.values())
        sketch = replace(graph, factors=[*graph.factors, *blanks]).build()
        if (needed := quick_memory(sketch, Request(known, frozenset(known)))) > graph.memory:
            raise TooLargeError(
                "the parameters are tied too widely", needed, graph.memory, list(scopes), USE_GIBBS
            )
    return {name: _weighted(graph, name, pseudo_counts[name], *summands[name]) for name in draws}


def _scope(summands: CountTerms) -> Scope:
    return union(*(term.scope for terms in summands for term in terms))


def _count_terms(
    graph: GraphBuilder, name: str, size: int, uses: Sequence[Use], most: int
) -> tuple[CountTerms, float | None]:
    """With the number of draws, if that is certain. The last count is then what the others leave."""
    summands = [[use.counts[position] for use in uses if position in use.counts] for position in range(size)]
    totals = [np.asarray(sum(term.values for term in use.counts.values())) for use in uses]
    drawn = None if any(map(np.ptp, totals)) else sum(float(draws.max()) for draws in totals)
    if drawn is not None:
        summands.pop()
    chained = math.prod(1 + sum(int(np.ptp(term.values)) for term in terms) for terms in summands)
    if len(uses) > 1 and graph.entries(_scope(summands)) > max(chained, most):
        summands = [
            terms and [total(graph, terms, f"{name}: count {j}")] for j, terms in enumerate(summands, 1)
        ]
    return summands, drawn


def _weighted(
    graph: GraphBuilder, name: str, pseudo_counts: Sequence[float], summands: CountTerms, drawn: float | None
) -> CollapsedCounts:
    scope = _scope(summands)
    counts = np.zeros((len(pseudo_counts), *graph.shape(scope)))
    for position, terms in enumerate(summands):
        for term in terms:
            counts[position] += aligned(np.asarray(term.values), term.scope, scope)
    if drawn is not None:
        counts[-1] = drawn - counts.sum(axis=0)
    possible = counts[-1] >= 0
    counts = np.moveaxis(np.maximum(counts, 0), 0, -1)
    logs = np.where(possible, log_moment(pseudo_counts, counts), -np.inf)
    factor = graph.add(TableFactor(scope, logs, logarithmic=True, source=name))
    return CollapsedCounts(factor, counts.reshape(-1, len(pseudo_counts)))


def log_moment(pseudo_counts: Sequence[float], counts: np.ndarray) -> np.ndarray:
    """ln E[product of value ** count] under a Dirichlet. The last axis of `counts` is the component."""
    logs = -log_rising(sum(pseudo_counts), counts.sum(axis=-1))
    for position, pseudo_count in enumerate(pseudo_counts):
        logs = logs + log_rising(pseudo_count, counts[..., position])
    return logs


def log_rising(start: float | np.ndarray, counts: np.ndarray) -> np.ndarray:
    """ln of the rising factorial, Gamma(start + count) / Gamma(start), however large `start` is."""
    if not isinstance(start, np.ndarray):
        whole = counts.astype(np.int64)
        if counts.min() >= 0 and counts.max() <= max(counts.size, 1000) and (whole == counts).all():
            return np.append(0, np.log(start + np.arange(whole.max())).cumsum())[whole]
    from scipy.special import betaln, gammaln

    with np.errstate(all="ignore"):
        if np.max(start) > HUGE_PSEUDO_COUNT and counts.min() >= 0:
            logs = gammaln(counts) - betaln(np.maximum(start, 1e-300), counts)
        else:  # Gamma(start) itself may overflow.
            logs = gammaln(start + counts) - (gammaln(start + 1) - np.log(start))
    return np.where(counts == 0, 0, logs)
