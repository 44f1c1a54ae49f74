"""The page of `ddcompile explore`, in Chromium. Its numbers are compared with enumeration and closed forms."""

import contextlib
import re

import numpy as np
import pytest
from explorers import MODELS, TOY, View, chromium, enumerated, rounded, served
from scipy import stats

import ddcompile as ddc

SCRIPT = "<script>alert(1)</script>"
IMAGE = "\"><img src=x onerror='alert(2)'>"
UNICODE = "naïve 雨 &amp; `${x}`"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def address(browser, tmp_path_factory):
    path = tmp_path_factory.mktemp("explorer") / "toy.ddm"
    path.write_text(TOY.text())
    with served(path) as printed:
        yield printed


@contextlib.contextmanager
def visited(browser, address):
    """A page that must raise no error, open no dialog, and ask for nothing but its own address."""
    faults = []
    with contextlib.closing(browser.new_page(viewport={"width": 1280, "height": 800})) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == address or faults.append(request.url))
        page.goto(address)
        yield View(page)
    assert faults == []


@pytest.fixture
def view(browser, address):
    with visited(browser, address) as opened:
        if opened.findings():
            opened.click(opened.button("Clear all"))
        yield opened


def test_a_click_sets_changes_and_clears_evidence(view):
    view.assert_shows({})
    place = view.card("V0").bounding_box()
    view.click(view.state("V3", 1))
    view.assert_shows({"V3": "s1"})
    view.click(view.state("V2", 0))
    view.click(view.state("V2", 2))
    view.assert_shows({"V3": "s1", "V2": "s2"})
    assert view.card("V0").bounding_box() == place
    bar, track = (view.state("V0", 1).locator(f".ddc-{part}").bounding_box() for part in ("bar", "track"))
    assert bar["width"] / track["width"] == pytest.approx(
        enumerated({"V3": "s1", "V2": "s2"}, ["V0"])[1], abs=0.01
    )
    view.page.reload()
    View(view.page).assert_shows({"V3": "s1", "V2": "s2"})
    view.click(view.state("V3", 1))
    view.assert_shows({"V2": "s2"})
    view.click(view.button("Clear V2=s2"))
    view.assert_shows({})


def test_impossible_evidence_shows_the_conflict_and_keeps_the_view(view):
    for name, state in (("V2", 1), ("V0", 0), ("V1", 0), ("V3", 1)):
        view.click(view.state(name, state))
    assert "impossible" in view.page.get_by_role("alert").inner_text()
    assert sorted(view.texts(".ddc-conflict .ddc-name")) == ["V0", "V1", "V3"]
    view.assert_shows({"V2": "s1", "V0": "s0", "V1": "s0"})
    view.click(view.state("V0", 0))
    assert view.texts(".ddc-message") == [""] and not view.texts(".ddc-conflict")
    view.assert_shows({"V2": "s1", "V1": "s0"})


def test_a_selected_node_says_why_it_moved_and_what_to_observe(view):
    evidence = {"V3": "s1", "V2": "s2"}
    view.click(view.state("V3", 1))
    view.click(view.button("V0"))
    view.click(view.state("V2", 2))
    assert view.numbers(view.part("Belief")) == rounded(enumerated(evidence, ["V0"]))

    def log_odds(findings):
        against, favour = enumerated(findings, ["V0"])
        return np.log(favour / against)

    def ranking(title):
        labels = view.part(title).locator(".ddc-label").all_text_contents()
        return dict(zip(labels, view.numbers(view.part(title)), strict=True))

    weights = {
        "V3=s1": log_odds(evidence) - log_odds({"V2": "s2"}),
        "V2=s2": log_odds(evidence) - log_odds({"V3": "s1"}),
    }
    assert "V0=s1" in view.part("Why it moved").inner_text()
    assert ranking("Why it moved") == pytest.approx(weights, rel=6e-3)
    pair = enumerated(evidence, ["V0", "V1"])
    information = stats.entropy(pair.ravel(), np.outer(pair.sum(1), pair.sum(0)).ravel())
    assert ranking("What to observe next") == pytest.approx({"V1": information}, rel=6e-3)

    view.click(view.part("What to observe next").get_by_role("button"))
    cells = view.part("Distribution").locator("td").all_text_contents()
    assert [cell for cell in cells if cell] == ["s0", "0.85", "0.15", "s1", "0.25", "0.75"]
    view.press("Escape")
    moved = {
        name: abs(enumerated(evidence, [name]) - enumerated({}, [name])).sum() / 2 for name in ("V0", "V1")
    }
    assert ranking("Moved most") == pytest.approx(moved, abs=5.1e-4)


def test_a_dirichlet_has_its_intervals_and_opens_into_its_chain_under_the_evidence(view):
    view.click(view.state("V1", 1))
    view.click(view.state("V2", 0))
    view.click(view.button("V2"))
    counts = np.array([2, 2, 5])
    for within in (view.card("p"), view.part("Parameters")):
        assert view.numbers(within) == rounded(counts / 9)
        assert view.numbers(within, "prior") == rounded([1 / 8, 2 / 8, 5 / 8])
        for text, count in zip(within.locator(".ddc-interval").all_text_contents(), counts, strict=True):
            ends = list(map(float, text.removeprefix("95%: ").split(" to ")))
            assert ends == rounded(stats.beta(count, 9 - count).interval(0.95))
    view.click(view.button("Open chain"))
    assert "mean 0.5556" in view.page.locator("#chain0_component2").text_content()
    view.click(view.button("Clear V2=s0"))
    assert "mean 0.625" in view.page.locator("#chain0_component2").text_content()


def test_any_step_of_a_circuit_opens_with_values_derivatives_and_the_map(browser):
    circuit = ddc.load(MODELS / "diagnosis.ddm").compile()
    with served(MODELS / "diagnosis.ddm", "Fever=yes") as address, visited(browser, address) as view:
        view.click(view.button("Circuit"))
        last = len(view.texts('g.node[id^="step"]'))
        view.click(view.button(f"Open step {last}"))
        fever = sum(
            0.5 * p_flu * p_cold * (1 - 0.99 * no_flu * no_cold)
            for flu, cold in ((0.01, 0.05), (0.08, 0.2))
            for p_flu, no_flu in ((flu, 0.1), (1 - flu, 1))
            for p_cold, no_cold in ((cold, 0.8), (1 - cold, 1))
        )
        root = view.page.locator(f"#step{last}_entry0").text_content()
        value, derivative = (float(re.search(rf"{letter} ([\d.]+)", root)[1]) for letter in "vd")
        assert (value, derivative) == pytest.approx((fever, 1), abs=5e-5)
        drawn = circuit.render(evidence={"Fever": "yes"}, step=last).pipe("svg", encoding="utf-8")
        thick = view.page.locator(".ddc-viewport:visible [stroke-width]")
        assert thick.count() == drawn.count("stroke-width=") > 0

        view.page.locator('g[role="button"]').first.focus()  # An operand leads to the step that made it.
        view.press("Enter")
        assert len(view.texts(".ddc-crumbs button")) == 4
        view.page.get_by_role("spinbutton").fill("999")
        view.press("Enter")
        assert "999" in view.page.locator(".ddc-refusal").inner_text()
        view.press("Escape", "Escape", "Escape", "Escape")
        assert view.card("Flu").is_visible()


def test_a_large_circuit_opens_legibly_and_going_back_returns_to_the_same_place(browser, tmp_path):
    path = tmp_path / "chain.ddm"
    path.write_text(
        "for t in 1..60 { variable X[t] in {a, b, c} }\nX[1] ~ uniform\n"
        "for t in 2..60 { X[t] | X[t - 1] ~ { a: [0.7, 0.2, 0.1]; _: [0.1, 0.3, 0.6] } }"
    )
    with served(path) as address, visited(browser, address) as view:
        view.click(view.button("Circuit"))
        costliest = view.page.locator("g.node:has([stroke-width])")
        frame = view.page.locator(".ddc-viewport:visible")
        box, window, crumbs = (
            each.bounding_box() for each in (costliest, frame, view.page.locator(".ddc-crumbs"))
        )
        assert box["height"] > 50 and window["y"] < box["y"] < window["y"] + window["height"]
        assert crumbs["y"] + crumbs["height"] <= window["y"]
        frame.focus()
        view.press("ArrowLeft", "+")
        box = costliest.bounding_box()
        view.click(costliest)
        view.press("Escape")
        assert costliest.bounding_box() == pytest.approx(box, abs=1)


def test_it_works_by_keyboard(view):
    def focused():
        return view.page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent")

    view.press("/", "v", "3", "Enter")
    assert view.texts(".ddc-heading h2") == ["V3"] and focused() == "V3"
    view.press("ArrowDown", "Tab", "Enter")
    view.assert_shows({"V3": "s1"})
    assert focused().startswith("V3 s1 1.000")
    view.press("ArrowUp", "Space")
    view.assert_shows({"V3": "s0"})
    reached = set()
    for key in ("ArrowLeft", "ArrowUp", "ArrowRight", "ArrowDown"):
        view.card("V1").locator("button").nth(-1 if key == "ArrowDown" else 0).focus()
        view.press(key)
        reached.add(focused())
    assert {"V0", "V3"} & reached and len(reached) > 1
    width = view.card("V0").bounding_box()["width"]
    view.press("+")
    assert view.card("V0").bounding_box()["width"] > 1.2 * width
    view.press("Escape")
    assert view.texts(".ddc-heading h2") == []


def test_a_drag_pans_without_setting_evidence_and_the_wheel_zooms(view):
    before, mouse = view.state("V0", 0).bounding_box(), view.page.mouse
    mouse.move(before["x"] + 20, before["y"] + 5)
    mouse.down()
    mouse.move(before["x"] + 70, before["y"] + 35, steps=3)
    mouse.up()
    after = view.state("V0", 0).bounding_box()
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((50, 30), abs=1)
    view.settle()
    assert view.findings() == []
    mouse.wheel(0, 120)
    view.page.locator('.ddc-content:not([style*="scale(1.25)"])[style*="scale"]').wait_for(state="attached")
    assert view.state("V0", 0).bounding_box()["width"] < before["width"]
    view.click(view.button("Fit"))
    assert view.state("V0", 0).bounding_box() == pytest.approx(before, abs=1)


def test_it_works_in_a_narrow_window(view):
    view.page.set_viewport_size({"width": 360, "height": 700})
    view.click(view.state("V3", 1))
    view.click(view.button("V1"))
    view.assert_shows({"V3": "s1"})
    assert view.page.evaluate("document.documentElement.scrollWidth") == 360
    shown = [view.part("Belief"), view.page.get_by_role("combobox"), view.button("Circuit"), view.card("V1")]
    for box in (each.bounding_box() for each in shown):
        assert box["x"] >= 0 and box["x"] + box["width"] <= 360 and 0 <= box["y"] < 700 - box["height"]
    assert view.card("V1").bounding_box()["y"] < view.part("Belief").bounding_box()["y"]


def test_a_slow_detail_delays_no_click_and_is_never_shown_stale(view):
    held = []

    def hold(route):
        slow = route.request.post_data_json.get("group") == "reasons" and not held
        return held.append(route) if slow else route.continue_()

    view.page.route("**/*", hold)
    view.button("V0").click()
    for name, state in (("V3", 0), ("V2", 2), ("V3", 1), ("V2", 2)):
        view.state(name, state).dispatch_event("click")
    view.page.locator('.ddc-explorer[aria-busy="false"]').wait_for()
    view.part("Distribution").wait_for()
    view.assert_shows({"V3": "s1"})
    held[0].continue_()
    view.settle()
    assert view.part("Why it moved").locator(".ddc-label").all_text_contents() == ["V3=s1"]


def test_names_stay_text_and_values_are_typed(browser, tmp_path):
    states = {SCRIPT: [IMAGE, UNICODE], IMAGE: [SCRIPT, "b"], "Many": [f"m{number}" for number in range(40)]}
    tables = {(SCRIPT,): [0.25, 0.75], (SCRIPT, IMAGE): [[0.9, 0.1], [0.2, 0.8]], ("Many",): [1 / 40] * 40}
    path = tmp_path / "<b>odd.ddm"
    ddc.Model.from_tables(states, tables).with_priors(strength=10, only=[IMAGE]).save(path)
    with path.open("a", encoding="utf-8") as file:
        file.write("\nvariable X, Y in real\nX ~ normal(0, 1)\nY | X ~ normal(X, 1)\n")
    with served(path) as address, visited(browser, address) as view:
        view.click(view.state(IMAGE, 0))
        assert view.findings() == [f"{IMAGE}={SCRIPT}"]
        assert view.card(SCRIPT).locator(".ddc-label").all_text_contents() == [IMAGE, UNICODE]
        assert view.numbers(view.card(SCRIPT)) == rounded([0.6, 0.4])
        for name in (SCRIPT, IMAGE):
            view.click(view.button(name))
            assert view.texts(".ddc-heading h2") == [name]
            assert SCRIPT in view.part("Distribution").text_content()
        for link in (view.button("Open chain").first, view.button("Circuit")):
            view.click(link)
            assert IMAGE in view.page.locator(".ddc-viewport:visible").text_content()
            assert view.page.locator(".ddc-explorer :is(script, img, b)").count() == 0
        view.click(view.button("Network").first)

        for name, text in (("Y", "3"), ("Many", "m39"), ("Y", "warm")):
            view.card(name).get_by_role("textbox").fill(text)
            view.press("Enter")
        assert "warm" in view.page.get_by_role("alert").inner_text()
        assert view.card("Y").get_by_role("textbox").input_value() == "3"
        assert view.numbers(view.card("X")) == [1.5]
        assert view.card("Many").get_by_role("button", pressed=True).inner_text().startswith("m39")
