"""A Bayesian network as a scikit-learn classifier. It needs `pip install 'ddcompile[sklearn]'`."""

from __future__ import annotations

import numbers
import warnings
from typing import Any

import numpy as np

from ddcompile.api.circuit import Circuit
from ddcompile.api.learn import learn
from ddcompile.api.model import Model
from ddcompile.errors import DataError, Error, listing
from ddcompile.inference.arguments import budget, generator
from ddcompile.model.table_priors import with_priors
from ddcompile.model.variables import Variable, as_state
from ddcompile.numerics import logarithm
from ddcompile.structure import Graph, networks, trees
from ddcompile.structure.constraints import constraints_of
from ddcompile.structure.learner import Learner
from ddcompile.structure.scorer import Criterion
from ddcompile.tables.blocks import from_memory
from ddcompile.tables.cells import plain_numbers, unquoted
from ddcompile.tables.columns import ColumnValues
from ddcompile.tables.dataset import Options
from ddcompile.tables.survey import Survey, survey

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import multiclass, validation
    from sklearn.utils.validation import validate_data
except ImportError as error:
    raise ImportError("this needs scikit-learn 1.6 or later: pip install 'ddcompile[sklearn]'") from error

STRUCTURES = ("tan", "naive", "search")
SEARCH_MEMORY = 2**27  # bytes for the circuit of a searched graph, so that a prediction stays quick


class Classifier(ClassifierMixin, BaseEstimator):
    """Class probabilities, from features that may be text, numbers or missing.

    `structure` is "naive" Bayes, "tan" (tree-augmented), "search" (as `learn_structure` does), or a `Model`, whose
    class is the variable `target`. `alpha` is the pseudo-count of each entry, and `bins` is that of
    `Model.from_data`. A category that `fit` never saw counts as unobserved.

    `fit` sets `classes_`, `model_` (the network at its posterior means), `target_` (the class's name there) and
    `notes_`.
    """

    classes_: np.ndarray

    def __init__(
        self,
        structure: str | Model = "tan",
        *,
        alpha: float = 1.0,
        bins: Any = None,
        target: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.structure = structure
        self.alpha = alpha
        self.bins = bins
        self.target = target
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Classifier:
        if not (isinstance(self.structure, Model) or self.structure in STRUCTURES):
            raise ValueError(f"structure is 'tan', 'naive', 'search' or a Model, not {self.structure!r:.60}")
        if not (isinstance(self.alpha, numbers.Real) and 0 < self.alpha < np.inf):
            raise ValueError(f"alpha is a positive number, not {self.alpha!r:.60}")
        named = getattr(y, "name", None)
        y = validate_data(self, y=y)
        columns = self._columns(X, reset=True)
        validation.check_consistent_length(X, y)
        multiclass.check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
        if weights.shape != y.shape or not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(f"sample_weight is {len(y):,} numbers from 0 up, one for each row")
        if len(np.unique(labels[weights > 0])) < 2:
            raise ValueError(
                "a classifier needs weight on two classes or more, and this has one class or zero"
            )
        self._averaging: Circuit | None = None
        try:
            if isinstance(self.structure, Model):
                self._fit_model(self.structure, columns, named, y, weights)
            else:
                self._fit_graph(columns, named, labels, weights)
        except Error as error:
            raise ValueError(str(error)) from error
        return self

    def _columns(self, X: Any, reset: bool) -> dict[str, Any]:
        """A frame's columns keep their types. Those of an array are x0, x1 and so on."""
        if hasattr(X, "columns") and min(X.shape) > 0:
            validate_data(self, X, reset=reset, skip_check_array=True)
            found = from_memory(X, Options()).columns[: self.n_features_in_]
        else:
            X = np.array(X, object) if isinstance(X, list) and np.asarray(X).dtype.kind == "U" else X
            found = list(validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False).T)
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(len(found))])
        return dict(zip(names, found, strict=True))

    def _fit_graph(
        self, columns: dict[str, Any], named: Any, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        names = {column: unquoted(column) for column in columns}
        self.target_ = _unused(self.target or (named if isinstance(named, str) else "class"), names.values())
        counts = _unused("weight", {*names.values(), self.target_})
        surveyed = survey({**columns, counts: weights}, counts, self.bins, features=True)
        surveyed = surveyed.with_first(
            Variable(self.target_, tuple(map(as_state, self.classes_))), labels[weights > 0]
        )
        network = with_priors(networks.uniform_network(surveyed, self._graph(surveyed)), float(self.alpha))
        method = "em" if surveyed.states.min() < 0 else "exact"
        self.model_ = learn(Model(network), surveyed.grouped(), method=method, seed=0).model
        self.notes_ = tuple(surveyed.notes)
        self._features = {column: name for column, name in names.items() if name in surveyed.names}
        self._class_states = np.arange(len(self.classes_))

    def _graph(self, surveyed: Survey) -> Graph:
        if self.structure == "naive":
            return trees.naive_graph(surveyed, 0)
        if self.structure == "tan":
            return trees.tan_graph(surveyed, 0, budget())
        free = constraints_of(surveyed, (), (), (), None)
        return Learner(surveyed, free, Criterion("bdeu", 1.0), budget(SEARCH_MEMORY), self._generator()).graph

    def _generator(self) -> np.random.Generator:
        return generator(validation.check_random_state(self.random_state).randint(2**31 - 1))

    def _fit_model(
        self, model: Model, columns: dict[str, Any], named: Any, y: np.ndarray, weights: np.ndarray
    ) -> None:
        """The model's parameters are learnt, and averaged over. One that has none is used as it stands."""
        network = model.network
        places = {name: network.matcher.find(name) for name in columns}
        self._features = {name: network.names[at] for name, at in places.items() if at is not None}
        others = [name for name in network.names if name not in self._features.values()]
        wanted = self.target or (named if named in others else others[0] if len(others) == 1 else None)
        if wanted is None or not self._features or network.variable(wanted).name not in others:
            unknown = [name for name in columns if name not in self._features]
            raise DataError(
                "name the columns of X after the model's variables, and say with target= which other one is the class; "
                + (
                    f"those with no column are {listing(others)}"
                    if others
                    else "X has them all, so take the class out of it"
                )
                + (f", and no variable is named {listing(unknown)}" if unknown else "")
            )
        target = network.variable(wanted)
        self.target_ = target.name
        self._class_states = np.array([target.index(label) for label in self.classes_])
        self.model_, self.notes_ = model, ()
        if network.parameters:
            counts = _unused("number of cases", network.variables)
            table = {
                **{self._features[name]: columns[name] for name in self._features},
                target.name: y,
                counts: weights,
            }
            fit = learn(model, table, counts, seed=self._generator())
            self.model_, self.notes_ = fit.model, fit.notes
            self._averaging = fit.circuit
            if not fit.converged:
                warnings.warn(f"The {fit.method} fit did not converge.", ConvergenceWarning, stacklevel=3)

    def predict_proba(self, X: Any) -> np.ndarray:
        """With axes (row, class of `classes_`)."""
        validation.check_is_fitted(self)
        columns, network = self._columns(X, reset=False), self.model_.network
        rows = len(next(iter(columns.values())))
        evidence = {new: _known(network.variables[new], columns[old]) for old, new in self._features.items()}
        circuit = self._averaging or self.model_.compile(targets=[self.target_, *evidence])
        if evidence:
            found = circuit.batch(evidence, targets=[self.target_]).marginal(self.target_)
        else:
            found = np.tile(circuit.given().marginal(self.target_).probabilities, (rows, 1))
        found = np.asarray(found)[:, self._class_states]
        if len(impossible := np.flatnonzero(~(found.sum(axis=1) > 0))):
            lacking = ", or the row lacks an input" * bool(network.inputs)
            raise ValueError(
                f"the model gives row {impossible[0] + 1} of X probability zero in every class{lacking}"
            )
        return found / found.sum(axis=1, keepdims=True)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return logarithm(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]


def _unused(name: str, taken: Any) -> str:
    return _unused(f"{name}'", taken) if name in taken else name


def _known(variable: Variable, cells: Any) -> Any:
    """The column as the variable's states, with None for any other category. A fraction gets the nearest state."""
    if variable.measured:
        return cells
    column = ColumnValues([from_memory({variable.name: cells}, Options())], 0, variable.name, None)
    positions = np.maximum(column.positions(variable), -1)
    if (levels := variable.numbers) is not None and not variable.bins:
        numbers = np.append(plain_numbers(column.values, column.notation), np.nan)
        between = np.flatnonzero((positions < 0) & np.isfinite(numbers))
        between = between if (levels % 1).any() else between[numbers[between] % 1 != 0]
        order = levels.argsort()
        middles = levels[order][:-1] / 2 + levels[order][1:] / 2
        positions[between] = order[middles.searchsorted(numbers[between])]
    return np.array([*variable.states, None], object)[positions[column.codes]]
