"""`backend="auto"` against the better of the other two, float32 against float64, and the engine
against what the machine can do. Every call starts cold: nothing is planned or compiled yet."""

import sys
import time

import jax
import numpy as np

import jaxshield as js
from benchmarks.workloads.inputs import draw_rows, find_networks
from jaxshield.engine.runtime.solver import forget, solvers

ROWS = (1, 10, 100, 1000, 10_000, 100_000)
LONGEST = 2.0
HEAVY = ("andes", "pigs", "mildew", "diabetes", "munin")


def timed(net: js.Network, cases: js.Cases, **options: str) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    answer = js.marginals(net, cases, **options).packed
    return time.perf_counter() - start, answer


def cold(net: js.Network, cases: js.Cases, backend: str) -> float:
    def once() -> float:
        forget()
        return timed(net.replace(), cases, backend=backend)[0]

    first = once()
    return min(first, once(), once()) if first < 0.2 else first


def choice(networks: dict[str, js.Network]) -> None:
    print("Time of auto over the time of the better backend, by rows with scattered blanks:\n")
    print(
        "| Network | "
        + " | ".join(f"{rows:,}" for rows in ROWS)
        + " |\n|---"
        + "|--:" * len(ROWS)
        + "|"
    )
    for name, net in networks.items():
        codes, cells, rivals = (
            draw_rows(net, 100_000 if len(net) < 150 else 10_000, True),
            [],
            ["numpy", "jax"],
        )
        for rows in ROWS:
            if not rivals or rows > len(codes):
                cells.append("-")
                continue
            cases = js.Cases(net.names, codes[:rows])
            times = {backend: cold(net, cases, backend) for backend in rivals}
            cells.append(f"{cold(net, cases, 'auto') / min(times.values()):.2f}")
            rivals = [backend for backend in rivals if times[backend] < LONGEST]
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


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


def efficiency(networks: dict[str, js.Network]) -> None:
    bandwidth, rate = machine()
    print(f"\nThe machine: {bandwidth / 1e9:.0f} GB/s, {rate / 1e9:.0f}e9 multiply-adds a second.")
    print("Traffic counts each slot of the circuit as written once and read once.\n")
    print("| Network | Multiply-adds a row | Share of multiply rate | Share of bandwidth "
          "| float32 speed-up | float32 error |\n|---|--:|--:|--:|--:|--:|")  # fmt: skip
    for name, net in networks.items():
        forget()
        cases = js.Cases(net.names, draw_rows(net, 256 if name in HEAVY else 50_000, True))
        runs = {
            dtype: min(
                (timed(net, cases, backend="jax", dtype=dtype) for _ in range(3)),
                key=lambda run: run[0],
            )
            for dtype in ("float64", "float32")
        }
        (seconds, exact), (narrow, close) = runs.values()
        setup = solvers()[-1].usage.compiled.values()[0].setup
        shares = [
            len(cases) / seconds * x for x in (setup.terms / rate, 16 * setup.slots / bandwidth)
        ]
        cells = [name, f"{setup.terms:.1e}", *(f"{share:.0%}" for share in shares)]
        cells += [f"{seconds / narrow:.1f}x", f"{abs(close - exact).max():.0e}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    jax.devices()
    networks = find_networks(sys.argv[1:])
    light = {name: net for name, net in networks.items() if name not in ("link", "munin1")}
    choice(
        {name: net for name, net in light.items() if name not in ("diabetes", "munin", "mildew")}
    )
    efficiency(light)


if __name__ == "__main__":
    main()
