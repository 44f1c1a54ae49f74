"""Every way of indexing, instantiating, sharing out and scaling a circuit gives the answers of enumeration."""

import gc
import os
import weakref

import numpy as np
import pytest

from ddcompile.compiler import instantiation
from ddcompile.compiler.factors import GraphBuilder, Sum, TableFactor
from ddcompile.compiler.request import Request
from ddcompile.compiler.solver import Solver
from ddcompile.engine import runner, team, threads
from ddcompile.engine.program import DERIVATIVES, DOWNWARD, LOGARITHMS, MAXIMISE, RANDOM, TRACE
from ddcompile.engine.runner import NO_WEIGHTS

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
SEEDS, ROWS = (range(2), 3) if SIMULATED else (range(30), 37)


def random_graph(seed, spread=1.0):
    """Tables with zeros and repeats, whose logarithms span `spread`, and sums with offsets. Also ln of the joint."""
    random, graph = np.random.default_rng(seed), GraphBuilder(1e9)
    sizes = random.choice([1, 2, 2, 3, 4, 7], 4 if SIMULATED else 6).tolist()
    for number, size in enumerate(sizes):
        graph.variable(f"v{number}", size)
    states, joint = np.indices(sizes), np.zeros(sizes)
    for _ in range(random.integers(2, 9)):
        scope = tuple(random.permutation(len(sizes))[: random.integers(0, 4)].tolist())
        logs = np.array(
            random.choice([-np.inf, -1, -0.3, 0, 0.4], graph.shape(scope), p=[0.04, *[0.24] * 4]) * spread
        )
        graph.add(
            TableFactor(scope, logs, logarithmic=True) if spread > 1 else TableFactor(scope, np.exp(logs))
        )
        joint += logs[tuple(states[list(scope)])]
    for _ in range(seed % 3):
        total, left, right = random.permutation(len(sizes))[:3].tolist()
        offset = int(random.integers(-1, 1))
        graph.add(Sum((total, left, right), offset))
        joint[states[total] != states[left] + states[right] + offset] = -np.inf
    codes = np.where(
        random.random((len(sizes), ROWS)) < 0.3, random.integers(sizes, size=(ROWS, len(sizes))).T, -1
    )
    return graph, joint, codes.astype(np.int32)


def observed(joint, codes):
    agrees = [
        (state == code) | (code < 0) for state, code in zip(np.indices(joint.shape), codes, strict=True)
    ]
    return np.where(np.all(agrees, axis=0), joint, -np.inf)


def check_sums(joint, codes, log_weight, masses):
    logs = observed(joint, codes)
    assert log_weight == pytest.approx(np.logaddexp.reduce(logs, axis=None), abs=1e-9)
    if log_weight > -np.inf:
        expected = [
            np.einsum(np.exp(logs - log_weight), range(joint.ndim), [axis]) for axis in range(joint.ndim)
        ]
        assert masses == pytest.approx(np.concatenate(expected), rel=1e-9, abs=1e-280)


def check_maximum(joint, codes, log_weight, picks):
    logs = observed(joint, codes)
    assert log_weight == pytest.approx(logs.max(), abs=1e-9)
    if log_weight > -np.inf:
        assert logs[tuple(picks)] == pytest.approx(log_weight, abs=1e-9)


def solver_for(graph, **fields):
    everything = tuple(range(len(graph.sizes)))
    return Solver(graph.build(), Request(everything, marginals=everything, **fields))


@pytest.mark.parametrize("indexing", ["strided", "listed"])
@pytest.mark.parametrize(
    "spread", [1, 150, 400, 2000], ids=["plain", "rescaled", "sometimes-lost", "logarithms"]
)
@pytest.mark.parametrize("seed", SEEDS)
def test_rows(seed, spread, indexing, device, rotate):
    rotate(seed % 2)
    graph, joint, codes = random_graph(seed, spread)
    solver = solver_for(graph, indexing=indexing)
    sums, best, drawn = (
        solver.rows(codes, task=task, device=device) for task in (DOWNWARD, MAXIMISE | TRACE, TRACE | RANDOM)
    )
    for row in range(ROWS):
        check_sums(joint, codes[:, row], sums.log_weight[row], sums.marginals[:, row])
        check_maximum(joint, codes[:, row], best.log_weight[row], best.picks[:, row])
        if sums.log_weight[row] > -np.inf:
            assert observed(joint, codes[:, row])[tuple(drawn.picks[:, row])] > -np.inf
        else:
            assert np.all(drawn.picks[:, row] == -1)


@pytest.mark.parametrize("seed", SEEDS)
def test_inputs_per_row_and_their_derivatives(seed, device):
    graph, joint, codes = random_graph(seed)
    factor = graph.add(TableFactor((1, 0), np.ones(graph.shape((1, 0)))))
    solver = Solver(graph.build(), Request(tuple(range(joint.ndim)), inputs=(factor,), watched=(factor,)))
    tables = np.random.default_rng(seed).random((graph.entries((1, 0)), ROWS)).round(1)
    outcome = solver.rows(codes, solver.weights({}, tables), DOWNWARD | DERIVATIVES, device=device)
    for row in range(ROWS):
        slopes = np.einsum(np.exp(observed(joint, codes[:, row])), range(joint.ndim), [1, 0]).ravel()
        total = slopes @ tables[:, row]
        assert np.exp(outcome.log_weight[row]) == pytest.approx(total)
        if total:
            assert outcome.marginals[:, row] == pytest.approx(slopes / total)


def test_programs_that_share_their_leaves_do_not_pile_up(device):
    graph, joint, codes = random_graph(0)
    solver, programs = solver_for(graph), []
    for row in range(3):
        one = codes[:, row : row + 1].copy()
        instance = solver.strided(instantiation.in_same_order(solver.plan, solver.states(one)))
        outcome = instance.rows(one, NO_WEIGHTS, DOWNWARD, device=device)
        check_sums(joint, one[:, 0], outcome.log_weight[0], outcome.marginals[:, 0])
        programs.append(weakref.ref(instance.program.steps))
    del instance
    gc.collect()
    assert sum(program() is not None for program in programs) <= 1


@pytest.mark.parametrize("way", ["instantiated", "replanned", "team", "logarithms"])
@pytest.mark.parametrize("seed", SEEDS)
def test_one_row(seed, way, monkeypatch, spy):
    by_team = spy(team, "run")
    graph, joint, codes = random_graph(seed, spread=150 if seed % 2 else 1)
    solver = solver_for(
        graph, indexing="listed" if way in ("team", "logarithms") and seed % 4 < 2 else "strided"
    )
    if way == "team":
        monkeypatch.setattr(runner, "TEAM_WORK", 0)
        monkeypatch.setattr(team, "SHARE_WORK", 3)
    elif way == "logarithms":
        solver.leaves.tasks = (LOGARITHMS,)
    for row in range(6):
        one = codes[:, row : row + 1].copy()
        instance = instantiation.in_same_order(solver.plan, solver.states(one))
        if way == "replanned":
            instance = instantiation.in_new_order(instance._replace(cost=np.inf), 1e9)
            assert instance.plan is not solver.plan
        chosen = solver.strided(instance) if way in ("instantiated", "replanned") else solver.whole
        with threads.limit(3):
            log_weight, results, _ = chosen.row(one, NO_WEIGHTS, DOWNWARD)
            best, _, picks = chosen.row(one, NO_WEIGHTS, MAXIMISE | TRACE)
        check_sums(joint, one[:, 0], log_weight, results[1:, 0])
        check_maximum(joint, one[:, 0], best, picks[:, 0])
    assert bool(by_team) == (way == "team" and solver.whole.work > 0)


@pytest.mark.parametrize("sizes", [(150, 150, 150), (299, 200, 100), (90, 300, 40), (400, 3, 350)])
@pytest.mark.parametrize("shared", [False, True])
def test_long_convolutions(sizes, shared, monkeypatch, spy):
    shares = spy(threads, "share")
    monkeypatch.setattr(runner, "TEAM_WORK", 0 if shared else 1e9)
    monkeypatch.setattr(team, "SHARE_WORK", 100)
    graph, tables = GraphBuilder(1e9), [np.random.default_rng(size).random(size) for size in sizes]
    for number, table in enumerate(tables):
        graph.add(TableFactor((graph.variable(f"v{number}", len(table)),), table))
    graph.add(Sum((0, 1, 2), -5))
    left, right = np.indices(sizes[1:])
    total = left + right - 5
    pairs = np.where((total >= 0) & (total < sizes[0]), tables[0].take(total, mode="clip"), 0) * np.outer(
        *tables[1:]
    )
    codes = np.full((3, 1), -1, np.int32)
    with threads.limit(3):
        log_weight, results, _ = solver_for(graph).whole.row(codes, NO_WEIGHTS, DOWNWARD)
    assert bool(shares) == shared
    assert log_weight == pytest.approx(np.log(pairs.sum()))
    assert results[1 + sizes[0] :, 0] == pytest.approx(
        np.append(pairs.sum(axis=1), pairs.sum(axis=0)) / pairs.sum()
    )
    best = solver_for(graph, maximised=frozenset({0, 1, 2})).whole.row(codes, NO_WEIGHTS, TRACE)[0]
    assert best == pytest.approx(np.log(pairs.max()))


def test_an_interruption_stops_the_other_threads():
    done = []

    def work(job):
        if job == 3:
            raise KeyboardInterrupt
        done.append(sum(range(20_000)))

    with threads.limit(3), pytest.raises(KeyboardInterrupt):
        threads.share(work, range(10_000), 3)
    assert len(done) < 1000
