"""A model's parameters as one vector, and its tables as views of that vector.

A *slot* is one number that table entries share. The parameters' components come first, then the entries of
rows that are derived from them, and then the constants. `logs` has axes (chain, component), and `slots` has
axes (chain, slot) without the constants. Both hold logarithms, since a tiny pseudo-count draws values below any float.
"""

from __future__ import annotations

import graphlib
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ddcompile.compiler.factors import NONE, GraphBuilder, TableFactor
from ddcompile.data.contexts import check_contexts, contexts_of
from ddcompile.data.integrals import Integrated, integrals_of
from ddcompile.errors import DataError, TooLargeError
from ddcompile.lowering.graph import lower
from ddcompile.lowering.noisy_or import chain_noisy_ors
from ddcompile.lowering.structure import definitions_as_tables, without_parameters
from ddcompile.model.cases import Cases
from ddcompile.model.cuts import discretised
from ddcompile.model.edits import with_test
from ddcompile.model.expressions import Expression, components_of, variables_of
from ddcompile.model.network import Network
from ddcompile.model.priors import log_gammas, prior_arguments, ranges
from ddcompile.model.readonly import ReadOnlyDict, computed_mapping
from ddcompile.model.rows import (
    expressions_of,
    formula_probabilities,
    log_probabilities,
    parameters_of,
    possible_states,
)
from ddcompile.model.statements import Draw, FormulaRow, Named, Row, Table
from ddcompile.model.unrolling import step_of
from ddcompile.model.variables import Variable
from ddcompile.numerics import logarithm

FLOOR = -1e9  # the logarithm of a derived entry that is zero for now
BYTES_PER_COMPONENT = 40.0  # its prior, slot, count, posterior and mean
ALWAYS_AFFORDED = 2**24  # bytes, which no budget is small enough to mind


class Derived(NamedTuple):
    """Slots that are one row's entries, computed from the named components of these parameters.

    If it reads measurements, `values` has them for each of its instances, and the slots have axes (instance, state).
    """

    child: str
    rule: FormulaRow | Named
    components: tuple[str, ...]
    parameters: tuple[str, ...]
    span: slice
    values: Mapping[str, np.ndarray] = ReadOnlyDict()


class ParameterSpace:
    """`graph` has the model's structure, with placeholders in the factors that `uncertain` maps to slots.

    With a `selection`, which is the test that a case must pass to be recorded, it also has a variable that
    says whether a case does. `selected` is its name. `selectable` says the same of a case whose measurements are
    unknown, and its chance depends on the `selection_inputs`.

    `owners` has each component's parameter, as a position in `names`, and `resolutions` that parameter's, or 0.

    A CPT with measurements in its family gets slots only from `cases`. It then has a variable for their contexts, and
    `contexts` gives each group's state of it. An open loop has a set of `cases` for each held step: its windows.

    Where cases hide real variables, a further variable's factor holds a group's density. `integrals` has, for each such
    variable, those whose CPTs it stands for, and the groups of cases in which it does.

    The space is `general` if some prior is not a fixed Dirichlet, if a formula reads both parameters and measurements,
    or if selection depends on inputs. Then only a sampler with gradients or a grid can learn it, since `logs` and what
    is computed from them mean nothing. Such priors' `pseudo_counts` are NaN.
    """

    def __init__(
        self,
        network: Network,
        memory: float,
        selection: Expression | None = None,
        cases: Sequence[Cases] = (),
    ) -> None:
        self.declared, self.memory, self.selection = network, memory, selection
        self.selection_inputs: tuple[str, ...] = ()
        if selection is not None:
            network, self.selected = with_test(network, selection, "\N{DAGGER}selected")
            self.selectable = self.selected
            if any(network.variables[name].measured for name in variables_of(selection)):
                twinned = discretised(network, selection, {})
                network, self.selectable = with_test(*twinned, "\N{DAGGER}selectable")
            self.selection_inputs = network.requirements.get(self.selectable, ())
        self.network = network = definitions_as_tables(chain_noisy_ors(network))
        self.sizes = network.parameters.sizes
        if (needed := BYTES_PER_COMPONENT * self.sizes.sum()) > max(memory, ALWAYS_AFFORDED):
            raise TooLargeError(
                "the parameters are too many to learn",
                needed,
                memory,
                advice="Raise the budget with memory=...",
            )
        self.starts = self.sizes.cumsum() - self.sizes
        self.pseudo_counts = network.parameters.pseudo_counts()
        self.size = self.width = len(self.pseudo_counts)
        self.constraints = network.parameter_constraints
        self.derived: dict[object, Derived] = {}

        self.lowered = lower(without_parameters(network), memory)
        self.uncertain: dict[int, np.ndarray] = {}
        self.contexts: dict[int, np.ndarray] = {}
        self.integrals: dict[int, tuple[tuple[int, ...], np.ndarray]] = {}
        graph = self.lowered.graph.builder()
        tables = [
            table for table in network.conditionals.values() if isinstance(table, Table) and table.uncertain
        ]
        # The cases' slots come last, so that the others are the same for any cases.
        for table in sorted(tables, key=network.reads_measurements):
            if not network.reads_measurements(table):
                self.uncertain[self.lowered.tables[table.child]] = self._sources(table)
            elif cases:
                loop = network.loop
                self._bind(
                    graph, table, cases[step_of(loop, table.child) - loop.first if loop and cases[1:] else 0]
                )
        for integrated in integrals_of(network, cases, memory):
            self._integrate(graph, integrated)
        self.graph = graph.build()
        measured = any(row.values for row in self.derived.values())
        self.general = not network.dirichlet_only or measured or bool(self.selection_inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ParameterSpace, (self.declared, self.memory, self.selection)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.network.parameters)

    @cached_property
    def spans(self) -> Mapping[str, slice]:
        return computed_mapping(self.network.parameters, self.network.parameters.span)

    @cached_property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def lasts(self) -> np.ndarray:
        """The position of each parameter's last component."""
        return self.starts + self.sizes - 1

    @cached_property
    def hyperparameters(self) -> tuple[str, ...]:
        """The parameters that another's prior reads."""
        listed = self.network.parameters.listed.values()
        return parameters_of(
            self.network, [argument for each in listed for argument in prior_arguments(each)]
        )

    @cached_property
    def constrained(self) -> tuple[str, ...]:
        """The parameters that a constraint reads."""
        return parameters_of(self.network, [constraint.expression for constraint in self.constraints])

    @cached_property
    def resolutions(self) -> np.ndarray:
        parameters, resolutions = self.network.parameters, np.zeros(self.size, np.int64)
        for name, parameter in parameters.listed.items():
            resolutions[parameters.span(name)] = parameter.resolution or 0
        return resolutions

    def _sources(self, table: Table) -> np.ndarray:
        """Each flat entry's slot, or -1 for a constant."""
        count, parameters = table.numbers.shape[-1], self.network.parameters
        block, rows = parameters.split(table)
        sources = np.broadcast_to(-1, (table.numbers.size // count, count))
        if block:
            span = parameters.span(block)
            sources = block.filled(sources, np.arange(span.start, span.stop).reshape(-1, count))
        else:
            sources = sources.copy()
        for position, row in rows.items():
            if isinstance(row, Draw):
                sources[position] = parameters.span(row.parameter).start + np.array(row.order)
            else:
                sources[position] = self._derive(table.child, row, count) + np.arange(count)
        return sources.ravel()

    def _bind(self, graph: GraphBuilder, table: Table, cases: Cases) -> None:
        """Put a table over the cases' contexts in place of a CPT's placeholder."""
        network, child = self.network, self.network.variables[table.child]
        if (contexts := contexts_of(network, table, cases, self.memory)) is None:
            return
        check_contexts(network, contexts, cases.file)
        logs = logarithm(table.numbers.reshape(-1, child.size)[contexts.configurations.ravel()])
        sources = self._lines(child, contexts.uncertain, logs)
        context = graph.auxiliary(f"the context of {child.name}", len(contexts.rows))
        self.contexts[context] = contexts.states
        scope = (context, *self.lowered.scope((*contexts.free, child.name)))
        factor = self.lowered.tables[child.name]
        logs = np.where(sources < 0, logs, 0).reshape(graph.shape(scope))
        graph.factors[factor] = TableFactor(scope, logs, scope[-1], True, child.name)
        if sources.max() >= 0:
            self.uncertain[factor] = sources.ravel()

    def _integrate(self, graph: GraphBuilder, integrated: Integrated) -> None:
        """Add a factor for the density of a group whose hidden members are integrated out."""
        child = self.network.variables[integrated.child]
        members = self.lowered.scope(integrated.group.members)
        context = graph.auxiliary(f"the context of {child.name}", integrated.contexts)
        density = graph.auxiliary(f"the group of {child.name}", 1)
        scope = (context, *self.lowered.scope(integrated.free), density)
        logs = np.zeros((graph.entries(scope), 1))
        sources = self._lines(child, integrated.uncertain, logs)
        factor = graph.add(TableFactor(scope, logs.reshape(graph.shape(scope)), density, True, child.name))
        self.contexts[context] = integrated.states
        self.integrals[density] = members, integrated.chosen
        if sources.max() >= 0:
            self.uncertain[factor] = sources.ravel()

    def _lines(
        self,
        child: Variable,
        uncertain: Iterable[tuple[Row, np.ndarray, Mapping[str, np.ndarray]]],
        logs: np.ndarray,
    ) -> np.ndarray:
        """The slots of a table with axes (line, state), or -1. Its `logs` get the lines that need no parameter."""
        sources = np.full(logs.shape, -1)
        for row, lines, values in uncertain:
            if isinstance(row, Draw):
                sources[lines] = self.spans[row.parameter].start + np.array(row.order)
            elif not (components := components_of(*expressions_of(row))):
                logs[lines] = log_probabilities(row, child, values)
            elif not values:
                sources[lines] = self._derive(child.name, row, child.size) + np.arange(child.size)
            else:
                span = slice(self.width, self.width + len(lines) * child.size)
                parameters = parameters_of(self.network, expressions_of(row))
                self.derived[span.start] = Derived(child.name, row, components, parameters, span, values)
                sources[lines] = np.arange(span.start, span.stop).reshape(-1, child.size)
                self.width = span.stop
        return sources

    def _derive(self, child: str, rule: FormulaRow | Named, count: int) -> int:
        key = rule, self.network.variables[child].states
        if key not in self.derived:
            span = slice(self.width, self.width + count)
            expressions = expressions_of(rule)
            parameters = parameters_of(self.network, expressions)
            self.derived[key] = Derived(child, rule, components_of(*expressions), parameters, span)
            self.width += count
        return self.derived[key].span.start

    def position(self, component: str) -> int:
        parameter, position = self.network.components[component]
        return self.spans[parameter].start + position

    def marked(self, parameters: Iterable[str]) -> np.ndarray:
        """Which components belong to these parameters."""
        marks = np.zeros(self.size, bool)
        for name in parameters:
            marks[self.spans[name]] = True
        return marks

    @cached_property
    def simplex(self) -> np.ndarray:
        """Which components are probabilities that add to one with the rest of their parameter."""
        if self.network.dirichlet_only:
            return np.ones(self.size, bool)
        return self.marked(name for name, each in self.network.parameters.items() if each.simplex)

    def totals(self, values: np.ndarray) -> np.ndarray:
        """For each component (the last axis), the sum over its parameter."""
        return np.add.reduceat(values, self.starts, axis=-1).repeat(self.sizes, axis=-1)

    def others(self, values: np.ndarray) -> np.ndarray:
        """For each component, the sum over the rest of its parameter. It keeps its digits beside a value near one."""
        largest = values > self.totals(values) * 0.75
        return np.where(largest, self.totals(values * ~largest), self.totals(values) - values)

    def normalised(self, logs: np.ndarray) -> np.ndarray:
        logs = logs - np.maximum.reduceat(logs, self.starts, axis=-1).take(self.owners, axis=-1)
        return logs - np.log(self.totals(np.exp(logs)))

    def dirichlet(self, pseudo_counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The logarithms of one draw of every parameter, for each line of pseudo-counts."""
        return self.normalised(log_gammas(pseudo_counts, random))

    def log_means(self, counts: np.ndarray) -> np.ndarray:
        """ln of the means of the Dirichlets that each line of counts gives."""
        return self.normalised(np.log(self.pseudo_counts + counts[:, : self.size]))

    @cached_property
    def mode_powers(self) -> np.ndarray:
        """Each component's power in the prior that EM climbs. A pseudo-count below one counts as one."""
        return np.maximum(np.nan_to_num(self.pseudo_counts) - 1, 0)

    def modes(self, counts: np.ndarray) -> np.ndarray:
        """The M-step in closed form, for each line of counts. A Dirichlet with no weight has its prior mean."""
        weights = counts[:, : self.size] + self.mode_powers
        weights = np.where(self.totals(weights) > 0, weights, self.pseudo_counts)
        return weights / self.totals(weights)

    def start(self, counts: np.ndarray, chains: int, random: np.random.Generator) -> np.ndarray:
        """Logarithms scattered around the means that these counts give, and never far below them."""
        pseudo_counts = self.pseudo_counts + counts[: self.size]
        gammas = random.standard_gamma(np.maximum(pseudo_counts, 1), (chains, self.size))
        return self.normalised(np.log(gammas) + np.log(np.minimum(pseudo_counts, 1)))

    def row(self, derived: Derived, given: Mapping[str, np.ndarray]) -> np.ndarray:
        """The derived probabilities, on a new last axis, for arrays of the components' values."""
        return formula_probabilities(derived.rule, self.network.variables[derived.child], given)

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        """The slots' values (not logarithms), from the components' (the last axis)."""
        rows = (
            self.row(derived, {name: values[..., self.position(name)] for name in derived.components})
            for derived in self.derived.values()
        )
        return np.concatenate([values, *(np.broadcast_to(r, (len(values), r.shape[-1])) for r in rows)], 1)

    def log_slots(self, values: np.ndarray, skipped: Container[str] = ()) -> np.ndarray:
        """The slots' logarithms in a space of any kind, for plain values with axes (draw, component).

        Those derived for the `skipped` variables are left unset.
        """
        logs = np.empty((len(values), self.width))
        logs[:, : self.size] = logarithm(values.clip(0))
        for row in (row for row in self.derived.values() if row.child not in skipped):
            child = self.network.variables[row.child]
            given = {name: values[:, self.position(name), None] for name in row.components}
            shape = len(values), (row.span.stop - row.span.start) // child.size, child.size
            found = log_probabilities(row.rule, child, {**given, **row.values})
            logs[:, row.span] = np.broadcast_to(found, shape).reshape(len(values), -1)
        return logs

    @cached_property
    def floors(self) -> np.ndarray:
        """Per slot, -inf if it is always zero. Any other stays above its floor, so a poor start can recover."""
        if not self.derived:
            return np.broadcast_to(FLOOR, self.width)
        floors = np.full(self.width, FLOOR)
        bounds = {} if self.network.dirichlet_only else ranges(self.network.parameters)
        for row in self.derived.values():
            if not row.values:
                floors[row.span][
                    ~possible_states(row.rule, self.network.variables[row.child], bounds)
                ] = -np.inf
        return floors

    def slots(self, logs: np.ndarray) -> np.ndarray:
        if not self.derived:
            return logs
        derived = logarithm(self.probabilities(np.exp(logs))[:, self.size :])
        return np.hstack([logs, np.maximum(derived, self.floors[self.size :])])

    def _unexplained(self, logs: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return ((self.slots(logs) <= FLOOR) & (counts > 1e-6))[:, self.size :]

    def explains(self, logs: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Which chains give no counted entry probability zero."""
        return self._unexplained(logs, counts).sum(axis=1) == 0

    def check_explained(self, logs: np.ndarray, counts: np.ndarray) -> None:
        """Refuse the data if the best values that were found give a counted entry probability zero."""
        for slot in self.size + np.flatnonzero(self._unexplained(logs[None], counts[None])):
            child = next(row.child for row in self.derived.values() if slot < row.span.stop)
            raise DataError(
                f"no values of the parameters were found that allow all the data on {child} together"
            )

    def constants(self, factor: int) -> np.ndarray:
        """The logarithms of a factor's flat entries, of which only those without a slot mean anything."""
        table = self.graph.factors[factor]
        return (table.logs() if isinstance(table, TableFactor) else table.tabulated_logs(self.graph)).ravel()

    def entries(self, probabilities: np.ndarray, factors: tuple[int, ...]) -> np.ndarray:
        """These uncertain factors' entries end to end, with axes (entry, chain), from the slots' probabilities."""
        pieces = [np.empty((0, len(probabilities)))]
        for factor in factors:
            sources, constants = self.uncertain[factor], np.exp(self.constants(factor))
            pieces.append(np.where(sources[:, None] < 0, constants[:, None], probabilities.T[sources]))
        return np.concatenate(pieces)

    @cached_property
    def children_first(self) -> list[int]:
        """The factors, each before those of its parents. Those without a child matter to every case, and come first."""
        factors, owners = self.graph.factors, self.graph.owners[0]
        parents = {
            number: [owners[v] for v in factor.scope if v in owners and v != factor.child]
            for number, factor in enumerate(factors)
        }
        order = list(graphlib.TopologicalSorter(parents).static_order())[::-1]
        return sorted(order, key=lambda number: factors[number].child != NONE)

    def held_copies(self, variable: int) -> list[int]:
        """A declared variable's number, or those of all the held steps of its series."""
        network = self.declared
        if not (network.loop and (place := network.loop.locate(network.names[variable]))):
            return [variable]
        series = place[0]
        return [self.lowered.numbers[series.at(step)] for step in range(series.first, network.loop.last + 1)]


def weighted_sum(counts: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """The sum of counts * logs over the last axis, in which 0 ln 0 is 0."""
    return (counts * np.where(counts > 0, logs, 0)).sum(axis=-1)
