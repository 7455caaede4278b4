"""`backend="auto"` against the better of the other two, float32 against float64, and the engine
against what the machine can do. Every call starts cold: nothing is planned or compiled yet."""

import sys
import time
from operator import itemgetter
from unittest import mock

import jax
import numpy as np

import jaxshield as js
from benchmarks.inputs import draw_rows, find_networks
from benchmarks.measuring import heading, row, timed
from jaxshield.engine.runtime import solver
from jaxshield.engine.runtime.solver import forget, solvers

ROWS = (1, 10, 100, 1000, 10_000, 100_000)
LONGEST = 2.0
HEAVY = ("andes", "pigs", "mildew", "diabetes", "munin", "link", "munin1")


def query(net: js.Network, cases: js.Cases, **options: str) -> tuple[float, np.ndarray]:
    return timed(lambda: js.marginals(net, cases, **options).packed)


def cold(net: js.Network, cases: js.Cases, backend: str) -> float:
    def once() -> float:
        forget()
        return query(net.replace(), cases, backend=backend)[0]

    first = once()
    return min(first, once(), once()) if first < 0.2 else first


def choice(networks: dict[str, js.Network]) -> None:
    caption = 'From a cold start, the time of `backend="auto"` over that of the better backend:'
    heading("Network, and rows", *[f"{rows:,}" for rows in ROWS], caption=caption)
    for name, net in networks.items():
        codes = draw_rows(net, 100_000 if len(net) < 150 else 10_000, True)
        cells, rivals = [], ["numpy", "jax"]
        for rows in ROWS:
            if not rivals or rows > len(codes):
                cells.append("-")
                continue
            cases = js.Cases(net.names, codes[:rows])
            times = {backend: cold(net, cases, backend) for backend in rivals}
            cells.append(f"{cold(net, cases, 'auto') / min(times.values()):.2f}")
            rivals = [backend for backend in rivals if times[backend] < LONGEST]
        row(name, *cells)


def machine() -> tuple[float, float]:
    """Bytes a second that two threads copy in main memory, and multiply-adds a second of BLAS."""
    from concurrent.futures import ThreadPoolExecutor

    arrays, square = np.ones((2, 2, 2**25)), np.ones((2000, 2000))
    copies, products = [], []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(4):
            start = time.perf_counter()
            list(pool.map(lambda pair: np.copyto(*pair), arrays))
            middle = time.perf_counter()
            square @ square
            copies.append(arrays.nbytes / (middle - start))
            products.append(len(square) ** 3 / (time.perf_counter() - middle))
    return max(copies), max(products)


def serial_share(net: js.Network, cases: js.Cases) -> float:
    """The share of a call's processor time that is spent before and after its threads."""
    run_in_parts, inside = solver.run_in_parts, []

    def timed_parts(*arguments):
        start = time.process_time()
        result = run_in_parts(*arguments)
        inside.append(time.process_time() - start)
        return result

    with mock.patch.object(solver, "run_in_parts", timed_parts):
        start = time.process_time()
        js.marginals(net, cases)
        return 1 - sum(inside) / (time.process_time() - start)


def efficiency(networks: dict[str, js.Network]) -> None:
    bandwidth, rate = machine()
    heading(
        *("Network", "Circuit's terms", "Core's terms", "Share of multiply rate"),
        *("Share of bandwidth", "Serial share", "float32 speed-up", "float32 error"),
        caption=f"Workload B against a machine that copies {bandwidth / 1e9:.0f} GB/s, and does "
        f"{rate / 1e9:.0f}e9 multiply-adds a second in BLAS:",
    )
    for name, net in networks.items():
        forget()
        cases = js.Cases(net.names, draw_rows(net, 1280 if name in HEAVY else 50_000, True))
        runs = {}
        for dtype in "float32", "float64":
            runs[dtype] = min((query(net, cases, dtype=dtype) for _ in range(6)), key=itemgetter(0))
        (narrow, close), (seconds, exact) = runs.values()
        serial = min(serial_share(net, cases) for _ in range(3))
        setup = solvers()[-1].usage.compiled.values()[-1].setup
        terms, speed = setup.terms + setup.core_work[1], len(cases) / seconds
        cells = [name, f"{setup.terms:.1e}", f"{setup.core_work[1]:.1e}" if setup.core else "-"]
        cells += [f"{speed * terms / rate:.0%}"]
        cells += ["-" if setup.core else f"{speed * 16 * setup.slots / bandwidth:.0%}"]
        cells += [f"{serial:.1%}", f"{seconds / narrow:.1f}x", f"{abs(close - exact).max():.0e}"]
        row(*cells)


def main() -> None:
    jax.devices()
    networks = find_networks(sys.argv[1:])
    slow = set(HEAVY) - {"andes", "pigs"}
    choice({name: net for name, net in networks.items() if name not in slow})
    efficiency(networks)


if __name__ == "__main__":
    main()
