"""An influence diagram under evidence, as a factor graph with utilities, ready for backward induction."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ddcompile.compiler.factors import FactorGraph, Scope, union
from ddcompile.errors import EvidenceError, listing
from ddcompile.inference.conditioned import Conditioned
from ddcompile.inference.induction import Induction
from ddcompile.inference.measured import conditional_mean
from ddcompile.inference.program import QueryProgram
from ddcompile.inference.refusals import blaming_declared
from ddcompile.lowering.draws import Draws
from ddcompile.lowering.graph import Lowered, undefined_error
from ddcompile.lowering.query import Query
from ddcompile.lowering.terms import Term, define
from ddcompile.model.checks import check_table_size
from ddcompile.model.decisions import check_unaffected, policy_keys, requisite, with_uniform_policies
from ddcompile.model.evidence import Evidence
from ddcompile.model.expressions import (
    Expression,
    Number,
    Value,
    as_constants,
    components_of,
    substituted,
    variables_of,
)
from ddcompile.model.network import Network, reachable
from ddcompile.model.normals import slopes_of
from ddcompile.model.requirements import check_answerable
from ddcompile.model.statements import Utility

# Where a parameter is known through draws, being told it means being told its cell. Fewer cells blur it, and with more
# the policy fits the noise in the other parameters. Each is good to a few percent of a value that is worth having.
CELLS = 32


class InfluenceDiagram:
    """The requisite observations and the utility's terms, which depend only on what is given and on measurements.

    The variables and parameters in `told` are known before every decision, for the value of that information.
    `dependent` says that data has made the parameters dependent.
    """

    def __init__(self, evidence: Evidence, told: Sequence[str], dependent: bool) -> None:
        network, given = evidence.network, evidence.given
        weighed = [network.names[place] for place in evidence.likelihoods]
        for name in filter(network.decisions.__contains__, weighed):
            raise EvidenceError(f"{name} is a decision, so the evidence can only set it to one option")
        self.told = [name for name in told if name in network.parameters]
        found = sorted(given.union(weighed))
        check_unaffected(network, found, given, "{} cannot be evidence")
        variables = [name for name in told if name in network.variables]
        for name in (name for name in variables if name in network.decisions and name not in given):
            raise EvidenceError(f"{name} is a decision, so it is chosen and not found out")
        check_unaffected(network, variables, given, "{} cannot be known before every decision")

        self.given = given
        self.parents = network.parents
        self.needed = requisite(network, given, weighed, told, dependent)
        self.uninformed = requisite(network, given, weighed, (), dependent) if told else self.needed
        self.keys = {} if told else policy_keys(network, self.needed)
        self.tables = [utility for utility in network.utilities if utility.numbers.any()]
        formulas = (_discrete(utility, evidence) for utility in network.utilities)
        self.formulas = tuple(formula for formula in formulas if formula != Number(0.0))
        read = union(*self.needed.values(), *self.uninformed.values(), *self.keys.values(), variables)
        self.targets = union(
            self.needed,
            (name for name in read if name in network.variables),
            *(utility.scope for utility in self.tables),
            variables_of(*self.formulas),
        )
        self._check_policies(network)

    def _check_policies(self, network: Network) -> None:
        chance = (
            with_uniform_policies(network)
            if len(network.inputs) > len(network.decisions) or network.measured
            else None
        )
        for name in self.targets if chance else ():
            check_answerable(chance, name, self.given)  # type: ignore[arg-type]
            if network.variables[name].measured and name not in self.given:
                raise EvidenceError(
                    f"{name} is measured, and a policy has a row for each state of what is known: give its value, or "
                    + _grid_advice(network, name)
                )
        for name, key in self.keys.items():
            family = [each for each in (*key, name) if each not in self.given]
            check_table_size(
                family,
                (network.variables[each].size for each in family),
                subject=f"the policy for {name} is too large to list: it",
                advice="Let it know less, or a summary such as a sum, or give some of these in the evidence.",
            )

    def program(self, conditioned: Conditioned) -> QueryProgram:
        """`conditioned` takes the decisions at random. The parameters that are told stay on their grids."""
        compiled = conditioned.compiled
        network, scopes = compiled.network, tuple[Scope, ...]()
        gridded = () if compiled.draws else tuple(network.resolve(self.told)[1])
        if network.parameters:  # Summing them out prunes whatever the query does not name.
            families = ([n for n in (*key, name) if n not in self.told] for name, key in self.needed.items())
            scopes = tuple(map(network.positions, (*families, *([name] for name in self.targets))))
        return conditioned.program(Query(scopes, self.formulas, gridded, modes=bool(gridded)))

    def induction(self, program: QueryProgram, informed: bool = True) -> Induction:
        """Unless it is `informed`, the decisions are not told after all."""

        def make() -> Induction:
            lowered, needed = program.lowered, self.needed if informed else self.uninformed
            graph, scopes = _with_told(lowered, program.compiled.draws, self.told)
            scopes |= {name: (number,) for name, number in lowered.numbers.items()}
            situations = {
                lowered.numbers[name]: union(*map(scopes.__getitem__, key)) for name, key in needed.items()
            }
            terms, read = self._terms(lowered)

            def causes(term: int) -> set[int]:
                above = reachable(read[term], lambda name: needed.get(name) or self.parents(name))
                return {lowered.numbers[name] for name in above.intersection(needed)}

            with blaming_declared(program.compiled.network):
                return Induction(graph, terms, situations, causes)

        key = self, program.lowered, informed
        return program.compiled.cache.get(key, make, lambda made: made.graph.reserved)

    def _terms(self, lowered: Lowered) -> tuple[list[Term], list[Sequence[str]]]:
        """The terms, and the variables that each one's utility reads."""
        read: list[Sequence[str]] = [utility.scope for utility in self.tables]
        terms = [Term(lowered.scope(utility.scope), utility.numbers) for utility in self.tables]
        for formula, summands in zip(self.formulas, lowered.summands, strict=True):
            read += [variables_of(formula)] * len(summands)
            for factor, values in summands:
                scope = lowered.graph.factors[factor].scope
                # Constraints may rule out the parameters' values at which a formula is undefined.
                excused = components_of(formula) and lowered.network.parameter_constraints
                if not excused and not np.isfinite(values).all():
                    raise undefined_error(getattr(formula, "where", None))
                terms.append(
                    Term(scope, np.where(np.isfinite(values), values, 0).reshape(lowered.graph.shape(scope)))
                )
        return terms, read


def _grid_advice(network: Network, name: str) -> str:
    domain = "0..100" if network.variables[name].whole else "-5..5 step 0.1"
    return f"put it on a grid, as in: variable {name} in {domain}"


def _discrete(utility: Utility, evidence: Evidence) -> Expression:
    """Its formula with the measurements put in, and the mean given its parents for any other measured variable."""
    network, formula = evidence.network, utility.formula
    values = as_constants(evidence.values)
    while network.measured:
        formula = substituted(formula, values)
        if not (hidden := [name for name in variables_of(formula) if network.variables[name].measured]):
            break
        for name in filter(network.inputs.__contains__, hidden):
            check_answerable(network, name, ())
        seen = network.ancestors(evidence.given.union(*(each.known for each in network.decisions.values())))
        if slopes_of(formula, hidden) is None or not seen.isdisjoint(hidden):
            raise EvidenceError(
                f"a utility can read {listing(hidden)} only if it is linear there, and nothing below is observed; "
                + _grid_advice(network, hidden[0])
            )
        formula = substituted(formula, {Value(name): conditional_mean(evidence, name) for name in hidden})
    return formula


def _with_told(
    lowered: Lowered, draws: Draws | None, told: Sequence[str]
) -> tuple[FactorGraph, dict[str, Scope]]:
    """The graph, and the variables of it that give away each of these parameters."""
    if not told:
        return lowered.graph, {}
    if draws is None:
        from ddcompile.parameters.strategy import Quadrature, SumChain

        scopes = {}
        for name in told:
            if isinstance(strategy := lowered.strategy[name], Quadrature):
                scopes[name] = tuple(stick.axis for stick in strategy.tree.walk())
            else:
                assert isinstance(strategy, SumChain)
                scopes[name] = union(*(term.scope for term in strategy.components))
        return lowered.graph, scopes
    if len(draws) == 1:
        raise EvidenceError(
            "a point estimate has no uncertainty, so it cannot value its parameters; learn with another method"
        )
    if len(told) == len(lowered.network.parameters):
        return lowered.graph, dict.fromkeys(told, (lowered.draw,))
    cells = _cells(np.hstack([draws.values[name] for name in told]))
    graph = lowered.graph.builder()
    cell = graph.auxiliary("the draw's cell", int(cells.max()) + 1)
    define(graph, cell, (lowered.draw,), cells)
    return graph.build(), dict.fromkeys(told, (cell,))


def _cells(points: np.ndarray) -> np.ndarray:
    """A cell for each draw (axes: draw, component), by halving at each component's median in turn (a k-d tree).

    With one component this is Strong and Oakley's (2013) estimate of the value of partial information.
    """
    distinct, cells = np.unique(points, axis=0, return_inverse=True)
    if len(distinct) <= 2 * CELLS:
        return cells.ravel()
    groups = [np.arange(len(points))]
    for depth in range((CELLS * min(points.shape[1], 2)).bit_length() - 1):
        column = points[:, depth % points.shape[1]]
        groups = [half for each in groups for half in np.array_split(each[column[each].argsort()], 2)]
    cells = np.empty(len(points), np.intp)
    for number, members in enumerate(groups):
        cells[members] = number
    return cells
