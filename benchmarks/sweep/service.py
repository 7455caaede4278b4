"""Checks that a process which keeps meeting new networks and evidence stops growing."""

import gc

import jaxshield as js
from benchmarks.sweep.inputs import band, blanked
from benchmarks.sweep.measuring import in_forked_process, resident

SERVICES = [("numpy", 1500, 1), ("auto", 4, 1500), ("jax", 80, 1)]
"""The backend; and in each of two halves, the networks and the patterns of evidence for each."""

SLACK_MB = 30
"""What the process may grow in the second half."""


def serve(backend: str, networks: int, patterns: int) -> list[float]:
    """The process's memory after each half of its work. The first half fills the caches."""
    marks = []
    for half in range(2):
        for seed in range(half * networks, (half + 1) * networks):
            net = band(16, seed=seed, zeros=True)
            cases = blanked(js.sample(net, patterns, seed=seed, backend="numpy"), 0.6, seed)
            for row in cases.codes:
                cells = zip(cases.names, row, strict=True)
                case = {name: net[name].states[code] for name, code in cells if code >= 0}
                js.marginals(net, case, backend=backend)
        gc.collect()
        marks.append(resident())
    return marks


def print_services() -> list[str]:
    """Prints the table, and returns the failures."""
    print("\n| Service, backend | Networks | Queries | MB halfway | MB at the end |")
    print("|---|--:|--:|--:|--:|")
    failures = []
    for backend, networks, patterns in SERVICES:
        half, end = in_forked_process(serve, backend, networks, patterns)
        counts = f"{2 * networks:,} | {2 * networks * patterns:,}"
        print(f"| {backend} | {counts} | {half:.0f} | {end:.0f} |", flush=True)
        if end - half > SLACK_MB:
            failures.append(f"A service on the backend {backend} grew by {end - half:.0f} MB.")
    return failures
