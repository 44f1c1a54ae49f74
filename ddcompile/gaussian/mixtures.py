"""A group of normal variables in numbers: one Gaussian for each of many settings of all that it depends on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.families.named import Moments
from ddcompile.gaussian.expectation import Form
from ddcompile.gaussian.system import AGREEMENT
from ddcompile.model.expressions import Expression, evaluate, variables_of
from ddcompile.model.groups import NormalGroup, NormalGroups, row_of
from ddcompile.model.network import Network
from ddcompile.model.readonly import ReadOnlyDict
from ddcompile.model.regressions import Regression
from ddcompile.model.rows import component_values

CANCELLED = 1e-5  # A variance this much below the terms of its sum has lost too many digits.


class Settings(NamedTuple):
    """Arrays that broadcast together: discrete `states`, measured `values` with NaN for none, and the `chosen` draw.

    `draws` has each parameter's values, with axes (draw, component).
    """

    states: Mapping[str, Any]
    values: Mapping[str, Any]
    draws: Mapping[str, np.ndarray] = ReadOnlyDict()
    chosen: Any = 0

    def take(self, lines: np.ndarray) -> Settings:
        """Some of those that run along one axis, at the same values."""
        states = {name: each[lines] if np.ndim(each) else each for name, each in self.states.items()}
        return self._replace(
            states=states, chosen=self.chosen[lines] if np.ndim(self.chosen) else self.chosen
        )


class InvalidConfiguration(EvidenceError):
    """A fault at the settings that are `marked`."""

    def __init__(self, message: str, marked: Any = True) -> None:
        super().__init__(message)
        self.marked = marked


def terms_at(network: Network, name: str, settings: Settings) -> list[Any]:
    """A normal variable's intercept, standard deviation and slopes. Where it lacks an input, they are harmless."""
    normal = network.normals[name]
    rows = row_of(network, name, settings.states)
    found = []
    for place, numbers in enumerate(normal.numbers):
        if numbers is not None:
            found.append(numbers[rows if len(numbers) > 1 else 0])
            continue
        column = [terms[place] for terms in normal.terms]
        term = _formulas(network, column, rows, settings)
        for read in variables_of(*column):
            term = np.where(np.isnan(settings.values.get(read, np.nan)), 1.0, term)
        if (wrong := ~np.isfinite(term) | ((place == 1) & (term < 0))).any():
            raise InvalidConfiguration(
                f"the row of {name} gives normal an argument that it cannot take", wrong
            )
        found.append(term)
    return found


def _formulas(network: Network, column: Sequence[Expression], rows: Any, settings: Settings) -> np.ndarray:
    """The value of each setting's own row."""
    drawn = component_values(network, column, settings.draws)
    if not (read := variables_of(*column)):
        table = np.array(np.broadcast_arrays(*(np.atleast_1d(evaluate(e, {}, drawn)) for e in column)))
        return table[rows, settings.chosen if drawn else 0]
    given = {name: each[settings.chosen] for name, each in drawn.items()}
    given |= {name: settings.values.get(name, np.nan) for name in read}
    found = np.zeros(())
    for row in np.unique(rows).tolist():
        found = np.where(rows == row, evaluate(column[row], {}, given), found)
    return found


def operands_at(
    network: Network, group: NormalGroup, settings: Settings, forms: Sequence[Form] = ()
) -> list[Any]:
    values = settings.values
    with np.errstate(all="ignore"):
        operands = group.operands(
            network,
            lambda name: terms_at(network, name, settings),
            lambda name: (
                np.where(np.isnan(values[name]), 0.0, values[name]) if name in group.read else values[name]
            ),
            lambda name: 1.0 - np.isnan(values[name]),
        )
    for form, names in zip(forms, group.forms, strict=True):
        operands += map(np.float64, (form.get(None, 0.0), 0.0, *(form[name] for name in names)))
    return operands


def log_likelihood(network: Network, group: NormalGroup, settings: Settings, axis: int = -1) -> Any:
    """ln of the density of the group's observed values. One that the others determine adds nothing, if it agrees.

    The states of the discrete parents that are not known run along `axis`.
    """
    operands = operands_at(network, group, settings)
    integral = group.integral
    if not integral.exact:
        return np.fmax(integral.log_density(operands), -np.inf)
    nodes = integral.integrate(operands, posterior=False)
    scale = sum(np.abs(operands[place - 1]) for place in integral.stds)
    scale = scale + sum(np.nan_to_num(np.abs(settings.values.get(name, 0))) for name in group.members)
    total: Any = 0.0
    determined: Any = 0
    with np.errstate(all="ignore"):
        for node in map(nodes.__getitem__, integral.observed):
            agrees = np.abs(node.intercept) <= AGREEMENT * scale
            total = total + np.where(node.variance == 0, np.log(1.0 * agrees), node.log_density())
            determined = determined + (node.variance == 0)
    total, determined = np.broadcast_arrays(np.fmax(total, -np.inf), determined)
    if total.ndim >= abs(axis):
        most = np.where(total > -np.inf, determined, 0).max(axis=axis, keepdims=True)
        if (mixed := (total > -np.inf) & (determined < most)).any():
            name = next(name for name in group.members if network.normals[name].exact)
            raise InvalidConfiguration(
                f"these values have a probability in some discrete states, where {name} has no noise, and a density "
                "in others, so they cannot be weighed; give every row some noise, or observe those states",
                mixed,
            )
    return total


def posterior_moments(groups: NormalGroups, targets: Sequence[str], settings: Settings) -> list[Moments]:
    """From one sweep back through the elimination, with only the covariances that it needs (Takahashi, 1973)."""
    group = groups.about(targets)
    nodes = group.integral.integrate(operands_at(groups.network, group, settings))
    order = group.integral.order
    covariances = _Covariances(nodes, order)
    means: dict[int, Any] = {}
    cancelled = False
    with np.errstate(all="ignore"):
        for number in reversed(order):
            intercept, slopes, _ = nodes[number]
            means[number] = sum((slope * means[parent] for parent, slope in slopes.items()), intercept)
            variance = covariances.of(number, number)
            if len(slopes) > 1:
                terms = sum(
                    slope * slope * covariances.of(parent, parent) for parent, slope in slopes.items()
                )
                cancelled = cancelled or bool(np.any(variance < CANCELLED * terms))
    if cancelled:
        alone = (joint_moments(groups, [{name: 1.0}], settings) for name in targets)
        return [(mean[..., 0], root[..., 0, 0] ** 2) for mean, root in alone]
    return [(means[node], covariances.of(node, node)) for node in map(group.nodes.__getitem__, targets)]


class _Covariances:
    def __init__(self, nodes: Sequence[Regression], order: Sequence[int]) -> None:
        self._nodes = nodes
        self._ranks = {node: rank for rank, node in enumerate(order)}
        self._known: dict[tuple[int, int], Any] = {}

    def _pair(self, first: int, second: int) -> tuple[int, int]:
        return (first, second) if self._ranks[first] <= self._ranks[second] else (second, first)

    def of(self, first: int, second: int) -> Any:
        known, waiting = self._known, [self._pair(first, second)]
        while waiting:
            early, late = pair = waiting.pop()
            if pair in known:
                continue
            _, slopes, variance = self._nodes[early]
            needed = [self._pair(parent, late) for parent in slopes]
            if lacking := [each for each in needed if each not in known]:
                waiting += pair, *lacking
            else:
                terms = (slope * known[each] for slope, each in zip(slopes.values(), needed, strict=True))
                known[pair] = sum(terms, variance if early == late else 0.0)
        return known[self._pair(first, second)]


def group_about(groups: NormalGroups, forms: Sequence[Form]) -> NormalGroup:
    names = [[name for name in form if name is not None] for form in forms]
    return groups.about([name for each in names for name in each], names)


def joint_moments(
    groups: NormalGroups, forms: Sequence[Form], settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """The means of linear combinations of hidden variables (last axis), and a triangular root of their covariance."""
    group = group_about(groups, forms)
    operands = operands_at(groups.network, group, settings, forms)
    first = len(group.integral.parents) - len(forms)
    nodes = group.integral.integrate(operands, posterior=False)[first:]
    shape = np.broadcast_shapes(*(np.shape(x) for node in nodes for x in (*node[::2], *node.slopes.values())))
    means, root = np.zeros((*shape, len(forms))), np.zeros((*shape, len(forms), len(forms)))
    for place, (intercept, slopes, variance) in enumerate(nodes):
        means[..., place] = intercept
        root[..., place, place] = np.sqrt(variance)
        for parent, slope in slopes.items():
            means[..., place] += slope * means[..., parent - first]
            root[..., place, :] += np.asarray(slope)[..., None] * root[..., parent - first, :]
    return means, root


def draw(
    network: Network,
    group: NormalGroup,
    settings: Settings,
    count: int,
    random: np.random.Generator,
    forms: Sequence[Form] = (),
    score: Callable[[Any, Any], np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """The hidden members, once for each of so many settings. `score` sets a group's one form, from its mean and std."""
    nodes = group.integral.integrate(operands_at(network, group, settings, forms))
    drawn: dict[int, np.ndarray] = {}
    if score:
        mean, std = nodes[-1].intercept, np.sqrt(nodes[-1].variance)
        drawn[len(nodes) - 1] = mean + std * score(mean, std)
    for number in reversed(group.integral.order):
        intercept, slopes, variance = nodes[number]
        noise = np.sqrt(variance) * random.standard_normal(count)
        drawn[number] = sum((slope * drawn[parent] for parent, slope in slopes.items()), intercept + noise)
    return {name: drawn[group.nodes[name]] for name in group.members if name in group.hidden}
