"""Expressions of one shape as one template, which is worked out for all its instances at once.

Expressions have the same shape if they differ only in their components and numbers. In a template, `Component("2")` is
the third component that an instance mentions, and `Value("#2")` its third number.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ddcompile.model.expressions import (
    ONE,
    Component,
    Expression,
    Number,
    Operation,
    Value,
    components_of,
    evaluate,
)

Member = TypeVar("Member")


class Instances(NamedTuple):
    """By instance: `positions` has where each of a template's components is in a draw, and `columns` its numbers."""

    positions: Mapping[str, np.ndarray]
    columns: Mapping[str, np.ndarray]

    def take(self, chosen: np.ndarray) -> Instances:
        return Instances(*({name: array[chosen] for name, array in arrays.items()} for arrays in self))

    def having(self, columns: Mapping[str, np.ndarray]) -> Instances:
        return Instances(self.positions, {**self.columns, **columns})

    def evaluate(self, template: Expression, values: np.ndarray) -> np.ndarray:
        """With axes that broadcast to (draw, instance), for `values` with axes (draw, component)."""
        given = {name: values[:, self.positions[name]] for name in components_of(template)}
        return evaluate(template, {}, {**given, **self.columns}, finite=False)


class TemplateGroup(NamedTuple, Generic[Member]):
    kind: Any
    templates: tuple[Expression, ...]
    members: list[Member]
    instances: Instances


class Templates(Generic[Member]):
    """Sorts members into groups, by a kind and by the shape of their expressions. `position` numbers the components."""

    def __init__(self, position: Callable[[str], int]) -> None:
        self._position = position
        self._found: dict[tuple[Any, tuple[Any, ...]], list[tuple[Member, list[int], list[float]]]] = {}

    def add(self, kind: Hashable, expressions: Sequence[Expression], member: Member) -> None:
        names: dict[str, int] = {}
        numbers: list[float] = []

        def shape(expression: Expression) -> Any:
            if isinstance(expression, Component):
                return names.setdefault(expression.name, len(names))
            if isinstance(expression, Number):
                numbers.append(expression.value)
                return f"#{len(numbers) - 1}"
            if isinstance(expression, Value):
                return expression.variable
            assert isinstance(expression, Operation)
            operands = expression.operands
            if (
                expression.operator in ("+", "-") and operands[0] == ONE
            ):  # The densities know 1 - p by its one.
                return expression.operator, None, *map(shape, operands[1:])
            return expression.operator, *map(shape, operands)

        key = kind, tuple(map(shape, expressions))
        self._found.setdefault(key, []).append((member, list(map(self._position, names)), numbers))

    def __iter__(self) -> Iterator[TemplateGroup[Member]]:
        for (kind, shapes), found in self._found.items():
            members, positions, numbers = zip(*found, strict=True)
            instances = Instances(
                {str(place): column for place, column in enumerate(np.array(positions, np.int64).T)},
                {f"#{place}": column for place, column in enumerate(np.array(numbers, float).T)},
            )
            yield TemplateGroup(kind, tuple(map(_template, shapes)), list(members), instances)


def _template(shape: Any) -> Expression:
    if isinstance(shape, tuple):
        return Operation(shape[0], tuple(map(_template, shape[1:])))
    return ONE if shape is None else Value(shape) if isinstance(shape, str) else Component(str(shape))
