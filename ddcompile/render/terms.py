"""One step of a circuit, node by node: its operands' entries, their products, and the sums of those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller

from ddcompile.compiler.excerpt import Excerpt, States, StepValues
from ddcompile.compiler.scalar import PRODUCT
from ddcompile.compiler.solver import Solver
from ddcompile.compiler.tree import KEPT, LEFT, RIGHT
from ddcompile.errors import listing
from ddcompile.model.evidence import Evidence
from ddcompile.render.labels import Text, wrapped
from ddcompile.render.nodes import MESSAGE, Node, draw_graph, eliminated_names, leaf_node, setting, sum_node
from ddcompile.render.picture import Picture
from ddcompile.render.style import GREY, counted


def draw_terms(solver: Solver, excerpt: Excerpt, evidence: Evidence, caption: Sequence[str]) -> Picture:
    """Nodes have the ids step12_entry3, step12_entry3_term5 and leaf4_entry1, which any other excerpt shares."""
    drawing = _Drawing(solver, excerpt, evidence)
    picture = draw_graph(drawing.nodes, drawing.edges, "LR", [*caption, *drawing.caption()])
    # Unframed clusters keep each sum beside its products, which would otherwise gather round a shared operand.
    for result, products in drawing.products.items():
        cluster = picture.part(f"cluster_{result}", label="", peripheries="0", margin="6")
        for key in (result, *products):
            cluster.node(key)
        picture.subgraph(cluster)
    return picture


class _Drawing:
    def __init__(self, solver: Solver, excerpt: Excerpt, evidence: Evidence) -> None:
        self.solver = solver
        self.plan = plan = solver.plan
        self.excerpt = excerpt
        self.evidence = evidence
        self.numbers = plan.step_numbers
        self.nodes: dict[str, Node] = {}
        self.edges: list[tuple[str, str]] = []
        self.products: dict[str, list[str]] = {}  # of each sum
        step = excerpt.step
        kept = plan.variables(step, KEPT)
        eliminated = plan.eliminated(step)
        # The states that all the entries share are given once, in the caption.
        self.shared = {
            variable: excerpt.entries[0].states[variable]
            for variable in kept
            if len({entry.states[variable] for entry in excerpt.entries}) == 1
        }
        # The last leaf is the constant one, which needs no product.
        operands = [each for each in plan.tensors[step, [LEFT, RIGHT]].tolist() if each != plan.leaves - 1]
        for entry in excerpt.entries:
            node = sum_node(solver, step) if eliminated else Node(PRODUCT)
            lines = [*node.lines, *self._settings(kept, entry.states)]
            if len(entry.terms) < entry.term_count or not entry.terms:
                lines.append(Text(f"{len(entry.terms)} of {counted(entry.term_count, 'term')} shown", GREY))
            result = self._add(step, entry.states, node._replace(lines=lines))
            for term in entry.terms:
                product = result
                if eliminated and len(operands) != 1:
                    product = f"{result}_term{self._place(eliminated, term)}"
                    node = Node(PRODUCT, self._settings(eliminated, term))
                    self.nodes[product] = self._valued(node, methodcaller("term", term))
                    self.edges.append((product, result))
                    self.products.setdefault(result, []).append(product)
                self.edges += ((self._add_operand(operand, term), product) for operand in operands)

    def _place(self, variables: list[int], states: States) -> int:
        place = 0
        for variable in variables:
            place = place * int(self.plan.shapes.sizes[variable]) + states[variable]
        return place

    def _words(self, variables: Sequence[int], states: States) -> list[str]:
        originals = self.solver.selection.variables
        return [setting(self.solver, self.evidence, originals[v], states[v]) for v in variables]

    def _settings(self, variables: list[int], states: States) -> list[Text]:
        words = self._words([variable for variable in variables if variable not in self.shared], states)
        return [Text(line, GREY) for line in wrapped("", words)] if words else []

    def _add(self, tensor: int, states: States, node: Node) -> str:
        owner = f"step{self.numbers[tensor]}" if tensor in self.numbers else f"leaf{tensor}"
        key = f"{owner}_entry{self._place(self.plan.variables(tensor, KEPT), states)}"
        self.nodes[key] = self._valued(node, methodcaller("entry", tensor, states))
        return key

    def _valued(self, node: Node, read: Callable[[StepValues], Iterable[float]]) -> Node:
        values, explanation = self.excerpt.values, self.excerpt.explanation
        if values is None:
            return node
        return node.valued(list(map(float, read(values))), list(read(explanation)) if explanation else [])

    def _add_operand(self, tensor: int, states: States) -> str:
        variables = self.plan.variables(tensor, KEPT)
        if tensor in self.numbers:
            title = Text(f"from step {self.numbers[tensor]}", bold=True)
            node = Node(MESSAGE, [title, *self._settings(variables, states)])
        else:
            node = leaf_node(self.solver, tensor, self._place(variables, states), self.evidence)
        return self._add(tensor, states, node)

    def caption(self) -> list[str]:
        plan, excerpt = self.plan, self.excerpt
        step, entries = excerpt.step, excerpt.entries
        eliminated = eliminated_names(self.solver, step)
        work = f"sums out {listing(eliminated)}" if eliminated else "multiplies"
        readers = plan.steps[(plan.tensors[plan.steps, LEFT : RIGHT + 1] == step).any(axis=1)].tolist()
        result = f"goes to step {self.numbers[readers[0]]}" if readers else "is the root"
        lines = [f"Step {self.numbers[step]} of {len(self.numbers)} {work}. Its result {result}."]
        if plan.cutset:
            states = ", ".join(self._words(plan.cutset, dict(enumerate(excerpt.pinned.tolist()))))
            lines.append(f"The root is a sum of {plan.slices:,} slices, and this is the one with {states}.")
        if len(entries) < excerpt.entry_count or any(len(each.terms) < each.term_count for each in entries):
            terms = counted(sum(len(entry.terms) for entry in entries), "term")
            total = f"{excerpt.entry_count:,} entries" if excerpt.entry_count > 1 else "1 entry"
            lines.append(
                f"It is too large to draw whole: this is {len(entries)} of its {total}, with {terms}."
            )
            chosen = "the MAP's and the likeliest" if excerpt.explanation else "the likeliest"
            lines.append(
                f"They are {chosen}. v and d count the rest too." if excerpt.values else "They are the first."
            )
        if self.shared:
            lines.append(f"Throughout, {', '.join(self._words(list(self.shared), self.shared))}.")
        return lines
