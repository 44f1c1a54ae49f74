"""What every writer of a foreign format needs: tables and states as text, or the reason there are none."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ddcompile.errors import ModelError, TooLargeError, byte_size, listing
from ddcompile.formats.builder import repeated
from ddcompile.formats.equations import Linear
from ddcompile.formats.files import MAX_TEXT_BYTES
from ddcompile.model.bins import edge_text
from ddcompile.model.edits import pruned
from ddcompile.model.expressions import Expression, evaluate, variables_of
from ddcompile.model.network import Network
from ddcompile.model.rows import fixed_table
from ddcompile.model.statements import Factor
from ddcompile.model.variables import Variable

KEEP = "Save it as .ddm, which holds everything"
_SHORTEST_NUMBER = len("0.0 ")


def check_numeric(network: Network, format_name: str, scopes: Sequence[Sequence[str]] = ()) -> None:
    """Refuse a model that is not just numbers in tables, or whose tables (and these others) are too long."""
    if network.decisions or network.utilities:
        nodes = [*network.decisions, *(utility.name for utility in network.utilities if utility.name)]
        raise ModelError(
            f"{format_name} cannot hold decisions or utilities, so {listing(nodes) or 'they'} would be lost. "
            "Save it as .ddm, .net, .xdsl or .xmlbif."
        )
    real = "real or count" if any(network.variables[name].whole for name in network.measured) else "real"
    for kind, lost in (("inputs", network.inputs), (f"{real} variables", network.measured)):
        if lost:
            raise ModelError(f"{format_name} cannot hold {kind}, so {listing(lost)} would be lost. {KEEP}.")
    if network.parameters:
        raise ModelError(
            f"{format_name} cannot hold a {'Dirichlet ' * network.dirichlet_only}prior, so the uncertainty about "
            f"{listing(network.parameters, 3)} would be lost. {KEEP}, "
            "or save `ddcompile.learn(model).model`, which has the means filled in."
        )
    families = [(*conditional.parents, name) for name, conditional in network.conditionals.items()]
    sizes = {
        tuple(scope): math.prod(len(network.variables[name].states) for name in scope)
        for scope in (*families, *scopes)
    }
    if sum(sizes.values()) * _SHORTEST_NUMBER > MAX_TEXT_BYTES:
        raise TooLargeError(
            f"as {format_name} tables, the model passes the limit of {byte_size(MAX_TEXT_BYTES)} on a file",
            variables=max(sizes, key=sizes.__getitem__),
            advice=f"{KEEP}.",
        )


def is_directed(network: Network) -> bool:
    return not network.undirected_scopes and len(network.conditionals) == len(network.variables)


def tables_of(network: Network, format_name: str) -> dict[str, np.ndarray]:
    """Each variable's table (axes: *parents, child), for a format that holds only Bayesian networks."""
    check_numeric(network, format_name)
    if not is_directed(network):
        scope = next(filter(None, network.undirected_scopes), ())
        example = f", such as the one on {listing(scope)}," if scope else ""
        raise ModelError(
            f"{format_name} holds only Bayesian networks, so the factors, features and constraints{example} "
            f"would be lost. {KEEP}, or as .uai."
        )
    return {name: fixed_table(network, name) for name in network.variables}


def mixed_tables_of(
    network: Network, format_name: str
) -> tuple[dict[str, np.ndarray], dict[str, list[Linear]]]:
    """For a format that holds conditional linear Gaussian networks: the tables, and each real variable's rows."""
    rows = {}
    for name, normal in network.normals.items() if not (network.parameters or network.inputs) else ():
        if len(normal.linear) + len(normal.discrete) == len(network.parents(name)) and all(
            column is not None for column in normal.numbers
        ):
            columns = (np.broadcast_to(column, len(normal.terms)).tolist() for column in normal.numbers)  # type: ignore[arg-type]
            rows[name] = [
                Linear(intercept, dict(zip(normal.linear, slopes, strict=True)), std)
                for intercept, std, *slopes in zip(*columns, strict=True)
            ]
    rest = set(network.variables) - rows.keys()
    for name in (name for name in network.names if name in rest and rows):
        if network.variables[name].measured or not rest.issuperset(network.parents(name)):
            raise ModelError(
                f"{format_name} holds real variables only where they are normal and linear, with no discrete child, "
                f"so {name} would be lost. {KEEP}."
            )
    return tables_of(pruned(network, rest) if rows else network, format_name), rows


def states_of(
    network: Network, format_name: str, unspellable: re.Pattern[str] | None = None
) -> dict[str, list[str]]:
    """Each variable's states as text. A name or state in which `unspellable` finds anything is an error."""
    states = {name: list(map(str, variable.states)) for name, variable in network.variables.items()}
    for name, words in states.items():
        problem = None
        if (twice := repeated(words)) is not None:
            problem = f"tell apart the two states of {name} that are written {twice}"
        elif unspellable and (word := next(filter(unspellable.search, (name, *words)), None)) is not None:
            problem = f"spell the name {name!r}" if word == name else f"spell the state {word!r} of {name}"
        if problem:
            raise ModelError(f"{format_name} cannot {problem}, which would be lost. {KEEP}, or rename it.")
    return states


def printed_edges(variable: Variable, infinity: str) -> str | None:
    """The edges of bins that touch and hold their lower ends, which is what NET and XDSL mean by intervals."""
    edges, bins = variable.edges, variable.bins
    if edges is None and bins is not None and (np.diff(bins.positions) == 1).all():
        above = np.nextafter(bins.greatest, np.inf)
        *inner, last = map(str, variable.states)
        if (above[:-1] == bins.least[1:]).all() and not any(state.endswith("]") for state in inner):
            edges = (*bins.least, above[-1] if last.endswith((")", "[")) else bins.greatest[-1])
    if edges is None or edges[0] > edges[-1]:
        return None
    return " ".join(map(edge_text, edges)).replace("inf", infinity)


def printed_rows(table: np.ndarray, separator: str = " ") -> Iterator[str]:
    """The rows along the last axis, with the fewest digits that read back as the same numbers."""
    numbers = map(repr, table.ravel().tolist())
    return map(separator.join, zip(*[numbers] * (table.shape[-1] if table.ndim else 1), strict=True))


def factors_of(network: Network) -> list[Factor]:
    """Every statement as a table of weights, the conditionals first."""
    directed = [name for name in network.variables if name in network.conditionals]
    factors = [Factor((*network.parents(name), name), fixed_table(network, name)) for name in directed]
    factors += network.factors
    factors += (_tabulated(network, feature.expression, feature.weight) for feature in network.features)
    factors += (_tabulated(network, constraint.expression, None) for constraint in network.constraints)
    return factors


def _tabulated(network: Network, expression: Expression, weight: float | None) -> Factor:
    """A feature as a factor, or with no weight a constraint."""
    scope = variables_of(expression)
    shape = [len(network.variables[name].states) for name in scope]
    given = dict(zip(scope, np.indices(shape, sparse=True), strict=True))
    values = np.broadcast_to(evaluate(expression, network.variables, given), shape)
    with np.errstate(all="ignore"):
        weights = np.abs(np.sign(values)) if weight is None else np.exp(weight * values)
    if not np.isfinite(weights).all() or (weight is not None and weights.min() < np.finfo(float).tiny):
        raise ModelError(
            f"a factor holds plain weights, and those on {', '.join(scope)} are undefined or out of range, "
            f"so they would be lost. {KEEP}."
        )
    return Factor(scope, np.asarray(weights))
