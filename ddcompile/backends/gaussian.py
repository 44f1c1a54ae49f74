"""A linear Gaussian network, which answers the usual calls in closed form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.backends.base import Answers, Backend, Event, Findings, Names
from ddcompile.compiler.cache import Cache
from ddcompile.errors import DataError, EvidenceError, byte_size, listing
from ddcompile.families import Gaussian, MultivariateGaussian, Point
from ddcompile.formats.saved import SavedCircuit
from ddcompile.gaussian import expectation, information
from ddcompile.gaussian.conditioning import Conditioning
from ddcompile.gaussian.expectation import Form
from ddcompile.gaussian.system import System
from ddcompile.inference.arguments import Seed, as_list, generator, whole_count
from ddcompile.inference.results import Explanation
from ddcompile.inference.rows import Rows, Scores
from ddcompile.language import parse_expression
from ddcompile.model.expressions import Expression
from ddcompile.model.network import Network
from ddcompile.model.variables import is_null, spelling
from ddcompile.render.sheets import Section

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ddcompile.render.parts import Focus
    from ddcompile.render.picture import Picture

DISCRETE = "discrete variables, and this model's are real"


def _positions(network: Network, names: Names) -> list[int]:
    return list(dict.fromkeys(map(network.position, as_list(names))))


class RealMarginal(Gaussian):
    """A real variable's distribution, which can also plot itself. It equals the plain `Gaussian`."""

    name = ""

    def plot(self, axes: Axes | None = None, *, prior: Gaussian | None = None) -> Axes:
        """Draw the density with Matplotlib, and beside it a `prior`."""
        from ddcompile.render.plots import plot_distribution

        return plot_distribution(self.name, self, prior, axes)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"name": self.name}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gaussian) and (self.mean, self.std) == (other.mean, other.std)

    def __hash__(self) -> int:
        return hash(Gaussian(self.mean, self.std) if self.std else Point(self.mean))


class RealPoint(RealMarginal, Point):
    """That of a variable that is observed, or that the evidence determines."""


class GaussianBackend(Backend):
    limits = DISCRETE

    def __init__(self, source: SavedCircuit, cache: Cache) -> None:
        self.source = source
        self.system = System.of(source.network, cache.memory)
        self._always_observed = sorted(_positions(source.network, source.observed))
        # The latest factorisation serves again while the same variables are observed.
        self._latest = Conditioning(self.system, self._always_observed)

    def given(self, findings: Findings) -> GaussianAnswers:
        values = self._findings({} if findings is None else findings)
        observed, conditioning = sorted(values), self._latest
        if conditioning.observed.tolist() != observed:
            self._latest = conditioning = Conditioning(self.system, observed)
        return GaussianAnswers(self.network, conditioning, np.array([values[i] for i in observed]))

    def log_partition(self) -> float:
        return 0.0

    def score(self, rows: Rows, targets: Sequence[str], device: str) -> Scores:
        from ddcompile.inference.real_rows import score_reals

        def answer(findings: Findings) -> np.ndarray:
            answers = self.given(findings)
            marginals = map(answers.marginal, targets)
            return np.array(
                [answers.log_evidence(), *(x for each in marginals for x in (each.mean, each.std))]
            )

        for name in self.source.observed:
            if (column := rows.column(name)).min() < 0:
                message = "this circuit was compiled with observed=[...], so it needs a value here"
                raise DataError(message, int(rows.numbered[column.argmin()]), name)
        return score_reals(self.network, rows, targets, self.memory, answer, device)

    def draw(self, answers: Answers | None, focus: Focus, caption: list[str]) -> Picture | None:
        return None

    def _findings(self, evidence: Mapping[str, Any]) -> dict[int, float]:
        if not hasattr(evidence, "items"):
            raise EvidenceError(f"evidence maps variables to numbers, and cannot be {evidence!r:.80}")
        names, findings = self.network.names, dict[int, float]()
        for name, value in evidence.items():
            position = self.network.position(name)
            if is_null(value):
                continue
            if isinstance(number := spelling(value), str) or abs(number) > 1e308:
                raise EvidenceError(f"{names[position]} takes a finite number, not {value!r:.80}")
            if findings.setdefault(position, float(number)) != float(number):
                raise EvidenceError(f"the evidence gives {names[position]} two values")
        if missing := [names[i] for i in self._always_observed if i not in findings]:
            raise EvidenceError(
                f"this circuit was compiled for evidence on {listing(missing)}, which is missing"
            )
        return findings

    def sections(self) -> list[Section]:
        system = self.system
        lines: list[Section] = [
            f"Circuit for {self.network.name}: {len(system):,} real variables",
            f"  size         {system.weights.nnz:,} edges, solved in closed form",
            f"  memory       {byte_size(system.memory)} allowed",
        ]
        if self._always_observed:
            lines.append(f"  observed     {listing(self.source.observed)}")
        return lines


class GaussianAnswers(Answers):
    """`log_evidence` is a log density. Entropies and densities leave out the variables that are constant, such as the
    observed ones, and those of the whole network also leave out definitions.
    """

    limits = DISCRETE

    def __init__(self, network: Network, conditioning: Conditioning, values: np.ndarray) -> None:
        self._network = network
        self._conditioning = conditioning
        self.system, self._log_density = conditioning.given(values)

    @property
    def network(self) -> Network:
        return self._network

    def log_evidence(self) -> float:
        return self._log_density

    log_weight = log_evidence

    def distribution(self) -> GaussianAnswers:
        return self

    def as_mixture(self) -> Answers:
        """The same posterior as a mixture of one component, for what only mixtures answer."""
        from ddcompile.backends.discrete import DiscreteBackend
        from ddcompile.backends.hybrid import HybridBackend

        network, memory = self.network, self.system.memory
        tables = {name: normal.table() for name, normal in network.normals.items()}
        source = SavedCircuit(replace(network, conditionals=tables), memory=memory)
        return HybridBackend(source, Cache(memory), DiscreteBackend).given(self.findings())

    def findings(self) -> dict[str, float]:
        return {self.system.names[i]: self.system.intercepts.item(i) for i in self._conditioning.observed}

    def marginals(self) -> dict[str, Gaussian]:
        """Every variable's distribution. An observed one has std 0."""
        return {name: self._marginal(i) for i, name in enumerate(self.system.names)}

    def marginal(self, name: str) -> Gaussian:
        return self._marginal(self.network.position(name))

    def joint(self, names: Names | None) -> MultivariateGaussian:
        """The distribution of the named variables in that order, or of all."""
        if not (chosen := self._chosen(names)):
            raise EvidenceError("a joint distribution needs at least one variable")
        return information.joint(self.system, chosen)

    def map(self, names: Names | None) -> Explanation:
        """The most probable values, which are the means, and the log density there."""
        states: dict[str, Any] = {self.system.names[i]: self.system.mean.item(i) for i in self._chosen(names)}
        return Explanation(states, information.log_peak(self.system, self._varying(names)))

    def probability(self, event: Event) -> float:
        """The probability of a test on one linear combination, such as "0 < X - Y < 2"."""
        return float(expectation.probability(self._moments, self._parsed(event)))

    def expectation(self, text: str) -> float:
        """The mean of a linear or quadratic expression."""
        return float(expectation.expectation(self._moments, self._parsed(text)))

    def sample(self, count: int, seed: Seed) -> dict[str, np.ndarray]:
        """Exact and independent draws of every variable."""
        count = whole_count(count, "samples")
        return dict(zip(self.system.names, self.system.sample(count, generator(seed)), strict=True))

    def entropy(self, names: Names | None) -> float:
        """The joint differential entropy in nats of the named variables, or of all."""
        return information.entropy(self.system, self._varying(names))

    def mutual_information(self, first: Names, second: Names) -> float:
        """In nats, between two variables or two lists of them."""
        return information.mutual_information(self.system, self._chosen(first), self._chosen(second))

    def most_informative(self, target: Names, candidates: Names | None) -> dict[str, float]:
        """Each unobserved variable's mutual information with the target, best first: what to observe next."""
        targets = self._chosen(target)
        gains = information.information_about(self.system, self._conditioning.stds, targets).tolist()
        skipped = {*targets, *self._conditioning.observed.tolist()}
        ranked = sorted((i for i in self._chosen(candidates) if i not in skipped), key=lambda i: -gains[i])
        return {self.system.names[i]: gains[i] for i in ranked}

    def _moments(self, forms: Sequence[Form]) -> tuple[np.ndarray, np.ndarray]:
        return expectation.system_moments(self.system, forms)

    def _marginal(self, position: int) -> Gaussian:
        mean, std = self.system.mean.item(position), self._conditioning.stds.item(position)
        marginal = RealMarginal(mean, std) if std else RealPoint(mean)
        marginal.name = self.system.names[position]
        return marginal

    def _chosen(self, names: Names | None) -> list[int]:
        return list(range(len(self.system))) if names is None else _positions(self.network, names)

    def _varying(self, names: Names | None) -> list[int]:
        noisy = self._conditioning.prior.stds
        chosen = np.flatnonzero(noisy).tolist() if names is None else self._chosen(names)
        return [i for i in chosen if self.system.stds[i] or self._conditioning.stds[i]]

    def _parsed(self, text: Event) -> Expression:
        if not isinstance(text, str):
            raise EvidenceError(f'real variables are asked about with text such as "X > 1", not {text!r:.80}')
        return parse_expression(text, self.network)
