"""The speed of loopy propagation against pyAgrum and PGMax. With --errors, its errors."""

import argparse
import logging
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import jaxshield as js
from benchmarks.inputs import data_folder, public_or_generated, with_blanks
from benchmarks.measuring import best_seconds, heading, row, timed
from benchmarks.uai import fits_its_file, published_marginals

NETWORKS = ["alarm", "insurance", "hailfinder", "hepar2", "andes", "pigs"]
ITERATIONS = 20
ROWS = 512


def evidence(net: js.Network, rows: int) -> js.Cases:
    """Sampled rows that each show a fifth of the nodes, chosen at random."""
    return with_blanks(js.sample(net, rows), 0.8)


def own_seconds(net: js.Network, cases: js.Cases) -> float:
    """Each of these gives the seconds for one row and one iteration."""
    options = {"method": "loopy", "max_iterations": ITERATIONS, "tolerance": 0, "backend": "jax"}
    done = js.marginals(net, cases, **options).iterations.sum()
    return best_seconds(lambda: js.marginals(net, cases, **options)) / done


def pyagrum_seconds(net: js.Network, cases: js.Cases) -> float:
    import pyagrum

    model = js.to_pyagrum(net)
    spent, done = 0.0, 0
    for case in cases.codes.tolist():
        engine = pyagrum.LoopyBeliefPropagation(model)
        engine.setMaxIter(ITERATIONS)
        engine.setEpsilon(1e-300)
        engine.setMinEpsilonRate(0)
        engine.setEvidence(
            {n: code for n, code in zip(cases.names, case, strict=True) if code >= 0}
        )
        spent, done = spent + timed(engine.makeInference)[0], done + engine.nbrIterations()
        if spent > 1:
            break
    return spent / done


def pgmax_seconds(net: js.Network, cases: js.Cases) -> float:
    """In float32, its default, with the rows under `vmap`."""
    import jax.extend.backend
    from pgmax import factor, fgraph, infer, vgroup

    # PGMax 0.6.1 asks for the backend through a module that JAX has since moved.
    jax.lib.xla_bridge = jax.extend.backend
    sizes = np.array(net.variables.sizes)
    variables = vgroup.NDVarArray(num_states=sizes, shape=sizes.shape)
    graph = fgraph.FactorGraph(variable_groups=variables)
    for node, (parents, table) in enumerate(zip(net.structure.parents, net.tables, strict=True)):
        scope = [variables[number] for number in (*parents, node)]
        entries = {"factor_configs": np.argwhere(table), "log_potentials": np.log(table[table > 0])}
        graph.add_factors(factor.EnumFactor(variables=scope, **entries))
    engine = infer.build_inferer(graph.bp_state, backend="bp")

    def run(logs: jax.Array) -> jax.Array:
        start = engine.init(evidence_updates={variables: logs})
        end = engine.run(start, num_iters=ITERATIONS, damping=0.3, temperature=1.0)
        return infer.get_marginals(engine.get_beliefs(end))[variables]

    codes, batch = cases.codes[:128, :, None], jax.jit(jax.vmap(run))
    logs = np.where((codes < 0) | (codes == np.arange(sizes.max())), 0, -1e4).astype(np.float32)
    batch(logs).block_until_ready()
    return best_seconds(lambda: np.asarray(batch(logs))) / len(codes) / ITERATIONS


def speed() -> None:
    peers = {"pyAgrum": pyagrum_seconds, "PGMax": pgmax_seconds}
    peers = {name: peer for name, peer in peers.items() if find_spec(name.lower())}
    caption = "Microseconds for one row and one iteration, and a peer's as a multiple:"
    heading("Network", "jaxshield", *peers, caption=caption)
    for name, net in public_or_generated(*NETWORKS).items():
        own = own_seconds(net, cases := evidence(net, ROWS))
        times = [peer(net, cases) for peer in peers.values()]
        row(name, 1e6 * own, *[f"{1e6 * x:,.0f} ({x / own:.0f}x)" for x in times])


def report(name: str, found: js.LoopyMarginals, exact: np.ndarray, free: np.ndarray) -> None:
    """A row of errors. That of a node is its largest over its states; `free` are the unobserved."""
    starts = [span.start for span in found.selection.spans.values()]
    errors = np.maximum.reduceat(abs(found.packed - exact), starts, axis=-1)[free]
    converged = f"{np.sum(found.converged)} of {np.size(found.converged)}"
    cells = f"{np.median(found.iterations):.0f}", f"{errors.mean():.4f}", f"{errors.max():.3f}"
    row(name, len(found), converged, *cells)


def errors(networks: Path, instances: Path) -> None:
    heading("Model", "Nodes", "Converged", "Iterations", "Mean error", "Largest")
    for path in sorted(networks.glob("*.bif.gz")):
        net = js.load(path)
        cases = evidence(net, 8)
        found, exact = js.marginals(net, cases, method="loopy"), js.marginals(net, cases)
        report(path.name.split(".")[0], found, exact.packed, cases.codes < 0)
    for path in sorted(instances.glob("*.uai")):
        net, seen = js.load(path), js.load_evidence(f"{path}.evid")
        if fits_its_file(path, net):
            free = np.array([name not in seen for name in net.names])
            found = js.marginals(net, seen, method="loopy")
            report(path.stem, found, published_marginals(path), free)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--errors", action="store_true", help="needs JAXSHIELD_DATA")
    logging.getLogger("jaxshield").setLevel(logging.ERROR)
    networks, instances = data_folder("networks"), data_folder("uai")
    if not parser.parse_args().errors:
        speed()
    elif networks and instances:
        errors(networks, instances)
    else:
        parser.error("--errors needs the public models. Set JAXSHIELD_DATA to their folder.")


if __name__ == "__main__":
    main()
