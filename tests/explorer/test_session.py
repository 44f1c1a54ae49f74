"""The explorer's answers for every kind of model, against enumeration and closed forms. No browser is needed."""

import itertools
import json

import numpy as np
import pytest
from enumeration import random_evidence, random_toy
from explorers import MODELS, TOY, enumerated, rounded
from scipy import special, stats
from typer.testing import CliRunner

import ddcompile as ddc
from ddcompile.cli import app
from ddcompile.explorer.server import Server

GROUPS = ("belief", "reasons", "table")


class Client:
    """It talks to a session as the front end does, through JSON."""

    def __init__(self, session):
        self.session = session
        self.findings = {}
        opened = self.ask("open")
        self.layout = opened["layout"]
        self.names = [node["name"] for node in self.layout["nodes"]]
        self.show(opened["beliefs"])

    def ask(self, kind, findings=None, **more):
        request = {"ask": kind, "findings": list((findings or self.findings).items()), **more}
        return json.loads(json.dumps(self.session.answer(json.loads(json.dumps(request))), allow_nan=False))

    def show(self, beliefs):
        self.beliefs = beliefs
        self.findings = {finding["name"]: finding["value"] for finding in beliefs["findings"]}

    def observe(self, changes):
        reply = self.ask("beliefs", self.findings | changes)
        assert "error" not in reply, reply
        self.show(reply)

    def card(self, name):
        place = self.names.index(name)
        return self.beliefs["cards"][place] or self.ask("parameters")["cards"][place]

    def numbers(self, name, key="text"):
        """A probability that would round to one is shown as ">0.999"."""
        return [1.0 if row[key].startswith(">") else float(row[key]) for row in self.card(name)["rows"]]

    def details(self, name):
        replies = [self.ask("details", name=name, group=group) for group in GROUPS]
        return {part["title"]: part["items"] for reply in replies for part in reply["parts"]}


def explored(subject, *arguments, **options):
    return Client(subject.explore(*arguments, **options)._session)


@pytest.fixture
def command(monkeypatch):
    """Runs `ddcompile explore` up to the point where it would serve."""
    sessions = []
    monkeypatch.setattr(Server, "run", lambda _, session: sessions.append(session))

    def run(*words):
        CliRunner().invoke(app, ["explore", *map(str, words), "--no-browser"], catch_exceptions=False)
        return Client(sessions.pop())

    return run


@pytest.mark.parametrize("seed", range(12))
def test_random_models_agree_with_enumeration(seed):
    random = np.random.default_rng(seed)
    toy = random_toy(random, uncertain=0.4, tied=0.5) if seed % 3 else random_toy(random, factors=2)
    prior = toy.weights()
    while not (prior * toy.likelihood(evidence := random_evidence(random, toy, soft=True))).any():
        pass
    client = explored(ddc.parse(toy.text()), evidence)
    joint = prior * toy.likelihood(evidence)
    last = list(toy.sizes)[-1]
    state = int(toy.project(joint, [last]).argmax())
    client.observe({last: state})  # The soft findings go back and forth with it.
    joint = prior * toy.likelihood(evidence | {last: f"s{state}"})
    for name in toy.sizes:
        assert client.numbers(name) == rounded(toy.project(joint, [name]) / joint.sum())
        assert client.numbers(name, "priorText") == rounded(toy.project(prior, [name]) / prior.sum())
        assert "Belief" in client.details(name)
    assert client.beliefs["exact"]


@pytest.mark.parametrize(
    "name",
    ["fault_tree", "gaussian", "incinerator", "ising", "occupancy", "ordered", "tracking", "treatment"],
)
def test_every_node_has_a_place_of_its_own_and_details(name):
    client = explored(ddc.load(MODELS / f"{name}.ddm"))
    nodes = client.layout["nodes"]
    for one, other in itertools.combinations(nodes, 2):
        assert any(
            one[start] + one[size] <= other[start] or other[start] + other[size] <= one[start]
            for start, size in (("x", "width"), ("y", "height"))
        )
    for node in nodes:
        assert node["kind"] == "factor" or (client.card(node["name"]) and client.details(node["name"]))


def test_an_input_is_waited_for_and_belongs_to_the_prior_too():
    model = ddc.parse(
        "input Dose in real\nvariable Ill, Seen in {no, yes}\n"
        "Ill | Dose ~ bernoulli(logistic(Dose))\nSeen | Ill ~ { no: [0.9, 0.1]; yes: [0.2, 0.8] }"
    )
    client = explored(model)
    assert client.card("Ill") == {"note": "needs Dose"}
    client.observe({"Dose": "-1.5", "Seen": 1})
    risk = special.expit(-1.5)
    assert client.numbers("Ill", "priorText")[1] == rounded(risk)
    assert client.numbers("Ill")[1] == rounded(0.8 * risk / (0.8 * risk + 0.1 * (1 - risk)))


def test_a_real_variable_takes_a_number_or_a_test():
    client = explored(
        ddc.parse(
            "variable W in {dry, wet}\nvariable T in real\nW ~ [0.7, 0.3]\n"
            "T | W ~ { dry: normal(24, 3); wet: normal(17, 2) }"
        )
    )
    assert client.numbers("T") == [21.9]
    normals = stats.norm([24, 17], [3, 2])
    for text, likelihoods in (("19.5", normals.pdf(19.5)), ("> 20", normals.sf(20))):
        client.observe({"T": text})
        client.observe({})
        weights = likelihoods * [0.7, 0.3]
        assert client.numbers("W") == rounded(weights / weights.sum())


@pytest.mark.parametrize("centre", [2020.3, 1999.5, -123456.75])
def test_numbers_far_from_zero_keep_the_digits_that_matter(centre):
    model = ddc.parse(f"variable Y, Z in real\nY ~ normal({centre}, 0.01)\nZ | Y ~ normal(Y, 0.01)")
    reading = f"{centre + 0.01:.2f}"
    client = explored(model, {"Z": float(reading)})
    belief = stats.norm(centre + 0.005, 0.01 / np.sqrt(2))
    assert client.card("Z")["rows"][0]["text"] == reading
    ends = client.card("Y")["rows"][0]["interval"].removeprefix("95%: ").split(" to ")
    assert list(map(float, ends)) == pytest.approx(belief.interval(0.95), abs=0.005)
    (weight,) = client.details("Y")["Why it moved"][1]["ranking"]
    assert float(weight["text"]) == pytest.approx(belief.logsf(centre) - belief.logcdf(centre), abs=0.005)
    printed = str(model.compile().given({"Z": float(reading)}))
    assert all(end in printed for end in ends)


def test_a_mean_of_zero_shows_no_rounding_error():
    assert explored(ddc.load(MODELS / "dose_response.ddm")).card("a")["rows"][0]["text"] == "0"


def test_a_circuit_for_some_targets_takes_evidence_on_the_other_variables(command, tmp_path):
    ddc.parse(TOY.text()).compile(targets=["V0"]).save(tmp_path / "part.ddc")
    client = command(tmp_path / "part.ddc")
    assert client.card("V3")["rows"] == [{"label": "s0", "state": 0}, {"label": "s1", "state": 1}]
    assert client.details("V0")["What to observe next"] == [
        {"line": "No other variable with a belief would tell anything about it."},
        {"line": "Not ranked, since they have no belief here: V1, V2, V3."},
    ]
    client.observe({"V3": 1})
    assert client.numbers("V0") == rounded(enumerated({"V3": "s1"}, ["V0"]))


def test_a_decision_shows_what_follows_from_an_option_and_the_best_policies():
    client = explored(ddc.load(MODELS / "oil_wildcatter.ddm"))
    assert {"line": "Expected utility = 22.5"} in client.details("Drill")["Best policies"]  # Raiffa's
    assert client.card("Result") == {"note": "needs Test"}
    assert client.details("Oil")["What to observe next"][-1]["line"].endswith("here: Result.")
    client.observe({"Test": 1, "Result": 0})
    assert client.numbers("Oil") == rounded(np.array([0.05, 0.09, 0.1]) / 0.24)
    assert {"line": "Expected utility = 77.5"} in client.details("Profit")["Best policies"]


def test_an_open_loop_shows_its_first_steps(command):
    client = command(MODELS / "weather.ddm", "Temperature=21,,16", "--steps", 4)
    assert len(client.names) == 8
    client.observe({"Weather[4]": 0})
    normals, move = stats.norm([24, 17], [3, 2]), np.array([[0.8, 0.2], [0.4, 0.6]])
    weights = ([0.7, 0.3] * normals.pdf(21)) @ move * (move @ (normals.pdf(16) * move[:, 0]))
    assert client.numbers("Weather[2]") == rounded(weights / weights.sum())
    assert client.details("Weather[4]")["Distribution"][1]["table"][:2] == [
        ["Weather[3]", "dry", "wet", ""],
        ["dry", "0.8", "0.2", ""],
    ]
    with pytest.raises(ddc.EvidenceError, match="3 steps"):
        command(MODELS / "weather.ddm", "Temperature=21,,16", "--steps", 2)
    with pytest.raises(ddc.EvidenceError, match="open loop"):
        command(MODELS / "sprinkler.ddm", "--steps", 2)


def test_fits_and_saved_circuits_average_over_their_posterior(command, tmp_path):
    model = ddc.parse(
        "parameter p ~ beta(1, 1)\nvariable A, B in {no, yes}\nA ~ bernoulli(p)\nB ~ bernoulli(p)"
    )
    table = {"A": ["yes", "yes", "no"], "B": ["yes", "yes", "yes"]}
    fit = ddc.learn(model, table)
    fit.save(tmp_path / "fit.ddf")
    model.compile(data=table, observed=["A"]).save(tmp_path / "circuit.ddc")
    for client in (explored(fit), command(tmp_path / "fit.ddf"), command(tmp_path / "circuit.ddc")):
        client.observe({"A": 0})
        assert [client.numbers("B")[1], *client.numbers("p")] == rounded([6 / 9] * 2)
        assert [client.numbers("B", "priorText")[1], *client.numbers("p", "priorText")] == rounded(
            [6 / 8] * 2
        )
        assert client.beliefs["exact"]
    assert not explored(ddc.learn(model, table, method="em")).beliefs["exact"]


def test_a_network_too_wide_for_any_circuit_is_relaxed_and_says_so():
    """Each pair of 40 roots has a child. One child's finding closes no loop, so the approximation is right here."""
    roots = [f"r{number}" for number in range(40)]
    tables = {(root,): [0.8, 0.2] for root in roots}
    table = np.array([[[0.9, 0.1], [0.4, 0.6]], [[0.3, 0.7], [0.2, 0.8]]])
    tables |= {(*pair, "_".join(pair)): table for pair in itertools.combinations(roots, 2)}
    model = ddc.Model.from_tables({family[-1]: ["no", "yes"] for family in tables}, tables)
    client = explored(model, {"r0_r1": "yes"}, around="r0", depth=1, memory=10**6)
    assert not client.beliefs["exact"] and "approximate" in " ".join(client.beliefs["lines"])
    assert client.layout["remark"].startswith("40 of 820 nodes")
    weights = table[:, :, 1] @ [0.8, 0.2] * [0.8, 0.2]
    assert client.numbers("r0") == rounded(weights / weights.sum())
    assert "exact circuit" in client.details("r0")["Why it moved"][0]["line"]
    assert "exact circuit" in client.ask("circuit", step=None, around=None)["error"]


def test_many_states_are_abridged_on_the_card_and_listed_in_the_details():
    client = explored(ddc.parse("variable N in 0..59\nN ~ binomial(59, 0.3)"))
    *bins, mean = client.numbers("N")
    assert bins == rounded(stats.binom(59, 0.3).pmf(range(60)).reshape(6, 10).sum(axis=1)) and mean == 17.7
    assert [row["state"] for row in client.details("N")["Belief"][1]["rows"]] == list(range(60))
    client.observe({"N": "42"})
    assert client.numbers("N") == [0, 0, 0, 0, 1, 0, 42]


@pytest.mark.parametrize(
    "request_",
    [
        None,
        {"ask": "beliefs"},
        {"ask": "beliefs", "findings": [["V0", 2]]},
        {"ask": "beliefs", "findings": [["V0", -1]]},
        {"ask": "beliefs", "findings": [["V0", None]]},
        {"ask": "beliefs", "findings": [["V0", "\ud800"]]},
        {"ask": "beliefs", "findings": [["V9", 0]]},
        {"ask": "beliefs", "findings": [[[], {}]]},
        {"ask": "details", "findings": [], "name": "V9", "group": "belief"},
        {"ask": "circuit", "findings": [], "step": 10**30, "around": None},
        {"ask": "chain", "findings": [], "name": "q"},
    ],
)
def test_a_bad_request_gets_an_error_and_changes_nothing(request_):
    widget = ddc.parse(TOY.text()).explore({"V1": "s0"})
    assert widget._session.answer(request_).keys() == {"error"}
    assert widget.evidence == {"V1": "s0"}
