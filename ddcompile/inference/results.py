"""What questions return: read-only mappings that own their numbers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from ddcompile.errors import EvidenceError, listing
from ddcompile.model.readonly import ReadOnlyDict
from ddcompile.model.variables import Matcher, State, Variable
from ddcompile.numerics import standard_deviation
from ddcompile.render.sheets import Section, Tabular

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class UnknownKeyError(EvidenceError, KeyError):
    """A result was asked for a key that it lacks. As a KeyError, it lets `in` and `get` work."""

    __str__ = Exception.__str__


class NotNumericError(EvidenceError, AttributeError):
    """A distribution over names has no mean. As an AttributeError, it lets `hasattr` work."""


def interval_shares(level: float) -> tuple[float, float]:
    """The cumulative probabilities at the ends of an equal-tailed interval."""
    if not (hasattr(level, "__float__") and np.ndim(level) == 0 and 0 < level < 1):
        raise EvidenceError(f"an interval's level lies between 0 and 1, such as 0.95, not {level!r}")
    return (1 - level) / 2, (1 + level) / 2


class Marginal(Tabular, Mapping[Any, float]):
    """One variable's distribution: a mapping from state to probability."""

    __slots__ = ("probabilities", "variable")

    def __init__(self, variable: Variable, probabilities: np.ndarray) -> None:
        self.variable = variable
        self.probabilities = probabilities

    @property
    def name(self) -> str:
        return self.variable.name

    @property
    def states(self) -> tuple[Any, ...]:
        return self.variable.states

    def __getitem__(self, state: object) -> float:
        position = self.variable.find(state)
        if position is None:
            raise UnknownKeyError(self.variable.lacks(state))
        return self.probabilities.item(position)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.states)

    def __len__(self) -> int:
        return len(self.probabilities)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.probabilities, dtype, copy=copy)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes for a dict, as a proxy does, since pandas takes any other mapping in a frame for a list of its keys.

        Filling in real dicts would double the time of a query on Alarm. One that is filled in late would look empty to
        whatever reads dicts from C, as `json` does.
        """
        return dict if type(self) in (Marginal, _View, Joint) else type(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle's usual way goes by `__class__`."""
        return object.__new__, (type(self),), self.__getstate__()

    def __repr__(self) -> str:
        pairs = [f"{state!r}: {p:.6g}" for state, p in zip(self.states, self.probabilities, strict=True)]
        return f"{type(self).__name__}({self.name!r}, {{{listing(pairs, 12)}}})"

    def _sections(self) -> list[Section]:
        from ddcompile.render.text import distribution_sections

        return distribution_sections(self.name, self)

    def plot(self, axes: Axes | None = None, *, prior: Marginal | None = None) -> Axes:
        """Draw the distribution with Matplotlib, and beside it a `prior` such as `circuit.given().marginal(name)`."""
        from ddcompile.render.plots import plot_distribution

        return plot_distribution(self.name, self, prior, axes)

    @property
    def _numbers(self) -> np.ndarray:
        if self.variable.numbers is None:
            raise NotNumericError(f"the states of {self.name} are not numbers, so it has no mean or interval")
        return self.variable.numbers

    @property
    def mean(self) -> float:
        return float(self._numbers @ self.probabilities)

    @property
    def std(self) -> float:
        return float(standard_deviation(self._numbers, self.probabilities))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The lowest and highest states that leave at most (1 - level) / 2 in each tail."""
        order = np.argsort(self._numbers)
        cumulative = np.cumsum(self.probabilities[order])
        below, above = interval_shares(level)
        ends = np.searchsorted(cumulative, [below * (1 + 1e-12), above * (1 - 1e-12)])
        low, high = self._numbers[order[np.minimum(ends, len(order) - 1)]]
        return float(low), float(high)


class _View(Marginal):
    """One that is filled in by its maker: a Python constructor would take longer than a small circuit's passes."""

    __slots__ = ()
    __init__ = object.__init__


_View.__name__ = Marginal.__name__


def marginal_views(results: np.ndarray, layout: Iterable[tuple[str, Variable, slice]]) -> dict[str, Marginal]:
    """A marginal for each span of one array."""
    views: dict[str, Marginal] = {}
    for name, variable, span in layout:
        views[name] = view = _View()
        view.variable = variable
        view.probabilities = results[span]
    return views


class Joint(Marginal):
    """Several variables' distribution, over tuples of states. The last variable varies fastest."""

    def __init__(self, variables: Sequence[Variable], probabilities: np.ndarray) -> None:
        self.variables = tuple(variables)
        self.probabilities = probabilities

    @property
    def name(self) -> str:
        return ", ".join(variable.name for variable in self.variables)

    @property
    def states(self) -> tuple[Any, ...]:
        return tuple(itertools.product(*(variable.states for variable in self.variables)))

    @property
    def table(self) -> np.ndarray:
        """The probabilities with one axis per variable."""
        return self.probabilities.reshape([len(variable.states) for variable in self.variables])

    def __getitem__(self, states: object) -> float:
        if not isinstance(states, tuple) or len(states) != len(self.variables):
            raise UnknownKeyError(f"a key is a tuple with one state for each of {self.name}, not {states!r}")
        position = 0
        for variable, state in zip(self.variables, states, strict=True):
            if (found := variable.find(state)) is None:
                raise UnknownKeyError(variable.lacks(state))
            position = position * len(variable.states) + found
        return self.probabilities.item(position)

    @property
    def _numbers(self) -> np.ndarray:
        raise NotNumericError(f"the joint of {self.name} has no mean or interval; ask for an expectation")


class Explanation(Tabular, ReadOnlyDict):
    """A state for each of some variables, and ln P(those states | evidence)."""

    __slots__ = ("log_probability",)

    def __init__(
        self, states: Mapping[str, State] | Iterable[tuple[str, State]], log_probability: float
    ) -> None:
        dict.__init__(self, states)
        self.log_probability = log_probability

    @property
    def probability(self) -> float:
        return math.exp(self.log_probability)

    def __missing__(self, name: str) -> State:
        position = Matcher(self).find(name)
        if position is None:
            raise UnknownKeyError(f"this explanation covers {listing(list(self))}, not {name!r}")
        return list(self.values())[position]

    def __reduce__(self) -> tuple[Any, ...]:
        return Explanation, (dict(self), self.log_probability)

    def __repr__(self) -> str:
        return f"Explanation({dict(self)!r}, log_probability={self.log_probability:.6g})"

    def _sections(self) -> list[Section]:
        from ddcompile.render.text import explanation_sections

        return explanation_sections(self, self.log_probability)
