"""Compiled code is reused, caches stay bounded, and threads and devices agree."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import opt_einsum
import pytest

import jaxshield as js
from jaxshield.engine.plan.ordering import MinFill
from jaxshield.engine.runtime import solver
from jaxshield.engine.runtime.compiled import Executable
from tests import oracle


@pytest.fixture
def traces():
    """The functions that JAX has traced or compiled since the list was last cleared."""
    seen = []

    def listen(event, *_, **details):
        if event.startswith("/jax/core/compile/"):
            seen.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def with_other_values(net, seed):
    rng = np.random.default_rng(seed)

    def vary(table):
        table = table * rng.uniform(0.5, 2, table.shape)
        return table / table.sum(axis=-1, keepdims=True)

    return jax.tree.map(vary, net)


def patchy(net, rows, seed):
    codes = np.array(js.sample(net, rows, seed=seed).codes)
    codes[np.random.default_rng(seed).random(codes.shape) < 0.6] = -1
    return js.Cases(net.names, codes)


@pytest.mark.parametrize("constrained", [False, True])
def test_other_evidence_and_values_do_not_compile_again(traces, constrained):
    net = oracle.random_network(101, nodes=8, zeros=0.2)
    if constrained:
        net = net.replace(
            constraints=[
                js.Constraint(
                    ["N6", "N7"],
                    np.ones((3, 3))[: len(net["N6"].states), : len(net["N7"].states)].cumsum(0),
                )
            ]
        )
    tables = [patchy(net, rows, seed) for seed, rows in enumerate([70, 70, 150])]
    js.marginals(net, tables[0], backend="jax")
    js.marginals(net, {"N3": "s0"}, backend="jax", impossible="nan")
    assert traces
    traces.clear()
    other = with_other_values(net, 0)
    for model, cases in (net, tables[1]), (other, tables[2]):
        found = js.marginals(model, cases, backend="jax")
        np.testing.assert_allclose(
            found.packed, js.marginals(model, cases, backend="numpy").packed, atol=1e-12
        )
    found = js.marginals(other, {"N3": "s1"}, backend="jax")["N5"]
    np.testing.assert_allclose(found, oracle.marginals(other, {"N3": "s1"})["N5"], atol=1e-12)
    assert not traces


def test_repeated_cases_switch_to_one_compiled_program(traces):
    net = oracle.random_network(102, nodes=12, states=2)
    cases = oracle.random_rows(0, net, 600)
    js.marginals(net, cases[0])
    assert not traces
    for case in cases[:500]:
        js.marginals(net, case)
    assert traces
    traces.clear()
    for case in cases[500:]:
        found = js.marginals(net, case)
        np.testing.assert_allclose(found["N4"], oracle.marginals(net, case)["N4"], atol=1e-12)
    assert not traces


def test_a_callers_settings_are_left_alone():
    net = oracle.random_network(103)
    expected = oracle.marginals(net, {"N1": "s0"})["N4"]

    @jax.jit
    def scaled(x):
        return x * js.marginals(net, {"N1": "s0"}, backend="jax")["N4"]

    np.testing.assert_allclose(scaled(2.0), 2 * expected, rtol=1e-6)
    assert js.marginals(net, backend="jax")["N4"].dtype == np.float64
    assert not jax.config.jax_enable_x64


def test_caches_are_bounded():
    for seed in range(80):
        js.marginals(oracle.random_network(1000 + seed, nodes=5))
    assert len(solver.solvers()) == 64
    net = oracle.random_network(104, nodes=12)
    for case in oracle.random_rows(1, net, 100):
        js.marginals(net, case, backend="numpy")
    assert len(solver.solvers()[-1].planner.plans) == 8


def test_threads_share_a_network():
    net = oracle.random_network(105, nodes=9)
    tables = [patchy(net, 1 + 40 * (seed % 3), seed) for seed in range(24)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda cases: js.marginals(net, cases, backend="jax").packed, tables))
    for cases, packed in zip(tables, found, strict=True):
        np.testing.assert_allclose(
            packed, js.marginals(net, cases, backend="numpy").packed, atol=1e-12
        )


def test_repeated_rows_are_computed_once(monkeypatch):
    net = oracle.random_network(106, nodes=60, parents=1)
    distinct = patchy(net, 5, 0)
    picks = np.random.default_rng(0).integers(5, size=300)
    run, lengths = Executable.run, []

    def counted(self, graph, number, rows):
        lengths.append(rows.length)
        return run(self, graph, number, rows)

    monkeypatch.setattr(Executable, "run", counted)
    found = js.marginals(net, distinct[picks], backend="jax").packed
    assert sum(lengths) == 5
    np.testing.assert_allclose(found, js.marginals(net, distinct).packed[picks], atol=1e-12)


@pytest.mark.parametrize(
    "optimize",
    ["greedy", "dp", "auto", "branch-1", opt_einsum.RandomGreedy(max_repeats=3), MinFill()],
)
def test_any_opt_einsum_optimiser_plans(optimize):
    for seed in 107, 108:
        net, case = oracle.random_network(seed, nodes=6), {"N0": "s1", "N3": "s0"}
        found = js.marginals(net, case, optimize=optimize)
        np.testing.assert_allclose(found["N5"], oracle.marginals(net, case)["N5"], atol=1e-12)


@pytest.mark.parametrize(
    "option",
    [
        {"backend": "gpu"},
        {"dtype": int},
        {"memory_limit": "2GB"},
        {"optimize": "best"},
        {"speed": 1},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(js.OptionError, match=next(iter(option))):
        js.marginals(oracle.random_network(0), **option)


SHARED = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 3)
if distributed := len(sys.argv) > 1:
    jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", 2, int(sys.argv[2]),
                               coordinator_bind_address=f"127.0.0.1:{sys.argv[1]}")
import numpy as np, jaxshield as js
from jaxshield.engine.runtime import costs, solver
from tests import oracle
from tests.engine.test_reuse import patchy

costs.START_A_THREAD = 1e-9  # So small a job would not otherwise use every device.
net = oracle.random_network(5, nodes=10)
cases = patchy(net, 30_001, 0)
found = js.marginals(net, cases, backend="jax", distributed=distributed)
executable = solver.solvers()[-1].usage.compiled.values()[0]
assert len(executable._functions) > 1
expected = js.marginals(net, cases, backend="numpy").packed
np.testing.assert_allclose(found.packed, expected, atol=1e-12)
fits = [js.fit(net, cases[:501], method="em", max_iterations=3, **options)
        for options in ({"distributed": distributed, "backend": "jax"}, {"backend": "numpy"})]
np.testing.assert_allclose(*(fit.log_likelihood for fit in fits), rtol=1e-10)
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_rows_are_shared_among_devices_and_processes(processes):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    settings = {"cwd": Path(__file__).parents[2], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    started = [
        subprocess.Popen(
            [sys.executable, "-c", SHARED, *([port, str(n)] * (processes - 1))], **settings
        )
        for n in range(processes)
    ]
    try:
        assert [process.wait(timeout=240) for process in started] == [0] * processes
    finally:
        for process in started:
            process.kill()
