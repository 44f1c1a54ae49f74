"""The explorer's session for a model or a fit, whatever its back end."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from ddcompile.api.circuit import Circuit
from ddcompile.backends.unrolled import UnrolledBackend
from ddcompile.errors import Error, EvidenceError, TooLargeError
from ddcompile.explorer import require
from ddcompile.explorer.details import Subject
from ddcompile.explorer.session import Session
from ddcompile.inference.arguments import positive_count
from ddcompile.render.parts import Focus
from ddcompile.sequences.evidence import SeriesEvidence

if TYPE_CHECKING:
    from ddcompile.api.fit import Fit
    from ddcompile.api.model import Model
    from ddcompile.api.posterior import Evidence
    from ddcompile.explorer.widget import Explorer

STEPS = 5  # of an open loop, unless the evidence has more
RELAXED_MEMORY = (
    4 * 2**20
)  # bytes; a click takes dozens of passes over a relaxed circuit, so that is kept small


def model_subject(model: Model, memory: float | None) -> Subject:
    return Subject(
        partial(model.compile, memory=memory),
        lambda: model,
        partial(model.solve, memory=memory),
        memory=memory,
    )


def fit_subject(fit: Fit) -> Subject:
    return Subject(lambda: fit.circuit, lambda: fit.model, fit.solve, "posterior", learnt=True)


def widget_for(subject: Subject, evidence: Evidence, focus: Focus, steps: int | None) -> Explorer:
    require("anywidget")
    from ddcompile.explorer.widget import Explorer

    return Explorer(session_for(subject, evidence, focus, steps))


def session_for(subject: Subject, evidence: Evidence, focus: Focus, steps: int | None) -> Session:
    """It is exact if any circuit fits, and otherwise relaxed."""
    try:
        return _session(subject, subject.compile(), evidence, focus, steps)
    except TooLargeError as refusal:
        if subject.learnt:  # A relaxed model would leave out the posterior's spread, or the data.
            raise
        try:
            relaxed = subject.model().relax(min(subject.memory or RELAXED_MEMORY, RELAXED_MEMORY))
        except Error:
            raise refusal from None
    return _session(subject, relaxed.compile(), evidence, focus, steps)


def _session(
    subject: Subject, circuit: Circuit, evidence: Evidence, focus: Focus, steps: int | None
) -> Session:
    """An open loop is explored as the ordinary network of its first steps."""
    backend = circuit.backend
    if not isinstance(backend, UnrolledBackend):
        if steps is not None:
            raise EvidenceError("steps is for a model with an open loop, such as 'for t in 1.. { }'")
        return Session(subject, circuit, evidence, focus)
    steps = None if steps is None else positive_count("steps", steps)
    series = SeriesEvidence(backend.columns, evidence)
    needed = series.horizon(series.tests)
    if steps is not None and steps < needed:
        raise EvidenceError(
            f"the evidence has {needed:,} steps, which is more than the {steps:,} to be shown"
        )
    length = max(needed, STEPS) if steps is None else steps
    return Session(
        subject._replace(model=lambda: subject.model().unroll(length)),
        Circuit(backend.unrolled(length, "explore")),
        series.by_step() | series.tests,
        focus,
    )
