"""Propagation and decision diagrams, each off and on, against enumeration. Then networks that need them."""

import functools
import math
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from enumeration import Toy, entropy, states
from formats.samples import SHARED, needs_shared
from render.test_ace import evaluate

import ddcompile as ddc
from ddcompile.compiler.logic import bdd, choice, levels, resident, search
from ddcompile.compiler.logic.solver import DiagramSolver
from ddcompile.inference import on_demand
from ddcompile.inference.program import QueryProgram

KINDS = ("gates", "noisy", "clauses", "free", "tied")
METHODS = ("off", "propagation", "bdd", "search")
close = functools.partial(pytest.approx, abs=1e-10)


def logical_toy(random, kind):
    """Three roots and five gates. Some kinds have noisy CPTs or priors, and one has factors in place of the gates."""
    toy = Toy()
    if kind == "tied":
        toy.parameters["shared"] = [2.0, 1.5], None
    for number in range(8):
        name, size = f"V{number}", 2 if number < 2 else int(random.choice([1, 2, 2, 2, 2, 3, 3]))
        parents = [
            str(p) for p in random.permutation(list(toy.sizes))[: random.integers(2, 4) * (number > 2)]
        ]
        shape = [toy.sizes[parent] for parent in parents]
        table = np.eye(size)[random.integers(size, size=shape)]
        if random.random() < (0.9 if not parents else 0.3 * (kind == "noisy")):
            table += random.integers(0, 3, table.shape)
        toy.sizes[name], toy.parents[name] = size, parents
        if kind == "clauses":
            toy.factors.append(([*parents, name], table if parents or number else np.ones(size)))
            continue
        toy.rows[name] = {given: (table[given] / table[given].sum()).tolist() for given in np.ndindex(*shape)}
        if kind == "tied" and number < 2:
            toy.rows[name][()] = "shared"
        elif kind == "free" and size > 1 and number in (0, 1, 5):
            toy.parameters[f"p{number}"] = random.choice([0.5, 2, 3], size).tolist(), None
            toy.rows[name][(0,) * len(shape)] = f"p{number}"
    if kind == "clauses":
        scope = [str(name) for name in random.permutation(list(toy.sizes))[:2]]
        toy.factors.append((scope, random.choice([0, 1, 1, 1, 3], [toy.sizes[name] for name in scope])))
    return toy


@functools.cache
def problem(kind, seed):
    random = np.random.default_rng([seed, KINDS.index(kind)])
    while True:
        toy = logical_toy(random, kind)
        seen, soft = map(str, random.permutation(list(toy.sizes)[2:])[:2])
        evidence = {seen: f"s{random.integers(toy.sizes[seen])}"} if seed % 4 else {}
        if seed % 2:
            evidence[soft] = dict(zip(states(toy.sizes[soft]), random.random(3).tolist(), strict=False))
        prior = toy.weights()
        if np.count_nonzero(prior * toy.likelihood(evidence)) > 2:
            return toy, evidence, prior, ddc.parse(toy.text())


@pytest.fixture
def force(monkeypatch, spy):
    """`force(method)` makes every plan look too expensive, and gives the calls that show that the method ran."""

    def forced(method):
        if method == "off":
            return [None]
        monkeypatch.setattr(choice, "FEW_VARIABLES", 0)
        monkeypatch.setattr(choice, "MOSTLY", 0.0)
        monkeypatch.setattr(resident, "WORTH_COMPLETING", -1)
        for module in (choice, on_demand):
            monkeypatch.setattr(module, "estimate", lambda *_: math.inf)
        for name, module in {"bdd": bdd, "search": search}.items():
            if name != method:
                monkeypatch.setattr(module, "build", lambda *_: None)
        return spy(choice, "propagated") if method == "propagation" else spy(DiagramSolver, "_adopt")

    return forced


def check_samples(toy, posterior, joint, count=2000):
    drawn = posterior.sample(count, seed=1)
    positions = [np.searchsorted(states(size), drawn[name].astype(str)) for name, size in toy.sizes.items()]
    counts = np.bincount(np.ravel_multi_index(positions, joint.shape), minlength=joint.size)
    expected = count * joint.ravel()
    assert not counts[expected == 0].any()
    assert np.all(np.abs(counts - expected) <= 5 * np.sqrt(expected) + 2)


def check_explanations(toy, posterior, joint, names):
    table = toy.project(joint, names or toy.sizes)
    expected = np.sort(table[table > 0])[::-1][:4]
    found = posterior.top(4, names)
    assert [each.probability for each in found] == close(expected)
    assert len({tuple(each.values()) for each in found}) == len(found)
    for each in (posterior.map(names), *found):
        assert table[tuple(int(state[1:]) for state in each.values())] == close(each.probability)


def check_batch(toy, circuit, prior, random):
    """With missing cells and impossible rows, in the lanes and out of them."""
    columns = {name: random.choice([*states(toy.sizes[name]), None], 19).tolist() for name in ("V4", "V7")}
    batch = circuit.batch(columns, ["V0", "V6"])
    best = batch.map()
    for row in range(19):
        weights = prior * toy.likelihood({name: cells[row] for name, cells in columns.items() if cells[row]})
        assert math.exp(batch.log_evidence[row]) == close(weights.sum() / prior.sum())
        if weights.any():
            table = toy.project(weights / weights.sum(), ["V0", "V6"])
            assert batch.marginal("V0")[row] == close(table.sum(axis=1))
            assert batch.marginal("V6")[row] == close(table.sum(axis=0))
            assert table[int(best["V0"][row][1:]), int(best["V6"][row][1:])] == close(table.max())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 24))]
)
def test_every_question_agrees_with_enumeration(seed, kind, method, force, monkeypatch):
    toy, evidence, prior, model = problem(kind, seed)
    calls = force(method)
    if seed % 2:
        monkeypatch.setattr(search, "FEW_BITS", 0)
        monkeypatch.setattr(on_demand, "GROUP_WORK", 0)
    weights = prior * toy.likelihood(evidence)
    joint = weights / weights.sum()
    circuit = model.compile(observed=[name for name in evidence if seed % 4 == 2])
    posterior = circuit.given(evidence)
    assert calls
    assert posterior.log_evidence == close(math.log(weights.sum() / prior.sum()))
    assert posterior.log_weight == close(math.log(weights.sum()))
    assert posterior.marginal("V5").probabilities == close(toy.project(joint, ["V5"]))
    for name, marginal in posterior.marginals().items():
        assert marginal.probabilities == close(toy.project(joint, [name]))
    assert posterior.joint(["V6", "V1"]).table == close(toy.project(joint, ["V6", "V1"]))
    either = np.maximum(toy.likelihood({"V0": "s0"}), toy.likelihood({"V7": "s0"}))
    assert posterior.probability("V0 == s0 or V7 == s0") == close((joint * either).sum())
    assert posterior.entropy() == close(entropy(joint))
    check_samples(toy, posterior, joint)
    check_explanations(toy, posterior, joint, None)
    check_explanations(toy, posterior, joint, ["V1", "V6"])
    for name in toy.parameters:
        moment = (toy.weights([(name, 0)]) * toy.likelihood(evidence)).sum() / weights.sum()
        assert posterior.parameters()[f"{name}[1]"].mean == close(moment)
    if seed % 4 != 2:
        check_batch(toy, circuit, prior, np.random.default_rng(seed))


@pytest.mark.parametrize("method", METHODS[1:])
def test_questions_about_information_do_not_depend_on_the_method(method, force):
    _, evidence, _, model = problem("noisy", 1)

    def answers():
        posterior = model.compile().given(evidence)
        others = [posterior.entropy(["V0", "V5"]), ddc.kl(posterior, model)]
        named = posterior.sensitivity({"V7": "s0"}) | posterior.most_informative("V0")
        return [*others, *(value for _, value in sorted(named.items()))]

    expected = answers()
    calls = force(method)
    assert answers() == close(expected)
    assert calls


@pytest.mark.parametrize("method", METHODS[1:])
def test_what_is_impossible_is_refused(method, force):
    calls = force(method)
    head = "variable A in {0, 1}\nvariable B in {0, 1}\nA ~ [0.5, 0.5]\nB ~ [0.5, 0.5]\n"
    gates = "C = A and B\nD = A != B\n"
    with pytest.raises(ddc.ImpossibleEvidenceError):
        ddc.parse(head + gates).compile().given({"C": 1, "D": 1})
    with pytest.raises(ddc.ModelError, match="nothing that the model allows"):
        ddc.parse(head + gates + "constraint C == 1\nconstraint D == 1").compile().given()
    assert calls


@functools.cache
def tangle(coins=10, count=400):
    """Gates of two inputs, far too wide for elimination, and each one's state in each of the few possible worlds."""
    random = np.random.default_rng(3)
    worlds = list((np.arange(2**coins)[None] >> np.arange(coins)[:, None]) & 1)
    chances = random.uniform(0.2, 0.8, coins)
    tables = {(f"n{i}",): [1 - chance, chance] for i, chance in enumerate(chances)}
    for child in range(coins, count):
        left, right = random.choice(range(max(child - 40, 0), child), 2, replace=False)
        gate = np.array([[0, 1], [1, 0]] if child % 4 else [[1, 1], [1, 0]])
        worlds.append(gate[worlds[left], worlds[right]])
        tables[f"n{left}", f"n{right}", f"n{child}"] = np.eye(2)[gate]
    weights = np.where(worlds[:coins], chances[:, None], 1 - chances[:, None]).prod(axis=0)
    return ddc.Model.from_tables({f"n{i}": [0, 1] for i in range(count)}, tables), np.array(worlds), weights


def test_few_worlds_are_cheap_however_wide(tmp_path):
    model, worlds, weights = tangle()
    circuit = model.compile(observed=["n397", "n398", "n399"])
    assert "a binary decision diagram" in str(circuit)
    with pytest.raises(ddc.TooLargeError, match="no steps of elimination to draw"):
        circuit.render(tmp_path / "circuit.svg")
    circuit.save(tmp_path / "circuit.ddc")
    evidence = {f"n{i}": int(worlds[i, 7]) for i in (150, 397, 398, 399)}
    weights = weights * np.all([worlds[int(name[1:])] == state for name, state in evidence.items()], axis=0)
    for each in (circuit, ddc.load_circuit(tmp_path / "circuit.ddc"), pickle.loads(pickle.dumps(circuit))):
        posterior = each.given(evidence)
        assert [marginal[1] for marginal in posterior.marginals().values()] == close(
            worlds @ weights / weights.sum()
        )
    assert list(posterior.map().values()) == worlds[:, weights.argmax()].tolist()
    drawn = np.array(list(posterior.sample(50, seed=0).values()), int)
    world = 2 ** np.arange(10) @ drawn[:10]
    assert np.array_equal(drawn, worlds[:, world]) and weights[world].all()


@pytest.mark.parametrize("order", ["largest_first", "nearest_first", "gates_first"])
def test_each_order_of_levels_gives_the_same_answers(order, monkeypatch):
    chosen = getattr(levels.Orders, order)
    for name in ("largest_first", "nearest_first", "gates_first"):
        monkeypatch.setattr(levels.Orders, name, chosen)
    monkeypatch.setattr(bdd, "LIMITS", (100, 2**18))
    model, worlds, weights = tangle()
    circuit = model.compile(observed=["n397", "n398", "n399"])
    assert "a binary decision diagram" in str(circuit)
    posterior = circuit.given({f"n{i}": int(worlds[i, 0]) for i in (397, 398, 399)})
    assert math.exp(posterior.log_evidence) == close(
        weights[(worlds[397:] == worlds[397:, :1]).all(axis=0)].sum()
    )


@pytest.mark.parametrize("method", METHODS[2:])
def test_constrained_priors_are_integrated_over_a_diagram(method, force):
    calls = force(method)
    model = ddc.parse("""
        parameter p ~ beta(1, 1)
        constraint p < 0.5
        variable A in {0, 1}
        variable B in {0, 1}
        A ~ [1 - p, p]
        B ~ [0.5, 0.5]
        Either = A or B
    """)
    posterior = model.compile().given({"Either": 1})
    assert math.exp(posterior.log_evidence) == pytest.approx(5 / 8, rel=1e-4)
    assert posterior.marginal("A")[1] == pytest.approx(2 / 5, rel=1e-4)
    assert any(solver.request.inputs for (solver, _), _ in calls)


def test_the_solutions_of_clauses_are_counted():
    """Eight queens have 92 solutions, and their graph is nearly complete."""
    squares = [(row, column) for row in range(8) for column in range(8)]
    lines = [f"variable q{row}{column} in {{0, 1}}" for row, column in squares]
    lines += (f"factor q{row}{column} ~ [1, 1]" for row, column in squares)
    lines += ("constraint " + " or ".join(f"q{row}{column} == 1" for column in range(8)) for row in range(8))
    lines += (
        f"constraint q{a}{b} + q{c}{d} < 2"
        for a, b in squares
        for c, d in squares
        if (a, b) < (c, d) and (a == c or b == d or abs(a - c) == abs(b - d))
    )
    circuit = ddc.parse("\n".join(lines)).compile()
    assert "the trace of a search" in str(circuit)
    assert math.exp(circuit.log_partition) == pytest.approx(92)
    assert circuit.given().marginal("q00")[1] == close(4 / 92)


def switched_clique(count):
    """While the switch is off, it holds each variable at 0. If it is on, all pairs interact."""
    lines = [
        "variable Switch in {0, 1}",
        "factor Switch ~ [1, 1]",
        *(f"variable x{i} in {{0, 1}}" for i in range(count)),
    ]
    lines += (f"constraint x{i} <= Switch" for i in range(2, count))
    pair = "{ 0, 0: 1; 0, 1: 0.5; 1, 0: 0.9; 1, 1: 1.1 }"
    return lines + [f"factor x{i}, x{j} ~ {pair}" for i in range(count) for j in range(i + 1, count)]


def check_switched_off(posterior, count):
    weights = np.array([[1, 0.5], [0.9, 1.1]]) * np.outer(*[[1, 0.9 ** (count - 2)]] * 2)
    assert posterior.log_weight == close(math.log(weights.sum()))
    assert posterior.marginals()["x1"][1] == close(weights[:, 1].sum() / weights.sum())
    assert posterior.marginal("x9")[0] == 1


def test_zeros_are_propagated_before_planning():
    model = ddc.parse("\n".join([*switched_clique(60), "constraint Switch == 0"]))
    check_switched_off(model.compile().given(), 60)


def test_evidence_is_propagated_before_planning():
    model = ddc.parse("\n".join(switched_clique(60)))
    circuit = model.compile(observed=["Switch"])
    check_switched_off(circuit.given({"Switch": 0}), 60)
    with pytest.raises(ddc.TooLargeError, match="too wide"):
        circuit.given({"Switch": 1})
    with pytest.raises(ddc.TooLargeError, match="too wide"):
        model.compile()


def test_each_row_of_a_batch_propagates_its_own_evidence():
    """Unless the switch is on, no pair has any effect."""
    pairs = [(f"x{i}", f"x{j}", f"y{i}_{j}") for i in range(40) for j in range(i)]
    tables = {("Switch",): [0.9, 0.1]} | {(f"x{i}",): [0.5, 0.5] for i in range(40)}
    noisy = np.array([np.full((2, 2, 2), [1, 0]), [[[0.3, 0.7], [0.4, 0.6]], [[0.5, 0.5], [0.6, 0.4]]]])
    tables |= {("Switch", *pair): noisy for pair in pairs}
    model = ddc.Model.from_tables({family[-1]: [0, 1] for family in tables}, tables)
    rows = {"Switch": [0, 0], "x1": [1, None]} | {child: [0, 0] for _, _, child in pairs}
    batch = model.compile(observed=["Switch"]).batch(rows, ["x0"])
    assert batch.marginal("x0")[:, 1] == close([0.5, 0.5])
    assert np.exp(batch.log_evidence) == close([0.45, 0.9])


def test_a_diagram_keeps_to_the_budget():
    model, _, _ = tangle(14)
    assert "a binary decision diagram" in str(model.compile(memory=2e8))
    with pytest.raises(ddc.TooLargeError, match="too wide"):
        model.compile(memory=1e6)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_diagram_under_ulimit_is_built_or_given_up(tmp_path):
    tangle()[0].save(path := tmp_path / "tangle.bif")
    code = f"""
import resource, psutil
import ddcompile as ddc
from ddcompile.compiler.logic import bdd, search

model = ddc.load({str(path)!r})
ddc.parse("variable X in 0..1; X ~ uniform").compile()
for room in (900_000_000, 200_000_000):
    used = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.getrlimit(resource.RLIMIT_AS)[1]))
    try:
        print("binary decision diagram" in str(model.compile()))
    except ddc.TooLargeError:
        print(False)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "False"], done.stderr


def test_relaxing_does_not_settle_for_a_partial_circuit():
    roots = "for i in 1..30 { variable S[i] in 0..1; S[i] ~ [0.5, 0.5] }\n"
    model = ddc.parse(roots + "for i in 2..30 { for j in 1..i - 1 { Same[i, j] = S[i] == S[j] } }")
    assert "ready for" in str(model.compile(memory=2**22))
    assert not model.relax(2**22).compile().given().exact


@pytest.mark.parametrize("method", METHODS[2:])
def test_a_diagram_is_exported_to_ace(method, force, tmp_path):
    toy, _, prior, model = problem("noisy", 1)
    calls = force(method)
    model.compile().save(tmp_path / "circuit.ac")
    assert calls
    root, _ = evaluate(tmp_path / "circuit.ac", {"V7": 0})
    assert root == close((prior * toy.likelihood({"V7": "s0"})).sum())


def test_a_long_sum_tries_no_diagram(spy):
    calls = spy(choice, "by_diagram")
    dice = "for i in 1..500 { variable D[i] in 1..6; D[i] ~ uniform }\nTotal = sum(D[i] for i in 1..500)"
    assert ddc.parse(dice).compile().given().expectation("Total") == pytest.approx(1750)
    assert not calls


def test_an_ordinary_network_tries_no_diagram(spy):
    calls = spy(choice, "simplified"), spy(choice, "by_diagram")
    tables = {(f"x{i}", f"x{i + 1}"): [[0.9, 0.1], [0, 1]] for i in range(50)} | {("x0",): [1, 0]}
    circuit = ddc.Model.from_tables({f"x{i}": [0, 1] for i in range(51)}, tables).compile()
    assert circuit.given().marginal("x50")[0] == close(0.9**50)
    assert calls == ([], [])


@pytest.mark.parametrize("method", ["bdd", "search"])
@pytest.mark.parametrize("seed", range(4))
def test_reasons_on_a_diagram_are_those_on_a_plan(force, method, seed):
    a, b = np.random.default_rng(seed).random(2)
    model = ddc.parse(f"""
        variable A, B, C, D, Never, Spare in 0..1
        A ~ bernoulli({a}); B ~ bernoulli({b}); C ~ [0.7, 0.3]; D ~ [0.6, 0.4]; Never ~ [1, 0]; Spare ~ uniform
        Left = A + B + C >= 2; Right = (C == 1 and D == 1) or Never == 1; Top = Left or Right
    """)
    evidence = [
        {"A": 1, "D": 0, "Spare": 1},
        {"A": 1, "B": 1},
        {"Right": False, "A": 0},
        {"C": {0: 1, 1: 3}},
    ][seed]

    def answers(circuit):
        posterior = circuit.given(evidence)
        measures = {name: each.birnbaum for name, each in posterior.importance("Top").items()}
        return [posterior.explain("Top"), measures, posterior.sensitivity("Top"), posterior.tune("Top", 0.31)]

    expected, ran = answers(model.compile()), force(method)
    circuit = model.compile()
    assert answers(circuit) == [close(each, nan_ok=True) for each in expected]
    assert ran and circuit.backend.compiled("a test").partial


@pytest.mark.parametrize("method", METHODS[2:])
def test_tied_marginals_that_do_not_fit_together_go_in_groups(method, force, monkeypatch):
    toy, evidence, prior, model = problem("tied", 1)
    force(method)
    monkeypatch.setattr(on_demand, "FEW_VARIABLES", 0)
    sizes, reporting_only = [], QueryProgram.reporting_only

    def limited(program, variables):
        sizes.append(len(variables))
        if len(variables) > 4:
            raise ddc.TooLargeError("too wide")
        return reporting_only(program, variables)

    monkeypatch.setattr(QueryProgram, "reporting_only", limited)
    weights = prior * toy.likelihood(evidence)
    for name, marginal in model.compile().given(evidence).marginals().items():
        assert marginal.probabilities == close(toy.project(weights / weights.sum(), [name]))
    assert sizes[0] > 4 and any(1 < size <= 4 for size in sizes)


def test_a_batch_is_explained_by_a_diagram(spy):
    model, worlds, weights = tangle()
    circuit = model.compile(observed=["n399"])
    plans = spy(choice, "planned")
    best = circuit.batch({"n399": [0, 1]}, ["n390", "n3"]).map()
    assert not plans
    for row in (0, 1):
        table = np.bincount(2 * worlds[390] + worlds[3], weights * (worlds[399] == row), 4)
        assert table[2 * best["n390"][row] + best["n3"][row]] == close(table.max())


def test_a_network_that_compiles_to_a_diagram_tries_one_first_from_then_on(monkeypatch, spy):
    model, worlds, weights = tangle()
    monkeypatch.setattr(choice, "MOSTLY", 1.1)
    circuit = model.compile(observed=["n399"])
    plans = spy(choice, "planned")
    weights = weights * worlds[399]
    assert circuit.given({"n399": 1}).marginal("n390")[1] == close(worlds[390] @ weights / weights.sum())
    assert not plans


@needs_shared
def test_a_plan_for_every_gate_is_found_before_a_diagram_is_tried_for_long(spy):
    circuit = ddc.load(SHARED / "files/fault_trees/jbd9601.xml.gz").compile()
    posterior = circuit.given({"r1": True})
    expected = posterior.marginal("g2").probabilities
    tries = spy(DiagramSolver, "compile")
    assert circuit.given({"r1": True}).marginals()["g2"].probabilities == close(expected)
    assert sum(effort for (_, effort), _ in tries) < choice.MOST_EFFORT / 5


def test_the_exit_after_ctrl_c_waits_for_the_diagram():
    """A thread that is still in OxiDD while Python shuts down crashes it."""

    def steps():
        yield
        return threading.current_thread().daemon

    assert bdd._aside(steps()) is False
