"""The .ddf file: a model, its cases, the settings of `learn`, and the arrays that define the result.

An exact posterior that needs a circuit has no arrays. It is summed again, which keeps it exact and the file small.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ddcompile.data.space import ParameterSpace
from ddcompile.formats.consistency import check_cases, check_expressions, check_network, require
from ddcompile.formats.container import Container, Record
from ddcompile.formats.files import FilePath
from ddcompile.formats.saved import MODEL_RECORDS
from ddcompile.inference.arguments import budget
from ddcompile.learning.draws import ChainDraws
from ddcompile.learning.em import PointEstimate
from ddcompile.learning.exact import ConjugatePosterior
from ddcompile.learning.factorised import FactorisedPosterior, GridBelief
from ddcompile.learning.methods import METHODS
from ddcompile.learning.rao_blackwell import RaoBlackwellised
from ddcompile.learning.result import Effort, Learnt, Result, Settings
from ddcompile.model.cases import Cases, ColumnUsage
from ddcompile.model.network import Network


@dataclass(frozen=True, eq=False)
class SavedResult:
    """`kind` says what the `arrays` are: see `_arrays`."""

    kind: str
    arrays: Mapping[str, Any]
    method: str
    converged: bool
    log_evidence: float | None
    notes: tuple[str, ...]
    diagnostics: Mapping[str, object]


@dataclass(frozen=True, eq=False)
class SavedFit:
    """The parts of a `Learnt`. Without a `result`, it is exact and follows from the rest."""

    network: Network
    cases: Cases | None
    settings: Settings
    seed: int
    size: float
    unused: tuple[str, ...]
    unobserved: tuple[str, ...]
    result: SavedResult | None

    def learnt(self, result: Result) -> Learnt:
        usage = ColumnUsage(self.unused, self.unobserved)
        cases = self.cases and replace(self.cases, usage=usage)
        return Learnt(result, cases, self.seed, "cpu", self.settings, self.size, usage)


_FILE = Container(
    ".ddf",
    version=1,
    records={
        **MODEL_RECORDS,
        "fit": Record(SavedFit, "network cases settings seed size unused unobserved result"),
        "settings": Record(Settings, "method effort selection order_by memory seed counts"),
        "result": Record(
            SavedResult,
            "kind arrays method converged log_evidence notes diagnostics",
            mappings="arrays diagnostics",
        ),
    },
    remedy="Learn the fit again",
)


def write_fit(learnt: Learnt, path: FilePath) -> None:
    result, saved = learnt.result, None
    if found := _arrays(result):
        notes = tuple(result.notes)
        saved = SavedResult(
            *found, result.method, result.converged, result.log_evidence, notes, result.diagnostics
        )
    network = result.space.declared
    _FILE.write(
        SavedFit(network, learnt.cases, learnt.settings, learnt.seed, learnt.size, *learnt.usage, saved), path
    )


def read_fit(path: FilePath, memory: float | None = None) -> tuple[SavedFit, Result | None]:
    """The file's content, and its result unless that must be summed again. `memory` overrules the saved budget."""
    budget(memory)

    def checked(saved: SavedFit) -> tuple[SavedFit, Result | None]:
        settings = saved.settings
        settings = replace(settings, effort=Effort(*settings.effort), memory=memory or settings.memory)
        _check(saved := replace(saved, settings=settings))
        if saved.result is None:
            return saved, None
        rows = [saved.cases] if saved.cases and not saved.cases.steps else []
        space = ParameterSpace(saved.network, budget(settings.memory), settings.selection, rows)
        return saved, _restored(saved.result, space)

    return _FILE.read(path, checked)


def _check(saved: SavedFit) -> None:
    network, settings = saved.network, saved.settings
    check_network(network)
    if saved.cases is not None:
        check_cases(saved.cases, network)
    require(bool(network.parameters) and (saved.result is not None or saved.cases is not None))
    require(settings.method in METHODS and (settings.memory is None or settings.memory > 0))
    require(all(number is None or (type(number) is int and number > 0) for number in settings.effort))
    require(
        all(type(seed) is int and seed >= 0 for seed in (saved.seed, settings.seed or 0)) and saved.size >= 0
    )
    check_expressions(network, [] if settings.selection is None else [settings.selection])
    "".join((*saved.unused, *saved.unobserved, settings.order_by or ""))  # Fails unless all are text.


def _arrays(result: Result) -> tuple[str, dict[str, Any]] | None:
    """A result's kind and what defines it, or None for one that is summed again."""
    match result:
        case FactorisedPosterior():
            arrays = {"pseudo_counts": result.pseudo_counts, "extras": result.extras}
            for name, (steps, weights) in result.grids.items():
                arrays |= {f"steps of {name}": steps, f"weights of {name}": weights}
            return "conjugate" if result.exact else "beliefs", arrays
        case PointEstimate():
            return "point", {"mode": result.mode, "means": result.means()}
        case ChainDraws():
            return "draws", {"values": result.values, "divergent": result.divergent, "orders": result.orders}
        case RaoBlackwellised():
            return "gibbs", {
                "logs": result.logs,
                "counts": _compact(result.counts),
                "moved": result.moved,
                "weights": result.weights,
                "stored": result.stored,
                "chains": result.chain_count,
            }
    assert result.exact
    return None


def _compact(counts: np.ndarray) -> np.ndarray:
    """The counts as the narrowest integers, if all are whole."""
    whole = counts.astype(np.min_scalar_type(-int(counts.max(initial=0)) - 1))
    return whole if np.array_equal(whole, counts) else counts


def _restored(saved: SavedResult, space: ParameterSpace) -> Result:
    arrays = saved.arrays

    def floats(name: str, *shape: int) -> np.ndarray:
        require(arrays[name].shape == shape and arrays[name].size > 0 and not np.isnan(arrays[name]).any())
        return arrays[name].astype(float, copy=False)

    result: Result
    if saved.kind in ("conjugate", "beliefs"):
        grids = {}
        for name, span in space.spans.items() if len(arrays) > 2 else ():
            if (steps := arrays.get(f"steps of {name}")) is not None:
                require(
                    steps.dtype.kind == "i"
                    and steps.shape[1:] == (span.stop - span.start,)
                    and steps.min() > 0
                )
                require((steps.sum(axis=1) == space.network.parameters[name].resolution).all())
                grids[name] = GridBelief(steps, floats(f"weights of {name}", len(steps)))
        kind = ConjugatePosterior if saved.kind == "conjugate" else FactorisedPosterior
        result = kind(space, floats("pseudo_counts", space.size), floats("extras", space.size), grids)
    elif saved.kind == "point":
        result = PointEstimate(space, floats("mode", space.size), floats("means", space.size))
    elif saved.kind == "draws":
        chains, length = arrays["values"].shape[:2]
        divergent = None if arrays["divergent"] is None else floats("divergent", chains, length) > 0
        orders = floats("orders", 2, space.size) if "orders" in arrays else None
        result = ChainDraws(space, floats("values", chains, length, space.size), divergent, orders)
    else:
        require(saved.kind == "gibbs")
        shape = len(arrays["logs"]), space.size
        result = RaoBlackwellised(
            space, floats("logs", *shape), floats("counts", *shape), floats("moved", space.size) > 0
        )
        result.weights = floats("weights", shape[0])
        result.stored = int(arrays["stored"])
        result.chain_count = int(arrays["chains"])
        require(0 < result.chain_count <= result.stored <= shape[0])
    require(saved.method in METHODS and all(type(note) is str for note in saved.notes))
    result.method = saved.method
    result.converged = saved.converged is True
    result.log_evidence = None if saved.log_evidence is None else float(saved.log_evidence)
    result.notes = list(saved.notes)
    result.diagnostics = {
        name: tuple(v) if isinstance(v, list) else v for name, v in saved.diagnostics.items()
    }
    return result
