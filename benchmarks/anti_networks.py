"""Fitted shields: a batch of small anti-networks, plan cost against width, and the wide fits.

`python -m benchmarks.anti_networks` prints all tables. Name `ring`, `groups`, `small`, `counts` or
`cost` for one.
The fits run on JAX's default device, which is a GPU if there is one. `ring 4096` sets the batch.

The ring has three binary effect nodes with two parents each. Its peer is SciPy's SLSQP on the
programme of the thesis (section 7.2), which is timed on the first few of the same problems.
"""

import functools
import math
import os
import sys
import tempfile
from typing import Any

# SLSQP's matrices are tiny, and threads that wait for each other can slow it many times over.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np

import jaxshield as js
from benchmarks.measuring import heading, row, timed
from benchmarks.wide_groups import GROUPS, SMALL_GROUPS, binary

TOLERANCE = 1e-9
PEER_PROBLEMS = 24
STACKED = 65_536
WIDTHS = (4, 8, 12, 16, 20, 100, 1000)
METHODS = ("anti-factor", "clique", "chain", "anti-nodes", "hidden-state", "anti-network")


def ring(on: np.ndarray) -> js.Network:
    nodes = [binary(f"S{i}", [], np.array(0.5)) for i in range(3)]
    nodes += [binary(f"E{i}", [f"S{i}", f"S{(i + 1) % 3}"], on[i]) for i in range(3)]
    return js.Network(nodes, [js.at_least_one(["E0", "E1", "E2"], "yes")])


def stacked(problems: int) -> tuple[float, float, float]:
    """Stacked ring problems: the seconds of a first and a repeated call, and the share solved.

    The calls run from NumPy tables to NumPy errors, on different problems. Clones are not widened,
    so a problem that the search cannot solve raises.
    """
    seconds, share = [], 0.0
    for on in np.random.default_rng(1).uniform(0.05, 0.95, (2, problems, 3, 2, 2)):
        tables = {f"E{i}": np.stack([on[:, i], 1 - on[:, i]], axis=-1) for i in range(3)}
        options = {"tables": tables, "starts": "random", "widen": False}
        taken, batch = timed(js.shield_many, ring(on[0]), "anti-network", **options)
        seconds.append(taken)
        share = float(np.mean(batch.errors <= TOLERANCE))
    return seconds[0], seconds[1], share


def slsqp(on: np.ndarray, rng: np.random.Generator, derivatives: bool) -> float:
    """The error that SLSQP reaches from one start.

    It minimises the sum of g(s) - target(s) subject to each being at least 0, over probabilities,
    from a start that meets the constraints. The thesis gives its solver no derivatives.
    """
    from scipy.optimize import minimize

    f = 1 - np.einsum("ab,bc,ca->abc", *(1 - on)).ravel()
    target = (1 / f) / (1 / f).sum()
    a, b, c = np.indices((2, 2, 2)).reshape(3, -1)
    rows = np.array([2 * a + b, 4 + 2 * b + c, 8 + 2 * c + a])
    is_on = np.array([a, b, c])[:, None] == 0

    def chances(x: np.ndarray) -> np.ndarray:
        """(clones, shield states, joint states of the clones)."""
        return np.where(is_on, x[rows, None], 1 - x[rows, None])

    def gaps(x: np.ndarray) -> np.ndarray:
        return chances(x).prod(axis=0) @ x[12:] - target

    def slopes(x: np.ndarray) -> np.ndarray:
        each, jacobian = chances(x), np.zeros((8, 20))
        jacobian[np.arange(8), rows] = each[[1, 2, 0]] * each[[2, 0, 1]] * (2 * is_on - 1) @ x[12:]
        jacobian[:, 12:] = each.prod(axis=0)
        return jacobian

    found = minimize(
        lambda x: gaps(x).sum(),
        np.r_[rng.random(12), rng.uniform(target.max(), 1, 8)],
        method="SLSQP",
        jac=(lambda x: slopes(x).sum(axis=0)) if derivatives else None,
        bounds=[(0, 1)] * 20,
        constraints={"type": "ineq", "fun": gaps, "jac": slopes if derivatives else None},
        options={"ftol": 1e-13, "maxiter": 300},
    )
    product = f * (gaps(found.x) + target)
    return product.max() / product.min() - 1 if product.min() > 0 else math.inf


def ring_table(count: int = 256) -> None:
    rng = np.random.default_rng(0)
    batches = rng.uniform(0.05, 0.95, (11, count, 3, 2, 2))

    def whole(tables: np.ndarray) -> tuple[float, list[Any]]:
        nets = [ring(on) for on in tables]
        return timed(js.shield_many, nets, "anti-network", starts="random", widen=False)

    def exported(tables: np.ndarray) -> tuple[float, list[Any]]:
        seconds, results = whole(tables)
        return seconds + timed(lambda: [result.network for result in results])[0], results

    def summary(*runs: tuple[float, list[Any]]) -> tuple[float, int, int]:
        seconds, results = sorted(runs, key=lambda run: run[0])[len(runs) // 2]
        return seconds, sum(result.error <= TOLERANCE for result in results), count

    rows = {
        "`shield_many`, first call": summary(whole(batches[0])),
        "`shield_many`, compiled": summary(*map(whole, batches[1:6])),
        "the same, and every `.network` built": summary(*map(exported, batches[6:11])),
    }
    _, seconds, share = stacked(STACKED)
    rows["`shield_many(net, tables=...)`, compiled"] = seconds, round(share * STACKED), STACKED
    slsqp(batches[0, 0], rng, derivatives=True)  # Loads SciPy's solver.
    peers = []
    for name, derivatives in {"SLSQP": False, "SLSQP, given derivatives": True}.items():
        runs = [timed(slsqp, on, rng, derivatives) for on in batches[0, :PEER_PROBLEMS]]
        seconds, solved = sum(run[0] for run in runs), sum(run[1] <= TOLERANCE for run in runs)
        rows[name] = seconds, solved, len(runs)
        peers.append(seconds / max(solved, 1))
    caption = f"{count} rings of three effect nodes, from random starts to {TOLERANCE:g}:"
    peer_columns = "Times SLSQP", "Times SLSQP with derivatives"
    heading("Solver", "Solved", "ms a solved problem", *peer_columns, caption=caption)
    for name, (seconds, solved, tried) in rows.items():
        each = seconds / max(solved, 1)
        row(name, f"{solved:,} of {tried:,}", 1000 * each, *[peer / each for peer in peers])


@functools.cache
def star(n: int, low: int, high: int, mean: float = 1.0) -> js.Network:
    """`n` effect nodes, each with its own parent and table, of which about `mean` are on."""
    rng, nodes = np.random.default_rng(n), []
    for i in range(n):
        nodes.append(binary(f"S{i}", [], np.array(rng.uniform(0.2, 0.8))))
        nodes.append(binary(f"E{i}", [f"S{i}"], rng.uniform([1, 0.1], [2, 0.6]) * mean / n))
    return js.Network(nodes, [js.count_between([f"E{i}" for i in range(n)], "yes", low, high)])


@functools.cache
def shielded(net: js.Network, method: str) -> tuple[float, Any]:
    return timed(js.shield, net, method, tolerance=math.inf)


def cost_table() -> None:
    def cell(n: int, method: str) -> str:
        if n > 16 and method in ("clique", "chain"):
            return "not run"
        try:
            result = shielded(star(n, 1, n), method)[1]
        except js.TooLarge:
            return "too large"
        error = f" ({result.error:.0e})" if result.error > TOLERANCE else ""
        return f"{js.plan(result.network).cost:.2g}{error}"

    caption = "Multiply-adds for all marginals under at-least-one, with the error if there is one:"
    heading("Effect nodes", *METHODS, caption=caption)
    for n in WIDTHS:
        row(f"{n:,}", *[cell(n, method) for method in METHODS])


def causes(net: js.Network) -> list[str]:
    return [name for name in net.names if name.startswith("S")]


def side_effect(net: js.Network, other: js.Network) -> tuple[float, float]:
    """How far `other` moves the causes from their prior: the largest shift, and total variation.

    The engine gives exact probabilities of sampled states, apart from the fit's own samples.
    """
    names, free = causes(net), net.replace(constraints=[])
    priors, found = (js.marginals(x, nodes=names) for x in (free, other))
    shift = max(np.abs(found[name] - priors[name]).max() for name in names)
    drawn = js.sample(free, 300, seed=1)
    cases = js.Cases(names, drawn.codes[:, [drawn.names.index(name) for name in names]])
    ratios = np.exp(js.log_evidence(other, cases) - js.log_evidence(free, cases))
    return shift, np.abs(ratios - 1).mean() / 2


def groups_table() -> None:
    heading(
        *("Group", "Seconds", "Error", "Cut in the largest shift", "Cut in total variation"),
        *("Seconds for all marginals", "MB as JSON"),
        caption="`shield(net, tolerance=0.1)` on wide groups, compiling included:",
    )
    for name, make in GROUPS.items():
        seconds, result = timed(js.shield, net := make(), tolerance=0.1)
        query = timed(js.marginals, result.network)[0]
        with tempfile.TemporaryDirectory() as folder:
            js.save(result.network, path := os.path.join(folder, "shielded.json"))
            size, loaded = os.path.getsize(path) / 1e6, js.load(path)
        cuts = np.divide(side_effect(net, js.condition(net)), side_effect(net, loaded))
        cells = f"{seconds:.1f}", f"{result.error:.1e}", *[f"{cut:,.0f}" for cut in cuts]
        row(name, *cells, f"{query:.1f}", f"{size:.1f}")


def small_table() -> None:
    caption = "Small versions of those groups, whose true error comes from enumeration:"
    heading("Group", "Reported error", "True error", caption=caption)
    for name, make in SMALL_GROUPS.items():
        result = js.shield(net := make(), "anti-network", tolerance=0.1)
        ratios = np.divide(*[js.joint(x, causes(net)).values for x in (result.network, net)])
        row(name, f"{result.error:.2e}", f"{ratios.max() / ratios.min() - 1:.2e}")


def counts_table() -> None:
    heading(
        *("Count", "Method", "Seconds", "Error", "Largest shift of a parent", "Total variation"),
        caption="Single counts, compiling included, with the figures of `condition` in brackets:",
    )
    for name, net, method in [
        ("at least 1 of 100", star(100, 1, 100), "anti-network"),
        ("at least 1 of 1,000", star(1000, 1, 1000), "anti-network"),
        ("3 to 6 of 200", star(200, 3, 6, 3.0), "anti-network"),
        ("3 to 6 of 200", star(200, 3, 6, 3.0), "hidden-state"),
    ]:
        seconds, result = shielded(net, method)
        effects = [side_effect(net, x) for x in (result.network, js.condition(net))]
        cells = [f"{a:.1e} ({b:.1e})" for a, b in zip(*effects, strict=True)]
        row(name, method, f"{seconds:.1f}", f"{result.error:.1e}", *cells)


def main() -> None:
    tables = {"ring": ring_table, "groups": groups_table, "small": small_table}
    tables |= {"counts": counts_table, "cost": cost_table}
    for name in sys.argv[1:2] or tables:
        tables[name](*map(int, sys.argv[2:]))


if __name__ == "__main__":
    main()
