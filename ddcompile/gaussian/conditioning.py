"""A system given some of its variables. All the work but one solve depends only on which, not on their values.

Only the ancestors of the observed variables change their equations. The rest keep theirs, digit for digit.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy

from ddcompile.errors import ImpossibleEvidenceError
from ddcompile.gaussian.covariance import marginal_stds
from ddcompile.gaussian.elimination import Elimination
from ddcompile.gaussian.substitution import Substitution
from ddcompile.gaussian.system import AGREEMENT, Indices, Sparse, System, finite
from ddcompile.numerics import LOG_ROOT_TAU


class Conditioning:
    """The posterior's equations, by eliminating the observed variables' ancestors in a sparse least squares problem.

    `independent` lists the observed variables that the others do not determine, and `log_peak` is their log density at
    their mean.
    """

    def __init__(self, prior: System, observed: Indices) -> None:
        self.prior = prior
        self.observed = np.asarray(observed, dtype=int)
        relevant = prior.heights(observed) >= 0
        ancestors, barren = prior.order[relevant[prior.order]], prior.order[~relevant[prior.order]]
        noisy = ancestors[prior.stds[ancestors] > 0]
        exact = Substitution(prior, ancestors[prior.stds[ancestors] == 0], self.observed)
        self._redundant = exact.redundant
        self.independent = [i for i in self.observed.tolist() if i not in exact.redundant]
        unknowns = np.setdiff1d(ancestors, np.append(self.observed, exact.solved))

        def afford(floats: float, blamed: Indices) -> None:
            prior.afford(floats, "the evidence ties too many variables together", blamed)

        size = len(prior)
        rows = scipy.sparse.hstack([prior.equations, -prior.intercepts[:, None]], format="csr")
        scaling = scipy.sparse.csr_array(
            (1 / prior.stds[noisy], (range(len(noisy)), noisy)), (len(noisy), size)
        )
        self._errors = scaling @ rows @ exact.matrix  # In standard deviations, from the variables and 1.
        finite(self._errors.data)
        self._elimination = solved = Elimination(
            self._errors[:, :size] @ _only(unknowns, size), unknowns, afford
        )
        scales = np.abs(solved.scales)
        log_volume = np.log(prior.stds[noisy]).sum() - np.log(scales[unknowns]).sum() + exact.log_volume
        self.log_peak = -float(log_volume) - len(self.independent) * LOG_ROOT_TAU + 0.0

        defined = _only(exact.solved, size) @ exact.matrix[:size]
        self._shape = replace(
            prior,
            weights=solved.weights + defined[:, :size] + _only(barren, size) @ prior.weights,
            intercepts=np.where(relevant, defined[:, [size]].toarray()[:, 0], prior.intercepts),
            stds=finite(np.where(relevant, scales, prior.stds)),
            order=np.concatenate([self.observed, solved.order, exact.solved, barren]),
        )

    @cached_property
    def stds(self) -> np.ndarray:
        """Each variable's marginal standard deviation."""
        return marginal_stds(self._shape, np.arange(len(self.prior)))

    def given(self, values: np.ndarray) -> tuple[System, float]:
        """The posterior, and the log density of the values of the independent observed variables."""
        point = np.append(np.zeros(len(self.prior)), 1.0)
        point[self.observed] = values
        for row, form in self._redundant.items():
            terms = point[list(form)] * list(form.values())
            if abs(terms.sum()) > AGREEMENT * np.abs(terms).sum():
                raise ImpossibleEvidenceError(
                    f"the evidence is impossible: {self.prior.names[row]} is exactly "
                    f"{point[row] + terms.sum():.12g}, not {point[row]:.12g}"
                )
        intercepts = self._shape.intercepts + point[:-1]
        with np.errstate(all="ignore"):
            errors = self._errors @ point
            shift, squares = self._elimination.solve(-errors)
            intercepts += shift
            if np.abs(errors).max(initial=0) > 1e3:  # A second solve, from the answer, restores its digits.
                point[:-1] = self._shape.propagate(intercepts)
                shift, squares = self._elimination.solve(-(self._errors @ point))
                intercepts += shift
        return replace(self._shape, intercepts=finite(intercepts)), self.log_peak - squares / 2


def _only(indices: np.ndarray, size: int) -> Sparse:
    """The diagonal matrix that keeps these rows or columns and empties the others."""
    return scipy.sparse.csr_array((np.ones(len(indices)), (indices, indices)), (size, size))
