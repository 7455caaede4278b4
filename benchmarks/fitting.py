"""Fitting against pyAgrum and pgmpy: an iteration of EM, counting, and a million rows."""

import logging
import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np

import jaxshield as js
from benchmarks.inputs import public_or_generated, with_blanks
from benchmarks.measuring import best_seconds, clock, heading, in_new_process, peak_mb, row, timed

EM_ROWS, PEER_EM_ROWS, COUNTED_ROWS, MANY_ROWS = 10_000, 100, 100_000, 1_000_000


def incomplete_rows(net: js.Network, rows: int) -> js.Cases:
    return with_blanks(js.sample(net, rows), 0.2)


def bare(net: js.Network) -> js.Network:
    return net.replace(nodes=[node.replace(table=None) for node in net.nodes])


def pyagrum_em_seconds(net: js.Network) -> float:
    """For one row and one iteration, as the difference of two runs."""
    import pyagrum

    model, frame = js.to_pyagrum(net), incomplete_rows(net, PEER_EM_ROWS).to_frame()
    frame, runs = frame.astype(object).fillna("?"), []
    for iterations in 1, 3:
        learner = pyagrum.BNLearner(frame, model, ["?"])
        learner.useEM(1e-12).useSmoothingPrior(1).EMsetMaxIter(iterations)
        runs.append((timed(learner.learnParameters, model.dag())[0], learner.EMnbrIterations()))
    elapsed, done = np.diff(runs, axis=0)[0]
    return elapsed / done / PEER_EM_ROWS


def em_row(name: str, net: js.Network) -> None:
    cases = incomplete_rows(net, EM_ROWS)
    run = partial(js.fit, bare(net), cases, pseudocount=1)
    cold, result = timed(run)
    short, long = (best_seconds(partial(run, max_iterations=n, tolerance=0)) for n in (3, 18))
    ours = (long - short) / (run(max_iterations=18, tolerance=0).iterations - 3)
    for _ in range(20):  # Until the query is compiled.
        js.marginals(result.network, cases)
    query = best_seconds(partial(js.marginals, result.network, cases))
    each = 1e6 * ours / EM_ROWS
    peer = 1e6 * pyagrum_em_seconds(net) if find_spec("pyagrum") else None
    row(name, each, peer, peer and peer / each, ours / query, f"{cold:.2f} ({result.iterations})")


def counting_row(name: str, net: js.Network) -> None:
    """All start from one data frame of categories. The peers' tables are checked against ours."""
    frame, last = js.sample(net, COUNTED_ROWS).to_frame(), net.nodes[-1]
    run = partial(js.fit, bare(net), frame, pseudocount=1)
    ours, table, peers = best_seconds(run), run().network[last.name].table, {}
    loaded = None

    def check(theirs: np.ndarray) -> None:
        assert np.allclose(np.sort(theirs.ravel()), np.sort(table.ravel()), atol=1e-6)

    if find_spec("pyagrum"):
        import pyagrum

        model = js.to_pyagrum(net)
        start = clock()
        learner = pyagrum.BNLearner(frame, model).useSmoothingPrior(1)
        learned = learner.learnParameters(model.dag(), False)
        peers["pyAgrum"] = clock() - start
        check(learned.cpt(last.name).toarray())
        loaded = best_seconds(partial(learner.learnParameters, model.dag(), False))
    if find_spec("pgmpy"):
        from pgmpy.estimators import BayesianEstimator
        from pgmpy.models import DiscreteBayesianNetwork

        graph = DiscreteBayesianNetwork([(p, n.name) for n in net.nodes for p in n.parents])
        graph.add_nodes_from(net.names)
        states = {node.name: list(node.states) for node in net.nodes}

        def estimate():
            estimator = BayesianEstimator(graph, frame, state_names=states)
            return estimator.get_parameters(prior_type="K2")

        check(next(cpd.values for cpd in estimate() if cpd.variable == last.name))
        peers["pgmpy"] = best_seconds(estimate)
    times = [x and 1e3 * x for x in (ours, peers.get("pyAgrum"), peers.get("pgmpy"))]
    row(name, *times, min(peers.values()) / ours if peers else None, loaded and 1e3 * loaded)


def many_rows() -> str:
    ((name, net),) = public_or_generated("hepar2").items()
    cases = incomplete_rows(net, MANY_ROWS)
    seconds, _ = timed(js.fit, bare(net), cases, pseudocount=1, max_iterations=1, progress=False)
    return (
        f"One iteration on {MANY_ROWS:,} rows of `{name}` takes {seconds:.1f} s, in a process of "
        f"{peak_mb():.0f} MB."
    )


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    nets = public_or_generated("alarm", "hepar2")
    heading(
        *("Network", "µs a row and iteration", "pyAgrum", "Times faster"),
        *("Iteration / `marginals`", "First whole fit, s (iterations)"),
        caption=f"EM on {EM_ROWS:,} rows with 20% blanks, and pyAgrum on {PEER_EM_ROWS} of them:",
    )
    for name, net in nets.items():
        em_row(name, net)
    print(f"\n{in_new_process(many_rows)}")
    heading(
        *("Network", "jaxshield", "pyAgrum", "pgmpy", "Times faster", "pyAgrum, reading aside"),
        caption=f"Counting {COUNTED_ROWS:,} rows of a data frame, in milliseconds:",
    )
    for name, net in nets.items():
        counting_row(name, net)


if __name__ == "__main__":
    main()
