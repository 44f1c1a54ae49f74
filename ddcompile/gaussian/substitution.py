"""Exact equations, which have no noise to divide by, each solved for one variable and substituted.

A form maps a variable's position to its weight. The position after the last variable stands for the number 1.
"""

from __future__ import annotations

import numpy as np

from ddcompile.gaussian.system import ROUNDING, System, row_entries, sparse_rows

Form = dict[int, float]


class Substitution:
    """`matrix` gives every variable, and 1, in terms of those that are not `solved`.

    An observed variable that the other observed ones determine is `redundant`: its form must come to zero.
    `log_volume` is ln of the Jacobian of the substitution.
    """

    def __init__(self, system: System, rows: np.ndarray, observed: np.ndarray) -> None:
        one = len(system)
        self._solutions: dict[int, Form] = {}
        self.redundant: dict[int, Form] = {}
        self.log_volume = 0.0
        known = {one, *observed.tolist()}
        entries = 0
        for row in rows.tolist():
            parents, weights = row_entries(system.weights, row)
            form = dict(zip(parents.tolist(), weights.tolist(), strict=True))
            form = self._reduced(form | {row: -1.0, one: system.intercepts.item(row)})
            system.afford(16 * (entries := entries + len(form)), "too many variables are defined", [row])
            if unknown := form.keys() - known:
                # The widest term is the one that the others pin down with the least cancellation.
                pivot = row if row in unknown else max(unknown, key=lambda i: abs(form[i]) * system.stds[i])
                weight = form.pop(pivot)
                self._solutions[pivot] = {i: -value / weight for i, value in form.items()}
                self.log_volume += np.log(abs(weight))
            else:
                self.redundant[row] = form
        for pivot in reversed(self._solutions):
            self._solutions[pivot] = self._reduced(self._solutions[pivot])
        self.solved = np.array(list(self._solutions), dtype=int)
        forms = [self._solutions.get(i, {i: 1.0}) for i in range(one + 1)]
        self.matrix = sparse_rows([list(f) for f in forms], [list(f.values()) for f in forms], one + 1)

    def _reduced(self, form: Form) -> Form:
        while pivots := [i for i in form if i in self._solutions]:
            for pivot in pivots:
                weight = form.pop(pivot)
                for i, value in self._solutions[pivot].items():
                    total = form.get(i, 0.0) + weight * value
                    form[i] = total if abs(total) > ROUNDING * abs(weight * value) else 0.0
        return {i: value for i, value in form.items() if value}
