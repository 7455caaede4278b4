"""EM on many sequences against hmmlearn: speed from the same start, and what it recovers.

Run it with `python -m benchmarks.sequence_fitting`.
"""

import logging
from importlib.util import find_spec
from typing import Any

import numpy as np

import jaxshield as js
from benchmarks.measuring import heading, in_new_process, peak_mb, row, timed

SIZES = [
    (2, 4, 10_000, 20),
    (4, 8, 2_000, 100),
    (8, 16, 1_000, 100),
    (8, 16, 10_000, 100),
    (32, 64, 500, 200),
]
"""States, signs, sequences and steps."""
ITERATIONS = 20

Tables = tuple[np.ndarray, np.ndarray, np.ndarray]


def model(tables: Tables) -> js.DynamicNetwork:
    start, moves, signs = tables
    states, labels = map(range, signs.shape)
    return js.DynamicNetwork(
        [
            js.Node("State", states, [js.previous("State")], moves),
            js.Node("Sign", labels, ["State"], signs),
        ],
        first=[js.Node("State", states, table=start)],
    )


def random_tables(rng: np.random.Generator, states: int, signs: int, planted: float) -> Tables:
    """Random rows, in which a state also stays and shows a sign of its own with `planted`."""

    def rows(width: int) -> np.ndarray:
        drawn = rng.dirichlet(np.full(width, 2.0), states)
        return planted * np.eye(states, width) + (1 - planted) * drawn

    return rng.dirichlet(np.full(states, 5.0)), rows(states), rows(signs)


def hmmlearn_fit(tables: Tables, codes: np.ndarray) -> tuple[float, float]:
    """The seconds for `ITERATIONS` of its EM, and the log-likelihood that it then has."""
    from hmmlearn.hmm import CategoricalHMM

    states, signs = tables[2].shape
    peer = CategoricalHMM(
        states,
        n_features=signs,
        n_iter=ITERATIONS,
        tol=-np.inf,
        init_params="",
        implementation="scaling",  # Faster than its default, which works in logarithms.
    )
    peer.startprob_, peer.transmat_, peer.emissionprob_ = (table.copy() for table in tables)
    elapsed, _ = timed(lambda: peer.fit(codes.reshape(-1, 1), [codes.shape[1]] * len(codes)))
    return elapsed, peer.monitor_.history[-1]


def compare(states: int, signs: int, count: int, steps: int) -> list[str]:
    rng = np.random.default_rng(0)
    truth, start = (random_tables(rng, states, signs, share) for share in (0.7, 0.2))
    drawn = js.sample(model(truth), count, steps=steps, seed=1)
    codes = np.asarray(drawn.codes)[..., [drawn.names.index("Sign")]]

    def fit(**options: Any) -> js.Fit:
        return js.fit(model(start), js.Sequences(["Sign"], codes), progress=False, **options)

    first, _ = timed(lambda: fit(max_iterations=ITERATIONS, tolerance=0))
    again, short = timed(lambda: fit(max_iterations=ITERATIONS, tolerance=0))
    whole = fit(tolerance=1e-3)
    found = whole.network["State"].table, whole.network["Sign"].table
    error = max(abs(ours - planted).max() for ours, planted in zip(found, truth[1:], strict=True))
    cells = [f"{states}, {signs}, {count:,}, {steps}", f"{first:.2f}", f"{again:.3f}"]
    if find_spec("hmmlearn"):
        peer, reached = hmmlearn_fit(start, codes)
        ahead = short.log_likelihood - reached
        cells += [f"{peer:.2f}", f"{peer / first:.1f}", f"{peer / again:.1f}", f"{ahead:+.1f}"]
    else:
        cells += ["-"] * 4
    return [*cells, f"{error:.3f} ({whole.iterations})"]


def many_states() -> float:
    """The peak memory of a process that fits 128 states to sequences of 1,000 steps."""
    rng = np.random.default_rng(0)
    data = js.Sequences(["Sign"], rng.integers(0, 32, (20, 1000, 1)))
    js.fit(model(random_tables(rng, 128, 32, 0)), data, max_iterations=5, progress=False)
    return peak_mb()


def main() -> None:
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    heading(
        *("States, signs, sequences, steps", "First call", "Later call", "hmmlearn"),
        *("Times faster, first", "later", "Log-likelihood above hmmlearn's"),
        "Largest error at convergence (iterations)",
        caption=f"Seconds for {ITERATIONS} iterations of EM from one start:",
    )
    for size in SIZES:
        row(*compare(*size))
    peak = in_new_process(many_states)
    print(
        f"\nEM with 128 states on 20 sequences of 1,000 steps runs in a process of {peak:.0f} MB."
    )


if __name__ == "__main__":
    main()
