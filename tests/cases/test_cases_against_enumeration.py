"""Tiny random problems with holes in the data, against a sum over every completion of every case."""

import itertools
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
from enumeration import compiled_of, moment, random_toy, states

import ddcompile as ddc
from ddcompile.inference.normaliser import log_data_evidence
from ddcompile.parameters import cases, costs


def completions_of(toy, row):
    """A case's unnormalised weight, as {the components that it draws: coefficient}."""
    found = defaultdict(float)
    choices = ([int(row[name][1:])] if row.get(name) else range(size) for name, size in toy.sizes.items())
    for point in itertools.product(*choices):
        state, weight, drawn = dict(zip(toy.sizes, point, strict=True)), 1.0, []
        for name, rows in toy.rows.items():
            own = rows[tuple(state[parent] for parent in toy.parents[name])]
            if isinstance(own, str):
                drawn.append((own, state[name]))
            else:
                weight *= own[state[name]]
        weight *= math.prod(factor[tuple(state[name] for name in scope)] for scope, factor in toy.factors)
        if weight:
            found[tuple(sorted(drawn))] += weight
    return found


def times(left, right):
    product = defaultdict(float)
    for (a, x), (b, y) in itertools.product(left.items(), right.items()):
        product[tuple(sorted(a + b))] += x * y
    return product


def mean(toy, polynomial, cache={}):  # noqa: B006
    total = 0.0
    for drawn, weight in polynomial.items():
        drawn = Counter(drawn)
        for name, (exponents, resolution) in toy.parameters.items():
            key = tuple(exponents), resolution, tuple(drawn[name, j] for j in range(len(exponents)))
            weight *= cache[key] if key in cache else cache.setdefault(key, moment(*key))
        total += weight
    return total


def problem(seed):
    """A model with parameters, a few possible rows, and the product of their likelihoods."""
    random = np.random.default_rng(seed)
    while True:
        toy = random_toy(random, uncertain=0.6, tied=0.5, count=random.integers(2, 5))
        if seed % 3 == 0:  # A factor may weigh only what no parameter bears on.
            toy.rows["V0"][()] = random.dirichlet(np.ones(toy.sizes["V0"])).tolist()
            toy.factors.append((["V0"], random.uniform(0.5, 3, toy.sizes["V0"])))
        columns = [name for name in toy.sizes if random.random() < 0.8]
        rows, product = [], {(): 1.0}
        for _ in range(random.integers(1, 5)):
            row = {
                name: f"s{random.integers(toy.sizes[name])}" if random.random() < 0.65 else None
                for name in columns
            }
            own, count = completions_of(toy, row), int(random.integers(1, 4))
            if own and len(product) * len(own) ** count < 1500:
                rows.append(row | {"n": count})
                for _ in range(count):
                    product = times(product, own)
        if toy.parameters and columns and rows:
            return toy, {name: [row[name] for row in rows] for name in rows[0]}, product


def check(seed, tolerance):
    toy, table, product = problem(seed)
    circuit = ddc.parse(toy.text()).compile(data=table, counts="n")
    weight, z = mean(toy, product), mean(toy, completions_of(toy, {}))
    assert log_data_evidence(compiled_of(circuit)) == pytest.approx(
        math.log(weight / z ** sum(table["n"])), abs=tolerance
    )

    found = circuit.given().parameters()
    for name, (exponents, _) in toy.parameters.items():
        for j in range(len(exponents)):
            first, second = (
                mean(toy, times(product, {((name, j),) * power: 1})) / weight for power in (1, 2)
            )
            std = math.sqrt(max(second - first**2, 0))
            assert found[f"{name}[{j + 1}]"].mean == pytest.approx(first, abs=tolerance * std + 1e-12)
            assert found[f"{name}[{j + 1}]"].std == pytest.approx(std, rel=2 * tolerance, abs=1e-6)

    first, *_, last = toy.sizes
    new = [
        mean(toy, times(product, completions_of(toy, {first: s, last: "s0"})))
        for s in states(toy.sizes[first])
    ]
    if sum(new):
        posterior = circuit.given({last: "s0"})
        assert posterior.log_evidence == pytest.approx(math.log(sum(new) / z / weight), abs=tolerance)
        assert posterior.marginal(first).probabilities == pytest.approx(
            np.divide(new, sum(new)), rel=tolerance
        )
    return compiled_of(circuit)


@pytest.mark.parametrize("seed", range(60))
def test_by_price(seed):
    check(seed, 1e-8)


def test_by_copies_of_each_case(monkeypatch):
    monkeypatch.setattr(cases, "_better_copied", lambda *_: True)
    assert sum(bool(check(seed, 1e-8).data.likelihood.copies) for seed in range(110, 140)) >= 5


def test_with_room_for_few_terms(monkeypatch):
    monkeypatch.setattr("ddcompile.data.polynomials.MOST_TERMS", 3)
    likelihoods = [check(seed, 1e-8).data.likelihood for seed in range(200, 220)]
    assert any(likelihood.copies and likelihood.groups for likelihood in likelihoods)


def test_on_grids_wherever_they_fit(monkeypatch):
    monkeypatch.setattr(costs, "ALWAYS_EXPANDED", 0)
    cost = costs._tabulation_cost
    monkeypatch.setattr(
        costs, "_tabulation_cost", lambda *arguments: 0 if cost(*arguments) < 1e5 else math.inf
    )
    tabulated, make = [], costs.Tabulation
    monkeypatch.setattr(costs, "Tabulation", lambda *arguments: tabulated.append(1) or make(*arguments))
    for seed in range(300, 330):
        check(seed, 0.01)
    assert len(tabulated) >= 10
