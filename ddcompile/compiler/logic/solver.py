"""A solver whose program comes from a decision diagram in place of an elimination order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddcompile.compiler.factors import FactorGraph, Sum
from ddcompile.compiler.leaves import lay_out
from ddcompile.compiler.logic.formula import Diagram, NodeTable, WeightedFormula
from ddcompile.compiler.logic.gates import MOST_ENTRIES, Gate, gate_of
from ddcompile.compiler.logic.listing import listed
from ddcompile.compiler.planner import first_plan
from ddcompile.compiler.request import Request, relevant_factors, select
from ddcompile.compiler.solver import Solver
from ddcompile.engine.program import LOGARITHMS, ONE, ZERO
from ddcompile.engine.runner import Runner
from ddcompile.engine.workspaces import Leaves
from ddcompile.errors import TooLargeError

# In a plan's multiply-adds.
TERM_WORK = 10  # running a listed term in logarithms
NODE_WORK = 300  # making a node of a binary decision diagram, and listing it if it is kept
LITERAL_WORK = 4  # visiting a literal in a search
ENTRY_WORK = 200  # reading a table's entry into a formula
SECOND_SHARE = 0.05  # of the effort, for the method that suits a formula less


@dataclass(frozen=True)
class DiagramPlan:
    """What others ask of a `Plan`, for a diagram."""

    method: str
    decisions: int
    work: float
    memory: float
    names: tuple[str, ...]
    steps: range
    widest: Sequence[str] = ()
    cutset: tuple[int, ...] = ()


class DiagramSolver(Solver):
    """It serves once `compile` has succeeded."""

    plan: DiagramPlan  # type: ignore[assignment]
    eliminates = False
    instantiable = False

    def __init__(self, graph: FactorGraph, request: Request) -> None:
        self.graph, self.request = graph, request
        self.selection = selection = select(graph, request._replace(observed=frozenset()))
        shapes, bounds = selection.shapes, selection.shapes.starts.tolist()
        members = selection.variables[shapes.scopes].tolist()
        self._scopes = [tuple(members[start:stop]) for start, stop in itertools.pairwise(bounds)]
        entries = np.array([*map(graph.entries, self._scopes)])
        entries[shapes.related] = 0
        self._place_leaves(entries)

    @cached_property
    def leaves(self) -> Leaves:
        tensors = self.selection.shapes.most_tensors
        leaves = lay_out(
            self.selection.tables, len(self.inputs), self.nodes, tensors, 0, self.graph.log_constant
        )
        leaves.tasks = (LOGARITHMS,)
        return leaves

    def compile(self, effort: float) -> bool:
        """Whether a diagram was found within the effort. The method that suits the formula less gets less of that."""
        if (
            ENTRY_WORK * self.nodes[-1] > effort
            or not (formula := self._formula())
            or self._needs_order(formula)
        ):
            return False
        clauses = sum(len(weights.scope) > 1 for weights in formula.weights)
        methods = (self._by_bdd, self._by_search)[:: 1 if len(formula.gates) > clauses else -1]
        for method, share in zip(methods, (1, SECOND_SHARE), strict=True):
            if diagram := method(formula, share * effort):
                self._adopt(diagram)
                return True
        return False

    def _by_bdd(self, formula: WeightedFormula, effort: float) -> Diagram | None:
        from ddcompile.compiler.logic import bdd

        return bdd.build(formula, effort / NODE_WORK, self.graph.memory)

    def _by_search(self, formula: WeightedFormula, effort: float) -> Diagram | None:
        from ddcompile.compiler.logic import search

        found = first_plan(self.selection.shapes, math.inf)
        order = self.selection.variables[found.order if found else slice(None)]
        return search.build(formula, order.tolist(), effort / LITERAL_WORK, self.graph.memory)

    def _needs_order(self, formula: WeightedFormula) -> bool:
        """Whether some sums must come before some maxima, which a diagram's order cannot promise."""
        request = self.request
        if not request.maximised or request.bound:
            return False
        summed = set(self.selection.variables.tolist()) - request.maximised - request.observed
        return any(self.graph.sizes[variable] > 1 for variable in summed - formula.gates.keys())

    def _formula(self) -> WeightedFormula | None:
        """None if some sum is too long to tabulate."""
        graph, request, selection = self.graph, self.request, self.selection
        gates: dict[int, Gate] = {}
        weights = [NodeTable(self._scopes[leaf], self._entries(leaf)) for leaf in range(len(self.inputs))]
        watched = set(selection.reported)
        pooled = {selection.factors[number] for number in request.pooled}
        for leaf, table in enumerate(selection.tables, len(self.inputs)):
            if gate := gate_of(graph, table):
                gates[table.child] = gate
            if gate and leaf not in watched:
                continue
            scope, nodes = self._scopes[leaf], self._entries(leaf)
            logs = self.leaves.logarithms[nodes]
            if (leaf in pooled or leaf not in watched) and len(scope) > 1:
                _, firsts, kinds = np.unique(logs.ravel(), return_index=True, return_inverse=True)
                nodes = nodes.ravel()[firsts][kinds].reshape(nodes.shape)
            nodes = np.where(
                logs == -math.inf, ZERO, np.where((logs == 0) & (leaf not in watched), ONE, nodes)
            )
            weights.append(
                NodeTable((), np.array(nodes.max())) if gate and leaf in pooled else NodeTable(scope, nodes)
            )
        for number in relevant_factors(graph, request) if len(selection.shapes.related) else ():
            if not isinstance(relation := graph.factors[number], Sum):
                continue
            if (gate := gate_of(graph, relation)) and gate.positions.min() >= 0:
                gates[relation.child] = gate
            elif graph.entries(relation.scope) <= MOST_ENTRIES:
                weights.append(NodeTable(relation.scope, np.where(relation.tabulated_logs(graph), ZERO, ONE)))
            else:
                return None
        variables = selection.variables.tolist()
        free = [variable for variable in variables if variable not in gates]
        maximised = frozenset(variables) if request.maximised and not request.bound else request.maximised
        apart = {self.places[variable] for variable in request.unobserved & gates.keys()}
        asked = [weights[leaf] for leaf in sorted(apart)]
        weights = [table for leaf, table in enumerate(weights) if leaf not in apart]
        return WeightedFormula(graph.sizes, free, gates, weights, asked, maximised, int(self.nodes[-1]))

    def _entries(self, leaf: int) -> np.ndarray:
        """A leaf's nodes, with an axis for each of its variables."""
        return np.arange(self.nodes[leaf], self.nodes[leaf + 1]).reshape(self.graph.shape(self._scopes[leaf]))

    def _adopt(self, diagram: Diagram) -> None:
        reported = [self._entries(leaf).ravel() for leaf in self.selection.reported]
        program = listed(
            diagram.terms, self.inputs, np.concatenate([self.bounds[:0], *reported]), self.bounds
        )
        self.leaves.log_scale -= math.log(diagram.copies)
        self.leaves.tensors = program.upward + 2
        self.whole = Runner(program, self.leaves, int(self.bounds[-1]), self._traced, self.graph.memory)
        self.multiply_adds = int(program.steps["work"][: program.upward].sum())
        self.plan = DiagramPlan(
            diagram.method,
            diagram.decisions,
            float(TERM_WORK * self.multiply_adds + 1),
            8.0 * program.nodes + program.offsets.nbytes,
            tuple(self.graph.names[variable] for variable in diagram.order),
            range(program.upward),
        )

    def strided(self, instance: object = None) -> Runner:
        raise TooLargeError(f"this needs an elimination order, and the circuit is {self.plan.method}")

    def held(self) -> float:
        return self.leaves.held()

    def release(self) -> None:
        """The program stays, since it is the plan too."""
        self.leaves.idle.clear()
