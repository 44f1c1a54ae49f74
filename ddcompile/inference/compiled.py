"""A network with the arguments of `compile`, and the one way to get the program for a query."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ddcompile.compiler.cache import Cache
from ddcompile.compiler.factors import FactorGraph
from ddcompile.compiler.logic.choice import cheapest
from ddcompile.compiler.logic.resident import first_solver
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver
from ddcompile.errors import TooLargeError
from ddcompile.inference.arguments import budget
from ddcompile.inference.program import QueryProgram
from ddcompile.inference.refusals import as_declared, blaming_declared
from ddcompile.lowering.draws import Draws, lower_at_draws
from ddcompile.lowering.graph import Lowered, lower
from ddcompile.lowering.noisy_or import chain_noisy_ors
from ddcompile.lowering.query import Query
from ddcompile.lowering.structure import (
    coupled,
    definitions_as_tables,
    without_measurements,
    without_parameters,
)
from ddcompile.model.binding import needs_binding, not_discrete_error
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import Expression, components_of
from ddcompile.model.network import Network
from ddcompile.model.statements import Table
from ddcompile.model.variables import Variable
from ddcompile.parameters.budget import MOST_WORK, MULTIPLY_ADD_WORK, Budget

if TYPE_CHECKING:
    from ddcompile.parameters.cases import DataLikelihood
    from ddcompile.parameters.likelihood import Likelihood
    from ddcompile.parameters.summing import Draft

WIDER = 30  # parameters may make a circuit this many times larger even where that passes the budget for work
FEW_COMPONENTS = 3  # up to here, a parameter's sticks do not depend on which components are asked about
AT_THE_MEANS = "fix the parameters at their means with ddc.learn(model, table).model"


class Compiled:
    """A network's circuit. It is immutable but for its cache, and safe to share among threads.

    `core` is the network with its noisy-ORs as chains, and the complete counts of `data` in its pseudo-counts.
    `lowered` is its factor graph, and the `resident` solver is planned for that at once. The circuit is one of these:

    - `complete`: the resident solver gives every marginal under any evidence.
    - `coupled`, by tied or transformed parameters or by what is hidden in the data: `lowered` holds only the
      structure, and the parameters are summed out for each query. With `draws` of them, nothing is coupled.
    - `partial`, if the network is logical: the resident solver has indicators on only some variables.

    A `last_resort` has no approximation to fall back on, so it searches longer for a plan, and runs in slices a
    little past the budget. A network with inputs or measurements gives only its structure and its parameters, until
    `model.binding` binds it.
    """

    def __init__(
        self,
        network: Network,
        observed: Iterable[object] = (),
        memory: float | None = None,
        data: DataLikelihood | None = None,
        order: tuple[str, ...] = (),
        work: float = MOST_WORK,
        cache: Cache | None = None,
        draws: Draws | None = None,
        last_resort: bool = False,
    ) -> None:
        self.network = network
        self.data = data
        self.draws = draws
        self.last_resort = last_resort
        self.budget = Budget(budget(memory), work)
        self.memory = self.budget.memory
        self.cache = cache or Cache(self.memory)
        self.always_observed = frozenset(
            map(network.position, [observed] if isinstance(observed, str) else observed)
        )
        self.everything = tuple(range(len(network.variables)))
        self.core = core_of(network)
        if data:
            self.core = data.updated(self.core)
        self.coupled = draws is None and (bool(data and data.hidden) or coupled(self.core))
        with blaming_declared(network):
            self.lowered = lower_for_all_evidence(
                without_parameters(self.core) if self.coupled else self.core, draws, self.cache
            )
        self.request = Request(self.everything, self.always_observed, marginals=self.everything)
        if draws:  # Draws leave no zeros or equal entries to prune.
            self.request = self.request._replace(indexing="strided")
        found = first_solver(self.lowered.graph, self.request, order, last_resort)
        if isinstance(found, TooLargeError):
            raise self._explained(
                found, found.advice.replace("model.relax()", "ddc.learn(model).model.relax()")
            )
        self.resident = self.cache.resident = found
        self.partial = found.request is not self.request
        self.complete = not (self.coupled or self.partial)

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.observed, self.memory, self.data, self.order, self.budget.work
        return Compiled, (self.network, *settings, None, self.draws, self.last_resort)

    @property
    def observed(self) -> tuple[str, ...]:
        return tuple(self.network.names[variable] for variable in sorted(self.always_observed))

    @property
    def solver(self) -> Solver:
        """For all the marginals under any evidence. A partial circuit makes it on demand, and it may be too wide."""
        return self.solver_for(self.lowered.graph, self.request, 1.0) if self.partial else self.resident

    @property
    def order(self) -> tuple[str, ...]:
        """The elimination order, which is the first that any other plan tries. A diagram has none."""
        return self.resident.order

    @cached_property
    def spans(self) -> list[slice]:
        """Where each variable's marginal is in the results of `solver`."""
        bounds = list(itertools.accumulate(self.lowered.graph.sizes[: len(self.everything)], initial=1))
        return list(map(slice, bounds[:-1], bounds[1:]))

    @cached_property
    def layout(self) -> list[tuple[str, Variable, slice]]:
        """Each variable's name, itself and its span."""
        variables = self.network.variables
        return list(zip(variables, variables.values(), self.spans, strict=True))

    @cached_property
    def normalised(self) -> bool:
        """Whether Z is one by construction."""
        return not (
            self.network.undirected_scopes or self.network.constraints or (self.data and self.data.hidden)
        )

    @cached_property
    def most_log_evidence(self) -> float:
        """Zero, unless the evidence has a density, which has no bound."""
        tables = (s for s in self.core.conditionals.values() if isinstance(s, Table))
        return math.inf if any(table.log_likelihood is not None for table in tables) else 0.0

    @cached_property
    def determined(self) -> bool:
        """Whether the variables determine all else, so that the circuit for sums serves for their maximum too."""
        graph = self.lowered.graph
        return not self.coupled and len(graph.determined_by(self.everything)) == len(graph.sizes)

    @cached_property
    def assignments(self) -> Query:
        """The query about whole assignments of all the variables."""
        return Query(tuple((variable,) for variable in self.everything), assignments=True)

    def program(self, query: Query, evidence: Evidence) -> QueryProgram:
        """The program that answers a query, pruned for it and specialised to the evidence."""
        expressions = query.expressions
        try:
            if (
                self.coupled
                or query.modes
                or (expressions and not self.draws and components_of(*expressions))
            ):
                lowered = self._summed(query, evidence)
            elif expressions:
                make = functools.partial(
                    lower_for_all_evidence, self.core, self.draws, self.cache, expressions
                )
                lowered = self.cache.get(expressions, make, lambda made: made.graph.reserved)
            else:
                lowered = self.lowered
        except TooLargeError as error:
            raise as_declared(error, *self._declared) from None
        return QueryProgram(self, lowered, evidence)

    def plan(self, graph: FactorGraph, request: Request, search_effort: float) -> Solver | TooLargeError:
        """The solver for a request, or why there is none. Either is worked out once."""
        plain = graph is self.lowered.graph
        if plain and request == self.resident.request:
            return self.resident

        def make() -> Solver | TooLargeError:
            # Coupled queries and those with inputs have cheaper ways than slices, unless the network itself needs them.
            last_resort = self.last_resort and (
                bool(self.resident.plan.cutset) or not (self.coupled or request.inputs)
            )
            # No effort means that the circuit's order serves, which takes one for the whole network.
            effort = search_effort or float(self.partial or not self.order)
            found = cheapest(graph, request, self.order, effort, last_resort)
            most = max(self.budget.work / MULTIPLY_ADD_WORK, WIDER * self.resident.plan.work)
            if (
                isinstance(found, Solver)
                and self.coupled
                and found.plan.work > most
                and not request.maximised
            ):
                return TooLargeError(
                    "summing the parameters out would take too long", variables=found.plan.widest
                )
            return found

        def size(found: Solver | TooLargeError) -> float:
            return (found.pinned if isinstance(found, Solver) else 0) + (0 if plain else graph.reserved)

        return self.cache.get((graph, request), make, size)

    def solver_for(self, graph: FactorGraph, request: Request, search_effort: float) -> Solver:
        """The `plan`, with room made for it to run."""
        found = self.plan(graph, request, search_effort)
        if isinstance(found, TooLargeError):
            raise self._explained(found, f"Ask about fewer variables, or {AT_THE_MEANS}.")
        self.cache.make_room(found.plan.memory)
        return found

    def draft(self, query: Query, evidence: Evidence) -> Draft:
        """The factor graph for a query before any grids are chosen. It says how each parameter is summed out."""
        from ddcompile.parameters.summing import sum_out

        network, names = self.core, self.core.names
        known = {names[place]: state for place, state in evidence.known_states.items()}
        named = frozenset(names[place] for scope in (*query.scopes, evidence.likelihoods) for place in scope)
        owners = ((c, network.parameters[network.components[c][0]]) for c in query.components)
        shaping = (
            c for c, owner in owners if owner.prior is not None or len(owner.components) > FEW_COMPONENTS
        )
        query = query._replace(scopes=(), components=query.components if query.modes else tuple(shaping))

        def make() -> Draft:
            with blaming_declared(*self._declared):
                return sum_out(network, self._likelihood, query, known, named, self.budget, self.cache)

        key = query, tuple(known.items()), named
        return self.cache.get(key, make, lambda made: made.lowered.graph.reserved)

    def _summed(self, query: Query, evidence: Evidence) -> Lowered:
        from ddcompile.parameters.refinement import integrate

        lowered, integrand = self.draft(query, evidence)
        if integrand is None:
            return lowered
        self.cache.make_room(self.memory / 2)
        return self.cache.get(
            (lowered, query, evidence.key),
            lambda: integrate(lowered, integrand, query, evidence, self.order, self.budget),
            lambda made: made.graph.reserved,
        )

    @cached_property
    def _likelihood(self) -> Likelihood:
        from ddcompile.parameters.likelihood import Atoms, Likelihood

        if not self.data:
            return Likelihood(Atoms(self.core))
        likelihood = self.data.likelihood
        learnt = likelihood.atoms.network
        # An event may have brought a variable of its own.
        if not self.core.variables.keys() <= learnt.variables.keys():
            likelihood = copy.copy(likelihood)
            likelihood.atoms = Atoms(replace(learnt, variables={**self.core.variables, **learnt.variables}))
        return likelihood

    @property
    def _declared(self) -> tuple[Network, ...]:
        """The data may have variables that this network has dropped."""
        return (self.network, self.data.space.declared) if self.data else (self.network,)

    def _explained(self, error: TooLargeError, advice_if_coupled: str) -> TooLargeError:
        """The same refusal, which blames only what the user declared."""
        return as_declared(error, *self._declared).reworded(
            advice=advice_if_coupled if self.coupled else None
        )


def core_of(network: Network) -> Network:
    """Without noisy-ORs, and without definitions that read measurements."""
    core = chain_noisy_ors(network)
    return definitions_as_tables(core) if network.measured else core


def lower_for_all_evidence(
    network: Network, draws: Draws | None, cache: Cache, expressions: Sequence[Expression] = ()
) -> Lowered:
    """For a core that has draws or is not coupled. A CPT that reads measurements only holds its place."""
    network = without_measurements(network)
    if draws:
        return lower_at_draws(network, draws, cache.memory, expressions)
    if not network.parameters:
        return lower(network, cache.memory, expressions)
    from ddcompile.parameters.chain import means

    parameters = network.parameters
    return lower(
        network, cache.memory, expressions, lambda n: means(parameters[n], parameters[n].pseudo_counts, cache)
    )


def lower_uncoupled(network: Network, memory: float) -> Lowered | None:
    """The factor graph that serves all evidence, without planning a circuit. A coupled network has none."""
    if needs_binding(network):
        raise not_discrete_error(network, "this")
    core = chain_noisy_ors(network)
    with blaming_declared(network):
        return None if coupled(core) else lower_for_all_evidence(core, None, Cache(memory))


def parameters_only(network: Network) -> Network:
    """The parameters and their constraints, without any variable."""
    constraints = network.parameter_constraints
    return replace(
        network, variables={}, conditionals={}, factors=(), features=(), constraints=constraints, loop=None
    )
