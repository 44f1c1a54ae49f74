"""Networks from and to pgmpy's and pyAgrum's objects. A library is imported only to make one of its own."""

from __future__ import annotations

import importlib
import itertools
from typing import Any

import numpy as np

from ddcompile.errors import Error, ModelError
from ddcompile.formats.arrays import from_factors, from_tables
from ddcompile.formats.builder import repeated
from ddcompile.formats.diagrams import as_written, with_diagram
from ddcompile.formats.writing import (
    check_numeric,
    factors_of,
    is_directed,
    printed_edges,
    states_of,
    tables_of,
)
from ddcompile.model.checks import check_table_size
from ddcompile.model.network import Network
from ddcompile.model.statements import Decision, Factor, LinearGaussian, Utility
from ddcompile.model.variables import Variable

_DISCRETIZED = 0  # pyagrum.VarType_DISCRETIZED


def from_pgmpy(network: Any) -> Network:
    """A discrete Bayesian network, Markov network or factor graph. A CPD's axes are (child, *parents)."""
    kinds = _kinds(network)
    directed = bool(kinds & {"DiscreteBayesianNetwork", "BayesianNetwork"})
    if not (directed or kinds & {"DiscreteMarkovNetwork", "MarkovNetwork", "FactorGraph"}):
        raise _unknown(network, "pgmpy")
    factors = network.get_cpds() if directed else network.get_factors()
    nodes = list(network.get_variable_nodes() if "FactorGraph" in kinds else network.nodes())
    if (twice := repeated(list(map(str, nodes)))) is not None:
        raise ModelError(f"two variables are both written {twice}")
    states: dict[Any, list[Any]] = {}
    for factor in factors:
        if not hasattr(factor, "state_names"):
            raise ModelError(f"a {type(factor).__name__} is not a table, and only tables can be read")
        for node in factor.variables[:1] if directed else factor.variables:
            states.setdefault(node, list(factor.state_names[node]))
    for node in nodes:
        if node not in states:
            raise ModelError(f"{node} has no {'CPD' if directed else 'factor'}, so its states are unknown")
    declared = {str(node): ["None" if state is None else state for state in states[node]] for node in nodes}
    tables = [(tuple(map(str, factor.variables)), _aligned(factor, states)) for factor in factors]
    if not directed:
        return from_factors(declared, tables)
    for cpd in factors:
        if set(cpd.variables[1:]) != set(network.predecessors(cpd.variable)):
            raise ModelError(f"the CPD of {cpd.variable} and the graph disagree about its parents")
    return from_tables(
        declared, {(*scope[1:], scope[0]): np.moveaxis(table, 0, -1) for scope, table in tables}
    )


def _aligned(factor: Any, states: dict[Any, list[Any]]) -> np.ndarray:
    """Each of pgmpy's factors has its own order of a variable's states. This puts it in the common one."""
    table = np.asarray(factor.values)
    for axis, node in enumerate(factor.variables):
        listed, common = list(factor.state_names[node]), states.get(node, [])
        if listed != common:
            if len(listed) != len(common) or set(listed) != set(common):
                raise ModelError(f"{node} has the states {common} in one table and {listed} in another")
            positions = {state: position for position, state in enumerate(listed)}
            table = table.take([positions[state] for state in common], axis)
    return table


def from_pyagrum(network: Any) -> Network:
    """A Bayesian network, Markov random field or influence diagram. A tensor's array has its names' axes in reverse."""
    kinds = _kinds(network)
    if not kinds & {"IBayesNet", "IMarkovRandomField", "InfluenceDiagram"}:
        raise _unknown(network, "pyAgrum")
    diagram = "InfluenceDiagram" in kinds
    nodes = [node for node in sorted(network.nodes()) if not (diagram and network.isUtilityNode(node))]
    variables = list(map(network.variable, nodes))
    states = {variable.name(): variable.labels() for variable in variables}
    edges = {v.name(): _edges(v.asDiscretizedVar()) for v in variables if v.varType() == _DISCRETIZED}
    if "IMarkovRandomField" in kinds:
        return from_factors(
            states, [(t.names[::-1], t.toarray()) for t in map(network.factor, network.factors())], edges
        )
    tables = {}
    for node, variable in zip(nodes, variables, strict=True):
        if diagram and network.isDecisionNode(node):
            tables[variable.name(),] = np.full(variable.domainSize(), 1 / variable.domainSize())
            continue
        tensor = network.cpt(node)
        child, *parents = tensor.names
        # Reversed, the axes are (last parent, ..., first parent, child).
        tables[*parents, child] = np.moveaxis(_stored(tensor).toarray().T, 0, -1)
    chance = from_tables(states, tables, edges)
    return _with_decisions(chance, network) if diagram else chance


def _with_decisions(chance: Network, diagram: Any) -> Network:
    """In `chance`, pyAgrum's decisions are roots."""
    decisions, utilities = {}, []
    for node in sorted(diagram.nodes()):
        name = diagram.variable(node).name()
        if diagram.isDecisionNode(node):
            known = tuple(diagram.variable(parent).name() for parent in sorted(diagram.parents(node)))
            decisions[name] = Decision(name, None, known)
        elif diagram.isUtilityNode(node):
            tensor = diagram.utility(node)
            utilities.append(Utility(name, tuple(tensor.names[1:]), np.array(tensor.toarray().T[0], float)))
    return with_diagram(chance, decisions, utilities)


def _stored(tensor: Any) -> Any:
    """A tensor that holds its entries. Gates, noisy-ORs and logits compute theirs, and `toarray` cannot."""
    if tensor.memoryFootprint() == 8 * tensor.domainSize():
        return tensor
    check_table_size(tensor.names[::-1], tensor.shape)
    copy = type(tensor)()
    for variable in tensor.variablesSequence():
        copy.add(variable)
    copy.fillWith(tensor)
    return copy


def _edges(variable: Any) -> list[float]:
    """Labels may round the edges. An empirical variable's end bins have no limit."""
    ticks = list(variable.ticks())
    return [-np.inf, *ticks[1:-1], np.inf] if variable.isEmpirical() else ticks


def to_pgmpy(network: Network) -> Any:
    if network.gaussian:
        return _gaussian_to_pgmpy(network)
    factors = _factors(network, "pgmpy")
    models, discrete = _library("pgmpy.models"), _library("pgmpy.factors.discrete")
    made = models.DiscreteBayesianNetwork() if is_directed(network) else models.DiscreteMarkovNetwork()
    made.add_nodes_from(network.variables)
    for factor in factors:
        scope, weights = list(factor.scope), factor.weights.copy()
        states = {name: list(network.variables[name].states) for name in scope}
        if is_directed(network):
            *parents, child = scope
            *sizes, size = weights.shape
            made.add_edges_from([(parent, child) for parent in parents])
            made.add_cpds(
                discrete.TabularCPD(child, size, weights.reshape(-1, size).T, parents, sizes, states)
            )
        else:
            made.add_edges_from(list(itertools.combinations(scope, 2)))
            made.add_factors(discrete.DiscreteFactor(scope, weights.shape, weights, states))
    return made


def _gaussian_to_pgmpy(network: Network) -> Any:
    made = _library("pgmpy.models").LinearGaussianBayesianNetwork()
    continuous = _library("pgmpy.factors.continuous")
    made.add_nodes_from(network.variables)
    for child, normal in network.conditionals.items():
        assert isinstance(normal, LinearGaussian)
        made.add_edges_from([(parent, child) for parent in normal.parents])
        slopes = [normal.intercept, *normal.coefficients]
        made.add_cpds(continuous.LinearGaussianCPD(child, slopes, normal.std, list(normal.parents)))
    return made


def to_pyagrum(network: Network) -> Any:
    if network.decisions or network.utilities:
        return _diagram_to_pyagrum(network)
    factors, states = _factors(network, "pyAgrum"), states_of(network, "pyAgrum")
    gum = _library("pyagrum")
    made = (gum.BayesNet if is_directed(network) else gum.MarkovRandomField)(network.name)
    for name, variable in network.variables.items():
        made.add(_pyagrum_variable(gum, variable, states[name]))
    tensors: dict[frozenset[str], Any] = {}
    for factor in factors:
        scope, weights = factor.scope, factor.weights
        if is_directed(network):
            for parent in scope[:-1]:
                made.addArc(parent, scope[-1])
            tensor, earlier = made.cpt(scope[-1]), 1.0
        elif (tensor := tensors.get(frozenset(scope))) is None:
            tensor, earlier = tensors.setdefault(frozenset(scope), made.addFactor(list(scope))), 1.0
        else:  # It has one factor for each scope.
            earlier = tensor.toarray()
        tensor.fillWith(
            (earlier * weights.transpose(list(map(scope.index, tensor.names[::-1])))).ravel().tolist()
        )
    return made


def _diagram_to_pyagrum(network: Network) -> Any:
    chance, known, utilities = as_written(network, "pyAgrum")
    tables, states = tables_of(chance, "pyAgrum"), states_of(chance, "pyAgrum")
    gum = _library("pyagrum")
    made = gum.InfluenceDiagram()
    for name, variable in chance.variables.items():
        (made.addDecisionNode if name in known else made.addChanceNode)(
            _pyagrum_variable(gum, variable, states[name])
        )
    for name, table in tables.items():
        for parent in reversed(known.get(name) or chance.parents(name)):  # Its first parent varies fastest.
            made.addArc(parent, name)
        if name not in known:
            made.cpt(name).fillWith(table.ravel().tolist())
    for utility in utilities:
        made.addUtilityNode(gum.LabelizedVariable(utility.name, utility.name, 1))
        for parent in reversed(utility.scope):
            made.addArc(parent, utility.name)
        made.utility(utility.name).fillWith(utility.numbers.ravel().tolist())
    return made


def _pyagrum_variable(gum: Any, variable: Variable, labels: list[str]) -> Any:
    """Bins without names of their own stay bins."""
    if variable.edges is None and (edges := printed_edges(variable, "inf")):
        ticks = list(map(float, edges.split()))
        if np.isfinite(ticks).all():
            return gum.DiscretizedVariable(variable.name, variable.name, ticks)
    return gum.LabelizedVariable(variable.name, variable.name, labels)


def _factors(network: Network, library: str) -> list[Factor]:
    """A Bayesian network's tables, or any other model's factors. Each has a variable, so constants are folded in."""
    if is_directed(network):
        return [
            Factor((*network.parents(name), name), table)
            for name, table in tables_of(network, library).items()
        ]
    check_numeric(network, library, network.undirected_scopes)
    factors = factors_of(network)
    constant = np.prod([factor.weights for factor in factors if not factor.scope])
    if not (scoped := [factor for factor in factors if factor.scope]):
        raise ModelError(f"{library} cannot hold a model without variables")
    return [Factor(scoped[0].scope, scoped[0].weights * constant), *scoped[1:]]


def _library(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise Error(f"this needs {package}, which cannot be imported: pip install {package}") from error


def _kinds(network: Any) -> set[str]:
    return {kind.__name__ for kind in type(network).__mro__}


def _unknown(network: Any, library: str) -> ModelError:
    return ModelError(
        f"expected a discrete Bayesian or Markov network of {library}, not {type(network).__name__}"
    )
