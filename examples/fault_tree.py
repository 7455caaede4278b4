"""A fault tree with a 4-of-40 gate: build it, edit it, and put an interval on its top event.

A plant overheats if four of its forty pumps fail, or if it loses power. All pumps are of one make,
so they share one uncertain failure rate. Each answer is checked against the binomial distribution.
The numbers are invented.

Run it with `python examples/fault_tree.py`.
"""

import numpy as np
from scipy.stats import beta, binom

import jaxshield as js

STATES = ["failed", "works"]
RATE, DEMANDS = 0.01, 2000
"""A pump failed in 20 of 2,000 demands."""
OUTAGE = 3e-8
"""The probability of losing power."""


def pump(number):
    return js.Node(f"Pump{number}", STATES, table=[RATE, 1 - RATE], experience=DEMANDS)


def plant():
    pumps = [pump(number) for number in range(40)]
    return js.Network(
        [
            *pumps,
            js.Node("Cooling", STATES, [node.name for node in pumps], js.k_of_n(4, "failed")),
            js.Node("Power", STATES, table=[OUTAGE, 1 - OUTAGE]),
            js.Node("Top", STATES, ["Cooling", "Power"], js.k_of_n(1, "failed")),
        ]
    )


def report(title, net, k, n, outage):
    """Print the top event beside the closed form, and return their relative gaps."""
    pumps = list(net["Cooling"].parents)
    found = js.marginals(net, nodes="Top")["Top", "failed"]
    spread = js.uncertainty(net, nodes="Top", tied=[pumps], draws=4000)
    low, high = spread.interval(("Top", "failed"), 0.9)

    # The top event rises with the rate, so its quantiles are those at the rate's quantiles.
    rates = [RATE, *beta.ppf([0.05, 0.95], DEMANDS * RATE, DEMANDS * (1 - RATE))]
    wanted = outage + (1 - outage) * binom.sf(k - 1, n, rates)
    print(f"\n{title}")
    for source, (top, lowest, highest) in ("network", (found, low, high)), ("binomial", wanted):
        print(f"  {source:9} {top:.4g}, 90% interval {lowest:.2g} to {highest:.2g}")
    return abs(np.array([found, low, high]) / wanted - 1)


def main():
    net = plant()
    print(net.table("Top"), net.table("Power"), sep="\n\n")
    gaps = [report("4 of 40 pumps", net, 4, 40, OUTAGE)]

    gate = net["Cooling"].replace(parents=[*net["Cooling"].parents, "Pump40"])
    net = net.with_node(pump(40)).with_node(gate.replace(table=js.k_of_n(5, "failed")))
    gaps.append(report("With a spare pump, 5 of 41", net, 5, 41, OUTAGE))

    net = net.rename({"Power": "Grid"}).with_row("Grid", {}, [1e-4, 1 - 1e-4])
    gaps.append(report("And on a weaker grid", net, 5, 41, 1e-4))

    print(f"\nLargest relative gap, exact: {np.max(gaps, axis=0)[0]:.1e}")
    print(f"Largest relative gap, interval: {np.max(gaps):.3f} (it is drawn at random)")


if __name__ == "__main__":
    main()
