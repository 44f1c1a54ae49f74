"""The .ddc format. The files in version1/ to version3/ were written by those versions, and must always open."""

import dataclasses
import json
import random
import re
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
from formats.samples import lawn

import ddcompile as ddc
from ddcompile import formats
from ddcompile.formats.saved import SavedCircuit, read_circuit, write_circuit
from ddcompile.model.cases import Cases, ColumnUsage
from ddcompile.tables import read_cases

SAMPLES = Path(__file__).parent / "version1"
CASES = Cases(
    ("Ill", "Test"), np.int32([[0, 1, -1], [0, 1, 1]]), np.array([7, 2, 3]), np.array([1, 2, 5]), "a.csv"
)
ARGUMENTS = {
    "learning": ((), None, CASES, ("Test", "Ill")),
    "markov": (("A",), 2**30, None, ("C", "B", "gone")),
    "gaussian": ((), None, None, ()),
}


def sample(name):
    return SavedCircuit(formats.read(SAMPLES / f"{name}.ddm"), *ARGUMENTS[name])


def plain(value):
    """Everything but places in the source, in a form that compares with ==."""
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.name != "where")
        return type(value), [plain(getattr(value, name)) for name in fields]
    if isinstance(value, Mapping):
        return plain(tuple(value.items()))
    if isinstance(value, np.ndarray):
        return value.dtype, np.nan_to_num(value, nan=-1).tolist()
    return tuple(map(plain, value)) if isinstance(value, tuple) else (value, isinstance(value, bool))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_every_statement_survives(tmp_path, name):
    write_circuit(sample(name), tmp_path / "a.ddc")
    assert plain(read_circuit(tmp_path / "a.ddc")) == plain(sample(name))
    assert plain(read_circuit(SAMPLES / f"{name}.ddc")) == plain(sample(name))


@pytest.mark.parametrize("name", ["learning", "markov"])
def test_first_version_answers_as_its_source_does(name):
    model = ddc.load(SAMPLES / f"{name}.ddm")
    rows = {"Ill": ["no", "yes", None], "Test": ["no", "yes", "yes"], "n": [7, 2, 3]}
    circuit = model.compile(data=rows, counts="n") if name == "learning" else model.compile()
    evidence, target = ({"Test": "yes"}, "Ill") if name == "learning" else ({"A": "on"}, "Total")
    found = ddc.load_circuit(SAMPLES / f"{name}.ddc").given(evidence).marginal(target)
    np.testing.assert_allclose(
        found.probabilities, circuit.given(evidence).marginal(target).probabilities, rtol=0.01
    )


def test_a_noisy_or_of_the_first_version_still_takes_the_second_state_for_present():
    stored = ddc.load_circuit(SAMPLES / "present_second.ddc")
    assert stored.given({"Leak": "no", "Storm": "absent"}).marginal("Flood")["no"] == pytest.approx(
        1 - 0.95 * 0.3 * 0.6
    )
    assert stored.given({"Leak": "yes", "Storm": "present"}).marginal("Flood")["no"] == pytest.approx(0.05)
    source = ddc.load(SAMPLES / "present_second.ddm").compile()
    assert source.given({"Leak": "no", "Storm": "absent"}).marginal("Flood")["yes"] == pytest.approx(0.05)


def test_the_first_versions_meaning_survives_being_saved_again(tmp_path):
    ddc.load_circuit(SAMPLES / "present_second.ddc").save(tmp_path / "a.ddc")
    posterior = ddc.load_circuit(tmp_path / "a.ddc").given({"Leak": "no", "Storm": "present"})
    assert posterior.marginal("Flood")["no"] == pytest.approx(1 - 0.95 * 0.3)


def test_the_second_version_keeps_targets_present_states_bins_and_weights():
    folder = SAMPLES.with_name("version2")
    assert struct.unpack_from("<I", (folder / "flood.ddc").read_bytes(), 8) == (2,)
    saved = read_circuit(folder / "flood.ddc")
    assert plain(saved.network) == plain(formats.read(folder / "flood.ddm"))
    assert (saved.observed, saved.targets, saved.memory) == (("Valve",), ("Flood",), 2**28)
    assert sorted(saved.cases.counts) == [1.5, 2.5]
    circuit = ddc.load_circuit(folder / "flood.ddc")
    storm = (2 + 2.5) / (8 + 4)
    dry = 0.95 * 0.3 * (1 - 0.4 * storm)
    assert circuit.given({"Valve": "open"}).marginal("Flood")["no"] == pytest.approx(dry)
    posterior = circuit.given({"Valve": "open", "Depth": 35})
    assert posterior.marginal("Flood")["no"] == pytest.approx(0.1 * dry / (0.1 * dry + 0.7 * (1 - dry)))


def doses():
    network = formats.read(SAMPLES.with_name("version3") / "doses.ddm")
    cases = read_cases({"Dose": [0.1, -2e-9, None], "Tested": [5, 7, 2], "Dead": [0, 7, None]}, network)
    return SavedCircuit(network, (), None, dataclasses.replace(cases, members=None, usage=ColumnUsage()), ())


def test_priors_of_any_kind_and_measurements_survive(tmp_path):
    write_circuit(doses(), tmp_path / "a.ddc")
    assert plain(read_circuit(tmp_path / "a.ddc")) == plain(doses())
    assert plain(read_circuit(SAMPLES.with_name("version3") / "doses.ddc")) == plain(doses())


def test_the_third_version_keeps_open_loops_hidden_reals_and_decisions():
    loop, mixed, oil = (
        ddc.load_circuit(SAMPLES.with_name("version3") / f"{name}.ddc") for name in ("loop", "mixed", "oil")
    )
    # A reading of 1 lies midway between the two means, so the chain keeps its prior.
    assert loop.given({"Y": [1.0, 1.0]}).series("X") == pytest.approx(np.array([[0.5, 0.5], [0.6, 0.4]]))
    assert mixed.given().marginal("V").mean == pytest.approx(2 * 0.75 * 4 + 1)
    assert ddc.Model(oil.backend.network).solve().expected_utility == pytest.approx(22.5)


@pytest.mark.parametrize(
    "values", [{}, {"Dose": [1, np.inf, np.nan]}, {"Dose": [1, 2, 3]}, {"Dose": [1]}, {"Tested": [1, 2, 0.5]}]
)
def test_measurements_that_do_not_fit_their_cases(tmp_path, values):
    saved = doses()
    values = values and {**saved.cases.values, **{name: np.array(v, float) for name, v in values.items()}}
    write_circuit(
        dataclasses.replace(saved, cases=dataclasses.replace(saved.cases, values=values)), tmp_path / "a.ddc"
    )
    with pytest.raises(ddc.ModelError, match="damaged"):
        read_circuit(tmp_path / "a.ddc")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"binomial"', '"poisson"'),
        ('"gamma"', '"system"'),
        ('["kappa"]}', '["share"]}'),
        ('["calm",', '["calm","odd",'),
    ],
    ids=["arguments", "distribution", "cycle", "domain"],
)
def test_priors_that_do_not_fit_together(tmp_path, old, new):
    write_circuit(doses(), path := tmp_path / "a.ddc")
    with pytest.raises(ddc.ModelError, match="damaged"):
        read_circuit(forged(path, path.with_suffix(""), lambda text: text.replace(old, new)))


@pytest.mark.parametrize("name", ["lawn.ddc", "lawn.DDC.gz"])
def test_a_saved_circuit_keeps_its_answers_and_promise(tmp_path, name):
    lawn().compile(observed=["Lawn"]).save(tmp_path / name)
    circuit = ddc.load_circuit(tmp_path / name)
    wet = np.array([[0.01, 0.8], [0.3, 0.85], [0.6, 0.95]]) @ [0.75, 0.25] * [0.5, 0.3, 0.2]
    np.testing.assert_allclose(circuit.given({"Lawn": "wet"}).marginal("Sky").probabilities, wet / wet.sum())
    with pytest.raises(ddc.EvidenceError, match="Lawn"):
        circuit.given({})


def test_damage_anywhere_is_noticed(tmp_path):
    whole, path = (SAMPLES / "markov.ddc").read_bytes(), tmp_path / "a.ddc"
    for position in (0, 13, *range(16, len(whole), 37)):
        for data in (
            whole[:position],
            whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :],
        ):
            path.write_bytes(data)
            with pytest.raises(ddc.ModelError, match="damaged"):
                ddc.load_circuit(path)


def test_a_newer_version_says_so(tmp_path):
    whole = (SAMPLES / "markov.ddc").read_bytes()
    (tmp_path / "a.ddc").write_bytes(whole[:8] + struct.pack("<I", 4) + whole[12:])
    with pytest.raises(ddc.ModelError, match=r"newer release.*version 4"):
        ddc.load_circuit(tmp_path / "a.ddc")


def forged(path, name, change):
    """A sample whose description is changed, under a checksum that matches."""
    whole = (SAMPLES / f"{name}.ddc").read_bytes()
    end = 24 + struct.unpack_from("<Q", whole, 16)[0]
    description = change(whole[24:end].decode()).encode()
    description += b" " * (-len(description) % 8)
    body = struct.pack("<Q", len(description)) + description + whole[end:]
    path.write_bytes(whole[:12] + struct.pack("<I", zlib.crc32(body)) + body)
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [('["A",["off","on"]', '["A",["off","on","up"]'), ('{"factor"', '{"system"'), ("{", "[" * 10**5)],
    ids=["shape", "tag", "depth"],
)
def test_content_that_does_not_fit_together(tmp_path, old, new):
    with pytest.raises(ddc.ModelError, match="damaged"):
        ddc.load_circuit(forged(tmp_path / "a.ddc", "markov", lambda text: text.replace(old, new, 1)))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_mutated_content_ends_in_a_model_or_an_error(tmp_path, name):
    rng = random.Random(0)

    def mutate(text):
        found = rng.choice(list(re.finditer(r'"[^"]*"|[-0-9.e]+|null', text)))
        return (
            text[: found.start()]
            + json.dumps(rng.choice([None, -1, 10**30, 0.5, "A", [], {}]))
            + text[found.end() :]
        )

    refused = 0
    for _ in range(200):
        try:
            read_circuit(forged(tmp_path / "a.ddc", name, mutate))
        except ddc.Error:
            refused += 1
    assert refused > 100
