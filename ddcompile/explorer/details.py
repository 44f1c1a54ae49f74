"""What the side panel says of the selected node.

Each part has a `title` and `items`: lines of text, tables, rows of beliefs, rankings and links to a chain. A part that
the circuit refuses holds the refusal, and the others still show.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ddcompile.errors import Error, EvidenceError, listing
from ddcompile.explorer import rows
from ddcompile.model.dependences import parameters_used
from ddcompile.model.findings import split_tests
from ddcompile.model.network import Network
from ddcompile.render.outline import utility_nodes
from ddcompile.render.sheets import Sheet, Tabular, sections_of
from ddcompile.render.statements import Wording
from ddcompile.render.style import counted, printable
from ddcompile.render.summaries import finding_name, has_states, state_name, summarise

if TYPE_CHECKING:
    from ddcompile.api.circuit import Circuit
    from ddcompile.api.model import Model
    from ddcompile.api.posterior import Posterior
    from ddcompile.api.solution import Solution

Item = dict[str, Any]

MOST_STATES = 1000
MOST_RANKED = 8
MOST_PARAMETERS = 16
MOST_COMPONENTS = 12  # of each parameter
NEGLIGIBLE = 1e-12  # nats or log odds that are only rounding
VISIBLE = 5e-4  # the least change of a probability that three decimals show


class Subject(NamedTuple):
    """What is explored. `model` gives the CPTs, with the parameters at their prior or posterior `means`.

    It is `learnt` if its circuit holds data. `memory` is the budget that the user set, if any.
    """

    compile: Callable[[], Circuit]
    model: Callable[[], Model]
    solve: Callable[[Mapping[str, Any]], Solution]
    means: str = "prior"
    learnt: bool = False
    memory: float | None = None


class Details:
    def __init__(
        self, subject: Subject, network: Network, posterior: Posterior, prior: Posterior | None
    ) -> None:
        self.subject = subject
        self.network = network
        self.posterior = posterior
        self.prior = prior

    def of(self, name: str, group: str) -> list[dict[str, Any]]:
        """The groups are asked for apart, so that slow `reasons` delay neither the `belief` nor the `table`."""
        network = self.network
        groups: dict[str, dict[str, Callable[[str], Iterable[Item]]]]
        if name in network.inputs:
            groups = {"belief": {"Value": self._input}}
        elif name in network.variables:
            groups = {
                "belief": {"Belief": self._belief},
                "reasons": {"Why it moved": self._reasons, "What to observe next": self._informative},
                "table": {"Distribution": self._table, "Parameters": self._parameters_used},
            }
        elif name in network.parameters:
            groups = {"belief": {"Posterior": self._parameter}}
        elif name in utility_nodes(network):
            groups = {"belief": {"Utility": self._utility}, "reasons": {"Best policies": self._policies}}
        else:
            raise EvidenceError(f"the explorer has no node {name!r:.80}")
        if name in network.decisions:
            groups["reasons"] = {"Best policies": self._policies}
        parts = groups.get(group, {})
        found = ({"title": title, "items": _attempt(part, name)} for title, part in parts.items())
        return [part for part in found if part["items"]]

    def _utility(self, name: str) -> Iterator[Item]:
        yield _line(Wording(self.network).utility(utility_nodes(self.network)[name]))

    def _policies(self, name: str) -> Iterator[Item]:
        return _items(self.subject.solve(self.posterior.evidence))

    def _input(self, name: str) -> Iterator[Item]:
        if name in self.network.decisions:
            yield _line("A decision. Choose an option to see what follows.")
        else:
            yield _line("An input has no distribution. What depends on it waits for its value.")
        if (variable := self.network.variables[name]).states:
            yield {"rows": rows.state_rows(variable, None, None, MOST_STATES)}

    def _prior_marginal(self, name: str) -> Any:
        with contextlib.suppress(Error):
            return self.prior and self.prior.marginal(name)
        return None

    def _belief(self, name: str) -> Iterator[Item]:
        variable = self.network.variables[name]
        if variable.measured and name in self.posterior.evidence:
            yield _line(f"Observed: {state_name(self.posterior.evidence[name])}")
            return
        belief = self.posterior.marginal(name)
        prior = self._prior_marginal(name)
        if variable.measured or (rows.is_typed(variable) and variable.numbers is not None):
            yield {"rows": [rows.number_row("mean", belief, prior)]}
        if not variable.measured:
            yield {"rows": rows.state_rows(variable, belief, prior, MOST_STATES)}

    def _can_move(self, name: str) -> bool:
        """Whether it has a belief that further findings could move."""
        evidence = self.posterior.evidence
        return name in self.posterior.answers.network.variables and (
            name not in evidence or isinstance(evidence[name], Mapping)
        )

    def _reasons(self, name: str) -> Iterator[Item]:
        if not self._can_move(name):
            return
        evidence = self.posterior.evidence
        if evidence.keys() <= set(self.network.inputs):
            yield _line("Nothing is observed yet.")
            return
        event, words = self._event(name)
        weights = self.posterior.explain(event)
        moving = {finding: weight for finding, weight in weights.items() if abs(weight) > NEGLIGIBLE}
        if not moving:
            yield _line(f"Withdrawing any one finding would leave {words} as likely as it is.")
            return
        yield _line(f"What each finding adds to the log odds of {words}:")
        yield from _ranking(moving, lambda finding: finding_name(finding, evidence[finding]), "+.3g")

    def _event(self, name: str) -> tuple[Any, str]:
        """The state that gained most, or for a number that it lies above its prior mean."""
        variable = self.network.variables[name]
        belief = self.posterior.marginal(name)
        prior = self._prior_marginal(name)
        if variable.measured:
            bound = f"> {summarise(belief if prior is None else prior).mean_text()}"
            (test,) = split_tests(self.network, {name: bound})[1]
            return test, f"{name} {bound}"
        gains = belief.probabilities - (0 if prior is None else prior.probabilities)
        state = variable.states[(gains if gains.max() > NEGLIGIBLE else belief.probabilities).argmax()]
        return {name: state}, finding_name(name, state)

    def _informative(self, name: str) -> Iterator[Item]:
        variables = self.network.variables
        hybrid = not self.network.gaussian and any(each.measured for each in variables.values())
        if not self._can_move(name) or (hybrid and variables[name].measured):
            return
        kind = "discrete variable" if hybrid else "variable"
        scores = self.posterior.most_informative(name)
        telling = {other: score for other, score in scores.items() if score > NEGLIGIBLE}
        settled = {name, *scores, *self.posterior.evidence, *self.network.inputs}
        unscored = [
            other
            for other, each in variables.items()
            if other not in settled and not (hybrid and each.measured)
        ]
        if telling:
            yield _line(f"Each {kind}'s mutual information with {name}, in nats:")
            yield from _ranking(telling, str, ".3g")
        else:
            yield _line(f"No other {kind}{' with a belief' * bool(unscored)} would tell anything about it.")
        if unscored:  # They wait for an input or a decision, or the circuit is for other targets.
            yield _line(f"Not ranked, since they have no belief here: {listing(unscored)}.")

    def _table(self, name: str) -> Iterator[Item]:
        yield from _items(self.subject.model().cpt(name), f"{name}=")
        if parameters_used(self.network, self.network.conditionals[name]):
            yield _line(f"Any numbers are at the parameters' {self.subject.means} means.")

    def _parameters_used(self, name: str) -> Iterator[Item]:
        if name not in self.network.conditionals:
            return
        used = parameters_used(self.network, self.network.conditionals[name])
        yield from self._parameters(list(itertools.islice(used, MOST_PARAMETERS)))
        yield from _rest(len(used) - MOST_PARAMETERS, "more parameter")

    def _parameter(self, name: str) -> Iterator[Item]:
        return self._parameters([name])

    def _parameters(self, names: list[str]) -> Iterator[Item]:
        """Their components' intervals, from one question."""
        parameters = [self.network.parameters[name] for name in names]
        wanted = [name for each in parameters for name in each.named_components[:MOST_COMPONENTS]]
        if not wanted:
            return
        beliefs = self.posterior.parameters(wanted)
        priors = estimates(self.prior, wanted)
        wording = Wording(self.network)
        for parameter in parameters:
            named = parameter.named_components
            yield {
                "parameter": parameter.name,
                "line": printable(f"{parameter.name} ~ {wording.prior(parameter)}"),
                "chain": parameter.simplex,
            }
            for each in named[:MOST_COMPONENTS]:
                # A row's heading already has the parents' states.
                label = (
                    each.partition(" | ")[0].removeprefix("P(").removesuffix(")")
                    if parameter.inline
                    else each
                )
                yield {"rows": rows.component_rows(label, beliefs[each], priors.get(each), MOST_STATES)}
            yield from _rest(len(named) - MOST_COMPONENTS, "more component")


def estimates(posterior: Posterior | None, components: list[str]) -> Mapping[str, Any]:
    """The components' distributions, or none if the circuit refuses. A parameter's details give the reason."""
    with contextlib.suppress(Error):
        return posterior.parameters(components) if posterior and components else {}
    return {}


def moved_most(
    findings: Mapping[str, Any], beliefs: Mapping[str, Any], priors: Mapping[str, Any]
) -> list[Item]:
    """The unobserved discrete variables whose beliefs are farthest from their priors, in total variation."""
    distances = {
        name: float(abs(belief.probabilities - priors[name].probabilities).sum()) / 2
        for name, belief in beliefs.items()
        if name in priors and name not in findings and has_states(belief)
    }
    moved = [name for name, distance in distances.items() if distance >= VISIBLE]
    ranked = {name: distances[name] for name in sorted(moved, key=distances.__getitem__, reverse=True)}
    return (
        [_line("Total variation distance from the prior:"), *_ranking(ranked, str, ".3f")] if ranked else []
    )


def _items(result: Tabular, prefix: str = "") -> Iterator[Item]:
    """What a result would print. The panel is narrow, so the headings of numbers lose their common `prefix`."""
    for section in sections_of(result):
        if isinstance(section, Sheet):
            header = list(section.header)
            for column in section.numeric:
                header[column] = header[column].removeprefix(prefix)
            cells = [[printable(str(cell)) for cell in row] for row in (header, *section.rows)]
            yield {"table": cells, "numeric": section.numeric}
        else:
            yield _line(section)


def _attempt(part: Callable[[str], Iterable[Item]], name: str) -> list[Item]:
    try:
        return list(part(name))
    except Error as error:
        return [_line(line) for line in str(error).splitlines()]


def _line(text: str) -> Item:
    return {"line": printable(text)}


def _rest(count: int, noun: str) -> list[Item]:
    return [_line(f"and {counted(count, noun)}")] if count > 0 else []


def _ranking(scores: Mapping[str, float], label: Callable[[str], str], form: str) -> Iterator[Item]:
    """The first few, each with its signed `share` of the largest that is finite."""
    shown = dict(itertools.islice(scores.items(), MOST_RANKED))
    largest = max((abs(score) for score in shown.values() if math.isfinite(score)), default=1.0)
    yield {
        "ranking": [
            {
                "name": name,
                "label": printable(label(name), 200),
                "text": format(score, form),
                "share": max(-1.0, min(score / largest, 1.0)),
            }
            for name, score in shown.items()
        ]
    }
    yield from _rest(len(scores) - len(shown), "weaker one")
