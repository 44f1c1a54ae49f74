"""What an influence diagram's graph says: the order of its decisions, and what each of them needs to know.

Nothing is forgotten, so a decision knows all that the earlier ones knew and chose. Most of that is beside the point,
and Decision Bayes-ball (Shachter, 1998) finds the rest, which is *requisite*.
"""

from __future__ import annotations

import graphlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ddcompile.errors import EvidenceError, ModelError, listing
from ddcompile.model.checks import check_table_size, path_text
from ddcompile.model.dependences import Node, dependences
from ddcompile.model.expressions import evaluate
from ddcompile.model.network import Network, reachable
from ddcompile.model.rows import parameters_of
from ddcompile.model.statements import Table, Utility


def decision_order(network: Network) -> list[str]:
    """The arcs order the decisions, and failing them the declarations do. A cycle is an error."""
    decisions = network.decisions
    sorter = graphlib.TopologicalSorter({name: network.predecessors(name) for name in network.variables})
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise _cycle(network, error.args[1][:-1]) from None
    order: list[str] = []
    ready: list[tuple[bool, int, str]] = []  # A decision waits while any chance variable is ready.
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (name in decisions, network.lookup[name][0], name))
        is_decision, _, name = heapq.heappop(ready)
        order += [name] * is_decision
        sorter.done(name)
    return order


def _cycle(network: Network, cycle: Sequence[str]) -> ModelError:
    start = next(place for place, name in enumerate(cycle) if name in network.decisions)
    name, *between = path = [*cycle[start:], *cycle[:start]]
    return ModelError(
        f"the decision {name} cannot know {path[-1]}, which is {'its own consequence' if between else 'itself'}: "
        + path_text([*path, name]),
        network.decisions[name].where,
    )


def with_no_forgetting(edited: Network, old: Network) -> Network:
    """Where an edit has fixed a decision, the next one is told what that knew, and its outcome if that can vary."""
    if not edited.decisions or edited.decisions.keys() == old.decisions.keys():
        return edited
    known, memory = {}, list[str]()
    for name in decision_order(old):
        if name in edited.decisions:
            known[name] = [each for each in memory if each in edited.variables]
            memory = []
        else:
            rule = edited.conditionals.get(name)
            constant = isinstance(rule, Table) and not rule.parents and rule.numbers.max() == 1
            memory += (*old.decisions[name].known, *[name] * (not constant))
    return _knowing(edited, known)


def with_decision_order(edited: Network, old: Network) -> Network:
    """Where an intervention has cut the arcs that ordered the decisions, each is told of the one before."""
    if len(edited.decisions) < 2:
        return edited
    order = [name for name in decision_order(old) if name in edited.decisions]
    if order == decision_order(edited):
        return edited
    return _knowing(edited, {later: [earlier] for earlier, later in itertools.pairwise(order)})


def _knowing(network: Network, more: Mapping[str, Sequence[str]]) -> Network:
    conditionals = dict(network.conditionals)
    for name, known in more.items():
        decision = network.decisions[name]
        conditionals[name] = replace(decision, known=tuple(dict.fromkeys((*decision.known, *known))))
    return replace(network, conditionals=conditionals)


def with_uniform_policies(network: Network) -> Network:
    """The ordinary network in which each decision is a root with equally likely options."""
    sizes = {name: network.variables[name].size for name in network.decisions}
    uniform = {name: Table(name, (), np.full(size, 1 / size)) for name, size in sizes.items()}
    return replace(network, conditionals={**network.conditionals, **uniform})


def utility_table(network: Network, utility: Utility) -> np.ndarray:
    """Its value for each state of its `parents`. It mentions no parameter and no measurement."""
    parents = utility.parents
    shape = [network.variables[name].size for name in parents]
    check_table_size((*parents, utility.name or "a utility"), shape, utility.where)
    states = dict(zip(parents, np.indices(shape, sparse=True), strict=True))
    numbers = utility.numbers.reshape(utility.numbers.shape + (1,) * (len(parents) - len(utility.scope)))
    return np.broadcast_to(numbers + evaluate(utility.formula, network.variables, states), shape)


def check_unaffected(network: Network, names: Sequence[str], settled: Collection[str], problem: str) -> None:
    """Refuse a variable that depends on a decision which is not `settled`. `problem` has a {} for its name."""
    undecided = network.decisions.keys() - set(settled)
    if undecided.isdisjoint(network.ancestors(names)):
        return
    for name in names:
        causes = network.ancestors([name])
        if pending := [each for each in network.decisions if each in causes and each in undecided]:
            verb = "the decisions {} still affect" if pending[1:] else "the decision {} still affects"
            raise EvidenceError(
                f"{problem.format(name)}, since {verb.format(listing(pending))} it; "
                f"set {'them' if pending[1:] else 'that'} in the evidence"
            )


def requisite(
    network: Network,
    given: Collection[str] = (),
    weighed: Collection[str] = (),
    told: Sequence[str] = (),
    dependent: bool = False,
) -> dict[str, tuple[str, ...]]:
    """What each decision that is not `given` needs of all that it knows, in the order of the decisions.

    The states of `given` are evidence, and `weighed` have likelihoods. The variables or parameters in `told` are known
    before every decision. Data has made the parameters `dependent`, or else only their priors link them.
    """
    parents, observed = _diagram_dependences(network, weighed, told, dependent)
    children = defaultdict(list)
    for child, sources in parents.items():
        for source in sources:
            children[source].append(child)

    order = decision_order(network)
    learnt = dict.fromkeys(told, -1)  # the number of the first decision that knows each
    for number, name in enumerate(order):
        for known in network.decisions[name].known:
            learnt.setdefault(known, number)
        learnt[name] = number + 1
    ranks = {name: rank for rank, name in enumerate(learnt) if name not in given}
    observed.update(given, learnt)
    utilities = {("utility", number) for number in range(len(network.utilities))}
    found: dict[str, tuple[str, ...]] = {}
    ball, below = _BayesBall(parents, children, observed), set[Node]()
    for number, name in reversed(list(enumerate(order))):
        if name not in given:
            # If the next open decision is a descendant, then so are all its utilities, and its ball goes on.
            fresh = reachable(children[name], lambda node: () if node in below else children[node])
            if next(reversed(found), None) not in fresh:
                ball = _BayesBall(parents, children, observed)
                below.clear()
                fresh = reachable(children[name], children.__getitem__)
            below.update(fresh)
            needed = ball.send(fresh & utilities, ranks) - {name}
            parents[name] = found[name] = tuple(sorted(needed, key=ranks.__getitem__))
            for source in found[name]:
                children[source].append(name)
        news = (each for each in network.decisions[name].known if learnt[each] == number)
        observed.difference_update(each for each in (name, *news) if each not in given)
    return dict(reversed(found.items()))


def policy_keys(network: Network, needed: Mapping[str, Sequence[str]]) -> dict[str, tuple[str, ...]]:
    """What each decision is declared to know, and then whatever else is requisite."""
    return {name: tuple(dict.fromkeys((*network.decisions[name].known, *needed[name]))) for name in needed}


def _diagram_dependences(
    network: Network, weighed: Collection[str], told: Sequence[str], dependent: bool
) -> tuple[dict[Node, Sequence[Node]], set[Node]]:
    """`dependences` with a child for each utility, and an observed one for each likelihood and for the data."""
    used = [parameters_of(network, [utility.formula]) for utility in network.utilities]
    parents, observed = dependences(network, itertools.chain(told, *used))
    seen: dict[Node, Sequence[Node]] = {("likelihood", name): (name,) for name in weighed}
    if dependent:
        rows = {block.child.name: ("rows", block.child.name) for block in network.parameters.blocks}
        parents |= {child: (*parents.get(child, ()), node) for child, node in rows.items()}
        named = (node for node in parents if isinstance(node, str) and node in network.parameters)
        seen["data",] = (*named, *rows.values())
    for number, utility in enumerate(network.utilities):
        parents["utility", number] = (*utility.parents, *used[number])
    return parents | seen, observed.union(seen)


class _BayesBall:
    """It keeps its marks, so it can go on after some nodes have left `observed`, if they lead to a target."""

    def __init__(
        self,
        parents: Mapping[Node, Sequence[Node]],
        children: Mapping[Node, Sequence[Node]],
        observed: Collection[Node],
    ) -> None:
        self.parents = parents
        self.children = children
        self.observed = observed
        self.marked_top: set[Node] = set()
        self.marked_bottom: set[Node] = set()
        self.reached: set[str] = set()

    def send(self, targets: Iterable[Node], candidates: Collection[str]) -> set[str]:
        """The observed candidates that are requisite for these targets and the earlier ones."""
        rising, falling = [*targets, *self.reached], list[Node]()  # visits from a child, and from a parent
        self.reached = set()
        while rising or falling:
            from_child = bool(rising)
            node = (rising or falling).pop()
            if seen := node in self.observed:
                if isinstance(node, str) and node in candidates:
                    self.reached.add(node)
            elif node not in self.marked_bottom:
                self.marked_bottom.add(node)
                falling += self.children.get(node, ())
            if seen != from_child and node not in self.marked_top:
                self.marked_top.add(node)
                rising += self.parents.get(node, ())
        return self.reached
