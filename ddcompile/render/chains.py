"""A Dirichlet drawn as its cumulative-sum chain: components above, running sums below, and the end held at one."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from ddcompile.model.statements import Parameter
from ddcompile.render.charts import estimate_lines
from ddcompile.render.labels import Line, Text, label, row, tooltip
from ddcompile.render.picture import Picture
from ddcompile.render.style import GREY, INK, ORANGE, PALE_ORANGE
from ddcompile.render.summaries import Estimated, Summary, summarise

MOST_LINKS = 12  # of a longer chain, the middle is left out
LEGEND = (
    "An orange frame is a Dirichlet's chain, with a box for each component. Each ellipse is the running sum "
    "of the components so far. The last, in black, is held at 1."
)


def links(parameter: Parameter) -> list[int | None]:
    """The components that are drawn, with None for a gap."""
    count = len(parameter.components)
    return [*range(count)] if count <= MOST_LINKS else [*range(MOST_LINKS - 4), None, count - 2, count - 1]


def add_chain(
    picture: Picture, parameter: Parameter, prior: str, key: str, estimates: Mapping[str, Estimated]
) -> str:
    """Draw the chain in a cluster named after `key`, and return the node that edges should leave from.

    With `estimates`, each component shows its posterior, and each running sum its mean.
    """
    cluster = picture.part(f"cluster {key}")
    heading = label([row(parameter.name), row(f"prior {prior}" if estimates else prior)])
    cluster.attr(label=heading, labelloc="t", fontsize="14", fontcolor=INK, style="rounded", color=ORANGE)
    level = picture.part(rank="same")
    summaries = _summaries(parameter, estimates) if estimates else []
    means = list(itertools.accumulate(summary.mean for summary in summaries))
    sums = []
    for position in links(parameter):
        if position is None:
            sums.append(f"{key} gap")
            level.node(sums[-1], "...", shape="plain")
            continue
        component, running = f"{key} component{position}", f"{key} sum{position}"
        name = parameter.components[position] or f"1 - {parameter.name}"
        cluster.card(
            component,
            [Text(_short(name, parameter)), *(estimate_lines(summaries[position]) if summaries else ())],
            id=component.replace(" ", "_"),
            tooltip=tooltip(name),
            margin="0.08,0.02",
            shape="box",
            style="rounded,filled",
            color=ORANGE,
            fillcolor=PALE_ORANGE,
        )
        cluster.edge(component, running, weight="20")
        if position + 1 < len(parameter.components):
            lines: list[Line] = [Text(f"s{position + 1}")]
            lines += [Text(f"mean {means[position]:.4g}", GREY)] if means else []
            looks = {"color": GREY, "tooltip": f"the sum of {position + 1} components"}
        else:
            lines = [Text(f"s{position + 1} = 1", "white")]
            looks = {"style": "filled", "fillcolor": INK, "fontcolor": "white", "tooltip": "the sum of all"}
        level.card(running, lines, id=running.replace(" ", "_"), margin="0.03", **looks)
        sums.append(running)
    level.edges(itertools.pairwise(sums))
    cluster.subgraph(level)
    picture.subgraph(cluster)
    return sums[(len(sums) - 1) // 2]


def _summaries(parameter: Parameter, estimates: Mapping[str, Estimated]) -> list[Summary]:
    """A beta's second component has no name, and is one less the first."""
    summaries = [summarise(estimates[name]) for name in parameter.named_components]
    if len(summaries) < len(parameter.components):
        mean, std, interval = summaries[0]
        summaries.append(Summary(1 - mean, std, interval and (1 - interval[1], 1 - interval[0])))
    return summaries


def _short(component: str, parameter: Parameter) -> str:
    """A row's heading already says which parents' states it is for."""
    head, bar, _ = component.partition(" | ")
    return f"{head} | ...)" if bar and parameter.inline else component
