"""A command's MODEL, which may be a model file, a saved circuit or a saved fit, and the circuit for it."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import typer

from ddcompile.cli.options import constants
from ddcompile.errors import Error, ImpossibleEvidenceError, TooLargeError

if TYPE_CHECKING:
    from ddcompile import Circuit, Fit, Posterior
    from ddcompile.formats.saved import SavedCircuit
    from ddcompile.model.network import Network


class Source(NamedTuple):
    """A command's MODEL: a network with the arguments of `compile`, or a fit."""

    saved: "SavedCircuit"
    fit: "Fit | None" = None

    @property
    def network(self) -> "Network":
        return self.saved.network

    @property
    def memory(self) -> float | None:
        return self.saved.memory


def read_source(path: Path, memory: int | None = None, let: list[str] | None = None) -> Source:
    from ddcompile import formats
    from ddcompile.formats.files import SAVED_KINDS, split_name
    from ddcompile.formats.saved import SavedCircuit, read_circuit

    extension = split_name(path)[1]
    if extension not in SAVED_KINDS:
        return Source(SavedCircuit(formats.read(path, constants(let)), memory=memory))
    if let:
        raise Error(
            f"--let changes a .ddm file, and {path} is already {'compiled' if extension == '.ddc' else 'fitted'}"
        )
    if extension == ".ddc":
        saved = read_circuit(path)
        return Source(replace(saved, memory=memory or saved.memory))
    from ddcompile.api.fit import load_fit

    fit = load_fit(path, memory=memory)
    if not fit.converged:
        typer.echo(f"The {fit.method} fit in {path} did not converge.", err=True)
    return Source(SavedCircuit(fit.prior.network, memory=memory), fit)


def compile_source(
    source: Source, observed: Iterable[str] = (), targets: Iterable[str] | None = None
) -> "Circuit":
    """The circuit, with these variables always observed too, and for these targets if there are any.

    A fit has one circuit for all, whose answers are averaged over its posterior.
    """
    from ddcompile.api.circuit import Circuit
    from ddcompile.backends.choice import backend_for

    if (fit := source.fit) is not None:
        from ddcompile.backends.fitted import FittedBackend

        return (
            fit.circuit
            if source.network is fit.prior.network
            else Circuit(FittedBackend(fit._learnt, source.network))
        )
    return Circuit(backend_for(source.saved.specialised(observed, targets)))


def compile_for(
    source: Source, evidence: dict[str, object], targets: Iterable[str] | None = None
) -> "Circuit":
    """The circuit in which the variables that this evidence gives outright are always observed.

    A test, a set of states or a likelihood leaves its variable open. An open loop has one circuit for all evidence.
    """
    variables = {} if source.network.loop else source.network.variables
    observed = [
        name for name, value in evidence.items() if name in variables and not isinstance(value, dict | set)
    ]
    return compile_source(source, observed, targets)


def posterior_of(
    source: Source, evidence: dict[str, object], targets: Iterable[str] | None = None
) -> "Posterior":
    """From a circuit that is compiled for this evidence."""
    try:
        return compile_for(source, evidence, targets).given(evidence)
    except ImpossibleEvidenceError:
        if source.network.loop:
            raise
        # That circuit cannot withdraw a finding, so another looks for those that conflict.
        with contextlib.suppress(TooLargeError):
            tests = evidence.keys() - source.network.variables.keys()
            compile_source(source, (), None if tests else evidence).given(evidence)
        raise


def open_circuit(path: Path, memory: int | None = None) -> "Circuit":
    return compile_source(read_source(path, memory))
