"""The directed graph that d-separation reads, for every kind of model.

A parameter is one more parent of each variable that uses it. A factor, feature or constraint is a child of all that it
mentions, and is always observed.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from ddcompile.model.expressions import variables_of
from ddcompile.model.network import Network, reachable
from ddcompile.model.parameters import Parameters
from ddcompile.model.priors import prior_arguments
from ddcompile.model.rows import expressions_of, parameters_of
from ddcompile.model.statements import Conditional, Definition, Draw, NoisyOr, Table

Node = Hashable  # the name of a variable or a parameter, or a tuple for anything else


def dependences(network: Network, named: Iterable[str] = ()) -> tuple[dict[Node, Sequence[Node]], set[Node]]:
    """Each node's parents, and the nodes that are always observed.

    An inline row links nothing, so it is left out unless it is mentioned somewhere else, or `named`.
    """
    factors: list[Sequence[Node]] = list(network.undirected_scopes)
    for test in (constraint.expression for constraint in network.parameter_constraints):
        factors.append((*parameters_of(network, [test]), *variables_of(test)))
    observed: dict[Node, Sequence[Node]] = {("factor", number): scope for number, scope in enumerate(factors)}
    parents = observed | {name: network.parents(name) for name in network.variables}
    if parameters := network.parameters:
        for name, statement in network.conditionals.items():
            parents[name] = (*statement.parents, *parameters_used(network, statement).listed)
        for name, parameter in parameters.listed.items():
            parents[name] = tuple(parameters_of(network, prior_arguments(parameter)))
        for node in set[Node](named).union(*parents.values()):
            if (found := parameters.locate(node)) and (child := found[0].child.name) in network.variables:
                parents[node] = ()
                parents[child] = (*parents[child], node)
    return parents, set(observed)


def parameters_used(network: Network, conditional: Conditional) -> Parameters:
    """The parameters that a conditional depends on, each once."""
    block, drawn, expressions = None, [], []
    if isinstance(conditional, Definition):
        expressions.append(conditional.expression)
    elif isinstance(conditional, NoisyOr):
        expressions += (*conditional.strengths, conditional.leak)
    elif isinstance(conditional, Table):
        block, rows = network.parameters.split(conditional)
        for row in rows.values():
            if isinstance(row, Draw):
                drawn.append(row.parameter)
            else:
                expressions += expressions_of(row)
    named = map(network.parameters.__getitem__, dict.fromkeys([*drawn, *parameters_of(network, expressions)]))
    return Parameters([block, *named] if block else named)


def with_hyperparameters(network: Network, names: Iterable[str]) -> set[str]:
    """These parameters, and all that their priors depend on."""
    if network.dirichlet_only:
        return set(names)
    return reachable(names, lambda name: parameters_of(network, prior_arguments(network.parameters[name])))


def parameters_behind(network: Network, conditionals: Iterable[Conditional]) -> set[str]:
    """The parameters that these depend on, directly or through priors, but for their own inline rows."""
    return with_hyperparameters(
        network, (name for each in conditionals for name in parameters_used(network, each).listed)
    )
