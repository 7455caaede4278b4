"""Learn a network from records with an id, a measurement and blanks, guided by what is known.

Age and smoking come first, then the illness, then its signs. No arc may run back in that order.

Run it with `python examples/learn_with_knowledge.py`.
"""

import numpy as np
import pandas as pd

import jaxshield as js

TRUE_PARENTS = {
    "Old": [],
    "Smoker": [],
    "Ill": ["Old", "Smoker"],
    "Cough": ["Ill", "Smoker"],
    "Pulse": ["Ill"],
}


def records(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    old, smoker = rng.random((2, rows)) < 0.4
    ill = rng.random(rows) < 0.05 + 0.3 * old + 0.4 * smoker
    cough = rng.random(rows) < 0.05 + 0.5 * ill + 0.3 * smoker
    pulse = rng.normal(70 + 25 * ill, 12).round()
    pulse[rng.random(rows) < 0.1] = np.nan
    columns = {"Cough": cough, "Pulse": pulse, "Ill": ill, "Old": old, "Smoker": smoker}
    return pd.DataFrame({"PatientID": range(rows), **columns})


def main() -> None:
    data = records(1500)
    bands = js.learn.discretize(data, bins=3, target="Ill")
    knowledge = {"tiers": [["Old", "Smoker"], ["Ill"], ["Cough", "Pulse"]], "bands": bands}
    net = js.learn.search(data, **knowledge)
    for node in net.nodes:
        print(f"{node.name} <- {', '.join(node.parents) or 'nothing'}")
    true = js.Network(
        [js.Node(name, net[name].states, parents) for name, parents in TRUE_PARENTS.items()]
    )
    print("Distance from the true arcs:", js.learn.distance(net, true))
    print(f"BIC: {js.learn.score(net, data):.1f}")
    print(js.learn.arc_strength(data, resamples=10, **knowledge))
    print(js.marginals(net, {"Pulse": 104, "Cough": False}, nodes="Ill"))


if __name__ == "__main__":
    main()
