"""What `query` and `sample` do differently for an open loop."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile.backends.unrolled import UnrolledAnswers

if TYPE_CHECKING:
    from ddcompile import Posterior
    from ddcompile.api.series import SeriesPosterior


def by_step(posterior: "Posterior", targets: list[str]) -> tuple[dict[str, Any], list[str], list[str]]:
    """The findings and the target variables, both with a name for each step, and the target components."""
    answers = posterior.answers
    assert isinstance(answers, UnrolledAnswers)
    variables = answers.named([name for name in targets if answers.columns.find(name)])
    components = answers.network.resolve([name for name in targets if not answers.columns.find(name)])[1]
    return answers.evidence.by_step(), variables, components


def long_rows(
    posterior: "SeriesPosterior", drawn: Mapping[str, np.ndarray], first: int
) -> dict[str, np.ndarray]:
    """Draws as the columns of a long table, whose cases are numbered from `first`."""
    columns, steps = posterior.answers.columns, posterior.steps
    count = len(next(iter(drawn.values())))
    keys = {
        columns.flat.unused_name("case"): np.arange(first, first + count).repeat(steps),
        columns.flat.unused_name("step"): np.tile(np.arange(steps) + columns.loop.first, count),
    }
    return keys | {
        name: cells.ravel() if cells.ndim > 1 else cells.repeat(steps) for name, cells in drawn.items()
    }
