"""How long Markov chains run, and whether they have converged. A *sweep* is one transition of every chain.

Their effort is limited by a count of their work and never by the clock, so a seed gives the same fit on any machine.
"""

from __future__ import annotations

import abc
import math
from typing import NamedTuple

import numpy as np

from ddcompile.data.estep import EStep
from ddcompile.data.space import ParameterSpace
from ddcompile.errors import TooLargeError, listing
from ddcompile.learning.diagnostics import diagnose, spread_errors
from ddcompile.learning.result import Effort, Result
from ddcompile.progress import Advance
from ddcompile.render.style import counted

DISAGREEING = 1.3  # an R-hat that suggests separate modes


class Precision(NamedTuple):
    """What every component must reach: effective draws, and the relative error of its standard deviation."""

    draws: float
    spread_error: float


R_HAT = 1.01  # with 400 effective draws, the advice of Vehtari and others (2021)
STUCK = 1.5  # an R-hat at which a parameter is named beside the worst
ENOUGH = Precision(400, 0.08)  # A standard deviation is then hardly ever off by a quarter.
IMMATERIAL = 0.05  # a discrete parameter's spread, as a share of its least gap, whose error does not matter
PLENTY = Precision(4000, 0.025)  # sought while the work is below CHEAP

KEPT = 12_000  # draws of all chains: thrice the most effective ones that are sought, as thinning halves them
KEPT_PER_CHAIN = 200  # draws, with fewer of which R-hat is too noisy
BYTES_PER_COMPONENT = 64  # of a kept draw, with the temporaries that summarise it
FIRST_LOOK = 250  # sweeps
GROWTH = 1.3  # in sweeps from look to look, which bounds the waste and the number of looks
SUSPECTS = 16  # components that failed each test worst, and are tried first at the next look
LEAST_LIMIT, MOST_LIMIT = 2000, 100_000  # sweeps, for the most and the least expensive of them
CHEAP, AFFORDABLE = 1e9, 6e10  # nanoseconds of work: a wait that goes unnoticed, and one that is borne


class Trace:
    """Every `stride`-th sweep, with axes (sweep, chain, *shape). The stride doubles whenever the room is full."""

    def __init__(self, space: ParameterSpace, effective: float, chains: int, shape: tuple[int, ...]) -> None:
        self.shape = shape
        needed = max(3 * effective, KEPT_PER_CHAIN * chains)
        draw_bytes = BYTES_PER_COMPONENT * space.size
        if needed * draw_bytes > space.memory:
            advice = "Raise the budget with memory=..., or take a point estimate with method='em'."
            raise TooLargeError(
                "the sampler's draws are too many to keep", needed * draw_bytes, space.memory, (), advice
            )
        self.room = min(max(KEPT, needed), space.memory / draw_bytes)
        self.restart(chains)

    def restart(self, chains: int) -> None:
        self.draws = np.empty((max(int(self.room) // chains // 2, 1) * 2, chains, *self.shape))
        self.sweeps = 0
        self.length = 0
        self.stride = 1

    def extend(self, sweeps: np.ndarray) -> None:
        while len(kept := sweeps[-self.sweeps % self.stride :: self.stride]) > len(self.draws) - self.length:
            self.stride *= 2
            halved = self.draws[: self.length : 2]
            self.length = len(halved)
            self.draws[: self.length] = halved
        self.draws[self.length : self.length + len(kept)] = kept
        self.length += len(kept)
        self.sweeps += len(sweeps)


class Diagnostics:
    """The diagnostics of some components. Chains that have `missed` a heavy mode have no R-hat.

    `draws` has axes (draw, chain, component), and each draw's `means` and `variances` have only those components.
    """

    def __init__(
        self,
        draws: np.ndarray,
        components: np.ndarray,
        means: np.ndarray,
        variances: np.ndarray,
        missed: bool = False,
    ) -> None:
        self.components = components
        self.stored = draws.shape[0] * draws.shape[1]
        self.r_hats, self.sizes = diagnose(draws, components)
        self.errors = spread_errors(means, variances)
        self.r_hat = math.inf if missed else float(self.r_hats.max(initial=1))
        self.size = float(self.sizes.min(initial=self.stored))
        self.spread_error = float(self.errors.max(initial=0))

    def meets(self, standard: Precision) -> bool:
        return (
            self.r_hat <= R_HAT and self.size >= standard.draws and self.spread_error <= standard.spread_error
        )

    def suspects(self) -> np.ndarray:
        worst = [np.argsort(scores)[:SUSPECTS] for scores in (-self.r_hats, self.sizes, -self.errors)]
        return np.unique(self.components[np.concatenate(worst)])


def least_variances(estep: EStep) -> np.ndarray:
    """By component, the variance below which the spread that a few rare draws make is immaterial.

    In a sparse Dirichlet that is one case's worth, or in a long table one step's.
    """
    space = estep.space
    cases = estep.cases
    observations = float(cases.counts @ cases.steps.lengths) if cases.steps else estep.statistics.cases
    floors = np.where(space.pseudo_counts < 1, (observations + 10) ** -2.0, 0)
    for parameter in space.network.parameters.listed.values():
        if parameter.domain is not None and parameter.domain.size > 1:
            gap = np.diff(np.sort(parameter.values)).min()
            floors[space.position(parameter.name)] = (IMMATERIAL * gap) ** 2
    return floors


def plain_diagnostics(
    draws: np.ndarray, components: np.ndarray, orders: np.ndarray, floors: np.ndarray
) -> Diagnostics:
    """Diagnostics from the draws alone. A variance below its floor is immaterial, and an infinite one has no error."""
    finite = orders.min(axis=0)[components] > 2
    return Diagnostics(draws, components, draws[:, :, components] * finite, floors[components])


class Sampler(abc.ABC):
    """Chains with a record of their draws. `plenty` is what they seek while that is cheap."""

    def __init__(self, space: ParameterSpace, effort: Effort, shape: tuple[int, ...]) -> None:
        self.space = space
        self.effort = effort
        self.required = ENOUGH._replace(draws=max(ENOUGH.draws, effort.draws or 0))
        self.record = Trace(space, self.required.draws, effort.chains or 1, shape)
        self.plenty = PLENTY._replace(draws=max(self.required.draws, min(PLENTY.draws, self.record.room / 3)))

    @property
    @abc.abstractmethod
    def extent(self) -> tuple[int, int, float]:
        """The chains, their sweeps since the warm-up, and the nanoseconds of work in a sweep."""

    @abc.abstractmethod
    def run(self, sweeps: int, advance: Advance) -> np.ndarray:
        """Trace so many more sweeps, and align the draws. Gives the components that vary."""

    @abc.abstractmethod
    def look(self, components: np.ndarray) -> Diagnostics: ...

    @abc.abstractmethod
    def adapt(self, look: Diagnostics, limit: int, advance: Advance) -> None:
        """Learn from a look that failed, which may restart the record."""

    def ahead(self, look: Diagnostics | None, sought: Precision) -> int:
        """The sweeps until the next look."""
        return max(math.ceil(self.record.sweeps * (GROWTH - 1)), FIRST_LOOK - self.record.sweeps)

    def until_enough(self, advance: Advance) -> Diagnostics:
        """Sweep until every component passes, or `effort.iterations` times, or until it is hopeless."""
        record = self.record
        required = self.required
        iterations = self.effort.iterations
        suspects = np.zeros(0, int)
        ahead = self.ahead(None, required)
        while True:
            _, sweeps, work = self.extent
            affordable = np.clip(AFFORDABLE / work, LEAST_LIMIT, MOST_LIMIT) * required.draws / ENOUGH.draws
            limit = iterations or max(int(affordable), sweeps + FIRST_LOOK)
            varying = self.run(min(ahead, limit - sweeps), advance)
            _, sweeps, work = self.extent
            sought = self.plenty if sweeps * work < CHEAP else required
            # The components that failed last time are quick to try, and mostly fail again.
            for components in (suspects, varying) if 0 < 2 * len(suspects) < len(varying) else (varying,):
                look = self.look(components)
                reachable = 2 * look.size * limit / record.sweeps
                hopeless = not iterations and record.sweeps >= LEAST_LIMIT and reachable < required.draws
                if not (sweeps >= limit or hopeless or look.meets(sought)):
                    break
            else:
                return look
            suspects = look.suspects()
            self.adapt(look, limit, advance)
            ahead = self.ahead(look, sought)

    def report(self, result: Result, look: Diagnostics, unit: str, faults: tuple[str, ...] = ()) -> None:
        """Give the result its verdict, its diagnostics and its notes. Any `faults` count against it."""
        chains, sweeps, _ = self.extent
        required = self.required
        # A lone start that is possible at all says nothing about what the others failed to find.
        passed = look.meets(required) and chains >= min(self.effort.chains or 2, 2)
        result.converged = passed and not faults
        result.diagnostics = {
            "chains": chains,
            "iterations": sweeps,
            "stored_draws": result.stored,
            "r_hat": look.r_hat,
            "effective_draws": look.size,
            "spread_error": look.spread_error,
        }
        result.notes.insert(
            0,
            f"{counted(chains, 'chain')} of {sweeps:,} {unit}: R-hat at most {look.r_hat:.3f}, "
            f"at least {look.size:,.0f} effective draws of the {result.stored:,} stored.",
        )
        result.notes += faults
        if passed:
            return
        result.notes.append(
            f"Convergence needs R-hat at most {R_HAT}, {required.draws:,} effective draws, and standard deviations "
            f"good to {required.spread_error:.0%}, from separate starts."
        )
        if len(look.components):
            worst = look.components[(look.r_hats if look.r_hat > R_HAT else look.errors).argmax()]
            owners = self.space.owners[[worst, *look.components[~(look.r_hats < STUCK)]]]
            name, *others = (self.space.names[owner] for owner in dict.fromkeys(owners.tolist()))
            also = f" The chains also disagree on {listing(others, 3)}." if others else ""
            result.notes.append(
                f"{name} is the worst.{also} Allow more {unit} with "
                f"iterations={10 * max(sweeps, LEAST_LIMIT)} (--iterations), or rule out the rival explanations "
                "with priors or a constraint."
            )
