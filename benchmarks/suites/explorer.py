"""The explorer.

`ddcompile explore` serves each network to headless Chromium, without a GPU, in a window of 1360 by 800. The clock runs
from a click on a state until the frame that shows the new beliefs has been painted. Twelve clicks observe one sampled
case, and the first counts too. They are made in the view with which the page opens, and again while a selected node's
details follow each click. The beliefs on the page are checked against `circuit.given`.
"""

from __future__ import annotations

import contextlib
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial

import networks
import numpy as np
from harness import OURS, Bench, Result, Row, Target, require
from report import duration, met, ours, shown, table

import ddcompile as ddc

LIMITS = {"alarm": 0.1, "hepar2": 0.1, "pigs": 0.5, "munin": 0.5}  # seconds
CLICKS = 12
# A task that a frame's callback posts runs once that frame is painted.
CLICK = """async (state) => {
    const root = document.querySelector(".ddc-explorer");
    const began = performance.now();
    state.click();
    await new Promise((done) =>
        new MutationObserver(() => root.ariaBusy === "false" && done()).observe(root, { attributes: true }));
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return (performance.now() - began) / 1000;
}"""


@contextlib.contextmanager
def served(network: networks.Network) -> Iterator[str]:
    command = [sys.executable, "-m", "ddcompile", "explore", str(network.file(".bif")), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        assert server.stdout
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def click(network: networks.Network, selected: bool) -> Result:
    from playwright.sync_api import sync_playwright

    listed = [
        name for name, states in network.states.items() if len(states) <= 12
    ]  # with a row for each state
    watched, *observed = np.random.default_rng(0).choice(listed, CLICKS + 1, replace=False).tolist()
    (case,) = network.cases(network.sample(1))
    with served(network) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1360, "height": 800})
        page.goto(address)
        page.wait_for_selector(".ddc-card")
        if selected:
            page.get_by_role("combobox").fill(watched)
            page.keyboard.press("Enter")
        page.wait_for_timeout(1000)
        rows = {
            name: page.locator(f'.ddc-card[aria-label="{name}"] .ddc-row') for name in (watched, *observed)
        }
        times = [rows[name].nth(network.states[name].index(case[name])).evaluate(CLICK) for name in observed]
        require(page.locator(".ddc-chip").count() == CLICKS)
        beliefs = [
            float(text.lstrip(">")) for text in rows[watched].locator(".ddc-value").all_text_contents()
        ]
        browser.close()
    posterior = ddc.load(network.file(".bif")).compile().given({name: case[name] for name in observed})
    require(np.allclose(beliefs, posterior.marginal(watched).probabilities, 0, 1e-3))
    return Result(statistics.median(times), size=len(network.states), figures={"worst": max(times)})


def run(bench: Bench) -> Iterator[Row]:
    if not shutil.which("chromium"):
        print("The explorer is left out, since no chromium is on the PATH.", file=sys.stderr)
        return
    for name, limit in LIMITS.items():
        for work, selected in (("as it opens", False), ("a node selected", True)):
            if bench.wants(name):
                entries = {OURS: partial(click, networks.load(name), selected)}
                yield from bench.duel(name, work, Target(limit, at_most=True), entries)


def report(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        result = ours(row)
        worst = result.figures.get("worst")
        return [
            row.case,
            f"{result.size:,}" if worst else "-",
            row.work,
            shown(result),
            duration(worst) if worst else "-",
            duration(row.target.factor),
            met(bool(worst and worst <= row.target.factor)),
        ]

    return table(["network", "nodes", "view", "median", "slowest", "target", "verdict"], map(cells, rows))
