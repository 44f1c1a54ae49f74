"""What the explorer's tests share: its command as a process, Chromium, and a network with its joint by enumeration."""

import contextlib
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from enumeration import Toy

ROOT = Path(__file__).parents[1]
MODELS = ROOT / "models"
COMMAND = [sys.executable, "-m", "ddcompile", "explore"]
PATIENCE = 180_000  # ms; a first run compiles the kernels

# V3 repeats V1 unless V0 is s1, so V0=s0, V1=s0, V3=s1 is impossible.
TOY = Toy(
    sizes={"V0": 2, "V1": 2, "V2": 3, "V3": 2},
    parents={"V0": [], "V1": ["V0"], "V2": ["V1"], "V3": ["V0", "V1"]},
    rows={
        "V0": {(): [0.7, 0.3]},
        "V1": {(0,): [0.85, 0.15], (1,): [0.25, 0.75]},
        "V2": {(0,): [0.55, 0.35, 0.1], (1,): "p"},
        "V3": {(0, 0): [1, 0], (0, 1): [0, 1], (1, 0): [0.45, 0.55], (1, 1): [0.35, 0.65]},
    },
    parameters={"p": ([1, 2, 5], None)},
)


def enumerated(evidence, names):
    """The toy's posterior, with an axis for each name."""
    joint = TOY.weights() * TOY.likelihood(evidence)
    return TOY.project(joint, names) / joint.sum()


def rounded(probabilities):
    """As three decimals show them."""
    return pytest.approx(np.asarray(probabilities).tolist(), abs=5.1e-4)


@contextlib.contextmanager
def started(*command):
    """A process, which Ctrl-C ends afterwards. It hears that signal even if the tests run in the background."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        process = subprocess.Popen(
            list(map(str, command)), cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
    finally:
        signal.signal(signal.SIGINT, previous)
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.communicate(timeout=30)
        finally:
            process.kill()


@contextlib.contextmanager
def served(*arguments):
    """The address that `ddcompile explore` prints."""
    with started(*COMMAND, *arguments, "--no-browser") as process:
        address = process.stdout.readline().strip()
        assert address, process.stderr.read()
        yield address


@contextlib.contextmanager
def chromium():
    """Playwright holds an event loop while it is open, so no fixture keeps this beyond its module."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        with contextlib.closing(browser):
            yield browser


class View:
    """The explorer on a page, as its user meets it."""

    def __init__(self, page):
        self.page = page
        page.set_default_timeout(PATIENCE)
        page.locator(".ddc-card").first.wait_for()
        self.settle()

    def settle(self):
        self.page.locator('.ddc-explorer[aria-busy="true"], .ddc-explorer [aria-busy="true"]').first.wait_for(
            state="detached"
        )

    def card(self, name):
        return self.page.get_by_role("group", name=name, exact=True)

    def state(self, name, position):
        return self.card(name).locator(".ddc-row").nth(position)

    def click(self, target):
        target.click()
        self.settle()

    def button(self, name):
        return self.page.locator(".ddc-explorer").get_by_role("button", name=name, exact=True)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        self.settle()

    def part(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def findings(self):
        return self.texts(".ddc-chip")

    def numbers(self, within, kind="value"):
        return [float(text) for text in within.locator(f".ddc-{kind}").all_text_contents()]

    def assert_shows(self, evidence):
        assert sorted(self.findings()) == sorted(f"{name}={state}" for name, state in evidence.items())
        for name in TOY.sizes:
            assert self.numbers(self.card(name)) == rounded(enumerated(evidence, [name]))
            assert self.numbers(self.card(name), "prior") == rounded(enumerated({}, [name]))
