"""The expressions whose mean has a closed form: sums of quadratics and of tests on one linear combination.

Each answer is an array, with an entry for each of the Gaussians that `moments` describes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ddcompile.errors import EvidenceError
from ddcompile.families.named import tails
from ddcompile.gaussian.covariance import covariance_roots, lengths
from ddcompile.gaussian.system import System, sparse_rows
from ddcompile.model.expressions import COMPARISONS, TESTS, Expression, Number, Operation, apply
from ddcompile.model.linear import linear_form

Form = Mapping[str | None, float]  # a weight by variable, with the constant under None
# The means of some forms, with axes (..., form), and a root of their covariance, with axes (..., form, noise).
Moments = Callable[[Sequence[Form]], tuple[np.ndarray, np.ndarray]]


def expectation(moments: Moments, expression: Expression) -> np.ndarray:
    if (form := linear_form(expression)) is not None:
        return moments([form])[0][..., 0]
    match expression:
        case Operation(operator, _) if operator in TESTS:
            return probability(moments, expression)
        case Operation("+" | "neg" as operator, terms) | Operation("/" as operator, (_, Number()) as terms):
            mean = apply(operator, [expectation(moments, term) for term in terms])
            if np.isfinite(mean).all():
                return mean
        case Operation("^", (base, Number(2))):
            return expectation(moments, Operation("*", (base, base)))
        case Operation("*", factors):
            scale = float(np.prod([factor.value for factor in factors if isinstance(factor, Number)]))
            varying = [factor for factor in factors if not isinstance(factor, Number)]
            if len(varying) == 1:
                return scale * expectation(moments, varying[0])
            if len(varying) == 2:
                means, root = moments(_forms(varying))
                return scale * (means.prod(axis=-1) + root.prod(axis=-2).sum(axis=-1))
    raise _no_closed_form()


def probability(moments: Moments, test: Expression) -> np.ndarray:
    sides: list[Expression] = []

    def compiled(part: Expression) -> Callable[[np.ndarray], np.ndarray]:
        """The test as a function of the differences between the sides of its comparisons."""
        match part:
            case Number(value) if value in (0, 1):
                return lambda _: np.array(value)
            case Operation("!=", (Operation(operator) as inner, Number(0))) if operator in TESTS:
                return compiled(inner)
            case Operation(operator, (left, right)) if operator in COMPARISONS:
                sides.append(Operation("+", (left, Operation("neg", (right,)))))
                row = len(sides) - 1
                return lambda differences: apply(operator, [differences[..., row, :], np.zeros(())])
            case Operation(operator, operands) if operator in TESTS:
                parts = [compiled(operand) for operand in operands]
                return lambda differences: apply(operator, [each(differences) for each in parts])
        raise EvidenceError('an event on real variables is a comparison, such as "X > 1" or "0 < X - Y < 2"')

    holds = compiled(test)
    means, root = moments(_forms(sides or [Number(0)]))
    # Every difference must be its mean plus a multiple of the same standard normal number.
    sizes = lengths(root)
    widest = sizes.argmax(axis=-1)[..., None, None]
    direction = np.take_along_axis(root / np.where(sizes > 0, sizes, 1)[..., None], widest, axis=-2)
    slopes = (root * direction).sum(axis=-1, keepdims=True)
    if (lengths(root - slopes * direction) > 1e-12 * sizes).any():
        raise _no_closed_form()
    with np.errstate(all="ignore"):
        crossings = np.where(sizes > 0, -means / slopes[..., 0], 0).clip(-40, 40)
    cuts = np.sort(np.concatenate([crossings, np.broadcast_to([-40, 0, 40], (*means.shape[:-1], 3))], -1))
    below, above = tails("normal", (0.0, 1.0), cuts)
    probabilities = np.where(cuts[..., 1:] <= 0, np.diff(below), -np.diff(above))
    middles = (cuts[..., None, 1:] + cuts[..., None, :-1]) / 2
    return np.minimum((probabilities * holds(means[..., None] + slopes * middles)).sum(axis=-1), 1.0)


def _forms(expressions: Sequence[Expression]) -> list[Form]:
    forms: list[Form] = [form for each in expressions if (form := linear_form(each)) is not None]
    if len(forms) < len(expressions):
        raise _no_closed_form()
    return forms


def system_moments(system: System, forms: Sequence[Form]) -> tuple[np.ndarray, np.ndarray]:
    position = {name: i for i, name in enumerate(system.names)}
    columns = [[position[name] for name in form if name is not None] for form in forms]
    weights = [[weight for name, weight in form.items() if name is not None] for form in forms]
    matrix = sparse_rows(columns, weights, len(system))
    ((_, root),) = covariance_roots(system.extended(matrix), [len(system) + np.arange(len(forms))])
    return apply("+", [matrix @ system.mean, np.array([form.get(None, 0.0) for form in forms])]), root


def _no_closed_form() -> EvidenceError:
    return EvidenceError(
        "on real variables, an expression must be linear or quadratic, or compare one linear combination "
        "with numbers; for anything else, average over sample()"
    )
