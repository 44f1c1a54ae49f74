"""Pictures of networks, posteriors and circuits, read back from their SVG."""

import itertools
import sys
import threading
import xml.etree.ElementTree as ET
from pathlib import Path

import graphviz
import numpy as np
import pytest

import ddcompile as ddc

ROOT = Path(__file__).parents[2]
NETWORKS = sorted((ROOT.parent / "shared" / "networks").glob("*.bif.gz"))
SVG = "{http://www.w3.org/2000/svg}"
AWKWARD = [
    'a"b',
    "<b>x</b>",
    "&amp;&",
    "a|{b}",
    "\\N\\G\\l",
    "end\\",
    "x:y",
    "雨",
    "node",
    "--x-->",
    "<script>",
]


def groups(picture, kind="node"):
    return [g for g in ET.fromstring(picture.pipe()).iter(f"{SVG}g") if g.get("class") == kind]


def lines(group):
    return [text.text for text in group.iter(f"{SVG}text")]


def nodes(picture):
    """Each node's lines of text, under its first."""
    return {own[0]: own[1:] for own in map(lines, groups(picture)) if own}


def thick(group):
    return any(float(shape.get("stroke-width", 1)) > 2 for shape in group.iter())


def chain(count):
    return ddc.parse(
        f"for i in 1..{count} {{ variable X[i] in {{a, b}} }}\nX[1] ~ [0.3, 0.7]\n"
        f"for i in 2..{count} {{ X[i] | X[i - 1] ~ {{ a: [0.9, 0.1]; b: [0.2, 0.8] }} }}"
    )


@pytest.fixture(scope="module")
def sprinkler():
    return ddc.load(ROOT / "models" / "sprinkler.ddm")


def test_a_network_has_its_nodes_and_edges(sprinkler):
    picture = sprinkler.render()
    assert isinstance(picture, graphviz.Digraph)
    assert set(nodes(picture)) == {"Rain", "Sprinkler", "Wet"}
    edges = {edge.find(f"{SVG}title").text for edge in groups(picture, "edge")}
    assert edges == {"Rain->Sprinkler", "Rain->Wet", "Sprinkler->Wet"}
    assert "<svg" in picture._repr_mimebundle_()["image/svg+xml"]


def test_bars_have_the_lengths_of_the_probabilities(sprinkler):
    found = {lines(node)[0]: node for node in groups(sprinkler.compile().given({"Wet": "yes"}).render())}
    rain = 0.2 * (0.99 * 0.8 + 0.01 * 0.9) / 0.4482
    track, no, _, yes = (float(bar.get("width")) for bar in found["Rain"].iter(f"{SVG}rect"))
    assert [no / track, yes / track] == pytest.approx([1 - rain, rain], abs=0.002)
    assert lines(found["Rain"])[1:] == ["no", "0.643", "yes", "0.357"]
    assert [name for name, node in found.items() if thick(node)] == ["Wet"]


def test_many_numeric_states_become_a_histogram():
    model = ddc.parse("variable N in 0..500\nN ~ poisson(100)")
    (node,) = groups(model.compile().given().render())
    assert lines(node)[-1] == "mean 100, std 10"
    assert 10 < len(list(node.iter(f"{SVG}rect"))) < 25


def test_a_dirichlet_opens_into_its_chain():
    model = ddc.parse("parameter theta ~ dirichlet(1, 2, 3)\nvariable X in {a, b, c}\nX ~ theta")
    assert nodes(model.render())["theta"] == ["dirichlet(1, 2, 3)"]
    picture = model.render(expanded=True)
    assert set(nodes(picture)) == {"X", "theta[1]", "theta[2]", "theta[3]", "s1", "s2", "s3 = 1"}
    assert len(groups(picture, "edge")) == 3 + 2 + 1
    long = ddc.parse("variable X in 1..300\nX ~ dirichlet(1)").render(expanded=True)
    assert "s300 = 1" in nodes(long) and len(groups(long)) < 30


def test_a_variable_may_be_named_like_a_node_of_a_chain():
    model = ddc.parse("variable chain0_sum0 in {a, b}\nchain0_sum0 ~ dirichlet(1, 1)")
    assert len(groups(model.render(expanded=True))) == 1 + 2 + 2


def test_a_posterior_opens_into_the_chain_under_the_evidence():
    model = ddc.parse(
        "parameter theta ~ dirichlet(1, 2, 3)\nparameter p ~ beta(1, 1)\n"
        "variable X in {a, b, c}\nvariable Y in {n, y}\nX ~ theta\nY ~ [1 - p, p]"
    )
    picture = model.compile().given({"X": "a", "Y": "y"}).render(expanded=True)
    found = {node.get("id"): lines(node) for node in groups(picture)}
    # The posteriors are dirichlet(2, 2, 3) and beta(2, 1), whose distribution function is the square.
    assert [found[f"chain0_component{at}"][1] for at in range(3)] == [f"mean {n / 7:.4g}" for n in (2, 2, 3)]
    assert found["chain0_sum1"] == ["s2", f"mean {4 / 7:.4g}"]
    assert found["chain1_component1"] == [
        "1 - p",
        "mean 0.3333",
        f"95%: {1 - 0.975**0.5:.3g} to {1 - 0.025**0.5:.3g}",
    ]
    assert "orange frame" in picture.source and "orange frame" not in model.render().source


def test_an_interval_far_from_zero_keeps_its_ends_apart():
    model = ddc.parse("variable Year in real\nYear ~ normal(120450, 2)")
    (node,) = groups(model.compile().given().render())
    assert lines(node) == ["Year", "mean 120450", "95%: 120446 to 120454"]


def test_a_circuit_shows_values_derivatives_and_the_best_explanation():
    model = ddc.parse(
        "variable A, B in {n, y}\nA ~ [0.6, 0.4]\nB | A ~ { n: [0.9, 0.1]; y: [0.3, 0.7] }"
    ).compile()
    assert nodes(model.render())["P(B=y | A=y)"] == ["0.7"]
    picture = model.render(evidence={"B": "y"})
    found = nodes(picture)
    assert found["λ A=y"] == ["v 1   d 0.28"]  # P(A=y, B=y)
    assert found["λ B=n"] == ["ruled out", "v 0   d 0.66"]  # P(B=n), with the finding taken back
    assert found["P(A=n)"] == ["v 0.6   d 0.1"]
    sums = [own for own in map(lines, groups(picture)) if own[0] == "+"]
    assert {own[1] for own in sums} == {"over A", "over B"}
    assert sums[-1][2] == "v 0.34   d 1"
    doubled = {lines(node)[0] for node in groups(picture) if len(node.findall(f".//{SVG}polygon")) == 2}
    assert doubled == {"λ B=n", "λ B=y"}
    assert b"Double outlines" in picture.pipe() and b"Double outlines" not in model.render().pipe()
    marked = {lines(node)[0] for node in groups(picture) if thick(node)} - {"+", "\N{MULTIPLICATION SIGN}"}
    assert marked == {"λ A=y", "λ B=y", "P(A=y)", "P(B=y | A=y)"}


def test_the_root_of_a_circuit_with_data_is_the_new_case_s_probability():
    model = ddc.parse("variable X in {n, y}\nX ~ dirichlet(1, 1)")
    picture = model.compile(data={"X": ["y", "y", "n"]}).render(evidence={"X": "y"})
    assert nodes(picture)["λ X=y"] == ["observed", "v 1   d 0.6"]


def test_a_large_circuit_has_a_box_per_step():
    circuit = chain(60).compile()
    boxes = list(map(lines, groups(circuit.render())))
    costs = [int(box[-1].split()[0]) for box in boxes]
    assert sum(costs) == circuit.multiply_adds
    assert sorted(box[0] for box in boxes) == sorted(f"step {n + 1}" for n in range(len(boxes)))
    gone = [name for box in boxes if "sum out" in box[1] for name in box[1][8:].split(", ")]
    assert sorted(gone) == sorted(f"X[{i}]" for i in range(1, 61))
    near = list(map(lines, groups(circuit.render(around="X[30]", depth=0))))
    assert 0 < len(near) < 5 and all("X[30]" in " ".join(box) for box in near)
    assert "observed X[30]" in itertools.chain(*map(lines, groups(circuit.render(evidence={"X[30]": "a"}))))


def test_around_and_depth_choose_a_part():
    model = chain(60)
    assert set(nodes(model.render(around="x[30]", depth=1))) == {"X[29]", "X[30]", "X[31]"}
    assert set(nodes(model.compile().given().render(around=["X[1]", "X[60]"], depth=0))) == {"X[1]", "X[60]"}
    with pytest.raises(ddc.EvidenceError, match="no variable 'Y'"):
        model.render(around="Y")
    with pytest.raises(ddc.EvidenceError, match="depth"):
        model.render(around="X[1]", depth=-1)


def test_a_huge_model_shows_a_part_and_says_so():
    model = chain(4000)
    posterior = model.compile().given({"X[2000]": "a"})
    for picture in (model.render(), posterior.render(), model.compile().render()):
        assert len(groups(picture)) < 200 and b"Dashed ones have more links" in picture.pipe()
    assert "X[2000]" in nodes(posterior.render())


@pytest.mark.parametrize("file", sorted((ROOT / "models").glob("*.ddm")), ids=lambda file: file.stem)
def test_every_example_model_draws(file):
    model = ddc.load(file)
    if model.network.loop:
        assert "step t" in model.render(expanded=True).source
        model = (ddc.learn(model, seed=0).model if model.network.parameters else model).unroll(1)
    circuit = model.compile()
    name, states = next(iter(model.variables.items()))
    evidence = {name: states[-1] if states else 1.5}
    evidence |= dict.fromkeys(model.network.inputs, 2)
    evidence |= {decision: model.variables[decision][-1] for decision in model.network.decisions}
    posterior = circuit.given(evidence)
    for picture in (
        model.render(),
        model.render(expanded=True),
        posterior.render(),
        posterior.render(expanded=True),
    ):
        assert set(nodes(picture)) >= set(model.variables)
    for picture in (circuit.render(), circuit.render(evidence=evidence), circuit.render(around=name)):
        assert name in " ".join(itertools.chain(*map(lines, groups(picture))))
    if not model.network.gaussian:
        assert b'id="step1_entry' in circuit.render(evidence=evidence, step=1).pipe()


def test_factors_features_and_constraints_are_nodes():
    model = ddc.parse(
        "variable A, B in 0..1\nfactor A, B ~ { 0, 0: 3; _, _: 1 }\nfeature A == B weight 1.5\nconstraint A + B > 0"
    )
    picture = model.render()
    assert nodes(picture) == {"A": [], "B": [], "A == B": ["weight 1.5"], "A + B > 0": ["constraint"]}
    assert len(groups(picture)) == 5 and len(groups(picture, "edge")) == 6


def test_names_stay_text():
    tables = {
        (*AWKWARD[:place][-1:], name): np.full([2] * (1 + (place > 0)), 0.5)
        for place, name in enumerate(AWKWARD)
    }
    model = ddc.Model.from_tables({name: [name, "z"] for name in AWKWARD}, tables)
    circuit = model.compile()
    assert set(nodes(model.render())) == set(AWKWARD)
    assert [own[0] for own in nodes(circuit.given().render()).values()] == list(
        nodes(circuit.given().render())
    )
    assert {f"λ {name}={name}" for name in AWKWARD} <= set(nodes(circuit.render()))
    assert any(f"λ {name}={name}" in nodes(circuit.render(step=1)) for name in AWKWARD)
    # A copy has only the DOT source, as any other Graphviz would.
    assert {name.strip() for name in nodes(model.render().copy())} == set(AWKWARD)
    opened = nodes(model.with_priors(1).render(expanded=True))
    assert 'P(a"b=a"b)' in opened and "P(<script>=<script> | ...)" in opened
    for shown in (model, circuit, circuit.given({"<script>": "z"}), circuit.given().map()):
        assert "<script>" not in shown._repr_html_() and "&lt;script&gt;" in shown._repr_html_()


@pytest.mark.parametrize(
    ("name", "start"), [("a.svg", b"<?xml"), ("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.dot", b"digraph")]
)
def test_files_need_no_graphviz(sprinkler, tmp_path, monkeypatch, name, start):
    monkeypatch.setenv("PATH", str(tmp_path))
    sprinkler.render(tmp_path / name)
    assert [file.name for file in tmp_path.iterdir()] == [name]
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_file_that_cannot_be_written_is_left_whole(sprinkler, tmp_path, monkeypatch):
    with pytest.raises(ddc.Error, match=r"\.svg, \.png"):
        sprinkler.render(tmp_path / "a.gif")
    (tmp_path / "a.png").write_text("old")
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    with pytest.raises(ddc.Error, match=r"ddcompile\[plot\]"):
        sprinkler.render(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_text() == "old"


def test_threads_draw_the_same_picture(sprinkler):
    found = []
    threads = [threading.Thread(target=lambda: found.append(sprinkler.render().pipe())) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [sprinkler.render().pipe()] * 6


@pytest.mark.slow
@pytest.mark.parametrize("file", NETWORKS, ids=lambda file: file.name.split(".")[0])
def test_reference_networks_draw_whole(file):
    model = ddc.load(file)
    circuit = model.compile(memory=2**31)
    assert len(groups(model.render())) == len(groups(circuit.given().render())) == len(model.variables)
    assert len(model.variables) <= len(groups(circuit.render()))
    assert b"Dashed" not in circuit.render().pipe()
    boxes = [box for box in map(lines, groups(circuit.render())) if box[0].startswith("step ")]
    costs = {int(box[0].split()[1]): int(box[-1].split()[0].replace(",", "")) for box in boxes}
    widest = max(costs, key=costs.get, default=1)
    assert any(map(thick, groups(circuit.render(evidence={}, step=widest))))
