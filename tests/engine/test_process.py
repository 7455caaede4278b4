"""The limits of the process, forked workers, and JAX's own modes."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxshield as js
from jaxshield.engine.runtime import machine
from jaxshield.engine.runtime.solver import forget
from jaxshield.modes import default_platform
from tests import oracle
from tests.shielding.models import instructors, rare, star

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's limits")


def run(program):
    settings = {"cwd": Path(__file__).parents[2], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    subprocess.run(
        [sys.executable, "-W", "ignore", "-c", program], check=True, timeout=120, **settings
    )


@linux
def test_a_forked_worker_answers():
    run("""
import multiprocessing, numpy as np, jaxshield as js
from tests import oracle
from tests.engine.test_reuse import patchy
from tests.shielding.models import instructors

net = oracle.random_network(5, nodes=10)
cases, one = patchy(net, 5000, 0), {"N1": "s0"}

def answers(_):
    found = [js.marginals(net, cases, backend="jax"), js.marginals(net, one)]
    found.append(js.marginals(net, cases, method="loopy", backend="jax"))
    return np.concatenate([each.packed for each in found], axis=None)

def fitted(_):
    try:
        js.shield(instructors(), "anti-network")
    except js.OptionError as error:
        return str(error)

for row in oracle.random_rows(0, net, 2000):
    js.marginals(net, row)
expected = answers(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_allclose(pool.map(answers, [0])[0], expected, atol=1e-7)
    assert "spawn" in (pool.map(fitted, [0])[0] or "spawn")
""")


@linux
def test_a_query_fits_in_what_is_left_of_the_address_space():
    run("""
import resource, psutil, numpy as np, jaxshield as js

# Every pair of 24 coins is tied. All of them in one table take 134 MB, several times over.
names = [f"X{i}" for i in range(24)]
pairs = [([a, b], [[1.1, 1], [1, 1.1]]) for i, a in enumerate(names) for b in names[:i]]
net = js.MarkovNetwork(dict.fromkeys(names, [0, 1]), pairs)
assert js.plan(net).peak_bytes > 2e8
limit = psutil.Process().memory_info().vms + 150 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
np.testing.assert_allclose(js.marginals(net, backend="jax").packed, 0.5)
""")


CGROUPS = {
    "0::/pod/task": {
        "pod/cpu.max": "100000 100000",
        "pod/task/cpu.max": "max 100000",
        "pod/task/memory.max": "300000000",
        "pod/task/memory.current": "250000000",
        "pod/task/memory.stat": "anon 1\ninactive_file 50000000",
    },
    "4:memory:/docker/a1\n3:cpu,cpuacct:/docker/a1": {
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": "300000000",
        "memory/memory.usage_in_bytes": "200000000",
        "memory/memory.stat": "cache 0",
    },
}


@pytest.mark.parametrize("own", CGROUPS, ids=["version 2", "version 1"])
def test_a_containers_limits_count(own, tmp_path, monkeypatch):
    for name, text in {**CGROUPS[own], "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_read", machine._read.__wrapped__)
    assert (machine.this_machine().cores, machine.default_limit()) == (1, 5e7)
    with pytest.raises(js.TooLarge, match="free"):
        js.sample(oracle.random_network(0), 10**8)


@pytest.mark.parametrize("backend", ["tpu", "METAL"])
def test_a_device_without_float64_is_passed_over(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    net = oracle.random_network(300)
    assert default_platform() == "cpu" and "cpu" in js.plan(net, backend="jax").route
    found = js.marginals(net, backend="jax")["N3"]
    np.testing.assert_allclose(found, oracle.marginals(net)["N3"], atol=1e-12)


@contextmanager
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


MODES = {
    "disable_jit": jax.disable_jit,
    "mesh": lambda: jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))),
    "transfer_guard": lambda: jax.transfer_guard("disallow"),
    "strict": strict,
    "debug_nans": lambda: jax.debug_nans(True),
    "checking_leaks": jax.checking_leaks,
}


@pytest.mark.parametrize("mode", MODES)
def test_plain_calls_work_in_jaxs_modes(mode):
    forget()
    net = oracle.random_network(301, nodes=5, zeros=0.4)
    rows = oracle.random_rows(0, net, 30)
    expected = js.marginals(net, rows, impossible="nan", backend="numpy").packed
    with MODES[mode]():
        for _ in range(40):
            singly = [js.marginals(net, row, impossible="nan").packed for row in rows]
        assert "compiled already" in js.plan(net, rows[0]).route
        table = js.marginals(net, rows, impossible="nan", backend="jax").packed
        loopy = js.marginals(instructors(), method="loopy", backend="jax")
        fitted = js.fit(net, js.sample(net, 50), method="gradient", batch_size=25, max_iterations=2)
    np.testing.assert_allclose([singly, table], [expected] * 2, atol=1e-12)
    assert loopy["I_A", "yes"] == pytest.approx(0.3, abs=1e-6) and len(fitted.history) > 1


@pytest.mark.parametrize("mode", ["disable_jit", "mesh", "strict", "checking_leaks"])
def test_traced_calls_work_in_jaxs_modes(mode):
    net = instructors() if mode != "strict" else star(*rare(14), js.exactly_one)
    cases = js.Cases([net.names[-1]], np.array([[0], [-1]], np.int8))

    def score(logits, cases):
        found = js.marginals(js.from_logits(net, logits), cases)
        return found.log_evidence.sum(), found.packed

    with MODES[mode]():
        slopes, found = jax.jit(jax.grad(score, has_aux=True))(
            js.to_logits(net, packed=True), cases
        )
    np.testing.assert_allclose(found, js.marginals(net, cases).packed, atol=1e-5)
    assert np.isfinite(slopes).all() and np.any(slopes)


def test_shard_map_shares_a_traced_table_among_devices():
    run("""
import jax
jax.config.update("jax_num_cpu_devices", 2)
import numpy as np, jaxshield as js
from jax.sharding import PartitionSpec as P
from tests import oracle
from tests.engine.test_reuse import patchy

net = oracle.random_network(5)
cases, logits = patchy(net, 64, 0), js.to_logits(net, packed=True)

def logs(logits, cases):
    return js.log_evidence(js.from_logits(net, logits), cases)

mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
specs = {"in_specs": (P(), P("rows")), "out_specs": P("rows")}
found = [
    jax.jit(jax.value_and_grad(lambda x: each(x, cases).sum()))(logits)
    for each in (logs, *[
        jax.shard_map(logs, mesh=mesh, **specs, check_vma=check)
        for check in (False, True)
    ])
]
for value, slopes in found[1:]:
    np.testing.assert_allclose(value, found[0][0], rtol=1e-5)
    np.testing.assert_allclose(slopes, found[0][1], atol=1e-4)
""")
