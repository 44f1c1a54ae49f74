"""Lowering hierarchical models: every prior but a fixed Dirichlet, and the rows that have densities."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from ddcompile.compiler.factors import GraphBuilder, TableFactor, union
from ddcompile.lowering.graph import Strategy
from ddcompile.lowering.terms import Term, together
from ddcompile.model import densities
from ddcompile.model.expressions import Component, Expression, Number, components_of, evaluate
from ddcompile.model.network import Network, reachable
from ddcompile.model.priors import prior_arguments, ranges
from ddcompile.model.rows import parameters_of
from ddcompile.model.statements import FormulaRow, Named, Parameter
from ddcompile.numerics import logarithm
from ddcompile.parameters.concavity import Concavity, concavity
from ddcompile.parameters.conjugacy import Conjugate, conjugate_prior
from ddcompile.parameters.counts import log_moment
from ddcompile.parameters.density_bounds import LogDensity
from ddcompile.parameters.integrand import Integrand
from ddcompile.parameters.likelihood import Likelihood, Use
from ddcompile.parameters.measured import MeasuredRows, comparisons
from ddcompile.parameters.reals import ConcaveScale, Support
from ddcompile.parameters.sticks import logit
from ddcompile.parameters.strategy import Barren

HEAVY_TAILED = ("lognormal", "student_t")  # the priors that are not log-concave in their value


class Hierarchy:
    """For one draft. `add_likelihood` and `required` come before the choice of strategies, and the rest after it."""

    def __init__(self, network: Network, graph: GraphBuilder) -> None:
        self.network, self.graph = network, graph
        parameters = {} if network.dirichlet_only else network.parameters
        self.general = {name: each for name, each in parameters.items() if each.prior is not None}
        self.rows: list[MeasuredRows] = []
        self.counts: dict[str, np.ndarray] = {}
        self.needed: set[str] = set()

    @cached_property
    def continuous(self) -> set[str]:
        """The components that are not discrete parameters."""
        return set(self.network.components) - {name for name, each in self.general.items() if each.domain}

    @cached_property
    def _signed(self) -> set[str]:
        """The components that may be negative."""
        return {name for name, (low, _) in ranges(self.network.parameters).items() if low < 0}

    def _concavity(self, row: FormulaRow | Named, arguments: Sequence[Expression]) -> Concavity:
        return concavity(row, arguments, self.continuous, self._signed)

    @cached_property
    def _not_concave(self) -> set[str]:
        """The components in whose value some prior or row is not log-concave."""
        factors = [self._concavity(rows.row, rows.arguments) for rows in self.rows]
        found = set()
        for name in self.needed & self.general.keys():
            if isinstance(prior := self.general[name].prior, Named):
                factors.append(self._concavity(prior, prior.arguments))
                if prior.distribution in HEAVY_TAILED:
                    found.add(name)
        return found.union(*(each.components - each.in_value for each in factors))

    def _add_density(
        self, integrand: Integrand, log: LogDensity, shape: Concavity, rows: MeasuredRows | None = None
    ) -> None:
        """Two factors that are log-concave on different scales may have two modes, so one is bounded apart."""
        onto_grids, apart = integrand.onto_grids, {}
        for component in ((shape.in_value - shape.in_logarithm) & self._not_concave) | shape.in_reciprocal:
            name, _ = self.network.components[component]
            for stick in onto_grids.trees[name].walk() if name in onto_grids.trees else ():
                support = onto_grids.supports.get(name, Support())
                apart[stick.axis] = ConcaveScale(support, component in shape.in_reciprocal)
        integrand.add_density(log, shape.unimodal, rows, apart)

    def add_likelihood(self, likelihood: Likelihood) -> None:
        self.rows += (branch for rows in likelihood.rows for branch in rows.branches(self.continuous))
        for name in likelihood.counts.keys() & self.general.keys():
            self.counts[name] = self.counts.get(name, 0) + likelihood.counts[name]

    def hyperparameters(self, names: Iterable[str]) -> set[str]:
        """Those that the priors of these parameters use, however indirectly."""
        return reachable((used for name in names for used in self._used_by(name)), self._used_by)

    def _used_by(self, name: str) -> tuple[str, ...]:
        return parameters_of(self.network, prior_arguments(self.network.parameters[name]))

    def required(self, mentioned: Iterable[str]) -> set[str]:
        """Those that need a grid or a variable, if the data and these parameters matter. All others are barren."""
        network, found = self.network, set()
        self.needed = {*mentioned, *self.counts}
        for rows in self.rows:
            names = set(parameters_of(network, rows.expressions))
            self.needed |= names
            found |= set(parameters_of(network, [rows.condition])) if self._rate(rows) else names
        found |= self.hyperparameters(self.needed)
        self.needed |= found
        return found.union(name for name in self.needed & self.general.keys() if not self._collapsible(name))

    def _rate(self, rows: MeasuredRows) -> str | None:
        """The gamma parameter that the rows are conjugate to, if any."""
        if (exposure := rows.exposure()) is None or exposure.rate not in self.general:
            return None
        return (
            exposure.rate
            if self._collapsible(exposure.rate) and not self.general[exposure.rate].simplex
            else None
        )

    def _collapsible(self, name: str) -> bool:
        prior = conjugate_prior(self.general[name])
        return prior is not None and self._concavity(prior, prior.arguments).unimodal

    def comparisons(self) -> list[Expression]:
        """Those that will be lowered."""
        expressions = [expression for rows in self.rows for expression in rows.expressions]
        for name in sorted(self.needed & self.general.keys()):
            expressions += (*prior_arguments(self.general[name]), *_within_ends(self.general[name]))
        return comparisons(expressions, self.continuous)

    def base_pseudo_counts(self, name: str) -> tuple[float, ...]:
        """For the sticks of a Dirichlet that has hyperparameters: ones, plus the complete counts."""
        ones = np.ones(len(self.general[name].components))
        counts = self.counts.get(name, 0 * ones)
        self.graph.log_constant += float(log_moment(ones.tolist(), counts)) - math.lgamma(len(ones))
        return tuple((ones + counts).tolist())

    def add_discrete(self, name: str) -> Term:
        values = self.general[name].values
        return Term((self.graph.variable(name, len(values)),), values)

    def lower(
        self, integrand: Integrand, gridded: Collection[str], draws: Mapping[str, Sequence[Use]]
    ) -> dict[str, Strategy]:
        """Add the priors and the rows. Returns the strategies of the parameters that are not `gridded`."""
        onto_grids = integrand.onto_grids
        exposures: dict[str, list[tuple[Term, Term]]] = defaultdict(list)
        for rows in self.rows:
            if (rate := self._rate(rows)) and rate not in gridded and (exposure := rows.exposure()):
                events, time = (integrand.counted(rows, part) for part in (exposure.events, exposure.time))
                exposures[rate].append((events, time))
                integrand.add_density(LogDensity.plain(exposure.log_constant), True, rows, {})
            else:
                log = onto_grids.log_entry(
                    rows.row, rows.state, rows.measurement if isinstance(rows.row, Named) else None
                )
                self._add_density(integrand, log, self._concavity(rows.row, rows.arguments), rows)

        found: dict[str, Strategy] = {}
        for name, parameter in self.general.items():
            if name in gridded:
                self._add_prior(integrand, parameter)
            elif name not in self.needed:
                found[name] = Barren()
            else:
                if parameter.simplex:
                    complete = self.counts.get(name, np.zeros(len(parameter.components)))
                    summands = [
                        [
                            Term((), np.array(count)),
                            *(u.counts[j] for u in draws.get(name, ()) if j in u.counts),
                        ]
                        for j, count in enumerate(complete)
                    ]
                else:
                    summands = [
                        [Term((), np.zeros(())), *(pair[j] for pair in exposures[name])] for j in (0, 1)
                    ]
                found[name] = integrand.conjugates[name] = self._conjugate(integrand, parameter, summands)
        return found

    def _conjugate(self, integrand: Integrand, parameter: Parameter, summands: list[list[Term]]) -> Conjugate:
        prior = conjugate_prior(parameter)
        assert prior is not None
        sums = (together(self.graph, terms, f"the counts of {parameter.name}") for terms in summands)
        counts = tuple(Term(scope, np.asarray(sum(values))) for scope, values in sums)
        logs = tuple(
            densities.log_of(integrand.onto_grids.in_logits(argument)) for argument in prior.arguments
        )
        scope = union(*(count.scope for count in counts), integrand.symbols.scope(*logs))
        integrand.make_adaptive(scope)
        return Conjugate(parameter.simplex, scope, logs, counts)

    def _add_prior(self, integrand: Integrand, parameter: Parameter) -> None:
        onto_grids, name, prior = integrand.onto_grids, parameter.name, parameter.prior
        assert prior is not None
        fixed = not components_of(*prior_arguments(parameter))
        if isinstance(prior, FormulaRow):
            (term,) = onto_grids.chains[name]
            if fixed:
                logs = logarithm(np.array([evaluate(entry, {}, {}) for entry in prior.entries]))
                self.graph.add(TableFactor(term.scope, logs, logarithmic=True, source=name))
                return
            for state, entry in enumerate(prior.entries):
                chosen = onto_grids.leaf(
                    (name, state), Term(term.scope, 1.0 * (term.values == term.values[state]))
                )
                weighed = onto_grids.log_entry(prior, state).under("weigh", chosen.expressions[0])
                self._add_density(integrand, weighed, self._concavity(prior, (entry,)))
            return
        if fixed and prior.distribution == "uniform":  # Its stick's beta(1, 1) is that prior.
            return
        arguments = tuple(map(onto_grids.in_logits, prior.arguments))
        if parameter.simplex:
            values = [onto_grids.component_in_logits(name, j) for j in range(len(arguments))]
            log = LogDensity.plain(densities.log_dirichlet(values, arguments))
        else:
            inside = list(map(onto_grids.in_logits, _within_ends(parameter)))
            log = LogDensity.named(
                prior.distribution, arguments, onto_grids.in_logits(Component(name)), inside
            )
            support = onto_grids.supports[name]
            # A bounded parameter's grid already has the weights of a uniform prior.
            log = log.under(
                "+",
                Number(math.log(support.high - support.low))
                if support.bounded
                else support.log_jacobian(logit(onto_grids.trees[name].axis)),
            )
        self._add_density(integrand, log, self._concavity(prior, prior.arguments))


def _within_ends(parameter: Parameter) -> list[Expression]:
    """The tests for the ends of a prior's support, where they use parameters."""
    prior = parameter.prior
    if not (isinstance(prior, Named) and components_of(*filter(None, densities.support(prior)))):
        return []
    return densities.within_support(prior, Component(parameter.name))
