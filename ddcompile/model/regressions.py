"""Hidden normal variables integrated out by arc reversal (Shachter and Kenley, 1989), which never subtracts variances.

Nodes are numbered with parents first. An *observed* node has its value taken from its intercept, so it is zero and is
nobody's parent. The numbers are floats, arrays that broadcast together, or `Tracer`s of any other arithmetic.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

ROUNDING = 1e-13  # A sum that is this much smaller than its terms is zero but for rounding.

# It takes an operator of `expressions.OPERATORS` and then its operands, which may be floats.
Apply = Callable[..., Any]


class Tracer:
    """Operator overloading that hands each operation to `apply`, so that plain code can build a graph or a tape."""

    __slots__ = ("apply", "value")

    def __init__(self, value: Any, apply: Apply) -> None:
        self.value = value
        self.apply = apply

    def of(self, operator: str, *operands: Tracer | float) -> Tracer:
        values = (each.value if isinstance(each, Tracer) else each for each in operands)
        return Tracer(self.apply(operator, *values), self.apply)

    def __add__(self, other: Tracer | float) -> Tracer:
        return self.of("+", self, other)

    def __mul__(self, other: Tracer | float) -> Tracer:
        return self.of("*", self, other)

    def __neg__(self) -> Tracer:
        return self.of("neg", self)

    def __sub__(self, other: Tracer | float) -> Tracer:
        return self + -other

    def __rsub__(self, other: float) -> Tracer:
        return -self + other

    def __truediv__(self, other: Tracer | float) -> Tracer:
        return self.of("/", self, other)

    def __rtruediv__(self, other: float) -> Tracer:
        return self.of("/", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


class Regression(NamedTuple):
    """A node that is normal around `intercept` plus its `slopes` times those nodes."""

    intercept: Any
    slopes: Mapping[int, Any]
    variance: Any

    def log_density(self) -> Any:
        """Of an observed node that has no parents left."""
        spread = self.variance * math.tau
        log_spread = spread.of("log", spread) if isinstance(spread, Tracer) else np.log(spread)
        return -0.5 * (log_spread + self.intercept * self.intercept / self.variance)


def vanishes(number: Any) -> Any:
    return number.of("==", number, 0.0) if isinstance(number, Tracer) else number == 0


def cancelling(left: Any, right: Any) -> Any:
    """A sum in which what is left of equal and opposite terms is exactly zero, as it is for the operator `-`."""
    if terms := [each for each in (left, right) if isinstance(each, Tracer)]:
        return terms[0].of("-", left, -right)
    total = left + right
    return total * (abs(total) > ROUNDING * abs(left))


def reverse(
    nodes: list[Regression], parent: int, child: int, observed: bool, exact: bool, wanted: bool = True
) -> None:
    """Bayes' rule on one arc, in place. `exact` says that a variance may be zero.

    Unless the parent is `wanted` afterwards, only the child changes.
    """
    above, below = nodes[parent], nodes[child]
    others = dict(below.slopes)
    slope = others.pop(parent)
    slopes = dict(others)
    for node, weight in above.slopes.items():
        through = slope * weight
        if node in others:
            through = cancelling(through, others[node]) if exact else through + others[node]
        slopes[node] = through
    covariance = slope * above.variance
    variance = below.variance + slope * covariance
    nodes[child] = Regression(below.intercept + slope * above.intercept, slopes, variance)
    if not wanted:
        return
    noise = below.variance
    if exact:  # A child that is a constant says nothing.
        noise = noise + (constant := vanishes(variance))
        variance = variance + constant
    gain = covariance / variance
    kept = noise / variance
    slopes = {node: kept * weight for node, weight in above.slopes.items()}
    for node, weight in others.items():
        through = -(gain * weight)
        if node in slopes:
            through = cancelling(through, slopes[node]) if exact else through + slopes[node]
        slopes[node] = through
    if not observed:
        slopes[child] = gain
    nodes[parent] = Regression(kept * above.intercept - gain * below.intercept, slopes, kept * above.variance)


class Integral(str):
    """The shape of some regressions, and the order in which all but the `observed` and the `kept` are integrated out.

    It is also an operator, and the name of a distribution. Its operands are each node's intercept, standard deviation
    and slopes, and its value is ln of the observed nodes' joint density.
    """

    parents: tuple[tuple[int, ...], ...]
    observed: frozenset[int]
    kept: frozenset[int]
    exact: bool

    def __new__(
        cls, parents: Iterable[Iterable[int]], observed: Iterable[int], exact: bool, kept: Iterable[int] = ()
    ) -> Integral:
        shape = tuple(map(tuple, parents)), sorted(observed), exact, sorted(kept)
        made = super().__new__(cls, f"integral{shape}")
        made.parents = shape[0]
        made.observed = frozenset(shape[1])
        made.exact = exact
        made.kept = frozenset(shape[3])
        return made

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.parents, self.observed, self.exact, self.kept

    @cached_property
    def _plan(self) -> tuple[list[tuple[int, list[int]]], int, int]:
        """A min-degree elimination order with each node's children at its turn, then `floats` and `work`."""
        hidden = set(range(len(self.parents))) - self.observed - self.kept
        parents = list(map(set, self.parents))
        children: list[set[int]] = [set() for _ in parents]
        near: list[set[int]] = [set() for _ in parents]
        for node, above in enumerate(parents):
            family = above if node in self.observed else above | {node}
            for member in family:
                near[member] |= family
            for parent in above:
                children[parent].add(node)
        heap = sorted((len(near[node]), -node) for node in hidden)
        steps, work = [], 0
        while heap:
            degree, node = heapq.heappop(heap)
            if (node := -node) not in hidden or degree != len(near[node]):
                continue
            hidden.remove(node)
            steps.append((node, sorted(children[node])))
            for parent in parents[node]:
                children[parent].remove(node)
            for child in steps[-1][1]:
                parents[child] = (parents[child] | parents[node]) - {node}
                parents[node] = parents[child] | ({child} - self.observed)
                for parent in parents[child]:
                    children[parent].add(child)
                work += 12 + 5 * len(parents[node])
            for other in near[node] - {node}:
                near[other] = (near[other] | near[node]) - {node}
                heapq.heappush(heap, (len(near[other]), -other))
        return steps, sum(len(above) + 2 for above in parents), work

    @property
    def order(self) -> list[int]:
        return [node for node, _ in self._plan[0]]

    @property
    def floats(self) -> int:
        """How many numbers the regressions hold that `integrate` gives."""
        return self._plan[1]

    @property
    def work(self) -> int:
        """An estimate of the arithmetic operations that `integrate` takes."""
        return self._plan[2]

    def nodes(self, operands: Iterable[Any]) -> list[Regression]:
        stream = iter(operands)
        return [
            Regression(intercept, dict(zip(parents, slopes, strict=True)), std * std)
            for parents in self.parents
            for intercept, std, *slopes in [itertools.islice(stream, 2 + len(parents))]
        ]

    @property
    def stds(self) -> list[int]:
        """The places of the standard deviations among the operands."""
        return list(itertools.accumulate((2 + len(parents) for parents in self.parents[:-1]), initial=1))

    def integrate(self, operands: Iterable[Any], posterior: bool = True) -> list[Regression]:
        """Each observed node is left with no parents, and each kept one with kept ones alone.

        With `posterior`, the others are left given the observed nodes and those later in the `order`.
        """
        nodes = self.nodes(operands)
        with np.errstate(all="ignore"):
            for node, children in self._plan[0]:
                for child in children:
                    wanted = posterior or child != children[-1]
                    reverse(nodes, node, child, child in self.observed, self.exact, wanted)
        return nodes

    def log_density(self, operands: Sequence[Any]) -> Any:
        nodes = self.integrate(operands, posterior=False)
        with np.errstate(all="ignore"):
            return sum((nodes[node].log_density() for node in sorted(self.observed)), 0.0)

    def in_terms(self, operands: Iterable[Any], apply: Apply) -> Any:
        """The `log_density` in another arithmetic."""
        return self.log_density([Tracer(operand, apply) for operand in operands]).value
