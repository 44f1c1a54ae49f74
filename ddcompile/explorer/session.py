"""One circuit's answers to the front end, as JSON values. It knows nothing of how they travel.

Each request holds all its findings, so no reply depends on the requests before it. A finding is a pair of a name and
one of three values: a state's position, text that the user typed, or None for a test or a likelihood that the
session has seen.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ddcompile.errors import Error, EvidenceError, ImpossibleEvidenceError, listing
from ddcompile.explorer import rows
from ddcompile.explorer.details import Details, estimates
from ddcompile.explorer.layout import Node, card_components, laid_out, nodes_of
from ddcompile.render.outline import declared, outline_of
from ddcompile.render.parts import Focus
from ddcompile.render.picture import Picture
from ddcompile.render.style import printable
from ddcompile.render.summaries import finding_name, state_name

if TYPE_CHECKING:
    from ddcompile.api.circuit import Circuit
    from ddcompile.api.model import Model
    from ddcompile.api.posterior import Posterior

Reply = dict[str, Any]

KEPT_PRIORS = 4  # one for each setting of the inputs


class Session:
    """`evidence` holds the last findings that were answered, with which a new view opens.

    `tables` gives the model whose CPTs are shown, and `means` says where its parameters stand: prior or posterior.
    """

    def __init__(
        self,
        circuit: Circuit,
        evidence: Mapping[str, Any] | str | None,
        focus: Focus,
        tables: Callable[[], Model],
        means: str,
    ) -> None:
        self.circuit = circuit
        self.network = network = circuit.backend.network
        self.evidence = circuit.given(evidence).evidence
        self._seen: dict[str, Any] = {}
        self._tables = functools.cache(tables)
        self._means = means
        self._prior_at = functools.lru_cache(KEPT_PRIORS)(self._prior_under)
        focus = focus._replace(names=tuple(declared(network, name) for name in focus.names))
        whole = outline_of(network, focus.names, False)
        outline = whole.part(focus, [name for name in self.evidence if name in network.variables])
        self._nodes = nodes_of(network, outline)
        self._components = {
            node.name: card_components(network.parameters[node.name])
            for node in self._nodes
            if node.kind == "parameter"
        }
        self._layout = laid_out(self._nodes, outline) | {"name": printable(network.name)}
        if len(outline.names) < len(whole.names):
            self._layout["remark"] = (
                f"{len(outline.names):,} of {len(whole.names):,} nodes are drawn; around and depth choose which."
            )
        # What cannot be answered at all is refused here, and not on a blank page.
        self._beliefs(self.evidence)

    def answer(self, request: Any) -> Reply:
        """The reply, or its `error`. For impossible evidence, `conflict` names the findings to blame."""
        try:
            match request:
                case {"ask": "open"}:
                    return {"layout": self._layout, "beliefs": self._beliefs(self.evidence)}
                case {"ask": "beliefs", "findings": list(findings)}:
                    return self._beliefs(self._read(findings))
                case {"ask": "details", "findings": list(findings), "name": str(name)}:
                    return self._details(self._read(findings), name)
                case {
                    "ask": "circuit",
                    "findings": list(findings),
                    "step": int() | None as step,
                    "around": str() | None as around,
                }:
                    return self._circuit(self._read(findings), step, around)
                case {"ask": "chain", "findings": list(findings), "name": str(name)}:
                    return self._chain(self._read(findings), name)
            raise Error("the explorer does not know this request")
        except Error as error:
            reply: Reply = {"error": "\n".join(map(printable, str(error).splitlines()))}
            if isinstance(error, ImpossibleEvidenceError):
                reply["conflict"] = list(error.findings)
            return reply

    def _read(self, findings: list[Any]) -> dict[str, Any]:
        evidence: dict[str, Any] = {}
        for finding in findings:
            match finding:
                case [str(name), str(text)]:
                    evidence[name] = text
                case [str(name), int(state)] if 0 <= state < len(self.network.variable(name).states):
                    evidence[name] = self.network.variable(name).states[state]
                case [str(name), None] if name in self._seen:
                    evidence[name] = self._seen[name]
                case _:
                    raise EvidenceError(f"the explorer does not know the finding {finding!r:.80}")
        return evidence

    def _written(self, name: str, finding: Any) -> dict[str, Any]:
        """A finding as the front end sends it back, and in words."""
        variable = self.network.variables.get(name)
        value: int | str | None
        if variable is None or isinstance(finding, Mapping):
            value = None
            self._seen[name] = finding
        else:
            value = repr(finding) if variable.measured else variable.index(finding)
        return {
            "name": name,
            "value": value,
            "label": printable(finding_name(name, finding), 200),
            "text": "" if value is None else printable(state_name(finding)),
        }

    def _prior(self, posterior: Posterior) -> Posterior | None:
        """Inputs and decisions are not evidence for anything, so the prior has them too."""
        evidence = posterior.evidence
        return self._prior_at(
            tuple((name, evidence[name]) for name in self.network.inputs if name in evidence)
        )

    def _prior_under(self, inputs: tuple[tuple[str, Any], ...]) -> Posterior | None:
        with contextlib.suppress(Error):  # A circuit may be too wide without its evidence.
            return self.circuit.given(dict(inputs))
        return None

    def _beliefs(self, evidence: Mapping[str, Any]) -> Reply:
        posterior = self.circuit.given(evidence)
        findings = posterior.evidence
        beliefs, lines = self._beliefs_of(posterior)
        priors: Mapping[str, Any] = {}
        if prior := self._prior(posterior):
            with contextlib.suppress(Error):
                priors = self._beliefs_of(prior)[0]
        reply = {
            "findings": [self._written(*finding) for finding in findings.items()],
            "cards": [self._card(node, findings, beliefs, priors) for node in self._nodes],
            "lines": [printable(line) for line in lines],
            "exact": posterior.exact and all(getattr(belief, "exact", True) for belief in beliefs.values()),
            "converged": bool(posterior.converged),
        }
        self.evidence = findings
        return reply

    def _beliefs_of(self, posterior: Posterior) -> tuple[dict[str, Any], list[str]]:
        """Of the variables and the components that have cards, and what a reader of them must know."""
        try:
            marginals = posterior.marginals()
        except EvidenceError:
            if self.network.decisions.keys() <= posterior.evidence.keys():
                raise
            # What comes before the open decisions still has a distribution.
            names = posterior.answers.network.variables.keys() - self.network.inputs
            marginals = {name: posterior.marginal(name) for name in names}
        components = [name for names in self._components.values() for name in names]
        return {**marginals, **estimates(posterior, components)}, posterior.summary[1:]

    def _card(
        self, node: Node, findings: Mapping[str, Any], beliefs: Mapping[str, Any], priors: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Its rows, or a note in their place."""
        name = node.name
        if node.kind == "parameter":
            components = self._components[name]
            found = [
                row
                for each in components
                if each in beliefs
                for row in rows.component_rows(
                    each if len(components) > 1 else "mean",
                    beliefs[each],
                    priors.get(each),
                    rows.ABRIDGED_ROWS,
                )
            ]
            return {"rows": found} if found else {"note": node.note}
        if node.kind in ("utility", "factor"):
            return {"note": node.note}
        variable = self.network.variables[name]
        if node.kind != "variable":
            return {"rows": rows.card_rows(variable, None, None)}
        if variable.measured and name in findings:
            return {"rows": [rows.observed_row(findings[name], priors.get(name))]}
        if name in beliefs:
            return {"rows": rows.card_rows(variable, beliefs[name], priors.get(name))}
        needed = [each for each in self.network.requirements.get(name, ()) if each not in findings]
        return {"note": printable(f"needs {listing(needed, 3)}") if needed else "not in this circuit"}

    def _details(self, evidence: Mapping[str, Any], name: str) -> Reply:
        posterior = self.circuit.given(evidence)
        details = Details(self.network, posterior, self._prior(posterior), self._tables, self._means)
        return {"parts": details.of(name)}

    def _circuit(self, evidence: Mapping[str, Any], step: int | None, around: str | None) -> Reply:
        return _drawing(self.circuit.render(evidence=evidence, around=around, step=step))

    def _chain(self, evidence: Mapping[str, Any], name: str) -> Reply:
        return _drawing(self.circuit.given(evidence).render(around=name, depth=0, expanded=True))


def _drawing(picture: Picture) -> Reply:
    text = picture.pipe("svg", encoding="utf-8")
    return {"svg": text[text.index("<svg") :]}
