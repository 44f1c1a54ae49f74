"""The calls that a back end may answer. Whatever it leaves out is refused by name."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.formats.files import FilePath
from ddcompile.formats.saved import SavedCircuit
from ddcompile.inference.arguments import Seed, as_list, budget
from ddcompile.model.network import Network
from ddcompile.render.sheets import Section

if TYPE_CHECKING:
    from ddcompile.inference.compiled import Compiled
    from ddcompile.inference.conditioned import Conditioned
    from ddcompile.inference.results import Explanation
    from ddcompile.inference.rows import Rows, Scores
    from ddcompile.model.cases import Cases
    from ddcompile.model.expressions import Expression
    from ddcompile.model.variables import Variable
    from ddcompile.render.parts import Focus
    from ddcompile.render.picture import Picture
    from ddcompile.sequences.belief import Belief

Names = Iterable[str] | str
Findings = Mapping[str, Any] | None
Event = Mapping[str, Any] | str

APPROXIMATE = (
    "is approximate, and so would be any KL or projection taken from it; use an exact fit or the whole model"
)
NO_LOOP = "needs a model with an open loop, such as 'for t in 1.. { }'"


class Limited:
    """It refuses the calls that it cannot answer, and says what they need."""

    __slots__ = ()
    limits = ""  # completes "<call> needs ..."

    def refusal(self, call: str) -> EvidenceError:
        return EvidenceError(f"{call} needs {self.limits}")


class Answers(Limited):
    """One back end under one evidence. `Posterior` documents the calls."""

    __slots__ = ()
    exact = True
    converged = True

    @property
    def network(self) -> Network:
        raise NotImplementedError

    def variable(self, name: str) -> Variable:
        """The one behind a key of `marginals`."""
        return self.network.variables[name]

    def named(self, names: Names) -> list[str]:
        """The declared names of the variables that a user named."""
        return [self.network.variable(name).name for name in as_list(names)]

    def findings(self) -> dict[str, Any]:
        raise NotImplementedError

    def log_scale(self) -> float:
        """ln of the factor by which the likelihoods in `findings` were divided."""
        return 0.0

    def log_weight(self) -> float:
        raise NotImplementedError

    def log_evidence(self) -> float:
        raise NotImplementedError

    def marginals(self) -> dict[str, Any]:
        raise NotImplementedError

    def marginal(self, name: str) -> Any:
        raise NotImplementedError

    def distribution(self) -> Any:
        """The joint distribution, as KL and projections take it."""
        raise NotImplementedError

    def remarks(self) -> list[str]:
        """What a reader of its numbers must know."""
        return []

    def parameters(self, components: Iterable[str] | None) -> dict[str, Any]:
        if self.network.parameters:
            raise self.refusal("parameters")
        return {}

    def series(self, name: str) -> np.ndarray:
        raise EvidenceError(f"series {NO_LOOP}")

    def joint(self, names: Names | None) -> Any:
        raise self.refusal("joint")

    def map(self, names: Names | None) -> Explanation:
        raise self.refusal("map")

    def top(self, count: int, names: Names | None) -> list[Explanation]:
        raise self.refusal("top")

    def probability(self, event: Event) -> float:
        raise self.refusal("probability")

    def expectation(self, text: str) -> float:
        raise self.refusal("expectation")

    def sample(self, count: int, seed: Seed) -> dict[str, np.ndarray]:
        raise self.refusal("sample")

    def about(self, event: Event, call: str) -> tuple[Conditioned, Expression]:
        """For a call that needs them: a discrete circuit under this evidence, and the event as a test there."""
        raise self.refusal(call)

    def entropy(self, names: Names | None) -> float:
        raise self.refusal("entropy")

    def mutual_information(self, first: Names, second: Names) -> float:
        raise self.refusal("mutual_information")

    def most_informative(self, target: Names, candidates: Names | None) -> dict[str, float]:
        raise self.refusal("most_informative")


class Backend(Limited):
    """A model with the arguments of `compile`, which are its `source`. It is immutable but for its caches."""

    source: SavedCircuit

    @property
    def network(self) -> Network:
        """All that was declared."""
        return self.source.network

    @property
    def flat(self) -> Network:
        """The variables as a table's columns name them, which for an open loop is without their step."""
        return self.network

    @property
    def memory(self) -> float:
        return budget(self.source.memory)

    @property
    def variables(self) -> tuple[str, ...]:
        """Those that it answers about unless others are named. An input has no answer."""
        names, inputs = self.network.names, set(self.network.inputs)
        return tuple(name for name in names if name not in inputs) if inputs else names

    def given(self, findings: Findings) -> Answers:
        raise NotImplementedError

    def given_keeping(self, findings: Findings, names: Iterable[str]) -> Answers:
        """As `given`, in a network from which these variables are not pruned."""
        return self.given(findings)

    def sections(self) -> list[Section]:
        """What is printed for it."""
        raise NotImplementedError

    def log_partition(self) -> float:
        raise NotImplementedError

    def held(self) -> float:
        """About the most bytes that it keeps between questions."""
        return math.inf

    def multiply_adds(self) -> int:
        raise self.refusal("multiply_adds")

    def compiled(self, call: str) -> Compiled:
        """The discrete circuit, for a call that needs one."""
        raise self.refusal(call)

    def check_batches(self) -> None:
        """A back end that has no batches says so before any table is read."""

    def keyed(self, table: Any) -> Any:
        """A table, with whatever it knows of the columns of cases and steps."""
        return table

    def score(self, rows: Rows, targets: Sequence[str], device: str) -> Scores:
        raise self.refusal("batch")

    def map_rows(self, rows: Rows, targets: Sequence[str], device: str) -> np.ndarray:
        """Discrete targets' most probable joint states, with axes (target, row), and -1 where there is none."""
        raise self.refusal("batch")

    def scores_can_wait(self, cases: Cases, targets: Sequence[str], device: str) -> bool:
        """Whether a long table has no fault that only `score_steps` would find."""
        return False

    def score_steps(self, cases: Cases, targets: Sequence[str], device: str) -> Scores:
        """As `score`, for every step of a long table's cases."""
        raise self.refusal("batch")

    def map_steps(self, cases: Cases, targets: Sequence[str], device: str) -> np.ndarray:
        """As `map_rows`, jointly over all the steps of each case."""
        raise self.refusal("batch")

    def filter(self) -> Belief:
        raise self.refusal("filter") if self.network.loop else EvidenceError(f"filter {NO_LOOP}")

    def saved(self) -> SavedCircuit:
        """What a .ddc file holds of it."""
        return self.source

    def export_ace(self, path: FilePath) -> None:
        from ddcompile.inference.unfolded import export_ace

        export_ace(self.compiled(f"writing {path}"), path)

    def draw(self, answers: Answers | None, focus: Focus, caption: list[str]) -> Picture | None:
        """Its sums and products, or None if it has none to show but the network itself."""
        raise self.refusal("render")

    @property
    def drawn_unasked(self) -> bool:
        """Whether a notebook shows its picture."""
        return False
