"""Lowering a network whose parameters couple its CPTs, for one query and one set of known states."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.compiler.factors import NONE, Scope, Sum, TableFactor, union
from ddcompile.lowering.graph import Lowered, Lowering, Summand
from ddcompile.lowering.query import Query
from ddcompile.lowering.structure import tied
from ddcompile.lowering.terms import ExpressionLowering, Term
from ddcompile.model.densities import within_support
from ddcompile.model.expressions import (
    Component,
    Expression,
    Number,
    components_of,
    parts,
    variables_of,
)
from ddcompile.model.linear import as_products, degree
from ddcompile.model.network import Network
from ddcompile.model.priors import ranges
from ddcompile.model.readonly import read_only
from ddcompile.model.rows import expressions_of, parameters_of
from ddcompile.model.statements import Draw, FormulaRow, Named, Row, Table
from ddcompile.parameters import chain
from ddcompile.parameters.budget import Budget
from ddcompile.parameters.comparisons import NormalForm
from ddcompile.parameters.contradictions import rule_out_contradictions
from ddcompile.parameters.counts import as_draws, collapse, log_moment
from ddcompile.parameters.grid_lowering import GridLowering
from ddcompile.parameters.hierarchy import Hierarchy
from ddcompile.parameters.integrand import Integrand
from ddcompile.parameters.likelihood import Copy, Likelihood, Use
from ddcompile.parameters.measured import comparisons
from ddcompile.parameters.polynomials import Atom
from ddcompile.parameters.strategy import Choice, Enumerated, Quadrature, SumChain, choose

MOST_DRAWS = 12  # for one summand of a question


class Draft(NamedTuple):
    """A factor graph that still lacks the tables of the `integrand`, if it has one."""

    lowered: Lowered
    integrand: Integrand | None


def sum_out(
    network: Network,
    data: Likelihood,
    query: Query,
    known: Mapping[str, int],
    named: Iterable[str],
    budget: Budget,
    cache: Cache,
) -> Draft:
    """Only what the query, the `known` states and the `named` variables depend on is lowered.

    The network has no noisy-ORs, and has the complete counts of `data` in its pseudo-counts.
    """
    return _Summing(network, data, query, known, budget, cache).draft(named)


def log_moments(network: Network, counts: Mapping[str, np.ndarray], cache: Cache) -> float:
    """ln of the probability of complete counts, in one order and without any constraint, for the fixed Dirichlets."""
    found = 0.0
    for name, drawn in counts.items():
        prior = network.parameters[name]
        if prior.prior is not None:
            continue
        if prior.resolution is None:
            found += float(log_moment(prior.pseudo_counts, drawn))
        else:
            found += chain.sweep(prior, tuple((drawn + prior.pseudo_counts).tolist()), cache).log_normaliser
            found -= chain.sweep(prior, prior.pseudo_counts, cache).log_normaliser
    return found


class _Summing:
    def __init__(
        self,
        network: Network,
        data: Likelihood,
        query: Query,
        known: Mapping[str, int],
        budget: Budget,
        cache: Cache,
    ) -> None:
        self.network = network
        self.data = data
        self.atoms = data.atoms
        self.query = query
        self.known = known
        self.budget = budget
        self.cache = cache
        self.lowering = Lowering(network, budget.memory)
        self.graph = self.lowering.graph
        self.seen = Likelihood(data.atoms)  # of the families that the evidence gives in full
        self.uses: list[Use] = []
        self.hierarchy = Hierarchy(network, self.graph)

    def draft(self, named: Iterable[str]) -> Draft:
        network, query, lowering = self.network, self.query, self.lowering
        kept = network.relevant([*self.known, *named, *variables_of(*query.expressions)])
        statements = [statement for name, statement in network.conditionals.items() if name in kept]
        tests = [s.expression for s in (*statements, *network.constraints) if hasattr(s, "expression")]
        questions = [parts(expression, "+") for expression in query.expressions]
        required = set(parameters_of(network, tests))
        required.update(network.components[name][0] for name in query.components if query.modes)
        by_draws = {part for part in itertools.chain(*questions) if self._is_by_draws(part, required)}
        tests += (part for part in itertools.chain(*questions) if part not in by_draws)
        required.update(parameters_of(network, tests))

        tables = [statement for statement in statements if isinstance(statement, Table)]
        self._add_tables(tables, required.union(parameters_of(network, by_draws)))
        for copy in self.data.copies:
            self._add_copies(copy)
        fresh = ExpressionLowering(self.graph, network, lowering.numbers, self._fresh_draw)
        drawn = {
            part: lowering.summand(as_products(part), fresh)
            for part in itertools.chain(*questions)
            if part in by_draws
        }

        if self.hierarchy.general or self.data.rows or self.seen.rows:
            required |= self._required_by_hierarchy(required)
            tests += self.hierarchy.comparisons()
        groups = [*self.data.groups.values(), *self.seen.groups.values()]
        joined = (parameters_of(network, [test]) for test in comparisons(tests, network.components))
        compared = frozenset(frozenset(names) for names in joined if len(names) > 1)
        choice = choose(
            self.atoms,
            self.uses,
            groups,
            required,
            compared,
            self.graph,
            query.assignments,
            self.budget,
            self.cache,
        )
        integrand = self._integrand(choice, tests)
        lowering.terms = integrand.onto_grids.terms
        lowering.add_definitions(kept)
        lowering.add_undirected()
        summands: list[list[Summand]] = [[] for _ in questions]
        for number, question in enumerate(questions):
            for part in question:
                if part not in drawn and integrand.onto_grids.normal.varies(part):
                    integrand.add_summand(number, part)
                else:
                    summands[number].append(drawn.get(part) or lowering.summand(part))
        self._add_uses(choice, integrand)
        rule_out_contradictions(integrand.onto_grids)
        self.graph.log_constant += self.seen.log_constant + log_moments(network, self.seen.counts, self.cache)
        lowered = replace(lowering.finish(summands), counts=read_only(self.seen.counts))
        return Draft(lowered, integrand if choice.gridded or integrand.scopes() else None)

    def _required_by_hierarchy(self, required: set[str]) -> set[str]:
        self.hierarchy.add_likelihood(self.data)
        self.hierarchy.add_likelihood(self.seen)
        mentioned = required.union(
            (self.network.components[name][0] for name in self.query.components),
            *(self.atoms.parameters(use.source) for use in self.uses),
            self.data.parameters(),
            self.seen.parameters(),
        )
        return self.hierarchy.required(mentioned)

    def _pseudo_counts(self, name: str) -> tuple[float, ...]:
        prior, counts = self.network.parameters[name].pseudo_counts, self.seen.counts
        return tuple((counts[name] + prior).tolist()) if name in counts else prior

    def _is_by_draws(self, part: Expression, gridded: set[str]) -> bool:
        """A product of components is the chance that independent draws give them, which needs no grid."""
        names = components_of(part)
        if (
            not names
            or gridded.issuperset(parameters_of(self.network, [part]))
            or degree(part, names) > MOST_DRAWS
            or not all(self.network.parameters[name].simplex for name in parameters_of(self.network, [part]))
        ):
            return False
        return len(components_of(as_products(part))) <= MOST_DRAWS

    def _fresh_draw(self, expression: Expression) -> Term | None:
        """The test that one more draw gives a component. Its mean is the component, whatever else is drawn."""
        if not isinstance(expression, Component):
            return None
        parameter, position = self.network.components[expression.name]
        identity = np.eye(len(self.network.parameters[parameter].components))
        draw = self.graph.auxiliary(f"a draw of {parameter}", len(identity))
        self.uses.append(Use(parameter, {j: Term((draw,), line) for j, line in enumerate(identity)}, draw))
        return Term((draw,), identity[position])

    def _add_tables(self, tables: Sequence[Table], bound: set[str]) -> None:
        """A parameter goes by its mean unless it is `bound`, or something else couples it."""
        seen: Counter[Atom] = Counter()
        open_rows = {table.child: self._open_rows(table, seen) for table in tables if table.uncertain}
        for atom, count in seen.items():
            self.seen.observe(atom, count)
        formulas = (row for rows in open_rows.values() for row in rows.values() if not isinstance(row, Draw))
        bound = bound.union(
            tied(rows.values() for rows in open_rows.values()),
            parameters_of(self.network, (part for row in set(formulas) for part in expressions_of(row))),
            self.data.parameters(),
            self.seen.parameters(),
            self.hierarchy.general,
            self.hierarchy.hyperparameters(self.hierarchy.general),
        )

        def means(name: str) -> Sequence[float]:
            return chain.means(self.network.parameters[name], self._pseudo_counts(name), self.cache)

        for table in tables:
            rows = open_rows.get(table.child, {})
            averaged = {
                at: row for at, row in rows.items() if isinstance(row, Draw) and row.parameter not in bound
            }
            self.lowering.add_table(table, averaged, means)
            if len(averaged) < len(rows):
                family = (*table.parents, table.child)
                scope = self.lowering.scope(name for name in family if name not in self.known)
                picked = tuple(self.known.get(name, slice(None)) for name in family)
                self.uses += self._uses(
                    table,
                    {at: row for at, row in rows.items() if at not in averaged},
                    scope,
                    picked,
                    table.child,
                )

    def _open_rows(self, table: Table, seen: Counter[Atom]) -> Mapping[int, Row]:
        """The uncertain rows that the known states leave open. One that is wholly known is counted instead."""
        given = [self.known.get(parent) for parent in table.parents]
        rows = table.uncertain
        if any(state is not None for state in given):
            positions = np.arange(table.numbers[..., 0].size).reshape(table.numbers.shape[:-1])
            chosen = positions[tuple(slice(None) if state is None else state for state in given)]
            rows = {position: rows[position] for position in np.ravel(chosen).tolist() if position in rows}
        if rows and table.child in self.known and None not in given:
            (row,) = rows.values()
            seen[self.atoms.of(row, table.child)[self.known[table.child]]] += 1
            return {}
        return rows

    def _uses(
        self,
        table: Table,
        rows: Mapping[int, Row],
        scope: Scope,
        picked: tuple[int | slice, ...],
        key: Hashable = None,
    ) -> Iterator[Use]:
        """Of some rows of a CPT, of which `picked` leaves the variables in `scope`. A copy has no `key`."""
        shape = table.numbers.shape
        positions = defaultdict(list)
        for position, row in rows.items():
            positions[row].append(position)
        key = key or (table.child, len(self.graph.factors))
        for row, alike in positions.items():
            self.graph.reserve(scope, f"the table of {table.child}", shape[-1])
            active = np.zeros(shape[:-1])
            active.flat[alike] = 1
            if (active := active[picked[:-1]]).any():
                atoms = self.atoms.of(row, table.child)
                counts = {
                    position: Term(scope, np.asarray(np.multiply.outer(active, drawn)))
                    for (_, position), drawn in zip(atoms, np.eye(shape[-1])[:, picked[-1]], strict=True)
                    if drawn.any()
                }
                yield Use(atoms[0][0], counts, key)

    def _add_copies(self, copy: Copy) -> None:
        """A hidden part's variables and factors, once for each of its cases."""
        graph, given = self.graph, copy.given
        hidden = [v for v in union(*(factor.scope for factor in copy.factors)) if v not in given]
        for _ in range(copy.cases):
            numbers = {
                v: graph.auxiliary(f"{copy.graph.names[v]} in the data", copy.graph.sizes[v]) for v in hidden
            }
            for factor, table in zip(copy.factors, copy.tables, strict=True):
                if isinstance(factor, Sum):
                    # An observed term becomes a variable with one state, and moves the offset.
                    total, left, right = (given.get(variable, 0) for variable in factor.scope)
                    members = [
                        numbers[v] if v in numbers else graph.auxiliary("data", 1) for v in factor.scope
                    ]
                    graph.add(Sum((members[0], members[1], members[2]), factor.offset + left + right - total))
                    continue
                scope = tuple(numbers[v] for v in factor.scope if v in numbers)
                picked = tuple(given.get(variable, slice(None)) for variable in factor.scope)
                values = factor.values
                if table:
                    values = np.nan_to_num(table.numbers, nan=1.0)
                    self.uses += self._uses(table, table.uncertain, scope, picked)
                values = np.broadcast_to(values, copy.graph.shape(factor.scope))[picked]
                graph.add(TableFactor(scope, values, NONE, factor.logarithmic, "data"))

    def _integrand(self, choice: Choice, tests: Sequence[Expression]) -> Integrand:
        """Put the chosen parameters on their chains and sticks."""
        gridded: dict[str, tuple[float, ...]] = {}
        chains: dict[str, tuple[Term, ...]] = {}
        for name in sorted(choice.gridded):
            parameter = self.network.parameters[name]
            if parameter.domain is not None:
                chains[name] = (self.hierarchy.add_discrete(name),)
                self.lowering.strategy[name] = Enumerated(chains[name])
            elif parameter.prior is not None:
                gridded[name] = self.hierarchy.base_pseudo_counts(name) if parameter.simplex else ()
            elif parameter.resolution or len(parameter.components) == 1:
                chains[name] = chain.add_parameter(
                    self.graph, parameter, self._pseudo_counts(name), self.cache
                )
                self.lowering.strategy[name] = SumChain(chains[name])
            else:
                gridded[name] = self._pseudo_counts(name)
        sources = [use.source for use in self.uses]
        sources += (source for table in choice.plan.tables for source, _ in table.atoms)
        sources += (source for product in choice.plan.products for source in product.sources)
        rows = (source[0] for source in dict.fromkeys(sources) if self._is_gridded_row(source, choice))
        expressions = [*tests, *(part for row in rows for part in _lowered_parts(row))]  # type: ignore[arg-type]
        parameters = self.network.parameters
        normal = NormalForm(
            map(parameters.__getitem__, gridded), ranges(parameters) if self.hierarchy.general else {}
        )
        onto_grids = GridLowering(
            self.lowering, self.atoms.network, gridded, chains, normal, expressions, self.query
        )
        for name, tree in onto_grids.trees.items():
            self.lowering.strategy[name] = Quadrature(tree, support=onto_grids.supports.get(name))
        return Integrand(onto_grids, self.budget.work)

    def _is_gridded_row(self, source: object, choice: Choice) -> bool:
        return isinstance(source, tuple) and choice.gridded.issuperset(self.atoms.parameters(source))

    def _add_uses(self, choice: Choice, integrand: Integrand) -> None:
        uses, mixed = [], defaultdict(list)
        for use in self.uses:
            if isinstance(use.source, str) or self._is_gridded_row(use.source, choice):
                uses.append(use)
            else:
                mixed[use.table].append(use)
        for alike in mixed.values():
            uses += as_draws(self.graph, self.atoms, alike)
        for product in choice.plan.products:
            uses += (Use(source, counts, (product, source)) for source, counts in product.add_to(self.graph))
        for table in choice.plan.tables:
            integrand.add_tabulation(table)

        draws = defaultdict(list)
        for use in uses:
            if isinstance(use.source, str) and use.source not in choice.gridded:
                draws[use.source].append(use)
            else:
                integrand.add_powers(use.table, {(use.source, at): count for at, count in use.counts.items()})
        self.lowering.strategy |= self.hierarchy.lower(integrand, choice.gridded, draws)
        fixed = {name: uses for name, uses in draws.items() if name not in self.hierarchy.general}
        pseudo_counts = {name: self._pseudo_counts(name) for name in fixed}
        self.lowering.strategy |= collapse(self.graph, fixed, pseudo_counts, self.lowering.scope(self.known))


def _lowered_parts(row: FormulaRow | Named) -> tuple[Expression, ...]:
    if isinstance(row, Named) and row.at is not None:
        return *row.arguments, *within_support(row, Number(row.at))
    return expressions_of(row)
