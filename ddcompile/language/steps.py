"""Open loops, `for t in 1.. { }`: which series they declare, and the checks that every later step is alike.

The model is read with its loops run to some last step. The loop variable may only be an index of a series, give or take
an offset, so one step past the start of every loop stands for all the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ddcompile.errors import ModelError
from ddcompile.language import syntax
from ddcompile.language.loops import Scoped
from ddcompile.language.names import Names, Scope, Step, as_written
from ddcompile.language.resolver import Resolver
from ddcompile.language.syntax import Apply, Node, Reference
from ddcompile.model.expressions import variables_of
from ddcompile.model.loop import OpenLoop, Series
from ddcompile.model.network import Network
from ddcompile.model.unrolling import markov_order, step_of, with_last_step

MOST_STEPS_READ = 1000  # before the slice repeats
_HOLE = "\1"  # in the place of the step, while a name is spelt


class _Subject(NamedTuple):
    """A name that a statement in an open loop declares or gives a distribution."""

    series: tuple[str, str]
    step: int
    declared: bool


def _counter(scope: Scope) -> str | None:
    return next((name for name, value in scope.items() if isinstance(value, Step)), None)


def _is_step(index: Node, counter: str) -> bool:
    """Whether an index is the loop variable, give or take something else."""
    terms = index.operands if isinstance(index, Apply) and index.operator == "+" else [index]
    return [term for term in terms if counter in syntax.names_in(term)] == [Reference(0, 0, counter)]


def _step_index(reference: Reference, counter: str) -> Node | None:
    found = [index for group in reference.indices for index in group if _is_step(index, counter)]
    return found[0] if len(found) == 1 else None


def _subjects(statement: syntax.Statement, scope: Scope, names: Names) -> Iterator[_Subject]:
    counter, resolver = _counter(scope), Resolver(names, scope)
    assert counter is not None
    match statement:
        case syntax.Utility() | syntax.Declaration(known=[*_]):
            message = "decisions and utilities need a fixed horizon: give this loop an end, as in 1..10"
            raise names.source.error(message, statement.at)
        case syntax.Declaration(names=references) | syntax.Distribution(children=references):
            pass
        case syntax.Definition(name=reference) | syntax.Let(reference=reference):
            references = [reference]
        case syntax.Prior():
            message = "all the steps share their parameters: declare this one outside the open loop"
            raise names.source.error(message, statement.at)
        case _:
            raise _undirected(type(statement).__name__, names, statement.at)
    for reference in references:
        if (index := _step_index(reference, counter)) is None:
            message = (
                f"{reference.name} is in an open loop, so it needs the step as one index, as in "
                f"{reference.name}[{counter}]; what all the steps share goes outside the loop"
            )
            raise names.source.error(message, reference.at)
        step = resolver.constant(index, "a step")
        if step < float(scope[counter]) or not step.is_integer():
            message = (
                f"a statement in an open loop is about step {counter}, and its links go back in time: "
                f"write {reference.name}[{counter}] here, and parents such as {reference.name}[{counter} - 1]"
            )
            raise names.source.error(message, reference.at)
        hole = Reference(0, 0, _HOLE)
        groups = tuple(
            tuple(hole if each is index else each for each in group) for group in reference.indices
        )
        before, after = resolver.key(replace(reference, indices=groups)).split(_HOLE)
        yield _Subject((before, after), int(step), not isinstance(statement, syntax.Distribution))


def _undirected(kind: str, names: Names, at: int) -> ModelError:
    message = (
        f"a {kind.lower()} on the steps of an open loop would give each length its own normaliser; "
        "write a conditional table, or give the loop an end"
    )
    return names.source.error(message, at)


def _in_loops(statements: Sequence[Scoped], names: Names) -> list[Scoped]:
    return [each for each in (*statements, *names.lets) if _counter(each[1])]


def latest_start(statements: Sequence[Scoped], names: Names) -> int:
    """The step from which every statement applies, given the first pass of each open loop."""
    steps = [
        subject.step
        for statement, scope in _in_loops(statements, names)
        if not isinstance(statement, syntax.Let) or statement.reference.indices
        for subject in _subjects(statement, scope, names)
    ]
    return max(steps + names.open_starts)


def up_to(last: int, statements: Sequence[Scoped], names: Names) -> list[Scoped]:
    """The statements without those, such as `X[t + 1] | X[t]`, that pass the last step. It sets `names.loop`."""
    starts: dict[bool, dict[tuple[str, str], int]] = {False: {}, True: {}}
    beyond = set()
    inside = _in_loops(statements, names)
    for statement, scope in inside:
        is_let = isinstance(statement, syntax.Let)
        if isinstance(statement, syntax.Let) and not statement.reference.indices:
            continue
        for subject in _subjects(statement, scope, names):
            if subject.step > last:
                beyond.add((statement, id(scope)))
            if subject.declared:
                starts[is_let].setdefault(subject.series, subject.step)
            elif subject.step == last:
                names.repeating.add(str(last).join(subject.series))
    variables, lets = (
        tuple(Series(*key, first) for key, first in starts[kind].items()) for kind in (False, True)
    )
    if not variables:
        raise names.source.error("an open loop must declare a variable for each step", names.open_at)
    names.loop = OpenLoop(variables, lets, last)
    _check_indices(inside, names)
    return [each for each in statements if (each[0], id(each[1])) not in beyond]


def _check_indices(statements: Sequence[Scoped], names: Names) -> None:
    """The loop variable is only ever the step of a series, and a series is never named without it."""
    assert names.loop is not None
    stems = {each.before.partition("[")[0] for each in (*names.loop.series, *names.loop.formulas)}

    def check(node: Node | None, scope: Scope, counter: str) -> None:
        parts = syntax.parts_of(node)
        if isinstance(node, Reference):
            if node.name == counter:
                message = (
                    f"every step of an open loop is alike, so {counter} can only be the step of a variable or let "
                    "that the loop declares; for a value that changes with the step, declare an input"
                )
                raise names.source.error(message, node.at)
            stem = as_written(str(scope.get(node.name, node.name))).partition("[")[0]
            if node.indices and stem in stems:
                if (index := _step_index(node, counter)) is None:
                    message = (
                        f"inside an open loop, {stem} takes the step {counter} or {counter} - k; to use its first "
                        "step throughout, define a variable outside the loop to equal that"
                    )
                    raise names.source.error(message, node.at)
                names.stepped.add(node.at)
                offsets = [term for term in syntax.parts_of(index) if term != Reference(0, 0, counter)]
                parts = [*offsets, *(part for part in parts if part is not index)]
        for part in parts:
            check(part, scope, counter)

    seen = set()
    for statement, scope in statements:
        if (key := (statement, *(value for value in scope.values() if isinstance(value, str)))) not in seen:
            seen.add(key)
            for node in syntax.nodes_of(statement):
                check(node, scope, _counter(scope) or "")


def extend_back(names: Names) -> None:
    """Once all is declared: the first steps of a series may be declared outside the loop."""
    loop = names.loop
    assert loop is not None
    lowest = min(loop.first, 1)

    def extended(series: Series) -> Series:
        first = series.first
        while first > lowest and series.at(first - 1) in names.variables:
            first -= 1
        return replace(series, first=first)

    names.loop = loop = replace(loop, series=tuple(map(extended, loop.series)))
    named: set[str] = set()
    for series in loop.series:
        if series.name in names or series.name in named:
            message = f"{series.name} stands for all the steps of {series.back(0)}, so nothing else may have that name"
            raise names.source.error(message, names.open_at)
        named.add(series.name)


def no_distribution(name: str, names: Names) -> str | None:
    """What to say of a step that lacks a distribution."""
    if names.loop is None or (found := names.loop.locate(name)) is None:
        return None
    series, step = found
    if step == names.loop.last:
        return f"the later steps of {series.name} have no distribution: give {series.back(0)} one in an open loop"
    return f"{name} has no distribution: give this step one of its own outside the loop, as in {name} ~ ..."


def with_loop(network: Network, names: Names, start: int) -> Network | None:
    """The network with the fewest steps that show the repeating slice, or None if more must be read to tell."""
    loop = names.loop
    assert loop is not None
    formulas = tuple(each for each in loop.formulas if each.at(loop.last) in network.formulas)
    network = replace(network, loop=replace(loop, formulas=formulas))
    _check_links(network, names)
    read = [name for each in loop.series for name in network.parents(each.at(loop.last))]
    read += variables_of(*(network.formulas[each.at(loop.last)] for each in formulas))
    # The slice starts where every series that it reads has gone on for as long as its lag.
    places = filter(None, map(loop.parse, read))
    needed = max([start, *(series.first + loop.last - step for series, step in places)])
    lags = markov_order(network)
    for series in loop.series:
        # A definition's states are inferred, so they can change from step to step before they settle.
        step = loop.last
        final = replace(network.variables[series.at(step)], name="")
        while step > series.first and replace(network.variables[series.at(step - 1)], name="") == final:
            step -= 1
        if step > series.first:
            needed = max(needed, step + lags)
            if needed - loop.first >= MOST_STEPS_READ // 10:
                message = (
                    f"the states of {series.name} change with every step; bound them, as in "
                    f"min({series.back(1)} + 1, 10)"
                )
                raise ModelError(message, network.conditionals[series.at(step)].where)
    return with_last_step(network, needed) if needed < loop.last else None


def _check_links(network: Network, names: Names) -> None:
    loop = names.loop
    assert loop is not None
    for series in loop.series:
        name = series.at(loop.last)
        if name not in names.repeating and name in names.parents:
            raise ModelError(no_distribution(name, names) or "", network.conditionals[name].where)
    for child, conditional in network.conditionals.items():
        for parent in conditional.parents:
            if step_of(loop, parent) > step_of(loop, child):
                message = (
                    f"the link from {parent} to {child} goes against time: no parent can be at a later step"
                    if loop.locate(child)
                    else f"{child} is outside the loop, so it can depend on the first step only, not on {parent}"
                )
                raise ModelError(message, conditional.where)
    for scope in network.undirected_scopes:
        if any(map(loop.locate, network.ancestors(scope))):
            raise _undirected("factor, feature or constraint", names, names.open_at)
