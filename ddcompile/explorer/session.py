"""One circuit's answers to the front end, as JSON values. It knows nothing of how they travel.

Each request holds all its findings, so no reply depends on the requests before it. A finding is a name with one of
three values: a state's position, text that the user typed, or None for a test or a likelihood that came from Python.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ddcompile.errors import Error, EvidenceError, ImpossibleEvidenceError, listing
from ddcompile.explorer import rows
from ddcompile.explorer.details import Details, Subject, estimates, moved_most
from ddcompile.explorer.layout import Node, card_components, laid_out, nodes_of
from ddcompile.model.network import Network
from ddcompile.model.requirements import unmet
from ddcompile.render.outline import declared_focus, outline_of
from ddcompile.render.parts import Focus
from ddcompile.render.picture import Picture
from ddcompile.render.style import printable
from ddcompile.render.summaries import finding_name, state_name

if TYPE_CHECKING:
    from ddcompile.api.circuit import Circuit
    from ddcompile.api.posterior import Evidence, Posterior

Reply = dict[str, Any]

KEPT_PRIORS = 4  # one for each setting of the inputs


class _Prior:
    """The beliefs before any evidence. There are none where the circuit refuses, as a wide one may."""

    def __init__(self, circuit: Circuit, components: list[str], inputs: tuple[tuple[str, Any], ...]) -> None:
        self._components = components
        self.posterior: Posterior | None = None
        self.marginals: Mapping[str, Any] = {}
        with contextlib.suppress(Error):
            self.posterior = circuit.given(dict(inputs))
            self.marginals = _marginals(circuit.backend.network, self.posterior)

    @functools.cached_property
    def estimates(self) -> Mapping[str, Any]:
        return estimates(self.posterior, self._components)


class Session:
    """`posterior` is that of the last findings that were answered, with which a new view opens."""

    def __init__(self, subject: Subject, circuit: Circuit, evidence: Evidence, focus: Focus) -> None:
        self.network = network = circuit.backend.network
        self.posterior = circuit.given(evidence)
        # What cannot be answered at all is refused here, and not on a blank page.
        _marginals(network, self.posterior)
        self._circuit = circuit
        self._subject = subject._replace(model=functools.cache(subject.model))
        self._held: dict[str, Any] = {}  # the tests and likelihoods, which the front end only names
        focus = declared_focus(network, focus)
        whole = outline_of(network, focus.names, False)
        outline = whole.part(focus, [name for name in self.posterior.evidence if name in network.variables])
        self._nodes = nodes_of(network, outline)
        self._components = {
            node.name: card_components(network.parameters[node.name])
            for node in self._nodes
            if node.kind == "parameter"
        }
        self._all_components = [name for names in self._components.values() for name in names]
        self._prior_under = functools.lru_cache(KEPT_PRIORS)(
            functools.partial(_Prior, circuit, self._all_components)
        )
        self._layout = laid_out(self._nodes, outline) | {"name": printable(network.name)}
        if len(outline.names) < len(whole.names):
            self._layout["remark"] = (
                f"{len(outline.names):,} of {len(whole.names):,} nodes are drawn; around and depth choose which."
            )

    def submit(self, request: Any, deliver: Callable[[Reply], object]) -> None:
        """Answer in a thread of its own, so that a slow request holds up neither another nor the process's end."""

        def work() -> None:
            reply = {"error": "Python failed to answer. Its log says why."}
            try:
                reply = self.answer(request)
            finally:
                deliver(reply)

        threading.Thread(target=work, name="ddcompile explorer", daemon=True).start()

    def answer(self, request: Any) -> Reply:
        """The reply, or its `error`. For impossible evidence, `conflict` names the findings to blame."""
        try:
            match request:
                case {"ask": "open"}:
                    return {"layout": self._layout, "beliefs": self._beliefs(self.posterior)}
                case {"ask": "beliefs", "findings": list(findings)}:
                    return self._beliefs(self._given(findings))
                case {"ask": "parameters", "findings": list(findings)}:
                    return self._parameters(self._given(findings))
                case {"ask": "details", "findings": list(findings), "name": str(name), "group": str(group)}:
                    return self._details(self._given(findings), name, group)
                case {
                    "ask": "circuit",
                    "findings": list(findings),
                    "step": int() | None as step,
                    "around": str() | None as around,
                }:
                    evidence = self._read(findings)
                    return _drawing(self._circuit.render(evidence=evidence, around=around, step=step))
                case {"ask": "chain", "findings": list(findings), "name": str(name)}:
                    return _drawing(self._given(findings).render(around=name, depth=0, expanded=True))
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
                case [str(name), None] if name in self._held:
                    evidence[name] = self._held[name]
                case _:
                    raise EvidenceError(f"the explorer does not know the finding {finding!r:.80}")
        return evidence

    def _given(self, findings: list[Any]) -> Posterior:
        """Most requests are about the posterior on show, which has done some of their work."""
        shown = self.posterior
        if findings == [[name, self._value(name, finding)] for name, finding in shown.evidence.items()]:
            return shown
        return self._circuit.given(self._read(findings))

    def _value(self, name: str, finding: Any) -> int | str | None:
        """A finding as the front end sends it back."""
        variable = self.network.variables.get(name)
        if variable is None or isinstance(finding, Mapping):
            self._held[name] = finding
            return None
        return str(finding) if variable.measured else variable.index(finding)

    def _written(self, name: str, finding: Any) -> dict[str, Any]:
        value = self._value(name, finding)
        return {
            "name": name,
            "value": value,
            "label": printable(finding_name(name, finding), 200),
            "text": "" if value is None else printable(state_name(finding)),
        }

    def _prior(self, posterior: Posterior) -> _Prior:
        """Inputs and decisions are not evidence for anything, so the prior has them too."""
        evidence = posterior.evidence
        return self._prior_under(
            tuple((name, evidence[name]) for name in self.network.inputs if name in evidence)
        )

    def _beliefs(self, posterior: Posterior) -> Reply:
        """`cards` has an entry for each node of the layout, but None for a parameter, which may take longer."""
        findings = posterior.evidence
        beliefs = _marginals(self.network, posterior)
        priors = self._prior(posterior).marginals
        reply = {
            "findings": [self._written(*finding) for finding in findings.items()],
            "cards": [self._card(node, findings, beliefs, priors) for node in self._nodes],
            "moved": moved_most(findings, beliefs, priors),
            "lines": [printable(line) for line in posterior.summary[1:]],
            "exact": posterior.exact and all(getattr(belief, "exact", True) for belief in beliefs.values()),
            "converged": bool(posterior.converged),
        }
        self.posterior = posterior
        return reply

    def _card(
        self, node: Node, findings: Mapping[str, Any], beliefs: Mapping[str, Any], priors: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """Its rows, or a note in their place."""
        name = node.name
        if node.kind == "parameter":
            return None
        if node.kind in ("utility", "factor"):
            return {"note": node.note}
        variable = self.network.variables[name]
        if node.kind != "variable":
            return {"rows": rows.card_rows(variable, None, None)}
        if variable.measured and name in findings:
            return {"rows": [rows.observed_row(findings[name], priors.get(name))]}
        if name in beliefs:
            return {"rows": rows.card_rows(variable, beliefs[name], priors.get(name))}
        if needed := unmet(self.network, name, findings):
            return {"note": printable(f"needs {listing(needed, 3)}")}
        if variable.measured:
            return {"note": "no belief; its details say why"}
        # A circuit for other targets gives it no belief, but takes evidence on it.
        return {"rows": rows.card_rows(variable, None, None)}

    def _parameters(self, posterior: Posterior) -> Reply:
        """The cards that `_beliefs` leaves out. One that the circuit cannot fill shows its prior in words."""
        beliefs = estimates(posterior, self._all_components)
        priors = self._prior(posterior).estimates

        def card(node: Node) -> dict[str, Any]:
            components = self._components[node.name]
            found = []
            for name in filter(beliefs.__contains__, components):
                label = name if len(components) > 1 else "mean"
                found += rows.component_rows(label, beliefs[name], priors.get(name), rows.ABRIDGED_ROWS)
            return {"rows": found} if found else {"note": node.note}

        return {"cards": [card(node) if node.kind == "parameter" else None for node in self._nodes]}

    def _details(self, posterior: Posterior, name: str, group: str) -> Reply:
        details = Details(self._subject, self.network, posterior, self._prior(posterior).posterior)
        return {"parts": details.of(name, group)}


def _marginals(network: Network, posterior: Posterior) -> Mapping[str, Any]:
    """While some decisions are open, those of the variables that come before them."""
    if network.decisions.keys() <= posterior.evidence.keys():
        return posterior.marginals()
    names = (name for name in posterior.answers.network.variables if name not in network.inputs)
    return {name: posterior.marginal(name) for name in names}


def _drawing(picture: Picture) -> Reply:
    text = picture.pipe("svg", encoding="utf-8")
    return {"svg": text[text.index("<svg") :]}
