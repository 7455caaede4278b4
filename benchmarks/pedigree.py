"""Networks of 100,000 nodes and more without loops, from a cold start.

`python -m benchmarks.pedigree` runs every job on a pedigree, the first case on other shapes, and a
pedigree of a million nodes. `python -m benchmarks.pedigree chain "8 rows" 20000` runs one. Each run
is a new process. Its answer to the last case is compared with message passing written here.
"""

import sys
from functools import reduce
from typing import Any

import numpy as np

import jaxshield as js
from benchmarks.measuring import heading, in_new_process, peak_mb, row, timed

Parents = list[tuple[int, ...]]

ALLELES = np.array([[1.0, 0.0], [0.5, 0.5], [0.0, 1.0]]) * 0.98 + 0.01
GENOTYPES = np.array([[[1, 0, 0], [0, 1, 0]], [[0, 1, 0], [0, 0, 1]]])
INHERITANCE = np.einsum("fa,mb,abc->fmc", ALLELES, ALLELES, GENOTYPES)
FOUNDER = np.array([0.49, 0.42, 0.09])


def pedigree(n: int, rng: np.random.Generator, recent: int | None = None) -> Parents:
    """Anyone, or one of the `recent` last, has a child with a new founder."""
    parents: Parents = [()]
    for draw in rng.random((n - 1) // 2).tolist():
        count = len(parents)
        parents += [(), (count - 1 - int(draw * min(count, recent or count)), count)]
    return parents + [(0,)] * (n - len(parents))


SHAPES = {
    "pedigree": pedigree,
    "own tables": pedigree,
    "mixed states": pedigree,
    "deep pedigree": lambda n, rng: pedigree(n, rng, 4),
    "chain": lambda n, _: [(), *[(i,) for i in range(n - 1)]],
    "hidden chain": lambda n, _: [(), *[(i - i % 2,) for i in range(n - 1)]],
    "naive Bayes": lambda n, _: [(), *[(0,)] * (n - 1)],
}
JOBS = [
    "first case",
    "8 rows",
    "8 rows, other nodes",
    "8 calls",
    "8 calls, other nodes",
    "log_evidence",
    "most_probable",
]
RUNS = [("pedigree", job, 100_000) for job in JOBS]
RUNS += [(shape, "first case", 100_000) for shape in list(SHAPES)[1:]]
RUNS += [(shape, "first case", 1_000_000) for shape in ("pedigree", "own tables")]


def tables_of(shape: str, parents: Parents, rng: np.random.Generator) -> list[np.ndarray]:
    if "pedigree" in shape:
        shared = FOUNDER, FOUNDER @ INHERITANCE, INHERITANCE
        return [shared[len(above)] for above in parents]
    sizes = rng.integers(2, 7, len(parents)) if "mixed" in shape else [3] * len(parents)
    drawn = [0.1 + rng.random([sizes[v] for v in (*above, i)]) for i, above in enumerate(parents)]
    for table in drawn:
        table /= table.sum(axis=-1, keepdims=True)
    return drawn


def evidence_of(shape: str, job: str, n: int, rng: np.random.Generator) -> np.ndarray:
    """Codes, (cases, nodes), on a fifth of the nodes, or on every sign of a hidden chain."""
    cases = 8 if job.startswith("8") else 1
    seen = rng.random((cases if "other" in job else 1, n)) < 0.2
    seen = np.arange(n) % 2 == 1 if shape == "hidden chain" else seen & (np.arange(n) > 0)
    return np.where(seen, rng.integers(0, 2, (cases, n)), -1)


def passed_messages(
    parents: Parents, tables: list[np.ndarray], codes: np.ndarray, combine: np.ufunc
) -> tuple[float, np.ndarray]:
    """The log mass, with `combine` over states, and for sums the marginals end to end."""
    scopes = [(*above, node) for node, above in enumerate(parents)]
    holders: list[list[int]] = [[] for _ in scopes]
    for factor, scope in enumerate(scopes):
        for node in scope:
            holders[node].append(factor)
    order = [(factor, 0) for factor in holders[0]]  # Each factor, and its node nearest node 0.
    for factor, near in order:
        order += [(f, v) for v in scopes[factor] if v != near for f in holders[v] if f != factor]
    logs = [
        np.where((np.arange(table.shape[-1]) == code) | (code < 0), 0.0, -np.inf)
        for table, code in zip(tables, codes.tolist(), strict=True)
    ]

    def product(factor: int, near: int) -> tuple[np.ndarray, tuple[int, ...]]:
        scope = scopes[factor]
        below = [np.zeros(len(logs[v])) if v == near else logs[v] for v in scope]
        far = tuple([axis for axis, v in enumerate(scope) if v != near])
        return tables[factor] * np.exp(reduce(np.add.outer, below)), far

    total = 0.0
    for factor, near in reversed(order):
        joint, far = product(factor, near)
        logs[near] = logs[near] + np.log(combine.reduce(joint, far))
        total, logs[near] = total + (top := logs[near].max()), logs[near] - top
    beliefs = {0: np.exp(logs[0]) / np.exp(logs[0]).sum()}
    for factor, near in order:
        joint, far = product(factor, near)
        joint *= np.expand_dims(beliefs[near] / joint.sum(far), far)
        for axis in far:
            beliefs[scopes[factor][axis]] = np.einsum(joint, range(joint.ndim), [axis])
    total += np.log(combine.reduce(np.exp(logs[0])))
    return total, np.concatenate([beliefs[node] for node in range(len(scopes))])


def run(shape: str, job: str, n: int) -> list[str]:
    """Seconds to build and to answer, peak memory, and the error."""
    rng = np.random.default_rng(0)
    parents = SHAPES[shape](n, rng)
    tables, codes = tables_of(shape, parents, rng), evidence_of(shape, job, n, rng)
    names, labels = [f"P{i}" for i in range(n)], ["AA", "Aa", "aa", "AB", "aB", "BB"]
    if "rows" in job:
        columns = np.flatnonzero(codes.max(axis=0) >= 0)
        calls = [js.Cases([names[i] for i in columns], codes[:, columns])]
    else:
        calls = [{names[i]: labels[case[i]] for i in np.flatnonzero(case >= 0)} for case in codes]
    query: Any = getattr(js, job, js.marginals)

    nodes = (
        js.Node(name, labels[: table.shape[-1]], [names[i] for i in above], table)
        for name, above, table in zip(names, parents, tables, strict=True)
    )
    build, net = timed(js.Network, nodes)
    answer, found = timed(lambda: [query(net, evidence, progress=False) for evidence in calls][-1])
    peak = peak_mb()

    combine = np.maximum if job == "most_probable" else np.add
    log_mass, beliefs = passed_messages(parents, tables, codes[-1], combine)
    if job == "most_probable":
        entries = [t[*found.codes[[*parents[i], i]]] for i, t in enumerate(tables)]
        error = abs(np.array([found.log_probability, np.log(entries).sum()]) / log_mass - 1).max()
    elif job == "log_evidence":
        error = abs(found / log_mass - 1)
    else:
        error = abs(np.atleast_2d(found.packed)[-1] - beliefs).max()
        error = max(error, abs(np.ravel(found.log_evidence)[-1] / log_mass - 1))
    return [f"{build:.2f}", f"{answer:.2f}", f"{peak:.0f}", f"{error:.0e}"]


def main() -> None:
    heading("Network", "Job", "Nodes", "Build, s", "Answer, s", "Peak MB", "Error")
    for shape, job, n in [(*sys.argv[1:3], int(sys.argv[3]))] if sys.argv[1:] else RUNS:
        row(shape, job, f"{n:,}", *in_new_process(run, shape, job, n))


if __name__ == "__main__":
    main()
