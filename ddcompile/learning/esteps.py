"""Which kind of E-step a data set gets: on a cluster, through a Kalman filter, by slices, selected, or plain."""

from __future__ import annotations

from typing import Any

from ddcompile.data.cluster import DaskEStep
from ddcompile.data.estep import EStep
from ddcompile.data.filtered import StateSpaceEStep, hides_state
from ddcompile.data.selection import SelectedEStep
from ddcompile.data.space import ParameterSpace
from ddcompile.learning.baum_welch import suits_baum_welch
from ddcompile.learning.normal_rows import plain_normals
from ddcompile.learning.path_gibbs import samples_paths
from ddcompile.learning.slices import SliceEStep
from ddcompile.model.cases import Cases
from ddcompile.sequences.readings import Readings
from ddcompile.sequences.template import Template
from ddcompile.tables import read_cases


def estep_of_table(
    space: ParameterSpace, table: Any, counts: str | None, on_cluster: bool, device: str, method: str = ""
) -> EStep | DaskEStep:
    """Read a table, which may be None. It stays on its cluster unless the model needs all the rows in one place."""
    if on_cluster and not (space.declared.measured or space.declared.loop):
        data = DaskEStep(space, table, counts, device)
        return data if space.selection is None else SelectedEStep(space, data.gathered().cases, device)
    if device != "cpu":  # Some tables never reach the engine, yet a missing GPU must not go unnoticed.
        from ddcompile.engine import gpu

        gpu.require_cuda()
    cases = Cases.empty() if table is None else read_cases(table, space.declared, counts, on_cluster)
    return estep_of_cases(space, cases, device, method)


def estep_of_cases(space: ParameterSpace, cases: Cases, device: str = "cpu", method: str = "") -> EStep:
    """For a `method` that brings its own normal densities, those are only sketched: see `SliceEStep`."""
    if hides_state(space.declared, cases):
        Readings(Template(space.declared), cases)  # It refuses a value whose inputs are missing.
        return StateSpaceEStep(space, cases, device)
    if cases.steps:
        by_slice = suits_baum_welch(space, cases) if method == "em" else samples_paths(space, cases, method)
        return SliceEStep(space, cases, device, plain_normals(space.declared) if by_slice else ())
    if space.selection is not None and len(cases.counts):
        return SelectedEStep(space, cases, device)
    return EStep(space, cases, device)
