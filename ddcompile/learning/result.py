"""What every method hands back. Arrays over components follow `space.ParameterSpace`."""

from __future__ import annotations

import abc
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ddcompile.data.space import ALWAYS_AFFORDED, ParameterSpace
from ddcompile.errors import EvidenceError, TooLargeError
from ddcompile.inference.compiled import Compiled
from ddcompile.inference.estimates import Estimate
from ddcompile.model.cases import Cases, ColumnUsage
from ddcompile.model.expressions import Expression
from ddcompile.model.network import Network

CHAINS = 4  # among which independent draws are dealt out, since other tools compare chains
CHAIN_LENGTH = 1000  # draws, as Stan keeps by default
BYTES_PER_DRAWN = 48  # one component of one draw, with its temporaries


class Effort(NamedTuple):
    """The most steps, the fewest effective draws, and the chains that the user asked for."""

    iterations: int | None = None
    draws: int | None = None
    chains: int | None = None


@dataclass(frozen=True)
class Settings:
    """The arguments of `learn` that a fit keeps, to be learnt again. `selection` is the test of `selected`."""

    method: str = "auto"
    effort: Effort = Effort()  # noqa: RUF009  It is immutable.
    selection: Expression | None = None
    order_by: str | None = None
    memory: float | None = None
    seed: int | None = None
    counts: str | None = None


class Result(abc.ABC):
    """`notes` are what a reader of the numbers must know, and `diagnostics` are the method's own figures."""

    method: str
    exact = False
    converged = True
    log_evidence: float | None = None
    stored: int | None = None  # the draws that `draws` chooses among, unless it makes new ones
    divergent: np.ndarray | None = None  # by (chain, draw) of `chains`: whether its trajectory diverged

    def __init__(self, space: ParameterSpace) -> None:
        self.space = space
        self.notes: list[str] = []
        self.diagnostics: dict[str, object] = {}

    @abc.abstractmethod
    def means(self) -> np.ndarray:
        """Each component's posterior mean, or for EM its mean given the expected counts."""

    @abc.abstractmethod
    def estimates(self) -> Iterator[Estimate]:
        """The posterior of each named component, in declared order."""

    def by_name(self) -> Mapping[str, Estimate]:
        """The `estimates`, each marked as exact or not. A result may make them only when they are read."""
        found = {estimate.name: estimate for estimate in self.estimates()}
        for estimate in found.values():
            estimate.exact = self.exact
        return found

    @abc.abstractmethod
    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Joint draws, with axes (draw, component)."""

    def chains(self, random: np.random.Generator) -> np.ndarray:
        """A sampler's own chains, or else independent draws. Axes: chain, draw, component."""
        count, space = CHAINS * CHAIN_LENGTH, self.space
        if (needed := BYTES_PER_DRAWN * count * space.size) > max(space.memory, ALWAYS_AFFORDED):
            raise TooLargeError(
                f"{count:,} draws of {space.size:,} components are too many to hold",
                needed,
                space.memory,
                advice="Read the summaries in fit.parameters(), or learn with a larger memory=...",
            )
        return self.draws(count, random).reshape(CHAINS, CHAIN_LENGTH, -1)

    def log_chains(self, random: np.random.Generator) -> np.ndarray:
        """ln of the `chains`, where all components are probabilities. A sampler's values may be below any float."""
        return np.log(self.chains(random).clip(np.finfo(float).tiny))

    def relabel(self, origins: np.ndarray) -> None:
        """Give each component the posterior of the one at its origin, if the result has one labelling."""
        raise NotImplementedError

    def circuit(self, network: Network, parameters: Collection[str]) -> Compiled | None:
        """A circuit for the network in which at least these parameters have this very posterior, if there is one."""
        return None

    def labelled(self) -> Iterator[tuple[int, str]]:
        """The position and name of each component that has one."""
        labels = (label for p in self.space.network.parameters.values() for label in p.components)
        return ((position, label) for position, label in enumerate(labels) if label is not None)

    def named(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Draws by their components' names, with a discrete parameter's states in place of their values."""
        network = self.space.declared
        columns = values.T.copy()
        drawn = {label: columns[position] for position, label in self.labelled()}
        for name, parameter in () if network.dirichlet_only else network.parameters.items():
            if parameter.domain:
                states = parameter.domain.states
                mixed = len({isinstance(state, str) for state in states}) > 1
                drawn[name] = np.array(states, object if mixed else None)[parameter.states_at(drawn[name])]
        return drawn


class Learnt(NamedTuple):
    """All that follows a fit starts from this. Rows that stayed on a cluster are no `cases`.

    `seed` starts every random step that the user gives no seed for, so a fit's answers repeat. `size` is the
    number of cases.
    """

    result: Result
    cases: Cases | None
    seed: int
    device: str
    settings: Settings
    size: float
    usage: ColumnUsage

    def kept_cases(self, purpose: str) -> Cases:
        if self.cases is None:
            raise EvidenceError(
                f"{purpose} needs the rows, which stayed on the cluster; learn from a local table"
            )
        return self.cases
