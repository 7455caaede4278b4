"""A fit stays within `memory_limit`, or is refused before it takes the memory."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import jaxshield as js


def wide(parents):
    names = [f"P{i}" for i in range(parents)]
    roots = [js.Node(name, [0, 1], table=[0.5, 0.5]) for name in names]
    codes = np.random.default_rng(0).integers(2, size=(50, parents + 1))
    return js.Network([*roots, js.Node("C", [0, 1], names)]), js.Cases([*names, "C"], codes)


def peak(call):
    tracemalloc.start()
    try:
        with contextlib.suppress(js.TooLarge):
            repr(call())
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_wide_table_is_refused_before_it_is_made():
    net, cases = wide(20)
    with pytest.raises(js.TooLarge, match=r"memory_limit.*'C'"):
        js.fit(net, cases, memory_limit=1e8)
    assert peak(lambda: js.fit(net, cases, memory_limit=1e8)) < 1e6


@pytest.mark.parametrize(
    ("options", "enough"),
    [
        ({}, 4e6),
        ({"method": "em", "restarts": 1}, 2e7),
        ({"method": "em", "restarts": 4}, 4e7),
        ({"method": "gradient", "restarts": 1}, 4e7),
    ],
)
def test_each_method_keeps_to_the_limit(options, enough):
    net, cases = wide(14)
    if options:
        cases = js.Cases(cases.names[1:], cases.codes[:, 1:])

    def fit(limit):
        return js.fit(net, cases, memory_limit=limit, max_iterations=3, backend="numpy", **options)

    assert len(fit(enough).unseen["C"]) > 2**14 - 101
    for limit in enough, enough / 2, enough / 4:
        assert peak(lambda limit=limit: fit(limit)) < limit


def test_calibrate_keeps_to_the_limit():
    net = js.fit(*wide(14), pseudocount=1).network
    with pytest.raises(js.TooLarge, match="memory_limit"):
        js.calibrate(net, {"C": [0.4, 0.6]}, memory_limit=1e7)
