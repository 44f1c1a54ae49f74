"""A model or a posterior as a graph of variables, parameters, factors and constraints."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ddcompile.model.network import Network
from ddcompile.model.statements import Decision, Definition, Input
from ddcompile.render import chains
from ddcompile.render.charts import chart, estimates_chart
from ddcompile.render.labels import Line, Text, tooltip
from ddcompile.render.outline import FactorNode, Outline, declared_focus, outline_of, utility_nodes
from ddcompile.render.parts import Focus, partial_caption
from ddcompile.render.picture import Picture, blank, node_keys
from ddcompile.render.slices import Slices
from ddcompile.render.statements import Wording, domain
from ddcompile.render.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PALE_BLUE,
    PALE_GREEN,
    PALE_GREY,
    PALE_ORANGE,
    PALE_PURPLE,
    PURPLE,
    VERMILION,
    counted,
)
from ddcompile.render.summaries import Belief, Estimated, state_name

MOST_CHAIN_LINKS = 1000
MOST_NAMED_FEATURES = 12


class Beliefs(NamedTuple):
    """What a posterior adds to its network's picture."""

    marginals: Mapping[str, Belief]
    estimates: Callable[[list[str]], Mapping[str, Estimated]]  # of the components that are drawn
    evidence: Mapping[str, Any]
    caption: Sequence[str]


def draw_network(
    network: Network, focus: Focus, expanded: bool = False, beliefs: Beliefs | None = None
) -> Picture:
    return _Drawing(network, focus, expanded, beliefs).finish()


class _Drawing:
    def __init__(self, network: Network, focus: Focus, expanded: bool, beliefs: Beliefs | None) -> None:
        self.slices = slices = Slices(network) if network.loop and not beliefs else None
        if slices:
            network, focus = slices.network, focus._replace(names=tuple(map(slices.named, focus.names)))
        self.network, self.beliefs, self.wording = network, beliefs, Wording(network)
        focus = declared_focus(network, focus)
        whole = (
            slices.outline(focus.names, expanded) if slices else outline_of(network, focus.names, expanded)
        )
        self.outline = outline = whole.part(focus, beliefs.evidence if beliefs else ())
        self.caption = list(beliefs.caption) if beliefs else []
        if slices:
            self.caption.append(f"Every step from {slices.loop.last} on is like step t.")
            self.caption += ["Dashed links are those of the steps before that."] * bool(slices.initial)
        self.caption += partial_caption(len(outline.names), len(whole.names))
        self.keys = node_keys(outline.names)
        self.utilities = utility_nodes(network)
        parameters = [
            name for name in outline.names if name not in network.variables and name not in self.utilities
        ]
        components = [each for name in parameters for each in network.parameters[name].named_components]
        self.estimates = beliefs.estimates(components) if beliefs and components else {}
        self.opened = self._open(parameters) if expanded else {}
        self.named = sum(factor.kind == "feature" for factor in outline.factors) <= MOST_NAMED_FEATURES
        # A bare square on one variable would only be clutter, so the variable's own node counts it.
        self.inside = Counter(factor.members[0] for factor in outline.factors if self._inside(factor))

    def _labelled(self, factor: FactorNode) -> bool:
        return factor.kind == "constraint" or (factor.kind == "feature" and self.named)

    def _inside(self, factor: FactorNode) -> bool:
        return len(factor.members) == 1 and not self._labelled(factor)

    def _open(self, parameters: list[str]) -> dict[str, str]:
        """The Dirichlets that there is room to open, and the key of each one's chain."""
        parameters = [name for name in parameters if self.network.parameters[name].simplex]
        sizes = (len(chains.links(self.network.parameters[name])) for name in parameters)
        count = sum(total <= MOST_CHAIN_LINKS for total in itertools.accumulate(sizes))
        if count < len(parameters):
            self.caption.append(
                f"{count:,} of {len(parameters):,} parameters are opened; around chooses which."
            )
        self.caption += [chains.LEGEND] if count else []
        return {name: f"chain{number}" for number, name in enumerate(parameters[:count])}

    def finish(self) -> Picture:
        picture = self._canvas()
        tails = dict(self.keys)
        for name in self.outline.names:
            if name in self.network.variables:
                self._add_variable(picture, name)
            elif name in self.utilities:
                self._add_utility(picture, name)
            elif name in self.opened:
                parameter = self.network.parameters[name]
                tails[name] = chains.add_chain(
                    picture, parameter, self.wording.prior(parameter), self.opened[name], self.estimates
                )
            else:
                self._add_parameter(picture, name)

        def link(name: str, head: str, **style: str) -> None:
            if name in self.opened:
                style |= {"ltail": f"cluster {self.opened[name]}"}
            if name in self.network.parameters:
                style = {"color": ORANGE} | style
            if picture.engine != "dot":
                style = {"len": "3" if self.beliefs else "1.4"} | style
            picture.edge(tails[name], head, **style)

        lags = self._add_slices(picture)
        within = [
            (source, child)
            for source, child in self.outline.arrows
            if lags.get(source, -1) == lags.get(child)
        ]
        levels = Outline(list(lags), within, []).layers
        for source, child in self.outline.arrows:
            style = {"lhead": f"cluster {self.opened[child]}"} if child in self.opened else {}
            if child in self.network.decisions or (self.slices and (source, child) in self.slices.initial):
                style["style"] = "dashed"
            if source in lags and child in lags and lags[source] != lags[child]:
                style["constraint"] = "false"
            elif source in lags and child in lags:
                style["weight"] = "8"
            elif child in lags and source not in lags:
                style["minlen"] = str(levels[child] + 1)  # Above the slices, and not between them.
            link(source, tails[child], **style)
        for number, factor in enumerate(itertools.filterfalse(self._inside, self.outline.factors)):
            self._add_factor(picture, f"{factor.kind} {number + 1}", factor)
            for member in factor.members:
                link(member, f"{factor.kind} {number + 1}", dir="none", len="1.5" if self.beliefs else "0.8")
        return picture.captioned(*self.caption)

    def _add_slices(self, picture: Picture) -> dict[str, int]:
        """Each series on one level from left to right, above the slices' titles. Gives the lags of the variables drawn.

        Frames would be clusters, which Graphviz puts in any order.
        """
        if self.slices is None or picture.engine != "dot":
            return {}
        lags = {name: lag for name, lag in self.slices.lags.items() if name in self.keys}
        shown = sorted(set(lags.values()), reverse=True)
        picture.attr(rankdir="TB", nodesep="0.6")
        for lag in shown:
            title = f"step t - {lag}" if lag else "step t"
            picture.node(f"step {lag}", title, shape="plain", fontcolor=GREY, fontsize="13", tooltip=" ")
        parents = {source for source, child in self.outline.arrows if lags.get(source, -1) == lags.get(child)}
        for name in (name for name in lags if name not in parents):
            picture.edge(self.keys[name], f"step {lags[name]}", style="invis", weight="8")
        levels = [
            [self.keys[name] for name in map(each.back, shown) if name in lags]
            for each in self.slices.loop.series
        ]
        for keys in (*levels, [f"step {lag}" for lag in shown]):
            with picture.subgraph() as level:
                level.attr(rank="same")
                for pair in itertools.pairwise(keys):
                    level.edge(*pair, style="invis")
        return lags

    def _canvas(self) -> Picture:
        """Layers run sideways if one of them would be too wide. Only layers can hold chains."""
        if self.outline.engine == "neato" and not self.opened:
            return blank("neato", overlap="scale", sep="+4", outputorder="edgesfirst")
        widths = Counter(self.outline.layers.values())
        # Bar charts make nodes wide, and a notebook has less width to spare than height.
        most_abreast = max(5, 1.2 * len(widths)) if self.beliefs else max(8, 2 * len(widths))
        sideways = max(widths.values(), default=0) > most_abreast
        return blank(
            rankdir="LR" if sideways else "TB", compound="true", ranksep="0.8" if sideways else "0.45"
        )

    def _node(self, picture: Picture, name: str, lines: Sequence[Line], **style: str) -> None:
        outline = (
            "rounded," * (name not in self.network.decisions)
            + "filled"
            + ",dashed" * (name in self.outline.cut)
        )
        picture.card(
            self.keys[name],
            [Text(name, bold=True, size=13.5), *lines],
            shape="box",
            style=outline,
            tooltip=tooltip(name),
            **style,
        )

    def _add_variable(self, picture: Picture, name: str) -> None:
        beliefs, style = self.beliefs, {"color": BLUE, "fillcolor": PALE_BLUE}
        variable, conditional = self.network.variables[name], self.network.conditionals.get(name)
        if isinstance(conditional, Definition):
            style["peripheries"] = "2"
        elif isinstance(conditional, Decision):
            style = {"color": GREEN, "fillcolor": PALE_GREEN, "penwidth": "2"}
        elif isinstance(conditional, Input):
            style = {"color": GREY, "fillcolor": PALE_GREY}
        if self.slices and self.slices.lags.get(name):
            style["fillcolor"] = "white"
        if beliefs is None or not (name in beliefs.evidence or name in beliefs.marginals):
            kind = f"input in {domain(variable)}" if isinstance(conditional, Input) else ""
            kind = domain(variable) if isinstance(conditional, Decision) else kind
            notes = (
                domain(variable) * (variable.measured and not kind and not self.network.gaussian),
                kind or self.wording.conditional(name),
                counted(self.inside[name], "factor") * (name in self.inside),
            )
            lines: list[Line] = [Text(note, GREY) for note in notes if note]
        elif name in beliefs.evidence:
            finding = beliefs.evidence[name]
            verb = "chosen" if isinstance(conditional, Decision) else "observed"
            words = "soft evidence" if isinstance(finding, Mapping) else f"{verb}: {state_name(finding)}"
            bars = (
                []
                if variable.measured or name not in beliefs.marginals
                else chart(beliefs.marginals[name], VERMILION)
            )
            lines = [Text(words, VERMILION, bold=True), *bars]
            style |= {"color": VERMILION, "fillcolor": "white", "penwidth": "3"}
        else:
            lines, style["fillcolor"] = chart(beliefs.marginals[name]), "white"
        self._node(picture, name, lines, **style)

    def _add_utility(self, picture: Picture, key: str) -> None:
        utility = self.utilities[key]
        name = utility.name or "utility"
        picture.card(
            self.keys[key],
            [Text(name, bold=True, size=13.5)],
            shape="diamond",
            style="filled" + ",dashed" * (key in self.outline.cut),
            color=PURPLE,
            fillcolor=PALE_PURPLE,
            margin="0.02",
            tooltip=tooltip(f"{name}: {self.wording.utility(utility)}"),
        )

    def _add_parameter(self, picture: Picture, name: str) -> None:
        parameter = self.network.parameters[name]
        if not self.estimates:
            lines: list[Line] = [Text(self.wording.prior(parameter), GREY)]
            if self.slices and name in self.slices.alike:
                lines.append(Text(f"and {self.slices.alike[name]:,} more {name.partition('[')[0]}", GREY))
        else:
            lines = estimates_chart(
                {component: self.estimates[component] for component in parameter.named_components}
            )
        self._node(picture, name, lines, color=ORANGE, fillcolor=PALE_ORANGE)

    def _add_factor(self, picture: Picture, key: str, factor: FactorNode) -> None:
        words = (
            factor.kind if factor.kind == "factor" else self.wording.expression(factor.statement.expression)
        )
        weight = [f"weight {factor.statement.weight:.4g}"] if factor.kind == "feature" else []
        tip = tooltip(" ".join([words, *weight]))
        if self._labelled(factor):
            lines = [Text(words), Text(weight[0] if weight else factor.kind, GREY)]
            picture.card(
                key, lines, shape="box", style="filled", color=GREEN, fillcolor=PALE_GREEN, tooltip=tip
            )
        else:
            size = {"width": "0.14", "height": "0.14", "fixedsize": "true"}
            picture.node(key, "", shape="box", style="filled", color=INK, tooltip=tip, **size)
