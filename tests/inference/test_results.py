"""The memory that results take, the findings that they name, and their passage through JAX."""

import pickle
import tracemalloc

import jax
import numpy as np
import pytest

import jaxshield as js
from jaxshield.engine.runtime import machine

STATES = range(4)
NET = js.Network(
    [js.Node("Hub", STATES, table=[0.25] * 4)]
    + [js.Node(f"N{n}", STATES, ["Hub"], 0.1 + 0.6 * np.eye(4)) for n in range(12)]
)


def cases(rows):
    return js.Cases(["N0", "N1"], np.random.default_rng(0).integers(4, size=(rows, 2)))


def test_mutual_information_keeps_to_the_memory_limit():
    data = cases(4000)
    wanted = js.mutual_information(NET, "Hub", data, backend="numpy")
    tracemalloc.start()
    found = js.mutual_information(NET, "Hub", data, backend="numpy", memory_limit=4e6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    np.testing.assert_allclose(found["N5"], wanted["N5"])


def test_what_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(machine, "_read", lambda *_: machine.Machine(1, 2**20, False))
    data, wide = cases(20_000), js.Cases([f"C{n}" for n in range(200)], np.eye(200, dtype=int))
    for call in (
        *[lambda m=m: js.marginals(NET, data, method=m) for m in ("exact", "loopy", "sampling")],
        lambda: js.joint(NET, ["N2", "N3"], data),
        lambda: js.mutual_information(NET, "Hub", data),
        lambda: js.learn.spanning_tree(wide),
    ):
        with pytest.raises(js.TooLarge, match="more than is free"):
            call()


def test_printed_results_name_the_findings():
    net = NET.replace(findings={"N9": 2})
    for result in js.sample(net, 3), js.mutual_information(net, "Hub", cases(2)):
        assert "findings N9=2" in str(result)


@pytest.mark.parametrize(
    "ask",
    [
        *[
            lambda data, method=method: js.marginals(NET, data, method=method, backend="numpy")
            for method in ("exact", "cutset", "loopy", "sampling")
        ],
        lambda data: js.joint(NET, ["N2", "N3"], data),
        lambda data: js.most_probable(NET, data),
        lambda data: js.mutual_information(NET, "Hub", data),
    ],
)
def test_a_result_keeps_all_its_parts_through_jax_and_pickle(ask):
    result = ask(cases(2))
    for copy in jax.tree.map(np.copy, result), pickle.loads(pickle.dumps(result)):
        assert type(copy) is type(result) and repr(copy) == repr(result)
        assert jax.tree.structure(copy) == jax.tree.structure(result)
        assert copy.to_frame().equals(result.to_frame())
    printed = []
    traced = jax.eval_shape(lambda inside: printed.append(repr(inside)) or inside, result)
    assert type(traced) is type(result) and printed[0] and repr(traced)


def test_the_shapes_of_a_best_state_can_be_printed():
    shapes = jax.eval_shape(lambda inside: inside, js.most_probable(NET, {"N0": 1}))
    assert repr(shapes) == f"Explanation(rows: 1, nodes: {len(NET)})"


def test_whole_floats_serve_as_counts():
    assert len(js.sensitivity(NET, "Hub", 0, {"N0": 1}).swings(top=2.0)[1]) == 2
    assert js.marginals(NET, method="loopy", max_iterations=1e10, backend="numpy").converged
