"""A copy of a model is as immutable as its original."""

import copy
import pickle

import jax
import numpy as np
import pytest

import jaxshield as js

YN = ["yes", "no"]
NET = js.Network(
    [
        js.Node("A", YN, table=[0.3, 0.7]),
        js.Node("B", YN, ["A"], table=js.noisy_or([0.8], 0.1)),
    ],
    [js.Constraint(["B"], [1.0, 0.5])],
)
MARKOV = js.MarkovNetwork({"A": YN}, [(["A"], [1.0, 3.0])])
COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "old pickle": lambda x: pickle.loads(pickle.dumps(x, protocol=2)),
    "tree map": lambda x: jax.tree.map(np.array, x),
}


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
@pytest.mark.parametrize(
    "thing", [NET, MARKOV, NET.constraints[0], js.Likelihood([1, 2])], ids=repr
)
def test_the_arrays_of_a_copy_are_read_only(thing, copier):
    leaves = jax.tree.leaves(copier(thing))
    assert leaves
    for leaf in leaves:
        with pytest.raises(ValueError, match="read-only"):
            leaf[...] = 0


def test_the_table_of_a_copied_node_is_read_only():
    assert not copy.deepcopy(NET["A"]).table.flags.writeable
    assert not copy.deepcopy(NET)["A"].table.flags.writeable


def test_a_network_does_not_share_the_arrays_that_it_was_rebuilt_from():
    leaves, treedef = jax.tree.flatten(MARKOV)
    mine = np.array(leaves[0])
    rebuilt = jax.tree.unflatten(treedef, [mine])
    mine[:] = 1
    assert js.marginals(rebuilt)["A", "yes"] == pytest.approx(0.25)
