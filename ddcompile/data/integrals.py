"""The cases that hide a real variable above one that they give. An integral then stands for a group's CPTs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ddcompile.data.contexts import distinct_contexts
from ddcompile.errors import DataError
from ddcompile.model.cases import Cases, complete_columns
from ddcompile.model.expressions import evaluate, variables_of
from ddcompile.model.groups import NormalGroup, NormalGroups, missingness_column
from ddcompile.model.network import Network
from ddcompile.model.priors import probe_draws
from ddcompile.model.rows import is_distribution
from ddcompile.model.statements import Named
from ddcompile.model.unrolling import column_of, integrable, step_of

PROBES = 4  # draws from the prior at which the integral must be a density
OPERAND_LINES = 4  # of floats that a tape holds for each of the integral's, for each line


class Integrated(NamedTuple):
    """One group in the `chosen` groups of cases, each of which has a context among the `states`.

    `uncertain` has each distinct formula, its lines and the values that it reads, as in `Contexts`.
    """

    group: NormalGroup
    chosen: np.ndarray
    states: np.ndarray
    contexts: int
    free: tuple[str, ...]
    uncertain: list[tuple[Named, np.ndarray, dict[str, np.ndarray]]]

    @property
    def child(self) -> str:
        return self.group.members[-1]


def integrals_of(network: Network, sets: Sequence[Cases], memory: float) -> Iterator[Integrated]:
    """An open loop has a set of cases for each held step, whose groups stay within that step."""
    if not network.linked or not sets:
        return
    if (loop := network.loop) is None:
        yield from _integrals(network, network.linked, sets[0], memory)
        return
    local = integrable(network)
    for step, cases in enumerate(sets, loop.first):
        names = frozenset(name for name in network.linked if step_of(loop, name) == step)
        if any(column_of(network, name) in local for name in names - complete_columns(cases)):
            yield from _integrals(network, names, cases, memory)


def integrates_steps(network: Network, cases: Cases) -> bool:
    """Whether a long table hides a real parent that stays within its step."""
    assert cases.steps is not None
    return not integrable(network) <= complete_columns(cases) | complete_columns(cases.steps)


def _integrals(network: Network, linked: frozenset[str], cases: Cases, memory: float) -> Iterator[Integrated]:
    """Only the `linked` variables may be hidden."""
    columns = dict(zip(cases.columns, cases.evidence_states, strict=True))
    waiting = [(np.arange(len(cases.counts)), linked)]
    while waiting:
        chosen, names = waiting.pop()
        given = {name: states[chosen] >= 0 for name, states in columns.items()}
        seen = [name for name in names if name in given and given[name].any()]
        complete = [name for name, marks in given.items() if marks.all()]
        groups = NormalGroups(network, seen, [*complete, *(network.linked - linked)])
        for group in groups.joined:
            members, free = frozenset(group.members), groups.free(group)
            hiding = _hiding(network, group, given)
            if not hiding.all():
                waiting.append((chosen[hiding], members))
            elif (marks := groups.split(group, given)) is not None:
                waiting += (chosen[marks], members), (chosen[~marks], members)
            else:
                yield _integrated(network, group, free, cases, chosen, memory)


def _hiding(network: Network, group: NormalGroup, given: Mapping[str, np.ndarray]) -> np.ndarray:
    """Which cases give a member that lacks a parent, or that has no density of its own."""
    found = np.zeros(len(next(iter(given.values()))), bool)
    for name in (name for name in group.members if name in given):
        normal = network.normals[name]
        found |= given[name] & normal.exact
        for parent in normal.linear:
            found |= given[name] & ~given.get(parent, np.False_)
    return found


def _integrated(
    network: Network,
    group: NormalGroup,
    free: tuple[str, ...],
    cases: Cases,
    chosen: np.ndarray,
    memory: float,
) -> Integrated:
    states = {name: each[chosen] for name, each in zip(cases.columns, cases.evidence_states, strict=True)}
    # Nothing that a case gives depends on what it lacks of these, so any value serves.
    free = tuple(name for name in free if name not in network.inputs)
    anything = np.zeros(len(chosen), np.int32)
    known = {name: states.get(name, anything).clip(0) for name in group.discrete if name not in free}
    family = dict.fromkeys(n for name in group.members for n in (*network.parents(name), name))
    values = {missingness_column(name): 1.0 * (states[name] >= 0) for name in sorted(group.read)}
    for name in (name for name in family if name in cases.values and states[name].max() >= 0):
        column = cases.values[name][chosen]
        values[name] = np.where(states[name] >= 0, column, column[states[name].argmax()])
    kinds, examples, rows = distinct_contexts([*values.values(), *known.values()], cases.rows[chosen])
    count = group.afford(network, free, memory, OPERAND_LINES * len(examples))

    settings, owners = np.unique(
        [0 * examples, *(s[examples] for s in known.values())], axis=1, return_inverse=True
    )
    order = np.argsort(owners.ravel(), kind="stable")
    probes = {name: each[:PROBES, None] for name, each in probe_draws(network).items()}
    uncertain = []
    for setting, contexts in zip(
        settings[1:].T, np.split(order, np.bincount(owners.ravel()).cumsum()), strict=False
    ):
        for position, others in enumerate(np.ndindex(*(network.variables[name].size for name in free))):
            row = group.row(network, dict(zip((*known, *free), (*setting.tolist(), *others), strict=True)))
            read = {
                name: values.get(name, anything + 1.0)[examples[contexts]]
                for name in variables_of(*row.arguments)
            }
            _check(group, row, {**probes, **read}, rows[contexts], cases.file)
            uncertain.append((row, contexts * count + position, read))
    contexts = np.zeros(len(cases.counts), np.int32)
    contexts[chosen] = kinds
    return Integrated(group, chosen, contexts, len(examples), free, uncertain)


def _check(
    group: NormalGroup, row: Named, given: Mapping[str, np.ndarray], rows: np.ndarray, file: str | None
) -> None:
    """Refuse the first of the `rows` at which the group's integral is no density."""

    def refuse(faults: np.ndarray, message: str) -> None:
        if (marked := np.broadcast_to(np.atleast_2d(faults).any(axis=0), len(rows))).any():
            raise DataError(message, int(rows[marked].min()), file=file)

    refuse(
        ~is_distribution(row, given),
        f"a row of {' or '.join(group.members)} has a negative standard deviation",
    )
    if group.integral.exact:
        nodes = group.integral.integrate(
            [evaluate(each, {}, given) for each in row.arguments], posterior=False
        )
        for name in group.members:
            if (node := group.nodes[name] + (name in group.read)) in group.integral.observed:
                message = (
                    f"the rest of this row determines {name}, so it has no density; leave its column out"
                )
                refuse(nodes[node].variance == 0, message)
