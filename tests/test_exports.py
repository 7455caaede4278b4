"""What a call returns can be named without importing from inside the package."""

import jaxshield as js
from tests import oracle


def test_the_class_of_each_result_is_exported():
    net = oracle.random_network(0, nodes=4)
    ruled = net.replace(constraints=[js.at_least_one(["N2", "N3"], "s0")])
    methods = "exact", "cutset", "loopy", "sampling"
    results = [
        *(js.marginals(net, method=method) for method in methods),
        js.joint(net, ["N0", "N1"]),
        js.most_probable(net),
        js.plan(net),
        js.mutual_information(net, "N0", [{"N1": "s0"}]),
        js.fit(net, js.sample(net, 20)),
        js.side_effects(ruled),
        js.shield(ruled),
    ]
    for kind in map(type, results):
        assert kind.__name__ in js.__all__ and getattr(js, kind.__name__) is kind
