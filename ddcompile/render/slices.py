"""An open loop as its picture shows it: the repeating slice, beside the earlier ones that it reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ddcompile.language.printing import step_name
from ddcompile.model.network import Network
from ddcompile.model.unrolling import markov_order, renamed, renamed_expression, with_last_step
from ddcompile.render.outline import Outline, outline_of

MOST_ALIKE = 4  # parameters that fit side by side above two slices


class Slices:
    """`network` has no loop, and names such as Weather[t-1]. `lags` says how far back each variable of a series is."""

    def __init__(self, network: Network) -> None:
        loop = network.loop
        assert loop is not None
        self.loop = loop
        self.depth = max(markov_order(network), 1)
        last = loop.last + self.depth
        held = with_last_step(network, last)
        self._places = {
            place[0].back(last - place[1]): (place[0], last - place[1])
            for place in filter(None, map(loop.locate, held.names))
        }
        self.lags = {name: lag for name, (_, lag) in self._places.items() if lag <= self.depth}

        def rename(name: str) -> str:
            place = loop.locate(name)
            return step_name(place[0], "t", last - place[1]) if place else name

        self.network = replace(
            held,
            variables={
                rename(name): replace(each, name=rename(name)) for name, each in held.variables.items()
            },
            conditionals={
                rename(name): renamed(held, each, rename) for name, each in held.conditionals.items()
            },
            utilities=tuple(
                replace(
                    each,
                    scope=tuple(map(rename, each.scope)),
                    formula=renamed_expression(each.formula, rename),
                )
                for each in held.utilities
            ),
            formulas={},
            loop=None,
        )
        self.alike: dict[str, int] = {}  # for a parameter, how many others it stands for
        self.initial: set[tuple[str, str]] = set()  # the arrows that only the first steps have

    def named(self, name: str) -> str:
        """A series, and any of its steps, stands for its variable in the slice."""
        series = self.loop.named.get(name) or (self.loop.locate(name) or [None])[0]
        return series.back(0) if series else name

    def outline(self, asked: Iterable[str], expanded: bool) -> Outline:
        """Parameters point at the repeating slice alone, and inline rows stay inside their nodes."""
        whole = outline_of(self.network, asked, expanded)
        parameters = self.network.parameters
        hidden = {name for name in self._places if name not in self.lags}
        hidden |= {
            n for n, each in parameters.listed.items() if each.inline and not expanded and n not in asked
        }
        arrows = dict.fromkeys(arrow for arrow in whole.arrows if hidden.isdisjoint(arrow))
        for source, child in whole.arrows:
            early = [self._places.get(name) if name in hidden else None for name in (source, child)]
            if (
                source not in hidden
                and early[1]
                and (arrow := (source, early[1][0].back(self.depth))) not in arrows
            ):
                self.initial.add(arrow)
            elif child not in self._places and child not in hidden and early[0]:
                self.initial.add((early[0][0].back(self.depth), child))
        names = [name for name in whole.names if name not in hidden]
        shown = (arrow for arrow in arrows if not (arrow[0] in parameters and self.lags.get(arrow[1])))
        outline = Outline(names, [*shown, *sorted(self.initial)], whole.factors)
        return outline if expanded else self._folded(outline, asked)

    def _folded(self, outline: Outline, asked: Iterable[str]) -> Outline:
        """Of many parameters with one stem and the same links, such as one for each rater, the first is drawn."""
        apart = {*asked, *(member for factor in outline.factors for member in factor.members)}
        neighbours, families = defaultdict(set), defaultdict(list)
        for source, child in outline.arrows:
            neighbours[source].add(child)
            neighbours[child].add(source)
        for name in outline.names:
            if name in self.network.parameters and name not in apart:
                families[name.partition("[")[0], frozenset(neighbours[name])].append(name)
        many = [family for family in families.values() if len(family) > MOST_ALIKE]
        self.alike = {first: len(others) for first, *others in many}
        folded = {name for family in many for name in family[1:]}
        return Outline(
            [name for name in outline.names if name not in folded],
            [arrow for arrow in outline.arrows if folded.isdisjoint(arrow)],
            outline.factors,
        )
