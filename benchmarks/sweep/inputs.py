"""Seeded models and data of any size, for the entries of the sweep."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

import jaxshield as js

STATES = ["low", "mid", "high"]


def names(count: int) -> list[str]:
    return [f"X{i}" for i in range(count)]


def nodes(count: int, seed: int = 0, zeros: bool = False) -> list[js.Node]:
    """Each node has two of the three before it as parents, so cliques stay small."""
    rng, made = np.random.default_rng([count, seed]), []
    for i in range(count):
        parents = [f"X{i - 1}", f"X{max(0, i - rng.integers(2, 4))}"][: min(i, 2)]
        weights = rng.dirichlet(np.ones(3), [3] * len(parents)) + 0.02
        weights[..., 0] *= rng.random(weights.shape[:-1]) > 0.3 * zeros
        made.append(js.Node(f"X{i}", STATES, parents, weights / weights.sum(-1, keepdims=True)))
    return made


def band(count: int, seed: int = 0, zeros: bool = False) -> js.Network:
    """The usual network: a chain of `count` nodes with short loops."""
    return js.Network(nodes(count, seed, zeros))


def constrained(count: int, seed: int = 0) -> js.Network:
    """A band with a constraint in every ten nodes."""
    rules = [js.at_least_one([f"X{i}", f"X{i + 1}"], "high") for i in range(2, count - 1, 10)]
    return js.Network(nodes(count, seed), rules)


def wide(count: int) -> js.Network:
    """One constraint on `count` nodes, each with a cause of its own."""
    causes = [js.Node(f"C{i}", [0, 1], table=[0.3, 0.7]) for i in range(count)]
    rows = np.random.default_rng(count).dirichlet([5, 5], (count, 2))
    effects = [js.Node(f"X{i}", [0, 1], [f"C{i}"], rows[i]) for i in range(count)]
    return js.Network(causes + effects, [js.at_least_one(names(count), 1)])


def star(count: int) -> js.Network:
    """X0 is the parent of all other nodes."""
    rows = np.random.default_rng(count).dirichlet([5, 5, 5], (count, 3))
    leaves = [js.Node(f"X{i}", STATES, ["X0"], rows[i]) for i in range(1, count)]
    return js.Network([js.Node("X0", STATES, table=rows[0, 0]), *leaves])


def common_effect(count: int, table: Any) -> js.Network:
    causes = [js.Node(name, [0, 1], table=[0.9, 0.1]) for name in names(count)]
    return js.Network([*causes, js.Node("Effect", [0, 1], names(count), table)])


def noisy(count: int) -> js.Network:
    return common_effect(count, js.noisy_or(np.full(count, 0.01)))


def gate(count: int) -> js.Network:
    return common_effect(count, js.k_of_n(3, 1))


def diagnostic(count: int) -> js.Network:
    """100 diseases, and `count` findings that are each a noisy-or of five of them."""
    rng, diseases = np.random.default_rng(count), [f"D{i}" for i in range(100)]
    made = [js.Node(name, [0, 1], table=[0.99, 0.01]) for name in diseases]
    for name in names(count):
        table = js.noisy_or(rng.uniform(0.1, 0.8, 5), leak=0.005)
        made.append(js.Node(name, [0, 1], rng.choice(diseases, 5, replace=False).tolist(), table))
    return js.Network(made)


def findings(count: int) -> dict[str, int]:
    """Every other finding of `diagnostic`, of which the first eight are on."""
    return {name: int(i < 8) for i, name in enumerate(names(count)[::2])}


def many_states(count: int) -> js.Network:
    """A root X0 of `count` bands, with two children of three states."""
    rows = np.random.default_rng(count).dirichlet([5, 5, 5], (2, count))
    root = js.Node("X0", js.Bands(np.arange(count + 1)), table=np.full(count, 1 / count))
    return js.Network([root, *(js.Node(f"X{i}", STATES, ["X0"], rows[i - 1]) for i in (1, 2))])


def large_table(rows: int) -> js.Network:
    """The table of X2 has about `rows` rows, over the parents X0 and X1."""
    side = max(2, round(rows**0.5))
    parents = [js.Node(name, range(side), table=np.full(side, 1 / side)) for name in names(2)]
    table = np.random.default_rng(rows).dirichlet([5, 5, 5], (side, side))
    return js.Network([*parents, js.Node("X2", STATES, names(2), table)])


def markov_arguments(count: int) -> tuple[dict[str, list[str]], list[Any]]:
    """The variables and factors of a Markov network in the shape of a band."""
    factors = [((*node.parents, node.name), 5 * node.table) for node in nodes(count)]
    return dict.fromkeys(names(count), STATES), factors


def blanked(cases: js.Cases, share: float, seed: int = 0) -> js.Cases:
    blank = np.random.default_rng(seed).random(cases.codes.shape) < share
    return js.Cases(cases.names, np.where(blank, -1, cases.codes), cases.states)


def table(rows: int, blanks: float = 0.5, columns: int = 20) -> js.Cases:
    """Cases from a band of `columns` nodes, with the share `blanks` of the cells blank."""
    return blanked(js.sample(band(columns), rows, backend="numpy"), blanks)


def case(count: int) -> dict[str, str]:
    """Evidence on every fifth node of a band."""
    return dict.fromkeys(names(count)[3::5], "high")


def measurements(rows: int) -> pd.DataFrame:
    """Five numeric columns that depend on the column "Class"."""
    rng = np.random.default_rng(rows)
    classes = rng.integers(3, size=rows)
    columns = {name: rng.normal(classes, 1).round(4) for name in names(5)}
    return pd.DataFrame({"Class": classes, **columns})


def banded() -> js.Network:
    """A network for `measurements`."""
    bands = js.Bands([-np.inf, 0, 1, 2, np.inf])
    return js.Network([js.Node("Class", range(3)), *(js.Node(name, bands) for name in names(5))])


def data_file(frame: pd.DataFrame, suffix: str = "csv") -> str:
    write = {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}[suffix]
    write(f"cases.{suffix}", index=False)
    return f"cases.{suffix}"


def cases_file(rows: int, suffix: str = "csv") -> str:
    return data_file(table(rows).to_frame(), suffix)


def model_file(model: Any, suffix: str) -> str:
    js.save(model, f"net.{suffix}")
    return f"net.{suffix}"


def evidence_file(count: int) -> str:
    Path("case.evid").write_text(f"{count} " + " ".join(f"{i} 1" for i in range(count)))
    return "case.evid"


def dynamic_arguments(signs: int = 3, states: int = 4) -> tuple[list[js.Node], list[js.Node]]:
    """The nodes of a hidden Markov model with `signs` observed nodes, and its node for step 0."""
    rng = np.random.default_rng([signs, states])
    moves = 0.7 * np.eye(states) + 0.3 * rng.dirichlet(np.ones(states), states)
    made = [js.Node("Hidden", range(states), [js.previous("Hidden")], moves)]
    for name in names(signs):
        made.append(js.Node(name, STATES, ["Hidden"], rng.dirichlet([2, 2, 2], states)))
    return made, [js.Node("Hidden", range(states), table=np.full(states, 1 / states))]


def dynamic(signs: int = 3, states: int = 4) -> js.DynamicNetwork:
    return js.DynamicNetwork(*dynamic_arguments(signs, states))


def sequences(count: int, steps: int, signs: int = 3) -> js.Sequences:
    """Random signs for `dynamic`, of which a quarter are blank."""
    codes = np.random.default_rng([count, steps]).integers(-1, 3, (count, steps, signs), np.int8)
    return js.Sequences(names(signs), codes, states=dict.fromkeys(names(signs), STATES))


def step_table(count: int, steps: int) -> pd.DataFrame:
    """`sequences` with a row for each step, and the columns "sequence" and "time"."""
    return sequences(count, steps).to_frame()


def diagram(count: int = 20) -> js.InfluenceDiagram:
    """A band, a decision that knows X0, and a utility on every fifth node."""
    rng = np.random.default_rng(count)
    utilities = [
        js.Utility(f"U{name}", ["Act", name], rng.normal(size=(2, 3))) for name in case(count)
    ]
    return js.InfluenceDiagram([*nodes(count), js.Decision("Act", [0, 1], ["X0"]), *utilities])


def large_policy(rows: int) -> js.InfluenceDiagram:
    """A decision whose policy has about `rows` rows."""
    net = large_table(rows)
    worth = js.Utility("Worth", ["Act", "X2"], [[1, 0, -1], [0, 0, 0]])
    return js.InfluenceDiagram([*net.nodes, js.Decision("Act", [0, 1], names(2)), worth])


def jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Traces, compiles and runs `function`, and waits for its result."""
    return lambda *arguments: jax.block_until_ready(jax.jit(function)(*arguments))


def gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same for the gradient of the sum of its result, by its first argument."""
    return jitted(jax.grad(lambda *arguments: function(*arguments).sum()))
