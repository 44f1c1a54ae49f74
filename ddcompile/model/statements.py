"""The statements of a model, after `let`, `for`, wildcards and names are resolved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from ddcompile.errors import Location
from ddcompile.model.expressions import Expression, Number, variables_of
from ddcompile.model.readonly import frozen, read_only
from ddcompile.model.variables import State, Variable

MAX_TABLE_ENTRIES = 2**26
MAX_NAMED_ENTRIES = 5_000_000  # uncertain entries that are held one by one, at some hundred bytes each
MAX_RESOLUTION = 10_000_000


@dataclass(frozen=True, slots=True)
class Parameter:
    """An unknown that all cases share. `components` are the names that results use.

    | kind | `pseudo_counts` | `prior` | `components` |
    |---|---|---|---|
    | a Dirichlet | one for each component | None | p[1], p[2], ...; a beta has ("p", None) |
    | one whose pseudo-counts use parameters | none | `Named("dirichlet", ...)` | the same |
    | a real number | none | `Named`, with any continuous distribution but the beta | (name,) |
    | one of the states of `domain` | none | `FormulaRow`, with an entry for each state | (name,) |

    A discrete parameter's value in an expression is its state's number or, if they are names, its position.
    A parameter written in a row is `inline`, and is named like "P(Wet | Rain=no)". `resolution` asks for the paper's
    grid; None means the continuous distribution.
    """

    name: str
    pseudo_counts: tuple[float, ...]
    components: tuple[str | None, ...]
    resolution: int | None = None
    inline: bool = False
    where: Location | None = field(default=None, compare=False)
    prior: FormulaRow | Named | None = None
    domain: Variable | None = None

    @property
    def named_components(self) -> tuple[str, ...]:
        """Without a beta's second, which has no name."""
        return tuple(filter(None, self.components))

    @property
    def simplex(self) -> bool:
        """Whether its components are probabilities that add to one."""
        return self.prior is None or (
            isinstance(self.prior, Named) and self.prior.distribution == "dirichlet"
        )

    @property
    def continuous(self) -> bool:
        return self.resolution is None and self.domain is None

    @property
    def values(self) -> np.ndarray:
        """Of a discrete parameter's states."""
        assert self.domain is not None
        numbers = self.domain.numbers
        return np.arange(self.domain.size, dtype=float) if numbers is None else numbers

    def states_at(self, values: np.ndarray) -> np.ndarray:
        """The positions of a discrete parameter's states that have these values."""
        order = self.values.argsort()
        ascending = self.values[order]
        return order[(ascending[1:] / 2 + ascending[:-1] / 2).searchsorted(values)]


@dataclass(frozen=True, slots=True)
class Draw:
    """A row that is the bare components of one parameter: state i has component `order[i]`.

    `order` is a permutation. With `p ~ beta(a, b)`, the row `[1 - p, p]` is `Draw("p", (1, 0))`.
    """

    parameter: str
    order: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class FormulaRow:
    """A row with one expression per state, over components and the values of measured parents."""

    entries: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Named:
    """A row such as `binomial(10, p)`, whose arguments are expressions as a `FormulaRow` has them.

    Once a measured child's value is known, it is `at`.
    """

    distribution: str
    arguments: tuple[Expression, ...]
    at: float | None = None


Row = Draw | FormulaRow | Named


@dataclass(frozen=True, slots=True, eq=False)
class Table:
    """A conditional distribution. `numbers` has axes (*parents, child), and is never written to.

    `uncertain` holds the rows that depend on parameters or measurements, by the C-order position of their parent
    configuration; they are NaN in `numbers`. Every other row adds to one. A measured variable has an axis of length
    one, and every row of a measured child is `Named`.

    At known measurements, `log_likelihood` has ln of a further factor for each entry: the density of a measured child,
    whose rows then hold ones, or what is left of a probability that is too small for a float.
    """

    child: str
    parents: tuple[str, ...]
    numbers: np.ndarray
    uncertain: Mapping[int, Row] = field(default_factory=dict)
    where: Location | None = None
    log_likelihood: np.ndarray | None = None

    def __post_init__(self) -> None:
        frozen(self.numbers)
        object.__setattr__(self, "uncertain", read_only(self.uncertain))


@dataclass(frozen=True, slots=True)
class NoisyOr:
    """A two-state child of two-state parents. Strengths and leak are expressions over components alone.

    `present` has the position of the state that means "present", for the child and then for each parent.
    """

    child: str
    parents: tuple[str, ...]
    strengths: tuple[Expression, ...]
    leak: Expression
    present: tuple[int, ...]
    where: Location | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Definition:
    """A variable that equals an expression. Its states hold every value that it can take, after `round_off`.

    Components appear only inside comparisons, so that the values are finitely many.
    """

    child: str
    expression: Expression
    where: Location | None = field(default=None, compare=False)

    @cached_property
    def parents(self) -> tuple[str, ...]:
        return variables_of(self.expression)


@dataclass(frozen=True, slots=True)
class LinearGaussian:
    """A real child that is normal around `intercept + coefficients . parents`."""

    child: str
    parents: tuple[str, ...]
    intercept: float
    coefficients: tuple[float, ...]
    std: float
    where: Location | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Input:
    """A variable that each case gives. It has no distribution, and adds nothing to the evidence's probability."""

    child: str
    where: Location | None = field(default=None, compare=False)
    parents: ClassVar[tuple[str, ...]] = ()


@dataclass(frozen=True, slots=True)
class Decision(Input):
    """An input that `solve` chooses. `known` is what is seen before it is made. To any other query it is a root."""

    known: tuple[str, ...] = ()


Conditional = Table | NoisyOr | Definition | LinearGaussian | Input


@dataclass(frozen=True, slots=True, eq=False)
class Factor:
    """Finite, non-negative weights with one axis per variable of the scope, which may be empty."""

    scope: tuple[str, ...]
    weights: np.ndarray
    where: Location | None = None

    def __post_init__(self) -> None:
        frozen(self.weights)


@dataclass(frozen=True, slots=True)
class Feature:
    """The factor exp(weight * expression), over variables alone."""

    expression: Expression
    weight: float
    where: Location | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Constraint:
    """A test that must hold, over components alone or over variables alone."""

    expression: Expression
    where: Location | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True, eq=False)
class Utility:
    """One term of the total utility: finite `numbers`, with an axis for each variable of the scope, plus a formula.

    The `name` may be empty.
    """

    name: str
    scope: tuple[str, ...]
    numbers: np.ndarray
    formula: Expression = Number(0.0)  # noqa: RUF009
    where: Location | None = None

    def __post_init__(self) -> None:
        frozen(self.numbers)

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.scope, *variables_of(self.formula))))


def entry_name(child: str, state: State | None, parents: Sequence[str], given: Sequence[State]) -> str:
    """A table entry's name, "P(Wet=yes | Rain=no)", or with no state its row's, "P(Wet | Rain=no)"."""
    head = child if state is None else f"{child}={state}"
    condition = ", ".join(f"{parent}={value}" for parent, value in zip(parents, given, strict=True))
    return f"P({head} | {condition})" if condition else f"P({head})"
