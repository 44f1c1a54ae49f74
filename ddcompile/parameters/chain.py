"""The discrete Dirichlet of Choi and Darwiche, and the cumulative-sum chain that makes its values add to one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.compiler.cache import Cache
from ddcompile.compiler.factors import GraphBuilder, Sum, TableFactor
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver
from ddcompile.engine.program import DOWNWARD
from ddcompile.engine.runner import NO_WEIGHTS
from ddcompile.lowering.terms import Term
from ddcompile.model.inline import too_far_apart
from ddcompile.model.statements import Parameter


class Lattice(NamedTuple):
    """Axes are (component, position), and the components' positions always add to the last position.

    Each component's weights add to one. They are tilted so that such a total is likely, which keeps the chain
    in the range of floats; the product of the plain weights is exp(`log_scale`) times theirs.
    """

    values: np.ndarray
    log_weights: np.ndarray
    log_scale: float


def lattice(pseudo_counts: Sequence[float], resolution: int) -> Lattice:
    """Values a / n with weights (a / n)^(pseudo-count - 1), for the steps a = 1..n - k + 1 that can occur."""
    steps = np.arange(1, resolution - len(pseudo_counts) + 2)
    values = np.broadcast_to(steps / resolution, (len(pseudo_counts), len(steps)))
    return _tilted(
        values, (np.array(pseudo_counts)[:, None] - 1) * np.log(values[0]), -sum(pseudo_counts) / resolution
    )


def _tilted(values: np.ndarray, log_weights: np.ndarray, tilt: float) -> Lattice:
    """Multiply each weight by exp(tilt * position), refining `tilt` until the expected total is about right."""
    positions = np.arange(values.shape[1], dtype=float)
    reach = float(np.abs(np.diff(log_weights, axis=1)).max(initial=0)) + 40
    low, high = -reach, reach
    for _ in range(200):
        used, tilted = tilt, log_weights + tilt * positions
        peaks = tilted.max(axis=1, keepdims=True)
        weights = np.exp(tilted - peaks)
        sums = weights.sum(axis=1, keepdims=True)
        means = weights @ positions / sums[:, 0]
        variance = max(float((weights @ positions**2 / sums[:, 0] - means**2).sum()), 0.0) + 0.01
        miss = means.sum() - positions[-1]
        if miss**2 <= variance:
            break
        low, high = (low, tilt) if miss > 0 else (tilt, high)
        tilt = newton if low < (newton := tilt - miss / variance) < high else (low + high) / 2
    scales = peaks + np.log(sums)
    return Lattice(values, tilted - scales, float(scales.sum() - used * positions[-1]))


def add_chain(graph: GraphBuilder, steps: Sequence[int], name: str, total: int) -> list[int]:
    """Hold the steps' positions to this total. Returns the running sums, of which the first is a step."""
    sums, least = [steps[0]], 0
    reached, left = graph.sizes[steps[0]] - 1, sum(graph.sizes[step] - 1 for step in steps[1:])
    for link, step in enumerate(steps[1:], 2):
        reached, left = reached + graph.sizes[step] - 1, left - graph.sizes[step] + 1
        # A running sum has only the states from which the total can be reached.
        before, least = least, max(total - left, 0)
        size = max(min(reached, total) - least + 1, 1)
        running = graph.variable(f"{name}: sum of {link}", size, (sums[-1], step))
        graph.add(Sum((running, sums[-1], step), before - least, source=name))
        sums.append(running)
    return sums


class Sweep(NamedTuple):
    """One parameter on the lattice of its `resolution`. `probabilities` has axes (component, position)."""

    values: np.ndarray
    probabilities: np.ndarray
    log_normaliser: float

    @property
    def means(self) -> np.ndarray:
        return self.probabilities @ self.values


def means(parameter: Parameter, pseudo_counts: tuple[float, ...], cache: Cache) -> Sequence[float]:
    """Of a parameter with these pseudo-counts in place of those declared."""
    if parameter.resolution:
        return sweep(parameter, pseudo_counts, cache).means.tolist()
    weight = sum(pseudo_counts)
    if not min(pseudo_counts) / weight:
        raise too_far_apart(parameter.name)
    return [count / weight for count in pseudo_counts]


def add_parameter(
    graph: GraphBuilder, parameter: Parameter, pseudo_counts: tuple[float, ...], cache: Cache
) -> tuple[Term, ...]:
    """Add a parameter's prior, and return each component's value over its variable."""
    name, count = parameter.name, len(pseudo_counts)
    if count == 1:
        return (Term((graph.variable(name, 1),), np.ones(1)),)
    assert parameter.resolution is not None
    labels = parameter.components[: count if count > 2 else 1]
    steps = [graph.variable(label or name, parameter.resolution - count + 1) for label in labels]
    graph.reserve(steps[:1], f"the grid of {name}", 3 * count)
    values, log_weights, log_scale = lattice(pseudo_counts, parameter.resolution)
    graph.log_constant += log_scale - sweep(parameter, pseudo_counts, cache).log_normaliser
    if count == 2:  # The second step is whatever the first leaves.
        graph.add(
            TableFactor((steps[0],), log_weights[0] + log_weights[1, ::-1], logarithmic=True, source=name)
        )
        return Term((steps[0],), values[0]), Term((steps[0],), values[1, ::-1])
    for step, logs in zip(steps, log_weights, strict=True):
        graph.add(TableFactor((step,), logs, logarithmic=True, source=name))
    add_chain(graph, steps, name, parameter.resolution - count)
    return tuple(Term((step,), values[0]) for step in steps)


def sweep(
    parameter: Parameter,
    pseudo_counts: tuple[float, ...],
    cache: Cache,
    row: tuple[float, ...] | None = None,
) -> Sweep:
    """Every component's marginal, by one pass up and down the chain: O(k n^2) time and O(k n) memory.

    A `row` weights the parameter by `row[0] + sum of row[j] * value[j]`, which is all that one case can do.
    A bit along the chain then says whether one of those terms has been used.
    """
    arguments = parameter, pseudo_counts, cache.memory, row
    return cache.get(
        arguments, lambda: _sweep(*arguments), lambda found: found.values.nbytes + found.probabilities.nbytes
    )


def _sweep(
    parameter: Parameter, pseudo_counts: tuple[float, ...], memory: float, row: tuple[float, ...] | None
) -> Sweep:
    name, resolution = parameter.name, parameter.resolution
    assert resolution is not None
    count, graph = len(pseudo_counts), GraphBuilder(memory)
    steps = [graph.variable(f"{name}[{j + 1}]", resolution - count + 1) for j in range(count)]
    graph.reserve(steps[:1], f"the grid of {name}", 8 * count)
    grid = lattice(pseudo_counts, resolution)
    sums, weights = add_chain(graph, steps, name, resolution - count), np.exp(grid.log_weights)
    order: list[int] = []
    if row is None:
        graph.factors += (TableFactor((step,), prior) for step, prior in zip(steps, weights, strict=True))
        order += (variable for link in range(1, count) for variable in (steps[link], sums[link - 1]))
    else:
        bits = [graph.variable(f"{name}: used by {j}", 2) for j in range(count + 1)]
        terms = np.array(row) / max(row)
        graph.factors += [
            TableFactor((bits[0],), np.array([1, terms[0]])),
            TableFactor((bits[-1],), np.arange(2.0)),
        ]
        for link, prior in enumerate(weights):
            table = np.array([[prior, prior * grid.values[link] * terms[link + 1]], [0 * prior, prior]])
            graph.add(TableFactor((bits[link], bits[link + 1], steps[link]), table))
            order += (steps[link], sums[link - 1], bits[link]) if link else (bits[0],)
        order.append(bits[-1])
    request = Request(tuple(steps), marginals=tuple(steps), tolerant=True)
    solver = Solver(graph.build(), request, [graph.names[variable] for variable in order], search_effort=0)
    log_weight, results, _ = solver.whole.row(np.full((count, 1), -1, np.int32), NO_WEIGHTS, DOWNWARD)
    results.flags.writeable = False
    return Sweep(grid.values[0], results[1:].reshape(count, -1), log_weight + grid.log_scale)
