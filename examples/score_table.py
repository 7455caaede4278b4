"""Score a table of cases with blanks: every marginal of every row, exactly and shielded.

    python examples/score_table.py [NETWORK] [--rows N] [--at-least-one NODE=STATE ...]

Without a file it takes hepar2 from $JAXSHIELD_DATA/networks, or else a small made-up clinic. The
table is sampled from the network, and then cells are blanked at random. For a table of your own,
pass its data frame or the path of its CSV file to `js.marginals` in the same way.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np

import jaxshield as js

LIVER = ["THepatitis", "ChHepatitis", "PBC", "Steatosis", "Cirrhosis", "Hyperbilirubinemia"]


def clinic():
    """A chest clinic with invented numbers. Every patient there has at least one disease."""
    yes_no = ["yes", "no"]

    def effect(name, leak, **causes):
        return js.Node(name, yes_no, list(causes), js.noisy_or(list(causes.values()), leak))

    nodes = [
        js.Node("Smoker", yes_no, table=[0.2, 0.8]),
        js.Node("Elderly", yes_no, table=[0.25, 0.75]),
        js.Node("Allergies", yes_no, table=[0.15, 0.85]),
        effect("Asthma", 0.03, Allergies=0.25, Smoker=0.04),
        effect("Bronchitis", 0.02, Smoker=0.3, Elderly=0.05),
        effect("Pneumonia", 0.005, Elderly=0.04, Smoker=0.02),
        effect("Cough", 0.08, Asthma=0.5, Bronchitis=0.9, Pneumonia=0.8),
        effect("Wheeze", 0.02, Asthma=0.85, Bronchitis=0.35),
        effect("Fever", 0.03, Bronchitis=0.15, Pneumonia=0.85),
        effect("Breathless", 0.04, Asthma=0.6, Pneumonia=0.65, Elderly=0.1),
        effect("Shadow", 0.01, Pneumonia=0.9),
    ]
    return js.Network(nodes, [js.at_least_one(["Asthma", "Bronchitis", "Pneumonia"], "yes")])


def network(path):
    folder = os.environ.get("JAXSHIELD_DATA")
    if path is None and folder and (hepar2 := Path(folder, "networks", "hepar2.bif.gz")).exists():
        path = hepar2
    print(f"Model: {path or 'the built-in clinic'}")
    return js.load(path) if path else clinic()


def constrained(net, pairs):
    """The network with the rule of --at-least-one. Without one it keeps its rules, or gets one."""
    if pairs:
        counted = {}
        for name, _, state in (pair.partition("=") for pair in pairs):
            counted.setdefault(name, []).append(state)
    elif net.constraints:
        return net
    elif all(name in net for name in LIVER):
        # Every patient of the liver clinic has at least one of these diseases.
        counted = {name: [s for s in net[name].states if s != "absent"] for name in LIVER}
    else:
        # A rule that no parent can make impossible always has a shield.
        children = [n for n in net.nodes if n.parents and isinstance(n.table, np.ndarray)]
        free = [node for node in children if node.table[..., 0].min() > 0]
        if not free:
            sys.exit("Name a rule for this network with --at-least-one NODE=STATE ...")
        counted = {node.name: node.states[0] for node in free[:3]}
    return net.replace(constraints=[*net.constraints, js.at_least_one(counted)])


def timed(what, call):
    start = time.perf_counter()
    result = call()
    print(f"{what:<44}{time.perf_counter() - start:7.3f} s")
    return result


def table_with_blanks(net, rows, seed):
    cases = js.sample(net, rows, seed=seed)
    blank = np.random.default_rng(seed).random(cases.codes.shape) < 0.5
    return js.Cases(cases.names, np.where(blank, -1, cases.codes), cases.states).to_frame()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", nargs="?", help="a file in any format that js.load reads")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--at-least-one", nargs="+", metavar="NODE=STATE")
    arguments = parser.parse_args()
    if (rows := arguments.rows) < 1:
        parser.error("--rows must be at least 1")

    net = constrained(network(arguments.network), arguments.at_least_one)
    print(repr(net), *net.constraints, "", sep="\n")
    first, second = timed(
        f"Two tables of {rows:,} rows, half blank",
        lambda: [table_with_blanks(net, rows, seed) for seed in (0, 1)],
    )
    timed("All marginals, with compiling", lambda: js.marginals(net, first, backend="jax"))
    beliefs = timed("All marginals, second table", lambda: js.marginals(net, second, backend="jax"))

    ruled = list(net.constraints[-1].nodes[:6])
    print("\nThe first rows:", js.marginals(net, second[:5], nodes=ruled), sep="\n")
    print(f"\nMean log evidence of a row: {beliefs.log_evidence.mean():.4f}")
    print(f"The most surprising row: {beliefs.log_evidence.argmin():,}")

    # Averaged over rows that the model itself drew, posteriors come back to the priors.
    gap = abs(beliefs.packed.mean(axis=0) - js.marginals(net).packed).max()
    print(f"Largest gap between a mean posterior and its prior: {gap:.4f}")
    shifts = js.side_effects(net)
    moved = [name for name in shifts.shifts if name in shifts.protected][:3]
    if moved:
        print("\nWhat an observed constraint node would have done to the causes:")
        print(js.side_effects(net, nodes=moved))


if __name__ == "__main__":
    try:
        main()
    except (js.JaxShieldError, OSError) as error:
        sys.exit(str(error))
