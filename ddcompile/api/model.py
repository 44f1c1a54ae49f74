"""A model: what was declared, and the ways to make, change and compile one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ddcompile import formats
from ddcompile.errors import EvidenceError, ModelError
from ddcompile.formats.files import FilePath
from ddcompile.model.interventions import intervene
from ddcompile.model.network import Network
from ddcompile.model.readonly import ReadOnlyDict, computed_mapping
from ddcompile.model.table_priors import with_priors
from ddcompile.model.variables import State
from ddcompile.render.parts import DEPTH, MOST_DRAWN_UNASKED, focus_on
from ddcompile.render.sheets import Section, Tabular

if TYPE_CHECKING:
    import networkx as nx

    from ddcompile.api.circuit import Circuit
    from ddcompile.api.cpt import CPT
    from ddcompile.api.optimum import Optimum
    from ddcompile.api.posterior import Evidence
    from ddcompile.api.solution import Solution
    from ddcompile.backends.base import Names
    from ddcompile.backends.deciding import Decider
    from ddcompile.explorer.widget import Explorer
    from ddcompile.render.picture import Picture


class Model(Tabular):
    """An immutable network. Get one from `load`, `parse` or a `from_` method."""

    def __init__(self, network: Network) -> None:
        if not isinstance(network, Network):
            raise ModelError(
                "a Model comes from ddc.load(path), ddc.parse(text), Model.from_tables(states, tables), "
                "Model.from_data(table, edges), Model.from_pgmpy or Model.from_pyagrum"
            )
        self.network = network

    @staticmethod
    def from_tables(states: Mapping[str, Sequence[State]], tables: Mapping[tuple[str, ...], Any]) -> Model:
        """Each key of `tables` is (*parents, child), and its array has those axes."""
        from ddcompile.formats.arrays import from_tables

        return Model(from_tables(states, tables))

    @staticmethod
    def from_data(table: Any, edges: Any = (), bins: Any = None, counts: str | None = None) -> Model:
        """A variable for each column, these (parent, child) `edges`, and `dirichlet(1)` in every row, for `learn`.

        Numeric columns are binned. `bins` may map a column to a number of bins, to their edges, or to None for no bins.
        A warning names the columns that are left out.
        """
        from ddcompile.structure.networks import from_data

        return Model(from_data(table, edges, bins, counts))

    @staticmethod
    def from_pgmpy(network: Any) -> Model:
        """The same network as one of pgmpy's."""
        from ddcompile.formats.peers import from_pgmpy

        return Model(from_pgmpy(network))

    @staticmethod
    def from_pyagrum(network: Any) -> Model:
        """The same network as one of pyAgrum's."""
        from ddcompile.formats.peers import from_pyagrum

        return Model(from_pyagrum(network))

    def to_pgmpy(self) -> Any:
        """A Bayesian, Markov or linear Gaussian network of pgmpy. Priors would be lost, so they are refused."""
        from ddcompile.formats.peers import to_pgmpy

        return to_pgmpy(self.network.closed("to_pgmpy"))

    def to_pyagrum(self) -> Any:
        """A `BayesNet`, `MarkovRandomField` or `InfluenceDiagram`. Priors would be lost, so they are refused."""
        from ddcompile.formats.peers import to_pyagrum

        return to_pyagrum(self.network.closed("to_pyagrum"))

    @cached_property
    def variables(self) -> Mapping[str, tuple[State, ...]]:
        """Each variable's states, in declared order. A real variable has none."""
        return ReadOnlyDict((name, variable.states) for name, variable in self.network.variables.items())

    @cached_property
    def parameters(self) -> Mapping[str, tuple[str, ...]]:
        """Each parameter's components, by the names that results use."""
        return computed_mapping(self.network.parameters, self._components)

    def _components(self, parameter: str) -> tuple[str, ...]:
        return self.network.parameters[parameter].named_components

    @cached_property
    def graph(self) -> nx.Graph:
        """A frozen `DiGraph` of parents and children, or for a Markov network a `Graph` of neighbours.

        `graph.graph["factors"]` lists the variables of each factor, feature and constraint.
        """
        import networkx as nx

        network, scopes = self.network, self.network.undirected_scopes
        edges = [(parent, child) for child in network.variables for parent in network.predecessors(child)]
        graph = nx.DiGraph(factors=scopes) if edges or not scopes else nx.Graph(factors=scopes)
        graph.add_nodes_from(network.variables)
        graph.add_edges_from(edges or (pair for scope in scopes for pair in itertools.combinations(scope, 2)))
        return nx.freeze(graph)

    def table(self, name: str) -> np.ndarray:
        """A copy of a variable's table, with axes (*parents, child), at the parameters' prior means."""
        return self.cpt(name).table

    def cpt(self, name: str) -> CPT:
        """A variable's table with labels and priors. It prints, displays in a notebook and has `to_pandas`."""
        from ddcompile.api.cpt import CPT

        return CPT(self.network, name)

    def parents(self, name: str) -> tuple[str, ...]:
        """A variable's parents, in the order of its CPT's axes. A decision's are what it is declared to know."""
        return self.network.predecessors(self.network.variable(name).name)

    def markov_blanket(self, name: str) -> tuple[str, ...]:
        """The variables that, once given, leave this one independent of all the rest."""
        from ddcompile.model.independence import markov_blanket

        return markov_blanket(self.network.closed("markov_blanket"), self.network.variable(name).name)

    def independent(self, first: Names, second: Names, given: Names | None = None) -> bool:
        """Whether the graph proves two variables, or two lists of them, independent: d-separation.

        Shared parameters, factors and constraints count as links.
        """
        from ddcompile.model.independence import independent

        network = self.network
        groups = (network.positions(names) for names in (first, second, () if given is None else given))
        return independent(network, *([network.names[place] for place in group] for group in groups))

    def compile(
        self,
        *,
        memory: float | None = None,
        observed: Iterable[str] = (),
        targets: Iterable[str] | None = None,
        data: Any = None,
        counts: str | None = None,
    ) -> Circuit:
        """The circuit that answers questions, within `memory` bytes (by default a third of the machine's).

        `observed` names variables that all evidence will give, and `targets` those that will be asked about: only
        what they depend on is compiled. With `data`, whose column `counts` may hold
        each row's count, the parameters are conditioned on those cases and questions concern a new one.
        """
        from ddcompile.api.circuit import Circuit
        from ddcompile.backends.choice import backend_for
        from ddcompile.formats.saved import SavedCircuit

        cases = None
        if data is not None:
            if self.network.gaussian:
                raise ModelError("a linear Gaussian network has no parameters to learn from data")
            from ddcompile.tables import read_cases

            cases = read_cases(data, self.network, counts)
        elif counts is not None:
            raise EvidenceError("counts= names a column of data=, which was not given")
        source = SavedCircuit(self.network, memory=memory, cases=cases)
        return Circuit(backend_for(source.specialised(_listed(observed) or (), _listed(targets))))

    def solve(self, evidence: Mapping[str, Any] | None = None, *, memory: float | None = None) -> Solution:
        """The policies with the greatest expected utility, given evidence that is known before every decision."""
        from ddcompile.api.solution import Solution
        from ddcompile.inference.arguments import budget

        budget(memory)  # What is no size is refused before it becomes a key.
        return Solution(self._decider(memory), evidence)

    @cached_property
    def _decider(self) -> Callable[[float | None], Decider]:
        """The one for the last memory budget is kept, with its circuits."""
        from ddcompile.backends.deciding import Decider
        from ddcompile.formats.saved import SavedCircuit

        network = self.network
        return lru_cache(1)(lambda memory: Decider(SavedCircuit(network, memory=memory)))

    def map(self, evidence: Evidence = None, *, seconds: float = 60, memory: float | None = None) -> Optimum:
        """The most probable states of all the variables, even where no circuit fits.

        A search that has not proved its answer within `seconds` gives one that is not `exact`, with a `log_bound`.
        """
        from ddcompile.api.optimum import best_explanation

        return best_explanation(self.network, evidence, seconds, memory)

    def unroll(self, steps: int) -> Model:
        """The first `steps` steps of an open loop, as an ordinary model."""
        from ddcompile.inference.arguments import positive_count
        from ddcompile.model.unrolling import unrolled

        if self.network.loop is None:
            raise ModelError("this model has no open loop, such as 'for t in 1.. { }', to unroll")
        return Model(unrolled(self.network, positive_count("steps", steps, ModelError)))

    def do(self, assignments: Mapping[Any, Any]) -> Model:
        """The intervention do(X = x): the model in which these variables are set, whatever their parents say.

        Each gets a state, a number, or a distribution such as {"no": 0.5, "yes": 0.5}.
        """
        from ddcompile.model.decisions import with_decision_order, with_no_forgetting

        network = self.network.closed("do")
        return self._edited(
            with_decision_order(with_no_forgetting(intervene(network, assignments), network), network)
        )

    def with_priors(
        self, pseudo_count: float | None = None, *, strength: float | None = None, only: Names | None = None
    ) -> Model:
        """The model with a Dirichlet prior on every row of its CPTs.

        `pseudo_count` is the same for every entry. `strength` instead centres each prior on the row's numbers,
        with that equivalent sample size. `only` names the variables whose rows are meant.
        """
        return self._edited(with_priors(self.network, pseudo_count, strength, only))

    def with_table(self, name: str, rows: Any, parents: Names | None = None) -> Model:
        """The model in which a variable has these rows, and these `parents` if any are named.

        `rows` is an array with axes (*parents, child), a frame as `cpt(name).to_pandas()` gives it, or what follows
        the ~ in the language, such as "dirichlet(1, 9)".
        """
        from ddcompile.api.editing import with_table

        return self._edited(with_table(self.network.closed("with_table"), name, rows, parents))

    def with_variable(
        self, name: str, states: Iterable[State] | str, rows: Any, parents: Names | None = None
    ) -> Model:
        """The model with one more variable. `states` is a list, or text such as "1..6" or "real". See `with_table`."""
        from ddcompile.api.editing import with_variable

        return self._edited(with_variable(self.network.closed("with_variable"), name, states, rows, parents))

    def without(self, *names: Names) -> Model:
        """The model without these variables, on which nothing that stays may depend."""
        from ddcompile.api.editing import without

        network = self.network.closed("without")
        return self._edited(
            without(network, [network.names[at] for each in names for at in network.positions(each)])
        )

    def _edited(self, network: Network) -> Model:
        return Model(network)

    def relax(self, memory: float | None = None) -> Model:
        """The model with edges deleted until it fits in `memory` bytes. Its answers are approximate."""
        return RelaxedModel(self.network.closed("relax"), memory)

    def family(self) -> Any:
        """This model as a member of an exponential family."""
        from ddcompile.information.family import NetworkFamily
        from ddcompile.information.gaussians import GaussianFamily

        prior = self._prior
        return GaussianFamily(self.network, prior.system) if self.network.gaussian else NetworkFamily(prior)

    def entropy_bounds(self) -> tuple[float, float]:
        """Bounds on the joint entropy in nats, from the tables alone."""
        from ddcompile.information.bounds import entropy_bounds

        return (self._prior.entropy(None),) * 2 if self.network.gaussian else entropy_bounds(self._prior)

    @cached_property
    def _prior(self) -> Any:
        """The joint distribution that KL and projections work on. It is kept, so that it is compiled once."""
        from ddcompile.information.distribution import JointDistribution

        self.network.closed("the joint distribution")
        return (
            self.compile().given().answers.distribution()
            if self.network.gaussian
            else JointDistribution(self.network)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_prior", "_decider")}

    def save(self, path: FilePath) -> None:
        """Write the format that the extension names: .ddm, .bif, .net, .xdsl, .xmlbif or .uai, perhaps with .gz."""
        formats.write(self.network, path)

    def render(
        self,
        path: FilePath | None = None,
        expanded: bool = False,
        around: Names | None = None,
        depth: int = DEPTH,
    ) -> Picture:
        """The network as a `graphviz` object, also written to a .svg, .png, .pdf or .dot `path`.

        `expanded` opens each Dirichlet into its chain. `around` keeps what is within `depth` links of some names.
        """
        from ddcompile.render.network import draw_network

        return draw_network(self.network, focus_on(around, depth), expanded).written(path)

    def explore(
        self,
        evidence: Evidence = None,
        *,
        around: Names | None = None,
        depth: int = DEPTH,
        steps: int | None = None,
        memory: float | None = None,
    ) -> Explorer:
        """A notebook widget in which a click sets evidence. It needs the extra `explore`.

        `around` and `depth` choose the part that is drawn, as for `render`. `steps` is for an open loop.
        A network for which no circuit fits in `memory` is relaxed, and its beliefs are marked as approximate.
        """
        from ddcompile.api.exploring import model_subject, widget_for

        return widget_for(model_subject(self, memory), evidence, focus_on(around, depth), steps)

    def _sections(self) -> list[Section]:
        from ddcompile.render.text import model_sections

        return model_sections(self.network)

    def _repr_html_(self) -> str:
        small = len(self.network.variables) <= MOST_DRAWN_UNASKED
        return self.render().as_html() if small else super()._repr_html_()

    def __repr__(self) -> str:
        network = self.network
        return f"<Model {network.name!r}: {len(network.variables):,} variables, {len(network.parameters):,} parameters>"


class RelaxedModel(Model):
    """The whole network, whose circuit is exact if it fits in `memory` and has edges deleted if not."""

    def __init__(self, network: Network, memory: float | None) -> None:
        super().__init__(network)
        self.memory = memory
        self._usual = self._circuit(memory, [], None)  # What cannot be relaxed is refused now.

    def compile(
        self,
        *,
        memory: float | None = None,
        observed: Iterable[str] = (),
        targets: Iterable[str] | None = None,
        data: Any = None,
        counts: str | None = None,
    ) -> Circuit:
        from ddcompile.inference.arguments import budget

        if data is not None or counts is not None:
            raise EvidenceError("a relaxed model takes no data=; use ddc.learn(model, table, method='bp')")
        observed = _listed(observed) or []
        if memory is None and not observed and targets is None:
            return self._usual
        least = self.memory if memory is None else min(budget(memory), self.memory or math.inf)
        return self._circuit(least, observed, _listed(targets))

    def _circuit(self, memory: float | None, observed: list[str], targets: list[str] | None) -> Circuit:
        from ddcompile.api.circuit import Circuit
        from ddcompile.backends.choice import backend_for
        from ddcompile.formats.saved import SavedCircuit

        source = SavedCircuit(self.network, memory=memory, last_resort=False)
        return Circuit(backend_for(source.specialised(observed, targets), relaxing=True))

    @cached_property
    def deleted(self) -> list[tuple[str, str]]:
        """Each deleted edge, as a variable and the table that gets a clone of it."""
        from ddcompile.backends.relaxed import RelaxedBackend

        backend = self._usual.backend
        return list(backend.relaxed.edges) if isinstance(backend, RelaxedBackend) else []

    def _edited(self, network: Network) -> Model:
        return RelaxedModel(network, self.memory)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, {len(self.deleted):,} edges deleted>"


def _listed(names: Names | None) -> list[str] | None:
    from ddcompile.inference.arguments import as_list

    return None if names is None else as_list(names)


def load(path: FilePath, *, let: Mapping[str, float] | None = None, encoding: str | None = None) -> Model:
    """The model in a file, read by its extension. `let` overrides the constants of a .ddm file.

    `encoding` names the encoding of the text, which is otherwise detected.
    """
    return Model(formats.read(path, let, encoding))


def parse(text: str, *, let: Mapping[str, float] | None = None) -> Model:
    """The model that this text in the language declares."""
    from ddcompile.language import parse_network

    return Model(parse_network(text, let=let))
