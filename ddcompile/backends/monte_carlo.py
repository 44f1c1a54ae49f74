"""The circuit of a network whose parameters are known through Monte Carlo draws.

The draw is one more variable, with a uniform prior. So its posterior is the importance weights, and each answer
is a self-normalised importance sampling estimate.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ddcompile.backends.base import APPROXIMATE, Findings, Names
from ddcompile.backends.discrete import DiscreteAnswers, DiscreteBackend
from ddcompile.errors import EvidenceError, ImpossibleEvidenceError, ModelError
from ddcompile.inference.averages import ENOUGH_DRAWS, enough
from ddcompile.inference.estimates import weighted_estimate
from ddcompile.inference.results import Explanation
from ddcompile.lowering.draws import Draws, support_varies
from ddcompile.lowering.query import Query
from ddcompile.model.evidence import Evidence
from ddcompile.model.network import Network


def convergence_remarks(draws: Draws, converged: bool, advice: str = "") -> list[str]:
    if not draws.converged:
        return ["The fit did NOT converge."]
    if converged:
        return []
    return [f"They did NOT converge: the evidence leaves fewer than {ENOUGH_DRAWS} effective draws.{advice}"]


def no_distribution() -> ModelError:
    return ModelError(f"a posterior from draws {APPROXIMATE}")


def weighted_estimates(
    network: Network, components: Iterable[str] | None, draws: Draws, weights: np.ndarray
) -> dict[str, Any]:
    """The posterior of these components, or of all, from the draws and their importance weights."""
    labels = network.components if components is None else components
    return {label: weighted_estimate(network, label, draws.values, weights) for label in labels}


class MonteCarloBackend(DiscreteBackend):
    def given(self, findings: Findings) -> MonteCarloAnswers:
        compiled = self._compiled
        try:
            return MonteCarloAnswers(compiled, Evidence(compiled.network, findings))
        except ImpossibleEvidenceError as error:
            caveat = ", which may miss the values that allow it" * support_varies(compiled.core)
            message = f"{error} (with the parameters taken {compiled.draws}{caveat})"
            raise ImpossibleEvidenceError(message) from None


class MonteCarloAnswers(DiscreteAnswers):
    exact = False

    @property
    def draws(self) -> Draws:
        assert self.compiled.draws is not None
        return self.compiled.draws

    def draw_weights(self) -> np.ndarray:
        """The posterior of each draw."""
        program = self.program(Query())
        return program.reporting(scopes=((program.lowered.draw,),)).flat_marginals()

    @property
    def converged(self) -> bool:  # type: ignore[override]
        return bool(enough(self.draws, self.draw_weights()))

    def remarks(self) -> list[str]:
        return convergence_remarks(self.draws, self.converged)

    def distribution(self) -> Any:
        raise no_distribution()

    def marginal(self, name: str) -> Any:
        if component := self.network.component_unless_variable(name):
            return self.parameters([component])[component]
        return super().marginal(name)

    def parameters(self, components: Iterable[str] | None) -> dict[str, Any]:
        return weighted_estimates(self.network, components, self.draws, self.draw_weights())

    def map(self, names: Names | None) -> Explanation:  # type: ignore[override]
        return super().map(self._variables(names))

    def top(self, count: int, names: Names | None) -> list[Explanation]:  # type: ignore[override]
        return super().top(count, self._variables(names))

    def _variables(self, names: Names | None) -> list[str] | None:
        if names is None:
            return None
        variables, components = self.network.resolve(names)
        if components:
            raise EvidenceError(
                f"draws have no mode, so {components[0]} has no most probable value here; learn with method='em'"
            )
        return variables
