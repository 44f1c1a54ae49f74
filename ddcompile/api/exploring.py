"""The explorer's session for a circuit, whatever its back end."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ddcompile.api.circuit import Circuit
from ddcompile.backends.unrolled import UnrolledBackend
from ddcompile.errors import EvidenceError
from ddcompile.explorer.session import Session
from ddcompile.inference.arguments import positive_count
from ddcompile.render.parts import Focus
from ddcompile.sequences.evidence import SeriesEvidence

if TYPE_CHECKING:
    from ddcompile.api.model import Model
    from ddcompile.api.posterior import Evidence

STEPS = 5  # of an open loop, unless the evidence has more


def session_for(
    circuit: Circuit,
    evidence: Evidence,
    focus: Focus,
    steps: int | None,
    tables: Callable[[], Model],
    means: str,
) -> Session:
    """An open loop is explored as the ordinary network of its first steps. See `Session` for the rest."""
    backend = circuit.backend
    if not isinstance(backend, UnrolledBackend):
        if steps is not None:
            raise EvidenceError("steps is for a model with an open loop, such as 'for t in 1.. { }'")
        return Session(circuit, evidence, focus, tables, means)
    steps = None if steps is None else positive_count("steps", steps)
    series = SeriesEvidence(backend.columns, evidence)
    needed = series.horizon(series.tests)
    if steps is not None and steps < needed:
        raise EvidenceError(
            f"the evidence has {needed:,} steps, which is more than the {steps:,} to be shown"
        )
    length = max(needed, STEPS) if steps is None else steps
    unrolled = Circuit(backend.unrolled(length, "explore"))
    return Session(unrolled, series.by_step() | series.tests, focus, lambda: tables().unroll(length), means)
