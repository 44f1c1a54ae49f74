"""A large circuit, with one box per step: what it multiplies, what it sums out, and what that costs."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from ddcompile.compiler import tree
from ddcompile.compiler.solver import Solver
from ddcompile.errors import EvidenceError, listing
from ddcompile.render.labels import Text, tooltip, wrapped
from ddcompile.render.nodes import LAMBDA, TIMES, eliminated_names, table_name
from ddcompile.render.parts import GLIMPSE, nearby, partial_caption
from ddcompile.render.picture import Picture, blank
from ddcompile.render.style import BLUE, GREY, VERMILION, counted, printable

MOST_STEPS = 3000
MOST_ABREAST = 24  # branches; a bushier tree is drawn on its side
MOST_NAMES = 12  # in one list of a box
SHADES = ("#FFFFFF", "#EAF3F9", "#CFE5F3", "#A6CFE9")  # by cost, from the cheapest step to the most expensive


def draw_steps(
    solver: Solver, around: set[int], depth: int, known: Collection[int], caption: Sequence[str]
) -> Picture:
    """With variables in `around`, only the steps within `depth` links of those that run over them are drawn.

    The `known` variables have one state each, which lowers the costs.
    """
    plan, originals = solver.plan, solver.selection.variables
    sizes = np.where(np.isin(originals, list(known)), 1, plan.shapes.sizes)
    costs = dict(zip(plan.steps.tolist(), plan.step_work(sizes).round().tolist(), strict=True))
    operands = dict(zip(costs, plan.tensors[plan.steps, tree.LEFT : tree.RIGHT + 1].tolist(), strict=True))
    edges = [(operand, step) for step, pair in operands.items() for operand in pair if operand in costs]
    costliest = max(costs, key=costs.__getitem__)

    shown, seeds = set(costs), [costliest]
    if around:
        # An indicator is its variable's leaf, and joins a step even if it has a single state.
        asked = set(np.flatnonzero(np.isin(originals, list(around))).tolist())
        leaves = set(map(solver.places.get, around))
        seeds = [
            s for s in costs if asked.intersection(plan.variables(s)) or leaves.intersection(operands[s])
        ]
        if not seeds:
            names = listing([solver.graph.names[variable] for variable in sorted(around)])
            raise EvidenceError(
                f"no step of this circuit runs over {names}, which it compiles only on demand; "
                "to draw that part, give it as evidence, or use compile(targets=[...])"
            )
        shown = set(nearby(edges, seeds, depth, MOST_STEPS + 1))
    if len(shown) > MOST_STEPS:
        shown = set(nearby(edges, seeds, depth if around else math.inf, GLIMPSE))
    cut = {step for edge in edges if not shown.issuperset(edge) for step in edge}

    sources = len(shown - {step for operand, step in edges if operand in shown})
    picture = blank(rankdir="LR" if sources > MOST_ABREAST else "BT", nodesep="0.2", ranksep="0.3")
    numbers = plan.step_numbers
    for step in sorted(shown):
        gone = eliminated_names(solver, step)
        over = [plan.shapes.names[variable] for variable in plan.variables(step, tree.KEPT)]
        leaves_in = [line for operand in operands[step] for line in _leaf_lines(solver, operand)]
        observed = [
            solver.graph.names[v] for v in map(originals.__getitem__, plan.variables(step)) if v in known
        ]
        lines = [
            Text(f"step {numbers[step]}", BLUE, bold=True),
            Text(f"sum out {listing(gone, 3)}" if gone else "multiply", bold=True),
            *(Text(line, GREY) for line in leaves_in),
            *(Text(line) for line in _listed("keeps ", over)),
            *(Text(line, VERMILION) for line in _listed("observed ", observed)),
            Text(counted(int(costs[step]), "multiply-add"), bold=True),
        ]
        shade = SHADES[int((costs[step] / costs[costliest]) ** 0.4 * (len(SHADES) - 0.01))]
        picture.card(
            f"step {numbers[step]}",
            lines,
            id=f"step{numbers[step]}",
            shape="box",
            style="filled,dashed" if step in cut else "filled",
            color=BLUE,
            fillcolor=shade,
            penwidth="3" if step == costliest else "1",
            tooltip=tooltip(f"step {numbers[step]}, over {', '.join(gone + over) or 'nothing'}"),
        )
    picture.edges((f"step {numbers[a]}", f"step {numbers[b]}") for a, b in edges if a in shown and b in shown)
    legend = [
        f"{counted(len(costs), 'step')}, {counted(int(sum(costs.values())), 'multiply-add')} before zeros are pruned.",
        "Darker steps cost more. The option step opens one by its number.",
    ]
    return picture.captioned(*caption, *legend, *partial_caption(len(shown), len(costs), "steps"))


def _leaf_lines(solver: Solver, tensor: int) -> list[str]:
    """Nothing for a step's result, or for the constant one."""
    selection, names = solver.selection, solver.graph.names
    if tensor < len(selection.inputs):
        return _listed(f"{TIMES} {LAMBDA} ", [names[solver.request.indicators[selection.inputs[tensor][0]]]])
    if tensor >= len(selection.inputs) + len(selection.tables):
        return []
    table = selection.tables[tensor - len(selection.inputs)]
    opening, members, ending = table_name(table, [names[variable] for variable in table.scope])
    opening = f"{TIMES} {printable(opening, 44)}"
    return _listed(opening, members, ending) or [opening + ending]


def _listed(opening: str, names: list[str], ending: str = "") -> list[str]:
    words = [printable(name, 28) for name in dict.fromkeys(names)]
    if len(words) > MOST_NAMES:
        words[MOST_NAMES - 1 :] = [f"and {len(words) - MOST_NAMES + 1} more"]
    return wrapped(f"{opening}{words[0]}{', ' * (len(words) > 1)}", words[1:], ending) if words else []
