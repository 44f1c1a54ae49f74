"""Past the width limit: annealed plans and slices give the answers of enumeration."""

import functools
import itertools
import math
import pickle

import numpy as np
import pytest
from enumeration import compiled_of, entropy, random_evidence, random_toy

import ddcompile as ddc
from ddcompile.compiler import annealing, planner, slicing
from ddcompile.engine import runner
from ddcompile.inference import sample

close = functools.partial(pytest.approx, abs=1e-10)


@functools.cache
def problem(seed):
    """A network with zeros, on which a table for most pairs makes one large clique. A third underflow floats."""
    random = np.random.default_rng([seed, 18])
    while True:
        toy = random_toy(random, count=14)
        if not 4000 < math.prod(toy.sizes.values()) < 15_000:
            continue
        ones = toy.weights()
        for pair in itertools.combinations(toy.sizes, 2):
            if random.random() < 0.9:
                toy.factors.append((pair, random.uniform(0.5, 2, [toy.sizes[name] for name in pair])))
        if seed % 3 == 0:
            toy.factors += [((name,), 1e-40 ** np.arange(size)) for name, size in list(toy.sizes.items())[:3]]
        axes = list(toy.sizes)
        prior = ones
        for scope, table in toy.factors:
            prior = np.einsum(prior, range(14), table, list(map(axes.index, scope)), range(14))
        evidence = dict(list(random_evidence(random, toy, soft=True).items())[: seed % 4])
        if (prior * toy.likelihood(evidence)).any():
            return toy, evidence, prior, ddc.parse(toy.text())


def tightest(model, fraction=0.6):
    """The circuit within a budget that no whole plan fits."""
    return model.compile(memory=fraction * compiled_of(model.compile()).solver.plan.memory)


@pytest.fixture(
    params=itertools.product(["whole", "annealed", "sliced", "sliced by a team"], range(6)), ids=str
)
def case(request, monkeypatch, spy):
    """(toy, evidence, the joint without it, circuit), by one method, which must run and the others not."""
    way, seed = request.param
    toy, evidence, prior, model = problem(seed)
    anneals, slices = spy(annealing, "anneal"), spy(slicing.SlicedRunner, "_slices")
    if way == "annealed":
        monkeypatch.setattr(planner, "WORTH_ANNEALING", 0)
        monkeypatch.setattr(planner, "EFFORT_SHARE", 100)
        monkeypatch.setattr(planner._Search, "_cost", lambda *_: (1.0, -len(anneals)))  # The latest wins.
    if way == "sliced by a team":
        monkeypatch.setattr(slicing, "TEAM_WORK", 0)
        monkeypatch.setattr(runner, "TEAM_WORK", 0)
    yield toy, evidence, prior, tightest(model) if "sliced" in way else model.compile()
    assert bool(slices) == ("sliced" in way)
    assert bool(anneals) == (way != "whole")


def test_marginals_evidence_and_information(case):
    toy, evidence, prior, circuit = case
    weights, posterior = prior * toy.likelihood(evidence), circuit.given(evidence)
    joint = weights / weights.sum()
    assert posterior.log_weight == close(math.log(weights.sum()))
    assert posterior.log_evidence == close(math.log(weights.sum() / prior.sum()))
    for name, marginal in posterior.marginals().items():
        expected = toy.project(joint, [name])
        assert marginal.probabilities == pytest.approx(expected, rel=1e-9, abs=0)
    assert posterior.joint(["V13", "V4"]).table == close(toy.project(joint, ["V13", "V4"]))
    assert posterior.entropy() == close(entropy(joint))


def test_explanations(case):
    toy, evidence, prior, circuit = case
    weights, posterior = prior * toy.likelihood(evidence), circuit.given(evidence)
    for names in (list(toy.sizes), list(toy.sizes)[2:]):
        joint = toy.project(weights / weights.sum(), names)
        found = [posterior.map(names), *posterior.top(3, names)]
        ranked = np.sort(joint[joint > 0])[::-1]
        for best, expected in zip(found, [ranked[0], *ranked[:3]], strict=True):
            assert best.probability == pytest.approx(expected)
            assert joint[tuple(int(best[name][1:]) for name in names)] == pytest.approx(expected)


def test_samples(case, monkeypatch):
    monkeypatch.setattr(sample, "BYTES_PER_DRAW", 0)  # The budget that forces slices has no room for draws.
    toy, evidence, prior, circuit = case
    weights, count = prior * toy.likelihood(evidence), 4000
    drawn = circuit.given(evidence).sample(count, seed=1)
    positions = tuple(np.array([int(state[1:]) for state in drawn[name]]) for name in toy.sizes)
    assert weights[positions].all()
    # The first half alone must be a fair sample too: draws are not grouped by slice.
    counts = np.zeros(weights.shape)
    np.add.at(counts, tuple(each[: count // 2] for each in positions), 2 / count)
    for pair in itertools.pairwise(toy.sizes):
        assert toy.project(counts, pair) == pytest.approx(
            toy.project(weights / weights.sum(), pair), abs=0.05
        )


def test_batches(case):
    toy, _, prior, circuit = case
    random, (*columns, first, second) = np.random.default_rng(0), toy.sizes
    rows = [{}, *(random_evidence(random, toy) for _ in range(19))]
    rows = [{name: row[name] for name in columns if name in row} for row in rows]
    table = {name: [row.get(name) for row in rows] for name in columns}
    batch = circuit.batch(table, [first, second])
    best = batch.map()
    for number, row in enumerate(rows):
        weights = prior * toy.likelihood(row)
        assert np.exp(batch.log_evidence[number]) == pytest.approx(
            weights.sum() / prior.sum(), rel=1e-9, abs=0
        )
        if weights.any():
            joint = toy.project(weights / weights.sum(), [first, second])
            assert batch.marginal(first)[number] == close(joint.sum(axis=1))
            assert joint[int(best[first][number][1:]), int(best[second][number][1:])] == close(joint.max())


def test_a_sliced_circuit_says_so_and_survives_saving(tmp_path):
    _, evidence, _, model = problem(1)
    circuit = tightest(model)
    assert "slices" in str(circuit) and "slices" not in str(model.compile())
    circuit.save(tmp_path / "c.ddc")
    for again in (ddc.load_circuit(tmp_path / "c.ddc"), pickle.loads(pickle.dumps(circuit))):
        assert "slices" in str(again)
        assert again.given(evidence).log_weight == close(circuit.given(evidence).log_weight)
    with pytest.raises(ddc.TooLargeError, match="only fits in slices"):
        circuit.save(tmp_path / "c.ac")
    assert ddc.kl(circuit.given(evidence), model) == close(ddc.kl(model.compile().given(evidence), model))


def test_sensitivities_measurements_and_tied_parameters_in_slices(spy):
    """Against the whole circuit, which other tests compare with enumeration."""
    random, lines = np.random.default_rng(0), []
    for row, column in itertools.product(range(8), repeat=2):
        parents = [f"V{i}{j}" for i, j in ((row - 1, column), (row, column - 1)) if min(i, j) >= 0]
        keys = (", ".join(map(str, key)) for key in itertools.product(range(3), repeat=len(parents)))
        body = "; ".join(f"{key}: {random.dirichlet([1] * 3).tolist()}" for key in keys)
        table = f"| {', '.join(parents)} ~ {{ {body} }}" if parents else "~ [0.2, 0.3, 0.5]"
        lines += [f"variable V{row}{column} in 0..2", f"V{row}{column} {table}"]
    measured = "variable X in real\nX | V77 ~ { 0: normal(0, 1); _: normal(2, 1) }"
    tied = "parameter p ~ beta(1, 2)\nvariable X, Y in 0..1\nX | V77 ~ { 0: bernoulli(p); _: [0.4, 0.6] }"
    slices = spy(slicing.SlicedRunner, "_slices")
    for more in (measured, f"{tied}\nY ~ bernoulli(p)"):
        model = ddc.parse("\n".join([*lines, more]))
        whole = model.compile()
        sliced = model.compile(memory=whole.backend.held() / 2)
        for ask in (
            lambda circuit: circuit.given({"X": 1}).marginal("V44").probabilities,
            lambda circuit: circuit.given({"X": 1}).map(["V07", "V70"]).probability,
            lambda circuit: max(circuit.given({"X": 1}).sensitivity({"V00": 1}).values()),
            lambda circuit: circuit.batch({"X": [0, 1]}, ["V44"]).marginal("V44"),
        ):
            slices.clear()
            assert ask(sliced) == close(ask(whole))
            assert slices


def pedigree_like(seed, columns=60, rows=9):
    """A long strip with shuffled names and uneven domains, on which min-fill loses its way."""
    random = np.random.default_rng(seed)
    cells = list(itertools.product(range(columns), range(rows)))
    names = dict(zip(cells, (f"V{number}" for number in random.permutation(len(cells))), strict=True))
    states = {name: range(3) for name in sorted(names.values())}
    tables = {}
    for (column, row), name in names.items():
        parents = [names[cell] for cell in ((column - 1, row), (column, row - 1)) if cell in names]
        tables[(*parents, name)] = random.dirichlet([1] * 3, [3] * len(parents))
    return ddc.Model.from_tables(states, tables)


def test_annealing_finds_what_min_fill_refuses_and_repeats(monkeypatch):
    model, memory = pedigree_like(0), 2**27
    circuit = model.compile(memory=memory)
    assert "slices" not in str(circuit)
    assert circuit.backend.order == model.compile(memory=memory).backend.order
    monkeypatch.setattr(planner._Orders, "free", False)
    monkeypatch.setattr(planner, "MOST_SLICES", 1)
    monkeypatch.setattr(planner, "LAST_RESORT_EFFORT", 2e7)
    monkeypatch.setattr(planner, "MOST_ROTATION_GAIN", 0)
    with pytest.raises(ddc.TooLargeError):
        model.compile(memory=memory)


def test_relax_deletes_edges_where_compile_would_slice():
    model = problem(1)[3]
    assert model.relax(0.6 * compiled_of(model.compile()).solver.plan.memory).deleted
