"""A fit's draws for pandas and ArviZ. `chains` have axes (chain, draw, component)."""

from __future__ import annotations

import importlib
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ddcompile.errors import Error, TooLargeError
from ddcompile.learning.likelihoods import log_likelihoods
from ddcompile.learning.result import Learnt, Result
from ddcompile.model.cases import Cases, Steps
from ddcompile.model.network import Network
from ddcompile.model.statements import Draw, Input, Table, entry_name
from ddcompile.model.unrolling import variable_of_column
from ddcompile.model.variables import State, Variable

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

SAMPLE = ("chain", "draw")
CASE = "case"
STEP = "case_step"  # the steps of a long table's cases, end to end
BLOCK = 2**23  # log likelihoods that ArviZ smooths at a time, with a few temporaries of that size


class LeaveOneOut(NamedTuple):
    """The expected log predictive density of all the cases, and how many of them ArviZ warns of."""

    score: float
    error: float
    doubtful: int


class _Cell(NamedTuple):
    """Where a component goes among ArviZ's arrays."""

    array: str
    dimensions: tuple[str, ...]
    coordinates: tuple[State, ...]


def load_arviz() -> ModuleType:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Version 0.23 announces 1.0, which serves too.
            return importlib.import_module("arviz")
    except ImportError as error:
        raise Error("this needs ArviZ: pip install 'ddcompile[arviz]'") from error


def to_pandas(result: Result, chains: np.ndarray) -> pd.DataFrame:
    import pandas as pd

    columns: dict[str, Any] = dict(zip(SAMPLE, np.indices(chains.shape[:2]).reshape(2, -1), strict=True))
    drawn = result.named(chains.reshape(-1, chains.shape[2]))
    return pd.DataFrame(columns | {_admitted(name): values for name, values in drawn.items()})


def to_arviz(learnt: Learnt, chains: np.ndarray, log_likelihood: bool) -> Any:
    arviz = load_arviz()
    result = learnt.result
    space = result.space
    groups = {"posterior": _posterior(result, chains)}
    if result.divergent is not None:
        groups["sample_stats"] = _dataset({"diverging": (SAMPLE, result.divergent)})
    if log_likelihood and len((cases := learnt.kept_cases("a log likelihood for each case")).counts):
        whole = cases.counts.dtype.kind == "i"
        count = float(cases.counts.sum() if whole else len(cases.counts))
        if (needed := 16 * count * chains[:, :, 0].size) > space.memory:
            advice = "Leave them out with log_likelihood=False. ddc.compare gives the leave-one-out score without them."
            raise TooLargeError(
                "the cases' log likelihoods are too many", needed, space.memory, advice=advice
            )
        members = _members(cases) if whole else np.argsort(cases.rows)
        logs = _log_likelihoods(result, cases, chains)
        groups |= _case_groups(
            space.declared, cases, members, (logs if whole else logs * cases.counts)[..., members]
        )
    return _gathered(arviz, groups)


def leave_one_out(learnt: Learnt, chains: np.ndarray) -> LeaveOneOut:
    """ArviZ's Pareto-smoothed importance sampling, run once for each distinct case."""
    arviz = load_arviz()
    cases = learnt.kept_cases("a leave-one-out score")
    posterior = _posterior(learnt.result, chains)
    groups = np.arange(len(cases.counts))
    scores = np.empty(len(groups))
    doubtful = np.zeros(len(groups), bool)
    for block in np.array_split(groups, len(groups) * chains[:, :, 0].size // BLOCK + 1):
        logs = _log_likelihoods(learnt.result, cases.take(block), chains)
        scores[block] = logs[0, 0]
        # A case that no parameter bears on has no tail to smooth.
        if not (varying := np.ptp(logs, axis=(0, 1)) > 1e-9).any():
            continue
        pointwise = _dataset({"cases": ((*SAMPLE, CASE), logs[..., varying])})
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # The comparison reports them.
            found = arviz.loo(
                _gathered(arviz, {"posterior": posterior, "log_likelihood": pointwise}), pointwise=True
            )
        scale = {"log": 1, "negative_log": -1, "deviance": -2}[found.scale]
        scores[block[varying]] = np.asarray(found.loo_i if _classic(arviz) else found.elpd_i) / scale
        doubtful[block[varying]] = np.asarray(found.pareto_k) > found.good_k
    score = float(cases.counts @ scores)
    squares = np.square(scores - score / max(cases.counts.sum(), 1))
    return LeaveOneOut(score, float(np.sqrt(cases.counts @ squares)), int(cases.counts @ doubtful))


def _classic(arviz: ModuleType) -> bool:
    """Whether it is from before version 1.0, which put xarray's tree in place of its own."""
    return arviz.__version__.startswith("0.")


def _gathered(arviz: ModuleType, groups: dict[str, xr.Dataset]) -> Any:
    import xarray as xr

    return arviz.InferenceData(**groups) if _classic(arviz) else xr.DataTree.from_dict(groups)


def _dataset(arrays: dict[str, Any], coordinates: dict[str, Any] | None = None) -> xr.Dataset:
    """A dimension without coordinates is counted from 0."""
    import xarray as xr

    found = xr.Dataset(arrays, coordinates, {"inference_library": "ddcompile"})
    return found.assign_coords(
        {name: np.arange(size) for name, size in found.sizes.items() if name not in found.coords}
    )


def _admitted(name: str) -> str:
    """xarray reads a slash as a path, and no array may have the name of a dimension."""
    return name.replace("/", "\N{DIVISION SLASH}") + "_" * (name in (*SAMPLE, CASE, STEP))


def _posterior(result: Result, chains: np.ndarray) -> xr.Dataset:
    """Components that fill an array become one. Any other keeps its own name."""
    entries = dict(_table_entries(result.space.declared))
    labels = dict(result.labelled())
    found: dict[tuple[str, tuple[str, ...]], dict[tuple[State, ...], int]] = defaultdict(dict)
    for position, label in labels.items():
        array, dimensions, place = entries.get(label) or _indexed(label)
        found[array, dimensions][place] = position
    taken = {_admitted(label) for label in labels.values()}
    arrays: dict[str, Any] = {}
    coordinates: dict[str, Any] = {}
    for (array, dimensions), positions in found.items():
        axes = [list(dict.fromkeys(axis)) for axis in zip(*positions, strict=True)]
        name = _admitted(array)
        shape = tuple(map(len, axes))
        if name in taken or len(positions) < np.prod(shape, dtype=float):
            arrays |= {_admitted(labels[at]): (SAMPLE, chains[:, :, at]) for at in positions.values()}
            continue
        taken.add(name)
        dimensions = tuple(map(_admitted, dimensions))
        values = chains[:, :, [positions[place] for place in itertools.product(*axes)]]
        arrays[name] = (*SAMPLE, *dimensions), values.reshape(*chains.shape[:2], *shape)
        coordinates |= dict(zip(dimensions, axes, strict=True))
    return _dataset(arrays, coordinates)


def _indexed(label: str) -> _Cell:
    """Of a name such as "confusion[2, yes][1]"."""
    if not (found := re.fullmatch(r"(\w+)\[(.+)\]", label)):
        return _Cell(label, (), ())
    indices = [int(i) if re.fullmatch(r"0|-?[1-9]\d*", i) else i for i in re.split(r"\]\[|, ?", found[2])]
    return _Cell(found[1], tuple(f"{found[1]}_dim_{axis}" for axis in range(len(indices))), tuple(indices))


def _table_entries(network: Network) -> Iterator[tuple[str, _Cell]]:
    """Of the CPTs whose rows all have their own Dirichlet. An array such as "P(Wet | Rain)" has its variables' axes."""
    for table in network.conditionals.values():
        if not isinstance(table, Table):
            continue
        names = (*table.parents, table.child)
        rows = [row for row in table.uncertain.values() if isinstance(row, Draw)]
        inline = {row.parameter for row in rows if network.parameters[row.parameter].inline}
        if len(inline) * table.numbers.shape[-1] == table.numbers.size:
            array = f"P({table.child} | {', '.join(table.parents)})" if table.parents else f"P({table.child})"
            for states in itertools.product(*(network.variables[name].states for name in names)):
                yield (
                    entry_name(table.child, states[-1], table.parents, states[:-1]),
                    _Cell(array, names, states),
                )


def _log_likelihoods(result: Result, cases: Cases, chains: np.ndarray) -> np.ndarray:
    """With axes (chain, draw, group)."""
    logs = log_likelihoods(result.space, cases, chains.reshape(-1, chains.shape[2]))
    return logs.reshape(*chains.shape[:2], -1)


def _members(cases: Cases) -> np.ndarray:
    """Each case's group, in the table's order. Where rows have counts, equal cases follow their first."""
    if cases.members is not None:
        members = cases.members[cases.members >= 0].astype(np.intp)
        if len(members) == cases.counts.sum():
            return members
    order = np.argsort(cases.rows)
    return order.repeat(cases.counts[order])


def _case_groups(
    network: Network, cases: Cases, members: np.ndarray, logs: np.ndarray
) -> dict[str, xr.Dataset]:
    observed: dict[str, Any] = {}
    inputs: dict[str, Any] = {}
    parts: list[tuple[Cases | Steps, str, np.ndarray | slice]] = [(cases, CASE, members)]
    if cases.steps:
        steps = cases.steps.take(members)
        parts.append((steps, STEP, slice(None)))
        inputs[f"{CASE}_of_{STEP}"] = STEP, steps.owners
    for given, dimension, lines in parts:
        for name, states in zip(given.columns, given.evidence_states, strict=True):
            held = variable_of_column(network, name)
            cells = given.values[name] if name in given.values else _cells(network.variables[held], states)
            group = inputs if isinstance(network.conditionals.get(held), Input) else observed
            group[_admitted(name)] = dimension, cells[lines]
    name = next(iter(observed)) if len(observed) == 1 else "cases"
    groups = {
        "log_likelihood": {name: ((*SAMPLE, CASE), logs)},
        "observed_data": observed,
        "constant_data": inputs,
    }
    return {group: _dataset(arrays) for group, arrays in groups.items() if arrays}


def _cells(variable: Variable, states: np.ndarray) -> np.ndarray:
    """Numbers with NaN for a missing cell, or else text with "" for one."""
    if variable.numbers is not None:
        return np.append(variable.numbers, np.nan)[states]
    return np.array([*map(str, variable.states), ""])[states]
