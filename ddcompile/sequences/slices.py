"""One step of an open loop as a program, for a pattern of evidence and a question. No length enters here.

Every CPT is a leaf that the loop fills in from an array of weights, so one program serves all values of the parameters.
A column that is always given is no variable of the program: its state picks the part of each CPT that is loaded.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ddcompile.compiler.factors import Scope, TableFactor, union
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver
from ddcompile.compiler.tree import KEPT
from ddcompile.engine.lanes import WIDTH
from ddcompile.engine.loop_layout import AGAIN, BY_POSITION, CONSTANT, HEAD, LoopProgram
from ddcompile.engine.program import LOGARITHMS, NOTES, STRIDED
from ddcompile.lowering.graph import Lowering
from ddcompile.model.loop import OUTSIDE, Lagged
from ddcompile.model.network import Network
from ddcompile.model.statements import Definition, Table
from ddcompile.sequences.groups import StepGroups
from ddcompile.sequences.template import Family, Template

MARGINALS, COUNTS, BEST, SAMPLE = "marginals", "counts", "best", "sample"


class Pattern(NamedTuple):
    """All that a slice's program depends on. The sets are of columns."""

    observed: frozenset[str]  # given at some step
    complete: frozenset[str]  # given at every step
    question: str = MARGINALS
    targets: tuple[str, ...] = ()  # whose marginals or states are wanted
    soft: frozenset[str] = frozenset()  # given as likelihoods at some step
    carried: frozenset[str] = frozenset()  # outside the loop, and in every message even if not needed
    covered: frozenset[str] = frozenset()  # kept even if barren, since later evidence may depend on them
    counted: bool = False  # whether a SAMPLE also says which entry of each CPT it used


@dataclass(frozen=True)
class Leaf:
    """A table that the loop loads, over these variables of the slice's graph.

    | kind | its weights |
    |---|---|
    | "cpt" | a row for each state of the `looked` keys, which are the first of the CPT's `axes`, in that order |
    | "measured", "likelihood" | a row for each step |
    | "indicator" | a window onto zeros around a one, or onto ones for a missing state |
    | "ones" | one row, whose marginal or pick is wanted |

    A CPT whose child is looked up has one more state of it, first, which is for a missing cell and holds ones.
    """

    kind: str
    family: Family | None
    scope: Scope
    size: int
    looked: tuple[Lagged, ...] = ()
    axes: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()  # of the looked keys

    @property
    def by_step(self) -> bool:
        return self.kind in ("measured", "likelihood")

    @property
    def padded(self) -> bool:
        return self.kind == "cpt" and self.family is not None and self.family.child in self.looked

    @property
    def length(self) -> int:
        """Of its weights, unless they are by step."""
        return 3 * self.size - 1 if self.kind == "indicator" else math.prod(self.shape) * self.size

    def index(self, states: Sequence[Any]) -> Any:
        """From the looked keys' states, or arrays of them. Only a child may be missing, and it comes last."""
        if self.kind == "indicator":
            return states[0] - (states[0] < 0) * (self.size - 1)
        index = states[0]
        for state, size in zip(states[1:], self.shape[1:], strict=True):
            index = index * size + state
        return index


class Slice:
    """The program of one phase. `known` columns are looked up, and `incoming` and `outgoing` are the messages' axes.

    `reports` gives the place among a step's results of each target's marginal. For a measured target that is the
    marginal of its free parents, and for COUNTS each CPT with measurements has a place under its child's column.
    """

    def __init__(self, template: Template, phase: int, pattern: Pattern, memory: float) -> None:
        self.template = template
        self.phase = phase
        self.pattern = pattern
        relevant = template.relevant([*pattern.observed, *pattern.targets, *pattern.covered])
        self.known = pattern.complete | template.inputs | template.measured
        self.families = [each for each in template.families[phase] if each.child.column in relevant]
        self._parents = {parent for column in relevant for parent in template.parents[column]}
        carried = [Lagged(column, OUTSIDE) for column in sorted(pattern.carried - self.known)]
        self.outgoing = union(template.interface(phase, relevant, self.known), carried)
        before = union(template.interface(phase - 1, relevant, self.known), carried) if phase else ()
        self.incoming = tuple(key.later() for key in before)
        self.groups = groups = StepGroups(template, phase, pattern.observed, pattern.complete)
        for group in groups.joined:
            group.afford(template.core, groups.free(group), memory, WIDTH)
        self._lowering = self._lowered(memory)
        self.leaves = self._tables()
        self.leaves += self._indicators()
        self._plan()

    def _lowered(self, memory: float) -> Lowering:
        """The definitions and factors, over all the variables that this step sees."""
        core = self.template.core
        keys = [*self.incoming, *(key for each in self.families for key in (each.child, *each.parents))]
        names = (self.template.name(key, self.phase) for key in keys)
        variables = {name: core.variables[name] for name in names}
        defined = {
            each.name: each.statement for each in self.families if isinstance(each.statement, Definition)
        }
        self.defined = tuple(defined)
        weighing = (
            (core.factors, core.features, core.variable_constraints) if self.phase == 0 else ((), (), ())
        )
        network = Network(variables, defined, core.parameters, *weighing)
        lowering = Lowering(network, memory)
        lowering.add_definitions(variables)
        lowering.add_undirected()
        return lowering

    def scope(self, keys: Sequence[Lagged]) -> Scope:
        return self._lowering.scope(self.template.name(key, self.phase) for key in keys)

    def shape(self, keys: Sequence[Lagged]) -> tuple[int, ...]:
        return self._lowering.graph.shape(self.scope(keys))

    def family(self, column: str) -> Family:
        """Of a measured column, with all that its posterior depends on."""
        return self.groups.family(next(each.name for each in self.families if each.child.column == column))

    def free(self, family: Family) -> tuple[Lagged, ...]:
        return tuple(key for key in family.parents if key.column not in self.known)

    def _leaf(self, kind: str, family: Family | None, keys: Sequence[Lagged], **more: tuple) -> Leaf:
        return Leaf(kind, family, self.scope(keys), math.prod(self.shape(keys)), **more)

    def _tables(self) -> list[Leaf]:
        pattern, leaves = self.pattern, []
        for family in self.families:
            table, column = family.statement, family.child.column
            if not isinstance(table, Table):
                continue
            if family.name in self.groups.carriers:
                family = self.family(column)
            elif family.name in self.groups.absorbed:
                continue
            if self.template.core.reads_measurements(table):
                child = [] if column in self.template.measured else [family.child]
                leaves.append(self._leaf("measured", family, [*self.free(family), *child]))
                continue
            # A leaf of the network needs no sum over its states, even where it is missing.
            childless = not (column in self._parents or column in pattern.targets or column in pattern.soft)
            absorbed = (
                childless and column not in pattern.carried and not self.template.core.undirected_scopes
            )
            keys = [*family.parents, family.child]
            looked = [key for key in keys if key.column in self.known or (key == family.child and absorbed)]
            free = [key for key in keys if key not in looked]
            shape = tuple(
                size + (key == family.child) for key, size in zip(looked, self.shape(looked), strict=True)
            )
            axes = tuple(map(keys.index, [*looked, *free]))
            leaves.append(self._leaf("cpt", family, free, looked=tuple(looked), axes=axes, shape=shape))
        return leaves

    def _indicators(self) -> list[Leaf]:
        """For the observed variables that are axes of some table."""
        pattern, template = self.pattern, self.template
        used = {v for each in (*self.leaves, *self._lowering.graph.factors) for v in each.scope}
        children = {family.child for family in self.families}
        leaves = []
        for name, variable in self._lowering.numbers.items():
            key = template.key(name, self.phase)
            fresh = key in children or key.column in pattern.carried
            if key.column in pattern.soft and fresh:
                leaves.append(self._leaf("likelihood", None, [key], looked=(key,)))
            given = key.column in self.known or (fresh and key.column in pattern.observed)
            if given and (variable in used or key in self.incoming):
                leaves.append(self._leaf("indicator", None, [key], looked=(key,)))
        return leaves

    def _holder(self, scope: Scope) -> int:
        """The number of a leaf with just these variables, which is added if there is none."""
        for number, leaf in enumerate(self.leaves):
            if leaf.scope == scope:
                return number
        self.leaves.append(Leaf("ones", None, scope, self._lowering.graph.entries(scope)))
        return len(self.leaves) - 1

    def _wanted(self) -> dict[str, Scope]:
        """By column, the variables whose marginal or pick is reported."""
        pattern, measured = self.pattern, self.template.measured
        if pattern.question == COUNTS:
            tables = (leaf for leaf in self.leaves if leaf.kind == "measured")
            return {leaf.family.child.column: leaf.scope for leaf in tables if leaf.family}
        wanted = {}
        for family in self.families:
            column = family.child.column
            if column in pattern.targets and column in measured and pattern.question == MARGINALS:
                wanted[column] = self.scope(self.free(self.family(column)))
            elif column in pattern.targets and column not in self.known:
                wanted[column] = self.scope([family.child])
        return wanted

    def _plan(self) -> None:
        pattern, graph = self.pattern, self._lowering.graph
        self.kept = self.scope(self.outgoing)
        self.wanted = self._wanted()
        tracing = pattern.question in (BEST, SAMPLE)
        cpts = [number for number, leaf in enumerate(self.leaves) if leaf.kind == "cpt"]
        self.tallied = cpts if pattern.question == COUNTS else []
        # What lies within the outgoing message is read from there, which saves a derivative.
        self.holders = {
            scope: self._holder(scope) for scope in self.wanted.values() if not set(scope) <= set(self.kept)
        }
        self.traced = list(self.holders.values())
        if pattern.counted:
            self.traced += (n for n, leaf in enumerate(self.leaves) if leaf.kind in ("cpt", "measured"))
        scopes = [*(leaf.scope for leaf in self.leaves), self.scope(self.incoming)]
        for scope in scopes:
            graph.reserve(scope, "a table of one step")
        factors = [
            graph.add(TableFactor(scope, np.broadcast_to(1.0, graph.shape(scope)))) for scope in scopes
        ]
        derived = [n for n in self.tallied if not set(self.leaves[n].scope) <= set(self.kept)]
        self._watched = [] if tracing else list(union(self.holders.values(), derived, [len(self.leaves)]))
        built = graph.build()
        maximised: set[int] = set()
        if pattern.question == BEST:
            given = (
                leaf.scope[0]
                for leaf in self.leaves
                if leaf.kind == "indicator" and leaf.looked[0].column in self.known
            )
            maximised = built.determined_by([*itertools.chain(*self.wanted.values()), *scopes[-1], *given])
        request = Request(
            maximised=frozenset(maximised),
            inputs=tuple(factors),
            watched=tuple(factors[number] for number in self._watched),
            indexing="strided",
            kept=self.kept,
        )
        self.solver = Solver(built, request)

    @cached_property
    def reports(self) -> dict[str, slice]:
        if self.pattern.question in (BEST, SAMPLE):
            return {}
        ends = list(itertools.accumulate(map(self.solver.graph.entries, self.wanted.values()), initial=0))
        return {
            column: slice(*pair) for column, pair in zip(self.wanted, itertools.pairwise(ends), strict=True)
        }

    @cached_property
    def bases(self) -> list[int]:
        """Where each leaf's weights start. Those by step come last, `row` of them for each step."""
        fixed = itertools.accumulate((0 if leaf.by_step else leaf.length for leaf in self.leaves), initial=0)
        stepped = itertools.accumulate((leaf.size * leaf.by_step for leaf in self.leaves), initial=self.fixed)
        return [
            late if leaf.by_step else early
            for leaf, early, late in zip(self.leaves, fixed, stepped, strict=False)
        ]

    @cached_property
    def fixed(self) -> int:
        return sum(leaf.length for leaf in self.leaves if not leaf.by_step)

    @cached_property
    def row(self) -> int:
        return sum(leaf.size for leaf in self.leaves if leaf.by_step)

    @cached_property
    def indexed(self) -> list[Leaf]:
        """The leaves that take a line of indices, in order."""
        return [leaf for leaf in self.leaves if leaf.looked and not leaf.by_step]

    def fixed_weights(self, tables: Mapping[str, np.ndarray]) -> np.ndarray:
        """Those that are not by step, from the probabilities of each CPT without measurements."""
        weights = np.ones(self.fixed)
        for leaf, base in zip(self.leaves, self.bases, strict=True):
            if leaf.kind == "indicator":
                weights[base : base + 2 * leaf.size - 1] = np.arange(1 - leaf.size, leaf.size) == 0
            elif leaf.kind == "cpt" and leaf.family:
                rows = self.rows_of(leaf, weights[base : base + leaf.length])
                rows[:] = tables[leaf.family.name].transpose(leaf.axes).reshape(rows.shape)
        return weights

    @staticmethod
    def rows_of(leaf: Leaf, weights: np.ndarray) -> np.ndarray:
        """A view of the part of a leaf's weights that holds its CPT."""
        return weights.reshape(-1, leaf.shape[-1], leaf.size)[:, 1:] if leaf.padded else weights

    @cached_property
    def log_floor(self) -> float:
        """ln of a floor under any product of the non-zero entries of the factors and definitions."""
        leaves, first = self.solver.leaves, len(self.solver.inputs)
        lows = leaves.linear[NOTES + 2 * first : NOTES + 2 * (first + len(self.solver.selection.tables)) : 2]
        return -math.inf if leaves.tasks == (LOGARITHMS,) else float(np.log(lows).sum())

    def states_within(self, scope: Scope) -> np.ndarray:
        """For each entry of the outgoing message, the joint state of some of its variables."""
        graph = self.solver.graph
        states = np.indices(graph.shape(self.kept), sparse=True)
        joint = np.zeros(graph.shape(self.kept), np.int32)
        for variable in scope:
            joint = joint * graph.sizes[variable] + states[self.kept.index(variable)]
        return joint.ravel()

    @cached_property
    def loop(self) -> LoopProgram:
        solver = self.solver
        program = solver.strided().program
        root = program.steps[program.upward - 1]
        axes = solver.selection.variables[solver.plan.variables(root["tensor"], KEPT)]
        order = self.states_within(tuple(axes.tolist())).astype(np.int64)
        inlet, inlet_size = solver.inputs["node"][-1].item(), solver.inputs["size"][-1].item()
        root_derivative = program.nodes - len(order)
        width = max(len(order), inlet_size)
        future = program.nodes + HEAD + width
        sums = future + width
        derivatives = dict(zip(self._watched, np.split(program.reads, program.groups[1:-1]), strict=False))

        sources = [
            (self.holders.get(self.wanted[column], -1), self.wanted[column]) for column in self.reports
        ]
        sources += ((number, self.leaves[number].scope) for number in self.tallied)
        ends = list(itertools.accumulate((solver.graph.entries(scope) for _, scope in sources), initial=sums))
        reads = [np.zeros((0, 3), np.int64)]
        for (number, scope), first in zip(sources, ends, strict=False):
            if set(scope) <= set(self.kept):
                lines = [root["out"] + order, root_derivative + order, first + self.states_within(scope)]
            else:
                pairs = derivatives[number]
                lines = [pairs[:, 0], pairs[:, 1], first + np.arange(len(pairs))]
            reads.append(np.stack(lines, axis=1))

        tallies = dict(zip(self.tallied, ends[len(self.reports) :], strict=False))
        lines_of_indices = itertools.count()
        leaves = np.zeros((len(self.leaves), AGAIN + 1), np.int64)
        for number, (leaf, base) in enumerate(zip(self.leaves, self.bases, strict=True)):
            if leaf.by_step:
                place = base, self.row, BY_POSITION
            elif leaf.kind == "indicator":
                place = base + leaf.size - 1, -1, next(lines_of_indices)
            elif leaf.looked:
                place = base + leaf.size * leaf.padded, leaf.size, next(lines_of_indices)
            else:
                place = base, 0, CONSTANT
            leaves[number, :AGAIN] = solver.nodes[number], leaf.size, *place, tallies.get(number, -1)

        steps = program.steps.copy()
        single = (steps["kind"] == STRIDED) & (steps["work"] == steps["size"])
        steps["maximise"] |= single  # A lone term is its own maximum, which in logarithms is the quicker.
        upward, downward = np.split(steps, [program.upward])
        needed = self._read_again(upward, downward, single[: program.upward])
        again = upward[np.isin(upward["tensor"], needed)]
        leaves[:, AGAIN] = np.isin(np.arange(len(leaves)), [*needed, *self._watched])
        traced = [(number, solver.nodes[number]) for number in (len(self.leaves), *self.traced)]
        return LoopProgram(
            steps=np.concatenate([upward, again, downward]),
            offsets=program.offsets,
            leaves=leaves,
            order=order,
            reads=np.concatenate(reads),
            traced=np.array(traced, np.int64),
            upward=program.upward,
            again=program.upward + len(again),
            inlet=inlet,
            inlet_size=inlet_size,
            inlet_derivative=derivatives[len(self.leaves)][0, 1].item() if derivatives else 0,
            root=root["out"].item(),
            root_derivative=root_derivative,
            width=width,
            scratch=program.nodes,
            future=future,
            sums=sums,
            reported=ends[len(self.reports)] - sums,
            nodes=ends[-1] + solver.leaves.tensors * (self.pattern.question in (BEST, SAMPLE)),
        )

    def _read_again(self, upward: np.ndarray, downward: np.ndarray, single: np.ndarray) -> list[int]:
        """The tensors that the way back reads. Only messages are stored, so it makes those again."""
        needed = set(downward["right_tensor"].tolist())
        if self.pattern.question == SAMPLE:
            needed.update(upward["tensor"].tolist())
        for step, alone in zip(upward[::-1], single[::-1], strict=True):
            if step["tensor"] in needed or (self.pattern.question == BEST and not alone):
                needed.update((step["left_tensor"], step["right_tensor"]))
        return list(needed)

    def held(self) -> float:
        return self.solver.plan.memory * (1 + 16 * (self.solver.plan.memory < 2**24))
