"""Nodes that are given the same table hold one array, and no others do."""

import copy
import pickle
import tracemalloc

import jax
import numpy as np
import pytest

import jaxshield as js

YN = ["yes", "no"]
ROWS = [[0.25, 0.75], [0.5, 0.5]]


def fan(table, count=3, states=YN):
    root = js.Node("Root", states, table=np.full(len(states), 1 / len(states)))
    return js.Network([root, *(js.Node(f"C{i}", states, ["Root"], table) for i in range(count))])


def arrays(net):
    return len({id(table) for table in net.tables[1:]})


@pytest.mark.parametrize(
    "table",
    [np.array(ROWS), np.float32(ROWS), np.asfortranarray(ROWS), np.array([[0.333, 0.666]] * 2)],
    ids=["plain", "float32", "by columns", "rounded"],
)
def test_one_array_is_shared_through_every_copy(table):
    net = fan(table)
    root, *children = net.nodes
    assert table.flags.writeable and not np.shares_memory(table, children[0].table)
    for other in (
        net,
        net.replace(findings={"C0": "yes"}),
        net.replace(nodes=[node.replace(title="A title") for node in net.nodes]),
        net.replace(nodes=[root.replace(states=YN[::-1]), *children]),
        net.replace(nodes=[root, *(node.replace(states=YN[::-1]) for node in children)]),
        copy.deepcopy(net),
        pickle.loads(pickle.dumps(net)),
        js.Network(pickle.loads(pickle.dumps(net.nodes))),
        jax.tree.unflatten(jax.tree.structure(net), jax.tree.leaves(net)),
        js.fit(fan(None), [{"Root": "no", "C0": "no"}], tied=[["C0", "C1", "C2"]]).network,
        js.fit(net, [{"Root": "no"}], frozen=["C0", "C1", "C2"]).network,
    ):
        assert arrays(other) == arrays(other.checked()) == 1
        assert not other["C0"].table.flags.writeable
        assert js.Node("New", YN, ["Root"], other["C0"].table).table is other["C0"].table


def test_the_table_of_a_loaded_node_is_shared(tmp_path):
    js.save(fan(np.array(ROWS)), tmp_path / "a.bif")
    table = js.load(tmp_path / "a.bif")["C0"].table
    assert fan(table)["C1"].table is table


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_array_that_has_changed_is_read_and_checked_again(dtype, read_only):
    buffer = np.array([0.25, 0.75], dtype)
    given = buffer.view()
    given.flags.writeable = not read_only
    first = js.Node("A", YN, table=given)
    buffer[:] = 0.5
    assert js.Node("B", YN, table=given).table.tolist() == [0.5, 0.5]
    assert first.table.tolist() == [0.25, 0.75]
    buffer[:] = 0.9
    with pytest.raises(js.ModelError, match="not a distribution"):
        js.Node("C", YN, table=given)


def test_a_view_of_a_checked_table_is_checked():
    with pytest.raises(js.ModelError, match="not a distribution"):
        js.Node("A", YN, table=fan(np.array(ROWS))["C0"].table[:, 0])


def test_equal_contents_and_reused_ids_share_nothing():
    nodes = [js.Node("A", YN, table=np.array([0.25, 0.75])) for _ in range(20)]
    assert len({id(node.table) for node in nodes}) == 20


def test_memory_does_not_grow_with_the_nodes():
    table = np.full((256, 256), 1 / 256)
    tracemalloc.start()
    net = fan(table, 100, range(256))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert arrays(net) == 1 and peak < 4 * table.nbytes


def test_nodes_that_share_a_table_are_fitted_and_differentiated_apart():
    shared, apart = fan(np.array(ROWS)), fan(ROWS)
    rows = [{"C0": "yes", "C1": "no"}, {"C0": "yes", "C2": "yes"}, {"Root": "no", "C1": "no"}]
    for work in (
        lambda net: js.fit(net, rows, max_iterations=3).network,
        lambda net: list(js.sensitivity(net, "Root", "yes", rows[0]).values()),
        jax.jit(jax.grad(lambda net: js.log_evidence(net, rows[0]))),
    ):
        for a, b in zip(*(jax.tree.leaves(work(net)) for net in (shared, apart)), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-6)
