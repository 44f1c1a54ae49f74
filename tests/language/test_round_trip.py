"""Written text reads back to the same network, digit for digit."""

import dataclasses
import random
from pathlib import Path

import numpy as np
import pytest
from language.test_constructs import random_expression

import ddcompile as ddc
from ddcompile.language import write_network

MODELS = sorted((Path(__file__).parents[2] / "models").glob("*.ddm"))
AWKWARD = ["1", "1.0", "-2", "True", "None", "in", "_", "a b", 'q"\\', "x[1]", "x[01]", "x[a]", "P(A)", "P"]
AWKWARD += [
    "e\u0301",
    "\u00e9",
    "\u96e8",
    "tab\t",
    "line\n",
    "#",
    "step",
    "uniform",
    "dirichlet",
    "<=5",
    "\u2028",
]
EVERYTHING = """
parameter a, b ~ beta(2, 0.1); parameter grid ~ beta(1, 1, resolution=9)
parameter t ~ dirichlet(1, 2, 3); parameter one ~ dirichlet(2); parameter mix ~ dirichlet(1, names=[u, v])
variable A, B, C, Fever in {no, yes, }
Twice = 2 * N
variable N, M in 0..2; variable Level in -0.3..0.3 step 0.1; variable Only in {it}
variable Odd in {"A", B, 3}; variable Flag in {bool(True), "x"}
A ~ [1 - a, a]; N ~ t; Only ~ one; Level | N ~ normal(N / 10, 0.1)
B | A, N ~ { no, 1: mix; yes, _: dirichlet(1, 2, resolution=5); _, _: [a * b, 1 - a * b] }
C | Big ~ { True: [P(B=yes | A=yes, N=0), P(B=no | A=yes, N=0)]; False: [0.1, 0.9] }
M | N ~ { 0: [t[3], t[1], t[2]]; 1: binomial(2, grid); 2: [1/3, 1/3, 1/3] }
Fever | A, B ~ noisy_or(a, 0.25, leak=b / 2)
Big = Twice > 2 and A != B or not (a < 0.5)
Never = N * 1 == 7; Always = 1 > 0; Count = sum(A == yes for i in 1..1); Picked = True if A == no else N > 1
variable F, G in {A, G, 3}
factor F, G ~ { A, _: 1e-300; _, _: 2.5 }; factor ~ 3
feature (F) == (G) and F != "A" and Odd == 3 weight -0.5
feature Flag == 1 weight 1
constraint a < b; constraint P(B=yes | A=yes, N=1) > u; constraint F == 3 or G == 3
"""


def plain(value):
    """A value in a form where equality covers types, order and every digit, but not places in a file."""
    if dataclasses.is_dataclass(value):
        kept = [field.name for field in dataclasses.fields(value) if field.name != "where"]
        return type(value), [plain(getattr(value, name)) for name in kept]
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else (type(value), value)


def check(model):
    text = write_network(model.network)
    again = ddc.parse(text.encode().decode()).network
    assert again.names == model.network.names
    # Constants are written as their values, since overriding one could no longer change the model.
    again = dataclasses.replace(again, name=model.network.name, constants=model.network.constants)
    assert plain(again) == plain(model.network), text


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_the_shipped_models(path):
    check(ddc.load(path))


def test_every_construct():
    check(ddc.parse(EVERYTHING))


def test_a_variable_named_true():
    check(ddc.parse("variable True in 1..3; True ~ uniform; Copy = True; Always = 2 > 1; Both = Always == 1"))


def test_names_that_the_writer_would_use_itself():
    check(ddc.parse("parameter uniform ~ dirichlet(1, 1); parameter k in 1..2 ~ [0.5, 0.5]"))
    check(ddc.parse("utility t = 1; for s in 1.. { variable X[s] in {no, yes}; X[s] ~ [0.5, 0.5] }"))


def test_edited_models():
    model = ddc.parse(EVERYTHING)
    check(model.do({"B": "yes", "Big": True, "Twice": 4}))
    check(model.with_priors(0.5))
    check(model.with_priors(strength=3))
    check(ddc.parse("variable X, Y in real; X ~ normal(-1, 2); Y | X ~ normal(0, 1); Z = 3 - Y").do({"X": 2}))


def test_random_expressions():
    chance = random.Random(2)
    for _ in range(200):
        text = random_expression(chance, 4)
        check(
            ddc.parse(
                f"variable X, Y, Z in {{-1, 0, 2}}; X, Y, Z ~ uniform; D = {text}; feature {text} weight 1"
            )
        )


@pytest.mark.parametrize("seed", range(30))
def test_random_networks_with_awkward_names(seed):
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    names = chance.sample(AWKWARD, 5)
    kinds = [AWKWARD, AWKWARD, [-1, 0, 2**60 + 1, 0.1, 2.0, 1e-300, "x"], [False, True]]
    states = {
        name: chance.sample(kind := chance.choice(kinds), chance.randint(1, min(5, len(kind))))
        for name in names
    }
    tables = {}
    for position, name in enumerate(names):
        parents = chance.sample(names[:position], chance.randint(0, position))
        shape = [len(states[parent]) for parent in parents]
        tables[(*parents, name)] = numbers.dirichlet(np.full(len(states[name]), 0.1), size=shape)
    model = ddc.Model.from_tables(states, tables)
    check(model)
    check(model.with_priors(strength=10))


def test_long_tables_are_written_without_keys():
    text = "variable A, B, X in 1..40; A, B ~ uniform; X | A, B ~ normal(A, B); factor A, B ~ A / B"
    check(ddc.parse(text))
    assert write_network(ddc.parse(text).network).count("table([") == 2
