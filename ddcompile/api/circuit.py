"""A compiled model, ready for evidence."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ddcompile.api.posterior import Evidence, Posterior, answers_for
from ddcompile.backends.base import Backend, Names
from ddcompile.backends.choice import backend_for
from ddcompile.errors import Error, EvidenceError
from ddcompile.formats.files import FilePath, split_name
from ddcompile.formats.saved import read_circuit, write_circuit
from ddcompile.render.parts import DEPTH, focus_on
from ddcompile.render.sheets import Section, Tabular

if TYPE_CHECKING:
    from ddcompile.render.picture import Picture
    from ddcompile.sequences.belief import Belief


class Circuit(Tabular):
    """A model compiled to an arithmetic circuit. Get one from `Model.compile` or `load_circuit`.

    Compile once, and then call `given` for each case or `batch` for a table. It is immutable, picklable, and
    safe to share among threads.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._looped = backend.network.loop is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return Circuit, (self.backend,)

    @cached_property
    def _prior(self) -> Posterior:
        """Kept, since KL compares it again and again."""
        return self.given()

    def given(self, evidence: Evidence = None) -> Posterior:
        """The `Posterior` given this evidence, or with none the prior. A finding takes any of these forms:

            {"Wet": "yes"}                        a state
            {"Size": {"small", "medium"}}         one of a set of states
            {"Rain": {"no": 0.2, "yes": 0.9}}     a likelihood for each state: virtual evidence
            {"Dose": 1.8}                         the value of a real or count variable
            {"Dose": "> 2"}, or just "Dose > 2"   a test: a censored observation
            {"Wet": None}                         not observed
            {"Rain": ["yes", None, "no"]}         a finding for each step of an open loop

        Evidence of probability zero raises `ImpossibleEvidenceError`, which names the findings that conflict.
        """
        if self._looped:
            from ddcompile.api.series import SeriesPosterior

            return SeriesPosterior(self.backend.given(evidence), self.backend)  # type: ignore[arg-type]
        return Posterior(answers_for(self.backend, evidence), self.backend)

    def filter(self) -> Belief:
        """Start filtering an open loop online: the `Belief` before its first step, whose `update` takes one step's
        findings.
        """
        return self.backend.filter()

    def batch(self, table: Any, targets: Iterable[str] | None = None, *, device: str = "cpu") -> Any:
        """A `Batch` with the marginals of the `targets`, or of all variables, given each row of a table.

        The table is a file's path, a data frame, a dict of columns or a `dataset`. A target's column is never
        evidence. A Dask frame gives a lazy Dask frame. `device` is "cpu" or "cuda".

        For an open loop the table is long, with a row for each step. A row's marginals are then smoothed over
        its whole case, and its log evidence is given the case's earlier rows.
        """
        from ddcompile.api.batch import Batch, named_targets
        from ddcompile.tables import partitions, reading

        backend = self.backend
        names = named_targets(backend, targets)
        table = backend.keyed(table)
        if partitions.is_frame(table) and not self._looped:
            from ddcompile.api.cluster import score_frame

            return score_frame(backend, table, names, device)
        return Batch(
            backend, reading.read_blocks(table, backend.flat, names or (), self._looped), names, device
        )

    @property
    def log_partition(self) -> float:
        """ln of the partition function Z, of the factors, features and constraints on variables. It is 0 for a
        Bayesian network.
        """
        return self.backend.log_partition()

    @property
    def multiply_adds(self) -> int:
        """The size of the circuit: the operations in one upward pass without slicing."""
        return self.backend.multiply_adds()

    def save(self, path: FilePath) -> None:
        """Write a .ddc file for `load_circuit`, or Ace's .ac with its .lmap."""
        saved = self.backend.saved()
        if os.fspath(path).lower().endswith(".ac") and not saved.network.gaussian:
            return self.backend.export_ace(path)
        if split_name(os.fspath(path))[1] != ".ddc":
            endings = ".ddc, since Ace has no real variables" if saved.network.gaussian else ".ddc or .ac"
            raise Error(f"cannot write {os.fspath(path)}: this circuit's file name must end in {endings}")
        memory = None if saved.memory is None or saved.memory == math.inf else max(int(saved.memory), 1)
        write_circuit(replace(saved, memory=memory), path)

    def render(
        self,
        path: FilePath | None = None,
        evidence: Mapping[str, Any] | None = None,
        around: Names | None = None,
        depth: int = DEPTH,
        step: int | None = None,
    ) -> Picture:
        """The sums and products or, if they are too many to read, one box per step. See `Model.render`.

        With `evidence`, even {}, each node shows its value and derivative, and the MAP sub-circuit is marked.
        `step` opens the box with that number into its own sums and products.
        A linear Gaussian network has no sums and products, so its picture is the network or its posterior.
        """
        from ddcompile.render.network import draw_network

        focus = focus_on(around, depth, step)
        posterior = None if evidence is None else self.given(evidence)
        answers, caption = (None, []) if posterior is None else (posterior.answers, posterior.summary)
        if picture := self.backend.draw(answers, focus, caption):
            return picture.written(path)
        if step is not None:
            advice = "" if evidence is not None or self.backend.network.gaussian else " without evidence"
            raise EvidenceError(f"this circuit has no steps to draw{advice}")
        if posterior is None:
            return draw_network(self.backend.network, focus).written(path)
        return posterior.render(path, around, depth)

    def _repr_html_(self) -> str:
        return super()._repr_html_() + (self.render().as_html() if self.backend.drawn_unasked else "")

    __repr__ = Tabular.__str__

    def _sections(self) -> list[Section]:
        return self.backend.sections()


def load_circuit(path: FilePath) -> Circuit:
    """The circuit that `Circuit.save` wrote to a .ddc file."""
    return Circuit(backend_for(read_circuit(path)))
