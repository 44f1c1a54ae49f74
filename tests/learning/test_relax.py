"""Relaxed models against exact answers, and against loopy belief propagation written out."""

import gzip
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import ddcompile as ddc

NETWORKS = Path(__file__).parents[3] / "shared/networks"


def grid(side, coupling):
    """An Ising model, and its fields."""
    fields = np.random.default_rng(0).normal(0, 0.5, (side, side)).round(3)
    lines = [
        f"variable S[{i},{j}] in 0..1; feature S[{i},{j}] weight {h}" for (i, j), h in np.ndenumerate(fields)
    ]
    for i, j in itertools.product(range(side), range(side - 1)):
        lines += (
            f"feature S[{a}] == S[{b}] weight {coupling}"
            for a, b in ((f"{i},{j}", f"{i},{j + 1}"), (f"{j},{i}", f"{j + 1},{i}"))
        )
    return ddc.parse("\n".join(lines)), fields


def lattice():
    """A Bayesian network in which each variable has its upper and left neighbours as parents."""
    random, tables = np.random.default_rng(0), {}
    for i, j in np.ndindex(7, 7):
        parents = [f"V{a}{b}" for a, b in ((i - 1, j), (i, j - 1)) if min(a, b) >= 0]
        tables[*parents, f"V{i}{j}"] = random.dirichlet([1] * 3, [3] * len(parents))
    return ddc.Model.from_tables({key[-1]: ["a", "b", "c"] for key in tables}, tables)


def worst(found, truth):
    return max(
        np.abs(found.marginal(n).probabilities - m.probabilities).max() for n, m in truth.marginals().items()
    )


def test_nothing_deleted_is_exact():
    model = lattice()
    chain = ddc.parse("variable A, B in 0..1; A ~ [0.3, 0.7]; B | A ~ { 0: [0.9, 0.1]; 1: [0.2, 0.8] }")
    for whole, memory in ((model, 2**30), (chain, 1)):
        posterior = whole.relax(memory).compile().given()
        assert whole.relax(memory).deleted == [] and posterior.exact
        assert worst(posterior, whole.compile().given()) < 1e-14


def test_the_extreme_is_loopy_belief_propagation():
    model, fields = grid(4, 0.7)
    links = [
        (a, b) for a, b in itertools.permutations(np.ndindex(4, 4), 2) if np.abs(np.subtract(a, b)).sum() == 1
    ]
    odds = dict.fromkeys(links, 0.0)

    def belief(node):
        return fields[node] + sum(own for (_, target), own in odds.items() if target == node)

    for _, (a, b) in itertools.product(range(100), links):
        cavity = belief(a) - odds[b, a]
        odds[a, b] = np.logaddexp(0, cavity + 0.7) - np.logaddexp(0.7, cavity)
    posterior = model.relax(1).compile().given()
    assert posterior.converged and not posterior.exact and "approximate" in str(posterior)
    for i, j in np.ndindex(4, 4):
        assert posterior.marginal(f"S[{i},{j}]")[1] == pytest.approx(
            1 / (1 + np.exp(-belief((i, j)))), abs=1e-7
        )


def test_more_memory_deletes_less_and_errs_less():
    model, evidence = lattice(), {"V66": "a", "V33": {"a", "b"}, "V52": {"a": 0.1, "b": 2, "c": 1}}
    truth, counts, errors = model.compile().given(evidence), [], []
    with pytest.raises(ddc.TooLargeError, match="relax"):
        model.compile(memory=1)
    for memory in (1, 150_000):
        relaxed = model.relax(memory)
        posterior = pickle.loads(pickle.dumps(relaxed.compile().given(evidence)))
        counts.append(len(relaxed.deleted))
        errors.append(worst(posterior, truth))
        assert posterior.log_evidence == pytest.approx(truth.log_evidence, abs=0.05)
        event = {"V00": "a", "V01": {"b", "c"}, "V33": "b"}
        assert posterior.probability(event) == pytest.approx(truth.probability(event), rel=0.1)
    assert counts[0] > counts[1] > 0 and 0.05 > errors[0] > errors[1]


def test_a_network_that_no_machine_could_compile():
    model, fields = grid(40, 0.0)
    circuit = model.relax(2**22).compile()
    assert circuit.log_partition == pytest.approx(np.logaddexp(0, fields).sum())
    assert circuit.given({"S[3,3]": 1}).log_evidence == pytest.approx(-np.logaddexp(0, -fields[3, 3]))


def test_compensation_that_does_not_settle_says_so():
    random = np.random.default_rng(0)
    text = "for i in 0..9 { variable S[i] in 0..1; feature S[i] weight 0.1 }\n" + "\n".join(
        f"feature S[{i}] == S[{j}] weight {random.normal(0, 8):.2f}" for i in range(10) for j in range(i)
    )
    posterior = ddc.parse(text).relax(1).compile().given()
    assert not posterior.converged and "did NOT converge" in str(posterior)


def test_what_cannot_be_answered_is_refused_by_name():
    circuit = lattice().relax(1).compile()
    posterior = circuit.given({"V11": "a"})
    calls = {
        "top": [2],
        "joint": [["V00"]],
        "sample": [1],
        "expectation": ["1"],
        "sensitivity": [{"V00": "a"}],
    }
    for name, arguments in {**calls, "map": [], "entropy": [], "mutual_information": ["V00", "V01"]}.items():
        with pytest.raises(ddc.Error, match=f"{name} needs an exact circuit"):
            getattr(posterior, name)(*arguments)
    for name in ("batch", "save", "render"):
        with pytest.raises(ddc.Error, match=f"{name} needs an exact circuit"):
            getattr(circuit, name)("anything")
    with pytest.raises(ddc.ImpossibleEvidenceError):
        circuit.given({"V11": set()})
    with pytest.raises(ddc.ModelError, match="tied"):
        ddc.parse("parameter p ~ dirichlet(1, 1); variable A, B in 0..1; A, B ~ p").relax(1)


@pytest.mark.skipif(not NETWORKS.exists(), reason="the reference networks are not here")
@pytest.mark.parametrize(("name", "memory", "error"), [("insurance", 7e4, 0.005), ("pigs", 1e6, 0.001)])
def test_the_error_on_reference_networks(name, memory, error):
    circuit = ddc.load(next(NETWORKS.glob(f"{name}.bif*"))).relax(memory).compile()
    for case in json.loads(gzip.decompress((NETWORKS / f"{name}.answers.json.gz").read_bytes())).values():
        posterior = circuit.given(case["evidence"])
        misses = [
            np.abs(posterior.marginal(n).probabilities - list(own.values())).max()
            for n, own in case["marginals"].items()
        ]
        assert posterior.converged and not posterior.exact and np.mean(misses) < error


def test_a_relaxed_model_checks_its_arguments():
    relaxed = lattice().relax(100_000)
    assert relaxed.deleted
    circuit = relaxed.compile(observed=np.array(["V00", "V01"]), targets=iter(["V11"]))
    assert circuit.given({"V00": "a", "V01": "a"}).exact
    with pytest.raises(ddc.EvidenceError, match="number of bytes"):
        relaxed.compile(memory="1GiB")
    with pytest.raises(ddc.EvidenceError, match="takes a state"):
        relaxed.compile().given().probability(["V00"])


def test_targets_prune_a_network_before_it_is_relaxed():
    model = lattice()
    relaxed, exact = model.relax(20_000), model.compile()
    near = relaxed.compile(targets=["V11"])
    assert near.given().exact
    far = near.given({"V66": "a"})  # This brings in the whole lattice.
    assert not far.exact and far.converged
    assert far.marginal("V11").probabilities == pytest.approx(
        exact.given({"V66": "a"}).marginal("V11").probabilities, abs=0.01
    )
    with pytest.raises(ddc.Error, match="edges deleted"):
        near.render(evidence={"V66": "a"})
    wide = pickle.loads(pickle.dumps(relaxed.compile(targets=["V55"]))).given()
    assert not wide.exact
    assert set(wide.marginals()) == set(model.compile(targets=["V55"]).given().marginals())
    assert wide.marginal("V55").probabilities == pytest.approx(
        exact.given().marginal("V55").probabilities, abs=0.02
    )
