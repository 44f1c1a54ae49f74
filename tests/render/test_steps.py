"""One step of a circuit, read back from its SVG and compared with enumeration."""

import io
import itertools
import math
import re
import xml.etree.ElementTree as ET
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pytest
from render.test_pictures import ROOT, SVG, chain, lines, thick

import ddcompile as ddc
from ddcompile.inference import unfolded


class Drawn(NamedTuple):
    words: str
    value: Decimal
    derivative: Decimal
    in_map: bool
    operands: list[str]


def read(picture):
    """The nodes by their ids, and the caption."""
    everything = list(ET.fromstring(picture.pipe()).iter(f"{SVG}g"))
    edges = [g.find(f"{SVG}title").text.split("->") for g in everything if g.get("class") == "edge"]
    found = {}
    for node in (g for g in everything if g.get("class") == "node"):
        *words, numbers = lines(node)
        operands = [operand for operand, result in edges if result == node.get("id")]
        found[node.get("id")] = Drawn(
            " ".join(words), *map(Decimal, numbers.split()[1::2]), thick(node), operands
        )
    return found, caption(picture)


def caption(picture):
    return re.search(r'label="([^"]*)" labelloc', picture.source)[1].replace(r"\n", " ")


def step_count(circuit, evidence=None):
    return int(re.search(r"Step 1 of (\d+)", caption(circuit.render(evidence=evidence, step=1)))[1])


def close(shown, right):
    """As near as three digits in each of three factors allow."""
    return abs(shown - Decimal(right)) <= Decimal("0.016") * Decimal(right)


def settings(words):
    return {name: int(state) for name, state in re.findall(r"([A-Z])=(\d+)", words)}


def loopy(sizes):
    """A network with two loops, and its joint table."""
    generator = np.random.default_rng(0)
    states = {name: list(range(size)) for name, size in zip("ABCDE", sizes, strict=True)}
    families = ["A", "AB", "AC", "BCD", "ADE"]
    tables = [
        generator.dirichlet(np.ones(len(states[family[-1]])), [len(states[name]) for name in family[:-1]])
        for family in families
    ]
    model = ddc.Model.from_tables(states, dict(zip(map(tuple, families), tables, strict=True)))
    return model, np.einsum(f"{','.join(families)}->ABCDE", *tables)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [((2, 3, 2, 2, 2), {}), ((2, 1, 3, 2, 2), {"observed": ["D"]}), ((5, 8, 4, 3, 2), {})],
    ids=["whole", "copies", "excerpts"],
)
def test_every_step_agrees_with_enumeration(sizes, options):
    model, prior = loopy(sizes)
    circuit, evidence = model.compile(**options), {"D": 1, "E": {0: 0.25, 1: 1}}
    retracted = prior * [0.25, 1]
    joint = retracted * (np.arange(sizes[3]) == 1)[:, None]
    best = dict(zip("ABCDE", np.unravel_index(joint.argmax(), sizes), strict=True))
    excerpts = 0
    for step in range(1, step_count(circuit, evidence) + 1):
        nodes, words = read(circuit.render(evidence=evidence, step=step))
        whole = "too large" not in words
        excerpts += not whole
        shared = settings(words.partition("Throughout")[2])
        assert sum("_term" in key for key in nodes) <= 48
        for key, node in nodes.items():
            states = settings(node.words) if key.startswith("leaf") else shared | settings(node.words)
            if "_term" in key:
                states |= settings(nodes[key.partition("_term")[0]].words)
            elif not key.startswith(("leaf", f"step{step}_")):
                # An operand may lack a variable of the caption. It is checked as its own step's result.
                continue
            # A copy of an observed variable may disagree with another, which no assignment does.
            if not (options and " D=0" in f" {node.words}".replace("(", " ")):
                place = tuple(states.get(name, slice(None)) for name in "ABCDE")
                assert close(node.value * node.derivative, joint[place].sum()), (step, key)
                assert node.in_map == (states.items() <= best.items()), (step, key)
            values = [nodes[operand].value for operand in node.operands]
            if node.words.startswith("+"):
                assert "shown" in node.words or close(sum(values), node.value)
            elif values:
                assert close(math.prod(values), node.value)
            elif node.words.startswith("λ D") and not options:
                assert close(node.derivative, retracted[:, :, :, states["D"]].sum())
        assert (
            sum(node.in_map for key, node in nodes.items() if re.fullmatch(rf"step{step}_entry\d+", key)) == 1
        )
    assert "is the root" in words
    assert bool(excerpts) == (sizes[0] == 5)


def test_an_operand_is_the_result_of_the_step_that_it_names():
    circuit, evidence, seen = loopy((2, 3, 2, 2, 2))[0].compile(), {"D": 1}, {}
    repeats = 0
    for step in range(1, step_count(circuit) + 1):
        for key, node in read(circuit.render(evidence=evidence, step=step))[0].items():
            repeats += key in seen
            assert seen.setdefault(key, node)[1:4] == node[1:4]
    assert repeats > 10


def test_an_excerpt_has_the_likeliest_entries():
    circuit = ddc.parse("variable A in 0..99\nA ~ binomial(99, 0.5)").compile()
    nodes, words = read(circuit.render(evidence={}, step=1))
    assert sorted(settings(node.words)["A"] for key, node in nodes.items() if "_term" in key) == [
        *range(38, 62)
    ]
    assert nodes["step1_entry0"][:3] == ("+ over A 24 of 100 terms shown", 1, 1)
    assert "too large to draw whole" in words
    assert "They are the first" in caption(circuit.render(step=1))


def test_values_stay_right_far_below_the_range_of_floats():
    circuit = chain(1000).compile()
    evidence = {f"X[{i}]": "ab"[i % 2] for i in range(1, 1001)}
    right = Decimal("0.7") * Decimal("0.2") ** 500 * Decimal("0.1") ** 499
    count = step_count(circuit)
    for step in (1, count // 2, count):
        nodes, _ = read(circuit.render(evidence=evidence, step=step))
        assert all(close(node.value * node.derivative, right * node.in_map) for node in nodes.values())
        assert any(node.in_map for node in nodes.values())


@pytest.mark.parametrize(
    ("text", "evidence", "root"),
    [
        (
            "variable A, B in 0..3\nA ~ [0.1, 0.2, 0.3, 0.4]\nB ~ [0.4, 0.3, 0.2, 0.1]\nC = A + B",
            {"C": 2},
            0.1 * 0.2 + 0.2 * 0.3 + 0.3 * 0.4,
        ),
        (
            "variable A, B, C in 0..40\nA ~ binomial(40, 0.5)\nB ~ binomial(40, 0.5)\n"
            "C ~ binomial(40, 0.5)\nD = A + B + C",
            {"D": 50},
            math.comb(120, 50) / 2**120,
        ),
        (
            "parameter p ~ beta(1, 1)\nvariable A, B in 0..1\nA ~ [1 - p, p]\nB ~ [1 - p, p]",
            {"A": 1, "B": 1},
            1 / 3,
        ),
        (
            "parameter p ~ beta(1, 1)\nvariable A, B in 0..1\nA ~ [1 - p, p]\nB ~ [1 - p * p, p * p]",
            {"B": 1},
            1 / 3,
        ),
        ("variable A, B in 0..1\nfactor A, B ~ { 0, 0: 30; _, _: 10 }", {"A": 0}, 40),
    ],
    ids=["sum", "long sums", "counts", "quadrature", "Markov"],
)
def test_the_terms_of_any_step_add_up_to_the_root(text, evidence, root):
    circuit = ddc.parse(text).compile()
    for step in range(1, step_count(circuit, evidence) + 1):
        nodes, words = read(circuit.render(evidence=evidence, step=step))
        results = [node for key, node in nodes.items() if re.fullmatch(rf"step{step}_entry\d+", key)]
        assert "too large" in words or close(sum(node.value * node.derivative for node in results), root)
        for node in results:
            values = [nodes[operand].value for operand in node.operands]
            if node.words.startswith("+"):
                assert sum(values) <= node.value * Decimal("1.02")
                assert "shown" in node.words or close(sum(values), node.value)
    assert close(results[0].value * results[0].derivative, root)


def test_a_step_that_does_not_exist_is_refused():
    circuit = chain(3).compile()
    for step, message in ((0, "its steps are 1 to"), (99, "no step 99"), ("2", "step is the number")):
        with pytest.raises(ddc.EvidenceError, match=message):
            circuit.render(step=step)
    with pytest.raises(ddc.EvidenceError, match="only one of them"):
        circuit.render(step=1, around="X[1]")
    with pytest.raises(ddc.EvidenceError, match="no steps"):
        ddc.parse("variable X in real\nX ~ normal(0, 1)").compile().render(step=1)


def test_a_step_of_a_sliced_circuit_is_in_the_slice_that_it_names():
    generator, tables = np.random.default_rng(0), {}
    for row, column in itertools.product(range(8), repeat=2):
        family = [
            f"V{i}{j}" for i, j in ((row - 1, column), (row, column - 1), (row, column)) if min(i, j) >= 0
        ]
        tables[tuple(family)] = generator.dirichlet([1] * 3, [3] * (len(family) - 1))
    model = ddc.Model.from_tables({family[-1]: [0, 1, 2] for family in tables}, tables)
    whole, evidence = model.compile(), {"V77": 1, "V03": 2}
    sliced = model.compile(memory=whole.backend.held() / 4)
    best = whole.given(evidence).map()
    count = step_count(sliced)
    for step in (count // 2, count - 3, count):
        nodes, words = read(sliced.render(evidence=evidence, step=step))
        assert "slices" in words
        results = [node for key, node in nodes.items() if re.fullmatch(rf"step{step}_entry\d+", key)]
        assert any(node.in_map for node in results)
        for node in results:
            found = re.findall(r"(V\d\d)=(\d)", f"{words.partition('slices')[2]} {node.words}")
            states = {name: int(state) for name, state in found}
            possible = all(states.get(name, state) == state for name, state in evidence.items())
            right = math.exp(whole.given(states | evidence).log_evidence) * possible
            assert close(node.value * node.derivative, right)
            assert node.in_map == all(best[name] == state for name, state in states.items())


def test_a_fit_s_steps_average_over_its_draws():
    model = ddc.parse("parameter p ~ beta(1, 1)\nvariable A, B in 0..1\nA ~ [1 - p, p]\nB ~ [1 - p, p]")
    circuit, evidence = ddc.learn(model, {"A": [1, 1, None]}, method="gibbs", seed=0).circuit, {"B": 1}
    count = step_count(circuit, evidence)
    root = read(circuit.render(evidence=evidence, step=count))[0][f"step{count}_entry0"]
    assert float(root.value * root.derivative) == pytest.approx(3 / 4, abs=0.02)


def test_a_grid_s_positions_do_not_pass_for_values():
    circuit = ddc.load(ROOT / "models" / "ordered.ddm").compile()
    sources = "".join(circuit.render(step=step + 1).source for step in range(step_count(circuit)))
    assert "low_rate=(state 0)" in sources and "low_rate=0" not in sources


def test_a_sum_s_products_stand_together():
    circuit, sums = loopy((2, 3, 2, 2, 2))[0].compile(), 0
    for step in range(1, step_count(circuit) + 1):
        places = re.findall(r"node (\w+)_term\d+ \S+ (\S+)", circuit.render(step=step).pipe("plain").decode())
        owners = [owner for owner, _ in sorted(places, key=lambda place: float(place[1]))]
        assert len(list(itertools.groupby(owners))) == len(set(owners))
        sums += len(set(owners))
    assert sums > 10


def test_a_wide_family_s_names_are_whole():
    parents = [f"{side}_ventricle" for side in ("left", "right", "third", "fourth")]
    model = ddc.parse(
        f"variable Pressure, {', '.join(parents)} in 0..3\n{', '.join(parents)} ~ uniform\n"
        f"Pressure | {', '.join(parents)} ~ [0.1, 0.2, 0.3, 0.4]"
    )
    assert f"P(Pressure | {', '.join(parents)})" in model.compile().render().source.replace(r"\n", " ")


@pytest.fixture(scope="module")
def partial():
    """A gate for each pair of coins, which is too wide to have indicators on them all."""
    circuit = ddc.parse("""
        for i in 1..30 { variable S[i] in 0..1; S[i] ~ [0.4, 0.6] }
        for i in 2..30 { for j in 1..i - 1 { Same[i, j] = S[i] == S[j] } }
    """).compile(memory=2**22)
    assert "ready for" in str(circuit)
    return circuit


@pytest.mark.parametrize(
    ("finding", "root", "derivative"), [(True, 0.52, 0.48), ({False: 0.5, True: 1}, 0.76, 0.48)]
)
def test_evidence_on_a_partial_circuit_s_gate_is_drawn(partial, finding, root, derivative):
    evidence = {"Same[3,2]": finding}
    step = int(re.search(r'"step (\d+)\\n[^"]*λ Same\[3,2\]', partial.render(evidence=evidence).source)[1])
    nodes = {node.words: node for node in read(partial.render(evidence=evidence, step=step))[0].values()}
    false, true = (
        next(node for words, node in nodes.items() if words.startswith(f"λ Same[3,2]={state}"))
        for state in (False, True)
    )
    assert close(false.derivative, derivative)
    assert close(false.value * false.derivative + true.value * true.derivative, root)
    assert true.in_map and not false.in_map


def test_a_gate_that_is_not_compiled_is_not_drawn_as_an_empty_picture(partial):
    with pytest.raises(ddc.EvidenceError, match=r"no step of this circuit runs over Same\[3,2\]"):
        partial.render(around="Same[3,2]")
    assert "λ Same[3,2]" in partial.render(evidence={"Same[3,2]": True}, around="Same[3,2]").source


def test_a_partial_circuit_says_what_it_leaves_out(partial):
    assert "compiled when it is asked about" in caption(partial.render())
    evidence = {f"Same[{i},{j}]": True for i in range(2, 31) for j in range(1, i)}
    with pytest.raises(ddc.TooLargeError, match="too wide to draw"):
        partial.render(evidence=evidence)


def test_values_are_drawn_where_the_map_is_too_expensive(monkeypatch):
    def refuse(*_):
        raise ddc.TooLargeError("the search for the best explanation passed its limit")

    circuit, evidence = loopy((2, 3, 2, 2, 2))[0].compile(), {"D": 1}
    step = step_count(circuit)
    marked = read(circuit.render(evidence=evidence, step=step))[0]
    monkeypatch.setattr(unfolded, "explanations", refuse)
    nodes, words = read(circuit.render(evidence=evidence, step=step))
    assert "too expensive to find" in words and "Thick lines" not in words
    assert nodes == {key: node._replace(in_map=False) for key, node in marked.items()}


def test_a_png_is_white_to_its_edges():
    pytest.importorskip("vl_convert")
    image = pytest.importorskip("matplotlib.image")
    circuit = chain(3).compile()
    for step in range(1, 4):
        pixels = image.imread(io.BytesIO(circuit.render(step=step).pipe("png")))
        assert (pixels[:, [0, -1]] == 1).all() and (pixels[[0, -1]] == 1).all()
