"""A GPU, all cores and two cores beside each other, and beside KLay if that is installed.

Each device and network gets a new process. Calls have default options and run from NumPy to NumPy,
except those beside KLay, where both libraries have their data on the device.
"""

import argparse
import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np

from benchmarks.measuring import heading, in_new_process, row, timed

NETWORKS = ("alarm", "hepar2", "pathfinder", "pigs", "andes", "munin", "link", "munin1")
BESIDE_KLAY = {"alarm": 65536, "hepar2": 32768, "pathfinder": 4096, "pigs": 512}
RESULT_ENTRIES = 5e7
SECONDS = 1.0
COLUMNS = {
    "first": "First call, s",
    "A": "A",
    "B": "B",
    "most_probable": "most_probable",
    "sample": "sample",
    "EM": "EM iteration",
    "difference": "Difference from NumPy",
}


def rate(run: Callable[[int], Any], most: int) -> float:
    """The best microseconds a row, on a table that grows until it takes a second or has `most`."""
    rows, rates, calls = min(256, most), [], 0
    while calls < 4:
        seconds = timed(lambda: run(rows))[0]  # noqa: B023
        rates.append(1e6 * seconds / rows)
        calls += 1 + (seconds > 10 * SECONDS)
        if seconds < SECONDS / 2 and rows < most:
            rows, calls = min(int(rows * SECONDS / seconds), most), 0
    return min(rates)


def queries(name: str) -> dict[str, Any]:
    import jaxshield as js
    from benchmarks.inputs import draw_rows, find_networks

    (net,) = find_networks([name]).values()
    most = int(RESULT_ENTRIES / sum(net.variables.sizes))
    same, cases = (js.Cases(net.names, draw_rows(net, most, x)) for x in (False, True))
    first, answer = timed(lambda: js.marginals(net, cases[:4096]).packed)
    found = {
        "first": first,
        "B": rate(lambda rows: js.marginals(net, cases[:rows]), most),
        "A": rate(lambda rows: js.marginals(net, same[:rows]), most),
        "sample": rate(lambda rows: js.sample(net, rows), 4 * most),
    }
    answers = answer[:8], js.marginals(net, cases[:4096]).packed[:8]
    exact = js.marginals(net, cases[:8], backend="numpy").packed
    found["difference"] = float(abs(np.array(answers) - exact).max())
    if name in BESIDE_KLAY:
        found["most_probable"] = rate(lambda rows: js.most_probable(net, cases[:rows]), most)
        fit = {"max_iterations": 10, "tolerance": 0}
        found["EM"] = rate(lambda rows: js.fit(net, cases[:rows], **fit), most // 8) / 10
    return found


def beside_klay(name: str, scale: float) -> dict[str, Any]:
    import jax

    import jaxshield as js
    from benchmarks import klay_peer
    from benchmarks.inputs import draw_rows, find_networks

    jax.config.update("jax_enable_x64", True)
    (net,) = find_networks([name]).values()
    codes = draw_rows(net, int(BESIDE_KLAY[name] * scale), True)
    query = jax.jit(lambda codes: js.marginals(net, js.Cases(net.names, codes)).packed)
    placed = jax.device_put(codes)
    runs = {"ours": lambda: np.asarray(query(placed)[:2]), "KLay": klay_peer.marginals(net, codes)}
    np.testing.assert_allclose(*(run() for run in runs.values()), atol=1e-9)
    return {
        key: min(timed(run)[0] for _ in range(3)) * 1e6 / len(codes) for key, run in runs.items()
    }


def work(job: str, name: str, device: str) -> Any:
    if device == "two cores":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    if job == "platform":
        import jax

        return jax.devices()[0].device_kind
    if job == "rings":
        from benchmarks.anti_networks import stacked

        return stacked(65_536)
    return (
        queries(name) if job == "queries" else beside_klay(name, 1 if device == "GPU" else 1 / 32)
    )


def apart(job: str, name: str, device: str) -> Any:
    """`work` in a new process. JAX takes GPU memory as it needs it, to leave room for PyTorch."""
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if job == "klay" else {}
    if device != "GPU":
        settings |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return in_new_process(work, job, name, device, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.devices", description=__doc__)
    parser.add_argument("networks", nargs="*", help="names in $JAXSHIELD_DATA/networks, or files")
    settings = parser.parse_args()
    kind, cores = apart("platform", "", "GPU"), len(os.sched_getaffinity(0))
    devices = ["GPU"] * (kind != "cpu") + [f"{cores} cores"] * (cores > 2) + ["two cores"]
    names = settings.networks or NETWORKS
    heading("Network", "Device", *COLUMNS.values(), caption=f"Microseconds a row, on {kind}:")
    for name in names:
        for device in devices:
            found = apart("queries", name, device)
            row(name, device, *[found.get(column, "-") for column in COLUMNS])
    if find_spec("klay") and find_spec("torch"):
        caption = f"Workload B under jit, on {devices[0]}:"
        heading("Network", "jaxshield", "KLay", "Ratio", caption=caption)
        for name in filter(BESIDE_KLAY.__contains__, names):
            ours, theirs = apart("klay", name, devices[0]).values()
            row(name, ours, theirs, theirs / ours)
    columns = "Device", "First call, s", "Repeated, s", "Solved", "Times two cores"
    heading(*columns, caption="65,536 anti-networks:")
    rings = {device: apart("rings", "", device) for device in devices}
    for device, (first, repeated, solved) in rings.items():
        row(device, first, repeated, f"{solved:.0%}", rings["two cores"][1] / repeated)


if __name__ == "__main__":
    main()
